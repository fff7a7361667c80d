"""The rows at which a fit is evaluated: those fitted, or new ones."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.compositions import read_amounts
from jaxcoda.design.factors import Variables
from jaxcoda.design.frames import as_frame, missing_rows, numbers, select
from jaxcoda.design.matrix import Design
from jaxcoda.design.response import read_available
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, in_rows


@dataclass(frozen=True, eq=False)
class Points:
    """Rows to evaluate.

    Attributes:
        design: The design that reads them.
        labels: The labels of all the rows given.
        complete: Which of those have no missing covariate. The other members cover these rows only.
        frame: Their covariates.
        available: Which parts are on offer, (n, D), or `None` for all.
        weights: Weights that sum to 1, for averages.
    """

    design: Design
    labels: pd.Index
    complete: Bool[np.ndarray, " m"]
    frame: pd.DataFrame
    available: Bool[np.ndarray, "n D"] | None
    weights: Float[np.ndarray, " n"]

    @functools.cached_property
    def variables(self) -> Variables:
        return self.design.variables(self.frame)

    def matrix(self) -> Float[np.ndarray, "n c"]:
        """The raw design rows, which `Fit.model` reads."""
        return self.design.matrix(self.variables, self.frame.index).T

    def take(self, positions: np.ndarray) -> "Points":
        """Some of the complete rows."""
        frame, weights = self.frame.iloc[positions], self.weights[positions]
        available = None if self.available is None else self.available[positions]
        weights = weights / weights.sum() if weights.any() else np.full(len(frame), 1 / len(frame))
        return Points(self.design, frame.index, np.ones(len(frame), bool), frame, available, weights)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Values of the complete rows, with NaN for the others."""
        if self.complete.all():
            return values
        out = np.full((len(self.labels), *values.shape[1:]), np.nan)
        out[self.complete] = values
        return out


def points(
    spec: Specification, sample: Sample, data: Any = None, available: Any = None, *, weighted: bool = False
) -> Points:
    """The rows of `data`, or those fitted. With `weighted`, new rows that have the weights' column use it."""
    table = sample.frame if data is None else as_frame(data, "newdata")
    frame = select(table, spec.design.names.needed())
    complete = np.ones(len(frame), bool) if data is None else ~missing_rows(frame)
    frame = frame if complete.all() else frame[complete]
    weights = sample.weights if data is None else np.ones(len(frame))
    if weighted and data is not None and spec.weights in table.columns and len(frame) > 1:
        weights = numbers(table[spec.weights][complete].fillna(-1))
        if (weights < 0).any() or not weights.any():
            where = in_rows(frame.index[weights <= 0])
            raise DataError(f"The weights {spec.weights!r} are missing or not positive {where}. Drop those rows.")
    offered = _offered(spec, sample, table, complete, available, data is None)
    return Points(spec.design, table.index, complete, frame, offered, weights / (weights.sum() or 1))


def _offered(
    spec: Specification, sample: Sample, table: pd.DataFrame, complete: np.ndarray, given: Any, fitted: bool
) -> np.ndarray | None:
    parts = spec.response.parts
    if given is None:
        if spec.restricted and not fitted:
            raise DataError(
                "This fit used `available`, so new rows need it too: pass available= a boolean frame with the "
                "response's columns, \"nonzero\" to read it from the rows' own shares, or True for every part."
            )
        return sample.available.T if fitted and sample.available is not None else None
    if not spec.response.compositional:
        raise DataError("`available` applies to the parts of a composition, and this response is one number per row.")
    if given is True:
        return None
    if isinstance(given, str) and given == "nonzero":
        return (sample.observed if fitted else read_amounts(select(table, parts)[complete], parts).T) > 0
    return read_available(given, parts, table.index, complete).T
