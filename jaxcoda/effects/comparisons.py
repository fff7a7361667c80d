"""The change in the average response between two tables of rows."""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from jaxcoda.design.frames import as_frame, combinations
from jaxcoda.design.long import OUTSIDE
from jaxcoda.design.points import Points
from jaxcoda.effects.averages import Groups
from jaxcoda.effects.changes import check_finite
from jaxcoda.effects.derivatives import is_aggregate
from jaxcoda.effects.rows import Request, check_grouping, group_keys, read_rows
from jaxcoda.errors import DataError, check_level, in_rows, listing, warn
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.outcomes import at_limit
from jaxcoda.inference.delta import Sums
from jaxcoda.inference.intervals import Estimates, critical_value
from jaxcoda.inference.unpinned import p_value_of_widened

SIDES = ("before", "after")
SIZES = (None, "totals", "weights")
"""What rows may count by, from the last choice to the first."""


class MeanResponse(eqx.Module):
    """The response at one design row. A part that is not on offer has the share 0."""

    def __call__(self, model: Any, row: tuple[tuple[Array, Array | None], Any]) -> Float[Array, " D"]:
        value = model.mean(*row[0])
        return jnp.where(jnp.isnan(value), jnp.inf, value)


def compare(
    estimate: Estimate,
    before: Any,
    after: Any,
    average: Any,
    by: Any,
    difference: Any,
    available: Any,
    level: Any,
    ratio: Any,
) -> pd.DataFrame:
    check_grouping(by, difference)
    if average is not True and not is_aggregate(average):
        raise DataError(f'`average` is True or "aggregate" in compare, not {average!r}. For each row, use `predict`.')
    offers = available if isinstance(available, tuple) and len(available) == 2 else (available, available)
    sides, keys = [], []
    for at, offer, what in zip((before, after), offers, SIDES, strict=True):
        sides.append(rows := read_rows(estimate, at, offer, average, what))
        keys.append(pd.DataFrame(index=rows.frame.index) if by is None else group_keys(estimate, at, rows, by))
    sides = _weighted_alike(sides[0], sides[1], estimate.spec.weights or estimate.spec.frequencies)
    if (long := estimate.spec.long) is not None and long.outside and long.absent == "unavailable":
        for i, (rows, other) in enumerate([sides, sides[::-1]]):
            if len(rows.labels) < len(other.labels) and rows.labels.isin(other.labels).all():
                lost = ~other.frame.index.isin(rows.labels)
                warn_of_empty_rows(SIDES[i], other.frame.index[lost])
                sides[i] = _with_empty_rows(rows, other, lost, len(estimate.spec.response.parts))
                keys[i] = pd.concat([keys[i], keys[1 - i][lost]]).loc[sides[i].frame.index]
    kept = np.concatenate(_matched(*sides))
    later = np.repeat([False, True], [len(rows.frame) for rows in sides])[kept]
    weights = np.concatenate([rows.weights for rows in sides])[kept]
    groups = _sides_by_group(Groups.of(pd.concat(keys, ignore_index=True)[kept], weights), later)
    groups = groups.less_first() if difference else groups

    # The two tables are stacked, so that the change is one difference of averages with one error.
    inputs = np.concatenate([rows.matrix() for rows in sides])[kept], _offered(sides, kept)
    if estimate.withheld:
        estimate.require_testable(itertools.compress(estimate.spec.design.columns, _differ(inputs[0], groups.sums)))
    frame = pd.DataFrame(index=sides[0].frame.index.append(sides[1].frame.index)[kept])
    both = dataclasses.replace(sides[0], frame=frame, weights=weights, available=None)
    request = Request(estimate, both, True, check_level(level), groups).as_ratio(ratio)
    limit = np.zeros(len(frame), bool)
    if strata := [name for name in estimate.spec.response.strata if _holds(before, name) and _holds(after, name)]:
        own = pd.concat(group_keys(estimate, at, rows, strata) for at, rows in zip((before, after), sides, strict=True))
        remedy = "Each has its own baseline hazard: use `survival`, or drop that column to compare within a stratum."
        _check_cancels(own[kept], groups.sums, f"the strata of {listing(strata)}", remedy)
    elif request.ratio and estimate.model.absorbed is not None:
        split = estimate.model.split(inputs[0].T)
        limit, remedy = at_limit(estimate.model.absorbed(split)[0]), "Leave out their rows, or ratio=True."
        own = pd.DataFrame(np.where(limit, split.levels, -1).T)
        _check_cancels(own, groups.sums, "absorbed levels whose effects are infinite", remedy)
    values = request.evaluate(MeanResponse(), inputs, of_means=True)
    _, sets, terms, signs = groups.sums
    apart = dataclasses.replace(request, level=None, groups=groups._replace(sums=Sums.of(weights, sets)))
    means = signs[..., None] * check_finite(apart, apart.evaluate(MeanResponse(), inputs)).estimate[terms]
    old, new = 0 - means[:, 1::2].sum(axis=1), means[:, ::2].sum(axis=1)
    p_value = change_p_value(values, new, level, estimate)
    if request.ratio:  # odds of 0 or infinity have no geometric mean
        infinite = np.array([limit[rows].any() for rows in sets])[terms].any(axis=1)
        old, new = (np.exp(np.where(np.reshape(infinite, eta.shape), np.nan, eta)) for eta in (old, new))
    return request.table({"part": request.parts, "before": old, "after": new}, values, p_value=p_value)


