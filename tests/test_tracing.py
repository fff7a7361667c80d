"""The traced design row against formulaic's own model matrix, in value and in slope."""

import re

import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcoda.design.points import points
from jaxcoda.design.problem import prepare
from jaxcoda.design.tracing import RowMap
from jaxcoda.runtime.host import host_jit

RNG = np.random.default_rng(3)
DATA = pd.DataFrame(
    {"y": RNG.normal(size=60), "x": RNG.uniform(0.5, 9, 60), "z": RNG.normal(size=60), "g": list("abc") * 20}
    | dict(zip("pqr", RNG.uniform(1, 5, (3, 60)), strict=True))
)
BEYOND = DATA.iloc[:4].assign(x=[0.1, 0.3, 9.5, 25.0])

INSIDE = [
    "x + log(x) + sqrt(x) + exp(-x / 2) + I(x ** 2) + I(x ** -1.5) + I(2 ** x) + np.log1p(x) + I(1 / x)",
    "np.sin(2 * np.pi * x / 7) + np.maximum(x - 4, 0) + np.clip(x, 2, None) + abs(x - 3) + np.power(x, z) + log10(x)",
    "bs(x, df=6) + bs(log(x), df=5):z + bs(sqrt(x), df=4, degree=2) + bs(x / 3, knots=[1, 2], degree=1)",
    "bs(x, df=5, include_intercept=True) + bs(x, df=5, lower_bound=0, upper_bound=10):z + bs(exp(x / 7), 4)",
    "cr(x, df=4, extrapolation='raise') + cc(log(x), df=5, extrapolation='raise') + bs(x, df=4, extrapolation='na')",
]
ANYWHERE = [
    "scale(x) + center(log(x)):z + I(scale(x) ** 2) + scale(x, center=False):p + standardize(x * z)",
    "poly(x, 5) + poly(log(x), degree=2):z + poly(x, 3, raw=True):p + poly(scale(x), 2):q + poly(x + 1e6, 2):r",
    "cr(x, df=5) + cr(log(x), df=4, constraints='center'):z + cs(x, df=3):p + cr(x, df=4, extrapolation='clip'):q",
    "cc(x, df=5) + cc(x, df=4, lower_bound=0, upper_bound=12):z + cc(x, df=4, extrapolation='clip'):p",
    "bs(x, df=5, extrapolation='extend') + bs(x, 4, extrapolation='clip'):z + bs(x, 4, extrapolation='zero'):p",
    "g * x + C(g, contr.sum):log(x) + x:z + g:poly(x, 2):z + I(z > 0):x",
    "I(x ** 2 * (g == 'a')) + I(log(x) * np.floor(p)) + scale(x * z.clip(0)) + I(x * ((z > 0) | (p > 2)))",
    "np.where(g == 'a', log(x), -x) + np.where(z > 0, 0, x) + x.clip(2) + x.clip(upper=z + 5) + I((x - 3).abs().pow(3))"
    " + x.where(z > 0, other=1) + x.mask(g == 'b', x ** 2) + np.clip(x, a_min=1, a_max=4) + I(x.div(p).sub(x))",
]


@host_jit
def value_and_slope(row_map, numbers, fixed, change):
    return jax.vmap(lambda row, held: jax.jvp(lambda v: row_map(v, held), (row,), (change,)))(numbers, fixed)


def traced(terms, frame, column="x", data=DATA, **options):
    problem = prepare(f"y ~ {terms}", data, **options)
    row_map, rows = (
        RowMap.of(problem.spec.design, points(problem.spec, problem.sample).variables),
        points(problem.spec, problem.sample, frame),
    )
    assert not row_map.blockers(row_map.slots.aliases(row_map.slots.names == column))
    inputs = row_map.inputs(problem.spec.design, rows.variables, frame.index)
    results = value_and_slope(row_map, *inputs, 1.0 * (row_map.slots.names == column))
    return [pd.DataFrame(result, frame.index, problem.spec.design.columns) for result in results]


