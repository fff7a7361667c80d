"""A covariance that is formed once, as a stack of influences on the parameters. Any quantity then costs a product."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.inference.algebra import runs, squared, stacked_rows
from jaxcoda.inference.two_way import across_ways, root_across_ways


class Stack(NamedTuple):
    """Influences, for one way of clustering.

    Attributes:
        influences: Changes of the parameters.
        rank: How many of the first make a root of the covariance.
        judge: Gives quantities' errors from their changes along all the influences; `None` for a textbook's.
    """

    influences: Float[np.ndarray, "R ... P"]
    rank: int
    judge: Callable[[np.ndarray], Errors] | None = None


class _Way(NamedTuple):
    rows: slice
    rank: int
    judge: Callable[[np.ndarray], Errors] | None


@dataclass(frozen=True, eq=False)
class Formed(Covariance):
    """One stack; or three, for two ways of clustering and their intersection.

    Attributes:
        basis: Changes of the raw parameters.
        mix: The stacks' rows as combinations of the basis, or `None` if they are the basis.
        ways: Where each stack lies among those rows.
    """

    basis: Float[np.ndarray, "m ... P"]
    mix: Float[np.ndarray, "R m"] | None
    ways: tuple[_Way, ...]

    @classmethod
    def of(
        cls, stacks: Sequence[Stack], to_raw: Callable[[np.ndarray], np.ndarray], df: float | np.ndarray
    ) -> "Formed":
        """The basis is the influences themselves or, if they are more, the parameters that were solved for."""
        influences, places = stacked_rows([stack.influences for stack in stacks])
        ways = tuple(_Way(rows, *stack[1:]) for rows, stack in zip(places, stacks, strict=True))
        if influences.ndim > 2 or len(influences) < influences.shape[-1]:
            return cls(to_raw(influences), None, ways, df=df)
        return cls(to_raw(np.eye(influences.shape[-1])), influences, ways, df=df)

    def directions(self, jointly: bool = False) -> Float[np.ndarray, "m P"]:
        return self.basis

    def errors(self, changes: Float[np.ndarray, "m ..."]) -> Errors:
        flat = changes.reshape(len(changes), *np.shape(self.df)[:-1], -1)
        pieces = [self._errors(flat[..., run]) for run in runs(max(flat.shape[-1], 1), 2 * self.ways[-1].rows.stop, 64)]
        return Errors.joined(pieces, changes.shape[1:])

    def root(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "R Q"]:
        rows = changes if self.mix is None else self.mix @ changes
        roots = [rows[way.rows][: way.rank] for way in self.ways]
        return root_across_ways(roots, textbook=self.ways[0].judge is None)

    @functools.cached_property
    def _sizes(self) -> Float[np.ndarray, "m 1"]:
        """The most that the stacks take of each direction."""
        return np.abs(self.mix).max(axis=0, initial=0)[:, None]  # type: ignore[arg-type]

    def _errors(self, changes: np.ndarray) -> Errors:
        # In units of the largest change, squares and their squares stay within float64.
        unit = np.abs(changes if self.mix is None else self._sizes * changes).max(axis=0, initial=0)
        unit = np.where(unit > 1e-300, unit, 1)
        rows, found = changes * (1 / unit), []
        rows = rows if self.mix is None else self.mix @ rows
        for way in self.ways:
            own = rows[way.rows]
            found.append(Errors.textbook(np.sqrt(squared(own)), self.df) if way.judge is None else way.judge(own))
        errors = across_ways(found, textbook=self.ways[0].judge is None)
        return errors._replace(std_error=unit * errors.std_error)
