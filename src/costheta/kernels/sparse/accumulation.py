"""The accumulation screen: term-at-a-time float32 sums, over one tile of rows at a time."""

from typing import Any

import numpy as np

from costheta._typing import Array
from costheta.kernels.candidates import CandidateBuffer
from costheta.kernels.jit import inline, noinline
from costheta.kernels.simd import (
    LANES,
    assume,
    broadcast_scalar,
    find_lowest_bit,
    load_lanes,
    maximum,
    multiply_add,
    store_lanes,
)
from costheta.kernels.sparse.inverted_index import (
    END_OF_LIST,
    MIN_WEIGHT,
    Postings,
    QueryState,
    QueryTerms,
    Scratch,
    ScreenedCorpus,
    add_estimated_candidate,
    claim_row,
    get_threshold,
    to_screen_weight,
)

EMPTY_SUM = np.float32(-0.0)  # distinct from a sum that cancels, which is +0
SMALL_TILE_ROWS = 6144  # fits in the L1 cache; short posting lists use all of `Scratch.sums`
SCAN_BLOCK_SIZE = 64  # the size of `Scratch.sums` is a multiple of this

_SEQUENTIAL_SCAN_SPEEDUP = 32  # per sum, relative to reading the sums through the posting lists


@inline
def _bisect_left(row_indices: Array, low: int, high: int, row: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if row_indices[middle] < row else (low, middle)
    return low


@noinline
def _accumulate_postings(
    row_indices: Array,
    weights: Array,
    posting: int,
    query_weight: np.float32,
    sums: Array,
    tile_start: int,
    tile_stop: int,
) -> int:
    """Accumulate one list from `posting` to the end of the tile, and return the next posting."""
    while True:
        assume(posting >= 0)
        slot = np.int64(row_indices[posting]) - tile_start
        if slot >= tile_stop - tile_start:
            return posting
        assume(slot >= 0)
        sums[slot] += query_weight * weights[posting]
        posting += 1


@inline
def _accumulate_tile(
    postings: Postings,
    sums: Array,
    terms: QueryTerms,
    term_count: int,
    tile_start: int,
    tile_stop: int,
) -> int:
    """Advance every term's cursor through the tile, and return the number of postings read."""
    posting_count = 0
    for term in range(term_count):
        posting = terms.tile_starts[term] = terms.cursors[term]
        weight = to_screen_weight(terms.weights[term])
        terms.cursors[term] = _accumulate_postings(
            postings.row_indices, postings.weights, posting, weight, sums, tile_start, tile_stop
        )
        posting_count += terms.cursors[term] - posting
    return posting_count


@noinline
def _accumulate_dense_column(
    column: Array, query_weight: np.float32, sums: Array, tile_start: int, tile_stop: int
) -> None:
    """Add `query_weight * column`. The weight must be positive, to preserve `EMPTY_SUM`."""
    for offset in range(0, tile_stop - tile_start, LANES):
        weights = load_lanes(column, tile_start + offset, LANES)
        new_sums = multiply_add(weights, query_weight, load_lanes(sums, offset, LANES))
        store_lanes(sums, offset, new_sums)


@inline
def _initialize_cursors(postings: Postings, terms: QueryTerms, query: QueryState) -> int:
    """Set the cursors, list the dense terms, and return their count.

    A dense term's cursor starts at the end of its list, so its postings are never read.
    """
    dense_count = 0
    for term in range(query.term_count):
        column = terms.columns[term]
        start, stop = postings.indptr[column], postings.indptr[column + 1] - 1
        if postings.dense_indices[column] >= 0 and terms.weights[term] > 0:
            start = stop
            terms.dense_terms[dense_count] = term
            dense_count += 1
        terms.cursors[term] = (
            _bisect_left(postings.row_indices, start, stop, query.first_row)
            if query.first_row
            else start
        )
    return dense_count


@inline
def _clear_blocks_below(sums: Array, offset: int, stop: int, min_sum: np.float32) -> int:
    """Clear blocks of `sums` from `offset` until one reaches `min_sum`, and return its offset."""
    while offset < stop:
        maxima = load_lanes(sums, offset, LANES)
        for i in range(1, SCAN_BLOCK_SIZE // LANES):
            maxima = maximum(load_lanes(sums, offset + i * LANES, LANES), maxima)
        if maxima >= min_sum:
            break
        for i in range(SCAN_BLOCK_SIZE // LANES):
            store_lanes(sums, offset + i * LANES, broadcast_scalar(EMPTY_SUM))
        offset += SCAN_BLOCK_SIZE
    return offset


@inline
def _has_products(row_sum: np.float32) -> bool:
    return row_sum != 0 or not np.signbit(row_sum)


@inline
def _compute_min_sum(
    candidates: CandidateBuffer, query: QueryState, error_bound: float
) -> np.float32:
    return np.float32(
        -np.inf if query.error_bound else get_threshold(candidates, query) - error_bound
    )


@inline
def _test_row_sum(
    candidates: CandidateBuffer,
    corpus: ScreenedCorpus,
    scratch: Scratch,
    query: QueryState,
    row: int,
    row_sum: Any,
    min_sum: np.float32,
    error_bound: float,
) -> np.float32:
    """Add `row` as a candidate if `row_sum` reaches `min_sum`, and return the new `min_sum`."""
    if (
        row_sum < min_sum
        or not _has_products(row_sum)
        or not claim_row(corpus, scratch, query, row)
    ):
        return min_sum
    add_estimated_candidate(candidates, query.query_index, row, row_sum, error_bound)
    return _compute_min_sum(candidates, query, error_bound)


@noinline
def screen_by_accumulation(
    candidates: CandidateBuffer,
    corpus: ScreenedCorpus,
    postings: Postings,
    scratch: Scratch,
    terms: QueryTerms,
    query: QueryState,
    posting_count: int,
    error_per_term: float,
) -> None:
    """Add the candidates among the rows that share a column with the query.

    `posting_count` estimates the total size of the query's posting lists. Invariant: between
    tiles, every element of `scratch.sums` is `EMPTY_SUM`.
    """
    sums, row_count = scratch.sums, query.stop_row - query.first_row
    error_bound = (
        query.error_bound
        + error_per_term * (query.term_count + 8)
        + 2 * MIN_WEIGHT * query.term_count
        + 1e-12
    )
    use_small_tiles = posting_count * SMALL_TILE_ROWS > 16 * query.term_count * row_count
    tile_rows = min(SMALL_TILE_ROWS, len(sums)) if use_small_tiles else len(sums)
    dense_count = _initialize_cursors(postings, terms, query)
    tile_stop = query.first_row

    while True:
        # Without dense terms, skip to the first row that has a posting.
        tile_start: Any = tile_stop if dense_count else END_OF_LIST
        for term in range(0 if dense_count else query.term_count):
            tile_start = min(tile_start, np.int64(postings.row_indices[terms.cursors[term]]))
        if tile_start >= query.stop_row:
            return
        tile_stop = min(tile_start + tile_rows, query.stop_row)
        tile_posting_count = _accumulate_tile(
            postings, sums, terms, query.term_count, tile_start, tile_stop
        )
        for term in terms.dense_terms[:dense_count]:
            column = postings.dense_columns[postings.dense_indices[terms.columns[term]]]
            weight = to_screen_weight(terms.weights[term])
            _accumulate_dense_column(column, weight, sums, tile_start, tile_stop)

        min_sum = _compute_min_sum(candidates, query, error_bound)
        if dense_count or tile_posting_count * _SEQUENTIAL_SCAN_SPEEDUP > tile_stop - tile_start:
            # Many sums are set, so scan all of them.
            offset = _clear_blocks_below(sums, 0, tile_stop - tile_start, min_sum)
            while offset < tile_stop - tile_start:
                mask = 0
                for i in range(SCAN_BLOCK_SIZE // LANES):
                    mask |= (load_lanes(sums, offset + i * LANES, LANES) >= min_sum) << i * LANES
                while mask:
                    slot = offset + find_lowest_bit(mask)
                    mask &= mask - 1
                    row, row_sum = tile_start + slot, sums[slot]
                    min_sum = _test_row_sum(
                        candidates, corpus, scratch, query, row, row_sum, min_sum, error_bound
                    )
                for i in range(SCAN_BLOCK_SIZE // LANES):
                    store_lanes(sums, offset + i * LANES, broadcast_scalar(EMPTY_SUM))
                offset = _clear_blocks_below(
                    sums, offset + SCAN_BLOCK_SIZE, tile_stop - tile_start, min_sum
                )
            continue
        # Few sums are set, so find them by reading the postings again.
        for term in range(query.term_count):
            posting, posting_stop = terms.tile_starts[term], terms.cursors[term]
            while posting < posting_stop:
                slot = postings.row_indices[posting] - tile_start
                assume((posting | slot) >= 0)
                row_sum = sums[slot]
                sums[slot] = EMPTY_SUM
                row = tile_start + slot
                min_sum = _test_row_sum(
                    candidates, corpus, scratch, query, row, row_sum, min_sum, error_bound
                )
                posting += 1
