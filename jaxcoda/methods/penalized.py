"""Any method's loss as a function of penalized coefficients, and the compiled programs that minimize it.

The members (the whole table and its training folds) share one design and differ in their weights, so one matrix
product serves them all. A member's coefficients are (D, K): a row for each part, and a column for each of the k
design columns. The method's own parameters follow in the first row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.methods.base import Method, Params
from jaxcoda.methods.divergences import Divergence
from jaxcoda.models import Linear, LogitShares
from jaxcoda.optim.absolute import residual_scale
from jaxcoda.optim.curvature import Cells, Derivatives, model_shares, weighted_loss
from jaxcoda.optim.host import host_jit
from jaxcoda.optim.interior import Gauge, Smoothed, absolute_loss, run_interior, smooth_loss
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.newton import Status
from jaxcoda.optim.proximal import SCREENED, run_spectral, spectral
from jaxcoda.optim.rows import Rows, flatten, unflatten
from jaxcoda.optim.shrinkage import Coef, Shrinkage


class Scales(NamedTuple):
    """For each member: the loss's curvature and KKT tolerance by coefficient, and the rounding error of its value."""

    curvature: Coef
    tolerance: Coef
    noise: Float[Array, " F"]


def mean_model(coef: Float[Array, "D k"], reference: Any = None) -> Any:
    """The model with one row of coefficients for each part, as log-ratios to `reference` (by default the last)."""
    if len(coef) == 1:
        return Linear(coef.T)
    like, parts = LogitShares(coef[1:].T, reference), np.arange(len(coef))[:, None]
    return LogitShares(coef.T @ (1.0 * (parts == like.others) - (parts == like.reference)), like.reference)


