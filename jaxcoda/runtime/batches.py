"""The one batching engine: `vmap` inside `lax.map` inside `shard_map`, called on fixed-size chunks of members.

The host sees chunks, not fits. That keeps memory flat, and lets a long run show progress and stop on Ctrl-C.
"""

import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxcoda.errors import warn
from jaxcoda.runtime.devices import device_mesh, place
from jaxcoda.runtime.fingerprint import cores
from jaxcoda.runtime.host import compiler_options, own_settings
from jaxcoda.runtime.programs import Program, program
from jaxcoda.runtime.rows import AXIS, chosen_device, platform

Member = Callable[[Any, Any], Any]
"""A hashable function of (what all members share, what is one member's own), which returns a pytree of arrays."""

CPU_VALUES = 1 << 17
"""How many values a vectorized batch may work on, on a CPU: what stays in a core's cache. Past it `vmap` loses."""
ACCELERATOR_BYTES = 1 << 30
"""The memory that one call may take on any other device. It is fixed, so that every process makes the same plan."""
CHUNK_VALUES = 1 << 23
"""About how many values one CPU call works through: a fraction of a second."""


class Plan(NamedTuple):
    """How many members are vectorized, and how many such batches each device runs in one call."""

    batch: int
    rounds: int

    def divided(self, by: float) -> "Plan":
        return Plan(_power_below(int(self.batch / by)), self.rounds)


def memory_budget() -> int | None:
    """The bytes that one call may take; or `None` on a CPU, whose cache limits a batch long before its memory does."""
    return None if platform() == "cpu" else ACCELERATOR_BYTES


