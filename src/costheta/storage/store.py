"""A transactional store: a directory of immutable data files, and a manifest that lists them.

A commit syncs its new files, renames a new manifest over the old one, and only then deletes the
files that are no longer listed. So a reader needs no lock, and a writer may crash at any point.

A first save creates the pending manifest before any data file. So in a directory without a
manifest, data files are orphans if the pending manifest exists, and otherwise the user's data.
"""

import contextlib
import functools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from costheta._logging import package_logger
from costheta._typing import PathLike
from costheta.errors import DamagedError, Message
from costheta.storage import filesystem
from costheta.storage.data_files import DATA_FILE_PATTERN, DataFiles
from costheta.storage.filesystem import expand_user

FORMAT_VERSION = 1
MANIFEST_NAME = "costheta.json"
_PENDING_MANIFEST_NAME = "costheta.json.new"
_LOCK_NAME = "costheta.lock"


@dataclass(frozen=True)
class Manifest:
    """One commit: the JSON `contents` that its owner supplied, and the `files` they refer to."""

    contents: dict[str, Any]
    files: DataFiles
    format_version: int = FORMAT_VERSION


def is_saved_directory(path: Path) -> bool:
    """Return whether `path` is the directory of a store, even if its manifest is missing."""
    names = _list_file_names(path) if path.is_dir() else set()
    return MANIFEST_NAME in names or any(map(DATA_FILE_PATTERN.fullmatch, names))


