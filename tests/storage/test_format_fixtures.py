"""Directories saved in each format version, which later releases must open. Never regenerate them.

The fixtures in `OPTIONS` were created from `INITIAL_ROWS` with stored prepared data. Then
`UPSERTED_ROWS` was upserted, and one row was deleted.
"""

import datetime
import json
import re
import shutil
import zlib

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.engine.serialization import DENSE_LAYOUT
from costheta.storage.data_files import DataFiles
from costheta.storage.serialization import ObjectWriter
from costheta.tasks.collection import storage_backends, stored_segment
from tests.support import oracle
from tests.support.paths import DATA_DIRECTORY

FIXTURE_DIRECTORY = DATA_DIRECTORY / "formats"


def count_vowels(texts):
    return [[text.count(vowel) for vowel in "aeiou"] for text in texts]


OPTIONS = {
    "text": {"on": {"title": 2, "notes": 1}, "id": "sku", "stop_words": ["with"]},
    "vectors": {"on": "vector", "id": "sku", "on_zero": "skip"},
    "hybrid": {"on": ["title", "notes"], "id": "sku", "model": count_vowels},
}
QUERIES = {
    "text": ["glass kettles", "tepot", "東京", "the café"],
    "vectors": [[1, 2, 3], [0, -1, 1]],
    "hybrid": ["glass kettles", "tepot", "東京", "aeiou"],
}

_TITLES = ["Steel kettle", "Glass kettle", "Iron teapot", "Café crème", "東京の地図", None, "NA"]
INITIAL_ROWS = pl.DataFrame(
    {
        "sku": [f"{number:05}" for number in range(14)],
        "title": _TITLES * 2,
        "notes": [None, "with the lid"] * 7,
        "vector": [None, [0, 0, 0], *([number, 3 - number, 1] for number in range(12))],
        "price": range(14),
    },
    schema_overrides={"vector": pl.Array(pl.Float32, 3)},
)
UPSERTED_ROWS = pl.DataFrame(
    {
        "sku": ["00002", "20000"],
        "title": ["Glass teapot", "Copper kettle"],
        "notes": ["new", None],
        "vector": [[0.5, 1, 1.5], [0, -2, 2]],
        "price": [2.5, 40.0],
        "listed": [datetime.date(2026, 12, 31), None],
    },
    schema_overrides={"vector": pl.Array(pl.Float32, 3)},
)
EXPECTED_ROWS = pl.concat(
    [INITIAL_ROWS.filter(~pl.col("sku").is_in(["00002", "00003"])), UPSERTED_ROWS],
    how="diagonal_relaxed",
)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("version", [1])
def test_fixture_matches_rebuilt_collection_before_and_after_changes(tmp_path, version, name):
    directory = shutil.copytree(FIXTURE_DIRECTORY / str(version) / name, tmp_path / name)
    collection = ct.Collection.open(directory, model=OPTIONS[name].get("model"))
    collection.verify()
    info = collection.info()
    assert (info["format"], info["segments"], info["deleted_rows"]) == (version, 2, 2)
    rebuilt = ct.Collection(EXPECTED_ROWS, **OPTIONS[name])
    expected = rebuilt.search(QUERIES[name])
    assert expected["query"].n_unique() == len(QUERIES[name])
    for apply_change in (
        lambda: None,
        lambda: collection.upsert(UPSERTED_ROWS),
        collection.compact,
    ):
        apply_change()
        assert_frame_equal(collection.to_frame(), EXPECTED_ROWS)
        assert_frame_equal(collection.search(QUERIES[name]), expected, check_exact=True)


def read_contents(directory):
    return json.loads((directory / "costheta.json").read_bytes())["contents"]


def use_recorded_layout(monkeypatch, directory):
    """Make stored prepared data load, whichever CPU and library versions it was built for."""
    layout = read_contents(directory)["segments"][0]["prepared"]["layout"]
    monkeypatch.setattr(stored_segment, "get_layout", lambda _: layout)


def open_with_stored_screens(monkeypatch, directory, model=None):
    """Open `directory` such that a search fails unless it uses the stored prepared data."""
    layout = read_contents(directory)["segments"][0]["prepared"]["layout"]
    cpu_name = layout.rpartition(", ")[2]
    if "dense" in layout and not DENSE_LAYOUT.endswith(f", {cpu_name}"):
        pytest.skip(f"the stored int8 codes are for {cpu_name}")
    versions = re.search(r"PyStemmer .*Unicode [\d.]+|$", layout)[0]
    monkeypatch.setattr(stored_segment, "get_text_library_versions", lambda: versions)
    collection = ct.Collection.open(directory, model=model)
    assert not any(segment.is_stale for segment in collection._searcher.snapshot.segments)
    return collection


