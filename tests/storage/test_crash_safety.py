"""Commits are atomic under crashes and I/O errors, and isolated between concurrent writers."""

import collections
import concurrent.futures
import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

import costheta as ct
from costheta.storage import filesystem
from costheta.storage.data_files import DataFiles
from tests.support import crash_injection, saved_samples
from tests.support.paths import REPOSITORY_ROOT
from tests.support.saved_samples import (
    EXPECTED_IDS,
    INITIAL_IDS,
    apply_change,
    create_collection,
    find_orphan_files,
    make_rows,
    open_collection_for_change,
    read_verified_ids,
)

IS_WINDOWS = sys.platform == "win32"

CASES = list(itertools.product(EXPECTED_IDS, ["text", "vector"]))


@pytest.fixture(autouse=True)
def use_stored_screens(monkeypatch):
    saved_samples.force_stored_screens(monkeypatch.setattr)


@pytest.fixture
def reset_store(tmp_path, use_stored_screens):
    """Return a function that restores the saved directory to its state before a change."""

    def copy_initial_store(change, on):
        if not (tmp_path / on).exists():
            create_collection(tmp_path / on, on)
        path = tmp_path / "saved"
        shutil.rmtree(path, ignore_errors=True)
        return path if change == "first save" else shutil.copytree(tmp_path / on, path)

    return copy_initial_store


def verify_commit_state(change, path):
    """Return whether `change` is committed, after checking that it is complete or absent."""
    if change == "first save" and not (path / "costheta.json").exists():
        with pytest.raises(ValueError, match=r"does not exist|not a saved|never written"):
            ct.Collection.open(path)
        return False
    collection = ct.Collection.open(path)
    collection.verify()
    ids = read_verified_ids(collection)
    assert ids in (INITIAL_IDS, EXPECTED_IDS[change])
    if change == "compact":
        return not collection.info()["deleted_rows"]
    return ids == EXPECTED_IDS[change]


def test_commit_is_atomic_when_writer_is_killed(reset_store):
    rng, outcome_counts = np.random.default_rng(0), collections.Counter()
    command = [sys.executable, "-m", crash_injection.__name__]
    kills_per_phase = 10 if crash_injection.CAN_FORK else 3  # a new process takes seconds
    with subprocess.Popen(
        command, stdin=PIPE, stdout=PIPE, text=True, cwd=REPOSITORY_ROOT
    ) as writers:

        def run_writer(change, on, fatal_step):
            path = reset_store(change, on)
            print(json.dumps([change, str(path), on, fatal_step]), file=writers.stdin, flush=True)
            return path, *json.loads(writers.stdout.readline())

        for change, on in CASES:
            path, _, step_count, rename_step = run_writer(change, on, None)
            assert verify_commit_state(change, path)
            # Most steps write data files, so half of the kills are from the rename on.
            early_steps = rng.integers(1, rename_step, kills_per_phase).tolist()
            late_steps = rng.integers(rename_step, step_count, kills_per_phase - 1).tolist()
            for step in [*early_steps, rename_step, *late_steps]:
                path, was_killed, *_ = run_writer(change, on, step)
                assert was_killed
                is_committed = verify_commit_state(change, path)
                outcome_counts[change, is_committed] += 1
                outcome_counts["orphans"] += bool(find_orphan_files(path))
                if change == "first save" and not is_committed:
                    ct.Collection.create(path, make_rows([]), on=on)
                else:
                    ct.Collection.open(path).delete([])
                assert not find_orphan_files(path)
    assert outcome_counts.pop("orphans") > 5 * kills_per_phase
    assert outcome_counts.total() == 20 * kills_per_phase
    assert len(outcome_counts) == 2 * len(EXPECTED_IDS)


def check_failure(change, path, collection, error, expected_errno):
    assert error.errno == expected_errno
    assert error.filename.startswith(str(path))
    is_committed = verify_commit_state(change, path)
    assert is_committed or not find_orphan_files(path)
    is_save = change in ("first save", "replace")
    assert read_verified_ids(collection) == (EXPECTED_IDS[change] if is_save else INITIAL_IDS)
    return is_committed


