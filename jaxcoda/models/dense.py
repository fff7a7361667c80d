"""`Dense`: the predictor of a design with the same columns in every equation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcoda.models.predictor import Cells, Columns, Predictor, Taken
from jaxcoda.runtime.linalg import cholesky, lower_inverse, part_grams
from jaxcoda.runtime.parameters import Fixed
from jaxcoda.runtime.rows import Rows, row_sum
from jaxcoda.special import MaybeNone, Values, namespace


class Side(NamedTuple):
    """Conditioned columns, the map of their coefficients to the raw ones, and what absorbed factors took of them."""

    x: Float[np.ndarray, "k size"]
    to_raw: Float[Values, "c k"]
    effects: Float[np.ndarray, "k L"]


class Dense(Predictor):
    """eta = coef' x.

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
    def of(cls, coef: Values, free: Sequence[int], equations: int, source: str = "x") -> Self:
        """The predictor whose columns are those of the equations `free`, in that order."""
        slots = np.full(equations, len(free))
        slots[list(free)] = np.arange(len(free))
        return cls(coef, np.array(free, int), slots, source=source)

    def with_reference(self, reference: Int[Values, ""]) -> Self:
        """The same predictor with one part held at zero. It may be traced, so that changing it compiles nothing."""
        xp, d = namespace(reference), self.coef.shape[-1]
        parts = xp.arange(d + 1)
        slots = xp.where(parts == reference, d, xp.where(parts > reference, parts - 1, parts))
        free = xp.where(parts[:d] >= reference, parts[1:], parts[:d])
        return self.replace(free=free, slots=slots)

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
        return self.full.mT @ self.design(rows)

    def backward(self, rows: Rows, scores: Cells) -> Self:
        return self.replace(coef=self.pick(scores @ self.design(rows).T).T)

    def row_scores(self, rows: Rows, scores: Cells) -> Float[Values, "P n"]:
        return (self.design(rows)[:, None] * self.pick(scores)).reshape(-1, *scores.shape[1:])

    def read(self, row: Float[Values, "c ..."]) -> tuple[Values, int]:
        return row[: self.coef.shape[-2]], self.coef.shape[-2]

    def restore(self, conditioning: Side, taken: Taken) -> tuple[Self, Taken]:  # type: ignore[override]
        own = self.from_full(self.full - taken.coef) if np.ndim(taken.coef) else self
        taken = Taken(effects=taken.effects + conditioning.effects.T @ own.full)
        return self.replace(coef=conditioning.to_raw @ own.coef, unidentified=None), taken

    def diagonal(self, rows: Rows, weights: Cells) -> Self:
        return self.backward(rows.replace(**{self.source: self.design(rows) ** 2}), weights)

    def preconditioner(self, rows: Rows, weights: Cells) -> Callable[[Array], Array]:
        """Each part's own block. The reference is treated like any other, which is exact where shares are constant."""
        x, d = self.design(rows), self.coef.shape[1]
        grams = row_sum(
            lambda _, block: part_grams(*block),
            None,
            (x, weights),
            len(x) * min(len(x), len(weights)) + len(weights),
            rows.mesh,
        )
        grams = grams if self.unidentified is None else grams + self.unidentified.value
        diagonal = jnp.diagonal(grams, axis1=1, axis2=2)
        ridge = jnp.where(diagonal > 0, 1e3 * jnp.finfo(grams.dtype).eps * diagonal, 1)
        roots = jax.vmap(lambda gram, ridge: lower_inverse(cholesky(gram + jnp.diag(ridge))))(grams, ridge)
        inverse = jnp.sum(roots[..., None] * roots[:, :, None], 1).T if len(x) <= 8 else (roots.mT @ roots).T

        def apply(gradient: Array) -> Array:
            coef = gradient.reshape(self.coef.shape)
            full = self.replace(coef=coef).full
            if self.slots is not None:
                full -= jnp.sum(coef, 1, keepdims=True) * (self.slots == d)[None]
            return self.from_full(jnp.sum(inverse * full[None], 1)).coef.ravel()

        return apply

    def to_columns(self) -> Columns:
        return self.coef.mT

    def from_columns(self, columns: Columns) -> tuple[Self, int]:
        k, d = self.coef.shape
        return self.replace(coef=columns[..., :d, :k].mT), k

    def saved(self, name: str) -> dict[str, Values]:
        return {name: self.full}

    def loaded(self, name: str, arrays: dict[str, Values]) -> Self:
        return self.from_full(arrays[name])
