"""The types of the values in `fit.json`, which are checked before any is used.

A schema is a type, a literal value, a tuple of alternatives, `[item]` for a list, or an object whose key `...` stands
for all the keys that it does not name. Its first key must be there; any other is left to the reader that needs it.
"""

from typing import Any

from jaxcoda.estimation.vcov import VCOVS

_TEXT, _NUMBER = (str, None), (int, float, {"float": str})
_BLOCK = {
    "term": str,
    "factors": [{"expression": str, "reduced": bool}],
    "scale": float,
    "columns": [int],
    "kept": [int],
}
_DESIGN = {
    "variables": [
        {
            "alias": str,
            "kind": ("column", "composition", "total", "by_part", "absorbed"),
            "name": str,
            "columns": [_TEXT],
            "read": [str],
        }
    ],
    "factors": [
        {
            "expression": str,
            "label": str,
            "kind": ("numeric", "categorical", "composition"),
            "spans": bool,
            "two_valued": bool,
            "levels": list,
        }
    ],
    "blocks": [_BLOCK],
    "empty": [_BLOCK],
    "offsets": [str],
    "columns": [str],
    "sides": [[int]],
    "by_part": (None, {"blocks": [_BLOCK], "columns": [str], "each": [bool]}),
    "absorbed": [{"label": str, "variables": [str], "levels": list}],
}
_SPECIFICATION = {
    "formula": str,
    "format_1": bool,
    "method": (None, {"at_limit": bool, "precision": str, "nests": (None, {"between": _TEXT, "groups": [list]})}),
    "parts": {...: (str, [str])},
    "response": {
        "name": str,
        "parts": [str],
        "compositional": bool,
        "one_hot": bool,
        "columns": [str],
        "censored": bool,
        "strata": [str],
    },
    "weights": _TEXT,
    "cluster": [str],
    "strata": _TEXT,
    "frequencies": _TEXT,
    "line_cluster": [str],
    "restricted": bool,
    "taken": [str],
    "long": (None, {"row": [str], "part": str, "outside": bool}),
    "table": [str],
    "by_part": {...: [_TEXT]},
    "zeros": {...: {"count": int, "totals": [float], "below_limit": {"draws": int, "seed": int, "censored": str}}},
    "design": _DESIGN,
    "precision": (None, _DESIGN),
    "total": (None, _DESIGN),
}
_ERRORS = {
    "covariance": (None, {"rank": int, "df": float, "freedoms": [dict], "levels": [{"count": int, "width": int}]}),
    "errors_from_rows": bool,
    "bootstrap": (None, {"seed": int, "kind": str}),
}
_ROWS = (None, {"columns": [{"name": str}], "blanks": str})
_LINES = {
    "formula": str,
    "response": str,
    "nests": _TEXT,
    "row": [str],
    "part": str,
    "outside": bool,
    "specification": (None, _SPECIFICATION),
    "rows": _ROWS,
}
_FIT = {
    "specification": _SPECIFICATION,
    "objective": _NUMBER,
    "converged": bool,
    "steps": int,
    "columns": int,
    "parameters": int,
    "max_steps": (None, int),
    "vcov": (*VCOVS, "newey-west", "none"),
    "penalty": (None, {"strength": float}),
    "notices": [str],
    "measures": {
        "nobs": int,
        "llf": (None, _NUMBER),
        "parameters": int,
        "geometry": str,
        "events": (None, int),
        ...: _NUMBER,
    },
    "facts": {"Rows": str, ...: str},
    "reading": {
        "texts": [str],
        "marks": [str],
        "missing": [str],
        "percent": [str],
        "pooled": [str],
        "available": (None, "nonzero", "nonblank"),
        "decimal": _TEXT,
        "encoding": _TEXT,
        "below_limit": (None, _NUMBER),
    },
    "why_no_errors": _TEXT,
    **_ERRORS,
    "optimum": {"correction": ("pairwise", "analytic"), **_ERRORS},
    "anchored": bool,
    "lines": (None, _LINES),
    "rows": _ROWS,
}


def check_types(form: Any) -> None:
    if (place := _misfit(form, _FIT)) is not None:
        raise TypeError(f"fit.json{place} is incomplete or of the wrong type")


def _misfit(value: Any, schema: Any) -> str | None:
    """The path to the first value that does not fit."""
    if isinstance(schema, tuple):
        places = [_misfit(value, option) for option in schema]
        return None if None in places else max(map(str, places), key=len)
    if isinstance(schema, list | dict) and type(value) is type(schema):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            own = schema[0] if isinstance(schema, list) else schema.get(key, schema.get(..., object))
            if (place := _misfit(item, own)) is not None:
                return f"/{key}{place}"
        return None if isinstance(schema, list) or next(iter(schema)) in (..., *value) else ""
    if isinstance(schema, type):
        return None if isinstance(value, int | float if schema is float else schema) else ""
    return None if value == schema else ""
