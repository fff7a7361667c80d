"""The penalized solve of `minimize`, on any model's own arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxcoda.models import Linear, LogitShares
from jaxcoda.optim.absolute import residual_scale
from jaxcoda.optim.curvature import model_shares
from jaxcoda.optim.interior import Gauge, absolute_loss, run_interior
from jaxcoda.optim.loop import Solution, run
from jaxcoda.optim.newton import Status
from jaxcoda.optim.proximal import run_spectral, spectral
from jaxcoda.optim.rows import Rows, flatten
from jaxcoda.optim.shrinkage import Coef, Shrinkage
from jaxcoda.penalties import ElasticNet


class Stacked(NamedTuple):
    """A model's parameters as one array with a column for each row of each of its arrays, filled up with zeros.

    Attributes:
        positions: Where each entry of `flatten(params)` lies in the array.
        penalized: Which columns the penalty reads.
        shrinkage: The penalty on that array.
        penalty: The penalty itself.
    """

    positions: tuple[np.ndarray, np.ndarray]
    penalized: Array
    shrinkage: Shrinkage
    penalty: ElasticNet

    def stack(self, vector: Float[Array, " P"]) -> Coef:
        return jnp.zeros(self.shrinkage.open.shape, vector.dtype).at[self.positions].set(vector)

    def vector(self, b: Coef) -> Float[Array, " P"]:
        return b[self.positions]

    def fixed_point(self, vector: Array, gradient: Array) -> Array:
        """What a proximal gradient step would change. It is zero at a solution, and can be differentiated."""
        moved = self.stack(vector - gradient)
        return vector - self.vector(jnp.where(self.penalized, self.penalty.prox(moved.T, 1.0).T, moved))


def stacked(params: Any, rows: Rows, penalty: ElasticNet) -> Stacked:
    """Penalize every array of two or more axes, but for a linear model's coefficients of a constant column."""
    if not isinstance(penalty, ElasticNet):
        raise TypeError(f"`penalty` must be a Lasso, a Ridge or an ElasticNet, not {penalty!r}.")
    if penalty.reference is not None:
        raise ValueError("Here the penalty reads the model's own arrays. Set the reference in the model instead.")
    leaves = [leaf for leaf in jax.tree.leaves(params) if eqx.is_inexact_array(leaf) and leaf.size]
    widths = [leaf.shape[-1] if leaf.ndim > 1 else 1 for leaf in leaves]
    counts = [leaf.size // width for leaf, width in zip(leaves, widths, strict=True)]
    filled = np.arange(max(widths)) < np.repeat(widths, counts)[:, None]
    penalized = jnp.asarray(np.repeat([leaf.ndim > 1 for leaf in leaves], counts))
    if isinstance(params, LogitShares | Linear):
        penalized = jnp.any((rows.x != rows.x[:, jnp.argmax(rows.weights), None]) & (rows.weights > 0), axis=1)
    strength = (penalty.strength * penalized[None]).astype(flatten(params).dtype)
    l1, l2 = strength * penalty.l1_ratio, strength * (1 - penalty.l1_ratio)
    shrinkage = Shrinkage(l1, l2, jnp.asarray(filled.T), strength[:0], grouped=penalty.grouped)
    columns, parts = np.nonzero(filled)
    return Stacked((parts, columns), penalized, shrinkage, penalty)


def run_proximal(
    objective: Callable[[Array], Array], start: Array, form: Stacked, tol: Any, max_steps: Any
) -> Solution:
    """Minimize a smooth function of the parameter vector, plus the penalty, by `spectral` steps."""

    def members(b: Coef, _: Array) -> tuple[Array, Coef]:
        value, gradient = jax.value_and_grad(objective)(form.vector(b[0]))
        return value[None], form.stack(gradient)[None]

    b = form.stack(start)[None]
    ones, noise = jnp.ones_like(b), 64 * jnp.finfo(b.dtype).eps
    end, _ = run_spectral(members, b, spectral(form.shrinkage, ones, tol * ones, noise, jnp.ones(1, bool)), max_steps)
    return Solution(form.vector(end.model[0]), end.objective[0], end.status[0], end.steps)


def run_kinked(model: Any, rows: Rows, form: Stacked, tol: Any, max_steps: Any) -> Solution:
    """Minimize the weighted mean of sum |y - m|, plus the penalty, by `interior` steps."""
    b = form.stack(flatten(model))
    loss = absolute_loss(model, rows, residual_scale(rows, model_shares(model, rows)[1]))
    gauge = Gauge(1.0, 1.0, jnp.full_like(b, tol), 64 * jnp.finfo(b.dtype).eps)
    end, state = run_interior(loss, form.vector, b, form.shrinkage, gauge, max_steps)
    return end._replace(model=form.vector(state.snapped))


def run_chain(
    objective: Callable[[Any], Array], params: Any, form: Stacked, optimizer: Any, tol: Any, max_steps: Any
) -> Solution:
    """Minimize with a user's optimizer, which ends in `proximal`, until no entry of the KKT residual exceeds `tol`."""
    inner = optax.with_extra_args_support(optimizer)

    def evaluate(params: Any, _: Any) -> tuple[Array, Any, dict[str, Any]]:
        value, grads = jax.value_and_grad(objective)(params)
        return value, grads, {"value": value, "grad": grads, "value_fn": objective}

    def update(grads: Any, state: Any, params: Any, **keywords: Any) -> tuple[Any, Any]:
        size = jnp.max(form.shrinkage.residual(form.stack(flatten(params)), form.stack(flatten(grads))))
        status = jnp.where(size <= tol, Status.CONVERGED, jnp.where(jnp.isfinite(size), Status.RUNNING, Status.STALLED))
        updates, following = inner.update(grads, state[0], params, **keywords)
        updates = jax.tree.map(lambda a: jnp.where(status == Status.RUNNING, a, 0), updates)
        return updates, (following, status.astype(jnp.int32))

    checked = optax.GradientTransformationExtraArgs(lambda p: (inner.init(p), jnp.zeros((), jnp.int32)), update)  # type: ignore[arg-type]
    return run(evaluate, params, checked, lambda state: state[1], max_steps)[0]
