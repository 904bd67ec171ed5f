"""Recursive directory listing that skips hidden, system and trash entries."""

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from costheta._logging import logger

# Thumbnail caches and metadata of operating systems and network drives.
_SYSTEM_NAMES = frozenset({"thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "__macosx"})

# Their contents are purged automatically, so a file there is never a safe copy.
_TRASH_OR_SNAPSHOT = re.compile(
    r"[#@$](recycle|recycle\.bin|trash|snapshot|recently-snapshot)|~snapshot"
    r"|\.(trash(es|-\d+)?|recycle|snapshots?)|(?-i:RECYCLER)|network trash folder|lost\+found",
    re.IGNORECASE,
)

# An application's database refers to these files, so deleting one corrupts its library.
_APPLICATION_PACKAGE = re.compile(
    r".+\.((\w*photos?|ap|imovie|music|tv)library|lrdata|cocatalog|fcpbundle)|iphoto library",
    re.IGNORECASE,
)

# These may be a user's own directories, so they are read, but a copy elsewhere is safer.
_PROBABLE_TRASH = re.compile(
    r"trash|bin|recycle bin|recently deleted|deleted( items| files)?", re.IGNORECASE
)


class DirectoryListing(NamedTuple):
    files: list[Path]
    skipped_directories: dict[Path, str]  # the reason for each

    def log_skipped_directories(self) -> None:
        for directory, reason in sorted(self.skipped_directories.items()):
            logger.warning("Skipped the directory %s: %s.", directory, reason)


def list_directory(root: Path) -> DirectoryListing:
    """Return the files at any depth under `root`, without hidden and system files.

    No directory is visited twice, so no file is listed under two names by way of a link or a mount.
    """
    listing = DirectoryListing([], {})
    visited: set[tuple[int, int]] = set()
    pending = [root]
    while pending:
        directory = pending.pop()
        try:
            status = directory.stat()
            with os.scandir(directory) as iterator:
                entries = [entry for entry in iterator if not _is_hidden(entry)]
        except OSError as error:
            if directory is root:
                raise
            listing.skipped_directories[directory] = f"it cannot be read ({error.strerror})"
            continue
        identity = status.st_dev, status.st_ino
        if status.st_ino and identity in visited:  # some network drives report inode 0
            listing.skipped_directories[directory] = "it is mounted under another name too"
            continue
        visited.add(identity)
        for entry in sorted(entries, key=lambda entry: entry.name, reverse=True):
            if not _is_directory(entry):
                listing.files.append(directory / entry.name)
            elif reason := _get_skip_reason(entry):
                listing.skipped_directories[directory / entry.name] = reason
            else:
                pending.append(directory / entry.name)
    return listing


def is_in_trash(path: Path) -> bool:
    """Return whether `path`, or the target of that link, is under a trash or snapshot directory."""
    names = {*path.absolute().parent.parts, *Path(os.path.realpath(path)).parent.parts}
    return any(
        _TRASH_OR_SNAPSHOT.fullmatch(name) or _PROBABLE_TRASH.fullmatch(name) for name in names
    )


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
        return True
    if os.name != "nt":
        return False
    attributes = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0)
    return bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link whose target is inaccessible
        return False


def _get_skip_reason(entry: os.DirEntry[str]) -> str | None:
    if entry.is_symlink() or entry.is_junction():
        return "it is a link"
    if _TRASH_OR_SNAPSHOT.fullmatch(entry.name):
        return "it contains deleted files or snapshots"
    if _APPLICATION_PACKAGE.fullmatch(entry.name):
        return "an application manages its files"
    return None
