"""`Fit`: the result of a regression. It is a thin front, whose members hand over to the module that owns the job."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from jaxcoda.design.arranged import Problem
from jaxcoda.design.replacement import varied_rules
from jaxcoda.errors import DataError
from jaxcoda.estimate import Estimate
from jaxcoda.front.effects import Interpretation
from jaxcoda.inference.covariance import NeweyWest
from jaxcoda.inference.delta import Spread
from jaxcoda.methods import Method, Params
from jaxcoda.methods.nested import Nested
from jaxcoda.optim.rows import flatten, unflatten
from jaxcoda.results import coefficients, hypotheses, prediction, uncertainty
from jaxcoda.results.summary import Summary, summarize

if TYPE_CHECKING:
    from jaxcoda.front.plots import Plots


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Interpretation):
    """A fitted model. It is immutable and picklable (within one version), and holds the rows that it was fitted to.

    Attributes:
        objective: The sum over rows of weight x loss, with weights of mean 1 and without any penalty.
        converged: False only for the last iterate that a `ConvergenceError` carries.
        steps: How many steps the solver took.
        vcov: The covariance in use.
        penalty: The penalty, or `None`.
    """

    _problem: Problem
    _solution: Params
    objective: float
    converged: bool
    steps: int
    vcov: str | NeweyWest
    penalty: Any = None
    _penalized: np.ndarray | None = None
    _replicates: np.ndarray | None = None
    _refit: Any = None
    _resampling: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"<Fit {self.formula!r} by {self.method.name}, {self.nobs:,} rows, objective {self.objective:.6g}>"

    @property
    def formula(self) -> str:
        """The formula, as it was written."""
        return self._problem.formula

    @property
    def method(self) -> Method:
        """The estimator; `method.name` is its name."""
        return self._problem.method

    @property
    def nobs(self) -> int:
        """The number of rows fitted."""
        return self._problem.n

    @property
    def dropped(self) -> pd.Index:
        """The labels of the rows left out, for a missing value or a weight of 0."""
        return self._problem.dropped

    @property
    def model(self) -> Any:
        """The equinox module. It maps a design row, whose columns are the terms of `params`, to log shares."""
        return self._raw.model

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients in clr space, terms x parts."""
        table = coefficients.main_table(self)
        return coefficients.matrix_frame(table, table.read(self._raw))

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors of `params`."""
        table = coefficients.main_table(self)
        uncertainty.require_errors(self)
        return coefficients.matrix_frame(table, coefficients.estimates(self, table).std_error)

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients, indexed by (term, part)."""
        return coefficients.covariance(self)

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """`conf_low` and `conf_high` for each (term, part): Student's t, or the bootstrap's percentiles."""
        uncertainty.require_errors(self)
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
        return coefficients.tidy(self, space, reference, basis, level)

    def tidy_precision(self, level: float = 0.95) -> pd.DataFrame:
        """The coefficients of log phi in a Dirichlet or ZADR fit, laid out as `tidy`."""
        return coefficients.precision_tidy(self, level)

    def summary(self, level: float = 0.95) -> Summary:
        """The fit at a glance. It prints as text, and renders in a notebook."""
        return summarize(self, level)

    @property
    def llf(self) -> float | None:
        """The log-likelihood; `None` for a divergence. For log-ratios, the shares' logistic-normal density."""
        return None if self._likelihood is None else float(self._likelihood[0])

    @property
    def aic(self) -> float | None:
        """-2 llf + 2 x parameters, counting variances, precisions and zero-pattern frequencies."""
        return None if self._likelihood is None else float(2 * self._likelihood[1] - 2 * self._likelihood[0])

    @property
    def bic(self) -> float | None:
        """-2 llf + log(rows) x parameters."""
        return (
            None
            if self._likelihood is None
            else float(np.log(self.nobs) * self._likelihood[1] - 2 * self._likelihood[0])
        )

    @property
    def precision(self) -> Any:
        """Dirichlet's phi: a number, a Series by row if it has covariates, or `None` for other methods."""
        return prediction.precision(self)

    @property
    def fittedvalues(self) -> Any:
        """The fitted shares of the rows fitted, under their labels; a Series for a scalar response."""
        return prediction.labeled(self, self._fitted, self._problem.frame.index)

    def predict(self, newdata: Any = None, available: Any = None) -> Any:
        """Shares for new rows, under their labels. A row with a missing covariate gives NaN.

        Args:
            newdata: A table with the covariates. By default, the rows fitted.
            available: A boolean frame of the parts on offer, "nonzero", or True for all. A fit that used
                `available` needs it for new rows.
        """
        return prediction.predict(self, newdata, available)

    def predict_interval(
        self, newdata: Any = None, kind: str = "confidence", level: float = 0.95, available: Any = None
    ) -> pd.DataFrame:
        """`row, part, estimate, conf_low, conf_high`, inside [0, 1] for shares.

        A "confidence" interval covers the fitted mean. A "prediction" interval covers a new row's own share, one
        part at a time: it is simulated from the fitted distribution, or for a divergence taken from the residuals.
        """
        return prediction.predict_interval(self, newdata, kind, level, available)

    def predict_amounts(self, newdata: Any = None) -> pd.DataFrame:
        """Shares times exp(fitted log total), for `LogRatio(total=True)`."""
        return prediction.predict_amounts(self, newdata)

    def residuals(self, kind: str = "response") -> Any:
        """Residuals: "response" (y - m), "clr", or "pearson": (y - m) / sqrt(m (1 - m)), times sqrt(1 + phi) if any."""
        return prediction.residuals(self, kind)

    def anova(self) -> pd.DataFrame:
        """The classical sequential analysis of variance of a least-squares fit: F tests, or Pillai's for shares."""
        return hypotheses.anova(self)

    def term_tests(self) -> pd.DataFrame:
        """One joint test for each formula term, given the others: Wald's if classical, else a sign-flip score test."""
        return hypotheses.term_tests(self)

    def wald_test(self, constraints: Any) -> hypotheses.Test:
        """Test linear constraints on the coefficients.

        Args:
            constraints: Equations such as `"x[sand] = x[clay]"` (a name is `term[part]`, or `term` for a scalar
                response); mappings from (term, part) to a weight, whose sum is 0; or a matrix R, or a pair (R, r)
                for R b = r, with columns in the order of `cov_params()`.
        """
        return hypotheses.wald_test(self, constraints)

    def bootstrap(self, replicates: int = 1000, seed: int = 0, kind: str = "weights", progress: bool = True) -> "Fit":
        """A new `Fit` whose errors and percentile intervals, those of elasticities included, are the bootstrap's.

        Args:
            replicates: How many refits to make.
            seed: The same seed gives the same draws on any number of devices.
            kind: "weights" gives each row (or cluster) an exponential weight, so that no replicate loses a level or
                a part. "resample" draws with replacement.
            progress: Show a bar on a terminal or in a notebook.
        """
        resampling = (replicates, seed, kind, progress)
        draws = uncertainty.bootstrap_draws(self, *resampling)
        return dataclasses.replace(self, vcov="bootstrap", _replicates=draws, _resampling=resampling)

    @property
    def draws(self) -> np.ndarray:
        """The bootstrap's coefficients, replicates x terms x parts (x rows of `tidy()` if nested); NaN if it failed."""
        if isinstance(self.method, Nested):
            return coefficients.stacked(self, self._draws)
        return np.array(coefficients.main_table(self).read(unflatten(self._raw, self._draws)))

    @property
    def bias(self) -> Any:
        """The mean of the bootstrap's draws less the estimate."""
        mean = np.nanmean(self.draws, axis=0)
        if isinstance(self.method, Nested):
            return pd.Series(mean - coefficients.stacked(self, flatten(self._raw)[None])[0], coefficients.labels(self))
        return mean - self.params

    @property
    def failed(self) -> int:
        """How many bootstrap replicates had no finite optimum or did not converge."""
        return int(np.isnan(self._draws).any(axis=1).sum())

    @property
    def dissimilarity(self) -> pd.DataFrame:
        """Lambda for each nest of several parts: `estimate, std_error, conf_low, conf_high`."""
        if not isinstance(self.method, Nested):
            raise DataError("Only a nested fit has dissimilarities. Fit with nests=.")
        table = coefficients.tables(self)[-1]
        values = {name: array[0] for name, array in coefficients.estimates(self, table)._asdict().items()}
        del values["df"]
        return pd.DataFrame(values, pd.Index(table.parts, name="nest"))

    def iia_test(self) -> hypotheses.Test:
        """Test the ordinary logit (lambda = 1, independence of irrelevant alternatives) against this nested one."""
        return hypotheses.iia_test(self)

    def zero_sensitivity(self, values: Iterable[float], composition: str | None = None) -> pd.DataFrame:
        """`tidy()` of the same model, with the same kind of errors, at each replacement in a `value` column.

        Args:
            values: Each stands for the rule's `value`, or its `delta` if it has that, in the composition's units.
            composition: The one whose rule varies, if several had zeros replaced. The others keep theirs.
        """
        tables = []
        for value, rules in varied_rules(self._problem.replaced, values, composition):
            refit = self._refit(self._problem, rules)
            tables.append(
                (refit.bootstrap(*self._resampling) if self._resampling else refit).tidy().assign(value=value)
            )
        return pd.concat(tables, ignore_index=True)[["value", *tables[0].columns[:-1]]]

    @property
    def penalized_params(self) -> pd.DataFrame:
        """The coefficients as they were penalized, with exact zeros, on the covariates' own scale."""
        if self._penalized is None:
            raise DataError("This fit has no penalty. See `params`.")
        return coefficients.matrix_frame(coefficients.main_table(self), self._penalized)

    @property
    def selected(self) -> list[str]:
        """The terms that the penalty kept, without `Intercept`."""
        kept = (self.penalized_params != 0).any(axis=1)
        return [term for term in kept.index[kept] if term != "Intercept"]

    @property
    def plot(self) -> "Plots":
        """Pictures of the tables, each a matplotlib `Figure`: `fit.plot.coefficients()` and so on."""
        from jaxcoda.front.plots import Plots

        return Plots(self)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self._problem.spec, self._problem.sample, self.model, self._spread)

    @functools.cached_property
    def _raw(self) -> Params:
        raw = jax.tree.map(np.array, self.method.restore(self._solution, self._problem.maps))
        for leaf in jax.tree.leaves(raw):
            leaf.flags.writeable = False
        return raw

    @functools.cached_property
    def _spread(self) -> Spread | None:
        return uncertainty.spread(self)

    @functools.cached_property
    def _draws(self) -> np.ndarray:
        if self.vcov != "bootstrap":
            raise DataError("This fit has no bootstrap draws. Call `bootstrap()` first.")
        return uncertainty.bootstrap_draws(self) if self._replicates is None else self._replicates

    @functools.cached_property
    def _fitted(self) -> np.ndarray:
        return prediction.fitted(self)

    @functools.cached_property
    def _likelihood(self) -> tuple[float, int] | None:
        if self.penalty is not None:
            return None
        return self.method.likelihood(self._solution, self._problem.rows, self.nobs, self.objective)
