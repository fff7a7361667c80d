"""Finding coefficients that have run to infinity in a fit by conjugate gradients, which see no flat direction."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcoda.estimation.setup import Setup
from jaxcoda.losses import KL
from jaxcoda.models import Model
from jaxcoda.optim.objective import Objective, is_implicit
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.parameters import count
from jaxcoda.runtime.rows import Rows

VANISHED = 1e-8
"""On the way to infinity, a fitted share falls far below this fraction of the observed one, or of its part's mean."""


def has_run_off(setup: Setup, model: Model) -> bool:
    """Whether the cells whose fitted share has not vanished leave a coefficient free. Absorbed effects may be free."""
    loss, rows = setup.loss, setup.rows
    if len(rows.y) == 1 or loss.quadratic or not is_implicit(loss, model) or (rows.y.all() and not loss.bounded):
        return False
    offered = np.ones(rows.y.shape, bool) if rows.available is None else rows.available
    usual = np.where(rows.y > 0, rows.y * loss.bounded, (rows.y @ rows.weights)[:, None])
    lost = offered & (np.exp(model.fitted(rows)) < VANISHED * usual)
    if not (lost & (rows.weights > 0)).any():
        return False
    # A random change is made to spare the other cells. Then what moves no cell at all is taken out of it.
    mean = model.replace(dispersion=None)
    change = np.random.default_rng(0).normal(size=count(mean))
    free = _alike(mean, rows, offered, change - _alike(mean, rows, offered & ~lost, change))
    return bool(np.abs(free[: count(mean.replace(absorbed=None))]).max() > 1e-4)


@host_jit
def _alike(model: Model, rows: Rows, cells: Bool[Array, "D n"], change: Float[Array, " P"]) -> Array:
    """The least change that moves these cells' shares as `change` does, by KL's Hessian at equal shares of them."""
    even = rows.replace(y=cells / jnp.sum(cells, axis=0), available=cells)
    curvature = Objective(KL(), model, even, True).derivatives(0 * change).curvature
    return curvature.direction(-curvature.multiply(change), tol=1e-10).step
