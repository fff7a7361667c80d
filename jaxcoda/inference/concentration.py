"""How few units the design leads one to expect behind a quantity's variance: 1 / df in Bell and McCaffrey (2002).

The pooled noise of row i moves a quantity by v_i. Least squares has v = w x'a, and their formula follows. Any other v
is first projected on that form, which keeps the weight of each level and column, and leaves a few probes to measure.
The by-part columns, which that projection misses, have probes of their own.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.inference.algebra import combine, gram, inverse_root, squared
from jaxcoda.inference.leverage import Cells, Hat
from jaxcoda.inference.moments import TINY
from jaxcoda.inference.pooled import Pooled

COMPONENTS = 3
"""How many components of the correlation across parts are followed. They decide only how the columns are weighted."""

MOST_LOADED = 400
"""Among more units than this, and than 50 for each column, only those with most leverage count."""


def kept(leverage: np.ndarray) -> np.ndarray:
    """How much of a unit's share of a variance counts.

    With it, m like units, whose leverage is 1 / m, have about m - 1 degrees of freedom, and a unit of leverage 1, which
    borrows all its variance, costs none.
    """
    return (1 - leverage) * (1 + 2 * leverage)


class Loadings(NamedTuple):
    """From the probes to the roots of the units' shares: a few rows of `matrix` for each unit, its owner."""

    matrix: Float[np.ndarray, "... E k"]
    owners: Int[np.ndarray, " E"]


