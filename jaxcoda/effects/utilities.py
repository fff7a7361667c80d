"""A row's shares as a function of its parts' utilities, for labeled and unlabeled parts alike."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int

from jaxcoda.design.frames import as_frame, missing_rows, select
from jaxcoda.design.lines import WITHIN, Layout, Lines
from jaxcoda.design.long import OUTSIDE
from jaxcoda.design.moves import Move
from jaxcoda.design.points import Points
from jaxcoda.design.tracing import RowMap
from jaxcoda.effects.anchors import anchors
from jaxcoda.effects.rows import read_rows
from jaxcoda.effects.variables import Variable, find
from jaxcoda.elasticities import jacobian
from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.models import Model


class Demand(NamedTuple):
    """One row, whose parts lie in J slots.

    Attributes:
        log_shares: From the utilities to the log shares, with -inf for an empty slot.
        utility: The utilities.
        slopes: The derivative of each in its own part's value of the variable that moves.
    """

    log_shares: Callable[[Array], Float[Array, " J"]]
    utility: Float[Array, " J"]
    slopes: Float[Array, " J"]


class OfParts(eqx.Module):
    """The `Demand` of a labeled fit, whose by-part variable moves."""

    row_map: RowMap
    move: Move

    def __call__(self, model: Model, row: Any) -> Demand:
        (numbers, fixed), available, anchor = row
        model = model if anchor is None else anchor.applied(model)

        def utility(moved: Array) -> tuple[Array, Any]:
            rows = model.split(self.row_map(moved, fixed), available)
            return model.by_part(rows), rows

        slopes, rows = jacobian(utility, numbers, partial(self.move.apply, xp=jnp), log=False, has_aux=True)
        eta = model.replace(dispersion=None).eta(rows)
        if model.pins is not None:
            available = ~model.pins(rows) if available is None else available & ~model.pins(rows)
        return Demand(lambda utility: model.link(eta._replace(utility=utility), available), eta.utility, slopes)


class OfLines(eqx.Module):
    """The `Demand` of an unlabeled fit. The last slot is the outside good's, whose utility is 0.

    Attributes:
        within: The column whose coefficient is 1 - lambda, if there are nests.
    """

    row_map: RowMap
    move: Move
    within: int | None = eqx.field(static=True)

    def __call__(self, model: Model, row: Any) -> Demand:
        (numbers, fixed), present, nests, anchor = row

        def mean(design: Float[Array, "J c"]) -> Array:
            if model.by_part is None:
                return model(design.T)[0]
            return design[:, -len(model.by_part.shared) :] @ model.by_part.shared  # it may lack the intercept

        def moved(numbers: Array) -> tuple[Array, Array]:
            return (utility := mean(jax.vmap(self.row_map)(numbers, fixed))), utility

        slopes, utility = jacobian(moved, numbers, partial(self.move.apply, xp=jnp), log=False, has_aux=True)
        if anchor is not None:
            design, observed, known = anchor
            residuals = jnp.where(known, observed - mean(design), 0)
            # Without an outside good, residuals are known only up to a constant.
            typical = jnp.where(present[-1], 0, residuals.sum() / jnp.maximum(known.sum(), 1))
            utility += jnp.where(known, residuals, typical)
        scale = 1 if self.within is None else 1 - model.dense.coef[self.within, 0]

        def log_shares(utility: Array) -> Array:
            if self.within is not None:
                scaled = utility / scale
                top = jax.ops.segment_max(jax.lax.stop_gradient(scaled), nests, len(nests))[nests]
                inclusive = top + jnp.log(jax.ops.segment_sum(jnp.exp(scaled - top), nests, len(nests))[nests])
                utility = scaled + (scale - 1) * inclusive
            return jnp.where(present, utility - jax.nn.logsumexp(utility, where=present), -jnp.inf)

        return Demand(log_shares, jnp.append(utility, 0), jnp.append(slopes, 0))


class Bucket(NamedTuple):
    """Rows of about one length.

    Attributes:
        inputs: What the map to their `Demand` reads.
        rows: Their numbers.
        parts: The number of the part in each slot, or -1 if it is empty.
        lines: Its line, or -1 if it has no value of the variable.
    """

    inputs: Any
    rows: Int[np.ndarray, " R"]
    parts: Int[np.ndarray, "R J"]
    lines: Int[np.ndarray, "R J"]


@dataclass(frozen=True, eq=False)
class Markets:
    """Rows at which demand is evaluated, with a line for each part that has a value of the variable that moves.

    Attributes:
        demand: From the model and a row of a bucket's inputs to its `Demand`.
        buckets: The rows.
        labels: Their labels.
        weights: Their weights, which sum to 1.
        names: The parts' names.
        table: The table given, or the rows fitted.
        variable: The variable that moves, if one does.
        values: Its value on each line.
        held: Whether every line is anchored in its own absorbed levels, whose effects then cancel.
    """

    demand: OfParts | OfLines
    buckets: list[Bucket]
    labels: pd.Index
    weights: Float[np.ndarray, " rows"]
    names: pd.Index
    table: pd.DataFrame
    variable: Variable | None
    values: Float[np.ndarray, " lines"]
    held: bool = False


def markets(estimate: Estimate, at: Any, name: str | None, relative: bool = False, available: Any = None) -> Markets:
    """The rows `at`, in which the variable `name` moves by a unit or, if `relative`, by its own value."""
    if estimate.lines is None:
        return _labeled(estimate, at, name, relative, available)
    if available is not None:
        raise DataError("With unlabeled parts, a part is on offer where it has a line. Leave out `available`.")
    return _unlabeled(estimate, estimate.lines, lines_at(estimate, at), name, relative)


def lines_at(estimate: Estimate, at: Any) -> pd.DataFrame:
    """The table of lines that `at` stands for."""
    assert estimate.lines is not None
    if at is not None:
        return as_frame(at, "at")
    if estimate.lines.sample is None:
        raise DataError("This fit was saved without its rows. Give the lines to use, as `newdata` or `at`.")
    return estimate.lines.sample.frame


def line_reader(estimate: Estimate) -> Estimate:
    """The record through which the scalar model's design reads lines."""
    assert estimate.lines is not None
    return estimate.replace(spec=estimate.lines.spec, sample=None, lines=None, anchored=False)


