"""Each field's files through `jc.read`: Stata, SPSS, BIOM, QIIME metadata, two tables joined, and lineages."""

import sys
from pathlib import Path

import biom
import h5py
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from pandas.io.stata import StataMissingValue

import jaxcoda as jc
from jaxcoda.reading import files

SURVEY = pd.DataFrame(
    {"a": [1.0, 2, 3, 7], "b": [4.0, 9, 1, 2], "school": [3, 1, 2, 3], "age": [30, 41, 99, 52], "town": [1, 2, 3, 1]}
)
LABELS = {
    "school": {1: "primary", 2: "middle", 3: "high", 9: "refused"},
    "age": {99: "no answer"},
    "town": {1: "Newport", 2: "Newport", 3: "Bath"},
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="table.txt"):
    Path(name).write_text(text)
    return name


@pytest.fixture(params=["stata 114", "stata 118", "spss", "spss compressed"])
def survey(request):
    program, _, version = request.param.partition(" ")
    if program == "stata":
        SURVEY.to_stata("survey", write_index=False, version=int(version), value_labels=LABELS)
    else:
        pyreadstat.write_sav(SURVEY, "survey", variable_value_labels=LABELS, compress=bool(version))
    return "survey"


def test_value_labels_are_levels_in_the_order_of_their_codes(survey):
    data, _ = jc.read(survey, "a + b ~ school + C(town)")
    assert data.school.tolist() == ["high", "primary", "middle", "high"]
    assert data.school.cat.categories.tolist() == ["primary", "middle", "high"]
    assert data.town.tolist() == ["Newport (1)", "Newport (2)", "Bath", "Newport (1)"]
    assert data.a.to_dict() == {1: 1, 2: 2, 3: 3, 4: 7}


def test_a_column_with_few_labels_stays_numbers(survey):
    with pytest.warns(UserWarning, match="'age', .* read as missing: 99 for 'no answer'"):
        np.testing.assert_array_equal(jc.read(survey)[0].age, [30, 41, np.nan, 52])
    for missing in (99, "no answer"):
        np.testing.assert_array_equal(jc.read(survey, "a + b ~ age", missing=missing)[0].age, [30, 41, np.nan, 52])
    assert jc.read(survey, "a + b ~ C(age)")[0].age.tolist() == ["30", "41", "no answer", "52"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("scale", "labeled", "unanswered"),
    [
        ([1, 2, 6, 7], [1, 7], [9]),
        ([1, 5, 6, 7], [1, 6, 7], []),
        ([0, 5, 10], [0, 10], [77, 88, -1]),
        ([-2, -1, 0, 2], [-2, 2], []),
        ([0, 350, 900], [0], [9998]),
        ([30, 60, 95], [95], []),
    ],
)
def test_a_label_at_the_end_of_a_scale_is_an_answer(scale, labeled, unanswered):
    labels = {"x": {code: f"label {code}" for code in labeled + unanswered}}
    pd.DataFrame({"x": scale + unanswered}).to_stata("survey", write_index=False, value_labels=labels)
    assert jc.read("survey")[0].x.dropna().tolist() == scale


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_top_code_is_an_answer():
    pd.DataFrame({"x": [30, 60, 99]}).to_stata("survey", write_index=False, value_labels={"x": {99: "99 or older"}})
    assert jc.read("survey")[0].x.tolist() == [30, 60, 99]


def test_labeled_parts_are_amounts_and_a_lone_response_is_a_choice(survey):
    with pytest.warns(UserWarning, match="'school' is read as numbers"):
        assert jc.read(survey, "a + school ~ b")[0].school.tolist() == [3, 1, 2, 3]
    assert jc.read(survey, "school ~ b")[0].school[1] == "high"


