"""Which parts were on offer in each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxcoda.design.compositions import locate
from jaxcoda.design.frames import as_frame, missing_cells, select
from jaxcoda.design.response import Response
from jaxcoda.errors import DataError, in_rows, listing

Offered = Bool[np.ndarray, "D n"]


def is_nonzero(given: Any) -> bool:
    """Whether `available` is to be read from the rows' own amounts."""
    return isinstance(given, str) and given == "nonzero"


def by_blanks(given: Any, response: Response, table: pd.DataFrame) -> Any:
    """`available`, with "nonblank" as an array: a part is on offer in the rows of `table` that give its amount."""
    if not (isinstance(given, str) and given == "nonblank"):
        return given
    if not response.columns:
        raise DataError('`available` can be "nonblank" only where the parts of the response are plain columns.')
    cells = np.ones((len(table), len(response.parts)), bool)
    cells[:, : len(response.columns)] = ~missing_cells(select(table, response.columns)).T
    return cells


def read_available(given: Any, parts: Sequence[str], labels: pd.Index, kept: np.ndarray) -> Offered:
    """A boolean frame with the response's columns, lined up with the `kept` rows of a table with these `labels`."""
    cells, found = _aligned(given, parts, labels)
    if not found[kept].all():
        raise DataError("`available` does not have the data's row labels. Give it the same index as the data.")
    available = _equal(cells[:, kept], True)
    if (odd := ~available & ~_equal(cells[:, kept], False)).any():
        raise DataError(f"`available` must be True or False, and is not for {locate(odd, parts, labels[kept])}.")
    return available


def withdrawn(given: Any, parts: Sequence[str], labels: pd.Index) -> Offered:
    """The cells that `available` marks as False, in all the rows of a table. They may be blank."""
    if given is None or given is True or is_nonzero(given):
        return np.zeros((len(parts), len(labels)), bool)
    return _equal(_aligned(given, parts, labels)[0], False)


def both(declared: Offered | None, lines: Offered | None, index: pd.Index) -> Offered | None:
    """What is on offer by `available` and by the lines of a long table. `None` stands for everything."""
    offered = declared if lines is None else lines if declared is None else declared & lines
    if offered is not None and not offered.any(axis=0).all():
        raise DataError(f"No part is available {in_rows(index[~offered.any(axis=0)])}. Drop those rows.")
    return offered


def check_linked(available: Offered, parts: Sequence[str]) -> None:
    """Refuse parts that are never on offer beside the others: nothing then tells their shares of a whole."""
    if available.sum(axis=0).max() < 2:
        raise DataError("Every row has a single available part, which tells the fit nothing. Leave `available` out.")
    linked: Any = available[:, available.sum(axis=0).argmax()]
    while not linked.all():
        wider = available[:, available[linked].any(axis=0)].any(axis=1)
        if (wider == linked).all():
            names = np.array([repr(part) for part in parts])
            raise DataError(
                f"No row has {listing(names[~linked])} available beside {listing(names[linked])}, so nothing tells "
                "their ratios. Fit those rows apart, or correct `available`."
            )
        linked = wider


def _aligned(given: Any, parts: Sequence[str], labels: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """The (D, n) cells of `available` in the order of `labels`, and which of those rows it has."""
    if isinstance(given, np.ndarray) and given.shape == (len(labels), len(parts)):
        return given.T, np.ones(len(labels), bool)
    if np.isscalar(given) or isinstance(given, np.ndarray | list):
        raise DataError(f'`available` is "nonzero", "nonblank", or a boolean frame with the columns {listing(parts)}.')
    frame = as_frame(given, "available")
    if lacking := [part for part in parts if part not in frame.columns]:
        raise DataError(f"`available` has no column {listing(map(repr, lacking))}. It needs one for every part.")
    frame = select(frame, parts)
    if frame.index.equals(labels) or (not isinstance(given, pd.DataFrame) and len(frame) == len(labels)):
        return frame.to_numpy().T, np.ones(len(labels), bool)
    if not frame.index.is_unique or frame.index.nlevels != labels.nlevels:
        return np.full((len(parts), len(labels)), np.nan), np.zeros(len(labels), bool)
    return frame.reindex(labels).to_numpy().T, labels.isin(frame.index)


def _equal(cells: np.ndarray, value: bool) -> Offered:
    return (np.where(pd.isna(cells), np.nan, cells) if cells.dtype == object else cells) == value
