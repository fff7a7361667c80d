"""Intervals that hold when the instruments of one endogenous column are weak.

If a coefficient's estimate is off by delta, the true residual is u + delta x, for the structural residual u. Its moment
with the fitted instrument is delta, and has the noise of u + delta v, for the first stage's residual v. The interval
holds the estimate and every delta that a t test of that moment accepts. With one instrument this is Anderson and
Rubin's. With more, the fitted instrument has taken up some of v, and the test allows for the mean and variance of that.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.estimation.covariance import Covariance, Errors


class Weakness(NamedTuple):
    """The moment's noise, for each of d equations' u and then for v.

    Attributes:
        moves: How the parameters follow each equation's endogenous coefficient.
        wald: The covariance of those coefficients.
        variance: The covariance of the moment's noise.
        bias: Its mean.
    """

    moves: Float[np.ndarray, "d P"]
    wald: Float[np.ndarray, "d d"]
    variance: Float[np.ndarray, "d+1 d+1"]
    bias: Float[np.ndarray, " d+1"]


@dataclass(frozen=True, eq=False)
class WeakInstruments(Covariance):
    """The errors of an `inner` covariance. A quantity's changes begin with those along the `moves`.

    What the endogenous coefficient gives to a quantity has the inverted interval, the rest has Student's, and the two
    add in squares.
    """

    inner: Covariance
    weakness: Weakness

    def directions(self, jointly: bool = False) -> Float[np.ndarray, "m P"]:
        return np.concatenate([self.weakness.moves, self.inner.directions(jointly)])

    def along(self, jacobian: Float[np.ndarray, "P ..."]) -> Float[np.ndarray, "m ..."]:
        return np.concatenate([np.tensordot(self.weakness.moves, jacobian, 1), self.inner.along(jacobian)])

    def for_many(self, quantities: int) -> Covariance:
        return dataclasses.replace(self, inner=self.inner.for_many(quantities))

    def formed(self) -> Covariance | None:
        return (inner := self.inner.formed()) and dataclasses.replace(self, inner=inner)

    @property
    def strength(self) -> float:
        """About the first stage's F."""
        return float(1 / max(self.weakness.bias[-1] + self.weakness.variance[-1, -1], 1e-300))

    def needs_jacobian(self, average: bool) -> bool:
        return self.inner.needs_jacobian(average)

    def errors(self, changes: Float[np.ndarray, "m ..."]) -> Errors:
        return self.inner.errors(changes[len(self.weakness.moves) :])

    def root(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "R Q"]:
        return self.inner.root(changes[len(self.weakness.moves) :])

    @np.errstate(invalid="ignore", divide="ignore")
    def reach(self, changes: np.ndarray, std_error: np.ndarray, critical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, wald, variance, bias = self.weakness
        slopes = np.moveaxis(changes[: len(wald)] / np.where(std_error > 0, std_error, np.inf), 0, -1)
        explained = np.vecdot(slopes @ wald, slopes)
        # (gain delta - mean)^2 <= t^2 variance(delta) is a delta^2 - 2 b delta + c <= 0.
        gain, mean, t2 = 1 - bias[-1], slopes @ bias[:-1], critical**2
        a = np.maximum(gain, 0) ** 2 - t2 * variance[-1, -1]
        b = gain * mean + t2 * (slopes @ variance[:-1, -1])
        c = mean**2 - t2 * np.vecdot(slopes @ variance[:-1, :-1], slopes)
        width, rest = np.sqrt(np.maximum(b**2 - a * c, 0)), critical * np.sqrt(np.maximum(1 - explained, 0))
        unbounded = np.where(explained > 1e-20, np.inf, 0)
        below, above = (np.where(a > 0, np.maximum(width + sign * b, 0) / a, unbounded) for sign in (1, -1))
        return std_error * np.hypot(below, rest), std_error * np.hypot(above, rest)

    def statistic(self, estimate: np.ndarray, changes: np.ndarray, std_error: np.ndarray) -> np.ndarray:
        """The critical value at which the interval reaches 0, so that a test agrees with the interval."""
        low, high = np.zeros_like(estimate), np.full_like(estimate, np.pi / 2)
        for _ in range(52):
            below, above = self.reach(changes, std_error, np.tan(middle := (low + high) / 2))
            short = np.where(estimate > 0, below, above) < np.abs(estimate)
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        return np.where(np.isnan(std_error), np.nan, np.sign(estimate) * np.tan(low))
