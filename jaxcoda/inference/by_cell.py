"""The default errors of some quantities, from each one's sensitivity to every cell. This is their definition.

It needs no column for a level, so it serves absorbed factors. `by_column` gets the sums for all quantities at once.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcoda.errors import DataError
from jaxcoda.estimation.covariance import Errors
from jaxcoda.inference.algebra import MAX_VALUES, runs, squared
from jaxcoda.inference.by_level import ByLevel, Grouping
from jaxcoda.inference.leverage import Cells
from jaxcoda.inference.linearization import Linearization
from jaxcoda.inference.moments import Moments
from jaxcoda.inference.pooled import Pooled
from jaxcoda.inference.robust import Robust

Blocks = list[tuple[Pooled, Cells]]
"""Quantities' sensitivities in the mean's equations, and in those of the loss's own parameter."""

BY_LEVEL = 2
"""With this many quantities for each color of a `Grouping`, its forms cost less than a pass for each."""


class ByCell:
    """One way of clustering a fit. Its methods take that fit linearized along the quantities' adjoints."""

    def __init__(self, fit: Linearization, robust: Robust, df: float) -> None:
        self.fit, self.robust, self.judge, self.inflated = fit, robust, robust.judge(df), robust.inflated()

    def errors(self, linear: Linearization, reads_levels: Bool[np.ndarray, " Q"]) -> Errors:
        """A quantity that `reads_levels` of a factor within the clusters borrows their noise, notable or not."""
        own, fourth = np.zeros((2, linear.size))
        for influences in linear.in_runs(self.inflated, self.robust.units):
            squares = influences**2
            own += squares.sum(axis=1)
            fourth += squared(squares.T)
        further, needy = np.zeros((4, linear.size)), self._needy(reads_levels)
        if self._is_many(len(needy)):
            further[:, needy] = self._by_level(linear.adjoints[needy])  # type: ignore[index]
            return self.judge(Moments(own, fourth, *further))
        for chosen, blocks in self._in_runs(linear, needy):
            further[:3, chosen] = [noise.variance for noise in _noises(blocks)]
            further[3, chosen] = self.robust.concentration.by_cell(blocks[0][1])
        return self.judge(Moments(own, fourth, *further))

    def root(self, linear: Linearization, reads_levels: Bool[np.ndarray, " Q"]) -> Float[np.ndarray, "R Q"]:
        own, borrowed = linear.by_unit(self.inflated, self.robust.units), None
        for chosen, blocks in self._in_runs(linear, self._needy(reads_levels)):
            rows = np.hstack([a.reshape(len(chosen), -1) for a in next(_noises(blocks))])
            if rows.shape[1] * linear.size > MAX_VALUES:
                raise DataError(
                    f"Beside a factor of so many levels, the covariance of {linear.size:,} coefficients would not "
                    "fit in memory. See `bse`, tidy() and term_tests()."
                )
            borrowed = np.zeros((rows.shape[1], linear.size)) if borrowed is None else borrowed
            borrowed[:, chosen] = rows.T
        return own if borrowed is None else np.concatenate([own, borrowed])

    def _needy(self, reads_levels: Bool[np.ndarray, " Q"]) -> Int[np.ndarray, " q"]:
        """The quantities that need the pooled model."""
        nested = any(factor.nested for factor in self.robust.mean.hat.factors)
        return np.flatnonzero(self.robust.notable | (reads_levels & nested))

    def _in_runs(self, linear: Linearization, needy: np.ndarray) -> Iterator[tuple[np.ndarray, Blocks]]:
        for run in runs(len(needy), self.inflated.cells.size // 2):
            yield needy[run], self._blocks(linear.adjoints[needy[run]])  # type: ignore[index]

    def _blocks(self, adjoints: Float[np.ndarray, "Q P"]) -> Blocks:
        robust, (cells, own) = self.robust, self.fit.sensitivities(adjoints)
        return [(robust.mean, robust.as_balanced(cells))] + ([] if robust.own is None else [(robust.own, own)])

    def _is_many(self, quantities: int) -> bool:
        if quantities <= BY_LEVEL * self.fit.columns or self._grouping is None:
            return False
        (groups, colors), (D, n) = self._grouping.parameters.shape, self.inflated.cells.shape
        largest = max(8 * colors * D * n, 3 * groups * colors**2, n * (colors // D + 1) ** 2)
        return quantities > BY_LEVEL * colors and largest <= MAX_VALUES

    @functools.cached_property
    def _grouping(self) -> Grouping | None:
        return Grouping.find(self.fit.model, self.robust.mean.hat) if self.fit.loss.separable else None

    @functools.cached_property
    def _by_level(self) -> ByLevel:
        assert self._grouping is not None
        mean, blocks = self.robust.mean, self._blocks(self._grouping.basis(self.fit.size))
        moves = self.robust.concentration.moves(blocks[0][1])
        return ByLevel(self._grouping, mean.hat, mean.row_weights, _noises(blocks), moves)


def each_part(
    robust: Robust, columns: Float[np.ndarray, "c n"], mix: Callable[[np.ndarray], np.ndarray], df: float
) -> Errors:
    """For least squares with the same design and weights in every equation: the errors of coefficients x parts.

    There a sensitivity is one of the `columns` times a combination of the parts, which `mix` makes along a last axis.
    So the sums over rows are taken for one equation, and those over parts for one row.
    """
    pooled, hat, scores = robust.mean, robust.mean.hat, mix(robust.inflated().cells.T).T
    if hat.units is None:
        own, fourth = columns**2 @ (scores**2).T, (columns**2) ** 2 @ ((scores**2) ** 2).T
    else:
        squares = (hat.sums(column * scores).T ** 2 for column in columns)
        own, fourth = np.swapaxes([(a.sum(axis=0), squared(a)) for a in squares], 0, 1)
    if not robust.notable.any():
        return robust.judge(df)(Moments(own, fourth))

    def of_parts(factors: np.ndarray | float) -> list[Float[np.ndarray, " D"]]:
        """The mixed parts' variances of a row's noise and, with clusters, of a cluster's."""
        kinds = pooled.variances[: 1 if hat.units is None else 2]
        return [squared(mix((np.sqrt(own) * factors * pooled.whole_correlation).T)) for own in kinds]

    def variance(scaled: Cells, parts: list[np.ndarray]) -> Float[np.ndarray, "c D"]:
        return np.array([squared(pooled.persisting(scaled).T), squared(hat.sums(scaled).T)][: len(parts)]).T @ parts

    whole, taken = columns * pooled.scale, hat.transposed(columns[:, None])[:, 0] * pooled.scale
    plain = of_parts(1.0)
    sums = variance(taken, plain), variance(whole, plain), variance(whole, of_parts(pooled.df**-0.25))
    concentration = robust.concentration.of_least_squares(columns)[:, None]
    return robust.judge(df)(Moments(own, fourth, *sums, concentration))


class _Noise(NamedTuple):
    """Quantities' changes under each component of each row's noise, and of each cluster's."""

    row: Float[np.ndarray, "Q r n"]
    common: Float[np.ndarray, "Q r G"]

    @property
    def variance(self) -> Float[np.ndarray, " Q"]:
        return np.einsum("qrn,qrn->q", self.row, self.row) + np.einsum("qrg,qrg->q", self.common, self.common)


def _noise(pooled: Pooled, scaled: Float[np.ndarray, "Q D n"], components: np.ndarray) -> _Noise:
    row, common = ((np.sqrt(variance) * components).T for variance in pooled.variances)
    sums = scaled[..., :0] if pooled.hat.units is None else pooled.hat.sums(scaled)
    return _Noise(pooled.persisting(row @ scaled), common @ sums)


def _noises(blocks: Blocks) -> Iterator[_Noise]:
    """Those of the borrowed, the pooled and the tail-weighted variance, each with the components of all blocks."""

    def of_block(pooled: Pooled, sensitivities: Cells) -> Iterator[_Noise]:
        yield _noise(pooled, pooled.hat.transposed(sensitivities) * pooled.scale, pooled.correlation)
        yield _noise(pooled, scaled := sensitivities * pooled.scale, pooled.correlation)
        yield _noise(pooled, scaled, pooled.tail_weighted)

    for first, *others in zip(*itertools.starmap(of_block, blocks), strict=True):
        yield _Noise(*(np.concatenate(a, 1) for a in zip(first, *others, strict=True))) if others else first
