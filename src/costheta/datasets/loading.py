"""The one loader, which turns any supported source into a `Dataset`."""

# Reading a table does not import Numba.
__lazy_modules__ = [
    "costheta.distributed.executor",
    "costheta.distributed.opening",
    "costheta.engine.memory",
    "costheta.validation.conversion",
]

import itertools
import os
import sys
from collections.abc import Iterator, Sequence, Sized, ValuesView
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta.datasets.dataset import (
    PATH_COLUMN,
    TEXT_COLUMN,
    Dataset,
    DatasetStream,
    FileDataset,
    ImageListDataset,
    LazyFrameDataset,
    MatrixDataset,
    MatrixShardsDataset,
    PandasDataset,
    TableShardsDataset,
    concatenate_datasets,
)
from costheta.distributed.executor import DaskExecutor, Executor
from costheta.distributed.opening import open_dask_array, open_matrix_files
from costheta.engine.memory import check_available_memory
from costheta.io.formats import (
    DOCUMENT_SUFFIXES,
    STANDARD_INPUT,
    ReadOptions,
    find_format,
    get_display_name,
    is_shard_name,
    read_table,
)
from costheta.io.shards import Files, TableShards, find_shards
from costheta.storage.filesystem import expand_user
from costheta.storage.store import is_saved_directory
from costheta.tables.frames import Table, convert_frame, is_frame
from costheta.validation.conversion import is_instance, is_sparse, is_tensor, to_array, to_texts

_SAMPLE_ITEM_COUNT = 100
_MAX_CHANNEL_COUNT = 4


class LoadOptions(NamedTuple):
    """How to interpret a source."""

    encoding: str | None = None  # overrides the detected encoding of text files
    kind: str | None = None  # whether a directory is listed as documents or as images
    executor: "Executor | None" = None  # leaves the vectors of shardable files for it to read
    with_absent_keys: bool = False  # see `ReadOptions`
    # Whether strings in a list may be the paths of sources. Otherwise they are texts, or shards.
    lists_sources: bool = False
    is_streamed: bool = False  # whether several sources become a `DatasetStream`
    # Whether one vector or image is a dataset of one row, and a list of strings has image paths.
    lists_media: bool = False


_DEFAULT_OPTIONS = LoadOptions()


def load_dataset(source: Any, name: str, options: LoadOptions = _DEFAULT_OPTIONS) -> Dataset:
    """Return `source` as a `Dataset`, reading no more than is needed to identify it.

    `name` stands for the source in messages, unless it is a path.
    """
    if isinstance(source, Dataset):
        return source
    if hasattr(type(source), "__costheta_dataset__"):
        return source.__costheta_dataset__(name)
    if isinstance(source, str | os.PathLike):
        return _load_path(source, options)
    if isinstance(source, Files):
        return _load_files(source, name, options)
    if is_instance(source, "pandas", "DataFrame"):
        return PandasDataset(name, source)
    if is_frame(source):
        return Dataset(name, convert_frame(source))
    if isinstance(source, pl.LazyFrame):
        return LazyFrameDataset(name, source)
    if not options.lists_media and (frame := _convert_column_to_frame(source)) is not None:
        return load_dataset(frame, name, options)
    if is_instance(source, "dask.array", "Array"):
        return _load_dask_array(source, name, options)
    if is_instance(source, "dask.dataframe", "DataFrame"):
        partitions = (partition.compute() for partition in source.partitions)
        return _concatenate_sources(partitions, name, options)
    if is_sparse(source):
        is_single = options.lists_media and source.ndim == 1
        return MatrixDataset(name, source.reshape(1, -1).tocsr() if is_single else source)
    if _is_image(source) or (options.lists_media and _is_pixel_array(source)):
        return ImageListDataset(name, [source])
    if isinstance(source, Iterator | ValuesView) or hasattr(source, "read_next_batch"):
        return _load_iterable(iter(source), name, options)
    is_sequence = isinstance(source, np.ndarray | Sequence) or is_tensor(source)
    if is_sequence or hasattr(source, "__array__"):
        return _load_sequence(source, name, options)
    raise TypeError(
        f"{name} has type {type(source).__name__}. Pass a path, a Polars, pandas or Arrow frame, "
        "a Collection, an array of vectors, or a list of texts or images."
    )


def _load_files(files: Files, name: str, options: LoadOptions) -> Dataset:
    def select_column(dataset: Dataset) -> Dataset:
        if files.column is not None and dataset.has_columns:
            dataset.default_columns = files.column
        return dataset

    dataset = load_dataset(files.paths, name, options._replace(lists_sources=True))
    if isinstance(dataset, DatasetStream):
        return DatasetStream(name, map(select_column, dataset.iter_parts()))
    return select_column(dataset)