@pytest.mark.parametrize(("change", "on"), CASES[::3] + CASES[1:2] + CASES[4:5])
def test_commit_is_atomic_when_disk_fills_at_any_write_or_sync(
    reset_store, monkeypatch, change, on
):
    remaining_call_count = np.inf

    def inject_disk_full(function):
        def fail_when_full(*arguments):
            nonlocal remaining_call_count
            remaining_call_count -= 1
            if remaining_call_count < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments)

        return fail_when_full

    def open_file(*arguments, **options):
        file = open(*arguments, **options)  # noqa: PTH123, SIM115
        file.write = inject_disk_full(file.write)
        return file

    monkeypatch.setattr(filesystem, "open", open_file, raising=False)
    monkeypatch.setattr(filesystem, "sync_descriptor", inject_disk_full(lambda _: None))
    outcomes = []
    path = reset_store(change, on)
    collection = open_collection_for_change(change, path, on)
    while True:  # the same collection object retries each time
        remaining_call_count = len(outcomes)
        try:
            apply_change(change, collection, path)
            break
        except OSError as error:
            remaining_call_count = np.inf
            outcomes.append(check_failure(change, path, collection, error, errno.ENOSPC))
        if outcomes[-1]:
            path = reset_store(change, on)
    remaining_call_count = np.inf
    assert len(outcomes) > 10
    assert outcomes[-1] != IS_WINDOWS  # the directory sync after the rename, which Windows lacks
    assert not any(outcomes[:-2])
    assert verify_commit_state(change, path)
    assert read_verified_ids(collection) == EXPECTED_IDS[change]
    collection.delete([])
    assert not find_orphan_files(path)


