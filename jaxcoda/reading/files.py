"""From a file's bytes to rows of cells, numbered as the user sees them."""

import codecs
import csv
import io
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxcoda.errors import DataError
from jaxcoda.reading.request import Options, Wanted

MAX_CELLS = 5_000_000
MAX_BYTES = 100_000_000
"""The largest file, and the most that a compressed one may unpack to."""

HEADER_SEARCH = 200
"""How many rows from the top are searched for the header."""

_NAME_ENCODING = "Save it as UTF-8, or name its encoding: --encoding cp1252 (Western Windows), cp1251, shift_jis, ..."
_RULE = re.compile(r":?-{3,}:?|={3,}|`{3}\w*")
SEPARATORS = ",;\t| "
Row = tuple[int, Sequence[Any]]
"""A row's number in the file, and its cells."""


@dataclass(frozen=True)
class Grid:
    """The rows of a text file, with its separator, or of a sheet, with its name."""

    rows: list[Row]
    separator: str | None = None
    sheet: str | None = None


def read_bytes(path: Path) -> bytes:
    """A file's content, if it is within the limit."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DataError(f"Cannot read the file: {error.strerror}.") from None
    check_size(len(data))
    if not data.strip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"):
        raise DataError("The file is empty.")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError("This is an old xls workbook, or one with a password. Save it as plain xlsx, or as CSV.")
    if path.suffix.lower() in (".qza", ".qzv"):
        raise DataError(
            f"This is a QIIME 2 archive. Unpack it with `qiime tools export --input-path {shlex.quote(str(path))} "
            "--output-path exported`, and read the table in that folder, such as feature-table.biom."
        )
    return data


def check_size(size: int = 0, cells: int = 0) -> None:
    """Refuse a table past the limits."""
    if size > MAX_BYTES or cells > MAX_CELLS:
        limit = f"{MAX_CELLS:,} cells" if cells > MAX_CELLS else f"{MAX_BYTES / 1e6:g} MB (unpacked, if compressed)"
        raise DataError(f"The table is over the limit of {limit}. Remove unused columns, or load it with pandas.")


def best_row(rows: Iterable[Row], request: Wanted) -> tuple[int, int]:
    """The score and position of the likeliest header: the first row with the most names, or else the first of all.

    A row that is empty, or a lone cell that starts with #, is passed over.
    """
    top = itertools.islice(rows, HEADER_SEARCH)
    ranks = [(request.score(cells), not _is_comment(cells), -i) for i, (_, cells) in enumerate(top)]
    score, _, position = max(ranks, default=(0, False, 0))
    return score, -position


def read_text(data: bytes, request: Wanted, options: Options) -> Grid:
    """Delimited text, split by the separator under which a row holds the most of the requested names."""
    encoding = options.encoding or ("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    try:  # a byte that is not text stays as an escape, which is refused below unless it is in a title
        text = data.decode(encoding, "surrogateescape").removeprefix("\ufeff")
    except (LookupError, UnicodeError):
        raise DataError(f"The file cannot be read as {encoding!r}. {_NAME_ENCODING}") from None
    if "\0" in text:
        raise DataError("The file has NUL bytes, so it is not a CSV file. Unpack it, or for UTF-16 name an --encoding.")
    text = text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    head = [line + "\n" for line in text.split("\n", HEADER_SEARCH)[:HEADER_SEARCH]]

    def merit(separator: str) -> tuple[int, bool, bool, int, int]:
        try:
            top = list(_split(head, separator))
        except DataError:  # under the wrong separator, a wide row is one huge cell
            top = list(_split([line[:1000] for line in head[:100]], separator))
        score, at = best_row(top, request)
        widest = 0 if score else max((len(cells) for _, cells in top), default=0)
        width = len(top[at][1]) if top and (score or not request.needs_header) else widest
        if separator == " " and top and set("".join(top[at][1])) & set(SEPARATORS) - {" "}:
            score = 0  # these are the words of longer names: sand (%),silt (%)
        return score, bool(score) or width > 1, separator != " ", width, widest

    separator = max(SEPARATORS, key=merit)
    check_size(cells=text.count("\n") + (text.count(separator) if separator != " " else 0))
    lines, rows, cells = io.StringIO(text).readlines(), [], 0
    for row in _split(lines, separator):
        rows.append(row)
        check_size(cells=(cells := cells + len(row[1])))
    first = next((number for number, row in rows[:HEADER_SEARCH] if request.score(row)), 1)
    for number, line in enumerate(lines[first - 1 :], first):
        if not line.isascii() and re.search("[\udc80-\udcff]", line):
            raise DataError(f"Line {number} is not {encoding} text. {_NAME_ENCODING}")
    if rows:
        number, header = rows[at := best_row(rows, request)[1]]
        _check_quotes(rows, lines, separator, len(header))
        body = [row for row in rows[at + 1 :] if any(row[1]) and row[0] not in options.skip_rows]
        if _has_row_names(header, body, lines, separator):
            rows[at] = number, ["", *header]
    return Grid(rows, separator)


def is_empty(cells: Sequence[object]) -> bool:
    """Whether a row holds nothing but blanks, or the rules and fences of a Markdown table."""
    return all(cell == "" or (isinstance(cell, str) and _RULE.fullmatch(cell)) for cell in cells)


def _is_comment(cells: Sequence[object]) -> bool:
    return is_empty(cells[1:] if cells and str(cells[0]).startswith("#") else cells)


def _has_row_names(header: Sequence[str], body: list[Row], lines: list[str], separator: str) -> bool:
    """Whether the header leaves out the first column, as R's `write.table` does with its distinct row names.

    Between commas the names must be quoted, or the extra cell could as well be the half of a number: 1,200.
    """
    longer = [(number, cells) for number, cells in body if len(cells) == len(header) + 1]
    distinct = len({cells[0] for _, cells in longer}) == len(longer)
    if not distinct or 2 * len(longer) <= len(body) or any(len(cells) == len(header) for _, cells in body):
        return False
    if separator == "," and not all(lines[number - 1].startswith('"') for number, _ in longer):
        return False
    named = max((i for i, name in enumerate(header, 1) if name), default=0)
    if not any(cells[named] for _, cells in longer):
        raise DataError(
            f"The rows have one cell more than the header, and their last is blank. Add a {separator!r} at the start "
            "of the header if the first column holds R's row names, and otherwise at its end."
        )
    return True


def _split(lines: Sequence[str], separator: str) -> Iterator[Row]:
    source = (line.strip() + "\n" for line in lines) if separator == " " else lines
    reader, start = csv.reader(source, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield start, list(map(str.strip, cells))
            start = reader.line_num + 1
    except csv.Error:
        raise DataError(f"Line {start} starts a cell that is too long. Look for an unclosed quotation mark.") from None


def _check_quotes(rows: list[Row], lines: list[str], separator: str, width: int) -> None:
    """Refuse a quoted cell that has swallowed the rows below it."""
    starts = [number for number, _ in rows] + [len(lines) + 1]
    for start, stop in itertools.pairwise(starts):
        if stop - start > 1 and sum(line.count(separator) >= width - 1 for line in lines[start - 1 : stop - 1]) > 1:
            raise DataError(
                f'A quotation mark (") in line {start} is not closed there, so that lines {start} to {stop - 1} would '
                "be read as one row. Close it or remove it."
            )
