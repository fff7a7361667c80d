"""Weighted least squares on the host, on whitened columns and on absorbed factors, without a dummy matrix."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.design.levels import Factors
from jaxcoda.design.matrix import Design


class Projected(NamedTuple):
    """values = residuals + coef @ x + the effects at each row's levels."""

    residuals: Float[np.ndarray, "m n"]
    coef: Float[np.ndarray, "m k"]
    effects: Float[np.ndarray, "m L"]


class Projection:
    """The projection on whitened columns `x` and the factors, among rows of the given weights.

    Attributes:
        x: The columns, less their projection on the factors.
        null: An orthonormal basis of the coefficients that those rows do not determine.
    """

    def __init__(self, x: Float[np.ndarray, "k n"], factors: Factors, weights: Float[np.ndarray, " n"]) -> None:
        self._factors, self._weights = factors, weights
        self.x, self._effects = factors.demean(x, weights)
        values, vectors = np.linalg.eigh((self.x * weights) @ self.x.T)
        seen = values > 1e-12
        self.null, self._inverse = vectors[:, ~seen], (vectors[:, seen] / values[seen]) @ vectors[:, seen].T

    def __call__(self, values: Float[np.ndarray, "m n"]) -> Projected:
        values, effects = self._factors.demean(values, self._weights)
        coef = (values * self._weights) @ self.x.T @ self._inverse
        return Projected(values - coef @ self.x, coef, effects - coef @ self._effects)

    def influences(self) -> Float[np.ndarray, "k n"]:
        """The coefficients' changes with each row's weighted value."""
        return self._inverse @ self.x

    def leverage(self) -> Float[np.ndarray, " n"]:
        """Each row's. That from several factors is taken to add up, which overstates it."""
        levels = sum(1 / (np.bincount(codes, self._weights)[codes] + 1e-300) for codes in self._factors.codes)
        return np.minimum(self._weights * (np.sum(self.x * self.influences(), axis=0) + levels), 1)


def apart_from_factors(
    x: Float[np.ndarray, "k n"], to_raw: Float[np.ndarray, "c k"], design: Design
) -> Float[np.ndarray, "m n"]:
    """A constant, and a basis of what the terms made of factors alone leave of the whitened columns `x`.

    Those terms span the coefficients at which every other raw one is 0, so the other rows of `to_raw` span the rest.
    """
    factors = {factor.expression for factor in design.categorical}
    others = to_raw[[c for block in design.blocks if not factors >= dict(block.factors).keys() for c in block.columns]]
    _, singular, basis = np.linalg.svd(others / np.abs(others).max(axis=1, keepdims=True), full_matrices=False)
    return np.vstack([np.ones(x.shape[1]), basis[singular > 1e-12] @ x])


def distinct_rows(masks: np.ndarray) -> list[np.ndarray]:
    """The positions of each set of equal rows of a boolean array."""
    found: dict[bytes, list[int]] = {}
    for position, mask in enumerate(np.packbits(masks, axis=1)):
        found.setdefault(mask.tobytes(), []).append(position)
    return list(map(np.array, found.values()))
