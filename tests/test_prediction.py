"""Prediction intervals of the divergences cover each kind of row, and not just rows on average."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LAKE, close, simulated
from scipy import stats

import jaxcoda as jc
from jaxcoda.losses.base import NewRows
from jaxcoda.losses.likelihoods import DirichletMultinomial, Multinomial

ABC = list("abc")
FITTED, NEW = 2000, 1500
NOISES = {
    "dirichlet": lambda rng, mean, depth: rng.gamma(20 * mean),
    "logistic-normal": lambda rng, mean, depth: mean * np.exp(0.5 * rng.normal(size=mean.shape)),
    "counts": lambda rng, mean, depth: rng.multinomial(depth, close(rng.gamma(100 * mean))),
}


@pytest.mark.parametrize(("noise", "method"), [*((name, "kl") for name in NOISES), ("counts", "dirichlet_multinomial")])
def test_small_and_large_shares_are_covered_at_every_depth(noise, method):
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-2, 2, FITTED), np.repeat([-1.8, 1.8], NEW)]
    depth = np.resize([100, 10_000], len(x))
    y = NOISES[noise](rng, close(np.exp(np.outer(x, [1, 0, 0]) - [1, 0, 0])), depth)
    data = pd.DataFrame(y, columns=list("abc")).assign(x=x)
    fit, share = jc.fit("a + b + c ~ x", data[:FITTED], method=method), close(y[FITTED:])[:, 0]

    def covered(rows):
        table = fit.predict_interval(rows, kind="prediction").query("part == 'a'")
        return ((table.conf_low <= share) & (share <= table.conf_high)).to_numpy().reshape(2, -1, 2)

    assert_allclose(covered(data[FITTED:]).mean(axis=1), 0.95, atol=0.035)
    assert_allclose(covered(data[FITTED:][["x"]]).mean(axis=(1, 2)), 0.95, atol=0.035)


def test_rows_that_depend_on_each_other_get_no_prediction_interval(lake):
    with pytest.raises(jc.DataError, match="NeweyWest denies"):
        jc.fit(LAKE, lake, vcov=jc.NeweyWest(2)).predict_interval(lake, kind="prediction")


def bounds(fit, rows):
    return fit.predict_interval(rows, "prediction")[["conf_low", "conf_high"]].to_numpy()


@pytest.mark.parametrize("totals", [100, 1000, 1440, np.arange(35) * 15 + 600])
def test_whole_numbers_that_are_no_counts_get_the_interval_of_their_shares(totals):
    data = simulated(35, noise=0.02)
    data[ABC] = np.round(close(data[ABC]) * np.reshape(totals, (-1, 1)))
    shares = data.assign(**jc.closure(data[ABC]))
    found, wanted = (bounds(jc.fit("a + b + c ~ x + z", table), table) for table in (data, shares))
    if np.ndim(totals):
        assert_allclose(np.diff(found).mean(), np.diff(wanted).mean(), rtol=0.15)
    else:
        assert_allclose(found, wanted, atol=1e-6)


@pytest.fixture
def counts():
    data = simulated()
    return data.assign(**(jc.closure(data[ABC]) * np.resize([30, 20_000], (50, 1))).round())


def test_part_of_a_response_does_not_pass_for_none(counts):
    fit = jc.fit("a + b + c ~ x + z", counts)
    with pytest.raises(jc.DataError, match="lacks the column 'c'"):
        bounds(fit, counts.drop(columns="c"))
    with pytest.warns(UserWarning, match="blank in row 0"):
        assert_allclose(bounds(fit, counts[:1].assign(c=np.nan)), bounds(fit, counts[:1][["x", "z"]]))


@pytest.mark.parametrize("method", ["kl", "zadr", "multinomial", "dirichlet_multinomial"])
def test_a_row_has_one_interval_wherever_it_stands(counts, method):
    fit = jc.fit("a + b + c ~ x + z", counts, method=method)
    for rows in (counts, counts[["x", "z"]]):
        assert_allclose(bounds(fit, rows[::-1]).reshape(50, -1)[::-1], bounds(fit, rows).reshape(50, -1), atol=1e-9)


def test_quantiles_of_counts_are_exact(counts):
    fit = jc.fit("a + b + c ~ x + z", counts).estimate.fitted
    shares, totals, tails = np.tile([[0.001], [0.3], [0.699]], 3), np.array([1, 31, 900]), np.array([0.025, 0.975])
    new, precision = NewRows(shares, np.full(3, 10.0), totals), 10 * (1 - 3 / 50)
    for loss, exact in (
        (Multinomial(), stats.binom(totals, shares)),
        (DirichletMultinomial(), stats.betabinom(totals, shares * precision, (1 - shares) * precision)),
    ):
        assert_allclose(loss.quantiles(fit, new, tails), exact.ppf(tails[:, None, None]) / totals)


@pytest.mark.parametrize("method", ["kl", "multinomial"])
def test_parts_that_are_expressions_have_their_totals_in_new_rows(method, tmp_path):
    rng, n = np.random.default_rng(0), np.resize([10, 1000], 60)
    data = pd.DataFrame({"n": n, "a": rng.binomial(n, 0.3), "x": rng.normal(size=60)}).eval("b = n - a")
    plain, fit = (jc.fit(f"a + {other} ~ x", data, method=method) for other in ("b", "I(n - a)"))
    fit.save(tmp_path / "fit.jaxcoda")
    for own in (fit, jc.load(tmp_path / "fit.jaxcoda")):
        for rows in (data, data[["x"]], data.assign(a=np.nan, b=np.nan)):
            assert_allclose(bounds(own, rows), bounds(plain, rows))
        found, wanted = (each.elasticities("x", "eydx", at=data, average="aggregate") for each in (own, plain))
        assert_allclose(found.estimate, wanted.estimate)
    coded = data.assign(c=data.a.astype("category"))
    assert_allclose(bounds(jc.fit("c + I(n - a) ~ x", coded, method=method), coded), bounds(plain, data))
    with pytest.raises(jc.DataError, match="lacks the column 'a'"):
        bounds(fit, data[["n", "x"]])


@pytest.mark.parametrize("method", ["kl", "dirichlet_multinomial"])
@pytest.mark.filterwarnings("ignore:The counts vary no more")
def test_deep_rows_allow_for_the_overdispersion_that_shallow_ones_cannot_show(method):
    rng, covered = np.random.default_rng(0), []
    for _ in range(10):
        counts = rng.multinomial(np.repeat([15, 5000], [60, 60]), rng.dirichlet([30, 20, 10], 120))
        data = pd.DataFrame(counts, columns=ABC).assign(x=rng.normal(size=120))
        low, high = bounds(jc.fit("a + b + c ~ x", data[:60], method=method), data[60:]).T
        covered.append((low <= (shares := close(counts[60:]).ravel())) & (shares <= high))
    assert np.mean(covered) >= 0.93
