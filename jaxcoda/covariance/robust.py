"""The default covariance: a sandwich that stays honest where few rows or clusters carry an effect.

Along a direction in which a unit has the leverage h, its residual shows 1 - h of its variance. Its own estimate,
so corrected, gets the weight 1 - h^2, which multiplies its squared score by 1 + h. The weight h^2 goes to a pooled
model. Every contrast then has its own degrees of freedom: see `Freedom`.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.algebra import combine, gram, inverse_root, matrix_root, stacked_rows
from jaxcoda.covariance.leverage import Cells, Hat
from jaxcoda.covariance.linearization import Linearization, Scores, Slopes
from jaxcoda.covariance.pooled import Pooled, borrowing
from jaxcoda.covariance.record import Freedom, LevelNoise
from jaxcoda.rows import Rows

MOST_UNITS = 400
"""Among more units than this, and than there are parameters, only the largest contributions are kept apart."""

NOTABLE = 0.02
"""The leverage from which a unit counts in the degrees of freedom that the design leads one to expect."""


class Stack(NamedTuple):
    """Influences, of which the first `rank` are a root of the covariance."""

    influences: Scores
    rank: int
    freedoms: tuple[Freedom, ...] = ()


class Robust:
    """The robust covariance for one way of dividing the rows into units.

    `by_part` are the by-part columns less what the other terms explain, or `None`. Leverage is that of the design of
    `fitted`, by default the linearization's own rows.
    """

    def __init__(self, linear: Linearization, units: Any, by_part: Any, fitted: Rows | None = None) -> None:
        self.linear, self.units, model, rows = linear, units, linear.model, linear.fit.rows
        weights = linear.loss.information(linear.fit) * rows.cell_weights
        fitted = rows if fitted is None else fitted
        x = fitted.x if fitted.between is None else np.concatenate([fitted.x, fitted.between])
        self.hat = Hat.of(weights, units, x, by_part, 0 if by_part is None else len(model.by_part.shared), rows.levels)
        self.own_hat = None
        if model.dispersion is not None:
            even = np.broadcast_to(rows.weights, linear.slopes.own.shape)
            self.own_hat = Hat.of(even, units, model.dispersion.design(fitted))
        # What one part's slope gains must be taken from the others: mostly from those that the rows determine well.
        steady = weights / (self.hat.spread(self.hat.by_unit) + 1e-9)
        self._portions = steady * ((len(weights) > 1) / (steady.sum(axis=0) + 1e-300))

    def inflated(self, fully: bool = False) -> Slopes:
        """The slopes times 1 + h / 2, about the root of 1 + h; or `fully`, times about the inverse root of 1 - h."""

        def inflate(hat: Hat, slopes: Cells) -> Cells:
            taken = hat(slopes)
            return slopes + (taken + hat(taken) if fully else taken) / 2

        cells, own = self.linear.slopes
        cells = inflate(self.hat, cells)
        own = None if self.own_hat is None else inflate(self.own_hat, own)
        # Slopes in log shares must sum to zero over the parts.
        return Slopes(cells - self._portions * cells.sum(axis=0), own)

    @functools.cached_property
    def pooled(self) -> Pooled:
        return Pooled.of(self.hat, self.linear.slopes.cells, self.linear.fit.rows.weights)

    def stack(self, biases: Iterable[Slopes] = ()) -> Stack:
        """The square of each of the `biases` counts as variance that is borrowed."""
        top, rest, rest_df = self._own()
        borrowed, doubt = self._borrowed()
        summed = (self.linear.by_unit(bias, np.zeros(len(bias.cells.T), int)) for bias in biases)
        borrowed = np.concatenate([borrowed, *summed])
        probes, loadings, starts = self._probes()
        scores, places = stacked_rows([top, rest, borrowed, doubt, probes])
        return Stack(self.linear.solve(scores), places[2].stop, (Freedom._make([*places, rest_df, loadings, starts]),))

    def level_noise(self, own: bool = True) -> tuple[LevelNoise, ...]:
        """The noise of the absorbed effects; without `own`, only what they borrow."""
        linear, start, found = self.linear, self.linear.size, []
        for codes in () if linear.model.absorbed is None else linear.fit.rows.levels:
            found += self.pooled.of_levels(self.hat, linear.slopes.cells, linear.curvature, codes, start, own)
            start += found[-1].root[..., 0].size
        return tuple(found)

    def _own(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The scores of the units that matter most, a root for the others, and its degrees of freedom."""
        linear, slopes = self.linear, self.inflated()
        if self.hat.traces.shape[-1] <= max(MOST_UNITS, linear.size):
            return (scores := linear.by_unit(slopes, self.units)), scores[:0], 1.0
        runs: Iterable[tuple[slice, np.ndarray]] = linear.by_row(slopes)
        if self.units is None:
            apart, rest_df = largest_units(slopes.cells**2 * self.hat.unweighted, linear.size)
        else:
            runs = [(slice(None), sums := linear.by_unit(slopes, self.units).T)]
            apart, rest_df = largest_units(sums**2, linear.size)
        tops, meat = [], np.zeros((linear.size, linear.size))
        for run, scores in runs:
            tops.append(scores[:, apart[run]].T)
            scores[:, apart[run]] = 0
            meat += scores @ scores.T
        return np.concatenate(tops), matrix_root(meat), rest_df

    def _borrowed(self) -> list[Scores]:
        """The scores of the borrowed noise, and of its doubt."""
        linear, found = self.linear, []
        if len(rows := borrowing(self.hat)):
            slopes, portions = self.pooled.borrowed(self.hat, rows), self._portions[..., rows]
            found.append((len(slopes), linear.crossed(slopes, np.ones(len(rows)), self.pooled.doubted, portions, rows)))
        if self.own_hat is not None and len(rows := borrowing(self.own_hat)):
            pooled = Pooled.of(self.own_hat, linear.slopes.own, linear.fit.rows.weights)
            slopes = pooled.borrowed(self.own_hat, rows)
            found.append((len(slopes), linear.own_crossed(slopes, pooled.doubted, rows)))
        halves = [scores.reshape(count, 2, -1, *self._none.shape[1:]).swapaxes(0, 1) for count, scores in found]
        return [np.concatenate([self._none, *(piece for half in halves for piece in half[i])]) for i in (0, 1)]

    def _probes(self) -> tuple[Scores, np.ndarray, np.ndarray]:
        """The scores of orthonormal noise along each column, with the units' loadings on them."""
        hat, weights, k = self.hat, self.linear.fit.rows.weights, len(self.hat.x)
        x = hat.x * weights
        x = combine(inverse_root(gram(x, x)), x)
        (loadings, owners), z = _loadings(x[:, None], hat), hat.by_part
        if len(z):
            z = z * self._spread
            z = np.tensordot(inverse_root(np.tensordot(z, z, ((1, 2), (1, 2)))), z, 1)
            more, others = _loadings(z, hat)
            loadings = np.block([[loadings, np.zeros((len(owners), len(z)))], [np.zeros((len(others), k)), more]])
            owners = np.concatenate([owners, others])
        if not len(owners):
            return self._none, np.zeros((0, 0)), owners
        components, shape = self.pooled.correlation[..., :2], self._none.shape[1:]
        scores = np.zeros((components.shape[-1], k + len(z), *shape))
        found = self.linear.crossed(x[:, None], self._spread, components, self._portions, slice(None))
        scores[:, :k] = found.reshape(k, -1, *shape).swapaxes(0, 1)
        if len(z):
            scores[0, k:] = self.linear.crossed(z, self._spread, np.ones((z.shape[1], 1)), self._portions, slice(None))
        order = np.argsort(owners, stable=True)
        return scores.reshape(-1, *shape), loadings[..., order, :], np.unique(owners[order], return_index=True)[1]

    @functools.cached_property
    def _spread(self) -> Cells:
        """Each cell's standard deviation, if its part's were the same in every row but for the weights."""
        pooled, offered = self.pooled, self.linear.fit.rows.weights * (self.hat.weights > 0)
        typical = np.sqrt(pooled.row + pooled.common) * pooled.scale.sum(-1, keepdims=True)
        return offered * (typical / offered.sum(-1, keepdims=True))

    @property
    def _none(self) -> Scores:
        return np.zeros((0, *self.hat.weights.shape[1:-1], self.linear.size))


