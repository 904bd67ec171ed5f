"""Small saved collections, each type of commit to them, and the expected ids after it."""

import json

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.engine import planner
from costheta.kernels import int8_tile
from costheta.tasks.collection import changes, stored_segment

WORDS = ["kettle", "teapot", "boots", "lamp", "steel", "glass", "walking", "desk"]
QUERIES = {"text": ["steel ketle", "lamps"], "vector": np.eye(8)[:2] + 0.5}

INITIAL_IDS = [*range(2, 40), 50]
EXPECTED_IDS = {
    "upsert": [*range(2, 30), 50, *range(30, 45)],
    "delete": INITIAL_IDS[15:],
    "compact": INITIAL_IDS,
    "first save": list(range(100, 120)),
    "replace": list(range(100, 120)),
}


def force_stored_screens(set_attribute):
    """Make even a few rows form a separate segment, with its prepared data stored."""
    set_attribute(changes, "MIN_UNMERGED_BYTES", 0)
    set_attribute(stored_segment, "MIN_BYTES_TO_STORE_PREPARED", 0)
    set_attribute(
        planner, "choose_index_screen", lambda *_: "int8" if int8_tile.IS_AVAILABLE else "blas"
    )


def make_rows(ids):
    ids = np.array(ids, np.int64)
    texts = [f"{WORDS[row_id % 8]} {WORDS[row_id // 8 % 8]} number {row_id}" for row_id in ids]
    vectors = np.sin(np.outer(ids + 1, np.arange(1, 9))).astype(np.float32)
    return pl.DataFrame({"id": ids, "text": pl.Series(texts, dtype=pl.String), "vector": vectors})


def create_collection(path, on):
    """Save a collection of `INITIAL_IDS` that has two segments and deleted rows."""
    collection = ct.Collection.create(path, make_rows(range(40)), on=on, id="id")
    collection.upsert(make_rows([50]))
    collection.delete([0, 1])
    return collection


def open_collection_for_change(change, path, on):
    """Return the collection to pass to `apply_change`."""
    if change in ("first save", "replace"):
        return ct.Collection(make_rows(EXPECTED_IDS[change]), on=on, id="id")
    return ct.Collection.open(path)


def apply_change(change, collection, path):
    if change == "upsert":
        collection.upsert(make_rows(range(30, 45)))
    elif change == "delete":
        collection.delete(INITIAL_IDS[:15], missing_ok=True)
    elif change == "compact":
        collection.compact()
    else:
        collection.save(path, replace=change == "replace")


def read_verified_ids(collection):
    """Return the ids, after checking every row and that a search returns only those rows."""
    frame = collection.to_frame()
    assert_frame_equal(frame, make_rows(frame["id"]))
    (on,) = collection.on
    hits = collection.search(QUERIES[on], k=None, min_score=-1)
    expected = frame
    if on == "text":
        expected = frame.filter(pl.col("text").str.contains("steel|kettle|lamp"))
    assert set(hits["id"]) == set(expected["id"])
    if on == "vector":
        queries = QUERIES[on][hits["query"]]
        vectors = hits["vector"].to_numpy().astype(float)
        norm_products = np.linalg.norm(queries, axis=1) * np.linalg.norm(vectors, axis=1)
        cosines = (queries * vectors).sum(axis=1) / norm_products
        np.testing.assert_allclose(hits["score"], cosines, rtol=0, atol=1e-11)
    return frame["id"].to_list()


def find_orphan_files(path):
    manifest = path / "costheta.json"
    listed_names = json.loads(manifest.read_text())["files"] if manifest.exists() else {}
    return {file.name for file in path.glob("*")} - {*listed_names, manifest.name, "costheta.lock"}


def read_directory_contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}
