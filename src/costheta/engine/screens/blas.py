"""Screens that need no preparation: float32 BLAS tiles, and the screen that passes every pair."""

import math
from collections.abc import Callable

import numpy as np

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine.rows import Rows, compute_norms_and_fingerprints, write_normalized_rows
from costheta.engine.screens import FLOAT32_ROUNDING, Scanner
from costheta.engine.threads import limit_blas_threads
from costheta.kernels.candidates import UPPER_TRIANGLE, CandidateBuffer, add_tile_candidates
from costheta.kernels.simd import LANES

# Up to this size, the error of a float32 sum exceeds its first-order bound by at most 1/15.
MAX_DIMENSION_COUNT = 1 << 20


def compute_rounding_error_bound(dimension_count: int) -> float:
    """Return the maximum float32 error of a dot product of unit vectors, summed in any order."""
    return 1.07 * (dimension_count + 8) * FLOAT32_ROUNDING


def compute_scaled_norms(values: Array, scale: float) -> Array | float:
    """Return the norms of the rows divided by `scale`, or 1 if `scale` is 0 (normalized rows)."""
    if not scale:
        return 1.0
    norms, _ = compute_norms_and_fingerprints(values)
    return norms / scale + 1e-20  # the constant covers rows that underflow float32


class BlasScreen:
    """Bounds each score by a float32 matrix product and its rounding error."""

    name = "blas"

    def __init__(self, corpus: Rows, scale: float) -> None:
        self._corpus = corpus
        self._scale = scale

    def create_scanner(self, queries: Rows, query_range: range, valid_bits: Array) -> Scanner:
        unit_queries = np.empty((len(query_range), queries.dimension_count), np.float32)
        write_normalized_rows(queries.get_block(query_range), unit_queries)

        def screen_block(candidates: CandidateBuffer, start: int, stop: int) -> None:
            if candidates.pair_filter.pair_mode == UPPER_TRIANGLE:
                query_count = stop - query_range.start
            else:
                query_count = len(query_range)
            if query_count > 0 and valid_bits[start // LANES : -(-stop // LANES)].any():
                estimates, error_bounds = self._compute_tile(
                    unit_queries[:query_count], range(start, stop)
                )
                add_tile_candidates(
                    candidates, estimates, error_bounds, valid_bits, query_range.start, start
                )

        return _create_block_scanner(screen_block)

    def _compute_tile(self, unit_queries: Array, row_range: range) -> tuple[Array, Array]:
        """Return the (query, row) score estimates and each row's error bound, padded to lanes."""
        values = self._corpus.get_block(row_range)
        row_count, dimension_count = len(row_range), self._corpus.dimension_count
        padded_row_count = round_up(row_count, LANES)
        scaled_rows = np.empty((padded_row_count, dimension_count), np.float32)
        scaled_rows[row_count:] = 0
        write_normalized_rows(values, scaled_rows, self._scale)
        error_bound = compute_rounding_error_bound(dimension_count)
        error_bounds = np.full(padded_row_count, error_bound, np.float32)
        error_bounds[:row_count] *= compute_scaled_norms(values, self._scale)
        with limit_blas_threads():
            return unit_queries @ scaled_rows.T, error_bounds


class NoScreen:
    """Passes every pair, for searches that are too small to screen or whose bounds overflow."""

    name = "none"

    def create_scanner(self, queries: Rows, query_range: range, valid_bits: Array) -> Scanner:
        def pass_block(candidates: CandidateBuffer, start: int, stop: int) -> None:
            padded_row_count = round_up(stop - start, LANES)
            estimates = np.zeros((len(query_range), padded_row_count), np.float32)
            error_bounds = np.full(padded_row_count, math.inf, np.float32)
            add_tile_candidates(
                candidates, estimates, error_bounds, valid_bits, query_range.start, start
            )

        return _create_block_scanner(pass_block)


def _create_block_scanner(screen_block: Callable[[CandidateBuffer, int, int], None]) -> Scanner:
    def scan_blocks(candidates: CandidateBuffer, row_blocks: Array, candidate_limit: int) -> int:
        for block_index, (start, stop) in enumerate(row_blocks.tolist()):
            if candidates.size[0] > candidate_limit:
                return block_index
            screen_block(candidates, start, stop)
        return len(row_blocks)

    return scan_blocks
