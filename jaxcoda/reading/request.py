"""What a command needs from a file, and how the names that the user typed are found among its headers."""

import fnmatch
import functools
import itertools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxcoda.errors import DataError, listing, unknown

DECIMAL_MARKS = {"point": ".", "comma": ","}
_INVISIBLE = dict.fromkeys([0xAD, 0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF])
_TOKEN = re.compile(
    r"""(?P<factor>\bC\(\s*)?(?:`(?P<ticked>[^`]+)`|\bQ\(\s*(?P<mark>["'])(?P<quoted>.*?)(?P=mark)\s*\)"""
    r"""|"[^"]*"|'[^']*'|(?<![\w.])(?P<words>[^\W\d][\w.]*(?: +\w[\w.]*)*))(?=(?P<next>\s*(?:[(),]|=(?!=)))?)"""
)


def tidy(cell: Any) -> str:
    """A label without stray spaces, line breaks or invisible characters."""
    if not isinstance(cell, str):
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return " ".join((cell if cell.isascii() else unicodedata.normalize("NFC", cell.translate(_INVISIBLE))).split())


def loose(name: Any) -> str:
    """What two spellings of one header have in common.

    >>> loose(" Water  Depth") == loose("water_depth")
    True
    """
    return unicodedata.normalize("NFKC", tidy(name)).casefold().replace(" ", "_")


def range_ends(pattern: str) -> list[str]:
    """The first and last column of a range such as `Na:Zn`, or nothing for a glob."""
    return [] if re.search(r"[*?\[]", pattern) or pattern.count(":") != 1 else list(map(tidy, pattern.split(":")))


def matching(pattern: str, header: Sequence[str]) -> list[str]:
    """The columns that a glob matches as spelled, or that a range spans."""
    if not (ends := range_ends(pattern)):
        return [name for name in header if name and fnmatch.fnmatchcase(name, pattern)]
    first, last = sorted(map(header.index, ends)) if set(ends) <= set(header) else (0, -1)
    return list(filter(None, header[first : last + 1]))


@dataclass(frozen=True)
class Options:
    """What the user says about a file, where the file itself does not.

    `fitted` is what the file fitted showed. `levels` are texts in lower case, such as "na", that are not missing.
    """

    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: Sequence[str] = ()
    skip_rows: Collection[int] = ()
    keep_totals: bool = False
    below_limit: float | None = None
    rank: str | None = None
    samples: str | None = None
    levels: Collection[str] = ()
    fitted: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.below_limit is not None and not 0 <= self.below_limit <= 1:
            raise DataError(f"--below-limit takes a fraction from 0 to 1, such as 0.65; not {self.below_limit:g}.")


