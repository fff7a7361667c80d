"""Leverage by unit: how much of a row's, or a cluster's, own noise the fit takes up in each equation."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.covariance.algebra import inverse_root, membership, part_forms, part_grams
from jaxcoda.models import level_sums
from jaxcoda.special import MaybeNone

Cells = Float[np.ndarray, "... n"]


@dataclass(frozen=True, eq=False)
class Hat:
    """The blocks of the hat matrix that lie within units, with each equation taken as a weighted regression.

    Attributes:
        weights: How much each cell says.
        units: Each row's cluster, or `None` if the rows are the units.
        x: The columns that every equation has.
        inverses: Each equation's inverse Gram matrix of those.
        by_part: Further columns, scaled to unit length. The first `shared` span all equations at once.
        pairs: For each absorbed factor that cuts across units, each row's number of its level and unit.
        shares: For those factors, each cell's fraction of its level's weight.
        nested: The sum of those fractions for the factors that lie within units. Residuals have none of them left.
    """

    weights: Float[np.ndarray, "D n"]
    units: Int[np.ndarray, " n"] | MaybeNone
    x: Float[np.ndarray, "k n"]
    inverses: Float[np.ndarray, "D k k"]
    by_part: Float[np.ndarray, "q D n"]
    shared: int = 0
    pairs: tuple[np.ndarray | None, ...] = ()
    shares: tuple[np.ndarray, ...] = ()
    nested: Any = 0.0

    @classmethod
    def of(
        cls, weights: Cells, units: Any, x: np.ndarray, by_part: Any = None, shared: int = 0, levels: Any = None
    ) -> "Hat":
        inverses = inverse_root(part_grams(x, weights))
        by_part = np.zeros((0, *weights.shape)) if by_part is None else np.array(by_part)
        if len(by_part):
            first, rest = by_part[:shared], by_part[shared:]
            first[:] = np.tensordot(inverse_root(np.tensordot(first * weights, first, ((1, 2), (1, 2)))), first, 1)
            rest /= np.sqrt(np.sum(rest * rest * weights, axis=-1, keepdims=True) + 1e-300)
        pairs, shares, nested = [], [], 0.0
        for codes in () if levels is None else levels:
            share = weights / (level_sums(weights, codes, codes.max() + 1).T + 1e-300).take(codes, 1)
            if units is not None and is_nested(codes, units):
                nested = np.maximum(nested, share)
            else:
                pairs.append(pair_numbers(codes, units))
                shares.append(share)
        return cls(weights, units, x, inverses @ inverses, by_part, shared, tuple(pairs), tuple(shares), nested)

    @functools.cached_property
    def diagonal(self) -> Float[np.ndarray, "D n"]:
        """Each cell's leverage, but for the `nested` factors."""
        forms = part_forms(self.x, self.inverses) + sum(column**2 for column in self.by_part)
        return self.weights * forms + sum(self.shares)

    @property
    def unweighted(self) -> Float[np.ndarray, "D n"]:
        """The squared influence of a unit slope in each cell, in the metric of the fit."""
        return self.diagonal / (self.weights + 1e-300)

    @functools.cached_property
    def by_unit(self) -> Float[np.ndarray, "D G"]:
        return self.sums(self.diagonal)

    @functools.cached_property
    def traces(self) -> Float[np.ndarray, " G"]:
        """Each unit's largest leverage in any equation, or more."""
        shared = [self.sums(np.sum(column**2 * self.weights, axis=0)) for column in self.by_part[: self.shared]]
        return self.by_unit.max(axis=0) + sum(shared)

    def among(self, rows: np.ndarray) -> "Hat":
        """The blocks of some units, given by their rows."""

        def renumbered(codes: Any) -> Any:
            return None if codes is None else np.unique(codes[rows], return_inverse=True)[1]

        arrays = {name: getattr(self, name)[..., rows] for name in ("weights", "x", "by_part")}
        shares, pairs = tuple(share[:, rows] for share in self.shares), tuple(map(renumbered, self.pairs))
        return dataclasses.replace(self, **arrays, units=renumbered(self.units), pairs=pairs, shares=shares, nested=0.0)

    def sums(self, cells: np.ndarray) -> np.ndarray:
        """Sums within units, on the last axis."""
        return cells if self.units is None else _summed(self._members, cells)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each row's value of its unit."""
        return values if self.units is None else values.take(self.units, -1)

    def __call__(self, slopes: Cells) -> Cells:
        """The part of each unit's slopes that the fit would take up within that unit."""
        z, s, D = self.by_part, self.shared, len(self.weights)
        if self.units is None:
            taken = self.diagonal * slopes
            for a in z[:s]:
                taken += self.weights * a * (np.sum(a * slopes, -2, keepdims=True) - a * slopes)
            return taken
        fitted = np.empty(slopes.shape).reshape(-1, *self.weights.shape)
        step = max(1, (1 << 22) // (self._columns.shape[0] * D))
        for start in range(0, len(fitted), step):
            moments = _summed(self._columns, slopes.reshape(fitted.shape)[start : start + step])
            coef = moments.reshape(len(moments), D, -1, len(self.x)) @ self.inverses
            fitted[start : start + step] = _summed(self._columns.T, coef.reshape(moments.shape))
        fitted = fitted.reshape(slopes.shape)
        for c, a in enumerate(z):
            fitted += a * self.spread(self.sums(np.sum(a * slopes, -2, keepdims=True) if c < s else a * slopes))
        taken = self.weights * fitted
        for pairs, share in zip(self.pairs, self.shares, strict=True):
            taken += share * (slopes if pairs is None else _summed(membership(pairs), slopes).take(pairs, -1))
        return taken

    @functools.cached_property
    def _members(self) -> Any:
        return membership(self.units)

    @functools.cached_property
    def _columns(self) -> Any:
        """Sums each unit's rows times each column."""
        return membership(self.units * len(self.x) + np.arange(len(self.x))[:, None], self.x)


def is_nested(codes: np.ndarray, units: np.ndarray) -> bool:
    """Whether every level lies within one unit."""
    home = np.empty(codes.max() + 1, units.dtype)
    home[codes] = units
    return bool(np.all(home[codes] == units))


def pair_numbers(codes: np.ndarray, units: np.ndarray | None) -> np.ndarray | None:
    """The number of each row's level and unit together, or `None` if no two rows share both."""
    if units is None:
        return None
    distinct, numbers = np.unique(codes.astype(np.int64) * (units.max() + 1) + units, return_inverse=True)
    return None if len(distinct) == len(codes) else numbers


def _summed(matrix: Any, cells: np.ndarray) -> np.ndarray:
    """A sparse matrix times the last axis."""
    flat = cells.reshape(-1, cells.shape[-1])
    found = np.array([matrix @ row for row in flat]) if len(flat) * 2000 < flat.shape[1] else (matrix @ flat.T).T
    return found.reshape(*cells.shape[:-1], matrix.shape[0])
