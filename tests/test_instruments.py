"""Two-stage least squares against its matrix formulas, and intervals against the tests that they invert."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcoda as jc


def simulated(strength=0.5, n=120, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 6)), columns=["w", "z1", "z2", "z3", "shock", "e"])
    data["x"] = strength * (data.z1 + data.z2 - data.z3) + data.w + data.shock
    data["x2"] = strength * (data.z1 - data.z2) + data.e
    return data.assign(y=data.x - data.w + data.shock + rng.normal(size=n), g=np.arange(n) % 12, k=1 + np.arange(n) % 3)


def two_stages(y, x, z, weights=None, units=None):
    """The coefficients, each unit's influence on them, and the residuals."""
    w = np.ones(len(y)) if weights is None else np.asarray(weights)
    fitted = z @ np.linalg.lstsq(z * np.sqrt(w)[:, None], x * np.sqrt(w)[:, None])[0]
    influence = np.linalg.solve(fitted.T * w @ x, fitted.T * w)
    residuals = y - x @ (coef := influence @ y)
    scores = pd.DataFrame((influence * residuals).T)
    return coef, (scores if units is None else scores.groupby(np.asarray(units)).sum()).to_numpy(), residuals


def columns(data, *names):
    return np.c_[np.ones(len(data)), data[list(names)]]


@pytest.mark.parametrize("effects", ["+ C(g)", "| g"])
def test_weights_effects_and_clusters_give_the_matrix_formulas(effects):
    data = simulated()
    fit = jc.fit(f"y ~ w + [x + x2 ~ z1 + z2 + z3] {effects}", data, weights="k", cluster="g", vcov="HC0")
    dummies = pd.get_dummies(data.g).to_numpy(float)
    x, z = (np.c_[data[names], dummies] for names in (["w", "x", "x2"], ["w", "z1", "z2", "z3"]))
    coef, scores, residuals = two_stages(data.y.to_numpy(), x, z, data.k, data.g)
    table = fit.tidy().set_index("term").loc[["w", "x", "x2"]]
    assert_allclose(table[["estimate", "std_error"]].T, [coef[:3], np.linalg.norm(scores, axis=0)[:3]], rtol=1e-8)
    assert_allclose(fit.residuals(), residuals, atol=1e-9)
    assert_allclose(fit.objective, residuals**2 @ data.k / data.k.mean())
    assert fit.llf is None


def test_the_first_stage_and_hansens_test_are_the_textbooks():
    data = simulated()
    x, z, y = columns(data, "w", "x"), columns(data, "w", "z1", "z2", "z3"), data.y.to_numpy()
    residuals = two_stages(y, x, z)[2]
    weight = np.linalg.inv(z.T * residuals**2 @ z)
    moments = z.T @ (y - x @ np.linalg.solve(x.T @ z @ weight @ z.T @ x, x.T @ z @ weight @ z.T @ y))
    test = jc.fit("y ~ w + [x ~ z1 + z2 + z3]", data).overidentification_test()
    assert_allclose([test.statistic, test.df], [moments @ weight @ moments, 2])

    classical = jc.fit("y ~ w + [x ~ z1 + z2 + z3]", data, vcov="classical")
    whole, without = (np.linalg.lstsq(a, data.x)[1][0] for a in (z, z[:, :2]))
    assert_allclose(classical.first_stage.statistic["x"], (without - whole) / 3 / (whole / (len(y) - 5)))
    explained = 1 - np.linalg.lstsq(z, residuals)[1][0] / (residuals @ residuals)
    assert_allclose(classical.overidentification_test().statistic, len(y) * explained)
    for vcov in ("HC1", jc.NeweyWest(3)):
        first = jc.fit("x ~ w + z1", data, vcov=vcov).tidy().statistic.iloc[-1]
        assert_allclose(jc.fit("y ~ w + [x ~ z1]", data, vcov=vcov).first_stage.statistic, first**2)


def test_with_one_instrument_the_interval_is_anderson_and_rubins():
    data = simulated(0.35)
    fit = jc.fit("y ~ w + [x ~ z1]", data)
    row, z = fit.tidy().iloc[-1], columns(data, "w", "z1")

    def statistic(slope):
        coef, scores, _ = two_stages((data.y - slope * data.x).to_numpy(), z, z)
        return coef[-1] / np.linalg.norm(scores[:, -1])

    plain = np.linalg.norm(two_stages(data.y.to_numpy(), columns(data, "w", "x"), z)[1][:, -1])
    critical = stats.t.ppf(0.975, row.df) * row.std_error / plain
    assert_allclose(np.abs([statistic(row.conf_low), statistic(row.conf_high)]), critical)
    assert_allclose(fit.conf_int(1 - row.p_value).conf_low.iloc[-1], 0, atol=1e-8)
    assert_allclose(fit.joint_test("x").p_value, row.p_value)
    slope = fit.elasticities("x", "dydx")
    assert_allclose(slope[["conf_low", "conf_high"]].iloc[0], [row.conf_low, row.conf_high])


