"""`table`: models side by side; and the protocol by which the package maketables reads a `Fit`."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.effects.variables import sources
from jaxcoda.errors import DataError, check_count
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.coefficients import SHARED
from jaxcoda.presentation import summary
from jaxcoda.presentation.formats import ModelTable
from jaxcoda.presentation.selection import columns_of, find_parts, look_up, named_terms

STARS = (0.05, 0.01, 0.001)
"""A coefficient has a star for each of these that its p-value is below."""

_MAKETABLES = {"estimate": "b", "std_error": "se", "statistic": "t", "p_value": "p"}
_MAKETABLES |= {"conf_low": "ci95l", "conf_high": "ci95u"}


class Tabulated:
    """The members of a `Fit` that maketables reads. A coefficient is named `term[part]`."""

    estimate: Estimate

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        lines = _lines(self.estimate)
        names = [f"{term}[{part}]" if part else term for term, part in lines.index]
        return lines.rename(columns=_MAKETABLES)[list(_MAKETABLES.values())].set_axis(names)

    @property
    def __maketables_depvar__(self) -> str:
        odds = summary.odds_parts(self.estimate)
        if self.estimate.lines is not None:
            return self.estimate.lines.response
        return odds[0] if odds else self.estimate.spec.response.name

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(factor.label for factor in self.estimate.spec.design.absorbed) or None

    def __maketables_stat__(self, key: str) -> Any:
        if key == "se_type":
            return _errors(self.estimate)
        name = {"N": "nobs", "r2": "rsquared", "ll": "llf", "aic": "aic", "bic": "bic"}.get(key)
        return name and getattr(self, name)

    def for_maketables(self) -> Any:
        """The fit for `maketables.ETable`, which would take anything with `params` for a result of statsmodels."""
        return SimpleNamespace(**{name: getattr(self, name) for name in vars(Tabulated) if "__maketables" in name})


def table(
    fits: Any,
    keep: Any = None,
    *,
    parts: Any = None,
    labels: Mapping[str, str] | None = None,
    decimals: int = 3,
    stars: bool = True,
) -> ModelTable:
    """Models side by side. The result prints as text, and has `to_latex()`, `to_html()` and `to_markdown()`.

    The coefficients are those of each fit's summary: clr, or log odds for a response with two parts.

    Args:
        fits: A fit, a list of them, or a mapping from a column's heading to its fit.
        keep: The terms, design columns or variables to show, in order. By default, all.
        parts: The parts of the response to show. By default, all.
        labels: Text to show in place of the name of a term, a part, a response or an absorbed factor.
        decimals: Those of the coefficients and their errors.
        stars: Whether to mark p-values below 0.05, 0.01 and 0.001.
    """
    if not isinstance(fits, Mapping):
        listed = fits if np.iterable(fits) else [fits]
        fits = {f"({number})": fit for number, fit in enumerate(listed, 1)}
    if not fits or not all(isinstance(fit, Tabulated) for fit in fits.values()):
        raise DataError("table() takes a fit, a list of fits, or a mapping from headings to fits.")
    if not isinstance(labels or {}, Mapping):
        raise DataError(f"`labels` maps names to the text that is shown, as in {{'x': 'Income'}}; not {labels!r}.")
    check_count("decimals", decimals, 0)
    estimates, renamed = [fit.estimate for fit in fits.values()], dict(labels or {})
    if parts is not None:
        parts = find_parts(parts, [part for estimate in estimates for part in estimate.spec.response.parts])
    frames = [_lines(estimate, parts) for estimate in estimates]
    keys = list(dict.fromkeys(key for frame in frames for key in frame.index))
    terms = list(dict.fromkeys(term for term, _ in keys))
    order = {term: i for i, term in enumerate(terms if keep is None else _kept(estimates, terms, keep))}
    keys = sorted((key for key in keys if key[0] in order), key=lambda key: (order[key[0]], bool(key[1])))
    stubs, columns = 1 + any(part for _, part in keys), [_cells(frame, decimals, stars) for frame in frames]

    def label(name: Any) -> str:
        return str(renamed.get(name, name))

    def across(name: str, cells: Any) -> list[str]:
        return [name, *[""] * (stubs - 1), *cells]

    body = []
    for i, (term, part) in enumerate(keys):
        values, errors = zip(*(column.get((term, part), ("", "")) for column in columns), strict=True)
        body.append([*["" if i and keys[i - 1][0] == term else label(term), label(part)][:stubs], *values])
        body += [across("", errors)] * any(errors)
    header = [across("", map(str, fits)), across("", (label(fit.__maketables_depvar__) for fit in fits.values()))]
    facts = [_facts(fit, label) for fit in fits.values()]
    names = sorted(dict.fromkeys(name for own in facts for name in own), key=lambda name: name[0])
    footer = [across(name[1], (own.get(name, "") for own in facts)) for name in names]
    note = "Standard errors in parentheses."
    note += "".join(f" {'*' * count} p < {p}" for count, p in enumerate(STARS, 1)) * stars
    return ModelTable(
        header, body, footer, stubs, note * any(not estimate.uncertainty.missing for estimate in estimates)
    )


def _lines(estimate: Estimate, parts: list[str] | None = None) -> pd.DataFrame:
    """The coefficients by (term, part). A shared or a term's only one has no part, and a log-ratio names both."""
    lines, nests = summary.reported(estimate), estimate.spec.family.nests
    if parts is not None:
        lines = lines[lines["part"].isin(parts) | ~lines["part"].isin(estimate.spec.response.parts)]
    part = lines["part"].where(lines["part"] != SHARED, "")
    if nests is not None:
        last = {member: members[-1] for members in nests.groups.values() for member in members}
        part = part.mask(lines["equation"] == "within", part + " / " + part.map(last).fillna("").astype(str))
        part = part.mask(lines["equation"] == "between", part + f" / {estimate.spec.family.labels[-1]}")
        lines = lines.assign(p_value=lines["p_value"].mask(lines["equation"] == "dissimilarity"))  # its null is not 0
    elif summary.odds_parts(estimate) or not estimate.spec.response.compositional:
        part = part.mask(lines["term"].isin(estimate.spec.design.columns), "")
    return lines.assign(part=part).set_index(["term", "part"])


