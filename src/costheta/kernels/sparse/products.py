"""Sparse matrix products by Gustavson's algorithm: the full cosine matrix, and each row's top k.

The sums are float64 and in column order, so they are the final scores and need no screen. For long
rows that is faster than screening, because rescoring a candidate reads its whole row.
"""

import math
from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel, noinline
from costheta.kernels.ranking import HitArrays, compact_hits, push_hit
from costheta.kernels.scores import round_score
from costheta.kernels.simd import (
    LANES,
    Lanes,
    absolute,
    allocate_stack_array,
    assume,
    broadcast_scalar,
    count_bits,
    find_lowest_bit,
    load_lanes,
    maximum,
    multiply_add,
    prefetch_element,
    store_lanes,
    store_masked,
    to_float64,
)
from costheta.kernels.sparse.rows import Csr

_SUM_BLOCK_SIZE = 2048  # blocked summation keeps the error of a cosine below 2.5e-13

SCAN_BLOCK_SIZE = 64  # the sums and column scales of `find_top_entries` are padded to a multiple

_THRESHOLD_SAMPLE_SIZE = 10_240
_SEQUENTIAL_SCAN_SPEEDUP = 12  # per sum, relative to reading the sums through the sparse rows
_MAX_PRODUCTS_PER_CALL = 20_000_000  # the interval between checks for cancellation
_PREFETCH_DISTANCE = 3  # in rows of the right operand
_MAX_PREFETCHED_ENTRIES = 256
_ROUNDING_MARGIN = 0.4e-12  # less than half of the 1e-12 step between rounded scores


# The full cosine matrix.


class ColumnLists(NamedTuple):
    """A matrix in CSC format. A dense column has a value for every row, and no row indices."""

    indptr: Array  # int64 (column + 1)
    row_indices: Array  # uint32
    values: Array  # followed by `LANES` values of padding


@kernel
def fill_column_lists(
    rows: Csr, row_range: tuple[int, int], list_ends: Array, out: ColumnLists
) -> None:
    """Append the rows in `row_range` to the column lists. A list of size 0 is skipped."""
    row_count = len(rows.indptr) - 1
    for row in range(row_range[0], row_range[1]):
        for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
            column = rows.indices[entry]
            list_size = out.indptr[np.uint64(column) + np.uint64(1)] - out.indptr[column]
            if list_size:
                index = np.uint64(list_ends[column] + (row if list_size == row_count else 0))
                out.row_indices[index], out.values[index] = row, rows.data[entry]
                list_ends[column] += list_size != row_count


@kernel
def compute_cosine_rows(
    left: Csr,
    right: ColumnLists,
    min_unit_magnitude: float,
    row_range: tuple[int, int],
    sums: Array,
    out: Array,
) -> None:
    """Write `left @ right.T` to the rows of `out` in `row_range`. The rows are unit vectors.

    A magnitude of at least `min_unit_magnitude` is written as 1. `sums` has two rows, padded to a
    multiple of `LANES`, and contains zeros on entry and on return.
    """
    block_sums, total_sums, right_count = sums[0], sums[1], out.shape[1]
    dense_terms = (
        allocate_stack_array(_SUM_BLOCK_SIZE, np.int64),
        allocate_stack_array(_SUM_BLOCK_SIZE, np.float64),
    )
    for row in range(row_range[0], row_range[1]):
        start, stop = left.indptr[row], left.indptr[row + 1]
        for block_start in range(start, stop, _SUM_BLOCK_SIZE):
            entry_range = block_start, min(block_start + _SUM_BLOCK_SIZE, stop)
            _accumulate_column_lists(left, entry_range, right, right_count, dense_terms, block_sums)
            for right_row in range(right_count if stop - start > _SUM_BLOCK_SIZE else 0):
                total_sums[right_row] += block_sums[right_row]
                block_sums[right_row] = 0.0
        row_sums = total_sums if stop - start > _SUM_BLOCK_SIZE else block_sums
        _write_cosine_row(row_sums, min_unit_magnitude, out[row])


@inline
def _accumulate_column_lists(
    left: Csr,
    entry_range: tuple[int, int],
    right: ColumnLists,
    right_count: int,
    dense_terms: tuple[Array, Array],
    sums: Array,
) -> None:
    """Add each entry of `left` in `entry_range`, times its column of `right`, to `sums`.

    Dense columns are deferred to `dense_terms`, and then accumulated together in registers.
    """
    dense_starts, dense_weights = dense_terms
    dense_count = 0
    for entry in range(np.uint64(entry_range[0]), np.uint64(entry_range[1])):
        column, weight = np.uint64(left.indices[entry]), np.float64(left.data[entry])
        start, stop = right.indptr[column], right.indptr[column + np.uint64(1)]
        if stop - start == right_count:
            dense_starts[dense_count], dense_weights[dense_count] = start, weight
            dense_count += 1
        else:
            for index in range(np.uint64(start), np.uint64(stop)):
                sums[right.row_indices[index]] += weight * right.values[index]
    for row in range(0, right_count if dense_count else 0, LANES):  # extends into the padding
        accumulator = load_lanes(sums, row, LANES)
        for term in range(dense_count):
            values = to_float64(load_lanes(right.values, dense_starts[term] + row, LANES))
            accumulator = multiply_add(values, dense_weights[term], accumulator)
        store_lanes(sums, row, accumulator)


