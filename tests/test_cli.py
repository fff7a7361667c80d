"""The command line gives the library's results, and one message for bad input."""

import csv
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LAKE, SEDIMENT
from typer.testing import CliRunner

import jaxcoda as jc
from jaxcoda import report
from jaxcoda.cli import demo
from jaxcoda.cli.commands import app
from jaxcoda.storage.writing import write_files


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def printed(*arguments):
    done = run(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout, parse_constant=pytest.fail)


def refused(*arguments, status=2):
    done = run(*arguments)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.output
    return done.stderr


@pytest.fixture
def data(lake, tmp_path, monkeypatch):
    """The lake with more columns, saved as lake.csv in a scratch working folder."""
    monkeypatch.chdir(tmp_path)
    table = lake.assign(
        w=1 + lake.index % 3,
        site=lake.index // 3,
        bank=np.resize(["east", "west"], 39),
        mud=lake.clay.mask(lake.clay < 4, 0),
    )
    table.to_csv("lake.csv", index=False)
    return table


MUD = "sand + silt + mud ~ log(depth)"
ZEROS = {"method": "logratio", "zeros": jc.ZeroReplacement(delta=2, method="additive")}
OPTIONS = {
    "pattern": ("s ~ log(depth)", "--parts s=[sc][ail][nla][dty]", {"parts": {"s": SEDIMENT}}),
    "weights": (LAKE, "--weights w --vcov hc1", {"weights": "w", "vcov": "HC1"}),
    "newey-west": (LAKE, "--vcov newey-west --lags 2", {"vcov": jc.NeweyWest(2)}),
    "cluster": (LAKE, "--cluster site", {"cluster": "site"}),
    "panel": (f"{LAKE} | w", "--cluster site --cluster w", {"cluster": ["site", "w"]}),
    "chosen part": ("bank ~ log(depth)", "", {}),
    "by part": (f"{LAKE} + p", "--by-part p=w,site,mud", {"by_part": {"p": ["w", "site", "mud"]}}),
    "by some parts": (f"{LAKE} + p", "--by-part p=clay=w,sand=site", {"by_part": {"p": {"clay": "w", "sand": "site"}}}),
    "precision": (LAKE, "--method dirichlet --precision log(depth)", {"method": jc.Dirichlet("log(depth)")}),
    "zeros": (MUD, "--method logratio --zero-delta 2 --zero-method additive", ZEROS),
    "zeros by name": (
        "s ~ log(depth)",
        "--parts s=sand,silt,mud --method logratio --zero-value s=0.5",
        {"parts": {"s": ["sand", "silt", "mud"]}, "method": "logratio", "zeros": jc.ZeroReplacement(value=0.5)},
    ),
    "nests": (
        LAKE,
        "--method logratio --nest coarse=sand --nest fine=silt,clay --sequential --between w",
        {"method": "logratio", "nests": jc.Nests({"coarse": ["sand"], "fine": ["silt", "clay"]}, "w", True)},
    ),
    "penalty": (
        LAKE,
        "--penalty elasticnet --strength 0.05 --l1-ratio 0.5 --reference clay",
        {"penalty": jc.ElasticNet(0.05, 0.5, reference="clay")},
    ),
}


def assert_same(result, fit):
    found, expected = pd.DataFrame(result["coefficients"]), fit.tidy()
    assert (result["method"], result["nobs"]) == (fit.method.name, fit.nobs) and list(found) == list(expected)
    assert found[["term", "part"]].to_numpy().tolist() == expected[["term", "part"]].to_numpy().tolist()
    assert_allclose(result["objective"], fit.objective, rtol=1e-12)
    assert_allclose(found[["estimate", "std_error"]].astype(float), expected[["estimate", "std_error"]], rtol=1e-10)


@pytest.mark.parametrize(("formula", "typed", "options"), OPTIONS.values(), ids=OPTIONS)
def test_options_reach_the_fit(data, formula, typed, options):
    assert_same(printed("fit", "lake.csv", formula, *typed.split()), jc.fit(formula, data, **options))


