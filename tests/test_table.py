"""Tables of models: each fit's own numbers on the right line, and labels that stay text in every format."""

import shutil
import subprocess
from xml.etree import ElementTree

import markdown
import numpy as np
import pytest
import statsmodels.formula.api as smf
from samples import LAKE
from shown import TRAVEL

import jaxcoda as jc

LABEL = "[1] 50% $a_b^{ & <i>x</i> *y* `z` -- \\input{no} ~ #|\nend"


def lines(table):
    return {tuple(line[: table.stubs]): line[table.stubs :] for line in table.body + table.footer}


def test_scalar_responses_share_lines_and_match_statsmodels(lake):
    table = jc.table({part: jc.fit(f"{part} ~ depth", lake, vcov="classical") for part in ("sand", "clay")}, decimals=4)
    fits = [smf.ols(f"{part} ~ depth", lake).fit() for part in ("sand", "clay")]
    assert table.header[0] == ["", "sand", "clay"]
    assert table.body[2] == ["depth", *(f"{fit.params['depth']:.4f}***" for fit in fits)]
    assert table.body[3] == ["", *(f"({fit.bse['depth']:.4f})" for fit in fits)]
    assert lines(table)["R-squared",] == [f"{fit.rsquared:.3f}" for fit in fits] and lines(table)["N",] == ["39"] * 2


def test_penalized_and_two_part_fits(lake):
    lasso, two = jc.fit(LAKE, lake, penalty=jc.Lasso(0.05)), jc.fit("sand + clay ~ log(depth)", lake)
    found = lines(jc.table([lasso, two], "depth", stars=False))
    assert found["log(depth)", ""] == ["", f"{2 * two.params.loc['log(depth)', 'sand']:.3f}"]
    assert found["", "clay"] == [f"{lasso.params.loc['log(depth)', 'clay']:.3f}", ""]
    assert found["Scale", ""] == ["clr", "log odds"] and found["Errors", ""] == ["none", "robust"]
    assert found["Penalty", ""] == ["Lasso(0.05)", ""] and not jc.table(lasso).note


def test_a_nested_market_keeps_its_log_ratios_apart(market):
    nests = {"fly": ["air"], "ground": ["train", "bus", "car"]}
    nested = jc.fit(market.formula, jc.datasets.load("travel_mode"), nests=nests, **TRAVEL)
    table = jc.table([market, nested], ["gcost", "income", "dissimilarity"])
    found, tidy = lines(table), nested.tidy().set_index(["term", "part"]).estimate
    assert table.body[0][:2] == ["log(gcost)", ""] and table.body[0][3] == f"{tidy['log(gcost)', '(all)']:.3f}***"
    assert found["", "bus / car"] == ["", f"{tidy['income', 'bus']:.3f}"] and found["", "bus"][1] == ""
    assert found["dissimilarity", "ground"] == ["", f"{tidy['dissimilarity', 'ground']:.3f}"]


def test_absorbed_factors_are_in_the_footer(event_study, dummies):
    table = jc.table([dummies, event_study], ["post", "C(event_time,Treatment(-1))"], parts="motor")
    assert len(table.body) == 2 * 15 and lines(table)["Absorbed: year", ""] == ["", "yes"]
    assert lines(table)["Errors", ""] == ["robust", "robust, by state"]


def test_labels_stay_text_in_html_and_markdown(market):
    table = jc.table({LABEL: market}, "wait", labels={"wait": LABEL})
    for page in (table.to_html(), markdown.markdown(table.to_markdown(), extensions=["tables"])):
        root = ElementTree.fromstring(f"<div>{page.replace('&minus;', '-')}</div>")
        cells = [node.text for node in root.iter() if node.tag in ("td", "th")]
        assert cells.count(LABEL.replace("\n", " ")) == 2 and "-0.096***" in cells


def test_labels_stay_text_in_latex(rodents):
    table = jc.table(rodents, "exclosure", labels={"exclosure": "[a]_$&\\x<"}).to_latex()
    assert r"{[}a{]}\_\$\&\textbackslash{}x\textless{} & n\_ammo" in table and r"\llap{$-$}$\infty$" in table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(rodents, tmp_path):
    table = jc.table({LABEL: rodents}, ["exclosure", "year"], labels={"year": LABEL}).to_latex()
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{table}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    assert (tmp_path / "a.pdf").exists()


