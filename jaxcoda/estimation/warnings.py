"""What a user should be told about a fit that converged."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxcoda.design.matrix import Design
from jaxcoda.design.problem import pad
from jaxcoda.design.response import read_parts
from jaxcoda.errors import listing
from jaxcoda.estimation.outcomes import limit_notice
from jaxcoda.estimation.projection import Projection
from jaxcoda.estimation.setup import Setup
from jaxcoda.models import level_sums
from jaxcoda.models.absorbed import is_nested
from jaxcoda.special import is_whole

FEW = 5
"""A coefficient rests on few units if they count for less than this, and for less than a fifth of all."""

FOLLOWS_DEPTH = "the share that replaces a zero follows this term"
"""How the warning of unequal depth goes on after its term. `changed_parts` refuses a term that has it."""

WITHHELD = "The term's tests, intervals and effects would be false, and are withheld."
"""What that warning adds for counts that have enough zeros."""

TOLERATED_ERRORS = 0.5
"""A bias of so many standard errors is accepted. A 95% interval then still covers 92%."""

PRECISION_WITHIN = "The precision varies within the levels of"
PRECISION_HIDDEN = "The precision cannot be told from the effects of"
"""How the warnings begin of a short panel whose precision is not reported."""


def fit_warnings(setup: Setup, vcov: Any) -> Iterator[str]:
    if setup.pinned is not None:
        yield setup.pinned.notice(setup.spec.response.parts, [factor.label for factor in setup.spec.design.absorbed])
    if notice := limit_notice(setup.spec, setup.template):
        yield notice
    if columns := [name for own in (setup.spec.design, setup.spec.precision) if own for name in own.undetermined]:
        yield f"{needs_empty_cell(columns)} Such coefficients are NaN."
    if vcov != "classical":
        yield from _resting_on_few(setup, vcov)
    yield from _following_depth(setup)


def needs_empty_cell(columns: Iterable[str]) -> str:
    return (
        f"No row lies in a cell of an interaction with which {listing(columns)} would compare. Choose base levels that "
        "have rows, as in C(site, Treatment('B')); or use contrasts(), with `at` the rows whose cells were fitted."
    )


def rests_on_few(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many units count, given their shares of a variance on the last axis; and whether that is few."""
    with np.errstate(invalid="ignore"):
        counts = shares.sum(axis=-1) ** 2 / np.sum(shares**2, axis=-1)
    return counts, counts < min(FEW, shares.shape[-1] / 5)


def _resting_on_few(setup: Setup, vcov: Any) -> Iterator[str]:
    """Name the coefficients whose variance comes from a few rows or clusters: the worst of each term."""
    sample, design = setup.sample, setup.spec.design
    x, weights, units = setup.rows.x[:, : sample.n], sample.weights, sample.units

    def by_unit(values: np.ndarray) -> np.ndarray:
        return values if sample.clusters is None else level_sums(values, units, units.max() + 1).T

    counts, few = np.full(len(design.spans[0]), np.inf), np.zeros(len(design.spans[0]), bool)
    if by_unit(np.einsum("kn,kn,n->n", x, x, weights)[None]).max() > 1 / FEW:  # no share can exceed a unit's leverage
        to_raw = setup.sides["x"].to_raw
        counts, few = rests_on_few(
            by_unit((to_raw / (np.abs(to_raw).max(axis=1, keepdims=True) + 1e-300) @ x) ** 2 * weights)
        )
    if setup.fold is not None and sample.clusters is None:
        sizes, own = np.bincount(setup.fold.codes[: sample.n]), setup.fold.columns
        first = sizes[0] if len(sizes) > len(own) else np.inf  # each coefficient compares its level with the first
        counts[own] = (1 / sizes[-len(own) :] + 1 / first) ** 2 / (sizes[-len(own) :] ** -3.0 + first**-3.0)
        few[own] = counts[own] < FEW
    # Everyone knows that a unit's own dummy rests on that unit.
    factors = design.main_factors(sample.frame) if few.any() and sample.clusters is not None else []
    skipped = ["Intercept", *(label for label, codes in factors if is_nested(codes, units))]
    terms = ([c for c in own if c < len(few) and few[c]] for term, own in design.terms.items() if term not in skipped)
    worst = sorted((min(columns, key=counts.__getitem__) for columns in terms if columns), key=counts.__getitem__)
    if named := [f"{design.columns[c]} (about {counts[c]:.0f})" for c in worst]:
        kind = "rows" if sample.clusters is None else "clusters"
        consequence = f"Their errors are borrowed in part from the other {kind}, which are assumed to be as noisy."
        if vcov not in ("robust", "bootstrap"):
            consequence = f"Their {vcov} errors are unreliable; the default, vcov='robust', allows for this."
        yield f"These coefficients rest on few {kind}: {listing(named)}. {consequence}"