def test_bootstrap_and_seed(data):
    result = printed("fit", "lake.csv", LAKE, "--bootstrap", 20, "--seed", 3)
    assert_same(result, jc.fit(LAKE, data).bootstrap(20, seed=3))


def test_a_strength_is_chosen_by_cross_validation(data):
    result = printed("fit", "lake.csv", LAKE, "--penalty", "lasso", "--seed", 1)
    assert_allclose(result["strength"], jc.fit_path(LAKE, data, seed=1).one_se, rtol=1e-12)


def test_compare(data):
    result = pd.DataFrame(printed("compare", "lake.csv", LAKE, "--methods", "kl", "--folds", "w"))
    assert_allclose(result[["kl", "js"]], jc.compare_methods(LAKE, data, ["kl"], data.w)[["kl", "js"]], rtol=1e-12)


def test_study():
    result = pd.DataFrame(printed("study", "--n", 30, "--n-parts", 3, "--methods", "kl", "--replicates", 4))
    assert_allclose(result.error, jc.bias_study([30], [3], [1], ["kl"], replicates=4).error, rtol=1e-12)
    assert "--n takes whole numbers" in refused("study", "--n", "many")


def test_warnings_are_lines_on_standard_error(data):
    data.assign(depth=data.depth.mask(data.index == 4)).to_csv("lake.csv", index=False)
    done = run("fit", "lake.csv", LAKE, "--json")
    assert done.stderr == "Warning: Dropped 1 of 39 rows for missing values in 'depth'.\n"
    assert json.loads(done.stdout)["dropped"] == [6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv", LAKE], "nowhere.csv: Cannot read"),
        ([".", LAKE], "Cannot read"),
        (["lake.csv", "sand + silt"], "response ~ covariates"),
        (["lake.csv", "sand + silt ~ dept"], "Did you mean 'depth'"),
        (["lake.csv", MUD, "--method", "logratio"], "'mud' in rows 2, 3, 6, 7, 8 and 1 more. Use --method kl"),
        (["lake.csv", LAKE, "--method", "jss"], "Did you mean 'js'"),
        (["lake.csv", LAKE, "--parts", "sand,silt"], "--parts takes a name"),
        (["lake.csv", LAKE, "--weights", "mass"], "Unknown column 'mass'"),
        (["lake.csv", LAKE, "--total"], "--total needs"),
        (["lake.csv", LAKE, "--precision", "w"], "--precision needs"),
        (["lake.csv", LAKE, "--vcov", "newey-west"], "needs --lags"),
        (["lake.csv", LAKE, "--lags", 1, "--bootstrap", 9], "--bootstrap sets"),
        (["lake.csv", LAKE, "--zero-value", "little"], "takes a number"),
        (["lake.csv", LAKE, "--zero-value", 1, "--zero-delta", 1], "Give one"),
        (["lake.csv", LAKE, "--below-limit", 50], "fraction from 0 to 1"),
        (["lake.csv", LAKE, "--parts-in-rows", "y"], "takes a name that is in the formula"),
        (["lake.csv", LAKE, "--outside"], "needs both --row"),
        (["lake.csv", LAKE, "--by-part", "w"], "needs its columns"),
        (["lake.csv", LAKE, "--without-rows"], "needs --save"),
        (["lake.csv", LAKE, "--save", "lake.xlsx"], "must end in .jaxcoda"),
        (["lake.csv", LAKE, "--save", "lake.jaxcoda", "--changed", "dept"], "Unknown"),
        (["lake.csv", LAKE, "--sequential"], "need nests"),
        (["lake.csv", LAKE, "--strength", 1], "need --penalty"),
        (["lake.csv", LAKE, "--predict", "lake.csv"], "--out"),
        (["lake.csv", LAKE, "--report", "lake.csv"], "overwrite the input"),
        (["lake.csv", LAKE, "--report", "book.xlsx"], "must end in .html"),
        (["nowhere.csv", LAKE, "--report", "no/folder.html"], "folder does not exist"),
        (["lake.csv", LAKE, "--predict", "new.csv", "--out", "./new.csv"], "overwrite the input"),
        (["lake.csv", LAKE, "--predict", "lake.csv", "--out", "a.csv", "--report", "a.csv"], "both name"),
    ],
)
def test_bad_input_gets_one_message(data, arguments, message):
    assert message in refused("fit", *arguments)
    assert os.listdir() == ["lake.csv"]


