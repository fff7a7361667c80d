"""The report's section on what the fit says about each variable: readings, a table and plots."""

from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxcoda.design.long import wide_names
from jaxcoda.effects.contrasts import choose_levels, contrasts
from jaxcoda.effects.derivatives import elasticities
from jaxcoda.effects.rows import Request, request
from jaxcoda.effects.variables import Variable, all_variables
from jaxcoda.errors import DataError, listing
from jaxcoda.inference.terms import formula_terms
from jaxcoda.presentation.layout import cell
from jaxcoda.presentation.plots import intervals, scenarios, ternary
from jaxcoda.presentation.selection import columns_of, terms_of
from jaxcoda.report import outcomes
from jaxcoda.report.blocks import Piece, Section, bullets, heading, paragraph, picture, table
from jaxcoda.report.readings import WORDINGS, clearest, read, read_market
from jaxcoda.report.scope import Scope

if TYPE_CHECKING:
    from jaxcoda.api.fit import Fit

MAX_VARIABLES = 40
"""The most variables whose effects are shown."""

MAX_PLOTTED = 12
"""The most variables whose effects are also drawn."""


def effect_sections(fit: "Fit", scope: Scope) -> Section:
    spec = fit.estimate.spec
    design, known = spec.design, formula_terms(spec.design)
    kept = set(columns_of(design, known) if fit.penalty is None else fit.selected)
    active = {term for term, own in known.items() if kept.intersection(own.names(design))}
    terms = [(variable, set(terms_of(design, variable.source))) for variable in all_variables(fit.estimate)]
    removed = [variable.name for variable, own in terms if not own & active]
    found = [variable for variable, own in terms if own & active and own - set(scope.omitted)]
    if not found:
        return Section(
            "Effects", [paragraph(f"The fitted values depend on no {'other ' * bool(scope.omitted)}variable.")]
        )
    opening = [
        "Each reading compares fitted values with the other variables held the same, averaged over the rows used"
        f"{f' and weighted by {spec.weights}' if spec.weights else ''}.",
        "For an endogenous variable it is the effect of changing it, if the instruments are valid."
        if spec.instrumented
        else "It describes an association in these data, not what would happen if the variable were changed.",
        '"1% higher" is relative: from 20 to 20.2, where one percentage point would give 21.',
        "The readings are the largest effects, as the penalty shrank them."
        if fit.penalty
        else "The readings pick out the clearest effects; the intervals make no allowance for that choice.",
    ]
    opening = [outcomes.OPENING] if spec.family.outcome else opening
    if scope.hidden:
        opening.append(f"The readings and tables cover only {len(scope.parts)} of the parts.")
    if spec.restricted:
        opening.append("A part's average covers the rows in which it is on offer.")
    if fit.penalty and removed:
        opening.append(f"The penalty left no effect of {listing(removed, 60)}.")
    if len(found) > MAX_PLOTTED:
        opening.append(f"Only the first {MAX_PLOTTED} variables have plots.")
    rows, center = (
        intervals.of_parts(request(fit.estimate, at, None, True, 0.95), scope.parts) for at in (None, "center")
    )
    blocks = [paragraph(" ".join(opening))]
    if any(not variable.why_discrete() for variable in found[:MAX_PLOTTED]):
        blocks.append(_explain(center))
    for i, variable in enumerate(found[:MAX_VARIABLES]):
        blocks += _about(rows, center, variable, plotted=i < MAX_PLOTTED)
    if rest := [variable.name for variable in found[MAX_VARIABLES:]]:
        blocks.append(paragraph(f"These variables appear only among the tests and coefficients: {listing(rest, 60)}."))
    return Section("Effects", blocks)


def _explain(center: Request) -> Piece:
    spec, frame = center.estimate.spec, center.rows.frame
    own = [source for source in spec.design.names.sources.values() if source.kind == "by_part"]
    by_part = [column for source in own for column in source.columns]
    by_part += wide_names(spec.long.part, spec.response.parts) if spec.long else ()
    pairs = [f"{name} = {cell(frame[name].iloc[0])}" for name in frame.columns.difference(by_part, sort=False)]
    pairs += [f"each part's own typical {source.name}" for source in own]
    return paragraph(
        "The curves start from the center of the data, where a number is at its mean, a composition at its geometric "
        f"mean, and a factor at a typical level: {listing(pairs, 60)}{', with every part on offer' * spec.restricted}."
    )


