"""The options that the commands share, and the parsing of their text."""

import csv
import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxcoda.errors import DataError

MAX_SKIPPED = 100_000


class Decimal(StrEnum):
    point = "point"
    comma = "comma"


class Penalty(StrEnum):
    lasso = "lasso"
    ridge = "ridge"
    elasticnet = "elasticnet"


class Interval(StrEnum):
    confidence = "confidence"
    prediction = "prediction"


class Availability(StrEnum):
    nonzero = "nonzero"
    nonblank = "nonblank"


class Absent(StrEnum):
    unavailable = "unavailable"
    zero = "zero"


def option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **settings)


File = Annotated[Path, typer.Argument(metavar="FILE", help="CSV, TSV, xlsx, Parquet, Stata, SPSS or BIOM.")]
Formula = Annotated[str, typer.Argument(metavar="FORMULA", help="Such as 'sand + silt + clay ~ log(depth)'.")]
Parts = Annotated[
    list[str] | None, option("--parts", "NAME=A,B,C", "A composition's columns, 'age=age_*' or ions=Na:Cl. Repeatable.")
]
PartsInRows = Annotated[
    str | None, option("--parts-in-rows", "NAME", "FILE's rows are the parts of NAME, and its columns are samples.")
]
Samples = Annotated[str | None, option("--samples", "PATTERN", "With --parts-in-rows, the samples: 'S*' or S1:S9.")]
PoolRare = Annotated[
    float | None, option("--pool-rare", "FRACTION", "Pool the parts in under this fraction of the rows.", min=0, max=1)
]
Covariates = Annotated[Path | None, option("--covariates", "FILE", "A second table, joined by its first column.")]
Rank = Annotated[str | None, option("--rank", "RANK", "For parts that are lineages: genus, species, ... or a depth.")]
Precision = Annotated[str | None, option("--precision", "TERMS", "Covariates of the precision (the likelihoods).")]
Weights = Annotated[str | None, option("--weights", "COLUMN", "Row weights, on any scale.")]
Frequencies = Annotated[str | None, option("--frequencies", "COLUMN", "How many times each row occurs.")]
Strata = Annotated[str | None, option("--strata", "COLUMN", "A survey's strata. Clusters are read within them.")]
Cluster = Annotated[
    list[str] | None, option("--cluster", "COLUMN", "Labels of rows that belong together. Twice, for two-way clusters.")
]
ByPart = Annotated[
    list[str] | None,
    option("--by-part", "NAME[=A,B]", "A variable for each part: 'price=price_*', or with --row a column. Repeatable."),
]
Row = Annotated[list[str] | None, option("--row", "COLUMN", "In a long table: each line's market. Repeatable.")]
Part = Annotated[str | None, option("--part", "COLUMN", "In a long table: each line's part.")]
AbsentLines = Annotated[Absent | None, option("--absent", None, "What a missing line of a long table means.")]
Unlabeled = Annotated[bool, option("--unlabeled", None, "Each row of a long table has its own parts.")]
Outside = Annotated[bool, option("--outside", None, "The rest of a long table's market is an outside good.")]
ZeroValue = Annotated[
    list[str] | None,
    option("--zero-value", "[NAME=]X", "What a zero under a logarithm becomes, in the file's units. Repeatable."),
]
ZeroDelta = Annotated[
    list[str] | None, option("--zero-delta", "[NAME=]X", "Or: the largest rounding error behind a zero. Repeatable.")
]
ZeroMethod = Annotated[str | None, option("--zero-method", "RULE", "multiplicative (default), additive or simple.")]
Available = Annotated[Availability | None, option("--available", None, "A part that is 0, or blank, was not on offer.")]
Nests = Annotated[
    list[str] | None,
    option("--nest", "NAME=A,B", "One nest of a nested logit. Repeatable. With --unlabeled, a column."),
]
Between = Annotated[str | None, option("--between", "TERMS", "Separate covariates for the choice between nests.")]
Sequential = Annotated[bool, option("--sequential", None, "Fit the nests in two steps (logratio).")]
Methods = Annotated[str, option("--methods", "A,B,C", "The methods to compare.")]
Seed = Annotated[int, option("--seed", "N", "The seed of everything random.", min=0, max=2**31 - 1)]
Json = Annotated[bool, option("--json", None, "Print JSON instead of text.")]
Out = Annotated[Path | None, option("--out", "OUT.csv", "Where the predictions go.")]
Intervals = Annotated[Interval | None, option("--interval", None, "Add 95% intervals to the predictions.")]
Sheet = Annotated[str | None, option("--sheet", "NAME", "The sheet of a workbook.")]
DecimalMark = Annotated[Decimal | None, option("--decimal", None, "The decimal mark, if the file does not show it.")]
Encoding = Annotated[str | None, option("--encoding", "NAME", "For text that is not UTF-8: cp1252, shift_jis.")]
Missing = Annotated[list[str] | None, option("--missing", "TEXT", "A cell that means 'missing': -999. Repeatable.")]
BelowLimit = Annotated[float | None, option("--below-limit", "FRACTION", "Read <0.05 as this fraction of 0.05.")]
SkipRows = Annotated[str | None, option("--skip-rows", "2,40-42", "Rows to leave out, as numbered in FILE.")]
KeepTotals = Annotated[bool, option("--keep-totals", None, "Fit a row although it looks like a total.")]


def split_list(text: str) -> list[str]:
    """The items of a list with commas. Quotation marks protect a comma.

    >>> split_list('a, "b, c",')
    ['a', 'b, c']
    """
    items = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return [item.strip().strip("`") for item in items if item.strip()]


def assignments(flag: str, given: Sequence[str] | None) -> dict[str, str]:
    """The values of a repeated `NAME=VALUE` option, by name."""
    found: dict[str, str] = {}
    for text in given or ():
        name, _, value = (piece.strip() for piece in text.partition("="))
        if not name or not value:
            raise DataError(f"{flag} takes a name, = and its value, such as vote=left,right; not {text!r}.")
        if name in found:
            raise DataError(f"{flag} gives {name!r} twice.")
        found[name] = value
    return found


def parse_parts(given: Sequence[str] | None, flag: str = "--parts") -> dict[str, list[str] | str]:
    """Each composition's columns, or its pattern.

    >>> parse_parts(["vote=a,b", "age=age_*"])
    {'vote': ['a', 'b'], 'age': 'age_*'}
    """
    parts: dict[str, list[str] | str] = {}
    for name, text in assignments(flag, given).items():
        items = split_list(text)
        parts[name] = items[0] if len(items) == 1 and re.search(r"[*?\[:]", items[0]) else items
    return parts


def whole_numbers(flag: str, text: str) -> list[int]:
    """A list of whole numbers and ranges.

    >>> whole_numbers("--skip-rows", "2, 5-7")
    [2, 5, 6, 7]
    """
    numbers: list[int] = []
    for item in split_list(text):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MAX_SKIPPED:
            raise DataError(f"{flag} takes whole numbers, or ranges of up to {MAX_SKIPPED:,}: 2,5-7; not {item!r}.")
        numbers += span
    return numbers
