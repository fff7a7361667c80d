"""Estimators of the nested logit: any row loss on the nested mean, Gaussian maximum likelihood, and two steps."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda import losses
from jaxcoda.errors import DataError, listing
from jaxcoda.methods.base import Method, Params, Sampler
from jaxcoda.methods.divergences import rough_kl
from jaxcoda.methods.least_squares import LogisticNormalSampler
from jaxcoda.methods.straightening import Held, Straightened, block_sum
from jaxcoda.models import NestedLogitShares, membership
from jaxcoda.optim.curvature import Derivatives, flat_derivatives, model_shares, weighted_loss
from jaxcoda.optim.host import host_jit
from jaxcoda.optim.linear import cholesky, cholesky_solve, gram_factor, log_determinant, lower_inverse
from jaxcoda.optim.loop import Solution, run_newton
from jaxcoda.optim.minimize import DENSE_LIMIT
from jaxcoda.optim.newton import Status, newton
from jaxcoda.optim.rows import Rows, flatten, row_sum, unflatten


@dataclass(frozen=True)
class Nested(Method):
    """The loss of `inner` on the nested mean.

    Attributes:
        inner: The method whose loss is used.
        labels: The nests' names.
        nests: The positions of each nest's parts.
        between: The formula for z, or `None` for z = x.
        columns: How many rows of the whitened `Rows.x` are x; the rest are z. It is set by `whitened_as`.
        held: Keep each lambda at its value in the start, of which nothing else is read. It gives a test's null model.
    """

    inner: Method
    labels: tuple[str, ...]
    nests: tuple[tuple[int, ...], ...]
    between: str | None = None
    columns: int = 0
    held: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs_positive", self.inner.needs_positive)
        if type(self).default_vcov == Method.default_vcov and not self.inner.least_squares:
            object.__setattr__(self, "default_vcov", self.inner.default_vcov)

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def formulas(self) -> dict[str, str]:
        return ({} if self.between is None else {"between": self.between}) | self.inner.formulas

    @property
    def nest_numbers(self) -> tuple[int, ...]:
        return tuple(membership(self.nests).argmax(axis=0).tolist())

    @property
    def branching(self) -> np.ndarray:
        """The nests of several parts: those that have a lambda."""
        return np.flatnonzero([len(nest) > 1 for nest in self.nests])

    def whitened_as(self, maps: Sequence[np.ndarray]) -> "Nested":
        return dataclasses.replace(self, columns=maps[0].shape[1])

    def arrange(self, rows: Rows, log_totals: Any) -> Rows:
        return self.inner.arrange(rows, log_totals)

    def row_loss(self, params: Params, row: Rows) -> Array:
        return self.inner.row_loss(params, row)

    def start_nuisance(self, model: Any, rows: Rows) -> Any:
        return self.inner.start_nuisance(model, rows)

    def reported(self, solution: Solution, rows: Rows) -> Array:
        return self.inner.reported(solution, rows)

    def likelihood(self, params: Params, rows: Rows, n: int, objective: float) -> tuple[float, int] | None:
        return self.inner.likelihood(params, rows, n, objective)

    def sampler(self, params: Params, rows: Rows, n: int, k: int) -> Sampler | None:
        return self.inner.sampler(params, rows, n, k)

    def start(self, rows: Rows) -> Params:
        model = jax.tree.map(lambda leaf: leaf[0], self.starts(rows))
        return Params(model, self.start_nuisance(model, rows))

    def solve(self, rows: Rows, start: Params | None, max_steps: Any) -> Solution:
        """Without a start, the best of several: the objective can have more than one minimum in lambda."""
        if start is not None:
            if self.held:
                model = self.two_steps(rows, self._logit_shares(rows), start.model.dissimilarity)
                start = Params(model, self.start_nuisance(model, rows))
            return self.descend(rows, start, max_steps)
        ends = jax.lax.map(
            lambda m: self.descend(rows, Params(m, self.start_nuisance(m, rows)), max_steps), self.starts(rows)
        )
        best = jnp.argmin(jnp.where(ends.converged, ends.objective, jnp.inf))
        return jax.tree.map(lambda leaf: leaf[best], ends)

    def descend(self, rows: Rows, start: Params, max_steps: Any) -> Solution:
        return self.minimize(
            lambda params: block_sum(partial(weighted_loss, self.row_loss), params, rows), rows, start, max_steps
        )

    def minimize(self, objective: Callable[[Params], Array], rows: Rows, start: Params, max_steps: Any) -> Solution:
        """Newton steps in the coordinates of `Straightened`, with curvature by autodiff."""
        change = Held() if self.held else Straightened(self._designs(rows)[1], self.branching, rows)

        def derivatives(params: Params) -> Derivatives:
            return flat_derivatives(lambda p: objective(p._replace(model=change.back(p.model))), params)

        end = run_newton(derivatives, start._replace(model=change.forth(start.model)), newton(strict=True), max_steps)
        return end._replace(model=end.model._replace(model=change.back(end.model.model)))

    def starts(self, rows: Rows) -> NestedLogitShares:
        """Stacked starts: the ordinary logit recast with lambda = 1, 0, -1 and 3, and the two-step estimate."""
        m, slopes = self._logit_shares(rows), np.outer([1.0, 0.0, -1.0, 3.0], np.ones(len(self.branching)))
        stack = jax.vmap(lambda given: self.two_steps(rows, m, given))(slopes)
        last = self.two_steps(rows, jnp.where(rows.y > 0, rows.y, m / 2))
        return jax.tree.map(lambda a, b: jnp.concatenate([a, jnp.nan_to_num(b)[None]]), stack, last)

    def two_steps(self, rows: Rows, y: Float[Array, "D n"], slopes: Array | None = None) -> NestedLogitShares:
        """Bechtel's least squares on positive shares `y`: within each nest, then between nests in clr coordinates."""
        x, z = self._designs(rows)
        logs, K = jnp.log(y), len(self.nests)
        ratios = jnp.stack([logs[part] - logs[nest[-1]] for nest in self.nests for part in nest[:-1]])
        model = NestedLogitShares(
            _regress(x, ratios, rows.weights), jnp.zeros((len(z), K - 1)), jnp.zeros(0), self.nests
        )
        inclusive = jax.vmap(model.levels, in_axes=-1, out_axes=-1)(rows.x)[2][self.branching]
        totals = jnp.log(membership(self.nests).astype(float) @ y)
        if slopes is None:
            centering, own = np.eye(K) - 1 / K, inclusive - _regress(z, inclusive, rows.weights).T @ z
            gram = centering[np.ix_(self.branching, self.branching)] * ((own * rows.weights) @ own.T)
            slopes = cholesky_solve(cholesky(gram), (own * (centering @ totals)[self.branching]) @ rows.weights)
        rest = totals.at[self.branching].add(-slopes[:, None] * inclusive)
        return NestedLogitShares(model.within, _regress(z, rest[:-1] - rest[-1], rows.weights), slopes, self.nests)

    def restore(self, params: Params, maps: Sequence[np.ndarray]) -> Params:
        model, own = params.model, maps[self.between is not None]
        model = dataclasses.replace(model, within=maps[0] @ model.within, between=own @ model.between)
        return Params(model, params.nuisance @ maps[-1].T if "precision" in self.formulas else params.nuisance)

    def by_column(self, params: Params) -> list[tuple[slice, Any]]:
        between = slice(None if self.between is None else self.columns, None)
        return [(slice(self.columns), params.model.within), (between, params.model.between)]

    def check(self, rows: Rows) -> None:
        """Refuse a lambda whose inclusive value moves only as the between-nest terms do, whatever the coefficients."""
        (x, z), K, w = self._designs(rows), len(self.nests), np.asarray(rows.weights)
        if len(x) * len(rows.y) > DENSE_LIMIT:
            raise DataError(f"A nested fit takes at most {DENSE_LIMIT:,} for columns x parts. Use fewer of either.")
        rng = np.random.default_rng(0)
        logits = rng.normal(size=(len(rows.y), len(x))) @ x / np.sqrt(len(x))
        if rows.available is not None:
            logits = np.where(rows.available, logits, -50)
        inclusive = np.stack([np.logaddexp.reduce(logits[list(self.nests[b])]) for b in self.branching])
        own = inclusive - (inclusive * w) @ z.T @ z
        gram = (np.eye(K) - 1 / K)[np.ix_(self.branching, self.branching)] * ((own * w) @ own.T)
        values, vectors = np.linalg.eigh(gram)
        if values[0] < 1e-13:
            names = [
                repr(self.labels[b]) for b in self.branching[np.abs(vectors[:, values < 1e-13]).max(axis=1) > 1e-3]
            ]
            raise DataError(
                f"The dissimilarity (lambda) of nest {listing(names)} is not identified: no covariate moves its "
                "inclusive value apart from the between-nest terms. Add a continuous covariate, or give fewer terms in "
                "Nests(between=...)."
            )
        self.inner.check(rows)

    def _logit_shares(self, rows: Rows) -> Float[Array, "D n"]:
        """The positive shares of a rough ordinary logit, with every part on offer."""
        plain = rows.replace(x=rows.x[: self.columns])
        return jnp.maximum(model_shares(rough_kl(plain).model, plain.replace(available=None))[1], 1e-100)

    def _designs(self, rows: Rows) -> tuple[Array, Array]:
        return rows.x[: self.columns], rows.x if self.between is None else rows.x[self.columns :]


