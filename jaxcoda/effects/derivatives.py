"""Elasticities and marginal effects: `jax.jacfwd` of the fitted map, through every term that a variable enters."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design.points import points
from jaxcoda.design.tracing import RowMap
from jaxcoda.errors import unknown
from jaxcoda.inference.delta import evaluate

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit


class Slopes(eqx.Module):
    """The derivative of the model's output in the logs of some columns, for one row of (inputs, available)."""

    row_map: RowMap
    columns: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, model: Any, row: tuple[Any, Any]) -> Float[Array, "D m"]:
        def output(step: Array) -> Array:
            return model(self.row_map(row[0], dict(zip(self.columns, step, strict=True))), row[1])

        return jax.jacfwd(output)(jnp.zeros(len(self.columns)))


def elasticities(fit: "Fit", variable: str, kind: str | None, at: Any) -> pd.DataFrame:
    problem = fit._problem
    sources = {source.name: source for source in problem.design.names.sources.values() if source.kind != "total"}
    if variable not in sources:
        raise unknown("variable", variable, sources)
    row_map, where = RowMap.of(problem.design, points(problem).variables), points(problem, at, weighted=True)
    inputs = row_map.inputs(problem.design, where.variables, where.frame.index), where.available
    columns, parts = sources[variable].columns, problem.response.parts
    values = evaluate(Slopes(row_map, columns), fit.model, inputs, fit._spread, weights=where.weights)
    names = {"part": np.repeat(parts, len(columns)), "term": list(columns) * len(parts)}
    return pd.DataFrame(names | {name: array.ravel() for name, array in values._asdict().items()})
