"""Cox's partial likelihood with Efron's rule for ties, delayed entry and strata, by cumulative sums.

The events lie in *slots*: by stratum, and within it from the latest to the earliest. A row is at risk throughout one
run of slots, so every sum over a risk set is a cumulative sum of what joins less what leaves. Weights play no part in
that layout, so folds and bootstrap replicates share it.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcoda.losses.base import Fitted
from jaxcoda.losses.expansion import Cells, Expansion
from jaxcoda.losses.outcomes import Outcome, Total, offset
from jaxcoda.models import Model, level_sums
from jaxcoda.models.links import Log
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace

ByRow = Float[Values, "m n"]
BySlot = Float[Values, "m n"]


def risk_layout(spells: Float[np.ndarray, "3 n"], events: Float[np.ndarray, " n"]) -> Int[np.ndarray, "3|4 n"]:
    """`Rows.risk`, from each row's entry, exit and stratum.

    It holds each row's first slot and the one after its last; for each slot, the first of its tie; and any strata.
    """
    n, strata = len(events), spells[2].astype(int)
    ranks = np.unique(-spells[:2], return_inverse=True)[1].reshape(2, n) + strata * 2 * n
    slots = np.sort(ranks[1, events > 0])
    leave, join = np.searchsorted(slots, ranks)
    ties = np.pad(np.searchsorted(slots, slots), (0, n - len(slots)), "edge")
    return np.array([join, leave, ties, *[strata] * bool(strata.any())], np.int32)


class RiskSets:
    """The risk sets at one linear predictor, in NumPy or JAX.

    Of d tied events, the j-th (from 0) has a risk set from which j / d of each of them has gone.

    Attributes:
        eta: The linear predictor less its stratum's mean, which keeps one stratum's sums from drowning the next's.
        weight: Each slot's weight: the mean of its tie's, or 0 if it has no event.
        total: The sum of w exp(eta) over each slot's risk set.
        hazard: The baseline hazard's step in each slot.
    """

    def __init__(self, rows: Rows, eta: Float[Values, " n"]) -> None:
        self.xp = xp = namespace(rows.weights, eta)
        self.join, self.leave, self.tie, *strata = rows.risk
        w, self.died = rows.weights, rows.y[0]
        eta, self.events = xp.where(w > 0, eta, 0), w * self.died
        if strata:
            sums, mass = self._binned(xp.stack([w * eta, w]), strata[0])
            self.eta = eta - (sums / xp.where(mass > 0, mass, 1))[strata[0]]
        else:
            self.eta = eta - eta @ w / w.sum()
        self.risk = xp.where((w > 0) & (self.join < self.leave), w * xp.exp(self.eta), 0)

        count, mass = self._tied(xp.stack([1.0 * (self.events > 0), w]))
        place = xp.arange(len(w)) - self.tie
        self.share = (place < count) / xp.maximum(count, 1)
        self.gone, self.weight = place * self.share, mass * self.share
        self.total = xp.where(place < count, self.sums(self.risk[None])[0], 1)
        self.hazard = self.weight / self.total

    def sums(self, values: ByRow) -> BySlot:
        """Sums over each slot's risk set."""
        changes = self._binned(values, self.join) - self._binned(values, self.leave)
        return self.xp.cumsum(changes[:, :-1], 1) - self.gone * self._tied(values)

    def means(self, x: ByRow) -> BySlot:
        """The means of each slot's risk set, weighted by risk."""
        return self.sums(x * self.risk) / self.total

    def exposure(self, f: BySlot | float = 1.0) -> ByRow:
        """Each row's weighted expected events, with those of each slot times f."""
        xp = self.xp
        steps = xp.atleast_2d(f * self.hazard)
        later = xp.pad(xp.cumsum(steps[:, ::-1], 1)[:, ::-1], ((0, 0), (0, 1)))
        gone = self.died * self._binned(steps * self.gone, self.tie)[:, self.join]
        return self.risk * (later[:, self.join] - later[:, self.leave] - gone)

    def martingale(self, f: BySlot) -> ByRow:
        """Each row's weighted observed less expected events, with those of each slot times f."""
        return self.events * self._binned(f * self.share, self.tie)[:, self.join] - self.exposure(f)

    def coupling(self, x: ByRow, f: Float[Values, " n"] | float = 1.0) -> Float[Values, "m m"]:
        """The sum over slots of f times the outer product of `means`."""
        means = self.means(x)
        return (means * (f * self.weight)) @ means.T

    def of_slots(self, values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """On the host: each slot's value, which its tied events share."""
        first = np.zeros(len(values))
        first[self.join[self.died > 0]] = values[self.died > 0]
        return first[self.tie]

    @property
    def value(self) -> Values:
        return self.xp.log(self.total) @ self.weight - self.eta @ self.events

    def _tied(self, values: ByRow) -> BySlot:
        return self._binned(values * self.died, self.join)[:, self.tie]

    def _binned(self, values: ByRow, bins: Int[Values, " n"]) -> Float[Values, "m n+1"]:
        return level_sums(values, bins, len(bins) + 1).T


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
        return fit.rows.x - usual, sets.martingale(means) - usual * (sets.events - expected)
