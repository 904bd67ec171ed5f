"""The int8 screen: fit a basis to the corpus, and quantize rows and queries in it.

`kernels.int8_codes` derives the error bound. A poor basis costs speed but never exactness, because
each row's quantization error is measured.
"""

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.rows import (
    Rows,
    as_read_only,
    compute_chunk_row_count,
    normalize_rows,
    write_normalized_rows,
)
from costheta.engine.screens import FLOAT32_ROUNDING, Scanner
from costheta.kernels.candidates import CandidateBuffer
from costheta.kernels.int8_codes import (
    ErrorMargins,
    QueryCodes,
    RowCodes,
    quantize_rows,
    to_query_layout,
)
from costheta.kernels.int8_screen import TILE_ROWS, Int8Scan, scan_row_blocks
from costheta.kernels.int8_tile import CODES_PER_WORD, INSTRUCTION, PANEL_ROWS
from costheta.kernels.simd import LANES

# More dimensions could overflow a 32-bit sum.
MAX_DIMENSION_COUNT = 1 << 16

# Up to this many rows are rotated with `vecdot`, which never wakes the BLAS thread pool.
MAX_ROWS_WITHOUT_BLAS = 2

# A rotation is used only if it moves this fraction of the energy into the first half of the axes.
_MIN_LEADING_ENERGY_FRACTION = 0.62

_MIN_WORDS_PER_STAGE = 8
_MAX_STAGE_COUNT = 16
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Basis:
    """An axis that is excluded from quantization, and an optional rotation of the residuals.

    A direction that all rows share, or one dominant dimension, would use most of the code range
    without separating the rows. The rotation orders the axes by decreasing energy, so that the
    early stages leave a small tail.
    """

    axis: Array  # float32
    rotation: Array | None = None  # float32, with one principal axis per row

    def decompose_rows(
        self, values: Array, scale: float, padded_dimension_count: int
    ) -> tuple[Array, Array]:
        """Return each scaled row's component along `axis`, and its rotated, padded residual."""
        dimension_count = len(self.axis)
        residuals = np.empty((len(values), padded_dimension_count), np.float32)
        residuals[:, dimension_count:] = 0
        axis_components = write_normalized_rows(values, residuals, scale, self.axis)
        if self.rotation is not None:
            if len(values) <= MAX_ROWS_WITHOUT_BLAS:
                rotated = np.vecdot(residuals[:, None, :dimension_count], self.rotation)
            else:
                with threads.limit_blas_threads():
                    rotated = residuals[:, :dimension_count] @ self.rotation.T
            if dimension_count == padded_dimension_count:
                return axis_components, rotated
            residuals[:, :dimension_count] = rotated
        return axis_components, residuals

    @property
    def rotation_error_bound(self) -> float:
        """The maximum change in a dot product of unit vectors after a float32 rotation."""
        if self.rotation is None:
            return 0.0
        dimension_count = len(self.axis)
        return 2.1 * (dimension_count + 2) * math.sqrt(dimension_count) * FLOAT32_ROUNDING


