"""Placing arrays on every device that JAX knows, in this process and in others."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcoda.runtime.host import own_settings
from jaxcoda.runtime.rows import AXIS, Rows, chosen_device, row_spec

SPREAD_FROM = 1 << 18
"""From this many cells (rows x parts) a single fit is spread over the devices."""


def device_mesh() -> Mesh | None:
    """All devices in a line, or `None` if there is only one, or the caller has chosen one."""
    alone = jax.device_count() == 1 or chosen_device() is not None
    return None if alone else Mesh(np.array(jax.devices()), (AXIS,))


def place(tree: Any, mesh: Mesh | None, spec: Any = PartitionSpec()) -> Any:  # noqa: B008
    """Put NumPy arrays, which every process holds whole, on the devices. `spec` may be a function of the rank."""

    def one(leaf: Any) -> jax.Array:
        leaf = np.asarray(leaf)
        sharding = NamedSharding(mesh, spec(leaf.ndim) if callable(spec) else spec)  # type: ignore[arg-type]
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    with own_settings():
        return jax.device_put(tree) if mesh is None else jax.tree.map(one, tree)


def lengthen(rows: Rows, size: int) -> Rows:
    """The NumPy rows cut or padded to `size`. Padding repeats the last row with weight 0."""
    extra = size - rows.weights.shape[-1]
    if extra <= 0:
        return rows.take(slice(size))

    def padded(leaf: np.ndarray, mode: Any = "edge") -> np.ndarray:
        return np.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, extra)], mode=mode)

    return jax.tree.map(padded, rows).replace(weights=padded(np.asarray(rows.weights), "constant"))


def spread_rows(rows: Rows) -> Rows:
    """The rows of a large fit, split over the devices; any other fit's rows as they are."""
    if rows.y.size < SPREAD_FROM or rows.levels is not None or rows.risk is not None or (mesh := device_mesh()) is None:
        return rows
    rows = lengthen(rows, -(-len(rows.weights) // mesh.size) * mesh.size)
    return place(rows, mesh, row_spec).replace(mesh=mesh)
