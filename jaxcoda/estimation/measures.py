"""The numbers that say how well a model fits its rows."""

from typing import NamedTuple

import numpy as np

from jaxcoda.design.points import points
from jaxcoda.errors import DataError
from jaxcoda.estimation.concordance import concordance
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.losses import Outcome
from jaxcoda.special import centered


class Measures(NamedTuple):
    """A fit's size, likelihood and goodness.

    Attributes:
        nobs: The number of rows.
        llf: The log-likelihood, if there is one.
        parameters: How many parameters it has, counting variances and the frequencies of zero patterns.
        geometry: That of `rsquared`: "KL", "Aitchison", an outcome's "Deviance", or "" for least squares on a scalar.
        rsquared: The fraction of the variation around the mean that the fit explains; NaN if there is none.
        error: The mean absolute error.
        events: The number of events of a Cox fit, which its BIC takes as the sample's size.
    """

    nobs: int
    llf: float | None
    parameters: int
    geometry: str
    rsquared: float
    error: float
    events: int | None = None

    @property
    def aic(self) -> float | None:
        return None if self.llf is None else 2 * self.parameters - 2 * self.llf

    @property
    def bic(self) -> float | None:
        return None if self.llf is None else float(np.log(self.events or self.nobs)) * self.parameters - 2 * self.llf


def measures(estimate: Estimate) -> Measures:
    if estimate.saved is not None:
        return Measures(**estimate.saved.measures)
    loss, fit = estimate.spec.family.loss, estimate.fitted
    on_lines = estimate.lines is not None and not estimate.spec.response.compositional  # no density of the shares
    lacking = estimate.penalty or estimate.spec.instrumented or estimate.spec.imputed or on_lines
    llf, further = (None if lacking else loss.likelihood(fit)) or (None, 0)
    if (outcome := estimate.spec.family.outcome) is not None:
        return _of_outcome(estimate, outcome, llf)
    y, w, m, offered = fit.rows.y, fit.rows.weights, estimate.model.link.mean(fit.fitted), loss.offered(fit.rows)
    if offered is not None:  # ZADR is judged on what it models: the parts that are present
        m = m * offered / np.sum(m * offered, axis=0)
    if not estimate.spec.response.compositional:
        geometry, (left, whole) = "", ((y - a)[0] ** 2 @ w for a in (m, y @ w))
    elif loss.needs_positive and estimate.spec.precision is None:
        logs = centered(np.log(y if offered is None else np.where(offered, y, 1)), offered)
        mean = (logs @ w / (1 if offered is None else offered @ w))[:, None]
        geometry, (left, whole) = (
            "Aitchison",
            (np.sum(centered(logs - a, offered) ** 2 @ w) for a in (fit.fitted, mean)),
        )
    else:
        declared = estimate.require_sample().available if offered is fit.rows.available else offered
        declared, means = np.ones(y.shape) if declared is None else declared, y @ w
        if estimate.lines is not None:  # a slot is no part, so all lines have one mean
            inside = slice(len(estimate.spec.response.columns))
            means[inside] = means[inside].sum() / np.sum(declared[inside] @ w)
        null = means[:, None] * declared
        gaps = (np.log(np.where(y > 0, y, 1) / np.maximum(a, 1e-300)) for a in (m, null / null.sum(axis=0)))
        geometry, (left, whole) = "KL", (np.sum((y * gap) @ w) for gap in gaps)
    rsquared, error = float(1 - left / whole) if whole > 1e-25 else np.nan, float(np.abs(y - m).mean(axis=0) @ w)
    return Measures(
        len(w), None if llf is None else float(llf), estimate.parameters + further, geometry, rsquared, error
    )


def ranking(estimate: Estimate) -> float:
    """The concordance of a Cox fit, or the AUC of a logistic one."""
    if (outcome := estimate.spec.family.outcome) is None or not outcome.ranking:
        raise DataError("Only a 'logistic' or a Cox fit has a concordance.")
    return concordance(estimate.fitted.rows, estimate.fitted.fitted[0])


def _of_outcome(estimate: Estimate, outcome: Outcome, llf: float | None) -> Measures:
    """R-squared is the fraction of a constant's deviance that is explained. Cox's model has none."""
    fit, rsquared = estimate.fitted, np.nan
    y, w = fit.rows.y[0], fit.rows.weights
    if outcome.separable:
        at = points(estimate.spec, estimate.sample)
        offset = sum(estimate.spec.design.offset(at.variables, at.frame.index), np.zeros((1, 1)))[0]
        whole = outcome.deviance(y, outcome.constant(fit.rows.replace(offset=offset), np.sum) + offset) @ w
        rsquared = float(1 - outcome.deviance(y, fit.fitted[0]) @ w / whole) if whole > 1e-12 * (y @ w) else np.nan
    error = float(np.abs(y - outcome.expected(fit)[0]) @ w)
    events, llf = int(y.sum()) if estimate.spec.response.censored else None, None if llf is None else float(llf)
    return Measures(len(w), llf, estimate.parameters, "Deviance", rsquared, error, events)
