"""Text files as people save and type them give the clean table, or a message that names the cause."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcoda.errors import DataError
from jaxcoda.reading import Options, Wanted, files, read_table, totals
from jaxcoda.reading.columns import Column
from jaxcoda.reading.numerals import numeral, plain_numbers

FORMULA = "a + b ~ log(pop) + café"
HEADER = "id,a,b,pop,café\n"
BODY = "p,77.5,22.5,1200,crème\nq,60.25,39.75,850,none\nr,0,100,1234567,crème\ns,41,59,23000,none\n"
CLEAN = HEADER + BODY
EXPECTED = {
    "a": [77.5, 60.25, 0, 41],
    "b": [22.5, 39.75, 100, 59],
    "pop": [1200, 850, 1234567, 23000],
    "café": ["crème", "none", "crème", "none"],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def grouped(text, mark, quote=""):
    for number in (1234567, 23000, 1200):
        text = text.replace(str(number), quote + f"{number:,}".replace(",", mark) + quote)
    return text


@pytest.fixture
def read(tmp_path):
    def read(content, formula=FORMULA, request=None, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, request or Wanted([formula]), Options(**options))

    return read


def values(table):
    return table.frame[table.used].to_dict("list")


SAME = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "title in another encoding": "Sédiments\n".encode("cp1252") + CLEAN.encode(),
    "decomposed accents": CLEAN.replace("é", "e\u0301").replace("è", "e\u0300"),
    "decimal commas": EUROPEAN,
    "decimal commas in quotes": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands with points": grouped(EUROPEAN, "."),
    "thousands with commas": grouped(CLEAN, ",", '"'),
    "thousands with narrow spaces": grouped(EUROPEAN, "\u202f"),
    "thousands with apostrophes": grouped(CLEAN, "\u2019"),
    "exponents": CLEAN.replace("1200", "1.2E+03"),
    "currency": CLEAN.replace("1200", "$1200").replace("850", "$ 850"),
    "full-width digits": CLEAN.replace("41", "\uff14\uff11"),
    "sep line": "sep=;\n" + EUROPEAN,
    "title with a column's name": "Survey of pop, 2020\npop,in persons\n,,,,\n" + CLEAN,
    "group names above": ",shares,,other,\n" + CLEAN,
    "merged header, names above": "id,shares,,pop,café\n,a,b,,\n" + BODY,
    "merged header, names below": "id,shares,,other,café\n,a,b,pop,\n" + BODY,
    "row names without a header": CLEAN.removeprefix("id"),
    "r's write.table": '"a" "b" "pop" "café"\n"p" ' + BODY[2:].replace(",", " "),
    "r's write.table with tabs": CLEAN.removeprefix("id,").replace(",", "\t"),
    "r's write.table with commas": HEADER[3:] + "".join(f'"{line[0]}"{line[1:]}\n' for line in BODY.splitlines()),
    "r's row names, and a separator after each line": CLEAN.removeprefix("id,").replace(",", ";").replace("\n", ";\n"),
    "a separator after each row": HEADER + BODY.replace("\n", ",\n"),
    "qiime's types": HEADER + "#q2:types,numeric,numeric,numeric,categorical\n# a comment\n" + BODY,
    "empty rows and columns": "".join(f",{line},,\n \n" for line in CLEAN.splitlines()) + ",,,,\n",
    "header case and spaces": " ID, A ,B\u00a0,Pop,CAFÉ\n" + BODY,
    "spaces around cells": CLEAN.replace(",", " , "),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "markdown": "".join(f"|{line.replace(',', '|')}|\n" for line in [HEADER[:-1], "---,---", *BODY.splitlines()]),
    "line break in a cell": CLEAN.replace("p,77", '"p, upper\nbank",77'),
    "unused columns of one name": "".join(f"x,x,{line}\n" for line in CLEAN.splitlines()),
    "remarks left off": HEADER[:-1] + ",remark\n" + BODY.replace("850,none", "850,none,checked"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_saved_forms_give_the_clean_table(read, content):
    assert values(read(content)) == EXPECTED


WITH_A_WORD = {
    "percent signs": (
        HEADER + "p,77.5%,22.5 %,1200,crème\nq,60.25%,39.75%,850,none\nr,0,100%,1234567,crème\ns,41%,59%,23000,none",
        "12% is 12",
    ),
    "footer": (CLEAN + "\nSource: Smith, 1986\nAll in percent\n", "rows 7, 8: 'Source: Smith 1986'"),
    "two files joined": (CLEAN.replace("r,0", HEADER + "r,0"), "repeated in row 4"),
}


@pytest.mark.parametrize(("content", "message"), WITH_A_WORD.values(), ids=WITH_A_WORD)
def test_what_is_changed_is_said(read, content, message):
    with pytest.warns(UserWarning, match=message):
        assert values(read(content)) == EXPECTED


REFUSED = {
    "empty": (b"\xef\xbb\xbf\r\n", "empty"),
    "header only": (HEADER, "no rows"),
    "no header": (BODY, "needs a header"),
    "not text": (b"\x1f\x8b\x08\x00\x00", "not a CSV"),
    "old workbook": (b"\xd0\xcf\x11\xe0\xa1\xb1", "xls"),
    "two decimal marks": (EUROPEAN.replace("77,5", "77.5"), "'77.5' in row 2 .* '60,25' in row 3"),
    "some percent signs": (CLEAN.replace("77.5", "77.5%"), "row 3 .* different scales"),
    "two currencies": (CLEAN.replace("1200", "$1200").replace("850", "€850"), "different scales"),
    "percent beside fractions": ("a,b\n50%,0.5\n20%,0.8\n", "'a' in %; 'b' in plain numbers"),
    "parts in two currencies": ("a,b\n$5,€3\n", r"'a' in \$; 'b' in €"),
    "units that differ": (HEADER + ",%,ppm,persons,\n" + BODY, "'a' in %; 'b' in ppm"),
    "units above the header": (",(kg),(t),,\n" + CLEAN, "'a' in kg; 'b' in t"),
    "windows-1252": (CLEAN.encode("cp1252"), "Line 1 is not utf-8 .* --encoding"),
    "shift-jis": ("a,b\n1,2\n東京,大阪\n".encode("shift_jis"), "Line 3 is not utf-8 .* --encoding"),
    "utf-16 cut short": (CLEAN.encode("utf-16")[:-1], "cannot be read as 'utf-16'"),
    "a few numbers among words": ("a,b,café\n1,2,nd\n2,3,nd\n3,4,nd\n4,5,7\n", "text where numbers belong"),
    "upper limit": ("title\n\n" + CLEAN.replace("r,0", "r,>0.5"), "in row 6: '>0.5'"),
    "dash": (CLEAN.replace("r,0", "r,-"), "in row 4: '-'"),
    "footnote mark": (CLEAN.replace("850", "850²"), "in row 3"),
    "spreadsheet error": (CLEAN.replace("850", "#DIV/0!"), "row 3 .* spreadsheet error"),
    "units row": (HEADER + ",%,%,persons,\n" + BODY, "--skip-rows 2"),
    "unquoted comma": (CLEAN.replace("1200", "1,200"), "Line 2 has 6 cells"),
    "unquoted comma before a blank": (CLEAN.replace("1200,crème", "1,200,"), "Line 2 has 6 cells"),
    "cell left out": ("a,b,c\n1,2,3\n4,6\n7,8,9\n", "Line 3 has 2 cells"),
    "quote left open": (CLEAN.replace("q,", '"q,').replace("s,41", 's",41'), "line 3 is not closed"),
    "column twice": (CLEAN.replace("id", "pop"), "Columns 1, 4 are all called 'pop'"),
    "column twice in two cases": ("A,b,pop, A\n1,2,3,4\n", "Columns 1, 4"),
    "level in two cases": (CLEAN.replace("850,none", "850,None"), "another spelling"),
    "level with a period": (CLEAN.replace("850,none", "850,none."), "another spelling"),
    "labeled total": (CLEAN + "Total,44.7,55.3,,\n", "Row 6 .* labeled 'Total'"),
    "subtotal": (CLEAN.replace("r,0", "Subtotal,68,32,2050,none\nr,0"), "Row 4 .* --skip-rows 4"),
    "mean": (CLEAN + "Mean,44.7,55.3,314904,none\n", "Row 6 .* labeled 'Mean'"),
    "mean and more": (CLEAN + "Mean (n=4),45,55,3,\nSD,33,33,6,\nMax,77,99,9,\n", "--skip-rows 6,7,8,"),
    "extremes": (CLEAN + "Min,0,22.5,850,\nMax,77.5,100,1234567,\n", "--skip-rows 6,7,"),
    "mean among row names": (CLEAN.removeprefix("id") + "Mean,45,55,3,\n", "Row 6 .* labeled 'Mean'"),
    "mean of each group": (CLEAN.replace("r,0", "Mean,69,31,9,\nr,0") + "Mean,20,80,9,\n", "--skip-rows 4,7,"),
    "bare mean": (CLEAN + "t,9,91,3,\n,37.55,62.45,251924,\n,33,33,9,\n", "mean of the rows above .* --skip-rows 7,8,"),
    "units in the names": ("Survey\na (%);b (%);pop [n]\n1;2;3\n", r"backticks .* Row 2 reads: 'a \(%\)'"),
    "dates": ("a,b,café\n1,2,2020-01-31\n2,3,2020-02-29\n3,4,31.03.2020\n", "looks like a date"),
    "numpy's header": ("# a b pop z\n1 2 3 4\n", "remove any #"),
    "row names, or split numbers": ("a,b,pop\n1,10,1,500\n2,20,2,700\n", "row names too, or quote"),
    "row names, or a separator too many": ("a;b;pop\n1;10;90;\n2;20;80;\n", "start of the header"),
    "an extra column that names no rows": ("a\tb\tpop\n1\t10\t90\t5\n1\t20\t80\t7\n", "Line 2 has 4 cells"),
    "mostly under a limit": ("a,b,café\n1,2,<5\n2,3,<5\n3,4,<5\n4,5,7\n", "text where numbers belong"),
    "mostly not detected": ("a,b,café\n1,2,nd\n2,3,nd\n3,4,nd\n4,5,0.7\n", "text where numbers belong"),
    "units in the cells": ("a,b,café\n1,2,5 kg\n2,3,7.5 kg\n3,4,12 kg\n4,5,5 kg\n", "Remove 'kg'"),
    "thousands beside a numbering": ("nr;a;b;pop\n1.1;1;9;1.200\n1.2;2;8;850\n", "could be 1.2 or 1200"),
    "thousands beside decimals": ("a;b;pop\n1.5;9;1.234\n2;8;850\n", "could be 1.234 or 1234"),
    "evidence both ways": ('a,b,pop\n"1,2",9,1.234\n2,8,5.678\n', "could be 1.234 or 1234"),
    "thousands beside a list": ('q,a,b,pop\n"1,2",1,9,"1,200"\n3,2,8,850\n', "could be 1200 or 1.2"),
    "bare total": (CLEAN + "t,178.75,221.25,1259617,none\n", "Row 6 .* sum of other rows"),
    "total on top": (HEADER + "UK,178.75,221.25,1259617,none\n" + BODY, "Row 2 .* sum of other rows"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(DataError, match=f"table.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "y;x\n1;1.234\n2;850\n",
        'y,x\n1,"1,234"\n2,850\n',
        "y,x\n1,1.234\n2,850\n",
        "y;x;unused\n1;1.234;1.1\n2;5.678;1.2\n",
    ],
)
def test_an_ambiguous_number_needs_the_option(read, content):
    with pytest.raises(DataError, match="row 2 of column 'x' could be .* --decimal"):
        read(content, "y ~ x")
    assert {read(content, "y ~ x", decimal=mark).frame.x[2] for mark in ".,"} == {1.234, 1234}


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("y;x\n1;1.234\n2;0.85\n", 1.234),
        ("y;x\n1;1.234\n2;1.000.000\n", 1234),
        ("y;x\n1,5;1.234\n2;850\n", 1234),
        ("y;x\n0,5;1,234\n2;5,678\n", 1.234),
        ('y,x,unused\n1,1.205,"1,2"\n2,1.215,"1,2"\n', 1.205),
        ("y;x;unused\n0,5;4.521;1.1\n2;3.318;1.2\n", 4521),
        ("y,x\n1,1.234\n2,5.678\n", 1.234),
    ],
)
def test_evidence_settles_an_ambiguous_number(read, content, value):
    assert read(content, "y ~ x").frame.x[2] == value


def test_the_option_cannot_contradict_the_file(read):
    with pytest.raises(DataError, match="'77.5' in row 2"):
        read(CLEAN, decimal=",")


@settings(max_examples=200)
@given(st.floats(-1e12, 1e12), st.integers(0, 5), st.sampled_from([",.", ".,", " ,", "'.", "_."]))
def test_formatted_numbers_come_back(value, places, marks):
    text = f"{value:,.{places}f}".translate(str.maketrans(",.", marks)).replace("_", "")
    assert numeral(text).under(marks[1]) == float(f"{value:.{places}f}")


@pytest.mark.parametrize("text", ["1,23,4.5", "1.2.3", "01.02.2020", "1-2", "12 34", "1_000", "--1", "(1", "$1%", "½"])
def test_what_is_no_number(text):
    assert numeral(text) is None


@settings(max_examples=300)
@given(st.lists(st.from_regex(r"-?[019]{0,4}([.,][05]{1,4})?(e-1)?", fullmatch=True), min_size=1, max_size=4))
def test_the_short_cut_agrees_with_reading_each_cell(cells):
    if (quick := plain_numbers(cells, None)) is not None:
        column = Column(pd.Series(cells, dtype=object))
        assert not column.is_coded
        np.testing.assert_array_equal(quick[0], column.as_numbers(column.mark(None, set(), False)))
        assert quick[1] == set(column.marks)


def test_signs_and_indian_groups():
    assert [numeral(text).point for text in ("(4.5)", "\u22124.5", "-$4.5", "12,34,567")] == [-4.5, -4.5, -4.5, 1234567]


def test_missing_numbers_are_not_zeros(read):
    content = "y,x\n1,\n2,NA\n3,n/a\n4,#N/A\n5,-999.0\n6,?\n7,0\n"
    assert read(content, "y ~ x", missing=["-999", "?"]).frame.x.isna().tolist() == [True] * 6 + [False]


def test_na_among_text_is_a_level_until_declared_missing(read):
    content = "y,region\n1,EU\n2,NA\n3,None\n4,\n"
    with pytest.warns(UserWarning, match="'NA' in row 3 .* --missing NA"):
        assert read(content, "y ~ region").frame.region.dropna().tolist() == ["EU", "NA", "None"]
    assert read(content, "y ~ region", missing=["NA"]).frame.region.dropna().tolist() == ["EU", "None"]
    for formula in ("y ~ region", "y ~ C(region)", "y ~ 1 | region"):  # as R writes a missing level
        assert read(content.replace("EU", "north"), formula).frame.region.dropna().tolist() == ["north", "None"]


def test_codes_stay_apart(read):
    content = "y,zip,class,firm,size\n01,01,1.1,9007199254740993,10\n02,1,1.10,9007199254740992,9\n"
    with pytest.warns(UserWarning, match="'zip' has leading zeros"):
        table = read(content, request=Wanted(["y ~ zip + C(`class`) + C(size)"], labels=["firm"]))
    assert values(table) == {
        "y": [1, 2],
        "zip": ["01", "1"],
        "class": ["1.1", "1.10"],
        "firm": ["9007199254740993", "9007199254740992"],
        "size": [10, 9],
    }


def test_c_keeps_levels_as_they_are(read):
    assert read("y,g,h\n1,Aa,1\n2,aa,2\n3,AA,3+\n", "y ~ C(g) + C(h)").frame[["g", "h"]].nunique().tolist() == [3, 3]


def test_true_and_false(read):
    assert read("y,x\n1,TRUE\n2,false\n3,NA\n", "y ~ x").frame.x.tolist() == [True, False, pd.NA]


def test_rows_keep_their_line_numbers(read):
    table = read('title\n\ny,x,note\n1,2,"two\nlines"\n\n3,4,\n9,9,\n5,6,\n', "y ~ x", skip_rows={8})
    assert table.frame.y.to_dict() == {4: 1, 7: 3, 9: 5}


def test_a_total_can_be_kept_or_skipped(read):
    content = CLEAN + "Total,178.75,221.25,1259617,none\n"
    assert len(read(content, keep_totals=True).frame) == 5
    assert values(read(content, skip_rows={6})) == EXPECTED


def districts(size, lengths=(8, 1, 5, 7)):
    """Votes by district, each state's sum after its districts, and the country's last; and the rows of the sums."""
    rng = np.random.default_rng(0)
    states = [rng.integers(size, 3 * size, (length, 3)) for length in lengths]
    rows = np.vstack([*(np.vstack([state, state.sum(axis=0)]) for state in states), np.vstack(states).sum(axis=0)])
    sums = [*(np.cumsum(np.add(lengths, 1)) - 1), len(rows) - 1]
    return pd.DataFrame(rows, columns=["a", "b", "pop"]), np.array(sums)


@pytest.mark.parametrize("form", ["plain", "small counts", "sums first", "percentages", "rounded", "one state"])
def test_subtotals_are_listed_without_labels(read, form):
    table, sums = districts(30 if form == "small counts" else 20000, *[(9,)] * (form == "one state"))
    if form == "sums first":
        table, sums = table[::-1], np.sort(len(table) - 1 - sums)
    elif form == "percentages":
        table = table.assign(**(100 * table[["a", "b"]].div(table.a + table.b, axis=0)).round(1))
    elif form == "rounded":
        table = (table / 10).round()
    elif form == "one state":
        table, sums = pd.concat([table[:-1], table[:3] + 7]), sums[:-1]
    with pytest.raises(DataError, match=f"--skip-rows {','.join(map(str, sums + 2))}, or"):
        read(table.to_csv(index=False))
    assert len(read(table.to_csv(index=False), skip_rows=set(sums + 2)).frame) == len(table) - len(sums)


@pytest.mark.parametrize("step", [1, 50, 0.25])
def test_sums_by_chance_are_no_subtotals(read, step):
    table = pd.DataFrame(step * np.random.default_rng(0).geometric(0.3, (3000, 3)), columns=["a", "b", "pop"])
    assert len(read(table.to_csv(index=False)).frame) == 3000


def test_units_count_in_skipped_rows_and_in_names(read):
    for first, second in (("%", "ppm"), ("wt %", "mg/kg"), ("h", "min")):
        with pytest.raises(DataError, match="different units"):
            read(f"{HEADER},{first},{second},persons,\n{BODY}", skip_rows={2})
    for first, second in (("ppm", "mg/kg"), ("ug/g", "(ppm)"), ("Coarse sand", "Fine sand")):
        assert values(read(f"{HEADER},{first},{second},m,\n{BODY}", skip_rows={2})) == EXPECTED
    with pytest.raises(DataError, match=r"'Fe \(%\)' in %; 'Cu_ppm' in ppm"):
        read("Fe (%),Cu_ppm\n1,2\n", request=Wanted(["y ~ 1"], {"y": "*"}))
    assert len(read("Mg,T,H\n1,2,3\n", "mg + t + h ~ 1").frame) == 1


def test_values_below_a_limit(read):
    content = "a;b;age\n<0,05;1;<18\n< 0,2;2;9\n0,4;3;20\n"
    with pytest.warns(UserWarning, match="'a' is read as 0.5 times its detection limit in rows 2, 3"):
        table = read(content, "a + b ~ C(age)", below_limit=0.5)
    assert values(table) == {"a": [0.025, 0.1, 0.4], "b": [1, 2, 3], "age": ["<18", "9", "20"]}
    assert values(read(content, "a + b ~ C(age)"))["a"] == ["<0.05", "<0.2", 0.4]
    with pytest.raises(DataError, match="'<0,05'.*--below-limit"):
        read(content, "b ~ a")
    with pytest.raises(DataError, match="'>0,05'"):
        read(content.replace("<0", ">0"), "a ~ b", below_limit=0.5)


def test_a_level_called_average_is_no_total(read):
    assert len(read("y,grade\n1,average\n2,good\n4,poor\n3,average\n", "y ~ grade").frame) == 4


def test_names_and_a_center_point_are_no_statistics(read):
    content = "who,y,a,b\nAnn,1,0,1\nBo,7,1,0\nCy,2,0,1\nDi,9,1,0\nSD,4,0.5,0.5\nMax,3,0.5,0.5\n"
    assert len(read(content, "y ~ a + b").frame) == 6


def test_names_in_formulas(read):
    content = "Y,Water Depth,Share (%),x,X,log,unused\n1,2,3,4,5,6,oops\n"
    used = read(content, "y ~ log(water_depth) + `share (%)` + X.clip(0)").used
    assert used == ["y", "water_depth", "share (%)", "X"]
    assert read(content, "y ~ water depth").used == ["y", "water depth"]
    assert len(read(content, "y ~ .").used) == 7


@pytest.mark.parametrize("name", ["Depth (m)", "pH-value", "sand %"])
def test_an_odd_name_needs_backticks(read, name):
    content = f"y,{name},a,b,a+b\n1,2,3,4,7\n"
    with pytest.raises(DataError, match="backticks in the formula"):
        read(content, f"y ~ a + {name}")
    assert read(content, f"y ~ a+b + `{name}`").used == ["y", name, "a", "b"]


def test_patterns(read):
    request = Wanted(["y ~ age"], {"age": "age_*"})
    assert read("y,Age_1,AGE 2\n1,2,3\n", request=request).parts == {"age": ["Age_1", "AGE 2"]}
    both = Wanted(["s ~ S"], {"s": "s_*", "S": "S_*"})
    assert read("s_a,s_b,S_a,S_b\n1,2,3,4\n", request=both).parts == {"s": ["s_a", "s_b"], "S": ["S_a", "S_b"]}
    with pytest.raises(DataError, match="'age_all', which is the sum"):
        read("y,age_1,age_2,age_all\n1,2,3,5\n2,1,8,9\n3,4,2,6\n", request=request)


def test_a_declared_encoding(read):
    assert read("y;город\n1;Омск\n".encode("cp1251"), "y ~ город", encoding="cp1251").frame["город"][2] == "Омск"
    for encoding in ("klingon", "hex", "ascii"):
        with pytest.raises(DataError, match="--encoding"):
            read(CLEAN, encoding=encoding)


def test_limits(read, tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(DataError, match="100 MB"):
        read_table(tmp_path / "big.csv", Wanted([FORMULA]))
    with pytest.raises(DataError, match="5,000,000 cells"):
        read(HEADER + "p,1,2,3,x\n" * 1_000_001)


@settings(max_examples=150)
@given(st.text('ab,;"\n\t 1.%-', max_size=40))
def test_any_text_gives_a_table_or_a_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("a,b\n" * (len(text) % 2) + text)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            table = read_table(path, Wanted(["a ~ b"]))
        except DataError as error:
            assert str(error).startswith(str(path))
        else:
            assert len(table.frame) and np.all(np.diff(table.frame.index) > 0)


def test_sparse_counts_are_not_taken_for_totals():
    counts = pd.DataFrame(np.random.default_rng(0).poisson(0.05, (60, 400)))
    counts.iloc[:, :3] = np.array([3, 1, 1, 1, *[0] * 56])[:, None]
    totals.check_numbers(counts)
    with pytest.raises(DataError, match="Row 60 looks like a total"):
        totals.check_numbers(pd.concat([counts, counts.sum().to_frame().T], ignore_index=True))
