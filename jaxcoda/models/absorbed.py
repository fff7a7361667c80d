"""`Absorbed`: the predictor of factors whose levels have intercepts, without a dummy matrix."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcoda.models.predictor import Cells, Columns, Predictor, Taken, reciprocal
from jaxcoda.runtime.parameters import flatten, unflatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace


class Absorbed(Predictor):
    """An intercept for each level of each factor and each part. They are redundant, so the Hessian is singular."""

    effects: tuple[Float[Values, "L D"], ...]
    source = "levels"

    def __call__(self, rows: Rows) -> Cells:
        xp, pairs = namespace(rows.levels, *self.effects), zip(self.effects, rows.levels, strict=True)
        first, *others = (xp.take(effects, codes, -2, mode="clip") for effects, codes in pairs)
        return xp.swapaxes(sum(others, first), -1, -rows.levels.ndim)

    def backward(self, rows: Rows, scores: Cells) -> Self:
        pairs = zip(self.effects, rows.levels, strict=True)
        return self.replace(effects=tuple(level_sums(scores, codes, len(effects)) for effects, codes in pairs))

    def preconditioner(self, rows: Rows, weights: Cells) -> Callable[[Array], Array]:
        """Every factor spans a constant. Only the largest answers for it, or the step along it would be too long."""
        masses, layers, links = self.diagonal(rows, weights), None, None
        mass, sizes = masses.to_columns().T, [len(own) for own in self.effects]
        if rows.layers is not None:
            factors = zip(sizes, rows.levels, rows.layers, strict=True)
            layers = jnp.concatenate([jnp.zeros(size, at.dtype).at[codes].max(at) for size, codes, at in factors])
            links = level_sums(weights, rows.layers.max(axis=0), len(mass) + 1)
        inverse, largest = level_preconditioner(mass, layers, links), int(np.argmax(sizes))
        share = reciprocal(jnp.sum(masses.effects[int(np.argmin(sizes))], axis=0))

        def apply(gradient: Array) -> Array:
            steps = unflatten(self, inverse(gradient.reshape(mass.shape)).ravel()).effects
            pairs = enumerate(zip(steps, unflatten(self, gradient).effects, strict=True))
            return flatten([step if f == largest else step - share * own.sum(axis=0) for f, (step, own) in pairs])

        return apply

    def at_level_means(self, rows: Rows, values: Cells, log: bool = False) -> Self:
        """A start: the factor with the most levels takes its levels' means of `values`, or their logarithms."""
        xp, effects = namespace(values, rows.weights), list(self.effects)
        f = max(range(len(effects)), key=lambda f: len(effects[f]))
        sums = level_sums(xp.vstack([values * rows.weights, rows.weights]), rows.levels[f], len(effects[f]))
        means = sums[:, :-1] / xp.where(sums[:, -1:] > 0, sums[:, -1:], 1)
        effects[f] = xp.log(xp.where(means > 0, means, 1)) if log else means
        return self.replace(effects=tuple(effects))

    def read(self, row: Float[Values, "c ..."]) -> tuple[Values, int]:
        return row[: len(self.effects)].astype(int), len(self.effects)

    def restore(self, conditioning: object, taken: Taken) -> tuple[Self, Taken]:
        return self.from_columns(self.to_columns() - taken.effects.mT)[0], Taken()

    def to_columns(self) -> Columns:
        return namespace(*self.effects).concatenate(self.effects, -2).mT

    def from_columns(self, columns: Columns) -> tuple[Self, int]:
        ends = np.cumsum([effects.shape[-2] for effects in self.effects])
        return self.replace(effects=tuple(namespace(columns).split(columns.mT, ends, -2)[:-1])), int(ends[-1])

    def saved(self, name: str) -> dict[str, Values]:
        return {f"{name}_{i}": effects for i, effects in enumerate(self.effects)}

    def loaded(self, name: str, arrays: dict[str, Values]) -> Self:
        return self.replace(effects=tuple(arrays[key] for key in self.saved(name)))


def level_preconditioner(
    mass: Float[Values, "L ..."], layers: Int[Values, " L"] | None, links: Float[Values, "L+1 ..."] | None
) -> Callable[[Values], Values]:
    """An approximate inverse of the dummies' weighted Gram matrix, whose diagonal is `mass`.

    The diagonal misses effects that drift slowly along a chain of levels. Give each of its `layers` the effect c_d,
    with alternating signs. The quadratic form is then sum_d links_d (c_d - c_d-1)^2, where `links` is the weight of the
    rows that join layer d to the one before. Two cumulative sums invert that, and the two inverses are added.
    """
    xp, scale = namespace(mass), reciprocal(mass)
    if layers is None or links is None:
        return lambda residual: scale * residual
    signs, resistance = (
        xp.where(layers > 0, 1 - 2 * (layers % 2), 0)[:, None],
        reciprocal(links).reshape(len(links), -1),
    )
    chain = xp.cumsum(resistance.sum(axis=1) == 0) - 1
    length = level_sums(xp.ones((1, len(chain))), chain, len(chain))[chain]

    def varying(values: Values) -> Values:
        """Less each chain's constant, which changes no row. Rounding error along it would grow without bound."""
        return values - level_sums(values.T, chain, len(chain))[chain] / length

    def inverse(residual: Values) -> Values:
        sums = varying(level_sums((signs * residual.reshape(len(mass), -1)).T, layers, len(links)))
        effects = varying(xp.cumsum(resistance * xp.cumsum(sums[::-1], 0)[::-1], 0))
        return scale * residual + (signs * effects[layers]).reshape(mass.shape)

    return inverse


def level_sums(cells: Cells, codes: Int[Values, " n"], levels: int) -> Float[Values, "L E"]:
    """Each equation's sum over the rows of each level."""
    if namespace(cells, codes) is np:
        return np.array([np.bincount(codes, row, levels) for row in cells]).reshape(len(cells), levels).T
    return jax.ops.segment_sum(cells.T, codes, levels, mode="promise_in_bounds")


def is_nested(codes: Int[np.ndarray, " n"], units: Int[np.ndarray, " n"]) -> bool:
    """Whether every level lies within one unit."""
    home = np.empty(codes.max() + 1, units.dtype)
    home[codes] = units
    return bool(np.all(home[codes] == units))
