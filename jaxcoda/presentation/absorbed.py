"""The effects of absorbed factors, as tables."""

import numpy as np
import pandas as pd

from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.outcomes import at_limit
from jaxcoda.special import centered


def absorbed(estimate: Estimate) -> dict[str, pd.DataFrame]:
    """Each factor's levels x parts, in clr space. The first factor holds the mean of the others."""
    model, spec = estimate.model, estimate.spec
    if model.absorbed is None:
        return {}
    first, *rest = model.absorbed.effects
    free = [np.ones(a.shape, bool) for a in (first, *rest)] if model.pins is None else [~a for a in model.pins.absorbed]
    if spec.family.outcome is not None:
        free = [~at_limit(a) for a in (first, *rest)]
    moved = [centered(a, own) for a, own in zip(rest, free[1:], strict=True)]
    first = first + sum((a * own).sum(axis=0) / own.sum(axis=0) for a, own in zip(rest, free[1:], strict=True))
    tables = {}
    each = zip(spec.design.absorbed, (first, *moved), free, model.absorbed.effects, strict=True)
    for factor, effects, own, raw in each:
        effects = np.where(own, centered(effects, own, 1), -np.inf) if spec.response.compositional else effects
        if spec.family.outcome is not None:
            effects = np.where(own, effects, np.copysign(np.inf, raw))
        index = pd.Index(factor.levels, name=factor.label, tupleize_cols=False)
        tables[factor.label] = pd.DataFrame(effects, index, pd.Index(spec.response.parts, name="part"), copy=True)
    return tables
