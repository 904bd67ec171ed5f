"""Shards: files that together contain one table or matrix, and are read a partition at a time."""

from __future__ import annotations

# A worker that reads only matrices does not import Polars.
__lazy_modules__ = ["polars", "costheta.tables.vectors"]

import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array, PathLike
from costheta.io.formats import MatrixAccess, TableAccess, find_format, is_shard_name
from costheta.storage.filesystem import expand_user
from costheta.tables.vectors import extract_vectors

JOB_FILE_NAME = "_job.json"  # marks an output directory of `write_pairs`
_PROBE_ROW_COUNT = 64
_MAX_PROBE_ROW_COUNT = 1 << 14


@dataclass(frozen=True)
class Files:
    """Files that contain one set of rows, with the column of vectors to use.

    A plain path is enough unless the files have several columns of vectors.

    Args:
        paths: A file, a directory, a pattern such as `part-*.parquet`, or a list of files.
        column: The column of vectors.

    Examples:
        >>> import costheta as ct
        >>> questions = ct.Files("examples/questions.parquet", column="embedding")
        >>> ct.search(questions, "examples/products.parquet", k=1).counts.max().item()
        1
    """

    paths: PathLike | Sequence[PathLike]
    column: str | None = None


def find_shards(source: object) -> list[Path] | None:
    """Return the files of `source` in row order, or `None` unless all have one shardable format."""
    if isinstance(source, list | tuple):
        if not all(isinstance(path, str | os.PathLike) for path in source):
            return None
        paths = [expand_user(path) for path in source]
    elif isinstance(source, str | os.PathLike):
        paths = sorted(_expand_path(expand_user(source)), key=_get_natural_sort_key)
    else:
        return None
    if not paths or not is_shard_name(paths[0]):
        return None
    first_format = find_format(paths[0])
    if any(find_format(path) is not first_format for path in paths):
        return None
    return [path.absolute() for path in paths]


def _expand_path(path: Path) -> list[Path]:
    if path.is_dir():
        return [entry for entry in _iter_data_entries(path) if not _is_ignored_directory(entry)]
    return [path] if path.exists() else list(map(Path, glob.glob(str(path))))  # noqa: PTH207


def _iter_data_entries(directory: Path) -> Iterator[Path]:
    """Yield the entries of `directory`, except hidden ones and markers such as `_SUCCESS`."""
    return (path for path in directory.iterdir() if not path.name.startswith((".", "_")))


def _is_ignored_directory(path: Path) -> bool:
    """Return whether `path` is an empty directory, or contains pairs written from the shards."""
    if not path.is_dir():
        return False
    try:
        return (path / JOB_FILE_NAME).exists() or not any(_iter_data_entries(path))
    except PermissionError:
        return False


def _get_natural_sort_key(path: Path) -> list[Any]:
    """Return a key by which `part-2` precedes `part-10`."""
    tokens = re.split(r"([0-9]+)", str(path))
    return [(int(token), token) if index % 2 else token for index, token in enumerate(tokens)]


class MaskedVectors(NamedTuple):
    """A partition in which some vectors are missing."""

    vectors: Array  # all zeros where missing
    missing_mask: Array


@dataclass(frozen=True)
class PartitionReader:
    """Reads a range of rows from one file, on whichever machine calls it."""

    path: Path
    row_count: int
    read_rows: Callable[[], Any]
    should_cache: (
        bool  # whether reading decodes many other rows, so that the result is worth keeping
    )

    def __call__(self) -> Any:
        """Return a matrix, a `MaskedVectors` or a frame."""
        if not self.path.exists():
            raise FileNotFoundError(
                f"A worker cannot access {self.path}. Make the files available to every worker "
                "under the same path."
            )
        return self.read_rows()


def iter_matrix_readers(
    path: Path, access: MatrixAccess, row_count: int, max_partition_rows: int
) -> Iterator[PartitionReader]:
    """Yield a reader for each partition of a matrix file with `row_count` rows."""
    should_cache = access.is_sparse and row_count > max_partition_rows
    for start in range(0, row_count, max_partition_rows):
        stop = min(start + max_partition_rows, row_count)
        read_rows = functools.partial(_read_matrix_rows, access, path, slice(start, stop))
        yield PartitionReader(path, stop - start, read_rows, should_cache)


def _read_matrix_rows(access: MatrixAccess, path: Path, row_slice: slice) -> Any:
    rows = access.open_matrix(path)[row_slice]
    # Mapped pages would count against the worker's memory limit, so dense rows are copied.
    return rows if access.is_sparse else np.array(rows)


