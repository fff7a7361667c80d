"""The report's sections on demand: the effects of a fit whose parts are unlabeled, and markups."""

from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from jaxcoda.design.lines import WITHIN
from jaxcoda.effects.rows import COLUMNS
from jaxcoda.effects.utilities import line_reader
from jaxcoda.effects.variables import find_source
from jaxcoda.errors import DataError, listing
from jaxcoda.presentation.layout import cell
from jaxcoda.presentation.plots import demand as plots
from jaxcoda.presentation.selection import terms_of
from jaxcoda.report.blocks import Piece, Section, heading, paragraph, picture, table
from jaxcoda.report.effects import MAX_PLOTTED
from jaxcoda.report.scope import Scope

if TYPE_CHECKING:
    from jaxcoda.api.fit import Fit

SHOWN = 10
"""How many of the largest parts have a line in a table."""


def line_effects(fit: "Fit", scope: Scope) -> Section:
    lines, reader = fit.estimate.lines, line_reader(fit.estimate)
    assert lines is not None and lines.sample is not None
    kinds, omitted = fit.variables, {*scope.omitted, WITHIN}
    names = [name for name in kinds if set(terms_of(lines.spec.design, find_source(reader, name))) - omitted]
    start = "observed" if fit.estimate.anchored else "fitted"
    opening = (
        f"Each effect is that of a part's own value on its own share, starting from the {start} shares, with all other "
        "values held the same. It is causal only if the variable is exogenous or has valid instruments."
    )
    blocks, moving = [paragraph(opening)], [name for name in names if kinds[name] == "continuous"][:MAX_PLOTTED]
    largest = pd.Series(lines.shares).groupby(lines.layout.names[lines.layout.parts]).sum().nlargest(SHOWN).index
    for name in moving:
        try:
            blocks += [
                heading(name),
                *_about(fit, name, bool((lines.sample.frame[name].astype(float) > 0).all()), largest),
            ]
        except DataError as error:
            blocks += [heading(name), paragraph(f"Its effects are left out. {error}")]
    if rest := [name for name in names if name not in moving]:
        blocks.append(paragraph(f"These variables appear only among the tests and coefficients: {listing(rest, 60)}."))
    return Section("Effects", blocks)


def markup_section(markups: pd.DataFrame) -> Section:
    if not isinstance(markups, pd.DataFrame) or not {"row", "part", "cost", *COLUMNS} <= set(markups):
        raise DataError("`markups` is the table that fit.markups(price, firm) returns.")
    low, middle, high = (cell(value) for value in 100 * markups["estimate"].quantile([0.25, 0.5, 0.75]))
    reading = (
        "If each firm sets its prices to maximize its profit given the others', the median line's markup over its "
        f"marginal cost is {middle}% of its price. For the middle half of the lines it is from {low}% to {high}%."
    )
    if negative := (markups["cost"] < 0).sum():
        reading += f" The cost is negative for {negative:,} of {len(markups):,} lines, so that demand is too inelastic."
    draw, numbers = partial(plots.markups, markups, "price", 0.95), markups.rename(columns={"estimate": "markup"})
    caption = "Each line's marginal cost, and its markup as a fraction of its price"
    return Section("Markups", [paragraph(reading), picture(draw, "Markups against prices."), table(numbers, caption)])


def _about(fit: "Fit", name: str, positive: bool, largest: pd.Index) -> list[Piece]:
    kind, scale, step = ("eyex", 1, "1%") if positive else ("eydx", 100, "one unit")
    own = fit.elasticities(name, kind, own=True).set_index("part", drop=False).drop(columns=["term", "average"])
    low, middle, high = (cell(value) for value in scale * own["estimate"].quantile([0.25, 0.5, 0.75]))
    reading = (
        f"For each {step} more of a part's {name}, the median part's share changes at the rate of {middle}%. For the "
        f"middle half of the parts the rate is from {low}% to {high}%."
    )
    what = "Own elasticity" if positive else "Change in the log share for a unit"
    return [
        paragraph(reading),
        picture(partial(fit.plot.elasticities, name, kind), f"Effects of {name}."),
        table(own.loc[largest], f"{what} of {name}, for the {len(largest)} largest parts", fold=True),
    ]
