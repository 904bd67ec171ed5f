"""The int8 screen: staged dot products with early termination.

Every pair is multiplied in full tiles up to an adaptive stage, the depth. A panel is dropped if all
of its upper bounds are below the query's threshold. The other panels enter a worklist and advance
one stage at a time, with smaller radii at each. Those that pass the last stage become candidates.
"""

from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.candidates import (
    UPPER_TRIANGLE,
    CandidateBuffer,
    add_candidates,
    compute_threshold_mask,
)
from costheta.kernels.int8_codes import QueryCodes, RowCodes
from costheta.kernels.int8_tile import INSTRUCTION, PANEL_ROWS, multiply_tile
from costheta.kernels.jit import inline, kernel
from costheta.kernels.simd import (
    Lanes,
    allocate_stack_array,
    assume,
    compute_nonzero_mask,
    find_lowest_bit,
    get_lane_count,
    load_lanes,
    multiply_add,
    to_float32,
)

IndexRange = tuple[int, int]  # start, stop

TILE_QUERIES = INSTRUCTION.tile_queries
TILE_PANELS = INSTRUCTION.tile_panels
TILE_ROWS = TILE_PANELS * PANEL_ROWS

_TileMask = np.dtype(f"int{TILE_ROWS}").type
_BATCH_SLOTS = 120  # their sums fit in the per-core caches
_BATCH_PAIRS = _BATCH_SLOTS * TILE_ROWS
_ENTRIES_PER_LOAD = 64
_BATCH_ENTRIES = _BATCH_SLOTS * TILE_PANELS + _ENTRIES_PER_LOAD

# The depth adapts to keep the fraction of panels that pass it within a target range. A stage costs
# four times as much on the worklist as in a full tile. With few queries, however, the scan is
# memory-bound, so a lower depth is faster because it reads fewer panels.
_TARGET_PASS_RATES = (0.08, 0.25)
_MEMORY_BOUND_PASS_RATES = (0.2, 0.5)
_MIN_COMPUTE_BOUND_QUERIES = 4
_PROBING = -1  # a backoff value: the previous batch reduced the depth
_MAX_BACKOFF_BATCHES = 200


class _Worklist(NamedTuple):
    """The state of a batch. A slot is a (query, row tile) pair. An entry is a panel of a slot."""

    slot_queries: Array  # int32 (slot)
    slot_rows: Array  # int64 (slot): the tile's first row
    sums: Array  # int32 (entry * row in panel)
    active_masks: Array  # uint16 (entry): one bit per row that has passed every stage so far
    active_entries: Array  # int32: the entries whose mask is nonzero


class Int8Scan(NamedTuple):
    """The operands of a scan, and its adaptive state."""

    queries: QueryCodes
    first_query: int  # the global index of the first of `queries`
    query_range: IndexRange  # the indices in `queries` to screen
    corpus: RowCodes
    valid_bits: Array  # uint16 (panel): one bit per row that may be a hit
    depth_state: Array  # int64 (2): the depth, and the batches to wait before reducing it


