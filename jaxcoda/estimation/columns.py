"""Making designs orthonormal, and refusing those that cannot determine their coefficients."""

from collections.abc import Sequence

import numpy as np

from jaxcoda.design.matrix import Design
from jaxcoda.errors import DataError, listing
from jaxcoda.estimation.folding import largest_factor
from jaxcoda.estimation.projection import Factors, Projection, distinct_rows
from jaxcoda.estimation.whitening import whiten
from jaxcoda.models import PartColumns, Side
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import centered

MAX_COLUMNS = 2500
"""The most design columns of an unpenalized fit."""

MAX_CURVATURE = 250_000_000
"""The most parts x columns^2 of an unpenalized fit: 2 GB."""

MAX_DUMMIES = 100_000_000
"""The most rows x columns of a design in which the dummies of one factor do not count against those limits."""

ABSORBED = 1e-8
"""A column of which less than this fraction is left by other terms is taken to be a combination of them."""


def check_design(design: Design, n: int, D: int) -> None:
    """Refuse a design that is too large even if its largest factor can be absorbed, before it is built."""
    k = len(design.spans[-1])
    check_size(k - len(largest_factor(design)[1]) * (n * k <= MAX_DUMMIES), D)


def check_size(k: int, D: int) -> None:
    """Refuse an unpenalized fit of `k` columns and `D` parts that would not fit in memory."""
    if k > MAX_COLUMNS or D * k * k > MAX_CURVATURE:
        raise DataError(
            f"The design has {k:,} columns for {D:,} parts, which would not fit in memory. The limits are "
            f"{MAX_COLUMNS:,} columns, and {MAX_CURVATURE:,} for parts x columns^2. Use fewer, or a penalty; or absorb "
            "a factor of many levels, as in 'y ~ x | unit'."
        )


def whiten_side(
    x: np.ndarray,
    design: Design,
    span: range,
    weights: np.ndarray,
    factors: Factors | None,
    without: Sequence[int] = (),
) -> Side:
    """Whiten the columns `span` of a design, in place unless some are left out. If all are, one of zeros stays."""
    kept = np.setdiff1d(np.arange(len(span)), without)
    x, n = x[kept] if without else x[span.start : span.stop], np.count_nonzero(weights)
    basis, names = design.basis(span, without), np.array(design.columns[span.start : span.stop], object)[kept]
    sizes = () if factors is None else factors.sizes
    if n <= basis.shape[1] + max(sizes, default=0):
        levels = f" and {max(sizes):,} absorbed levels" if sizes else ""
        raise DataError(
            f"The design has {basis.shape[1]:,} columns ({listing(design.terms)}){levels} but only {n:,} rows; it "
            "needs more rows than columns. Use fewer terms or levels, or a penalty such as penalty=Lasso(0.01)."
        )
    if not len(x):
        return Side(np.zeros((1, len(weights))), np.zeros((len(span), 1)), np.zeros((1, sum(sizes))))
    intercept = not without and span.start in design.terms.get("Intercept", ()) and x[0, 0] == 1
    sample, effects = x[:, : min(n, 1000)].copy(), np.zeros((len(x), 0))
    if factors is not None and sizes:
        effects = _demean(x, names, np.abs(basis).max(axis=1) == 1, weights, factors)
    whitening = whiten(x, weights, basis, intercept)
    if whitening.collinear:
        involved = np.abs(whitening.null) > 1e-5 * np.abs(whitening.null).max()
        raise _collinear(names[involved], sample[involved], () if factors is None else factors.labels)
    to_raw = np.zeros((len(span), basis.shape[1]))
    to_raw[kept] = whitening.to_raw
    return Side(x[: basis.shape[1]], to_raw, whitening.to_raw.T @ effects)


