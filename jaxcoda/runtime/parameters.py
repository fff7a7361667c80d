"""Any pytree of parameters as one vector, and back."""

import math
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxcoda.special import Values, namespace


class Record(eqx.Module):
    """A module that is cheap to use on the host, where equinox's checks would take a third of a small fit's time.

    Its bound methods are plain ones, and not pytrees.
    """

    __getattribute__ = object.__getattribute__

    def replace(self, **changes: object) -> Self:
        """A copy with other values in some fields."""
        if unknown := changes.keys() - self.__dataclass_fields__.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy


class Fixed(eqx.Module):
    """Numbers inside a model that are not parameters."""

    value: Values


def flatten(params: PyTree, leading: int = 0) -> Values:
    """The floating-point leaves as one vector, after any `leading` axes. NumPy leaves compile nothing."""
    leaves = [leaf for leaf in jax.tree.leaves(params, is_leaf=_is_fixed) if eqx.is_inexact_array(leaf)]
    pieces = [leaf.reshape(*leaf.shape[:leading], math.prod(leaf.shape[leading:])) for leaf in leaves]
    if not pieces:
        return np.zeros(0)
    xp, size = namespace(*pieces), sum(piece.shape[-1] for piece in pieces)
    if xp is np or len(pieces) == 1 or size < 1 << 12:
        return xp.concatenate(pieces, axis=-1)
    # On a CPU, XLA's fused concatenation of long vectors is fifty times slower than writing them into place.
    vector, start = xp.zeros((*pieces[0].shape[:-1], size), xp.result_type(*pieces)), 0
    for piece in pieces:
        vector = jax.lax.dynamic_update_slice_in_dim(vector, piece.astype(vector.dtype), start, -1)
        start += piece.shape[-1]
    return vector


def unflatten(like: PyTree, vector: Values) -> PyTree:
    """The inverse of `flatten`. Leading axes of `vector` become leading axes of the floating-point leaves."""
    leaves, structure = jax.tree.flatten(like, is_leaf=_is_fixed)
    start = 0
    for i, leaf in enumerate(leaves):
        if eqx.is_inexact_array(leaf):
            leaves[i] = vector[..., start : start + leaf.size].reshape(vector.shape[:-1] + leaf.shape)
            start += leaf.size
    return jax.tree.unflatten(structure, leaves)


def count(params: PyTree) -> int:
    """How many parameters there are."""
    return sum(leaf.size for leaf in jax.tree.leaves(params, is_leaf=_is_fixed) if eqx.is_inexact_array(leaf))


def positions(params: PyTree) -> PyTree:
    """The pytree with each floating-point entry replaced by its position in `flatten(params)`."""
    return unflatten(params, np.arange(count(params)))


def _is_fixed(node: object) -> bool:
    return isinstance(node, Fixed)
