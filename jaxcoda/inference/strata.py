"""Stratified samples, in which the differences between strata are no part of the noise.

A stratum's m units, with the totals s, add (sum s^2 - r m mean(s)^2) m / (m - r) to the meat of a sandwich. At r = 1
that is the usual survey formula (Binder, 1983), and at r = 0 it ignores the strata. If only m of the units sampled have
rows in the fit, r = m / sampled counts the others as totals of 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.design.specification import Sample
from jaxcoda.estimation.covariance import Errors
from jaxcoda.estimation.members import fit_member, member_key
from jaxcoda.inference.algebra import membership
from jaxcoda.inference.leverage import Cells, Codes, Hat
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.inference.moments import Moments
from jaxcoda.inference.robust import Robust
from jaxcoda.losses import Loss
from jaxcoda.models import Model
from jaxcoda.runtime.parameters import flatten
from jaxcoda.runtime.rows import Rows


class Centering(NamedTuple):
    """By row, what turns a unit's total s into scale x (s - pull x its stratum's total), whose squares give that meat.

    Attributes:
        strata: The row's stratum.
        portion: Its part of its unit: 1 over the unit's rows.
        pull: See above.
        scale: See above.
    """

    strata: Codes
    portion: Cells
    pull: Cells
    scale: Cells

    @classmethod
    def of(cls, sample: Sample, design: Rows | None = None) -> "Centering":
        """The textbook's; or, given the `design`, one that allows for the fit.

        Where the fit takes up the fraction h of each unit's mean, its units' totals are correlated by (h / (1 - h))^2,
        and centering would remove noise. With an effect for each stratum of two units, it would remove all. So r falls
        by that correlation.
        """
        assert sample.strata is not None
        (strata, sampled), units = sample.strata, sample.units
        portion = 1 / np.bincount(units)[units]
        m = np.round(np.bincount(strata, portion))[strata]
        r = m / sampled
        if design is not None:
            rows = design.take(slice(sample.n))
            hat = Hat(rows.weights[None], None if sample.clusters is None else units, rows.x, levels=rows.levels)
            of_mean = hat.spread(hat.sums(hat(hat.weights)) / hat.sums(hat.weights))[0]
            h = np.minimum(np.bincount(strata, portion * of_mean)[strata] / m, 0.5)
            r = r * (1 - (h / (1 - h)) ** 2)
        return cls(strata, portion, (1 - np.sqrt(1 - r)) / m, np.sqrt(m / (m - r)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Stratified(Linearization):
    """A linearization whose units' scores, and so their influences, are centered within strata."""

    centering: Centering

    def by_row(self, scores: Scores) -> Iterator[tuple[slice, Float[np.ndarray, "m c"]]]:
        strata, portion, pull, scale = self.centering
        totals = np.zeros((strata.max() + 1, self.size))
        for run, found in super().by_row(scores):
            totals[: strata[run].max() + 1] += membership(strata[run]) @ found.T
        for run, found in super().by_row(scores):
            yield run, scale[run] * (found - portion[run] * pull[run] * totals[strata[run]].T)


class StratifiedRobust(Robust):
    """The default's ingredients, with the degrees of freedom that the strata's means leave."""

    def __init__(self, linear: Stratified, units: Codes | None, by_part: Cells | None) -> None:
        super().__init__(linear, units, by_part)
        self.centering = linear.centering

    def judge(self, df: float | np.ndarray) -> Callable[[Moments], Errors]:
        """The G centered totals vary as fewer independent ones do: (m - r) / m of one for each."""
        plain, G = super().judge(df), self.centering.portion.sum()
        independent = self.centering.portion @ self.centering.scale**-2

        def errors(moments: Moments) -> Errors:
            even = moments.own**2 / G
            fourth = even + (moments.fourth - even) * G / independent
            return plain(moments._replace(fourth=fourth, concentration=moments.concentration + 1 / independent - 1 / G))

        return errors


@dataclass(frozen=True)
class StratifiedReplicate:
    """Refit with each unit's weight moved by a random sign, centered as its total is.

    As in Fay's method, the weights move half as far, so that they stay positive, and the estimate's change is doubled.
    """

    loss: Loss

    def __call__(self, shared: tuple[Rows, Model, Array, Centering, Array], number: Array) -> Array:
        rows, start, units, (strata, portion, pull, scale), seed = shared
        signs = jax.random.rademacher(member_key(seed, number), units.shape)[units]
        moves = scale * (signs - pull * jnp.zeros(len(units)).at[strata].add(portion * signs)[strata])
        solution = fit_member(self.loss, start, rows.replace(weights=rows.weights * (1 + moves / 2)), warm=True)
        return jnp.where(solution.converged, 2 * flatten(solution.model) - flatten(start), jnp.nan)
