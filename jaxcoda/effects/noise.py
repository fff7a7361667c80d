"""Quantiles of a new row's shares, for a method that assumes no distribution.

A part's share is given a working beta distribution with the fitted mean m and the variance
m (1 - m) (a / total + c (m (1 - m))^b). The first term is that of counts: a is 1, or Pearson's dispersion if that is
less, as it is for minutes or grams. The power b runs from 0, for Dirichlet noise, to 1, for noise that multiplies. The
distribution need not be right: the rows fitted show which of its quantiles in fact leave out the tails wanted, among
rows with a like share (Chernozhukov, Wuthrich and Zhu, 2021).
"""

import numpy as np
from jaxtyping import Float

from jaxcoda.losses.base import Fitted

ByRow = Float[np.ndarray, " n"]

MOST_ROWS = 20_000
"""Of more rows than this, a seeded sample serves."""

IN_TAIL = 5
"""The rows are cut by their fitted share into as many as ten bands, each with at least so many rows in a tail."""


def share_quantiles(
    fit: Fitted,
    left: ByRow,
    shares: Float[np.ndarray, "D m"],
    totals: Float[np.ndarray, " m"] | None,
    tails: Float[np.ndarray, " 2"],
) -> Float[np.ndarray, "2 D m"]:
    """The quantiles at `tails` of new rows with these fitted `shares`.

    Args:
        fit: The rows fitted.
        left: How much of its variance each one's residual shows: 1 less its leverage.
        shares: The new rows' fitted shares.
        totals: Their totals, if they and the rows fitted are counts. `None` stands for totals like those fitted.
        tails: The lower and the upper probability.
    """
    from scipy import special  # here, because it takes a tenth of a second to import

    rng, bounds = np.random.default_rng(0), np.stack([shares, shares])
    chosen = rng.permutation(np.flatnonzero(left > 1e-8))[:MOST_ROWS]
    means = np.exp(fit.fitted)
    seen = np.sum((fit.rows.y - means) ** 2, axis=0) @ (fit.rows.weights * fit.rows.totals)
    dispersion = min(seen / max(np.sum(means * (1 - means), axis=0) @ (fit.rows.weights * left), 1e-300), 1)
    for j, (mean, new) in enumerate(zip(means, shares, strict=True)):
        if not len(rows := chosen[(mean[chosen] > 0) & (mean[chosen] < 1)]):
            continue
        y, m, weights = fit.rows.y[j, rows], mean[rows], fit.rows.weights[rows]
        if totals is None:  # 0 and 1 stand for anything beyond the nearest share seen
            sampling = new_sampling = np.zeros(1)
            step = np.min(np.minimum(y, 1 - y), where=(y > 0) & (y < 1), initial=0.5)
            reach = step * ((y == 0) | (y == 1))
        else:  # a count stands for the shares that round to it
            sampling, new_sampling = dispersion / fit.rows.totals[rows], dispersion / totals
            reach = 0.5 / fit.rows.totals[rows]
        spread = m * (1 - m)
        scale, power = _variance_function((y - m) ** 2 / (spread * left[rows]), sampling, spread, weights)
        working = _beta(m, (sampling + scale * spread**power) * left[rows])
        below, above = special.betainc(*working, np.clip([y - reach, y + reach], 0, 1))
        ranks = special.logit(np.clip(below + rng.random(len(y)) * (above - below), 1e-300, 1 - 1e-16))
        levels = special.expit(_local_quantiles(ranks, special.logit(m), weights, special.logit(new), tails))
        found = special.betaincinv(*_beta(new, new_sampling + scale * (new * (1 - new)) ** power), levels)
        if totals is None:
            found = np.where((np.minimum(found, 1 - found) < step) & reach.any(), np.round(found), found)
        else:
            found = np.round(found * totals) / totals
        bounds[:, j] = np.minimum(found[0], new), np.maximum(found[1], new)
    return bounds


def _variance_function(squares: ByRow, sampling: ByRow, spread: ByRow, weights: ByRow) -> tuple[float, float]:
    """The c and b with which sampling + c spread^b is the mean of `squares`, by the normal pseudo-likelihood."""
    powers = np.linspace(0, 1, 9)
    shapes = np.maximum(spread, 1e-50) ** powers[:, None]
    scales = (squares @ weights / (shapes @ weights))[:, None] + 1e-12
    for _ in range(10):  # Fisher scoring
        slopes = weights * shapes / (sampling + scales * shapes) ** 2
        scales = np.maximum(np.vecdot(slopes, squares - sampling) / np.vecdot(slopes, shapes), 1e-12)[:, None]
    variances = sampling + scales * shapes
    best = np.argmin((np.log(variances) + squares / variances) @ weights)
    return scales[best, 0], powers[best]


def _beta(mean: ByRow, dispersion: ByRow) -> tuple[ByRow, ByRow]:
    """The parameters at which the variance is mean x (1 - mean) x `dispersion`."""
    precision = 1 / np.clip(dispersion, 1e-12, 0.999) - 1
    return mean * precision, (1 - mean) * precision


def _local_quantiles(
    values: ByRow, places: ByRow, weights: ByRow, at: np.ndarray, tails: np.ndarray
) -> Float[np.ndarray, "2 m"]:
    """Quantiles within bands of like `places`, joined by straight lines."""
    bands = np.array_split(np.argsort(places, stable=True), int(np.clip(len(values) * tails[0] / IN_TAIL, 1, 10)))
    found = np.array([_next_quantiles(values[band], weights[band], tails) for band in bands])
    return np.array([np.interp(at, [places[band].mean() for band in bands], own) for own in found.T])


def _next_quantiles(values: ByRow, weights: ByRow, tails: np.ndarray) -> Float[np.ndarray, " 2"]:
    """Those of one more value, which lies below the i-th of n with probability i / (n + 1).

    Where the values are too few to show a tail, the working distribution's own logit stands in, if it is wider.
    """
    order, stated = np.argsort(values), np.log(tails / (1 - tails))
    mass = weights[order] / weights.mean()
    positions = (np.cumsum(mass) + (1 - mass) / 2) / (len(values) + 1)
    return np.interp(tails, positions, values[order], min(values.min(), stated[0]), max(values.max(), stated[1]))
