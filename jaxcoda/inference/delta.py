"""One mechanism for the error of anything derived from a fitted model: the delta method, or bootstrap draws."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.host import chunks, host_jit
from jaxcoda.optim.rows import flatten, unflatten

Quantity = Callable[[Any, Any], Array]
"""A function of (model, one row of inputs). It must be a pytree, such as an equinox module, so that equal ones share
compiled code. It returns NaN for an entry that does not apply to the row, and averages skip those."""
Linear = Callable[[np.ndarray], np.ndarray]

FEW = 30
"""Under this many degrees of freedom, a bootstrap interval is widened."""


class Spread(NamedTuple):
    """The sampling variation of a parameter vector: a `root` of its covariance, and any bootstrap `draws`.

    `df` is a number, or an array that broadcasts against the quantity whose interval is formed.
    """

    root: Float[np.ndarray, "P r"]
    df: Any
    draws: Float[np.ndarray, "R P"] | None = None


class Estimates(NamedTuple):
    """Arrays of one shape. All but `estimate` are NaN for a fit that has no standard errors."""

    estimate: np.ndarray
    std_error: np.ndarray
    conf_low: np.ndarray
    conf_high: np.ndarray
    df: np.ndarray


def critical_value(level: float, df: Any) -> Any:
    """The two-sided quantile of Student's t."""
    from scipy import special  # here, because it takes a tenth of a second to import

    return special.stdtrit(df, (1 + level) / 2)


def interval(
    estimate: np.ndarray, varied: np.ndarray | None, spread: Spread | None, level: float, shares: bool = False
) -> Estimates:
    """Errors and intervals from `varied`: on its first axis, the changes along the root's columns, or the draws.

    With `shares`, a delta-method interval is formed on the logit scale, and so stays inside [0, 1].
    """
    if spread is None or varied is None:
        return Estimates(estimate, *(np.full_like(estimate, np.nan) for _ in range(4)))
    df = np.broadcast_to(spread.df, np.shape(estimate))
    if spread.draws is not None:
        return _percentiles(estimate, varied, spread.df, level, shares)
    error = _norm(varied)
    reach = critical_value(level, spread.df) * error
    if not shares:
        return Estimates(estimate, error, estimate - reach, estimate + reach, df)
    estimate = np.where(np.isinf(estimate), estimate, np.minimum(estimate, 1))
    odds = np.exp(np.minimum(reach / np.maximum(estimate * (1 - estimate), 1e-300), 600))
    low, high = (estimate * f / (estimate * f + (1 - estimate)) for f in (1 / odds, odds))
    return Estimates(estimate, error, low, high, df)


def evaluate(
    quantity: Quantity | list[Quantity],
    model: Any,
    inputs: Any,
    spread: Spread | None,
    *,
    weights: np.ndarray | None = None,
    level: float = 0.95,
    shares: bool = False,
    then: Linear | Sequence[Linear] = np.asarray,
) -> Estimates:
    """A quantity with its errors, for each row of `inputs` or, given `weights`, averaged over them.

    Rows are taken in chunks, so memory does not grow with their number beyond the result.

    Args:
        quantity: See `Quantity`. A list of one form is stacked on a new last axis. Reverse mode costs the square of
            a quantity's size, so independent pieces are far cheaper apart, and they share one compiled program.
        model: The fitted module.
        inputs: A pytree of NumPy arrays with rows on the first axis.
        spread: For parameters that begin with `flatten(model)`; `None` gives estimates alone. Without
            `weights`, its `df` may be one for each row.
        weights: Row weights for the average.
        level: The confidence level.
        shares: Whether the quantity is a share.
        then: A linear function of the quantity's own axes (the last ones), applied after differentiating. Given
            several, which each return one axis, their results are joined, and only one's variation is held at a time.
    """
    size, drawn = len(flatten(model)), spread is not None and spread.draws is not None
    variants = None if spread is None else spread.draws[:, :size] if drawn else spread.root[:size].T  # type: ignore[index]
    members = quantity if isinstance(quantity, list) else [quantity]
    with jax.enable_x64(True):
        row = jax.tree.map(lambda leaf: leaf[0], inputs)
        outputs = int(np.prod(jax.eval_shape(_call, members[0], model, row).shape))
    given = sum(np.size(leaf) for leaf in jax.tree.leaves(row))

    def stacked(results: list[Any]) -> Any:
        return jax.tree.map(lambda *arrays: np.stack(arrays, -1), *results) if members is quantity else results[0]

    def finish(values: np.ndarray, varied: np.ndarray | None, held: slice = slice(None)) -> Estimates:
        blocks = []
        for block in [then] if callable(then) else then:
            estimate, own = block(values), spread
            if spread and np.ndim(spread.df):
                own = spread._replace(df=spread.df[held].reshape(-1, *[1] * (estimate.ndim - 1)))
            blocks.append(interval(estimate, None if varied is None else block(varied), own, level, shares))
        return blocks[0] if callable(then) else _joined(blocks, -1)

    if weights is None:
        pieces, copies = [], 1 if variants is None else len(variants)
        for held, chunk in chunks(inputs, max(given * min(copies, 8), outputs * len(members) * copies)):
            values, varied = stacked([_by_row(member, model, chunk, variants, drawn) for member in members])
            count = held.stop - held.start
            pieces.append(finish(values[:count], None if varied is None else varied[:, :count], held))
        return _joined(pieces, 0)
    totals: Any = None
    varies = variants is not None and not drawn
    copies = min(outputs, size) if varies else 1
    for held, (chunk, w) in chunks((inputs, weights), max(given * min(copies, 8), outputs * copies)):
        w = w * (np.arange(len(w)) < held.stop - held.start)
        sums = stacked([_summed(member, model, chunk, w, variants if drawn else None, varies) for member in members])
        totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
    mass, total, varied = totals
    if variants is not None and not drawn:
        varied = np.tensordot(variants, varied, 1)
    mass = np.where(mass > 0, mass, np.nan)
    return finish(total / mass, None if varied is None else varied / mass)


