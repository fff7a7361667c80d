"""The left side of a formula: a composition, one chosen part for each row, or one number for each row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.columns import Columns
from jaxcoda.design.compositions import check_amounts, locate, part_names, read_amounts
from jaxcoda.design.factors import MAX_LEVELS, Numeric, learn_factor
from jaxcoda.design.formula import ALIAS, Names, Term
from jaxcoda.design.frames import (
    check_values,
    is_number,
    is_time,
    means_numbers,
    missing_rows,
    number_block,
    number_levels,
    numbers,
    select,
    select_one,
)
from jaxcoda.design.long import OUTSIDE, Long, wide_names
from jaxcoda.design.outcomes import arguments, read_spells
from jaxcoda.errors import DataError, in_rows, listing

_MARKED = re.compile(rf"C\(({ALIAS.pattern})\)")
ROUNDING = 1e-9


@dataclass(frozen=True)
class Response:
    """The left side.

    Attributes:
        name: Its name, which is its column's if it is one column.
        parts: Its parts, or its one name if it is scalar.
        compositional: Whether it has parts.
        one_hot: Whether it is one chosen part for each row.
        columns: The column of each part's amounts, if each has one. The outside good, which comes last, has none.
        censored: Whether it is `Surv(...)`: a time, and whether an event ended it.
        strata: The columns whose levels each have a baseline hazard.
    """

    name: str
    parts: tuple[str, ...]
    compositional: bool
    one_hot: bool = False
    columns: tuple[str, ...] = ()
    censored: bool = False
    strata: tuple[str, ...] = ()


def describe_response(names: Names, terms: Sequence[Term], table: pd.DataFrame, outcome: bool) -> Response:
    """What a left side is in a wide table. The column of an `outcome` is a number, whatever its type."""
    if not terms or any(len(term.factors) != 1 or term.scale != 1 for term in terms):
        raise DataError("The response is a name from `parts`, parts joined by +, or one column or expression.")
    groups = [source for source in names.sources.values() if source.kind == "composition"]
    if groups:
        if len(terms) > 1 or _bare(terms[0]) not in names.sources:
            raise DataError(f"The composition {groups[0].name!r} must stand alone on the left of the formula.")
        return Response(groups[0].name, groups[0].columns, True, columns=groups[0].columns)
    if len(terms) == 1 and len(arguments(terms[0], "Surv") or ()) in (2, 3):
        return Response(label := names.show(terms[0].factors[0]), (label,), False, censored=True)
    if not outcome and (name := _one_column(names, terms, marked=True)) is not None:
        column = select_one(table, name)
        if terms[0].factors[0] not in names.sources or not (is_number(column) or is_time(column)):
            column = column[~missing_rows(column.to_frame())]
            if terms[0].factors[0] not in names.sources or not means_numbers(column):
                return _choices(name, column)
    labels = tuple(names.show(term.factors[0]) for term in terms)
    plain = len(labels) > 1 and all(_one_column(names, [term]) is not None for term in terms)
    return Response(" + ".join(labels), labels, len(labels) > 1, columns=labels if plain else ())


def long_response_name(names: Names, terms: Sequence[Term], long: Long) -> str:
    name = _one_column(names, [Term((_bare(term),)) for term in terms])
    if name is None or name in (*long.keys, long.part):
        raise DataError("In a long table, the left side is the one column that holds each line's amount or choice.")
    return name


def describe_long_response(names: Names, terms: Sequence[Term], long: Long, parts: Sequence[str]) -> Response:
    """What a left side is in a long table that has these parts."""
    name = long_response_name(names, terms, long)
    if long.outside and OUTSIDE in parts:
        raise DataError(f"{long.part!r} already has a part called {OUTSIDE!r}. Rename it, or leave out outside=True.")
    if len(parts) + long.outside < 2:
        raise DataError(f"A composition needs at least two parts, and {long.part!r} has {listing(parts) or 'none'}.")
    return Response(name, (*parts, *[OUTSIDE] * long.outside), True, columns=wide_names(name, parts))


def read_response(
    response: Response, names: Names, terms: Sequence[Term], frame: pd.DataFrame, blank: np.ndarray | None
) -> Float[np.ndarray, "D n"]:
    """The checked amounts, not yet closed; or the scalar response as one part. The cells `blank` count as 0."""
    if response.columns:
        return read_parts(response, frame, blank)
    if response.one_hot:
        codes, levels = number_levels(frame[response.name])
        positions = np.array([response.parts.index(name) for name in part_names(levels, response.name)])
        return 1.0 * (positions[codes] == np.arange(len(response.parts))[:, None])
    if response.censored:
        return _column(names, (arguments(terms[0], "Surv") or [])[-1], frame)[None].copy()
    amounts = np.stack([_column(names, term.factors[0], frame) for term in terms])
    return check_amounts(amounts, response.parts, frame.index) if response.compositional else amounts


def read_times(
    response: Response, names: Names, terms: Sequence[Term], frame: pd.DataFrame
) -> Float[np.ndarray, "3 n"] | None:
    """`Sample.spells`."""
    if not response.censored:
        return None
    times = (arguments(terms[0], "Surv") or [])[:-1]
    values = np.array([_column(names, time, frame) for time in times])
    return read_spells(list(map(names.show, times)), values, select(frame, response.strata))


def read_parts(
    response: Response, frame: pd.DataFrame, blank: Bool[np.ndarray, "D n"] | None = None
) -> Float[np.ndarray, "D n"]:
    """The checked amounts of a response whose parts are columns. The outside good has what the others leave of 1."""
    amounts = number_block(select(frame, response.columns or response.parts), blank)
    if len(amounts) < len(response.parts):
        rest = 1 - amounts.sum(axis=0)
        if (over := rest < -ROUNDING).any():
            largest = np.arange(len(amounts))[:, None] == amounts.argmax(axis=0)
            raise DataError(
                f"With outside=True, {response.name!r} is a fraction of the market, but it sums to more than 1 "
                f"{in_rows(frame.index[over])} (the largest is {locate(largest & over, response.parts, frame.index)}). "
                "Divide it by the size of the market."
            )
        amounts = np.vstack([amounts, np.where(rest > ROUNDING, rest, 0)])
    return check_amounts(amounts, response.parts, frame.index)


def _bare(term: Term) -> str:
    """A term without an `I()` around it, which says to take the parts as they are."""
    return re.sub(rf"^I\(({ALIAS.pattern})\)$", r"\1", ":".join(term.factors))


def _one_column(names: Names, terms: Sequence[Term], marked: bool = False) -> str | None:
    """The column that the terms are, if they are just that or, where `marked`, that inside `C()`."""
    expression = terms[0].factors[0] if len(terms) == 1 and len(terms[0].factors) == 1 else ""
    match = _MARKED.fullmatch(expression) if marked else None
    source = names.sources.get(match[1] if match else expression)
    return source.name if source is not None and source.kind == "column" else None


def _choices(name: str, column: pd.Series) -> Response:
    levels = number_levels(column)[1]
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise DataError(
            f"The response {name!r} is read as one chosen part for each row, which needs from 2 to {MAX_LEVELS:,} "
            f"different values, but it has {len(levels):,} ({listing(map(repr, levels.tolist()))})."
        )
    check_values(f"The response {name!r}", len(levels), len(column))
    return Response(name, part_names(levels, name), True, one_hot=True)


def _column(names: Names, expression: str, frame: pd.DataFrame) -> np.ndarray:
    if (source := names.sources.get(expression)) and source.kind == "column":
        remedy = f"name the one that is an event, as in I({source} == 'yes'); or write C({source}) alone on the left"
        return numbers(frame[source.name], f" If its values are categories, {remedy}.")
    label, variables, reading = names.show(expression), {}, Columns()
    reading.learn(names, [expression], lambda source: frame[source.name])
    for alias, source in names.used(expression).items():
        if source.kind == "total":
            variables[alias] = pd.Series(np.log(read_amounts(frame, source.columns).sum(axis=0)))
        else:
            variables[alias] = reading.read(alias, frame[source.name], source)
    factor = learn_factor(names, expression, variables, len(frame))
    if not isinstance(factor, Numeric) or factor.fields is not None:
        raise DataError(f"The response {label} must give one number for each row.")
    return factor.encode(variables, frame.index, False)[0]
