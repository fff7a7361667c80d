"""Whether a short panel's slopes are corrected, kept as they are, or refused."""

import numpy as np

from jaxcoda.errors import DataError, listing, warn
from jaxcoda.estimation.estimate import Estimate, Optimum
from jaxcoda.estimation.penalized_fit import fit_penalized
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.unpenalized import frozen
from jaxcoda.estimation.warnings import PRECISION_WITHIN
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

    With T rows to a unit, whose effect has the variance v, the bias is of the order of v of the slopes, and what the
    analytic correction leaves is of the order of v / (T - 1). It is at most a half, as with two choices to a unit.
    """

    def __init__(self, panel: ShortPanel, estimate: Estimate) -> None:
        fit, self.units = estimate.fitted, max(panel.factors.values(), key=np.max)
        y, self.shares = both_parts(fit.rows.y, 1), both_parts(estimate.model.link.mean(fit.fitted), 1)
        self.weights, levels = self.shares * fit.rows.weights, self.units.max() + 1
        spare = max(len(self.units) - levels, 1)
        of_row = 4 * np.sum((np.sqrt(y) - np.sqrt(self.shares)) ** 2 @ fit.rows.weights) * len(self.units) / spare
        self.variance, self.spare_rows = of_row * levels / len(self.units), spare / levels
        self.noise = of_row / len(self.units) * max(estimate.columns - levels, 1)
        self.slopes = self.size(fit.fitted)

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
        return fraction <= TOLERATED or fraction**2 * self.slopes <= self.noise

    @property
    def is_negligible(self) -> bool:
        return self.is_tolerable(min(self.variance, 0.5))

    def is_removed_by(self, step: Cells) -> bool:
        """Not by a change of the logits that is over half the slopes, noise aside."""
        small = self.size(step) <= self.slopes / 4 + 4 * self.noise
        return small and self.is_tolerable(self.variance / self.spare_rows)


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
            _check_precision(panel)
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
    return estimate


def _check_precision(panel: ShortPanel) -> None:
    """A unit's effect leans toward its more precise rows, which the correction does not undo."""
    if (columns := panel.setup.rows.dispersion) is not None:
        for label, codes in panel.factors.items():
            own = columns[:, : len(codes)]
            if np.abs(own - own[:, np.unique(codes, return_index=True)[1][codes]]).max() > 1e-9:
                warn(f"{PRECISION_WITHIN} {label}, whose few rows bias its coefficients. They are not reported.")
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
