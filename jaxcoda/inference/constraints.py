"""Reading linear constraints on the coefficients, as users write them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

from jaxcoda.errors import DataError, listing, unknown


def read_constraints(index: pd.MultiIndex, given: Any, terms: Mapping[str, list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Constraints in any of the forms of `Fit.wald_test`, as a matrix and its right-hand side.

    `terms` holds the columns of each formula term.
    """
    wanted = f"Each constraint needs {len(index)} finite weights, in the order of cov_params(), and one value."
    try:
        matrix, values = _read(index, given, terms)
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(wanted) from error
    if matrix.shape != (len(values), len(index)) or values.ndim > 1 or not np.isfinite(np.c_[matrix, values]).all():
        raise DataError(wanted)
    return matrix, values


def _read(index: pd.MultiIndex, given: Any, terms: Mapping[str, list[str]]) -> tuple[np.ndarray, np.ndarray]:
    values = None
    if isinstance(given, tuple) and len(given) == 2 and not isinstance(given[0], str | Mapping) and np.ndim(given[0]):
        given, values = given
    items = [given] if isinstance(given, str | Mapping | pd.Series) else given
    if isinstance(items, pd.DataFrame):
        items = [row for _, row in items.iterrows()]
    if isinstance(items, list | tuple) and items and all(isinstance(item, str) for item in items):
        matrix, values = _parse_constraints(index, ", ".join(items), terms)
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


def _parse_constraints(
    index: pd.MultiIndex, text: str, terms: Mapping[str, list[str]]
) -> tuple[np.ndarray, np.ndarray]:
    """A name is `column[part]`; or a column or a term, for which the equation holds of each of its coefficients."""
    names: dict[str, list[int]] = {}
    for i, (column, part) in enumerate(index):
        names.setdefault(column, []).append(i)
        names[f"{column}[{part}]"] = [i]
    names |= {
        term: [i for column in columns for i in names[column]] for term, columns in terms.items() if term not in names
    }
    short = spelling(text)
    used = sorted(
        (name for name in names if spelling(name) in short), key=lambda name: (-len(spelling(name)), name not in text)
    )
    aliases = {spelling(name): f"b{i}" for i, name in reversed(list(enumerate(used)))}
    pattern = "|".join(re.escape(spelling(name)) for name in used) or "(?!)"
    aliased = re.sub(rf"(?<!\w)(?:{pattern})(?!\w)", lambda match: aliases[match[0]], short)
    try:
        parsed = LinearConstraints.from_spec(aliased, [f"b{i}" for i in range(len(used))])
    except (FormulaicError, KeyError, RuntimeError, ValueError, SyntaxError):
        known = [f"{column}[{part}]" if len(names[column]) > 1 else column for column, part in index]
        raise DataError(
            f"Cannot read the constraints {text!r}. Write linear equations, such as '{known[-1]} = 0', in: "
            f"{listing(known, 12)}."
        ) from None
    blocks = []
    for weights in parsed.constraint_matrix:
        members = {used[i]: weights[i] for i in np.flatnonzero(weights)}
        sizes = {len(names[name]) for name in members}
        if len(sizes - {1}) > 1:
            raise DataError(
                f"{listing(members)} have different numbers of coefficients, so one equation cannot join them."
            )
        blocks.append(block := np.zeros((max(sizes, default=1), len(index))))
        for name, weight in members.items():
            block[np.arange(len(block)), names[name]] += weight
    return np.concatenate(blocks), np.repeat(parsed.constraint_values, list(map(len, blocks)))


def spelling(name: str) -> str:
    """A term without what differs between the ways to write it: spaces, quotes and backticks.

    >>> spelling("C(`my group`, Treatment('a'))")
    'C(mygroup,Treatment(a))'
    """
    return re.sub(r"""[\s`'"]""", "", name)
