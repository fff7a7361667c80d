"""Fits with by-part terms, against statsmodels and SciPy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from markets import BRANDS, FORMULA, LINES, PRICES, SHARES, fit_market, shared, softmax, wide
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.discrete.conditional_models import ConditionalLogit

import jaxcoda as jc

DEALS, INCOME = wide(LINES, "deal").to_numpy(), wide(LINES, "income").to_numpy()[:, 0]
GAPS = LINES[LINES.index % 7 != 3]


def regressors(lines, **own):
    """The by-part columns, and then each later brand's intercept and slope in income."""
    brands = pd.get_dummies(lines.brand, drop_first=True, dtype=float)
    own = own or {"log(price)": np.log(lines.price), "deal": lines.deal}
    return pd.concat([pd.DataFrame(own), brands, brands.mul(lines.income, axis=0).add_suffix(":income")], axis=1)


def with_markets(lines, **own):
    return pd.concat([regressors(lines, **own), pd.get_dummies(lines.market, dtype=float)], axis=1)


def poisson(lines, groups="market", weights=1, **own):
    """KL is the Poisson regression of the weighted shares with an effect for each row."""
    shares = weights * lines.units / lines.groupby("market").units.transform("sum")
    model = sm.GLM(shares, with_markets(lines, **own), sm.families.Poisson())
    return model.fit(tol=1e-12, cov_type="cluster", cov_kwds={"groups": lines[groups], "use_correction": False})


def logits(b):
    constants, slopes = np.r_[0, b[2:5]], np.r_[0, b[5:8]]
    return b[0] * np.log(PRICES) + b[1] * DEALS + constants + INCOME[:, None] * slopes


def agree(fit, oracle, rtol=1e-6):
    table = shared(fit)
    assert_allclose(table.estimate, oracle.params[table.index], rtol=1e-6)
    assert_allclose(table.std_error, oracle.bse[table.index], rtol=rtol)


@pytest.fixture(scope="module")
def fit():
    return fit_market()


@pytest.mark.parametrize("lines", [LINES, GAPS], ids=["balanced", "gaps"])
def test_kl_is_poisson_with_row_effects(lines):
    agree(fit_market(data=lines, vcov="HC0"), poisson(lines))


@pytest.mark.parametrize("lines", [LINES, GAPS], ids=["balanced", "gaps"])
def test_logratio_is_least_squares_with_row_effects(lines):
    model = sm.OLS(np.log(lines.units), with_markets(lines))
    oracle = model.fit(cov_type="cluster", cov_kwds={"groups": lines.market, "use_correction": False})
    agree(fit_market(data=lines, method="logratio", vcov="HC0"), oracle)


@pytest.mark.parametrize("method", ["kl", "logratio"])
def test_a_wide_table_with_available_is_the_long_one(method):
    units = wide(GAPS, "units")
    table = pd.concat(
        [units.fillna(0), wide(GAPS, "price").add_prefix("p_"), wide(GAPS, "deal").add_prefix("d_")], axis=1
    )
    options = {"by_part": {"price": "p_*", "deal": "d_*"}, "available": units.notna(), "method": method}
    got = jc.fit("a + b + c + d ~ log(price) + deal + income", table.assign(income=INCOME), **options)
    pd.testing.assert_frame_equal(got.tidy(), fit_market(data=GAPS, method=method).tidy(), rtol=1e-6)


def test_weights_and_clusters():
    agree(fit_market(weights="size", vcov="HC0"), poisson(LINES, weights=LINES["size"]))
    agree(fit_market(cluster="store", vcov="HC0"), poisson(LINES, "store"))


def test_interactions_and_a_coefficient_for_each_part():
    own = {brand.upper(): np.log(LINES.price) * (LINES.brand == brand) for brand in BRANDS}
    oracle = poisson(LINES, **own, **{"deal:income": LINES.deal * LINES.income})
    fit = fit_market("units ~ log(price):part + deal:income + income", vcov="HC0")
    agree(fit, oracle)
    each = fit.tidy().query("term.str.contains('price')")
    assert_allclose(each[["estimate", "std_error"]].T, [oracle.params[list(own)], oracle.bse[list(own)]], rtol=1e-6)


def test_an_outside_good_is_a_part_whose_terms_are_zero():
    lines = LINES.assign(units=LINES.units / 2000)
    rest = lines.groupby("market", as_index=False).agg({"units": "sum", "income": "first"})
    rest = rest.assign(units=1 - rest.units, brand="outside", price=1.0, deal=0)
    agree(fit_market(data=lines, outside=True, vcov="HC0"), poisson(pd.concat([lines, rest], ignore_index=True)))


def test_choices_are_the_conditional_logit():
    chosen = np.array(BRANDS)[(np.log(SHARES) + np.random.default_rng(0).gumbel(size=SHARES.shape)).argmax(axis=1)]
    lines = LINES.assign(units=np.where(LINES.brand == chosen[LINES.market], "yes", "no"))
    model = ConditionalLogit((lines.units == "yes").astype(int), regressors(lines), groups=lines.market)
    oracle = model.fit(method="newton", disp=False)
    table = pd.concat([wide(lines, "price").add_prefix("p_"), wide(lines, "deal").add_prefix("d_")], axis=1)
    options = {"by_part": {"price": "p_*", "deal": "d_*"}, "vcov": "classical"}
    text = jc.fit(FORMULA, table.assign(units=chosen, income=INCOME), **options)
    for fit in (fit_market(data=lines, vcov="classical"), text):
        agree(fit, oracle, 1e-4)  # statsmodels differentiates its score numerically
        want = -2 * oracle.llf + 8 * np.array([0, 2, np.log(len(chosen))])
        assert_allclose([-2 * fit.llf, fit.aic, fit.bic], want)


