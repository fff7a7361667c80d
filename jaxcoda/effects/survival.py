"""Survival curves of a Cox fit, with intervals on the scale of the log cumulative hazard."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcoda.design.absorbed import learn_absorbed
from jaxcoda.design.formula import Names
from jaxcoda.design.frames import as_frame, missing_rows, select
from jaxcoda.design.points import Points
from jaxcoda.effects.center import center
from jaxcoda.effects.rows import request
from jaxcoda.effects.variables import check_numbers
from jaxcoda.errors import DataError, in_rows, listing
from jaxcoda.estimation.covariance import Errors
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.algebra import runs
from jaxcoda.inference.hazards import risk_sets
from jaxcoda.inference.hessians import linearize
from jaxcoda.inference.intervals import Estimates, student
from jaxcoda.inference.sampling import Sampling
from jaxcoda.inference.two_way import across_ways
from jaxcoda.losses.cox import RiskSets

TIMES = 100
"""The most times of a default curve."""


def survival(estimate: Estimate, at: Any, times: Any, level: float) -> pd.DataFrame:
    sets, sample = risk_sets(estimate, "survival curves"), estimate.require_sample()
    assert sample.spells is not None
    _, exits, strata = sample.spells
    if times is None:
        times = np.unique(np.quantile(exits[sample.y[0] > 0], np.linspace(0, 1, TIMES), method="nearest"))
    at, times = _table(estimate, at), np.array(check_numbers("times", times))
    asked = request(estimate, at, None, False, level)
    points, wanted = asked.rows, _strata(estimate, at, asked.rows)
    eta, shifts = estimate.values(points)[0][0], estimate.fitted.fitted[0] - sets.eta

    logs, slots = np.empty((len(eta), len(times))), (sets.of_slots(exits), sets.of_slots(strata))
    errors = None if estimate.uncertainty.missing else _CurveErrors(estimate, sets, points)
    found = np.full((4, *logs.shape), np.nan)
    for stratum in np.unique(wanted):
        own, members = np.flatnonzero(wanted == stratum), strata == stratum
        for run in runs(len(times), 8 * sample.n, least=4):
            passed = (slots[0] <= times[run, None]) & (slots[1] == stratum)
            baseline = np.maximum(passed @ sets.hazard, 1e-300)
            logs[own, run] = np.log(baseline) + eta[own, None] - shifts[members.argmax()]
            if errors is not None:
                found[:, own, run] = errors(own, passed / baseline[:, None])
        logs[np.ix_(own, times > exits[members].max())] = np.nan  # nobody was followed so long

    with np.errstate(over="ignore"):
        _, error, low, high, df = student(logs, Errors(*found), level)
        chance, low, high = np.exp(-np.exp([logs, high, low]))
        values = Estimates(chance, chance * np.exp(logs) * error, low, high, df)
    if (table := asked.table({"time": times}, values)).empty:
        raise DataError(f"Nobody was followed to any of those `times`. The longest follow-up is {exits.max():g}.")
    return table


class _CurveErrors:
    """The errors of log cumulative hazards, from the coefficients and the baseline together.

    They are those of R's survfit under classical errors, and otherwise a sandwich of each row's influence on both.
    """

    def __init__(self, estimate: Estimate, sets: RiskSets, points: Points) -> None:
        (setup, model), vcov = estimate.require_solved(), estimate.uncertainty.vcov
        self.sampling, self.sets = Sampling(setup, model, "HC1" if vcov in ("robust", "bootstrap") else vcov), sets
        self.linear, x = linearize(setup.loss, model, setup.rows, setup.sample.n), setup.rows.x[:, : setup.sample.n]
        self.influences = -self.linear.solve(self.linear.by_unit(self.linear.scores, None)).T
        to_raw = setup.sides["x"].to_raw
        self.means, self.x = sets.means(x), points.matrix()[:, : len(to_raw)] @ to_raw

    def __call__(self, rows: Int[np.ndarray, " m"], passed: Float[np.ndarray, "T n"]) -> Errors:
        """For some of the rows at some times. `passed` marks each time's slots, over its cumulative baseline hazard."""
        sets, k, n = self.sets, len(self.means), len(self.sets.risk)
        if self.sampling.vcov == "classical":
            joint = np.diag(np.r_[np.zeros(k), passed**2 @ (sets.hazard / sets.total)])
            joint[:k, :k] = self.linear.inverse
            ways = [(joint / n, np.inf)]
        else:
            ways = self.sampling.of_influences(
                self.linear, np.vstack([self.influences, sets.martingale(passed / sets.total)])
            )
        # A log cumulative hazard moves with the coefficients by its row's columns less the risk sets' means.
        x, own, found = self.x[rows], np.hstack([-(passed * sets.hazard) @ self.means.T, np.eye(len(passed))]), []
        for joint, df in ways:
            variance = (
                np.vecdot(x @ joint[:k, :k], x)[:, None] + 2 * x @ joint[:k] @ own.T + np.vecdot(own @ joint, own)
            )
            found.append(Errors.textbook(np.sqrt(np.maximum(variance, 0)), df))
        return across_ways(found, textbook=True)


def _table(estimate: Estimate, at: Any) -> Any:
    """`at`, where "center" is a row for each stratum."""
    frame, columns = estimate.require_sample().frame, list(estimate.spec.response.strata)
    if not (columns and isinstance(at, str) and at == "center"):
        return at
    levels = frame[columns].drop_duplicates().sort_values(columns)
    labels = [", ".join(f"{name} = {value}" for name, value in row.items()) for row in levels.to_dict("records")]
    typical = center(estimate).frame.iloc[np.zeros(len(levels), int)].set_axis(labels)
    return typical.assign(**levels.set_axis(labels))


def _strata(estimate: Estimate, at: Any, points: Points) -> Int[np.ndarray, " m"]:
    """Each complete row's stratum."""
    frame, columns = estimate.require_sample().frame, estimate.spec.response.strata
    if not columns:
        return np.zeros(len(points.frame), int)
    given = select(frame if at is None else as_frame(at, "at"), columns)[points.complete]
    if (blank := missing_rows(given)).any():
        raise DataError(f"The stratum ({listing(columns)}) is missing {in_rows(given.index[blank])}. Fill it in.")
    factor = learn_absorbed(Names(columns, {}), columns, dict(frame.items()))[0]  # it numbers levels as the fit did
    return factor.codes(dict(given.items()), given.index)
