"""The softmax, and log-gamma with derivatives that are cheap enough to take twice in every Newton step.

Each gamma function shifts a small argument up by 8 and applies the asymptotic series (Abramowitz and Stegun 6.1.40,
6.3.18, 6.4.12). All three share their two logarithms once XLA has merged common expressions.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Values = Any
"""A JAX or a NumPy array. Code that takes either serves compiled programs, and the host without compiling."""

MaybeNone = Any
"""As in typeshed: `None` unless the model has the term that reads it, so that its reader need not check."""

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


@contextlib.contextmanager
def array_settings() -> Iterator[None]:
    """JAX as the array layer needs it. That follows the caller's precision, but not a GPU's lower one for products."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def softmax(logits: Values, available: Values | None = None, axis: int = 0) -> tuple[Values, Values, Values]:
    """Log shares, shares, and the log of the sum of exponentials. A part that is not available gets -inf and 0.

    >>> print(softmax(np.zeros(3), np.array([True, True, False]))[1])
    [0.5 0.5 0. ]
    """
    xp = namespace(logits, available)
    logits = logits if available is None else xp.where(available, logits, -xp.inf)
    top = xp.max(logits, axis=axis, keepdims=True)
    top = jax.lax.stop_gradient(top) if xp is jnp else top
    odds = xp.exp(logits - top)
    total = xp.sum(odds, axis=axis, keepdims=True)
    return logits - top - xp.log(total), odds * (1 / total), xp.squeeze(top + xp.log(total), axis)


def centered(values: Values, available: Values | None = None, axis: int = 0) -> Values:
    """Values less their mean over the parts on offer, and 0 for the others. Of logarithms, this is the clr."""
    xp = namespace(values, available)
    if available is None:
        return values - xp.mean(values, axis=axis, keepdims=True)
    values = xp.where(available, values, 0)
    # `axis` counts the axes of the values, and a row of padding may offer nothing.
    counts = xp.sum(xp.broadcast_to(available, values.shape), axis=axis, keepdims=True, dtype=values.dtype)
    return xp.where(available, values - xp.sum(values, axis=axis, keepdims=True) / xp.maximum(counts, 1), 0)


def log_gamma_exp(s: Array) -> Array:
    """log Gamma(exp(s)), written as log Gamma(1 + exp(s)) - s so that it survives the underflow of exp(s)."""
    return log_gamma(1 + jnp.exp(s)) - s


def _series(inverse: Array, coefficients: list[float]) -> Array:
    total = jnp.zeros_like(inverse)
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * (inverse * inverse)
    return total


def _shift(x: Array) -> tuple[Array, Array, Array, Array]:
    """The shifted argument; and p = x (x + 1) ... (x + 7) with its two derivatives, or 1, 0, 0 if there is no shift."""
    small = x < 9
    near = jnp.where(small, x, 1)
    t, slope = near * (near + 7), 2 * near + 7
    product = (((t + 28) * t + 252) * t + 720) * t
    first, second = ((4 * t + 84) * t + 504) * t + 720, (12 * t + 168) * t + 504
    return (
        jnp.where(small, x + 8, x),
        jnp.where(small, product, 1),
        jnp.where(small, first * slope, 0),
        jnp.where(small, second * slope * slope + 2 * first, 0),
    )


@jax.custom_jvp
def log_gamma(x: Array) -> Array:
    """log Gamma(x), for x of at least about 1."""
    z, product, _, _ = _shift(x)
    tail = z * _series(1 / z, [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(_BERNOULLI)])
    return (z - 0.5) * jnp.log(z) - z + 0.5 * math.log(2 * math.pi) + tail - jnp.log(product)


@jax.custom_jvp
def _digamma(x: Array) -> Array:
    z, product, first, _ = _shift(x)
    tail = _series(1 / z, [b / (2 * k + 2) for k, b in enumerate(_BERNOULLI)])
    return jnp.log(z) - 0.5 * (1 / z) - tail - first * (1 / product)


def _trigamma(x: Array) -> Array:
    z, product, first, second = _shift(x)
    inverse = 1 / z
    tail = _series(inverse, list(_BERNOULLI))
    return inverse * (1 + 0.5 * inverse + tail) + (first * (1 / product)) ** 2 - second * (1 / product)


log_gamma.defjvps(lambda tangent, _, x: tangent * _digamma(x))
_digamma.defjvps(lambda tangent, _, x: tangent * _trigamma(x))


def is_whole(values: np.ndarray) -> np.ndarray:
    """On the host: which values are whole numbers, but for the rounding error of a share times its total."""
    return np.abs(values - np.round(values)) <= 1e-6 + 1e-12 * np.abs(values)
