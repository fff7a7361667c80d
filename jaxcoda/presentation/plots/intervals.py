"""Estimates with their intervals, a panel for each term: coefficients, elasticities and their differences."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.effects import contrasts as discrete
from jaxcoda.effects import derivatives
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable
from jaxcoda.errors import DataError
from jaxcoda.presentation.plots import images
from jaxcoda.presentation.plots.marks import as_ratios, forest, series, spread
from jaxcoda.presentation.plots.style import GRAY, INK, Figure, palette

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
    if table.empty:
        raise DataError("There is nothing to draw: no part has such an effect in these rows.")
    sizes = table.groupby(panels).size()
    return len(sizes) <= MOST_PANELS and sizes.max() <= images.MOST_TICKS


def elasticities(
    request: Request, variable: Variable, kind: Any, direction: Any, normalize: bool, aggregate: bool
) -> Figure:
    table, by_row = derivatives.elasticities(request, variable, kind, direction, normalize, aggregate), None
    matrix = variable.by_part and direction is None
    if not matrix and legible(table, _layout(request, variable)["panels"]) and len(request.rows.frame) > 1:
        by_row = derivatives.elasticities(_sampled(request), variable, kind, direction, normalize)
    what = _MEANING[derivatives.choose_kind(request, variable, kind)] + " of the aggregate" * aggregate
    title = f"Effect of {variable.name}" + f" for {direction}" * (variable.by_part and not matrix)
    return by_term(request, variable, table, title, what, by_row)


def by_term(
    request: Request, variable: Variable, table: pd.DataFrame, title: str, what: str, by_row: pd.DataFrame | None = None
) -> Figure:
    """A table by `part` and `term`, whose numbers are `what`."""
    if variable.by_part and table["term"].nunique() > 1:
        return images.matrix(table, variable.name, title, caption(request, table, what, False), request.level)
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


def contrasts(request: Request, variable: Variable, levels: Any, direction: Any) -> Figure:
    levels = discrete.choose_levels(variable, levels)
    table = discrete.contrasts(request, variable, levels, direction)
    if request.ratio:
        logs = {name: np.log(table[name]) for name in ("estimate", "conf_low", "conf_high")}
        return as_ratios(by_level(request, variable, table.assign(**logs), levels[0], request.measure))
    return by_level(
        request, variable, table, levels[0], "Change in share" if request.response.compositional else "Change"
    )


def by_level(request: Request, variable: Variable, table: pd.DataFrame, base: Any, what: str) -> Figure:
    """A table by `part` and `level`, and by `term` for a by-part variable, whose numbers are `what`."""
    label, colors, count = caption(request, table, what), palette(list(request.parts)), table["level"].nunique()
    names = table["level"].map(level_text)
    title = f"Effect of {variable.name}, from {level_text(base)}" + (f" to {names.iloc[0]}" if count == 1 else "")
    if variable.by_part:
        if count == 1:
            return by_term(request, variable, table, title, what)
        names = table["term"] + ": " + names
    elif count >= 3 and table["level"].dtype.kind in "iuf" and table["part"].nunique() <= MOST_PANELS:
        return series(table, base, colors, title, label, variable.name)
    table = table.assign(level=names)
    if not legible(table, "part"):
        return images.estimates(table, title, what, request.level, rows="level")
    if names.nunique() > 12 or not request.response.compositional:
        return forest(table, colors, title, label, panels="part", lines="level")
    return forest(table, colors, title, label, panels="level")


def level_text(level: Any) -> str:
    return f"{level:.15g}" if isinstance(level, float) else str(level)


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
        spread(ax, shift[:, j], table["part"].nunique(), INK, alpha=0.4)
        for bound in (np.nanmin(centered[..., j]), np.nanmax(centered[..., j])):
            ax.axvline(bound, color=GRAY, linewidth=0.8, linestyle="--")
    return figure


def caption(request: Request, table: pd.DataFrame, what: str, interval: bool = True) -> str:
    """What is drawn, with the number of rows averaged and the level of any interval."""
    rows = len(request.rows.frame)
    return with_interval(what + f", mean of {rows:,} rows" * (rows > 1), table, request.level if interval else None)


def with_interval(what: str, table: pd.DataFrame, level: float | None) -> str:
    return f"{what}, with {100 * level:g}% interval" if level and table["conf_low"].notna().any() else what


def of_parts(request: Request, parts: list[str]) -> Request:
    """The request for only those parts of the response, in the response's order."""
    wanted = np.isin(request.response.parts, parts)
    return request if wanted.all() else dataclasses.replace(request, selected=np.flatnonzero(wanted))


def _layout(request: Request, variable: Variable) -> dict[str, Any]:
    """A panel for each term; but a scalar response has one panel, with a line for each term."""
    if request.response.compositional:
        return {"colors": palette(list(request.parts)), "panels": "term"}
    return {"colors": palette(variable.columns, covariate=True), "panels": "part", "lines": "term"}


def _sampled(request: Request) -> Request:
    n = len(request.rows.frame)
    return Request(request.estimate, request.rows.take(np.linspace(0, n - 1, min(n, SAMPLE)).astype(int)), False, None)
