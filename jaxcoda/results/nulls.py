"""Sign-flip tests of a fit: refitting it without a term, or with lambda = 1, and testing what was left out."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcoda.design.arranged import Problem
from jaxcoda.errors import ConvergenceError, DataError
from jaxcoda.inference.covariance import NeweyWest, bread
from jaxcoda.inference.flips import FlipResult, flip_test
from jaxcoda.methods import Params
from jaxcoda.methods.base import MAX_STEPS, estimate_on_host
from jaxcoda.methods.nested import Nested
from jaxcoda.optim.curvature import model_shares
from jaxcoda.host import host_jit
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.rows import Rows, flatten, positions

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit


def flip_term(fit: "Fit", term: str) -> FlipResult:
    """Refit with the whitened columns that carry the term set to zero, and test their coefficients' scores."""
    problem, method, where = fit._problem, fit.method, positions(fit._solution)
    x, carries = _isolate(problem, term)
    emptied = problem.rows.replace(x=x * ~carries[:, None])
    if isinstance(method, Nested) and not _identifies(method, emptied):  # lambda is redundant, so any value will do
        ignored = where.model.dissimilarity
        null = _with_lambdas(fit, emptied, np.ones(len(ignored)))
    else:
        null, ignored = estimate_on_host(method, emptied, None, np.asarray(MAX_STEPS)), ()
        if isinstance(method, Nested) and not null.converged:  # lambda runs off, and the estimate stands in
            null = _with_lambdas(fit, emptied, fit._solution.model.dissimilarity)
    tested = np.concatenate([block[carries[span]].ravel() for span, block in method.by_column(where)])
    kept = x[: problem.k][~carries[: problem.k]]
    return _flip(fit, _reached(null, f"no {term}").model, problem.rows.replace(x=x), tested, kept, ignored)


def ordinary_logit(fit: "Fit") -> Solution:
    """A nested fit's model, refitted with every lambda at 1."""
    return _reached(_with_lambdas(fit, fit._problem.rows, np.ones_like(fit.model.dissimilarity)), "lambda = 1")


def flip_lambdas(fit: "Fit") -> FlipResult:
    """Test the scores of the lambdas at the ordinary logit."""
    rows, tested = fit._problem.rows, positions(fit._solution).model.dissimilarity
    return _flip(fit, ordinary_logit(fit).model, rows, tested, rows.x[: fit._problem.k])


def _flip(fit: "Fit", null: Params, rows: Rows, tested: Any, design: Any, ignored: Any = ()) -> FlipResult:
    """Test the parameters at the positions `tested`, allowing for the fit of all the others but those `ignored`."""
    method, size, curved = fit.method, len(flatten(null)), rows
    if isinstance(method, Nested):
        # Away from its optimum, a nonlinear mean's observed Hessian can be indefinite. With the residuals set to zero
        # it is the expected one, in which the mean's parameters stand apart from the method's own.
        size, curved = len(flatten(null.model)), rows.replace(y=_shares(null.model, rows))
    free = np.setdiff1d(np.arange(size), [*tested, *ignored])
    return flip_test(method, null, rows, bread(method, null, curved), tested, free, _units(fit), design)


def _isolate(problem: Problem, term: str) -> tuple[np.ndarray, np.ndarray]:
    """The whitened design, rotated so that some columns span the model without the term; and which are the others."""
    design, start, blocks, carries = problem.design, 0, [], []
    for span, to_raw_columns in zip(design.spans, problem.maps, strict=False):
        columns, k = [i - span.start for i in design.terms[term] if i in span], to_raw_columns.shape[1]
        own, h = to_raw_columns[columns], int(np.sum(np.abs(design.basis(span)[columns]).sum(axis=0) > 0))
        rotation = np.linalg.svd(own / np.abs(own).max(axis=1, keepdims=True))[2] if h else np.eye(k)
        blocks.append(rotation @ problem.rows.x[start : start + k])
        carries.append(np.arange(k) < h)
        start += k
    return np.concatenate(blocks), np.concatenate(carries)


def _identifies(method: Nested, rows: Rows) -> bool:
    try:
        method.check(rows)
    except DataError:
        return False
    return True


def _with_lambdas(fit: "Fit", rows: Rows, lambdas: np.ndarray) -> Solution:
    start = Params(dataclasses.replace(fit._solution.model, dissimilarity=lambdas))
    return estimate_on_host(dataclasses.replace(fit.method, held=True), rows, start, np.asarray(MAX_STEPS))  # type: ignore[call-arg]


def _reached(solution: Solution, what: str) -> Solution:
    if not solution.converged:
        raise ConvergenceError(
            f"The null model ({what}) has no optimum that the solver could reach, so there is no test."
        )
    return solution


@host_jit
def _shares(model: Any, rows: Rows) -> Any:
    return model_shares(model, rows)[1]


def _units(fit: "Fit") -> np.ndarray:
    """Each row's independent unit: its cluster, a stretch of time twice as long as the lags, or itself."""
    if fit._problem.clusters is not None:
        return fit._problem.clusters
    return np.arange(fit.nobs) // (2 * fit.vcov.lags + 1 if isinstance(fit.vcov, NeweyWest) else 1)
