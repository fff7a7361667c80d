"""A row's raw numbers as one vector, and the ways to move them: the same code serves derivatives and finite steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.compositions import locate
from jaxcoda.design.expressions import Variables
from jaxcoda.design.formula import Source
from jaxcoda.design.frames import numbers
from jaxcoda.design.long import wide_names
from jaxcoda.design.matrix import Design
from jaxcoda.errors import DataError


@dataclass(frozen=True)
class Slots:
    """The layout of the vector: a slot for each numeric column and log total, and for each part of the other variables.

    A column that is a part and also stands alone has a slot for each use. Absorbed factors have none.
    """

    sources: tuple[tuple[str, Source], ...]

    @classmethod
    def of(cls, design: Design, variables: Variables | None = None) -> "Slots":
        """The slots of a design. They are the same for any rows' `variables`."""
        return cls(tuple(item for item in design.names.sources.items() if item[0] in design.reading.movable))

    def spans(self) -> Iterator[tuple[str, Source, slice]]:
        """Each variable's alias, source and slots."""
        start = 0
        for alias, source in self.sources:
            stop = start + (1 if source.kind == "total" else len(source.columns))
            yield alias, source, slice(start, stop)
            start = stop

    @property
    def names(self) -> np.ndarray:
        """The column that each slot holds, or `log_total(name)`, or `price[brand]` for a by-part variable."""
        return np.array([name for _, source in self.sources for name in _names(source)], object)

    @property
    def columns(self) -> np.ndarray:
        """The table's column that each slot holds, or `None`."""
        each = ((None,) if source.kind == "total" else source.columns for _, source in self.sources)
        return np.array([column for columns in each for column in columns], object)

    def aliases(self, marked: Bool[np.ndarray, " S"]) -> set[str]:
        """The variables that have one of the marked slots."""
        return {alias for alias, _, span in self.spans() if marked[span].any()}

    def read(self, variables: Variables, index: pd.Index) -> Float[np.ndarray, "n S"]:
        """The vectors of some rows. A composition's zeros are replaced, and a by-part cell without a value is 0."""
        values = np.empty((len(self.names), len(index)))
        for alias, source, span in self.spans():
            column = variables[alias]
            if source.kind == "by_part":
                values[span] = np.where(pd.isna(column), 0, column)
            else:
                values[span] = column if source.kind == "composition" else numbers(column.set_axis(index))
        return values.T

    def write(self, variables: Variables, values: np.ndarray, marked: np.ndarray, index: pd.Index) -> Variables:
        """`variables`, with new values for those that have a marked slot."""
        changed, touched = dict(variables), self.aliases(marked)
        for alias, source, span in self.spans():
            if alias not in touched:
                continue
            block, composition = values[:, span].T, source.kind == "composition"
            if (lost := ~np.isfinite(block) | ((block <= 0) & composition)).any():
                fault = "no longer a positive amount" if composition else "too large for a number"
                raise DataError(f"After the move, {locate(lost, list(self.names[span]), index)} is {fault}.")
            if source.kind == "by_part":
                changed[alias] = np.where(pd.isna(variables[alias]), np.nan, block)
            else:
                changed[alias] = block if composition else pd.Series(block[0])
        return changed


def _names(source: Source) -> tuple[str, ...]:
    if source.kind == "by_part":
        return wide_names(source.name, source.parts)
    return (str(source),) if source.kind == "total" else source.columns


class Move(NamedTuple):
    """A way to move a row: a step h takes its numbers v to v exp(h scale) + h shift.

    Attributes:
        scale: The logarithms of the factors.
        shift: The amounts added.
        anchor: The slots of a composition that is then closed again to its old total; all 0 for none.
        follow: The slots that this closure rescales: the anchor's, and other uses of the same columns.
        totals: The log totals of other compositions that hold some of the anchor's parts, if there are any: for each,
            a mark on its slot, and marks on the slots of those parts.
    """

    scale: Float[np.ndarray, " S"]
    shift: Float[np.ndarray, " S"]
    anchor: Float[np.ndarray, " S"]
    follow: Float[np.ndarray, " S"]
    totals: Float[np.ndarray, "T 2 S"] | None = None

    @property
    def marked(self) -> Bool[np.ndarray, " S"]:
        """The slots that change."""
        marked = (self.scale != 0) | (self.shift != 0) | (self.follow > 0)
        return marked if self.totals is None else marked | self.totals[:, 0].any(axis=0)

    def apply(self, values: Any, step: Any, xp: Any = np) -> Any:
        """The moved numbers, with slots on the last axis. `xp` is NumPy or `jax.numpy`."""
        scaled, free = values * xp.exp(step * self.scale), 1 - self.anchor.max()
        closure = (values @ self.anchor + free) / (scaled @ self.anchor + free)
        moved = scaled * xp.where(self.follow > 0, closure[..., None], 1) + step * self.shift
        return self.with_totals(values, moved, xp)

    def with_totals(self, values: Any, moved: Any, xp: Any = np) -> Any:
        """The `moved` numbers, with the `totals` changed by as much as their parts."""
        if self.totals is None:
            return moved
        own, parts = self.totals[:, 0], self.totals[:, 1]
        return moved + xp.log1p((moved - values) @ parts.T * xp.exp(-values @ own.T)) @ own
