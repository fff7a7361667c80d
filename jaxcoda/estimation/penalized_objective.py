"""Any loss as a function of penalized coefficients, and the compiled programs that minimize it.

The members (the whole table and its training folds) share one design and differ in their weights, so one matrix
product serves them all. A member's coefficients are (D, K), as `Model.to_columns` lays them out: a row for each part,
and first a column for each of the k design columns.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcoda.estimation.starts import with_dispersion
from jaxcoda.losses import Loss
from jaxcoda.losses.divergences import residual_scale
from jaxcoda.losses.expansion import Cells
from jaxcoda.models import Dense, Eta, Model
from jaxcoda.optim.interior import Gauge, Smoothed, interior_solver
from jaxcoda.optim.loop import Solution, Status, solve
from jaxcoda.optim.objective import Objective
from jaxcoda.optim.proximal import spectral, spectral_solver
from jaxcoda.optim.shrinkage import Coef, Shrinkage
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.parameters import flatten, unflatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values

Result = TypeVar("Result")

SCREENED = 1 << 22
"""From this many multiplications in a product on, it pays to gather the columns that are in use or near to entering."""


class Scales(NamedTuple):
    """For each member: the loss's curvature and KKT tolerance by coefficient, and the rounding error of its value."""

    curvature: Float[Values, "F D K"]
    tolerance: Float[Values, "F D K"]
    noise: Float[Values, " F"]
    cells: Float[Values, "F D n"] | None
    """The curvature of each cell, where absorbed levels form long chains."""


class Leg(NamedTuple):
    """Strengths to solve in a row.

    Attributes:
        strengths: What multiplies the penalty.
        strides: How far each start lies along the line through the two solutions before it, in units of their distance.
        tol: For each member, what multiplies its `Scales.tolerance`. Infinity leaves the member as it is.
        length: How many of the strengths are wanted. The rest is padding.
    """

    strengths: Float[Values, " S"]
    strides: Float[Values, " S"]
    tol: Float[Values, "S F"]
    length: Int[Values, ""]


