"""The backends that keep a collection's latest snapshot, in memory or in a directory.

docs/reference/storage-format.md specifies the manifest and the data files.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from costheta._logging import package_logger
from costheta._typing import PathLike
from costheta.storage.data_files import DataFiles
from costheta.storage.store import DirectoryStore, Manifest
from costheta.tasks.collection import changes
from costheta.tasks.collection.changes import SegmentMerger, SnapshotChange
from costheta.tasks.collection.file_ids import decode_base_directory, encode_base_directory
from costheta.tasks.collection.segment import Segment
from costheta.tasks.collection.settings import CollectionSettings
from costheta.tasks.collection.snapshot import Snapshot
from costheta.tasks.collection.stored_segment import StoredSegment, write_segments

# Opening verifies the smallest files up to this total, and the others are verified on first use.
MAX_BYTES_VERIFIED_ON_OPEN = 1 << 28

type _SnapshotFactory = Callable[[SegmentMerger], Snapshot]


class MemoryBackend:
    """The backend of an unsaved collection, with the interface of `DirectoryBackend`."""

    path = None

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def apply_change(self, change: SnapshotChange, is_full_compaction: bool) -> Snapshot:
        """Apply `change`, and compact the result."""
        merge = changes.merge_in_memory
        self.snapshot = changes.compact_segments(
            change(self.snapshot, merge),
            merge,
            needs_rewrite=lambda _: False,
            is_full_compaction=is_full_compaction,
        )
        return self.snapshot

    def refresh_snapshot(self) -> Snapshot:
        """Return the current snapshot, since there is no other writer."""
        return self.snapshot

    def verify_checksums(self) -> None:
        """Raise, since there are no files."""
        raise ValueError("This collection is not saved, so it has no files to verify.")

    def get_storage_info(self) -> dict[str, Any]:
        """Return no entries."""
        return {}


class DirectoryBackend:
    """Commits each change to a directory, which other processes may read and write too."""

    def __init__(self, store: DirectoryStore, manifest: Manifest, snapshot: Snapshot) -> None:
        self._store, self._manifest, self.snapshot = store, manifest, snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return DirectoryBackend.open_directory, (self.path,)

    @classmethod
    def open_directory(cls, path: PathLike) -> Self:
        """Open the latest commit in `path`."""
        store = DirectoryStore(path, "collection")
        return store.load_latest_commit(
            lambda manifest: cls(store, manifest, _load_snapshot(manifest))
        )

    @classmethod
    def create_directory(
        cls,
        path: PathLike,
        build_snapshot: _SnapshotFactory,
        replace_existing: bool,
        source_directory: Path | None = None,
    ) -> Self:
        """Commit the result of `build_snapshot` to `path` as a new collection.

        `source_directory` is the saved collection that the rows are copied from, if any.
        """
        store = DirectoryStore(path, "collection")
        with (
            _add_path_to_errors(store.path),
            store.lock_for_creation(replace_existing, source_directory) as files,
        ):
            manifest, snapshot = _build_and_commit(
                build_snapshot, store, files, is_full_compaction=True
            )
            return cls(store, manifest, snapshot)

    @property
    def path(self) -> Path:
        """The collection's directory."""
        return self._store.path

    def apply_change(self, change: SnapshotChange, is_full_compaction: bool) -> Snapshot:
        """Apply `change` to the latest commit, compact the result and commit it, under the lock."""
        with _add_path_to_errors(self.path), self._store.lock_for_update() as manifest:
            latest_snapshot = _load_snapshot(manifest, (self._manifest, self.snapshot))
            build_snapshot = functools.partial(change, latest_snapshot)
            self._manifest, self.snapshot = _build_and_commit(
                build_snapshot, self._store, manifest.files, is_full_compaction
            )
            if is_full_compaction:
                self._store.erase_obsolete_files(self._manifest)
        return self.snapshot

    def refresh_snapshot(self) -> Snapshot:
        """Load the latest commit."""
        previous = self._manifest, self.snapshot
        self._manifest, self.snapshot = self._store.load_latest_commit(
            lambda manifest: (manifest, _load_snapshot(manifest, previous))
        )
        return self.snapshot

    def verify_checksums(self) -> None:
        """Raise `DamagedError` unless every file matches its checksum."""
        self._store.verify_checksums()

    def get_storage_info(self) -> dict[str, Any]:
        """Return the `format` and `bytes` entries of `Collection.info`."""
        file_sizes = (record["bytes"] for record in self._manifest.files.records.values())
        return {"format": self._manifest.format_version, "bytes": sum(file_sizes)}


