"""`Dataset`, the form in which every task receives its input."""

# Reading a table does not import Numba.
__lazy_modules__ = [
    "costheta.distributed.executor",
    "costheta.distributed.opening",
    "costheta.distributed.shards",
    "costheta.engine.memory",
    "costheta.validation.checks",
    "costheta.validation.conversion",
]

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from costheta._typing import Array, ColumnSelector
from costheta.distributed.executor import Executor
from costheta.distributed.opening import open_table_vectors
from costheta.distributed.shards import Shards, concatenate_partitions, load_partition
from costheta.engine.memory import check_available_memory
from costheta.io.formats import ReadOptions, TableAccess, get_display_name, read_table
from costheta.io.shards import TableShards
from costheta.tables import frames
from costheta.tables.columns import append_source_columns
from costheta.tables.frames import FrameConverter, Table
from costheta.tables.texts import to_text_list
from costheta.tables.vectors import VectorColumn, extract_vectors, find_vector_columns
from costheta.validation.checks import OnZero
from costheta.validation.conversion import is_sparse

ROW_COLUMN, VECTOR_COLUMN, PATH_COLUMN, TEXT_COLUMN = "row", "vector", "path", "text"

_SAMPLE_PATH_COUNT = 20


class Dataset:
    """A table, with what its source implies about its columns. Subclasses read it on demand.

    `frame` has a row for each row of the source. It lacks the `deferred_columns`, whose vectors
    are elsewhere: in a matrix, or in files that workers read for themselves.
    """

    kind: str | None = None  # the encoder of its default columns, if the source determines it
    default_columns: ColumnSelector | None = None
    id_column: str | None = None
    index_column_count = 0  # the leading columns that come from a pandas index
    on_zero: OnZero | None = None  # replaces the default policy
    has_columns = True  # false for a matrix, whose `frame` has only row numbers
    deferred_columns: tuple[str, ...] = ()
    layout: Literal["documents", "images"] | None = None
    collection: Any = None  # the `Collection` that it is a view of
    directory: Path | None = None  # the directory that was listed
    base_directory: Path | None = None  # tried first for relative image paths
    fallback_directory: Path | None = None  # tried after the working directory

    def __init__(self, name: str, table: Table | None = None) -> None:
        self.name = name  # for messages
        # Converts a result to the frame type of the source.
        self.to_native_frame: FrameConverter = pl.DataFrame.clone
        if table is not None:
            self.frame, self.to_native_frame = table

    def _read_frame(self) -> pl.DataFrame:
        raise NotImplementedError

    @functools.cached_property
    def frame(self) -> pl.DataFrame:
        """Every row, without `deferred_columns`."""
        return self._read_frame()

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def is_vector_only(self) -> bool:
        """Whether `frame` has only row numbers."""
        return not self.has_columns

    @property
    def schema_frame(self) -> pl.DataFrame:
        """Every column and no row. It reads as little as the source allows."""
        return self.padded_frame.clear()

    @functools.cached_property
    def padded_frame(self) -> pl.DataFrame:
        """`frame`, with a null column of vectors for each of `deferred_columns`."""
        return self.frame.with_columns(
            pl.lit(None, pl.List(pl.Float32)).alias(name) for name in self.deferred_columns
        )

    def read_full_frame(self) -> pl.DataFrame:
        """Return every row, with `deferred_columns` too."""
        if not self.deferred_columns:
            return self.frame
        return pl.concat(self.iter_batches(), how="diagonal_relaxed")

    def iter_parts(self) -> Iterator["Dataset"]:
        """Yield the parts of a `DatasetStream`, or else this dataset."""
        yield self

    def iter_batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        """Yield every row and column in at least one batch. Row numbers start at `first_row`."""
        return frames.iter_frame_batches(self.frame)

    def get_vectors(self, column: str) -> VectorColumn:
        """Return the vectors of `column`, as `Shards` if they were loaded with an executor."""
        return extract_vectors(self.frame[column], f"{self.name} column {column!r}")

    def locate_images(self, cells: list[str]) -> list[Any]:
        """Return the image of each cell, in a form that opens from the working directory."""
        cells = list(map(_strip_path, cells))
        if self.base_directory is not None:
            return resolve_stored_paths(cells, self.base_directory)
        if self.fallback_directory is None:
            return cells
        located_paths = resolve_stored_paths(cells, self.fallback_directory)
        return [
            cell if os.path.isfile(cell) else located_path  # noqa: PTH113 (it never raises)
            for cell, located_path in zip(cells, located_paths, strict=True)
        ]

    def find_image_base_directory(self, cells: list[str]) -> Path | None:
        """Return the directory to which `cells` are relative, unless it is the working one."""
        if self.base_directory is not None or self.fallback_directory is None:
            return self.base_directory
        sample = list(itertools.islice(filter(None, cells), _SAMPLE_PATH_COUNT))
        is_relocated = self.locate_images(sample) != list(map(_strip_path, sample))
        return self.fallback_directory.resolve() if is_relocated else None

    def take_rows(self, row_indices: pl.Series) -> Table:
        """Return the rows of `frame` at `row_indices`. A null index gives a row of nulls."""
        return Table(self.frame.select(pl.all().gather(row_indices)), self.to_native_frame)

    def append_result_columns(self, results: pl.DataFrame, row_indices: Array | None = None) -> Any:
        """Return the source's columns and then `results`, optionally only at `row_indices`."""
        return self.to_native_frame(self._join_results(results, row_indices))

    def _join_results(self, results: pl.DataFrame, row_indices: Array | None) -> pl.DataFrame:
        if row_indices is None:
            return append_source_columns(results, self.frame, source_first=True)
        return append_source_columns(
            results[row_indices], self.frame[row_indices], source_first=True
        )


