"""Leaving out the rows that have a blank or no weight, and saying so."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.frames import numbers
from jaxcoda.errors import ConvergenceError, DataError, in_rows, listing, warn

_REMEDY = (
    "If a blank marks a part that was not on offer, say so with available='nonblank'; if it is a zero, fill it in."
)


def keep_rows(
    used: pd.DataFrame,
    blank: Bool[np.ndarray, "columns given"],
    weights: str | None,
    remedy: str = _REMEDY,
    occurs: Bool[np.ndarray, " given"] | bool = True,
    listed: str = "; see `fit.dropped`",
    parts: Sequence[str] = (),
) -> tuple[Bool[np.ndarray, " given"], Float[np.ndarray, " n"], str]:
    """The rows to fit, their weights scaled to sum to 1, and a sentence on the blanks if they took most rows.

    The warning has the `remedy` too, where a row has only some of the response's `parts`.
    """
    missing = np.asarray(blank.any(axis=0))
    kept = ~missing & occurs
    w = np.ones(kept.sum())
    if weights is not None:
        column = used[weights][kept]
        if ((w := numbers(column)) < 0).any():
            raise DataError(
                f"The weights {weights!r} are negative {in_rows(column.index[w < 0])}. Use 0 to drop a row."
            )
        kept[kept] = w > 0
        w = w[w > 0]
    names = listing(map(repr, used.columns[blank.any(axis=1)])) if missing.any() else ""
    dropped = f"{missing.sum():,} of {len(used):,} rows for missing values in {names}"
    if not kept.any():
        if len(used) and missing.all():
            raise DataError(f"There are no rows to fit: each has a missing value in {names}. {remedy}")
        cause = f"every weight in {weights!r} is 0" if np.any(~missing & occurs) else "every frequency is 0"
        raise DataError(f"There are no rows to fit{f': {cause}' if len(used) else ''}.")
    if names:
        own = blank[used.columns.isin(parts)]
        warn(f"Dropped {dropped}{listed}." + f" {remedy}" * bool(np.any(own.any(axis=0) & ~own.all(axis=0))))
    w = w / w.max()
    return kept, w / w.sum(), f"This came after dropping {dropped}. {remedy}" if 2 * missing.sum() > len(used) else ""


@contextlib.contextmanager
def naming_blanks(blanks: str) -> Iterator[None]:
    """End the message of any error in the block with `Sample.blanks`, since the rows lost are its likely cause."""
    try:
        yield
    except (DataError, ConvergenceError) as error:
        if blanks not in str(error):
            error.args = (f"{error} {blanks}",)
        raise
