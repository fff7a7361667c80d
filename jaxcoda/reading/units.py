"""Refusing parts that the file shows to be in different units."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.units import check_alike, named_units, stated_unit
from jaxcoda.reading.request import loose, tidy


def check_stated(parts: Sequence[str], header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Refuse parts whose names, or whose cells in the `rows` of headings, end in different units."""
    stated, positions = dict(named_units(tuple(parts))), {name: i for i, name in enumerate(header)}
    for name in parts:
        cells = [tidy(row[positions[name]]) for row in rows if positions[name] < len(row)]
        for unit in filter(None, (stated_unit(cell) for cell in cells if loose(cell) != loose(name))):
            stated[name] = unit
    check_alike(stated)


def check_signs(parts: pd.DataFrame, signs: Mapping[str, str]) -> None:
    """Refuse parts whose numbers carry different signs. Some may lack their %, if the rows add up to 100."""
    stated = {name: signs[name] for name in parts if signs.get(name)}
    check_alike(stated)
    if "%" in stated.values() and not np.allclose(parts.dropna().to_numpy(float).sum(axis=1), 100, atol=2):
        check_alike({name: stated.get(name, "plain numbers") for name in parts})