def test_irrelevant_instruments_give_no_interval(tmp_path):
    data = simulated(0.0)
    fit = jc.fit("y ~ w + [x ~ z1 + z2 + z3]", data)
    fit.save(tmp_path / "fit", data=False)
    for own in (fit, jc.load(tmp_path / "fit")):
        assert own.conf_int().iloc[-1].tolist() == [-np.inf, np.inf]
        assert own.tidy().p_value.iloc[-1] > 0.05 and "(weak)" in str(own.summary())
    with pytest.warns(UserWarning, match="no default errors"):
        assert jc.fit("y ~ [x + x2 ~ z1 + z2]", data).tidy().std_error.isna().all()


def test_a_composition_is_instrumented_in_each_log_ratio(tmp_path):
    data = simulated().assign(a=lambda d: np.exp(d.y), b=lambda d: np.exp(d.x2), c=1.0)
    data.loc[3, "z2"] = np.nan
    with pytest.warns(UserWarning, match="Dropped 1 of 120"):
        fit = jc.fit("a + b + c ~ w + [x ~ z1 + z2]", data)
    scalar = jc.fit("y ~ w + [x ~ z1 + z2]", data.dropna()).tidy()
    fit.save(tmp_path / "fit")
    for own in (fit, jc.load(tmp_path / "fit")):
        table = own.tidy("alr").query("part == 'a'")
        assert_allclose(table[["estimate", "std_error"]], scalar[["estimate", "std_error"]], rtol=0.01)
        assert_allclose(table.conf_high - table.conf_low, scalar.conf_high - scalar.conf_low, rtol=0.02)
        assert own.method.name == "logratio" and own.overidentification_test().df == 2


def test_a_saved_fit_keeps_the_zero_rule_of_its_instruments(tmp_path):
    data = simulated().assign(a=lambda d: np.exp(d.z1) * (d.index > 2), b=lambda d: np.exp(d.z2), c=1.0)
    fit = jc.fit("y ~ [x ~ abc]", data, parts={"abc": list("abc")}, zeros={"abc": jc.ZeroReplacement(value=0.01)})
    fit.save(tmp_path / "fit")
    assert_allclose(jc.load(tmp_path / "fit").bse, fit.bse)
    assert_allclose(fit.zero_sensitivity([0.01]).estimate, fit.tidy().estimate)


def test_a_dot_leaves_out_what_the_brackets_read():
    data = simulated()[["y", "w", "x", "z1"]]
    expected = two_stages(data.y.to_numpy(), columns(data, "w", "x"), columns(data, "w", "z1"))[0]
    assert jc.fit("y ~ . + [x ~ I(2 * z1)]", data).params.to_numpy().ravel() == pytest.approx(expected)


def test_an_endogenous_term_may_read_the_response():
    data = simulated().eval("gap = x - y")
    assert_allclose(jc.fit("y ~ w + [I(x - y) ~ z1]", data).params, jc.fit("y ~ w + [gap ~ z1]", data).params)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ [x + x2 ~ z1]", {}, "too few instruments: 1 for the 2"),
        ("y ~ w + [x ~ z1 + log(y + 99)]", {}, "'y' is in the response, and also"),
        ("y ~ w + [x ~ w]", {}, "too few instruments: 0"),
        ("y ~ [x ~ z1] + x:w", {}, "x is endogenous, but is also read"),
        ("y ~ C(k):w + [x ~ z1 + w]", {}, "overlaps the exogenous terms"),
        ("y ~ 0 + [x ~ C(g)] + C(k)", {}, "overlaps the exogenous terms"),
        ("y ~ [g ~ z1] | g", {}, "do not move g"),
        ("y ~ [x ~ z1]", {"penalty": jc.Ridge(1.0)}, "takes no `penalty`"),
        ("y ~ [x ~ z1]", {"vcov": "bootstrap"}, "takes no instruments"),
        ("k + g ~ [x ~ z1]", {"method": "kl"}, "need least squares"),
    ],
)
def test_what_cannot_be_instrumented_is_refused(formula, options, message):
    with pytest.raises(jc.DataError, match=message):
        jc.fit(formula, simulated(), **options)
