"""By-part variables, long tables and chosen parts, against arrays built by hand."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcoda import DataError, Dirichlet
from jaxcoda.design.long import Long
from jaxcoda.design.moves import Move
from jaxcoda.design.points import points
from jaxcoda.design.problem import prepare, widen
from jaxcoda.design.tracing import RowMap

N, BRANDS = 12, ["a", "b", "c"]
RNG = np.random.default_rng(0)
UNITS, PRICE, INCOME = RNG.uniform(1, 9, (3, N)), RNG.uniform(1, 3, (3, N)), RNG.uniform(1, 5, N)
SHELF, TOWN = RNG.choice(["low", "mid", "top"], (3, N)), np.resize(["east", "west"], N)
WIDE = pd.DataFrame(
    {f"units_{brand}": UNITS[j] for j, brand in enumerate(BRANDS)}
    | {f"price_{brand}": PRICE[j] for j, brand in reversed(list(enumerate(BRANDS)))}
    | {"income": INCOME, "town": TOWN}
)
LINES = pd.DataFrame(
    {
        "store": np.tile(np.arange(N) // 4, 3),
        "week": np.tile(np.arange(N) % 4, 3),
        "brand": np.repeat(BRANDS, N),
        "units": UNITS.ravel(),
        "price": PRICE.ravel(),
        "shelf": SHELF.ravel(),
        "income": np.tile(INCOME, 3),
        "town": np.tile(TOWN, 3),
    }
)
GAPS, OFFERED = LINES.drop([1, 17]), ~np.isin(np.arange(3 * N), [1, 17]).reshape(3, N)
SALES = {"parts": {"sales": "units_*"}}


def long(formula="units ~ log(price)", data=LINES, absent=None, outside=False, **options):
    options = {"by_part": ["price", "shelf"]} | options
    return prepare(formula, data, long=Long(["store", "week"], "brand", absent, outside), **options)


def columns(problem):
    return dict(zip(problem.spec.design.by_part.columns, problem.by_part[..., : problem.sample.n], strict=True))


@pytest.mark.parametrize(
    "given", ["price_*", ["price_c", "price_a", "price_b"], {f"units_{b}": f"price_{b}" for b in "cab"}]
)
def test_wide_columns_line_up_with_the_parts(given):
    problem = prepare("sales ~ log(price) + income", WIDE, by_part={"price": given}, **SALES)
    assert problem.spec.design.columns == ["Intercept", "income"]
    assert_allclose(columns(problem)["log(price)"], np.log(PRICE))
    assert (problem.by_part[..., N:] == problem.by_part[..., :1]).all()


def test_a_list_without_names_follows_only_an_order_that_the_user_chose():
    data = WIDE.rename(columns={"price_a": "first", "price_b": "second", "price_c": "third"})
    own = {"price": ["first", "second", "third"]}
    assert_allclose(columns(prepare("sales ~ price", data, by_part=own, **SALES))["price"], PRICE)
    picks = {"pick": np.resize(BRANDS, N)}
    with pytest.raises(DataError, match="no order to go by"):
        prepare("pick ~ price", data.assign(**picks), by_part=own)
    named = prepare("pick ~ price", WIDE.assign(**picks), by_part={"price": ["price_c", "price_a", "price_b"]})
    assert_allclose(columns(named)["price"], PRICE)


@pytest.mark.parametrize("given", ["price_*", ["price_c", "price_b", "price_a"], {b: f"price_{b}" for b in "abc"}])
def test_an_alternative_that_nobody_chose_stays_on_offer(given):
    data = WIDE.assign(pick=np.resize(["c", "a"], N))
    with pytest.warns(UserWarning, match="'b' is 0 in every row"):
        problem = prepare("pick ~ 0 + price", data, by_part={"price": given})
    assert problem.spec.response.parts == ("a", "c", "b")
    assert_allclose(columns(problem)["price"], PRICE[[0, 2, 1]])
    for formula in ("pick ~ price", "pick ~ 0 + price + income", "pick ~ 0 + price:part", "pick ~ 0 + price | town"):
        with pytest.raises(DataError, match="'b' is 0 in every row"):
            prepare(formula, data, by_part={"price": given})


@pytest.mark.parametrize(
    ("terms", "outside", "levels"),
    [
        ("0 + shelf", True, 3),
        ("0 + shelf", False, 2),
        ("shelf", True, 2),
        ("0 + town + shelf", True, 2),
        ("0 + shelf | week", True, 2),
        ("shelf:part", False, 2),
        ("shelf:part", True, 2),
        ("0 + shelf:part", True, 3),
        ("town + shelf:town:part", False, 4),
        ("town + shelf:town", True, 4),
        ("shelf:income", True, 3),
        ("income + shelf:income", True, 2),
        ("shelf + shelf:town", True, 5),
        ("shelf:town | town", True, 4),
    ],
)
def test_a_factor_loses_a_level_only_where_the_model_has_its_sum(terms, outside, levels):
    assert len(columns(long(f"units ~ {terms}", LINES.assign(units=LINES.units / 40), outside=outside))) == levels


def test_a_part_left_out_has_zero_after_the_transform():
    problem = prepare("sales ~ exp(price)", WIDE, by_part={"price": {"units_b": "price_b"}}, **SALES)
    assert_allclose(columns(problem)["exp(price)"], np.exp(PRICE) * [[0], [1], [0]])


def test_a_long_table_in_any_order_gives_the_hand_built_arrays():
    formula = "units ~ income + scale(price) + price:town + I(price / income) + shelf:income + log(price):part"
    problem = long(formula, GAPS.sample(frac=1, random_state=0), "unavailable", cluster=["store", "week"])
    scaled = (PRICE - PRICE[OFFERED].mean()) / PRICE[OFFERED].std(ddof=1)
    want = {
        "scale(price)": scaled,
        "I(price / income)": PRICE / INCOME,
        "price:town[east]": PRICE * (TOWN == "east"),
        "price:town[west]": PRICE * (TOWN == "west"),
        "shelf[T.mid]:income": (SHELF == "mid") * INCOME,
        "shelf[T.top]:income": (SHELF == "top") * INCOME,
        "log(price):part": np.log(PRICE),
    }
    assert list(columns(problem)) == list(want) and problem.spec.design.by_part.each == (False,) * 6 + (True,)
    assert_allclose(problem.by_part[..., :N], np.array(list(want.values())) * OFFERED)
    assert_allclose(problem.sample.y, UNITS * OFFERED / (UNITS * OFFERED).sum(axis=0))
    assert_array_equal(problem.sample.available, OFFERED)
    assert_array_equal(problem.sample.clusters, [np.arange(N) // 4, np.arange(N) % 4])
    rows = np.vstack([np.ones(N), INCOME, *problem.by_part[..., :N]]).T
    assert_allclose(points(problem.spec, problem.sample).matrix(), rows)
    assert_allclose(points(problem.spec, None, GAPS[GAPS.store == 1]).matrix(), rows[4:8])


def test_a_pivoted_table_is_read_again_whole_or_in_groups():
    first = long("units ~ . + price:shelf", GAPS, "unavailable")
    spec = first.spec
    same = {"by_part": spec.by_part, "long": spec.long}
    again = prepare(spec.formula, first.sample.frame, reserved=spec.taken, columns=spec.design.names.columns, **same)
    assert again.spec.design.columns == ["Intercept", "income", "town[T.west]"]
    assert_array_equal(again.by_part, first.by_part)
    assert_array_equal(again.sample.available, OFFERED)
    data = GAPS.query("not (town == 'east' and brand == 'c')")
    table = widen("units ~ price", data, reserved=["town"], **same)
    group = prepare("units ~ price", table[table.town == "east"], reserved=["town"], **same)
    assert group.spec.response.parts == ("a", "b")
    assert_allclose(columns(group)["price"], PRICE[:2, ::2])


def test_a_missing_line_can_be_a_zero():
    problem = long("units ~ income", GAPS, "zero")
    assert problem.sample.available is None and (problem.sample.y == 0).sum() == 2
    with pytest.raises(DataError, match=r"'price' is blank for a part on offer: 'a' in row \(0, 1\); 'b'"):
        long(data=GAPS, absent="zero")


def test_the_outside_good_takes_the_rest():
    problem = long(data=LINES.assign(units=LINES.units / 40), outside=True)
    assert problem.spec.response.parts == ("a", "b", "c", "outside")
    assert_allclose(problem.sample.y, np.vstack([UNITS / 40, 1 - UNITS.sum(axis=0) / 40]))
    assert_allclose(columns(problem)["log(price)"], np.vstack([np.log(PRICE), np.zeros(N)]))


def test_a_part_that_is_not_on_offer_may_be_blank():
    data = WIDE.astype({"price_a": object})
    data.loc[1, ["units_a", "price_a"]] = [np.nan, "none"]
    data.loc[5, ["units_b", "price_b"]] = np.nan
    available = data.filter(like="units_").notna()
    problem = prepare("sales ~ log(price)", data, by_part={"price": "price_*"}, available=available, **SALES)
    assert_allclose(columns(problem)["log(price)"], np.log(PRICE) * OFFERED)
    assert_allclose(problem.sample.totals, (UNITS * OFFERED).sum(axis=0))
    assert points(problem.spec, None, data, available).complete.all()


@pytest.mark.parametrize("form", [lambda c: c, lambda c: 1 * c, lambda c: np.where(c, "Yes", "no")])
def test_a_choice_column_is_one_hot(form):
    chosen = UNITS.max(axis=0) == UNITS
    problem = long(data=LINES.assign(units=form(chosen.ravel())))
    assert problem.spec.response.one_hot and not long().spec.response.one_hot
    assert_array_equal(problem.sample.y, chosen)


def test_a_text_left_side_is_one_hot_over_the_rows_kept():
    data = WIDE.assign(pick=pd.Categorical(np.resize(["c", "a"], N), ["c", "z", "b", "a"]), code=np.arange(N) % 3)
    data.loc[0, ["pick", "income"]] = ["b", np.nan]
    with pytest.warns(UserWarning, match="Dropped 1"):
        problem = prepare("pick ~ price + income", data, by_part={"price": {"a": "price_a", "c": "price_c"}})
    assert problem.spec.response.parts == ("c", "a") and problem.spec.response.one_hot
    assert_array_equal(problem.sample.y, [data.pick[1:] == "c", data.pick[1:] == "a"])
    assert_allclose(columns(problem)["price"], PRICE[[2, 0], 1:])
    assert_array_equal(prepare("C(code) ~ 1", data).sample.y.argmax(axis=0), data.code)


def test_a_by_part_factor_keeps_its_categories_and_whole_numbers():
    data = GAPS.assign(shelf=pd.Categorical(GAPS.shelf, ["top", "mid", "low"], True), size=GAPS.index % 5 % 2)
    problem = long(
        "units ~ shelf + C(size) + I(shelf < 'low'):price", data, "unavailable", by_part=["shelf", "size", "price"]
    )
    got = columns(problem)
    assert list(got)[:3] == ["shelf[T.mid]", "shelf[T.low]", "C(size)[T.1]"]
    assert_allclose(got["I(shelf < 'low'):price"], (SHELF != "low") * PRICE * OFFERED)


def changed(column, line, value):
    return LINES.assign(**{column: LINES[column].astype(object).mask(LINES.index == line, value).infer_objects()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": GAPS}, r"no line for 'a' in row \(0, 1\); 'b' in row \(1, 1\).*absent"),
        ({"data": LINES.iloc[[17, *range(36)]]}, r"more than one line for 'b' in row \(1, 1\)"),
        ({"data": changed("price", 17, np.nan)}, r"'price' is blank.*'b' in row \(1, 1\)"),
        ({"data": changed("price", 17, 0)}, r"For part 'b': log\(price\) is not a finite number in row \(1, 1\)"),
        ({"data": changed("price", 17, "n.d.")}, r"'price\[b\]' has text.*\(1, 1\)"),
        ({"data": changed("units", 17, -1)}, r"negative: 'b' in row \(1, 1\)"),
        ({"data": changed("units", 17, "few")}, r"'few' for 'b' in row \(1, 1\)"),
        ({"data": changed("week", 17, np.nan)}, r"'week' in row 17"),
        ({"data": LINES.assign(units=LINES.units > 2)}, r"several parts at once: 'a' in row"),
        ({"by_part": None}, r"'price' varies within a row: it is .* for 'a' and .* in row \(0, 0\).*by_part"),
        ({"by_part": ["prise"]}, "Did you mean 'price'"),
        ({"formula": "units ~ income", "by_part": ["income"]}, "income never differs"),
        ({"formula": "units ~ income:brand"}, "income:part has no by-part variable"),
        ({"formula": "units ~ price + price:part"}, "leave out price"),
        ({"formula": "units ~ price:I(brand == 'a')"}, "only in an interaction"),
        ({"formula": "log(units) ~ price"}, "one column"),
        ({"formula": "units ~ 1 | shelf"}, "Cannot absorb shelf"),
        ({"method": Dirichlet(precision="price")}, "no by-part term"),
        ({"outside": True}, r"more than 1 in rows \(0, 0\)"),
        ({"formula": "units ~ shelf:town", "data": LINES.assign(units=0.1), "outside": True}, "lower-order"),
        ({"formula": "units ~ 0 + shelf:part"}, "lower-order"),
        ({"absent": "gone"}, "unavailable, zero"),
    ],
)
def test_mistakes_in_a_long_table_are_named(options, message):
    with pytest.raises(DataError, match=message):
        long(**options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["price_a"], "maps each variable"),
        ({"price": ["price_a"]}, "each of the 3 parts"),
        ({"price": {"d": "price_a"}}, "Unknown part"),
        ({"price": ["price_b", "price_a", "income"]}, "'price_b' stands in the place of 'units_a'"),
        ({"price": "cost_*"}, "no column for part 'units_a'"),
        ({"price": ["price_a", "price_a", "price_a"]}, "never differs"),
        ({"sales": "price_*"}, "both `parts` and `by_part`"),
    ],
)
def test_mistakes_in_a_wide_table_are_named(given, message):
    with pytest.raises(DataError, match=message):
        prepare("sales ~ price", WIDE, by_part=given, **SALES)


def test_new_lines_say_what_is_on_offer():
    spec = long(data=GAPS, absent="unavailable").spec
    assert_array_equal(points(spec, None, LINES.query("brand != 'b'")).available, np.tile([True, False, True], (N, 1)))
    with pytest.raises(DataError, match=r"does not know the part 'd' in row \(1, 1\)"):
        points(spec, None, changed("brand", 17, "d"))
    with pytest.raises(DataError, match="absent"):
        points(long().spec, None, GAPS)
    with pytest.raises(DataError, match="without its rows"):
        points(spec, None)


def test_one_parts_value_moves_and_has_a_derivative():
    terms = "log(price):income + bs(price, df=4):town + I(price * (income > 2) / scale(income)) + sqrt(price):part"
    problem = long(f"units ~ scale(income) + shelf + {terms} | week", GAPS, "unavailable")
    design, at = problem.spec.design, points(problem.spec, problem.sample).take(np.array([1, 2, 5]))
    row_map = RowMap.of(design, at.variables)
    slots, index = row_map.slots, at.frame.index
    assert list(slots.names) == ["income", "price[a]", "price[b]", "price[c]"]
    numbers, fixed = row_map.inputs(design, at.variables, index)
    move = Move(1.0 * (slots.names == "price[b]"), *np.zeros((3, 4)))

    def moved(step):
        return design.row(slots.write(at.variables, move.apply(numbers, step), move.marked, index), index).T

    with jax.enable_x64(True):
        rows = jax.jit(jax.vmap(row_map))(numbers, fixed)
        assert_allclose(rows, at.matrix(), atol=1e-12)
        slopes = np.asarray(jax.jit(jax.vmap(jax.jacfwd(row_map)))(numbers, fixed))
    assert_allclose(slopes[..., 2] * numbers[:, [2]], (moved(1e-6) - moved(-1e-6)) / 2e-6, atol=1e-7)
    assert np.isfinite(slopes).all() and not slopes[2, :, 2].any()
