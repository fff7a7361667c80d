"""The pictures of a penalty's path (Alenazi's Figures 1 and 2)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.presentation.plots.style import GRAY, INK, Figure, legend, new_figure, palette, quiet, room

NAMED = 8
"""How many terms of the trace have a color and a name: the first to enter."""


@dataclass(frozen=True, eq=False)
class PathTables:
    """What is drawn of a penalty's path.

    Attributes:
        norms: Strengths, in descending order, x terms.
        method: The method's name.
        l1_ratio: That of the path.
        grouped: Whether the penalty is grouped.
        score: What cross-validation measured, as an axis label.
        cv: `strength, mean, std_error`, if the path was cross-validated.
        chosen: The strengths that cross-validation chose: the best, and that within one standard error.
        search: `mean, std_error` by `l1_ratio`, if several were tried.
    """

    norms: pd.DataFrame
    method: str
    l1_ratio: float
    grouped: bool
    score: str
    cv: pd.DataFrame | None = None
    chosen: tuple[float, ...] = ()
    search: pd.DataFrame | None = None


def plot_path(path: PathTables) -> Figure:
    """The trace of the coefficients; the cross-validation curve, if there is one; and any search of `l1_ratio`."""
    ranked = None if path.cv is None or path.cv.columns[-1] == "nonzero" else path.cv
    drawn = ((_trace, path.norms), (_curve, path.cv), (_ranking, ranked), (_search, path.search))
    panels = [(panel, table) for panel, table in drawn if table is not None]
    kind = {0.0: "Ridge", 1.0: "Lasso"}.get(path.l1_ratio, f"Elastic net, l1_ratio {path.l1_ratio:g}")
    title = f"{kind}{', grouped' * path.grouped} ({path.method})"
    figure = new_figure(4.6 * len(panels), 4.4, title)
    for (panel, table), ax in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(path, table, quiet(ax))
    return figure


def _trace(path: PathTables, norms: pd.DataFrame, ax: Any) -> None:
    values, strengths = norms.to_numpy(), path.norms.index.to_numpy()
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


def _curve(path: PathTables, cv: pd.DataFrame, ax: Any) -> None:
    ax.errorbar(cv["strength"], cv["mean"], cv["std_error"], fmt="o", markersize=2.5, color=INK, ecolor="#bbbbbb")
    ax.set_ylabel(path.score)
    labels = [f"{name}, {strength:.3g}" for name, strength in zip(("best", "one_se"), path.chosen, strict=True)]
    legend(ax, _strength_axis(path, ax), labels, loc="upper left")


def _ranking(path: PathTables, cv: pd.DataFrame, ax: Any) -> None:
    ax.plot(cv["strength"], cv.iloc[:, -1], color=INK)
    ax.set_ylabel(f"Held-out {cv.columns[-1].replace('auc', 'AUC')}")
    _strength_axis(path, ax)


def _search(path: PathTables, search: pd.DataFrame, ax: Any) -> None:
    search = search.sort_index()
    ax.errorbar(search.index, search["mean"], search["std_error"], fmt="o-", markersize=3, color=INK, ecolor="#bbbbbb")
    ax.axvline(path.l1_ratio, color=GRAY, linestyle="--", linewidth=1)
    ax.set(xlabel="l1_ratio", ylabel=f"{path.score} at one_se")


def _strength_axis(path: PathTables, ax: Any) -> list[Any]:
    """A logarithmic axis (linear near a strength of 0), and the lines at the two chosen strengths."""
    strengths = path.norms.index.to_numpy()
    if strengths[-1] > 0:
        ax.set_xscale("log")
    elif len(strengths) > 1:
        ax.set_xscale("symlog", linthresh=strengths[-2])
    ax.set_xlabel("Strength")
    chosen = zip(path.chosen, (":", "--"), strict=False)
    return [ax.axvline(strength, color=GRAY, linestyle=style, linewidth=1) for strength, style in chosen]
