"""One column of a table of models: a fit's coefficients, or a table of its effects."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxcoda.effects.variables import sources
from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.measures import Measures
from jaxcoda.inference.coefficients import SHARED, tidy
from jaxcoda.presentation import summary
from jaxcoda.presentation.layout import cell
from jaxcoda.presentation.selection import columns_of, named_terms

_VALUES = ("before", "after", "cost", "average")
"""The columns before `estimate` that name no line."""

_NAMES = ("term", "contrast", "y_num", "x_num")
"""The columns whose cells name a line by themselves."""


class TableColumn(NamedTuple):
    """What a table shows of one fit, or of one table of effects.

    Attributes:
        lines: The estimates, indexed by (term, part). A line that has no part has "".
        parts: The parts of the response.
        names: The terms for which each formula term or variable stands.
        response: The names of the response: its own, and any that it is set against.
        facts: The footer's cells, by the rank and the name of their line.
    """

    lines: pd.DataFrame
    parts: tuple[str, ...]
    names: dict[str, list[str]]
    response: tuple[str, ...] = ()
    facts: dict[tuple[int, str], str] = {}  # noqa: RUF012


def of_fit(estimate: Estimate, measures: Measures, reference: str | None, label: Callable[[str], str]) -> TableColumn:
    design = estimate.spec.design
    names = {name: columns_of(design, terms) for name, terms in named_terms(design, sources(estimate)).items()}
    facts = {(0, f"Absorbed: {label(factor.label)}"): "yes" for factor in design.absorbed}
    scale = summary.scale_name(estimate) if reference is None else f"log odds against {label(reference)}"
    facts |= {(1, "Method"): summary.method_name(estimate), (2, "Scale"): scale}
    facts |= {(3, "Penalty"): str(estimate.penalty or ""), (4, "Errors"): errors_name(estimate)}
    facts |= {(5, "Weights"): label(estimate.spec.weights or ""), (6, "N"): f"{measures.nobs:,}"}
    facts[7, f"{measures.geometry} R-squared".strip()] = (
        "" if pd.isna(measures.rsquared) else f"{measures.rsquared:z.3f}"
    )
    return TableColumn(
        coefficient_lines(estimate, reference),
        estimate.spec.response.parts,
        names,
        response_names(estimate, reference),
        {name: text for name, text in facts.items() if text},
    )


def of_effects(effects: pd.DataFrame) -> TableColumn:
    """The columns before `estimate`, and any `contrast`, name each line: `part` is its part, and the rest its term."""
    if not {"estimate", "std_error", "conf_low", "conf_high"} <= set(effects.columns):
        raise DataError("A table of effects needs the columns estimate, std_error, conf_low and conf_high.")
    naming = (np.arange(effects.shape[1]) < effects.columns.get_loc("estimate")) | (effects.columns == "contrast")
    leading = effects.loc[:, naming].drop(columns=list(_VALUES), errors="ignore")
    part = leading.pop("part").astype(str).tolist() if "part" in leading else [""] * len(effects)
    for side in "yx":
        if {f"{side}_num", f"{side}_den"} <= set(leading.columns):
            leading[f"{side}_num"] = leading[f"{side}_num"].astype(str) + " / " + leading.pop(f"{side}_den").astype(str)
    terms = [
        ", ".join(text if name in _NAMES else f"{name} = {text}" for name, text in line.items())
        for _, line in leading.astype(object).map(cell).iterrows()
    ]
    # The only part, such as an outcome, heads its column, so that the effects on several outcomes share their lines.
    response = (part[0],) if len(set(part)) == 1 and part[0] and len(leading.columns) else ()
    shown = [""] * len(part) if response else part
    index = pd.MultiIndex.from_arrays([terms, shown] if len(leading.columns) else [part, terms])
    if not index.is_unique:
        raise DataError("Two lines of a table of effects have the same labels. Keep the columns before `estimate`.")
    return TableColumn(effects.set_axis(index), tuple(part), {}, response)


def coefficient_lines(estimate: Estimate, reference: str | None = None) -> pd.DataFrame:
    """The coefficients by (term, part). A shared or a term's only one has no part, and a log-ratio names both."""
    spec, nests = estimate.spec, estimate.spec.family.nests
    if reference is not None and not spec.response.compositional:
        raise DataError("`reference` names a part of a compositional response, and this one is scalar. Leave it out.")
    lines = summary.reported(estimate) if reference is None else tidy(estimate, "alr", reference)
    part = lines["part"].where(lines["part"] != SHARED, "")
    if nests is not None:
        last = {member: members[-1] for members in nests.groups.values() for member in members}
        part = part.mask(lines["equation"] == "within", part + " / " + part.map(last).fillna("").astype(str))
        part = part.mask(lines["equation"] == "between", part + f" / {spec.family.labels[-1]}")
        lines = lines.assign(p_value=lines["p_value"].mask(lines["equation"] == "dissimilarity"))  # its null is not 0
    elif summary.odds_parts(estimate) or not spec.response.compositional:
        part = part.mask(lines["term"].isin(spec.design.columns), "")
    return lines.set_axis(pd.MultiIndex.from_arrays([lines["term"], part]))


def response_names(estimate: Estimate, reference: str | None = None) -> tuple[str, ...]:
    """Log odds name both parts, unless the second is written in terms of the first, as in `y + I(1 - y)`."""
    if estimate.lines is not None:
        return (estimate.lines.response,)
    if not (odds := summary.odds_parts(estimate)):
        return (estimate.spec.response.name,)
    above, below = odds[::-1] if reference == odds[0] else odds
    return (above,) if below.startswith("I(") and above in below else (above, below)


def errors_name(estimate: Estimate) -> str:
    if estimate.uncertainty.missing:
        return "none"
    cluster, strata = estimate.spec.cluster or estimate.spec.line_cluster, estimate.spec.strata
    by = f", by {' and '.join(cluster)}" * bool(cluster) + f", within {strata}" * bool(strata)
    return f"{estimate.uncertainty.vcov}{by}"
