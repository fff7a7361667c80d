"""Finding a variable whose own term the levels of factors have taken, as a unit's take that of its traits."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcoda.design.blocks import Block
from jaxcoda.design.formula import Source
from jaxcoda.design.frames import combinations, is_number
from jaxcoda.design.points import Points
from jaxcoda.errors import listing
from jaxcoda.models.absorbed import is_nested


def taken_by(
    source: Source, blocks: list[tuple[Block, bool]], rows: Points, sets: Int[np.ndarray, " n"] | None
) -> str | None:
    """What has taken it, if anything has. The arguments are a `Variable`'s, with the rows fitted."""
    design, frame = rows.design, rows.frame
    own = [block.factors[0][0] for block, alone in blocks if alone]
    if any(expression in design.names.sources for expression in own) or (own and len(design.absorbed) < 2):
        return None  # the fit would have been refused
    absorbed = [(factor.label, factor.codes(rows.variables, frame.index)) for factor in design.absorbed]
    if not own:
        factors = [*absorbed, *design.main_factors(frame), *([] if sets is None else [("its strata", sets)])]
        if source.kind == "by_part":
            alias = next(alias for alias, same in design.names.sources.items() if same == source)
            columns = [pd.factorize(cells)[0] for cells in rows.variables[alias]]
            factors = [("the parts", np.zeros(len(frame), int))] * ("Intercept" in design.terms) + factors
        else:
            columns = [combinations([frame[name] for name in source.columns])[0]]
        for label, codes in factors:
            if all(is_nested(codes[seen], values[seen]) for values in columns if (seen := values >= 0).any()):
                return label
    if len(absorbed) > 1 and source.kind == "column" and is_number(column := frame[source.name]):
        values = column.to_numpy(float)  # as an age is its year less its cohort
        left = design.factors_of(np.array([codes for _, codes in absorbed], np.int32)).demean(
            values[None], rows.weights
        )[0]
        if np.abs(left).max() <= 1e-8 * np.ptp(values):
            return listing(label for label, _ in absorbed)
    return None
