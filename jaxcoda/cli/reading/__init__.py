"""Reading a table as people save it: CSV, TSV, xlsx or Parquet. It needs no JAX.

A file gives the clean file's table or a `DataError` that names the cause. Rows are labeled by their numbers in the
file, so that the messages of the fit point into it too.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from jaxcoda.cli.reading import files, layout
from jaxcoda.cli.reading.columns import Column, common_mark, missing_codes
from jaxcoda.cli.reading.numerals import plain_numbers
from jaxcoda.cli.reading.request import Options, Request, tidy
from jaxcoda.errors import DataError, listing, unknown, warn

__all__ = ["Options", "Request", "Table", "read_table"]

EVIDENCE_ROWS = 5000
"""How many rows of the other columns are searched for a number that shows the decimal mark."""


@dataclass(frozen=True, eq=False)
class Table:
    """A file's table.

    Attributes:
        frame: Its named columns, by row number. Those in `used` are typed; the others hold their cells as saved.
        used: The columns that were asked for.
        parts: The columns of each composition.
        percent: The columns whose numbers carried percent signs. 12% is read as 12.
        source: The file's name, with the sheet's.
        unnamed: The columns that have cells but no header, such as the row names that R and pandas write.
    """

    frame: pd.DataFrame
    used: list[str]
    parts: dict[str, list[str]]
    percent: list[str]
    source: str
    unnamed: pd.DataFrame


def read_table(path: Path, request: Request, options: Options | None = None) -> Table:
    """The table in a file, whose format is told by its content."""
    try:
        return _read(path, request, options or Options())
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _read(path: Path, request: Request, options: Options) -> Table:
    data = files.read_bytes(path)
    if data.startswith(b"PAR1") and b"\0" in data:
        grid, cells = files.Grid([]), files.read_parquet(data)
        header = request.respell(list(map(tidy, cells.columns)))
        used, parts = _choose_columns(header, request)
        cells = cells.set_axis(header, axis=1)[~cells.index.isin(list(options.skip_rows))]
    else:
        grid = _grid(data, request, options)
        header, body = layout.split(grid, request, options.skip_rows)
        header = request.respell(header)
        used, parts = _choose_columns(header, request)
        cells = layout.tabulate(header, body, used, grid.separator)
    if cells.empty:
        raise DataError("The table has a header but no rows.")
    if not options.keep_totals:
        layout.check_labels(cells)
    cells, unnamed = cells.loc[:, cells.columns != ""], cells.loc[:, cells.columns == ""]
    groups = [*parts.values(), [name for name in request.summed if name in used]]
    amounts = {*request.columns, *(name for group in groups for name in group)}
    frame, percent = _typed(cells, used, amounts, request, options, grid.separator == ",")
    for group in groups:
        _check_scales(frame[group], percent)
    for name in request.globs:
        _check_no_total(frame[parts[name]], name)
    if not options.keep_totals:
        numbers = frame[used].select_dtypes(["float", "int64"])
        layout.check_sums(numbers)
        layout.check_means(numbers)
    if percent:
        warn(f"Percentages in {listing(map(repr, percent))} are read as shown: 12% is 12.")
    return Table(frame, used, parts, percent, path.name + (f", sheet {grid.sheet}" if grid.sheet else ""), unnamed)


def _grid(data: bytes, request: Request, options: Options) -> files.Grid:
    if data.startswith(b"PK\x03\x04"):
        from jaxcoda.cli.reading.workbook import read_workbook

        return read_workbook(data, request, options.sheet)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError("This is an old xls workbook, or one with a password. Save it as plain xlsx, or as CSV.")
    return files.read_text(data, request, options.encoding)


def _choose_columns(header: list[str], request: Request) -> tuple[list[str], dict[str, list[str]]]:
    request.check_backticks(header)
    parts = request.resolve(header)
    members = [name for group in parts.values() for name in group]
    for name in (*members, *request.columns, *request.labels, *request.texts):
        if name not in header:
            raise unknown("column", name, filter(None, header))
    wanted = {*request.names, *members}
    used = [name for name in header if name and (name in wanted or request.takes_all)]
    if twice := pd.Index(used)[pd.Index(used).duplicated()].tolist():
        places = listing(i + 1 for i, name in enumerate(header) if name == twice[0])
        raise DataError(f"Columns {places} are all called {twice[0]!r}. Rename those that the model should not use.")
    return used, parts


def _typed(
    cells: pd.DataFrame, used: list[str], amounts: set[str], request: Request, options: Options, commas: bool
) -> tuple[pd.DataFrame, list[str]]:
    """The table with the columns in use read as numbers or labels, and the names of those in percent."""
    frame, percent = cells.copy(), []
    columns = {}
    for name in used:
        raw = cells[name]
        if raw.dtype == object and not request.names.get(name):
            plain = plain_numbers(raw.tolist(), options.decimal)
            raw = raw if plain is None else pd.Series(plain, cells.index)
        if raw.dtype == object:
            columns[name] = Column(raw, options.missing)
        else:
            frame[name] = raw.mask(raw.isin([*options.missing, *missing_codes(options.missing)]))

    @functools.cache
    def elsewhere() -> str | None:
        samples = [Column(column.head(EVIDENCE_ROWS)) for _, column in cells.items() if column.dtype == object]
        measured = [column for column in samples if column.name in used and not request.names.get(column.name)]
        others = [column for column in samples if column.name not in used]
        return common_mark(measured if any(c.marks for c in measured if not c.words) else others)

    for name, column in columns.items():
        column.check_cells()
        if name in request.texts:
            frame[name] = column.as_text(exact=True)
        elif column.is_logical:
            frame[name] = column.as_logical()
        elif request.names.get(name) and name not in amounts:
            frame[name] = column.as_labels()
        elif name in amounts or (column.is_measured and not column.is_coded):
            frame[name] = column.as_numbers(options.decimal, elsewhere, commas)
            percent += [name] * ("%" in column.units)
        else:
            column.check_levels()
            frame[name] = pd.Categorical(column.as_text(exact=False))
            if column.is_measured:
                warn(f"Column {name!r} has leading zeros, so its cells are read as the levels of a factor.")
    return frame, percent


def _check_scales(parts: pd.DataFrame, percent: Sequence[str]) -> None:
    """Refuse parts of which only some carry percent signs, unless the rows add up to 100 as they stand."""
    signed, plain = [name for name in parts if name in percent], [name for name in parts if name not in percent]
    if signed and plain and not np.allclose(parts.dropna().to_numpy(float).sum(axis=1), 100, atol=2):
        raise DataError(
            f"The parts {listing(map(repr, signed))} have percent signs and {listing(map(repr, plain))} have none, so "
            "they may be on different scales. Write them all in one way."
        )


def _check_no_total(parts: pd.DataFrame, name: str) -> None:
    """Refuse a pattern that has caught the column of totals along with the parts."""
    values = parts.select_dtypes("number").dropna().to_numpy(float)
    if values.shape[1] == parts.shape[1] > 2 and len(values) > 2:
        for column in parts.columns[np.isclose(2 * values, values.sum(axis=1, keepdims=True), rtol=0.01).all(axis=0)]:
            raise DataError(
                f"The pattern for {name!r} takes in {column!r}, which is the sum of the other parts. List the parts "
                f"instead: --parts {name}={','.join(parts.columns.drop(column))}"
            )
