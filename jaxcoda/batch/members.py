"""What one member of a batch does. Resamples and folds are weights, so every member has the same shapes."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcoda import losses
from jaxcoda.batch.devices import lengthen
from jaxcoda.methods import Method, Params, estimate
from jaxcoda.methods.base import MAX_STEPS
from jaxcoda.optim.loop import Solution
from jaxcoda.optim.newton import Status
from jaxcoda.optim.rows import Rows, flatten


def working_set(rows: Rows) -> int:
    """About how many values one fit of these rows works on."""
    (k, n), D = rows.x.shape[-2:], rows.y.shape[-2]
    return n * (6 * D + D * D // 2 + k * k // 2) + 2 * (k * D) ** 2


def trimmed(rows: Rows, n: int) -> Rows:
    """Rows with less padding: in a batch, arithmetic outweighs compiling even for a small table."""
    return lengthen(rows, -(-n // 8) * 8) if n <= 320 else rows


def fit_member(method: Method, rows: Rows, start: Params | None = None, max_steps: Any = MAX_STEPS) -> Solution:
    """One fit, with weights on any scale. It fails if they leave out the whole of a column or of a part."""
    rows = rows.replace(weights=rows.weights / jnp.sum(rows.weights))
    solution = estimate(method, rows, start, max_steps)
    whole = jnp.all(rows.x**2 @ rows.weights > 0) & jnp.all(jnp.abs(rows.y) @ rows.weights > 0)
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
    """Fit rows whose fields are split between the shared inputs and the member's own, as two dicts."""

    method: Method

    def __call__(self, shared: tuple[dict[str, Any], Array], own: dict[str, Any]) -> Solution:
        return fit_member(self.method, Rows(**shared[0], **own), max_steps=shared[1])


@dataclass(frozen=True)
class Replicate:
    """Refit with random weights for each unit: exponential, or the counts of a draw with replacement."""

    method: Method
    resample: bool

    def __call__(self, shared: tuple[Any, ...], number: Array) -> Array:
        rows, start, units, count, seed = shared
        key, size = member_key(seed, number), len(units)
        if self.resample:
            drawn = jnp.zeros(size).at[jax.random.randint(key, (size,), 0, count)].add(jnp.arange(size) < count)
        else:
            drawn = jax.random.exponential(key, (size,), jnp.float32) + 1e-9
        solution = fit_member(self.method, rows.replace(weights=rows.weights * drawn[units]), start)
        return jnp.where(solution.converged, flatten(solution.model), jnp.nan)


@dataclass(frozen=True)
class HeldOut:
    """Fit without one fold of one repeat. Gives the fold's weight, and its weighted sums of KL and JS divergence."""

    method: Method

    def __call__(self, shared: tuple[Any, ...], own: tuple[Array, Array]) -> Array:
        (rows, observed, offered, folds), (repeat, fold) = shared, own
        held = rows.weights * (folds[repeat] == fold)
        solution = fit_member(self.method, rows.replace(weights=rows.weights - held))
        log_shares = jax.vmap(solution.model.model, in_axes=-1)(rows.x, offered)
        sums = [held @ jnp.where(held > 0, loss(observed.T, log_shares), 0) for loss in (losses.kl, losses.js)]
        return jnp.where(solution.converged, jnp.stack([jnp.sum(held), *sums]), jnp.nan)
