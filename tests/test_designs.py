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
DATA["subgroup"] = DATA.w * ((DATA.z > 0.5) & (DATA.site != 31))
CR2 = {"vcov": "CR2", "cluster": "site"}
SURVEY = {"weights": "w", "cluster": "psu", "strata": "stratum"}
CASES = {
    "hc2_weights": ("", {"vcov": "HC2", "weights": "w"}),
    "hc2_effects": ("| site + wave", {"vcov": "HC2", "weights": "w"}),
    "hc2_many_levels": ("| pair", {"vcov": "HC2"}),
    "cr2": ("", CR2),
    "cr2_weights": ("", CR2 | {"weights": "w"}),
    "cr2_effects": ("| site + wave", CR2),
    "cr2_both": ("| site + wave", CR2 | {"weights": "w"}),
    "cr2_many_levels": ("| pair", CR2),
    "survey": ("", SURVEY | {"vcov": "HC1"}),
    "survey_rows": ("", SURVEY | {"vcov": "HC1", "cluster": None}),
    "survey_subgroup": ("", SURVEY | {"vcov": "HC1", "weights": "subgroup"}),
    "survey_many_levels": ("| pair", SURVEY | {"vcov": "HC1"}),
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
    monkeypatch.setattr("jaxcoda.inference.cr2.MAX_WORK", 0)
    with pytest.raises(jc.DataError, match="CR2.*at most 100 intervals"):
        jc.fit("y ~ x + z", DATA, **CR2).predict_interval(DATA)
    monkeypatch.setattr("jaxcoda.inference.sampling.DENSE_LIMIT", 50)
    with pytest.raises(jc.DataError, match="CR2.*at most 50 parameters"):
        jc.fit("y ~ x + z | pair", DATA, **CR2).tidy()


def test_a_saved_survey_still_counts_the_clusters_outside_its_subgroup(tmp_path):
    fit = jc.fit("y ~ x + z", DATA, **SURVEY | {"weights": "subgroup"})
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(jc.load(tmp_path / "fit").tidy(), fit.tidy())
    assert "within stratum (8 strata)" in str(jc.load(tmp_path / "fit").summary())


def test_differences_between_strata_are_no_noise():
    """Strata 1 to 8 have the means 10 to 80, which would be nearly all the noise of an unstratified mean."""
    data = DATA.assign(y=DATA.y + 10 * DATA.stratum)
    options = {"strata": "stratum", "vcov": "HC1"}
    want = jc.fit("y ~ x + z", data, **options).tidy().std_error[0]
    fit = jc.fit("y ~ x + z", data, strata="stratum")
    assert want < 0.8 * jc.fit("y ~ x + z", data).tidy().std_error[0]
    assert_allclose([own.tidy().std_error[0] for own in (fit, fit.bootstrap(400))], want, rtol=0.1)


def test_an_effect_for_each_stratum_of_two_clusters_leaves_the_noise_in():
    """Centering would remove all of it from a contrast between the two."""
    pairs = DATA.assign(stratum=np.arange(120) // 10, site=np.arange(120) // 5, x=np.arange(120) // 5 % 2)
    plain = jc.fit("y ~ x | stratum", pairs, cluster="site").tidy()
    fit = jc.fit("y ~ x | stratum", pairs, cluster="site", strata="stratum")
    assert_allclose(fit.tidy().std_error, plain.std_error, rtol=1e-6)
    assert fit.tidy().df[0] <= 12


def test_strata_refuse_what_they_cannot_honor():
    with pytest.raises(jc.DataError, match="'stratum', stratum 3 has a single cluster of 'psu'"):
        jc.fit("y ~ x + z", DATA.query("site != 31"), **SURVEY)
    with pytest.raises(jc.DataError, match="With `strata`, `vcov`"):
        jc.fit("y ~ x + z", DATA, vcov="CR2", **SURVEY)
    with pytest.raises(jc.DataError, match="With `strata`, use kind='weights'"):
        jc.fit("y ~ x + z", DATA, **SURVEY).bootstrap(kind="resample")


def test_a_term_is_tested_on_the_stratified_errors_if_the_clusters_support_it():
    fit = jc.fit("y ~ x + C(wave)", DATA, **SURVEY)
    tests = fit.term_tests()
    assert tests.test.tolist() == ["Wald", "sign-flip score"]
    assert_allclose(tests.p_value["x"], fit.tidy().set_index("term").p_value["x"], rtol=1e-6)
