"""A model with absorbed effects, written with a column for every level."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.estimation.outcomes import at_limit
from jaxcoda.inference.algebra import part_grams
from jaxcoda.losses.outcomes import offset
from jaxcoda.models import Model
from jaxcoda.models.links import Log
from jaxcoda.models.predictor import reciprocal
from jaxcoda.runtime.parameters import Fixed
from jaxcoda.runtime.rows import Rows


class Dummies(NamedTuple):
    """The same fit on further whitened columns, which span the levels.

    Attributes:
        model: Its model, which absorbs nothing.
        rows: Its rows.
        absorbing: The model that it stands for.
        to_effects: The levels' effects, for a unit coefficient of each further column.
    """

    model: Model
    rows: Rows
    absorbing: Model
    to_effects: Float[np.ndarray, "L l"]

    @classmethod
    def of(cls, model: Model, rows: Rows) -> "Dummies":
        """The columns of `rows` are orthogonal to its factors already."""
        pairs = zip(rows.levels, model.absorbed.effects, strict=True)
        indicators = np.concatenate([codes == np.arange(len(effects))[:, None] for codes, effects in pairs]) * 1.0
        if isinstance(model.link, Log):  # rows that are fitted at a limit determine no effect, so they get no column
            limit = at_limit(eta := model.absorbed(rows)[0])
            indicators, rows = indicators * ~limit, rows.replace(offset=offset(rows) + eta * limit)
        scale = np.sqrt(reciprocal(indicators @ rows.weights))[:, None]
        values, vectors = np.linalg.eigh(part_grams(scale * indicators, rows.weights[None])[0])
        to_effects = scale * vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
        columns = to_effects.T @ indicators
        x, coef = np.concatenate([rows.x, columns]), (columns * rows.weights) @ model.absorbed(rows).T
        dense = model.dense.from_full(np.concatenate([model.dense.full, coef]))
        if dense.unidentified is not None:
            values, vectors = np.linalg.eigh(part_grams(x, rows.cell_weights))
            projectors = (vectors * (values < 1e-12)[:, None]) @ vectors.mT
            dense = dense.replace(unidentified=Fixed(projectors * (rows.y @ rows.weights)[:, None, None]))
        return cls(model.replace(dense=dense, absorbed=None), rows.replace(x=x, levels=None), model, to_effects)

    def absorbed(self, model: Model) -> Model:
        """The way back. It is linear, and the parameters may have leading axes."""
        like, k = self.absorbing.absorbed, len(self.absorbing.dense.coef)
        ends = np.cumsum([len(effects) for effects in like.effects])
        effects = np.split(self.to_effects @ model.dense.full[..., k:, :], ends[:-1], axis=-2)
        dense = self.absorbing.dense.replace(coef=model.dense.coef[..., :k, :])
        return model.replace(dense=dense, absorbed=like.replace(effects=tuple(effects)))
