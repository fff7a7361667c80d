"""Long tables, which have a line for each row and part, and their pivot to one line for each row.

In the pivoted table a column `price` becomes `price[a]`, `price[b]` and so on. The parts' own column becomes booleans
such as `brand[a]`, which say which lines there were. So a pivoted table can be cut into rows and read again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxcoda.design.compositions import locate, part_names
from jaxcoda.design.frames import (
    as_names,
    check_values,
    combinations,
    is_number,
    is_time,
    missing_cells,
    missing_rows,
    number_levels,
    select,
    select_one,
)
from jaxcoda.errors import DataError, in_rows, listing, unknown

OUTSIDE = "outside"
MAX_SPARSE = 1_000_000
"""The most rows x parts of a labeled table that has few of its lines."""
_ANSWERS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


@dataclass(frozen=True)
class Long:
    """The layout of a table that has one line for each row and part. The left side of the formula is then one column.

    Attributes:
        row: The column, or columns, that say which row (market, chooser) a line belongs to.
        part: The column that names the part. The parts are sorted, or in the order of a categorical's categories.
        absent: What a missing line means: "unavailable" for a part that was not on offer, or "zero" for a share of 0.
            Without it a missing line is an error.
        outside: Whether the response is a fraction of the market, whose rest is a part named "outside".
        unlabeled: Whether each row has its own parts, so that no coefficient belongs to a part's name. Any column may
            then vary within a row, and a missing line is a part that was not on offer.
    """

    row: str | Sequence[str]
    part: str
    absent: Literal["unavailable", "zero"] | None = None
    outside: bool = False
    unlabeled: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.part, str) or not self.keys or len({*self.keys, self.part}) <= len(self.keys):
            raise DataError(f"`row` and `part` name different columns, as in Long('market', 'brand'); not {self}.")
        if self.absent is not None and self.absent not in ("unavailable", "zero"):
            raise unknown("meaning of `absent`", self.absent, ["unavailable", "zero"])
        for name in ("outside", "unlabeled"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise DataError(f"`{name}` is True or False, not {getattr(self, name)!r}.")
        if self.unlabeled and self.absent is not None:
            raise DataError("With unlabeled=True each row has just the parts on its lines. Leave out `absent`.")

    @property
    def keys(self) -> list[str]:
        """The columns of `row`."""
        return as_names(self.row, "`row`")


def wide_names(column: str, parts: Sequence[str]) -> tuple[str, ...]:
    """What a column of a long table is called in the pivoted one."""
    return tuple(f"{column}[{part}]" for part in parts)


def long_parts(long: Long, table: pd.DataFrame) -> tuple[str, ...]:
    """The parts that have a line in a long or pivoted table."""
    if parts := _pivoted_parts(long, table):
        return tuple(np.array(parts, object)[_lines(long, table, parts).any(axis=1)])
    column = pd.Series(select_one(table, long.part).unique())
    return part_names(number_levels(column[~missing_rows(column.to_frame())])[1], long.part)


def long_columns(long: Long, table: pd.DataFrame) -> list[str]:
    """The columns of a long table, or of the one that a pivoted table came from."""
    suffixes = tuple(wide_names("", _pivoted_parts(long, table)))
    if not suffixes:
        return table.columns.tolist()
    names = (name for name in table.columns.tolist() if name.endswith(suffixes[0]) or not name.endswith(suffixes))
    return list(dict.fromkeys([*long.keys, *(name.removesuffix(suffixes[0]) for name in names)]))


def pivot(
    long: Long,
    table: pd.DataFrame,
    parts: Sequence[str],
    varying: Sequence[str],
    constant: Sequence[str],
    response: str | None = None,
) -> pd.DataFrame:
    """The table with one line for each row, indexed by `long.row` in sorted order. A pivoted table stays as it is.

    Args:
        long: The layout.
        table: The lines.
        parts: The parts, without the outside good.
        varying: The columns that have a value for each part. They are blank where a line is missing.
        constant: The columns that have one value for each row. A blank on any of its lines is the row's.
        response: The column of amounts or choices, if it is wanted. It is 0 where a line is missing.
    """
    if _pivoted_parts(long, table):
        keys = [key for key in long.keys if key in constant and key not in table and key in table.index.names]
        return table.assign(**{key: table.index.get_level_values(key) for key in keys})
    table = select(table, [*long.keys, long.part, *varying, *constant, *([] if response is None else [response])])
    lines, rows, index = _arrange(long, table, parts, 2 + len(varying))
    present = lines >= 0
    pieces = [pd.DataFrame(present.T, columns=wide_names(long.part, parts), copy=False)]
    if response is not None:
        amounts = np.where(present, _amounts(table[response], lines, parts, index)[lines], 0.0)
        pieces.append(pd.DataFrame(amounts.T, columns=wide_names(response, parts), copy=False))
    pieces += [_spread(table[name], lines, parts) for name in dict.fromkeys(varying) if name != response]
    pieces += [_by_row(table[name], lines, rows, index, parts) for name in dict.fromkeys(constant)]
    return pd.concat(pieces, axis=1).set_axis(index)


def lines_offered(long: Long, wide: pd.DataFrame, parts: Sequence[str]) -> Bool[np.ndarray, "D n"] | None:
    """Which of the response's parts the lines put on offer in a pivoted table, or `None` if all."""
    present = _lines(long, wide, parts[: len(parts) - long.outside])
    if long.absent == "zero" or present.all():
        return None
    if long.absent is None:
        raise DataError(
            f"There is no line for {locate(~present, parts, wide.index)}. Add the lines, or say what a missing line "
            'means when you fit: Long(..., absent="unavailable") for a part that was not on offer, or absent="zero".'
        )
    return np.vstack([present, np.ones((int(long.outside), len(wide)), bool)])


