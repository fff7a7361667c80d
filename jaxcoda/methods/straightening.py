"""Coordinates in which the nested logit's objective is nearly quadratic.

An inclusive value is almost linear in the covariates, so lambda and the between-nest coefficients trade off along a
narrow, curved valley that Newton's method needs hundreds of steps to follow. Here lambda multiplies only what z does
not explain of the inclusive value, scaled to unit variance, and the between-nest coefficients take the rest.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.models import NestedLogitShares
from jaxcoda.optim.linear import cholesky_solve, gram_factor
from jaxcoda.optim.rows import Rows, flatten, row_sum


def block_sum(fn: Callable[[Any, Rows], Any], params: Any, rows: Rows) -> Any:
    """`row_sum` for a function that will be differentiated twice. Blocks are recomputed rather than stored."""
    return row_sum(jax.checkpoint(fn), params, rows, 4 * len(flatten(params)) * len(rows.y), rows.mesh)


class Held:
    """No change of coordinates, but lambda is hidden from derivatives, so that Newton steps leave it where it is."""

    def forth(self, model: NestedLogitShares) -> NestedLogitShares:
        return model

    def back(self, model: NestedLogitShares) -> NestedLogitShares:
        return dataclasses.replace(model, dissimilarity=jax.lax.stop_gradient(model.dissimilarity))


class Straightened:
    """The change of coordinates, for the between-nest design `z` and the nests `branching` that have a lambda."""

    def __init__(self, z: Float[Array, "q n"], branching: np.ndarray, rows: Rows) -> None:
        self.inverse = cholesky_solve(gram_factor(z, rows.weights), jnp.eye(len(z)))
        self.branching, self.rows = branching, rows

    def forth(self, model: NestedLogitShares) -> NestedLogitShares:
        explained, spread = self._regression(model)
        between = model.between + self._shift(model, explained * model.dissimilarity)
        return dataclasses.replace(model, between=between, dissimilarity=model.dissimilarity * spread)

    def back(self, model: NestedLogitShares) -> NestedLogitShares:
        explained, spread = self._regression(model)
        slopes = model.dissimilarity / spread
        return dataclasses.replace(
            model, between=model.between - self._shift(model, explained * slopes), dissimilarity=slopes
        )

    def _regression(self, model: NestedLogitShares) -> tuple[Float[Array, "q L"], Float[Array, " L"]]:
        """The inclusive values' coefficients on z, and the spread of what is left."""

        def parts(model: NestedLogitShares, rows: Rows) -> tuple[Array, Array]:
            inclusive = jax.vmap(model.levels, in_axes=-1, out_axes=-1)(rows.x, rows.available)[2]
            return rows.x[-len(self.inverse) :], inclusive[self.branching]

        def moments(model: NestedLogitShares, rows: Rows) -> Array:
            z, inclusive = parts(model, rows)
            return (z * rows.weights) @ inclusive.T

        def squares(shared: tuple[NestedLogitShares, Array], rows: Rows) -> Array:
            z, inclusive = parts(shared[0], rows)
            return (inclusive - shared[1].T @ z) ** 2 @ rows.weights

        explained = self.inverse @ block_sum(moments, model, self.rows)
        return explained, jnp.sqrt(block_sum(squares, (model, explained), self.rows) + 1e-24)

    def _shift(self, model: NestedLogitShares, by_nest: Float[Array, "q L"]) -> Float[Array, "q K-1"]:
        """Coefficients added to some nests' utilities, as differences from the last nest's."""
        placed = np.eye(len(model.nests))[self.branching]
        return by_nest @ (placed[:, :-1] - placed[:, -1:])
