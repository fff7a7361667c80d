"""Numbers as people write them: 1,234.5 and 1.234,5, 12 %, $3 and (4)."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

_PLAIN = re.compile(r"-?(?:\d+|(?:0|\d{4,})?\.\d+|\d+\.(?:\d{1,2}|\d{4,}))", re.ASCII)
_WRAPPED = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?\s*(?P<before>[$€£¥₹%])?\s*(?P<inner>[-+])?(?P<body>[.,]?\d[\d.,' ]*?)"
    r"(?P<exponent>[eE][-+]?\d+)?\s*(?P<after>[$€£¥₹%])?(?(open)\))",
    re.ASCII,
)
# Digits alone, in threes (1,234,567) or in the Indian way (12,34,567), and then any decimals.
_DIGITS = r"(\d*|[1-9]\d{0,2}(?P<gap>[G' ])(\d{3}(?P=gap))*\d{3}|[1-9]\d?([G]\d\d)+[G]\d{3})([M]\d*)?"
_BODIES = {mark: re.compile(_DIGITS.replace("G", group).replace("M", mark)) for mark, group in (".,", ",.")}
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u2019", "--'")


class Percent(float):
    """A spreadsheet's number that is shown with a percent sign, in percent."""


class Uncalculated(str):
    """A spreadsheet's formula that was saved without its value."""


class Numeral(NamedTuple):
    """A cell's value if the decimal mark is a point, and if it is a comma (`None` where it cannot be), and its unit."""

    point: float | None
    comma: float | None
    unit: str = ""

    def under(self, mark: str) -> float | None:
        return self.point if mark == "." else self.comma

    @property
    def mark(self) -> str | None:
        """The decimal mark that this cell proves."""
        return "." if self.comma is None else "," if self.point is None else None


def numeral(cell: Any) -> Numeral | None:
    """The readings of a cell, or `None` if it is no number.

    >>> numeral("1.234"), numeral("1.234,5 %")
    (Numeral(point=1.234, comma=1234.0, unit=''), Numeral(point=None, comma=1234.5, unit='%'))
    """
    if not isinstance(cell, str):
        number = isinstance(cell, int | float) and not isinstance(cell, bool)
        return Numeral(float(cell), float(cell), "%" if isinstance(cell, Percent) else "") if number else None
    if _PLAIN.fullmatch(cell):
        return Numeral(float(cell), None if "." in cell else float(cell))
    if len(cell) > 60 or any(unicodedata.category(character) == "No" for character in cell):  # 10² is not 102
        return None
    match = _WRAPPED.fullmatch(unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY))
    if match is None:
        return None
    signs = [match[name] for name in ("open", "sign", "inner") if match[name]]
    if len(signs) > 1 or (match["before"] and match["after"]):
        return None
    sign, body, exponent = "-" if signs and signs != ["+"] else "", match["body"].strip(), match["exponent"] or ""
    point, comma = (
        float(sign + re.sub(rf"[^\d{mark}]", "", body).replace(",", ".") + exponent)
        if pattern.fullmatch(body) and not (exponent and re.search(rf"[^\d{mark}]", body))
        else None
        for mark, pattern in _BODIES.items()
    )
    return None if point is comma is None else Numeral(point, comma, match["before"] or match["after"] or "")


def plain_numbers(cells: list[Any], decimal: str | None) -> tuple[np.ndarray, set[str]] | None:
    """Bare numbers and blanks, read at once, and any decimal mark; `None` if the cells need a look one by one."""
    kinds = set(map(type, cells))
    if kinds != {str}:
        return (np.array(cells, float), set()) if kinds <= {int, float} else None
    text = "\n".join(cells) + "\n"
    mark = "," if "," in text else "."
    bare = re.fullmatch(rf"(?:(?:-?(?:0|[1-9]\d*+)(?:[{mark}]\d++)?(?:[eE][-+]?\d++)?)?\n)*+", text, re.ASCII)
    proven = mark not in text or (
        decimal in (None, mark) and re.search(rf"[{mark}](?!\d{{3}}\n)|(?<!\d)0[{mark}]", text)
    )
    if not (bare and proven) or text.count("\n") != len(cells):
        return None
    import pyarrow as pa  # its parser is ten times as fast as Python's, and as exact

    written = pa.array([cell or None for cell in text[:-1].replace(",", ".").split("\n")], pa.string())
    return np.array(written.cast(pa.float64())), {mark} if mark in text else set()
