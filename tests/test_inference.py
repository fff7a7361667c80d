import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from samples import LAKE, SEDIMENT, UK_PARTS, close, simulated
from statsmodels.multivariate.manova import MANOVA

import jaxcoda as jc
from jaxcoda import simplex

R = json.loads((Path(__file__).parent / "reference" / "r.json").read_text())
SLOPES = ["previous[previous_conservative]", "previous[previous_labour]"]


@pytest.mark.parametrize("vcov", ["classical", "HC0", "HC1", "HC3"])
def test_weighted_least_squares_matches_statsmodels(vcov):
    data = simulated().assign(w=np.arange(1.0, 51))
    fit = jc.fit("a ~ x + z", data, weights="w", vcov=vcov)
    want = sm.WLS(data.a, sm.add_constant(data[["x", "z"]]), data.w).fit(
        cov_type=vcov.replace("classical", "nonrobust"), use_t=True
    )
    assert_allclose(fit.cov_params(), want.cov_params(), rtol=1e-9)
    assert_allclose(fit.conf_int(0.9), want.conf_int(0.1))
    assert_allclose(fit.tidy().p_value, want.pvalues, rtol=1e-7)
    test, oracle = fit.wald_test("x = 0.1 + z"), want.f_test("x = 0.1 + z")
    assert_allclose([test.statistic, test.p_value], [oracle.fvalue, oracle.pvalue])


def test_clusters_lags_and_anova_match_r(uk):
    uk = uk.dropna()
    for options, key in [({"cluster": "county", "vcov": "HC1"}, "cluster"), ({"vcov": jc.NeweyWest(4)}, "newey_west")]:
        fit = jc.fit("labour ~ previous + incumbent", uk, parts=UK_PARTS, **options)
        assert_allclose(fit.bse.loc[SLOPES, "labour"], R[key], rtol=1e-9)
    assert_allclose(fit.anova().sum_sq, R["sum_sq"], rtol=1e-9)
    table = jc.fit("vote ~ previous + incumbent", uk, parts=UK_PARTS, method="logratio").anova()
    assert list(table.index) == ["Intercept", "previous", "incumbent"]
    for column, want in R["pillai"].items():
        assert_allclose(table[column], want, rtol=1e-7)


def test_anova_with_the_total_tests_it_jointly_with_the_log_ratios(lake):
    data = lake.assign(sand=lake.sand * lake.depth)
    outcomes = np.column_stack([jc.alr(data[SEDIMENT]), np.log(data[SEDIMENT].sum(axis=1))])
    want = MANOVA(outcomes, np.vander(data.depth, 2)).mv_test()["x0"]["stat"].loc["Pillai's trace", "Value"]
    table = jc.fit("sand + silt + clay ~ depth", data, method=jc.LogRatio(total=True)).anova()
    assert_allclose(table.pillai["depth"], want)


@pytest.mark.parametrize("vcov", ["classical", "HC3"])
def test_every_space_equals_a_direct_refit(lake, vcov):
    """This is Dargel and Thomas-Agnan's (39) to (41), with the stacking derived by refitting."""
    fit, basis = jc.fit(LAKE, lake, method="logratio", vcov=vcov), simplex.pivot_basis(3)
    spaces = [
        (fit.tidy(), jc.clr(lake[SEDIMENT])),
        (fit.tidy("alr", "silt"), jc.alr(lake[SEDIMENT], "silt")),
        (fit.tidy("ilr", basis=basis), jc.ilr(lake[SEDIMENT], basis)),
    ]
    for table, coordinates in spaces:
        for part, values in coordinates.items():
            want = sm.OLS(values, sm.add_constant(np.log(lake.depth))).fit(
                cov_type=vcov.replace("classical", "nonrobust")
            )
            assert_allclose(table[table.part == part][["estimate", "std_error"]].T, [want.params, want.bse])
    closed = fit.tidy("simplex")
    assert_allclose(closed.estimate, close(np.exp(fit.params)).ravel())
    assert ((closed.conf_low > 0) & (closed.conf_low < closed.estimate) & (closed.conf_high < 1)).all()


def test_spaces_of_a_scalar_response_apply_to_its_compositions(lake):
    fit = jc.fit("depth ~ soil", lake, parts={"soil": SEDIMENT}, vcov="classical")
    for table, coordinates in [
        (fit.tidy("alr", "sand"), jc.alr(lake[SEDIMENT], "sand")),
        (fit.tidy("ilr"), jc.ilr(lake[SEDIMENT])),
    ]:
        want = sm.OLS(lake.depth, sm.add_constant(coordinates)).fit()
        assert_allclose(table[["estimate", "std_error"]].T, [want.params, want.bse])
    assert_allclose(fit.tidy("simplex").estimate[1:], close(np.exp(fit.params.depth.iloc[1:])))
    assert_allclose(fit.llf, want.llf)


def test_classical_term_test_is_hotellings():
    data = simulated()
    table = jc.fit("a + b + c ~ x + z", data, method="logratio", vcov="classical").term_tests()
    ratios = jc.alr(data[list("abc")]).to_numpy()
    want = MANOVA(ratios, sm.add_constant(data[["x", "z"]].to_numpy())).mv_test().results["x2"]["stat"]
    assert_allclose(table.loc["z", ["df", "p_value"]].astype(float), [2, want.loc["Hotelling-Lawley trace", "Pr > F"]])


