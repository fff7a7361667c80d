"""Predictions, elasticities and comparisons of a fit whose parts are unlabeled."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.lines import WITHIN, Layout
from jaxcoda.design.long import OUTSIDE
from jaxcoda.effects.comparisons import change_p_value, warn_of_empty_rows
from jaxcoda.effects.demand import Cells, Quantity, pairs, tabulate
from jaxcoda.effects.derivatives import KINDS, is_aggregate
from jaxcoda.effects.rows import COLUMNS
from jaxcoda.effects.utilities import Bucket, Markets, blank_lines, line_reader, lines_at, markets
from jaxcoda.effects.variables import all_variables
from jaxcoda.errors import DataError, check_level, unknown
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.delta import Batch, grouped
from jaxcoda.inference.intervals import Estimates
from jaxcoda.inference.narrowing import model_and_covariance


def variables(estimate: Estimate) -> dict[str, str]:
    assert estimate.lines is not None
    reader = line_reader(estimate).replace(sample=estimate.lines.sample)
    return {variable.name: variable.kind for variable in all_variables(reader) if variable.name != WITHIN}


def predict(estimate: Estimate, newdata: Any, available: Any = None) -> pd.Series:
    assert estimate.lines is not None
    shares, index = _shares(estimate, newdata, available, None)
    return pd.Series(shares.estimate, index, name=estimate.lines.response)


def predict_interval(estimate: Estimate, newdata: Any, kind: str, level: float, available: Any) -> pd.DataFrame:
    assert estimate.lines is not None
    if kind != "confidence":
        raise DataError(f"With unlabeled parts, an interval's `kind` is 'confidence', not {kind!r}.")
    estimate.require_errors()
    shares, index = _shares(estimate, newdata, available, check_level(level))
    layout = Layout.of(estimate.lines.long, lines_at(estimate, newdata))
    labels = {"row": layout.labels.to_flat_index().take(layout.rows), "part": layout.names.take(layout.parts)}
    numbers = {name: getattr(shares, name) for name in ("estimate", "conf_low", "conf_high")}
    return pd.DataFrame(labels | numbers).set_axis(index)


def residuals(estimate: Estimate, kind: str) -> pd.Series:
    assert estimate.lines is not None
    if kind != "response":
        raise DataError(f"With unlabeled parts, the residuals' `kind` is 'response', not {kind!r}.")
    return -predict(estimate.replace(anchored=False), None) + estimate.lines.shares


def elasticities(
    estimate: Estimate, variable: str, kind: Any, at: Any, average: Any, direction: Any, own: bool, level: float
) -> pd.DataFrame:
    if (kind := kind or "eyex") not in KINDS:
        raise unknown("kind", kind, KINDS)
    rows = markets(estimate, at, variable, kind.endswith("ex"))
    if direction is not None and str(direction) not in rows.names:
        raise unknown("part in `direction`", direction, rows.names)

    def movers(bucket: Bucket) -> np.ndarray:
        return (bucket.lines >= 0) & (direction is None or bucket.parts == rows.names.get_loc(str(direction)))

    wanted = movers if own else pairs(rows, movers)

    def cells(bucket: Bucket) -> Cells:
        return Cells((np.full(len(bucket.rows), kind.startswith("ey")),), wanted(bucket))

    table = tabulate(estimate, rows, "own" if own else "elasticities", cells, average, level)
    if own:
        table.insert(table.columns.get_loc("estimate"), "term", table["part"])
    if average:
        table.insert(2, "average", "rows")
    if not np.isfinite(table["estimate"]).all():
        raise DataError(f"A term is infinitely steep in {variable!r}, as a root is at 0. Leave those rows out of `at`.")
    return table


def compare(estimate: Estimate, before: Any, after: Any, average: Any, level: float) -> pd.DataFrame:
    assert estimate.lines is not None
    long, weights = estimate.lines.long, estimate.lines.spec.weights
    if average is not True and not (is_aggregate(average) and (long.outside or weights)):
        raise DataError(
            "With unlabeled parts, `average` is True. For market shares, fit with their sizes as `weights`."
        )
    sides = [markets(estimate, at, None) for at in (before, after)]
    if weights is not None and len({weights in side.table for side in sides}) > 1:
        raise DataError(f"Only one of `before` and `after` has the weights {weights!r}. Give them to both or neither.")
    names = sides[0].names.union(sides[1].names, sort=False)
    names = names.drop(OUTSIDE).append(pd.Index([OUTSIDE])) if long.outside else names
    empty = np.zeros(2)  # the weight of the rows that have lost all their lines, in which all is outside
    for i, (rows, other) in enumerate([sides, sides[::-1]]):
        if long.outside and len(rows.labels) < len(other.labels) and rows.labels.isin(other.labels).all():
            lost = ~other.labels.isin(rows.labels)
            warn_of_empty_rows(("before", "after")[i], other.labels[lost])
            empty[i] = other.weights[lost].sum()
            sides[i] = dataclasses.replace(rows, weights=rows.weights * (1 - empty[i]))

    def batches(rows: Markets, sign: int) -> list[Batch]:
        quantity, numbers, found = Quantity(rows.demand, "shares"), names.get_indexer(rows.names), []
        for bucket in rows.buckets:
            offered = bucket.parts >= 0
            weight = sign * rows.weights[bucket.rows[np.nonzero(offered)[0]]]
            found.append(Batch(quantity, (bucket.inputs,), offered, numbers[bucket.parts[offered]], weight))
        return found

    outside = np.arange(len(names)) == len(names) - 1
    old, new = (
        grouped(batches(rows, 1), len(names), estimate.model, None, 0.95).estimate + extra * outside
        for rows, extra in zip(sides, empty, strict=True)
    )
    model, covariance = model_and_covariance(estimate, sides[0].held and sides[1].held, True)
    change = grouped([*batches(sides[0], -1), *batches(sides[1], 1)], len(names), model, covariance, check_level(level))
    shift = (empty[1] - empty[0]) * outside
    change = change._replace(**{name: getattr(change, name) + shift for name in ("estimate", "conf_low", "conf_high")})
    columns = {"part": names.astype(str), "before": old, "after": new} | {
        name: getattr(change, name) for name in COLUMNS
    }
    return pd.DataFrame(columns | {"p_value": change_p_value(change, new, level, estimate)})


def _shares(estimate: Estimate, newdata: Any, available: Any, level: float | None) -> tuple[Estimates, pd.Index]:
    """Each line's share, which is NaN throughout a row that has a blank."""
    lines, table = estimate.lines, lines_at(estimate, newdata)
    assert lines is not None
    kept, found = np.ones(len(table), bool), np.full((len(Estimates._fields), len(table)), np.nan)
    if newdata is not None and len(table):
        layout = Layout.of(lines.long, table)
        kept = layout.sums(blank_lines(lines, lines.with_helpers(table, layout))) == 0
    if kept.any():
        rows = markets(estimate, table if kept.all() else table[kept], None, available=available)
        quantity, batches = Quantity(rows.demand, "shares"), []
        for bucket in rows.buckets:
            batches.append(Batch(quantity, (bucket.inputs,), sold := bucket.lines >= 0, bucket.lines[sold]))
        model, covariance = model_and_covariance(estimate, rows.held, level is not None)
        found[:, kept] = grouped(batches, int(kept.sum()), model, covariance, level or 0.95, shares=True)
    return Estimates(*found), table.index
