"""The report's sections on the model, its tests, coefficients and residuals, and the data."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.design.frames import is_number
from jaxcoda.errors import ConvergenceError, DataError, listing
from jaxcoda.plots.coefficients import coefficients as plot_coefficients
from jaxcoda.report.blocks import Section, bullets, facts, heading, paragraph, picture, table
from jaxcoda.report.scope import Scope

if TYPE_CHECKING:
    from jaxcoda.front.fit import Fit
    from jaxcoda.tables.summary import Summary


def model(fit: "Fit", scope: Scope, summary: "Summary", notes: Sequence[str]) -> Section:
    spec = fit.estimate.spec
    shown = {name: text for name, text in summary.facts.items() if name != "Formula"}
    sources = spec.design.names.sources.values()
    groups = {spec.response.name: spec.response.parts} if spec.response.name in spec.parts else {}
    groups |= {source.name: source.columns for source in sources if source.kind != "column"}
    shown |= {f"Parts of {name}": listing(parts, 60) for name, parts in groups.items()}
    family: Any = spec.family
    if _nested(fit):
        for number, label in enumerate(family.labels):
            members = np.compress(np.equal(family.nest_numbers, number), spec.response.parts)
            shown[f"Nest {label}"] = listing(members, 60)
    if scope.selected is not None:
        shown["Parts shown"] = (
            f"Only the {len(scope.parts)} of {len(spec.response.parts):,} with the largest mean shares: "
            f"{listing(scope.parts, 60)}. The model and its tests use them all."
        )
    if scope.omitted:
        shown["In the model, but not shown"] = listing(scope.omitted, 60)
    remarks = list(dict.fromkeys([*summary.notes, *notes]))
    return Section("Model", [*([heading("Notes and warnings"), bullets(remarks)] if remarks else []), facts(shown)])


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


def coefficients(fit: "Fit", scope: Scope, summary: "Summary") -> Section:
    blocks = []
    if fit.estimate.spec.response.compositional and not _nested(fit):
        blocks.append(
            paragraph(
                "A clr coefficient describes the logarithm of a part relative to the geometric mean of all parts, so "
                "each term's coefficients sum to zero. Its sign need not be that of the change in the share."
            )
        )
    if fit.penalty is not None:
        blocks.append(paragraph(f"The penalty kept: {listing(fit.selected, 60) or 'no term'}."))
    if len(lines := scope.lines(fit.tidy())):
        draw = partial(plot_coefficients, fit.estimate, lines, None, None, None, 0.95, scope.parts)
        blocks.append(picture(draw, "The coefficients."))
    tables = (table(scope.lines(frame), title) for title, frame in summary.tables.items())
    return Section("Coefficients", [*blocks, *tables])


def diagnostics(fit: "Fit", scope: Scope) -> Section:
    caption = "Observed against fitted values, and the residuals. A curve or a trend is something the model misses."
    return Section("Fit", [picture(partial(fit.plot.diagnostics, parts=scope.parts), caption)])


def data(fit: "Fit", source: str | None) -> Section:
    shown = {"Source": source} if source else {}
    shown["Rows used"] = f"{fit.nobs:,} of {fit.nobs + len(fit.dropped):,}"
    if len(fit.dropped):
        reason = "a missing value or a weight of 0" if fit.estimate.spec.weights else "a missing value"
        shown["Rows dropped"] = f"{listing(fit.dropped, 100)} (for {reason})"
    columns = pd.DataFrame([_describe(column) for _, column in fit.estimate.sample.frame.items()])
    return Section("Data", [facts(shown), table(columns, "The columns used, in the rows used (unweighted)")])


def _nested(fit: "Fit") -> bool:
    return fit.estimate.spec.family.nest_numbers is not None


def _describe(column: pd.Series) -> dict[str, Any]:
    if is_number(column):
        values = column.astype(float)
        spread = {"minimum": values.min(), "median": values.median(), "mean": values.mean(), "maximum": values.max()}
        return {"column": column.name, **spread, "zeros": float((values == 0).sum())}
    counts = column.astype(str).value_counts()
    return {"column": column.name, "levels (rows)": listing((f"{level} ({n:,})" for level, n in counts.items()), 60)}