def _strip_path(cell: str) -> str:
    """Return `cell` without surrounding whitespace, unless that is part of a file's name."""
    path = cell.strip()
    return cell if path == cell or os.path.isfile(cell) else path  # noqa: PTH113 (it never raises)


def resolve_stored_paths(paths: list[str], base_directory: Path | None) -> list[str]:
    """Return `paths`, each joined to `base_directory` if a file exists there."""
    if base_directory is None or base_directory == Path.cwd():
        return paths
    joined_paths = (os.fspath(base_directory / path) for path in paths)
    return [
        joined_path if os.path.isfile(joined_path) else path  # noqa: PTH113 (it never raises)
        for path, joined_path in zip(paths, joined_paths, strict=True)
    ]


class PandasDataset(Dataset):
    """A pandas frame. Results keep its index and its object cells."""

    def __init__(self, name: str, pandas_frame: Any) -> None:
        super().__init__(name, frames.convert_frame(pandas_frame))
        self._pandas_frame = pandas_frame
        self.index_column_count = self.frame.width - pandas_frame.shape[1]

    def take_rows(self, row_indices: pl.Series) -> Table:
        def to_pandas(frame: pl.DataFrame) -> Any:
            result, indices = self.to_native_frame(frame), row_indices.fill_null(-1).to_numpy()
            for label, cells in self._pandas_frame.items():
                if cells.dtype == object:  # such cells may be anything, so none is converted
                    objects = np.append(cells.to_numpy(), np.array([None]))[indices]
                    result[label] = type(cells)(objects, dtype=object)
            return result

        return Table(super().take_rows(row_indices).frame, to_pandas)

    def append_result_columns(self, results: pl.DataFrame, row_indices: Array | None = None) -> Any:
        source = self._pandas_frame
        if row_indices is not None:
            source = source.iloc[row_indices]
        renamed_results = self._join_results(results, row_indices)[:, self.frame.width :]
        new_columns = self.to_native_frame(renamed_results)
        return source.assign(**{name: new_columns[name].array for name in new_columns})


