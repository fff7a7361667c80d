"""How a formula reads each column: the same way whatever its dtype, and in new rows as in the rows fitted."""

import ast
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_object_dtype

from jaxcoda.design.expressions import Variables
from jaxcoda.design.formula import Names, Source
from jaxcoda.design.frames import is_number, is_time, means_numbers, numbers
from jaxcoda.errors import DataError, in_rows, listing

_MARKED = re.compile(r"C\((_v\d+_)(,.*)?\)")
_TAKES_DATES = re.compile(r"""['"]|\.(dt|apply|map)\b""")


@dataclass(eq=False)
class Columns:
    """What was learned about the columns, by alias.

    Attributes:
        numeric: Those that are read as float64.
        logical: Those that are read as booleans.
        whole: Those of an integer type that stand alone in `C(...)`.
        inner: The dtype of each that stands inside an expression, where its type decides what the expression does.
        movable: The variables of any kind that were numbers, and not booleans, in the rows fitted.
        binary: Those of them that were only ever 0 or 1.
    """

    numeric: set[str] = field(default_factory=set)
    logical: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)
    inner: dict[str, Any] = field(default_factory=dict)
    movable: set[str] = field(default_factory=set)
    binary: set[str] = field(default_factory=set)

    def learn(self, names: Names, expressions: Sequence[str], cells: Callable[[Source], pd.Series]) -> None:
        """Decide from the expressions, and each variable's `cells` in the rows to be fitted."""
        compared = {}
        for expression in expressions:
            for alias, source in names.used(expression).items():
                if source.kind in ("column", "by_part"):
                    self._learn(alias, expression, column := cells(source))
                    if source.kind == "by_part" and isinstance(column.dtype, pd.CategoricalDtype):
                        self.inner[alias] = column.dtype  # the (D, n) array cannot hold the order of its categories
                    if alias != expression and _text_uses(expression).get(alias):
                        compared[alias] = expression
        for alias, expression in compared.items():
            if alias in self.numeric or alias in self.logical:
                raise DataError(
                    f"{names.show(expression)} compares {names.show(alias)!r} with text, but the formula reads that "
                    "column as a number or as True and False. Leave out the quotes."
                )

    def learn_values(self, names: Names, variables: Variables) -> None:
        """Note what effects need to know of the variables in the rows fitted."""
        for alias, source in names.sources.items():
            if source.kind != "absorbed" and variables[alias].dtype.kind in "iuf":
                self.movable.add(alias)
                values = np.asarray(variables[alias], float).ravel()
                if source.kind in ("column", "by_part") and _zero_or_one(values[:8]) and _zero_or_one(values):
                    self.binary.add(alias)

    def read(self, alias: str, column: pd.Series, source: Source) -> pd.Series:
        """The checked values of a column that has no missing cell, numbered from 0."""
        if alias in self.numeric:
            return pd.Series(numbers(column, f" If it is a factor, write C({source})."), copy=False)
        if alias not in self.logical:
            return (_as_fitted(column, self.inner[alias]) if alias in self.inner else column).reset_index(drop=True)
        values = numbers(column)
        if (odd := (values != 0) & (values != 1)).any() and alias in self.inner:
            raise _unlike(column[odd], "True or False")
        return pd.Series(values if odd.any() else values.astype(bool), copy=False)

    def as_labels(self, expression: str, variables: Variables) -> Variables:
        """The variables from which a factor learns its levels: `C(k)` names whole numbers alike beside `k:x`."""
        if (
            (marked := _MARKED.fullmatch(expression))
            and (alias := marked[1]) in self.whole
            and variables[alias].dtype == float
        ):
            return {**variables, alias: variables[alias].astype(np.int64)}
        return variables

    def _learn(self, alias: str, expression: str, column: pd.Series) -> None:
        marked = _MARKED.fullmatch(expression)
        if alias != expression and not marked:
            self.inner[alias] = _plain_dtype(column)
        if column.dtype.kind == "b" or (column.dtype == object and infer_dtype(column) == "boolean"):
            self.logical.add(alias)
        elif marked:
            self.whole |= {alias} if column.dtype.kind in "iu" else set()
        elif is_number(column):
            self.numeric.add(alias)
        elif is_time(column):
            if not _TAKES_DATES.search(expression):  # reading it as a number refuses it, with the remedy
                self.numeric.add(alias)
        elif alias not in _text_uses(expression) and means_numbers(column):
            self.numeric.add(alias)


