"""The default covariance as a `Stack`, for a model whose terms all have columns.

A quantity's sensitivity to the rows of one equation is a combination of the design's columns. So the pooled noise needs
no influence for each row: one for each column and each component of the correlation across parts carries all of it.
That is exact within each equation. Between two equations it is exact if their scales are proportional, or are constant
within the cells of a saturated design, and close otherwise. A by-part column points another way in each equation, so
each of its coefficients gets one influence across them all.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcoda.estimation.covariance import Errors
from jaxcoda.inference.algebra import combine, gram, inverse_root, matrix_root, squared, stacked_rows
from jaxcoda.inference.formed import Stack
from jaxcoda.inference.leverage import Cells, Hat
from jaxcoda.inference.linearization import Linearization
from jaxcoda.inference.moments import TINY, Moments, kept
from jaxcoda.inference.pooled import MAX_RANK, Pooled
from jaxcoda.inference.robust import Robust

MOST_UNITS = 400
"""Among more units than this, only those that contribute most are kept apart.

The others are summed, which is exact for the variance and nearly so for degrees of freedom in the hundreds.
"""


class Loadings(NamedTuple):
    """From a quantity's weights on the columns to the roots of the units' expected shares of its variance.

    Attributes:
        matrix: A few rows for each unit, one unit after another.
        starts: Where each unit's rows begin.
    """

    matrix: Float[np.ndarray, "... E k"]
    starts: Int[np.ndarray, " K"]

    def concentration(self, pooled: Float[np.ndarray, "r k ..."]) -> np.ndarray:
        """See `Moments`. `pooled` holds the quantities' changes under each component of the noise along each column."""
        shares = functools.reduce(np.add, (combine(self.matrix, component) ** 2 for component in pooled))
        if len(self.starts) < len(shares):
            shares = np.add.reduceat(shares, self.starts)
        return squared(shares / np.maximum(np.sum(pooled**2, axis=(0, 1)), TINY))


class StackRows(NamedTuple):
    """Which rows of a stack give which of the `Moments`.

    Attributes:
        apart: The influences of the units that are kept apart.
        rest: A root for all the other units, which count as `rest_count` equal ones.
        borrowed: See `Moments`.
        pooled: See `Moments`. It begins with the mean's `components` x columns.
        tails: See `Moments`.
    """

    apart: slice
    rest: slice
    borrowed: slice
    pooled: slice
    tails: slice
    rest_count: float
    components: int
    loadings: Loadings | None
    judge: Callable[[Moments], Errors]

    def errors(self, rows: np.ndarray) -> Errors:
        squares, rest = rows[self.apart] ** 2, squared(rows[self.rest])
        moments = Moments(squares.sum(axis=0) + rest, squared(squares) + rest**2 / self.rest_count)
        if self.loadings is not None:
            borrowed, pooled, tails = rows[self.borrowed], rows[self.pooled], rows[self.tails]
            shape = (self.components, self.loadings.matrix.shape[-1])
            concentration = self.loadings.concentration(pooled[: np.prod(shape)].reshape(*shape, *rows.shape[1:]))
            moments = Moments(*moments[:2], squared(borrowed), squared(pooled), squared(tails), concentration)
        return self.judge(moments)


def default_stack(linear: Linearization, robust: Robust, df: float | np.ndarray) -> Stack:
    apart, rest, rest_count = _own(linear, robust)
    noise, components, loadings = [apart[:0]] * 3, 0, None
    if robust.notable:
        mean, own = robust.mean, robust.own
        noise = [linear.crossed(*pair, robust.portions) for pair in _noise(mean)]
        if len(_by_part(mean.hat)[1]):
            across = [linear.crossed(*pair, robust.portions) for pair in _noise_across(mean, robust.portions)]
            by_component = (mean.correlation.shape[-1], -1, linear.size)
            noise = [
                np.hstack([a.reshape(by_component) for a in both]).reshape(-1, linear.size)
                for both in zip(noise, across, strict=True)
            ]
        if own is not None:
            noise = [np.concatenate([a, linear.own_crossed(*pair)]) for a, pair in zip(noise, _noise(own), strict=True)]
        components, loadings = mean.correlation.shape[-1], _loadings(mean)
    scores, places = stacked_rows([apart, rest, *noise])
    layout = StackRows._make([*places, rest_count, components, loadings, robust.judge(df)])
    return Stack(linear.solve(scores) * linear.unit, layout.borrowed.stop, layout.errors)


def _own(linear: Linearization, robust: Robust) -> tuple[np.ndarray, np.ndarray, float]:
    """The scores of the units that matter most, a root for the others, and how many equal units those are worth."""
    scores, hat, most = robust.inflated(), robust.mean.hat, max(MOST_UNITS, linear.size)
    if hat.traces.shape[-1] <= most:
        return (sums := linear.by_unit(scores, robust.units)), sums[:0], 1.0
    runs: Iterable[tuple[slice, np.ndarray]] = linear.by_row(scores)
    if robust.units is None:
        apart, rest_count = _largest(scores.cells**2 * hat.forms, most)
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


