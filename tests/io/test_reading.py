"""Reading every file format, including irregular and malformed files."""

import csv
import datetime
import gzip
import io
import json
import logging
import random
import re
import sys

import openpyxl
import polars as pl
import pytest

from costheta.io.formats import read_table

HEADER = ["sku", "name", "price"]
ROWS = [
    ("02134", "Crème brûlée torch, 2 pack", "12,50"),
    ("NA", 'Monitor 27" – grey; "pro"', "£199"),  # noqa: RUF001
    ("7", "Two\nlines", "3,00"),
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def format_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def build_workbook(*sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def build_parquet():
    pl.DataFrame(RECORDS).write_parquet(file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def read_file(tmp_path, monkeypatch):
    def write_and_read(name, data, **options):
        data = data.encode() if isinstance(data, str) else data
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
            return read_table("-", **options)
        (tmp_path / name).write_bytes(data)
        return read_table(tmp_path / name, **options)

    return write_and_read


SAMPLE_FILES = {
    "clean.csv": format_csv(),
    "a [1].CSV": format_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": format_csv(delimiter=";", lineterminator="\r\n").encode("cp1252"),
    "pipes.csv": format_csv(delimiter="|"),
    "tabs.tsv": format_csv(delimiter="\t"),
    "commas.tsv": format_csv(),
    "excel.txt": format_csv(delimiter="\t").encode("utf-16"),
    "bom.csv": format_csv().encode("utf-8-sig"),
    "no-bom.csv": format_csv().encode("utf-16-le"),
    "mac.csv": format_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "hint.csv": "sep=;\n" + format_csv(delimiter=";"),
    "title.csv": "Spring, 2024\n\n" + format_csv(),
    "padded-title.csv": "Spring;;\n;;\n" + format_csv(delimiter=";"),
    "comments.csv": "# Exported, by hand\n# Source: shop\n" + format_csv(),
    "long-comment.csv": "# Source: shop\n# By hand, in spring, 2024, twice\n" + format_csv(),
    "blanks.csv": "\n" + format_csv([HEADER, [], ROWS[0], ["", " ", ""], *ROWS[1:], []]),
    "spaces.csv": format_csv([[" sku", "name ", " price "], *ROWS]),
    "margins.csv": format_csv([("", *row, "") for row in (HEADER, *ROWS)]),
    "trailing.csv": format_csv([HEADER, *[(*row, "") for row in ROWS]]),
    "cover.xlsx": build_workbook([["Exported in spring"], ["by the shop"]], [HEADER, *ROWS]),
    "rows.csv.gz": gzip.compress(format_csv().encode("utf-16")),
    "rows.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"count": 3, "items": RECORDS}),
    "columns.json": json.dumps(pl.DataFrame(RECORDS).to_dict(as_series=False)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "rows.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "rows.parquet": build_parquet(),
    "rows.xlsx": build_workbook([HEADER, *ROWS]),
    "title.xlsx": build_workbook(
        [], [[], [None, "Spring"], [], *[(None, *row) for row in (HEADER, *ROWS)]]
    ),
}


@pytest.mark.parametrize("uses_stdin", [False, True])
@pytest.mark.parametrize("name", SAMPLE_FILES)
def test_read_table_returns_same_rows_for_every_format_and_dialect(read_file, name, uses_stdin):
    table = read_file("-" if uses_stdin else name, SAMPLE_FILES[name])
    assert (table.columns, table.rows()) == (HEADER, ROWS)


@pytest.mark.parametrize("seed", range(60))
def test_read_table_round_trips_random_csv_module_output(read_file, seed):
    rng = random.Random(seed)
    tokens = ["a", "é", "1", " ", ",", ";", "\t", "|", '"', "\n", "\r\n", "\r", "'", "\\", "#"]
    width = rng.randint(2, 5)
    rows = [
        (
            "x" + str(index),
            *("".join(rng.choices(tokens, k=rng.randint(0, 5))) for _ in range(width - 1)),
        )
        for index in range(rng.randint(1, 30))
    ]
    header = [f"c{index}" for index in range(width)]
    text = format_csv([header, *rows], delimiter=rng.choice(",;\t"), lineterminator="\r\n")
    assert read_file("x.csv", text).fill_null("").rows() == rows


@pytest.mark.parametrize(
    ("name", "text", "expected_rows"),
    [
        (
            "x.csv",
            'a,b\n1,27" screen\n2,x\n3,24" tv',
            [("1", '27" screen'), ("2", "x"), ("3", '24" tv')],
        ),
        ("x.csv", 'a,b\n1,"Big" and "small"\n', [("1", '"Big" and "small"')]),
        ("x.csv", 'a, b\n1, "x, y" \n', [("1", "x, y")]),
        ("x.csv", 'a,b,c\n1,"",\n2\n', [("1", "", None), ("2", None, None)]),
        ("x.csv", "a,b\n1\n2\n3,x\n", [("1", None), ("2", None), ("3", "x")]),
        ("x.csv", "x^2,b\n1,2\n", [("1", "2")]),
        ("x.csv", "a,b\n", []),
        ("x.csv", "tags\na;b\n", [("a;b",)]),
        ("x.csv", 'a;b\n"x,\ny,\nz,";1\n', [("x,\ny,\nz,", "1")]),
        ("x.csv", "tags\na;b\nc\nd;e\n", [("a;b",), ("c",), ("d;e",)]),
        ("x.csv", "a, b\n 1, x\n", [(" 1", "x")]),
        ("x.csv", "Item,,,Cost\na,b,c,d\n1,2,3,4\n", [tuple("1234")]),
        ("x.csv", ",,c,d\n1,2,3,4\n", [tuple("1234")]),
        (
            "x.csv",
            'name\nkettle\npan, small\n"a ""b"""\n',
            [("kettle",), ("pan, small",), ('a "b"',)],
        ),
        ("x.csv", "name;price\nkettle;1,5\npan;2,5\n", [("kettle", "1,5"), ("pan", "2,5")]),
        ("x.csv", "a,b\n1,\x1b[31m\n", [("1", "\x1b[31m")]),
        ("x.csv", "a,b\n1,red kettle\x00\n", [("1", "red kettle\x00")]),
        ("x.tsv", 'a\tb\n1\t"Open\n2\tx\n', [("1", '"Open'), ("2", "x")]),
        ("x.txt", 'Pan, small\r\n\r\n"Pot", big\rNA', [("Pan, small",), ('"Pot", big',), ("NA",)]),
        ("-", "red kettle\nblue pan, small\n", [("red kettle",), ("blue pan, small",)]),
        ("x.json", '["a", "b"]', [("a",), ("b",)]),
        ("x.jsonl", "[1, 2]\n[3, 4.5]\n", [([1, 2],), ([3, 4.5],)]),
        ("x.jsonl", '{"a": "x", "b": NaN}\n{"b": 2, "c": 1}', [("x", None, None), (None, 2, 1)]),
        ("x.jsonl", '{"a": "x", "b": [{"c": 1}]}', [("x", [{"c": 1}])]),
    ],
)
def test_read_table_parses_irregular_input(read_file, name, text, expected_rows):
    assert read_file(name, text).rows() == expected_rows


def test_read_table_names_unnamed_and_duplicate_columns(read_file):
    table = read_file("x.csv", ",a,a,a_2,\n0,1,2,3,4\n")
    assert table.columns == ["column_1", "a", "a_3", "a_2", "column_5"]
    assert table.rows() == [tuple("01234")]


@pytest.mark.parametrize("template", ["[{0}, {0}]", "{0}\n{0}", "{0}"])
def test_read_table_preserves_order_of_many_json_keys(read_file, template):
    record = {f"key{index}": index for index in range(50)}
    assert read_file("x.json", template.format(json.dumps(record))).columns == list(record)


def test_read_table_detects_encoding_after_long_ascii_prefix(read_file):
    text = "id,name\n" + "1,plain kettle\n" * 20_000 + "2,café £5\n"
    for encoding in ("utf-8", "cp1252"):
        assert read_file("x.csv", text.encode(encoding))[-1, "name"] == "café £5"


def test_read_table_prefers_explicit_encoding(read_file):
    assert read_file("x.txt", "Łódź".encode("cp1250"), encoding="cp1250").item() == "Łódź"


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_read_table_strips_byte_order_mark(read_file, codec, is_explicit):
    data = ("\N{BYTE ORDER MARK}" + format_csv()).encode(codec)
    table = read_file("x.csv", data, encoding=codec if is_explicit else None)
    assert (table.columns, table.rows()) == (HEADER, ROWS)


def test_read_table_logs_detected_encoding_and_skipped_title(read_file, caplog):
    caplog.set_level(logging.INFO, "costheta.tables")
    read_file("x.csv", SAMPLE_FILES["title.csv"].encode("cp1252"))
    assert "as Windows-1252" in caplog.text
    assert "'Spring'" in caplog.text


def test_read_table_keeps_workbook_types_when_lossless(read_file):
    day = datetime.date(2024, 1, 2)
    rows = [(1, 1.5, day, True, 5, 5, "02134"), (2, None, day, False, "NA", True, 7)]
    assert read_file("x.xlsx", build_workbook([list("abcdefg"), *rows])).rows() == [
        (1, 1.5, day, True, "5", "5", "02134"),
        (2, None, day, False, "NA", "true", "7"),
    ]


def test_read_table_returns_row_for_each_document_in_directory(tmp_path):
    files = {"b.txt": "é".encode("utf-16"), "a/c.MD": b"x\r\ny", "e.txt": b"", "p.png": b"\x89"}
    for name, data in (files | {".git/d.txt": b"hidden"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert read_table(tmp_path).to_dict(as_series=False) == {
        "path": ["a/c.MD", "b.txt", "e.txt"],
        "text": ["x\r\ny", "é", ""],
    }


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.csv", "", "is empty"),
        ("x.csv", " \n", "is empty"),
        ("x.csv", 'a,b\n"1\n",2\n3,4,5\n6,7\n', "line 4 has 3 fields"),
        ("x.csv", "a,b\n1,2,3\n4,5,6\n", "line 2 has 3 fields"),
        ("x.csv", "a,b\n" + "1,2\n" * 300 + "1,2,3,4,5\n", "line 302 has 5 fields"),
        ("x.csv", 'a,b\n1,2\n3,"cut\noff', "line 3 has an unterminated quoted field"),
        ("x.csv", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "is not text"),
        ("x.csv.gz", SAMPLE_FILES["rows.csv.gz"][:-9], "not a complete gzip file"),
        ("x.jsonl", '{"a": 1}\n{"a": 2}\n{"a": ', "invalid JSON at line 3"),
        ("x.json", '{"a": [{"b": 1}], "c": [{"b": 2}]}', "several tables"),
        ("x.xlsx", SAMPLE_FILES["rows.xlsx"][:-99], "cannot be read as a workbook"),
        ("x.xlsx", build_workbook([]), "is empty"),
        ("x.parquet", SAMPLE_FILES["rows.parquet"][:-9], "cannot be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_read_table_reports_cause_for_malformed_file(read_file, name, data, message):
    with pytest.raises(ValueError, match=f"{re.escape(name)} .*{message}"):
        read_file(name, data)


@pytest.mark.parametrize("is_json_lines", [False, True])
@pytest.mark.parametrize("cells", [[2.5, False], [{"cm": 3}, []], [7, [1, 2]], [["a"], True]])
def test_read_table_returns_text_for_mixed_type_json_column(read_file, cells, is_json_lines):
    rows = [
        {"n": index, "mixed": cell, "size": [index]} for index, cell in enumerate([*cells, None])
    ]
    table = read_file(
        "x.json", "\n".join(map(json.dumps, rows)) if is_json_lines else json.dumps(rows)
    )
    assert table.to_dict(as_series=False) == {
        "n": [0, 1, 2],
        "mixed": [*map(json.dumps, cells), None],
        "size": [[0], [1], [2]],
    }


def test_read_table_parses_workbook_times_and_mixed_durations(read_file, caplog):
    opening_time, duration = datetime.time(9, 30), datetime.timedelta(hours=30)
    rows = [
        ["n", "note", "opens", "takes"],
        [1, None, opening_time, duration],
        [2, None, None, "unknown"],
    ]
    table = read_file("x.xlsx", build_workbook([[None, *row] for row in rows]))
    assert table.drop("takes").rows() == [(1, None, opening_time), (2, None, None)]
    assert table["takes"].to_list() == ["30:00:00", "unknown"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_read_table_returns_no_rows_for_header_only_workbook(read_file):
    table = read_file("x.xlsx", build_workbook([HEADER]))
    assert (table.columns, len(table)) == (HEADER, 0)


def test_read_table_logs_header_when_stdin_prose_parses_as_table(read_file, caplog):
    with caplog.at_level(logging.INFO, "costheta.tables"):
        read_file("-", "apple, red\npear, green\n")
    assert "under the header ['apple', 'red']" in caplog.text


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_read_table_preserves_json_integers_beyond_float64_precision(tmp_path, suffix):
    rows = ['{"a": 9007199254740993, "b": 1e30}', '{"a": 0.5, "b": 2}']
    path = tmp_path / f"rows.{suffix}"
    path.write_text("\n".join(rows) if suffix == "jsonl" else f"[{', '.join(rows)}]")
    assert read_table(path).rows() == [("9007199254740993", 1e30), ("0.5", 2.0)]
