"""One table from a user's files: turned if its parts are in rows, joined to covariates, and at one rank."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from jaxcoda.design.subtotals import NEXT_RANK, check_one_rank, descendants
from jaxcoda.errors import DataError, in_rows, listing, warn
from jaxcoda.reading import Options, Table, Wanted, read_table, totals
from jaxcoda.reading.columns import Column
from jaxcoda.reading.lineages import at_rank
from jaxcoda.reading.request import loose, matching, tidy

_TAXONOMY = ("taxonomy", "taxon")
_NAME_SAMPLES = "If a column is no sample, name those that are: --samples 'S*', or --samples FIRST:LAST."
_ANNOTATIONS = {"id", "taxid", "code", "length", "size", "start", "end", "mass", "confidence", "total", "sum", "mean"}


def read_files(
    path: Path, request: Wanted, options: Options, covariates: Path | None = None, parts_in_rows: str | None = None
) -> Table:
    """The table in `path`, with the columns of `covariates`, whose first column names its rows.

    With `parts_in_rows`, the rows of `path` are the parts of that composition, and the result has a row for each
    sample, labeled by its name. The sheet and the rows to skip are those of `path`.
    """
    if parts_in_rows:
        if parts_in_rows in request.parts or (request.formulas and parts_in_rows not in request.names):
            raise DataError(
                f"--parts-in-rows takes a name that is in the formula, and not in --parts; not {parts_in_rows!r}."
            )
        request = replace(request, parts={parts_in_rows: [], **request.parts})
    elif options.samples:
        raise DataError("--samples needs --parts-in-rows.")
    about = None
    if covariates:
        parts = {name: [] if own == "*" else own for name, own in request.parts.items()}  # * is all of the first file
        about = read_table(
            covariates, replace(request, key="", parts=parts), replace(options, sheet=None, skip_rows=())
        )
    if parts_in_rows:
        table = _turned(path, parts_in_rows, about, options)
    else:
        table = read_table(path, replace(request, key=str(about.key.name)) if about else request, options)
    if about:
        table = _joined(table, about, request)
    if about or parts_in_rows:
        header = list(table.frame)
        lacking = {name: own for name, own in request.parts.items() if name not in table.parts}
        request.check_present(header, replace(request, parts=lacking).resolve(header))
    return _ranked(table, options.rank) if options.rank and not parts_in_rows else table


def _turned(path: Path, name: str, about: Table | None, options: Options) -> Table:
    """A row for each sample: the columns that `options` name, or else those of `about`, or else all of numbers."""
    request, as_saved = Wanted(key="", parts_in_rows=True), replace(options, keep_totals=True)
    if about and not options.samples:
        samples = list(_names(about, "sample"))
    else:
        samples = _samples(read_table(path, request, as_saved), options)
    try:
        table = read_table(path, replace(request, optional=samples), as_saved)
    except DataError as error:
        if about and "names a column" in str(error):
            hint = f"Its columns should be the samples of {about.source}, which its first column names"
            raise DataError(f"{error} {hint}: {listing(samples)}.") from None
        raise
    if about and not options.samples and (strays := _numeric(table, options)):
        raise DataError(f"{_no_row(about, table, strays)} {_NAME_SAMPLES}")
    parts, numbers = _names(table, "part").tolist(), table.frame[table.used]
    amounts = numbers.set_axis(parts).T
    nested = bool(descendants(parts))
    try:
        if not options.rank:
            check_one_rank(amounts.to_numpy(float).T, parts)
        if not options.keep_totals:
            totals.check_labels(pd.concat([table.key, table.frame.drop(columns=table.used)], axis=1))
            if not (options.rank and nested):
                totals.check_numbers(numbers)
        if options.rank:
            given = [_texts(cells).tolist() for title, cells in table.frame.items() if loose(title) in _TAXONOMY]
            amounts = at_rank(amounts, options.rank, given[0] if given and not nested else None)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    parts, key = list(amounts), amounts.index.to_series(name="")
    return replace(table, frame=amounts, used=parts, parts={name: parts}, percent=[], unnamed=amounts[[]], key=key)


def _samples(table: Table, options: Options) -> list[str]:
    """The columns of numbers that are samples. One whose heading suggests an annotation is not guessed at."""
    numeric = _numeric(table, options)
    if not (samples := matching(options.samples or "*", numeric)):
        named = f" that {options.samples!r} matches" * bool(options.samples)
        raise DataError(f"{table.source} has no column of numbers{named}, so it has no samples.")
    odd = [name for name in samples if not re.search(r"\d", name)]
    if 2 * len(odd) >= len(samples):  # the samples are not numbered
        odd = [name for name in odd if _ANNOTATIONS.intersection(re.findall("[a-z]+", name.lower()))]
    if odd and not options.samples:
        raise DataError(
            f"{table.source}: {listing(map(repr, odd))} could be a sample, or a note on each part. {_NAME_SAMPLES} "
            "To take every column of numbers, give --samples '*'."
        )
    return samples


def _joined(table: Table, about: Table, request: Wanted) -> Table:
    """`table` with the columns of `about`, each of whose rows may serve several, if the keys have one heading."""
    names = pd.Index(_names(about, "sample"))
    keys = _texts(table.key) if loose(table.key.name) == loose(about.key.name) else _names(table, "sample")
    if (rows := names.get_indexer(keys)).min() < 0:
        raise _no_row(about, table, keys[rows < 0].unique().tolist())
    if len(spare := names.difference(keys, sort=False)):
        what = "row" if table.frame.index.dtype.kind == "i" else "column"
        warn(f"{table.source} has no {what} for the samples {listing(map(repr, spare), 20)} of {about.source}.")
    added = about.frame.iloc[rows].set_axis(table.frame.index)
    if twice := about.parts.keys() & table.parts.keys() or set(added) & (table.parts.keys() - {*table.frame}):
        raise DataError(f"Both {table.source} and {about.source} give {min(twice)!r}. Rename it in one of them.")
    shared = added.columns.intersection(table.frame.columns)
    # Row names without a heading may be mere row numbers, so then every column that is in both files must agree.
    for name in shared if about.key.name == "" else shared.intersection([*table.used, *about.used]):
        if len(odd := added.index[(_texts(added[[name]].iloc[:, 0]) != _texts(table.frame[[name]].iloc[:, 0]))]):
            raise DataError(
                f"{table.source} and {about.source} both have a column {name!r}, which differs {in_rows(odd)}. Rename "
                f"one; or if it names the samples, make it the first column of {about.source}."
            )
    frame = pd.concat([table.frame, added.drop(columns=shared)], axis=1)
    if not request.everything:  # or the `.` of a formula would take them in
        frame = frame.drop(columns=list({table.key.name, about.key.name} - {*table.used, *about.used}), errors="ignore")
    return replace(
        table,
        frame=frame,
        used=[*table.used, *about.used],
        parts=about.parts | table.parts,
        percent=[*table.percent, *about.percent],
        marks=about.marks | (table.marks if table.separator == about.separator else set()),
        separator=about.separator,
        censored=table.censored or about.censored,
        source=f"{table.source} and {about.source}",
    )


def _ranked(table: Table, rank: str) -> Table:
    """The table with each composition whose columns are lineages at one rank."""
    frame, parts = table.frame, dict(table.parts)
    if not (chosen := [name for name, own in parts.items() if any(map(NEXT_RANK.search, own))]):
        raise DataError("--rank needs parts that are lineages. Name them with --parts 'taxa=k__*' or --parts-in-rows.")
    for name in chosen:
        amounts = at_rank(frame[parts[name]], rank)
        frame = pd.concat([amounts, frame.drop(columns=parts[name])], axis=1)
        parts[name] = list(amounts)
    return replace(table, frame=frame, parts=parts)


def _numeric(table: Table, options: Options) -> list[str]:
    """The columns that were not read, and hold mostly numbers."""
    others = table.frame.drop(columns=[*table.used, table.key.name], errors="ignore")
    texts = others.select_dtypes(exclude="number")
    columns = (Column(cells, options.missing, options.below_limit) for _, cells in texts.items())
    words = {column.name for column in columns if len(column.numbers) <= len(column.words)}
    return [name for name in others if name not in words]


def _texts(cells: pd.Series) -> pd.Series:
    return cells.astype(object).map(lambda cell: "" if pd.isna(cell) else tidy(cell))


def _names(table: Table, what: str) -> pd.Series:
    names = _texts(table.key)
    if (odd := names.duplicated(keep=False) | (names == "")).any():
        raise DataError(
            f"{table.source}: the first column must give each {what} a name of its own, but it has "
            f"{listing(map(repr, names[odd].unique()))} {in_rows(names.index[odd])}."
        )
    return names


def _no_row(about: Table, table: Table, samples: list[str]) -> DataError:
    return DataError(
        f"{about.source} has no row for the samples {listing(map(repr, samples), 20)} of {table.source}. Its first "
        "column must name them, spelled alike. To leave a sample out, give it a row with blank covariates."
    )
