"""Values, gradients and Hessians of a weighted mean loss: structured for the logit link, by autodiff otherwise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.losses import Cell
from jaxcoda.models import LogitShares
from jaxcoda.optim.rows import Rows, flatten, row_sum, unflatten

Cells = Float[Array, "D n"]
RowLoss = Callable[[Any, Rows], Array]


class Derivatives(NamedTuple):
    """The objective and its derivatives in the order of `flatten(params)`."""

    value: Float[Array, ""]
    gradient: Float[Array, " P"]
    hessian: Float[Array, "P P"]


def elementwise(fn: Callable[[Array], Array], at: Array) -> tuple[Array, Array, Array]:
    """An elementwise function with its first and second derivatives."""
    ones = jnp.ones_like(at)
    (value, first), (_, second) = jax.jvp(lambda a: jax.jvp(fn, (a,), (ones,)), (at,), (ones,))
    return value, first, second


def logit_shares(coef: Float[Array, "k D"], x: Float[Array, "k n"], available: Array | None) -> tuple[Cells, Cells]:
    """Log shares and shares under the logit link. An unavailable part has share 0 and a finite stand-in for its log."""
    logits = coef.T @ x
    logits = logits if available is None else jnp.where(available, logits, -jnp.inf)
    logits = logits - jnp.max(logits, axis=0)
    odds = jnp.exp(logits)
    total = jnp.sum(odds, axis=0)
    log_m = logits - jnp.log(total)
    return log_m if available is None else jnp.where(available, log_m, 0), odds * (1 / total)


def weighted_cells(cell: Cell, rows: Rows, at: Cells) -> tuple[Cells, Cells, Cells]:
    """The weighted cell losses at `at`, with their first and second derivatives there."""
    y = rows.y if rows.available is None else jnp.where(rows.available, rows.y, 1)
    counted = rows.weights > 0 if rows.available is None else rows.available & (rows.weights > 0)
    # A row of weight 0 may lie far outside the others, where a loss overflows.
    value, u, v = elementwise(lambda a: cell(y, a), jnp.where(counted, at, 0))
    weights = jnp.where(counted, rows.weights, 0)
    return weights * value, weights * u, weights * v


def logit_chain(others: Array, x: Float[Array, "k n"], m: Cells, u: Cells, v: Cells) -> tuple[Array, Any]:
    """Carry derivatives u, v in the log shares back to the coefficients of the parts `others`.

    With U and V the sums over parts, the gradient in the logits is u - U m and the Hessian is
    diag(v - U m) - v m' - m v' + (U + V) m m'. Returns the gradient and the packed Hessian, both sums over rows.
    """
    U, V = jnp.sum(u, axis=0), jnp.sum(v, axis=0)
    m, u, v = (_pick(a, others) for a in (m, u, v))
    diagonal, r = v - U * m, v - (U + V) / 2 * m
    (a, b), (p, q), form = np.triu_indices(len(m)), np.triu_indices(len(x)), _cheapest(len(x), len(m))[0]
    gradient, columns = x @ (u - U * m).T, _pick(x, p) * _pick(x, q)
    if form == "whole":
        return gradient, (_kron(x, r) @ _kron(x, m).T, _kron(x, diagonal) @ x.T)
    if form == "columns":
        return gradient, (_kron(columns, r) @ m.T, columns @ diagonal.T)
    return gradient, (columns @ (_pick(r, a) * _pick(m, b) + _pick(m, a) * _pick(r, b)).T, columns @ diagonal.T)


def unpack_hessian(packed: tuple[Array, Array], k: int, d: int) -> Float[Array, "kd kd"]:
    """The Hessian of a (k, d) coefficient matrix from the packed form of `logit_chain`."""
    (outer, diagonal), form, eye = packed, _cheapest(k, d)[0], np.eye(d, dtype=packed[0].dtype)
    if form == "whole":
        return (diagonal.reshape(k, d, k, 1) * eye[:, None, :]).reshape(k * d, k * d) - outer - outer.T
    if form == "columns":
        outer = outer.reshape(-1, d, d) + outer.reshape(-1, d, d).mT
    else:
        outer = _pick(outer.T, _pair_numbers(d)).T.reshape(-1, d, d)
    blocks = _pick(diagonal[..., None] * eye - outer, _pair_numbers(k))
    return blocks.reshape(k, k, d, d).transpose(0, 2, 1, 3).reshape(k * d, k * d)


def chain_width(k: int, d: int) -> int:
    """About how many values the logit kernel holds for each row."""
    return 6 * d + k + _cheapest(k, d)[1]


def logit_derivatives(cell: Cell, model: LogitShares, rows: Rows) -> Derivatives:
    """The derivatives of a divergence under the logit link."""
    k, d = model.coef.shape

    def block(shared: tuple[Array, Array], rows: Rows) -> tuple[Array, Array, Array]:
        log_m, m = logit_shares(shared[0], rows.x, rows.available)
        value, u, v = weighted_cells(cell, rows, log_m)
        return jnp.sum(value), *logit_chain(shared[1], rows.x, m, u, v)

    value, gradient, packed = row_sum(block, (model.full, model.others), rows, chain_width(k, d), rows.mesh)
    return Derivatives(value, gradient.ravel(), unpack_hessian(packed, k, d))


def bordered_derivatives(
    cell: Cell, row_term: Callable[[Array], Array], model: LogitShares, gamma: Float[Array, " q"], rows: Rows
) -> Derivatives:
    """The derivatives of sum cell(y, log m + eta) + row_term(eta), where eta = gamma' `rows.extra`.

    This is Dirichlet's form, with eta the log precision: it adds a border to the logit kernel's Hessian.
    """
    k, d = model.coef.shape

    def block(shared: tuple[Array, Array, Array], rows: Rows) -> tuple[Array, ...]:
        coef, others, gamma = shared
        log_m, m = logit_shares(coef, rows.x, rows.available)
        z = rows.extra
        eta = jnp.where(rows.weights > 0, gamma @ z, 0)
        value, u, v = jax.lax.optimization_barrier(weighted_cells(cell, rows, log_m + eta))
        own, first, second = (rows.weights * a for a in elementwise(row_term, eta))
        U, V = jnp.sum(u, axis=0), jnp.sum(v, axis=0)
        border = _kron(rows.x, z) @ _pick(v - V * m, others).T
        corner = (z * (V + second)) @ z.T
        return jnp.sum(value) + jnp.sum(own), *logit_chain(others, rows.x, m, u, v), z @ (U + first), border, corner

    shared, width = (model.full, model.others, gamma), chain_width(k, d) + k * len(gamma)
    value, gradient, packed, slope, border, corner = row_sum(block, shared, rows, width, rows.mesh)
    border = border.reshape(k, -1, d).transpose(0, 2, 1).reshape(k * d, -1)
    hessian = jnp.block([[unpack_hessian(packed, k, d), border], [border.T, corner]])
    return Derivatives(value, jnp.concatenate([gradient.ravel(), slope]), hessian)


def weighted_loss(row_loss: RowLoss, params: Any, rows: Rows) -> Float[Array, ""]:
    """The weighted sum of `row_loss(params, row)` over all the rows at once."""
    losses = jax.vmap(row_loss, in_axes=(None, -1))(params, rows)
    return jnp.sum(jnp.where((rows.weights == 0) & ~jnp.isfinite(losses), 0, losses) * rows.weights)


def model_shares(model: Any, rows: Rows) -> tuple[Cells, Cells]:
    """Log shares and shares of any model, as `logit_shares` gives them."""
    if isinstance(model, LogitShares):
        return logit_shares(model.full, rows.x, rows.available)
    inputs = (rows.x,) if rows.available is None else (rows.x, rows.available)
    log_m = jax.vmap(model, in_axes=-1, out_axes=-1)(*inputs)
    return jnp.where(jnp.isneginf(log_m), 0, log_m), jnp.exp(log_m)


def model_chain(model: Any, rows: Rows, m: Cells, u: Cells, v: Cells) -> tuple[Array, Array]:
    """The gradient and Hessian in any model's parameters, from weighted derivatives u, v in its log shares."""
    if isinstance(model, LogitShares):
        k, d = model.coef.shape
        cells = (rows.x, m, u, v)
        gradient, packed = row_sum(lambda a, b: logit_chain(a, *b), model.others, cells, chain_width(k, d), rows.mesh)
        return gradient.ravel(), unpack_hessian(packed, k, d)

    def quadratic(model: Any, row: Rows) -> Array:
        log_m = model_shares(model, jax.tree.map(lambda a: a[..., None], row))[0][:, 0]
        return jnp.sum(row.extra[0] * log_m + row.extra[1] / 2 * (log_m - jax.lax.stop_gradient(log_m)) ** 2)

    return generic_derivatives(quadratic, model, rows.replace(weights=jnp.ones_like(rows.weights), extra=(u, v)))[1:]