def test_a_fit_that_stops_short_has_its_own_status(data):
    assert "Raise --max-steps" in refused("fit", "lake.csv", LAKE, "--max-steps", 1, status=1)


def test_a_link_to_the_input_is_not_overwritten(data):
    os.link("lake.csv", "other.csv")
    assert "overwrite" in refused("fit", "lake.csv", LAKE, "--predict", "lake.csv", "--out", "other.csv")


def test_a_failed_write_changes_no_file(tmp_path):
    (tmp_path / "a.csv").write_text("old")
    with pytest.raises(jc.DataError, match="Cannot write"):
        write_files({tmp_path / "a.csv": b"new", tmp_path / "gone" / "b.html": b"new"})
    assert os.listdir(tmp_path) == ["a.csv"] and (tmp_path / "a.csv").read_text() == "old"


def test_predictions_keep_rows_and_write_no_formulas(data):
    Path("new.csv").write_text("=name;Depth;change\n=1+1;12,5;-3\n@home;;+x\nplain;80;-\n")
    done = run("fit", "lake.csv", LAKE, "--predict", "new.csv", "--out", "out.csv", "--interval", "confidence")
    assert "lacks a covariate in row 3" in done.stderr
    rows = list(csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [(row[0], row[2]) for row in rows] == [
        ("'=name", "change"),
        ("'=1+1", "-3"),
        ("'@home", "'+x"),
        ("plain", "'-"),
    ]
    expected = jc.fit(LAKE, data).predict_interval(pd.DataFrame({"depth": [12.5, np.nan, 80]}))
    for prefix, column in (("predicted_", "estimate"), ("low_", "conf_low"), ("high_", "conf_high")):
        assert_allclose(
            pd.read_csv("out.csv")[[prefix + part for part in SEDIMENT]].to_numpy().ravel(), expected[column]
        )


def test_predictions_keep_row_names_without_a_header(data):
    Path("new.csv").write_text(",depth\nnorth,10\n007,20\n")
    run("fit", "lake.csv", LAKE, "--predict", "new.csv", "--out", "out.csv")
    assert [row[0] for row in csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())] == ["", "north", "007"]


def test_predictions_of_amounts_and_of_what_is_on_offer(data):
    predict = ["--predict", "lake.csv", "--out", "out.tsv"]
    run("fit", "lake.csv", LAKE, "--method", "logratio", "--total", *predict)
    expected = jc.fit(LAKE, data, method=jc.LogRatio(total=True)).predict_amounts(data)
    assert_allclose(pd.read_csv("out.tsv", sep="\t").filter(like="amount_"), expected)
    run("fit", "lake.csv", MUD, "--available", "nonzero", *predict)
    expected = jc.fit(MUD, data, available="nonzero").fittedvalues
    assert_allclose(pd.read_csv("out.tsv", sep="\t").filter(like="predicted_"), expected)


def test_new_rows_are_read_as_the_fitted_ones_were(data):
    data.assign(bank=np.resize(["07", "12"], 39), depth=data.depth.astype(str) + "%").to_csv("lake.csv", index=False)
    predict = ["--predict", "new.csv", "--out", "out.csv"]
    Path("new.csv").write_text("bank,depth\n12,0.5\n")
    assert "percent signs in only one" in refused("fit", "lake.csv", LAKE, *predict)
    assert not Path("out.csv").exists()
    run("fit", "lake.csv", "sand + silt + clay ~ bank", *predict)
    expected = jc.closure(data[SEDIMENT]).iloc[1::2].mean()
    assert_allclose(pd.read_csv("out.csv").filter(like="predicted_").iloc[0], expected, rtol=1e-8)


