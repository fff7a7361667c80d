"""What an estimator must say about itself. Everything else in the library reads this record, never a name."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxcoda.models import LogitShares
from jaxcoda.optim.curvature import Derivatives, generic_derivatives, model_chain, model_shares, weighted_loss
from jaxcoda.optim.host import host_jit
from jaxcoda.optim.linear import cholesky
from jaxcoda.optim.loop import Solution, find_state, run_gradient, run_lazy_newton, run_newton
from jaxcoda.optim.minimize import DENSE_LIMIT
from jaxcoda.optim.newton import NewtonState, Status, newton
from jaxcoda.optim.rows import Rows, flatten, row_sum

MAX_STEPS = 300
"""The default limit on Newton steps."""

MAX_GRADIENT_STEPS = 20_000
"""The default limit on the steps of any other optimizer."""

TALL = 30_000
"""The fewest rows for which the solver starts on a sample, and keeps Hessians between steps."""


class Params(NamedTuple):
    """Everything that is estimated: the model of the mean, and the method's own parameters (or `None`)."""

    model: Any
    nuisance: Any = None


@dataclass(frozen=True)
class Method(abc.ABC):
    """An estimator. Instances are hashable, and are static arguments of the compiled programs.

    A subclass needs only a `name` and `row_loss`. It then has Newton steps, sandwich errors, the bootstrap and
    batches; it overrides the rest for speed or for what is its own. Functions of `Rows` are traceable and take a
    whitened design, except those that say they run on the host.
    """

    default_vcov: ClassVar[str] = "HC3"
    """For unweighted rows: "classical" (open only to such methods), "HC3", or "bootstrap" if there is no Hessian."""
    needs_positive: ClassVar[bool] = False
    """Whether the loss takes the logarithm of the response."""
    allows_available: ClassVar[bool] = True
    least_squares: ClassVar[bool] = False
    """Whether the fit is linear least squares on `coordinates`, which has exact finite-sample theory."""
    allows_nests: ClassVar[bool] = True
    absolute_error: ClassVar[bool] = False
    """Whether the loss is sum |y - m|, whose kinks a penalized solver must smooth."""

    @property
    def models_total(self) -> bool:
        """Whether `Params.nuisance` holds the coefficients of the log total."""
        return False

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def row_loss(self, params: Params, row: Rows) -> Float[Array, ""]:
        """The unweighted loss of one row. `row` is a `Rows` without its last axis."""

    @property
    def formulas(self) -> dict[str, str]:
        """Right-hand sides of further designs, by name. The one named "precision" arrives as `Rows.extra`."""
        return {}

    @property
    def nest_numbers(self) -> tuple[int, ...] | None:
        """Each part's nest, if the model has nests."""
        return None

    @property
    def for_replicates(self) -> "Method":
        """This method, solved only as exactly as a bootstrap replicate needs."""
        return self

    def whitened_as(self, maps: Sequence[np.ndarray]) -> "Method":
        """This method, told the shapes of the whitened designs."""
        return self

    def check(self, rows: Rows) -> None:
        """On the host: raise a `DataError` if the whitened rows cannot determine the parameters."""
        return

    def arrange(self, rows: Rows, log_totals: Any) -> Rows:
        """Complete the rows with what this method reads. It takes NumPy or JAX arrays, and keeps their kind."""
        return rows

    def derivatives(self, params: Params, rows: Rows) -> Derivatives:
        """The weighted mean loss, with its gradient and Hessian."""
        return generic_derivatives(self.row_loss, params, rows)

    def start(self, rows: Rows) -> Params:
        """KL's Newton step from the mean shares, which for a whitened design needs no Hessian.

        The largest part is the reference, which keeps the Hessian well scaled.
        """
        mean, constant = jnp.maximum(rows.y @ rows.weights, 1e-300), rows.x @ rows.weights
        coef = jnp.outer(constant, jnp.log(mean))
        if not is_tall(rows):  # there it would copy the design, and a fit to a sample does better
            step = rows.x @ (rows.y * rows.weights).T / mean - constant[:, None]
            # No line search guards this step, so it may move no row's logit by more than 6.
            reach = jnp.sqrt(jnp.sum(step**2, axis=0) * jnp.max(jnp.sum(rows.x**2, axis=0) * (rows.weights > 0)))
            coef += step * 6 / jnp.maximum(reach, 6)
        model = LogitShares(coef[:, 1:], jnp.argmax(mean))
        return Params(LogitShares(coef[:, model.others] - coef[:, model.reference, None], model.reference))

    def start_nuisance(self, model: Any, rows: Rows) -> Any:
        """A start for the method's own parameters, given a model of the mean."""
        return None

    def solve(self, rows: Rows, start: Params | None, max_steps: Any) -> Solution:
        """Minimize from `start`, or from scratch. `Solution.objective` is the weighted mean loss."""
        start = self.start(rows) if start is None else start
        if len(flatten(start)) > DENSE_LIMIT:
            return _solve_large(self, rows, start, 20 * max_steps)
        if is_tall(rows):
            return run_lazy_newton(partial(self.derivatives, rows=rows), start, max_steps)
        return run_newton(partial(self.derivatives, rows=rows), start, newton(strict=True), max_steps)

    def reported(self, solution: Solution, rows: Rows) -> Float[Array, ""]:
        """The mean objective that users see, where it differs from the one minimized."""
        return solution.objective

    def scores(self, params: Params, rows: Rows) -> Float[Array, "n P"]:
        """Each row's unweighted estimating function: the gradient of its loss."""
        gradient = eqx.filter_grad(self.row_loss)
        return jax.vmap(lambda row: flatten(gradient(params, row)), in_axes=-1)(rows)

    def bread(self, params: Params, rows: Rows) -> Float[Array, "P P"]:
        """The derivative of the weighted mean of `scores` in the parameters: the observed Hessian."""
        return self.derivatives(params, rows).hessian

    def restore(self, params: Params, maps: Sequence[np.ndarray]) -> Params:
        """On the host: the parameters for the raw designs, given each design's whitening (the mean's first).

        It is linear, and the leaves may have leading axes, so it also carries draws and covariance roots.
        """
        return params._replace(model=eqx.tree_at(lambda model: model.coef, params.model, maps[0] @ params.model.coef))

    def by_column(self, params: Params) -> list[tuple[slice, Any]]:
        """The parameters that multiply the design, as (columns, equations) matrices, each with its part of `Rows.x`."""
        total = [(slice(None), params.nuisance[:, None])] if self.models_total else []
        return [(slice(None), params.model.coef), *total]

    def classical_meat(self, params: Params, rows: Rows, bread: np.ndarray, n: int, k: int) -> np.ndarray:
        """On the host: the variance of a row's score if the model is true. For a likelihood it is the bread."""
        return bread

    def likelihood(self, params: Params, rows: Rows, n: int, objective: float) -> tuple[float, int] | None:
        """On the host: the maximized log-likelihood with its number of parameters, or `None` if there is none."""
        return None

    def sampler(self, params: Params, rows: Rows, n: int, k: int) -> "Sampler | None":
        """On the host: draws from the fitted distribution, or `None` if the method assumes no distribution."""
        return None


