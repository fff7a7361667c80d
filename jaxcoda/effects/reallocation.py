"""Moving an amount between the parts of a covariate composition, as in the study of time use."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxcoda.design.compositions import locate
from jaxcoda.effects.averages import stacked
from jaxcoda.effects.changes import change, design_rows
from jaxcoda.effects.rows import Request
from jaxcoda.effects.variables import Variable, check_numbers
from jaxcoda.errors import DataError, in_rows


def reallocate(request: Request, variable: Variable, amount: Any, source: Any, target: Any) -> pd.DataFrame:
    """A side that is `None` is all the other parts, which give or gain in proportion to their sizes."""
    if not variable.compositional:
        raise DataError(f"{variable.name!r} is not a composition, so it has no parts to move between. Use `scenario`.")
    request.require_testable(variable)
    amounts, rows, slots = check_numbers("amount", amount), request.rows, variable.row_map.slots
    givers, takers = _sides(variable, source, target)
    _check_enough(request, variable, givers, max(amounts))
    _check_enough(request, variable, takers, -min(amounts))
    values = variable.values(rows)
    gains, losses = (values * side / (values @ side)[:, None] for side in (takers, givers))
    member = np.equal.outer(np.array(variable.columns, object), slots.names)
    start, shift, before = slots.read(rows.variables, rows.frame.index), (gains - losses) @ member, rows.matrix()
    move, results = variable.move(np.ones(len(variable.columns)), True), []
    for size in amounts:
        moved = slots.write(
            rows.variables, move.with_totals(start, start + size * shift), move.marked, rows.frame.index
        )
        results.append(change(request, design_rows(rows, moved), before))
    labels = {"amount": np.array(amounts)[:, None]} if np.ndim(amount) else {}
    return request.table(labels | {"part": request.parts}, stacked(results, 1))


def _sides(variable: Variable, source: Any, target: Any) -> tuple[Bool[np.ndarray, " D"], Bool[np.ndarray, " D"]]:
    if source is None and target is None:
        raise DataError(f"Name a part of {variable.name!r} as `source`, as `target`, or one as each.")
    marks = np.eye(len(variable.columns), dtype=bool)
    givers = ~marks[variable.part(target)] if source is None else marks[variable.part(source)]
    takers = ~givers if target is None else marks[variable.part(target)]
    if (givers & takers).any():
        raise DataError(f"`source` and `target` are both {source!r}. Name two different parts.")
    return givers, takers


def _check_enough(request: Request, variable: Variable, givers: np.ndarray, amount: float) -> None:
    stock, index = variable.values(request.rows) @ givers, request.rows.frame.index
    if (short := stock <= amount).any():
        one = locate(short[None], [variable.columns[givers.argmax()]], index)
        raise DataError(
            f"There is too little to give up {amount:g} and keep a positive amount: "
            f"{one if givers.sum() == 1 else f'the other parts {in_rows(index[short])}'}. The amount is in the data's "
            f'own units: keep it below {stock.min():g}, leave those rows out of `at`, or use at="center".'
        )
