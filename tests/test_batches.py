import pickle
import re

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LAKE, SEDIMENT, close, simulated
from scipy import special

import jaxcoda as jc
from jaxcoda.estimation.members import fit_member, plain_rows
from jaxcoda.estimation.simulation import simulate, true_coefficients
from jaxcoda.losses import METHODS
from jaxcoda.models import Softmax, template
from jaxcoda.runtime import batches as engine
from jaxcoda.runtime import linalg

TABLES = [simulated(seed=seed) for seed in range(3)]
Y, X = np.stack([t[list("abc")] for t in TABLES]), np.stack([t[["x"]] for t in TABLES])
WEIGHTS = np.random.default_rng(0).exponential(size=(2, 1, 50))


@pytest.mark.parametrize("method", ["kl", "js", "tv", "logratio", "zadr"])
def test_leading_axes_broadcast_and_match_single_fits(method):
    batch = jc.fit_batch(Y, X, method, WEIGHTS)
    single = jc.fit("a + b + c ~ x", TABLES[2].assign(w=WEIGHTS[1, 0]), method=method, weights="w")
    assert batch.params.shape == (2, 3, 2, 3) and batch.converged.all()
    assert_allclose(batch.params[1, 2], single.params, atol=1e-5 if method == "tv" else 1e-9)
    assert_allclose(batch.objective[1, 2], single.objective, rtol=1e-8)
    assert_allclose(jc.fit_batch(Y[2], X[2], method, WEIGHTS[1, 0]).params, single.params, atol=1e-7)


def test_bad_members_are_flagged_and_spoil_no_other():
    y, x, w = np.stack([Y[0]] * 7), np.stack([X[0]] * 7), np.ones((7, 50))
    y[1, 3, 0], x[2], y[3, :, 1], w[4, 2] = -1, 5, 0, -1
    y[5] = np.eye(3)[np.digitize(X[0, :, 0], [-0.4, 0.4])]
    x[6, 0], y[6, 1], x[6, 2], w[6, :3] = np.nan, np.nan, 1e200, 0
    with pytest.warns(UserWarning, match="5 of 7"):
        batch = jc.fit_batch(y, x, weights=w)
    assert batch.converged.tolist() == [True, *[False] * 5, True] and np.isnan(batch.params[1:6]).all()
    for member, rows in [(0, TABLES[0]), (6, TABLES[0][3:])]:
        single = jc.fit("a + b + c ~ x", rows)
        assert_allclose(batch.params[member], single.params, atol=1e-9)
        assert_allclose(batch.objective[member], single.objective)


@pytest.mark.parametrize(
    ("y", "x", "method", "named"),
    [
        (Y, X[:2], "kl", "broadcast"),
        (Y, X[..., 0], "kl", "must be"),
        (-Y, X, "kl", "negative"),
        (Y * [0, 1, 1], X, "dirichlet", "zadr"),
    ],
)
def test_input_that_spoils_every_member_is_an_error(y, x, method, named):
    with pytest.raises(jc.DataError, match=named):
        jc.fit_batch(y, x, method)


def test_bootstrap_agrees_with_the_sandwich_whatever_the_batch_size(lake, monkeypatch):
    fit = jc.fit(LAKE, lake, vcov="HC0")
    boot = fit.bootstrap(1000, seed=3)
    assert boot.failed == 0 and boot.draws.shape == (1000, 2, 3) and "1,000 replicates" in str(boot.summary())
    assert_allclose(boot.draws.std(axis=0), fit.bse, rtol=0.15)
    # The percentiles move out from the estimate, by little with 39 rows.
    table, lowest = boot.tidy(level=0.9), np.quantile(boot.draws, 0.05, axis=0).ravel()
    assert (table.conf_low < lowest).all() and (
        table.estimate - table.conf_low < 1.25 * (table.estimate - lowest)
    ).all()
    assert_allclose(boot.bias, boot.draws.mean(axis=0) - fit.params)
    monkeypatch.setattr(engine, "CPU_VALUES", 1)
    assert_allclose(fit.bootstrap(7, seed=3).draws, boot.draws[:7], atol=1e-9)
    assert not np.allclose(fit.bootstrap(7, seed=4).draws, boot.draws[:7])


def outer_sums(shared, number):
    """Takes 100 x 100 values for each member."""
    table = jax.lax.optimization_barrier(shared[:, None] * shared + number)
    return table.sum()


