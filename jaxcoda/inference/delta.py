"""One mechanism for the error of anything derived from a fitted model: the delta method, and any bootstrap draws."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcoda.errors import DataError
from jaxcoda.estimation.absence import Absences
from jaxcoda.estimation.covariance import Covariance
from jaxcoda.inference.algebra import MAX_VALUES
from jaxcoda.inference.intervals import Estimates, interval, joined
from jaxcoda.inference.unpinned import Unpinned, widened
from jaxcoda.runtime.host import chunks, host_jit
from jaxcoda.runtime.parameters import count, flatten, unflatten

Quantity = Callable[[Any, Any], Array]
"""A function of (model, one row of inputs). It must be a pytree, such as an equinox module, so that equal ones share
compiled code. It returns NaN for an entry that does not apply to the row, and averages skip those."""
Linear = Callable[[np.ndarray], np.ndarray]

LARGEST_JACOBIAN = 1 << 21
"""Past this many values, an average is differentiated along the covariance's directions, one after another."""


def evaluate(
    quantity: Quantity | list[Quantity],
    model: Any,
    inputs: Any,
    covariance: Covariance | None,
    *,
    weights: np.ndarray | None = None,
    level: float = 0.95,
    shares: bool = False,
    then: Linear | Sequence[Linear] = np.asarray,
    absences: Absences | None = None,
) -> Estimates:
    """A quantity with its errors, for each row of `inputs` or, given `weights`, averaged over them.

    Rows are taken in chunks, so memory does not grow with their number beyond the result.

    Args:
        quantity: See `Quantity`. A list of one form is stacked on a new last axis. Reverse mode costs the square of
            a quantity's size, so independent pieces are far cheaper apart, and they share one compiled program.
        model: The fitted module.
        inputs: A pytree of NumPy arrays with rows on the first axis.
        covariance: That of `flatten(model)`; `None` gives estimates alone.
        weights: Row weights for the average.
        level: The confidence level.
        shares: Whether the quantity is a share.
        then: A linear function of the quantity's own axes (the last ones), applied after differentiating. Given
            several, which each return one axis, their results are joined, and only one's variation is held at a time.
        absences: The bounds on pinned shares, for which the intervals allow. The quantity must read `model.mean`.
    """
    summary = partial(interval, level=level, shares=shares)
    values = _summarized(summary, quantity, model, inputs, covariance, weights, then)
    if absences is None or covariance is None or np.isnan(absences.offsets).all():
        return values

    def extremes(_: np.ndarray, changes: np.ndarray, covariance: None) -> Estimates:
        return Estimates(_, _, changes.min(axis=0), changes.max(axis=0), _)

    unpinned = Unpinned.of(model, absences, level, by_row=weights is None)
    moves = _summarized(extremes, quantity, unpinned, inputs, None, weights, then, jacobian=True)
    return widened(values, moves.conf_low, moves.conf_high, shares)


def _summarized(
    summary: Callable[[np.ndarray, Any, Any], Estimates],
    quantity: Quantity | list[Quantity],
    model: Any,
    inputs: Any,
    covariance: Covariance | None,
    weights: np.ndarray | None,
    then: Linear | Sequence[Linear],
    jacobian: bool = False,
) -> Estimates:
    """The `summary` of a quantity's values and of their changes: those that the covariance takes, or the `jacobian`."""
    members = quantity if isinstance(quantity, list) else [quantity]
    draws = None if covariance is None else covariance.draws
    row = jax.tree.map(lambda leaf: leaf[0], inputs)
    outputs = _call.eval_shape(members[0], model, row).size
    given = sum(np.size(leaf) for leaf in jax.tree.leaves(row))

    def each(run: Callable[[Quantity], Any]) -> Any:
        results = list(map(run, members))
        return jax.tree.map(lambda *arrays: np.stack(arrays, -1), *results) if members is quantity else results[0]

    def finish(values: np.ndarray, changes: np.ndarray | None, drawn: np.ndarray | None) -> Estimates:
        varied = changes if drawn is None else np.concatenate([drawn, changes])
        blocks = [
            summary(block(values), None if varied is None else block(varied), covariance)
            for block in ([then] if callable(then) else then)
        ]
        return blocks[0] if callable(then) else joined(blocks, -1)

    if weights is None:
        covariance = covariance and covariance.for_many(len(jax.tree.leaves(inputs)[0]) * outputs * len(members))
        whole, pieces = jacobian if covariance is None else covariance.needs_jacobian(False), []
        directions = None if covariance is None or whole else covariance.directions(jointly=True)
        copies = 1 + whole * count(model) + sum(len(vectors) for vectors in (directions, draws) if vectors is not None)
        for held, chunk in chunks(inputs, max(given * min(copies, 8), outputs * len(members) * copies)):
            values, changes, drawn = each(partial(_by_row, model, chunk, directions, draws, whole=whole))
            kept = np.s_[:, : held.stop - held.start]
            changes = None if changes is None else changes[kept]
            changes = covariance.along(np.asarray(changes)) if covariance and whole else changes
            pieces.append(finish(values[kept[1]], changes, None if drawn is None else drawn[kept]))
        return joined(pieces, 0)
    size = count(model)
    whole = jacobian if covariance is None else covariance.needs_jacobian(True) or outputs * size <= LARGEST_JACOBIAN
    directions = None if whole or covariance is None else covariance.directions()
    copies = min(outputs, size) if whole else 1
    totals: Any = None
    for held, (chunk, w) in chunks((inputs, weights), max(given * min(copies, 8), outputs * copies)):
        w = w * (np.arange(len(w)) < held.stop - held.start)
        sums = each(partial(_summed, model, chunk, w, directions, draws, whole=whole))
        totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
    mass, total, changes, drawn = totals
    changes = covariance.along(changes) if covariance and whole else changes
    return finish(*jax.tree.map(lambda a: a / np.where(mass > 0, mass, np.nan), (total, changes, drawn)))


