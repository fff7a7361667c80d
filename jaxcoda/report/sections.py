"""The report's sections on the model, its tests, coefficients and residuals, and the data."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxcoda.design.frames import is_number, select
from jaxcoda.design.lines import row_column
from jaxcoda.design.long import wide_names
from jaxcoda.errors import ConvergenceError, DataError, listing
from jaxcoda.presentation import selection
from jaxcoda.presentation.plots import coefficients as plots
from jaxcoda.presentation.short_panels import SHARE_POINTS
from jaxcoda.presentation.summary import Summary, reported, scale_name
from jaxcoda.report.blocks import Piece, Section, bullets, facts, heading, paragraph, picture, table
from jaxcoda.report.scope import Scope

if TYPE_CHECKING:
    from jaxcoda.api.fit import Fit

MAX_CHANGES = 6
"""The most design columns whose changed parts are shown."""

TOP_CHANGES = 15
"""How many parts are listed for each."""

_SCALES = {
    "clr": "A clr coefficient describes the logarithm of a part relative to the geometric mean of all parts, so each "
    "term's coefficients sum to zero. Its sign need not be that of the change in the share.",
    "log odds": "A coefficient is the change in the log odds for a unit of its term, and its odds ratio is the factor "
    "by which the odds change. An odds ratio is not a ratio of shares.",
    **{
        f"log {measure}": f"A coefficient is the change in the log {measure} for a unit of its term. For a part of a "
        "composition that unit is a factor of e against the other parts, so read its reallocations above instead."
        for measure in ("rate", "hazard")
    },
}


def model(fit: "Fit", scope: Scope, summary: Summary, notes: Sequence[str]) -> Section:
    spec = fit.estimate.spec
    shown = {name: text for name, text in summary.facts.items() if name != "Formula"}
    sources = spec.design.names.sources.values()
    groups = {spec.response.name: spec.response.parts} if spec.response.name in spec.parts or spec.long else {}
    groups = {} if fit.estimate.lines else groups
    groups |= {source.name: source.columns for source in sources if source.kind in ("composition", "total")}
    shown |= {f"Parts of {name}": listing(parts, selection.MAX_PARTS) for name, parts in groups.items()}
    for label, members in spec.family.nests.groups.items() if spec.family.nests else ():
        shown[f"Nest {label}"] = listing(members, 20)
    if scope.hidden:
        largest = scope.parts == selection.largest_parts(fit.estimate)
        shown["Parts shown"] = (
            f"Effects, coefficients and residuals cover {len(scope.parts)} of the {len(spec.response.parts):,} parts"
            f"{', those with the largest mean shares' * largest}: {listing(scope.parts, 60)}. The model and its tests "
            "use them all."
        )
    if scope.omitted:
        shown["In the model, but not shown"] = listing(scope.omitted, 60)
    remarks = list(dict.fromkeys([*summary.notes, *notes]))
    return Section("Model", [*([heading("Notes and warnings"), bullets(remarks)] if remarks else []), facts(shown)])


def changes(fit: "Fit", scope: Scope) -> list[Section]:
    """For a response with many parts, which of them change with each number and each level of a factor."""
    design, count = fit.estimate.spec.design, len(fit.estimate.spec.response.parts)
    if count <= selection.MAX_PARTS or _nested(fit) or fit.estimate.uncertainty.missing:
        return []
    # One column of a spline or of a composition has no meaning alone.
    terms = [
        block.term
        for block in design.blocks
        if block.factors and (len(block.columns) == 1 or selection.factors_of(design, block))
    ]
    columns = selection.columns_of(design, [term for term in dict.fromkeys(terms) if term not in scope.omitted])
    opening = (
        "Each estimate is the change in a part's logarithm for a unit of the term, less that of the median part, which "
        "is taken not to change. Of the parts with q < 0.05, about 5% are expected to be false discoveries."
    )
    blocks = [paragraph(opening)]
    for column in columns[:MAX_CHANGES]:
        blocks += _changed(fit, column, first=column == columns[0])
    if rest := columns[MAX_CHANGES:]:
        blocks.append(paragraph(f"For {listing(rest, 20)}, see changed_parts()."))
    return [Section("Changes", blocks)] if columns else []


def _changed(fit: "Fit", column: str, first: bool) -> list[Piece]:
    """Only the first column has a plot even if no part is found to change."""
    try:
        found = fit.changed_parts(column)
    except (DataError, ConvergenceError) as error:
        return [heading(column), paragraph(f"Its changes are left out. {error}")]
    best = plots.ranked(found)
    clear = best[best["q_value"] < 0.05]
    ways = {"Higher": clear["part"][clear["estimate"] > 0], "Lower": clear["part"][clear["estimate"] < 0]}
    lines = [f"{way}, with q < 0.05: {listing(parts, 10)}." for way, parts in ways.items() if len(parts)]
    draw = partial(plots.changed_parts, found, column, "median", 0.95, TOP_CHANGES, 0.05)
    return [
        heading(column),
        bullets(lines or [f"None of the {len(best):,} parts has q < 0.05."]),
        *([picture(draw, f"Each part's change with {column}.")] if lines or first else []),
        table(best.head(TOP_CHANGES), f"The {min(len(best), TOP_CHANGES)} smallest p-values", fold=True),
    ]


def tests(fit: "Fit", scope: Scope) -> Section:
    blocks = []
    try:
        if len(found := scope.lines(fit.term_tests().rename_axis("term").reset_index())):
            blocks += [
                paragraph(
                    "Each line tests whether a term's coefficients are all zero, given the other terms. A small "
                    "p-value is evidence of an association, and says nothing of its size."
                ),
                table(found, "One joint test for each term"),
            ]
    except (DataError, ConvergenceError) as error:
        blocks.append(paragraph(f"There are no tests of the terms. {error}"))
    if _nested(fit):
        try:
            result, _, note = str(fit.iia_test()).partition("\n")
            blocks.append(paragraph(f"The nests against the ordinary logit, by the {result}. {note}"))
        except (DataError, ConvergenceError) as error:
            blocks.append(paragraph(f"There is no test of the nests. {error}"))
    return Section("Tests", blocks or [paragraph("There are no terms to test.")])


def coefficients(fit: "Fit", scope: Scope, summary: Summary) -> Section:
    estimate, scale = fit.estimate, scale_name(fit.estimate)
    blocks = [paragraph(_SCALES[scale])] if scale in _SCALES else []
    if fit.penalty is not None:
        blocks.append(paragraph(f"The penalty kept: {listing(fit.selected, 60) or 'no term'}."))
    lines = scope.lines(reported(estimate))
    studies = [list(own.levels) for own in selection.series(estimate.spec.design).values() if own.is_event_study]
    others = [term for term in lines["term"].unique() if not any(term in study for study in studies)]
    for terms in (*studies, [term for term in others if term != "Intercept" or len(lines["term"].unique()) == 1]):
        if len(own := lines[lines["term"].isin(terms)]):
            draw = partial(plots.coefficients, estimate, own, None, scale, 0.95, parts=scope.parts)
            blocks.append(picture(draw, "The coefficients."))
    tables = ((scope.lines(frame), title) for title, frame in summary.tables.items() if title != SHARE_POINTS)
    return Section("Coefficients", [*blocks, *(table(frame, title) for frame, title in tables if len(frame))])


def diagnostics(fit: "Fit", scope: Scope) -> Section:
    shown = "expected events" if fit.estimate.spec.family.outcome else "fitted values, and the residuals"
    caption = f"Observed against {shown}. A curve or a trend is something the model misses."
    return Section("Fit", [picture(partial(fit.plot.diagnostics, parts=scope.parts), caption)])


def data(fit: "Fit", source: str | None) -> Section:
    shown = {"Source": source} if source else {}
    frame, spec, unit = fit.estimate.require_sample().frame, fit.estimate.spec, "Rows"
    if (lines := fit.estimate.lines) is not None and lines.sample is not None:
        spec, unit, made = lines.spec, "Lines", [lines.spec.response.name, row_column(lines.long)]
        frame = select(lines.sample.frame, [*spec.taken, *spec.design.names.needed()]).drop(columns=made)
    shown[f"{unit} used"] = f"{len(frame):,} of {len(frame) + len(fit.dropped):,}"
    if len(fit.dropped):
        weighted = fit.estimate.spec.weights or fit.estimate.spec.frequencies
        reason = "a missing value or a weight of 0" if weighted else "a missing value"
        shown[f"{unit} dropped"] = f"{listing(fit.dropped, 100)} (for {reason})"
    if spec.long is not None:  # these only say which lines there were
        frame = frame.drop(columns=list(wide_names(spec.long.part, spec.response.parts)), errors="ignore")
    columns = pd.DataFrame([_describe(column) for _, column in frame.items()])
    return Section("Data", [facts(shown), table(columns, "The columns used, in the rows used (unweighted)")])


def _nested(fit: "Fit") -> bool:
    return fit.estimate.spec.family.nests is not None


def _describe(column: pd.Series) -> dict[str, Any]:
    if is_number(column):
        values = column.astype(float)
        spread = {"minimum": values.min(), "median": values.median(), "mean": values.mean(), "maximum": values.max()}
        return {"column": column.name, **spread, "zeros": float((values == 0).sum())}
    counts = column.astype(str).value_counts()
    return {"column": column.name, "levels (rows)": listing((f"{level} ({n:,})" for level, n in counts.items()), 60)}
