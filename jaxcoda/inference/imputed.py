"""The fits of several completed tables as one estimate, by Rubin's rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
import optax
from jaxtyping import Float

from jaxcoda.design.problem import Problem
from jaxcoda.errors import DataError, collect_notices
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.search import MAX_STEPS
from jaxcoda.estimation.setup import Setup, set_up
from jaxcoda.estimation.together import solve_together
from jaxcoda.estimation.uncertainty import Mix, Solved, Uncertainty
from jaxcoda.estimation.unpenalized import finish, frozen, solve
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference.algebra import MAX_VALUES
from jaxcoda.inference.computed import with_errors
from jaxcoda.inference.debiasing import debiased
from jaxcoda.optim.loop import Solution
from jaxcoda.runtime.parameters import flatten, unflatten
from jaxcoda.runtime.threads import quiet_blas
from jaxcoda.transforms.completion import completed_tables


def rubin(within: Sequence[Errors], between: Float[np.ndarray, "M ..."]) -> Errors:
    """T = W + (1 + 1/M) B, with the degrees of freedom of Barnard and Rubin (1999).

    `between` holds each table's departure from the mean, scaled so that the squares sum to (1 + 1/M) B.
    """
    errors, df, design_df, pooled = map(np.array, zip(*within, strict=True))
    extra = np.hypot.reduce(np.abs(between), axis=0)
    total = np.hypot(np.hypot.reduce(errors, axis=0) / np.sqrt(len(within)), extra)
    missing = (extra / np.maximum(total, 1e-300)) ** 2

    def lowered(each: np.ndarray) -> np.ndarray:
        complete = 1 / np.mean(1 / each, axis=0)
        observed = (1 - 2 / (complete + 3)) * complete * np.maximum(1 - missing, 1e-12)
        return np.maximum(1 / (missing**2 / (len(between) - 1) + 1 / observed), 1)

    return Errors(total, lowered(df), lowered(design_df), pooled.mean(axis=0) * (1 - missing))


@dataclass(frozen=True, eq=False)
class Combined(Covariance):
    """A quantity's changes are its Jacobian, which every table's covariance reads.

    Attributes:
        within: Each table's covariance.
        between: The tables' parameters, as `rubin` takes them.
    """

    within: Sequence[Covariance]
    between: Float[np.ndarray, "M P"]

    def directions(self, jointly: bool = False) -> Float[np.ndarray, "m P"]:
        return self.within[0].directions() if self.needs_jacobian(False) else np.eye(self.between.shape[1])

    def along(self, jacobian: Float[np.ndarray, "P ..."]) -> Float[np.ndarray, "m ..."]:
        return jacobian

    def for_many(self, quantities: int) -> Covariance:
        return dataclasses.replace(self, within=[own.for_many(quantities) for own in self.within])

    def needs_jacobian(self, average: bool) -> bool:
        return self.within[0].needs_jacobian(average)

    def errors(self, changes: Float[np.ndarray, "m ..."]) -> Errors:
        return rubin([own.errors(own.along(changes)) for own in self.within], self._between(changes))

    @quiet_blas(0)
    def root(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "R Q"]:
        known = np.isfinite(changes).all(axis=0)
        root = self._between(changes := np.where(known, changes, 0))
        for own in self.within:
            rows, sizes = own.root(along := own.along(changes)), own.errors(along).std_error
            rows = rows / (np.hypot.reduce(np.abs(rows), axis=0) + 1e-300) * sizes / np.sqrt(len(self.within))
            root = np.asarray(np.linalg.qr(np.concatenate([root, rows]), mode="r"))
        return np.where(known, root, np.nan)

    def _between(self, changes: Float[np.ndarray, "m ..."]) -> Float[np.ndarray, "M ..."]:
        """Beside a factor of many levels, the `directions` are only some of the parameters."""
        whole = len(changes) == self.between.shape[1]
        return np.tensordot(self.between if whole else self.between @ np.nan_to_num(self.directions()).T, changes, 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Imputed(Uncertainty):
    """The errors of a fit to completed tables.

    Attributes:
        source: Each table's estimate, or a function that finds them again.
    """

    source: Sequence[Estimate] | Callable[[], Sequence[Estimate]]

    def __getstate__(self) -> dict[str, object]:
        """As for `Computed`, the covariance is found again."""
        return {name: value for name, value in vars(self).items() if name != "covariance"}

    @functools.cached_property
    def tables(self) -> Sequence[Estimate]:
        return self.source() if callable(self.source) else self.source

    @functools.cached_property
    def covariance(self) -> Covariance:
        within = [table.require_covariance() for table in self.tables]
        return Combined(within, _departures([flatten(table.model) for table in self.tables]), df=within[0].df)

    @property
    def draws(self) -> Float[np.ndarray, "B P"]:
        raise DataError("A fit with values under a detection limit has no bootstrap draws.")

    @property
    def solved(self) -> Solved:
        raise DataError(
            "The bootstrap, anova(), score tests, survival curves and intervals from the residuals read one table, and "
            "cannot allow for the doubt about values under a detection limit (BelowLimit). Use tidy(), term_tests() or "
            "wald_test(), or fit with a ZeroReplacement."
        )

    def each_part(self, mix: Mix) -> Errors | None:
        within = [errors for table in self.tables if (errors := table.uncertainty.each_part(mix)) is not None]
        return rubin(within, _departures([mix(table.model.dense.full) for table in self.tables])) if within else None


def estimate_imputed(
    problem: Problem,
    vcov: str | NeweyWest,
    max_steps: int | None,
    optimizer: optax.GradientTransformation | None,
    debias: bool,
) -> Estimate:
    """The mean of the completed tables' estimates. Its rows are those of the first, which has the right spread."""
    if vcov == "bootstrap":
        raise DataError(
            "Bootstrap errors, which method 'tv' needs, cannot allow for values under a detection limit (BelowLimit). "
            "Use a smooth method such as 'kl' or 'logratio', with its default errors."
        )
    setups = [set_up(table, may_fold=True) for table in completed_tables(problem)]
    if setups[0].pinned is not None:
        raise DataError(
            "A part of the response is 0 throughout a level, and the bounds on its share there cannot allow for a "
            "covariate under a limit (BelowLimit). Merge that level with another, or amalgamate the part."
        )
    if optimizer is not None or setups[0].loss.quadratic:  # least squares needs no compiled program
        solutions = [solve(own.loss, own.template, own.rows, optimizer, max_steps, own.factors) for own in setups]
    else:
        solutions = list(solve_together(dict(enumerate(setups)), max_steps or MAX_STEPS, False).values())

    def finished(setup: Setup, solution: Solution) -> Estimate:
        model = solution.model
        if model.link.linear and model.dense.slots is not None:  # all hold the last part at 0, as a loaded model does
            dense = model.dense.with_reference(np.asarray(len(setup.rows.y) - 1)).from_full(model.dense.full)
            solution = solution._replace(model=model.replace(dense=dense))
        estimate = with_errors(finish(setup, solution, vcov, max_steps if optimizer is None else None), vcov)
        return debiased(estimate) if debias else estimate

    first = finished(setups[0], solutions[0])
    with collect_notices():  # they would repeat the first table's
        tables = [first, *map(finished, setups[1:], solutions[1:])]
    if len({jax.tree.structure(table.model) for table in tables}) > 1:
        raise DataError("The precision is infinite in only some of the completed tables. Use method='kl'.")
    if first.optimum is None:
        return _combined(tables)
    plain = _combined([table.for_shares for table in tables])
    return _combined(tables).replace(optimum=first.optimum._replace(model=plain.model, uncertainty=plain.uncertainty))


def _combined(tables: Sequence[Estimate]) -> Estimate:
    first, vcov = tables[0], tables[0].uncertainty.vcov
    uncertainty: Uncertainty = Imputed(vcov=vcov, source=tables)
    if first.uncertainty.missing or len(tables) * flatten(first.model.replace(absorbed=None)).size ** 2 > MAX_VALUES:
        missing = "This fit has no standard errors, since those of all its completed tables would not fit in memory."
        uncertainty = Uncertainty(vcov=vcov, missing=missing)
    return first.replace(
        model=frozen(unflatten(first.model, np.mean([flatten(table.model) for table in tables], axis=0))),
        objective=float(np.mean([table.objective for table in tables])),
        steps=max(table.steps for table in tables),
        solved=None,
        uncertainty=uncertainty,
    )


def _departures(values: Sequence[np.ndarray]) -> Float[np.ndarray, "M ..."]:
    M = len(values)
    return np.asarray((values - np.mean(values, axis=0)) * np.sqrt((1 + 1 / M) / (M - 1)))
