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

from jaxcoda.rows import platform


def _one_at_a_time(fn: Callable[..., Array]) -> Callable[..., Array]:
    sequential = jax.custom_batching.sequential_vmap(fn)

    @functools.wraps(fn)
    def call(*arrays: Any) -> Array:
        return (sequential if platform() == "cpu" else fn)(*arrays)

    return call


@_one_at_a_time
def cholesky(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The lower factor, from the lower triangle; NaN if the matrix is not positive definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


@_one_at_a_time
def cholesky_solve(factor: Float[Array, "k k"], right: Float[Array, "k ..."]) -> Float[Array, "k ..."]:
    return jax.scipy.linalg.cho_solve((factor, True), right)


@_one_at_a_time
def lower_inverse(factor: Float[Array, "k k"]) -> Float[Array, "k k"]:
    return jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)


def gram_factor(x: Float[Array, "k n"], weights: Float[Array, " n"]) -> Float[Array, "k k"]:
    """The Cholesky factor of x W x'. A column that is all zero gets a unit pivot, and so a coefficient of 0."""
    gram = (x * weights) @ x.T
    return cholesky(gram + jnp.diag(jnp.diagonal(gram) == 0))


def log_determinant(matrix: Float[Array, "k k"]) -> Float[Array, ""]:
    """Of a positive definite matrix, by elimination without LAPACK, so that its derivatives need none either."""

    def eliminate(rest: Array, unit: Array) -> tuple[Array, Array]:
        column = rest @ unit
        return rest - jnp.outer(column, column) / (column @ unit), jnp.log(column @ unit)

    return jnp.sum(jax.lax.scan(eliminate, matrix, jnp.eye(len(matrix), dtype=matrix.dtype))[1])
