"""The closed set of operations that a saved fit may hold. Each only computes, in bounded time and memory."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

MAX_ITEMS, MAX_KNOTS, MAX_DEGREE, MAX_TEXT = 10_000, 1000, 100, 100_000
AFFINE = ("scale", "center", "standardize")
STATEFUL = (*AFFINE, "poly", "bs", "cr", "cs", "cc")
"""The transforms that remember the data fitted."""
_OPTIONS = {
    **dict.fromkeys(("axis", "level", "copy", "errors", "order", "subok", "casting", "ndmin"), r"'?\w+'?"),
    "dtype": r"(np\.|')?[A-Za-z]+(\d\d?|128)?(\[[\w, ]+\])?'?",
    "locale": r"None|'[\w.@-]+'",
    "kind": "None|'sort'",
    "flags": "0|2",
    "where": "True",
}
"""The keywords that any operation may be given, with the text that is safe: no type of a huge size, for one."""
_SLOW_PATTERN = re.compile(r"\)[*+{]|(?:[*+?{(][^*+?{(]*+){3}")
"""A repeated group, or three repeats and groups, with which a regular expression can take very long."""

Function = Callable[..., Any]


class Marked(NamedTuple):
    """What `C(...)` gives: values to be taken as a factor."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


class Operation(NamedTuple):
    """A function with the `parameters` that may be given: by position up to a `*`, and by name."""

    function: Function
    parameters: str

    def takes(self, call: ast.Call) -> bool:
        names = self.parameters.partition("*")[0].split()
        given = dict(zip(names, call.args, strict=False)) | {str(word.arg): word.value for word in call.keywords}
        known = {*self.parameters.split(), *_OPTIONS}
        if len(given) < len(call.args) + len(call.keywords) or not given.keys() <= known:
            return False
        regex = ast.unparse(given["regex"]) if "regex" in given else str(names[:2] == ["pat", "case"])
        if regex != "False" or "repl" in names:  # one pattern, written out: pandas takes lists and mappings too
            pattern = getattr(given.get("pat", given.get("to_replace")), "value", None)
            if not isinstance(pattern, str) or regex not in ("True", "False"):
                return False
            if regex == "True" and _SLOW_PATTERN.search(re.sub(r"\\.", "x", pattern)):
                return False
        return all(re.fullmatch(_OPTIONS[name], ast.unparse(given[name])) for name in given.keys() & _OPTIONS)


def _at_most(limit: int, what: str, size: Any) -> None:
    if size is not None and not abs(size) <= limit:
        raise ValueError(f"{what} is {size}, and the limit is {limit:,}")


def _elementwise(function: Function) -> Function:
    def checked(*args: Any, **keywords: Any) -> Any:
        shapes = [np.shape(value) for value in (*args, *(keywords[key] for key in keywords.keys() - _OPTIONS))]
        if math.prod(np.broadcast_shapes(*shapes)) > max(map(math.prod, shapes)):
            raise ValueError("its operands differ in shape")
        return function(*args, **keywords)

    return checked


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    count = len(condlist)
    chosen = _elementwise(lambda *items: np.select(items[:count], items[count:-1], items[-1]))
    return chosen(*condlist, *choicelist, default)


def _numeric(function: Function, bounded: Callable[[Function], Function] = _elementwise) -> Function:
    """Python's whole numbers, text and lists grow without bound under * or **, so those take machine numbers."""

    def machine(value: Any) -> Any:
        if isinstance(value, int | float | None):
            return value
        value = value if hasattr(value, "dtype") else np.asarray(value)
        return value if value.dtype.kind in "biufcmM" else value.astype(float)

    def checked(*args: Any, **keywords: Any) -> Any:
        if np.dtype(keywords.get("dtype")).hasobject:
            keywords["dtype"] = float
        operands = {key: machine(value) for key, value in keywords.items() if key not in _OPTIONS}
        return function(*map(machine, args), **keywords | operands)

    return bounded(checked)


