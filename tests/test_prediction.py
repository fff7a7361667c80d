"""Prediction intervals of the divergences cover each kind of row, and not just rows on average."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LAKE, close

import jaxcoda as jc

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
