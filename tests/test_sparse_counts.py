"""Pinned parts, the Dirichlet-multinomial, and which parts changed."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import close, simulated
from scipy import optimize, special, stats

import jaxcoda as jc
from jaxcoda.inference import changed, nulls, terms
from jaxcoda.inference.robust import Robust

pytestmark = pytest.mark.filterwarnings("ignore:A part that is zero")
ABC = list("abc")
GAP = simulated(60).assign(g=np.repeat(["north", "south", "west"], 20), c=lambda d: d.c * (d.g != "south"))


def counts(phi=20.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=60)
    mean = special.softmax(np.outer(x, [0.5, 0, -0.5]) + np.array([0, 1, -1]), axis=1)
    shares = close(rng.gamma(phi * mean)) if np.isfinite(phi) else mean
    return pd.DataFrame(rng.multinomial(rng.integers(20, 200, 60), shares), columns=ABC).assign(x=x)


@pytest.mark.parametrize("method", ["kl", "js", "tv", "zadr"])
def test_a_part_that_a_level_lacks_is_the_limit_of_the_fit(method):
    with pytest.warns(UserWarning, match="'c' where g = 'south'"):
        fit = jc.fit("a + b + c ~ g + x", GAP, method=method)
    assert (fit.predict(GAP).c[GAP.g == "south"] == 0).all() and (fit.fittedvalues.c[GAP.g != "south"] > 0).all()
    assert fit.params.loc["g[T.south]", "c"] == -np.inf
    assert_allclose(fit.params.loc["g[T.south]", ["a", "b"]].sum(), 0, atol=1e-12)
    if method in ("kl", "js"):  # a trace of the part gives a finite fit next to it
        near = jc.fit("a + b + c ~ g + x", GAP.assign(c=GAP.c + 1e-10), method=method, vcov="HC0")
        textbook = jc.fit("a + b + c ~ g + x", GAP, method=method, vcov="HC0")
        assert_allclose(fit.fittedvalues, near.fittedvalues, atol=1e-7)
        assert_allclose(textbook.bse.loc["x"], near.bse.loc["x"], rtol=1e-5)


def test_limits_are_infinite_or_undetermined():
    base = jc.fit("a + b + c ~ C(g, Treatment('south'))", GAP).params.c
    assert base.tolist() == [-np.inf, np.inf, np.inf]
    crossed = jc.fit("a + b + c ~ g * x", GAP).tidy().query("part == 'c'").set_index("term")
    assert np.isnan(crossed.estimate["g[T.south]:x"]) and crossed.std_error.isna().sum() == 2
    offered = jc.fit("a + b + c ~ g", GAP, available="nonzero", method="logratio")
    assert np.isnan(offered.params.loc["g[T.south]", "c"]) and "never on offer" in str(offered.summary())


def test_a_pinned_part_counts_as_evidence():
    fit = jc.fit("a + b + c ~ g + x", GAP)
    assert fit.joint_test("g").p_value < 0.001
    table = fit.changed_parts("g[T.south]").set_index("part")
    assert table.estimate["c"] == -np.inf and table.q_value["c"] < 0.001
    with pytest.raises(jc.DataError, match="finite coefficients"):
        fit.wald_test("g[T.south][c] = 0")
    assert np.isfinite(fit.bootstrap(50).elasticities("x", "eydx").std_error).all()


def one_choice(chosen):
    """Groups of 20, 20 and 20 rows, in which so many choose `c`."""
    choices = np.concatenate([np.r_[np.full(k, 2), np.arange(20 - k) % 2] for k in chosen])
    return GAP.assign(**dict(zip(ABC, np.eye(3)[choices].T, strict=True)))


def test_an_absent_part_has_an_upper_bound():
    data = one_choice([4, 0, 4])
    fit = jc.fit("a + b + c ~ g", data)
    south = fit.predict_interval(data[20:21]).set_index("part").loc["c"]
    assert south.estimate == south.conf_low == 0
    assert 1 < south.conf_high / stats.binomtest(0, 20).proportion_ci().high < 1.4
    assert fit.predict_interval(data[20:21], "prediction").conf_high.iloc[2] >= south.conf_high
    assert fit.contrasts("g").query("part == 'c' and level == 'south'").conf_high.item() > 0
    never = jc.fit("a + b + c ~ g", data, available=data.assign(a=1, b=1, c=1 * (data.g != "south"))[ABC])
    assert never.predict_interval(data[20:21], available=True).conf_high.iloc[2] == 0


@pytest.mark.parametrize("chosen", [1, 4, 10])
def test_the_test_of_an_absent_part_agrees_with_its_interval_and_with_fishers(chosen):
    data = one_choice([chosen, 0, 10])
    fit = jc.fit("a + b + c ~ g", data)
    row, exact = fit.changed_parts("g[T.south]", "clr").iloc[2], stats.fisher_exact([[chosen, 20 - chosen], [0, 20]])[1]
    assert 0.5 * exact < row.p_value < np.sqrt(exact) + 1e-9
    tidy = fit.tidy().query("term == 'g[T.south]' and part == 'c'").iloc[0]
    assert_allclose([tidy.p_value, tidy.conf_low, tidy.conf_high], [row.p_value, -np.inf, row.conf_high])
    if row.p_value < 1:
        assert abs(fit.changed_parts("g[T.south]", "clr", level=1 - row.p_value).conf_high[2]) < 1e-8
    change = fit.compare(data[:20], data[20:40]).iloc[2]
    assert (change.p_value < 0.05) == (change.conf_high < 0) == (chosen == 10)


def test_bounds_survive_saving_and_the_bootstrap(tmp_path):
    fit = jc.fit("a + b + c ~ g + x", GAP.assign(w=1 + GAP.index % 3, u=GAP.index // 2), weights="w", cluster="u")

    def bounds(fit):
        return fit.predict_interval(GAP[20:21]).conf_high[2], fit.changed_parts("g[T.south]", "clr").conf_high[2]

    assert bounds(fit)[0] > 0 > bounds(fit)[1]
    assert_allclose(bounds(fit.bootstrap(50)), bounds(fit))
    for data in (True, False):
        fit.save(tmp_path / "fit.jaxcoda", data=data)
        assert_allclose(bounds(jc.load(tmp_path / "fit.jaxcoda")), bounds(fit))


def test_an_average_over_units_that_lack_a_part_stays_narrow():
    data = one_choice([4, 4, 4]).sample(frac=1, random_state=0).assign(unit=np.arange(60) // 3)
    fit = jc.fit("a + b + c ~ x | unit", data, vcov="HC0")
    lacking = data[data.groupby("unit").c.transform("sum") == 0]
    alone, together = (fit.scenario("x", at, h=[0]).conf_high.iloc[2] for at in (lacking[:3], lacking))
    assert alone > 0.3 and 0 < together < 4 / len(lacking) * 1.5


def test_a_slope_in_a_level_that_lacks_the_part_is_that_of_its_bound():
    fit, at = jc.fit("a + b + c ~ g + x", GAP), GAP[GAP.g == "south"][:1]
    slope = fit.elasticities("x", "dydx", at).iloc[2]
    step = fit.compare(at.assign(x=at.x - 0.01), at.assign(x=at.x + 0.01)).iloc[2]
    assert slope.estimate == 0 < slope.conf_high - slope.conf_low
    assert_allclose([slope.conf_low, slope.conf_high], [step.conf_low / 0.02, step.conf_high / 0.02], rtol=1e-3)


def test_changes_along_a_combination_and_between_any_levels():
    fit, west = (jc.fit(f"a + b + c ~ x + {g}", GAP) for g in ("g", "C(g, Treatment('west'))"))
    columns = ["estimate", "conf_low", "conf_high", "p_value"]
    for level in ("north", "south"):
        want = west.changed_parts(f"C(g, Treatment('west'))[T.{level}]")
        assert_allclose(fit.changed_parts(f"g[{level}] - g[west]")[columns], want[columns], rtol=1e-5)
    joint = fit.changed_parts("g")
    assert_allclose(joint.p_value, west.changed_parts("C(g, Treatment('west'))").p_value, rtol=1e-5)
    assert joint.q_value[2] < 0.001 and "south" in joint.contrast[2]
    for text, message in (("x + z", "Cannot read"), ("x + 1", "Cannot read"), ("g[north]", "always 0")):
        with pytest.raises(jc.DataError, match=message):
            fit.changed_parts(text)


def test_a_part_that_an_absorbed_level_lacks():
    absorbed, dummies = (jc.fit(f"a + b + c ~ x {g}", GAP, vcov="HC0") for g in ("| g", "+ g"))
    assert_allclose(absorbed.predict(GAP), dummies.predict(GAP), atol=1e-9)
    assert_allclose(absorbed.bse.loc["x"], dummies.bse.loc["x"], rtol=1e-5)
    assert absorbed.absorbed["g"].loc["south", "c"] == -np.inf


def test_the_dirichlet_multinomial_is_scipys():
    data = counts()
    fit, y = jc.fit("a + b + c ~ x", data, method="dirichlet_multinomial"), data[ABC].to_numpy()

    def loss(v):
        mean = special.softmax(np.c_[v[:2] + np.outer(data.x, v[2:4]), np.zeros(60)], axis=1)
        return -stats.dirichlet_multinomial.logpmf(y, np.exp(v[4]) * mean, y.sum(axis=1)).sum()

    want = optimize.minimize(loss, np.zeros(5))
    assert_allclose([fit.llf, fit.aic], [-want.fun, 2 * want.fun + 10], rtol=1e-9)
    assert_allclose(fit.precision, np.exp(want.x[4]), rtol=1e-4)
    new = counts(seed=1)
    bounds, shares = fit.predict_interval(new, "prediction", 0.8), close(new[ABC]).ravel()
    assert 0.7 < np.mean((bounds.conf_low <= shares) & (shares <= bounds.conf_high)) < 0.9
    with pytest.raises(jc.DataError, match="whole numbers"):
        jc.fit("a + b + c ~ x", data / 2, method="dirichlet_multinomial")


def test_counts_without_overdispersion_are_multinomial():
    data = counts()
    data[ABC] = np.round(100 * special.softmax(np.outer(data.x, [0.5, 0, -0.5]), axis=1))
    with pytest.warns(UserWarning, match="precision is infinite"):
        fit = jc.fit("a + b + c ~ x", data, method="dirichlet_multinomial")
    totals = data[ABC].sum(axis=1)
    assert fit.precision == np.inf and fit.method.name == "multinomial"
    assert_allclose(fit.params, jc.fit("a + b + c ~ x", data.assign(n=totals), weights="n").params, atol=1e-9)
    assert_allclose(fit.llf, stats.multinomial.logpmf(data[ABC].to_numpy(), totals, fit.fittedvalues.to_numpy()).sum())


def test_one_bloom_changes_one_part():
    rng, group = np.random.default_rng(1), np.arange(60) % 2
    data = pd.DataFrame(np.exp(0.3 * rng.normal(size=(60, 9)) + np.outer(group, [3] + [0] * 8))).add_prefix("p")
    fit = jc.fit("y ~ group", data.assign(group=group), parts={"y": "p*"}, method="logratio")
    table, slopes = fit.changed_parts("group").set_index("part"), fit.params.loc["group"]
    assert_allclose(table.estimate, slopes - slopes.median(), atol=1e-12)
    assert_allclose(table.q_value, stats.false_discovery_control(table.p_value))
    assert table.index[table.q_value < 0.01].tolist() == ["p0"]
    columns = ["estimate", "std_error", "p_value"]
    assert_allclose(fit.changed_parts("group", "clr")[columns], fit.tidy().query("term == 'group'")[columns])
    assert_allclose(fit.changed_parts("group", ["p8"])[columns][:-1], fit.tidy("alr").query("term == 'group'")[columns])
    with pytest.raises(jc.DataError, match="Did you mean 'median'"):
        fit.changed_parts("group", "medain")


def test_a_replaced_share_that_follows_a_term_is_named():
    rng, group = np.random.default_rng(0), np.arange(60) % 2
    reads = rng.multinomial(np.where(group, 500, 100), [0.5, 0.497, 0.003])
    data, rule = (
        pd.DataFrame(reads, columns=ABC).assign(group=group, x=rng.normal(size=60)),
        jc.ZeroReplacement(value=0.5),
    )
    with pytest.warns(UserWarning, match="^group: .*'kl' and 'dirichlet_multinomial'") as caught:
        fit = jc.fit("a + b + c ~ group + x", data, method="logratio", zeros=rule)
    assert len(caught) == 1 and "group (see below)" in str(fit.summary())
    with pytest.raises(jc.DataError, match=r"false discoveries for group: .*'kl'"):
        fit.changed_parts("group + x")
    assert fit.changed_parts("x").p_value.notna().all()
    assert not jc.fit("a + b + c ~ x", data, method="logratio", zeros=rule).summary().notes


@pytest.mark.filterwarnings("ignore:.*replaces a zero")
def test_a_term_that_depth_follows_gets_no_test_or_interval(tmp_path):
    rng, group = np.random.default_rng(0), np.arange(60) % 2
    depth = (np.where(group, 500, 100) * rng.lognormal(0, 0.5, 60)).astype(int)
    data = pd.DataFrame(rng.multinomial(depth, [0.5, 0.497, 0.003]), columns=ABC)
    data = data.assign(group=group, x=rng.normal(size=60), depth=depth)
    options = {"method": "logratio", "zeros": jc.ZeroReplacement(value=0.5)}
    fit = jc.fit("a + b + c ~ group + x", data, **options)
    fit.save(tmp_path / "fit", data=False)
    tables = [fit.tidy(), fit.tidy("simplex"), fit.zero_sensitivity([0.1]), jc.load(tmp_path / "fit").tidy("alr")]
    for table in tables:
        assert table.estimate.notna().all()
        assert table[["std_error", "p_value", "conf_low"]].isna().eq(table.term == "group", axis=0).all(axis=None)
    for table in (fit.term_tests(), fit.anova()):
        assert table.index[table.p_value.isna()].tolist() == ["group"]
    assert fit.cov_params().loc["group"].isna().all(axis=None) and "withheld" in str(fit.summary())
    for call in (
        lambda: fit.joint_test(["x", "group"]),
        lambda: fit.wald_test("group[c] = 0"),
        lambda: fit.contrasts("group"),
        lambda: fit.compare(data.assign(group=0), data),
    ):
        with pytest.raises(jc.DataError, match=r"^group: .*withheld.*'kl'"):
            call()
    assert fit.compare(data, data.assign(x=1)).p_value.notna().all()
    adjusted = jc.fit("a + b + c ~ group + log(depth)", data, **options)
    assert adjusted.pvalues.loc["group"].min() > 0.05
    with pytest.raises(jc.DataError, match="withheld"):
        adjusted.elasticities("depth")


@pytest.mark.filterwarnings("ignore:.*replaces a zero")
def test_budgets_keep_their_intervals_though_the_total_follows_a_term():
    rng, group = np.random.default_rng(0), np.arange(60) % 2
    spent = (rng.lognormal(5, 0.5, (60, 3)) * (1 + 4 * group[:, None])).round()
    spent[:20, 2] = 0
    data = pd.DataFrame(spent, columns=ABC).assign(group=group, x=rng.normal(size=60))
    fit = jc.fit("a + b + c ~ group + x", data, method="logratio", zeros=jc.ZeroReplacement(value=0.5))
    assert fit.pvalues.notna().all(axis=None)


def test_counts_that_were_closed_still_show_their_depth():
    rng, group = np.random.default_rng(0), np.arange(60) % 2

    def fitted(depth):
        shares = close(rng.multinomial(depth, close(0.4 ** np.arange(9)[None])[0])).round(6)
        data = pd.DataFrame(shares).add_prefix("p").assign(group=group)
        return jc.fit("y ~ group", data, parts={"y": "p*"}, method="logratio", zeros=jc.ZeroReplacement(value=1e-4))

    assert fitted(np.full(60, 200)).changed_parts("group").q_value.min() > 0.05
    with pytest.warns(UserWarning, match="^group: "), pytest.raises(jc.DataError, match="false discoveries"):
        (fit := fitted(np.where(group, 600, 100))).changed_parts("group")
    assert fit.pvalues.loc["group"].isna().all()


def test_a_joint_test_keeps_its_power_among_many_rare_parts():
    rng, group = np.random.default_rng(0), np.arange(40) % 2
    means = np.r_[np.full(20, 200.0), np.full(130, 2.0)] * np.where(np.arange(150) < 10, 4.0 ** group[:, None], 1)
    shapes = np.r_[np.full(20, 2.0), np.full(130, 0.03)]
    reads = pd.DataFrame(rng.poisson(rng.gamma(shapes, means / shapes))).add_prefix("t")
    reads = reads.loc[:, reads.any()]

    def p_value(labels):
        fit = jc.fit("y ~ group", pd.concat([reads, pd.Series(labels, name="group")], axis=1), parts={"y": "t*"})
        return fit.term_tests().p_value.item()

    assert p_value(group) < 0.01
    assert 0.25 < np.mean([p_value(rng.permutation(group)) for _ in range(20)]) < 0.75


def test_a_null_model_keeps_the_pins_that_it_reaches_through_a_slope():
    """Without `g`, its slope on a positive `x` still takes `c` to 0 in the south, as if it were not on offer there."""
    data = GAP.assign(x=np.exp(GAP.x))
    fit = jc.fit("a + b + c ~ x * g", data)
    assert fit.term_tests().p_value.between(0, 1).all()
    assert fit.changed_parts("g[T.south]").p_value.iloc[:2].notna().all()
    null = nulls.without(fit.estimate, terms.choose(fit.estimate.spec.design, "g"))
    assert (null.setup.pinned.cells[:, :60] == (data[ABC].to_numpy().T == 0)).all()


def test_a_term_is_tested_where_the_largest_part_is_pinned():
    data = GAP.assign(c=20 * GAP.c)
    first, second = (jc.fit(f"{parts} ~ g + x", data).joint_test("x") for parts in ("a + b + c", "c + b + a"))
    assert first.p_value < 0.01
    assert_allclose(first.statistic, second.statistic)


def test_a_large_change_in_one_of_many_parts_is_found_in_any_order_of_rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(np.exp(1.5 * rng.normal(size=(60, 20)))).add_prefix("y").assign(x=np.arange(60) < 8)
    data["y0"] *= np.where(data.x, 300, 1)
    first, second = (jc.fit("y ~ x", rows, parts={"y": "y*"}).joint_test("x") for rows in (data, data[::-1]))
    assert first.p_value < 0.05
    assert_allclose(first.statistic, second.statistic)


@pytest.mark.parametrize("m", [6, 30])
def test_a_joint_test_allows_for_the_skewness_of_a_difference_in_means(m):
    data = pd.DataFrame({"y": np.random.default_rng(0).exponential(size=60), "x": 1.0 * (np.arange(60) < m)})
    estimate = jc.fit("y ~ x", data).estimate
    null = nulls.without(estimate, terms.choose(estimate.spec.design, "x"))
    found = Robust(null.linear, None).mean.squared_skewness(null.columns)
    assert_allclose(found, (stats.skew(data.y) * stats.skew(data.x)) ** 2 / 60, atol=1e-12)


def test_a_part_that_a_level_never_offers_is_no_part_of_its_test():
    codings = [("a + b + c", GAP), ("c + a + b", GAP.replace({"south": "a base"}))]
    first, second = (jc.fit(f"{y} ~ g + x", rows, available="nonzero").joint_test("g") for y, rows in codings)
    assert first.df == second.df == 3
    assert_allclose([first.statistic, first.p_value], [second.statistic, second.p_value], rtol=1e-6)
    assert jc.fit("a + c ~ I(g == 'south') + x", GAP, available="nonzero").term_tests().df.tolist() == [0, 1]


def test_a_level_is_not_a_change(lake):
    data = lake.assign(bank=np.resize(["east", "west"], 39))
    data = data.assign(east=1.0 * (data.bank == "east"), west=1.0 * (data.bank == "west"))
    usual = jc.fit("sand + silt + clay ~ bank + depth", data)
    with pytest.raises(jc.DataError, match="how abundant"):
        usual.changed_parts("Intercept")
    for right, column in (("bank + depth", "bank[west]"), ("east + west + depth", "west"), ("east + depth", "depth")):
        fit = jc.fit(f"sand + silt + clay ~ 0 + {right}", data)
        with pytest.raises(jc.DataError, match="how abundant"):
            fit.changed_parts(column)
        if column != "depth":  # these span the intercept, so that the slope is the usual one
            assert_allclose(fit.changed_parts("depth").estimate, usual.changed_parts("depth").estimate, atol=1e-9)


def test_the_median_of_few_parts_holds_the_rate_of_false_discoveries():
    rng, t = np.random.default_rng(0), np.arange(60) % 2
    fit = jc.fit("a + b + c ~ t", pd.DataFrame(rng.lognormal(size=(60, 3)), columns=ABC).assign(t=t), method="logratio")
    # Against the median of three like parts, the one that stands out varies about as much as it does alone.
    median, mean = (fit.changed_parts("t", reference).std_error for reference in ("median", "clr"))
    assert_allclose(median / mean, 1.5**0.5, rtol=0.12)
    assert (median / mean).mean() > 1.5**0.5


def test_a_small_group_that_misses_the_tail_is_no_finding():
    y = np.sort(np.exp(1.5 * np.random.default_rng(0).normal(size=270)))
    t = np.isin(np.arange(270), [30, 55, 80, 105, 130, 155, 180])  # as one draw in 16 has it: all under the top third
    assert jc.fit("y ~ t", pd.DataFrame({"y": y, "t": t})).term_tests().p_value.iloc[0] > 0.2


@pytest.mark.parametrize("method", ["bh", "by"])
def test_q_values_are_scipys(method):
    p = np.random.default_rng(0).random(50).round(2) ** 2
    assert_allclose(changed.q_values(p, method == "by"), stats.false_discovery_control(p, method=method))


def test_a_few_single_reads_are_as_little_evidence_under_a_likelihood():
    rng, group = np.random.default_rng(0), np.arange(40) % 2
    reads = rng.multinomial(2000, rng.dirichlet([2, 2, 2], 40))
    data = pd.DataFrame(reads, columns=ABC).assign(d=1 * np.isin(np.arange(40), [0, 2, 4, 6]), group=group)
    fits = (jc.fit("a + b + c + d ~ group", data, method=method) for method in ("kl", "dirichlet_multinomial"))
    for fit in fits:  # four reads all fall in one of two like groups one time in eight
        assert_allclose(fit.changed_parts("group", "clr").p_value[3], 1 / 8, rtol=0.6)


def test_the_curvature_of_a_test_of_counts_ignores_which_group_drew_the_zeros():
    """With the observed one, a group of ten with a fifth of zeros was rejected in 15% of null studies."""
    reads = np.random.default_rng(0).multinomial(100, [0.5, 0.3, 0.2], 60)
    reads[:12] = reads[:12] @ [[1, 0, 0], [0, 1, 0], [1, 0, 0]]
    inverses = []
    for first in (2, 20):
        data = pd.DataFrame(reads, columns=ABC).assign(x=1.0 * (np.arange(60) - first < 10) * (np.arange(60) >= first))
        estimate = jc.fit("a + b + c ~ x", data.eval("x = x + index % 2"), method="dirichlet_multinomial").estimate
        inverses.append(nulls.without(estimate, terms.Chosen([1], [])).linear.inverse)
    assert_allclose(*inverses, atol=1e-6)


def test_one_failed_sample_hides_no_change():
    rng, x = np.random.default_rng(0), np.arange(100) % 2
    amounts = rng.gamma(3000 * np.exp(np.linspace(0, -5, 12)), size=(100, 12)) * 1.6 ** np.outer(x, np.arange(12) > 9)
    counts = rng.multinomial(np.r_[1, rng.integers(4000, 6000, 99)], amounts / amounts.sum(axis=1, keepdims=True))
    data = pd.DataFrame(counts).add_prefix("t").assign(x=x)
    assert jc.fit("y ~ x", data, parts={"y": "t*"}).term_tests().p_value["x"] < 0.001


def test_a_shallow_group_that_lacks_rare_parts_is_no_finding_but_a_true_change_is():
    rng, x = np.random.default_rng(0), np.arange(100) % 2

    def p_value(change):
        amounts = rng.gamma(100 * np.exp(np.linspace(0, -5, 12)), size=(100, 12)) + 1e-300
        amounts[:, 2] *= change**x
        depths = 5 + (np.where(x, 15, 400) * rng.lognormal(size=100)).astype(int)
        data = pd.DataFrame(rng.multinomial(depths, amounts / amounts.sum(axis=1, keepdims=True))).add_prefix("t")
        return jc.fit("y ~ x", data.assign(x=x), parts={"y": "t*"}).term_tests().p_value["x"]

    assert np.mean([p_value(1) < 0.05 for _ in range(80)]) <= 0.1
    assert np.mean([p_value(2) < 0.05 for _ in range(10)]) >= 0.8
