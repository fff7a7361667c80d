"""Small dense factorizations that are safe under `vmap`.

On a CPU, jaxlib 0.10 can hang when batched LAPACK calls run at the same time, as they do when each core works on a
chunk of fits. So there a batch is factorized one matrix after another. On an accelerator it stays vectorized.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcoda.runtime.rows import platform
from jaxcoda.special import Values, namespace

TINY = 10
"""Up to this order, a batch is faster in a few vectorized steps than in one LAPACK call for each matrix."""


def _batched_as(vectorized: Callable[..., Array]) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """On a CPU, a batch runs one matrix after another; or, if they are tiny, as `vectorized`."""

    def decorate(fn: Callable[..., Array]) -> Callable[..., Array]:
        sequential, tiny = jax.custom_batching.sequential_vmap(fn), jax.custom_batching.custom_vmap(fn)

        @tiny.def_vmap
        def together(_: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
            return jax.vmap(vectorized, [0 if flag else None for flag in batched])(*arrays), True

        @functools.wraps(fn)
        def call(*arrays: Any) -> Array:
            return (fn if platform() != "cpu" else tiny if len(arrays[0]) <= TINY else sequential)(*arrays)

        return call

    return decorate


def _eliminate(matrix: Array) -> Array:
    """Cholesky's factor, column by column, in plain array operations."""

    def column(rest: Array, j: Array) -> tuple[Array, Array]:
        pivot = jnp.where(rest[j, j] > 0, rest[j, j], jnp.nan)
        found = jnp.where(jnp.arange(len(rest)) >= j, rest[:, j], 0) / jnp.sqrt(pivot)
        return rest - jnp.outer(found, found), found

    return jax.lax.scan(column, matrix, jnp.arange(len(matrix)))[1].T


def _substitute(triangle: Array, right: Array, upper: bool = False) -> Array:
    def entry(rest: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        j, column = step
        found = rest[j] / column[j]
        return rest - jnp.expand_dims(column, range(1, rest.ndim)) * found[None], found

    return jax.lax.scan(entry, right, (jnp.arange(len(right)), triangle.T), reverse=upper)[1]


@_batched_as(_eliminate)
def cholesky(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The lower factor, from the lower triangle. Its last pivot is NaN if the matrix is not positive definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


@_batched_as(lambda factor, right: _substitute(factor.T, _substitute(factor, right), upper=True))
def cholesky_solve(factor: Float[Array, "k k"], right: Float[Array, "k ..."]) -> Float[Array, "k ..."]:
    return jax.scipy.linalg.cho_solve((factor, True), right)


@_batched_as(lambda factor: _substitute(factor, jnp.eye(len(factor), dtype=factor.dtype)))
def lower_inverse(factor: Float[Array, "k k"]) -> Float[Array, "k k"]:
    return jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)


def gram_factor(x: Float[Array, "k n"], weights: Float[Array, " n"]) -> Float[Array, "k k"]:
    """The Cholesky factor of x W x'. A column that is all zero gets a unit pivot, and so a coefficient of 0."""
    gram = (x * weights) @ x.T
    return cholesky(gram + jnp.diag(jnp.diagonal(gram) == 0))


def part_grams(x: Float[Values, "k ... n"], weights: Float[Values, "D ... n"]) -> Float[Values, "D ... k k"]:
    """x diag(weights_j) x' for each part j, in JAX or NumPy. It holds k min(k, D) values for each row."""
    xp, k = namespace(x, weights), len(x)
    x = xp.moveaxis(x, 0, -2)
    if k >= len(weights):
        return (weights[..., None, :] * x[None]) @ x.mT
    pairs = (x[..., None, :] * x[..., None, :, :]).reshape(*x.shape[:-2], k * k, x.shape[-1])
    return xp.moveaxis(xp.moveaxis(weights, 0, -2) @ pairs.mT, -2, 0).reshape(*weights.shape[:-1], k, k)


def log_determinant(matrix: Float[Array, "k k"]) -> Float[Array, ""]:
    """Of a positive definite matrix, by elimination without LAPACK, so that its derivatives need none either."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(_eliminate(matrix))))