@pytest.mark.parametrize("name", OPTIONS)
def test_search_returns_fresh_results_from_stored_screens(monkeypatch, force_screen, name):
    """This fails if prepared data has changed and its layout version has not."""
    force_screen("int8")
    collection = open_with_stored_screens(
        monkeypatch, FIXTURE_DIRECTORY / "1" / name, OPTIONS[name].get("model")
    )
    expected = ct.Collection(EXPECTED_ROWS, **OPTIONS[name]).search(QUERIES[name], k=2)
    assert_frame_equal(collection.search(QUERIES[name], k=2), expected)


def generate_vectors():
    """Return the rows of the three fixtures in `NUMBERED_ROW_COUNTS`. The last 41 are equal."""
    residues = np.arange(1, 101)[:, None] * np.arange(3, 67) ** 2 * 7919 % 201 - 100
    vectors = (residues // np.arange(1, 65).clip(0, 8)).astype(np.float32)
    vectors[60:] = vectors[59]
    return vectors


NUMBERED_ROW_COUNTS = {"int8-avx2": 100, "blas-avx2": 3, "block-checksums": 99}


@pytest.mark.parametrize("name", NUMBERED_ROW_COUNTS)
@pytest.mark.parametrize("uses_stored_screens", [False, True])
def test_search_matches_oracle_on_numbered_fixture(
    monkeypatch, force_screen, name, uses_stored_screens
):
    force_screen("int8")
    monkeypatch.setattr(storage_backends, "MAX_BYTES_VERIFIED_ON_OPEN", 0)
    directory = FIXTURE_DIRECTORY / "1" / name
    vectors = generate_vectors()[: NUMBERED_ROW_COUNTS[name]]
    if uses_stored_screens:
        collection = open_with_stored_screens(monkeypatch, directory)
    else:
        collection = ct.Collection.open(directory)
    hits = collection.search(vectors, k=3)
    _, expected_rows, expected_scores = oracle.find_hits(oracle.compute_scores(vectors, vectors), 3)
    assert hits["row"].to_list() == expected_rows.tolist()
    np.testing.assert_allclose(hits["score"], expected_scores, rtol=0, atol=1.1e-12)
    np.testing.assert_array_equal(collection.to_frame()["vector"], vectors)


def normalize_stored_value(value, directory):
    """Return a manifest value with file contents for file names, and without null keys."""
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None)
        return {key: normalize_stored_value(item, directory) for key, item in items}
    if isinstance(value, list):
        return [normalize_stored_value(item, directory) for item in value]
    if isinstance(value, str) and value.endswith(".npy"):
        array = np.load(directory / value)
        return array.dtype.str, array.shape, array.tobytes()
    if isinstance(value, str) and value.endswith(".arrow"):
        return pl.read_ipc((directory / value).read_bytes()).to_dict(as_series=False)
    return value


PREPARED_FIXTURES = [*OPTIONS, *NUMBERED_ROW_COUNTS]


@pytest.mark.parametrize("name", PREPARED_FIXTURES)
def test_prepared_data_round_trips_on_any_cpu(monkeypatch, tmp_path, name):
    """This fails if a stored class or key is renamed, dropped or mapped to the wrong attribute."""
    directory = FIXTURE_DIRECTORY / "1" / name
    use_recorded_layout(monkeypatch, directory)
    prepared = ct.Collection.open(directory)._searcher.snapshot.segments[0].prepared
    external_arrays = {} if name == "text" else {"vectors": prepared.dense_corpus.rows.values}
    files = DataFiles(tmp_path, {}, None)
    writer = ObjectWriter(files, external_arrays, stored_segment.STORED_CLASSES)
    rewritten = writer.write_value(prepared)
    expected = read_contents(directory)["segments"][0]["prepared"]["data"]
    assert normalize_stored_value(rewritten, tmp_path) == normalize_stored_value(
        expected, directory
    )


def test_fixtures_contain_every_stored_class():
    manifests = "".join(
        path.read_text("utf-8") for path in FIXTURE_DIRECTORY.glob("1/*/costheta.json")
    )
    fixture_classes = set(re.findall(r'"class": "(\w+)"', manifests))
    assert fixture_classes | {"NoScreen"} == set(stored_segment.STORED_CLASSES)  # it has no state