def _contraction(function: Function) -> Function:
    """A product of vectors or matrices, which gives no more columns than a spline may have."""

    def checked(left: Any, right: Any, **keywords: Any) -> Any:
        shapes = np.shape(left), np.shape(right)
        _at_most(2, "the number of an operand's axes", max(map(len, shapes)))
        if len(shapes[0]) == len(shapes[1]) == 2 and function.__name__ != "vecdot":
            _at_most(MAX_DEGREE, "the number of columns", min(shapes[0][0], max(shapes[1])))
        return function(np.asarray(left), np.asarray(right), **keywords)

    return checked


def _times(left: Any, right: Any) -> Any:
    """The operator *, which repeats a list or text."""
    for items, count in ((left, right), (right, left)):
        texts = isinstance(items, pd.Series) and pd.api.types.infer_dtype(items) == "string"
        if isinstance(count, int) and (texts or isinstance(items, list | tuple | str)):
            size = max(map(len, items)) if texts else max(np.asarray(items).nbytes // 8, len(items))
            _at_most(MAX_ITEMS, "the length of a list or text", size * count)
            return items * count
    return _arithmetic(operator.mul)(left, right)


def _among(values: Any, items: Any) -> Any:
    """Row by row, whether a value equals any item of a list, each of which may be a column."""
    if not isinstance(items, list | tuple | set) or np.ndim(values) > 1:
        raise ValueError("`in` takes a list on its right, as in g in ['a', 'b']. For text, use g.str.contains('a')")
    return functools.reduce(operator.or_, (values == item for item in items), (values != values) & False)


def _connective(by_row: Function, plain: Function) -> Function:
    """`and` or `or`, which joins two columns of conditions row by row."""

    def joined(left: Any, right: Any) -> Any:
        return _elementwise(by_row)(left != 0, right != 0) if np.ndim(left) else plain(left, right)

    return joined


def _xor(left: Any, right: Any) -> Any:
    if any(np.asarray(value).dtype.kind == "f" for value in (left, right)):
        raise ValueError("^ joins two conditions. For a power write **, as in I(x**2)")
    return left ^ right


def _arithmetic(function: Function) -> Function:
    """An operator. Between two plain numbers it works in float64, and whole numbers stay whole while that is exact."""

    def checked(left: Any, right: Any) -> Any:
        if hasattr(left, "dtype") or hasattr(right, "dtype"):
            return _numeric(function)(left, right)
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise ValueError("text and lists cannot be formatted or divided")
        value = float(function(np.float64(left), np.float64(right)))
        whole = isinstance(left, int) and isinstance(right, int) and function is not operator.truediv
        return int(value) if whole and value.is_integer() and abs(value) <= 2**53 else value

    return checked


def _round(function: Function) -> Function:
    def checked(*args: Any, **keywords: Any) -> Any:
        for digits in (*args[1:], keywords.get("decimals"), keywords.get("ndigits")):
            _at_most(MAX_DEGREE, "the number of decimals", digits)
        return function(*args, **keywords)

    return checked


def _steps(function: Function) -> Function:
    def checked(start: float, stop: float | None = None, step: float = 1, *args: Any, **keywords: Any) -> Any:
        start, stop = (0, start) if stop is None else (start, stop)
        _at_most(MAX_ITEMS, "the length of a range", (float(stop) - float(start)) / float(step))
        return function(start, stop, step, *args, **keywords)

    return checked


def _list(items: Any) -> list[Any]:
    _at_most(MAX_ITEMS, "the length of a list", len(items))
    return list(items)


def _linspace(start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: Any = None) -> np.ndarray:
    _at_most(MAX_ITEMS, "the length of a range", num)
    return np.linspace(float(start), float(stop), num, endpoint, dtype=dtype)


def _replace(path: str, parameter: str) -> Function:
    """A method whose second `parameter` replaces text, so that each character could become that."""

    def checked(column: pd.Series, *args: Any, **keywords: Any) -> Any:
        if path == "str.replace" or keywords.get("regex"):
            longest, new = column.astype(str).str.len().max(), args[1] if args[1:] else keywords[parameter]
            _at_most(MAX_TEXT, "the length that a text could reach", np.nan_to_num(longest + 1) * len(str(new)))
        return _method(path)(column, *args, **keywords)

    return checked


def _method(path: str) -> Function:
    def call(column: Any, *args: Any, **keywords: Any) -> Any:
        if not isinstance(column, pd.Series | np.ndarray | np.generic):
            raise ValueError(f"{path} applies to a column")
        return operator.attrgetter(path)(column)(*args, **keywords)

    return call


class _Learned(dict[Any, Any]):
    """A transform's state, to which nothing can be added: it would be learned from the new rows."""

    def __init__(self, state: dict[Any, Any]) -> None:
        super().__init__({key: _Learned(item) if isinstance(item, dict) else item for key, item in state.items()})

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self or self[key] is not value:
            raise ValueError(f"what it learned from the rows fitted lacks {key!r}. Fit the model again")


def transform(name: str, x: Any, args: list[Any], keywords: dict[str, Any], state: dict[Any, Any], learn: bool) -> Any:
    """One of formulaic's `STATEFUL` transforms, which fills `state` only if it is to `learn`."""
    options = dict(zip(FUNCTIONS[name].parameters.split()[1:], args, strict=False)) | keywords
    _at_most(MAX_DEGREE, "its degree", options.get("degree"))
    for size in (options.get("df"), *(np.size(own.get("knots", ())) for own in (options, state))):
        _at_most(MAX_KNOTS, "its number of knots", size)
    if name not in AFFINE and (isinstance(x, dict) or np.shape(x)[1:] not in ((), (1,))):
        raise ValueError(f"{name} takes one number for each row")
    x = x if isinstance(x, dict) or np.asarray(x).dtype.kind in "biuf" else np.asarray(x, float)
    if name in AFFINE and not isinstance(x, dict):
        _elementwise(lambda *_: None)(x, *options.values(), *state.values())
    return TRANSFORMS[name](x, *args, **keywords, _state=state if learn else _Learned(state))


def _ufunc(function: np.ufunc) -> Operation:
    if function.signature:
        return Operation(_numeric(function, _contraction), "1 2")
    harmless = re.fullmatch(r"add|subtract|(not_)?equal|(less|greater|logical).*|m..imum", function.__name__)
    return Operation((_elementwise if harmless else _numeric)(function), " ".join("12"[: function.nin]))


def _table(make: Callable[[str], Function], entries: dict[str, str]) -> dict[str, Operation]:
    return {name: Operation(make(name), parameters) for names, parameters in entries.items() for name in names.split()}


def _misplaced(name: str) -> Function:
    """A function that is read from the formula's text where it belongs, and so is called only where it does not."""

    def refuse(*_: Any) -> None:
        place = "the left side, with two or three arguments" if name == "Surv" else "a term on the right side"
        raise ValueError(f"{name}(...) must stand alone as {place}")

    return refuse


def _formulaic(name: str) -> Function:
    return functools.reduce(getattr, name.split(".")[1:], TRANSFORMS[name.split(".")[0]])  # type: ignore[return-value]


_CONTRASTS = _table(
    _formulaic,
    {
        "Treatment": "reference",
        "contr.treatment contr.SAS": "base",
        "Sum contr.sum": "",
        "Helmert contr.helmert": "reverse scale",
        "Diff contr.diff": "backward",
        "Poly contr.poly": "scores",
        "contr.custom": "contrasts names",
    },
)
_UFUNCS = {name: f for name, f in vars(np).items() if isinstance(f, np.ufunc) and name[0] != "_"}
FUNCTIONS: dict[str, Operation] = {
    **{f"np.{name}": _ufunc(function) for name, function in _UFUNCS.items()},
    **{name: _ufunc(_UFUNCS[name]) for name in ("log", "log2", "log10", "exp", "exp2", "sqrt", "abs")},
    **_CONTRASTS,
    **_table(
        _formulaic,
        {
            "I center": "data",
            "scale": "data center scale ddof",
            "standardize": "data center rescale ddof",
            "poly": "data degree raw",
            "bs": "data df knots degree include_intercept lower_bound upper_bound extrapolation",
            "cr cs cc": "data df knots lower_bound upper_bound constraints * cyclic extrapolation",
            "np.array": "object dtype",
            "np.digitize": "x bins right",
            "np.interp": "x xp fp left right period",
            "np.isin": "element test_elements assume_unique invert",
            "np.sinc": "x",
        },
    ),
    **_table(_misplaced, {"Surv offset strata": "1 2 3 4 5 6 7 8"}),
    "C": Operation(Marked, "data contrasts levels spans_intercept"),
    "exp10": Operation(functools.partial(_arithmetic(operator.pow), 10.0), "x"),  # formulaic's own is x ** 10
    "pow": Operation(lambda base, exp: OPERATORS[ast.Pow](base, exp), "base exp"),
    "round": Operation(_round(round), "number ndigits"),
    "list": Operation(_list, "1"),
    "range": Operation(_steps(range), "1 2 3"),
    "np.arange": Operation(_steps(np.arange), "start stop step dtype"),
    "np.linspace": Operation(_linspace, "start stop num endpoint"),
    "np.round": Operation(_round(np.round), "a decimals"),
    "np.where": Operation(_elementwise(np.where), "1 2 3"),
    "np.select": Operation(_select, "condlist choicelist default"),
    "np.clip": Operation(_elementwise(np.clip), "a a_min a_max * min max"),
}
METHODS: dict[str, Operation] = {
    **_table(lambda name: _numeric(_method(name)), {"mul div truediv floordiv mod pow": "other level fill_value"}),
    **_table(
        lambda name: _elementwise(_method(name)),
        {
            "add sub eq ne lt le gt ge": "other level fill_value",
            "clip": "lower upper * min max",
            "where mask": "cond other",
            "between": "left right inclusive",
        },
    ),
    **_table(
        _method,
        {
            "abs str.lower str.upper str.len dt.total_seconds": "",
            "dt.day_name dt.month_name": "locale",
            "isin": "values",
            "astype": "dtype",
            "map": "func na_action * arg",
            "fillna": "value",
            "str.strip": "to_strip",
            "str.slice": "start stop step",
            "str.startswith str.endswith": "pat na",
            "str.contains": "pat case flags na regex",
            "dt.strftime": "date_format",
            "dt.to_period dt.round": "freq",
        },
    ),
    "round": Operation(_round(_method("round")), "decimals"),
    "str.replace": Operation(_replace("str.replace", "repl"), "pat repl n case flags regex"),
    "replace": Operation(_replace("replace", "value"), "to_replace value * regex"),
}
"""The methods of a column, which is their first argument."""
FIELDS = {
    *("dt.year", "dt.quarter", "dt.month", "dt.day", "dt.hour", "dt.minute", "dt.second", "dt.date", "dt.days"),
    *("dt.weekday", "dt.dayofweek", "dt.day_of_week", "dt.dayofyear", "dt.day_of_year"),
}
CONSTANTS: dict[str, Any] = {
    **{f"np.{name}": getattr(np, name) for name in ("pi", "e", "inf", "nan", "float64", "int64")},
    **{kind.__name__: kind for kind in (float, int, str, bool)},
    **{name: operation.function for name, operation in _CONTRASTS.items()},
}
OPERATORS: dict[type, Function] = {
    ast.Mult: _times,
    ast.MatMult: _ufunc(np.matmul).function,
    ast.LShift: _numeric(np.left_shift),
    ast.RShift: _numeric(np.right_shift),
    ast.BitXor: _elementwise(_xor),
    ast.And: _connective(operator.and_, lambda left, right: left and right),
    ast.Or: _connective(operator.or_, lambda left, right: left or right),
    ast.In: _among,
    ast.NotIn: lambda values, items: _among(values, items) ^ True,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Div: _arithmetic(operator.truediv),
    ast.Pow: _arithmetic(operator.pow),
    ast.FloorDiv: _arithmetic(operator.floordiv),
    ast.Mod: _arithmetic(operator.mod),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: np.logical_not,
    **{
        kind: _elementwise(getattr(operator, name))
        for kind, name in {
            ast.Add: "add",
            ast.Sub: "sub",
            ast.BitAnd: "and_",
            ast.BitOr: "or_",
            ast.Eq: "eq",
            ast.NotEq: "ne",
            ast.Lt: "lt",
            ast.LtE: "le",
            ast.Gt: "gt",
            ast.GtE: "ge",
        }.items()
    },
}
