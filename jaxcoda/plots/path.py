"""The pictures of a penalty's path (Alenazi's Figures 1 and 2)."""

from typing import Any

import numpy as np

from jaxcoda.plots.style import GRAY, INK, Figure, legend, new_figure, palette, quiet, room
from jaxcoda.results.path import PenaltyPath

NAMED = 8
"""How many terms of the trace have a color and a name: the first to enter."""


def plot_path(path: PenaltyPath) -> Figure:
    """The trace of the coefficients; the cross-validation curve, if there is one; and any search of `l1_ratio`."""
    panels = [_trace, *[_curve] * path.validated, *[_search] * (len(path.paths) > 1)]
    kind = {0: "Ridge", 1: "Lasso"}.get(path.l1_ratio, f"Elastic net, l1_ratio {path.l1_ratio:g}")  # type: ignore[call-overload]
    title = f"{kind}{', grouped' * path.grouped} ({path._problem.method.name})"
    figure = new_figure(4.6 * len(panels), 4.4, title)
    for panel, ax in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(path, quiet(ax))
    return figure


def _trace(path: PenaltyPath, ax: Any) -> None:
    norms = path.norms
    values, strengths = norms.to_numpy(), path.strengths
    order = np.lexsort((-values[-1], -np.count_nonzero(values, axis=0)))
    order = order[values[:, order].any(axis=0)]
    named, marker = order[:NAMED], "o" if len(strengths) == 1 else None
    ax.plot(strengths, values[:, order[NAMED:]], color="#bbbbbb", linewidth=0.6, marker=marker)
    colors = palette(named.tolist(), covariate=True)
    lines = [ax.plot(strengths, values[:, j], color=colors[j], linewidth=1.5, marker=marker)[0] for j in named]
    if lines:
        labels = list(norms.columns[named])
        columns = int(np.clip(ax.figure.get_figwidth() // (room(labels) + 0.6), 1, 4))
        legend(ax.figure, lines, labels, loc="outside lower left", ncols=columns)
    ax.set_ylabel("Norm of standardized coefficients")
    _strength_axis(path, ax)


def _curve(path: PenaltyPath, ax: Any) -> None:
    cv = path.cv
    ax.errorbar(cv["strength"], cv["mean"], cv["std_error"], fmt="o", markersize=2.5, color=INK, ecolor="#bbbbbb")
    ax.set_ylabel(_score(path))
    legend(ax, _strength_axis(path, ax), [f"best, {path.best:.3g}", f"one_se, {path.one_se:.3g}"], loc="upper left")


def _search(path: PenaltyPath, ax: Any) -> None:
    search = path.search.sort_index()
    ax.errorbar(search.index, search["mean"], search["std_error"], fmt="o-", markersize=3, color=INK, ecolor="#bbbbbb")
    ax.axvline(path.l1_ratio, color=GRAY, linestyle="--", linewidth=1)
    ax.set(xlabel="l1_ratio", ylabel=f"{_score(path)} at one_se")


def _strength_axis(path: PenaltyPath, ax: Any) -> list[Any]:
    """A logarithmic axis (linear near a strength of 0), and the lines at the two chosen strengths."""
    strengths = path.strengths
    if strengths[-1] > 0:
        ax.set_xscale("log")
    elif len(strengths) > 1:
        ax.set_xscale("symlog", linthresh=strengths[-2])
    ax.set_xlabel("Strength")
    chosen = ((path.best, ":"), (path.one_se, "--")) if path.validated else ()
    return [ax.axvline(strength, color=GRAY, linestyle=style, linewidth=1) for strength, style in chosen]


def _score(path: PenaltyPath) -> str:
    return "Held-out KL divergence" if path._problem.response.compositional else "Held-out squared error"
