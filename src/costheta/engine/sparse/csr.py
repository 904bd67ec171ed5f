"""The engine's representation of a set of sparse vectors, with its norms and column hashing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.rows import DuplicateGroups, as_read_only
from costheta.kernels.sparse import rows as kernels
from costheta.kernels.sparse.formulas import find_hash_slots
from costheta.kernels.sparse.rows import Csr, RowNorms

_CHUNK_ENTRIES = 1 << 22

EXTRA_SLOT_COUNT = 1 << 12


@dataclass(frozen=True, slots=True)
class SparseRows:
    """A read-only CSR matrix with sorted column indices."""

    csr: Csr
    shape: tuple[int, int]

    @classmethod
    def from_arrays(
        cls, indptr: Array, indices: Array, data: Array, dimension_count: int
    ) -> "SparseRows":
        """Convert the arrays to the kernels' dtypes, copying only if necessary."""
        index_bytes = 4 if dimension_count < 2**31 else 8
        indptr = np.ascontiguousarray(indptr, np.int64)
        indices = np.ascontiguousarray(indices, f"i{index_bytes}").view(f"u{index_bytes}")
        data = np.ascontiguousarray(data)
        csr = Csr(as_read_only(indptr), as_read_only(indices), as_read_only(data))
        return cls(csr, (len(indptr) - 1, dimension_count))

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_arrays, (*self.csr, self.shape[1])

    def copy(self) -> "SparseRows":
        indptr, indices, data = self.csr
        return self.from_arrays(indptr.copy(), indices.copy(), data.copy(), self.shape[1])

    def take_rows(self, row_indices: Array) -> "SparseRows":
        indptr, indices, data = self.csr
        source_starts = indptr[row_indices]
        entry_counts = indptr[row_indices + 1] - source_starts
        new_indptr = np.concatenate([[0], np.cumsum(entry_counts)])
        shifts = (source_starts - new_indptr[:-1]).repeat(entry_counts)
        entries = np.arange(new_indptr[-1]) + shifts
        return self.from_arrays(new_indptr, indices[entries], data[entries], self.shape[1])

    def remap_columns(self, column_map: Array, dimension_count: int) -> "SparseRows":
        """Move column j to `column_map[j]`, or drop it if that is -1. The map preserves order."""
        indptr, indices, data = self.csr
        new_indices = column_map[indices]
        entries = np.flatnonzero(new_indices >= 0)
        new_indptr = entries.searchsorted(indptr)
        return self.from_arrays(new_indptr, new_indices[entries], data[entries], dimension_count)

    def to_dense(self) -> Array:
        indptr, indices, data = self.csr
        row_indices = np.arange(len(self)).repeat(np.diff(indptr))
        dense = np.zeros(self.shape, data.dtype)
        dense[row_indices, indices] = data
        return as_read_only(dense)

    def split_rows(self) -> list[range]:
        """Split the rows into chunks for kernel calls, so that Ctrl-C is handled promptly."""
        return threads.split_evenly(range(len(self)), 1 + len(self.csr.data) // _CHUNK_ENTRIES)


def compute_sparse_norms(rows: SparseRows) -> tuple[Array, RowNorms]:
    """Return each row's norm (NaN if a value is not finite), and the scorer's `RowNorms`."""
    norms = np.empty(len(rows))
    row_norms = RowNorms(np.empty(len(rows)), np.empty(len(rows)))

    def process_chunk(chunk: range) -> None:
        kernels.compute_row_norms(rows.csr, chunk.start, row_norms, norms[chunk.start : chunk.stop])

    worker_count = threads.choose_thread_count(len(rows.csr.data))
    threads.run_tasks(process_chunk, rows.split_rows(), worker_count)
    return norms, row_norms


def compute_sparse_statistics(
    rows: SparseRows, find_duplicates: bool
) -> tuple[Array, DuplicateGroups | None, RowNorms]:
    """Return each row's norm, the duplicate groups, and the scorer's `RowNorms`."""
    norms, row_norms = compute_sparse_norms(rows)
    if not find_duplicates:
        return norms, None, row_norms

    def compare_rows(left_indices: Array, right_indices: Array) -> Array:
        is_equal = np.empty(len(left_indices), np.bool_)
        kernels.compare_rows(rows.csr, left_indices, right_indices, is_equal)
        return is_equal

    fingerprints = compute_sparse_fingerprints(rows, row_norms)
    return norms, DuplicateGroups.from_fingerprints(fingerprints, compare_rows), row_norms


def compute_sparse_fingerprints(rows: SparseRows, row_norms: RowNorms) -> Array:
    """Return a hash of each row that its duplicates share."""
    fingerprints = np.empty(len(rows))
    kernels.compute_fingerprints(rows.csr, row_norms.squared_norms, fingerprints)
    return fingerprints


def assign_column_slots(
    key_columns: Array, lookup_columns: Array, dimension_count: int
) -> tuple[Array, Array, int]:
    """Map column indices to a table whose size is proportional to the number of entries.

    Return the slots of `key_columns`, the slots of `lookup_columns`, and the table size. No other
    column shares the slot of a column in `key_columns`.
    """
    if dimension_count <= 2 * (len(key_columns) + len(lookup_columns)) + EXTRA_SLOT_COUNT:
        return key_columns, lookup_columns, dimension_count
    min_slot_count = 2 * len(key_columns) + min(len(lookup_columns), EXTRA_SLOT_COUNT)
    hash_bits = min_slot_count.bit_length() or 1
    hash_table = np.zeros(1 << hash_bits, np.uint64)
    key_slots = np.empty_like(key_columns)
    lookup_slots = np.empty_like(lookup_columns)
    find_hash_slots(key_columns, hash_table, 64 - hash_bits, True, key_slots)
    find_hash_slots(lookup_columns, hash_table, 64 - hash_bits, False, lookup_slots)
    return as_read_only(key_slots), as_read_only(lookup_slots), len(hash_table)
