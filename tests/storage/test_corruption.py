"""With no file verified on open, a call returns the undamaged result or raises `DamagedError`."""

import shutil
import zlib
from collections import Counter

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.storage import data_files
from costheta.tasks.collection import storage_backends, stored_segment
from tests.support.command_runner import create_command_runner

ROW_COUNT, DIMENSION_COUNT = 2000, 16
VECTORS = np.random.default_rng(0).standard_normal((ROW_COUNT, DIMENSION_COUNT), np.float32)
TABLE = pl.DataFrame(
    {"id": range(ROW_COUNT), "text": [f"item {i}" for i in range(ROW_COUNT)], "vector": VECTORS}
)
TARGET_ROW = 1234
TARGET_VECTOR = VECTORS[TARGET_ROW]


def embed_texts(texts):
    """Return the vector of the row whose index ends each text."""
    return VECTORS[[int(text.split()[-1]) for text in texts]]


@pytest.fixture(autouse=True)
def defer_verification(monkeypatch):
    monkeypatch.setattr(storage_backends, "MAX_BYTES_VERIFIED_ON_OPEN", 0)
    monkeypatch.setattr(stored_segment, "MIN_BYTES_TO_STORE_PREPARED", 0)
    monkeypatch.setattr(data_files, "CHECKSUM_BLOCK_BYTES", 3 * TARGET_VECTOR.nbytes)


def negate_stored_vector(directory, row_index):
    """Damage a row so that it scores lowest: verifying only the returned rows would miss it."""
    (path,) = directory.glob("*.vectors.npy")
    vectors = np.load(path)
    vectors[row_index] *= -1
    contents = path.read_bytes()
    path.write_bytes(contents[: -vectors.nbytes] + vectors.tobytes())


VECTOR_OPERATIONS = {
    "search": lambda collection, _: collection.search(TARGET_VECTOR, k=1),
    "search_batch": lambda collection, _: collection.search(VECTORS[1200:1300], k=1),
    "search_filtered": lambda collection, _: collection.search(
        TARGET_VECTOR, k=1, where={"id": [5, TARGET_ROW]}
    ),
    "similar": lambda collection, _: collection.similar(TARGET_ROW),
    "to_frame": lambda collection, _: collection.to_frame(),
    "dedupe": lambda collection, _: ct.dedupe(collection),
    "save": lambda collection, output_directory: collection.save(output_directory),
    "partial_upsert": lambda collection, _: collection.upsert(TABLE[TARGET_ROW, ["id", "text"]]),
    "rewrite": lambda collection, _: collection.delete(range(1000)),
}


@pytest.mark.parametrize("operation", VECTOR_OPERATIONS)
@pytest.mark.parametrize("screen_type", ["int8", "blas", "none", "direct"])
def test_collection_raises_when_it_reads_damaged_vector(
    tmp_path, force_screen, screen_type, operation
):
    force_screen(screen_type)
    ct.Collection.create(tmp_path / "saved", TABLE, on="vector", id="id")
    negate_stored_vector(tmp_path / "saved", TARGET_ROW)
    collection = ct.Collection.open(tmp_path / "saved")
    with pytest.raises(ct.DamagedError, match=r"vectors\.npy does not match"):
        VECTOR_OPERATIONS[operation](collection, tmp_path / "copy")


def test_hybrid_search_raises_when_word_match_has_damaged_vector(tmp_path, force_screen):
    force_screen("int8")
    ct.Collection.create(tmp_path, TABLE.drop("vector"), id="id", model=embed_texts)
    negate_stored_vector(tmp_path, TARGET_ROW)
    with pytest.raises(ct.DamagedError, match=r"vectors\.npy does not match"):
        ct.Collection.open(tmp_path, model=embed_texts).search(f"{TARGET_ROW} 7", k=1, meaning=0.1)


def test_search_reads_only_blocks_of_candidate_rows(tmp_path, force_screen):
    force_screen("int8")
    ct.Collection.create(tmp_path, TABLE, on="vector", id="id")
    negate_stored_vector(tmp_path, np.argmin(VECTORS @ TARGET_VECTOR))
    collection = ct.Collection.open(tmp_path)
    assert collection.search(TARGET_VECTOR, k=1)["id"].to_list() == [TARGET_ROW]
    with pytest.raises(ct.DamagedError):
        collection.verify()


@pytest.mark.parametrize("on", ["vector", "text", "hybrid"])
def test_search_never_returns_wrong_result_after_random_bit_flip(tmp_path, force_screen, on):
    force_screen("int8")
    model = embed_texts if on == "hybrid" else None
    queries = VECTORS[:3] if on == "vector" else ["item 7", "1234"]
    original = tmp_path / "original"
    ct.Collection.create(original, TABLE, on="text" if model else on, id="id", model=model)
    ct.Collection.open(original, model=model).delete(1)
    expected = ct.Collection.open(original, model=model).search(queries)
    generator, outcomes = np.random.default_rng(1), Counter()
    file_names = sorted(path.name for path in original.glob("*.*.*"))
    for trial, file_name in enumerate(file_names * 3):
        directory = shutil.copytree(original, tmp_path / str(trial))
        contents = bytearray((directory / file_name).read_bytes())
        contents[generator.integers(len(contents))] ^= 1 << generator.integers(8)
        (directory / file_name).write_bytes(contents)
        try:
            result = ct.Collection.open(directory, model=model).search(queries)
        except ct.DamagedError as error:
            assert file_name in str(error)
            outcomes["raised"] += 1
        else:
            assert file_name.endswith(".vectors.npy")  # the only file that is read in part
            assert_frame_equal(result, expected, check_exact=True)
    assert outcomes["raised"] >= 3 * (len(file_names) - 1) > 15


@pytest.mark.parametrize("command", ["index saved -o copy", "add other saved"])
def test_command_does_not_copy_damaged_vector(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    ct.Collection.create("saved", TABLE, on="vector", id="id")
    ct.Collection.create("other", TABLE[:1], on="vector", id="id")
    negate_stored_vector(tmp_path / "saved", TARGET_ROW)
    status, _, message = create_command_runner(monkeypatch, capsys)(*command.split())
    assert (status, "saved is damaged" in message) == (2, True)
    assert not (tmp_path / "copy/costheta.json").exists()
    assert len(ct.Collection.open("other")) == 1


@pytest.mark.parametrize("size", [1, 99, 100, 101, 1234])
def test_compute_checksum_equals_zlib_across_chunks(monkeypatch, size):
    monkeypatch.setattr(data_files, "_PARALLEL_CHUNK_BYTES", 100)
    contents = np.random.default_rng(size).bytes(size)
    assert data_files.compute_checksum(memoryview(contents)) == zlib.crc32(contents)