def test_declared_missing_values():
    pyreadstat.write_sav(SURVEY, "a.sav", variable_value_labels=LABELS, missing_ranges={"age": [{"lo": 97, "hi": 99}]})
    SURVEY[["age"]].astype("int8").to_stata("a.dta", write_index=False, version=114)
    refused = next(code for code, name in StataMissingValue.MISSING_VALUES.items() if name == ".r")
    Path("a.dta").write_bytes(Path("a.dta").read_bytes().replace(bytes([41, 99, 52]), bytes([41, int(refused), 52])))
    for path in ("a.sav", "a.dta"):
        np.testing.assert_array_equal(jc.read(path)[0].age, [30, 41, np.nan, 52])


def test_a_damaged_file_and_one_past_the_limit(survey, monkeypatch):
    Path("cut").write_bytes(Path(survey).read_bytes()[:300])
    with pytest.raises(jc.DataError, match="cut: The (Stata|SPSS) file is damaged"):
        jc.read("cut")
    monkeypatch.setattr(files, "MAX_CELLS", 19)
    with pytest.raises(jc.DataError, match="limit of 19 cells"):
        jc.read(survey)


def test_a_missing_library_names_its_extra(monkeypatch):
    pyreadstat.write_sav(SURVEY, "a.sav")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(jc.DataError, match=r"pip install 'jaxcoda\[spss\]'"):
        jc.read("a.sav")


def test_a_qiime_archive_names_the_command_that_exports_it():
    with pytest.raises(jc.DataError, match="QIIME 2 archive.*qiime tools export --input-path 'my table.qza'"):
        jc.read(saved("PK\x03\x04", "my table.qza"))


def test_qiimes_directives_are_obeyed():
    path = saved(
        "# by hand\nsample-id\tsubject\tph\n#q2:types\tcategorical\tnumeric\n#q2:missing\t\tINSDC:missing\n"
        "s1\t10\tnot collected\n#s2\t1\t1\ns3\t9\t6.5\n"
    )
    for formula in (None, "ph ~ subject"):
        data, _ = jc.read(path, formula)
        assert data.subject.tolist() == [10, 9] and data.subject.cat.categories.tolist() == [9, 10]
        np.testing.assert_array_equal(data.ph, [np.nan, 6.5])


@pytest.mark.parametrize(
    "text",
    [
        '"x" "day" "note"\n"p" 1.5 "2020-01-01" "a b"\n"q" NA "2020-01-02" "c"\n',
        "x\tday\tnote\np\t1.5\t2020-01-01\ta b\nq\t\t2020-01-02\tc\n",
        "```\nx\tday\tnote\np\t1.5\t2020-01-01\ta b\nq\t\t2020-01-02\tc\n```\n",
        "# saved on Monday, by hand\n;x;day;note\np;1,5;2020-01-01;a b\nq;;2020-01-02;c\n",
    ],
)
def test_without_a_formula_every_column_is_read(text):
    data, parts = jc.read(saved(text))
    expected = {"x": [1.5, np.nan], "day": ["2020-01-01", "2020-01-02"], "note": ["a b", "c"]}
    pd.testing.assert_frame_equal(data, pd.DataFrame(expected, ["p", "q"]), check_dtype=False)
    assert parts == {}


def test_without_a_formula_a_title_is_not_taken_for_the_header():
    with pytest.raises(jc.DataError, match="Line 2 has 3 cells, and the header has 1"):
        jc.read(saved("Survey\nid\ta\tb\np\t1\t2\n"))
    path = saved("Survey,,\nid,a,b\np,1,2\nq,3,5\n")
    with pytest.raises(jc.DataError, match="above the header"):
        jc.read(path)
    assert jc.read(path, skip_rows=[1])[0].b.tolist() == jc.read(path, "a ~ b")[0].b.tolist() == [2, 5]


VOTES = "id,county,v_a,v_b\np,07,1,2\nq,7,3,5\nr,07,4,9\n"


