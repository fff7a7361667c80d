"""The damped Newton step, as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda.optim.curvature import Direction, Implicit, Matrix
from jaxcoda.optim.loop import Status
from jaxcoda.runtime.parameters import flatten, unflatten
from jaxcoda.special import array_settings


class NewtonState(NamedTuple):
    """The last accepted point with its value and direction, and the trial that is under way from it."""

    anchor: Float[Array, " P"]
    value: Float[Array, ""]
    direction: Direction
    decrement: Float[Array, ""]
    length: Float[Array, ""]
    radius: Float[Array, ""]
    idle: Array
    status: Array


def newton(
    tol: Any = None, *, max_step: float = 4.0, strict: bool = False, least_pivot: float = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Newton's method with damping and a step cap. Call `update(grads, state, params, value=, hessian=)`.

    `hessian` is the matrix for the flattened parameters. Each update is a trial: if the next call shows that it
    did not lower the objective, the update goes back and tries a shorter one. So the line search needs no loop of
    its own, which keeps the compiled program small and lets every member of a batch advance at its own pace.

    Args:
        tol: Converged once the Newton decrement g' H^-1 g is below `tol` and the undamped step below its square
            root. The second test sees the smallest parts, which the decrement overlooks. That last step is still
            taken, so the error left is of the order of `tol`. The default is 1e-10, or 1e-5 in float32.
        max_step: The first cap on the change of any one parameter. It doubles after each success.
        strict: Report a singular Hessian at the end as `Status.FLAT`. Leave it off for a model that has
            redundant parameters.
        least_pivot: Stop with `Status.FLAT` at any Hessian that, scaled to a unit diagonal, has a smaller pivot.
    """

    def init(params: Any) -> NewtonState:
        vector = jnp.asarray(flatten(params))
        zero, count = jnp.zeros((), vector.dtype), jnp.zeros((), jnp.int32)
        direction = Direction(jnp.zeros_like(vector), zero, zero)
        return NewtonState(vector, zero + jnp.inf, direction, zero, zero, zero + max_step, count, count)

    @array_settings()
    def update(grads: Any, state: Any, params: Any = None, *, value: Array, hessian: Any, **_: Any) -> Any:
        gradient, here = flatten(grads), flatten(params)
        eps = jnp.finfo(here.dtype).eps
        tolerance = default_tolerance(here.dtype) if tol is None else tol
        # Close to the optimum the fall in value drowns in rounding, and the slope decides (Hager and Zhang).
        fell = value <= state.value - 1e-4 * state.length * state.decrement
        level = value <= state.value + eps**0.5 * (1 + jnp.abs(state.value))
        slope = gradient @ state.direction.step
        accepted = jnp.isfinite(value + slope) & (fell | (level & (slope <= 0.9 * state.decrement + eps**2)))

        curvature = hessian if isinstance(hessian, Matrix | Implicit) else Matrix(hessian)
        found = curvature.direction(gradient, state.direction.damping, accepted)
        fresh = (here, value, found, -gradient @ found.step)
        anchor, best, direction, decrement = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), fresh, state[:4])
        tried, reach = state.length * jnp.max(jnp.abs(state.direction.step)), jnp.max(jnp.abs(direction.step))
        radius = jnp.where(accepted, jnp.maximum(state.radius, 2 * tried), tried / 4)
        length = jnp.where(reach > radius, radius / reach, 1)

        negligible = decrement <= tolerance
        idle = jnp.where(accepted, jnp.where(negligible, state.idle + 1, 0), state.idle)
        arrived = negligible & (reach**2 <= tolerance)
        if strict:
            flat = (direction.pivot < 1e4 * eps) | (direction.damping > 0)
        else:
            # Along a redundant parameter the step is rounding error and never small, but the decrement collapses.
            arrived, flat = arrived | (decrement <= tolerance**1.75), direction.damping > eps**0.25
        status = jnp.where((radius > eps**0.75) & jnp.isfinite(reach + best), Status.RUNNING, Status.STALLED)
        # On the way to infinity each step gains a fixed fraction of what is left, and no step gets shorter.
        status = jnp.where(idle > 12, Status.FLAT, status)
        status = jnp.where(arrived & accepted, jnp.where(flat, Status.FLAT, Status.CONVERGED), status)
        if least_pivot:
            status = jnp.where(direction.pivot - direction.damping < least_pivot, Status.FLAT, status)

        updates = unflatten(grads, (anchor - here) + length * jnp.nan_to_num(direction.step))
        return updates, NewtonState(anchor, best, direction, decrement, length, radius, idle, status.astype(jnp.int32))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


class LazyState(NamedTuple):
    """`NewtonState`, the Hessian in use, and whether the next step needs a new one."""

    inner: NewtonState
    hessian: Float[Array, "P P"]
    stale: Array


def lazy_newton(least_pivot: float = 0.0) -> optax.GradientTransformationExtraArgs:
    """Strict Newton steps on a vector that keep a Hessian for as long as each step is under a tenth of the one before.

    With many rows the Hessian is most of a step's cost, and near the optimum it barely changes. Convergence is
    then linear, so the tolerance is tighter, and the error left stays below 1e-8.
    """
    inner = newton(1e-14, strict=True, least_pivot=least_pivot)

    def init(vector: Any) -> LazyState:
        return LazyState(inner.init(vector), jnp.zeros(2 * vector.shape), jnp.array(True))  # type: ignore[arg-type]

    def update(grads: Any, state: Any, params: Any = None, *, value: Array, hessian: Matrix, **_: Any) -> Any:
        updates, following = inner.update(grads, state.inner, params, value=value, hessian=hessian)
        before, now = (jnp.max(jnp.abs(s.direction.step)) for s in (state.inner, following))  # type: ignore[union-attr]
        return updates, LazyState(following, hessian.matrix, now > 0.1 * jnp.where(state.stale, 1, before))  # type: ignore[arg-type]

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def default_tolerance(dtype: Any) -> float:
    return 1e-10 if jnp.finfo(dtype).bits > 32 else 1e-5
