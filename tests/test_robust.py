"""The default errors where few rows or clusters carry an effect: their closed forms, continuity and coverage."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import jaxcoda as jc

pytestmark = pytest.mark.filterwarnings("ignore:These coefficients rest on few")


def panel(clusters=10, size=6, shock=0.0, seed=0):
    rng, n = np.random.default_rng(seed), clusters * size
    group, x = np.arange(n) // size, rng.normal(size=n)
    logs = np.outer(x, [0.3, 0, -0.3]) + shock * rng.normal(size=(clusters, 3))[group] + 0.4 * rng.normal(size=(n, 3))
    return pd.DataFrame(np.exp(logs), columns=list("abc")).assign(x=x, g=group, treated=(group == 0) * 1)


def with_rare(count):
    return panel().assign(g=["rare"] * count + ["common"] * (60 - count))


def df_of(table):
    """The degrees of freedom behind 95% intervals."""
    return special.stdtridf(0.975, (table.conf_high - table.estimate) / table.std_error).to_numpy()


def test_a_level_with_one_row_gets_the_error_of_a_typical_row():
    with pytest.warns(UserWarning, match=r"rest on few rows: g\[T.rare\] \(about 1\)"):
        robust = jc.fit("a ~ g", with_rare(1))
    classical = jc.fit("a ~ g", with_rare(1), vcov="classical").bse.loc["g[T.rare]"]
    assert_allclose(robust.bse.loc["g[T.rare]"], classical, rtol=1e-3)
    assert_allclose(robust.bootstrap().bse.loc["g[T.rare]"], classical, rtol=0.02)
    assert "rest on few rows" in str(robust.summary())
    with pytest.raises(jc.DataError, match="leverage 1"):
        jc.fit("a ~ g", with_rare(1), vcov="HC3").tidy()


def test_total_variation_gives_a_level_with_one_row_the_same_error():
    fits = [jc.fit("a + b + c ~ g", with_rare(1), method=method) for method in ("kl", "tv")]
    assert_allclose(fits[1].bootstrap(300).bse.loc["g[T.rare]"], fits[0].bse.loc["g[T.rare]"], rtol=0.15)


def test_a_mean_of_three_rows_mixes_its_own_variance_with_the_pooled_one():
    data, h = with_rare(3).assign(a=np.random.default_rng(0).uniform(size=60)), 1 / 3
    fit = jc.fit("a ~ 0 + g", data)
    pooled = smf.ols("a ~ g", data).fit().scale
    want = (1 + h / 2) ** 2 * (1 - h) * data.a[:3].var() / 3 + h**2 * pooled / 3
    assert_allclose(fit.bse.loc["g[rare]"], np.sqrt(want))
    common, rare = df_of(fit.tidy())
    assert_allclose([common, rare], fit.tidy().df)
    assert 1 <= rare <= 1 / (h * (1 - h) ** 2 * (1 + 2 * h) ** 2) < common <= 58


def test_under_heavy_tails_a_small_group_gets_at_least_the_pooled_error():
    data = with_rare(3).assign(a=lambda table: table.a**2)
    assert data.a[:3].var() < data.a.var() / 4 and data.a.kurt() > 6
    assert_allclose(*(jc.fit("a ~ 0 + g", data, vcov=vcov).bse.loc["g[rare]"] for vcov in (None, "classical")))


@pytest.mark.parametrize(("cases", "rows"), [(6, 60), (30, 60)])
def test_a_group_that_misses_the_tail_is_no_discovery(cases, rows):
    rng, found = np.random.default_rng(1), []
    for _ in range(100):
        data = (
            pd.DataFrame(np.exp(1.5 * rng.normal(size=(rows, 12)))).add_prefix("t").assign(x=lambda d: d.index < cases)
        )
        found.append(jc.fit("y ~ x", data, parts={"y": "t*"}).changed_parts("x").q_value.min() < 0.05)
    assert np.mean(found) <= 0.1


def test_skewness_sets_a_floor_where_the_kurtosis_is_low():
    """A fifth of ones have the excess kurtosis 0.25, and the squared skewness 2.25. Ten rows without one are common."""
    data = pd.DataFrame({"a": np.r_[np.zeros(10), np.arange(2000) % 5 == 0], "g": ["rare"] * 10 + ["usual"] * 2000})
    fit, pooled = (jc.fit("a ~ 0 + g", data, vcov=vcov) for vcov in (None, "classical"))
    concentration = 0.1 * 0.9**2 * 1.2**2
    assert_allclose((fit.bse / pooled.bse).loc["g[rare]"] ** 2, 1.5 * 2.25 * concentration, rtol=0.02)


def test_a_group_that_misses_the_zeros_is_no_discovery():
    rng, found = np.random.default_rng(1), []
    for _ in range(300):
        logs = 0.4 * rng.normal(size=(240, 6)) - 5 * (rng.random((240, 6)) < np.linspace(0, 0.2, 6))
        data = pd.DataFrame(np.exp(logs)).add_prefix("t").assign(x=lambda d: d.index < 10)
        found.append(jc.fit("y ~ x", data, parts={"y": "t*"}, method="logratio").changed_parts("x").q_value.min())
    assert np.mean(np.less(found, 0.05)) <= 0.08


def test_one_large_cluster_is_no_skewness():
    rng, g = np.random.default_rng(0), np.maximum(np.arange(1200) // 4 - 250, 0)
    x = np.where(g > 0, rng.normal(size=1200), 0)
    data = pd.DataFrame({"a": (g == 0) + rng.normal(size=50)[g] + rng.normal(size=1200), "x": x, "g": g})
    assert jc.fit("a ~ 0 + x", data, cluster="g").tidy().df.item() > 8


def test_a_lone_row_gets_the_t_that_has_its_kurtosis():
    data = pd.DataFrame({"a": np.random.default_rng(0).laplace(size=2000), "g": ["rare"] + ["usual"] * 1999})
    assert_allclose(jc.fit("a ~ g", data).tidy().df.iloc[-1], 4 + 6 / data.a[1:].kurt(), rtol=0.01)


def test_a_wide_spread_counts_as_a_tail_that_few_rows_cannot_show():
    """Two equally likely values have no tail, but a coefficient of variation of 1 gives Tweedie's kurtosis of 3."""
    data = pd.DataFrame({"a": np.tile([0, 1e-4], 10), "b": 1, "c": 1, "x": np.repeat([0, 1], 10)})
    table = jc.fit("a + b + c ~ x", data).tidy("alr", reference="c").query("term == 'x' and part == 'a'")
    assert_allclose(table.df, 1 / (1 / 19 + 3 / 40), rtol=1e-3)


