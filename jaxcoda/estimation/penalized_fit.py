"""One penalized fit, and what a path shares with it: the null fit, the largest strength, and the failures."""

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError, listing, warn
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.failures import no_optimum, unconverged
from jaxcoda.estimation.outcomes import limit_notice
from jaxcoda.estimation.penalized_objective import reported
from jaxcoda.estimation.search import MAX_GRADIENT_STEPS, holding_cells
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.standardizing import Standardized, check_cells, standardized
from jaxcoda.estimation.sweep import Sweep
from jaxcoda.estimation.uncertainty import PENALIZED
from jaxcoda.estimation.unpenalized import frozen
from jaxcoda.estimation.whitening import COLLINEAR
from jaxcoda.models import template
from jaxcoda.optim.loop import Status
from jaxcoda.penalties import ElasticNet
from jaxcoda.runtime.parameters import flatten

EXACT = 1e-9
"""The KKT tolerance of a `Fit`, as a fraction of a row's typical score."""


def check_penalty(penalty: object, **others: object) -> None:
    """Refuse what is not a penalty, and the arguments of `fit` that mean nothing beside one."""
    if not isinstance(penalty, ElasticNet):
        raise DataError(f"`penalty` must be Lasso(strength), Ridge(strength) or ElasticNet(...), not {penalty!r}.")
    for name in ("vcov", "cluster", "strata"):
        if others.get(name) is not None:
            hint = " In fit_path, `cluster` keeps clusters whole in the folds." * (name == "cluster")
            raise DataError(f"A penalized fit has no standard errors, so `{name}` has no use. Leave it out.{hint}")
    if others["optimizer"] is not None:
        raise DataError(
            "A penalized fit needs proximal steps for its exact zeros, and takes no `optimizer`. Leave it out, or "
            "chain your own with jaxcoda.optim.proximal and pass it to jaxcoda.optim.minimize."
        )


def fit_penalized(setup: Setup, penalty: ElasticNet, max_steps: int | None, near: np.ndarray | None = None) -> Estimate:
    """Fit a setup from `for_penalty`: from the coefficients `near`, or else down a short path from the null fit."""
    check_cells(setup, 1)
    strength, l1_ratio = float(penalty.strength), float(penalty.l1_ratio)
    standard = standardized(setup, setup.rows.weights[None], penalty.grouped, penalty.reference)
    sweep = start_sweep(standard, max_steps)
    status = sweep.solve(np.inf, 1.0, EXACT)[0]
    # Under total variation a part's share can vanish without covariates, and yet be held in place by them.
    sound = status == Status.CONVERGED and not vanished(standard, sweep.b, 0).any()
    top = largest_strength(standard, sweep.scores[0])
    if status == Status.FLAT or (sound and strength * l1_ratio >= top * (1 - 1e-12)):
        return finish_penalized(standard, sweep, status, penalty)
    if near is not None:
        sweep.restart(near[None])
    elif not setup.loss.smooth or not sound:
        scores, sweep = sweep.scores, start_sweep(standard, max_steps)
        sweep.scores = scores
    elif setup.loss.bounded or setup.rows.dispersion is not None or len(setup.rows.x) * 10 > setup.sample.n:
        # Small steps keep the working set small, and a loss that is not convex in the basin that the path follows.
        ladder = top / max(l1_ratio, 1e-2) * 0.5 ** np.arange(1, 15)
        for rung in ladder[ladder > 1.5 * strength]:
            if (status := sweep.solve(rung, l1_ratio, 1e-4)[0]) == Status.FLAT:
                return finish_penalized(standard, sweep, status, penalty)
    return finish_penalized(standard, sweep, sweep.solve(strength, l1_ratio, EXACT)[0], penalty)


def start_sweep(standard: Standardized, max_steps: int | None, ahead: int = 1) -> Sweep:
    return Sweep(standard.members, standard.lasso, standard.start, max_steps or MAX_GRADIENT_STEPS, ahead)