def dirichlet(m, precision):
    return special.gammaln(precision * m) - (precision * m - 1) * np.log(SHARES) - special.gammaln(precision) / 4


def dirichlet_multinomial(m, precision):
    counts = wide(LINES, "units").to_numpy()
    return -stats.dirichlet_multinomial.logpmf(counts, precision * m, counts.sum(axis=1))


LOSSES = {
    "hellinger": lambda m, _: (np.sqrt(SHARES) - np.sqrt(m)) ** 2,
    "js": lambda m, _: special.rel_entr(SHARES, (SHARES + m) / 2) + special.rel_entr(m, (SHARES + m) / 2),
    "dirichlet": dirichlet,
    "dirichlet_multinomial": dirichlet_multinomial,
}


@pytest.mark.parametrize("method", LOSSES)
def test_other_losses_reach_scipy_s_minimum(method):
    def total(b):
        return LOSSES[method](softmax(logits(b)), np.exp(b[8])).sum()

    want = optimize.minimize(total, np.r_[-2, np.zeros(7), 3], jac="3-point", options={"gtol": 1e-7}).x
    fit = fit_market(method=method)
    assert_allclose(fit.fittedvalues, softmax(logits(want)), atol=1e-6)
    assert_allclose(shared(fit).std_error, poisson(LINES).bse[:2], rtol=0.25)


def test_the_bootstrap_and_term_tests_agree_with_the_sandwich(fit):
    table = shared(fit)
    assert_allclose(shared(fit.bootstrap(400, progress=False)).std_error, table.std_error, rtol=0.15)
    tests = fit_market("units ~ log(price) + deal + I(deal * income) + income").term_tests()
    assert tests.p_value["log(price)"] < 0.01 < tests.p_value["I(deal * income)"]


@pytest.mark.parametrize("strength", [0.005, 0.1])
def test_a_lasso_meets_the_kkt_conditions(strength):
    fit, offered = fit_market(data=GAPS, penalty=jc.Lasso(strength)), wide(GAPS, "units").notna().to_numpy()
    units = wide(GAPS, "units").fillna(0).to_numpy()
    residuals = units / units.sum(axis=1, keepdims=True) - fit.fittedvalues.to_numpy()
    cells = np.where(offered, [np.log(PRICES), DEALS], np.nan)
    cells -= np.nanmean(cells, axis=2, keepdims=True)
    scales = np.sqrt(np.nanmean((cells - np.nanmean(cells, axis=1, keepdims=True)) ** 2, axis=(1, 2)))
    scores, signs = np.nansum(residuals * cells, axis=(1, 2)) / 60 / scales, np.sign(shared(fit).estimate.to_numpy())
    assert signs.tolist() == [-1, strength < 0.01]
    assert_allclose(scores[signs != 0], strength * signs[signs != 0], rtol=1e-4)
    assert (np.abs(scores[signs == 0]) <= strength).all()
    assert_allclose(residuals.sum(axis=0), 0, atol=1e-5)


def test_a_path_runs_from_nothing_to_the_fit(fit):
    path = jc.fit_path(FORMULA, LINES, long=jc.Long("market", "brand"), by_part=["price", "deal"])
    first, second, *_, last = path.strengths
    assert path.fit(first).selected == [] and path.fit(second).selected == ["log(price)"]
    assert_allclose(shared(path.fit(last)).estimate, shared(fit).estimate, rtol=0.02)


def test_groups_methods_and_zero_rules():
    options = {"long": jc.Long("market", "brand"), "by_part": ["price", "deal"]}
    groups = jc.fit_groups(FORMULA, LINES, by="region", **options)
    got = groups.tidy().query("part == '(all)' and region == 'north'")
    assert_allclose(got.estimate, poisson(LINES.query("region == 'north'")).params[:2], rtol=1e-6)
    table = jc.compare_methods(FORMULA, LINES, ["kl", "logratio"], folds=np.arange(60) // 30, **options)
    north, south = LINES[:120], LINES[120:]
    for method in table.index:
        held = pd.concat([fit_market(data=a, method=method).predict(b) for a, b in ((south, north), (north, south))])
        assert_allclose(table.loc[method, "kl"], special.rel_entr(SHARES, held.to_numpy()).sum() / 60, rtol=1e-6)
    lines = LINES.assign(units=LINES.units.mask(LINES.index % 31 == 0, 0))

    def replaced(value):
        return fit_market(data=lines, method="logratio", zeros=jc.ZeroReplacement(value=value))

    table = replaced(0.5).zero_sensitivity([2.0]).query("part == '(all)'")
    assert_allclose(table.estimate, shared(replaced(2.0)).estimate)


def test_a_by_part_variable_that_records_the_choice_is_blamed():
    trips = jc.datasets.load("travel_mode")
    trips["paid"] = trips.choice * trips.gcost
    with pytest.raises(jc.DataError, match="records the outcome"):
        jc.fit("choice ~ paid", trips, long=jc.Long("individual", "mode"), by_part=["paid"])


def test_total_variation_tests_a_by_part_term():
    assert fit_market(method="tv").term_tests().p_value["log(price)"] < 0.01


def test_what_one_brand_s_constant_values_cannot_tell_is_refused():
    with pytest.raises(jc.DataError, match="deal:part has no coefficient for 'a'"):
        fit_market("units ~ price + deal:part", LINES.assign(deal=LINES.deal * (LINES.brand != "a")))
    fit = fit_market("units ~ price + shelf:income", LINES.assign(shelf=LINES.index % 4 + 1.0), method="logratio")
    with pytest.raises(jc.DataError, match="'shelf' does not vary apart from the parts"):
        fit.elasticities("shelf")
