"""The rows that a table covers, and the long layout that every table shares."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.design.frames import as_frame, missing_rows, select
from jaxcoda.design.points import Points, points
from jaxcoda.errors import DataError, in_rows, listing, warn
from jaxcoda.inference.delta import Estimates, evaluate
from jaxcoda.results.freedom import row_df
from jaxcoda.results.uncertainty import check_level, require_errors

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit


@dataclass(frozen=True, eq=False)
class Request:
    """Where a fit is evaluated, whether the rows are averaged, and the confidence `level` (`None` for no errors)."""

    fit: "Fit"
    rows: Points
    average: bool
    level: float | None

    def evaluate(self, quantity: Any, inputs: Any, df: float | None = None, **options: Any) -> Estimates:
        """A quantity of (inputs, available) with its errors. The first axis is the rows, or of length 1 if averaged."""
        spread, weights = None if self.level is None else self.fit._spread, self.rows.weights if self.average else None
        spread = spread and spread._replace(df=df or self._df)
        with np.errstate(invalid="ignore"):  # NaN marks a part that is not on offer
            options |= {"weights": weights, "level": self.level or 0.95}
            values = evaluate(quantity, self.fit.model, (inputs, self.rows.available), spread, **options)
        return Estimates(*(array[None] for array in values)) if self.average else values

    @functools.cached_property
    def _df(self) -> Any:
        """Each row's degrees of freedom. An average has fewer than the fit only if all its rows are of rare levels."""
        df = row_df(self.fit, require_errors(self.fit), self.rows.frame)
        return np.max(df) if self.average else df

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Values by row, laid out as `evaluate` does."""
        return (self.rows.weights @ values)[None] if self.average else values

    def table(self, labels: Mapping[str, Any], values: Estimates) -> pd.DataFrame:
        """One line for each entry of `values`, against whose shape the labels broadcast.

        An entry that is NaN, because a part is not on offer, is left out. A row with a missing covariate is kept.
        """
        shape = values.estimate.shape
        columns = {name: np.broadcast_to(label, shape) for name, label in labels.items()} | values._asdict()
        kept = ~np.isnan(values.estimate)
        if not self.average:
            complete = self.rows.complete
            nearest = np.maximum(np.cumsum(complete) - 1, 0)
            for name, array in columns.items():
                by_row = name in values._fields or (np.ndim(labels[name]) == len(shape))
                columns[name] = self.rows.spread(array) if by_row else array[nearest]
            kept = kept[nearest]
            kept[~complete] = True
        table = pd.DataFrame({name: array[kept] for name, array in columns.items()})
        if not self.average:
            table.insert(0, "row", self.rows.labels.to_flat_index().repeat(kept.reshape(len(kept), -1).sum(axis=1)))
        return table


def request(fit: "Fit", at: Any, available: Any, average: bool, level: float | None) -> Request:
    """Check the arguments that every table takes."""
    if not isinstance(average, bool | np.bool_):
        raise DataError(f"`average` is True or False, not {average!r}.")
    level, at = None if level is None else check_level(level), None if at is None else as_frame(at, "at")
    rows = points(fit._problem.spec, fit._problem.sample, at, available, weighted=average)
    if not len(rows.labels):
        raise DataError("`at` has no rows. Give at least one, or leave it out for the rows fitted.")
    if not rows.complete.all():
        used = select(at, rows.design.names.needed())
        blank = listing(repr(name) for name in used if missing_rows(used[[name]]).any())
        where = f"a missing value in {blank} {in_rows(rows.labels[~rows.complete])}"
        if not rows.complete.any():
            raise DataError(f"`at` has {where}, and no complete row. Fill in those cells.")
        if average:
            warn(f"The average leaves out {np.sum(~rows.complete):,} of {len(at):,} rows: `at` has {where}.")
    if at is not None:  # refuses rows that the formula cannot take, which a traced map would turn into NaN
        for factor in rows.design.factors.values():
            factor.encode(rows.variables, rows.frame.index, False)
    return Request(fit, rows, bool(average), level)


def names(labels: Any) -> np.ndarray:
    """Labels as an array that keeps each one's type."""
    return np.fromiter(labels, object)
