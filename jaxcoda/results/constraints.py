"""Reading linear constraints on the coefficients, as users write them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

from jaxcoda.errors import DataError, listing, unknown


def read_constraints(index: pd.MultiIndex, given: Any, compositional: bool) -> tuple[np.ndarray, np.ndarray]:
    """Constraints in any of the forms of `Fit.wald_test`, as a matrix and its right-hand side."""
    wanted = f"Each constraint needs {len(index)} finite weights, in the order of cov_params(), and one value."
    try:
        matrix, values = _read(index, given, compositional)
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(wanted) from error
    if matrix.shape != (len(values), len(index)) or values.ndim > 1 or not np.isfinite(np.c_[matrix, values]).all():
        raise DataError(wanted)
    return matrix, values


def _read(index: pd.MultiIndex, given: Any, compositional: bool) -> tuple[np.ndarray, np.ndarray]:
    values = None
    if isinstance(given, tuple) and len(given) == 2 and not isinstance(given[0], str | Mapping) and np.ndim(given[0]):
        given, values = given
    items = [given] if isinstance(given, str | Mapping | pd.Series) else given
    if isinstance(items, pd.DataFrame):
        items = [row for _, row in items.iterrows()]
    if isinstance(items, list | tuple) and items and all(isinstance(item, str) for item in items):
        matrix, values = _parse_constraints(index, ", ".join(items), compositional)
    elif isinstance(items, list | tuple) and items and all(isinstance(item, Mapping | pd.Series) for item in items):
        matrix = np.zeros((len(items), len(index)))
        for row, item in zip(matrix, items, strict=True):
            for key, weight in item.items():
                if key not in index:
                    raise unknown("coefficient", key, index)
                row[index.get_loc(key)] = weight
    else:
        matrix = np.atleast_2d(np.asarray(items, float))
    return matrix, np.zeros(len(matrix)) if values is None else np.atleast_1d(np.asarray(values, float))


def _parse_constraints(index: pd.MultiIndex, text: str, compositional: bool) -> tuple[np.ndarray, np.ndarray]:
    names = {f"{term}[{part}]" if compositional else term: f"b{i}" for i, (term, part) in enumerate(index)}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    aliased = re.sub(rf"(?<!\w)(?:{pattern})(?!\w)", lambda match: names[match[0]], text)
    try:
        parsed = LinearConstraints.from_spec(aliased, [f"b{i}" for i in range(len(index))])
    except (FormulaicError, KeyError, RuntimeError, ValueError, SyntaxError):
        raise DataError(
            f"Cannot read the constraints {text!r}. Write linear equations, such as '{next(reversed(names))} = 0', "
            f"in: {listing(names, 12)}."
        ) from None
    return parsed.constraint_matrix, parsed.constraint_values