@inline
def _write_cosine_row(sums: Array, min_unit_magnitude: float, out: Array) -> None:
    """Copy `sums` to `out` with near-unit magnitudes set to 1, and clear `sums`."""
    for offset in range(0, len(out), LANES):
        store_masked(out, offset, len(out), load_lanes(sums, offset, LANES))
        extreme_mask = absolute(load_lanes(sums, offset, LANES)) >= min_unit_magnitude
        for index in range(offset, min(offset + LANES, len(out)) if extreme_mask else offset):
            if abs(sums[index]) >= min_unit_magnitude:
                out[index] = math.copysign(1.0, sums[index])
        store_lanes(sums, offset, broadcast_scalar(0.0))


# The top k entries of each row.


class MatrixProduct(NamedTuple):
    """The matrix with entries `(left @ right)[r, c] * row_scales[r] * column_scales[c]`."""

    left: Csr
    right: Csr
    row_scales: Array  # float64 (row of left), or empty if all are 1
    column_scales: Array  # float64 (padded column of right): 0 excludes the column
    excluded_indptr: Array  # int64 (row of left + 1): a CSR mask of excluded entries
    excluded_indices: Array


@inline
def _accumulate_right_row(right: Csr, row: int, weight: float, sums: Array) -> int:
    """Add `weight * right[row]` to `sums`, and return the number of products.

    The columns of a row are distinct, so four sums can be loaded before any is stored.
    """
    indices, data = right.indices, right.data
    entry, stop = right.indptr[row], right.indptr[row + 1]
    while entry + 4 <= stop:
        assume(entry >= 0)
        i0, i1, i2, i3 = indices[entry], indices[entry + 1], indices[entry + 2], indices[entry + 3]
        sums[i0], sums[i1], sums[i2], sums[i3] = (
            sums[i0] + weight * data[entry],
            sums[i1] + weight * data[entry + 1],
            sums[i2] + weight * data[entry + 2],
            sums[i3] + weight * data[entry + 3],
        )
        entry += 4
    while entry < stop:
        assume(entry >= 0)
        sums[indices[entry]] += weight * data[entry]
        entry += 1
    return stop - right.indptr[row]


@noinline
def _accumulate_product_row(left: Csr, right: Csr, row: int, sums: Array) -> int:
    """Add `left[row] @ right` to `sums`, and return the number of products."""
    product_count, stop = 0, left.indptr[row + 1]
    for term in range(left.indptr[row], stop):
        prefetch_element(right.indptr, left.indices[min(term + 2 * _PREFETCH_DISTANCE, stop - 1)])
        upcoming_row = left.indices[min(term + _PREFETCH_DISTANCE, stop - 1)]
        prefetch_start = right.indptr[upcoming_row]
        prefetch_stop = min(
            right.indptr[upcoming_row + 1], prefetch_start + _MAX_PREFETCHED_ENTRIES
        )
        for entry in range(prefetch_start, prefetch_stop, 16):
            # Sixteen entries are one cache line of indices and two of values.
            prefetch_element(right.indices, entry)
            prefetch_element(right.data, entry)
            prefetch_element(right.data, entry + 8)
        product_count += _accumulate_right_row(right, left.indices[term], left.data[term], sums)
    return product_count


@inline
def _compute_tie_threshold(score: float) -> float:
    """Return a positive value below which no value rounds to `score`."""
    return max(score * (1 - 1e-15) - 1e-12, _ROUNDING_MARGIN)


@inline
def _push_positive_hit(
    scores: Array, columns: Array, hit_count: int, value: float, column: int
) -> int:
    score = round_score(value, False)
    return push_hit(scores, columns, hit_count, score, column) if score > 0 else hit_count