@pytest.mark.filterwarnings("ignore:Column .county. has leading zeros")
def test_covariates_join_by_a_column_of_the_same_name_or_by_the_first():
    votes, parts = saved(VOTES), {"v": "v_*"}
    data, found = jc.read(votes, "v ~ pop", parts=parts, covariates=saved("County;pop\n7;1,5\n07;2,5\n", "b"))
    assert data["pop"].to_dict() == {2: 2.5, 3: 1.5, 4: 2.5} and found == {"v": ["v_a", "v_b"]}
    with pytest.warns(UserWarning, match="no row for the samples 'z'"):
        data, _ = jc.read(votes, "v ~ .", parts=parts, covariates=saved("name,x\nr,3\nz,0\nq,2\np,1\n", "b"))
    assert list(data) == ["county", "v_a", "v_b", "x"] and data.x.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (VOTES, "id,x\np,1\nq,2\n", "no row for the samples 'r'"),
        (VOTES, "id,x\np,1\nq,2\nq,3\nr,4\n", "'q' in rows 3, 4"),
        (VOTES, "id,x,v_a\np,1,1\nq,2,3\nr,4,5\n", "both have a column 'v_a', which differs in row 4"),
        (VOTES, "id,x,v_c,v_d\np,1,1,1\nq,2,3,1\nr,4,5,1\n", "Both .* give 'v'"),
        ("id,y\np,1\n", "id,x\np,1\n", r"pattern 'v_\*' for 'v' matches no column"),
        ("arm,v_a,v_b\n1,1,2\n1,3,5\n2,4,9\n", "id,x\n1,1\n2,2\n", "'1' in rows 2, 3"),
        (",id,v_a,v_b\n1,p,1,2\n2,q,3,5\n", ",id,x\n1,q,1\n2,p,2\n", "both have a column 'id', which differs"),
    ],
)
def test_a_doubtful_join_is_refused(first, second, message):
    with pytest.raises(jc.DataError, match=message):
        jc.read(saved(first), "v ~ x", parts={"v": "v_*"}, covariates=saved(second, "b"))


EVERY_RANK = """#mpa_v30
clade\ttax_id\ts1\ts2
k__B\t2\t100\t100
k__B|g__X\t2|1\t70\t40
k__B|g__X|s__a\t2|1|5\t50\t40
k__B|g__X|s__b\t2|1|6\t20\t0
k__B|g__Y\t2|3\t30\t60
k__B|g__Y|s__c\t2|3|7\t30\t60
"""
IN_ROWS = {"parts_in_rows": "taxa"}


def test_one_rank_of_a_table_of_every_rank():
    path = saved(EVERY_RANK)
    with pytest.raises(jc.DataError, match="'k__B' holds .* --rank species or jc.read"):
        jc.read(path, **IN_ROWS)
    data, parts = jc.read(path, rank="species", **IN_ROWS)
    assert data.T.to_dict("list") == {"s1": [50, 20, 30], "s2": [40, 0, 60]}
    assert parts == {"taxa": ["s__a", "s__b", "s__c"]}
    for rank in ("Genus", 2):
        assert jc.read(path, rank=rank, **IN_ROWS)[0].to_dict("list") == {"g__X": [70, 40], "g__Y": [30, 60]}
    for rank, message in (("family", "No part's lineage has the rank"), ("genera", "Did you mean 'genus'")):
        with pytest.raises(jc.DataError, match=message):
            jc.read(path, rank=rank, **IN_ROWS)


def test_what_a_table_of_every_rank_does_not_classify_is_said():
    with pytest.warns(UserWarning, match="left out: up to 15.0% of a sample"):
        data, _ = jc.read(saved(EVERY_RANK.replace("6\t20", "6\t5")), rank="species", **IN_ROWS)
    assert data.s__b.tolist() == [5, 0]
    with pytest.raises(jc.DataError, match="'k__B' holds"):  # it is neither kind of table, and a sum would count twice
        jc.read(saved(EVERY_RANK.replace("6\t20", "6\t80")), rank="genus", **IN_ROWS)


