"""Naming the parts of a composition, and checking their amounts."""

import contextlib
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda import simplex
from jaxcoda.design.frames import as_array, number_block, select
from jaxcoda.design.subtotals import check_disjoint
from jaxcoda.design.units import check_alike, named_units
from jaxcoda.errors import DataError, in_rows, listing, unknown

Parts = Mapping[str, Sequence[str] | str]


def resolve_parts(name: str, given: Iterable[str] | str, columns: Sequence[str]) -> tuple[str, ...]:
    """The columns of one entry of `parts`: a list as given, or a glob in the table's order."""
    if isinstance(given, str):
        found = tuple(column for column in columns if fnmatch.fnmatchcase(column, given))
        if len(found) < 2:
            raise DataError(
                f"The pattern {given!r} for {name!r} matches {listing(found) or 'no column'}, and a composition needs "
                f"at least two parts. Give a list of columns, or a pattern among: {listing(columns, 15)}."
            )
        return found
    found, known = tuple(map(str, given)), set(columns)
    for column in found:
        if column not in known:
            raise unknown(f"column (a part of {name!r})", column, columns)
    if len(set(found)) < max(len(found), 2):
        raise DataError(f"The composition {name!r} needs at least two parts, each named once, not: {listing(found)}.")
    return found


def part_name(value: Any) -> str:
    """A cell as the name of a part. A whole number has one name, whether it is stored as an integer or a float."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def part_names(levels: pd.Index, column: str) -> tuple[str, ...]:
    """The distinct values of a column as names of parts."""
    if levels.dtype.kind in "iu" or isinstance(levels.dtype, pd.StringDtype):
        return tuple(map(str, levels.tolist()))
    names = pd.Index([part_name(level) for level in levels.tolist()], object)
    if not names.is_unique:
        twice = listing(map(repr, names[names.duplicated()]))
        raise DataError(f"Column {column!r} has {twice} both as text and as another type. Give it one type.")
    return tuple(names)


def read_amounts(frame: pd.DataFrame, columns: Sequence[str]) -> Float[np.ndarray, "D n"]:
    """The checked amounts of a composition whose parts are columns of `frame`."""
    return check_amounts(number_block(select(frame, columns)), columns, frame.index)


def check_amounts(amounts: Float[np.ndarray, "D n"], parts: Sequence[Any], index: pd.Index) -> Float[np.ndarray, "D n"]:
    """Refuse negative parts and rows that hold nothing."""
    if amounts.size and amounts.min() < 0:
        raise DataError(
            f"Parts cannot be negative: {locate(amounts < 0, parts, index)}. Correct those cells, or set them to "
            "NaN if they are codes for missing values. Write a value under a detection limit as '<0.05'."
        )
    with np.errstate(over="ignore"):
        totals = amounts.sum(axis=0)
    if not totals.all():
        raise DataError(
            f"All of {listing(parts)} are 0 {in_rows(index[totals == 0])}, so there are no shares. Drop those rows. "
            "A value under a detection limit counts as 0 here."
        )
    if not np.isfinite(totals).all():
        raise DataError(f"The sum of {listing(parts)} overflows {in_rows(index[np.isinf(totals)])}. Use larger units.")
    return amounts


def check_whole(amounts: Float[np.ndarray, "D n"], parts: Sequence[str], remedy: str = "") -> None:
    """Refuse columns that do not add up to a whole: they are in different units, or one of them holds others."""
    check_alike(named_units(tuple(parts)))
    check_disjoint(amounts, parts, remedy)


def check_present(amounts: Float[np.ndarray, "D n"], parts: Sequence[Any]) -> None:
    """Refuse a part that never occurs."""
    if absent := [repr(parts[j]) for j in np.flatnonzero(~amounts.any(axis=1)).tolist()]:
        raise DataError(f"Part {listing(absent)} is 0 in every row. Leave it out, or amalgamate it with another part.")


def coordinates(parts: Sequence[str], space: Any, reference: Any, basis: Any) -> tuple[list[str], np.ndarray]:
    """The names of a space's coordinates, and the matrix that takes clr coordinates to them."""
    D = len(parts)
    if space == "alr":
        if reference is not None and (np.ndim(as_array(reference)) or reference not in parts):
            raise unknown("reference part", reference, parts)
        at = D - 1 if reference is None else list(parts).index(reference)
        return [*parts[:at], *parts[at + 1 :]], simplex.transition(D, "clr", "alr", reference=at)
    if space != "ilr":
        return list(parts), np.eye(D)
    names = [f"ilr{j}" for j in range(1, D)]
    if isinstance(basis, pd.DataFrame):
        names = list(map(str, basis.columns))
        if not isinstance(basis.index, pd.RangeIndex):
            basis = basis.rename(index=str)
            if odd := sorted(set(basis.index) ^ set(parts)):
                names_off = listing(map(repr, odd))
                raise DataError(f"The row labels of `basis` must be the parts, but they differ in {names_off}.")
            basis = basis.loc[list(parts)]
    basis = simplex.helmert_basis(D) if basis is None else as_array(basis)
    with contextlib.suppress(TypeError, ValueError):
        basis = basis.astype(float)
    if (
        basis.shape != (D, D - 1)
        or basis.dtype != float
        or not np.allclose(basis @ basis.T, np.eye(D) - 1 / D, atol=1e-6)
    ):
        raise DataError(
            f"`basis` must be {D} x {D - 1}, with orthonormal columns that each sum to 0. "
            "See simplex.pivot_basis and simplex.partition_basis."
        )
    return names, basis


def locate(cells: np.ndarray, parts: Sequence[Any], index: pd.Index) -> str:
    """Name the parts and first rows of the marked cells of a (D, n) array."""
    marked = np.flatnonzero(cells.any(axis=1))
    shown = "; ".join(f"{parts[j]!r} {in_rows(index[cells[j]])}" for j in marked[:6])
    return shown if len(marked) <= 6 else f"{shown}; and {len(marked) - 6} more parts"
