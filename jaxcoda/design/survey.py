"""How the rows were sampled: their frequencies, strata and clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcoda.design.frames import numbers
from jaxcoda.errors import DataError, in_rows

MAX_REPEATED = 20_000_000
"""The most values, rows x columns used, that `frequencies` may stand for. The rows are repeated in memory."""


class Strata(NamedTuple):
    """For each row fitted: the number of its stratum, and how many units were `sampled` there, fitted or not."""

    codes: Int[np.ndarray, " n"]
    sampled: Int[np.ndarray, " n"]


def read_frequencies(used: pd.DataFrame, name: str | None) -> Int[np.ndarray, " given"]:
    """How often each row occurs. A blank is 0."""
    counts = np.ones(len(used), int)
    if name is None:
        return counts
    given = used[name].notna().to_numpy()
    values = numbers(used[name][given])
    if (odd := (values < 0) | (values != np.round(values))).any():
        raise DataError(
            f"The frequencies {name!r} count rows, and are negative or not whole {in_rows(used.index[given][odd])}. "
            "If they say how much each row matters, pass them as `weights`."
        )
    if values.sum() * used.shape[1] > MAX_REPEATED:
        raise DataError(
            f"The frequencies {name!r} stand for {values.sum():,.0f} rows of {used.shape[1]} columns, and their "
            f"product is limited to {MAX_REPEATED:,}. For larger counts, give each outcome's count a column, and use "
            "method='multinomial' with vcov='classical', which repeats nothing."
        )
    counts[given], counts[~given] = values, 0
    return counts


def read_design(
    used: pd.DataFrame, counts: np.ndarray, rows: np.ndarray, cluster: Sequence[str], strata: str | None
) -> tuple[Int[np.ndarray, "ways n"] | None, Strata | None]:
    """The clusters and the strata of the `rows` fitted, in a table whose rows have these frequencies."""
    labels: list = [used[name].array for name in cluster]
    found = None
    if strata is not None:
        stratum, *labels = (pd.factorize(used[name])[0] for name in (strata, *cluster))
        exists = (np.min([stratum, *labels], axis=0) >= 0) & (counts > 0)
        if labels:
            labels = [stratum * len(used) + labels[0]]
            sampled = np.bincount(np.unique(labels[0][exists]) // len(used))
        else:
            sampled = np.bincount(stratum[exists], counts[exists]).astype(int)
        found = Strata(pd.factorize(stratum[rows])[0], sampled[stratum[rows]])
    clusters = [_cluster_numbers(name, own[rows]) for name, own in zip(cluster, labels, strict=True)]
    return np.array(clusters) if clusters else None, found


def _cluster_numbers(name: str, labels: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(labels)
    if len(distinct) < 2:
        raise DataError(
            f"Column {name!r} gives a single cluster, and clustered errors need at least two (and are "
            "trustworthy from about 30). Choose a finer grouping, or leave `cluster` out."
        )
    return codes
