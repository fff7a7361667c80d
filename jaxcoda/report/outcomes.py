"""What the report says of events, counts and survival: ratios in words, survival curves, proportional hazards."""

import itertools
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxcoda.effects.changes import scenario
from jaxcoda.effects.contrasts import choose_levels, contrasts
from jaxcoda.effects.reallocation import reallocate
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable
from jaxcoda.errors import DataError
from jaxcoda.presentation.plots import outcomes, scenarios
from jaxcoda.presentation.plots.intervals import MOST_PANELS, level_text
from jaxcoda.presentation.plots.style import Figure
from jaxcoda.report.blocks import Piece, Section, bullets, paragraph, picture, table
from jaxcoda.report.readings import MOST

if TYPE_CHECKING:
    from jaxcoda.api.fit import Fit

OPENING = (
    "Each reading is a ratio with the other variables held the same: 1 is no difference, and 0.8 is 20% lower. It "
    "describes an association in these data, not what would happen if the variable were changed. The readings pick out "
    "the clearest ratios; the intervals make no allowance for that choice."
)


def ratios(rows: Request, center: Request, variable: Variable, plotted: bool) -> list[Piece]:
    """A factor's ratios are averaged over the rows. Other moves start at the center, which holds some of every part."""
    rows, center, name, draw = rows.as_ratio(True), center.as_ratio(True), variable.name, None
    if variable.compositional:
        stock, spread = variable.values(center.rows)[0], variable.values(variable.fitted).std(axis=0)
        parts, found = variable.columns, {}
        few = len(pairs := list(itertools.combinations(np.argsort(-stock), 2))) <= MOST_PANELS
        for giver, taker in pairs if few else [(None, j) for j in range(len(parts))]:
            held = stock.sum() - stock[taker] if giver is None else min(stock[giver], 2 * spread[giver])
            amount, source = _round_below(min(spread[taker], held / 2)), None if giver is None else parts[giver]
            label = f"{amount:g} moved from {source or 'the other parts'} to {parts[taker]}"
            found[label] = reallocate(center, variable, amount, source, parts[taker])
        draw = (
            partial(outcomes.pairs, center, variable, _round_below(np.median(spread) / 2), None, None) if few else None
        )
    elif variable.why_discrete():
        base, *others = levels = choose_levels(variable, None)
        lines = contrasts(rows, variable, levels)
        found = {
            f"{name} at {level_text(level)} rather than {level_text(base)}": lines.iloc[[i]]
            for i, level in enumerate(others)
        }
    else:
        step = _round_below(variable.values(variable.fitted).std())
        found = {f"{name} higher by {step:g}": scenario(center, variable, [step], None, False, False)}
        draw = partial(_curve, center, variable)

    lines = pd.concat(found.values())[["estimate", "conf_low", "conf_high"]].set_axis(list(found))
    width = np.log(lines["conf_high"] / lines["conf_low"]).fillna(1)
    clearest = lines.loc[(np.abs(np.log(lines["estimate"])) / width).nlargest(MOST).index]
    sentences = [f"With {label}, the {rows.measure} is {_worded(*values)}." for label, *values in clearest.itertuples()]
    caption = f"The {rows.measure} as {name} moves from the center of the data."
    numbers = lines.rename(columns={"estimate": rows.measure}).rename_axis("with").reset_index()
    plots = [picture(draw, caption)] if draw and plotted else []
    tabulated = len(lines) > 1 or bool(variable.why_partial)
    return [bullets(sentences), *plots, *[table(numbers, f"Every {rows.measure} of {name}")] * tabulated]


def survival(fit: "Fit") -> list[Section]:
    if not fit.estimate.spec.response.censored:
        return []
    blocks = [picture(partial(fit.plot.survival, "center"), "Survival at the center of the data.")]
    try:
        words = (
            "The model takes each hazard ratio to be the same at all times. A small p-value is evidence that a term's "
            "ratio drifts, so that the one reported is an average over the follow-up. A factor can go in strata()."
        )
        blocks += [paragraph(words), table(fit.hazards_test().reset_index(), "Tests of proportional hazards")]
    except DataError as error:
        blocks.append(paragraph(f"There is no test of proportional hazards. {error}"))
    return [Section("Survival", blocks)]


def _curve(center: Request, variable: Variable) -> Figure:
    return scenarios.scenario(scenarios.course(center, variable, None, None, False, False), False)


def _worded(ratio: float, low: float, high: float) -> str:
    """With enough digits to tell the ratio from its bounds or, without any, from 1."""
    gap = abs(ratio - 1) if np.isnan(low) else ratio - low
    digits = int(np.clip(1 - np.log10(gap / 2 + 1e-6), 2, 6))
    interval = "" if np.isnan(low) else f" (95% interval {low:,.{digits}f} to {high:,.{digits}f})"
    return f"{ratio:,.{digits}f}{interval}"


def _round_below(value: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that does not exceed a value."""
    candidates = np.array([0.5, 1, 2, 5]) * 10 ** np.floor(np.log10(value or 1))
    return float(candidates[candidates <= value].max(initial=0))