def warn_of_empty_rows(side: str, labels: pd.Index) -> None:
    warn(
        f"`{side}` has no line {in_rows(labels)}, so all is {OUTSIDE!r} there. To study only some of the markets, cut "
        "both tables to them."
    )


def _holds(at: Any, column: str) -> bool:
    return at is None or (not isinstance(at, str) and column in as_frame(at))


def _differ(x: Float[np.ndarray, "n c"], sums: Sums) -> Bool[np.ndarray, " c"]:
    """Which columns have another mean after than before, in any line."""
    means = np.array([sums.weights[rows] @ x[rows] / (sums.weights[rows].sum() or 1) for rows in sums.sets])
    return np.abs(np.einsum("gs,gsc->gc", sums.factors, means[sums.terms])).max(axis=0) > 1e-9 * np.abs(x).max(axis=0)


def _check_cancels(keys: pd.DataFrame, sums: Sums, what: str, remedy: str) -> None:
    """Refuse a change unless each combination of the `keys` has the same part of the weight before and after."""
    codes = combinations([column for _, column in keys.items()])[0]
    for terms, signs in zip(sums.terms, sums.factors, strict=True):
        sets = [sums.sets[term] for term in terms]
        change = [
            sign * sums.weights[rows] / (sums.weights[rows].sum() or 1) for sign, rows in zip(signs, sets, strict=True)
        ]
        if np.abs(np.bincount(codes[np.concatenate(sets)], np.concatenate(change))).max() > 1e-12:
            raise DataError(f"`before` and `after` differ in {what}, so they have no ratio. {remedy}")


def change_p_value(change: Estimates, new: np.ndarray, level: float, estimate: Estimate) -> np.ndarray:
    """Of no change. Under instruments it takes the error that the interval implies on the side of 0."""
    tested = change
    if estimate.spec.instrumented:
        reach = np.where(change.estimate > 0, change.estimate - change.conf_low, change.conf_high - change.estimate)
        tested = change._replace(std_error=reach / critical_value(level, change.df))
    p_value = tested.p_value()[1] if estimate.for_shares.absences is None else p_value_of_widened(change, level)
    # Where nothing changed, the estimate and its error are both rounding, and their ratio means nothing.
    return np.where(np.abs(change.estimate) + change.std_error <= 1e-12 * np.abs(new), 1, p_value)


