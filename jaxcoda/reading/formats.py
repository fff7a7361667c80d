"""The formats that store typed columns: Parquet, Stata, SPSS and BIOM. Each is read by its own library."""

import collections
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from jaxcoda.errors import DataError, listing, warn
from jaxcoda.reading.columns import missing_codes
from jaxcoda.reading.files import MAX_CELLS, check_size
from jaxcoda.reading.request import tidy
from jaxcoda.runtime.threads import FILTERS_LOCK

ValueLabels = Mapping[Any, str]
"""The label of each code, which is a number or a text."""

_STATA = re.compile(rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01")
_HDF5 = b"\x89HDF\r\n"
_NO_ANSWER = re.compile(r"-\d+|9*[6-9]|7+|8+")
_OPEN_ENDED = re.compile(r"\d\s*\+|\d.*\b(or|and) (more|over|older|above|less|under)", re.I)


@dataclass(frozen=True, eq=False)
class FileColumns:
    """A file's columns, the value labels of those that have them, and whether its rows can only be parts."""

    cells: pd.DataFrame
    labels: Mapping[str, ValueLabels]
    parts_in_rows: bool = False


def read_stored(data: bytes, path: Path) -> FileColumns | None:
    """The table with its rows numbered from 1, if the content is in one of these formats."""
    if data.startswith(b"PAR1") and b"\0" in data:
        name, read = "Parquet", _parquet
    elif _STATA.match(data):
        name, read = "Stata", _stata
    elif data.startswith((b"$FL2", b"$FL3")):
        name, read = "SPSS", _spss
    elif data.startswith(_HDF5) or (re.match(rb"\s*\{", data) and b'"matrix_element_type"' in data):
        name, read = "BIOM", lambda data: _biom(data, path)
    else:
        return None
    try:
        stored = read(data)
    except DataError:
        raise
    except ModuleNotFoundError:
        raise DataError(f"Reading {name} files needs an extra: pip install 'jaxcoda[{name.lower()}]'.") from None
    except Exception as error:  # each library lets through whatever its parsers raise
        raise DataError(f"The {name} file is damaged, or of another format: {error}") from None
    check_size(cells=stored.cells.size)
    texts = {name: object for name, dtype in stored.cells.dtypes.items() if isinstance(dtype, pd.StringDtype)}
    cells = stored.cells.astype(texts) if texts else stored.cells
    return replace(stored, cells=cells.set_axis(pd.RangeIndex(1, len(cells) + 1)))


def labeled(codes: pd.Series, labels: ValueLabels, missing: Sequence[str], factor: bool | None) -> pd.Series:
    """The codes, or a `factor` with its levels in their order. By default it is one if every code has a label."""
    absent = ["", *missing, *missing_codes(missing), *(code for code in labels if labels[code] in missing)]
    codes = codes.mask(codes.isin(absent))
    present = sorted(codes.dropna().unique().tolist())
    named = [code for code in present if code in labels]
    if named and (named == present if factor is None else factor):
        texts = {code: tidy(labels.get(code, code)) for code in [*labels, *present]}
        counts = collections.Counter(texts.values())
        levels = [texts[c] if texts[c] and counts[texts[c]] == 1 else f"{texts[c]} ({tidy(c)})" for c in present]
        return pd.Series(pd.Categorical(codes, present).rename_categories(levels), codes.index, name=codes.name)
    if unanswered := _unanswered(present, [code for code in named if not _OPEN_ENDED.search(labels[code])]):
        shown = listing(f"{tidy(code)} for {labels[code]!r}" for code in unanswered)
        warn(f"In column {codes.name!r}, these codes lie off the scale and are read as missing: {shown}.")
        codes, named = codes.mask(codes.isin(unanswered)), [code for code in named if code not in unanswered]
    if named:
        warn(
            f"Column {codes.name!r} is read as numbers, although it has "
            f"{listing(f'{tidy(code)} for {labels[code]!r}' for code in named)}. Declare a code that is no answer "
            f"with --missing, or for a factor write C({codes.name})."
        )
    return codes


def _unanswered(present: Sequence[Any], named: Sequence[Any]) -> list[Any]:
    """The `named` codes that are written as surveys write "no answer", and do not continue the other values."""
    coded = [code for code in named if not isinstance(code, str) and _NO_ANSWER.fullmatch(tidy(code))]
    if not coded or not (scale := [code for code in present if code not in coded]):
        return []
    top = max(scale)
    while top + 1 in coded:
        top += 1
    return [code for code in coded if code < 0 <= min(scale) or code > top]


def _parquet(data: bytes) -> FileColumns:
    import pyarrow as pa
    from pyarrow import parquet

    file = parquet.ParquetFile(pa.BufferReader(data))
    about, fields = file.metadata, list(file.schema_arrow)
    unpacked = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    values = (about.row_group(i).column(j) for i in range(about.num_row_groups) for j in range(about.num_columns))
    check_size(unpacked, max(about.num_rows * about.num_columns, sum(chunk.num_values for chunk in values)))
    # Read as dictionaries, a text that recurs in every row is held once.
    kinds = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    texts = [field.name for field in fields if field.type in kinds]
    table = parquet.ParquetFile(pa.BufferReader(data), read_dictionary=texts).read()
    columns = {i: column.to_pandas() for i, column in enumerate(table.columns)}
    for i, field in enumerate(fields):
        if field.name in texts or pa.types.is_decimal(field.type):
            columns[i] = columns[i].astype(object if field.name in texts else float)
        elif pa.types.is_nested(field.type):
            columns[i] = columns[i].map(str)
    return FileColumns(pd.DataFrame(columns).set_axis(table.column_names, axis=1), {})


def _stata(data: bytes) -> FileColumns:
    with FILTERS_LOCK, warnings.catch_warnings(), pd.read_stata(io.BytesIO(data), iterator=True) as reader:
        warnings.simplefilter("ignore")  # of its own conversions, such as that of an older file's Latin-1
        cells, sets = reader.read(convert_categoricals=False), reader.value_labels()
        # pandas has no public list of each column's set of labels, and its own conversion refuses a repeated label.
        return FileColumns(
            cells, {name: sets[own] for name, own in zip(cells, reader._lbllist, strict=True) if own in sets}
        )


def _spss(data: bytes) -> FileColumns:
    import pyreadstat

    width = pyreadstat.read_sav(io.BytesIO(data), metadataonly=True)[1].number_columns or 1
    cells, about = pyreadstat.read_sav(io.BytesIO(data), row_limit=MAX_CELLS // width + 1)
    return FileColumns(cells, about.variable_value_labels)


def _biom(data: bytes, path: Path) -> FileColumns:
    import biom
    import h5py

    if data.startswith(_HDF5):
        with h5py.File(io.BytesIO(data)) as file:
            sizes: list[int] = []
            file.visititems(lambda _, member: sizes.append(getattr(member, "nbytes", 0)))
        check_size(sum(sizes))
    table = biom.load_table(str(path))
    check_size(cells=table.shape[0] * table.shape[1])
    cells = pd.DataFrame(table.matrix_data.toarray(), columns=table.ids())
    cells.insert(0, "#OTU ID", table.ids("observation"))
    metadata = table.metadata(axis="observation") or ()
    lineages = [about.get("taxonomy") or about.get("Taxonomy") or "" for about in metadata]
    if any(lineages):
        cells["taxonomy"] = [steps if isinstance(steps, str) else ";".join(map(str, steps)) for steps in lineages]
    return FileColumns(cells, {}, parts_in_rows=True)
