"""A multivariate normal regression whose responses are left-censored: its fit, and draws of the hidden values.

Here `z` holds each recorded value, and each hidden value's limit. Rows lie on the last axis.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

Cells = Float[np.ndarray, "K n"]
Hidden = Bool[np.ndarray, "K n"]

_TOLERANCE = 1e-4
"""In residual standard deviations."""
_MAX_STEPS = 1000
_SWEEPS = 25


class Normal(NamedTuple):
    """The mean and the covariance of a composition's logarithms."""

    mean: Float[np.ndarray, " D"]
    covariance: Float[np.ndarray, "D D"]

    def expected(self, z: Cells, hidden: Hidden) -> Cells:
        """Each hidden value's mean, given its own row."""
        own, covariance = hidden.any(axis=1), self.covariance
        slopes = covariance[np.ix_(own, ~own)] @ np.linalg.pinv(covariance[np.ix_(~own, ~own)], 1e-12, hermitian=True)
        mean = self.mean[own, None] + slopes @ (z - self.mean[:, None])[~own]
        residual = covariance[np.ix_(own, own)] - slopes @ covariance[np.ix_(~own, own)]
        propagation, filled = _Propagation(z[own], hidden[own]), z.copy()
        for _ in range(_SWEEPS):
            last, filled[own] = filled[own], propagation.sweep(mean, residual + 1e-10 * np.eye(len(residual)))[0]
            if np.abs(filled[own] - last).max() < 1e-8:
                break
        return filled


@dataclass(frozen=True, eq=False)
class Tobit:
    """The regression at its maximum likelihood.

    Attributes:
        z: The values and the limits.
        hidden: Which are limits.
        basis: Orthonormal columns that span the predictors.
        expected: `z` with the hidden values' conditional means.
        spread: The sum over rows of their conditional covariances.
        variances: The residual variances.
        steps: How many steps EM took.
    """

    z: Cells
    hidden: Hidden
    basis: Float[np.ndarray, "n p"]
    expected: Cells
    spread: Float[np.ndarray, "K K"]
    variances: Float[np.ndarray, " K"]
    steps: int

    @classmethod
    def fit(cls, z: Cells, hidden: Hidden, basis: Float[np.ndarray, "n p"]) -> "Tobit":
        """By EM, with one more row of uncorrelated residuals, which keeps the covariance regular (Schafer 1997)."""
        propagation, filled, spread = _Propagation(z, hidden), z, np.diag(hidden.sum(axis=1) * z.var(axis=1))
        for step in range(1, _MAX_STEPS + 1):  # noqa: B007
            mean = filled @ basis @ basis.T
            squares = (filled - mean) @ (filled - mean).T + spread
            variances = np.diag(squares) / len(basis) + 1e-12
            last, (filled, spread) = filled, propagation.sweep(mean, (squares + np.diag(variances)) / (len(basis) + 1))
            if np.all(np.abs(filled - last).max(axis=1) <= _TOLERANCE * np.sqrt(variances)):
                break
        return cls(z, hidden, basis, filled, spread, variances, step)

    def draw(self, count: int, seed: int, clusters: Int[np.ndarray, " n"] | None) -> Float[np.ndarray, "count K n"]:
        """Completions from the posterior, by data augmentation (Tanner and Wong 1987) with a chain for each.

        A chain forgets its start at the rate at which EM converges, and so takes as many steps. Clusters get random
        intercepts, or the values drawn would be more independent than the recorded ones.
        """
        from scipy import special  # here, because it takes a tenth of a second to import

        rng, (n, p) = np.random.default_rng(seed), self.basis.shape
        # The seed orients the basis, so that the draws depend on its span alone and are the same on every machine.
        left, _, right = np.linalg.svd(self.basis.T @ rng.standard_normal((n, p)))
        basis = self.basis @ left @ right
        z, prior = np.tile(self.expected, (count, 1, 1)), np.diag(self.variances)
        shared = np.zeros_like(z)
        if clusters is not None:
            sizes, order = np.bincount(clusters), np.argsort(clusters, stable=True)

            def sums(cells: np.ndarray) -> Float[np.ndarray, "count K G"]:
                return np.add.reduceat(cells[..., order], np.cumsum(sizes) - sizes, axis=-1)

            intercepts = sums(z - z @ basis @ basis.T) / sizes
        for _ in range(max(self.steps, _SWEEPS)):
            coef = (z - shared) @ basis
            residuals = z - shared - coef @ basis.T
            precision = _wishart(rng, residuals @ residuals.mT + prior, n - p + 1)
            mean = (coef + _noise(rng, precision, p)) @ basis.T
            if clusters is not None:
                between = _wishart(rng, intercepts @ intercepts.mT + prior / sizes.mean(), len(sizes) + len(prior))
                given = between[:, None] + sizes[:, None, None] * precision[:, None]
                center = np.linalg.solve(given, (precision @ sums(z - mean)).mT[..., None])
                intercepts = (center + _noise(rng, given, 1))[..., 0].mT
                shared = intercepts[..., clusters]
            residuals = z - mean - shared
            for k, rows in enumerate(self.hidden):
                scale = precision[:, k, k, None] ** -0.5
                center = z[:, k, rows] - scale**2 * (precision[:, k, None] @ residuals[..., rows])[:, 0]
                mass = special.log_ndtr((self.z[k, rows] - center) / scale)
                drawn = center + scale * special.ndtri_exp(mass - rng.standard_exponential(mass.shape))
                residuals[:, k, rows] += drawn - z[:, k, rows]
                z[:, k, rows] = drawn
        return z


