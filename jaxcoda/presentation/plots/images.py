"""Tables as colored cells: the share-ratio elasticities in blocks, and any estimates by part."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colors

from jaxcoda.effects import ratios
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable
from jaxcoda.presentation.plots.style import DIVERGING, GRAY, INK, SEQUENTIAL, Figure, new_figure, plain, room

MOST_TICKS = 60
"""With more cells than this along a side, only blocks, or every few cells, are labeled."""


def estimates(
    table: pd.DataFrame, title: str, what: str, level: float | None, rows: str = "term", groups: Any = None
) -> Figure:
    """A table's estimates, `rows` by part. Given `groups`, each group's lines are divided by their largest."""
    if groups is not None:
        largest = table["estimate"].abs().replace(np.inf, 0).groupby(groups).transform("max")
        table = table.assign(estimate=table["estimate"] / largest.clip(lower=1e-300))
    figure, ax, key = _pivoted(table, rows, "part", title, what, level, numbers=groups is None)
    ax.set_xlabel(key, fontsize=9)
    return figure


def matrix(table: pd.DataFrame, name: str, title: str, what: str, level: float | None) -> Figure:
    """Own and cross effects. Colors follow the square root, since cross effects shrink as the parts grow in number."""
    figure, ax, key = _pivoted(table, "part", "term", title, what, level, roots=True)
    ax.set_xlabel(plain(f"Part whose {name} moves\n{key}".strip()), fontsize=9)
    ax.set_ylabel("Part whose share responds", fontsize=9)
    return figure


def _pivoted(
    table: pd.DataFrame, rows: str, columns: str, title: str, what: str, level: float | None, **options: bool
) -> tuple[Figure, Any, str]:
    """The image of a table, and what its marks mean."""
    (y, down), (x, across) = (pd.factorize(table[name]) for name in (rows, columns))
    cells, key = np.full((len(down), len(across)), np.nan), []
    cells[y, x] = table["estimate"]
    figure, ax = image(cells, list(down), list(across), title, what, **options)
    if level and table["conf_low"].notna().any() and max(cells.shape) <= MOST_TICKS:
        clear = ((table["conf_low"] > 0) | (table["conf_high"] < 0)).to_numpy()
        ax.scatter(x[clear] + 0.32, y[clear] - 0.28, s=9, color="white", edgecolors=INK, linewidths=0.5)
        key.append(f"A dot marks a {100 * level:g}% interval that excludes 0")
    return figure, ax, "\n".join(key + ["The darkest cells are infinite"] * bool(np.isinf(cells).any()))


def share_ratios(request: Request, variable: Variable, direction: Any) -> Figure:
    table, response = ratios.share_ratios(request, variable, direction), request.response
    title, xs = f"Share-ratio elasticities to {variable.name}", variable.columns
    if not response.compositional:
        cells = table.pivot(index="x_num", columns="x_den", values="estimate").reindex(index=xs, columns=xs)
        figure, ax = image(cells.to_numpy(), xs, xs, title, f"d {response.name} / d log ratio")
        ax.set(xlabel="denominator", ylabel="numerator")
        return figure
    ys = response.parts
    cells = np.full((len(xs) * (len(xs) - 1), len(ys) * (len(ys) - 1)), np.nan)
    cells[_place(table["x_num"], table["x_den"], xs), _place(table["y_num"], table["y_den"], ys)] = table["estimate"]
    sides = [[f"{num} / {den}" for den in parts for num in parts if num != den] for parts in (xs, ys)]
    blocked = [len(side) > MOST_TICKS for side in sides]
    rows, columns = ([f"/ {den}" for den in p] if b else s for p, s, b in zip((xs, ys), sides, blocked, strict=True))
    figure, ax = image(cells, rows, columns, title, "d log y ratio / d log x ratio")
    note = " (blocks by denominator; numerators in the same order)"
    ax.set_ylabel(plain(f"ratios of {variable.name}" + note * blocked[0], 70), fontsize=9)
    ax.set_xlabel("ratios of the response" + note * blocked[1], fontsize=9)
    for rule, parts in ((ax.axhline, xs), (ax.axvline, ys)):
        for block in range(1, len(parts)):
            rule(
                block * (len(parts) - 1) - 0.5,
                color=GRAY if any(blocked) else INK,
                linewidth=0.5 if any(blocked) else 1,
            )
    return figure


def _place(num: pd.Series, den: pd.Series, parts: Sequence[str]) -> np.ndarray:
    """Where each ratio lies along a side that is ordered by denominator."""
    top, bottom = (pd.Index(parts).get_indexer(side) for side in (num, den))
    return bottom * (len(parts) - 1) + top - (top > bottom)


def image(
    cells: np.ndarray,
    rows: Sequence[Any],
    columns: Sequence[Any],
    title: str,
    label: str,
    numbers: bool = True,
    roots: bool = False,
    sizes: bool = False,
) -> tuple[Figure, Any]:
    """Cells on a scale centered at 0, unless they are `sizes`. Each label covers an equal run of cells."""
    numbers = numbers and cells.shape[0] <= 30 and cells.shape[1] <= 12
    across, down = (0.62, 0.36) if numbers else (0.26, 0.24)
    width = max(across * min(len(columns), MOST_TICKS), 2.5) * (1.4 if cells.shape[1] > len(columns) else 1)
    height = max(down * min(len(rows), MOST_TICKS), 1.8) * (1.4 if cells.shape[0] > len(rows) else 1)
    figure = new_figure(width + room(rows) + 1.7, height + 0.8 * room(columns) + 1.1, title)
    ax, reach = figure.add_subplot(), float(np.abs(cells[np.isfinite(cells)]).max(initial=0)) or 1.0
    ends = reach * (1.3 if np.isinf(cells).any() else 1)
    powers = (lambda a: np.sign(a) * np.abs(a) ** 0.5, lambda a: a * np.abs(a))
    norm = colors.FuncNorm(powers, -ends, ends) if roots else colors.Normalize(-ends, ends)
    norm, shades = (colors.PowerNorm(0.5), f"{SEQUENTIAL}_r") if sizes else (norm, DIVERGING)
    drawn = ax.imshow(cells.clip(-ends, ends), cmap=shades, norm=norm, aspect="auto", interpolation="nearest")
    ax.set_facecolor("#cccccc")
    for axis, labels, size in ((ax.yaxis, rows, cells.shape[0]), (ax.xaxis, columns, cells.shape[1])):
        shown = range(0, len(labels), -(-len(labels) // MOST_TICKS))
        slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if axis is ax.xaxis else {}
        axis.set_ticks(
            (np.array(shown) + 0.5) * size / len(labels) - 0.5, [plain(labels[i]) for i in shown], fontsize=9, **slant
        )
    for y, x in np.argwhere(~np.isnan(cells) & numbers):
        text = f"{cells[y, x]:.2f}" if 0.1 <= reach < 100 else f"{cells[y, x]:.2g}"
        place = norm(cells[y, x].clip(-ends, ends))
        dark = place > 0.45 if sizes else abs(place - 0.5) > 0.3
        ax.text(x, y, text, ha="center", va="center", size=8, color="white" if dark else INK)
    bar = figure.colorbar(drawn, ax=ax, aspect=8 * height)
    bar.set_label(plain(label, int(14 * height)), fontsize=9)
    bar.ax.locator_params(nbins=10 if sizes else 5)
    bar.ax.tick_params(labelsize=9)
    return figure, ax
