"""Products on the host of arrays that have their columns first and their rows last, and any other axes between."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import scipy.linalg
from jaxtyping import Float

from jaxcoda.runtime import linalg

if TYPE_CHECKING:
    from scipy.sparse import csc_array

MAX_VALUES = 150_000_000
"""The most values in any one array of a covariance."""


def gram(a: Float[np.ndarray, "p ... n"], b: Float[np.ndarray, "q ... n"]) -> Float[np.ndarray, "... p q"]:
    return np.moveaxis(a, 0, -2) @ np.moveaxis(b, 0, -1)


def combine(matrix: Float[np.ndarray, "... p q"], a: Float[np.ndarray, "q ... n"]) -> Float[np.ndarray, "p ... n"]:
    return np.moveaxis(matrix @ np.moveaxis(a, 0, -2), -2, 0)


def runs(n: int, width: int, least: int = 1) -> Iterator[slice]:
    """Runs of `n` rows that stay in cache if each row takes `width` values."""
    step = max(least, (1 << 18) // max(width, 1))
    return (slice(start, start + step) for start in range(0, n, step))


def part_grams(
    x: Float[np.ndarray, "k ... n"], weights: Float[np.ndarray, "D ... n"]
) -> Float[np.ndarray, "D ... k k"]:
    """x diag(weights_j) x' for each part j, summed over runs of rows."""
    k, (a, b), grams = len(x), _triangle(len(x)), np.zeros((*weights.shape[:-1], len(x), len(x)))
    for rows in runs(x.shape[-1], min(len(a), k * len(weights)), least=k):
        if _is_paired(k, len(weights)):
            grams[..., a, b] += np.moveaxis(gram(weights[..., rows], _pairs(x[..., rows])), -2, 0)
        else:
            grams += linalg.part_grams(x[..., rows], weights[..., rows])
    grams[..., b, a] = grams[..., a, b]
    return grams


def part_forms(
    x: Float[np.ndarray, "k ... n"], matrices: Float[np.ndarray, "D ... k k"]
) -> Float[np.ndarray, "D ... n"]:
    """x_i' M_j x_i for each row i and part j, where M_j is symmetric."""
    k, (a, b), forms = len(x), _triangle(len(x)), np.empty((len(matrices), *x.shape[1:]))
    halves = np.moveaxis(matrices[..., a, b] * (2 - (a == b)), 0, -2)
    for rows in runs(x.shape[-1], min(len(a), k * len(matrices)), least=k):
        if _is_paired(k, len(matrices)):
            forms[..., rows] = combine(halves, _pairs(x[..., rows]))
        else:
            forms[..., rows] = np.einsum("kd...,k...->d...", combine(matrices, x[:, None, ..., rows]), x[..., rows])
    return forms


def inverse_root(grams: Float[np.ndarray, "... k k"], size: float = 0.0) -> Float[np.ndarray, "... k k"]:
    """The symmetric root of the generalized inverse. An eigenvalue far below the largest, or `size`, counts as 0."""
    values, vectors = np.linalg.eigh(grams)
    seen = values > 1e-12 * np.maximum(np.abs(values[..., -1:]), size)
    return (vectors * (seen / np.sqrt(np.where(seen, values, 1)))[..., None, :]) @ vectors.mT


def largest_eigenpairs(matrix: Float[np.ndarray, "... m m"], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` eigenvalues of a symmetric matrix, the largest first, and their vectors."""
    size = matrix.shape[-1]
    if matrix.ndim == 2 and size > 4 * count:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1), check_finite=False)
    else:
        values, vectors = np.linalg.eigh(matrix)
    return values[..., ::-1][..., :count], vectors[..., ::-1][..., :count]


def matrix_root(matrix: Float[np.ndarray, "... m m"]) -> Float[np.ndarray, "... m m"]:
    """Rows whose outer products sum to the positive part of a symmetric matrix."""
    scale = unit_scale(matrix)[..., None, :]
    values, vectors = np.linalg.eigh(matrix / scale / scale.mT)
    return vectors.mT * scale * np.sqrt(np.where(values > 1e-14 * values[..., -1:], values, 0))[..., None]


def unit_scale(matrix: np.ndarray) -> np.ndarray:
    """What brings a matrix to a unit diagonal, so that small parts keep their precision."""
    diagonal = np.abs(np.diagonal(matrix, axis1=-2, axis2=-1))
    return np.sqrt(np.where(diagonal > 0, diagonal, 1))


def stacked_rows(pieces: Sequence[np.ndarray]) -> tuple[np.ndarray, list[slice]]:
    """Arrays one above the other, and where each lies."""
    stops = np.cumsum([len(piece) for piece in pieces]).tolist()
    return np.concatenate(pieces), [slice(stop - len(piece), stop) for piece, stop in zip(pieces, stops, strict=True)]


def squared(rows: Float[np.ndarray, "R ..."]) -> np.ndarray:
    """The sum of squares over the first axis."""
    return np.einsum("r...,r...->...", rows, rows)


def summed(matrix: "csc_array", cells: Float[np.ndarray, "... n"]) -> Float[np.ndarray, "... G"]:
    """A sparse matrix times the last axis."""
    flat = cells.reshape(-1, cells.shape[-1])
    found = np.array([matrix @ row for row in flat]) if len(flat) * 2000 < flat.shape[1] else (matrix @ flat.T).T
    return found.reshape(*cells.shape[:-1], matrix.shape[0])


def membership(units: np.ndarray, values: np.ndarray | float = 1.0) -> "csc_array":
    """A sparse matrix of units x rows, with `values` where a row belongs to the unit."""
    from scipy import sparse  # here, because it takes a tenth of a second to import

    entries, starts = np.broadcast_to(values, units.shape), np.arange(0, units.size + 1, units.size // units.shape[-1])
    shape = (units.max(initial=0) + 1, units.shape[-1])
    return sparse.csc_array((entries.T.ravel().astype(float, copy=False), units.T.ravel(), starts), shape=shape)


_triangle = functools.lru_cache(8)(np.triu_indices)


def _is_paired(k: int, parts: int) -> bool:
    """Whether the products of pairs of columns are fewer than those of columns and parts, and few enough for cache."""
    return k < min(2 * parts - 1, 128)


def _pairs(x: np.ndarray) -> np.ndarray:
    """The products of the columns, in the order of the upper triangle."""
    pairs, start = np.empty((len(x) * (len(x) + 1) // 2, *x.shape[1:])), 0
    for i, column in enumerate(x):
        np.multiply(column, x[i:], out=pairs[start : (start := start + len(x) - i)])
    return pairs
