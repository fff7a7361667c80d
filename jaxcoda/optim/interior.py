"""Newton steps under a penalty, for what gradient steps cannot solve: ill-conditioning, and a loss with kinks.

As in `absolute`, |b| is smoothed to sqrt(b^2 + e^2), its slope is a variable of its own, and the width e falls as
each stage is solved. At the last width a coefficient that belongs at zero is of the order of e, and is set to zero.
The KKT conditions are tested at that point.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda.optim.curvature import Cells, Derivatives, model_chain, model_shares
from jaxcoda.optim.loop import Solution, run
from jaxcoda.optim.newton import Status, damped_direction
from jaxcoda.optim.rows import Rows, unflatten
from jaxcoda.optim.shrinkage import Coef, Multipliers, Shrinkage


class Smoothed(NamedTuple):
    """A loss of a parameter vector, with any kinks smoothed to a width.

    Attributes:
        value: Maps (vector, width) to the loss.
        derivatives: Maps (vector, width, slopes) to the gradient and the Hessian.
        advance: Maps (vector, width, slopes, step) to the next slopes.
        slopes: The first slopes of its kinks.
        error: About how much a width of 1 adds to the minimum.
        finest: The last width, as a power of the machine's epsilon.
    """

    value: Callable[[Array, Array], Array]
    derivatives: Callable[[Array, Array, Any], tuple[Array, Array]]
    advance: Callable[[Array, Array, Any, Array], Any]
    slopes: Any
    error: Any
    finest: float


def smooth_loss(value: Callable[[Array], Array], derivatives: Callable[[Array], Derivatives]) -> Smoothed:
    """A loss that has a Hessian of its own."""
    return Smoothed(lambda a, _: value(a), lambda a, *_: derivatives(a)[1:], lambda *_: None, None, 0.0, 0.77)


def absolute_loss(model: Any, rows: Rows, scale: Float[Array, "D 1"]) -> Smoothed:
    """The weighted sum of |y - m|, for a model like `model`. Widths are fractions of each part's `scale`."""
    # Where the fit interpolates, a width in proportion to the residuals would drown in their rounding error.
    scale = jnp.maximum(scale, 0.03 * (rows.y @ rows.weights)[:, None])

    def shares(vector: Array) -> Cells:
        return model_shares(unflatten(model, vector), rows)[1]

    def value(vector: Array, width: Array) -> Array:
        return jnp.sum(jnp.sqrt((rows.y - shares(vector)) ** 2 + (width * scale) ** 2) @ rows.weights)

    def kinks(m: Cells, width: Array, slopes: Cells) -> tuple[Cells, Cells]:
        inverse = jax.lax.rsqrt((rows.y - m) ** 2 + (width * scale) ** 2)
        sign = (rows.y - m) * inverse
        return sign, (1 - slopes * sign) * inverse

    def derivatives(vector: Array, width: Array, slopes: Cells) -> tuple[Array, Array]:
        m = shares(vector)
        sign, bend = kinks(m, width, slopes)
        u = -rows.weights * sign * m
        return model_chain(unflatten(model, vector), rows, m, u, rows.weights * bend * m * m + u)

    def advance(vector: Array, width: Array, slopes: Cells, step: Array) -> Cells:
        m, moved = jax.jvp(shares, (vector,), (step,))
        sign, bend = kinks(m, width, slopes)
        limit = 1 - 0.3 * (1 - jnp.abs(slopes))
        return jnp.clip(sign - bend * moved, -limit, limit)

    return Smoothed(value, derivatives, advance, jnp.zeros_like(rows.y), jnp.sum(scale) * jnp.sum(rows.weights**2), 0.5)


class InteriorState(NamedTuple):
    """The slopes of the penalty's and the loss's kinks, the width, and the last point with its zeros made exact."""

    slopes: Coef
    cells: Any
    multipliers: Multipliers
    width: Float[Array, ""]
    damping: Float[Array, ""]
    snapped: Coef
    status: Array


class Gauge(NamedTuple):
    """The problem's scales: a coefficient's size, the first width, the KKT tolerance, the value's rounding error."""

    unit: Any
    width: Any
    tolerance: Coef
    noise: Any


