"""Classical and sandwich covariances of an estimator, each given as a root L with covariance L L'.

A root survives the change back from the whitened design with the precision that a covariance would lose.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxcoda.errors import check_count
from jaxcoda.methods import Method, Params
from jaxcoda.methods.divergences import KL
from jaxcoda.host import host_jit
from jaxcoda.optim.rows import Rows, flatten, row_sum

MAX_PARAMETERS = 5000
"""The most parameters for which a covariance is formed."""

EXACT = 1e-8
"""A leverage this close to 1 counts as 1."""


@dataclass(frozen=True)
class NeweyWest:
    """Errors that allow for heteroskedasticity and for autocorrelation up to `lags` rows apart.

    Rows must be in time order. It uses Bartlett's weights with no small-sample factor, so 0 lags give "HC0".
    """

    lags: int

    def __post_init__(self) -> None:
        check_count("lags", self.lags, 0)

    def __str__(self) -> str:
        return f"Newey-West, {self.lags} lags"


@host_jit(static_argnames="method")
def bread(method: Method, params: Params, rows: Rows) -> Float[Array, "P P"]:
    return method.bread(params, rows)


@host_jit(static_argnames="method")
def _scores(method: Method, params: Params, rows: Rows) -> Float[Array, "n P"]:
    return method.scores(params, rows)


@host_jit(static_argnames="method")
def _sandwich(method: Method, params: Params, rows: Rows, factors: Array) -> tuple[Array, Array]:
    """The bread, and the sum of the outer products of each row's score times its factor."""

    def block(params: Params, rows: Rows) -> Array:
        scores = method.scores(params, rows) * rows.weights[:, None]
        return scores.T @ scores

    return method.bread(params, rows), row_sum(block, params, rows.replace(weights=factors), 4 * len(flatten(params)))


def weighted_scores(method: Method, params: Params, rows: Rows, n: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Weight times score of the first `n` rows, in runs, so that no n x P array is held."""
    total = len(rows.weights)
    size = min(total, max(64, (1 << 22) // len(flatten(params))))
    for start in range(0, n, size):
        first = min(start, total - size)  # the last run overlaps the one before, to keep one shape
        held = slice(start, min(start + size, n))
        scores = np.asarray(_scores(method, params, rows.take(slice(first, first + size))))
        yield held, scores[start - first : held.stop - first] * np.asarray(rows.weights[held, None])


def group_scores(method: Method, params: Params, rows: Rows, groups: np.ndarray) -> Float[np.ndarray, "G P"]:
    """The weighted scores, summed within numbered groups."""
    sums = np.zeros((groups.max() + 1, len(flatten(params))))
    for held, scores in weighted_scores(method, params, rows, len(groups)):
        np.add.at(sums, groups[held], scores)
    return sums


def leverage(rows: Rows, n: int, k: int) -> Float[np.ndarray, " n"]:
    """Each row's leverage in the weighted design, whose `k` whitened columns are orthonormal."""
    x = np.asarray(rows.x[:k, :n])
    return np.einsum("kn,kn->n", x, x) * np.asarray(rows.weights[:n])


def covariance_root(
    method: Method, params: Params, rows: Rows, n: int, k: int, vcov: str | NeweyWest, clusters: np.ndarray | None
) -> Float[np.ndarray, "P P"]:
    """The root of H^-1 M H^-T, for the observed Hessian H and the variance M of the mean score that `vcov` names."""
    if clusters is None and vcov in ("HC0", "HC1", "HC3"):
        hessian, meat = by_row(method, params, rows, n, k, vcov)
        return solve(hessian, matrix_root(meat))
    hessian = np.asarray(bread(method, params, rows))
    if clusters is not None:
        sums = group_scores(method, params, rows, clusters)
        meat = sums.T @ sums * len(sums) / (len(sums) - 1) * (n - 1) / (n - k)
    elif isinstance(vcov, NeweyWest):
        meat = _bartlett(weighted_scores(method, params, rows, n), vcov.lags, len(hessian))
    else:
        meat = method.classical_meat(params, rows, hessian, n, k) / n
    return solve(hessian, matrix_root(meat))


def stand_in(method: Method) -> Method:
    """The method whose scores gauge a row's noise: KL for a loss with kinks, which has no curvature at an exact fit."""
    return KL() if method.absolute_error else method


def solve(hessian: np.ndarray, right: np.ndarray) -> np.ndarray:
    """H^-1 right, with H scaled to a unit diagonal so that small parts keep their precision."""
    scale = _unit_scale(hessian)
    return np.linalg.solve(hessian / scale / scale.T, right / scale) / scale


def matrix_root(matrix: np.ndarray) -> np.ndarray:
    """A root of a positive semi-definite matrix."""
    scale = _unit_scale(matrix)
    values, vectors = np.linalg.eigh(matrix / scale / scale.T)
    return scale * vectors * np.sqrt(np.where(values > 1e-14 * values[-1], values, 0))


def _unit_scale(matrix: np.ndarray) -> np.ndarray:
    diagonal = np.abs(np.diagonal(matrix))
    return np.sqrt(np.where(diagonal > 0, diagonal, 1))[:, None]


def by_row(method: Method, params: Params, rows: Rows, n: int, k: int, vcov: Any) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian and meat of HC0, HC1 or HC3.

    A row of leverage 1 is fitted exactly, and so shows no variance. HC3 gives it that of a typical row.
    """
    w = np.asarray(rows.weights)
    if vcov != "HC3":
        return _sandwich(method, params, rows, w * np.sqrt(n / (n - k) if vcov == "HC1" else 1))
    room = 1 - leverage(rows, len(w), k)
    alone = room < EXACT
    inflation = np.where(alone, 0, 1 / np.maximum(room, EXACT))
    hessian, meat = _sandwich(method, params, rows, w * inflation)
    if alone.any():
        own, others = (bread(method, params, rows.replace(weights=w**2 * chosen)) for chosen in (alone, inflation))
        dispersion = np.trace(solve(hessian, meat)) / np.trace(solve(hessian, others))
        meat = meat + dispersion * (own + own.T) / 2
    return hessian, meat


def _bartlett(runs: Iterator[tuple[slice, np.ndarray]], lags: int, size: int) -> np.ndarray:
    """Bartlett's weights make the meat a mean square of moving sums, which takes one pass for any number of lags."""
    meat, earlier = np.zeros((size, size)), np.zeros((lags, size))

    def windows(scores: np.ndarray) -> np.ndarray:
        running = np.cumsum(np.concatenate([np.zeros((1, size)), scores]), axis=0)
        sums = running[lags + 1 :] - running[: len(running) - lags - 1]
        return sums.T @ sums

    for _, scores in runs:
        joined = np.concatenate([earlier, scores])
        meat, earlier = meat + windows(joined), joined[len(joined) - lags :]
    return (meat + windows(np.concatenate([earlier, np.zeros_like(earlier)]))) / (lags + 1)
