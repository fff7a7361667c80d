"""Zero replacement on closed rows, as a pure jitted function (Fry and Chong, section 4)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


@partial(jax.jit, static_argnames=("method", "nests"))
def replace(
    y: Float[Array, "... D"],
    value: Float[Array, "... D"] | float | None = None,
    delta: Float[Array, "... D"] | float | None = None,
    *,
    method: str = "multiplicative",
    nests: tuple[int, ...] | None = None,
    available: Bool[Array, "... D"] | None = None,
) -> Float[Array, "... D"]:
    """Give each zero a small value.

    A result at or below zero means that the value was too large; nothing is checked here.

    Args:
        y: Non-negative rows.
        value: What a zero becomes, in the units of `y`.
        delta: Instead of `value`, the rounding error: M zeros among N parts each become delta (M + 1)(N - M) / N^2.
        method: How the other parts pay for the mass put in: in proportion ("multiplicative", which keeps their
            ratios), in equal amounts ("additive", Aitchison's rule), or not at all ("simple", so that totals grow).
        nests: Each part's nest number. The rule then works inside each nest, and nest totals stay. A nest that is
            wholly zero takes its mass from all other parts in proportion, with N and M counted over the whole row.
        available: Which parts were on offer. The others stay 0, and are not counted in N or M.

    >>> print(replace(jnp.array([0.5, 0.5, 0.0]), 0.1))
    [0.45 0.45 0.1 ]
    """
    if (value is None) == (delta is None):
        raise ValueError("Give exactly one of `value` and `delta`.")
    y = y * 1.0
    offered = jnp.broadcast_to(True if available is None else available, y.shape)
    zero = (y == 0) & offered
    labels = np.zeros(y.shape[-1]) if nests is None else np.asarray(nests)
    together = (labels[:, None] == labels).astype(y.dtype)

    def nest_sum(a: Any) -> Array:
        return jnp.matmul(a.astype(y.dtype), together, precision="highest")

    def row_sum(a: Any) -> Array:
        return jnp.sum(a.astype(y.dtype), axis=-1, keepdims=True)

    kept = nest_sum(y > 0)
    empty = kept == 0
    size = jnp.broadcast_to(jnp.asarray(delta if value is None else value, y.dtype), y.shape)
    if value is None:
        N, M = (jnp.where(empty, row_sum(a), nest_sum(a)) for a in (offered, zero))
        size = size * (M + 1) * (N - M) / N**2
    if method == "simple":
        return jnp.where(zero, size, y)
    within, outside = jnp.where(zero & ~empty, size, 0), jnp.where(zero & empty, size, 0)
    part = 1 / jnp.maximum(kept, 1) if method == "additive" else y / jnp.where(empty, 1, nest_sum(y))
    # The parts that pay for an empty nest do so before their own zeros are set, which so keep the value asked for.
    paid = y * (1 - row_sum(outside) / row_sum(y)) - part * nest_sum(within)
    return jnp.where(y == 0, within + outside, paid)
