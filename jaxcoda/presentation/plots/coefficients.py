"""The coefficients, as intervals or as an image; and which parts changed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.response import Response
from jaxcoda.effects.variables import find_source
from jaxcoda.errors import DataError, listing
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.coefficients import SHARED
from jaxcoda.presentation import selection
from jaxcoda.presentation.plots import images, marks
from jaxcoda.presentation.plots.intervals import MOST_PANELS, legible, with_interval
from jaxcoda.presentation.plots.style import Figure, new_figure, palette, plain, quiet, room

UP, DOWN, UNCLEAR = "#d55e00", "#0072b2", "#999999"


def choose(estimate: Estimate, table: pd.DataFrame, variable: str | None) -> tuple[pd.DataFrame, list[str]]:
    """The lines of a `tidy` table that are drawn, and the formula terms that were left out to keep them legible."""
    design = estimate.spec.design
    if variable is not None:
        source = find_source(estimate, variable)
        own = table["term"].str.startswith(f"{variable}[") & (source.kind == "composition")
        if not (
            own := own | table["term"].isin(selection.columns_of(design, selection.terms_of(design, source)))
        ).any():
            raise DataError(f"{variable!r} has no coefficients of its own. Name the composition that it is a part of.")
        return table[own], []
    studies = [term for term, own in selection.series(design).items() if own.is_event_study]
    hidden = [term for term in design.terms if term != studies[0]] if studies else selection.crowded_terms(design)
    if (table["part"] == SHARED).any() and len(estimate.spec.response.parts) > images.MOST_TICKS:
        hidden = list(design.terms)
    hidden = [term for term in hidden if term != "Intercept"]
    kept = table[~table["term"].isin(["Intercept", *selection.columns_of(design, hidden)])]
    return kept if len(kept) else table, hidden


def coefficients(
    estimate: Estimate,
    table: pd.DataFrame,
    image: bool | None,
    space: Any,
    level: float,
    hidden: Sequence[str] = (),
    parts: Sequence[str] = (),
) -> Figure:
    """The lines of a `tidy` table in that `space` and at that `level`. `parts` fix the colors, if not all are drawn."""
    if table.empty:
        raise DataError("This model has no coefficients beside its absorbed effects. See `fit.absorbed`.")
    response, design = estimate.spec.response, estimate.spec.design
    if estimate.lines is not None:
        response = Response(estimate.lines.response, (SHARED,), compositional=False)
    if "equation" in table:
        of_nest = table["equation"].isin(["between", "dissimilarity"])
        table = table.assign(part=table["part"].mask(of_nest, "nest " + table["part"]))
    scale = "nested logit" if "equation" in table else space or ("clr" if response.compositional else "")
    by_part = table["term"].isin(design.by_part.columns if design.by_part else ())
    what = f"{'by-part' if by_part.all() else scale} coefficient".strip()
    what += " (by-part terms in log odds)" * bool(by_part.any() and not by_part.all() and scale != "log odds")
    title = f"Coefficients of {response.name}" if len(response.name) <= 60 else "Coefficients"
    title += f"\nNot shown: {listing(hidden)}" * bool(hidden)
    label, colors = with_interval(what, table, level), palette(parts or response.parts)
    if not image and table["part"].nunique() <= MOST_PANELS:
        for own in selection.series(design).values():
            if set(table["term"]) == set(own.levels):
                table = table.assign(level=table["term"].map(own.levels))
                return marks.series(table, own.base, colors, title, label, own.name)
    if image or (image is None and not legible(table, "term" if response.compositional else "part")):
        groups = table["term"].str.replace(r"\[[^]]*\]", "", regex=True)  # formula terms come in different units
        if groups.nunique() == 1 or not response.compositional:
            return images.estimates(table, title, what, level)
        return images.estimates(table, title, f"{what} / largest of its formula term", level, groups=groups)
    if response.compositional:
        return marks.forest(table, colors, title, label, shared=False)
    return marks.forest(table, {}, title, label, panels="part", lines="term")


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """A table of changed parts with the strongest evidence first, and without those that have no estimate."""
    return table.dropna(subset="estimate").sort_values("p_value", kind="stable")


def changed_parts(table: pd.DataFrame, term: str, reference: Any, level: float, top: int, alpha: float) -> Figure:
    """The `top` parts by evidence, with intervals; and if there are more, all of them in a volcano plot."""
    shades = np.where(table["q_value"] < alpha, np.where(table["estimate"] > 0, UP, DOWN), UNCLEAR)
    table, found = ranked(table.assign(shade=shades)), np.sum(shades != UNCLEAR)
    named, more = table.head(top).sort_values("estimate", ascending=False, kind="stable"), len(table) > top
    title = f"Parts that change with {term}: {found:,} of {len(table):,} have q < {alpha:g}"
    figure = new_figure(5 + room(list(named["part"])) + 3.6 * more, max(0.2 * len(named), 3.0 * more) + 1.6, title)
    axes = figure.subplots(1, 1 + more, squeeze=False)[0]
    marks.listed(axes[0], named, list(named["part"]), list(named["shade"]), 24)
    if more:
        everything, tiny = table[::-1].drop(columns="conf_low"), np.finfo(float).tiny
        evidence = -np.log10(everything["p_value"].clip(lower=tiny).to_numpy())
        marks.dots(quiet(axes[1]), everything, evidence, list(everything["shade"]), 12)
        axes[1].set_ylabel("-log10 of the p-value", fontsize=9)
        axes[0].set_title(f"The {top} smallest p-values", fontsize=10)
        axes[1].set_title("All parts", fontsize=10)
    words = {"median": "the median part", "clr": "the mean of the parts"}
    against = words.get(reference, reference) if isinstance(reference, str) else listing(reference)
    label = with_interval(f"Log change against {against}", table, level) + f". Colored: q < {alpha:g}"
    figure.supxlabel(plain(label + marks.infinity_note(table), int(figure.get_figwidth() * 14)), fontsize=9)
    return figure
