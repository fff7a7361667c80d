"""Which covariance a fit uses, and the spread of its raw parameters under it."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxcoda.batch.engine import map_members, warn_of_failures
from jaxcoda.batch.members import Replicate, fold_seed, trimmed, working_set
from jaxcoda.design.arranged import Problem
from jaxcoda.errors import DataError, check_count, unknown
from jaxcoda.inference.covariance import MAX_PARAMETERS, NeweyWest, covariance_root
from jaxcoda.inference.delta import Spread
from jaxcoda.inference.lone import lone_root
from jaxcoda.inference.scarce import scarce_root
from jaxcoda.optim.rows import flatten, unflatten

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit

VCOVS = ("classical", "HC0", "HC1", "HC3", "bootstrap")
REPLICATES = 1000


def choose_vcov(problem: Problem, vcov: Any) -> str | NeweyWest:
    """The covariance to use, if it suits the method."""
    method, default = problem.method, problem.method.default_vcov
    if vcov is None:
        robust = "HC1" if problem.cluster is not None else "HC3" if problem.weights is not None else default
        vcov = default if default == "bootstrap" else robust
    elif not isinstance(vcov, NeweyWest):
        if str(vcov).lower() not in (names := {name.lower(): name for name in VCOVS}):
            raise unknown("vcov", vcov, [*VCOVS, "NeweyWest(lags)"])
        vcov = names[str(vcov).lower()]
    if default == "bootstrap" and vcov != "bootstrap":
        raise DataError(
            f"Method {method.name!r} has no Hessian, so its errors come from the bootstrap. Leave `vcov` out."
        )
    if vcov == "classical" and default != "classical":
        raise DataError(
            f"This {method.name!r} fit assumes no distribution, so it has no classical errors. Use vcov='HC3'."
        )
    if problem.cluster is not None and vcov not in ("HC1", "bootstrap"):
        raise DataError(f"`cluster` sets the covariance itself. Leave out vcov={vcov!r}, or use vcov='bootstrap'.")
    if isinstance(vcov, NeweyWest) and vcov.lags >= problem.n:
        raise DataError(f"NeweyWest needs fewer lags than the {problem.n} rows, not {vcov.lags}.")
    return vcov


def check_level(level: Any) -> float:
    """A confidence level, if it is one."""
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise DataError(f"`level` is a fraction between 0 and 1, such as 0.95; not {level!r}.")
    return float(level)


def why_no_errors(fit: "Fit") -> str | None:
    """The reason why a fit has no standard errors, or `None` if it has."""
    if fit.penalty is not None:
        return (
            "A penalized fit has no standard errors: its shrinkage and selection bias them, and intervals would not "
            "cover."
        )
    if not fit.converged:
        return "This fit did not converge, so it has no standard errors."
    if (size := len(flatten(fit._solution))) > MAX_PARAMETERS:
        return (
            f"Standard errors need a dense covariance, which is limited to {MAX_PARAMETERS:,} parameters; this fit "
            f"has {size:,}."
        )
    return None


def require_errors(fit: "Fit") -> Spread:
    """The fit's spread, or an error that says why it has none."""
    if fit._spread is None:
        raise DataError(why_no_errors(fit))
    return fit._spread


def is_adjusted(fit: "Fit") -> bool:
    """Whether errors allow for what few rows carry. Classical, HC0, HC1 and Newey-West stay as the textbooks' are."""
    return fit.vcov in ("HC3", "bootstrap") or fit._problem.clusters is not None


def spread(fit: "Fit") -> Spread | None:
    """The sampling variation of `flatten(fit._raw)`."""
    if why_no_errors(fit):
        return None
    problem = fit._problem
    df = problem.n - problem.k if problem.clusters is None else int(problem.clusters.max())
    arguments = (problem.method, fit._solution, problem.rows, problem.n, problem.k)
    unseen = np.zeros((len(flatten(fit._solution)), 0))
    if is_adjusted(fit):  # HC3 allows for a lone row itself
        lone = [] if fit.vcov == "HC3" else [lone_root(*arguments, problem.units)]
        unseen = np.hstack([*lone, scarce_root(*arguments, problem.clusters)])
    if fit.vcov != "bootstrap":
        root = covariance_root(*arguments, fit.vcov, problem.clusters)
        if unseen.size:
            root = np.transpose(np.linalg.qr(np.hstack([root, unseen]).T, mode="r"))
        return Spread(to_raw(fit, root.T).T, df)
    draws = fit._draws[~np.isnan(fit._draws).any(axis=1)]
    if unseen.size:
        draws = draws + to_raw(fit, np.random.default_rng(0).normal(size=(len(draws), unseen.shape[1])) @ unseen.T)
    deviations = (draws - draws.mean(axis=0)) / np.sqrt(len(draws) - 1)
    return Spread(np.transpose(np.linalg.qr(deviations, mode="r")), df, draws)


def to_raw(fit: "Fit", vectors: np.ndarray) -> np.ndarray:
    """Parameter vectors of the whitened problem, one to a row, as those of the raw designs."""
    raw = fit._problem.method.restore(unflatten(fit._solution, vectors), fit._problem.maps)
    return np.hstack([leaf.reshape(len(vectors), -1) for leaf in jax.tree.leaves(raw) if leaf.dtype.kind == "f"])


def bootstrap_draws(
    fit: "Fit", replicates: int = REPLICATES, seed: int = 0, kind: str = "weights", progress: bool = True
) -> np.ndarray:
    """Raw parameter vectors of refits under random weights, one to a row. A failed replicate's row is NaN."""
    if reason := why_no_errors(fit):
        raise DataError(reason)
    if kind not in ("weights", "resample"):
        raise unknown("bootstrap kind", kind, ("weights", "resample"))
    if isinstance(fit.vcov, NeweyWest):
        raise DataError(
            "The bootstrap treats rows as independent, which NeweyWest denies. Refit with cluster= on blocks of time."
        )
    problem, replicates = fit._problem, check_count("replicates", replicates, 2)
    rows, units = trimmed(problem.rows, problem.n), problem.units
    padded = np.pad(units, (0, len(rows.weights) - len(units)))
    shared = (rows, fit._solution, padded, units.max() + 1, fold_seed(check_count("seed", seed, 0)))
    member = Replicate(problem.method.for_replicates, kind == "resample")
    vectors = map_members(
        member, shared, np.asarray, replicates, working_set(rows), progress=progress, label="bootstrap"
    )
    failed = int(np.isnan(vectors).any(axis=1).sum())
    if replicates - failed < 2:
        raise DataError(
            f"{failed:,} of {replicates:,} bootstrap replicates have no finite optimum. Use kind='weights', which "
            "keeps every row, or merge rare levels and parts."
        )
    warn_of_failures(failed, replicates, "bootstrap replicates")
    return to_raw(fit, vectors)
