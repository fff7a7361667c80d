"""Elasticities and marginal effects: the Jacobian of the fitted map, through every term that a variable enters."""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from jaxcoda.design.moves import Move
from jaxcoda.design.points import Points
from jaxcoda.design.tracing import RowMap
from jaxcoda.effects.averages import Averages
from jaxcoda.effects.markets import Substitution, in_blocks
from jaxcoda.effects.rows import Request, Selected, names
from jaxcoda.effects.variables import Variable
from jaxcoda.elasticities import jacobian
from jaxcoda.errors import DataError, in_rows, unknown
from jaxcoda.inference.intervals import Estimates
from jaxcoda.inference.unpinned import Unpinned

KINDS = ("eyex", "eydx", "dyex", "dydx")


class Slopes(eqx.Module):
    """The derivative of one row's response along a move.

    The variable, the direction, the kind and the reference are arrays, so that changing them compiles nothing.

    Attributes:
        logarithmic: Whether it is the response's logarithm that is differentiated.
        against: Marks the parts whose mean derivative is subtracted from every part's.
        mover: Marks the part whose by-part value moves. A row that does not offer it has no derivative.
    """

    row_map: RowMap
    move: Move
    logarithmic: Bool[np.ndarray, ""]
    against: Bool[np.ndarray, " D"]
    mover: Bool[np.ndarray, " D"]

    def __call__(self, model: Any, row: tuple[Any, Array | None]) -> Float[Array, " D"]:
        return self.with_value(model, row)[0]

    def with_value(self, model: Any, row: tuple[Any, Array | None]) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
        """The derivative, and the response itself."""
        ((numbers, fixed), available), released = row, isinstance(model, Unpinned)  # which has only shares

        def output(moved: Array) -> tuple[Array, Array]:
            value = (model.mean if released else model)(self.row_map(moved, fixed), available)
            return value, value

        slopes, value = jacobian(output, numbers, partial(self.move.apply, xp=jnp), log=False, has_aux=True)
        applies = jnp.ones(len(value), bool) if available is None else available & (available | ~self.mover).all()
        if (
            len(value) > 1 and not released
        ):  # log shares. A share that is pinned at 0 does not change, and has no elasticity.
            pinned = jnp.isneginf(value)
            applies = applies & ~(pinned & self.logarithmic)
            value = jnp.exp(value)
            slopes = jnp.where(pinned, 0, slopes) * jnp.where(self.logarithmic, 1, value)
        elif not released:
            slopes, value = slopes * model.link.slope(value, self.logarithmic), model.link.mean(value)
        against = self.against & applies
        slopes = slopes - (against / jnp.maximum(against.sum(), 1)) @ slopes
        # Averages skip NaN, which is kept for a part that has no such effect. A missing derivative must spoil them.
        slopes = jnp.where(jnp.isnan(slopes), jnp.inf, slopes)
        return jnp.where(applies & (against.any() | ~self.against.any()), slopes, jnp.nan), value


class Aggregate(eqx.Module):
    """The two averages whose ratio is the derivative of the average response, or of its logarithm.

    `slopes` are those of the response itself. A part that is not on offer has the share 0, which does not change.
    """

    slopes: Slopes
    logarithmic: Bool[np.ndarray, ""]

    def __call__(self, model: Any, row: tuple[Any, Array | None]) -> Float[Array, "2 D"]:
        slopes, value = self.slopes.with_value(model, row)
        return jnp.stack([jnp.where(jnp.isnan(slopes), 0, slopes), jnp.where(self.logarithmic, value, 1)])


def is_aggregate(average: Any) -> bool:
    return isinstance(average, str) and average == "aggregate"


def choose_kind(request: Request, variable: Variable, kind: Any) -> str:
    """The kind asked for, or the response's default."""
    if kind is None:
        return "eyex" if request.response.compositional or request.response.censored else "dyex"
    if kind not in KINDS:
        raise unknown("kind", kind, KINDS)
    if variable.compositional and kind.endswith("dx"):
        raise DataError(
            f"One part of {variable.name!r} cannot grow by a unit while the others stay, so it has no {kind!r}. Use "
            f"kind='{kind[:2]}ex', or `reallocate` to move an amount between parts."
        )
    return kind


