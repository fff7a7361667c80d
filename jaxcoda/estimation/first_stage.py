"""`FirstStage`: what the errors and tests of an instrumented fit need to know of its instruments."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class FirstStage(NamedTuple):
    """m endogenous columns on K excluded instruments. E is the number of parts if they are by-part, and otherwise 1.

    Attributes:
        names: The endogenous columns.
        columns: Their positions in `Design.all_columns`.
        instruments: Less what the exogenous terms explain, and orthonormal under the rows' weights.
        coef: The endogenous columns' coefficients on those.
        residuals: What all the instruments leave of the endogenous columns.
        unit: The unit in which `coef` and `residuals` measure each column.
    """

    names: list[str]
    columns: list[int]
    instruments: Float[np.ndarray, "K E n"]
    coef: Float[np.ndarray, "m K"]
    residuals: Float[np.ndarray, "m E n"]
    unit: Float[np.ndarray, " m"]