def _following_depth(setup: Setup) -> Iterator[str]:
    """Name each term that the share which stands in for a zero follows, or the depth of counts; and any not tested."""
    spec, sample = setup.spec, setup.sample
    replaced = spec.replaced.get(spec.response.name)
    if not (replaced and replaced.count and spec.response.columns) or replaced.censored:
        return
    amounts = read_parts(spec.response, sample.frame)
    zero = (amounts == 0) & (sample.y > 0)
    logs = np.sum(np.log(np.where(zero, sample.y, 1)), axis=0) / np.maximum(zero.sum(axis=0), 1)
    depths = _depths(amounts, zero)
    of_depth = dict(_followed(setup, np.log(np.maximum(depths, 1)), depths > 0)) if depths.any() else {}
    false_squares = _false_squares(setup, zero) if of_depth else 0
    for term in dict(_followed(setup, logs, zero.any(axis=0))) | of_depth:
        yield (
            f"{term}: {FOLLOWS_DEPTH}, by itself or against one count, as it does where the rows' depth does. "
            f"{spec.family.name!r} then reads a difference in depth as an effect on the rare parts. "
            + f"{WITHHELD} "
            * bool(of_depth.get(term, 0) * false_squares > TOLERATED_ERRORS**2)
            + "method='kl' and 'dirichlet_multinomial' need no replacement, and are safe from this. Or add the "
            "logarithm of the rows' depth to the formula, which frees the other terms of it."
        )


def _depths(amounts: np.ndarray, zero: np.ndarray) -> np.ndarray:
    """Each row's total count, or 0 where that is not known, as it is not for amounts that were never counted.

    Whole numbers are counts if 1 is over half as common as any other positive value in the parts that have zeros.
    Counts that were closed still show their depth: a row's small shares are whole multiples of its smallest.
    """
    if is_whole(amounts).all():
        rare = amounts[zero.any(axis=1)].round()
        commonest = np.unique(rare[rare > 0], return_counts=True)[1].max(initial=2)
        if 2 * np.sum(rare == 1) > commonest:
            return amounts.sum(axis=0)
    rows, smallest = zero.any(axis=0), np.min(amounts, axis=0, where=amounts > 0, initial=np.inf)
    counts = np.where(amounts < 20 * smallest, amounts / smallest, 0)
    counted = rows & (np.count_nonzero(counts, axis=0) > 2) & (np.abs(counts - counts.round()) < 0.1).all(axis=0)
    return amounts.sum(axis=0) / smallest * counted * (2 * counted.sum() > rows.sum())


def _false_squares(setup: Setup, zero: np.ndarray) -> float:
    """The sum of the squared t statistics that a term would get from depth alone, if it gave log depth a variance of 1.

    A zero's stand-in does not grow with depth as a count does, so a part's log share moves with log depth by about the
    fraction of its rows that are zeros.
    """
    y, n, size = setup.sample.y[parts := zero.any(axis=1)], setup.sample.n, len(setup.rows.weights)
    logs = pad(np.log(np.where(y > 0, y, y.mean(axis=1, keepdims=True))), size, 0)
    residuals = Projection(setup.rows.x, setup.factors, pad(np.full(n, 1 / n), size, 0))(logs).residuals[:, :n]
    return float(n * np.sum(zero[parts].mean(axis=1) ** 2 / (np.mean(residuals**2, axis=1) + 1e-100)))


def _followed(setup: Setup, logs: np.ndarray, rows: np.ndarray) -> Iterator[tuple[str, float]]:
    """The terms that explain some variance of `logs` in these rows, beyond chance and the other terms; and how much."""
    spec, size = setup.spec, len(setup.rows.weights)
    logs, rows = pad(np.where(rows, logs - logs[rows].mean(), 0), size, 0), pad(rows, size, False)

    def unexplained(kept: np.ndarray) -> tuple[float, int]:
        projection = Projection(kept @ setup.rows.x, setup.factors, rows / rows.sum())
        return float(np.sum(projection(logs[None]).residuals[0, rows] ** 2)), len(kept) - projection.null.shape[1]

    if np.ptp(logs[rows]) <= 0.1:
        return
    to_raw = setup.sides["x"].to_raw
    least, rank = unexplained(np.eye(len(setup.rows.x)))
    df = rows.sum() - rank - setup.absorbed
    for terms in _alone_and_together(spec.design) if df > 0 else ():
        columns = [c for term in terms for c in spec.design.terms[term]]
        if columns[-1] >= len(to_raw) or not to_raw[columns].any(axis=1).all():
            continue
        from scipy import linalg, special  # here, because they take a tenth of a second to import

        more, lower = unexplained(
            linalg.null_space(to_raw[columns] / np.abs(to_raw[columns]).max(axis=1, keepdims=True), 1e-10).T
        )
        gain = more - least
        if (
            rank > lower
            and gain > 0.01 * rows.sum()
            and special.fdtrc(rank - lower, df, gain / (rank - lower) / (least / df + 1e-300)) < 0.01
        ):
            yield from ((term, gain / rows.sum()) for term in terms)


def _alone_and_together(design: Design) -> list[tuple[str, ...]]:
    """Each term, and then those of each variable that has several: any one of them may stand in for the others."""
    readers: dict[str, dict[str, None]] = {}
    for block in design.blocks:
        for alias in (alias for name, _ in block.factors for alias in design.names.used(name)):
            readers.setdefault(alias, {})[block.term] = None
    alone = [(term,) for term in design.terms if term != "Intercept"]
    return list(dict.fromkeys([*alone, *map(tuple, readers.values())]))