@pytest.mark.parametrize(("change", "on"), CASES)
def test_commit_rolls_back_at_file_size_limit(reset_store, change, on):
    resource = pytest.importorskip("resource", reason="Windows has no file size limit")
    path = reset_store(change, on)
    collection = open_collection_for_change(change, path, on)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (0, 200, 1500):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match="too large") as error_info:
                apply_change(change, collection, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not check_failure(change, path, collection, error_info.value, errno.EFBIG)
    apply_change(change, collection, path)
    assert verify_commit_state(change, path)


@pytest.mark.parametrize("change", EXPECTED_IDS)
def test_commit_orders_sync_then_rename_then_removal(reset_store, monkeypatch, change):
    path, events = reset_store(change, "vector"), []
    initial_inodes = {file.stat().st_ino for file in path.glob("*")}

    def record_calls(function_name, describe_call):
        original_function = getattr(filesystem, function_name)

        def record_call(*arguments):
            events.append(describe_call(*arguments))
            return original_function(*arguments)

        monkeypatch.setattr(filesystem, function_name, record_call)

    def get_inode_and_size(descriptor):
        status = os.fstat(descriptor)
        return status.st_ino, status.st_size

    record_calls("sync_descriptor", get_inode_and_size)
    record_calls("replace_durably", lambda *_: "rename")
    record_calls("remove_file", lambda file: None if file.suffix == ".new" else "remove")
    apply_change(change, open_collection_for_change(change, path, "vector"), path)
    monkeypatch.undo()

    rename_index = events.index("rename")
    statuses = [file.stat() for file in path.iterdir() if file.suffix != ".lock"]
    new_file_statuses = [status for status in statuses if status.st_ino not in initial_inodes]
    assert len(new_file_statuses) > 3
    assert {(status.st_ino, status.st_size) for status in new_file_statuses} <= set(
        events[:rename_index]
    )
    assert "remove" not in events[:rename_index]
    assert ("remove" in events) == (change != "first save")
    if not IS_WINDOWS:  # which writes the rename through, and cannot sync a directory
        assert events[rename_index - 1][0] == events[rename_index + 1][0] == path.stat().st_ino
        assert change != "first save" or events[0][0] == path.parent.stat().st_ino


def test_commit_deletes_no_file_when_new_manifest_is_unreadable(tmp_path, monkeypatch):
    collection = create_collection(tmp_path, "vector")

    def raise_too_many_open_files(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def replace_then_fail_reads(*paths, original_replace=filesystem.replace_durably):
        original_replace(*paths)
        monkeypatch.setattr(Path, "read_bytes", raise_too_many_open_files)

    monkeypatch.setattr(filesystem, "replace_durably", replace_then_fail_reads)
    apply_change("upsert", collection, tmp_path)
    monkeypatch.undo()
    assert verify_commit_state("upsert", tmp_path)


def commit_id_pairs(path, first_id):
    """Add and delete ids only in pairs, so that a reader can detect a partial commit."""
    collection = ct.Collection.open(path)
    for row_id in range(first_id, first_id + 40, 4):
        assert collection.upsert(make_rows(range(row_id, row_id + 4))) == (4, 0)
        assert collection.delete([row_id, row_id + 1]) == 2
        if row_id % 3 == 0:
            collection.compact()


def read_until_done(path):
    snapshot_reader = ct.Collection.open(path)
    refreshing_reader, initial_ids = ct.Collection.open(path), read_verified_ids(snapshot_reader)
    while not (path.parent / "done").exists():
        refreshing_reader.refresh()
        for ids in (
            read_verified_ids(refreshing_reader),
            read_verified_ids(ct.Collection.open(path)),
        ):
            assert {row_id ^ 1 for row_id in ids} == set(ids) >= set(range(40))
        snapshot_reader.verify()
    assert read_verified_ids(snapshot_reader) == initial_ids


def start_process(function, path, *arguments):
    """Start a process that warms up, prints a line, awaits a line, and then calls `function`."""
    code = (
        f"import pathlib, sys, {__name__} as tests; from tests.support import saved_samples;"
        "saved_samples.force_stored_screens(setattr); path = pathlib.Path(sys.argv[1]);"
        "saved_samples.read_verified_ids(tests.ct.Collection.open(path));"
        "print(flush=True); input();"
        f"tests.{function.__name__}(path, *{arguments})"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, path], stdin=PIPE, stdout=PIPE, cwd=REPOSITORY_ROOT
    )


def check_all_commits_applied(path):
    added_ids = [row_id for row_id in (*range(100, 140), *range(200, 240)) if row_id % 4 > 1]
    assert sorted(read_verified_ids(ct.Collection.open(path))) == [*range(40), *added_ids]
    assert not find_orphan_files(path)


def test_commits_are_isolated_between_processes(tmp_path):
    path = tmp_path / "saved"
    ct.Collection.create(path, make_rows(range(40)), on="vector", id="id")
    with (
        start_process(commit_id_pairs, path, 100) as first_writer,
        start_process(commit_id_pairs, path, 200) as second_writer,
        start_process(read_until_done, path) as first_reader,
        start_process(read_until_done, path) as second_reader,
    ):
        try:
            for process in (first_writer, second_writer, first_reader, second_reader):
                process.stdout.readline()
            for process in (first_reader, second_reader, first_writer, second_writer):
                os.write(process.stdin.fileno(), b"\n")
            assert first_writer.wait() == second_writer.wait() == 0
        finally:
            (tmp_path / "done").touch()
        assert first_reader.wait() == second_reader.wait() == 0
    check_all_commits_applied(path)


def test_commits_are_isolated_between_threads(tmp_path):
    path = tmp_path / "saved"
    ct.Collection.create(path, make_rows(range(40)), on="text", id="id")
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        readers = [executor.submit(read_until_done, path) for _ in range(2)]
        writers = [executor.submit(commit_id_pairs, path, first_id) for first_id in (100, 200)]
        concurrent.futures.wait(writers)
        (tmp_path / "done").touch()
    for future in readers + writers:
        future.result()
    check_all_commits_applied(path)


def test_collection_supports_concurrent_calls_from_threads(tmp_path):
    collection = ct.Collection.create(tmp_path, make_rows(range(40)), on="vector", id="id")

    def upsert_and_search(row_id):
        row = make_rows([row_id])
        collection.upsert(row)
        assert collection.search(row["vector"].to_numpy(), k=1)["id"].to_list() == [row_id]

    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        list(executor.map(upsert_and_search, range(40, 60)))
    assert sorted(read_verified_ids(ct.Collection.open(tmp_path))) == list(range(60))


@pytest.mark.parametrize("on", ["text", "vector"])
def test_reader_keeps_snapshot_after_files_are_deleted(tmp_path, on):
    writer, reader = create_collection(tmp_path, on), ct.Collection.open(tmp_path)
    writer.delete(INITIAL_IDS[:5])
    writer.compact()
    assert read_verified_ids(reader) == INITIAL_IDS
    reader.refresh()
    assert read_verified_ids(reader) == INITIAL_IDS[5:]


def test_open_retries_when_commit_deletes_its_files(tmp_path, monkeypatch):
    writer = create_collection(tmp_path, "vector")

    def open_file_after_commit(files, name):
        monkeypatch.undo()
        writer.delete(INITIAL_IDS[:15])
        return files.open_file(name)

    monkeypatch.setattr(DataFiles, "open_file", open_file_after_commit)
    assert read_verified_ids(ct.Collection.open(tmp_path)) == INITIAL_IDS[15:]


def refresh_until_done(path):
    collection, row_count = ct.Collection.open(path), 0
    while not (path.parent / "done").exists():
        collection.refresh()
        assert len(collection) >= row_count
        row_count = len(collection)


def test_upsert_always_commits_while_reader_refreshes(tmp_path):
    path = tmp_path / "saved"
    writer = ct.Collection.create(path, make_rows(range(2)), on="text", id="id")
    with start_process(refresh_until_done, path) as reader:
        try:
            reader.stdout.readline()
            os.write(reader.stdin.fileno(), b"\n")
            for row_id in range(2, 202):
                assert writer.upsert(make_rows([row_id])) == (1, 0)
        finally:
            (tmp_path / "done").touch()
        assert reader.wait() == 0
    assert read_verified_ids(ct.Collection.open(path)) == list(range(202))