@dataclass(frozen=True)
class NestedLogRatio(Nested):
    """What the two log-ratio estimators share: logistic-normal errors, and the Aitchison distance as objective."""

    def reported(self, solution: Solution, rows: Rows) -> Array:
        return weighted_loss(self.inner.row_loss, solution.model, rows)

    def sampler(self, params: Params, rows: Rows, n: int, k: int) -> Sampler:
        covariance = _covariance_on_host(params.model, rows)
        return LogisticNormalSampler(covariance * n / (n - k), n - k)


@dataclass(frozen=True)
class JointGaussian(NestedLogRatio):
    """Maximum likelihood with normal errors in alr coordinates.

    The nuisance parameters are the triangle L of the inverse covariance L' L. The solver concentrates them out, and
    minimizes half the log determinant of the residual covariance.
    """

    default_vcov: ClassVar[str] = "classical"

    def row_loss(self, params: Params, row: Rows) -> Array:
        d = len(row.y) - 1
        factor = jnp.zeros((d, d)).at[np.tril_indices(d)].set(params.nuisance)
        return jnp.sum((factor @ _residual(params.model, row)) ** 2) / 2 - jnp.sum(jnp.log(jnp.diagonal(factor)))

    def start_nuisance(self, model: Any, rows: Rows) -> Array:
        factor = lower_inverse(cholesky(_residual_covariance(model, rows)))
        return factor[np.tril_indices(len(factor))]

    def descend(self, rows: Rows, start: Params, max_steps: Any) -> Solution:
        def concentrated(params: Params) -> Array:
            return log_determinant(block_sum(_residual_covariance, params.model, rows)) / 2

        end = self.minimize(concentrated, rows, Params(start.model), max_steps)
        return end._replace(model=Params(end.model.model, self.start_nuisance(end.model.model, rows)))

    def check(self, rows: Rows) -> None:
        super().check(rows)
        if (n := np.count_nonzero(rows.weights)) < (least := len(rows.x) + len(rows.y) + len(self.branching)):
            raise DataError(
                f"The joint nested fit estimates the errors' covariance, and needs {least} rows here, not {n}. "
                "Use Nests(..., sequential=True) or method='kl'."
            )

    def likelihood(self, params: Params, rows: Rows, n: int, objective: float) -> tuple[float, int]:
        d = len(rows.y) - 1
        log_det = np.log(params.nuisance[np.equal(*np.tril_indices(d))]).sum()
        jacobian = np.log(rows.y).sum(axis=0) @ np.asarray(rows.weights)
        return float(n * (log_det - d / 2 * np.log(2 * np.pi * np.e) - jacobian)), len(flatten(params))


