import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from samples import simulated

import jaxcoda as jc
from jaxcoda.transforms import zeros

ROW = pd.DataFrame([[60.0, 20.0, 0.0, 20.0, 0.0]], columns=list("abcde"), index=["r"])
NESTS = {"first": ["a", "b", "c"], "second": ["d", "e"]}


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"value": 5}, [54, 18, 5, 18, 5]),
        ({"value": 3, "method": "additive"}, [58, 18, 3, 18, 3]),
        ({"delta": 25 / 3, "method": "additive"}, [58, 18, 3, 18, 3]),
        ({"value": pd.Series({"e": 2, "c": 8})}, [54, 18, 8, 18, 2]),
        ({"value": ROW * 0 + [0, 0, 8, 0, 2]}, [54, 18, 8, 18, 2]),
        ({"value": 70, "method": "simple"}, [60, 20, 70, 20, 70]),
        ({"delta": 25 / 3, "method": "simple"}, [60, 20, 3, 20, 3]),
        ({"value": 4, "nests": NESTS}, [57, 19, 4, 16, 4]),
        ({"delta": 9, "nests": NESTS}, [57, 19, 4, 15.5, 4.5]),
        ({"value": 5, "nests": {"kept": list("abd"), "empty": list("ce")}, "method": "additive"}, [54, 18, 5, 18, 5]),
        ({"delta": 125 / 9, "nests": {"kept": list("abd"), "empty": list("ce")}}, [54, 18, 5, 18, 5]),
    ],
)
def test_rules_by_hand(options, want):
    got = jc.replace_zeros(ROW, **options)
    assert_allclose(got, [want])
    assert got.index.equals(ROW.index) and got.columns.equals(ROW.columns)


@given(seed=st.integers(0, 999), nested=st.booleans())
def test_totals_and_ratios_stay(seed, nested):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        (1 + rng.random((20, 5))) * (rng.random((20, 5)) > [0, 0, 0.4, 0.4, 0.4]), columns=list("abcde")
    )
    got = jc.replace_zeros(table, value=0.01, nests=NESTS if nested else None)
    assert_allclose(got.sum(axis=1), table.sum(axis=1))
    assert_allclose(got.a / got.b, table.a / table.b)
    assert_allclose(got.to_numpy()[table == 0], 0.01)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"value": 60}, "must stay below 50"),
        ({"value": 40, "method": "additive"}, "'b' in row r.*below 30"),
        ({}, "exactly one"),
        ({"value": 0}, "positive number"),
        ({"value": pd.Series({"c": 1})}, "'e' in row r"),
        ({"value": 1, "nests": {"some": ["a", "b"]}}, "'c' is in none"),
    ],
)
def test_bad_replacements_are_named(options, named):
    with pytest.raises(jc.DataError, match=named):
        jc.replace_zeros(ROW, **options)


@pytest.fixture
def data():
    data = simulated()
    data = data.assign(p=50 + 9 * data.x, q=50 - 9 * data.x, r=(np.arange(50) > 3) * np.exp(data.z))
    return data.assign(c=data.c * (data.index % 10 > 0))


def test_a_fit_replaces_only_under_a_logarithm(data):
    parts, rule = {"y": list("abc"), "u": list("pqr")}, jc.ZeroReplacement(value=0.01)
    filled = data.assign(**jc.replace_zeros(data[list("pqr")], value=0.01))
    fit = jc.fit("y ~ u", data, parts=parts, zeros=rule)
    assert_allclose(fit.params, jc.fit("y ~ u", filled, parts=parts).params)
    assert_allclose(fit.predict(data), fit.predict(filled))
    assert "Zeros in u" in str(fit.summary()) and "4 replaced (value 0.01, multiplicative)" in str(fit.summary())
    with pytest.raises(jc.DataError, match="fitted data's units"):
        fit.predict(data.assign(**data[list("pqr")] / 100))
    with pytest.raises(jc.DataError, match="one rule each"):
        jc.fit("y ~ u", data, parts=parts, zeros=rule, method="logratio")
    both = jc.fit("y ~ u", data, parts=parts, zeros={"u": rule, "y": jc.ZeroReplacement(delta=0.01)}, method="logratio")
    filled = filled.assign(**jc.replace_zeros(data[list("abc")], delta=0.01))
    assert_allclose(both.params, jc.fit("y ~ u", filled, parts=parts, method="logratio").params)


def test_a_pseudocount_is_put_in_before_rows_are_closed(data):
    fit = jc.fit("a + b + c ~ x", data, method="logratio", zeros=jc.ZeroReplacement(value=0.5, method="simple"))
    assert_allclose(fit.params, jc.fit("a + b + c ~ x", data.replace({"c": {0: 0.5}}), method="logratio").params)


