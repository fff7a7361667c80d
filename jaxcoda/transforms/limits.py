"""Values under a detection limit: the rule that says so, its limits, and the checks of its model."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.compositions import locate
from jaxcoda.design.frames import as_frame, by_cell, select
from jaxcoda.errors import DataError, check_count, listing, unknown
from jaxcoda.runtime.threads import quiet_blas
from jaxcoda.transforms.censored import Cells, Hidden, Normal, Tobit

MOST_HIDDEN = 0.9
"""Past this share of a part, its model would be fitted to one tail and used for all the rest."""
MAX_WORK = 500_000_000
"""The most rows x (censored parts)^3, which take a few minutes."""


@dataclass(frozen=True, eq=False)
class BelowLimit:
    """The rule that a zero, or a cell such as "<0.05", is a value under its detection limit.

    Its logarithm is modeled as normal, given the other recorded amounts and the formula's other variables. A fit
    draws completed tables from that model and combines them by Rubin's rules, so its errors include the doubt.

    Attributes:
        limits: In the data's units: a mapping or Series by part, a frame by cell, or one number for all the parts.
            Cells such as "<0.05" give their own, and need none.
        draws: How many completed tables a fit draws; at least 20.
        seed: The same seed gives the same tables.
        model: What a fit has learned, for new rows. Leave it out.
    """

    limits: Any = None
    _: KW_ONLY
    draws: int = 20
    seed: int = 0
    model: Normal | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_count("draws", self.draws, 20)
        check_count("seed", self.seed, 0)
        if isinstance(self.limits, Mapping | pd.Series):
            object.__setattr__(self, "limits", pd.Series(self.limits).rename(str).copy())
        elif not isinstance(self.limits, np.ndarray | list | tuple) and np.ndim(self.limits) == 2:
            object.__setattr__(self, "limits", as_frame(self.limits, "limits").copy())
        elif not (self.limits is None or (isinstance(self.limits, Real) and 0 < float(self.limits) < np.inf)):
            raise DataError(
                f"`limits` is a mapping from part to limit, a frame by cell or a positive number; not {self.limits!r}."
            )

    def __str__(self) -> str:
        return "imputed under their limits"

    @property
    def size(self) -> Any:
        """As in `ZeroReplacement`."""
        return self.limits

    @property
    def named(self) -> list[str]:
        """The parts that its limits name."""
        return list(self.limits.keys()) if np.ndim(self.limits) else []

    def for_rows(self, labels: pd.Index, kept: np.ndarray) -> "BelowLimit":
        """As in `ZeroReplacement`."""
        aligned = isinstance(self.limits, pd.DataFrame) and self.limits.index.equals(labels)
        return dataclasses.replace(self, limits=self.limits.iloc[kept]) if aligned else self

    def check_names(self, parts: Sequence[str]) -> None:
        """Refuse limits that name none of the parts. A laboratory's list may well name others too."""
        if self.named and not parts:
            raise DataError("BelowLimit serves the parts of a composition, and this model has none. See `parts`.")
        if self.named and set(self.named).isdisjoint(parts):
            raise unknown("part in `limits`", self.named[0], parts)

    def read(self, table: pd.DataFrame, parts: Sequence[str]) -> tuple[pd.DataFrame, "BelowLimit"]:
        """The table with 0 for each cell such as "<0.05", and the rule that has those cells' limits."""
        texts = {name: column for name, column in select(table, parts).items() if column.dtype.kind not in "biuf"}
        written = {name: _written_limits(column) for name, column in texts.items()}
        if not (written := {name: own for name, own in written.items() if not np.isnan(own).all()}):
            return table, self
        # New rows whose cells give all their limits need not match the rows fitted.
        known = self if self.model is None or (table[list(parts)] == 0).any(axis=None) else BelowLimit()
        limits = pd.DataFrame(known._limits(parts, table.index).T, table.index, list(parts), copy=True)
        table = table.copy(deep=False)
        for name, own in written.items():
            cells = texts[name].astype(object).mask(~np.isnan(own), 0.0)
            values = pd.to_numeric(cells, errors="coerce")
            table[name] = values if values.count() == cells.count() else cells
            limits[name] = np.where(np.isnan(own), limits[name], own)
        return table, dataclasses.replace(self, limits=limits)

    def logs(self, amounts: Cells, parts: Sequence[str], index: pd.Index) -> Cells:
        """The logarithm of each amount or, if it is 0, of its limit."""
        bounds = np.where(amounts == 0, self._limits(parts, index), amounts)
        if (lacking := ~((bounds > 0) & np.isfinite(bounds))).any():
            raise DataError(
                f"These zeros have no positive detection limit: {locate(lacking, parts, index)}. Give each one, or "
                "write it in the cell, as in '<0.05'."
            )
        return np.log(bounds)

    @quiet_blas(0)
    def learn(self, amounts: Cells, parts: Sequence[str], index: pd.Index) -> "BelowLimit":
        """The rule with the model of this composition by itself."""
        hidden, z = amounts == 0, self.logs(amounts, parts, index)
        if (under := ~hidden & (amounts * (1 + 1e-6) < self._limits(parts, index))).any():
            raise DataError(
                f"Some recorded values lie under their own detection limit: {locate(under, parts, index)}. Check the "
                "limits' units, give limits by cell if they differ between rows, or set those cells to 0."
            )
        spread = np.zeros((len(z), len(z)))
        if (own := hidden.any(axis=1)).any():
            tobit = fit_censored(z, hidden, parts, z[:0])
            z[own], spread[np.ix_(own, own)] = tobit.expected, tobit.spread
        return dataclasses.replace(self, model=Normal(z.mean(axis=1), np.cov(z, bias=True) + spread / len(index)))

    @quiet_blas(0)
    def apply(self, amounts: Cells, parts: Sequence[str], index: pd.Index, *_: object) -> Cells:
        """The amounts with each zero at the exponential of its logarithm's mean, given its row's other amounts."""
        if not (hidden := amounts == 0).any():
            return amounts
        model = self.model or self.learn(amounts, parts, index).model
        assert model is not None
        return np.where(hidden, np.exp(model.expected(self.logs(amounts, parts, index), hidden)), amounts)

    def _limits(self, parts: Sequence[str], index: pd.Index) -> Cells:
        limits = by_cell(np.nan if self.limits is None else self.limits, parts, index, "`limits`")
        return np.broadcast_to(limits, (len(parts), len(index)))


