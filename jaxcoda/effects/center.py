"""One typical row, made from the rows fitted."""

from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.availability import read_available
from jaxcoda.design.long import wide_names
from jaxcoda.design.points import Points
from jaxcoda.effects.variables import FEW, Variable, all_variables, fitted_rows, mean
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.outcomes import at_limit


def center(estimate: Estimate, available: Any = None) -> Points:
    """The row labeled "center", by default with every part on offer. Means and counts use the fit's weights.

    A composition is at its center (the closed geometric mean) with its mean total, and a number at its mean. The
    factors have their most common combination of levels, so the row is one that the fit knows. A by-part variable has
    each part's own mean or most common value. Absorbed factors have the levels of the row whose effects are the most
    typical.
    """
    fitted, spec = fitted_rows(estimate), estimate.spec
    typical: dict[str, Any] = {}
    variables = sorted(all_variables(estimate), key=lambda variable: variable.compositional)
    for variable in variables:  # compositions come last, and so decide a column that has two uses
        if variable.compositional:
            amounts = variable.values(fitted)
            shares = np.exp(fitted.weights @ np.log(amounts))
            total = fitted.weights @ amounts.sum(axis=1)
            typical |= dict(zip(variable.columns, shares * total / shares.sum(), strict=True))
        elif variable.by_part:
            typical |= dict(zip(variable.source.needed, _by_part(variable, fitted), strict=True))
        elif _has_mean(variable):
            typical |= {name: fitted.weights @ fitted.frame[name].to_numpy(float) for name in variable.source.columns}
    if spec.long is not None:
        typical |= dict.fromkeys(wide_names(spec.long.part, spec.response.parts[: len(spec.response.columns)]), True)
    distances = _atypical(estimate, fitted)
    if factors := [
        variable.name for variable in variables if variable.name in fitted.frame.columns.difference(typical)
    ]:
        keys = fitted.frame[factors].reset_index(drop=True)
        cells = keys.groupby(factors, observed=True, sort=False, dropna=False).ngroup().to_numpy()
        distances[cells != np.bincount(cells, fitted.weights).argmax()] = np.inf
    index, complete = pd.Index(["center"]), np.ones(1, bool)
    frame = fitted.frame.iloc[[distances.argmin()]].set_axis(index)
    frame = pd.concat([frame.drop(columns=list(typical)), pd.DataFrame(typical, index)], axis=1)[frame.columns]
    given = available is not None and available is not True
    offered = read_available(available, spec.response.parts, index, complete).T if given else None
    return Points(fitted.design, index, complete, frame, offered, np.ones(1))


def _atypical(estimate: Estimate, fitted: Points) -> np.ndarray:
    """How far each row's absorbed effects are from their mean. A row with pinned parts is further than any without."""
    model = estimate.model
    if model.absorbed is None:
        return np.zeros(len(fitted.frame))
    rows = model.split(fitted.matrix().T)
    effects = model.absorbed(rows)
    effects = effects - effects.mean(axis=0) * estimate.spec.response.compositional
    pinned = np.zeros(len(fitted.frame)) if model.pins is None else model.pins(rows).sum(axis=0)
    if estimate.spec.family.outcome is not None:
        pinned = 1.0 * at_limit(effects[0])
    distances = np.sum((effects - np.average(effects, 1, fitted.weights * (pinned == pinned.min()))[:, None]) ** 2, 0)
    return distances + pinned * (distances.max() + 1)


def _by_part(variable: Variable, fitted: Points) -> Any:
    if _has_mean(variable):
        return mean(fitted, variable.values(fitted))
    return [pd.Series(fitted.weights).groupby(cells).sum().idxmax() for cells in variable.values(fitted).T]


def _has_mean(variable: Variable) -> bool:
    """Whether it is a measurement, though a term such as `I(x > 3)` may leave it without a derivative."""
    if variable.source.kind == "total" or not variable.why_discrete():
        return True
    numeric = len(variable.positions) > 0 and variable.factor is None
    return numeric and pd.Series(variable.values(variable.fitted).ravel()).nunique() > FEW
