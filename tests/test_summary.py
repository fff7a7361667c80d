"""The summary: right for two parts, aligned, and short for large models."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from samples import LAKE

import jaxcoda as jc
from jaxcoda.presentation import summary
from jaxcoda.presentation.layout import as_text, readable


def test_a_binary_outcome_has_the_odds_ratios_of_a_logistic_regression(lake):
    data = lake.assign(silty=(lake.silt > 48) * 1)
    shown = jc.fit("silty + I(1 - silty) ~ log(depth)", data).summary()
    ((title, table),) = shown.tables.items()
    logit = smf.logit("silty ~ np.log(depth)", data).fit(disp=False)
    assert title == "Log odds of silty against I(1 - silty)" and "odds_ratio" in str(shown)
    assert_allclose(table["odds_ratio"], np.exp(logit.params), rtol=1e-6)
    assert_allclose(np.log(table[["ratio_low", "ratio_high"]]), table[["conf_low", "conf_high"]])


def test_points_align_and_limits_are_named():
    table = pd.DataFrame({"term": list("aabb"), "estimate": [-120.5, np.inf, 0.00123, np.nan]})
    lines = as_text(readable(table.assign(std_error=[11, np.nan, 0.001, np.nan], p_value=3e-111))).splitlines()
    assert [line.split()[-3:] for line in lines[1::2]] == [
        ["-120.5", "11.0", "<0.001"],
        ["0.00123", "0.00100", "<0.001"],
    ]
    assert lines[1].index(".") == lines[3].index(".") and "inf" in lines[2] and "NaN" in lines[4]


def test_a_factor_of_many_levels_is_named_and_not_printed(dummies):
    shown = dummies.summary()
    assert "C(state)[" not in str(shown) and "12 of the 306 lines of tidy(), without C(state)" in str(shown)
    assert len(shown.tables["Coefficients (clr)"]) == 306


def test_many_parts_are_cut_to_the_largest(rodents, monkeypatch):
    assert " -inf" in str(rodents.summary())
    monkeypatch.setattr(summary, "MAX_LINES", 30)
    ((title, table),) = rodents.summary().printed.items()
    assert set(table.part) == set(rodents.fittedvalues.mean().nlargest(8).index) and "the 15 smaller parts" in title


def test_a_long_penalized_table_loses_its_zeros_first(lake, monkeypatch):
    monkeypatch.setattr(summary, "MAX_LINES", 4)
    ((title, table),) = jc.fit(LAKE, lake, penalty=jc.Lasso(50.0)).summary().printed.items()
    assert set(table.term) == {"Intercept"} and "are 0" in title


def test_labels_stay_text_in_a_notebook(lake):
    data = lake.rename(columns={"sand": "<b>"})
    page = jc.fit("s ~ log(depth)", data, parts={"s": ["<b>", "silt", "clay"]}).summary()._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "&lt;0.001" in page
