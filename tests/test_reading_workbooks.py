"""xlsx and Parquet files."""

import decimal
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxcoda.errors import DataError
from jaxcoda.reading import Options, Wanted, files, read_table

ROWS = [["a", "b", "x"], [0.775, 0.225, 10], [0.5, 0.5, 1.234], [0.07, 0.93, 30]]
EXPECTED = {"a": [0.775, 0.5, 0.07], "b": [0.225, 0.5, 0.93], "x": [10, 1.234, 30]}


def workbook(path, formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, style in dict(formats).items():
            sheet[cell].number_format = style
    book.save(path)
    return path


def edited(path, old, new):
    """The workbook with some of its XML replaced, as another program would have written it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))
    return path


def read(path, formula="a + b ~ x", **options):
    table = read_table(path, Wanted([formula]), Options(**options))
    return table.frame[table.used]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


def test_the_formula_finds_the_sheet_and_the_header(path):
    frame = read(workbook(path, notes=[["About x"]], data=[["Title"], [], *([None, *row] for row in ROWS)]))
    assert frame.to_dict("list") == EXPECTED and list(frame.index) == [4, 5, 6]


def test_two_fitting_sheets_need_a_choice(path):
    workbook(path, old=ROWS[:2], new=ROWS)
    with pytest.raises(DataError, match="'old', 'new' .* --sheet"):
        read(path)
    assert read(path, sheet="NEW").to_dict("list") == EXPECTED
    with pytest.raises(DataError, match="Did you mean 'new'"):
        read(path, sheet="neww")


def test_percent_cells_are_read_as_shown(path):
    formats = {f"{column}{row}": "0.0%" for column in "AB" for row in (2, 3, 4)}
    with pytest.warns(UserWarning, match="12% is 12"):
        frame = read(workbook(path, formats | {f"C{row}": '0"%"' for row in (2, 3, 4)}, data=ROWS))
    assert frame.to_dict("list") == {"a": [77.5, 50, 7], "b": [22.5, 50, 93], "x": EXPECTED["x"]}
    with pytest.raises(DataError, match="'77.5%' in row 2"):
        read(workbook(path, {"A2": "0%"}, data=ROWS))


def test_numbers_stored_as_text(path):
    assert read(workbook(path, data=[*ROWS[:3], ["0,07", " 0,93", "30"]])).to_dict("list") == EXPECTED
    with pytest.raises(DataError, match="'1,234' in row 5 .* --decimal"):
        read(workbook(path, data=[*ROWS, [1, 2, "1,234"]]))


def test_formulas_give_their_stored_values(path):
    workbook(path, data=[*ROWS[:3], [0.07, "=1-A4", 30]])
    with pytest.raises(DataError, match="'=1-A4' in row 4 .* without its value"):
        read(path)
    with zipfile.ZipFile(path) as archive:
        blank = b"<v />" if b"<v />" in archive.read("xl/worksheets/sheet1.xml") else b"<v></v>"
    assert read(edited(path, blank, b"<v>0.93</v>")).to_dict("list") == EXPECTED
    edited(edited(path, b"<v>0.93</v>", b"<v></v>"), b'<c r="B4"', b'<c r="B4" t="str"')
    assert np.isnan(read(path).b[4])


def test_merged_cells_hold_for_each_of_their_rows(path):
    rows = [["x", "Shares", None, "g"], [None, "a", "b"], [1, 2, 3, "N"], [4, 5, 6], [7, 8, 9, "S"], [], [None, 1, 2]]
    book = openpyxl.load_workbook(workbook(path.with_suffix(".xlsx"), data=rows))
    for cells in ("A1:A2", "B1:C1", "D1:D2", "D3:D4", "A5:A7", "D5:D7"):
        book.active.merge_cells(cells)
    book.active.row_dimensions[4].hidden = True
    book.save(path)
    with pytest.warns(UserWarning, match="hidden or filtered cells in row 4"):
        frame = read(path, "a + b ~ x + g")
    assert frame.to_dict("list") == {"x": [1, 4, 7, 7], "a": [2, 5, 8, 1], "b": [3, 6, 9, 2], "g": list("NNSS")}


def test_a_wrong_stated_extent_loses_no_rows(path):
    assert read(edited(workbook(path, data=ROWS), b"A1:C4", b"A1:B2")).to_dict("list") == EXPECTED


def test_codes_shown_with_leading_zeros_are_levels(path):
    with pytest.warns(UserWarning, match="leading zeros"):
        frame = read(workbook(path, {"B2": "000", "B3": "000"}, data=[["y", "x"], [1, 7], [2, 120]]), "y ~ x")
    assert frame.x.tolist() == ["007", "120"]


@pytest.mark.parametrize(("start", "message"), [(b"PK\x03\x04", "not a readable xlsx"), (b"PAR1\0", "damaged")])
def test_damaged_files(path, start, message):
    path.write_bytes(start + b"cut off")
    with pytest.raises(DataError, match=message):
        read(path)


def test_limits_apply_to_what_a_file_expands_to(path, monkeypatch):
    pd.DataFrame({name: np.zeros(2_000_000, np.int8) for name in "abx"}).to_parquet(path)
    with pytest.raises(DataError, match="5,000,000 cells"):
        read(path)
    monkeypatch.setattr(files, "MAX_BYTES", 100_000)
    edited(workbook(path, data=ROWS), b"<sheetData>", b"<sheetData>" + b" " * 100_000)
    assert path.stat().st_size < 10_000
    with pytest.raises(DataError, match="unpacked"):
        read(path)
    monkeypatch.setattr(files, "MAX_CELLS", 11)
    with pytest.raises(DataError, match="11 cells"):
        read(workbook(path, data=ROWS))


def test_parquet_keeps_its_types(path):
    levels = pd.Categorical(["low", "high", "low"], ["low", "high"])
    written = {"A": [decimal.Decimal("1.5"), None, decimal.Decimal(2)], "b": [1, 2, -999], "x": ["0,5", "2", None]}
    pd.DataFrame(written | {"g": levels, "lists": [[1], [], [2]], "id": list("pqr")}).set_index("id").to_parquet(path)
    frame = read(path, "a + b ~ x + g + id", missing=["-999"])
    np.testing.assert_array_equal(frame[["a", "b", "x"]], [[1.5, 1, 0.5], [np.nan, 2, 2], [2, np.nan, np.nan]])
    assert list(frame.g.cat.categories) == ["low", "high"] and frame["id"].to_dict() == {1: "p", 2: "q", 3: "r"}