def check(terms, frame, inward):
    """Values, and slopes by a one-sided difference, which stays within a spline's bounds."""
    spec, h = formulaic.model_matrix(terms, DATA, context={"sqrt": np.sqrt}).model_spec, 1e-5 * inward
    at = [spec.get_model_matrix(frame.assign(x=frame.x + k * h), context={"sqrt": np.sqrt}) for k in range(3)]
    value, slope = traced(terms, frame)
    # Beside an intercept, a cubic spline loses the column that formulaic's collinear design keeps.
    assert all(re.fullmatch(r"c[rcs]\(.*\)\[1\]", name) for name in set(at[0]) - set(value))
    at = [table[[name for name in table if name in value]] for table in at]
    assert list(value) == list(at[0])
    assert_allclose(value, at[0], rtol=1e-8, atol=1e-9)
    assert_allclose(slope, (4 * at[1] - 3 * at[0] - at[2]).div(2 * h, axis=0), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("terms", INSIDE + ANYWHERE)
def test_every_row_fitted_including_the_extremes(terms):
    check(terms, DATA, np.where(DATA.x == DATA.x.max(), -1, 1))


@pytest.mark.parametrize("terms", ANYWHERE)
def test_beyond_the_range_of_the_data(terms):
    check(terms, BEYOND, np.ones(4))


def test_a_bound_that_rounding_misses_keeps_its_slope():
    edges = DATA.loc[[DATA.x.idxmin(), DATA.x.idxmax()]]
    nudged = edges.assign(x=np.nextafter(edges.x, [0, 99]))
    for terms in ("bs(x, df=5)", "bs(x, df=5, extrapolation='zero')"):
        assert_allclose(traced(terms, nudged), traced(terms, edges), atol=1e-12)


def test_compositions_totals_and_their_interactions():
    value, slope = traced("c + c:x + log_total(c) + log(p)", DATA, "p", parts={"c": list("pqr")})
    logs = np.log(DATA[list("pqr")].to_numpy())
    clr, rate = logs - logs.mean(axis=1, keepdims=True), np.outer(1 / DATA.p, [2 / 3, -1 / 3, -1 / 3])
    for table, want in ((value, clr), (slope, rate)):
        assert_allclose(table[[f"c[{part}]" for part in "pqr"]], want, atol=1e-14)
        assert_allclose(table[[f"c[{part}]:x" for part in "pqr"]], want * DATA[["x"]].to_numpy(), atol=1e-13)
    assert_allclose(value["log_total(c)"], np.log(DATA.p + DATA.q + DATA.r))
    assert_allclose(slope[["log_total(c)", "log(p)"]], np.c_[np.zeros(60), 1 / DATA.p])


def test_a_steep_term_in_another_variable_does_not_spoil_a_slope():
    data = DATA.assign(z=DATA.z.clip(lower=0))
    slope = traced("x:sqrt(z) + I(x * z ** 0.3)", data, data=data)[1]
    assert_allclose(slope[["x:sqrt(z)", "I(x * z ** 0.3)"]], np.c_[data.z**0.5, data.z**0.3])


@pytest.mark.parametrize(
    "term",
    [
        "I(x > 3)",
        "C(x > 3)",
        "np.where(x, p, 0)",
        "p.mask(x > 3, 0)",
        "np.floor(x)",
        "I(x * (x > 3))",
        "np.where(x > 3, x, 0)",
        "bs(x, df=3, degree=0)",
    ],
)
def test_a_use_without_a_derivative_is_reported(term):
    problem = prepare(f"y ~ z + x + z:{term}", DATA)
    row_map = RowMap.of(problem.spec.design, points(problem.spec, problem.sample).variables)
    blocked = {name: row_map.blockers(row_map.slots.aliases(row_map.slots.names == name)) for name in "xz"}
    assert [problem.spec.design.factors[name].label for name in blocked["x"]] == [term] and not blocked["z"]
