"""Refusing rows and columns that are totals, or other statistics, of the rest."""

import collections
import re

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError, listing

_TOTAL = re.compile(r"\W*((grand|sub)\W?)?total(s|e)?\b.*|.*\btotal\W*|\W*(summe|gesamt|insgesamt|totaal)\W*", re.I)
_SUMMARY = re.compile(
    r"\W*((overall|grand|weighted) )?(sum|mean|average|avg|median|minimum|maximum|std\.? ?dev|standard deviation|"
    r"moyenne|mittelwert|durchschnitt|promedio|all|overall|ensemble)(\W*|\s*\(.*)",
    re.I,
)
# These are also names and codes (Max, South Dakota), so they count only in the company of other signs.
_MAYBE_SUMMARY = re.compile(r"\W*(min|max|s\.?d|s\.?e|sem|std|variance|cv|range|n|count)\W*", re.I)

LAST_ROWS = 10
"""How many rows at the foot of a table may be statistics of the rest."""


def check_labels(cells: pd.DataFrame) -> None:
    """Refuse the rows that call themselves a total, a mean or another statistic of the others."""
    for _, column in cells.items():
        if column.dtype.kind != "O" or len(column) < 3:
            continue
        texts = collections.Counter(c for c in column.tolist() if isinstance(c, str) and not c[:1].isdigit())
        labels = [text for text in texts if len(text) < 60]
        found = [text for text in labels if _TOTAL.fullmatch(text)]
        # A word that recurs may be a level (a grade of "average"), unless the column's other cells name single rows.
        ends = set(map(str, column.iloc[[0, *range(-min(LAST_ROWS, len(column)), 0)]]))
        if summaries := [text for text in labels if _SUMMARY.fullmatch(text)]:
            others = column[~column.isin([*summaries, ""])]
            found += [t for t in summaries if others.nunique() > 0.9 * len(others) or (texts[t] == 1 and t in ends)]
        last = [text for text in labels if text in ends and texts[text] == 1 and _MAYBE_SUMMARY.fullmatch(text)]
        extremes = {"min", "max"} <= {text.lower().strip(".:") for text in last}
        if (found or extremes) and column.isin(found).sum() < len(column) / 2:
            rows = column.index[column.isin([*found, *last])]
            raise _total_error(rows, f"it is labeled {column[rows[0]]!r}")


def check_numbers(numbers: pd.DataFrame) -> None:
    """Refuse rows that are the sum of their neighbors or of all others, and a mean of three columns at the foot."""
    values = numbers.to_numpy(float, na_value=0.0)
    amounts = values[:, ((values >= 0) & (values < 1e18)).all(axis=0)]  # with signs, sums agree by chance
    rest = np.arange(len(values))
    while found := _subtotals(amounts[rest]) or [-1 - i for i in _subtotals(amounts[rest[::-1]])]:
        rest = np.delete(rest, found)  # and then regions may be the sums of what is left
    rest = np.delete(rest, _grand_totals(amounts[rest]))
    if len(rest) < len(values):
        raise _total_error(numbers.index.delete(rest), "it is the sum of other rows")
    _check_means(numbers)


@np.errstate(all="ignore")
def _check_means(numbers: pd.DataFrame) -> None:
    values = numbers.to_numpy(float, na_value=np.nan)
    known = ~np.isnan(values)
    scaled = np.where(known, values, 0)
    scaled /= np.abs(scaled).max(axis=0, initial=0)  # so that no square overflows
    counts, sums, squares = (np.cumsum(a, axis=0) for a in (known, scaled, scaled**2))
    for i in range(max(len(numbers) - LAST_ROWS, 5), len(numbers)):
        mean = sums[i - 1] / counts[i - 1]
        spread = np.sqrt(squares[i - 1] / counts[i - 1] - mean**2)
        judged = known[i] & (spread > 1e-5)
        # An observation falls within 0.01 standard deviations of the mean in under 1% of a column's rows.
        if judged.sum() > 2 and np.all((np.abs(scaled[i] - mean) <= 0.01 * spread)[judged]):
            columns = listing(numbers.columns[judged])
            raise _total_error(numbers.index[i:], f"it is the mean of the rows above in {columns}")


