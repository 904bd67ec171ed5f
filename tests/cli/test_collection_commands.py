"""The commands that create, change and query a saved collection."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import costheta as ct
from tests.support.command_runner import (
    assert_command_error,
    create_command_runner,
    parse_result_table,
    set_stdin,
)
from tests.support.paths import REPOSITORY_ROOT
from tests.support.saved_samples import read_directory_contents

CATALOGUE_PATH = REPOSITORY_ROOT / "examples" / "catalogue.csv"
INDEX_OPTIONS = ["--id", "sku", "--on", "title=2,description"]


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a command runner, in a working directory with `shop.csv` indexed as `shop`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(CATALOGUE_PATH, "shop.csv")
    run_command = create_command_runner(monkeypatch, capsys)
    result = run_command("index", "shop.csv", "-o", "shop", *INDEX_OPTIONS)
    assert result == (0, "", "Saved 24 rows in shop, on title, description.\n")
    return run_command


def parse_column(result, column_name):
    return parse_result_table(result)[column_name].to_list()


@pytest.mark.parametrize(
    "query_arguments", [["glas kettles"], ["phone", "--where", "price<400"], ["--like", "01001"]]
)
def test_search_of_saved_collection_equals_search_of_source(run_command, query_arguments):
    expected = run_command("search", "shop.csv", *query_arguments, *INDEX_OPTIONS)
    assert parse_column(expected, "sku")
    assert run_command("search", "shop", *query_arguments) == expected
    assert run_command("index", "shop", "-o", "copy").status == 0
    assert run_command("search", "copy", *query_arguments) == expected


def test_search_prints_table_instead_of_csv_on_terminal(run_command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    stdout = run_command("search", "shop", "kettle").stdout
    assert "04001" in stdout
    assert "rank,score" not in stdout


def test_commands_report_row_counts_through_collection_lifecycle(run_command, monkeypatch):
    set_stdin(monkeypatch, "SKU;Title;Description\n04001;Zebra teapot;\n09;Zebra mug;Striped\n")
    stderr = run_command("add", "shop", "-").stderr
    assert re.fullmatch(r"Added 1 row and replaced 1\. shop \w+ 25 rows\.\n", stderr)
    assert parse_column(run_command("search", "shop", "zebra"), "sku") == ["04001", "09"]

    stderr = run_command("remove", "shop", "09", "01001").stderr
    assert re.fullmatch(r"Removed 2 rows\. shop \w+ 23 rows\.\n", stderr)
    assert "deleted rows: 2\n" in run_command("info", "shop").stdout

    assert re.match(r"shop \w+ 23 rows in ", run_command("compact", "shop").stderr)
    result = run_command("info", "shop", "--verify")
    assert (result.status, result.stderr) == (0, "Every file matches its checksum.\n")
    info = dict(line.split(": ") for line in result.stdout.splitlines())
    expected = {"rows": "23", "on": "title=2,description=1", "id": "sku", "deleted rows": "0"}
    assert info.items() >= expected.items()


@pytest.mark.parametrize(
    ("file_name", "contents"),
    [
        ("ids.txt", "01001 \r\n\r\n 01002\r\n"),
        ("ids.txt", "SKU\n01001\n01002\n"),
        ("ids.csv", "reason,SKU\nold,01001\nold,01002\nmissing,\n"),
        ("ids.csv", "sku\n01001\n01002\n"),
        ("-", "01001\n01002\n"),
        ("-", "sku\n01001\n01002\n"),
    ],
)
def test_remove_reads_ids_from_file(run_command, monkeypatch, file_name, contents):
    if file_name == "-":
        set_stdin(monkeypatch, contents)
    else:
        Path(file_name).write_text(contents)
    stderr = run_command("remove", "shop", "--ids", file_name).stderr
    assert re.fullmatch(r"Removed 2 rows\. shop \w+ 22 rows\.\n", stderr)
    assert ct.Collection.open("shop").to_frame()["sku"][0] == "01003"


@pytest.mark.parametrize(
    ("command_line", "pattern"),
    [
        ("index shop.csv -o shop", "shop.*--replace"),
        ("index shop.csv -o . --replace", "not a saved collection"),
        ("index shop.csv -o shop --replace --id category", "'phone'.* rows 0 and 1"),
        ("add shop.csv shop", r"shop\.csv.*not a saved collection"),
        ("add shop missing.csv", r"missing\.csv.*not exist"),
        ("remove shop", "--ids"),
        ("remove shop 01001 1002", "'1002'"),
        ("info missing", "missing.*not exist"),
        ("search shop kettle --language german", "shop.*--language"),
    ],
)
def test_command_leaves_collection_unchanged_on_invalid_input(run_command, command_line, pattern):
    expected = read_directory_contents(Path("shop"))
    assert_command_error(run_command(*command_line.split()), pattern)
    assert read_directory_contents(Path("shop")) == expected


@pytest.mark.parametrize(
    "command_line",
    [
        "info shop",
        "compact shop",
        "search shop kettle",
        "dedupe shop",
        "remove shop 01001",
        "add shop shop.csv",
    ],
)
def test_command_names_truncated_file_of_collection(run_command, command_line):
    (path,) = Path("shop").glob("*.table.arrow")
    path.write_bytes(path.read_bytes()[:-1])
    pattern = f"shop is damaged: {re.escape(path.name)} "
    assert_command_error(run_command(*command_line.split()), pattern)


def test_add_updates_collection_inside_its_document_directory(run_command):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("steel kettle")
    assert run_command("index", "notes", "-o", "notes/saved").status == 0
    Path("notes/a.txt").write_text("steel lamp")
    Path("notes/b.md").write_text("glass kettle")
    result = run_command("add", "notes/saved", "notes")
    assert result.stderr.startswith("Added 1 row and replaced 1.")
    assert parse_column(run_command("search", "notes/saved", "kettle"), "path") == ["b.md"]


def test_collection_of_npy_files_uses_row_indices_as_ids(run_command):
    np.save("first.npy", np.eye(3, dtype=np.float32))
    np.save("second.npy", [[0, 1, 0.01]])
    result = run_command("index", "first.npy", "-o", "saved")
    assert result.stderr == "Saved 3 rows in saved, on vector.\n"
    result = run_command("remove", "saved", "0", "-1", "--missing-ok")
    assert result.stderr.startswith("Removed 1 row.")
    result = run_command("add", "saved", "second.npy")
    assert result.stderr.startswith("Added 1 row and replaced 0.")
    assert parse_column(run_command("search", "saved", "0,1,0"), "row") == ["1", "3", "2"]
    assert parse_column(run_command("dedupe", "saved"), "keep") == ["true", "true", "false"]


def test_dedupe_inherits_on_zero_from_collection(run_command):
    np.save("vectors.npy", [[1.0, 0], [0, 0], [2, 0]])
    assert run_command("index", "vectors.npy", "-o", "saved", "--on-zero", "skip").status == 0
    assert parse_column(run_command("dedupe", "saved"), "keep") == ["true", "true", "false"]


def test_index_reports_zero_vector_of_later_batch_with_input_row_and_option(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("costheta.tables.frames.BATCH_BYTES", 20)
    np.save(tmp_path / "rows.npy", np.array([[1.0, 0]] * 5 + [[0, 0]]))
    run_command = create_command_runner(monkeypatch, capsys)
    result = run_command("index", str(tmp_path / "rows.npy"), "-o", str(tmp_path / "saved"))
    assert_command_error(result, "row 5 .*--on-zero skip")
