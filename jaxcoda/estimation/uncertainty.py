"""`Uncertainty`: what an estimate holds of its errors. `inference` fills it in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.models import Model

Mix = Callable[[np.ndarray], np.ndarray]
"""A linear function of the parts, which lie on the last axis."""


class Solved(NamedTuple):
    """A setup, and the model at which its solve ended."""

    setup: Setup
    model: Model


class Resampling(NamedTuple):
    """How a bootstrap is drawn."""

    replicates: int = 1000
    seed: int = 0
    kind: str = "weights"


@dataclass(frozen=True, eq=False, kw_only=True)
class Uncertainty:
    """This base class serves an estimate that has no errors.

    Attributes:
        vcov: The kind of errors.
        missing: The reason why there are none, or `None` if there are.
        resampling: How the bootstrap is drawn, if `vcov` is that.
    """

    vcov: str | NeweyWest = "none"
    missing: str | None = None
    resampling: Resampling = Resampling()  # noqa: RUF009

    @property
    def covariance(self) -> Covariance | None:
        return None

    @property
    def draws(self) -> Float[np.ndarray, "B P"]:
        """The bootstrap's parameter vectors; NaN for a replicate that failed."""
        raise DataError(self.missing)

    @property
    def solved(self) -> Solved:
        raise DataError(self.missing)

    def each_part(self, mix: Mix) -> Errors | None:
        """The errors of all the row-level coefficients, as columns x mixed parts, if there is a short way to them."""
        return None


UNCONVERGED = Uncertainty(missing="This fit did not converge, so it has no standard errors.")
PENALIZED = Uncertainty(
    missing="A penalized fit has no standard errors: its shrinkage and selection bias them, and intervals would not "
    "cover."
)
