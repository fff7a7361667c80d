"""The left side of a formula: a composition or one number per row, with the parts that were on offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.columns import Columns
from jaxcoda.design.compositions import check_amounts, check_present, locate, read_amounts
from jaxcoda.design.factors import Numeric, learn_factor
from jaxcoda.design.formula import Names, Term
from jaxcoda.design.frames import as_frame, numbers
from jaxcoda.errors import DataError, in_rows, listing


@dataclass(frozen=True)
class Response:
    """The response's name, and its parts (its one name, if it is scalar)."""

    name: str
    parts: tuple[str, ...]
    compositional: bool


def describe_response(names: Names, terms: Sequence[Term]) -> Response:
    """What a left side is, before any value is read."""
    if not terms or any(len(term.factors) != 1 or term.scale != 1 for term in terms):
        raise DataError("The response is a name from `parts`, parts joined by +, or one column or expression.")
    groups = [source for source in names.sources.values() if source.kind == "composition"]
    if groups:
        if len(terms) > 1 or terms[0].factors[0] not in names.sources:
            raise DataError(f"The composition {groups[0].name!r} must stand alone on the left of the formula.")
        return Response(groups[0].name, groups[0].columns, True)
    labels = tuple(names.show(term.factors[0]) for term in terms)
    return Response(" + ".join(labels), labels, len(labels) > 1)


def read_response(
    response: Response, names: Names, terms: Sequence[Term], frame: pd.DataFrame
) -> Float[np.ndarray, "D n"]:
    """The checked amounts, not yet closed; or the scalar response as one part."""
    if len(terms) < len(response.parts):
        amounts = read_amounts(frame, response.parts)
    else:
        amounts = np.stack([_column(names, term.factors[0], frame) for term in terms])
        if not response.compositional:
            return amounts
        check_amounts(amounts, response.parts, frame.index)
    check_present(amounts, response.parts)
    return amounts


def read_available(given: Any, parts: Sequence[str], labels: pd.Index, kept: np.ndarray) -> Bool[np.ndarray, "D n"]:
    """A boolean frame with the response's columns, lined up with the `kept` rows of a table with these `labels`."""
    if isinstance(given, np.ndarray) and given.shape == (len(labels), len(parts)):
        given = pd.DataFrame(given, index=labels, columns=list(parts))
    elif np.isscalar(given) or isinstance(given, np.ndarray | list):
        raise DataError(f'`available` is "nonzero", or a boolean frame with the columns {listing(parts)}.')
    frame = as_frame(given, "available")
    if lacking := [part for part in parts if part not in frame.columns]:
        raise DataError(f"`available` has no column {listing(map(repr, lacking))}. It needs one for every part.")
    unlabeled = not isinstance(given, pd.DataFrame) and len(frame) == len(labels)
    if frame.index.equals(labels) or unlabeled:
        frame = frame[kept]
    elif frame.index.is_unique and labels[kept].isin(frame.index).all():
        frame = frame.loc[labels[kept]]
    else:
        raise DataError("`available` does not have the data's row labels. Give it the same index as the data.")
    cells = frame[list(parts)]
    if (odd := ~cells.isin([True, False]).to_numpy(bool).T).any():
        raise DataError(f"`available` must be True or False, and is not for {locate(odd, parts, labels[kept])}.")
    available = cells.to_numpy(bool, copy=True).T
    if not available.any(axis=0).all():
        raise DataError(f"No part is available {in_rows(labels[kept][~available.any(axis=0)])}. Drop those rows.")
    return available


def check_linked(available: Bool[np.ndarray, "D n"], parts: Sequence[str]) -> None:
    """Refuse parts that are never on offer beside the others: nothing then tells their shares of a whole."""
    if available.sum(axis=0).max() < 2:
        raise DataError("Every row has a single available part, which tells the fit nothing. Leave `available` out.")
    linked: Any = available[:, available.sum(axis=0).argmax()]
    while not linked.all():
        wider = available[:, available[linked].any(axis=0)].any(axis=1)
        if (wider == linked).all():
            names = np.array([repr(part) for part in parts])
            raise DataError(
                f"No row has {listing(names[~linked])} available beside {listing(names[linked])}, so nothing tells "
                "their ratios. Fit those rows apart, or correct `available`."
            )
        linked = wider


def _column(names: Names, expression: str, frame: pd.DataFrame) -> np.ndarray:
    if (source := names.sources.get(expression)) and source.kind == "column":
        return numbers(frame[source.name], " For a categorical response, make one 0/1 column for each category.")
    label, variables, reading = names.show(expression), {}, Columns()
    reading.learn(names, [expression], frame)
    for alias, source in names.used(expression).items():
        if source.kind == "total":
            variables[alias] = pd.Series(np.log(read_amounts(frame, source.columns).sum(axis=0)))
        else:
            variables[alias] = reading.read(alias, frame[source.name], source)
    factor = learn_factor(expression, label, variables, len(frame))
    if not isinstance(factor, Numeric) or factor.fields is not None:
        raise DataError(f"The response {label} must give one number for each row.")
    return factor.encode(variables, frame.index, False)[0]
