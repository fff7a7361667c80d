"""Cox's partial likelihood with Efron's rule for ties, delayed entry and strata, by cumulative sums.

The events lie in *slots*: by stratum, and within it from the latest to the earliest. A row is at risk throughout one
run of slots, so every sum over a risk set is a cumulative sum of what joins less what leaves. Weights play no part in
that layout, so folds and bootstrap replicates share it.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcoda.losses.base import Fitted
from jaxcoda.losses.expansion import Cells, Expansion
from jaxcoda.losses.outcomes import Outcome, Total, offset
from jaxcoda.models import Model, level_sums
from jaxcoda.models.links import Log
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace

ByRow = Float[Values, "m n"]
BySlot = Float[Values, "m slots"]


def risk_layout(spells: Float[np.ndarray, "3 n"], events: Float[np.ndarray, " n"]) -> Int[np.ndarray, "2..4 n"]:
    """`Rows.risk`, from each row's entry, exit and stratum.

    It holds each row's first slot, and each slot's first of its tie. Where rows enter late or there are strata, it goes
    on with the slot after each row's last, and then with any strata.
    """
    n, strata = len(events), spells[2].astype(int)
    late = bool(strata.any() or spells[0].max() >= spells[1, events > 0].min())
    ranks = np.unique(-spells[1::-1][: 1 + late], return_inverse=True)[1].reshape(-1, n) + strata * 2 * n
    slots = np.sort(ranks[0, events > 0])
    if strata.any():
        join, *leave = np.searchsorted(slots, ranks)
    else:  # the same, without a search
        join, *leave = np.cumsum(np.bincount(slots + 1, minlength=2 * n))[ranks]
    ties = np.pad(np.searchsorted(slots, slots), (0, n - len(slots)), "edge")
    return np.array([join, ties, *leave, *[strata] * bool(strata.any())], np.int32)


class RiskSets:
    """The risk sets at one linear predictor, in NumPy or JAX.

    Of d tied events, the j-th (from 0) has a risk set from which j / d of each of them has gone.

    Attributes:
        eta: The linear predictor less its stratum's mean, which keeps one stratum's sums from drowning the next's.
        risk: Each row's w exp(eta).
        weight: Each slot's weight: the mean of its tie's, or 0 if it has no event.
        total: The sum of `risk` over each slot's risk set.
        hazard: The baseline hazard's step in each slot.
    """

    def __init__(self, rows: Rows, eta: Float[Values, " n"]) -> None:
        self.xp = xp = namespace(rows.weights, eta)
        w, died = rows.weights, rows.y[0] > 0
        self.size = size = min(rows.slots or int(died.sum()), len(w))
        join, self.tie, self.leave = rows.risk[0], rows.risk[1, :size], rows.risk[2] if len(rows.risk) > 2 else None
        self.bins = join + died * (size + 1)  # the events have bins of their own, so that one pass sums both kinds

        eta, self.events = xp.where(w > 0, eta, 0), w * died
        if len(rows.risk) > 3:
            sums, mass = level_sums(xp.stack([w * eta, w]), rows.risk[3], len(w)).T
            self.eta = eta - (sums / xp.where(mass > 0, mass, 1))[rows.risk[3]]
        else:
            self.eta = eta - eta @ w / w.sum()
        self.risk = xp.where((w > 0) & (join < (size if self.leave is None else self.leave)), w * xp.exp(self.eta), 0)

        count, mass = self._joining(xp.stack([1.0 * (w > 0), w]))[1]
        place = xp.arange(size) - self.tie
        self.share = (place < count) / xp.maximum(count, 1)
        self.gone, self.weight = place * self.share, mass * self.share
        self.total = xp.where(place < count, self.sums(self.risk[None])[0], 1)
        self.hazard = self.weight / self.total

    def sums(self, values: ByRow) -> BySlot:
        """Sums over each slot's risk set."""
        changes, tied = self._joining(values)
        if self.leave is not None:
            changes = changes - level_sums(values, self.leave, self.size + 1)[:-1].T
        return self.xp.cumsum(changes, 1) - self.gone * tied

    def means(self, x: ByRow) -> BySlot:
        """The means of each slot's risk set, weighted by risk."""
        return self.sums(x * self.risk) / self.total

    def exposure(self, f: BySlot | float = 1.0) -> ByRow:
        """Each row's weighted expected events, with those of each slot times f."""
        xp = self.xp
        steps = xp.atleast_2d(f * self.hazard)
        later = xp.pad(xp.cumsum(steps[:, ::-1], 1)[:, ::-1], ((0, 0), (0, 1)))
        own = xp.hstack([later, later - self._by_tie(steps * self.gone)]).take(self.bins, 1, mode="clip")
        return self.risk * (own if self.leave is None else own - later.take(self.leave, 1, mode="clip"))

    def observed(self, f: BySlot) -> ByRow:
        """Each row's weighted event, times the mean of f in its tie."""
        return self.events * self._by_tie(f * self.share).take(self.bins - (self.size + 1), 1, mode="clip")

    def martingale(self, f: BySlot) -> ByRow:
        return self.observed(f) - self.exposure(f)

    def coupling(self, x: ByRow, f: Float[Values, " slots"] | float = 1.0) -> Float[Values, "m m"]:
        """The sum over slots of f times the outer product of `means`."""
        means = self.means(x)
        return (means * (f * self.weight)) @ means.T

    def of_slots(self, values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " slots"]:
        """On the host: each slot's value, which its tied events share."""
        first = np.zeros(2 * self.size + 2)
        first[self.bins] = values
        return first[self.tie + self.size + 1]

    def drowning(self) -> Bool[np.ndarray, " n"]:
        """On the host: the rows whose rounding error, which stays when they leave, spoils a sum's eighth digit."""
        later = np.nancumsum(np.abs(np.r_[self.hazard, 0])[::-1])[::-1]
        after = 0 if self.leave is None else later.take(self.leave, mode="clip")
        return np.finfo(float).eps * self.risk * after > 1e-8 * self.events.sum()

    @property
    def value(self) -> Values:
        return self.xp.log(self.total) @ self.weight - self.eta @ self.events

    def _joining(self, values: ByRow) -> tuple[BySlot, BySlot]:
        """The sums of the rows that join in each slot, and of the events in its tie."""
        others, events = self.xp.split(level_sums(values, self.bins, 2 * self.size + 2).T, 2, 1)
        return (others + events)[:, :-1], events.take(self.tie, 1, mode="clip")

    def _by_tie(self, values: BySlot) -> Float[Values, "m slots+1"]:
        return level_sums(values, self.tie, self.size + 1).T


