"""The pooled model of the noise, from which a unit borrows what its own residuals cannot show."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.algebra import combine, gram, inverse_root, largest_eigenpairs
from jaxcoda.covariance.leverage import Cells, Hat, is_nested, pair_numbers
from jaxcoda.covariance.record import LevelNoise
from jaxcoda.models import level_sums

MAX_RANK = 12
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
        residuals = slopes * (np.sqrt(weights) / (scale + 1e-300))
        squares = hat.sums(residuals**2)
        one, free = _total(weights**2), _total(weights * np.maximum(1 - hat.diagonal - hat.nested, 0))
        # An equation whose cells are all fitted exactly is taken to be as noisy as the typical one.
        missing, total = np.maximum(one - free, 0), _total(squares)
        row = (total + missing * np.median(total / (free + missing), axis=0)) / (free + missing)
        common = np.zeros_like(row)
        if hat.units is not None:
            mass = hat.sums(weights) + 1e-300
            between = _total(mass * (hat.sums(slopes) / (hat.sums(scale) + 1e-300)) ** 2)
            left = np.maximum(1 - hat.sums(hat(weights)) / mass - (hat.sums(weights * (hat.nested > 0)) / mass), 0)
            shown = _total(left * hat.sums(weights**2) / mass)
            # One more cell as noisy as the whole keeps a part that few cells hold from seeming steady within a unit.
            row = (np.maximum(total - between, 0) + one * row) / (np.maximum(free - shown, 0) + one)
            common = np.maximum(between - row * shown, 0) / (_total(left * mass) + 0.1 * one)
        squares *= 1 / total
        residuals *= total**-0.5
        df = np.where(total > 1e-290, 1 / (np.vecdot(squares, squares)[..., None] + 1e-300), 1)
        return cls(scale, row, common, df, residuals)

    @functools.cached_property
    def correlation(self) -> Float[np.ndarray, "D r"]:
        """A root of the correlation across equations, with its largest components first."""
        e, few = self.standard, len(self.standard) <= self.standard.shape[-1]
        values, vectors = largest_eigenpairs(gram(e, e) if few else gram(e.T, e.T), MAX_RANK)
        values = np.abs(values[..., None, :])
        root = np.moveaxis(vectors * np.sqrt(values) if few else np.moveaxis(e, 0, -2) @ vectors, -2, 0)
        length = np.linalg.norm(root, axis=-1, keepdims=True)
        return np.where(length > 1e-8, root / np.maximum(length, 1e-8), np.eye(root.shape[-1])[0])

    @property
    def doubted(self) -> Float[np.ndarray, "D 2r"]:
        """The components of the correlation, and then those of the doubt in `Freedom`."""
        return np.concatenate([self.correlation, self.correlation * self.df**-0.25], axis=-1)

    def borrowed(self, hat: Hat, rows: np.ndarray) -> Float[np.ndarray, "K D a"]:
        """Slopes along each column, on the `borrowing` rows.

        The fit takes up the fraction h of a unit's noise, so the hat applied to pooled noise has h^2 of its variance.
        In each equation these slopes, one at a time, give a root of what that noise does to the coefficients.
        """
        scale = self.scale[..., rows] * np.clip(hat.spread(hat.traces)[..., rows] / NEGLIGIBLE - 1, 0, 1)
        hat = hat.among(rows) if len(rows) < hat.weights.shape[-1] else hat
        columns = np.concatenate([hat.x[:, None] * hat.weights, hat.by_part * hat.weights])
        reach = hat(columns) * (scale / (hat.weights + 1e-300))
        noise = self.row * reach
        if hat.units is not None:
            noise += self.common * hat.spread(hat.sums(reach))
        return hat(scale * combine(inverse_root(gram(reach, noise)), noise))

    def of_levels(
        self, hat: Hat, slopes: Cells, curvature: Cells, codes: np.ndarray, start: int, own: bool
    ) -> list[LevelNoise]:
        """The noise of an absorbed factor's effects, by the same rule, with a unit's share of its level as leverage.

        Without `own`, only what is borrowed counts. Clusters that span levels add a noise that all levels share.
        """
        pairs, size, whole = pair_numbers(codes, hat.units), codes.max() + 1, slopes
        homes, pooled, mass = codes, (self.row + self.common) * self.scale**2, hat.weights
        if pairs is not None:
            homes = np.empty(pairs.max() + 1, codes.dtype)
            homes[pairs] = codes
            cells = (slopes, mass, self.scale, self.scale**2)
            slopes, mass, scale, squares = (level_sums(a, pairs, len(homes)).T for a in cells)
            pooled = self.row * squares + self.common * scale**2
        share = mass / (level_sums(mass, homes, size).T + 1e-300).take(homes, 1)
        bends = level_sums(curvature, codes, size)
        squares, borrowed = (1 + share) * slopes**2, level_sums(share**2 * pooled, homes, size)
        shown = level_sums(squares, homes, size) + 1e-300
        df = (
            np.minimum(
                2 / level_sums((squares / shown.T.take(homes, 1)) ** 2 + 1e-300, homes, size),
                1 / level_sums(share**2 + 1e-300, homes, size),
            )
            - 1
        )
        doubt = (shown / (shown + borrowed)) ** 2 / np.maximum(df, 1) + (borrowed / (shown + borrowed)) ** 2 / self.df.T
        variance, found = (own * shown + borrowed) / np.maximum(bends, 1e-150) ** 2 * (bends > 0), []
        if own and hat.units is not None and not is_nested(codes, hat.units):
            excess = np.sum(hat.sums(whole) ** 2, axis=1) - np.sum(slopes**2, axis=1)
            common = np.minimum(np.maximum(excess, 0) / bends.sum(axis=0) ** 2 * size / max(size - 1, 1), variance)
            variance = variance - common
            root = (np.sqrt(common)[..., None] * self.correlation).reshape(1, common.size, -1)
            found.append(LevelNoise(start, root, root * (hat.units.max() + 1) ** -0.25))
        root = np.sqrt(variance)[..., None] * self.correlation
        return [LevelNoise(start, root, root * doubt[..., None] ** 0.25), *found]


def borrowing(hat: Hat) -> np.ndarray:
    """The rows of the units whose leverage is not negligible."""
    notable = hat.spread(hat.traces > NEGLIGIBLE)
    return np.flatnonzero(notable.reshape(-1, notable.shape[-1]).any(axis=0))


def _total(cells: np.ndarray) -> np.ndarray:
    return cells.sum(axis=-1, keepdims=True) + 1e-300
