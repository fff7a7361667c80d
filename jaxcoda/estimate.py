"""`Estimate`: the plain record of a fit, which effects, tables, plots and the saved file read."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.hessians import size_limit
from jaxcoda.covariance.record import Covariance, Errors
from jaxcoda.covariance.textbook import NeweyWest
from jaxcoda.design.points import Points, points
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError
from jaxcoda.losses.base import Fitted
from jaxcoda.models import Model
from jaxcoda.penalties import ElasticNet
from jaxcoda.rows import Rows
from jaxcoda.sampling import Mix, Sampling
from jaxcoda.uncertainty import Resampling, Solved


class Saved(NamedTuple):
    """What a fit that was read from a file knows without its rows.

    Attributes:
        covariance: As it was saved; or `None` if it comes from the rows, or `why_no_errors` says why not.
        measures: The fields of `Measures`.
        facts: What a summary says about the rows.
        reading: How the table fitted was read.
        solve: Solves an estimate's rows again.
    """

    covariance: Covariance | None
    why_no_errors: str | None
    measures: dict[str, Any]
    facts: dict[str, str]
    reading: dict[str, Any]
    solve: Callable[["Estimate"], Solved]


@dataclass(frozen=True, eq=False)
class Estimate:
    """A specification with its parameters, and on first use their covariance.

    Attributes:
        spec: The model, and how it reads any rows.
        sample: The rows fitted, or `None` if they were not saved.
        model: Maps `(design row, available)` to log shares, or to a scalar response's mean.
        objective: The sum over rows of weight x loss.
        converged: Whether the solver met its tolerance.
        steps: How many steps it took.
        vcov: The kind of covariance.
        columns: How many independent row-level columns the mean has, with those that absorbed factors stand for.
        parameters: How many independent parameters were estimated.
        limits: If parts are pinned, for each row-level coefficient: 0, the infinity to which it runs, or NaN.
        notices: The warnings that the fit gave.
        penalty: The penalty, or `None`.
        penalized: The row-level coefficients as they were penalized.
        solved: The whitened problem and its solution, which errors and tests need. A penalized fit has none.
        resampling: How the bootstrap is drawn, if `vcov` is that.
        replicates: Its parameter vectors, if they have been drawn already.
        max_steps: The limit on the steps of a refit.
        saved: For a fit that was read from a file, what stands in for `solved` and the rows.
    """

    spec: Specification
    sample: Sample | None
    model: Model
    objective: float
    converged: bool
    steps: int
    vcov: str | NeweyWest
    columns: int
    parameters: int
    limits: Float[np.ndarray, "c D"] | None = None
    notices: tuple[str, ...] = ()
    penalty: ElasticNet | None = None
    penalized: Float[np.ndarray, "c D"] | None = None
    solved: Solved | None = None
    resampling: Resampling = Resampling()  # noqa: RUF009
    replicates: Float[np.ndarray, "B P"] | None = None
    max_steps: int | None = None
    saved: Saved | None = None

    def replace(self, **changes: Any) -> "Estimate":
        return dataclasses.replace(self, **changes)

    @property
    def why_no_errors(self) -> str | None:
        """The reason why there are no standard errors, or `None` if there are."""
        if self.saved is not None:
            return self.saved.why_no_errors
        if self.penalty is not None:
            return (
                "A penalized fit has no standard errors: its shrinkage and selection bias them, and intervals would "
                "not cover."
            )
        if not self.converged:
            return "This fit did not converge, so it has no standard errors."
        if (solved := self.solved) is None:
            return None
        reason = size_limit(solved.setup.loss, solved.model, solved.setup.sample.n)
        return reason and f"This fit has no standard errors, since they would not fit in memory. {reason}"

    @functools.cached_property
    def covariance(self) -> Covariance | None:
        """That of `flatten(model)`, or `None` if there are no errors."""
        if self.why_no_errors:
            return None
        if self.saved is not None and self.saved.covariance is not None:
            return self.saved.covariance
        draws = self.draws[~np.isnan(self.draws).any(axis=1)] if self.vcov == "bootstrap" else None
        return dataclasses.replace(self._sampling.covariance(), draws=draws)

    def each_part(self, mix: Mix) -> Errors | None:
        """See `Sampling.each_part`."""
        stored = self.saved is not None and self.saved.covariance is not None
        return None if stored or self.why_no_errors else self._sampling.each_part(mix)

    @functools.cached_property
    def _sampling(self) -> Sampling:
        solved = self.require_solved()
        return Sampling(solved.setup, solved.model, self.vcov)

    @functools.cached_property
    def draws(self) -> Float[np.ndarray, "B P"]:
        """The bootstrap's parameter vectors; NaN for a replicate that failed."""
        if self.vcov != "bootstrap":
            raise DataError("This fit has no bootstrap draws. Call `bootstrap()` first.")
        return self.require_solved().bootstrap(self.resampling) if self.replicates is None else self.replicates

    @functools.cached_property
    def fitted(self) -> Fitted:
        """The rows fitted, as a loss reads them, with the model's values at them."""
        sample = self.require_sample()
        fitted, dispersion = self.values(points(self.spec, sample), sample.frame)
        offered = np.isfinite(fitted)
        rows = Rows(None, sample.y, sample.weights, None if offered.all() else offered, sample.totals)
        return Fitted(rows, fitted, dispersion, self.objective, self.columns)

    def values(self, at: Points, frame: Any = None) -> tuple[Float[np.ndarray, "D n"], np.ndarray | None]:
        """Log shares or a scalar mean at some rows; and the loss's own terms, which may read more of their `frame`."""
        rows = self.model.split(at.matrix().T, None if at.available is None else at.available.T)
        own, design = self.model.dispersion, self.spec.precision
        if own is not None and design is not None:
            own = None if frame is None else own
            rows = rows.replace(dispersion=own and design.matrix(design.variables(frame), frame.index))
        with np.errstate(all="ignore"):
            return self.model.fitted(rows), None if own is None else own(rows)

    def require_errors(self) -> None:
        if reason := self.why_no_errors:
            raise DataError(reason)

    def require_covariance(self) -> Covariance:
        self.require_errors()
        assert self.covariance is not None
        return self.covariance

    def require_sample(self) -> Sample:
        if self.sample is None:
            raise DataError("This needs the rows fitted, and the fit was saved without them. Save it with data=True.")
        return self.sample

    def require_solved(self) -> Solved:
        self.require_errors()
        self.require_sample()
        return self.solved or self._solved_again

    def unsaved(self) -> "Estimate":
        """The estimate with `solved` in place of `saved`."""
        return self.replace(solved=self.require_solved(), saved=None, replicates=None)

    @functools.cached_property
    def _solved_again(self) -> Solved:
        assert self.saved is not None
        return self.saved.solve(self)
