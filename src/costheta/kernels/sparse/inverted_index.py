"""The two inverted indexes of a sparse corpus, and the query state that both screens use.

A weight is a value as the screens use it: multiplied by its row's scale, which is 1 / norm for
cosines.
"""

from typing import Any, NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.candidates import CandidateBuffer, add_candidate_pair
from costheta.kernels.jit import inline, kernel
from costheta.kernels.simd import LANES, allocate_stack_array
from costheta.kernels.sparse.rows import Csr, compute_table_dot

END_OF_LIST = 2**32 - 1  # the sentinel row index that terminates each posting list

# The minimum magnitude of a weight, so that the product of two never underflows float32.
MIN_WEIGHT = 1e-15

# The fields of a ranked posting list, as a structure of arrays with one word per posting.
WEIGHT, SUFFIX_SQUARES, SUFFIX_MAX, ROW, SIGNATURE = range(5)
SIGNATURE_WORDS = 4
FIELD_COUNT = SIGNATURE + SIGNATURE_WORDS

LEVEL_COUNT = 128  # the buckets by which ranked postings are sorted


class Postings(NamedTuple):
    """Posting lists in row order. The most frequent columns are also stored densely."""

    indptr: Array  # int64 (column + 1)
    row_indices: Array  # uint32
    weights: Array  # float32
    dense_indices: Array  # int32 (column): the index in `dense_columns`, or -1
    dense_columns: Array  # float32 (dense column, padded row): -0 if the row has no entry


class RankedPostings(NamedTuple):
    """Posting lists in descending order of the score that each row can reach.

    Columns are ordered by ascending document frequency. A posting's suffix is its row's entries in
    later columns. The posting stores the suffix's sum of squares (`SUFFIX_SQUARES`), its maximum
    magnitude (`SUFFIX_MAX`) and a bitset of its columns (`SIGNATURE`). In a list longer than
    `LANES`, weight^2 + suffix squares descends, to within 1 / `LEVEL_COUNT`.
    """

    offsets: Array  # int64 (column): in words
    sizes: Array  # int64 (column): in postings
    signature_bits: Array  # uint8 (column): the column's bit index in a signature
    words: Array  # uint32, followed by `LANES` words of padding
    floats: Array  # a float32 view of `words`


class ScreenedCorpus(NamedTuple):
    """The corpus rows, as the screens read them."""

    rows: Csr
    scales: Array  # float64 (row): converts the row's values to weights
    valid_bits: Array  # uint16: one bit per row that may be a hit


class Scratch(NamedTuple):
    """One thread's scratch memory. Every query restores `table` and `sums`."""

    table: Array  # float64 (column): the scattered query, and otherwise 0
    sums: Array  # float32 (row in tile): -0, which adding any product changes
    visit_stamps: Array  # uint32 (row): the stamp of the last query that claimed the row
    current_stamp: Array  # int64 (1)


class QueryTerms(NamedTuple):
    """Scratch arrays with one element per term of the current query."""

    columns: Array  # int64
    weights: Array  # float64
    suffix_squares: Array  # float64: the sum of squared weights from this term on
    cursors: Array  # int64: the next posting
    tile_starts: Array  # int64: the first posting of the current tile
    dense_terms: Array  # int64: the terms that are accumulated from `Postings.dense_columns`


class QueryState(NamedTuple):
    """The current query, which is screened against rows `first_row:stop_row`."""

    query_index: int
    term_count: int
    scale: float  # 1 / norm
    error_bound: float  # 0, or infinity if the query's scores cannot be bounded
    first_row: int
    stop_row: int


@inline
def to_screen_weight(value: float) -> np.float32:
    return np.float32(value if abs(value) > MIN_WEIGHT else MIN_WEIGHT)


@kernel
def count_columns(columns: Array, counts: Array) -> None:
    """Add the number of occurrences of each of `columns` to `counts`."""
    for column in columns:
        counts[column] += 1


@kernel
def fill_postings(
    rows: Csr, scales: Array, row_range: tuple[int, int], list_ends: Array, out: Postings
) -> None:
    """Append the rows in `row_range` to the posting lists. A list whose end is -1 is skipped."""
    for row in range(row_range[0], row_range[1]):
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            posting = list_ends[rows.indices[entry]]
            if posting >= 0:
                out.row_indices[posting] = row
                out.weights[posting] = to_screen_weight(rows.data[entry] * scales[row])
                list_ends[rows.indices[entry]] = posting + 1


