"""Reading columns of a user's table: what is missing, what is a number, and what only looks like one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from pandas.api import types

from jaxcoda.errors import DataError, in_rows, listing, unknown
from jaxcoda.runtime.threads import one_at_a_time

MAX_VALUES = 500_000_000
"""The most values in a design or a response: 4 GB."""

_NUMBER_LIKE = r"[<>~≤≥$€£]?\s*[-+\u2212]?\s*(?=.*\d)[\d.,'\s]+(?:[eE][-+]?\d+)?\s*[%$€£]?"


def as_frame(data: Any, what: str = "data") -> pd.DataFrame:
    """A pandas view of a pandas, Polars or Arrow table, a mapping of columns, or one labeled row."""
    if isinstance(data, pd.Series):
        data = data.to_frame().T.infer_objects()
    elif isinstance(data, Mapping):
        try:
            data = pd.DataFrame(data, index=[0] if all(map(np.isscalar, data.values())) else None)
        except ValueError as error:
            raise DataError(f"The columns of `{what}` do not form a table: {error}.") from error
    elif hasattr(data, "to_pandas"):
        data = data.to_pandas()
    elif isinstance(data, np.ndarray) and data.dtype.names:
        data = pd.DataFrame(data)
    if not isinstance(data, pd.DataFrame):
        raise DataError(
            f"`{what}` must be a table with named columns (pandas, Polars or Arrow), not {type(data).__name__}. "
            "For bare arrays, use fit_batch(y, x)."
        )
    return data if all(isinstance(name, str) for name in data.columns.tolist()) else data.rename(columns=str)


def as_array(given: Any) -> np.ndarray:
    """An argument as an array, for the caller to check. Lists of unequal lengths give an array of objects."""
    try:
        return np.asarray(given)
    except ValueError:
        return np.fromiter(given, object)


def as_names(given: Any, what: str) -> list[str]:
    """One name or several, as a list."""
    if not np.iterable(given):
        raise DataError(f"{what} must be a name or a list of names, not {given!r}.")
    return [given] if isinstance(given, str) else list(map(str, given))


def select(frame: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
    """The named columns, each once. Later changes to `frame` do not reach the result."""
    columns, positions = list(dict.fromkeys(columns)), {name: i for i, name in enumerate(frame.columns.tolist())}
    for name in columns:
        if not isinstance(name, str) or name not in positions:
            raise unknown("column", name, frame.columns)
    # `take` is several times quicker than indexing by a list, and this runs in every call.
    unique = len(positions) == frame.shape[1]
    chosen = frame.take([positions[name] for name in columns], axis=1) if unique else frame[columns]
    if chosen.shape[1] > len(columns):
        repeated = chosen.columns[chosen.columns.duplicated()].unique()
        raise DataError(
            f"The table has more than one column called {listing(map(repr, repeated))}. Rename or drop one."
        )
    return chosen


def select_one(frame: pd.DataFrame, name: str) -> pd.Series:
    """The named column, with the errors of `select`."""
    found = frame.get(name) if isinstance(name, str) else None
    return found if isinstance(found, pd.Series) else select(frame, [name])[name]


def by_cell(given: Any, parts: Sequence[str], index: pd.Index, what: str) -> Float[np.ndarray, "#D #n"]:
    """A number, a Series by part or a frame by cell, lined up with a composition. What it lacks is NaN."""
    if isinstance(given, pd.DataFrame):
        if not (given.index.equals(index) or given.index.is_unique):
            raise DataError(f"{what} by cell needs the data's own index, since its row labels repeat.")
        given = (given if given.index.equals(index) else given.reindex(index)).reindex(columns=list(parts))
    elif isinstance(given, pd.Series):
        return pd.to_numeric(given.reindex(list(parts)), errors="coerce").to_numpy(float, na_value=np.nan)[:, None]
    else:
        return np.full((1, 1), float(given))
    given = given if all_numbers(given) else given.apply(pd.to_numeric, errors="coerce")
    return np.asarray(given.to_numpy(float, na_value=np.nan).T)


def is_number(column: pd.Series) -> bool:
    """Whether the column's type is a real number or a boolean."""
    dtype = column.dtype
    return dtype.kind in "biuf" or (types.is_numeric_dtype(dtype) and not types.is_complex_dtype(dtype))


def is_time(column: pd.Series) -> bool:
    """Whether the column holds dates, periods or durations."""
    return column.dtype.kind in "mM" or types.infer_dtype(column) in ("date", "datetime", "period", "timedelta")


def all_numbers(frame: pd.DataFrame) -> bool:
    """Whether every column's type is a real number or a boolean."""
    return all(dtype.kind in "biuf" for dtype in frame.dtypes.tolist())


def check_values(what: str, columns: int, rows: int) -> None:
    """Refuse an array that would not fit in memory, before it is made."""
    if columns * rows > MAX_VALUES:
        raise DataError(
            f"{what} has {columns:,} columns for {rows:,} rows, and the limit is {MAX_VALUES:,} values (4 GB). Use "
            "fewer levels, terms or rows."
        )


