"""Calling compiled programs from the host: in float64, on padded chunks of rows, with NumPy in and out."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxcoda.runtime.programs import Options, Program, program, result_shapes
from jaxcoda.runtime.rows import padded_size, platform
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


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """JAX as the table layer needs it, in this thread, whatever the caller has set."""
    with jax.enable_x64(True), array_settings(), jax.set_mesh(None), jax.disable_jit(False):
        yield


def host_jit(
    fn: Callable[..., Any] | None = None, *, static_argnames: str | Sequence[str] = (), iterative: bool = False
) -> Any:
    """Like `jax.jit`, for a function that the host calls on NumPy arrays, and that returns NumPy arrays.

    It runs under `own_settings`. On small inputs it is compiled without the slow optimizations. An `iterative`
    function reads its inputs many times, so it gets all of them from a smaller size. Its programs are kept between
    processes, so it must read nothing that can change but its arguments. Where the inputs understate a job, as they do
    a Jacobian or one chunk of many, a call gives `work=`: how many values the whole job computes.

    Without running the same call, `fn.eval_shape(...)` gives the shapes of its result, and `fn.memory_analysis(...)`
    XLA's account of the bytes that it would take. An array may then be a `jax.ShapeDtypeStruct`.
    """
    if fn is None:
        return functools.partial(host_jit, static_argnames=static_argnames, iterative=iterative)
    names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
    static_keys = names | {i for i, name in enumerate(inspect.signature(fn).parameters) if name in names}

    def split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any], PyTreeDef]:
        static: tuple[Any, ...] = tuple(item for item in (*enumerate(args), *kwargs.items()) if item[0] in static_keys)
        return (fn, static), *jax.tree.flatten(_replaced(args, kwargs, {key: None for key, _ in static}))

    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, list[Any]]:
        work = kwargs.pop("work", 0)
        static, leaves, structure = split(args, kwargs)
        size = max(sum(getattr(leaf, "size", 0) for leaf in leaves), min(work // 8, MEDIUM))
        options = compiler_options(size <= SMALL, size <= MEDIUM and not iterative)
        return program(_with_static, static, leaves, structure, options), leaves

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with own_settings():
            run, leaves = prepare(args, kwargs)
            return run.result.unflatten(map(np.asarray, run.compiled(*leaves)))

    def memory_analysis(*args: Any, **kwargs: Any) -> Any:
        with own_settings():
            return prepare(args, kwargs)[0].compiled.memory_analysis()

    def eval_shape(*args: Any, **kwargs: Any) -> Any:
        with own_settings():
            return result_shapes(_with_static, *split(args, kwargs))

    vars(call).update(eval_shape=eval_shape, memory_analysis=memory_analysis)
    return call


def _replaced(
    args: Sequence[Any], kwargs: dict[str, Any], by: dict[int | str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with other values at some positions and names."""
    return [by.get(i, arg) for i, arg in enumerate(args)], {name: by.get(name, arg) for name, arg in kwargs.items()}


def _with_static(fn: Callable[..., Any], static: tuple[tuple[int | str, Hashable], ...]) -> Callable[..., Any]:
    def whole(args: list[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = _replaced(args, kwargs, dict(static))
        return fn(*args, **kwargs)

    return whole


def compiler_options(small: bool, medium: bool = False) -> Options:
    """XLA's options on a CPU. A medium job's halve the time to compile, and a small job's cut it by three quarters."""
    if platform() != "cpu":
        return {}
    return _ANY | (_MEDIUM if small or medium else {}) | (_SMALL if small else {})


def most_rows(width: int) -> int:
    """How many rows one call may take, if its work takes `width` values for each."""
    return 1 << max(0, ((1 << 21) // width).bit_length() - 1)


def chunks(rows: Any, width: int) -> Iterator[tuple[slice, Any]]:
    """Equal-sized chunks of a pytree of NumPy arrays with rows first, each with the rows that it really holds.

    The last is filled up with copies of a row. `width` is how many values the work takes for each row.
    """
    n = len(jax.tree.leaves(rows)[0])
    size = min(padded_size(n), most_rows(width))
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


# glibc hands freed memory back to the system, to be faulted in again by the next array, until it has seen a larger
# block freed (mallopt(3), M_MMAP_THRESHOLD). That took up to a third of a fit. This block is never touched.
np.empty(4_000_000)
