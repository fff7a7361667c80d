"""Robust distances in log-ratio coordinates, from the reweighted minimum covariance determinant (MCD)."""

import warnings

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import stats

from jaxcoda.errors import DataError, listing
from jaxcoda.runtime.threads import FILTERS_LOCK, quiet_blas

SEARCHED_ROWS = 500
"""The MCD is sought among this many rows, drawn with a fixed seed. The reweighting takes all rows."""

KEPT, MAX_STEPS = 0.975, 50
"""The share of normal rows that a reweighting keeps, and the most reweightings."""


def robust_distances(scores: pd.DataFrame, loadings: pd.DataFrame) -> pd.DataFrame:
    """Each row's Mahalanobis `distance` from the other regular rows, and its `p_value` if rows are logistic normal.

    The regular rows start as the MCD's, and are reweighted until they stay the same. A row's squared distance from k
    others in p coordinates is (k^2 - 1) p / (k (k - p)) times F(p, k - p). The usual chi-square is that law's limit,
    and flags far too many rows unless there are dozens for each part (Cerioli 2010, JASA 105, 147-156).
    """
    n, D = len(scores), len(loadings)
    if min(n, SEARCHED_ROWS) < 2 * D:
        raise DataError(
            f"Robust outliers need twice as many rows as parts, and at most {SEARCHED_ROWS // 2} parts; there are "
            f"{n:,} rows and {D:,} parts. Explore fewer parts, or pool the rare ones."
        )
    z, p = scores.to_numpy(), D - 1
    with quiet_blas(p):
        _whitening(z - z.mean(axis=0), loadings)
        regular = _mcd_rows(z)
        for _ in range(MAX_STEPS):
            m = regular.sum()
            deviations = z - regular @ z / m
            whitened = deviations @ _whitening(deviations[regular], loadings)
            squares = np.einsum("np,np->n", whitened, whitened)
            # Sherman and Morrison's formula takes a regular row out of its own center and scatter.
            squares[regular] *= (m / (m - 1)) ** 2 / np.maximum(1 - squares[regular] * m / (m - 1), 1e-15)
            k = m - regular
            squares *= (k - 1) * stats.chi2.cdf(stats.chi2.ppf(KEPT, p), p + 2) / KEPT  # trimming shrank the scatter
            statistic = squares * k * (k - p) / ((k**2 - 1) * p)
            before, regular = regular, statistic <= np.where(regular, *stats.f.ppf(KEPT, p, [m - 1 - p, m - p]))
            if (regular == before).all():
                break
    return pd.DataFrame({"distance": np.sqrt(squares), "p_value": stats.f.sf(statistic, p, k - p)}, scores.index)


def _mcd_rows(z: Float[np.ndarray, "n p"]) -> Bool[np.ndarray, " n"]:
    """Of two searches for the MCD's rows, the one that ends with the smaller determinant.

    scikit-learn starts from random halves, which among many parts all hold a large cluster of outliers, and keep it.
    So Rousseeuw and Van Driessen's concentration steps also start from the rows nearest to the median.
    """
    from sklearn.covariance import EmpiricalCovariance, MinCovDet

    searched = np.random.default_rng(0).permutation(len(z))[:SEARCHED_ROWS]
    x, distances = z[searched] / z.std(axis=0), np.linalg.norm(z[searched] - np.median(z[searched], axis=0), axis=1)
    with FILTERS_LOCK, warnings.catch_warnings(action="ignore"):  # of singular scatters, which `_whitening` refuses
        try:
            found = np.flatnonzero(MinCovDet(random_state=0).fit(x).raw_support_)
        except ValueError:
            raise DataError("Most rows have the same shares, so no spread is left to measure outliers by.") from None
        for _ in range(10):
            nearest = np.argsort(distances)[: len(found)]
            distances = EmpiricalCovariance().fit(x[nearest]).mahalanobis(x)
        best = min(found, nearest, key=lambda rows: np.linalg.slogdet(np.atleast_2d(np.cov(x[rows].T)))[1])
    return np.isin(np.arange(len(z)), searched[best])


def _whitening(deviations: Float[np.ndarray, "m p"], loadings: pd.DataFrame) -> Float[np.ndarray, "p p"]:
    """The W for which W W' is the inverse of the rows' scatter matrix."""
    values, vectors = np.linalg.eigh(deviations.T @ deviations)
    if (flat := values <= values[-1] * len(deviations) * np.finfo(float).eps).any():
        involved = loadings.index[np.linalg.norm(loadings.to_numpy() @ vectors[:, flat], axis=1) > 1e-3]
        raise DataError(
            f"Robust outliers need every log-ratio to vary, but one among {listing(map(repr, involved))} is the same "
            "in most rows, as when parts are mostly zeros or at their detection limits. Leave those out, or pool them."
        )
    return np.asarray(vectors / np.sqrt(values))