@pytest.mark.parametrize(("note", "first", "last"), [("depth", "s1", "s2"), ("Gene length", "gut", "skin")])
def test_a_column_of_numbers_may_be_no_sample(note, first, last):
    path = saved(f"name,{note},{first},{last}\np,900,1,2\nq,700,4,8\n")
    with pytest.raises(jc.DataError, match=f"'{note}' could be a sample, or a note.* --samples"):
        jc.read(path, **IN_ROWS)
    assert len(jc.read(path, samples="*", **IN_ROWS)[0]) == 3
    for about in (None, saved(f"id,x\n{first},1\n{last},2\n", "about.txt")):
        assert jc.read(path, samples=f"{first}:{last}", covariates=about, **IN_ROWS)[0].q.to_dict() == {
            first: 4,
            last: 8,
        }


def test_parts_by_a_range_or_as_all_of_the_first_file():
    path, about = (
        saved("site,oak,ash,elm\n1,1,2,4\n2,8,0,32\n"),
        saved("site,pH,soil\n1,5,clay\n2,7,sand\n", "about.txt"),
    )
    assert jc.read(path, "y ~ site", parts={"y": "oak:elm"})[1] == {"y": ["oak", "ash", "elm"]}
    for formula in ("y ~ pH", None):
        assert jc.read(path, formula, parts={"y": "*"}, covariates=about)[1] == {"y": ["oak", "ash", "elm"]}


def test_lineages_in_columns():
    path = saved("id,k__B;g__X;s__a,k__B;g__X;s__b,k__B;__;__,x\np,1,2,4,0\nq,8,,32,1\n")
    data, parts = jc.read(path, "taxa ~ x", parts={"taxa": "k__*"}, rank="genus")
    assert parts == {"taxa": ["g__X", "k__B;unclassified"]}
    np.testing.assert_array_equal(data[[*parts["taxa"], "x"]], [[3, 4, 0], [np.nan, 32, 1]])
    with pytest.raises(jc.DataError, match="needs parts that are lineages"):
        jc.read(saved(VOTES), "v ~ 1", parts={"v": "v_*"}, rank="genus")


@pytest.mark.parametrize("form", ["json", "hdf5", "text"])
def test_biom_tables(form):
    lineages = ["f__F;g__X", "f__F;g__X", "f__F;g__", "f__F", "f__F;g__other", "f__G;g__other"]
    counts = np.array([[1, 0], [2, 7], [14, 3], [8, 0], [0, 29], [37, 5]])
    table = biom.Table(counts, list("123456"), ["s1", "s2"], [{"taxonomy": text.split(";")} for text in lineages])
    if form == "hdf5":
        with h5py.File("a.biom", "w") as file:
            table.to_hdf5(file, "a test")
    else:
        saved(table.to_json("a test") if form == "json" else table.to_tsv("taxonomy", "taxonomy", "; ".join), "a.biom")
    joined = {"covariates": saved("#SampleID,diet\ns2,fat\ns1,lean\n"), **IN_ROWS}
    data, parts = jc.read("a.biom", "taxa ~ diet", **joined)
    np.testing.assert_array_equal(data[parts["taxa"]].T, counts)
    assert data.diet.to_dict() == {"s1": "lean", "s2": "fat"}
    assert jc.read("a.biom", rank="genus", **IN_ROWS)[0].to_dict("list") == {
        "g__X": [3, 7],
        "f__F;unclassified": [22, 3],
        "f__F;g__other": [0, 29],
        "f__G;g__other": [37, 5],
    }
    if form != "text":
        with pytest.raises(jc.DataError, match="BIOM table has a row for each part.* --parts-in-rows"):
            jc.read("a.biom")


def test_whole_numbers_are_read_as_integers():
    data, _ = jc.read(saved("year,x,gaps,huge\n2005,0.5,1,1e300\n2006,2,,2\n"))
    assert [dtype.kind for dtype in data.dtypes] == ["i", "f", "f", "f"]