@dataclass(frozen=True)
class Cox(Outcome, keeps_shortcuts=True):
    """Proportional hazards. The response says whether a row ended in the event, and `Rows.risk` when."""

    name = "cox"
    link = Log()
    measure = "hazard"
    largest = 1.0
    ranking = "concordance"
    separable: ClassVar[bool] = False

    def value(self, rows: Rows, fitted: Cells, dispersion: None) -> Array:
        return RiskSets(rows, fitted[0]).value

    def expand(self, rows: Rows, logits: Cells, dispersion: None) -> tuple[Array, Expansion]:
        sets = RiskSets(rows, logits[0] + offset(rows))
        expected = sets.exposure()
        return sets.value, Expansion(expected - sets.events, expected)

    def coupling(self, rows: Rows, fitted: Values) -> Float[Values, "k k"]:
        return RiskSets(rows, fitted[0]).coupling(rows.x)

    def constant(self, rows: Rows, total: Total) -> Values:
        return 0.0 * total(rows.weights)

    def start(self, model: Model, rows: Rows) -> Model:
        return model

    def reported(self, objective: Array, rows: Rows, fitted: Cells) -> Array:
        """With weights of mean 1 in the risk sets."""
        return objective + rows.y[0] @ rows.weights * jnp.log(jnp.sum(rows.weights > 0))

    def expected(self, fit: Fitted) -> Float[np.ndarray, "1 n"]:
        w = fit.rows.weights
        return np.maximum(RiskSets(fit.rows, fit.fitted[0]).exposure(), 0) / np.where(w > 0, w, 1)

    def information(self, fit: Fitted) -> Float[np.ndarray, "1 n"]:
        return self.expected(fit)

    def row_scores(self, fit: Fitted) -> tuple[Float[np.ndarray, "k n"], Float[np.ndarray, "k n"]]:
        """The score residuals, as columns that multiply the rows' scores in eta and the rest, which only events have.

        The columns are measured from the means of the risk sets that a row was in, and so also give its leverage.
        """
        sets = RiskSets(fit.rows, fit.fitted[0])
        means, expected = sets.means(fit.rows.x), sets.exposure()
        usual = sets.exposure(means) / np.where(expected > 0, expected, 1)
        return fit.rows.x - usual, sets.observed(means) - usual * sets.events
