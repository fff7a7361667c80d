"""The pooled model of the noise, which stands in for what a unit's own residuals cannot show."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.inference.algebra import gram, largest_eigenpairs
from jaxcoda.inference.leverage import MAX_RANK, Cells, Codes, Hat
from jaxcoda.inference.linearization import Linearization
from jaxcoda.inference.persistence import Persistence, find_periods

NOTABLE = 0.02
"""The pooled model is left out unless a unit's leverage, or a fifth of it times the excess kurtosis, is this large.

Below it, the borrowed variance is under 0.04% of the whole, and the floor at most a fifth of the pooled variance.
"""

ByEquation = Float[np.ndarray, "D 1"]


class Variances(NamedTuple):
    """Each equation's variance of the noise of one `row`, and of that `common` to a cluster."""

    row: ByEquation
    common: ByEquation


class Pooled:
    """A cell's score is `scale` times the sum of two noises: its row's, and one common to its cluster.

    The scale is the row's weight times the cell's information to the loss's `noise_power`, for a fit's `mean`.
    If one of the `factors` holds the clusters' periods, the rows' noise may persist across them.
    """

    def __init__(
        self,
        hat: Hat,
        scores: Cells,
        row_weights: Cells,
        mean: Linearization | None = None,
        factors: Sequence[Codes] = (),
    ) -> None:
        self.hat, self.scores, self.row_weights, self.mean, self.factors = hat, scores, row_weights, mean, factors

    @functools.cached_property
    def scale(self) -> Cells:
        if self.mean is None:
            return self.row_weights * (self.hat.weights > 0)
        return self.row_weights * (self.hat.weights / (self.row_weights + 1e-300)) ** self._power

    @functools.cached_property
    def notable(self) -> Bool[np.ndarray, "... 1"]:
        """Whether the pooled model can matter to a quantity that does not read a factor within the clusters.

        Each fit of a stack has its own answer, in which its padding does not count.
        """
        hat, leverage = self.hat, self.hat.traces.max(axis=-1, keepdims=True)
        if (leverage > NOTABLE).all():
            return leverage > NOTABLE
        squares, units = hat.sums(self.scores**2), np.count_nonzero(hat.sums(self.row_weights), -1, keepdims=True)
        kurtosis = units / _effective_count(squares).min(0, where=squares.any(axis=-1, keepdims=True), initial=np.inf)
        return (leverage > NOTABLE) | (leverage * (kurtosis - 3) > 5 * NOTABLE)

    @property
    def heaviest(self) -> np.ndarray:
        """The largest excess kurtosis of any equation."""
        return self._tails[0].max(axis=0)

    @property
    def kurtosis(self) -> float:
        """The mean excess kurtosis of the equations."""
        return float(self._tails[0].mean())

    def typical(self) -> Cells:
        """Scores of the size that this model expects, with random signs."""
        rng, (row, common), units = np.random.default_rng(0), self.variances, self.hat.units
        signs = 2.0 * rng.integers(2, size=self.scores.shape) - 1
        shared = 0 if units is None else 2.0 * rng.integers(2, size=(len(signs), units.max() + 1))[:, units] - 1
        return self.scale * (np.sqrt(row) * signs + np.sqrt(common) * shared)

    def of_coefficients(self, columns: Float[np.ndarray, "q n"]) -> Float[np.ndarray, "D G"]:
        """About each unit's variance in each part's clr coefficients of orthonormal columns, up to one factor."""
        hat, (row, common), squares = self.hat, self.variances, np.sum(columns**2, axis=0)
        mass = (hat.weights @ squares)[:, None]
        moves = self.scale / np.where(mass > 0, mass, np.inf)
        noise = row * hat.sums(squares * moves**2)
        if hat.units is not None:
            noise += common * sum(hat.sums(column * moves) ** 2 for column in columns)
        D = len(noise)
        return noise if D == 1 else noise * (1 - 2 / D) + noise.sum(axis=0) / D**2

    def squared_skewness(self, columns: Float[np.ndarray, "q n"]) -> float:
        """About that of those coefficients: the design's times the residuals'. Two equal groups have none."""
        x = self.hat.sums(weighted := columns * self.row_weights)
        x = x * np.sqrt(len(x) / max(np.vdot(x, x), np.vdot(weighted, weighted)))
        return float(np.mean((x @ np.sum(x**2, axis=0)) ** 2) * np.mean(self._skewness**2) * x.shape[-1])

    @functools.cached_property
    def df(self) -> ByEquation:
        """Satterthwaite's degrees of freedom of each equation's variances: the units less 1, or fewer by its tails."""
        excess_kurtosis, units = self._tails
        return 1 / (1 / np.maximum(units - 1, 1) + excess_kurtosis / (2 * units))

    @functools.cached_property
    def variances(self) -> Variances:
        """By the method of moments, with the cells weighted as in the hat."""
        hat, weights = self.hat, self._weights
        squares = _total(self._residuals**2)
        one_cell, residual_df = _total(weights**2), _total(weights * self.left)
        # An equation whose cells are all fitted exactly is taken to be as noisy as the typical one.
        missing = np.maximum(one_cell - residual_df, 0)
        typical = np.median(squares / (residual_df + missing), axis=0)
        row = (squares + missing * typical) / (residual_df + missing)
        if hat.units is None:
            return Variances(row, np.zeros_like(row))

        # A one-way analysis of variance, in which the fit has taken up part of each cluster's mean.
        mass = hat.sums(weights) + 1e-300
        between = _total(mass * (hat.sums(self.scores) / (hat.sums(self.scale) + 1e-300)) ** 2)
        mean_left = np.maximum(1 - hat.sums(hat(weights)) / mass, 0)
        between_df = _total(mean_left * hat.sums(weights**2) / mass)
        # One more cell as noisy as the whole keeps a part that few cells hold from seeming steady within a cluster.
        within = np.maximum(squares - between, 0) + one_cell * row
        row = within / (np.maximum(residual_df - between_df, 0) + one_cell)
        return Variances(row, np.maximum(between - row * between_df, 0) / (_total(mean_left * mass) + 0.1 * one_cell))

    def persisting(self, cells: Cells) -> Cells:
        """The cells times a symmetric root of the correlation of the rows' noise."""
        return cells if self._persistence is None else self._persistence(cells)

    @functools.cached_property
    def _persistence(self) -> Persistence | None:
        if (units := self.hat.units) is None or (periods := find_periods(self.factors, units)) is None:
            return None
        return Persistence.of(self.scores / (self.scale * np.sqrt(self.variances.row) + 1e-300), units, periods)

    @functools.cached_property
    def correlation(self) -> Float[np.ndarray, "D r"]:
        """A root of the correlation across equations, with its largest components first."""
        e, few = self._standardized, len(self.scores) <= self.scores.shape[-1]
        values, vectors = largest_eigenpairs(gram(e, e) if few else gram(e.T, e.T), MAX_RANK)
        root = vectors * np.sqrt(np.abs(values[..., None, :])) if few else np.moveaxis(e, 0, -2) @ vectors
        return _unit_rows(np.moveaxis(root, -2, 0))

    @functools.cached_property
    def whole_correlation(self) -> Float[np.ndarray, "D r"]:
        """The same, with every component."""
        return self.correlation if len(self.scores) <= MAX_RANK else _unit_rows(self._standardized)

    @property
    def tail_weighted(self) -> Float[np.ndarray, "D r"]:
        """`correlation`, with each equation's variance divided by the root of its degrees of freedom."""
        return self.correlation * self.df**-0.25

    @functools.cached_property
    def _power(self) -> np.ndarray | float:
        return 0.0 if self.mean is None else self.mean.loss.noise_power(self.mean.fit)

    @functools.cached_property
    def _weights(self) -> Cells:
        return self.hat.weights / _total(self.hat.weights)

    @functools.cached_property
    def _residuals(self) -> Cells:
        return self.scores * (np.sqrt(self._weights) / (self.scale + 1e-300))

    @property
    def _standardized(self) -> Cells:
        return self._residuals * _total(self._residuals**2) ** -0.5

    @functools.cached_property
    def left(self) -> Cells:
        """How much of its noise each cell's residual shows."""
        return np.maximum(1 - self.hat.diagonal, 0) * (self.hat.weights > 0)

    @functools.cached_property
    def _sizes(self) -> np.ndarray | int:
        """How many cells each unit has in each equation; at least 1."""
        return 1 if self.hat.units is None else np.maximum(self.hat.sums(1.0 * (self.hat.weights > 0)), 1)

    @functools.cached_property
    def _tails(self) -> tuple[ByEquation, ByEquation]:
        """The excess kurtosis of the units' residuals, and how many units show any.

        A tail value raises its own group's fitted scale, and hides behind it. So the residuals count both as they are,
        and scaled and weighted as in `variances`, whichever has the heavier tail.
        """
        hat = self.hat

        def count(values: Cells) -> ByEquation:
            return _effective_count(hat.sums(values) / self._sizes)

        inverse_weights = 1 / (self.row_weights + 1e-300)
        units = count(self.left)
        kurtosis = units / count((self.scores * inverse_weights) ** 2)
        if len(hat.weights) > 1:
            weighted = count(self.left * hat.weights * inverse_weights) / count(self._residuals**2 * inverse_weights)
            kurtosis = np.maximum(kurtosis, weighted)
        # A part that is now and then zero has a tail to miss, though its kurtosis is low. So take that of a gamma
        # variable with the same squared skewness, less the 6 / G that chance gives.
        implied = np.maximum(self._kurtosis_of_spread(), 1.5 * (units * self._skewness**2 - 6 / units))
        return np.maximum(kurtosis - 3, np.clip(implied, 0, units)), units

    @functools.cached_property
    def _skewness(self) -> ByEquation:
        """That of the sum of the units' residuals. Each counts as if its unit were of the same size as the others."""
        hat, residuals = self.hat, self.scores / (self.row_weights + 1e-300)
        squares = residuals**2
        if hat.units is not None:
            (row, common), cells = self.variances, self._sizes
            variance = cells * (1 + (cells - 1) * common / (row + common + 1e-300))
            residuals, sums = hat.sums(residuals) / np.sqrt(variance), hat.sums(squares) / variance
            squares = np.maximum(_total(residuals**2), _total(sums))  # a unit's own effect leaves its sum at 0
        z = residuals * _total(squares) ** -0.5
        return _total(z * z * z)

    def _kurtosis_of_spread(self) -> ByEquation | float:
        """The excess kurtosis that goes with the spread of an amount, which a few units are too few to show.

        An amount whose variance grows as its mean to the power P has P (2P - 1) times its squared coefficient of
        variation (Tweedie, 1984). A share of variance v has at most 1 / v - 6, as a single choice does.
        """
        if self.mean is None or not self.mean.loss.fits_amounts:
            return 0.0
        hat, fit, power = self.hat, self.mean.fit, 2 * self._power
        scores = self.scores * self.mean.unit
        squares = np.maximum(hat.sums(scores) ** 2, hat.sums(scores**2))
        kurtosis = power * (2 * power - 1) * _total(squares / (hat.sums(hat.weights) + 1e-300)) / _total(hat.weights)
        if len(self.scores) == 1:
            return kurtosis
        weights = self.row_weights * (hat.weights > 0)
        variance = _total(weights * (fit.rows.y - np.exp(fit.fitted)) ** 2) / _total(weights)
        return np.minimum(kurtosis, 1 / variance - 6)


def _unit_rows(root: np.ndarray) -> np.ndarray:
    """An equation that has no residual goes with the first component."""
    length = np.linalg.norm(root, axis=-1, keepdims=True)
    return np.where(length > 1e-8, root / np.maximum(length, 1e-8), np.arange(root.shape[-1]) == 0)


def _effective_count(sizes: np.ndarray) -> ByEquation:
    """How many equal terms would make a sum as steady as this one; at least 1."""
    shares = sizes * (1 / _total(sizes))
    squares = np.einsum("...g,...g->...", shares, shares)[..., None]
    return 1 / np.where(squares > 1e-30, squares, 1)


def _total(cells: np.ndarray) -> np.ndarray:
    return cells.sum(axis=-1, keepdims=True) + 1e-300
