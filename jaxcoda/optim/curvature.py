"""The Hessian as an operator, with its two solvers: Cholesky's factorization, and conjugate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.runtime.linalg import cholesky, cholesky_solve
from jaxcoda.special import namespace

Vector = Float[Array, " P"]

MAX_ITERATIONS = 20_000
"""The most conjugate-gradient iterations of one solve."""


class Direction(NamedTuple):
    """A descent direction, the damping that it needed, and the smallest pivot of the equilibrated Hessian."""

    step: Float[Array, " P"]
    damping: Float[Array, ""]
    pivot: Float[Array, ""]


class Matrix(NamedTuple):
    """A Hessian that has been formed."""

    matrix: Float[Array, "P P"]

    def multiply(self, vector: Vector) -> Vector:
        return self.matrix @ vector

    def direction(self, gradient: Vector, hint: Any = 0.0, wanted: Any = True, tol: Any = None) -> Direction:
        return damped_direction(gradient, self.matrix, hint, wanted)


class Implicit(NamedTuple):
    """A Hessian that is known by its products, with an approximation of its inverse. It may be singular."""

    multiply: Callable[[Vector], Vector]
    precondition: Callable[[Vector], Vector]

    def direction(self, gradient: Vector, hint: Any = 0.0, wanted: Any = True, tol: Any = None) -> Direction:
        """Solve H step = -gradient, until the residual has fallen by the factor `tol`.

        By default that factor falls with the gradient, so that Newton steps converge faster than linearly.
        """
        right = -gradient
        size, eps = right @ self.precondition(right), jnp.finfo(gradient.dtype).eps
        # A gradient that is rounding error alone does not lie in the range of a singular Hessian.
        target = jnp.maximum(size * jnp.clip(size, eps**0.5, 1e-3), 1e3 * eps**2) if tol is None else size * tol**2
        return self.solve(right, jnp.where(wanted, target, jnp.inf))

    def solve(self, right: Vector, target: float | Array) -> Direction:
        """Conjugate gradients on H step = right, in JAX or NumPy, until r' M r is below `target` for the residual r.

        M is the approximate inverse. The iteration ends at a direction of negative curvature, and reports that as
        damping; and one that runs out of iterations reports a pivot of 0.
        """
        xp, eps, first = namespace(right), np.finfo(right.dtype).eps, self.precondition(right)

        def iterate(state: _Iterate) -> _Iterate:
            step, residual, search, size, _, rounds = state
            product = self.multiply(search)
            bend = search @ product
            convex = bend > 1e3 * eps * size
            length = xp.where(convex, size / bend, rounds == 0)
            residual = residual - length * product
            conditioned = self.precondition(residual)
            following = xp.where(convex, residual @ conditioned, 0)
            step, search = step + length * search, conditioned + following / size * search
            return _Iterate(step, residual, search, following, bend < -(eps**0.5) * size, rounds + 1)

        def unsolved(state: _Iterate) -> Array:
            return (state.size > target) & (state.rounds < MAX_ITERATIONS)

        end = start = _Iterate(xp.zeros_like(right), right, first, right @ first, xp.array(False), xp.int32(0))
        if xp is np:
            while unsolved(end):
                end = iterate(end)
        else:
            end = jax.lax.while_loop(unsolved, iterate, start)
        solved = end.rounds < MAX_ITERATIONS
        return Direction(end.step + 0 * start.size, end.negative.astype(right.dtype), solved.astype(right.dtype))


class _Iterate(NamedTuple):
    step: Vector
    residual: Vector
    search: Vector
    size: Array
    negative: Array
    rounds: Array


Curvature = Matrix | Implicit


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
    # A singular matrix's pivots can all lie far above rounding error. One step of inverse iteration sees through that.
    probe = np.cos(np.arange(size) ** 2.0).astype(gradient.dtype)
    step, drawn = cholesky_solve(factor, jnp.stack([scale * gradient, probe], axis=1)).T
    least = (probe @ drawn) / (drawn @ drawn)
    return Direction(-scale * step, damping, jnp.where(least < 1e3 * eps, least, jnp.min(jnp.diagonal(factor)) ** 2))
