import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxcoda as jc
from jaxcoda.models import NestedLogitShares

NESTS = {"first": ["a", "b"], "second": ["c", "d"], "alone": ["e"]}
FORMULA, LAMBDAS = "a + b + c + d + e ~ x + z", [0.4, 0.7]
TRUTH = np.r_[0.3, -0.2, 1.5, 0.2, -0.3, 1.4, 0.2, 0.1, 0.1, -0.2, -0.2, 0.3, LAMBDAS]


def mean(vector, x):
    """The nested logit, written out for these nests."""
    within, between, slopes = x @ vector[:6].reshape(3, 2), x @ vector[6:12].reshape(3, 2), vector[12:]
    nests = special.softmax(np.c_[between + slopes * np.logaddexp(within, 0), np.zeros(len(x))], axis=1)
    inside = special.expit(within)
    return (
        nests[:, [0, 0, 1, 1, 2]]
        * np.c_[inside[:, 0], 1 - inside[:, 0], inside[:, 1], 1 - inside[:, 1], np.ones(len(x))]
    )


def sample(seed=0, truth=TRUTH, dirichlet=False):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(300), rng.normal(size=(300, 2))]
    y = rng.gamma(2000 * mean(truth, x)) if dirichlet else mean(truth, x) * rng.lognormal(0, 0.05, (300, 5))
    return pd.DataFrame(y, columns=list("abcde")).assign(x=x[:, 1], z=x[:, 2])


DATA = sample()
X, Y = np.c_[np.ones(300), DATA.x, DATA.z], jc.closure(DATA[list("abcde")]).to_numpy()


@pytest.fixture(scope="module")
def kl():
    return jc.fit(FORMULA, DATA, nests=NESTS)


def test_model_is_its_formula_and_renormalizes(x64):
    model = NestedLogitShares(TRUTH[:6].reshape(3, 2), TRUTH[6:12].reshape(3, 2), TRUTH[12:], ((0, 1), (2, 3), (4,)))
    assert_allclose(np.exp(jax.jit(jax.vmap(model))(X)), mean(TRUTH, X))
    offered = np.array([True, True, False, False, True])
    shares = mean(TRUTH, X)[0] * offered
    assert_allclose(np.exp(model(X[0], offered)), shares / shares.sum())
    assert np.isfinite(jax.jit(jax.grad(lambda m: m(X[0], offered)[0]))(model).within).all()


@pytest.mark.parametrize(
    ("method", "sequential"),
    [(m, False) for m in ("kl", "js", "hellinger", "chi2", "dirichlet", "logratio")] + [("logratio", True)],
)
def test_each_estimator_recovers_the_lambdas(method, sequential):
    data = sample(dirichlet=method == "dirichlet")
    table = jc.fit(FORMULA, data, method=method, nests=jc.Nests(NESTS, sequential=sequential)).dissimilarity
    assert list(table.index) == ["first", "second"] and (table.std_error < 0.03).all()
    assert (abs(table.estimate - LAMBDAS) < 3 * table.std_error).all()


def test_joint_fit_minimizes_the_log_determinant_and_tests_by_likelihood_ratio():
    def log_det(vector):
        gaps = np.log(Y / mean(vector, X))
        gaps = gaps[:, 1:] - gaps[:, :1]
        return np.linalg.slogdet(gaps.T @ gaps)[1]

    fit, best = (
        jc.fit(FORMULA, DATA, method="logratio", nests=NESTS, vcov="classical"),
        optimize.minimize(log_det, TRUTH),
    )
    assert_allclose(fit.tidy().estimate, best.x, atol=1e-5)
    test = fit.iia_test()
    assert_allclose(test.statistic, 2 * (fit.llf - jc.fit(FORMULA, DATA, method="logratio").llf))
    assert test.df == 2 and "functional form" in str(test)
    robust = jc.fit(FORMULA, DATA, method="logratio", nests=NESTS).iia_test()
    assert robust.test == "sign-flip score" and robust.p_value < 0.001


