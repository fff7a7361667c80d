"""The expressions that a saved fit may hold: those made only of known pieces, which can do nothing but compute."""

import ast
from collections.abc import Iterator

import numpy as np

from jaxcoda.design.expressions import STATEFUL
from jaxcoda.design.formula import ALIAS, PART, Names
from jaxcoda.errors import DataError

_CONTRASTS = {
    *("Treatment", "Poly", "Sum", "Helmert", "Diff"),
    *(f"contr.{name}" for name in ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")),
}
_FUNCTIONS = {
    *("C", "I", "log", "log2", "log10", "exp", "exp2", "exp10", "sqrt", "abs", "pow", "round", "range", "list"),
    *(f"np.{name}" for name, value in vars(np).items() if isinstance(value, np.ufunc) and not name.startswith("_")),
    *(f"np.{name}" for name in ("where", "select", "clip", "round", "digitize", "interp", "isin", "sinc")),
    *(f"np.{name}" for name in ("array", "arange", "linspace")),
    *STATEFUL,
    *_CONTRASTS,
}
_CONSTANTS = {"np.pi", "np.e", "np.inf", "np.nan", "float", "int", "str", "bool", "np.float64", "np.int64", *_CONTRASTS}
_METHODS = {
    *("abs", "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "round", "clip", "where", "mask"),
    *("eq", "ne", "lt", "le", "gt", "ge", "between", "isin", "astype", "map", "replace", "fillna"),
    *("lower", "upper", "strip", "len", "slice", "startswith", "endswith", "contains"),
    *("day_name", "month_name", "strftime", "to_period", "total_seconds"),
}
_ATTRIBUTES = {
    *("str", "dt", "year", "quarter", "month", "day", "hour", "minute", "second", "date", "days"),
    *("weekday", "dayofweek", "day_of_week", "dayofyear", "day_of_year"),
}
_STRUCTURE = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Slice)


def vet(expression: str, names: Names) -> None:
    """Refuse an expression, in the aliases of `names`, that could do anything but compute. It is not evaluated."""
    # Formulaic rewrites what stands between backticks, so it would run another tree than the one checked here.
    unknown = "`" if "`" in expression else next(_unknown(ast.parse(expression, mode="eval").body), None)
    if unknown is not None:
        raise DataError(
            f"A saved fit cannot hold {names.show(expression)}, because it uses {names.show(unknown)}. Opening a file "
            "runs no code, so its formula may call only the known transforms, NumPy's elementwise functions and simple "
            "methods of columns. Compute the term as a column first."
        )


def _unknown(node: ast.expr) -> Iterator[str]:
    """The text of each piece of a value that is not known to be harmless."""
    text = ast.unparse(node)
    if isinstance(node, ast.Constant) or ALIAS.fullmatch(text) or text == PART or text in _CONSTANTS:
        return
    if isinstance(node, ast.Call):
        yield from _unknown_call(node)
    elif isinstance(node, ast.Attribute) and node.attr in _ATTRIBUTES and _reads_column(node.value):
        yield from _unknown(node.value)
    elif isinstance(node, _STRUCTURE) or (isinstance(node, ast.Subscript) and _reads_column(node.value)):
        for child in ast.iter_child_nodes(node):
            yield from _unknown(child) if isinstance(child, ast.expr) else ()
    else:
        yield text


def _unknown_call(call: ast.Call) -> Iterator[str]:
    name, text, method = ast.unparse(call.func), ast.unparse(call), call.func
    if isinstance(method, ast.Attribute) and method.attr in _METHODS and _reads_column(method.value):
        yield from _unknown(method.value)
    elif name not in _FUNCTIONS:
        yield name
    # Formulaic pastes the text of a stateful call between double quotes into the code that it runs.
    if name in STATEFUL and (not call.args or '"' in text or "\\" in text):
        yield text
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg.startswith("_") or keyword.arg in ("out", "inplace"):
            yield ast.unparse(keyword)
    for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
        yield from _unknown(argument)


def _reads_column(node: ast.expr) -> bool:
    return any(isinstance(child, ast.Name) and ALIAS.fullmatch(child.id) for child in ast.walk(node))