def make_plan(count: int, working_set: int, devices: int) -> Plan:
    """A first plan for `count` members of `working_set` values each. Sizes are powers of two, so few compile."""
    on_cpu = platform() == "cpu"
    each = 1 << (-(-count // devices) - 1).bit_length()
    values, most = (CPU_VALUES, 64) if on_cpu else (ACCELERATOR_BYTES // 8, 1 << 14)
    batch = min(each, _power_below(values // working_set), most)
    # At least eight calls where there is enough work, so that cores stay busy and little of the last is padding.
    rounds = (
        min(_power_below(CHUNK_VALUES // (batch * working_set)), _power_below(each // (8 * batch))) if on_cpu else 1
    )
    return Plan(batch, rounds)


def map_members(
    member: Member,
    shared: Any,
    own: Callable[[np.ndarray], Any],
    count: int,
    working_set: int,
    *,
    progress: bool = False,
    label: str = "fits",
) -> Any:
    """Stack `member(shared, own_i)` for i below `count`, in float64, as NumPy arrays.

    A batch shrinks until its compiled program keeps to the `memory_budget`, and halves if memory runs out all the same.

    Args:
        member: See `Member`.
        shared: A pytree of NumPy arrays.
        own: Maps member numbers to those members' inputs, stacked. `np.asarray` passes the numbers themselves.
        count: How many members there are.
        working_set: About how many values one member works on.
        progress: Show a bar on a terminal or in a notebook.
        label: What the bar counts.
    """
    mesh = device_mesh()
    devices = 1 if mesh is None else mesh.size
    plan, shared, dispatching = (
        make_plan(count := int(count), working_set, devices),
        place(shared, mesh),
        threading.Lock(),
    )
    small = mesh is None and count * working_set <= CHUNK_VALUES // 8
    medium = mesh is None and count * working_set <= 4 * CHUNK_VALUES
    options, device, budget = compiler_options(small, medium), chosen_device(), memory_budget()
    # XLA runs small operations on one core, so each core gets a chunk. Collectives must stay in order.
    workers = cores() if mesh is None and platform() == "cpu" and working_set < CHUNK_VALUES else 1

    def prepare(plan: Plan, start: int) -> tuple[Program, list[Any]]:
        mine = own(np.minimum(start + np.arange(devices * plan.batch * plan.rounds), count - 1))
        leaves, structure = jax.tree.flatten((shared, mine if mesh is None else place(mine, mesh, PartitionSpec(AXIS))))
        with dispatching:  # the first chunk compiles for all
            return program(_mapped, (member, plan.batch, mesh), leaves, structure, options), leaves

    def excess(plan: Plan) -> float:
        """The memory of the plan's program, in budgets."""
        with own_settings():
            use = None if budget is None or plan.batch == 1 else prepare(plan, 0)[0].compiled.memory_analysis()
        return (use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes) / budget if use else 0

    def run(plan: Plan, start: int) -> Any:
        with own_settings(), jax.default_device(device):  # the settings belong to a thread
            mapped, leaves = prepare(plan, start)
            with dispatching:  # the call returns once the chunk is queued
                result = mapped(leaves)
            return jax.tree.map(lambda leaf: np.asarray(leaf)[: count - start], result)

    pieces, done = [], 0
    bar = progress_bar(count, label) if progress and _is_watched() else None
    with contextlib.nullcontext() if bar is None else bar:
        while done < count:
            try:
                while (over := excess(plan)) > 1:
                    plan = plan.divided(over)
                starts = range(done, count, devices * plan.batch * plan.rounds)
                for piece in _in_order(functools.partial(run, plan), starts, workers):
                    pieces.append(piece)
                    done += (size := min(starts.step, count - done))
                    if bar is not None:
                        bar.update(size)
            except jax.errors.JaxRuntimeError as error:
                # A process that halved its batch alone would leave the others waiting.
                if "RESOURCE_EXHAUSTED" not in str(error) or plan.batch == 1 or jax.process_count() > 1:
                    raise
                plan = plan.divided(2)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)


def _in_order(run: Callable[[int], Any], starts: range, workers: int) -> Iterator[Any]:
    """`map(run, starts)` in threads, which stay only a little ahead, so that an interruption leaves little running."""
    pool, pending = ThreadPoolExecutor(workers), collections.deque[Future]()
    try:
        for number in range(len(starts)):
            pending.extend(pool.submit(run, start) for start in starts[number + len(pending) : number + 2 * workers])
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def warn_of_failures(failed: int, count: int, what: str) -> None:
    """Warn if more than 1% of the members failed."""
    if failed > 0.01 * count:
        warn(
            f"{failed:,} of {count:,} {what} failed (invalid data, no finite optimum or no convergence) and are left "
            "out."
        )


def _mapped(member: Member, batch: int, mesh: Mesh | None) -> Callable[[Any, Any], Any]:
    def local(shared: Any, own: Any) -> Any:
        one = functools.partial(member, shared)
        if batch == 1:
            return jax.lax.map(one, own)
        # The `batch_size` of `lax.map` cannot reshape a result that has an empty axis.
        batches = jax.tree.map(lambda a: a.reshape(len(a) // batch, batch, *a.shape[1:]), own)
        return jax.tree.map(lambda a: a.reshape(len(a) * batch, *a.shape[2:]), jax.lax.map(jax.vmap(one), batches))

    def gathered(shared: Any, own: Any) -> Any:
        return jax.lax.all_gather(local(shared, own), AXIS, tiled=True)

    if mesh is None:
        return local
    specs = (PartitionSpec(), PartitionSpec(AXIS))
    return jax.shard_map(gathered, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)


def progress_bar(total: int, label: str) -> Any:
    """A bar that shows only on a terminal or in a notebook, in the first process, and after a second."""
    from tqdm.auto import tqdm  # here, because it probes for a notebook on import

    return tqdm(total=total, desc=label, unit="fit", leave=False, delay=1, disable=not _is_watched())


def _is_watched() -> bool:
    """Under pythonw there is no standard error, and a server may put a bare writer or a closed file in its place."""
    usable = hasattr(sys.stderr, "isatty") and not getattr(sys.stderr, "closed", False)
    return usable and jax.process_index() == 0 and ("ipykernel" in sys.modules or sys.stderr.isatty())


def _power_below(value: int) -> int:
    return 1 << max(0, int(value).bit_length() - 1)
