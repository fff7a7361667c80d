"""Calling compiled programs from the host: in float64, on padded chunks of rows, with NumPy in and out."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcoda.optim.rows import padded_size

SMALL = 1 << 14
"""Up to this many input values, a program runs for far less time than it takes to optimize it."""

MEDIUM = 1 << 17
"""Up to this many, a program that runs a twentieth slower is worth a second less of compiling."""

_QUICK: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 2}


def host_jit(fn: Callable[..., Any] | None = None, *, static_argnames: str | Sequence[str] = ()) -> Any:
    """Like `jax.jit`, for a function that the host calls on NumPy arrays, and that returns NumPy arrays.

    It runs in float64 whatever the caller's setting. On small inputs it is compiled without the slow optimizations.
    """
    if fn is None:
        return functools.partial(host_jit, static_argnames=static_argnames)

    @functools.cache
    def program(small: bool, medium: bool) -> Any:
        return jax.jit(fn, static_argnames=static_argnames, compiler_options=compiler_options(small, medium))

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves((args, kwargs)))
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, program(size <= SMALL, size <= MEDIUM)(*args, **kwargs))

    return call


@functools.cache
def compiler_options(small: bool, medium: bool = False) -> dict[str, Any]:
    """XLA's options on a CPU. A medium job's cut compiling by a third, and a small job's by up to three quarters."""
    if not (small or medium) or jax.default_backend() != "cpu":
        return {}
    base = _QUICK if small else {}
    # XLA drops options between releases, and refuses one that it does not know.
    for options in (base | {"xla_cpu_use_fusion_emitters": False}, base):
        try:
            jax.jit(lambda: None).lower().compile(options)
        except jax.errors.JaxRuntimeError:
            continue
        return options
    return {}


def chunks(rows: Any, width: int) -> Iterator[tuple[slice, Any]]:
    """Equal-sized chunks of a pytree of NumPy arrays with rows first, each with the rows that it really holds.

    The last is filled up with copies of a row. `width` is how many values the work takes for each row.
    """
    n = len(jax.tree.leaves(rows)[0])
    size = min(padded_size(n), 1 << max(0, ((1 << 21) // width).bit_length() - 1))
    for start in range(0, n, size):
        held = slice(start, min(start + size, n))
        index = held if start + size <= n else np.minimum(np.arange(start, start + size), n - 1)
        yield held, jax.tree.map(lambda leaf, index=index: leaf[index], rows)
