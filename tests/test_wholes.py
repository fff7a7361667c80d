"""Columns that do not add up to a whole are refused, and those that only look so by chance are not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import SEDIMENT

import jaxcoda as jc
from jaxcoda.design.problem import prepare
from jaxcoda.design.subtotals import check_disjoint


def check(amounts, names=None):
    check_disjoint(np.asarray(amounts, float), names or [f"p{j}" for j in range(len(amounts))])


@pytest.fixture
def muddy(lake):
    return lake.assign(mud=lake.silt + lake.clay, site=lake.index // 8)


@pytest.mark.parametrize(
    "call",
    [
        lambda table, parts: prepare(f"{' + '.join(parts)} ~ depth", table),
        lambda table, parts: prepare("y ~ depth", table, parts={"y": parts}),
        lambda table, parts: prepare("depth ~ x", table, parts={"x": parts}),
        lambda table, parts: prepare("depth ~ log_total(x)", table, parts={"x": parts}),
        lambda table, parts: jc.fit_groups("y ~ depth", table, "site", parts={"y": parts}),
        lambda table, parts: jc.closure(table[parts]),
        lambda table, parts: jc.clr(table[parts]),
        lambda table, parts: jc.ilr(table[parts]),
        lambda table, parts: jc.replace_zeros(table[parts], value=0.1),
        lambda table, parts: jc.amalgamate(table, {"all": parts}),
    ],
)
def test_every_call_that_takes_parts_as_a_whole_checks_them(muddy, call):
    with pytest.raises(jc.DataError, match="'mud' is the sum of 'silt', 'clay'"):
        call(muddy, ["silt", "mud", "sand", "clay"])
    with pytest.raises(jc.DataError, match="'Fe_pct' in %; 'Cu_ppm' in ppm"):
        call(muddy.rename(columns={"sand": "Fe_pct", "silt": "Cu_ppm"}), ["Fe_pct", "Cu_ppm", "clay"])


def test_units_may_differ_where_nothing_is_closed(lake):
    table = lake.rename(columns={"sand": "Fe_pct", "silt": "Cu_ppm"})
    pair = table[["Fe_pct", "Cu_ppm"]]
    assert_allclose(jc.alr(pair).Fe_pct, np.log(lake.sand / lake.silt))
    assert_allclose(jc.replace_zeros(pair, value=1, method="simple"), pair)
    assert_allclose(prepare("I(1e4 * Fe_pct) + Cu_ppm ~ 1", table).sample.totals, 1e4 * lake.sand + lake.silt)
    with pytest.raises(jc.DataError, match="different units"):
        prepare("clay + depth ~ x", table, by_part={"x": {"clay": "Fe_pct", "depth": "Cu_ppm"}})


def test_a_sum_that_is_meant_is_taken_as_it_is(muddy, tmp_path):
    parts, long = [*SEDIMENT, "mud"], jc.Long("index", "variable")
    lines = muddy.reset_index().melt(["index", "depth"], parts)
    with pytest.raises(jc.DataError, match=r"'mud' is the sum.* I\(\)"):
        prepare("value ~ depth", lines, long=long)
    shares = jc.closure(muddy[parts].to_numpy())
    assert_allclose(prepare("sand + silt + clay + I(mud) ~ 1", muddy).sample.y.T, shares)
    for fit in (jc.fit("I(y) ~ 1", muddy, parts={"y": parts}), jc.fit("I(value) ~ 1", lines, long=long)):
        fit.save(tmp_path / "fit")
        assert_allclose(jc.load(tmp_path / "fit").fittedvalues[parts].iloc[0], shares.mean(axis=0))


def test_an_outside_good_may_be_half_of_every_market(lake):
    lines = (jc.closure(lake[SEDIMENT]) / 2).reset_index().melt("index")
    assert_allclose(prepare("value ~ 1", lines, long=jc.Long("index", "variable", outside=True)).sample.y[-1], 0.5)


@pytest.mark.parametrize("digits", [1, 15])
@pytest.mark.parametrize(
    ("count", "at", "held"),
    [(8, 0, [2, 5, 7]), (8, 8, range(8)), (300, 40, range(300)), (300, 40, range(40, 45)), (300, 40, range(30, 40))],
)
def test_a_subtotal_is_found_through_rounding(count, at, held, digits):
    amounts = 30 * count * np.random.default_rng(0).dirichlet(np.ones(count), 40).T
    with pytest.raises(jc.DataError, match=f"'p{at}' is the sum"):
        check(np.insert(amounts, at, amounts[list(held)].sum(axis=0), axis=0).round(digits))


def test_sums_that_chance_allows_pass():
    rng = np.random.default_rng(0)
    a, b = rng.gamma(2, size=(2, 1000))
    rare, few = np.arange(1000) < 4, np.arange(1000) % 5
    check([a * rare, b * rare, (a + b) * rare, a])
    check([a[few], b[few], (a + b)[few]])  # five rows, repeated
    check(np.outer([0.2, 0.3, 0.5], a))  # one composition, in many sizes
    check([a, a, 0 * b, b])  # a copy
    check([a, b, a + b + (np.arange(1000) == 1)])  # all but one row, which the search does not see
    for trials in (1, 2, 5, 50):
        check(rng.multinomial(trials, [0.1, 0.15, 0.25, 0.5], 200).T)
    check(rng.poisson(rng.lognormal(-3, 2, (2000, 1)), (2000, 60)))


@pytest.mark.parametrize("rank", ["|", ";", "; ", "."])
def test_a_lineage_holds_its_descendants_only_if_it_is_as_large(rank):
    names = ["k__A", f"k__A{rank}p__B", f"k__A{rank}p__C", "k__A_B"]
    with pytest.raises(jc.DataError, match="'k__A' holds"):
        check([[9, 5], [4, 5], [3, 0], [1, 1]], names)
    check([[9, 2], [4, 5], [3, 0], [1, 1]], names)  # the reads that were not classified further
