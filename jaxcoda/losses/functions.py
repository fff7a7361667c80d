"""The losses as pure jitted functions, and the cell functions of (y, log m) that they sum over parts."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcoda.special import array_settings, centered, log_gamma, log_gamma_exp, softmax

Shares = Float[Array, "... D"]
PerRow = Float[Array, "..."]
Cell = Callable[[Array, Array], Array]


def safe_log(y: Array) -> Array:
    """log y, and 0 where y is 0. The input is guarded, since a guard on the output alone leaves NaN gradients."""
    return jnp.log(jnp.where(y > 0, y, 1))


def kl_cell(y: Array, log_m: Array) -> Array:
    return y * (safe_log(y) - log_m)


def js_cell(y: Array, log_m: Array) -> Array:
    m = jnp.exp(log_m)
    # The floor keeps the square of the denominator in the second derivative from underflowing.
    log_middle = jnp.log(y + m + jnp.finfo(m.dtype).tiny ** 0.4) - math.log(2)
    return y * (safe_log(y) - log_middle) + m * (log_m - log_middle)


def hellinger_cell(y: Array, log_m: Array) -> Array:
    root = jnp.where(y > 0, jnp.sqrt(jnp.where(y > 0, y, 1)), 0)
    return (root - jnp.exp(log_m / 2)) ** 2


def chi2_cell(y: Array, log_m: Array) -> Array:
    return (y * jnp.exp(-jnp.where(y > 0, log_m, 0) / 2) - jnp.exp(log_m / 2)) ** 2


def tv_cell(y: Array, log_m: Array) -> Array:
    return jnp.abs(y - jnp.exp(log_m))


def dirichlet_cell(y: Array, log_alpha: Array) -> Array:
    """One part's share of the negative log density, at log alpha = log m + log phi."""
    return log_gamma_exp(log_alpha) - (jnp.exp(log_alpha) - 1) * jnp.log(y)


def count_cell(count: Array, log_alpha: Array) -> Array:
    """Minus the log of alpha (alpha + 1) ... (alpha + count - 1) / count!, which is 0 for a count of 0."""
    some = jnp.where(count > 0.5, count, 1)
    return jnp.where(
        count > 0.5, log_gamma_exp(log_alpha) + log_gamma(some + 1) - log_gamma(some + jnp.exp(log_alpha)), 0
    )


def sum_cells(cell: Cell, y: Shares, log_shares: Shares) -> PerRow:
    """Sum a cell function over the parts that were on offer."""
    absent = jnp.isneginf(log_shares) & (y == 0)
    return jnp.sum(jnp.where(absent, 0, cell(jnp.where(absent, 1, y), jnp.where(absent, 0, log_shares))), axis=-1)


@jax.jit
@array_settings()
def kl(y: Shares, log_shares: Shares) -> PerRow:
    """Kullback-Leibler divergence: sum y log(y / m), with 0 log 0 = 0.

    >>> round(float(kl(jnp.array([1.0, 0.0]), jnp.log(jnp.array([0.5, 0.5])))), 4)
    0.6931
    """
    return sum_cells(kl_cell, y, log_shares)


@jax.jit
@array_settings()
def js(y: Shares, log_shares: Shares) -> PerRow:
    """Jensen-Shannon divergence, without the factor 1/2: sum y log(2y / (y + m)) + m log(2m / (y + m))."""
    return sum_cells(js_cell, y, log_shares)


@jax.jit
@array_settings()
def hellinger(y: Shares, log_shares: Shares) -> PerRow:
    """Squared Hellinger distance, without the factor 1/2: sum (sqrt y - sqrt m)^2."""
    return sum_cells(hellinger_cell, y, log_shares)


@jax.jit
@array_settings()
def chi2(y: Shares, log_shares: Shares) -> PerRow:
    """Pearson's chi-squared divergence: sum (y - m)^2 / m."""
    return sum_cells(chi2_cell, y, log_shares)


@jax.jit
@array_settings()
def tv(y: Shares, log_shares: Shares) -> PerRow:
    """Total variation, without the factor 1/2: sum |y - m|."""
    return sum_cells(tv_cell, y, log_shares)


@jax.jit
@array_settings()
def aitchison(y: Shares, log_shares: Shares) -> PerRow:
    """Squared Aitchison distance: the squared length of clr(y) - clr(m). Needs positive `y`."""
    offered = ~(jnp.isneginf(log_shares) & (y == 0))
    return jnp.sum(centered(jnp.log(jnp.where(offered, y, 1)) - log_shares, offered, -1) ** 2, axis=-1)


@jax.jit
@array_settings()
def dirichlet(y: Shares, log_shares: Shares, log_precision: PerRow | float) -> PerRow:
    """Negative log density of the Dirichlet distribution with mean m and precision phi (Alenazi's (3))."""
    log_phi = jnp.asarray(log_precision) * 1.0
    return sum_cells(dirichlet_cell, y, log_shares + log_phi[..., None]) - log_gamma_exp(log_phi)


@jax.jit
@array_settings()
def zadr(y: Shares, log_shares: Shares, log_precision: PerRow | float) -> PerRow:
    """`dirichlet` on the row's non-zero parts, with m renormalized over them (Alenazi's (7)).

    The probability of the row's zero pattern is left out: it depends on the other rows, and on no coefficient.
    """
    return dirichlet(y, softmax(log_shares, y > 0, -1)[0], log_precision)


@jax.jit
@array_settings()
def dirichlet_multinomial(counts: Shares, log_shares: Shares, log_precision: PerRow | float) -> PerRow:
    """Negative log probability of whole `counts` with mean shares m and precision phi, given their total."""
    log_phi = jnp.asarray(log_precision) * 1.0
    return sum_cells(count_cell, counts, log_shares + log_phi[..., None]) - count_cell(jnp.sum(counts, -1), log_phi)
