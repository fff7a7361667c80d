"""`fit`: one regression from a formula and a table."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import optax
import pandas as pd

from jaxcoda.batch.devices import spread_rows
from jaxcoda.design.arranged import Problem, prepare
from jaxcoda.design.compositions import Parts
from jaxcoda.design.conditioning import whitened
from jaxcoda.design.nests import Nests
from jaxcoda.design.replacement import ZeroReplacement
from jaxcoda.design.standardizing import for_penalty
from jaxcoda.errors import DataError, check_count
from jaxcoda.fitting.failures import failure
from jaxcoda.fitting.penalized import check_penalty, fit_penalized
from jaxcoda.inference.covariance import NeweyWest
from jaxcoda.methods import Method
from jaxcoda.methods.base import MAX_GRADIENT_STEPS, MAX_STEPS, estimate_on_host, estimate_with
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.rows import Rows
from jaxcoda.threads import quiet_blas
from jaxcoda.results.fit import Fit
from jaxcoda.results.freedom import warn_of_rare_levels
from jaxcoda.results.uncertainty import choose_vcov


def fit(
    formula: str,
    data: Any,
    *,
    parts: Parts | None = None,
    method: str | Method | None = None,
    weights: str | None = None,
    vcov: str | NeweyWest | None = None,
    cluster: str | None = None,
    zeros: ZeroReplacement | Mapping[str, ZeroReplacement] | None = None,
    available: Any = None,
    nests: Mapping[str, Any] | Nests | None = None,
    penalty: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
) -> Fit:
    """Regress shares, or one number per row, on scalar, factor and compositional covariates.

    Rows with a missing value in any column used are dropped together, with one warning.

    Args:
        formula: In formulaic's syntax. The left side is a name from `parts`, parts joined by `+`, or one expression.
            The right side takes columns, transforms, factors, interactions, names from `parts` and `log_total(name)`.
        data: A pandas, Polars or Arrow table. It is never changed.
        parts: Each composition's name with its columns, as a list or a glob. Rows are closed, so any units will do.
        method: "kl" (the default), "js", "hellinger", "chi2", "tv", "logratio", "dirichlet" or "zadr"; or
            `LogRatio`, `Dirichlet`, `ZADR` or `FDivergence` with options. A scalar response takes none.
        weights: A column of weights, on any scale. Weight 0 drops the row.
        vcov: "classical", "HC0", "HC1", "HC3", "bootstrap" or `NeweyWest(lags)`. The default is "classical" for
            unweighted least squares and likelihoods, "bootstrap" for "tv", and "HC3" otherwise.
        cluster: A column of cluster labels, for clustered errors.
        zeros: A `ZeroReplacement`, or one for each composition by name. It applies only under a logarithm.
        available: A boolean frame with the response's columns, or "nonzero": which parts were on offer.
        nests: Each nest's name with its parts, or `Nests`, for a nested logit.
        penalty: `Lasso`, `Ridge` or `ElasticNet`. It excludes `vcov`, `cluster`, `nests` and `optimizer`.
        optimizer: Any optax optimizer, in place of the default. Where it stops, the default confirms the optimum.
        max_steps: The most steps: by default 300, or 20,000 with an `optimizer` or a `penalty`.

    Raises:
        DataError: The input cannot be used, or has no finite optimum.
        ConvergenceError: The solver stopped short.

    >>> data = pd.DataFrame({"a": [1, 2, 4, 3], "b": [4, 4, 1, 2], "x": [0, 1, 2, 4]})
    >>> fit("a + b ~ x", data).params.round(2).loc["x"].tolist()
    [0.23, -0.23]
    """
    max_steps = None if max_steps is None else check_count("max_steps", max_steps)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise DataError(f"`optimizer` must be an optax optimizer, such as optax.lbfgs(); not {optimizer!r}.")
    if penalty is not None:
        check_penalty(penalty, vcov=vcov, cluster=cluster, optimizer=optimizer)
    reading: dict[str, Any] = {"method": method, "weights": weights, "cluster": cluster, "nests": nests}
    problem = prepare(formula, data, parts=parts, zeros=zeros, available=available, **reading)
    refit = refitter(problem, reading, vcov=vcov, penalty=penalty, max_steps=max_steps if optimizer is None else None)
    return _fit_prepared(problem, vcov, penalty, max_steps, optimizer, refit)


def _fit_prepared(
    problem: Problem,
    vcov: Any = None,
    penalty: Any = None,
    max_steps: int | None = None,
    optimizer: Any = None,
    refit: Any = None,
) -> Fit:
    if penalty is not None:
        return fit_penalized(for_penalty(problem), penalty, max_steps, refit)
    with quiet_blas(len(problem.rows.x) * len(problem.rows.y)):
        problem = whitened(problem)
        vcov = choose_vcov(problem, vcov)
        solution = solve(problem.method, problem.rows, optimizer, max_steps)
    return finish(problem, solution, vcov, refit)


def solve(method: Method, rows: Rows, optimizer: Any = None, max_steps: int | None = None) -> Solution:
    """Solve whitened rows, on all devices if they are many."""
    if optimizer is not None:
        return estimate_with(method, spread_rows(rows), optimizer, np.asarray(max_steps or MAX_GRADIENT_STEPS))
    return estimate_on_host(method, spread_rows(rows), None, np.asarray(max_steps or MAX_STEPS))


def finish(problem: Problem, solution: Solution, vcov: str | NeweyWest, refit: Any = None) -> Fit:
    """The `Fit` of a solution, or the error that says why there is none."""
    objective = problem.n * float(solution.objective)
    result = Fit(problem, solution.model, objective, bool(solution.converged), int(solution.steps), vcov, _refit=refit)
    if not result.converged:
        raise failure(result, int(solution.status))
    if vcov != "classical":
        warn_of_rare_levels(problem)
    return result


def refitter(problem: Problem, reading: Mapping[str, Any], **solving: Any) -> Any:
    """A picklable function of (problem, rules) that fits the same model under other zero replacements, if it has any.

    `reading` holds the options that `prepare` was given, and `solving` any of `vcov`, `penalty` and `max_steps`.
    """
    reading = {name: reading.get(name) for name in ("method", "weights", "cluster", "nests")}
    return functools.partial(_with_rules, reading, solving) if problem.replaced else None


def _with_rules(reading: dict[str, Any], solving: dict[str, Any], problem: Problem, zeros: Any) -> Fit:
    offered = problem.available
    offered = None if offered is None else pd.DataFrame(offered.T, problem.frame.index, list(problem.response.parts))
    same: dict[str, Any] = {"parts": problem.parts, "reserved": problem.taken, "columns": problem.design.names.columns}
    again = prepare(problem.formula, problem.frame, zeros=zeros, available=offered, **same, **reading)
    return _fit_prepared(again, **solving)
