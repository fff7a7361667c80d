"""The default covariance: a sandwich that stays honest where few rows or clusters carry an effect.

Along a direction in which a unit has the leverage h, its residual shows 1 - h of its variance. Its own estimate,
so corrected, gets the weight 1 - h^2, which multiplies its squared score by 1 + h. The weight h^2 goes to a pooled
model. Every contrast then has its own degrees of freedom: see `Freedom`.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.leverage import Cells, Hat, inverse_root
from jaxcoda.covariance.linearization import Linearization, Slopes
from jaxcoda.covariance.pooled import Pooled
from jaxcoda.covariance.record import Freedom, LevelNoise, matrix_root, stacked_rows
from jaxcoda.rows import Rows

MOST_UNITS = 400
"""Among more units than this, and than there are parameters, only the largest contributions are kept apart."""

NOTABLE = 0.02
"""The leverage from which a unit counts in the degrees of freedom that the design leads one to expect."""


class Stack(NamedTuple):
    """Influences, of which the first `rank` are a root of the covariance."""

    influences: Float[np.ndarray, "R m"]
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
        steady = weights / (self.hat.spread(self.hat.sums(self.hat.diagonal)) + 1e-9)
        self._portions = steady / steady.sum(axis=0) * (len(weights) > 1)

    def inflated(self, fully: bool = False) -> Slopes:
        """The slopes times 1 + h / 2, about the root of 1 + h; or `fully`, times about the inverse root of 1 - h."""

        def inflate(hat: Hat, slopes: Cells) -> Cells:
            taken = hat(slopes)
            return slopes + (taken + hat(taken) if fully else taken) / 2

        cells, own = self.linear.slopes
        return Slopes(self._balanced(inflate(self.hat, cells)), self.own_hat and inflate(self.own_hat, own))

    @functools.cached_property
    def pooled(self) -> Pooled:
        return Pooled.of(self.hat, self.linear.slopes.cells, self.linear.fit.rows.weights)

    def stack(self, bias: Slopes | None = None) -> Stack:
        """The square of any `bias` counts as variance that is borrowed."""
        top, rest, rest_df = self._own()
        borrowed, doubt = self._borrowed()
        borrowed = borrowed if bias is None else np.concatenate([borrowed, self.linear.totals([bias])])
        probes, loadings, starts = self._probes()
        scores, places = stacked_rows([top, rest, borrowed, doubt, probes])
        return Stack(self.linear.solve(scores), places[2].stop, (Freedom(*places, rest_df, loadings, starts),))  # type: ignore[arg-type]

    def level_noise(self, own: bool = True) -> tuple[LevelNoise, ...]:
        """The noise of the absorbed effects; without `own`, only what they borrow."""
        linear, start, found = self.linear, self.linear.size, []
        for codes in () if linear.model.absorbed is None else linear.fit.rows.levels:
            found.append(self.pooled.of_levels(self.hat, linear.slopes.cells, linear.curvature, codes, start, own))
            start += found[-1].spread.size
        return tuple(found)

    def _balanced(self, cells: Cells, rows: np.ndarray | slice = slice(None)) -> Cells:
        """Slopes that sum to zero over the parts, as any slopes in log shares must."""
        return cells - self._portions[:, rows] * cells.sum(axis=0)

    def _own(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The scores of the units that matter most, a root for the others, and its degrees of freedom."""
        linear, slopes, most = self.linear, self.inflated(), max(MOST_UNITS, self.linear.size)
        if len(self.hat.traces) <= most:
            return linear.by_unit(slopes, self.units), np.zeros((0, linear.size)), 1.0
        runs: Iterable[tuple[slice, np.ndarray]] = linear.by_row(slopes)
        sizes = slopes.cells**2 * (self.hat.diagonal / (self.hat.weights + 1e-300))
        if self.units is not None:
            runs = [(slice(None), sums := linear.by_unit(slopes, self.units).T)]
            sizes = sums**2
        sizes /= sizes.sum(axis=1, keepdims=True) + 1e-300
        largest = sizes.max(axis=0)
        apart = largest > max(1 / MOST_UNITS, np.partition(largest, -most - 1)[-most - 1])
        tops, meat = [], np.zeros((linear.size, linear.size))
        for run, scores in runs:
            tops.append(scores[:, apart[run]].T)
            scores[:, apart[run]] = 0
            meat += scores @ scores.T
        sizes = sizes[:, ~apart]
        return (
            np.concatenate(tops),
            matrix_root(meat),
            (np.sum(sizes.sum(axis=1) ** 2) + 1e-300) / (np.sum(sizes**2) + 1e-300),
        )

    def _borrowed(self) -> list[np.ndarray]:
        """The scores of the borrowed noise, and of its doubt."""
        linear, (cells, own) = self.linear, self.linear.slopes
        rows, noise = self.pooled.borrowed(self.hat)
        none = None if own is None else np.zeros((len(own), len(rows)))
        found = [
            linear.totals((Slopes(self._balanced(a, rows), none) for a in self.pooled.across(noise, doubt)), rows)
            for doubt in (False, True)
        ]
        if self.own_hat is not None:
            pooled = Pooled.of(self.own_hat, own, linear.fit.rows.weights)
            rows, noise = pooled.borrowed(self.own_hat)
            for doubt in (False, True):
                patterns = (Slopes(np.zeros((len(cells), len(rows))), a) for a in pooled.across(noise, doubt))
                found[doubt] = np.concatenate([found[doubt], linear.totals(patterns, rows)])
        return found

    def _probes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores of orthonormal noise along each column, with the units' loadings on them."""
        hat, pooled, (_, own), weights = self.hat, self.pooled, self.linear.slopes, self.linear.fit.rows.weights
        offered = hat.weights > 0
        spread = weights * offered * (np.sqrt(pooled.row + pooled.common) * pooled.scale.sum(1, keepdims=True))
        spread /= (offered @ weights)[:, None]
        x = inverse_root((hat.x * weights**2) @ hat.x.T) @ (hat.x * weights)
        z = hat.by_part * spread
        z = np.tensordot(inverse_root(np.tensordot(z, z, ((1, 2), (1, 2)))), z, 1)
        (first, owners), (last, others) = _loadings(x[:, None], hat), _loadings(z, hat)
        if not len(owners) + len(others):
            return np.zeros((0, self.linear.size)), np.zeros((0, 0)), np.zeros(0, int)
        components = pooled.correlation[:, :2].T
        loadings = np.kron(np.eye(len(components)), first)
        loadings = np.block(
            [[loadings, np.zeros((len(loadings), len(z)))], [np.zeros((len(last), loadings.shape[1])), last]]
        )
        owners = np.concatenate([*[owners] * len(components), others])

        def noises() -> Iterator[np.ndarray]:
            yield from (component[:, None] * column for component in components for column in x)
            yield from z

        none = None if own is None else np.zeros_like(own)
        scores = self.linear.totals(Slopes(self._balanced(spread * noise), none) for noise in noises())
        order = np.argsort(owners, stable=True)
        return scores, loadings[order], np.unique(owners[order], return_index=True)[1]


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
    """Each notable unit's principal directions in orthonormal columns, and the unit of each.

    m like units have the leverage h = 1 / m and m - 1 degrees of freedom, and each keeps 1 - h^2 of its contribution.
    """
    notable = np.flatnonzero(hat.sums(np.einsum("pdn,pdn->n", columns, columns)) > NOTABLE)
    if not len(notable):
        return np.zeros((0, len(columns))), notable
    if hat.units is None:
        blocks = columns[..., notable].T
    else:
        order, counts = np.argsort(hat.units, stable=True), np.bincount(hat.units)
        members = [
            order[stop - counts[unit] : stop] for unit, stop in zip(notable, np.cumsum(counts)[notable], strict=True)
        ]
        blocks = np.zeros((len(notable), min(len(columns), counts[notable].max() * columns.shape[1]), len(columns)))
        for block, rows in zip(blocks, members, strict=True):
            own = columns[..., rows].reshape(len(columns), -1).T
            block[: len(own)] = own if len(own) <= len(block) else np.linalg.qr(own, mode="r")
    _, singular, directions = np.linalg.svd(blocks, full_matrices=False)
    h = np.minimum(singular**2, 1)
    loadings = directions * np.sqrt(h * np.sqrt(1 - h) * (1 + h))[..., None]
    return loadings[h > 1e-6], np.broadcast_to(notable[:, None], h.shape)[h > 1e-6]
