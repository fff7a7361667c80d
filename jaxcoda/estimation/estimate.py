"""`Estimate`: the plain record of a fit, which effects, tables, plots and the saved file read."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.design.lines import Lines
from jaxcoda.design.points import Points, points
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError
from jaxcoda.estimation.absence import Absences, find_absences, find_missing_events
from jaxcoda.estimation.covariance import Covariance
from jaxcoda.estimation.outcomes import has_limits
from jaxcoda.estimation.uncertainty import UNCONVERGED, Solved, Uncertainty
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.estimation.warnings import WITHHELD
from jaxcoda.losses.base import Fitted
from jaxcoda.models import Model
from jaxcoda.penalties import ElasticNet
from jaxcoda.runtime.rows import Rows


class Saved(NamedTuple):
    """What a fit that was read from a file knows without its rows.

    Attributes:
        measures: The fields of `Measures`.
        facts: What a summary says about the rows.
        reading: How the table fitted was read.
        absences: The bounds on pinned shares, if the file has any.
    """

    measures: dict[str, Any]
    facts: dict[str, str]
    reading: dict[str, Any]
    absences: Absences | None = None


class Optimum(NamedTuple):
    """What a short panel's parameters were before their correction, the `correction`'s name, and a file's bounds."""

    model: Model
    uncertainty: Uncertainty
    correction: str
    absences: Absences | None = None


@dataclass(frozen=True, eq=False)
class Estimate:
    """A specification with its parameters and their uncertainty.

    Attributes:
        spec: The model, and how it reads any rows.
        sample: The rows fitted, or `None` if they were not saved.
        model: Maps `(design row, available)` to log shares, or to a scalar response's mean.
        objective: The sum over rows of weight x loss.
        converged: Whether the solver met its tolerance.
        steps: How many steps it took.
        columns: How many independent row-level columns the mean has, with those that absorbed factors stand for.
        parameters: How many independent parameters were estimated.
        limits: If parts are pinned, for each row-level coefficient: 0, the infinity to which it runs, or NaN.
        notices: The warnings that the fit gave.
        penalty: The penalty, or `None`.
        penalized: The row-level coefficients as they were penalized.
        solved: The whitened problem and its solution. A penalized or a loaded fit has none.
        uncertainty: Its errors, which are computed when first asked for.
        max_steps: The limit on the steps of a refit.
        saved: For a fit that was read from a file, what stands in for the rows.
        optimum: If `model` was corrected for a short panel, what it was before.
        lines: If the parts are unlabeled, what turns the coefficients of `model` into shares.
        anchored: Whether effects keep each fitted line's residual.
    """

    spec: Specification
    sample: Sample | None
    model: Model
    objective: float
    converged: bool
    steps: int
    columns: int
    parameters: int
    limits: Float[np.ndarray, "c D"] | None = None
    notices: tuple[str, ...] = ()
    penalty: ElasticNet | None = None
    penalized: Float[np.ndarray, "c D"] | None = None
    solved: Solved | None = None
    uncertainty: Uncertainty = UNCONVERGED
    max_steps: int | None = None
    saved: Saved | None = None
    optimum: Optimum | None = None
    lines: Lines | None = None
    anchored: bool = False

    def replace(self, **changes: Any) -> "Estimate":
        return dataclasses.replace(self, **changes)

    @property
    def for_shares(self) -> "Estimate":
        """The estimate that gives fitted shares, and effects in share points.

        In a short panel that is the optimum, where the bias of the slopes offsets the noise of the units' effects.
        """
        return self if self.optimum is None else self._uncorrected

    @functools.cached_property
    def _uncorrected(self) -> "Estimate":
        assert self.optimum is not None
        saved = self.saved and self.saved._replace(absences=self.optimum.absences)
        return self.replace(model=self.optimum.model, uncertainty=self.optimum.uncertainty, optimum=None, saved=saved)

    @property
    def covariance(self) -> Covariance | None:
        """That of `flatten(model)`, or `None` if there are no errors."""
        return self.uncertainty.covariance

    @functools.cached_property
    def fitted(self) -> Fitted:
        """The rows fitted, as a loss reads them, with the model's values at them."""
        sample = self.require_sample()
        fitted, dispersion = self.values(points(self.spec, sample), sample.frame)
        offered = np.isfinite(fitted)
        rows = Rows(None, sample.y, sample.weights, None if offered.all() else offered, sample.totals, risk=sample.risk)
        return Fitted(rows, fitted, dispersion, self.objective, self.columns)

    @functools.cached_property
    def absences(self) -> Absences | None:
        """The bounds on pinned shares, on infinite coefficients and on levels without events, if the fit has errors."""
        if (self.model.pins is None and not has_limits(self.model)) or self.uncertainty.missing:
            return None
        return self.saved.absences if self.saved else self.absences_for(np.eye(len(self.model.dense.coef)))

    def absences_for(self, combinations: Float[np.ndarray, "q c"]) -> Absences:
        """The same from the rows, for combinations of the row-level coefficients."""
        setup, sample, vcov = self.require_solved().setup, self.require_sample(), self.uncertainty.vcov
        ways = [] if sample.clusters is None else list(sample.clusters)
        ways += [np.arange(sample.n) // (2 * vcov.lags + 1)] if isinstance(vcov, NeweyWest) else []
        rows = self.model.split(points(self.spec, sample).matrix().T, sample.available)
        if self.model.pins is None:
            return find_missing_events(setup, self.model, rows, ways)
        with np.errstate(all="ignore"):
            return find_absences(setup, self.model.unpinned(rows), ways, combinations)

    def values(self, at: Points, frame: Any = None) -> tuple[Float[np.ndarray, "D n"], np.ndarray | None]:
        """Log shares or a scalar mean at some rows; and the loss's own terms, which may read more of their `frame`."""
        if self.optimum is not None:
            return self.for_shares.values(at, frame)
        rows = self.model.split(at.matrix().T, None if at.available is None else at.available.T)
        own, design = self.model.dispersion, self.spec.precision
        if own is not None and design is not None:
            own = None if frame is None else own
            rows = rows.replace(dispersion=own and design.matrix(design.variables(frame), frame.index))
        with np.errstate(all="ignore"):
            return self.model.fitted(rows), None if own is None else own(rows)

    @functools.cached_property
    def withheld(self) -> dict[str, str]:
        """The design columns that get no test or interval because depth follows their term, each with the warning."""
        return {
            self.spec.design.columns[column]: notice
            for notice in self.notices
            if WITHHELD in notice
            for term, columns in self.spec.design.terms.items()
            if notice.startswith(f"{term}: ")
            for column in columns
        }

    def require_testable(self, columns: Iterable[str]) -> None:
        if self.withheld and (reason := next(filter(None, map(self.withheld.get, columns)), None)):
            raise DataError(reason)

    def require_errors(self) -> None:
        if reason := self.uncertainty.missing:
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
        """What tests and the bootstrap start from. A loaded fit solves its rows again."""
        self.require_errors()
        self.require_sample()
        return self.solved or self.uncertainty.solved
