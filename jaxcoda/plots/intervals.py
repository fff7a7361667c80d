"""Estimates with their intervals, a panel for each term: coefficients, elasticities and their differences."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.effects import contrasts as discrete
from jaxcoda.effects import derivatives
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable
from jaxcoda.errors import DataError
from jaxcoda.plots import images
from jaxcoda.plots.style import FAINT, GRAY, INK, Figure, grid_shape, new_figure, palette, plain, quiet, room

MOST_PANELS = 24
SAMPLE = 5000
"""The most rows whose own values are drawn. They are spaced evenly through the table."""
_MEANING = {
    "eyex": "Elasticity (d log y / d log x)",
    "eydx": "Semi-elasticity (d log y / d x)",
    "dyex": "Semi-elasticity (d y / d log x)",
    "dydx": "Marginal effect (d y / d x)",
}


def legible(table: pd.DataFrame, panels: str = "term") -> bool:
    """Whether a table is small enough for intervals. A larger one is drawn as an image."""
    sizes = table.groupby(panels).size()
    return len(sizes) <= MOST_PANELS and sizes.max() <= images.MOST_TICKS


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
    facets, entries = list(table[panels].unique()), list(table[lines].unique())
    ticks, (rows, columns) = [*entries, *([below] if below else [])], grid_shape(len(facets))
    pitch = 0.3 if len(ticks) <= 12 else 0.17
    width = max(columns * min(max(2.3, room(facets)), 3.4), 4.5) + room(ticks) + 0.4
    figure = new_figure(width, rows * (pitch * len(ticks) + 0.85) + 0.75, title)
    spreads = {} if by_row is None else dict(list(by_row.groupby([panels, lines], sort=False)["estimate"]))
    for i, facet in enumerate(facets):
        ax = quiet(figure.add_subplot(rows, columns, i + 1, sharex=figure.axes[0] if shared and i else None))
        own = table[table[panels] == facet]
        y = [entries.index(entry) for entry in own[lines]]
        shades = [colors.get(key, INK) for key in own["term" if lines == "term" else "part"]]
        ax.axvline(0, color=GRAY, linewidth=0.8)
        for position, entry, shade in zip(y, own[lines], shades, strict=True):
            if (facet, entry) in spreads:
                _spread(ax, spreads[facet, entry].dropna().to_numpy(), position, shade)
        if own["conf_low"].notna().any():
            ax.hlines(y, own["conf_low"], own["conf_high"], colors=shades, linewidth=1.8)
        ax.scatter(own["estimate"], y, c=shades, s=90 * pitch, zorder=3)
        ax.set_yticks(range(len(ticks)), [plain(tick) if i % columns == 0 else "" for tick in ticks])
        ax.set_ylim(len(ticks) - 0.4, -0.6)
        if len(facets) > 1 or not title.startswith(f"Effect of {facet}"):
            ax.set_title(plain(facet, 40 if columns > 1 else 55), fontsize=10)
        ax.locator_params(axis="x", nbins=4)
        ax.ticklabel_format(axis="x", scilimits=(-3, 4))
        ax.grid(axis="y", color=FAINT, linewidth=0.6)
        ax.set_axisbelow(True)
    figure.supxlabel(plain(label, int(width * 13)), fontsize=9)
    return figure


def elasticities(
    request: Request, variable: Variable, kind: Any, direction: Any, normalize: bool, aggregate: bool
) -> Figure:
    table, by_row = derivatives.elasticities(request, variable, kind, direction, normalize, aggregate), None
    if legible(table, _layout(request, variable)["panels"]) and len(request.rows.frame) > 1:
        by_row = derivatives.elasticities(_sampled(request), variable, kind, direction, normalize)
    what = _MEANING[derivatives.choose_kind(request, variable, kind)] + " of the aggregate" * aggregate
    return by_term(request, variable, table, f"Effect of {variable.name}", what, by_row)


def by_term(
    request: Request, variable: Variable, table: pd.DataFrame, title: str, what: str, by_row: pd.DataFrame | None = None
) -> Figure:
    """A table by `part` and `term`, whose numbers are `what`."""
    if not legible(table, (layout := _layout(request, variable))["panels"]):
        return images.estimates(table, title, what, request.level)
    label = caption(request, table, what)
    label += "" if by_row is None else "\nShaded: the range and the middle half of the rows' own values"
    return forest(table, title=title, label=label, by_row=by_row, **layout)


def differences(
    request: Request, variable: Variable, reference: Any, kind: Any, direction: Any, normalize: bool
) -> Figure:
    table = derivatives.differences(request, variable, reference, kind, direction, normalize)
    title = f"Effect of {variable.name}, relative to {'the mean over parts' if reference is None else reference}"
    what = f"{_MEANING[derivatives.choose_kind(request, variable, kind)]}: differences"
    return by_term(request, variable, table, title, what)


def contrasts(request: Request, variable: Variable, levels: Any) -> Figure:
    levels = discrete.choose_levels(variable, levels)
    title = f"Effect of {variable.name}, from {f'{levels[0]:.15g}' if isinstance(levels[0], float) else levels[0]}"
    what = "Change in share" if request.response.compositional else "Change"
    return by_level(request, discrete.contrasts(request, variable, levels), title, what)


def by_level(request: Request, table: pd.DataFrame, title: str, what: str) -> Figure:
    """A table by `part` and `level`, whose numbers are `what`."""
    label, colors = caption(request, table, what), palette(list(request.parts))
    table = table.assign(level=table["level"].map(str))
    if not legible(table, "part"):
        return images.estimates(table, title, what, request.level, rows="level")
    if table["level"].nunique() > 12 or not request.response.compositional:
        return forest(table, colors, title, label, panels="part", lines="level")
    return forest(table, colors, title, label, panels="level")


def bounds(request: Request, variable: Variable, kind: Any) -> Figure:
    """An elasticity is its part's clr value less a shift, which is the share-weighted mean of the clr values."""
    if not request.response.compositional or kind in ("dyex", "dydx"):
        raise DataError("Bounds apply to the 'eyex' and 'eydx' effects on a composition. Use plot.elasticities.")
    table, sample = derivatives.differences(request, variable, None, kind, None, False), _sampled(request)
    kind, logs = derivatives.choose_kind(request, variable, kind), derivatives.directions(variable, None, False)[1]
    by_row = derivatives.slopes(sample, variable, logs, kind).estimate
    shift = -np.nanmean(by_row, axis=1)
    centered = by_row + shift[:, None]
    label = (
        caption(request, table, "clr value") + "\nA row's elasticity is this less its shift, whose bounds are dashed"
    )
    title = f"Effect of {variable.name}: clr values and the rows' shifts"
    figure = forest(table, title=title, label=label, below="shift", **_layout(request, variable))
    for j, ax in enumerate(figure.axes):
        _spread(ax, shift[:, j], table["part"].nunique(), INK, alpha=0.4)
        for bound in (np.nanmin(centered[..., j]), np.nanmax(centered[..., j])):
            ax.axvline(bound, color=GRAY, linewidth=0.8, linestyle="--")
    return figure


