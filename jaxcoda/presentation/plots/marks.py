"""Estimates as dots with intervals, in panels: down a list of labels, or along a numeric axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from jaxcoda.presentation.plots.style import FAINT, GRAY, INK, Figure, grid_shape, new_figure, plain, quiet, room


def forest(
    table: pd.DataFrame,
    colors: Mapping[Any, str],
    title: str,
    label: str,
    *,
    panels: str = "term",
    lines: str = "part",
    by_row: pd.DataFrame | None = None,
    shared: bool = True,
    below: str | None = None,
) -> Figure:
    """A dot and an interval for each line of a table, over the spread of any values `by_row`.

    `shared` gives the panels one scale. `below` labels a further line, which the caller fills.
    """
    facets = dict(list(table.groupby(panels, sort=False)))
    ticks = [[*own[lines], *([below] if below else [])] for own in facets.values()]
    (rows, columns), longest = grid_shape(len(facets)), max(map(len, ticks))
    alike, pitch = all(own == ticks[0] for own in ticks), 0.3 if longest <= 12 else 0.17
    width = max(columns * min(max(2.3, room(list(facets))), 3.4), 4.5) + 0.4
    width += room(list(table[lines])) * (1 if alike else columns)
    figure = new_figure(width, rows * (pitch * longest + 0.85) + 0.75, title)
    spreads = {} if by_row is None else dict(list(by_row.groupby([panels, lines], sort=False)["estimate"]))
    for i, (facet, own) in enumerate(facets.items()):
        ax = figure.add_subplot(rows, columns, i + 1, sharex=figure.axes[0] if shared and i else None)
        shades = [colors.get(key, INK) for key in own["term" if lines == "term" else "part"]]
        for position, (entry, shade) in enumerate(zip(own[lines], shades, strict=True)):
            if (facet, entry) in spreads:
                spread(ax, spreads[facet, entry].to_numpy(), position, shade)
        listed(ax, own, [tick if i % columns == 0 or not alike else "" for tick in ticks[i]], shades, 90 * pitch)
        if len(facets) > 1 or not title.endswith(f" {facet}"):
            ax.set_title(plain(facet, 40 if columns > 1 else 55), fontsize=10)
    figure.supxlabel(plain(label + infinity_note(table), int(width * 13)), fontsize=9)
    return figure


def series(table: pd.DataFrame, base: float, colors: Mapping[Any, str], title: str, label: str, name: str) -> Figure:
    """A panel for each part, with its estimates against the numeric `level`, and 0 at the `base` level."""
    facets = dict(list(table.groupby("part", sort=False)))
    rows, columns = grid_shape(len(facets))
    figure = new_figure(max(3.1 * columns, 6), 2.3 * rows + 1.3, title)
    for i, (part, own) in enumerate(facets.items()):
        ax, x = quiet(figure.add_subplot(rows, columns, i + 1)), own["level"].to_numpy(float)
        color = colors.get(part, INK)
        dots(ax, own, x, [color] * len(own), 18, upright=True)
        ax.scatter([base], [0], s=24, facecolors="white", edgecolors=color, zorder=3)
        if (before := [level for level in (*x, base) if level < 0]) and x.max() >= 0:
            ax.axvline(max(before) / 2, color=GRAY, linewidth=0.8, linestyle="--")
        ax.locator_params(nbins=6)
        ax.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
        ax.ticklabel_format(axis="x", useOffset=False)
        ax.set_title(plain(part, 34), fontsize=10)
    figure.supxlabel(plain(f"{name} (the ring is the base level, {base:.15g}){infinity_note(table)}", 90), fontsize=9)
    figure.supylabel(plain(label, 30 * rows + 10), fontsize=9)
    return figure


def listed(ax: Any, table: pd.DataFrame, ticks: Sequence[Any], shades: Sequence[str], size: float) -> None:
    """A table's lines from the top down, beside their `ticks`."""
    dots(quiet(ax), table, np.arange(len(table)), shades, size)
    ax.set_yticks(range(len(ticks)), [plain(tick) for tick in ticks])
    ax.set_ylim(len(ticks) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=4)
    ax.ticklabel_format(axis="x", scilimits=(-3, 4))
    ax.grid(axis="y", color=FAINT, linewidth=0.6)
    ax.set_axisbelow(True)


def dots(
    ax: Any, table: pd.DataFrame, places: np.ndarray, shades: Sequence[str], size: float, upright: bool = False
) -> None:
    """Estimates with any intervals. An infinite one is a triangle at the edge, and an undetermined one is left out."""
    values, colors, order = table["estimate"].to_numpy(), np.array(shades), -1 if upright else 1
    (ax.axhline if upright else ax.axvline)(0, color=GRAY, linewidth=0.8)
    if "conf_low" in table and table["conf_low"].notna().any():
        bars = ax.vlines if upright else ax.hlines
        ends = table[["conf_low", "conf_high"]].where(np.isfinite(table["estimate"]), axis=0).to_numpy().T
        bars(places, *ends, colors=shades, linewidth=1.4 if upright else 1.8)
        for i in np.flatnonzero(np.isinf(ends).all(axis=0)):  # as under weak instruments
            (ax.axvline if upright else ax.axhline)(places[i], color=colors[i], linewidth=1.8)
    finite = np.isfinite(values)
    ax.scatter(*(values[finite], places[finite])[::order], c=colors[finite], s=size, linewidths=0, zorder=3)
    edges = ax.get_xaxis_transform() if upright else ax.get_yaxis_transform()
    for edge, limit, marker in zip((0.015, 0.985), (-np.inf, np.inf), "v^" if upright else "<>", strict=True):
        if (own := values == limit).any():
            spots = (np.full(own.sum(), edge), places[own])[::order]
            ax.scatter(*spots, c=colors[own], s=1.5 * size, marker=marker, linewidths=0, transform=edges, zorder=3)
            ax.update_datalim(np.column_stack((np.zeros(own.sum()), places[own])[::order]))
            ax.margins(**{"y" if upright else "x": 0.1})


def as_ratios(figure: Figure) -> Figure:
    """A `forest` or a `series` of logarithms, with its ticks labeled as the ratios."""
    for ax in figure.axes:
        axis = ax.xaxis if ax.yaxis_inverted() else ax.yaxis
        low, high = np.exp(axis.get_view_interval())
        ticks = (ticker.MaxNLocator(5) if high < 6 * low else ticker.LogLocator(subs=(1, 2, 5))).tick_values(low, high)
        ticks = ticks[(low <= ticks) & (ticks <= high)]
        axis.set_ticks(np.log(ticks), [f"{tick:,.4g}" for tick in ticks])
    return figure


def spread(ax: Any, values: np.ndarray, y: float, color: str, alpha: float = 0.18) -> None:
    """The range and the middle half of some values."""
    if len(values := values[np.isfinite(values)]):
        low, first, third, high = np.quantile(values, [0, 0.25, 0.75, 1])
        ax.fill_between([low, high], y - 0.14, y + 0.14, color=color, alpha=alpha, linewidth=0)
        ax.fill_between([first, third], y - 0.34, y + 0.34, color=color, alpha=alpha, linewidth=0)


def infinity_note(table: pd.DataFrame) -> str:
    note = "\nA triangle at the edge is infinite: the part is absent from a level"
    return note if np.isinf(table["estimate"]).any() else ""
