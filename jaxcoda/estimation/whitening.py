"""Whitening a design by its QR factorization, so that the solver never meets its scale or near-collinearity."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.special import Values

COLLINEAR = 1e-9
"""Below this ratio of singular values, after centering and scaling, a design counts as collinear. Shares that were
read from a file sum to 1 only to the digits saved, so the threshold lies well above rounding error."""


class Whitening(NamedTuple):
    """z = to_raw' x has orthonormal rows under the weights, and coefficients c of z are `to_raw @ c` for x.

    Where the design is `collinear`, `null` is a combination of its standardized columns that (nearly) vanishes.
    """

    to_raw: Float[np.ndarray, "... c k"]
    collinear: Bool[np.ndarray, "..."]
    null: Float[np.ndarray, "... c"]


def whiten(
    x: Float[np.ndarray, "... c n"],
    weights: Float[np.ndarray, "... n"],
    basis: Float[np.ndarray, "c k"],
    intercept: bool,
) -> Whitening:
    """Overwrite the first k rows of `x` with the whitened design. Memory beyond `x` does not grow with n.

    Args:
        x: The design. With `intercept`, its first row is all ones, and stays so.
        weights: Weights that sum to 1.
        basis: An orthonormal basis of the coefficients allowed.
        intercept: Whether the other columns may be centered.
    """
    k = basis.shape[1]
    mean = (x @ weights[..., None]) * intercept
    mean[..., 0, :] = 0
    root = np.sqrt(weights)[..., None, :]
    # Scaling by a power of two is exact, and keeps squares from overflowing or underflowing in any units.
    size = np.maximum(x.max(axis=-1), -x.min(axis=-1))[..., None]
    unit = np.ldexp(1.0, np.frexp(np.max((np.abs(basis) > 0) * size, axis=-2))[1])
    scaled = basis / unit[..., None, :]

    def weighted_blocks() -> Iterator[np.ndarray]:
        return ((scaled.mT @ (x[..., rows] - mean)) * root[..., rows] for rows in row_blocks(x))

    gram = sum(block @ block.mT for block in weighted_blocks())
    spread = np.sqrt(np.diagonal(gram, axis1=-2, axis2=-1))
    constant = spread <= 1e-11
    spread = np.where(constant, np.inf, spread)
    correlation = gram / spread[..., :, None] / spread[..., None, :]
    if np.all(np.linalg.eigvalsh(correlation)[..., 0] > 1e-4):
        # Far from collinear, Cholesky gives the same R at a fraction of the cost.
        r: Values = np.linalg.cholesky(correlation).mT
        collinear, null = np.zeros(x.shape[:-2], bool), np.zeros(x.shape[:-1])
    else:
        r = np.zeros((*x.shape[:-2], k, k))
        for block in weighted_blocks():
            r = np.linalg.qr(np.concatenate([r, block.mT / spread[..., None, :]], axis=-2), mode="r")
        _, singular, vectors = np.linalg.svd(r)
        collinear, null = ~(singular[..., -1] > COLLINEAR * singular[..., 0]), vectors[..., -1, :] @ basis.T
        r = np.where(collinear[..., None, None], np.eye(k), r)
        r = r * np.sign(np.diagonal(r, axis1=-2, axis2=-1))[..., None]
    to_raw = (scaled / spread[..., None, :]) @ np.linalg.inv(r)
    for rows in row_blocks(x):
        x[..., :k, rows] = to_raw.mT @ (x[..., rows] - mean)
    to_raw[..., 0, :] -= (mean.mT @ to_raw)[..., 0, :]
    return Whitening(to_raw, collinear, null)


def row_blocks(x: np.ndarray) -> Iterator[slice]:
    """Runs of the last axis that stay in cache."""
    step = max(4 * x.shape[-2], (1 << 15) // x.shape[-2])
    return (slice(start, start + step) for start in range(0, x.shape[-1], step))
