"""A compiled program for each form of a call: from this process's memory, from the user's store, or made afresh.

A program takes and gives flat lists of arrays, because JAX cannot store the tree structure of an equinox module.
"""

import collections
import contextlib
import itertools
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from jaxcoda.runtime import internals, store
from jaxcoda.runtime.fingerprint import fingerprint, pickled

MAX_PROGRAMS = 48
"""How many compiled programs are kept in memory. Each holds several megabytes, and some hundred memory maps."""

Options = Mapping[str, bool | int | str]


class Program(NamedTuple):
    """Machine code from the leaves of the arguments to those of the result, and the result's structure."""

    compiled: jax.stages.Compiled
    result: PyTreeDef

    def __call__(self, leaves: list[Any]) -> Any:
        return self.result.unflatten(self.compiled(*leaves))


class Form(NamedTuple):
    """All that a program depends on in a call: it computes `make(*static)(*arguments)` for arguments like these."""

    make: Callable[..., Callable[..., Any]]
    static: tuple[Hashable, ...]
    arguments: PyTreeDef
    leaves: tuple[Hashable, ...]
    options: tuple[tuple[str, bool | int | str], ...]


Build = Callable[[Form, list[Any]], Any]

_programs: collections.OrderedDict[Hashable, list[Any]] = collections.OrderedDict()
_lock = threading.Lock()
_traced = itertools.count(1)


def program(
    make: Callable[..., Callable[..., Any]],
    static: tuple[Hashable, ...],
    leaves: list[Any],
    arguments: PyTreeDef,
    options: Options,
) -> Program:
    """The program of `make(*static)`, for a flattened tuple of arguments, under those of XLA's options that it knows.

    It outlives the process if `make`, `static` and `arguments` hold only the library's own top-level functions and
    classes. The programs that were used longest ago are let go.
    """
    form = Form(make, static, arguments, tuple(map(_leaf_form, leaves)), tuple(options.items()))
    return _kept(form, leaves, _build, _load)


def result_shapes(
    make: Callable[..., Callable[..., Any]], static: tuple[Hashable, ...], leaves: list[Any], arguments: PyTreeDef
) -> Any:
    """The `jax.ShapeDtypeStruct`s that the `program` would give. They are kept as it is, and compile nothing."""
    return _kept(Form(make, static, arguments, tuple(map(_leaf_form, leaves)), ()), leaves, _shapes, pickle.loads)


def trace(form: Form, leaves: list[Any]) -> tuple[jax.stages.Traced, PyTreeDef]:
    """The flat function, and the structure of its result. JAX frees its traces along with this function."""
    if next(_traced) % MAX_PROGRAMS == 0:
        with contextlib.suppress(Exception):
            internals.forget_traces()
    fn, results = form.make(*form.static), []

    def flat(*leaves: Any) -> list[Any]:
        values, result = jax.tree.flatten(fn(*form.arguments.unflatten(leaves)))
        results.append(result)
        return values

    return jax.jit(flat).trace(*leaves), results[-1]


def _leaf_form(leaf: Any) -> tuple[Any, ...]:
    if not hasattr(leaf, "dtype"):
        return (type(leaf),)
    return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), getattr(leaf, "sharding", None)


def _kept(form: Form, leaves: list[Any], build: Build, load: Callable[[bytes], Any]) -> Any:
    key = (build, form, internals.trace_context())
    with _lock:  # the slot is filled outside the lock, so that one thread's compiling holds up no other
        slot = _programs[key] = _programs.pop(key, [])
        if len(_programs) > MAX_PROGRAMS:
            _programs.popitem(last=False)
    if not slot:
        slot.append(_obtain(form, leaves, build, load))
    return slot[0]


def _obtain(form: Form, leaves: list[Any], build: Build, load: Callable[[bytes], Any]) -> Any:
    """Whatever goes wrong with the store costs only time."""
    key = None
    with contextlib.suppress(Exception):
        if jax.process_count() == 1 and (folder := store.private_folder()):
            key = fingerprint((build, form._replace(arguments=_skeleton(form.arguments))))
            return load(store.read(folder, key))
    with _events() as events:
        made = build(form, leaves)
    # What JAX's own cache has loaded comes out of `serialize` without its machine code.
    if key and folder and "/jax/compilation_cache/cache_hits" not in events:
        with contextlib.suppress(Exception):
            store.write(folder, key, _dump(made) if isinstance(made, Program) else pickled(made))
    return made


def _shapes(form: Form, leaves: list[Any]) -> Any:
    traced, result = trace(form, leaves)
    return result.unflatten(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in traced.out_info)


def _build(form: Form, leaves: list[Any]) -> Program:
    traced, result = trace(form, leaves)
    return Program(_compile(traced.lower(), dict(form.options)), result)


def _compile(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """XLA drops options between releases, and refuses by name one that it does not know."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        known = {name: value for name, value in options.items() if name not in str(error)}
        if known == options:
            raise
    return _compile(lowered, known)


def _skeleton(structure: PyTreeDef) -> Any:
    """A tree of this structure, which unlike the structure itself can be pickled."""
    return structure.unflatten([0] * structure.num_leaves)


def _dump(made: Program) -> bytes:
    code, *flat = serialize_executable.serialize(made.compiled)
    devices = made.compiled.runtime_executable().local_devices()  # type: ignore[union-attr]
    return pickled((code, devices, *map(_skeleton, (*flat, made.result))))


def _load(content: bytes) -> Program:
    internals.load_lapack()
    code, devices, *skeletons = pickle.loads(content)
    inputs, outputs, result = map(jax.tree.structure, skeletons)
    # XLA takes some Intel processors' tuning preferences for missing instructions, and logs an error (jax issue 38445).
    with internals.muted() if b"+prefer-no-" in code else contextlib.nullcontext():
        compiled = serialize_executable.deserialize_and_load(code, inputs, outputs, devices[0].client, devices)
    return Program(compiled, result)


@contextlib.contextmanager
def _events() -> Iterator[list[str]]:
    events: list[str] = []

    def listen(event: str, **_: object) -> None:
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(listen)