def test_new_rows_take_the_decimal_mark_of_the_fitted_file(data):
    deep = data.assign(depth=100 * data.depth)
    deep.to_csv("lake.csv", index=False, sep=";", decimal=",")
    arguments = ["fit", "lake.csv", LAKE, "--predict", "new.csv", "--out", "out.csv"]
    Path("new.csv").write_text("depth\n1.200\n2.500\n")
    assert "--decimal" in refused(*arguments)
    Path("new.csv").write_text("depth;bank\n1.200;east\n2.500;west\n")
    run(*arguments)
    expected = jc.fit(LAKE, deep).predict(pd.DataFrame({"depth": [1200, 2500]}))
    assert_allclose(pd.read_csv("out.csv").filter(like="predicted_"), expected)


@pytest.mark.parametrize("said", [[], ["--decimal", "point"]])
def test_a_file_with_another_separator_is_no_evidence_of_the_decimal_mark(data, said):
    run("fit", "lake.csv", LAKE, "--save", "a.jaxcoda", *said)
    Path("new.csv").write_text("site;depth\nA;12,250\nB;45,125\n")
    assert "--decimal comma for 12.25" in refused("predict", "a.jaxcoda", "new.csv")
    assert "jaxcoda predict --decimal" in refused(
        "fit", "lake.csv", LAKE, "--predict", "new.csv", "--out", "o.csv", *said
    )
    assert predicted("a.jaxcoda", "new.csv", "--decimal", "comma").depth.tolist() == [12.25, 45.125]


