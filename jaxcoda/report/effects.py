"""The report's section on what the fit says about each variable: readings, a table and plots."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.effects.changes import choose_levels
from jaxcoda.effects.variables import find
from jaxcoda.errors import DataError, listing
from jaxcoda.report.blocks import Block, Section, bullets, heading, paragraph, picture, table
from jaxcoda.report.readings import WORDINGS, clearest, read

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit

MAX_VARIABLES = 40
"""The most variables whose effects are shown."""

MAX_PLOTTED = 12
"""The most variables whose effects are also drawn."""

MAX_PANELS = 24
"""The most levels, or parts of a covariate, that a plot of effects shows."""

_CAPTIONS = {
    "eyex": "Average elasticities (d log share / d log x)",
    "dyex": "Average semi-elasticities (d y / d log x)",
    "dydx": "Average marginal effects (d y / d x)",
}


def effect_sections(fit: "Fit") -> Section:
    found = dict(_variables(fit))
    if not found:
        return Section("Effects", [paragraph("The fitted values depend on no variable.")])
    spec = fit.estimate.spec
    opening = [
        "Each reading compares fitted values with the other variables held the same, averaged over the rows used"
        f"{f' and weighted by {spec.weights}' if spec.weights else ''}.",
        "It describes an association in these data, not what would happen if the variable were changed.",
        '"1% higher" is relative: from 20 to 20.2, where one percentage point would give 21.',
        "The readings are the largest effects, as the penalty shrank them."
        if fit.penalty
        else "The readings pick out the clearest effects; the intervals make no allowance for that choice.",
    ]
    if spec.restricted:
        opening.append("A part's average covers the rows in which it is on offer.")
    if fit.penalty and (removed := [name for name in fit.variables if name not in found]):
        opening.append(f"The penalty left no effect of {listing(removed, 60)}.")
    if len(found) > MAX_PLOTTED:
        opening.append(f"Only the first {MAX_PLOTTED} variables have plots.")
    blocks, names = [paragraph(" ".join(opening))], list(found)
    for i, name in enumerate(names[:MAX_VARIABLES]):
        blocks += _about(fit, name, found[name], plotted=i < MAX_PLOTTED)
    if rest := names[MAX_VARIABLES:]:
        blocks.append(paragraph(f"These variables appear only among the tests and coefficients: {listing(rest, 60)}."))
    return Section("Effects", blocks)


def _variables(fit: "Fit") -> Iterator[tuple[str, str]]:
    """The variables with their kinds; under a penalty, those in a term that it kept."""
    design = fit.estimate.spec.design
    kept = set(design.columns if fit.penalty is None else fit.selected)
    blocks = [block for block in design.blocks if any(design.columns[i] in kept for i in block.columns)]
    sources = {source for b in blocks for factor, _ in b.factors for source in design.names.used(factor).values()}
    names = {str(source) if source.kind == "total" else source.name for source in sources}
    return ((name, kind) for name, kind in fit.variables.items() if name in names)


def _about(fit: "Fit", name: str, kind: str, plotted: bool) -> list[Block]:
    try:
        blocks = _contrasts(fit, name, plotted) if kind == "discrete" else _slopes(fit, name, kind, plotted)
    except DataError as error:
        blocks = [paragraph(f"Its effects are left out. {error}")]
    return [heading(name), *blocks]


def _panels(draw: Callable[[], Any], caption: str, count: int) -> Block:
    if count > MAX_PANELS:
        return paragraph(f"A plot would need {count} panels, so these effects are in the table only.")
    return picture(draw, caption)


def _contrasts(fit: "Fit", name: str, plotted: bool) -> list[Block]:
    shares, effects = fit.estimate.spec.response.compositional, fit.contrasts(name)
    levels = choose_levels(find(fit.estimate, name), None)
    base, *others = (f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels)
    named = effects.assign(level=effects["level"].map(dict(zip(levels[1:], others, strict=True))))
    caption = f"Average change in the {'shares (as fractions of 1)' if shares else 'response'} from {name} = {base}"
    wording = WORDINGS["discrete", "share change" if shares else "change"]
    plots = [_panels(lambda: fit.plot.contrasts(name), f"{caption}.", len(others))] if plotted else []
    return [bullets(read(named, wording, name, shares, base)), *plots, table(named, caption)]


def _slopes(fit: "Fit", name: str, kind: str, plotted: bool) -> list[Block]:
    shares, variable = fit.estimate.spec.response.compositional, find(fit.estimate, name)
    values = variable.values(variable.fitted)
    # "1% higher" means nothing for a small count, for a year, or for a variable that can be 0 or negative.
    counted = (values % 1 == 0).all() and (values.max() <= 12 or np.ptp(values) < 0.1 * values.max())
    relative = variable.source.kind != "column" or bool((values > 0).all() and not counted)
    measure = ("eyex" if shares else "dyex") if relative else "dydx"
    effects = fit.elasticities(name, measure)
    wording = WORDINGS[kind, "share dydx" if shares and not relative else measure]
    called = f"the total of {variable.source.name}" if variable.source.kind == "total" else name
    caption = _CAPTIONS[measure] + (", with shares as fractions of 1" if shares and not relative else "")
    readings, numbers = bullets(read(effects, wording, called, shares)), table(effects, caption)
    if not plotted:
        return [readings, numbers]
    plot = _panels(lambda: fit.plot.elasticities(name, measure), f"{caption}.", values.shape[1])
    return [readings, plot, numbers, *_scenarios(fit, name, effects, values)]


def _scenarios(fit: "Fit", name: str, effects: pd.DataFrame, values: np.ndarray) -> list[Block]:
    """The response along a path from the row in which the variable is most typical."""
    spec, composition = fit.estimate.spec, values.shape[1] > 1
    if composition:
        values = np.log(values) - np.log(values).mean(axis=1, keepdims=True)
    at = fit.estimate.sample.frame.iloc[[int(np.abs(values - np.median(values, axis=0)).sum(axis=1).argmin())]]
    leading = pd.concat([clearest(effects), effects])["term"].iloc[0]
    options: dict[str, Any] = {"direction": leading if composition else None}
    options["available"] = True if spec.restricted else None
    caption = (
        f"Fitted values as {name} moves{f' toward and away from {leading}' if composition else ''}, with the other "
        f"variables as in row {at.index[0]}{' and every part on offer' * spec.restricted}."
    )
    blocks = [picture(lambda: fit.plot.scenario(name, at, **options), caption)]
    if len(spec.response.parts) == values.shape[1] == 3:
        blocks.append(picture(lambda: fit.plot.ternary(name, at, **options), "The same path on ternary diagrams."))
    return blocks
