"""The GPU screen: tensor-core tiles whose products are tested in registers and never stored.

Let a unit query be q = q' + e and a row x = x' + f, where q' and x' are the dequantized codes. Then
q.x = q'.x' + e.x' + q.f, so by Cauchy-Schwarz |q.x - q'.x'| <= |e| |x'| + |f|. This bound and both
scales are folded into the threshold, which leaves one comparison per pair.
"""

import triton
import triton.language as tl

from costheta.kernels.candidates import ALL_PAIRS, UPPER_TRIANGLE
from costheta.kernels.gpu.rows import BOUND_FIELD_COUNT, ERROR, MAX_NORM, SCALE, TILE_ROWS
from costheta.kernels.gpu.scores import load_list_size, pack_key, reserve_slots, unpack_key

_ALL_PAIRS = tl.constexpr(ALL_PAIRS)
_UPPER_TRIANGLE = tl.constexpr(UPPER_TRIANGLE)
_PRODUCT_LIMIT = tl.constexpr(2e9)  # exceeds every dot product of int8 codes, and fits in int32


@triton.jit
def _compute_min_product(
    threshold: tl.tensor,
    inverse_query_scale: tl.tensor,
    query_error: tl.tensor,
    tile_bounds: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    """Return the minimum code product, in the dtype of `sums`, that can reach `threshold`."""
    error_bound = query_error * tl.load(tile_bounds + MAX_NORM) + tl.load(tile_bounds + ERROR)
    min_product = (threshold - error_bound) * inverse_query_scale
    min_product *= 1 / tl.load(tile_bounds + SCALE)
    if sums.dtype == tl.int32:  # truncation never rejects an integer that reaches the bound
        clamped = tl.minimum(min_product, _PRODUCT_LIMIT)
        min_product = tl.where(min_product > -_PRODUCT_LIMIT, clamped, -_PRODUCT_LIMIT)
    return min_product.to(sums.dtype)


@triton.jit
def _pack_mask(pass_mask: tl.tensor) -> tl.tensor:
    """Pack `pass_mask` into words of 32 rows. The tile's row permutation avoids warp shuffles."""
    high_index = tl.arange(0, 16)[None, :, None, None]
    low_index = tl.arange(0, 2)[None, None, None, :]
    reshaped = tl.reshape(pass_mask, (pass_mask.shape[0], 16, 4, 2))
    bits = tl.where(reshaped, 1 << (2 * high_index + low_index), 0)
    return tl.sum(tl.sum(bits, 3), 1)


@triton.jit
def _load_codes(
    codes: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    row_stride: tl.constexpr,
    row_count: tl.constexpr,
    column_count: tl.constexpr,
    use_tma: tl.constexpr,
) -> tl.tensor:
    """Load a block of `codes`, which is a tensor descriptor if `use_tma` and else a pointer."""
    if use_tma:
        block = codes.load([first_row, first_column])
    else:
        row_offsets = tl.arange(0, row_count)[:, None] * row_stride
        offsets = row_offsets + tl.arange(0, column_count)[None, :]
        block = tl.load(codes + first_row.to(tl.int64) * row_stride + first_column + offsets)
    return block


@triton.jit(
    do_not_specialize=[
        "query_count",
        "first_tile",
        "tile_count",
        "tile_stride",
        "first_visit",
        "stop_visit",
        "visits_per_program",
        "capacity",
    ]
)
def screen_tiles(
    query_codes: tl.tensor,
    query_bounds: tl.tensor,
    thresholds: tl.tensor,
    query_count: tl.tensor,
    row_codes: tl.tensor,
    tile_bounds: tl.tensor,
    valid_bits: tl.tensor,
    rounding_error: tl.tensor,
    first_tile: tl.tensor,
    tile_count: tl.tensor,
    tile_stride: tl.tensor,
    first_visit: tl.tensor,
    stop_visit: tl.tensor,
    visits_per_program: tl.tensor,
    keys: tl.tensor,
    words: tl.tensor,
    counter: tl.tensor,
    capacity: tl.tensor,
    sum_dtype: tl.constexpr,
    dimension_count: tl.constexpr,
    block_size: tl.constexpr,
    step_size: tl.constexpr,
    use_tma: tl.constexpr,
) -> None:
    """Append the valid pairs that can reach their threshold, as keys with 32-row bitmask `words`.

    Visit i, for i in `first_visit:stop_visit`, reads tile
    `first_tile + i * tile_stride % tile_count`. Consecutive programs make the same visits for
    different query blocks, so most reads hit the L2 cache. `dimension_count` includes the padding.
    """
    query_block_count = tl.cdiv(query_count, block_size)
    first_query = tl.program_id(0) % query_block_count * block_size
    first_visit += tl.program_id(0) // query_block_count * visits_per_program
    query = first_query + tl.arange(0, block_size)
    threshold = tl.load(thresholds + query, query < query_count, other=2)
    inverse_scale = 1 / tl.load(query_bounds + query * BOUND_FIELD_COUNT + SCALE)
    query_error = tl.load(query_bounds + query * BOUND_FIELD_COUNT + ERROR) + rounding_error

    tile_offset = (first_visit.to(tl.int64) * tile_stride % tile_count).to(tl.int32)
    visit_count = tl.minimum(visits_per_program, stop_visit - first_visit)
    for visit in tl.range(0, visit_count, flatten=True):
        # A loop-carried tile index would prevent software pipelining.
        tile = first_tile + (tile_offset + visit * tile_stride) % tile_count
        sums = tl.zeros((block_size, TILE_ROWS), sum_dtype)
        bounds = tile_bounds + tile * BOUND_FIELD_COUNT
        min_product = _compute_min_product(threshold, inverse_scale, query_error, bounds, sums)
        word_index = tile * 4 + tl.arange(0, 4)[None, :]
        valid_words = tl.load(valid_bits + word_index)
        for column in range(0, dimension_count, step_size):
            query_block = _load_codes(
                query_codes, first_query, column, dimension_count, block_size, step_size, use_tma
            )
            row_block = _load_codes(
                row_codes, tile * TILE_ROWS, column, dimension_count, TILE_ROWS, step_size, use_tma
            )
            sums = tl.dot(query_block, row_block.T, sums, out_dtype=sum_dtype)
        bits = _pack_mask(~(sums < min_product[:, None])) & valid_words  # a NaN bound passes
        has_candidates = (bits != 0) & (query < query_count)[:, None]
        slots, store_mask = reserve_slots(counter, capacity, has_candidates)
        tl.store(keys + slots, pack_key(query[:, None], word_index * 32), store_mask)
        tl.store(words + slots, bits, store_mask)


@triton.jit
def _clear_excluded_bits(
    bits: tl.tensor, query: tl.tensor, first_row: tl.tensor, indptr: tl.tensor, indices: tl.tensor
) -> tl.tensor:
    """Clear the `bits` of the rows from `first_row` that a CSR mask excludes (sorted indices)."""
    low, stop = tl.load(indptr + query), tl.load(indptr + query + 1)
    high = stop
    while tl.max(high - low, 0) > 0:  # binary search for `first_row`
        middle, is_searching = (low + high) >> 1, low < high
        is_below = tl.load(indices + middle, is_searching, other=0) < first_row
        low = tl.where(is_searching & is_below, middle + 1, low)
        high = tl.where(is_below, high, middle)
    entry = low[:, None] + tl.arange(0, 32)[None, :]
    bit = tl.load(indices + entry, entry < stop[:, None], other=0) - first_row[:, None]
    is_in_word = (entry < stop[:, None]) & (bit < 32)
    return bits & ~tl.sum(tl.where(is_in_word, 1 << (bit & 31).to(tl.int32), 0), 1)


@triton.jit(do_not_specialize=["capacity", "first_query", "first_row", "pair_capacity"])
def expand_candidates(
    keys: tl.tensor,
    words: tl.tensor,
    counter: tl.tensor,
    capacity: tl.tensor,
    first_query: tl.tensor,
    first_row: tl.tensor,
    pair_mode: tl.constexpr,
    excluded_indptr: tl.tensor,
    excluded_indices: tl.tensor,
    component_ids: tl.tensor,
    pair_keys: tl.tensor,
    pair_counter: tl.tensor,
    pair_capacity: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Append a key to `pair_keys` for each set bit in `words` that the pair filter allows.

    The filter uses global indices, and keys are relative to `first_query` and `first_row`.
    """
    word_count, bit = load_list_size(counter, capacity), tl.arange(0, 32)[None, :]
    for start in range(tl.program_id(0) * block_size, word_count, tl.num_programs(0) * block_size):
        entry = start + tl.arange(0, block_size)
        key = tl.load(keys + entry, entry < word_count, other=0)
        bits = tl.load(words + entry, entry < word_count, other=0)
        query, row = unpack_key(key)
        query, row = query + first_query, row + first_row
        if excluded_indices is not None:
            bits = _clear_excluded_bits(bits, query, row, excluded_indptr, excluded_indices)
        diagonal = (row - query).to(tl.int32)[:, None] + bit
        is_allowed = (bits[:, None] >> bit) & 1 != 0
        if pair_mode != _ALL_PAIRS:
            is_allowed &= diagonal > 0 if pair_mode == _UPPER_TRIANGLE else diagonal != 0
        if component_ids is not None:
            row_components = tl.load(component_ids + row[:, None] + bit, is_allowed, other=0)
            is_allowed &= tl.load(component_ids + query)[:, None] != row_components

        # One atomic addition reserves the slots of the block, and prefix sums distribute them.
        flags = is_allowed.to(tl.int32)
        pair_counts = tl.sum(flags, 1)
        first_slot = tl.atomic_add(pair_counter, tl.sum(pair_counts, 0), sem="relaxed")
        word_ends = first_slot + tl.cumsum(pair_counts, 0)
        slots = word_ends[:, None] - tl.cumsum(flags, 1)
        tl.store(pair_keys + slots, key[:, None] + bit, is_allowed & (slots < pair_capacity))
