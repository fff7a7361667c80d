"""`--predict`: reading new rows as the fitted ones were read, and writing them out with their predictions."""

import csv
import dataclasses
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxcoda.cli.reading import Options, Request, Table, read_table
from jaxcoda.cli.reading.numerals import Percent, numeral
from jaxcoda.errors import DataError, in_rows, listing, warn

if TYPE_CHECKING:
    from jaxcoda.front.fit import Fit


def read_new_rows(path: Path, fit: "Fit", fitted: Table, options: Options, interval: str | None) -> Table:
    """The covariates in `path`, each with the type that it had in the table fitted."""
    spec = fit.estimate.spec
    needed = spec.design.names.needed()
    if interval == "prediction" and spec.precision is not None:
        needed += spec.precision.names.needed()
    kinds = {name: fitted.frame[name].dtype for name in needed}
    response = spec.response.parts if spec.restricted else ()
    request = Request(
        optional=response,
        parts={source.name: source.columns for source in spec.design.names.sources.values() if source.kind != "column"},
        columns=[name for name, kind in kinds.items() if kind.kind != "O"],
        texts=[name for name, kind in kinds.items() if kind.kind == "O"],
    )
    try:
        new = read_table(path, request, dataclasses.replace(options, marks=fitted.marks))
    except DataError as error:
        raise DataError(str(error).replace("with --sheet", "with --predict-sheet")) from None
    filled = [name for name in kinds if new.frame[name].dtype.kind == "f" and new.frame[name].fillna(0).any()]
    if differing := [repr(name) for name in filled if (name in new.percent) != (name in fitted.percent)]:
        raise DataError(
            f"{path}: {listing(differing)} has percent signs in only one of this file and {fitted.source}, so they may "
            "be on different scales. Write both in one way."
        )
    return new


def predictions(fit: "Fit", new: Table, interval: str | None) -> pd.DataFrame:
    """The new rows, followed by `predicted_*` columns, and by `low_*`, `high_*` and `amount_*` where they apply."""
    frame, parts, available = new.frame, fit.estimate.spec.response.parts, None
    if fit.estimate.spec.restricted:
        available = "nonzero" if set(parts) <= set(frame.columns) else True
        if available is True:
            warn(f"{new.source} does not have all of {listing(parts)}, so every part is taken to be on offer.")
    try:
        tables = {"predicted": pd.DataFrame(fit.predict(frame, available))}
        if interval is not None:
            bounds = fit.predict_interval(frame, str(interval), available=available)
            for side in ("low", "high"):
                values = bounds[f"conf_{side}"].to_numpy().reshape(len(frame), len(parts))
                tables[side] = pd.DataFrame(values, frame.index, list(parts))
        if fit.method.models_total:
            tables["amount"] = fit.predict_amounts(frame)
    except DataError as error:
        raise DataError(f"{new.source}: {error}") from None
    if len(blank := frame.index[tables["predicted"].isna().any(axis=1)]):
        warn(f"{new.source} lacks a covariate {in_rows(blank)}, so there is no prediction there.")
    added = pd.concat([table.add_prefix(f"{kind}_") for kind, table in tables.items()], axis=1)
    if len(clashes := added.columns.intersection(frame.columns)):
        raise DataError(f"{new.source} already has the column {listing(map(repr, clashes))}. Rename or remove it.")
    kept = frame.copy()
    for name in new.percent:
        kept[name] = frame[name].map("{:.15g}%".format, na_action="ignore")
    return pd.concat([new.unnamed, kept, added], axis=1)


def as_text_file(table: pd.DataFrame, suffix: str) -> bytes:
    """CSV or TSV in UTF-8, with the byte-order mark by which Excel knows it."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if suffix.lower() == ".tsv" else ",", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, table.columns))
    writer.writerows(map(_inert, row) for row in table.astype(object).itertuples(index=False, name=None))
    return text.getvalue().encode("utf-8-sig", "replace")


def _inert(cell: Any) -> Any:
    """A cell that a spreadsheet will not run: an apostrophe goes before text that starts as a formula does."""
    if isinstance(cell, Percent):
        return f"{cell:.15g}%"
    if not isinstance(cell, str):
        return "" if pd.isna(cell) else cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and numeral(cell) is None else cell