@inline
def _compute_level(weight: float, suffix_squares: float) -> int:
    quantized = int((weight * weight + suffix_squares) * LEVEL_COUNT)
    return LEVEL_COUNT - 1 - min(quantized, LEVEL_COUNT - 1)


@kernel
def fill_ranked_postings(
    postings: Postings,
    columns: Array,
    min_squares: float,
    suffix_squares: Array,
    suffix_maxima: Array,
    signatures: Array,
    word_count: int,
    out: RankedPostings,
) -> int:
    """Append the ranked lists of `columns` at `word_count`, and return the new word count.

    `columns` is in descending order of document frequency. `suffix_squares`, `suffix_maxima` and
    `signatures` describe each row's entries in the columns processed so far. A posting is omitted
    if weight^2 + suffix squares < `min_squares`. Lists are ordered by a counting sort on the level.
    """
    level_offsets = allocate_stack_array(LEVEL_COUNT, np.int64)
    for column in columns:
        entries = range(postings.indptr[column], postings.indptr[column + 1] - 1)
        size, is_sorted = 0, len(entries) > LANES
        for level in range(LEVEL_COUNT if is_sorted else 1):
            level_offsets[level] = 0
        for entry in entries:
            weight = np.float64(postings.weights[entry])
            row_squares = suffix_squares[postings.row_indices[entry]]
            level = _compute_level(weight, row_squares) if is_sorted else 0
            level_offsets[level] += weight * weight + row_squares >= min_squares
        for level in range(LEVEL_COUNT if is_sorted else 1):
            level_offsets[level], size = size, size + level_offsets[level]

        bit = out.signature_bits[column]
        for entry in entries:
            row, weight = postings.row_indices[entry], np.float64(postings.weights[entry])
            if weight * weight + suffix_squares[row] >= min_squares:
                level = _compute_level(weight, suffix_squares[row]) if is_sorted else 0
                index = word_count + level_offsets[level]
                level_offsets[level] += 1
                out.floats[index + WEIGHT * size] = weight
                out.floats[index + SUFFIX_SQUARES * size] = suffix_squares[row]
                out.floats[index + SUFFIX_MAX * size] = suffix_maxima[row]
                out.words[index + ROW * size] = row
                for word in range(SIGNATURE_WORDS):
                    out.words[index + (SIGNATURE + word) * size] = signatures[row, word]
            suffix_squares[row] += weight * weight
            suffix_maxima[row] = max(suffix_maxima[row], abs(weight))
            signatures[row, bit >> 5] |= 1 << (bit & 31)
        out.offsets[column] = word_count
        out.sizes[column] = size
        word_count += FIELD_COUNT * size
    return word_count


@inline
def get_threshold(candidates: CandidateBuffer, query: QueryState) -> float:
    return candidates.thresholds.values[query.query_index - candidates.thresholds.first_query]


@inline
def claim_row(corpus: ScreenedCorpus, scratch: Scratch, query: QueryState, row: int) -> bool:
    """Mark `row` as visited, and return whether it was unvisited and may be a hit.

    If it was, the caller must evaluate the row, because no later call for this query returns true.
    """
    is_unvisited = scratch.visit_stamps[row] != scratch.current_stamp[0]
    scratch.visit_stamps[row] = scratch.current_stamp[0]
    is_valid = corpus.valid_bits[row >> 4] >> (row & 15) & 1 != 0
    return is_unvisited & is_valid & (query.first_row <= row) & (row < query.stop_row)


@inline
def _to_float32_bound(bound: float) -> Any:
    return np.float32(bound)


@inline
def add_estimated_candidate(
    candidates: CandidateBuffer, query_index: int, row: int, estimate: float, error_bound: float
) -> None:
    lower_bound = _to_float32_bound(estimate - error_bound)
    upper_bound = _to_float32_bound(estimate + error_bound)
    add_candidate_pair(candidates, query_index, row, lower_bound, upper_bound)


@inline
def evaluate_row(
    candidates: CandidateBuffer,
    corpus: ScreenedCorpus,
    scratch: Scratch,
    query: QueryState,
    row: int,
) -> float:
    """Add `row` if it can reach the threshold, and return its dot product with the query."""
    dot = compute_table_dot(scratch.table, corpus.rows, row)
    estimate = dot * query.scale * corpus.scales[row]
    # The relative term covers the conversion to float32, and 1e-12 the rounding of the score.
    error_bound = query.error_bound + 2e-7 * abs(estimate) + 1e-12 if dot else 0.0
    if estimate + error_bound >= get_threshold(candidates, query):
        add_estimated_candidate(candidates, query.query_index, row, estimate, error_bound)
    return dot
