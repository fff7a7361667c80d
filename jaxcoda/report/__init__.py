"""One self-contained HTML page about a fit: its data, model, effects in words, coefficients, tests and plots."""

from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from jaxcoda import __version__
from jaxcoda.report import sections
from jaxcoda.report.effects import effect_sections

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit

__all__ = ["render"]


def render(fit: "Fit", *, title: str | None = None, source: str | None = None, notes: Sequence[str] = ()) -> str:
    """The report as HTML. It runs no script and loads nothing.

    Args:
        fit: Any fit.
        title: The heading; by default it names the response.
        source: Where the data came from.
        notes: Remarks on the data, such as the warnings of the fit.
    """
    summary, name = fit.summary(), fit.estimate.spec.response.name
    pages = [
        sections.model(fit, summary, notes),
        effect_sections(fit),
        sections.tests(fit),
        sections.coefficients(fit, summary),
        sections.diagnostics(fit),
        sections.data(fit, source),
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__name__).joinpath("report.html").read_text(encoding="utf-8"))
    return template.render(
        title=title
        or f"Regression of {name if len(name) <= 60 else f'{len(fit.estimate.spec.response.parts)} shares'}",
        formula=fit.formula,
        sections=pages,
        version=__version__,
    )