@one_at_a_time
def missing_cells(frame: pd.DataFrame) -> Bool[np.ndarray, "columns n"]:
    """Which cells are missing. Text that is only white space counts as missing."""
    missing = frame.isna().to_numpy(bool, copy=True).T
    for i, dtype in enumerate(frame.dtypes.tolist()):
        if dtype.kind not in "biufmM":
            column = frame.iloc[:, i]
            if blanks := [cell for cell in column.unique().tolist() if isinstance(cell, str) and not cell.strip()]:
                missing[i] |= column.isin(blanks).to_numpy(bool)
    return missing


def missing_rows(frame: pd.DataFrame) -> Bool[np.ndarray, " n"]:
    """Which rows have a missing cell."""
    return np.asarray(missing_cells(frame).any(axis=0))


def number_levels(column: pd.Series) -> tuple[Int[np.ndarray, " n"], pd.Index]:
    """Each cell's position among the column's distinct values, and those in order. No cell may be missing."""
    if column.dtype == np.int64 and len(values := column.to_numpy()):
        least = int(values.min())
        if int(values.max()) - least < 2 * len(values):  # a table of the whole range is quicker than hashing
            present = np.bincount(offsets := values - least) > 0
            return (np.cumsum(present) - 1)[offsets], pd.Index(np.flatnonzero(present) + least)
    codes, levels = pd.factorize(column)
    try:
        order = levels.argsort()
    except TypeError:  # values of several types
        order = levels.map(repr).argsort()
    return np.argsort(order)[codes], levels[order]


def combinations(columns: Sequence[pd.Series]) -> tuple[Int[np.ndarray, " n"], list[pd.Index]]:
    """Each row's position among the sorted combinations of values that occur, and each column's values in those."""
    codes, first = number_levels(columns[0])
    labels = [first]
    for column in columns[1:]:
        own, levels = number_levels(column)
        codes, pairs = number_levels(pd.Series(codes * len(levels) + own, copy=False))
        labels = [*(label[pairs // len(levels)] for label in labels), levels[pairs % len(levels)]]
    return codes, labels


def number_block(
    frame: pd.DataFrame, skipped: Bool[np.ndarray, "columns n"] | None = None, fill: float = 0.0
) -> Float[np.ndarray, "columns n"]:
    """`numbers` for all the columns at once, in a new array. The cells `skipped` are not read, and become `fill`."""
    skipped = np.zeros(frame.shape[::-1], bool) if skipped is None else skipped
    if all_numbers(frame):
        values = np.array(frame.to_numpy(float, na_value=np.nan).T, order="C")
        doubtful: Any = np.flatnonzero(~(np.isfinite(values) | skipped).all(axis=1))
    else:
        values, doubtful = np.empty(skipped.shape), range(frame.shape[1])
    for i in doubtful:
        values[i, ~skipped[i]] = numbers(frame.iloc[~skipped[i], i])
    values[skipped] = fill
    return values


def numbers(column: pd.Series, remedy: str = "") -> np.ndarray:
    """The column as finite float64. Numbers that are stored as text are read."""
    if is_number(column) and np.isfinite(values := column.to_numpy(float, na_value=np.nan)).all():
        return values
    if column.hasnans:
        raise DataError(
            f"Column {column.name!r} is blank {in_rows(column.index[column.isna()])}, where a number is needed. Fill "
            "those cells in, or drop the rows."
        )
    if not is_number(column):
        if is_time(column) or is_time(column.astype(object)):
            raise DataError(
                f"Column {column.name!r} holds dates or durations. Turn it into a number (days since the first date, "
                f"say), or write C({column.name}) for a factor."
            )
        values = _parsed(column)
        if (text := np.isnan(values)).any():
            raise DataError(
                f"Column {column.name!r} has text where numbers belong {in_rows(column.index[text])}: "
                f"{listing(map(repr, column[text].astype(str).unique()))}. Replace it with numbers (a part may "
                f"keep cells under a detection limit, such as '<0.05', with zeros=BelowLimit()), or with NaN to drop "
                f"those rows.{remedy}"
            )
    if not np.isfinite(values).all():
        raise DataError(
            f"Column {column.name!r} is infinite {in_rows(column.index[~np.isfinite(values)])}. "
            "Correct those cells, or set them to NaN to drop the rows."
        )
    return values


def means_numbers(column: pd.Series) -> bool:
    """Whether a column of text is meant as numbers, because at least half of it reads as one.

    A categorical type, and codes with leading zeros such as "007", are factors.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    counts = column.astype(str).value_counts()
    text = pd.Series(counts.index, dtype=object).str.strip()
    if text.str.fullmatch(r"\d+").all() and text.str.match(r"0\d").any():
        return False
    like = text.str.fullmatch(_NUMBER_LIKE).to_numpy(bool)
    # Many distinct numbers beside one marker are a measurement, even where most cells lie under the detection limit.
    return bool(counts[like].sum() >= len(column) / 2 or like.sum() >= max(3, 0.75 * len(like)))


def _parsed(column: pd.Series) -> np.ndarray:
    cells = column.astype(object).map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
    values = pd.to_numeric(cells, errors="coerce")
    return np.full(len(column), np.nan) if types.is_complex_dtype(values.dtype) else values.to_numpy(float)
