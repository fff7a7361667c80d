"""Effects of by-part variables, against the closed forms of the logit and the nested logit, and against `predict`."""

import numpy as np
import pandas as pd
import pytest
from markets import BRANDS, LINES, PRICES, fit_market, shared, wide
from numpy.testing import assert_allclose

import jaxcoda as jc
from jaxcoda.effects.markets import Substitution

GAPS = LINES[LINES.index % 7 != 3]
OFFERED = wide(GAPS, "price").notna().to_numpy()
BOTH = OFFERED[:, :, None] & OFFERED[:, None]
SIZES = GAPS.groupby("market").units.sum().to_numpy()
NESTS = {"one": ["a", "b"], "two": ["c", "d"]}
NUMBERS = ["estimate", "std_error", "conf_low", "conf_high"]


def matrix(table):
    return table.pivot(index="part", columns="term", values="estimate")


def changed(lines, brand, **values):
    return lines.assign(**{name: lines[name].mask(lines.brand == brand, value) for name, value in values.items()})


@pytest.fixture(scope="module")
def fit():
    return fit_market(data=GAPS)


@pytest.fixture(scope="module")
def nested():
    return fit_market(data=GAPS, nests=NESTS)


@pytest.mark.parametrize("kind", ["eyex", "eydx", "dyex", "dydx"])
def test_the_logit_s_closed_form(fit, kind):
    m, slope = fit.fittedvalues.to_numpy(), shared(fit).estimate["log(price)"]
    logs = BOTH * slope * (np.eye(4) - m[:, None]) / (PRICES[:, None] if kind.endswith("dx") else 1)
    levels = logs * m[:, :, None]
    each = logs if kind.startswith("ey") else levels
    assert_allclose(fit.elasticities("price", kind, average=False).estimate, each[BOTH])
    assert_allclose(matrix(fit.elasticities("price", kind)), each.sum(axis=0) / BOTH.sum(axis=0))
    want = np.average(levels, 0, SIZES) / (np.average(m, 0, SIZES)[:, None] if kind.startswith("ey") else 1)
    assert_allclose(matrix(fit.elasticities("price", kind, average="aggregate")), want)


@pytest.mark.parametrize("average", [False, "aggregate"])
def test_own_effects_are_the_diagonal(fit, average):
    whole = fit.elasticities("price", average=average).query("part == term").reset_index(drop=True)
    pd.testing.assert_frame_equal(fit.elasticities("price", average=average, own=True), whole, rtol=1e-9)


def test_the_nested_logit_s_closed_form(nested):
    m, slope = nested.fittedvalues.to_numpy(), shared(nested).estimate["log(price)"]
    lambdas, together = nested.dissimilarity.estimate.to_numpy().repeat(2), np.kron(np.eye(2), np.ones((2, 2)))
    within = m / np.maximum(m @ together, 1e-300)
    each = BOTH * slope * (np.eye(4) / lambdas - together * ((1 / lambdas - 1) * within)[:, None] - m[:, None])
    assert_allclose(nested.elasticities("price", average=False).estimate, each[BOTH])
    assert_allclose(matrix(nested.elasticities("price")), each.sum(axis=0) / BOTH.sum(axis=0))


@pytest.mark.parametrize("options", [{}, {"average": "aggregate", "at": GAPS, "by": "region", "difference": True}])
def test_the_matrix_has_the_errors_of_one_part_at_a_time(nested, options, monkeypatch):
    table = nested.elasticities("price", **options).query("term == 'c'").reset_index(drop=True)
    monkeypatch.setattr(Substitution, "__call__", lambda *_: pytest.fail("not the general path"))
    pd.testing.assert_frame_equal(table, nested.elasticities("price", direction="c", **options))


def test_differences_cancel_the_common_term(fit):
    table, row = fit.elasticity_differences("price", "d", direction="a"), shared(fit).loc["log(price)"]
    assert_allclose(table[["estimate", "std_error"]], [[row.estimate, row.std_error], [0, 0], [0, 0]], atol=1e-12)


def test_steps_move_one_part_s_value(fit):
    dearer = changed(GAPS, "b", price=GAPS.price * 1.1)
    table = fit.scenario("price", GAPS, np.log(1.1), "b", relative=True)
    assert_allclose(table["estimate"], fit.predict(dearer).where(OFFERED).mean())
    assert_allclose(table["price"], dearer.price[dearer.brand == "b"].mean())
    table = fit.variation_table("price", GAPS, np.log(1.1), "b", relative=True)
    before, after = (SIZES @ fit.predict(lines) / (SIZES @ OFFERED) for lines in (GAPS, dearer))
    assert_allclose(table[["initial", "new", "alpha[price]"]].T, [before, after, [10] * 4])
    assert_allclose(table["elasticity"], matrix(fit.elasticities("price", average="aggregate"))["b"])
    table = fit.scenario("price", GAPS, direction="b", common=True).query("part == 'a'")
    assert_allclose(table["price"].iloc[[0, -1]], GAPS.price[GAPS.brand == "b"].agg(["min", "max"]))
    want = fit.predict(changed(GAPS, "b", price=table["price"].iloc[0])).where(OFFERED).mean()
    assert_allclose(table["estimate"].iloc[0], want["a"])


