"""File operations with the same durability and sharing semantics on Linux, macOS and Windows."""

import contextlib
import errno
import mmap
import os
import random
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from costheta import windows

if sys.platform != "win32":
    import fcntl

SHARING_TIMEOUT_SECONDS = 10.0
_MAX_RETRY_DELAY_SECONDS = 0.005

# Windows keeps a deleted file until its last mapping closes, so smaller files are copied instead.
WINDOWS_COPY_LIMIT_BYTES = 1 << 25

# Without this, each mapping retains a file descriptor, and macOS allows a process only 256.
_MMAP_OPTIONS: dict[str, Any] = {"trackfd": False} if sys.platform != "win32" else {}

_OWNER_READ_WRITE = stat.S_IRUSR | stat.S_IWUSR

_jitter = random.Random()  # the global generator's sequence belongs to the caller


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded. Unlike `Path.expanduser`, it accepts an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def retry_while_locked[Result](operation: Callable[[], Result]) -> Result:
    """Return `operation()`. On Windows, retry while another process has its file open."""
    deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
        time.sleep(_jitter.uniform(0, _MAX_RETRY_DELAY_SECONDS))


def get_file_status(path: Path) -> os.stat_result | None:
    """Return `path.stat()`, or `None` if there is no such file."""
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextlib.contextmanager
def write_durably(path: Path, permissions: os.stat_result | None) -> Iterator[IO[bytes]]:
    """Open `path` for writing, and flush it to disk on exit.

    The file gets the mode, owner and group in `permissions`, or the process's defaults if `None`.
    """
    # A descriptor that another user opened before `copy_permissions` would stay readable.
    initial_mode = 0o666 if permissions is None else _OWNER_READ_WRITE
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, initial_mode)) as file:
        copy_permissions(file.fileno(), permissions)
        yield file
        file.flush()
        sync_descriptor(file.fileno())


def copy_permissions(descriptor: int, permissions: os.stat_result | None) -> None:
    """Apply the mode, owner and group in `permissions`, as far as this user and file system can.

    On Windows, a new file inherits the access control list of its directory.
    """
    if permissions is None or sys.platform == "win32":
        return
    for owner, group in ((-1, permissions.st_gid), (permissions.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = permissions.st_mode & 0o777 | _OWNER_READ_WRITE
    if os.fstat(descriptor).st_gid != permissions.st_gid:
        # A different group gets only the access that all other users have.
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode)


def sync_descriptor(descriptor: int) -> None:
    """Flush a file to permanent storage. On macOS, `fsync` leaves it in the drive's cache."""
    if sys.platform != "win32" and (command := getattr(fcntl, "F_FULLFSYNC", None)):
        try:
            fcntl.fcntl(descriptor, command)
            return
        except OSError as error:  # some network file systems support only fsync
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory`. Windows has no such call: see `replace_durably`."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def replace_durably(source: Path, target: Path) -> None:
    """Atomically rename `source` over `target`, and return when the rename is on disk."""
    if sys.platform == "win32":
        retry_while_locked(lambda: windows.move_with_write_through(source, target))
    else:
        source.replace(target)
        with contextlib.suppress(PermissionError):  # a write-only directory cannot be opened
            sync_directory(target.parent)


def check_replaceable(path: Path) -> None:
    """Raise `PermissionError` if `path` is write-protected or, on Windows, open elsewhere."""
    if not all(os.access(entry, os.W_OK) for entry in (path.parent, path) if entry.exists()):
        raise PermissionError(errno.EACCES, "it is write-protected")
    if sys.platform == "win32" and path.exists():
        try:
            windows.check_exclusive_access(path)
        except PermissionError:
            raise PermissionError(errno.EACCES, "another program has it open") from None


def map_file(path: Path, *, writable: bool = False) -> mmap.mmap:
    """Return the contents of a non-empty file, which stay readable after `remove_file`.

    With `writable`, the mapping is copy-on-write: changes never reach the file.
    """
    if sys.platform == "win32":
        descriptor = windows.open_deletable(path)
    else:
        descriptor = os.open(path, os.O_RDONLY)
    with os.fdopen(descriptor, "rb") as file:
        size = os.fstat(descriptor).st_size
        if sys.platform == "win32" and size <= WINDOWS_COPY_LIMIT_BYTES:
            contents = mmap.mmap(-1, size)  # page-aligned, as the SIMD kernels expect
            file.readinto(contents)
            return contents
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        return mmap.mmap(descriptor, 0, access=access, **_MMAP_OPTIONS)


def remove_file(path: Path) -> None:
    """Delete `path`. Its data is released when the last mapping from `map_file` closes."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if sys.platform != "win32":
            raise
        with contextlib.suppress(OSError):
            path.chmod(stat.S_IWRITE)  # the read-only attribute prevents deletion
        try:
            windows.delete_on_last_close(path)
        except FileNotFoundError:
            pass
        except PermissionError as error:  # access is denied if deletion is already pending
            if error.winerror != windows.ERROR_ACCESS_DENIED:
                raise
