"""Short panels: which fits have biased slopes, their correction, and its errors.

A unit's effect is as noisy as its few rows, and under a nonlinear loss that biases the slopes however many units there
are. The corrected parameters have a `Linearization` like any others, so every kind of errors and tests serves them.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxcoda.design.factors import Categorical
from jaxcoda.design.problem import pad
from jaxcoda.errors import DataError, listing
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.uncertainty import Resampling
from jaxcoda.inference.algebra import MAX_VALUES, runs
from jaxcoda.inference.incidental import score_bias
from jaxcoda.inference.leverage import Codes
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.inference.pairwise import Expanded, Pairs, both_parts
from jaxcoda.inference.sampling import Sampling, singletons, to_raw
from jaxcoda.inference.shortness import FEWEST_LEVELS, short_length
from jaxcoda.inference.strata import Centering
from jaxcoda.losses.outcomes import offset
from jaxcoda.models import Eta, Model
from jaxcoda.models.absorbed import is_nested
from jaxcoda.optim.objective import DENSE_LIMIT
from jaxcoda.runtime.parameters import count, flatten, unflatten
from jaxcoda.runtime.rows import Rows

MAX_LENGTH = 13
"""The most rows to a unit for pairs. The analytic correction errs by 1 / rows^2, so longer units can do without."""

MAX_CELLS = MAX_VALUES // 5
"""The most pairs x parts, if some units are longer."""

MAX_WORK = 50_000_000_000
"""The most pairs x coefficients^2."""


class ShortPanel(NamedTuple):
    """A setup with the rows' levels in its short `factors`, by label; and the kind of `correction` that it takes.

    `spanned` names those factors and the coarser ones, such as the households of persons, which add no effect.
    `length` is the `short_length` of the shortest.
    """

    setup: Setup
    factors: dict[str, Codes]
    correction: str
    spanned: frozenset[str]
    length: float

    @classmethod
    def find(cls, setup: Setup, listed: bool = True) -> "ShortPanel | None":
        """Among the absorbed factors, and those `listed` as terms."""
        design, n, correction = setup.spec.design, setup.sample.n, setup.loss.correction
        own, fewest = setup.columns if listed else len(setup.rows.x), min(FEWEST_LEVELS, 2 * n**0.5)
        if correction is None or own + setup.absorbed < fewest:
            return None
        factors = dict(zip(setup.factors.labels, setup.factors.codes[:, :n], strict=True))
        terms = design.terms.keys() - {
            block.term
            for block in design.blocks
            if not all(isinstance(design.factors[name], Categorical) for name, _ in block.factors)
        }
        if listed and sum(len(design.terms[term]) for term in terms) + 1 >= fewest:
            factors |= {label: codes for label, _, codes in design.cells(setup.sample.frame) if label in terms}
        short: dict[str, Codes] = {}
        spanned, lengths = set(), []
        for label, codes in sorted(factors.items(), key=lambda factor: -factor[1].max()):
            if any(is_nested(finer, codes) for finer in short.values()):
                spanned.add(label)
            elif (length := short_length(codes, setup)) is not None:
                short[label] = codes
                lengths.append(length)
        if not short:
            return None
        sizes = max(map(np.bincount, short.values()), key=len)
        others, pairs = own + setup.absorbed - len(sizes), int(sizes @ (sizes - 1)) // 2
        unbiased = setup.by_part is None and setup.spec.precision is None
        if others + (not setup.loss.separable) <= 0 and unbiased:  # Cox's columns lack the constant
            return None
        if not setup.loss.separable:
            raise DataError(
                f"With so few rows to each level of {listing(short)}, a coefficient for each biases the hazard ratios. "
                "Put it in strata(), which has no such bias; or pass debias=False."
            )
        columns = others + (0 if setup.by_part is None else len(setup.by_part.cells))
        size = columns * (D := len(setup.rows.y))
        few = 2 * pairs <= (MAX_LENGTH - 1) * n or (min(lengths) <= MAX_LENGTH and pairs * D <= MAX_CELLS)
        affordable = few and 0 < size <= DENSE_LIMIT and pairs * size**2 <= MAX_WORK
        if len(short) > 1 or not affordable or size * count(setup.template) > MAX_VALUES:
            correction = "analytic"
        return cls(setup, short, correction, frozenset(spanned | short.keys()), min(lengths))

    def pairs(self, rows: Rows) -> Pairs:
        """Those of the setup's rows, or of a null model's."""
        (units,), n, by_part = self.factors.values(), self.setup.sample.n, self.setup.template.by_part
        absorbed = zip(self.setup.factors.labels, self.setup.factors.codes[:, :n], strict=True)
        others = [codes for name, codes in absorbed if name not in self.spanned]
        rows = rows if rows.totals is None else rows.replace(weights=rows.weights * rows.totals)
        return Pairs(rows.take(slice(n)), units, others, 0 if by_part is None else len(by_part.shared))

    def bias(self, linear: Linearization) -> Scores:
        """The bias of each row's scores. The factors' add.

        A unit of one row has no residual to show its noise, and all its pull on a precision is bias. It is scaled as
        the others' residuals are, by the fraction of the noise that the effects leave.
        """
        loss, rows, n = self.setup.loss, self.setup.rows, self.setup.sample.n
        each = [
            score_bias(loss, linear.model, rows, pad(codes, len(rows.weights), 0).astype(int))
            for codes in self.factors.values()
        ]
        cells, own = jax.tree.map(lambda *biases: np.sum(biases, axis=0)[:, :n], *each)
        if own is not None:
            weights, units = rows.weights[:n], max(self.factors.values(), key=np.max)
            left = max(1 - np.sum(np.bincount(units, weights**2) / np.bincount(units, weights)), 1e-9)
            own = np.where(singletons(list(self.factors.values()), n), linear.scores.own / left, own)
        return Scores(cells, own)

    def at_null(self, linear: Linearization, null: Rows, tested: list[int]) -> Linearization:
        """The corrected form of a linearization at the optimum of a null model, which has the rows `null`.

        Pairs say nothing of the units' own columns, if those are `tested`. The analytic bias mostly scales the other
        slopes, which the null's refit takes up.
        """
        own = [c for label in self.spanned for c in self.setup.spec.design.terms.get(label, ())]
        if self.correction == "analytic" or not set(own).isdisjoint(tested):
            return linear
        logits, whole = both_parts(_logits(linear.model, linear.fit.rows)), self.pairs(self.setup.rows)
        if len((restricted := self.pairs(null)).ties):
            logits = logits + restricted.logits(restricted.minimize(logits).coef)
        return whole.linearized(linear, whole.expand(logits, np.zeros(len(whole.ties))))[0]


@dataclass(frozen=True, eq=False)
class Debiased(Sampling):
    """The sampling variation of a short panel's corrected parameters. `model` is still the optimum."""

    @functools.cached_property
    def panel(self) -> ShortPanel:
        if (found := ShortPanel.find(self.setup)) is None:
            raise DataError("These rows are no short panel, so they have no corrected slopes. Fit the model again.")
        return found

    @functools.cached_property
    def step(self) -> Model:
        """From the optimum to the corrected parameters, for the solver's columns."""
        linear, step = self._at_optimum
        if step is not None:
            return unflatten(self.model, step)
        found = unflatten(self.model, linear.solve(_summed(linear, self.panel.bias(linear))[None])[0])
        if (own := found.dispersion) is None:
            return found
        # The bias is linear in a variance, 1 / phi, and the step was taken in log phi.
        mean = float(own(linear.fit.rows)[0] @ linear.fit.rows.weights)
        return found.replace(dispersion=own.replace(coef=own.coef * (np.log1p(-mean) / -mean if mean < 0 else 1)))

    @property
    def corrected(self) -> Float[np.ndarray, " P"]:
        return flatten(self.model) + flatten(self.step)

    def draws(self, resampling: Resampling) -> Float[np.ndarray, "B raw"]:
        """The score bootstrap (Kline and Santos, 2012): one Newton step under each replicate's weights."""
        (linear, _), units, rng = self._at_optimum, self.setup.sample.units, np.random.default_rng(resampling.seed)
        G, steps = units.max() + 1, np.empty((resampling.replicates, linear.size))
        centering = Centering.of(self.setup.sample, self.setup.rows) if self.setup.spec.strata else None
        for step in steps:
            resampled = resampling.kind == "resample"
            weights = np.bincount(rng.integers(G, size=G), minlength=G) if resampled else rng.exponential(size=G)
            moves = (weights / weights.mean() - 1)[units]
            if centering is not None:
                strata, portion, pull, scale = centering
                moves = scale * (moves - pull * np.bincount(strata, portion * moves)[strata])
            step[:] = _summed(linear, linear.scores, moves)
        for run in runs(len(steps), linear.size, least=16):
            steps[run] = linear.solve(steps[run])
        return to_raw(self.setup, self.model, self.corrected - steps)

    def _linearize(self, model: Model, rows: Rows) -> Linearization:
        return self._at_optimum[0] if model is self.model else self._correct(super()._linearize(model, rows))[0]

    @functools.cached_property
    def _at_optimum(self) -> tuple[Linearization, Float[np.ndarray, " P"] | None]:
        return self._correct(super()._linearize(self.model, self.setup.rows))

    def _correct(self, linear: Linearization) -> tuple[Linearization, Float[np.ndarray, " P"] | None]:
        """The pairwise linearization and its step from the optimum. The analytic correction keeps the plain errors."""
        if self.panel.correction == "pairwise":
            return self._pairwise[0].linearized(linear, self._pairwise[1])
        return linear, None

    @functools.cached_property
    def _pairwise(self) -> tuple[Pairs, Expanded]:
        pairs = self.panel.pairs(self.setup.rows)
        return pairs, pairs.minimize(_logits(self.model, pairs.rows))


def _logits(model: Model, rows: Rows) -> Float[np.ndarray, "D n"]:
    return model.eta(rows).linear + offset(rows)


def _summed(linear: Linearization, scores: Scores, weights: Float[np.ndarray, " n"] | float = 1.0) -> np.ndarray:
    """The sum of the rows' scores, in the parameters."""
    cells, own = (a if a is None else a * weights for a in scores)
    return flatten(linear.model.backward(linear.fit.rows, Eta(cells, cells, dispersion=own)))
