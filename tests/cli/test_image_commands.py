"""Tests of the commands on images, and of the examples in their documentation page."""

import re
import shutil
from pathlib import Path

import polars as pl
import pytest

from costheta.encoders.image import descriptor
from tests.support import image_samples
from tests.support.command_runner import create_command_runner, parse_result_table
from tests.support.image_samples import SCENE_PATHS, get_directory_names_by_group

EDIT_NAMES = ["half size", "JPEG quality 30", "grayscale", "mirrored", "combined"]


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COSTHETA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return create_command_runner(monkeypatch, capsys)


@pytest.fixture
def scene_files(tmp_path):
    image_samples.write_scene_directory(tmp_path)


@pytest.fixture(scope="module")
def duplicate_directory(tmp_path_factory):
    """Three scenes, each in a subdirectory with five duplicates, and a truncated file."""
    directory = tmp_path_factory.mktemp("duplicates")
    for name in "abc":
        scene = image_samples.draw_scene(ord(name))
        image_samples.write_duplicates(directory / name, scene, EDIT_NAMES)
    (directory / "truncated.jpg").write_bytes((directory / "a/original.jpg").read_bytes()[:3000])
    return directory


def parse_table(result):
    return parse_result_table(result, infer_schema=True)


def test_dedupe_keeps_originals_without_modifying_files(run_command, duplicate_directory):
    def read_files():
        return {path: path.read_bytes() for path in duplicate_directory.rglob("*.jpg")}

    original_contents = read_files()
    result = run_command("dedupe", str(duplicate_directory))
    table = parse_table(result)
    assert get_directory_names_by_group(table, "group") == ["aaaaaa", "bbbbbb", "cccccc"]
    kept_names = [Path(path).name for path in table.filter("keep")["path"]]
    assert kept_names == ["original.jpg"] * 3 + ["truncated.jpg"]
    assert re.search(r"Skipped \S*truncated.jpg: .*truncated", result.stderr)
    assert read_files() == original_contents


def test_cluster_groups_duplicates(run_command, duplicate_directory):
    table = parse_table(run_command("cluster", str(duplicate_directory)))
    assert get_directory_names_by_group(table, "cluster") == ["aaaaaa", "bbbbbb", "cccccc"]


def test_match_pairs_only_duplicates(run_command, duplicate_directory):
    right_directory = duplicate_directory / "b"
    table = parse_table(run_command("match", str(duplicate_directory), str(right_directory)))
    matched_paths = table.drop_nulls("right_path")["left_path"].to_list()
    assert matched_paths == sorted(path.as_posix() for path in right_directory.iterdir())


def test_search_scores_equal_compare_scores(run_command, duplicate_directory):
    image_samples.EDITS["rotated 90"](image_samples.draw_scene(ord("c"))).save("query.png")
    hits = parse_table(run_command("search", str(duplicate_directory), "query.png", "-k", "7"))
    assert [Path(path).parent.name == "c" for path in hits["path"]] == [True] * 6 + [False]
    assert hits["score"][5] > 0.9 > 0.5 > hits["score"][6]
    score = float(run_command("compare", "query.png", hits["path"][6]).stdout)
    assert score == pytest.approx(hits["score"][6])


def test_compare_rejects_truncated_image(run_command, duplicate_directory):
    truncated_path = duplicate_directory / "truncated.jpg"
    valid_path = duplicate_directory / "c/original.jpg"
    result = run_command("compare", str(valid_path), str(truncated_path))
    assert result.status == 2
    assert result.stderr.startswith(f"Error: Cannot read {truncated_path}: ")


@pytest.mark.usefixtures("scene_files")
def test_collection_commands_accept_every_image_source(run_command):
    def search_top_hit(*arguments):
        return parse_table(run_command("search", *arguments, "-k", "1"))

    pl.DataFrame({"title": list("wxyz"), "path": SCENE_PATHS}).write_csv("list.csv")
    result = run_command("index", "images", "-o", "saved")
    assert result.status == 0
    assert "1 row is empty or unreadable" in result.stderr
    assert "corrupt.jpg" in result.stderr
    assert run_command("index", "list.csv", "-o", "saved_list", "--kind", "image").status == 0
    assert run_command("index", "saved", "-o", "reindexed").status == 0
    for source in ("images", "saved", "saved_list", "reindexed", "list.csv"):
        assert search_top_hit(source, "copy.jpg")["path"].to_list() == [SCENE_PATHS[2]]
    hits = search_top_hit("saved", "--queries", "images")
    assert hits["query_path", "path"].rows() == [(path, path) for path in SCENE_PATHS]
    assert "Added 0 rows and replaced 5." in run_command("add", "saved", "images").stderr
    assert "Added 1 row" in run_command("add", "saved", "copy.jpg").stderr
    assert search_top_hit("saved", "--like", SCENE_PATHS[2])["path"].to_list() == ["copy.jpg"]
    assert "model: the built-in descriptor" in run_command("info", "saved").stdout


@pytest.mark.usefixtures("scene_files")
def test_search_compares_text_with_text_query_or_kind_option(run_command):
    Path("images/notes.txt").write_text("A day at the beach")
    hits = parse_table(run_command("search", "images", "beaches", "-k", "1"))
    assert hits["path"].to_list() == ["notes.txt"]
    pl.DataFrame({"title": list("wxyz"), "path": SCENE_PATHS}).write_csv("list.csv")
    result = run_command("search", "list.csv", SCENE_PATHS[1], "--kind", "text", "-k", "1")
    assert parse_table(result)["title"].to_list() == ["x"]


@pytest.mark.usefixtures("scene_files")
def test_compare_scores_image_files(run_command):
    assert run_command("compare", SCENE_PATHS[2], SCENE_PATHS[2]).stdout == "1\n"
    assert float(run_command("compare", SCENE_PATHS[2], "copy.jpg").stdout) > descriptor.MIN_SCORE
    assert float(run_command("compare", SCENE_PATHS[2], SCENE_PATHS[1]).stdout) < 0.5


def test_compare_treats_paths_as_text_with_text_option(run_command):
    assert float(run_command("compare", "missing.jpg", "MISSING.JPG", "--text").stdout) == 1


@pytest.mark.usefixtures("scene_files")
@pytest.mark.parametrize(
    "arguments",
    [
        ["compare", "copy.jpg", "missing.jpg"],
        ["compare", "missing.jpg", "absent.jpg"],
        ["search", "images", "missing.jpg"],
    ],
)
def test_commands_reject_nonexistent_image_path(run_command, arguments):
    result = run_command(*arguments)
    assert result.status == 2
    assert "Cannot read missing.jpg: there is no such file" in result.stderr


@pytest.mark.usefixtures("scene_files")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_search_uses_pretrained_model_of_saved_collection(run_command):
    pytest.importorskip("transformers")
    shutil.move(SCENE_PATHS[2], "scene.png")
    model_option = ["--model", "facebook/dinov2-small"]
    result = run_command("index", "scene.png", "--kind", "image", "-o", "saved", *model_option)
    assert result.status == 0
    search_score = parse_table(run_command("search", "saved", "copy.jpg"))["score"][0]
    model_score = float(run_command("compare", "scene.png", "copy.jpg", *model_option).stdout)
    descriptor_score = float(run_command("compare", "scene.png", "copy.jpg").stdout)
    assert search_score == pytest.approx(model_score, abs=1e-6)
    assert search_score != pytest.approx(descriptor_score, abs=1e-3)
