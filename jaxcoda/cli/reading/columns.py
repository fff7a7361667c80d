"""Deciding what each column holds, and reading its numbers by the evidence in the file."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.cli.reading.numerals import Percent, Uncalculated, numeral
from jaxcoda.cli.reading.request import loose, tidy
from jaxcoda.errors import DataError, in_rows, listing, warn

MISSING = frozenset(["na", "n/a", "n.a.", "nan", "null", "none", "<na>", ".", "\\n"])
"""What stands for a missing number, in any letter case. Among text, these are levels like any other."""

_NOT_AVAILABLE = ("", "#N/A", "#NV")
_ERROR = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|WERT!|#{3,})")
_LIMIT = re.compile(r"[<>≤≥]=? ?[\d.,]+")
_QUANTITY = re.compile(r"-?[\d.,]*\d ?((?:[^\W\d]|°)\D{0,7})")
_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?([ T]\d.*)?|\d\d?([-/.])\d\d?\3(\d\d){1,2}( \d.*)?")
_TRUTH = {"true": True, "false": False}
_MARKS = {".": "point", ",": "comma"}


class Column:
    """A column of cells, read one distinct cell at a time."""

    def __init__(self, cells: pd.Series, missing: Sequence[str] = ()) -> None:
        self.name, self.index = str(cells.name), cells.index
        keys = [(cell,) if isinstance(cell, Percent) else cell for cell in cells]  # 12% and 12 are equal as floats
        self.codes, distinct = pd.factorize(pd.Series(keys, dtype=object), use_na_sentinel=False)
        self.cells = [key[0] if isinstance(key, tuple) else key for key in distinct]
        self.texts = ["" if pd.isna(cell) else tidy(cell) for cell in self.cells]
        read = [
            None if not t else numeral(t if isinstance(c, str) else c)
            for c, t in zip(self.cells, self.texts, strict=True)
        ]
        blanks, codes = {*_NOT_AVAILABLE, *missing}, missing_codes(missing)
        self.blank = [
            text in blanks or bool(number and (number.point if number.mark != "," else number.comma) in codes)
            for text, number in zip(self.texts, read, strict=True)
        ]
        self.numerals = [None if blank else number for number, blank in zip(read, self.blank, strict=True)]
        self.numbers = [i for i, found in enumerate(self.numerals) if found]
        self.words = [
            i
            for i, text in enumerate(self.texts)
            if not (self.blank[i] or self.numerals[i] or text.casefold() in MISSING)
        ]

    @functools.cached_property
    def marks(self) -> dict[str, int]:
        """Each decimal mark that a cell proves, with the first such cell."""
        return {mark: i for i in reversed(self.numbers) if (mark := self._numeral(i).mark)}

    @functools.cached_property
    def units(self) -> dict[str, int]:
        """The signs (%, $ or none) that its numbers carry, each with the first such cell. 0 needs no sign."""
        found = ((i, self._numeral(i)) for i in reversed(self.numbers))
        return {number.unit: i for i, number in found if number.unit or number.point or number.comma}

    @property
    def is_measured(self) -> bool:
        """Whether it is meant as numbers, though some of its cells may be words."""
        if not self.words:
            return bool(self.numbers) or all(self.blank)
        if self.numbers and (self.marks or any(_LIMIT.fullmatch(self.texts[i]) for i in self.words)):
            return True  # however many of the measurements are under a detection limit
        counts = np.bincount(self.codes)
        many = len(self.numbers) >= max(3, 3 * len(self.words))
        return many or counts[self.numbers].sum() >= counts[self.words].sum()

    @property
    def is_coded(self) -> bool:
        """Whether it holds codes such as 007."""
        texts = [self.texts[i] for i in self.numbers]
        return all(map(str.isdigit, texts)) and any(text[0] == "0" and len(text) > 1 for text in texts)

    @property
    def is_logical(self) -> bool:
        return bool(self.words) and not self.numbers and all(self.texts[i].lower() in _TRUTH for i in self.words)

    def check_cells(self) -> None:
        """Refuse a spreadsheet's errors, and formulas that it never calculated."""
        for i in self.words:
            if isinstance(self.cells[i], Uncalculated):
                raise DataError(
                    f"{self._cell(i)} is a formula that was saved without its value. Open the workbook in a "
                    "spreadsheet program, and save it again."
                )
            if _ERROR.fullmatch(self.texts[i]):
                raise DataError(
                    f"{self._cell(i)} is a spreadsheet error. Correct it, or drop such rows with --missing "
                    f"{self.texts[i]!r}."
                )

    def check_levels(self) -> None:
        """Refuse to make a factor, unasked, of dates or of numbers that are all followed by one unit."""
        if len(self.words) > 2 and all(_DATE.fullmatch(self.texts[i]) for i in self.words):
            raise DataError(
                f"{self._cell(self.words[0])} looks like a date. For a trend, use a column of numbers (days since the "
                f"first date, say); for a level for each date, write C({self.name})."
            )
        units = {match and match[1] for match in (_QUANTITY.fullmatch(self.texts[i]) for i in self.words)}
        if len(self.words) > 2 and len(units) == 1 and (unit := units.pop()):
            raise DataError(
                f"{self._cell(self.words[0])} looks like a number with a unit. Remove {unit!r} from the column's "
                f"cells, or for a factor write C({self.name})."
            )

    def as_logical(self) -> pd.Series:
        truths = [None if blank else _TRUTH.get(t.lower()) for t, blank in zip(self.texts, self.blank, strict=True)]
        return self._spread(truths, "boolean")

    def as_text(self, exact: bool) -> pd.Series:
        """Its labels. Unless they are to be taken `exact`ly, two spellings of one word are refused."""
        spellings: dict[str, int] = {}
        for i, text in enumerate(self.texts):
            if self.blank[i]:
                continue
            if self.texts[first := spellings.setdefault(loose(text).rstrip("."), i)] != text and not exact:
                raise DataError(
                    f"{self._cell(i)} looks like another spelling of {self.texts[first]!r} in row "
                    f"{self._row(first)}. Spell them alike, or write C({self.name}) to keep them apart."
                )
            if text.casefold() in MISSING and text.casefold() != "none":
                warn(f"{self._cell(i)} is read as a level. If it stands for a missing value, add --missing {text}.")
        return self._spread([None if b else text for text, b in zip(self.texts, self.blank, strict=True)], object)

    def as_labels(self) -> pd.Series:
        """Numbers if these tell the same cells apart, so that 10 sorts after 9; otherwise text."""
        if self.words or self.is_coded or not self.numbers or len(self.marks) > 1:
            return self.as_text(exact=True)
        values = self._values(next(iter(self.marks), "."))
        found = values[self.numbers]
        if len(set(found)) < len({self.texts[i] for i in self.numbers}) or np.abs(found).max() > 2**53:
            return self.as_text(exact=True)
        return self._spread(values, float).astype("Int64" if (found % 1 == 0).all() else float)

    def as_numbers(self, decimal: str | None, elsewhere: Callable[[], str | None], commas: bool) -> pd.Series:
        """Its numbers.

        Args:
            decimal: The decimal mark, if the user gave it.
            elsewhere: Gives the decimal mark that other columns prove.
            commas: Whether the file separates its cells by commas.
        """
        if self.words:
            rows = self.index[np.isin(self.codes, self.words)]
            units = f" If that row gives the units, add --skip-rows {rows[0]}." if list(rows) == [self.index[0]] else ""
            raise DataError(
                f"Column {self.name!r} has text where numbers belong {in_rows(rows)}: "
                f"{listing(repr(self.texts[i][:40]) for i in self.words)}.{units} Write a number (0 for none, or for "
                "a value under a detection limit), drop such rows with --missing TEXT, or for a factor write "
                f"C({self.name})."
            )
        if len(self.units) > 1 and (set(self.units) - {""} != {max(self.units)} or "%" in self.units):
            first, second = sorted(self.units.values())[:2]
            raise DataError(
                f"{self._cell(second)} and {self._shown(first)!r} in row {self._row(first)} may be on different "
                "scales. Give every number of the column the same percent or currency sign, or none."
            )
        return self._spread(self._values(self._mark(decimal, elsewhere, commas)), float)

    def _mark(self, decimal: str | None, elsewhere: Callable[[], str | None], commas: bool) -> str:
        if len(self.marks) > 1:
            point, comma = self.marks["."], self.marks[","]
            raise DataError(
                f"{self._cell(point)} needs a decimal point, but {self.texts[comma]!r} in row {self._row(comma)} needs "
                "a decimal comma. Write the column's numbers in one way."
            )
        for mark, i in self.marks.items():
            if decimal not in (None, mark):
                raise DataError(f"{self._cell(i)} is no number under --decimal {_MARKS[str(decimal)]}.")
            return mark
        doubtful = [i for i in self.numbers if self._numeral(i).point != self._numeral(i).comma]
        if decimal or not doubtful:
            return decimal or "."
        whole = any(self._numeral(i).point == self._numeral(i).comma != 0 for i in self.numbers)
        # Beside 850, decimals would neither be padded (1.200) nor keep coming in threes, whatever other columns show.
        grouped = whole and (len(doubtful) > 2 or any(re.search(r"0\D*$", self.texts[i]) for i in doubtful))
        if (shown := elsewhere()) and not (grouped and shown in self.texts[doubtful[0]]):
            return shown
        # Between commas, a point is the decimal mark; unless the column has 850 beside 1.200, as thousands would.
        if commas and all("." in self.texts[i] or not self._numeral(i).point for i in self.numbers):
            return "."
        number = self._numeral(doubtful[0])
        raise DataError(
            f"{self._cell(doubtful[0])} could be {number.point:g} or {number.comma:g}, and the file does not show "
            f"which. Add --decimal point for {number.point:g}, or --decimal comma for {number.comma:g}."
        )

    def _values(self, mark: str) -> np.ndarray:
        return np.array([number.under(mark) if number else np.nan for number in self.numerals], float)

    def _numeral(self, i: int) -> Any:
        return self.numerals[i]

    def _spread(self, values: Any, dtype: Any) -> pd.Series:
        return pd.Series(values, dtype=dtype).take(self.codes).set_axis(self.index).rename(self.name)

    def _row(self, i: int) -> int:
        return int(self.index[np.argmax(self.codes == i)])

    def _shown(self, i: int) -> str:
        return self.texts[i][:40] + "%" * isinstance(self.cells[i], Percent)

    def _cell(self, i: int) -> str:
        return f"{self._shown(i)!r} in row {self._row(i)} of column {self.name!r}"


def missing_codes(missing: Sequence[str]) -> set[float]:
    """The numbers among the markers of missing values, so that -999 also stands for -999.0."""
    return {number.point for number in map(numeral, missing) if number and number.point is not None}


def common_mark(columns: Iterable[Column]) -> str | None:
    """The decimal mark that these columns prove, if those that hold only numbers agree."""
    marks = {mark for column in columns if not column.words for mark in column.marks}
    return marks.pop() if len(marks) == 1 else None
