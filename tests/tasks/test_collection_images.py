"""Tests of collections of images."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import costheta as ct
from costheta.encoders.image import descriptor
from tests.support import oracle
from tests.support.image_samples import SCENE_PATHS, write_scene_directory


@pytest.fixture(autouse=True)
def _write_images(tmp_path, monkeypatch):
    monkeypatch.setenv("COSTHETA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    write_scene_directory(tmp_path)


def sample_pixels(images):
    return np.array([np.ravel(image)[::997] - 128.0 for image in images])


def sample_fixed_size_pixels(images):
    return sample_pixels(np.reshape(image, (120, 160, 3)) for image in images)


def test_search_accepts_path_image_or_array():
    collection = ct.Collection("images")
    with Image.open("copy.jpg") as image:
        for query in ("copy.jpg", Path("copy.jpg"), image, np.asarray(image), [image]):
            hits = collection.search(query)
            assert sorted(hits["path"]) == SCENE_PATHS
            duplicates = hits.filter(pl.col("score") > descriptor.MIN_SCORE)
            assert duplicates["path"].to_list() == [SCENE_PATHS[2]]


def test_collection_keeps_unreadable_image_as_blank_row(caplog):
    collection = ct.Collection("images")
    assert (len(collection), collection.blank_rows) == (5, 1)
    assert "corrupt.jpg" in caplog.text
    assert len(collection.similar(0)) == 3
    assert len(collection.similar(4)) == 0


def test_search_skips_missing_and_unreadable_queries_in_column():
    queries = pl.Series([SCENE_PATHS[1], None, "missing.jpg", SCENE_PATHS[0]])
    hits = ct.Collection("images").search(queries, k=1)
    assert hits["query", "score", "path"].rows() == [(0, 1, SCENE_PATHS[1]), (3, 1, SCENE_PATHS[0])]


def test_search_rejects_single_unreadable_query():
    collection = ct.Collection("images")
    with pytest.raises(ValueError, match=r"Cannot read missing\.jpg"):
        collection.search("missing.jpg")


@pytest.mark.parametrize("model", [sample_pixels, sample_fixed_size_pixels])
def test_collection_embeds_path_column_with_function_model(model):
    table = pl.DataFrame(
        {"name": list("abcde"), "file": [*SCENE_PATHS, None], "year": [1, 2, 1, 2, 1]}
    )
    collection = ct.Collection(table, kind="image", id="name", model=model)
    hits = collection.search(SCENE_PATHS[1], where={"year": 1}).sort("name")
    vectors = model(map(Image.open, SCENE_PATHS))
    expected_scores = oracle.compute_cosines(vectors, vectors)[1, ::2]
    assert hits["name"].to_list() == ["a", "c"]
    np.testing.assert_allclose(hits["score"], expected_scores, atol=1e-11)
    collection.save("saved")
    assert len(ct.Collection.open("saved", model=model).search("copy.jpg")) == 4
    with pytest.raises(ValueError, match="returns other vectors"):
        ct.Collection.open("saved", model=lambda images: model(images)[:, ::-1])


def test_collection_rejects_several_image_columns():
    table = pl.DataFrame({"name": list("abcd"), "file": SCENE_PATHS})
    with pytest.raises(ValueError, match="on must name one column"):
        ct.Collection(table, on=["name", "file"], kind="image")


def test_saved_collection_supports_updates_after_image_files_are_deleted():
    collection = ct.Collection.create("saved", "images", id="path")
    shutil.rmtree("images")
    collection.delete(SCENE_PATHS[:2])
    assert collection.upsert("copy.jpg") == (1, 0)
    collection.compact()
    hits = ct.Collection.open("saved").search("copy.jpg", k=2)
    assert hits["path"].to_list() == ["copy.jpg", SCENE_PATHS[2]]


def test_open_rejects_model_for_descriptor_collection():
    ct.Collection.create("saved", "images", id="path")
    with pytest.raises(ValueError, match="built with the built-in descriptor"):
        ct.Collection.open("saved", model=sample_pixels)
