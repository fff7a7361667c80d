"""Any pytree of parameters as one vector, and back."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxcoda.special import Values, namespace


class Fixed(eqx.Module):
    """Numbers inside a model that are not parameters."""

    value: Values


def flatten(params: Any, leading: int = 0) -> Any:
    """The floating-point leaves as one vector, after any `leading` axes. NumPy leaves compile nothing."""
    leaves = [leaf for leaf in jax.tree.leaves(params, is_leaf=_is_fixed) if eqx.is_inexact_array(leaf)]
    pieces = [leaf.reshape(*leaf.shape[:leading], int(np.prod(leaf.shape[leading:]))) for leaf in leaves]
    return namespace(*pieces).concatenate(pieces, axis=-1) if pieces else np.zeros(0)


def unflatten(like: Any, vector: Any) -> Any:
    """The inverse of `flatten`. Leading axes of `vector` become leading axes of the floating-point leaves."""
    leaves, structure = jax.tree.flatten(like, is_leaf=_is_fixed)
    start = 0
    for i, leaf in enumerate(leaves):
        if eqx.is_inexact_array(leaf):
            leaves[i] = vector[..., start : start + leaf.size].reshape(vector.shape[:-1] + leaf.shape)
            start += leaf.size
    return jax.tree.unflatten(structure, leaves)


def count(params: Any) -> int:
    """How many parameters there are."""
    return sum(leaf.size for leaf in jax.tree.leaves(params, is_leaf=_is_fixed) if eqx.is_inexact_array(leaf))


def positions(params: Any) -> Any:
    """The pytree with each floating-point entry replaced by its position in `flatten(params)`."""
    return unflatten(params, np.arange(count(params)))


def _is_fixed(node: Any) -> bool:
    return isinstance(node, Fixed)
