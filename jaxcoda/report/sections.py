"""The report's sections on the model, its tests, coefficients and residuals, and the data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.design.frames import is_number
from jaxcoda.errors import ConvergenceError, DataError, listing
from jaxcoda.report.blocks import Section, bullets, facts, heading, paragraph, picture, table

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit
    from jaxcoda.results.summary import Summary


def model(fit: "Fit", summary: "Summary", notes: Sequence[str]) -> Section:
    spec = fit.estimate.spec
    shown = {name: text for name, text in summary.facts.items() if name != "Formula"}
    sources = spec.design.names.sources.values()
    groups = {spec.response.name: spec.response.parts} if spec.response.name in spec.parts else {}
    groups |= {source.name: source.columns for source in sources if source.kind != "column"}
    shown |= {f"Parts of {name}": listing(parts, 60) for name, parts in groups.items()}
    if _nested(fit):
        for number, label in enumerate(spec.family.labels):
            members = np.compress(np.equal(spec.family.nest_numbers, number), spec.response.parts)
            shown[f"Nest {label}"] = listing(members, 60)
    remarks = list(dict.fromkeys([*summary.notes, *notes]))
    return Section("Model", [*([heading("Notes and warnings"), bullets(remarks)] if remarks else []), facts(shown)])


def tests(fit: "Fit") -> Section:
    blocks = []
    try:
        if len(found := fit.term_tests()):
            blocks += [
                paragraph(
                    "Each line tests whether a term's coefficients are all zero, given the other terms. A small "
                    "p-value is evidence of an association, and says nothing of its size."
                ),
                table(found.reset_index(), "One joint test for each term"),
            ]
    except (DataError, ConvergenceError) as error:
        blocks.append(paragraph(f"There are no tests of the terms. {error}"))
    if _nested(fit):
        try:
            result, _, note = str(fit.iia_test()).partition("\n")
            blocks.append(paragraph(f"The nests against the ordinary logit, by the {result}. {note}"))
        except (DataError, ConvergenceError) as error:
            blocks.append(paragraph(f"There is no test of the nests. {error}"))
    return Section("Tests", blocks or [paragraph("The model has no terms to test.")])


def coefficients(fit: "Fit", summary: "Summary") -> Section:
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
    blocks.append(picture(fit.plot.coefficients, "The coefficients."))
    return Section("Coefficients", [*blocks, *(table(frame, title) for title, frame in summary.tables.items())])


def diagnostics(fit: "Fit") -> Section:
    caption = "Observed against fitted values, and the residuals. A curve or a trend is something the model misses."
    return Section("Fit", [picture(fit.plot.diagnostics, caption)])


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
