"""What a panel gets unasked: clusters, and slopes without the bias of a short panel."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxcoda as jc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMULA = "a + b + c ~ x | unit + year"
SLOPES = np.array([0.5, -0.3, 0])


def shares(rng, mean):
    return rng.gamma(5 * mean) + 1e-12


def panel(units, periods, noise=shares, seed=0):
    rng = np.random.default_rng(seed)
    taste = rng.normal(0, 0.7, (units, 1, 3))
    x = 0.5 * taste[..., 0] + rng.normal(size=(units, periods))
    mean = special.softmax(taste + x[..., None] * SLOPES, axis=-1).reshape(-1, 3)
    data = pd.DataFrame(noise(rng, mean), columns=list("abc")).assign(x=x.ravel())
    data["effect"] = mean[:, 0] * (SLOPES[0] - mean @ SLOPES)
    return data.assign(unit=data.index // periods, year=data.index % periods)


def test_a_panel_is_clustered_by_its_first_factor(tmp_path):
    data = panel(12, 5).assign(one=1, half=lambda d: d.year > 2)

    def clusters(formula="log(a) ~ x | unit + year", **options):
        return jc.fit(formula, data, **options).estimate.spec.cluster

    assert clusters() == clusters(vcov="robust") == ("unit",)
    assert clusters(cluster=False) == clusters(vcov="HC1") == clusters("log(a) ~ x | one") == ()
    named = jc.fit("log(a) ~ x | unit + year", data, cluster="unit")
    assert_allclose(jc.fit_groups("log(a) ~ x | unit + year", data, "one")[1].bse, named.bse)

    crossed = jc.fit("log(a) ~ x | unit:half", data)
    assert "clustered by unit:half (24 clusters)" in str(crossed.summary())
    for fit in (crossed, jc.fit("log(a) ~ x | unit:half", data, cluster=False)):
        fit.save(tmp_path / "fit")
        assert_allclose(jc.load(tmp_path / "fit").bse, fit.bse)