def _weighted_alike(before: Points, after: Points, weights: str | None) -> list[Points]:
    """Both tables weighted, or neither. Where they hold the same rows, one lends the other what it lacks."""
    sides = [before, after]
    if before.sized_by == after.sized_by:
        return _same_markets(before, after)
    i = int(SIZES.index(after.sized_by) < SIZES.index(before.sized_by))
    rows, other = sides[i], sides[1 - i]
    if len(rows.frame) == 1 or len(other.frame) == 1:
        return sides
    if not rows.labels.equals(other.labels):
        column = f"the weights {weights!r}" if other.sized_by == "weights" else "the response's amounts"
        raise DataError(
            f"`{SIDES[1 - i]}` is weighted by {column}, which `{SIDES[i]}` lacks, and the two hold different rows. "
            "Give that to both tables, or to neither."
        )
    sides[i] = dataclasses.replace(rows, weights=np.nan_to_num(other.spread(other.weights)[rows.complete]))
    return sides


def _same_markets(before: Points, after: Points) -> list[Points]:
    """Where the tables differ in amounts only by the parts that one withdraws, a row keeps its whole total in both."""
    sides = [before, after]
    if before.amounts is None or after.amounts is None or not before.frame.index.equals(after.frame.index):
        return sides
    whole = np.maximum(before.amounts, after.amounts)
    for rows, amounts in zip(sides, (before.amounts, after.amounts), strict=True):
        if not np.allclose(amounts, whole if rows.available is None else whole * rows.available, atol=0):
            return sides
    return [dataclasses.replace(rows, weights=whole.sum(axis=1) / whole.sum()) for rows in sides]


def _with_empty_rows(rows: Points, other: Points, lost: Bool[np.ndarray, " n"], parts: int) -> Points:
    """`rows` with the complete rows of `other` that it has `lost`, in which only the outside good is on offer."""
    complete = other.labels.isin(rows.frame.index.append(other.frame.index[lost]))
    frame = pd.concat([rows.frame, other.frame[lost]])
    order = frame.index.get_indexer(other.labels[complete])
    available = np.ones((len(rows.frame), parts), bool) if rows.available is None else rows.available
    available = np.concatenate([available, np.tile(np.arange(parts) == parts - 1, (lost.sum(), 1))])
    # Each table's weights sum to 1, so the rows that both have give the ratio of their units.
    unit = rows.weights[rows.frame.index.isin(other.frame.index)].sum()
    unit /= other.weights[other.frame.index.isin(rows.frame.index)].sum() or 1
    weights = np.concatenate([rows.weights, unit * other.weights[lost]])
    return Points(rows.design, other.labels, complete, frame.iloc[order], available[order], weights[order])


def _matched(before: Points, after: Points) -> list[np.ndarray]:
    """Which complete rows of each count. Where the tables hold the same rows, one that either lacks leaves both."""
    if not before.labels.equals(after.labels):
        return [np.ones(len(rows.frame), bool) for rows in (before, after)]
    if not (common := before.complete & after.complete).any():
        raise DataError("No row is complete in both `before` and `after`. Fill in the missing cells.")
    return [common[rows.complete] for rows in (before, after)]


def _sides_by_group(groups: Groups, later: np.ndarray) -> Groups:
    """Each group's rows in `after` less its rows in `before`."""
    weights, members, _, _ = groups.sums
    if (lone := [later[rows].all() or not later[rows].any() for rows in members]).count(True):
        labels = listing(", ".join(map(str, key)) for key in groups.labels[lone].itertuples(index=False))
        raise DataError(
            f"Only one of `before` and `after` has rows with {listing(groups.labels)} = {labels}. To group by a "
            "column that changes, copy its old values to a new column of both tables."
        )
    sets = [rows[later[rows] == side] for rows in members for side in (True, False)]
    terms = np.arange(len(sets)).reshape(-1, 2)
    return groups._replace(sums=Sums(weights, sets, terms, np.broadcast_to([1, -1], terms.shape)))


def _offered(sides: list[Points], kept: np.ndarray) -> np.ndarray | None:
    given = [rows.available for rows in sides if rows.available is not None]
    if not given:
        return None
    width = given[0].shape[1]
    masks = [np.ones((len(rows.frame), width), bool) if rows.available is None else rows.available for rows in sides]
    return np.concatenate(masks)[kept]