def _kept(estimates: list[Estimate], columns: list[str], keep: Any) -> list[str]:
    """The columns that some names stand for, in any of the fits."""
    known = {column: [column] for column in columns}
    for estimate in estimates:
        for name, terms in named_terms(estimate.spec.design, sources(estimate)).items():
            known.setdefault(name, []).extend(columns_of(estimate.spec.design, terms))
    if not (kept := look_up(known, keep, "`keep`")):
        raise DataError("`keep` names at least one term or variable. Leave it out to show all.")
    return kept


def _cells(lines: pd.DataFrame, decimals: int, stars: bool) -> dict[Any, tuple[str, str]]:
    return {
        key: (
            f"{value:z.{decimals}f}".replace("nan", "NaN") + "*" * stars * sum(p < bound for bound in STARS),
            "" if np.isnan(error) else f"({error:.{decimals}f})",
        )
        for key, value, error, p in lines[["estimate", "std_error", "p_value"]].itertuples(name=None)
    }


def _facts(fit: Any, label: Any) -> dict[tuple[int, str], str]:
    """The footer's cells, by the rank and the name of their line."""
    estimate, measures = fit.estimate, fit._measures
    found = {(0, f"Absorbed: {label(factor.label)}"): "yes" for factor in estimate.spec.design.absorbed}
    found |= {(1, "Method"): summary.method_name(estimate), (2, "Scale"): summary.scale_name(estimate)}
    found |= {(3, "Penalty"): str(estimate.penalty or ""), (4, "Errors"): _errors(estimate)}
    found[5, "Weights"] = label(estimate.spec.weights or "")
    found[6, "N"] = f"{measures.nobs:,}"
    explained = "" if np.isnan(measures.rsquared) else f"{measures.rsquared:z.3f}"
    found[7, f"{measures.geometry} R-squared".strip()] = explained
    return {name: text for name, text in found.items() if text}


def _errors(estimate: Estimate) -> str:
    if estimate.uncertainty.missing:
        return "none"
    cluster, strata = estimate.spec.cluster or estimate.spec.line_cluster, estimate.spec.strata
    by = f", by {' and '.join(cluster)}" * bool(cluster) + f", within {strata}" * bool(strata)
    return f"{estimate.uncertainty.vcov}{by}"