def _noise_across(pooled: Pooled, portions: Cells) -> list[tuple[Cells, Float[np.ndarray, "D r"]]]:
    """The same along what those leave of the directions across equations. It all counts as the first component."""
    hat, columns, across = pooled.hat, _columns(pooled.hat), _by_part(pooled.hat)[1]
    across = across - np.sum(portions * across, axis=1, keepdims=True)
    row, common = (np.sqrt(own) * pooled.correlation for own in pooled.variances)

    def root(sensitivity: Cells, others: Cells) -> Cells:
        scores, inverse = _root(pooled, others)
        scaled = pooled.scale * (sensitivity - combine(gram(sensitivity, scores) @ inverse, others))
        noise = row @ (row.T @ scaled) + hat.spread(common @ (common.T @ hat.sums(scaled)))
        return pooled.scale * np.tensordot(inverse_root(np.tensordot(scaled, noise, ((1, 2), (1, 2)))), noise, 1)

    whole, borrowed = root(across, columns), hat(root(hat.transposed(across), hat.transposed(columns)))
    first = np.zeros_like(row) + (np.arange(row.shape[1]) == 0)
    return [(borrowed, first), (whole, first), (whole, first * pooled.df**-0.25)]


def _columns(hat: Hat) -> Float[np.ndarray, "k D n"]:
    return np.concatenate([hat.x[:, None] + np.zeros_like(hat.weights), _by_part(hat)[0]])


def _by_part(hat: Hat) -> tuple[Cells, Cells]:
    """The by-part columns that count as columns of each equation, and the others' directions across equations.

    Among many parts, one part's coefficient has little to do with the other equations, and a direction each is dear.
    """
    (shared, each), parts = np.split(hat.by_part, [hat.shared]), len(hat.weights)
    if parts > MAX_RANK or not len(each):
        return each, shared
    return each[:0], np.concatenate([shared, *(column * np.eye(parts)[..., None] for column in each)])


def _root(pooled: Pooled, sensitivity: Cells) -> tuple[Cells, Float[np.ndarray, "D k k"]]:
    """Scores that, one at a time, give these sensitivities their pooled covariance; and the inverse root of that."""
    hat, (row, common), scaled = pooled.hat, pooled.variances, pooled.scale * sensitivity
    noise = row * scaled if hat.units is None else row * scaled + common * hat.spread(hat.sums(scaled))
    inverse = inverse_root(gram(scaled, noise))
    return pooled.scale * combine(inverse, noise), inverse


def _loadings(pooled: Pooled) -> Loadings:
    """For noise that is alike in all rows but for their weights, as Bell and McCaffrey have it."""
    hat, k = pooled.hat, len(pooled.hat.x)
    x = hat.x * pooled.row_weights
    matrix, owners = _principal(combine(inverse_root(gram(x, x)), x)[:, None], hat)
    if len(z := np.concatenate(_by_part(hat)) * pooled.scale):
        more, others = _principal(np.tensordot(inverse_root(np.tensordot(z, z, ((1, 2), (1, 2)))), z, 1), hat)
        matrix = np.block([[matrix, np.zeros((len(owners), len(z)))], [np.zeros((len(others), k)), more]])
        owners = np.concatenate([owners, others])
    order = np.argsort(owners, stable=True)
    return Loadings(matrix[..., order, :], np.unique(owners[order], return_index=True)[1])


def _principal(columns: Float[np.ndarray, "k D n"], hat: Hat) -> tuple[Float[np.ndarray, "E k"], np.ndarray]:
    """The principal directions in orthonormal columns of the units with most leverage, and the unit of each."""
    leverage = hat.sums(np.einsum("pd...,pd...->...", columns, columns))
    chosen = np.argsort(-leverage.reshape(-1, leverage.shape[-1]).max(axis=0))[: max(MOST_UNITS, 50 * len(columns))]
    if hat.units is None and columns.shape[1] == 1:
        own = hat.diagonal[..., chosen]
        h = np.minimum(own.sum(axis=0) / np.maximum(np.count_nonzero(own, axis=0), 1), 1)
        return np.moveaxis(columns[:, 0][..., chosen] * np.sqrt(kept(h)), 0, -1), chosen
    blocks = columns[..., chosen].T if hat.units is None else _cluster_roots(columns, hat.units, chosen)
    _, singular, directions = np.linalg.svd(blocks, full_matrices=False)
    h = np.minimum(singular**2, 1)
    present = (h > 1e-9) | (np.arange(h.shape[1]) == 0)
    return (directions * np.sqrt(h * kept(h))[..., None])[present], np.broadcast_to(chosen[:, None], h.shape)[present]


def _cluster_roots(columns: Float[np.ndarray, "k D n"], units: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each chosen cluster, at most k rows that have the Gram matrix of its cells."""
    order, counts = np.argsort(units, stable=True), np.bincount(units)
    blocks = np.zeros((len(chosen), min(len(columns), counts[chosen].max() * columns.shape[1]), len(columns)))
    for block, count, stop in zip(blocks, counts[chosen], np.cumsum(counts)[chosen], strict=True):
        own = columns[..., order[stop - count : stop]].reshape(len(columns), -1).T
        block[: len(own)] = own if len(own) <= len(block) else np.linalg.qr(own, mode="r")
    return blocks
