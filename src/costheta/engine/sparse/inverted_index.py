"""The inverted index that screens a sparse corpus, and exact scoring of sparse pairs."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.rows import Rows, as_read_only
from costheta.engine.sparse.csr import SparseRows, compute_sparse_norms
from costheta.kernels.simd import LANES
from costheta.kernels.sparse import inverted_index as kernels
from costheta.kernels.sparse.accumulation import EMPTY_SUM, SCAN_BLOCK_SIZE
from costheta.kernels.sparse.inverted_index import (
    END_OF_LIST,
    FIELD_COUNT,
    SIGNATURE_WORDS,
    Postings,
    RankedPostings,
    Scratch,
)
from costheta.kernels.sparse.pruning import ROUNDING_ERROR_BOUND
from costheta.kernels.sparse.rows import Csr, RowNorms, score_pairs

LARGE_TILE_ROWS = 1 << 16
MAX_EXTRA_COLUMNS = 1 << 16  # columns are compacted if they outnumber the entries by more than this
DENSE_COLUMN_FRACTION = 1 / 7  # a column in more of the rows is faster to add as a dense vector
MAX_ROWS = END_OF_LIST - 1

_RANKING_CHUNK_ENTRIES = 1 << 21
_RANKING_COST_PER_ENTRY = 25  # nanoseconds

# Attributes of `InvertedIndex` that are recreated instead of pickled.
_TRANSIENT_ATTRIBUTES = (
    "_ranked_postings",
    "_ranked_min_squares",
    "_unpruned_product_count",
    "_scratch_pool",
    "_lock",
)


class WeightedRows(NamedTuple):
    """The scorer's input: rows that are multiplied by `norms.weights` to avoid overflow."""

    rows: Csr
    norms: RowNorms

    def compute_scales(self, scale: float) -> Array:
        """Return the factors that normalize the rows, or divide them by a nonzero `scale`."""
        if scale:
            with np.errstate(over="ignore"):
                divisors = self.norms.weights * scale
        else:
            divisors = np.sqrt(self.norms.squared_norms)
        return np.divide(1, divisors, out=np.zeros(len(divisors)), where=divisors > 0)


def to_weighted_rows(rows: Rows) -> WeightedRows:
    sparse_rows: SparseRows = rows.values
    norms: RowNorms = rows.statistics
    if rows.row_indices is not None:
        sparse_rows = sparse_rows.take_rows(rows.row_indices)
        norms = RowNorms(norms.squared_norms[rows.row_indices], norms.weights[rows.row_indices])
    csr = sparse_rows.csr
    if csr.data.dtype == np.float64 and (norms.weights != 1).any():
        weighted_data = csr.data * norms.weights.repeat(np.diff(csr.indptr))
        csr = csr._replace(data=as_read_only(weighted_data))
    return WeightedRows(csr, norms)


