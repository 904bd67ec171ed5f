"""Exact scores on a GPU, and the device lists that contain the pairs.

The order of summation is that of `kernels.scores`, so the results are bitwise identical. These
kernels must be compiled with `enable_fp_fusion=False`.
"""

import triton
import triton.language as tl

# The float64 statistics of each row. `SQUARED_NORM` and `MAX_ABS` are of the weighted row.
SQUARED_NORM = tl.constexpr(0)
WEIGHT = tl.constexpr(1)  # a power of two that prevents overflow and underflow of the squares
NORM = tl.constexpr(2)
MAX_ABS = tl.constexpr(3)
STATISTIC_COUNT = tl.constexpr(4)

_LANES = tl.constexpr(16)
_SUM_BLOCK_SIZE = tl.constexpr(8192)
_UNROLL_FACTOR = tl.constexpr(8)


@triton.jit
def pack_key(query: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (query.to(tl.int64) << 32) | row.to(tl.int64)


@triton.jit
def unpack_key(key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return key >> 32, key & 0x7FFFFFFF


@triton.jit
def load_list_size(counter: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """Return the number of entries to read, which is 0 if the list overflowed."""
    size = tl.load(counter)
    return tl.where(size > capacity, 0, size)


@triton.jit
def reserve_slots(
    counter: tl.tensor, capacity: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Reserve a slot for each true element of `mask`. Return the slots and the mask for storing."""
    slots = tl.atomic_add(counter + tl.zeros(mask.shape, tl.int32), 1, mask=mask, sem="relaxed")
    return slots, mask & (slots < capacity)


@triton.jit
def _sum_lanes(lanes: tl.tensor) -> tl.tensor:
    """Return the sum of each row's 16 lanes, by tree reduction."""
    halves = tl.reshape(lanes, (lanes.shape[0], 2, 2, 2, 2))
    return tl.sum(tl.sum(tl.sum(tl.sum(halves, 1), 1), 1), 1)


@triton.jit
def _load_weighted(
    row_pointers: tl.tensor, weight: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    values = tl.load(row_pointers[:, None] + columns[None, :], mask, other=0)
    if values.dtype == tl.float64:
        values *= weight[:, None]
    else:
        values = values.to(tl.float32).to(tl.float64)
    return values


@triton.jit
def compute_dots(
    a: tl.tensor, b: tl.tensor, a_weight: tl.tensor, b_weight: tl.tensor, dimension_count: tl.tensor
) -> tl.tensor:
    """Return the dot products of the weighted rows at the pointers `a[i]` and `b[i]`."""
    is_exact: tl.constexpr = a.dtype.element_ty != tl.float64 and b.dtype.element_ty != tl.float64
    dots = tl.zeros(a.shape, tl.float64)
    for block_start in range(0, dimension_count, _SUM_BLOCK_SIZE):
        sums = tl.zeros((a.shape[0], _LANES), tl.float64)
        block_stop = tl.minimum(block_start + _SUM_BLOCK_SIZE, dimension_count)
        for offset in range(block_start, block_stop, _LANES * _UNROLL_FACTOR):
            for step in tl.static_range(_UNROLL_FACTOR):
                columns = tl.multiple_of(offset, _LANES) + step * _LANES + tl.arange(0, _LANES)
                a_lanes = _load_weighted(a, a_weight, columns, (columns < dimension_count)[None, :])
                b_lanes = _load_weighted(b, b_weight, columns, (columns < dimension_count)[None, :])
                sums = tl.fma(a_lanes, b_lanes, sums) if is_exact else sums + a_lanes * b_lanes
        dots += _sum_lanes(sums)
    return dots


@triton.jit
def _compute_cosine(ab: tl.tensor, aa: tl.tensor, bb: tl.tensor) -> tl.tensor:
    """Return ab / sqrt(aa * bb), rounded to 12 decimals. A zero vector scores 0."""
    decimal_scale = tl.full((), 1e12, tl.float64)
    rounding_bias = tl.full((), 1.5 * 2.0**52, tl.float64)  # adding this rounds to an integer
    cosine = tl.maximum(tl.minimum(ab / tl.sqrt(tl.where(ab == 0, 1, aa * bb)), 1), -1)
    return (cosine * decimal_scale + rounding_bias - rounding_bias) / decimal_scale


@triton.jit
def _remove_weights(ab: tl.tensor, a_weight: tl.tensor, b_weight: tl.tensor) -> tl.tensor:
    """Return `ab / (a_weight * b_weight)` without intermediate overflow."""
    can_multiply = (a_weight < 1) != (b_weight < 1)
    quotient = ab / (a_weight * tl.where(can_multiply, b_weight, 1))
    dot = quotient / tl.where(can_multiply, 1, b_weight)
    return dot + 0.0  # adding 0 converts -0 to 0


@triton.jit
def _to_threshold_scale(score: tl.tensor, score_scales: tl.tensor, query: tl.tensor) -> tl.tensor:
    """Convert `score` to float32 threshold units. Rounding is monotonic, so no hit is dropped."""
    if score_scales is not None:
        score /= tl.load(score_scales + query)
    return score.to(tl.float32)


@triton.jit(do_not_specialize=["capacity", "hit_capacity", "bucket_count"])
def score_pairs(
    keys: tl.tensor,
    counter: tl.tensor,
    capacity: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    query_statistics: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    row_statistics: tl.tensor,
    dimension_count: tl.tensor,
    score_scales: tl.tensor,
    thresholds: tl.tensor,
    bucket_maxima: tl.tensor,
    bucket_count: tl.tensor,
    hit_keys: tl.tensor,
    hit_scores: tl.tensor,
    hit_counter: tl.tensor,
    hit_capacity: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Score the pairs in `keys`, and append those that reach their threshold to the hit list.

    Scores are cosines if `score_scales` is None, and dot products otherwise. Each row is hashed to
    one bucket, and `bucket_maxima` records each query's best score per bucket. These belong to
    distinct rows, so their k-th largest is a valid threshold.
    """
    pair_count = load_list_size(counter, capacity)
    for start in range(tl.program_id(0) * block_size, pair_count, tl.num_programs(0) * block_size):
        entry = start + tl.arange(0, block_size)
        key = tl.load(keys + tl.minimum(entry, pair_count - 1))
        query, row = unpack_key(key)
        a_statistics = query_statistics + query * STATISTIC_COUNT
        b_statistics = row_statistics + row * STATISTIC_COUNT
        a_weight, b_weight = tl.load(a_statistics + WEIGHT), tl.load(b_statistics + WEIGHT)
        a, b = queries + query * query_stride, rows + row * row_stride
        ab = compute_dots(a, b, a_weight, b_weight, dimension_count)
        if score_scales is None:
            aa, bb = tl.load(a_statistics + SQUARED_NORM), tl.load(b_statistics + SQUARED_NORM)
            score = _compute_cosine(ab, aa, bb)
        else:
            score = _remove_weights(ab, a_weight, b_weight)

        scaled_score = _to_threshold_scale(score, score_scales, query)
        is_hit = (entry < pair_count) & (scaled_score >= tl.load(thresholds + query))
        if bucket_count > 0:
            bucket = (((row * 0x61C88647) & 0x7FFFFFFF) * bucket_count) >> 31  # Fibonacci hashing
            bucket_pointer = bucket_maxima + query * bucket_count + bucket
            tl.atomic_max(bucket_pointer, scaled_score, mask=is_hit, sem="relaxed")
        slots, store_mask = reserve_slots(hit_counter, hit_capacity, is_hit)
        tl.store(hit_keys + slots, key, store_mask)
        tl.store(hit_scores + slots, score, store_mask)


@triton.jit(do_not_specialize=["capacity", "kept_capacity"])
def filter_hits(
    keys: tl.tensor,
    scores: tl.tensor,
    counter: tl.tensor,
    capacity: tl.tensor,
    score_scales: tl.tensor,
    thresholds: tl.tensor,
    kept_keys: tl.tensor,
    kept_scores: tl.tensor,
    kept_counter: tl.tensor,
    kept_capacity: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Append the hits that reach their query's current threshold to the kept list."""
    hit_count = load_list_size(counter, capacity)
    for start in range(tl.program_id(0) * block_size, hit_count, tl.num_programs(0) * block_size):
        entry = start + tl.arange(0, block_size)
        key = tl.load(keys + entry, entry < hit_count, other=0)
        score = tl.load(scores + entry, entry < hit_count, other=0)
        query = unpack_key(key)[0]
        is_in_list = entry < hit_count
        scaled_score = _to_threshold_scale(score, score_scales, query)
        is_kept = is_in_list & (scaled_score >= tl.load(thresholds + query))
        slots, store_mask = reserve_slots(kept_counter, kept_capacity, is_kept)
        tl.store(kept_keys + slots, key, store_mask)
        tl.store(kept_scores + slots, score, store_mask)
