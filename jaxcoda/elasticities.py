"""Elasticities of any positive-valued function, by forward-mode automatic differentiation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def jacobian(fn: Callable[[Array], Array], x: Float[Array, " p"]) -> Float[Array, "... p"]:
    """d log fn(x) / d log x for one row `x`. Use `jax.vmap` for many.

    `fn` returns shares or other positive values; for a model that returns log shares, pass
    `lambda row: jnp.exp(model(row))`. An entry of `x` that is 0 has elasticity 0.

    >>> print(jacobian(lambda x: x[0] ** 2 / x[1], jnp.array([2.0, 4.0])))
    [ 2. -1.]
    """
    x = jnp.asarray(x) * 1.0
    return jax.jacfwd(lambda step: jnp.log(fn(x * jnp.exp(step))))(jnp.zeros_like(x))
