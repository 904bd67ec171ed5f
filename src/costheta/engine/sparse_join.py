"""The join of sparse rows. Each query scans the posting lists of its columns."""

import math

import numpy as np

from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.collectors import Collector, ComponentCollector
from costheta.engine.hits import Pairs
from costheta.engine.join import EMPTY_INDICES, Corpus, Join, SearchRequest
from costheta.engine.rows import Rows
from costheta.engine.screens import (
    FLOAT32_ROUNDING,
    create_candidate_buffer,
    is_screenable_norm,
    pack_valid_bits,
)
from costheta.engine.sparse.inverted_index import InvertedIndex, WeightedRows, to_weighted_rows
from costheta.kernels.candidates import (
    ALL_PAIRS,
    TAKE_ALL,
    CandidateBuffer,
    PairFilter,
    take_candidates,
)
from costheta.kernels.sparse import rows as row_kernels
from costheta.kernels.sparse import screen as screen_kernels
from costheta.kernels.sparse.inverted_index import QueryTerms, ScreenedCorpus

QUERY_BLOCK_SIZE = 2048
_BLOCK_HITS = 1 << 17
BATCH_ROWS = 2048  # `Join.batch_row_count`
CANDIDATE_LIMIT = 1 << 14

# A query abandons pruning after this multiple of the estimated cost of accumulation.
PRUNING_BUDGET_RATIO = 1.5

# Longer rows saturate their signatures, so only a high `min_score` can prune them.
MAX_SIGNATURE_ROW_ENTRIES = 64
_HIGH_MIN_SCORE = 0.4

# Nanoseconds.
_COST_PER_PRODUCT = 0.5
_PRUNED_COST_PER_PRODUCT = 0.2
_INDEXING_COST_PER_ENTRY = 30

# Tasks contend for the GIL, so each thread needs this many times the usual minimum of work.
_THREAD_OVERHEAD_FACTOR = 3