@pytest.mark.parametrize(("right", "units", "size"), [("| g + t", 12, 1), ("+ C(g) + C(t)", 12, 2), ("| g + t", 40, 1)])
def test_one_treated_unit_gets_the_spread_of_the_others_changes_where_noise_persists(right, units, size):
    rng, (g, t) = np.random.default_rng(0), np.divmod(np.arange(5 * units).repeat(size), 5)
    y = rng.normal(size=(units, 5)).cumsum(axis=1)[g, t] + 0.3 * rng.normal(size=len(g))
    data = pd.DataFrame({"y": y, "g": g, "t": t, "x": 1 * ((g == 0) & (t > 2))})
    changes = (data[t > 2].groupby("g").y.mean() - data[t <= 2].groupby("g").y.mean())[1:]
    fit = jc.fit(f"y ~ x {right}", data, cluster="g")
    errors = [fit.bse.loc["x"].item(), fit.contrasts("x").std_error.item()]
    assert_allclose(errors, changes.std() * np.sqrt(1 + 1 / (units - 1)), rtol=0.03)


def test_every_table_has_the_degrees_of_freedom_of_its_own_quantity():
    fit = jc.fit("a ~ g", with_rare(3))
    coefficients = df_of(fit.tidy())
    assert_allclose(df_of(fit.contrasts("g")), coefficients[1])
    assert_allclose(fit.predict_interval({"g": ["common"]}).conf_high, fit.conf_int().conf_high.iloc[0])
    assert_allclose(fit.wald_test("g[T.rare] = 0").p_value, fit.tidy().p_value[1])


