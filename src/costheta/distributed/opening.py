"""Arrays, Dask arrays and files as `Shards`."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from costheta._typing import Array
from costheta.distributed.executor import DaskExecutor, Executor
from costheta.distributed.shards import Shards, read_partition
from costheta.engine import threads
from costheta.io.formats import MatrixAccess
from costheta.io.shards import PartitionReader, TableShards, iter_matrix_readers
from costheta.validation.checks import check_dimension_counts
from costheta.validation.conversion import is_sparse, to_array

MIN_PARTITION_ROWS = 1024  # so that Dask's overhead of a millisecond for each task is negligible
PARTITIONS_PER_BLOCK = 8
_PARTITIONS_PER_THREAD = 24
_SPARSE_ENTRY_BYTES = 12
_FLOAT64_BYTES = 8


def choose_partition_row_count(executor: Executor, row_count: int, byte_count: float) -> int:
    """Return a partition size that fits in memory and keeps every thread busy to the end."""
    max_bytes = executor.budget.block_bytes / PARTITIONS_PER_BLOCK
    fitting_row_count = max_bytes * row_count / max(byte_count, 1)
    partition_count = _PARTITIONS_PER_THREAD * executor.budget.concurrency
    balanced_row_count = max(math.ceil(row_count / partition_count), MIN_PARTITION_ROWS)
    return max(1, int(min(fitting_row_count, balanced_row_count)))


def partition_matrix(
    matrix: Any, name: str, executor: Executor, offsets: Array | None = None
) -> Shards:
    """Return a matrix in memory as `Shards`, optionally split at the rows in `offsets`."""
    if is_sparse(matrix):
        from scipy.sparse import csr_array

        rows = csr_array(matrix.reshape((1, -1)) if matrix.ndim == 1 else matrix)
        byte_count = _SPARSE_ENTRY_BYTES * rows.nnz
    else:
        rows = _to_two_dimensions(to_array(matrix, name), name)
        byte_count = rows.nbytes
    if offsets is None:
        row_count = rows.shape[0]
        starts = np.arange(
            0, row_count, choose_partition_row_count(executor, row_count, byte_count)
        )
        offsets = np.append(starts, row_count)
    partitions = [
        executor.upload_data(rows[start:stop]) for start, stop in itertools.pairwise(offsets)
    ]
    return Shards(executor, partitions, offsets, rows.shape[1], is_sparse(matrix))


def _to_two_dimensions(array: Any, name: str) -> Any:
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} has shape {array.shape}. Pass one vector, or one in each row.")
    return array if array.ndim == 2 else array.reshape((min(len(array), 1), len(array)))


def open_dask_array(array: Any, name: str, executor: DaskExecutor) -> Shards:
    """Compute a Dask array on the cluster, in chunks of whole rows that stay on the workers."""
    if math.isnan(sum(array.shape)):
        with executor.client.as_current():
            array = array.compute_chunk_sizes()
    array = _to_two_dimensions(array, name)
    has_sparse_chunks = is_sparse(array._meta)
    byte_count = len(array) if has_sparse_chunks else array.nbytes
    max_partition_rows = choose_partition_row_count(executor, len(array), byte_count)
    sizes = [
        len(row_range)
        for size in array.chunks[0]
        for row_range in threads.split_evenly(range(size), 1 + size // (2 * max_partition_rows))
    ]
    chunks = array.rechunk((tuple(sizes), -1)).to_delayed().ravel().tolist() if sizes else []
    partitions = [
        executor.submit_task(_convert_chunk, chunk, name)
        for chunk in executor.client.compute(chunks)
    ]
    return Shards(executor, partitions, np.cumsum([0, *sizes]), array.shape[1], has_sparse_chunks)


def _convert_chunk(chunk: Any, name: str) -> Any:
    return chunk.tocsr() if is_sparse(chunk) else to_array(chunk, name)


def open_matrix_files(paths: list[Path], access: MatrixAccess, executor: Executor) -> Shards:
    """Return matrix files as `Shards`, having read only their shapes."""
    all_shapes = zip(paths, map(access.read_shape, paths), strict=True)
    shapes = [(path, shape) for path, shape in all_shapes if shape.row_count]
    dimension_count = shapes[0][1].dimension_count if shapes else 0
    for path, shape in shapes:
        check_dimension_counts(str(shapes[0][0]), dimension_count, str(path), shape.dimension_count)
    row_count = sum(shape.row_count for _, shape in shapes)
    byte_count = sum(shape.byte_count for _, shape in shapes)
    max_partition_rows = choose_partition_row_count(executor, row_count, byte_count)
    readers = itertools.chain.from_iterable(
        iter_matrix_readers(path, access, shape.row_count, max_partition_rows)
        for path, shape in shapes
    )
    return create_shards(readers, executor, dimension_count, access.is_sparse)


def open_table_vectors(
    table: TableShards, column: str, executor: Executor, max_partition_rows: int | None = None
) -> Shards:
    """Return one vector column of table files as `Shards`."""
    dimension_count = table.read_dimension_count(column)
    if max_partition_rows is None:
        byte_count = _FLOAT64_BYTES * table.row_count * dimension_count
        max_partition_rows = choose_partition_row_count(executor, table.row_count, byte_count)
    readers = table.create_readers([column], max_partition_rows, dimension_count)
    return create_shards(readers, executor, dimension_count, is_sparse=False)


def create_shards(
    readers: Iterable[PartitionReader], executor: Executor, dimension_count: int, is_sparse: bool
) -> Shards:
    """Return `Shards` with a partition for each reader. Slow ones are read once, and kept."""
    readers = list(readers)
    partitions = [
        executor.submit_task(read_partition, reader) if reader.should_cache else reader
        for reader in readers
    ]
    offsets = np.cumsum([0, *(reader.row_count for reader in readers)])
    return Shards(executor, partitions, offsets, dimension_count, is_sparse)
