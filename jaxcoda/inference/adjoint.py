"""A covariance that is never formed: each quantity's influence is one solve with its own gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.errors import DataError
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.inference.algebra import runs
from jaxcoda.inference.linearization import Linearization
from jaxcoda.inference.two_way import across_ways, root_across_ways
from jaxcoda.runtime.threads import quiet_blas

MAX_WORK = 500_000_000
"""The most quantities x cells in one request, which take about half a minute."""


class Way(Protocol):
    """The errors under one way of clustering, given the fit linearized along the quantities' adjoints."""

    def errors(self, linear: Linearization, reads_levels: Bool[np.ndarray, " Q"]) -> Errors: ...

    def root(self, linear: Linearization, reads_levels: Bool[np.ndarray, " Q"]) -> Float[np.ndarray, "R Q"]: ...


class Coordinates(Protocol):
    """The raw parameters of a model with absorbed factors."""

    @property
    def reported(self) -> Float[np.ndarray, "m P"]:
        """A unit change in each parameter that a table of coefficients reads."""

    def gradients(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "Q solved"]:
        """From changes along `reported`, or along every raw parameter, to gradients in the solver's parameters."""

    def formed(self) -> Covariance | None:
        """The covariance with a column for every level, or `None` if that would be too large."""


@dataclass(frozen=True, eq=False)
class Adjoint(Covariance):
    """One `Way`; or three, for two ways of clustering and their intersection."""

    linear: Linearization
    ways: Sequence[Way]
    textbook: bool
    coordinates: Coordinates

    def directions(self, jointly: bool = False) -> Float[np.ndarray, "m P"]:
        return self.coordinates.reported

    def along(self, jacobian: Float[np.ndarray, "P ..."]) -> Float[np.ndarray, "P ..."]:
        return jacobian

    def needs_jacobian(self, average: bool) -> bool:
        return True

    def formed(self) -> Covariance | None:
        return self._formed and dataclasses.replace(self._formed, draws=self.draws)

    def for_many(self, quantities: int) -> Covariance:
        if quantities > self.linear.size and self._formed is not None:
            return dataclasses.replace(self._formed, draws=self.draws)
        if quantities > (most := max(MAX_WORK // self.linear.scores.cells.size, 100)):
            raise DataError(
                f"Beside a factor of so many levels, each interval takes a pass over all the rows, and one call gives "
                f"at most {most:,}; this one asks for {quantities:,}. Ask for fewer rows, or for their average."
            )
        return self

    def errors(self, changes: Float[np.ndarray, "m ..."]) -> Errors:
        if not changes.size:  # a model may have no term beside its factors
            return Errors.textbook(np.zeros(changes.shape[1:]), self.df)
        flat, pieces = changes.reshape(len(changes), -1), []
        for run in runs(flat.shape[1], max(self.linear.size // 8, 1 << 10), least=8):
            found, unit = self._each(flat[:, run], lambda way: way.errors)
            errors = across_ways(found, textbook=self.textbook)
            pieces.append(errors._replace(std_error=unit * errors.std_error))
        return Errors.joined(pieces, changes.shape[1:])

    def root(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "R Q"]:
        if not changes.size:
            return np.zeros((1, changes.shape[1]))
        roots, unit = self._each(changes, lambda way: way.root)
        return unit * (root_across_ways(roots, textbook=self.textbook))

    @quiet_blas(0)
    def _each(self, changes: np.ndarray, method: Callable[[Way], Callable]) -> tuple[list, np.ndarray]:
        """Each way's result for quantities in units of about 1; and those units, which are NaN where a change is."""
        known = np.isfinite(changes).all(axis=0)
        gradients = self.coordinates.gradients(np.where(known, changes, 0))
        size = np.abs(gradients).max(axis=1, initial=0) * (np.abs(self.linear.scores.cells).max() or 1)
        size = np.where(size > 0, size, 1)
        linear = self.linear.along(gradients / size[:, None])
        reads_levels = gradients[:, linear.columns :].any(axis=1)
        return [method(way)(linear, reads_levels) for way in self.ways], np.where(
            known, size * self.linear.unit, np.nan
        )

    @functools.cached_property
    def _formed(self) -> Covariance | None:
        with quiet_blas(self.linear.size):
            return self.coordinates.formed()
