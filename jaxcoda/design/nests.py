"""A user's nests, checked against the response's parts."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxcoda.design.frames import as_names
from jaxcoda.errors import DataError, listing, unknown


@dataclass(frozen=True)
class Nests:
    """The nests of a nested logit, with options.

    Attributes:
        groups: Each nest's name with its parts. Every part is in exactly one nest.
        between: The right-hand side for the choice between nests. By default it is the fit's own.
        sequential: Use Bechtel's two-step least squares (method "logratio") in place of joint maximum likelihood.
    """

    groups: Mapping[str, Sequence[str]]
    between: str | None = None
    sequential: bool = False


def nest_positions(nests: Any, parts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The positions of each nest's parts, if the nests partition `parts`."""
    groups = nests.groups if isinstance(nests, Nests) else nests
    if not isinstance(groups, Mapping):
        raise DataError("`nests` maps each nest's name to its parts: {'major': ['a', 'b'], 'minor': ['c', 'd']}.")
    groups = {str(name): as_names(given, f"Nest {name!r}") for name, given in groups.items()}
    counts = collections.Counter(part for members in groups.values() for part in members)
    for part in counts:
        if part not in parts:
            raise unknown("part in `nests`", part, parts)
    if empty := [repr(name) for name, members in groups.items() if not members]:
        raise DataError(f"Nest {listing(empty)} has no parts. Leave it out.")
    if odd := [f"{part!r} is in {counts[part] or 'none'}" for part in parts if counts[part] != 1]:
        raise DataError(f"Every part must be in exactly one nest, but {listing(odd)}. A nest may have a single part.")
    return {name: tuple(map(list(parts).index, members)) for name, members in groups.items()}