def blank_lines(lines: Lines, table: pd.DataFrame) -> Bool[np.ndarray, " n"]:
    """Those that lack a value that their shares need."""
    needed = [*lines.spec.design.names.by_row(), *filter(None, [lines.nests])]
    return missing_rows(select(table, needed))


def _movable(variable: Variable) -> Variable:
    if reason := variable.why_discrete() or (
        "is a composition" if variable.source.kind in ("composition", "total") else None
    ):
        raise DataError(
            f"{variable.name!r} {reason}, so it has no derivative here. Change it in a table, and `compare`."
        )
    if variable.why_partial:
        raise DataError(f"{variable.why_partial} For that, change it in a table, and `compare`.")
    return variable


def _labeled(estimate: Estimate, at: Any, name: str | None, relative: bool, available: Any) -> Markets:
    if estimate.optimum is not None and not estimate.anchored:
        raise DataError("A short panel's corrected slopes do not go with its fitted shares. Call anchored() first.")
    rows = read_rows(estimate, at, available, True)
    variable = _movable(find(estimate, name, rows))
    row_map, move = variable.row_map, variable.move(np.ones(len(variable.columns)), relative)
    if not variable.by_part or row_map.slots.aliases(move.marked) != {variable.alias}:
        raise DataError(f"{name!r} must be a variable in `by_part`, whose columns no other term reads.")
    values = rows.variables[str(variable.alias)].T
    offered = np.ones(values.shape, bool) if rows.available is None else rows.available
    if (model := estimate.model).pins is not None:  # a part that is held at 0 sells nothing
        offered = offered & ~model.pins(model.split(rows.matrix().T)).T
    anchor = anchors(estimate, rows.frame.index) if estimate.anchored else None
    inputs = row_map.inputs(rows.design, rows.variables, rows.frame.index), rows.available, anchor
    parts = np.where(offered, np.arange(values.shape[1]), -1)
    lines = np.where(np.isnan(values) | ~offered, -1, np.arange(values.size).reshape(values.shape))
    table = rows.frame if at is None or isinstance(at, str) else as_frame(at, "at")
    names, buckets = pd.Index(estimate.spec.response.parts), [Bucket(inputs, np.arange(len(values)), parts, lines)]
    return Markets(
        OfParts(row_map, move), buckets, rows.frame.index, rows.weights, names, table, variable, values.ravel()
    )


