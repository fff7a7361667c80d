"""The pooled model of the noise, from which a unit borrows what its own residuals cannot show."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.leverage import Cells, Hat, inverse_root, pair_numbers
from jaxcoda.covariance.record import LevelNoise
from jaxcoda.predictors import level_sums

MAX_RANK = 24
"""The most components of the correlation across parts."""

NEGLIGIBLE = 0.04
"""A unit borrows nothing up to this leverage, and in full from twice it. That leaves out under 0.3% of a variance."""


@dataclass(frozen=True, eq=False)
class Pooled:
    """A cell's slope is `scale` times the sum of two noises: its row's, and one common to its unit.

    Attributes:
        scale: Grows with the cell's information; below the mean, only with its root, as a count's noise does.
        row: The variance of the first noise in each equation.
        common: That of the second.
        df: The degrees of freedom of those variances.
        standard: The residuals, weighted and of unit length in each equation.
    """

    scale: Float[np.ndarray, "D n"]
    row: Float[np.ndarray, "D 1"]
    common: Float[np.ndarray, "D 1"]
    df: Float[np.ndarray, "D 1"]
    standard: Float[np.ndarray, "D n"]

    @classmethod
    def of(cls, hat: Hat, slopes: Cells, row_weights: np.ndarray) -> "Pooled":
        """By the method of moments, with the cells weighted as in `hat`."""
        weights = hat.weights / _total(hat.weights)
        mean = _total(hat.weights) / _total((hat.weights > 0) * row_weights)
        scale = np.sqrt(hat.weights * np.maximum(hat.weights, mean * row_weights))
        residuals = slopes / (scale + 1e-300)
        squares = hat.sums(weights * residuals**2)
        one, free = _total(weights**2), _total(weights * np.maximum(1 - hat.diagonal - hat.nested, 0))
        # An equation whose cells are all fitted exactly is taken to be as noisy as the typical one.
        missing, total = np.maximum(one - free, 0), _total(squares)
        row = (total + missing * np.median(total / (free + missing))) / (free + missing)
        common = np.zeros_like(row)
        if hat.units is not None:
            mass = hat.sums(weights) + 1e-300
            between = _total(mass * (hat.sums(slopes) / (hat.sums(scale) + 1e-300)) ** 2)
            left = np.maximum(1 - hat.sums(hat(weights)) / mass - (hat.sums(weights * (hat.nested > 0)) / mass), 0)
            shown = _total(left * hat.sums(weights**2) / mass)
            # One more cell as noisy as the whole keeps a part that few cells hold from seeming steady within a unit.
            row = (np.maximum(total - between, 0) + one * row) / (np.maximum(free - shown, 0) + one)
            common = np.maximum(between - row * shown, 0) / (_total(left * mass) + 0.1 * one)
        df = np.maximum(1 / _total((squares / total) ** 2) * (total > 1e-290), 1)
        return cls(scale, row, common, np.minimum(df, squares.shape[1]), residuals * np.sqrt(weights / total))

    @functools.cached_property
    def correlation(self) -> Float[np.ndarray, "D r"]:
        """A root of the correlation across equations, with its largest components first."""
        e = self.standard
        values, vectors = np.linalg.eigh(e @ e.T if len(e) <= e.shape[1] else e.T @ e)
        kept = np.flatnonzero(values >= 1e-10 * values[-1])[::-1][:MAX_RANK]
        root = vectors[:, kept] * np.sqrt(np.abs(values[kept])) if len(e) <= e.shape[1] else e @ vectors[:, kept]
        length = np.linalg.norm(root, axis=1, keepdims=True)
        return np.where(length > 1e-8, root / np.maximum(length, 1e-8), np.eye(1, len(kept)))

    def borrowed(self, hat: Hat) -> tuple[np.ndarray, Float[np.ndarray, "K D a"]]:
        """The rows of the units that borrow, and slopes on them along each column.

        The fit takes up the fraction h of a unit's noise, so the hat applied to pooled noise has h^2 of its variance.
        In each equation these slopes, one at a time, give a root of what that noise does to the coefficients.
        """
        taper = hat.spread(np.clip(hat.traces / NEGLIGIBLE - 1, 0, 1))
        if not len(rows := np.flatnonzero(taper)):
            return rows, np.zeros((0, len(self.row), 0))
        hat, scale = hat.among(rows) if len(rows) < len(taper) else hat, self.scale[:, rows] * taper[rows]
        columns = np.concatenate([np.broadcast_to(hat.x[:, None], (len(hat.x), *scale.shape)), hat.by_part])
        reach = hat(hat.weights * columns) * (scale / (hat.weights + 1e-300))
        noise = self.row * reach + (0 if hat.units is None else self.common * hat.spread(hat.sums(reach)))
        reach, noise = reach.transpose(1, 0, 2), noise.transpose(1, 0, 2)
        return rows, hat(scale * (inverse_root(reach @ noise.mT) @ noise).transpose(1, 0, 2))

    def across(self, slopes: Float[np.ndarray, "K D a"], doubt: bool = False) -> Iterator[Cells]:
        """Each of `slopes` under each component of the correlation. See `Freedom` for `doubt`."""
        for cells in slopes:
            for component in (self.correlation * (self.df**-0.25 if doubt else 1)).T:
                yield cells * component[:, None]

    def of_levels(
        self, hat: Hat, slopes: Cells, curvature: Cells, codes: np.ndarray, start: int, own: bool
    ) -> LevelNoise:
        """The noise of an absorbed factor's effects, by the same rule, with a unit's share of its level as leverage."""
        pairs, size = pair_numbers(codes, hat.units), codes.max() + 1
        homes, pooled, mass = codes, (self.row + self.common) * self.scale**2, hat.weights
        if pairs is not None:
            homes = np.empty(pairs.max() + 1, codes.dtype)
            homes[pairs] = codes
            slopes, mass, scale, squares = (
                level_sums(a, pairs, len(homes)).T for a in (slopes, mass, self.scale, self.scale**2)
            )
            pooled = self.row * squares + self.common * scale**2
        share = mass / (level_sums(mass, homes, size).T + 1e-300).take(homes, 1)
        variance = level_sums(own * (1 + share) * slopes**2 + share**2 * pooled, homes, size)
        spread = np.sqrt(variance) / np.maximum(level_sums(curvature, codes, size), 1e-150)
        h = 1 / np.median(np.bincount(homes))
        return LevelNoise(start, spread, self.correlation, 1 / (h * (1 - h) * (1 + h) ** 2 + h**4 / np.median(self.df)))


def _total(cells: np.ndarray) -> np.ndarray:
    return cells.sum(axis=-1, keepdims=True) + 1e-300
