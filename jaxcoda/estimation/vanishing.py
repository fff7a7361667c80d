"""Finding the coefficients that a fit by conjugate gradients left free, since those see no flat direction.

The cells that would determine such a coefficient are not on offer, or their shares vanished as it ran to infinity.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcoda.losses import KL, Loss
from jaxcoda.models import Model
from jaxcoda.optim.objective import Objective, is_implicit
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.parameters import count
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace

VANISHED = 1e-8
"""On the way to infinity, a fitted share falls far below this fraction of the observed one, or of its part's mean."""


def may_hide(loss: Loss, model: Model, rows: Rows) -> bool:
    return len(rows.y) > 1 and model.link.linear and is_implicit(loss, model)


def holding(loss: Loss, model: Model, rows: Rows) -> Bool[Values, "D n"]:
    """The cells on offer whose fitted share has not vanished."""
    xp = namespace(rows.y, rows.weights)
    usual = xp.where(rows.y > 0, rows.y * (loss.bounded and not loss.quadratic), (rows.y @ rows.weights)[:, None])
    return xp.exp(model.fitted(rows)) > VANISHED * usual


def has_free_coefficient(loss: Loss, model: Model, rows: Rows, declared: Bool[np.ndarray, "D n"] | None) -> bool:
    """On the host, at the end of a solve. `declared` is what was on offer before any part was pinned."""
    restricted, steady = declared is not None and not declared.all(), loss.quadratic or not loss.bounded
    if not may_hide(loss, model, rows) or (not restricted and steady and rows.y.all()):
        return False
    cells = holding(loss, model, rows)
    lost = ~cells & (rows.cell_weights > 0)
    return bool((restricted or lost.any()) and _leave_free(model, rows, cells, rows.weights))


def leave_free(model: Model, rows: Rows, cells: Bool[Array, "D n"], weights: Float[Array, " n"]) -> Array:
    """Whether these cells, under these weights, determine fewer coefficients than all the cells of `rows` would.

    A random change is made to spare them, and what then moves no cell at all is taken out.
    Absorbed effects may be free.
    """
    mean = model.replace(dispersion=None)

    def alike(change: Array, cells: Array, weights: Array) -> Array:
        """The least change that moves these cells' shares in the same way, by KL's Hessian at equal shares of them."""
        even = rows.replace(y=cells / jnp.sum(cells, axis=0), available=cells, weights=weights)
        curvature = Objective(KL(), mean, even, True).derivatives(0 * change).curvature
        return curvature.direction(-curvature.multiply(change), tol=1e-10).step

    change = jnp.asarray(np.random.default_rng(0).normal(size=count(mean)))
    free = alike(change - alike(change, cells, weights), jnp.ones_like(cells), rows.weights)
    return jnp.max(jnp.abs(free[: count(mean.replace(absorbed=None))])) > 1e-4


_leave_free = host_jit(leave_free)