def sample_rows(corpus: Rows, sample_size: int) -> Array:
    """Return about `sample_size` evenly spaced rows, or all rows if there are fewer."""
    odd_stride = max(1, len(corpus) // sample_size) | 1
    sample = corpus.get_block(range(0, len(corpus), odd_stride))
    return as_read_only(np.ascontiguousarray(sample))


def fit_basis(corpus: Rows, codes_per_stage: int, rotate: bool) -> Basis:
    dimension_count = corpus.dimension_count
    basis = Basis(_find_dominant_direction(normalize_rows(sample_rows(corpus, 128))))
    if not rotate:
        return basis
    sample = sample_rows(corpus, max(2048, 4 * dimension_count))
    _, residuals = basis.decompose_rows(sample, 0.0, dimension_count)
    rotation = threads.run_interruptibly(
        lambda: _fit_principal_rotation(residuals, codes_per_stage)
    )
    return Basis(basis.axis, rotation)


def _find_dominant_direction(rows: Array) -> Array:
    """Run three steps of power iteration, which converges quickly if one direction dominates."""
    direction = np.sin(np.arange(1, len(rows) + 1, dtype=np.float32)) @ rows
    for _ in range(3):
        direction = (rows @ direction) @ rows / len(rows)
    return direction


def _fit_principal_rotation(rows: Array, codes_per_stage: int) -> Array | None:
    """Return the uncentered PCA rotation, or `None` if it does not concentrate the energy."""
    # PCA overfits any sample, so the energy is measured on held-out rows.
    held_out_rows = rows[::16]
    training_rows = np.delete(rows, np.s_[::16], axis=0)
    dimension_count = rows.shape[1]
    _, eigenvectors = np.linalg.eigh((training_rows.T @ training_rows).astype(np.float64))
    axes = eigenvectors[:, ::-1].copy()
    energy = np.square(held_out_rows @ axes).sum(axis=0)
    if energy[: dimension_count // 2].sum() <= _MIN_LEADING_ENERGY_FRACTION * energy.sum():
        return None
    # Mixing the first stage's axes equalizes their variances, which reduces the quantization step.
    mixed_count = min(codes_per_stage, dimension_count)
    axes[:, :mixed_count] = axes[:, :mixed_count] @ _build_dct_matrix(mixed_count)
    return axes.T.astype(np.float32, order="C")


def _build_dct_matrix(size: int) -> Array:
    """Return the orthogonal DCT-IV matrix."""
    midpoints = np.arange(size) + 0.5
    return math.sqrt(2 / size) * np.cos(math.pi / size * np.outer(midpoints, midpoints))


class Int8Screen:
    """Stores one byte per corpus value, and up to 72 additional bytes per row."""

    name = "int8"

    def __init__(self, corpus: Rows, scale: float, rotate: bool) -> None:
        self._corpus = corpus
        self._scale = scale
        word_count = -(-corpus.dimension_count // CODES_PER_WORD)
        self._stage_count = min(max(word_count // _MIN_WORDS_PER_STAGE, 1), _MAX_STAGE_COUNT)
        self._words_per_stage = -(-word_count // self._stage_count)
        codes_per_stage = self._words_per_stage * CODES_PER_WORD
        ones = np.full((1, self._stage_count, codes_per_stage), 1, np.int8)
        self._ones_query = ones.view(np.int32)
        with threads.limit_blas_threads():
            self.basis = fit_basis(corpus, codes_per_stage, rotate)
            self._margins = self._fit_margins()
            self._codes = self._encode_rows(corpus, range(len(corpus)), scale)

    def create_scanner(self, queries: Rows, query_range: range, valid_bits: Array) -> Scanner:
        if queries is self._corpus and not self._scale:  # a self-join reuses the corpus's codes
            codes = self._codes
            first_query = query_range.start - query_range.start % PANEL_ROWS
            code_range = range(first_query, query_range.stop)
        else:
            codes = self._encode_rows(queries, query_range, 0.0)
            first_query = query_range.start
            code_range = range(len(query_range))
        query_codes = self._to_query_codes(codes, code_range)
        query_offsets = query_range.start - first_query, query_range.stop - first_query
        depth_state = np.array([self._stage_count // 3, 0])
        scan = Int8Scan(
            query_codes, first_query, query_offsets, self._codes, valid_bits, depth_state
        )

        def scan_blocks(
            candidates: CandidateBuffer, row_blocks: Array, candidate_limit: int
        ) -> int:
            return scan_row_blocks(scan, candidates, row_blocks, candidate_limit)

        return scan_blocks

    def _fit_margins(self) -> ErrorMargins:
        dimension_count = self._corpus.dimension_count
        sample = sample_rows(self._corpus, 32)
        _, residuals = self.basis.decompose_rows(sample, 0.0, dimension_count)
        energy = float(np.square(residuals).sum())
        squared_peaks = float(np.square(np.abs(residuals).max(axis=1)).sum())
        # Uniform quantization has an error variance of step^2 / 12 in each dimension.
        error_energy = squared_peaks / INSTRUCTION.max_code**2 * dimension_count / 12
        relative_error = math.sqrt(error_energy / energy) if energy else 0.0
        rounding_error = (dimension_count + 64) * FLOAT32_ROUNDING
        return ErrorMargins(
            balance=min(max(relative_error, 1e-3), 0.5),
            estimate_error=32 * FLOAT32_ROUNDING,
            residual_error=self.basis.rotation_error_bound + rounding_error,
        )

    def _encode_rows(self, rows: Rows, row_range: range, scale: float) -> RowCodes:
        stage_count, row_count = self._stage_count, len(row_range)
        codes_per_stage = self._words_per_stage * CODES_PER_WORD
        # An odd tile count keeps the stages of a tile from mapping to the same cache sets.
        padded_row_count = (-(-row_count // TILE_ROWS) | 1) * TILE_ROWS
        panels = _allocate_aligned_words(stage_count * padded_row_count * self._words_per_stage)
        panels = panels.reshape(stage_count, padded_row_count // PANEL_ROWS, -1)
        factors = _allocate_aligned_words((2 + stage_count) * padded_row_count)
        factors = factors.view(np.float32).reshape(-1, padded_row_count)
        factors[:, row_count:] = 0  # so that the uninitialized codes of the padding have no effect
        codes = RowCodes(panels, factors[0], factors[1], factors[2:])

        def encode_chunk(chunk: range) -> None:
            values = rows.get_block(row_range[chunk.start : chunk.stop])
            axis_components, residuals = self.basis.decompose_rows(
                values, scale, stage_count * codes_per_stage
            )
            scratch = np.empty((PANEL_ROWS, stage_count, round_up(codes_per_stage, LANES)), np.int8)
            quantize_rows(residuals, axis_components, self._margins, codes, chunk.start, scratch)

        chunk_size = round_up(compute_chunk_row_count(rows.dimension_count), TILE_ROWS)
        worker_count = threads.choose_thread_count(0.5 * row_count * rows.dimension_count)
        threads.run_tasks(encode_chunk, threads.split_by_size(row_count, chunk_size), worker_count)
        return codes

    def _to_query_codes(self, codes: RowCodes, code_range: range) -> QueryCodes:
        padded_count = round_up(len(code_range), PANEL_ROWS)
        query_codes = QueryCodes(
            words=np.empty((padded_count, self._stage_count, self._words_per_stage), np.int32),
            scales=np.empty(padded_count, np.float32),
            axis_components=np.empty(padded_count, np.float32),
            radii=np.empty((self._stage_count, padded_count), np.float32),
            offset_corrections=np.empty((self._stage_count, padded_count), np.int32),
        )
        to_query_layout(codes, code_range.start, self._ones_query, query_codes)
        query_codes.words.view(np.uint8)[: len(code_range)] -= INSTRUCTION.row_offset
        return query_codes


def _allocate_aligned_words(word_count: int) -> Array:
    """Return an int32 array aligned to a cache line, so that no SIMD load spans two lines."""
    buffer = np.empty(word_count + _CACHE_LINE_BYTES // 4, np.int32)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    offset = -address % _CACHE_LINE_BYTES // 4
    return buffer[offset : offset + word_count]
