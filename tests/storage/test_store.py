"""Validation of a saved directory, protection of unrelated files, and erasure of deleted rows."""

import errno
import gc
import json
import re
import shutil

import numpy as np
import polars as pl
import pytest

import costheta as ct
from costheta.errors import DamagedError
from costheta.storage import filesystem
from costheta.tables import frames
from costheta.tasks.collection import changes, storage_backends, stored_segment
from costheta.tasks.collection import segment as segments
from tests.support import saved_samples
from tests.support.saved_samples import (
    INITIAL_IDS,
    create_collection,
    find_orphan_files,
    make_rows,
    read_directory_contents,
    read_verified_ids,
)

for_text_and_vector = pytest.mark.parametrize("on", ["text", "vector"])


@pytest.fixture(autouse=True)
def use_stored_screens(monkeypatch):
    saved_samples.force_stored_screens(monkeypatch.setattr)


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset:][1:]


@for_text_and_vector
def test_open_names_truncated_missing_or_modified_file(tmp_path, on):
    create_collection(tmp_path, on)
    files = read_directory_contents(tmp_path)
    files.pop("costheta.lock", None)
    assert len(files) > 12
    for name, data in files.items():
        for damaged in (None, b"", data[:-1], data + b"\0", flip_bit(data, len(data) - 5)):
            if damaged is None:
                (tmp_path / name).unlink()
            else:
                (tmp_path / name).write_bytes(damaged)
            with pytest.raises(DamagedError, match=re.escape(f"{tmp_path} is damaged: {name} ")):
                ct.Collection.open(tmp_path)
        (tmp_path / name).write_bytes(data)
    assert read_verified_ids(ct.Collection.open(tmp_path)) == INITIAL_IDS


def test_open_rejects_bit_flip_in_manifest(tmp_path):
    ct.Collection.create(tmp_path, make_rows([1]), on="vector")
    manifest = tmp_path / "costheta.json"
    data = manifest.read_bytes()
    for offset in range(0, len(data), 7):
        manifest.write_bytes(flip_bit(data, offset))
        with pytest.raises(DamagedError, match=r"costheta\.json"):
            ct.Collection.open(tmp_path)


