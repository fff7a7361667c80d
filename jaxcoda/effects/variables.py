"""The variables of a fit as users name them, and the moves and directions that each allows."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.factors import Categorical, Numeric
from jaxcoda.design.formula import Source
from jaxcoda.design.moves import Move
from jaxcoda.design.points import Points, points
from jaxcoda.design.tracing import RowMap
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.estimate import Estimate

FEW = 12
"""A column with up to this many distinct values is taken value by value."""

_NO_ROWS = (
    "This needs the rows fitted, and the fit was saved without them. Give `at` a table of rows, with `h` or `levels` "
    "where the call takes them; or save the fit with data=True."
)


@dataclass(frozen=True, eq=False)
class Variable:
    """A column, a composition or a `log_total` of one fit.

    Attributes:
        source: What it stands for.
        example: The rows that show the columns' types: those fitted or, if the fit has none, those asked about.
        row_map: The map of the design.
        sampled: Whether `example` is the rows fitted.
    """

    source: Source
    example: Points
    row_map: RowMap
    sampled: bool

    @property
    def fitted(self) -> Points:
        if not self.sampled:
            raise DataError(_NO_ROWS)
        return self.example

    @property
    def name(self) -> str:
        return _name(self.source)

    @property
    def compositional(self) -> bool:
        return self.source.kind == "composition"

    @property
    def columns(self) -> tuple[str, ...]:
        """A composition's parts, or the variable's own name."""
        return self.source.columns if self.compositional else (self.name,)

    @property
    def positions(self) -> np.ndarray:
        """The slots that hold `columns`. It is empty for text and booleans."""
        for _, source, span in self.row_map.slots.spans():
            if source == self.source:
                return np.arange(span.start, span.stop)
        return np.flatnonzero(self.row_map.slots.names == self.name)[:1]

    @property
    def factor(self) -> Categorical | None:
        """The factor whose levels are its values, if there is one."""
        design = self.example.design
        for factor in design.categorical:
            alone = re.fullmatch(r"(_v\d+_)|C\((_v\d+_)(,.*)?\)", factor.expression)
            if alone and design.names.sources[alone[1] or alone[2]] == self.source:
                return factor
        return None

    @property
    def binary(self) -> bool:
        """Whether it is a column of 0 and 1, or of False and True."""
        design, column = self.example.design, self.example.frame.get(self.name)
        if self.source.kind != "column" or column is None or column.dtype.kind not in "biuf":
            return False
        own = (f for name, f in design.factors.items() if list(design.names.used(name).values()) == [self.source])
        # New rows may hold only 0 and 1 by chance, but the design remembers whether the rows fitted had two values.
        two_valued = self.sampled or any(isinstance(factor, Numeric) and factor.two_valued for factor in own)
        return two_valued and all(rows.isin((0, 1)).all() for rows in (column.iloc[:99], column))

    def values(self, rows: Points) -> Float[np.ndarray, "n m"]:
        """Its `columns` in some rows, with any zeros of a composition replaced."""
        return self.row_map.slots.read(rows.variables, rows.frame.index)[:, self.positions]

    def why_discrete(self) -> str | None:
        """The reason why it has no derivative, or `None` if it has one."""
        if not len(self.positions):
            return "is a factor"
        marked = self.move(np.ones(len(self.columns)), True).marked
        if blockers := self.row_map.blockers(self.row_map.slots.aliases(marked)):
            return f"has no derivative in {listing(self.example.design.factors[name].label for name in blockers)}"
        return "is a 0/1 column" if self.binary else None

    def move(self, logs: Float[np.ndarray, " D"], relative: bool) -> Move:
        """The move of a composition along the direction with these logarithms, or of a scalar, whose `logs` is [1]."""
        names = self.row_map.slots.names
        member = np.array([names == column for column in self.source.columns], float)
        anchor, rates = np.zeros(len(names)), (logs[:, None] * member).sum(axis=0)
        if self.compositional:
            anchor[self.positions] = 1
            return Move(rates, 0 * rates, anchor, member.sum(axis=0))
        if self.source.kind == "total":  # every part grows with it
            return Move(rates, logs * (names == self.name), anchor, anchor)
        return Move(rates * relative, rates * (not relative), anchor, anchor)

    def direction(self, given: Any, normalize: bool = False) -> Float[np.ndarray, " D"]:
        """The centered logarithms of a composition's direction; [1] for a scalar."""
        parts = self.columns
        if not self.compositional:
            if given is not None or normalize:
                raise DataError(f"`direction` and `normalize` apply to a composition, and {self.name!r} is one number.")
            return np.ones(1)
        if given is None:
            raise DataError(
                f"Say which way {self.name!r} moves: direction={parts[0]!r} toward that part, a pair such as "
                f"{parts[:2]!r} for the first at the expense of the second, or one positive number for each part."
            )
        logs = self._logarithms(given)
        if np.ptp(logs) < 1e-12:
            raise DataError(f"The direction {given!r} leaves {self.name!r} unchanged. Make its parts unequal.")
        logs = logs - logs.mean()
        return logs / np.linalg.norm(logs) if normalize else logs

    def part(self, name: Any) -> int:
        """The position of one of a composition's parts."""
        if not isinstance(name, str) or name not in self.columns:
            raise unknown(f"part of {self.name!r}:", name, self.columns)
        return self.columns.index(name)

    def _logarithms(self, given: Any) -> np.ndarray:
        parts, vertices = self.columns, np.eye(len(self.columns))
        if isinstance(given, str):
            return vertices[self.part(given)]
        if isinstance(given, Mapping | pd.Series) and any(isinstance(key, str) for key in dict(given)):
            by_part = {self.part(key): value for key, value in given.items()}
            entries = [by_part[j] for j in sorted(by_part)]
        else:
            entries = list(np.asarray(given, object).ravel())
            if len(entries) == 2 and all(isinstance(entry, str) for entry in entries):
                return vertices[self.part(entries[0])] - vertices[self.part(entries[1])]
        if len(entries) != len(parts) or not all(isinstance(u, Real) and 0 < float(u) < np.inf for u in entries):
            raise DataError(
                f"`direction` is a part's name, a pair of names, or a positive number for each of the {len(parts)} "
                f"parts of {self.name!r} ({listing(parts)}); not {given!r}."
            )
        return np.log(np.array(entries, float))


