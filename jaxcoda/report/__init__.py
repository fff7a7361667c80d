"""One self-contained HTML page about a fit: its data, model, effects in words, coefficients, tests and plots."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from jaxcoda.errors import DataError
from jaxcoda.report import outcomes, sections
from jaxcoda.report.blocks import page
from jaxcoda.report.demand import line_effects, markup_section
from jaxcoda.report.effects import effect_sections
from jaxcoda.report.exploration import render_exploration
from jaxcoda.report.scope import Scope

if TYPE_CHECKING:
    from jaxcoda.api.fit import Fit

__all__ = ["render", "render_exploration"]


def render(
    fit: "Fit",
    *,
    title: str | None = None,
    source: str | None = None,
    notes: Sequence[str] = (),
    omit: Sequence[str] = (),
    parts: Sequence[str] | None = None,
    markups: pd.DataFrame | None = None,
) -> str:
    """The report as HTML. It runs no script and loads nothing.

    Args:
        fit: Any fit that holds its rows.
        title: The heading; by default it names the response.
        source: Where the data came from.
        notes: Remarks on the data, which follow the fit's own notes and warnings.
        omit: Formula terms to leave out of the page, such as controls. A variable's name stands for all its terms.
            Absorbed effects are always left out, and so are factors of over 25 levels beside other terms.
        parts: The parts of the response to show: by default all or, of over 20, the 8 with the largest mean shares.
        markups: A table from `fit.markups(...)`, at the default level, which gets a section.
    """
    if fit.estimate.sample is None:
        raise DataError("A report needs the rows fitted, and this fit was saved without them. Save it with data=True.")
    scope = Scope.of(fit.estimate, omit, parts)
    summary, lines = fit.summary(), fit.estimate.lines
    name = fit.estimate.spec.response.name if lines is None else lines.response
    pages = [
        sections.model(fit, scope, summary, notes),
        *sections.changes(fit, scope),
        (line_effects if lines else effect_sections)(fit, scope),
        *([] if markups is None else [markup_section(markups)]),
        *outcomes.survival(fit),
        sections.tests(fit, scope),
        sections.coefficients(fit, scope, summary),
        sections.diagnostics(fit, scope),
        sections.data(fit, source),
    ]
    subject = name if len(name) <= 60 else f"{len(fit.estimate.spec.response.parts)} shares"
    return page(title or f"Regression of {subject}", fit.formula, pages)
