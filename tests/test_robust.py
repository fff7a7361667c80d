"""Robust errors where a level or a part has few rows or clusters."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxcoda as jc

pytestmark = pytest.mark.filterwarnings("ignore:Fewer than five")


def panel(clusters=10, size=6, shock=0.0, seed=0):
    rng, n = np.random.default_rng(seed), clusters * size
    group, x = np.arange(n) // size, rng.normal(size=n)
    logs = np.outer(x, [0.3, 0, -0.3]) + shock * rng.normal(size=(clusters, 3))[group] + 0.4 * rng.normal(size=(n, 3))
    return pd.DataFrame(np.exp(logs), columns=list("abc")).assign(x=x, g=group, treated=(group == 0) * 1)


def with_rare(count):
    return panel().assign(g=["rare"] * count + ["common"] * (60 - count))


def test_a_level_with_one_row_gets_the_error_of_a_typical_row():
    with pytest.warns(UserWarning, match="g = 'rare'"):
        robust = jc.fit("a ~ g", with_rare(1), vcov="HC3")
    classical = jc.fit("a ~ g", with_rare(1)).bse.loc["g[T.rare]"]
    assert_allclose(robust.bse.loc["g[T.rare]"], classical, rtol=0.02)
    assert_allclose(robust.bootstrap().bse.loc["g[T.rare]"], classical, rtol=0.07)


def test_total_variation_gives_a_level_with_one_row_the_same_error():
    fits = [jc.fit("a + b + c ~ g", with_rare(1), method=method) for method in ("kl", "tv")]
    assert_allclose(fits[1].bootstrap(300).bse.loc["g[T.rare]"], fits[0].bse.loc["g[T.rare]"], rtol=0.15)


def test_a_rare_level_has_its_own_degrees_of_freedom():
    fit = jc.fit("a + b + c ~ g", with_rare(3))
    table = pd.concat([fit.tidy(), fit.contrasts("g")])
    # Welch's formula for groups of 3 and 57 rows with equal variances.
    welch = (1 / 3 + 1 / 57) ** 2 / (1 / 3**2 / 2 + 1 / 57**2 / 56)
    assert_allclose(
        (table.conf_high - table.estimate) / table.std_error, stats.t.ppf(0.975, np.repeat([58, welch, welch], 3))
    )
    assert_allclose(fit.wald_test("g[T.rare][a] = 0").p_value, fit.tidy().p_value[3])


def test_the_fitted_mean_of_a_rare_level_has_the_interval_of_its_own_rows():
    data = with_rare(3)
    bands = jc.fit("a ~ g", data, vcov="HC3").predict_interval({"g": ["common", "rare"]})
    # HC3 multiplies the usual variance of a mean of m rows by m / (m - 1).
    errors = [data.a[3:].sem() * np.sqrt(57 / 56), data.a[:3].sem() * np.sqrt(3 / 2)]
    assert_allclose(bands.conf_high - bands.estimate, errors * stats.t.ppf(0.975, [58, 2]))


def test_the_bootstrap_of_a_rare_level_is_about_as_wide_as_students_interval():
    data = with_rare(3)
    row = jc.fit("a ~ 0 + g", data).bootstrap().tidy().set_index("term").loc["g[rare]"]
    assert_allclose(row.std_error, data.a[:3].sem(), rtol=0.06)
    assert_allclose(row.conf_high - row.conf_low, 2 * stats.t.ppf(0.975, 2) * data.a[:3].sem(), rtol=0.1)


def test_the_bootstrap_of_few_clusters_is_about_as_wide_as_students_interval():
    data = panel(clusters=6, size=10, shock=0.5)
    row = jc.fit("log(a) ~ 1", data, cluster="g").bootstrap().tidy().iloc[0]
    error = np.log(data.a).groupby(data.g).mean().sem()
    assert_allclose(
        [row.std_error, row.conf_high - row.conf_low], error * np.r_[1, 2 * stats.t.ppf(0.975, 5)], rtol=0.1
    )


def test_a_dummy_for_each_cluster_gets_the_error_of_its_rows():
    data = panel(size=12)
    means = jc.fit("a ~ 0 + C(g)", data, cluster="g").tidy()
    assert_allclose(means.std_error, smf.ols("a ~ 0 + C(g)", data).fit(cov_type="HC3").bse)
    assert_allclose((means.conf_high - means.estimate) / means.std_error, stats.t.ppf(0.975, 9))
    textbook = smf.ols("a ~ x + C(g)", data).fit(cov_type="cluster", cov_kwds={"groups": data.g})
    assert_allclose(jc.fit("a ~ x + C(g)", data, cluster="g").bse.loc["x"], textbook.bse["x"])


def test_one_treated_cluster_gets_the_spread_of_the_other_clusters():
    data = panel(clusters=20, shock=2.0)
    with pytest.warns(UserWarning, match="five clusters have treated = 1"):
        fit = jc.fit("log(a) ~ treated", data, cluster="g")
    others = np.log(data.a).groupby(data.g).mean()[1:]
    assert_allclose(fit.bse.loc["treated"], others.std() * np.sqrt(1 + 1 / 19), rtol=0.02)
    assert_allclose(fit.bootstrap().bse.loc["treated"], fit.bse.loc["treated"], rtol=0.1)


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


def test_a_part_that_is_fitted_exactly_gets_the_error_of_a_typical_row():
    data = panel()
    data.loc[1:, "c"] = 0
    errors = jc.fit("a + b + c ~ 1", data, available="nonzero").tidy("alr", reference="a").std_error
    # A row's log-ratio of two parts varies by this much, and c is one of the pair against both of the others.
    assert 0.6 < errors[1] / np.log(data.a / data.b).std() < 1.4


def test_a_part_on_offer_in_one_cluster_gets_the_errors_of_its_rows():
    data = panel(size=12)
    data.loc[12:, "c"] = 0
    clustered, by_row = (jc.fit("a + b + c ~ x", data, available="nonzero", cluster=name) for name in ("g", None))
    errors = (fit.tidy("alr", reference="a").query("part == 'c'").std_error for fit in (clustered, by_row))
    assert_allclose(*errors, rtol=0.15)


def test_a_rare_cell_of_an_interaction_is_a_rare_level():
    data = panel().assign(u=list("A" * 30 + "B" * 30), v=list("C" * 15 + "D" * 15 + "C" * 28 + "DD"))
    with pytest.warns(UserWarning, match=r"u:v = \('B', 'D'\)"):
        crossed = jc.fit("a + b + c ~ u * v", data)
    joined = jc.fit("a + b + c ~ I(u + v)", data)
    pd.testing.assert_frame_equal(crossed.predict_interval(data[-3:]), joined.predict_interval(data[-3:]))


def test_every_table_at_a_rare_level_has_its_degrees_of_freedom():
    data = with_rare(4)
    fit = jc.fit("a + b + c ~ 0 + g + g:x", data, method="logratio", vcov="HC3")
    slopes = fit.elasticities("x", "eydx", at=data[3:5], average=False)
    reach = ((slopes.conf_high - slopes.estimate) / slopes.std_error).to_numpy()
    assert (reach[:3] > stats.t.ppf(0.975, 3)).all() and np.allclose(reach[3:], stats.t.ppf(0.975, 56))
    mean, new = (fit.predict_interval(data[:1], kind) for kind in ("confidence", "prediction"))
    assert_allclose(fit.scenario("x", data[:1], h=[0]).conf_high, mean.conf_high)
    assert (new.conf_low <= mean.conf_low).all() and (mean.conf_high <= new.conf_high).all()
