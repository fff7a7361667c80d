"""Zero replacement for labeled tables: units, checks and the record of what was replaced."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.compositions import locate
from jaxcoda.design.frames import as_frame, by_cell
from jaxcoda.errors import DataError, in_rows, listing, unknown
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.rows import padded_size
from jaxcoda.transforms import zeros
from jaxcoda.transforms.limits import BelowLimit

Amounts = Float[np.ndarray, "D n"]
_RULES = ("multiplicative", "additive", "simple")
_replace = host_jit(zeros.replace, static_argnames=("method", "nests"))


@dataclass(frozen=True, eq=False, kw_only=True)
class ZeroReplacement:
    """A rule for zeros that stand under a logarithm. Give exactly one of `value` and `delta`, in the data's units.

    Attributes:
        value: What a zero becomes: a number, a Series or mapping by part, or a frame by cell.
        delta: The largest rounding error. M zeros among N parts each become delta (M + 1)(N - M) / N^2.
        method: "multiplicative" keeps the ratios of the other parts; "additive" is Aitchison's original rule.
            Both keep row totals. "simple" leaves the recorded amounts alone, as for detection limits and pseudocounts.
    """

    value: Any = None
    delta: float | None = None
    method: str = "multiplicative"

    def __post_init__(self) -> None:
        if (self.value is None) == (self.delta is None):
            raise DataError("Give exactly one of `value` (what a zero becomes) and `delta` (the rounding error).")
        if not isinstance(self.method, str) or self.method not in _RULES:
            raise unknown("replacement method", self.method, _RULES)
        if isinstance(self.value, Mapping | pd.Series):
            object.__setattr__(self, "value", pd.Series(self.value).rename(str).copy())
        elif not isinstance(self.value, np.ndarray | list | tuple) and np.ndim(self.value) == 2:
            object.__setattr__(self, "value", as_frame(self.value, "value").copy())
        elif not (isinstance(self.size, Real) and 0 < float(self.size) < np.inf):
            raise DataError(
                f"The replacement must be a positive number (or, for `value`, a Series by part or a frame by cell), "
                f"not {self.size!r}."
            )

    @property
    def size(self) -> Any:
        """Whichever of `value` and `delta` was given."""
        return self.delta if self.value is None else self.value

    def resized(self, size: Any) -> "ZeroReplacement":
        """The same rule with another `value` or `delta`."""
        return dataclasses.replace(self, **{"delta" if self.value is None else "value": size})

    def for_rows(self, labels: pd.Index, kept: np.ndarray) -> "ZeroReplacement":
        """The rule for some rows (a mask, or positions). Values by cell then line up even where labels repeat."""
        aligned = isinstance(self.value, pd.DataFrame) and self.value.index.equals(labels)
        return self.resized(self.value.iloc[kept]) if aligned else self

    def __str__(self) -> str:
        size = "by cell" if np.ndim(self.size) == 2 else "by part" if np.ndim(self.size) else f"{self.size:g}"
        return f"{'delta' if self.value is None else 'value'} {size}, {self.method}"

    def apply(
        self,
        amounts: Amounts,
        parts: Sequence[str],
        index: pd.Index,
        nests: tuple[int, ...] | None = None,
        available: np.ndarray | None = None,
    ) -> Amounts:
        """Replace the zeros of checked amounts, except those of parts that were not `available`."""
        wanted = amounts == 0 if available is None else (amounts == 0) & available
        touched = wanted.any(axis=0)
        if not touched.any():
            return amounts
        sizes = by_cell(self.size, parts, index, "A `value`")
        if (lacking := wanted & ~((sizes > 0) & np.isfinite(sizes))).any():
            raise DataError(
                f"`value` has no positive number for these zeros: {locate(lacking, parts, index)}. Add one."
            )
        before, sizes = amounts[:, touched], np.where(wanted, sizes, 0)[:, touched]
        offered = np.ones_like(wanted[:, touched]) if available is None else available[:, touched]
        after = self._replace(before, sizes, offered, nests)
        if (spent := (after <= 0) & (before > 0)).any():
            # What a part pays is proportional to the value, so the limit follows from this one trial.
            fraction = np.min(before[spent] / (before - after)[spent])
            limit = f"{fraction:.6g} times the values given" if np.ndim(self.size) else f"{fraction * self.size:.6g}"
            raise DataError(
                f"The replacement ({self}) leaves a part at or below zero: {locate(spent, parts, index[touched])}. "
                f"It is in the data's own units, and must stay below {limit}. For a pseudocount, which takes nothing "
                "from the other parts, use the method 'simple'."
            )
        replaced = amounts.copy()
        replaced[:, touched] = after
        return replaced

    def _replace(self, amounts: Amounts, sizes: Amounts, offered: np.ndarray, nests: tuple[int, ...] | None) -> Amounts:
        n = amounts.shape[1]
        y, size, on = (np.pad(a.T, ((0, padded_size(n) - n), (0, 0)), mode="edge") for a in (amounts, sizes, offered))
        given = {"delta" if self.value is None else "value": size}
        return _replace(y, **given, method=self.method, nests=nests, available=on)[:n].T


Rule = ZeroReplacement | BelowLimit


@dataclass(frozen=True, eq=False)
class Replaced:
    """A rule as applied to a composition, with the range of row totals for whose units it was given."""

    rule: Rule
    count: int
    totals: tuple[float, float]
    censored: str = ""
    """Under `BelowLimit`, each censored part's share of the rows."""

    def check_units(self, name: str, amounts: Amounts, index: pd.Index) -> None:
        """Refuse new rows with zeros whose totals suggest other units, such as percentages for shares."""
        low, high = self.totals
        slack = 1.5 if high < 1.1 * low else 5
        totals = amounts.sum(axis=0)
        if (odd := (amounts == 0).any(axis=0) & ((totals < low / slack) | (totals > high * slack))).any():
            raise DataError(
                f"The parts of {name!r} sum to {listing(f'{t:g}' for t in totals[odd])} {in_rows(index[odd])}, but to "
                f"between {low:g} and {high:g} in the data fitted. The zero replacement ({self.rule}) is in the "
                "fitted data's units: give the new rows in those units."
            )