def sources(estimate: Estimate) -> dict[str, Source]:
    """What the formula reads, by the names that users give."""
    design = estimate.spec.design
    used = {alias for expression in design.factors for alias in design.names.used(expression)}
    return {_name(source): source for alias, source in design.names.sources.items() if alias in used}


def find_source(estimate: Estimate, name: Any) -> Source:
    """What a variable's name stands for. One part of a composition counts as a column."""
    named = sources(estimate)
    if isinstance(name, str) and name in named:
        return named[name]
    if isinstance(name, str) and any(s.kind == "composition" and name in s.columns for s in named.values()):
        return Source("column", name, (name,))
    raise unknown("variable", name, named)


def find(estimate: Estimate, name: Any, rows: Points | None = None) -> Variable:
    """The variable of that name. `rows` stand in for the rows fitted, if the fit has none."""
    return _variables(estimate, [find_source(estimate, name)], rows)[0]


def all_variables(estimate: Estimate) -> list[Variable]:
    return _variables(estimate, sources(estimate).values(), None)


def kinds(estimate: Estimate) -> dict[str, str]:
    """Each variable's name, and whether it is a "composition", "continuous" or "discrete"."""
    return {
        variable.name: "composition"
        if variable.compositional
        else "discrete"
        if variable.why_discrete()
        else "continuous"
        for variable in all_variables(estimate)
    }


def check_number(name: str, value: Any) -> float:
    """`value` as a float, if it is one finite number."""
    if isinstance(value, bool) or not isinstance(value, Real) or not np.isfinite(float(value)):
        raise DataError(f"`{name}` must be one finite number, not {value!r}.")
    return float(value)


def check_numbers(name: str, values: Any) -> list[float]:
    """One finite number or several, as a list."""
    if not (numbers := [check_number(name, value) for value in np.asarray(values, object).ravel()]):
        raise DataError(f"`{name}` needs at least one number.")
    return numbers


def fitted_rows(estimate: Estimate, available: Any = None) -> Points:
    if estimate.sample is None:
        raise DataError(_NO_ROWS)
    return points(estimate.spec, estimate.sample, None, available)


def _variables(estimate: Estimate, wanted: Iterable[Source], rows: Points | None) -> list[Variable]:
    sampled = estimate.sample is not None
    example = fitted_rows(estimate) if sampled or rows is None else rows
    row_map = RowMap.of(estimate.spec.design, example.variables)
    return [Variable(source, example, row_map, sampled) for source in wanted]


def _name(source: Source) -> str:
    return str(source) if source.kind == "total" else source.name
