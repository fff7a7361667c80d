"""One mechanism for the error of anything derived from a fitted model: the delta method, and any bootstrap draws."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcoda.errors import DataError
from jaxcoda.estimation.absence import Absences
from jaxcoda.estimation.covariance import Covariance
from jaxcoda.inference.algebra import MAX_VALUES, runs
from jaxcoda.inference.intervals import Estimates, interval, joined
from jaxcoda.inference.unpinned import Unpinned, widened
from jaxcoda.runtime.host import chunks, host_jit, most_rows
from jaxcoda.runtime.parameters import count, flatten, unflatten
from jaxcoda.runtime.rows import padded_size

Quantity = Callable[[Any, Any], Array]
"""A function of (model, one row of inputs). It must be a pytree, such as an equinox module, so that equal ones share
compiled code. It returns NaN for an entry that does not apply to the row, and averages skip those."""
Linear = Callable[[np.ndarray], np.ndarray]

LARGEST_JACOBIAN = 1 << 21
"""Past this many values, an average is differentiated along the covariance's directions, one after another."""

TOGETHER = 32
"""How many small sets of rows are averaged in one call, if there are so many."""


class Sums(NamedTuple):
    """For each of G lines, a combination of S weighted averages.

    Attributes:
        weights: The rows' weights.
        sets: The rows of each average.
        terms: The sets that each line combines.
        factors: What multiplies each, or each of its entries.
    """

    weights: Float[np.ndarray, " n"]
    sets: Sequence[Int[np.ndarray, " m"]]
    terms: Int[np.ndarray, "G S"]
    factors: Float[np.ndarray, "G S ..."]

    @classmethod
    def of(cls, weights: np.ndarray, sets: Sequence[np.ndarray] | None = None) -> "Sums":
        """A line for each set's average; by default one, of all the rows."""
        sets = [np.arange(len(weights))] if sets is None else sets
        return cls(weights, sets, np.arange(len(sets))[:, None], np.ones((len(sets), 1)))

    def blocks(self, length: int, chosen: Sequence[int] | np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The chosen sets in blocks of one length: each one's place among them, its rows, and their weights."""
        for place, rows in enumerate(self.sets[number] for number in chosen):
            for start in range(0, len(rows), length):
                own = rows.take(wanted := np.arange(start, start + length), mode="clip")
                yield place, own, self.weights[own] * (wanted < len(rows))

    @property
    def mean_size(self) -> int:
        return -(-sum(map(len, self.sets)) // len(self.sets))


def evaluate(
    quantity: Quantity | list[Quantity],
    model: Any,
    inputs: Any,
    covariance: Covariance | None,
    *,
    sums: Sums | None = None,
    level: float = 0.95,
    shares: bool = False,
    then: Linear | Sequence[Linear] = np.asarray,
    absences: Absences | None = None,
) -> Estimates:
    """A quantity with its errors, for each row of `inputs` or, given `sums`, for each of their lines.

    Rows are taken in chunks, so memory does not grow with their number beyond the result.

    Args:
        quantity: See `Quantity`. A list of one form is stacked on a new last axis. Reverse mode costs the square of
            a quantity's size, so independent pieces are far cheaper apart, and they share one compiled program.
        model: The fitted module.
        inputs: A pytree of NumPy arrays with rows on the first axis.
        covariance: That of `flatten(model)`; `None` gives estimates alone.
        sums: The averages that are wanted.
        level: The confidence level.
        shares: Whether the quantity is a share.
        then: A linear function of the quantity's own axes (the last ones), applied after differentiating. Given
            several, which each return one axis, their results are joined, and only one's variation is held at a time.
        absences: The bounds on pinned shares, for which the intervals allow. The quantity must read `model.mean`.
    """
    summary = partial(interval, level=level, shares=shares)
    values = _summarized(summary, quantity, model, inputs, covariance, sums, then)
    if absences is None or covariance is None or np.isnan(absences.offsets).all():
        return values

    def extremes(_: np.ndarray, changes: np.ndarray, covariance: None) -> Estimates:
        return Estimates(_, _, changes.min(axis=0), changes.max(axis=0), _)

    unpinned = Unpinned.of(model, absences, level, by_row=sums is None)
    moves = _summarized(extremes, quantity, unpinned, inputs, None, sums, then, jacobian=True)
    return widened(values, moves.conf_low, moves.conf_high, shares)


def _summarized(
    summary: Callable[[np.ndarray, Any, Any], Estimates],
    quantity: Quantity | list[Quantity],
    model: Any,
    inputs: Any,
    covariance: Covariance | None,
    sums: Sums | None,
    then: Linear | Sequence[Linear],
    jacobian: bool = False,
) -> Estimates:
    """The `summary` of a quantity's values and of their changes: those that the covariance takes, or the `jacobian`."""
    members, n = quantity if isinstance(quantity, list) else [quantity], len(jax.tree.leaves(inputs)[0])
    row = jax.tree.map(lambda leaf: leaf[0], inputs)
    shape, given = _call.eval_shape(members[0], model, row).shape, sum(map(np.size, jax.tree.leaves(row)))
    whole, directions, draws = jacobian, None, None
    if covariance is not None:
        covariance = covariance.for_many(n * math.prod(shape) * len(members)) if sums is None else covariance
        size, draws = math.prod(shape) * count(model), covariance.draws
        if not (whole := covariance.needs_jacobian(sums is not None)):
            # One row's Jacobian is the cheaper only if it has about one output, and no more entries than directions.
            whole = size <= (2 * len(covariance.directions(jointly=True)) if sums is None else LARGEST_JACOBIAN)
        directions = None if whole else covariance.directions(jointly=sums is None)
    job, pieces = _Job(members, model, inputs, directions, draws, whole, shape, given), []
    for found in job.by_row() if sums is None else job.summed(sums):
        values, varied = np.split(found if members is quantity else found[..., 0], [1])
        if covariance and whole:
            changes = covariance.along(varied[job.drawn :])
            varied = changes if draws is None else np.concatenate([varied[: job.drawn], changes])
        blocks = [
            summary(block(values[0]), block(varied) if covariance or jacobian else None, covariance)
            for block in ([then] if callable(then) else then)
        ]
        pieces.append(blocks[0] if callable(then) else joined(blocks, -1))
    return joined(pieces, 0)


class _Job(NamedTuple):
    """Like quantities of one `shape`, over rows of `given` values each.

    Its results hold, on their first axis, the values; those at any `draws`; and the `whole` Jacobian, or the changes
    along any `directions`. Then come some rows or lines, the quantity's axes, and the `members`.
    """

    members: list[Quantity]
    model: Any
    inputs: Any
    directions: Float[np.ndarray, "m P"] | None
    draws: Float[np.ndarray, "B P"] | None
    whole: bool
    shape: tuple[int, ...]
    given: int

    @property
    def drawn(self) -> int:
        return 0 if self.draws is None else len(self.draws)

    @property
    def copies(self) -> int:
        return 1 + self.drawn + (self.whole * count(self.model) if self.directions is None else len(self.directions))

    def by_row(self) -> Iterator[np.ndarray]:
        members, model, inputs, directions, draws, whole, shape, given = self
        values = (copies := self.copies) * math.prod(shape) * len(members)
        work = padded_size(len(jax.tree.leaves(inputs)[0])) * values
        for held, chunk in chunks(inputs, max(given * min(copies, 8), values)):
            found = np.empty((copies, held.stop - held.start, *shape, len(members)))
            for i, member in enumerate(members):
                arrays = _by_row(model, chunk, directions, draws, member, whole=whole, work=work)
                np.concatenate([array[:, : found.shape[1]] for array in arrays], out=found[..., i])
            yield found

    def summed(self, sums: Sums) -> Iterator[np.ndarray]:
        members, model, inputs, directions, draws, whole, shape, given = self
        outputs, copies, inputs = math.prod(shape), self.copies, jax.tree.map(np.ascontiguousarray, inputs)
        passes = min(outputs, count(model)) if whole else 1
        width = max(given * min(passes, 8), outputs * passes)
        length = 1 if sums.mean_size == 1 else min(padded_size(sums.mean_size), most_rows(width))
        together = min(TOGETHER, most_rows(length * width + outputs * copies)) if len(sums.sets) >= TOGETHER else 1
        work = (
            len(sums.sets)
            * max(length, sums.mean_size)
            * outputs
            * len(members)
            * (passes + self.drawn if whole else copies)
        )
        for lines in runs(len(sums.terms), copies * outputs * len(members), least=together):
            chosen, terms = np.unique(sums.terms[lines], return_inverse=True)
            totals, blocks = np.zeros((len(chosen), 1 + copies, *shape, len(members))), sums.blocks(length, chosen)
            while batch := list(itertools.islice(blocks, together)):
                places, rows, weights = map(np.array, zip(*batch, *batch[:1] * (together - len(batch)), strict=True))
                chunk = jax.tree.map(operator.methodcaller("take", rows, 0), inputs)
                for i, member in enumerate(members):
                    arrays = _summed(model, chunk, weights, directions, draws, member, whole=whole, work=work)
                    for place, own in zip(places[: len(batch)], np.concatenate(arrays, 1), strict=False):
                        totals[place, ..., i] += own
            means, factors = totals[:, 1:], sums.factors[lines, :, None]
            means /= np.where(totals[:, :1] > 0, totals[:, :1], np.nan)
            factors = np.expand_dims(factors, tuple(range(factors.ndim, 1 + means.ndim)))
            yield np.einsum("gsc...,gsc...->cg...", means[terms], factors)


class Batch(NamedTuple):
    """A quantity at some rows of `inputs`; which entries are `wanted`; and for each of those, its group and weight.

    Without weights, each entry is a group by itself.
    """

    quantity: Quantity
    inputs: Any
    wanted: Bool[np.ndarray, "n ..."]
    groups: Int[np.ndarray, " E"]
    weights: Float[np.ndarray, " E"] | None = None


def grouped(
    batches: Sequence[Batch], size: int, model: Any, covariance: Covariance | None, level: float, shares: bool = False
) -> Estimates:
    """The weighted sum of the entries in each of `size` groups, with its errors. `directions` must serve any row."""
    directions, draws = (None, None) if covariance is None else (covariance.directions(jointly=True), covariance.draws)
    copies = 1 + sum(len(vectors) for vectors in (directions, draws) if vectors is not None)
    if (summed := batches[0].weights is not None) and copies * size > MAX_VALUES:
        raise DataError(f"The errors of {size:,} entries would not fit in memory. Give fewer rows in `at`.")
    totals = np.zeros((copies if summed else len(Estimates._fields), size))
    for quantity, inputs, wanted, groups, weights in batches:
        done, slots = 0, wanted.shape[-1] if wanted.ndim > 1 else 1
        for held, chunk in chunks(inputs, 4 * (width := copies * slots**2)):  # a result and its errors stay in cache
            arrays = _by_row(model, chunk, directions, draws, quantity, whole=False, work=len(wanted) * width)
            own = slice(done, done := done + len(entries := np.flatnonzero(wanted[held])))
            found = np.concatenate([array.reshape(len(array), -1).take(entries, 1) for array in arrays])
            if weights is None:
                for total, values in zip(totals, interval(found[0], found[1:], covariance, level, shares), strict=True):
                    total[groups[own]] = values
            else:
                for total, values in zip(totals, found, strict=True):
                    np.add.at(total, groups[own], weights[own] * values)
    return interval(totals[0], totals[1:], covariance, level, shares) if summed else Estimates(*totals)


@host_jit
def _call(quantity: Quantity, model: Any, row: Any) -> Array:
    return quantity(model, row)


@host_jit(static_argnames="whole")
def _by_row(model: Any, chunk: Any, directions: Any, draws: Any, quantity: Quantity, whole: bool) -> list[Array]:
    """The pieces of a `_Job`'s result."""

    def values(vector: Array) -> Array:
        return jax.vmap(partial(quantity, unflatten(model, vector)))(chunk)

    vector, drawn = flatten(model), [] if draws is None else [jax.lax.map(values, draws)]
    if whole:
        jacobians = jax.vmap(lambda row: jax.jacrev(lambda vector: quantity(unflatten(model, vector), row))(vector))
        return [values(vector)[None], *drawn, jnp.moveaxis(jacobians(chunk), -1, 0)]
    if directions is None:
        return [values(vector)[None], *drawn]
    own, changes = jax.vmap(lambda change: jax.jvp(values, (vector,), (change,)), out_axes=(None, 0))(directions)
    return [own[None], *drawn, changes]


@host_jit(static_argnames="whole")
def _summed(
    model: Any, blocks: Any, weights: Array, directions: Any, draws: Any, quantity: Quantity, whole: bool
) -> list[Array]:
    """For each block of rows, the weight that applies, and then the weighted sums of the pieces of a result."""

    def of_block(block: Any, weights: Array) -> list[Array]:
        def total(vector: Array) -> tuple[Array, Array]:
            values = jax.vmap(partial(quantity, unflatten(model, vector)))(block)
            applies = ~jnp.isnan(values)
            summed = jnp.tensordot(weights, jnp.where(applies, values, 0), 1)
            return summed, jnp.stack([jnp.tensordot(weights, applies.astype(weights.dtype), 1), summed])

        vector, drawn = flatten(model), [] if draws is None else [jax.lax.map(lambda draw: total(draw)[0], draws)]
        if whole:
            few_outputs = jax.eval_shape(total, vector)[0].size < len(vector)
            jacobian, sums = (jax.jacrev if few_outputs else jax.jacfwd)(total, has_aux=True)(vector)
            return [sums, *drawn, jnp.moveaxis(jacobian, -1, 0)]
        if directions is None:
            return [total(vector)[1], *drawn]
        _, linear, sums = jax.linearize(total, vector, has_aux=True)
        return [sums, *drawn, jax.lax.map(linear, directions)]

    if len(weights) > 1:
        return jax.vmap(of_block)(blocks, weights)
    return [array[None] for array in of_block(*jax.tree.map(operator.itemgetter(0), (blocks, weights)))]
