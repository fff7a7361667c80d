"""One penalized fit, and what a path shares with it: the null fit, the largest strength, and the failures."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxcoda.batch.sweep import Sweep
from jaxcoda.design.arranged import Problem
from jaxcoda.design.standardizing import Standardized, check_cells, standardized
from jaxcoda.design.whitening import COLLINEAR
from jaxcoda.errors import ConvergenceError, DataError, listing
from jaxcoda.methods import Method, Params
from jaxcoda.methods.base import MAX_GRADIENT_STEPS, held_cells
from jaxcoda.methods.penalized import Loss
from jaxcoda.optim.curvature import weighted_loss
from jaxcoda.host import host_jit
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.newton import Status
from jaxcoda.optim.rows import Rows
from jaxcoda.penalties import ElasticNet
from jaxcoda.results.fit import Fit

EXACT = 1e-9
"""The KKT tolerance of a `Fit`, as a fraction of a row's typical slope."""


def check_penalty(penalty: Any, **others: Any) -> None:
    """Refuse what is not a penalty, and the arguments of `fit` that mean nothing beside one."""
    if not isinstance(penalty, ElasticNet):
        raise DataError(f"`penalty` must be Lasso(strength), Ridge(strength) or ElasticNet(...), not {penalty!r}.")
    for name in ("vcov", "cluster"):
        if others[name] is not None:
            hint = " In fit_path, `cluster` keeps clusters whole in the folds." * (name == "cluster")
            raise DataError(f"A penalized fit has no standard errors, so `{name}` has no use. Leave it out.{hint}")
    if others["optimizer"] is not None:
        raise DataError(
            "A penalized fit needs proximal steps for its exact zeros, and takes no `optimizer`. Leave it out, or "
            "chain your own with jaxcoda.optim.proximal and pass it to jaxcoda.optim.minimize."
        )


def fit_penalized(
    problem: Problem, penalty: ElasticNet, max_steps: int | None, refit: Any, near: np.ndarray | None = None
) -> Fit:
    """Fit a problem from `for_penalty`: from the coefficients `near`, or else down a short path from the null fit."""
    check_cells(problem, 1)
    strength, l1_ratio = float(penalty.strength), float(penalty.l1_ratio)
    standard = standardized(problem, np.asarray(problem.rows.weights)[None], penalty.grouped, penalty.reference)
    sweep = start_sweep(problem, standard, max_steps)
    status = sweep.solve(np.inf, 1.0, EXACT)[0]
    # Under total variation a part's share can vanish without covariates, and yet be held in place by them.
    sound = status == Status.CONVERGED and not vanished(standard, sweep.b, 0).any()
    top = largest_strength(standard, sweep.pull[0])
    if status == Status.FLAT or (sound and strength * l1_ratio >= top * (1 - 1e-12)):
        return finish_penalized(problem, standard, sweep, status, penalty, refit)
    if near is not None:
        sweep.restart(near[None])
    elif problem.method.absolute_error or not sound:
        pull, sweep = sweep.pull, start_sweep(problem, standard, max_steps)
        sweep.pull = pull
    else:
        # Small steps keep the working set small, and a loss that is not convex in the basin that the path follows.
        ladder = top / max(l1_ratio, 1e-2) * 0.5 ** np.arange(1, 15)
        for rung in ladder[ladder > 1.5 * strength]:
            if (status := sweep.solve(rung, l1_ratio, 1e-4)[0]) == Status.FLAT:
                return finish_penalized(problem, standard, sweep, status, penalty, refit)
    return finish_penalized(problem, standard, sweep, sweep.solve(strength, l1_ratio, EXACT)[0], penalty, refit)


def start_sweep(problem: Problem, standard: Standardized, max_steps: int | None) -> Sweep:
    return Sweep(problem.method, standard.rows, standard.layout, standard.start(), max_steps or MAX_GRADIENT_STEPS)


def finish_penalized(
    problem: Problem, standard: Standardized, sweep: Sweep, status: int, penalty: ElasticNet, refit: Any = None
) -> Fit:
    """The `Fit` of the sweep's first member, or the error that says why there is none."""
    name = problem.method.name
    if status == Status.FLAT:
        raise DataError(
            f"The {name!r} fit with {penalty} has no finite optimum: the mean reproduces the shares, so the precision "
            "grows without bound. Use a stronger penalty, fewer terms in the precision, or method='kl'."
        )
    check_held(problem, standard, sweep.b)
    if penalty.strength == 0 and status == Status.CONVERGED:
        _check_determined(standard, sweep.b)
    coef = reported_coef(standard, sweep.b[0], float(penalty.l1_ratio))
    params, mean = _evaluate(problem.method, problem.rows, coef, sweep.b[0, 0, sweep.k :])
    converged = bool(status == Status.CONVERGED)
    fit = Fit(problem, params, problem.n * float(mean), converged, sweep.steps, "none", penalty, coef.T, _refit=refit)
    if not converged:
        advice = "Raise `max_steps`, or use" if sweep.steps >= sweep.max_steps else "Look for extreme rows, or use"
        raise ConvergenceError(
            f"The {name!r} fit with {penalty} did not converge in {sweep.steps:,} steps. {advice} a stronger penalty.",
            fit,
        )
    return fit


