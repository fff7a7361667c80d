"""Confidence intervals, by Student's t or from bootstrap draws."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcoda.estimation.covariance import Covariance, Errors


class Estimates(NamedTuple):
    """Arrays of one shape. All but `estimate` are NaN for a fit that has no standard errors."""

    estimate: np.ndarray
    std_error: np.ndarray
    conf_low: np.ndarray
    conf_high: np.ndarray
    df: np.ndarray

    def p_value(self, null: Any = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """The t statistic against `null`, and its two-sided p-value."""
        from scipy import special  # here, because it takes a tenth of a second to import

        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = np.where(
                (self.estimate == null) & (self.std_error == 0), 0, (self.estimate - null) / self.std_error
            )
        return statistic, 2 * special.stdtr(self.df, -np.abs(statistic))


def critical_value(level: float, df: Any) -> Any:
    """The two-sided quantile of Student's t."""
    from scipy import special  # here, because it takes a tenth of a second to import

    if np.size(df) > 1 and np.min(df) == np.max(df):  # each quantile takes a third of a microsecond
        return np.full(np.shape(df), special.stdtrit(np.min(df), (1 + level) / 2))
    return special.stdtrit(df, (1 + level) / 2)


def interval(
    estimate: np.ndarray, varied: np.ndarray | None, covariance: Covariance | None, level: float, shares: bool = False
) -> Estimates:
    """Errors and intervals. `varied` holds the values at any draws, and then the changes that `errors` takes.

    With `shares`, the interval is formed on the logit scale, and so stays inside [0, 1].
    """
    if covariance is None or varied is None:
        return Estimates(estimate, *(np.full_like(estimate, np.nan) for _ in range(4)))
    if covariance.draws is not None:
        count = len(covariance.draws)
        return _percentiles(estimate, varied[:count], covariance.errors(varied[count:]), level, shares)
    errors = covariance.errors(varied)
    reach = covariance.reach(varied, errors.std_error, critical_value(level, errors.df))
    return _within(estimate, errors, reach, shares)


def student(estimate: np.ndarray, errors: Errors, level: float, shares: bool = False) -> Estimates:
    """Intervals by Student's t."""
    return _within(estimate, errors, (critical_value(level, errors.df) * errors.std_error,) * 2, shares)


def _within(estimate: np.ndarray, errors: Errors, reach: tuple[np.ndarray, ...], shares: bool) -> Estimates:
    estimate = np.where(np.isinf(estimate), estimate, np.minimum(estimate, 1)) if shares else estimate
    below, above = (side / (np.maximum(estimate * (1 - estimate), 1e-300) if shares else 1) for side in reach)
    low, high = _moved(estimate, -below, shares), _moved(estimate, above, shares)
    return Estimates(estimate, errors.std_error, low, high, errors.df)


def joined(pieces: Sequence[Estimates], axis: int) -> Estimates:
    return Estimates(*(np.concatenate(arrays, axis) for arrays in zip(*pieces, strict=True)))


def _percentiles(estimate: np.ndarray, draws: np.ndarray, robust: Errors, level: float, shares: bool) -> Estimates:
    """The draws' spread and percentiles, widened by what reweighting cannot show.

    Reweighting m units gives (m - 1) / (m + 1) of their mean's variance, takes that variance as known, and misses the
    noise of a unit that is fitted exactly. The robust covariance supplies m, the degrees of freedom and that noise.
    """
    from scipy import special  # here, because it takes a tenth of a second to import

    inflation, unseen = np.sqrt(1 + 2 / robust.design_df), robust.std_error * np.sqrt(robust.pooled)
    bounds, normal = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 0), critical_value(level, np.inf)
    with np.errstate(invalid="ignore"):
        gaps = special.logit(bounds) - special.logit(estimate) if shares else bounds - estimate
    further = normal * unseen / (np.maximum(estimate * (1 - estimate), 1e-300) if shares else 1)
    # A share of exactly 0 or 1 has no gap.
    below, above = np.hypot(inflation * np.nan_to_num(gaps), further) * critical_value(level, robust.df) / normal
    error = np.hypot(inflation * draws.std(axis=0, ddof=1), unseen)
    return Estimates(estimate, error, _moved(estimate, -below, shares), _moved(estimate, above, shares), robust.df)


def _moved(estimate: np.ndarray, step: np.ndarray, shares: bool) -> np.ndarray:
    """The estimate after a step, which for a share is on the logit scale."""
    if not shares:
        return estimate + step
    odds = np.exp(np.clip(step, -600, 600))
    return estimate * odds / (estimate * odds + (1 - estimate))
