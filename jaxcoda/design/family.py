"""Choosing the loss and the link from the arguments of a fit."""

from typing import Any

from jaxcoda.design.nests import nest
from jaxcoda.design.response import Response
from jaxcoda.errors import DataError
from jaxcoda.methods import Method as Family
from jaxcoda.methods import Scalar, find_method


def choose_family(method: Any, response: Response, available: Any, nests: Any) -> Family:
    if not response.compositional:
        if method is not None or available is not None or nests is not None:
            raise DataError(
                f"{response.name!r} is one number per row, which is fitted by least squares: a choice of method, "
                f"`available` and `nests` need a composition. For a rate or a 0/1 outcome, write '{response.name} + "
                f"I(1 - {response.name})'."
            )
        return Scalar()
    record = find_method(method)
    if available is not None and not record.allows_available:
        raise DataError(f"Method {record.name!r} takes no `available`. Use a divergence such as 'kl', or 'dirichlet'.")
    return record if nests is None else nest(record, nests, response.parts)