class Members(eqx.Module):
    """The weighted mean loss, halved if it is least squares, as glmnet has it.

    Attributes:
        loss: The loss.
        others: The model without its dense predictor.
        rows: The rows, with `weights` and any `available` for each member.
        unit: The size of a coefficient: 1 on the logit scale, or the spread of a scalar response.
        transposed: A row-major copy of a small design, which halves the time of the product for the gradient.
    """

    loss: Loss = eqx.field(static=True)
    others: Model
    rows: Rows
    unit: Float[Values, ""]
    transposed: Float[Values, "n k"] | None = None

    @property
    def factor(self) -> float:
        return 0.5 if self.loss.quadratic else 1.0

    @property
    def screened(self) -> bool:
        (k, n), equations = self.rows.x.shape, len(self.rows.weights) * len(self.rows.y)
        return k >= 64 and k * n * (equations + 8) >= SCREENED  # reading the design costs as much as 8 equations

    def model(self, b: Float[Values, "... D K"], k: int | None = None) -> Model:
        """One member's model, whose design has `k` columns. Leading axes become those of its coefficients."""
        k = len(self.rows.x) if k is None else k
        return self.others.from_columns(b[..., k:]).replace(dense=Dense(b[..., :k].mT))

    def rows_of(self, member: int | Array) -> Rows:
        weights, available = jax.tree.map(lambda a: a[member], (self.rows.weights, self.rows.available))
        return self.rows.replace(weights=weights, available=available)

    def each(self, fn: Callable[..., Result], *arrays: Array) -> Result:
        """`fn(rows, *arrays)` for all members at once."""

        def member(weights: Array, available: Array | None, *own: Array) -> Result:
            return fn(self.rows.replace(weights=weights, available=available), *own)

        return jax.vmap(member)(self.rows.weights, self.rows.available, *arrays)

    def scores(self, rows: Rows, logits: Cells, rest: Coef) -> tuple[Array, Cells, Coef]:
        """A member's loss at these logits of the design, with its gradient in them and in the other columns."""
        others = self.others.from_columns(rest)
        eta = others.eta(rows)
        value, scores = self.loss.slopes(rows, logits if eta.linear is None else logits + eta.linear, eta.dispersion)
        gradient = others.backward(rows, scores).to_columns(len(logits))
        return self.factor * value, self.factor * scores.logits, self.factor * gradient

    def __call__(self, b: Coef, working: Array) -> tuple[Array, Coef]:
        """Every member's loss and gradient. Only the `working` columns are multiplied."""
        x = self.rows.x
        (F, D, K), (k, n) = b.shape, x.shape
        sizes = [size for size in (K // 32, K // 8, K // 4, K // 2) if 8 <= size < k] if self.screened else []
        order = jax.lax.top_k(working[:k].astype(jnp.float32), max(sizes, default=1))[1]  # far quicker than a sort
        branch = jnp.sum(jnp.sum(working[:k]) > np.array(sizes))

        def forward(size: int | None, coef: Array) -> Array:
            return coef @ x if size is None else coef[:, order[:size]] @ x[order[:size]]

        def backward(size: int | None, scores: Array) -> Array:
            if size is None:
                return scores @ (x.T if self.transposed is None else self.transposed)
            return jnp.zeros((F * D, k)).at[:, order[:size]].set(scores @ x[order[:size]].T, unique_indices=True)

        def product(side: Callable[[int | None, Array], Array], a: Array) -> Array:
            return jax.lax.switch(branch, [partial(side, size) for size in (*sizes, None)], a.reshape(F * D, -1))

        logits = product(forward, b[..., :k]).reshape(F, D, n)
        values, scores, rest = self.each(self.scores, logits, b[..., k:])
        return values, jnp.concatenate([product(backward, scores).reshape(F, D, k), rest], axis=-1)

    def effects_step(self, cells: Float[Array, "F D n"], gradient: Coef) -> Float[Array, "F D L"]:
        """The preconditioned gradient in the absorbed effects, which are the last columns."""

        def member(rows: Rows, cells: Cells, gradient: Coef) -> Coef:
            own = self.model(gradient).absorbed
            return unflatten(own, own.preconditioner(rows, cells)(flatten(own))).to_columns()

        return self.each(member, cells, gradient)

    def smoothed(self, rows: Rows, b: Coef, scale: Array) -> tuple[Smoothed, Callable[[Coef], Array]]:
        """One member's loss for Newton steps, and the linear map from its coefficients to the loss's vector."""
        # A row of weight 0 may lie far outside the others, where a loss overflows.
        objective = Objective(self.loss, self.model(b, len(rows.x)), rows.replace(x=rows.x * (rows.weights > 0)), False)
        return Smoothed.of(objective, scale, self.factor), lambda b: flatten(self.model(b, len(rows.x)))


@host_jit
def start_dispersion(members: Members, b: Coef) -> Coef:
    """Each member's coefficients with a start for the loss's own parameters."""
    return members.each(lambda rows, b: with_dispersion(members.loss, members.model(b), rows).to_columns(len(b)), b)


@host_jit
def reported(members: Members, b: Coef) -> Float[Array, ""]:
    """The first member's mean objective, as users see it."""
    model, rows = members.model(b), members.rows_of(0)
    value = Objective.of(members.loss, model, rows).value(flatten(model))
    return members.loss.reported(value, rows, model.fitted(rows))


@host_jit
def held_out_loss(members: Members, b: Float[Array, "S F D K"], wanted: Array) -> Float[Array, "S F"]:
    """At each fold's first few solutions, the loss of all the rows less that of the fold's training rows."""
    whole = members.rows_of(0)

    def gain(weights: Array, b: Coef) -> Array:
        fitted, training = members.model(b).fitted(whole), whole.replace(weights=whole.weights * (weights > 0))
        return members.loss.value(whole, fitted, None) - members.loss.value(training, fitted, None)

    def fill(i: Array, found: Array) -> Array:
        return found.at[i].set(jax.vmap(gain)(members.rows.weights[1:], b[i]))

    return jax.lax.fori_loop(0, wanted, fill, jnp.zeros(b.shape[:2]))


@host_jit
def measure(members: Members, b: Coef) -> Scales:
    """The scales at `b`.

    A standardized column has about the curvature of its part's logit, and its tolerance is a row's typical score in
    that logit. For the other coefficients it is the gradient that an error of `unit` would leave.
    """
    D, k, unit = len(members.rows.y), len(members.rows.x), members.unit

    def member(rows: Rows, b: Coef) -> Scales:
        eta, w = members.model(b).eta(rows), rows.weights

        def gradient(shift: Float[Array, " E"]) -> Float[Array, "E n"]:
            own = None if eta.dispersion is None else eta.dispersion + shift[D:, None]
            scores = members.loss.slopes(rows, eta.linear + shift[:D, None], own)[1]
            return members.factor * (scores.logits if own is None else jnp.vstack([scores.logits, scores.dispersion]))

        if members.loss.smooth:
            shifts = jnp.eye(D + (0 if eta.dispersion is None else len(eta.dispersion)))
            scores, product = jax.linearize(gradient, 0 * shifts[0])
            cells = jax.lax.map(lambda shift: shift @ product(shift), shifts)
            if not members.loss.separable:  # it ignores a shift of all the rows
                cells = members.loss.expand(rows, eta.linear, None)[1].diagonal
            typical = jnp.sqrt(scores[:D] ** 2 @ (1 / jnp.where(w > 0, w, 1)))
        else:
            scores = cells = rows.y * w
            typical = rows.y @ w
        sums = jnp.abs(jnp.sum(cells, 1))
        parts = jnp.maximum(sums[:D], 1e-3 * typical / unit + 1e-100)
        cells = jnp.vstack([jnp.abs(cells[:D]) + 1e-3 * jnp.abs(scores[:D]) / unit, jnp.outer(sums[D:].clip(1e-2), w)])

        def by_column(dense: Float[Array, " D"], cells: Float[Array, "E n"]) -> Coef:
            rest = members.others.diagonal(rows, Eta(cells[:D], cells[:D], dispersion=cells[D:])).to_columns(D)
            return jnp.hstack([jnp.tile(dense[:, None], k), jnp.where(rest > 0, rest, 1)])

        chained = None if rows.layers is None else cells[:D]
        tolerance = by_column(jnp.maximum(typical, 1e-2 * parts * unit), unit * (cells + 1e-4 * jnp.sum(parts) * w))
        return Scales(by_column(parts, cells), tolerance, 1e-14 * jnp.sum(parts) * unit**2, chained)

    return members.each(member, b)


@host_jit
def gradient_steps(
    members: Members, trail: Float[Array, "S+2 F D K"], shrinkage: Shrinkage, scales: Scales, leg: Leg, max_steps: Array
) -> tuple[Solution, Coef, Array]:
    """Solve all members together by proximal gradient steps, at one strength after another.

    `trail` begins with the last two solutions, and the new ones are written after them. The leg is cut short after a
    strength that leaves a member unsolved, and once `max_steps` are used in all, so that the host can be interrupted.

    Returns:
        The trail with each member's last status and each strength's steps; the loss's last gradient; and how many
        strengths were taken.
    """
    kinked = (shrinkage.l1 + shrinkage.l2 > 0) & ~jnp.any(shrinkage.sums > 0, 0)
    chains = None if scales.cells is None else partial(members.effects_step, scales.cells)

    def advance(state: tuple[Solution, Coef, Array]) -> tuple[Solution, Coef, Array]:
        (trail, _, _, steps), _, i = state
        b, tol = trail[i + 1], leg.tol[i][:, None, None]
        guess = b + leg.strides[i] * (b - trail[i])
        product = jnp.sum(guess * b, 1, keepdims=True) if shrinkage.grouped else guess * b
        start = jnp.where(jnp.isinf(tol), b, jnp.where(kinked & (product <= 0), 0, guess))  # the line stops at zero
        gauges = (scales.curvature, tol * scales.tolerance, scales.noise)
        step = spectral(shrinkage.scaled(leg.strengths[i]), *gauges, jnp.isfinite(leg.tol[i]), members.screened, chains)
        end = solve(spectral_solver(members, step), start, max_steps)
        status = end.model.status
        trail = trail.at[i + 2].set(jnp.where(status[:, None, None] == Status.STALLED, b, end.model.anchor))
        return Solution(trail, end.objective, status, steps.at[i].set(end.steps)), end.model.gradient, i + 1

    def going(state: tuple[Solution, Coef, Array]) -> Array:
        end, _, i = state
        return (i < leg.length) & jnp.all(end.converged) & (jnp.sum(end.steps) < max_steps)

    status, steps = jnp.full(len(scales.noise), Status.CONVERGED, jnp.int32), jnp.zeros(len(leg.tol), jnp.int32)
    return jax.lax.while_loop(going, advance, (Solution(trail, scales.noise, status, steps), trail[0], jnp.array(0)))


@host_jit
def newton_steps(
    members: Members, b: Coef, shrinkage: Shrinkage, scales: Scales, working: Array, width: Array, max_steps: Array
) -> tuple[Solution, Coef]:
    """Solve each member by Newton steps on its `working` design columns, given by number. The others must be zero.

    `width` is the first smoothing width, and `max_steps` each member's most steps (0 to skip it).
    A member that needs a column outside its working set ends as `RUNNING`. Gives the Lagrangian's gradient as well.
    """
    k, unit = len(members.rows.x), members.unit

    def member(b: Coef, f: Array, scales: Scales, working: Array, steps: Array) -> tuple[Solution, Coef]:
        whole = shrinkage.replace(l1=shrinkage.l1[f], l2=shrinkage.l2[f], open=shrinkage.open[f])
        own = members.rows_of(f)
        scale = unit if members.loss.smooth else residual_scale(own, jnp.exp(members.model(b).fitted(own)))
        columns = jnp.concatenate([working, jnp.arange(k, b.shape[1])])
        gauge = Gauge(unit, width, scales.tolerance[:, columns], scales.noise)
        smoothed = members.smoothed(own.replace(x=own.x[working]), b[:, columns], scale)
        end = solve(interior_solver(*smoothed, whole.take(columns), gauge), b[:, columns], steps)

        state = end.model[1]
        smoothed_point, b = (jnp.zeros_like(b).at[:, columns].set(a) for a in (end.model[0], state.snapped))
        full, pack = members.smoothed(own, b, scale)
        gradient, multipliers = jax.grad(lambda a: full.value(pack(a), state.width))(smoothed_point), state.multipliers
        if len(working) == k:
            return end._replace(model=b), whole.scores(gradient, multipliers)
        # A sum without a non-zero term in the working set has not settled its multiplier for the other columns.
        settled = jnp.abs(b) @ whole.sums.T > 0
        found = whole.prox(b - gradient / scales.curvature, 1 / scales.curvature, multipliers)[1]
        scores = whole.scores(gradient, jnp.where(settled, multipliers, found))
        missing = jnp.any((whole.residual(b, scores) > scales.tolerance).at[:, columns].set(False))
        status = jnp.where(missing & end.converged, Status.RUNNING, end.status).astype(jnp.int32)
        return end._replace(model=b, status=status), scores

    def skip(b: Coef, *_: object) -> tuple[Solution, Coef]:
        return Solution(b, jnp.zeros(()), jnp.int32(Status.MAX_STEPS), jnp.int32(0)), jnp.zeros_like(b)

    each = (b, jnp.arange(len(b)), scales, working, max_steps)
    return jax.lax.map(lambda own: jax.lax.cond(own[-1] > 0, member, skip, *own), each)
