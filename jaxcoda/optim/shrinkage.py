"""A penalty as the solvers hold it: a weight for each column, entries held at zero, and sums held at zero.

Coefficients have shape (..., D, K): parts by columns. Leading axes are independent problems, such as folds.
"""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcoda.penalties import magnitude, shrink
from jaxcoda.runtime.parameters import Record
from jaxcoda.special import Values

Coef = Float[Array, "... D K"]
Multipliers = Float[Array, "... D m"]


class Shrinkage(Record):
    """sum over columns of l1 |b| + l2 / 2 b^2, subject to `b @ sums.T = 0` and to b = 0 wherever it is not `open`.

    Attributes:
        l1: Each column's lasso weight. An intercept has 0.
        l2: Each column's ridge weight.
        open: The entries that may differ from zero.
        sums: For each constraint, ones on the columns whose coefficients sum to zero. It may have no rows.
        shifts: The columns to whose coefficients any constant may be added at no change in the loss, or `None`.
        tied: The numbers of the columns in any sum, if they are known and few. It only saves time.
        grouped: Whether |b| is the Euclidean norm across parts.
    """

    l1: Float[Values, "... 1 K"]
    l2: Float[Values, "... 1 K"]
    open: Bool[Values, "... D K"]
    sums: Float[Values, "m K"]
    shifts: Bool[Values, " K"] | None = None
    tied: Int[Values, " c"] | None = None
    grouped: bool = eqx.field(default=False, static=True)

    def scaled(self, strength: Values) -> Self:
        """The penalty times `strength`."""
        shifts = None if self.shifts is None else self.shifts & (strength > 0)
        return self.replace(l1=strength * self.l1, l2=strength * self.l2, shifts=shifts)

    def take(self, columns: Int[Array, " c"]) -> Self:
        """The penalty on some of the columns."""
        return jax.tree.map(lambda leaf: leaf[..., columns], self.replace(tied=None))

    def size(self, b: Coef) -> Array:
        return magnitude(b, self.grouped, -2)

    def value(self, b: Coef) -> Float[Array, "..."]:
        return jnp.sum(self.l1 * self.size(b), (-2, -1)) + jnp.sum(self.l2 / 2 * b * b, (-2, -1))

    def scores(self, gradient: Coef, multipliers: Multipliers) -> Coef:
        """The gradient of the Lagrangian of the sums."""
        return gradient + multipliers @ self.sums if len(self.sums) else gradient

    def residual(self, b: Coef, scores: Coef) -> Coef:
        """The KKT residual: the size of each entry of the shortest subgradient at `b`."""
        scores, size = jnp.where(self.open, scores, 0), self.size(b)
        moving = scores + (self.l2 + self.l1 / jnp.where(size > 0, size, 1)) * b
        force = self.size(scores)
        resting = scores * jnp.maximum(1 - self.l1 / jnp.where(force > 0, force, 1), 0)
        return jnp.abs(jnp.where(size > 0, moving, resting))

    def imbalance(self, b: Coef) -> Float[Array, "..."]:
        """The largest of the sums that should be zero, relative to the coefficients that it adds up."""
        total = jnp.abs(b) @ self.sums.T
        return jnp.max(jnp.abs(b @ self.sums.T) / jnp.where(total > 0, total, 1), (-2, -1), initial=0)

    def prox(self, v: Coef, t: Coef, multipliers: Multipliers) -> tuple[Coef, Multipliers]:
        """Minimize sum (b - v)^2 / (2 t) + `value(b)` under the constraints, from a guess at their multipliers.

        The multipliers take Newton steps, whose slope counts the non-zero entries. A step that overshoots is damped
        toward the gradient step, which always converges.
        """
        if not len(self.sums):
            return self._shrink(v, t), multipliers
        if self.tied is not None:
            b, multipliers = self.take(self.tied).prox(v[..., self.tied], t[..., self.tied], multipliers)
            return self._shrink(v, t).at[..., self.tied].set(b), multipliers
        sums, eps = self.sums, jnp.finfo(v.dtype).eps
        overlap, slopes = jnp.max(sums * jnp.sum(sums, 0), 1), t / (1 + t * self.l2)
        steepest = slopes @ sums.T * overlap
        count = jnp.maximum(jnp.sum(sums, 1), 1)
        noise = 16 * eps * (jnp.abs(v) + t * (self.l1 + jnp.abs(multipliers @ sums)))

        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            b, multipliers, excess, damping, rounds = state
            slope = jnp.maximum(jnp.where(b != 0, slopes, 0) @ sums.T * overlap, steepest / count)
            multipliers += excess / jnp.where(steepest > 0, jnp.minimum(damping * slope, steepest), 1)
            b = self._shrink(v - t * (multipliers @ sums), t)
            # A step that ends on a kink leaves rounding error where there should be a zero.
            b = jnp.where((self.size(b) <= 64 * self.size(noise)) & (self.l1 > 0), 0, b)
            new = b @ sums.T
            return b, multipliers, new, jnp.where(new * excess < -(excess**2) / 2, 2 * damping, damping), rounds + 1

        def unbalanced(state: tuple[Array, ...]) -> Array:
            b, _, excess, _, rounds = state
            return (rounds == 0) | ((rounds < 60) & jnp.any(jnp.abs(excess) > jnp.where(b != 0, noise, 0) @ sums.T))

        zero = jnp.zeros_like(multipliers)
        start: tuple[Array, ...] = (v, multipliers, zero, zero + 1, jnp.array(0))
        b, multipliers, *_ = jax.lax.while_loop(unbalanced, improve, start)
        return b, multipliers

    def centered(self, b: Coef) -> Coef:
        """Add to each column the constant that lowers the penalty most, at no change in the loss.

        Gradient steps would crawl along this direction, since the loss has no curvature in it.
        """
        if self.shifts is None:
            return b
        D, mean = b.shape[-2], jnp.mean(b, -2, keepdims=True)
        if self.grouped:
            return b - jnp.where(self.shifts, mean, 0)
        # The slope of the penalty in the constant, just left and right of each kink, brackets the best constant.
        ridge = self.l2 * D * (b - mean)
        left, right = (ridge + self.l1 * _balance(b, below) for below in (jnp.less, jnp.less_equal))
        one = jnp.max(jnp.where(left <= 0, b, -jnp.inf), -2, keepdims=True)
        two = jnp.min(jnp.where(right >= 0, b, jnp.inf), -2, keepdims=True)
        low, high = jnp.minimum(one, two), jnp.maximum(one, two)
        tilt = self.l1 * jnp.mean(jnp.where(b <= low, 1.0, -1.0), -2, keepdims=True)
        best = jnp.clip(jnp.where(self.l2 > 0, mean - tilt / jnp.where(self.l2 > 0, self.l2, 1), 0), low, high)
        # Only the mean is linear in the coefficients, and so keeps their sums at zero.
        return b - jnp.where(self.shifts & ((self.l1 == 0) | ~jnp.any(self.sums > 0, 0)), best, 0)

    def _shrink(self, v: Coef, t: Coef) -> Coef:
        return shrink(jnp.where(self.open, v, 0), t, self.l1, self.l2, self.grouped, -2)


def _balance(b: Coef, below: Callable[[Array, Array], Array]) -> Coef:
    """For each entry, how many of its column are `below` it, less how many are not."""
    if b.shape[-2] > 16:
        return jnp.sum(jnp.where(below(b[..., None, :], b[..., None, :, :]), 1.0, -1.0), -3)
    return sum(jnp.where(below(b[..., d, None, :], b), 1.0, -1.0) for d in range(b.shape[-2]))  # type: ignore[return-value]
