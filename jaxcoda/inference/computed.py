"""The `Uncertainty` of a fit that has errors: from its rows, or from its file."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError, warn
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.uncertainty import Mix, Resampling, Solved, Uncertainty
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference.bootstrap import bootstrap, check_resampling
from jaxcoda.inference.hessians import size_limit
from jaxcoda.inference.instruments import InstrumentMoments
from jaxcoda.inference.line_clusters import check_line_clusters, line_clustered
from jaxcoda.inference.sampling import Sampling
from jaxcoda.inference.short_panels import Debiased


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(Uncertainty):
    """Each piece is computed on first use.

    Attributes:
        source: The solution, or a function that finds it again.
        replicates: The bootstrap's parameter vectors, if they have been drawn already.
        stored: The covariance of a file, if it is not to come from the rows.
        debiased: Whether these are the errors of a short panel's corrected parameters.
    """

    source: Solved | Callable[[], Solved]
    replicates: Float[np.ndarray, "B P"] | None = None
    stored: Covariance | None = None
    debiased: bool = False

    def __getstate__(self) -> dict[str, object]:
        """A covariance may hold a solver, which cannot be pickled. It is computed again."""
        return {name: value for name, value in vars(self).items() if name not in ("covariance", "sampling")}

    @functools.cached_property
    def solved(self) -> Solved:
        return self.source if isinstance(self.source, Solved) else self.source()

    @functools.cached_property
    def covariance(self) -> Covariance:
        draws = self.draws[~np.isnan(self.draws).any(axis=1)] if self.vcov == "bootstrap" else None
        return dataclasses.replace(self.stored or self._from_rows(), draws=draws)

    def _from_rows(self) -> Covariance:
        if self.solved.setup.spec.line_cluster:
            return line_clustered(self.solved, self.vcov)
        covariance, first = self.sampling.covariance(), self.solved.setup.first
        if first is None or self.vcov != "robust" or len(first.names) > 1:
            return covariance
        return InstrumentMoments(self.solved, self.vcov).allowing_for_weakness(covariance)

    @functools.cached_property
    def draws(self) -> Float[np.ndarray, "B P"]:
        if self.vcov != "bootstrap":
            raise DataError("This fit has no bootstrap draws. Call `bootstrap()` first.")
        return self.draw(self.resampling) if self.replicates is None else self.replicates

    def draw(self, resampling: Resampling, progress: bool = True) -> Float[np.ndarray, "B P"]:
        if isinstance(self.sampling, Debiased):
            check_resampling(self.solved, resampling)
            return self.sampling.draws(resampling)
        return bootstrap(self.solved, resampling, progress)

    def each_part(self, mix: Mix) -> Errors | None:
        if self.stored or self.solved.setup.first or self.solved.setup.spec.line_cluster:
            return None
        return self.sampling.each_part(mix)

    @functools.cached_property
    def sampling(self) -> Sampling:
        return (Debiased if self.debiased else Sampling)(*self.solved, self.vcov)


def with_errors(estimate: Estimate, vcov: str | NeweyWest) -> Estimate:
    """An unpenalized estimate with errors of this kind, unless they would not fit in memory."""
    assert estimate.solved is not None
    setup, model = estimate.solved
    if reason := size_limit(setup.loss, model, setup.sample.n):
        missing = f"This fit has no standard errors, since they would not fit in memory. {reason}"
        return estimate.replace(uncertainty=Uncertainty(vcov=vcov, missing=missing))
    if setup.spec.line_cluster:
        check_line_clusters(estimate.solved, vcov)
    if setup.first and vcov == "robust" and (weak := InstrumentMoments(estimate.solved, vcov).too_weak()):
        warn(weak)
        return estimate.replace(uncertainty=Uncertainty(vcov=vcov, missing=weak))
    return estimate.replace(uncertainty=Computed(vcov=vcov, source=estimate.solved))


def bootstrapped(estimate: Estimate, resampling: Resampling, progress: bool) -> Estimate:
    if estimate.spec.instrumented or estimate.spec.line_cluster:
        raise DataError("The bootstrap takes no instruments, and no clusters by line. Use the default errors.")
    solved = estimate.require_solved()
    if isinstance(estimate.uncertainty.vcov, NeweyWest):
        raise DataError(
            "The bootstrap treats rows as independent, which NeweyWest denies. Refit with cluster= on blocks of time."
        )
    plain = Computed(vcov="bootstrap", resampling=resampling, source=solved)
    optimum = estimate.optimum and estimate.optimum._replace(uncertainty=plain)
    own = dataclasses.replace(plain, debiased=optimum is not None)
    return estimate.replace(
        uncertainty=dataclasses.replace(own, replicates=own.draw(resampling, progress)), optimum=optimum
    )