def partial_by_part(rows: Rows, names: list[str], shared: int, design: Design, factors: Factors) -> PartColumns:
    """The by-part columns of `rows`, of which the first are `shared`, given its whitened design."""
    cells, weights = rows.by_part, np.broadcast_to(rows.cell_weights, rows.y.shape)
    q, D, size = cells.shape
    left, coef, effects = np.empty_like(cells), np.empty((q, D, len(rows.x))), np.empty((q, D, sum(factors.sizes)))
    for parts in distinct_rows(weights > 0):
        found = Projection(rows.x, factors, weights[parts[0]])(cells[:, parts].reshape(-1, size))
        left[:, parts], coef[:, parts], effects[:, parts] = (a.reshape(q, len(parts), a.shape[1]) for a in found)
    left[:shared] = centered(left[:shared], rows.available, 1)
    top = np.abs(cells).max(axis=(1, 2), keepdims=True)
    before, after = (np.sqrt(np.einsum("qdn,qdn,dn->qd", a, a, weights)) for a in (cells / top, left / top))
    before[:shared], after[:shared] = before[:shared].max(1, keepdims=True), after[:shared].max(1, keepdims=True)
    others = f"the row-level terms{' and the effects of ' * bool(factors.sizes)}"
    others += listing(factors.labels)
    assert design.by_part is not None
    blocks = {design.by_part.columns[c]: block for block in design.by_part.blocks for c in block.columns}
    for name, flat in zip(names[shared:], after[shared:] <= ABSORBED * before[shared:], strict=True):
        if (lost := flat & np.isin(range(D), design.covered(blocks[name]))).any():
            raise DataError(
                f"{name} has no coefficient for {listing(map(repr, np.compress(lost, design.parts).tolist()))}, where "
                f"it is constant or is explained by {others}. Use one coefficient that all parts share; or give each "
                "other part a by-part variable of its own, which is 0 for the rest."
            )
    if (lost := after[:shared, 0] <= ABSORBED * before[:shared, 0]).any():
        raise DataError(
            f"{listing(np.compress(lost, names[:shared]))} is explained by {others}, of which every part has its own. "
            "It needs to differ between parts in a way that changes from row to row. Leave it out."
        )
    scale = top[:, 0, 0] * np.sqrt(np.mean(after**2, axis=1))
    left /= scale[:, None, None]
    values, vectors = np.linalg.eigh(np.einsum("adn,bdn->ab", left * weights, left, optimize=True) / D)
    if values[0] < 1e-13:
        raise DataError(f"These by-part terms are collinear: {listing(np.compress(abs(vectors[:, 0]) > 1e-5, names))}.")
    return PartColumns(left, scale, coef, effects)


def _demean(x: np.ndarray, names: np.ndarray, alone: np.ndarray, weights: np.ndarray, factors: Factors) -> np.ndarray:
    """Take the factors' effects out of `x`, and name each column that stands `alone` and has nothing left."""

    def largest(values: np.ndarray) -> np.ndarray:
        return np.maximum(values.max(axis=1), -values.min(axis=1))

    low, high = x.min(axis=1), x.max(axis=1)
    effects, nothing = factors.take_out(x, weights), ABSORBED * (high - low) + 1e-13 * np.maximum(high, -low)
    lost, labels = largest(x) <= nothing, factors.labels
    if (named := lost & alone).any():
        raw = x[named] + [factors.at_rows(own).sum(axis=0) for own in effects[named]]
        each = [largest(factors.only(f).demean(raw, weights)[0]) <= nothing[named] for f in range(len(labels))]
        culprits = [labels[by.argmax()] if by.any() else " and ".join(labels) for by in np.transpose(each)]
        pairs = (f"{name} (by {culprit})" for name, culprit in zip(names[named], culprits, strict=True))
        raise DataError(
            f"These terms do not vary apart from the effects of a factor, which take their place: {listing(pairs)}. "
            "Leave them out. For a difference in differences, write the interaction alone: 'treated:after'."
        )
    x[lost] = 0
    return effects


def _collinear(names: np.ndarray, sample: np.ndarray, absorbed: Sequence[str]) -> DataError:
    if absorbed:
        return DataError(
            f"These columns are collinear, given the effects of {listing(absorbed)}: {listing(names, 12)}. Drop one "
            "of them. In an event study, leave out a second period or add units that are never treated."
        )
    if len(names) == 1:
        return DataError(f"{names[0]} is constant in the rows fitted, so it explains nothing. Leave it out.")
    sums, remedy = sample.sum(axis=0), "Drop one of them, or use a penalty."
    if np.ptp(sums) <= 1e-6 * abs(sums.mean()) and not any("[" in name for name in names):
        remedy = (
            f"They sum to {sums.mean():g}: if they are shares, declare them as a composition with "
            f"parts={{'name': {names.tolist()}}}. Otherwise drop one."
        )
    return DataError(f"These columns are collinear: {listing(names, 12)}. {remedy}")