class MatrixDataset(Dataset):
    """Vectors without a table. As a table, it has the columns `row` and `vector`."""

    has_columns = False
    deferred_columns = (VECTOR_COLUMN,)
    default_columns = VECTOR_COLUMN
    id_column = ROW_COLUMN

    def __init__(self, name: str, matrix: Any) -> None:
        if len(matrix.shape) != 2 and matrix.shape[0]:
            raise ValueError(f"{name} has shape {matrix.shape}. Pass one vector in each row.")
        super().__init__(name)
        self.matrix = matrix  # dense, sparse or `Shards`

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def _read_frame(self) -> pl.DataFrame:
        return pl.DataFrame({ROW_COLUMN: np.arange(len(self))})

    @property
    def schema_frame(self) -> pl.DataFrame:
        return pl.DataFrame(schema={ROW_COLUMN: pl.Int64, VECTOR_COLUMN: pl.List(pl.Float32)})

    def get_vectors(self, column: str) -> VectorColumn:
        return VectorColumn(self.matrix, self.name)

    def iter_batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        is_sharded = isinstance(self.matrix, Shards)
        if self.matrix.is_sparse if is_sharded else is_sparse(self.matrix):
            check_available_memory(
                4 * len(self) * self.matrix.shape[1],
                f"As a dense column, {self.name}",
                "To search sparse vectors many times, build an Index.",
            )
        partitions: Iterable[Any] = [self.matrix]
        if is_sharded:
            partitions = map(
                load_partition, self.matrix.partitions or [np.empty((0, self.matrix.shape[1]))]
            )
        for partition in partitions:
            for vectors in _iter_dense_batches(partition):
                row_numbers = np.arange(first_row, first_row + len(vectors))
                first_row += len(vectors)
                yield pl.DataFrame({ROW_COLUMN: row_numbers, VECTOR_COLUMN: vectors})


def _iter_dense_batches(matrix: Any) -> Iterator[Array]:
    if is_sparse(matrix):
        matrix = matrix.tocsr()
    row_bytes = matrix.shape[-1] * matrix.dtype.itemsize
    batch_size = frames.compute_batch_row_count(row_bytes)
    for start in range(0, max(matrix.shape[0], 1), batch_size):
        batch = matrix[start : start + batch_size]
        batch = batch.toarray() if is_sparse(batch) else batch
        yield np.ascontiguousarray(batch, batch.dtype.newbyteorder("="))


class MatrixShardsDataset(MatrixDataset):
    """Matrix files that were loaded without an executor: streamed, or else read into memory."""

    def get_vectors(self, column: str) -> VectorColumn:
        return VectorColumn(
            concatenate_partitions(self.matrix.partitions or [np.empty((0, 1))]), self.name
        )


class ImageListDataset(Dataset):
    """Images in memory, possibly among paths. `frame` has each path, or else a null."""

    kind = "image"
    default_columns = PATH_COLUMN

    def __init__(self, name: str, images: Sequence[Any]) -> None:
        paths = [
            os.fspath(image) if isinstance(image, str | os.PathLike) else None for image in images
        ]
        super().__init__(name, Table(pl.Series(PATH_COLUMN, paths, pl.String).to_frame()))
        self.images = list(images)

    @property
    def is_vector_only(self) -> bool:
        return not self.frame[PATH_COLUMN].count()

    def locate_images(self, cells: list[str]) -> list[Any]:
        return self.images

    def iter_batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        return frames.iter_frame_batches(self.read_full_frame())

    def read_full_frame(self) -> pl.DataFrame:
        raise TypeError(
            f"{self.name} has images in memory, which cannot be the cells of a table. "
            "Save them as files, and pass their paths."
        )


class FileDataset(Dataset):
    """One table file, or standard input. A format with `TableAccess` can be streamed."""

    def __init__(self, path: Path, options: ReadOptions, access: TableAccess | None) -> None:
        super().__init__(get_display_name(path))
        self._path, self._options, self._access = path, options, access
        self.fallback_directory = path.parent

    def _read_frame(self) -> pl.DataFrame:
        return read_table(self._path, **self._options._asdict())

    @property
    def schema_frame(self) -> pl.DataFrame:
        is_read = "frame" in vars(self)
        return self.frame.clear() if is_read else next(self.iter_batches()).clear()

    def iter_batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        if self._access is None:
            return super().iter_batches()
        return self._access.iter_batches(self._path, frames.BATCH_BYTES)


