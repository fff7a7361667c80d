"""What a panel gets unasked: clusters, and slopes without the bias of a short panel."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxcoda as jc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMULA = "a + b + c ~ x | unit + year"
SLOPES = np.array([0.5, -0.3, 0])


def shares(rng, mean):
    return rng.gamma(5 * mean) + 1e-12


def panel(units, periods, noise=shares, seed=0):
    rng = np.random.default_rng(seed)
    taste = rng.normal(0, 0.7, (units, 1, 3))
    x = 0.5 * taste[..., 0] + rng.normal(size=(units, periods))
    mean = special.softmax(taste + x[..., None] * SLOPES, axis=-1).reshape(-1, 3)
    data = pd.DataFrame(noise(rng, mean), columns=list("abc")).assign(x=x.ravel())
    data["effect"] = mean[:, 0] * (SLOPES[0] - mean @ SLOPES)
    return data.assign(unit=data.index // periods, year=data.index % periods)


def test_a_panel_is_clustered_by_its_first_factor(tmp_path):
    data = panel(12, 5).assign(one=1, half=lambda d: d.year > 2)

    def clusters(formula="log(a) ~ x | unit + year", **options):
        return jc.fit(formula, data, **options).estimate.spec.cluster

    assert clusters() == clusters(vcov="robust") == ("unit",)
    assert clusters(cluster=False) == clusters(vcov="HC1") == clusters("log(a) ~ x | half") == ()
    named = jc.fit("log(a) ~ x | unit + year", data, cluster="unit")
    assert_allclose(jc.fit_groups("log(a) ~ x | unit + year", data, "one")[1].bse, named.bse)

    crossed = jc.fit("log(a) ~ x | unit:half", data)
    assert "clustered by unit:half (24 clusters)" in str(crossed.summary())
    for fit in (crossed, jc.fit("log(a) ~ x | unit:half", data, cluster=False)):
        fit.save(tmp_path / "fit")
        assert_allclose(jc.load(tmp_path / "fit").bse, fit.bse)


@pytest.fixture(scope="module")
def data():
    return panel(1000, 2)


@pytest.fixture(scope="module")
def fit(data):
    return jc.fit(FORMULA, data)


def slopes(fit):
    return fit.tidy("alr", reference="c").query("term == 'x'")


def test_pairwise_slopes_and_errors_are_liangs(data):
    y = (data[list("abc")].to_numpy() / data[list("abc")].to_numpy().sum(axis=1, keepdims=True)).reshape(-1, 2, 3)
    change = np.diff(data[["x", "year"]].to_numpy().reshape(-1, 2, 2), axis=1)[:, 0]

    def scores(coef):
        total = 0
        for j, k in itertools.permutations(range(3), 2):
            z = np.kron(change, (np.eye(3)[j] - np.eye(3)[k])[:2])
            total = total + (y[:, 1, j] * y[:, 0, k] * special.expit(-z @ coef))[:, None] * z
        return total

    coef = optimize.root(lambda coef: scores(coef).sum(axis=0), np.zeros(4)).x
    influences = scores(coef) @ np.linalg.inv(optimize.approx_fprime(coef, lambda coef: scores(coef).sum(axis=0)))
    got = slopes(jc.fit(FORMULA, data, cluster="unit", vcov="HC0"))
    assert_allclose(got.estimate, coef[:2], atol=1e-7)
    assert_allclose(got.std_error, np.linalg.norm(influences, axis=0)[:2], rtol=1e-4)
    assert_allclose(slopes(jc.fit(FORMULA, data)).std_error, got.std_error, rtol=0.02)


def test_two_choices_give_half_the_plain_slope():
    """Andersen (1970): with two periods, the plain logit's slope is exactly twice the conditional logit's."""
    data = panel(1000, 2, lambda rng, mean: rng.multinomial(1, mean)).assign(rest=lambda d: 1 - d.a)
    got, plain = (jc.fit("a + rest ~ x | unit", data, debias=debias) for debias in (True, False))
    assert_allclose(got.params, plain.params / 2, rtol=1e-6)
    assert_allclose(got.bse, plain.bse / 2, rtol=0.05)
    assert got.joint_test("x").p_value < 0.001


def test_shares_stay_at_the_optimum_and_log_ratios_follow_the_slopes(data, fit):
    plain = jc.fit(FORMULA, data, debias=False)
    assert_allclose(fit.predict(data[:5]), plain.fittedvalues[:5])
    pd.testing.assert_frame_equal(fit.elasticities("x", kind="dydx"), plain.elasticities("x", kind="dydx"))
    columns = ["estimate", "std_error"]
    assert_allclose(fit.elasticity_differences("x", "c", kind="eydx")[columns], slopes(fit)[columns], rtol=1e-3)
    assert_allclose(fit.wald_test("x[a] - x[c] = 0").statistic, slopes(fit).statistic.iloc[0] ** 2)
    assert_allclose(fit.changed_parts("x", "c").estimate[:2], slopes(fit).estimate)


def test_the_bootstrap_is_of_the_corrected_slopes(fit):
    drawn = fit.bootstrap(400)
    assert_allclose(drawn.bse, fit.bse, rtol=0.12)
    assert (drawn.bias.abs() < 0.2 * fit.bse).all(axis=None)


@pytest.mark.parametrize("rows", [True, False])
def test_a_corrected_fit_survives_a_file_and_a_pickle(data, fit, rows, tmp_path):
    fit.save(tmp_path / "fit", data=rows)
    for copy in (jc.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(copy.tidy(), fit.tidy(), rtol=1e-4)
        assert_allclose(copy.predict(data[:5]), fit.fittedvalues[:5])
        assert copy.summary().facts["Short panel"] == fit.summary().facts["Short panel"]


def test_the_summary_says_what_was_corrected(fit):
    summary = fit.summary()
    assert "pairs of rows" in summary.facts["Short panel"] and "persists" in summary.notes[-1]
    title, table = next(iter(summary.tables.items()))
    assert "share points" in title
    assert_allclose(table.estimate, 100 * fit.elasticities("x", kind="dydx").estimate)


def test_a_listed_factor_is_corrected_as_an_absorbed_one():
    data = panel(20, 2)
    absorbed, listed = (jc.fit(f, data, cluster="unit") for f in (FORMULA, "a + b + c ~ x + C(unit) + C(year)"))
    assert absorbed.estimate.optimum is not None
    assert_allclose(slopes(listed).estimate, slopes(absorbed).estimate, atol=1e-7)
    assert_allclose(slopes(listed).std_error, slopes(absorbed).std_error, rtol=0.02)


def test_only_the_finest_factor_is_corrected_for_however_it_is_written():
    data = panel(20, 2).assign(
        home=lambda d: d.unit.clip(upper=17), row=lambda d: d.unit // 5, column=lambda d: d.unit % 5
    )
    want = slopes(jc.fit("a + b + c ~ x | unit", data))
    for factors in ("| home + unit", "+ C(row) * C(column)", "+ C(row):C(column)"):
        assert_allclose(slopes(jc.fit(f"a + b + c ~ x {factors}", data)).estimate, want.estimate, atol=1e-7)


class Analytic(jc.losses.KL):
    correction = "analytic"


def test_the_analytic_correction_removes_the_bias():
    """Under another name KL takes the analytic correction, which must agree with the pairwise one."""
    data = panel(500, 4)
    got, plain = (slopes(jc.fit(FORMULA, data, method=Analytic(), debias=debias)) for debias in (True, False))
    want = slopes(jc.fit(FORMULA, data)).estimate
    assert ((got.estimate - want).abs() < 0.3 * (plain.estimate - want).abs()).all()
    with pytest.raises(jc.DataError, match="too biased to correct"):
        jc.fit(FORMULA, panel(1000, 2, lambda rng, mean: rng.multinomial(1, mean)), method=Analytic())


def test_slopes_too_noisy_to_correct_are_kept_while_their_bias_is_within_that_noise():
    data = panel(1000, 2, lambda rng, mean: rng.multinomial(1, mean)).assign(x=np.random.default_rng(1).random(2000))
    fit = jc.fit(FORMULA, data, method=Analytic())
    assert_allclose(fit.params, jc.fit(FORMULA, data, debias=False).params)


def test_a_dirichlets_precision_is_corrected_too(data):
    """With two rows to a unit the optimum's is twice the true 5."""
    fit = jc.fit(FORMULA, data[:300], method="dirichlet")
    assert_allclose([fit.precision, np.exp(fit.tidy_precision().estimate[0])], 5, rtol=0.15)
    with pytest.warns(UserWarning, match="has no interval"):
        assert fit.tidy_precision()[["std_error", "p_value", "conf_low"]].isna().all(axis=None)
    with pytest.raises(jc.DataError, match="would be too small"):
        jc.fit(FORMULA, data[:300], method="dirichlet", vcov="classical")
    level = panel(150, 2, lambda rng, mean: shares(rng, mean[::2].repeat(2, axis=0)))
    assert_allclose(jc.fit("a + b + c ~ 1 | unit", level, method="dirichlet").precision, 5, rtol=0.15)


