"""A covariance that was read from a file, and so does without the rows.

Format 2 holds a root and `ByCoefficient`. Format 1 can also hold `ByUnit` and `LevelNoise`, which are evaluated here as
the release that wrote them did, so that its files keep their own numbers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.inference.algebra import runs, squared


class _Judged(NamedTuple):
    """1 / df by the design and by the influences, the variance from the pooled model, and a factor on the error."""

    expected: np.ndarray
    observed: np.ndarray
    pooled: np.ndarray
    factor: np.ndarray


class ByCoefficient(NamedTuple):
    """What is known of each coefficient's error beyond the root.

    Any other quantity gets a mean of that, with the weights (r^2 / (1 - r^2))^2 for its correlations r with them.

    Attributes:
        loadings: Each coefficient's changes along the root, scaled to length 1.
        known: Its degrees of freedom by the design alone, those in use, and the pooled fraction of its variance. From
            format 2, also its standard error over the root's.
    """

    loadings: Float[np.ndarray, "K r"]
    known: Float[np.ndarray, "4 K"]

    def __call__(self, stack: np.ndarray, levels: np.ndarray, level_doubt: np.ndarray) -> _Judged:
        own = np.maximum(squared(stack), 1e-150)
        squares = (self.loadings @ (stack / np.sqrt(own))) ** 2
        weights = (squares / np.maximum(1 - squares, 1e-12)) ** 2 + 1e-300
        known = np.vstack([1 / self.known[:2], self.known[2:], np.ones(len(weights))])
        means = known @ weights / (weights.sum(axis=0) + (not len(weights)))
        expected, observed = means[:2] * (own / (own + levels)) ** 2 + (level_doubt / (own + levels)) ** 2
        return _Judged(expected, observed, means[2] * own, means[3])


class ByUnit(NamedTuple):
    """Which rows of a format-1 stack give the degrees of freedom.

    Attributes:
        units: The influence of each of the units that matter most.
        rest: A root of the covariance of all the other units' influence, with `rest_df` degrees of freedom.
        borrowed: A root of the variance from the pooled model.
        doubt: The same, scaled so that the square of its variance is half the variance of that estimate.
        probes: The influence of orthonormal noise along each design column, in one or more sets.
        loadings: From a set of probes to the square roots of the units' expected contributions, unit after unit.
        starts: Where each unit's loadings begin.
    """

    units: slice
    rest: slice
    borrowed: slice
    doubt: slice
    probes: slice
    rest_df: float
    loadings: Float[np.ndarray, "E p"]
    starts: Int[np.ndarray, " K"]

    def __call__(self, stack: np.ndarray, levels: np.ndarray, level_doubt: np.ndarray) -> _Judged:
        squares, rest, borrowed = stack[self.units] ** 2, squared(stack[self.rest]), squared(stack[self.borrowed])
        own, fourth = squares.sum(axis=0) + rest, squared(squares) + rest**2 / self.rest_df
        total = np.maximum(own + borrowed + levels, 1e-150)
        pooled = ((squared(stack[self.doubt]) + level_doubt) / total) ** 2
        observed = (own / total) ** 2 / np.maximum(2 * own**2 / (fourth + 1e-300) - 1, 1)
        expected = np.zeros_like(total)
        if len(self.starts):
            probes = stack[self.probes]
            shares = sum((self.loadings @ own) ** 2 for own in np.split(probes, len(probes) // self.loadings.shape[1]))
            shares = np.add.reduceat(shares, self.starts) / np.maximum(squared(probes), 1e-150)
            expected = squared(shares) * (1 - levels / total) ** 2
        return _Judged(expected + pooled, observed + pooled, borrowed, np.ones_like(total))


class LevelNoise(NamedTuple):
    """In format 1, noise in a factor's effects that is independent from level to level.

    Attributes:
        start: Where the first level begins in the parameter vector.
        root: For each level, a root of its covariance.
        doubt: The same, scaled as in `ByUnit`.
        listed: Whether the levels are coefficients, and not absorbed effects.
    """

    start: int
    root: Float[np.ndarray, "L E r"]
    doubt: Float[np.ndarray, "L E r"]
    listed: bool

    def changes(self, root: np.ndarray, size: int, apart: bool = False) -> Float[np.ndarray, "R P"]:
        """`root` or `doubt` as changes of all levels at once, which serve a quantity that reads one; or one by one."""
        L, E, r = root.shape
        moves = np.zeros((L if apart else 1, r, size))
        moves[np.arange(L)[:, None] * apart, :, self.start + np.arange(L * E).reshape(L, E)] = root
        return moves.reshape(-1, size)


@dataclass(frozen=True, eq=False)
class StoredCovariance(Covariance):
    """A stack of rows, of which the first `rank` are a root of the covariance.

    Attributes:
        basis: Changes of the parameters.
        mix: The stack's rows as combinations of the basis, or `None` if they are the basis.
        rank: See above.
        judges: For each way of clustering, what lowers the degrees of freedom of one quantity.
        levels: The noise of the absorbed effects, given the other parameters.
    """

    basis: Float[np.ndarray, "m P"]
    mix: Float[np.ndarray, "R m"] | None
    rank: int
    judges: tuple[ByCoefficient | ByUnit, ...]
    levels: tuple[LevelNoise, ...]

    def directions(self, jointly: bool = False) -> Float[np.ndarray, "m+ P"]:
        """The basis, the levels' noise, and its doubt."""
        noises = [
            noise.changes(getattr(noise, name), self.basis.shape[1], jointly and noise.listed)
            for name in ("root", "doubt")
            for noise in self.levels
        ]
        return np.concatenate([self.basis, *noises])

    def along(self, jacobian: Float[np.ndarray, "P ..."]) -> np.ndarray:
        flat, noises, doubts = jacobian.reshape(len(jacobian), -1), [], []
        for start, root, doubt, _ in self.levels:
            own = flat[start : start + root[..., 0].size].reshape(*root.shape[:2], -1)
            noise, doubted = root.mT @ own, doubt.mT @ own
            # The doubts of independent levels add in fourth powers.
            sizes = np.sum(doubted**2, axis=(1, 2)) / (np.sum(doubted**2) or 1)
            noises.append(np.linalg.qr(noise.reshape(-1, flat.shape[1]), mode="r"))
            doubts.append(np.linalg.qr(doubted.reshape(-1, flat.shape[1]), mode="r") * (sizes @ sizes) ** 0.25)
        return np.concatenate([self.basis @ flat, *noises, *doubts]).reshape(-1, *jacobian.shape[1:])

    def needs_jacobian(self, average: bool) -> bool:
        return average and bool(self.levels)

    def root(self, changes: Float[np.ndarray, "m+ Q"]) -> Float[np.ndarray, "R Q"]:
        return np.concatenate([self._stack(changes)[: self.rank], np.split(changes[len(self.basis) :], 2)[0]])

    def errors(self, changes: np.ndarray) -> Errors:
        flat, stack = changes.reshape(len(changes), -1), self.basis if self.mix is None else self.mix
        width = 4 * max([len(flat), len(stack), *(len(judge.loadings) for judge in self.judges)])
        pieces = [self._errors(flat[:, run]) for run in runs(max(flat.shape[1], 1), width, least=64)]
        return Errors.joined(pieces, changes.shape[1:])

    def _stack(self, changes: np.ndarray) -> np.ndarray:
        return changes[: len(self.basis)] if self.mix is None else self.mix @ changes[: len(self.basis)]

    def _errors(self, changes: np.ndarray) -> Errors:
        stack, (noise, doubt) = self._stack(changes), np.split(changes[len(self.basis) :], 2)
        # In units of the largest change, squares and their squares stay within float64.
        unit = np.abs(np.concatenate([stack[: self.rank], noise])).max(axis=0, initial=0)
        unit = np.where(unit > 1e-300, unit, 1)
        stack, levels, doubt = stack / unit, squared(noise / unit), squared(doubt / unit)
        variance, zeros = squared(stack[: self.rank]) + levels, np.zeros_like(unit)
        judged = [judge(stack, levels, doubt) for judge in self.judges]
        least = _Judged(zeros + 1 / self.df, zeros + 1 / self.df, zeros, zeros + (not judged))
        expected, observed, pooled, factor = np.max([least, *judged], axis=0)
        df, design_df = 1 / np.minimum([np.maximum(expected, observed), expected], 1)
        return Errors(
            unit * np.sqrt(variance) * factor, df, design_df, (pooled + levels) / np.maximum(variance, 1e-150)
        )