def test_the_rule_needs_no_implicit_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = zeros.replace(ROW.to_numpy(np.float32), delta=np.full(5, 25 / 3), available=np.ones(5, bool))
    assert_allclose(got, [[56.4, 18.8, 3, 18.8, 3]], rtol=1e-6)


def test_sensitivity_refits_with_each_value(data):
    fits = [
        jc.fit("a + b + c ~ x", data, method="logratio", zeros=jc.ZeroReplacement(value=v), vcov="HC1")
        for v in (1e-2, 1e-4)
    ]
    table = fits[0].zero_sensitivity([1e-2, 1e-4])
    assert_allclose(table[["estimate", "std_error"]], pd.concat([f.tidy() for f in fits])[["estimate", "std_error"]])
    with pytest.raises(jc.DataError, match="replaced no zeros"):
        jc.fit("a + b + c ~ x", data).zero_sensitivity([0.1])


def test_sensitivity_varies_one_composition(data):
    rules = {"y": jc.ZeroReplacement(value=0.01), "u": jc.ZeroReplacement(delta=2)}
    options = {"parts": {"y": list("abc"), "u": list("pqr")}, "method": "logratio"}
    fit = jc.fit("y ~ u", data, zeros=rules, **options)
    other = jc.fit("y ~ u", data, zeros=rules | {"u": jc.ZeroReplacement(delta=5)}, **options)
    assert_allclose(fit.zero_sensitivity([2, 5], "u").estimate, [*fit.tidy().estimate, *other.tidy().estimate])
    for composition, named in ((None, "units may differ.*composition="), ("v", "Unknown composition")):
        with pytest.raises(jc.DataError, match=named):
            fit.zero_sensitivity([0.01], composition)


def test_sensitivity_keeps_the_model_and_its_errors(data):
    table = data[["a", "b", "c", "x"]].assign(k=np.arange(50) % 10, g=0)
    options = {"method": "logratio", "zeros": jc.ZeroReplacement(value=0.01)}
    fits = [
        jc.fit_groups("a + b + c ~ . - k", table, "g", **options)[0],
        jc.fit_path("a + b + c ~ . - g", table, strengths=[0.01], folds=None, cluster="k", **options).fit(0.01),
        jc.fit("a + b + c ~ x", table, **options).bootstrap(20, seed=3, kind="resample"),
    ]
    for fit in fits:
        again = pickle.loads(pickle.dumps(fit)).zero_sensitivity([0.01])
        pd.testing.assert_frame_equal(again.drop(columns="value"), fit.tidy(), rtol=1e-6)


def test_a_rule_waits_for_the_zeros_of_new_rows(data):
    options = {"parts": {"y": list("abc"), "u": list("pqr")}, "method": "logratio"}
    rule, new = jc.ZeroReplacement(value=0.01), data[:4]
    fit = jc.fit("y ~ u", data.query("c > 0 and r > 0"), zeros=rule, **options)
    assert_allclose(fit.predict(new), fit.predict(jc.replace_zeros(new[list("pqr")], value=0.01)))
    with pytest.raises(jc.DataError, match="zeros={'u': "):  # there, the rule is in the response's units
        jc.fit("y ~ u", data[4:], zeros=rule, **options).predict(new)
    with pytest.raises(jc.DataError, match="one rule each"):
        jc.fit_groups("y ~ u", data[1:].assign(g=data.index[1:] < 10), "g", zeros=rule, **options)


def test_groups_take_values_by_cell_under_repeated_labels(data):
    data = data.assign(g=0).set_axis(["same"] * 50)
    data = pd.concat([data, data.assign(g=np.nan)[:3]])
    cells = data[list("abc")] * 0 + np.linspace(0.001, 0.01, 53)[:, None]
    with pytest.warns(UserWarning, match="Dropped 3"):
        fits = jc.fit_groups("a + b + c ~ x", data, "g", method="logratio", zeros=jc.ZeroReplacement(value=cells))
    want = jc.fit("a + b + c ~ x", data[:50], method="logratio", zeros=jc.ZeroReplacement(value=cells[:50]))
    assert_allclose(fits[0].params, want.params)


def test_an_unavailable_part_is_not_replaced(data):
    offered = pd.DataFrame(True, data.index, list("abc")).assign(c=data.index > 0)
    fit = jc.fit("a + b + c ~ x", data, method="dirichlet", available=offered, zeros=jc.ZeroReplacement(value=0.01))
    observed = fit.fittedvalues + fit.residuals()
    assert_allclose(observed.c[[0, 10]], [0, 0.01 / (data.a + data.b)[10]])
