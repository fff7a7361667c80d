"""The variables of a fit as users name them, and the moves and directions that each allows."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.formula import Source
from jaxcoda.design.moves import Move
from jaxcoda.design.points import Points, points
from jaxcoda.design.tracing import RowMap
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.estimate import Estimate


@dataclass(frozen=True, eq=False)
class Variable:
    """A column, a composition or a `log_total` of one fit, with the rows `fitted` and the map of the design."""

    source: Source
    fitted: Points
    row_map: RowMap

    @property
    def name(self) -> str:
        return str(self.source) if self.source.kind == "total" else self.source.name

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

    def values(self, rows: Points) -> Float[np.ndarray, "n m"]:
        """Its `columns` in some rows, with any zeros of a composition replaced."""
        return self.row_map.slots.read(rows.variables, rows.frame.index)[:, self.positions]

    def why_discrete(self) -> str | None:
        """The reason why it has no derivative, or `None` if it has one."""
        if not len(self.positions):
            return "is a factor"
        marked = self.move(np.ones(len(self.columns)), True).marked
        if blockers := self.row_map.blockers(self.row_map.slots.aliases(marked)):
            return f"has no derivative in {listing(self.fitted.design.factors[name].label for name in blockers)}"
        if self.source.kind == "column" and self.fitted.frame[self.name].iloc[:99].nunique() <= 2:
            return "is a 0/1 column" if np.isin(self.values(self.fitted), (0, 1)).all() else None
        return None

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


def find(estimate: Estimate, name: Any) -> Variable:
    """The variable of that name. One part of a composition counts as a column."""
    named = _all(estimate)
    if isinstance(name, str) and name in named:
        return named[name]
    for variable in named.values():
        if variable.compositional and isinstance(name, str) and name in variable.columns:
            return Variable(Source("column", name, (name,)), variable.fitted, variable.row_map)
    raise unknown("variable", name, named)


def kinds(estimate: Estimate) -> dict[str, str]:
    """Each variable's name, and whether it is a "composition", "continuous" or "discrete"."""
    return {
        name: "composition" if variable.compositional else "discrete" if variable.why_discrete() else "continuous"
        for name, variable in _all(estimate).items()
    }


def check_number(name: str, value: Any) -> float:
    """`value` as a float, if it is one finite number."""
    if isinstance(value, bool) or not isinstance(value, Real) or not np.isfinite(float(value)):
        raise DataError(f"`{name}` must be one finite number, not {value!r}.")
    return float(value)


def _all(estimate: Estimate) -> dict[str, Variable]:
    design, fitted = estimate.spec.design, points(estimate.spec, estimate.sample)
    row_map = RowMap.of(design, fitted.variables)
    used = {alias for expression in design.factors for alias in design.names.used(expression)}
    variables = [Variable(source, fitted, row_map) for alias, source in design.names.sources.items() if alias in used]
    return {variable.name: variable for variable in variables}
