"""Least squares on a scalar response or on log-ratios (Dargel and Thomas-Agnan's (7) and (8); Fry and Chong)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.errors import DataError
from jaxcoda.losses import functions
from jaxcoda.losses.base import DRAWS, MIXED_NOISE, Fitted, Loss, NewRows, simulated
from jaxcoda.losses.expansion import Cells, Expansion
from jaxcoda.models import Constant, Dense, Eta, membership
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, centered, namespace, softmax


@dataclass(frozen=True)
class LeastSquares(Loss):
    """The squared error of a scalar response."""

    name = "least squares"
    fused: ClassVar[bool] = True
    bounded: ClassVar[bool] = False
    quadratic: ClassVar[bool] = True
    correction = None
    classical: ClassVar[bool] = True

    def residuals(self, rows: Rows, fitted: Values) -> Values:
        """What is squared. At a fit of 0, it is what is regressed on the design."""
        return rows.y - fitted

    def coordinates(self, fit: Fitted) -> Float[np.ndarray, "d n"]:
        """On the host: the residuals in coordinates whose covariance has full rank."""
        return self.residuals(fit.rows, fit.fitted)

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        return jnp.sum((row.y - fitted) ** 2)

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        residuals = jnp.where(rows.weights > 0, self.residuals(rows, logits), 0)
        diagonal = jnp.broadcast_to(2 * rows.cell_weights, residuals.shape)
        return jnp.sum(residuals**2 @ rows.weights), Expansion(-diagonal * residuals, diagonal)

    def information(self, fit: Fitted) -> np.ndarray:
        return np.isfinite(fit.fitted) * 1.0

    def noise_power(self, fit: Fitted) -> float:
        return MIXED_NOISE

    def likelihood(self, fit: Fitted) -> tuple[float, int] | None:
        """That of normal errors, at their maximum-likelihood covariance."""
        if fit.rows.available is not None:
            return None
        residuals = self.coordinates(fit)
        (d, n), (sign, log_det) = residuals.shape, np.linalg.slogdet((residuals * fit.rows.weights) @ residuals.T)
        if n - fit.columns < d or sign <= 0:  # the residuals span too few dimensions, and the density is unbounded
            return None
        return n * (self.log_jacobian(fit.rows) - (d * np.log(2 * np.pi * np.e) + log_det) / 2), d * (d + 1) // 2

    def log_jacobian(self, rows: Rows) -> float:
        """On the host: the mean log Jacobian of the map to `coordinates`. Weights count as precisions, as in R."""
        return float(np.mean(np.log(rows.weights * len(rows.weights))) / 2)


@dataclass(frozen=True)
class LogRatio(LeastSquares, keeps_shortcuts=True):
    """Least squares in Aitchison's geometry, over each row's parts on offer.

    Attributes:
        total: Also regress the log of the row's total on the covariates, jointly with the log-ratios (Fry and
            Chong, section 2). The fit then has `predict_amounts`, and `tidy()` lists the total's coefficients.
    """

    total: bool = False
    name = "logratio"
    needs_positive: ClassVar[bool] = True

    @property
    def reads_totals(self) -> bool:
        return self.total

    @property
    def models_total(self) -> bool:
        return self.total

    def dispersion(self, rows: Rows) -> Dense | Constant | None:
        return Dense(np.zeros((rows.x.shape[-2], 1))) if self.total else None

    def start_dispersion(self, rows: Rows, fitted: Cells) -> Array:
        return jnp.log(rows.totals)[None]

    def check(self, rows: Rows) -> None:
        if self.total and rows.levels is not None:
            raise DataError("LogRatio(total=True) takes no absorbed effects. Fit the log total as a scalar response.")
        if self.total and np.ptp(np.log(rows.totals[rows.weights > 0])) < 1e-3:
            raise DataError(
                "Every row has the same total, so there is none to model. Give amounts, or drop total=True."
            )

    def residuals(self, rows: Rows, fitted: Values) -> Values:
        xp = namespace(rows.y, fitted)
        y = rows.y if rows.available is None else xp.where(rows.available, rows.y, 1)
        return centered(xp.log(y) - fitted, rows.available)

    def coordinates(self, fit: Fitted) -> np.ndarray:
        residuals = self.residuals(fit.rows, fit.fitted)
        return np.concatenate(
            [residuals[:-1] - residuals[-1], *([np.log(fit.rows.totals) - fit.dispersion] if self.total else [])]
        )

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        loss = functions.aitchison(row.y, fitted)
        return loss + (jnp.log(row.totals) - dispersion[0]) ** 2 if self.total else loss

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        value, expansion = super().expand(rows, logits, dispersion)
        offered = rows.available
        even = (
            jnp.full_like(logits, 1 / len(logits)) if offered is None else softmax(jnp.zeros_like(logits), offered)[1]
        )
        expansion = expansion._replace(left=expansion.diagonal / 2, right=even)
        if not self.total:
            return value, expansion
        gap, corner = jnp.log(rows.totals) - dispersion, 2 * rows.weights[None]
        return value + jnp.sum(gap**2 @ rows.weights), expansion._replace(dispersion=-corner * gap, corner=corner)

    def reported(self, objective: Array, rows: Rows, fitted: Cells) -> Array:
        """The Aitchison distance alone, so that it stays comparable whatever else is fitted with it."""
        return jnp.sum(self.residuals(rows, fitted) ** 2 @ rows.weights)

    def log_jacobian(self, rows: Rows) -> float:
        return float(-(np.log(rows.y).sum(axis=0) + (np.log(rows.totals) if self.total else 0)) @ rows.weights)

    def quantiles(self, fit: Fitted, new: NewRows, tails: np.ndarray) -> np.ndarray:
        """Student noise on the log-ratios, whose degrees of freedom allow for the estimated covariance."""
        residuals, weights, n = self.residuals(fit.rows, fit.fitted), fit.rows.weights, len(fit.rows.weights)
        df, offered = max(n - fit.columns, 1), np.isfinite(fit.fitted) @ weights
        root: Values = np.linalg.qr((residuals * np.sqrt(weights / offered[:, None] * n / df)).T, mode="r")

        rng = np.random.default_rng(0)
        noise = root.T @ rng.normal(size=(len(root), DRAWS // 2)) / np.sqrt(rng.chisquare(df, DRAWS // 2) / df)
        odds = softmax(np.hstack([noise, -noise]))[1] + 1e-150

        def draw(rows: slice) -> np.ndarray:
            return odds[:, None] / (new.shares[:, rows].T @ odds)

        return np.minimum(new.shares * simulated(draw, new.shares.shape, tails), 1)


@dataclass(frozen=True)
class Gaussian(LogRatio, keeps_shortcuts=True):
    """Maximum likelihood with normal errors in alr coordinates, which under a nonlinear link is not least squares.

    Its own parameters are the triangle L of the inverse covariance L' L.
    """

    fused: ClassVar[bool] = False
    quadratic: ClassVar[bool] = False

    def dispersion(self, rows: Rows) -> Constant:
        return Constant(np.zeros(len(rows.y) * (len(rows.y) - 1) // 2))

    def check(self, rows: Rows) -> None:
        _check_complete(rows)
        if (n := np.count_nonzero(rows.weights)) <= (least := len(rows.x) + len(rows.y)):
            raise DataError(
                f"The joint nested fit estimates the errors' covariance, and needs over {least} rows here, not {n}. "
                "Use Nests(..., sequential=True) or method='kl'."
            )

    def covariance(self, rows: Rows, fitted: Cells) -> Float[Array, "d d"]:
        """These rows' part of the residual covariance. The solver minimizes half its log determinant."""
        gaps = jnp.log(rows.y) - fitted
        return ((gaps[:-1] - gaps[-1]) * rows.weights) @ (gaps[:-1] - gaps[-1]).T

    def row_loss(self, row: Rows, fitted: Array, dispersion: Any) -> Array:
        d, gaps = len(row.y) - 1, jnp.log(row.y) - fitted
        i, j = np.tril_indices(d)
        whitened = jax.ops.segment_sum(dispersion * (gaps[j] - gaps[-1]), i, d)  # L times the residual log-ratios
        return jnp.sum(whitened**2) / 2 - jnp.sum(jnp.log(jnp.where(i == j, dispersion, 1)))

    def likelihood(self, fit: Fitted) -> tuple[float, int] | None:
        found = super().likelihood(fit)
        return found and (found[0], 0)


