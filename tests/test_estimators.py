import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from samples import LAKE, METHODS, SEDIMENT, SMOOTH, close, simulated
from scipy import optimize, special, stats

import jaxcoda as jc
from jaxcoda import simplex

R = json.loads((Path(__file__).parent / "reference" / "r.json").read_text())
LOSSES = {
    "kl": special.rel_entr,
    "js": lambda y, m: special.rel_entr(y, (y + m) / 2) + special.rel_entr(m, (y + m) / 2),
    "hellinger": lambda y, m: (np.sqrt(y) - np.sqrt(m)) ** 2,
    "chi2": lambda y, m: (y - m) ** 2 / m,
    "tv": lambda y, m: np.abs(y - m),
    "logratio": lambda y, m: (np.log(y / m) - np.log(y / m).mean(axis=1, keepdims=True)) ** 2,
}


def shares(vector, x):
    return special.softmax(np.c_[np.ones(len(x)), x] @ np.c_[vector[:4].reshape(2, 2), np.zeros(2)], axis=1)


@pytest.mark.parametrize("method", LOSSES)
def test_no_search_finds_a_lower_objective(lake, method):
    fit, y, x = jc.fit(LAKE, lake, method=method), close(lake[SEDIMENT]), np.log(lake.depth)

    def objective(vector):
        return LOSSES[method](y, shares(vector, x)).sum()

    reached = fit.params.sub(fit.params.clay, axis=0).to_numpy()[:, :2].ravel()
    assert_allclose(fit.objective, objective(reached), rtol=1e-11)
    for start in (reached, np.zeros(4)):
        search = optimize.minimize(objective, start, method="Nelder-Mead", options={"fatol": 1e-13, "xatol": 1e-9})
        assert fit.objective <= search.fun * (1 + (1e-7 if method == "tv" else 1e-11))


@pytest.mark.parametrize(("precision", "key"), [("1", "constant"), ("log(depth)", "varying")])
def test_dirichlet_matches_dirichletreg(lake, precision, key):
    fit = jc.fit(LAKE, lake, method=jc.Dirichlet(precision=precision), vcov="classical")
    table = pd.concat([fit.tidy("alr", "sand").iloc[[0, 2, 1, 3]], fit.tidy_precision()])
    assert_allclose([fit.llf, fit.aic], [R[key]["llf"], R[key]["aic"]], rtol=1e-8)
    assert_allclose(table.estimate, R[key]["coef"], rtol=1e-4)
    assert_allclose(table.std_error, R[key]["se"], rtol=1e-4)


def test_zadr_is_the_dirichlet_of_each_pattern():
    data = simulated()
    data.loc[:7, "a"], data.loc[6:9, "c"] = 0, 0
    fit, y = jc.fit("a + b + c ~ x", data, method="zadr"), close(data[list("abc")])
    patterns = pd.DataFrame(y > 0).value_counts().to_numpy()

    def objective(vector):
        alpha = close(shares(vector, data.x) * (y > 0)) * np.exp(vector[4])
        rows = [stats.dirichlet.logpdf(a[a > 0], b[a > 0]) for a, b in zip(y, alpha, strict=True) if (a > 0).sum() > 1]
        return -np.sum(rows) - patterns @ np.log(patterns / 50)

    reached = np.r_[fit.params.sub(fit.params.c, axis=0).to_numpy()[:, :2].ravel(), np.log(fit.precision)]
    assert_allclose(-fit.llf, objective(reached), rtol=1e-11)
    assert np.abs(optimize.approx_fprime(reached, objective, 1e-7)).max() < 1e-4
    assert_allclose(fit.aic, -2 * fit.llf + 2 * (5 + len(patterns) - 1))


def test_logratio_likelihood_is_the_logistic_normal_density(lake):
    fit, y = jc.fit(LAKE, lake, method="logratio"), close(lake[SEDIMENT])
    gaps = np.log(y / fit.fittedvalues.to_numpy())
    gaps = gaps[:, 1:] - gaps[:, :1]
    assert_allclose(fit.llf, stats.multivariate_normal.logpdf(gaps, cov=gaps.T @ gaps / 39).sum() - np.log(y).sum())
    assert_allclose(fit.bic, -2 * fit.llf + 7 * np.log(39))
    assert jc.fit(LAKE, lake).llf is None


def test_one_hot_rows_give_the_multinomial_logit():
    data = simulated(noise=2)
    choice = data[list("abc")].to_numpy().argmax(axis=1)
    fit = jc.fit("a + b + c ~ x", data.assign(a=choice == 0, b=choice == 1, c=choice == 2), vcov="HC0")
    want = sm.MNLogit(choice, sm.add_constant(data.x.to_numpy())).fit(disp=0, cov_type="HC0")
    assert_allclose(
        fit.tidy("alr", "a")[["estimate", "std_error"]].T, [want.params.ravel(), want.bse.ravel()], rtol=1e-7
    )


def test_a_rate_is_a_two_part_composition():
    data = simulated()
    want = sm.GLM(data.a, sm.add_constant(data.x), sm.families.Binomial()).fit()
    assert_allclose(jc.fit("a + I(1 - a) ~ x", data).tidy("alr").estimate, want.params, rtol=1e-7)