def _percentiles(estimate: np.ndarray, draws: np.ndarray, df: Any, level: float, shares: bool) -> Estimates:
    """The draws' spread and percentiles, widened where they rest on few rows or clusters.

    Reweighting m units gives (m - 1) / (m + 1) of their mean's variance, and takes that variance as known. So the
    bounds move out by the root of that ratio, and by Student's quantile over the normal one.
    """
    from scipy import special  # here, because it takes a tenth of a second to import

    few, bounds = np.less(df, FEW), np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 0)
    inflation = np.where(few, np.sqrt(1 + 2 / df), 1)
    stretch = inflation * critical_value(level, df) / critical_value(level, np.inf)
    forth, back = (special.logit, special.expit) if shares else (np.asarray, np.asarray)
    with np.errstate(invalid="ignore"):  # a share of exactly 0 or 1 keeps its bounds
        wider = back(forth(estimate) + stretch * (forth(bounds) - forth(estimate)))
    low, high = np.where(few & ~np.isnan(wider), wider, bounds)
    return Estimates(estimate, inflation * draws.std(axis=0, ddof=1), low, high, np.broadcast_to(df, low.shape))


def _joined(pieces: Sequence[Estimates], axis: int) -> Estimates:
    return Estimates(*(np.concatenate(arrays, axis) for arrays in zip(*pieces, strict=True)))


def _norm(varied: np.ndarray) -> np.ndarray:
    """The Euclidean norm over the first axis. `hypot` is slow, so it serves only where squares leave float64."""
    norm = np.array(np.sqrt(np.einsum("r...,r...->...", varied, varied)))
    extreme = (norm < 1e-140) | (norm > 1e140)
    norm[extreme] = np.hypot.reduce(varied[:, extreme], axis=0, initial=0)
    return norm


@jax.jit
def _call(quantity: Quantity, model: Any, row: Any) -> Array:
    return quantity(model, row)


@host_jit(static_argnames="drawn")
def _by_row(quantity: Quantity, model: Any, chunk: Any, variants: Any, drawn: bool) -> tuple[Any, Any]:
    def values(vector: Array) -> Array:
        return jax.vmap(partial(quantity, unflatten(model, vector)))(chunk)

    vector = flatten(model)
    if variants is None or drawn:
        return values(vector), None if variants is None else jax.lax.map(values, variants)
    return jax.vmap(lambda direction: jax.jvp(values, (vector,), (direction,)), out_axes=(None, 0))(variants)


@host_jit(static_argnames="varies")
def _summed(quantity: Quantity, model: Any, chunk: Any, weights: Array, draws: Any, varies: bool) -> tuple[Any, ...]:
    """The weight that applies, the weighted sum, and that sum's Jacobian (if it `varies`) or value at each draw."""

    def total(vector: Array) -> tuple[Array, tuple[Array, Array]]:
        values = jax.vmap(partial(quantity, unflatten(model, vector)))(chunk)
        applies = ~jnp.isnan(values)
        summed = jnp.tensordot(weights, jnp.where(applies, values, 0), 1)
        return summed, (jnp.tensordot(weights, applies.astype(weights.dtype), 1), summed)

    vector = flatten(model)
    if not varies:
        return *total(vector)[1], None if draws is None else jax.lax.map(lambda draw: total(draw)[0], draws)
    few_outputs = jax.eval_shape(total, vector)[0].size < len(vector)
    jacobian, sums = (jax.jacrev if few_outputs else jax.jacfwd)(total, has_aux=True)(vector)
    return *sums, jnp.moveaxis(jacobian, -1, 0)
