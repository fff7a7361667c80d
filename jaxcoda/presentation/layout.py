"""A table of coefficients as people read it: grouped by term, with aligned decimals and short p-values."""

import numpy as np
import pandas as pd

NO_MATH = "tex2jax_ignore mathjax_ignore"
"""The HTML classes that keep MathJax from reading a $ in a label as mathematics."""

FIGURE_SPACE = "\u2007"
"""As wide as a digit, and kept by HTML."""

LABELS, P_VALUES = ("term", "part"), ("p_value", "q_value")
_SCALED = ("estimate", "std_error", "conf_low", "conf_high")


def without_blank_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Errors, for one, are blank under a penalty."""
    return table.loc[:, table.notna().any() | (table.columns == "estimate")]


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text. Each term is named once, and has the decimals that its errors call for."""
    terms = table["term"].to_numpy()
    first = np.r_[True, terms[1:] != terms[:-1]][: len(terms)]
    gauge = table["std_error" if "std_error" in table else "estimate"].abs().replace([0, np.inf], np.nan)
    sizes = gauge.groupby(np.cumsum(first)).transform("median").fillna(0.1)
    decimals = (2 - np.floor(np.log10(sizes))).astype(int).tolist()
    shown = table.assign(term=np.where(first, terms, ""))
    for name in table.columns[table.dtypes == "float64"]:
        if name in P_VALUES:
            shown[name] = list(map(p_text, table[name]))
        else:
            places = decimals if name in _SCALED else [{"statistic": 2, "df": 1}.get(name, 3)] * len(table)
            cells = map(_number, table[name], places)
            shown[name] = pad_decimals([cell or "NaN" * (name == "estimate") for cell in cells])
    return shown


def as_text(table: pd.DataFrame) -> str:
    """A `readable` table with its labels on the left of their columns, and its numbers on the right."""
    columns = []
    for name, cells in table.items():
        cells = [str(name), *map(str, cells)]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if name in LABELS else cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def p_text(p: float) -> str:
    """A p-value to three decimals.

    >>> p_text(2.662e-111), p_text(0.0312)
    ('<0.001', '0.031')
    """
    return "" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def _number(value: float, decimals: int) -> str:
    if np.isnan(value):
        return ""
    return f"{value:z.{max(decimals, 0)}f}" if decimals <= 8 and abs(value) < 1e9 else f"{value:.3e}"


def pad_decimals(cells: list[str]) -> list[str]:
    """Numbers padded to one width, so that their points stand above one another.

    >>> pad_decimals(["-1.25*", "(10.5)", "3"])
    [' -1.25*', '(10.5) ', '  3    ']
    """
    halves = [cell.partition(".") for cell in cells]
    left, right = (max((len(half[i]) for half in halves), default=0) for i in (0, 2))
    return [whole.rjust(left) + (point + rest).ljust(right + bool(right)) for whole, point, rest in halves]


def cell(value: object) -> str:
    """A value as a table shows it."""
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.{4 + (abs(value) >= 1e3)}g}"
    return str(value)