def flat_derivatives(objective: Callable[[Any], Array], params: Any) -> Derivatives:
    """The derivatives of any function of the parameters, by forward-over-reverse autodiff."""

    def gradient(vector: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(lambda a: objective(unflatten(params, a)))(vector)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(flatten(params))
    return Derivatives(value, slope, hessian)


def generic_derivatives(row_loss: RowLoss, params: Any, rows: Rows) -> Derivatives:
    """The derivatives of any row loss of any model, summed over blocks of rows."""

    def block(vector: Array, rows: Rows) -> Derivatives:
        return flat_derivatives(lambda p: weighted_loss(row_loss, p, rows), unflatten(params, vector))

    vector = flatten(params)
    per_row = sum(leaf.size // leaf.shape[-1] for leaf in jax.tree.leaves(rows.y))
    return row_sum(block, vector, rows, 4 * len(vector) * per_row, rows.mesh)


def _cheapest(k: int, d: int) -> tuple[str, int]:
    """The cheapest way to form the Hessian as a matrix product, and how many values it writes for each row.

    It can use its symmetry in the "columns", in "both" columns and parts, or neither ("whole"). Each symmetry halves
    the arithmetic, but writes out the pairs; and writing one value costs about as much as 25 multiply-adds.
    """
    parts, columns = d * (d + 1) // 2, k * (k + 1) // 2
    forms = {
        "both": (parts + columns, parts * columns),
        "columns": (columns * (d + 1), columns * d * d),
        "whole": (3 * d * k, (d * k) ** 2),
    }
    form = min(forms, key=lambda name: 25 * forms[name][0] + forms[name][1])
    return form, forms[form][0]


def _pair_numbers(size: int) -> np.ndarray:
    """For each entry of a symmetric matrix, its position among the upper triangle's."""
    numbers = np.zeros((size, size), int)
    numbers[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(numbers, numbers.T).ravel()


def _pick(a: Array, index: Any) -> Array:
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _kron(a: Array, b: Array) -> Array:
    return (a[:, None] * b[None]).reshape(-1, a.shape[-1])
