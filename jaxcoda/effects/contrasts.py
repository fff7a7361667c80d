"""The change in the response from one level of a variable to each other."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from jaxcoda.design.blocks import product
from jaxcoda.design.by_part import as_column
from jaxcoda.design.expressions import Variables
from jaxcoda.design.factors import Categorical
from jaxcoda.design.frames import as_array, is_time
from jaxcoda.design.points import Points
from jaxcoda.effects.averages import stacked
from jaxcoda.effects.changes import change, check_finite, design_rows, on_offer
from jaxcoda.effects.derivatives import directions, moving
from jaxcoda.effects.rows import Request, names
from jaxcoda.effects.variables import FEW, Variable
from jaxcoda.errors import DataError
from jaxcoda.inference.algebra import runs
from jaxcoda.inference.intervals import Estimates, joined
from jaxcoda.runtime.parameters import count


class LevelChange(eqx.Module):
    """`Change` between two levels, at a cost for each row that does not grow with the number of levels.

    Each design column is a product of the variable's own factors, whose value at a level is in `after` or `before`,
    and of the others, which take few distinct forms. A row holds just those, and `source` says which each column has.
    Any by-part cells and absorbed levels follow them.
    """

    after: Float[np.ndarray, " c"]
    before: Float[np.ndarray, " c"]
    source: Int[np.ndarray, " c"]
    forms: int = eqx.field(static=True)

    def __call__(self, model: Any, row: tuple[Array, Array | None]) -> Float[Array, " D"]:
        others, available = row
        layout = jnp.arange(self.forms)[:, None] == self.source[None]
        after, before = (
            model.on_basis(jnp.where(layout, own[None], 0)).mean(others, available) for own in (self.after, self.before)
        )
        return on_offer(after - before, available)


def contrasts(request: Request, variable: Variable, levels: Any, direction: Any = None) -> pd.DataFrame:
    request.require_testable(variable)
    levels = choose_levels(variable, levels)
    terms = directions(variable, direction, False)[0]
    if variable.by_part:
        movers = (
            [variable.only(term) for term in terms] if direction is None else [moving(request, variable, direction)]
        )
        values = stacked([_by_designs(request, mover, levels) for mover in movers], 2)
        labels = {"part": request.parts[:, None, None], "term": names(terms)[:, None]}
    else:
        values = (_by_factors if _separable(variable) else _by_designs)(request, variable, levels)
        labels = {"part": request.parts[:, None]}
    return request.table(labels | {"level": names(levels[1:])}, values).infer_objects()


def choose_levels(variable: Variable, levels: Any) -> list[Any]:
    """The values that `contrasts` compares, with the base first."""
    if variable.source.kind not in ("column", "by_part"):
        raise DataError(f"{variable.name!r} has no levels. Use `elasticities`, `scenario` or `reallocate`.")
    if levels is None:
        return _default_levels(variable)
    if as_array(levels).ndim != 1 or len(levels) < 2 or pd.isna(list(levels)).any():
        raise DataError(f"`levels` lists the base value and then at least one other, not {levels!r}.")
    return list(levels)


def _set(rows: Points, variable: Variable, levels: list[Any]) -> Variables:
    """The rows' variables with this one at one level, or at a level for each row. Totals and absorbed levels stay."""
    name = variable.source.columns[variable.mover or 0]
    dtype = variable.example.frame[name].dtype
    known = isinstance(dtype, pd.CategoricalDtype) and all(level in dtype.categories for level in levels)
    frame = rows.frame.copy(deep=False)
    frame[name] = pd.Series(levels, dtype=dtype if known else None).array.repeat(len(frame) // len(levels))
    held = {a: rows.variables[a] for a, s in rows.design.names.sources.items() if s.kind in ("total", "absorbed")}
    return {**dataclasses.replace(rows, frame=frame).variables, **held}


def _by_designs(request: Request, variable: Variable, levels: list[Any]) -> Estimates:
    rows = request.rows
    offering = dataclasses.replace(
        request, rows=dataclasses.replace(rows, weights=rows.weights * variable.offered(rows))
    )
    designs = (design_rows(rows, _set(rows, variable, [level])) for level in levels)
    before = next(designs)
    return stacked([change(offering, after, before) for after in designs], 2)


def _readers(variable: Variable) -> dict[str, bool]:
    """The factors that read the variable's column, each with whether it reads nothing else."""
    design = variable.example.design
    used = {name: design.names.used(name).values() for name in design.factors}
    return {
        name: set(sources) == {variable.source}
        for name, sources in used.items()
        if any(variable.name in source.columns for source in sources)
    }


def _separable(variable: Variable) -> bool:
    """Whether `LevelChange` applies: no factor mixes the variable with another, and it is in no by-part term, nor in
    one whose empty cells each level must be checked against."""
    readers, blocks = _readers(variable), [*variable.row_map.by_part, *variable.example.design.empty]
    blocks += variable.row_map.offsets
    return all(readers.values()) and not any(name in readers for block in blocks for name, _ in block.factors)


def _by_factors(request: Request, variable: Variable, levels: list[Any]) -> Estimates:
    rows, readers = request.rows, _readers(variable)
    design, copies = rows.design, rows.take(np.zeros(len(levels), int))

    def columns(variables: Variables, index: pd.Index, own: bool) -> np.ndarray:
        def encode(name: str, reduced: bool) -> np.ndarray:
            if (name in readers) == own:
                return design.factors[name].encode(variables, index, reduced)
            return np.broadcast_to(1.0, (len(design.factors[name].names(reduced)), len(index)))

        blocks = [block._replace(scale=1) if own else block for block in design.blocks]
        return np.concatenate([np.broadcast_to(product(b, encode), (len(b.columns), len(index))) for b in blocks])

    with np.errstate(over="ignore"):
        before, *afters = columns(_set(copies, variable, levels), copies.frame.index, True).T
        others = columns(rows.variables, rows.frame.index, False)
    distinct: dict[bytes, int] = {}
    source = np.array([distinct.setdefault(column.tobytes(), len(distinct)) for column in others])
    pieces = [others[np.unique(source, return_index=True)[1]]]
    pieces += list(design.by_part_matrix(rows.variables, rows.frame.index)) if design.by_part else []
    pieces += [design.levels(rows.variables, rows.frame.index)] if design.absorbed else []
    pieces += design.offset(rows.variables, rows.frame.index)
    quantity = [LevelChange(after, before, source, len(distinct)) for after in afters]
    inputs = np.ascontiguousarray(np.concatenate(pieces).T)
    some = runs(len(quantity), count(request.estimate.model) * len(request.parts), least=32)  # each has a Jacobian
    return check_finite(request, joined([request.evaluate(quantity[run], inputs, of_means=True) for run in some], -1))


def _default_levels(variable: Variable) -> list[Any]:
    """A factor's levels with its base first; else the distinct values; or, if those are many, the five quartiles."""
    if variable.factor is not None:
        return _base_first(variable.factor)
    if variable.binary:
        return [0, 1] if len(variable.positions) else [False, True]
    rows = variable.fitted
    offered = None if rows.available is None else rows.available.T
    column = as_column(variable.source, rows.frame, offered) if variable.by_part else rows.frame[variable.name]
    if not len(variable.positions):
        ordered = column.drop_duplicates().sort_values()
        many_dates = is_time(column) and len(ordered) > FEW
        return (ordered.iloc[np.linspace(0, len(ordered) - 1, 5).astype(int)] if many_dates else ordered).tolist()
    values = column.to_numpy(float) if variable.by_part else variable.values(rows)[:, 0]
    if len(distinct := np.unique(values)) > FEW:
        distinct = np.unique(np.quantile(values, np.linspace(0, 1, 5), method="nearest"))
    return distinct.astype(np.dtype(column.dtype.type) if column.dtype.kind in "biu" else float).tolist()


def _base_first(factor: Categorical) -> list[Any]:
    levels = list(factor.levels)
    coding = np.asarray(factor.contrasts.get_coding_matrix(levels, reduced_rank=True), float)
    return [levels.pop(int((~coding.any(axis=1)).argmax())), *levels]
