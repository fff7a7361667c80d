"""The fused kernel: a model's gradient and dense Hessian from each row's `Expansion`, in a few matrix products."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.losses.expansion import Expansion
from jaxcoda.models import Dense, Model
from jaxcoda.runtime.parameters import count, flatten, unflatten
from jaxcoda.runtime.rows import Rows


class Packed(NamedTuple):
    """Sums over rows, from which `unpack` makes the Hessian.

    Attributes:
        outer: The dense predictor's block of the Hessian, in the form that `_cheapest` chooses.
        diagonal: What `outer` lacks of the expansion's diagonal.
        border: The Hessian's rows for all the other predictors, or `None` if there are none.
    """

    gradient: Float[Array, " P"]
    outer: Array | None
    diagonal: Array | None
    border: Float[Array, "b P"] | None


def pack(model: Model, rows: Rows, expansion: Expansion) -> Packed:
    """The dense predictor's products are in the precision of the expansion's curvature."""
    gradient = flatten(model.backward(rows, expansion.gradient))
    outer, diagonal = _products(model.dense, rows.x.astype(expansion.diagonal.dtype), expansion)
    sums = Packed(gradient, outer, diagonal, border_rows(model, rows, expansion))
    return jax.tree.map(lambda a: a.astype(gradient.dtype), sums)


def _products(dense: Dense, x: Array, expansion: Expansion) -> tuple[Array | None, Array | None]:
    """What differs between the members of a batch stands on the left, where `vmap` need not transpose it."""
    diagonal = dense.pick(expansion.diagonal)
    if expansion.left is None or expansion.right is None:
        return None, _kron(x, diagonal) @ x.T
    left, right = dense.pick(expansion.left), dense.pick(expansion.right)
    form = _cheapest(len(x), len(left))[0]
    (a, b), (p, q) = np.triu_indices(len(left)), np.triu_indices(len(x))
    columns = x if form == "parts" else _pick(x, p) * _pick(x, q)
    if form == "columns":
        return _kron(columns, left) @ right.T, diagonal @ columns.T
    pairs = jnp.where((a == b)[:, None], _pick(diagonal, a), 0)
    pairs -= _pick(left, a) * _pick(right, b) + _pick(right, a) * _pick(left, b)
    return (pairs if form == "both" else _kron(pairs, x)) @ columns.T, None


def border_rows(model: Model, rows: Rows, expansion: Expansion) -> Float[Array, "b P"] | None:
    """The Hessian's rows for all the predictors but the dense one, or `None` if there are none."""
    rest = model.replace(dense=None)

    def row(unit: Array) -> Array:
        return flatten(model.backward(rows, expansion.multiply(unflatten(rest, unit).eta(rows))))

    return jax.vmap(row)(jnp.eye(count(rest), dtype=rows.x.dtype)) if count(rest) else None


def unpack(model: Model, packed: Packed) -> Float[Array, "P P"]:
    (k, d), outer, diagonal = model.dense.coef.shape, packed.outer, packed.diagonal
    form, eye = _cheapest(k, d)[0], np.eye(d, dtype=packed.gradient.dtype)
    if diagonal is None:
        assert outer is not None
        blocks = _pick(outer.T, _pair_numbers(k)).T if form == "both" else outer.reshape(-1, k * k)
        hessian = _pick(blocks, _pair_numbers(d)).reshape(d, d, k, k).transpose(2, 0, 3, 1).reshape(k * d, k * d)
    elif outer is None:
        hessian = (diagonal.reshape(k, d, k, 1) * eye[None, :, None, :]).reshape(k * d, k * d)
    else:
        outer = outer.reshape(-1, d, d)
        blocks = _pick(diagonal.T[..., None] * eye[None] - outer - outer.mT, _pair_numbers(k))
        hessian = blocks.reshape(k, k, d, d).transpose(0, 2, 1, 3).reshape(k * d, k * d)
    if packed.border is None:
        return hessian
    return jnp.concatenate([jnp.concatenate([hessian, packed.border[:, : k * d].T], axis=1), packed.border])


def anchor(dense: Dense, change: Float[Array, " P"]) -> Float[Array, " P"]:
    """Curvature along the coefficients that no row determines, times a change. It alters no other step."""
    if dense.unidentified is None or dense.slots is None:
        return jnp.zeros_like(change)
    blocks, coef = jnp.asarray(dense.unidentified.value), change[: dense.coef.size].reshape(dense.coef.shape)
    own = jnp.einsum("jab,bj->aj", blocks[dense.free], coef) + (blocks[dense.slots.argmax()] @ coef.mean(1))[:, None]
    return jnp.pad(own.ravel(), (0, len(change) - own.size))


def row_width(model: Model) -> int:
    """About how many values the kernel holds for each row."""
    k, d = model.dense.coef.shape
    return 6 * d + k + _cheapest(k, d)[1] + 2 * d * (count(model) - k * d)


def _cheapest(k: int, d: int) -> tuple[str, int]:
    """The cheapest way to form the Hessian as a matrix product, and how many values it writes for each row.

    It can use its symmetry in the "columns", in the "parts", or in "both". Each symmetry halves the arithmetic, but
    writes out the pairs; and writing one value costs about as much as 25 multiply-adds.
    """
    parts, columns = d * (d + 1) // 2, k * (k + 1) // 2
    forms = {
        "both": (parts + columns, parts * columns),
        "parts": (parts * (k + 1), parts * k * k),
        "columns": (columns * (d + 1), columns * d * d),
    }
    form = min(forms, key=lambda name: 25 * forms[name][0] + forms[name][1])
    return form, forms[form][0]


def _pair_numbers(size: int) -> np.ndarray:
    """For each entry of a symmetric matrix, its position among the upper triangle's."""
    numbers = np.zeros((size, size), int)
    numbers[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(numbers, numbers.T).ravel()


def _pick(a: Array, index: np.ndarray) -> Array:
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _kron(a: Array, b: Array) -> Array:
    return (a[:, None] * b[None]).reshape(-1, a.shape[-1])
