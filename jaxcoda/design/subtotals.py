"""Refusing a part that holds other parts, whose amounts would then be counted twice."""

import collections
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcoda.errors import DataError, listing
from jaxcoda.runtime.threads import quiet_blas

Amounts = Float[np.ndarray, "D n"]

CHANCE = 1e-6
"""The most probability that unrelated parts are taken for a sum and its terms."""

FEWEST_ROWS = 10
"""Fewer rows have under 1 / CHANCE orders, so that no agreement among them is beyond chance."""

SEARCHED_ROWS, SEARCHED_PARTS = 200, 100
"""The search's size. A sum of any parts is found among this many; among more, a sum of its neighbors or of all."""

_PRECISION = 1e-6  # of a table that has been through float32

NEXT_RANK = re.compile(r"\s*[|;]|\W(?=[a-z]__)")
"""What separates the steps of a lineage."""


class DoubleCountingError(DataError):
    """A part holds other parts. This is a fault of the whole table, though a few of its rows may not show it."""


def check_disjoint(amounts: Amounts, parts: Sequence[str], remedy: str = "") -> None:
    """Refuse a part that holds others, by its label or as their sum. `remedy` ends the message."""
    check_one_rank(amounts, parts)
    if len(parts) > 2 and amounts.shape[1] >= FEWEST_ROWS:
        for whole, terms in _sums(amounts):
            raise DoubleCountingError(
                f"Part {parts[whole]!r} is the sum of {listing(repr(parts[j]) for j in terms)} in every row, so they "
                f"would be counted twice. Leave out either it or them.{remedy}"
            )


def check_one_rank(amounts: Amounts, parts: Sequence[str]) -> None:
    """Refuse a part that holds those which continue its lineage."""
    for whole, held in descendants(parts).items():
        if holds(amounts[whole], amounts[held]) and amounts[held].any():
            raise DoubleCountingError(
                f"Part {parts[whole]!r} holds the parts that continue its lineage, such as {parts[held[0]]!r}, so "
                "they would be counted twice. Keep one rank, with --rank species or jc.read(..., rank='species'). If "
                "it is only what was not classified further, add ';unclassified' to its name."
            )


def holds(whole: Float[np.ndarray, " n"], held: Amounts) -> bool:
    """Whether a part is never smaller than any of some others."""
    return not (held * (1 - _PRECISION) > whole).any()


def descendants(parts: Sequence[str]) -> dict[int, list[int]]:
    """For each part whose label is the start of others' lineages, those others."""
    found = collections.defaultdict(list)
    if any(map("".join(parts).__contains__, ("|", ";", "__"))):
        positions = {name.rstrip("|; "): j for j, name in enumerate(parts)}
        for name, j in positions.items():
            for rank in NEXT_RANK.finditer(name):
                if (above := name[: rank.start()]) in positions:
                    found[positions[above]].append(j)
    return found


