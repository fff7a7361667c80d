"""Absorbed effects against dummies and statsmodels, and factors of many levels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from samples import close

import jaxcoda as jc
from jaxcoda.estimation import folding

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


def treated_panel():
    data = DATA.assign(ever=1 * (DATA.unit < 20), after=1 * (DATA.year >= 3))
    return data.assign(post=data.ever * data.after, before=1 - data.after)


@pytest.mark.filterwarnings("ignore:A part that is zero")
def test_a_coefficient_that_runs_off_with_the_units_effects_is_refused():
    data = treated_panel()
    with pytest.raises(jc.DataError, match="no finite optimum: nothing holds the coefficients of 'b'"):
        jc.fit("a + b + c ~ post | unit + year", data.assign(b=data.b * (data.post == data.ever)))


@pytest.mark.filterwarnings("ignore:A part that is zero")
def test_effects_that_run_off_by_themselves_leave_the_slopes():
    """Early units lack b in late years, and late units are seen only then."""
    data = DATA.query("unit < 20 or year >= 3")
    data = data.assign(b=data.b * ((data.unit >= 20) | (data.year < 3)))
    fit = jc.fit("a + b + c ~ x | unit + year", data, debias=False)
    limit = jc.fit("a + b + c ~ x | unit + year", data, debias=False, available="nonzero")
    assert_allclose(fit.params, limit.params, atol=1e-6)


def test_a_slope_that_no_part_on_offer_determines_is_refused():
    data = treated_panel().assign(dose=lambda d: d.post * d.w, c=lambda d: d.c.where(d.post == 0))
    with pytest.raises(jc.DataError, match="no unique optimum"):
        jc.fit("a + b + c ~ dose | unit + year", data, available="nonblank", debias=False)


@pytest.mark.filterwarnings("ignore:A part that is zero")
def test_a_part_that_stands_once_has_no_slope_and_so_no_effects():
    fit = jc.fit("a + b + c ~ x | unit + year", DATA.assign(c=DATA.c * (DATA.year == 5)), debias=False)
    with pytest.raises(jc.DataError, match="hold 'c' determine no slope on 'x'"):
        fit.elasticities("x")


@pytest.mark.filterwarnings("ignore:.*bootstrap replicates")
def test_a_resample_that_loses_a_coefficient_fails():
    """Of the rows with a dose, only one holds c. The resamples without its unit have no finite optimum."""
    data = treated_panel().assign(dose=lambda d: d.post * d.w)
    data = data.assign(c=data.c.where((data.post == 0) | (data.index == 3), 0))
    drawn = jc.fit("a + b + c ~ dose | unit", data, debias=False).bootstrap(40, kind="resample")
    assert 5 < drawn.failed < 25 and np.nanmin(drawn.draws) > -10


def test_an_age_beside_its_year_and_cohort_has_no_slope():
    data = DATA.assign(age=20 + DATA.year + DATA.unit % 7)
    with pytest.raises(jc.DataError, match="'age' does not vary apart from unit, year"):
        jc.fit("x ~ I(age**2) | unit + year", data).elasticities("age")


def test_a_column_whose_own_term_is_absorbed_has_an_effect_only_in_chosen_rows():
    data = treated_panel()
    fit, dummy = (jc.fit(f"a + b + c ~ {term} | unit + year", data) for term in ("ever:after", "post"))
    with pytest.raises(jc.DataError, match="'ever' does not vary apart from unit"):
        fit.contrasts("ever")
    with pytest.warns(UserWarning, match="takes in rows where it can add nothing"):
        fit.contrasts("ever", at=data)
    fit.contrasts("ever", by="after")
    on_the_treated = dummy.contrasts("post", at=data.query("post == 1")).estimate
    assert_allclose(fit.contrasts("ever", at=data.query("post == 1")).estimate, on_the_treated)
    assert_allclose(fit.summary().tables["Average effects in share points"].estimate[:3], 100 * on_the_treated)
