"""Writing every file format."""

import datetime
import decimal
import io
import zipfile

import openpyxl
import polars as pl
import pytest

from costheta.io.formats import read_table, write_table
from costheta.io.writing import write_csv

TEXTS = [
    *("=1+1", "{=SUM(1)}", "+1", "-2", "@a", "https://example.com", "<r><t>a</t></r>"),
    *("02134", "NA", "1e5", "TRUE", " padded ", 'a,"b"\tc\r\nd', "_x0041_", "\x1b[31m", "é😀"),
]


@pytest.mark.parametrize(
    "suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "csv.gz", "JSONL.GZ"]
)
def test_write_table_round_trips_text_in_every_format(tmp_path, suffix):
    table = pl.DataFrame({"=name": TEXTS, "other": [None, *TEXTS[:-1]]})
    write_table(table, tmp_path / f"x.{suffix}")
    assert read_table(tmp_path / f"x.{suffix}").equals(table)


def test_write_table_writes_one_header_for_multiple_csv_batches(tmp_path):
    table = pl.DataFrame({"n": range(250_000)})
    write_table(table, tmp_path / "x.csv")
    assert pl.read_csv(tmp_path / "x.csv").equals(table)


def test_write_csv_completes_after_short_writes():
    class ShortWriteFile(io.BytesIO):
        def write(self, data):
            return super().write(data[:3])

    write_csv(pl.DataFrame({"name": ["kettle"]}), file := ShortWriteFile())
    assert file.getvalue() == b"name\nkettle\n"


def test_write_table_never_converts_text_to_formula_or_hyperlink(tmp_path):
    write_table(pl.DataFrame({"=name": TEXTS}), tmp_path / "x.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "x.xlsx").active["A"]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [cell.value for cell in cells[:8]] == ["=name", *TEXTS[:7]]
    with zipfile.ZipFile(tmp_path / "x.xlsx") as archive:
        assert b"hyperlink" not in archive.read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (7, 7),
        (0.25, 0.25),
        (True, True),
        (float("inf"), "inf"),
        (10**15 + 1, "1000000000000001"),
        (decimal.Decimal("1.50"), 1.5),
        (decimal.Decimal("0.1234567890123456789"), "0.1234567890123456789"),
        (datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2)),
        (datetime.date(1850, 1, 2), "1850-01-02"),
        (datetime.datetime(2024, 1, 2, 3), datetime.datetime(2024, 1, 2, 3)),
        (datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC), "2024-01-02 00:00:00.000000+00:00"),
        (datetime.time(1, 2), "01:02:00"),
        (["a"], '["a"]'),
        (None, None),
    ],
)
def test_write_table_uses_text_when_no_excel_type_is_exact(tmp_path, cell, expected):
    write_table(pl.DataFrame({"a": [cell]}), tmp_path / "x.xlsx")
    assert openpyxl.load_workbook(tmp_path / "x.xlsx").active["A2"].value == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (range(1_048_576), "1,048,576 rows"),
        (["a" * 32_767, "😀" * 16_384], "32,768 characters in row 3"),
    ],
    ids=["rows", "characters"],
)
def test_write_table_raises_beyond_excel_limits(tmp_path, cells, message):
    with pytest.raises(ValueError, match=message):
        write_table(pl.DataFrame({"a": cells}), tmp_path / "x.xlsx")
    assert not list(tmp_path.iterdir())
