"""The sign-flip score test, which keeps its size where a sandwich Wald test has too many degrees of freedom.

Under the null hypothesis each independent unit's score is about as likely to point one way as the other (Hemerik,
Goeman and Finos, 2020). The statistic's metric does not change when signs are flipped, so it needs no inverse of
a noisy covariance to be exact.
"""

import numpy as np
from jaxtyping import Float

FLIPS = 9999
MAX_UNITS = 2000
"""More units than this are merged at random. Flipping them together is still valid, and costs less."""


def merged(units: np.ndarray) -> np.ndarray:
    """Numbered units, merged into at most `MAX_UNITS`."""
    return (
        units if units.max() < MAX_UNITS else np.random.default_rng(0).permutation(units.max() + 1)[units] % MAX_UNITS
    )


def flip_test(
    scores: Float[np.ndarray, "G c"],
    inflated: Float[np.ndarray, "G c"],
    df: int,
    counting: float,
    observed: Float[np.ndarray, " c"] | None = None,
) -> tuple[float, float]:
    """The statistic and its p-value, from each unit's influence on the tested parameters at the null model.

    The `c` columns are on comparable scales, and span `df` dimensions. Fitting the null model has taken a share of
    each unit's variance, which flipping would not give back: `inflated` has it restored. The design rests on as
    many units as `counting`. The sum that is `observed` is by default that of the scores.
    """
    rng, G = np.random.default_rng(0), len(scores)
    # The scores' own covariance is shrunk toward the identity as the dimensions near the units that count.
    values, vectors = np.linalg.eigh(scores.T @ scores if scores.shape[1] <= G else scores @ scores.T)
    values, vectors = np.maximum(values[::-1][:df], 0), vectors[:, ::-1][:, :df]
    shrink = min(1.0, (df - 1) / counting) ** 0.5
    if scores.shape[1] > G:
        vectors = scores.T @ vectors * ((values > 1e-14 * values[0]) / np.sqrt(values + 1e-300))
    axes = vectors / np.sqrt((1 - shrink) * values + shrink * values.sum() / df + 1e-300)

    statistic, reached, made = float(np.sum(((scores.sum(axis=0) if observed is None else observed) @ axes) ** 2)), 0, 0
    standard = scores @ axes * (np.linalg.norm(inflated, axis=1) / (np.linalg.norm(scores, axis=1) + 1e-300))[:, None]
    total = standard.sum(axis=0)
    # A p-value that is plainly large needs few flips (Besag and Clifford, 1991).
    while made < FLIPS and reached < 250:
        bits = np.unpackbits(rng.integers(256, size=(FLIPS // 9, -(-G // 8)), dtype=np.uint8), axis=1)
        flipped = total - 2 * (bits[:, :G].astype(float) @ standard)
        reached, made = reached + int(np.sum(np.sum(flipped**2, axis=1) >= statistic * (1 - 1e-9))), made + len(bits)
    return statistic, max((1 + reached) / (1 + made), 2.0 ** (1 - G))