class TableShardsDataset(Dataset):
    """Table files that are one table. With an executor, their vectors stay in the files."""

    def __init__(self, name: str, shards: TableShards, executor: Executor | None) -> None:
        super().__init__(name)
        self.shards, self._executor = shards, executor
        self.fallback_directory = _get_common_value(path.parent for path in shards.paths)
        if executor is not None:
            self.deferred_columns = tuple(find_vector_columns(shards.schema_frame))

    def __len__(self) -> int:
        return self.shards.row_count

    @property
    def is_vector_only(self) -> bool:
        return self.shards.schema_frame.width == len(self.deferred_columns)

    @property
    def schema_frame(self) -> pl.DataFrame:
        return self.shards.schema_frame

    def _read_frame(self) -> pl.DataFrame:
        frame = self.shards.read_frame(self.deferred_columns)
        return frame if frame.width else pl.DataFrame({ROW_COLUMN: np.arange(len(self))})

    def iter_batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        return self.shards.iter_batches(frames.BATCH_BYTES)

    def get_vectors(self, column: str, max_partition_rows: int | None = None) -> VectorColumn:
        if self._executor is None or column not in self.deferred_columns:
            return super().get_vectors(column)
        vectors = open_table_vectors(self.shards, column, self._executor, max_partition_rows)
        return VectorColumn(vectors, f"{self.name} column {column!r}")


class LazyFrameDataset(Dataset):
    """A Polars query, which is either collected or streamed."""

    def __init__(self, name: str, lazy_frame: pl.LazyFrame) -> None:
        super().__init__(name)
        self._lazy_frame = lazy_frame

    def _read_frame(self) -> pl.DataFrame:
        return self._lazy_frame.collect()

    def iter_batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        yield self._lazy_frame.clear().collect()
        for batch in self._lazy_frame.collect_batches():
            yield from frames.iter_frame_batches(batch)


class DatasetStream(Dataset):
    """Several datasets that a collection reads in order, each loaded only when it is reached."""

    def __init__(self, name: str, parts: Iterable[Dataset]) -> None:
        super().__init__(name)
        self._parts = parts

    def iter_parts(self) -> Iterator[Dataset]:
        for part in self._parts:
            yield from part.iter_parts()


def concatenate_datasets(name: str, parts: list[Dataset]) -> Dataset:
    """Return the rows of `parts` as one table, with the properties that all of them share."""
    if not parts:
        raise ValueError(f"{name} has no tables. Pass at least one, even if it is empty.")
    if len(kinds := {part.kind for part in parts} - {None}) > 1:
        raise ValueError(f"{name} mixes sources of the kinds {sorted(map(str, kinds))}. Pass one.")
    has_one_base = len({(part.base_directory, part.fallback_directory) for part in parts}) == 1
    part_frames: list[pl.DataFrame] = []
    row_count = 0
    for part in parts:
        frame = part.read_full_frame()
        if not part.has_columns:
            frame = frame.with_columns(pl.col(ROW_COLUMN) + row_count)
        if part.base_directory is not None and part.kind == "image" and not has_one_base:
            (column,) = part.collection.on
            paths = part.locate_images(to_text_list(frame[column]))
            frame = frame.with_columns(pl.Series(column, paths, pl.String))
        part_frames.append(frame)
        row_count += len(frame)
    try:
        dataset = Dataset(name, Table(pl.concat(part_frames, how="diagonal_relaxed")))
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"The tables of {name} have incompatible columns: {reason}.") from None
    dataset.kind = next(iter(kinds), None)
    dataset.index_column_count = min(part.index_column_count for part in parts)
    dataset.default_columns = _get_common_value(part.default_columns for part in parts)
    dataset.on_zero = _get_common_value(part.on_zero for part in parts)
    dataset.layout = _get_common_value(part.layout for part in parts)
    if has_one_base:
        dataset.base_directory = parts[0].base_directory
        dataset.fallback_directory = parts[0].fallback_directory
    return dataset


def _get_common_value[Value](values: Iterable[Value | None]) -> Value | None:
    first_value, *other_values = values
    return first_value if all(value == first_value for value in other_values) else None
