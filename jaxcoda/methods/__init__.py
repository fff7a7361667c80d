"""The table of methods: the only place that knows an estimator by its name."""

from jaxcoda.errors import unknown
from jaxcoda.methods.base import Method, Params, estimate
from jaxcoda.methods.dirichlet import ZADR, Dirichlet
from jaxcoda.methods.divergences import JS, KL, TV, Chi2, FDivergence, Hellinger
from jaxcoda.methods.least_squares import LogRatio, Scalar

METHODS: dict[str, Method] = {
    method.name: method for method in (KL(), JS(), Hellinger(), Chi2(), TV(), LogRatio(), Dirichlet(), ZADR())
}


def find_method(method: str | Method | None) -> Method:
    """The record for a name; a record itself; or KL for `None`."""
    if isinstance(method, Method):
        return method
    name = "kl" if method is None else str(method).strip().lower()
    if name not in METHODS:
        raise unknown("method", method, METHODS)
    return METHODS[name]


__all__ = [
    "METHODS",
    "ZADR",
    "Dirichlet",
    "FDivergence",
    "LogRatio",
    "Method",
    "Params",
    "Scalar",
    "estimate",
    "find_method",
]