def test_bad_arguments_are_named(market):
    for fits, options, message in (
        ([], {}, "takes a fit"),
        ([market, "kl"], {}, "takes a fit"),
        (market, {"keep": "incom"}, "Did you mean 'income'"),
        (market, {"keep": []}, "at least one"),
        (market, {"parts": "boat"}, "boat"),
        (market, {"decimals": -1}, "decimals"),
        (market, {"labels": ["a"]}, "labels"),
    ):
        with pytest.raises(jc.DataError, match=message):
            jc.table(fits, **options)


def test_maketables_reads_a_fit(market, event_study):
    maketables = pytest.importorskip("maketables")
    fits = [fit.for_maketables() for fit in (market, event_study)]
    cells = maketables.ETable(fits, model_stats=["N", "se_type"], coef_fmt="b:.3f (se:.3f)").df.droplevel(0)
    wait = market.tidy().set_index("term").loc["wait"]
    assert cells.loc["wait"].iloc[0] == f"{wait.estimate:.3f} ({wait.std_error:.3f})"
    assert cells.loc["Observations"].tolist() == ["210", "550"] and cells.loc["state"].tolist() == ["-", "x"]
    assert cells.index.is_unique and len(cells) == len(market.tidy()) + len(event_study.tidy()) + 4


def test_effects_stand_side_by_side(lake):
    fits = [jc.fit("sand + silt + clay ~ log(depth)", lake, method=method) for method in ("kl", "logratio")]
    effects = [fit.elasticities("depth") for fit in fits]
    table = jc.table(effects, parts="silt", intervals=True)
    silt = [own.set_index("part").loc["silt"] for own in effects]
    assert table.body == [
        ["depth", "silt", *(f"{own.estimate:.3f}" for own in silt)],
        ["", "", *(f"[{own.conf_low:.3f}, {own.conf_high:.3f}]" for own in silt)],
    ]
    changes = jc.table([fit.compare(lake[:5], lake[5:]) for fit in fits])
    assert [line[0] for line in changes.body[::2]] == ["sand", "silt", "clay"] and "p < 0.05" in str(changes)
    assert "tabular" in table.to_latex() and "silt" in table.to_html()


def test_a_reference_part_and_distinct_headings(lake):
    whole, first, second = (
        jc.fit(f"{y} ~ log(depth)", lake) for y in ("sand + silt + clay", "sand + silt", "sand + clay")
    )
    slope = whole.params.loc["log(depth)"]
    assert jc.table(whole, "depth", reference="clay", stars=False).body[0][2] == f"{slope.sand - slope.clay:.3f}"
    assert jc.table([first, second]).header[1][1:] == ["sand vs silt", "sand vs clay"]
    named = [jc.fit("y ~ 1", lake.assign(d=lake.depth), parts={"y": ["sand", "silt", last]}) for last in ("clay", "d")]
    assert jc.table(named).header[1][2:] == ["y (sand, silt, clay)", "y (sand, silt, d)"]
    assert "log(depth) (sand)" in whole.__maketables_coef_table__.index


def test_the_residual_covariance_is_that_of_the_clr_regressions(lake):
    fit = jc.fit("sand + silt + clay ~ log(depth)", lake, method="logratio")
    x, y = np.c_[np.ones(39), np.log(lake.depth)], jc.clr(lake[["sand", "silt", "clay"]]).to_numpy()
    left = y - x @ np.linalg.lstsq(x, y)[0]
    np.testing.assert_allclose(fit.residual_covariance, left.T @ left / 37)


def test_the_effects_on_two_scalar_responses_share_their_line(lake):
    effects = [jc.fit(f"{part} ~ log(depth)", lake).elasticities("depth") for part in ("sand", "clay")]
    table = jc.table(effects)
    assert table.header[1] == ["", "sand", "clay"]
    assert table.body[0] == ["depth", *(f"{own.estimate[0]:.3f}" for own in effects)]


def test_the_lines_of_changed_parts_name_their_contrast(lake):
    fit = jc.fit("sand + silt + clay ~ g", lake.assign(g=np.resize(list("abc"), len(lake))), method="logratio")
    changes = fit.changed_parts("g")
    assert all(contrast in str(jc.table(changes)) for contrast in changes.contrast)
    assert "no stars: (2)." in str(jc.table([changes, fit.contrasts("g")]))
    against = fit.changed_parts("g[b]", reference="clay")
    assert against.q_value[:2].max() == against.p_value[:2].max() and against.q_value.min() <= 2 * against.p_value.min()
