"""Absorbed factors, the terms after a formula's `|`. They give each row a level number, and no design column."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcoda.design.expressions import Variables
from jaxcoda.design.factors import level_numbers
from jaxcoda.design.formula import ALIAS, Names, Source
from jaxcoda.design.frames import combinations
from jaxcoda.errors import DataError

_COLUMN = re.compile(rf"(?:C\()?({ALIAS.pattern})\)?")


@dataclass(frozen=True, eq=False)
class AbsorbedFactor:
    """One absorbed factor.

    Attributes:
        label: Its name, such as `county:year`.
        aliases: The columns that it crosses.
        levels: Its levels in sorted order. They are tuples if it crosses several columns.
    """

    label: str
    aliases: tuple[str, ...]
    levels: tuple[Any, ...]

    def codes(self, variables: Variables, index: pd.Index) -> Int[np.ndarray, " n"]:
        """Each row's position among the levels."""
        return level_numbers(self.label, self._positions, *_found(self.aliases, variables), index)

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        return {level: i for i, level in enumerate(self.levels)}


def absorbed_terms(names: Names, text: str) -> list[tuple[str, ...]]:
    """The aliases that each factor crosses. They are its own, so moving a covariate never moves a row's level."""
    own = Names(names.columns, names.parts, by_part=names.by_part, part_column=names.part_column)
    crossed = []
    for term in own.terms(text, taken=names.columns):
        aliases = []
        for expression in term.factors:
            match = _COLUMN.fullmatch(expression)
            if match is None or (source := own.sources[match[1]]).kind != "column":
                raise DataError(
                    f"Cannot absorb {own.show(expression)}. After | come columns with one value for each row, and "
                    "their crossings, as in 'y ~ x | unit + county:year'. Compute anything else as a column first."
                )
            aliases.append(names.alias(Source("absorbed", source.name, source.columns)))
        crossed.append(tuple(aliases))
    if not any(crossed):
        raise DataError("No factor follows the | in the formula. Name one, as in 'y ~ x | unit', or leave the | out.")
    return [aliases for aliases in dict.fromkeys(crossed) if aliases]


def learn_absorbed(names: Names, aliases: Sequence[str], variables: Variables) -> tuple[AbsorbedFactor, np.ndarray]:
    """The factor that crosses these columns, and the rows' level numbers."""
    codes, levels = _found(aliases, variables)
    return AbsorbedFactor(":".join(map(names.show, aliases)), tuple(aliases), tuple(levels)), codes


def _found(aliases: Sequence[str], variables: Variables) -> tuple[np.ndarray, list[Any]]:
    codes, labels = combinations([variables[alias] for alias in aliases])
    columns = [label.tolist() for label in labels]
    return codes, list(zip(*columns, strict=True)) if len(columns) > 1 else columns[0]
