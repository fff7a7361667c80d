"""`Lines`: a long table whose parts are unlabeled, so that a line's utility is a scalar model of that line alone."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcoda.design.compositions import part_name, part_names
from jaxcoda.design.frames import combinations, number_levels, select_one
from jaxcoda.design.long import OUTSIDE, Long, number_rows
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, in_rows

WITHIN = "log_share_in_nest"
"""The column whose coefficient is 1 - lambda."""


class Layout(NamedTuple):
    """Each line's number among the rows' `labels`, and among the parts' `names`."""

    rows: Int[np.ndarray, " n"]
    labels: pd.Index
    parts: Int[np.ndarray, " n"]
    names: pd.Index

    @classmethod
    def of(cls, long: Long, table: pd.DataFrame) -> "Layout":
        rows, labels = number_rows(long, table)
        parts, levels = number_levels(select_one(table, long.part))
        layout = cls(rows, labels, parts, pd.Index(names := part_names(levels, long.part), dtype=object))
        if long.outside and OUTSIDE in names:
            raise DataError(f"{long.part!r} has a part called {OUTSIDE!r}. Rename it, or leave out outside=True.")
        if not np.diff(np.sort(layout.cells)).all():
            raise DataError(
                f"There is more than one line for {layout.locate(pd.Index(layout.cells).duplicated())}. Drop or add "
                "up the repeats, or add the column that tells them apart to Long(row=[...])."
            )
        return layout

    @property
    def cells(self) -> Int[np.ndarray, " n"]:
        return self.rows.astype(np.int64) * len(self.names) + self.parts

    def locate(self, marked: np.ndarray) -> str:
        """The first part that has a marked line, with its marked rows."""
        part = self.parts[marked.argmax()]
        return f"{self.names[part]!r} {in_rows(self.labels[np.unique(self.rows[marked & (self.parts == part)])])}"

    def sums(self, values: np.ndarray) -> Float[np.ndarray, " n"]:
        """For each line, the sum over its row."""
        return np.bincount(self.rows, values)[self.rows]

    def nests(self, table: pd.DataFrame, column: str) -> Int[np.ndarray, " n"]:
        """A number for each line's row and nest."""
        return combinations([pd.Series(self.rows), pd.Series(pd.factorize(select_one(table, column))[0])])[0]

    def slots(self, order: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Each line's number within its row, given an `order` of the lines that sorts the rows."""
        counts, slots = np.bincount(self.rows), np.empty(len(order), int)
        slots[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        return slots

    def positions(self, other: "Layout") -> Int[np.ndarray, " m"]:
        """Where each line of `other` is among these, or -1."""
        rows = find_rows(self.labels, other.labels)[other.rows]
        parts = self.names.get_indexer(other.names)[other.parts]
        return pd.Index(self.cells).get_indexer(
            np.where(np.minimum(rows, parts) < 0, -1, rows * len(self.names) + parts)
        )


@dataclass(frozen=True, eq=False)
class Lines:
    """What turns the coefficients of an unlabeled fit into shares.

    Attributes:
        formula: As the user wrote it.
        long: The layout.
        response: The column of amounts.
        nests: The column that names each line's nest, if there is one.
        spec: The scalar model that reads a line.
        sample: Its lines, or `None` if they were not saved. Their `frame` may hold columns that it does not read.
        shares: Their observed shares.
    """

    formula: str
    long: Long
    response: str
    nests: str | None
    spec: Specification
    sample: Sample | None
    shares: Float[np.ndarray, " n"] | None

    @functools.cached_property
    def layout(self) -> Layout:
        assert self.sample is not None
        return Layout.of(self.long, self.sample.frame)

    def with_helpers(self, table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
        """New lines with the columns that the fit made for itself. A new row takes the first row's effect."""
        known = find_rows(self.layout.labels, layout.labels) if self.sample else np.zeros(len(layout.labels), int)
        within = {} if self.nests is None else {WITHIN: 0.0}
        return table.assign(**{row_column(self.long): np.maximum(known, 0)[layout.rows]}, **within)


def find_rows(known: pd.Index, labels: pd.Index) -> Int[np.ndarray, " m"]:
    """Where each label first is among the `known`, or -1. As with parts, a label is the same as text or as a number."""

    def first(known: pd.Index, labels: pd.Index) -> np.ndarray:
        distinct = np.flatnonzero(~known.duplicated())
        return np.append(distinct, -1)[known[distinct].get_indexer(labels)]

    if (found := first(known, labels)).min(initial=0) >= 0:
        return found
    texts = (pd.MultiIndex.from_frame(own.to_frame().astype(object).map(part_name)) for own in (known, labels))
    return np.where(found < 0, first(*texts), found)


def row_column(long: Long) -> str:
    """The name of the column that numbers the rows."""
    return f"({', '.join(long.keys)})".replace("`", "'")
