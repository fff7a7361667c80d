"""Interactions with cells that no row reaches, against least squares on a column for each cell that occurs."""

import numpy as np
import pandas as pd
import pytest
from markets import LINES, fit_market
from numpy.testing import assert_allclose

import jaxcoda as jc
from jaxcoda.design.problem import prepare

RNG = np.random.default_rng(0)
PANEL = pd.DataFrame({"unit": np.repeat(np.arange(15), 4), "year": np.tile(np.arange(4), 15)})
PANEL = PANEL.assign(start=np.array([1, 3, 9])[PANEL.unit % 3], x=RNG.uniform(1, 2, 60), z=RNG.uniform(1, 2, 60))
PANEL = PANEL.assign(post=1 * (PANEL.year >= PANEL.start), dose=lambda d: d.post * d.x)
PANEL = PANEL.assign(y=PANEL.post * (PANEL.year - PANEL.start + 1) + 0.1 * RNG.normal(size=60))
TREATED, COHORTS = PANEL.query("post == 1"), "y ~ post:C(start):C(year) | unit + year"


@pytest.fixture(scope="module")
def fit():
    return jc.fit(COHORTS, PANEL, cluster="unit")


def test_each_cohort_has_an_effect_in_each_of_its_treated_periods(fit):
    cells = pd.get_dummies((10 * PANEL.start + PANEL.year).where(PANEL.post == 1))
    x = np.hstack([cells, pd.get_dummies(PANEL.unit), pd.get_dummies(PANEL.year)]).astype(float)
    want = np.linalg.lstsq(x, PANEL.y)[0][:4]
    assert list(fit.params.index) == [f"post:C(start)[{s}]:C(year)[{t}]" for s, t in ((1, 1), (1, 2), (1, 3), (3, 3))]
    assert_allclose(fit.params.y, want)
    assert_allclose(fit.contrasts("post", at=TREATED).estimate, want.mean())
    assert fit.summary().facts["Empty cells"] == "8 of post:C(start):C(year), left out"
    assert fit.term_tests().df.tolist() == [4]


def test_a_row_in_an_empty_cell_is_refused_also_after_saving(fit, tmp_path):
    fit.save(tmp_path / "fit", data=False)
    for each in (fit, jc.load(tmp_path / "fit")):
        assert_allclose(each.predict(PANEL), fit.fittedvalues)
        with pytest.raises(jc.DataError, match=r"No row fitted lies in post:C\(start\)\[1\]:C\(year\)\[0\]"):
            each.predict(PANEL.assign(post=1))
        with pytest.raises(jc.DataError, match="No row fitted"):
            each.contrasts("post", at=PANEL)


def test_a_slope_into_an_empty_cell_is_refused():
    fit = jc.fit("y ~ dose:C(start) | unit + year", PANEL)
    assert_allclose(fit.elasticities("dose", "dydx", TREATED, by="start").estimate, fit.params.y)
    assert_allclose(fit.elasticities("dose").estimate, (fit.fittedvalues - fit.predict(PANEL.assign(dose=0.0))).mean())
    with pytest.raises(jc.DataError, match=r"dose:C\(start\)\[9\]"):
        fit.elasticities("dose", "dydx")


@pytest.mark.parametrize("gone", ["start == 1 and year == 0", "start == 1 and year == 2", "start == 9 and year > 1"])
@pytest.mark.parametrize(
    ("terms", "numbers"),
    [
        ("C(start) * C(year)", 1),
        ("C(start):C(year)", 1),
        ("C(start, Sum) * C(year, Helmert)", 1),
        ("C(start) * C(year) * x", 2),
        ("0 + mix:C(start):C(year)", 1),
    ],
)
def test_any_coding_keeps_one_column_for_each_cell_that_occurs(gone, terms, numbers):
    data = PANEL.query(f"not ({gone})")
    problem = prepare(f"y ~ {terms}", data, parts={"mix": ["x", "z"]})
    design = problem.spec.design
    x = design.basis(design.spans[0]).T @ problem.x
    assert np.linalg.matrix_rank(x) == len(x) == numbers * data.groupby(["start", "year"]).ngroups


def test_a_by_part_interaction_loses_its_empty_cells():
    lines = LINES.assign(deal=LINES.deal * (LINES.region == "north"))
    got, want = (fit_market(f"units ~ price + {term}", lines) for term in ("deal:region", "deal"))
    assert_allclose(got.fittedvalues, want.fittedvalues)
    with pytest.raises(jc.DataError, match=r"deal:region\[south\]"):
        got.predict(LINES)


def test_a_penalty_determines_the_empty_cells():
    assert len(prepare("y ~ post:C(start):C(year)", PANEL, penalized=True).spec.design.columns) == 13


def test_coefficients_that_compare_with_an_empty_cell_are_not_reported():
    data = PANEL.query("not (start == 3 and year == 0)")
    with pytest.warns(UserWarning, match=r"C\(start\)\[T.3\].* would compare"):
        fit = jc.fit("y ~ C(start) * C(year)", data, vcov="classical")
    table, whole = fit.tidy().set_index("term"), jc.fit("y ~ C(start) * C(year)", PANEL, vcov="classical").params.y
    needy = table.index.str.contains("T.3]:", regex=False) | (table.index == "C(start)[T.3]")
    assert table[needy].drop(columns="part").isna().all(axis=None)
    assert_allclose(table.estimate[~needy], whole[table.index[~needy]])
    with pytest.warns(UserWarning, match="would compare"):
        assert fit.term_tests().df.tolist() == [0, 3, 5]


def test_a_slope_that_one_level_lacks_leaves_the_levels_their_coefficients():
    assert jc.fit("y ~ C(start, Treatment(9)) + C(start, Treatment(9)):dose", PANEL).params.notna().all(axis=None)


def test_an_event_study_without_its_base_period_has_no_coefficients():
    data = PANEL.assign(ever=1 * (PANEL.start == 3)).query("not (ever == 1 and year == 2)")
    with pytest.warns(UserWarning, match="would compare"):
        fit = jc.fit("x + z ~ ever:C(year, Treatment(2)) | unit + year", data, method="logratio")
    assert fit.params.isna().all(axis=None)
    with pytest.raises(jc.DataError, match="would compare"):
        fit.changed_parts(fit.params.index[0])
