"""The variables of a fit as users name them, and the moves and directions that each allows."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.blocks import Block
from jaxcoda.design.by_part import ByPartFactor
from jaxcoda.design.factors import Categorical
from jaxcoda.design.formula import Source
from jaxcoda.design.frames import combinations
from jaxcoda.design.long import wide_names
from jaxcoda.design.moves import Move
from jaxcoda.design.points import Average, Points, points
from jaxcoda.design.tracing import RowMap
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.models.absorbed import is_nested

FEW = 12
"""A column with up to this many distinct values is taken value by value."""

_NO_ROWS = (
    "This needs the rows fitted, and the fit was saved without them. Give `at` a table of rows, with `h` or `levels` "
    "where the call takes them; or save the fit with data=True."
)


@dataclass(frozen=True, eq=False)
class Variable:
    """A column, a composition, a `log_total` or a by-part variable of one fit.

    Attributes:
        source: What it stands for.
        example: The rows that show the columns' types: those fitted or, if the fit has none, those asked about.
        row_map: The map of the design.
        sampled: Whether `example` is the rows fitted.
        mover: The position in the response of the one part whose value is meant, after `only`.
    """

    source: Source
    example: Points
    row_map: RowMap
    sampled: bool
    mover: int | None = None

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
    def by_part(self) -> bool:
        return self.source.kind == "by_part"

    @property
    def kind(self) -> str:
        if self.compositional:
            return "composition"
        if self.by_part:
            return "by part, discrete" if self.why_discrete() else "by part"
        return "discrete" if self.why_discrete() else "continuous"

    @property
    def alias(self) -> str | None:
        """Its name inside the design's expressions. One part of a composition may have none."""
        return next((alias for alias, s in self.example.design.names.sources.items() if s == self.source), None)

    @property
    def owners(self) -> np.ndarray:
        """Which of its source's columns are meant: for a by-part variable, the positions of the parts that have it."""
        return np.flatnonzero([c is not None and self.mover in (None, j) for j, c in enumerate(self.source.columns)])

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        """A composition's parts, the parts that have a by-part variable, or the variable's own name."""
        if self.by_part and self.mover is None:
            return tuple(self.source.parts[j] for j in self.owners)
        return self.source.columns if self.compositional else (self.name,)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """The slots that hold `columns`. It is empty for text and booleans."""
        for _, source, span in self.row_map.slots.spans():
            if source == self.source:
                return span.start + self.owners if self.by_part else np.arange(span.start, span.stop)
        return np.flatnonzero(self.row_map.slots.names == self.name)[:1]

    @property
    def factor(self) -> Categorical | None:
        """The factor whose levels are its values, if there is one."""
        for name, factor in self.example.design.factors.items():
            inner = factor.inner if isinstance(factor, ByPartFactor) else factor
            if isinstance(inner, Categorical) and re.fullmatch(rf"{self.alias}|C\({self.alias}(,.*)?\)", name):
                return inner
        return None

    @property
    def binary(self) -> bool:
        """Whether it was only ever 0 and 1, or False and True, in the rows fitted."""
        reading = self.example.design.reading
        return self.alias in reading.binary | reading.logical

    def values(self, rows: Points) -> Float[np.ndarray, "n m"]:
        """Its `columns` in some rows. A composition's zeros are replaced, and a part that is not on offer has NaN."""
        if self.by_part:
            return rows.variables[str(self.alias)][self.owners].T
        return self.row_map.slots.read(rows.variables, rows.frame.index)[:, self.positions]

    def why_discrete(self) -> str | None:
        """The reason why it has no derivative, or `None` if it has one."""
        if not len(self.positions):
            return "is a factor"
        marked = self.move(np.ones(len(self.columns)), True).marked
        if blockers := self.row_map.blockers(self.row_map.slots.aliases(marked)):
            return f"has no derivative in {listing(self.example.design.factors[name].label for name in blockers)}"
        return "is a 0/1 column" if self.binary else None

    @functools.cached_property
    def blocks(self) -> list[tuple[Block, bool]]:
        """The blocks of the design that read it, each with whether it reads nothing else."""
        design = self.example.design
        blocks = [*design.blocks, *(design.by_part.blocks if design.by_part else ())]
        read = ({source for name, _ in b.factors for source in design.names.used(name).values()} for b in blocks)
        return [(block, len(own) == 1) for block, own in zip(blocks, read, strict=True) if self.source in own]

    @functools.cached_property
    def why_partial(self) -> str | None:
        """If it has no term of its own because a factor's levels take that term's place, a sentence on that."""
        if not self.sampled or self.by_part or not self.blocks or any(alone for _, alone in self.blocks):
            return None
        design, frame = self.example.design, self.example.frame
        factors = [(factor.label, factor.codes(self.example.variables, frame.index)) for factor in design.absorbed]
        values = combinations([frame[name] for name in self.source.columns])[0]
        for label, codes in [*factors, *design.main_factors(frame)]:
            if is_nested(codes, values):
                terms = listing(dict.fromkeys(block.term for block, _ in self.blocks))
                return (
                    f"{self.name!r} is constant within each level of {label}, whose effects hold any difference it "
                    f"makes by itself. The fit has only what it adds through {terms}, in the rows where that is not 0."
                )
        return None

    @functools.cached_property
    def _slots(self) -> Float[np.ndarray, "D S"]:
        """1 for each slot that reads one of its columns of the table."""
        slots = self.row_map.slots
        member = np.equal.outer(np.array(self.source.columns, object)[self.owners], slots.columns)
        if self.by_part:  # two parts may share a column
            own = np.isin(slots.names, wide_names(self.name, self.source.parts))
            member[:, own] = np.equal.outer(self.owners, np.arange(own.sum()))
        return member.astype(float)

    @functools.cached_property
    def _other_totals(self) -> Float[np.ndarray, "T 2 S"] | None:
        """See `Move.totals`."""
        slots, parts = self.row_map.slots, set(self.columns)
        numbers = np.arange(len(slots.names))
        found = [
            (numbers == span.start, np.isin(numbers, self.positions[np.isin(self.columns, source.columns)]))
            for _, source, span in slots.spans()
            if source.kind == "total" and set() < parts.intersection(source.columns) < parts
        ]
        return np.array(found, float) if found else None

    def move(self, logs: Float[np.ndarray, " D"], relative: bool) -> Move:
        """The move along a `direction`. Other variables that read the same columns of the table move too."""
        rates = np.broadcast_to(logs, len(self._slots)) @ self._slots
        anchor = np.zeros(len(rates))
        if self.compositional:
            anchor[self.positions] = 1
            return Move(rates, 0 * rates, anchor, np.ones(len(logs)) @ self._slots, self._other_totals)
        if self.source.kind == "total":  # every part grows with it
            return Move(rates, logs * (self.row_map.slots.names == self.name), anchor, anchor)
        return Move(rates * relative, rates * (not relative), anchor, anchor)

    def only(self, direction: Any) -> "Variable":
        """A by-part variable as one number: the value of the part that `direction` names. Others stay as they are."""
        if not self.by_part or self.mover is not None:
            return self
        if not isinstance(direction, str):
            raise DataError(
                f"Say whose {self.name!r} moves with one part's name, as in direction={self.columns[0]!r}. To change "
                "several parts at once, use compare(before, after)."
            )
        return dataclasses.replace(self, mover=int(self.owners[self.part(direction)]))

    def offered(self, rows: Points) -> Bool[np.ndarray, " n"]:
        """The rows that offer the part whose value is meant."""
        if self.mover is None or rows.available is None:
            return np.ones(len(rows.frame), bool)
        return rows.available[:, self.mover]

    def direction(self, given: Any, normalize: bool = False) -> Float[np.ndarray, " D"]:
        """The centered logarithms of a composition's direction; 1 for the part whose value moves; [1] for a scalar."""
        parts = self.columns
        if self.by_part and not normalize:
            return 1.0 * (self.owners == self.only(given).mover)
        if not self.compositional:
            if given is not None or normalize:
                raise DataError(f"`direction` and `normalize` apply to a composition, and {self.name!r} is not one.")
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
        """The position of a part in `columns`."""
        if isinstance(name, str) and name in self.source.parts and name not in self.columns:
            raise DataError(f"The part {name!r} has no {self.name!r}. Those that do are {listing(self.columns)}.")
        if not isinstance(name, str) or name not in self.columns:
            raise unknown(f"part of {self.name!r}:", name, self.columns)
        return self.columns.index(name)

    def _logarithms(self, given: Any) -> np.ndarray:
        parts = self.columns
        if isinstance(given, str):
            return np.eye(1, len(parts), self.part(given))[0]
        if isinstance(given, Mapping | pd.Series) and any(isinstance(key, str) for key in dict(given)):
            by_part = {self.part(key): value for key, value in given.items()}
            entries = [by_part[j] for j in sorted(by_part)]
        else:
            entries = list(np.asarray(given, object).ravel())
            if len(entries) == 2 and all(isinstance(entry, str) for entry in entries):
                return self._logarithms(entries[0]) - self._logarithms(entries[1])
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
    if isinstance(name, str) and name in estimate.spec.response.strata:
        raise DataError(
            f"{name!r} is in strata(), so each level has its own baseline and there is no hazard ratio between them. "
            "Compare their curves with `survival`, or group by it with `by`."
        )
    if isinstance(name, str) and name in named:
        return named[name]
    if isinstance(name, str) and any(s.kind == "composition" and name in s.columns for s in named.values()):
        return Source("column", name, (name,))
    _check_not_absorbed(estimate, name)
    raise unknown("variable", name, named)


