"""`jc.read`: the command line's reading of files, for Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import pandas as pd

from jaxcoda.errors import DataError, unknown
from jaxcoda.reading import Options, Wanted
from jaxcoda.reading.joining import read_files
from jaxcoda.reading.request import DECIMAL_MARKS, tidy


def read(
    path: str | os.PathLike[str],
    formula: str | None = None,
    *,
    parts: Mapping[str, Sequence[str] | str] | None = None,
    parts_in_rows: str | None = None,
    samples: str | None = None,
    covariates: str | os.PathLike[str] | None = None,
    rank: str | int | None = None,
    sheet: str | None = None,
    decimal: Literal["point", "comma"] | None = None,
    encoding: str | None = None,
    missing: str | float | Iterable[str | float] = (),
    below_limit: float | None = None,
    skip_rows: Iterable[int] = (),
    keep_totals: bool = False,
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """Read a CSV, TSV, xlsx, Parquet, Stata, SPSS or BIOM file as the command line does.

    Each keyword is the command line's option of that name, and messages spell it so: `--skip-rows` is `skip_rows`.

    Args:
        path: The file.
        formula: The model to be fitted. Its names find the header below any titles, and only its columns are read
            and checked; the others hold their cells as saved. Without it the first row is the header, and every
            column is read: as numbers if it holds nothing else, and otherwise as text.
        parts: Each composition's columns, as a list, a glob, or a range such as `"Na:Zn"`.
        parts_in_rows: A name for the composition, if the file has a row for each part and a column for each sample.
        samples: With `parts_in_rows`, the columns that are samples, as a glob or a range.
        covariates: A second file, joined by its first column.
        rank: For parts that are lineages, the rank to keep: `"phylum"`, `"genus"` and so on, or a number of steps.
        sheet: The sheet of a workbook.
        decimal: The decimal mark, if the file does not show it.
        encoding: That of text which is not UTF-8.
        missing: The cells or value labels that stand for a missing value.
        below_limit: Read `<0.05` as this fraction of 0.05. By default such a cell stays text, for `BelowLimit`.
        skip_rows: Rows to leave out, as numbered in the file from 1.
        keep_totals: Keep a row although it looks like a total.

    Returns:
        The table and the columns of each composition, for the `data` and `parts` of `fit`. Rows are labeled by sample
        name where the parts were in rows, by an unnamed first column, or else by their numbers in the file. A column
        of whole numbers with no blank holds integers.
    """
    if decimal is not None and decimal not in DECIMAL_MARKS:
        raise unknown("decimal mark", decimal, DECIMAL_MARKS)
    if parts_in_rows is not None and not isinstance(parts_in_rows, str):
        raise DataError(f"`parts_in_rows` is a name for the composition, such as 'taxa'; not {parts_in_rows!r}.")
    if samples is not None and not isinstance(samples, str):
        raise DataError(f"`samples` is a pattern such as 'S*', or a range such as 'S1:S9'; not {samples!r}.")
    codes = [tidy(code) for code in ([missing] if isinstance(missing, str | int | float) else missing)]
    mark, rank = decimal and DECIMAL_MARKS[decimal], None if rank is None else str(rank)
    options = Options(sheet, mark, encoding, codes, frozenset(skip_rows), keep_totals, below_limit, rank, samples)
    request = Wanted([formula] if formula else [], parts or {}, everything=not formula)
    table = read_files(Path(path), request, options, Path(covariates) if covariates else None, parts_in_rows)
    frame = table.frame.set_axis(table.key.tolist()) if table.key.name == "" else table.frame
    numbers = frame.select_dtypes("float")  # whole ones become integers, so that a level is named 2005 and not 2005.0
    whole = numbers.columns[((numbers == numbers.round()) & (numbers.abs() < 2**53)).all()]
    return frame.astype(dict.fromkeys(whole, "int64")).copy(), table.parts
