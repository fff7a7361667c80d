"""Linearizing a fit, with its Hessian in the form that suits it: formed, of low rank, or known by its products."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcoda.batch.engine import map_members
from jaxcoda.batch.members import working_set
from jaxcoda.covariance.inverses import MAX_DENSE, by_elimination, by_woodbury
from jaxcoda.covariance.linearization import Linearization, Slopes
from jaxcoda.curvature.kernel import border_rows
from jaxcoda.curvature.objective import MANY_PARTS, Objective
from jaxcoda.errors import DataError
from jaxcoda.estimation.search import widened
from jaxcoda.host import host_jit
from jaxcoda.losses import Loss
from jaxcoda.losses.base import Fitted
from jaxcoda.models import Eta, Model
from jaxcoda.parameters import count, flatten, unflatten
from jaxcoda.rows import Rows, row_sum

MAX_VALUES = 150_000_000
"""The most values in the directions of a covariance."""


def size_limit(loss: Loss, model: Model, n: int) -> str | None:
    """Why a fit is too large for errors, or `None` if it is not."""
    size = count(model)
    if model.absorbed is not None:
        if (reported := size - count(model.absorbed)) <= MAX_DENSE and reported * size <= MAX_VALUES:
            return None
        return f"With absorbed effects, coefficients x all parameters is limited to {MAX_VALUES:,}."
    if size <= MAX_DENSE or (loss.fused and model.link.linear and n * size <= MAX_VALUES):
        return None
    return f"Past {MAX_DENSE:,} parameters, rows x parameters is limited to {MAX_VALUES:,}; this fit has {size:,}."


def linearize(loss: Loss, model: Model, rows: Rows, n: int, null: bool = False) -> Linearization:
    """At the first `n` rows.

    At a `null` model, the observed Hessian can be indefinite. It is then that of a response equal to its fitted value
    (but for counts, which would be rounded), with the loss's own parameters held.
    """
    size, more = count(model) - count(model.absorbed), dict[str, Any]()
    free, curved = np.arange(count(model)) < size, None
    if null and not loss.quadratic:
        free[size - count(model.dispersion) :] = False
        curved = None if loss.reads_totals else np.exp(model.fitted(rows))
    y = rows.y if curved is None else curved
    if model.absorbed is not None:
        read, adjoints = np.flatnonzero(free[:size] & (flatten(_read(model, rows)) > 0)), np.zeros((size, len(free)))
        free[size:] = True
        cells, curvature, found, sound = _adjoints(loss, model, rows, y, free, np.resize(read, max(len(read), 1)))
        if not sound[: len(read)].all():
            raise DataError("The rows do not determine every coefficient beside the absorbed effects. Use fewer terms.")
        adjoints[read] = found[: len(read)]
        more = {"adjoints": adjoints, "curvature": np.abs(curvature[:, :n])}
    elif _is_wide(loss, model, rows, n):
        cells, expansion, border = _expansion(loss, model, rows)
        expansion, border = (expansion, border) if curved is None else _expansion(loss, model, rows.replace(y=y))[1:]
        border = None if border is None else border * free * free[-len(border) :, None]
        more = {"solve": by_woodbury(model.dense, rows.x[:, :n], jax.tree.map(lambda a: a[:, :n], expansion), border)}
    else:
        wide, wide_rows = widened(model, rows)
        cells, hessian = _dense_on_host(loss, wide, wide_rows)
        hessian = hessian if curved is None else _dense_on_host(loss, wide, wide_rows.replace(y=y))[1]
        kept = np.r_[: model.dense.coef.size, wide.dense.coef.size : len(hessian)]
        # A null model can leave a lambda determined by rounding error alone.
        cutoff = 1e-11 * (null and not model.link.linear)
        more = {"solve": by_elimination(hessian[np.ix_(kept, kept)] * free * free[:, None], cutoff)}
    fitted, dispersion, slopes = jax.tree.map(lambda a: a[:, :n], cells)
    return Linearization(loss, model, Fitted(rows.take(slice(n)), fitted, dispersion, np.nan, 0), slopes, **more)


def linearize_batch(loss: Loss, template: Model, vectors: np.ndarray, rows: Rows) -> Linearization:
    """Like fits with these parameter vectors. All arrays of `rows` have a leading axis for the fits."""

    def own(numbers: np.ndarray) -> Any:
        return jax.tree.map(lambda a: a[numbers], (vectors, rows))

    work = working_set(loss, template, rows.weights.shape[-1])
    cells, hessians = map_members(_Member(loss), template, own, len(vectors), work)
    (fitted, dispersion, slopes), rows = jax.tree.map(lambda a: np.ascontiguousarray(a.swapaxes(0, -2)), (cells, rows))
    return Linearization(
        loss, template, Fitted(rows, fitted, dispersion, np.nan, 0), slopes, by_elimination(hessians, 0)
    )


@dataclass(frozen=True)
class _Member:
    loss: Loss

    def __call__(self, template: Model, own: tuple[Array, Rows]) -> Any:
        return _dense(self.loss, unflatten(template, own[0]), own[1])


def _is_wide(loss: Loss, model: Model, rows: Rows, n: int) -> bool:
    """Whether Woodbury's identity is the cheaper way."""
    if not (loss.fused and model.link.linear and len(rows.y) > 1):
        return False
    size, kronecker = count(model), loss.quadratic and rows.available is None
    return size > MAX_DENSE or (len(rows.y) > MANY_PARTS and (kronecker or 3 * n < size))


