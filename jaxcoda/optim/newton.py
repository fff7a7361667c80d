"""The damped Newton step, as an optax transformation."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda.optim.linear import cholesky, cholesky_solve
from jaxcoda.optim.rows import flatten, unflatten


class Status(enum.IntEnum):
    """Why a solve ended."""

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    FLAT = 3
    """The objective no longer falls, yet the coefficients still move or are not determined."""
    STALLED = 4
    """No step lowers the objective, or it is not finite."""


class Direction(NamedTuple):
    """A descent direction, the damping that it needed, and the smallest pivot of the equilibrated Hessian."""

    step: Float[Array, " P"]
    damping: Float[Array, ""]
    pivot: Float[Array, ""]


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


def damped_direction(gradient: Array, hessian: Array, hint: Array, wanted: Array | bool = True) -> Direction:
    """Solve (H + damping diag(H)) step = -gradient, with no damping if H is positive definite.

    H is first scaled to a unit diagonal, so that a part with a share of 1e-9 is solved as exactly as a large one.
    A parameter that the objective does not read stays where it is. `hint` is the damping that was needed last.
    """
    size, eps = len(gradient), jnp.finfo(gradient.dtype).eps
    diagonal = jnp.abs(jnp.diagonal(hessian))
    scale = jnp.where(diagonal > 0, jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)), 1)
    scaled, eye = hessian * scale * scale[:, None], jnp.eye(size, dtype=gradient.dtype)
    ridge = jnp.where(diagonal > 0, 16 * eps, 1)

    def factorize(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, trial, margin, _ = state
        factor = cholesky(scaled + eye * (ridge + trial))
        found = jnp.isfinite(factor[-1, -1])
        # Damping that only just suffices leaves the matrix almost singular, so it is doubled once more.
        done = (found & ((trial == 0) | margin)) | (trial > 1e12) | ~jnp.asarray(wanted)
        following = jnp.where(found, 2 * trial, jnp.maximum(5 * trial, jnp.maximum(hint / 50, eps**0.6)))
        return factor, trial, following, found, done

    zero = jnp.zeros((), gradient.dtype)
    start: tuple[Array, ...] = (eye, zero, zero, jnp.array(False), jnp.array(False))
    factor, damping, *_ = jax.lax.while_loop(lambda state: ~state[-1], factorize, start)
    step = -scale * cholesky_solve(factor, scale * gradient)
    return Direction(step, damping, jnp.min(jnp.diagonal(factor)) ** 2)


def newton(tol: Any = None, *, max_step: float = 4.0, strict: bool = False) -> optax.GradientTransformationExtraArgs:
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
    """

    def init(params: Any) -> NewtonState:
        vector = jnp.asarray(flatten(params))
        zero, count = jnp.zeros((), vector.dtype), jnp.zeros((), jnp.int32)
        direction = Direction(jnp.zeros_like(vector), zero, zero)
        return NewtonState(vector, zero + jnp.inf, direction, zero, zero, zero + max_step, count, count)

    def update(grads: Any, state: Any, params: Any = None, *, value: Array, hessian: Array, **_: Any) -> Any:
        gradient, here = flatten(grads), flatten(params)
        eps = jnp.finfo(here.dtype).eps
        tolerance = default_tolerance(here.dtype) if tol is None else tol
        # Close to the optimum the fall in value drowns in rounding, and the slope decides (Hager and Zhang).
        fell = value <= state.value - 1e-4 * state.length * state.decrement
        level = value <= state.value + eps**0.5 * (1 + jnp.abs(state.value))
        slope = gradient @ state.direction.step
        accepted = jnp.isfinite(value + slope) & (fell | (level & (slope <= 0.9 * state.decrement + eps**2)))

        found = damped_direction(gradient, hessian, state.direction.damping, accepted)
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

        updates = unflatten(grads, (anchor - here) + length * jnp.nan_to_num(direction.step))
        return updates, NewtonState(anchor, best, direction, decrement, length, radius, idle, status.astype(jnp.int32))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def default_tolerance(dtype: Any) -> float:
    return 1e-10 if jnp.finfo(dtype).bits > 32 else 1e-5
