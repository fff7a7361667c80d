"""Equinox modules that map one design row to log shares."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


class LogitShares(eqx.Module):
    """The multinomial logit: log m = log_softmax(x B), with the column of B for one part held at zero.

    Attributes:
        coef: The log-ratio coefficients of the other parts against `reference`, one row per design column.
        reference: The position of the part held at zero. It is an array, so changing it compiles nothing.

    >>> print(jnp.exp(LogitShares.zeros(2, 4)(jnp.ones(2))))
    [0.25 0.25 0.25 0.25]
    """

    coef: Float[Array, "k D-1"]
    reference: Int[Array, ""]

    def __init__(self, coef: Any, reference: Any = None) -> None:
        self.coef = coef
        self.reference = np.asarray(coef.shape[-1]) if reference is None else reference  # type: ignore[assignment]

    @classmethod
    def zeros(cls, columns: int, parts: int) -> Self:
        """The model that gives equal shares, with the last part as reference."""
        return cls(jnp.zeros((columns, parts - 1)))

    @property
    def others(self) -> Any:
        """The positions of the parts that have coefficients."""
        positions = np.arange(self.coef.shape[-1])
        return positions + (positions >= self.reference[..., None] % (len(positions) + 1))

    @property
    def full(self) -> Float[Array, "k D"]:
        """B: the coefficients with the reference's zeros in place. NumPy leaves give a NumPy result."""
        return self.coef @ (self.others[..., None] == np.arange(self.coef.shape[-1] + 1)).astype(self.coef.dtype)

    @property
    def clr(self) -> Float[Array, "k D"]:
        """The coefficients centered across parts, which do not depend on the reference."""
        full = self.full
        return full - full.mean(axis=-1, keepdims=True)

    def on_basis(self, basis: Float[Array, "m k"]) -> "LogitShares":
        """The model that gives at z what this one gives at `z @ basis`."""
        return LogitShares(basis @ self.coef, self.reference)

    def __call__(self, x: Float[Array, " k"] | tuple, available: Bool[Array, " D"] | None = None) -> Float[Array, " D"]:
        """Log shares of one row, given as `x` or as the pair `(x, available)`. An unavailable part gets -inf."""
        if isinstance(x, tuple):
            return self(*x)
        logits = x @ self.full
        return jax.nn.log_softmax(logits if available is None else jnp.where(available, logits, -jnp.inf))


class NestedLogitShares(eqx.Module):
    """The two-level nested logit (Fry and Chong, section 3).

    The share of part i in nest b is softmax over nests of (z' c_b + lambda_b I_b), times softmax within b of
    x' a_i, where I_b = log sum exp(x' a_j) is the nest's inclusive value. With z = x and every lambda 1 it is the
    ordinary logit. x is the first k entries of the row and z its last q, so they are the same in a row of k = q.

    Attributes:
        within: a, for every part but the last of each nest, in the order of `nests`.
        between: c, for every nest but the last.
        dissimilarity: lambda, for each nest of several parts. An empty array holds them all at 1.
        nests: The positions of each nest's parts.

    >>> print(jnp.exp(NestedLogitShares.zeros(1, ((0, 2), (1, 3)))(jnp.ones(1))))
    [0.25 0.25 0.25 0.25]
    """

    within: Float[Array, "k D-K"]
    between: Float[Array, "q K-1"]
    dissimilarity: Float[Array, " L"]
    nests: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @classmethod
    def zeros(cls, columns: int, nests: Sequence[Sequence[int]], between_columns: int | None = None) -> Self:
        """The model that gives equal shares."""
        sizes = np.array([len(nest) for nest in nests])
        between = jnp.zeros((between_columns or columns, len(sizes) - 1))
        within, ones = jnp.zeros((columns, np.sum(sizes - 1))), jnp.ones(np.sum(sizes > 1))
        return cls(within, between, ones, tuple(map(tuple, nests)))

    def on_basis(self, basis: Float[Array, "m c"]) -> "NestedLogitShares":
        """The model that gives at z what this one gives at `z @ basis`."""
        within, between = basis[:, : len(self.within)] @ self.within, basis[:, -len(self.between) :] @ self.between
        return NestedLogitShares(within, between, self.dissimilarity, self.nests)

    def levels(self, x: Float[Array, " c"], available: Bool[Array, " D"] | None = None) -> tuple[Array, Array, Array]:
        """Log shares of the parts within their nests, log shares of the nests, and the inclusive values."""
        member = membership(self.nests)
        K, D = member.shape
        placed = np.eye(D, dtype=self.within.dtype)[[part for nest in self.nests for part in nest[:-1]]]
        logits = x[: len(self.within)] @ self.within @ placed
        offered = member if available is None else member & available
        alive: Any = offered.any(axis=1)
        # A nest with nothing on offer gets a finite stand-in, which keeps NaN out of the gradient.
        inclusive = jax.nn.logsumexp(jnp.where(offered | ~alive[:, None], logits, -jnp.inf), axis=1)
        slopes = jnp.ones(K, logits.dtype)
        if self.dissimilarity.size:
            slopes = slopes.at[np.flatnonzero(member.sum(axis=1) > 1)].set(self.dissimilarity)
        utility = jnp.append(x[-len(self.between) :] @ self.between, 0) + slopes * inclusive
        inside = jnp.where(offered.any(axis=0), logits - inclusive[member.argmax(axis=0)], -jnp.inf)
        return inside, jax.nn.log_softmax(jnp.where(alive, utility, -jnp.inf)), inclusive

    def __call__(self, x: Float[Array, " c"] | tuple, available: Bool[Array, " D"] | None = None) -> Float[Array, " D"]:
        """Log shares of one row, given as `x` or as the pair `(x, available)`. An unavailable part gets -inf."""
        if isinstance(x, tuple):
            return self(*x)
        inside, nests, _ = self.levels(x, available)
        return inside + nests[membership(self.nests).argmax(axis=0)]


def membership(nests: Sequence[Sequence[int]]) -> Bool[np.ndarray, "K D"]:
    """Which parts belong to each nest."""
    return np.array([np.isin(np.arange(sum(map(len, nests))), nest) for nest in nests])


class Linear(eqx.Module):
    """The mean of a scalar response, x b, as a vector of length one."""

    coef: Float[Array, "k 1"]

    def on_basis(self, basis: Float[Array, "m k"]) -> "Linear":
        """The model that gives at z what this one gives at `z @ basis`."""
        return Linear(basis @ self.coef)

    def __call__(self, x: Float[Array, " k"], available: None = None) -> Float[Array, " 1"]:
        return x @ self.coef
