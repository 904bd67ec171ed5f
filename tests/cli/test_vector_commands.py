"""The commands `compare`, `search` and `dedupe` on vectors, and every command's output path."""

import datetime
import errno
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from costheta.io.formats import write_table
from costheta.report import terminal
from tests.support.command_runner import (
    assert_command_error,
    create_command_runner,
    parse_result_table,
)

VECTORS = np.array([(0.9, 0.1, 0.3), (1.8, 0.2, 0.6), (0.1, 0.9, 0.2), (-0.9, -0.1, -0.3)])
EXPECTED_GROUPS = [0, 0, 2, 3]
TABLE = pl.DataFrame(
    {
        "id": ["02134", "NA", "\x1b[31m[bold]é", 'a,"b"\nc'],
        "score": [4, 3, 2, 1],
        "vector": VECTORS.tolist(),
        "tags": [["a"], None, [], ["b", "c"]],
    }
)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a command runner, in a working directory with `rows.npy` and `rows.parquet`."""
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", VECTORS)
    TABLE.write_parquet("rows.parquet")
    return create_command_runner(monkeypatch, capsys)


def parse_typed_table(result):
    return parse_result_table(result, infer_schema=True)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("1,0", "-3,0", "-1"),
        ("6,3", "2,1", "1"),
        ("-1,0", "0,5", "0"),
        ("-.3,-4e-1", "[-4, -3]", "0.96"),
        ("(3, 4,)", "4 3", "0.96"),
        ("-2", "\N{MINUS SIGN}7", "1"),
    ],
)
def test_compare_prints_cosine_of_vector_literals(run_command, left, right, expected):
    result = run_command("compare", left, right)
    assert (result.status, result.stdout) == (0, f"{expected}\n")


def test_search_accepts_negative_vector_literal(run_command):
    result = run_command("search", "rows.npy", "-1,-0.1,-0.25", "-k", "3", "--min-score", "-0.5")
    hits = parse_typed_table(result).with_columns(pl.col("score").round(4))
    assert hits.rows() == [(0, 1, 3, 0.997), (0, 2, 2, -0.2499)]
    assert result.stderr.endswith("2 hits for 1 query among 4 rows.\n")


def test_dedupe_keeps_output_name_that_starts_with_negative_number(run_command):
    assert run_command("dedupe", "rows.npy", "-o", "-1.csv").status == 0
    assert len(pl.read_csv("-1.csv")) == 4


def test_search_applies_filter_before_top_k(run_command):
    result = run_command("search", "rows.parquet", "0.9,0.1,0.3", "--where", "score<3", "-k", "1")
    assert parse_typed_table(result)["row"].to_list() == [2]
    assert "among 2 of 4 rows, on vector." in result.stderr


def test_search_like_finds_nearest_other_vector(run_command):
    options = ["--on", "vector", "--id", "id", "--like", "NA", "-k", "1"]
    hits = parse_result_table(run_command("search", "rows.parquet", *options))
    assert hits.select(pl.col("ct_score").cast(float), "id").rows() == [(1, "02134")]


def test_search_ranks_by_dot_product_with_metric_dot(run_command):
    result = run_command("search", "rows.npy", "1,0,0", "--metric", "dot", "-k", "1")
    assert parse_typed_table(result).rows() == [(0, 1, 1, 1.8)]


@pytest.mark.parametrize("query_file", ["rows.npy", "rows.parquet"])
def test_search_preserves_source_cells(run_command, query_file):
    result = run_command("search", "rows.parquet", "--queries", query_file, "-k", "1")
    hits = parse_result_table(result)
    assert hits.columns == ["query", "rank", "row", "ct_score", "id", "score", "tags"]
    assert hits["id"].to_list() == TABLE["id"][[0, 0, 2, 3]].to_list()
    assert hits["tags"].to_list() == ['["a"]', '["a"]', "[]", '["b","c"]']


def test_search_reads_queries_from_query_column(run_command):
    TABLE.with_columns(other=pl.Series(-VECTORS)).write_parquet("two.parquet")
    options = ["--queries", "two.parquet", "--query-column", "other", "-k", "1"]
    assert parse_typed_table(run_command("search", "rows.npy", *options))["row"][0] == 3


@pytest.mark.parametrize(
    "array",
    [
        VECTORS.astype(np.float16),
        VECTORS.astype(">f4"),
        np.asfortranarray(VECTORS),
        (VECTORS * 10).round().astype(np.int16),
    ],
    ids=["float16", "big_endian", "fortran_order", "int16"],
)
def test_dedupe_reads_npy_of_any_dtype_or_layout(run_command, array):
    np.save("other.npy", array)
    rows = parse_typed_table(run_command("dedupe", "other.npy"))
    assert rows["group"].to_list() == EXPECTED_GROUPS


@pytest.fixture(params=[".csv", ".tsv.gz", ".json", ".jsonl", ".xlsx", ".parquet"])
def path_with_missing_vector(request, tmp_path):
    path = tmp_path / f"table{request.param}"
    write_table(pl.DataFrame({"id": list("abcde"), "vector": [None, *VECTORS.tolist()]}), path)
    return str(path)


def test_dedupe_skips_missing_vector_in_any_format(run_command, path_with_missing_vector):
    rows = parse_typed_table(run_command("dedupe", path_with_missing_vector, "--min-score", "0.5"))
    assert rows["group"].to_list() == [0, 1, 1, 3, 4]
    assert rows["score"].to_list() == [None, 1, 1, 1, 1]


def test_search_skips_missing_vector_in_any_format(run_command, path_with_missing_vector):
    options = ["--queries", path_with_missing_vector, "--min-score", "0.5"]
    hits = parse_typed_table(run_command("search", path_with_missing_vector, *options))
    expected = [(1, "b"), (1, "c"), (2, "b"), (2, "c"), (3, "d"), (4, "e")]
    assert hits.select("query", "id").rows() == expected


def test_dedupe_parses_vectors_in_numpy_print_format(run_command):
    pd.DataFrame({"vector": list(np.tile(VECTORS, 9))}).to_csv("table.csv")
    rows = parse_typed_table(run_command("dedupe", "table.csv"))
    assert rows["group"].to_list() == EXPECTED_GROUPS


def test_dedupe_reads_arrow_tensor_column(run_command):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)
    pq.write_table(pa.table({"vector": column}), "table.parquet")
    rows = parse_typed_table(run_command("dedupe", "table.parquet"))
    assert rows["group"].to_list() == EXPECTED_GROUPS


def test_dedupe_prints_groups_with_summary(run_command):
    result = run_command("dedupe", "rows.npy", "--min-score", "0.2")
    rows = parse_typed_table(result).with_columns(pl.col("score").round(4))
    assert rows.rows() == [
        (0, 0, 1, True),
        (1, 0, 1, False),
        (2, 0, 0.2713, False),
        (3, 3, 1, True),
    ]
    assert result.stderr.endswith("4 rows: 2 to keep, 2 duplicates at 0.2 or more.\n")


def test_dedupe_chains_groups_around_skipped_zero_vector(run_command):
    np.save("chain.npy", [(1, 0), (0, 0), (0.92, 0.39), (0.7, 0.72)])
    result = run_command("dedupe", "chain.npy", "--chain", "--on-zero", "skip")
    rows = parse_typed_table(result)
    assert rows["group"].to_list() == [0, 1, 0, 0]
    assert rows["score"][1] is None
    assert "1 skipped" in result.stderr


def test_dedupe_preserves_every_column_in_parquet_output(run_command):
    result = run_command("dedupe", "rows.parquet", "-o", "output.parquet")
    assert (result.status, result.stdout) == (0, "")
    output = pl.read_parquet("output.parquet")
    assert_frame_equal(output.select(TABLE.columns), TABLE)
    assert output["keep"].to_list() == [True, False, True, True]


@pytest.mark.parametrize(
    ("output_name", "read_output"), [("output.csv", pl.read_csv), ("OUTPUT.JSONL", pl.read_ndjson)]
)
def test_dedupe_serializes_binary_or_temporal_columns_as_text(
    run_command, output_name, read_output
):
    table = TABLE.with_columns(
        binary=pl.lit(b"\xff"),
        duration=pl.lit(datetime.timedelta(1)),
        date=pl.lit(datetime.date(2020, 1, 2)),
    )
    table.write_parquet("a [1].parquet")
    assert run_command("dedupe", "a [1].parquet", "-o", output_name).status == 0
    output = read_output(output_name).select("id", "binary", "date", "group")
    assert output.row(1) == ("NA", "ff", "2020-01-02", 0)


def test_dedupe_serializes_nested_bytes_as_hex(run_command):
    struct_column = pl.Series("image", [{"bytes": b"\xff", "path": "a.png"}, None] * 2)
    list_column = pl.Series("^p.*$", [[b"\x01"]] * 4)
    TABLE.select("vector").with_columns(struct_column, list_column).write_parquet("table.parquet")
    output = parse_result_table(run_command("dedupe", "table.parquet"))
    assert [row[:2] for row in output.rows()[:2]] == [
        ('{"bytes":"ff","path":"a.png"}', '["01"]'),
        (None, '["01"]'),
    ]


def test_dedupe_requires_parquet_output_for_period_column(run_command):
    months = pd.period_range("2020-01", periods=4, freq="M")
    pd.DataFrame({"vector": list(VECTORS), "month": months}).to_parquet("table.parquet")
    assert_command_error(run_command("dedupe", "table.parquet"), "'month'")
    assert run_command("dedupe", "table.parquet", "-o", "output.parquet").status == 0
    assert pd.read_parquet("output.parquet")["month"].tolist() == months.tolist()


def test_dedupe_preserves_timestamps_with_half_hour_offset(tmp_path):
    timestamps = pd.to_datetime(["2024-01-01T10:00+05:30"] * 4)
    source_path, output_path = tmp_path / "table.parquet", tmp_path / "output.parquet"
    pd.DataFrame({"vector": list(VECTORS), "time": timestamps}).to_parquet(source_path)
    command = [sys.executable, "-m", "costheta", "dedupe", source_path]
    stdout = subprocess.run(command, capture_output=True, check=True).stdout
    assert pd.Timestamp(pl.read_csv(stdout)["time"][0]) == timestamps[0]
    subprocess.run([*command, "-o", output_path], check=True)
    assert pd.read_parquet(output_path)["time"].tolist() == timestamps.tolist()


@pytest.mark.parametrize(
    ("index", "expected_name", "expected_value"),
    [
        (pd.RangeIndex(101, 105, name="sku"), "sku", 101),
        (pd.RangeIndex(8, 0, -2), "index", 8),
        (pd.Index([7, 1, 4, 2], name="sku"), "sku", 7),
        (None, "group", 0),
    ],
)
def test_dedupe_prints_pandas_index_as_first_column(
    run_command, index, expected_name, expected_value
):
    pd.DataFrame({"vector": list(VECTORS)}, index=index).to_parquet("table.parquet")
    output = parse_typed_table(run_command("dedupe", "table.parquet"))
    assert (output.columns[0], output[0, 0]) == (expected_name, expected_value)


@pytest.mark.parametrize("command_line", ["dedupe rows.npy", "search rows.npy 1,2,3"])
def test_device_option_names_extra_when_torch_is_missing(run_command, monkeypatch, command_line):
    find_spec = importlib.util.find_spec

    def find_spec_except_torch(name, *arguments):
        return None if name == "torch" else find_spec(name, *arguments)

    monkeypatch.setattr(importlib.util, "find_spec", find_spec_except_torch)
    monkeypatch.setitem(sys.modules, "torch", None)
    result = run_command(*command_line.split(), "--device", "cuda")
    assert_command_error(result, r"costheta\[torch\]")


def test_output_option_keeps_existing_file_when_write_fails(run_command, tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pl.DataFrame, "write_csv", raise_disk_full)
    Path("output.csv").write_text("original")
    expected_paths = set(tmp_path.iterdir())
    result = run_command("dedupe", "rows.npy", "-o", "output.csv")
    assert_command_error(result, r"^Error: .* output\.csv.*: No space left on device\.$")
    assert Path("output.csv").read_text() == "original"
    assert set(tmp_path.iterdir()) == expected_paths


def write_invalid_sources():
    for suffix in (".npy", ".parquet"):
        Path(f"cut{suffix}").write_bytes(Path(f"rows{suffix}").read_bytes()[:-9])
    Path("notes.txt").touch()
    Path("empty.npy").touch()
    np.save("objects.npy", np.array([{}]))
    np.save("words.npy", ["a"])
    np.save("cube.npy", np.ones((2, 2, 2)))
    np.save("zero.npy", [[1, 0], [0, 0]])
    TABLE.drop("vector").write_parquet("strings.parquet")
    TABLE.with_columns(other="vector").write_parquet("two.parquet")
    pl.DataFrame({"v": [[1.0], None, [0.0]]}).write_parquet("zero.parquet")
    Path("elided.csv").write_text("v\n[1 2 3]\n[1 ... 3]\n")


@pytest.mark.parametrize(
    ("command_line", "pattern"),
    [
        ("compare 1,2", "Missing argument"),
        ("compare 1,2 3,4 --bad", "No such option.*--bad"),
        ("compare 1,,2 3,4", "'1,,2'.*vector"),
        ("compare 1;2 3;4", "'1;2'.*vector"),
        ("compare 1,2 1,2,3", r"\b2\b.*\b3\b"),
        ("compare -inf,1 1,2", "NaN.*infinit"),
        ("compare 0,0 1,2", "--on-zero skip"),
        ("search rows.npy", "--queries.*--like"),
        ("search rows.npy 1,2", r"\b2\b.*\b3\b"),
        ("search rows.npy 1,2,3 -k 0", r"\bk must\b.*\b1\b"),
        ("search missing.npy 1,2", r"missing\.npy.*not exist"),
        ("dedupe notes.txt", r"notes\.txt.*empty"),
        ("dedupe cut.npy", r"cut\.npy.* \.npy"),
        ("dedupe empty.npy", r"empty\.npy.* \.npy"),
        ("dedupe objects.npy", r"objects\.npy.* \.npy"),
        ("dedupe words.npy", r"words\.npy.*text"),
        ("dedupe cube.npy", r"\(2, 2, 2\)"),
        ("dedupe zero.npy", r"row 1\b.*--on-zero skip"),
        ("dedupe cut.parquet", r"cut\.parquet.*Parquet"),
        ("search rows.npy --queries strings.parquet", r"\['tags'\].*text"),
        ("dedupe two.parquet", r"\['vector', 'other'\]"),
        ("dedupe zero.parquet", r"row 2\b.*--on-zero skip"),
        ("dedupe elided.csv", r"'v' row 1 .*'\.\.\.'"),
        ("dedupe elided.csv --encoding klingon", "'klingon'"),
        ("dedupe rows.parquet --on vectr", r"'vectr'.*'vector'\?.*\['id', "),
        ("dedupe rows.npy --on vector", r"rows\.npy.*no columns"),
        ("dedupe rows.npy --device abacus", "abacus"),
        ("search rows.npy 1,2,3 --device abacus", "abacus"),
        ("dedupe rows.npy --min-score 90", r"min.score.*\b0\.9\b"),
        ("dedupe rows.npy -o output.doc", r"output\.doc.*\.csv"),
        ("dedupe rows.npy -o nowhere/output.csv", r"output\.csv.*nowhere"),
        ("dedupe rows.parquet -o ./rows.parquet", r"rows\.parquet.*input"),
    ],
)
def test_command_reports_invalid_input_in_one_line(run_command, command_line, pattern):
    write_invalid_sources()
    assert_command_error(run_command(*command_line.split()), pattern)


def test_terminal_table_prints_control_codes_literally(run_command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    stdout = run_command("dedupe", "rows.parquet").stdout
    assert "\\x1b[31m[bold]é" in stdout
    assert "\x1b[31m" not in stdout


def test_terminal_table_omits_source_columns_when_too_wide(run_command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    text_columns = [pl.lit("word " * 9).alias(f"text{index}") for index in range(5)]
    TABLE.select("vector", *text_columns).write_parquet("table.parquet")
    lines = run_command("dedupe", "table.parquet").stdout.splitlines()
    assert lines[2].split()[-3:] == ["0", "1.0000", "False"]
    assert lines[2].startswith("word word word")
    assert ": text3, text4." in lines[5]


def test_terminal_table_reports_omitted_row_count(run_command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    np.save("large.npy", np.eye(130))
    assert "30 more rows" in run_command("dedupe", "large.npy").stdout


def test_dedupe_shows_progress_bar_on_terminal(run_command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(terminal, "_SECONDS_BEFORE_PROGRESS", 0)
    monkeypatch.setenv("TERM", "xterm")
    np.save("large.npy", np.random.default_rng(0).standard_normal((3000, 8)))
    assert "Grouping" in run_command("dedupe", "large.npy").stderr


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="requires Triton")
def test_main_exits_with_empty_stderr_when_triton_is_imported():
    program = "import triton.language; from costheta.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


def test_help_does_not_import_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "costheta", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "dedupe" in process.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "numba", "polars", "scipy"}
