"""Paths on ternary diagrams."""

from collections.abc import Sequence
from typing import Any

import mpltern  # noqa: F401  (importing it registers the ternary projection)
import numpy as np
import pandas as pd

from jaxcoda.effects.variables import Variable
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.presentation.plots.intervals import SAMPLE
from jaxcoda.presentation.plots.scenarios import Course, curves, legend_room, mark_data
from jaxcoda.presentation.plots.style import (
    FAINT,
    GRAY,
    INK,
    SEQUENTIAL,
    Figure,
    new_figure,
    plain,
    quiet,
)


def simplex_path(path: Course, parts: Any) -> Figure:
    variable = path.variable
    if not variable.compositional:
        raise DataError(f"{variable.name!r} is not a composition, so it has no simplex path. Use plot.scenario.")
    _check_corners(parts, [variable.columns])
    edge, three = 8.0 + legend_room(variable.columns), len(variable.columns) > 2
    figure = new_figure(edge + 5.7 * three, 4.9, path.title, layout="none")
    for i, stacked in enumerate((True, False)):
        ax = _axes(figure, 0.7 + 4 * i, 3.2)
        curves(ax, path.position, path.moved, variable.columns, True, stacked, key=not stacked)
        mark_data(ax, path)
        ax.set_xlabel("step h", fontsize=9)
        ax.set_ylabel("share", fontsize=9)
    if three:
        dots = _triangle(figure, edge + 0.6, path.moved, _data(variable), parts, True, variable.name)
        figure.colorbar(dots, cax=_axes(figure, edge + 4.8, 0.13), label="step h")
    figure.supxlabel("Dashed line and ring: the start. Ticks and gray dots: the data.", fontsize=9)
    return figure


def ternary(path: Course, parts: Any) -> Figure:
    variable, estimate = path.variable, path.request.estimate
    fitted = path.response()
    columns = [estimate.spec.response.parts.index(part) for part in fitted]
    observed = estimate.require_sample().observed[:, columns] if variable.sampled else None
    sides = [(path.moved, _data(variable), True, variable.name), (fitted, observed, False, "fitted")]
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


def _data(variable: Variable) -> np.ndarray | None:
    return variable.values(variable.fitted) if variable.sampled else None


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
    if data is not None:
        cloud = data[:: -(-len(data) // SAMPLE), [list(steps).index(part) for part in corners]]
        ax.scatter(*cloud[cloud.any(axis=1)].T, s=5, color=GRAY, alpha=0.3, linewidths=0, rasterized=True)
    line = steps[corners].to_numpy()
    ax.plot(*line.T, color=INK, linewidth=0.8)
    dots = ax.scatter(*line.T, c=steps.index.to_numpy(), cmap=SEQUENTIAL, s=16, zorder=3)
    if 0 in steps.index:
        ax.scatter(*line[steps.index == 0].T, s=90, facecolors="none", edgecolors=INK, zorder=4)
    name_corners(ax, corners)
    what = name if covariate else "response"
    ax.set_title(plain(what + f" (3 of {steps.shape[1]} parts)" * (steps.shape[1] > 3), 40), fontsize=10, pad=26)
    return dots


def name_corners(ax: Any, corners: Sequence[str]) -> None:
    """Give a triangle its three parts, its ticks and its grid."""
    spots = ((0.5, 1.03, "bottom"), (0.03, -0.12, "top"), (0.97, -0.12, "top"))
    for axis, part, (x, y, side) in zip((ax.taxis, ax.laxis, ax.raxis), corners, spots, strict=True):
        ax.text(x, y, plain(part, 24), transform=ax.transAxes, ha="center", va=side, fontsize=9)
        axis.set_ticks([0.2, 0.4, 0.6, 0.8])
        axis.set_tick_params(labelsize=8, colors=GRAY)
    ax.grid(color=FAINT, linewidth=0.6)
    ax.set_axisbelow(True)
