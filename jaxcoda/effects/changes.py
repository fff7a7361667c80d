"""Finite changes: the fitted response after a move, or the difference that the move makes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design.expressions import Variables
from jaxcoda.design.moves import Move
from jaxcoda.design.points import Points
from jaxcoda.effects.averages import stacked
from jaxcoda.effects.derivatives import moving, slopes
from jaxcoda.effects.prediction import within_range
from jaxcoda.effects.rows import COLUMNS, Request
from jaxcoda.effects.variables import FEW, Variable, check_number, check_numbers, mean
from jaxcoda.errors import DataError, in_rows, listing
from jaxcoda.inference.intervals import Estimates

STEPS = 41
"""How many steps a default scenario spreads over the data's range."""


class Change(eqx.Module):
    """The response at one design row, less that at another if one is given. NaN for a part not on offer."""

    def __call__(self, model: Any, row: tuple[tuple[Array, Array | None], Array | None]) -> Float[Array, " D"]:
        (after, before), available = row
        start = 0 if before is None else model.mean(before, available)
        return on_offer(model.mean(after, available) - start, available)


class Growth(eqx.Module):
    """`Change` above the response before it: the two averages whose ratio is a relative change.

    `sign` is that of the second average, which it makes positive.
    """

    sign: Float[np.ndarray, "1 D"]

    def __call__(self, model: Any, row: tuple[tuple[Array, Array], Array | None]) -> Float[Array, "2 D"]:
        (_, before), available = row
        return self.sign * jnp.stack([Change()(model, row), Change()(model, ((before, None), available))])


def on_offer(value: Array, available: Array | None) -> Array:
    """NaN, which averages skip, for the parts that are not on offer. An overflow must not be skipped."""
    value = jnp.where(jnp.isnan(value), jnp.inf, value)
    return value if available is None else jnp.where(available, value, jnp.nan)


def scenario(
    request: Request, variable: Variable, h: Any, direction: Any, relative: bool, normalize: bool, common: bool = False
) -> pd.DataFrame:
    variable, logs, move = _path(request, variable, direction, relative, normalize)
    steps = _default_steps(request, variable, logs, relative) if h is None else check_numbers("h", h)
    offsets = _to_mean(request, variable, logs, relative) if common else 0
    known = None
    if variable.source.kind in ("column", "by_part") and variable.sampled:
        known = np.unique(variable.values(variable.fitted)[variable.offered(variable.fitted)])
    taken, positions, results, moved = [], [], [], _stepper(request.rows, variable, move, offsets, known)
    start = moved(0.0)[1] if request.ratio else None
    for step in steps:
        try:
            values, x = moved(step)
        except DataError:
            if h is None:  # with several rows, a step that suits their mean may take one outside a term's domain
                continue
            raise
        taken.append(step)
        positions.append(request.mean(values))
        results.append(change(request, x, start))
    if h is None and len(taken) < 2:
        raise DataError(
            f"Every step takes some row of `at` to a value of {variable.name!r} that the formula cannot use. Give one "
            "row, or common=True, which sets every row to the same value."
        )
    labels, reserved = {"h": np.array(taken)[:, None]}, ("row", "h", "part", *COLUMNS)
    for name, column in zip(variable.columns, np.stack(positions).transpose(2, 1, 0), strict=True):
        labels[f"{name}_moved" if name in reserved else name] = column[..., None]
    return request.table(labels | {"part": request.parts}, stacked(results, 1))


def variation_table(
    request: Request, variable: Variable, h: Any, direction: Any, total: Any, relative: bool, normalize: bool
) -> pd.DataFrame:
    h, rows, shares = check_number("h", h), request.rows, request.response.compositional
    variable, logs, move = _path(request, variable, direction, relative, normalize)
    if total is None:
        total = np.nan if shares else 1.0
    elif check_number("total", total) <= 0:
        raise DataError(f"`total` is the positive number of units that the shares divide, not {total!r}.")
    bare = dataclasses.replace(request, level=None)
    kind = ("ey" if shares else "dy") + ("ex" if relative or variable.compositional else "dx")
    elasticity = slopes(bare, variable, logs[None], kind, aggregate=True).estimate[0, :, 0]
    before = rows.matrix()
    moved, after = _stepper(rows, variable, move)(h)
    initial, new = (change(bare, x, None).estimate[0] for x in (before, after))
    step = change(request, after, before)
    growth = request.evaluate(Growth(np.sign(initial)[None]), (after, before), ratio=True, of_means=True)
    columns = {"initial": initial, "new": new, "elasticity": elasticity}
    changes = {"percent": (100, growth), "points": (100, step), "units": (total, step)}
    columns |= {name: scale * values.estimate[0] for name, (scale, values) in changes.items()}
    columns["new_linear"] = initial + h * (np.where(initial == 0, 0, elasticity * initial) if shares else elasticity)
    for name, (scale, values) in changes.items():
        columns |= {f"{name}_low": scale * values.conf_low[0], f"{name}_high": scale * values.conf_high[0]}
    columns |= _alphas(rows, variable, moved)
    return pd.DataFrame(columns | {"average": "aggregate"}, pd.Index(request.parts, name="part"))[~np.isnan(initial)]


