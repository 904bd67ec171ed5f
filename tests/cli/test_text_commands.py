"""The commands `compare` and `search` on text."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

import costheta as ct
from tests.support.command_runner import (
    assert_command_error,
    create_command_runner,
    parse_result_table,
    set_stdin,
)
from tests.support.paths import REPOSITORY_ROOT

CATALOGUE_PATH = REPOSITORY_ROOT / "examples" / "catalogue.csv"
QUERY = "5G smartphone with great camera"
FLAGSHIP_TITLE = "5G smartphone with high resolution camera and long battery life"
BUDGET_TITLE = "Budget smartphone with dual camera and 4G connectivity"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a command runner, in a working directory with the example catalogue as `shop.csv`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(CATALOGUE_PATH, "shop.csv")
    return create_command_runner(monkeypatch, capsys)


@pytest.fixture
def run_compare(run_command):
    """Return a function that runs `compare` and returns the score."""

    def compute_score(*arguments):
        result = run_command("compare", *arguments)
        assert result.status == 0, result.stderr
        return float(result.stdout)

    return compute_score


@pytest.fixture
def run_search(run_command):
    """Return a function that runs `search` and returns the hits, with string cells."""
    return lambda *arguments: parse_result_table(run_command("search", *arguments))


@pytest.mark.parametrize(
    ("title", "options", "expected"),
    [
        (FLAGSHIP_TITLE, [], 4 / math.sqrt(5 * 10)),
        (BUDGET_TITLE, [], 3 / math.sqrt(5 * 8)),
        (FLAGSHIP_TITLE, ["--stop-words", "and,long"], 4 / math.sqrt(5 * 8)),
        (BUDGET_TITLE, ["--stop-words", "and, long"], 3 / math.sqrt(5 * 7)),
        (BUDGET_TITLE, ["--stop-words", "English"], 2 / math.sqrt(4 * 6)),
    ],
)
def test_compare_matches_formula_with_count_weighting(run_compare, title, options, expected):
    score = run_compare(QUERY, title, "--weighting", "count", *options)
    assert score == pytest.approx(expected, abs=1e-11)


def test_compare_scores_relevant_title_higher_by_default(run_compare):
    assert run_compare(QUERY, FLAGSHIP_TITLE) > run_compare(QUERY, BUDGET_TITLE) > 0


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["Kettles", "kettle"], 1),
        (["Kettles", "kettle", "--language", "none"], 0),
        (["Häuser", "Haus", "--language", "german"], 1),
        (["nan", "infinity"], 0),
        (["1984", "Nineteen"], 0),
        (["1984", "2001", "--text"], 0),
        (["!", "?", "--on-zero", "zero"], 0),
    ],
)
def test_compare_scores_texts_by_stemmed_words(run_compare, arguments, expected):
    assert run_compare(*arguments) == expected


def test_compare_tolerates_typo_with_ngrams(run_compare):
    assert 0.3 < run_compare("kettle", "ketle", "--ngrams", "3") < 1


def test_search_prints_best_rows_with_unchanged_cells(run_command):
    result = run_command("search", "shop.csv", QUERY, "--on", "title")
    hits = parse_result_table(result)
    catalogue = pl.read_csv("shop.csv", infer_schema=False)
    assert hits.columns == ["query", "rank", "score", *catalogue.columns]
    assert hits[:2, 3:].equals(catalogue[:2])
    assert result.stderr == f"{len(hits)} hits for 1 query among 24 rows, on title.\n"


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ([], {}),
        (["--on", "TITLE=3, description"], {"on": {"title": 3, "description": 1}}),
        (["--on", "title", "--on", "description:2.5"], {"on": {"title": 1, "description": 2.5}}),
        (["--language", "none"], {"language": None}),
        (["--stop-words", "waterproof"], {"stop_words": ["waterproof"]}),
    ],
)
def test_search_equals_collection_search(run_search, arguments, options):
    query = "waterproof boot for hikes"
    hits = run_search("shop.csv", query, *arguments)
    expected = ct.Collection("shop.csv", **options).search(query)
    assert hits.select("sku", pl.col("score").cast(float)).equals(expected.select("sku", "score"))


@pytest.mark.parametrize("file_name", ["shop.csv", "german.csv", "typed.xlsx"])
@pytest.mark.parametrize(
    ("conditions", "expected_skus"),
    [
        ([], "01003 02004 05002 05003"),
        (["Category = outdoor"], "05002 05003"),
        (["category=audio,phone"], "01003 02004"),
        (["category=audio", "category==phone"], "01003 02004"),
        (["category!=audio,phone"], "05002 05003"),
        (["price<179"], "02004 05002"),
        (["price>45", "price<=179"], "05002 05003"),
        (["price=45..139.5"], "02004 05002"),
        (["price=179.."], "01003 05003"),
        (["price=45", "price=389.0"], "01003 02004"),
        (["sku=2004"], ""),
        (["category=outdoor", "price>=150"], "05003"),
    ],
)
def test_search_filters_rows_with_where(run_search, file_name, conditions, expected_skus):
    catalogue = pl.read_csv("shop.csv", infer_schema=False)
    decimal_commas = catalogue.with_columns(pl.col("price").str.replace(".", ",", literal=True))
    Path("german.csv").write_bytes(decimal_commas.write_csv(separator=";").encode("cp1252"))
    catalogue.cast({"price": float}).write_excel("typed.xlsx")
    options = [argument for condition in conditions for argument in ("--where", condition)]
    assert sorted(run_search(file_name, "waterproof", *options)["sku"]) == expected_skus.split()


def test_search_accepts_option_delimiters_inside_names_or_values(run_search):
    Path("table.csv").write_text("a, b;x=2;city\ntea;milk;Paris, TX\ntea;milk;Paris\n")
    options = ["--on", "a, b=2", "--on", "x=2", "--where", "city=Paris, TX"]
    assert run_search("table.csv", "milk", *options)["city"].to_list() == ["Paris, TX"]


def test_search_filters_on_column_with_operator_in_name(run_search):
    Path("trips.csv").write_text("title,age <18\nriver trip,2\nhill trip,7\n")
    hits = run_search("trips.csv", "trip", "--where", "age <18>=5")
    assert hits["title"].to_list() == ["hill trip"]


@pytest.mark.parametrize("condition", ["^a$=2", "^a$>1"])
def test_search_does_not_treat_column_name_as_regex(run_command, condition):
    Path("table.csv").write_text("title,^a$\ntent,1\ntent,2\n")
    result = run_command("search", "table.csv", "tent", "--where", condition, "-o", "hits.xlsx")
    assert result.status == 0
    header, *rows = openpyxl.load_workbook("hits.xlsx").active.values
    assert [row[header.index("^a$")] for row in rows] == ["2"]


def test_search_corrects_typo_unless_disabled(run_search):
    assert run_search("shop.csv", "expresso")["sku"].to_list() == ["04003"]
    assert run_search("shop.csv", "expresso", "--no-typos").is_empty()


def test_search_like_finds_nearest_other_row_for_each_id(run_search):
    hits = run_search("shop.csv", "--id", "sku", "--like", "04001", "--like", "06002", "-k", "1")
    assert hits.select("query", "sku").rows() == [("0", "04002"), ("1", "06001")]


@pytest.mark.parametrize(
    ("file_name", "contents", "options"),
    [
        ("q.txt", "tent, small\n\nzzz\nvitamin D\n", []),
        ("-", "tent, small\nzzz\nvitamin D", []),
        ("q.csv", 'id,Query\n7,"tent, small"\n8,\n9,vitamin D\n', []),
        ("q.tsv", "title\tnote\ntent, small\ta\nzzz\tb\nvitamin D\tc\n", []),
        ("q.csv", "text;b\nx;tent, small\nx;zzz\nx;vitamin D\n", ["--query-column", "b"]),
        ("q.json", '["tent, small", null, "vitamin D"]', []),
    ],
)
def test_search_reads_queries_from_file(run_search, monkeypatch, file_name, contents, options):
    if file_name == "-":
        set_stdin(monkeypatch, contents)
    else:
        Path(file_name).write_text(contents)
    hits = run_search("shop.csv", "--queries", file_name, "-k", "1", *options)
    assert hits.select("query", "query_text", "sku").rows() == [
        ("0", "tent, small", "05003"),
        ("2", "vitamin D", "06002"),
    ]


def test_search_prints_other_columns_of_query_file(run_search):
    Path("queries.csv").write_text("id,query\n007,tent\n")
    hits = run_search("shop.csv", "--queries", "queries.csv")
    expected = {"query": "0", "query_text": "tent", "query_id": "007", "rank": "1"}
    assert hits[:, :4].to_dicts() == [expected]


def test_search_reads_directory_of_documents_recursively(run_search):
    Path("notes/old").mkdir(parents=True)
    Path("notes/a.txt").write_text("Descale the kettle every month.")
    Path("notes/old/b.md").write_text("Dry the tent before you pack it.", "utf-16")
    assert run_search("notes", "packing tents")["path"].to_list() == ["old/b.md"]


def test_search_selects_text_or_vector_column_by_query_type(run_search):
    columns = {"text": ["tea 7", "milk"], "sizes": [[1], [2, 3]], "embedding": np.eye(20)[:2]}
    pl.DataFrame(columns).write_ndjson("table.jsonl")
    assert run_search("table.jsonl", "7")[:, 3:].rows() == [("tea 7", "[1]")]
    vector_literal = ",".join(["0", "1"] + ["0"] * 18)
    assert run_search("table.jsonl", vector_literal, "--on", "embedding")["text"][0] == "milk"


def test_search_ignores_numeric_column_with_missing_value_marker(run_search):
    Path("table.csv").write_text("name,price\ntea,7\nmilk,n/a\nphone 7,1e3\n")
    assert run_search("table.csv", "7")["name"].to_list() == ["phone 7"]


def test_search_prints_summary_before_parser_diagnostics(run_command):
    Path("table.csv").write_bytes("Stock\n\nid,name\n1,café\n2,\n".encode("cp1252"))
    stderr = run_command("search", "table.csv", "cafe").stderr
    summary, encoding_message, title_message = stderr.splitlines()
    assert re.fullmatch(r"1 hit for 1 query among 2 rows, on name\. 1 row .*\.", summary)
    assert "Windows-1252" in encoding_message
    assert "'Stock'" in title_message


@pytest.mark.parametrize(
    ("command_line", "pattern"),
    [
        ("search shop.csv", "--queries.*--like"),
        ("search shop.csv tent --like 1", "--queries.*--like"),
        ("search - --queries -", "standard input"),
        ("search shop.csv tent --on titel", r"'titel'.*'title'\?.*\['sku', "),
        ("search shop.csv tent --on title,title", "--on.*'title'"),
        ("search shop.csv tent --on title=-1", "weight.*-1"),
        ("search shop.csv tent --where price", "--where.*'price'.*condition"),
        ("search shop.csv tent --where price<", "--where.*price<"),
        ("search shop.csv tent --where cost<5", "column.* 'cost'"),
        ("search shop.csv tent --where title<5", "'title'.*number"),
        ("search shop.csv tent --id category", "'phone'.* rows 0 and 1"),
        ("search shop.csv --id sku --like 4001", "'4001'"),
        ("search shop.csv --queries shop.csv", "--query-column"),
        ("search shop.csv tent --metric dot", "--metric.*vector"),
        ("search shop.csv tent --device cuda", "--device.*vector"),
        ("search shop.csv red tent", "tent.*[Qq]uote"),
        ("search header.csv tent", r"header\.csv.*no rows"),
        ("search shop.csv tent -o shop.csv", r"shop\.csv.*input"),
        ("compare kettle !", "'!'.*no words"),
        ("compare 1,2,3 1,x,3", "'1,x,3'.*vector"),
        ("compare a b --language klingon", "language.*'klingon'"),
    ],
)
def test_command_reports_invalid_input_in_one_line(run_command, command_line, pattern):
    Path("header.csv").write_text("sku,title\n")
    assert_command_error(run_command(*command_line.split()), pattern)