@pytest.mark.parametrize(
    ("budget", "fits", "tried"),
    [(None, 64, [64]), (1 << 30, 64, [64]), (10**6, 64, [64, 8]), (None, 16, [64, 32, 16]), (10**6, 4, [64, 8, 4])],
)
def test_a_batch_keeps_to_its_budget_and_halves_when_memory_runs_out(budget, fits, tried, monkeypatch):
    compiled, calls, make = [], [], engine.program

    class Cramped(engine.Program):
        def __call__(self, leaves):
            calls.append(batch := len(leaves[-1]))
            if batch > fits and leaves[-1][0] > 0:  # after the first chunk, whose results must be kept
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            return super().__call__(leaves)

    def program(mapped, static, *rest):
        compiled.append(static[1])
        return Cramped(*make(mapped, static, *rest))

    monkeypatch.setattr(engine, "program", program)
    monkeypatch.setattr(engine, "memory_budget", lambda: budget)
    sums = engine.map_members(outer_sums, np.ones(100), np.asarray, 150, working_set=1)
    assert_allclose(sums, 10_000 * (1 + np.arange(150)))
    assert sorted(set(compiled), reverse=True) == tried and max(calls) * 80_000 <= (budget or np.inf)


def test_cluster_bootstrap_moves_whole_clusters():
    data = pd.concat([TABLES[0]] * 4).reset_index(names="g")
    fit = jc.fit("a ~ x", data, cluster="g")
    for kind in ("weights", "resample"):
        assert_allclose(fit.bootstrap(1000, kind=kind).bse, fit.bse, rtol=0.15)


@pytest.mark.parametrize("right", ["g", "0 + g"])
def test_a_resample_that_loses_a_level_is_counted(right):
    with pytest.warns(UserWarning, match="rest on few rows"):
        fit = jc.fit(f"a + b + c ~ {right}", TABLES[0].assign(g=["rare"] * 2 + ["usual"] * 48))
    with pytest.warns(UserWarning, match="bootstrap replicates failed"):
        boot = fit.bootstrap(400, kind="resample")
    assert 0.08 < boot.failed / 400 < 0.18 and np.isnan(boot.draws).any(axis=(1, 2)).sum() == boot.failed
    assert np.isfinite(boot.bse).all(axis=None) and fit.bootstrap(400).failed == 0


def test_tv_bootstraps_when_first_asked(lake):
    fit = jc.fit(LAKE, lake, method="tv")
    assert_allclose(fit.bse, jc.fit(LAKE, lake).bse, rtol=0.7)
    assert fit.draws.shape == (1000, 2, 3)


def test_groups_equal_their_own_fits():
    tables = {"small": simulated(20, 1), "large": simulated(110, 2), "flat": simulated(30, 3).assign(x=1.0)}
    data = pd.concat(tables, names=["g", None]).reset_index("g")
    with pytest.warns(UserWarning, match="1 of 3 groups"):
        fits = jc.fit_groups("a + b + c ~ scale(x)", data, by="g")
    assert list(fits) == ["large", "small"] and "scale(x)" in fits.failed["flat"]
    table = fits.tidy()
    for name in fits:
        want = jc.fit("a + b + c ~ scale(x)", tables[name]).tidy()
        assert_allclose(table[table.g == name][["estimate", "std_error"]], want[["estimate", "std_error"]], atol=1e-9)
    with pytest.raises(jc.DataError, match="Did you mean 'x'"):
        jc.fit_groups("a + b + c ~ xx", data, by="g")


def test_comparison_scores_the_rows_as_observed(lake):
    lake.loc[4, "clay"], folds, zeros = 0, np.arange(39) % 3, jc.ZeroReplacement(value=0.5)
    table = jc.compare_methods(LAKE, lake, ["kl", "logratio"], folds=folds, zeros=zeros)
    for method in table.index:
        fits = [jc.fit(LAKE, lake[folds != k], method=method, zeros=zeros) for k in range(3)]
        means = [
            special.rel_entr(close(lake[SEDIMENT])[folds == k], fits[k].predict(lake[folds == k]).to_numpy()).sum() / 13
            for k in range(3)
        ]
        assert_allclose(table.loc[method, ["kl", "kl_std_error"]], [np.mean(means), np.std(means) / np.sqrt(2)])
    repeated = [jc.compare_methods(LAKE, lake, ["kl"], folds=3, repeats=2, seed=seed).kl.item() for seed in (0, 0, 1)]
    assert repeated[0] == repeated[1] != repeated[2]


