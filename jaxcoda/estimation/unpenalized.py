"""One unpenalized fit: its solve, and the `Estimate` of its solution."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from jaxcoda.errors import warn
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.failures import failure
from jaxcoda.estimation.outcomes import check_separation
from jaxcoda.estimation.projection import Factors
from jaxcoda.estimation.search import MAX_GRADIENT_STEPS, MAX_STEPS, estimate_on_host, estimate_with
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.uncertainty import Solved
from jaxcoda.estimation.vanishing import has_free_coefficient
from jaxcoda.estimation.warnings import fit_warnings
from jaxcoda.losses import Loss
from jaxcoda.losses.base import MAX_LOG_PRECISION
from jaxcoda.models import Model
from jaxcoda.optim.loop import Solution, Status
from jaxcoda.runtime.devices import spread_rows
from jaxcoda.runtime.rows import Rows


def solve(
    loss: Loss,
    template: Model,
    rows: Rows,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    factors: Factors | None = None,
) -> Solution:
    """Solve whitened rows, on all devices if they are many. `factors` are their absorbed ones."""
    if optimizer is not None:
        return estimate_with(loss, template, spread_rows(rows), optimizer, np.asarray(max_steps or MAX_GRADIENT_STEPS))
    separate = rows.by_part is None and rows.available is None and template.dispersion is None and template.link.linear
    if loss.quadratic and separate and factors is not None:
        return _projected(loss, template, rows, factors)
    return estimate_on_host(loss, template, spread_rows(rows), max_steps or MAX_STEPS)


@np.errstate(over="ignore", invalid="ignore")
def _projected(loss: Loss, template: Model, rows: Rows, factors: Factors) -> Solution:
    """Least squares in which each part is a regression of its own on the same columns. It compiles nothing."""
    effects = factors.take_out(residuals := loss.residuals(rows, 0.0), rows.weights)  # type: ignore[attr-defined]
    weighted = rows.x * rows.weights  # the columns are demeaned already, and whitened up to rounding
    coef = residuals @ weighted.T @ np.linalg.pinv(weighted @ rows.x.T, hermitian=True)
    for own, slopes in zip(residuals, coef, strict=True):
        own -= slopes @ rows.x
    absorbed = template.absorbed and template.absorbed.from_columns(effects)[0]
    model = template.replace(dense=template.dense.from_full(coef.T), absorbed=absorbed)
    status = Status.CONVERGED if np.isfinite(coef).all() else Status.STALLED
    objective = np.einsum("dn,dn,n->", residuals, residuals, rows.weights)
    return Solution._make((model, objective, np.int32(status), np.int32(1)))


def finish(setup: Setup, solution: Solution, vcov: Any, max_steps: int | None) -> Estimate:
    """A solution's `Estimate`, as yet without errors, after its warnings; or the error that says why there is none."""
    setup, solution = _at_limit(setup, solution, max_steps) or (setup, solution)
    if setup.spec.family.outcome is not None:
        check_separation(setup.spec, setup.sample, setup.rows, setup.sides["x"], setup.factors, solution.model)
    elif solution.converged and has_free_coefficient(setup.loss, solution.model, setup.rows, setup.available):
        solution = solution._replace(status=np.int32(Status.FLAT))  # type: ignore[arg-type]
    estimate = Estimate(
        spec=setup.spec,
        sample=setup.sample,
        model=frozen(setup.restore(solution.model)),
        objective=setup.sample.n * float(solution.objective),
        converged=bool(solution.converged),
        steps=int(solution.steps),
        columns=setup.columns + setup.absorbed,
        parameters=setup.parameters,
        limits=setup.limits(),
        solved=Solved(setup, solution.model),
        max_steps=max_steps,
    )
    if not estimate.converged:
        raise failure(estimate, int(solution.status))
    for message in fit_warnings(setup, vcov):
        warn(message)
    return estimate


def frozen(model: Model) -> Model:
    """A copy that cannot be written to."""
    model = jax.tree.map(np.array, model)
    for leaf in jax.tree.leaves(model):
        leaf.flags.writeable = False
    return model


def _at_limit(setup: Setup, solution: Solution, max_steps: int | None) -> tuple[Setup, Solution] | None:
    """The fit at infinite precision, if the loss has that limit and the rows are as likely there."""
    if (loss := setup.loss.limit) is None:
        return None
    log_precision = solution.model.dispersion(setup.rows)
    if solution.converged and np.any(log_precision < np.log(setup.rows.totals)):
        return None
    rows, template = setup.rows.replace(dispersion=None), setup.template.replace(dispersion=None)
    limit = solve(loss, template, rows, None, max_steps)
    # At a precision of billions, the likelihood itself is known to a few digits only.
    worse = setup.sample.n * (limit.objective - solution.objective) > 0.01 and log_precision.min() < MAX_LOG_PRECISION
    if not limit.converged or worse:
        return None
    warn(
        "The counts vary no more than a multinomial's do around the fitted shares, so the fit is the multinomial, in "
        "which the precision is infinite."
    )
    spec = dataclasses.replace(setup.spec, family=dataclasses.replace(setup.spec.family, loss=loss))
    return setup.replace(spec=spec, loss=loss, rows=rows, template=template), limit
