"""Variables that have a value for each part: which columns hold them, and the factors that read them.

Such a variable is a (D, n) array that is NaN (or `None`, for text) in the cells that do not count: those of a part that
is not on offer, is left out of a mapping, or is the outside good. A factor is 0 there.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.columns import Columns
from jaxcoda.design.compositions import locate
from jaxcoda.design.expressions import Variables
from jaxcoda.design.factors import Factor
from jaxcoda.design.formula import Source
from jaxcoda.design.frames import all_numbers, missing_cells, number_block, select
from jaxcoda.errors import DataError


def read_cells(source: Source, frame: pd.DataFrame, offered: np.ndarray | None, numeric: bool) -> np.ndarray:
    """A variable's checked (D, n) values. They are floats if it is to be `numeric` or its columns are."""
    own = np.array([column is not None for column in source.columns])
    block = select(frame, source.needed)
    block = block if block.shape[1] == own.sum() else block[[name for name in source.columns if name is not None]]
    counted = np.ones(block.shape[::-1], bool) if offered is None else offered[own]
    if (blank := missing_cells(block) & counted).any():
        where = locate(blank, list(itertools.compress(source.parts, own)), frame.index)
        raise DataError(
            f"{source.name!r} is blank for a part on offer: {where}. Fill it in, or say that the part was not on offer "
            'there: with `available`, or in a long table by leaving its line out, with absent="unavailable".'
        )
    numeric = numeric or all_numbers(block)
    nothing: Any = np.nan if numeric else None
    values = number_block(block, ~counted, nothing) if numeric else np.where(counted, block.to_numpy(object).T, nothing)
    if own.all():
        return values
    cells = np.full((len(own), len(frame)), nothing, values.dtype)
    cells[own] = values
    return cells


def as_column(source: Source, frame: pd.DataFrame, offered: np.ndarray | None) -> pd.Series:
    """The cells that count as one column, from which to learn how the variable is read."""
    cells, dtypes = read_cells(source, frame, offered, False), set(select(frame, source.needed).dtypes)
    values = cells[~pd.isna(cells)]
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), pd.CategoricalDtype):
        return pd.Series(values, dtype=dtype, name=source.name)
    whole = values.dtype == float and (np.abs(values) < 2**53).all() and (values == np.round(values)).all()
    return pd.Series(values.astype(np.int64) if whole else values, name=source.name, copy=False)


@dataclass(frozen=True, eq=False)
class Cells:
    """The cells in which an expression with a by-part variable counts, given the `sources` that it reads."""

    sources: Mapping[str, Source]
    reading: Columns

    def counted(self, variables: Variables) -> Bool[np.ndarray, "D n"]:
        own = [alias for alias, source in self.sources.items() if source.kind == "by_part"]
        return ~np.any([pd.isna(variables[alias]) for alias in own], axis=0)

    def variables(self, variables: Variables, cells: Bool[np.ndarray, "D n"]) -> Variables:
        """The marked cells as if each were a row."""
        flat = {}
        for alias, source in self.sources.items():
            if source.kind == "by_part":
                column = pd.Series(variables[alias][cells], name=source.name, copy=False)
                flat[alias] = self.reading.read(alias, column, source)
            else:
                flat[alias] = variables[alias].iloc[np.nonzero(cells)[1]].reset_index(drop=True)
        return flat

    def apply(
        self, encode: Callable[[Variables, pd.Index], np.ndarray], variables: Variables, index: pd.Index
    ) -> Float[np.ndarray, "k D n"]:
        """A function of rows in every cell that counts. Its errors name the part beside the rows."""
        cells = self.counted(variables)
        try:
            values = encode(self.variables(variables, cells), pd.RangeIndex(cells.sum()))
        except DataError:
            for j, part in enumerate(next(source.parts for source in self.sources.values() if source.parts)):
                own = np.zeros_like(cells)
                own[j] = cells[j]
                try:
                    encode(self.variables(variables, own), index[cells[j]])
                except DataError as error:
                    raise DataError(f"For part {part!r}: {error}") from error
            raise
        if cells.all():
            return values.reshape(len(values), *cells.shape)
        out = np.zeros((len(values), *cells.shape))
        out[:, cells] = values
        return out


@dataclass(eq=False, kw_only=True)
class ByPartFactor(Factor):
    """A factor that reads a by-part variable: the ordinary factor `inner`, learned and evaluated on `cells`."""

    inner: Factor
    cells: Cells

    @property
    def spanning(self) -> bool:
        return self.inner.spanning

    def names(self, reduced: bool) -> list[str]:
        return self.inner.names(reduced)

    def encode(self, variables: Variables, index: pd.Index, reduced: bool) -> Float[np.ndarray, "k D n"]:
        return self.cells.apply(lambda flat, labels: self.inner.encode(flat, labels, reduced), variables, index)


def check_differs(values: Float[np.ndarray, "q D n"], names: Sequence[str], offered: np.ndarray | None) -> None:
    """Refuse by-part columns that are the same for all the parts on offer in each row, and so move no share."""
    where: Any = True if offered is None else offered
    for name, cells in zip(names, values, strict=True):
        if (cells.max(axis=0, where=where, initial=-np.inf) == cells.min(axis=0, where=where, initial=np.inf)).all():
            raise DataError(
                f"{name} never differs between the parts of a row, so as a by-part term it moves no share. Take its "
                "variable out of `by_part`: a column with one value for each row has a coefficient for each part."
            )
