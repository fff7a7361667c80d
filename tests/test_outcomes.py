"""Events, counts and survival, against R (see reference/outcomes.R) and against their definitions."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import jaxcoda as jc
from jaxcoda.estimation.folds import assign_folds
from jaxcoda.report import render
from jaxcoda.sklearn import CompositionalRegressor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

R = json.loads((Path(__file__).parent / "reference" / "outcomes.json").read_text())
DATA = jc.datasets.load("nhanes").head(300)
DATA = DATA.assign(years=np.ceil(DATA.months / 12), entry=np.floor(DATA.age), site=DATA.stratum * 2 + DATA.psu)
DATA = DATA.assign(pair=np.arange(300) // 2, hours=DATA.sitting / 60, gone=DATA.dead)
DATA["idle"] = DATA.age * (DATA.groupby("site").dead.transform("sum") == 0)
AT = pd.DataFrame({"hours": [7.0, 11], "diabetes": [0, 1], "gender": ["Female", "Male"], "months": [12, 24]})
COX = "Surv(entry, entry + years, dead) ~ hours + diabetes + strata(gender)"
RATE = "dead ~ hours + diabetes + offset(log(months))"
MODELS = {
    "logistic": ("dead ~ hours + diabetes", {"method": "logistic", "vcov": "classical"}),
    "poisson": (RATE, {"method": "poisson", "vcov": "classical"}),
    "cox": (COX, {"vcov": "classical"}),
    "weighted": (COX, {"vcov": "HC0", "weights": "weight", "cluster": "site"}),
    "absorbed_logistic": ("dead ~ hours + diabetes | site + gender", {"method": "logistic", "vcov": "HC0"}),
    "absorbed_poisson": (f"{RATE} | site", {"method": "poisson", "vcov": "HC0", "cluster": "site"}),
}


@functools.cache
def fitted(name):
    return jc.fit(MODELS[name][0], DATA, debias=False, **MODELS[name][1])


@pytest.mark.parametrize("name", MODELS)
def test_coefficients_errors_and_measures_are_those_of_r(name):
    fit, want = fitted(name), R[name]
    assert_allclose(fit.params.loc[["hours", "diabetes"]].squeeze(), want["coef"], rtol=1e-6)
    assert_allclose(fit.bse.loc[["hours", "diabetes"]].squeeze(), want["se"], rtol=1e-5)
    for measure in want.keys() - {"coef", "se"}:
        assert_allclose(getattr(fit, measure), want[measure], rtol=1e-8)


def test_the_bic_of_a_cox_fit_counts_events_as_r_does(tmp_path):
    fitted("cox").save(tmp_path / "fit", data=False)
    for fit in (fitted("cox"), jc.load(tmp_path / "fit")):
        assert fit.bic == pytest.approx(2 * np.log(DATA.dead.sum()) - 2 * fit.llf)


def test_curves_residuals_and_the_test_of_proportional_hazards_are_those_of_r():
    fit = fitted("cox")
    curves = fit.survival(AT, [75, 85, 200])
    assert_allclose([curves.estimate, curves.std_error], list(R["curves"].values()), rtol=1e-6)
    assert_allclose(fit.hazards_test().statistic, R["hazards"], rtol=1e-6)
    assert_allclose(fit.residuals()[:5], R["martingale"], rtol=1e-6)
    assert_allclose(fit.wald_test("hours = 0").statistic, fit.tidy().statistic[0] ** 2)
    assert list(fit.params.index) == ["hours", "diabetes"] and abs(np.log(fit.predict()).mean()) < 1e-12
    assert fit.survival(AT, [0])[["estimate", "conf_low", "conf_high"]].eq(1).all(axis=None)


@pytest.mark.parametrize("name", ["poisson", "cox"])
def test_ratios_are_the_exponentials_of_changes_in_eta_without_the_offset(name):
    fit = fitted(name)
    lines = np.exp(fit.tidy().set_index("term")[ends := ["estimate", "conf_low", "conf_high"]])
    assert_allclose(fit.contrasts("diabetes", AT, ratio=True)[ends], lines.loc[["diabetes"]])
    assert_allclose(fit.scenario("hours", AT, [0, 1], ratio=True)[ends], [[1, 1, 1], lines.loc["hours"]])
    later = AT.assign(hours=AT.hours + 1, months=99)
    assert_allclose(fit.compare(AT, later, ratio=True)[ends], lines.loc[["hours"]])


def test_effects_on_the_mean_go_through_the_link_and_the_offset():
    fit = fitted("poisson")
    assert_allclose(fit.predict(AT), AT.months * np.exp(fit.params.iloc[:, 0] @ [[1, 1], AT.hours, AT.diabetes]))
    assert_allclose(fit.elasticities("months", "eyex", AT).estimate, 1)
    assert_allclose(fit.elasticities("hours", "dydx", AT).estimate, fit.predict(AT).mean() * R["poisson"]["coef"][0])
    change = fit.predict(AT.assign(diabetes=1)) - fit.predict(AT.assign(diabetes=0))
    assert_allclose(fit.contrasts("diabetes", AT).estimate, change.mean())
    far = fitted("logistic").predict_interval(AT.assign(hours=[-20, 40]))
    assert (far.conf_low > 0).all() and (far.conf_high < 1).all()


def test_a_level_with_no_events_or_only_events_is_fitted_at_its_limit():
    fit, risk = fitted("absorbed_logistic"), DATA.groupby("site").dead.mean()
    limits = np.select([risk == 0, risk == 1], [-np.inf, np.inf])
    effects = fit.absorbed["site"].squeeze()
    assert np.isinf(limits).any() and list(effects.where(np.isinf(effects), 0)) == list(limits)
    assert_allclose(fit.predict().groupby(DATA.site).mean(), risk, atol=1e-8)
    assert "no events, or only events, in" in str(fit.summary())


def test_no_ratio_is_given_between_baselines_that_are_unknown_or_infinite():
    cox = jc.fit(COX.replace("diabetes", "diabetes:gender"), DATA)
    assert "gender" not in cox.variables
    with pytest.raises(jc.DataError, match="'gender' is in strata"):
        cox.contrasts("gender")
    with pytest.raises(jc.DataError, match="differ in the strata of gender"):
        fitted("cox").compare(AT, AT.assign(gender="Male"))
    panel, idle = fitted("absorbed_logistic"), DATA.site[DATA.idle > 0].iloc[0]
    with pytest.raises(jc.DataError, match="effects are infinite"):
        panel.compare(DATA, DATA.assign(site=idle), ratio=True)
    same = panel.compare(DATA.assign(diabetes=0), DATA.assign(diabetes=1), ratio=True)
    assert_allclose(same.estimate, np.exp(R["absorbed_logistic"]["coef"][1]), rtol=1e-6)
    assert same[["before", "after"]].isna().all(axis=None)


def test_a_level_without_events_has_the_bound_of_an_exact_test():
    """Ten rows without an event are no evidence against a rate of 0.2, and allow one of about 3.69 / 10."""
    rows = pd.DataFrame({"site": np.arange(600) // 10, "x": np.arange(600) % 2})
    rows["count"] = np.tile([0, 0, 1, 0, 0, 0, 0, 1, 0, 0], 60) * (rows.site > 0)
    for method, bound in (("poisson", 0.369), ("logistic", 0.369 / 1.369)):
        fit = jc.fit("count ~ x | site", rows, method=method, cluster=False, debias=False)
        assert_allclose(fit.predict_interval(rows[:1])[["conf_low", "conf_high"]], [[0, bound]], rtol=0.15)
        change = fit.compare(rows[:10], rows[10:]).iloc[0]
        assert change.conf_low < 0 and change.p_value > 0.1


def test_that_bound_depends_neither_on_a_covariates_zero_nor_on_which_outcome_is_the_event():
    rows = pd.DataFrame({"site": np.arange(600) // 10, "x": np.arange(600) % 2})
    rows["event"] = (np.random.default_rng(0).random(600) < 0.1 + 0.1 * rows.x) * (rows.site > 0)
    plain, shifted, mirrored = (
        jc.fit(formula, rows, method="logistic", debias=False).predict_interval(rows[:2])
        for formula in ("event ~ x | site", "event ~ I(x + 2000) | site", "I(1 - event) ~ x | site")
    )
    assert_allclose([shifted.conf_high, 1 - mirrored.conf_low], [plain.conf_high] * 2, rtol=1e-5)


def test_a_row_at_both_limits_has_the_whole_range():
    rows = pd.DataFrame({"site": np.arange(600) // 10, "year": np.arange(600) % 10, "x": np.cos(np.arange(600))})
    rows["event"] = ((np.random.default_rng(0).random(600) < 0.4) | (rows.year == 0)) * (rows.site > 0)
    fit = jc.fit("event ~ x | site + year", rows[1:], method="logistic", debias=False)
    assert fit.predict_interval(rows[:1])[["conf_low", "conf_high"]].to_numpy().tolist() == [[0, 1]]


@pytest.mark.parametrize("dead", [(DATA.dead > 0).astype(object), pd.Categorical(DATA.dead, [1, 0])])
def test_an_event_is_read_as_a_number_whatever_its_type(dead):
    fit = jc.fit("dead ~ hours + diabetes", DATA.assign(dead=dead), method="logistic")
    assert_allclose(fit.params, fitted("logistic").params)


def test_a_logistic_panel_of_two_periods_is_the_conditional_logit():
    fit = jc.fit("dead ~ hours + diabetes | pair", DATA, method="logistic")
    assert_allclose(fit.params.squeeze(), R["pairs"]["coef"], rtol=1e-6)
    assert_allclose(fit.contrasts("diabetes", ratio=True).estimate, np.exp(R["pairs"]["coef"][1]), rtol=1e-6)


@pytest.mark.parametrize("rows", [True, False])
@pytest.mark.parametrize("name", ["poisson", "weighted"])
def test_a_saved_fit_keeps_its_offset_and_its_strata(name, rows, tmp_path):
    (fit := fitted(name)).save(tmp_path / "fit", data=rows)
    loaded = jc.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(fit.summary())
    assert_allclose(loaded.predict(AT), fit.predict(AT))
    if rows and name == "weighted":
        pd.testing.assert_frame_equal(loaded.survival(AT), fit.survival(AT))


def test_a_logistic_path_is_scored_by_held_out_deviance_and_auc():
    folds, formula = DATA.index % 2, "dead ~ hours + diabetes"
    path = jc.fit_path(formula, DATA, method="logistic", strengths=[0.02], folds=folds)
    scores = []
    for held, rest in ((DATA[folds == f], DATA[folds != f]) for f in range(2)):
        model = CompositionalRegressor("logistic", jc.Lasso(0.02)).fit(rest[["hours", "diabetes"]], rest.dead)
        risk = expit(model.intercept_ + held[["hours", "diabetes"]] @ model.coef_)
        pairs = held.dead.sum() * (1 - held.dead).sum()
        scores.append([-2 * np.log(np.where(held.dead, risk, 1 - risk)).mean(), roc_auc_score(held.dead, risk), pairs])
    deviance, auc, pairs = np.transpose(scores)
    assert_allclose(path.cv.loc[0, ["mean", "auc"]], [deviance.mean(), np.average(auc, weights=pairs)], rtol=1e-5)


def test_a_cox_ridge_of_almost_no_strength_is_the_plain_fit():
    assert_allclose(jc.fit(COX, DATA, penalty=jc.Ridge(1e-9)).penalized_params.squeeze(), R["cox"]["coef"], rtol=1e-5)


@pytest.mark.parametrize("name", ["absorbed_logistic", "absorbed_poisson"])
def test_so_is_one_beside_absorbed_effects_of_which_some_are_infinite(name):
    formula, options = MODELS[name]
    with pytest.warns(UserWarning, match="effects are infinite"):
        fit = jc.fit(formula, DATA, method=options["method"], penalty=jc.Ridge(1e-10))
    assert_allclose(fit.params.squeeze(), R[name]["coef"], rtol=1e-5)


def test_a_hazard_that_drowns_the_later_risk_sets_is_refused():
    """The row that dies first has a code for its hours. Rounding used to move the slope and its error."""
    data = DATA.copy()
    data.loc[7, ["entry", "years", "dead", "hours"]] = 85, 0.5, 1, 999
    with pytest.raises(jc.DataError, match="hazard in row 7 .* extreme value in hours"):
        jc.fit(COX, data)


def test_the_report_of_a_cox_fit_reads_in_hazard_ratios():
    page = render(fitted("cox"))
    assert f"With diabetes at 1 rather than 0, the hazard ratio is {np.exp(R['cox']['coef'][1]):.2f}" in page
    assert "Tests of proportional hazards" in page and "left out" not in page and "Intercept" not in page


def test_a_survey_s_strata_reach_the_coefficients_and_the_curves():
    """With two units in every stratum, the variance is the sum of the squared differences of their influences."""
    data = DATA.assign(half=DATA.index % 2, band=DATA.index // 150, w=1.0)

    def numbers(table, column="estimate", **options):
        fit = jc.fit(COX, table, weights="w", **options)
        return np.r_[fit.tidy()[column], fit.survival(AT, [85])[column]]

    moved = (data.assign(w=1 + 1e-5 * (data.band == band) * (2 * data.half - 1)) for band in range(2))
    want = np.linalg.norm([numbers(table) - numbers(data) for table in moved], axis=0) / 1e-5
    assert_allclose(numbers(data, "std_error", vcov="HC1", cluster="half", strata="band"), want, rtol=1e-3)


def test_the_default_errors_of_matched_pairs_allow_for_each_pair_s_baseline():
    """The plain sandwich by rows has about half of the variance here."""
    pairs, formula = DATA.assign(case=DATA.index % 2, t=1), "Surv(t, case) ~ age + diabetes + strata(pair)"
    by_row, by_pair = (jc.fit(formula, pairs, cluster=cluster).bse for cluster in (None, "pair"))
    assert_allclose(by_row, by_pair, rtol=0.05)


def test_folds_and_the_bootstrap_keep_matched_sets_whole():
    pairs, formula = DATA.assign(case=DATA.index % 2, t=1), "Surv(t, case) ~ age + diabetes + strata(pair)"
    by_row, by_pair = (jc.fit(formula, pairs, cluster=cluster) for cluster in (None, "pair"))
    assert_allclose(by_row.bootstrap(8, kind="resample").draws, by_pair.bootstrap(8, kind="resample").draws)
    folds = assign_folds(by_row.estimate.spec, by_row.estimate.sample, 5)
    assert (folds[0, ::2] == folds[0, 1::2]).all()


@pytest.mark.parametrize(("rest", "cluster"), [(" + strata(site)", None), ("", "site")])
def test_one_large_site_among_many_small_ones_hides_no_effect(rest, cluster):
    rng, site = np.random.default_rng(0), np.maximum(np.arange(300) // 4 - 25, 0)
    data = pd.DataFrame({"x": (x := rng.normal(size=300)), "t": rng.exponential(np.exp(-x)), "event": 1, "site": site})
    fit = jc.fit(f"Surv(t, event) ~ x{rest}", data, cluster=cluster)
    assert fit.term_tests().p_value["x"] < 0.001
    assert np.bincount(fit.estimate.sample.blocks).max() == (104 if cluster else 4)


def test_the_baseline_hazard_has_leverage_in_a_large_cluster():
    rng, site, rejected = np.random.default_rng(0), np.maximum(np.arange(480) // 3 - 99, 0), []
    for _ in range(250):
        x, frailty = rng.normal(size=(2, 61))[:, site]
        data = pd.DataFrame({"x": x, "t": rng.exponential(np.exp(0.5 * frailty)), "event": 1, "site": site})
        rejected.append(jc.fit("Surv(t, event) ~ x", data, cluster="site").tidy().p_value.item() < 0.05)
    assert np.mean(rejected) < 0.12


def test_a_move_within_a_composition_changes_the_total_of_another():
    parts = {"day": ["sitting", "light", "vigorous"], "active": ["light", "vigorous"]}
    data = DATA.query("vigorous > 0")
    fit = jc.fit("age ~ day + log_total(active)", data, parts=parts)
    moved = data.assign(sitting=data.sitting - 30, light=data.light + 30)
    assert_allclose(fit.reallocate("day", 30, "sitting", "light").estimate, (fit.predict(moved) - fit.predict()).mean())
    moved = data[parts["day"]] * [1, np.exp(1e-6), 1]
    moved = moved.mul(data[parts["day"]].sum(axis=1) / moved.sum(axis=1), axis=0)
    slope = (fit.predict(moved) - fit.predict()).mean() / 1e-6
    assert_allclose(fit.elasticities("day", direction="light").estimate, slope, rtol=1e-4)
    fit = jc.fit("age ~ log_total(day) + log_total(active)", data, parts=parts)
    assert_allclose(fit.elasticities("log_total(day)", "dydx").estimate, fit.params.age.iloc[1:].sum())


def test_a_matching_variable_has_no_ratio_of_its_own():
    pairs = DATA.assign(case=DATA.index % 2, t=1, old=DATA.pair % 2)
    with pytest.raises(jc.DataError, match="'old' does not vary apart from its strata"):
        jc.fit("Surv(t, case) ~ age + age:old + strata(pair)", pairs).contrasts("old")


def test_least_squares_on_an_event_names_the_logistic():
    assert "method='logistic'" in str(jc.fit("dead ~ hours", DATA).summary())


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("months ~ hours", {"method": "logistic"}, "from 0 to 1, but months"),
        ("I(-dead) ~ hours", {"method": "poisson"}, r"0 or more, but I\(-dead\)"),
        ("I(0 * dead) ~ hours", {"method": "poisson"}, "is 0 in every row"),
        ("gender ~ hours", {"method": "logistic"}, r"'Male'.* I\(gender == "),
        ("Surv(months, gender) ~ hours", {}, r"I\(gender == "),
        ("Surv(months, event=dead) ~ hours", {}, "without names such as event="),
        ("I(dead / psu) ~ hours", {"method": "logistic", "frequencies": "psu"}, "far too small"),
        ("dead ~ hours + idle | site + gender", {"method": "logistic"}, "no finite optimum in idle"),
        ("Surv(months, psu) ~ hours", {}, "1 for an event"),
        ("Surv(age, entry, dead) ~ hours", {}, "entry is not later than the entry, age"),
        ("Surv(months, dead) ~ hours:log(months)", {}, "'months' is in the response"),
        ("Surv(entry, entry + years, dead) ~ entry + years", {}, "'years' is in the response"),
        ("Surv(months, psu == 1) ~ psu", {}, "'psu' is in the response"),
        ("Surv(months) ~ hours", {}, "two or three arguments"),
        ("Surv(months, dead) ~ hours", {"method": "poisson"}, "no other method"),
        ("Surv(months, dead) ~ hours | site", {}, "strata"),
        ("Surv(months, dead) ~ hours + gender + strata(gender)", {}, r"in gender\[T.Male\]:"),
        ("Surv(months, dead) ~ hours + I(-months) + strata(gender)", {}, r"I\(-months\)"),
        ("Surv(months, dead) ~ hours", {"vcov": "HC3"}, "leverage"),
        ("dead ~ hours + I(gone * age)", {"method": "logistic"}, r"in I\(gone \* age\):"),
        ("dead ~ hours + I((age < 70) & (gone == 0))", {"method": "poisson"}, r"no events.* where I\(\(age < 70"),
        ("dead ~ hours:offset(age)", {"method": "poisson"}, "stand alone"),
        ("dead ~ hours + offset(age)", {}, "offset"),
        ("dead ~ hours + strata(gender)", {"method": "logistic"}, "Surv"),
        ("dead ~ 1 + [hours ~ age]", {"method": "logistic"}, "nstrument"),
    ],
)
def test_bad_input_is_named(formula, options, words):
    with pytest.raises(jc.DataError, match=words):
        jc.fit(formula, DATA, **options)
