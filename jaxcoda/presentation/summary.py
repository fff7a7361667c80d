"""The summary of a fit, as text and as HTML."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.frames import numbers
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.effects import prediction
from jaxcoda.errors import collect_notices, listing
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.measures import Measures, ranking
from jaxcoda.inference import coefficients
from jaxcoda.inference.sampling import singletons
from jaxcoda.presentation import short_panels
from jaxcoda.presentation.demand import FACTS, demand_facts, demand_notes
from jaxcoda.presentation.layout import FIGURE_SPACE, LABELS, NO_MATH, as_text, readable, without_blank_columns
from jaxcoda.presentation.selection import columns_of, crowded_terms, largest_parts
from jaxcoda.special import is_whole
from jaxcoda.transforms.limits import BelowLimit

MAX_LINES = 150
"""The most lines of one table that a summary prints."""


@dataclass(frozen=True, eq=False)
class Summary:
    """Facts about a fit, its tables by title, and notes. It prints as text and renders in a notebook.

    Attributes:
        facts: The lines above the tables, by name.
        tables: The whole tables.
        notes: The fit's warnings, and other remarks.
        printed: The `tables` as they are printed: a long one is shortened, and its title says how.
    """

    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    printed: dict[str, pd.DataFrame]

    def __repr__(self) -> str:
        width = max(map(len, self.facts))
        pieces = ["\n".join(f"{name:<{width}}  {value}" for name, value in self.facts.items())]
        pieces += [f"{textwrap.fill(title, 110)}\n{as_text(table)}" for title, table in self._readable()]
        return "\n\n".join([*pieces, *(textwrap.fill(note, 110) for note in self.notes)])

    def _repr_html_(self) -> str:
        pieces = [pd.Series(self.facts).to_frame().to_html(header=False)]
        for title, table in self._readable():
            numbers = {name: table[name].str.replace(" ", FIGURE_SPACE) for name in table if name not in LABELS}
            pieces.append(f"<h4>{html.escape(title)}</h4>{table.assign(**numbers).to_html(index=False)}")
        pieces += [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return f'<div class="{NO_MATH}">{"".join(pieces)}</div>'

    def _readable(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """A term that a note is about is marked."""
        for title, table in self.printed.items():
            noted = table["term"].map(lambda term: any(note.startswith(f"{term}: ") for note in self.notes))
            yield title, readable(table.assign(term=table["term"].mask(noted, table["term"] + " (see below)")))


def summarize(estimate: Estimate, measures: Measures, facts: dict[str, str], level: float) -> Summary:
    """`facts` are the `sample_facts`."""
    spec, reason, phi = estimate.spec, estimate.uncertainty.missing, estimate.spec.precision
    found = {"Formula": (estimate.lines or spec).formula, "Method": method_name(estimate), "Rows": facts["Rows"]}
    found |= {name: facts[name] for name in ("Events", "Absorbed") if name in facts}
    if empty := spec.design.empty:
        found["Empty cells"] = listing(f"{len(block.columns):,} of {block.term}" for block in empty) + ", left out"
    ending = "converged" if estimate.converged else "NOT converged"
    found["Objective"] = f"{estimate.objective:.8g} ({ending}; steps: {estimate.steps})"
    if measures.llf is not None:
        found["Likelihood"] = f"log {measures.llf:.3f}, AIC {measures.aic:.3f}, BIC {measures.bic:.3f}"
    varies = phi is not None and phi.columns != ["Intercept"] and estimate.model.dispersion is not None
    biased = coefficients.biased_precision(estimate)
    if phi is not None and not varies:
        found["Precision"] = "not determined (see below)" if biased else f"{prediction.precision(estimate):.5g}"
    explained = "undefined" if np.isnan(measures.rsquared) else f"{measures.rsquared:.3f}"
    error = f"{100 * measures.error:.3g} points" if measures.geometry else f"{measures.error:.4g}"
    error += " in the log shares" * bool(estimate.lines and not measures.geometry)
    found["Goodness of fit"] = f"{measures.geometry} R-squared {explained}, mean absolute error {error}".strip()
    if spec.family.outcome is not None:
        deviance = f"deviance R-squared {explained}" * spec.family.loss.separable
        found["Goodness of fit"] = ", ".join(filter(None, [facts.get("Ranking"), deviance]))
    if estimate.penalty is not None:
        found["Penalty"] = f"{estimate.penalty}; {len(coefficients.selected(estimate))} terms kept"
    if reason is None:
        found["Errors"] = (
            ", ".join(filter(None, [_errors(estimate), facts.get("Clusters"), facts.get("Strata")]))
            + f"; {100 * level:g}% intervals"
        )
    if estimate.optimum is not None:
        found["Short panel"] = short_panels.correction(estimate)
    found |= {name: facts[name] for name in FACTS if name in facts}
    if "Not available" in facts:
        found["Not available"] = facts["Not available"]
    for name, replaced in spec.replaced.items():
        within = " within nests" if name == spec.response.name and spec.family.nests else ""
        found[f"Zeros in {name}"] = f"{replaced.count:,} replaced{within} ({replaced.rule})"
        if isinstance(rule := replaced.rule, BelowLimit):
            how = "at their means" if estimate.penalty else f"{rule.draws} completed tables"
            found[f"Zeros in {name}"] = f"{replaced.count:,} under a limit" + f" ({replaced.censored}); {how}" * bool(
                replaced.count
            )
    tables = short_panels.share_points(estimate, level) | _tables(estimate, level)
    if varies and not biased:
        with collect_notices():  # they are among the notes
            tables["Log precision"] = coefficients.precision_tidy(estimate, level).drop(columns="part")
    notes = [*filter(None, [reason, facts.get("Note"), facts.get("Counts")]), *estimate.notices, *_nest_notes(estimate)]
    notes += [coefficients.ROUGH_PRECISION] * bool(phi and estimate.optimum and not biased)
    notes += [short_panels.ASSUMPTION] * (estimate.optimum is not None) + demand_notes(estimate)
    tables = {title: without_blank_columns(table) for title, table in tables.items() if len(table)}
    return Summary(found, tables, notes, dict(_shortened(estimate, *entry) for entry in tables.items()))


def sample_facts(estimate: Estimate) -> dict[str, str]:
    """What a summary says about the rows, in words."""
    if estimate.saved is not None:
        return dict(estimate.saved.facts)
    spec, sample = estimate.spec, estimate.require_sample()
    dropped = f" ({len(sample.dropped):,} dropped)" if len(sample.dropped) else ""
    repeated = f", counted by {spec.frequencies}" if spec.frequencies else ""
    facts = {"Rows": f"{sample.n:,}{dropped}{repeated}{f', weighted by {spec.weights}' if spec.weights else ''}"}
    if reading := _reading_of_counts(spec, sample):
        facts["Counts"] = reading
    if (outcome := spec.family.outcome) is not None:
        facts["Events"] = f"{sample.y.sum():,.10g}"
        if spec.response.strata and sample.spells is not None:
            facts["Events"] += f", in {sample.spells[2].max() + 1:,.0f} strata of {listing(spec.response.strata)}"
        facts |= {"Ranking": f"{outcome.ranking} {ranking(estimate):.3f}"} if outcome.ranking else {}
    elif not spec.response.compositional and np.isin(sample.y, (0, 1)).all():
        facts["Note"] = (
            f"{spec.response.name} is 0 or 1, and was fitted by least squares, so a coefficient is a change in the "
            "probability. For odds ratios, and risks that stay between 0 and 1, use method='logistic'."
        )
    if spec.design.absorbed:
        facts["Absorbed"] = ", ".join(
            f"{factor.label} ({len(factor.levels):,} levels)" for factor in spec.design.absorbed
        )
        if estimate.solved is not None and (
            alone := int(singletons(estimate.solved.setup.factors.codes[:, : sample.n], sample.n).sum())
        ):
            facts["Absorbed"] += f"; singletons, which add nothing: {alone:,}"
    if sample.clusters is not None:
        ways = zip(spec.cluster, sample.clusters, strict=True)
        facts["Clusters"] = "clustered by " + " and ".join(
            f"{name} ({codes.max() + 1:,} clusters)" for name, codes in ways
        )
    if sample.strata is not None:
        facts["Strata"] = f"within {spec.strata} ({sample.strata.codes.max() + 1:,} strata)"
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
    return demand_facts(estimate, facts)


def _reading_of_counts(spec: Specification, sample: Sample) -> str | None:
    """Which reading was taken of weights, or totals, that could be counts of independent cases."""
    if spec.frequencies or spec.strata:
        return None
    if spec.weights:
        weights = numbers(sample.frame[spec.weights])
        if weights.max() > 1 and is_whole(weights).all():
            return (
                f"The weights {spec.weights!r} are whole numbers, and were read as weights: each row is one case. If "
                "they count cases, pass them as frequencies instead."
            )
    elif spec.family.loss.canonical and np.ptp(sample.totals) > 0.5 and is_whole(sample.y * sample.totals).all():
        return (
            "The response is in whole numbers, and each row counted once, whatever its total. If they count "
            "independent cases, such as events and non-events, the method 'multinomial' counts each case."
        )
    return None


def odds_parts(estimate: Estimate) -> tuple[str, ...]:
    """For a response that is read in log odds, the part above and the part below; else nothing."""
    family, response = estimate.spec.family, estimate.spec.response
    if estimate.lines or len(response.parts) != 2 or family.loss.models_total or family.nests is not None:
        return ()
    # A chosen category is compared with the first, as in a logistic regression; a rate with the rest.
    return tuple(response.parts[:: -1 if response.one_hot else 1])


def reported(estimate: Estimate, level: float = 0.95) -> pd.DataFrame:
    """`tidy()`, but in log odds for two parts: their clr coefficients are half of what a reader expects."""
    odds = odds_parts(estimate)
    return coefficients.tidy(estimate, "alr" if odds else None, odds[1] if odds else None, level=level)


def scale_name(estimate: Estimate) -> str:
    """What the row-level coefficients of `reported` measure; nothing for a scalar response."""
    if estimate.spec.family.nests is not None:
        return "log-ratio"
    if estimate.lines is not None:
        return ""
    if (outcome := estimate.spec.family.outcome) is not None:
        return f"log {outcome.measure}"
    return "log odds" if odds_parts(estimate) else "clr" * estimate.spec.response.compositional


def _tables(estimate: Estimate, level: float) -> dict[str, pd.DataFrame]:
    family, table = estimate.spec.family, reported(estimate, level)
    by_part = "By-part terms (change in a part's log odds for a unit of its own value)"
    if estimate.lines is not None:
        return {"Coefficients (change in a line's utility)": table.drop(columns="part")}
    if family.nests is not None:
        table.loc[table.equation == "dissimilarity", ["statistic", "p_value"]] = np.nan  # its null is not 0
        titles = {
            "by_part": by_part,
            "within": "Within nests (log-ratios to each nest's last part)",
            "between": f"Between nests (log-ratios to {family.labels[-1]})",
            "dissimilarity": "Dissimilarity (lambda; the ordinary logit has 1, see iia_test)",
        }
        return {title: table[table.equation == key].drop(columns="equation") for key, title in titles.items()}
    title, odds = "Coefficients (clr)" if estimate.spec.response.compositional else "Coefficients", odds_parts(estimate)
    if odds or family.outcome:
        measure, ends = (
            family.outcome.measure if family.outcome else "odds",
            table[["estimate", "conf_low", "conf_high"]],
        )
        title = f"Log {measure} of {' against '.join(odds) or estimate.spec.response.name}"
        with np.errstate(over="ignore"):
            table = table.join(np.exp(ends).set_axis([f"{measure}_ratio", "ratio_low", "ratio_high"], axis=1))
    own = table["term"].isin(estimate.spec.design.by_part.columns if estimate.spec.design.by_part else ())
    return {by_part: table[own], title: table[~own].drop(columns=["part"] * bool(odds or family.outcome))}


def _shortened(estimate: Estimate, title: str, table: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """A long table loses, in turn and until it is short: zeros, small parts, factors of many levels, its end."""
    design, parts, largest = estimate.spec.design, estimate.spec.response.parts, largest_parts(estimate)
    crowded, kept = crowded_terms(design), table
    removed: list[str] = []
    cuts = {
        "the coefficients that are 0": table["estimate"] == 0,
        f"the {len(parts) - len(largest):,} {'later' if estimate.sample is None else 'smaller'} parts": (
            table.isin({"part": list(set(parts) - set(largest))}).any(axis=1)
        ),
        listing(crowded): table["term"].isin(columns_of(design, crowded)),
    }
    for what, lines in cuts.items():
        if len(kept) > MAX_LINES and 0 < (gone := lines[kept.index]).sum() < len(kept):
            kept, removed = kept[~gone], [*removed, what]
    if len(kept) > MAX_LINES:
        kept, removed = kept.head(MAX_LINES), [*removed, "the last lines"]
    if removed:
        title += f": {len(kept):,} of the {len(table):,} lines of tidy(), without {', or '.join(removed)}"
    return title, kept


def method_name(estimate: Estimate) -> str:
    family = estimate.spec.family
    if family.nests is not None:
        return f"{family.name}, nested logit{' in two steps' if family.nests.sequential else ''}"
    if estimate.lines is not None or estimate.spec.instrumented:
        name = "logratio" if estimate.lines and family.method is None else family.name
        nested = ", nested logit" * bool(estimate.lines and estimate.lines.nests)
        return (
            name + nested + ", in two stages" * estimate.spec.instrumented + ", unlabeled parts" * bool(estimate.lines)
        )
    return family.name + (", with the log total" if family.loss.models_total else "")


def _errors(estimate: Estimate) -> str:
    if estimate.uncertainty.vcov != "bootstrap":
        return str(estimate.uncertainty.vcov)
    draws = estimate.uncertainty.draws
    return f"bootstrap, {len(draws):,} replicates ({np.isnan(draws).any(axis=1).sum()} failed)"


def _nest_notes(estimate: Estimate) -> list[str]:
    if (nests := estimate.spec.family.nests) is None:
        return []
    branching, notes = {label: parts for label, parts in nests.groups.items() if len(parts) > 1}, []
    if nests.between is not None:
        last = ", ".join(parts[-1] for parts in branching.values())
        notes.append(f"With separate between-nest terms, the fit depends on which part is last in each nest ({last}).")
    lambdas: Any = estimate.model.dissimilarity
    if outside := [label for label, value in zip(branching, lambdas.value, strict=True) if not 0 < value <= 1]:
        notes.append(
            f"Lambda lies outside (0, 1] for {', '.join(outside)}. The fit still describes the shares, but is "
            "not consistent with utility-maximizing choice."
        )
    return notes
