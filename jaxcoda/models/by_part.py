"""`ByPart`: the predictor of columns with one value for each part."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.models.predictor import Cells, Predictor, Taken, reciprocal
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace


class PartColumns(NamedTuple):
    """By-part columns less what the other terms explain of them, divided by `scale`; and what those terms took."""

    cells: Float[np.ndarray, "q D size"]
    scale: Float[np.ndarray, " q"] | Float[np.ndarray, "q D"]
    coef: Float[np.ndarray, "q D k"]
    effects: Float[np.ndarray, "q D L"]


class ByPart(Predictor):
    """eta_j = z_j' beta.

    Attributes:
        shared: The coefficients of the first columns, which all parts share.
        each: Those of the remaining columns, one for each part.
        order: Where each of those columns stands in the formula.
    """

    shared: Float[Values, " s"]
    each: Float[Values, "e D"]
    order: Int[Values, " q"]
    source = "by_part"

    @property
    def full(self) -> Float[Values, "... q D"]:
        """Each part's coefficient of each column."""
        xp = namespace(self.shared, self.each)
        shared = xp.broadcast_to(self.shared[..., None], (*self.shared.shape, self.each.shape[-1]))
        return xp.concatenate([shared, self.each], axis=-2)

    def __call__(self, rows: Rows) -> Cells:
        full = self.full.reshape(*self.full.shape, *[1] * (rows.by_part.ndim - 2))
        coefs = namespace(full).moveaxis(full, -rows.by_part.ndim, 0)
        return sum(coef * z for coef, z in zip(coefs, rows.by_part, strict=True))

    def backward(self, rows: Rows, scores: Cells) -> Self:
        sums, s = (rows.by_part * scores).sum(-1), len(self.shared)
        return self.replace(shared=sums[:s].sum(-1), each=sums[s:])

    def row_scores(self, rows: Rows, scores: Cells) -> Float[Values, "P n"]:
        s = len(self.shared)
        each = (rows.by_part[s:] * scores).reshape(-1, scores.shape[-1])
        return np.concatenate([np.einsum("qdn,dn->qn", rows.by_part[:s], scores), each])

    def read(self, row: Float[Values, "c ..."]) -> tuple[Values, int]:
        q, D = len(self.order), self.each.shape[-1]
        return row[: q * D].reshape(q, D, *row.shape[1:])[self.order], q * D

    def restore(self, conditioning: PartColumns, taken: Taken) -> tuple[Self, Taken]:  # type: ignore[override]
        _, scale, coef, effects = conditioning
        s, scale = self.shared.shape[-1], scale.reshape(len(scale), -1)
        raw = self.replace(shared=self.shared / scale[:s, 0], each=self.each / scale[s:])
        return raw, Taken(*(np.einsum("...qd,qdk->...kd", raw.full, given) for given in (coef, effects)))

    def diagonal(self, rows: Rows, weights: Cells) -> Self:
        """What a shared column has in common across a row's parts moves no share, and is left out."""
        shared, each = rows.by_part[: len(self.shared)], rows.by_part[len(self.shared) :]
        means = (shared * weights).sum(1, keepdims=True) * reciprocal(weights.sum(0))
        return self.replace(shared=((shared - means) ** 2 * weights).sum((1, 2)), each=(each**2 * weights).sum(2))

    def saved(self, name: str) -> dict[str, Values]:
        return {name: self.full[..., np.argsort(self.order), :]}

    def loaded(self, name: str, arrays: dict[str, Values]) -> Self:
        full, s = arrays[name][..., self.order, :], len(self.shared)
        return self.replace(shared=full[..., :s, 0], each=full[..., s:, :])
