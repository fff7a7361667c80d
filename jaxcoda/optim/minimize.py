"""`minimize`: any equinox module, any loss and any optax optimizer, differentiable in the data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda import losses
from jaxcoda.models import LogitShares
from jaxcoda.optim.absolute import residual_scale, run_absolute
from jaxcoda.optim.curvature import Derivatives, generic_derivatives, logit_derivatives, model_shares, weighted_loss
from jaxcoda.optim.loop import Solution, find_state, run_gradient, run_newton
from jaxcoda.optim.newton import NewtonState, default_tolerance, newton
from jaxcoda.optim.penalized import run_chain, run_kinked, run_proximal, stacked
from jaxcoda.optim.proximal import ProximalState
from jaxcoda.optim.rows import Rows, flatten, unflatten
from jaxcoda.penalties import ElasticNet

DENSE_LIMIT = 2500
"""The most parameters for which the solver forms a Hessian. Past it, L-BFGS takes over."""


@eqx.filter_jit
def minimize(
    model: Any,
    loss: Callable[[Any, Array], Array],
    x: Any,
    y: Float[Array, "n D"],
    *,
    weights: Float[Array, " n"] | None = None,
    penalty: ElasticNet | None = None,
    optimizer: optax.GradientTransformation | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Minimize the sum over rows of weight x `loss(y_i, model(x_i))` in the model's floating-point arrays.

    It works under `jit` and `vmap`. Derivatives of the result in `x`, `y` and `weights` come from the implicit
    function theorem, so they are those of the optimum, and hold only if the solve converged. Nothing is raised
    for a failed solve: read `converged`.

    Args:
        model: An equinox module that maps one entry of `x` to log shares. It is also the start.
        loss: A function of one row's `(y, log_shares)`, such as `losses.kl`.
        x: An array, or a pytree of arrays, with one entry per row.
        y: Closed shares.
        weights: Row weights, which are scaled to mean 1.
        penalty: `Lasso`, `Ridge` or `ElasticNet`, added to the mean loss; `objective` leaves it out. It reads the
            model's arrays of two or more axes as they are, with nothing standardized and groups along the last
            axis. Vectors (biases) are free, and so is the intercept of a `LogitShares`.
        optimizer: Any optax optimizer. The default is `newton()`, or L-BFGS past 2,500 parameters. With a
            penalty the default is proximal gradient steps, and a chain of your own must end in `proximal`.
        tol: For Newton steps, see `newton`. For other optimizers, the largest entry of the mean loss's gradient (or
            of the KKT residual) that counts as zero (1e-7; in float32 1e-4, or 1e-5 with a penalty).
            For `losses.tv`, the last smoothing width, or with a penalty the KKT residual (1e-6; 1e-3).
        max_steps: The most updates: by default 200 Newton steps, or 10,000 of any other kind.

    >>> x, y = jnp.ones((2, 1)), jnp.array([[0.1, 0.9], [0.4, 0.6]])
    >>> solution = minimize(LogitShares.zeros(1, 2), losses.kl, x, y)
    >>> print(solution.converged, [round(share, 3) for share in jnp.exp(solution.model(x[0])).tolist()])
    True [0.25, 0.75]
    """
    params, static = eqx.partition(model, eqx.is_array)
    dtype, n = flatten(params).dtype, len(y)
    weights = jnp.ones(n, dtype) if weights is None else weights
    if weights.shape != (n,) or any(leaf.shape[:1] != (n,) for leaf in jax.tree.leaves(x)):
        raise ValueError(f"`x` and `weights` need one entry for each of the {n} rows of `y`.")
    rows = Rows(*jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), (x, y.astype(dtype), weights / jnp.sum(weights))))
    rows = rows.replace(weights=rows.weights.astype(dtype))
    if isinstance(model, LogitShares) and isinstance(x, tuple):
        rows = rows.replace(x=rows.x[0], available=rows.x[1])

    def row_loss(params: Any, row: Rows) -> Array:
        inputs = (row.x,) if row.available is None else (row.x, row.available)
        return loss(row.y, eqx.combine(params, static)(*inputs))

    def objective(params: Any) -> Array:
        return weighted_loss(row_loss, params, rows)

    def derivatives(params: Any) -> Derivatives:
        if isinstance(model, LogitShares) and loss in losses.CELLS:
            return logit_derivatives(losses.CELLS[loss], params, rows)
        return generic_derivatives(row_loss, params, rows)

    dense, exact = len(flatten(params)) <= DENSE_LIMIT, default_tolerance(dtype) < 1e-8
    width = tol or (1e-6 if exact else 1e-3)
    absolute = loss is losses.tv and optimizer is None and dense
    form, own = None if penalty is None else stacked(params, rows, penalty), optimizer
    limits = tol or (1e-7 if exact else 1e-4 if form is None else 1e-5), max_steps or 10_000
    floating = eqx.filter(params, eqx.is_inexact_array)
    if form is not None and own is not None and find_state(jax.eval_shape(own.init, floating), ProximalState) is None:
        raise ValueError("With a penalty, `optimizer` must end in `proximal(penalty, learning_rate)`.")
    optimizer = optimizer or (newton(tol) if dense else optax.lbfgs())

    def solve(_: Any, vector: Array) -> tuple[Array, Array]:
        start = unflatten(params, vector)
        floats, rest = eqx.partition(start, eqx.is_inexact_array)
        if form is not None and absolute:
            end = run_kinked(eqx.combine(start, static), rows, form, width, max_steps or 200)
        elif form is not None and own is None:
            end = run_proximal(lambda a: objective(unflatten(params, a)), vector, form, *limits)
        elif form is not None:
            end = run_chain(lambda p: objective(eqx.combine(p, rest)), floats, form, own, *limits)
        elif absolute:
            end = run_absolute(eqx.combine(start, static), rows, width, max_steps or 200)
        elif find_state(jax.eval_shape(optimizer.init, vector), NewtonState) is not None:
            end = run_newton(derivatives, start, optimizer, max_steps or 200)
        else:
            end = run_gradient(lambda p: objective(eqx.combine(p, rest)), floats, optimizer, *limits)
        return flatten(end.model), jnp.stack([end.status, end.steps]).astype(dtype)

    def stationarity(vector: Array) -> Array:
        def smoothed(vector: Array) -> Array:
            m = model_shares(eqx.combine(unflatten(params, vector), static), rows)[1]
            e = width * jax.lax.stop_gradient(residual_scale(rows, m))
            return jnp.sum(jnp.sqrt((rows.y - m) ** 2 + e**2) @ rows.weights)

        gradient = jax.grad(smoothed if loss is losses.tv else lambda a: objective(unflatten(params, a)))(vector)
        return gradient if form is None else form.fixed_point(vector, gradient)

    tangent_solve = partial(_dense_solve if dense else _iterative_solve, symmetric=form is None)
    vector, ending = jax.lax.custom_root(stationarity, flatten(params), solve, tangent_solve, has_aux=True)
    status, steps = ending.astype(jnp.int32)
    fitted = unflatten(params, vector)
    return Solution(eqx.combine(fitted, static), n * objective(fitted), status, steps)


def _iterative_solve(product: Callable[[Array], Array], b: Array, symmetric: bool) -> Array:
    solvers = jax.scipy.sparse.linalg
    return (solvers.cg if symmetric else solvers.bicgstab)(product, b, tol=1e-10)[0]


def _dense_solve(product: Callable[[Array], Array], b: Array, symmetric: bool) -> Array:
    """Solve H a = b given H as a linear function. The pseudo-inverse allows for redundant parameters."""
    hessian = jax.jacfwd(product)(jnp.zeros(b.shape, b.dtype))
    diagonal = jnp.abs(jnp.diagonal(hessian))
    scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    return scale * (jnp.linalg.pinv(hessian * scale * scale[:, None], hermitian=symmetric) @ (scale * b))
