"""The one solver loop."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float


class Status(enum.IntEnum):
    """Why a solve ended."""

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    FLAT = 3
    """The objective no longer falls, yet the coefficients still move or are not determined."""
    STALLED = 4
    """No step lowers the objective, or it is not finite."""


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


class Solver(NamedTuple):
    """An optax transformation with what it needs around it.

    Attributes:
        step: The transformation. The update that goes with its verdict is still applied.
        evaluate: Maps (parameters, its state) to the gradient and the keywords for `update`.
        judge: Reads a `Status` from its state after an update.
        finish: Maps the last parameters, state and status to the parameters and the objective to report.
    """

    step: optax.GradientTransformation
    evaluate: Callable[[Array, Any], tuple[Array, dict[str, Any]]]
    judge: Callable[[Any], Array]
    finish: Callable[[Array, Any, Array], tuple[Any, Array]]


def solve(solver: Solver, start: Array, max_steps: Any) -> Solution:
    """Apply a solver's step to an array of parameters until it gives its verdict, or has made `max_steps` updates."""
    transformation = optax.with_extra_args_support(solver.step)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        params, state, _, steps = carry
        grads, keywords = solver.evaluate(params, state)
        updates, state = transformation.update(grads, state, params, **keywords)
        status = solver.judge(state)
        status = jnp.where((status == Status.RUNNING) & (steps + 1 >= max_steps), Status.MAX_STEPS, status)
        return optax.apply_updates(params, updates), state, status.astype(jnp.int32), steps + 1

    zero = jnp.zeros((), jnp.int32)
    first = (start, transformation.init(start), zero, zero)
    params, state, status, steps = jax.lax.while_loop(lambda carry: carry[2] == Status.RUNNING, step, first)
    return Solution(*solver.finish(params, state, status), status, steps)


def verdict(converged: Array, gauge: Array) -> Array:
    """`CONVERGED`; or else `RUNNING` for as long as `gauge` is finite."""
    running = jnp.where(jnp.isfinite(gauge), Status.RUNNING, Status.STALLED)
    return jnp.where(converged, Status.CONVERGED, running).astype(jnp.int32)


def find_state(state: Any, kind: type) -> Any:
    """The first state of type `kind` within an optimizer's state, however it is chained; or `None`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return next((node for node in nodes if isinstance(node, kind)), None)
