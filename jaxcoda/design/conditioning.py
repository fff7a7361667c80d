"""Making a problem's designs orthonormal, and refusing those that cannot determine their coefficients."""

import numpy as np

from jaxcoda.design.arranged import Problem
from jaxcoda.design.matrix import Design
from jaxcoda.design.whitening import whiten
from jaxcoda.errors import DataError, listing

MAX_COLUMNS = 2500
"""The most design columns of an unpenalized fit."""

MAX_CURVATURE = 250_000_000
"""The most parts x columns^2 of an unpenalized fit: 2 GB."""


def check_size(k: int, D: int) -> None:
    """Refuse an unpenalized fit of `k` columns and `D` parts that would not fit in memory."""
    if k > MAX_COLUMNS or D * k * k > MAX_CURVATURE:
        raise DataError(
            f"The design has {k:,} columns for {D:,} parts, which would not fit in memory. The limits are "
            f"{MAX_COLUMNS:,} columns, and {MAX_CURVATURE:,} for parts x columns^2. Use fewer, or a penalty."
        )


def whitened(problem: Problem) -> Problem:
    """The problem with orthonormal designs. The arrays of the problem given are overwritten."""
    rows, maps = problem.rows, []
    check_size(len(problem.design.spans[0]), len(rows.y))
    for design, name in ((problem.design, "x"), (problem.precision, "extra")):
        if design is not None:
            x, pieces = getattr(rows, name), []
            for span in design.spans:
                maps.append(_whiten_side(x[span.start : span.stop], problem, design, span))
                pieces.append(x[span.start : span.start + maps[-1].shape[1]])
            rows = rows.replace(**{name: pieces[0] if len(pieces) == 1 else np.concatenate(pieces)})
    method = problem.method.whitened_as(maps)
    method.check(rows)
    return problem.replace(method=method, rows=rows, maps=tuple(maps))


def _whiten_side(x: np.ndarray, problem: Problem, design: Design, span: range) -> np.ndarray:
    basis, names = design.basis(span), np.array(design.columns[span.start : span.stop], object)
    if problem.n <= basis.shape[1]:
        raise DataError(
            f"The design has {basis.shape[1]:,} columns ({listing(design.terms)}) but only {problem.n:,} rows; it "
            "needs more rows than columns. Use fewer terms or levels, or a penalty such as penalty=Lasso(0.01)."
        )
    intercept = span.start in design.terms.get("Intercept", ()) and x[0, 0] == 1
    sample = x[:, : min(problem.n, 1000)].copy()
    whitening = whiten(x, np.asarray(problem.rows.weights), basis, intercept)
    if whitening.collinear:
        involved = np.abs(whitening.null) > 1e-5 * np.abs(whitening.null).max()
        if involved.sum() == 1:
            raise DataError(
                f"{names[involved][0]} is constant in the rows fitted, so it explains nothing. Leave it out."
            )
        sums = sample[involved].sum(axis=0)
        closed = np.ptp(sums) <= 1e-6 * abs(sums.mean()) and not any("[" in name for name in names[involved])
        remedy = "Drop one of them, or use a penalty."
        if closed:
            remedy = (
                f"They sum to {sums.mean():g}: if they are shares, declare them as a composition with "
                f"parts={{'name': {names[involved].tolist()}}}. Otherwise drop one."
            )
        raise DataError(f"These columns are collinear: {listing(names[involved], 12)}. {remedy}")
    return whitening.to_raw
