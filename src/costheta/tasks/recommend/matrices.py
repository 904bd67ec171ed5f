"""Operations on CSR matrices, in which the recommender's formulas are written."""

import itertools

import numpy as np
from scipy.sparse import csr_array

from costheta._typing import Array
from costheta.engine.matches import Matches
from costheta.engine.sparse.csr import SparseRows

_MAX_TERMS_PER_CHUNK = 1 << 20


def count_row_entries(matrix: SparseRows) -> Array:
    return np.diff(matrix.csr.indptr)


def compute_row_indices(matrix: SparseRows) -> Array:
    """Return the row index of each stored entry."""
    return np.arange(len(matrix)).repeat(count_row_entries(matrix))


def get_column_indices(matrix: SparseRows) -> Array:
    """Return the column index of each stored entry, as int32."""
    return matrix.csr.indices.view(np.int32)


def broadcast_to_entries(matrix: SparseRows, row_values: Array) -> Array:
    """Repeat each of `row_values` for every stored entry of its row."""
    return row_values.repeat(count_row_entries(matrix))


def sum_by_row(matrix: SparseRows, values: Array) -> Array:
    """Sum `values`, one per stored entry, within each row, in the engine's summation order."""
    return to_scipy(replace_values(matrix, values)) @ np.ones(matrix.shape[1])


def replace_values(matrix: SparseRows, values: Array) -> SparseRows:
    """Return a matrix with the sparsity pattern of `matrix` and these `values`."""
    indices = get_column_indices(matrix)
    return SparseRows.from_arrays(matrix.csr.indptr, indices, values, matrix.shape[1])


def filter_entries(matrix: SparseRows, entry_mask: Array) -> SparseRows:
    """Return a matrix with only the stored entries for which `entry_mask` is true."""
    if entry_mask.all():
        return matrix
    entry_indices = np.flatnonzero(entry_mask)
    return SparseRows.from_arrays(
        entry_indices.searchsorted(matrix.csr.indptr),
        get_column_indices(matrix)[entry_indices],
        matrix.csr.data[entry_indices],
        matrix.shape[1],
    )


def to_scipy(matrix: SparseRows) -> csr_array:
    indptr = matrix.csr.indptr
    if indptr[-1] < 2**31:
        indptr = indptr.astype(np.int32)  # otherwise SciPy copies the column indices to int64
    return csr_array((matrix.csr.data, get_column_indices(matrix), indptr), shape=matrix.shape)


def transpose_matrix(matrix: SparseRows) -> SparseRows:
    csc = to_scipy(matrix).tocsc()
    return SparseRows.from_arrays(csc.indptr, csc.indices, csc.data, len(matrix))


def compute_indptr(matches: Matches) -> Array:
    """Return the offset of each query's first match, followed by the match count."""
    return np.concatenate([[0], np.cumsum(matches.counts)])


def from_matches(matches: Matches) -> SparseRows:
    """Return `matches` as a matrix. Each row is sorted by descending score, not by column."""
    indptr = compute_indptr(matches)
    return SparseRows.from_arrays(indptr, matches.right, matches.score, matches.shape[1])


def create_one_hot(column_indices: Array, column_count: int) -> SparseRows:
    """Return a matrix whose row i has a single 1, in column `column_indices[i]`."""
    row_count = len(column_indices)
    indptr = np.arange(row_count + 1)
    return SparseRows.from_arrays(indptr, column_indices, np.ones(row_count), column_count)


def create_empty_matrix(row_count: int, column_count: int) -> SparseRows:
    return SparseRows.from_arrays(np.zeros(row_count + 1), np.empty(0), np.empty(0), column_count)


def gather_values(matrix: csr_array, row_indices: Array, column_indices: Array) -> Array:
    """Return `matrix[row_indices[i], column_indices[i]]` for each i."""
    return matrix[row_indices, column_indices] if len(row_indices) else np.empty(0, matrix.dtype)


def split_into_chunks(term_counts: Array) -> list[slice]:
    """Split rows with these `term_counts` into ranges that fit in a fixed working set."""
    if not len(term_counts):
        return []
    chunk_indices = np.cumsum(term_counts) // _MAX_TERMS_PER_CHUNK
    split_indices = np.flatnonzero(np.diff(chunk_indices)) + 1
    boundaries = [0, *split_indices.tolist(), len(term_counts)]
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]
