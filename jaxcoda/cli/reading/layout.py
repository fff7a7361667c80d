"""Finding the table among a file's rows: its header, its body, and the rows that are not data."""

import collections
import itertools
import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from jaxcoda.cli.reading.files import HEADER_SEARCH, Grid, Row, best_row, check_size
from jaxcoda.cli.reading.numerals import numeral
from jaxcoda.cli.reading.request import Request, tidy
from jaxcoda.errors import DataError, in_rows, listing, warn

_RULE = re.compile(r":?-{3,}:?|={3,}|`{3}\w*")
_TOTAL = re.compile(r"\W*((grand|sub)\W?)?total(s|e)?\b.*|.*\btotal\W*|\W*(summe|gesamt|insgesamt|totaal)\W*", re.I)
_SUMMARY = re.compile(
    r"\W*((overall|grand|weighted) )?(sum|mean|average|avg|median|minimum|maximum|std\.? ?dev|standard deviation|"
    r"moyenne|mittelwert|durchschnitt|promedio)(\W*|\s*\(.*)",
    re.I,
)
# These are also names and codes (Max, South Dakota), so they count only in the company of other signs.
_MAYBE_SUMMARY = re.compile(r"\W*(all|overall|ensemble|min|max|s\.?d|s\.?e|sem|std|variance|cv|range|n|count)\W*", re.I)
_WHOLE = re.compile(r"\W*(all|overall|ensemble)\W*", re.I)

LAST_ROWS = 10
"""How many rows at the foot of a table may be statistics of the rest."""


def split(grid: Grid, request: Request, skip: Collection[int]) -> tuple[list[str], list[Row]]:
    """The header, and the rows below it that hold anything."""
    rows = [row for row in grid.rows if row[0] not in skip and not _is_empty(row[1])]
    if not rows:
        raise DataError("The file has no rows.")
    score, at = best_row(rows, request)
    if not score and (request.names or request.globs):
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


def tabulate(header: list[str], body: list[Row], used: Collection[str], separator: str | None) -> pd.DataFrame:
    """The cells by row number, without empty unnamed columns or any notes below the table."""
    named = [i for i, name in enumerate(header) if name]
    needed = [i for i in named if header[i] in used]
    stop = len(body)
    while stop > 1 and _is_note(body[stop - 1][1], needed, len(named)):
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
    columns = {i: pd.Series([cells[i] if i < len(cells) else "" for _, cells in body], index, object) for i in kept}
    return pd.DataFrame(columns).set_axis([header[i] for i in kept], axis=1)


def check_labels(cells: pd.DataFrame) -> None:
    """Refuse the rows that call themselves a total, a mean or another statistic of the others."""
    for _, column in cells.items():
        if column.dtype.kind != "O" or len(column) < 3:
            continue
        texts = collections.Counter(c for c in column.tolist() if isinstance(c, str) and not c[:1].isdigit())
        labels = [text for text in texts if len(text) < 60]
        found = [text for text in labels if _TOTAL.fullmatch(text)]
        # A word that recurs may be a level (a grade of "average"), unless the column's other cells name single rows.
        ends = set(map(str, column.iloc[[0, *range(-min(LAST_ROWS, len(column)), 0)]]))
        if summaries := [text for text in labels if _SUMMARY.fullmatch(text)]:
            others = column[~column.isin([*summaries, ""])]
            found += [t for t in summaries if others.nunique() > 0.9 * len(others) or (texts[t] == 1 and t in ends)]
        found += [c for c in column.iloc[[0, -1]] if isinstance(c, str) and _WHOLE.fullmatch(c) and texts[c] == 1]
        last = [text for text in labels if text in ends and texts[text] == 1 and _MAYBE_SUMMARY.fullmatch(text)]
        extremes = {"min", "max"} <= {text.lower().strip(".:") for text in last}
        if (found or extremes) and column.isin(found).sum() < len(column) / 2:
            rows = column.index[column.isin([*found, *last])]
            raise _total_error(rows.tolist(), f"it is labeled {column[rows[0]]!r}")


