"""Finding the table among a file's rows: its header, its body, and the notes around them."""

import collections
import itertools
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError, in_rows, listing, warn
from jaxcoda.reading.files import HEADER_SEARCH, Grid, Row, best_row, check_size, is_empty
from jaxcoda.reading.numerals import numeral
from jaxcoda.reading.request import Wanted, loose, tidy

_INSDC = ("not applicable", "missing", "not collected", "not provided", "restricted access")


def split(grid: Grid, request: Wanted, skip: Collection[int]) -> tuple[list[str], list[Row]]:
    """The header, and the rows below it that hold anything."""
    rows = [row for row in grid.rows if row[0] not in skip and not is_empty(row[1])]
    if not rows:
        raise DataError("The file has no rows.")
    score, at = best_row(rows, request)
    if not score and request.needs_header:
        wanted = listing([*request.names, *request.globs.values()], 8)
        number, cells = max(rows[:HEADER_SEARCH], key=lambda row: sum(cell != "" for cell in row[1]))
        raise DataError(
            f"None of the first {HEADER_SEARCH} rows names a column of the model ({wanted}). The table needs a header "
            f"row, and a formula needs each name in full, in backticks if it has spaces or signs: `depth (m)`. Row "
            f"{number} reads: {listing((repr(tidy(cell)[:40]) for cell in cells), 15)}."
        )
    header, lines, start = rows[at][1], [rows[at][1]], at + 1
    # Beside a group's name over its parts, a cell that is merged over both rows has its text in the upper one.
    for i in range(max(at, 1), min(at + 2, len(rows))):
        (above, upper), (below, lower) = rows[i - 1], rows[i]
        joined = [high if low == "" else low for high, low in itertools.zip_longest(upper, lower, fillvalue="")]
        if below == above + 1 and (better := request.score(joined)) > score:
            header, lines, start, score = joined, [upper, lower], i + 1, better
    body = [row for row in rows[start:] if row[1] not in lines]
    if repeated := [number for number, cells in rows[start:] if cells in lines]:
        warn(f"The header is repeated {in_rows(repeated)}. The rows on both sides were read as one table.")
    return list(map(tidy, header)), body


def qiime_types(header: list[str], body: list[Row]) -> tuple[list[Row], set[str]]:
    """The samples of QIIME 2 metadata without its directives and comments, and the columns declared categorical."""
    directives = {str(cells[0]).lower(): cells for _, cells in body[:HEADER_SEARCH] if str(cells[0]).startswith("#")}
    if not directives.keys() & {"#q2:types", "#q2:missing"}:
        return body, set()
    schemes = {i for i, scheme in enumerate(directives.get("#q2:missing", ())) if scheme == "INSDC:missing"}
    samples: list[Row] = [
        (number, ["" if i in schemes and cell in _INSDC else cell for i, cell in enumerate(cells)])
        for number, cells in body
        if not str(cells[0]).startswith("#")
    ]
    types = zip(header, directives.get("#q2:types", ()), strict=False)
    return samples, {name for name, kind in types if loose(kind) == "categorical"}


def tabulate(
    header: list[str], body: list[Row], used: Collection[str], separator: str | None, gaps: bool
) -> pd.DataFrame:
    """The cells by row number, without empty unnamed columns or any notes below the table.

    Where rows with `gaps` are wanted too, a row of the table's full width is no note.
    """
    named = [i for i, name in enumerate(header) if name]
    needed = [i for i in named if header[i] in used]
    stop = len(body)
    while stop > 1 and _is_note(last := body[stop - 1][1], needed, len(named)) and not (gaps and last[named[-1] :]):
        stop -= 1
    if notes := body[stop:]:
        text = " ".join(tidy(cell) for cell in notes[0][1]).strip()
        warn(f"Left out the text below the table {in_rows([number for number, _ in notes])}: {text[:60]!r}.")
    body = body[:stop]
    check_size(cells=len(body) * len(named))
    if separator is not None and body:
        _check_widths(header, body, needed, separator)
    index = pd.Index([number for number, _ in body], dtype=int)
    kept = [i for i, name in enumerate(header) if name or any(i < len(cells) and cells[i] != "" for _, cells in body)]
    width = len(header)
    grid = np.array([row if len(row) == width else [*row, *[""] * width][:width] for _, row in body], object)
    columns = {i: pd.Series(grid.reshape(-1, width)[:, i], index, object, copy=False) for i in kept}
    return pd.DataFrame(columns, copy=False).set_axis([header[i] for i in kept], axis=1)


def _is_note(cells: Sequence[object], needed: list[int], width: int) -> bool:
    """Whether a last row is text with gaps in the columns used, so that it could not be fitted in any case."""
    filled = [i for i, cell in enumerate(cells) if cell != ""]
    words = all(numeral(cells[i]) is None for i in filled)
    brief = words or len(filled) <= max(width / 2, 2)
    return brief and numeral(cells[filled[0]]) is None and not set(needed) <= set(filled)


def _check_widths(header: list[str], body: list[Row], needed: list[int], separator: str) -> None:
    """Refuse a line whose cells may have slipped into the wrong columns."""
    usual = collections.Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    sample = [cells for _, cells in body[:1000]]
    numeric = [i for i, name in enumerate(header) if name and any(i < len(row) and numeral(row[i]) for row in sample)]
    for number, cells in body:
        if len(cells) == usual == len(header) + 1 and cells[-1] != "":
            remedy = f"Name every column, row names too, or quote any cell that contains {separator!r}."
        elif separator == " " and len(cells) != len(header):
            remedy = "Write NA in an empty cell, quote any cell with a space, and remove any # before the header."
        elif len(cells) > max(len(header), usual) or any(cells[len(header) :]):
            remedy = f"Quote any cell that contains {separator!r} (such as a number), or name the extra column."
        elif max(needed, default=0) < len(cells) <= max(numeric, default=0):  # a shorter row is dropped as incomplete
            remedy = f"It is unclear which is missing. Add a {separator!r} for each empty cell."
        else:
            continue
        raise DataError(f"Line {number} has {len(cells)} cells, and the header has {len(header)}. {remedy}")