def _load_path(source: str | os.PathLike[str], options: LoadOptions) -> Dataset:
    name, path = get_display_name(source), expand_user(source)
    read_options = ReadOptions(options.encoding, options.with_absent_keys)
    if path == STANDARD_INPUT:
        return FileDataset(path, read_options, None)
    if is_saved_directory(path):
        from costheta.tasks.collection.collection import Collection

        return load_dataset(Collection.open(path), name)
    if path.is_file() and (file_format := find_format(path)) is not None:
        if options.executor is not None and is_shard_name(path):
            return _load_shards([path.absolute()], name, options)
        if file_format.matrix_access is not None:
            return MatrixDataset(name, file_format.matrix_access.open_matrix(path))
        return FileDataset(path, read_options, file_format.table_access)
    if shard_paths := find_shards(path):
        if missing_path := next((shard for shard in shard_paths if not shard.exists()), None):
            raise ValueError(f"{missing_path} does not exist.")
        return _load_shards(shard_paths, name, options)
    if path.is_dir():
        return _load_directory(source, options)
    if "*" in name and not path.exists():
        raise ValueError(
            f"{name} matches no shards. A pattern must match files of one format: Parquet, .npy "
            "or .npz."
        )
    if _is_image_source(path, options.kind):
        return _create_image_listing(name, _build_path_frame([path]))
    return FileDataset(path, read_options, None)


def _load_shards(paths: list[Path], name: str, options: LoadOptions) -> Dataset:
    file_format = find_format(paths[0])
    assert file_format is not None
    if file_format.table_access is not None:
        shards = TableShards(paths, file_format.table_access)
        return TableShardsDataset(name, shards, options.executor)
    assert file_format.matrix_access is not None
    matrix = open_matrix_files(paths, file_format.matrix_access, options.executor or Executor())
    return (MatrixDataset if options.executor else MatrixShardsDataset)(name, matrix)


def _load_directory(source: str | os.PathLike[str], options: LoadOptions) -> Dataset:
    from costheta.io.images import build_image_table, is_image_directory

    name, path = os.fspath(source), expand_user(source)
    if options.kind == "image" or (options.kind is None and is_image_directory(path)):
        dataset = _create_image_listing(name, build_image_table(source))
    else:
        dataset = Dataset(name, Table(read_table(path, encoding=options.encoding)))
        dataset.layout, dataset.id_column = "documents", PATH_COLUMN
    dataset.directory = path
    return dataset


def _is_image_source(path: Path, kind: str | None) -> bool:
    from costheta.io.images import IMAGE_SUFFIXES, is_image_file

    is_expected = kind == "image" or (kind is None and path.suffix.lower() in IMAGE_SUFFIXES)
    return is_expected and is_image_file(path)


def _build_path_frame(paths: list[Path]) -> pl.DataFrame:
    return pl.DataFrame({PATH_COLUMN: [path.as_posix() for path in paths]})


def _create_image_listing(name: str, paths: pl.DataFrame) -> Dataset:
    dataset = Dataset(name, Table(paths))
    dataset.kind, dataset.layout = "image", "images"
    dataset.default_columns = dataset.id_column = PATH_COLUMN
    return dataset


def _convert_column_to_frame(source: Any) -> Any:
    """Return a Polars, pandas or Arrow column as a frame of that library, or else `None`."""
    if isinstance(source, pl.Series):
        return source.to_frame(source.name or TEXT_COLUMN)
    if is_instance(source, "pandas", "Series"):
        return source.to_frame(TEXT_COLUMN if source.name is None else source.name)
    if is_instance(source, "pyarrow", "Array") or is_instance(source, "pyarrow", "ChunkedArray"):
        return sys.modules["pyarrow"].table({TEXT_COLUMN: source})
    return None


def _load_dask_array(array: Any, name: str, options: LoadOptions) -> Dataset:
    if isinstance(options.executor, DaskExecutor):
        return MatrixDataset(name, open_dask_array(array, name, options.executor))
    if not np.isnan(array.nbytes) and not is_sparse(array._meta):
        check_available_memory(array.nbytes, name, "Pass a Dask client, to keep it on a cluster.")
    return load_dataset(array.compute(), name, options)


def _load_iterable(items: Iterator[Any], name: str, options: LoadOptions) -> Dataset:
    """Stream an iterator of tables. Any other iterator is a column, and is read at once."""
    first_items = list(itertools.islice(items, 1))
    items = itertools.chain(first_items, items)
    if all(map(_is_table_object, first_items)) or (
        options.lists_sources and _are_source_paths(first_items)
    ):
        return _concatenate_sources(items, name, options)
    return _load_sequence(list(items), name, options)


def _concatenate_sources(sources: Any, name: str, options: LoadOptions) -> Dataset:
    part_options = options._replace(executor=None)
    parts = (load_dataset(source, name, part_options) for source in sources)
    if options.is_streamed:
        return DatasetStream(name, parts)
    return concatenate_datasets(name, list(parts))


