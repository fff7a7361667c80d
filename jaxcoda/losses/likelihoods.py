"""Likelihoods with a mean and a precision: Dirichlet and its zero-adjusted form (Alenazi, section 2.3), and counts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.errors import DataError
from jaxcoda.losses import functions
from jaxcoda.losses.base import DRAWS, MIXED_NOISE, Fitted, Loss, NewRows, simulated
from jaxcoda.losses.expansion import Cells, Expansion, elementwise, through_softmax, weighted_cells
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import is_whole, log_gamma, log_gamma_exp, softmax

Draw = Callable[[np.random.Generator, int], np.ndarray]
"""Gives parts x `DRAWS` for the new row at a position."""


@dataclass(frozen=True)
class Dirichlet(Loss):
    """Maximum likelihood under the Dirichlet distribution, with a logit mean and a log-linear precision.

    Attributes:
        precision: The right-hand side of a formula for log phi. The default is one constant.
    """

    precision: str = "1"
    name = "dirichlet"
    fused: ClassVar[bool] = True
    bounded: ClassVar[bool] = False
    classical: ClassVar[bool] = True
    needs_positive: ClassVar[bool] = True

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        return functions.dirichlet(row.y, fitted, dispersion[0])

    def cells(self, rows: Rows, log_alpha: Cells) -> tuple[Cells, ...]:
        """Each part's term of the loss, with its derivatives in log alpha = log m + log phi."""
        return weighted_cells(functions.dirichlet_cell, rows.y, log_alpha, rows)

    def row_term(self, rows: Rows, log_precision: Array) -> Array:
        return -log_gamma_exp(log_precision)

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        log_shares, shares, _ = softmax(logits, rows.available)
        log_precision = jnp.where(rows.weights > 0, dispersion, 0)
        # Without the barrier, XLA computes the gamma functions again for each use.
        values, first, second = jax.lax.optimization_barrier(self.cells(rows, log_shares + log_precision))
        own, slope, bend = (rows.weights * a for a in elementwise(partial(self.row_term, rows), log_precision))
        total = jnp.sum(second, axis=0)
        expansion = through_softmax(shares, first, second)._replace(
            dispersion=jnp.sum(first, axis=0) + slope, cross=second - total * shares, corner=total + bend
        )
        return jnp.sum(values) + jnp.sum(own), expansion

    def start_dispersion(self, rows: Rows, fitted: Cells) -> Array:
        """For large phi, 2 phi KL(m, y) is chi-squared on D - 1 degrees of freedom."""
        shares = jnp.exp(fitted)
        divergence = jnp.sum(shares * (jnp.where(shares > 0, fitted, 0) - functions.safe_log(rows.y)), axis=0)
        freedom = (jnp.sum(shares > 0, axis=0) - 1) @ rows.weights
        return jnp.full((1, len(rows.weights)), jnp.log(freedom / (2 * jnp.maximum(divergence @ rows.weights, 1e-12))))

    def information(self, fit: Fitted) -> np.ndarray:
        return np.isfinite(fit.fitted) + np.exp(fit.fitted + fit.dispersion)

    def noise_power(self, fit: Fitted) -> float:
        return MIXED_NOISE

    def likelihood(self, fit: Fitted) -> tuple[float, int]:
        return -fit.objective, 0

    def quantiles(self, fit: Fitted, new: NewRows, tails: np.ndarray) -> np.ndarray:
        """Each part's share has a beta distribution."""
        from scipy import special  # here, because it takes a tenth of a second to import

        return special.betaincinv(*_beta(fit, new.shares, new.precision), np.reshape(tails, (2, 1, 1)))


