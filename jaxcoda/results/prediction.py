"""Fitted values, predictions with intervals, and residuals."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design.compositions import locate
from jaxcoda.design.frames import as_frame, missing_rows, select
from jaxcoda.design.points import Points, points
from jaxcoda.errors import DataError, in_rows, unknown
from jaxcoda.inference.covariance import EXACT, leverage
from jaxcoda.inference.delta import Estimates, critical_value, evaluate
from jaxcoda.methods.base import Sampler
from jaxcoda.host import chunks, host_jit
from jaxcoda.optim.rows import flatten, unflatten
from jaxcoda.results.freedom import row_df
from jaxcoda.results.uncertainty import check_level, require_errors

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit

DRAWS = 4000
"""How many new rows are simulated for a prediction interval."""


class Mean(eqx.Module):
    """The fitted shares (or scalar mean) of one row, given as (design row, available)."""

    compositional: bool = eqx.field(static=True)

    def __call__(self, model: Any, row: tuple[Array, Array | None]) -> Array:
        return jnp.exp(model(*row)) if self.compositional else model(*row)


def mean_at(fit: "Fit", model: Any, x: Float[np.ndarray, "n c"], available: Any) -> Float[np.ndarray, "n D"]:
    response = fit._problem.response
    if not len(x):
        return np.zeros((0, len(response.parts)))
    return evaluate(Mean(response.compositional), model, (x, available), None).estimate


def fitted(fit: "Fit") -> Float[np.ndarray, "n D"]:
    """The fitted values, from the whitened design that is at hand."""
    problem = fit._problem
    offered = None if problem.available is None else problem.available.T
    return mean_at(fit, fit._solution.model, problem.rows.x[:, : problem.n].T, offered)


def labeled(fit: "Fit", values: np.ndarray, index: pd.Index) -> Any:
    """A frame of parts, or a Series for a scalar response."""
    response = fit._problem.response
    if response.compositional:
        return pd.DataFrame(values, index, list(response.parts), copy=True)
    return pd.Series(values[:, 0], index, name=response.name, copy=True)


def predict(fit: "Fit", newdata: Any, available: Any) -> Any:
    at = points(fit._problem.spec, fit._problem.sample, newdata, available)
    values = mean_at(fit, fit.model, at.matrix(), at.available)
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise DataError(f"The prediction overflows {in_rows(at.frame.index[~finite])}. Check those rows' covariates.")
    return labeled(fit, at.spread(values), at.labels)


def predict_amounts(fit: "Fit", newdata: Any) -> pd.DataFrame:
    if not fit.method.models_total:
        raise DataError("Amounts need a model of the total: fit with method=LogRatio(total=True).")
    at = points(fit._problem.spec, fit._problem.sample, newdata)
    x = at.matrix()
    return labeled(fit, at.spread(mean_at(fit, fit.model, x, None) * np.exp(x @ fit._raw.nuisance)[:, None]), at.labels)


def predict_interval(fit: "Fit", newdata: Any, kind: str, level: float, available: Any) -> pd.DataFrame:
    if kind not in ("confidence", "prediction"):
        raise unknown("interval kind", kind, ("confidence", "prediction"))
    problem, level, spread = fit._problem, check_level(level), require_errors(fit)
    at, response = points(problem.spec, problem.sample, newdata, available), problem.response
    x = at.matrix()
    if not len(x):
        estimate = low = high = np.zeros((0, len(response.parts)))
    else:
        mean, spread = Mean(response.compositional), spread._replace(df=row_df(fit, spread, at.frame))
        values = evaluate(mean, fit.model, (x, at.available), spread, level=level, shares=response.compositional)
        estimate, _, low, high = values[:4]
        if kind == "prediction":
            low, high = _new_row(fit, at, x, values, newdata, level)
    columns = {"estimate": estimate, "conf_low": low, "conf_high": high}
    names = {
        "row": at.labels.to_flat_index().repeat(len(response.parts)),
        "part": list(response.parts) * len(at.labels),
    }
    return pd.DataFrame(names | {name: at.spread(array).ravel() for name, array in columns.items()})


def precision(fit: "Fit") -> Any:
    problem = fit._problem
    if problem.precision is None:
        return None
    phi = np.exp(fit._solution.nuisance @ problem.rows.extra[:, : problem.n])
    constant = problem.precision.columns == ["Intercept"]
    return float(phi[0]) if constant else pd.Series(phi, problem.frame.index, name="precision")


def residuals(fit: "Fit", kind: str) -> Any:
    if kind not in ("response", "clr", "pearson"):
        raise unknown("residual kind", kind, ("response", "clr", "pearson"))
    problem, m = fit._problem, fit._fitted
    y, index = problem.observed, problem.frame.index
    if kind == "response":
        return labeled(fit, y - m, index)
    if not problem.response.compositional:
        if kind == "clr":
            raise DataError("clr residuals need a compositional response. Use kind='response' or 'pearson'.")
        scaled = (y - m) * np.sqrt(problem.row_weights * problem.n)[:, None]
        return labeled(fit, scaled / (np.sqrt(fit.objective / max(problem.n - problem.k, 1)) or 1), index)
    if kind == "pearson":
        variance = m * (1 - m) / (1 if fit.precision is None else 1 + np.reshape(np.asarray(fit.precision), (-1, 1)))
        return labeled(fit, np.divide(y - m, np.sqrt(variance), out=np.zeros_like(m), where=variance > 0), index)
    offered = np.ones(y.shape, bool) if problem.available is None else problem.available.T
    if (zero := offered & (y == 0)).any():
        where = locate(zero.T, problem.response.parts, index)
        raise DataError(f"clr residuals take logarithms, and the response has zeros: {where}. Use kind='pearson'.")
    gap = np.log(np.where(offered, y, 1) / np.where(offered, m, 1))
    return labeled(fit, offered * (gap - gap.sum(axis=1, keepdims=True) / offered.sum(axis=1, keepdims=True)), index)


def _new_row(fit: "Fit", at: Points, x: np.ndarray, mean: Estimates, newdata: Any, level: float) -> Any:
    """Bounds on a new row's own shares: from the fitted distribution if there is one, else from the residuals."""
    problem, tails = fit._problem, [(1 - level) / 2, (1 + level) / 2]
    if not problem.response.compositional:
        error = np.sqrt(mean.std_error**2 + fit.objective / (problem.n - problem.k))
        reach = critical_value(level, require_errors(fit).df) * error
        return mean.estimate - reach, mean.estimate + reach
    sampler = problem.method.sampler(fit._solution, problem.rows, problem.n, problem.k)
    if sampler is None:
        return _from_residuals(fit, mean, tails)
    low, high = _from_distribution(fit, sampler, (x, at.available, _precision_rows(fit, at, newdata)), tails)
    # The draws of the parameters are normal, which is too sure of a rare level's mean.
    return np.minimum(low, mean.conf_low), np.maximum(high, mean.conf_high)