def fit_censored(z: Cells, hidden: Hidden, parts: Sequence[str], others: Float[np.ndarray, "c n"]) -> Tobit:
    """The regression of the parts that have hidden values on the logarithms of the rest, and on `others`."""
    own, n = hidden.any(axis=1), hidden.shape[1]
    if n * int(own.sum()) ** 3 > MAX_WORK:
        raise DataError(
            f"{own.sum():,} censored parts in {n:,} rows are too many: the limit is {MAX_WORK:,} for rows x parts^3. "
            "Leave out or amalgamate the parts that are most often under their limits."
        )
    x = np.vstack([z[~own], others])
    x = (x := x[np.ptp(x, axis=1) > 0]) - x.mean(axis=1, keepdims=True)
    left, singular, _ = np.linalg.svd(np.vstack([np.ones(n), x / np.abs(x).max(axis=1)[:, None]]).T, False)
    basis = left[:, singular > 1e-8 * singular[0]]
    for j in np.flatnonzero(own).tolist():
        _check_recorded(parts[j], ~hidden[j], basis, int(own.sum()))
    return Tobit.fit(z[own], hidden[own], basis)


def shares_hidden(hidden: Hidden, parts: Sequence[str]) -> str:
    """Each censored part's share of the rows, in words."""
    shares = zip(parts, hidden.mean(axis=1), strict=True)
    return listing((f"{part} {100 * share:.3g}%" for part, share in shares if share), len(parts))


def read_limits(table: pd.DataFrame, zeros: Any, wholes: Mapping[str, Sequence[str]]) -> tuple[pd.DataFrame, Any]:
    """`BelowLimit.read` for each composition. A lone rule goes to all those for which it, or a cell, gives limits."""
    if isinstance(zeros, BelowLimit):
        zeros.check_names([part for parts in wholes.values() for part in parts])
        given, rules = table, {}
        for name, parts in wholes.items():
            if (rule := zeros.read(given, parts)[1]) is not zeros or not set(zeros.named).isdisjoint(parts):
                table, rules[name] = zeros.read(table, parts)[0], rule
        return table, rules or zeros
    for name, rule in zeros.items() if isinstance(zeros, Mapping) else ():
        if isinstance(rule, BelowLimit) and name in wholes:
            table, rule = rule.read(table, wholes[name])
            zeros = {**zeros, name: rule}
    return table, zeros


def _written_limits(column: pd.Series) -> Float[np.ndarray, " n"]:
    written = column.astype(str).str.extract(r"^\s*[<≤]=?\s*(\S+)\s*$", expand=False)
    return np.asarray(pd.to_numeric(written, errors="coerce").to_numpy(float, na_value=np.nan))


def _check_recorded(part: str, recorded: Bool[np.ndarray, " n"], basis: np.ndarray, censored: int) -> None:
    """The rows in which a part is recorded must determine its regression, or the likelihood has no maximum."""
    (n, p), count = basis.shape, int(recorded.sum())
    said = f"Part {part!r} is under its limit in {n - count:,} of {n:,} rows"
    if n - count > MOST_HIDDEN * n:
        raise DataError(
            f"{said}, which is more than {MOST_HIDDEN:.0%}: too few are recorded to say what the others were. Leave "
            "the part out, or amalgamate it with another."
        )
    if count <= p + censored:
        raise DataError(
            f"{said}, and the other {count:,} are too few to predict it from the other parts and covariates, which "
            f"takes {p + censored + 1:,}. Leave the part out, or use fewer parts or terms."
        )
    if np.linalg.eigvalsh(basis[recorded].T @ basis[recorded])[0] < 1e-12:
        raise DataError(
            f"{said}, among them all the rows of some level or group, so nothing shows how far under it lies there. "
            "Merge that level with another, absorb its factor (as in 'y ~ x | site'), or leave the part out."
        )
