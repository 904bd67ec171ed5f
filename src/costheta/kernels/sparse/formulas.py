"""Conversion of pairs of sparse vectors to short dense vectors, for the dense formula kernels."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from costheta._typing import Array
from costheta.kernels.formulas import compute_norm_and_factors, write_scaled_vector
from costheta.kernels.jit import inline, kernel
from costheta.kernels.sparse.rows import Csr, compute_table_dot

_UNSIGNED_ONE = np.uint64(1)  # Numba checks every signed index for negative wraparound
_MAX_SUM_TERMS = 2048  # a naive sum of more squares could exceed the documented error
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2^64 divided by the golden ratio


class RaggedRows(NamedTuple):
    """Dense rows of different sizes. In a kernel, `rows[i]` is a view of row i."""

    offsets: Array  # int64 (row + 1)
    values: Array


# Numba can return a view only with its runtime enabled. A kernel's arrays have no reference count.
@overload(operator.getitem, jit_options={"forceinline": True, "_nrt": True}, strict=False)
def _overload_ragged_getitem(rows: types.Type, row: types.Type) -> Callable[..., Array] | None:
    if getattr(rows, "instance_class", None) is RaggedRows:
        return lambda rows, row: rows.values[rows.offsets[row] : rows.offsets[row + 1]]
    return None


class ScatteredVector(NamedTuple):
    """A vector that is paired with every row, as a lookup table. A pair costs O(row entries)."""

    table: Array  # float64 (slot), or empty if there is no such vector
    slots: Array  # the table slot of each entry of the rows
    nonzero_count: int
    squared_norm: float
    min_remainder: float  # below this, `squared_norm` minus a partial sum is too inaccurate


@kernel
def densify_pairs(
    a: Csr,
    b: Csr,
    scattered: ScatteredVector,
    markers: Array,
    row_range: tuple[int, int],
    offsets: Array,
    a_out: Array,
    b_out: Array,
) -> int:
    """Write the pairs in `row_range` as `RaggedRows` while they fit, and return the pair count.

    Each pair keeps its two norms and its angle. If `b` has one row, it is broadcast. `markers` is
    either empty, or initialized with one zero per column and reused for ascending ranges.
    """
    offsets[0] = size = 0
    for a_row in range(row_range[0], row_range[1]):
        b_row = a_row if len(b.indptr) > 2 else 0
        a_size = a.indptr[a_row + 1] - a.indptr[a_row]
        max_pair_size = a_size + b.indptr[b_row + 1] - b.indptr[b_row] + 1
        if size + max_pair_size > len(a_out):
            return a_row - row_range[0]
        stop = -1
        if len(scattered.table):
            stop = _densify_by_table(a, a_row, scattered, a_out, b_out, size)
        if stop < 0 and len(markers):
            stop = _densify_by_markers(a, a_row, b, b_row, markers, a_out, b_out, size)
        size = stop if stop >= 0 else _densify_by_merge(a, a_row, b, b_row, a_out, b_out, size)
        offsets[a_row - row_range[0] + 1] = size
    return row_range[1] - row_range[0]


@inline
def _densify_by_merge(
    a: Csr, a_row: int, b: Csr, b_row: int, a_out: Array, b_out: Array, start: int
) -> int:
    """Write both rows over the union of their columns from `start`, and return the end offset."""
    a_entry, a_stop = np.uint64(a.indptr[a_row]), np.uint64(a.indptr[a_row + 1])
    b_entry, b_stop = np.uint64(b.indptr[b_row]), np.uint64(b.indptr[b_row + 1])
    index = np.uint64(start)
    while (a_entry < a_stop) & (b_entry < b_stop):
        # Branchless merge: write both values, then zero the one whose column is greater.
        a_step = np.uint64(a.indices[a_entry] <= b.indices[b_entry])
        b_step = np.uint64(b.indices[b_entry] <= a.indices[a_entry])
        a_out[index], b_out[index] = a.data[a_entry], b.data[b_entry]
        a_out[index + a_step] = b_out[index + b_step] = 0.0
        a_entry += a_step
        b_entry += b_step
        index += _UNSIGNED_ONE
    while a_entry < a_stop:
        a_out[index], b_out[index] = a.data[a_entry], 0.0
        a_entry += _UNSIGNED_ONE
        index += _UNSIGNED_ONE
    while b_entry < b_stop:
        a_out[index], b_out[index] = 0.0, b.data[b_entry]
        b_entry += _UNSIGNED_ONE
        index += _UNSIGNED_ONE
    return int(np.int64(index))


@inline
def _densify_by_markers(
    a: Csr, a_row: int, b: Csr, b_row: int, markers: Array, a_out: Array, b_out: Array, start: int
) -> int:
    """Write one element per entry of `a_row`, then one per entry of `b_row`. Return the end offset.

    This is three times as fast as a merge. `markers[column]` is 1 + the index of the last entry of
    `a` in that column, so a stale marker is recognizable and none needs to be cleared.
    """
    a_start, a_stop = a.indptr[a_row], a.indptr[a_row + 1]
    index = np.uint64(start)
    for entry in range(np.uint64(a_start), np.uint64(a_stop)):
        markers[a.indices[entry]] = entry + _UNSIGNED_ONE
        a_out[index], b_out[index] = a.data[entry], 0.0
        index += _UNSIGNED_ONE
    for entry in range(np.uint64(b.indptr[b_row]), np.uint64(b.indptr[b_row + 1])):
        a_offset = markers[b.indices[entry]] - 1 - a_start
        a_out[index] = b_out[index] = 0.0
        b_out[np.uint64(start + a_offset) if a_offset >= 0 else index] = b.data[entry]
        index += _UNSIGNED_ONE
    return int(np.int64(index))


@inline
def _densify_by_table(
    a: Csr, a_row: int, scattered: ScatteredVector, a_out: Array, b_out: Array, start: int
) -> int:
    """Write both vectors over the columns of `a_row`, then the norm of the rest of `scattered`.

    Return the end offset, or -1 if subtraction cannot compute that norm accurately.
    """
    entry, stop = np.uint64(a.indptr[a_row]), np.uint64(a.indptr[a_row + 1])
    index, shared_squares, shared_count = np.uint64(start), 0.0, 0
    while entry < stop:
        value = scattered.table[scattered.slots[entry]]
        a_out[index], b_out[index] = a.data[entry], value
        shared_squares += value * value
        shared_count += value != 0.0
        entry += _UNSIGNED_ONE
        index += _UNSIGNED_ONE
    remainder = 0.0
    if shared_count < scattered.nonzero_count:
        remainder = scattered.squared_norm - shared_squares
        if remainder < scattered.min_remainder or shared_count > _MAX_SUM_TERMS:
            return -1
    a_out[index], b_out[index] = 0.0, math.sqrt(max(remainder, 0.0))
    return int(np.int64(index)) + 1


@kernel
def compute_table_dots(rows: Csr, table: Array, first_row: int, out: Array) -> None:
    """Write the dot product of the dense `table` with each row from `first_row`."""
    for offset in range(len(out)):
        out[offset] = compute_table_dot(table, rows, first_row + offset)


@kernel
def normalize_rows(rows: Csr, first_row: int, norms: Array, out: Array) -> None:
    """Write the normalized values of the rows from `first_row`, and their original `norms`."""
    for row in range(first_row, first_row + len(norms)):
        start, stop = rows.indptr[row], rows.indptr[row + 1]
        norms[row - first_row], factors = compute_norm_and_factors(rows.data[start:stop])
        write_scaled_vector(rows.data[start:stop], factors, out[start:stop])


@kernel
def write_scaled_rows(rows: Csr, factors: Array, row_range: tuple[int, int], out: Csr) -> None:
    """Write row i times `factors[i]` to each row i in `row_range` that is not empty in `out`.

    If `rows` has one row, it is broadcast.
    """
    for row in range(row_range[0], row_range[1]):
        start, stop = out.indptr[row], out.indptr[row + 1]
        source_start = rows.indptr[row if len(rows.indptr) > 2 else 0]
        row_factors = factors[row, 0], factors[row, 1], factors[row, 2]
        values = rows.data[source_start : source_start + stop - start]
        write_scaled_vector(values, row_factors, out.data[start:stop])
        source_indices, target_indices = rows.indices[source_start:], out.indices[start:stop]
        for entry in range(len(target_indices)):
            target_indices[entry] = source_indices[entry]


@kernel
def find_hash_slots(columns: Array, keys: Array, shift: int, insert: bool, out: Array) -> None:
    """Write the slot of each of `columns` in the linear-probing hash table `keys`.

    `keys` has 2 ** (64 - `shift`) slots, and stores column + 1. An absent column maps to an empty
    slot, which it fills only if `insert` is true.
    """
    slot_mask = np.uint64(len(keys) - 1)
    for entry in range(len(columns)):
        key = np.uint64(columns[entry]) + _UNSIGNED_ONE
        slot = key * np.uint64(_HASH_MULTIPLIER) >> np.uint64(shift)
        while min(keys[slot], keys[slot] ^ key):  # the slot is neither empty nor equal to `key`
            slot = (slot + _UNSIGNED_ONE) & slot_mask
        if insert:
            keys[slot] = key
        out[entry] = slot
