"""Choosing the step for an objective, a penalty and an optimizer, and feeding it to the one loop."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxcoda.losses.divergences import residual_scale
from jaxcoda.optim.absolute import absolute_solver
from jaxcoda.optim.curvature import Matrix, Vector
from jaxcoda.optim.interior import Gauge, Smoothed, interior_solver
from jaxcoda.optim.loop import Solution, Solver, Status, find_state, solve, verdict
from jaxcoda.optim.newton import LazyState, NewtonState, default_tolerance, newton
from jaxcoda.optim.objective import Derivatives, Objective
from jaxcoda.optim.proximal import ProximalState, spectral, spectral_solver
from jaxcoda.optim.shrinkage import Coef
from jaxcoda.optim.stacking import Stacked
from jaxcoda.runtime.parameters import flatten, unflatten


def descend(
    objective: Objective,
    start: Vector,
    max_steps: Any = None,
    *,
    optimizer: Any = None,
    tol: Any = None,
    penalty: Stacked | None = None,
    like: Any = None,
) -> Solution:
    """Minimize an objective of a vector. The arguments are `minimize`'s; an optimizer sees arrays `like` these."""
    eps, exact = jnp.finfo(start.dtype).eps, default_tolerance(start.dtype) < 1e-8
    few, many = (200, 10_000) if max_steps is None else (max_steps, max_steps)
    flat = (1e-7 if exact else 1e-4 if penalty is None else 1e-5) if tol is None else tol
    kinked, width = not (objective.loss.smooth or objective.implicit), last_width(tol, start.dtype)
    if optimizer is not None and find_state(jax.eval_shape(optimizer.init, _floats(like, start)), NewtonState) is None:
        return solve(_gradient_solver(objective, optimizer, like, flat, penalty), start, many)
    if penalty is None:
        step = newton(tol) if optimizer is None else optimizer
        solver = (
            absolute_solver(objective, start, width) if kinked and optimizer is None else newton_solver(objective, step)
        )
        return solve(solver, start, few)
    if optimizer is not None:
        raise _unchained()
    b = penalty.stack(start)
    if kinked:
        loss = Smoothed.of(objective, residual_scale(objective.rows, objective.shares(start)))
        gauge = Gauge(1.0, 1.0, jnp.full_like(b, width), 64 * eps)
        end = solve(interior_solver(loss, penalty.vector, penalty.shrinkage, gauge), b, few)
        return end._replace(model=penalty.vector(end.model[1].snapped))

    def member(b: Coef, _: Array) -> tuple[Array, Coef]:
        value, gradient = jax.value_and_grad(objective.value)(penalty.vector(b[0]))
        return value[None], penalty.stack(gradient)[None]

    ones = jnp.ones_like(b)[None]
    step = spectral(penalty.shrinkage, ones, flat * ones, 64 * eps, jnp.ones(1, bool))
    end = solve(spectral_solver(member, step), b[None], many)
    return Solution(penalty.vector(end.model.anchor[0]), end.objective[0], end.model.status[0], end.steps)


def last_width(tol: Any, dtype: Any) -> Any:
    """The last smoothing width of a loss with kinks."""
    return (1e-6 if default_tolerance(dtype) < 1e-8 else 1e-3) if tol is None else tol


def newton_solver(objective: Any, step: optax.GradientTransformation) -> Solver:
    """For an optimizer that contains `newton`, and anything that has `derivatives`."""

    def evaluate(vector: Vector, state: Any) -> tuple[Vector, dict[str, Any]]:
        def without_hessian(vector: Vector) -> Derivatives:
            return objective.derivatives(vector)._replace(curvature=Matrix(state.hessian))  # XLA drops the unused work

        if isinstance(state, LazyState):
            value, gradient, curvature = jax.lax.cond(state.stale, objective.derivatives, without_hessian, vector)
        else:
            value, gradient, curvature = objective.derivatives(vector)
        return gradient, {"value": value, "hessian": curvature}

    def finish(vector: Vector, state: Any, status: Array) -> tuple[Vector, Array]:
        """The closing step is not evaluated: it lowers the value by half the decrement. Any other is withdrawn."""
        last, converged = find_state(state, NewtonState), status == Status.CONVERGED
        return jnp.where(converged, vector, last.anchor), last.value - jnp.where(converged, last.decrement / 2, 0)

    return Solver(step, evaluate, lambda state: find_state(state, NewtonState).status, finish)


class _Checked(NamedTuple):
    inner: Any
    status: Array


def _gradient_solver(objective: Objective, optimizer: Any, like: Any, tol: Any, penalty: Stacked | None) -> Solver:
    """Any optax optimizer, until no entry of the gradient, or under a penalty of the KKT residual, exceeds `tol`."""
    inner = optax.with_extra_args_support(optimizer)

    def value(params: Any) -> Array:
        return objective.value(flatten(params))

    def init(vector: Any) -> _Checked:
        state = inner.init(_floats(like, vector))
        if penalty is not None and find_state(state, ProximalState) is None:
            raise _unchained()
        return _Checked(state, jnp.zeros((), jnp.int32))

    def evaluate(vector: Vector, state: _Checked) -> tuple[Vector, dict[str, Any]]:
        if penalty is None and optax.tree.get(state.inner, "grad") is not None:  # a line search has been here already
            found, grads = optax.value_and_grad_from_state(value)(_floats(like, vector), state=state.inner)
        else:
            found, grads = jax.value_and_grad(value)(_floats(like, vector))
        return flatten(grads), {"value": found, "grad": grads, "value_fn": value}

    def update(gradient: Any, state: Any, vector: Any = None, **keywords: Any) -> tuple[Vector, _Checked]:
        slack = (
            gradient if penalty is None else penalty.shrinkage.residual(penalty.stack(vector), penalty.stack(gradient))
        )
        size = jnp.max(jnp.abs(slack))
        status = verdict(size <= tol, size)
        updates, following = inner.update(keywords["grad"], state.inner, _floats(like, vector), **keywords)
        # Momentum would carry the parameters away from the point that passed the test.
        return jnp.where(status == Status.RUNNING, flatten(updates), 0), _Checked(following, status)

    step = optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
    return Solver(step, evaluate, lambda state: state.status, lambda vector, *_: (vector, objective.value(vector)))


def _floats(like: Any, vector: Vector) -> Any:
    return vector if like is None else eqx.filter(unflatten(like, vector), eqx.is_inexact_array)


def _unchained() -> ValueError:
    return ValueError("With a penalty, `optimizer` must end in `proximal(penalty, learning_rate)`.")