def read_saved_kind(path: Path) -> str | None:
    """Return the manifest's `kind`, such as "collection", or `None` if it cannot be read."""
    try:
        return _read_manifest_json(path)["kind"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


class DirectoryStore:
    """The store at `path`. It neither opens nor replaces a store of another `kind`."""

    def __init__(self, path: PathLike, kind: str) -> None:
        self.path = expand_user(path).absolute()
        self._kind = kind

    def load_latest_commit[Result](self, load: Callable[[Manifest], Result]) -> Result:
        """Return `load(manifest)`, and retry if a concurrent commit deletes one of its files.

        `load` must map every file that it will need, since a later commit may unlink them.
        """
        manifest = self.read_manifest()
        while True:
            try:
                return load(manifest)
            except (DamagedError, PermissionError):  # Windows denies access to a deleted file
                previous_manifest, manifest = manifest, self.read_manifest()
                if previous_manifest.contents == manifest.contents:
                    raise

    def verify_checksums(self) -> None:
        self.load_latest_commit(lambda manifest: manifest.files.verify_checksums())

    def read_manifest(self) -> Manifest:
        """Return the latest manifest, after checking its format version, checksum and kind."""
        try:
            document = _read_manifest_json(self.path)
            version = document["format"]
            is_newer = version > FORMAT_VERSION
        except (FileNotFoundError, NotADirectoryError):
            raise self._build_missing_manifest_error() from None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(self.path, f"{MANIFEST_NAME} cannot be read") from None
        if is_newer:
            raise ValueError(
                f"{self.path} is in format {version}, but this version of costheta reads only up "
                f"to format {FORMAT_VERSION}. Upgrade costheta."
            )
        stored_checksum = document.pop("crc32", None)
        if stored_checksum != _compute_manifest_checksum(document):
            raise DamagedError(self.path, f"{MANIFEST_NAME} does not match its checksum")
        if document["kind"] != self._kind:
            raise ValueError(f"{self.path} contains a {document['kind']}, not a {self._kind}.")
        files = DataFiles(self.path, document["files"], self._get_permissions())
        return Manifest(document["contents"], files, version)

    def _build_missing_manifest_error(self) -> ValueError:
        if not self.path.exists():
            return ValueError(f"{self.path} does not exist.")
        if not is_saved_directory(self.path):
            return ValueError(f"{self.path} is not a saved {self._kind}.")
        if (self.path / _PENDING_MANIFEST_NAME).exists():
            return DamagedError(self.path, f"{MANIFEST_NAME} was never written")
        return DamagedError(self.path, f"{MANIFEST_NAME} is missing")

    def _get_permissions(self) -> os.stat_result | None:
        """Return the manifest's mode, owner and group, which every new file inherits."""
        return filesystem.retry_while_locked(
            lambda: filesystem.get_file_status(self.path / MANIFEST_NAME)
        )

    @contextlib.contextmanager
    def lock_for_update(self) -> Iterator[Manifest]:
        """Acquire the writer lock, and yield the latest manifest.

        New files are deleted on exit, unless `commit_manifest` has listed them.
        """
        self.read_manifest()  # never create a lock file in a directory that is not this store
        with self._acquire_lock():
            yield self.read_manifest()

    @contextlib.contextmanager
    def lock_for_creation(
        self, replace: bool, source_directory: Path | None = None
    ) -> Iterator[DataFiles]:
        """Create the directory, acquire the writer lock, and yield an empty set of files.

        The directory must be absent or empty, or with `replace` a store of the same kind. A copy
        of the store at `source_directory` gets its permissions, unless it replaces a manifest.
        """
        source_permissions, directory_mode = None, 0o777
        if source_directory and (source_status := filesystem.get_file_status(source_directory)):
            source_permissions = filesystem.get_file_status(source_directory / MANIFEST_NAME)
            directory_mode = source_status.st_mode & 0o777 | 0o700
        self._check_can_create(replace)
        new_directories = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(directory_mode, parents=True, exist_ok=True)
        for directory in new_directories:
            filesystem.sync_directory(directory.parent)
        with self._acquire_lock():
            self._check_can_create(replace)  # another writer may have committed in the meantime
            if not is_saved_directory(self.path):
                (self.path / _PENDING_MANIFEST_NAME).touch()
            yield DataFiles(self.path, {}, self._get_permissions() or source_permissions)

    def _check_can_create(self, replace: bool) -> None:
        if not self.path.exists():
            return
        if self.path.is_dir():
            names = _list_file_names(self.path)
            data_names = _filter_data_file_names(names)
            store_names = data_names | (names & {_PENDING_MANIFEST_NAME, _LOCK_NAME})
            has_manifest = MANIFEST_NAME in names and bool(store_names)
            has_committed_data = bool(data_names) and _PENDING_MANIFEST_NAME not in names
            if has_manifest or has_committed_data:
                self._check_can_replace(replace)
                return
            if names == store_names:  # empty, or left by a first save that failed
                return
        raise FileExistsError(
            f"{self.path} exists, and is not a saved {self._kind}. Use a new or empty directory."
        )

    def _check_can_replace(self, replace: bool) -> None:
        saved_kind = read_saved_kind(self.path)
        if saved_kind not in (None, self._kind):
            raise FileExistsError(
                f"{self.path} contains a {saved_kind}, not a {self._kind}. Use another directory."
            )
        if not replace:
            template = "{directory} already contains a {label}. To replace it, pass {replace=True}."
            raise FileExistsError(Message(template, directory=str(self.path), label=self._kind))

    @contextlib.contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        set_permissions = functools.partial(
            filesystem.copy_permissions, permissions=self._get_permissions()
        )
        lock = FileLock(self.path / _LOCK_NAME, on_acquired=set_permissions)
        try:
            lock.acquire(timeout=1, poll_interval=0.005)
        except PermissionError:
            raise PermissionError(
                f"{self.path} is write-protected. Change its permissions, or modify a copy of it."
            ) from None
        except Timeout:
            package_logger.warning("Waiting for another writer of %s.", self.path)
            lock.acquire()
        with contextlib.ExitStack() as stack:
            stack.callback(lock.release)
            initial_names = _list_file_names(self.path)
            self._remove_orphan_files(initial_names)  # a crashed writer may have filled the disk
            stack.callback(self._remove_orphan_files, initial_names)
            yield

    def commit_manifest(self, contents: dict[str, Any], files: DataFiles) -> Manifest:
        """Atomically replace the manifest. It lists the `files` whose names occur in `contents`."""
        referenced_names = set(DATA_FILE_PATTERN.findall(json.dumps(contents)))
        records = {name: entry for name, entry in files.records.items() if name in referenced_names}
        document = {
            "format": FORMAT_VERSION,
            "kind": self._kind,
            "contents": contents,
            "files": records,
        }
        document["crc32"] = _compute_manifest_checksum(document)
        pending_path = self.path / _PENDING_MANIFEST_NAME
        with filesystem.write_durably(pending_path, files.permissions) as file:
            file.write(json.dumps(document, indent=1).encode())
        filesystem.sync_directory(self.path)
        filesystem.replace_durably(pending_path, self.path / MANIFEST_NAME)
        return Manifest(contents, DataFiles(self.path, records, files.permissions))

    def erase_obsolete_files(self, manifest: Manifest) -> None:
        """Delete the data files that the committed `manifest` omits, or raise `OSError`."""
        data_names = _filter_data_file_names(_list_file_names(self.path))
        for name in data_names - set(manifest.files.records):
            path = self.path / name
            try:
                filesystem.retry_while_locked(functools.partial(filesystem.remove_file, path))
            except OSError as error:
                raise OSError(
                    f"The commit succeeded, but {path} may contain deleted rows and could not be "
                    f"erased: {error.strerror}. Close any program that has it open, and compact "
                    "again."
                ) from error

    def _remove_orphan_files(self, initial_names: set[str]) -> None:
        """Delete the unreferenced files. `initial_names` existed when the lock was acquired."""
        with contextlib.suppress(OSError):  # the next writer retries
            try:
                retained_names = set(self.read_manifest().files.records)
            except ValueError:
                is_failed_first_save = (
                    _PENDING_MANIFEST_NAME in initial_names and MANIFEST_NAME not in initial_names
                )
                retained_names = set() if is_failed_first_save else initial_names
            orphan_names = _filter_data_file_names(_list_file_names(self.path)) - retained_names
            self._remove_files(orphan_names - initial_names)
            if obsolete_names := orphan_names & initial_names:
                # A writer may have failed after its rename, before that was on disk.
                filesystem.sync_directory(self.path)
                self._remove_files(obsolete_names)
            self._remove_files({_PENDING_MANIFEST_NAME})

    def _remove_files(self, names: set[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # the next writer retries
                filesystem.remove_file(self.path / name)


def _read_manifest_json(directory: Path) -> Any:
    return json.loads(filesystem.retry_while_locked((directory / MANIFEST_NAME).read_bytes))


def _list_file_names(directory: Path) -> set[str]:
    return {path.name for path in directory.iterdir()}


def _filter_data_file_names(names: Iterable[str]) -> set[str]:
    return set(filter(DATA_FILE_PATTERN.fullmatch, names))


def _compute_manifest_checksum(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, separators=(",", ":")).encode())
