"""The data as the solver holds it, and sums over its rows in cache-sized blocks and across devices."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Bool, Float, Int

from jaxcoda.runtime.parameters import Record
from jaxcoda.special import MaybeNone, Values

AXIS = "devices"
BLOCK_VALUES = 1 << 20
"""How many intermediate values one block may hold on a CPU. An accelerator takes 64 times as many."""


class Rows(Record):
    """One data set, with rows on the last axis so that elementwise work runs along contiguous memory.

    Attributes:
        x: The design of the mean. For a user's own module, any pytree with one entry per row.
        y: Closed shares, or a scalar response as one part.
        weights: Weights that sum to 1. Padding has weight 0 and otherwise valid values.
        available: Which parts were on offer, or `None` for all.
        totals: Each row's total before it was closed, for a loss that reads it.
        by_part: The columns that have one value for each part.
        levels: Each row's level in each absorbed factor.
        layers: Where the levels form long chains, the place of each of those along its chain.
        between: The design of the choice between nests, if it differs from `x`.
        dispersion: The design of the loss's own parameter.
        covariates: The columns apart from any factors, in which a bounded loss looks for outlying rows.
        offset: What an outcome's linear predictor has beside its terms.
        risk: For survival, when each row is at risk: see `risk_layout`. Only padding may be added or cut.
        slots: For survival in a compiled program, at least the number of events.
        mesh: The devices over which the rows are spread, or `None` for one device.
    """

    x: Any
    y: Float[Values, "D n"]
    weights: Float[Values, " n"]
    available: Bool[Values, "D n"] | None = None
    totals: Float[Values, " n"] | MaybeNone = None
    by_part: Float[Values, "q D n"] | MaybeNone = None
    levels: Int[Values, "F n"] | MaybeNone = None
    layers: Int[Values, "F n"] | MaybeNone = None
    between: Float[Values, "b n"] | None = None
    dispersion: Float[Values, "r n"] | MaybeNone = None
    covariates: Float[Values, "m n"] | None = None
    offset: Float[Values, " n"] | MaybeNone = None
    risk: Int[Values, "2..4 n"] | MaybeNone = None
    slots: int = eqx.field(default=0, static=True)
    mesh: Mesh | None = eqx.field(default=None, static=True)

    @property
    def cell_weights(self) -> Any:
        """The weights, with 0 for a part that is not on offer. They broadcast against `y`."""
        return self.weights if self.available is None else self.weights * self.available

    def take(self, rows: Any) -> Self:
        """Some of the rows, on one device."""
        return jax.tree.map(lambda leaf: leaf[..., rows], self.replace(mesh=None))


def chosen_device() -> Any:
    """The device, or the kind of device, that `jax.default_device` has set in this thread; or `None`."""
    return jax.default_device.value


def platform() -> str:
    """The kind of device on which programs run: that of any `jax.default_device`, or else JAX's first choice."""
    device = chosen_device()
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def padded_size(n: int) -> int:
    """The row count to which `n` rows are padded, so that similar sizes share one compiled program.

    Steps are coarse where compiling dominates the cost, and fine where arithmetic does.

    >>> [padded_size(n) for n in (39, 100, 1000, 2083, 200_000)]
    [64, 128, 1152, 2304, 212992]
    """
    for size in (64, 128, 192, 320, 576, 1152, 1664, 2304, 3328, 4608, 6656):
        if n <= size:
            return size
    step = 1 << (int(n - 1).bit_length() - (3 if n < 1 << 16 else 4))
    return -(-n // step) * step


def block_size(n: int, width: int) -> int:
    """The largest divisor of `n` whose block stays in cache when each row takes `width` values; else one near it."""
    target = max(64, BLOCK_VALUES * (1 if platform() == "cpu" else 64) // width)
    if n <= target:
        return n
    return next((size for size in range(target, target // 3, -1) if n % size == 0), target)


def row_sum(fn: Callable[[Any, Any], Any], shared: Any, rows: Any, width: int, mesh: Mesh | None = None) -> Any:
    """Add up `fn(shared, block)` over blocks of `rows`, a pytree with rows on the last axis.

    `width` is about how many values `fn` holds for each row. With a mesh each device sums its own rows.
    """
    if mesh is not None:
        spread = jax.tree.map(lambda leaf: row_spec(leaf.ndim), rows)
        return jax.shard_map(
            lambda shared, local: jax.lax.psum(row_sum(fn, shared, local, width), AXIS),
            mesh=mesh,
            in_specs=(PartitionSpec(), spread),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(shared, rows)
    n = jax.tree.leaves(rows)[0].shape[-1]
    size = block_size(n, width)
    if size == n:
        return fn(shared, rows)
    traced = jax.jit(fn)  # traced once, for the shapes and for the loop

    def block(start: Any, length: int) -> Any:
        return traced(shared, jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, length, -1), rows))

    if n % size:
        first = block(n - n % size, n % size)
    else:
        first = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(lambda: block(0, size)))
    return jax.lax.fori_loop(0, n // size, lambda i, total: jax.tree.map(jnp.add, total, block(i * size, size)), first)


def row_spec(ndim: int) -> PartitionSpec:
    """The partition of an array over its last axis."""
    return PartitionSpec(*[None] * (ndim - 1), AXIS)