class InvertedIndex:
    """Thread-safe posting lists of `rows`. With `queries`, only their columns are indexed."""

    def __init__(self, rows: Rows, scale: float, queries: WeightedRows | None = None) -> None:
        self.corpus = to_weighted_rows(rows)
        self.scales = self.corpus.compute_scales(scale)
        self._column_count = rows.dimension_count
        self._source_columns: Array | None = None  # the original indices, if columns are compacted
        entry_count = len(self.corpus.rows.indices)
        max_column_count = min(entry_count + MAX_EXTRA_COLUMNS, END_OF_LIST - 1)
        if not len(rows) or rows.dimension_count > max_column_count:
            self._source_columns = np.unique(self.corpus.rows.indices)
            self._column_count = len(self._source_columns) + 1  # the last is for unknown columns
            self.corpus = self.corpus._replace(rows=self._compact_columns(self.corpus.rows))

        self._posting_counts = np.zeros(self._column_count, np.int64)
        kernels.count_columns(self.corpus.rows.indices, self._posting_counts)
        column_mask = None
        if queries is not None:
            column_mask = np.zeros(self._column_count, np.bool_)
            column_mask[self._compact_columns(queries.rows).indices] = True
            self._posting_counts *= column_mask
        self.postings = self._build_postings(column_mask)
        self._reset_transient_state()

    def _reset_transient_state(self) -> None:
        self._ranked_postings: RankedPostings | None = None
        self._ranked_min_squares = np.inf  # the `min_squares` of `_ranked_postings`
        self._unpruned_product_count = 0.0
        self._scratch_pool: list[Scratch] = []
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in _TRANSIENT_ATTRIBUTES
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.corpus = self.corpus._replace(rows=Csr(*map(as_read_only, self.corpus.rows)))
        self._reset_transient_state()

    def _compact_columns(self, rows: Csr) -> Csr:
        if self._source_columns is None:
            return rows
        indices = np.searchsorted(self._source_columns, rows.indices)
        if len(self._source_columns):
            is_unknown = self._source_columns.take(indices, mode="clip") != rows.indices
            indices[is_unknown] = len(self._source_columns)
        return rows._replace(indices=as_read_only(indices.astype(np.uint32)))

    def _build_postings(self, column_mask: Array | None) -> Postings:
        row_count = len(self.scales)
        indptr = np.zeros(self._column_count + 1, np.int64)
        np.cumsum(self._posting_counts + 1, out=indptr[1:])
        row_indices = np.empty(indptr[-1], np.uint32)
        row_indices[indptr[1:] - 1] = END_OF_LIST
        weights = np.empty(indptr[-1], np.float32)
        frequent_columns = np.flatnonzero(self._posting_counts > DENSE_COLUMN_FRACTION * row_count)
        dense_indices = np.full(self._column_count, -1, np.int32)
        dense_indices[frequent_columns] = np.arange(len(frequent_columns))
        dense_columns = np.full((len(frequent_columns), row_count + SCAN_BLOCK_SIZE), EMPTY_SUM)
        postings = Postings(indptr, row_indices, weights, dense_indices, dense_columns)

        if column_mask is None:
            write_positions = indptr[:-1].copy()
        else:
            write_positions = np.where(column_mask, indptr[:-1], -1)
        for chunk in SparseRows(self.corpus.rows, (row_count, self._column_count)).split_rows():
            kernels.fill_postings(
                self.corpus.rows, self.scales, (chunk.start, chunk.stop), write_positions, postings
            )
        for column, dense_column in zip(frequent_columns, dense_columns, strict=True):
            entries = slice(indptr[column], indptr[column + 1] - 1)
            dense_column[row_indices[entries]] = weights[entries]
        return postings

    def to_queries(self, queries: WeightedRows | None) -> WeightedRows:
        """Return `queries`, or with `None` the corpus, in this index's columns and as float64."""
        if queries is None:
            csr, norms = self.corpus
        else:
            csr, norms = self._compact_columns(queries.rows), queries.norms
        data = as_read_only(csr.data.astype(np.float64, copy=False))
        return WeightedRows(csr._replace(data=data), norms)

    def count_products(self, queries: Csr) -> int:
        """Count the products that accumulation, without pruning, would add for `queries`."""
        return int(self._posting_counts[queries.indices].sum())

    def get_ranked_postings(self, min_score: float, product_count: float) -> RankedPostings | None:
        """Return postings that can prune at thresholds of at least `min_score`.

        Return `None` until the accumulated `product_count` of all searches amortizes building them.
        """
        min_squares = max(min_score - 2 * ROUNDING_ERROR_BOUND, 0) ** 2
        with self._lock:
            if min_squares < self._ranked_min_squares:
                self._unpruned_product_count += product_count
                entry_count = len(self.postings.row_indices)
                if not should_rank_postings(self._unpruned_product_count, entry_count):
                    return None
                if self._ranked_postings is not None:
                    min_squares = 0.0  # the second build supports every threshold
                self._ranked_postings = self._build_ranked_postings(min_squares)
                self._ranked_min_squares = min_squares
                self._unpruned_product_count = 0.0
            return self._ranked_postings

    def _build_ranked_postings(self, min_squares: float) -> RankedPostings:
        """Rank the postings, omitting entries whose row suffix has a lower sum of squares."""
        posting_counts = self._posting_counts
        columns_by_frequency = np.argsort(posting_counts, kind="stable")[::-1]
        columns = columns_by_frequency[: np.count_nonzero(posting_counts)].copy()
        signature_bits = np.zeros(self._column_count, np.uint8)
        signature_bits[columns] = np.arange(len(columns)) % (32 * SIGNATURE_WORDS)
        # The OS never maps the pages that omitted entries leave unwritten.
        words = np.empty(FIELD_COUNT * int(posting_counts.sum()) + LANES, np.uint32)
        offsets, sizes = np.zeros((2, self._column_count), np.int64)
        ranked = RankedPostings(offsets, sizes, signature_bits, words, words.view(np.float32))

        row_count = len(self.scales)
        suffix_squares, suffix_maxima = np.zeros((2, row_count), np.float64)
        signatures = np.zeros((row_count, SIGNATURE_WORDS), np.uint32)
        row_suffixes = suffix_squares, suffix_maxima, signatures
        chunk_ids = np.cumsum(posting_counts[columns]) // _RANKING_CHUNK_ENTRIES
        word_count = 0
        for chunk_columns in np.split(columns, np.flatnonzero(np.diff(chunk_ids)) + 1):
            word_count = kernels.fill_ranked_postings(
                self.postings, chunk_columns, min_squares, *row_suffixes, word_count, ranked
            )
            threads.check_cancellation()
        words[word_count : word_count + LANES] = 0
        return ranked

    @contextlib.contextmanager
    def borrow_scratch(self) -> Iterator[Scratch]:
        """Yield pooled scratch memory, since zeroing new memory can take longer than a query."""
        try:
            scratch = self._scratch_pool.pop()
        except IndexError:
            row_count = len(self.scales)
            tile_size = round_up(min(row_count + 1, LARGE_TILE_ROWS), SCAN_BLOCK_SIZE)
            scratch = Scratch(
                table=np.zeros(self._column_count),
                sums=np.full(tile_size, EMPTY_SUM),
                visit_stamps=np.zeros(row_count, np.uint32),
                current_stamp=np.zeros(1, np.int64),
            )
        yield scratch
        if scratch.current_stamp[0] < END_OF_LIST // 2:  # discard it before the stamps overflow
            self._scratch_pool.append(scratch)


def should_rank_postings(product_count: float, entry_count: int) -> bool:
    return product_count > 4 * _RANKING_COST_PER_ENTRY * entry_count + 1e6


def score_sparse_pairs(
    left_rows: SparseRows, right_rows: SparseRows, left_indices: Array, right_indices: Array
) -> Array:
    """Return the exact score of `left_rows[left_indices[i]]` and `right_rows[right_indices[i]]`.

    It is fastest when equal `left_indices` are adjacent.
    """
    unique_indices, query_indices = np.unique(left_indices, return_inverse=True)
    queries = _weight_unchecked_rows(left_rows.take_rows(unique_indices))
    corpus = _weight_unchecked_rows(right_rows)
    query_csr = queries.rows._replace(data=as_read_only(queries.rows.data.astype(np.float64)))
    table = np.zeros(left_rows.shape[1])
    scores = np.empty(len(query_indices))
    score_pairs(
        query_csr, queries.norms, *corpus, table, query_indices, right_indices, False, scores
    )
    return scores


def _weight_unchecked_rows(rows: SparseRows) -> WeightedRows:
    _, row_norms = compute_sparse_norms(rows)
    return to_weighted_rows(Rows(rows, max_norm=0.0, statistics=row_norms))