def test_simulated_data_follow_the_study(x64):
    truth, draw = true_coefficients(0, 7, 2), jax.jit(simulate, static_argnums=2)
    plain, zeros, outliers = (
        draw(jax.random.key(0), truth, 2000, *flags) for flags in [(False, False), (True, False), (False, True)]
    )
    alr = np.log(plain.y[1:] / plain.y[0])
    assert_allclose(np.std(alr - truth.T @ plain.x, axis=1), 1, atol=0.06)
    assert np.bincount(np.sum(np.asarray(zeros.y) == 0, axis=0)).tolist() == [1500, 0, 500]
    longest = np.argsort(np.linalg.norm(alr, axis=0))[-100:]
    assert_allclose(np.log(outliers.y[1:] / outliers.y[0]), alr * np.where(np.isin(np.arange(2000), longest), 3, 1))


def test_study_finds_least_squares_unbiased():
    table = jc.bias_study([200], [3], [1], ["logratio"], replicates=200).iloc[0]
    # Four coefficients with variance 1 / n each: the error is a chi variable on 4 degrees, over sqrt(n).
    assert abs(table.error - 1.88 / np.sqrt(200)) < 3 * table.mc_error
    assert table.bias < 0.03 and table.relative < 1 and table.failed == 0
    with pytest.raises(jc.DataError, match="zadr"):
        jc.bias_study([200], [3], [1], ["dirichlet"], with_zeros=True)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="LAPACK is the CPU's")
@pytest.mark.parametrize("method", ["js", "tv", "logratio", "dirichlet"])
def test_a_cpu_batch_makes_no_batched_lapack_call(x64, method):
    """Such calls hung when two chunks ran at once."""
    loss = METHODS[method]
    rows = plain_rows(loss, np.ones((linalg.TINY + 1, 40)), np.ones((4, 40)), np.ones(40), None)
    batch = jax.jit(jax.vmap(lambda w: fit_member(loss, template(loss, Softmax(), rows), rows.replace(weights=w))))
    batch_axes = set(re.findall(r'num_batch_dims = "(\d+)"', batch.lower(np.ones((5, 40))).as_text()))
    assert batch_axes == {"0"}


def test_a_masked_value_is_missing():
    data = simulated()
    with pytest.raises(jc.DataError, match="`x` is missing or infinite in row"):
        jc.fit_batch(data[list("abc")], np.ma.masked_greater(data[["x"]].to_numpy(), 1))


@pytest.mark.filterwarnings("ignore:Group")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("a + b + c ~ x + z", {}),
        ("a + b + c ~ x + z", {"method": "dirichlet", "weights": "w"}),
        ("log(a) ~ 0 + x + z", {}),
    ],
)
def test_groups_solved_as_whole_arrays_give_their_own_fits_tables(formula, options):
    """Among them are groups of unequal size, one with a blank, and one with a row of high leverage."""
    data = simulated(260).assign(g=np.r_[np.arange(240) % 6, [1] * 20], w=np.linspace(1, 3, 260))
    data.loc[2, "x"], data.loc[3, "z"] = np.nan, 30
    fits = jc.fit_groups(formula, data, "g", **options)
    table = fits.tidy(level=0.9)
    assert sum(len(keys) for _, keys in fits._alike) == 4
    assert table.g.unique().tolist() == list(fits) == list(range(6))
    for key, fit in pickle.loads(pickle.dumps(fits)).items():
        got = table[table.g == key].drop(columns="g").reset_index(drop=True)
        pd.testing.assert_frame_equal(got, fit.tidy(level=0.9), rtol=1e-6)
        assert fit.nobs == len(data[data.g == key].dropna())


@pytest.mark.parametrize("method", ["kl", "logratio"])
def test_a_group_of_high_leverage_leaves_the_errors_of_the_others_alone(method):
    data = simulated(220).assign(g=np.arange(220) >= 110, x=np.r_[np.arange(110) % 2, np.arange(110) % 9 == 0])
    fits, columns = jc.fit_groups("a + b + c ~ x", data, "g", method=method), ["std_error", "df"]
    assert_allclose(fits.tidy()[columns], pd.concat([fits[g].tidy() for g in fits])[columns], rtol=1e-6)
