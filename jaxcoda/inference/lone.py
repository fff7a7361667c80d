"""The variance of effects that lie within one cluster or one row, which a sandwich and the bootstrap cannot see.

The fit absorbs such an effect's noise whole, so the unit's summed score is zero along it and reweighting the unit
moves nothing. The variance is taken from elsewhere: from the cluster's own rows, and from the other clusters.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.inference.covariance import EXACT, by_row, leverage, matrix_root, solve, stand_in, weighted_scores
from jaxcoda.methods import Method, Params
from jaxcoda.optim.rows import Rows, flatten, positions


def lone_root(
    method: Method, params: Params, rows: Rows, n: int, k: int, units: np.ndarray
) -> Float[np.ndarray, "P r"]:
    """A root of the covariance that is missed when `units` are the independent ones. It has no columns if none is.

    It lies along the absorbed directions alone, so every other coefficient keeps its error.
    """
    size, w = len(flatten(params)), np.asarray(rows.weights[:n])
    where = positions(params)
    blocks = [_Block(np.asarray(rows.x[span, :n]), own, size) for span, own in method.by_column(where)]
    if "precision" in method.formulas:
        blocks.append(_Block(np.asarray(rows.extra[:, :n]), where.nuisance[:, None], size))
    absorbed = [_absorbed(block.x, w, units) for block in blocks]
    if not any(absorbed):
        return np.zeros((size, 0))
    method = stand_in(method)
    hessian, meat = by_row(method, params, rows, n, k, "HC3")
    along = np.hstack([block.lift(v) for block, found in zip(blocks, absorbed, strict=True) for v in found.values()])
    roots = [along @ solve(along.T @ hessian @ along, matrix_root(along.T @ meat @ along))]

    # A shock to a whole cluster moves its own effects as it would move the intercept.
    level = [(block, found) for block, found in zip(blocks, absorbed, strict=True) if _spans_constant(block.x, w)]
    if level:
        constant = np.hstack([block.lift(block.x @ w[:, None]) for block, _ in level])
        shock = _shock_root(method, params, rows, k, units, constant, hessian)
        for unit in sorted({unit for found in absorbed for unit in found}) if shock.any() else ():
            sums = [(block, found.get(unit), block.x[:, units == unit] @ w[units == unit]) for block, found in level]
            moved = [block.lift((0 * a if v is None else v @ (v.T @ a))[:, None]) for block, v, a in sums]
            roots.append(np.hstack(moved) @ shock)
    return np.hstack(roots)


def mean_leverage(x: Float[np.ndarray, "k n"], weights: np.ndarray, units: np.ndarray) -> Float[np.ndarray, " G"]:
    """The leverage of each unit's weighted mean row. It is 1 for a unit that has an effect of its own."""
    n = len(units)
    squares = sum(np.bincount(units, column[:n] * weights[:n]) ** 2 for column in np.asarray(x))
    return np.divide(squares, np.bincount(units, weights[:n]))


def effective_df(rows: Rows, n: int, contrasts: Float[np.ndarray, "c k"], clusters: np.ndarray | None) -> np.ndarray:
    """Satterthwaite's degrees of freedom for the robust errors of contrasts of the whitened columns.

    It counts the rows, or clusters, that carry a contrast's variance: about m - 1 for a level that has m of them.
    """
    k, degrees = contrasts.shape[1], []
    x, w, room = np.asarray(rows.x[:k, :n]), np.asarray(rows.weights[:n]), 1 - leverage(rows, n, k)
    room[room < EXACT] = np.inf  # such a row borrows the others' variance, and so adds no noise of its own
    if clusters is not None:
        whole = (mean_leverage(x, w, clusters) > 1 - EXACT) / np.bincount(clusters, w)
    for contrast in contrasts / (np.abs(contrasts).max(axis=1, keepdims=True) + 1e-300):
        pull = contrast @ x * w
        if clusters is None:
            rowwise, shared = pull**2, 0 * pull
        else:  # the error of a cluster's own effect comes from its rows
            own = (np.bincount(clusters, pull) * whole)[clusters] * w
            rowwise, shared = own**2, np.bincount(clusters, (pull - own) ** 2)
        total, noise = rowwise.sum() + shared.sum(), np.sum(rowwise**2 / room) + np.sum(shared**2)
        degrees.append((total**2 + 1e-200) / (noise + 1e-300) - shared.sum() / (total + 1e-300))
    return np.array(degrees)


class _Block(NamedTuple):
    """A whitened design, and where its (k, d) coefficients lie among `size` parameters."""

    x: Float[np.ndarray, "k n"]
    positions: np.ndarray
    size: int

    def lift(self, directions: Float[np.ndarray, "k r"]) -> Float[np.ndarray, "P rd"]:
        """Combinations of the design's columns as parameter vectors, one for each of the d equations."""
        lifted = np.zeros((self.size, directions.shape[1] * self.positions.shape[1]))
        lifted[self.positions.ravel()] = np.kron(directions, np.eye(self.positions.shape[1]))
        return lifted


def _absorbed(x: Float[np.ndarray, "k n"], w: np.ndarray, units: np.ndarray) -> dict[int, Float[np.ndarray, "k r"]]:
    """For each unit that has any, an orthonormal basis of the combinations of columns that are zero outside it."""
    found = {}
    # Leverages sum to k, so at most k units are examined.
    for unit in np.flatnonzero(np.bincount(units, np.einsum("kn,kn->n", x, x) * w) > 1 - EXACT):
        vectors, singular, _ = np.linalg.svd(x[:, units == unit] * np.sqrt(w[units == unit]), full_matrices=False)
        if (exact := singular**2 > 1 - EXACT).any():
            found[int(unit)] = vectors[:, exact]
    return found


def _spans_constant(x: np.ndarray, w: np.ndarray) -> bool:
    return bool(np.sum((x @ w) ** 2) > 1 - EXACT)


def _shock_root(
    method: Method, params: Params, rows: Rows, k: int, units: np.ndarray, constant: np.ndarray, hessian: np.ndarray
) -> Float[np.ndarray, "q q"]:
    """A root of the covariance of the shift in the intercepts that a cluster's rows share.

    It is how much more the clusters' summed scores vary than their rows explain, among clusters that can show it.
    """
    n, q, w = len(units), constant.shape[1], np.asarray(rows.weights[: len(units)])
    room = 1 - mean_leverage(rows.x[:k], w, units)
    shown = room > EXACT
    pairs = (np.bincount(units, w) ** 2 - np.bincount(units, w**2)) @ (shown & (np.bincount(units) > 1))
    if pairs <= 0:
        return np.zeros((q, q))
    to_shift = solve(constant.T @ hessian @ constant, constant.T).T
    factors = shown[units] / np.sqrt(np.maximum(1 - leverage(rows, n, k), EXACT))
    sums, within = np.zeros((len(room), q)), np.zeros((q, q))
    for held, scores in weighted_scores(method, params, rows, n):
        np.add.at(sums, units[held], shifts := scores @ to_shift)
        within += (shifts.T * factors[held] ** 2) @ shifts
    between = (sums[shown].T / room[shown]) @ sums[shown]
    # Negative variance is cut off in the metric of their sum, so that the reference part does not matter.
    metric = matrix_root(between + within)
    inverse = np.linalg.pinv(metric)
    values, vectors = np.linalg.eigh(inverse @ (between - within) @ inverse.T)
    return metric @ vectors * np.sqrt(np.maximum(values, 0) / pairs)