def test_the_bootstrap_of_a_rare_level_is_about_as_wide_as_the_default_interval():
    fit = jc.fit("a ~ 0 + g", with_rare(3))
    default, boot = (own.tidy().set_index("term").loc["g[rare]"] for own in (fit, fit.bootstrap()))
    assert_allclose(boot.std_error, default.std_error, rtol=0.1)
    assert_allclose(boot.conf_high - boot.conf_low, default.conf_high - default.conf_low, rtol=0.15)


def test_few_like_clusters_give_about_students_error():
    data = panel(clusters=6, size=10, shock=0.5)
    fit, error = jc.fit("log(a) ~ 1", data, cluster="g"), np.log(data.a).groupby(data.g).mean().sem()
    assert_allclose([fit.bse.squeeze(), fit.bootstrap().bse.squeeze()], error, rtol=0.06)
    assert df_of(fit.tidy()).item() <= 5 + 1e-6


def test_a_dummy_for_each_cluster_gets_the_pooled_error_and_no_warning(recwarn):
    data = panel(size=12)
    means = jc.fit("a ~ 0 + C(g)", data, cluster="g").tidy()
    assert_allclose(means.std_error, smf.ols("a ~ 0 + C(g)", data).fit().bse)
    assert not recwarn


def test_dummies_inside_clusters_leave_the_error_of_first_differences():
    data = panel(clusters=30, size=2).assign(x=np.tile([0, 1], 30))
    changes = data.groupby("g").a.diff().dropna()
    assert_allclose(jc.fit("a ~ x + C(g)", data, cluster="g").bse.loc["x"], changes.sem(), rtol=2e-3)


def test_one_treated_cluster_gets_the_spread_of_the_other_clusters():
    data = panel(clusters=20, shock=2.0)
    with pytest.warns(UserWarning, match=r"few clusters: treated \(about 1\)"):
        fit = jc.fit("log(a) ~ treated", data, cluster="g")
    others = np.log(data.a).groupby(data.g).mean()[1:]
    assert_allclose(fit.bse.loc["treated"], others.std() * np.sqrt(1 + 1 / 19), rtol=0.02)
    assert_allclose(fit.bootstrap().bse.loc["treated"], fit.bse.loc["treated"], rtol=0.1)


@given(st.integers(0, 1000), st.integers(1, 9), st.sampled_from([None, "g"]), st.integers(0, 59))
def test_intervals_are_continuous_in_the_data(seed, treated, cluster, row):
    """One cell of a dummy moves by a thousandth, and so does one share."""
    data = panel(shock=0.3, seed=seed)
    data = data.assign(treated=1.0 * ((data.index if cluster is None else data.g) < treated))
    nudge = 1e-3 * (data.index == row)
    before, after = (
        jc.fit("a + b + c ~ treated", own, cluster=cluster).tidy()
        for own in (data, data.assign(treated=data.treated + nudge, a=data.a * (1 + nudge)))
    )
    assert_allclose(after.conf_high - after.conf_low, before.conf_high - before.conf_low, rtol=0.02)


@pytest.mark.parametrize("treated", [1, 2, 5])
def test_intervals_cover_with_few_treated_clusters(treated):
    p_values = [
        jc.fit("a + b + c ~ treated", data.assign(treated=1 * (data.g < treated)), cluster="g").pvalues.loc["treated"]
        for data in (panel(shock=0.4, seed=seed) for seed in range(100))
    ]
    assert 0.01 < np.mean(np.less(p_values, 0.05)) < 0.085


