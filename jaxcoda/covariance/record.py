"""`Covariance`: the directions in which the parameters vary, and the error of anything along them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.covariance.algebra import combine, membership, runs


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
        return Freedom._make(slice(a.start + rows, a.stop + rows) if isinstance(a, slice) else a for a in self)

    def __call__(self, stack: np.ndarray, variance: np.ndarray, doubt: np.ndarray) -> tuple[np.ndarray, ...]:
        """1 / df by the design (Bell and McCaffrey), 1 / df by the contributions, and the variance borrowed.

        `variance` and `doubt` are those of the absorbed effects.
        """
        squares, rest, borrowed = stack[self.units] ** 2, _squared(stack[self.rest]), _squared(stack[self.borrowed])
        total = np.maximum(squares.sum(axis=0) + rest + borrowed + variance, 1e-150)
        pooled = ((_squared(stack[self.doubt]) + doubt) / total) ** 2
        own, fourth = squares.sum(axis=0) + rest, _squared(squares) + rest**2 / self.rest_df
        # One contribution that dwarfs the rest gives 1 degree of freedom, and G normal ones give about 2 G / 3.
        seen = (own / total) ** 2 / np.maximum(2 * own**2 / (fourth + 1e-300) - 1, 1)
        expected = np.zeros_like(total)
        if len(self.starts):
            probes = stack[self.probes]
            sets = np.split(probes, len(probes) // self.loadings.shape[-1])
            shares: Any = sum(combine(self.loadings, own) ** 2 for own in sets)
            if len(self.starts) < len(shares):
                sizes = np.diff(self.starts, append=len(shares))
                shares = membership(np.repeat(np.arange(len(sizes)), sizes)) @ shares
            shares /= np.maximum(_squared(probes), 1e-150)
            expected = _squared(shares) * (1 - variance / total) ** 2
        return expected + pooled, seen + pooled, borrowed


class LevelNoise(NamedTuple):
    """Noise in runs of parameters, such as a factor's effects, that is independent from run to run.

    Attributes:
        start: Where the first run begins in the parameter vector.
        root: For each run, a root of its covariance.
        doubt: The same, scaled as in `Freedom`.
    """

    start: int
    root: Float[np.ndarray, "L E r"]
    doubt: Float[np.ndarray, "L E r"]

    def together(self, root: np.ndarray, size: int) -> Float[np.ndarray, "r P"]:
        """`root` or `doubt` as changes of all runs at once, which serve a quantity that reads only one."""
        moves = np.zeros((root.shape[-1], size))
        moves[:, self.start : self.start + root[..., 0].size] = root.reshape(-1, len(moves)).T
        return moves

    def apart(self, root: np.ndarray, size: int) -> Float[np.ndarray, "L*r P"]:
        """The same as changes of one run at a time."""
        (L, E, r), moves = root.shape, np.zeros((len(root), root.shape[-1], size))
        columns = self.start + np.arange(L * E).reshape(L, 1, E)
        np.put_along_axis(moves, columns, root.mT, axis=-1)
        return moves.reshape(L * r, size)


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
        levels: The noise of the absorbed effects, given the other parameters.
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

    def directions(self, apart: int = 0) -> Float[np.ndarray, "m+ P"]:
        """The basis, the levels' noise, and its doubt. Levels among the first `apart` parameters are kept apart."""
        size = self.basis.shape[1]
        noises = [
            (noise.apart if noise.start < apart else noise.together)(getattr(noise, name), size)
            for name in ("root", "doubt")
            for noise in self.levels
        ]
        return np.concatenate([self.basis, *noises]) if noises else self.basis

    def along(self, jacobian: Float[np.ndarray, "P ..."]) -> np.ndarray:
        """Changes that `measure` takes, for a quantity that reads any number of levels, from its Jacobian."""
        flat, noises, doubts = jacobian.reshape(len(jacobian), -1), [], []
        for start, root, doubt in self.levels:
            own = flat[start : start + root[..., 0].size].reshape(*root.shape[:2], -1)
            noise, doubted = root.mT @ own, doubt.mT @ own
            # The doubts of independent levels add in fourth powers.
            sizes = np.sum(doubted**2, axis=(1, 2)) / (np.sum(doubted**2) or 1)
            noises.append(np.linalg.qr(noise.reshape(-1, flat.shape[1]), mode="r"))
            doubts.append(np.linalg.qr(doubted.reshape(-1, flat.shape[1]), mode="r") * (sizes @ sizes) ** 0.25)
        return np.concatenate([self.basis @ flat, *noises, *doubts]).reshape(-1, *jacobian.shape[1:])

    def root(self, varied: Float[np.ndarray, "m+ Q"]) -> Float[np.ndarray, "r Q"]:
        """A root of the covariance of quantities, from the changes that `measure` takes."""
        m = len(self.basis)
        first = varied[: self.rank] if self.mix is None else self.mix[: self.rank] @ varied[:m]
        return np.concatenate([first, np.split(varied[m:], 2)[0]])

    def measure(self, varied: np.ndarray) -> Measured:
        """The errors of quantities, from their changes on the first axis."""
        flat = varied.reshape(len(varied), *np.shape(self.df)[:-1], -1)
        rows = max(
            [
                len(flat),
                len(self.basis if self.mix is None else self.mix),
                *(f.loadings.shape[-2] for f in self.freedoms),
            ]
        )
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
        df, design_df = 1 / np.minimum([np.maximum(expected, seen), expected], 1)
        return Measured(unit * np.sqrt(variance), df, design_df, (borrowed + levels) / np.maximum(variance, 1e-150))


def _squared(rows: np.ndarray) -> np.ndarray:
    return np.einsum("r...,r...->...", rows, rows)