@kernel
def scan_row_blocks(
    scan: Int8Scan, candidates: CandidateBuffer, row_blocks: Array, max_candidates: int
) -> int:
    """Screen `row_blocks` until `max_candidates` is exceeded. Return the blocks completed."""
    worklist = _Worklist(
        allocate_stack_array(_BATCH_SLOTS, np.int32),
        allocate_stack_array(_BATCH_SLOTS, np.int64),
        allocate_stack_array(_BATCH_PAIRS, np.int32),
        allocate_stack_array(_BATCH_ENTRIES, np.uint16),
        allocate_stack_array(_BATCH_ENTRIES, np.int32),
    )
    query_start, query_stop = scan.query_range
    batch_row_count = max(1, _BATCH_SLOTS // (query_stop - query_start)) * TILE_ROWS
    for block in range(len(row_blocks)):
        if candidates.size[0] > max_candidates:
            return block
        for row_start in range(row_blocks[block, 0], row_blocks[block, 1], batch_row_count):
            row_range = row_start, min(row_start + batch_row_count, row_blocks[block, 1])
            query_limit = query_stop
            if candidates.pair_filter.pair_mode == UPPER_TRIANGLE:
                query_limit = min(query_stop, row_range[1] - scan.first_query)
            for batch_start in range(query_start, query_limit, _BATCH_SLOTS):
                query_range = batch_start, min(batch_start + _BATCH_SLOTS, query_limit)
                _scan_batch(scan, worklist, candidates, query_range, row_range)
    return len(row_blocks)


@inline
def _scan_batch(
    scan: Int8Scan,
    worklist: _Worklist,
    candidates: CandidateBuffer,
    query_range: IndexRange,
    row_range: IndexRange,
) -> None:
    depth, last_stage = scan.depth_state[0], len(scan.corpus.panels) - 1
    slot_count = 0
    for row in range(row_range[0], row_range[1], TILE_ROWS):
        valid_bits = _load_tile_valid_bits(scan.valid_bits, row)
        if valid_bits:
            _multiply_to_depth(scan, worklist, query_range, row, depth, slot_count)
            _write_active_masks(
                scan, worklist, candidates, query_range, row, valid_bits, depth, slot_count
            )
            slot_count += query_range[1] - query_range[0]

    active_count = _list_active_entries(worklist, slot_count * TILE_PANELS)
    if slot_count:
        _adapt_depth(scan, depth, active_count / (slot_count * TILE_PANELS))

    stage = depth
    while active_count and stage < last_stage:
        stage += 1
        active_count = _advance_stage(scan, worklist, candidates, active_count, stage)
    for entry in worklist.active_entries[:active_count]:
        query, row = _locate_entry(worklist, entry)
        sums = _load_entry_sums(worklist, entry)
        lower_bounds, upper_bounds = _compute_bounds(scan, query, row, sums, last_stage)
        global_query, active_mask = scan.first_query + query, worklist.active_masks[entry]
        add_candidates(candidates, global_query, row, lower_bounds, upper_bounds, active_mask)


@inline
def _adapt_depth(scan: Int8Scan, depth: int, pass_rate: float) -> None:
    """Move the depth one stage toward the target range of `pass_rate`."""
    is_memory_bound = scan.query_range[1] - scan.query_range[0] < _MIN_COMPUTE_BOUND_QUERIES
    min_rate, max_rate = _MEMORY_BOUND_PASS_RATES if is_memory_bound else _TARGET_PASS_RATES
    backoff = scan.depth_state[1]
    if pass_rate < min_rate:
        new_state = (depth, backoff - 1) if backoff > 0 else (max(depth - 1, 0), _PROBING)
        scan.depth_state[0], scan.depth_state[1] = new_state
    elif pass_rate > max_rate and depth < len(scan.corpus.panels) - 1:
        # The rate can jump from 0 to 1 in one stage, so back off after an expensive probe.
        penalty = (pass_rate - max_rate) ** 2 if backoff == _PROBING else 0.0
        scan.depth_state[0], scan.depth_state[1] = depth + 1, int(_MAX_BACKOFF_BATCHES * penalty)
    elif backoff == _PROBING:
        scan.depth_state[1] = 0


@inline
def _load_tile_valid_bits(valid_bits: Array, first_row: int) -> int:
    tile_bits = 0
    for panel in range(TILE_PANELS):
        tile_bits |= int(valid_bits[first_row // PANEL_ROWS + panel]) << (panel * PANEL_ROWS)
    return tile_bits


@inline
def _compute_bounds(
    scan: Int8Scan, query: int, first_row: int, sums: Lanes, stage: int
) -> tuple[Lanes, Lanes]:
    """Return the lower and upper bounds on the scores of `query` with the rows from `first_row`."""
    assume((query | stage) >= 0)
    queries, corpus, row_count = scan.queries, scan.corpus, get_lane_count(sums)
    code_dots = to_float32(sums - queries.offset_corrections[stage, query])
    estimates = multiply_add(
        code_dots * load_lanes(corpus.scales, first_row, row_count),
        queries.scales[query],
        load_lanes(corpus.axis_components, first_row, row_count) * queries.axis_components[query],
    )
    row_radii = load_lanes(corpus.radii[stage], first_row, row_count)
    query_radius = queries.radii[stage, query]
    lower_bounds = multiply_add(row_radii, -query_radius, estimates)
    upper_bounds = multiply_add(row_radii, query_radius, estimates)
    return lower_bounds, upper_bounds


@inline
def _multiply_to_depth(
    scan: Int8Scan,
    worklist: _Worklist,
    query_range: IndexRange,
    first_row: int,
    depth: int,
    first_slot: int,
) -> None:
    arrays = scan.queries.words, scan.corpus.panels, worklist.sums
    stage_range = 0, depth + 1
    query = query_range[0]
    while query < query_range[1]:
        starts = query, first_row // PANEL_ROWS, (first_slot + query - query_range[0]) * TILE_ROWS
        if query + TILE_QUERIES <= query_range[1]:
            multiply_tile(arrays, starts, stage_range, TILE_QUERIES, TILE_PANELS, False)
            query += TILE_QUERIES
        else:
            multiply_tile(arrays, starts, stage_range, 1, TILE_PANELS, False)
            query += 1


@inline
def _write_active_masks(
    scan: Int8Scan,
    worklist: _Worklist,
    candidates: CandidateBuffer,
    query_range: IndexRange,
    first_row: int,
    valid_bits: int,
    depth: int,
    first_slot: int,
) -> None:
    slot_masks = worklist.active_masks.view(_TileMask)
    for query in range(query_range[0], query_range[1]):
        slot = first_slot + query - query_range[0]
        assume(slot >= 0)
        sums = load_lanes(worklist.sums, slot * TILE_ROWS, TILE_ROWS)
        upper_bounds = _compute_bounds(scan, query, first_row, sums, depth)[1]
        mask = compute_threshold_mask(upper_bounds, candidates, scan.first_query + query, first_row)
        slot_masks[slot] = mask & valid_bits
        worklist.slot_queries[slot] = query
        worklist.slot_rows[slot] = first_row


@inline
def _list_active_entries(worklist: _Worklist, entry_count: int) -> int:
    """Fill `worklist.active_entries`, and return their count."""
    active_count = 0
    for offset in range(0, entry_count, _ENTRIES_PER_LOAD):
        mask = compute_nonzero_mask(load_lanes(worklist.active_masks, offset, _ENTRIES_PER_LOAD))
        remaining_count = entry_count - offset
        mask &= -1 if remaining_count >= _ENTRIES_PER_LOAD else (1 << remaining_count) - 1
        while mask:
            worklist.active_entries[active_count] = offset + find_lowest_bit(mask)
            mask &= mask - 1
            active_count += 1
    return active_count


@inline
def _locate_entry(worklist: _Worklist, entry: int) -> tuple[int, int]:
    """Return the query of `entry` and the first row of its panel."""
    assume(entry >= 0)
    slot, panel = divmod(entry, TILE_PANELS)
    query = worklist.slot_queries[slot]
    row = worklist.slot_rows[slot] + panel * PANEL_ROWS
    assume((query | row) >= 0)
    return query, row


@inline
def _load_entry_sums(worklist: _Worklist, entry: int) -> Lanes:
    return load_lanes(worklist.sums, entry * PANEL_ROWS, PANEL_ROWS)


@inline
def _advance_stage(
    scan: Int8Scan, worklist: _Worklist, candidates: CandidateBuffer, active_count: int, stage: int
) -> int:
    """Add `stage` to the sums of the active entries, filter them, and return their new count."""
    arrays = scan.queries.words, scan.corpus.panels, worklist.sums
    for entry in worklist.active_entries[:active_count]:
        query, row = _locate_entry(worklist, entry)
        starts = query, row // PANEL_ROWS, entry * PANEL_ROWS
        multiply_tile(arrays, starts, (stage, stage + 1), 1, 1, True)
    for entry in worklist.active_entries[:active_count]:
        query, row = _locate_entry(worklist, entry)
        sums = _load_entry_sums(worklist, entry)
        upper_bounds = _compute_bounds(scan, query, row, sums, stage)[1]
        worklist.active_masks[entry] &= compute_threshold_mask(
            upper_bounds, candidates, scan.first_query + query, row
        )
    kept_count = 0
    for entry in worklist.active_entries[:active_count]:
        assume((entry | kept_count) >= 0)
        worklist.active_entries[kept_count] = entry
        kept_count += worklist.active_masks[entry] != 0
    return kept_count
