"""A specification written as plain data reads new rows as the original does, and can hold no code."""

import datetime
import decimal
import enum
import io
import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcoda import DataError, Dirichlet, ZeroReplacement
from jaxcoda.design.long import Long
from jaxcoda.design.points import points
from jaxcoda.design.problem import prepare
from jaxcoda.design.tracing import RowMap
from jaxcoda.storage.specification import read_specification, write_specification

N, RNG = 30, np.random.default_rng(0)
K = np.arange(N) % 3
DATA = pd.DataFrame(RNG.uniform(1, 2, (N, 6)), columns=["a", "b", "x", "z", "p", "q"]).assign(
    k=K,
    g=np.array(["n", "s", "w"])[K],
    flag=K == 1,
    size=pd.Categorical.from_codes(K, ["small", "big", "huge"], ordered=True),
    day=pd.date_range("2020-01-01", periods=N, freq="9D", tz="Europe/Paris"),
)
PARTS = {"parts": {"mix": ["p", "q"]}}


def stored(spec, data=True):
    form, arrays = write_specification(spec, data=data)
    np.savez(buffer := io.BytesIO(), **arrays)
    buffer.seek(0)
    with np.load(buffer, allow_pickle=False) as archive:
        return json.loads(json.dumps(form, allow_nan=False, sort_keys=True)), dict(archive)


def reopened(spec, data=True):
    return read_specification(*stored(spec, data))


def check_same(problem, new):
    spec, again = problem.spec, reopened(problem.spec)
    assert_array_equal(points(again, None, new).matrix(), points(spec, None, new).matrix())
    assert stored(again)[0] == stored(spec)[0] and again.response == spec.response
    assert again.design.blocks == spec.design.blocks and again.design.names.sources == spec.design.names.sources
    return again


@pytest.mark.parametrize(
    "right",
    [
        "scale(x) * g + poly(z, 3) + poly(x, 2, raw=True) + center(flag):z + standardize(log(z))",
        "bs(scale(x), df=5) + cr(z, df=4, constraints='center') + cc(p, df=3) + bs(q, knots=[1.5], degree=1)",
        "mix * flag + log_total(mix) + 2.5:np.arctan(x) + x.clip(1.2, np.inf) + np.where(flag, x, 0)",
        "C(g, Treatment('s')) + C(k, contr.helmert(reverse=False)):x + C(size, Poly(scores=[1, 2, 5])):z",
        "C(g, Sum) + C(k, Diff(backward=False)):x + C(size, contr.SAS):z + C(g, {'u': [1, 0, -1]}):p",
        "I(size > 'small') + day.dt.month + I(day > '2020-03-01') + g.str.upper() + g.map({'n': 1, 's': 4, 'w': 2})",
        ". | k + g:size + day",
    ],
)
def test_every_kind_of_term_comes_back(right):
    check_same(prepare(f"a + b ~ {right}", DATA, **PARTS), DATA.iloc[[7, 3]])


@pytest.mark.parametrize(
    "levels",
    [
        [0.5, 2.0, np.inf],
        [True, False, True],
        [1, "one", 2.5],
        pd.date_range("2020-01-01 00:00:00.000000001", periods=3, tz="Asia/Tokyo"),
        pd.period_range("2020Q3", periods=3, freq="Q-MAR"),
        pd.period_range("2020-01-01", periods=3, freq="W"),
        pd.to_timedelta([-1.5, 0, 2], unit="D"),
        pd.cut([1, 5, 9], 3),
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
        [datetime.time(hour) for hour in (1, 2, 3)],
        [decimal.Decimal(text) for text in ("0.1", "0.2", "3")],
        [b"a", b"\xff", b"c"],
        [(1, "a"), (1, "b"), (2, "a")],
    ],
)
def test_levels_of_every_type_come_back(levels):
    data = DATA.assign(level=pd.Series(levels).iloc[K].array)
    problem = prepare("a + b ~ C(level):x | level + level:g", data)
    design = check_same(problem, data[:4]).design
    assert [factor.levels for factor in design.absorbed] == [factor.levels for factor in problem.spec.design.absorbed]


