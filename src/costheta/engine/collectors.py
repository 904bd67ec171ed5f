"""Collectors store scored pairs, and own the per-query thresholds that screens prune against."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine import hits
from costheta.engine.hits import Pairs
from costheta.engine.memory import HitMemoryGuard
from costheta.kernels import ranking
from costheta.kernels.candidates import MAX_SORTED_BOUNDS, Thresholds
from costheta.kernels.clustering import compress_paths, union_pairs
from costheta.kernels.int8_screen import TILE_ROWS
from costheta.kernels.simd import LANES

# Small batches let a few unions in a group of near-duplicates eliminate its remaining pairs.
_UNION_BATCH_PAIRS = 4096
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Collector(ABC):
    """Collects the hits of the queries in `query_range`.

    Screens and `thresholds` work with each query's scores divided by its `score_scales` entry.
    """

    def __init__(
        self, query_range: range, score_scales: Array, min_score: float, k: int = 0
    ) -> None:
        self.query_range = query_range
        self.score_scales = score_scales
        self.min_score = min_score
        self.k = k
        self.memory_guard: HitMemoryGuard | None = None

        query_count = len(query_range)
        values = np.empty(query_count + TILE_ROWS, np.float32)
        values.fill(-math.inf)
        if min_score > -math.inf:
            with np.errstate(over="ignore"):
                values[:query_count] = (min_score / score_scales).clip(-_FLOAT32_MAX, _FLOAT32_MAX)
        bound_capacity = k if k <= MAX_SORTED_BOUNDS else k + k // 4
        lower_bounds = np.empty((query_count, round_up(bound_capacity, LANES)), np.float32)
        if k <= MAX_SORTED_BOUNDS:
            lower_bounds[:, :k] = -math.inf
            lower_bounds[:, k:] = math.inf
        bound_counts = np.zeros(query_count, np.int32)
        self.thresholds = Thresholds(query_range.start, k, values, lower_bounds, bound_counts)

    @abstractmethod
    def add_pairs(self, pairs: Pairs) -> None: ...

    def iter_pairs_to_score(self, left: Array, right: Array) -> Iterable[tuple[Array, Array]]:
        """Return batches of candidates. The caller adds each batch before it requests the next."""
        return [(left, right)]

    def count_false_candidates(self, pairs: Pairs) -> int:
        """Count the `pairs` whose exact scores are below the current thresholds."""
        query_offsets = pairs.left - self.query_range.start
        scaled_scores = pairs.score / self.score_scales[query_offsets]
        return int(np.count_nonzero(scaled_scores < self.thresholds.values[query_offsets]))


class TopKCollector(Collector):
    """Keeps each query's top `k` pairs that score at least `min_score`."""

    def __init__(self, query_range: range, score_scales: Array, min_score: float, k: int) -> None:
        super().__init__(query_range, score_scales, min_score, k)
        self._scores = np.empty((len(query_range), k))
        self._row_indices = np.empty((len(query_range), k), np.int64)
        self._hit_counts = np.zeros(len(query_range), np.int64)

    def add_pairs(self, pairs: Pairs) -> None:
        heaps = self._scores, self._row_indices, self._hit_counts
        ranking.update_top_k(pairs, self.min_score, heaps, self.thresholds, self.score_scales)

    def build_result(self) -> Pairs:
        if self.memory_guard:
            self.memory_guard.record_hits(int(self._hit_counts.sum()))
        row_indices, scores = self._row_indices.ravel(), self._scores.ravel()
        starts = np.arange(0, len(row_indices), self.k)
        stops = starts + self._hit_counts
        return hits.compact_query_groups(
            row_indices, scores, starts, stops, self.query_range.start, self.k
        )


class TooManyPairsError(Exception):
    """A query block has more than `max_pair_count` hits, and must be split."""


class ThresholdCollector(Collector):
    """Keeps every pair that scores at least `min_score`."""

    def __init__(
        self, query_range: range, score_scales: Array, min_score: float, max_pair_count: float
    ) -> None:
        super().__init__(query_range, score_scales, min_score)
        self._chunks: list[Pairs] = []
        self._remaining_capacity = max_pair_count

    def add_pairs(self, pairs: Pairs) -> None:
        chunk = pairs.where(pairs.score >= self.min_score)
        self._chunks.append(chunk)
        self._remaining_capacity -= len(chunk.score)
        if self.memory_guard:
            self.memory_guard.record_hits(len(chunk.score))
        if self._remaining_capacity < 0:
            raise TooManyPairsError

    def build_result(self) -> Pairs:
        return hits.merge_pairs(self._chunks, self.query_range)


class ComponentCollector(Collector):
    """A union-find over the pairs that score at least `min_score`. It stores no pair.

    All threads share one instance, and read `component_ids` without the lock to skip pairs. The
    array may be stale, but two rows with the same entry are always connected.
    """

    def __init__(self, row_count: int, min_score: float) -> None:
        super().__init__(range(row_count), np.ones(row_count), min_score)
        self.component_ids = np.arange(row_count)
        self._lock = threading.Lock()

    def iter_pairs_to_score(self, left: Array, right: Array) -> Iterable[tuple[Array, Array]]:
        for start in range(0, len(left), _UNION_BATCH_PAIRS):
            batch = slice(start, start + _UNION_BATCH_PAIRS)
            left_batch, right_batch = left[batch], right[batch]
            is_disconnected = self.component_ids[left_batch] != self.component_ids[right_batch]
            if is_disconnected.any():
                yield left_batch[is_disconnected], right_batch[is_disconnected]

    def add_pairs(self, pairs: Pairs) -> None:
        edges = pairs.where(pairs.score >= self.min_score)
        with self._lock:
            union_pairs(self.component_ids, edges.left, edges.right)

    def build_result(self) -> Array:
        """Return the lowest row index of each row's component."""
        compress_paths(self.component_ids)
        return self.component_ids
