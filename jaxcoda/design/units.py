"""Refusing parts whose labels state different units."""

import functools
import re
import unicodedata
from collections.abc import Mapping

from jaxcoda.errors import DataError, listing

_RATIO = r"%|‰|pct|percent|pp[mbt]|[mμun]?(?:g|mol|eq)_?/_?(?:100_?)?[kmd]?[gl]"
_AMOUNT = r"[kmμun]?g|t|tonnes|[mμ]?l|ha|km2|m[23]|[kmgt]wh|kcal|[km]j|h|hours|min|minutes|[$€£¥]|usd|eur|gbp"
_UNIT = re.compile(rf"(?:.*[^a-z/])?(?:wt)?({_RATIO})[)\]]?|(?:.*[(\[])?({_AMOUNT})[)\]]?")
_SAME = {"pct": "%", "percent": "%", "mg/kg": "ppm", "μg/g": "ppm", "μg/kg": "ppb", "hours": "h", "minutes": "min"}


def stated_unit(text: str) -> str | None:
    """The unit in which a text ends.

    >>> stated_unit("Cu (mg/kg)"), stated_unit("coarse sand")
    ('ppm', None)
    """
    match = _UNIT.fullmatch("_".join(unicodedata.normalize("NFKC", text).casefold().split()))
    if match is None:
        return None
    unit = re.sub("^u(?=g|mol)", "μ", match[1] or match[2]).replace("_", "")
    return _SAME.get(unit, unit)


@functools.lru_cache(8)
def named_units(parts: tuple[str, ...]) -> Mapping[str, str]:
    """The unit of each part whose name ends in one. On its own, a name such as Mg or t is no unit."""
    return {name: unit for name in parts if (unit := stated_unit(f"_{name}"))}


def check_alike(units: Mapping[str, str]) -> None:
    """Refuse parts that have more than one unit among them."""
    if len(kinds := dict.fromkeys(units.values())) > 1:
        groups = (f"{listing(repr(name) for name in units if units[name] == kind)} in {kind}" for kind in kinds)
        raise DataError(
            f"The parts are in different units: {'; '.join(groups)}. Convert them all to one unit, and label them so."
        )
