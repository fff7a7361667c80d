"""What a summary says about instruments, unlabeled parts and clusters by line."""

import numpy as np

from jaxcoda.design.line_clusters import cell_clusters
from jaxcoda.design.lines import WITHIN
from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference import coefficients, hypotheses
from jaxcoda.inference.instruments import STRONG
from jaxcoda.inference.weak import WeakInstruments
from jaxcoda.presentation.layout import p_text

FACTS = ("Outside good", "First stage", "Overidentification")
"""Those of `demand_facts` that have lines of their own."""


def demand_facts(estimate: Estimate, facts: dict[str, str]) -> dict[str, str]:
    """The facts about a fit's rows, with these."""
    spec, lines, facts = estimate.spec, estimate.lines, dict(facts)
    if spec.line_cluster:
        ways = zip(spec.line_cluster, cell_clusters(spec, estimate.require_sample()), strict=True)
        facts["Clusters"] = "clustered by " + " and ".join(f"{name} ({n.max() + 1:,} clusters)" for name, n in ways)
    if lines is not None and lines.sample is not None:
        layout, dropped = lines.layout, len(lines.sample.dropped)
        facts["Rows"] = f"{len(layout.labels):,}, with {len(layout.rows):,} lines" + f" ({dropped:,} dropped)" * (
            dropped > 0
        )
        facts["Rows"] += f", weighted by {spec.weights}" * bool(spec.weights)
        facts.pop("Not available", None)
        if lines.long.outside:
            rest = 100 * (1 - np.bincount(layout.rows, lines.shares))
            facts["Outside good"] = f"{rest.min():.3g}% to {rest.max():.3g}% of a row"
    if spec.instrumented:
        try:
            first = hypotheses.first_stage(estimate)
            each = (f"{F:.4g} for {term}{' (weak)' * (F < STRONG)}" for term, F in first["statistic"].items())
            facts["First stage"] = f"effective F {', '.join(each)}; excluded instruments: {first['instruments'].max()}"
            if first["instruments"].max() > len(first):
                test = hypotheses.overidentification_test(estimate)
                verdict = ": the instruments disagree, or the model is wrong" * (test.p_value < 0.05)
                facts["Overidentification"] = (
                    f"{test.test}'s J {test.statistic:.4g} on {test.df} df, p {p_text(test.p_value)}{verdict}"
                )
        except DataError as error:
            facts["Overidentification" if "First stage" in facts else "First stage"] = str(error)
    return facts


def demand_notes(estimate: Estimate) -> list[str]:
    notes = []
    if estimate.lines is not None and estimate.lines.nests is not None:
        value = coefficients.dissimilarity(estimate).estimate.item()
        notes.append(
            f"{WITHIN}: its coefficient is 1 - lambda, so the nests of {estimate.lines.nests!r} have lambda = "
            f"{value:.3g}.{' That is not consistent with utility-maximizing choice.' * (not 0 < value <= 1)}"
        )
    if estimate.spec.instrumented and estimate.uncertainty.vcov != "robust":
        notes.append(f"The {estimate.uncertainty.vcov} intervals hold only if the instruments are strong.")
    elif estimate.spec.instrumented and isinstance(estimate.covariance, WeakInstruments):
        notes.append("Intervals and p-values allow for weak instruments, so they need not be symmetric, or finite.")
    return notes + ["Effects and predictions keep each fitted line's residual."] * estimate.anchored
