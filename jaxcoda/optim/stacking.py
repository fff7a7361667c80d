"""Any module's arrays in the layout of the penalized steps."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxcoda.optim.shrinkage import Coef, Shrinkage
from jaxcoda.penalties import ElasticNet
from jaxcoda.runtime.parameters import flatten
from jaxcoda.runtime.rows import Rows


class Stacked(NamedTuple):
    """A model's parameters as one array with a column for each row of each of its arrays, filled up with zeros.

    Attributes:
        positions: Where each entry of `flatten(params)` lies in the array.
        penalized: Which columns the penalty reads.
        shrinkage: The penalty on that array.
        penalty: The penalty itself.
    """

    positions: tuple[np.ndarray, np.ndarray]
    penalized: Array
    shrinkage: Shrinkage
    penalty: ElasticNet

    def stack(self, vector: Float[Array, " P"]) -> Coef:
        return jnp.zeros(self.shrinkage.open.shape, vector.dtype).at[self.positions].set(vector)

    def vector(self, b: Coef) -> Float[Array, " P"]:
        return b[self.positions]

    def fixed_point(self, vector: Array, gradient: Array) -> Array:
        """What a proximal gradient step would change. It is zero at a solution, and can be differentiated."""
        moved = self.stack(vector - gradient)
        return vector - self.vector(jnp.where(self.penalized, self.penalty.prox(moved.T, 1.0).T, moved))


def stacked(params: PyTree, rows: Rows, linear: bool, penalty: ElasticNet) -> Stacked:
    """Penalize every array of two or more axes, but for a linear model's coefficients of a constant column."""
    if not isinstance(penalty, ElasticNet):
        raise TypeError(f"`penalty` must be a Lasso, a Ridge or an ElasticNet, not {penalty!r}.")
    if penalty.reference is not None:
        raise ValueError("Here the penalty reads the model's own arrays. Set the reference in the model instead.")
    leaves = [leaf for leaf in jax.tree.leaves(params) if eqx.is_inexact_array(leaf) and leaf.size]
    widths = [leaf.shape[-1] if leaf.ndim > 1 else 1 for leaf in leaves]
    counts = [leaf.size // width for leaf, width in zip(leaves, widths, strict=True)]
    filled = np.arange(max(widths)) < np.repeat(widths, counts)[:, None]
    penalized = jnp.asarray(np.repeat([leaf.ndim > 1 for leaf in leaves], counts))
    if linear:
        penalized = jnp.any((rows.x != rows.x[:, jnp.argmax(rows.weights), None]) & (rows.weights > 0), axis=1)
    strength = (penalty.strength * penalized[None]).astype(flatten(params).dtype)
    l1, l2 = strength * penalty.l1_ratio, strength * (1 - penalty.l1_ratio)
    shrinkage = Shrinkage(l1, l2, jnp.asarray(filled.T), strength[:0], grouped=penalty.grouped)
    columns, parts = np.nonzero(filled)
    return Stacked((parts, columns), penalized, shrinkage, penalty)