def _unlabeled(estimate: Estimate, lines: Lines, table: pd.DataFrame, name: str | None, relative: bool) -> Markets:
    fitted = lines.sample is not None and table is lines.sample.frame
    layout, reader = lines.layout if fitted else Layout.of(lines.long, table), line_reader(estimate)
    helped, design = lines.with_helpers(table, layout), lines.spec.design
    if not fitted and (blank := blank_lines(lines, helped)).any():
        raise DataError(f"A row's shares need all its lines, and a value is missing for {layout.locate(blank)}.")
    rows = read_rows(reader, helped, None, True)
    variable = None if name is None else _movable(dataclasses.replace(find(reader, name, rows), sampled=fitted))
    if name == WITHIN:
        raise DataError(f"{WITHIN!r} follows from the shares, and cannot move by itself. See `dissimilarity`.")
    row_map = RowMap.of(design, rows.variables) if variable is None else variable.row_map
    move = Move(*np.zeros((4, len(row_map.slots.names)))) if variable is None else variable.move(np.ones(1), relative)
    numbers, fixed = row_map.inputs(design, rows.variables, rows.frame.index)
    anchor, held = _line_anchors(lines, layout, rows) if estimate.anchored else (None, False)
    slots, nests = layout.slots(np.argsort(layout.rows, stable=True)), None
    if lines.nests is not None:  # a nest is numbered by the last of its slots
        nests = pd.Series(slots).groupby(layout.nests(table, lines.nests)).transform("max").to_numpy()

    def bucket(chosen: np.ndarray, width: int) -> Bucket:
        places, index = np.full(len(layout.labels), -1), np.full((len(chosen), width + 1), -1)
        places[chosen] = np.arange(len(chosen))
        own = np.flatnonzero(places[layout.rows] >= 0)
        index[places[layout.rows[own]], slots[own]] = own
        parts = np.where(index < 0, -1, layout.parts[index])
        parts[:, -1] = len(layout.names) if lines.long.outside else -1
        filled = np.where(index < 0, index[:, :1], index)[:, :-1]  # an empty slot reads a real line
        read, kept = jax.tree.map(lambda leaf: leaf[filled], ((numbers, fixed), anchor))
        kept = kept and (*kept[:2], kept[2] & (index[:, :-1] >= 0))
        grouped = None if nests is None else np.where(index < 0, np.arange(width + 1), nests[index])
        return Bucket((read, parts >= 0, grouped, kept), chosen, parts, index)

    counts = np.bincount(layout.rows)
    weights = np.bincount(layout.rows, rows.weights) / counts
    demand = OfLines(row_map, move, None if lines.nests is None else design.columns.index(WITHIN))
    values = np.zeros(0) if variable is None else variable.values(rows)[:, 0]
    names, buckets = (
        layout.names.append(pd.Index([OUTSIDE] * lines.long.outside)),
        [bucket(*own) for own in _by_length(counts)],
    )
    return Markets(demand, buckets, layout.labels, weights / weights.sum(), names, table, variable, values, held)


def _line_anchors(lines: Lines, layout: Layout, rows: Points) -> tuple[tuple[np.ndarray, ...], bool]:
    """Each line's design row and response as they were fitted, and whether it was; and `Markets.held`."""
    assert lines.sample is not None and lines.shares is not None
    found = np.arange(len(layout.rows)) if layout is lines.layout else lines.layout.positions(layout)
    fitted = dataclasses.replace(rows, frame=lines.sample.frame.iloc[np.maximum(found, 0)]).matrix()
    observed = np.log(lines.shares / (1 - lines.layout.sums(lines.shares) * lines.long.outside))[found]
    levels = rows.design.levels(rows.variables, rows.frame.index).T if rows.design.absorbed else fitted[:, :0]
    return (fitted, observed, found >= 0), bool(
        (found >= 0).all() and (levels == fitted[:, len(rows.design.columns) :]).all()
    )


def _by_length(counts: Int[np.ndarray, " rows"]) -> Iterator[tuple[np.ndarray, int]]:
    """Sets of rows, none of which is under a third as long as the longest, with a width that few sets differ in."""
    left = np.arange(len(counts))
    while len(left):
        longest = int(counts[left].max())
        step = max(1 << max(longest.bit_length() - 3, 0), 4)
        yield left[long_enough := (3 * counts[left] >= longest) | (longest <= 8)], -(-longest // step) * step
        left = left[~long_enough]
