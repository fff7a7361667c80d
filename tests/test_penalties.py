"""Single penalized fits, against their optimality conditions."""

import pickle
from dataclasses import dataclass

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import METHODS, close
from scipy import special
from test_penalties_oracle import MIXED, PARTS, PLAIN, SCALARS, clr, kkt_residual, table

import jaxcoda as jc
from jaxcoda import losses

Y = PARTS["y"]


def fit(penalty, data=None, formula=PLAIN, parts=PARTS, **options):
    return jc.fit(formula, table() if data is None else data, parts=parts, penalty=penalty, **options)


def mixed_design(data):
    return np.column_stack([data[["x0", "x1"]], clr(data[PARTS["mix"]])])


@pytest.mark.parametrize(
    ("method", "grouped"), [*((method, False) for method in METHODS), ("kl", True), ("tv", True), ("dirichlet", True)]
)
def test_kkt_conditions_hold_for_every_method(method, grouped):
    data = table(zeros=method not in ("logratio", "dirichlet"))
    strength = {"dirichlet": 0.6, "zadr": 0.6, "logratio": 0.06, "tv": 0.04}.get(method, 0.02)
    for l1_ratio, reference, weights in [(1, None, None), (0.5, None, "w"), (1, "b", "w"), (0, None, None)]:
        result = fit(jc.ElasticNet(strength, l1_ratio, grouped, reference), data, method=method, weights=weights)
        residual = kkt_residual(result, data[SCALARS], data[Y], method, weights and data[weights])
        assert residual < (1e-6 if method == "tv" else 1e-8)
        assert "x0" in result.selected
        if l1_ratio == 1:
            assert len(result.selected) < 5
        assert reference is None or not result.penalized_params[reference].any()


@pytest.mark.parametrize(("method", "grouped"), [("kl", False), ("kl", True), ("tv", False)])
def test_a_covariate_composition_sums_to_zero_in_any_order(method, grouped):
    data = table()
    for penalty in (jc.Lasso(0.01, grouped), jc.ElasticNet(0.05, 0.5, grouped, "a")):
        result = fit(penalty, data, MIXED, method=method)
        residual = kkt_residual(result, mixed_design(data), data[Y], method, sums=[[2, 3, 4]])
        assert residual < (1e-6 if method == "tv" else 1e-8)
        assert {"mix[m0]", "mix[m1]"} <= set(result.selected)
        turned = fit(penalty, data, MIXED, {"y": list("cadb"), "mix": ["m2", "m0", "m1"]}, method=method)
        b = result.penalized_params
        assert_allclose(turned.penalized_params.loc[b.index, b.columns], b, atol=1e-5)
        assert set(turned.selected) == set(result.selected)


def test_an_interaction_of_two_compositions_sums_to_zero_both_ways():
    data = table().assign(k0=lambda d: d.w, k1=lambda d: np.exp(d.x4), k2=lambda d: np.exp(d.x0))
    mix, other = clr(data[PARTS["mix"]]), clr(data[["k0", "k1", "k2"]])
    data["level"] += 2 * (mix[:, 0] - mix[:, 1]) * (other[:, 0] - other[:, 2])
    result = fit(jc.Lasso(0.3), data, "level ~ mix:k", PARTS | {"k": "k?"})
    grid, x = np.arange(9).reshape(3, 3), (other[:, :, None] * mix[:, None]).reshape(-1, 9)
    assert kkt_residual(result, x, data.level, None, sums=[*grid, *grid.T]) < 1e-8
    assert 4 <= len(result.selected) < 9


def test_a_scalar_response_matches_the_closed_forms():
    data = table().assign(level=lambda d: d.level + 1e6)
    formula, x, w = PLAIN.replace("y", "level"), data[SCALARS].to_numpy(), close(data.w)
    scale = np.sqrt(w @ (x - w @ x) ** 2)
    z = (x - w @ x) / scale
    ridge = np.linalg.solve((z.T * w) @ z + 0.3 * np.eye(5), (z.T * w) @ data.level) / scale
    assert_allclose(fit(jc.Ridge(0.3), data, formula, weights="w").params["level"][1:], ridge, rtol=1e-6)
    lasso = fit(jc.Lasso(0.25), data, formula, weights="w")
    assert kkt_residual(lasso, x, data.level, None, data.w) < 1e-8 and lasso.selected[:2] == ["x0", "x1"]
    assert_allclose(lasso.objective, 60 * w @ lasso.residuals() ** 2)


