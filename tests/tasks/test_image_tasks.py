"""Tests of `dedupe` on images."""

import itertools
from pathlib import Path

import polars as pl
import pytest

import costheta as ct
from tests.support import image_samples
from tests.support.image_samples import get_directory_names_by_group, write_duplicates


@pytest.fixture(scope="module")
def document_directory(tmp_path_factory):
    """Two documents of each type, each in a subdirectory with two duplicates."""
    directory = tmp_path_factory.mktemp("documents")
    documents = itertools.product(image_samples.DOCUMENT_FACTORIES, (0, 2))
    for name, (draw_document, seed) in zip("abcdef", documents, strict=True):
        write_duplicates(directory / name, draw_document(seed), ["JPEG quality 30", "combined"])
    return directory


def test_dedupe_accepts_path_column_with_missing_values(tmp_path):
    for name in "ab":
        write_duplicates(tmp_path / name, image_samples.draw_scene(ord(name)), ["grayscale"])
    names = ["a/grayscale.jpg", None, "b/original.jpg", "missing.jpg", "a/original.jpg", None]
    table = pl.DataFrame({"image": [name and str(tmp_path / name) for name in names]})
    result = ct.dedupe(table, on="image", kind="image")
    assert result["image"].equals(table["image"])
    assert result["group"].to_list() == [4, 1, 2, 3, 4, 5]


def test_dedupe_separates_documents_that_differ_in_one_word(document_directory):
    result = ct.dedupe(document_directory)
    assert get_directory_names_by_group(result, "group") == [name * 3 for name in "abcdef"]
    assert {Path(path).name for path in result.filter("keep")["path"]} == {"original.jpg"}
    assert result["score"].min() >= 0.9


def test_dedupe_merges_similar_documents_with_low_min_score(document_directory):
    result = ct.dedupe(document_directory, min_score=0.8)
    assert get_directory_names_by_group(result, "group")[0] == "aaabbb"


def test_dedupe_groups_each_duplicate_with_its_original_among_similar_documents(tmp_path):
    for seed in range(6):
        invoice = image_samples.draw_invoice(seed).crop((0, 0, 850, 500))
        invoice.save(tmp_path / f"{seed}.jpg", quality=90)
        image_samples.EDITS["combined"](invoice).save(tmp_path / f"copy {seed}.jpg")
    assert ct.dedupe(tmp_path)["group"].to_list() == [*range(6)] * 2


def test_dedupe_verifies_documents_against_existing_rows(document_directory):
    new_names = ["a/combined.jpg", "d/combined.jpg", "d/original.jpg"]
    new_paths = [document_directory / name for name in new_names]
    existing_paths = [document_directory / name / "original.jpg" for name in "bca"]
    result = ct.dedupe(new_paths, against=existing_paths, kind="image")
    assert result["existing_row", "group"].rows() == [(2, None), (None, 2), (None, 2)]
