"""Fitted values, predictions with intervals, and residuals."""

from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Array

from jaxcoda.design.compositions import locate
from jaxcoda.design.frames import as_frame, missing_cells, missing_rows, number_block, select
from jaxcoda.design.levels import is_short
from jaxcoda.design.points import Points, amount_columns, amounts_of, as_wide, check_labels, points
from jaxcoda.effects.anchors import Anchored, anchors
from jaxcoda.effects.noise import share_quantiles
from jaxcoda.errors import DataError, check_level, in_rows, listing, unknown, warn
from jaxcoda.estimation.covariance import Covariance
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference.delta import evaluate
from jaxcoda.inference.intervals import Estimates, critical_value
from jaxcoda.inference.textbook import row_leverage
from jaxcoda.losses.base import NewRows
from jaxcoda.special import centered, is_whole


class Mean(eqx.Module):
    """The fitted shares (or scalar mean) of one row, given as (design row, available)."""

    def __call__(self, model: Any, row: tuple[Array, Array | None]) -> Array:
        return model.mean(*row)


def labeled(estimate: Estimate, values: np.ndarray, index: pd.Index) -> Any:
    """A frame of parts, or a Series for a scalar response."""
    response = estimate.spec.response
    if response.compositional:
        return pd.DataFrame(values, index, list(response.parts), copy=True)
    return pd.Series(values[:, 0], index, name=response.name, copy=True)


def fitted_values(estimate: Estimate) -> Any:
    return labeled(estimate, estimate.model.link.mean(estimate.fitted.fitted).T, estimate.require_sample().frame.index)


def predict(estimate: Estimate, newdata: Any, available: Any) -> Any:
    at = points(estimate.spec, estimate.sample, newdata, available)
    anchored = estimate.anchored and len(at.frame)
    values = (
        _means(estimate, at, None, 0.95).estimate if anchored else estimate.model.link.mean(estimate.values(at)[0]).T
    )
    if not (finite := np.isfinite(values).all(axis=1)).all():
        cause = "overflows" if estimate.model.pins is None else "overflows, or every part on offer is held at 0,"
        raise DataError(f"The prediction {cause} {in_rows(at.frame.index[~finite])}. Check those rows' covariates.")
    return labeled(estimate, at.spread(values), at.labels)


def predict_amounts(estimate: Estimate, newdata: Any) -> pd.DataFrame:
    if not estimate.spec.family.loss.models_total:
        raise DataError("Amounts need a model of the total: fit with method=LogRatio(total=True).")
    at = points(estimate.spec, estimate.sample, newdata)
    log_shares, log_total = estimate.values(at)
    return labeled(estimate, at.spread(np.exp(log_shares + log_total).T), at.labels)


def predict_interval(estimate: Estimate, newdata: Any, kind: str, level: float, available: Any) -> pd.DataFrame:
    if not isinstance(kind, str) or kind not in ("confidence", "prediction"):
        raise unknown("interval kind", kind, ("confidence", "prediction"))
    if kind == "prediction" and isinstance(estimate.uncertainty.vcov, NeweyWest):
        raise DataError(
            "A prediction interval treats a new row's noise as independent of the rows fitted, which NeweyWest denies. "
            "Use the confidence interval; or put the dependence in the formula, as a lagged response, and keep the "
            "default errors."
        )
    if kind == "prediction" and (estimate.anchored or estimate.spec.instrumented):
        raise DataError("An anchored or instrumented fit has no model of a new row's noise. Use kind='confidence'.")
    estimate = estimate if estimate.anchored else estimate.for_shares
    if kind == "prediction" and estimate.spec.family.outcome is not None:
        raise DataError(
            f"A {estimate.spec.family.name!r} fit has no prediction interval: it models the mean, and assumes nothing "
            "about the spread of one row. Use the confidence interval."
        )
    level, covariance = check_level(level), estimate.require_covariance()
    at, response = points(estimate.spec, estimate.sample, newdata, available), estimate.spec.response
    if not len(at.frame):
        mean = low = high = np.zeros((0, len(response.parts)))
    else:
        values = _means(estimate, at, covariance, level)
        mean, _, low, high, _ = within_range(estimate, values)
        if kind == "prediction":
            own = _new_row(estimate, at, values, newdata, level)
            low, high = np.minimum(own[0], low), np.maximum(own[1], high)
    columns = {"estimate": mean, "conf_low": low, "conf_high": high}
    names = {
        "row": at.labels.to_flat_index().repeat(len(response.parts)),
        "part": list(response.parts) * len(at.labels),
    }
    return pd.DataFrame(names | {name: at.spread(array).ravel() for name, array in columns.items()})


