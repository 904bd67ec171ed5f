"""The buffer of candidate pairs that passed a screen, and the thresholds that filter them.

Invariant: a query's threshold never exceeds the score of its worst final hit. A screen adds every
pair whose upper bound reaches the threshold. The k-th largest lower bound is a valid threshold, so
thresholds rise during the scan without exact scores, and most candidates are never scored.

For small k, the k largest lower bounds are kept sorted. For large k, lower bounds are appended to
an unsorted buffer, from which the largest are selected whenever it fills.
"""

from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel, noinline
from costheta.kernels.simd import (
    LANES,
    Lanes,
    assume,
    broadcast_scalar,
    count_bits,
    find_lowest_bit,
    get_lane,
    get_lane_count,
    load_lanes,
    maximum,
    minimum,
    reduce_max,
    shift_lanes_down,
    store_lanes,
)

MAX_SORTED_BOUNDS = 64
_BISECTION_STEPS = 12

# Pair modes: the (query, row) pairs that a self-join considers.
ALL_PAIRS, OFF_DIAGONAL, UPPER_TRIANGLE = range(3)

# The modes of `take_candidates`.
TAKE_NONE, TAKE_LIKELY_TOP_K, TAKE_ALL = range(3)


class Thresholds(NamedTuple):
    """The thresholds of a block of queries. Query q is in slot `q - first_query`."""

    first_query: int
    k: int  # 0 for a fixed threshold
    values: Array  # float32 (slot), padded to a multiple of the tile size
    lower_bounds: Array  # float32 (slot, a multiple of LANES): sorted if k <= MAX_SORTED_BOUNDS
    bound_counts: Array  # int32 (slot): the number of lower bounds, if they are unsorted


class PairFilter(NamedTuple):
    """The pairs that may be hits. An empty array excludes nothing."""

    pair_mode: int
    is_symmetric: bool  # whether (query, row) also adds (row, query), which is then not screened
    excluded_indptr: Array  # int64: a CSR mask with sorted indices
    excluded_indices: Array
    component_ids: Array  # int64 (row): pairs within one component are skipped


class CandidateBuffer(NamedTuple):
    """Candidate pairs and the bounds on their scores. The first `size[0]` entries are set."""

    pair_filter: PairFilter
    thresholds: Thresholds
    size: Array  # int64 (1)
    query_indices: Array  # int64
    row_indices: Array  # int64
    lower_bounds: Array  # float32
    upper_bounds: Array  # float32


@inline
def record_lower_bound(thresholds: Thresholds, slot: int, lower_bound: float) -> None:
    """Record a candidate's `lower_bound`, and raise the threshold in `slot` if possible."""
    assume(slot >= 0)
    if thresholds.k > MAX_SORTED_BOUNDS:
        bound_buffer, bound_count = thresholds.lower_bounds[slot], thresholds.bound_counts[slot]
        bound_buffer[bound_count] = lower_bound
        thresholds.bound_counts[slot] = bound_count + (lower_bound > thresholds.values[slot])
        if thresholds.bound_counts[slot] == len(bound_buffer):
            threshold, kept_count = _select_top_bounds(bound_buffer, thresholds.k)
            thresholds.bound_counts[slot] = kept_count
            thresholds.values[slot] = max(thresholds.values[slot], threshold)
    elif thresholds.k:
        thresholds.values[slot] = max(
            thresholds.values[slot], insert_lower_bound(thresholds.lower_bounds[slot], lower_bound)
        )


@inline
def insert_lower_bound(sorted_bounds: Array, lower_bound: float) -> float:
    """Insert `lower_bound` into `sorted_bounds`, evict the minimum, and return the new minimum.

    `sorted_bounds` contains k float32 values in ascending order, padded with +inf to a multiple of
    `LANES`. The SIMD insertion has no data-dependent branch, unlike a heap update.
    """
    for offset in range(0, len(sorted_bounds), LANES):
        current = load_lanes(sorted_bounds, offset, LANES)
        end = offset + LANES
        next_bound = sorted_bounds[end] if end < len(sorted_bounds) else np.float32(np.inf)
        raised = maximum(current, lower_bound)
        shifted = shift_lanes_down(current, broadcast_scalar(next_bound))
        store_lanes(sorted_bounds, offset, minimum(raised, shifted))
    return sorted_bounds[0]


