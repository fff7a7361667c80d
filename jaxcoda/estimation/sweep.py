"""Solving one penalized problem and its training folds together, at one strength after another.

Every strength runs the same compiled programs. Proximal gradient steps come first, since they cost two matrix
products for all the members, and one call takes them through many strengths. Members that they leave unsolved, and
losses with kinks, take Newton steps.
"""

import jax
import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError
from jaxcoda.estimation.penalized_objective import (
    Leg,
    Members,
    Scales,
    gradient_steps,
    measure,
    newton_steps,
    start_dispersion,
)
from jaxcoda.losses.base import MAX_LOG_PRECISION
from jaxcoda.optim.loop import Status
from jaxcoda.optim.objective import DENSE_LIMIT
from jaxcoda.optim.shrinkage import Shrinkage
from jaxcoda.runtime.host import own_settings

MAX_NEWTON_STEPS = 400
"""The most Newton steps on one working set."""

LEG_WORK = 1 << 27
"""About the most strengths x members x parts x columns x rows in one compiled call."""


class Sweep:
    """The members' current solutions, which each `solve` moves to another strength.

    Attributes:
        b: The coefficients, as `Model.to_columns` lays them out.
        scores: The gradient of the loss at `b`, up to multiples of the constraints.
        live: The members still to be solved.
        steps: How many steps have been taken in all.
    """

    def __init__(self, members: Members, lasso: Shrinkage, b: np.ndarray, max_steps: int, ahead: int = 1) -> None:
        """`lasso` has a strength of 1, `b` is the start, and `ahead` the most strengths that one `follow` may take."""
        self.loss, self.lasso, self.max_steps, self.rows = members.loss, lasso, max_steps, members.rows
        with own_settings():
            self.members = jax.device_put(members)
        self.b, self.k, self._model, self._unit = b, len(members.rows.x), members.model, members.unit
        self._ahead = max(1, min(ahead, LEG_WORK // (b.size * self.rows.y.shape[1])))
        if members.others.dispersion is not None:  # it rescales the loss and may run away, so the host must watch it
            self.b, self._ahead = start_dispersion(self.members, b), 1
        self.scores, self.live, self.steps = np.zeros_like(b), np.ones(len(b), bool), 0
        self._gauged: tuple[np.ndarray, Scales] | None = None
        self._earlier, self._strengths = self.b, np.full(2, np.nan)
        self._hard, self._cold, self._size = False, True, 0

    def restart(self, b: np.ndarray) -> None:
        """Go on from these coefficients, which are near a solution."""
        self.b, self._earlier, self._strengths, self._hard, self._cold = b, b, np.full(2, np.nan), False, False

    def solve(self, strength: float, l1_ratio: float, tol: float) -> np.ndarray:
        """Move to this strength, and give each member's `Status`. At infinity every penalized coefficient is zero."""
        return self.follow(np.array([strength]), l1_ratio, np.full((1, len(self.b)), tol))[1]

    def follow(
        self, strengths: Float[np.ndarray, " S"], l1_ratio: float, tol: Float[np.ndarray, "S F"]
    ) -> tuple[Float[np.ndarray, "s F D K"], np.ndarray]:
        """Move through one or more of the first strengths. Give the solutions, and each member's `Status` at the last.

        At the others all have converged. `FLAT` means an unbounded precision. `tol` bounds the KKT residual as a
        fraction of a row's typical score, and infinity leaves a member as it is.
        """
        shrinkage, scales = self._shrinkage(l1_ratio, np.isinf(strengths[0])), self._scales()
        # The slope of a smoothed kink is known to fewer digits than a derivative is.
        tol = np.where(self.live, np.maximum(tol, 1e-6 * (not self.loss.smooth)), np.inf)
        known = np.r_[self._strengths, np.where(np.isinf(strengths), np.nan, strengths)]
        strengths, moves = np.nan_to_num(known[2:]), np.diff(known)
        if self.loss.smooth:
            with np.errstate(all="ignore"):
                strides = np.clip(np.nan_to_num(moves[1:] / moves[:-1], posinf=0, neginf=0), -1, 1)
            # About what the Newton steps would cost; but once they were needed, the next strength is no easier.
            budget = max(60, self.b[0].size // 4) if self._hard else max(600, 2 * self.b[0].size)
            leg = Leg(strengths, strides, tol, 1 if self._hard else min(len(strengths), self._ahead))
            trail, status, used = self._descend(shrinkage, scales, leg, min(budget, self.max_steps))
        else:
            trail, used = np.stack([self.b] * 2), 0
            status = np.where(tol[0] < np.inf, Status.MAX_STEPS, Status.CONVERGED)
        last = len(trail) - 2
        self._hard = bool(self._pending(status).any())
        if self._hard:
            self._finish(shrinkage, scales, strengths[last], tol[last], status, self.max_steps - used)
        status[np.isfinite(tol[last]) & self._unbounded(status)] = Status.FLAT
        self._earlier, self._strengths, self._cold = trail[-2], known[last + 1 : last + 3], False
        return np.concatenate([trail[1:-1], self.b[None]]), status

    def _finish(
        self, unit: Shrinkage, scales: Scales, strength: float, tol: np.ndarray, status: np.ndarray, max_steps: int
    ) -> None:
        """Solve the pending members by Newton steps; or if too many columns are in use, by more gradient steps."""
        shrinkage, limit = unit.scaled(strength), self.steps + max_steps
        own = scales._replace(tolerance=tol[:, None, None] * scales.tolerance)
        while (chosen := self._pending(status)).any() and self.steps < limit:
            if (working := self._working(shrinkage, chosen)) is None:
                leg = Leg(np.array([strength]), np.zeros(1), np.where(chosen, tol, np.inf)[None], 1)
                status[chosen] = self._descend(unit, scales, leg, limit - self.steps)[1][chosen]
                break
            width = 1.0 if self._cold else 1e-3 if self.loss.smooth else 1e-2
            steps = chosen * min(limit - self.steps, MAX_NEWTON_STEPS)
            end, scores = newton_steps(self.members, self.b, shrinkage, own, working, np.asarray(width), steps)
            self._take(end.model, scores, chosen, end.steps.max())
            status[chosen] = end.status[chosen]
            if not np.any(status == Status.RUNNING):
                break
        status[status == Status.RUNNING] = Status.MAX_STEPS

    def _shrinkage(self, l1_ratio: float, null: bool) -> Shrinkage:
        """The penalty at a strength of 1. Under `null` only the free coefficients are open."""
        factors, opened = self.lasso.l1, self.lasso.open & ((self.lasso.l1 == 0) | (not null))
        return self.lasso.replace(l1=l1_ratio * factors, l2=(1 - l1_ratio) * factors**2, open=opened)

    def _scales(self) -> Scales:
        """The scales, measured again whenever a coefficient beside the design's has moved: it may multiply the loss."""
        own = self.b[..., self.k :]
        if self._gauged is None or np.abs(own - self._gauged[0])[self.live].max(initial=0) > 0.5 * self._unit:
            self._gauged = own, measure(self.members, self.b)
        return self._gauged[1]

    def _pending(self, status: np.ndarray) -> np.ndarray:
        return (status != Status.CONVERGED) & ~self._unbounded()

    def _unbounded(self, status: np.ndarray | None = None) -> np.ndarray:
        """The members whose precision has run away; or, given how they ended, is running away unchecked."""
        if self.rows.dispersion is None:
            return np.zeros(len(self.b), bool)
        counted = self.rows.weights > 0
        beyond = np.any(counted & (self._model(self.b).dispersion(self.rows)[:, 0] > MAX_LOG_PRECISION), axis=1)
        if status is None:
            return beyond
        saturated = np.count_nonzero(self.b, axis=(1, 2)) >= counted.sum(1) * (self.b.shape[1] - 1)
        return beyond | (saturated & (status != Status.CONVERGED))

    def _descend(self, unit: Shrinkage, scales: Scales, leg: Leg, max_steps: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Gradient steps. Gives the solutions from the one before on, the last `Status`, and the steps at the last."""
        trail, padded = np.zeros((self._ahead + 2, *self.b.shape)), np.minimum(np.arange(self._ahead), leg.length - 1)
        trail[:2] = self._earlier, self.b
        leg = Leg(leg.strengths[padded], leg.strides[padded], leg.tol[padded], np.asarray(leg.length))
        end, gradient, taken = gradient_steps(self.members, trail, unit, scales, leg, np.asarray(max_steps))
        self.b = end.model[taken]
        self._take(end.model[taken + 1], gradient, np.isfinite(leg.tol[taken - 1]), end.steps.sum())
        return end.model[1 : taken + 2], np.array(end.status), int(end.steps[taken - 1])

    def _take(self, b: np.ndarray, scores: np.ndarray, chosen: np.ndarray, steps: int) -> None:
        mask = chosen[:, None, None]
        self.b, self.scores = np.where(mask, b, self.b), np.where(mask, scores, self.scores)
        self.steps += int(steps)

    def _working(self, shrinkage: Shrinkage, chosen: np.ndarray) -> np.ndarray | None:
        """Each member's columns for Newton steps: those in use, then those nearest to entering. `None` if too many."""
        (F, D, K), k = self.b.shape, self.k
        if D * K <= 200:
            return np.tile(np.arange(k), (F, 1))
        scores = np.where(shrinkage.open, self.scores, 0)[..., :k]
        force = np.linalg.norm(scores, axis=1) if shrinkage.grouped else np.abs(scores).max(axis=1)
        l1, allowed = shrinkage.l1[:, 0, :k], shrinkage.open[..., :k].any(axis=1)
        used = self.b[..., :k].any(axis=1) | (allowed & (l1 == 0))
        urge = np.where(used, np.inf, np.where(allowed, force / np.where(l1 > 0, l1, 1), -1))
        count = used.sum(axis=1)
        wanted = np.max((count + np.minimum(np.sum(~used & (urge > 1), axis=1), count // 2 + 8))[chosen])
        # Sizes only grow, and by powers of two, since each is compiled.
        size = max(self._size, 1 << int(max(wanted, 100 // D)).bit_length())
        self._size = size = min(k if 4 * size > 3 * k else size, DENSE_LIMIT // D - (K - k))
        if size < k and count[chosen].max() >= size:
            if not self.loss.smooth:
                raise DataError(
                    f"A penalized {self.loss.name!r} fit can keep at most {DENSE_LIMIT:,} for columns x parts, "
                    "and this one needs more. Use a stronger lasso, fewer columns, or a smooth method such as 'js'."
                )
            return None
        return np.sort(np.argsort(-urge, axis=1, kind="stable")[:, :size], axis=1)
