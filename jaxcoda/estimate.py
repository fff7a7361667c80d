"""`Estimate`: the plain record of a fit, which effects, tables and plots read."""

from dataclasses import dataclass
from typing import Any

from jaxcoda.design.specification import Sample, Specification


@dataclass(frozen=True, eq=False)
class Estimate:
    """A specification with its parameters and their covariance.

    Attributes:
        spec: The model, and how it reads any rows.
        sample: The rows fitted.
        model: An equinox module that maps `(design row, available)` to log shares, or to a scalar response's mean.
        covariance: The sampling variation of the parameters, or `None` if the fit has no errors.
    """

    spec: Specification
    sample: Sample
    model: Any
    covariance: Any
