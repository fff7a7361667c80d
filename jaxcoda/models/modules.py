"""Equinox modules that map one design row to log shares."""

from collections.abc import Sequence
from typing import Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcoda.models.absorbed import Absorbed
from jaxcoda.models.by_part import ByPart
from jaxcoda.models.constant import Constant
from jaxcoda.models.dense import Dense
from jaxcoda.models.links import Link, Log, Nested, Softmax
from jaxcoda.models.model import Model
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, array_settings, centered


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

    def __init__(self, coef: Values, reference: Values = None) -> None:
        self.coef = coef
        self.reference = np.asarray(coef.shape[-1]) if reference is None else reference  # type: ignore[assignment]

    @classmethod
    def zeros(cls, columns: int, parts: int) -> Self:
        """The model that gives equal shares, with the last part as reference."""
        return cls(jnp.zeros((columns, parts - 1)))

    @property
    def model(self) -> Model:
        """The same logit as a predictor and a link."""
        return Model(Softmax(), Dense(self.coef).with_reference(self.reference % (self.coef.shape[-1] + 1)))

    @property
    def others(self) -> Int[Values, " D-1"]:
        """The positions of the parts that have coefficients."""
        return self.model.dense.free

    @property
    def full(self) -> Float[Array, "k D"]:
        """B: the coefficients with the reference's zeros in place. NumPy leaves give a NumPy result."""
        if np.ndim(self.reference):  # the stacked results of a batch
            return jax.vmap(lambda member: member.full)(self)
        return self.model.dense.full

    @property
    def clr(self) -> Float[Array, "k D"]:
        """The coefficients centered across parts, which do not depend on the reference."""
        return centered(self.full, axis=-1)

    def __call__(self, x: Float[Array, " k"] | tuple, available: Bool[Array, " D"] | None = None) -> Float[Array, " D"]:
        """Log shares of one row, given as `x` or as the pair `(x, available)`. An unavailable part gets -inf."""
        if isinstance(x, tuple):
            return self(*x)
        return self.model(jnp.asarray(x).T, None if available is None else jnp.asarray(available).T).T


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

    def __call__(self, x: Float[Array, " c"] | tuple, available: Bool[Array, " D"] | None = None) -> Float[Array, " D"]:
        """Log shares of one row, given as `x` or as the pair `(x, available)`. An unavailable part gets -inf."""
        if isinstance(x, tuple):
            return self(*x)
        link = Nested(self.nests)
        lambdas = self.dissimilarity if self.dissimilarity.size else jnp.ones(len(link.branching), self.within.dtype)
        rows = Rows(jnp.asarray(x[: len(self.within)]), None, None, available, between=x[-len(self.between) :])
        with array_settings():
            return nested_model(link, self.within, self.between, lambdas, "between").fitted(rows)


class Linear(eqx.Module):
    """The mean of a scalar response, x b, as a vector of length one."""

    coef: Float[Array, "k 1"]

    def __call__(self, x: Float[Array, " k"], available: None = None) -> Float[Array, " 1"]:
        return jnp.matmul(x, self.coef, precision="highest")


def nested_model(link: Nested, within: Values, between: Values, lambdas: Values, source: str) -> Model:
    """The nested logit with these coefficients. `source` is the field of `Rows` that the choice between nests reads."""
    K, D = len(link.nests), len(link.numbers)
    dense, upper = Dense.of(within, link.inner_parts, D), Dense.of(between, range(K - 1), K, source)
    return Model(link, dense, between=upper, dissimilarity=Constant(lambdas, np.array(False)))


def as_module(model: Model) -> eqx.Module:
    """A fitted model as one of the modules here, or itself if it has terms that they lack."""
    if not model.plain or isinstance(model.link, Log):
        return model
    if isinstance(model.link, Nested) and model.between and model.dissimilarity:
        return NestedLogitShares(model.dense.coef, model.between.coef, model.dissimilarity.value, model.link.nests)
    slots = model.dense.slots
    return Linear(model.dense.coef) if slots is None else LogitShares(model.dense.coef, np.asarray(slots.argmax()))


class _Loss(Protocol):
    def dispersion(self, rows: Rows) -> Dense | Constant | None: ...


def template(loss: _Loss, link: Link, rows: Rows, by_part: ByPart | None = None, sizes: tuple[int, ...] = ()) -> Model:
    """The model at zero for whitened rows, which may have leading axes. `sizes` are the absorbed factors'."""
    k, D = rows.x.shape[-2], rows.y.shape[-2]
    if isinstance(link, Nested):
        source, K = "x" if rows.between is None else "between", len(link.nests)
        between = np.zeros((len(getattr(rows, source)), K - 1))
        model = nested_model(link, np.zeros((k, D - K)), between, np.ones(len(link.branching)), source)
    else:
        dense = Dense(np.zeros((k, max(D - 1, 1))))
        model = Model(link, dense if D == 1 else dense.with_reference(np.array(D - 1)))
    absorbed = Absorbed(tuple(np.zeros((size, D)) for size in sizes)) if sizes else None
    return model.replace(by_part=by_part, dispersion=loss.dispersion(rows), absorbed=absorbed)
