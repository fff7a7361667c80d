"""The default errors of some quantities, from each one's sensitivity to every cell. This is their definition.

It needs no column for a level, so it serves absorbed factors. `by_column` gets the sums for all quantities at once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.errors import DataError
from jaxcoda.estimation.covariance import Errors
from jaxcoda.inference.algebra import MAX_VALUES, runs, squared
from jaxcoda.inference.leverage import Cells
from jaxcoda.inference.linearization import Linearization
from jaxcoda.inference.moments import Moments
from jaxcoda.inference.pooled import Pooled
from jaxcoda.inference.robust import Robust


class ByCell:
    """One way of clustering. Its methods take the fit linearized along the quantities' adjoints."""

    def __init__(self, robust: Robust, df: float) -> None:
        self.robust, self.judge, self.inflated = robust, robust.judge(df), robust.inflated()
        self.notable = robust.notable

    def errors(self, linear: Linearization, reads_levels: Bool[np.ndarray, " Q"]) -> Errors:
        """A quantity that `reads_levels` of a factor within the clusters borrows their noise, notable or not."""
        own, fourth = np.zeros((2, linear.size))
        for influences in linear.in_runs(self.inflated, self.robust.units):
            squares = influences**2
            own += squares.sum(axis=1)
            fourth += squared(squares.T)
        further = np.zeros((4, linear.size))
        for chosen, blocks in self._sensitivities(linear, reads_levels):
            further[:3, chosen] = np.sum([_pooled_moments(*block) for block in blocks], axis=0)
            further[3, chosen] = self.robust.concentration.by_cell(blocks[0][1])
        return self.judge(Moments(own, fourth, *further))

    def root(self, linear: Linearization, reads_levels: Bool[np.ndarray, " Q"]) -> Float[np.ndarray, "R Q"]:
        own, borrowed = linear.by_unit(self.inflated, self.robust.units), None
        for chosen, blocks in self._sensitivities(linear, reads_levels):
            noises = (_noise(pooled, pooled.hat.transposed(u), pooled.correlation) for pooled, u in blocks)
            rows = np.hstack([a.reshape(len(chosen), -1) for noise in noises for a in noise])
            if rows.shape[1] * linear.size > MAX_VALUES:
                raise DataError(
                    f"Beside a factor of so many levels, the covariance of {linear.size:,} coefficients would not "
                    "fit in memory. See `bse`, tidy() and term_tests()."
                )
            borrowed = np.zeros((rows.shape[1], linear.size)) if borrowed is None else borrowed
            borrowed[:, chosen] = rows.T
        return own if borrowed is None else np.concatenate([own, borrowed])

    def _sensitivities(
        self, linear: Linearization, reads_levels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, list[tuple[Pooled, Cells]]]]:
        """Runs of the quantities that need the pooled model, with their sensitivities in each block of equations."""
        robust = self.robust
        nested = any(factor.nested for factor in robust.mean.hat.factors)
        needy = np.flatnonzero(self.notable | (reads_levels & nested))
        for run in runs(len(needy), self.inflated.cells.size // 2):
            cells, own = linear.sensitivities(needy[run])
            blocks = [(robust.mean, cells - np.sum(robust.portions * cells, axis=1, keepdims=True))]
            yield needy[run], blocks + ([] if robust.own is None else [(robust.own, own)])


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
    if not robust.notable:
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


def _noise(pooled: Pooled, sensitivities: Float[np.ndarray, "Q D n"], components: np.ndarray) -> _Noise:
    scaled, (row, common) = sensitivities * pooled.scale, pooled.variances
    sums = scaled[..., :0] if pooled.hat.units is None else pooled.hat.sums(scaled)
    return _Noise(pooled.persisting((np.sqrt(row) * components).T @ scaled), (np.sqrt(common) * components).T @ sums)


def _pooled_moments(pooled: Pooled, sensitivities: Float[np.ndarray, "Q D n"]) -> list[np.ndarray]:
    """The borrowed, the pooled and the tail-weighted variance."""
    return [
        _noise(pooled, pooled.hat.transposed(sensitivities), pooled.correlation).variance,
        _noise(pooled, sensitivities, pooled.correlation).variance,
        _noise(pooled, sensitivities, pooled.tail_weighted).variance,
    ]
