"""`--explain` on `compare`, `search` and `match`."""

import csv
import io
import json

import pytest

import costheta as ct
from tests.support.command_runner import assert_command_error, create_command_runner
from tests.support.image_samples import draw_scene
from tests.support.paths import REPOSITORY_ROOT

EXAMPLES = REPOSITORY_ROOT / "examples"


@pytest.fixture
def run_command(monkeypatch, capsys):
    return create_command_runner(monkeypatch, capsys)


def parse_csv_rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


@pytest.mark.parametrize(
    "options", [{}, {"weighting": "count"}, {"ngrams": 3}, {"stop_words": "english"}]
)
def test_compare_command_agrees_with_explain_for_texts(run_command, options):
    texts = "The kettles of steel", "the electric kettle, a kettle"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    explanation = ct.explain(*texts, **options)
    score = float(run_command("compare", *texts, *flags).stdout)
    assert explanation.cosine == pytest.approx(score, abs=1e-12)
    vectors, _ = ct.vectorize(texts, **options)
    expected_sum = ct.cosine(vectors[:1], vectors[1:])[0]
    assert sum(explanation.words.values()) == pytest.approx(expected_sum, abs=1e-12)
    assert run_command("compare", *texts, *flags, "--explain").stdout == f"{explanation}\n"


def test_compare_command_agrees_with_explain_for_images(run_command, tmp_path):
    images = [draw_scene(seed) for seed in (0, 1)]
    paths = [tmp_path / "first.png", tmp_path / "second.png"]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    score = float(run_command("compare", *map(str, paths)).stdout)
    for operands in (paths, map(str, paths), images):
        assert ct.explain(*operands).cosine == pytest.approx(score)


def test_search_command_writes_contributions_as_json_lists_and_csv_text(run_command, tmp_path):
    arguments = ["search", str(EXAMPLES / "catalogue.csv"), "wireless hedphones", "--explain"]
    run_command(*arguments, "-o", str(tmp_path / "hits.json"))
    first, second = json.loads((tmp_path / "hits.json").read_text())[0]["why"]
    expected = f"wireless {first['share']:.3f}, hedphones~headphones {second['share']:.3f}"
    assert parse_csv_rows(run_command(*arguments))[0]["why"] == expected


def test_match_command_writes_contributions_only_for_matched_rows(run_command):
    paths = [str(EXAMPLES / name) for name in ("customers.csv", "accounts.csv")]
    options = ["--on", "name", "--right-on", "firm", "--explain", "--keep-unmatched"]
    rows = parse_csv_rows(run_command("match", *paths, *options))
    assert rows[0]["why"].startswith("acme 0.") and "corp~corporation" in rows[0]["why"]
    assert rows[-1]["why"] == ""


def test_search_command_rejects_explain_for_vectors(run_command):
    result = run_command("search", str(EXAMPLES / "products.parquet"), "1,0,0", "--explain")
    assert_command_error(result, "--explain .*column of text")
