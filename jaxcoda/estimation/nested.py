"""The search for a nested logit's optimum, which can have several minima in lambda."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.estimation.starts import regress, rough_kl, with_dispersion
from jaxcoda.losses import Loss
from jaxcoda.losses.least_squares import Gaussian, TwoStep
from jaxcoda.models import Dense, Model, Softmax, membership
from jaxcoda.optim.loop import Solution, Status, solve
from jaxcoda.optim.newton import newton
from jaxcoda.optim.objective import Derivatives, Objective, differentiate
from jaxcoda.optim.solvers import newton_solver
from jaxcoda.runtime.linalg import cholesky, cholesky_solve, gram_factor, log_determinant, lower_inverse
from jaxcoda.runtime.parameters import count, flatten, unflatten
from jaxcoda.runtime.rows import Rows, row_sum


def search(loss: Loss, model: Any, rows: Rows, max_steps: Any, warm: bool) -> Solution:
    """Bechtel's two steps; or Newton steps, from a `warm` model or from the best of several starts."""
    if isinstance(loss, TwoStep):
        fitted = _two_steps(model, rows, rows.y, None)
        status = jnp.where(jnp.all(jnp.abs(fitted.dissimilarity.value) < 1e8), Status.CONVERGED, Status.FLAT)
        return Solution(fitted, jnp.zeros(()), status.astype(jnp.int32), jnp.full((), 2, jnp.int32))
    if warm:
        return _descend(loss, model, rows, max_steps)
    ends = jax.lax.map(
        lambda first: _descend(loss, _complete(loss, first, rows), rows, max_steps), _starts(model, rows)
    )
    best = jnp.argmin(jnp.where(ends.converged, ends.objective, jnp.inf))
    return jax.tree.map(lambda leaf: leaf[best], ends)


def first_start(loss: Loss, model: Model, rows: Rows) -> Model:
    """The ordinary logit, recast."""
    return _complete(loss, jax.tree.map(lambda leaf: leaf[0], _starts(model, rows)), rows)


def _starts(model: Any, rows: Rows) -> Model:
    """Stacked starts: a rough ordinary logit recast with four lambdas, and the two-step estimate."""
    plain = Dense(jnp.zeros((len(rows.x), len(rows.y) - 1)))
    logit = rough_kl(Model(Softmax(), plain, model.by_part), rows)
    shares = jnp.maximum(jnp.exp(logit.replace(by_part=None).fitted(rows.replace(available=None))), 1e-100)
    model, ones = model.replace(by_part=logit.by_part), np.ones(len(model.link.branching))
    # A by-part term is divided by lambda, and identifies it well.
    tried = [1.0, 0.0, -1.0, 3.0] if model.by_part is None else [1.0, 0.5, 2.0]
    stack = jax.vmap(lambda slopes: _two_steps(model, rows, shares, slopes))(np.outer(tried, ones))
    if model.by_part is not None:
        return stack
    last = _two_steps(model, rows, jnp.where(rows.y > 0, rows.y, shares / 2), None)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, jnp.nan_to_num(b)[None].astype(a.dtype)]), stack, last)


def _two_steps(model: Any, rows: Rows, y: Float[Array, "D n"], slopes: Array | None) -> Any:
    """Least squares on positive shares `y`: within each nest, then between nests in clr coordinates."""
    link, z, logs, weights = model.link, model.between.design(rows), jnp.log(y), rows.weights
    ratios = jnp.stack([logs[part] - logs[nest[-1]] for nest in link.nests for part in nest[:-1]])
    model = model.replace(dense=model.dense.replace(coef=regress(rows.x, ratios, weights)))
    inclusive = _inclusive(model.replace(by_part=None), rows.replace(available=None))
    totals = jnp.log(membership(link.nests).astype(float) @ y)
    if slopes is None:
        centering, own = np.eye(len(totals)) - 1 / len(totals), inclusive - regress(z, inclusive, weights).T @ z
        gram = centering[np.ix_(link.branching, link.branching)] * ((own * weights) @ own.T)
        slopes = cholesky_solve(cholesky(gram), (own * (centering @ totals)[link.branching]) @ weights)
    slopes = jnp.where(model.dissimilarity.held, model.dissimilarity.value, slopes)
    rest = totals.at[link.branching].add(-slopes[:, None] * inclusive)
    between = model.between.replace(coef=regress(z, rest[:-1] - rest[-1], weights))
    return model.replace(between=between, dissimilarity=model.dissimilarity.replace(value=slopes))


