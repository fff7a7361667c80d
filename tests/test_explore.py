"""A first look at compositions, against pandas, NumPy, SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats
from sklearn.decomposition import PCA
from typer.testing import CliRunner

import jaxcoda as jc
from jaxcoda.cli.commands import app
from jaxcoda.report import render_exploration

PARTS = list("abcde")
HALF = jc.ZeroReplacement(value=0.01, method="simple")


def lognormal(n, D, seed=0):
    return pd.DataFrame(np.exp(np.random.default_rng(seed).normal(size=(n, D)))).add_prefix("p")


@pytest.fixture
def data():
    """a and d move together, and so do b and e."""
    rng = np.random.default_rng(0)
    logs = rng.normal(size=(120, 3))[:, [0, 1, 2, 0, 1]] + 0.2 * rng.normal(size=(120, 5))
    table = pd.DataFrame(np.exp(logs), [f"s{i}" for i in range(120)], PARTS)
    return table.assign(w=rng.uniform(1, 9, 120), site=rng.choice(["_north", "$x^{", "<b>", None], 120))


@pytest.mark.parametrize("weights", [None, "w"])
def test_center_and_variation(data, weights):
    look, logs, w = jc.explore(data, PARTS, weights=weights), np.log(data[PARTS]), data.get(weights)
    means = stats.gmean(data[PARTS], weights=None if w is None else data[["w"]])
    assert_allclose(look.center, means / means.sum())
    ratios = [[np.cov(logs[i] - logs[j], aweights=w) for j in PARTS] for i in PARTS]
    assert_allclose(look.variation.loc[PARTS, PARTS], ratios)
    values = np.linalg.eigvalsh(np.cov(logs.sub(logs.mean(axis=1), axis=0).T, aweights=w))[:0:-1]
    assert_allclose(look.explained * look.total_variance, values)
    assert_allclose(np.cov(look.scores.T, aweights=w), np.diag(values), atol=1e-12)
    place = look.variation.index.get_loc
    assert abs(place("a") - place("d")) == abs(place("b") - place("e")) == 1


@pytest.mark.parametrize("shape", [(120, 5), (12, 40)])
def test_components_are_scikit_learns(shape):
    table = lognormal(*shape)
    clr = np.log(table / stats.gmean(table, axis=1)[:, None])
    look, theirs = jc.explore(table, "p*"), PCA(min(shape) - 1, svd_solver="full").fit(clr)
    assert_allclose(look.explained, theirs.explained_variance_ratio_)
    assert_allclose(look.loadings, theirs.components_.T, atol=1e-10)
    assert_allclose(look.scores, theirs.transform(clr), atol=1e-10)


def test_a_regular_rows_distance_is_from_the_other_regular_rows(data):
    data.loc["s3", "a"] *= 30  # unremarkable alone, but not beside d
    found, z = jc.explore(data, PARTS).outliers(), np.log(data[PARTS]) @ linalg.helmert(5).T
    assert found.distance.idxmax() == "s3" and found.outlier["s3"]
    inflation = 0.975 / stats.chi2.cdf(stats.chi2.ppf(0.975, 4), 6)
    for row in ("s3", found.distance.idxmin()):
        others = z[~found.outlier & (z.index != row)]
        gap = z.loc[row] - others.mean()
        assert_allclose(found.distance[row] ** 2, gap @ np.linalg.solve(inflation * others.cov(), gap))


@pytest.mark.parametrize(("n", "D", "sets"), [(120, 2, 10), (120, 24, 10), (3000, 5, 1)])
def test_clean_rows_are_flagged_at_the_stated_rate(n, D, sets):
    flagged = pd.concat(jc.explore(lognormal(n, D, seed), "p*").outliers().outlier for seed in range(sets))
    assert stats.binomtest(flagged.sum(), len(flagged), 0.025).pvalue > 0.001


def test_a_large_cluster_among_many_parts_does_not_hide_itself():
    table = lognormal(600, 24)
    table.iloc[:180, 0] *= np.exp(20)
    flagged = jc.explore(table, "p*").outliers().outlier
    assert flagged[:180].all() and flagged[180:].mean() < 0.05


def test_outliers_are_refused_where_they_have_no_meaning(data):
    wide = jc.explore(lognormal(12, 40), "p*")
    with pytest.raises(jc.DataError, match="12 rows and 40 parts"):
        wide.outliers()
    assert "twice as many rows" in str(wide) and "twice as many rows" in render_exploration(wide)
    data.loc[data.index[:100], ["b", "c"]] = 0
    with pytest.raises(jc.DataError, match="among 'b', 'c' is the same"):
        jc.explore(data, PARTS, HALF).outliers()
    data.loc[data.index[:100], PARTS] = 1.0
    with pytest.raises(jc.DataError, match="same"):
        jc.explore(data, PARTS).outliers()


def test_zeros_are_counted_as_recorded(data):
    data.loc[data.index[:7], "b"] = data.loc[data.index[5:8], "e"] = 0
    with pytest.raises(jc.DataError, match="7 in 'b', 3 in 'e'.*ZeroReplacement"):
        jc.explore(data, PARTS)
    look = jc.explore(data, PARTS, HALF)
    assert look.zeros.tolist() == [0, 7, 0, 0, 3]
    assert look.zero_patterns.to_numpy().tolist() == [[112, ()], [5, ("b",)], [2, ("b", "e")], [1, ("e",)]]
    assert_allclose(look.variation, jc.explore(data.replace(0, 0.01), PARTS).variation)
    assert_allclose([bar.get_height() for bar in look.plot.zeros().axes[0].patches], [700 / 120, 300 / 120])


def test_blanks_and_weights_of_zero_drop_their_rows(data):
    data = data.assign(w=1.0)
    data.loc["s1", "a"], data.loc["s2", "w"] = np.nan, 0
    with pytest.warns(UserWarning, match="Dropped 1 of 120 rows"):
        look = jc.explore(data, PARTS, weights="w")
    assert look.dropped.tolist() == ["s1", "s2"] and "Dropped 1" in str(look)
    pd.testing.assert_frame_equal(look.scores, jc.explore(data.drop(["s1", "s2"]), PARTS).scores)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.rename(columns={"a": "a_ppm", "b": "b_pct"}), "different units"),
        (lambda t: t.assign(c=t.a + t.b), "counted twice"),
        (lambda t: t.assign(c=-t.c), "negative"),
        (lambda t: t.assign(c=0), "0 in every row"),
        (lambda t: t.head(1), "two rows"),
        (lambda t: pd.DataFrame(np.outer(t.a, [1, 2, 7, 11, 29])), "same shares"),
    ],
)
def test_bad_parts(data, change, message):
    with pytest.raises(jc.DataError, match=message):
        jc.explore(change(data[PARTS]), "*")


def test_the_biplot_of_three_parts_shows_each_log_ratios_deviation(data):
    ax = jc.explore(data, ["a", "b", "c"]).plot.biplot("site").axes[0]
    tips = {text.get_text(): ray.get_xydata()[1] for text, ray in zip(ax.texts, ax.lines[2:], strict=True)}
    links = np.linalg.norm(tips["a"] - tips["b"]) / np.linalg.norm(tips["a"] - tips["c"])
    assert_allclose(links, np.log(data.a / data.b).std() / np.log(data.a / data.c).std())
    assert_allclose(np.cov(ax.collections[0].get_offsets().T), np.eye(2), atol=1e-10)
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$x^{", "<b>", "_north", "other or blank"]


def test_no_names_overlap_in_a_crowded_biplot():
    figure = jc.explore(lognormal(12, 500), "p*").plot.biplot("p0")
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 30


def test_plots_refuse_what_they_cannot_draw(data):
    plot = jc.explore(data, PARTS).plot
    with pytest.raises(jc.DataError, match="three different parts"):
        plot.ternary(["a", "a", "b"])
    with pytest.raises(jc.DataError, match="Did you mean 'site'"):
        plot.biplot("sites")
    with pytest.raises(jc.DataError, match="name of a column"):
        plot.biplot(data.w)
    with pytest.raises(jc.DataError, match="two components"):
        jc.explore(data, ["a", "b"]).plot.biplot()


def test_the_command(data, tmp_path):
    data.loc["s0", "b"] = 0
    data.rename(columns={"a": "<i>a"}).to_csv(file := tmp_path / "soil.csv")
    command, page = ["explore", str(file), "--parts", "soil=<i>a,b,c,d,e"], tmp_path / "soil.html"
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 2 and "--zero-value" in refused.stderr
    options = ["--zero-value", "soil=0.01", "--zero-method", "simple", "--weights", "w", "--color", "site"]
    done = CliRunner().invoke(app, [*command, *options, "--report", str(page)])
    assert f"Total variance  {jc.explore(data, PARTS, HALF, 'w').total_variance:.4g}" in done.stdout
    text = page.read_text("utf-8")
    assert text.count("<img") == 4 and "&lt;i&gt;a" in text and "<i>" not in text