def test_to_frame_names_file_with_corrupt_header_when_verification_is_deferred(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(storage_backends, "MAX_BYTES_VERIFIED_ON_OPEN", 0)
    ct.Collection.create(tmp_path, make_rows([1]), on="vector")
    for label, offsets in [("vectors.npy", [0, 10, 11, 19]), ("table.arrow", [-1, -7, -8])]:
        (file,) = tmp_path.glob(f"*.{label}")
        data = file.read_bytes()
        for offset in offsets:
            file.write_bytes(flip_bit(data, offset))
            with pytest.raises(DamagedError, match=file.name):
                ct.Collection.open(tmp_path).to_frame()
        file.write_bytes(data)


def test_verify_and_segment_rewrite_detect_deferred_corruption(tmp_path, monkeypatch):
    monkeypatch.setattr(storage_backends, "MAX_BYTES_VERIFIED_ON_OPEN", 0)
    create_collection(tmp_path, "vector")
    file = max(tmp_path.glob("*.vectors.npy"), key=lambda file: file.stat().st_size)
    file.write_bytes(flip_bit(file.read_bytes(), -4))
    collection, initial_state = ct.Collection.open(tmp_path), read_directory_contents(tmp_path)
    for operation in (
        collection.verify,
        collection.compact,
        lambda: collection.delete(INITIAL_IDS[:20]),
    ):
        with pytest.raises(DamagedError, match=f"{file.name} does not match"):
            operation()
    assert read_directory_contents(tmp_path) == initial_state


def test_collection_rejects_newer_format_without_modifying_it(tmp_path):
    collection, manifest = create_collection(tmp_path, "text"), tmp_path / "costheta.json"
    manifest.write_text(json.dumps({"format": 2}))
    initial_state = read_directory_contents(tmp_path)
    for operation in (lambda: ct.Collection.open(tmp_path), collection.compact, collection.refresh):
        with pytest.raises(ValueError, match=re.escape(f"{tmp_path} is in format 2")):
            operation()
    assert read_directory_contents(tmp_path) == initial_state


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "costheta.json"])
@pytest.mark.parametrize("replace", [False, True])
def test_save_never_modifies_unrelated_path(tmp_path, name, replace):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match="is not a saved collection"):
            ct.Collection(make_rows([1]), on="text").save(path, replace=replace)
        with pytest.raises(ValueError, match=re.escape(str(path))):
            ct.Collection.open(path)
    assert read_directory_contents(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize("manifest", ["intact", "truncated", "missing"])
def test_create_replaces_collection_only_with_replace_and_on_success(tmp_path, manifest):
    create_collection(tmp_path, "text")
    (tmp_path / "README").write_text("user file")
    if manifest != "intact":
        (tmp_path / "costheta.json").write_text("{")
    if manifest == "missing":
        (tmp_path / "costheta.json").unlink()
    initial_state = read_directory_contents(tmp_path)
    with pytest.raises(FileExistsError, match="replace=True"):
        ct.Collection.create(tmp_path, make_rows([1]), on="vector")
    with pytest.raises(ValueError, match="has the id 1 in rows"):
        ct.Collection.create(
            tmp_path, [make_rows([1]), make_rows([1])], on="vector", id="id", replace=True
        )
    assert read_directory_contents(tmp_path) == initial_state
    ct.Collection.create(tmp_path, make_rows([1]), on="vector", replace=True)
    assert read_verified_ids(ct.Collection.open(tmp_path)) == [1]
    assert find_orphan_files(tmp_path) == {"README"}


def test_create_leaves_no_collection_after_invalid_input(tmp_path):
    with pytest.raises(ValueError, match="no column 'sku'"):
        ct.Collection.create(tmp_path, make_rows([1]), id="sku")
    assert not find_orphan_files(tmp_path)
    with pytest.raises(ValueError, match="is not a saved collection"):
        ct.Collection.open(tmp_path)
    assert read_verified_ids(create_collection(tmp_path, "text")) == INITIAL_IDS


def test_save_recovers_collection_after_directory_is_deleted(tmp_path):
    path = tmp_path / "saved"
    collection = create_collection(path, "text")
    shutil.rmtree(path)
    with pytest.raises(ValueError, match="does not exist"):
        collection.delete(2)
    path.mkdir()
    collection.save(path)
    assert read_verified_ids(ct.Collection.open(path)) == INITIAL_IDS


@for_text_and_vector
def test_search_writes_nothing_to_read_only_directory(tmp_path, on):
    create_collection(tmp_path, on)
    (tmp_path / "costheta.lock").unlink(missing_ok=True)
    paths = [tmp_path, *tmp_path.iterdir()]
    for path in paths:
        path.chmod(0o555)
    initial_state = [path.stat().st_mtime_ns for path in paths]  # the superuser ignores modes
    collection = ct.Collection.open(tmp_path)
    collection.verify()
    collection.refresh()
    assert read_verified_ids(collection) == INITIAL_IDS
    assert [path.stat().st_mtime_ns for path in paths] == initial_state
    tmp_path.chmod(0o755)


@for_text_and_vector
def test_open_rebuilds_prepared_data_of_other_layout_until_compaction(
    tmp_path, monkeypatch, caplog, on
):
    create_collection(tmp_path, on).compact()
    validation_calls = []

    def record_validation(*arguments, original_validate_rows=segments.validate_rows):
        validation_calls.append(arguments)
        return original_validate_rows(*arguments)

    def is_prepared_on_open():
        validation_calls.clear()
        caplog.clear()
        assert read_verified_ids(ct.Collection.open(tmp_path)) == INITIAL_IDS
        assert ("prepares it again" in caplog.text) == bool(validation_calls)
        return bool(validation_calls)

    monkeypatch.setattr(segments, "validate_rows", record_validation)
    assert not is_prepared_on_open()
    monkeypatch.setattr(stored_segment, "get_layout", lambda is_text: "another")
    assert is_prepared_on_open()
    ct.Collection.open(tmp_path).compact()
    assert not is_prepared_on_open()
    assert not find_orphan_files(tmp_path)


@pytest.mark.parametrize("removal_method", ["delete", "replace", "slice", "save"])
def test_removed_text_is_in_no_file_after_compact_or_save(tmp_path, monkeypatch, removal_method):
    # With the default ratio, the upsert would merge the segments and erase the text itself.
    monkeypatch.setattr(changes, "MERGE_SIZE_RATIO", 1)
    text = pl.Series(["confidential zebra crossing", *["an ordinary kettle of steel"] * 9])
    table = pl.DataFrame({"id": range(10), "text": text}).with_columns(
        category=text.cast(pl.Categorical),
        binary=text.cast(pl.Binary),
        list=pl.concat_list("text"),
        struct=pl.struct("text"),
    )
    initial_rows = table[1:] if removal_method == "slice" else table
    collection = ct.Collection(initial_rows, on="text", id="id")
    if removal_method == "save":
        collection.delete(0)
    collection.save(tmp_path)
    if removal_method in ("delete", "replace"):
        if removal_method == "delete":
            collection.delete(0)
        else:
            collection.upsert(table[1].with_columns(id=0))
        assert b"zebra" in read_all_bytes(tmp_path)
        collection.compact()
    assert b"zebra" not in read_all_bytes(tmp_path)
    assert ct.Collection.open(tmp_path).to_frame()[:9].equals(table[1:])


def read_all_bytes(directory):
    return b"".join(read_directory_contents(directory).values())


@pytest.fixture
def secret_collection(tmp_path):
    table = pl.DataFrame({"id": range(10), "text": ["confidential zebra", *["steel kettle"] * 9]})
    return ct.Collection.create(tmp_path, table, on="text", id="id")


def test_compact_erases_row_while_reader_and_result_exist(tmp_path, secret_collection):
    reader, earlier_rows = ct.Collection.open(tmp_path), secret_collection.to_frame()
    secret_collection.delete(0)
    secret_collection.compact()
    assert b"zebra" not in read_all_bytes(tmp_path)
    assert reader.to_frame().equals(earlier_rows)


def test_compact_erases_mapped_file_when_last_reader_refreshes(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "WINDOWS_COPY_LIMIT_BYTES", 0)
    writer, reader = create_collection(tmp_path, "text"), ct.Collection.open(tmp_path)
    gc.disable()  # reference counting alone must release the mappings
    try:
        assert read_verified_ids(writer) == INITIAL_IDS
        writer.delete(50)
        writer.compact()
        assert read_verified_ids(reader) == INITIAL_IDS
        reader.refresh()
        assert not find_orphan_files(tmp_path)
    finally:
        gc.enable()
    assert b"number 50" not in read_all_bytes(tmp_path)


def test_compact_raises_when_old_file_cannot_be_erased(tmp_path, monkeypatch, secret_collection):
    def fail_to_remove(path):
        raise OSError(errno.EBUSY, "busy")

    secret_collection.delete(0)
    with monkeypatch.context() as patch:
        patch.setattr(filesystem, "remove_file", fail_to_remove)
        with pytest.raises(OSError, match="may contain deleted rows"):
            secret_collection.compact()
    assert secret_collection.info()["deleted_rows"] == 0
    secret_collection.compact()
    assert b"zebra" not in read_all_bytes(tmp_path)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("id", 103, "the id 103 in rows 3 and 57"),
        ("id", None, "no id in row 57"),
        ("vector", [0.0] * 8, "row 57 is all zeros"),
        ("vector", [np.nan] * 8, "row 57 has a NaN"),
    ],
)
@pytest.mark.parametrize("source_type", ["tables", "parquet", "lazy"])
def test_upsert_rolls_back_on_invalid_row_in_late_batch(
    tmp_path, monkeypatch, column, value, message, source_type
):
    path = tmp_path / "saved"
    collection = create_collection(path, "vector")
    initial_state, table = read_directory_contents(path), make_rows(range(100, 160))
    table = pl.DataFrame([*table[:57].to_dicts(), table.row(57, named=True) | {column: value}])
    table.write_parquet(tmp_path / "new.parquet")
    sources = {"tables": table.iter_slices(20), "parquet": tmp_path / "new.parquet"}
    monkeypatch.setattr(frames, "BATCH_BYTES", 2000)
    monkeypatch.setattr(changes, "MAX_SEGMENT_BYTES", 1)
    with pytest.raises(ValueError, match=message):
        collection.upsert(sources.get(source_type, table.lazy()))
    assert read_directory_contents(path) == initial_state
    assert read_verified_ids(collection) == INITIAL_IDS


def test_upsert_numbers_rows_consecutively_across_npy_files(tmp_path):
    file = tmp_path / "vectors.npy"
    np.save(file, np.eye(2))
    collection = ct.Collection.create(tmp_path / "saved", [file, file], id="row")
    assert collection.upsert([file, file]) == (4, 0)
    assert collection.to_frame()["row"].to_list() == list(range(8))


def test_save_does_not_copy_corrupt_file(tmp_path, monkeypatch):
    create_collection(tmp_path / "old", "vector")
    file = max((tmp_path / "old").glob("*.vectors.npy"), key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)
    monkeypatch.setattr(storage_backends, "MAX_BYTES_VERIFIED_ON_OPEN", 0)
    collection = ct.Collection.open(tmp_path / "old")
    with pytest.raises(ct.DamagedError, match=file.name):
        collection.save(tmp_path / "new")
