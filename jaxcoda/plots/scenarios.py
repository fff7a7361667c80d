"""Paths: how a variable moves, and how the fitted response follows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mpltern  # noqa: F401  (importing it registers the ternary projection)
import numpy as np
import pandas as pd
from matplotlib.ticker import LogFormatter

from jaxcoda.effects import changes
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.plots.intervals import SAMPLE, caption
from jaxcoda.plots.style import (
    FAINT,
    GRAY,
    INK,
    SEQUENTIAL,
    Figure,
    dashes,
    legend,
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
        seen: The places of the rows fitted.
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
    table = changes.scenario(request, variable, h, direction, relative, normalize)
    table = table.drop_duplicates(["h", "part"]).sort_values("h", kind="stable")
    moved = (
        table.drop_duplicates("h").set_index("h").iloc[:, : len(variable.columns)].set_axis(variable.columns, axis=1)
    )
    if variable.compositional:
        logs = variable.direction(direction, normalize)
        here = request.rows.weights @ changes.along(variable, request.rows, logs, True)
        seen, position, start = changes.along(variable, variable.fitted, logs, True) - here, moved.index, 0.0
        moved = moved.div(moved.sum(axis=1), axis=0)
    else:
        seen, position = variable.values(variable.fitted)[:, 0], moved.iloc[:, 0]
        start = float(request.rows.weights @ variable.values(request.rows)[:, 0])
    logarithmic = relative and variable.source.kind == "column" and min(seen.min(), position.min()) > 0
    title = f"Change in {variable.name}{_heading(direction)}"
    return Course(request, variable, title, table, moved, np.asarray(position), start, seen, logarithmic)


def scenario(path: Course, stacked: bool) -> Figure:
    variable, response = path.variable, path.request.response
    if stacked and not response.compositional:
        raise DataError(f"Only shares can be stacked, and {response.name!r} is one number per row.")
    sides = [response.parts, *([variable.columns] if variable.compositional else [])]
    heights = [3.2 if len(parts) <= 12 else 4.0 for parts in sides]
    heights[1:] = [0.65 * height for height in heights[1:]]
    figure = new_figure(6.3 + max(map(_legend_room, sides)), sum(heights) + 0.9, path.title)
    axes = figure.subplots(len(sides), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    band = None if stacked else (path.response("conf_low"), path.response("conf_high"))
    _curves(axes[0], path.position, path.response(), response.parts, False, stacked, band)
    what = "fitted share" if response.compositional else f"fitted {response.name}"
    axes[0].set_ylabel(plain(what if stacked else caption(path.request, path.table, what), 36), fontsize=9)
    if variable.compositional:
        _curves(axes[1], path.position, path.moved, variable.columns, True, stacked)
        axes[1].set_ylabel(plain(f"share of {variable.name}", 26), fontsize=9)
    for ax in axes:
        _mark_data(ax, path)
    beyond = path.position.min() < path.seen.min() - 1e-9 or path.position.max() > path.seen.max() + 1e-9
    key = "Dashed: the start. Ticks: the data." + " Gray: beyond its range." * bool(beyond)
    name = "step h" if variable.compositional else variable.name
    axes[-1].set_xlabel(plain(f"{name}\n{key}"), fontsize=9)
    return figure


def simplex_path(path: Course, parts: Any) -> Figure:
    variable = path.variable
    if not variable.compositional:
        raise DataError(f"{variable.name!r} is not a composition, so it has no simplex path. Use plot.scenario.")
    _check_corners(parts, [variable.columns])
    edge, three = 8.0 + _legend_room(variable.columns), len(variable.columns) > 2
    figure = new_figure(edge + 5.7 * three, 4.9, path.title, layout="none")
    for i, stacked in enumerate((True, False)):
        ax = _axes(figure, 0.7 + 4 * i, 3.2)
        _curves(ax, path.position, path.moved, variable.columns, True, stacked, key=not stacked)
        _mark_data(ax, path)
        ax.set_xlabel("step h", fontsize=9)
        ax.set_ylabel("share", fontsize=9)
    if three:
        dots = _triangle(figure, edge + 0.6, path.moved, variable.values(variable.fitted), parts, True, variable.name)
        figure.colorbar(dots, cax=_axes(figure, edge + 4.8, 0.13), label="step h")
    figure.supxlabel("Dashed line and ring: the start. Ticks and gray dots: the data.", fontsize=9)
    return figure


def ternary(path: Course, parts: Any) -> Figure:
    variable, estimate = path.variable, path.request.estimate
    fitted = path.response()
    observed = estimate.sample.observed[:, [estimate.spec.response.parts.index(part) for part in fitted]]
    sides = [(path.moved, variable.values(variable.fitted), True, variable.name), (fitted, observed, False, "fitted")]
    if all(steps.shape[1] < 3 for steps, *_ in sides):
        raise DataError("A ternary diagram needs three parts, in the response or the variable. Use plot.scenario.")
    _check_corners(parts, [list(steps) for steps, *_ in sides])
    figure = new_figure(11, 4.9, path.title, layout="none")
    for i, (steps, data, covariate, name) in enumerate(sides):
        if steps.shape[1] >= 3:
            dots = _triangle(figure, 0.9 + 4.9 * i, steps, data, parts, covariate, name)
            continue
        ax = quiet(_axes(figure, 0.9 + 4.9 * i, 3.5))
        ax.plot(steps.index, steps.iloc[:, 0], color=GRAY, linewidth=0.8)
        ax.scatter(steps.index, steps.iloc[:, 0], c=steps.index, cmap=SEQUENTIAL, s=16, zorder=3)
        ax.set_xlabel("step h", fontsize=9)
        ax.set_ylabel(plain(steps.columns[0], 50), fontsize=9)
    figure.colorbar(dots, cax=_axes(figure, 10.1, 0.13), label="step h")
    figure.supxlabel("Gray: the data. Ring: the start.", fontsize=9)
    return figure


def _heading(direction: Any) -> str:
    if direction is None or isinstance(direction, str):
        return "" if direction is None else f" toward {direction}"
    entries = list(dict(direction).values()) if hasattr(direction, "items") else list(np.ravel(direction))
    if isinstance(entries[0], str):
        return f" toward {entries[0]}, away from {entries[1]}"
    return f" along ({listing((f'{entry:.3g}' for entry in entries), 6)})"


def _legend_room(parts: Sequence[str]) -> float:
    return 0 if len(parts) == 1 else (room(parts) + 0.6) * -(-len(parts) // 12)


def _curves(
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
        if len(parts) > 6 and values.mean().max() > 100 * values.mean().min() > 0:  # or the small parts merge with 0
            ax.set_yscale("log")
    if key and len(parts) > 1:
        legend(ax, handles, list(values), loc="upper left", bbox_to_anchor=(1, 1), ncols=-(-len(parts) // 12))
    quiet(ax)


def _mark_data(ax: Any, path: Course) -> None:
    low, high = min(path.position.min(), path.start), max(path.position.max(), path.start)
    if path.logarithmic:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter(LogFormatter())
        ax.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
    for beyond in ((low, path.seen.min()), (path.seen.max(), high)):
        if beyond[0] < beyond[1]:
            ax.axvspan(*beyond, color=GRAY, alpha=0.2, linewidth=0)
    ticks = np.quantile(path.seen, np.linspace(0, 1, min(len(path.seen), 300)), method="nearest")
    ax.vlines(ticks, 0, 0.025, transform=ax.get_xaxis_transform(), color=INK, alpha=0.4, linewidth=0.6)
    ax.axvline(path.start, color=INK, linestyle="--", linewidth=0.8)
    if low < high:
        ax.set_xlim(low, high)


def _check_corners(parts: Any, sides: Sequence[Sequence[str]]) -> None:
    if parts is None:
        return
    known = [part for side in sides for part in side]
    for part in [parts] if isinstance(parts, str) else parts:
        if part not in known:
            raise unknown("part", part, known)
    if any(len(set(side) & set(parts)) not in (0, 3) for side in sides):
        raise DataError(f"`parts` names three parts of each composition whose corners it sets, not: {listing(parts)}.")


def _axes(figure: Figure, left: float, width: float, projection: str | None = None) -> Any:
    """Axes placed in inches. Automatic layout lets the labels of a triangle, whose shape is fixed, collide."""
    across, down = figure.get_size_inches()
    return figure.add_axes((left / across, 0.95 / down, width / across, 3.0 / down), projection=projection)


def _triangle(
    figure: Figure, left: float, steps: pd.DataFrame, data: Any, parts: Any, covariate: bool, name: str
) -> Any:
    """The path and the data in a subcomposition: by default, of the three parts whose shares change most."""
    changed = (steps.max() - steps.min()).nlargest(3).index
    corners = [p for p in steps if p in parts] if parts is not None else []
    corners = corners or [part for part in steps if part in changed]
    ax = _axes(figure, left, 3.5, "ternary")
    cloud = data[:: -(-len(data) // SAMPLE), [list(steps).index(part) for part in corners]]
    ax.scatter(*cloud[cloud.any(axis=1)].T, s=5, color=GRAY, alpha=0.3, linewidths=0, rasterized=True)
    line = steps[corners].to_numpy()
    ax.plot(*line.T, color=INK, linewidth=0.8)
    dots = ax.scatter(*line.T, c=steps.index.to_numpy(), cmap=SEQUENTIAL, s=16, zorder=3)
    if 0 in steps.index:
        ax.scatter(*line[steps.index == 0].T, s=90, facecolors="none", edgecolors=INK, zorder=4)
    spots = ((0.5, 1.03, "bottom"), (0.03, -0.12, "top"), (0.97, -0.12, "top"))
    for axis, part, (x, y, side) in zip((ax.taxis, ax.laxis, ax.raxis), corners, spots, strict=True):
        ax.text(x, y, plain(part, 24), transform=ax.transAxes, ha="center", va=side, fontsize=9)
        axis.set_ticks([0.2, 0.4, 0.6, 0.8])
        axis.set_tick_params(labelsize=8, colors=GRAY)
    ax.grid(color=FAINT, linewidth=0.6)
    ax.set_axisbelow(True)
    what = name if covariate else "response"
    ax.set_title(plain(what + f" (3 of {steps.shape[1]} parts)" * (steps.shape[1] > 3), 40), fontsize=10, pad=26)
    return dots
