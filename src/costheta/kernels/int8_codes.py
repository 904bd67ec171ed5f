"""Quantization of vectors to int8 codes, with radii that bound the error of a partial dot product.

A vector is `c * axis + head + tail`, where c is its axis component, the head is the dimensions up
to some stage, and `head = scale * codes + error`. With h' = `scale * codes`, the dot product of a
query q and a row x differs from the estimate `c_q c_x + h'_q . h'_x` by

    error_q . h'_x  +  head_q . error_x  +  tail_q . tail_x.

For any s, that is the dot product of (error_q / s, s head_q, tail_q) and
(s h'_x, error_x / s, tail_x). By Cauchy-Schwarz it is at most `radius_q * radius_x`, where

    radius^2 = |tail|^2 + |error|^2 / s^2 + s^2 (|head| + |error|)^2.

The bound is tightest when s^2, named `balance`, is the typical ratio |error| / |head|.
"""

import math
from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.int8_tile import CODES_PER_WORD, INSTRUCTION, PANEL_ROWS, multiply_tile
from costheta.kernels.jit import inline, kernel
from costheta.kernels.simd import (
    LANES,
    absolute,
    assume,
    load_lanes,
    load_masked,
    maximum,
    multiply_add,
    reduce_max,
    rint,
    store_lanes,
    sum_lanes,
    zeros,
)

_MAX_CODE = INSTRUCTION.max_code
_ROW_OFFSET = INSTRUCTION.row_offset

# The squares of smaller values can underflow float32, so no radius or scale may depend on them.
_MIN_MAGNITUDE = 1e-15


class RowCodes(NamedTuple):
    """The quantized corpus, padded to a multiple of the tile size."""

    panels: Array  # int32 (stage, panel, step * row in panel)
    scales: Array  # float32 (row)
    axis_components: Array  # float32 (row)
    radii: Array  # float32 (stage, row)


class QueryCodes(NamedTuple):
    """Quantized queries: the values of `RowCodes`, with the words in query-major order."""

    words: Array  # int32 (query, stage, step)
    scales: Array
    axis_components: Array
    radii: Array
    offset_corrections: Array  # int32 (stage, query): the row offset's contribution to a sum


class ErrorMargins(NamedTuple):
    """The parameters of the radius. The two errors are added to radius^2."""

    balance: float
    estimate_error: float  # per unit of |row|^2: float32 rounding in the estimate
    residual_error: float  # per unit of |residual|^2: rounding in the rotation and the radius