class Sampler(abc.ABC):
    """A fitted distribution of new rows."""

    @abc.abstractmethod
    def __call__(
        self, rng: np.random.Generator, log_shares: Float[np.ndarray, "S n D"], log_precision: np.ndarray | None
    ) -> Float[np.ndarray, "S n D"]:
        """One draw of shares around each given mean."""


def estimate(method: Method, rows: Rows, start: Params | None = None, max_steps: Any = MAX_STEPS) -> Solution:
    """Fit by the method's own solver. `Solution.model` is a `Params`, and the objective is a weighted mean."""
    solution = method.solve(rows, start, max_steps)
    return solution._replace(objective=method.reported(solution, rows))


estimate_on_host = host_jit(estimate, static_argnames="method")


@host_jit(static_argnames=("method", "optimizer"))
def estimate_with(method: Method, rows: Rows, optimizer: optax.GradientTransformation, max_steps: Any) -> Solution:
    """Fit by a user's optimizer.

    A small gradient is also found where coefficients run off to infinity, and says little about a small part.
    So the method's own solver confirms the end point of an optimizer that reports success.
    """
    start = method.start(rows)
    if find_state(jax.eval_shape(optimizer.init, flatten(start)), NewtonState) is not None:
        first = run_newton(partial(method.derivatives, rows=rows), start, optimizer, max_steps)
    else:
        first = _descend(method, rows, start, 1.0, optimizer, 1e-5, max_steps)
    confirmed = method.solve(rows, first.model, MAX_STEPS)
    confirmed = confirmed._replace(steps=first.steps + confirmed.steps)
    solution = jax.tree.map(lambda a, b: jnp.where(first.converged, a, b), confirmed, first)
    return solution._replace(objective=method.reported(solution, rows))


