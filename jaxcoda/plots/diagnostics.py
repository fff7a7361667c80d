"""Observed against fitted values, with the residuals, for each part."""

from typing import TYPE_CHECKING

import numpy as np

from jaxcoda.plots.intervals import SAMPLE
from jaxcoda.plots.style import GRAY, Figure, grid_shape, new_figure, palette, plain, quiet

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit


def diagnostics(fit: "Fit", kind: str) -> Figure:
    problem, parts = fit._problem, fit._problem.response.parts
    shown = np.linspace(0, problem.n - 1, min(problem.n, SAMPLE)).astype(int)
    residuals = np.asarray(fit.residuals(kind)).reshape(problem.n, -1)
    rows, columns = grid_shape(len(parts))
    title = "Observed and fitted" + (f" ({SAMPLE:,} of {problem.n:,} rows)" if problem.n > SAMPLE else "")
    figure = new_figure(max(2.5 * columns, 4.5), rows * (3.4 if rows > 2 else 4.0) + 0.5, title)
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[2, 1] * rows)
    for j, (part, color) in enumerate(palette(parts).items()):
        row, column = divmod(j, columns)
        own = shown if problem.available is None else shown[problem.available[j, shown]]
        fitted = fit._fitted[own, j]
        top = figure.add_subplot(grid[2 * row, column])
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        for ax, values, label in ((top, problem.observed, "observed"), (bottom, residuals, f"{kind} residual")):
            few = len(own) < 300
            ax.scatter(
                fitted, values[own, j], s=14 if few else 5, c=color, alpha=0.8 if few else 0.4, lw=0, rasterized=True
            )
            quiet(ax).locator_params(nbins=4)
            ax.ticklabel_format(scilimits=(-3, 4))
            if column == 0:
                ax.set_ylabel(label.removeprefix("response "), fontsize=9)
        if len(own):
            top.plot(ends := [fitted.min(), fitted.max()], ends, color=GRAY, linewidth=0.8)
        top.set_title(plain(part, 26), fontsize=10)
        top.tick_params(labelbottom=False)
        top.xaxis.get_offset_text().set_visible(False)
        bottom.axhline(0, color=GRAY, linewidth=0.8)
    figure.supxlabel("fitted share" if problem.response.compositional else "fitted value", fontsize=9)
    return figure
