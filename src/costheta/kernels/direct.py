"""A complete top-k search in one call, with a float32 screen on the original values.

With few queries or few rows, preparing either operand would cost more than it saves.
"""

import math
from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.candidates import insert_lower_bound
from costheta.kernels.jit import inline, kernel
from costheta.kernels.ranking import HitArrays, compact_hits, push_hit
from costheta.kernels.scores import compute_search_score
from costheta.kernels.simd import (
    LANES,
    Lanes,
    allocate_stack_array,
    find_lowest_bit,
    get_lane,
    load_lanes,
    load_masked,
    multiply_add,
    store_lanes,
    sum_lanes,
    to_float32,
    zeros,
)

QUERY_BLOCK_SIZE = 4  # queries that reuse each load of a row
MAX_K = 256
MAX_DIMENSION_COUNT = 4096
NEEDS_FALLBACK = -1

_WIDE_LANES = 2 * LANES
_CHUNK_ROWS = 256  # rows that are screened before their candidates are scored

# If both norms are in this range, no significant term overflows or underflows float32.
_SAFE_NORM_RANGE = (1e-12, 1e12)

# The size of a stack array must be a compile-time constant.
_BLOCK_VALUE_COUNT = QUERY_BLOCK_SIZE * MAX_DIMENSION_COUNT
_BLOCK_ESTIMATE_COUNT = QUERY_BLOCK_SIZE * _CHUNK_ROWS
_BLOCK_BOUND_COUNT = QUERY_BLOCK_SIZE * MAX_K


class _SearchOptions(NamedTuple):
    k: int
    min_score: float
    as_dot: bool
    error_bound: float  # of a float32 cosine


class _QueryBlock(NamedTuple):
    """The state of a block of queries, one per slot, and of the current chunk of rows."""

    unit_queries: Array  # (slot * padded dimension count)
    sorted_bounds: Array  # (slot * MAX_K)
    hit_counts: Array  # (slot)
    estimates: Array  # (slot * row in chunk): dot products with the unit query
    row_norms: Array  # (row in chunk)
    row_indices: Array  # (row in chunk)


