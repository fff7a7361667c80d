"""`estimate`: one fit of any loss and model, as a traceable function of the rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxcoda.errors import DataError
from jaxcoda.estimation import nested
from jaxcoda.estimation.starts import is_tall, start
from jaxcoda.losses import KL, Loss
from jaxcoda.losses.divergences import QuickKL
from jaxcoda.models import Model
from jaxcoda.optim.loop import Solution, Status, verdict
from jaxcoda.optim.newton import lazy_newton, newton
from jaxcoda.optim.objective import DENSE_LIMIT, Objective, is_implicit
from jaxcoda.optim.solvers import descend
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.linalg import cholesky, gram_factor, lower_inverse
from jaxcoda.runtime.parameters import count, flatten, unflatten
from jaxcoda.runtime.rows import Rows

MAX_STEPS = 300
"""The default limit on Newton steps."""

MAX_GRADIENT_STEPS = 20_000
"""The default limit on the steps of any other optimizer."""

WIDEN_UP_TO = 1_000_000
"""The most rows x columns x parts^2 at which compiling outweighs the arithmetic of a few more columns."""

WIDEN_PARTS = 12
"""With more parts than this, a few more columns would double the time of a repeated fit."""

QUICK_FROM = 4_000_000
"""From this many rows x parameters^2, KL first tries Hessians in float32."""

MAX_TRIMS = 3
"""How many layers of outlying covariates a bounded loss starts without."""

RESTARTS = ((True, 3.0), (False, 4.0), (False, 0.0), (True, 2.0))
"""Further starts for total variation: whether each is a multiple of the best end so far or of KL's, and which multiple.

KL's fit is flatter than the minima that it misses, which pass through some rows and give up on others.
"""

RESTART_UP_TO = 500
"""The most rows for which they are tried. With more, the kinks average out."""


def estimate(loss: Loss, model: Model, rows: Rows, max_steps: Any = MAX_STEPS, warm: bool = False) -> Solution:
    """Fit a template from scratch, or a `warm` model from where it is. The objective is the reported weighted mean."""
    if not loss.smooth and count(model) > DENSE_LIMIT:
        raise DataError(f"A {loss.name!r} fit takes at most {DENSE_LIMIT:,} for columns x parts. Use fewer, or 'js'.")
    if not model.link.linear:
        end = nested.search(loss, model, rows, max_steps, warm)
    elif loss.quadratic:
        end = _one_step(loss, start(loss, model, rows), rows)
    elif warm or not loss.bounded:
        end = _descend(loss, model if warm else start(loss, model, rows), rows, max_steps)
    else:
        end = _best_of_several(loss, model, rows, max_steps)
    return end._replace(objective=loss.reported(end.objective, rows, end.model.fitted(rows)))


def estimate_on_host(loss: Loss, model: Model, rows: Rows, max_steps: int = MAX_STEPS, warm: bool = False) -> Solution:
    """`estimate` from and to NumPy."""
    problem = (*widened(model, rows), np.asarray(max_steps))
    end = _estimate(QuickKL(), *problem, warm=warm) if _suits_float32(loss, model, rows) else None
    if end is None or not end.converged:
        end = _estimate(loss, *problem, warm=warm)
    dense = end.model.dense.replace(coef=end.model.dense.coef[: len(rows.x)], unidentified=model.dense.unidentified)
    return end._replace(model=end.model.replace(dense=dense))


_estimate = host_jit(estimate, static_argnames=("loss", "warm"), iterative=True)


def _suits_float32(loss: Loss, model: Model, rows: Rows) -> bool:
    """Whether formed Hessians are most of the work of a convex fit, whose end is right if it is well conditioned."""
    large = len(rows.weights) * model.dense.coef.size**2 >= QUICK_FROM
    return large and loss == KL() and model.link.linear and not is_implicit(loss, model)


def widened(model: Model, rows: Rows) -> tuple[Model, Rows]:
    """A small problem with columns of zeros up to a multiple of four, so that a further covariate compiles nothing."""
    (k, n), dense = rows.x.shape, model.dense
    readers = sum(getattr(predictor, "source", None) == "x" for _, _, predictor in model.predictors())
    cheap = len(rows.y) <= WIDEN_PARTS and n * k * len(rows.y) ** 2 <= WIDEN_UP_TO
    if not (extra := -k % 4) or readers > 1 or dense.unidentified is not None or not cheap:
        return model, rows
    x, coef = (np.concatenate([a, np.zeros((extra, a.shape[1]))]) for a in (rows.x, dense.coef))
    return model.replace(dense=dense.replace(coef=coef)), rows.replace(x=x)


@host_jit(static_argnames=("loss", "optimizer"))
def estimate_with(
    loss: Loss, model: Model, rows: Rows, optimizer: optax.GradientTransformation, steps: Any
) -> Solution:
    """Fit by a user's optimizer.

    A small gradient is also found where coefficients run off to infinity, and says little about a small part.
    So the default solver confirms the end point of an optimizer that reports success.
    """
    first = start(loss, model, rows) if model.link.linear else nested.first_start(loss, model, rows)
    objective = Objective.of(loss, first, rows)
    own = descend(objective, flatten(first), steps, optimizer=optimizer, tol=1e-5)
    own = own._replace(model=objective.at(own.model))
    confirmed = estimate(loss, own.model, rows, warm=True)
    confirmed = confirmed._replace(steps=own.steps + confirmed.steps)
    return _choose(own.converged, confirmed, own)


def holding_cells(y: Any, shares: Any, weights: Any) -> Any:
    """Which cells still hold their part's coefficients in place: those whose fitted share has not vanished."""
    return (shares > 1e-4 * (y @ weights)[:, None]) | ((y > 0) & (shares > 1e-2 * y))


