"""Dirichlet regression, and its zero-adjusted form (Alenazi, section 2.3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcoda import losses
from jaxcoda.errors import DataError
from jaxcoda.methods.base import Method, Params, Sampler
from jaxcoda.methods.divergences import rough_kl
from jaxcoda.optim.curvature import Derivatives, bordered_derivatives, model_shares
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.rows import Rows, flatten
from jaxcoda.special import log_gamma_exp

MAX_LOG_PRECISION = float(np.log(1e9))
"""A precision beyond this counts as unbounded."""


@dataclass(frozen=True)
class Dirichlet(Method):
    """Maximum likelihood under the Dirichlet distribution, with a logit mean and a log-linear precision.

    Attributes:
        precision: The right-hand side of a formula for log phi. The default is one constant.
    """

    precision: str = "1"
    name = "dirichlet"
    default_vcov: ClassVar[str] = "classical"
    needs_positive: ClassVar[bool] = True

    @property
    def formulas(self) -> dict[str, str]:
        return {"precision": self.precision}

    def arrange(self, rows: Rows, log_totals: Any) -> Rows:
        return rows if rows.extra is not None else rows.replace(extra=(rows.weights * 0 + 1)[..., None, :])

    def row_loss(self, params: Params, row: Rows) -> Array:
        return losses.dirichlet(row.y, params.model(row.x, row.available), params.nuisance @ row.extra)

    def derivatives(self, params: Params, rows: Rows) -> Derivatives:
        return bordered_derivatives(losses.dirichlet_cell, lambda eta: -log_gamma_exp(eta), *params, rows)

    def start(self, rows: Rows) -> Params:
        model = rough_kl(rows).model
        return Params(model, self.start_nuisance(model, rows))

    def start_nuisance(self, model: Any, rows: Rows) -> Array:
        """A constant precision for the given mean: for large phi, 2 phi KL(m, y) is chi-squared on D - 1 degrees."""
        log_m, m = model_shares(model, rows)
        divergence = jnp.sum(m * (log_m - losses.safe_log(rows.y)), axis=0) @ rows.weights
        freedom = (jnp.sum(m > 0, axis=0) - 1) @ rows.weights
        return jnp.log(freedom / (2 * jnp.maximum(divergence, 1e-12))) * (rows.extra @ rows.weights)

    def restore(self, params: Params, maps: Sequence[np.ndarray]) -> Params:
        nuisance = params.nuisance if len(maps) == 1 else params.nuisance @ maps[-1].T
        return super().restore(params, maps)._replace(nuisance=nuisance)

    def likelihood(self, params: Params, rows: Rows, n: int, objective: float) -> tuple[float, int]:
        return -objective, len(flatten(params))

    def sampler(self, params: Params, rows: Rows, n: int, k: int) -> Sampler:
        return DirichletSampler()


@dataclass(frozen=True)
class ZADR(Dirichlet):
    """Zero-adjusted Dirichlet regression: the Dirichlet on each row's non-zero parts, times its pattern's frequency.

    Attributes:
        precision: The right-hand side of a formula for log phi. The default is one constant.
    """

    name = "zadr"
    needs_positive: ClassVar[bool] = False
    allows_available: ClassVar[bool] = False

    def arrange(self, rows: Rows, log_totals: Any) -> Rows:
        return super().arrange(rows, log_totals).replace(available=rows.y > 0)

    def check(self, rows: Rows) -> None:
        if not np.any((np.sum(rows.y > 0, axis=-2) > 1) & (rows.weights > 0)):
            raise DataError("Every row has a single non-zero part, which tells ZADR nothing. Use method='kl'.")

    def reported(self, solution: Solution, rows: Rows) -> Array:
        """Adds the entropy of the weighted frequencies of the zero patterns."""
        D, n = rows.y.shape
        bits = jnp.pad(rows.y > 0, ((0, -D % 30), (0, 0))).reshape(-1, 30, n)
        words = jnp.sum(bits << np.arange(30, dtype=np.int32)[:, None], axis=1, dtype=jnp.int32)
        order = jnp.lexsort(words)
        changes = jnp.any(words[:, order] != jnp.roll(words[:, order], 1, axis=1), axis=0).at[0].set(False)
        frequency = jnp.zeros(n).at[jnp.cumsum(changes)].add(rows.weights[order])
        return solution.objective - frequency @ losses.safe_log(frequency)

    def likelihood(self, params: Params, rows: Rows, n: int, objective: float) -> tuple[float, int]:
        return -objective, len(flatten(params)) + np.unique(rows.y[:, :n] > 0, axis=1).shape[1] - 1

    def sampler(self, params: Params, rows: Rows, n: int, k: int) -> Sampler:
        return DirichletSampler(np.asarray(rows.y[:, :n] > 0).T, np.asarray(rows.weights[:n]))


@dataclass(frozen=True)
class DirichletSampler(Sampler):
    """Dirichlet draws; with `patterns`, on the non-zero parts of a row drawn from the data."""

    patterns: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __call__(self, rng: np.random.Generator, log_shares: np.ndarray, log_precision: Any) -> np.ndarray:
        if self.patterns is not None:
            log_shares = np.where(rng.choice(self.patterns, (len(log_shares), 1), p=self.weights), log_shares, -np.inf)
        alpha = np.exp(log_shares - np.logaddexp.reduce(log_shares, -1, keepdims=True) + log_precision[..., None])
        # Gamma(a) = Gamma(a + 1) U^(1/a), on the log scale, since a small alpha underflows a direct draw.
        logs = np.log(rng.gamma(alpha + 1)) - rng.exponential(size=alpha.shape) / np.maximum(alpha, 1e-300)
        return np.exp(logs - np.logaddexp.reduce(logs, -1, keepdims=True))
