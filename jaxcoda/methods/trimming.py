"""Further starts for a bounded loss, whose optimum may ignore rows that pull its KL start far away."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcoda.optim.linear import cholesky, lower_inverse
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.rows import Rows

MAX_STARTS = 4


def best_of_trimmed(solve: Callable[[Rows], Solution], rows: Rows) -> Solution:
    """The best of `solve(start_rows)`, first for all rows and then without each layer of outlying covariates.

    `solve` takes its start from the rows that it is given, but minimizes over all. Most designs have no such layer,
    and are solved once. The loop holds the solver once too, so nothing more is compiled.
    """
    traced = jax.jit(solve)

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        best, weights, _, count = state
        end = traced(rows.replace(weights=weights))
        better = (count == 0) | (end.converged & (~best.converged | (end.objective < best.objective * (1 - 1e-9))))
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), end, best), *_trim(rows.x, weights), count + 1

    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(traced, rows))
    first = (blank, jnp.asarray(rows.weights), jnp.array(True), jnp.zeros((), int))
    return jax.lax.while_loop(lambda state: state[2] & (state[3] < MAX_STARTS), attempt, first)[0]


def _trim(x: Float[Array, "k n"], weights: Array) -> tuple[Array, Array]:
    """The weights without the rows far from the others, and whether those rows have enough leverage to matter."""
    factor = cholesky((x * weights) @ x.T + 1e-13 * jnp.eye(len(x)))
    distance = jnp.sum((lower_inverse(factor) @ x) ** 2, axis=0)
    far = distance > 3 * len(x) + 2
    leverage, kept = jnp.where(far, distance * weights, 0), jnp.where(far, 0, weights)
    # Normal covariates put under 0.1 of leverage out there; a total of 1 is all that is known about one slope.
    return kept / jnp.sum(kept), jnp.sum(leverage) > jnp.where(jnp.max(leverage) > 0.05, 0.25, 0.6)