@noinline
def _select_top_bounds(bound_buffer: Array, k: int) -> tuple[float, int]:
    """Find by bisection a threshold that `k` bounds reach, and keep the bounds that exceed it.

    Return the threshold and the number of bounds kept.
    """
    lane_minima = lane_maxima = load_lanes(bound_buffer, 0, LANES)
    for offset in range(0, len(bound_buffer), LANES):
        lane_minima = minimum(load_lanes(bound_buffer, offset, LANES), lane_minima)
        lane_maxima = maximum(load_lanes(bound_buffer, offset, LANES), lane_maxima)
    low, high = -reduce_max(lane_minima * -1), reduce_max(lane_maxima)
    for _ in range(_BISECTION_STEPS):
        middle = np.float32(0.5 * (low + high))
        passing_count = 0
        for offset in range(0, len(bound_buffer), LANES):
            passing_count += count_bits(load_lanes(bound_buffer, offset, LANES) >= middle)
        low, high = (middle, high) if passing_count >= k else (low, middle)
    kept_count = 0
    for bound in bound_buffer:
        bound_buffer[kept_count] = bound
        kept_count += bound > low
    return low, min(kept_count, k)  # discarding a lower bound never violates the invariant


@inline
def compute_threshold_mask(
    upper_bounds: Lanes, candidates: CandidateBuffer, query: int, first_row: int
) -> int:
    """Return a bitmask of the rows from `first_row` whose upper bound reaches the threshold.

    In a symmetric join, that is the lower of the thresholds of `query` and of the row.
    """
    thresholds = candidates.thresholds
    slot = query - thresholds.first_query
    assume(slot >= 0)
    threshold = thresholds.values[slot]
    if candidates.pair_filter.is_symmetric:
        row_thresholds = load_lanes(thresholds.values, first_row, get_lane_count(upper_bounds))
        return upper_bounds >= minimum(row_thresholds, threshold)
    return upper_bounds >= threshold


@inline
def add_candidates(
    candidates: CandidateBuffer,
    query: int,
    first_row: int,
    lower_bounds: Lanes,
    upper_bounds: Lanes,
    valid_bits: int,
) -> None:
    """Pair `query` with each valid row from `first_row` whose upper bound reaches the threshold."""
    mask = compute_threshold_mask(upper_bounds, candidates, query, first_row) & valid_bits
    while mask:
        lane = find_lowest_bit(mask)
        mask &= mask - 1
        row = first_row + lane
        lower_bound, upper_bound = get_lane(lower_bounds, lane), get_lane(upper_bounds, lane)
        add_candidate_pair(candidates, query, row, lower_bound, upper_bound)


@inline
def add_candidate_pair(
    candidates: CandidateBuffer, query: int, row: int, lower_bound: float, upper_bound: float
) -> None:
    """Add (`query`, `row`) if the pair filter allows it, and its transpose in a symmetric join."""
    if _is_pair_allowed(candidates.pair_filter, query, row):
        _append_candidate(candidates, query, row, lower_bound, upper_bound)
        if candidates.pair_filter.is_symmetric:
            _append_candidate(candidates, row, query, lower_bound, upper_bound)


@inline
def _is_pair_allowed(pair_filter: PairFilter, query: int, row: int) -> bool:
    if pair_filter.pair_mode == UPPER_TRIANGLE and row <= query:
        return False
    if pair_filter.pair_mode == OFF_DIAGONAL and row == query:
        return False
    component_ids = pair_filter.component_ids
    return not (len(component_ids) and component_ids[query] == component_ids[row])


