"""The data of Alenazi's simulation study (section 3.1), drawn inside the compiled program."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.estimation.members import fit_member, member_key, plain_rows
from jaxcoda.losses import Loss
from jaxcoda.models import Softmax, template
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import softmax


def true_coefficients(seed: int, parts: int, covariates: int) -> Float[np.ndarray, "k D-1"]:
    """Coefficients against the first part: intercepts N(-2, 1) and slopes N(2, 1)."""
    noise = np.random.default_rng([seed, parts, covariates]).normal(size=(covariates + 1, parts - 1))
    return noise + np.array([-2] + [2] * covariates)[:, None]


def simulate(key: Array, truth: Float[Array, "k D-1"], n: int, zeros: Any, outliers: Any) -> Rows:
    """One data set: standard normal covariates, and standard normal noise on the additive log-ratios.

    With `outliers`, the 5% of rows with the longest alr have it tripled. With `zeros`, a quarter of the rows each
    lose ceil(0.4 D) - 1 parts at random.
    """
    (k, d), (first, second) = truth.shape, jax.random.split(key)
    normal = jax.random.normal(first, (k - 1 + d, n))
    x = jnp.concatenate([jnp.ones((1, n)), normal[: k - 1]])
    alr = truth.T @ x + normal[k - 1 :]
    length = jnp.sum(alr**2, axis=0)
    least = jax.lax.cond(outliers, lambda: jnp.sort(length)[n - max(1, round(0.05 * n))], lambda: jnp.inf + length[0])
    alr *= jnp.where(length >= least, 3, 1)
    # Rows are exchangeable, so the first quarter is a random quarter.
    order = jax.random.uniform(second, (d + 1, n // 4))
    lost = jnp.sum(order[:, None] > order, axis=1) < math.ceil(0.4 * (d + 1)) - 1
    lost = zeros & jnp.pad(lost, ((0, 0), (0, n - n // 4)))
    y = softmax(jnp.concatenate([jnp.zeros((1, n)), alr]), ~lost)[1]
    return Rows(x, y, jnp.ones(n))


@dataclass(frozen=True)
class Trial:
    """Simulate and fit one data set. Gives the error of the alr coefficients, or NaN if the fit failed."""

    loss: Loss
    n: int

    def __call__(self, shared: tuple[Any, ...], number: Array) -> Float[Array, "k D-1"]:
        truth, seed, zeros, outliers = shared
        rows = simulate(member_key(seed, number), truth, self.n, zeros, outliers)
        rows = plain_rows(self.loss, rows.x, rows.y, rows.weights, None)
        solution = fit_member(self.loss, template(self.loss, Softmax(), rows), rows)
        coef = solution.model.dense.full
        return jnp.where(solution.converged, coef[:, 1:] - coef[:, :1] - truth, jnp.nan)