@dataclass(frozen=True)
class Wanted:
    """The columns that a command reads.

    Attributes:
        formulas: The model's formula first, and then any other right-hand sides.
        parts: Each composition's columns, as a list, a glob or a range.
        columns: Other columns, such as the weights.
        labels: Columns that name groups, such as the clusters.
        texts: Columns that are text, whatever they look like.
        optional: Columns of numbers that are read if they are there.
        everything: Whether to read all other columns too, each as numbers only if it holds nothing else.
        key: For a file that is joined to another, and so may lack any of the above: the column that names its rows.
            Where it has no such column, that is its first.
        parts_in_rows: Whether the file's rows are parts.
    """

    formulas: Sequence[str] = ()
    parts: Mapping[str, Sequence[str] | str] = field(default_factory=dict)
    columns: Sequence[str] = ()
    labels: Sequence[str] = ()
    texts: Sequence[str] = ()
    optional: Sequence[str] = ()
    everything: bool = False
    key: str | None = None
    parts_in_rows: bool = False

    @functools.cached_property
    def names(self) -> dict[str, bool]:
        """Every name that may be a column's, and whether it only ever stands for a label."""
        mentions = [found for formula in self.formulas for found in _mentions(formula) if found[0] not in self.parts]
        listed = [name for own in self.parts.values() for name in (range_ends(own) if isinstance(own, str) else own)]
        mentions += [(name, False) for name in (*listed, *self.columns, *self.optional)]
        mentions += [(name, True) for name in (*self.labels, *self.texts)]
        measured = {name for name, label in mentions if not label}
        return {name: name not in measured for name, _ in mentions}

    @functools.cached_property
    def globs(self) -> dict[str, str]:
        return {name: given for name, given in self.parts.items() if isinstance(given, str)}

    @property
    def needs_header(self) -> bool:
        """Whether the file's header must hold one of the names. Otherwise it may just be the first row."""
        return bool(self.names or self.globs) and (self.key is None or self.parts_in_rows)

    @property
    def takes_all(self) -> bool:
        """Whether a formula has the `.` that stands for all other columns."""
        return any(re.search(r"(?<![\w.)\]`])\.(?![\w.])", _TOKEN.sub("x", formula)) for formula in self.formulas)

    @property
    def summed(self) -> list[str]:
        """The names on the left of the formula, if it is a plain sum of them."""
        left = self.formulas[0].partition("~")[0] if self.formulas else ""
        pieces = [piece.strip(" ()").strip("`") for piece in left.split("+")]
        return pieces if all(piece in self.names for piece in pieces) else []

    def score(self, row: Sequence[Any]) -> int:
        """How many of the names and patterns a row holds: the header is the row with the most."""
        cells = set(map(loose, row))
        found = len(cells.intersection(map(loose, self.names)))
        return found + sum(bool(fnmatch.filter(cells, loose(pattern))) for pattern in self.globs.values())

    def respell(self, header: Sequence[str]) -> list[str]:
        """The header with the user's spelling of each name. A column spelled exactly so is preferred."""
        spelled = {tidy(name): name for name in self.names}
        lacking = {loose(name): name for exact, name in spelled.items() if exact not in header}
        return [spelled.get(name) or lacking.get(loose(name), name) for name in header]

    def check_backticks(self, header: Sequence[str]) -> None:
        """Refuse a formula that spells out a name such as `depth (m)` bare, where it reads as a call or a sum."""
        bare = loose(re.sub(r"`[^`]*`|\"[^\"]*\"|'[^']*'", "~", "~".join(self.formulas)))
        for name in header:
            if name in self.names or not re.search(r"[^\w. ]", name):
                continue
            pieces = [piece for piece, _ in _mentions(name)]
            lacking = any(piece not in header and piece not in self.parts for piece in pieces) or "%" in name
            if lacking and len(name) > 1 and re.search(rf"(?<![^\W_]){re.escape(loose(name))}(?![^\W_])", bare):
                raise DataError(f"Put the column's name in backticks in the formula: `{name}`.")

    def within(self, header: Sequence[str]) -> "Wanted":
        """What is asked of one of two joined files: the columns and the compositions that it has."""
        spelled = list(map(loose, header))
        parts = {
            name: own
            for name, own in self.parts.items()
            if (len(matching(loose(own), spelled)) > 1 if isinstance(own, str) else set(own) & set(header))
        }
        columns, labels = ([name for name in names if name in header] for names in (self.columns, self.labels))
        return replace(self, parts=parts, columns=columns, labels=labels)

    def check_present(self, header: Sequence[str], parts: Mapping[str, Sequence[str]]) -> None:
        """Refuse a header that lacks a column which is asked for by name, or is among the `parts`."""
        present = set(header)
        for name in itertools.chain(*parts.values(), self.columns, self.labels, self.texts):
            if name not in present:
                raise unknown("column", name, filter(None, header))

    def resolve(self, header: Sequence[str]) -> dict[str, list[str]]:
        """Each composition's columns. A pattern ignores letter case, unless another takes the column as spelled."""
        parts = {name: list(given) for name, given in self.parts.items()}
        exact = {name: set(matching(glob, header)) for name, glob in self.globs.items()}
        claimed = set(self.names).union(*exact.values())
        for name, glob in self.globs.items():
            alike = {c for c in header if c not in claimed and fnmatch.fnmatchcase(loose(c), loose(glob))}
            parts[name] = [c for c in header if c and (c in exact[name] or c in alike)]
            if len(parts[name]) < 2:
                raise DataError(
                    f"The pattern {glob!r} for {name!r} matches {listing(parts[name]) or 'no column'}, and a "
                    f"composition needs at least two parts. The columns are: {listing(filter(None, header), 15)}."
                )
        return parts


def _mentions(formula: str) -> list[tuple[str, bool]]:
    """The names in a formula, each with whether it stands alone in `C(...)` or is absorbed."""
    found, bare = [], re.sub(r"`[^`]*`|\"[^\"]*\"|'[^']*'", lambda match: " " * len(match[0]), formula)
    depths = itertools.accumulate((sign in "([{") - (sign in ")]}") for sign in bare)
    bar = next((i for i, depth in enumerate(depths) if bare[i] == "|" and not depth), len(bare))
    for match in _TOKEN.finditer(formula):
        after, words = (match["next"] or "").strip(), match["words"]
        name = match["ticked"] or match["quoted"] or words
        if not name or after == "=":
            continue
        if after != "(":
            found.append((name, match.start() > bar or (bool(match["factor"]) and after in (")", ","))))
        if words and (" " in words or "." in words):  # `a if b else c`, or a method of a column: x.clip(0)
            pieces = [word.split(".") for word in words.split()]
            if " " not in words or {"if", "in", "and", "or", "not"} & set(words.split()):
                found += [(".".join(dotted[: i + 1]), False) for dotted in pieces for i in range(len(dotted))]
    return found
