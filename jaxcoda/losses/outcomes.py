"""Likelihoods of one number for each row under their canonical links: an event, or a count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.losses.base import MIXED_NOISE, Fitted, Loss
from jaxcoda.losses.expansion import Cells, Expansion
from jaxcoda.models import Model, level_sums
from jaxcoda.models.links import Log, Logit
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace

Total = Callable[[Values], Values]
"""Sums a value of each row over all the rows, or within groups."""


@dataclass(frozen=True)
class Outcome(Loss):
    """The loss b(eta) - y eta, whose gradient is the mean less y and whose curvature is the variance."""

    link: ClassVar[Log]
    measure: ClassVar[str]
    """What exp(eta) is, and so what a coefficient's exponential is a ratio of."""
    largest: ClassVar[float] = np.inf
    """The largest response. The least is 0."""
    ranking: ClassVar[str] = ""
    """The name of its measure of how well eta ranks the rows, if it has one."""

    fused: ClassVar[bool] = True
    bounded: ClassVar[bool] = False
    classical: ClassVar[bool] = True

    def cell(self, y: Values, eta: Values) -> Values:
        raise NotImplementedError

    def saturated(self, y: Values) -> Values:
        """The least that `cell` can be."""
        raise NotImplementedError

    def constant(self, rows: Rows, total: Total) -> Values:
        """About the one eta that best fits the rows of each total, beside any offset."""
        raise NotImplementedError

    def row_loss(self, row: Rows, fitted: Array, dispersion: None) -> Array:  # type: ignore[override]
        return self.cell(row.y, fitted)[0]

    def residuals(self, y: Values, eta: Values) -> Values:
        return y - self.link.mean(eta)

    def expand(self, rows: Rows, logits: Cells, dispersion: None) -> tuple[Array, Expansion]:
        w = rows.weights
        eta = jnp.where(w > 0, logits + offset(rows), 0)
        return self.cell(rows.y, eta)[0] @ w, Expansion(-w * self.residuals(rows.y, eta), w * self.link.slope(eta))

    def coupling(self, rows: Rows, fitted: Values) -> Float[Values, "k k"] | float:
        """What the Hessian in the design's coefficients lacks of the sum of the rows' own curvatures."""
        return 0.0

    def start(self, model: Model, rows: Rows) -> Model:
        """The mean, or each level's as if it had one more average row. An effect that is at its limit stays there."""
        dense = model.dense.replace(coef=(rows.x @ rows.weights)[:, None] * self.constant(rows, jnp.sum))
        if model.absorbed is None:
            return model.replace(dense=dense)
        effects = list(model.absorbed.effects)
        f = max(range(len(effects)), key=lambda f: len(effects[f]))
        own = self.constant(rows, lambda a: level_sums(a[None], rows.levels[f], len(effects[f])) + jnp.mean(a))
        effects[f] = jnp.where(effects[f] == 0, own, effects[f])
        return model.replace(absorbed=model.absorbed.replace(effects=tuple(effects)))

    def reported(self, objective: Array, rows: Rows, fitted: Cells) -> Array:
        """Half the deviance."""
        return objective - self.saturated(rows.y[0]) @ rows.weights

    def deviance(self, y: Values, eta: Values) -> Values:
        return 2 * (self.cell(y, eta) - self.saturated(y))

    def expected(self, fit: Fitted) -> Float[np.ndarray, "1 n"]:
        """On the host: how many events each row was expected to have."""
        return self.link.mean(fit.fitted)

    def information(self, fit: Fitted) -> Float[np.ndarray, "1 n"]:
        return self.link.slope(fit.fitted)

    def noise_power(self, fit: Fitted) -> float:
        """It falls to 1/2 as the noise nears that of an event, which is the most that a fraction can have."""
        return MIXED_NOISE - 0.25 * min(self.overdispersion(fit), 1)

    def overdispersion(self, fit: Fitted) -> float:
        """On the host: the squared residuals over the variances that the distribution would give."""
        squares, w = (fit.rows.y - self.expected(fit))[0] ** 2, fit.rows.weights
        return float(squares @ w / (self.information(fit)[0] @ w + 1e-300))

    def assumes_distribution(self, y: Float[np.ndarray, "1 n"]) -> bool:
        """A fraction or an amount is fitted by the same equations, and has no likelihood."""
        return bool((y == np.round(y)).all())

    def likelihood(self, fit: Fitted) -> tuple[float, int] | None:
        return (-fit.objective, 0) if self.assumes_distribution(fit.rows.y) else None


@dataclass(frozen=True)
class Logistic(Outcome):
    """Logistic regression of an event, or of a fraction."""

    name = "logistic"
    link = Logit()
    measure = "odds"
    largest = 1.0
    ranking = "AUC"
    correction = "pairwise"

    def cell(self, y: Values, eta: Values) -> Values:
        xp = namespace(y, eta)
        return xp.log1p(xp.exp(xp.where(eta > 0, -eta, eta))) + eta * ((eta > 0) - y)

    def residuals(self, y: Values, eta: Values) -> Values:
        """In this form a risk that rounds to 1 still has a gradient, which is how separation shows."""
        risk, rest = self.link.chances(eta)
        return y * rest - (1 - y) * risk

    def saturated(self, y: Values) -> Values:
        return -_y_log_y(y) - _y_log_y(1 - y)

    def constant(self, rows: Rows, total: Total) -> Values:
        w, y = rows.weights, rows.y[0]
        return namespace(w).log(total(w * y) / total(w * (1 - y))) - total(w * offset(rows)) / total(w)


@dataclass(frozen=True)
class Poisson(Outcome):
    """Poisson regression of a count, or of any amount that is not negative."""

    name = "poisson"
    fits_amounts = True
    link = Log()
    measure = "rate"
    correction = None

    def cell(self, y: Values, eta: Values) -> Values:
        return self.link.mean(eta) - y * eta

    def saturated(self, y: Values) -> Values:
        return y - _y_log_y(y)

    def constant(self, rows: Rows, total: Total) -> Values:
        xp = namespace(rows.weights)
        return xp.log(total(rows.weights * rows.y[0]) / total(rows.weights * xp.exp(offset(rows))))

    def noise_power(self, fit: Fitted) -> float:
        """It falls to 1/2 as the noise nears Poisson's, which is about the least that a count can have."""
        return MIXED_NOISE - 0.25 * self.assumes_distribution(fit.rows.y) / max(self.overdispersion(fit), 1)

    def likelihood(self, fit: Fitted) -> tuple[float, int] | None:
        from scipy.special import gammaln  # here, because it takes a tenth of a second to import

        if not self.assumes_distribution(y := fit.rows.y[0]):
            return None
        return -fit.objective - len(y) * (self.saturated(y) + gammaln(y + 1)) @ fit.rows.weights, 0


def offset(rows: Rows) -> Values:
    return 0.0 if rows.offset is None else rows.offset


def _y_log_y(y: Values) -> Values:
    xp = namespace(y)
    return y * xp.log(xp.where(y > 0, y, 1))
