"""The average matrix of own and cross elasticities, without a matrix for each row.

With u_k the derivative of part k's utility, shares m, and lambda and m_k|g those of k's nest,

    d log m_j = u_k ([j = k] / lambda + [j is in k's nest] (1 - 1 / lambda) m_k|g - m_k).

Each term is a number for j times one for k, so its sum over rows is a matrix product. Tests hold this specialization
to `derivatives.Slopes`, which differentiates the whole model once for each part that moves.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.design.moves import Move
from jaxcoda.design.tracing import RowMap
from jaxcoda.effects.averages import Averages, Subset
from jaxcoda.elasticities import jacobian


class Substitution(eqx.Module):
    """For a block of rows, the weighted sums whose ratio is the effect on part j of part k's value.

    `move` moves every part's value at once, and must move nothing else.
    """

    row_map: RowMap
    move: Move
    logarithmic: bool = eqx.field(static=True)
    aggregate: bool = eqx.field(static=True)

    def __call__(self, model: Any, block: tuple[Any, Float[Array, "B S"]]) -> Float[Array, "S 2 D D"]:
        rows, weights = block
        shares, alive, offered, slopes, lambdas = jax.vmap(partial(self._row, model))(rows)

        def summed(left: Array, right: Array) -> Array:
            return jnp.einsum("bsj,bk->sjk", weights[..., None] * left[:, None], right)

        scale = alive if self.logarithmic and not self.aggregate else shares
        own = weights.T @ (scale * slopes / lambdas)
        top = own[:, None] * jnp.eye(own.shape[1]) - summed(scale, slopes * shares)
        if model.dissimilarity is not None:
            together = np.equal.outer(model.link.numbers, model.link.numbers)
            nests = shares @ together
            top += together * summed(scale, slopes * (1 - 1 / lambdas) * shares / jnp.where(nests > 0, nests, 1))
        if self.aggregate:
            bottom = (weights.T @ (shares if self.logarithmic else jnp.ones_like(shares)))[..., None]
        else:
            bottom = summed(alive if self.logarithmic else offered, offered)
        return jnp.stack(jnp.broadcast_arrays(jnp.where(jnp.isnan(top), jnp.inf, top), bottom), axis=1)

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


class Blocks(Averages):
    """The averages of `Substitution`, whose unit is a block of rows with each subset's weights."""

    @property
    def axes(self) -> int:
        return 2

    def apart(self, subsets: Sequence[Subset]) -> Averages:
        inputs, member, weights = self.gathered(subsets)
        n, parts = len(weights), len(self.estimate.spec.response.parts)
        size = min(n, max(2 * parts, -(-n // 64)))  # so that a block's matrix costs less than its rows
        index = np.arange(-(-n // size) * size).reshape(-1, size)
        blocks = jax.tree.map(lambda leaf: leaf[np.minimum(index, n - 1)], (inputs, member * weights[:, None]))
        blocks[1][index >= n] = 0
        return Averages(self.estimate, self.quantity, blocks, np.ones(len(index)), self.level)
