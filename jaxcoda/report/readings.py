"""A table of effects in plain words. The sentences compare fitted values, and claim no cause."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.effects.rows import COLUMNS

MOST = 3
"""The most sentences about one variable."""


@dataclass(frozen=True)
class Wording:
    """How one kind of table is read.

    Attributes:
        comparison: Opens the sentence; it may name the `{variable}`, the `{term}`, the `{level}` and the `{base}`.
        factor: Takes an estimate to the unit of the sentences, the table and the plot.
        measure: Says what a number is, in that unit; it may name the `{variable}` and the `{base}`.
        unit: Follows a number.
        rate: Whether the estimate is a slope, whose sentence says "rises" rather than "is higher".
    """

    comparison: str
    factor: float
    measure: str
    unit: str
    rate: bool = False

    def scaled(self, effects: pd.DataFrame) -> pd.DataFrame:
        """A table of effects in this wording's unit."""
        return effects.assign(**{name: self.factor * effects[name] for name in COLUMNS})


_PERCENT = "Where {variable} is 1% higher"
_SHARE = "Where {term} is 1% higher relative to the other parts of {variable}"
_UNIT = "Per unit of {variable}"
_LEVEL = "Where {variable} is {level} rather than {base}"
_POINTS = " percentage points"
_PER_PART = "per 1% of a part of {variable} against the others"
WORDINGS = {
    ("continuous", "eyex"): Wording(_PERCENT, 1, "Percent change in the share per 1% of {variable} (elasticity)", "%"),
    ("continuous", "dyex"): Wording(_PERCENT, 0.01, "Change in the response per 1% of {variable}", ""),
    ("continuous", "share dydx"): Wording(_UNIT, 100, "Percentage points per unit of {variable}", _POINTS, rate=True),
    ("continuous", "share dyex"): Wording(_PERCENT, 1, "Percentage points per 1% of {variable}", _POINTS),
    ("continuous", "dydx"): Wording(_UNIT, 1, "Change in the response per unit of {variable}", "", rate=True),
    ("composition", "eyex"): Wording(_SHARE, 1, f"Percent change in the share {_PER_PART} (elasticity)", "%"),
    ("composition", "share dyex"): Wording(_SHARE, 1, f"Percentage points {_PER_PART}", _POINTS),
    ("composition", "dyex"): Wording(_SHARE, 0.01, f"Change in the response {_PER_PART}", ""),
    ("discrete", "share change"): Wording(
        _LEVEL, 100, "Change from {variable} = {base}, in percentage points", _POINTS
    ),
    ("discrete", "change"): Wording(_LEVEL, 1, "Change in the response from {variable} = {base}", ""),
}


def clearest(effects: pd.DataFrame) -> pd.DataFrame:
    """The lines worth reading, best first: those whose interval excludes 0 or, without intervals, the largest."""
    size = effects["estimate"].abs()
    if effects["conf_low"].isna().all():
        return effects.loc[size[size > 1e-9 * size.max()].nlargest(MOST).index]
    return effects.loc[(size / effects["std_error"])[_excludes_zero(effects)].nlargest(MOST).index]


def read(effects: pd.DataFrame, wording: Wording, variable: str, shares: bool, base: Any = None) -> list[str]:
    """A few sentences about a `scaled` table with `part, estimate, conf_low, conf_high` and a `term` or a `level`."""
    if effects.empty:
        return [f"None of the parts shown has an effect of {variable}."]
    lines = clearest(effects).to_dict("records")
    if not lines and effects["conf_low"].isna().all():
        return [f"On average, the fitted values do not change with {variable}."]
    if not lines and base is not None and effects["level"].nunique() > 1:
        return [
            f"Every 95% interval for a change from {variable} = {base} includes 0. The other levels may still differ "
            "from each other: see the tests."
        ]
    if not lines:
        return [f"Every 95% interval for {variable} includes 0: the data do not show which way its average effects go."]
    sentences = [_sentence(line, wording, variable, shares, base) for line in lines]
    if (more := _excludes_zero(effects).sum() - len(lines)) > 0:
        sentences.append(f"In {more} more line{'s' * int(more > 1)} of the table, the interval also excludes 0.")
    return sentences


def read_market(effects: pd.DataFrame, wording: Wording, variable: str, base: Any = None) -> list[str]:
    """For a by-part variable, a sentence on each part's own effect, and on the clearest effect on another part."""
    own = effects["part"] == effects["term"]
    lines = pd.concat([effects[own], clearest(effects[~own]).head(1)]).to_dict("records")
    return [_sentence(line, wording, f"{variable} for {line['term']}", True, base) for line in lines]


def _excludes_zero(effects: pd.DataFrame) -> pd.Series:
    return (effects["conf_low"] > 0) | (effects["conf_high"] < 0)


def _sentence(line: dict[Any, Any], wording: Wording, variable: str, shares: bool, base: Any) -> str:
    opening = wording.comparison.format(variable=variable, term=line.get("term"), level=line.get("level"), base=base)
    subject = f"the fitted share of {line['part']}" if shares else f"the fitted {line['part']}"
    if line["conf_low"] <= 0 <= line["conf_high"]:
        span = f"{_rounded(line['conf_low'])} to {_rounded(line['conf_high'])}{wording.unit}"
        return f"{opening}, the data do not show which way {subject} goes (95% interval {span})."
    sign = 1 if line["estimate"] > 0 else -1
    size, *ends = (sign * line[name] for name in ("estimate", "conf_low", "conf_high"))
    amount = f"{_rounded(size)}{wording.unit}"
    if wording.rate:
        change = f"{'rises' if sign > 0 else 'falls'} at an average rate of {amount}"
    else:
        change = f"is on average about {amount} {'higher' if sign > 0 else 'lower'}"
    interval = "" if np.isnan(ends).any() else f" (95% interval {_rounded(min(ends))} to {_rounded(max(ends))})"
    return f"{opening}, {subject} {change}{interval}."


def _rounded(value: float) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-")
