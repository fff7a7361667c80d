"""Pictures of demand, with a dot for each line: of unlabeled parts' elasticities and shares, and of markups."""

from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.effects import unlabeled
from jaxcoda.effects.demand import in_order
from jaxcoda.effects.utilities import markets
from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.presentation.plots import images
from jaxcoda.presentation.plots.intervals import SAMPLE, with_interval
from jaxcoda.presentation.plots.style import GRAY, Figure, new_figure, palette, plain, quiet

MOST_PARTS = 200
"""The most parts in a matrix."""


def matrix(table: pd.DataFrame, variable: str, title: str, what: str, level: float) -> Figure:
    if (count := table["part"].nunique()) > MOST_PARTS:
        raise DataError(f"A matrix shows at most {MOST_PARTS} parts, not {count:,}. Give `at` the lines of one row.")
    order = {part: i for i, part in enumerate(table["part"].unique())}
    table = table.sort_values(["part", "term"], key=lambda column: column.map(order))
    if table["part"].iloc[0] != table["term"].iloc[0]:  # without its diagonal, the first row lacks the first column
        table = pd.concat([table[:1].assign(term=table["part"].iloc[0])[["part", "term"]], table])
    return images.matrix(table, variable, title, what, level)


def elasticities(estimate: Estimate, variable: str, kind: Any, at: Any, direction: Any, level: float) -> Figure:
    """The matrix of a few parts; of more, each line's own effect against its value."""
    rows, what = markets(estimate, at, variable), "elasticity" if kind in (None, "eyex") else f"effect ({kind})"
    if direction is not None or len(rows.names) <= images.MOST_TICKS:
        table = unlabeled.elasticities(estimate, variable, kind, at, True, direction, False, level)
        return matrix(table, variable, f"Effect of {variable}", f"average {what}", level)
    table = unlabeled.elasticities(estimate, variable, kind, at, False, None, True, level)
    return by_line(in_order(rows, rows.values), table, f"Own effect of {variable}", variable, f"own {what}", level)


def markups(table: pd.DataFrame, price: str, level: float) -> Figure:
    prices = (table["cost"] / (1 - table["estimate"])).to_numpy()
    return by_line(prices, table, "Markups", price, "(price - cost) / price", level)


def by_line(x: np.ndarray, table: pd.DataFrame, title: str, across: str, what: str, level: float) -> Figure:
    """A table's estimates, with any finite intervals, against a value of each line."""
    shown = np.linspace(0, len(x) - 1, min(len(x), SAMPLE)).astype(int)
    figure = new_figure(6.5, 4.2, title + f" ({SAMPLE:,} of {len(x):,} lines)" * (len(x) > SAMPLE))
    ax, color, table, x = quiet(figure.add_subplot()), palette([0])[0], table.iloc[shown], x[shown]
    if "conf_low" in table:
        finite = np.isfinite(table["conf_high"] - table["conf_low"]).to_numpy()
        bounds = table["conf_low"][finite], table["conf_high"][finite]
        ax.vlines(x[finite], *bounds, colors=color, alpha=0.15, linewidth=0.8, rasterized=True)
        what = with_interval(what, table[finite], level)
    ax.scatter(x, table["estimate"], s=7, c=color, linewidths=0, rasterized=True)
    ax.set_xlabel(plain(across), fontsize=9)
    ax.set_ylabel(plain(what), fontsize=9)
    return figure


def diagnostics(estimate: Estimate, kind: str) -> Figure:
    residuals = unlabeled.residuals(estimate, kind).to_numpy()
    assert estimate.lines is not None and estimate.lines.shares is not None
    observed = estimate.lines.shares
    fitted = observed - residuals
    figure = by_line(fitted, pd.DataFrame({"estimate": observed}), "Observed and fitted", "fitted share", "observed", 0)
    figure.axes[0].plot(ends := [fitted.min(), fitted.max()], ends, color=GRAY, linewidth=0.8)
    if observed.all():
        figure.axes[0].set(xscale="log", yscale="log")
    return figure