def test_overdispersion_that_the_effects_hide_is_in_the_prediction_intervals():
    """The counts have 1.6 times the multinomial's variance, and the multinomial's intervals cover 89%."""
    rng, covered = np.random.default_rng(1), []

    def counts(_, mean):
        return rng.multinomial(50, [rng.dirichlet(80 * row) for row in mean[::2].repeat(2, axis=0)])

    for _ in range(2):
        fit = jc.fit("a + b + c ~ 1 | unit", panel(150, 2, counts), method="dirichlet_multinomial", max_steps=20)
        table = fit.predict_interval(new := panel(150, 2, counts), kind="prediction")
        y = new[list("abc")].to_numpy().ravel() / 50
        covered.append((table.conf_low <= y + 1e-9) & (y - 1e-9 <= table.conf_high))
    assert_allclose(np.mean(covered), 0.95, atol=0.03)
    assert np.isnan(fit.precision) and "not determined" in fit.summary().facts["Precision"]


def test_a_correction_that_misses_the_tails_is_refused():
    """At a precision of 2 the slopes of "chi2" are a fifth too large, and the correction takes off a third of that."""
    noisy, steady = (panel(400, 4, lambda rng, mean, k=k: rng.gamma(k * mean) + 1e-12) for k in (2, 20))
    assert jc.fit("a + b + c ~ x | unit", steady, method="chi2").estimate.optimum is not None
    with pytest.raises(jc.DataError, match="too biased to correct"):
        jc.fit("a + b + c ~ x | unit", noisy, method="chi2")