def test_a_market_comes_back_with_its_derivatives():
    lines = DATA.assign(market=np.arange(N) // 3, income=np.arange(N) // 3 + 1.0, a=DATA.a / 9).drop(4)
    long, method = Long("market", "g", "unavailable", outside=True), Dirichlet(precision="scale(income)")
    formula = "a ~ poly(x, 2):income + scale(z):part + size"
    problem = prepare(formula, lines, long=long, by_part=["x", "z", "size", "p"], method=method, cluster="market")
    spec, again = problem.spec, check_same(problem, lines[3:5])
    assert again.long.keys == ["market"] and again.by_part == spec.by_part and again.cluster == ("market",)
    frame, design = problem.sample.frame[:2], again.precision
    assert_array_equal(design.matrix(design.variables(frame), frame.index), problem.dispersion[:, :2])
    at = points(again, None, lines[3:5])
    maps = RowMap.of(spec.design, points(spec, problem.sample).variables), RowMap.of(again.design, at.variables)
    assert jax.tree.structure(maps[0]) == jax.tree.structure(maps[1])
    with jax.enable_x64(True):
        inputs = maps[1].inputs(again.design, at.variables, at.frame.index)
        assert_allclose(jax.jit(jax.vmap(maps[1]))(*inputs), at.matrix(), atol=1e-12)


def test_what_effects_need_of_the_rows_is_kept():
    design = reopened(prepare("a + b ~ x + d + flag + C(k)", DATA.assign(d=K % 2)).spec).design
    assert {design.names.show(alias) for alias in design.reading.binary} == {"d"}
    assert {design.names.show(alias) for alias in design.reading.movable} == {"x", "d", "k"}


HOLED = DATA.assign(p=DATA.p.mask(K == 0, 0))
BY_CELL = ZeroReplacement(value=DATA[["p", "q"]] / 77)


@pytest.mark.parametrize(
    "rule", [ZeroReplacement(delta=0.1, method="additive"), ZeroReplacement(value={"p": 0.01}), BY_CELL]
)
def test_zero_rules_come_back(rule):
    check_same(prepare("a + b ~ mix", HOLED, zeros=rule, **PARTS), HOLED[2:7])


def test_a_rule_by_cell_loses_its_rows_with_the_data():
    spec = prepare("a + b ~ mix", HOLED, zeros=BY_CELL, **PARTS).spec
    assert not any(array.size for array in stored(spec, data=False)[1].values())
    again = reopened(spec, data=False)
    assert_array_equal(points(again, None, HOLED[1:3]).matrix(), points(spec, None, HOLED[1:3]).matrix())
    with pytest.raises(DataError, match="no positive number for these zeros: 'p' in row 0"):
        points(again, None, HOLED[:1]).matrix()


@pytest.mark.parametrize(
    ("formula", "piece"),
    [
        ("a + b ~ x.apply(np.log)", "x.apply"),
        ("a + b ~ np.nan_to_num(x)", "np.nan_to_num"),
        ("a.pipe(np.log) ~ x", "a.pipe"),
    ],
)
def test_what_could_not_be_opened_is_not_saved(formula, piece):
    with pytest.raises(DataError, match=f"because it uses {piece}"):
        write_specification(prepare(formula, DATA).spec)


def test_a_level_of_the_users_own_type_is_not_saved():
    with pytest.raises(DataError, match="of type Color"):
        write_specification(
            prepare("a + b ~ x | c", DATA.assign(c=np.array(list(enum.Enum("Color", "r g b")))[K])).spec
        )


@pytest.mark.parametrize(
    "expression",
    [
        "_v0_.to_csv('out.csv')",
        "_v0_.__class__",
        "_v0_.map(print)",
        "_v0_.map(lambda v: v)",
        "_v0_.clip(*[1])",
        "_v0_.str.cat",
        "np.load('in.npy')",
        "np.add.reduce(_v0_)",
        "[v for v in _v0_]",
        "[log][0](_v0_)",
        "log(_v0_)(1)",
        "open('in.txt')",
        "I((y := _v0_))",
        "I(f'{_v0_}')",
        "scale(_v0_, _state={})",
        "np.negative(_v0_, _v0_)",
        "np.clip(_v0_, 0, 1, _v0_)",
        "np.sqrt(_v0_, where=_v0_ > 1)",
        "np.isin(_v0_, [0, 10**12], kind='table')",
        "_v0_.str.contains('(a|a) +$', flags=64)",
        "_v0_.replace(regex={'(a+)+$': ''})",
        "_v0_.astype('U999999999')",
        "_v0_.str.contains('(a+)+$')",
        "_v0_.replace('(a+)+$', '', regex=True)",
        "I(_v0_.str).contains('a')",
    ],
)
def test_an_expression_that_is_not_known_is_not_opened(expression):
    spec = prepare("a + b ~ log(x)", DATA).spec
    form, arrays = stored(spec)
    form["design"]["factors"][0]["expression"] = expression
    with pytest.raises(DataError, match="cannot hold"):
        read_specification(form, arrays)


def test_the_formulas_that_a_refit_would_run_are_vetted():
    spec = prepare("a + b ~ x", DATA).spec
    form, arrays = stored(spec)
    with pytest.raises(DataError, match="x.to_csv"):
        read_specification(form | {"formula": "a + b ~ x.to_csv('out.csv')"}, arrays)
    method = {"name": "dirichlet_multinomial", "precision": "x.apply(np.log)", "nests": None, "at_limit": True}
    with pytest.raises(DataError, match="x.apply"):
        read_specification(form | {"method": method}, arrays)
    with pytest.raises(DataError, match="uses print"):
        read_specification(form | {"formula": "a.map(print) + b ~ x", "by_part": {"print": ["p", "q"]}}, arrays)