def test_the_plain_lasso_is_centered_on_its_median_and_ridge_on_its_mean():
    lasso = fit(jc.Lasso(1e-3)).penalized_params.iloc[1:]
    assert (lasso != 0).all(axis=1).any()
    assert_allclose(lasso.median(axis=1), 0, atol=1e-15)
    ridge = fit(jc.Ridge(0.1))
    assert_allclose(ridge.penalized_params, ridge.params, atol=1e-8)


def test_a_strength_of_zero_gives_the_plain_fit_and_a_large_one_the_mean():
    data = table()
    assert_allclose(fit(jc.Lasso(0)).params, fit(None).params, rtol=1e-6, atol=1e-8)
    heavy = fit(jc.Lasso(10))
    assert heavy.selected == []
    assert_allclose(heavy.fittedvalues.iloc[0], data[Y].mean())


def test_units_of_covariates_and_weights_do_not_matter():
    data, penalty = table(), jc.ElasticNet(0.01, 0.7)
    rescaled = data.assign(x0=data.x0 * 1e170, x1=data.x1 * 1e-170, x2=data.x2 + 1e3, w=data.w * 1e9)
    assert_allclose(*(fit(penalty, d, weights="w").fittedvalues for d in (data, rescaled)), atol=1e-8)


def test_a_rare_last_part_is_solved_as_exactly_as_the_others():
    data = table().assign(d=lambda d: d.d * 1e-10)
    assert_allclose(fit(jc.Ridge(1e-20), data).fittedvalues, fit(None, data).fittedvalues, rtol=1e-6)


def test_unavailable_parts_stay_at_zero():
    data = table(zeros=True)
    result = fit(jc.Lasso(0.01), data, available="nonzero")
    assert kkt_residual(result, data[SCALARS], data[Y], available=data[Y] > 0) < 1e-8


def test_zeros_are_replaced_before_a_penalized_fit_and_again_for_its_sensitivity():
    data = table(zeros=True)
    result = fit(jc.Lasso(0.05), data, method="logratio", zeros=jc.ZeroReplacement(value=0.005))
    assert kkt_residual(result, data[SCALARS], jc.replace_zeros(data[Y], value=0.005), "logratio") < 1e-8
    assert_allclose(result.zero_sensitivity([0.005]).estimate, result.tidy().estimate, atol=1e-9)


def test_the_precision_and_its_covariates_are_free():
    data = table()
    result = fit(jc.Lasso(0.6), data, method=jc.Dirichlet(precision="x1"))
    assert kkt_residual(result, data[SCALARS], data[Y], "dirichlet") < 1e-8
    phi, m, z = result.precision.to_numpy(), result.fittedvalues.to_numpy(), np.column_stack([np.ones(60), data.x1])
    score = phi * ((m * (special.digamma(phi[:, None] * m) - np.log(data[Y]))).sum(axis=1) - special.digamma(phi))
    assert_allclose(score @ z / np.abs(z).sum(axis=0), 0, atol=1e-8)
    assert_allclose(z @ result.tidy_precision().estimate, np.log(phi))


@pytest.mark.parametrize(("grouped", "seed"), [(False, 0), (True, 0), (True, 8), (True, 9), (True, 15)])
def test_collinear_and_nearly_collinear_columns_are_fitted(grouped, seed):
    data = table(seed=seed).assign(x2=lambda d: d.x0, x3=lambda d: d.x1 + 0.1 * d.x4, x4=lambda d: d.x0 + d.x1 / 100)
    for strength in (1e-2, 1e-8):
        result = fit(jc.Lasso(strength, grouped), data)
        assert kkt_residual(result, data[SCALARS], data[Y]) < 1e-9
    twins = fit(jc.ElasticNet(1e-3, 0.5, grouped), data).penalized_params
    assert_allclose(twins.loc["x0"], twins.loc["x2"], atol=1e-6)


def test_separation_is_fitted_and_a_constant_column_is_left_at_zero():
    data = table().assign(x4=lambda d: 1.0 * (d.x0 > 0), x3=0.1, c=lambda d: d.c * (d.x0 > 0))
    result = fit(jc.Lasso(1e-4), data)
    assert result.penalized_params.loc["x4", "c"] > 3 and not result.penalized_params.loc["x3"].any()
    varying = ["x0", "x1", "x2", "x4"]
    same = fit(jc.Lasso(1e-4), data, "y ~ " + " + ".join(varying))
    assert kkt_residual(same, data[varying], close(data[Y])) < 1e-9
    assert_allclose(result.fittedvalues, same.fittedvalues, atol=1e-7)