def finish_penalized(standard: Standardized, sweep: Sweep, status: int, penalty: ElasticNet) -> Estimate:
    """The `Estimate` of the sweep's first member, or the error that says why there is none."""
    setup = standard.setup
    spec, sample, rows = setup.spec, setup.sample, setup.rows
    if status == Status.FLAT:
        raise no_optimum(
            spec.family.name,
            f"with {penalty} the mean reproduces the shares, so the precision grows without bound. Use a stronger "
            "penalty, fewer terms in the precision, or method='kl'.",
        )
    check_held(standard, sweep.b)
    if penalty.strength == 0 and status == Status.CONVERGED:
        _check_determined(standard, sweep.b)
    model = standard.raw(sweep.b[0], float(penalty.l1_ratio))
    dense = template(setup.loss, model.link, rows).dense.from_full(model.dense.coef)
    kept = np.count_nonzero(flatten(standard.members.model(sweep.b[0]).replace(absorbed=None)))
    estimate = Estimate(
        spec=spec,
        sample=sample,
        model=frozen(model.replace(dense=dense)),
        objective=sample.n * float(reported(sweep.members, sweep.b[0])),
        converged=bool(status == Status.CONVERGED),
        steps=sweep.steps,
        uncertainty=PENALIZED,
        columns=len(dense.coef) + setup.absorbed,
        parameters=int(kept) + setup.absorbed * dense.coef.shape[1],
        penalty=penalty,
        penalized=model.dense.coef,
        max_steps=sweep.max_steps,
    )
    if not estimate.converged:
        raise unconverged(estimate, sweep.steps >= sweep.max_steps)
    if setup.pinned is not None:
        warn(setup.pinned.notice(spec.response.parts, list(setup.factors.labels)))
    if notice := limit_notice(spec, standard.members.model(standard.start[0])):
        warn(notice)
    return estimate


def vanished(standard: Standardized, b: np.ndarray, member: int) -> np.ndarray:
    """The parts whose fitted share has run to zero in every row of a member. No penalty holds an intercept."""
    free = standard.intercept is not None or bool(standard.setup.factors.sizes)
    return (_held(standard, b, member).sum(axis=1) == 0) & free


def check_held(standard: Standardized, b: np.ndarray) -> None:
    """Refuse a fit of the whole table in which a part has vanished."""
    spec = standard.setup.spec
    if np.isfinite(b[0]).all() and len(lost := np.flatnonzero(vanished(standard, b, 0))):
        raise no_optimum(
            spec.family.name,
            f"the fitted share of {listing(repr(spec.response.parts[j]) for j in lost)} runs to 0 in every row, and no "
            "penalty holds an intercept. Amalgamate such a part with another, or use method='kl'.",
        )


def largest_strength(standard: Standardized, gradient: Float[np.ndarray, "D K"]) -> float:
    """The smallest lasso strength that zeroes everything, from the gradient at the null fit of the whole table."""
    lasso, factors = standard.lasso, standard.lasso.l1[0, 0]
    force = np.where(lasso.open[0] & (factors > 0), gradient / np.where(factors > 0, factors, 1), 0)
    if np.abs(force * factors).max() <= 1e-14 * standard.members.unit:  # rounding error alone
        return 0.0
    force = force[None] if lasso.grouped else force[:, None]
    top = np.linalg.norm(force, axis=1)[:, ~lasso.sums.any(axis=0)].max(initial=0)
    for block in standard.blocks:
        sums = lasso.sums[:, block]
        top = max(top, _least_maximum(force[..., block], sums[sums.any(axis=1)], top))
    return float(top)


def _held(standard: Standardized, b: np.ndarray, member: int) -> np.ndarray:
    """The cells of a member that hold their part's coefficients in place."""
    rows = standard.members.rows_of(member)
    if len(rows.y) == 1:
        return rows.weights[None] > 0
    shares = np.exp(standard.members.model(b[member]).fitted(rows))
    return holding_cells(rows.y, shares, rows.weights) & (rows.weights > 0)


def _check_determined(standard: Standardized, b: np.ndarray) -> None:
    """A strength of 0 holds nothing in place, so the rows must."""
    rows, factors = standard.setup.rows, standard.setup.factors
    if standard.setup.spec.family.outcome is not None:
        raise DataError("A strength of 0 cannot tell an optimum from separation. Leave the penalty out.")
    used = np.flatnonzero(standard.lasso.open[0].any(axis=0)[: len(rows.x)])
    sums = standard.lasso.sums[:, used]
    for cells in np.unique(_held(standard, b, 0), axis=0):
        x = factors.demean(rows.x[used], rows.weights * cells)[0]
        if len(x) and np.linalg.matrix_rank(np.hstack([x[:, cells], sums.T]), rtol=COLLINEAR) < len(x):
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
