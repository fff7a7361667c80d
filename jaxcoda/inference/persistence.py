"""How noise persists within a cluster from period to period, as all the clusters show it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.inference.algebra import membership, summed
from jaxcoda.inference.leverage import Cells, Codes

MAX_PERIODS = 500
"""Their covariance is dense."""


class Persistence(NamedTuple):
    """A symmetric root of the correlation of the rows' noise within a cluster.

    Attributes:
        slots: Each row's place in a table of clusters x periods.
        roots: The roots of the counts in that table.
        excess: The root, less the identity, for the sums in its cells over those `roots`.
    """

    slots: Codes
    roots: Float[np.ndarray, "G T"]
    excess: Float[np.ndarray, "T T"]

    @classmethod
    def of(cls, residuals: Cells, units: Codes, periods: Codes) -> "Persistence":
        """From residuals of one scale. A cluster's mean is left to its common noise."""
        (G, T), slots = (units.max() + 1, periods.max() + 1), units * (periods.max() + 1) + periods
        counts = np.bincount(slots, minlength=G * T).reshape(G, T)
        members, sizes, roots = membership(units), np.maximum(counts.sum(axis=1), 1), np.sqrt(counts)
        residuals = residuals - (summed(members, residuals) / sizes)[:, units]
        sums = cls(slots, roots, np.eye(T))._sums(residuals).reshape(-1, T)

        # What each cluster would add to the sums' products if its noise did not persist.
        within = len(units) - G
        variances = summed(members, residuals**2).sum(axis=0) / np.maximum(sizes - 1, 1) * within / (within - T + 1)
        expected = np.diag(variances @ (counts > 0)) - (roots.T * (variances / sizes)) @ roots
        # The periods' effects take up one cluster's noise, and a direction that must borrow takes up another's.
        excess = (sums.T @ sums * G / (G - 2) - expected) / (variances.sum() + 1e-300)
        values, vectors = np.linalg.eigh(excess)
        return cls(slots, roots, (vectors * (np.sqrt(np.maximum(1 + values, 0)) - 1)) @ vectors.T)

    def __call__(self, cells: Cells) -> Cells:
        change = self._sums(cells) @ self.excess / np.maximum(self.roots, 1)
        return cells + change.reshape(*cells.shape[:-1], -1)[..., self.slots]

    def _sums(self, cells: Cells) -> Float[np.ndarray, "... G T"]:
        members = membership(self.slots)
        members.resize(self.roots.size, len(self.slots))
        return summed(members, cells).reshape(*cells.shape[:-1], *self.roots.shape) / np.maximum(self.roots, 1)


def find_periods(factors: Sequence[Codes], units: Codes) -> Codes | None:
    """Of the factors that fill over half a table of clusters x levels, that which fills most cells."""
    G, best, most = units.max() + 1, None, 0
    for codes in factors:
        if G > 2 and 2 < (T := codes.max() + 1) <= MAX_PERIODS and 2 * len(units) > G * T:
            pieces = int(np.count_nonzero(np.bincount(units * T + codes)))
            if pieces > max(G * T / 2, most):
                best, most = codes, pieces
    return best