def _from_residuals(fit: "Fit", mean: Estimates, tails: list[float]) -> Any:
    """Shift each part's logit by the quantiles of its residuals on that scale, widened by the mean's own interval."""
    from scipy.special import expit, logit  # here, because it takes a tenth of a second to import

    problem, shares, shifts = fit._problem, mean.estimate, np.zeros((2, 1, mean.estimate.shape[1]))
    scale = np.sqrt(np.maximum(1 - leverage(problem.rows, problem.n, problem.k), EXACT))
    with np.errstate(all="ignore"):
        for j, (y, m) in enumerate(zip(problem.observed.T, fit._fitted.T, strict=True)):
            if (free := (m > 0) & (m < 1)).any():
                # A new row is one more draw among these, so it needs this much of the sample on either side.
                wide = np.clip(0.5 + (np.array(tails) - 0.5) * (1 + 1 / free.sum()), 0, 1)
                gaps, weights = ((logit(y) - logit(m)) / scale)[free], problem.row_weights[free]
                shifts[:, 0, j] = np.quantile(gaps, wide, weights=weights, method="inverted_cdf")
        # The row's noise and the mean's error are independent, so they add in squares.
        reach = logit(np.stack([mean.conf_low, mean.conf_high])) - logit(shares)
        further = np.where(np.isinf(shifts), 0, np.sign(reach) * (np.hypot(shifts, reach) - np.abs(shifts)))
        return np.where((shares > 0) & (shares < 1), expit(logit(shares) + shifts + further), shares)


def _from_distribution(fit: "Fit", sampler: Sampler, inputs: tuple[Any, ...], tails: list[float]) -> Any:
    """Draw parameters, and then a new row under each draw."""
    spread, vector = require_errors(fit), flatten(fit._raw)
    noise = np.random.default_rng(0).normal(size=(DRAWS, spread.root.shape[1]))
    drawn = unflatten(fit._raw, vector + noise @ spread.root.T)
    vectors = np.stack([flatten(fit.model)] * DRAWS) + noise @ spread.root[: len(flatten(fit.model))].T
    pieces = []
    for held, (x, offered, z) in chunks(inputs, DRAWS * len(fit._problem.response.parts)):
        count = held.stop - held.start
        log_shares = np.asarray(_log_shares(fit.model, vectors, x, offered))[:, :count]
        new = sampler(np.random.default_rng(1), log_shares, None if z is None else drawn.nuisance @ z[:count].T)
        pieces.append(np.quantile(new, tails, axis=0))
    return np.clip(np.concatenate(pieces, axis=1), 0, 1)


def _precision_rows(fit: "Fit", at: Points, newdata: Any) -> np.ndarray | None:
    design = fit._problem.precision
    if design is None:
        return None
    frame = select(fit._problem.frame if newdata is None else as_frame(newdata), design.names.needed())[at.complete]
    if (missing := missing_rows(frame)).any():
        raise DataError(f"A covariate of the precision is missing {in_rows(frame.index[missing])}. Drop those rows.")
    return design.matrix(design.variables(frame), frame.index).T


@host_jit
def _log_shares(model: Any, vectors: Array, x: Array, available: Array | None) -> Float[Array, "S n D"]:
    return jax.vmap(lambda vector: jax.vmap(unflatten(model, vector))(x, available))(vectors)
