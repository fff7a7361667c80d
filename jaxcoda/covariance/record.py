"""`Covariance`: what every table and effect asks of a fit's errors, however they are computed."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.algebra import matrix_root, squared


class Errors(NamedTuple):
    """What an interval needs to know of some quantities.

    Attributes:
        std_error: Their standard errors.
        df: Their degrees of freedom.
        design_df: The degrees of freedom that the design alone would give.
        pooled: The fraction of each variance that comes from the pooled model, and not from the units' own scores.
    """

    std_error: np.ndarray
    df: np.ndarray
    design_df: np.ndarray
    pooled: np.ndarray

    @classmethod
    def textbook(cls, std_error: np.ndarray, df: float | np.ndarray) -> "Errors":
        """Errors that all have the same degrees of freedom."""
        zeros = np.zeros_like(std_error)
        return cls(std_error, zeros + df, zeros + df, zeros)

    @classmethod
    def joined(cls, pieces: Sequence["Errors"], shape: tuple[int, ...]) -> "Errors":
        """The errors of runs of quantities, one after another and in this shape."""
        return cls(*(np.concatenate(arrays, -1).reshape(shape) for arrays in zip(*pieces, strict=True)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Covariance(abc.ABC):
    """The sampling variation of a parameter vector. No parameters x parameters matrix need exist.

    A quantity is known by its `changes`: either those along `directions`, or what `along` makes of its Jacobian.

    Attributes:
        df: The most degrees of freedom that any quantity has; for a batch of like fits, a column of them.
        draws: Bootstrap draws of the parameters. The rest then says only how far to widen their intervals.
    """

    df: float | np.ndarray
    draws: Float[np.ndarray, "B P"] | None = None

    @abc.abstractmethod
    def directions(self, jointly: bool = False) -> Float[np.ndarray, "m P"]:
        """Changes of the parameters that serve coefficients one by one, or `jointly`."""

    def along(self, jacobian: Float[np.ndarray, "P ..."]) -> Float[np.ndarray, "m ..."]:
        """The changes of any quantities."""
        return np.tensordot(self.directions(), jacobian, 1)

    def for_many(self, quantities: int) -> "Covariance":
        """The form of this covariance that is best for so many quantities, such as one for each row."""
        return self

    def needs_jacobian(self, average: bool) -> bool:
        """Whether `directions` cannot serve an effect at one row, or its `average`, which must come through `along`."""
        return False

    @abc.abstractmethod
    def errors(self, changes: Float[np.ndarray, "m ..."]) -> Errors:
        """Each quantity's error."""

    @abc.abstractmethod
    def root(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "R Q"]:
        """A root of the quantities' covariance matrix. It gives their correlations, and `errors` their sizes."""


def across_ways(ways: Sequence[Errors], textbook: bool) -> Errors:
    """The errors of the only way of clustering; or, from those of two ways and their intersection, two-way errors.

    The variance is the intersection's, plus what each way adds to it (Cameron, Gelbach and Miller, 2011). By default a
    way cannot add less than 0. The textbook's lets it, and falls back on the larger way if nothing is left.
    """
    if len(ways) == 1:
        return ways[0]
    first, second, both = ways
    unit = np.maximum(np.maximum(first.std_error, second.std_error), 1e-300)
    shared, *each = ((way.std_error / unit) ** 2 for way in (both, first, second))
    variance = shared + sum(way - shared if textbook else np.maximum(way - shared, 0) for way in each)
    std_error = np.where(variance > 0, unit * np.sqrt(np.abs(variance)), np.maximum(first.std_error, second.std_error))
    return Errors(std_error, *np.minimum(first[1:], second[1:]))


def root_across_ways(roots: Sequence[np.ndarray], textbook: bool) -> np.ndarray:
    """The same for roots. The default takes its correlations from the two ways together."""
    if len(roots) == 1 or not textbook:
        return np.concatenate(roots[:2])
    first, second, both = roots
    unit = np.sqrt(squared(first) + squared(second)) + 1e-300
    first, second, both = first / unit, second / unit, both / unit
    return matrix_root(first.T @ first + second.T @ second - both.T @ both) * unit
