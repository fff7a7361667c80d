"""The effects of absorbed factors, as tables."""

import numpy as np
import pandas as pd

from jaxcoda.estimation.estimate import Estimate
from jaxcoda.special import centered


def absorbed(estimate: Estimate) -> dict[str, pd.DataFrame]:
    """Each factor's levels x parts, in clr space. The first factor holds the mean of the others."""
    model, spec = estimate.model, estimate.spec
    if model.absorbed is None:
        return {}
    first, *rest = model.absorbed.effects
    free = [np.ones(a.shape, bool) for a in (first, *rest)] if model.pins is None else [~a for a in model.pins.absorbed]
    moved = [centered(a, own) for a, own in zip(rest, free[1:], strict=True)]
    first = first + sum((a * own).sum(axis=0) / own.sum(axis=0) for a, own in zip(rest, free[1:], strict=True))
    tables = {}
    for factor, effects, own in zip(spec.design.absorbed, (first, *moved), free, strict=True):
        effects = np.where(own, centered(effects, own, 1), -np.inf) if spec.response.compositional else effects
        index = pd.Index(factor.levels, name=factor.label, tupleize_cols=False)
        tables[factor.label] = pd.DataFrame(effects, index, pd.Index(spec.response.parts, name="part"), copy=True)
    return tables
