"""The inverse Hessian on the host, applied to scores: by elimination, or by its structure."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcoda.inference.algebra import part_grams, runs, unit_scale
from jaxcoda.models import Dense

MAX_DENSE = 5000
"""The most parameters for which a parameters x parameters matrix is formed."""

Solve = Callable[[Float[np.ndarray, "R ... P"]], Float[np.ndarray, "R ... P"]]


def inverse(matrix: Float[np.ndarray, "... m m"], cutoff: float = 0.0) -> Float[np.ndarray, "... m m"]:
    """The inverse, with 0 for a parameter that has no curvature.

    It is a generalized inverse if the matrix is singular, or has relative singular values below `cutoff`.
    """
    scale, read = unit_scale(matrix), np.diagonal(matrix, axis1=-2, axis2=-1) != 0
    both = read[..., None] & read[..., None, :]
    scaled = np.where(both, matrix / scale[..., None] / scale[..., None, :], np.eye(matrix.shape[-1]))
    try:
        found = np.linalg.pinv(scaled, cutoff) if cutoff else np.linalg.inv(scaled)
    except np.linalg.LinAlgError:
        found = np.linalg.pinv(scaled)
    return both * found / scale[..., None] / scale[..., None, :]


def by_elimination(hessian: np.ndarray, cutoff: float) -> Solve:
    inverted = inverse(hessian, cutoff).mT
    return lambda scores: (scores.swapaxes(0, -2) @ inverted).swapaxes(0, -2)


def by_woodbury(dense: Dense, x: np.ndarray, expansion: Any, border: np.ndarray | None) -> Solve:
    """The dense block is one small block for each part, less a term whose rank is at most twice the rows.

    It is solved with a coefficient for every part, and with curvature added along their common shift.
    `expansion` is the loss's `Expansion`, in NumPy arrays.
    """
    (k, d), left, right = dense.coef.shape, expansion.left, expansion.right
    blocks = part_grams(x, expansion.diagonal) + (0 if dense.unidentified is None else dense.unidentified.value)
    alike = np.allclose(blocks, blocks[0], rtol=0, atol=1e-14 * np.abs(blocks[0]).max())
    inverses = inverse(blocks[: 1 if alike else None])

    def within(vectors: Float[np.ndarray, "R k D"]) -> np.ndarray:
        if alike:
            return (inverses[0] @ vectors).reshape(len(vectors), k * (d + 1))
        return (inverses @ np.ascontiguousarray(vectors.T)).T.reshape(len(vectors), k * (d + 1))

    def spread(cells: np.ndarray) -> np.ndarray:
        return x.T[:, :, None] * cells.T[:, None]

    ratio = np.sum(left * right, axis=0) / np.sum(right * right, axis=0)
    shift = blocks.transpose(1, 2, 0) / unit_scale(blocks.sum(axis=0))[:, None, None]
    if not np.allclose(left, ratio * right, rtol=1e-9, atol=0):
        size = np.sqrt(np.linalg.norm(left, axis=0) / np.linalg.norm(right, axis=0)) + 1e-150
        factors, signs = [spread((left / size + sign * right * size) / np.sqrt(2)) for sign in (1, -1)], [-1, 1]
    elif np.ptp(right) > 0:  # as for KL, the two vectors of each row are parallel
        factors, signs = [spread(right * np.sqrt(2 * np.abs(ratio)))], [-np.sign(ratio + 1e-300)]
    else:  # as for least squares, the term only takes out the common shift, of which scores have none
        factors, signs, shift = [], [], shift[:0]
    low = np.concatenate([*factors, shift])
    weights = np.concatenate([*(np.broadcast_to(sign, x.shape[1]) for sign in signs), np.ones(len(shift))])
    solved, rank = within(low), len(low)
    capacitance = inverse(np.diag(weights) + solved @ low.reshape(solved.shape).T)

    def solve_dense(scores: np.ndarray) -> np.ndarray:
        for run in runs(len(scores), 8 * k * d, least=max(16, rank // 2)):
            full: Any = dense.replace(coef=scores[run].reshape(-1, k, d)).full
            full[..., dense.slots.argmax()] = -full.sum(axis=-1)
            found = within(full)
            if rank:
                found -= full.reshape(len(full), -1) @ solved.T @ capacitance @ solved
            scores[run] = dense.from_full(found.reshape(full.shape)).coef.reshape(len(full), -1)
        return scores

    if border is None:
        return solve_dense
    crossed = solve_dense(np.array(border[:, : k * d]))
    corner = inverse(border[:, k * d :] - crossed @ border[:, : k * d].T)

    def solve(scores: np.ndarray) -> np.ndarray:
        rest = (scores[:, k * d :] - scores[:, : k * d] @ crossed.T) @ corner
        return np.hstack([solve_dense(scores[:, : k * d]) - rest @ crossed, rest])

    return solve


def by_schur(products: Float[np.ndarray, "K P"], levels: slice, parts: int) -> Solve:
    """The effects of one factor, at `levels`, have one small block for each level. Eliminating them leaves little.

    `products` are the Hessian's rows for all the other parameters, and then, for each part, the sum of its rows for
    the levels. The effects are redundant, so this is a generalized inverse.
    """
    rest = np.delete(np.arange(products.shape[1]), levels)
    border, corner = products[: len(rest), levels], products[: len(rest), rest]
    blocks = products[len(rest) :, levels].reshape(parts, -1, parts).swapaxes(0, 1)

    diagonal = np.diagonal(blocks, axis1=1, axis2=2)
    read = diagonal > 1e-15 * diagonal.max()
    scale = np.where(read, 1 / np.sqrt(np.where(read, diagonal, 1)), 0)
    both = scale[:, :, None] * scale[:, None]
    # A shift that is common to a level's parts changes no share, so it gets curvature of its own.
    shift = diagonal * scale * ((parts > 1) / np.sqrt(np.sum(diagonal * read, axis=1, keepdims=True) + 1e-300))
    ridge = np.where(read, 1e-13, 1)[:, None] * np.eye(parts)
    inverses = np.linalg.inv(blocks * both + shift[:, :, None] * shift[:, None] + ridge) * both

    def within(vectors: Float[np.ndarray, "R L*D"]) -> np.ndarray:
        found = np.empty((len(vectors), len(blocks), parts))
        np.matmul(vectors.reshape(found.shape).swapaxes(0, 1), inverses, out=found.swapaxes(0, 1))
        return found.reshape(vectors.shape)

    crossed, unit = within(border), unit_scale(corner)
    values, vectors = np.linalg.eigh((corner - crossed @ border.T) / unit / unit[:, None])
    seen = np.abs(values) > 1e-10
    complement = (vectors[:, seen] / values[seen]) @ vectors[:, seen].T / unit / unit[:, None]

    def solve(scores: np.ndarray) -> np.ndarray:
        if scores[:, levels].any():  # a coefficient's gradient has none there
            scores[:, rest] -= scores[:, levels] @ crossed.T
            scores[:, levels] = within(scores[:, levels])
        scores[:, rest] = scores[:, rest] @ complement
        for run in runs(len(scores), scores.shape[1] // 16, least=8):
            scores[run, levels] -= scores[run, rest] @ crossed
        return scores

    return solve