class _Propagation:
    """The moments of each row's hidden values, by expectation propagation (Cunningham, Hennig and Lacoste-Julien 2011).

    Each limit is stood in for by a normal factor. That is exact for a row with one hidden value.
    """

    def __init__(self, z: Cells, hidden: Hidden) -> None:
        self.whole, self.rows = z, np.flatnonzero(hidden.any(axis=0))
        self.z, self.hidden = z[:, self.rows], hidden[:, self.rows]
        self.precision, self.shift = np.zeros((2, *self.z.shape))

    def sweep(self, mean: Cells, covariance: Float[np.ndarray, "K K"]) -> tuple[Cells, Float[np.ndarray, "K K"]]:
        """Update each factor once. Gives `z` with the hidden values' means, and the sum of the rows' covariances."""
        from scipy import special  # here, because it takes a tenth of a second to import

        m, v = mean[:, self.rows], np.repeat(covariance[..., None], len(self.rows), axis=2)

        def move(k: int, own: np.ndarray, center: np.ndarray, variance: np.ndarray) -> None:
            """Give part k, whose variance is `own`, these moments. Keep the other parts' distribution given it."""
            slopes = v[k] / own
            m[:] += slopes * (center - m[k])
            v[:] += slopes[:, None] * (slopes * (variance - own))

        for k, hidden in enumerate(self.hidden):
            variance = 1 / (1 / v[k, k] + self.precision[k])
            center = np.where(hidden, variance * (m[k] / v[k, k] + self.shift[k]), self.z[k])
            move(k, v[k, k].copy(), center, variance * hidden)
        for k, hidden in enumerate(self.hidden):
            own = np.where(hidden, v[k, k], 1)
            precision, shift = 1 / own - self.precision[k], m[k] / own - self.shift[k]  # without this limit
            scale = precision**-0.5
            bound = (self.z[k] - shift / precision) / scale
            hazard = np.sqrt(2 / np.pi) / special.erfcx(-bound / np.sqrt(2))
            center = shift / precision - scale * hazard
            variance = np.clip(1 - hazard * (hazard + bound), 1e-6, 1) / precision
            self.precision[k], self.shift[k] = hidden * (1 / variance - precision), hidden * (center / variance - shift)
            move(k, own, np.where(hidden, center, m[k]), np.where(hidden, variance, own))
        filled = self.whole.copy()
        filled[:, self.rows] = np.where(self.hidden, np.minimum(m, self.z), self.z)
        return filled, v.sum(axis=2)


def _wishart(rng: np.random.Generator, squares: Float[np.ndarray, "M K K"], df: int) -> Float[np.ndarray, "M K K"]:
    """Precisions, given sums of squares, by Bartlett's decomposition."""
    K = squares.shape[-1]
    lower = np.tril(rng.standard_normal(squares.shape), -1)
    lower += np.eye(K) * np.sqrt(rng.chisquare(df - np.arange(K), (len(squares), 1, K)))
    root = np.linalg.solve(np.linalg.cholesky(squares).mT, lower)
    return np.asarray(root @ root.mT)


def _noise(rng: np.random.Generator, precision: Float[np.ndarray, "... K K"], columns: int) -> np.ndarray:
    """Independent normal columns of this precision."""
    return np.linalg.solve(np.linalg.cholesky(precision).mT, rng.standard_normal((*precision.shape[:-1], columns)))