@kernel
def search_top_k(
    queries: Array,
    corpus: Array,
    row_indices: Array,
    option_values: tuple[int, float, bool, float],
    hits: HitArrays,
) -> int:
    """Write each query's sorted top k among `row_indices`, and return the total hit count.

    An empty `row_indices` selects all rows. `hits` has capacity for k hits per query. The vectors
    may be unvalidated: the result is `NEEDS_FALLBACK` if a norm is outside the safe range, or if
    ties require too many exact scores.
    """
    options = _SearchOptions(*option_values)
    row_count = len(row_indices) or len(corpus)
    block = _QueryBlock(
        allocate_stack_array(_BLOCK_VALUE_COUNT, np.float32),
        allocate_stack_array(_BLOCK_BOUND_COUNT, np.float32),
        allocate_stack_array(QUERY_BLOCK_SIZE, np.int64),
        allocate_stack_array(_BLOCK_ESTIMATE_COUNT, np.float32),
        allocate_stack_array(_CHUNK_ROWS, np.float32),
        allocate_stack_array(_CHUNK_ROWS, np.int64),
    )
    hit_count, k = 0, options.k
    score_budget = len(queries) * (row_count // 8 + 16 * k + _CHUNK_ROWS)
    for first_query in range(0, len(queries), QUERY_BLOCK_SIZE):
        slot_count = min(QUERY_BLOCK_SIZE, len(queries) - first_query)
        heaps_start = hit_count
        for slot in range(slot_count):
            if not _initialize_slot(block, slot, queries[first_query + slot], options):
                return NEEDS_FALLBACK
        for chunk_start in range(0, row_count, _CHUNK_ROWS):
            chunk_size = min(_CHUNK_ROWS, row_count - chunk_start)
            for offset in range(chunk_size):
                block.row_indices[offset] = (
                    row_indices[chunk_start + offset] if len(row_indices) else chunk_start + offset
                )
            if score_budget < 0 or not _estimate_chunk(block, slot_count, corpus, chunk_size):
                return NEEDS_FALLBACK
            for slot in range(slot_count):
                heap_start = heaps_start + slot * k
                heap = hits[2][heap_start:][:k], hits[1][heap_start:][:k]
                score_budget -= _collect_chunk_hits(
                    block, slot, chunk_size, queries[first_query + slot], corpus, options, heap
                )
        for slot in range(slot_count):
            heap_start = heaps_start + slot * k
            query_index = first_query + slot
            heap_stop = heap_start + block.hit_counts[slot]
            hit_count = compact_hits(hits, hit_count, query_index, heap_start, heap_stop, k)
    return hit_count


@inline
def _round_up_to_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inline
def _make_lane_mask(lane_count: int) -> int:
    return (1 << min(lane_count, LANES)) - 1


@inline
def _is_safe_norm(norm: float) -> bool:
    return _SAFE_NORM_RANGE[0] < norm < _SAFE_NORM_RANGE[1]


@inline
def _initialize_slot(block: _QueryBlock, slot: int, query: Array, options: _SearchOptions) -> bool:
    """Normalize `query` into `slot` and reset its state. Return whether its norm is safe."""
    unit_query = block.unit_queries[slot * _round_up_to_lanes(len(query)) :]
    squares = zeros(LANES)
    for offset in range(0, len(query), LANES):
        values = to_float32(load_masked(query, offset, len(query)))
        squares = multiply_add(values, values, squares)
        store_lanes(unit_query, offset, values)
    norm = np.sqrt(sum_lanes(squares))
    for offset in range(0, len(query), LANES):
        store_lanes(unit_query, offset, load_lanes(unit_query, offset, LANES) * (1 / norm))
    sorted_bounds = block.sorted_bounds[slot * MAX_K :][: _round_up_to_lanes(options.k)]
    sorted_bounds[: options.k] = options.min_score / norm if options.as_dot else options.min_score
    sorted_bounds[options.k :] = math.inf
    block.hit_counts[slot] = 0
    return _is_safe_norm(norm)


@inline
def _estimate_chunk(block: _QueryBlock, slot_count: int, corpus: Array, chunk_size: int) -> bool:
    """Compute a chunk's estimates and row norms. Return whether every norm is safe."""
    is_safe = True
    for offset in range(chunk_size):
        row = corpus[block.row_indices[offset]]
        if slot_count == 1:
            block.estimates[offset], squared_norm = _multiply_single_query(row, block.unit_queries)
        else:
            dots = _multiply_query_block(row, block.unit_queries, slot_count)
            for slot in range(QUERY_BLOCK_SIZE):
                block.estimates[slot * _CHUNK_ROWS + offset] = dots[slot]
            squared_norm = dots[QUERY_BLOCK_SIZE]
        block.row_norms[offset] = np.sqrt(squared_norm)
        is_safe &= _is_safe_norm(block.row_norms[offset])
    return is_safe


@inline
def _multiply_single_query(row: Array, unit_query: Array) -> tuple[float, float]:
    """Return (row.unit_query, row.row). Double-width vectors hide the latency of FMA."""
    dots = squares = zeros(_WIDE_LANES)
    tail_start = len(row) - len(row) % _WIDE_LANES
    for offset in range(0, tail_start, _WIDE_LANES):
        values = to_float32(load_lanes(row, offset, _WIDE_LANES))
        dots = multiply_add(values, load_lanes(unit_query, offset, _WIDE_LANES), dots)
        squares = multiply_add(values, values, squares)
    if tail_start == len(row):
        return sum_lanes(dots), sum_lanes(squares)
    tail_dots = tail_squares = zeros(LANES)
    for offset in range(tail_start, len(row), LANES):
        tail_values = to_float32(load_masked(row, offset, len(row)))
        tail_dots = multiply_add(tail_values, load_lanes(unit_query, offset, LANES), tail_dots)
        tail_squares = multiply_add(tail_values, tail_values, tail_squares)
    return sum_lanes(dots) + sum_lanes(tail_dots), sum_lanes(squares) + sum_lanes(tail_squares)


@inline
def _multiply_query_block(row: Array, unit_queries: Array, slot_count: int) -> tuple[float, ...]:
    """Return the dot products of `row` with four queries and with itself.

    If `slot_count` is below 4, the unused slots repeat the last query.
    """
    tail_start = len(row) - len(row) % LANES
    stride = _round_up_to_lanes(len(row))
    zero = zeros(LANES)
    query_starts = stride, min(2, slot_count - 1) * stride, (slot_count - 1) * stride
    sums = zero, zero, zero, zero, zero
    for offset in range(0, tail_start, LANES):
        values = to_float32(load_lanes(row, offset, LANES))
        sums = _add_block_products(sums, values, unit_queries, offset, query_starts)
    if tail_start < len(row):
        values = to_float32(load_masked(row, tail_start, len(row)))
        sums = _add_block_products(sums, values, unit_queries, tail_start, query_starts)
    return (
        sum_lanes(sums[0]),
        sum_lanes(sums[1]),
        sum_lanes(sums[2]),
        sum_lanes(sums[3]),
        sum_lanes(sums[4]),
    )


@inline
def _add_block_products(
    sums: tuple[Lanes, ...],
    values: Lanes,
    unit_queries: Array,
    offset: int,
    query_starts: tuple[int, int, int],  # of slots 1 to 3
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    return (
        multiply_add(values, load_lanes(unit_queries, offset, LANES), sums[0]),
        multiply_add(values, load_lanes(unit_queries, query_starts[0] + offset, LANES), sums[1]),
        multiply_add(values, load_lanes(unit_queries, query_starts[1] + offset, LANES), sums[2]),
        multiply_add(values, load_lanes(unit_queries, query_starts[2] + offset, LANES), sums[3]),
        multiply_add(values, values, sums[4]),
    )


@inline
def _compute_bounds(
    block: _QueryBlock, slot: int, offset: int, options: _SearchOptions
) -> tuple[Lanes, Lanes]:
    """Return the lower and upper bounds on the scores of the chunk's rows from `offset`."""
    dots = load_lanes(block.estimates, slot * _CHUNK_ROWS + offset, LANES)
    norms = load_lanes(block.row_norms, offset, LANES)
    if options.as_dot:
        return dots - norms * options.error_bound, dots + norms * options.error_bound
    return dots / norms - options.error_bound, dots / norms + options.error_bound


@inline
def _collect_chunk_hits(
    block: _QueryBlock,
    slot: int,
    chunk_size: int,
    query: Array,
    corpus: Array,
    options: _SearchOptions,
    heap: tuple[Array, Array],
) -> int:
    """Raise the threshold from a chunk's lower bounds, then score the rows that can reach it.

    Return the number of exact scores computed. The threshold is `sorted_bounds[0]`.
    """
    sorted_bounds = block.sorted_bounds[slot * MAX_K :][: _round_up_to_lanes(options.k)]
    scored_count = 0
    for offset in range(0, chunk_size, LANES):
        lower_bounds = _compute_bounds(block, slot, offset, options)[0]
        mask = (lower_bounds >= sorted_bounds[0]) & _make_lane_mask(chunk_size - offset)
        while mask:
            insert_lower_bound(sorted_bounds, get_lane(lower_bounds, find_lowest_bit(mask)))
            mask &= mask - 1
    for offset in range(0, chunk_size, LANES):
        upper_bounds = _compute_bounds(block, slot, offset, options)[1]
        mask = (upper_bounds >= sorted_bounds[0]) & _make_lane_mask(chunk_size - offset)
        while mask:
            row = block.row_indices[offset + find_lowest_bit(mask)]
            mask &= mask - 1
            score = compute_search_score(query, corpus[row], options.as_dot, 0.0)
            scored_count += 1
            if score >= options.min_score:
                block.hit_counts[slot] = push_hit(
                    heap[0], heap[1], block.hit_counts[slot], score, row
                )
    return scored_count
