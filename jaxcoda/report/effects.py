"""The report's section on what the fit says about each variable: readings, a table and plots."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.effects.contrasts import choose_levels, contrasts
from jaxcoda.effects.derivatives import elasticities
from jaxcoda.effects.rows import Request, request
from jaxcoda.effects.variables import Variable, all_variables
from jaxcoda.errors import DataError, listing
from jaxcoda.plots import intervals, scenarios, ternary
from jaxcoda.report.blocks import Block, Section, bullets, cell, heading, paragraph, picture, table
from jaxcoda.report.readings import WORDINGS, clearest, read
from jaxcoda.report.scope import Scope, terms_of

if TYPE_CHECKING:
    from jaxcoda.front.fit import Fit

MAX_VARIABLES = 40
"""The most variables whose effects are shown."""

MAX_PLOTTED = 12
"""The most variables whose effects are also drawn."""

MAX_PANELS = 24
"""The most levels, or parts of a covariate, that a plot of effects shows."""


def effect_sections(fit: "Fit", scope: Scope) -> Section:
    spec = fit.estimate.spec
    kept = set(spec.design.columns if fit.penalty is None else fit.selected)
    active = {
        term for term, columns in spec.design.terms.items() if any(spec.design.columns[i] in kept for i in columns)
    }
    terms = [(variable, set(terms_of(fit.estimate, variable.name))) for variable in all_variables(fit.estimate)]
    removed = [variable.name for variable, own in terms if not own & active]
    found = [variable for variable, own in terms if own & active and own - set(scope.omitted)]
    if not found:
        return Section(
            "Effects", [paragraph(f"The fitted values depend on no {'other ' * bool(scope.omitted)}variable.")]
        )
    opening = [
        "Each reading compares fitted values with the other variables held the same, averaged over the rows used"
        f"{f' and weighted by {spec.weights}' if spec.weights else ''}.",
        "It describes an association in these data, not what would happen if the variable were changed.",
        '"1% higher" is relative: from 20 to 20.2, where one percentage point would give 21.',
        "The readings are the largest effects, as the penalty shrank them."
        if fit.penalty
        else "The readings pick out the clearest effects; the intervals make no allowance for that choice.",
    ]
    if scope.selected is not None:
        opening.append(f"The readings and tables cover only the {len(scope.parts)} largest parts.")
    if spec.restricted:
        opening.append("A part's average covers the rows in which it is on offer.")
    if fit.penalty and removed:
        opening.append(f"The penalty left no effect of {listing(removed, 60)}.")
    if len(found) > MAX_PLOTTED:
        opening.append(f"Only the first {MAX_PLOTTED} variables have plots.")
    rows, center = (
        dataclasses.replace(request(fit.estimate, at, None, True, 0.95), selected=scope.selected)
        for at in (None, "center")
    )
    blocks = [paragraph(" ".join(opening))]
    if any(not variable.why_discrete() for variable in found[:MAX_PLOTTED]):
        blocks.append(_explain(center))
    for i, variable in enumerate(found[:MAX_VARIABLES]):
        blocks += _about(rows, center, variable, plotted=i < MAX_PLOTTED)
    if rest := [variable.name for variable in found[MAX_VARIABLES:]]:
        blocks.append(paragraph(f"These variables appear only among the tests and coefficients: {listing(rest, 60)}."))
    return Section("Effects", blocks)


def _explain(center: Request) -> Block:
    values = {name: column.iloc[0] for name, column in center.rows.frame.items()}
    pairs = (f"{name} = {cell(value)}" for name, value in values.items())
    return paragraph(
        "The curves start from the center of the data, where a number is at its mean, a composition at its geometric "
        f"mean, and the factors at their most common levels: {listing(pairs, 60)}"
        f"{', with every part on offer' * center.estimate.spec.restricted}."
    )


def _about(rows: Request, center: Request, variable: Variable, plotted: bool) -> list[Block]:
    try:
        discrete = not variable.compositional and variable.why_discrete()
        blocks = _contrasts(rows, variable, plotted) if discrete else _slopes(rows, center, variable, plotted)
    except DataError as error:
        blocks = [paragraph(f"Its effects are left out. {error}")]
    return [heading(variable.name), *blocks]


def _panels(draw: Callable[[], Any], caption: str, count: int) -> Block:
    if count > MAX_PANELS:
        return paragraph(f"A plot would need {count} panels, so these effects are in the table only.")
    return picture(draw, caption)


def _contrasts(rows: Request, variable: Variable, plotted: bool) -> list[Block]:
    shares, name, levels = rows.response.compositional, variable.name, choose_levels(variable, None)
    wording = WORDINGS["discrete", "share change" if shares else "change"]
    base, *others = (f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels)
    effects = wording.scaled(contrasts(rows, variable, levels))
    effects["level"] = effects["level"].map(dict(zip(levels[1:], others, strict=True)))
    what = wording.measure.format(variable=name, base=base)
    draw = partial(intervals.by_level, rows, effects, f"Effect of {name}", what)
    plots = [_panels(draw, f"Average effects of {name}.", len(others))] if plotted else []
    return [bullets(read(effects, wording, name, shares, base)), *plots, table(effects, what)]


def _slopes(rows: Request, center: Request, variable: Variable, plotted: bool) -> list[Block]:
    shares, name, values = rows.response.compositional, variable.name, variable.values(variable.fitted)
    # "1% higher" means nothing for a small count, for a year, or for a variable that can be 0 or negative.
    counted = (values % 1 == 0).all() and (values.max() <= 12 or np.ptp(values) < 0.1 * values.max())
    relative = variable.source.kind != "column" or bool((values > 0).all() and not counted)
    measure = ("eyex" if shares else "dyex") if relative else "dydx"
    kind = "composition" if variable.compositional else "continuous"
    wording = WORDINGS[kind, "share dydx" if shares and not relative else measure]
    effects = wording.scaled(elasticities(rows, variable, measure, None, False)).drop(columns="average")
    called = f"the total of {variable.source.name}" if variable.source.kind == "total" else name
    what = wording.measure.format(variable=called)
    readings, numbers = bullets(read(effects, wording, called, shares)), table(effects, what)
    if not plotted:
        return [readings, numbers]
    draw = partial(intervals.by_term, rows, variable, effects, f"Effect of {name}", what)
    plot = _panels(draw, f"Average effects of {name}.", values.shape[1])
    return [readings, plot, numbers, *_scenarios(center, variable, effects)]


def _scenarios(center: Request, variable: Variable, effects: pd.DataFrame) -> list[Block]:
    """The response along a path through the center, which for a composition follows its clearest effect."""
    leading = pd.concat([clearest(effects), effects])["term"].iloc[0] if variable.compositional else None
    path = cache(lambda: scenarios.course(center, variable, None, leading, False, False))
    caption = (
        f"Fitted values as {variable.name} moves{'' if leading is None else f' toward and away from {leading}'}, with "
        "the other variables at the center of the data."
    )
    blocks = [picture(lambda: scenarios.scenario(path(), False), caption)]
    if len(center.response.parts) == len(variable.columns) == 3:
        blocks.append(picture(lambda: ternary.ternary(path(), None), "The same path on ternary diagrams."))
    return blocks