@dataclass(frozen=True)
class ZADR(Dirichlet, keeps_shortcuts=True):
    """Zero-adjusted Dirichlet regression: the Dirichlet on each row's non-zero parts, times its pattern's frequency.

    Attributes:
        precision: The right-hand side of a formula for log phi. The default is one constant.
    """

    name = "zadr"
    needs_positive: ClassVar[bool] = False

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        return functions.zadr(row.y, fitted, dispersion[0])

    def offered(self, rows: Rows) -> Any:
        return rows.y > 0

    def check(self, rows: Rows) -> None:
        if not np.any((np.sum(rows.y > 0, axis=-2) > 1) & (rows.weights > 0)):
            raise DataError("Every row has a single non-zero part, which tells ZADR nothing. Use method='kl'.")

    def reported(self, objective: Array, rows: Rows, fitted: Cells) -> Array:
        """Adds the entropy of the weighted frequencies of the zero patterns."""
        D, n = rows.y.shape
        bits = jnp.pad(rows.y > 0, ((0, -D % 30), (0, 0))).reshape(-1, 30, n)
        words = jnp.sum(bits << np.arange(30, dtype=np.int32)[:, None], axis=1, dtype=jnp.int32)
        order = jnp.lexsort(words)
        changes = jnp.any(words[:, order] != jnp.roll(words[:, order], 1, axis=1), axis=0).at[0].set(False)
        frequency = jnp.zeros(n).at[jnp.cumsum(changes)].add(rows.weights[order])
        return objective - frequency @ functions.safe_log(frequency)

    def likelihood(self, fit: Fitted) -> tuple[float, int]:
        return -fit.objective, np.unique(fit.rows.y > 0, axis=1).shape[1] - 1

    def quantiles(self, fit: Fitted, new: NewRows, tails: np.ndarray) -> np.ndarray:
        present = np.random.default_rng(1).choice(fit.rows.y > 0, DRAWS, p=fit.rows.weights, axis=1)

        def draw(rng: np.random.Generator, row: int) -> np.ndarray:
            kept = new.shares[:, row, None] * present
            kept = np.where(kept.any(axis=0), kept, new.shares[:, row, None])
            return rng.beta(*_beta(fit, kept / kept.sum(axis=0), new.precision[row])) * (kept > 0)

        return _seeded(draw, len(new.shares), np.arange(len(new.totals)), tails)


@dataclass(frozen=True)
class DirichletMultinomial(Dirichlet, keeps_shortcuts=True):
    """Maximum likelihood for counts, given each row's total: a shallow row counts for less, and zeros need no rule.

    Attributes:
        precision: The right-hand side of a formula for log phi. The default is one constant.
    """

    name = "dirichlet_multinomial"
    needs_positive: ClassVar[bool] = False

    @property
    def reads_totals(self) -> bool:
        return True

    @property
    def limit(self) -> Loss:
        return InfinitePrecision()

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        return functions.dirichlet_multinomial(_counts(row), fitted, dispersion[0])

    def cells(self, rows: Rows, log_alpha: Cells) -> tuple[Cells, ...]:
        return weighted_cells(functions.count_cell, _counts(rows), log_alpha, rows)

    def row_term(self, rows: Rows, log_precision: Array) -> Array:
        return -functions.count_cell(rows.totals, log_precision)

    def check(self, rows: Rows) -> None:
        _check_counts(self.name, rows)

    def start_dispersion(self, rows: Rows, fitted: Cells) -> Array:
        """For each degree of freedom, 2 KL(y, m) is about 1 / total + 1 / phi."""
        divergence = 2 * functions.kl(rows.y.T, fitted.T) @ rows.weights
        freedom = jnp.maximum(jnp.sum(rows.y > 0, axis=0) - 1, 1) @ rows.weights
        sampling = (1 / rows.totals) @ rows.weights
        return jnp.full((1, len(rows.weights)), -jnp.log(jnp.maximum(divergence / freedom - sampling, sampling / 10)))

    def information(self, fit: Fitted) -> np.ndarray:
        """A cell says about alpha / (1 + phi / total) where alpha is large, and little but "present" elsewhere."""
        alpha, present = np.exp(fit.fitted + fit.dispersion), fit.rows.y > 0
        return alpha / (1 + np.exp(fit.dispersion) / fit.rows.totals) + present / (2 + 2 * alpha)

    def quantiles(self, fit: Fitted, new: NewRows, tails: np.ndarray) -> np.ndarray:
        """Each part's count is beta-binomial. Its probabilities are summed where that costs less than drawing."""
        a, b = _beta(fit, new.shares, new.precision)
        exact = (new.totals > 0) & (new.totals <= 4 * DRAWS)
        bounds = _of_counts(fit, lambda rng, i: rng.beta(a[:, [i]], b[:, [i]], (len(a), DRAWS)), new, ~exact, tails)
        for i in np.flatnonzero(exact):
            bounds[..., i] = _beta_binomial(round(new.totals[i]), a[:, [i]], b[:, [i]], tails)
        return bounds