def within_range(estimate: Estimate, means: Estimates) -> Estimates:
    """An outcome's means, with their intervals formed on the scale of its link. The bootstrap's have that skew."""
    if (outcome := estimate.spec.family.outcome) is None:
        return means
    bounds = np.array([means.conf_low, means.conf_high])
    if estimate.uncertainty.vcov != "bootstrap":
        with np.errstate(all="ignore"):
            slope = outcome.link.slope(eta := outcome.link.of_mean(means.estimate))
            bounds = np.where(slope > 0, outcome.link.mean(eta + (bounds - means.estimate) / slope), bounds)
    low, high = np.clip(bounds, 0, largest := outcome.largest if outcome.separable else np.inf)
    # A level without events has no bound if other such levels explain all its rows. Then nothing is ruled out.
    unknown = (low == high) & np.isin(low, [0, largest])
    return means._replace(conf_low=np.where(unknown, 0, low), conf_high=np.where(unknown, largest, high))


def precision(estimate: Estimate) -> Any:
    design, own = estimate.spec.precision, estimate.model.dispersion
    if design is None or own is None:
        return None if design is None else np.inf
    if design.columns == ["Intercept"]:
        return float(np.exp(own.coef.item() * design.blocks[0].scale))
    corrected = estimate if estimate.optimum is None else estimate.replace(optimum=None)
    return pd.Series(np.exp(corrected.fitted.dispersion[0]), estimate.require_sample().frame.index, name="precision")


def residual_covariance(estimate: Estimate) -> pd.DataFrame:
    loss, fit = estimate.spec.family.loss, estimate.fitted
    if not loss.quadratic or estimate.penalty or estimate.lines or fit.rows.available is not None:
        raise DataError(
            "The residual covariance is that of plain least squares (method='logratio' or a scalar response), with "
            "every part on offer. See residuals()."
        )
    left, n = loss.residuals(fit.rows, fit.fitted), len(fit.rows.weights)  # type: ignore[attr-defined]
    parts = pd.Index(estimate.spec.response.parts, name="part")
    return pd.DataFrame((left * fit.rows.weights) @ left.T * n / (n - estimate.columns), parts, parts)


def residuals(estimate: Estimate, kind: str) -> Any:
    if not isinstance(kind, str) or kind not in ("response", "clr", "pearson"):
        raise unknown("residual kind", kind, ("response", "clr", "pearson"))
    sample, response, fitted = estimate.require_sample(), estimate.spec.response, estimate.fitted.fitted
    y, m, index = sample.y, estimate.model.link.mean(fitted), sample.frame.index
    if (outcome := estimate.spec.family.outcome) is not None and kind != "clr":
        spread = np.sqrt(outcome.information(estimate.fitted)) if kind == "pearson" else 1
        return labeled(estimate, ((y - outcome.expected(estimate.fitted)) / np.where(spread > 0, spread, 1)).T, index)
    if kind == "response":
        return labeled(estimate, (y - m).T, index)
    if not response.compositional:
        if kind == "clr":
            raise DataError("clr residuals need a compositional response. Use kind='response' or 'pearson'.")
        spread = np.sqrt(estimate.objective / max(sample.n - estimate.columns, 1)) or 1
        return labeled(estimate, ((y - m) * np.sqrt(sample.weights * sample.n) / spread).T, index)
    if kind == "pearson":
        phi = precision(estimate)
        fraction = 1 if phi is None else 1 / (1 + np.asarray(phi))
        if (loss := estimate.spec.family.loss).reads_totals and not loss.models_total:
            fraction = 1 / sample.totals if phi is None else fraction + (1 - fraction) / sample.totals
        variance = m * (1 - m) * fraction
        return labeled(estimate, np.divide(y - m, np.sqrt(variance), out=np.zeros_like(m), where=variance > 0).T, index)
    if (zero := (offered := np.isfinite(fitted)) & (y == 0)).any():
        where = locate(zero, response.parts, index)
        raise DataError(f"clr residuals take logarithms, and the response has zeros: {where}. Use kind='pearson'.")
    return labeled(estimate, centered(np.log(np.where(offered, y, 1)) - fitted, offered).T, index)


def _means(estimate: Estimate, at: Points, covariance: Covariance | None, level: float) -> Estimates:
    quantity: Any = Anchored(Mean()) if estimate.anchored else Mean()
    inputs: Any = at.matrix(), at.available
    inputs = (inputs, anchors(estimate, at.frame.index)) if estimate.anchored else inputs
    shares, absences = estimate.spec.response.compositional, None if covariance is None else estimate.absences
    return evaluate(quantity, estimate.model, inputs, covariance, level=level, shares=shares, absences=absences)