def test_contrasts_of_numbers_and_text():
    lines = GAPS.assign(shelf=np.array(["top", "eye", "low", "eye", "eye"])[GAPS.index % 5], deal=GAPS.deal == 1)
    fit = fit_market("units ~ log(price) + deal + shelf + region", lines)
    kinds = {"price": "by part", "deal": "by part, discrete", "shelf": "by part, discrete", "region": "discrete"}
    assert fit.variables == kinds
    for name, base, level in (("deal", False, True), ("shelf", "eye", "top")):
        gap = fit.predict(changed(lines, "c", **{name: level})) - fit.predict(changed(lines, "c", **{name: base}))
        table = fit.contrasts(name).query("term == 'c' and level == @level")
        assert_allclose(table["estimate"], gap.where(BOTH[:, :, 2]).mean())
        assert_allclose(fit.contrasts(name, direction="c", levels=[base, level])[NUMBERS], table[NUMBERS])
    gap = fit.predict(lines.assign(region="south")) - fit.predict(lines.assign(region="north"))
    assert_allclose(fit.contrasts("region")["estimate"], gap.where(OFFERED).mean())
    usual = {"price": "mean", **dict.fromkeys(["deal", "shelf"], lambda cells: cells.mode()[0])}
    row = lines.groupby("brand", as_index=False).agg(usual).assign(market=0, region="north")
    assert_allclose(fit.scenario("price", "center", [0], "a")["estimate"], fit.predict(row).iloc[0])


def test_compare_a_market_without_a_brand(fit):
    fewer = GAPS[GAPS.brand != "a"]
    table = fit.compare(GAPS, fewer, by="region").query("region == 'south'")
    assert_allclose(table[["before", "after"]].T, [fit.predict(lines)[30:].mean() for lines in (GAPS, fewer)])
    assert (table["std_error"] > 0).all() and table["after"].iloc[0] == 0
    assert_allclose(*(fit.elasticities("price", at=at, by="market").estimate[:9] for at in (None, GAPS[:3])))


def test_an_outside_good_responds_and_does_not_move():
    fit = fit_market(data=LINES.assign(units=LINES.units / 2000), outside=True)
    m, slope = fit.fittedvalues.mean().to_numpy(), shared(fit).estimate["log(price)"]
    assert_allclose(matrix(fit.elasticities("price")), slope * (np.eye(5) - m)[:, :4])
    assert len(fit.elasticities("price", at="center")) == 20
    with pytest.raises(jc.DataError, match="'outside' has no 'price'"):
        fit.elasticities("price", direction="outside")


def test_a_column_moves_in_all_its_uses():
    table = pd.concat([wide(LINES, "units"), wide(LINES, "price").add_prefix("p")], axis=1)
    fit = jc.fit("a + b + c + d ~ log(price) + pa", table, by_part={"price": {"a": "pa", "c": "pc"}})
    got = matrix(fit.elasticities("price"))
    assert list(got) == ["a", "c"]
    for part in got:
        up, down = (np.log(fit.predict(table.eval(f"p{part} = p{part} * {np.exp(h)}"))) for h in (1e-5, -1e-5))
        assert_allclose(got[part], (up - down).mean() / 2e-5, rtol=1e-6)
    assert_allclose(fit.elasticities("pa")["estimate"], got["a"])


def test_absorbed_effects_and_pinned_parts_in_a_market():
    lines = LINES.assign(units=LINES.units.mask((LINES.brand == "a") & (LINES.store == 0), 0))
    with pytest.warns(UserWarning, match="'a'"):
        fit = fit_market("units ~ log(price) | store", lines)
    m, slope = fit.fittedvalues.to_numpy(), shared(fit).estimate["log(price)"]
    each = np.where(m[:, :, None] > 0, slope * (np.eye(4) - m[:, None]), np.nan)
    table = fit.elasticities("price")
    assert_allclose(matrix(table), np.nanmean(each, axis=0))
    assert_allclose(table.query("term == 'b'").std_error, fit.elasticities("price", direction="b").std_error)
    assert (fit.scenario("price", "center", [0], "a")["estimate"] > 0).all()
    assert fit.elasticities("price", by="store").query("store == 0")["part"].unique().tolist() == BRANDS[1:]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.scenario("price", GAPS), "direction='a'"),
        (lambda f: f.elasticities("price", direction=("a", "b")), "compare"),
        (lambda f: f.elasticities("price", direction="e"), "'e'"),
        (lambda f: f.elasticities("price", normalize=True), "composition"),
        (lambda f: f.elasticities("price", at=GAPS[:3], direction="d"), "No row of `at` offers 'd'"),
        (lambda f: f.elasticities("price", at=GAPS, by="brand"), "groups whole rows"),
        (lambda f: f.elasticities("price", by="region"), "at=data"),
        (lambda f: f.elasticities("deal"), "contrasts"),
        (lambda f: f.contrasts("income", direction="a"), "composition"),
        (lambda f: f.share_ratio_elasticities("price"), "elasticity_differences"),
        (lambda f: f.reallocate("price", 1, "a"), "scenario"),
        (lambda f: f.scenario("price", GAPS, [-5], "a"), "too far"),
    ],
)
def test_bad_arguments(fit, call, message):
    with pytest.raises(jc.DataError, match=message):
        call(fit)