@noinline
def _select_by_sparse_rows(
    product: MatrixProduct, row: int, row_scale: float, sums: Array, scores: Array, columns: Array
) -> int:
    """Select the top sums by rereading the rows of `right`. Clear `sums`; return the hit count."""
    left, right = product.left, product.right
    hit_count, threshold = 0, _ROUNDING_MARGIN
    for right_row in left.indices[left.indptr[row] : left.indptr[row + 1]]:
        for column in right.indices[right.indptr[right_row] : right.indptr[right_row + 1]]:
            value = sums[column] * product.column_scales[column] * row_scale
            sums[column] = 0.0
            if value >= threshold:
                hit_count = _push_positive_hit(scores, columns, hit_count, value, column)
                if hit_count == len(scores):
                    threshold = _compute_tie_threshold(scores[0])
    return hit_count


@inline
def _load_scaled_sums(sums: Array, column_scales: Array, row_scale: float, offset: int) -> Lanes:
    return load_lanes(sums, offset, LANES) * load_lanes(column_scales, offset, LANES) * row_scale


@inline
def _estimate_threshold(sums: Array, column_scales: Array, row_scale: float, k: int) -> float:
    """Return a value that at least `k` scaled sums reach, or 0.

    It is the k-th largest of the maxima of `SCAN_BLOCK_SIZE` interleaved subsets of the first sums.
    """
    maxima = allocate_stack_array(SCAN_BLOCK_SIZE, np.float64)
    for lane_offset in range(0, SCAN_BLOCK_SIZE, LANES):
        lane_maxima = broadcast_scalar(0.0)
        for offset in range(lane_offset, min(len(sums), _THRESHOLD_SAMPLE_SIZE), SCAN_BLOCK_SIZE):
            values = _load_scaled_sums(sums, column_scales, row_scale, offset)
            lane_maxima = maximum(values, lane_maxima)
        store_lanes(maxima, lane_offset, lane_maxima)
    threshold = 0.0
    for value in maxima:
        rank = 0
        for lane_offset in range(0, SCAN_BLOCK_SIZE, LANES):
            rank += count_bits(load_lanes(maxima, lane_offset, LANES) >= value)
        threshold = max(threshold, value if rank >= k else 0.0)
    return threshold


@noinline
def _select_by_scan(
    column_scales: Array, row_scale: float, sums: Array, scores: Array, columns: Array
) -> int:
    """Select the top sums in one sequential scan. Clear `sums`; return the hit count.

    The lower column wins a tie, so once the heap is full a later column needs a higher score.
    """
    hit_count = 0
    initial_threshold = _estimate_threshold(sums, column_scales, row_scale, len(scores))
    threshold = _compute_tie_threshold(initial_threshold)
    for offset in range(0, len(sums), SCAN_BLOCK_SIZE):
        mask = 0
        for lane_offset in range(0, SCAN_BLOCK_SIZE, LANES):
            values = _load_scaled_sums(sums, column_scales, row_scale, offset + lane_offset)
            mask |= (values >= threshold) << lane_offset
        while mask:
            column = offset + find_lowest_bit(mask)
            mask &= mask - 1
            value = sums[column] * column_scales[column] * row_scale
            hit_count = _push_positive_hit(scores, columns, hit_count, value, column)
            if hit_count == len(scores):
                threshold = max(threshold, scores[0] * (1 - 1e-15) + _ROUNDING_MARGIN)
        for lane_offset in range(0, SCAN_BLOCK_SIZE, LANES):
            store_lanes(sums, offset + lane_offset, broadcast_scalar(0.0))
    return hit_count


@kernel
def find_top_entries(
    product: MatrixProduct,
    row_indices: Array,
    query_range: tuple[int, int],
    k: int,
    sums: Array,
    hits: HitArrays,
    output_size: int,
) -> tuple[int, int]:
    """Append to `hits` the top `k` positive entries of each of `row_indices` in `query_range`.

    Return the next query to process and the new `output_size`. `sums` contains zeros on entry and
    on return.
    """
    cost = 0
    for query in range(query_range[0], query_range[1]):
        if cost > _MAX_PRODUCTS_PER_CALL:
            return query, output_size
        row = row_indices[query]
        product_count = _accumulate_product_row(product.left, product.right, row, sums)
        for entry in range(product.excluded_indptr[row], product.excluded_indptr[row + 1]):
            sums[product.excluded_indices[entry]] = 0.0
        row_scale = product.row_scales[row] if len(product.row_scales) else 1.0
        scores = hits[2][output_size : output_size + k]
        columns = hits[1][output_size : output_size + k]
        if product_count * _SEQUENTIAL_SCAN_SPEEDUP > len(sums):
            hit_count = _select_by_scan(product.column_scales, row_scale, sums, scores, columns)
        else:
            hit_count = _select_by_sparse_rows(product, row, row_scale, sums, scores, columns)
        hit_stop = output_size + hit_count
        output_size = compact_hits(hits, output_size, query, output_size, hit_stop, k)
        cost += product_count + 100 * hit_count
    return query_range[1], output_size
