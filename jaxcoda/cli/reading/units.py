"""Refusing parts that the file shows to be in different units."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.cli.reading.request import loose, tidy
from jaxcoda.errors import DataError, listing

_RATIO = r"%|‰|pct|percent|pp[mbt]|[mμun]?(?:g|mol|eq)_?/_?(?:100_?)?[kmd]?[gl]"
_AMOUNT = r"[kmμun]?g|t|tonnes|[mμ]?l|ha|km2|m[23]|[kmgt]wh|kcal|[km]j|h|hours|min|minutes|[$€£¥]|usd|eur|gbp"
_UNIT = re.compile(rf"(?:.*[^a-z/])?(?:wt)?({_RATIO})[)\]]?|(?:.*[(\[])?({_AMOUNT})[)\]]?")
_SAME = {"pct": "%", "percent": "%", "mg/kg": "ppm", "μg/g": "ppm", "μg/kg": "ppb", "hours": "h", "minutes": "min"}


def check_stated(parts: Sequence[str], header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Refuse parts whose names, or whose cells in the `rows` of headings, end in different units."""
    stated, positions = {}, {name: i for i, name in enumerate(header)}
    for name in parts:
        cells = [loose(tidy(row[positions[name]])) for row in rows if positions[name] < len(row)]
        # On its own, a name such as Mg or t is no unit.
        texts = [f"_{loose(name)}", *(cell for cell in cells if cell != loose(name))]
        for match in filter(None, map(_UNIT.fullmatch, texts)):
            unit = re.sub("^u(?=g|mol)", "μ", match[1] or match[2]).replace("_", "")
            stated[name] = _SAME.get(unit, unit)
    _check_alike(stated)


def check_signs(parts: pd.DataFrame, signs: Mapping[str, str]) -> None:
    """Refuse parts whose numbers carry different signs. Some may lack their %, if the rows add up to 100."""
    stated = {name: signs[name] for name in parts if signs.get(name)}
    _check_alike(stated)
    if "%" in stated.values() and not np.allclose(parts.dropna().to_numpy(float).sum(axis=1), 100, atol=2):
        _check_alike({name: stated.get(name, "plain numbers") for name in parts})


def _check_alike(units: Mapping[str, str]) -> None:
    if len(kinds := dict.fromkeys(units.values())) > 1:
        groups = (f"{listing(repr(name) for name in units if units[name] == kind)} in {kind}" for kind in kinds)
        raise DataError(f"The parts are in different units: {'; '.join(groups)}. Convert them all to one unit.")
