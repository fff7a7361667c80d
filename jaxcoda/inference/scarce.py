"""The variance that robust errors miss for a part that few rows offer.

Those rows alone carry the part's coefficients, so their residuals shrink by the leverage that they have among
themselves, which can far exceed their leverage in the whole design. Likewise a cluster that holds most of those
rows has a summed score near zero for the part.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.inference.covariance import EXACT, by_row, leverage, matrix_root, solve, stand_in
from jaxcoda.inference.lone import mean_leverage
from jaxcoda.methods import Method, Params
from jaxcoda.host import chunks, host_jit
from jaxcoda.optim.rows import Rows, flatten, unflatten

EXCESS = 0.05
"""A row is corrected where its leverage for a part exceeds that in the whole design by more than this."""

CLUSTER_EXCESS = 0.15
"""The same for a cluster, whose leverage for a part is its share of the rows that offer it."""


def scarce_root(
    method: Method, params: Params, rows: Rows, n: int, k: int, clusters: np.ndarray | None
) -> Float[np.ndarray, "P r"]:
    """A root of what HC3 would add if each part's residual were divided by 1 less its own leverage.

    A cell that is fitted exactly gets the variance of a typical one. What a cluster's sum hides of a part's variance
    is taken from its rows. The root has no columns if no cell is affected.
    """
    size = len(flatten(params))
    if rows.available is None:
        return np.zeros((size, 0))
    w, whole = np.asarray(rows.weights[:n]), leverage(rows, n, k)
    index, parts, own, hidden = _cells(rows, n, k, whole, clusters)
    if not len(index):
        return np.zeros((size, 0))
    method = stand_in(method)
    hessian, meat = by_row(method, params, rows, n, k, "HC3")
    inverse = solve(hessian, np.eye(size))
    # Where every part of a row is scarce, its residuals are one fewer than its cells.
    count, offered = np.bincount(index, minlength=n)[index], np.asarray(rows.available)[:, index].sum(axis=0)
    share, exact = np.minimum(1, (offered - 1) / count), own > 1 - EXACT
    # The variance of a typical row's score over its curvature, from the directions that are not fitted exactly.
    typical = np.trace(inverse @ meat) / max(size - share @ exact, 1) / (w @ w)
    gain = np.where(exact, 0, np.maximum(1 - own, EXACT) ** -2.0 - (1 - hidden) / (1 - whole[index]) ** 2)
    cells = jax.tree.map(lambda leaf: np.moveaxis(leaf[..., index], -1, 0), rows), parts
    missed = np.zeros((size, size))
    for held, chunk in chunks(cells, 2 * size):
        scores, slopes = (a[: held.stop - held.start] for a in _by_cell(method, params, *chunk))
        # How the parameters move when a cell's log share is pulled, and how far its own score pulls it.
        moves, weights = slopes @ inverse.T, w[index[held]]
        give, pulled = np.abs(np.sum(moves * slopes, axis=1)), weights * np.sum(slopes @ inverse * scores, axis=1)
        variance = share[held] * (gain[held] * pulled**2 + exact[held] * typical * weights * give)
        missed += (moves.T * (variance / (give**2 + 1e-300))) @ moves
    return matrix_root(missed)


def _cells(rows: Rows, n: int, k: int, whole: np.ndarray, clusters: np.ndarray | None) -> list[np.ndarray]:
    """The rows and parts of the cells to correct, their own leverage, and how much of them their cluster hides."""
    found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0))]
    offered, x, w = np.asarray(rows.available)[:, :n], np.asarray(rows.x[:k, :n]), np.asarray(rows.weights[:n])
    usual = None if clusters is None else mean_leverage(x, w, clusters)
    for part, contested in enumerate(offered & (offered.sum(axis=0) > 1)):
        if 0 < len(index := np.flatnonzero(contested)) < n:
            own, hidden = x[:, index] * np.sqrt(w[index]), np.zeros(len(index))
            values = np.sum(own * (np.linalg.pinv(own @ own.T, 1e-12, hermitian=True) @ own), axis=0)
            if clusters is not None:
                excess = (np.bincount(clusters, w * contested) / (w @ contested) - usual)[clusters[index]]
                hidden = np.where(excess > CLUSTER_EXCESS, excess, 0)
            high = (whole[index] < 1 - EXACT) & ((values > whole[index] + EXCESS) | (hidden > 0))
            found.append((index[high], np.full(high.sum(), part), values[high], hidden[high]))
    return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]


@host_jit(static_argnames="method")
def _by_cell(method: Method, params: Params, rows: Any, parts: Array) -> tuple[Array, Array]:
    """For cells with rows on the first axis: the row's score, and the gradient of the part's log share."""

    def log_share(vector: Array, row: Rows, part: Array) -> Array:
        return unflatten(params, vector).model(row.x, row.available)[part]

    slopes = jax.vmap(jax.grad(log_share), in_axes=(None, 0, 0))(flatten(params), rows, parts)
    return method.scores(params, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), rows)), slopes
