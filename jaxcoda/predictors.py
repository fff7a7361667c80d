"""Predictors: linear maps from coefficients to eta, with equations on the first axis and rows on the last.

Each maps forward, carries a gradient in eta back to its coefficients, and gives each row's share of that gradient.
They take NumPy or JAX arrays, and keep their kind.
"""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcoda.parameters import Fixed, Record
from jaxcoda.rows import Rows
from jaxcoda.special import MaybeNone, Values, namespace

Cells = Float[Values, "E n"]


class Predictor(Record):
    """Its coefficients are its floating-point fields."""

    @abc.abstractmethod
    def __call__(self, rows: Rows) -> Cells:
        """Eta."""

    @abc.abstractmethod
    def backward(self, rows: Rows, slopes: Cells) -> Self:
        """The gradient in the coefficients, from that in eta."""

    def row_scores(self, rows: Rows, slopes: Cells) -> Float[Values, "P n"]:
        """Each row's term of `backward`, flattened."""
        raise NotImplementedError


class Dense(Predictor):
    """eta = coef' x, for a design with the same columns in every equation.

    Attributes:
        coef: One column for each equation in `free`.
        free: The equations that have coefficients, or `None` for all. The others are held at zero.
        slots: For every equation its column of `coef`, or one past the last if it has none.
        unidentified: For each part, curvature along the coefficients that no row determines, where it is pinned.
        source: The field of `Rows` that holds the design.
    """

    coef: Float[Values, "k d"]
    free: Int[Values, " d"] | None = None
    slots: Int[Values, " E"] | MaybeNone = None
    unidentified: Fixed | MaybeNone = None
    source: str = eqx.field(default="x", static=True)

    @classmethod
    def of(cls, coef: Any, free: Any, equations: int, source: str = "x") -> Self:
        """The predictor whose columns are those of the equations `free`, in that order."""
        slots = np.full(equations, len(free))
        slots[list(free)] = np.arange(len(free))
        return cls(coef, np.array(free, int), slots, source=source)

    def with_reference(self, reference: Any, coef: Any = None) -> Self:
        """The same predictor with one part held at zero. It may be traced, so that changing it compiles nothing."""
        xp, d = namespace(reference), self.coef.shape[-1]
        parts = xp.arange(d + 1)
        slots = xp.where(parts == reference, d, xp.where(parts > reference, parts - 1, parts))
        free = xp.where(parts[:d] >= reference, parts[1:], parts[:d])
        return self.replace(coef=self.coef if coef is None else coef, free=free, slots=slots)

    @property
    def full(self) -> Float[Values, "... k E"]:
        """The coefficients of every equation."""
        if self.slots is None:
            return self.coef
        xp = namespace(self.coef, self.slots)
        padded = xp.concatenate([self.coef, xp.zeros_like(self.coef[..., :1])], -1)
        if self.slots.ndim > 1:  # the stacked results of a batch
            return xp.take_along_axis(padded, self.slots[..., None, :], -1)
        return xp.take(padded, self.slots, -1, mode="clip")

    def from_full(self, full: Float[Values, "... k E"]) -> Self:
        """The predictor that gives the same softmax as one with a coefficient for every part."""
        if self.slots is None:
            return self.replace(coef=full)
        free = namespace(full, self.free).take(full, self.free, -1, mode="clip")
        return self.replace(coef=free - full[..., self.slots.argmax(), None])

    def design(self, rows: Rows) -> Float[Values, "k n"]:
        return getattr(rows, self.source)

    def pick(self, cells: Cells) -> Float[Values, "d n"]:
        """The equations that have coefficients."""
        return cells if self.free is None else namespace(cells, self.free).take(cells, self.free, 0, mode="clip")

    def __call__(self, rows: Rows) -> Cells:
        return self.full.T @ self.design(rows)

    def backward(self, rows: Rows, slopes: Cells) -> Self:
        return self.replace(coef=self.pick(slopes @ self.design(rows).T).T)

    def row_scores(self, rows: Rows, slopes: Cells) -> Float[Values, "P n"]:
        return (self.design(rows)[:, None] * self.pick(slopes)).reshape(-1, *slopes.shape[1:])


class ByPart(Predictor):
    """eta_j = z_j' beta, for columns with one value for each part.

    Attributes:
        shared: The coefficients of the first columns, which all parts share.
        each: Those of the remaining columns, one for each part.
        order: Where each of those columns stands in the formula.
    """

    shared: Float[Values, " s"]
    each: Float[Values, "e D"]
    order: Int[Values, " q"]

    @property
    def full(self) -> Float[Values, "... q D"]:
        """Each part's coefficient of each column."""
        xp = namespace(self.shared, self.each)
        shared = xp.broadcast_to(self.shared[..., None], (*self.shared.shape, self.each.shape[-1]))
        return xp.concatenate([shared, self.each], axis=-2)

    def __call__(self, rows: Rows) -> Cells:
        return sum(coef.reshape(-1, *[1] * (z.ndim - 1)) * z for coef, z in zip(self.full, rows.by_part, strict=True))

    def backward(self, rows: Rows, slopes: Cells) -> Self:
        sums, s = (rows.by_part * slopes).sum(-1), len(self.shared)
        return self.replace(shared=sums[:s].sum(-1), each=sums[s:])

    def row_scores(self, rows: Rows, slopes: Cells) -> Float[Values, "P n"]:
        s = len(self.shared)
        each = (rows.by_part[s:] * slopes).reshape(-1, slopes.shape[-1])
        return np.concatenate([np.einsum("qdn,dn->qn", rows.by_part[:s], slopes), each])


class Absorbed(Predictor):
    """An intercept for each level of each factor and each part, without a dummy matrix.

    They are redundant among themselves, so only conjugate gradients can fit them.
    """

    effects: tuple[Float[Values, "L D"], ...]

    def __call__(self, rows: Rows) -> Cells:
        xp = namespace(rows.levels, *self.effects)
        first, *others = (xp.take(a, codes, 0, mode="clip") for a, codes in zip(self.effects, rows.levels, strict=True))
        return sum(others, first).T

    def backward(self, rows: Rows, slopes: Cells) -> Self:
        pairs = zip(self.effects, rows.levels, strict=True)
        return self.replace(effects=tuple(level_sums(slopes, codes, len(effects)) for effects, codes in pairs))


class Constant(Predictor):
    """Parameters that are the same in every row. Where they are `held`, derivatives do not see them."""

    value: Float[Values, " E"]
    held: Bool[Values, ""] | None = None

    def design(self, rows: Rows) -> Float[Values, "1 n"]:
        return np.ones((1, *rows.x.shape[1:]))

    def __call__(self, rows: Rows) -> Cells:
        xp, value = namespace(self.value), self.value
        if self.held is not None and xp is not np:
            value = xp.where(self.held, jax.lax.stop_gradient(value), value)
        return xp.broadcast_to(value, (*rows.x.shape[1:], len(value))).T

    def backward(self, rows: Rows, slopes: Cells) -> Self:
        return self.replace(value=slopes.sum(-1))

    def row_scores(self, rows: Rows, slopes: Cells) -> Float[Values, "P n"]:
        return slopes


def level_sums(cells: Cells, codes: Int[Values, " n"], levels: int) -> Float[Values, "L E"]:
    """Each equation's sum over the rows of each level."""
    if namespace(cells, codes) is np:
        return np.array([np.bincount(codes, row, levels) for row in cells]).reshape(-1, levels).T
    return jax.ops.segment_sum(cells.T, codes, levels, mode="promise_in_bounds")
