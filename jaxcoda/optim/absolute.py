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

from jaxcoda.losses.divergences import residual_scale
from jaxcoda.losses.expansion import Cells
from jaxcoda.optim.curvature import Curvature, Vector
from jaxcoda.optim.loop import Solver, verdict
from jaxcoda.optim.objective import Objective


class Kinks(NamedTuple):
    """The smoothed loss, whose widths are fractions of each part's `scale`."""

    objective: Objective
    scale: Float[Array, "D 1"]

    def cells(self, shares: Cells, width: Array) -> Cells:
        return jnp.sqrt((self.objective.rows.y - shares) ** 2 + (width * self.scale) ** 2)

    def value(self, vector: Vector, width: Array) -> Array:
        return jnp.sum(self.cells(self.objective.shares(vector), width) @ self.objective.rows.weights)

    def bends(self, shares: Cells, width: Array, slopes: Cells) -> tuple[Cells, Cells]:
        """Each cell's slope in its residual, and its curvature as the method has it."""
        residuals = self.objective.rows.y - shares
        inverse = jax.lax.rsqrt(residuals**2 + (width * self.scale) ** 2)
        return residuals * inverse, (1 - slopes * residuals * inverse) * inverse

    def derivatives(self, vector: Vector, shares: Cells, width: Array, slopes: Cells) -> tuple[Vector, Curvature]:
        (sign, bend), weights = self.bends(shares, width, slopes), self.objective.rows.weights[None]
        first = -weights * sign * shares
        return self.objective.from_cells(vector, shares, first, weights * bend * shares * shares + first)

    def advance(self, vector: Vector, step: Vector, width: Array, slopes: Cells) -> tuple[Cells, Cells]:
        """The slopes after a step, and the second-order change that it makes in each cell."""
        shares, moved = jax.jvp(self.objective.shares, (vector,), (step,))
        sign, bend = self.bends(shares, width, slopes)
        # A slope that reached 1 would have no curvature left, and could not return.
        limit = 1 - 0.3 * (1 - jnp.abs(slopes))
        return jnp.clip(sign - bend * moved, -limit, limit), bend * moved * moved


class AbsoluteState(NamedTuple):
    """Each cell's slope in (-1, 1), and the smoothing width as a fraction of each part's typical residual."""

    slopes: Cells
    width: Float[Array, ""]
    damping: Float[Array, ""]
    status: Array


def absolute_solver(objective: Objective, start: Vector, tol: Any) -> Solver:
    """Minimizes the weighted mean of sum |y - m|, down to a smoothing width of `tol` typical residuals."""
    rows, eps = objective.rows, jnp.finfo(start.dtype).eps
    kinks = Kinks(objective, residual_scale(rows, objective.shares(start)))
    # At a solution about one cell per coefficient is fitted exactly, so this is their weight within one part.
    exact = len(start) / len(rows.y) * jnp.sum(rows.weights**2)

    def init(_: Any) -> AbsoluteState:
        zero = jnp.zeros((), start.dtype)
        return AbsoluteState(jnp.zeros_like(rows.y), zero + 1, zero, jnp.zeros((), jnp.int32))

    def evaluate(vector: Vector, state: AbsoluteState) -> tuple[Vector, dict[str, Any]]:
        shares = objective.shares(vector)
        gradient, curvature = kinks.derivatives(vector, shares, state.width, state.slopes)
        return gradient, {"hessian": curvature, "cells": kinks.cells(shares, state.width)}

    def update(gradient: Any, state: Any, vector: Any = None, *, hessian: Curvature, cells: Cells) -> Any:
        step, damping, _ = hessian.direction(gradient, state.damping)

        def rejected(trial: tuple[Array, Array]) -> Array:
            length, change = trial
            return ~(change <= 1e-4 * length * (gradient @ step) + 8 * eps) & (length > 1e-6)

        def shorten(trial: tuple[Array, Array]) -> tuple[Array, Array]:
            length = trial[0] / 3
            return length, jnp.sum(
                (kinks.cells(objective.shares(vector + length * step), state.width) - cells) @ rows.weights
            )

        # An uncapped step can throw a small share so far toward zero that its gradient is lost.
        longest = jnp.minimum(1, jnp.maximum(2, 0.1 * jnp.max(jnp.abs(vector))) / jnp.max(jnp.abs(step)))
        length, _ = jax.lax.while_loop(rejected, shorten, (3 * longest, jnp.inf * jnp.ones((), step.dtype)))
        slopes, change = kinks.advance(vector, step, state.width, state.slopes)
        gap = jnp.max(change @ rows.weights / (state.width * kinks.scale[:, 0])) / exact
        last = state.width <= tol
        solved = gap <= jnp.where(last, 0.1, 1)
        width = jnp.where(solved, jnp.maximum(0.03 * state.width, tol), state.width)
        return length * jnp.nan_to_num(step), AbsoluteState(slopes, width, damping, verdict(solved & last, gap))

    step = optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
    return Solver(step, evaluate, lambda state: state.status, lambda vector, *_: (vector, kinks.value(vector, 0 * eps)))