def largest_units(sizes: Float[np.ndarray, "E G"], parameters: int) -> tuple[np.ndarray, float]:
    """Which units to keep apart, by their contributions to some variances; and the others' degrees of freedom."""
    if sizes.shape[1] <= (most := max(MOST_UNITS, parameters)):
        return np.ones(sizes.shape[1], bool), 1.0
    sizes = sizes / (sizes.sum(axis=1, keepdims=True) + 1e-300)
    largest = sizes.max(axis=0)
    apart = largest > max(1 / MOST_UNITS, np.partition(largest, -most - 1)[-most - 1])
    sizes[:, apart] = 0
    return apart, (np.sum(sizes.sum(axis=1) ** 2) + 1e-300) / (np.vdot(sizes, sizes) + 1e-300)


def two_way(first: Stack, second: Stack, both: Stack) -> Stack:
    """The intersection's covariance, and what each way adds to it. It is never less than either way's."""
    first_way, second_way, shared = (s.influences[: s.rank].T @ s.influences[: s.rank] for s in (first, second, both))
    root = matrix_root(shared + 1e-6 * (first_way + second_way))
    back = np.linalg.pinv(root / (scale := np.linalg.norm(root, axis=0) + 1e-300)) / scale[:, None]
    added = [_positive_root(back.T @ (way - shared) @ back) @ root for way in (first_way, second_way)]
    influences, places = stacked_rows([matrix_root(shared), *added, first.influences, second.influences])
    freedoms = first.freedoms[0].shifted(places[3].start), second.freedoms[0].shifted(places[4].start)
    return Stack(influences, places[2].stop, freedoms)


