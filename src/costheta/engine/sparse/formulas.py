"""Apply the dense formula kernels to sparse rows, in time proportional to their entries."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.rows import compute_chunk_row_count
from costheta.engine.sparse.csr import SparseRows, assign_column_slots, compute_sparse_norms
from costheta.kernels import formulas as dense_kernels
from costheta.kernels.sparse import formulas as kernels
from costheta.kernels.sparse.formulas import RaggedRows, ScatteredVector
from costheta.kernels.sparse.rows import Csr

# A kernel of `kernels.formulas`: (left, right, left_indices, right_indices, if_zero, out).
Formula = Callable[..., None]

# These two limits keep the buffers in the CPU cache.
DENSIFY_CHUNK_VALUES = 1 << 16  # per operand
MAX_MARKED_COLUMNS = 1 << 18

MIN_PAIRS_TO_SCATTER = 32
_CHUNK_ENTRIES = 1 << 20
_EMPTY_TABLE = np.empty(0)


def apply_formula(
    formula: Formula, left: SparseRows, right: SparseRows, if_zero: float, out: Array
) -> None:
    """Write `formula` of each row pair to `out`. An operand with one row is broadcast."""
    is_swapped = len(left) != len(out)
    rows, other = (right, left) if is_swapped else (left, right)  # `rows` has one row per pair
    scattered = _scatter_vector(formula, rows, other)
    if not math.isfinite(scattered.squared_norm):
        out.fill(math.nan)
        return
    has_table = len(scattered.table) > 0
    is_dot = formula is dense_kernels.compute_dots
    if is_dot and has_table and _compute_table_dots(rows, scattered, out):
        return

    is_broadcast = len(other) == 1
    other_entry_count = len(other.csr.data)
    repeat_count = len(rows) if is_broadcast and not has_table else 1
    entry_count = len(rows.csr.data) + other_entry_count * repeat_count + len(rows)
    capacity = min(entry_count, DENSIFY_CHUNK_VALUES + (other_entry_count if is_broadcast else 0))
    dimension_count = rows.shape[1]
    mark_count = dimension_count if dimension_count <= min(entry_count, MAX_MARKED_COLUMNS) else 0

    def process_chunk(chunk: range) -> None:
        marks = np.zeros(mark_count, np.int64)
        indices = np.arange(min(len(chunk), capacity))
        offsets = np.empty(len(indices) + 1, np.int64)
        row_values, other_values = np.empty((2, capacity))
        start = chunk.start
        while start < chunk.stop:
            bounds = start, min(chunk.stop, start + len(indices))
            pair_count = kernels.densify_pairs(
                rows.csr, other.csr, scattered, marks, bounds, offsets, row_values, other_values
            )
            if not pair_count:  # one pair exceeds the buffers
                row_values, other_values = np.empty((2, 2 * len(row_values)))
                continue
            left_rows = RaggedRows(offsets, other_values if is_swapped else row_values)
            right_rows = RaggedRows(offsets, row_values if is_swapped else other_values)
            stop = start + pair_count
            formula(left_rows, right_rows, indices, indices, if_zero, out[start:stop])
            start = stop
            threads.check_cancellation()

    _run_in_chunks(process_chunk, len(out), entry_count)


def _scatter_vector(formula: Formula, rows: SparseRows, other: SparseRows) -> ScatteredVector:
    """Scatter `other` into a table, if it is one vector of safe norm and `rows` are many."""
    squared_norm = 0.0
    if len(other) == 1 and len(rows) >= MIN_PAIRS_TO_SCATTER:
        _, row_norms = compute_sparse_norms(other)
        squared_norm = row_norms.squared_norms[0]
        if row_norms.weights[0] == 1 and math.isfinite(squared_norm):
            vector_slots, row_slots, slot_count = assign_column_slots(
                other.csr.indices, rows.csr.indices, other.shape[1]
            )
            table = np.zeros(slot_count)
            table[vector_slots] = other.csr.data
            # The other formulas need only the total norm, which an inexact remainder preserves.
            min_remainder = -math.inf
            if formula in (dense_kernels.compute_angles, dense_kernels.compute_distances):
                min_remainder = squared_norm / 16
            nonzero_count = int(np.count_nonzero(other.csr.data))
            return ScatteredVector(table, row_slots, nonzero_count, squared_norm, min_remainder)
    return ScatteredVector(_EMPTY_TABLE, rows.csr.indices, 0, squared_norm, 0.0)


def _compute_table_dots(rows: SparseRows, scattered: ScatteredVector, out: Array) -> bool:
    """Write the dot products to `out` without densifying. Return whether all are finite."""
    csr = rows.csr._replace(indices=scattered.slots)

    def process_chunk(chunk: range) -> None:
        kernels.compute_table_dots(csr, scattered.table, chunk.start, out[chunk.start : chunk.stop])

    _run_in_chunks(process_chunk, len(out), len(scattered.slots) // 2)
    return bool(np.isfinite(out).all())


def apply_formula_with_dense(
    formula: Formula,
    left: SparseRows | Array,
    right: SparseRows | Array,
    if_zero: float,
    out: Array,
) -> None:
    """Write `formula` to `out` when a dense operand has one row per pair.

    The sparse operand is densified one chunk at a time.
    """

    def get_dense_chunk(operand: SparseRows | Array, chunk: range) -> tuple[Array, Array]:
        """Return dense rows, and the index into them of each pair in `chunk`."""
        indices = np.arange(len(chunk))
        if len(operand) == 1:
            chunk = range(1)
            indices = np.zeros_like(indices)
        if isinstance(operand, SparseRows):
            return operand.take_rows(np.arange(chunk.start, chunk.stop)).to_dense(), indices
        return operand[chunk.start : chunk.stop], indices

    def process_chunk(chunk: range) -> None:
        left_rows, left_indices = get_dense_chunk(left, chunk)
        right_rows, right_indices = get_dense_chunk(right, chunk)
        chunk_out = out[chunk.start : chunk.stop]
        formula(left_rows, right_rows, left_indices, right_indices, if_zero, chunk_out)

    dimension_count = left.shape[1]
    chunks = threads.split_by_size(len(out), 2 * compute_chunk_row_count(dimension_count))
    worker_count = threads.choose_thread_count(0.2 * len(out) * dimension_count)
    threads.run_tasks(process_chunk, chunks, worker_count)


def compute_norms(rows: SparseRows) -> Array:
    """Return each row's norm, or NaN if one of its values is not finite."""
    ragged_rows: Any = RaggedRows(rows.csr.indptr, rows.csr.data)
    norms = np.empty(len(rows))

    def process_chunk(chunk: range) -> None:
        indices = np.arange(chunk.start, chunk.stop)
        chunk_norms = norms[chunk.start : chunk.stop]
        dense_kernels.compute_norms(ragged_rows, ragged_rows, indices, indices, 0.0, chunk_norms)

    _run_in_chunks(process_chunk, len(rows), len(rows.csr.data) // 4)
    return norms


def normalize_values(rows: SparseRows, dtype: DTypeLike) -> tuple[Array, Array]:
    """Return the CSR `data` of the normalized rows, and the original norms."""
    data = np.empty(len(rows.csr.data), dtype)
    norms = np.empty(len(rows))

    def process_chunk(chunk: range) -> None:
        kernels.normalize_rows(rows.csr, chunk.start, norms[chunk.start : chunk.stop], data)

    _run_in_chunks(process_chunk, len(rows), len(data) // 2)
    return data, norms


def build_projections(onto: SparseRows, factors: Array, dtype: type) -> Csr:
    """Return the projections on `onto`, given the `factors` from `compute_projection_factors`.

    A row whose coefficient is 0 or NaN has no entries.
    """
    is_nonzero = np.abs(factors[:, 1]) > 0
    indptr = np.zeros(len(factors) + 1, np.int64)
    np.cumsum(np.diff(onto.csr.indptr) * is_nonzero, out=indptr[1:])
    entry_count = int(indptr[-1])
    indices = np.empty(entry_count, onto.csr.indices.dtype)
    projections = Csr(indptr, indices, np.empty(entry_count, dtype))

    def process_chunk(chunk: range) -> None:
        kernels.write_scaled_rows(onto.csr, factors, (chunk.start, chunk.stop), projections)

    _run_in_chunks(process_chunk, len(factors), entry_count // 2)
    return projections


def _run_in_chunks(function: Callable[[range], None], row_count: int, entry_count: int) -> None:
    worker_count = threads.choose_thread_count(entry_count + 10 * row_count)
    chunk_count = worker_count * (1 + entry_count // (worker_count * _CHUNK_ENTRIES))
    threads.run_tasks(function, threads.split_evenly(range(row_count), chunk_count), worker_count)
