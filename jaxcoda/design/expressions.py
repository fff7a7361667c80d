"""The value of a factor's expression on the host, by a walk over its syntax tree.

A node is either one of the closed set in `operations`, or the user's own code. `vet` keeps the second kind out of
saved fits, so that nothing from a file is ever run.
"""

import ast
import builtins
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS
from jaxtyping import Float

from jaxcoda.design.formula import ALIAS, PART, Names
from jaxcoda.design.operations import (
    CONSTANTS,
    FIELDS,
    FUNCTIONS,
    MAX_DEGREE,
    METHODS,
    OPERATORS,
    STATEFUL,
    Function,
    transform,
)
from jaxcoda.design.terms import Term
from jaxcoda.errors import DataError

Variables = Mapping[str, Any]
"""By alias: a Series for a column or a total, and a (D, n) array for a composition or a by-part variable."""
Encoded = Float[np.ndarray, "c n"]

_NAMESPACE = vars(builtins) | TRANSFORMS | {name: FUNCTIONS[name].function for name in ("sqrt", "exp10", "C")}
"""What the user's own code can name."""
_TAKE_BOOLEANS = ("C", "where", "mask", "invert")
_SUMS = ("add", "subtract", "sub", "negative")
FORMAT_1 = "format 1"
"""The key of a state which says that the sum of two conditions is their "or", and the negative of one its "not"."""
_COLLECTIONS: dict[type, type] = {ast.List: list, ast.Tuple: tuple, ast.Set: set}


class _Step(NamedTuple):
    """A known node: a function of its operands' values."""

    function: Function
    operands: Sequence[Any] = ()
    keywords: Sequence[ast.keyword] = ()


@functools.lru_cache(maxsize=256)
def parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


@functools.lru_cache(maxsize=256)
def stateful_calls(expression: str) -> list[tuple[str, str]]:
    """The text of each stateful transform's call and of its data, in the order in which they are written."""
    calls = [node for node in ast.walk(parsed(expression)) if isinstance(node, ast.Call) and _is_stateful(node)]
    calls.sort(key=lambda node: (node.lineno, node.col_offset))
    return [(ast.unparse(call), ast.unparse(call.args[0])) for call in calls]


def evaluate(expression: str, label: str, variables: Variables, state: dict[str, Any]) -> Any:
    """The value of an expression. A transform that has no entry in `state` learns one, and any other only reads it."""
    if expression in variables:
        return variables[expression]
    try:
        with np.errstate(all="ignore"):
            return _value(parsed(expression), variables, state)
    except Exception as error:  # NumPy, pandas and the user's own code may raise anything
        raise DataError(f"Cannot evaluate {label}: {ALIAS.sub('...', str(error)).rstrip('.')}.") from error


def vet(names: Names, terms: Sequence[Term]) -> None:
    """Refuse terms that hold anything but the closed set of operations. They are not evaluated."""
    for expression in dict.fromkeys(factor for term in terms for factor in term.factors if factor != PART):
        for node in _own_code(parsed(expression)):
            raise DataError(
                f"A saved fit cannot hold {names.show(expression)}, because it uses {names.show(ast.unparse(node))}. "
                "Opening a file runs no code, so its formula may call only the known transforms, NumPy's elementwise "
                "functions and simple methods of columns. Compute the term as a column first."
            )


def _own_code(node: ast.expr) -> Iterator[ast.expr]:
    if (step := _step(node)) is not None:
        for operand in (*step.operands, *(word.value for word in step.keywords)):
            yield from _own_code(operand)
    elif not (isinstance(node, ast.Name) and ALIAS.fullmatch(node.id)):
        yield node


def _step(node: ast.expr) -> _Step | None:
    """How a node of the closed set is computed. A variable and the user's own code have no step."""
    match node:
        case ast.Constant(value=int() as value) if abs(value) >= 2**63:
            return _Step(lambda: float(value))
        case ast.Constant(constant):
            return _Step(lambda: constant)
        case ast.Name() | ast.Attribute() if _dotted(node) in CONSTANTS:
            return _Step(lambda: CONSTANTS[_dotted(node)])
        case ast.Attribute() if (member := _member(node))[1] in FIELDS:
            return _Step(operator.attrgetter(member[1]), [member[0]])
        case ast.UnaryOp(op=op, operand=operand):
            return _Step(OPERATORS[type(op)], [operand])
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _Step(OPERATORS[type(op)], [left, right])
        case ast.Compare(left, ops, rights):
            return _Step(functools.partial(_chained, ops), [left, *rights])
        case ast.BoolOp(op, values):
            return _Step(lambda *items: functools.reduce(OPERATORS[type(op)], items), values)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return _Step(lambda *values: _COLLECTIONS[type(node)](values), items)
        case ast.Dict(keys, values) if all(keys):
            return _Step(lambda *items: dict(zip(items, items[len(keys) :], strict=False)), [*keys, *values])
        case ast.Slice(lower, upper, step):
            return _Step(slice, [bound or ast.Constant(None) for bound in (lower, upper, step)])
        case ast.Subscript(ast.Attribute(column, "str"), index):
            return _Step(lambda values, at: _item(values.str, at), [column, index])
        case ast.Subscript(column, index):
            return _Step(_item, [column, index])
        case ast.Call(func, args, keywords) if (known := FUNCTIONS.get(_dotted(func))) is not None:
            whole = _is_stateful(node) or _dotted(func) not in STATEFUL
            return _Step(known.function, args, keywords) if whole and known.takes(node) else None
        case ast.Call(ast.Attribute() as func, args, keywords) if (member := _member(func))[1] in METHODS:
            known = METHODS[member[1]]
            return _Step(known.function, [member[0], *args], keywords) if known.takes(node) else None
    return None


