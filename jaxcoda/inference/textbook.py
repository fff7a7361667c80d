"""The classical, White and Newey-West covariances, as the textbooks have them. Each gives a root of influences."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError
from jaxcoda.estimation.covariance import Errors
from jaxcoda.inference.algebra import matrix_root, squared
from jaxcoda.inference.leverage import Hat
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.runtime.parameters import flatten
from jaxcoda.runtime.rows import Rows

Root = Float[np.ndarray, "R m"]


class Textbook(NamedTuple):
    """One of the formulas below as a function of a linearization, with its small-sample factor on the variance."""

    formula: Callable[[Linearization], Root]
    factor: float
    df: float

    def root(self, linear: Linearization, reads_levels: np.ndarray | None = None) -> Root:
        return self.formula(linear) * np.sqrt(self.factor)

    def errors(self, linear: Linearization, reads_levels: np.ndarray) -> Errors:
        return Errors.textbook(np.sqrt(squared(self.root(linear))), self.df)


def classical(linear: Linearization, df: float) -> Root:
    """For least squares, the residual covariance over `df`; for a likelihood, the inverse observed Hessian."""
    rows, model, n = linear.fit.rows, linear.model, len(linear.fit.rows.weights)
    if not linear.loss.quadratic:
        return matrix_root((linear.inverse + linear.inverse.T) / (2 * n))
    D, scores = len(rows.y), np.concatenate([a for a in linear.scores if a is not None])
    if rows.available is not None:
        scores = scores / np.sqrt(rows.available @ rows.weights)[:, None]
    root: Any = np.linalg.qr((scores / np.sqrt(rows.weights * df)).T, mode="r")
    if model.plain and rows.available is None:  # the covariance is a Kronecker product
        moves = (np.eye(len(rows.x))[:, None, :, None] * root[:, None] / 2).reshape(-1, len(rows.x), len(scores))
        return np.hstack([flatten(model.dense.from_full(moves[..., :D]), 1), moves[..., D:].reshape(len(moves), -1)])
    offered = np.broadcast_to(rows.cell_weights > 0, (D, n))
    meat = np.zeros((linear.size, linear.size))
    for noise in root[:, :, None] * np.sqrt(rows.weights):
        cells = offered * noise[:D]
        cells = cells - offered * cells.sum(axis=0) / offered.sum(axis=0) * (D > 1)
        meat += _meat(linear.in_runs(Scores(cells, noise[D:] if len(noise) > D else None), None))
    return linear.solve(matrix_root(meat))


def white(linear: Linearization, units: np.ndarray | None, factors: np.ndarray | float = 1.0) -> Root:
    """The sandwich of the scores, each row's times its factor, summed within any units."""
    scores = Scores._make(a if a is None else a * factors for a in linear.scores)
    if (scores.cells.shape[1] if units is None else units.max() + 1) <= linear.size:
        return linear.solve(linear.by_unit(scores, units))
    return linear.solve(matrix_root(_meat(linear.in_runs(scores, units))))


def row_leverage(rows: Rows) -> Float[np.ndarray, " n"]:
    """Each row's leverage in the weighted design."""
    return Hat(rows.weights[None], None, rows.x, levels=rows.levels).diagonal[0]


def hc2(linear: Linearization) -> Root:
    """A row that is fitted exactly adds nothing."""
    left = 1 - row_leverage(linear.fit.rows)
    return white(linear, None, (left > 1e-10) / np.sqrt(np.maximum(left, 1e-10)))


def hc3(linear: Linearization) -> Root:
    if (left := 1 - row_leverage(linear.fit.rows)).min() < 1e-8:
        raise DataError(
            "HC3 divides by 1 less each row's leverage, and a row that is fitted exactly (such as a level of one row) "
            "has leverage 1. Use the default, vcov='robust'."
        )
    return white(linear, None, 1 / left)


def newey_west(linear: Linearization, lags: int) -> Root:
    """Bartlett's weights make the meat a mean square of moving sums, which takes one pass for any number of lags."""

    def windows() -> Iterable[np.ndarray]:
        earlier = np.zeros((linear.size, lags))
        for scores in itertools.chain(linear.in_runs(linear.scores, None), [earlier]):
            joined = np.hstack([earlier, scores])
            running = np.cumsum(np.pad(joined, ((0, 0), (1, 0))), axis=1)
            yield (running[:, lags + 1 :] - running[:, : running.shape[1] - lags - 1]) / np.sqrt(lags + 1)
            earlier = joined[:, joined.shape[1] - lags :]

    few = linear.scores.cells.shape[1] + lags <= linear.size
    return linear.solve(np.hstack(list(windows())).T if few else matrix_root(_meat(windows())))


def _meat(runs: Iterable[np.ndarray]) -> np.ndarray:
    return sum(scores @ scores.T for scores in runs)  # type: ignore[return-value]
