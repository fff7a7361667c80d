"""`Objective`: a loss on some rows as a function of a model's parameter vector, with its derivatives."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcoda.losses import Loss
from jaxcoda.losses.expansion import Cells, Expansion, through_softmax
from jaxcoda.models import Eta, Model
from jaxcoda.optim import kernel
from jaxcoda.optim.curvature import Curvature, Implicit, Matrix, Vector
from jaxcoda.runtime.parameters import count, flatten, unflatten
from jaxcoda.runtime.rows import BLOCK_VALUES, Rows, row_sum

DENSE_LIMIT = 2500
"""The most parameters for which a Hessian is formed."""

MANY_PARTS = 40
"""From this many parts, conjugate gradients are faster than forming the Hessian."""


class Derivatives(NamedTuple):
    value: Float[Array, ""]
    gradient: Vector
    curvature: Curvature


def is_implicit(loss: Loss, model: Model) -> bool:
    """Whether the Hessian is left unformed."""
    many = loss.smooth and model.link.linear and model.dense.coef.shape[-1] >= MANY_PARTS
    return loss.separable and (many or model.absorbed is not None or count(model) > DENSE_LIMIT)


@dataclass(frozen=True)
class Objective:
    """The weighted mean loss. `model` gives the form of the parameters, and `implicit` that of the curvature."""

    loss: Loss
    model: Model
    rows: Rows
    implicit: bool

    @classmethod
    def of(cls, loss: Loss, model: Model, rows: Rows) -> "Objective":
        return cls(loss, model, rows, is_implicit(loss, model))

    @property
    def fused(self) -> bool:
        """Whether the loss's own kernel serves. Any other pair of loss and link is differentiated automatically."""
        return self.loss.fused and self.model.link.linear

    def at(self, vector: Vector) -> Model:
        return unflatten(self.model, vector)

    def on(self, rows: Rows) -> "Objective":
        return dataclasses.replace(self, rows=rows)

    def value(self, vector: Vector) -> Float[Array, ""]:
        model, rows = self.at(vector), self.rows
        eta = model.eta(rows)
        return self.loss.value(rows, model.link(eta, rows.available), eta.dispersion)

    def shares(self, vector: Vector) -> Cells:
        return self.model.link.mean(self.at(vector).fitted(self.rows))

    def expand(self, vector: Vector) -> tuple[Array, Expansion]:
        eta = self.at(vector).eta(self.rows)
        return self.loss.expand(self.rows, eta.linear, eta.dispersion)

    def cell_curvature(self, vector: Vector) -> Cells:
        """Under a linear link, about how much curvature each cell gives its own logit."""
        if self.fused:
            return self.expand(vector)[1].diagonal
        product, shares = self.in_logits(vector), self.shares(vector)
        return jax.lax.map(lambda unit: unit @ product(unit), jnp.eye(len(shares))) / jnp.maximum(1 - shares, 1e-8)

    def in_logits(self, vector: Vector) -> Callable[[Float[Array, " D"]], Cells]:
        """Under a linear link, each row's Hessian in its logits times one change of them."""
        eta, rows = self.at(vector).eta(self.rows), self.rows
        if self.fused:
            expansion = self.expand(vector)[1]
            return lambda change: expansion.multiply(Eta(change[:, None])).logits
        product = jax.linearize(lambda logits: self.loss.slopes(rows, logits, eta.dispersion)[1].logits, eta.linear)[1]
        return lambda change: product(jnp.broadcast_to(change[:, None], rows.y.shape))

    def derivatives(self, vector: Vector) -> Derivatives:
        rows = self.rows
        if self.implicit and self.fused:
            value, expansion = self.expand(vector)
            return Derivatives(value, *self.from_expansion(expansion))
        if self.implicit:
            (value, gradient), product = jax.linearize(jax.value_and_grad(self.value), vector)
            weights = self.shares(vector) * rows.weights[None]
            inverse = self._preconditioner(weights, rows.weights) if self.model.link.linear else jnp.asarray
            curvature = Implicit(lambda change: product(change)[1] + kernel.anchor(self.model.dense, change), inverse)
            return Derivatives(value, gradient, curvature)
        if not self.loss.separable:
            value, expansion = self.expand(vector)
            gradient, own = self.from_expansion(expansion)
            coupling = self.loss.coupling(rows, self.at(vector).fitted(rows))  # type: ignore[attr-defined]
            return Derivatives(value, gradient, Matrix(own[0] - coupling))
        if not self.fused:
            return self._summed(lambda vector, block: differentiate(self.on(block).value, vector), vector, rows)

        def fused(vector: Vector, block: Rows) -> tuple[Array, kernel.Packed]:
            value, expansion = self.on(block).expand(vector)
            return value, kernel.pack(self.model, block, expansion)

        value, packed = row_sum(fused, vector, rows, kernel.row_width(self.model), rows.mesh)
        return Derivatives(value, packed.gradient, self._matrix(kernel.unpack(self.model, packed)))

    def from_expansion(self, expansion: Expansion) -> tuple[Vector, Curvature]:
        """The gradient and the curvature in the parameters, from those in the logits."""
        model, rows = self.model, self.rows
        if not self.implicit:
            cells, width = (rows, expansion), kernel.row_width(model)
            packed = row_sum(lambda _, block: kernel.pack(model, *block), None, cells, width, rows.mesh)
            return packed.gradient, self._matrix(kernel.unpack(model, packed))

        def backward(slopes: Callable[[Vector, Rows, Expansion], Eta], change: Any) -> Vector:
            def block(change: Vector, cells: tuple[Rows, Expansion]) -> Vector:
                return flatten(model.backward(cells[0], slopes(change, *cells)))

            # Every block adds a whole vector, so it takes at least as many cells as there are parameters.
            width = max(1, len(rows.y) * BLOCK_VALUES // max(BLOCK_VALUES, count(model)))
            return row_sum(block, change, (rows, expansion), width, rows.mesh)

        def multiply(change: Vector) -> Vector:
            product = backward(lambda change, rows, own: own.multiply(self.at(change).eta(rows)), change)
            return product + kernel.anchor(model.dense, change)

        inverse = self._preconditioner(jnp.abs(expansion.diagonal), expansion.corner)
        return backward(lambda _, rows, own: own.gradient, None), Implicit(multiply, inverse)

    def from_cells(self, vector: Vector, shares: Cells, first: Cells, second: Cells) -> tuple[Vector, Curvature]:
        """The same for any sum over cells, given each cell's weighted derivatives in its log share."""
        if self.model.link.linear:
            return self.from_expansion(through_softmax(shares, first, second))

        def block(vector: Vector, cells: tuple[Rows, Cells, Cells]) -> Derivatives:
            def quadratic(vector: Vector) -> Array:
                fitted = self.at(vector).fitted(cells[0])
                fitted = jnp.where(jnp.isneginf(fitted), 0, fitted)
                return jnp.sum(cells[1] * fitted + cells[2] / 2 * (fitted - jax.lax.stop_gradient(fitted)) ** 2)

            return differentiate(quadratic, vector)

        return self._summed(block, vector, (self.rows, first, second))[1:]

    def _preconditioner(self, weights: Cells, corner: Array | None) -> Callable[[Vector], Vector]:
        """From the curvature of each cell, and each row's in the dispersion, which can have either sign."""
        own = None if corner is None else jnp.abs(jnp.sum(corner)) * self.rows.weights[None]
        return self.model.preconditioner(self.rows, Eta(weights, weights, dispersion=own))

    def _summed(self, block: Callable[[Vector, Any], Derivatives], vector: Vector, cells: Any) -> Derivatives:
        per_row = sum(leaf.size // leaf.shape[-1] for leaf in jax.tree.leaves(self.rows.y))
        value, gradient, curvature = row_sum(block, vector, cells, 4 * len(vector) * per_row, self.rows.mesh)
        return Derivatives(value, gradient, self._matrix(curvature.matrix) if self.model.link.linear else curvature)

    def _matrix(self, hessian: Array) -> Matrix:
        if (dense := self.model.dense).unidentified is None:
            return Matrix(hessian)
        return Matrix(hessian + jax.vmap(partial(kernel.anchor, dense))(jnp.eye(len(hessian), dtype=hessian.dtype)))


def differentiate(fn: Callable[[Vector], Array], vector: Vector) -> Derivatives:
    """The derivatives of any function, by forward-over-reverse autodiff."""

    def gradient(vector: Vector) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(fn)(vector)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(vector)
    return Derivatives(value, slope, Matrix(hessian))
