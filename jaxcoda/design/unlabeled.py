"""The problem of a long table whose parts are unlabeled.

Under least squares it is one scalar regression on the lines: of log(s_j / s_0) beside an outside good (Berry, 1994),
and otherwise of log s_j with an effect for each row. Under any other loss, a row's lines are numbered as slots, and
the scalar model's columns are the by-part terms of an ordinary long table.
"""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.formula import Names, split_absorbed, split_formula, split_instruments
from jaxcoda.design.frames import as_frame, missing_rows, numbers, select_one
from jaxcoda.design.instruments import prepare_instrumented
from jaxcoda.design.line_clusters import prepare_clustered
from jaxcoda.design.lines import WITHIN, Layout, Lines, row_column
from jaxcoda.design.long import Long, is_sparse, line_amounts
from jaxcoda.design.outline import on_both_sides
from jaxcoda.design.problem import Problem
from jaxcoda.design.response import ROUNDING, long_response_name
from jaxcoda.errors import DataError, collect_notices, in_rows, listing, warn
from jaxcoda.losses import LogRatio, find_loss

RESPONSE = "(all)"
"""The scalar response, whose name the tables show as the part of each coefficient."""
_SLOT = "(slot)"
_REFUSED = {"penalized": "penalty"} | {name: name for name in ("by_part", "available", "frequencies", "strata")}


def prepare_unlabeled(
    formula: str, data: Any, *, long: Long, method: Any, nests: Any, by_row: bool, **options: Any
) -> tuple[Problem, Lines]:
    """The arguments are those of `prepare`. With `by_row`, a regression that has no other clusters takes the rows."""
    for name, shown in _REFUSED.items():
        if (given := options.get(name)) is not None and (given if isinstance(given, bool | list) else True):
            raise DataError(f"Long(..., unlabeled=True) takes no `{shown}`. Leave it out.")
    table, (left, right), row = as_frame(data), split_formula(formula), row_column(long)
    right, effects = split_absorbed(right)
    names = Names(table.columns.tolist(), {})
    response = long_response_name(names, names.terms(left, left=True), long)
    instrumented = split_instruments(formula) is not None
    loss = find_loss("logratio" if method is None and instrumented else method)
    regression = loss == LogRatio()
    if not regression and (instrumented or nests is not None or effects is not None or loss.models_total):
        raise DataError(
            f"With unlabeled parts, method {loss.name!r} takes no instruments, nests, absorbed effects or total. Use "
            "plain method='logratio'; or write an absorbed factor as a term, such as C(product)."
        )
    right = right if nests is None else _with_nests(right, nests, instrumented)
    if regression and not long.outside:
        effects = " + ".join(filter(None, [effects, f"`{row}`"]))
    scalar = f"`{RESPONSE}` ~ {right}" + (f" | {effects}" if effects else "")
    options["reserved"] = [response, *long.keys, long.part, row, *([] if nests is None else [nests, WITHIN])]

    def read(table: pd.DataFrame) -> tuple[Problem, Layout, pd.DataFrame, np.ndarray]:
        layout = Layout.of(long, table)
        shares, rest = _shares(table, response, long, layout, regression)
        helpers = {row: layout.rows, RESPONSE: np.log(shares / rest) if regression else shares}
        if nests is not None:
            groups = layout.nests(table, nests)
            helpers[WITHIN] = np.log(shares / np.bincount(groups, shares)[groups])
        table = table.assign(**helpers)
        own = by_row and regression and effects is None and len(layout.labels) > 1
        return prepare_instrumented(scalar, table, **options | ({"cluster": row} if own else {})), layout, table, shares

    given, table = table, _weighted_rows(table, long, options.get("weights"))
    with collect_notices() as notices:
        problem, layout, table, shares = read(table)
    if not (kept := layout.sums(~problem.sample.kept) == 0).all():  # a row's shares need all its lines
        lost = layout.labels[np.unique(layout.rows[~kept])]
        if not kept.any():
            raise DataError("Every row has a line with a missing value. Fill in those cells, or drop those lines.")
        warn(f"Dropped all {np.sum(~kept):,} lines {in_rows(lost)} for missing values in some; see `fit.dropped`.")
        with collect_notices() as notices:
            problem, layout, table, shares = read(table[kept])
    if response in (problem.first or problem).spec.design.names.needed():
        raise on_both_sides(response, "a covariate or an instrument")
    for notice in notices:
        warn(notice)
    if nests is not None and [c for c in problem.spec.design.columns if WITHIN in c] != [WITHIN]:
        raise DataError(f"Nests named by a column share one lambda, so {WITHIN} enters once, and as it is.")
    dropped = given.index[:0] if len(table) == len(given) else given.index[layout.positions(Layout.of(long, given)) < 0]
    sample = dataclasses.replace(problem.sample, dropped=dropped)
    problem = dataclasses.replace(problem, sample=sample)
    others = table[table.columns.difference(sample.frame.columns, sort=False)].copy()
    whole = dataclasses.replace(sample, frame=pd.concat([sample.frame, others], axis=1))
    lines = Lines(formula, long, response, nests, problem.spec, whole, shares)
    vars(lines)["layout"] = layout
    return problem if regression else _in_slots(problem, lines, loss, options), lines