def check_time_order(rows: pd.Index) -> None:
    """Refuse the labels of a long table's rows unless sorting them has put the rows in time order."""
    for level in range(rows.nlevels):
        labels = pd.Series(rows.get_level_values(level).unique())
        if getattr(labels.dtype, "ordered", False):
            continue
        values = pd.Series(number_levels(labels)[1].tolist())
        if not (is_number(values) or is_time(values)):
            values = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True)
        if not values.is_monotonic_increasing:
            raise DataError(
                f"NeweyWest needs the rows in time order, but those of a long table are sorted by {labels.name!r}, "
                f"which gives {listing(map(repr, labels.tolist()), 3)}. Make that column dates (pd.to_datetime), "
                "numbers or an ordered categorical."
            )


def is_sparse(cells: int, lines: int) -> bool:
    """Whether so many cells are too many to lay out for so few lines."""
    return cells > max(MAX_SPARSE, 10 * lines)


def number_rows(long: Long, table: pd.DataFrame) -> tuple[Int[np.ndarray, " lines"], pd.Index]:
    """Each line's row, and the rows' labels in sorted order."""
    keys = select(table, [*long.keys, long.part])
    if (blank := missing_cells(keys)).any():
        raise DataError(
            f"Every line needs its row and its part, but there are blanks: {locate(blank, keys.columns, keys.index)}. "
            "Fill them in, or drop those lines."
        )
    rows, labels = combinations([keys[key] for key in long.keys])
    return rows, (pd.MultiIndex.from_arrays(labels) if len(labels) > 1 else labels[0]).set_names(long.keys)


def _pivoted_parts(long: Long, table: pd.DataFrame) -> list[str]:
    start, names = f"{long.part}[", [] if long.part in table else table.columns.tolist()
    return [name[len(start) : -1] for name in names if name.startswith(start) and name.endswith("]")]


def _lines(long: Long, wide: pd.DataFrame, parts: Sequence[str]) -> Bool[np.ndarray, "D n"]:
    return select(wide, wide_names(long.part, parts)).to_numpy(bool).T


