"""Finite changes: the fitted response after a move, or the difference that the move makes."""

import dataclasses
import re
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design.compositions import locate
from jaxcoda.design.factors import Categorical, Variables
from jaxcoda.design.frames import as_array, is_time
from jaxcoda.design.moves import Move
from jaxcoda.design.points import Points
from jaxcoda.effects.derivatives import slopes
from jaxcoda.effects.rows import COLUMNS, Request, names
from jaxcoda.effects.variables import Variable, check_number
from jaxcoda.errors import DataError, listing
from jaxcoda.inference.delta import Estimates

STEPS = 41
"""How many steps a default scenario spreads over the data's range."""
FEW = 12
"""A column with up to this many distinct values is taken value by value."""


class Change(eqx.Module):
    """The response at one design row, less that at another if one is given. NaN for a part not on offer."""

    def __call__(self, model: Any, row: tuple[tuple[Array, Array | None], Array | None]) -> Float[Array, " D"]:
        (after, before), available = row

        def response(x: Array) -> Array:
            value = model(x, available)
            return jnp.exp(value) if len(value) > 1 else value

        value = response(after) - (0 if before is None else response(before))
        value = jnp.where(jnp.isnan(value), jnp.inf, value)  # an overflow must not be skipped by an average
        return value if available is None else jnp.where(available, value, jnp.nan)


def scenario(
    request: Request, variable: Variable, h: Any, direction: Any, relative: bool, normalize: bool
) -> pd.DataFrame:
    logs, move = _path(variable, direction, relative, normalize)
    steps = _default_steps(request, variable, logs, relative) if h is None else _given_steps(h)
    rows, response = request.rows, request.response
    known = np.unique(variable.values(variable.fitted)) if variable.source.kind == "column" else None
    taken, positions, results = [], [], []
    for step in steps:
        try:
            numbers, x = _moved(rows, variable, move, step, known)
        except DataError:
            if h is None:  # with several rows, a step that suits their mean may take one outside a term's domain
                continue
            raise
        taken.append(step)
        positions.append(request.mean(numbers[:, variable.positions]))
        results.append(_response(request, x, None))
    if h is None and len(taken) < 2:
        raise DataError(
            f"Every step takes some row of `at` to a value of {variable.name!r} that the formula cannot use. Give one "
            f"row, or use contrasts({variable.name!r}, levels=[...]), which sets every row to the same value."
        )
    labels, reserved = {"h": np.array(taken)[:, None]}, ("row", "h", "part", *COLUMNS)
    for name, column in zip(variable.columns, np.stack(positions).transpose(2, 1, 0), strict=True):
        labels[f"{name}_moved" if name in reserved else name] = column[..., None]
    return request.table(labels | {"part": names(response.parts)}, _stacked(results, 1))


def variation_table(
    request: Request, variable: Variable, h: Any, direction: Any, total: Any, relative: bool, normalize: bool
) -> pd.DataFrame:
    h, response = check_number("h", h), request.response
    logs, move = _path(variable, direction, relative, normalize)
    if total is None:
        total = np.nan if response.compositional else 1.0
    elif check_number("total", total) <= 0:
        raise DataError(f"`total` is the positive number of units that the shares divide, not {total!r}.")
    slope = slopes(request, variable, logs[None], "dyex" if relative or variable.compositional else "dydx").estimate[
        0, :, 0
    ]
    initial = _response(request, request.rows.matrix(), None).estimate[0]
    new = _response(request, _moved(request.rows, variable, move, h)[1], None).estimate[0]
    with np.errstate(divide="ignore", invalid="ignore"):  # a change from exactly 0 has no percentage
        elasticity, percent = slope / initial if response.compositional else slope, 100 * (new / initial - 1)
    columns = {"initial": initial, "new": new, "elasticity": elasticity, "percent": percent}
    columns |= {"points": 100 * (new - initial), "units": total * (new - initial), "new_linear": initial + h * slope}
    return pd.DataFrame(columns, pd.Index(response.parts, name="part"))[~np.isnan(initial)]


def reallocate(request: Request, variable: Variable, amount: Any, source: Any, target: Any) -> pd.DataFrame:
    if not variable.compositional:
        raise DataError(f"{variable.name!r} is not a composition, so it has no parts to move between. Use `scenario`.")
    amount, rows, slots = check_number("amount", amount), request.rows, variable.row_map.slots.names
    giver, taker = variable.part(source), variable.part(target)
    if giver == taker:
        raise DataError(f"`source` and `target` are both {source!r}. Name two different parts.")
    giver = giver if amount >= 0 else taker
    if (short := (held := variable.values(rows)[:, giver]) <= abs(amount)).any():
        raise DataError(
            f"There is too little to give up {abs(amount):g} and keep a positive amount: "
            f"{locate(short[None], [variable.columns[giver]], rows.frame.index)}. The amount is in the data's own "
            f"units: keep it below {held.min():g}, or leave those rows out of `at`."
        )
    shift = (slots == target) * 1.0 - (slots == source)
    after = _moved(rows, variable, Move(0 * shift, shift, 0 * shift, 0 * shift), amount)[1]
    return request.table({"part": names(request.response.parts)}, _response(request, after, rows.matrix()))


def contrasts(request: Request, variable: Variable, levels: Any) -> pd.DataFrame:
    rows, (base, *others) = request.rows, choose_levels(variable, levels)
    dtype = variable.fitted.frame[variable.name].dtype

    def design_at(level: Any) -> np.ndarray:
        known = isinstance(dtype, pd.CategoricalDtype) and level in dtype.categories
        frame = rows.frame.copy(deep=False)
        frame[variable.name] = pd.Series([level], dtype=dtype if known else None).array.repeat(len(frame))
        totals = {a: rows.variables[a] for a, source in rows.design.names.sources.items() if source.kind == "total"}
        return _matrix(rows, {**dataclasses.replace(rows, frame=frame).variables, **totals})

    before = design_at(base)
    values = _stacked([_response(request, design_at(level), before) for level in others], 2)
    labels = {"part": names(request.response.parts)[:, None], "level": names(others)}
    return request.table(labels, values).infer_objects()