def find(estimate: Estimate, name: Any, rows: Points | None = None) -> Variable:
    """The variable of that name. `rows` stand in for the rows fitted, if the fit has none."""
    _check_not_absorbed(estimate, name)
    return _variables(estimate, [find_source(estimate, name)], rows)[0]


def all_variables(estimate: Estimate) -> list[Variable]:
    held = [*estimate.spec.response.strata, *_absorbed(estimate)]
    return _variables(estimate, (source for name, source in sources(estimate).items() if name not in held), None)


def mean(rows: Points, values: np.ndarray) -> np.ndarray:
    """The weighted mean of values by row, over the rows that have one."""
    with np.errstate(invalid="ignore"):
        return rows.weights @ np.where(np.isnan(values), 0, values) / (rows.weights @ ~np.isnan(values))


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


def fitted_rows(estimate: Estimate, available: Any = None, average: Average = False) -> Points:
    if estimate.sample is None:
        raise DataError(_NO_ROWS)
    return points(estimate.spec, estimate.sample, None, available, average=average)


def _variables(estimate: Estimate, wanted: Iterable[Source], rows: Points | None) -> list[Variable]:
    sampled = estimate.sample is not None
    example = fitted_rows(estimate) if sampled or rows is None else rows
    row_map = RowMap.of(estimate.spec.design, example.variables)
    return [Variable(source, example, row_map, sampled) for source in wanted]


def _absorbed(estimate: Estimate) -> list[str]:
    return [source.name for source in estimate.spec.design.names.sources.values() if source.kind == "absorbed"]


def _check_not_absorbed(estimate: Estimate, name: object) -> None:
    """A term that reads it too, such as a unit's trend in the year, holds only a part of its effect."""
    if isinstance(name, str) and name in _absorbed(estimate):
        raise DataError(
            f"{name!r} is absorbed, so its effects are in `fit.absorbed`. Group by it with `by`, change it in a table "
            "for `compare`, or put it before the | for contrasts."
        )


def _name(source: Source) -> str:
    return str(source) if source.kind == "total" else source.name