def _descend(loss: Loss, model: Model, rows: Rows, max_steps: Any) -> Solution:
    objective = Objective.of(loss, model, rows)
    if loss.smooth:
        lazy = is_tall(rows) and not objective.implicit
        step = lazy_newton(loss.least_pivot) if lazy else newton(strict=True, least_pivot=loss.least_pivot)
        end = descend(objective, flatten(model), max_steps, optimizer=step)
        if loss.least_pivot:  # the curvature of a part this small may have underflowed
            end = end._replace(status=jnp.where(jnp.min(rows.y @ rows.weights) > 1e-12, end.status, int(Status.FLAT)))
    else:
        end = descend(objective, flatten(model), max_steps, tol=loss.width)  # type: ignore[attr-defined]
        end = end._replace(status=jnp.where(_is_held(objective, end.model), end.status, Status.FLAT).astype(jnp.int32))
    return end._replace(model=objective.at(end.model))


def _one_step(loss: Loss, model: Model, rows: Rows) -> Solution:
    """Least squares: one exact Newton step, unless the start is the solution already."""
    objective, vector = Objective.of(loss, model, rows), flatten(model)
    pivot = jnp.min(jnp.diagonal(gram_factor(rows.x, rows.weights))) ** 2
    if not (model.by_part is None and model.absorbed is None and rows.available is None):
        _, gradient, curvature = objective.derivatives(vector)
        direction = curvature.direction(gradient, tol=1e-11)
        vector, pivot = vector + direction.step, jnp.minimum(pivot, direction.pivot)
    status = jnp.where(pivot > 1e-12, verdict(jnp.isfinite(jnp.sum(vector)), jnp.array(jnp.nan)), Status.FLAT)
    return Solution(
        objective.at(vector), objective.expand(vector)[0], status.astype(jnp.int32), jnp.ones((), jnp.int32)
    )


