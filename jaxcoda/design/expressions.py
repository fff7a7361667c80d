"""Evaluating the expression of a factor on the host, with formulaic's transforms and their stored state."""

import ast
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval
from jaxtyping import Float

from jaxcoda.design.formula import ALIAS
from jaxcoda.errors import DataError

Variables = Mapping[str, Any]
"""By alias: a Series for a column or a total, and a (D, n) array for a composition or a by-part variable."""
Encoded = Float[np.ndarray, "c n"]


class Marked(NamedTuple):
    """What `C(...)` gives: values to be taken as a factor."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


NAMESPACE = {**TRANSFORMS, "sqrt": np.sqrt, "exp10": lambda x: 10.0**x, "C": Marked}
"""What a formula can call. Formulaic's own `exp10` is x ** 10."""
AFFINE = ("scale", "center", "standardize")
STATEFUL = (*AFFINE, "poly", "bs", "cr", "cs", "cc")
"""The transforms that remember the data fitted."""
_PLAIN = re.compile(rf"(log|sqrt|exp)\(({ALIAS.pattern})\)")
_TAKE_BOOLEANS = ("C", "where", "mask", "invert")


@functools.lru_cache(maxsize=256)
def stateful_calls(expression: str) -> list[tuple[str, str]]:
    """The text of each stateful transform's call and of its data, in the order in which they are written."""
    nodes = [node for node in ast.walk(ast.parse(expression, mode="eval")) if isinstance(node, ast.Call)]
    calls = sorted(nodes, key=lambda node: (node.lineno, node.col_offset))
    return [
        (ast.unparse(call), ast.unparse(call.args[0]))
        for call in calls
        if ast.unparse(call.func) in STATEFUL and call.args
    ]


def evaluate(expression: str, label: str, variables: Variables, state: dict[str, Any]) -> Any:
    """The value of an expression. Formulaic's transforms fill `state` on their first call, and read it later."""
    if expression in variables:
        return variables[expression]
    try:
        with np.errstate(all="ignore"):
            if (plain := _PLAIN.fullmatch(expression)) and variables[plain[2]].dtype == float:
                return NAMESPACE[plain[1]](variables[plain[2]].to_numpy())  # pandas and the parser cost far more
            used = {alias: variables[alias] for alias in ALIAS.findall(expression) if alias in variables}
            return stateful_eval(counted(expression, booleans(used)), NAMESPACE | used, None, state, None)
    except Exception as error:  # the expression is the user's own code, and may raise anything
        raise DataError(f"Cannot evaluate {label}: {ALIAS.sub('...', str(error)).rstrip('.')}.") from error


def booleans(variables: Variables) -> set[str]:
    return {alias for alias, values in variables.items() if values.dtype == bool}


def counted(expression: str, logical: Collection[str]) -> str:
    """The expression with its `logical` columns as 0 and 1 in arithmetic, where NumPy would take + for "or"."""
    if not logical:
        return expression
    tree = ast.parse(expression, mode="eval")
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.BinOp | ast.UnaryOp):
            arithmetic = not isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Invert)
        else:
            arithmetic = isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] not in _TAKE_BOOLEANS
        for operand in ast.iter_child_nodes(node) if arithmetic else ():
            if isinstance(operand, ast.Name) and operand.id in logical:
                operand.id += ".astype(float)"
    return ast.unparse(tree)


def as_columns(value: Any) -> Encoded:
    """The numbers of an evaluated expression, one column to a row of the result."""
    value = value.__wrapped__ if isinstance(value, FactorValues) else value
    if isinstance(value, dict):
        return np.array([np.asarray(column, float) for column in value.values()])
    return np.atleast_2d(np.asarray(value, float).T)