@pytest.mark.parametrize(("method", "cluster"), [("kl", None), ("kl", "g"), ("tv", None), ("dirichlet", "g")])
def test_flip_tests_find_the_effect_and_hold_their_size(method, cluster):
    tests = [
        jc.fit(
            "a + b + c ~ x + z", simulated(seed=seed).assign(g=np.arange(50) % 12), method=method, cluster=cluster
        ).term_tests()
        for seed in range(40)
    ]
    assert all(t.p_value["x"] < 0.02 and t.test["x"] == "sign-flip score" for t in tests)
    null = np.array([t.p_value["z"] for t in tests])
    assert np.sum(null < 0.05) <= 5 and 0.35 < null.mean() < 0.65


def test_constraints_in_every_form(lake):
    fit = jc.fit(LAKE, lake)
    want = fit.tidy("alr", "clay").set_index(["term", "part"]).loc["log(depth)", "sand"]
    row = np.array([0, 0, 0, 1, 0, -1])
    for given in (
        "log(depth)[sand] = log(depth)[clay]",
        {("log(depth)", "sand"): 1, ("log(depth)", "clay"): -1},
        row,
        ([row, 2 * row], [0, 0]),
    ):
        test = fit.wald_test(given)
        assert_allclose([test.statistic, test.df, test.p_value], [want.statistic**2, 1, want.p_value])
    assert fit.wald_test(np.eye(6)[3:]).df == 2
    for given, named in [("depth[sand] = 0", "Cannot read"), (np.ones(6), "always or never"), (np.ones(5), "6 finite")]:
        with pytest.raises(jc.DataError, match=named):
            fit.wald_test(given)
    with pytest.raises(jc.DataError, match="few independent clusters"):
        jc.fit(LAKE, lake.assign(g=lake.index % 5), cluster="g").wald_test(np.eye(6)[3:])


def test_scalar_intervals_match_statsmodels():
    data = simulated()
    fit, want = jc.fit("a ~ x", data, vcov="classical"), sm.OLS(data.a, sm.add_constant(data.x)).fit().get_prediction()
    for kind in ("confidence", "prediction"):
        got = fit.predict_interval(data, kind)[["conf_low", "conf_high"]]
        assert_allclose(got, want.conf_int(obs=kind == "prediction"))


@pytest.mark.parametrize("method", ["kl", "logratio", "dirichlet", "zadr"])
def test_prediction_intervals_cover_new_rows(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = rng.gamma(40 * close(np.exp(np.outer(x, [0.2, 0, -0.2]))))
    y[:, 2] *= method != "zadr" or rng.random(1000) > 0.2
    data = pd.DataFrame(close(y), columns=list("abc")).assign(x=x)
    bands = jc.fit("a + b + c ~ x", data[:500], method=method).predict_interval(data[500:], "prediction", level=0.9)
    truth = data[list("abc")][500:].to_numpy().ravel()
    assert 0.87 < np.mean((bands.conf_low <= truth) & (truth <= bands.conf_high)) < 0.94
    assert bands.conf_low.min() >= 0 and bands.conf_high.max() <= 1


def test_residuals(lake):
    fit, y = jc.fit(LAKE, lake, method="dirichlet"), close(lake[SEDIMENT])
    m = fit.fittedvalues
    assert_allclose(fit.residuals(), y - m, atol=1e-15)
    assert_allclose(fit.residuals("clr"), jc.clr(y / m), atol=1e-13)
    assert_allclose(fit.residuals("pearson"), (y - m) / np.sqrt(m * (1 - m) / (1 + fit.precision)))


def test_summary_reports_r_squared_and_escapes_labels():
    data = simulated().assign(g=["<b>", "plain"] * 25)
    summary = jc.fit("a ~ x + g", data.rename(columns={"a": "<i>"}).assign(a=data.a)).summary()
    want = sm.OLS(data.a, np.c_[np.ones(50), data.x, data.g == "plain"]).fit().rsquared
    assert f"R-squared {want:.3f}" in str(summary)
    assert "<b>" not in jc.fit("a ~ 0 + g", data).summary()._repr_html_()


def test_a_prediction_interval_holds_the_confidence_interval_far_from_the_data(lake):
    fit, far = jc.fit("sand + silt + clay ~ depth", lake), {"depth": [50, 250]}
    mean, new = (fit.predict_interval(far, kind) for kind in ("confidence", "prediction"))
    assert (new.conf_low < mean.conf_low).all() and (mean.conf_high <= new.conf_high).all()
    assert (mean.conf_high < new.conf_high)[mean.estimate > 0.01].all()  # a tiny share is mostly below its mean


@pytest.mark.parametrize("constraints", [[[1, 0], [1]], [["x"]], {("Intercept", "sand"): "x"}, None])
def test_malformed_constraints_are_refused(lake, constraints):
    with pytest.raises(jc.DataError, match="6 finite weights"):
        jc.fit(LAKE, lake).wald_test(constraints)


def test_zadr_is_judged_on_the_parts_present_and_says_so():
    data = simulated(noise=0.05)
    data.loc[:29, "c"] = 0
    summary = jc.fit("a + b + c ~ x", data, method="zadr").summary()
    assert "R-squared 0.9" in summary.facts["Goodness of fit"] and "every part is present" in summary.notes[0]