def _is_held(objective: Objective, vector: Array) -> Array:
    """Whether the cells that have not vanished determine every coefficient, which a smooth loss's step sees itself.

    KL's Hessian at equal shares of those cells is singular exactly along the directions that they leave free.
    """
    rows = objective.rows
    holding = holding_cells(rows.y, objective.shares(vector), rows.weights).astype(float)
    even = holding / jnp.sum(holding, axis=0)
    gram = objective.from_cells(vector, even, -even * rows.weights, 0 * even)[1].matrix  # type: ignore[union-attr]
    sizes: list[Any] = [jnp.repeat(rows.x**2 @ rows.weights, len(holding) - 1)]
    if (by_part := objective.model.by_part) is not None:
        sizes.append(by_part.backward(rows.replace(by_part=rows.by_part**2), rows.cell_weights))
    unread = flatten(sizes) == 0
    return jnp.all(jnp.diagonal(cholesky(gram + jnp.diag(jnp.pad(unread, (0, len(gram) - len(unread)))))) > 1e-6)


class _Search(NamedTuple):
    """The best end so far; the weights of the next KL start, and whether they are new; and the solves of each kind."""

    best: Solution
    weights: Float[Array, " n"]
    fresh: Array
    trims: Array
    restarts: Array


def _best_of_several(loss: Loss, model: Model, rows: Rows, max_steps: Any) -> Solution:
    """The best of the solves that start from KL on all rows, and then without each layer of outlying covariates.

    Most designs have no such layer, and are solved once. A loss with kinks then tries `RESTARTS` on a small table.
    The loop holds the solver once, so nothing more is compiled.
    """
    restarts = 0 if loss.smooth else len(RESTARTS) * (jnp.sum(rows.weights > 0) <= RESTART_UP_TO)
    from_kl = jax.jit(lambda weights: start(loss, model, rows.replace(weights=weights)))

    def improve(state: _Search) -> _Search:
        best, fresh = state.best, state.fresh
        first = from_kl(jnp.where(fresh, state.weights, rows.weights))
        if not loss.smooth:
            of_best, multiple = jnp.array(RESTARTS)[state.restarts]
            first = _choose(~fresh & (of_best > 0), best.model, first)
            first = unflatten(first, jnp.where(fresh, 1, multiple) * flatten(first))
        end = _descend(loss, first, rows, max_steps)
        lower = end.objective < best.objective - jnp.abs(best.objective) * jnp.where(fresh, 1e-9, 1e-5)
        better = (state.trims == 0) | (end.converged & (lower | (fresh & ~best.converged)))
        weights, matters = _trim(rows.x if rows.covariates is None else rows.covariates, state.weights)
        again = fresh & matters & (state.trims < MAX_TRIMS)
        return _Search(_choose(better, end, best), weights, again, state.trims + fresh, state.restarts + ~fresh)

    zero = jnp.zeros((), jnp.int32)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(from_kl, rows.weights))
    state = _Search(Solution(blank, jnp.zeros(()), zero, zero), jnp.asarray(rows.weights), jnp.array(True), zero, zero)
    return jax.lax.while_loop(lambda state: state.fresh | (state.restarts < restarts), improve, state).best


def _choose(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def _trim(x: Float[Array, "k n"], weights: Array) -> tuple[Array, Array]:
    """The weights without the rows far from the others, and whether those rows have enough leverage to matter."""
    gram = (x * weights) @ x.T
    distance = jnp.sum((lower_inverse(cholesky(gram + 1e-13 * np.eye(len(x)))) @ x) ** 2, axis=0)
    far = distance > 3 * jnp.sum(jnp.any(x != 0, axis=1)) + 2
    leverage, kept = jnp.where(far, distance * weights, 0), jnp.where(far, 0, weights)
    # Normal covariates put under 0.1 of leverage out there; a total of 1 is all that is known about one slope.
    return kept / jnp.sum(kept), jnp.sum(leverage) > jnp.where(jnp.max(leverage) > 0.05, 0.25, 0.6)