@dataclass(frozen=True)
class Multinomial(Loss):
    """Maximum likelihood for counts of independent cases: KL weighted by each row's total."""

    name = "multinomial"
    fits_amounts: ClassVar[bool] = True
    correction = "pairwise"
    fused: ClassVar[bool] = True
    bounded: ClassVar[bool] = False
    classical: ClassVar[bool] = True

    @property
    def reads_totals(self) -> bool:
        return True

    def dispersion(self, rows: Rows) -> None:
        return None

    def check(self, rows: Rows) -> None:
        _check_counts(self.name, rows)

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        return functions.sum_cells(_multinomial_cell, _counts(row), fitted) - log_gamma(row.totals + 1)

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        log_shares, shares, _ = softmax(logits, rows.available)
        values, first, second = weighted_cells(_multinomial_cell, _counts(rows), log_shares, rows)
        return jnp.sum(values) - log_gamma(rows.totals + 1) @ rows.weights, through_softmax(shares, first, second)

    def information(self, fit: Fitted) -> np.ndarray:
        return super().information(fit) * fit.rows.totals

    def noise_power(self, fit: Fitted) -> float:
        return MIXED_NOISE

    def likelihood(self, fit: Fitted) -> tuple[float, int]:
        return -fit.objective, 0

    def quantiles(self, fit: Fitted, new: NewRows, tails: np.ndarray) -> np.ndarray:
        """Each part's count is binomial."""
        from scipy import special  # here, because it takes a tenth of a second to import

        known, levels = new.totals > 0, np.reshape(tails, (2, 1, 1))
        bounds = _of_counts(fit, lambda _, row: new.shares[:, [row]], new, ~known, tails)
        totals, chances = new.totals[known].round(), np.minimum(new.shares[:, known], 1)
        counts = np.where((1 - chances) ** totals >= levels, 0, np.ceil(special.bdtrik(levels, totals, chances)))
        bounds[..., known] = counts / totals
        return bounds


@dataclass(frozen=True)
class InfinitePrecision(Multinomial):
    """The limit of the Dirichlet-multinomial, whose precision was estimated and so counts as a parameter."""

    def likelihood(self, fit: Fitted) -> tuple[float, int]:
        return -fit.objective, 1


def _check_counts(name: str, rows: Rows) -> None:
    if np.any(~is_whole(rows.y * rows.totals[..., None, :]) & (rows.weights[..., None, :] > 0)):
        raise DataError(
            f"Method {name!r} takes counts, and the response is not in whole numbers. Give the raw counts, or "
            "use method='kl' for shares and amounts."
        )


def _counts(rows: Rows) -> Array:
    return jnp.round(rows.y * rows.totals)


def _multinomial_cell(count: Array, log_m: Array) -> Array:
    return log_gamma(count + 1) - count * log_m


def _beta(fit: Fitted, shares: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each share's beta parameters. The precision loses what fitting the mean has added to it."""
    precision = precision * (1 - fit.columns / len(fit.rows.weights))
    return np.maximum(shares * precision, 1e-300), np.maximum((1 - shares) * precision, 1e-300)


def _beta_binomial(total: int, a: np.ndarray, b: np.ndarray, tails: np.ndarray) -> Float[np.ndarray, "2 D"]:
    """Quantiles of the share of a count, from the ratios of its successive probabilities."""
    k, logs = np.arange(total), np.zeros((len(a), total + 1))
    logs[:, 1:] = np.cumsum(np.log((a + k) / (k + 1)) - np.log((b + k) / (k + 1))[:, ::-1], axis=1)
    below = np.cumsum(np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -100)), axis=1)
    return np.sum(below < np.reshape(tails, (2, 1, 1)) * below[:, -1:], axis=-1) / total


def _seeded(draw: Draw, parts: int, rows: np.ndarray, tails: np.ndarray) -> Float[np.ndarray, "2 D m"]:
    """Simulated quantiles of some rows. Each starts from the same seed, so that no other row matters to it."""

    def draws(run: slice) -> np.ndarray:
        return np.stack([draw(np.random.default_rng(0), row) for row in rows[run]], axis=1)

    return simulated(draws, (parts, len(rows)), tails) if len(rows) else np.zeros((2, parts, 0))


def _of_counts(fit: Fitted, chances: Draw, new: NewRows, rows: np.ndarray, tails: np.ndarray) -> np.ndarray:
    """Quantiles of the shares of new counts, filled in for a mask of `rows`. An unknown total is a fitted row's."""
    usual = np.random.default_rng(1).choice(fit.rows.totals, DRAWS, p=fit.rows.weights)

    def draw(rng: np.random.Generator, row: int) -> np.ndarray:
        totals = np.where(new.totals[row] > 0, new.totals[row], usual).round().astype(int)
        return rng.binomial(totals, np.minimum(chances(rng, row), 1)) / totals

    bounds = np.zeros((2, *new.shares.shape))
    bounds[..., rows] = _seeded(draw, len(new.shares), np.flatnonzero(rows), tails)
    return bounds