def test_a_part_seen_in_one_cluster_is_no_evidence():
    data = panel(clusters=30, size=2).assign(x=np.tile([0, 1], 30), c=[0.3, 0.03, *[0] * 58])
    fit = jc.fit("a + b + c ~ x", data, cluster="g")
    assert min(own.pvalues.loc["x", "c"] for own in (fit, fit.bootstrap(200))) > 0.1


def test_a_term_test_has_power_beside_unit_dummies_and_says_when_it_has_none():
    assert jc.fit("a + b + c ~ x + C(g)", panel(), cluster="g").joint_test("x").p_value < 0.01
    with pytest.warns(UserWarning, match="With 5 independent units.*cannot reject at 5%"):
        table = jc.fit("a + b + c ~ x", panel(clusters=5, size=12), cluster="g").term_tests()
    assert table.p_value["x"] >= 1 / 16 and "cannot reach 5%" in table.test["x"]


@pytest.mark.parametrize("method", ["kl", "logratio", jc.Dirichlet(precision="treated")], ids=str)
def test_the_error_of_one_treated_cluster_does_not_depend_on_the_order_of_parts(method):
    data = panel(shock=0.3)
    first, second = (jc.fit(f"{y} ~ x + treated", data, method=method, cluster="g") for y in ("a + b + c", "c + a + b"))
    assert_allclose(first.bse, second.bse[list("abc")], rtol=1e-6)
    assert (first.bse.loc["treated"] > 2 * first.bse.loc["Intercept"]).all()


@pytest.mark.parametrize("count", [4, 6])
def test_a_part_on_offer_in_few_rows_gets_the_errors_of_those_rows_alone(count):
    data = panel()
    data.loc[count:, "c"] = 0
    fit = jc.fit("a + b + c ~ x", data, available="nonzero")
    alone = jc.fit("c + rest ~ x", data[:count].assign(rest=data.a + data.b))
    errors = fit.tidy("alr", reference="a").query("part == 'c'").std_error
    assert_allclose(errors, alone.tidy("alr").std_error, rtol=0.15)


def test_a_part_that_one_row_offers_has_an_interval_that_covers_a_typical_row():
    data = panel()
    typical = np.log(data.c / data.a).std()
    data.loc[1:, "c"] = 0
    row = jc.fit("a + b + c ~ 1", data, available="nonzero").tidy("alr", reference="a").iloc[1]
    assert row.conf_high - row.estimate > 1.96 * typical and row.std_error < typical


def test_a_rare_cell_of_an_interaction_is_a_rare_level():
    data = panel().assign(u=list("A" * 30 + "B" * 30), v=list("C" * 15 + "D" * 15 + "C" * 28 + "DD"))
    crossed = jc.fit("a + b + c ~ u * v", data)
    joined = jc.fit("a + b + c ~ I(u + v)", data)
    pd.testing.assert_frame_equal(crossed.predict_interval(data[-3:]), joined.predict_interval(data[-3:]), rtol=0.02)


def test_a_new_row_at_a_rare_level_has_a_wider_interval_than_its_mean():
    data = with_rare(4)
    fit = jc.fit("a + b + c ~ 0 + g + g:x", data, method="logratio")
    mean, new = (fit.predict_interval(data[:1], kind) for kind in ("confidence", "prediction"))
    assert_allclose(fit.scenario("x", data[:1], h=[0]).conf_high, mean.conf_high)
    assert (new.conf_low < mean.conf_low).all() and (mean.conf_high < new.conf_high).all()


def test_an_unlikely_choice_is_no_heavy_tail():
    options = {"long": jc.Long("individual", "mode"), "by_part": ["wait", "gcost"]}
    default, textbook = (
        jc.fit("choice ~ wait + gcost + income", jc.datasets.load("travel_mode"), vcov=vcov, **options).tidy()
        for vcov in (None, "HC1")
    )
    assert_allclose(default.std_error, textbook.std_error, rtol=0.03)
    assert default.df.min() > 15
