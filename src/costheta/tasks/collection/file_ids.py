"""The `path` ids of a collection of files: one id for each file, and one file for each id.

A relative id is relative to the collection's base directory, which the manifest records.
"""

import functools
import math
import os
from pathlib import Path

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.storage.store import is_saved_directory

# The minimum cosine at which a file is a revision of a stored one, and not a different file.
MIN_TEXT_REVISION_SCORE = 0.5
MIN_IMAGE_REVISION_SCORE = 0.9

# Unrelated directories share a few files, such as a licence, but not this many.
_MIN_MATCHING_FILE_COUNT = 10


def encode_base_directory(base_directory: Path, store_directory: Path) -> dict[str, str]:
    """Return the manifest's `base_directory` entry."""
    return {"path": base_directory.as_posix(), "saved_at": store_directory.resolve().as_posix()}


def decode_base_directory(entry: dict[str, str] | None, store_directory: Path) -> Path | None:
    """Return the current location of the base directory, or `None` if it was not recorded.

    It has moved with the collection if a directory exists at the same relative path, and either
    the recorded path no longer exists or the collection is a copy.
    """
    if entry is None:
        return None
    recorded_base, recorded_store = Path(entry["path"]), Path(entry["saved_at"])
    relative_base = _get_relative_path(recorded_base, recorded_store)
    moved_base = Path(os.path.normpath(store_directory.resolve() / relative_base))
    if moved_base == recorded_base or not moved_base.is_dir():
        return recorded_base
    try:
        has_moved = not recorded_base.is_dir() or is_saved_directory(recorded_store)
    except OSError:  # the original belongs to another user
        has_moved = True
    return moved_base if has_moved else recorded_base


def rebase_paths(paths: pl.Series, old_base: Path, new_base: Path | None) -> pl.Series:
    """Return `paths`, which are relative to `old_base`, relative to `new_base` or else absolute."""
    if old_base == new_base:
        return paths

    def rebase_path(path: str) -> str:
        absolute_path = Path(os.path.normpath(old_base / path))
        rebased = _get_relative_path(absolute_path, new_base) if new_base else absolute_path
        return os.fsencode(rebased.as_posix()).decode(errors="backslashreplace")

    return pl.Series(paths.name, [path and rebase_path(path) for path in paths], pl.String)


class ImageIdIndex:
    """Stored image ids, by the location of their files."""

    def __init__(self, stored_ids: pl.Series, base_directory: Path) -> None:
        self._resolve_directory = functools.cache(
            lambda directory: os.path.realpath(base_directory / directory)
        )
        self._ids_by_location = {self._get_location(path): path for path in stored_ids}

    def reuse_ids(self, paths: pl.Series) -> pl.Series:
        """Return `paths`, with each path to an already stored file replaced by that file's id."""
        ids = [path and self._ids_by_location.get(self._get_location(path), path) for path in paths]
        return pl.Series(paths.name, ids, pl.String)

    def _get_location(self, path: str) -> tuple[str, str]:
        directory, file_name = os.path.split(path)
        return self._resolve_directory(directory), file_name


def compute_word_overlap(left_text: str | None, right_text: str | None) -> float:
    """Return `|A & B| / sqrt(|A| * |B|)` for the texts' word sets, or 1 if both are empty."""
    left, right = (set((text or "").casefold().split()) for text in (left_text, right_text))
    if left == right:
        return 1.0
    return len(left & right) / math.sqrt(len(left) * len(right) or 1)


def find_unrelated_file(is_revision: Array) -> int | None:
    """Return the index of a replacement that may overwrite a different file's row, if any.

    `is_revision` says whether each file resembles the stored row with its id. If many do, the
    directory is the same one, and the others have been rewritten.
    """
    match_count = int(np.count_nonzero(is_revision))
    is_same_directory = match_count >= max(_MIN_MATCHING_FILE_COUNT, len(is_revision) / 2)
    if is_same_directory or is_revision.all():
        return None
    return int(np.argmin(is_revision))


def create_collision_error(path: str) -> ValueError:
    """Return the error for a `path` that `find_unrelated_file` has selected."""
    return ValueError(
        f"The new file {path!r} would replace a row with the same id and unrelated contents, and "
        "it is not known whether both are from one directory. To replace that row, delete it "
        "first. To keep both, index the original files again, which records their directory."
    )


def _get_relative_path(path: Path, start: Path) -> Path:
    """Return `path` relative to `start`, unless it is on another drive."""
    return path.relative_to(start, walk_up=True) if path.anchor == start.anchor else path