def _zero_or_one(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


@functools.lru_cache(maxsize=256)
def _text_uses(expression: str) -> dict[str, bool]:
    """The names that an expression treats as text, each with whether it is compared with text."""
    uses: dict[str, bool] = {}
    for node in ast.walk(ast.parse(expression, mode="eval")):
        operands: list[Any] = []
        method = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Attribute) and node.attr == "str":
            operands = [node.value, ast.Constant("")]
        elif isinstance(node, ast.Compare | ast.BinOp):
            operands = list(ast.iter_child_nodes(node))
        elif isinstance(node, ast.Call):
            operands = [getattr(node.func, "value", None), *node.args]
        if any(map(_is_text, operands)):
            for name in (operand.id for operand in operands if isinstance(operand, ast.Name)):
                uses[name] = uses.get(name) or isinstance(node, ast.Compare) or method in ("isin", "eq", "ne")
    return uses


def _is_text(node: Any) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    if isinstance(node, ast.Lambda):
        return any(map(_is_text, ast.walk(node.body)))
    return any(map(_is_text, node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", ())))


def _plain_dtype(column: Any) -> Any:
    """The dtype, or `str` for text however it is stored."""
    if hasattr(getattr(column.dtype, "pyarrow_dtype", None), "ordered"):  # Arrow's form of a categorical
        return column.array.__arrow_array__().to_pandas().dtype
    return str if infer_dtype(column) == "string" else column.dtype


def _as_fitted(column: pd.Series, dtype: Any) -> pd.Series:
    """A column that is not read as numbers, in the type that it had in the rows fitted."""
    if dtype is str:
        if infer_dtype(cells := column.astype(object)) not in ("string", "empty"):
            raise _unlike(cells[[not isinstance(cell, str) for cell in cells]], "text")
        return cells
    if isinstance(dtype, pd.CategoricalDtype):
        return _as_categories(column, dtype)
    try:
        if len(column) and is_number(column) and not is_object_dtype(dtype):
            raise TypeError("a number is not a date")
        return column.astype(dtype)
    except (TypeError, ValueError) as error:
        raise _unlike(column, f"of type {dtype}") from error


def _as_categories(column: pd.Series, dtype: pd.CategoricalDtype) -> pd.Series:
    """An order cannot place a new value. Without one, it is a new category."""
    known, cells = dtype.categories, column.astype(object)
    if not is_number(pd.Series(known)):
        cells = _as_fitted(cells, _plain_dtype(known))
    elif not cells.isin(known).all():
        cells = pd.Series(numbers(column), column.index, object, column.name)
    codes = {level: code for code, level in enumerate(known)}
    found, distinct = pd.factorize(cells)
    if dtype.ordered and (unseen := np.array([cell not in codes for cell in distinct], bool)[found]).any():
        raise _unlike(cells[unseen], f"one of {listing(map(repr, known), 15)}")
    positions = np.array([codes.setdefault(cell, len(codes)) for cell in distinct], int)
    return pd.Series(pd.Categorical.from_codes(positions[found], pd.Index(list(codes)), dtype.ordered))


def _unlike(cells: pd.Series, fitted: str) -> DataError:
    return DataError(
        f"Column {cells.name!r} has {listing(map(repr, cells.astype(object).unique()))} {in_rows(cells.index)}, but "
        f"was {fitted} in the rows fitted. Give it in the same form."
    )
