"""`table`: models side by side; and the protocol by which the package maketables reads a `Fit`."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError, check_count
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.coefficients import SHARED
from jaxcoda.presentation import side_by_side
from jaxcoda.presentation.formats import ModelTable
from jaxcoda.presentation.selection import find_parts, look_up
from jaxcoda.presentation.side_by_side import TableColumn

STARS = (0.05, 0.01, 0.001)
"""A coefficient has a star for each of these that its p-value is below."""

_MAKETABLES = {"estimate": "b", "std_error": "se", "statistic": "t", "p_value": "p"}
_MAKETABLES |= {"conf_low": "ci95l", "conf_high": "ci95u"}


class Tabulated:
    """The members of a `Fit` that maketables reads. A coefficient is `term (part)`, as brackets mean a level."""

    estimate: Estimate

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        lines = side_by_side.coefficient_lines(self.estimate)
        names = [f"{term} ({part})" if part else term for term, part in lines.index]
        return lines.rename(columns=_MAKETABLES)[list(_MAKETABLES.values())].set_axis(names)

    @property
    def __maketables_depvar__(self) -> str:
        return " vs ".join(side_by_side.response_names(self.estimate))

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(factor.label for factor in self.estimate.spec.design.absorbed) or None

    def __maketables_stat__(self, key: str) -> Any:
        if key == "se_type":
            return side_by_side.errors_name(self.estimate)
        name = {"N": "nobs", "r2": "rsquared", "ll": "llf", "aic": "aic", "bic": "bic"}.get(key)
        return name and getattr(self, name)

    def for_maketables(self) -> Any:
        """The fit for `maketables.ETable`, which would take anything with `params` for a result of statsmodels."""
        return SimpleNamespace(**{name: getattr(self, name) for name in vars(Tabulated) if "__maketables" in name})


def table(
    fits: Any,
    keep: Any = None,
    *,
    reference: str | None = None,
    parts: Any = None,
    labels: Mapping[str, str] | None = None,
    decimals: int = 3,
    stars: bool = True,
    intervals: bool = False,
) -> ModelTable:
    """Models, or their effects, side by side. The result prints as text, and has `to_latex()` and the like.

    The coefficients are those of each fit's summary: clr, or log odds for a response with two parts.

    Args:
        fits: A fit, a list of them, or a mapping from a column's heading to its fit. A table of effects, such as
            `fit.elasticities(...)`, may stand in place of any fit.
        keep: The terms, design columns or variables to show, in order. By default, all.
        reference: A part against which to show log odds.
        parts: The parts of the response to show. By default, all.
        labels: Text to show in place of the name of a term, a part, a response or an absorbed factor.
        decimals: Those of the coefficients and their errors.
        stars: Whether to mark p-values below 0.05, 0.01 and 0.001. Most tables of effects have none.
        intervals: Whether to show confidence intervals in place of standard errors, as is usual for ratios.
    """
    if not isinstance(fits, Mapping):
        listed = fits if np.iterable(fits) and not isinstance(fits, pd.DataFrame) else [fits]
        fits = {f"({number})": fit for number, fit in enumerate(listed, 1)}
    if not fits or not all(isinstance(fit, Tabulated | pd.DataFrame) for fit in fits.values()):
        raise DataError("table() takes a fit or a table of its effects, a list of those, or a mapping from headings.")
    if not isinstance(labels or {}, Mapping):
        raise DataError(f"`labels` maps names to the text that is shown, as in {{'x': 'Income'}}; not {labels!r}.")
    check_count("decimals", decimals, 0)

    def label(name: str) -> str:
        return str((labels or {}).get(name, name))

    columns = [
        side_by_side.of_effects(fit)
        if isinstance(fit, pd.DataFrame)
        else side_by_side.of_fit(fit.estimate, fit._measures, reference, label)
        for fit in fits.values()
    ]
    keys, cells = _keys(columns, keep, parts), [_cells(own.lines, decimals, stars, intervals) for own in columns]
    stubs = 1 + any(part for _, part in keys)

    def across(name: str, cells: Any) -> list[str]:
        return [name, *[""] * (stubs - 1), *cells]

    body = []
    for i, (term, part) in enumerate(keys):
        values, errors = zip(*(own.get((term, part), ("", "")) for own in cells), strict=True)
        body.append([*["" if i and keys[i - 1][0] == term else label(term), label(part)][:stubs], *values])
        body += [across("", errors)] * any(errors)
    responses = _headings(columns, label)
    header = [across("", map(str, fits)), *[across("", responses)] * any(responses)]
    names = sorted(dict.fromkeys(name for own in columns for name in own.facts), key=lambda name: name[0])
    footer = [across(name[1], (own.facts.get(name, "") for own in columns)) for name in names]
    note = "Confidence intervals in brackets." if intervals else "Standard errors in parentheses."
    if stars and any("p_value" in own.lines for own in columns):
        note += "".join(f" {'*' * count} p < {p}" for count, p in enumerate(STARS, 1))
        if untested := [str(name) for name, own in zip(fits, columns, strict=True) if "p_value" not in own.lines]:
            note += f". These columns have no p-values, and so no stars: {', '.join(untested)}."
    return ModelTable(header, body, footer, stubs, note * any(own.lines["conf_low"].notna().any() for own in columns))


def _keys(columns: Sequence[TableColumn], keep: Any, parts: Any) -> list[tuple[str, str]]:
    """The (term, part) of each line, in order."""
    if parts is not None:
        parts = find_parts(parts, [part for own in columns for part in own.parts])
    keys: dict[tuple[str, str], None] = {}
    for own in columns:
        hidden = [] if parts is None else list(set(own.parts) - set(parts))
        keys |= dict.fromkeys(own.lines.index[~own.lines.isin({"part": hidden}).any(axis=1)])
    terms = list(dict.fromkeys(term for term, _ in keys))
    if keep is not None:
        known = {term: [term] for term in terms}
        for name, own_terms in (pair for own in columns for pair in own.names.items()):
            known.setdefault(name, []).extend(own_terms)
        if not (terms := look_up(known, keep, "`keep`")):
            raise DataError("`keep` names at least one term or variable. Leave it out to show all.")
    order = {term: i for i, term in enumerate(terms)}
    return sorted((key for key in keys if key[0] in order), key=lambda key: (order[key[0]], bool(key[1])))


def _headings(columns: Sequence[TableColumn], label: Callable[[str], str]) -> list[str]:
    """The responses' names. Where one name stands for different parts, those follow it."""
    names = [" vs ".join(map(label, own.response)) for own in columns]
    meanings = {
        name: {frozenset(own.parts) for own, same in zip(columns, names, strict=True) if same == name} for name in names
    }
    return [
        f"{name} ({', '.join(map(label, own.parts))})"
        if name and len(meanings[name]) > 1 and own.parts != (SHARED,)
        else name
        for name, own in zip(names, columns, strict=True)
    ]


def _cells(lines: pd.DataFrame, decimals: int, stars: bool, intervals: bool) -> dict[Any, tuple[str, str]]:
    def number(value: float) -> str:
        return f"{value:z.{decimals}f}".replace("nan", "NaN")

    found = {}
    wanted = lines.reindex(columns=["estimate", "std_error", "conf_low", "conf_high", "p_value"])
    for key, value, error, low, high, p in wanted.itertuples(name=None):
        below = f"[{number(low)}, {number(high)}]" if intervals else f"({number(error)})"
        marks = "*" * stars * sum(p < bound for bound in STARS)
        found[key] = number(value) + marks, "" if np.isnan(low if intervals else error) else below
    return found
