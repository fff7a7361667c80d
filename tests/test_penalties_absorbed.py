"""Penalties beside absorbed effects, against the KKT conditions with dummies and against refits of each fold."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import close
from scipy import special
from test_penalties_oracle import slopes

import jaxcoda as jc

ABC, X = list("abc"), ["x", "z", "noise"]
FORMULA = "a + b + c ~ x + z + noise | unit + year"


def panel(units=10, years=6):
    """Most of the spread of z lies between units, and `fixed` has none within them."""
    rng = np.random.default_rng(0)
    unit, year = np.divmod(np.arange(units * years), years)
    x, z, noise = rng.normal(size=(3, len(unit)))
    fixed = rng.normal(size=units)[unit]
    eta = np.outer(x, [0.5, 0, -0.3]) + np.outer(z, [0, 0.3, 0]) + 0.3 * rng.normal(size=(len(x), 3))
    eta += rng.normal(size=(units, 3))[unit] + 0.3 * rng.normal(size=(years, 3))[year]
    data = pd.DataFrame(special.softmax(eta, axis=1), columns=ABC)
    data = data.assign(unit=unit, year=year, x=x + fixed, z=100 * z + 3000 * fixed, noise=noise, fixed=fixed)
    prices = {f"price_{part}": rng.normal(size=len(x)) + fixed * j - eta[:, j] for j, part in enumerate(ABC)}
    return data.assign(w=rng.uniform(0.3, 3, len(x)), level=1e6 + eta[:, 0], **prices)


DATA = panel()
LACKING = DATA.assign(c=DATA.c * (DATA.unit != 3))


def within(data, values, w):
    dummies = pd.get_dummies(data[["unit", "year"]].astype(str)).to_numpy(float)
    root = np.sqrt(w)[:, None]
    return values - dummies @ np.linalg.lstsq(dummies * root, values * root)[0], dummies


def assert_optimal(fit, data, method):
    """The effects' scores vanish, and the terms' meet the penalty on the scale of their spread within levels."""
    w, penalty = close(data.w.to_numpy()), fit.penalty
    y = data[["level"]].to_numpy() if method is None else close(data[ABC].to_numpy())
    phi = None if fit.precision is None else np.reshape(np.asarray(fit.precision), (-1, 1))
    residuals = w[:, None] * slopes(method, y, np.reshape(fit.fittedvalues, y.shape), phi)
    x, dummies = within(data, data[X].to_numpy(), w)
    assert_allclose(dummies.T @ residuals, 0, atol=1e-7)
    scale = np.sqrt(w @ x**2)[:, None]
    b, l1 = fit.penalized_params.loc[X].to_numpy() * scale, penalty.strength * penalty.l1_ratio
    scores = x.T @ residuals / scale + (penalty.strength - l1) * b
    size, force = (np.linalg.norm(a, axis=1, keepdims=True) + 0 * a if penalty.grouped else abs(a) for a in (b, scores))
    kept, rest = size > 0, (size == 0) & (fit.penalized_params.columns != penalty.reference)
    assert kept.any() and rest.any()
    assert_allclose(scores[kept], -l1 * b[kept] / size[kept], atol=1e-7)
    assert (force[rest] <= l1 + 1e-7).all()


@pytest.mark.parametrize(
    ("method", "penalty"),
    [
        ("kl", jc.Lasso(0.01)),
        ("kl", jc.Lasso(0.01, reference="b")),
        ("js", jc.ElasticNet(0.03, 0.5, grouped=True)),
        ("logratio", jc.Lasso(0.05)),
        ("dirichlet", jc.Lasso(0.8)),
        (None, jc.Lasso(0.1)),
    ],
    ids=str,
)
def test_the_effects_are_free_and_terms_are_standardized_within_levels(method, penalty):
    formula = FORMULA if method else FORMULA.replace("a + b + c", "level")
    assert_optimal(jc.fit(formula, DATA, method=method, weights="w", penalty=penalty), DATA, method)


def test_newton_steps_reach_the_same_fit():
    data = DATA.assign(noise=DATA.x + 1e-5 * DATA.noise)  # too nearly collinear for gradient steps
    fit = jc.fit(FORMULA, data, penalty=jc.Ridge(1e-18))
    assert_allclose(fit.params, jc.fit(FORMULA, data).params, rtol=1e-3)


def test_a_level_that_lacks_a_part_is_pinned(tmp_path):
    with pytest.warns(UserWarning, match="'c' in 1 of the levels of unit"):
        fit = jc.fit(FORMULA, LACKING, weights="w", penalty=jc.Lasso(0.01))
    assert_optimal(fit, LACKING, "kl")
    assert ((fit.fittedvalues.c == 0) == (DATA.unit == 3)).all() and fit.absorbed["unit"].loc[3, "c"] == -np.inf
    fit.save(tmp_path / "fit.zip")
    assert_allclose(jc.load(tmp_path / "fit.zip").predict(DATA), fit.fittedvalues)
    assert "unit (10" in str(fit.summary())


def test_a_term_that_the_effects_take_is_zero():
    fit = jc.fit(FORMULA.replace("noise", "fixed"), DATA, penalty=jc.Ridge(0.01))
    assert fit.selected == ["x", "z"]


@pytest.mark.parametrize("terms", ["price + x", "price", "price:part"])
def test_by_part_terms_approach_the_plain_fit(terms):
    options = {"formula": f"a + b + c ~ {terms} | unit + year", "data": DATA, "by_part": {"price": "price_*"}}
    fit, plain = jc.fit(**options, penalty=jc.Lasso(1e-10)), jc.fit(**options)
    assert_allclose(fit.tidy().estimate, plain.tidy().estimate, atol=1e-6)
    assert_allclose(fit.absorbed["unit"], plain.absorbed["unit"], atol=1e-6)


def test_a_fold_scores_the_rows_that_it_can_predict():
    """Unit 0 has one row, and unit 3 has part c in one row: their folds lose a level and a part."""
    data = LACKING.assign(c=LACKING.c.mask(DATA.index == 20, 0.1)).iloc[5:]
    folds, strength = (data.unit + data.year) % 3, 0.01
    with pytest.warns(UserWarning, match="2 of 55 rows are left out"):
        path = jc.fit_path(FORMULA, data, strengths=[0.1, strength], folds=folds)
    scores = []
    for fold in range(3):
        held = data[folds == fold].drop([5, 20], errors="ignore")
        with jc.errors.collect_notices():
            shares = jc.fit(FORMULA, data[folds != fold], penalty=jc.Lasso(strength)).predict(held)
        scores.extend(special.rel_entr(close(held[ABC].to_numpy()), shares.to_numpy()).sum(axis=1))
    assert_allclose(path.cv["mean"].iloc[1], np.mean(scores), rtol=1e-5)
    fit = pickle.loads(pickle.dumps(path)).fit(strength)
    assert_allclose(path.coefficients.loc[strength], fit.penalized_params, atol=1e-5)


def test_a_path_starts_where_the_first_term_enters():
    path = jc.fit_path(FORMULA, DATA, folds=None)
    assert path.fit(path.strengths[0]).selected == [] and path.fit(0.999 * path.strengths[0]).selected == ["x"]


def test_refusals():
    with pytest.raises(jc.DataError, match="hold out whole levels of unit"):
        jc.fit_path(FORMULA, DATA, cluster="unit", folds=3)
    with pytest.raises(jc.DataError, match="need a smooth method"):
        jc.fit(FORMULA, DATA, method="tv", penalty=jc.Lasso(0.1))


def test_a_long_chain_of_levels_takes_few_steps():
    data = panel(400, 4).assign(year=lambda d: d.unit + (d.year > 1))
    fit = jc.fit(FORMULA, data, penalty=jc.Lasso(1e-11), max_steps=2000)
    assert_allclose(fit.params, jc.fit(FORMULA, data, debias=False).params, atol=1e-7)