def _complete(loss: Loss, model: Any, rows: Rows) -> Model:
    """The model with the loss's own parameters at their start, which for normal errors is their optimum."""
    if not isinstance(loss, Gaussian):
        return with_dispersion(loss, model, rows)
    factor = lower_inverse(cholesky(loss.covariance(rows, model.fitted(rows))))
    return model.replace(dispersion=model.dispersion.replace(value=factor[np.tril_indices(len(factor))]))


def _descend(loss: Loss, model: Model, rows: Rows, max_steps: Any) -> Solution:
    concentrated = isinstance(loss, Gaussian)
    chart = _Straightened(loss, model.replace(dispersion=None) if concentrated else model, rows)
    end = solve(newton_solver(chart, newton(strict=True)), flatten(chart.move(chart.model, 1)), max_steps)
    fitted = chart.move(unflatten(chart.model, end.model), -1)
    return end._replace(
        model=_complete(loss, fitted.replace(dispersion=model.dispersion), rows) if concentrated else fitted
    )


def _inclusive(model: Any, rows: Rows) -> Float[Array, "L n"]:
    return model.link.levels(model.replace(dispersion=None).eta(rows), rows.available).inclusive[model.link.branching]


@dataclass(frozen=True)
class _Straightened:
    """The objective in coordinates in which it is nearly quadratic.

    An inclusive value is almost linear in the covariates, so lambda and the between-nest coefficients trade off along
    a narrow, curved valley that Newton's method needs hundreds of steps to follow. Here lambda multiplies only what z
    does not explain of the inclusive value, scaled to unit variance, and the between-nest coefficients take the rest.
    """

    loss: Loss
    model: Any
    rows: Rows

    def derivatives(self, vector: Array) -> Derivatives:
        return differentiate(lambda vector: self._value(self.move(unflatten(self.model, vector), -1)), vector)

    def move(self, model: Any, sign: int) -> Any:
        """Into these coordinates for a `sign` of 1, and back for -1."""
        if model.by_part is not None:
            return model
        explained, spread = self._regression(model)
        held, value = model.dissimilarity.held, model.dissimilarity.value
        slopes = value if sign > 0 else value / spread
        placed = np.eye(len(model.link.nests))[model.link.branching]
        shift = jnp.where(held, 0, (explained * slopes) @ (placed[:, :-1] - placed[:, -1:]))
        return model.replace(
            between=model.between.replace(coef=model.between.coef + sign * shift),
            dissimilarity=model.dissimilarity.replace(value=jnp.where(held, value, value * spread**sign)),
        )

    def _value(self, model: Model) -> Array:
        if isinstance(loss := self.loss, Gaussian):
            return log_determinant(self._sum(lambda model, rows: loss.covariance(rows, model.fitted(rows)), model)) / 2
        return self._sum(lambda model, rows: Objective.of(loss, model, rows).value(flatten(model)), model)

    def _regression(self, model: Any) -> tuple[Float[Array, "q L"], Float[Array, " L"]]:
        """The inclusive values' coefficients on z, and the spread of what is left."""

        def moments(model: Any, rows: Rows) -> Array:
            return (model.between.design(rows) * rows.weights) @ _inclusive(model, rows).T

        def squares(shared: tuple[Any, Array], rows: Rows) -> Array:
            return (_inclusive(shared[0], rows) - shared[1].T @ model.between.design(rows)) ** 2 @ rows.weights

        z = model.between.design(self.rows)
        explained = cholesky_solve(gram_factor(z, self.rows.weights), jnp.eye(len(z))) @ self._sum(moments, model)
        return explained, jnp.sqrt(self._sum(squares, (model, explained)) + 1e-24)

    def _sum(self, fn: Any, shared: Any) -> Any:
        """`row_sum` for a function that is differentiated twice. Blocks are recomputed rather than stored."""
        width = 4 * count(self.model) * len(self.rows.y)
        return row_sum(jax.checkpoint(fn), shared, self.rows, width, self.rows.mesh)
