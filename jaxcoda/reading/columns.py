"""Deciding what each column holds, and reading its numbers by the evidence in the file."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError, in_rows, listing, warn
from jaxcoda.reading.numerals import Numeral, Percent, Uncalculated, numeral
from jaxcoda.reading.request import loose, tidy

MISSING = frozenset(["na", "n/a", "n.a.", "nan", "null", "none", "<na>", ".", "\\n"])
"""What stands for a missing value, in any letter case. Among text, `None` is a level like any other."""

_NOT_AVAILABLE = ("", "#N/A", "#NV")
_ERROR = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|WERT!|#{3,})")
_BELOW = re.compile(r"^[<≤]=? ?")
_QUANTITY = re.compile(r"-?[\d.,]*\d ?((?:[^\W\d]|°)\D{0,7})")
_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?([ T]\d.*)?|\d\d?([-/.])\d\d?\3(\d\d){1,2}( \d.*)?")
_TRUTH = {"true": True, "false": False}


class Column:
    """A column of cells, read one distinct cell at a time. With `limits`, `<0.05` needs no `below_limit` to count.

    `missing`, `below_limit` and `levels` are those of `Options`.
    """

    def __init__(
        self,
        cells: pd.Series,
        missing: Sequence[str] = (),
        below_limit: float | None = None,
        limits: bool = False,
        levels: Collection[str] = (),
    ) -> None:
        self.levels = levels
        self.name, self.index, self.below_limit = str(cells.name), cells.index, below_limit
        keys = [(cell,) if isinstance(cell, Percent) else cell for cell in cells]  # 12% and 12 are equal as floats
        self.codes, distinct = pd.factorize(pd.Series(keys, dtype=object), use_na_sentinel=False)
        self.cells = [key[0] if isinstance(key, tuple) else key for key in distinct]
        self.texts = ["" if pd.isna(cell) else tidy(cell) for cell in self.cells]
        self.numbers: dict[int, Numeral] = {}
        self.blank, self.words = set(), []
        blanks, codes = {*_NOT_AVAILABLE, *missing}, missing_codes(missing)
        for i, (cell, text) in enumerate(zip(self.cells, self.texts, strict=True)):
            written = _BELOW.sub("", text) if limits or below_limit is not None else text
            number = numeral(written if isinstance(cell, str) else cell)
            if text in blanks or (number and written == text and number.under(number.mark or ".") in codes):
                self.blank.add(i)
            elif number:
                self.numbers[i] = number
            elif text.casefold() not in MISSING:
                self.words.append(i)
        # Each decimal mark that a cell proves, and each sign (%, $ or none; 0 needs none), with the first such cell.
        backward = list(self.numbers.items())[::-1]
        self.marks = {mark: i for i, number in backward if (mark := number.mark)}
        self.units = {number.unit: i for i, number in backward if number.unit or number.point or number.comma}

    @property
    def is_measured(self) -> bool:
        """Whether it is meant as numbers, though some of its cells may be words."""
        return bool(self.numbers) or len(self.blank) == len(self.cells)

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
                raise DataError(f"{self._cell(i)} is a formula without its value. Open the workbook and save it again.")
            if _ERROR.fullmatch(text := self.texts[i]):
                raise DataError(f"{self._cell(i)} is a spreadsheet error. Correct it, or add --missing {text!r}.")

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
        return self._spread([_TRUTH.get(text.lower()) for text in self.texts], "boolean")

    def as_text(self, exact: bool) -> pd.Series:
        """Its labels. Unless they are to be taken `exact`ly, two spellings of one word are refused."""
        spellings: dict[str, int] = {}
        labels: list[str | None] = [*self.texts]
        codes = bool(self.words) and all(re.fullmatch("[A-Z]{2,4}", self.texts[i]) for i in self.words)
        for i, text in enumerate(self.texts):
            if i in self.blank:
                continue
            if (word := text.casefold()) in MISSING and word != "none" and text not in ("Na", "Nan"):  # sodium; a name
                if word not in self.levels and not (codes and text == "NA"):  # Namibia, or North America
                    labels[i] = None
                    continue
                warn(f"{self._cell(i)} is read as a level. If it stands for a missing value, add --missing {text}.")
            if self.texts[first := spellings.setdefault(loose(text).rstrip("."), i)] != text and not exact:
                raise DataError(
                    f"{self._cell(i)} looks like another spelling of {self.texts[first]!r} in row "
                    f"{self._row(first)}. Spell them alike, or write C({self.name}) to keep them apart."
                )
        return self._spread(labels, object)

    def as_labels(self) -> pd.Series:
        """Numbers if these tell the same cells apart, so that 10 sorts after 9; otherwise text."""
        if self.words or self.is_coded or not self.numbers or len(self.marks) > 1:
            return self.as_text(exact=True)
        values = self._values(next(iter(self.marks), "."))
        found = values[list(self.numbers)]
        if len(set(found)) < len({self.texts[i] for i in self.numbers}) or np.abs(found).max() > 2**53:
            return self.as_text(exact=True)
        return self._spread(values, float).astype("Int64" if (found % 1 == 0).all() else float)

    def as_numbers(self, mark: str | None, part: bool = False) -> pd.Series:
        if self.words:
            rows = self.index[np.isin(self.codes, self.words)]
            units = f" If that row gives the units, add --skip-rows {rows[0]}." if list(rows) == [self.index[0]] else ""
            words = listing(repr(self.texts[i][:40]) for i in self.words)
            remedy = (
                f"use --below-limit 0.5 to read <2 as 1, --missing TEXT to drop rows, or C({self.name}) for a factor"
            )
            if part:
                remedy = "leave it out of the parts. Write a value under a limit as <0.05; --missing TEXT drops rows"
            raise DataError(
                f"Column {self.name!r} has text where numbers belong {in_rows(rows)}: {words}.{units} Correct it, or "
                f"{remedy}."
            )
        if len(self.units) > 1 and (set(self.units) - {""} != {max(self.units)} or "%" in self.units):
            first, second = sorted(self.units.values())[:2]
            raise DataError(
                f"{self._cell(second)} and {self._shown(first)!r} in row {self._row(first)} may be on different "
                "scales. Give every number of the column the same percent or currency sign, or none."
            )
        values = self._values(mark or ".")
        if self.below_limit is not None and (below := self._below):
            values[below] *= self.below_limit
            rows = self.index[np.isin(self.codes, below)]
            warn(f"Column {self.name!r} is read as {self.below_limit:g} times its detection limit {in_rows(rows)}.")
        return self._spread(values, float)

    def with_limits(self, numbers: pd.Series) -> pd.Series:
        """Its `numbers`, with text such as "<0.05" where they are limits, as `BelowLimit` takes them."""
        if self.below_limit is not None or not self._below:
            return numbers
        return numbers.astype(object).mask(np.isin(self.codes, self._below), numbers.map("<{}".format))

    def mark(self, decimal: str | None, shown: set[str], commas: bool) -> str | None:
        """Its decimal mark, if that matters: by its own cells, or the user's `decimal`, or the other evidence.

        That is the marks `shown` by the model's other numbers, and whether `commas` separate the file's cells.
        """
        if len(self.marks) > 1:
            point, comma = self.marks["."], self.marks[","]
            raise DataError(
                f"{self._cell(point)} needs a decimal point, but {self.texts[comma]!r} in row {self._row(comma)} needs "
                "a decimal comma. Write the column's numbers in one way."
            )
        for mark, i in self.marks.items():
            if decimal not in (None, mark):
                raise DataError(f"{self._cell(i)} is no number under --decimal {'point' if mark == ',' else 'comma'}.")
            return mark
        doubtful = [i for i, number in self.numbers.items() if number.point != number.comma]
        if not doubtful or decimal:
            return decimal if doubtful else None
        sign = "." if "." in self.texts[doubtful[0]] else ","
        shown = shown | {"."} if commas and sign == "." else shown
        # 1.200 beside 850 is how thousands are written, so that nothing outside the column can make it 1.2.
        whole = any(number.point == number.comma != 0 for number in self.numbers.values())
        if len(shown) == 1 and not (whole and sign in shown):
            return min(shown)
        number = self.numbers[doubtful[0]]
        raise DataError(
            f"{self._cell(doubtful[0])} could be {number.point:g} or {number.comma:g}, and the file does not show "
            f"which. Add --decimal point for {number.point:g}, or --decimal comma for {number.comma:g}."
        )

    @property
    def _below(self) -> list[int]:
        return [i for i in self.numbers if _BELOW.match(self.texts[i])]

    def _values(self, mark: str) -> np.ndarray:
        numbers = map(self.numbers.get, range(len(self.cells)))
        return np.array([number and number.under(mark) for number in numbers], float)

    def _spread(self, values: Any, dtype: Any) -> pd.Series:
        known = pd.Series([None if i in self.blank else value for i, value in enumerate(values)], dtype=dtype)
        return known.take(self.codes).set_axis(self.index).rename(self.name)

    def _row(self, i: int) -> int:
        return int(self.index[np.argmax(self.codes == i)])

    def _shown(self, i: int) -> str:
        return self.texts[i][:40] + "%" * isinstance(self.cells[i], Percent)

    def _cell(self, i: int) -> str:
        return f"{self._shown(i)!r} in row {self._row(i)} of column {self.name!r}"


def missing_codes(missing: Sequence[str]) -> set[float]:
    """The numbers among the markers of missing values, so that -999 also stands for -999.0."""
    return {number.point for number in map(numeral, missing) if number and number.point is not None}
