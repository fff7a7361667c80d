"""`Absorbed`: the predictor of factors whose levels have intercepts, without a dummy matrix."""

from typing import Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxcoda.models.predictor import Cells, Columns, Predictor, Taken
from jaxcoda.rows import Rows
from jaxcoda.special import Values, namespace


class Absorbed(Predictor):
    """An intercept for each level of each factor and each part. They are redundant, so the Hessian is singular."""

    effects: tuple[Float[Values, "L D"], ...]
    source = "levels"

    def __call__(self, rows: Rows) -> Cells:
        xp, pairs = namespace(rows.levels, *self.effects), zip(self.effects, rows.levels, strict=True)
        first, *others = (xp.take(effects, codes, -2, mode="clip") for effects, codes in pairs)
        return xp.swapaxes(sum(others, first), -1, -rows.levels.ndim)

    def backward(self, rows: Rows, scores: Cells) -> Self:
        pairs = zip(self.effects, rows.levels, strict=True)
        return self.replace(effects=tuple(level_sums(scores, codes, len(effects)) for effects, codes in pairs))

    diagonal = backward  # a dummy is its own square

    def read(self, row: Float[Values, "c ..."]) -> tuple[Values, int]:
        return row[: len(self.effects)].astype(int), len(self.effects)

    def restore(self, conditioning: object, taken: Taken) -> tuple[Self, Taken]:
        return self.from_columns(self.to_columns() - taken.effects.mT)[0], Taken()

    def to_columns(self) -> Columns:
        return namespace(*self.effects).concatenate(self.effects, -2).mT

    def from_columns(self, columns: Columns) -> tuple[Self, int]:
        ends = np.cumsum([effects.shape[-2] for effects in self.effects])
        return self.replace(effects=tuple(namespace(columns).split(columns.mT, ends, -2)[:-1])), int(ends[-1])

    def saved(self, name: str) -> dict[str, Values]:
        return {f"{name}_{i}": effects for i, effects in enumerate(self.effects)}

    def loaded(self, name: str, arrays: dict[str, Values]) -> Self:
        return self.replace(effects=tuple(arrays[key] for key in self.saved(name)))


def level_sums(cells: Cells, codes: Int[Values, " n"], levels: int) -> Float[Values, "L E"]:
    """Each equation's sum over the rows of each level."""
    if namespace(cells, codes) is np:
        return np.array([np.bincount(codes, row, levels) for row in cells]).reshape(-1, levels).T
    return jax.ops.segment_sum(cells.T, codes, levels, mode="promise_in_bounds")