def test_blank_parts_among_new_rows(data):
    run("fit", "lake.csv", MUD, "--available", "nonzero", "--save", "a.jaxcoda")
    Path("new.csv").write_text("depth,sand,silt,mud\n20,1,1,0\n30,1,,1\n")
    assert "'silt' is blank in row 3" in refused("predict", "a.jaxcoda", "new.csv")
    Path("new.csv").write_text("depth,sand,silt,mud\n20,,,\n30,,,\n")
    expected = jc.load("a.jaxcoda").predict({"depth": [20, 30]}, available=True)
    assert_allclose(predicted("a.jaxcoda", "new.csv").filter(like="predicted_"), expected)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_that_cannot_be_written(data):
    run("fit", "lake.csv", LAKE, "--save", "a.jaxcoda")
    command = [sys.executable, "-m", "jaxcoda"]
    with open("/dev/full", "w") as full:
        done = subprocess.run([*command, "predict", "a.jaxcoda", "lake.csv"], stdout=full, stderr=subprocess.PIPE)
        assert subprocess.run([*command, "--help"], stdout=full, stderr=full).returncode == 2
    assert (done.returncode, done.stderr) == (2, b"Error: Cannot write to standard output: No space left on device.\n")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as unread:
        done = subprocess.run([*command, "--version"], stdout=unread, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def predicted(*arguments):
    done = run("predict", *arguments)
    assert done.exit_code == 0, done.stderr
    return pd.read_csv(io.StringIO(done.stdout))


def test_a_saved_fit_reads_new_rows_as_its_file_was_read(data):
    deep, formula = data.assign(depth=100 * data.depth, bank=np.resize(["07", "12"], 39)), f"{LAKE} + bank | w"
    deep.to_csv("lake.csv", index=False, sep=";", decimal=",")
    run("fit", "lake.csv", formula, "--missing", "-9", "--save", "a.jaxcoda", "--without-rows")
    Path("new.csv").write_text("depth;bank;w\n1.200;12;1\n-9;12;2\n")
    fit = jc.fit(formula, deep)
    expected = fit.predict(pd.DataFrame({"depth": [1200, np.nan], "bank": "12", "w": [1, 2]}))
    assert_allclose(predicted("a.jaxcoda", "new.csv").filter(like="predicted_"), expected)
    assert "--without-rows" in refused("predict", "a.jaxcoda", "new.csv", "--interval", "prediction")
    fit.save("b.jaxcoda")
    assert "--decimal" in refused("predict", "b.jaxcoda", "new.csv")
    run("predict", "b.jaxcoda", "new.csv", "--decimal", "comma", "--missing", "-9", "--out", "out.csv")
    assert_allclose(pd.read_csv("out.csv").filter(like="predicted_"), expected)
    assert "Cannot open lake.csv" in refused("predict", "lake.csv", "new.csv")


def test_a_long_table_from_fit_to_prediction(data):
    lines = data.reset_index().melt(["index", "depth"], SEDIMENT, "kind", "share")[1:]
    lines = lines.assign(share=lines.share / 200, price=1 + lines.index % 7)
    lines.to_csv("long.csv", index=False)
    arguments = ["fit", "long.csv", "share ~ price + log(depth)", "--row", "index", "--part", "kind", "--outside"]
    assert "add --by-part price" in refused(*arguments)
    arguments += ["--by-part", "price"]
    assert "--absent unavailable" in refused(*arguments)
    fit = jc.fit(arguments[2], lines, long=jc.Long("index", "kind", "unavailable", True), by_part=["price"])
    new = lines[lines["index"] < 3].drop(columns="share")
    new.to_csv("new.csv", index=False)
    further = ["--absent", "unavailable", "--save", "a.jaxcoda", "--predict", "new.csv", "--out", "out.csv"]
    assert_same(printed(*arguments, *further), fit)
    for table in (pd.read_csv("out.csv"), predicted("a.jaxcoda", "new.csv", "--interval", "confidence")):
        assert_allclose(table.filter(regex="index|predicted_"), fit.predict(new).reset_index())
    lines.assign(half=lines["index"] % 2).to_csv("long.csv", index=False)
    scores = printed("compare", *arguments[1:], *further[:2], "--methods", "kl", "--folds", "half")
    options = {"long": fit.estimate.spec.long, "by_part": ["price"]}
    assert_allclose(scores[0]["kl"], jc.compare_methods(fit.formula, lines, ["kl"], data.index % 2, **options).kl)
    lines.assign(kind=lines.kind.mask(lines.index == 5, "Sand")).to_csv("long.csv", index=False)
    assert "'sand', 'Sand'" in refused(*arguments, *further)


def test_a_pattern_finds_the_columns_of_each_part(data):
    wide = data.assign(p_clay=data.w, p_sand=data.site, p_silt=data.mud)
    wide.to_csv("lake.csv", index=False)
    fit = jc.fit(f"{LAKE} + p", wide, by_part={"p": ["site", "mud", "w"]})
    further = ["--by-part", "p=p_*", "--predict", "lake.csv", "--out", "out.csv"]
    assert_same(printed("fit", "lake.csv", fit.formula, *further), fit)
    assert_allclose(pd.read_csv("out.csv").filter(like="predicted_"), fit.fittedvalues)


def test_changed_parts_and_infinite_coefficients_are_valid_json(data):
    counts = data.assign(**data[SEDIMENT].round()).assign(clay=lambda table: table.clay.mask(table.bank == "west", 0))
    counts.to_csv("lake.csv", index=False)
    arguments = ["fit", "lake.csv", "sand + silt + clay ~ bank", "--method", "dirichlet_multinomial"]
    result = printed(*arguments, "--changed", "bank", "--against", "sand,silt")
    with pytest.warns(UserWarning, match="exactly 0"):
        expected = jc.fit(arguments[2], counts, method=arguments[4]).changed_parts("bank", ["sand", "silt"])
    found = pd.DataFrame(result["changed_parts"]["bank"]).set_index("part")
    assert result["coefficients"][-1]["estimate"] is None and found.index[0] == "clay"
    assert_allclose(found.q_value[SEDIMENT], expected.q_value)
    assert "q_value" in run(*arguments, "--changed", "bank").stdout


def test_detection_limits(data):
    data.assign(clay=data.clay.astype(str).mask(data.clay < 4, "<4")).to_csv("lake.csv", index=False)
    expected = jc.fit(LAKE, data.assign(clay=data.clay.mask(data.clay < 4, 2.6)))
    assert_same(printed("fit", "lake.csv", LAKE, "--below-limit", 0.65), expected)


def test_blanks_are_parts_that_were_not_on_offer(data):
    table = data.assign(clay=data.mud.where(data.mud > 0), silt=data.silt.mask(data.index == 20, 0))
    table.to_csv("lake.csv", index=False)
    assert "say so with --available nonblank" in run("fit", "lake.csv", LAKE, "--report", "lake.html").stderr
    assert Path("lake.html").read_text(encoding="utf-8").count("rows for missing values") == 1
    assert run("fit", "lake.csv", LAKE, "--available", "nonblank", "--save", "fit.jaxcoda").exit_code == 0
    found = pd.read_csv(io.StringIO(run("predict", "fit.jaxcoda", "lake.csv").stdout)).filter(like="predicted_")
    assert_allclose(found, jc.fit(LAKE, table, available=table[SEDIMENT].notna()).fittedvalues)


def test_a_fit_that_knows_the_level_na_keeps_it(data):
    table = data.assign(bank=data.bank.replace("east", "NA"))
    table.to_csv("lake.csv", index=False)
    (fit := jc.fit("sand + silt + clay ~ bank", table)).save("fit.jaxcoda")
    found = pd.read_csv(io.StringIO(run("predict", "fit.jaxcoda", "lake.csv").stdout)).filter(like="predicted_")
    assert_allclose(found, fit.fittedvalues)


def test_rare_parts_are_pooled(data):
    data[SEDIMENT].assign(p=1 * (data.index == 3), q=1 * (data.index == 9), x=data.depth).to_csv(
        "lake.csv", index=False
    )
    found = printed("fit", "lake.csv", "y ~ 1", "--parts", "y=sand:q", "--pool-rare", 0.1)
    assert [line["part"] for line in found["coefficients"]] == [*SEDIMENT, "rare"]


def test_new_rows_are_pooled_as_those_fitted_were(data):
    counts = data[SEDIMENT].mul(np.resize([0.3, 50], 39), axis=0).round()
    counts = counts.assign(p=1 * (data.index == 3), q=1 * (data.index == 9))
    counts.to_csv("lake.csv", index=False)
    printed("fit", "lake.csv", "y ~ 1", "--parts", "y=sand:q", "--pool-rare", 0.1, "--save", "a.jaxcoda")
    found = pd.read_csv(io.StringIO(run("predict", "a.jaxcoda", "lake.csv", "--interval", "prediction").stdout))
    wanted = jc.load("a.jaxcoda").predict_interval(jc.pool_rare(counts, "*"), "prediction")
    assert_allclose(found.filter(like="high_").to_numpy().ravel(), wanted.conf_high)
    assert "rare" not in found and found.high_sand.nunique() > 1


def test_parts_in_rows_are_joined_to_covariates_by_name(data):
    named = data.set_axis([f"{i:03}" for i in range(39)])
    named[SEDIMENT].T.assign(kind=["coarse", "fine", "fine"]).to_csv("lake.csv")
    about = named[["depth"]].rename_axis("core")[::-1]
    arguments = ["fit", "lake.csv", "y ~ log(depth)", "--parts-in-rows", "y", "--covariates", "about.csv"]
    about.reindex(["spare", *about.index], fill_value=1).to_csv("about.csv")
    assert_same(printed(*arguments), jc.fit(LAKE, data))
    assert_same(printed(*arguments[:2], "y ~ .", *arguments[3:]), jc.fit("sand + silt + clay ~ depth", data))
    assert "no column for the samples 'spare'" in run(*arguments).stderr
    for old, new, message in (("007", "7", "no row for the samples '007'"), ("007", "008", "'008' in rows 32, 33")):
        about.rename(index={old: new}).to_csv("about.csv")
        assert message in refused(*arguments)
    about.add_prefix("core ", axis=0).to_csv("about.csv")
    assert "should be the samples of about.csv" in refused(*arguments)


def test_what_a_workbook_reader_skips_is_no_warning(data):
    data.to_excel("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("book.xlsx", "w") as book:
        extension = b'<extLst><ext uri="{05C60535-1F16-4fd2-B633-F4F36F0B64E0}"/></extLst></worksheet>'
        for name in plain.namelist():
            book.writestr(name, plain.read(name).replace(b"</worksheet>", extension))
    done = run("fit", "book.xlsx", LAKE)
    assert (done.exit_code, done.stderr) == (0, "")


def test_new_rows_on_another_sheet(data):
    with pd.ExcelWriter("book.xlsx") as book:
        data.to_excel(book, sheet_name="old")
        data[["depth"]].head(2).to_excel(book, sheet_name="new")
    arguments = ["fit", "book.xlsx", LAKE, "--predict", "book.xlsx", "--out", "out.csv"]
    assert "--predict-sheet" in refused(*arguments)
    run(*arguments, "--predict-sheet", "new")
    assert_allclose(pd.read_csv("out.csv").filter(like="predicted_"), jc.fit(LAKE, data).fittedvalues.head(2))


def test_labels_cannot_act_on_the_terminal(data):
    data.assign(bank=np.resize(["a", "b\x1b[2J"], 39)).to_csv("lake.csv", index=False)
    text = run("fit", "lake.csv", "sand + silt + clay ~ bank").stdout
    assert "\x1b" not in text and r"bank[T.b\x1b[2J]" in text


def test_the_demo_replaces_only_its_own_report(data):
    Path("jaxcoda-demo.html").write_text("mine")
    assert "elasticities" in run("demo").stdout
    assert Path("jaxcoda-demo.html").read_text() == "mine" and "<img" in Path("jaxcoda-demo-2.html").read_text()
    assert demo._free_place() == Path("jaxcoda-demo-2.html")


def test_the_demo_succeeds_in_a_read_only_folder(data, tmp_path_factory, monkeypatch):
    def refuse(path, **_):
        raise PermissionError(13, "Permission denied")

    elsewhere = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(Path, "touch", refuse)  # permissions would not stop the superuser
    monkeypatch.setattr("tempfile.tempdir", str(elsewhere))
    monkeypatch.setattr(report, "render", lambda *_, **__: "the report")
    done = run("demo")
    (written,) = elsewhere.glob("*/jaxcoda-demo.html")
    assert done.exit_code == 0 and str(written) in done.stdout and os.listdir() == ["lake.csv"]


def test_version():
    assert run("--version").stdout == f"jaxcoda {jc.__version__}\n"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "jaxcoda", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--report" in done.stdout and "typer" in imported and not {"jax", "pandas", "matplotlib"} & imported


def test_a_stata_file_joined_to_covariates_fits_and_predicts_by_its_labels(data):
    labels = {"bank": {1: "west", 2: "east"}}
    coded = data.assign(bank=data.bank.map({"west": 1, "east": 2})).rename_axis("core")
    coded[[*SEDIMENT, "bank"]].to_stata("lake.dta", value_labels=labels)
    coded[["depth"]][::-1].to_csv("about.csv")
    coded[["depth", "bank"]][:1].to_stata("new.dta", value_labels=labels)
    fit = jc.fit(LAKE + " + bank", data.assign(bank=pd.Categorical(data.bank, ["west", "east"])))
    assert_same(printed("fit", "lake.dta", fit.formula, "--covariates", "about.csv", "--save", "m.jaxcoda"), fit)
    new = pd.read_csv(io.StringIO(run("predict", "m.jaxcoda", "new.dta").stdout))
    assert_allclose(new.filter(like="predicted"), fit.predict(data[:1]))
