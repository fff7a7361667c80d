"""Ridge, lasso and elastic-net penalties. A penalty knows nothing of the loss that it is added to."""

import math
import numbers
from collections.abc import Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.errors import DataError
from jaxcoda.special import Values


class ElasticNet(eqx.Module):
    """strength x [(1 - l1_ratio) / 2 x sum b^2 + l1_ratio x sum |b|], added to the mean row loss as in glmnet.

    Attributes:
        strength: The weight of the penalty: the paper's lambda.
        l1_ratio: The lasso's part in it, from 0 (ridge) to 1 (lasso): the paper's alpha.
        grouped: Take the Euclidean norm of each covariate's coefficients across parts in place of sum |b|, so that a
            covariate is kept for all parts or for none.
        reference: A response part whose coefficients are held at zero. By default every part has its own.

    >>> print(ElasticNet(2.0, 0.5)(jnp.array([[3.0, -4.0]])), Lasso(2.0, grouped=True)(jnp.array([[3.0, -4.0]])))
    19.5 10.0
    """

    strength: Values
    l1_ratio: Values
    grouped: bool = eqx.field(static=True)
    reference: Hashable = eqx.field(static=True)

    def __init__(self, strength: Values, l1_ratio: Values, grouped: bool = False, reference: Hashable = None) -> None:
        self.strength = _checked(strength, math.inf, "`strength` must be a finite number of at least 0")
        self.l1_ratio = _checked(l1_ratio, 1, "`l1_ratio` must be a number from 0 (ridge) to 1 (lasso)")
        if not isinstance(grouped, bool | np.bool_):
            raise DataError(f"`grouped` is True or False, not {grouped!r}.")
        self.grouped, self.reference = bool(grouped), reference

    def __repr__(self) -> str:
        given = [self.strength] if isinstance(self, Lasso | Ridge) else [self.strength, self.l1_ratio]
        shown = [f"{value:g}" if isinstance(value, float) else str(value) for value in given]
        shown += ["grouped=True"] * self.grouped + [f"reference={self.reference!r}"] * (self.reference is not None)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __call__(self, coef: Float[Array, "... D"]) -> Float[Array, ""]:
        """The penalty on coefficients whose last axis is the parts."""
        ridge, lasso = jnp.sum(coef**2) / 2, jnp.sum(magnitude(coef, self.grouped))
        return self.strength * ((1 - self.l1_ratio) * ridge + self.l1_ratio * lasso)

    def prox(self, coef: Float[Array, "... D"], step: Values) -> Float[Array, "... D"]:
        """The b that minimizes |b - coef|^2 / (2 step) + penalty(b). Its zeros are exact.

        >>> print(Lasso(1.0).prox(jnp.array([3.0, 0.5, -2.0]), 1.0))
        [ 2.  0. -1.]
        """
        return shrink(coef, step, self.strength * self.l1_ratio, self.strength * (1 - self.l1_ratio), self.grouped)


class Lasso(ElasticNet):
    """strength x sum |b|: `ElasticNet` with `l1_ratio=1`."""

    def __init__(self, strength: Values, grouped: bool = False, reference: Hashable = None) -> None:
        super().__init__(strength, 1.0, grouped, reference)


class Ridge(ElasticNet):
    """strength / 2 x sum b^2: `ElasticNet` with `l1_ratio=0`. Grouping does not change it."""

    def __init__(self, strength: Values, grouped: bool = False, reference: Hashable = None) -> None:
        super().__init__(strength, 0.0, grouped, reference)


def named_penalty(strength: float, l1_ratio: float, grouped: bool, reference: Hashable) -> ElasticNet:
    """The penalty under its own name: `Lasso` or `Ridge` at the ends of the range of `l1_ratio`."""
    if l1_ratio in (0, 1):
        return (Lasso if l1_ratio else Ridge)(strength, grouped, reference)
    return ElasticNet(strength, l1_ratio, grouped, reference)


def magnitude(coef: Array, grouped: bool, axis: int = -1) -> Array:
    """|b| entry by entry, or the Euclidean norm along `axis`, with a finite derivative at 0."""
    if not grouped:
        return jnp.abs(coef)
    squares = jnp.sum(coef * coef, axis=axis, keepdims=True)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def shrink(v: Array, step: Values, l1: Values, l2: Values, grouped: bool, axis: int = -1) -> Array:
    """The proximal operator: the b that minimizes sum (b - v)^2 / (2 step) + l1 |b| + l2 / 2 b^2.

    `step` may differ from entry to entry. With `grouped`, |b| is the Euclidean norm along `axis`.
    """
    cut, ridge = step * l1, 1 + step * l2
    if not grouped or jnp.ndim(step) == 0:
        size = magnitude(v, grouped, axis)
        return (
            jnp.where(size >= cut, v - cut * (v / jnp.where(size > 0, size, 1) if grouped else jnp.sign(v)), 0) / ridge
        )
    # The norm r of a kept group solves sum (v / (ridge r + cut))^2 = 1. Newton's method on the inverse root of
    # that sum rises to it without overshooting, as in a trust-region subproblem.
    kept = (magnitude(v / step, True, axis) > l1) & (l1 > 0)
    u, floor = jnp.where(kept, v, 1), jnp.where(kept, cut, 1)

    def rise(state: tuple[Array, ...]) -> tuple[Array, ...]:
        r, _, rounds = state
        inverse = 1 / (ridge * r + floor)
        squares = (u * inverse) ** 2
        total, slope = jnp.sum(squares, axis, keepdims=True), jnp.sum(squares * ridge * inverse, axis, keepdims=True)
        gap = jnp.where(kept, jnp.sqrt(total) - 1, 0)
        return r + gap * total / slope, jnp.max(gap), rounds + 1

    limit = jnp.finfo(v.dtype).eps ** 0.5
    start: tuple[Array, ...] = (jnp.zeros(kept.shape, v.dtype), jnp.ones((), v.dtype), jnp.array(0))
    r = jax.lax.while_loop(lambda state: (state[1] > limit) & (state[2] < 40), rise, start)[0]
    return jnp.where(kept, v * r / (ridge * r + floor), jnp.where(l1 > 0, 0, v / ridge))


def _checked(value: Values, most: float, rule: str) -> Values:
    """A number as a float. A JAX scalar stays as it is, so that one compiled program serves every value."""
    if isinstance(value, jax.core.Tracer):
        return value
    scalar = isinstance(value, jax.Array | np.ndarray) and value.shape == ()
    number = value.item() if scalar else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) <= min(most, 1e300):
        raise DataError(f"{rule}, not {value!r}. To try several, use fit_path.")
    return value if isinstance(value, jax.Array) else float(number)
