"""Reading new rows as the fitted ones were read, and writing them out with their predictions."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxcoda.design.frames import select
from jaxcoda.design.lines import WITHIN, row_column
from jaxcoda.design.points import amount_columns
from jaxcoda.errors import DataError, in_rows, listing, warn
from jaxcoda.reading import Options, Table, Wanted, read_table
from jaxcoda.reading.numerals import Percent, numeral

if TYPE_CHECKING:
    from jaxcoda.api.fit import Fit

_INHERITED = ("encoding", "missing", "below_limit")


def file_facts(fit: "Fit", table: Table, options: Options) -> dict[str, Any]:
    """What the file fitted showed, and what the user said of it, in the form that a saved fit keeps."""
    from jaxcoda.storage.estimates import how_read

    said = {name: getattr(options, name) for name in _INHERITED}
    shown = {"separator": table.separator, "decimal": options.decimal, "marks": sorted(table.marks)}
    return how_read(fit.estimate) | said | shown | {"percent": table.percent, "pooled": list(table.pooled)}


def read_new_rows(path: Path, fit: "Fit", fitted: dict[str, Any], options: Options, interval: str | None) -> Table:
    """The covariates in `path`, read by the `file_facts` of those `fitted`, unless `options` say otherwise."""
    lines = fit.estimate.lines
    spec, long = (fit.estimate.spec, fit.estimate.spec.long) if lines is None else (lines.spec, lines.long)
    made = () if lines is None else (row_column(lines.long), WITHIN)
    designs = [spec.design, *([spec.precision] if interval == "prediction" and spec.precision else [])]
    sources = [source for design in designs for source in design.names.sources.values() if source.name not in made]
    texts, measured = set(), []
    for source in sources:
        for column in source.needed:
            name = source.name if long and source.kind == "by_part" else column  # a long table was pivoted
            if column in fitted["texts"]:
                texts.add(name)
            elif source.kind != "absorbed":
                measured.append(name)
    labels = [source.name for source in sources if source.kind == "absorbed"]
    amounts = dict.fromkeys([*_response(fit), *(spec.total.names.needed() if spec.total else ())])
    request = Wanted(
        optional=[*amounts, *fitted.get("pooled", ())] if _reads_response(fit, interval) else (),
        parts={source.name: source.columns for source in sources if source.kind in ("composition", "total")},
        columns=measured,
        texts=sorted(texts),
        labels=labels + ([*long.keys, long.part] if long else []) + ([lines.nests] if lines and lines.nests else []),
    )
    inherited = {
        name: fitted[name] for name in _INHERITED if name in fitted and getattr(options, name) in (None, [], ())
    }
    factors = [getattr(f, "inner", f) for design in designs for f in (*design.factors.values(), *design.absorbed)]
    known = [spec.response.parts, *(getattr(factor, "levels", ()) for factor in factors)]
    crossed = (level if isinstance(level, tuple) else [level] for own in known for level in own)
    levels = {str(item).casefold() for level in crossed for item in level}
    new = read_table(path, request, dataclasses.replace(options, fitted=fitted, levels=levels, **inherited))
    filled = [name for name in dict.fromkeys(measured) if new.frame[name].dropna().any()]
    if differing := [repr(name) for name in filled if (name in new.percent) != (name in fitted.get("percent", ()))]:
        raise DataError(
            f"{path}: {listing(differing)} has percent signs in only one of this file and the table fitted, so they "
            "may be on different scales. Write both in one way."
        )
    return new


def predictions(fit: "Fit", new: Table, fitted: dict[str, Any], interval: str | None) -> pd.DataFrame:
    """The new rows, followed by `predicted_*` columns, and by `low_*`, `high_*` and `amount_*` where they apply.

    A labeled long table gives one line for each row, which starts with its keys.
    """
    frame, parts, available = new.frame, fit.estimate.spec.response.parts, None
    parts = parts if fit.estimate.lines is None else (fit.estimate.lines.response,)
    if _reads_response(fit, interval) and frame.columns.isin(pooled := fitted.get("pooled", ())).any():
        frame = frame.copy().assign(rare=select(frame, pooled).sum(axis=1, skipna=False))  # joins the many columns
    if fit.estimate.spec.restricted:
        names = list(_response(fit))
        given = set(names) <= set(frame.columns) and frame[names].notna().any(axis=None)
        available = fitted.get("available") or "nonzero" if given else True
        if available is True:
            warn(f"{new.source} does not give all of {listing(names)}, so every part is taken to be on offer.")
    try:
        tables = {"predicted": pd.DataFrame(fit.predict(frame, available))}
        index = tables["predicted"].index
        if interval is not None:
            bounds = fit.predict_interval(frame, str(interval), available=available)
            for side in ("low", "high"):
                values = bounds[f"conf_{side}"].to_numpy().reshape(len(index), len(parts))
                tables[side] = pd.DataFrame(values, index, list(parts))
        if fit.method.models_total:
            tables["amount"] = fit.predict_amounts(frame)
    except DataError as error:
        raise DataError(f"{new.source}: {error}") from None
    if len(blank := index[tables["predicted"].isna().any(axis=1)]):
        warn(f"{new.source} lacks a covariate {in_rows(blank)}, so there is no prediction there.")
    added = pd.concat([table.add_prefix(f"{kind}_") for kind, table in tables.items()], axis=1)
    if fit.estimate.spec.long and not fit.estimate.lines:
        return added.reset_index(allow_duplicates=True)
    if len(clashes := added.columns.intersection(frame.columns)):
        raise DataError(f"{new.source} already has the column {listing(map(repr, clashes))}. Rename or remove it.")
    kept = new.frame.copy()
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


def _reads_response(fit: "Fit", interval: str | None) -> bool:
    """Whether the new rows' own amounts say what is on offer, or how deep their counts are."""
    spec = (fit.estimate.lines or fit.estimate).spec
    return spec.restricted or (interval == "prediction" and bool(amount_columns(spec)))


def _response(fit: "Fit") -> Sequence[str]:
    """Its columns in a file."""
    spec = fit.estimate.spec
    return [spec.response.name] if spec.long else spec.response.parts


def _inert(cell: Any) -> Any:
    """A cell that a spreadsheet will not run: an apostrophe goes before text that starts as a formula does."""
    if isinstance(cell, Percent):
        return f"{cell:.15g}%"
    if not isinstance(cell, str):
        return "" if pd.isna(cell) else cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and numeral(cell) is None else cell
