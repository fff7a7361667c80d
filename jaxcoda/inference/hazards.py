"""The test of proportional hazards of Grambsch and Therneau (1994), as a score test."""

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.flips import flip_test, merged
from jaxcoda.inference.hypotheses import FLIP
from jaxcoda.inference.leverage import crossed_codes
from jaxcoda.inference.nulls import independent_units
from jaxcoda.losses.cox import RiskSets
from jaxcoda.models import level_sums

WHOLE = "(all)"


def risk_sets(estimate: Estimate, what: str) -> RiskSets:
    if not estimate.spec.response.censored:
        raise DataError(f"Only a Cox fit has {what}. Write Surv(time, event) on the left of the formula.")
    return RiskSets(estimate.fitted.rows, estimate.fitted.fitted[0])


def hazards_test(estimate: Estimate) -> pd.DataFrame:
    """For each term and for all, whether its coefficients drift with g(t) = 1 - the Kaplan-Meier curve before t."""
    from scipy import linalg, special  # here, because they take a tenth of a second to import

    sets, setup = risk_sets(estimate, "proportional hazards"), estimate.require_solved().setup
    sample, design, to_raw = setup.sample, setup.spec.design, setup.sides["x"].to_raw[1:]
    assert sample.spells is not None
    x, g = setup.rows.x[:, : sample.n], sets.of_slots(_progress(sample.spells[0], sample.spells[1], sample.y[0] > 0))
    strata, expected = sample.spells[2].astype(int), sets.exposure()[0]
    g, means = g - np.average(g, weights=sets.weight), sets.means(x)
    information = [(x * sets.exposure(g**power)) @ x.T - sets.coupling(x, g**power) for power in range(3)]
    plain, drifting = (x * sets.martingale(f[None]) - sets.martingale(f * means) for f in (np.ones_like(g), g))
    taken = np.linalg.pinv(information[0]) @ information[1]  # what the coefficients take of the drift
    scores, variance = drifting - taken.T @ plain, information[2] - information[1] @ taken

    def test(columns: list[int]) -> tuple[int, float, float, str]:
        others = np.delete(to_raw, np.subtract(columns, 1), 0)
        basis = linalg.null_space(others / np.linalg.norm(others, axis=1, keepdims=True), 1e-9)
        values, vectors = np.linalg.eigh(basis.T @ variance @ basis)
        kept = values > 1e-10 * sets.events.sum()
        own, df = (basis @ vectors[:, kept] / np.sqrt(values[kept])).T @ scores, int(kept.sum())
        if not df:
            return 0, np.nan, np.nan, "none: it is compared at one time only"
        if estimate.uncertainty.vcov == "classical":
            return df, (statistic := sample.n * np.sum(own.sum(axis=1) ** 2)), special.chdtrc(df, statistic), "score"
        results = []
        for units in independent_units(estimate):
            # The flips need back what the baselines and the coefficients took of each unit's variance.
            cells = crossed_codes(strata, units := np.arange(sample.n) if units is None else units)
            share = np.bincount(cells, expected)[cells] / (np.bincount(strata, expected)[strata] + 1e-300)
            restored, units = own / np.sqrt(np.where(share < 1 - 1e-9, 1 - share, 1)), merged(units)
            sums, restored, fitted = (level_sums(a, units, units.max() + 1) for a in (own, restored, plain))
            leverage = np.vecdot(fitted, np.linalg.pinv(fitted).T)[:, None]
            results.append(flip_test(sums, restored * (1 + leverage / 2 + leverage**2 / 2), df, len(sums)))
        return df, *max(results, key=lambda result: result[1]), FLIP

    terms = {term: columns for term, columns in design.terms.items() if term != "Intercept"}
    terms |= {WHOLE: list(range(1, len(design.columns)))} if terms else {}
    return pd.DataFrame(map(test, terms.values()), pd.Index(terms, name="term"), ["df", "statistic", "p_value", "test"])


def _progress(entry: np.ndarray, exit: np.ndarray, died: np.ndarray) -> np.ndarray:
    """1 less the Kaplan-Meier curve of all the rows, just before each row's exit."""
    times, deaths = np.unique(exit[died], return_counts=True)
    at_risk = np.searchsorted(np.sort(entry), times) - np.searchsorted(np.sort(exit), times)
    return 1 - np.cumprod([1, *(1 - deaths / at_risk)])[np.searchsorted(times, exit)]
