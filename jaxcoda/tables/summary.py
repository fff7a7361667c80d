"""The summary of a fit, as text and as HTML."""

import html
import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxcoda.estimate import Estimate
from jaxcoda.tables import coefficients, prediction
from jaxcoda.tables.layout import as_text, readable
from jaxcoda.tables.measures import Measures

MAX_LINES = 240
"""The most lines of one table that a summary shows."""


@dataclass(frozen=True, eq=False)
class Summary:
    """Facts about a fit, its tables by title, and notes. It prints as text and renders in a notebook."""

    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def __repr__(self) -> str:
        width = max(map(len, self.facts))
        pieces = ["\n".join(f"{name:<{width}}  {value}" for name, value in self.facts.items())]
        pieces += [f"{title}\n{as_text(table)}" for title, table in self._shown()]
        return "\n\n".join([*pieces, *(textwrap.fill(note, 110) for note in self.notes)])

    def _repr_html_(self) -> str:
        facts = pd.Series(self.facts).to_frame().to_html(header=False)
        tables = (f"<h4>{html.escape(title)}</h4>{table.to_html(index=False)}" for title, table in self._shown())
        notes = (f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The classes keep MathJax from reading a $ in a label as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{facts}{"".join(tables)}{"".join(notes)}</div>'

    def _shown(self) -> list[tuple[str, pd.DataFrame]]:
        """A long table is cut to the first lines of each term. A term that a note is about is marked."""
        shown = []
        for title, table in self.tables.items():
            if len(table) > MAX_LINES:
                cut = (
                    table.groupby("term", sort=False).head(max(MAX_LINES // table["term"].nunique(), 3)).head(MAX_LINES)
                )
                title, table = f"{title}: {len(cut):,} of {len(table):,} lines; see tidy() and changed_parts()", cut
            marked = {
                term: f"{term} (see below)"
                for term in set(table["term"])
                for note in self.notes
                if note.startswith(f"{term}: ")
            }
            shown.append((title, readable(table.assign(term=table["term"].replace(marked)) if marked else table)))
        return shown


def summarize(estimate: Estimate, measures: Measures, facts: dict[str, str], level: float) -> Summary:
    """`facts` are the `sample_facts`."""
    spec, reason, phi = estimate.spec, estimate.why_no_errors, estimate.spec.precision
    found = {"Formula": spec.formula, "Method": _method(estimate), "Rows": facts["Rows"]}
    if "Absorbed" in facts:
        found["Absorbed"] = facts["Absorbed"]
    ending = "converged" if estimate.converged else "NOT converged"
    found["Objective"] = f"{estimate.objective:.8g} ({ending}; steps: {estimate.steps})"
    if measures.llf is not None:
        found["Likelihood"] = f"log {measures.llf:.3f}, AIC {measures.aic:.3f}, BIC {measures.bic:.3f}"
    varies = phi is not None and phi.columns != ["Intercept"] and estimate.model.dispersion is not None
    if phi is not None and not varies:
        found["Precision"] = f"{prediction.precision(estimate):.5g}"
    explained = "undefined" if np.isnan(measures.rsquared) else f"{measures.rsquared:.3f}"
    error = f"{100 * measures.error:.3g} points" if measures.geometry else f"{measures.error:.4g}"
    found["Goodness of fit"] = f"{measures.geometry} R-squared {explained}, mean absolute error {error}".strip()
    if estimate.penalty is not None:
        found["Penalty"] = f"{estimate.penalty}; {len(coefficients.selected(estimate))} terms kept"
    if reason is None:
        found["Errors"] = (
            ", ".join(filter(None, [_errors(estimate), facts.get("Clusters")])) + f"; {100 * level:g}% intervals"
        )
    if "Not available" in facts:
        found["Not available"] = facts["Not available"]
    for name, replaced in spec.replaced.items():
        within = " within nests" if name == spec.response.name and spec.family.nests else ""
        found[f"Zeros in {name}"] = f"{replaced.count:,} replaced{within} ({replaced.rule})"
    tables = _tables(estimate, level)
    if varies:
        tables["Log precision"] = coefficients.precision_tidy(estimate, level).drop(columns="part")
    notes = [*filter(None, [reason, facts.get("Note")]), *estimate.notices, *_nest_notes(estimate)]
    return Summary(
        found, {title: table.dropna(axis=1, how="all") for title, table in tables.items() if len(table)}, notes
    )


def sample_facts(estimate: Estimate) -> dict[str, str]:
    """What a summary says about the rows, in words."""
    if estimate.saved is not None:
        return dict(estimate.saved.facts)
    spec, sample = estimate.spec, estimate.require_sample()
    dropped = f" ({len(sample.dropped):,} dropped)" if len(sample.dropped) else ""
    facts = {"Rows": f"{sample.n:,}{dropped}{f', weighted by {spec.weights}' if spec.weights else ''}"}
    if spec.design.absorbed:
        facts["Absorbed"] = ", ".join(
            f"{factor.label} ({len(factor.levels):,} levels)" for factor in spec.design.absorbed
        )
        if estimate.solved is not None and (alone := int(estimate.solved.singletons.sum())):
            facts["Absorbed"] += f"; singletons, which add nothing: {alone:,}"
    if sample.clusters is not None:
        ways = zip(spec.cluster, sample.clusters, strict=True)
        facts["Clusters"] = "clustered by " + " and ".join(
            f"{name} ({codes.max() + 1:,} clusters)" for name, codes in ways
        )
    if sample.available is not None:
        facts["Not available"] = f"{np.sum(~sample.available):,} cells, held at 0"
    rows = estimate.fitted.rows
    if (
        (offered := spec.family.loss.offered(rows)) is not rows.available
        and sample.available is None
        and not offered.all()
    ):
        facts["Note"] = (
            "This method models each row's non-zero parts. Its fitted shares and effects are those of a row in which "
            "every part is present, so they overstate the mean share of a part that is often zero."
        )
    return facts


def _tables(estimate: Estimate, level: float) -> dict[str, pd.DataFrame]:
    family, response = estimate.spec.family, estimate.spec.response
    by_part = "By-part terms (change in a part's log odds for a unit of its own value)"
    if family.nests is not None:
        table = coefficients.tidy(estimate, level=level)
        titles = {
            "by_part": by_part,
            "within": "Within nests (log-ratios to each nest's last part)",
            "between": f"Between nests (log-ratios to {family.labels[-1]})",
            "dissimilarity": "Dissimilarity (lambda; the ordinary logit has 1, see iia_test)",
        }
        return {title: table[table.equation == key].drop(columns="equation") for key, title in titles.items()}
    odds = len(response.parts) == 2 and not family.loss.models_total
    # A chosen category is compared with the first, as in a logistic regression; a rate with the rest.
    part, base = response.parts[:: -1 if response.one_hot else 1] if odds else (None, None)
    table = coefficients.tidy(estimate, "alr" if odds else None, base, level=level)
    title = "Coefficients (clr)" if response.compositional else "Coefficients"
    if odds:
        with np.errstate(over="ignore"):
            title, table = f"Log odds of {part} against {base}", table.assign(odds_ratio=np.exp(table["estimate"]))
    own = table["term"].isin(estimate.spec.design.by_part.columns if estimate.spec.design.by_part else ())
    return {by_part: table[own], title: table[~own].drop(columns=["part"] * odds)}


def _method(estimate: Estimate) -> str:
    family = estimate.spec.family
    if family.nests is not None:
        return f"{family.name}, nested logit{' in two steps' if family.nests.sequential else ''}"
    return family.name + (", with the log total" if family.loss.models_total else "")


def _errors(estimate: Estimate) -> str:
    if estimate.vcov != "bootstrap":
        return str(estimate.vcov)
    return f"bootstrap, {len(estimate.draws):,} replicates ({np.isnan(estimate.draws).any(axis=1).sum()} failed)"


def _nest_notes(estimate: Estimate) -> list[str]:
    if (nests := estimate.spec.family.nests) is None:
        return []
    branching, notes = {label: parts for label, parts in nests.groups.items() if len(parts) > 1}, []
    if nests.between is not None:
        last = ", ".join(parts[-1] for parts in branching.values())
        notes.append(f"With separate between-nest terms, the fit depends on which part is last in each nest ({last}).")
    if outside := [
        label for label, value in zip(branching, estimate.model.dissimilarity.value, strict=True) if not 0 < value <= 1
    ]:
        notes.append(
            f"Lambda lies outside (0, 1] for {', '.join(outside)}. The fit still describes the shares, but is "
            "not consistent with utility-maximizing choice."
        )
    return notes
