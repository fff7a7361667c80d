"""`minimize`: any equinox module, any loss and any optax optimizer, differentiable in the data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcoda import losses
from jaxcoda.losses.divergences import residual_scale
from jaxcoda.models import Eta, Linear, Link, LogitShares, Model
from jaxcoda.optim.absolute import Kinks
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.objective import DENSE_LIMIT, Objective
from jaxcoda.optim.solvers import descend, last_width
from jaxcoda.optim.stacking import stacked
from jaxcoda.penalties import ElasticNet
from jaxcoda.runtime.parameters import flatten, unflatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import array_settings

_KNOWN = {getattr(losses, name): losses.METHODS[name] for name in ("kl", "js", "hellinger", "chi2", "tv")}


@eqx.filter_jit
@array_settings()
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
    function theorem, so they are those of the optimum, and hold only if the solve converged. They are NaN
    where the precision in use cannot determine them. Nothing is raised for a failed solve: read `converged`.

    Args:
        model: An equinox module that maps one entry of `x` to log shares. It is also the start.
        loss: A function of one row's `(y, log_shares)`, such as `losses.kl`.
        x: An array, or a pytree of arrays, with one entry per row.
        y: Closed shares.
        weights: Row weights, which are scaled to mean 1.
        penalty: `Lasso`, `Ridge` or `ElasticNet`, added to the mean loss; `objective` leaves it out. It reads the
            model's arrays of two or more axes as they are, with nothing standardized and groups along the last
            axis. Vectors (biases) are free, and so is the intercept of a `LogitShares`.
        optimizer: Any optax optimizer. The default is `newton()`, by conjugate gradients where a Hessian is large.
            With a penalty the default is proximal gradient steps, and a chain of your own must end in `proximal`.
        tol: For Newton steps, see `newton`. For other optimizers, the largest entry of the mean loss's gradient (or
            of the KKT residual) that counts as zero (1e-7; in float32 1e-4, or 1e-5 with a penalty).
            For `losses.tv`, the last smoothing width, or with a penalty the KKT residual (1e-6; 1e-3).
        max_steps: The most updates: by default 200 Newton steps, or 10,000 of any other kind.

    >>> x, y = jnp.ones((2, 1)), jnp.array([[0.1, 0.9], [0.4, 0.6]])
    >>> solution = minimize(LogitShares.zeros(1, 2), losses.kl, x, y)
    >>> print(solution.converged, [round(share, 3) for share in jnp.exp(solution.model(x[0])).tolist()])
    True [0.25, 0.75]
    """
    dtype, n = flatten(model).dtype, len(y)
    weights = jnp.ones(n, dtype) if weights is None else weights
    if weights.shape != (n,) or any(leaf.shape[:1] != (n,) for leaf in jax.tree.leaves(x)):
        raise ValueError(f"`x` and `weights` need one entry for each of the {n} rows of `y`.")
    x, y, weights = jax.tree.map(_replicated, (x, y, weights))
    if (given := eqx.filter_eval_shape(model, jax.tree.map(lambda leaf: leaf[0], x)).shape) != y.shape[1:]:
        raise ValueError(f"The model gives shape {given} for one row, but a row of `y` has shape {y.shape[1:]}.")
    rows = Rows(*jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), (x, y.astype(dtype), weights.astype(dtype))))
    rows = rows.replace(weights=rows.weights / jnp.sum(rows.weights))
    inner = Model(_Given(), _Module(model))  # type: ignore[arg-type]
    if isinstance(model, LogitShares) and loss in _KNOWN:
        design, available = rows.x if isinstance(x, tuple) else (rows.x, None)
        inner, rows = model.model, rows.replace(x=design.astype(dtype), available=available)
    objective = Objective.of(_KNOWN.get(loss, _Function(loss)), inner, rows)
    form = None if penalty is None else stacked(model, rows, isinstance(model, LogitShares | Linear), penalty)

    def solve(_: Any, vector: Array) -> tuple[Array, Array]:
        end = descend(objective, vector, max_steps, optimizer=optimizer, tol=tol, penalty=form, like=model)
        return end.model, jnp.stack([end.status, end.steps]).astype(dtype)

    def stationarity(vector: Array) -> Array:
        value = objective.value
        if not objective.loss.smooth:
            kinks = Kinks(objective, jax.lax.stop_gradient(residual_scale(rows, objective.shares(vector))))
            value = partial(kinks.value, width=last_width(tol, dtype))
        return jax.grad(value)(vector) if form is None else form.fixed_point(vector, jax.grad(value)(vector))

    vector, ending = jax.lax.custom_root(stationarity, flatten(model), solve, _tangent_solve, has_aux=True)
    return Solution(unflatten(model, vector), n * objective.value(vector), *ending.astype(jnp.int32))


class _Module(eqx.Module):
    """A user's module in the place of a predictor."""

    module: Any

    def __call__(self, rows: Rows) -> Array:
        return jax.vmap(self.module, in_axes=-1, out_axes=-1)(rows.x)


@dataclass(frozen=True)
class _Given(Link):
    """The link of a module that gives log shares itself."""

    linear: ClassVar[bool] = False

    def __call__(self, eta: Eta, available: None) -> Array:
        return eta.logits


@dataclass(frozen=True)
class _Function(losses.Loss):
    fn: Callable[[Any, Array], Array]
    name = "function"

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        return self.fn(row.y, fitted)


def _replicated(leaf: Array) -> Array:
    """An array whose type carries a sharding over rows, whole on every device: sums over rows would be ambiguous."""
    sharding = jax.typeof(leaf).sharding
    return jax.sharding.reshard(leaf, sharding.update(spec=jax.P())) if any(sharding.spec) else leaf


def _tangent_solve(product: Callable[[Array], Array], right: Array) -> Array:
    """Solve H a = right, given H as a linear function, which redundant parameters may make singular."""
    if len(right) > DENSE_LIMIT:
        return jax.scipy.sparse.linalg.bicgstab(product, right, tol=1e-10)[0]
    eps = jnp.finfo(right.dtype).eps

    def refined(product: Callable[[Array], Array], right: Array) -> Array:
        # A ridge of the size of rounding error, whose bias refinement removes, drops no real direction.
        matrix = jax.jacfwd(product)(jnp.zeros_like(right))
        diagonal = jnp.abs(jnp.diagonal(matrix))
        scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
        matrix, right = matrix * scale[None] * scale[:, None], scale * right
        factor = jax.scipy.linalg.lu_factor(matrix + 4 * eps * jnp.eye(len(right), dtype=right.dtype))
        answer = jnp.zeros_like(right)
        for _ in range(3):
            answer += jax.scipy.linalg.lu_solve(factor, right - matrix @ answer)
        sound = 20 * eps * jnp.linalg.norm(answer) <= jnp.linalg.norm(right)
        return jnp.where(sound, scale * answer, jnp.nan)

    return jax.lax.custom_linear_solve(product, right, refined, refined)