def _build_and_commit(
    build_snapshot: _SnapshotFactory,
    store: DirectoryStore,
    files: DataFiles,
    is_full_compaction: bool,
) -> tuple[Manifest, Snapshot]:
    def needs_rewrite(segment: Segment) -> bool:
        is_in_store = segment.record is not None and segment.record["table"] in files.records
        is_outdated = segment.is_stale or segment.lacks_block_checksums
        return not is_in_store or (is_full_compaction and is_outdated)

    merge = functools.partial(write_segments, files=files)
    snapshot = changes.compact_segments(
        build_snapshot(merge), merge, needs_rewrite, is_full_compaction
    )
    return _commit_snapshot(snapshot, store, files), snapshot


def _commit_snapshot(snapshot: Snapshot, store: DirectoryStore, files: DataFiles) -> Manifest:
    """Commit the manifest of `snapshot`, all of whose segments are already in `files`."""
    contents: dict[str, Any] = {
        "settings": snapshot.settings.to_json(),
        "schema": files.write_table("schema", pl.DataFrame(schema=snapshot.schema)),
        "segments": [segment.record for segment in snapshot.segments],
        "deleted": None,
    }
    if snapshot.live_mask is not None:
        deleted_bitmap = np.packbits(~snapshot.live_mask, bitorder="little")
        contents["deleted"] = files.write_array("deleted", deleted_bitmap)
    if snapshot.min_next_row:
        contents["next_row"] = snapshot.min_next_row
    if snapshot.base_directory:
        contents["base_directory"] = encode_base_directory(snapshot.base_directory, store.path)
    return store.commit_manifest(contents, files)


def _load_snapshot(
    manifest: Manifest, previous: tuple[Manifest, Snapshot] | None = None
) -> Snapshot:
    """Return the snapshot of `manifest`, reusing the mapped and verified segments of `previous`."""
    contents, files = manifest.contents, manifest.files
    segments: dict[str, Segment] = {}  # by the name of the table file
    if previous is None:
        files.check_sizes()
    else:
        previous_manifest, previous_snapshot = previous
        if previous_manifest.contents == contents:
            return previous_snapshot
        for segment in previous_snapshot.segments:
            if segment.record:
                segments[segment.record["table"]] = segment
    settings = CollectionSettings.from_json(contents["settings"])
    records = {record["table"]: record for record in contents["segments"]}
    new_segments = {
        name: StoredSegment(record, files, settings)
        for name, record in records.items()
        if name not in segments
    }
    _verify_smallest_files(new_segments.values())
    if previous is None and any(segment.is_stale for segment in new_segments.values()):
        package_logger.warning(
            "%s was prepared for another CPU type or by other library versions, so each process "
            "prepares it again. Compact it to store the new indexes.",
            files.directory,
        )
    segments |= new_segments
    snapshot = Snapshot(
        settings,
        files.read_table(contents["schema"]).schema,
        tuple(segments[name] for name in records),
        min_next_row=contents.get("next_row", 0),
        base_directory=decode_base_directory(contents.get("base_directory"), files.directory),
    )
    if contents["deleted"] is None:
        return snapshot
    deleted_bitmap = files.read_array(contents["deleted"])
    deleted_bits = np.unpackbits(deleted_bitmap, count=snapshot.stored_row_count, bitorder="little")
    return replace(snapshot, live_mask=deleted_bits == 0)


def _verify_smallest_files(segments: Iterable[StoredSegment]) -> None:
    remaining_bytes = MAX_BYTES_VERIFIED_ON_OPEN
    files = [file for segment in segments for file in segment.files.values()]
    for file in sorted(files, key=lambda file: file.size):
        remaining_bytes -= file.size
        if remaining_bytes >= 0:
            file.verify_checksum()


@contextlib.contextmanager
def _add_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError` that has none, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