def caption(request: Request, table: pd.DataFrame, what: str) -> str:
    """What is drawn, with the number of rows averaged and the level of any interval."""
    rows = len(request.rows.frame)
    mean = f", mean of {rows:,} rows" if rows > 1 else ""
    return what + mean + (f", with {100 * (request.level or 0):g}% interval" if table["conf_low"].notna().any() else "")


def _layout(request: Request, variable: Variable) -> dict[str, Any]:
    """A panel for each term; but a scalar response has one panel, with a line for each term."""
    if request.response.compositional:
        return {"colors": palette(list(request.parts)), "panels": "term"}
    return {"colors": palette(variable.columns, covariate=True), "panels": "part", "lines": "term"}


def _sampled(request: Request) -> Request:
    n = len(request.rows.frame)
    return Request(request.estimate, request.rows.take(np.linspace(0, n - 1, min(n, SAMPLE)).astype(int)), False, None)


def _spread(ax: Any, values: np.ndarray, y: float, color: str, alpha: float = 0.18) -> None:
    low, first, third, high = np.quantile(values, [0, 0.25, 0.75, 1])
    ax.fill_between([low, high], y - 0.14, y + 0.14, color=color, alpha=alpha, linewidth=0)
    ax.fill_between([first, third], y - 0.34, y + 0.34, color=color, alpha=alpha, linewidth=0)