@inline
def _append_candidate(
    candidates: CandidateBuffer, query: int, row: int, lower_bound: float, upper_bound: float
) -> None:
    pair_filter, thresholds = candidates.pair_filter, candidates.thresholds
    if len(pair_filter.excluded_indices) and _is_excluded(
        pair_filter.excluded_indptr, pair_filter.excluded_indices, query, row
    ):
        return
    slot, size = query - thresholds.first_query, candidates.size[0]
    assume((slot | size) >= 0)
    candidates.query_indices[size] = query
    candidates.row_indices[size] = row
    candidates.lower_bounds[size] = lower_bound
    candidates.upper_bounds[size] = upper_bound
    candidates.size[0] = size + (upper_bound >= thresholds.values[slot])
    record_lower_bound(thresholds, slot, lower_bound)


@noinline
def _is_excluded(indptr: Array, indices: Array, query: int, row: int) -> bool:
    low, high = indptr[query], indptr[query + 1]
    while low < high:
        middle = (low + high) // 2
        if indices[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low < indptr[query + 1] and indices[low] == row


@kernel
def add_tile_candidates(
    candidates: CandidateBuffer,
    estimates: Array,
    error_bounds: Array,
    valid_bits: Array,
    first_query: int,
    first_row: int,
) -> None:
    """Add the candidates in a tile, given that `|estimates[i, j] - score| <= error_bounds[j]`."""
    for index in range(len(estimates)):
        for offset in range(0, estimates.shape[1], LANES):
            estimate = load_lanes(estimates[index], offset, LANES)
            error_bound = load_lanes(error_bounds, offset, LANES)
            row = first_row + offset
            row_bits = valid_bits[row // LANES]
            query = first_query + index
            lower_bounds, upper_bounds = estimate - error_bound, estimate + error_bound
            add_candidates(candidates, query, row, lower_bounds, upper_bounds, row_bits)


@kernel
def add_listed_candidates(
    candidates: CandidateBuffer,
    pairs: Array,
    lower_bounds: Array,
    upper_bounds: Array,
    block_ends: Array,
    row_indices: Array,
    first_query: int,
    max_candidates: int,
) -> int:
    """Add `pairs` by row block until `max_candidates` is exceeded. Return the blocks completed.

    Each pair is (index into `row_indices`, offset from `first_query`), sorted by that index.
    """
    entry = 0
    for block in range(len(block_ends)):
        if candidates.size[0] > max_candidates:
            return block
        while entry < len(pairs) and pairs[entry, 0] < block_ends[block]:
            query = first_query + pairs[entry, 1]
            row = row_indices[pairs[entry, 0]]
            add_candidate_pair(candidates, query, row, lower_bounds[entry], upper_bounds[entry])
            entry += 1
    return len(block_ends)


@kernel
def take_candidates(
    candidates: CandidateBuffer, mode: int, taken_queries: Array, taken_rows: Array
) -> int:
    """Move the candidates that `mode` selects to the output arrays, and return their count.

    Every mode drops the candidates whose upper bound is below the threshold. `TAKE_LIKELY_TOP_K`
    selects those whose lower bound reaches it.
    """
    thresholds = candidates.thresholds
    taken_count = kept_count = 0
    for entry in range(candidates.size[0]):
        query, row = candidates.query_indices[entry], candidates.row_indices[entry]
        lower_bound, upper_bound = candidates.lower_bounds[entry], candidates.upper_bounds[entry]
        threshold = thresholds.values[query - thresholds.first_query]
        tested_bound = lower_bound if mode == TAKE_LIKELY_TOP_K else upper_bound
        is_taken = (tested_bound >= threshold) & (mode != TAKE_NONE)
        # Writing to both outputs and advancing only one avoids an unpredictable branch.
        taken_queries[taken_count] = query
        taken_rows[taken_count] = row
        candidates.query_indices[kept_count] = query
        candidates.row_indices[kept_count] = row
        candidates.lower_bounds[kept_count] = lower_bound
        candidates.upper_bounds[kept_count] = upper_bound
        taken_count += is_taken
        kept_count += (upper_bound >= threshold) & (not is_taken)
    candidates.size[0] = kept_count
    return taken_count
