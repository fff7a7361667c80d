"""The one solver loop, and the two ways to feed it: with curvature, or with gradients alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda.optim.curvature import Derivatives
from jaxcoda.optim.newton import NewtonState, Status, newton
from jaxcoda.optim.rows import flatten, unflatten


class Solution(NamedTuple):
    """The end of a solve.

    Attributes:
        model: The parameters reached, in the structure that was given.
        objective: The objective there.
        status: A `Status`, as an integer array.
        steps: How many updates were made.
    """

    model: Any
    objective: Float[Array, ""]
    status: Array
    steps: Array

    @property
    def converged(self) -> Array:
        """Whether the optimality test was met."""
        return self.status == int(Status.CONVERGED)


def run(
    evaluate: Callable[[Any, Any], tuple[Array, Any, dict[str, Any]]],
    params: Any,
    optimizer: optax.GradientTransformation,
    judge: Callable[[Any], Array],
    max_steps: Any,
) -> tuple[Solution, Any]:
    """Apply `optimizer` to `params` until `judge` ends the solve or `max_steps` updates have been made.

    Args:
        evaluate: Maps (params, optimizer state) to the value, the gradient and the keywords for `update`.
        params: A pytree of floating-point arrays.
        optimizer: Any optax transformation.
        judge: Reads a `Status` from the optimizer's state after an update. The
            update that goes with its verdict is still applied.
        max_steps: The most updates to make.

    Returns:
        The solution, whose objective is the last value evaluated, and the optimizer's last state.
    """
    transformation = optax.with_extra_args_support(optimizer)

    def step(carry: tuple[Solution, Any]) -> tuple[Solution, Any]:
        (params, _, _, steps), state = carry
        value, grads, keywords = evaluate(params, state)
        updates, state = transformation.update(grads, state, params, **keywords)
        status = jnp.asarray(judge(state), jnp.int32)
        status = jnp.where((status == Status.RUNNING) & (steps + 1 >= max_steps), Status.MAX_STEPS, status)
        return Solution(optax.apply_updates(params, updates), value, status.astype(jnp.int32), steps + 1), state

    count = jnp.zeros((), jnp.int32)
    start = Solution(params, jnp.zeros((), flatten(params).dtype), count, count), transformation.init(params)
    return jax.lax.while_loop(lambda carry: carry[0].status == Status.RUNNING, step, start)


def find_state(state: Any, kind: type) -> Any:
    """The first state of type `kind` within an optimizer's state, however it is chained; or `None`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return next((node for node in nodes if isinstance(node, kind)), None)


def run_newton(
    derivatives: Callable[[Any], Derivatives], params: Any, optimizer: optax.GradientTransformation, max_steps: Any
) -> Solution:
    """Minimize with an optimizer that contains `newton`. Leaves of `params` that are not floats stay fixed."""

    def evaluate(vector: Array, _: Any) -> tuple[Array, Array, dict[str, Any]]:
        value, gradient, hessian = derivatives(unflatten(params, vector))
        return value, gradient, {"value": value, "hessian": hessian}

    ending = run(evaluate, flatten(params), optimizer, lambda state: find_state(state, NewtonState).status, max_steps)
    return _settled(params, *ending)


def run_lazy_newton(derivatives: Callable[[Any], Derivatives], params: Any, max_steps: Any) -> Solution:
    """Strict Newton steps that keep a Hessian for as long as each step is under a tenth of the one before.

    With many rows the Hessian is most of a step's cost, and near the optimum it barely changes. Convergence is
    then linear, so the tolerance is tighter, and the error left stays below 1e-8.
    """

    class Kept(NamedTuple):
        inner: NewtonState
        hessian: Array
        stale: Array

    inner = newton(1e-14, strict=True)

    def evaluate(vector: Array, state: Kept) -> tuple[Array, Array, dict[str, Any]]:
        def without_hessian(params: Any) -> Derivatives:
            return derivatives(params)._replace(hessian=state.hessian)  # XLA removes the unused work

        value, gradient, hessian = jax.lax.cond(state.stale, derivatives, without_hessian, unflatten(params, vector))
        return value, gradient, {"value": value, "hessian": hessian}

    def init(vector: Array) -> Kept:
        return Kept(inner.init(vector), jnp.zeros(2 * vector.shape), jnp.array(True))  # type: ignore[arg-type]

    def update(grads: Array, state: Kept, vector: Array, **keywords: Any) -> tuple[Any, Kept]:
        updates, following = inner.update(grads, state.inner, vector, **keywords)
        before, now = (jnp.max(jnp.abs(s.direction.step)) for s in (state.inner, following))  # type: ignore[union-attr]
        return updates, Kept(following, keywords["hessian"], now > 0.1 * jnp.where(state.stale, 1, before))  # type: ignore[arg-type]

    lazy = optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
    return _settled(params, *run(evaluate, flatten(params), lazy, lambda state: state.inner.status, max_steps))


def _settled(params: Any, end: Solution, state: Any) -> Solution:
    """The closing step is not evaluated: it lowers the value by half the decrement. Any other trial is withdrawn."""
    last = find_state(state, NewtonState)
    vector = jnp.where(end.converged, end.model, last.anchor)
    return end._replace(model=unflatten(params, vector), objective=last.value - end.converged * last.decrement / 2)


def run_gradient(
    objective: Callable[[Any], Array], params: Any, optimizer: optax.GradientTransformation, tol: Any, max_steps: Any
) -> Solution:
    """Minimize with any optax optimizer, until no entry of the gradient exceeds `tol`."""

    class Checked(NamedTuple):
        inner: Any
        status: Array

    inner = optax.with_extra_args_support(optimizer)
    searches = optax.tree.get(jax.eval_shape(inner.init, params), "grad") is not None

    def evaluate(params: Any, state: Checked) -> tuple[Array, Any, dict[str, Any]]:
        if searches:  # a line search has already evaluated the point that it moved to
            value, grads = optax.value_and_grad_from_state(objective)(params, state=state.inner)
        else:
            value, grads = jax.value_and_grad(objective)(params)
        return value, grads, {"value": value, "grad": grads, "value_fn": objective}

    def update(grads: Any, state: Checked, params: Any, **keywords: Any) -> tuple[Any, Checked]:
        size = jnp.max(jnp.abs(flatten(grads)))
        status = jnp.where(size <= tol, Status.CONVERGED, jnp.where(jnp.isfinite(size), Status.RUNNING, Status.STALLED))
        updates, following = inner.update(grads, state.inner, params, **keywords)
        # Momentum would carry the parameters away from the point that passed the test.
        updates = jax.tree.map(lambda a: jnp.where(status == Status.RUNNING, a, 0), updates)
        return updates, Checked(following, status.astype(jnp.int32))

    checked = optax.GradientTransformationExtraArgs(lambda p: Checked(inner.init(p), jnp.zeros((), jnp.int32)), update)  # type: ignore[arg-type]
    solution, _ = run(evaluate, params, checked, lambda state: state.status, max_steps)
    return solution._replace(objective=objective(solution.model))
