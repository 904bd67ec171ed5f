"""The commands `match`, `dedupe` and `cluster` on tables of text."""

import csv
import io
import re
from pathlib import Path

import pytest

from tests.support.command_runner import assert_command_error, create_command_runner

LEFT_CSV = (
    'id,name,price\r\n007,"Café ""Zero"", Ltd",1.50\r\n008,Harbour Fund II,\r\n'
    "009,,=1+1\r\n010,Zzz,2\r\n"
)
RIGHT_CSV = "code;firm\n1e3;cafe zero limited\n02;Harbour Fund III\n"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("left.csv").write_bytes(LEFT_CSV.encode("cp1252"))
    Path("right.csv").write_text(RIGHT_CSV)
    return create_command_runner(monkeypatch, capsys)


def parse_rows(csv_text):
    return list(csv.reader(io.StringIO(csv_text)))


def test_match_preserves_source_cells(run_command):
    options = ["--on", "name", "--right-on", "firm", "--keep-unmatched", "--scoring", "cosine"]
    result = run_command("match", "left.csv", "right.csv", *options)
    assert result.status == 0
    header, *rows = parse_rows(result.stdout)
    assert header[5:] == ["left_id", "left_name", "left_price", "right_code", "right_firm"]
    assert [row[5:8] for row in rows] == parse_rows(LEFT_CSV)[1:]
    assert [row[8] for row in rows] == ["1e3", "02", "", ""]


def test_match_summary_counts_each_outcome(run_command):
    options = ["--on", "name", "--right-on", "firm", "--scoring", "cosine"]
    result = run_command("match", "left.csv", "right.csv", *options)
    pattern = r"2 matched at 0\.5 or more, 1 unmatched, 1 skipped .*Numbers differ in 1 "
    assert re.search(pattern, result.stderr)


def test_dedupe_against_drops_rows_of_existing_file(run_command):
    options = ["--on", "name", "--against", "right.csv", "--against-on", "firm", "--kept-only"]
    options += ["--scoring", "cosine"]
    result = run_command("dedupe", "left.csv", *options)
    assert [row[0] for row in parse_rows(result.stdout)] == ["id", "009", "010"]
    assert "2 of them in right.csv" in result.stderr
    assert re.search(r"\bIn 1 .*--same-numbers", result.stderr)
    result = run_command("dedupe", "left.csv", *options, "--same-numbers")
    assert [row[0] for row in parse_rows(result.stdout)] == ["id", "008", "009", "010"]


def test_dedupe_histogram_includes_rows_below_min_score(run_command):
    names = [
        f"{letter * 9} {suffix}"
        for letter in "abcdefghijklmno"
        for suffix in ("", letter * 9 + "z" * 9)
    ]
    Path("names.csv").write_text("\n".join(["name", *names, "Pear", "pear"]))
    lines = run_command("dedupe", "names.csv", "--min-score", "0.99").stderr.splitlines()
    bins = [line.split() for line in lines[1:-1]]
    assert bins[0][:2] == ["0.99", "2"]
    assert bins[0][-1] == "--min-score"
    counts = [int(words[1]) for words in bins]
    assert sum(counts) == 32
    assert counts[-1] == 0


def test_cluster_summary_lists_size_with_label(run_command):
    texts = ["green tea", "black tea", "tea leaves", "steel kettle", "kettles"]
    Path("notes.csv").write_text("\n".join(["text", *texts]))
    result = run_command("cluster", "notes.csv", "-k", "2")
    assert [row[1] for row in parse_rows(result.stdout)] == ["cluster", "0", "0", "0", "1", "1"]
    assert "3  tea" in result.stderr
    assert "2  kettle" in result.stderr
    assert "5 rows, on text: 2 " in result.stderr


@pytest.mark.parametrize(
    ("command_line", "pattern"),
    [
        ("match left.csv right.csv --on name", r"right\.csv.*'name'.*--right-on"),
        ("match left.csv right.csv -o right.csv", r"right\.csv.*input"),
        ("match - -", "standard input"),
        ("dedupe left.csv --keep max:cost", "column.* 'cost'"),
        ("cluster left.csv -k 9", r"\bk\b.*\b9\b.*\b3\b"),
    ],
)
def test_command_reports_invalid_input_in_one_line(run_command, command_line, pattern):
    assert_command_error(run_command(*command_line.split()), pattern)