def test_without_an_intercept_nothing_is_centered():
    data = table()
    result = fit(jc.Lasso(0.01), data, PLAIN + " + w - 1")
    assert kkt_residual(result, data[[*SCALARS, "w"]], data[Y], intercept=False) < 1e-8


@pytest.mark.parametrize("method", ["kl", "tv"])
def test_more_columns_than_rows(method):
    x = pd.DataFrame(np.random.default_rng(1).normal(size=(30, 150 if method == "kl" else 55))).add_prefix("v")
    data = table(30)
    x["v7"] = data.x0
    result = fit(jc.Lasso(0.04 if method == "tv" else 0.004), data[Y].join(x), "y ~ .", {"y": Y}, method=method)
    assert kkt_residual(result, x, data[Y], method) < (1e-6 if method == "tv" else 1e-9)
    assert "v7" in result.selected and len(result.selected) < 90


def test_a_method_with_only_a_row_loss_takes_a_penalty():
    @dataclass(frozen=True)
    class Own(losses.Loss):
        name = "own"

        def row_loss(self, row, fitted, dispersion):
            return losses.hellinger(row.y, fitted)

    data = table()
    assert kkt_residual(fit(jc.Lasso(0.01), data, method=Own()), data[SCALARS], data[Y], "hellinger") < 1e-8


def test_a_penalized_fit_predicts_and_interprets_without_errors():
    data = table()
    result = pickle.loads(pickle.dumps(fit(jc.Lasso(0.02), data)))
    assert_allclose(result.predict(data), result.fittedvalues)
    effects = result.elasticities("x0", kind="dydx")
    moved = [result.predict(data.assign(x0=data.x0 + h)).mean() for h in (1e-5, -1e-5)]
    assert_allclose(effects.estimate, (moved[0] - moved[1]) / 2e-5, atol=1e-8)
    assert effects.std_error.isna().all() and len(result.scenario("x0", data[:1], h=[0, 1])) == 8
    assert "Lasso(0.02)" in str(result.summary())
    with pytest.raises(jc.DataError, match="penalized fit has no standard errors"):
        _ = result.bse


def test_an_interpolating_dirichlet_fit_is_refused():
    with pytest.raises(jc.DataError, match="precision grows without bound"):
        fit(jc.Lasso(0.01), table(6), method="dirichlet")


def test_a_part_that_total_variation_gives_up_is_named():
    data = table().assign(d=lambda d: d.d * (np.arange(60) % 6 == 0))
    with pytest.raises(jc.DataError, match="share of 'd' runs to 0"):
        fit(jc.Lasso(0.1), data, method="tv")


def test_too_few_steps_raise_with_the_last_iterate():
    with pytest.raises(jc.ConvergenceError, match="max_steps") as caught:
        fit(jc.Lasso(1e-3), max_steps=2)
    assert not caught.value.fit.converged and np.isfinite(caught.value.fit.params).all(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": 0.1}, "must be Lasso"),
        ({"penalty": jc.Lasso}, "must be Lasso"),
        ({"penalty": jc.Lasso(0.1, reference="e")}, "Unknown reference part"),
        ({"penalty": jc.Lasso(0.1, reference="a"), "formula": "level ~ x0"}, "scalar"),
        ({"vcov": "HC1"}, "`vcov` has no use"),
        ({"cluster": "w"}, "`cluster` has no use"),
        ({"optimizer": optax.adam(0.1)}, "takes no `optimizer`"),
        ({"nests": {"one": ["a", "b"], "two": ["c", "d"]}}, "nested fit takes no penalty"),
        ({"method": jc.LogRatio(total=True)}, "total needs a strength of its own"),
        ({"method": jc.Dirichlet(precision="x0 + I(2 * x0)")}, "precision .* collinear"),
        ({"penalty": jc.Lasso(0), "data": table().assign(x2=lambda d: d.x0)}, "Use a positive strength"),
        ({"penalty": jc.Lasso(0), "data": table().assign(x2=lambda d: d.x0 > 0, c=lambda d: d.c * d.x2)}, "positive"),
        ({"data": table().assign(d=0.0)}, "'d'"),
    ],
)
def test_refusals_name_the_cause(options, message):
    with pytest.raises(jc.DataError, match=message):
        fit(**{"penalty": jc.Lasso(0.1)} | options)


@pytest.mark.parametrize(
    "arguments", [(-1, 1), (np.nan, 1), (np.inf, 1), ("1", 1), ([1, 2], 1), (True, 1), (1, 1.5), (1, -0.1), (1, 1, "a")]
)
def test_a_penalty_checks_its_arguments(arguments):
    with pytest.raises(jc.DataError):
        jc.ElasticNet(*arguments)
