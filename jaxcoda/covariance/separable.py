"""The errors of each coefficient of least squares on many parts, with no influence of rows x columns x parts.

Where every part has the same design and weights, each influence is a vector over the columns times one over the parts.
The first comes from a single equation, so the sums over rows that an error needs are two small matrix products.
"""

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.linearization import Linearization, Slopes
from jaxcoda.covariance.pooled import Pooled
from jaxcoda.covariance.record import Covariance, Freedom
from jaxcoda.covariance.robust import Robust, largest_units
from jaxcoda.losses.base import Fitted
from jaxcoda.losses.least_squares import LeastSquares
from jaxcoda.models import Dense, Identity, Model
from jaxcoda.rows import Rows
from jaxcoda.special import centered

Residuals = Float[np.ndarray, "D n"]


def classical(rows: Rows, residuals: Residuals, to_raw: Float[np.ndarray, "c k"], df: int) -> Covariance:
    """Its basis has the shape (1, c, D), and is good for one clr coefficient at a time. `rows` are whitened."""
    return Covariance(np.outer(_length(to_raw.T), np.sqrt(residuals**2 @ rows.weights / df))[None], None, 1, df)


def robust(rows: Rows, residuals: Residuals, to_raw: Float[np.ndarray, "c k"], df: int) -> Covariance:
    """The same for the default errors: a few changes that have the moments of all the rows' influences."""
    ones = np.ones((1, len(rows.weights)))
    fit = Fitted(rows.replace(y=ones), ones, None, np.nan, 0)
    model = Model(Identity(), Dense(np.zeros((len(rows.x), 1))))
    one = Robust(Linearization(LeastSquares(), model, fit, Slopes(ones * rows.weights, None)), None, None)
    influences, _, (freedom,) = one.stack()
    scale = np.abs(to_raw).max(axis=1) + 1e-300  # fourth powers must stay within float64 in any units
    to_raw, inflation = to_raw / scale[:, None], one.inflated().cells

    by_column, by_part = (to_raw @ rows.x * inflation) ** 2, residuals**2
    apart, rest_df = largest_units(by_part * (inflation**2 * one.hat.unweighted), len(rows.x) * (len(residuals) - 1))
    own, rest = by_column @ by_part.T, by_column * ~apart @ by_part.T
    largest = np.sqrt(by_column**2 * apart @ (by_part**2).T + rest**2 / rest_df)

    pooled, borrowed = Pooled.of(one.hat, residuals * rows.weights, rows.weights), np.zeros((2, *own.shape))
    if len(moves := influences[freedom.borrowed] @ to_raw.T):
        components = np.split(centered(np.sqrt(pooled.row / one.pooled.row) * pooled.doubted).T, 2)
        borrowed = np.array([np.outer(_length(moves), _length(half)) for half in components])
    probes = (influences[freedom.probes] @ to_raw.T)[..., None] * np.sqrt(pooled.row[:, 0])
    basis = np.concatenate([np.sqrt([largest, np.maximum(own - largest, 0)]), borrowed, probes]) * scale[:, None]
    places = (*(slice(i, i + 1) for i in range(4)), slice(4, None))
    return Covariance(basis, None, 3, df, (Freedom._make([*places, np.inf, freedom.loadings, freedom.starts]),))


def _length(rows: np.ndarray) -> np.ndarray:
    return np.hypot.reduce(np.abs(rows), axis=0)
