"""One typical row, made from the rows fitted."""

from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.points import Points
from jaxcoda.design.availability import read_available
from jaxcoda.effects.variables import FEW, Variable, all_variables, fitted_rows
from jaxcoda.estimate import Estimate


def center(estimate: Estimate, available: Any = None) -> Points:
    """The row labeled "center", by default with every part on offer. Means and counts use the fit's weights.

    A composition is at its center (the closed geometric mean) with its mean total, and a number at its mean. The
    factors have their most common combination of levels, so the row is one that the fit knows.
    """
    fitted = fitted_rows(estimate)
    means: dict[str, float] = {}
    variables = sorted(all_variables(estimate), key=lambda variable: variable.compositional)
    for variable in variables:  # compositions come last, and so decide a column that has two uses
        if variable.compositional:
            amounts = variable.values(fitted)
            typical = np.exp(fitted.weights @ np.log(amounts))
            typical *= fitted.weights @ amounts.sum(axis=1) / typical.sum()
            means |= dict(zip(variable.columns, typical, strict=True))
        elif _has_mean(variable):
            means |= {name: fitted.weights @ fitted.frame[name].to_numpy(float) for name in variable.source.columns}
    factors = [name for name in fitted.frame if name not in means]
    position = 0
    if factors:
        cells = fitted.frame.groupby(factors, observed=True, sort=False, dropna=False).ngroup().to_numpy()
        position = int(np.argmax(cells == np.bincount(cells, fitted.weights).argmax()))
    index, complete = pd.Index(["center"]), np.ones(1, bool)
    frame = fitted.frame.iloc[[position]].set_axis(index)
    for name, mean in means.items():
        frame[name] = mean
    given = available is not None and available is not True
    offered = read_available(available, estimate.spec.response.parts, index, complete).T if given else None
    return Points(fitted.design, index, complete, frame, offered, np.ones(1))


def _has_mean(variable: Variable) -> bool:
    """Whether it is a measurement, though a term such as `I(x > 3)` may leave it without a derivative."""
    if variable.source.kind != "column" or not variable.why_discrete():
        return True
    numeric = len(variable.positions) > 0 and variable.factor is None
    return numeric and variable.fitted.frame[variable.name].nunique() > FEW
