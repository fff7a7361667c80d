"""The default covariance as a `Stack`, for a model whose terms all have columns.

A quantity's sensitivity to the rows of one equation is a combination of the design's columns. So the pooled noise needs
no influence for each row: one for each column and each component of the correlation across parts carries all of it.
That is exact within each equation. Between two equations it is exact if their scales are proportional, or are constant
within the cells of a saturated design, and close otherwise. A by-part column points another way in each equation, so
each of its coefficients gets one influence across them all.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.estimation.covariance import Errors
from jaxcoda.inference.algebra import combine, gram, inverse_root, matrix_root, squared, stacked_rows
from jaxcoda.inference.concentration import ByProbe
from jaxcoda.inference.formed import Stack
from jaxcoda.inference.leverage import Cells, Hat
from jaxcoda.inference.linearization import Linearization
from jaxcoda.inference.moments import Moments
from jaxcoda.inference.pooled import Pooled
from jaxcoda.inference.robust import Robust

MOST_UNITS = 400
"""Among more units than this, only those that contribute most are kept apart.

The others are summed, which is exact for the variance and nearly so for degrees of freedom in the hundreds.
"""


class StackRows(NamedTuple):
    """Which rows of a stack give which of the `Moments`.

    Attributes:
        apart: The influences of the units that are kept apart.
        rest: A root for all the other units, which count as `rest_count` equal ones.
        borrowed: See `Moments`.
        pooled: See `Moments`.
        tails: See `Moments`.
        probes: What `concentration` takes. Without it, the last four are empty.
    """

    apart: slice
    rest: slice
    borrowed: slice
    pooled: slice
    tails: slice
    probes: slice
    rest_count: float
    concentration: ByProbe | None
    judge: Callable[[Moments], Errors]

    def errors(self, rows: np.ndarray) -> Errors:
        squares, rest = rows[self.apart] ** 2, squared(rows[self.rest])
        moments = Moments(squares.sum(axis=0) + rest, squared(squares) + rest**2 / self.rest_count)
        if self.concentration is not None:
            pooled = (squared(rows[own]) for own in (self.borrowed, self.pooled, self.tails))
            moments = Moments._make([*moments[:2], *pooled, self.concentration(rows[self.probes])])
        return self.judge(moments)


def default_stack(linear: Linearization, robust: Robust, df: float | np.ndarray) -> Stack:
    apart, rest, rest_count = _own(linear, robust)
    noise, concentration = [apart[:0]] * 4, None
    if robust.notable.any():
        mean, own = robust.mean, robust.own
        noise = [linear.crossed(*pair, robust.portions) for pair in _noise(mean)]
        if len(mean.hat.split_by_part()[1]):
            across = [linear.crossed(*pair, robust.portions) for pair in _noise_across(robust)]
            noise = [np.concatenate(both) for both in zip(noise, across, strict=True)]
        if own is not None:
            noise = [np.concatenate([a, linear.own_crossed(*pair)]) for a, pair in zip(noise, _noise(own), strict=True)]
        noise = [rows * robust.notable for rows in (*noise, _probes(linear, robust))]
        concentration = robust.concentration.by_probe()
    scores, places = stacked_rows([apart, rest, *noise])
    layout = StackRows._make([*places, rest_count, concentration, robust.judge(df)])
    return Stack(linear.solve(scores) * linear.unit, layout.borrowed.stop, layout.errors)


def _own(linear: Linearization, robust: Robust) -> tuple[np.ndarray, np.ndarray, float]:
    """The scores of the units that matter most, a root for the others, and how many equal units those are worth."""
    scores, hat, most = robust.inflated(), robust.mean.hat, max(MOST_UNITS, linear.size)
    if hat.traces.shape[-1] <= most:
        return (sums := linear.by_unit(scores, robust.units)), sums[:0], 1.0
    runs: Iterable[tuple[slice, np.ndarray]] = linear.by_row(scores)
    if robust.units is None:
        sizes = scores.cells**2 * hat.forms
        if robust.own is not None:
            sizes = np.concatenate([sizes, scores.own**2 * robust.own.hat.forms])
        apart, rest_count = _largest(sizes, most)
    else:
        runs = [(slice(None), sums := linear.by_unit(scores, robust.units).T)]
        apart, rest_count = _largest(sums**2, most)
    kept_apart, meat = [], np.zeros((linear.size, linear.size))
    for run, own in runs:
        kept_apart.append(own[:, chosen := np.flatnonzero(apart[run])].T)
        own[:, chosen] = 0
        meat += own @ own.T
    return np.concatenate(kept_apart), matrix_root(meat), rest_count


def _largest(sizes: Float[np.ndarray, "E G"], most: int) -> tuple[Bool[np.ndarray, " G"], float]:
    """Which units contribute most to any of some variances; and how many equal units the others are worth.

    It overwrites `sizes`.
    """
    sizes *= 1 / (sizes.sum(axis=1, keepdims=True) + 1e-300)
    largest = sizes.max(axis=0)
    apart = largest > np.partition(largest, -most - 1)[-most - 1]
    sizes[:, np.flatnonzero(apart)] = 0
    return apart, (np.sum(sizes.sum(axis=1) ** 2) + 1e-300) / (np.vdot(sizes, sizes) + 1e-300)


def _noise(pooled: Pooled) -> list[tuple[Float[np.ndarray, "k D n"], Float[np.ndarray, "D r"]]]:
    """For the borrowed, the pooled and the tail-weighted variance: scores along each column, and their components."""
    hat, columns = pooled.hat, _columns(pooled.hat)
    whole, borrowed = _root(pooled, columns)[0], hat(_root(pooled, hat.transposed(columns))[0])
    return [(borrowed, pooled.correlation), (whole, pooled.correlation), (whole, pooled.tail_weighted)]


def _noise_across(robust: Robust) -> list[tuple[Cells, Float[np.ndarray, "D r"]]]:
    """The same along what those leave of the directions across equations."""
    pooled, hat = robust.mean, robust.mean.hat
    columns, across = _columns(hat), robust.as_balanced(hat.split_by_part()[1])
    row, common = (np.sqrt(own) * pooled.correlation for own in pooled.variances)

    def root(sensitivity: Cells, others: Cells) -> Cells:
        scores, inverse = _root(pooled, others)
        scaled = pooled.scale * (sensitivity - combine(gram(sensitivity, scores) @ inverse, others))
        noise = row @ pooled.persisting(pooled.persisting(row.T @ scaled)) + hat.spread(
            common @ (common.T @ hat.sums(scaled))
        )
        return pooled.scale * np.tensordot(inverse_root(np.tensordot(scaled, noise, ((1, 2), (1, 2)))), noise, 1)

    whole, borrowed = root(across, columns), hat(root(hat.transposed(across), hat.transposed(columns)))
    ones = np.ones((len(row), 1))
    return [(borrowed, ones), (whole, ones), (whole, pooled.df**-0.25)]


def _columns(hat: Hat) -> Float[np.ndarray, "k D n"]:
    return np.concatenate([hat.x[:, None] + np.zeros_like(hat.weights), hat.split_by_part()[0]])


def _root(pooled: Pooled, sensitivity: Cells) -> tuple[Cells, Float[np.ndarray, "D k k"]]:
    """Scores that, one at a time, give these sensitivities their pooled covariance; and the inverse root of that."""
    hat, (row, common), scaled = pooled.hat, pooled.variances, pooled.scale * sensitivity
    noise = row * pooled.persisting(pooled.persisting(scaled))
    if hat.units is not None:
        noise += common * hat.spread(hat.sums(scaled))
    inverse = inverse_root(gram(scaled, noise))
    return pooled.scale * combine(inverse, noise), inverse


def _probes(linear: Linearization, robust: Robust) -> np.ndarray:
    design, portions = robust.concentration, robust.portions
    probes = linear.crossed(
        design.columns * np.broadcast_to(robust.mean.scale, portions.shape), design.components, portions
    )
    if not len(robust.mean.hat.by_part):
        return probes
    return np.concatenate([probes, linear.crossed(design.by_part_scores(), np.ones((len(portions), 1)), portions)])
