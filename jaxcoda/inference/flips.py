"""The sign-flip score test, which keeps its size where a sandwich Wald test has too many degrees of freedom.

Under the null hypothesis each independent unit's score is about as likely to point one way as the other (Hemerik,
Goeman and Finos, 2020). The statistic's metric does not change when signs are flipped, so it needs no inverse of
a noisy covariance to be exact.
"""

from typing import NamedTuple

import numpy as np

from jaxcoda.inference.covariance import group_scores, solve
from jaxcoda.inference.lone import mean_leverage
from jaxcoda.methods import Method, Params
from jaxcoda.optim.rows import Rows

FLIPS = 9999
MAX_UNITS = 2000
"""More units than this are merged at random. Flipping them together is still valid, and costs less."""


class FlipResult(NamedTuple):
    statistic: float
    df: int
    p_value: float


def flip_test(
    method: Method,
    null: Params,
    rows: Rows,
    hessian: np.ndarray,
    tested: np.ndarray,
    free: np.ndarray,
    units: np.ndarray,
    design: np.ndarray,
) -> FlipResult:
    """Test the parameters at the positions `tested`, which `null` holds at their null values while it fits the `free`.

    `units` numbers each row's independent unit: the row itself, its cluster or its stretch of time.
    `design` holds the null model's whitened columns.
    """
    rng, q = np.random.default_rng(0), len(tested)
    if units.max() >= MAX_UNITS:
        units = rng.permutation(units.max() + 1)[units] % MAX_UNITS
    scores = group_scores(method, null, rows, units)
    projection = solve(hessian[np.ix_(free, free)].T, hessian[np.ix_(tested, free)].T)
    effective = scores[:, tested] - scores[:, free] @ projection
    information = hessian[np.ix_(tested, tested)] - projection.T @ hessian[np.ix_(free, tested)]

    # Standardize by the information, then shrink the scores' own covariance toward it as q nears the unit count.
    scale = np.sqrt(np.abs(np.diagonal(information)) + 1e-300)
    values, vectors = np.linalg.eigh((information + information.T) / 2 / scale / scale[:, None])
    effective = effective / scale @ vectors / np.sqrt(np.maximum(np.abs(values), 1e-10 * np.abs(values).max()))
    left, singular, _ = np.linalg.svd(effective, full_matrices=False)
    shrink = min(1.0, (q - 1) / len(scores)) ** 0.5
    variance = (1 - shrink) * singular**2 + shrink * np.sum(singular**2) / q
    standard = left * singular / np.sqrt(variance + 1e-300)

    observed, reached, made = float(np.sum(standard.sum(axis=0) ** 2)), 0, 0
    # Fitting the null model has taken a share of each unit's variance, which flipping would not give back.
    standard /= np.sqrt(np.maximum(1 - mean_leverage(design, np.asarray(rows.weights), units), 1e-2))[:, None]
    total = standard.sum(axis=0)
    # A p-value that is plainly large needs few flips (Besag and Clifford, 1991).
    while made < FLIPS and reached < 250:
        bits = np.unpackbits(rng.integers(256, size=(FLIPS // 9, -(-len(scores) // 8)), dtype=np.uint8), axis=1)
        flipped = total - 2 * (bits[:, : len(scores)].astype(float) @ standard)
        reached, made = reached + int(np.sum(np.sum(flipped**2, axis=1) >= observed * (1 - 1e-9))), made + len(bits)
    return FlipResult(observed, q, (1 + reached) / (1 + made))
