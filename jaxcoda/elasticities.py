"""Elasticities of any positive-valued function, by forward-mode automatic differentiation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def jacobian(
    fn: Callable[[Array], Any],
    x: Float[Array, " p"],
    path: Callable[[Array, Array], Array] | None = None,
    *,
    log: bool = True,
    has_aux: bool = False,
) -> Any:
    """d log fn(x) / d log x for one row `x`, with the entries of `x` on the last axis. Use `jax.vmap` for many.

    An entry of `x` that is 0 has elasticity 0.

    Args:
        fn: Returns shares or other positive values.
        x: One row.
        path: Gives the row after a step, as `path(x, h)`. The result is then the derivative in the number h, at 0.
        log: False differentiates `fn` itself: for a model that returns log shares, or for a semi-elasticity.
        has_aux: As in JAX, `fn` returns a pair, whose second member is returned beside the derivative.

    >>> print(jacobian(lambda x: x[0] ** 2 / x[1], jnp.array([2.0, 4.0])))
    [ 2. -1.]
    >>> print(jacobian(jnp.prod, jnp.array([2.0, 4.0]), lambda x, h: x + h))
    0.75
    """
    x = jnp.asarray(x) * 1.0

    def after(step: Array) -> tuple[Array, Any]:
        result = fn(x * jnp.exp(step) if path is None else path(x, step))
        value, aux = result if has_aux else (result, None)
        return jnp.log(value) if log else value, aux

    with jax.default_matmul_precision("highest"):
        slopes, aux = jax.jacfwd(after, has_aux=True)(jnp.zeros(x.shape if path is None else (), x.dtype))
    return (slopes, aux) if has_aux else slopes
