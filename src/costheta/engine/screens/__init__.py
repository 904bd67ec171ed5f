"""Screens compute a cheap upper bound on each score, and select the pairs that reach a threshold.

A bound may be loose, but is never below the exact score. Queries are normalized. Corpus rows are
normalized too, or for dot products divided by the largest norm, so no screened score exceeds 1.

This module has the interface, and the buffers and scan order that all joins share.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine.rows import Rows
from costheta.kernels.candidates import CandidateBuffer, PairFilter, Thresholds

FLOAT32_ROUNDING = 2.0**-24

ROW_ALIGNMENT = 64  # every row range starts at a multiple of this, which every tile size divides

# Dot products of vectors with norms in this range cannot overflow or underflow.
_SCREENABLE_NORM_RANGE = (1e-100, 1e100)

# (candidates, row_blocks, candidate_limit) -> the number of blocks screened. It screens the
# (start, stop) rows of `row_blocks` in order, until there are over `candidate_limit` candidates.
Scanner = Callable[[CandidateBuffer, Array, int], int]


class Screen(Protocol):
    """An upper-bound filter, which discards the pairs that cannot reach their thresholds."""

    name: str

    def create_scanner(self, queries: Rows, query_range: range, valid_bits: Array) -> Scanner:
        """Prepare the queries in `query_range`. `valid_bits` marks the rows that may be hits."""


def is_screenable_norm(norm: Any) -> Any:
    """Return whether a screen can bound dot products at `norm`: a float, an array or a tensor."""
    return (norm > _SCREENABLE_NORM_RANGE[0]) & (norm < _SCREENABLE_NORM_RANGE[1])


def create_candidate_buffer(
    pair_filter: PairFilter, thresholds: Thresholds, capacity: int
) -> CandidateBuffer:
    """Allocate an empty buffer for `capacity` candidates."""
    size = np.zeros(1, np.int64)
    indices = np.empty((2, capacity), np.int64)
    bounds = np.empty((2, capacity), np.float32)
    return CandidateBuffer(
        pair_filter, thresholds, size, indices[0], indices[1], bounds[0], bounds[1]
    )


def pack_valid_bits(row_count: int, mask: Array | None, tile_rows: int = ROW_ALIGNMENT) -> Array:
    """Pack `mask` (`None` for all rows) into 16-bit words, zero-padded to whole tiles."""
    packed = np.zeros(round_up(row_count, tile_rows) // 8 + 2, np.uint8)
    if mask is None:
        packed[: row_count // 8] = 0xFF
        packed[row_count // 8] = (1 << row_count % 8) - 1
    else:
        packed[: -(-row_count // 8)] = np.packbits(mask, bitorder="little")
    return packed.view("<u2")


def compute_scatter_stride(count: int) -> int:
    """Return a golden-ratio stride that is coprime with `count`.

    Its multiples modulo `count` are a permutation in which every prefix is evenly distributed.
    """
    stride = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride
