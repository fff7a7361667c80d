"""The sums of `by_cell` for many quantities at once, as quadratic forms in their adjoints.

Let the rows fall into groups that share no unit and no level of the largest factor. Within a group, any sensitivity is
a combination of a few: one for each other parameter, and one for each of the group's own effects. Those of all groups
fit side by side in the same arrays, so the passes over the cells do not grow with the levels or the quantities.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.inference.algebra import gram, inverse_root, matrix_root, membership, runs, squared, summed
from jaxcoda.inference.concentration import kept
from jaxcoda.inference.leverage import Cells, Codes, Hat
from jaxcoda.inference.moments import TINY
from jaxcoda.models import Model
from jaxcoda.models.absorbed import is_nested
from jaxcoda.runtime.parameters import count, positions


class Grouping(NamedTuple):
    """The groups, and the colors: parameters of one color are never read by the same group.

    Attributes:
        codes: Each row's level.
        ranks: Each row's level, numbered within its group.
        of_rows: Each row's group.
        of_units: Each unit's group.
        parameters: The position of each group's parameter of each color, or -1 if it has none.
    """

    codes: Codes
    ranks: Codes
    of_rows: Codes
    of_units: Int[np.ndarray, " U"]
    parameters: Int[np.ndarray, "G C"]

    @classmethod
    def find(cls, model: Model, hat: Hat) -> "Grouping | None":
        """The levels, if each unit lies in one; or else the units, if each level does."""
        if len(hat.factors) != 1 or len(hat.by_part) or model.absorbed is None:
            return None
        codes, effects = hat.factors[0].codes, max(positions(model).absorbed.effects, key=len).astype(int)
        units = np.arange(len(codes)) if hat.units is None else hat.units
        of_rows = codes if is_nested(units, codes) else units
        if not is_nested(codes, of_rows):
            return None
        of_levels, of_units = np.zeros(len(effects), int), np.zeros(units.max() + 1, int)
        of_levels[codes], of_units[units] = of_rows, of_rows
        ranks = _ranks(of_levels)
        own = np.full((of_rows.max() + 1, ranks.max() + 1, effects.shape[1]), -1)
        own[of_levels, ranks] = effects
        others = np.tile(np.delete(np.arange(count(model)), effects.ravel()), (len(own), 1))
        return cls(codes, ranks[codes], of_rows, of_units, np.hstack([others, own.reshape(len(own), -1)]))

    def basis(self, size: int) -> Float[np.ndarray, "C P"]:
        """For each color, the parameters that are 1 where they have it."""
        vectors = np.zeros((self.parameters.shape[1], size + 1))
        vectors[np.arange(len(vectors)), self.parameters] = 1
        return vectors[:, :-1]


class ByLevel:
    """The forms of the borrowed, the pooled and the tail-weighted variance, and of the concentration.

    Args:
        grouping: The groups.
        hat: The leverage of the mean's equations.
        weights: The rows' weights.
        noises: For each of the three variances, the basis' changes under the noise of each row and of each cluster.
        moves: The basis' changes under the components of the rows' noise that the concentration follows.
    """

    def __init__(
        self, grouping: Grouping, hat: Hat, weights: Cells, noises: Iterable[tuple[Cells, Cells]], moves: Cells
    ) -> None:
        self.parameters, groups = grouping.parameters, grouping.of_rows
        self.grams = np.stack([_grams(row, groups) + _grams(common, grouping.of_units) for row, common in noises])

        # An orthonormal basis of the weighted design: first its columns, and then each group's own levels.
        x, codes = hat.x * weights, grouping.codes
        level = weights / np.sqrt(np.bincount(codes, weights**2))[codes]
        within = x - level * summed(membership(codes, level), x).take(codes, 1)
        within = inverse_root(gram(within, within), squared(x.T).max()) @ within
        design = np.vstack([within, level * (grouping.ranks == np.arange(grouping.ranks.max() + 1)[:, None])])
        self.columns, m = len(within), len(design)
        probes = summed(membership(groups * m + np.arange(m)[:, None], design), moves)
        self.probes = np.moveaxis(probes.reshape(*moves.shape[:2], -1, m), 2, 0)

        # A unit's share is linear in the products of the probes, so the sum of its squares is quadratic in those.
        self.pairs = first, second = np.triu_indices(m)
        if hat.units is None:
            shares = design[first] * design[second] * kept(squared(design))
        else:
            block = _grams(design[:, None], hat.units)
            shares = (block + block @ block @ (np.eye(m) - 2 * block))[:, first, second].T
        self.shares = _roots(shares * (2 - (first == second))[:, None], grouping.of_units)

    def __call__(self, adjoints: Float[np.ndarray, "Q P"]) -> Float[np.ndarray, "4 Q"]:
        width = len(self.parameters) * (self.parameters.shape[1] + len(self.pairs[0]))
        return np.hstack([self._sums(adjoints[run]) for run in runs(len(adjoints), width // 2, least=16)])

    def _sums(self, adjoints: Float[np.ndarray, "Q P"]) -> Float[np.ndarray, "4 Q"]:
        own = np.pad(adjoints.T, ((0, 1), (0, 0)))[self.parameters]
        variances = np.einsum("vgcq,gcq->vq", self.grams @ own, own)
        probes = np.moveaxis(self.probes, 1, -1) @ own[:, None]
        common = probes[:, :, : self.columns].sum(axis=0)
        total = np.sum(common**2, axis=(0, 1)) + np.sum(probes[:, :, self.columns :] ** 2, axis=(0, 1, 2))
        probes[:, :, : self.columns] = common
        shares = self.shares @ np.einsum("grpq,grpq->gpq", probes[:, :, self.pairs[0]], probes[:, :, self.pairs[1]])
        return np.vstack([np.maximum(variances, 0), np.sum((shares / np.maximum(total, TINY)) ** 2, axis=(0, 1))])


def _ranks(groups: Codes) -> Codes:
    """Each member's number within its group."""
    order, counts, ranks = np.argsort(groups, stable=True), np.bincount(groups), np.empty_like(groups)
    ranks[order] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def _grams(values: Float[np.ndarray, "k r n"], groups: Codes) -> Float[np.ndarray, "G k k"]:
    """Each group's sum of outer products. Values with no last axis have none."""
    grams = np.zeros((groups.max() + 1, len(values), len(values)))
    members = np.split(np.argsort(groups, stable=True), np.cumsum(np.bincount(groups))[:-1]) if values.size else ()
    for own, rows in zip(grams, members, strict=False):
        block = values.take(rows, -1).reshape(len(values), -1)
        np.matmul(block, block.T, out=own)
    return grams


def _roots(values: Float[np.ndarray, "k n"], groups: Codes) -> Float[np.ndarray, "G e k"]:
    """For each group, rows with those outer products: its own if they are few."""
    if (ranks := _ranks(groups)).max() >= len(values):
        return matrix_root(_grams(values[:, None], groups))
    roots = np.zeros((groups.max() + 1, ranks.max() + 1, len(values)))
    roots[groups, ranks] = values.T
    return roots
