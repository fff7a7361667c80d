"""Comparisons, groups, aggregates and reallocations, against NumPy and finite differences in the coefficients."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import close, simulated
from scipy import stats

import jaxcoda as jc
from jaxcoda.effects import contrasts

RNG = np.random.default_rng(3)
ABC, PQR = list("abc"), list("pqr")
DATA = simulated(60).assign(**dict(zip(PQR, RNG.uniform(1, 5, (3, 60)), strict=True)), w=RNG.uniform(0.2, 3, 60))
DATA = DATA.assign(g=list("uvwv") * 15, side=["left"] * 25 + ["right"] * 35, flag=DATA.index % 3 // 2)
NUMBERS = ["estimate", "std_error"]


@pytest.fixture(scope="module")
def fit():
    return jc.fit("a + b + c ~ x + k + g", DATA, parts={"k": PQR}, weights="w", vcov="HC1")


def shares(b, rows):
    logs = np.log(rows[PQR].to_numpy())
    x = np.c_[np.ones(len(rows)), rows.x, logs - logs.mean(axis=1, keepdims=True), rows.g == "v", rows.g == "w"]
    return close(np.exp(x @ b))


def mean(b, rows):
    return close(rows.w) @ shares(b, rows)


def slope(b, rows, aggregate):
    m = shares(b, rows)
    weights = rows.w.to_numpy()[:, None] * (m if aggregate else 1)
    return np.sum(weights * (b[1] - (m @ b[1])[:, None]), axis=0) / weights.sum(axis=0)


def delta(fit, fn):
    """The estimates and errors of a function of the clr coefficients."""
    b = fit.params.to_numpy()
    jacobian = np.array([fn(b + e) - fn(b - e) for e in 1e-6 * np.eye(b.size).reshape(-1, *b.shape)]) / 2e-6
    return np.c_[fn(b), np.sqrt(np.diag(jacobian.T @ fit.cov_params().to_numpy() @ jacobian))]


def halves(rows):
    return rows[rows.side == "left"], rows[rows.side == "right"]


def test_compare_any_two_tables(fit):
    b, after = fit.params.to_numpy(), DATA.assign(x=DATA.x + 0.01, g="w")[10:]
    table = fit.compare(DATA, after)
    assert list(table) == ["part", "before", "after", *NUMBERS, "conf_low", "conf_high", "p_value"]
    assert_allclose(table[NUMBERS], delta(fit, lambda b: mean(b, after) - mean(b, DATA)), rtol=1e-6)
    assert_allclose(table[["before", "after"]].T, [mean(b, DATA), mean(b, after)])
    bounds = fit.compare(DATA, after, level=1 - table.p_value[0]).loc[0, ["conf_low", "conf_high"]]
    assert bounds.abs().min() < 1e-10
    assert (fit.compare(DATA, DATA[::-1]).p_value == 1).all()


def test_compare_drops_an_incomplete_row_from_both_tables(fit):
    after = DATA.assign(x=(DATA.x + 1).mask(DATA.index == 4))
    with pytest.warns(UserWarning, match="`after` has a missing value in 'x' in row 4"):
        table = fit.compare(DATA, after)
    pd.testing.assert_frame_equal(table, fit.compare(DATA.drop(4), after.drop(4)))


def test_compare_counts_a_withdrawn_part_as_zero(fit):
    offered = pd.DataFrame(True, DATA.index, ABC).assign(a=False)
    table = fit.compare(DATA, DATA, available=(True, offered))
    assert_allclose(table["after"], close(DATA.w) @ close(fit.fittedvalues * offered))
    assert_allclose(table["estimate"][0], -table["before"][0])


def test_differences_between_groups_have_joint_errors(fit):
    def gap(b):
        left, right = (mean(b, rows.assign(g="v")) - mean(b, rows.assign(g="u")) for rows in halves(DATA))
        return right - left

    options = {"by": "side", "difference": True}
    for table in (
        fit.contrasts("g", DATA, **options).query("level == 'v'"),
        fit.compare(DATA.assign(g="u"), DATA.assign(g="v"), **options),
    ):
        assert table.columns[0] == "side" and set(table.side) == {"right"}
        assert_allclose(table[NUMBERS], delta(fit, gap), rtol=1e-5)


@pytest.mark.parametrize("average", [True, "aggregate"])
def test_both_averages_of_an_elasticity(fit, average):
    (left, right), aggregate = halves(DATA), average == "aggregate"
    table = fit.elasticities("x", "eydx", average=average)
    assert_allclose(table[NUMBERS], delta(fit, lambda b: slope(b, DATA, aggregate)), rtol=1e-6)
    assert set(table["average"]) == {"aggregate" if aggregate else "rows"}
    assert_allclose(table.conf_low + table.conf_high, 2 * table.estimate)
    table = fit.elasticities("x", "eydx", DATA, average, by="side", difference=True)
    want = delta(fit, lambda b: slope(b, right, aggregate) - slope(b, left, aggregate))
    assert_allclose(table[NUMBERS], want, rtol=1e-5)
    table = fit.elasticities("x", "eydx", DATA, average, by=["side", "g"]).set_index(["side", "g"])
    assert_allclose(table.loc[("left", "w"), "estimate"], slope(fit.params.to_numpy(), left[left.g == "w"], aggregate))


def test_many_groups_of_unequal_sizes_are_each_averaged_as_if_alone(fit):
    rows = pd.concat([DATA] * 4, ignore_index=True)
    rows["team"] = np.minimum(rows.index // 2, 40)  # the last takes several blocks
    table = fit.elasticities("x", "eydx", rows, by="team", difference=True)
    first, *teams = (own for _, own in rows.groupby("team"))
    want = delta(fit, lambda b: np.concatenate([slope(b, own, False) - slope(b, first, False) for own in teams]))
    assert_allclose(table[NUMBERS], want, rtol=1e-5)


def test_a_variation_table_has_intervals_and_the_variable_s_own_change(fit):
    table, after = fit.variation_table("x", DATA, 0.3, total=500, level=0.9), DATA.assign(x=DATA.x + 0.3)
    for name, fn in {
        "percent": lambda b: 100 * (mean(b, after) / mean(b, DATA) - 1),
        "points": lambda b: 100 * (mean(b, after) - mean(b, DATA)),
        "units": lambda b: 500 * (mean(b, after) - mean(b, DATA)),
    }.items():
        value, error = delta(fit, fn).T
        assert_allclose([table[name], (table[f"{name}_low"] + table[f"{name}_high"]) / 2], [value, value])
        # Any quantile of Student's t that 60 rows allow lies in this range.
        quantile = (table[f"{name}_high"] - value) / error
        assert quantile.between(stats.t.ppf(0.95, 60), stats.t.ppf(0.95, 50)).all()
    assert_allclose(table["elasticity"], fit.elasticities("x", "eydx", average="aggregate")["estimate"])
    row = DATA.loc[[0]]
    alphas = fit.variation_table("k", row, 0.1, "q")[["alpha[p]", "alpha[q]", "alpha[r]"]].iloc[0]
    assert_allclose(alphas, 100 * (close(row[PQR] * np.exp([0, 0.1, 0])) / close(row[PQR]) - 1)[0])


def test_one_part_against_the_rest(fit):
    def moved(amount):
        rest = DATA[["p", "r"]]
        return DATA.assign(q=DATA.q + amount, **(rest - amount * close(rest)))

    table = fit.reallocate("k", [-0.5, 0.8], target="q").set_index("amount")
    for amount in (-0.5, 0.8):
        want = delta(fit, lambda b, amount=amount: mean(b, moved(amount)) - mean(b, DATA))
        assert_allclose(table.loc[amount, NUMBERS], want, rtol=1e-6)
    assert_allclose(fit.reallocate("k", 0.5, source="q")[NUMBERS], table.loc[-0.5, NUMBERS])


def test_the_center(fit):
    amounts = close(stats.gmean(DATA[PQR], weights=DATA[["w"]])) * (close(DATA.w) @ DATA[PQR].sum(axis=1))
    row = dict(zip(PQR, amounts, strict=True)) | {"x": close(DATA.w) @ DATA.x, "g": "v"}
    pd.testing.assert_frame_equal(*(fit.reallocate("k", [1.5], "p", "q", at) for at in ("center", row)))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("a ~ C(g, contr.sum) * x + side:k + g:flag", {}),
        ("a + b + c ~ g + x", {"nests": jc.Nests({"one": ["a", "b"], "two": ["c"]}, "z + g")}),
    ],
)
def test_contrasts_by_factors_are_those_of_whole_designs(formula, options, monkeypatch):
    fit = jc.fit(formula, DATA, parts={"k": PQR}, **options)
    with monkeypatch.context() as patch:
        patch.setattr(contrasts, "design_rows", lambda *_: pytest.fail("a design for each level"))
        table = fit.contrasts("g")
    monkeypatch.setattr(contrasts, "_separable", lambda *_: False)
    pd.testing.assert_frame_equal(table, fit.contrasts("g"))


def test_a_pinned_part_counts_as_zero_and_has_no_elasticity(monkeypatch):
    offered = pd.DataFrame(True, DATA.index, ABC).assign(a=DATA.g != "w")
    data = DATA.assign(a=DATA.a * offered.a)
    with pytest.warns(UserWarning, match="'a'"):
        pinned = jc.fit("a + b + c ~ x + k + g", data, parts={"k": PQR})
    shares, slopes = pinned.fittedvalues, pinned.params.loc["x"]
    want = (slopes.to_numpy() - (shares @ slopes).to_numpy()[:, None]) * offered.where(offered).astype(float)
    table = pinned.elasticities("x", "eydx")
    assert_allclose(table["estimate"], want.mean())
    assert np.isfinite(table["std_error"]).all() and np.isfinite(pinned.share_ratio_elasticities("k").std_error).all()
    table = pinned.variation_table("k", DATA, direction="p")
    assert_allclose(table["initial"], shares.mean())
    assert_allclose([table["points"].sum(), table["new_linear"].sum()], [0, 1], atol=1e-12)
    assert np.isfinite(table["percent_low"]).all()
    table = pinned.contrasts("g")
    want = pinned.predict(DATA.assign(g="w")).mean() - pinned.predict(DATA.assign(g="u")).mean()
    assert_allclose(table.query("level == 'w'").estimate, want)
    monkeypatch.setattr(contrasts, "_separable", lambda *_: False)
    pd.testing.assert_frame_equal(table, pinned.contrasts("g"))


def test_absorbed_effects_give_the_effects_of_dummies():
    data = DATA.assign(unit=DATA.index // 10)
    formulas = ("a + b + c ~ x + k + g | unit", "a + b + c ~ x + k + g + C(unit)")
    absorbed, dummies = (jc.fit(formula, data, parts={"k": PQR}, cluster=False) for formula in formulas)
    for call in (
        lambda f: f.elasticities("x", by="unit"),
        lambda f: f.elasticities("k", average="aggregate"),
        lambda f: f.share_ratio_elasticities("k"),
        lambda f: f.contrasts("g"),
        lambda f: f.contrasts("x", levels=[0, 1], at=data[:3], average=False),
        lambda f: f.scenario("x", data, [0.5]),
        lambda f: f.reallocate("k", 0.5, "p"),
        lambda f: f.compare(data, data.assign(unit=2)),
    ):
        got, want = call(absorbed), call(dummies)
        assert_allclose(got["estimate"], want["estimate"], atol=1e-6)
        assert_allclose(got["std_error"], want["std_error"], rtol=1e-5)
    effects = absorbed.absorbed["unit"]
    typical = ((effects - effects.mean()) ** 2).sum(axis=1).idxmin()
    row = data[:1].assign(unit=typical, x=data.x.mean(), g="v", **(data[PQR].apply(stats.gmean)))
    assert_allclose(*(absorbed.scenario("x", at, [0])["estimate"] for at in ("center", row)))
    with pytest.raises(jc.DataError, match="'unit' is absorbed"):
        absorbed.contrasts("unit")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.elasticities("x", by="side"), "at=data"),
        (lambda f: f.elasticities("x", difference=True), "`by`"),
        (lambda f: f.elasticities("x", by="g", average=False), "Leave out"),
        (lambda f: f.elasticities("x", at=DATA[:9], by="side", difference=True), "only one"),
        (lambda f: f.elasticities("x", at=DATA.assign(side=DATA.side.mask(DATA.index == 3)), by="side"), "in row 3"),
        (lambda f: f.elasticities("x", at="mean"), "center"),
        (lambda f: f.contrasts("g", average="aggregate"), "for elasticities"),
        (lambda f: f.compare(DATA, DATA.assign(g="u"), by="g"), "g = v, w"),
        (lambda f: f.scenario("k", DATA, direction="p", common=True), "is a composition"),
        (lambda f: f.reallocate("k", 1), "Name a part"),
        (lambda f: f.reallocate("k", [], "p"), "at least one"),
        (lambda f: f.reallocate("k", [1, 5], target="p"), "the other parts in rows"),
    ],
)
def test_bad_arguments(fit, call, message):
    with pytest.raises(jc.DataError, match=message):
        call(fit)
