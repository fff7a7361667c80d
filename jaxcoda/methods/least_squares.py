"""Least squares on log-ratios, or on a scalar response (Dargel and Thomas-Agnan's models (7) and (8))."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda import losses
from jaxcoda.errors import DataError
from jaxcoda.methods.base import Method, Params, Sampler
from jaxcoda.models import Linear, LogitShares
from jaxcoda.optim.curvature import Derivatives
from jaxcoda.optim.linear import cholesky_solve, gram_factor
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.newton import Status
from jaxcoda.optim.rows import Rows, flatten


@dataclass(frozen=True)
class LeastSquares(Method):
    """A linear model of some `coordinates` of the response, with loss r' M r for a residual r and a `metric` M.

    The whitened design is the Q of a QR factorization, so the coefficients are Q' times the coordinates. The small
    solve below is then by the identity; it allows for weights that differ from those the design was whitened with.
    """

    default_vcov: ClassVar[str] = "classical"
    allows_available: ClassVar[bool] = False
    least_squares: ClassVar[bool] = True

    @abc.abstractmethod
    def coordinates(self, rows: Rows) -> Float[Array, "d n"]:
        """What is regressed on the design. NumPy rows give a NumPy result."""

    @abc.abstractmethod
    def pack(self, coef: Float[Array, "k d"]) -> Params: ...

    def metric(self, d: int) -> np.ndarray:
        return np.eye(d)

    def residuals(self, params: Params, rows: Rows) -> Float[Array, "d n"]:
        return self.coordinates(rows) - params.model.coef.T @ rows.x

    def start(self, rows: Rows) -> Params:
        return self.pack(jnp.zeros((len(rows.x), len(self.coordinates(rows)))))

    def derivatives(self, params: Params, rows: Rows) -> Derivatives:
        r, weighted = self.residuals(params, rows), rows.x * rows.weights
        metric = self.metric(len(r))
        value = jnp.sum((metric @ r) * r * rows.weights)
        return Derivatives(value, (-2 * weighted @ r.T @ metric).ravel(), 2 * jnp.kron(weighted @ rows.x.T, metric))

    def solve(self, rows: Rows, start: Params | None, max_steps: Any) -> Solution:
        weighted, target = rows.x * rows.weights, self.coordinates(rows)
        factor = gram_factor(rows.x, rows.weights)
        params = self.pack(cholesky_solve(factor, weighted @ target.T))
        status = jnp.where(jnp.min(jnp.diagonal(factor)) > 1e-6, Status.CONVERGED, Status.FLAT)
        return Solution(params, self.derivatives(params, rows).value, status.astype(jnp.int32), jnp.ones((), jnp.int32))

    def residual_covariance(self, params: Params, rows: Rows) -> np.ndarray:
        """On the host: the maximum-likelihood covariance of the coordinates."""
        r = self.residuals(params, rows)
        return np.asarray((r * rows.weights) @ r.T)

    def classical_meat(self, params: Params, rows: Rows, bread: np.ndarray, n: int, k: int) -> np.ndarray:
        covariance = self.residual_covariance(params, rows) * n / (n - k)
        metric = self.metric(len(covariance))
        return 4 * np.kron((rows.x * rows.weights) @ rows.x.T, metric @ covariance @ metric)

    def likelihood(self, params: Params, rows: Rows, n: int, objective: float) -> tuple[float, int] | None:
        covariance = self.residual_covariance(params, rows)
        d = len(covariance)
        sign, log_det = np.linalg.slogdet(covariance)
        if n - len(rows.x) < d or sign <= 0:  # the residuals span too few dimensions, and the density is unbounded
            return None
        llf = -n / 2 * (d * np.log(2 * np.pi * np.e) + log_det)
        return llf + n * self.log_jacobian(rows), len(flatten(params)) + d * (d + 1) // 2

    def log_jacobian(self, rows: Rows) -> float:
        """On the host: the mean log Jacobian of the map from the response to its coordinates."""
        return 0.0


@dataclass(frozen=True)
class Scalar(LeastSquares):
    name = "least squares"

    def coordinates(self, rows: Rows) -> Array:
        return rows.y

    def pack(self, coef: Array) -> Params:
        return Params(Linear(coef))

    def log_jacobian(self, rows: Rows) -> float:
        """Weights count as precisions, as in R's `lm`."""
        w = rows.weights[rows.weights > 0]
        return float(np.mean(np.log(w * len(w))) / 2)

    def row_loss(self, params: Params, row: Rows) -> Array:
        return jnp.sum((row.y - params.model(row.x)) ** 2)


