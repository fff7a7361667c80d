"""The preconditioner of conjugate gradients: each part's own block of the Hessian, which is nearly all of it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcoda.curvature.linear import cholesky, lower_inverse
from jaxcoda.model import Model
from jaxcoda.parameters import flatten, unflatten
from jaxcoda.predictors import Dense, level_sums
from jaxcoda.rows import Rows, row_sum


def part_grams(x: Float[Array, "k n"], weights: Float[Array, "D n"], mesh: Any = None) -> Float[Array, "D k k"]:
    """x diag(weights_j) x' for each part j."""
    k, D = len(x), len(weights)

    def block(_: None, cells: tuple[Array, Array]) -> Array:
        x, weights = cells
        if k < D:
            return (weights @ (x[:, None] * x[None]).reshape(k * k, -1).T).reshape(D, k, k)
        return (weights[:, None] * x[None]) @ x.T

    return row_sum(block, None, (x, weights), k * min(k, D) + D, mesh)


def preconditioner(
    model: Model, rows: Rows, weights: Float[Array, "D n"], corner: Array | None
) -> Callable[[Array], Array]:
    """An approximate inverse Hessian, from the curvature `weights` of each cell and `corner` of the dispersion."""
    scales: dict[str, Any] = {}
    if (by_part := model.by_part) is not None:
        shared, each = rows.by_part[: len(by_part.shared)], rows.by_part[len(by_part.shared) :]
        means = jnp.sum(shared * weights[None], 1, keepdims=True) * _reciprocal(jnp.sum(weights, 0))[None, None]
        sums = jnp.sum((shared - means) ** 2 * weights[None], (1, 2)), jnp.sum(each**2 * weights[None], 2)
        scales["by_part"] = jax.tree.map(_reciprocal, sums)
    if model.dispersion is not None and corner is not None:
        scales["dispersion"] = jnp.full(flatten(model.dispersion).shape, _reciprocal(jnp.abs(jnp.sum(corner))))
    if model.absorbed is not None:
        pairs = zip(model.absorbed.effects, rows.levels, strict=True)
        scales["absorbed"] = [_reciprocal(level_sums(weights, codes, len(effects))) for effects, codes in pairs]
    dense, others = _dense_inverse(model.dense, rows, weights), flatten(tuple(scales.values()))
    size = model.dense.coef.size

    def apply(vector: Array) -> Array:
        first = dense(unflatten(model.dense, vector[:size]).coef).ravel()
        return flatten((first, others * vector[size:])) if scales else first

    return apply


def _dense_inverse(dense: Dense, rows: Rows, weights: Array) -> Callable[[Array], Array]:
    """It treats the reference like any other part, which makes it exact where the shares are the same in every row."""
    grams = part_grams(rows.x, weights, rows.mesh)
    grams = grams if dense.unidentified is None else grams + dense.unidentified.value
    diagonal = jnp.diagonal(grams, axis1=1, axis2=2)
    ridge = jnp.where(diagonal > 0, 1e3 * jnp.finfo(grams.dtype).eps * diagonal, 1)
    roots = jax.vmap(lambda gram, ridge: lower_inverse(cholesky(gram + jnp.diag(ridge))))(grams, ridge)
    inverse = jnp.sum(roots[..., None] * roots[:, :, None], 1).T if len(rows.x) <= 8 else (roots.mT @ roots).T

    def apply(gradient: Float[Array, "k d"]) -> Array:
        full = dense.replace(coef=gradient).full
        if dense.slots is not None:
            full -= jnp.sum(gradient, 1, keepdims=True) * (dense.slots == gradient.shape[1])[None]
        return dense.from_full(jnp.sum(inverse * full[None], 1)).coef

    return apply


def _reciprocal(a: Array) -> Array:
    return jnp.where(a > 0, 1 / jnp.where(a > 0, a, 1), 0)