@dataclass(frozen=True)
class Loss:
    """A method's weighted mean loss, halved if it is least squares, as glmnet has it."""

    method: Method

    @property
    def factor(self) -> float:
        return 0.5 if self.method.least_squares else 1.0

    def reference(self, rows: Rows) -> Array | None:
        """The largest part. Its slope is minus the sum of the others', in which a rare part's would drown."""
        return None if self.method.least_squares else jnp.argmax(jnp.sum(rows.y, axis=-1))

    def params(self, coef: Float[Array, "D k"], own: Float[Array, " q"], rows: Rows) -> Params:
        """The method's parameters, with its own laid out as it starts them."""
        model = mean_model(coef, self.reference(rows))
        like = jax.eval_shape(self.method.start_nuisance, model, rows)
        return Params(model, unflatten(jax.tree.map(lambda leaf: np.zeros(leaf.shape), like), own))

    def slopes(self, logits: Cells, own: Float[Array, " q"], rows: Rows) -> tuple[Array, Cells, Array]:
        """The loss at these linear predictors, with its gradient in them and in the method's own parameters."""
        if isinstance(self.method, Divergence) and type(self.method).row_loss is Divergence.row_loss:
            return *_cell_slopes(self.method.cell, logits, rows), own
        # A row of weight 0 may lie far outside the others, where a loss overflows.
        logits = jnp.where(rows.weights > 0, logits, 0)
        ones, reference = rows.replace(x=jnp.ones_like(rows.x[:1])), self.reference(rows)

        def total(logits: Cells, own: Array) -> Array:
            nuisance = self.params(logits[:, :1], own, ones).nuisance

            def row_loss(logits: Array, row: Rows) -> Array:
                return self.method.row_loss(Params(mean_model(logits[:, None], reference), nuisance), row)

            return self.factor * jax.vmap(row_loss, -1)(logits, ones) @ rows.weights

        value, gradients = jax.value_and_grad(total, (0, 1))(logits, own)
        return value, *gradients

    def members(self, rows: Rows, b: Coef, working: Array) -> tuple[Array, Coef]:
        """Every member's loss and gradient. `rows.weights` is (F, n). Only the `working` columns are multiplied."""
        (F, D, K), (k, n) = b.shape, rows.x.shape
        sizes = [size for size in (K // 32, K // 8, K // 4, K // 2) if 8 <= size < k] if K >= SCREENED else []
        order, branch = jnp.argsort(~working[:k]), jnp.sum(jnp.sum(working[:k]) > np.array(sizes))

        def forward(size: int | None, coef: Array) -> Array:
            return coef @ rows.x if size is None else coef[:, order[:size]] @ rows.x[order[:size]]

        def backward(size: int | None, slopes: Array) -> Array:
            if size is None:
                return slopes @ rows.x.T
            return jnp.zeros((F * D, k)).at[:, order[:size]].set(slopes @ rows.x[order[:size]].T, unique_indices=True)

        def product(side: Callable[[Any, Array], Array], a: Array) -> Array:
            return jax.lax.switch(branch, [partial(side, size) for size in (*sizes, None)], a.reshape(F * D, -1))

        logits = product(forward, b[..., :k]).reshape(F, D, n)
        each = jax.vmap(lambda a, own, weights: self.slopes(a, own, rows.replace(weights=weights)))
        values, slopes, own = each(logits, b[:, 0, k:], rows.weights)
        own = jnp.pad(own[:, None], ((0, 0), (0, D - 1), (0, 0)))
        return values, jnp.concatenate([product(backward, slopes).reshape(F, D, k), own], axis=-1)

    def smoothed(self, rows: Rows, b: Coef, scale: Array) -> tuple[Smoothed, Callable[[Coef], Array]]:
        """One member's loss for Newton steps, and the linear map from its coefficients to the loss's vector."""
        k, reference = len(rows.x), self.reference(rows)
        like = self.params(b[:, :k], b[0, k:], rows)

        def pack(b: Coef) -> Array:
            return jnp.concatenate([mean_model(b[:, :k], reference).coef.ravel(), b[0, k:]])

        def value(vector: Array) -> Array:
            counted = rows.replace(x=jnp.where(rows.weights > 0, rows.x, 0))
            return self.factor * weighted_loss(self.method.row_loss, unflatten(like, vector), counted)

        def derivatives(vector: Array) -> Derivatives:
            return jax.tree.map(lambda a: self.factor * a, self.method.derivatives(unflatten(like, vector), rows))

        kinked = self.method.absolute_error
        return absolute_loss(like.model, rows, scale) if kinked else smooth_loss(value, derivatives), pack


@host_jit(static_argnames="loss")
def start_own(loss: Loss, rows: Rows, coef: Float[Array, "F D k"]) -> Float[Array, "F q"]:
    """Each member's start for the method's own parameters."""

    def member(coef: Array, weights: Array) -> Array:
        return flatten([jnp.zeros(0), loss.method.start_nuisance(mean_model(coef), rows.replace(weights=weights))])

    return jax.vmap(member)(coef, rows.weights)


@host_jit(static_argnames="loss")
def measure(loss: Loss, rows: Rows, b: Coef) -> tuple[Float[Array, "F D+q"], Float[Array, "F D"]]:
    """The curvature along each part's logit and each own parameter; and the typical slope of a row in each logit."""
    D, k = len(rows.y), len(rows.x)

    def member(b: Coef, weights: Array) -> tuple[Array, Array]:
        def gradient(shift: Array) -> tuple[Array, Cells]:
            logits = b[:, :k] @ rows.x + shift[:D, None]
            _, slopes, own = loss.slopes(logits, b[0, k:] + shift[D:], rows.replace(weights=weights))
            return jnp.concatenate([jnp.sum(slopes, 1), own]), slopes

        units = jnp.eye(D + b.shape[1] - k)
        _, product, slopes = jax.linearize(gradient, 0 * units[0], has_aux=True)
        typical = jnp.sqrt(slopes**2 @ (1 / jnp.where(weights > 0, weights, 1)))
        return jax.lax.map(lambda unit: product(unit) @ unit, units), typical

    return jax.vmap(member)(b, rows.weights)


@host_jit(static_argnames="loss")
def gradient_steps(
    loss: Loss, rows: Rows, b: Coef, shrinkage: Shrinkage, scales: Scales, live: Array, max_steps: Array
) -> tuple[Solution, Coef]:
    """Solve all the `live` members together by proximal gradient steps. Gives the loss's gradient as well."""
    return run_spectral(partial(loss.members, rows), b, spectral(shrinkage, *scales, live), max_steps)


@host_jit(static_argnames="loss")
def newton_steps(
    loss: Loss, rows: Rows, b: Coef, shrinkage: Shrinkage, scales: Scales, working: Array, limits: tuple[Array, ...]
) -> tuple[Solution, Coef]:
    """Solve each member by Newton steps on its `working` design columns, given by number. The others must be zero.

    `limits` are the size of a coefficient, the first smoothing width and each member's most steps (0 to skip it).
    A member that needs a column outside its working set ends as `RUNNING`. Gives the Lagrangian's gradient as well.
    """
    k, (unit, width, max_steps) = len(rows.x), limits

    def solve(b: Coef, weights: Array, terms: Any, scales: Scales, working: Array, steps: Array) -> Any:
        whole, own = shrinkage.replace(l1=terms[0], l2=terms[1], open=terms[2]), rows.replace(weights=weights)
        scale = residual_scale(own, model_shares(mean_model(b[:, :k]), own)[1]) if loss.method.absolute_error else unit
        columns = jnp.concatenate([working, jnp.arange(k, b.shape[1])])
        gauge = Gauge(unit, width, scales.tolerance[:, columns], scales.noise)
        smoothed = loss.smoothed(own.replace(x=own.x[working]), b[:, columns], scale)
        end, state = run_interior(*smoothed, b[:, columns], whole.take(columns), gauge, steps)

        smoothed_point, b = (jnp.zeros_like(b).at[:, columns].set(a) for a in (end.model, state.snapped))
        full, pack = loss.smoothed(own, b, scale)
        gradient, multipliers = jax.grad(lambda a: full.value(pack(a), state.width))(smoothed_point), state.multipliers
        if len(working) == k:
            return end._replace(model=b), whole.pull(gradient, multipliers)
        # A sum without a non-zero term in the working set has not settled its multiplier for the other columns.
        settled = jnp.abs(b) @ whole.sums.T > 0
        found = whole.prox(b - gradient / scales.curvature, 1 / scales.curvature, multipliers)[1]
        pull = whole.pull(gradient, jnp.where(settled, multipliers, found))
        missing = jnp.any((whole.residual(b, pull) > scales.tolerance).at[:, columns].set(False))
        status = jnp.where(missing & end.converged, Status.RUNNING, end.status).astype(jnp.int32)
        return end._replace(model=b, status=status), pull

    def skip(b: Coef, *_: Any) -> Any:
        return Solution(b, jnp.zeros(()), jnp.int32(Status.MAX_STEPS), jnp.int32(0)), jnp.zeros_like(b)

    members = (b, rows.weights, (shrinkage.l1, shrinkage.l2, shrinkage.open), scales, working, max_steps)
    return jax.lax.map(lambda member: jax.lax.cond(member[-1] > 0, solve, skip, *member), members)


def _cell_slopes(cell: Callable[[Array, Array], Array], logits: Cells, rows: Rows) -> tuple[Array, Cells]:
    """A divergence and its gradient in the logits, u - m sum u, where u is each cell's slope in its log share."""
    offered = True if rows.available is None else rows.available
    logits = jnp.where(offered, logits, -jnp.inf)
    top = jnp.max(logits, axis=0)
    odds = jnp.exp(logits - top)
    total = jnp.sum(odds, axis=0)
    log_m = jnp.where(offered, logits - (top + jnp.log(total)), 0)
    value, u = jax.jvp(partial(cell, jnp.where(offered, rows.y, 1)), (log_m,), (jnp.ones_like(log_m),))
    value, u, counted = jnp.where(offered, value, 0), jnp.where(offered, u, 0), rows.weights > 0
    slopes = rows.weights * u - odds * (jnp.sum(u, axis=0) * rows.weights / total)
    return jnp.sum(jnp.where(counted, jnp.sum(value, axis=0), 0) * rows.weights), jnp.where(counted, slopes, 0)