def check_pattern(parts: pd.DataFrame, name: str) -> None:
    """Refuse a pattern that has caught the column of totals along with the parts."""
    values = parts.select_dtypes("number").dropna().to_numpy(float)
    if values.shape[1] == parts.shape[1] > 2 and len(values) > 2:
        for column in parts.columns[np.isclose(2 * values, values.sum(axis=1, keepdims=True), rtol=0.01).all(axis=0)]:
            raise DataError(
                f"The pattern for {name!r} takes in {column!r}, which is the sum of the other parts. List the parts "
                f"instead: --parts {name}={','.join(parts.columns.drop(column))}"
            )


def _grand_totals(values: np.ndarray) -> np.ndarray:
    """The rows that are the sum of all others in two columns; or in one, for the last of many rows."""
    sums = (np.abs(values.sum(axis=0) - 2 * values) <= 2e-3 * values) & ((values > 0).sum(axis=0) > 3)
    least = np.full(len(values), 2)
    least[-1:] = 1 if len(values) > 10 or values.shape[1] == 1 else 2
    # Among hundreds of sparse counts, a row holds half of a few columns by chance.
    return np.flatnonzero(sums.sum(axis=1) >= np.maximum(least, np.sum((values > 0).sum(axis=0) > 3) // 20))


def _subtotals(values: np.ndarray) -> list[int]:
    """The rows that are the sum of a run of rows just above them, to more digits than agree by chance.

    Digits add up over the columns, and over subtotals each of which starts where another ends.
    """
    running, filled = np.zeros((2, len(values) + 1, values.shape[1]))
    np.cumsum(values, axis=0, out=running[1:])
    np.cumsum(values > 0, axis=0, out=filled[1:])

    def steps_of(rows: np.ndarray) -> np.ndarray:
        """Cells that are all multiples of 50 agree only to the nearest 50."""
        return np.gcd(*(values[[rows, rows - 1]] % 1e12 * 1e6).round().astype(np.int64)).clip(1) / 1e6

    runs: set[tuple[int, int, float]] = set()
    some = np.arange(0, len(values), 1 + len(values) // 5000)
    for key in np.argsort(-np.log1p(values[some] / steps_of(some)).sum(axis=0))[:5]:  # those with the most digits
        sums, column = running[:, key], values[:, key]
        starts = np.searchsorted((sums[:-1] + sums[1:]) / 2, sums[:-1] - column)
        rows = np.flatnonzero(np.abs(sums[:-1] - sums[starts] - column) < 2e-3 * column)
        own, starts, steps = values[rows], starts[rows], steps_of(rows)
        gaps, lengths = np.abs(running[rows] - running[starts] - own), rows - starts
        agree = (gaps < 2e-3 * own) & (filled[rows] - filled[starts] > 1)
        each = agree * np.log10((own / (2 * gaps + steps)).clip(1, 1e4))
        # Where only a few of many columns agree, they may well be copies of each other.
        weight = agree.sum(axis=1) / (own > 0).sum(axis=1).clip(1)
        digits = weight * each.sum(axis=1) + (1 - weight) * each.max(axis=1) - np.log10(30 * lengths.clip(1))
        twins = (lengths == 1) & (gaps < steps / 2).all(axis=1)  # the subtotal of one row, if it stands among others
        kept = (digits > 0) | twins
        runs.update(zip(rows[kept].tolist(), (starts[kept] - 1).tolist(), digits[kept].clip(0).tolist(), strict=True))
    chains: dict[int, tuple[float, int]] = {}
    for row, previous, gained in sorted(runs):
        chains[row] = max(chains.get(row, (0, -1)), (gained + chains.get(previous, (0,))[0], previous))
    found, enough = set(), 3 + np.log10(max(len(values), 1))
    for row, (evidence, previous) in reversed(chains.items()):
        if evidence > enough or row in found:
            found |= {row, previous}
    return sorted(found & chains.keys())


def _total_error(rows: pd.Index, reason: str) -> DataError:
    return DataError(
        f"Row {rows[0]} looks like a total or another statistic: {reason}. Leave out such rows with --skip-rows "
        f"{','.join(map(str, rows[:1000]))}, or fit them with --keep-totals."
    )
