"""Sparse matrix products: the dense cosine matrix, and the top k entries of each row."""

import math

import numpy as np

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine import hits, threads
from costheta.engine.matches import Matches
from costheta.engine.memory import check_matrix_memory
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.engine.sparse.csr import SparseRows, assign_column_slots
from costheta.kernels.simd import LANES
from costheta.kernels.sparse import products as kernels
from costheta.kernels.sparse.inverted_index import count_columns
from costheta.kernels.sparse.rows import Csr

# A column that occurs in more than this fraction of the rows is faster to add as a dense vector.
DENSE_COLUMN_FRACTION = 1 / 8
MAX_ALWAYS_DENSE_ROWS = 2 * LANES  # with so few rows, every column is
_CHUNK_NANOSECONDS = 5e6

# By itemsize: below the rounded cosine of any duplicate, yet within the documented error of 1.
_NEAR_ONE_THRESHOLDS = {4: 1 - 2e-7, 8: 1 - 5e-13}

_BLOCK_HITS = 1 << 17
_MAX_BLOCKS_PER_THREAD = 32  # several blocks balance the load, since row costs vary widely

# Nanoseconds.
_COST_PER_PRODUCT = 2
_COST_PER_HIT = 100
_TARGET_BLOCK_COST = 2e6


def compute_sparse_cosine_matrix(left: SparseRows, right: SparseRows) -> Array:
    """Return the dense matrix of cosines. The rows have one dtype, and norm 1 or 0."""
    dtype = left.csr.data.dtype
    check_matrix_memory(len(left), len(right), dtype.itemsize)
    if len(left) <= MAX_ALWAYS_DENSE_ROWS < len(right):  # inverting `right` would dominate the cost
        return np.ascontiguousarray(compute_sparse_cosine_matrix(right, left).T)
    cosines: Array = np.empty((len(left), len(right)), dtype)
    if not cosines.size:
        return cosines
    left_columns, right_columns = left.csr.indices, right.csr.indices
    if len(left_columns) < len(right_columns):
        left_slots, right_slots, slot_count = assign_column_slots(
            left_columns, right_columns, left.shape[1]
        )
    else:
        right_slots, left_slots, slot_count = assign_column_slots(
            right_columns, left_columns, left.shape[1]
        )
    left_csr = left.csr._replace(indices=left_slots)
    right_csr = right.csr._replace(indices=right_slots)
    column_lists, product_count = _build_column_lists(right_csr, left_slots, slot_count)
    near_one_threshold = _NEAR_ONE_THRESHOLDS[dtype.itemsize]

    def process_chunk(chunk: range) -> None:
        sums = np.zeros((2, round_up(len(right), LANES)))
        kernels.compute_cosine_rows(
            left_csr, column_lists, near_one_threshold, (chunk.start, chunk.stop), sums, cosines
        )

    cost = 0.4 * (product_count + cosines.size) + 3 * len(left_slots)
    worker_count = threads.choose_thread_count(cost)
    chunk_count = worker_count * (1 + int(cost / worker_count / _CHUNK_NANOSECONDS))
    chunks = threads.split_evenly(range(len(left)), chunk_count)
    threads.run_tasks(process_chunk, chunks, worker_count)
    return cosines


def _build_column_lists(
    rows: Csr, query_columns: Array, column_count: int
) -> tuple[kernels.ColumnLists, int]:
    """Invert the columns of `rows` that are in `query_columns`, and count the products to add."""
    row_count = len(rows.indptr) - 1
    if row_count <= MAX_ALWAYS_DENSE_ROWS and column_count * row_count <= 4 * len(query_columns):
        list_sizes = np.full(column_count, row_count)
        product_count = len(query_columns) * row_count // 4
    else:
        list_sizes, query_counts = np.zeros((2, column_count), np.int64)
        count_columns(rows.indices, list_sizes)
        count_columns(query_columns, query_counts)
        list_sizes *= query_counts > 0
        product_count = int(list_sizes @ query_counts)
        list_sizes[list_sizes > int(DENSE_COLUMN_FRACTION * row_count)] = row_count
    indptr = np.zeros(column_count + 1, np.int64)
    list_sizes.cumsum(out=indptr[1:])
    row_indices = np.empty(indptr[-1], np.uint32)
    values = np.zeros(indptr[-1] + LANES, rows.data.dtype)
    column_lists = kernels.ColumnLists(indptr, row_indices, values)
    write_positions = indptr[:-1].copy()
    for chunk in SparseRows(rows, (row_count, column_count)).split_rows():
        kernels.fill_column_lists(rows, (chunk.start, chunk.stop), write_positions, column_lists)
    return column_lists, product_count


def find_top_products(
    left: SparseRows,
    right: SparseRows,
    row_indices: Array,
    k: int,
    excluded: SparseRows,
    where: Array | None = None,
    scales: tuple[Array, Array] | None = None,
    on_progress: ProgressCallback | None = None,
) -> Matches:
    """Return the top `k` positive entries of `(left @ right)[row_indices]`, to 12 decimals.

    Both matrices are float64. The entries stored in `excluded`, and the columns where `where` is
    false, are never hits. `scales` are the factors of the product's rows and of its columns.
    """
    column_count = right.shape[1]
    row_indices = row_indices.astype(np.int64)
    k = max(min(k, column_count), 1)
    row_scales = np.empty(0) if scales is None else scales[0]
    column_scales = np.zeros(round_up(column_count, kernels.SCAN_BLOCK_SIZE))
    column_scales[:column_count] = 1.0 if scales is None else scales[1]
    if where is not None:
        column_scales[:column_count] *= where
    product = kernels.MatrixProduct(
        left.csr, right.csr, row_scales, column_scales, excluded.csr.indptr, excluded.csr.indices
    )

    term_count = int((left.csr.indptr[row_indices + 1] - left.csr.indptr[row_indices]).sum())
    product_count = term_count * len(right.csr.data) / max(len(right), 1)
    max_hit_count = len(row_indices) * k
    cost = product_count * _COST_PER_PRODUCT + max_hit_count * _COST_PER_HIT
    worker_count = threads.choose_thread_count(cost / 3)
    blocks_per_worker = min(int(cost / _TARGET_BLOCK_COST) + 1, _MAX_BLOCKS_PER_THREAD)
    block_count = max(math.ceil(max_hit_count / _BLOCK_HITS), worker_count * blocks_per_worker)
    progress = ProgressTracker(on_progress, len(row_indices))

    def collect_block(block: range) -> hits.Pairs:
        capacity = len(block) * k
        columns = np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity)
        sums = np.zeros(len(column_scales))
        start = block.start
        hit_count = 0
        while start < block.stop:
            stop, hit_count = kernels.find_top_entries(
                product, row_indices, (start, block.stop), k, sums, columns, hit_count
            )
            progress.record_work(stop - start)
            threads.check_cancellation()
            start = stop
        return hits.truncate_pairs(columns, hit_count)

    blocks = threads.split_evenly(range(len(row_indices)), block_count)
    chunks = threads.run_tasks(collect_block, blocks, worker_count)
    progress.mark_complete()
    return Matches(*hits.concatenate_pairs(chunks), (len(row_indices), column_count))
