"""What the summary of a short panel says: its effects in share points, its correction, and what that assumes."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxcoda.effects.contrasts import choose_levels, contrasts
from jaxcoda.effects.derivatives import elasticities
from jaxcoda.effects.rows import COLUMNS, Request, request
from jaxcoda.effects.variables import Variable, all_variables
from jaxcoda.errors import DataError, listing
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference import coefficients
from jaxcoda.presentation.selection import columns_of, crowded_terms, largest_parts, terms_of
from jaxcoda.runtime.parameters import flatten

MAX_VARIABLES = 12
"""The most variables in the table of effects."""

SHARE_POINTS = "Average effects in share points"

ASSUMPTION = (
    "The panel is short. Its coefficients and elasticities are corrected for that, and assume that a unit's noise is "
    "independent from row to row: noise that persists cannot be told from the unit's effect, and biases them. Fitted "
    "shares and average effects in share points need neither the correction nor that assumption."
)

_SOURCES = {
    "pairwise": "by pairs of rows (Liang, 1987)",
    "analytic": "by their analytic bias (Hahn and Newey, 2004)",
}


def correction(estimate: Estimate) -> str:
    """How the slopes were corrected, and the one that moved most for its standard error."""
    assert estimate.optimum is not None
    design, labels = estimate.spec.design, coefficients.labels(estimate)
    vectors = np.stack([flatten(estimate.optimum.model), flatten(estimate.model)])
    before, after = coefficients.stacked(estimate, vectors)
    shown = ~labels.get_level_values("term").isin(["Intercept", *columns_of(design, crowded_terms(design))])
    text = f"slopes corrected {_SOURCES[estimate.optimum.correction]}"
    if not len(kept := np.flatnonzero(shown & (coefficients.stacked_limits(estimate) == 0))):
        return text
    errors = coefficients.tidy(estimate)["std_error"].to_numpy()
    moves = np.nan_to_num(np.abs(after - before) / (errors + 1e-300))
    most = kept[moves[kept].argmax()]
    term, part = labels[most]
    change = f"{100 * (after[most] / before[most] - 1):+.1f}%, " if before[most] else ""
    return f"{text}; most for {term} on {part}: {change}{moves[most]:.2g} standard errors"


def share_points(estimate: Estimate, level: float) -> dict[str, pd.DataFrame]:
    """The table with which the summary of a short panel opens, by its title. Any other fit has none."""
    if estimate.optimum is None or estimate.sample is None or not estimate.spec.response.compositional:
        return {}
    design, shown = estimate.spec.design, np.isin(estimate.spec.response.parts, largest_parts(estimate))
    rows = request(estimate, None, None, True, level)
    rows, crowded = (
        rows if shown.all() else dataclasses.replace(rows, selected=np.flatnonzero(shown)),
        crowded_terms(design),
    )
    variables = [own for own in all_variables(estimate) if set(terms_of(design, own.source)) - set(crowded)]
    tables: list[pd.DataFrame] = []
    for variable in variables[:MAX_VARIABLES]:
        with contextlib.suppress(DataError):  # such as a contrast that reaches an empty cell
            where = f", where {listing(dict.fromkeys(terms_of(design, variable.source)))} is not 0"
            found = _effects(rows.where_acting(variable), variable)
            tables += (own.assign(term=own["term"] + where) if variable.why_partial else own for own in found)
    if not tables:
        return {}
    table = pd.concat(tables, ignore_index=True)[["term", "part", *COLUMNS]]
    return {SHARE_POINTS: table.assign(**{name: 100 * table[name] for name in COLUMNS})}


def _effects(rows: Request, variable: Variable) -> Iterator[pd.DataFrame]:
    """Changes in the shares, with a `term` that says for what. Of a by-part variable, each part's own."""
    name = variable.name
    if not variable.compositional and variable.why_discrete():
        levels = choose_levels(variable, None)
        for part in [part for part in rows.parts if part in variable.columns] if variable.by_part else [None]:
            table = contrasts(rows, variable, levels, part)
            table = table if part is None else table[table["part"] == part]
            yield table.assign(
                term=[f"{'own ' * variable.by_part}{name}: {levels[0]} to {own}" for own in table["level"]]
            )
    elif variable.compositional:
        table = elasticities(rows, variable, "dyex", None, False)
        yield table.assign(term=f"{name}[" + table["term"] + "] +1%", **{own: table[own] / 100 for own in COLUMNS})
    else:
        table = elasticities(rows, variable, "dydx", None, False)
        table = table[table["part"] == table["term"]] if variable.by_part else table
        yield table.assign(term=f"{'own ' * variable.by_part}{name} +1")