def interior(
    loss: Smoothed, pack: Callable[[Coef], Array], shrinkage: Shrinkage, gauge: Gauge
) -> optax.GradientTransformationExtraArgs:
    """The step on one (D, K) array, which the linear `pack` maps to the loss's vector. It needs `hessian=`."""
    (D, K), l1, sums, free = shrinkage.open.shape, shrinkage.l1, shrinkage.sums, shrinkage.open.ravel()
    eps = jnp.finfo(l1.dtype).eps
    finest, parts, columns = eps**loss.finest, jnp.eye(D, dtype=l1.dtype), jnp.eye(K, dtype=l1.dtype)

    def across(a: Array) -> Array:
        return jnp.sum(a, 0, keepdims=True) if shrinkage.grouped else a

    def norm(b: Coef, width: Array) -> Array:
        return jnp.sqrt(across(b * b) + (0.1 * width * gauge.unit) ** 2)

    def init(b: Any) -> InteriorState:
        width, zero = jnp.asarray(gauge.width, b.dtype), jnp.zeros((), b.dtype)
        multipliers = jnp.zeros((D, len(sums)), b.dtype)
        return InteriorState(0.9 * b / norm(b, width), loss.slopes, multipliers, width, zero, b, zero.astype(jnp.int32))

    def direction(b: Coef, gradient: Coef, matrix: Array, own: Array, hint: Array) -> tuple[Coef, Multipliers, Array]:
        """The Newton step that restores the sums, by the Schur complement, and the change in their multipliers."""
        normals = jnp.kron(parts, sums) * free
        if len(sums):  # the loss is flat across the sums, and this much curvature there leaves the step as it is
            bend = normals @ own / jnp.maximum(jnp.sum(normals, 1), 1) ** 2
            matrix += normals.T * bend @ normals
        sides = jnp.concatenate([gradient.reshape(1, -1), normals])
        steps, damping, _ = jax.vmap(damped_direction, (0, None, None))(sides, matrix * free * free[:, None], hint)
        if not len(sums):
            return steps[0].reshape(D, K), jnp.zeros((D, 0), b.dtype), damping[0]
        schur = -normals @ steps[1:].T
        schur += jnp.diag(256 * eps * jnp.diagonal(schur))
        change = damped_direction(-normals @ (b.ravel() + steps[0]), schur, 0 * hint).step
        return (steps[0] + change @ steps[1:]).reshape(D, K), change.reshape(D, -1), damping[0]

    def update(grads: Any, state: Any, params: Any = None, *, hessian: Array, **_: Any) -> tuple[Coef, InteriorState]:
        b, width, z = params, state.width, state.slopes
        inverse = 1 / norm(b, width)
        sign, weight = b * inverse, l1 * inverse
        coupling = (z[:, None] * sign + sign[:, None] * z) / 2
        blocks = (parts[..., None] - coupling * (1 if shrinkage.grouped else parts[..., None])) * weight
        blocks += parts[..., None] * shrinkage.l2
        own = jnp.abs(jnp.diagonal(hessian))
        # Collinear columns and the symmetric link leave directions in which only rounding error has a slope.
        matrix = hessian + jnp.einsum("abj,jl->ajbl", blocks, columns).reshape(D * K, -1) + jnp.diag(512 * eps * own)
        gradient = jnp.where(shrinkage.open, shrinkage.pull(grads, state.multipliers) + shrinkage.l2 * b + l1 * sign, 0)
        step, change, damping = direction(b, gradient, matrix, own, state.damping)
        multipliers = state.multipliers + change
        decrement = -jnp.sum(shrinkage.pull(gradient, change) * step)

        def merit(length: Array) -> Array:
            moved = b + length * step
            penalty = jnp.sum(l1 * norm(moved, width)) + jnp.sum(shrinkage.l2 / 2 * moved**2)
            return loss.value(pack(moved), width) + penalty + jnp.sum(multipliers * (moved @ sums.T))

        def rejected(trial: tuple[Array, Array]) -> Array:
            length, value = trial
            return ~(value <= here - 1e-4 * length * decrement + noise) & (length > 1e-7 * longest)

        here = merit(0 * width)
        noise = gauge.noise + 64 * eps * jnp.abs(here)
        longest = jnp.minimum(1, (2 * gauge.unit + jnp.max(jnp.abs(b)) / 2) / jnp.max(jnp.abs(step)))
        length = jax.lax.while_loop(rejected, lambda t: (t[0] / 3, merit(t[0] / 3)), (3 * longest, here + jnp.inf))[0]

        slopes = sign + (step - z * across(sign * step)) * inverse
        # A slope that reached 1 would have no curvature left, and could not return.
        limit, size = 1 - 0.3 * (1 - shrinkage.size(z)), shrinkage.size(slopes)
        slopes *= jnp.where(size > limit, limit / size, 1)
        cells = loss.advance(pack(b), width, state.cells, pack(step))

        snapped = jnp.where((l1 > 0) & (shrinkage.size(b) < 0.1 * eps**-0.19 * finest * gauge.unit), 0, b)
        residual = shrinkage.residual(snapped, shrinkage.pull(grads, multipliers))
        # A coefficient on the very point of entering has a slope that the smoothing keeps a little below 1.
        allowed = gauge.tolerance + 2 * l1 * jnp.where(shrinkage.size(snapped) > 0, 1 - shrinkage.size(sign), 0)
        met = (width <= finest) & jnp.all(residual <= allowed)
        smoothing = 0.1 * gauge.unit * jnp.sum(l1 * shrinkage.open) / jnp.maximum(jnp.sum(free), 1) + loss.error
        solved = decrement <= width * smoothing + noise
        width = jnp.where(solved, jnp.maximum(0.03 * width, finest), width)
        status = jnp.where(met, Status.CONVERGED, jnp.where(jnp.isfinite(decrement), Status.RUNNING, Status.STALLED))
        following = InteriorState(slopes, cells, multipliers, width, damping, snapped, status.astype(jnp.int32))
        return jnp.where(status == Status.RUNNING, length * step, 0), following

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def run_interior(
    loss: Smoothed, pack: Callable[[Coef], Array], start: Coef, shrinkage: Shrinkage, gauge: Gauge, max_steps: Any
) -> tuple[Solution, InteriorState]:
    """Drive `interior`. The solution holds the smoothed point, and the state the one with exact zeros."""
    transpose = jax.linear_transpose(pack, start)

    def back(vector: Array) -> Array:
        return transpose(vector)[0].ravel()

    def evaluate(b: Coef, state: InteriorState) -> tuple[Array, Coef, dict[str, Any]]:
        gradient, hessian = loss.derivatives(pack(b), state.width, state.cells)
        square = jax.vmap(back)(jax.vmap(back, out_axes=1)(hessian))
        return jnp.zeros((), b.dtype), back(gradient).reshape(b.shape), {"hessian": square}

    return run(evaluate, start, interior(loss, pack, shrinkage, gauge), lambda state: state.status, max_steps)
