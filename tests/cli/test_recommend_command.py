"""`costheta recommend`."""

import io
import json
from operator import methodcaller
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from tests.support.command_runner import assert_command_error, create_command_runner
from tests.support.paths import REPOSITORY_ROOT

RATINGS_PATH = str(REPOSITORY_ROOT / "examples" / "ratings.csv")
CATALOGUE_PATH = str(REPOSITORY_ROOT / "examples" / "catalogue.csv")


@pytest.fixture
def run_recommend(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_command = create_command_runner(monkeypatch, capsys)
    return lambda *arguments: run_command("recommend", *arguments)


@pytest.mark.parametrize(
    ("arguments", "options", "run_query"),
    [
        ("", {}, methodcaller("recommend")),
        ("--for c02,c01 --for c03 -k 2", {}, methodcaller("recommend", ["c02", "c01", "c03"], 2)),
        ("--like 01001", {}, methodcaller("similar_items", "01001")),
        ("--all-items --weighting plain", {"weighting": "plain"}, methodcaller("similar_items")),
        ("--like-user c01 --rating none", {"rating": False}, methodcaller("similar_users", "c01")),
        ("--basket 01001,05003", {}, methodcaller("for_items", ["01001", "05003"])),
        ("--where price<100", {}, methodcaller("recommend", where={"price": {"<": 100}})),
        ("--evaluate --neighbors 3", {"neighbors": 3}, methodcaller("evaluate")),
        (
            "--for new,c01 --popular --predict --method user --scale 0..5 --shrinkage 2",
            {"method": "user", "scale": (0, 5), "shrinkage": 2},
            methodcaller("recommend", ["new", "c01"], popular=True, predict=True),
        ),
    ],
)
def test_recommend_command_agrees_with_library(run_recommend, arguments, options, run_query):
    status, stdout, _ = run_recommend(RATINGS_PATH, "--items", CATALOGUE_PATH, *arguments.split())
    options = {"rating": "stars"} | options
    expected = run_query(ct.Recommender(RATINGS_PATH, items=CATALOGUE_PATH, **options))
    assert status == 0 and len(expected)
    assert_frame_equal(pl.read_csv(io.StringIO(stdout), schema=expected.schema), expected)


def write_play_counts():
    columns = {"timestamp": 9, "movieId": [-1, -1, 2], "userId": [1, 2, 2], "play_count": [1, 2, 3]}
    pl.DataFrame(columns).write_parquet("plays.parquet")
    return "plays.parquet"


def test_recommend_command_infers_columns(run_recommend):
    options = "--for", "1,7", "--explain", "-o", "out.json"
    status, stdout, stderr = run_recommend(write_play_counts(), *options)
    assert (status, stdout) == (0, "")
    (row,) = json.loads(Path("out.json").read_text())
    assert (row["user"], row["item"], row["because"]) == (1, 2, [-1])
    assert "1 item for 1 of 2 users, from the counts in play_count" in stderr
    assert "no user '7'" in stderr and "--popular" in stderr


def test_recommend_command_accepts_negative_integer_id(run_recommend):
    result = run_recommend(write_play_counts(), "--like", "-1")
    assert result.stdout.splitlines()[1].startswith("-1,2,1,")


def write_movie_ratings():
    Path("a.csv").write_text('user,title,rating\n1,"Matrix, The",5\n1,Up,4\n,Up,3\n2,Up,\n')
    return "a.csv"


def test_recommend_command_accepts_id_with_comma(run_recommend):
    result = run_recommend(write_movie_ratings(), "--like", "Matrix, The")
    assert result.stdout.splitlines()[1].startswith('"Matrix, The",Up,1,')


def test_recommend_command_reports_missing_values(run_recommend):
    result = run_recommend(write_movie_ratings(), "--like", "Up")
    assert "1 row has no user or no item. 1 rating is missing." in result.stderr


def test_recommend_command_queries_saved_directory(run_recommend):
    table_arguments = RATINGS_PATH, "--items", CATALOGUE_PATH
    status, stdout, stderr = run_recommend(*table_arguments, "--save", "shop")
    assert (status, stdout) == (0, "") and stderr.startswith("Saved in shop")
    query = "--for", "c02", "--where", "category=audio", "--explain"
    assert run_recommend("shop", *query) == run_recommend(*table_arguments, *query)
    assert_command_error(run_recommend("shop", "--neighbors", "5"), "keeps the --neighbors")


def test_recommend_command_overwrites_only_with_replace(run_recommend):
    assert run_recommend(RATINGS_PATH, "--save", "shop").status == 0
    assert_command_error(run_recommend(RATINGS_PATH, "--save", "shop"), "--replace")
    assert run_recommend(RATINGS_PATH, "--save", "shop", "--replace").status == 0


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ([RATINGS_PATH, "--for", "nobody"], "no user 'nobody' in column 'customer'"),
        ([RATINGS_PATH, "--for", "c01", "--like", "01001"], "only one of --for and --like"),
        (
            [RATINGS_PATH, "--like", "01001", "--explain"],
            "--explain cannot be combined with --like",
        ),
        ([RATINGS_PATH, "--scale", "5..1"], r"--scale is '5\.\.1'"),
        ([RATINGS_PATH, "--rating", "none", "--predict"], "--rating COLUMN and --scale ratings"),
        ([RATINGS_PATH, "--where", "price<9"], "no column 'price'"),
        ([RATINGS_PATH, "-o", RATINGS_PATH], "is also an input"),
        ([CATALOGUE_PATH], "Select it with --user COLUMN"),
        (["missing.csv"], "does not exist"),
    ],
)
def test_recommend_command_reports_error_on_one_line(run_recommend, arguments, pattern):
    assert_command_error(run_recommend(*arguments), pattern)
