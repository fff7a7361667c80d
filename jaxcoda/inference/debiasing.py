"""Whether a short panel's slopes are corrected, kept as they are, or refused."""

import numpy as np

from jaxcoda.errors import DataError, listing, warn
from jaxcoda.estimation.estimate import Estimate, Optimum
from jaxcoda.estimation.penalized_fit import fit_penalized
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.unpenalized import frozen
from jaxcoda.estimation.warnings import PRECISION_HIDDEN, PRECISION_WITHIN, TOLERATED_ERRORS
from jaxcoda.inference.computed import Computed
from jaxcoda.inference.leverage import Cells
from jaxcoda.inference.pairwise import both_parts
from jaxcoda.inference.short_panels import Debiased, ShortPanel
from jaxcoda.models import level_sums
from jaxcoda.penalties import ElasticNet
from jaxcoda.runtime.parameters import unflatten

TOLERATED = 0.03
"""A bias of this fraction of the slopes is accepted, however small their noise."""


class Bias:
    """How large a short panel's bias can be. Sizes are mean squares of the logits within units.

    A unit that is longer than the panel's `length` counts only for the smaller bias that it gives.

    With T rows to a unit, whose effect has the variance v, the bias is of the order of v of the slopes, and what the
    analytic correction leaves is of the order of v / (T - 1). It is at most a half, as with two choices to a unit.

    That holds for KL and the likelihoods. Any other loss's bias rests on tails of the noise that a unit's few rows do
    not show, and reaches v. Its correction counts only for what it takes off the slopes, and since that bound is met,
    it must lie within `TOLERATED_ERRORS` of their noise.
    """

    def __init__(self, panel: ShortPanel, estimate: Estimate) -> None:
        fit, self.units = estimate.fitted, max(panel.factors.values(), key=np.max)
        y, self.shares = both_parts(fit.rows.y, 1), both_parts(estimate.model.link.mean(fit.fitted), 1)
        levels, shortness = self.units.max() + 1, np.minimum(panel.length / np.bincount(self.units), 1)
        self.weights = self.shares * (fit.rows.weights * shortness[self.units] ** 2)
        spare = max(len(self.units) - levels, 1)
        of_row = 4 * np.sum((np.sqrt(y) - np.sqrt(self.shares)) ** 2 @ fit.rows.weights) * len(self.units) / spare
        self.variance, self.spare_rows = of_row / panel.length, max(panel.length - 1, 1 / levels)
        self.noise = of_row / len(self.units) * max(estimate.columns - levels, 1)
        self.logits, self.slopes = fit.fitted, self.size(fit.fitted)
        self.rests_on_tails = not (panel.setup.loss.classical or panel.setup.loss.canonical)

    def size(self, logits: Cells) -> float:
        units, weights = self.units, self.weights
        logits, mass = np.where(weights > 0, both_parts(logits), 0), level_sums(weights, units, units.max() + 1)
        logits -= np.sum(self.shares * logits, axis=0)
        for _ in range(5):  # less each unit's effects and each row's constant
            logits -= (level_sums(weights * logits, units, len(mass)) / (mass + 1e-300))[units].T
            logits -= np.sum(self.shares * logits, axis=0)
        return float(np.sum(weights * logits**2))

    def is_tolerable(self, fraction: float) -> bool:
        """Whether this fraction of the slopes is small, or within their noise."""
        errors = TOLERATED_ERRORS if self.rests_on_tails else 1
        return fraction <= TOLERATED or fraction**2 * self.slopes <= errors**2 * self.noise

    @property
    def is_negligible(self) -> bool:
        return self.is_tolerable(min(self.variance, 0.5))

    def is_removed_by(self, step: Cells) -> bool:
        """Not by a change of the logits that is over half the slopes, noise aside."""
        small = self.size(step) <= self.slopes / 4 + 4 * self.noise
        left = self.variance / self.spare_rows
        if self.rests_on_tails:
            removed = 1 - np.sqrt(self.size(self.logits + step) / (self.slopes + 1e-300))
            left = max(left, self.variance - removed)
        return small and self.is_tolerable(left)


def debiased(estimate: Estimate) -> Estimate:
    """The same with a short panel's parameters corrected. If they cannot be, their bias must be negligible."""
    assert estimate.solved is not None
    (setup, optimum), plain = estimate.solved, estimate.uncertainty
    if (panel := ShortPanel.find(setup)) is None:
        return estimate
    if not plain.missing and setup.loss.smooth and optimum.link.linear:
        uncertainty = Computed(vcov=plain.vcov, source=estimate.solved, debiased=True)
        sampling = uncertainty.sampling
        assert isinstance(sampling, Debiased)
        if panel.correction == "pairwise" or Bias(panel, estimate).is_removed_by(
            sampling.step.eta(setup.rows).linear[:, : setup.sample.n]
        ):
            _check_precision(panel, plain.vcov, corrected=True)
            model = frozen(setup.restore(unflatten(optimum, sampling.corrected)))
            return estimate.replace(
                model=model, uncertainty=uncertainty, optimum=Optimum(estimate.model, plain, panel.correction)
            )
    if not Bias(panel, estimate).is_negligible:
        raise DataError(
            f"With so few rows to each level of {listing(panel.factors)}, the slopes of this "
            f"{setup.spec.family.name!r} fit are too biased to correct. Use method='kl' with one such factor and no "
            "nests, or 'logratio'; or pass debias=False for the uncorrected slopes, whose effects in share points hold."
        )
    _check_precision(panel, plain.vcov, corrected=False)
    return estimate


def _check_precision(panel: ShortPanel, vcov: object, corrected: bool) -> None:
    """Refuse the classical errors that rest on a biased precision, and warn of one that is not reported.

    The units' effects take up 1 / T of the noise, which may be all the overdispersion of counts: an infinite precision
    has no correction. And an effect leans toward its unit's more precise rows, which the correction does not undo.
    """
    if panel.setup.spec.precision is None:
        return
    factors, taken = listing(panel.factors), max(map(np.max, panel.factors.values())) / panel.setup.sample.n
    if vcov == "classical" and 1 - np.sqrt(1 - taken) > TOLERATED:
        raise DataError(
            f"With so few rows to each level of {factors}, their effects hide some of the noise, and the classical "
            f"errors of this {panel.setup.spec.family.name!r} fit would be too small. Use the default `vcov`."
        )
    if (columns := panel.setup.rows.dispersion) is None or not corrected:
        warn(
            f"{PRECISION_HIDDEN} {factors}, whose few rows let them hide some of the noise. It is not reported, and "
            "the slopes and their default errors do not need it."
        )
        return
    for label, codes in panel.factors.items():
        own = columns[:, : len(codes)]
        if np.abs(own - own[:, np.unique(codes, return_index=True)[1][codes]]).max() > 1e-9:
            warn(
                f"{PRECISION_WITHIN} {label}, whose few rows bias its coefficients. They are not reported. Use terms "
                "that are constant within those levels, or pass debias=False."
            )
            return


def penalized(setup: Setup, penalty: ElasticNet, max_steps: int | None, near: np.ndarray | None = None) -> Estimate:
    """`fit_penalized`, with a warning where free effects inflate the slopes. A listed factor's are penalized."""
    estimate = fit_penalized(setup, penalty, max_steps, near)
    panel = ShortPanel.find(setup, listed=False) if setup.factors.sizes else None
    if panel is not None and not Bias(panel, estimate).is_negligible:
        warn(
            f"With so few rows to each level of {listing(panel.factors)}, the slopes are too large before the penalty "
            "shrinks them. Only a fit without a penalty is corrected for that."
        )
    return estimate