def assign_rules(given: Any, counts: Mapping[str, int], response: str) -> dict[str, Rule]:
    """The rule for each composition under a logarithm, given how many zeros each has.

    A lone rule goes to the one that has zeros. If none has, it goes to the only one that new rows can bring.
    """
    if given is None:
        return {}
    if isinstance(given, Rule):
        needy, covariates = [name for name in counts if counts[name]], [name for name in counts if name != response]
        if len(needy) > 1:
            raise DataError(
                f"{listing(map(repr, needy))} all have zeros, and their units may differ. "
                f"Give one rule each: zeros={{{needy[0]!r}: {type(given).__name__}(...), ...}}."
            )
        names = needy or covariates or list(counts)
        return dict.fromkeys(names if len(names) == 1 else (), given)
    if not isinstance(given, Mapping) or not all(isinstance(rule, Rule) for rule in given.values()):
        raise DataError(
            "`zeros` must be a ZeroReplacement(value=...) or a BelowLimit(limits), or a mapping from composition name "
            "to one."
        )
    return {name: rule for name, rule in given.items() if name in counts}


def varied_rules(replaced: Mapping[str, Replaced], values: Any, composition: Any) -> list[tuple[Any, dict[str, Rule]]]:
    """Each of `values`, with a fit's rules after that of one composition has been given this size."""
    needy = {name: own.rule for name, own in replaced.items() if own.count and isinstance(own.rule, ZeroReplacement)}
    if not needy:
        raise DataError("This fit replaced no zeros by a constant, so it does not depend on a replacement value.")
    if composition is None and len(needy) > 1:
        raise DataError(
            f"{listing(map(repr, needy))} all had zeros replaced, and their units may differ. "
            f"Name the one to vary: composition={next(iter(needy))!r}."
        )
    name = next(iter(needy)) if composition is None else composition
    if not isinstance(name, str) or name not in needy:
        raise unknown("composition with replaced zeros", name, needy)
    sizes = list(values) if np.iterable(values) and not isinstance(values, str) else [values]
    sizes = [size.item() if getattr(size, "shape", None) == () else size for size in sizes]
    if not sizes or not all(isinstance(size, Real) for size in sizes):
        raise DataError(f"`values` needs at least one replacement value, each a number; not {values!r}.")
    rules = {other: entry.rule for other, entry in replaced.items()}
    return [(size, rules | {name: needy[name].resized(size)}) for size in sizes]
