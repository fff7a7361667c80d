"""Minimum f-divergence estimators (Alenazi, section 2.2)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda import losses
from jaxcoda.errors import DataError
from jaxcoda.methods.base import Method, Params, flag_unbounded, is_tall
from jaxcoda.methods.trimming import best_of_trimmed
from jaxcoda.optim.absolute import residual_scale, run_absolute
from jaxcoda.optim.curvature import Derivatives, elementwise, logit_derivatives, model_chain, model_shares
from jaxcoda.optim.host import host_jit
from jaxcoda.optim.loop import Solution, run_newton
from jaxcoda.optim.minimize import DENSE_LIMIT
from jaxcoda.optim.newton import newton
from jaxcoda.optim.rows import Rows, flatten, unflatten


@dataclass(frozen=True)
class Divergence(Method):
    """A loss that is a sum over parts of `cell(y, log m)`. It starts from a rough KL fit, which is convex."""

    convex: ClassVar[bool] = False

    def cell(self, y: Array, log_m: Array) -> Array:
        raise NotImplementedError

    def solve(self, rows: Rows, start: Params | None, max_steps: Any) -> Solution:
        if start is not None or self.convex or len(rows.x) * (len(rows.y) - 1) > DENSE_LIMIT:
            return self.descend(rows, self.start(rows) if start is None else start, max_steps)
        return best_of_trimmed(lambda some: self.descend(rows, self.start(some), max_steps), rows)

    def descend(self, rows: Rows, start: Params, max_steps: Any) -> Solution:
        return super().solve(rows, start, max_steps)

    def row_loss(self, params: Params, row: Rows) -> Array:
        return losses.sum_cells(self.cell, row.y, params.model(row.x, row.available))

    def derivatives(self, params: Params, rows: Rows) -> Derivatives:
        return logit_derivatives(self.cell, params.model, rows)

    def start(self, rows: Rows) -> Params:
        return rough_kl(rows)


@dataclass(frozen=True)
class KL(Divergence):
    name = "kl"
    convex = True
    cell = staticmethod(losses.kl_cell)

    def start(self, rows: Rows) -> Params:
        """The mean shares; or for many rows a fit to every 13th, unless those miss a level or a part."""
        cold = Method.start(self, rows)
        if not is_tall(rows) or rows.mesh is not None or len(flatten(cold)) > DENSE_LIMIT:
            return cold
        sample = rows.take(slice(None, len(rows.weights) // 1664 * 1664, 13))
        sample = sample.replace(weights=sample.weights / jnp.sum(sample.weights))
        warm = run_newton(partial(self.derivatives, rows=sample), cold, newton(1e-2, strict=True), 10)
        return jax.tree.map(lambda a, b: jnp.where(warm.converged, a, b), warm.model, cold)


@dataclass(frozen=True)
class JS(Divergence):
    name = "js"
    cell = staticmethod(losses.js_cell)


@dataclass(frozen=True)
class Hellinger(Divergence):
    name = "hellinger"
    cell = staticmethod(losses.hellinger_cell)


@dataclass(frozen=True)
class Chi2(Divergence):
    name = "chi2"
    convex = True
    cell = staticmethod(losses.chi2_cell)


@dataclass(frozen=True)
class FDivergence(Divergence):
    """The divergence sum m f(y / m), for a convex `f` with f(1) = 0 that JAX can differentiate twice.

    Where y is 0, f(0) is used, or its limit if the expression is undefined there (as t log t is).

    >>> neyman = FDivergence(lambda t: (t - 1) ** 2 / (t + 1))
    """

    f: Callable[[Array], Array]
    name = "f-divergence"

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise DataError("FDivergence takes a function of t = y / m, such as `lambda t: (t - 1) ** 2`.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (cloudpickle.dumps(self.f),)  # plain pickle cannot store a lambda

    def check(self, rows: Rows) -> None:
        try:
            (value, _, bend), at_zero = _probe(self)
        except (TypeError, jax.errors.JAXTypeError) as error:
            raise DataError(
                "JAX cannot differentiate `f`. Write it with jax.numpy, and jnp.where for branches."
            ) from error
        if not (abs(float(value)) < 1e-12 and 0 < float(bend) < np.inf):
            raise DataError(f"An f-divergence needs f(1) = 0 and f''(1) > 0, not {float(value):g} and {float(bend):g}.")
        if not np.isfinite(at_zero) and np.any((rows.y == 0) & (True if rows.available is None else rows.available)):
            raise DataError(
                "f(0) is infinite, and the response has zeros. Use replace_zeros first, or another divergence."
            )

    def cell(self, y: Array, log_m: Array) -> Array:
        f = jnp.vectorize(self.f)
        at_zero = f(jnp.zeros((), log_m.dtype))
        at_zero = jnp.where(
            jnp.isnan(at_zero), f(jnp.finfo(log_m.dtype).tiny ** 0.5 + jnp.zeros_like(at_zero)), at_zero
        )
        ratio = jnp.exp(jnp.where(y > 0, losses.safe_log(y) - log_m, 0))
        return jnp.exp(log_m) * jnp.where(y > 0, f(ratio), at_zero)


@dataclass(frozen=True)
class TV(Divergence):
    """Total variation. `width` is the last smoothing width, as a fraction of each part's typical residual."""

    width: float = 1e-6
    name = "tv"
    cell = staticmethod(losses.tv_cell)
    default_vcov: ClassVar[str] = "bootstrap"
    allows_nests: ClassVar[bool] = False
    absolute_error: ClassVar[bool] = True

    @property
    def for_replicates(self) -> "TV":
        return TV(width=1e-3)

    def check(self, rows: Rows) -> None:
        if (size := rows.x.shape[-2] * (rows.y.shape[-2] - 1)) > DENSE_LIMIT:
            raise DataError(f"Method 'tv' fits at most {DENSE_LIMIT:,} coefficients, not {size:,}. Use 'kl' or 'js'.")

    def descend(self, rows: Rows, start: Params, max_steps: Any) -> Solution:
        solution = run_absolute(start.model, rows, self.width, max_steps)
        return flag_unbounded(solution._replace(model=Params(solution.model)), rows)

    def scores(self, params: Params, rows: Rows) -> Float[Array, "n P"]:
        """The gradient of the loss, with the few cells that are fitted exactly counted as 0."""
        m = model_shares(params.model, rows)[1]
        signs = jnp.where(jnp.abs(rows.y - m) > 100 * self.width * m, jnp.sign(m - rows.y), 0)

        def pulled(vector: Array, row: Rows) -> Array:
            return row.extra @ jnp.exp(unflatten(params.model, vector)(row.x, row.available))

        return jax.vmap(jax.grad(pulled), in_axes=(None, -1))(flatten(params), rows.replace(extra=signs))

    def bread(self, params: Params, rows: Rows) -> Float[Array, "P P"]:
        """A kernel estimate of the expected Hessian. It serves the score test only: errors come from the bootstrap."""
        m = model_shares(params.model, rows)[1]
        e = residual_scale(rows, m) * jnp.sum(rows.weights**2) ** 0.2
        bend = e**2 / ((rows.y - m) ** 2 + e**2) ** 1.5
        return model_chain(params.model, rows, m, jnp.zeros_like(m), rows.weights * bend * m * m)[1]


@host_jit(static_argnames="method")
def _probe(method: FDivergence) -> tuple[Any, Array]:
    return elementwise(jnp.vectorize(method.f), jnp.ones(())), method.cell(jnp.zeros(()), jnp.zeros(()))


def _revive(stored: bytes) -> FDivergence:
    return FDivergence(cloudpickle.loads(stored))


def rough_kl(rows: Rows) -> Params:
    """The KL fit to about one digit, which is as close as another loss's optimum lies to it."""
    start = KL().start(rows)
    if len(flatten(start)) > DENSE_LIMIT:
        return start
    return run_newton(partial(KL().derivatives, rows=rows), start, newton(0.1), 30).model
