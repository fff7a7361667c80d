"""Paths: how a variable moves, and how the fitted response follows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.effects import changes
from jaxcoda.effects.reallocation import reallocate
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable, check_numbers, mean
from jaxcoda.errors import DataError, listing
from jaxcoda.presentation.plots.images import MOST_TICKS
from jaxcoda.presentation.plots.intervals import caption
from jaxcoda.presentation.plots.outcomes import ratio_axis
from jaxcoda.presentation.plots.style import (
    GRAY,
    INK,
    Figure,
    dashes,
    legend,
    log_axis,
    new_figure,
    palette,
    plain,
    quiet,
    room,
)


@dataclass(frozen=True, eq=False)
class Course:
    """A scenario laid out for drawing. Frames have a line for each step `h`, in order.

    Attributes:
        table: The scenario's table.
        moved: The variable's columns; for a composition, closed.
        position: Each step's place on the horizontal axis: h for a composition, else the variable's value.
        start: The place of h = 0.
        seen: The places of the rows fitted; empty if the fit has none.
    """

    request: Request
    variable: Variable
    title: str
    table: pd.DataFrame
    moved: pd.DataFrame
    position: np.ndarray
    start: float
    seen: np.ndarray
    logarithmic: bool

    def response(self, column: str = "estimate") -> pd.DataFrame:
        wide = self.table.pivot(index="h", columns="part", values=column)
        return wide[list(self.table["part"].unique())]


def course(request: Request, variable: Variable, h: Any, direction: Any, relative: bool, normalize: bool) -> Course:
    """A scalar variable's axis shows its value, so every row is set to that value."""
    variable = variable.only(direction)
    table = changes.scenario(request, variable, h, direction, relative, normalize, common=not variable.compositional)
    table = table.drop_duplicates(["h", "part"]).sort_values("h", kind="stable")
    moved = (
        table.drop_duplicates("h").set_index("h").iloc[:, : len(variable.columns)].set_axis(variable.columns, axis=1)
    )
    logs, seen = variable.direction(direction, normalize), np.zeros(0)
    logarithmic = relative and variable.source.kind in ("column", "by_part")
    here = float(mean(request.rows, changes.along(variable, request.rows, logs, relative)))
    if variable.sampled:
        seen = changes.along(variable, variable.fitted, logs, False)[variable.offered(variable.fitted)]
    if variable.compositional:
        seen, position, start = seen - here, moved.index, 0.0
        moved = moved.div(moved.sum(axis=1), axis=0)
    else:
        position, start = moved.iloc[:, 0], np.exp(here) if logarithmic else here
    logarithmic = logarithmic and bool((seen > 0).all())
    whole = request.response.parts
    title = f"Change in {_subject(variable)}{_heading(direction) * variable.compositional}"
    title += f" ({len(request.parts)} of {len(whole):,} parts shown)" * (len(request.parts) < len(whole))
    return Course(request, variable, title, table, moved, np.asarray(position), start, seen, logarithmic)


