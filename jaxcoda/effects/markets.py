"""The average matrix of own and cross elasticities, without a matrix for each row.

With u_k the derivative of part k's utility, shares m, and lambda and m_k|g those of k's nest,

    d log m_j = u_k ([j = k] / lambda + [j is in k's nest] (1 - 1 / lambda) m_k|g - m_k).

Each term is a number for j times one for k, so its sum over rows is a matrix product. Tests hold this specialization
to `derivatives.Slopes`, which differentiates the whole model once for each part that moves.
"""

import operator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.design.moves import Move
from jaxcoda.design.tracing import RowMap
from jaxcoda.elasticities import jacobian
from jaxcoda.inference.delta import Sums


class Substitution(eqx.Module):
    """For a block of rows, the weighted sums whose ratio is the effect on part j of part k's value.

    `move` moves every part's value at once, and must move nothing else.
    """

    row_map: RowMap
    move: Move
    logarithmic: bool = eqx.field(static=True)
    aggregate: bool = eqx.field(static=True)

    def __call__(self, model: Any, block: tuple[Any, Float[Array, " B"]]) -> Float[Array, "2 D D"]:
        rows, weights = block
        shares, alive, offered, slopes, lambdas = jax.vmap(partial(self._row, model))(rows)

        def summed(left: Array, right: Array) -> Array:
            return (weights[:, None] * left).T @ right

        scale = alive if self.logarithmic and not self.aggregate else shares
        top = jnp.diag(weights @ (scale * slopes / lambdas)) - summed(scale, slopes * shares)
        if model.dissimilarity is not None:
            together = np.equal.outer(model.link.numbers, model.link.numbers)
            nests = shares @ together
            top += together * summed(scale, slopes * (1 - 1 / lambdas) * shares / jnp.where(nests > 0, nests, 1))
        if self.aggregate:
            bottom = (weights @ (shares if self.logarithmic else jnp.ones_like(shares)))[..., None]
        else:
            bottom = summed(alive if self.logarithmic else offered, offered)
        return jnp.stack(jnp.broadcast_arrays(jnp.where(jnp.isnan(top), jnp.inf, top), bottom))

    def _row(self, model: Any, row: tuple[Any, Array | None]) -> tuple[Array, ...]:
        (numbers, fixed), available = row

        def utility(moved: Array) -> tuple[Array, Any]:
            rows = model.split(self.row_map(moved, fixed), available)
            return model.by_part(rows), rows

        slopes, rows = jacobian(utility, numbers, partial(self.move.apply, xp=jnp), log=False, has_aux=True)
        logs, ones = model.fitted(rows), jnp.ones_like(slopes)
        lambdas = ones
        if model.dissimilarity is not None:
            lambdas = ones.at[model.link.branching].set(model.dissimilarity(rows))[model.link.numbers]
        return (
            jnp.exp(logs),
            ones * ~jnp.isneginf(logs),
            ones if available is None else ones * available,
            slopes,
            lambdas,
        )


def in_blocks(inputs: Any, sums: Sums, parts: int) -> tuple[Any, Sums]:
    """The inputs and sums of `Substitution`, whose unit is a block of rows with their weights."""
    n = sums.mean_size
    length = min(n, max(2 * parts, -(-n // 64)))  # so that a block's matrix costs less than its rows
    places, rows, weights = map(np.array, zip(*sums.blocks(length, range(len(sums.sets))), strict=True))
    sets = np.split(np.arange(len(places)), np.flatnonzero(np.diff(places)) + 1)
    blocks = jax.tree.map(operator.itemgetter(rows), inputs), weights
    return blocks, sums._replace(weights=np.ones(len(places)), sets=sets)
