"""The rows at which a fit is evaluated: those fitted, or new ones."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.availability import both, by_blanks, is_nonzero, read_available
from jaxcoda.design.compositions import locate
from jaxcoda.design.expressions import Variables
from jaxcoda.design.frames import as_frame, by_cell, missing_cells, missing_rows, number_block, numbers, select
from jaxcoda.design.long import lines_offered, pivot, wide_names
from jaxcoda.design.matrix import Design
from jaxcoda.design.response import read_parts
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, in_rows

Average = bool | Literal["aggregate"]


@dataclass(frozen=True, eq=False)
class Points:
    """Rows to evaluate.

    Attributes:
        design: The design that reads them.
        labels: The labels of all the rows given.
        complete: Which of those have no missing covariate. The other members cover these rows only.
        frame: Their covariates. A long table has been pivoted.
        available: Which parts are on offer, (n, D), or `None` for all.
        weights: Weights that sum to 1, for averages.
        blank: The columns whose missing values make rows incomplete.
        sized_by: What the weights were read from: the fit's "weights", the rows' "totals", or nothing.
        amounts: The response's amounts, if the weights are their totals.
    """

    design: Design
    labels: pd.Index
    complete: Bool[np.ndarray, " m"]
    frame: pd.DataFrame
    available: Bool[np.ndarray, "n D"] | None
    weights: Float[np.ndarray, " n"]
    blank: tuple[str, ...] = ()
    sized_by: Literal["weights", "totals"] | None = None
    amounts: Float[np.ndarray, "n D"] | None = None

    @functools.cached_property
    def variables(self) -> Variables:
        return self.design.variables(self.frame, None if self.available is None else self.available.T)

    def matrix(self) -> Float[np.ndarray, "n c+qD+F"]:
        """The raw design rows, which `Fit.model` reads."""
        return self.design.row(self.variables, self.frame.index).T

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
    spec: Specification, sample: Sample | None, data: Any = None, available: Any = None, *, average: Average = False
) -> Points:
    """The rows of `data`, or those fitted.

    For an `average`, rows count by the fit's weights if they have that column. For an "aggregate" they otherwise count
    by the response's totals, if they have those.
    """
    response = spec.response
    closed = response.one_hot or (spec.long is not None and spec.long.outside)  # every total is 1
    by_totals = average == "aggregate" and response.compositional and not closed
    if data is None:
        if sample is None:
            raise DataError("This fit was saved without its rows. Give the rows to use, as `newdata` or `at`.")
        complete, frame = np.ones(sample.n, bool), _covariates(spec, sample.frame)
        offered = sample.available if available is None else _offered(spec, sample.frame, complete, available, sample)
        rows = Points(spec.design, frame.index, complete, frame, _rows(offered), sample.weights)
        if spec.weights is not None or (spec.frequencies and not by_totals):
            return dataclasses.replace(rows, sized_by="weights")
        if by_totals and not amount_columns(spec):
            return dataclasses.replace(rows, weights=sample.totals / sample.totals.sum(), sized_by="totals")
        return _by_totals(rows, amounts_of(spec, sample.frame), sample.available) if by_totals else rows
    table = as_frame(data, "newdata")
    weighing = [spec.weights] if average and spec.weights is not None and spec.weights in table.columns else []
    held = bool(amounts := amount_columns(spec)) and {*amounts} <= {*table.columns}
    held = held or (spec.long is not None and response.name in table)
    by_totals = by_totals and held and not weighing
    counting = [spec.frequencies] if average and spec.frequencies and spec.frequencies in table.columns else []
    table = as_wide(spec, table, weighing + counting, response=by_totals or isinstance(available, str))
    by_row = select(table, spec.design.names.by_row())
    blank = missing_cells(by_row)
    complete, frame = ~np.asarray(blank.any(axis=0)), _covariates(spec, table)
    frame = frame if complete.all() else frame[complete]
    if sample is not None:
        check_labels(spec.design, sample, frame)
    weights = np.ones(len(frame))
    for name in weighing + counting if len(frame) > 1 else ():
        weights = weights * (own := numbers(table[name][complete].fillna(-1)))
        if (own < 0).any() or not weights.any():
            where = in_rows(frame.index[(own < 0) | (weights == 0)])
            raise DataError(f"The weights {name!r} are missing or not positive {where}. Drop those rows.")
    offered, names = _offered(spec, table, complete, available, None), tuple(by_row.columns[blank.any(axis=1)])
    rows = Points(spec.design, table.index, complete, frame, _rows(offered), weights / (weights.sum() or 1), names)
    if by_totals and len(frame) > 1:
        return _by_totals(rows, amounts_of(spec, table[complete]), offered)
    return dataclasses.replace(rows, sized_by="weights") if weighing or counting else rows


def amount_columns(spec: Specification) -> Sequence[str]:
    """The columns of a wide table that give the response's amounts."""
    return spec.response.columns if spec.total is None else spec.total.names.needed()


