"""Leverage by unit: how much of a row's, or a cluster's, own noise the fit takes up in each equation."""

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.inference.algebra import inverse_root, membership, part_forms, part_grams, squared, summed
from jaxcoda.models import level_sums
from jaxcoda.models.absorbed import is_nested
from jaxcoda.special import MaybeNone

if TYPE_CHECKING:
    from scipy.sparse import csc_array

Cells = Float[np.ndarray, "... n"]
Codes = Int[np.ndarray, " n"]

MAX_RANK = 12
"""With more parts than this, the pooled model keeps only so many components of their correlation."""

EXACT_UP_TO = 1_000_000
"""The most columns x cells at which the smaller absorbed factors join the columns, which makes the leverage exact.

Past it their leverage is taken as in a balanced panel. The difference is of the order of a squared leverage.
"""


class Hat:
    """The blocks of the hat matrix that lie within units, with each equation taken as a weighted regression.

    Arrays may have an axis for a batch of like fits before the rows, if there are neither units nor factors.

    Args:
        weights: How much each cell says, (D, n); or (1, n) if all equations are alike.
        units: Each row's cluster, or `None` if the rows are the units.
        x: The columns that every equation has, (k, n).
        by_part: Further columns, (q, D, n), orthogonal to the others. The first `shared` span all equations at once.
        shared: See `by_part`.
        levels: Each row's level in each absorbed factor, (F, n).
        orthonormal: Whether `x` is so under these weights, and orthogonal to the factors.

    Attributes:
        forms: Each cell's leverage in the columns, over its weight.
    """

    def __init__(
        self,
        weights: Cells,
        units: Codes | MaybeNone,
        x: Cells,
        by_part: Cells | None = None,
        shared: int = 0,
        levels: Int[np.ndarray, "F n"] | None = None,
        orthonormal: bool = False,
    ) -> None:
        self.weights, self.units, self.shared = weights, units, shared
        factors = sorted(() if levels is None else levels, key=np.max, reverse=True)
        if len(factors) > 1 and (len(x) + sum(map(np.max, factors[1:]))) * weights.size <= EXACT_UP_TO:
            dummies = [codes == np.arange(1, codes.max() + 1)[:, None] for codes in factors[1:]]
            x, factors, orthonormal = np.concatenate([x, *dummies]), factors[:1], False
        self.x, self.factors = x, [_Factor(codes, weights, units) for codes in factors]
        self.by_part = np.zeros((0, *weights.shape)) if by_part is None else _unit_length(by_part, shared, weights)
        self._demeaned = bool(self.factors) and not orthonormal
        if orthonormal:
            self.inverses, forms = np.eye(len(x))[None], squared(x)
        elif self.factors:
            # A column that the factor explains leaves only rounding error, which must not count as a direction.
            sizes = (x**2 @ weights.T).max(axis=0)
            found = [_regression(*own) for own in zip(self._within(), weights[:, None], sizes, strict=True)]
            self.inverses, forms = (np.concatenate(arrays) for arrays in zip(*found, strict=True))
        else:
            self.inverses, forms = _regression(x, weights)
        self.forms = sum((column**2 for column in self.by_part), forms)
        self._of_columns = weights * self.forms

    @functools.cached_property
    def diagonal(self) -> Float[np.ndarray, "D n"]:
        """Each cell's leverage."""
        if not self.factors:
            return self._of_columns
        first, *others = self.factors
        return self._of_columns + sum((other.share * (1 - first.share) for other in others), first.share)

    @functools.cached_property
    def traces(self) -> Float[np.ndarray, " G"]:
        """Each unit's largest leverage in any equation, or more. A factor that lies within the units does not count."""
        crossing = sum((factor.share for factor in self.factors if not factor.nested), self._of_columns)
        shared = [self.sums(np.sum(column**2 * self.weights, axis=0)) for column in self.by_part[: self.shared]]
        return self.sums(crossing).max(axis=0) + sum(shared)

    def split_by_part(self) -> tuple[Cells, Cells]:
        """The by-part columns that count as columns of each equation, and the others' directions across equations.

        Among many parts, one part's coefficient has little to do with the others, and a direction each is dear.
        """
        (shared, each), parts = np.split(self.by_part, [self.shared]), len(self.weights)
        if parts > MAX_RANK or not len(each):
            return each, shared
        return each[:0], np.concatenate([shared, *(column * np.eye(parts)[..., None] for column in each)])

    def sums(self, cells: Cells) -> Float[np.ndarray, "... G"]:
        """Sums within units."""
        return cells if self.units is None else summed(self._members, cells)

    def spread(self, values: Float[np.ndarray, "... G"]) -> Cells:
        """Each row's value of its unit."""
        return values if self.units is None else values.take(self.units, -1)

    def __call__(self, scores: Float[np.ndarray, "... D n"]) -> Float[np.ndarray, "... D n"]:
        """The part of each unit's scores that the fit would take up within that unit."""
        if self.units is None:
            taken = self.diagonal * scores
            for column in self.by_part[: self.shared]:  # such a column also carries a score to the row's other parts
                own = column * scores
                taken += self.weights * column * (own.sum(axis=-2, keepdims=True) - own)
            return taken
        fitted = self._on_columns(scores)
        for c, column in enumerate(self.by_part):
            moments = np.sum(column * scores, axis=-2, keepdims=True) if c < self.shared else column * scores
            fitted += column * self.spread(self.sums(moments))
        taken = self.weights * fitted
        if self.factors:
            first, *others = self.factors
            taken += (means := first(scores))
            for other in others:
                further = other(scores - means)
                taken += further - first(further)
        return taken

    def transposed(self, values: Float[np.ndarray, "... D n"]) -> Float[np.ndarray, "... D n"]:
        """The transpose of these blocks, times values on the scale of the fit."""
        return self(self.weights * values) / (self.weights + 1e-300)

    def _within(self) -> Iterator[Cells]:
        """For one equation after another, the columns less their weighted means in the levels of the largest factor."""
        factor = self.factors[0]
        return (self.x - summed(factor.members, self.x * share).take(factor.codes, 1) for share in factor.share)

    def _on_columns(self, scores: Cells) -> Cells:
        """x_i' (X'WX)^-1 X_G' scores_G, for each row i of each cluster G."""
        cells = scores.reshape(-1, *self.weights.shape)
        fitted, k = np.empty(cells.shape), len(self.x)
        groups: Iterable[tuple[slice, Cells]] = [(slice(None), self.x)]
        if self._demeaned:
            groups = ((slice(j, j + 1), x) for j, x in enumerate(self._within()))
        for parts, x in groups:
            columns = membership(self.units * k + np.arange(k)[:, None], x)
            step = max(1, (1 << 22) // (columns.shape[0] * len(self.inverses[parts])))
            for run in (np.s_[start : start + step, parts] for start in range(0, len(cells), step)):
                moments = summed(columns, cells[run])
                coef = moments.reshape(*moments.shape[:2], -1, k) @ self.inverses[parts]
                fitted[run] = summed(columns.T, coef.reshape(moments.shape))
        return fitted.reshape(scores.shape)

    @functools.cached_property
    def _members(self) -> "csc_array":
        return membership(self.units)


class _Factor:
    """The blocks of one factor's hat matrix. `share` is each cell's fraction of its level's weight."""

    def __init__(self, codes: Codes, weights: Cells, units: Codes | MaybeNone) -> None:
        self.codes, self.size, self.units = codes, codes.max() + 1, units
        self.share = weights / (level_sums(weights, codes, self.size).T + 1e-300).take(codes, 1)
        self.nested = units is not None and is_nested(codes, units)

    def __call__(self, scores: Cells) -> Cells:
        return self.share * summed(self._members, scores).take(self._pairs, -1)

    @functools.cached_property
    def _pairs(self) -> Codes:
        return self.codes if self.nested else crossed_codes(self.codes, self.units)

    @functools.cached_property
    def members(self) -> "csc_array":
        return membership(self.codes)

    @functools.cached_property
    def _members(self) -> "csc_array":
        return self.members if self.nested else membership(self._pairs)


def crossed_codes(first: Codes, second: Codes) -> Codes:
    """The number of each row's pair of levels."""
    return np.unique(first.astype(np.int64) * (second.max() + 1) + second, return_inverse=True)[1]


def _regression(x: Cells, weights: Cells, size: float = 0.0) -> tuple[np.ndarray, Cells]:
    """Each equation's (X'WX)^-1, and x_i' (X'WX)^-1 x_i."""
    roots = inverse_root(part_grams(x, weights), size)
    return roots @ roots, part_forms(x, roots @ roots)


def _unit_length(by_part: Cells, shared: int, weights: Cells) -> Cells:
    """The shared columns made orthonormal over all cells, and the others of unit length in each equation."""
    first, rest = by_part[:shared], by_part[shared:]
    first = np.tensordot(inverse_root(np.tensordot(first * weights, first, ((1, 2), (1, 2)))), first, 1)
    return np.concatenate([first, rest / np.sqrt(np.sum(rest * rest * weights, axis=-1, keepdims=True) + 1e-300)])
