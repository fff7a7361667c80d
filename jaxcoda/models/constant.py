"""`Constant`: the predictor of parameters that read no column."""

from typing import Self

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.models.predictor import Cells, Predictor
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace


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

    def backward(self, rows: Rows, scores: Cells) -> Self:
        return self.replace(value=scores.sum(-1))

    def row_scores(self, rows: Rows, scores: Cells) -> Float[Values, "P n"]:
        return scores

    def saved(self, name: str) -> dict[str, Values]:
        return {name: self.value}

    def loaded(self, name: str, arrays: dict[str, Values]) -> Self:
        return self.replace(value=arrays[name])