def _arrange(
    long: Long, table: pd.DataFrame, parts: Sequence[str], columns: int
) -> tuple[Int[np.ndarray, "D n"], Int[np.ndarray, " lines"], pd.Index]:
    """The line of each part and row (-1 for none), each line's row, and the rows' labels."""
    rows, index = number_rows(long, table)
    codes, levels = number_levels(table[long.part])
    known, names = {part: j for j, part in enumerate(parts)}, part_names(levels, long.part)
    for code, name in enumerate(names):
        if name not in known:
            where = in_rows(index[np.unique(rows[codes == code])])
            raise DataError(f"The fit does not know the part {name!r} {where}. Its parts are: {listing(parts, 15)}.")
    positions = np.array([known[name] for name in names], int)[codes]
    if long.absent != "zero" and is_sparse(cells := len(parts) * len(index), len(table)):
        raise DataError(
            f"The {len(parts):,} parts in {long.part!r} and {len(index):,} rows make {cells:,} cells, for only "
            f"{len(table):,} lines; a table that fills under a tenth of its cells is limited to {MAX_SPARSE:,}. Where "
            "each row has its own parts, use Long(..., unlabeled=True), whose time and memory follow the lines."
        )
    check_values(f"With {len(parts):,} parts in {long.part!r}, the table", columns * len(parts), len(index))
    lines, numbered = np.full((len(parts), len(index)), -1), np.arange(len(table))
    lines[positions, rows] = numbered
    if (again := lines[positions, rows] != numbered).any():
        repeated = np.zeros(lines.shape, bool)
        repeated[positions[again], rows[again]] = True
        raise DataError(
            f"There is more than one line for {locate(repeated, parts, index)}. Drop or add up the repeats, or add "
            "the column that tells them apart to Long(row=[...])."
        )
    return lines, rows, index


def _spread(column: pd.Series, lines: np.ndarray, parts: Sequence[str]) -> pd.DataFrame:
    names = wide_names(str(column.name), parts)
    if is_number(column):
        values = np.append(column.to_numpy(float, na_value=np.nan), np.nan)
        return pd.DataFrame(values[lines].T, columns=names, copy=False)
    return pd.DataFrame({name: column.array.take(at, allow_fill=True) for name, at in zip(names, lines, strict=True)})


def line_amounts(column: pd.Series, where: Callable[[np.ndarray], str]) -> np.ndarray:
    """Each line's response as a number, with yes and no as 1 and 0. `where` names some marked lines."""
    if is_number(column) and column.dtype.kind != "b":
        return column.to_numpy(float, na_value=np.nan)
    codes, cells = pd.factorize(column.mask(missing_rows(column.to_frame())))
    values = np.array([_ANSWERS.get(str(cell).strip().casefold(), np.nan) for cell in cells.tolist()])
    if np.isnan(values).all():
        values = pd.to_numeric(pd.Series(cells, dtype=object), errors="coerce").to_numpy(float)
    if (odd := np.isnan(values)).any():
        raise DataError(
            f"Column {column.name!r} must hold either amounts, or yes and no, but has "
            f"{listing(map(repr, cells[odd].tolist()))} for {where(np.append(odd, False)[codes])}. Correct those cells."
        )
    return np.append(values, np.nan)[codes]


def _amounts(column: pd.Series, lines: np.ndarray, parts: Sequence[str], index: pd.Index) -> np.ndarray:
    values = line_amounts(column, lambda marked: locate(marked[lines] & (lines >= 0), parts, index))
    chosen = (values[lines] == 1) & (lines >= 0)
    several = chosen.sum(axis=0) > 1
    if several.any() and str(column.iloc[lines[chosen][0]]).strip().casefold() in _ANSWERS:
        raise DataError(
            f"Column {column.name!r} chooses several parts at once: {locate(chosen & several, parts, index)}. Keep one "
            "choice for each row, or write 1 and 0 to split such a row evenly."
        )
    return values


def _by_row(column: pd.Series, lines: np.ndarray, rows: np.ndarray, index: pd.Index, parts: Sequence[str]) -> Any:
    blank, chosen = missing_rows(column.to_frame()), lines.max(axis=0, initial=-1)
    chosen[rows[blank]] = np.flatnonzero(blank)
    values = column.to_numpy() if column.dtype.kind == "f" and not blank.any() else pd.factorize(column)[0]
    if (differs := (values != values[chosen][rows]) & ~blank[chosen][rows]).any():
        line = int(differs.argmax())
        pair = [line, chosen[rows[line]]]
        cells = zip(column.iloc[pair].tolist(), (lines[:, rows[line]].tolist().index(at) for at in pair), strict=True)
        shown = " and ".join(f"{value!r} for {parts[j]!r}" for value, j in cells)
        raise DataError(
            f"Column {column.name!r} varies within a row: it is {shown} {in_rows(index[rows[[line]]])}. If it has a "
            f"value for each part, add it to by_part=[{column.name!r}]. Otherwise give a row's lines the same value."
        )
    return column.iloc[chosen].reset_index(drop=True)
