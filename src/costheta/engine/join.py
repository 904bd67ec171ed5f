"""The inputs of a search, and the base class of its three implementations.

`threaded_join`, `sparse_join` and `gpu_join` implement `Join`; `search.create_join` selects one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.engine import planner, threads
from costheta.engine.collectors import (
    Collector,
    ComponentCollector,
    ThresholdCollector,
    TooManyPairsError,
    TopKCollector,
)
from costheta.engine.devices import Device
from costheta.engine.hits import Pairs
from costheta.engine.matches import Matches
from costheta.engine.memory import HitMemoryGuard
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.engine.rows import Rows
from costheta.engine.screens import Screen, is_screenable_norm
from costheta.engine.sparse.inverted_index import InvertedIndex
from costheta.kernels.candidates import UPPER_TRIANGLE

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from costheta.engine.gpu.scan import SearchGraphCache
    from costheta.engine.gpu.shard import GpuShard

MAX_STREAMED_PAIRS = 1 << 21  # per query block, unless a single query has more hits

_SAMPLE_QUERY_COUNT = 48

EMPTY_INDICES = np.empty(0, np.int64)


@dataclass(frozen=True)
class Corpus:
    """The rows to search, with at most one of a prepared screen, shard or inverted index."""

    rows: Rows
    as_dot: bool = False
    screen_type: planner.ScreenType | None = None
    screen: Screen | None = None
    shard: "GpuShard | None" = None  # if all the rows fit on a GPU
    graph_cache: "SearchGraphCache | None" = None  # with `shard`
    inverted_index: InvertedIndex | None = None  # if the rows are sparse

    @property
    def scale(self) -> float:
        """The divisor that screens apply to every row, or 0 if they normalize each row."""
        return self.rows.max_norm if self.as_dot else 0.0

    @property
    def is_screenable(self) -> bool:
        return not self.as_dot or is_screenable_norm(self.rows.max_norm)

    @property
    def screen_scale(self) -> float:
        """`scale`, or 0 if dividing by it could overflow or underflow."""
        return self.scale if self.is_screenable else 0.0

    def with_screen(self, screen_type: planner.ScreenType, device: Device | None) -> "Corpus":
        screen = planner.create_screen(screen_type, self.rows, self.scale, device)
        return replace(self, screen_type=screen_type, screen=screen)

    def prepare_index(self, device: Device | None) -> "Corpus":
        """Return a copy that is prepared for repeated searches on `device`."""
        if self.rows.is_sparse:
            return replace(self, inverted_index=InvertedIndex(self.rows, self.screen_scale))
        if device and device.has_triton:
            from costheta.engine.gpu.scan import SearchGraphCache
            from costheta.engine.gpu.shard import GpuShard, split_into_shards

            shard_ranges = split_into_shards(self.rows, device)
            if len(shard_ranges) != 1:
                return self
            shard = GpuShard(self, shard_ranges[0], device)
            return replace(self, shard=shard, graph_cache=SearchGraphCache(shard))
        if not self.is_screenable:
            return self.with_screen("none", device)
        if device:
            return self.with_screen("torch", device)
        screen_type = planner.choose_index_screen(len(self.rows), self.rows.dimension_count)
        return self.with_screen(screen_type, device)


class SearchRequest(NamedTuple):
    """The validated options of a search."""

    k: int | None = None
    min_score: float = -math.inf
    where: Array | None = None  # a mask of the corpus rows that may be hits
    exclude: "csr_array | None" = None  # (query, row), with sorted indices and no explicit zeros
    on_progress: ProgressCallback | None = None
    device: Device | None = None
    score_thresholds: Array | None = None  # per query; hits below it may be omitted


class Join(ABC):
    """A search of `queries` against a corpus, or a self-join of the corpus if `queries` is `None`.

    Rows that cannot be hits are removed before a screen is built, so all indices refer to the
    selected rows until `to_matches` converts them. An already prepared corpus may instead be
    scanned in full, under `_allowed_mask`.
    """

    progress: ProgressTracker
    memory_guard: HitMemoryGuard | None = None  # set if the caller stores all the hits
    thread_count = 1
    stream_block_count: int  # the query blocks that `iter_pairs` processes together
    batch_row_count: int  # the rows that are grouped together; all their pairs may be in memory

    def __init__(
        self,
        queries: Rows | None,
        corpus: Corpus,
        allowed_mask: Array | None,
        request: SearchRequest,
        pair_mode: int,
    ) -> None:
        self.shape = len(corpus.rows if queries is None else queries), len(corpus.rows)
        self.min_score = request.min_score
        self.k = request.k
        self.rows = corpus.rows
        self._allowed_mask = allowed_mask
        self._allowed_count = (
            len(self.rows) if allowed_mask is None else int(np.count_nonzero(allowed_mask))
        )
        if queries is None:
            self._select_allowed_rows()
            self.queries = self.rows
        else:
            self.queries = queries.select_rows(queries.valid_mask)
        self._score_thresholds = request.score_thresholds
        if self._score_thresholds is not None and self.queries.row_indices is not None:
            self._score_thresholds = self._score_thresholds[self.queries.row_indices]
        self._pair_fraction = 0.5 if pair_mode == UPPER_TRIANGLE else 1.0

    def _select_allowed_rows(self) -> None:
        if self._allowed_mask is not None:
            self.rows = self.rows.select_rows(self._allowed_mask)
            self._allowed_mask = None

    @abstractmethod
    def split_queries(self) -> list[range]:
        """Split all the queries into blocks of a size that suits this implementation."""

    @abstractmethod
    def collect_hits(
        self,
        query_blocks: list[range],
        row_range: range,
        k: int | None,
        max_pair_count: float = math.inf,
        row_mask: Array | None = None,
    ) -> list[Pairs]:
        """Return the sorted hits of each query block in `row_range`: the top `k`, or all.

        `row_mask` overrides the join's allowed rows and pair mode. Raise `TooManyPairsError` if a
        block with several queries has more than about `max_pair_count` hits.
        """

    @abstractmethod
    def connect_components(self, components: ComponentCollector) -> None:
        """Add enough hits to `components` to span every connected component."""

    def split_block(self, query_block: range) -> list[range]:
        """Split `query_block` into blocks to process in parallel."""
        return threads.split_evenly(query_block, min(self.thread_count, 8))

    def iter_pairs(self) -> Iterator[Pairs]:
        """Yield every hit in sorted order, in chunks of bounded size."""
        pending_blocks = self.split_queries()
        while pending_blocks:
            batch = pending_blocks[: self.stream_block_count]
            try:
                chunks = self.collect_hits(batch, range(len(self.rows)), None, MAX_STREAMED_PAIRS)
            except TooManyPairsError:
                pending_blocks[: len(batch)] = [
                    subblock for block in batch for subblock in threads.split_evenly(block, 8)
                ]
                continue
            del pending_blocks[: len(batch)]
            yield from (chunk for chunk in chunks if len(chunk.score))

    def iter_hit_count_bounds(self) -> Iterator[float]:
        """Yield probable lower bounds on the total hit count, from a growing sample of queries."""
        query_count = len(self.queries)
        if query_count <= 8 * _SAMPLE_QUERY_COUNT:
            return
        sample = np.random.default_rng(0).choice(query_count, _SAMPLE_QUERY_COUNT, replace=False)
        hit_counts = []
        for query_index in sample.tolist():
            query_block = range(query_index, query_index + 1)
            (pairs,) = self.collect_hits([query_block], range(len(self.rows)), self.k, 1)
            hit_counts.append(len(pairs.score))
            if len(hit_counts) >= 4:  # a smaller sample may lie entirely in one dense cluster
                hits_per_query = float(np.mean(hit_counts) - np.std(hit_counts) / 2)
                safety_factor = 1.25 * (_SAMPLE_QUERY_COUNT / len(hit_counts)) ** 2
                yield query_count * hits_per_query / safety_factor

    def to_matches(self, pairs: Pairs) -> Matches:
        left = self.queries.to_source_indices(pairs.left)
        right = self.rows.to_source_indices(pairs.right)
        return Matches(left, right, pairs.score, self.shape)

    def _create_collector(
        self,
        query_block: range,
        row_range: range,
        score_scales: Array,
        k: int | None,
        max_pair_count: float,
    ) -> TopKCollector | ThresholdCollector:
        block_scales = score_scales[query_block.start : query_block.stop]
        collector: TopKCollector | ThresholdCollector
        if k is None or k >= len(row_range):
            # A single query cannot be split, so it has no limit.
            capacity = max_pair_count if len(query_block) > 1 else math.inf
            collector = ThresholdCollector(query_block, block_scales, self.min_score, capacity)
        else:
            collector = TopKCollector(query_block, block_scales, self.min_score, k)
        if max_pair_count == math.inf:
            collector.memory_guard = self.memory_guard
        self.apply_score_thresholds(collector)
        return collector

    def apply_score_thresholds(self, collector: Collector) -> None:
        """Raise the thresholds of `collector` to the request's `score_thresholds`."""
        if self._score_thresholds is None:
            return
        query_range = collector.query_range
        requested_thresholds = self._score_thresholds[query_range.start : query_range.stop]
        thresholds = collector.thresholds.values[: len(query_range)]
        thresholds[:] = np.maximum(thresholds, requested_thresholds / collector.score_scales)

    def _create_progress_tracker(self, request: SearchRequest) -> ProgressTracker:
        pair_count = len(self.queries) * len(self.rows) * self._pair_fraction
        return ProgressTracker(request.on_progress, pair_count)

    def _select_exclusions(self, exclude: "csr_array | None") -> tuple[Array, Array]:
        """Return the `indptr` and `indices` of `exclude` for the selected queries and rows."""
        if exclude is None:
            return EMPTY_INDICES, EMPTY_INDICES
        if self.queries.row_indices is not None:
            exclude = exclude[self.queries.row_indices]
        if self.rows.row_indices is not None:
            exclude = exclude[:, self.rows.row_indices].sorted_indices()
        return exclude.indptr.astype(np.int64), exclude.indices.astype(np.int64)
