"""A column means the same inside a term whatever its dtype, and in new rows as in the rows fitted."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from samples import simulated

import jaxcoda as jc
from jaxcoda.design.points import points
from jaxcoda.design.problem import prepare

LEVELS = ["low", "medium", "high"]
DATA = simulated().assign(
    age=20 + np.arange(50),
    g=list("uvuvv") * 10,
    code=list("12345") * 10,
    flag=np.arange(50) % 3 == 0,
    edu=pd.Categorical.from_codes(np.arange(50) % 3, LEVELS, ordered=True),
    size=pd.Categorical.from_codes(np.arange(50) % 3, [30, 10, 20], ordered=True),
    day=pd.date_range("2020-01-25", periods=50),
)
U, FLAG = 1.0 * (DATA.g == "u"), 1.0 * DATA.flag
INTEGERS = ["int8", "uint8", "Int8", "int8[pyarrow]", "float32", object, str]
BOOLEANS = ["boolean", "bool[pyarrow]", object]
ARROW_LEVELS = pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string(), ordered=True))
TEXTS = [object, "string", "string[pyarrow]", "category"]


def column(problem, new=None):
    return points(problem.spec, problem.sample, new).matrix()[:, -1]


@pytest.mark.parametrize(
    ("term", "want", "name", "fitted", "new"),
    [
        ("I(age ** 2 * (g == 'u'))", DATA.age**2 * U, "age", INTEGERS, ["category"]),
        ("I((age - 50) * (g == 'u'))", (DATA.age - 50) * U, "age", INTEGERS, []),
        ("np.where(g == 'u', age ** -1, 0)", U / DATA.age, "age", INTEGERS, []),
        ("I(age * (code == '2'))", DATA.age * (DATA.code == "2"), "code", TEXTS, []),
        ("I(age * code.isin(['2']))", DATA.age * (DATA.code == "2"), "code", TEXTS, []),
        ("I(age * code.str.len())", DATA.age, "code", TEXTS, []),
        ("I(flag + (z > 0))", FLAG + (DATA.z > 0), "flag", [*BOOLEANS, int, float], []),
        ("exp(flag)", np.exp(FLAG), "flag", [*BOOLEANS, "int8"], []),
        ("I(x * flag - z * ~flag)", DATA.x * FLAG - DATA.z * (1 - FLAG), "flag", BOOLEANS, [int, float]),
        ("x.where(flag, 0)", DATA.x * FLAG, "flag", BOOLEANS, [int]),
        ("I(g > 'u')", 1 - U, "g", TEXTS[:3], [pd.CategoricalDtype(["v", "u"], ordered=True)]),
        (
            "I(edu > 'low')",
            DATA.edu != "low",
            "edu",
            [ARROW_LEVELS],
            [*TEXTS, pd.CategoricalDtype(LEVELS[::-1], ordered=True)],
        ),
        ("I(size > 30)", DATA["size"] != 30, "size", [], [int, float, str]),
        ("I(day > '2020-2-3')", DATA.index > 9, "day", ["datetime64[s]"], [str, object]),
        ("I(day.dt.month)", DATA.day.dt.month, "day", [], [str, object]),
        ("exp10(x)", 10**DATA.x, "x", [], []),
    ],
)
def test_a_term_does_not_depend_on_the_dtype(term, want, name, fitted, new):
    tables = [DATA, *(DATA.astype({name: dtype}) for dtype in [*fitted, *new])]
    for table in tables[: 1 + len(fitted)]:
        problem = prepare(f"a ~ {term}", table)
        for rows in (None, *tables):
            assert_allclose(column(problem, rows), np.asarray(want, float), rtol=1e-13)
        assert_allclose(column(problem, table.iloc[2]), np.asarray(want, float)[2], rtol=1e-13)
        assert not len(column(problem, table[:0]))


def test_in_compares_row_by_row():
    data = pd.DataFrame({"y": [1.0, 2, 4, 3], "k": [0, 1, 2, 3], "j": [0, 0, 2, 2], "g": list("abab")})
    assert_allclose(prepare("y ~ I(1 * (k in [j, 3]))", data).x[1, :4], [1, 0, 1, 1])
    with pytest.raises(jc.DataError, match="takes a list on its right"):
        prepare("y ~ I('a' in g)", data)


@pytest.mark.parametrize("formula", ["I(a + b) + c ~ log(a + b + c)", "log(a + b + c) ~ p"])
def test_the_total_and_the_shares_may_explain_each_other(formula):
    assert prepare(formula, DATA, parts={"p": list("abc")}).sample.n == len(DATA)


def test_a_missing_cell_leaves_the_other_booleans_alone():
    holed = DATA.assign(flag=[None, *DATA.flag[1:]], twin=lambda table: table.flag)
    with pytest.warns(UserWarning, match="Dropped 1"):
        problem = prepare("I(~twin) + twin ~ I(~flag)", holed)
    assert problem.spec.design.columns == ["Intercept", "I(~flag)"]
    assert_allclose([column(problem, holed), problem.sample.observed[:, 0]], [1 - FLAG[1:]] * 2)


@pytest.mark.parametrize(
    ("term", "new", "named"),
    [
        ("I(edu > 'low')", {"edu": "none"}, "'none' in row 0, but was one of 'low'"),
        ("I(code == '2')", {"code": 2}, "2 in row 0, but was text"),
        ("I(~flag)", {"flag": 0.5}, "was True or False"),
        ("I(day.dt.month)", {"day": 3}, "was of type datetime"),
    ],
)
def test_new_rows_of_another_kind_are_refused(term, new, named):
    with pytest.raises(jc.DataError, match=named):
        column(prepare(f"a ~ {term}", DATA), new)


def test_effects_read_columns_as_the_fit_does():
    fit = jc.fit("a + b + c ~ I((edu > 'low') * scale(x + flag))", DATA)
    at = {"edu": "high", "x": 1.0, "flag": 1}
    slope = (fit.predict(at | {"x": 1 + 1e-6}) - fit.predict(at | {"x": 1 - 1e-6})).loc[0] / 2e-6
    assert_allclose(fit.elasticities("x", "dydx", at=at, level=None).estimate, slope, rtol=1e-6)
    assert slope.a > 0.01


@pytest.mark.parametrize("right", ["x + (1|id)", "x + (x | id)", "x + (1 || id)"])
def test_a_random_effect_is_pointed_to_clusters_and_the_bar(right):
    with pytest.raises(jc.DataError, match=r"cluster='id'.*'y ~ x \| id'"):
        prepare(f"y ~ {right}", pd.DataFrame({"y": [1.0, 2], "x": [1, 2], "id": [1, 2]}))
