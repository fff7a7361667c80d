"""Absorbed effects against dummies and statsmodels, and factors of many levels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from samples import close

import jaxcoda as jc
from jaxcoda.conditioning import folding
from jaxcoda.curvature import operators

pytestmark = pytest.mark.filterwarnings("ignore:These coefficients rest on few")
NUMBERS = ["estimate", "std_error"]


def panel(units=45, periods=6, noise=0.3, seed=0):
    """Unbalanced, with a covariate that follows the units' tastes."""
    rng = np.random.default_rng(seed)
    unit, year = np.divmod(np.arange(units * periods), periods)
    taste = 0.5 * rng.normal(size=(units, 3))[unit]
    x = taste[:, 0] + rng.normal(size=len(unit))
    y = close(np.exp(taste + np.outer(x, [0.5, -0.2, -0.3]) + noise * rng.normal(size=(len(unit), 3))))
    data = pd.DataFrame(y, columns=list("abc")).assign(x=x, unit=unit, year=year, w=rng.uniform(1, 2, len(unit)))
    return data.drop(data.index[::17]) if periods > 2 else data


DATA = panel()


@pytest.fixture
def dense(monkeypatch):
    """Fits with a column for every dummy."""

    def fit(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(folding, "MANY_LEVELS", 1000)
            return jc.fit(*arguments, **options)

    return fit


@pytest.mark.parametrize("vcov", ["classical", "HC0", "HC1"])
def test_a_scalar_response_matches_statsmodels(vcov):
    fit = jc.fit("log(a) ~ x | unit + year", DATA, weights="w", vcov=vcov)
    want = smf.wls("np.log(a) ~ x + C(unit) + C(year)", DATA, weights=DATA.w).fit(
        cov_type=vcov.replace("classical", "nonrobust")
    )
    assert_allclose(fit.tidy()[NUMBERS].iloc[0], [want.params["x"], want.bse["x"]], rtol=1e-6)
    assert_allclose([fit.llf, fit.rsquared], [want.llf, want.rsquared])
    effects = sum(table.loc[DATA[name]].to_numpy()[:, 0] for name, table in fit.absorbed.items())
    assert_allclose(effects + want.params["x"] * DATA.x, want.fittedvalues)


@pytest.mark.parametrize("method", ["kl", "logratio", "dirichlet"])
def test_absorbing_gives_what_dummies_give(dense, method):
    options = {"method": method, "weights": "w", "cluster": "unit"}
    got, want = (
        jc.fit("a + b + c ~ x | unit + year", DATA, **options),
        dense("a + b + c ~ x + C(unit) + C(year)", DATA, **options),
    )
    assert_allclose(got.predict(DATA), want.predict(DATA), atol=1e-8)
    assert_allclose(got.bse, want.bse.loc[["x"]], rtol=0.02)
    assert got.aic == pytest.approx(want.aic)
    assert_allclose(got.joint_test("x").statistic, want.joint_test("x").statistic, rtol=1e-4)
    assert_allclose(
        got.bootstrap(20).draws[:, 0], want.bootstrap(20).draws[:, list(want.params.index).index("x")], atol=1e-6
    )


@pytest.mark.parametrize("right", ["x + C(unit)", "0 + C(unit) + x"])
@pytest.mark.parametrize("cluster", [None, "unit"])
def test_a_factor_of_many_levels_is_absorbed_and_reported(dense, right, cluster, tmp_path):
    got, want = (fit(f"a + b + c ~ {right}", DATA, cluster=cluster) for fit in (jc.fit, dense))
    assert got.estimate.solved.setup.fold.levels == 45 and want.estimate.solved.setup.fold is None
    assert_allclose(got.params, want.params, atol=1e-7)
    assert_allclose(got.bse.loc["x"], want.bse.loc["x"], rtol=0.03)
    assert_allclose(np.diag(got.cov_params()), got.bse.to_numpy().ravel() ** 2)
    for table in (lambda fit: fit.tidy(), lambda fit: fit.contrasts("unit", DATA[:1], average=False, levels=[7, 8, 9])):
        assert 0.9 < np.median(table(got).std_error / table(want).std_error) < 1.1
    assert_allclose(got.term_tests().statistic, want.term_tests().statistic, rtol=1e-4)
    got.save(tmp_path / "fit", data=False)
    assert_allclose(jc.load(tmp_path / "fit").bse, got.bse)


def test_more_levels_than_the_limit_on_columns():
    data = panel(units=2600, periods=2)
    fit = jc.fit("log(a) ~ x + C(unit)", data)
    differences = data.assign(y=np.log(data.a)).groupby("unit")[["x", "y"]].diff().dropna()
    assert_allclose(fit.params.loc["x"], differences.x @ differences.y / (differences.x @ differences.x))
    assert fit.bse.shape == (2601, 1) and np.isfinite(fit.bse).all(axis=None)


def test_singletons_are_counted_and_change_no_error():
    alone = DATA[:30].assign(unit=100 + np.arange(30))
    for vcov in ("robust", "HC1"):
        fits = [
            jc.fit("log(a) ~ x | unit", data, cluster="unit", vcov=vcov) for data in (DATA, pd.concat([DATA, alone]))
        ]
        assert_allclose(fits[0].conf_int(), fits[1].conf_int(), rtol=1e-3)
    assert "singletons, which add nothing: 30" in str(fits[1].summary())


def test_two_way_clusters():
    fit = jc.fit("log(a) ~ x", DATA, cluster=["unit", "year"], vcov="HC0")
    want = smf.ols("np.log(a) ~ x", DATA).fit(
        cov_type="cluster", cov_kwds={"groups": DATA[["unit", "year"]].to_numpy(), "use_correction": False}
    )
    assert_allclose(fit.cov_params(), want.cov_params())
    both, *ways = (jc.fit("log(a) ~ x", DATA, cluster=by).bse for by in (["unit", "year"], "unit", "year"))
    assert all((both >= way * (1 - 1e-9)).all(axis=None) for way in ways)


def test_effects_that_cut_across_clusters_share_their_noise(dense):
    """Each unit's taste is in every year's effect, so the mean over years is no surer than one year's."""
    fits = [
        fit(f"log(a) ~ x {years}", DATA, cluster="unit") for fit, years in ((jc.fit, "| year"), (dense, "+ C(year)"))
    ]
    assert_allclose(*(fit.scenario("x", DATA, h=[0]).std_error for fit in fits), rtol=0.15)


def test_intervals_allow_for_the_bias_of_a_short_panel():
    """The slopes of 6,000 units in two periods lie many textbook errors from those of a long panel."""
    long, short = (panel(units, periods, noise=0.8) for units, periods in ((30, 400), (6000, 2)))
    truth = jc.fit("a + b + c ~ x | unit", long, method="dirichlet").params.loc["x", "a"]
    robust, textbook = (
        jc.fit("a + b + c ~ x | unit", short, method="dirichlet", vcov=v).tidy().iloc[0] for v in (None, "HC1")
    )
    assert robust.conf_low < truth < textbook.conf_low - 3 * textbook.std_error
    assert robust.std_error < 2.5 * (robust.estimate - truth)


def test_a_bounded_loss_allows_for_the_bias_of_two_periods():
    long, short = (panel(units, periods, noise=0.8) for units, periods in ((30, 400), (6000, 2)))
    truth = jc.fit("a + b + c ~ x | unit", long, method="hellinger").params.loc["x", "a"]
    row = jc.fit("a + b + c ~ x | unit", short, method="hellinger").tidy().iloc[0]
    assert row.conf_low < truth < row.estimate < row.conf_high


@pytest.mark.parametrize("method", ["js", "hellinger"])
def test_outliers_do_not_trap_a_bounded_loss_however_a_factor_is_written(dense, method):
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
    monkeypatch.setattr(operators, "MAX_ITERATIONS", 200)
    rng = np.random.default_rng(0)
    unit, year = np.divmod(np.arange(12_000), 4)
    firm, x = rng.permutation(3002)[unit + year // 2 + (unit >= 1500)], rng.normal(size=12_000)
    effects = rng.normal(size=(2, 3002, 3))
    y = close(np.exp(effects[0, unit] + effects[1, firm] + np.outer(x, [0.3, 0, -0.3])))
    data = pd.DataFrame(y, columns=list("abc")).assign(x=x, unit=rng.permutation(3000)[unit], firm=firm)
    fit = jc.fit("a + b + c ~ x | unit + firm", data, method=method)
    assert_allclose(fit.params.loc["x"], [0.3, 0, -0.3], atol=1e-8)
    assert_allclose(fit.predict(data), y, atol=1e-8)