def amounts_of(spec: Specification, table: pd.DataFrame) -> pd.DataFrame:
    """The cells of the response's parts. Expressions are blank in a row that lacks any of their columns."""
    cells, design = select(table, amount_columns(spec)), spec.total
    if design is None:
        return cells
    amounts = np.full((len(cells), len(design.offsets)), np.nan)
    if (whole := ~missing_rows(cells)).any():
        variables, index = design.variables(cells[whole]), cells.index[whole]
        amounts[whole] = np.vstack([design.factors[name].encode(variables, index, False) for name in design.offsets]).T
    return pd.DataFrame(amounts, cells.index, list(spec.response.parts))


def check_labels(design: Design, sample: Sample, frame: pd.DataFrame) -> None:
    """Refuse a new row whose zeros would get the values by cell of a fitted row with its label and other amounts."""
    if not (rules := [name for name, own in design.replaced.items() if np.ndim(own.rule.size) == 2]):
        return
    if not (sample.frame.index.is_unique or frame.index.equals(sample.frame.index)):  # such labels name batches
        return
    for source in (own for own in design.names.sources.values() if own.kind == "composition" and own.name in rules):
        new = by_cell(frame, source.columns, frame.index, "A table")
        if not (needy := (new == 0).any(axis=0)).any():
            continue
        fitted = by_cell(sample.frame, source.columns, frame.index, "A table")
        if (other := needy & (np.abs(new - fitted) > 1e-6 * fitted).any(axis=0)).any():
            raise DataError(
                f"The rule for zeros in {source.name!r} is by cell, for the rows fitted. The new rows have zeros "
                f"{in_rows(frame.index[other])}, where they share a label with those but not the amounts. Fill those "
                "zeros in (under BelowLimit, write the limit, as in '<0.05'), or fit with one value for each part."
            )


def as_wide(spec: Specification, table: pd.DataFrame, keep: Sequence[str] = (), response: bool = False) -> pd.DataFrame:
    """New rows with one line each. The pivot of a long table has the covariates, `keep` and perhaps the `response`."""
    if spec.long is None:
        return table
    names, parts = spec.design.names, spec.response.parts[: len(spec.response.columns)]
    precision = [] if spec.precision is None else [name for name in spec.precision.names.needed() if name in table]
    constant = [*names.by_row(), *precision, *keep]
    return pivot(spec.long, table, parts, names.varying(), constant, spec.response.name if response else None)


def _by_totals(rows: Points, cells: pd.DataFrame, offered: np.ndarray | None) -> Points:
    """The rows weighted by the sums of the response's `cells`, unless those are all blank or 0."""
    missing = missing_cells(cells)
    if not (amounts := number_block(cells, missing)).any():
        return rows
    if (odd := (amounts < 0) | (missing if offered is None else missing & offered)).any():
        raise DataError(
            f"Rows count by their totals here, but {locate(odd, cells.columns, cells.index)} is missing or negative. "
            "Fill it in, or drop the response's columns so that the rows count equally."
        )
    amounts = amounts * (rows.weights / rows.weights.max())  # any frequencies
    return dataclasses.replace(rows, weights=amounts.sum(axis=0) / amounts.sum(), sized_by="totals", amounts=amounts.T)


def _covariates(spec: Specification, table: pd.DataFrame) -> pd.DataFrame:
    lines = () if spec.long is None else wide_names(spec.long.part, spec.response.parts[: len(spec.response.columns)])
    return select(table, [*lines, *spec.design.names.needed()])


def _rows(offered: np.ndarray | None) -> np.ndarray | None:
    return None if offered is None else offered.T


def _offered(
    spec: Specification, table: pd.DataFrame, complete: np.ndarray, given: Any, fitted: Sample | None
) -> Bool[np.ndarray, "D n"] | None:
    parts, declared = spec.response.parts, None
    if given is None and spec.restricted:
        raise DataError(
            "This fit used `available`, so new rows need it too: pass available= a boolean frame with the "
            'response\'s columns, "nonzero" or "nonblank" to read it from the rows\' own shares, or True for every '
            "part."
        )
    if given is not None and not spec.response.compositional:
        raise DataError("`available` applies to the parts of a composition, and this response is one number per row.")
    if is_nonzero(given):
        declared = (read_parts(spec.response, table[complete]) if fitted is None else fitted.y) > 0
    elif given is not None and given is not True:
        declared = read_available(by_blanks(given, spec.response, table), parts, table.index, complete)
    lines = None if spec.long is None else lines_offered(spec.long, table[complete], parts)
    return None if declared is None and lines is None else both(declared, lines, table.index[complete])