def reported_coef(standard: Standardized, b: np.ndarray, l1_ratio: float) -> Float[np.ndarray, "D k"]:
    """The coefficients that users see. The plain lasso is indifferent between the two middle parts' as zero."""
    coef, layout = np.array(b[:, : len(standard.scale)]), standard.layout
    if layout.symmetric and not layout.grouped and l1_ratio == 1:
        untied = ~layout.sums.any(axis=0)
        coef[:, untied] -= np.median(coef[:, untied], axis=0)
    return standard.raw(coef)


def log_shares(coef: np.ndarray, x: np.ndarray, available: Any) -> Float[np.ndarray, "D n"]:
    # Not by BLAS, whose threads would go on spinning on the cores that the solver needs next.
    logits = np.where(True if available is None else available, np.einsum("dk,kn->dn", coef, x), -np.inf)
    logits -= logits.max(axis=0)
    return logits - np.log(np.exp(logits).sum(axis=0))


def vanished(standard: Standardized, b: np.ndarray, member: int) -> np.ndarray:
    """The parts whose fitted share has run to zero in every row of a member. No penalty holds an intercept."""
    return (_held(standard, b, member).sum(axis=1) == 0) & (standard.intercept is not None)


def check_held(problem: Problem, standard: Standardized, b: np.ndarray) -> None:
    """Refuse a fit of the whole table in which a part has vanished."""
    if np.isfinite(b[0]).all() and len(lost := np.flatnonzero(vanished(standard, b, 0))):
        raise DataError(
            f"The {problem.method.name!r} fit has no finite optimum: the fitted share of "
            f"{listing(repr(problem.response.parts[j]) for j in lost)} runs to 0 in every row, and no penalty holds "
            "an intercept. Amalgamate such a part with another, or use method='kl'."
        )


def largest_strength(standard: Standardized, gradient: Float[np.ndarray, "D K"]) -> float:
    """The smallest lasso strength that zeroes everything, from the gradient at the null fit of the whole table."""
    layout, factors = standard.layout, standard.layout.factors[0]
    force = np.where(layout.open[0] & (factors > 0), gradient[:, : len(factors)] / np.where(factors > 0, factors, 1), 0)
    if np.abs(force * factors).max() <= 1e-14 * layout.unit:  # rounding error alone
        return 0.0
    force = force[None] if layout.grouped else force[:, None]
    top = np.linalg.norm(force, axis=1)[:, ~layout.sums.any(axis=0)].max(initial=0)
    for block in standard.blocks:
        sums = layout.sums[:, block]
        top = max(top, _least_maximum(force[..., block], sums[sums.any(axis=1)], top))
    return float(top)


def _held(standard: Standardized, b: np.ndarray, member: int) -> np.ndarray:
    """The cells of a member that hold their part's coefficients in place."""
    rows, counted = standard.rows, np.asarray(standard.rows.weights[member] > 0)
    if len(rows.y) == 1:
        return counted[None]
    shares = np.exp(log_shares(b[member, :, : len(rows.x)], rows.x, rows.available))
    return held_cells(rows.y, shares, rows.weights[member]) & counted


def _check_determined(standard: Standardized, b: np.ndarray) -> None:
    """A strength of 0 holds nothing in place, so the rows must."""
    used = standard.layout.open[0].any(axis=0)
    x, sums = standard.rows.x[used], standard.layout.sums[:, used]
    for cells in np.unique(_held(standard, b, 0), axis=0):
        if np.linalg.matrix_rank(np.hstack([x[:, cells], sums.T]), rtol=COLLINEAR) < len(x):
            raise DataError(
                "With a strength of 0 the coefficients are not determined: columns are collinear or outnumber the "
                "rows, or a part vanishes in some rows. Use a positive strength."
            )


def _least_maximum(force: Float[np.ndarray, "G d c"], sums: Float[np.ndarray, "m c"], enough: float) -> float:
    """The largest norm of a column of force + multipliers @ sums, at the multipliers that make it least.

    Lawson's reweighted least squares brackets it from both sides. The upper bound is returned.
    """
    if force.shape[1] == 1 and sums.sum(axis=0).max() == 1:
        return max(float(np.ptp(force[..., row > 0], axis=-1).max()) / 2 for row in sums)
    weights, upper = np.full(force[:, :1].shape, 1 / force.shape[-1]), np.inf
    for _ in range(3000):
        weighted = sums * weights
        inverse = np.linalg.pinv(weighted @ sums.T, 1e-14, hermitian=True)
        norms = np.linalg.norm(force - force @ weighted.mT @ inverse @ sums, axis=1, keepdims=True)
        upper, lower = min(upper, norms.max()), np.sqrt(np.sum(weights * norms**2, axis=-1).max())
        if upper <= max(enough, lower * (1 + 1e-8)):
            break
        weights = weights * norms + 1e-12 * upper
        weights /= weights.sum(axis=-1, keepdims=True)
    return float(upper)


@host_jit(static_argnames="method")
def _evaluate(method: Method, rows: Rows, coef: jax.Array, own: jax.Array) -> tuple[Params, jax.Array]:
    params = Loss(method).params(coef, own, rows)
    unset: Any = None
    return params, method.reported(Solution(params, weighted_loss(method.row_loss, params, rows), unset, unset), rows)
