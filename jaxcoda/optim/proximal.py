"""Proximal gradient steps, as optax transformations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxcoda.optim.loop import Solver, Status
from jaxcoda.optim.shrinkage import Coef, Multipliers, Shrinkage
from jaxcoda.penalties import ElasticNet


class ProximalState(NamedTuple):
    """The number of updates made, which a schedule reads."""

    updates: Array


def proximal(
    penalty: ElasticNet, learning_rate: optax.ScalarOrSchedule, mask: PyTree = None
) -> optax.GradientTransformation:
    """End a chain with the penalty's proximal map: params + updates becomes `penalty.prox(params + updates, rate)`.

    After `optax.sgd` with the same learning rate, this is the proximal gradient method. Zeros are exact.

    Args:
        penalty: `Lasso`, `Ridge` or `ElasticNet`. A group is the last axis of an array.
        learning_rate: That of the step before it, as a number or a schedule.
        mask: Which entries are penalized: a pytree like the parameters, whose boolean leaves broadcast against
            theirs. By default, all.

    >>> from jaxcoda.penalties import Lasso
    >>> optimizer, params = optax.chain(optax.sgd(0.5), proximal(Lasso(1.0), 0.5)), jnp.array([2.0, 0.75])
    >>> updates, _ = optimizer.update(jnp.array([1.0, 1.0]), optimizer.init(params), params)
    >>> print(optax.apply_updates(params, updates))
    [1. 0.]
    """

    def update(updates: PyTree, state: ProximalState, params: PyTree = None) -> tuple[PyTree, ProximalState]:
        if params is None:
            raise ValueError("The proximal step needs the parameters: call `update(grads, state, params)`.")
        rate = learning_rate(state.updates) if callable(learning_rate) else learning_rate

        def shrink(change: Array, leaf: Array, penalized: ArrayLike = True) -> Array:
            return jnp.where(penalized, penalty.prox(jnp.where(penalized, leaf + change, 0), rate) - leaf, change)

        masks = () if mask is None else (mask,)
        return jax.tree.map(shrink, updates, params, *masks), ProximalState(state.updates + 1)

    return optax.GradientTransformation(lambda _: ProximalState(jnp.zeros((), jnp.int32)), update)


class SpectralState(NamedTuple):
    """For each member: the last accepted point with its gradient and recent values, and the next step length.

    `working` marks the columns whose gradient the next update needs. The others may be given as 0.
    """

    anchor: Coef
    gradient: Coef
    values: Float[Array, "F M"]
    length: Float[Array, " F"]
    short: Float[Array, " F"]
    multipliers: Multipliers
    status: Array
    working: Bool[Array, " K"]


def spectral(
    shrinkage: Shrinkage,
    curvature: Coef,
    tolerance: Coef,
    noise: Array,
    live: Bool[Array, " F"],
    screen: bool = False,
    free_step: Callable[[Coef], Coef] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Proximal gradient steps of Barzilai-Borwein length, on F problems at once. Call `update(..., value=)`.

    Each update is a trial, which is withdrawn and shortened if it ends above all recent values (Wright, Nowak and
    Figueiredo, 2009).

    Args:
        shrinkage: The penalty.
        curvature: A positive guess at the diagonal of the Hessian, which scales the step.
        tolerance: A member has converged once no entry of its KKT residual exceeds this.
        noise: The rounding error of each member's value.
        live: The members to solve. The others stay where they are.
        screen: Leave out the columns that are far from entering, and check them again before the end.
        free_step: For the last columns, if they are free: an inverse Hessian that is better than the diagonal's.
    """

    def each(a: Array) -> Array:
        return a[:, None, None]

    def descent(gradient: Coef) -> Coef:
        if free_step is None:
            return gradient / curvature
        free = free_step(gradient)
        return (gradient / curvature).at[..., -free.shape[-1] :].set(free)

    def init(b: Coef) -> SpectralState:
        (F, D, K), half = b.shape, jnp.full(len(b), 0.5, b.dtype)
        status = jnp.where(live, Status.RUNNING, Status.CONVERGED).astype(jnp.int32)
        values, multipliers = jnp.full((F, 10), jnp.inf, b.dtype), jnp.zeros((F, D, len(shrinkage.sums)), b.dtype)
        return SpectralState(b, jnp.zeros_like(b), values, half, half, multipliers, status, jnp.ones(K, bool))

    def update(grads: Coef, state: SpectralState, b: Coef, *, value: Array, **_: object) -> tuple[Array, SpectralState]:
        running, eps = state.status == Status.RUNNING, jnp.finfo(b.dtype).eps
        moved, bent = b - state.anchor, jnp.where(b != 0, grads - state.gradient, 0)
        pushed = moved * curvature
        if free_step is not None:  # the move was a preconditioned gradient, so this is the Hessian's guess times it
            last = -jax.eval_shape(free_step, b).shape[-1]
            pushed = pushed.at[..., last:].set(-each(state.length) * state.gradient[..., last:])
        sums = [jnp.sum(a, (1, 2)) for a in (moved * pushed, moved * bent, bent * descent(bent))]
        value += shrinkage.value(b) + jnp.sum(state.multipliers * (b @ shrinkage.sums.T), (1, 2))
        ceiling = jnp.max(state.values, 1) - 1e-4 * sums[0] / state.length + noise + 64 * eps * jnp.abs(value)
        accepted = running & jnp.isfinite(value + sums[2]) & ((value <= ceiling) | (sums[0] == 0))
        anchor, gradient = jnp.where(each(accepted), b, state.anchor), jnp.where(each(accepted), grads, state.gradient)
        recent = jnp.column_stack([value, jnp.where(jnp.isinf(state.values), value[:, None], state.values)[:, :-1]])
        values = jnp.where(accepted[:, None], recent, state.values)

        # The long step where the two lengths agree, and else the shorter of the last two short ones (Frassoldati).
        convex, long, short = sums[1] > 0, sums[0] / sums[1], sums[1] / sums[2]
        length = jnp.where(short < 0.6 * long, jnp.minimum(short, state.short), long)
        length = jnp.where(convex, length, jnp.where(sums[0] > 0, 2, 1) * state.length)
        length = jnp.where(accepted, jnp.minimum(length, 1e6), state.length / jnp.where(running, 4, 1))
        short = jnp.where(accepted & convex, short, state.short)

        screened, t = shrinkage.replace(open=shrinkage.open & state.working), each(length) / curvature
        trial, multipliers = screened.prox(anchor - each(length) * descent(gradient), t, state.multipliers)
        scores = screened.scores(gradient, multipliers)
        met = jnp.all(screened.residual(anchor, scores) <= tolerance, (1, 2)) & (
            shrinkage.imbalance(anchor) <= eps**0.7
        )
        whole = jnp.all(state.working)
        status = jnp.where(met & whole, Status.CONVERGED, Status.RUNNING)
        status = jnp.where(jnp.isfinite(values[:, 0]) & (length > eps), status, Status.STALLED)
        status = jnp.where(running, status, state.status).astype(jnp.int32)
        moving = (status == Status.RUNNING) & ~met
        trial = jnp.where(each(moving), shrinkage.centered(trial), anchor)

        working = state.working
        if screen:
            near = (anchor != 0) | (trial != 0) | (shrinkage.open & (shrinkage.size(scores) >= 0.9 * shrinkage.l1))
            working = jnp.where(whole, jnp.any(near & each(status == Status.RUNNING), (0, 1)), working)
            working |= ~jnp.any(moving) | (jnp.sum(working) > len(working) // 2)
        return trial - b, SpectralState(anchor, gradient, values, length, short, multipliers, status, working)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def spectral_solver(
    objective: Callable[[Coef, Array], tuple[Array, Coef]], step: optax.GradientTransformation
) -> Solver:
    """Drives a `spectral` step on `objective(b, working) -> (values, gradient)`, until every member has ended.

    Its solution is the last `SpectralState`, with each member's last accepted point, its gradient and its status.
    """

    def evaluate(b: Coef, state: SpectralState) -> tuple[Coef, dict[str, Array]]:
        values, gradient = objective(b, state.working)
        return gradient, {"value": values}

    def finish(_: Coef, state: SpectralState, status: Array) -> tuple[SpectralState, Array]:
        ended = jnp.where(state.status == Status.RUNNING, Status.MAX_STEPS, state.status).astype(jnp.int32)
        return state._replace(status=ended), state.values[:, 0]

    return Solver(step, evaluate, lambda state: jnp.min(state.status), finish)
