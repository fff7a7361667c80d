"""`Covariance`: what every table and effect asks of a fit's errors, however they are computed."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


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

    def formed(self) -> "Covariance | None":
        """A form whose `directions` serve an effect at any row, or `None` if that would be too large."""
        return self

    def needs_jacobian(self, average: bool) -> bool:
        """Whether `directions` cannot serve an effect at one row, or its `average`, which must come through `along`."""
        return False

    @abc.abstractmethod
    def errors(self, changes: Float[np.ndarray, "m ..."]) -> Errors:
        """Each quantity's error."""

    def reach(self, changes: np.ndarray, std_error: np.ndarray, critical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far below and above each estimate its interval ends, at these quantiles of Student's t."""
        return critical * std_error, critical * std_error

    @abc.abstractmethod
    def root(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "R Q"]:
        """A root of the quantities' covariance matrix. It gives their correlations, and `errors` their sizes."""