def _load_sequence(items: Any, name: str, options: LoadOptions) -> Dataset:
    is_list = isinstance(items, list | tuple)
    if is_list and (dataset := _load_list_of_sources(items, name, options)) is not None:
        return dataset
    if is_list or len(getattr(items, "shape", ())) < 2:
        if hasattr(items, "to_pylist"):  # iterating over an Arrow array yields Arrow scalars
            items = items.to_pylist()
        sample = list(itertools.islice(items, _SAMPLE_ITEM_COUNT))
        has_paths = any(isinstance(item, os.PathLike) for item in sample)
        has_texts = _contains_texts(items) and (len(items) > 0 or not options.lists_media)
        lists_images = options.lists_media and options.kind == "image"
        if any(map(_is_image, sample)) or (
            lists_images and (has_paths or has_texts or any(map(_is_matrix, sample)))
        ):
            return ImageListDataset(name, list(items))
        if has_paths:
            paths = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
            return _create_text_dataset(name, PATH_COLUMN, paths)
        if has_texts:
            return _create_text_dataset(name, TEXT_COLUMN, items)
    elif options.lists_media and len(items.shape) > 2:
        return ImageListDataset(name, list(items))
    vectors = to_array(items, name)
    is_single = options.lists_media and vectors.ndim == 1 and len(vectors) > 0
    return MatrixDataset(name, vectors[None] if is_single else vectors)


def _load_list_of_sources(items: Sequence[Any], name: str, options: LoadOptions) -> Dataset | None:
    sample = items[:_SAMPLE_ITEM_COUNT]
    if any(map(_is_table_object, sample)):
        return _concatenate_sources(items, name, options)
    are_shards = all(isinstance(item, os.PathLike) or _is_shard_file(item) for item in items)
    if items and are_shards and (shard_paths := find_shards(items)):
        return _load_shards(shard_paths, name, options)
    are_table_paths = bool(items) and all(map(_is_table_path, items))
    if not (are_table_paths or (options.lists_sources and _are_source_paths(sample))):
        return None
    paths = [expand_user(item) for item in items]
    if paths and all(
        find_format(path) is None and _is_image_source(path, options.kind) for path in paths
    ):
        return _create_image_listing(name, _build_path_frame(paths))
    return _concatenate_sources(paths, name, options)


def _is_table_object(item: Any) -> bool:
    is_collection = hasattr(type(item), "__costheta_dataset__")
    return is_collection or is_frame(item) or isinstance(item, pl.LazyFrame | Files)


def _is_table_path(item: Any) -> bool:
    """Return whether `item` is a path object, as opposed to a text, that names a table file."""
    return (
        isinstance(item, os.PathLike)
        and find_format(item, allows_gzip=True) is not None
        and Path(item).suffix.lower() not in DOCUMENT_SUFFIXES
    )


def _is_shard_file(item: Any) -> bool:
    # Unlike the methods of `Path`, these functions accept any text.
    return (
        isinstance(item, str) and is_shard_name(item) and os.path.isfile(os.path.expanduser(item))  # noqa: PTH111, PTH113
    )


def _are_source_paths(items: Sequence[Any]) -> bool:
    """Return whether `items` are paths rather than texts. A mistyped file name is a path."""
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    if any(isinstance(item, os.PathLike) for item in items):
        return True
    exists = [os.path.exists(os.path.expanduser(item)) for item in items]  # noqa: PTH110, PTH111
    has_suffix = list(map(_has_source_suffix, items))
    return any(map(bool.__and__, exists, has_suffix)) or all(map(bool.__or__, exists, has_suffix))


def _has_source_suffix(text: str) -> bool:
    from costheta.io.images import IMAGE_SUFFIXES

    is_image_name = text.lower().endswith(tuple(IMAGE_SUFFIXES))
    return is_image_name or find_format(text, allows_gzip=True) is not None


def _create_text_dataset(name: str, column: str, cells: Any) -> Dataset:
    dataset = Dataset(name, Table(pl.Series(column, to_texts(cells, name), pl.String).to_frame()))
    dataset.default_columns = column
    return dataset


def _contains_texts(cells: Any) -> bool:
    """Decide by the first text or vector, since any number of missing cells may precede it."""
    first_cell = next((cell for cell in cells if isinstance(cell, Sized)), None)
    if first_cell is None:
        return all(cell is None for cell in cells)
    return isinstance(first_cell, str)


def _is_image(item: Any) -> bool:
    return is_instance(item, "PIL.Image", "Image")


def _is_matrix(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 1


def _is_pixel_array(item: Any) -> bool:
    """Return whether the shape is height x width x channels, rather than a stack of images."""
    shape: Any = getattr(item, "shape", ())
    return len(shape) == 3 and shape[2] <= _MAX_CHANNEL_COUNT
