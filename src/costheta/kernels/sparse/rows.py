"""Validation, norms and exact scores of CSR rows. Sums are float64, in column order."""

import math
from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel
from costheta.kernels.scores import (
    compute_safe_weight,
    is_in_safe_range,
    products_to_similarity,
    remove_weights,
    round_score,
)
from costheta.kernels.simd import assume, is_float64

# Blocked summation keeps the error below 1e-12 for up to 1e7 entries in a row.
_SUM_BLOCK_SIZE = 2048

_HASH_MULTIPLIER = 0x9E3779B1


class Csr(NamedTuple):
    """The arrays of a matrix in compressed sparse row format."""

    indptr: Array  # int64 (row + 1)
    indices: Array  # unsigned, strictly ascending within each row
    data: Array  # float32 or float64


class RowNorms(NamedTuple):
    """The squared norms of weighted rows. Weights are defined in `kernels.scores`."""

    squared_norms: Array  # float64 (row): |weight * row|^2
    weights: Array  # float64 (row)


@kernel
def is_canonical(indptr: Array, indices: Array, column_count: int) -> bool:
    """Return whether `indptr` is valid, and each row's `indices` ascend below `column_count`."""
    is_valid = indptr[0] == 0 and indptr[-1] <= len(indices)
    for row in range(len(indptr) - 1):
        is_valid &= indptr[row] <= indptr[row + 1]
    if not is_valid or not indptr[-1]:
        return is_valid
    # A single pass over all entries vectorizes. Descents at row boundaries are then subtracted.
    columns = indices[: indptr[-1]]
    descent_count, max_column, next_columns = 0, columns[0], columns[1:]
    for entry in range(len(next_columns)):
        descent_count += columns[entry] >= next_columns[entry]
        max_column = max(max_column, next_columns[entry])
    for row in range(1, len(indptr) - 1):
        start = indptr[row]
        if 0 < start < indptr[row + 1]:
            descent_count -= columns[start - 1] >= columns[start]
    return descent_count == 0 and max_column < column_count


@inline
def _compute_squared_norm(values: Array, weight: float) -> float:
    squared_norm = 0.0
    for block_start in range(0, len(values), _SUM_BLOCK_SIZE):
        block_sum = 0.0
        for value in values[block_start : block_start + _SUM_BLOCK_SIZE]:
            block_sum += (value * weight) * (value * weight)
        squared_norm += block_sum
    return squared_norm


@kernel
def compute_row_norms(rows: Csr, first_row: int, out: RowNorms, norms: Array) -> None:
    """Fill `out` for `len(norms)` rows from `first_row`, and write their unweighted `norms`.

    A norm is NaN if a value is not finite.
    """
    for row in range(first_row, first_row + len(norms)):
        values = rows.data[rows.indptr[row] : rows.indptr[row + 1]]
        weight = 1.0
        squared_norm = _compute_squared_norm(values, weight)
        if is_float64(values) and not is_in_safe_range(squared_norm):
            weight = compute_safe_weight(values)
            squared_norm = _compute_squared_norm(values, weight)
        out.squared_norms[row] = squared_norm
        out.weights[row] = weight
        norm = remove_weights(math.sqrt(squared_norm), weight, 1.0)
        norms[row - first_row] = norm if math.isfinite(squared_norm) else math.nan


@kernel
def compute_fingerprints(rows: Csr, squared_norms: Array, out: Array) -> None:
    """Write a hash of each row's columns and norm. Equal rows have equal fingerprints."""
    for row in range(len(out)):
        column_hash = np.uint32(0)
        for column in rows.indices[rows.indptr[row] : rows.indptr[row + 1]]:
            column_hash = np.uint32((column_hash ^ np.uint32(column)) * np.uint32(_HASH_MULTIPLIER))
        out[row] = (column_hash + 1.0) * squared_norms[row]


@kernel
def compare_rows(rows: Csr, left: Array, right: Array, out: Array) -> None:
    """Write whether rows `left[i]` and `right[i]` store the same entries."""
    for pair in range(len(out)):
        left_start, right_start = rows.indptr[left[pair]], rows.indptr[right[pair]]
        entry_count = rows.indptr[left[pair] + 1] - left_start
        is_equal = entry_count == rows.indptr[right[pair] + 1] - right_start
        for offset in range(entry_count if is_equal else 0):
            is_equal &= rows.indices[left_start + offset] == rows.indices[right_start + offset]
            is_equal &= rows.data[left_start + offset] == rows.data[right_start + offset]
        out[pair] = is_equal


@inline
def scatter_row(rows: Csr, row: int, table: Array, write_values: bool) -> None:
    """Write `row` to the dense `table`, or reset its columns to 0 if `write_values` is false."""
    for entry in range(rows.indptr[row], rows.indptr[row + 1]):
        table[rows.indices[entry]] = rows.data[entry] if write_values else 0.0


@inline
def compute_table_dot(table: Array, rows: Csr, row: int) -> float:
    """Return the dot product of the dense `table` with `row`.

    The order of summation is that of `_compute_squared_norm`, so equal rows have cosine exactly 1.
    """
    dot = 0.0
    entry, row_stop = rows.indptr[row], rows.indptr[row + 1]
    while entry < row_stop:
        block_sum = 0.0
        block_stop = min(entry + _SUM_BLOCK_SIZE, row_stop)
        while entry < block_stop:
            assume(entry >= 0)
            block_sum += table[rows.indices[entry]] * rows.data[entry]
            entry += 1
        dot += block_sum
    return dot


@kernel
def score_pairs(
    queries: Csr,
    query_norms: RowNorms,
    corpus: Csr,
    corpus_norms: RowNorms,
    table: Array,
    left: Array,
    right: Array,
    as_dot: bool,
    out: Array,
) -> None:
    """Write the search score of query `left[i]` and corpus row `right[i]`.

    The values are already weighted. `table` has one zero per column, on entry and on return.
    """
    for pair in range(len(out)):
        query, row = left[pair], right[pair]
        if pair == 0 or left[pair - 1] != query:
            scatter_row(queries, query, table, True)
        products = (
            query_norms.squared_norms[query],
            compute_table_dot(table, corpus, row),
            corpus_norms.squared_norms[row],
        )
        query_weight, row_weight = query_norms.weights[query], corpus_norms.weights[row]
        score = products_to_similarity(products, query_weight, row_weight, as_dot, 0.0)
        out[pair] = round_score(score, as_dot)
        if pair + 1 == len(out) or left[pair + 1] != query:
            scatter_row(queries, query, table, False)
