"""Weighted least squares on the host, on whitened columns and on absorbed factors, without a dummy matrix."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.design.matrix import Design
from jaxcoda.errors import DataError


@dataclass(frozen=True, eq=False)
class Factors:
    """Each row's level in each absorbed factor, of which there may be none. Effects are listed factor by factor."""

    codes: Int[np.ndarray, "F n"]
    sizes: tuple[int, ...]
    labels: tuple[str, ...] = ()

    def split(self, effects: Float[np.ndarray, "... L"]) -> list[np.ndarray]:
        return np.split(effects, np.cumsum(self.sizes), axis=-1)[:-1]

    def only(self, factor: int) -> "Factors":
        return Factors(self.codes[factor, None], (self.sizes[factor],))

    def demean(self, values: Float[np.ndarray, "m n"], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the factors leave of each row of `values`, and the effects that they take."""
        if not self.sizes or not len(values):
            return values, np.zeros((len(values), sum(self.sizes)))
        from scipy.sparse.linalg import LinearOperator, cg  # here, because it takes a tenth of a second to import

        mass = self._sums(weights)
        scale = np.divide(1, np.sqrt(mass), out=np.zeros_like(mass), where=mass > 0)
        gram = LinearOperator(2 * mass.shape, lambda a: scale * self._sums(weights * self._at(scale * a)), dtype=float)
        effects = np.empty((len(values), len(mass)))
        for row, found in zip(values, effects, strict=True):
            size = np.abs(row).max() or 1.0
            floor = 1e-13 * np.sqrt((row / size) ** 2 @ weights)
            solution, unsolved = cg(gram, scale * self._sums(weights * row / size), rtol=0, atol=floor, maxiter=20_000)
            if unsolved:
                raise DataError("The absorbed factors are linked by too few rows to be told apart. Absorb fewer.")
            found[:] = size * scale * solution
        return values - np.array([self._at(found) for found in effects]), effects

    def _sums(self, row: np.ndarray) -> np.ndarray:
        return np.concatenate([np.bincount(c, row, size) for c, size in zip(self.codes, self.sizes, strict=True)])

    def _at(self, effects: np.ndarray) -> Any:
        return sum(own.take(codes) for own, codes in zip(self.split(effects), self.codes, strict=True))


class Projected(NamedTuple):
    """values = residuals + coef @ x + the effects at each row's levels."""

    residuals: Float[np.ndarray, "m n"]
    coef: Float[np.ndarray, "m k"]
    effects: Float[np.ndarray, "m L"]


class Projection:
    """The projection on whitened columns `x` and the factors, among rows of the given weights.

    Attributes:
        null: An orthonormal basis of the coefficients that those rows do not determine.
    """

    def __init__(self, x: Float[np.ndarray, "k n"], factors: Factors, weights: Float[np.ndarray, " n"]) -> None:
        self._factors, self._weights = factors, weights
        self._x, self._effects = factors.demean(x, weights)
        values, vectors = np.linalg.eigh((self._x * weights) @ self._x.T)
        seen = values > 1e-12
        self.null, self._inverse = vectors[:, ~seen], (vectors[:, seen] / values[seen]) @ vectors[:, seen].T

    def __call__(self, values: Float[np.ndarray, "m n"]) -> Projected:
        values, effects = self._factors.demean(values, self._weights)
        coef = (values * self._weights) @ self._x.T @ self._inverse
        return Projected(values - coef @ self._x, coef, effects - coef @ self._effects)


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
