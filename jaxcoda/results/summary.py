"""The summary of a fit, as text and as HTML."""

import html
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxcoda.methods.nested import Nested, Sequential
from jaxcoda.results.uncertainty import why_no_errors

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit


@dataclass(frozen=True, eq=False)
class Summary:
    """Facts about a fit, its tables by title, and notes. It prints as text and renders in a notebook."""

    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def __repr__(self) -> str:
        width = max(map(len, self.facts))
        pieces = ["\n".join(f"{name:<{width}}  {value}" for name, value in self.facts.items())]
        for title, table in self.tables.items():
            pieces.append(f"{title}\n{table.to_string(index=False, float_format=_number)}")
        return "\n\n".join([*pieces, *(textwrap.fill(note, 110) for note in self.notes)])

    def _repr_html_(self) -> str:
        facts = pd.Series(self.facts).to_frame().to_html(header=False)
        tables = (
            f"<h4>{html.escape(title)}</h4>{table.to_html(index=False, float_format=_number)}"
            for title, table in self.tables.items()
        )
        notes = (f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The classes keep MathJax from reading a $ in a label as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{facts}{"".join(tables)}{"".join(notes)}</div>'


def summarize(fit: "Fit", level: float) -> Summary:
    problem, reason = fit._problem, why_no_errors(fit)
    dropped = f" ({len(fit.dropped):,} dropped)" if len(fit.dropped) else ""
    weighted = f", weighted by {problem.weights}" if problem.weights else ""
    facts = {"Formula": problem.formula, "Method": _method(fit), "Rows": f"{fit.nobs:,}{dropped}{weighted}"}
    facts["Objective"] = (
        f"{fit.objective:.8g} ({'converged' if fit.converged else 'NOT converged'}; steps: {fit.steps})"
    )
    if fit.llf is not None:
        facts["Likelihood"] = f"log {fit.llf:.3f}, AIC {fit.aic:.3f}, BIC {fit.bic:.3f}"
    if isinstance(fit.precision, float):
        facts["Precision"] = f"{fit.precision:.5g}"
    facts["Goodness of fit"] = _goodness(fit)
    if fit.penalty is not None:
        facts["Penalty"] = f"{fit.penalty}; {len(fit.selected)} terms kept"
    if reason is None:
        facts["Errors"] = f"{_errors(fit)}; {100 * level:g}% intervals"
    if problem.available is not None:
        facts["Not available"] = f"{np.sum(~problem.available):,} cells, held at 0"
    for name, replaced in problem.replaced.items():
        within = " within nests" if name == problem.response.name and isinstance(fit.method, Nested) else ""
        facts[f"Zeros in {name}"] = f"{replaced.count:,} replaced{within} ({replaced.rule})"
    notes = [reason] if reason else []
    if problem.available is None and problem.rows.available is not None and not problem.observed.all():
        notes.append(
            "This method models each row's non-zero parts. Its fitted shares and effects are those of a row in which "
            "every part is present, so they overstate the mean share of a part that is often zero."
        )
    if isinstance(fit.method, Nested):
        table = fit.tidy(level=level)
        titles = {
            "within": "Within nests (log-ratios to each nest's last part)",
            "between": f"Between nests (log-ratios to {fit.method.labels[-1]})",
            "dissimilarity": "Dissimilarity (lambda; the ordinary logit has 1, see iia_test)",
        }
        tables = {title: table[table.equation == key].drop(columns="equation") for key, title in titles.items()}
        notes += _nest_notes(fit, fit.method)
    else:
        tables = {"Coefficients (clr)" if problem.response.compositional else "Coefficients": fit.tidy(level=level)}
    if isinstance(fit.precision, pd.Series):
        tables["Log precision"] = fit.tidy_precision(level=level).drop(columns="part")
    return Summary(facts, {title: table.dropna(axis=1, how="all") for title, table in tables.items()}, notes)


def _number(value: float) -> str:
    return f"{value:.4g}"


def _method(fit: "Fit") -> str:
    method = fit.method
    if isinstance(method, Nested):
        return f"{method.name}, nested logit{' in two steps' if isinstance(method, Sequential) else ''}"
    return method.name + (", with the log total" if method.models_total else "")


def _errors(fit: "Fit") -> str:
    problem = fit._problem
    clusters = (
        "" if problem.clusters is None else f"clustered by {problem.cluster} ({problem.clusters.max() + 1:,} clusters)"
    )
    if fit.vcov == "bootstrap":
        return ", ".join(filter(None, [f"bootstrap, {len(fit._draws):,} replicates ({fit.failed} failed)", clusters]))
    return clusters or str(fit.vcov)


def _goodness(fit: "Fit") -> str:
    """The share of the variation around the mean that the fit explains, in the geometry that suits the method."""
    problem = fit._problem
    y, m, w = problem.observed, fit._fitted, problem.row_weights
    offered = np.ones(y.shape) if problem.rows.available is None else np.asarray(problem.rows.available).T[: problem.n]
    if not offered.all():  # ZADR is judged on what it models: the parts that are present
        m = m * offered / np.sum(m * offered, axis=1, keepdims=True)
    error = w @ np.abs(y - m).mean(axis=1)
    if not problem.response.compositional:
        left, whole = (w @ (y - a)[:, 0] ** 2 for a in (m, w @ y))
        return f"R-squared {_explained(left, whole)}, mean absolute error {error:.4g}"
    if fit.method.needs_positive and fit.precision is None:
        gap, logs = np.log(y) - np.log(np.maximum(m, 1e-300)), np.log(y)
        name, left, whole = "Aitchison", w @ gap.var(axis=1), w @ (logs - w @ logs).var(axis=1)
    else:
        null = (w @ y) * offered
        null /= null.sum(axis=1, keepdims=True)
        name = "KL"
        left, whole = (w @ np.sum(y * np.log(np.where(y > 0, y, 1) / np.maximum(a, 1e-300)), axis=1) for a in (m, null))
    return f"{name} R-squared {_explained(left, whole)}, mean absolute error {100 * error:.3g} points"


def _explained(left: float, whole: float) -> str:
    return f"{1 - left / whole:.3f}" if whole > 1e-25 else "undefined"


def _nest_notes(fit: "Fit", method: Nested) -> list[str]:
    parts, notes = fit._problem.response.parts, []
    if method.between is not None:
        last = ", ".join(parts[nest[-1]] for nest in method.nests if len(nest) > 1)
        notes.append(f"With separate between-nest terms, the fit depends on which part is last in each nest ({last}).")
    values = fit.dissimilarity["estimate"]
    if len(outside := values[(values <= 0) | (values > 1)]):
        notes.append(
            f"Lambda lies outside (0, 1] for {', '.join(outside.index)}. The fit still describes the shares, but is "
            "not consistent with utility-maximizing choice."
        )
    return notes