def _sums(amounts: Amounts) -> Iterator[tuple[int, Int[np.ndarray, " terms"]]]:
    """Each part that is the sum of some others to within rounding, in every row and beyond chance; and those."""
    D, n = amounts.shape
    some = amounts[:, :: -(-n // SEARCHED_ROWS)]
    if (top := some.max()) > 1e100 or top < 1e-100:  # so that squares are finite
        return
    step = _last_digit(some)

    def agree(whole: np.ndarray, total: np.ndarray, terms: np.ndarray | int) -> Bool[np.ndarray, "..."]:
        return np.asarray((np.abs(whole - total) <= step / 2 * (terms + 1) + _PRECISION * whole).all(axis=-1))

    common = np.count_nonzero(some, axis=1) >= FEWEST_ROWS
    running = np.concatenate([np.zeros_like(some[:1]), np.cumsum(some, axis=0)])
    wholes, starts, stops = _runs(running.sum(axis=1))
    inside = (starts <= wholes) & (wholes < stops)
    counts = stops - starts - inside
    fits = np.flatnonzero(common[wholes] & (counts > 1))
    for rows in (slice(FEWEST_ROWS), slice(None)):  # a few rows rule out most runs
        whole = some[wholes[fits], rows] * (1 + inside[fits, None])
        fits = fits[agree(whole, running[stops[fits], rows] - running[starts[fits], rows], counts[fits, None])]
    tried = [
        (whole, (run := np.arange(start, stop))[run != whole], 3 * D * D)
        for whole, start, stop in zip(wholes[fits], starts[fits], stops[fits], strict=True)
    ]
    if D <= SEARCHED_PARTS:
        with quiet_blas(D):
            terms = _regressions(some)
            counts = terms.sum(axis=1)
            fits = common & (counts > 1) & agree(some, terms @ some, counts[:, None])
        tried += [(whole, np.flatnonzero(terms[whole]), D * 2**D) for whole in np.flatnonzero(fits)]
    for whole, held, ways in tried:
        if _log_chance(some[whole], some[held]) + math.log(ways) < math.log(CHANCE) and agree(
            amounts[whole], amounts[held].sum(axis=0), len(held)
        ):
            yield whole, held


def _last_digit(values: Amounts) -> float:
    """The power of ten, at most 1, to which the values were rounded; or 0. The largest of each part and row tell."""
    steps = 10.0 ** -np.arange(9)[:, None]
    multiples = np.concatenate([values.max(axis=0), values.max(axis=1)]) / steps
    return float(steps[(np.abs(multiples - multiples.round()) <= 1e-12 * multiples).all(axis=1)].max(initial=0))


def _runs(running: Float[np.ndarray, " D+1"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each part with three runs, by start and stop: the nearest to its size just before and after it, and all parts."""
    sizes, middles = np.diff(running), (running[:-1] + running[1:]) / 2
    D, own = len(sizes), np.arange(len(sizes))
    before, after = np.searchsorted(middles, [running[:-1] - sizes, running[1:] + sizes])
    largest = [sizes.argmax()]
    return (
        np.concatenate([own, own, largest]),
        np.concatenate([before, own + 1, [0]]),
        np.concatenate([own, after, [D]]),
    )


def _regressions(values: Amounts) -> Bool[np.ndarray, "D D"]:
    """For each part, the smaller parts whose coefficients in its regression on them are nearer to 1 than to 0.

    With the Gram matrix L L', row j of L^-1 is that regression's residual. A small ridge lets exact sums through.
    """
    order = np.argsort(values.sum(axis=1))
    norms = np.linalg.norm(values[order], axis=1) + 1e-150
    scaled = values[order] / norms[:, None]
    residuals = np.linalg.inv(np.linalg.cholesky(scaled @ scaled.T + 1e-10 * np.eye(len(order)))) / norms
    terms = np.zeros(residuals.shape, bool)
    terms[order[:, None], order] = np.tril(-residuals > np.diag(residuals)[:, None] / 2)
    return terms


def _log_chance(whole: Float[np.ndarray, " n"], terms: Amounts) -> float:
    """The log of a bound on the probability that a sum agrees this well by chance.

    Shuffle one term's positive values among its k rows. If the sum is off by at most g, it agrees as well only where
    each row i gets one of the m_i values within 2 g of its own. By Bregman's inequality, at most prod (m_i!)^(1/m_i) of
    the k! orders do so. Zeros stay, since rare parts occur together, and rows with the same shares count once. Two
    terms must pass, since one alone shows only that a part is a copy of another.
    """
    total = terms.sum(axis=0)
    reach = 2 * np.abs(whole - total).max()
    if reach >= terms.max():  # every order agrees as well
        return 0.0
    distinct = np.unique((terms / np.where(total > 0, total, 1)).round(9), axis=1, return_index=True)[1]
    log_factorials = np.cumsum(np.log(np.arange(len(whole) + 1).clip(1)))
    found = []
    for term in terms[:, distinct]:
        values = np.sort(term[term > 0])
        width = reach + _PRECISION * values
        near = np.searchsorted(values, values + width, "right") - np.searchsorted(values, values - width)
        found.append(np.sum(log_factorials[near] / near) - log_factorials[len(values)])
    return float(sorted(found)[1])
