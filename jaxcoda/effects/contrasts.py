"""The change in the response from one level of a variable to each other."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from jaxcoda.covariance.intervals import Estimates
from jaxcoda.design.factors import Categorical, Variables
from jaxcoda.design.frames import as_array, is_time
from jaxcoda.design.matrix import product
from jaxcoda.design.points import Points
from jaxcoda.effects.averages import stacked
from jaxcoda.effects.changes import change, check_finite, design_rows, mean_response, on_offer
from jaxcoda.effects.rows import Request, names
from jaxcoda.effects.variables import FEW, Variable
from jaxcoda.errors import DataError


class LevelChange(eqx.Module):
    """`Change` between two levels, at a cost for each row that does not grow with the number of levels.

    Each design column is a product of the variable's own factors, whose value at a level is in `after` or `before`,
    and of the others, which take few distinct forms. A row holds just those, and `source` says which each column has.
    """

    after: Float[np.ndarray, " c"]
    before: Float[np.ndarray, " c"]
    source: Int[np.ndarray, " c"]

    def __call__(self, model: Any, row: tuple[Array, Array | None]) -> Float[Array, " D"]:
        others, available = row
        layout = jnp.arange(len(others))[:, None] == self.source[None]
        after, before = (
            mean_response(model.on_basis(jnp.where(layout, own[None], 0)), others, available)
            for own in (self.after, self.before)
        )
        return on_offer(after - before, available)


def contrasts(request: Request, variable: Variable, levels: Any) -> pd.DataFrame:
    rows, levels = request.rows, choose_levels(variable, levels)
    if _separable(request, variable):
        values = _by_factors(request, variable, levels)
    else:
        designs = (design_rows(rows, _set(rows, variable, [level])) for level in levels)
        before = next(designs)
        values = stacked([change(request, after, before) for after in designs], 2)
    table = request.table({"part": request.parts[:, None], "level": names(levels[1:])}, values)
    return table.infer_objects()


def choose_levels(variable: Variable, levels: Any) -> list[Any]:
    """The values that `contrasts` compares, with the base first."""
    if variable.source.kind != "column":
        raise DataError(f"{variable.name!r} has no levels. Use `elasticities`, `scenario` or `reallocate`.")
    if levels is None:
        return _default_levels(variable)
    if as_array(levels).ndim != 1 or len(levels) < 2 or pd.isna(list(levels)).any():
        raise DataError(f"`levels` lists the base value and then at least one other, not {levels!r}.")
    return list(levels)


def _set(rows: Points, variable: Variable, levels: list[Any]) -> Variables:
    """The rows' variables with this one at one level, or at a level for each row. Log totals stay as they are."""
    dtype = variable.example.frame[variable.name].dtype
    known = isinstance(dtype, pd.CategoricalDtype) and all(level in dtype.categories for level in levels)
    frame = rows.frame.copy(deep=False)
    frame[variable.name] = pd.Series(levels, dtype=dtype if known else None).array.repeat(len(frame) // len(levels))
    totals = {alias: rows.variables[alias] for alias, s in rows.design.names.sources.items() if s.kind == "total"}
    return {**dataclasses.replace(rows, frame=frame).variables, **totals}


def _readers(variable: Variable) -> dict[str, bool]:
    """The factors that read the variable's column, each with whether it reads nothing else."""
    design = variable.example.design
    used = {name: design.names.used(name).values() for name in design.factors}
    return {
        name: set(sources) == {variable.source}
        for name, sources in used.items()
        if any(variable.name in source.columns for source in sources)
    }


def _separable(request: Request, variable: Variable) -> bool:
    """Whether `LevelChange` applies: the row is all products of factors, and none mixes the variable with another."""
    first = request.rows.take(np.zeros(1, int))
    products = first.matrix().shape[1] == len(first.design.columns)
    return products and all(_readers(variable).values()) and request.estimate.model.plain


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
    inputs = np.ascontiguousarray(others[np.unique(source, return_index=True)[1]].T)
    return check_finite(request, request.evaluate([LevelChange(after, before, source) for after in afters], inputs))


def _default_levels(variable: Variable) -> list[Any]:
    """A factor's levels with its base first; else the distinct values; or, if those are many, the five quartiles."""
    if variable.factor is not None:
        return _base_first(variable.factor)
    if variable.binary:
        return np.array([0, 1], np.dtype(variable.example.frame[variable.name].dtype.type)).tolist()
    column = variable.fitted.frame[variable.name]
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
