"""Solving one penalized problem and its training folds together, at one strength after another.

Every strength runs the same compiled programs. Proximal gradient steps come first, since they cost two matrix
products for all the members. Members that they leave unsolved, and losses with kinks, take Newton steps.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.curvature.objective import DENSE_LIMIT
from jaxcoda.errors import DataError
from jaxcoda.estimation.penalized import Members, Scales, gradient_steps, measure, newton_steps, start_others
from jaxcoda.host import own_settings
from jaxcoda.losses.base import MAX_LOG_PRECISION
from jaxcoda.optim.loop import Status
from jaxcoda.optim.shrinkage import Shrinkage

MAX_NEWTON_STEPS = 400
"""The most Newton steps on one working set."""


class Layout(NamedTuple):
    """How the columns of `Members` are penalized.

    Attributes:
        factors: For each member, what multiplies a column's coefficients before they are penalized. 0 leaves it free.
        open: For each member, the coefficients that may differ from zero.
        sums: For each constraint, ones on the columns whose coefficients sum to zero.
        symmetric: Whether every part has coefficients of its own.
        grouped: Whether a column's coefficients are penalized by their Euclidean norm.
        unit: The size of a coefficient: 1 on the logit scale, or the spread of a scalar response.
    """

    factors: Float[np.ndarray, "F k"]
    open: Bool[np.ndarray, "F D k"]
    sums: Float[np.ndarray, "m k"]
    symmetric: bool
    grouped: bool
    unit: float


class Sweep:
    """The members' current solutions, which each `solve` moves to another strength.

    Attributes:
        b: The coefficients, as `estimation.penalized` lays them out.
        pull: The gradient of the loss at `b`, up to multiples of the constraints.
        live: The members still to be solved.
        steps: How many steps have been taken in all.
    """

    def __init__(self, members: Members, layout: Layout, b: np.ndarray, max_steps: int) -> None:
        """`b` is each member's start."""
        self.loss, self.layout, self.max_steps, self.rows = members.loss, layout, max_steps, members.rows
        with own_settings():
            self.members = jax.device_put(members)
        self.b, self.k = b, len(members.rows.x)
        if members.others.dispersion is not None:
            self.b[:, 0, self.k :] = start_others(self.members, b)
        self.pull, self.live, self.steps = np.zeros_like(b), np.ones(len(b), bool), 0
        self._gauged: Any = None
        self._trail: list[tuple[float, np.ndarray]] = []
        self._hard, self._cold, self._size = False, True, 0

    def restart(self, b: np.ndarray) -> None:
        """Go on from these coefficients, which are near a solution."""
        self.b, self._trail, self._hard, self._cold = b, [], False, False

    def solve(self, strength: float, l1_ratio: float, tol: Any) -> np.ndarray:
        """Move to this strength, and give each member's `Status`. At infinity every penalized coefficient is zero.

        `tol` bounds the KKT residual as a fraction of a row's typical slope, for all members or for each. `FLAT` means
        an unbounded precision.
        """
        shrinkage, scales, start = self._shrinkage(strength, l1_ratio), self._scales(tol), self.b
        status, used = np.where(self.live, Status.MAX_STEPS, Status.CONVERGED), 0
        if self.loss.smooth:
            # About what the Newton steps would cost; but once they were needed, the next strength is no easier.
            budget = max(60, start[0].size // 4) if self._hard else max(600, 2 * start[0].size)
            self.b = self._guess(strength)
            used = self._descend(shrinkage, scales, status, min(budget, self.max_steps))
            self.b = np.where((status == Status.STALLED)[:, None, None], start, self.b)
        self._hard = bool(self._pending(status).any())
        while self._pending(status).any() and used < self.max_steps:
            if (working := self._working(shrinkage, self._pending(status))) is None:
                used += self._descend(shrinkage, scales, status, self.max_steps - used)
                break
            used += self._refine(shrinkage, scales, status, working, self.max_steps - used)
            if not np.any(status == Status.RUNNING):
                break
        status[status == Status.RUNNING] = Status.MAX_STEPS
        status[self.live & self._unbounded(status)] = Status.FLAT
        self.steps, self._cold = self.steps + used, False
        self._trail = [*self._trail[-2:], (strength, self.b)] if np.isfinite(strength) else []
        return status

    def _shrinkage(self, strength: float, l1_ratio: float) -> Shrinkage:
        factors, null = self.layout.factors[:, None], np.isinf(strength)
        l1, l2 = (0.0, 0.0) if null else (strength * l1_ratio, strength * (1 - l1_ratio))
        shifts = (self.layout.factors[0] > 0) & (l1 + l2 > 0) & self.layout.symmetric
        shifts[self.k :] = False
        tied: Any = np.flatnonzero(self.layout.sums.any(axis=0))
        allowed, few = self.layout.open & ((factors == 0) | ~null), 0 < 4 * len(tied) <= len(shifts)
        arrays: tuple[Any, Any, Any, Any, Any] = (l1 * factors, l2 * factors**2, allowed, self.layout.sums, shifts)
        return Shrinkage(*arrays, tied if few else None, self.layout.grouped)

    def _scales(self, tol: Any) -> Any:
        """The scales, measured again whenever the loss's own parameters have moved: they may multiply the loss."""
        (_, D, K), k, unit, own = self.b.shape, self.k, self.layout.unit, self.b[:, 0, self.k :]
        if self._gauged is None or np.abs(own - self._gauged[0])[self.live].max(initial=0) > 0.5:
            if not self.loss.smooth:
                bend = slope = np.asarray(self.rows.weights @ self.rows.y.T)
            else:
                bend, slope = (np.abs(a) for a in measure(self.members, self.b))
            parts, rest = np.maximum(bend[:, :D], 1e-3 * slope / unit + 1e-100), np.maximum(bend[:, D:], 1e-2)
            slope, total = np.maximum(slope, 1e-2 * parts * unit), parts.sum(axis=1, keepdims=True)

            def spread(by_part: np.ndarray, by_own: np.ndarray) -> np.ndarray:
                return np.where(np.arange(K) < k, by_part[..., None], np.pad(by_own, ((0, 0), (k, 0)))[:, None])

            self._gauged = own, spread(parts, rest), spread(slope, rest + 1e-4 * total), 1e-14 * total[:, 0] * unit**2
        _, curvature, slope, noise = self._gauged
        # The slope of a smoothed kink is known to fewer digits than a derivative is.
        floor = 1e-6 * (not self.loss.smooth)
        return Scales(curvature, np.maximum(np.reshape(tol, (-1, 1, 1)), floor) * slope, noise)

    def _guess(self, strength: float) -> np.ndarray:
        """The line through the last two solutions, stopped where a coefficient would cross zero."""
        if len(self._trail) < 2 or self._trail[-2][0] == self._trail[-1][0]:
            return self.b
        (before, earlier), (last, b) = self._trail[-2:]
        guess = b + np.clip((strength - last) / (last - before), -1, 1) * (b - earlier)
        product = np.sum(guess * b, axis=1, keepdims=True) if self.layout.grouped else guess * b
        crossed = (product <= 0) & (self.layout.factors[:, None] > 0) & ~self.layout.sums.any(axis=0)
        return np.where(crossed, 0, guess)

    def _pending(self, status: np.ndarray) -> np.ndarray:
        return (status != Status.CONVERGED) & ~self._unbounded()

    def _unbounded(self, status: np.ndarray | None = None) -> np.ndarray:
        """The members whose precision has run away; or, given how they ended, is running away unchecked."""
        if self.rows.dispersion is None:
            return np.zeros(len(self.b), bool)
        counted = self.rows.weights > 0
        beyond = np.any(
            counted & (self.b[:, 0, -len(self.rows.dispersion) :] @ self.rows.dispersion > MAX_LOG_PRECISION), axis=1
        )
        if status is None:
            return beyond
        saturated = np.count_nonzero(self.b[..., : self.k], axis=(1, 2)) >= counted.sum(1) * (self.b.shape[1] - 1)
        return beyond | (saturated & (status != Status.CONVERGED))

    def _descend(self, shrinkage: Shrinkage, scales: Scales, status: np.ndarray, max_steps: int) -> int:
        chosen = status != Status.CONVERGED
        end, gradient = gradient_steps(self.members, self.b, shrinkage, scales, chosen, np.asarray(max_steps))
        return self._take(end, gradient, status, chosen)

    def _refine(self, shrinkage: Shrinkage, scales: Scales, status: np.ndarray, working: Any, max_steps: int) -> int:
        chosen = self._pending(status)
        width = 1.0 if self._cold else 1e-3 if self.loss.smooth else 1e-2
        limits = (np.asarray(self.layout.unit), np.asarray(width), chosen * min(max_steps, MAX_NEWTON_STEPS))
        end, pull = newton_steps(self.members, self.b, shrinkage, scales, working, limits)
        return self._take(end, pull, status, chosen)

    def _take(self, end: Any, pull: np.ndarray, status: np.ndarray, chosen: np.ndarray) -> int:
        mask = chosen[:, None, None]
        self.b, self.pull = np.where(mask, end.model, self.b), np.where(mask, pull, self.pull)
        status[chosen] = end.status[chosen]
        return int(np.max(end.steps))

    def _working(self, shrinkage: Any, chosen: np.ndarray) -> np.ndarray | None:
        """Each member's columns for Newton steps: those in use, then those nearest to entering. `None` if too many."""
        (F, D, _), k = self.b.shape, self.k
        if D * k <= 200:
            return np.tile(np.arange(k), (F, 1))
        pull = np.where(shrinkage.open, self.pull, 0)[..., :k]
        force = np.linalg.norm(pull, axis=1) if self.layout.grouped else np.abs(pull).max(axis=1)
        l1, allowed = shrinkage.l1[:, 0, :k], shrinkage.open[..., :k].any(axis=1)
        used = self.b[..., :k].any(axis=1) | (allowed & (l1 == 0))
        urge = np.where(used, np.inf, np.where(allowed, force / np.where(l1 > 0, l1, 1), -1))
        count = used.sum(axis=1)
        wanted = np.max((count + np.minimum(np.sum(~used & (urge > 1), axis=1), count // 2 + 8))[chosen])
        # Sizes only grow, and by powers of two, since each is compiled.
        size = max(self._size, 1 << int(max(wanted, 100 // D)).bit_length())
        self._size = size = min(k if 4 * size > 3 * k else size, DENSE_LIMIT // D)
        if size < k and count[chosen].max() >= size:
            if not self.loss.smooth:
                raise DataError(
                    f"A penalized {self.loss.name!r} fit can keep at most {DENSE_LIMIT:,} for columns x parts, "
                    "and this one needs more. Use a stronger lasso, fewer columns, or a smooth method such as 'js'."
                )
            return None
        return np.sort(np.argsort(-urge, axis=1, kind="stable")[:, :size], axis=1)
