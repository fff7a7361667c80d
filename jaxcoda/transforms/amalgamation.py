"""Summing the parts of a table into fewer."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.compositions import check_whole, locate, resolve_parts
from jaxcoda.design.frames import as_frame, as_names, missing_rows, numbers, select
from jaxcoda.errors import DataError, listing


def amalgamate(frame: Any, groups: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Replace each group of columns by its sum, where its first column stood. Other columns stay.

    A sum with a missing cell is missing.

    >>> amalgamate(pd.DataFrame({"a": [1], "b": [2], "c": [4]}), {"ac": ["a", "c"]}).loc[0].to_dict()
    {'ac': 5.0, 'b': 2.0}
    """
    table = as_frame(frame, "frame")
    if not isinstance(groups, Mapping):
        raise DataError("`groups` maps each sum's name to its columns: {'mud': ['silt', 'clay']}.")
    members = {name: as_names(given, f"Group {name!r}") for name, given in groups.items()}
    merged = pd.Index([column for columns in members.values() for column in columns])
    if merged.has_duplicates or not all(members.values()):
        raise DataError(
            "Each group needs a column, and each column one group; check "
            f"{listing(merged[merged.duplicated()]) or 'the empty one'}."
        )
    if clash := [repr(name) for name in members if name in table.columns and name not in merged]:
        raise DataError(
            f"The table already has a column {listing(clash)}. Name the sum otherwise, or add that column to it."
        )
    result = table.copy(deep=False)
    for columns in members.values():
        amounts = _amounts(table, columns)
        check_whole(amounts[:, ~np.isnan(amounts[0])], columns)
        result[columns[0]] = amounts.sum(axis=0)
    firsts = {columns[0]: name for name, columns in members.items()}
    return result.drop(columns=merged.difference(list(firsts))).rename(columns=firsts)


def pool_rare(frame: Any, parts: Sequence[str] | str, prevalence: float = 0.1, name: str = "rare") -> pd.DataFrame:
    """Amalgamate, as `name`, the parts that are above 0 in less than the fraction `prevalence` of the rows.

    `parts` is a list of columns or a pattern. Rows with a missing part are not counted. If no part is rare, the table
    comes back as it was.

    >>> pool_rare(pd.DataFrame({"a": [5, 6], "b": [1, 0], "c": [0, 2]}), "*", prevalence=1).to_dict("list")
    {'a': [5, 6], 'rare': [1.0, 2.0]}
    """
    table = as_frame(frame, "frame")
    if not (isinstance(prevalence, Real) and 0 <= float(prevalence) <= 1):
        raise DataError(f"`prevalence` is a fraction of the rows, from 0 to 1; not {prevalence!r}.")
    columns = resolve_parts("parts", parts if isinstance(parts, str) else as_names(parts, "`parts`"), table.columns)
    amounts = _amounts(table, columns)
    present = (amounts > 0).sum(axis=1) / max(np.isfinite(amounts[0]).sum(), 1)
    rare = [column for column, fraction in zip(columns, present, strict=True) if fraction < prevalence]
    if len(rare) == len(columns):
        raise DataError(
            f"Every part is rare: the most common is in {present.max():.3g} of the rows. Lower `prevalence`."
        )
    return amalgamate(table, {name: rare} if rare else {})


def _amounts(table: pd.DataFrame, columns: Sequence[str]) -> Float[np.ndarray, "D n"]:
    """The checked amounts of some parts; NaN in a row that lacks one of them."""
    group = select(table, columns)
    amounts, complete = np.full(group.shape[::-1], np.nan), ~missing_rows(group)
    amounts[:, complete] = [numbers(column) for _, column in group[complete].items()]
    if (negative := amounts < 0).any():
        raise DataError(f"Parts cannot be negative: {locate(negative, columns, table.index)}. Correct those cells.")
    return amounts
