"""The change in the average response between two tables of rows."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design.points import Points
from jaxcoda.effects.averages import Groups, Subset
from jaxcoda.effects.changes import check_finite, mean_response
from jaxcoda.effects.rows import Request, check_grouping, group_keys, read_rows
from jaxcoda.errors import DataError, check_level, listing
from jaxcoda.estimate import Estimate


class Mean(eqx.Module):
    """The response at one design row. A part that is not on offer has the share 0."""

    def __call__(self, model: Any, row: tuple[tuple[Array, Array | None], Any]) -> Float[Array, " D"]:
        value = mean_response(model, *row[0])
        return jnp.where(jnp.isnan(value), jnp.inf, value)


def compare(
    estimate: Estimate, before: Any, after: Any, by: Any, difference: Any, available: Any, level: Any
) -> pd.DataFrame:
    check_grouping(by, difference)
    offers = available if isinstance(available, tuple) and len(available) == 2 else (available, available)
    sides, keys = [], []
    for at, offer, what in zip((before, after), offers, ("before", "after"), strict=True):
        sides.append(rows := read_rows(estimate, at, offer, True, what))
        keys.append(pd.DataFrame(index=rows.frame.index) if by is None else group_keys(estimate, at, rows, by))
    kept = np.concatenate(_matched(*sides))
    later = np.repeat([False, True], [len(rows.frame) for rows in sides])[kept]
    groups = _sides_by_group(pd.concat(keys, ignore_index=True)[kept], later)
    groups = groups.less_first() if difference else groups

    # The two tables are stacked, so that the change is one difference of averages with one error.
    weights = np.concatenate([rows.weights for rows in sides])[kept]
    inputs = np.concatenate([rows.matrix() for rows in sides])[kept], _offered(sides, kept)
    both = dataclasses.replace(sides[0], weights=weights, available=None)
    request = Request(estimate, both, True, check_level(level), groups)
    values = request.evaluate(Mean(), inputs)

    def level_of(side: bool) -> np.ndarray:
        sums = [[subset for subset in subsets if later[subset.positions[0]] == side] for subsets in groups.sums]
        alone = dataclasses.replace(request, level=None, groups=groups._replace(sums=sums))
        return check_finite(alone, alone.evaluate(Mean(), inputs)).estimate

    old, new = 0 - level_of(False), level_of(True)
    # Where nothing changed, the estimate and its error are both rounding, and their ratio means nothing.
    p_value = np.where(np.abs(values.estimate) + values.std_error <= 1e-12 * np.abs(new), 1, values.p_value()[1])
    labels = {"part": request.parts, "before": old, "after": new}
    return request.table(labels, values, p_value=p_value)


def _matched(before: Points, after: Points) -> list[np.ndarray]:
    """Which complete rows of each count. Where the tables hold the same rows, one that either lacks leaves both."""
    if not before.labels.equals(after.labels):
        return [np.ones(len(rows.frame), bool) for rows in (before, after)]
    if not (common := before.complete & after.complete).any():
        raise DataError("No row is complete in both `before` and `after`. Fill in the missing cells.")
    return [common[rows.complete] for rows in (before, after)]


def _sides_by_group(keys: pd.DataFrame, later: np.ndarray) -> Groups:
    """Each group's rows in `after` less its rows in `before`. Without keys, all the rows are one group."""
    groups = Groups.of(keys) if keys.shape[1] else Groups(keys.iloc[:1], [[Subset(1, np.arange(len(keys)))]])
    members: list[Any] = [subsets[0].positions for subsets in groups.sums]
    if (lone := [later[rows].all() or not later[rows].any() for rows in members]).count(True):
        labels = listing(", ".join(map(str, key)) for key in groups.labels[lone].itertuples(index=False))
        raise DataError(
            f"Only one of `before` and `after` has rows with {listing(keys)} = {labels}. To group by a column that "
            "changes, copy its old values to a new column of both tables."
        )
    return groups._replace(sums=[[Subset(1, rows[later[rows]]), Subset(-1, rows[~later[rows]])] for rows in members])


def _offered(sides: list[Points], kept: np.ndarray) -> np.ndarray | None:
    given = [rows.available for rows in sides if rows.available is not None]
    if not given:
        return None
    width = given[0].shape[1]
    masks = [np.ones((len(rows.frame), width), bool) if rows.available is None else rows.available for rows in sides]
    return np.concatenate(masks)[kept]
