"""`--parts-in-rows`: a table with a column for each sample, joined by sample name to a file of covariates."""

import dataclasses
from pathlib import Path

import pandas as pd

from jaxcoda.errors import DataError, in_rows, listing, warn
from jaxcoda.reading import Options, Request, Table, read_table
from jaxcoda.reading.columns import Column
from jaxcoda.reading.request import tidy


def read_joined(path: Path, name: str, covariates: Path, request: Request, options: Options) -> Table:
    """A row for each sample, labeled by its name. The first column of each file names its rows.

    The rows of `path` are the parts of the composition `name`. The sheet and the rows to skip are those of `path`.
    """
    if name in request.parts or name not in request.names:
        raise DataError(f"--parts-in-rows takes a name that is in the formula, and not in --parts; not {name!r}.")
    request = dataclasses.replace(request, parts={name: [], **request.parts})
    about = read_table(covariates, request, dataclasses.replace(options, sheet=None, skip_rows=()))
    samples = _row_names(about, "sample")
    try:
        amounts = read_table(path, Request(optional=list(samples)), options)
    except DataError as error:
        hint = f"Its columns should be the samples of {about.source}, which its first column names: {listing(samples)}."
        raise DataError(f"{error} {hint}" if "names a column" in str(error) else str(error)) from None
    parts = _row_names(amounts, "part")
    others = amounts.frame.drop(columns=[*amounts.used, parts.name], errors="ignore")
    columns = [Column(cells, options.missing, options.below_limit) for _, cells in others.items()]
    if strays := [repr(column.name) for column in columns if len(column.numbers) > len(column.words)]:
        raise DataError(
            f"{about.source} has no row for the samples {listing(strays, 20)} of {amounts.source}. Spell them alike in "
            "both files. To leave a sample out, give it a row with blank covariates."
        )
    if lacking := [repr(sample) for sample in samples if sample not in amounts.frame]:
        warn(f"{amounts.source} has no column for the samples {listing(lacking, 20)} of {about.source}.")
    left = about.frame.set_axis(samples.tolist()).loc[amounts.used]
    if samples.name not in request.names:  # or the `.` of a formula would take it in
        left = left.drop(columns=samples.name, errors="ignore")
    if len(clashes := left.columns.intersection([*parts, name])):
        raise DataError(f"{about.source} has a column {clashes[0]!r}, which also names {name!r} or a part. Rename one.")
    return dataclasses.replace(
        about,
        frame=pd.concat([amounts.frame[amounts.used].set_axis(parts.tolist()).T, left], axis=1),
        parts=about.parts | {name: parts.tolist()},
        source=f"{amounts.source} and {about.source}",
    )


def _row_names(table: Table, what: str) -> pd.Series:
    cells = (table.frame if table.unnamed.empty else table.unnamed).iloc[:, 0]
    names = cells.astype(object).fillna("").map(tidy)
    if (odd := names.duplicated(keep=False) | (names == "")).any():
        raise DataError(
            f"{table.source}: the first column must give each {what} a name of its own, but it has "
            f"{listing(map(repr, names[odd].unique()))} {in_rows(names.index[odd])}."
        )
    return names