def choose_levels(variable: Variable, levels: Any) -> list[Any]:
    """The values that `contrasts` compares, with the base first."""
    if variable.source.kind != "column":
        raise DataError(f"{variable.name!r} has no levels. Use `elasticities`, `scenario` or `reallocate`.")
    if levels is None:
        return _default_levels(variable)
    if as_array(levels).ndim != 1 or len(levels) < 2 or pd.isna(list(levels)).any():
        raise DataError(f"`levels` lists the base value and then at least one other, not {levels!r}.")
    return list(levels)


def along(variable: Variable, rows: Points, logs: np.ndarray, relative: bool) -> Float[np.ndarray, " n"]:
    """Where each row lies along a path, in units of h. NaN for a row that a relative move cannot reach."""
    values = variable.values(rows)
    if variable.compositional:
        return np.log(values) @ logs / (logs @ logs)
    if relative and variable.source.kind == "column":
        return np.log(np.where(values[:, 0] > 0, values[:, 0], np.nan))
    return values[:, 0]


def _path(variable: Variable, direction: Any, relative: bool, normalize: bool) -> tuple[np.ndarray, Move]:
    if not len(variable.positions):
        raise DataError(f"{variable.name!r} is a factor, so it cannot move by steps. Use contrasts({variable.name!r}).")
    logs = variable.direction(direction, normalize)
    return logs, variable.move(logs, relative)


def _given_steps(h: Any) -> list[float]:
    steps = [check_number("h", step) for step in np.asarray(h, object).ravel()]
    if not steps:
        raise DataError("`h` needs at least one step.")
    return steps


def _default_steps(request: Request, variable: Variable, logs: np.ndarray, relative: bool) -> Any:
    """0, and steps that carry the mean of `at` across the range of the data fitted."""
    seen = np.unique(along(variable, variable.fitted, logs, relative))
    seen = seen[~np.isnan(seen)] - request.rows.weights @ along(variable, request.rows, logs, relative)
    if not len(seen) or np.isnan(seen).any():
        raise DataError(f"Default relative steps need positive values of {variable.name!r}. Give `h`.")
    if len(seen) <= FEW and variable.why_discrete():
        return np.union1d(seen, [0.0])
    grid = np.linspace(min(seen[0], 0), max(seen[-1], 0), STEPS)
    grid[np.abs(grid).argmin()] = 0
    return grid


def _default_levels(variable: Variable) -> list[Any]:
    """A factor's levels with its base first; else the distinct values; or, if those are many, the five quartiles."""
    design, column = variable.fitted.design, variable.fitted.frame[variable.name]
    for factor in design.categorical:
        alone = re.fullmatch(r"(_v\d+_)|C\((_v\d+_)(,.*)?\)", factor.expression)
        if alone and design.names.sources[alone[1] or alone[2]] == variable.source:
            return _base_first(factor)
    if not len(variable.positions):
        ordered = column.drop_duplicates().sort_values()
        many_dates = is_time(column) and len(ordered) > FEW
        return (ordered.iloc[np.linspace(0, len(ordered) - 1, 5).astype(int)] if many_dates else ordered).tolist()
    values = variable.values(variable.fitted)[:, 0]
    if len(distinct := np.unique(values)) > FEW:
        distinct = np.unique(np.quantile(values, np.linspace(0, 1, 5), method="nearest"))
    return distinct.astype(np.dtype(column.dtype.type) if column.dtype.kind in "biu" else float).tolist()


def _base_first(factor: Categorical) -> list[Any]:
    levels = list(factor.levels)
    coding = np.asarray(factor.contrasts.get_coding_matrix(levels, reduced_rank=True), float)
    return [levels.pop(int((~coding.any(axis=1)).argmax())), *levels]


def _moved(rows: Points, variable: Variable, move: Move, step: float, known: Any = None) -> tuple[np.ndarray, ...]:
    """The rows' raw numbers and design after one step.

    A value within rounding of one of the sorted `known` becomes it: 0.1 + 0.2 must reach a level or a bound of 0.3.
    """
    slots, index = variable.row_map.slots, rows.frame.index
    with np.errstate(all="ignore"):
        numbers = move.apply(start := slots.read(rows.variables, index), step)
        if known is not None:
            old, new = start[:, move.marked], numbers[:, move.marked]
            nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, new)]
            numbers[:, move.marked] = np.where(abs(new - nearest) <= 1e-14 * (abs(old) + abs(nearest)), nearest, new)
    try:
        return numbers, _matrix(rows, slots.write(rows.variables, numbers, move.marked, index))
    except DataError as error:
        raise DataError(f"A step of {step:g} is too far for {variable.name!r}. {error}") from error


def _matrix(rows: Points, variables: Variables) -> np.ndarray:
    return rows.design.matrix(variables, rows.frame.index).T


def _response(request: Request, after: np.ndarray, before: np.ndarray | None) -> Estimates:
    response = request.response
    values = request.evaluate(Change(), (after, before), shares=response.compositional and before is None)
    if np.isinf(values.estimate).any():
        raise DataError(f"The prediction of {listing(response.parts)} overflows. Check `at` and the size of the move.")
    return values


def _stacked(results: list[Estimates], axis: int) -> Estimates:
    return Estimates(*(np.stack(arrays, axis) for arrays in zip(*results, strict=True)))
