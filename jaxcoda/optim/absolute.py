"""The Newton step for total variation, sum |y - m|, which has no Hessian of its own.

|r| is smoothed to sqrt(r^2 + e^2), and the width e falls as each stage is solved. Plain Newton crawls on that
function, because its curvature jumps wherever a residual changes sign. Here the slope of every cell is a variable
of its own, updated alongside the coefficients (the primal-dual method of Chan, Golub and Mulet, 1999).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda.optim.curvature import Cells, model_chain, model_shares
from jaxcoda.optim.loop import Solution, run
from jaxcoda.optim.newton import Status, damped_direction
from jaxcoda.optim.rows import Rows, flatten, unflatten


class AbsoluteState(NamedTuple):
    """Each cell's slope in (-1, 1), and the smoothing width as a fraction of each part's typical residual."""

    slopes: Cells
    width: Float[Array, ""]
    damping: Float[Array, ""]
    status: Array


def residual_scale(rows: Rows, m: Cells) -> Float[Array, "D 1"]:
    """Each part's mean absolute residual, kept above a thousandth of its mean share."""
    return ((jnp.abs(rows.y - m) + 1e-3 * rows.y) @ rows.weights + jnp.finfo(m.dtype).tiny ** 0.25)[:, None]


def primal_dual(model: Any, rows: Rows, tol: Any) -> optax.GradientTransformation:
    """The step on `flatten(model)`. It reads the rows itself, since its curvature depends on its own state."""

    def shares(vector: Array) -> Cells:
        return model_shares(unflatten(model, vector), rows)[1]

    first = shares(flatten(model))
    scale, w = residual_scale(rows, first), rows.weights
    # At a solution about one cell per coefficient is fitted exactly, so this is their weight within one part.
    exact = len(flatten(model)) / len(rows.y) * jnp.sum(w**2)

    def init(_: Any) -> AbsoluteState:
        zero = jnp.zeros((), first.dtype)
        return AbsoluteState(jnp.zeros_like(first), zero + 1, zero, jnp.zeros((), jnp.int32))

    def update(m: Cells, state: Any, vector: Any = None) -> tuple[Array, AbsoluteState]:
        e, r = state.width * scale, rows.y - m
        inverse = jax.lax.rsqrt(r * r + e * e)
        sign = r * inverse
        bend = (1 - state.slopes * sign) * inverse
        u = -w * sign * m
        gradient, hessian = model_chain(unflatten(model, vector), rows, m, u, w * bend * m * m + u)
        step, damping, _ = damped_direction(gradient, hessian, state.damping)
        moved = -jax.jvp(shares, (vector,), (step,))[1]

        def rejected(trial: tuple[Array, Array]) -> Array:
            length, change = trial
            return ~(change <= 1e-4 * length * (gradient @ step) + 8 * jnp.finfo(m.dtype).eps) & (length > 1e-6)

        def shorten(trial: tuple[Array, Array]) -> tuple[Array, Array]:
            length = trial[0] / 3
            new = rows.y - shares(vector + length * step)
            return length, jnp.sum((jnp.sqrt(new * new + e * e) - jnp.sqrt(r * r + e * e)) @ w)

        # An uncapped step can throw a small share so far toward zero that its gradient is lost.
        longest = jnp.minimum(1, jnp.maximum(2, 0.1 * jnp.max(jnp.abs(vector))) / jnp.max(jnp.abs(step)))
        length, _ = jax.lax.while_loop(rejected, shorten, (3 * longest, jnp.inf * jnp.ones((), m.dtype)))
        # A slope that reached 1 would have no curvature left, and could not return.
        limit = 1 - 0.3 * (1 - jnp.abs(state.slopes))
        slopes = jnp.clip(sign + bend * moved, -limit, limit)

        gap = jnp.max((bend * moved * moved) @ w / e[:, 0]) / exact
        last = state.width <= tol
        solved = gap <= jnp.where(last, 0.1, 1)
        width = jnp.where(solved, jnp.maximum(0.03 * state.width, tol), state.width)
        status = jnp.where(
            solved & last, Status.CONVERGED, jnp.where(jnp.isfinite(gap), Status.RUNNING, Status.STALLED)
        )
        return length * jnp.nan_to_num(step), AbsoluteState(slopes, width, damping, status.astype(jnp.int32))

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def run_absolute(model: Any, rows: Rows, tol: Any, max_steps: Any) -> Solution:
    """Minimize the weighted mean of sum |y - m|, down to a smoothing width of `tol` typical residuals."""

    def evaluate(vector: Array, _: Any) -> tuple[Array, Cells, dict[str, Any]]:
        m = model_shares(unflatten(model, vector), rows)[1]
        return jnp.sum(jnp.abs(rows.y - m) @ rows.weights), m, {}

    solution, _ = run(evaluate, flatten(model), primal_dual(model, rows, tol), lambda state: state.status, max_steps)
    return solution._replace(model=unflatten(model, solution.model), objective=evaluate(solution.model, None)[0])
