"""Pictures of a fit of events, counts or survival: ratios against the amount moved, survival curves, calibration."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from jaxcoda.effects.reallocation import reallocate
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable, check_numbers
from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.presentation.plots.intervals import MOST_PANELS, caption, with_interval
from jaxcoda.presentation.plots.style import GRAY, INK, Figure, legend, new_figure, palette, plain, quiet, room

STEPS = 12
"""How many amounts a curve has on each side of 0, if only the largest is given."""

GROUPS = 10
"""Into how many groups of equal weight a calibration plot divides the rows."""


def pairs(request: Request, variable: Variable, amount: Any, source: Any, target: Any) -> Figure:
    """A panel for each pair of parts, or for the pair given, with the move in both directions."""
    if not variable.compositional:
        raise DataError(f"{variable.name!r} is not a composition, so it has no parts to move between. Use `scenario`.")
    parts, amounts = variable.columns, np.array(check_numbers("amount", amount))
    moves = list(itertools.combinations(parts, 2)) if source is None and target is None else [(source, target)]
    if len(moves) > MOST_PANELS:
        raise DataError(f"{len(parts)} parts make too many pairs to draw. Name a `source` and a `target`.")
    columns = int(np.ceil(len(moves) / (rows := int(np.sqrt(len(moves))))))
    figure = new_figure(max(3.1 * columns, 5.5), 2.5 * rows + 1.2, f"Reallocation within {variable.name}")
    for i, (giver, taker) in enumerate(moves):
        steps = amounts if np.ndim(amount) else _steps(request, variable, abs(amounts[0]), giver, taker)
        table = reallocate(request, variable, np.union1d(steps, [0]), giver, taker)
        first = figure.axes[0] if i else None
        ax = quiet(figure.add_subplot(rows, columns, i + 1, sharex=first, sharey=first))
        color = palette(parts, covariate=True).get(taker, INK)
        ax.axhline(float(request.ratio), color=GRAY, linewidth=0.8)
        ax.axvline(0, color=GRAY, linewidth=0.8, linestyle=":")
        ax.plot(table["amount"], table["estimate"], color=color)
        ax.fill_between(table["amount"], table["conf_low"], table["conf_high"], color=color, alpha=0.2, linewidth=0)
        giver, taker = ("the other parts" if part is None else part for part in (giver, taker))
        ax.set_title(plain(f"{giver} to {taker}", 34), fontsize=10)
    if request.ratio:
        ratio_axis(figure.axes[0])
    figure.supxlabel("amount moved; a negative amount moves the other way", fontsize=9)
    figure.supylabel(plain(caption(request, table, request.measure), 35 * rows + 10), fontsize=9)
    return figure


def _steps(request: Request, variable: Variable, most: float, giver: Any, taker: Any) -> np.ndarray:
    """Up to `most` each way, or else half of what the poorest row holds: a log-ratio runs off near 0."""
    values = variable.values(request.rows)
    marks = [None if part is None else values[:, variable.part(part)] for part in (taker, giver)]
    stocks = [values.sum(axis=1) - other if own is None else own for own, other in (marks, marks[::-1])]
    back, forth = (most if most < 0.9 * stock.min() else stock.min() / 2 for stock in stocks)
    return np.r_[np.linspace(-back, 0, STEPS + 1), np.linspace(0, forth, STEPS + 1)]


def ratio_axis(ax: Any) -> None:
    """Make the vertical axis logarithmic, so that a ratio and its inverse lie equally far from 1."""
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    narrow = ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10])
    ax.yaxis.set_major_locator(narrow if high < 6 * low else ticker.LogLocator(subs=(1, 2, 5), numticks=8))
    ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.4g}"))
    ax.yaxis.set_minor_locator(ticker.NullLocator())


def survival(table: pd.DataFrame, name: str, level: float) -> Figure:
    """A curve with its band for each row of a table of `survival`."""
    curves = dict(list(table.groupby("row", sort=False)))
    if len(curves) > MOST_PANELS:
        raise DataError(f"{len(curves):,} curves are too many to draw. Give `at` at most {MOST_PANELS} rows.")
    figure = new_figure(6 + room(list(curves)), 4, f"Survival: {name}")
    ax, lines = quiet(figure.add_subplot()), []
    for own, color in zip(curves.values(), palette(list(curves)).values(), strict=True):
        own = own.sort_values("time")
        lines += ax.step(own["time"], own["estimate"], where="post", color=color)
        ax.fill_between(own["time"], own["conf_low"], own["conf_high"], step="post", color=color, alpha=0.18, lw=0)
    legend(ax, lines, list(curves), loc="upper left", bbox_to_anchor=(1, 1))
    ax.set_xlabel("time", fontsize=9)
    ax.set_ylabel(with_interval("chance of no event yet", table, level), fontsize=9)
    return figure


def calibration(estimate: Estimate) -> Figure:
    """Observed against expected events, in groups by the linear predictor. Single rows of 0 and 1 would show little."""
    fit, outcome = estimate.fitted, estimate.spec.family.outcome
    assert outcome is not None
    eta, w = fit.fitted[0], fit.rows.weights
    cuts = np.quantile(eta, np.arange(1, GROUPS) / GROUPS, weights=w, method="inverted_cdf")
    groups = np.unique(np.searchsorted(cuts, eta), return_inverse=True)[1]
    expected, observed = (
        np.bincount(groups, w * a[0]) / np.bincount(groups, w) for a in (outcome.expected(fit), fit.rows.y)
    )
    figure = new_figure(4.8, 4.4, f"Events by tenth of the fitted {outcome.measure}")
    ax = quiet(figure.add_subplot())
    ax.plot(ends := [0, max(expected.max(), observed.max())], ends, color=GRAY, linewidth=0.8)
    ax.scatter(expected, observed, color=INK, s=24, zorder=3)
    ax.set_xlabel("expected events for each row", fontsize=9)
    ax.set_ylabel("observed", fontsize=9)
    return figure
