"""A table of coefficients as people read it: grouped by term, with aligned decimals and short p-values."""

import numpy as np
import pandas as pd

_SCALED = ("estimate", "std_error", "conf_low", "conf_high")


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text. Each term is named once, and has the decimals that its errors call for."""
    terms = table["term"].to_numpy()
    first = np.r_[True, terms[1:] != terms[:-1]][: len(terms)]
    gauge = table["std_error" if "std_error" in table else "estimate"].abs().replace([0, np.inf], np.nan)
    sizes = gauge.groupby(np.cumsum(first)).transform("median").fillna(0.1)
    decimals = (2 - np.floor(np.log10(sizes))).astype(int).tolist()
    shown = table.assign(term=np.where(first, terms, ""))
    for name in table.columns[table.dtypes == "float64"]:
        if name in ("p_value", "q_value"):
            shown[name] = list(map(p_text, table[name]))
        else:
            places = decimals if name in _SCALED else [2 if name == "statistic" else 3] * len(table)
            shown[name] = _aligned(list(map(_number, table[name], places)))
    return shown


def as_text(table: pd.DataFrame) -> str:
    """A `readable` table with its labels on the left of their columns, and its numbers on the right."""
    columns = []
    for name, cells in table.items():
        cells = [str(name), *map(str, cells)]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if name in ("term", "part") else cell.rjust(width) for cell in cells])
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


def _aligned(cells: list[str]) -> list[str]:
    """Padded on the right, so that the points stand above one another."""
    after = [len(cell) - cell.index(".") if "." in cell else 0 for cell in cells]
    widest = max(after, default=0)
    return [cell + " " * (widest - own) for cell, own in zip(cells, after, strict=True)]
