"""Unlabeled parts against labeled ones, and what follows from demand against the nested logit's closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxcoda as jc
from jaxcoda.cli.commands import app
from jaxcoda.presentation.layout import cell

LINES = jc.Long("market", "product", outside=True, unlabeled=True)
LABELED = jc.Long("market", "product", "unavailable", outside=True)
NESTED = "share ~ size + [price ~ cost + count]"
NUMBERS = ["estimate", "std_error", "conf_low", "conf_high"]


def simulated(markets=60, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"market": np.repeat(range(markets), 8), "product": list("abcdefgh") * markets})
    data = data.assign(firm=data.index % 3, nest=data.index % 2)[(rng.random(len(data)) < 0.7) | (data.index < 8)]
    size, cost, shock = rng.normal(size=(3, len(data)))
    data = data.assign(size=size, cost=cost, price=4 + 0.6 * cost + 0.1 * shock)
    groups = [data.market, data.nest]
    odds = np.exp((2 + 0.5 * size - data.price + 0.1 * shock) / 0.6)
    odds *= odds.groupby(groups).transform("sum") ** (0.6 - 1)
    shares = odds / (1 + odds.groupby(data.market).transform("sum"))
    return data.assign(share=shares, count=odds.groupby(groups).transform("size")).reset_index(drop=True)


DATA = simulated()
FIRST = DATA[DATA.market == 0]


def closed_forms(shares, nests, slope, lambdas):
    """In the first market: the elasticities, the diversion to the outside good, the Lerner indices and the surplus."""
    prices, together = FIRST.price.to_numpy(), np.equal.outer(nests, nests)
    logs = slope * (np.eye(8) / lambdas + together * (1 - 1 / lambdas) * shares / (together @ shares) - shares)
    slopes, rest = shares[:, None] * logs, 1 - shares.sum()
    margins = -np.linalg.solve(np.equal.outer(FIRST.firm.values, FIRST.firm.values) * slopes.T, shares)
    return np.r_[(logs * prices).ravel(), slopes.sum(0) / np.diag(slopes), margins / prices, np.log(rest) / slope]


def tables(fit):
    found = [
        fit.elasticities("price", at=FIRST).query("part != 'outside'"),
        fit.diversion("price", at=FIRST).query("part == 'outside'"),
        fit.markups("price", "firm", at=FIRST),
        fit.surplus("price", at=FIRST),
    ]
    return pd.concat(found)[NUMBERS]


@pytest.fixture(scope="module")
def nested():
    return jc.fit(NESTED, DATA, long=LINES, nests="nest")


def test_demand_and_its_errors_are_the_nested_logits(nested):
    def at(theta):
        return closed_forms(FIRST.share.to_numpy(), FIRST.nest.to_numpy(), theta[0], 1 - theta[1])

    terms = [("price", "(all)"), ("log_share_in_nest", "(all)")]
    theta, covariance = nested.params.iloc[-2:, 0].to_numpy(), nested.cov_params().loc[terms, terms].to_numpy()
    assert_allclose([theta[0], nested.dissimilarity.estimate.item()], [-1, 0.6], atol=0.05)
    jacobian = np.array([(at(theta + step) - at(theta - step)) / 2e-6 for step in 1e-6 * np.eye(2)])
    found = tables(nested)
    assert_allclose(found.estimate, at(theta), rtol=1e-9)
    assert_allclose(found.std_error, np.sqrt(np.sum(jacobian * (covariance @ jacobian), axis=0)), rtol=1e-5)
    assert_allclose(nested.predict(FIRST.astype({"market": str})), FIRST.share)
    assert_allclose(nested.markups("price", "firm").estimate[:8], found.estimate[-9:-1])  # at the lines fitted
    assert nested.iia_test().p_value < 1e-6
    size, price = nested.params.iloc[1:3, 0]
    assert_allclose(nested.willingness_to_pay("price").set_index("term").estimate["size"], -size / price)


@pytest.mark.parametrize("instrument", ["cost", "I(cost + 3 * np.sin(99 * size))", "np.sin(99 * size)"])
def test_what_divides_by_the_slope_has_the_interval_of_the_test_that_it_inverts(instrument):
    fit = jc.fit(f"share ~ size + [price ~ {instrument}]", DATA, long=LINES)
    slope, paid = fit.tidy().iloc[-1], fit.willingness_to_pay("price").iloc[-1]
    ends = np.where((ends := slope[NUMBERS[2:]].to_numpy(float)) < 0, slope.estimate / ends, np.inf)
    for table in (fit.markups("price", "firm", FIRST), fit.surplus("price", FIRST)):
        assert_allclose(table[NUMBERS[2:]].iloc[0], table.estimate.iloc[0] * ends)
    for end in paid[NUMBERS[2:]]:
        assert np.isinf(end) == (slope.conf_high > 0)
        if np.isfinite(end):
            assert_allclose(fit.wald_test(np.array([[0, 1, end]])).p_value, 0.05, rtol=1e-5)


def test_beside_many_levels_a_markup_has_the_interval_of_the_slope():
    fit = jc.fit("share ~ size + [price ~ cost] | market", DATA, long=LINES)
    markup, slope = fit.markups("price", "firm", FIRST).iloc[0], fit.tidy().iloc[-1]
    assert_allclose(
        [markup.conf_low, markup.conf_high], [markup.estimate * slope.estimate / slope[c] for c in NUMBERS[2:]]
    )


def test_a_part_that_is_held_at_zero_sells_nothing_and_repeated_rows_are_anchored():
    data = DATA.assign(late=DATA.market >= 20, times=1 + DATA.market % 2)
    options = {"long": LABELED, "by_part": ["price"]}
    fit = jc.fit("share ~ price + late", data, frequencies="times", **options)
    assert_allclose(fit.anchored().predict(data[:8]).iloc[0, :8], FIRST.share)
    with pytest.warns(UserWarning, match="exactly 0"):
        fit = jc.fit(
            "share ~ price + late", data.assign(share=data.share * (data.late | (data["product"] != "b"))), **options
        )
    pd.testing.assert_frame_equal(*(fit.markups("price", "firm", at) for at in (data[:8], data[:8].drop(1))))


def test_a_labeled_nested_fit_is_anchored_and_has_the_same_closed_forms():
    nests = {"even": list("aceg"), "odd": list("bdfh"), "none": ["outside"]}
    fit = jc.fit("share ~ size + price", DATA, long=LABELED, by_part=["size", "price"], nests=nests).anchored()
    slope = fit.tidy().set_index("term").estimate["price"]
    lambdas = fit.dissimilarity.estimate.to_numpy()[FIRST.nest]
    want = closed_forms(FIRST.share.to_numpy(), FIRST.nest.to_numpy(), slope, lambdas)
    assert_allclose(tables(fit).estimate, want, rtol=1e-8)
    assert_allclose(fit.compare(FIRST, FIRST[1:]).before[:8], FIRST.share)


@pytest.mark.parametrize(("method", "terms"), [("kl", "price"), ("logratio", "[price ~ cost + count]")])
def test_unlabeled_parts_are_labeled_ones_without_intercepts(method, terms):
    formula, options = f"share ~ 0 + size + {terms}", {"method": method, "cluster": "market", "vcov": "HC0"}
    long = jc.Long("market", "product", "unavailable")
    labeled = jc.fit(formula, DATA, long=long, by_part=["size", "price", "cost", "count"], **options)
    shuffled = DATA.sample(frac=1, random_state=0)
    fit = jc.fit(formula, shuffled, long=jc.Long("market", "product", unlabeled=True), **options)
    assert_allclose(fit.tidy()[NUMBERS], labeled.tidy()[NUMBERS], rtol=1e-6)
    assert_allclose(fit.predict(FIRST.assign(market=-1)), labeled.predict(FIRST.assign(market=-1)).iloc[0], rtol=1e-6)
    after = DATA[DATA["product"] != "a"].assign(price=1.1 * DATA.price)
    got, want = (own.compare(DATA, after)[NUMBERS] for own in (fit, labeled))
    assert_allclose(got, want, rtol=1e-5, atol=1e-15)
    if method == "kl":
        equal = np.log(
            (shares := DATA.share / (rows := DATA.groupby("market").share).transform("sum")) * rows.transform("size")
        )
        assert_allclose(fit.rsquared, 1 - fit.objective / (shares @ equal))
        assert "price" in str(
            jc.fit(formula, DATA, long=jc.Long("market", "product", unlabeled=True), cluster="market").summary()
        )
    else:
        assert_allclose(fit.overidentification_test().statistic, labeled.overidentification_test().statistic)


def test_a_factor_of_unlabeled_parts_is_tested_as_one_term():
    fit = jc.fit("share ~ C(firm)", DATA, long=jc.Long("market", "product", unlabeled=True))
    assert fit.term_tests().df.to_dict() == {"C(firm)": 2}
    assert fit.joint_test("C(firm)").df == fit.wald_test("C(firm) = 0").df == 2


def test_clusters_by_part_are_those_of_a_regression_on_the_lines(tmp_path):
    long, options = jc.Long("market", "product", "unavailable"), {"method": "logratio", "cluster": "product"}
    for vcov, tolerance in (("HC0", 1e-8), (None, 0.02)):
        fit = jc.fit("share ~ price", DATA, long=long, by_part=["price"], vcov=vcov, **options)
        scalar = jc.fit("log(share) ~ price | market + product", DATA, cluster="product", vcov=vcov)
        assert_allclose(fit.tidy()[NUMBERS].iloc[-1], scalar.tidy()[NUMBERS].iloc[0], rtol=tolerance)
    fit.save(tmp_path / "fit")
    assert_allclose(jc.load(tmp_path / "fit").bse, fit.bse)


def test_a_blank_costs_its_whole_row():
    data = DATA.assign(cost=DATA.cost.mask(DATA.index == 2))
    with pytest.warns(UserWarning, match="Dropped all 8 lines in row 0"):
        fit = jc.fit(NESTED, data, long=LINES)
    assert fit.dropped.equals(FIRST.index)
    assert_allclose(fit.params, jc.fit(NESTED, DATA[8:], long=LINES).params)


def test_a_saved_fit_gives_the_same_demand(nested, tmp_path):
    nested.save(tmp_path / "fit")
    loaded = jc.load(tmp_path / "fit")
    assert_allclose(tables(loaded), tables(nested))
    assert str(loaded.summary()) == str(nested.summary())
    with pytest.warns(UserWarning, match="no residuals to keep"):
        nested.save(tmp_path / "fit", data=False)
    assert_allclose(jc.load(tmp_path / "fit").predict(FIRST), nested.fittedvalues[:8])


def test_the_command_line_fits_and_predicts_lines(nested, tmp_path):
    DATA.to_csv(table := tmp_path / "lines.csv", index=False)
    layout = ["--row", "market", "--part", "product", "--outside", "--unlabeled", "--nest", "nest"]
    new = ["--predict", str(table), "--out", str(tmp_path / "out.csv")]
    result = CliRunner().invoke(app, ["fit", str(table), NESTED, *layout, *new])
    assert result.exit_code == 0 and str(nested.summary()) in result.output
    assert_allclose(pd.read_csv(tmp_path / "out.csv").predicted_share, DATA.share)


def test_the_command_line_and_the_report_give_markups(nested, tmp_path):
    DATA.to_csv(table := tmp_path / "lines.csv", index=False)
    words = ["fit", str(table), NESTED, "--row", "market", "--part", "product", "--outside", "--unlabeled"]
    words += ["--nest", "nest", "--markups", "price"]
    assert "--firm COLUMN" in CliRunner().invoke(app, words).output
    result = CliRunner().invoke(app, [*words, "--firm", "firm", "--json", "--report", str(page := tmp_path / "r.html")])
    found, want = pd.DataFrame(json.loads(result.stdout)["markups"]), nested.markups("price", "firm")
    assert_allclose(found[["cost", *NUMBERS]], want[["cost", *NUMBERS]])
    assert f"marginal cost is {cell(100 * want.estimate.median())}% of its price" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"share": 5 * DATA.share}, {}, "sums to more than 1"),
        ({"share": DATA.share.mask(DATA.index == 1, 0)}, {}, "'share' is 0 for 'b' in row 0"),
        ({"product": "a"}, {}, "more than one line for 'a'"),
        ({}, {"weights": "price"}, "'price' vary in rows"),
        ({}, {"method": "kl"}, "takes no instruments"),
        ({}, {"by_part": ["price"]}, "takes no `by_part`"),
    ],
)
def test_bad_lines_are_refused(change, options, message):
    with pytest.raises(jc.DataError, match=message):
        jc.fit(NESTED, DATA.assign(**change), long=LINES, **options)


@pytest.mark.parametrize("right", ["price + log(share)", "[price ~ share]"])
def test_a_share_does_not_explain_itself(right):
    with pytest.raises(jc.DataError, match="'share' is in the response, and also"):
        jc.fit(f"share ~ {right}", DATA, long=LINES)


def test_what_has_no_meaning_is_refused(nested):
    rising = jc.fit(NESTED, DATA.assign(price=10 - DATA.price), long=LINES, nests="nest")
    with pytest.raises(jc.DataError, match="wrong sign for a markup"):
        rising.markups("price", "firm", FIRST)
    with pytest.raises(jc.DataError, match="wrong sign for willingness"):
        rising.willingness_to_pay("price")
    with pytest.raises(jc.DataError, match="by line or by part"):
        nested.markups("price", FIRST.firm, FIRST)
    with pytest.raises(jc.DataError, match="share one lambda"):
        jc.fit("share ~ price + [log_share_in_nest:C(nest) ~ count:C(nest)]", DATA, long=LINES, nests="nest")
    with pytest.raises(jc.DataError, match="needs parts with labels"):
        nested.scenario("price", FIRST)
    with pytest.raises(jc.DataError, match="one fit at a time"):
        jc.fit_groups(NESTED, DATA, "nest", long=LINES)
    sparse = pd.DataFrame({"market": np.arange(4000) // 4, "product": np.arange(4000) % 2000, "share": 0.1})
    with pytest.raises(jc.DataError, match="unlabeled=True"):
        jc.fit("share ~ 1", sparse, long=LABELED)
