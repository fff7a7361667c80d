"""Which rows and parts a market's shares cover, and how much each row counts, against NumPy."""

import numpy as np
import pandas as pd
import pytest
from markets import BRANDS, LINES, MARKETS, PRICES, fit_market, shared, softmax, wide
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcoda as jc

TOTALS = LINES.groupby("market").units.sum().to_numpy()
DEARER = LINES.assign(price=LINES.price.mask(LINES.brand == "a", 1.2 * LINES.price))


@pytest.fixture(scope="module")
def fit():
    return fit_market()


def test_a_part_that_nobody_bought_is_in_the_denominator():
    lines = LINES.assign(units=LINES.units.mask(LINES.brand == "d", 0))
    with pytest.warns(UserWarning, match="'d' is 0 in every row"):
        fit = fit_market("units ~ 0 + log(price)", lines)
    y = jc.closure(wide(lines, "units")).to_numpy()
    slope = optimize.brentq(lambda b: np.sum((y - softmax(b * np.log(PRICES))) * np.log(PRICES)), -9, 9)
    assert_allclose(fit.params.loc["log(price)", "(all)"], slope, rtol=1e-7)
    for name, column in {"params": "estimate", "bse": "std_error", "pvalues": "p_value"}.items():
        assert_allclose(getattr(fit, name)["(all)"], shared(fit)[column])
    assert fit.bootstrap(20).failed == 0


def test_dummies_for_the_brands_are_their_intercepts_against_the_outside_good():
    lines = LINES.assign(units=LINES.units / 900, shelf=LINES.brand)
    got, want = (fit_market(f"units ~ {terms}", lines, True) for terms in ("0 + price + C(shelf)", "price"))
    assert_allclose(got.fittedvalues, want.fittedvalues, rtol=1e-6)


def test_a_market_share_counts_each_market_by_its_total(fit):
    m, slope = fit.fittedvalues.to_numpy(), shared(fit).estimate["log(price)"]
    for at, totals in ((None, TOTALS), (LINES, TOTALS), (LINES.drop(columns="units"), np.ones(MARKETS))):
        sold = m * totals[:, None]
        got = fit.elasticities("price", at=at, average="aggregate").estimate
        assert_allclose(got, slope * (np.eye(4) - sold.T @ m / sold.sum(axis=0)[:, None]).ravel())
    with pytest.raises(jc.DataError, match=r"'units\[b\]' in row 0 is missing"):
        fit.elasticities("price", at=LINES.assign(units=LINES.units.mask(LINES.index == 1)), average="aggregate")


@pytest.mark.parametrize("after", [DEARER, DEARER.drop(columns="units"), LINES.query("brand != 'a'")])
def test_a_market_keeps_its_size_in_a_counterfactual(fit, after):
    want = np.average(fit.predict(after) - fit.predict(LINES), axis=0, weights=TOTALS)
    assert_allclose(fit.compare(LINES, after, average="aggregate").estimate, want)
    assert_allclose(fit.compare(after, None, average="aggregate").estimate, -want)


def test_compare_weights_both_tables_or_neither():
    fit = fit_market(weights="size")
    want = np.average(fit.predict(DEARER) - fit.predict(LINES), axis=0, weights=wide(LINES, "size")["a"])
    for average in (True, "aggregate"):
        assert_allclose(fit.compare(LINES, DEARER.drop(columns="size"), average=average).estimate, want)
    with pytest.raises(jc.DataError, match="weights 'size', which `after` lacks"):
        fit.compare(LINES, DEARER.drop(columns="size").query("market < 30"))


def test_a_market_that_loses_its_only_brand_is_all_outside():
    lines = LINES.assign(units=LINES.units / 900).query("brand == 'a' or market % 3 > 0")
    fit, rest = fit_market("units ~ price", lines, True, weights="size"), lines.query("brand != 'a'")
    after = fit.predict(rest).reindex(range(MARKETS)).fillna(dict.fromkeys(BRANDS, 0) | {"outside": 1})
    change, sizes = (after - fit.predict(lines)).to_numpy(), wide(LINES, "size")["a"].to_numpy()
    want = [np.average(change[half], axis=0, weights=sizes[half]) for half in (slice(30), slice(30, None))]
    for tables, sign in (((lines, rest), 1), ((rest, lines), -1)):
        with pytest.warns(UserWarning, match="no line in rows 0, 3"):
            assert_allclose(fit.compare(*tables, by="region").estimate, sign * np.ravel(want))


def test_newey_west_takes_only_labels_that_sort_in_time():
    def errors(labels):
        return fit_market(data=LINES.assign(market=labels.repeat(4)), vcov=jc.NeweyWest(5)).bse

    days, want = pd.date_range("2000-01-01", periods=MARKETS, freq="MS"), errors(np.arange(MARKETS))
    text = days.strftime("%m/%d/%Y")
    for labels in (days, days.strftime("%Y-%m-%d"), pd.Categorical(text, text, ordered=True)):
        assert_allclose(errors(labels), want)
    for labels in (text, pd.Categorical(text), np.arange(MARKETS).astype(str)):
        with pytest.raises(jc.DataError, match="time order"):
            errors(labels)