def is_tall(rows: Rows) -> bool:
    """Whether a Hessian costs so much that saving some is worth a longer compilation."""
    return len(rows.weights) >= TALL and len(rows.weights) * (len(rows.x) * len(rows.y)) ** 2 >= TALL * 2500


def held_cells(y: Any, m: Any, weights: Any) -> Any:
    """Which cells still hold their part's coefficients in place: those whose fitted share has not vanished."""
    return (m > 1e-4 * (y @ weights)[:, None]) | ((y > 0) & (m > 1e-2 * y))


def flag_unbounded(solution: Solution, rows: Rows) -> Solution:
    """Mark as `FLAT` a solution at which the cells that have not vanished leave some coefficient free.

    The Newton step sees such a direction for itself. Solvers that stop at a small gradient need this test.
    """
    model, k = solution.model.model, len(rows.x)
    held = held_cells(rows.y, model_shares(model, rows)[1], rows.weights).astype(float)
    unread = rows.x**2 @ rows.weights == 0
    if len(flatten(model)) <= DENSE_LIMIT:
        # KL's Hessian at equal shares of the held cells is singular exactly along the directions that they leave free.
        even = held / jnp.sum(held, axis=0)
        grams = model_chain(model, rows, even, -even * rows.weights, jnp.zeros_like(even))[1]
        unread = jnp.repeat(unread, len(held) - 1)
    else:  # each part on its own, against any other part of the row
        cells = (held * (jnp.sum(held, axis=0) > 1) * rows.weights, rows.x)
        grams = row_sum(lambda _, b: (b[0][:, None] * b[1]) @ b[1].T, None, cells, len(held) * k, rows.mesh)
    pivots = jnp.diagonal(
        jax.vmap(cholesky)(grams.reshape(-1, *2 * unread.shape) + jnp.diag(unread)), axis1=-2, axis2=-1
    )
    status = jnp.where(jnp.all(pivots > 1e-6), solution.status, Status.FLAT)
    return solution._replace(status=status.astype(jnp.int32))


def _descend(
    method: Method, rows: Rows, start: Params, scale: Any, optimizer: Any, tol: float, max_steps: Any
) -> Solution:
    """Run a gradient optimizer on the model's coefficients, measured in units of `scale`."""
    floats, rest = eqx.partition(start, eqx.is_inexact_array)

    def rescale(params: Params, factor: Any) -> Params:
        return params._replace(model=jax.tree.map(lambda leaf: leaf * factor, params.model))

    def objective(params: Params) -> Array:
        return weighted_loss(method.row_loss, eqx.combine(rescale(params, scale), rest), rows)

    solution = run_gradient(objective, rescale(floats, 1 / scale), optimizer, tol, max_steps)
    return solution._replace(model=eqx.combine(rescale(solution.model, scale), rest))


def _solve_large(method: Method, rows: Rows, start: Params, max_steps: Any) -> Solution:
    """L-BFGS, where the Hessian is too large to form. A part's curvature is about its mean share."""
    scale = jax.lax.rsqrt((rows.y @ rows.weights)[start.model.others]) if isinstance(start.model, LogitShares) else 1.0
    solution = _descend(method, rows, start, scale, optax.lbfgs(memory_size=20), 1e-8, max_steps)
    return flag_unbounded(solution, rows)
