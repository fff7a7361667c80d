"""Levels, column types and transform states as plain data: JSON, with arrays set apart by name.

Text, whole numbers, finite floats, booleans, `None` and lists are themselves. Any other value is an object with one
key that says what it is, such as `{"date": "2020-06-01"}`. These forms are part of the saved format, and never change.
"""

import datetime
import decimal
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError

_TEXTS: dict[str, tuple[Any, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "timestamp": (datetime.datetime | np.datetime64, lambda value: pd.Timestamp(value).isoformat(), pd.Timestamp),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (datetime.timedelta | np.timedelta64, lambda value: str(pd.Timedelta(value)), pd.Timedelta),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}
"""The values that are written as text, each with its types, its writer and its reader."""


@dataclass(frozen=True)
class Plain:
    """A writer and reader of values. `arrays` holds the NumPy arrays that their plain forms name."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def write(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value
        if value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, list | range):
            return [self.write(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.write(list(value))}
        if isinstance(value, Mapping):
            return {"mapping": [self.write([key, item]) for key, item in value.items()]}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self.arrays[name := f"design/{len(self.arrays)}"] = value
            return {"array": name}
        if isinstance(value, pd.Period):
            return {"period": [value.start_time.isoformat(), value.freqstr]}
        if isinstance(value, pd.Interval):
            return {"interval": self.write([value.left, value.right, value.closed])}
        for tag, (types, writer, _) in _TEXTS.items():
            if isinstance(value, types):
                return {tag: writer(value)}
        raise DataError(f"A saved fit cannot hold {value!r}, of type {type(value).__name__}. Use text or numbers.")

    def read(self, form: Any) -> Any:
        if isinstance(form, list):
            return [self.read(item) for item in form]
        if not isinstance(form, dict):
            return form
        ((tag, content),) = form.items()
        if tag in _TEXTS:
            return _TEXTS[tag][2](content)
        readers: dict[str, Callable[[Any], Any]] = {
            "tuple": tuple,
            "mapping": dict,
            "array": self.arrays.__getitem__,
            "period": lambda fields: pd.Period(*fields),
            "interval": lambda fields: pd.Interval(*fields),
        }
        return readers[tag](self.read(content))

    def write_type(self, dtype: Any) -> Any:
        """A column's type: "text", pandas' name for it, or its categories."""
        if isinstance(dtype, pd.CategoricalDtype):
            return {"categories": self.write(dtype.categories.tolist()), "ordered": bool(dtype.ordered)}
        try:
            return "text" if dtype is str else str(pd.api.types.pandas_dtype(str(dtype)))
        except (TypeError, NotImplementedError):
            raise DataError(f"A saved fit cannot hold a column of type {dtype}. Convert it to a plain type.") from None

    def read_type(self, form: Any) -> Any:
        if isinstance(form, dict):
            return pd.CategoricalDtype(self.read(form["categories"]), form["ordered"])
        if form == "text":
            return str
        if isinstance(dtype := pd.api.types.pandas_dtype(str(form)), np.dtype) and dtype.kind not in "biufmMO":
            raise ValueError(f"no column is of type {form}")
        return dtype
