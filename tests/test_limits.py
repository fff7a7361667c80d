"""Values under a detection limit."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from typer.testing import CliRunner

import jaxcoda as jc
from jaxcoda.cli.commands import app
from jaxcoda.transforms.censored import Normal

PARTS, MODEL, LIMITS = list("abcd"), "a + b + c + d ~ x", {"a": 1, "b": 15}
RULE = jc.BelowLimit(LIMITS)
COVARIATE = {"formula": "y ~ soil + x", "parts": {"soil": PARTS}}


def soils(n=200):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    logs = np.outer(x, [0.6, 0, 0.2, 0]) + 0.5 * rng.normal(size=(n, 1)) + 0.6 * rng.normal(size=(n, 4)) + [0, 3, 4, 5]
    y = logs[:, 0] - logs[:, 3] + 0.3 * rng.normal(size=n)
    return pd.DataFrame(np.exp(logs), columns=PARTS).assign(x=x, y=y, site=np.arange(n) % 50)


TRUE = soils()
SEEN = TRUE.assign(**{part: TRUE[part].where(TRUE[part] >= limit, 0) for part, limit in LIMITS.items()})
TEXT = SEEN.assign(**{part: SEEN[part].astype(object).replace(0, f"<{limit}") for part, limit in LIMITS.items()})


@pytest.fixture(scope="module")
def fit():
    return jc.fit(MODEL, SEEN, method="logratio", zeros=RULE)


def test_one_censored_part_gets_the_mean_under_the_tobit_fit():
    hidden, seen = SEEN.a == 0, SEEN[["a", "c", "d"]]
    x, z = np.column_stack([np.ones(len(seen)), np.log(seen[["c", "d"]])]), np.log(seen.a.where(~hidden, 1))

    def loss(theta):
        own = stats.norm(x @ theta[:3], np.exp(theta[3]))
        return -np.where(hidden, own.logcdf(z), own.logpdf(z)).sum()

    theta = optimize.minimize(loss, np.zeros(4)).x
    mean, scale = x[hidden] @ theta[:3], np.exp(theta[3])
    filled = jc.impute(seen, {"a": 1})
    assert_allclose(np.log(filled.a[hidden]), stats.truncnorm.mean(-np.inf, -mean / scale, mean, scale), atol=2e-3)
    assert filled.where(seen > 0, 0).equals(seen)


def test_several_hidden_values_in_a_row_get_their_joint_mean():
    covariance, limits = 0.8 + 0.2 * np.eye(4), np.array([0.3, -0.5, 0, 0.5])
    draws = np.random.default_rng(0).multivariate_normal(np.full(3, 0.4), covariance[:3, :3] - 0.64, 400_000)
    found = Normal(np.zeros(4), covariance).expected(limits[:, None], np.arange(4)[:, None] < 3)
    assert_allclose(found[:3, 0], draws[(draws < limits[:3]).all(axis=1)].mean(axis=0), atol=0.01)


def test_errors_follow_rubins_rules(fit):
    tables = [jc.Fit(own) for own in fit.estimate.uncertainty.tables]
    each = np.array([own.params.to_numpy().ravel() for own in tables])
    within = np.mean([own.cov_params() for own in tables], axis=0)
    total = within + 1.05 * np.cov(each.T)
    assert len(tables) == 20
    assert_allclose(fit.tidy().estimate, each.mean(axis=0))
    assert_allclose(fit.tidy().std_error, np.sqrt(np.diag(total)))
    assert_allclose(fit.cov_params(), total, atol=1e-12)


def test_degrees_of_freedom_are_barnard_and_rubins():
    fit = jc.fit(data=SEEN, zeros=RULE, vcov="classical", **COVARIATE)
    each = np.array([jc.Fit(own).tidy().estimate for own in fit.estimate.uncertainty.tables])
    table, complete = fit.tidy(), len(SEEN) - 5
    missing = 1.05 * each.var(axis=0, ddof=1) / table.std_error**2
    df = 1 / (missing**2 / 19 + (complete + 3) / ((complete + 1) * complete * (1 - missing)))
    assert_allclose(table.conf_high, table.estimate + stats.t.ppf(0.975, df) * table.std_error)
    assert_allclose(fit.term_tests().p_value["x"], table.p_value.iloc[-1])
    assert abs(table.set_index("term").estimate["soil[a]"] - 1) < 0.1


def test_limits_by_cell_and_in_the_cells_agree_with_those_by_part(fit):
    by_cell = pd.DataFrame(LIMITS, SEEN.index)[::-1]
    for data, rule in ((SEEN, jc.BelowLimit(by_cell)), (TEXT, jc.BelowLimit())):
        assert_allclose(jc.fit(MODEL, data, method="logratio", zeros=rule).params, fit.params)
    assert_allclose(jc.impute(TEXT[PARTS]), jc.impute(SEEN[PARTS], LIMITS))
    assert not np.allclose(
        jc.fit(MODEL, SEEN, method="logratio", zeros=jc.BelowLimit(LIMITS, seed=1)).params, fit.params
    )


@pytest.mark.parametrize("kind", [jc.BelowLimit, lambda cells: jc.ZeroReplacement(value=cells, method="simple")])
def test_values_by_cell_serve_only_their_own_rows(kind, tmp_path):
    cells = pd.DataFrame(LIMITS, SEEN.index).mul(np.linspace(0.5, 1, len(SEEN)), axis=0)
    fit, rows = jc.fit(data=SEEN, zeros=kind(cells), **COVARIATE), SEEN[SEEN.a == 0][::-1]
    fit.save(tmp_path / "fit.jaxcoda")
    for own in (fit, jc.load(tmp_path / "fit.jaxcoda")):
        assert_allclose(own.predict(rows), fit.predict()[rows.index], atol=1e-6)
        assert own.predict(TRUE[::-1].reset_index()).notna().all()
        with pytest.raises(jc.DataError, match="share a label"):
            own.predict(rows.reset_index())


def test_impute_keeps_the_row_of_a_blank():
    seen = SEEN[["a", "c", "d"]].assign(d=SEEN.d.mask(SEEN.index < 20))
    filled, hidden = jc.impute(seen, {"a": 1}), seen.a[:20] == 0
    assert filled.mask(seen == 0, 0).equals(seen) and hidden.any()
    assert_allclose(filled[20:], jc.impute(seen[20:], {"a": 1}))
    center, spread = jc.BelowLimit({"a": 1}).learn(seen[20:].to_numpy().T, list("acd"), seen.index[20:]).model
    slope = spread[0, 1] / spread[1, 1]
    mean, scale = center[0] + slope * (np.log(seen.c[:20]) - center[1]), np.sqrt(spread[0, 0] - slope * spread[0, 1])
    wanted = stats.truncnorm.mean(-np.inf, -mean / scale, mean, scale)
    assert_allclose(np.log(filled.a[:20][hidden]), wanted[hidden], atol=1e-6)


def test_summaries_give_the_censored_shares(fit):
    shares = f"a {100 * (SEEN.a == 0).mean():g}%, b {100 * (SEEN.b == 0).mean():g}%"
    look = jc.explore(TEXT, PARTS, jc.BelowLimit())
    assert shares in str(fit.summary()) and shares in str(look) and fit.aic is None
    assert_allclose(look.variation, jc.explore(jc.impute(SEEN[PARTS], LIMITS), PARTS).variation)


@pytest.mark.parametrize("rows", [True, False])
def test_a_saved_fit_reads_new_rows_without_their_response(rows, tmp_path):
    fit = jc.fit(data=SEEN, zeros=RULE, **COVARIATE)
    fit.save(tmp_path / "a", data=rows)
    loaded, filled = jc.load(tmp_path / "a"), jc.impute(SEEN[PARTS], LIMITS).assign(x=SEEN.x)
    for again in (loaded, pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(again.tidy(), fit.tidy())
    assert_allclose(loaded.predict(TEXT.drop(columns="y")[:9]), fit.predict(filled[:9]))


def test_errors_beside_many_absorbed_levels_are_combined_too():
    fit = jc.fit(MODEL + " | site", SEEN, method="logratio", zeros=RULE)
    each = pd.concat(jc.Fit(own).predict_interval(SEEN[:1]) for own in fit.estimate.uncertainty.tables)
    within, combined = each.eval("conf_high - conf_low")[0].mean(), fit.predict_interval(SEEN[:1]).iloc[0]
    assert combined.conf_high - combined.conf_low > within
    assert_allclose(np.sqrt(np.diag(fit.cov_params())), fit.tidy().std_error)


def test_a_batch_of_divergence_fits_solves_each_completed_table():
    tables = jc.fit(MODEL, SEEN, zeros=RULE).estimate.uncertainty.tables
    for own in (tables[0], tables[-1]):
        residuals = own.sample.observed - jc.Fit(own).fittedvalues
        assert_allclose(residuals.T @ np.column_stack([np.ones(len(SEEN)), SEEN.x]), 0, atol=1e-5)
        assert ((own.sample.y * own.sample.totals)[0, SEEN.a == 0] < 1).all()


def test_groups_are_fitted_as_by_themselves():
    data = SEEN.assign(half=SEEN.index % 2)
    fits = jc.fit_groups(MODEL, data, "half", method="logratio", zeros=RULE)
    pd.testing.assert_frame_equal(fits[1].tidy(), jc.fit(MODEL, data[1::2], method="logratio", zeros=RULE).tidy())


def test_the_command_line_imputes_unless_it_is_given_a_fraction(fit, tmp_path):
    TEXT.to_csv(tmp_path / "a.csv", index=False)

    def slopes(*more):
        done = CliRunner().invoke(app, ["fit", str(tmp_path / "a.csv"), MODEL, "--method=logratio", "--json", *more])
        return pd.DataFrame(json.loads(done.stdout)["coefficients"]).estimate

    constant = SEEN.replace({part: {0: 0.65 * limit} for part, limit in LIMITS.items()})
    assert_allclose(slopes(), fit.tidy().estimate)
    assert_allclose(slopes("--below-limit=0.65"), jc.fit(MODEL, constant, method="logratio").tidy().estimate)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"data": SEEN.assign(a=SEEN.a.where(SEEN.a > 6, 0))}, "'a' is under its limit in .* more than 90%"),
        ({"zeros": jc.BelowLimit({"a": 1.1, "b": 15})}, "under their own detection limit: 'a'"),
        ({"zeros": jc.BelowLimit({"a": 1})}, "no positive detection limit: 'b'"),
        ({"zeros": jc.BelowLimit({"A": 1})}, "part in `limits`"),
        ({"formula": MODEL + " + I(x < -2.2)"}, "all the rows of some level"),
        (COVARIATE | {"formula": "y ~ soil * x", "method": None}, "cannot be in an interaction"),
        ({"vcov": "bootstrap"}, "BelowLimit"),
        ({"penalty": jc.Lasso(0.1)}, "BelowLimit"),
        ({"available": "nonzero"}, "BelowLimit"),
        ({"method": "dirichlet_multinomial"}, "BelowLimit"),
        ({"data": TEXT, "zeros": None}, "BelowLimit"),
    ],
)
def test_what_cannot_be_imputed_is_named(changes, named):
    with pytest.raises(jc.DataError, match=named):
        jc.fit(**{"formula": MODEL, "data": SEEN, "method": "logratio", "zeros": RULE} | changes)


def test_what_reads_one_table_refuses(fit):
    with pytest.raises(jc.DataError, match="BelowLimit"):
        fit.bootstrap(10)


def test_a_blank_in_a_first_look_names_no_fit():
    with pytest.warns(UserWarning, match="missing values in 'a'.$"):
        jc.explore(TRUE.assign(a=TRUE.a.shift()), PARTS)
