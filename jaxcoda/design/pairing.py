"""Pairing the columns that `by_part` names in a wide table with the response's parts."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.compositions import part_name
from jaxcoda.design.formula import Source
from jaxcoda.design.response import Response
from jaxcoda.errors import DataError, listing, unknown

Entry = str | dict[str, str | None] | list[str | None]
"""One variable's columns: a pattern, a mapping from part to column, or a list."""


def with_unchosen(response: Response, given: Any, columns: Sequence[str]) -> Response:
    """A chosen part, with the alternatives that nobody chose: any that a mapping names, or all other entries do."""
    if not response.one_hot or not isinstance(given, Mapping):
        return response
    mapped: set[str] = set()
    matched = []
    for name, entry in _entries(given).items():
        named = _by_name(name, entry, response.parts, columns).keys()
        if isinstance(entry, dict):
            mapped |= named
        else:
            matched.append(set(named) if named >= set(response.parts) else set())
    unchosen = mapped.union(set.intersection(*matched or [set()])).difference(response.parts)
    return dataclasses.replace(response, parts=(*response.parts, *sorted(unchosen)))


def wide_sources(given: Any, response: Response, columns: Sequence[str]) -> dict[str, Source]:
    """The variables that `by_part` declares, each with its columns in the order of the parts."""
    sources, known, parts = {}, {None, *columns}, response.parts
    for name, entry in _entries(given).items():
        named = _by_name(name, entry, parts, columns)
        found, lacking = tuple(map(named.get, parts)), [repr(part) for part in parts if part not in named]
        if isinstance(entry, dict):
            for part in named.keys() - set(parts):
                raise unknown(f"part in by_part[{name!r}]", part, parts)
        elif isinstance(entry, str) and lacking:
            raise DataError(
                f"The pattern {entry!r} has no column for part {listing(lacking)}: it matches "
                f"{listing(named.values()) or 'nothing'}. Give by_part[{name!r}] a mapping from part to column, which "
                "may leave parts out."
            )
        elif isinstance(entry, list) and (lacking or len(entry) != len(parts)):
            found = _by_position(name, entry, response)
        if not any(found):
            raise DataError(f"by_part[{name!r}] names no column. Give it one for at least one of {listing(parts)}.")
        for column in set(found) - known:
            raise unknown(f"column (in by_part[{name!r}])", column, columns)
        sources[name] = Source("by_part", name, found, parts)
    return sources


def _entries(given: Any) -> dict[str, Entry]:
    if not isinstance(given, Mapping) or not all(isinstance(k, str) and np.iterable(v) for k, v in given.items()):
        raise DataError(
            "In a wide table, `by_part` maps each variable's name to its columns: by_part={'price': 'price_*'}. For a "
            "table with a line for each row and part, add long=Long(row=..., part=...)."
        )

    def plain(entry: Iterable[Any]) -> Entry:
        if isinstance(entry, Mapping | pd.Series):
            return {part_name(part): None if column is None else str(column) for part, column in entry.items()}
        return entry if isinstance(entry, str) else [None if column is None else str(column) for column in entry]

    return {name: plain(entry) for name, entry in given.items()}


def _by_name(name: str, entry: Entry, parts: Sequence[str], columns: Sequence[str]) -> Mapping[str, str | None]:
    """The column of each part that an entry names, whether or not it is among `parts`.

    A column's own text is that at a pattern's wildcard, or what the columns of a list do not share. It is a part's
    name, less any start and end that all the parts share.
    """
    if isinstance(entry, dict):
        return entry
    if isinstance(entry, str):
        if entry.count("*") != 1:
            raise DataError(f"by_part[{name!r}] is a list, a mapping, or a pattern with one *, not {entry!r}.")
        start, end = entry.split("*")
    else:
        columns = list(filter(None, entry))
        start = _shared_start(columns)
        end = _shared_end([column.removeprefix(start) for column in columns])
    wildcard = re.compile(f"{re.escape(start)}(.*){re.escape(end)}", re.DOTALL)
    by_text = {match[1]: column for column in columns if (match := wildcard.fullmatch(column))}
    start, end = _shared_start(parts), _shared_end(parts)
    cuts = sorted(itertools.product(range(len(start) + 1), range(len(end) + 1)), key=sum)
    readings = ({start[:a] + text + end[len(end) - b :]: column for text, column in by_text.items()} for a, b in cuts)
    return max(readings, key=lambda named: len(named.keys() & parts))


def _shared_start(names: Sequence[str]) -> str:
    agreed = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in agreed)


def _shared_end(names: Sequence[str]) -> str:
    return _shared_start([name[::-1] for name in names])[::-1]


def _by_position(name: str, columns: list[str | None], response: Response) -> tuple[str | None, ...]:
    """A list in the response's order, if the user chose that order and no column's name speaks against it."""
    parts, remedy = response.parts, "Give a mapping from part to column, which may leave parts out."
    if response.one_hot:
        raise DataError(
            f"The names in by_part[{name!r}] do not say which of {listing(parts)} each column belongs to, and the "
            f"values of {response.name!r} have no order to go by. {remedy}"
        )
    if len(columns) != len(parts):
        raise DataError(f"by_part[{name!r}] needs a column for each of the {len(parts):,} parts. {remedy}")
    shared = set.intersection(*map(_words, parts))
    own = [_words(part) - shared for part in parts]
    for column in filter(None, columns):
        held = _words(column)
        named = [j for j, words in enumerate(own) if words and words <= held]
        if named and all(columns[j] != column for j in named):
            raise DataError(
                f"In by_part[{name!r}], {column!r} stands in the place of {parts[columns.index(column)]!r}, but is "
                f"named for {parts[named[0]]!r}. {remedy}"
            )
    return tuple(columns)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))
