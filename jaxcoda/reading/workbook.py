"""Reading the right sheet of an xlsx workbook, with each cell as the spreadsheet shows it."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries

from jaxcoda.errors import DataError, in_rows, listing, unknown, warn
from jaxcoda.reading.files import Grid, Row, best_row, check_size
from jaxcoda.reading.numerals import Percent, Uncalculated
from jaxcoda.reading.request import Options, Wanted, loose
from jaxcoda.runtime.threads import FILTERS_LOCK

_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN = re.compile(rb'row r="(\d+)"[^>]* hidden="(?:1|true)"')


def read_workbook(data: bytes, request: Wanted, options: Options) -> Grid:
    """The sheet named, or the only one that holds the most of the requested names."""
    with FILTERS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of the styles and extensions that it skips
        return _read(data, request, options)


def _read(data: bytes, request: Wanted, options: Options) -> Grid:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
        reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True)
        reader.read()
        name = _choose(reader.wb, request, options.sheet)
        rows = list(_rows(reader.wb[name]))
        if any("" in cells for _, cells in rows):
            _mark_uncalculated(rows, openpyxl.load_workbook(io.BytesIO(data), read_only=True)[name])
        # Read row by row, openpyxl passes over the sheet's layout.
        markup = reader.archive.read({entry.name: link.target for entry, link in reader.parser.find_sheets()}[name])
        _fill_merged(rows, _MERGED.findall(markup), best_row(rows, request)[1])
    except DataError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML parsers raise
        raise DataError(f"This is not a readable xlsx workbook ({error}). Save it as xlsx or CSV.") from None
    filled = {number for number, cells in rows if any(cells)}
    if hidden := [number for number in map(int, _HIDDEN.findall(markup)) if number in filled]:
        warn(f"Sheet {name!r} has hidden or filtered cells {in_rows(hidden)}. They were read like the others.")
    return Grid([(number, ["" if cell is None else cell for cell in cells]) for number, cells in rows], sheet=name)


def _choose(book: Any, request: Wanted, name: str | None) -> str:
    titles = [sheet.title for sheet in book.worksheets]
    if name is not None:
        if not (found := [title for title in titles if loose(title) == loose(name)]):
            raise unknown("sheet", name, titles)
        return name if name in found else found[0]
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    scores = {sheet.title: best_row(_rows(sheet), request)[0] for sheet in visible}
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]]:
        raise DataError(f"The sheets {listing(map(repr, best))} all have these columns. Choose one with --sheet.")
    return best[0]


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # the stated extent can be too small, which would lose rows
    count = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        check_size(cells=(count := count + max(len(cells), 1)))
        yield number, [_shown(cell) for cell in cells]


def _shown(cell: Any) -> Any:
    """A cell's number or text; "" if it has no stored value, and `None` if a formula gave empty text."""
    value = cell.value
    if value is None:
        return None if cell.data_type == "str" else ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).strip() or None
    # A % in quotes or after a backslash is only printed; any other also multiplies by 100.
    if "%" in (style := cell.number_format or ""):
        return Percent(f"{value * 100:.15g}" if "%" in re.sub(r'"[^"]*"|[\\_*].', "", style) else value)
    return str(value).zfill(len(style)) if isinstance(value, int) and re.fullmatch("00+", style) else value


def _mark_uncalculated(rows: list[Any], sheet: Any) -> None:
    sheet.reset_dimensions()
    for (_, cells), written in zip(rows, sheet.iter_rows(), strict=True):
        for i, cell in enumerate(written):
            if cell.data_type == "f" and cells[i] == "":
                cells[i] = Uncalculated(cell.value if isinstance(cell.value, str) else "=")


def _fill_merged(rows: list[Any], ranges: list[bytes], header: int) -> None:
    """Give the value of a cell that is merged down a column of the table to each row that has cells of its own."""
    filled = [any(cell not in ("", None) for cell in cells) for _, cells in rows]
    for left, top, right, bottom in (range_boundaries(text.decode()) for text in ranges):
        if left == right and header + 1 < top <= len(rows) and left <= len(rows[top - 1][1]):
            for i in filter(filled.__getitem__, range(top, min(bottom, len(rows)))):
                cells = rows[i][1]
                cells += [""] * (left - len(cells))
                cells[left - 1] = rows[top - 1][1][left - 1]
