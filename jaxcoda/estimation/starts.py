"""Where a solve starts: least squares in closed form, KL at the mean shares, and every other loss at a rough KL fit."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcoda.losses import KL, Loss
from jaxcoda.models import Model
from jaxcoda.optim.newton import newton
from jaxcoda.optim.objective import Objective
from jaxcoda.optim.solvers import descend
from jaxcoda.runtime.linalg import cholesky_solve, gram_factor
from jaxcoda.runtime.parameters import flatten
from jaxcoda.runtime.rows import Rows

TALL = 30_000
"""The fewest rows for which the solver starts on a sample, and keeps Hessians between steps."""


def is_tall(rows: Rows) -> bool:
    """Whether a Hessian costs so much that saving some is worth a longer compilation."""
    return len(rows.weights) >= TALL and len(rows.weights) * (len(rows.x) * len(rows.y)) ** 2 >= TALL * 2500


def start(loss: Loss, model: Model, rows: Rows) -> Model:
    """The start for a template under a linear link."""
    if (own := loss.start(model, rows)) is not None:
        return own
    mean = model.replace(dispersion=None)
    if loss.quadratic:
        mean = _least_squares(loss.residuals(rows, 0.0), mean, rows)  # type: ignore[attr-defined]
    else:
        mean = _kl_start(loss, mean, rows) if loss.canonical else rough_kl(mean, rows)
    return with_dispersion(loss, mean.replace(dispersion=model.dispersion), rows)


def with_dispersion(loss: Loss, model: Model, rows: Rows) -> Model:
    """The model with a start for the loss's own parameters."""
    if (own := model.dispersion) is None:
        return model
    guess = loss.start_dispersion(rows, model.fitted(rows))
    return model.replace(dispersion=own.replace(coef=regress(own.design(rows), guess, rows.weights)))


def rough_kl(model: Model, rows: Rows) -> Model:
    """The KL fit to about one digit, which is as close as another loss's optimum lies to it."""
    first = _kl_start(KL(), model, rows)
    objective = Objective.of(KL(), first, rows)
    return objective.at(descend(objective, flatten(first), 30, optimizer=newton(0.1)).model)


def regress(x: Float[Array, "k n"], targets: Float[Array, "d n"], weights: Array) -> Float[Array, "k d"]:
    return cholesky_solve(gram_factor(x, weights), (x * weights) @ targets.T)


def _least_squares(targets: Array, model: Model, rows: Rows) -> Model:
    """It is the solution itself where there are only row-level terms and every part is on offer."""
    dense = model.dense.from_full(regress(rows.x, targets, rows.weights))
    return model.replace(dense=dense, absorbed=model.absorbed and model.absorbed.at_level_means(rows, targets))


def _kl_start(loss: Loss, model: Model, rows: Rows) -> Model:
    """KL's Newton step from the mean shares, which for a whitened design needs no Hessian.

    The largest part is the reference, which keeps the Hessian well scaled. For many rows it is a fit to every 13th,
    unless those miss a level or a part.
    """
    mean, constant = jnp.maximum(rows.y @ rows.weights, 1e-300), rows.x @ rows.weights
    coef = jnp.outer(constant, jnp.log(mean))
    if not is_tall(rows):  # there it would copy the design, and a fit to a sample does better
        step = rows.x @ (rows.y * rows.weights).T / mean - constant[:, None]
        # No line search guards this step, so it may move no row's logit by more than 6.
        reach = jnp.sqrt(jnp.sum(step**2, axis=0) * jnp.max(jnp.sum(rows.x**2, axis=0) * (rows.weights > 0)))
        coef += step * 6 / jnp.maximum(reach, 6)
    cold = model.replace(dense=model.dense.with_reference(jnp.argmax(mean)).from_full(coef))
    cold = cold.replace(absorbed=cold.absorbed and cold.absorbed.at_level_means(rows, rows.y, log=True))
    if not is_tall(rows) or rows.mesh is not None or model.absorbed is not None:
        return cold
    sample = rows.take(slice(None, len(rows.weights) // 1664 * 1664, 13))
    objective = Objective.of(loss, cold, sample.replace(weights=sample.weights / jnp.sum(sample.weights)))
    warm = descend(objective, flatten(cold), 10, optimizer=newton(1e-2, strict=True, least_pivot=loss.least_pivot))
    return objective.at(jnp.where(warm.converged, warm.model, flatten(cold)))