def scenario(path: Course, stacked: bool) -> Figure:
    variable, response = path.variable, path.request.response
    several = len(path.request.rows.frame) > 1
    if stacked and not response.compositional:
        raise DataError(f"Only shares can be stacked, and {response.name!r} is one number per row.")
    sides = [list(path.request.parts), *([variable.columns] if variable.compositional else [])]
    heights = [3.2 if len(parts) <= 12 else 4.0 for parts in sides]
    heights[1:] = [0.65 * height for height in heights[1:]]
    figure = new_figure(6.3 + max(map(legend_room, sides)), sum(heights) + 0.9, path.title)
    axes = figure.subplots(len(sides), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    band = None if stacked else (path.response("conf_low"), path.response("conf_high"))
    curves(axes[0], path.position, path.response(), sides[0], False, stacked, band)
    what = "fitted share" if response.compositional else f"fitted {response.name}"
    if path.request.ratio:
        what = path.request.measure
        axes[0].axhline(1, color=GRAY, linewidth=0.8)
        ratio_axis(axes[0])
    axes[0].set_ylabel(plain(what if stacked else caption(path.request, path.table, what), 36), fontsize=9)
    if variable.compositional:
        curves(axes[1], path.position, path.moved, variable.columns, True, stacked)
        axes[1].set_ylabel(plain(f"{'mean ' * several}share of {variable.name}", 26), fontsize=9)
    for ax in axes:
        mark_data(ax, path)
    key = (
        "Dashed: the start." + " Ticks: the data." * variable.sampled + " Gray: beyond its range." * bool(_beyond(path))
    )
    name = "step h" if variable.compositional else _subject(variable) + ", set to this value in every row" * several
    axes[-1].set_xlabel(plain(f"{name}\n{key}"), fontsize=9)
    return figure


def reallocation(request: Request, variable: Variable, amount: Any, source: Any, target: Any) -> Figure:
    table = reallocate(request, variable, check_numbers("amount", amount), source, target)
    table, parts = table.drop_duplicates(["amount", "part"]), list(request.parts)

    def wide(column: str) -> pd.DataFrame:
        values = table.pivot(index="amount", columns="part", values=column)[list(table["part"].unique())]
        values.loc[0.0] = 0 * values.iloc[0]  # moving nothing changes nothing, and has a band only if the rest do
        return values.sort_index()

    giver, taker = ("the other parts" if part is None else part for part in (source, target))
    figure = new_figure(6.3 + legend_room(parts), 4.1, f"Reallocation within {variable.name}")
    ax, changes = figure.add_subplot(), wide("estimate")
    ax.axhline(0, color=GRAY, linewidth=0.8)
    curves(ax, changes.index.to_numpy(), changes, parts, False, False, (wide("conf_low"), wide("conf_high")))
    what = "change in fitted share" if request.response.compositional else request.measure
    ax.set_ylabel(plain(caption(request, table, what), 40), fontsize=9)
    ax.set_xlabel(plain(f"amount moved from {giver} to {taker}", 80), fontsize=9)
    return figure


def _subject(variable: Variable) -> str:
    return variable.name if variable.mover is None else f"{variable.name} of {variable.source.parts[variable.mover]}"


def _heading(direction: Any) -> str:
    if direction is None or isinstance(direction, str):
        return "" if direction is None else f" toward {direction}"
    entries = list(dict(direction).values()) if hasattr(direction, "items") else list(np.ravel(direction))
    if isinstance(entries[0], str):
        return f" toward {entries[0]}, away from {entries[1]}"
    return f" along ({listing((f'{entry:.3g}' for entry in entries), 6)})"


def legend_room(parts: Sequence[str]) -> float:
    return 0 if not 1 < len(parts) <= MOST_TICKS else (room(parts) + 0.6) * -(-len(parts) // 12)


def curves(
    ax: Any,
    x: np.ndarray,
    values: pd.DataFrame,
    parts: Sequence[str],
    covariate: bool,
    stacked: bool,
    band: tuple[pd.DataFrame, pd.DataFrame] | None = None,
    key: bool = True,
) -> None:
    """A line or an area for each column. `parts` are all the parts, which fix the colors."""
    colors, styles = palette(parts, covariate), dashes(parts)
    if stacked:
        closed = values.div(values.sum(axis=1), axis=0).to_numpy().T
        handles = ax.stackplot(x, closed, colors=[colors[part] for part in values], edgecolor="white", linewidth=0.3)
        ax.set_ylim(0, 1)
    else:
        marker = "o" if len(x) <= 12 else None
        handles = [ax.plot(x, values[p], color=colors[p], linestyle=styles[p], marker=marker, ms=3)[0] for p in values]
        for part in values:
            if band is not None and band[0][part].notna().any():
                ax.fill_between(x, band[0][part], band[1][part], color=colors[part], alpha=0.18, linewidth=0)
        means = values.mean()
        if len(parts) > 6 and means.max() > 100 * means.min() and (values > 0).all(axis=None):
            ax.set_yscale("log")  # or the small parts merge with 0
    if key and legend_room(parts):
        legend(ax, handles, list(values), loc="upper left", bbox_to_anchor=(1, 1), ncols=-(-len(parts) // 12))
    quiet(ax)


def mark_data(ax: Any, path: Course) -> None:
    low, high = min(path.position.min(), path.start), max(path.position.max(), path.start)
    if path.logarithmic:
        log_axis(ax, low, high)
    for span in _beyond(path):
        ax.axvspan(*span, color=GRAY, alpha=0.2, linewidth=0)
    if len(path.seen):
        ticks = np.quantile(path.seen, np.linspace(0, 1, min(len(path.seen), 300)), method="nearest")
        ax.vlines(ticks, 0, 0.025, transform=ax.get_xaxis_transform(), color=INK, alpha=0.4, linewidth=0.6)
    ax.axvline(path.start, color=INK, linestyle="--", linewidth=0.8)
    if low < high:
        ax.set_xlim(low, high)


def _beyond(path: Course) -> list[tuple[float, float]]:
    """The stretches of the path that lie outside the data's range, by more than rounding."""
    if not len(path.seen):
        return []
    low, high = min(path.position.min(), path.start), max(path.position.max(), path.start)
    return [(a, b) for a, b in ((low, path.seen.min()), (path.seen.max(), high)) if b - a > 1e-9 * (high - low)]
