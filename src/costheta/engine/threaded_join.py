"""The join of dense rows on CPU threads: screen row blocks, score the candidates, and collect."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from costheta._typing import Array
from costheta.engine import hits, planner, threads
from costheta.engine.collectors import Collector, ComponentCollector
from costheta.engine.hits import Pairs
from costheta.engine.join import EMPTY_INDICES, Corpus, Join, SearchRequest
from costheta.engine.progress import ProgressTracker
from costheta.engine.rows import Rows, compute_norms_and_fingerprints
from costheta.engine.screens import (
    ROW_ALIGNMENT,
    Scanner,
    Screen,
    compute_scatter_stride,
    create_candidate_buffer,
    is_screenable_norm,
    pack_valid_bits,
)
from costheta.engine.screens.blas import BlasScreen
from costheta.engine.screens.int8 import MAX_ROWS_WITHOUT_BLAS
from costheta.kernels.candidates import (
    ALL_PAIRS,
    TAKE_ALL,
    TAKE_LIKELY_TOP_K,
    TAKE_NONE,
    UPPER_TRIANGLE,
    PairFilter,
    take_candidates,
)

BATCH_ROWS = 1024  # `Join.batch_row_count`

# Limits on a query block, whose codes must stay in a core's private cache during the scan.
QUERY_BLOCK_SIZE = 1024
_BLOCK_VALUES = 1 << 20
_BLOCK_HITS = 1 << 17

# Tasks contend for the GIL, so each thread needs this many times the usual minimum of work.
_THREAD_OVERHEAD_FACTOR = 4.5

ROW_BLOCK_PAIRS = 1 << 18  # screened between two checks of the candidate count
FIRST_BATCH_PAIRS = 1 << 20  # screened before the first exact scores
_MAX_BATCH_PRODUCTS = 1 << 33  # tens of milliseconds between cancellation checks

# The candidate limit is max(query_count * (6 * k + EXTRA_CANDIDATES_PER_QUERY), this minimum).
EXTRA_CANDIDATES_PER_QUERY = 128
MIN_CANDIDATE_LIMIT = 4096

# An exact score raises a threshold only slightly, which is profitable over this many rows.
_MIN_ROWS_PER_EARLY_SCORE = 200

# One exact score costs about as much as eight pairs of a BLAS tile.
_MAX_FALSE_CANDIDATE_RATE = 1 / 8


@dataclass(slots=True)
class DenseScan:
    """The state that all tasks of a `ThreadedJoin` share."""

    queries: Rows
    corpus: Rows
    as_dot: bool
    screen: Screen
    fallback_screen: Screen | None  # slower but tighter; used if `screen` passes too many pairs
    pair_filter: PairFilter
    valid_bits: Array
    progress: ProgressTracker

    def restrict_rows(self, query_block: range, row_range: range) -> range:
        """Return the part of `row_range` that the pair mode allows for `query_block`."""
        if self.pair_filter.pair_mode != UPPER_TRIANGLE:
            return row_range
        aligned_start = query_block.start - query_block.start % ROW_ALIGNMENT
        return range(max(row_range.start, aligned_start), row_range.stop)

    def create_scanner(self, query_block: range) -> Scanner:
        return self.screen.create_scanner(self.queries, query_block, self.valid_bits)

    def scan_block(
        self,
        collector: Collector,
        query_block: range,
        row_range: range,
        scanner: Scanner | None = None,
    ) -> None:
        """Add to `collector` every pair of `query_block` and `row_range` that may be a hit."""
        if row_range:
            block_scan = _BlockScan(self, collector, query_block, row_range)
            block_scan.scan_rows(scanner or self.create_scanner(query_block))


class _BlockScan:
    """The scan of one query block over one row range, in batches of row blocks."""

    def __init__(
        self, scan: DenseScan, collector: Collector, query_block: range, row_range: range
    ) -> None:
        self._scan = scan
        self._collector = collector
        self._query_block = query_block
        query_count, row_count = len(query_block), len(row_range)
        self._rows_per_block = _compute_block_row_count(query_count, scan.corpus.dimension_count)
        row_blocks = _build_scattered_row_blocks(row_count, self._rows_per_block)
        self._row_blocks = row_blocks + row_range.start
        self._pair_count = query_count * row_count
        self._pairs_per_block = query_count * min(self._rows_per_block, row_count)

        direction_count = 2 if scan.pair_filter.is_symmetric else 1
        limit_per_query = min(6 * collector.k + EXTRA_CANDIDATES_PER_QUERY, row_count)
        self._candidate_limit = max(
            direction_count * query_count * limit_per_query, MIN_CANDIDATE_LIMIT
        )
        # A scanner checks the limit only between blocks, so one more block must fit.
        capacity = self._candidate_limit + direction_count * self._pairs_per_block + 1
        self._candidates = create_candidate_buffer(scan.pair_filter, collector.thresholds, capacity)

    def scan_rows(self, primary_scanner: Scanner) -> None:
        """Scan every row block, with the fallback screen while `primary_scanner` prunes poorly."""
        scan = self._scan
        scanner = primary_scanner
        fallback_screen = scan.fallback_screen
        block_count = len(self._row_blocks)
        position = last_flush_position = retry_position = 0
        while position < block_count:
            if position >= retry_position:
                scanner = primary_scanner
            batch = self._get_next_batch(position)
            screened_count = scanner(self._candidates, batch, self._candidate_limit)
            position += screened_count
            if position == block_count:
                self._score_likely_top_k()
                self._score_candidates(TAKE_ALL)
            elif not self._shrink_candidates(position, block_count - position):
                pairs = self._score_candidates(TAKE_ALL)
                false_count = self._collector.count_false_candidates(pairs)
                pair_count = (position - last_flush_position) * self._pairs_per_block
                last_flush_position = position
                if false_count > _MAX_FALSE_CANDIDATE_RATE * pair_count and fallback_screen:
                    if scanner is primary_scanner:
                        scanner = fallback_screen.create_scanner(
                            scan.queries, self._query_block, scan.valid_bits
                        )
                        retry_position = 4 * position  # the thresholds may be high enough by then
                    else:  # float32 cannot separate the rows either
                        scanner = primary_scanner
                        fallback_screen = None
            scan.progress.record_work(self._pair_count * screened_count / block_count)
            threads.check_cancellation()

    def _get_next_batch(self, position: int) -> Array:
        """Return the next row blocks. Batches grow, as early scores raise the thresholds most."""
        pair_count = max(3 * position * self._pairs_per_block, FIRST_BATCH_PAIRS)
        max_products = _MAX_BATCH_PRODUCTS * (8 if self._scan.screen.name == "torch" else 1)
        pair_count = min(pair_count, max_products // (self._scan.corpus.dimension_count + 64) + 1)
        return self._row_blocks[position : position + math.ceil(pair_count / self._pairs_per_block)]

    def _shrink_candidates(self, screened_block_count: int, remaining_block_count: int) -> bool:
        """Prune the buffer with few exact scores. Return whether it is now at most half full."""
        if self._is_over_half_full():
            self._score_candidates(TAKE_NONE)
        benefiting_rows = min(screened_block_count, remaining_block_count) * self._rows_per_block
        is_profitable = benefiting_rows > _MIN_ROWS_PER_EARLY_SCORE * self._collector.k
        if is_profitable or self._is_over_half_full():
            self._score_likely_top_k()
        return not self._is_over_half_full()

    def _is_over_half_full(self) -> bool:
        return bool(self._candidates.size[0] > self._candidate_limit // 2)

    def _score_likely_top_k(self) -> None:
        if self._collector.k:  # without k, the threshold is fixed
            self._score_candidates(TAKE_LIKELY_TOP_K)

    def _score_candidates(self, take_mode: int) -> Pairs:
        """Prune the buffer, then score and collect the candidates that `take_mode` selects."""
        indices = np.empty((2, self._candidates.size[0]), np.int64)
        taken_count = take_candidates(self._candidates, take_mode, indices[0], indices[1])
        batches = self._collector.iter_pairs_to_score(
            indices[0, :taken_count], indices[1, :taken_count]
        )
        queries, corpus = self._scan.queries, self._scan.corpus
        chunks = []
        for left, right in batches:
            source_left = queries.to_source_indices(left)
            source_right = corpus.to_source_indices(right)
            scores = hits.score_dense_pairs(
                queries.get_values(source_left),
                corpus.get_values(source_right),
                source_left,
                source_right,
                self._scan.as_dot,
            )
            pairs = Pairs(left, right, scores)
            self._collector.add_pairs(pairs)
            chunks.append(pairs)
        return hits.concatenate_pairs(chunks)


def _compute_block_row_count(query_count: int, dimension_count: int) -> int:
    row_count = min(ROW_BLOCK_PAIRS // query_count, 2 * ROW_BLOCK_PAIRS // dimension_count, 2048)
    return max(1, row_count // ROW_ALIGNMENT) * ROW_ALIGNMENT


@functools.lru_cache(maxsize=16)
def _build_scattered_row_blocks(row_count: int, rows_per_block: int) -> Array:
    """Return the (start, stop) of each block, ordered so that every prefix is evenly distributed.

    A sequential scan of a corpus sorted by ascending score would make every row a candidate.
    """
    block_count = -(-row_count // rows_per_block)
    permutation = np.arange(block_count) * compute_scatter_stride(block_count) % block_count
    starts = (block_count - 1 - permutation) * rows_per_block
    stops = np.minimum(starts + rows_per_block, row_count)
    return np.stack([starts, stops], axis=1)


class ThreadedJoin(Join):
    """With `is_symmetric`, each screened pair is a candidate for both of its rows."""

    def __init__(
        self,
        queries: Rows | None,
        corpus: Corpus,
        allowed_mask: Array | None,
        request: SearchRequest,
        pair_mode: int = ALL_PAIRS,
        is_symmetric: bool = False,
    ) -> None:
        super().__init__(queries, corpus, allowed_mask, request, pair_mode)
        self.score_scales, is_screenable = self._compute_score_scales(corpus)

        workload = planner.Workload(
            len(self.queries),
            self._allowed_count,
            self.queries.dimension_count,
            self.k or 0,
            self._pair_fraction,
        )
        new_screen_type: planner.ScreenType | None
        if not is_screenable:
            new_screen_type = "none"
            self._cost = workload.estimate_total_cost("none")
        elif request.device:
            new_screen_type = None if corpus.screen else "torch"
            self._cost = workload.estimate_total_cost("int8")
        else:
            new_screen_type, self._cost = planner.choose_screen(
                workload, corpus.screen_type, len(corpus.rows)
            )
        if new_screen_type is not None:
            self._select_allowed_rows()
            corpus = Corpus(self.rows, corpus.as_dot).with_screen(new_screen_type, request.device)
        assert corpus.screen is not None

        self.thread_count = threads.choose_thread_count(self._cost / _THREAD_OVERHEAD_FACTOR)
        if request.device:  # a second thread keeps the device busy while the first one scores
            self.thread_count = min(self.thread_count, 2)
        self.stream_block_count = 2 * self.thread_count
        self.batch_row_count = BATCH_ROWS
        self.progress = self._create_progress_tracker(request)
        has_loose_bounds = corpus.screen.name in ("int8", "torch")
        exclusions = self._select_exclusions(request.exclude)
        self.scan = DenseScan(
            queries=self.queries,
            corpus=self.rows,
            as_dot=corpus.as_dot,
            screen=corpus.screen,
            fallback_screen=BlasScreen(self.rows, corpus.scale) if has_loose_bounds else None,
            pair_filter=PairFilter(
                pair_mode, is_symmetric, *exclusions, component_ids=EMPTY_INDICES
            ),
            valid_bits=pack_valid_bits(len(self.rows), self._allowed_mask),
            progress=self.progress,
        )

    def _compute_score_scales(self, corpus: Corpus) -> tuple[Array, bool]:
        """Return each query's ratio of score to screened score, and whether screening is safe."""
        if corpus.as_dot and corpus.is_screenable:
            norms, _ = compute_norms_and_fingerprints(self.queries.values)
            norms[norms == 0] = 1
            if is_screenable_norm(norms).all():
                return norms * corpus.scale, True
        return np.ones(len(self.queries)), not corpus.as_dot

    def split_queries(self) -> list[range]:
        query_count = len(self.queries)
        max_block_size = min(
            QUERY_BLOCK_SIZE,
            _BLOCK_VALUES // self.queries.dimension_count,
            _BLOCK_HITS // (self.k or 1),
        )
        block_count = max(1, math.ceil(query_count / max(max_block_size, 1)))
        # Splitting by row makes every thread raise its own thresholds, and splitting by query makes
        # every thread read the whole corpus. With enough queries, the second is cheaper.
        if query_count >= min(32 * self.thread_count, len(self.rows) // 64):
            block_count = math.ceil(block_count / self.thread_count) * self.thread_count
        return threads.split_evenly(range(query_count), block_count)

    def collect_hits(
        self,
        query_blocks: list[range],
        row_range: range,
        k: int | None,
        max_pair_count: float = math.inf,
        row_mask: Array | None = None,
    ) -> list[Pairs]:
        scan = self.scan
        if row_mask is not None:
            pair_filter = scan.pair_filter._replace(pair_mode=ALL_PAIRS)
            valid_bits = pack_valid_bits(len(self.rows), row_mask)
            scan = replace(scan, pair_filter=pair_filter, valid_bits=valid_bits)
        partition_count = math.ceil(self.thread_count / max(len(query_blocks), 1))
        tasks: list[tuple[range, range]] = []
        shared_scanners: dict[range, Scanner] = {}
        for block in query_blocks:
            block_rows = scan.restrict_rows(block, row_range)
            for partition in threads.split_for_threads(
                block_rows, partition_count, self._cost, ROW_ALIGNMENT
            ):
                tasks.append((block, partition))
            if partition_count > 1:
                shared_scanners[block] = scan.create_scanner(block)

        def run_task(task: tuple[range, range]) -> Pairs:
            block, partition = task
            collector = self._create_collector(
                block, partition, self.score_scales, k, max_pair_count
            )
            scan.scan_block(collector, block, partition, shared_scanners.get(block))
            return collector.build_result()

        chunks = self.run_tasks(run_task, tasks)
        if partition_count == 1:
            return chunks
        return [
            hits.merge_pairs(chunks[i * partition_count : (i + 1) * partition_count], block, k)
            for i, block in enumerate(query_blocks)
        ]

    def connect_components(self, components: ComponentCollector) -> None:
        pair_filter = self.scan.pair_filter._replace(component_ids=components.component_ids)
        scan = replace(self.scan, pair_filter=pair_filter)

        def connect_block(block: range) -> None:
            scan.scan_block(components, block, scan.restrict_rows(block, range(len(self.rows))))

        self.run_tasks(connect_block, self.split_queries())

    def run_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> list[Result]:
        """Run `tasks` on this join's threads, with BLAS limited to one thread each."""
        with threads.limit_blas_threads(enabled=len(self.queries) > MAX_ROWS_WITHOUT_BLAS):
            return threads.run_tasks(function, tasks, self.thread_count)