def _value(node: ast.expr, variables: Variables, state: dict[str, Any]) -> Any:
    if isinstance(node, ast.Name) and ALIAS.fullmatch(node.id):
        return variables[node.id]
    step = _step(node) or _own_step(node, variables, state)
    args = []
    for operand in step.operands:
        value = _value(operand, variables, state)
        counted = _counts(node, operand) if isinstance(operand, ast.Name) else _sums(node) and FORMAT_1 not in state
        args.append(value.astype(float) if counted and getattr(value, "dtype", None) == np.dtype(bool) else value)
    keywords = {str(word.arg): _value(word.value, variables, state) for word in step.keywords}
    if not (isinstance(node, ast.Call) and _is_stateful(node)):
        return step.function(*args, **keywords)
    learn = (call := ast.unparse(node)) not in state
    return transform(_dotted(node.func), args[0], args[1:], keywords, state.setdefault(call, {}), learn)


def _own_step(node: ast.expr, variables: Variables, state: dict[str, Any]) -> _Step:
    """The user's own code. The walk goes on below a call, so that the transforms there keep their state."""
    if isinstance(node, ast.Attribute):
        return _Step(operator.attrgetter(node.attr), [node.value])
    if isinstance(node, ast.Call):
        unpacks = any(isinstance(arg, ast.Starred) for arg in node.args) or not all(word.arg for word in node.keywords)
        if not unpacks:
            return _Step(_value(node.func, variables, state), node.args, node.keywords)
    return _Step(lambda: eval(ast.unparse(node), {**_NAMESPACE, **variables}))


def _counts(node: ast.expr, operand: ast.expr) -> bool:
    """Whether a boolean column is 0 and 1 here, as in arithmetic, where NumPy would take + for "or"."""
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        return not isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Invert)
    if isinstance(node, ast.Call) and operand in node.args:
        return getattr(node.func, "attr", _dotted(node.func)) not in _TAKE_BOOLEANS
    return False


def _sums(node: ast.expr) -> bool:
    """Whether a condition is 0 and 1 here. Elsewhere it stays one: the product of two is a condition too."""
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        return isinstance(node.op, ast.Add | ast.Sub | ast.UAdd | ast.USub)
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _SUMS


def _chained(comparisons: Sequence[ast.cmpop], *values: Any) -> Any:
    tests = (OPERATORS[type(op)](*values[i : i + 2]) for i, op in enumerate(comparisons))
    return functools.reduce(OPERATORS[ast.And], tests)


def _item(values: Any, index: Any) -> Any:
    items = index if isinstance(index, tuple) else (index,)
    if getattr(values, "ndim", 1) == len(items) == 2 and np.ndim(items[1]) == 1 and len(items[1]) <= MAX_DEGREE:
        items = items[:1]  # some columns of a matrix
    if not all(isinstance(item, int | str | slice) or item is ... for item in items):
        raise ValueError("an index is a whole number or a slice")
    return values[index]


def _is_stateful(call: ast.Call) -> bool:
    return _dotted(call.func) in STATEFUL and bool(call.args)


def _dotted(node: ast.expr) -> str:
    """A name such as `log` or `np.log`, or "" for any other node."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _member(node: ast.Attribute) -> tuple[ast.expr, str]:
    """The owner of an attribute, and its path from there, such as `clip` or `dt.year`."""
    if isinstance(node.value, ast.Attribute) and node.value.attr in ("str", "dt"):
        return node.value.value, f"{node.value.attr}.{node.attr}"
    return node.value, node.attr


def as_columns(value: Any) -> Encoded:
    """The numbers of an evaluated expression, one column to a row of the result."""
    value = value.__wrapped__ if isinstance(value, FactorValues) else value
    if isinstance(value, dict):
        return np.array([np.asarray(column, float) for column in value.values()])
    return np.atleast_2d(np.asarray(value, float).T)
