"""Observed against fitted values, with the residuals, for each part."""

from typing import Any

import numpy as np

from jaxcoda.estimation.estimate import Estimate
from jaxcoda.presentation.plots.intervals import MOST_PANELS, SAMPLE
from jaxcoda.presentation.plots.style import GRAY, Figure, grid_shape, new_figure, palette, plain, quiet
from jaxcoda.presentation.selection import find_parts, largest_parts


def diagnostics(estimate: Estimate, fitted_values: Any, residuals: Any, kind: str, parts: Any = None) -> Figure:
    """The fit's own `fitted_values` and `residuals` of that `kind`, each as rows x parts."""
    sample, known = estimate.require_sample(), estimate.spec.response.parts
    parts = largest_parts(estimate, MOST_PANELS) if parts is None else find_parts(parts, known)
    fitted_values = np.asarray(fitted_values).reshape(sample.n, -1)
    shown = np.linspace(0, sample.n - 1, min(sample.n, SAMPLE)).astype(int)
    residuals = np.asarray(residuals).reshape(sample.n, -1)
    rows, columns = grid_shape(len(parts))
    title = "Observed and fitted" + (f" ({SAMPLE:,} of {sample.n:,} rows)" if sample.n > SAMPLE else "")
    title += f", for {len(parts)} of {len(known):,} parts" * (len(parts) < len(known))
    figure = new_figure(max(2.5 * columns, 4.5), rows * (3.4 if rows > 2 else 4.0) + 0.5, title)
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[2, 1] * rows)
    for i, (part, color) in enumerate(palette(parts).items()):
        row, column = divmod(i, columns)
        j = known.index(part)
        own = shown if sample.available is None else shown[sample.available[j, shown]]
        fitted = fitted_values[own, j]
        top = figure.add_subplot(grid[2 * row, column])
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        for ax, values, label in ((top, sample.observed, "observed"), (bottom, residuals, f"{kind} residual")):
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
    figure.supxlabel("fitted share" if estimate.spec.response.compositional else "fitted value", fontsize=9)
    return figure