class ByProbe(NamedTuple):
    """The concentration from probes: those of each component along each column, and then the by-part ones."""

    columns: Loadings
    by_part: Loadings | None

    def __call__(self, probes: Float[np.ndarray, "R ..."]) -> np.ndarray:
        k, count = self.columns.matrix.shape[-1], 0 if self.by_part is None else self.by_part.matrix.shape[-1]
        components = np.split(probes[: len(probes) - count], (len(probes) - count) // k)
        shares = functools.reduce(np.add, (combine(self.columns.matrix, own) ** 2 for own in components))
        owners = self.columns.owners
        if self.by_part is not None:
            shares = np.concatenate([shares, (self.by_part.matrix @ probes[-count:]) ** 2])
            owners = np.concatenate([owners, self.by_part.owners])
        order = np.argsort(owners, stable=True)
        if len(starts := np.unique(owners[order], return_index=True)[1]) < len(owners):
            shares = np.add.reduceat(shares[order], starts)
        return squared(shares / np.maximum(squared(probes), TINY))


class Concentration:
    """The probes of a fit, for a covariance that is formed; or the same number from quantities' sensitivities."""

    def __init__(self, pooled: Pooled) -> None:
        self.pooled, self.hat = pooled, pooled.hat

    @functools.cached_property
    def components(self) -> Float[np.ndarray, "D r"]:
        root = self.pooled.correlation[..., :COMPONENTS]
        return np.sqrt(np.add(*self.pooled.variances)) * root / (np.linalg.norm(root, axis=-1, keepdims=True) + 1e-100)

    @functools.cached_property
    def columns(self) -> Float[np.ndarray, "k 1 n"]:
        """An orthonormal basis of the weighted columns."""
        x = self.hat.x * self.pooled.row_weights
        return combine(inverse_root(gram(x, x)), x)[:, None]

    def by_part_scores(self) -> Float[np.ndarray, "q D n"]:
        """The scores whose effects on a quantity are its by-part probes."""
        return self._by_part * self._deviations

    def by_probe(self) -> ByProbe:
        return ByProbe(_principal(self.columns, self.hat), self._by_part_loadings)

    def moves(self, sensitivities: Float[np.ndarray, "Q D n"]) -> Float[np.ndarray, "Q r n"]:
        """How far each component of each row's noise moves the quantities."""
        return self.components.T @ (self.pooled.scale * sensitivities)

    def by_cell(self, sensitivities: Float[np.ndarray, "Q D n"]) -> Float[np.ndarray, " Q"]:
        weights, moves = self.pooled.row_weights, self.moves(sensitivities)
        shares, total = self._shares(self._whole(weights * moves) / weights)
        if (loadings := self._by_part_loadings) is not None:
            probes = np.tensordot(self.by_part_scores(), sensitivities, ((1, 2), (1, 2)))
            np.add.at(shares, loadings.owners, (loadings.matrix @ probes) ** 2)
            total += squared(probes)
        return squared(shares / np.maximum(total, TINY))

    def of_least_squares(self, columns: Float[np.ndarray, "Q n"]) -> Float[np.ndarray, " Q"]:
        """For sensitivities that are these columns times a combination of the parts."""
        shares, total = self._shares((columns * self.pooled.row_weights)[:, None])
        return squared(shares / np.maximum(total, TINY))

    def _shares(self, moves: Float[np.ndarray, "Q r n"]) -> tuple[Float[np.ndarray, "G Q"], Float[np.ndarray, " Q"]]:
        """`kept` is 1 + h - 2 h^2, and `taken` is h times the moves."""
        weights, squares = self.pooled.row_weights, np.einsum("qrn,qrn->qn", moves, moves)
        taken = self._blocks(weights * moves) / weights
        shares = self.hat.sums(squares + np.einsum("qrn,qrn->qn", moves - 2 * taken, taken))
        return np.maximum(shares, 0).T, squares.sum(axis=1)

    @functools.cached_property
    def _whole(self) -> Hat:
        """The whole hat matrix is the block of one cluster."""
        return self._design_hat(np.zeros(len(self.pooled.row_weights), int))

    @functools.cached_property
    def _blocks(self) -> Hat:
        even = len(self.hat.weights) == 1 and np.ptp(self.hat.weights) == np.ptp(self.pooled.row_weights) == 0
        same = even and not len(self.hat.by_part)
        return self.hat if same else self._design_hat(self.hat.units)

    def _design_hat(self, units: np.ndarray | None) -> Hat:
        levels = np.array([factor.codes for factor in self.hat.factors])
        return Hat(self.pooled.row_weights[None] ** 2, units, self.hat.x, levels=levels)

    @functools.cached_property
    def _deviations(self) -> Cells:
        return self.pooled.scale * np.sqrt(np.add(*self.pooled.variances))

    @functools.cached_property
    def _by_part(self) -> Float[np.ndarray, "q D n"]:
        z = np.concatenate(self.hat.split_by_part()) * self._deviations
        return np.tensordot(inverse_root(np.tensordot(z, z, ((1, 2), (1, 2)))), z, 1)

    @functools.cached_property
    def _by_part_loadings(self) -> Loadings | None:
        return _principal(self._by_part, self.hat) if len(self.hat.by_part) else None


def _principal(columns: Float[np.ndarray, "k D n"], hat: Hat) -> Loadings:
    """The principal directions in orthonormal columns of the units with most leverage."""
    leverage = hat.sums(np.einsum("pd...,pd...->...", columns, columns))
    chosen = np.argsort(-leverage.reshape(-1, leverage.shape[-1]).max(axis=0))[: max(MOST_LOADED, 50 * len(columns))]
    if hat.units is None and columns.shape[1] == 1:
        h = np.minimum(leverage[..., chosen], 1)
        return Loadings(np.moveaxis(columns[:, 0][..., chosen] * np.sqrt(kept(h)), 0, -1), chosen)
    blocks = columns[..., chosen].T if hat.units is None else _cluster_roots(columns, hat.units, chosen)
    _, singular, directions = np.linalg.svd(blocks, full_matrices=False)
    h = np.minimum(singular**2, 1)
    present = (h > 1e-9) | (np.arange(h.shape[1]) == 0)
    owners = np.broadcast_to(chosen[:, None], h.shape)
    return Loadings((directions * np.sqrt(h * kept(h))[..., None])[present], owners[present])


def _cluster_roots(columns: Float[np.ndarray, "k D n"], units: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each chosen cluster, at most k rows that have the Gram matrix of its cells."""
    order, counts = np.argsort(units, stable=True), np.bincount(units)
    blocks = np.zeros((len(chosen), min(len(columns), counts[chosen].max() * columns.shape[1]), len(columns)))
    for block, count, stop in zip(blocks, counts[chosen], np.cumsum(counts)[chosen], strict=True):
        own = columns[..., order[stop - count : stop]].reshape(len(columns), -1).T
        block[: len(own)] = own if len(own) <= len(block) else np.linalg.qr(own, mode="r")
    return blocks