class TableShards:
    """Table files with compatible columns, as one table."""

    def __init__(self, paths: list[Path], access: TableAccess) -> None:
        self.paths = paths
        self._access = access
        self._row_group_sizes = {path: access.read_row_group_sizes(path) for path in paths}
        self._nonempty_paths = [path for path in paths if sum(self._row_group_sizes[path])]
        self.row_count = sum(sum(self._row_group_sizes[path]) for path in paths)

    @functools.cached_property
    def schema_frame(self) -> pl.DataFrame:
        """The columns of all non-empty shards, each with the first dtype that is not Null."""
        columns: dict[str, pl.Series] = {}
        for path in self._nonempty_paths or self.paths[:1]:
            for column in self._access.read_schema_frame(path):
                if column.name not in columns or columns[column.name].dtype == pl.Null:
                    columns[column.name] = column
        return pl.DataFrame(columns)

    def is_schema_shared(self, schema: pl.Schema) -> bool:
        """Return whether every non-empty shard has the columns and dtypes of `schema`."""
        return all(
            frame.schema.get(name) == dtype
            for frame in map(self._access.read_schema_frame, self._nonempty_paths)
            for name, dtype in schema.items()
        )

    def read_frame(self, excluded_columns: Sequence[str]) -> pl.DataFrame:
        """Return all rows. A column is null in the rows of the shards that lack it."""
        frames = [
            self._access.read_columns(path, excluded_columns) for path in self._nonempty_paths
        ]
        try:
            return pl.concat(
                frames or [self.schema_frame.drop(excluded_columns)], how="diagonal_relaxed"
            )
        except pl.exceptions.PolarsError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"The shards from {self.paths[0]} on have incompatible columns: {reason}."
            ) from None

    def iter_batches(self, batch_bytes: int) -> Iterator[pl.DataFrame]:
        """Yield every shard's rows and all columns, in batches of about `batch_bytes`."""
        for path in self._nonempty_paths or self.paths[:1]:
            for batch in self._access.iter_batches(path, batch_bytes):
                absent_columns = [
                    column.clear(len(batch))
                    for column in self.schema_frame
                    if column.name not in batch.columns
                ]
                yield batch.hstack(absent_columns)

    def read_dimension_count(self, column: str) -> int:
        """Return the dimension count of the first vector in `column`, or 1 if there is none."""
        # The first rows almost always have a vector.
        first_readers = itertools.islice(self.create_readers([column], _PROBE_ROW_COUNT), 1)
        all_readers = self.create_readers([column], _MAX_PROBE_ROW_COUNT)
        for reader in itertools.chain(first_readers, all_readers):
            cells = reader().to_series().drop_nulls()
            if len(cells):
                location = f"{reader.path} column {column!r}"
                return int(extract_vectors(cells[:1], location).vectors.shape[1])
        return 1

    def create_readers(
        self, columns: Sequence[str], max_partition_rows: int, dimension_count: int | None = None
    ) -> Iterator[PartitionReader]:
        """Yield a reader for each partition. Small row groups of one file are read together.

        With `dimension_count`, a reader returns the one column as vectors, and otherwise a frame.
        """
        for path in self.paths:
            sizes, first_row = self._row_group_sizes[path], 0
            for groups in group_consecutive_sizes(sizes, max_partition_rows):
                row_count = sum(sizes[groups.start : groups.stop])
                for start in range(0, row_count, max_partition_rows):
                    rows = range(start, min(start + max_partition_rows, row_count))
                    read_rows: Callable[[], Any] = functools.partial(
                        self._access.read_row_range, path, groups, rows, tuple(columns)
                    )
                    if dimension_count is not None:
                        location = (
                            f"{path} (counting from its row {first_row + start}) "
                            f"column {columns[0]!r}"
                        )
                        read_rows = functools.partial(
                            _read_vectors, read_rows, location, dimension_count
                        )
                    yield PartitionReader(path, len(rows), read_rows, should_cache=start > 0)
                first_row += row_count


def _read_vectors(
    read_frame: Callable[[], pl.DataFrame], location: str, dimension_count: int
) -> Array | MaskedVectors:
    column = extract_vectors(read_frame().to_series(), location, dimension_count)
    if column.missing_mask is None:
        return column.vectors
    return MaskedVectors(column.vectors, column.missing_mask)


def group_consecutive_sizes(sizes: list[int], max_total: int) -> list[range]:
    """Return ranges of consecutive items whose sizes sum to at most `max_total`, or of one item."""
    groups: list[range] = []
    total = 0
    for index, size in enumerate(sizes):
        if groups and total + size <= max_total:
            groups[-1] = range(groups[-1].start, index + 1)
            total += size
        else:
            groups.append(range(index, index + 1))
            total = size
    return groups
