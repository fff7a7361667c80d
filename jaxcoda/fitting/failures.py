"""Saying why a solve did not end at an optimum."""

import numpy as np

from jaxcoda.errors import ConvergenceError, DataError, in_rows, listing
from jaxcoda.methods.base import held_cells
from jaxcoda.methods.dirichlet import MAX_LOG_PRECISION
from jaxcoda.methods.nested import Nested
from jaxcoda.optim.newton import Status
from jaxcoda.results.fit import Fit


def failure(fit: Fit, status: int) -> Exception:
    """A `DataError` if the data have no finite optimum, and otherwise a `ConvergenceError` that carries `fit`."""
    if status == Status.FLAT and (absent := _never_offered(fit)):
        return DataError(absent)
    cause = _vanishing(fit, certain=status == Status.FLAT) or _unbounded_precision(fit)
    if cause:
        return DataError(f"The {fit.method.name!r} fit has no finite optimum: {cause}")
    if status == Status.FLAT and isinstance(fit.method, Nested):
        return DataError(
            "The dissimilarity (lambda) is not identified: the fit is as good along a whole line of values. Add a "
            "covariate that moves the shares within the nests, give Nests(between=...) fewer terms, or drop `nests`."
        )
    if status == Status.FLAT:
        return DataError(
            f"The {fit.method.name!r} fit has no unique optimum: some coefficient does not change it. This happens "
            "where a part is unavailable, or is the only one, throughout a level. Merge levels or parts, or drop the "
            "term."
        )
    advice = (
        "Raise `max_steps`." if status == Status.MAX_STEPS else "No step lowers the objective; look for extreme rows."
    )
    return ConvergenceError(f"The {fit.method.name!r} fit did not converge in {fit.steps} steps. {advice}", fit)


def _vanishing(fit: Fit, certain: bool) -> str | None:
    """Name the parts whose coefficients are left free by the rows in which their fitted share has not vanished."""
    problem = fit._problem
    if not problem.response.compositional or not np.isfinite(fit._fitted).all():
        return None
    y, m, x = problem.observed.T, fit._fitted.T, problem.rows.x[: problem.k, : problem.n]
    offered = (
        np.ones(y.shape, bool) if problem.rows.available is None else np.asarray(problem.rows.available)[:, : problem.n]
    )
    lost = ~held_cells(y, m, problem.row_weights) | ~offered
    free = [
        j
        for j, rows in enumerate(lost)
        if rows.any() and np.linalg.eigvalsh(x[:, ~rows] @ x[:, ~rows].T)[0] < 1e-9 * problem.n
    ]
    if not free and certain and not isinstance(fit.method, Nested):
        free = np.flatnonzero(((m < 1e-8 * (y @ problem.row_weights)[:, None]) & offered).any(axis=1)).tolist()
    if not free:
        return None
    groupings, index, places = problem.design.groupings(problem.frame), problem.frame.index, []
    for j in free:
        levels = [
            f"{label} = {names[i]!r}"
            for label, names, codes in groupings
            for i in np.flatnonzero(np.bincount(codes, ~lost[j], len(names)) == 0)
        ]
        where = "in every row" if lost[j].all() else f"where {listing(levels)}" if levels else in_rows(index[lost[j]])
        places.append(f"{problem.response.parts[j]!r} {where}")
    return (
        f"nothing holds the coefficients of {'; '.join(places)}, where the part is absent or its fitted share runs to "
        "0. Amalgamate such a part with another, merge or drop the level or term, or use a penalty"
        f"{'' if fit.method.name == 'kl' else '; method=' + repr('kl') + ' is the least prone to this'}."
    )


def _never_offered(fit: Fit) -> str | None:
    """Name the levels in which a part was never on offer, and so has no coefficient."""
    problem = fit._problem
    if problem.available is None:
        return None
    places = [
        f"{part!r} where {label} = {levels[i]!r}"
        for label, levels, codes in problem.design.groupings(problem.frame)
        for part, offered in zip(problem.response.parts, problem.available, strict=True)
        for i in np.flatnonzero(np.bincount(codes, offered, len(levels)) == 0)
    ]
    if not places:
        return None
    return (
        f"A part that is never available in a level has no coefficient there: {listing(places)}. Merge that level with "
        "one where the part is on offer, drop the term, or fit the levels apart, each with its own parts."
    )


def _unbounded_precision(fit: Fit) -> str | None:
    if fit._problem.precision is None:
        return None
    beyond = fit._solution.nuisance @ fit._problem.rows.extra[:, : fit.nobs] >= MAX_LOG_PRECISION
    if not beyond.any():
        return None
    return (
        f"the mean reproduces the shares {in_rows(fit._problem.frame.index[beyond])}, so the precision "
        "grows without bound. Use fewer terms, or method='kl'."
    )