@pytest.mark.parametrize("screen_type", ["rotated int8", "blas", "none"])
def test_save_stores_every_attribute_of_new_prepared_data(
    monkeypatch, force_screen, tmp_path, screen_type
):
    """This fails if an attribute is renamed or added, and `STORED_CLASSES` is not updated."""
    force_screen(screen_type)
    monkeypatch.setattr(stored_segment, "MIN_BYTES_TO_STORE_PREPARED", 0)
    options = {"on": "title", "model": count_vowels}
    table = pl.concat([INITIAL_ROWS] * 40)  # enough equal rows to be tracked as duplicates
    in_memory = ct.Collection(table, **options)
    saved = ct.Collection.create(tmp_path, table, **options)

    def list_attributes(value):
        if type(value) not in {entry[0] for entry in stored_segment.STORED_CLASSES.values()}:
            return None
        names = [name for name in dir(value) if not hasattr(type(value), name)]
        names += getattr(value, "_fields", ()) + tuple(getattr(value, "__slots__", ()))
        return {name: list_attributes(getattr(value, name)) for name in names}

    expected, restored = (
        list_attributes(collection._searcher.snapshot.segments[0].prepared)
        for collection in (in_memory, saved)
    )
    assert restored == expected
    assert expected["embedding_corpus"]["rows"]["duplicate_groups"]


@pytest.mark.parametrize("name", [*PREPARED_FIXTURES, "photos"])
def test_commit_writes_same_manifest_keys_as_fixture(tmp_path, name):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "1" / name, tmp_path / name)
    expected = read_contents(directory)
    ct.Collection.open(directory).save(tmp_path / "copy")
    contents = read_contents(tmp_path / "copy")
    assert contents["settings"] == expected["settings"]
    assert contents.keys() - {"next_row"} == expected.keys() - {"next_row"}
    assert list(contents["segments"][0]) == [
        "rows",
        "weight",
        "table",
        "vectors",
        "blank",
        "prepared",
    ]


def test_recommender_save_reproduces_fixture(tmp_path):
    directory = FIXTURE_DIRECTORY / "1" / "recommender"
    ct.Recommender.open(directory).save(tmp_path)
    assert normalize_stored_value(read_contents(tmp_path), tmp_path) == normalize_stored_value(
        read_contents(directory), directory
    )


def test_upsert_continues_after_erased_id_of_fixture(tmp_path):
    """Row 99 was deleted and compacted away."""
    directory = shutil.copytree(FIXTURE_DIRECTORY / "1" / "block-checksums", tmp_path / "saved")
    np.save(tmp_path / "new.npy", generate_vectors()[:1])
    collection = ct.Collection.open(directory)
    collection.upsert(tmp_path / "new.npy")
    assert collection.to_frame()["row"][-2:].to_list() == [98, 100]


def test_search_verifies_whole_file_without_block_checksums(monkeypatch, tmp_path):
    monkeypatch.setattr(storage_backends, "MAX_BYTES_VERIFIED_ON_OPEN", 0)
    directory = shutil.copytree(FIXTURE_DIRECTORY / "1" / "int8-avx2", tmp_path / "saved")
    (path,) = directory.glob("*.vectors.npy")
    path.write_bytes(path.read_bytes()[:-1] + b"\x00")
    with pytest.raises(ct.DamagedError, match=path.name):
        ct.Collection.open(directory).search(generate_vectors()[0])


def test_compact_adds_block_checksums(monkeypatch, tmp_path):
    monkeypatch.setattr(stored_segment, "MIN_BYTES_TO_STORE_PREPARED", 0)
    directory = shutil.copytree(FIXTURE_DIRECTORY / "1" / "int8-avx2", tmp_path / "saved")
    use_recorded_layout(monkeypatch, directory)
    ct.Collection.open(directory).compact()
    entry = read_contents(directory)["segments"][0]["vector_checksums"]
    blocks = np.split(generate_vectors(), [entry["block_rows"]])
    header = next(directory.glob("*.vectors.npy")).read_bytes()[:128]
    assert np.load(directory / entry["file"]).tolist() == list(map(zlib.crc32, [header, *blocks]))


def generate_images():
    y, x = np.ogrid[:96, :128]
    waves = (np.sin(y / (3 + i)) * np.cos(x * y / (200 + 90 * i)) for i in range(3))
    return [np.dstack([127 + 120 * wave] * 3).astype(np.uint8) for wave in waves]


def test_search_finds_images_of_fixture():
    """The fixture was built from `generate_images` as 0.png to 2.png. It needs no image file."""
    hits = ct.Collection.open(FIXTURE_DIRECTORY / "1" / "photos").search(
        generate_images()[::-1], k=1
    )
    assert hits["path"].to_list() == ["2.png", "1.png", "0.png"]
    assert hits["score"].min() > 0.9999


def test_save_never_replaces_store_of_other_kind(tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "1" / "recommender", tmp_path / "saved")
    with pytest.raises(FileExistsError, match="contains a recommender"):
        ct.Collection(EXPECTED_ROWS, **OPTIONS["text"]).save(directory, replace=True)
    assert ct.Recommender.open(directory).info()
