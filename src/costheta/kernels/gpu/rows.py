"""Row statistics and quantization on a GPU."""

import triton
import triton.language as tl

from costheta.kernels.gpu.scores import (
    MAX_ABS,
    NORM,
    SQUARED_NORM,
    STATISTIC_COUNT,
    WEIGHT,
    compute_dots,
)

TILE_ROWS = tl.constexpr(128)

# The float32 bounds of a quantized row or tile. With x' = `SCALE` * codes, |x - x'| <= `ERROR` and
# |x'| <= `MAX_NORM`.
SCALE = tl.constexpr(0)
ERROR = tl.constexpr(1)
MAX_NORM = tl.constexpr(2)
BOUND_FIELD_COUNT = tl.constexpr(4)

_BLOCK_COLUMNS = tl.constexpr(64)


@triton.jit
def _compute_safe_weight(max_abs: tl.tensor) -> tl.tensor:
    """Return 1, or for an extreme row the power of two that scales `max_abs` to about 1."""
    exponent = (max_abs.to(tl.int64, bitcast=True) >> 52) - 1023
    exponent = tl.where(tl.abs(exponent) < 200, 0, tl.minimum(tl.maximum(exponent, -1000), 1000))
    return ((1023 - exponent) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _hash_values(values: tl.tensor, columns: tl.tensor) -> tl.tensor:
    bits = values.to(tl.float32).to(tl.int32, bitcast=True) + columns * 0x61C88647
    bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    return bits ^ (bits >> 15)


@triton.jit(do_not_specialize=["row_count"])
def compute_row_statistics(
    values: tl.tensor,
    row_stride: tl.tensor,
    row_count: tl.tensor,
    dimension_count: tl.tensor,
    statistics: tl.tensor,
    fingerprints: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Write each row's statistics and fingerprint. The norm is NaN if a value is not finite."""
    first_row = tl.program_id(0).to(tl.int64) * block_size
    row = tl.minimum(first_row + tl.arange(0, block_size), row_count - 1)
    row_pointers = values + row * row_stride
    dtype: tl.constexpr = tl.float64 if values.dtype.element_ty == tl.float64 else tl.float32
    maxima = tl.zeros((block_size, _BLOCK_COLUMNS), dtype)
    hashes = tl.zeros((block_size, _BLOCK_COLUMNS), tl.int32)
    for offset in range(0, dimension_count, _BLOCK_COLUMNS):
        columns = offset + tl.arange(0, _BLOCK_COLUMNS)[None, :]
        pointers = row_pointers[:, None] + columns
        block = tl.load(pointers, columns < dimension_count, other=0).to(dtype)
        maxima = tl.maximum(maxima, tl.abs(block))
        hashes += _hash_values(block, columns)
    max_abs = tl.max(maxima, 1).to(tl.float64)
    if dtype == tl.float64:
        weight = _compute_safe_weight(max_abs)
    else:
        weight = tl.full((block_size,), 1, tl.float64)
    squared_norm = compute_dots(row_pointers, row_pointers, weight, weight, dimension_count)

    out = statistics + row * STATISTIC_COUNT
    tl.store(out + SQUARED_NORM, squared_norm)
    tl.store(out + WEIGHT, weight)
    # Adding x - x converts infinity to NaN.
    tl.store(out + NORM, tl.sqrt(squared_norm + (squared_norm - squared_norm)) / weight)
    tl.store(out + MAX_ABS, max_abs * weight)
    tl.store(fingerprints + row, tl.sum(hashes, 1))


@triton.jit
def _to_source_row(tile_index: tl.tensor) -> tl.tensor:
    """Permute a tile so that the 32 products in one thread's registers are of consecutive rows."""
    return (tile_index & 6) * 16 + (tile_index >> 3) * 2 + (tile_index & 1)


@triton.jit(do_not_specialize=["row_count"])
def quantize_rows(
    values: tl.tensor,
    row_stride: tl.tensor,
    row_count: tl.tensor,
    dimension_count: tl.tensor,
    statistics: tl.tensor,
    target_norms: tl.tensor,
    codes: tl.tensor,
    padded_dimension_count: tl.tensor,
    bounds: tl.tensor,
    as_tiles: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Scale rows to `target_norms` (1 if None), and quantize them to zero-padded `codes`.

    The dtype of `codes` is int8 or float16. With `as_tiles`, the rows of a tile have one scale and
    one set of bounds, so the screen can compare their products without rescaling.
    """
    first_row, index = tl.program_id(0).to(tl.int64) * block_size, tl.arange(0, block_size)
    row = first_row + (_to_source_row(index) if as_tiles else index)
    row_mask, row_statistics = row < row_count, statistics + row * STATISTIC_COUNT
    squared_norm = tl.load(row_statistics + SQUARED_NORM, row_mask, other=0)
    target_norm = tl.where(squared_norm > 0, 1, 0).to(tl.float64)
    if target_norms is not None:
        target_norm = tl.load(target_norms + row, row_mask, other=0)
    norm_factor = target_norm / tl.sqrt(tl.where(squared_norm > 0, squared_norm, 1))

    is_int8: tl.constexpr = codes.dtype.element_ty == tl.int8
    weighted_max_abs = tl.load(row_statistics + MAX_ABS, row_mask, other=0)
    max_abs = tl.maximum((weighted_max_abs * norm_factor).to(tl.float32), 1e-14)
    if as_tiles:
        max_abs = tl.max(max_abs, 0, keep_dims=True)
    scale = max_abs / (127 if is_int8 else 1024)
    weight = tl.load(row_statistics + WEIGHT, row_mask, other=0)
    code_factor = norm_factor / scale.to(tl.float64)

    squared_errors = tl.zeros((block_size, _BLOCK_COLUMNS), tl.float32)
    for offset in range(0, padded_dimension_count, _BLOCK_COLUMNS):
        columns = offset + tl.arange(0, _BLOCK_COLUMNS)[None, :]
        mask = row_mask[:, None] & (columns < dimension_count)
        block = tl.load(values + row[:, None] * row_stride + columns, mask, other=0)
        block = block * weight[:, None] if block.dtype == tl.float64 else block.to(tl.float32)
        scaled = (block.to(tl.float64) * code_factor[:, None]).to(tl.float32)
        rounded = tl.floor(scaled + 0.5) if is_int8 else scaled.to(tl.float16).to(tl.float32)
        squared_errors += (scaled - rounded) * (scaled - rounded)
        out = codes + (first_row + index)[:, None] * padded_dimension_count + columns
        tl.store(out, rounded.to(codes.dtype.element_ty))

    # The factor 1.001 covers rounding in this sum, and 1e-25 covers underflow.
    error = scale * tl.sqrt(tl.sum(squared_errors, 1)) * 1.001 + 1e-25
    max_norm = target_norm.to(tl.float32) + error
    if as_tiles:
        out_bounds = bounds + (tl.program_id(0) + tl.arange(0, 1)) * BOUND_FIELD_COUNT
        error = tl.max(error, 0, keep_dims=True)
        max_norm = tl.max(max_norm, 0, keep_dims=True)
    else:
        out_bounds = bounds + row * BOUND_FIELD_COUNT
    tl.store(out_bounds + SCALE, scale)
    tl.store(out_bounds + ERROR, error)
    tl.store(out_bounds + MAX_NORM, max_norm)
