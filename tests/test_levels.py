"""How absorbed levels are linked, and what a bounded loss needs beside them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from samples import close
from test_absorbed import DATA, NUMBERS, dense  # noqa: F401

import jaxcoda as jc
from jaxcoda.design.levels import Factors
from jaxcoda.optim import curvature

pytestmark = pytest.mark.filterwarnings("ignore:These coefficients rest on few")


@pytest.mark.parametrize("method", ["js", "hellinger"])
def test_outliers_do_not_trap_a_bounded_loss_however_a_factor_is_written(dense, method):  # noqa: F811
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"u": np.arange(400) % 40, "x": rng.normal(size=400), "b": 1})
    logit = 1.5 * data.x.to_numpy() + 0.3 * rng.normal(size=400)
    data.loc[:11, "x"], logit[:12] = 40 + rng.normal(size=12), -3
    ways = [(jc.fit, "| u"), (jc.fit, "+ C(u)"), (dense, "+ C(u)")]
    fits = [fit(f"a + b ~ x {factor}", data.assign(a=np.exp(logit)), method=method) for fit, factor in ways]
    slopes = [fit.params.loc["x", "a"] for fit in fits]
    assert slopes[0] == pytest.approx(0.75, abs=0.03)
    assert_allclose(slopes, slopes[0], rtol=1e-7)


APART = DATA.assign(year=DATA.year + 10 * (DATA.unit // 15), region=DATA.unit // 5)


@pytest.mark.parametrize("factors", ["unit + year", "region + year + unit"])
def test_a_disconnected_panel_has_the_rank_of_its_dummies(factors):
    fit = jc.fit(f"log(a) ~ x | {factors}", APART, vcov="classical")
    dummies = pd.get_dummies(APART[["x", "unit", "year"]], columns=["unit", "year"], dtype=float)
    dummies = dummies.drop(columns=["year_0", "year_10", "year_20"])
    assert np.linalg.matrix_rank(dummies) == dummies.shape[1]
    want = sm.OLS(np.log(APART.a), dummies).fit()
    assert_allclose(fit.tidy()[[*NUMBERS, "p_value"]].iloc[0], [want.params.x, want.bse.x, want.pvalues.x], rtol=1e-6)
    assert fit.aic == pytest.approx(want.aic + 2)  # the variance counts as a parameter


@pytest.mark.parametrize("kept", ["fitted", "saved", "saved with rows", "saved with rows alone"])
def test_a_disconnected_panel_predicts_only_what_it_identifies(kept, tmp_path):
    fit = jc.fit("a + b + c ~ x | unit + year", APART)
    linked, unlinked = APART[:1].assign(year=0), APART[:1].assign(year=12)  # unit 0 was not seen in year 0
    want = fit.predict(linked)
    if kept == "saved with rows alone":
        fit.estimate.spec.design.null_effects = None
    if kept != "fitted":
        fit.save(tmp_path / "fit", data="rows" in kept)
        fit = jc.load(tmp_path / "fit")
    assert_allclose(fit.predict(linked), want)
    for ask in (
        fit.predict,
        fit.predict_interval,
        lambda rows: fit.elasticities("x", at=rows),
        lambda rows: fit.compare(linked, rows),
    ):
        with pytest.raises(jc.DataError, match="unit, year .* not linked"):
            ask(unlinked)


def test_age_period_and_cohort_predict_only_where_they_agree():
    data = DATA.assign(cohort=DATA.unit % 9, age=DATA.year - DATA.unit % 9)
    fit = jc.fit("log(a) ~ x | age + year + cohort", data)
    assert np.isfinite(fit.predict(data[:3])).all()
    with pytest.raises(jc.DataError, match="not linked"):
        fit.predict(data[:1].assign(age=0))


@pytest.mark.parametrize("method", ["logratio", "kl"])
def test_long_chains_of_workers_and_firms_take_few_iterations(method, monkeypatch):
    """Two chains of 1,500 workers in shuffled order. Without their layers, each solve would take 3,000 iterations."""
    monkeypatch.setattr(curvature, "MAX_ITERATIONS", 200)
    rng = np.random.default_rng(0)
    unit, year = np.divmod(np.arange(12_000), 4)
    firm, x = rng.permutation(3002)[unit + year // 2 + (unit >= 1500)], rng.normal(size=12_000)
    effects = rng.normal(size=(2, 3002, 3))
    y = close(np.exp(effects[0, unit] + effects[1, firm] + np.outer(x, [0.3, 0, -0.3])))
    data = pd.DataFrame(y, columns=list("abc")).assign(x=x, unit=rng.permutation(3000)[unit], firm=firm)
    fit = jc.fit("a + b + c ~ x | unit + firm", data, method=method)
    assert_allclose(fit.params.loc["x"], [0.3, 0, -0.3], atol=1e-8)
    assert_allclose(fit.predict(data), y, atol=1e-8)


@pytest.mark.parametrize("shape", ["ring", "arms", "tree", "sparse"])
def test_demeaning_is_exact_however_the_levels_are_linked(shape):
    """Rounding error must not build up over the thousands of iterations that some shapes take."""
    rng, units = np.random.default_rng(0), 3000
    unit, moved = np.divmod(np.arange(4 * units) // 2, 2)
    firm = {
        "ring": (unit + moved) % units,
        "arms": np.where(moved | (unit % 750 > 0), unit + moved, 0),
        "tree": np.where(moved, unit + 1, np.maximum(unit - rng.integers(5, size=units)[unit], 0)),
        "sparse": unit + moved * (rng.random(units) < 0.99)[unit],
    }[shape]
    firm, values, weights = np.unique(firm, return_inverse=True)[1], *rng.uniform(1, 2, (2, len(unit)))
    factors = Factors(np.array([unit, firm]), (units, firm.max() + 1))
    (left,), (effects,) = factors.demean(values[None], weights)
    assert factors.layers is not None
    assert_allclose(left + factors.at_rows(effects).sum(axis=0), values, atol=1e-12)
    assert_allclose(np.r_[np.bincount(unit, weights * left), np.bincount(firm, weights * left)], 0, atol=1e-9)
