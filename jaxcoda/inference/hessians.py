"""Linearizing a fit, with its Hessian formed, of low rank, in blocks, or known by its products, as suits it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcoda.errors import DataError
from jaxcoda.estimation.members import working_set
from jaxcoda.estimation.search import widened
from jaxcoda.inference.algebra import MAX_VALUES
from jaxcoda.inference.inverses import MAX_DENSE, Solve, by_elimination, by_schur, by_woodbury
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.losses import Loss
from jaxcoda.losses.base import Fitted
from jaxcoda.models import Eta, Model, level_sums
from jaxcoda.optim.curvature import Implicit
from jaxcoda.optim.kernel import border_rows
from jaxcoda.optim.objective import DENSE_LIMIT, MANY_PARTS, Objective
from jaxcoda.runtime.batches import map_members
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.parameters import count, flatten, unflatten
from jaxcoda.runtime.rows import Rows, row_sum

PRODUCTS_PER_SOLVE = 12
"""About how many products with the Hessian conjugate gradients take for one coefficient."""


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

    At a `null` model, the observed Hessian can be indefinite. It is then that of a response equal to its fitted value,
    with the loss's own parameters held. That also keeps a small group's chance zeros out of the test's scale.
    """
    size = count(model) - count(model.absorbed)
    free, curved = np.ones(count(model), bool), None
    if null and not loss.quadratic:
        free[size - count(model.dispersion) : size] = False
        curved = (
            None if len(rows.y) == 1 or (loss.reads_totals and model.dispersion is None) else np.exp(model.fitted(rows))
        )
        if curved is not None and loss.reads_totals:  # counts are rounded, which may leave a row nothing to compare
            curved = np.where(np.sum(curved * rows.totals > 0.5, axis=0) > 1, curved, rows.y)
    y = rows.y if curved is None else curved
    if model.absorbed is not None:
        cells, solve = _with_levels(loss, model, rows, y, free)
    elif _is_wide(loss, model, rows, n):
        cells, expansion, border = _expansion(loss, model, rows)
        expansion, border = (expansion, border) if curved is None else _expansion(loss, model, rows.replace(y=y))[1:]
        border = None if border is None else border * free * free[-len(border) :, None]
        solve = by_woodbury(model.dense, rows.x[:, :n], jax.tree.map(lambda a: a[:, :n], expansion), border)
    else:
        wide, wide_rows = widened(model, rows)
        cells, hessian = _dense_on_host(loss, wide, wide_rows)
        hessian = hessian if curved is None else _dense_on_host(loss, wide, wide_rows.replace(y=y))[1]
        kept = np.r_[: model.dense.coef.size, wide.dense.coef.size : len(hessian)]
        # A null model can leave a lambda determined by rounding error alone.
        cutoff = 1e-11 * (null and not model.link.linear)
        solve = by_elimination(hessian[np.ix_(kept, kept)] * free * free[:, None], cutoff)
    fitted, dispersion, scores = jax.tree.map(lambda a: a[:, :n], cells)
    fit = Fitted(rows.take(slice(n)), fitted, dispersion, np.nan, 0)
    if loss.separable:
        return Linearization(loss, model, fit, scores, solve)
    x, rest = loss.row_scores(fit)  # type: ignore[attr-defined]
    # A stratum's baseline has the leverage of an absorbed level, which is large in a matched set.
    own = fit.rows.replace(x=x, levels=fit.rows.risk[3:] if len(fit.rows.risk) > 3 else None)
    return Linearization(loss, model, fit._replace(rows=own), scores, solve, rest=rest)


def linearize_batch(loss: Loss, template: Model, vectors: np.ndarray, rows: Rows) -> Linearization:
    """Like fits with these parameter vectors. All arrays of `rows` have a leading axis for the fits."""

    def own(numbers: np.ndarray) -> Any:
        return jax.tree.map(lambda a: a[numbers], (vectors, rows))

    work = working_set(loss, template, rows.weights.shape[-1])
    cells, hessians = map_members(_Member(loss), template, own, len(vectors), work)
    (fitted, dispersion, scores), rows = jax.tree.map(lambda a: np.ascontiguousarray(a.swapaxes(0, -2)), (cells, rows))
    return Linearization(
        loss, template, Fitted(rows, fitted, dispersion, np.nan, 0), scores, by_elimination(hessians, 0)
    )


@dataclass(frozen=True)
class _Member:
    loss: Loss

    def __call__(self, template: Model, own: tuple[Array, Rows]) -> Any:
        return _dense(self.loss, unflatten(template, own[0]), own[1])