def _about(rows: Request, center: Request, variable: Variable, plotted: bool) -> list[Piece]:
    if variable.why_partial:
        rows = center = rows.where_acting(variable)
        plotted = False
    try:
        discrete = not variable.compositional and variable.why_discrete()
        if rows.estimate.spec.family.outcome is not None:
            blocks = outcomes.ratios(rows, center, variable, plotted)
        else:
            blocks = _contrasts(rows, variable, plotted) if discrete else _slopes(rows, center, variable, plotted)
        if variable.why_partial:  # the readings would take it for the whole effect
            blocks[0] = paragraph(f"{variable.why_partial} The table averages over those rows.")
    except DataError as error:
        blocks = [paragraph(f"Its effects are left out. {error}")]
    return [heading(variable.name), *blocks]


def _contrasts(rows: Request, variable: Variable, plotted: bool) -> list[Piece]:
    shares, name, levels = rows.response.compositional, variable.name, choose_levels(variable, None)
    wording, base = WORDINGS["discrete", "share change" if shares else "change"], intervals.level_text(levels[0])
    movers = [part for part in rows.parts if part in variable.columns] if variable.by_part else [None]
    if not movers:
        raise DataError("None of the parts shown has it.")
    effects = wording.scaled(pd.concat([contrasts(rows, variable, levels, part) for part in movers], ignore_index=True))
    what = wording.measure.format(variable=name, base=base)
    draw = partial(intervals.by_level, rows, variable, effects, levels[0], what)
    worded = effects.assign(level=effects["level"].map(intervals.level_text))
    lines = read_market(worded, wording, name, base) if variable.by_part else read(worded, wording, name, shares, base)
    plots = [picture(draw, f"Average effects of {name}.")] if plotted else []
    return [bullets(lines), *plots, _numbers(worded, variable, what)]


def _numbers(effects: pd.DataFrame, variable: Variable, what: str) -> Piece:
    names = {"part": "share of", "term": f"{variable.name} of"} if variable.by_part else {}
    return table(effects.rename(columns=names), what)


def _slopes(rows: Request, center: Request, variable: Variable, plotted: bool) -> list[Piece]:
    shares, name, values = rows.response.compositional, variable.name, variable.values(variable.fitted)
    values = values[~np.isnan(values)]
    # "1% higher" means nothing for a small count, for a year, or for a variable that can be 0 or negative.
    counted = (values % 1 == 0).all() and (values.max() <= 12 or np.ptp(values) < 0.1 * values.max())
    relative = variable.source.kind not in ("column", "by_part") or bool((values > 0).all() and not counted)
    in_points = shares and not (relative and rows.estimate.optimum is None)  # a short panel's are the safer measure
    measure = ("eyex" if shares and not in_points else "dyex") if relative else "dydx"
    kind = "composition" if variable.compositional else "continuous"
    wording = WORDINGS[kind, f"share {measure}" if in_points else measure]
    effects = wording.scaled(elasticities(rows, variable, measure, None, False)).drop(columns="average")
    called = f"the total of {variable.source.name}" if variable.source.kind == "total" else name
    what = wording.measure.format(variable=called)
    if variable.by_part and (effects := effects[effects["term"].isin(rows.parts)]).empty:
        raise DataError("None of the parts shown has it.")
    readings = bullets(
        read_market(effects, wording, name) if variable.by_part else read(effects, wording, called, shares)
    )
    numbers = _numbers(effects, variable, what)
    if not plotted:
        return [readings, numbers]
    draw = partial(intervals.by_term, rows, variable, effects, f"Effect of {name}", what)
    return [readings, picture(draw, f"Average effects of {name}."), numbers, *_scenarios(center, variable, effects)]


def _scenarios(center: Request, variable: Variable, effects: pd.DataFrame) -> list[Piece]:
    """The response along a path through the center, on which the part with the clearest effect moves."""
    several = variable.compositional or variable.by_part
    leading = pd.concat([clearest(effects), effects])["term"].iloc[0] if several else None
    path = cache(lambda: scenarios.course(center, variable, None, leading, False, False))
    moves = f"for {leading} moves" if variable.by_part else "moves" + f" toward and away from {leading}" * several
    caption = f"Fitted values as {variable.name} {moves}, with the other variables at the center of the data."
    blocks = [picture(lambda: scenarios.scenario(path(), False), caption)]
    if variable.compositional and len(center.parts) == len(variable.columns) == 3:
        blocks.append(picture(lambda: ternary.ternary(path(), None), "The same path on ternary diagrams."))
    return blocks