def slopes(
    request: Request,
    variable: Variable,
    logs: Float[np.ndarray, "m Dx"],
    kind: str,
    against: Any = (),
    aggregate: bool = False,
    own: bool = False,
    **options: Any,
) -> Estimates:
    """Derivatives along each row of `logs`, as (rows, parts, m), less their mean over the parts listed in `against`.

    With `aggregate` they are those of the average response, in place of the average of the rows' own. With `own`,
    the only part is the one whose by-part value moves.
    """
    if reason := variable.why_discrete():
        other = "reallocate" if variable.compositional else "contrasts"
        raise DataError(
            f"{variable.name!r} {reason}, so it has no elasticity. Use {other}({variable.name!r}) for the change "
            f"between values, or scenario({variable.name!r}, at) for the response along a path."
        )
    request.require_testable(variable)
    rows, parts, row_map = request.rows, request.response.parts, variable.row_map
    relative, logarithmic = kind.endswith("ex"), kind.startswith("ey")
    request = dataclasses.replace(request, logarithmic=logarithmic and not aggregate)
    marked, movers = np.isin(np.arange(len(parts)), against), np.zeros((len(logs), len(parts)), bool)
    if variable.by_part:
        movers[:, variable.owners] = logs != 0
    each_slope = [
        Slopes(row_map, variable.move(direction, relative), np.array(logarithmic and not aggregate), marked, mover)
        for direction, mover in zip(logs, movers, strict=True)
    ]
    quantity: list[Any] = [Aggregate(slope, np.array(logarithmic)) if aggregate else slope for slope in each_slope]
    if own:
        quantity = [Selected(np.flatnonzero(mover), one) for mover, one in zip(movers, quantity, strict=True)]
    inputs = row_map.inputs(rows.design, rows.variables, rows.frame.index)
    together = variable.move(logs.sum(axis=0), relative)
    _check_reached(rows, variable, variable.move(np.abs(logs).sum(axis=0), relative))
    matrix = variable.by_part and len(logs) > 1 and row_map.slots.aliases(together.marked) == {variable.alias}
    absences = None if request.logarithmic or request.level is None else request.source.absences
    bounded = absences is not None and not np.isnan(absences.offsets).all()
    if matrix and request.average and not (own or marked.any() or request.estimate.anchored or bounded):
        whole = Substitution(row_map, together, logarithmic, aggregate)
        blocks, sums = in_blocks((inputs, rows.available), request.sums, len(parts))
        averages = Averages(request.source, whole, blocks, sums, request.level)
        wanted = slice(None) if request.selected is None else request.selected
        values = Estimates(*(array[:, wanted][..., variable.owners] for array in averages.ratios()))
    else:
        values = request.evaluate(quantity, inputs, ratio=aggregate, of_means=bounded, **options)
    if np.isfinite(values.estimate).all():
        return values
    each = dataclasses.replace(request, average=False, level=None, groups=None)
    for slope in each_slope:
        if (steep := np.isinf(each.evaluate(slope, inputs).estimate).any(axis=1)).any():
            negative = "the fitted value is not positive, or " if len(parts) == 1 and logarithmic else ""
            raise DataError(
                f"The {kind!r} effect of {variable.name!r} is not finite {in_rows(rows.frame.index[steep])}: "
                f"{negative}a term is infinitely steep there, as a square root is at 0. Leave those rows out of `at`, "
                "or use another `kind`."
            )
    if aggregate and len(parts) == 1:
        raise DataError(f"The average of {parts[0]!r} is not positive, so it has no {kind!r}. Use another `kind`.")
    return values


def _check_reached(rows: Points, variable: Variable, move: Move) -> None:
    """Refuse a slope into an empty cell. A number that is 0 does not move when it is only multiplied."""
    if rows.design.empty:
        slots = variable.row_map.slots
        values = slots.read(rows.variables, rows.frame.index)
        if len(moved := np.flatnonzero((values * move.scale + move.shift).any(axis=1))):
            rows = rows.take(moved)
            rows.design.check_reached(rows.variables, rows.frame.index, slots.aliases(move.marked))


def moving(request: Request, variable: Variable, direction: Any) -> Variable:
    """`Variable.only`, for a part that some row offers."""
    variable = variable.only(direction)
    if not variable.offered(request.rows).any():
        raise DataError(f"No row of `at` offers {direction!r}, so its {variable.name!r} cannot move. Give other rows.")
    return variable


def directions(variable: Variable, direction: Any, normalize: bool) -> tuple[list[str], Float[np.ndarray, "m Dx"]]:
    """The terms of a table with the logarithms of their directions: by default each part in turn."""
    if direction is None and (variable.compositional or variable.by_part):
        return list(variable.columns), np.stack([variable.direction(part, normalize) for part in variable.columns])
    logs = variable.direction(direction, normalize)
    return [direction if isinstance(direction, str) else variable.name], logs[None]


def elasticities(
    request: Request,
    variable: Variable,
    kind: Any,
    direction: Any,
    normalize: bool,
    aggregate: bool = False,
    own: bool = False,
) -> pd.DataFrame:
    terms, logs = directions(variable, direction, normalize)
    if direction is not None:
        moving(request, variable, direction)
    values = slopes(request, variable, logs, choose_kind(request, variable, kind), aggregate=aggregate, own=own)
    which = {"average": names(["aggregate" if aggregate else "rows"])} if request.average else {}
    return request.table(
        {"part": names(terms) if own else request.parts[:, None], "term": names(terms)} | which, values
    )


def differences(
    request: Request, variable: Variable, reference: Any, kind: Any, direction: Any, normalize: bool
) -> pd.DataFrame:
    response, kind = request.response, choose_kind(request, variable, kind)
    terms, logs = directions(variable, direction, normalize)
    if not response.compositional:
        if not variable.compositional or direction is not None:
            raise DataError(
                f"{response.name!r} is one number per row, so its differences compare the parts of a covariate "
                f"composition, without a `direction`. Use elasticities({variable.name!r})."
            )
        logs = logs - (0 if reference is None else logs[variable.part(reference)])
        labels = {"part": names(response.parts)[:, None], "term": names(terms)}
        table = request.table(labels, slopes(request, variable, logs, kind))
        return table[table["term"] != reference].reset_index(drop=True)
    if reference is not None and reference not in response.parts:
        raise unknown("reference (a part of the response)", reference, response.parts)
    against = [j for j, part in enumerate(response.parts) if reference in (None, part)]
    values = slopes(request, variable, logs, kind, against)
    table = request.table({"part": names(response.parts)[:, None], "term": names(terms)}, values)
    if table.empty:
        raise DataError(f"The reference {reference!r} is not available in any row of `at`. Choose another part.")
    return table[table["part"] != reference].reset_index(drop=True)
