"""Data that mislead a solver or a default error, each with the right answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import SEDIMENT, close, simulated
from scipy import optimize

import jaxcoda as jc
from jaxcoda import losses

ABC = "a + b + c ~ x"


@pytest.mark.filterwarnings("ignore:These coefficients rest on few")
@pytest.mark.parametrize("method", ["js", "hellinger", "tv"])
@pytest.mark.parametrize("codes", [[999], [999, 99999], [999] * 3])
def test_a_bounded_loss_is_not_trapped_by_miscoded_covariates(x64, lake, method, codes):
    formula, spoiled = "sand + silt + clay ~ depth", lake.copy()
    spoiled.loc[: len(codes) - 1, "depth"] = codes
    clean = jc.fit(formula, lake[len(codes) :], method=method)
    log_shares = np.log(clean.predict(spoiled).to_numpy() + 1e-300)
    assert (
        jc.fit(formula, spoiled, method=method).objective
        <= (1 + 1e-7) * getattr(losses, method)(close(lake[SEDIMENT]), log_shares).sum()
    )


def test_a_weakly_identified_lambda_is_solved_in_few_steps_in_any_order():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = np.exp(np.outer(x, [0.1, 0, 0.5]) + np.outer(x**2, [0.2, 0.2, 0]) + 0.1 * rng.normal(size=(300, 3)))
    data = pd.DataFrame(y, columns=list("abc")).assign(x=x)
    fit, turned = (
        jc.fit(ABC, data, nests=nests) for nests in ({"p": ["a", "b"], "q": "c"}, {"q": "c", "p": ["b", "a"]})
    )
    assert fit.steps < 30 and fit.dissimilarity.estimate["p"] > 100
    assert_allclose(turned.fittedvalues, fit.fittedvalues, atol=1e-8)

    def objective(v):
        within = v[0] + v[1] * x
        nest = v[2] + v[3] * x + v[4] * np.logaddexp(within, 0)
        logs = -np.logaddexp(0, np.outer(within, [-1, 1, 0])) * [1, 1, 0] - np.logaddexp(0, np.outer(nest, [-1, -1, 1]))
        return np.sum(close(y) * (np.log(close(y)) - logs))

    assert_allclose(fit.objective, objective(fit.tidy().estimate.to_numpy()))
    assert fit.objective <= optimize.minimize(objective, [0, 0.1, 0, 0, 1]).fun * (1 + 1e-9)
    assert fit.term_tests().p_value["x"] < 0.001


@pytest.mark.parametrize("dtype", [int, bool])
def test_a_rare_dummy_is_treated_as_a_rare_level(dtype):
    data = simulated().assign(d=(np.arange(50) < 2).astype(dtype))
    with pytest.warns(UserWarning, match=r"rest on few rows: .*d.* \(about 2\)"):
        fits = [jc.fit(f"a + b + c ~ {term}", data) for term in ("d", "C(d)")]
    assert_allclose(fits[0].conf_int(), fits[1].conf_int())


def test_a_fit_does_not_follow_its_inputs():
    values = simulated().to_numpy(copy=True)
    values[:5, 2] = 0
    data = pd.DataFrame(values, columns=list("abcxz"), copy=False)
    offered = data[list("abc")] > 0
    fit = jc.fit(ABC, data, available=offered)
    before = fit.predict()
    values[:, 3], offered.iloc[:] = 0, True
    assert_allclose(fit.predict(), before)


def test_the_total_counts_in_every_test():
    data = simulated()
    amounts = data.assign(**data[list("abc")].mul(np.exp(data.z + 0.1 * np.sin(data.index)), axis=0))
    for vcov in ("classical", "HC3"):
        fit = jc.fit(f"{ABC} + z", amounts, method=jc.LogRatio(total=True), vcov=vcov)
        assert fit.term_tests().df["z"] == 3 and fit.term_tests().p_value["z"] < 0.001
        assert_allclose(fit.wald_test("z[log_total] = 0").statistic, fit.tidy().statistic.iloc[-1] ** 2)
    with pytest.raises(jc.DataError, match="same total"):
        jc.fit(ABC, data, method=jc.LogRatio(total=True))


def test_tv_refuses_separation_and_disconnected_offers():
    data = simulated()
    left = data.x <= 0
    with pytest.raises(jc.DataError, match="no finite optimum"):
        jc.fit(ABC, data.assign(a=data.a * left, b=data.b * ~left, c=data.c * ~left), method="tv")
    odd = data.index % 2 == 1
    split = data.assign(a=data.a * odd, b=data.b * odd, c=data.c * ~odd, d=data.a * ~odd)
    with pytest.raises(jc.DataError, match="nothing tells their ratios"):
        jc.fit("a + b + c + d ~ x", split, method="tv", available="nonzero")


def test_groups_take_a_dot_and_an_array_of_offers():
    data = simulated().drop(columns="z").assign(g=["p", "q"] * 25)
    data.loc[:5, "c"] = 0
    fits = jc.fit_groups("a + b + c ~ .", data, "g", available=data[list("abc")].to_numpy() > 0)
    assert_allclose(fits["q"].params, jc.fit(ABC, data[data.g == "q"], available="nonzero").params, atol=1e-9)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda d: jc.compare_methods(ABC, d, ["kl"], vcov="HC3"), "option of compare_methods 'vcov'"),
        (lambda d: jc.compare_methods(ABC, d, None), "at least one method"),
        (lambda d: jc.fit(ABC, d, parts={"k": 3}), "maps each composition"),
        (lambda d: jc.fit(ABC, d, available=False), "boolean frame"),
        (lambda d: jc.fit("I(x > 0) + I(x <= 0) ~ z", d, method="zadr"), "single non-zero part"),
    ],
)
def test_misuse_is_named(call, named):
    with pytest.raises(jc.DataError, match=named):
        call(simulated())


def test_total_variation_is_refused_past_its_limit():
    rng = np.random.default_rng(0)
    y, x = rng.gamma(3, size=(64, 60)), rng.normal(size=(64, 45))
    data = pd.DataFrame(y).add_prefix("y").join(pd.DataFrame(x).add_prefix("x"))
    with pytest.raises(jc.DataError, match="at most 2,500"):
        jc.fit("y ~ .", data, parts={"y": "y*"}, method="tv")
    with pytest.raises(jc.DataError, match="at most 2,500"):
        jc.fit_batch(y[None], x[None], method="tv")