def _with_nests(right: str, nests: Any, instrumented: bool) -> str:
    if not isinstance(nests, str):
        raise DataError("With unlabeled parts, `nests` is the name of the column that holds each line's nest.")
    if not instrumented:
        raise DataError(
            "A part's share in its nest is endogenous, so nests named by a column need an instrument, such as the "
            f"number of parts in the nest: add [{WITHIN} ~ count] to the formula."
        )
    return right if re.search(rf"\b{WITHIN}\b", right) else f"{right} + [{WITHIN} ~ ]"


def _weighted_rows(table: pd.DataFrame, long: Long, weights: Any) -> pd.DataFrame:
    """The rows whose weight is not 0."""
    if not isinstance(weights, str):
        return table
    layout, column = Layout.of(long, table), select_one(table, weights)
    values = pd.Series(numbers(column[present := ~missing_rows(column.to_frame())]))
    if (varies := values.groupby(layout.rows[present]).nunique() > 1).any():
        where = in_rows(layout.labels[varies.index[varies]])
        raise DataError(f"The weights {weights!r} vary {where}. Give all the lines of a row the same weight.")
    zero = np.isin(layout.rows, layout.rows[present][values == 0])
    return table if zero.all() else table[~zero]


def _shares(
    table: pd.DataFrame, response: str, long: Long, layout: Layout, logarithms: bool
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Each line's share, and that of its row's outside good or else 1. They are NaN in a row that has a blank."""
    amounts = line_amounts(select_one(table, response), layout.locate)
    if (odd := (amounts < 0) | np.isinf(amounts)).any():
        raise DataError(f"{response!r} is negative or infinite for {layout.locate(odd)}. Correct those cells.")
    totals = layout.sums(amounts)
    if long.outside and (over := totals > 1 + ROUNDING).any():
        raise DataError(
            f"With outside=True, {response!r} is a fraction of the market, but it sums to more than 1 "
            f"{in_rows(layout.labels[np.unique(layout.rows[over])])}. Divide it by the size of the market."
        )
    rest = 1 - totals if long.outside else 1 + 0 * totals
    if logarithms and (zero := (amounts == 0) | (rest <= ROUNDING)).any():
        where = (
            layout.locate(amounts == 0) if (amounts == 0).any() else f"the outside good beside {layout.locate(zero)}"
        )
        raise DataError(
            f"Method 'logratio' takes logarithms, but {response!r} is 0 for {where}. Leave out the lines of parts that "
            "were not on offer; or, without instruments, use method='kl', which allows zeros."
        )
    return amounts if long.outside else amounts / np.where(totals == 0, 1, totals), rest


def _in_slots(problem: Problem, lines: Lines, loss: Any, options: dict[str, Any]) -> Problem:
    """The lines of a row are put in the order of their columns, so that neither their labels nor their order counts."""
    assert lines.sample is not None and lines.shares is not None
    layout, x, row = lines.layout, problem.x[:, : problem.sample.n], row_column(lines.long)
    columns = dict(zip((name.replace("`", "'") for name in problem.spec.design.columns), x, strict=True))
    if not lines.long.outside:
        columns.pop("Intercept", None)
    first = np.unique(layout.rows, return_index=True)[1][layout.rows]
    if not lines.long.outside and (same := [name for name, own in columns.items() if (own == own[first]).all()]):
        raise DataError(
            f"{listing(same)} never differs between the lines of a row, so without an outside good it moves no share. "
            "Leave it out, or cross it with a column that does differ."
        )
    if not columns:
        raise DataError("Without an outside good there is no intercept. Add a term that differs between a row's lines.")
    slots = layout.slots(np.lexsort([lines.shares, *x, layout.rows]))
    if is_sparse((slots.max() + 1) * len(layout.labels), len(slots)):
        raise DataError(
            f"Method {loss.name!r} lays every row out as long as the longest, which has {slots.max() + 1:,} lines: "
            "over ten times the mean. Use method='logratio', or fit the long rows apart."
        )
    labels = layout.labels[layout.rows] if layout.labels.nlevels == 1 else layout.rows
    table = lines.sample.frame.assign(**columns, **{row: labels, _SLOT: slots})
    formula = f"`{lines.response}` ~ 0 + " + " + ".join(f"`{name}`" for name in columns)
    long = Long(row, _SLOT, "unavailable", lines.long.outside)
    own = {name: options[name] for name in ("weights", "cluster", "limit") if name in options}
    with collect_notices():  # that nobody chose a slot means nothing
        return prepare_clustered(formula, table, long=long, by_part=list(columns), method=loss, **own)
