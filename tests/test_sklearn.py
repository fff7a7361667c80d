"""The scikit-learn estimators: their contract, and their agreement with the core and with closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import SEDIMENT, close
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxcoda as jc
from jaxcoda.sklearn import CompositionalRegressor, LogRatioTransformer

CANNOT_APPLY = {
    CompositionalRegressor: {
        "check_regressor_multioutput": "its targets are negative, which parts cannot be",
        "check_sample_weight_equivalence_on_dense_data": "30 features for 15 rows have no unique unpenalized fit",
    },
    LogRatioTransformer: {"check_estimators_dtypes": "its integer data have a row of zeros, which has no shares"},
}


@parametrize_with_checks(
    [CompositionalRegressor(), LogRatioTransformer(zeros=jc.ZeroReplacement(value=1e-6))],
    expected_failed_checks=lambda estimator: CANNOT_APPLY[type(estimator)],
)
def test_contract(estimator, check):
    check(estimator)


@pytest.fixture
def table(lake):
    return np.log(lake[["depth"]]), lake[SEDIMENT]


def test_regressor_is_the_core_fit(table):
    x, y = table
    model = CompositionalRegressor().fit(x, y)
    fit = jc.fit("sand + silt + clay ~ depth", pd.concat([x, y], axis=1))
    assert_allclose(model.predict(x), fit.fittedvalues, rtol=1e-10)
    assert_allclose(close(np.exp(x.to_numpy() @ model.coef_.T + model.intercept_)), fit.fittedvalues, rtol=1e-10)
    assert list(model.parts_) == SEDIMENT and list(model.result_.params.index) == ["Intercept", "depth"]


@pytest.mark.parametrize(("package", "maker"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_any_table_is_scored_by_its_names(table, package, maker):
    (x, y), make = table, getattr(pytest.importorskip(package), maker)
    model = CompositionalRegressor().fit(x, make(y.to_dict("list")))
    assert_allclose(model.score(x, make(y.iloc[:, ::-1].to_dict("list"))), model.score(x, y.to_numpy()))


@pytest.mark.parametrize("estimator", [CompositionalRegressor, LogRatioTransformer])
def test_rows_without_labels_take_no_values_by_cell(table, estimator):
    with pytest.raises(jc.DataError, match="cannot be by cell"):
        estimator(zeros=jc.ZeroReplacement(value=table[1])).fit(table[1], table[1])


def test_weights_are_repeated_rows(table):
    x, y = table
    counts = np.resize([0, 1, 2], len(x))
    weighted = CompositionalRegressor().fit(x, y, sample_weight=counts)
    repeated = CompositionalRegressor().fit(x.loc[x.index.repeat(counts)], y.loc[y.index.repeat(counts)])
    assert_allclose(weighted.coef_, repeated.coef_, rtol=1e-8)
    rows = x.index.repeat(counts)
    assert_allclose(weighted.score(x, y, counts), weighted.score(x.loc[rows], y.loc[rows]), rtol=1e-12)


def test_score_is_the_share_of_divergence_explained(table):
    x, y = table
    model, shares = CompositionalRegressor().fit(x, y), close(y)
    expected = 1 - model.result_.objective / np.sum(shares * np.log(shares / shares.mean(axis=0)))
    assert_allclose(model.score(x, y), expected, rtol=1e-10)
    assert_allclose(model.score(x, 7 * y[SEDIMENT[::-1]]), expected, rtol=1e-10)
    assert_allclose(model.score(x, model.predict(x)), 1, rtol=1e-12)
    assert np.isfinite(model.score(x, y.assign(clay=0.0)))
    with pytest.raises(jc.DataError, match="negative"):
        model.score(x, -y)


def test_names_are_never_read_as_formulas(table):
    x, y = table
    plain = CompositionalRegressor().fit(x, y, np.ones(len(x)))
    for feature in ("y", "weight", "sand", "a `b` ~ exit()"):
        named = x.set_axis([feature], axis=1)
        assert_allclose(CompositionalRegressor().fit(named, y, np.ones(len(x))).predict(named), plain.predict(x))


def test_one_column_takes_no_method(table):
    x, y = table
    with pytest.raises(jc.DataError, match="least squares"):
        CompositionalRegressor("js").fit(x, y["sand"])


def test_search_clone_and_pickle(table):
    x, y = table
    grid = {"penalty": [None, jc.Lasso(100.0)]}
    search = GridSearchCV(CompositionalRegressor(), grid, cv=[(np.arange(39), np.arange(39))], error_score="raise")
    search.fit(x, y)
    assert search.best_params_ == {"penalty": None}
    assert_allclose(search.cv_results_["mean_test_score"][1], 0, atol=1e-8)
    assert_allclose(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x), rtol=0)
    assert not hasattr(clone(search.best_estimator_), "result_")


def test_a_penalty_has_parameters_of_its_own():
    model = CompositionalRegressor(penalty=jc.Lasso(1.0, grouped=True))
    assert clone(model).set_params(penalty__strength=0.5).penalty == jc.Lasso(0.5, grouped=True)
    assert model.set_params(penalty__l1_ratio=0.2, penalty=jc.ElasticNet(2.0, 0.5)).penalty == jc.ElasticNet(2.0, 0.2)
    with pytest.raises(ValueError, match="Did you mean 'strength'"):
        model.set_params(penalty__strenght=1)
    with pytest.raises(ValueError, match="needs a penalty"):
        CompositionalRegressor().set_params(penalty__strength=1)


@pytest.mark.parametrize(
    ("options", "names", "expected"),
    [
        ({"kind": "clr"}, ["clr_sand", "clr_silt", "clr_clay"], jc.clr),
        ({"kind": "alr"}, ["alr_sand", "alr_silt"], lambda y: np.log(y[SEDIMENT[:2]].div(y.clay, axis=0))),
        ({"kind": "alr", "reference": 0}, ["alr_silt", "alr_clay"], lambda y: jc.alr(y, "sand")),
        ({}, ["ilr1", "ilr2"], jc.ilr),
    ],
)
def test_transformer_names_values_and_inverse(table, options, names, expected):
    y = table[1].iloc[::-1]
    transformer = LogRatioTransformer(**options).set_output(transform="pandas")
    found = transformer.fit_transform(y)
    assert list(found) == names and found.index.equals(y.index)
    assert_allclose(found, expected(y), atol=1e-12)
    assert_allclose(transformer.inverse_transform(found), close(y), rtol=1e-10)


def test_transformer_in_a_pipeline_is_the_scalar_fit(lake):
    pipeline = make_pipeline(LogRatioTransformer(), LinearRegression()).fit(lake[SEDIMENT], lake.depth)
    fit = jc.fit("depth ~ sediment", lake, parts={"sediment": SEDIMENT})
    assert_allclose(pipeline.predict(lake[SEDIMENT]), fit.fittedvalues, rtol=1e-9)


def test_transformer_zeros():
    x = pd.DataFrame({"a": [0.0, 20], "b": [40.0, 30], "c": [60.0, 50]})
    with pytest.raises(jc.DataError, match="'a'"):
        LogRatioTransformer().fit_transform(x)
    transformer = LogRatioTransformer(zeros=jc.ZeroReplacement(value=1))
    assert_allclose(transformer.inverse_transform(transformer.fit_transform(x))[0], [0.01, 0.396, 0.594])
