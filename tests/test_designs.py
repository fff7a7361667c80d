"""Errors for clustered and stratified samples, against R's estimatr and survey (reference/designs.R)."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcoda as jc

pytestmark = pytest.mark.filterwarnings("ignore:These coefficients rest on few")
HERE = Path(__file__).parent / "reference"
R = json.loads((HERE / "designs.json").read_text())
DATA = pd.read_csv(HERE / "designs.csv").assign(a=lambda d: np.exp(d.y), b=1.0)
CR2 = {"vcov": "CR2", "cluster": "site"}
CASES = {
    "hc2_weights": ("", {"vcov": "HC2", "weights": "w"}),
    "hc2_effects": ("| site + wave", {"vcov": "HC2", "weights": "w"}),
    "hc2_many_levels": ("| pair", {"vcov": "HC2"}),
    "cr2": ("", CR2),
    "cr2_weights": ("", CR2 | {"weights": "w"}),
    "cr2_effects": ("| site + wave", CR2),
    "cr2_both": ("| site + wave", CR2 | {"weights": "w"}),
    "cr2_many_levels": ("| pair", CR2),
}


def slopes(table):
    return table.set_index("term").loc[["x", "z"], ["std_error", "df"]].T


@pytest.mark.parametrize("name", CASES)
def test_errors_and_degrees_of_freedom_match_r(name):
    effects, options = CASES[name]
    table = jc.fit(f"y ~ x + z {effects}", DATA, **options).tidy()
    assert_allclose(slopes(table), [R[name]["se"], R[name]["df"]], rtol=1e-6)


def test_cr2_of_log_ratios_and_of_the_total_is_that_of_each_regression(tmp_path):
    fit = jc.fit("a + b ~ x + z", DATA, method=jc.LogRatio(total=True), **CR2)
    fit.save(tmp_path / "fit", data=False)
    for table in (fit.tidy("alr", reference="b"), jc.load(tmp_path / "fit").tidy("alr", reference="b")):
        assert_allclose(slopes(table.query("part == 'a'")), [R["cr2"]["se"], R["cr2"]["df"]], rtol=1e-6)
    total = jc.fit("log(a + b) ~ x + z", DATA, **CR2).tidy()
    assert_allclose(slopes(fit.tidy().query("part not in ['a', 'b']")), slopes(total), rtol=1e-6)


def test_cr2_refuses_what_it_cannot_do(monkeypatch):
    with pytest.raises(jc.DataError, match="CR2.*one column in `cluster`"):
        jc.fit("y ~ x + z", DATA, vcov="CR2")
    with pytest.raises(jc.DataError, match="CR2.*by-part"):
        jc.fit("a + b ~ price", DATA, by_part={"price": {"a": "x", "b": "z"}}, **CR2)
    monkeypatch.setattr("jaxcoda.inference.sampling.DENSE_LIMIT", 50)
    with pytest.raises(jc.DataError, match="CR2.*at most 50 parameters"):
        jc.fit("y ~ x + z | pair", DATA, **CR2).tidy()