def _with_levels(loss: Loss, model: Model, rows: Rows, y: np.ndarray, free: np.ndarray) -> tuple[Any, Solve]:
    """`_cells` and the inverse Hessian. Conjugate gradients serve where the smaller factors have many levels too."""
    size, D, sizes = count(model), len(rows.y), [effects.size for effects in model.absorbed.effects]
    columns, largest = size - sum(sizes), int(np.argmax(sizes))
    levels = slice(start := columns + sum(sizes[:largest]), start + sizes[largest])
    others = size - sizes[largest]
    work, cells = (others + D) * size * (1 + others / 250), rows.y.size  # a pass over a value costs 250 products
    quick = work <= PRODUCTS_PER_SOLVE * columns * cells or (others + D) * cells <= MAX_VALUES // 10
    if quick and others <= DENSE_LIMIT and (others + D) * size <= MAX_VALUES:
        colors = np.full(size, -1)
        colors[:columns], colors[levels] = np.arange(columns), columns + np.arange(sizes[largest]) % D
        found, products, smaller = _products(loss, model, rows, y, free, colors, np.arange(columns + D))
        smaller = np.hstack([np.delete(products[:columns], levels, 1)[:, columns:].T, smaller])
        return found, by_schur(np.vstack([products[:columns], smaller, products[columns:]]), levels, D)
    free = free & np.pad(flatten(_read(model, rows)) > 0, (0, size - columns), constant_values=True)
    return _cells_on_host(loss, model, rows), partial(_by_gradients, loss, model, rows, y, free, max(columns, 8))


def _by_gradients(
    loss: Loss, model: Model, rows: Rows, y: np.ndarray, free: np.ndarray, chunk: int, scores: np.ndarray
) -> np.ndarray:
    """Solve `chunk` at a time, so that one program serves. A right side of zeros costs no iteration."""
    for run in (slice(start, start + chunk) for start in range(0, len(scores), chunk)):
        wanted = len(scores[run])
        found, sound = _solutions(loss, model, rows, y, free, np.pad(scores[run] * free, ((0, chunk - wanted), (0, 0))))
        if not sound.all():
            raise DataError("The rows do not determine every coefficient beside the absorbed effects. Use fewer terms.")
        scores[run] = found[:wanted]
    return scores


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


def _cells(loss: Loss, model: Model, rows: Rows) -> tuple[Array, Any, Scores]:
    """The fitted values, the loss's own terms, and the scores."""
    eta = model.eta(rows)
    fitted = model.link(eta, rows.available)
    found = loss.slopes(rows, eta.linear if model.link.linear else fitted, eta.dispersion)[1]
    return fitted, eta.dispersion, Scores(found.logits, found.dispersion)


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


_cells_on_host = host_jit(_cells, static_argnames="loss")
_dense_on_host = host_jit(_dense, static_argnames="loss")


@host_jit(static_argnames="loss")
def _expansion(loss: Loss, model: Model, rows: Rows) -> tuple[Any, ...]:
    expansion: Any = Objective.of(loss, model, rows).expand(flatten(model))[1]
    return _cells(loss, model, rows), expansion._replace(slopes=None), border_rows(model, rows, expansion)


def _curvature(loss: Loss, model: Model, rows: Rows, y: Array, free: Array) -> Implicit:
    """The Hessian of the response `y`, in the `free` parameters."""
    whole: Any = Objective.of(loss, model, rows.replace(y=y)).derivatives(flatten(model)).curvature
    return whole._replace(multiply=lambda change: free * whole.multiply(free * change))


@host_jit(static_argnames="loss")
def _products(loss: Loss, model: Model, rows: Rows, y: Array, free: Array, colors: Array, wanted: Array) -> Any:
    """`_cells`; for each of some colors, the sum of the Hessian's rows for the parameters of that color; and the rows
    for the smaller factors' effects, in the columns of all the effects."""
    multiply, D = _curvature(loss, model, rows, y, free).multiply, len(y)
    product = Objective.of(loss, model, rows.replace(y=y)).in_logits(flatten(model))
    factors = [(codes, len(effects)) for codes, effects in zip(rows.levels, model.absorbed.effects, strict=True)]
    largest = int(np.argmax([size for _, size in factors]))

    def crossed(part: Array) -> Array:
        cells = product(part)
        tables = [
            jnp.hstack([level_sums(cells, own * L + codes, size * L).reshape(size, -1) for codes, L in factors])
            for own, size in factors[:largest] + factors[largest + 1 :]
        ]
        return jnp.vstack(tables)

    effects = count(model.absorbed)
    smaller = jax.lax.map(crossed, jnp.eye(D)).swapaxes(0, 1) if len(factors) > 1 else jnp.zeros((0, effects))
    by_color = jax.lax.map(lambda color: multiply(1.0 * (colors == color)), wanted)
    return _cells(loss, model, rows), by_color, smaller.reshape(-1, effects)


@host_jit(static_argnames="loss")
def _solutions(loss: Loss, model: Model, rows: Rows, y: Array, free: Array, scores: Array) -> tuple[Array, Array]:
    """The inverse Hessian times each of some scores, and whether each could be found."""
    curvature = _curvature(loss, model, rows, y, free)
    found = jax.lax.map(lambda score: curvature.direction(-score, tol=1e-8), scores)
    return found.step, (found.pivot > 0) & (found.damping == 0)
