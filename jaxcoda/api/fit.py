"""`Fit`: the result of a regression. It is a thin front, whose members hand over to the module that owns the job."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.api.effects import Interpretation
from jaxcoda.api.table import Tabulated
from jaxcoda.effects import anchors, prediction, unlabeled
from jaxcoda.errors import ConvergenceError, DataError, kept_notices
from jaxcoda.estimation import measures
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.uncertainty import Resampling
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference import anova, changed, coefficients, hazards, hypotheses
from jaxcoda.inference.computed import bootstrapped
from jaxcoda.inference.problems import zero_sensitivity
from jaxcoda.losses import LogRatio, Loss
from jaxcoda.models import as_module
from jaxcoda.presentation import absorbed
from jaxcoda.presentation.summary import Summary, sample_facts, summarize
from jaxcoda.runtime.parameters import flatten, unflatten
from jaxcoda.storage import estimates
from jaxcoda.storage.archive import MAX_BYTES

if TYPE_CHECKING:
    from jaxcoda.api.plots import Plots


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Interpretation, Tabulated):
    """A fitted model. It is immutable and picklable (within one version), and holds its rows; `save` lasts longer.

    Attributes:
        estimate: The record that its members read.
    """

    estimate: Estimate

    @classmethod
    def of(cls, solve: Callable[[], Estimate]) -> "Fit":
        """The fit of what `solve` gives, which keeps the warnings that were given on the way."""
        with carrying_fits(), kept_notices() as notices:
            return cls(solve().replace(notices=tuple(notices)))

    def __repr__(self) -> str:
        return f"<Fit {self.formula!r} by {self.method.name}, {self.nobs:,} rows, objective {self.objective:.6g}>"

    @property
    def formula(self) -> str:
        """The formula, as it was written."""
        return (self.estimate.lines or self.estimate.spec).formula

    @property
    def method(self) -> Loss:
        """The estimator; `method.name` is its name."""
        family = self.estimate.spec.family
        return LogRatio() if self.estimate.lines and family.method is None else family.loss

    @property
    def objective(self) -> float:
        """The sum over rows of weight x loss, with weights of mean 1 and without any penalty."""
        return self.estimate.objective

    @property
    def converged(self) -> bool:
        """False only for the last iterate that a `ConvergenceError` carries."""
        return self.estimate.converged

    @property
    def steps(self) -> int:
        """How many steps the solver took."""
        return self.estimate.steps

    @property
    def vcov(self) -> str | NeweyWest:
        """The covariance in use."""
        return self.estimate.uncertainty.vcov

    @property
    def penalty(self) -> Any:
        """The penalty, or `None`."""
        return self.estimate.penalty

    @property
    def nobs(self) -> int:
        """The number of rows fitted."""
        return self.estimate.sample.n if self.estimate.sample else self._measures.nobs

    @property
    def dropped(self) -> pd.Index:
        """The labels of the rows left out, for a missing value or a weight of 0."""
        return ((self.estimate.lines and self.estimate.lines.sample) or self.estimate.require_sample()).dropped

    @property
    def model(self) -> Any:
        """The equinox module that maps a design row to log shares: a `LogitShares`, or in general a `Model`."""
        return as_module(self.estimate.for_shares.model)

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients in clr space, terms x parts; or, if every term is by-part, those that all parts share."""
        table = coefficients.params_table(self.estimate)
        return coefficients.matrix_frame(table, table.read(self.estimate.model) + table.limits)

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors of `params`."""
        table = coefficients.params_table(self.estimate)
        self.estimate.require_errors()
        return coefficients.matrix_frame(table, coefficients.estimates(self.estimate, table).std_error)

    @property
    def pvalues(self) -> pd.DataFrame:
        """The two-sided p-values of `params`."""
        table = coefficients.params_table(self.estimate)
        self.estimate.require_errors()
        return coefficients.matrix_frame(table, coefficients.tested(self.estimate, table)[2])

    @property
    def absorbed(self) -> dict[str, pd.DataFrame]:
        """Each absorbed factor's effects, levels x parts, in clr space. The first holds the mean of the others."""
        return absorbed.absorbed(self.estimate)

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients, indexed by (term, part)."""
        return coefficients.covariance(self.estimate)

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """`conf_low` and `conf_high` for each (term, part): Student's t, or the bootstrap's percentiles."""
        self.estimate.require_errors()
        return self.tidy(level=level).set_index(["term", "part"])[["conf_low", "conf_high"]]

    def tidy(
        self, space: str | None = None, reference: str | None = None, basis: Any = None, level: float = 0.95
    ) -> pd.DataFrame:
        """One row for each coefficient: `term, part, estimate, std_error, statistic, p_value, conf_low, conf_high`.

        A nested fit lists its within-nest and between-nest coefficients and its lambdas, told apart by `equation`.

        Args:
            space: "clr" (the default), "alr", "ilr", or "simplex" for each term's coefficients as a composition. For
                a scalar response it applies to the coefficients of each covariate composition's main effect.
            reference: For "alr", the part in the denominator; by default the last.
            basis: For "ilr", a D x (D - 1) basis; by default Helmert's.
            level: The confidence level.
        """
        return coefficients.tidy(self.estimate, space, reference, basis, level)

    def tidy_precision(self, level: float = 0.95) -> pd.DataFrame:
        """The coefficients of log phi in a Dirichlet or ZADR fit, laid out as `tidy`; in a short panel, no errors."""
        return coefficients.precision_tidy(self.estimate, level)

    def summary(self, level: float = 0.95) -> Summary:
        """The fit at a glance. It prints as text, and renders in a notebook."""
        return summarize(self.estimate, self._measures, sample_facts(self.estimate), level)

    @property
    def llf(self) -> float | None:
        """The log-likelihood; `None` for a divergence. For log-ratios, the shares' logistic-normal density."""
        return self._measures.llf

    @property
    def aic(self) -> float | None:
        """-2 llf + 2 x parameters, counting variances, precisions and zero-pattern frequencies."""
        return self._measures.aic

    @property
    def bic(self) -> float | None:
        """-2 llf + log(rows) x parameters."""
        return self._measures.bic

    @property
    def rsquared(self) -> float:
        """The fraction of the variation around the mean that is explained: of variance, KL divergence or deviance."""
        return self._measures.rsquared

    @property
    def concordance(self) -> float:
        """Of the pairs in which one row has the event first, the fraction ranked so: Harrell's C, or the AUC."""
        return measures.ranking(self.estimate)

    @property
    def precision(self) -> Any:
        """Dirichlet's phi: a number, a Series by row if it has covariates, or `None` for other methods.

        It is NaN where a short panel cannot tell it.
        """
        phi = prediction.precision(self.estimate)
        return phi * np.nan if coefficients.biased_precision(self.estimate) else phi

    @property
    def fittedvalues(self) -> Any:
        """The fitted shares of the rows fitted, under their labels; a Series for a scalar response."""
        if self.estimate.lines:
            return unlabeled.predict(self.estimate.replace(anchored=False), None)
        return prediction.fitted_values(self.estimate)

    def predict(self, newdata: Any = None, available: Any = None) -> Any:
        """Shares for new rows, under their labels. A row with a missing covariate gives NaN.

        Args:
            newdata: A table with the covariates. By default, the rows fitted.
            available: A boolean frame of the parts on offer, "nonzero", "nonblank", or True. A fit that used
                `available` needs it for new rows.
        """
        return (unlabeled if self.estimate.lines else prediction).predict(self.estimate, newdata, available)

    def predict_interval(
        self, newdata: Any = None, kind: str = "confidence", level: float = 0.95, available: Any = None
    ) -> pd.DataFrame:
        """`row, part, estimate, conf_low, conf_high`, inside [0, 1] for shares.

        A "confidence" interval covers the fitted mean. A "prediction" interval covers a new row's own share, one
        part at a time: it comes from the fitted distribution, or for a divergence from the residuals.
        """
        module = unlabeled if self.estimate.lines else prediction
        return module.predict_interval(self.estimate, newdata, kind, level, available)

    def predict_amounts(self, newdata: Any = None) -> pd.DataFrame:
        """Shares times exp(fitted log total), for `LogRatio(total=True)`."""
        return prediction.predict_amounts(self.estimate, newdata)

    def residuals(self, kind: str = "response") -> Any:
        """Residuals: "response" (y - m), "clr", or "pearson": (y - m) / sqrt(m (1 - m)), times sqrt(1 + phi) if any."""
        return (unlabeled if self.estimate.lines else prediction).residuals(self.estimate, kind)

    @property
    def residual_covariance(self) -> pd.DataFrame:
        """Of least squares: parts x parts in clr space, over the rows less the columns (Dargel and Thomas-Agnan)."""
        return prediction.residual_covariance(self.estimate)

    def anova(self) -> pd.DataFrame:
        """The classical sequential analysis of variance of a least-squares fit: F tests, or Pillai's for shares."""
        return anova.anova(self.estimate)

    def term_tests(self) -> pd.DataFrame:
        """One joint test for each formula term, given the others: Wald's if classical, else a sign-flip score test."""
        return hypotheses.term_tests(self.estimate)

    def hazards_test(self) -> pd.DataFrame:
        """For a Cox fit, a test that each term's hazard ratios are the same at all times, and one for "(all)"."""
        return hazards.hazards_test(self.estimate)

    def joint_test(self, terms: Any) -> hypotheses.Test:
        """Test several terms or design columns together, by the test of `term_tests`."""
        return hypotheses.joint_test(self.estimate, terms)

    def changed_parts(
        self, term: str, reference: Any = "median", adjust: Any = "BH", level: float = 0.95
    ) -> pd.DataFrame:
        """Each part's log change for a unit of a term.

        The columns are `part, estimate, std_error, conf_low, conf_high, p_value, q_value`.
        A part that a level lacks has an infinite change, which is bounded on one side.

        Args:
            term: A term with one column, a design column such as "group[T.b]", or a combination: "a + a:b",
                "group[c] - group[b]". A factor of several levels gets one test for each part: its clearest `contrast`
                of two levels, with a p-value and an interval that allow for that choice.
            reference: What is taken not to change: the "median" part, the mean ("clr"), or that of some named parts.
            adjust: "BH" or "BY" for q-values that control the false-discovery rate, or "none".
            level: The confidence level of the intervals, which are not adjusted.
        """
        return changed.changed_parts(self.estimate, term, reference, adjust, level)

    def wald_test(self, constraints: Any) -> hypotheses.Test:
        """Test linear constraints on the coefficients.

        Args:
            constraints: Equations such as `"x[sand] = x[clay]"` (a name is `term[part]`, or a term alone for all
                its coefficients); mappings from (term, part) to a weight, whose sum is 0; or a matrix R, or a pair
                (R, r) for R b = r, with columns in the order of `cov_params()`.
        """
        return hypotheses.wald_test(self.estimate, constraints)

    def bootstrap(self, replicates: int = 1000, seed: int = 0, kind: str = "weights", progress: bool = True) -> "Fit":
        """A new `Fit` whose errors and percentile intervals, those of elasticities included, are the bootstrap's.

        Args:
            replicates: How many refits to make.
            seed: The same seed gives the same draws on any number of devices.
            kind: "weights" gives each row (or cluster) an exponential weight, so that no replicate loses a level or
                a part. "resample" draws with replacement.
            progress: Show a bar on a terminal or in a notebook.
        """
        return Fit(bootstrapped(self.estimate, Resampling(replicates, seed, kind), progress))

    @property
    def draws(self) -> np.ndarray:
        """The bootstrap's coefficients, replicates x terms x parts (x rows of `tidy()` if nested); NaN if it failed."""
        if self.estimate.spec.family.nests is not None:
            return coefficients.stacked(self.estimate, self.estimate.uncertainty.draws)
        table = coefficients.params_table(self.estimate)
        return table.read(unflatten(self.estimate.model, self.estimate.uncertainty.draws)) + table.limits

    @property
    def bias(self) -> Any:
        """The mean of the bootstrap's draws less the estimate."""
        estimate = self.estimate
        gap = np.nanmean(estimate.uncertainty.draws, axis=0) - flatten(estimate.model)
        if estimate.spec.family.nests is not None:
            return pd.Series(coefficients.stacked(estimate, gap[None])[0], coefficients.labels(estimate))
        table = coefficients.params_table(estimate)
        return coefficients.matrix_frame(
            table, np.where(table.limits == 0, table.read(unflatten(estimate.model, gap)), np.nan)
        )

    @property
    def failed(self) -> int:
        """How many bootstrap replicates had no finite optimum or did not converge."""
        return int(np.isnan(self.estimate.uncertainty.draws).any(axis=1).sum())

    @property
    def dissimilarity(self) -> pd.DataFrame:
        """Lambda for each nest of several parts, or for a column of nests, with its error and interval."""
        if (table := coefficients.dissimilarity_table(self.estimate)) is None:
            raise DataError("Only a nested fit has dissimilarities. Fit with nests=.")
        values = coefficients.dissimilarity(self.estimate, errors=True)._asdict()
        del values["df"]
        return pd.DataFrame(values, pd.Index(table.parts, name="nest"))

    def iia_test(self) -> hypotheses.Test:
        """Test the ordinary logit (lambda = 1, independence of irrelevant alternatives) against this nested one."""
        return hypotheses.iia_test(self.estimate)

    @property
    def first_stage(self) -> pd.DataFrame:
        """For each endogenous column, the effective F `statistic` of the `instruments`. Under 10, they are weak."""
        return hypotheses.first_stage(self.estimate)

    def overidentification_test(self) -> hypotheses.Test:
        """Hansen's test that the instruments agree with one another; under classical errors, Sargan's."""
        return hypotheses.overidentification_test(self.estimate)

    def anchored(self) -> "Fit":
        """The same fit of a long table with each fitted line's residual kept, as an instrumented one has already.

        Its effects and predictions start from the observed shares. A line is known by its row and its part.
        """
        return Fit(anchors.anchored(self.estimate))

    def zero_sensitivity(self, values: Iterable[float], composition: str | None = None) -> pd.DataFrame:
        """`tidy()` of the same model, with the same kind of errors, at each replacement in a `value` column.

        Args:
            values: Each stands for the rule's `value`, or its `delta` if it has that, in the composition's units.
            composition: The one whose rule varies, if several had zeros replaced. The others keep theirs.
        """
        with carrying_fits():
            return zero_sensitivity(self.estimate, values, composition)

    @property
    def penalized_params(self) -> pd.DataFrame:
        """The coefficients as they were penalized, with exact zeros, on the covariates' own scale."""
        if self.estimate.penalized is None:
            raise DataError("This fit has no penalty. See `params`.")
        table = coefficients.main_table(self.estimate)
        return coefficients.matrix_frame(table, self.estimate.penalized[table.span])

    @property
    def selected(self) -> list[str]:
        """The terms that the penalty kept, without `Intercept`."""
        return coefficients.selected(self.estimate)

    @property
    def plot(self) -> "Plots":
        """Pictures of the tables, each a matplotlib `Figure`: `fit.plot.coefficients()` and so on."""
        from jaxcoda.api.plots import Plots

        return Plots(self)

    def save(self, path: str | os.PathLike[str], data: bool = True) -> None:
        """Write the fit to a file that `jaxcoda.load` opens, in this release or any later one.

        Args:
            path: The file, which is written whole or not at all.
            data: Whether to keep the rows fitted. Without them the fit still predicts, and gives its coefficient
                tables, its summary, Wald tests and effects `at` new rows.
        """
        estimates.save(self.estimate, path, data)

    @functools.cached_property
    def _measures(self) -> measures.Measures:
        return measures.measures(self.estimate)


def load(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Fit:
    """Open a file that `Fit.save` wrote. No code in it is run.

    Args:
        path: The file.
        max_bytes: The most that it may unpack to.

    Raises:
        DataError: The file is missing, damaged, too large, or in a newer format.
    """
    return Fit(estimates.load(path, max_bytes))


@contextlib.contextmanager
def carrying_fits() -> Iterator[None]:
    """Let a `ConvergenceError` from the block carry its last iterate as a `Fit`."""
    try:
        yield
    except ConvergenceError as error:
        error.fit = Fit(error.fit) if isinstance(error.fit, Estimate) else error.fit
        raise