def test_a_precision_that_varies_within_short_units_is_not_reported():
    fit = jc.fit(FORMULA, panel(75, 4), method=jc.Dirichlet(precision="x"))
    assert "Log precision" not in fit.summary().tables
    with pytest.raises(jc.DataError, match="varies within the levels of unit"):
        fit.tidy_precision()


def test_a_fit_that_has_no_correction_is_refused_unless_its_bias_is_negligible():
    formula = "a + b + c ~ x + C(unit)"
    steady, noisy = (panel(60, 2, lambda rng, mean, k=k: rng.gamma(k * mean) + 0.01) for k in (1000, 2))
    assert jc.fit(formula, steady, method="tv").estimate.optimum is None
    noisy["x"] += np.log(noisy.a / noisy.b)
    with pytest.raises(jc.DataError, match="too biased to correct"):
        jc.fit(formula, noisy, method="tv")
    with pytest.warns(UserWarning, match="too large before the penalty"):
        jc.fit("a + b + c ~ x | unit", noisy, penalty=jc.Ridge(1e-6))


def unbalanced(sizes):
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    return rng, pd.DataFrame({"unit": unit, "taste": rng.normal(0, 0.7, len(sizes))[unit]})


@pytest.mark.parametrize("length", [60, 700])
def test_long_units_that_say_nothing_of_a_slope_leave_it_the_conditional_logit(length):
    rng, data = unbalanced([2] * 50 + [length] * 2)
    data["x"] = (data.index % 2) * (data.unit < 50)
    data["y"] = rng.binomial(1, special.expit(data.x - 0.5 + data.taste))
    before, after = data.y[:100].to_numpy().reshape(-1, 2).T
    fit = jc.fit("y ~ x | unit", data, method="logistic")
    assert_allclose(fit.tidy().estimate, np.log(np.sum(after > before) / np.sum(after < before)), rtol=1e-6)


def test_a_few_rare_levels_among_long_ones_are_no_short_panel():
    rng, data = unbalanced([2] * 20 + [200] * 5)
    data["x"], data["rare"] = rng.normal(size=len(data)), data.index == 0
    data[list("abc")] = shares(rng, np.ones((len(data), 3)))
    assert jc.fit("a + b + c ~ x + rare | unit", data).estimate.optimum is None


def test_a_column_that_only_short_units_carry_does_not_condemn_the_others():
    rng, data = unbalanced([2] * 40 + [100] * 10)
    data["x"], data["w"] = rng.normal(size=len(data)), rng.normal(size=len(data)) * (data.unit < 40)
    data[list("abc")] = shares(rng, special.softmax(np.outer(data.x, SLOPES), axis=1))
    fit, plain = (jc.fit("a + b + c ~ x + w | unit", data, method="dirichlet", debias=own) for own in (True, False))
    assert_allclose(fit.params.loc["x"], plain.params.loc["x"], atol=0.02)


@pytest.mark.parametrize("weight", [1, 5])
def test_units_of_one_row_do_not_inflate_a_precision_or_its_slopes(weight):
    rng, data = unbalanced([1] * 150 + [20] * 8)
    data["x"], data["w"] = rng.normal(size=len(data)), np.where(data.unit < 150, weight, 1)
    data[list("abc")] = rng.gamma(20 * special.softmax(np.outer(0.5 * data.x + data.taste, [1, 0, 0]), axis=1))
    whole, without = (
        jc.fit("a + b + c ~ x | unit", rows, method="dirichlet", weights="w") for rows in (data, data[150:])
    )
    plain = jc.fit("a + b + c ~ x | unit", data, method="dirichlet", weights="w", debias=False)
    assert np.linalg.norm(whole.params - without.params) < np.linalg.norm(plain.params - without.params) / 4
    assert_allclose(whole.precision, without.precision, rtol=0.1)
