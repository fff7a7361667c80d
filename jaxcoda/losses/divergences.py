"""The f-divergences (Alenazi, section 2.2). Each is a sum over parts of a cell function of (y, log m)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.errors import DataError
from jaxcoda.losses import functions
from jaxcoda.losses.base import Fitted, Loss
from jaxcoda.losses.expansion import Cells, Expansion, Spread, elementwise, through_softmax, weighted_cells
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import softmax


@dataclass(frozen=True)
class Divergence(Loss):
    """A subclass gives a `name` and a `cell`, and has the fused kernel."""

    fused: ClassVar[bool] = True

    def cell(self, y: Array, log_m: Array) -> Array:
        raise NotImplementedError

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        return functions.sum_cells(self.cell, row.y, fitted)

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        log_shares, shares, _ = softmax(logits, rows.available)
        values, first, second = weighted_cells(self.cell, rows.y, log_shares, rows)
        return jnp.sum(values), through_softmax(shares, first, second)


@dataclass(frozen=True)
class KL(Divergence):
    name = "kl"
    fits_amounts = True
    bounded = False
    canonical = True
    correction = "pairwise"
    cell = staticmethod(functions.kl_cell)

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        """For the weighted response u with row sum U, the gradient is U m - u and the Hessian U (diag(m) - m m')."""
        log_shares, shares, _ = softmax(logits, rows.available)
        observed = rows.cell_weights * rows.y
        expected = jnp.sum(observed, axis=0) * shares
        values = jnp.where(observed == 0, 0, rows.weights * self.cell(rows.y, log_shares))
        return jnp.sum(values), Spread(expected - observed, expected, expected / 2, shares)

    def assumes_distribution(self, y: Any) -> bool:
        """Where each row chose one part, the divergence is minus the log probability of the choice."""
        return bool((y.max(axis=0) == 1).all())

    def likelihood(self, fit: Fitted) -> tuple[float, int] | None:
        return (-fit.objective, 0) if self.assumes_distribution(fit.rows.y) else None


@dataclass(frozen=True)
class QuickKL(KL):
    """KL for a first attempt at a large fit: its Hessian is in float32, and its steps leave out the constant y log y.

    The gradient is exact, and so is the optimum. But such a Hessian cannot tell a weak direction from a flat one.
    """

    least_pivot: ClassVar[float] = 1e-3

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        exact, observed = super().expand(rows, logits, dispersion)[1], rows.cell_weights * rows.y
        value = jnp.sum(observed, axis=0) @ softmax(logits, rows.available)[2] - jnp.vdot(observed, logits)
        return value, jax.tree.map(lambda cells: cells.astype(jnp.float32), exact)._replace(slopes=exact.slopes)

    def reported(self, objective: Array, rows: Rows, fitted: Cells) -> Array:
        return objective + jnp.vdot(rows.cell_weights * rows.y, functions.safe_log(rows.y))


@dataclass(frozen=True)
class JS(Divergence):
    name = "js"
    cell = staticmethod(functions.js_cell)


@dataclass(frozen=True)
class Hellinger(Divergence):
    name = "hellinger"
    cell = staticmethod(functions.hellinger_cell)


@dataclass(frozen=True)
class Chi2(Divergence):
    name = "chi2"
    fits_amounts = True
    bounded = False
    cell = staticmethod(functions.chi2_cell)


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

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # plain pickle cannot store a lambda

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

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
        ratio = jnp.exp(jnp.where(y > 0, functions.safe_log(y) - log_m, 0))
        return jnp.exp(log_m) * jnp.where(y > 0, f(ratio), at_zero)


@dataclass(frozen=True)
class TV(Divergence):
    """Total variation. `width` is the last smoothing width, as a fraction of each part's typical residual."""

    width: float = 1e-6
    name = "tv"
    smooth = False
    cell = staticmethod(functions.tv_cell)

    @property
    def for_replicates(self) -> "TV":
        return TV(width=1e-3)

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        """The slope, with cells that are fitted exactly counted as 0, and a kernel estimate of the expected Hessian.

        It serves score tests. The solver has steps of its own, and errors come from the bootstrap.
        """
        shares = softmax(logits, rows.available)[1]
        gap, width = shares - rows.y, residual_scale(rows, shares) * jnp.sum(rows.weights**2) ** 0.2
        first = rows.weights * shares * jnp.where(jnp.abs(gap) > 100 * self.width * shares, jnp.sign(gap), 0)
        second = rows.weights * (shares * width) ** 2 / (gap**2 + width**2) ** 1.5
        expected = through_softmax(shares, 0 * first, second)
        return jnp.sum(jnp.abs(gap) @ rows.weights), expected._replace(slopes=first - jnp.sum(first, 0) * shares)


def residual_scale(rows: Rows, shares: Cells) -> Float[Array, "D 1"]:
    """Each part's mean absolute residual, kept above a thousandth of its mean share."""
    return ((jnp.abs(rows.y - shares) + 1e-3 * rows.y) @ rows.weights + jnp.finfo(shares.dtype).tiny ** 0.25)[:, None]


@host_jit(static_argnames="loss")
def _probe(loss: FDivergence) -> tuple[Any, Array]:
    return elementwise(jnp.vectorize(loss.f), jnp.ones(())), loss.cell(jnp.zeros(()), jnp.zeros(()))