@kernel
def quantize_rows(
    residuals: Array,
    axis_components: Array,
    margins: ErrorMargins,
    codes: RowCodes,
    first_row: int,
    scratch: Array,
) -> None:
    """Quantize `residuals`, which are padded to whole stages, into `codes` from `first_row`.

    `scratch` is int8 (row in panel, stage, stage size rounded up to a multiple of `LANES`).
    """
    step_count = codes.panels.shape[2] // PANEL_ROWS
    words = scratch.view(np.int32)
    for panel_start in range(0, len(residuals), PANEL_ROWS):
        for lane in range(min(PANEL_ROWS, len(residuals) - panel_start)):
            index, row = panel_start + lane, first_row + panel_start + lane
            radii = codes.radii[:, row]
            scale, squared_norm, squared_error = _quantize_row(
                residuals[index], step_count * CODES_PER_WORD, scratch[lane], radii
            )
            _convert_tails_to_radii(
                radii, axis_components[index], squared_norm, squared_error, margins
            )
            codes.scales[row], codes.axis_components[row] = scale, axis_components[index]
        for stage in range(len(codes.panels)):
            panel = codes.panels[stage, (first_row + panel_start) // PANEL_ROWS]
            for step in range(step_count):
                for lane in range(PANEL_ROWS):
                    panel[step * PANEL_ROWS + lane] = words[lane, stage, step]


@inline
def _quantize_row(
    values: Array, stage_size: int, row_codes: Array, squared_tails: Array
) -> tuple[np.float32, float, float]:
    """Write `row_codes` and each stage's |tail|^2. Return (scale, |values|^2, |error|^2)."""
    max_abs = _compute_max_abs(values)
    scale = np.float32(max_abs / _MAX_CODE)
    inverse_scale = np.float32(_MAX_CODE / max_abs if max_abs > _MIN_MAGNITUDE else 0.0)
    squares, squared_errors = zeros(LANES), zeros(LANES)
    # In reverse order each tail is a partial sum, not a difference that is subject to cancellation.
    for stage in range(len(squared_tails) - 1, -1, -1):
        assume(stage >= 0)
        squared_tails[stage] = sum_lanes(squares)
        stage_start = stage * stage_size
        for offset in range(0, stage_size, LANES):
            value = load_masked(values, stage_start + offset, stage_start + stage_size)
            code = rint(value * inverse_scale)
            error = multiply_add(code, -scale, value)
            squares = multiply_add(value, value, squares)
            squared_errors = multiply_add(error, error, squared_errors)
            store_lanes(row_codes[stage], offset, code + _ROW_OFFSET)
    return scale, sum_lanes(squares), sum_lanes(squared_errors)


@inline
def _compute_max_abs(values: Array) -> float:
    tail_start = len(values) - len(values) % LANES
    max_abs = absolute(load_masked(values, tail_start, len(values)))
    for offset in range(0, tail_start, LANES):
        max_abs = maximum(absolute(load_lanes(values, offset, LANES)), max_abs)
    return reduce_max(max_abs)


@inline
def _convert_tails_to_radii(
    radii: Array,
    axis_component: float,
    squared_norm: float,
    squared_error: float,
    margins: ErrorMargins,
) -> None:
    """Replace each stage's |tail|^2 in `radii` with the stage's radius."""
    max_norm = math.sqrt(squared_norm) + math.sqrt(squared_error)
    rounding_error = (
        margins.estimate_error * (axis_component * axis_component + squared_norm)
        + margins.residual_error * squared_norm
        + _MIN_MAGNITUDE**2
    )
    constant_term = (
        squared_error / margins.balance + margins.balance * max_norm * max_norm + rounding_error
    )
    for stage in range(len(radii)):
        # |head|^2 = |residual|^2 - |tail|^2, so the coefficient of |tail|^2 is 1 - balance.
        radii[stage] = math.sqrt(np.float32(constant_term + (1.0 - margins.balance) * radii[stage]))


@kernel
def to_query_layout(codes: RowCodes, first_row: int, ones: Array, queries: QueryCodes) -> None:
    """Copy whole panels of `codes` from `first_row` into `queries`.

    `ones` is a query whose codes are all 1, so its product with a row sums the row's codes.
    """
    query_count, stage_count, step_count = queries.words.shape
    for query in range(0, query_count, PANEL_ROWS):
        row = first_row + query
        panel = row // PANEL_ROWS
        store_lanes(queries.scales, query, load_lanes(codes.scales, row, PANEL_ROWS))
        axis_components = load_lanes(codes.axis_components, row, PANEL_ROWS)
        store_lanes(queries.axis_components, query, axis_components)
        for stage in range(stage_count):
            store_lanes(
                queries.radii[stage], query, load_lanes(codes.radii[stage], row, PANEL_ROWS)
            )

            # The correction is the row offset times the sum of the signed codes up to this stage.
            corrections = queries.offset_corrections[stage]
            arrays = ones, codes.panels, corrections
            multiply_tile(arrays, (0, panel, query), (stage, stage + 1), 1, 1, False)
            code_sums = load_lanes(corrections, query, PANEL_ROWS)
            signed_sums = code_sums - _ROW_OFFSET * step_count * CODES_PER_WORD
            store_lanes(corrections, query, signed_sums * _ROW_OFFSET)
            if stage:
                previous_corrections = load_lanes(
                    queries.offset_corrections[stage - 1], query, PANEL_ROWS
                )
                stage_corrections = load_lanes(corrections, query, PANEL_ROWS)
                store_lanes(corrections, query, stage_corrections + previous_corrections)

            for step in range(step_count):
                for lane in range(PANEL_ROWS):
                    word = codes.panels[stage, panel, step * PANEL_ROWS + lane]
                    queries.words[query + lane, stage, step] = word
