"""Reading a table as people save it: text, xlsx, Parquet, Stata, SPSS or BIOM. It needs no JAX.

A file gives the clean file's table or a `DataError` that names the cause. Rows are labeled by their numbers in the
file, so that the messages of the fit point into it too.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from jaxcoda.errors import DataError, listing, warn
from jaxcoda.reading import files, formats, layout, totals, units, workbook
from jaxcoda.reading.columns import MISSING, Column, missing_codes
from jaxcoda.reading.numerals import plain_numbers
from jaxcoda.reading.request import Options, Wanted, loose, tidy

__all__ = ["Options", "Table", "Wanted", "read_table"]


@dataclass(frozen=True, eq=False)
class Table:
    """A file's table.

    Attributes:
        frame: Its named columns, by row number. Those in `used` are typed; the others hold their cells as saved.
        used: The columns that were asked for.
        parts: The columns of each composition.
        percent: The columns whose numbers carried percent signs. 12% is read as 12.
        marks: The decimal marks by which its numbers were read.
        separator: What separates its cells, if it is text.
        source: The file's name, with the sheet's.
        unnamed: The columns that have cells but no header, such as the row names that R and pandas write.
        key: The cells that name its rows, as saved: those of the request's `key`, or of the first column.
        censored: Whether any part has cells such as `<0.05`, which stay text.
        pooled: The columns that were summed into the part "rare".
    """

    frame: pd.DataFrame
    used: list[str]
    parts: dict[str, list[str]]
    percent: list[str]
    marks: set[str]
    separator: str | None
    source: str
    unnamed: pd.DataFrame
    key: pd.Series
    censored: bool = False
    pooled: tuple[str, ...] = ()


def read_table(path: Path, request: Wanted, options: Options | None = None) -> Table:
    """The table in a file, whose format is told by its content."""
    try:
        return _read(path, request, options or Options())
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _read(path: Path, request: Wanted, options: Options) -> Table:
    data = files.read_bytes(path)
    labels, factors = {}, set[str]()
    if stored := formats.read_stored(data, path):
        if stored.parts_in_rows and not request.parts_in_rows:
            raise DataError("A BIOM table has a row for each part. Name their composition with --parts-in-rows taxa.")
        grid, cells = files.Grid([]), stored.cells
        options = dataclasses.replace(options, levels=MISSING)  # such a file has missing values of its own
        header = request.respell(list(map(tidy, cells.columns)))
        labels = {name: stored.labels[own] for name, own in zip(header, cells, strict=True) if own in stored.labels}
        request, used, parts = _choose_columns(header, request)
        cells = cells.set_axis(header, axis=1)[~cells.index.isin(list(options.skip_rows))]
    else:
        grid = (workbook.read_workbook if data.startswith(b"PK\x03\x04") else files.read_text)(data, request, options)
        header, body = layout.split(grid, request, options.skip_rows)
        header = request.respell(header)
        body, factors = layout.qiime_types(header, body)
        request, used, parts = _choose_columns(header, request)
        gaps = request.everything or (request.key == "" and not request.parts_in_rows)  # no formula, or covariates
        cells = layout.tabulate(header, body, used, grid.separator, gaps)
        body.clear()
    if cells.empty:
        raise DataError("The table has a header but no rows.")
    groups = [*parts.values(), [name for name in request.summed if name in used]]
    amounts = {*request.columns, *request.optional, *(name for group in groups for name in group)}
    key = cells.iloc[:, _key_position(list(cells.columns), request)]
    if key.name in labels:
        key = formats.labeled(key, labels[key.name], (), factor=True)
    for name in used:
        if name in labels:
            factor = False if name in amounts and request.summed != [name] else request.names.get(name) or None
            cells[name] = formats.labeled(cells[name], labels[name], options.missing, factor)
        elif name in factors and name not in amounts and not (column := Column(cells[name], options.missing)).words:
            cells[name] = column.as_labels().astype(object).astype("category")
    first = cells.index[0]
    headings = [row for number, row in grid.rows if number <= first or number in options.skip_rows]
    grid.rows.clear()
    # A file with another separator was written by other rules, so its decimal mark is no evidence.
    alike = options.fitted if options.fitted.get("separator", "") == grid.separator else {}
    options = dataclasses.replace(options, decimal=options.decimal or alike.get("decimal"))
    shown = _read_plain(cells, [name for name in used if not request.names.get(name)], options.decimal)
    for group in groups:
        units.check_stated(group, header, headings)
    if not options.keep_totals:
        totals.check_labels(cells)
    cells, unnamed = cells.loc[:, cells.columns != ""], cells.loc[:, cells.columns == ""]
    if request.everything and not request.names and unnamed.shape[1] > (key.name == ""):
        raise DataError(
            "The first row does not name every column. Leave out any rows above the header with --skip-rows, or give "
            "a formula, by whose names the header is found."
        )
    shown, commas = shown.union(alike.get("marks", ())), grid.separator == "," and len(header) > 1
    censored = {name for group in groups if len(group) > 1 for name in group}
    frame, measured, marks = _typed(cells, used, amounts, censored, request, options, shown, commas)
    signs = {name: max(column.units, default="") for name, column in measured.items()}
    for group in groups:
        units.check_signs(frame[group], signs)
    for name in () if options.rank else request.globs:
        totals.check_pattern(frame[parts[name]], name)
    if not options.keep_totals:
        totals.check_numbers(frame[used].select_dtypes(["float", "int64"]))
    for name, column in measured.items():
        frame[name] = column.with_limits(frame[name])
    if percent := [name for name in signs if signs[name] == "%"]:
        warn(f"Percentages in {listing(map(repr, percent))} are read as shown: 12% is 12.")
    source = path.name + (f", sheet {grid.sheet}" if grid.sheet else "")
    return Table(
        frame,
        used,
        parts,
        percent,
        marks,
        grid.separator,
        source,
        unnamed,
        key,
        any(frame[name].dtype == object for name in measured),
    )


def _key_position(header: list[str], request: Wanted) -> int:
    return next((i for i, name in enumerate(header) if request.key and loose(name) == loose(request.key)), 0)


def _choose_columns(header: list[str], request: Wanted) -> tuple[Wanted, list[str], dict[str, list[str]]]:
    """What is asked of this file, the columns to read, and those of each composition."""
    others = set(header) if request.takes_all or request.everything else set()
    if request.key is not None:
        request, key = request.within(header), header[_key_position(header, request)]
        others.discard(key)
    request.check_backticks(header)
    parts = request.resolve([name for name in header if request.key is None or name != key])
    request.check_present(header, parts)
    wanted = others.union(request.names, *parts.values())
    used = [name for name in header if name and name in wanted]
    if twice := pd.Index(used)[pd.Index(used).duplicated()].tolist():
        places = listing(i + 1 for i, name in enumerate(header) if name == twice[0])
        raise DataError(f"Columns {places} are all called {twice[0]!r}. Rename those that the model should not use.")
    return request, used, parts


def _read_plain(cells: pd.DataFrame, names: list[str], decimal: str | None) -> set[str]:
    """Put numbers in place of those of these columns that hold only bare numbers, and give their decimal marks."""
    marks: set[str] = set()
    for name in names:
        if cells[name].dtype == object and (plain := plain_numbers(cells[name].tolist(), decimal)):
            cells[name] = plain[0]
            marks |= plain[1]
    return marks


def _typed(
    cells: pd.DataFrame,
    used: list[str],
    amounts: set[str],
    censored: set[str],
    request: Wanted,
    options: Options,
    shown: set[str],
    commas: bool,
) -> tuple[pd.DataFrame, dict[str, Column], set[str]]:
    """The table with the columns in use read as numbers or labels, the columns of numbers, and their marks.

    The columns `censored` may have cells such as `<0.05`.
    """
    frame, measured = cells.copy(deep=False), {}
    for name in used:
        raw, label = cells[name], request.names.get(name) and name not in amounts
        if raw.dtype != object:
            if options.missing:
                frame[name] = raw.mask(raw.isin([*options.missing, *missing_codes(options.missing)]))
            continue
        limits = name in censored or request.everything
        column = Column(raw, options.missing, None if label else options.below_limit, limits, options.levels)
        if request.everything and name not in amounts and column.words and not column.is_logical:
            frame[name] = column.as_text(exact=True)
            if column.numbers:
                warn(f"Column {name!r} has both numbers and words, and is read as text.")
            continue
        column.check_cells()
        chosen = request.summed == [name] and not column.is_measured  # a response that names a part, or says yes or no
        if name in request.texts:
            frame[name] = column.as_text(exact=True)
        elif column.is_logical:
            frame[name] = column.as_logical()
        elif label:
            frame[name] = column.as_labels()
        elif (column.is_measured and not column.is_coded) or (name in amounts and not chosen):
            measured[name] = column
        else:
            column.check_levels()
            frame[name] = pd.Categorical(column.as_text(exact=False))
            if column.is_measured:
                warn(f"Column {name!r} has leading zeros, so its cells are read as the levels of a factor.")
    shown = shown.union(*(column.marks for column in measured.values()))
    marks = {name: column.mark(options.decimal, shown, commas) for name, column in measured.items()}
    for name, column in measured.items():
        frame[name] = column.as_numbers(marks[name], name in censored)
    return frame, measured, shown.union(filter(None, marks.values()))