@dataclass(frozen=True)
class TwoStep(LogRatio):
    """Bechtel's least squares within nests and then between them. Its sandwich stacks both steps' equations."""

    quadratic: ClassVar[bool] = False
    classical: ClassVar[bool] = False

    def check(self, rows: Rows) -> None:
        _check_complete(rows)
        if rows.by_part is not None:
            raise DataError("The sequential estimator takes no by-part terms. Leave out sequential=True.")

    def pull_back(self, link: Any, eta: Eta, rows: Rows, slopes: Cells) -> Eta:
        residuals = -slopes / (2 * jnp.where(rows.weights > 0, rows.weights, 1))
        y = jnp.exp(link(eta, None) + residuals)

        def steps(eta: Eta) -> Array:
            inside, nests, _ = link.levels(eta, None)
            first = sum(functions.aitchison(y[np.array(nest)].T, inside[np.array(nest)].T) for nest in link.nests)
            return jnp.stack([first, functions.aitchison((membership(link.nests) @ y).T, nests.T)]) @ rows.weights

        both = jax.jacrev(steps)(eta)
        return Eta(both.logits[0], between=both.between[1], dissimilarity=both.dissimilarity[1])

    def likelihood(self, fit: Fitted) -> None:
        return None


def _check_complete(rows: Rows) -> None:
    if rows.available is not None:
        raise DataError("A nested 'logratio' fit needs every part in every row, and takes no `available`. Use 'kl'.")