def _read(model: Model, rows: Rows) -> Model:
    """Positive numbers for the parameters, other than the absorbed, whose column is not all zero."""
    sizes = jax.tree.map(np.abs, rows.replace(y=None, weights=None, available=None, totals=None, levels=None))
    cells = np.broadcast_to(rows.weights, rows.y.shape)
    return model.replace(absorbed=None).backward(sizes, Eta(cells, cells, dispersion=cells[:1]))


def _cells(loss: Loss, model: Model, rows: Rows) -> tuple[Array, Any, Slopes]:
    """The fitted values, the loss's own terms, and the slopes."""
    eta = model.eta(rows)
    fitted = model.link(eta, rows.available)
    found = loss.slopes(rows, eta.linear if model.link.linear else fitted, eta.dispersion)[1]
    return fitted, eta.dispersion, Slopes(found.logits, found.dispersion)


def _dense(loss: Loss, model: Model, rows: Rows) -> tuple[Any, Any]:
    """`_cells`, and the derivative of the estimating equations."""
    if model.link.linear:
        return _cells(loss, model, rows), Objective(loss, model, rows, False).derivatives(flatten(model)).curvature[0]

    def equations(vector: Array, rows: Rows) -> Array:
        at = unflatten(model, vector)
        cells, own = _cells(loss, at, rows)[2]
        return flatten(at.backward(rows, loss.pull_back(at.link, at.eta(rows), rows, cells)._replace(dispersion=own)))

    width = 8 * count(model) * len(rows.y)
    return _cells(loss, model, rows), row_sum(jax.jacfwd(equations), flatten(model), rows, width)


_dense_on_host = host_jit(_dense, static_argnames="loss")


@host_jit(static_argnames="loss")
def _expansion(loss: Loss, model: Model, rows: Rows) -> tuple[Any, ...]:
    expansion: Any = Objective.of(loss, model, rows).expand(flatten(model))[1]
    return _cells(loss, model, rows), expansion._replace(slopes=None), border_rows(model, rows, expansion)


@host_jit(static_argnames="loss")
def _adjoints(loss: Loss, model: Model, rows: Rows, y: Array, free: Array, wanted: Array) -> tuple[Any, ...]:
    """`_cells`; their curvature; and some rows of the inverse Hessian, with whether each could be found.

    The Hessian is that of the response `y`, in the `free` parameters.
    """
    objective, vector = Objective.of(loss, model, rows.replace(y=y)), flatten(model)
    whole: Any = objective.derivatives(vector).curvature
    curvature = whole._replace(multiply=lambda change: free * whole.multiply(change))
    found = jax.lax.map(lambda p: curvature.direction(-1.0 * (jnp.arange(len(vector)) == p), tol=1e-6), wanted)
    sound = (found.pivot > 0) & (found.damping == 0)
    return _cells(loss, model, rows), objective.cell_curvature(vector), found.step, sound