@dataclass(frozen=True)
class Sequential(NestedLogRatio):
    """Bechtel's two-step estimator. Both steps' equations are stacked, so the sandwich allows for the first."""

    def solve(self, rows: Rows, start: Params | None, max_steps: Any) -> Solution:
        params = Params(self.two_steps(rows, rows.y, start.model.dissimilarity if start and self.held else None))
        status = jnp.where(jnp.all(jnp.abs(params.model.dissimilarity) < 1e8), Status.CONVERGED, Status.FLAT)
        return Solution(params, jnp.zeros(()), status.astype(jnp.int32), jnp.full((), 2, jnp.int32))

    def likelihood(self, params: Params, rows: Rows, n: int, objective: float) -> None:
        return None

    def scores(self, params: Params, rows: Rows) -> Float[Array, "n P"]:
        def step_losses(model: NestedLogitShares, row: Rows) -> Array:
            inside, nests, _ = model.levels(row.x)
            first = sum(losses.aitchison(row.y[np.array(nest)], inside[np.array(nest)]) for nest in self.nests)
            return jnp.stack([first, losses.aitchison(membership(self.nests).astype(float) @ row.y, nests)])

        def score(row: Rows) -> Array:
            slopes = jax.jacrev(step_losses)(params.model, row)
            return flatten((slopes.within[0], slopes.between[1], slopes.dissimilarity[1]))

        return jax.vmap(score, in_axes=-1)(rows)

    def bread(self, params: Params, rows: Rows) -> Float[Array, "P P"]:
        def block(vector: Array, rows: Rows) -> Array:
            return jax.jacfwd(lambda a: rows.weights @ self.scores(unflatten(params, a), rows))(vector)

        return row_sum(block, flatten(params), rows, len(flatten(params)) ** 2)


def _regress(x: Float[Array, "k n"], targets: Float[Array, "d n"], weights: Array) -> Float[Array, "k d"]:
    return cholesky_solve(gram_factor(x, weights), (x * weights) @ targets.T)


def _residual(model: NestedLogitShares, row: Rows) -> Float[Array, " D-1"]:
    gap = jnp.log(row.y) - model(row.x)
    return gap[:-1] - gap[-1]


def _residual_covariance(model: NestedLogitShares, rows: Rows) -> Float[Array, "D-1 D-1"]:
    r = jax.vmap(_residual, in_axes=(None, -1))(model, rows)
    return (r.T * rows.weights) @ r


_covariance_on_host = host_jit(_residual_covariance)