@pytest.mark.parametrize("method", ["kl", "tv", "dirichlet"])
def test_unavailable_parts_are_renormalized_away(method):
    data = simulated()
    data.loc[:14, "c"] = 0
    fit, y = jc.fit("a + b + c ~ x", data, method=method, available="nonzero"), close(data[list("abc")])
    m = close(special.softmax(np.c_[np.ones(50), data.x] @ fit.params.to_numpy(), axis=1) * (y > 0))
    assert_allclose(fit.fittedvalues, m, rtol=1e-10, atol=0)
    if method == "dirichlet":
        assert_allclose(fit.params, jc.fit("a + b + c ~ x", data, method="zadr").params, atol=1e-8)
    else:
        assert_allclose(fit.objective, LOSSES[method](y, m).sum(), rtol=1e-10)
    with pytest.raises(jc.DataError, match="new rows need it too"):
        fit.predict(data)
    assert_allclose(fit.predict(data[::-1], available=data[list("abc")] > 0), m[::-1])


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 999), order=st.permutations("abc"), unit=st.sampled_from([1e-9, 1.0, 1e12]))
def test_scale_and_order_do_not_matter(method, seed, order, unit):
    data, rng = simulated(seed=seed), np.random.default_rng(seed)
    other = data.assign(
        **data[list("abc")].mul(unit * rng.lognormal(size=50), axis=0), x=unit * (data.x + 1000), w=unit
    )
    first, second = (
        jc.fit("a + b + c ~ x", data, method=method),
        jc.fit(f"{' + '.join(order)} ~ x", other, method=method, weights="w"),
    )
    assert_allclose(second.fittedvalues[list("abc")], first.fittedvalues, atol=1e-6 if method == "tv" else 1e-9)
    assert_allclose(second.objective, first.objective, rtol=1e-8)


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 999))
def test_the_basis_of_a_covariate_does_not_matter(method, seed):
    data = simulated(seed=seed)
    data = data.assign(p=np.exp(data.x), q=np.exp(data.z), r=1.0)
    rotation = stats.ortho_group.rvs(2, random_state=seed)
    coordinates = data.join(jc.ilr(data[list("pqr")], simplex.pivot_basis(3) @ rotation))
    first = jc.fit("a + b + c ~ u", data, parts={"u": list("pqr")}, method=method)
    second = jc.fit("a + b + c ~ ilr1 + ilr2", coordinates, method=method)
    assert_allclose(first.fittedvalues, second.fittedvalues, atol=1e-6 if method == "tv" else 1e-9)
    assert_allclose(first.params.iloc[1:].sum(), 0, atol=1e-12)


@pytest.mark.parametrize("method", [*SMOOTH, "logratio"])
def test_a_trace_part_is_solved_as_exactly_as_a_large_one(method):
    x = np.linspace(-2, 2, 50)
    truth = np.array([[0, 1, -32], [0.3, -0.5, 1.5]])
    data = pd.DataFrame(np.exp(np.c_[np.ones(50), x] @ truth), columns=list("abc")).assign(x=x)
    assert_allclose(
        jc.fit("a + b + c ~ x", data, method=method).params, truth - truth.mean(1, keepdims=True), atol=1e-7
    )


def test_an_f_divergence_with_zeros_survives_pickling():
    data = simulated()
    data.loc[:5, "a"] = 0
    fit = pickle.loads(pickle.dumps(jc.fit("a + b + c ~ x", data, method=jc.FDivergence(lambda t: t * jnp.log(t)))))
    assert_allclose(fit.bse, jc.fit("a + b + c ~ x", data).bse, rtol=1e-8)
    for f, named in [(lambda t: t**2, r"f\(1\) = 0"), (lambda t: -jnp.log(t), "infinite"), (np.log, "jax.numpy")]:
        with pytest.raises(jc.DataError, match=named):
            jc.fit("a + b + c ~ x", data, method=jc.FDivergence(f))


def test_a_users_optimizer_must_reach_the_optimum(lake):
    adam = optax.adam(0.05)
    assert_allclose(jc.fit(LAKE, lake, optimizer=adam).params, jc.fit(LAKE, lake).params, atol=1e-9)
    with pytest.raises(jc.ConvergenceError, match="max_steps") as caught:
        jc.fit(LAKE, lake, optimizer=adam, max_steps=3)
    assert not caught.value.fit.converged and "NOT converged" in str(caught.value.fit.summary())


def test_shares_and_total_are_separate_regressions(lake):
    data = lake.assign(**lake[SEDIMENT].mul(np.sqrt(lake.depth) + lake["sample"] % 3, axis=0))
    fit, plain = (jc.fit(LAKE, data, method=jc.LogRatio(total=total), vcov="classical") for total in (True, False))
    want = sm.OLS(np.log(data[SEDIMENT].sum(axis=1)), sm.add_constant(np.log(data.depth))).fit()
    assert_allclose(fit.tidy().query("part == 'log_total'")[["estimate", "std_error"]].T, [want.params, want.bse])
    assert_allclose([fit.bse, fit.params], [plain.bse, plain.params])
    assert_allclose(fit.objective, plain.objective)
    assert_allclose(fit.predict_amounts(data), plain.fittedvalues.mul(np.exp(want.fittedvalues), axis=0))
    robust = jc.fit(LAKE, data, method=jc.LogRatio(total=True), vcov="HC3")
    assert_allclose(robust.tidy().std_error[-2:], want.HC3_se)


@pytest.mark.parametrize("rare", [False, True])
def test_a_tall_fit_reaches_the_optimum_even_if_its_sample_misses_a_level(rare):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30_000, 9))
    x[:, 0] = np.isin(np.arange(30_000), [1, 2, 3]) if rare else x[:, 0]
    y = close(np.exp(0.3 * x @ rng.normal(size=(9, 5)) + rng.normal(size=(30_000, 5))))
    design = np.c_[np.ones(30_000), x]
    gaps = design.T @ (y - special.softmax(design @ jc.fit_batch(y, x).params, axis=1))
    assert_allclose(gaps / np.abs(design).sum(axis=0)[:, None], 0, atol=1e-7 if rare else 1e-9)
