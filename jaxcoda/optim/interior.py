"""Newton steps under a penalty, for what gradient steps cannot solve: ill-conditioning, and a loss with kinks.

As in `absolute`, |b| is smoothed to sqrt(b^2 + e^2), its slope is a variable of its own, and the width e falls as
each stage is solved. At the last width a coefficient that belongs at zero is of the order of e, and is set to zero.
The KKT conditions are tested at that point.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda.optim.absolute import Kinks
from jaxcoda.optim.curvature import Curvature, Vector, damped_direction
from jaxcoda.optim.loop import Solver, Status, verdict
from jaxcoda.optim.objective import Objective
from jaxcoda.optim.shrinkage import Coef, Multipliers, Shrinkage
from jaxcoda.special import Values


class Smoothed(NamedTuple):
    """A loss of a parameter vector times `factor`, with any `kinks` smoothed to a width."""

    objective: Objective
    kinks: Kinks | None
    factor: float = 1.0

    @classmethod
    def of(cls, objective: Objective, scale: Array, factor: float = 1.0) -> "Smoothed":
        """`scale` is each part's typical residual, which only a loss with kinks reads."""
        if objective.loss.smooth:
            return cls(objective, None, factor)
        # Where the fit interpolates, a width in proportion to the residuals would drown in their rounding error.
        return cls(
            objective, Kinks(objective, jnp.maximum(scale, 0.03 * (objective.rows.y @ objective.rows.weights)[:, None]))
        )

    def value(self, vector: Vector, width: Array) -> Array:
        return self.factor * self.objective.value(vector) if self.kinks is None else self.kinks.value(vector, width)

    def derivatives(self, vector: Vector, width: Array, slopes: Values) -> tuple[Vector, Curvature]:
        if self.kinks is None:
            return jax.tree.map(lambda a: self.factor * a, self.objective.derivatives(vector)[1:])
        return self.kinks.derivatives(vector, self.objective.shares(vector), width, slopes)

    @property
    def error(self) -> Array | float:
        """About how much a width of 1 adds to the minimum."""
        return 0.0 if self.kinks is None else jnp.sum(self.kinks.scale) * jnp.sum(self.objective.rows.weights**2)


class InteriorState(NamedTuple):
    """The slopes of the penalty's and the loss's kinks, the width, and the last point with its zeros made exact."""

    slopes: Coef
    cells: Values
    multipliers: Multipliers
    width: Float[Array, ""]
    damping: Float[Array, ""]
    snapped: Coef
    status: Array


class Gauge(NamedTuple):
    """The problem's scales: a coefficient's size, the first width, the KKT tolerance, the value's rounding error."""

    unit: Array | float
    width: Array | float
    tolerance: Coef
    noise: Array | float


def interior_solver(loss: Smoothed, pack: Callable[[Coef], Array], shrinkage: Shrinkage, gauge: Gauge) -> Solver:
    """Steps on one (D, K) array, which the linear `pack` maps to the loss's vector.

    Its solution is the smoothed point and the last `InteriorState`, which holds the point with exact zeros.
    """
    (D, K), l1, sums, free = shrinkage.open.shape, shrinkage.l1, shrinkage.sums, shrinkage.open.ravel()
    eps = jnp.finfo(l1.dtype).eps
    finest = eps ** (0.77 if loss.kinks is None else 0.5)
    parts, columns = jnp.eye(D, dtype=l1.dtype), jnp.eye(K, dtype=l1.dtype)

    def across(a: Array) -> Array:
        return jnp.sum(a, 0, keepdims=True) if shrinkage.grouped else a

    def norm(b: Coef, width: Array) -> Array:
        return jnp.sqrt(across(b * b) + (0.1 * width * gauge.unit) ** 2)

    def init(b: Coef) -> InteriorState:
        width, zero = jnp.asarray(gauge.width, b.dtype), jnp.zeros((), b.dtype)
        multipliers = jnp.zeros((D, len(sums)), b.dtype)
        cells = None if loss.kinks is None else jnp.zeros_like(loss.objective.rows.y)
        return InteriorState(0.9 * b / norm(b, width), cells, multipliers, width, zero, b, zero.astype(jnp.int32))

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

    def update(
        grads: Coef, state: InteriorState, b: Coef, *, hessian: Array, **_: object
    ) -> tuple[Coef, InteriorState]:
        width, z = state.width, state.slopes
        inverse = 1 / norm(b, width)
        sign, weight = b * inverse, l1 * inverse
        coupling = (z[:, None] * sign + sign[:, None] * z) / 2
        blocks = (parts[..., None] - coupling * (1 if shrinkage.grouped else parts[..., None])) * weight
        blocks += parts[..., None] * shrinkage.l2
        own = jnp.abs(jnp.diagonal(hessian))
        # Collinear columns and the symmetric link leave directions in which only rounding error has a slope.
        matrix = hessian + jnp.einsum("abj,jl->ajbl", blocks, columns).reshape(D * K, -1) + jnp.diag(512 * eps * own)
        gradient = jnp.where(
            shrinkage.open, shrinkage.scores(grads, state.multipliers) + shrinkage.l2 * b + l1 * sign, 0
        )
        step, change, damping = direction(b, gradient, matrix, own, state.damping)
        multipliers = state.multipliers + change
        decrement = -jnp.sum(shrinkage.scores(gradient, change) * step)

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
        if shrinkage.grouped:  # a group that steps across its kink would circle it, with a slope that stays near 1
            slopes *= (size <= limit) | (across(b * (b + step)) >= 0)
        cells = None if loss.kinks is None else loss.kinks.advance(pack(b), pack(step), width, state.cells)[0]

        snapped = jnp.where((l1 > 0) & (shrinkage.size(b) < 0.1 * eps**-0.19 * finest * gauge.unit), 0, b)
        residual = shrinkage.residual(snapped, shrinkage.scores(grads, multipliers))
        # A coefficient on the very point of entering has a slope that the smoothing keeps a little below 1.
        allowed = gauge.tolerance + 2 * l1 * jnp.where(shrinkage.size(snapped) > 0, 1 - shrinkage.size(sign), 0)
        met = (width <= finest) & jnp.all(residual <= allowed)
        smoothing = 0.1 * gauge.unit * jnp.sum(l1 * shrinkage.open) / jnp.maximum(jnp.sum(free), 1) + loss.error
        solved = decrement <= width * smoothing + noise
        width = jnp.where(solved, jnp.maximum(0.03 * width, finest), width)
        status = verdict(met, decrement)
        following = InteriorState(slopes, cells, multipliers, width, damping, snapped, status)
        return jnp.where(status == Status.RUNNING, length * step, 0), following

    def evaluate(b: Coef, state: InteriorState) -> tuple[Coef, dict[str, Array]]:
        def back(vector: Array) -> Array:
            return jax.linear_transpose(pack, b)(vector)[0].ravel()

        gradient, curvature = loss.derivatives(pack(b), state.width, state.cells)
        hessian = jax.vmap(back)(jax.vmap(back, out_axes=1)(curvature.matrix))  # type: ignore[union-attr]
        return back(gradient).reshape(b.shape), {"hessian": hessian}

    step = optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
    return Solver(step, evaluate, lambda state: state.status, lambda b, state, _: ((b, state), jnp.zeros((), b.dtype)))
