"""Calling compiled programs from the host: in float64, on padded chunks of rows, with NumPy in and out."""

import collections
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcoda.rows import padded_size, platform
from jaxcoda.special import array_settings

SMALL = 1 << 15
"""Up to this many input values, a program runs for far less time than it takes to optimize it."""

MEDIUM = 1 << 17
"""Up to this many, a program that runs a tenth slower is worth a second less of compiling."""

# Left to take reductions too, YNNPACK makes some of them twenty times slower.
_ANY: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}
_MEDIUM: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
_SMALL: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}

MAX_PROGRAMS = 48
"""How many compiled programs are kept. Each holds several megabytes, and some hundred memory maps."""

CLEAR_EVERY = 512
"""After this many programs have been let go, JAX's caches are cleared, the caller's own compiled functions included.

JAX keeps the trace of each of its own functions for every shape that it has met, and has no narrower way to free them.
"""

_dropped = itertools.count(1)
_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """JAX as the table layer needs it, in this thread, whatever the caller has set."""
    with jax.enable_x64(True), array_settings(), jax.set_mesh(None):
        yield


def host_jit(
    fn: Callable[..., Any] | None = None, *, static_argnames: str | Sequence[str] = (), iterative: bool = False
) -> Any:
    """Like `jax.jit`, for a function that the host calls on NumPy arrays, and that returns NumPy arrays.

    It runs under `own_settings`. On small inputs it is compiled without the slow optimizations. An `iterative`
    function reads its inputs many times, so it gets all of them from a smaller size.
    """
    if fn is None:
        return functools.partial(host_jit, static_argnames=static_argnames, iterative=iterative)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves((args, kwargs)))
        with own_settings():
            options = compiler_options(size <= SMALL, size <= MEDIUM and not iterative)
            run = program(fn, (args, kwargs), lambda: fn, static_argnames=static_argnames, compiler_options=options)
            return jax.tree.map(np.asarray, run(*args, **kwargs))

    return call


def program(name: Hashable, arguments: Any, make: Callable[[], Callable[..., Any]], **options: Any) -> Any:
    """`jax.jit(make(), **options)` for arguments of this form. The programs that were used longest ago are let go."""
    leaves, structure = jax.tree.flatten(arguments)
    key = (name, platform(), structure, *(leaf.shape if hasattr(leaf, "shape") else leaf for leaf in leaves))
    with _lock:
        if key not in _programs:
            # JAX keeps what it compiles for as long as the function lives, so each form gets a function of its own.
            _programs[key] = jax.jit(functools.partial(make()), **options)
            if len(_programs) > MAX_PROGRAMS:
                _programs.popitem(last=False)
                if next(_dropped) % CLEAR_EVERY == 0:
                    jax.clear_caches()
        _programs.move_to_end(key)
        return _programs[key]


def compiler_options(small: bool, medium: bool = False) -> dict[str, Any]:
    """XLA's options on a CPU. A medium job's halve the time to compile, and a small job's cut it by three quarters."""
    if platform() != "cpu":
        return {}
    wanted = _ANY | (_MEDIUM if small or medium else {}) | (_SMALL if small else {})
    return {name: value for name, value in wanted.items() if name in _known_options()}


@functools.cache
def _known_options() -> frozenset[str]:
    """XLA drops options between releases, and refuses by name one that it does not know."""
    options = _ANY | _MEDIUM | _SMALL
    while options:
        try:
            jax.jit(lambda: None).lower().compile(options)
            break
        except jax.errors.JaxRuntimeError as error:
            known = {name: value for name, value in options.items() if name not in str(error)}
            options = known if len(known) < len(options) else {}
    return frozenset(options)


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


def empty(shape: tuple[int, ...]) -> np.ndarray:
    """An uninitialized float64 array on a 64-byte boundary, which JAX's CPU backend reads without copying."""
    size = math.prod(shape)
    buffer = np.empty(size + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + size].reshape(shape)