def _new_row(estimate: Estimate, at: Points, mean: Estimates, newdata: Any, level: float) -> Any:
    """Bounds on a new row's own response: its noise, from the fitted distribution or the residuals, and the mean's."""
    from scipy.special import expit, logit  # here, because it takes a tenth of a second to import

    fit, shares, tails = estimate.fitted, mean.estimate, np.array([1 - level, 1 + level]) / 2
    if not estimate.spec.response.compositional:
        df = len(fit.rows.weights) - fit.columns
        noise = critical_value(level, df) * np.sqrt(estimate.objective / df)
        return shares - np.hypot(noise, shares - mean.conf_low), shares + np.hypot(noise, mean.conf_high - shares)
    own = estimate.values(at, _precision_rows(estimate, at, newdata))[1]
    new = NewRows(shares.T, None if own is None else np.exp(own[0]), _new_totals(estimate, at, newdata))
    bounds = _quantiles(estimate, new, tails)
    if (deep := new.totals > (deepest := _deepest(estimate))).any():
        low, high = _quantiles(estimate, new._replace(totals=np.where(deep, deepest, new.totals)), tails)
        bounds = np.stack([np.minimum(bounds[0], low), np.maximum(bounds[1], high)])
    with np.errstate(all="ignore"):
        shifts = logit(bounds.mT) - logit(shares)
        # The row's noise and the mean's error are independent, so on the logit scale they add in squares.
        reach = logit(np.stack([mean.conf_low, mean.conf_high])) - logit(shares)
        further = np.where(np.isinf(shifts), 0, np.sign(reach) * (np.hypot(shifts, reach) - np.abs(shifts)))
        return np.where((shares > 0) & (shares < 1), expit(logit(shares) + shifts + further), mean[2:4])


def _quantiles(estimate: Estimate, new: NewRows, tails: np.ndarray) -> np.ndarray:
    """Those of the new rows' shares, given their totals where those are known."""
    fit, loss, totals = estimate.fitted, estimate.spec.family.loss, new.totals
    # A short panel's effects take up much of the overdispersion of counts, but the residuals allow for their leverage.
    hidden = loss.reads_totals and estimate.spec.precision and is_short(fit.columns, len(fit.rows.weights))
    if not hidden and (bounds := loss.quantiles(fit, new, tails)) is not None:
        return bounds
    bounds = np.empty((2, *new.shares.shape))
    left = 1 - row_leverage(estimate.require_solved().setup.rows.take(slice(len(fit.rows.weights))))
    for rows, known in ((totals > 0, totals[totals > 0]), (totals == 0, None)):
        if rows.any():
            bounds[..., rows] = share_quantiles(fit, left, new.shares[:, rows], known, tails)
    return bounds


def _deepest(estimate: Estimate) -> float:
    """The total past which a count's noise is less than the error of the overdispersion, if the method allows any.

    Where there is none, its estimate has the variance 2 / sum T (T - 1) (Potthoff and Whittinghill, 1966).
    """
    totals = estimate.require_sample().totals
    if estimate.spec.family.loss.reads_totals and estimate.spec.precision is None:
        return np.inf
    return max(np.sqrt(totals @ np.maximum(totals - 1, 0) / 2).round(), totals.max())


def _new_totals(estimate: Estimate, at: Points, newdata: Any) -> np.ndarray:
    """If the rows fitted are counts, the total of each new row that holds counts too; otherwise 0.

    A total that all the rows have, within a tenth, is a unit such as 100 percent. Were it a depth, it would move an
    interval by under 5%. So only a likelihood of counts reads it.
    """
    spec, sample = estimate.spec, estimate.require_sample()
    if not sample.is_whole:
        return np.zeros(len(at.frame))
    totals = sample.totals if newdata is None else _given_totals(estimate, at, as_frame(newdata))
    alike = np.maximum(totals, sample.totals.max()) < 1.1 * np.minimum(totals, sample.totals.min())
    return totals if spec.family.loss.reads_totals else np.where(alike, 0, totals)


def _given_totals(estimate: Estimate, at: Points, table: pd.DataFrame) -> np.ndarray:
    spec = estimate.spec
    table = as_wide(spec, table, response=spec.response.name in table)
    lacking = [repr(name) for name in amount_columns(spec) if name not in table]
    if not any(name in table and name not in at.frame for name in amount_columns(spec)):  # a total may be a covariate
        return np.zeros(len(at.frame))
    if lacking:
        raise DataError(
            f"A prediction interval reads each new row's total, and the response lacks the column {listing(lacking)}. "
            "Give all its columns, pooled as those fitted were; or none, for an interval over all depths."
        )
    cells = amounts_of(spec, table[at.complete])
    counts = number_block(cells, missing := missing_cells(cells))
    missing = missing if at.available is None else missing & at.available.T[: len(counts)]
    if (partial := missing.any(axis=0) & counts.any(axis=0)).any():
        warn(f"A part is blank {in_rows(cells.index[partial])}, so the prediction interval there is over all depths.")
    return counts.sum(axis=0) * (is_whole(counts) & (counts >= 0) & ~missing).all(axis=0)


def _precision_rows(estimate: Estimate, at: Points, newdata: Any) -> pd.DataFrame | None:
    if (design := estimate.spec.precision) is None:
        return None
    table = estimate.require_sample().frame if newdata is None else as_wide(estimate.spec, as_frame(newdata))
    frame = select(table, design.names.needed())[at.complete]
    if (missing := missing_rows(frame)).any():
        raise DataError(f"A covariate of the precision is missing {in_rows(frame.index[missing])}. Drop those rows.")
    if newdata is not None:
        check_labels(design, estimate.require_sample(), frame)
    return frame
