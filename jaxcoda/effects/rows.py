"""The rows that a table covers, and the long layout that every table shares."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.frames import as_frame, missing_rows, select
from jaxcoda.design.points import Points, points
from jaxcoda.design.response import Response
from jaxcoda.errors import DataError, check_level, in_rows, listing, warn
from jaxcoda.estimate import Estimate
from jaxcoda.inference.delta import Estimates, evaluate

COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")
"""The fields of `Estimates` in which a table ends."""


@dataclass(frozen=True, eq=False)
class Request:
    """Where a fit is evaluated, whether the rows are averaged, and the confidence `level` (`None` for no errors)."""

    estimate: Estimate
    rows: Points
    average: bool
    level: float | None

    @property
    def response(self) -> Response:
        return self.estimate.spec.response

    def evaluate(self, quantity: Any, inputs: Any, **options: Any) -> Estimates:
        """A quantity of (inputs, available) with its errors. The first axis is the rows, or of length 1 if averaged."""
        covariance = None if self.level is None else self.estimate.covariance
        options |= {"weights": self.rows.weights if self.average else None, "level": self.level or 0.95}
        with np.errstate(invalid="ignore"):  # NaN marks a part that is not on offer
            values = evaluate(quantity, self.estimate.model, (inputs, self.rows.available), covariance, **options)
        return Estimates(*(array[None] for array in values)) if self.average else values

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Values by row, laid out as `evaluate` does."""
        return (self.rows.weights @ values)[None] if self.average else values

    def table(self, labels: Mapping[str, Any], values: Estimates) -> pd.DataFrame:
        """One line for each entry of `values`, against whose shape the labels broadcast.

        An entry that is NaN, because a part is not on offer, is left out. A row with a missing covariate is kept.
        """
        shape = values.estimate.shape
        columns = {name: np.broadcast_to(label, shape) for name, label in labels.items()}
        columns |= {name: getattr(values, name) for name in COLUMNS}
        kept = ~np.isnan(values.estimate)
        if not self.average:
            complete = self.rows.complete
            nearest = np.maximum(np.cumsum(complete) - 1, 0)
            for name, array in columns.items():
                by_row = name in COLUMNS or (np.ndim(labels[name]) == len(shape))
                columns[name] = self.rows.spread(array) if by_row else array[nearest]
            kept = kept[nearest]
            kept[~complete] = True
        table = pd.DataFrame({name: array[kept] for name, array in columns.items()})
        if not self.average:
            table.insert(0, "row", self.rows.labels.to_flat_index().repeat(kept.reshape(len(kept), -1).sum(axis=1)))
        return table


def request(estimate: Estimate, at: Any, available: Any, average: bool, level: float | None) -> Request:
    """Check the arguments that every table takes."""
    if not isinstance(average, bool | np.bool_):
        raise DataError(f"`average` is True or False, not {average!r}.")
    level, at = None if level is None else check_level(level), None if at is None else as_frame(at, "at")
    rows = points(estimate.spec, estimate.sample, at, available, weighted=average)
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
    return Request(estimate, rows, bool(average), level)


def names(labels: Any) -> np.ndarray:
    """Labels as an array that keeps each one's type."""
    return np.fromiter(labels, object)
