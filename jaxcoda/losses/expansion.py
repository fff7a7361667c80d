"""A weighted loss to second order in the logits, which is all that Newton steps and sandwiches need of it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcoda.models import Eta
from jaxcoda.runtime.rows import Rows

Cells = Float[Array, "D n"]


class Expansion(NamedTuple):
    """Each row's gradient, and its Hessian in the logits as diag(diagonal) - left right' - right left'.

    Attributes:
        slopes: The gradient in the logits.
        dispersion: The gradient in the loss's own parameter, if it has one.
        cross: The second derivative in that parameter and each logit, or `None` for 0.
        corner: The second derivative in that parameter.
    """

    slopes: Cells
    diagonal: Cells
    left: Cells | None = None
    right: Cells | None = None
    dispersion: Float[Array, "1 n"] | None = None
    cross: Cells | None = None
    corner: Float[Array, "1 n"] | None = None

    @property
    def gradient(self) -> Eta:
        return Eta(self.slopes, self.slopes, dispersion=self.dispersion)

    def multiply(self, change: Eta) -> Eta:
        """The Hessian times a change in eta, of which a field that is `None` does not move."""
        logits, own = change.linear, change.dispersion
        product = jnp.zeros_like(self.slopes) if logits is None else self.diagonal * logits
        if logits is not None and self.left is not None:
            product -= self.left * (self.right * logits).sum(0) + self.right * (self.left * logits).sum(0)
        if own is None:
            return Eta(product, product)
        dispersion = self.corner * own
        if self.cross is not None:
            product += self.cross * own
            dispersion += 0 if logits is None else (self.cross * logits).sum(0)
        return Eta(product, product, dispersion=dispersion)


class Spread(Expansion):
    """An expansion whose Hessian is a multiple of diag(m) - m m', with m as `right`. Products take half the work."""

    def multiply(self, change: Eta) -> Eta:
        product = self.diagonal * (change.linear - (self.right * change.linear).sum(0))
        return Eta(product, product)


def through_softmax(shares: Cells, first: Cells, second: Cells) -> Expansion:
    """Carry a sum over cells back to the logits, from each cell's derivatives u and v in its log share m.

    With U and V the sums over parts, the gradient is u - U m, and the Hessian is
    diag(v - U m) - v m' - m v' + (U + V) m m'.
    """
    U, V = jnp.sum(first, axis=0), jnp.sum(second, axis=0)
    return Expansion(first - U * shares, second - U * shares, second - (U + V) / 2 * shares, shares)


def elementwise(fn: Callable[[Array], Array], at: Array) -> tuple[Array, Array, Array]:
    """An elementwise function with its first and second derivatives."""
    ones = jnp.ones_like(at)
    (value, first), (_, second) = jax.jvp(lambda a: jax.jvp(fn, (a,), (ones,)), (at,), (ones,))
    return value, first, second


def weighted_cells(cell: Callable[[Array, Array], Array], y: Cells, at: Cells, rows: Rows) -> tuple[Cells, ...]:
    """The weighted cell losses at `at`, with their first and second derivatives there."""
    y = y if rows.available is None else jnp.where(rows.available, y, 1)
    weights = rows.cell_weights
    # A row of weight 0 may lie far outside the others, where a loss overflows.
    return tuple(weights * a for a in elementwise(lambda a: cell(y, a), jnp.where(weights > 0, at, 0)))