def along(variable: Variable, rows: Points, logs: np.ndarray, relative: bool) -> Float[np.ndarray, " n"]:
    """Where each row lies along a path, in units of h. NaN for a row that the move cannot reach."""
    values = variable.values(rows)
    if variable.compositional:
        return np.log(values) @ logs / (logs @ logs)
    if relative and variable.source.kind != "total":
        return np.log(np.where(values[:, 0] > 0, values[:, 0], np.nan))
    return values[:, 0]


def design_rows(rows: Points, variables: Variables) -> np.ndarray:
    """What the model reads of these rows, when they have those variables."""
    return rows.design.row(variables, rows.frame.index).T


def change(request: Request, after: np.ndarray, before: np.ndarray | None) -> Estimates:
    """The response at some design rows, less that at others if they are given."""
    shares = request.response.compositional and before is None
    values = check_finite(request, request.evaluate(Change(), (after, before), of_means=True, shares=shares))
    return within_range(request.estimate, values) if before is None else values


def check_finite(request: Request, values: Estimates) -> Estimates:
    if np.isinf(values.estimate).any():
        raise DataError(
            f"The prediction of {listing(request.parts)} overflows. Check the rows and the size of the move."
        )
    return values


def _alphas(rows: Points, variable: Variable, moved: np.ndarray) -> dict[str, Any]:
    """The percent by which the mean of each of the variable's own columns changes, if that mean is positive."""
    own = np.exp if variable.source.kind == "total" else np.asarray
    old, new = (mean(rows, own(values)) for values in (variable.values(rows), moved))
    percent = 100 * (new / np.where(old > 0, old, np.nan) - 1)
    return {f"alpha[{name}]": value for name, value in zip(variable.columns, percent, strict=True)}


def _path(
    request: Request, variable: Variable, direction: Any, relative: bool, normalize: bool
) -> tuple[Variable, np.ndarray, Move]:
    if not len(variable.positions):
        raise DataError(f"{variable.name!r} is a factor, so it cannot move by steps. Use contrasts({variable.name!r}).")
    variable = moving(request, variable, direction)
    logs = variable.direction(direction, normalize)
    return variable, logs, variable.move(logs, relative)


def _to_mean(request: Request, variable: Variable, logs: np.ndarray, relative: bool) -> Float[np.ndarray, "n 1"]:
    """The step that takes each row to the rows' mean along the path."""
    if variable.compositional:
        raise DataError(f"common=True sets one number in every row, and {variable.name!r} is a composition.")
    places = along(variable, request.rows, logs, relative)
    if (lost := np.isnan(places) & variable.offered(request.rows)).any():
        where = in_rows(request.rows.frame.index[lost])
        raise DataError(f"{variable.name!r} is not positive {where}, so no factor sets it. Leave out relative=True.")
    return np.nan_to_num(mean(request.rows, places) - places)[:, None]


def _default_steps(request: Request, variable: Variable, logs: np.ndarray, relative: bool) -> Any:
    """0, and steps that carry the mean of `at` across the range of the data fitted."""
    seen = np.unique(along(variable, variable.fitted, logs, relative))
    places = along(variable, request.rows, logs, relative)
    seen = seen[~np.isnan(seen)] - mean(request.rows, places)
    if not len(seen) or np.isnan(places[variable.offered(request.rows)]).any():
        raise DataError(f"Default relative steps need positive values of {variable.name!r}. Give `h`.")
    if len(seen) <= FEW and variable.why_discrete():
        return np.union1d(seen, [0.0])
    grid = np.linspace(min(seen[0], 0), max(seen[-1], 0), STEPS)
    grid[np.abs(grid).argmin()] = 0
    return grid


def _stepper(
    rows: Points, variable: Variable, move: Move, offsets: Any = 0, known: Any = None
) -> Callable[[float], tuple[np.ndarray, np.ndarray]]:
    """From a step, to which each row adds its own offset, to the variable's values and the rows' design after it.

    A value within rounding of one of the sorted `known` becomes it: 0.1 + 0.2 must reach a level or a bound of 0.3.
    """
    slots, index = variable.row_map.slots, rows.frame.index
    start = slots.read(rows.variables, index)

    def moved(step: float) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            numbers = move.apply(start, step + offsets)
            if known is not None:
                old, new = start[:, move.marked], numbers[:, move.marked]
                nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, new)]
                size = abs(old).max() if np.ndim(offsets) else abs(old)  # an offset has the rounding of the rows' mean
                numbers[:, move.marked] = np.where(abs(new - nearest) <= 1e-14 * (size + abs(nearest)), nearest, new)
        try:
            values = np.where(variable.offered(rows)[:, None], numbers[:, variable.positions], np.nan)
            return values, design_rows(rows, slots.write(rows.variables, numbers, move.marked, index))
        except DataError as error:
            raise DataError(f"A step of {step:g} is too far for {variable.name!r}. {error}") from error

    return moved