def check_sums(numbers: pd.DataFrame) -> None:
    """Refuse a row that is the sum of the others in two columns, or in the only one."""
    values = numbers.to_numpy(float, na_value=0.0)
    # With signs, or with few other values, a row can equal the rest by chance.
    telling = (values >= 0).all(axis=0) & ((values > 0).sum(axis=0) > 3)
    sums = (np.abs(values.sum(axis=0) - 2 * values) <= 2e-3 * values) & telling
    least = np.full(len(values), 2)
    least[-1:] = 1 if len(values) > 10 or numbers.shape[1] == 1 else 2
    if len(rows := np.flatnonzero(sums.sum(axis=1) >= least)):
        names = listing(map(repr, numbers.columns[sums[rows[0]]]))
        raise _total_error(numbers.index[rows].tolist(), f"it is the sum of the other rows in {names}")


def check_means(numbers: pd.DataFrame) -> None:
    """Refuse a row at the foot that is the mean of those above it in every column, if there are three or more."""
    values = numbers.to_numpy(float, na_value=np.nan)
    known = np.isfinite(values)
    values = np.where(known, values, 0)
    values /= np.abs(values).max(axis=0, initial=1)  # so that no square overflows
    counts = np.maximum(known.cumsum(axis=0), 1)
    means, squares = values.cumsum(axis=0) / counts, (values**2).cumsum(axis=0) / counts
    for i in range(max(len(values) - LAST_ROWS, 5), len(values)):
        variance = squares[i - 1] - means[i - 1] ** 2
        varying = (variance > 1e-10 * squares[i - 1]) & known[i]
        # An observation falls within 0.01 standard deviations of the mean in under 1% of a column's rows.
        near = (values[i] - means[i - 1]) ** 2 <= 1e-4 * variance
        if varying.sum() > 2 and near[varying].all():
            names = listing(map(repr, numbers.columns[varying]))
            more = ", and more statistics may follow it" * (i + 1 < len(values))
            raise _total_error(numbers.index[i:].tolist(), f"it is the mean of the rows above in {names}{more}")


def _total_error(rows: list[int], reason: str) -> DataError:
    return DataError(
        f"Row {rows[0]} looks like a total or another statistic: {reason}. Leave out such rows with --skip-rows "
        f"{','.join(map(str, rows[:50]))}, or fit them with --keep-totals."
    )


def _is_empty(cells: Sequence[object]) -> bool:
    """Whether a row holds nothing but blanks, or the rules and fences of a Markdown table."""
    return all(cell == "" or (isinstance(cell, str) and _RULE.fullmatch(cell)) for cell in cells)


def _is_note(cells: Sequence[object], needed: list[int], width: int) -> bool:
    """Whether a last row is text with gaps in the columns used, so that it could not be fitted in any case."""
    filled = [i for i, cell in enumerate(cells) if cell != ""]
    words = all(numeral(cells[i]) is None for i in filled)
    brief = words or len(filled) <= max(width / 2, 2)
    return brief and numeral(cells[filled[0]]) is None and not set(needed) <= set(filled)


def _check_widths(header: list[str], body: list[Row], needed: list[int], separator: str) -> None:
    """Refuse a line whose cells may have slipped into the wrong columns."""
    usual = collections.Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    last = max(i for i, name in enumerate(header) if name)
    sample = [cells for _, cells in body[:1000]]
    numeric = [i for i in range(last + 1) if any(i < len(cells) and numeral(cells[i]) for cells in sample)]
    for number, cells in body:
        if len(cells) == usual == len(header) + 1 and cells[-1] != "":
            raise DataError(
                f"Line {number} has {len(cells)} cells, and the header has {len(header)}. Give every column a name (R "
                f"leaves out that of the first), or put quotation marks around any cell that contains {separator!r}."
            )
        if separator == " " and len(cells) != len(header):
            raise DataError(
                f"Line {number} has {len(cells)} cells between spaces, and the header has {len(header)}. Write NA in "
                "an empty cell, put quotation marks around one with a space, and remove any # before the header."
            )
        if len(cells) > max(len(header), usual) or any(cells[len(header) :]):
            raise DataError(
                f"Line {number} has {len(cells)} cells, and the header has {len(header)}. Put quotation marks around a "
                f"cell that contains {separator!r} (such as a number with a comma), or name the extra column."
            )
        # A row that stops short of a column in use is dropped as incomplete, wherever its gap lies.
        if max(needed, default=0) < len(cells) <= max(numeric, default=0):
            raise DataError(
                f"Line {number} has {len(cells)} cells, and the header has {last + 1}, so it is unclear which is "
                f"missing. Add a {separator!r} for each empty cell."
            )
