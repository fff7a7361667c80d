"""`Covariance`: the directions in which the parameters vary, and the error of anything along them."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.covariance.algebra import combine, runs


class Freedom(NamedTuple):
    """Which rows of a covariance's stack give a contrast's degrees of freedom.

    Attributes:
        units: The influence of each of the units that matter most.
        rest: A root of the covariance of all the other units' influence, with `rest_df` degrees of freedom.
        borrowed: A root of the variance that units of high leverage borrow from the pooled model.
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
    loadings: Float[np.ndarray, "... E p"]
    starts: Int[np.ndarray, " K"]

    def shifted(self, rows: int) -> "Freedom":
        return Freedom(*(slice(s.start + rows, s.stop + rows) for s in self[:5]), *self[5:])  # type: ignore[attr-defined,arg-type]

    def __call__(self, stack: np.ndarray, variance: np.ndarray, doubt: np.ndarray) -> tuple[np.ndarray, ...]:
        """1 / df by the design (Bell and McCaffrey), 1 / df by the contributions, and the variance borrowed.

        `variance` and `doubt` are those of the absorbed effects.
        """
        squares, rest, borrowed = stack[self.units] ** 2, _squared(stack[self.rest]), _squared(stack[self.borrowed])
        total = np.maximum(squares.sum(axis=0) + rest + borrowed + variance, 1e-150)
        pooled = ((_squared(stack[self.doubt]) + doubt) / total) ** 2
        seen = (_squared(squares) + rest**2 / self.rest_df) / total**2
        expected = np.zeros_like(total)
        if len(self.starts):
            probes = stack[self.probes]
            sets = probes.reshape(-1, self.loadings.shape[-1], *probes.shape[1:])
            shares = sum(combine(self.loadings, own) ** 2 for own in sets)
            shares = shares if len(self.starts) == len(shares) else np.add.reduceat(shares, self.starts)
            shares /= np.maximum(_squared(probes), 1e-150)
            expected = _squared(shares) * (1 - variance / total) ** 2
        return expected + pooled, seen + pooled, borrowed


class LevelNoise(NamedTuple):
    """The noise of one absorbed factor's effects, given the other parameters. Its levels are independent.

    Attributes:
        start: Where its effects begin in the parameter vector.
        spread: The standard deviation of each level's effect on each part.
        correlation: A root of their correlation across parts.
        df: The degrees of freedom of a typical level's.
    """

    start: int
    spread: Float[np.ndarray, "L D"]
    correlation: Float[np.ndarray, "D r"]
    df: float


class Measured(NamedTuple):
    """Standard errors; their degrees of freedom, and those by the design alone; and their borrowed fraction."""

    error: np.ndarray
    df: np.ndarray
    design_df: np.ndarray
    borrowed: np.ndarray


@dataclass(frozen=True, eq=False)
class Covariance:
    """The sampling variation of a parameter vector. No parameters x parameters matrix need exist.

    A quantity's changes along `directions` (or its Jacobian, through `along`) go to `measure`.

    Attributes:
        basis: Changes of the parameters.
        mix: The stack's rows as combinations of the basis, or `None` if they are the basis.
        rank: How many of the stack's first rows make a root of the covariance.
        df: The most degrees of freedom that any quantity has; for a batch of like fits, a column of them.
        freedoms: For each way of clustering, what lowers them for one quantity.
        levels: The noise of the absorbed effects.
        draws: Bootstrap draws of the parameters. The rest then says only how far to widen their intervals.
    """

    basis: Float[np.ndarray, "m P"]
    mix: Float[np.ndarray, "R m"] | None
    rank: int
    df: Any
    freedoms: tuple[Freedom, ...] = ()
    levels: tuple[LevelNoise, ...] = ()
    draws: Float[np.ndarray, "B P"] | None = None

    def replace(self, **changes: Any) -> "Covariance":
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def directions(self) -> Float[np.ndarray, "m+ P"]:
        """The basis, and then the noise of all levels at once, which serves a quantity that reads one row."""
        pieces = [self.basis]
        for start, spread, correlation, _ in self.levels:
            moves = (spread * correlation.T[:, None]).reshape(-1, spread.size)
            pieces.append(np.pad(moves, ((0, 0), (start, self.basis.shape[1] - start - spread.size))))
        return np.concatenate(pieces) if self.levels else self.basis

    def completed(self, varied: np.ndarray) -> np.ndarray:
        """Changes along `directions` as `measure` takes them: any of the levels' are followed by their doubt."""
        doubts = [np.full(noise.correlation.shape[1], noise.df**-0.25) for noise in self.levels]
        if not doubts:
            return varied
        return np.concatenate([varied, (np.concatenate(doubts) * varied[len(self.basis) :].T).T])

    def along(self, jacobian: Float[np.ndarray, "P ..."]) -> np.ndarray:
        """The same for a quantity of any number of rows, from its Jacobian."""
        flat, noises, doubts = jacobian.reshape(len(jacobian), -1), [], []
        for start, spread, correlation, df in self.levels:
            by_level = correlation.T @ (
                flat[start : start + spread.size].reshape(*spread.shape, -1) * spread[..., None]
            )
            sizes = np.sum(by_level**2, axis=(1, 2)) / (np.sum(by_level**2) or 1)
            noises.append(np.linalg.qr(by_level.reshape(-1, flat.shape[1]), mode="r"))
            doubts.append(noises[-1] * (sizes @ sizes / df) ** 0.25)
        return np.concatenate([self.basis @ flat, *noises, *doubts]).reshape(-1, *jacobian.shape[1:])

    def root(self, varied: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "r Q"]:
        """A root of the covariance of quantities that read no absorbed effect."""
        return varied[: self.rank] if self.mix is None else self.mix[: self.rank] @ varied

    def measure(self, varied: np.ndarray) -> Measured:
        """The errors of quantities, from their changes on the first axis."""
        flat = varied.reshape(len(varied), *np.shape(self.df)[:-1], -1)
        rows = max([len(flat), len(self.basis if self.mix is None else self.mix), *(f.loadings.shape[-2] for f in self.freedoms)])
        pieces = [self._measure(flat[..., run]) for run in runs(max(flat.shape[-1], 1), 4 * rows, least=64)]
        return Measured(*(np.concatenate(arrays, -1).reshape(varied.shape[1:]) for arrays in zip(*pieces, strict=True)))

    def _measure(self, varied: np.ndarray) -> Measured:
        m = len(self.basis)
        stack = varied[:m] if self.mix is None else self.mix @ varied[:m]
        noise, doubt = np.split(varied[m:], 2)
        # In units of the largest change, squares and their squares stay within float64.
        unit = np.maximum(np.abs(stack[: self.rank]).max(axis=0, initial=1e-300), np.abs(noise).max(axis=0, initial=0))
        unit = np.where(unit > 1e-300, unit, 1)
        stack, levels, doubt = stack * (1 / unit), _squared(noise / unit), _squared(doubt / unit)
        variance = _squared(stack[: self.rank]) + levels
        found = [(np.zeros_like(unit) + 1 / self.df,) * 2 + (np.zeros_like(unit),)]
        expected, seen, borrowed = np.max(found + [freedom(stack, levels, doubt) for freedom in self.freedoms], axis=0)
        dfs = 1 / np.minimum([np.maximum(expected, seen), expected], 1)
        return Measured(unit * np.sqrt(variance), *dfs, (borrowed + levels) / np.maximum(variance, 1e-150))


def _squared(rows: np.ndarray) -> np.ndarray:
    return np.einsum("r...,r...->...", rows, rows)