def _positive_root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors.T * np.sqrt(np.maximum(values, 0))[:, None]


def _loadings(columns: Float[np.ndarray, "p D n"], hat: Hat) -> tuple[Float[np.ndarray, "E p"], np.ndarray]:
    """Each notable unit's principal directions in orthonormal columns, and the unit of each."""
    leverage = hat.sums(np.einsum("pd...,pd...->...", columns, columns))
    notable = np.flatnonzero((leverage > NOTABLE).reshape(-1, leverage.shape[-1]).any(axis=0))
    if not len(notable):
        return np.zeros((0, len(columns))), notable
    if hat.units is None and columns.shape[1] == 1:
        h = np.minimum(leverage[..., notable], 1)
        return np.moveaxis(columns[:, 0][..., notable] * (h > NOTABLE) * np.sqrt(_kept(h)), 0, -1), notable
    units = np.arange(len(leverage)) if hat.units is None else hat.units
    order, counts = np.argsort(units, stable=True), np.bincount(units)
    blocks = np.zeros((len(notable), min(len(columns), counts[notable].max() * columns.shape[1]), len(columns)))
    for block, count, stop in zip(blocks, counts[notable], np.cumsum(counts)[notable], strict=True):
        own = columns[..., order[stop - count : stop]].reshape(len(columns), -1).T
        block[: len(own)] = own if len(own) <= len(block) else np.linalg.qr(own, mode="r")
    _, singular, directions = np.linalg.svd(blocks, full_matrices=False)
    h = np.minimum(singular**2, 1)
    return (directions * np.sqrt(h * _kept(h))[..., None])[h > 1e-6], np.broadcast_to(notable[:, None], h.shape)[
        h > 1e-6
    ]


def _kept(h: np.ndarray) -> np.ndarray:
    """m like units have the leverage 1 / m and m - 1 degrees of freedom, and each keeps 1 - h^2 of its variance."""
    return np.sqrt(1 - h) * (1 + h)
