"""The rows fitted as named arrays, with labels and text as codes into lists of plain values."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from jaxcoda.design.specification import Sample, Specification
from jaxcoda.design.survey import Strata
from jaxcoda.errors import DataError
from jaxcoda.storage.parameters import checked
from jaxcoda.storage.plain import Plain

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean")


def write_sample(sample: Sample, plain: Plain) -> dict[str, Any]:
    arrays = {"response": sample.y, "totals": sample.totals, "weights": sample.weights, "kept": sample.kept}
    arrays |= {"available": sample.available, "clusters": sample.clusters}  # type: ignore[dict-item]
    arrays |= {} if sample.strata is None else {"strata": np.array(sample.strata)}
    arrays |= {} if sample.spells is None else {"spells": sample.spells}
    plain.arrays.update({f"rows/{name}": array for name, array in arrays.items() if array is not None})
    columns = (column for _, column in sample.frame.items())
    return {
        "columns": [_write_column(f"rows/column_{i}", column, plain) for i, column in enumerate(columns)],
        "labels": _write_index("rows/labels", sample.frame.index, plain),
        "dropped": _write_index("rows/dropped", sample.dropped, plain),
        "blanks": sample.blanks,
    }


def read_sample(form: dict[str, Any], plain: Plain, spec: Specification) -> Sample:
    index, arrays = _read_index(form["labels"], plain), plain.arrays
    frame = pd.concat([_read_column(entry, plain) for entry in form["columns"]], axis=1).set_axis(index)
    cells = (len(spec.response.parts), len(index))
    spells = checked(arrays, "rows/spells", (3, len(index))) if spec.response.censored else None
    if spells is not None and not np.isin(spells[2], np.arange(len(index))).all():
        raise ValueError("rows/spells does not number the strata")
    return Sample(
        frame=frame,
        kept=arrays["rows/kept"],
        dropped=_read_index(form["dropped"], plain),
        y=checked(arrays, "rows/response", cells),
        totals=checked(arrays, "rows/totals", cells[1:]),
        weights=checked(arrays, "rows/weights", cells[1:]),
        available=checked(arrays, "rows/available", cells) if "rows/available" in arrays else None,
        clusters=checked(arrays, "rows/clusters", (len(spec.cluster), len(index))) if spec.cluster else None,
        blanks=form["blanks"],
        strata=Strata(*checked(arrays, "rows/strata", (2, len(index)))) if spec.strata else None,
        spells=spells,
    )


def text_columns(sample: Sample) -> list[str]:
    """The columns that hold neither numbers nor booleans."""
    others = ((name, column) for name, column in sample.frame.items() if column.dtype.kind not in "biuf")
    return [name for name, column in others if infer_dtype(column.dropna().astype(object)) not in _NUMBERS]


def _write_column(name: str, column: pd.Series | pd.Index, plain: Plain) -> dict[str, Any]:
    form = {"name": plain.write(column.name), "array": name}
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
        plain.arrays[name] = column.to_numpy()
        return form
    plain.arrays[name], levels = pd.factorize(column)
    try:
        kind = plain.write_type(column.dtype)
    except DataError:  # a type of Arrow's that pandas cannot name
        kind = "object"
    return form | {"levels": plain.write(levels.tolist()), "type": kind}


def _read_column(form: dict[str, Any], plain: Plain) -> pd.Series:
    values, name = plain.arrays[form["array"]], plain.read(form["name"])
    if "levels" not in form:
        return pd.Series(values, name=name)
    hash(tuple(labels := plain.read(form["levels"])))  # a list or an array is no label
    levels = pd.Series(labels, dtype=object).astype(plain.read_type(form["type"]))
    return pd.Series(levels.array.take(values, allow_fill=True), dtype=levels.dtype, name=name)


def _write_index(name: str, index: pd.Index, plain: Plain) -> list[dict[str, Any]]:
    return [_write_column(f"{name}_{i}", index.get_level_values(i), plain) for i in range(index.nlevels)]


def _read_index(form: list[dict[str, Any]], plain: Plain) -> pd.Index:
    columns = [_read_column(entry, plain) for entry in form]
    levels = [pd.Index(column, dtype=column.dtype, tupleize_cols=False) for column in columns]
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