class Batch(NamedTuple):
    """A quantity at some rows of `inputs`; which entries are `wanted`; and for each of those, its group and weight."""

    quantity: Quantity
    inputs: Any
    wanted: Bool[np.ndarray, "n ..."]
    groups: Int[np.ndarray, " E"]
    weights: Float[np.ndarray, " E"]


class _Wanted(NamedTuple):
    """A quantity whose row ends in a mask. Its program is then optimized for the size of its result, not its data."""

    quantity: Quantity

    def __call__(self, model: Any, row: tuple[Any, Array]) -> Array:
        return jnp.where(row[1], self.quantity(model, row[0]), 0)


def grouped(
    batches: Sequence[Batch], size: int, model: Any, covariance: Covariance | None, level: float, shares: bool = False
) -> Estimates:
    """The weighted sum of the entries in each of `size` groups, with its errors. `directions` must serve any row."""
    directions, draws = (None, None) if covariance is None else (covariance.directions(jointly=True), covariance.draws)
    copies = 1 + sum(len(vectors) for vectors in (directions, draws) if vectors is not None)
    if copies * size > MAX_VALUES:
        raise DataError(f"The errors of {size:,} entries would not fit in memory. Give fewer rows in `at`.")
    totals = np.zeros((copies, size))
    for quantity, inputs, wanted, groups, weights in batches:
        done, slots = 0, wanted.shape[-1] if wanted.ndim > 1 else 1
        for held, chunk in chunks((inputs, wanted), copies * slots**2):
            values, changes, drawn = _by_row(model, chunk, directions, draws, _Wanted(quantity), whole=False)
            own = slice(done, done := done + len(entries := np.flatnonzero(wanted[held])))
            found = (array for arrays in (values[None], drawn, changes) if arrays is not None for array in arrays)
            for total, array in zip(totals, found, strict=True):
                np.add.at(total, groups[own], weights[own] * array.take(entries))
    return interval(totals[0], totals[1:], covariance, level, shares)


@host_jit
def _call(quantity: Quantity, model: Any, row: Any) -> Array:
    return quantity(model, row)


@host_jit(static_argnames="whole")
def _by_row(model: Any, chunk: Any, directions: Any, draws: Any, quantity: Quantity, whole: bool) -> tuple[Any, ...]:
    """The values; each row's `whole` Jacobian, or their changes along any directions; and the values at any draws."""

    def values(vector: Array) -> Array:
        return jax.vmap(partial(quantity, unflatten(model, vector)))(chunk)

    vector, drawn = flatten(model), None if draws is None else jax.lax.map(values, draws)
    if whole:
        jacobians = jax.vmap(lambda row: jax.jacrev(lambda vector: quantity(unflatten(model, vector), row))(vector))
        return values(vector), jnp.moveaxis(jacobians(chunk), -1, 0), drawn
    if directions is None:
        return values(vector), None, drawn
    return *jax.vmap(lambda change: jax.jvp(values, (vector,), (change,)), out_axes=(None, 0))(directions), drawn


@host_jit(static_argnames="whole")
def _summed(
    model: Any, chunk: Any, weights: Array, directions: Any, draws: Any, quantity: Quantity, whole: bool
) -> tuple[Any, ...]:
    """The weight that applies; the weighted sum; its `whole` Jacobian, or changes along directions; and it at draws."""

    def total(vector: Array) -> tuple[Array, tuple[Array, Array]]:
        values = jax.vmap(partial(quantity, unflatten(model, vector)))(chunk)
        applies = ~jnp.isnan(values)
        summed = jnp.tensordot(weights, jnp.where(applies, values, 0), 1)
        return summed, (jnp.tensordot(weights, applies.astype(weights.dtype), 1), summed)

    vector, drawn = flatten(model), None if draws is None else jax.lax.map(lambda draw: total(draw)[0], draws)
    if whole:
        few_outputs = jax.eval_shape(total, vector)[0].size < len(vector)
        jacobian, sums = (jax.jacrev if few_outputs else jax.jacfwd)(total, has_aux=True)(vector)
        return *sums, jnp.moveaxis(jacobian, -1, 0), drawn
    if directions is None:
        return *total(vector)[1], None, drawn
    _, linear, sums = jax.linearize(total, vector, has_aux=True)
    return *sums, jax.lax.map(linear, directions), drawn