class SparseJoin(Join):
    def __init__(
        self,
        queries: Rows | None,
        corpus: Corpus,
        allowed_mask: Array | None,
        request: SearchRequest,
        pair_mode: int = ALL_PAIRS,
    ) -> None:
        super().__init__(queries, corpus, allowed_mask, request, pair_mode)
        self._as_dot = corpus.as_dot
        weighted_queries = None if queries is None else to_weighted_rows(self.queries)
        index = corpus.inverted_index
        if index is None or self._should_reindex(index, weighted_queries):
            self._select_allowed_rows()
            index = InvertedIndex(self.rows, corpus.screen_scale, weighted_queries)
        self._index = index
        self._weighted_queries = index.to_queries(weighted_queries)
        self._valid_bits = pack_valid_bits(len(self.rows), self._allowed_mask)
        exclusions = self._select_exclusions(request.exclude)
        self._pair_filter = PairFilter(pair_mode, False, *exclusions, component_ids=EMPTY_INDICES)

        query_csr, query_norms = self._weighted_queries
        query_scales = self._weighted_queries.compute_scales(0.0)
        query_count = len(query_scales)
        self._score_scales = np.ones(query_count)
        error_bounds = np.zeros(query_count)
        if corpus.as_dot:
            with np.errstate(over="ignore"):
                norms = np.sqrt(query_norms.squared_norms) / query_norms.weights
            is_screenable = is_screenable_norm(norms) & corpus.is_screenable
            self._score_scales[is_screenable] = norms[is_screenable] * corpus.scale
            error_bounds[~is_screenable] = math.inf
        self._query_batch = screen_kernels.QueryBatch(query_csr, query_scales, error_bounds)
        self._max_term_count = int(np.diff(query_csr.indptr).max(initial=0))

        product_count = index.count_products(query_csr) * self._pair_fraction
        has_short_rows = len(index.corpus.rows.data) <= MAX_SIGNATURE_ROW_ENTRIES * len(self.rows)
        self._ranked_postings = None
        if has_short_rows or self.min_score >= _HIGH_MIN_SCORE:
            min_threshold = 0.0 if corpus.as_dot else self.min_score
            self._ranked_postings = index.get_ranked_postings(min_threshold, product_count)

        self._cost = product_count * _COST_PER_PRODUCT + query_count * (500 + 200 * (self.k or 1))
        self.thread_count = threads.choose_thread_count(self._cost / _THREAD_OVERHEAD_FACTOR)
        self.stream_block_count = 2 * self.thread_count
        self.batch_row_count = BATCH_ROWS
        self.progress = self._create_progress_tracker(request)

    def _should_reindex(self, index: InvertedIndex, queries: WeightedRows | None) -> bool:
        """Return whether a new index of only the allowed rows costs less than it saves."""
        if self._allowed_mask is None:
            return False
        allowed_fraction = self._allowed_count / max(len(self.rows), 1)
        entry_count = allowed_fraction * len(index.postings.row_indices)
        indexing_cost = entry_count * _INDEXING_COST_PER_ENTRY + len(self.rows) + 3e5
        product_count = index.count_products(index.to_queries(queries).rows)
        return indexing_cost < product_count * (1 - allowed_fraction) * _PRUNED_COST_PER_PRODUCT

    def split_queries(self) -> list[range]:
        max_block_size = max(min(QUERY_BLOCK_SIZE, _BLOCK_HITS // (self.k or 1)), 1)
        min_block_count = 1
        if self.thread_count > 1:  # query costs vary widely, so several blocks balance the load
            min_block_count = self.thread_count * min(int(self._cost / 2e7) + 1, 8)
        block_count = max(math.ceil(len(self.queries) / max_block_size), min_block_count)
        return threads.split_evenly(range(len(self.queries)), block_count)

    def collect_hits(
        self,
        query_blocks: list[range],
        row_range: range,
        k: int | None,
        max_pair_count: float = math.inf,
        row_mask: Array | None = None,
    ) -> list[Pairs]:
        pair_filter, valid_bits = self._pair_filter, self._valid_bits
        if row_mask is not None:
            pair_filter = pair_filter._replace(pair_mode=ALL_PAIRS)
            valid_bits = pack_valid_bits(len(self.rows), row_mask)

        def collect_block(block: range) -> Pairs:
            collector = self._create_collector(
                block, row_range, self._score_scales, k, max_pair_count
            )
            self._scan_block(collector, block, row_range, pair_filter, valid_bits)
            return collector.build_result()

        return threads.run_tasks(collect_block, query_blocks, self.thread_count)

    def connect_components(self, components: ComponentCollector) -> None:
        pair_filter = self._pair_filter._replace(component_ids=components.component_ids)
        row_range = range(len(self.rows))

        def connect_block(block: range) -> None:
            self._scan_block(components, block, row_range, pair_filter, self._valid_bits)

        threads.run_tasks(connect_block, self.split_queries(), self.thread_count)

    def _scan_block(
        self,
        collector: Collector,
        query_block: range,
        row_range: range,
        pair_filter: PairFilter,
        valid_bits: Array,
    ) -> None:
        """Add to `collector` every pair of `query_block` and `row_range` that may be a hit."""
        index = self._index
        # The kernel checks the limit only between queries, so one more query's rows must fit.
        capacity = CANDIDATE_LIMIT + len(row_range) + 1
        candidates = create_candidate_buffer(pair_filter, collector.thresholds, capacity)
        corpus = ScreenedCorpus(index.corpus.rows, index.scales, valid_bits)
        integer_buffers = np.empty((4, self._max_term_count + 1), np.int64)
        float_buffers = np.empty((2, self._max_term_count + 1))
        terms = QueryTerms(integer_buffers[0], *float_buffers, *integer_buffers[1:])
        settings = screen_kernels.ScreenSettings(
            first_row=row_range.start,
            stop_row=row_range.stop,
            max_candidates=CANDIDATE_LIMIT,
            pruning_budget_ratio=PRUNING_BUDGET_RATIO,
            error_per_term=1.07 * FLOAT32_ROUNDING,
        )
        counters = np.zeros(screen_kernels.COUNTER_COUNT, np.int64)
        start = query_block.start
        with index.borrow_scratch() as scratch:
            while start < query_block.stop:
                stop = screen_kernels.screen_queries(
                    candidates,
                    self._query_batch,
                    (start, query_block.stop),
                    corpus,
                    index.postings,
                    self._ranked_postings,
                    scratch,
                    terms,
                    settings,
                    counters,
                )
                self._score_candidates(candidates, collector, scratch.table)
                self.progress.record_work((stop - start) * len(row_range) * self._pair_fraction)
                threads.check_cancellation()
                start = stop

    def _score_candidates(
        self, candidates: CandidateBuffer, collector: Collector, table: Array
    ) -> None:
        indices = np.empty((2, candidates.size[0]), np.int64)
        taken_count = take_candidates(candidates, TAKE_ALL, indices[0], indices[1])
        batches = collector.iter_pairs_to_score(indices[0, :taken_count], indices[1, :taken_count])
        operands = *self._weighted_queries, *self._index.corpus
        for left, right in batches:
            scores = np.empty(len(left))
            row_kernels.score_pairs(*operands, table, left, right, self._as_dot, scores)
            collector.add_pairs(Pairs(left, right, scores))