def test_sequential_errors_match_the_spread_of_refits():
    fits = [
        jc.fit(FORMULA, sample(seed), method="logratio", nests=jc.Nests(NESTS, sequential=True)).tidy()
        for seed in range(150)
    ]
    assert_allclose(np.mean([f.std_error for f in fits], axis=0), np.std([f.estimate for f in fits], axis=0), rtol=0.2)


def test_robust_iia_test(kl):
    assert kl.iia_test().p_value < 0.001
    plain = np.r_[TRUTH[:12], 1, 1]
    null = np.array([jc.fit(FORMULA, sample(seed, plain), nests=NESTS).iia_test().p_value for seed in range(20)])
    assert np.sum(null < 0.05) <= 3


def test_a_nested_fit_is_a_full_fit(kl):
    assert_allclose(pickle.loads(pickle.dumps(kl)).predict(DATA), mean(kl.tidy().estimate.to_numpy(), X))
    assert "Between nests" in str(kl.summary()) and (kl.term_tests().p_value == 1e-4).all()
    assert kl.cov_params().shape == (14, 14) and len(kl.predict_interval(DATA[:2], "prediction")) == 10
    boot = kl.bootstrap(100)
    assert boot.draws.shape == (100, 14) and boot.failed == 0
    assert_allclose(boot.dissimilarity.std_error, kl.dissimilarity.std_error, rtol=0.3)
    with pytest.raises(jc.DataError, match="tidy"):
        kl.params  # noqa: B018


def test_separate_between_terms():
    fit = jc.fit(FORMULA, DATA, method="logratio", nests=jc.Nests(NESTS, between="z", sequential=True))
    vector = np.insert(fit.tidy().estimate.to_numpy(), 8, [0, 0])
    assert_allclose(fit.predict(DATA), mean(vector, X))
    assert "depends on which part is last in each nest (b, d)" in " ".join(str(fit.summary()).split())


@pytest.mark.parametrize(
    ("right", "options", "named"),
    [
        ("1", {}, "not identified"),
        ("I(x > 0)", {}, "'first', 'second' is not identified"),
        ("x", {"method": "tv"}, "cannot be nested"),
        ("x", {"nests": jc.Nests(NESTS, sequential=True)}, "logratio"),
        ("x", {"nests": {"all": list("abcde")}}, "ordinary logit"),
        ("x", {"nests": NESTS | {"again": ["a"]}}, "'a' is in 2"),
    ],
)
def test_what_cannot_be_nested_is_named(right, options, named):
    with pytest.raises(jc.DataError, match=named):
        jc.fit(f"a + b + c + d + e ~ {right}", DATA, **({"nests": NESTS} | options))


def test_term_tests_find_a_strong_effect_whatever_the_order_of_parts():
    # An ordinary logit: without z, lambda runs far off, and the observed information of z turns negative.
    data = DATA.assign(a=np.exp(0.3 * DATA.x), b=np.exp(0.5 * DATA.z), c=np.exp(0.2 * DATA.x), d=1.0, e=1.0)
    data[list("abcde")] *= np.random.default_rng(1).lognormal(0, 0.3, (300, 5))
    first = jc.fit(FORMULA, data, nests=NESTS).term_tests()
    # Swapping the names within a nest changes its reference part, and keeps the compiled program.
    second = jc.fit(FORMULA, data.rename(columns={"a": "b", "b": "a"}), nests=NESTS).term_tests()
    assert (first.p_value == 1e-4).all()
    assert_allclose(first.statistic, second.statistic, rtol=1e-5)


def test_a_nest_may_be_named_after_one_of_its_parts(kl):
    fit = jc.fit(FORMULA, DATA, nests={"a": ["a", "b"], "second": ["c", "d"], "alone": ["e"]})
    assert fit.conf_int().index.is_unique
    assert_allclose(fit.wald_test("z[a] = 0").statistic, kl.wald_test("z[a] = 0").statistic)
    assert_allclose(fit.wald_test("z[a nest] = 0").statistic, kl.wald_test("z[first] = 0").statistic)
