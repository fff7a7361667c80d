"""What one member of a batch does. Resamples and folds are weights, so every member has the same shapes."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcoda import losses
from jaxcoda.estimation.search import MAX_STEPS, estimate
from jaxcoda.estimation.vanishing import holding, leave_free, may_hide
from jaxcoda.losses import Loss
from jaxcoda.models import Model
from jaxcoda.optim.loop import Solution, Status
from jaxcoda.optim.objective import is_implicit
from jaxcoda.runtime.devices import lengthen
from jaxcoda.runtime.parameters import count, flatten
from jaxcoda.runtime.rows import Rows


def working_set(loss: Loss, model: Model, n: int) -> int:
    """About how many values one fit of `n` rows works on."""
    k, d = model.dense.coef.shape
    if is_implicit(loss, model):
        return n * (30 * d + k * min(k, d)) + 8 * count(model)
    return n * (6 * (d + 1) + (d + 1) ** 2 // 2 + k * k // 2) + 2 * count(model) ** 2


def plain_rows(loss: Loss, x: Any, y: Any, weights: Any, totals: Any) -> Rows:
    """Arrays, which may have leading axes, with what the loss reads of them when its precision is constant."""
    ones = None if loss.precision_formula is None else np.ones((*[1] * (x.ndim - 1), x.shape[-1]))
    rows = Rows(x, y, weights, totals=totals if loss.reads_totals else None, dispersion=ones)
    return rows.replace(available=loss.offered(rows))


def trimmed(rows: Rows, n: int) -> Rows:
    """Rows with less padding: in a batch, arithmetic outweighs compiling even for a small table."""
    return lengthen(rows, -(-n // 8) * 8) if n <= 320 else rows


def fit_member(loss: Loss, model: Model, rows: Rows, max_steps: Any = MAX_STEPS, warm: bool = False) -> Solution:
    """One fit, with weights on any scale. It fails if they leave out the whole of a column or of a part."""
    rows = rows.replace(weights=rows.weights / jnp.sum(rows.weights))
    solution = estimate(loss, model, rows, max_steps, warm)
    whole = jnp.all((rows.x**2 @ rows.weights > 0) == jnp.any(rows.x != 0, axis=1))
    unchosen = jnp.all(rows.y == 0, axis=1) & (rows.by_part is not None)  # such a part has no coefficient of its own
    whole &= jnp.all((jnp.abs(rows.y) @ rows.weights > 0) | unchosen)
    whole &= jnp.isfinite(solution.objective + jnp.sum(flatten(solution.model)))
    return solution._replace(status=jnp.where(whole, solution.status, Status.FLAT).astype(jnp.int32))


def member_key(seed: Array, number: Array) -> Array:
    """A member's own key, which depends on neither the batch size nor the device."""
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), number)


def fold_seed(*numbers: int) -> np.ndarray:
    """Any non-negative whole numbers as one 63-bit seed."""
    return np.asarray(np.random.SeedSequence(list(numbers)).generate_state(1, np.uint64)[0] >> np.uint64(1), np.int64)


@dataclass(frozen=True)
class OwnRows:
    """Fit a template to rows. What is `None` among the shared inputs is the member's own."""

    loss: Loss

    def __call__(self, shared: tuple[Model, Rows, Array], own: tuple[Model, Rows]) -> Solution:
        rows = own[1] if shared[1] is None else eqx.combine(own[1], shared[1])
        return fit_member(self.loss, own[0] or shared[0], rows, shared[2])


@dataclass(frozen=True)
class Replicate:
    """Refit with random weights for each unit: exponential, or the counts of a draw with replacement."""

    loss: Loss
    resample: bool

    def __call__(self, shared: tuple[Any, ...], number: Array) -> Array:
        rows, start, units, distinct, seed = shared
        key, size = member_key(seed, number), len(units)
        if self.resample:
            drawn = jnp.zeros(size).at[jax.random.randint(key, (size,), 0, distinct)].add(jnp.arange(size) < distinct)
        else:
            drawn = jax.random.exponential(key, (size,), jnp.float32) + 1e-9
        own = rows.replace(weights=rows.weights * drawn[units])
        solution = fit_member(self.loss, start, own, warm=True)
        sound = solution.converged
        if self.resample and may_hide(self.loss, start, rows):
            sound &= ~leave_free(solution.model, rows, holding(self.loss, solution.model, rows), own.weights)
        return jnp.where(sound, flatten(solution.model), jnp.nan)


@dataclass(frozen=True)
class HeldOut:
    """Fit without one fold of one repeat. Gives the fold's weight, and its weighted sums of KL and JS divergence."""

    loss: Loss

    def __call__(self, shared: tuple[Any, ...], own: tuple[Array, Array]) -> Array:
        (model, rows, observed, offered, folds), (repeat, fold) = shared, own
        held = rows.weights * (folds[repeat] == fold)
        solution = fit_member(self.loss, model, rows.replace(weights=rows.weights - held))
        log_shares = solution.model.fitted(rows.replace(available=offered)).T
        sums = [held @ jnp.where(held > 0, loss(observed.T, log_shares), 0) for loss in (losses.kl, losses.js)]
        return jnp.where(solution.converged, jnp.stack([jnp.sum(held), *sums]), jnp.nan)