@dataclass(frozen=True)
class LogRatio(LeastSquares):
    """Least squares in Aitchison's geometry.

    Attributes:
        total: Also regress the log of the row's total on the covariates, jointly with the log-ratios (Fry and
            Chong, section 2). The fit then has `predict_amounts`, and `tidy()` lists the total's coefficients.
    """

    total: bool = False
    name = "logratio"
    needs_positive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "allows_nests", not self.total)

    @property
    def models_total(self) -> bool:
        return self.total

    def check(self, rows: Rows) -> None:
        if self.total and np.ptp(rows.extra[0, rows.weights > 0]) < 1e-3:
            raise DataError(
                "Every row has the same total, so there is none to model. Give amounts, or drop total=True."
            )

    def arrange(self, rows: Rows, log_totals: Any) -> Rows:
        return rows.replace(extra=log_totals[..., None, :]) if self.total else rows

    def coordinates(self, rows: Rows) -> Array:
        xp: Any = np if isinstance(rows.y, np.ndarray) else jnp
        logs = xp.log(rows.y)
        return xp.concatenate([logs[:-1] - logs[-1], *([rows.extra] if self.total else [])])

    def metric(self, d: int) -> np.ndarray:
        ratios = np.arange(d) < d - self.total
        return np.eye(d) - np.outer(ratios, ratios) / (ratios.sum() + 1)

    def pack(self, coef: Array) -> Params:
        return Params(LogitShares(coef[:, :-1]), coef[:, -1]) if self.total else Params(LogitShares(coef))

    def residuals(self, params: Params, rows: Rows) -> Array:
        xp: Any = np if isinstance(params.model.coef, np.ndarray) else jnp
        coef = xp.column_stack([params.model.coef, params.nuisance]) if self.total else params.model.coef
        return self.coordinates(rows) - coef.T @ rows.x

    def row_loss(self, params: Params, row: Rows) -> Array:
        loss = losses.aitchison(row.y, params.model(row.x))
        return loss + (row.extra[0] - params.nuisance @ row.x) ** 2 if self.total else loss

    def derivatives(self, params: Params, rows: Rows) -> Derivatives:
        value, gradient, hessian = super().derivatives(params, rows)
        order = self._order(params)
        return Derivatives(value, gradient[order], hessian[order][:, order])

    def reported(self, solution: Solution, rows: Rows) -> Array:
        """The Aitchison distance alone, so that it stays comparable with a fit that leaves the total out."""
        return solution.objective - (self.residuals(solution.model, rows)[-1] ** 2 @ rows.weights if self.total else 0)

    def classical_meat(self, params: Params, rows: Rows, bread: np.ndarray, n: int, k: int) -> np.ndarray:
        order = self._order(params)
        return super().classical_meat(params, rows, bread, n, k)[order][:, order]

    def restore(self, params: Params, maps: Sequence[np.ndarray]) -> Params:
        return super().restore(params, maps)._replace(nuisance=params.nuisance @ maps[0].T if self.total else None)

    def log_jacobian(self, rows: Rows) -> float:
        return float(-(np.log(rows.y).sum(axis=0) + (rows.extra[0] if self.total else 0)) @ rows.weights)

    def sampler(self, params: Params, rows: Rows, n: int, k: int) -> Sampler:
        d = len(rows.y) - 1
        return LogisticNormalSampler(self.residual_covariance(params, rows)[:d, :d] * n / (n - k), n - k)

    def _order(self, params: Params) -> Any:
        """Where each of `flatten(params)` lies among the coefficients of the coordinates: the total's come last."""
        if not self.total:
            return slice(None)
        positions = np.arange(len(flatten(params))).reshape(len(params.nuisance), -1)
        return np.concatenate([positions[:, :-1].ravel(), positions[:, -1]])


@dataclass(frozen=True)
class LogisticNormalSampler(Sampler):
    """Adds Student noise to the alr coordinates; the degrees of freedom allow for the estimated covariance."""

    covariance: np.ndarray
    df: int

    def __call__(self, rng: np.random.Generator, log_shares: np.ndarray, log_precision: Any) -> np.ndarray:
        size = (len(log_shares), 1)
        noise = rng.multivariate_normal(np.zeros(len(self.covariance)), self.covariance, size, check_valid="ignore")
        noise /= np.sqrt(rng.chisquare(self.df, (*size, 1)) / self.df)
        logs = log_shares + np.pad(noise, ((0, 0), (0, 0), (0, 1)))
        return np.exp(logs - np.logaddexp.reduce(logs, -1, keepdims=True))
