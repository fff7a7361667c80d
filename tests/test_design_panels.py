"""Absorbed factors, clusters, and what is said before a design is built."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcoda import DataError
from jaxcoda.design.blanks import naming_blanks
from jaxcoda.design.matrix import Design
from jaxcoda.design.moves import Slots
from jaxcoda.design.points import points
from jaxcoda.design.problem import prepare

N, RNG = 24, np.random.default_rng(0)
UNIT, YEAR = 5 - np.arange(N) // 4, np.arange(N) % 4
PANEL = pd.DataFrame(RNG.uniform(1, 2, (N, 3)), columns=["a", "b", "x"]).assign(
    unit=UNIT, year=2000 + YEAR, county=np.where(UNIT < 2, "north", "south"), g=np.resize(["p", "q", "r"], N)
)


def test_levels_are_numbered_and_the_intercept_goes():
    problem = prepare("a + b ~ x + g | unit + C(year) + county:year", PANEL, cluster=["county", "year"])
    design, want = problem.spec.design, [UNIT, YEAR, 4 * (UNIT >= 2) + YEAR]
    assert design.columns == ["x", "g[T.q]", "g[T.r]"] and problem.levels.dtype == np.int32
    assert [factor.label for factor in design.absorbed] == ["unit", "year", "county:year"]
    assert design.absorbed[2].levels[5] == ("south", 2001)
    assert_array_equal(problem.levels[:, :N], want)
    assert_array_equal(problem.sample.clusters, [UNIT < 2, YEAR])
    assert_allclose(points(problem.spec, None, PANEL[::-5]).matrix(), np.vstack([problem.x[:, :N], want]).T[::-5])
    assert list(Slots.of(design).names) == ["x"]


@pytest.mark.parametrize(
    ("right", "columns"),
    [("1 | unit", []), ("0 + g | unit", ["g[T.q]", "g[T.r]"]), ("I((x > 1.5) | (g == '|')) | unit", None)],
)
def test_any_right_side_stands_before_the_bar(right, columns):
    problem = prepare(f"a + b ~ {right}", PANEL)
    assert problem.spec.design.columns == (["I((x > 1.5) | (g == '|'))"] if columns is None else columns)
    assert points(problem.spec, problem.sample).matrix()[:, -1].tolist() == UNIT.tolist()


@pytest.mark.parametrize(
    "form",
    [str, float, lambda u: pd.Timestamp(2000 + u, 1, 1), lambda u: pd.Period(f"200{u}"), lambda u: u if u else "z"],
)
def test_a_factor_of_any_type_is_absorbed(form):
    data = PANEL.assign(unit=PANEL.unit.map(form))
    problem = prepare("a + b ~ . | unit", data[["a", "b", "x", "unit"]])
    assert problem.spec.design.columns == ["x"]
    assert [problem.spec.design.absorbed[0].levels[code] for code in problem.levels[0, :N]] == data.unit.tolist()


def test_there_is_no_limit_on_levels():
    data = pd.DataFrame({"y": np.arange(10_000.0), "unit": np.arange(10_000) // 2})
    assert prepare("y ~ 1 | unit", data).levels.max() == 4999


def test_an_unseen_level_is_named():
    spec = prepare("a + b ~ x | county:year", PANEL).spec
    with pytest.raises(DataError, match=r"county:year has level \('south', 2031\) in row 3,"):
        points(spec, None, PANEL[3:4].assign(year=2031)).matrix()


@pytest.mark.parametrize(
    ("right", "options", "message"),
    [
        ("x | log(year)", {}, r"Cannot absorb log\(year\)"),
        ("x |", {}, "No factor follows"),
        ("x | unit | year", {}, r"at most one \|"),
        ("x | unti", {}, "Did you mean 'unit'"),
        ("x", {"cluster": ["unit", "year", "g"]}, "list of two"),
        ("x", {"cluster": ["unit", "unit"]}, "two different"),
    ],
)
def test_mistakes_are_named(right, options, message):
    with pytest.raises(DataError, match=message):
        prepare(f"a + b ~ {right}", PANEL, **options)


def test_an_error_names_the_blanks_that_took_most_rows():
    data = PANEL.assign(a=PANEL.a.where(PANEL.index < 1))
    with (
        pytest.warns(UserWarning),
        pytest.raises(DataError, match="one level.*23 of 24 rows.*'a'.*available='nonblank'"),
    ):
        prepare("a + b ~ g", data)
    with pytest.warns(UserWarning):
        blanks = prepare("a + b ~ x", data).sample.blanks
    with pytest.raises(DataError, match="^Too few. This came after dropping 23"), naming_blanks(blanks):
        raise DataError("Too few.")
    assert not prepare("a + b ~ x", PANEL).sample.blanks


def test_a_design_is_counted_before_it_is_built(monkeypatch):
    def limit(design, rows, parts):
        raise DataError(f"{len(design.spans[0])} for {parts}")

    monkeypatch.delattr(Design, "matrix")
    with pytest.raises(DataError, match="72 for 2"):
        prepare("a + b ~ C(unit) * C(year) * g", PANEL, limit=limit)


def test_a_factor_may_keep_every_level():
    assert len(prepare("a + b ~ C(g, spans_intercept=False)", PANEL).spec.design.columns) == 4


@pytest.mark.parametrize("term", ["bs(x, df=4)", "cr(x, df=3, extrapolation='raise')"])
def test_a_row_outside_a_spline_is_named(term):
    spec = prepare(f"a + b ~ {term}", PANEL).spec
    with pytest.raises(DataError, match=rf"to {PANEL.x.max():.10g}, and cannot take 7 in row 5\..*extrapolation="):
        points(spec, None, PANEL.assign(x=PANEL.x.mask(PANEL.index == 5, 7))).matrix()


@pytest.mark.parametrize(
    ("term", "count"),
    [
        ("C(unit):year", 5),
        ("I(unit < 2):C(year, Treatment(2001))", 3),
        ("county:C(year)", 3),
        ("x:C(year)", 4),
        ("I(unit < 2):g:C(year)", 11),
    ],
)
def test_an_interaction_loses_the_columns_that_absorbed_effects_span(term, count):
    data = pd.concat([PANEL.assign(g=g, x=PANEL.x**i) for i, g in enumerate("pqr")], ignore_index=True)
    x = prepare(f"a + b ~ {term} | unit + year", data).x[:, : len(data)]
    whole = prepare(f"a + b ~ {term} | unit + year", data, penalized=True).x[:, : len(data)]
    effects = pd.get_dummies(data[["unit", "year"]].astype(str)).to_numpy(float).T
    ranks = [np.linalg.matrix_rank(np.vstack([effects, *own])) - 9 for own in ([x], [whole], [x, whole])]
    assert [len(x), *ranks] == [count] * 4


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(a) ~ x + I(a / x)", {}),
        ("a + b ~ log(b)", {}),
        ("y ~ x", {"parts": {"y": "?"}}),
        ("y ~ 1", {"parts": {"y": "[abx]"}, "weights": "x"}),
        ("y ~ mix", {"parts": {"y": ["a", "b"], "mix": ["b", "x"]}}),
        ("Surv(a, unit > 2) ~ mix", {"parts": {"mix": "[abx]"}}),
    ],
)
def test_the_response_does_not_explain_itself(formula, options):
    with pytest.raises(DataError, match="is in the response, and also"):
        prepare(formula, PANEL, **options)


@pytest.mark.parametrize("formula", ["a + b ~ log(a + b)", "y ~ log_total(y)", "I(a - b) ~ b", "a + I(x + 2 - a) ~ x"])
def test_a_total_or_a_baseline_is_a_covariate(formula):
    assert len(prepare(formula, PANEL, parts={"y": ["a", "b"]}).spec.design.columns) == 2
