"""Checking that each composition of a model is a whole: parts in one unit, none of which holds others."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.compositions import check_present, check_whole, read_amounts
from jaxcoda.design.formula import Names
from jaxcoda.design.outline import Outline
from jaxcoda.design.response import Response
from jaxcoda.design.subtotals import check_disjoint
from jaxcoda.design.units import check_alike, named_units

_AS_IT_IS = " If it is a separate part all the same, write I() around it, or around the name on the left side."


def check_response(model: Outline, y: Float[np.ndarray, "D n"]) -> None:
    """Check the response's amounts `y`, but for what the formula computes or has in `I()`."""
    response, bare = model.response, [term.factors[0] in model.outcome.sources for term in model.left]
    if response.compositional and not response.one_hot and any(bare):
        parts = response.parts
        if not all(bare):
            y, parts = y[bare], tuple(part for part, plain in zip(parts, bare, strict=True) if plain)
        if model.long is None:
            check_whole(y, parts, _AS_IT_IS)
        else:  # one column has one unit, and the outside good is no part of the table
            inside = len(parts) - model.long.outside
            check_disjoint(y[:inside], parts[:inside], _AS_IT_IS)


def compositions(response: Response, *sides: Names) -> dict[str, tuple[str, ...]]:
    """The columns of each composition that a model reads as one."""
    sources = (source for names in sides for source in names.sources.values())
    found = {source.name: source.columns for source in sources if source.kind == "composition"}
    return found | ({response.name: response.columns} if response.columns else {})


def read_compositions(model: Outline, frame: pd.DataFrame) -> dict[str, Float[np.ndarray, "D n"]]:
    """The checked amounts of each covariate composition. The other covariates of several columns are checked too."""
    found = {}
    for source in (*model.covariates.sources.values(), *model.nuisance.sources.values()):
        if source.kind in ("composition", "total"):
            amounts = read_amounts(frame, source.columns)
            check_whole(amounts, source.columns)
            if source.kind == "composition":
                check_present(amounts, source.columns)
                found[source.name] = amounts
        elif source.kind == "by_part" and model.long is None:
            check_alike(named_units(tuple(source.needed)))
    return found
