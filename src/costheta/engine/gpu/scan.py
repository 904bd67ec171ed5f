"""The GPU scan of a query block and a shard, in rounds that screen, score and raise thresholds.

A pair is stored as an int64 key: (query offset << 32) | row offset. Searches with few queries are
captured as CUDA graphs, since launch overhead would otherwise dominate them.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from costheta._typing import Array
from costheta.engine.devices import Tensor
from costheta.engine.gpu.shard import (
    LAUNCH_OPTIONS,
    TILE_ROWS,
    DeviceProperties,
    DeviceRows,
    GpuShard,
    encode_queries,
    measure_device_rows,
    select_device,
)
from costheta.engine.hits import Pairs, concatenate_pairs, merge_pairs
from costheta.engine.screens import FLOAT32_ROUNDING, compute_scatter_stride, is_screenable_norm
from costheta.kernels.candidates import ALL_PAIRS
from costheta.kernels.gpu import scores as score_kernels
from costheta.kernels.gpu import screen as screen_kernels
from costheta.kernels.gpu.rows import ERROR

# Limits on the number of candidates in one round.
MIN_ROUND_CAPACITY = 1 << 19
MAX_ROUND_CAPACITY = 1 << 23

FIRST_ROUND_PAIRS = 1 << 13
MIN_ROUND_HITS = 1 << 14  # a round with fewer hits is no faster
MAX_HOST_SORT_HITS = 1 << 13  # the host sorts these faster than the GPU launches its three sorts

MAX_GRAPH_HITS = 1 << 12  # query_count * k
MAX_GRAPH_QUERIES = 256
_MAX_CACHED_GRAPHS = 8  # per index

KeyedScores = tuple[Tensor, Tensor]  # (keys, scores)


def merge_hits_on_device(
    chunks: Sequence[KeyedScores], k: int | None, min_score: float
) -> KeyedScores:
    """Return each query's top `k` hits from `min_score` up, in the order of `merge_pairs`."""
    keys, scores = (torch.cat(column) for column in zip(*chunks, strict=True))
    keys, order = keys.sort()
    scores, order = scores[order].sort(descending=True, stable=True)
    keys = keys[order]
    query_offsets, order = (keys >> 32).int().sort(stable=True)
    keys, scores = keys[order], scores[order]
    is_hit = scores >= min_score
    if k is not None:
        is_hit[k:] &= query_offsets[k:] != query_offsets[:-k]
    hit_indices = is_hit.nonzero()[:, 0]
    return keys[hit_indices], scores[hit_indices]


def copy_hits_to_host(
    chunks: Sequence[KeyedScores],
    query_range: range,
    first_row: int,
    k: int | None,
    min_score: float,
) -> Pairs:
    """Return the sorted hits, with their offsets converted to the join's indices."""
    if not chunks:
        return concatenate_pairs([])
    if len(chunks) == 1 and len(chunks[0][0]) <= MAX_HOST_SORT_HITS:
        keys, scores = (column.cpu().numpy() for column in chunks[0])
        return sort_hits_on_host(keys, scores, query_range, first_row, k, min_score)
    keys, scores = merge_hits_on_device(chunks, k, min_score)
    left, right = _unpack_keys(keys, query_range.start, first_row)
    return Pairs(left.cpu().numpy(), right.cpu().numpy(), scores.cpu().numpy())


def sort_hits_on_host(
    keys: Array, scores: Array, query_range: range, first_row: int, k: int | None, min_score: float
) -> Pairs:
    pairs = Pairs(*_unpack_keys(keys, query_range.start, first_row), scores)
    return merge_pairs([pairs.where(scores >= min_score)], query_range, k)


def _unpack_keys(keys: Tensor, first_query: int, first_row: int) -> tuple[Tensor, Tensor]:
    return (keys >> 32) + first_query, (keys & 0xFFFFFFFF) + first_row


class GpuPairFilter(NamedTuple):
    """The device version of `kernels.candidates.PairFilter`. `None` disables a filter."""

    pair_mode: int = ALL_PAIRS
    excluded_indptr: Tensor = None
    excluded_indices: Tensor = None
    component_ids: Tensor = None


class HitBuffer(NamedTuple):
    """Scored pairs on the device. Only the first `counter[0]` entries are initialized."""

    keys: Tensor
    scores: Tensor
    counter: Tensor


class Tiling(NamedTuple):
    """The launch configuration of the screen kernel. It affects speed, never the result."""

    query_count: int  # per tile
    step_size: int  # dimensions per matrix multiplication
    use_tma: bool
    max_tiles_per_program: int


def choose_tiling(query_count: int, codes: Tensor, properties: DeviceProperties) -> Tiling:
    # Two programs fit on a Hopper processor, so one multiplies while the other tests its tile.
    step_size = min(codes.shape[1], 128 // codes.element_size())
    if query_count <= 64:  # the scan is memory-bound, and many short programs hide the latency
        return Tiling(64, step_size, use_tma=False, max_tiles_per_program=1)
    return Tiling(128, step_size, use_tma=properties.has_tma, max_tiles_per_program=32)


def compute_gpu_error_bound(dimension_count: int, dtype: torch.dtype) -> float:
    """Return the float32 error on top of quantization error. Tensor cores truncate their sums."""
    return (64 if dtype == torch.int8 else 64 + 4 * dimension_count) * FLOAT32_ROUNDING


def choose_bucket_count(k: int | None, row_count: int) -> int:
    """Return how many row buckets track each query's best scores, or 0 for fixed thresholds.

    With three buckets per hit, few hits collide. Thresholds cannot prune if `k` nears `row_count`.
    """
    return 0 if k is None or 2 * k > row_count else max(64, 3 * k)


class GpuScan:
    """No method synchronizes with the device, so a whole scan can be captured as a CUDA graph."""

    def __init__(
        self,
        queries: DeviceRows,
        first_query: int,
        shard: GpuShard,
        tile_range: range,
        valid_bits: Tensor,
        pair_filter: GpuPairFilter,
        k: int | None,
        min_score: float,
    ) -> None:
        self._queries = queries
        self._query_count = len(queries.values)
        self._first_query = first_query
        self._shard = shard
        self._device = shard.device.torch_device
        self._properties = shard.device_properties
        self._tile_range = tile_range
        self._valid_bits = valid_bits
        self._pair_filter = pair_filter
        self._k = k or 0
        self._bucket_count = choose_bucket_count(k, len(tile_range) * TILE_ROWS)

        self._score_scales = None
        self._unscreenable_mask = None
        thresholds = queries.statistics.new_full((self._query_count,), min_score)
        if shard.as_dot:
            self._unscreenable_mask = ~(is_screenable_norm(queries.norms) & shard.is_screenable)
            self._score_scales = queries.norms * shard.scale
            self._score_scales.masked_fill_(self._unscreenable_mask, 1)
            thresholds /= self._score_scales
        self._thresholds = thresholds.float()
        # The buckets partition the rows, so the k-th largest bucket maximum is a valid threshold.
        self._bucket_maxima = self._thresholds[:, None].repeat(1, max(self._bucket_count, 1))
        self._encode_queries()

        target_capacity = self._query_count * max(1024, 16 * self._k)
        target_capacity = min(max(target_capacity, MIN_ROUND_CAPACITY), MAX_ROUND_CAPACITY)
        pairs_per_tile = self._query_count * TILE_ROWS
        self.capacity = min(max(target_capacity, pairs_per_tile), pairs_per_tile * len(tile_range))
        # The screen writes one key and 32-bit row mask per word to row 0 and `_words`.
        # `_expand_candidates` then writes one key per pair to row 1.
        self._keys = self._allocate_tensor((2, self.capacity), torch.int64)
        self._words = self._allocate_tensor(self.capacity, torch.int32)
        self.hits = self.create_hit_buffer(2 * self.capacity)

    def _allocate_tensor(self, shape: int | tuple[int, int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def create_counters(self, counter_count: int) -> Tensor:
        """Return zeroed counters, one per row of four int32, which is Triton's alignment."""
        return torch.zeros((counter_count, 4), dtype=torch.int32, device=self._device)

    def create_hit_buffer(self, capacity: int) -> HitBuffer:
        keys = self._allocate_tensor(capacity, torch.int64)
        scores = self._allocate_tensor(capacity, torch.float64)
        return HitBuffer(keys, scores, self.create_counters(1)[0])

    def _encode_queries(self) -> None:
        self._codes = encode_queries(self._queries, self._shard.codes.values.dtype)
        if self._unscreenable_mask is not None:
            errors = self._codes.bounds[: self._query_count, ERROR.value]
            errors.masked_fill_(self._unscreenable_mask, math.inf)

    def choose_round_size(self, scanned_tile_count: int) -> int:
        """Return the number of tiles for the round that follows `scanned_tile_count` tiles.

        Scanning g times as many rows yields about g * k new hits per query. Rounds therefore grow
        slowly with many queries, and quickly when launch overhead dominates.
        """
        remaining_count = len(self._tile_range) - scanned_tile_count
        if not self._bucket_count:
            return remaining_count
        if not scanned_tile_count:
            row_count = max(2 * self._k, FIRST_ROUND_PAIRS / self._query_count)
            return min(math.ceil(row_count / TILE_ROWS), remaining_count)
        growth_factor = max(MIN_ROUND_HITS // (self._query_count * self._k), 3)
        round_size = scanned_tile_count * growth_factor
        return remaining_count if remaining_count < 1.5 * round_size else round_size

    def iter_rounds(self) -> Iterator[range]:
        """Yield each round's positions in the scattered order of the tiles."""
        start = 0
        while start < len(self._tile_range):
            stop = start + self.choose_round_size(start)
            yield range(start, stop)
            start = stop

    def run_round(self, positions: range, counters: Tensor) -> None:
        """Append a round's hits to `hits`. Two zeroed `counters` count its words and its pairs."""
        if self._codes.values.dtype != self._shard.codes.values.dtype:
            self._encode_queries()
        self._screen_tiles(positions, counters[0])
        self._expand_candidates(counters[0], counters[1])
        self._score_candidates(counters[1])
        if self._bucket_count:
            self._thresholds = self._bucket_maxima.kthvalue(self._bucket_count - self._k + 1).values

    def _screen_tiles(self, positions: range, word_counter: Tensor) -> None:
        codes = self._shard.codes
        dtype = codes.values.dtype
        tiling = choose_tiling(self._query_count, codes.values, self._properties)
        query_codes, row_codes = self._codes.values, codes.values
        if tiling.use_tma:
            query_tile_shape = [tiling.query_count, tiling.step_size]
            query_codes = TensorDescriptor.from_tensor(query_codes, query_tile_shape)
            row_codes = TensorDescriptor.from_tensor(row_codes, [TILE_ROWS, tiling.step_size])
        query_tile_count = math.ceil(self._query_count / tiling.query_count)
        wave_count = query_tile_count * len(positions) / (8 * self._properties.processor_count)
        tiles_per_program = min(math.ceil(wave_count), tiling.max_tiles_per_program)
        grid = (query_tile_count * math.ceil(len(positions) / tiles_per_program),)
        tile_count = len(self._tile_range)
        screen_kernels.screen_tiles[grid](
            *(query_codes, self._codes.bounds, self._thresholds, self._query_count),
            *(row_codes, codes.bounds, self._valid_bits),
            compute_gpu_error_bound(self._queries.values.shape[1], dtype),
            *(self._tile_range.start, tile_count, compute_scatter_stride(tile_count)),
            *(positions.start, positions.stop, tiles_per_program),
            *(self._keys[0], self._words, word_counter, self.capacity),
            tl.int32 if dtype == torch.int8 else tl.float32,
            *(codes.values.shape[1], tiling.query_count, tiling.step_size, tiling.use_tma),
            num_stages=3,
            **LAUNCH_OPTIONS,
        )

    def _compute_buffer_grid(self, capacity: int, entries_per_program: int) -> tuple[int]:
        """Return the grid for a kernel that iterates over a buffer whose size is on the device."""
        program_count = math.ceil(capacity / entries_per_program)
        return (min(program_count, 8 * self._properties.processor_count),)

    def _expand_candidates(self, word_counter: Tensor, pair_counter: Tensor) -> None:
        words_per_program = self._properties.rows_per_program
        grid = self._compute_buffer_grid(self.capacity, words_per_program)
        screen_kernels.expand_candidates[grid](
            *(self._keys[0], self._words, word_counter, self.capacity),
            *(self._first_query, self._shard.row_range.start),
            *self._pair_filter,
            *(self._keys[1], pair_counter, self.capacity, words_per_program),
            **LAUNCH_OPTIONS,
        )

    def _score_candidates(self, pair_counter: Tensor) -> None:
        queries, rows = self._queries, self._shard.rows
        pairs_per_program = self._properties.rows_per_program
        grid = self._compute_buffer_grid(self.capacity, pairs_per_program)
        score_kernels.score_pairs[grid](
            *(self._keys[1], pair_counter, self.capacity),
            *(queries.values, queries.values.stride(0), queries.statistics),
            *(rows.values, rows.values.stride(0), rows.statistics),
            queries.values.shape[1],
            *(self._score_scales, self._thresholds, self._bucket_maxima, self._bucket_count),
            *(*self.hits, len(self.hits.keys), pairs_per_program),
            **LAUNCH_OPTIONS,
        )

    def copy_hits(self, out: HitBuffer) -> None:
        """Copy to `out` the entries of `hits` that still reach their thresholds."""
        capacity = len(self.hits.keys)
        hits_per_program = 8 * self._properties.rows_per_program
        grid = self._compute_buffer_grid(capacity, hits_per_program)
        score_kernels.filter_hits[grid](
            *(*self.hits, capacity),
            *(self._score_scales, self._thresholds),
            *(*out, len(out.keys), hits_per_program),
            **LAUNCH_OPTIONS,
        )


class SearchGraphCache:
    """An LRU cache of an index's CUDA graphs. While one thread uses it, others bypass it."""

    def __init__(self, shard: GpuShard) -> None:
        self._shard = shard
        self._graphs: dict[tuple[int, torch.dtype, int, float], _SearchGraph] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return SearchGraphCache, (self._shard,)

    def search_top_k(
        self, queries: Tensor, allowed_mask: Array | None, k: int, min_score: float
    ) -> Pairs | None:
        """Return the hits, or `None` if the caller must validate `queries` and run a `GpuJoin`."""
        if not 0 < len(queries) <= min(MAX_GRAPH_QUERIES, MAX_GRAPH_HITS // k):
            return None
        if not self._lock.acquire(blocking=False):
            return None
        try:
            key = len(queries), queries.dtype, k, min_score
            with select_device(self._shard.device.torch_device), torch.inference_mode():
                graph = self._graphs.pop(key, None)
                if graph is None:
                    graph = _SearchGraph(self._shard, queries, k, min_score)
                self._graphs[key] = graph
                if len(self._graphs) > _MAX_CACHED_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]
                return graph.search_top_k(queries, allowed_mask)
        finally:
            self._lock.release()


class _SearchGraph:
    """A search of fixed shape. The first call compiles the kernels; the second captures them."""

    def __init__(self, shard: GpuShard, example_queries: Tensor, k: int, min_score: float) -> None:
        self._shard = shard
        self._k = k
        self._min_score = min_score
        self._queries = torch.empty(
            example_queries.shape, dtype=example_queries.dtype, device=shard.device.torch_device
        )
        self._valid_bits = shard.get_valid_bits(None).clone()
        self._is_masked = False
        self._hit_capacity = 2 * len(example_queries) * k + 256
        self._cuda_graph: torch.cuda.CUDAGraph | None = None
        self._host_tensors: list[Tensor] = []
        self._host_arrays: list[Array] = []  # views of `_host_tensors`

    def search_top_k(self, queries: Tensor, allowed_mask: Array | None) -> Pairs | None:
        self._queries.copy_(queries)
        if allowed_mask is not None or self._is_masked:
            self._valid_bits.copy_(self._shard.get_valid_bits(allowed_mask))
            self._is_masked = allowed_mask is not None
        is_cuda = self._queries.is_cuda
        if is_cuda and self._host_tensors and self._cuda_graph is None:
            self._cuda_graph = _capture_cuda_graph(self._launch_kernels)
        if self._cuda_graph is None:
            self._launch_kernels()
        else:
            self._cuda_graph.replay()
        if is_cuda:
            torch.cuda.current_stream().synchronize()

        keys, scores, counters, query_norms = self._host_arrays
        hit_count = counters[-1, 0]
        # This is conservative for the scan's hit buffer, which has twice the capacity.
        has_overflowed = counters.max() > self._scan_capacity or hit_count > self._hit_capacity
        if has_overflowed or not np.min(query_norms) > 0:  # a non-finite query has norm NaN
            return None
        return sort_hits_on_host(
            keys[:hit_count], scores[:hit_count], range(len(queries)), 0, self._k, self._min_score
        )

    def _launch_kernels(self) -> None:
        queries, _ = measure_device_rows(self._queries)
        scan = GpuScan(
            queries,
            first_query=0,
            shard=self._shard,
            tile_range=range(self._shard.tile_count),
            valid_bits=self._valid_bits,
            pair_filter=GpuPairFilter(),
            k=self._k,
            min_score=self._min_score,
        )
        rounds = list(scan.iter_rounds())
        round_counters = scan.create_counters(2 * len(rounds))
        for round_index, positions in enumerate(rounds):
            scan.run_round(positions, round_counters[2 * round_index :])
        hits = scan.create_hit_buffer(self._hit_capacity)
        scan.copy_hits(hits)

        counters = torch.cat([round_counters, scan.hits.counter[None], hits.counter[None]])
        outputs = hits.keys, hits.scores, counters, queries.norms
        if not self._host_tensors:
            self._host_tensors = [
                torch.empty(output.shape, dtype=output.dtype, pin_memory=output.is_cuda)
                for output in outputs
            ]
            self._host_arrays = [tensor.numpy() for tensor in self._host_tensors]
            self._scan_capacity = scan.capacity
        for host_tensor, output in zip(self._host_tensors, outputs, strict=True):
            host_tensor.copy_(output, non_blocking=True)


def _capture_cuda_graph(launch_kernels: Callable[[], None]) -> "torch.cuda.CUDAGraph":
    """Capture a graph. Unlike `torch.cuda.graph`, keep PyTorch's cache and allow other threads."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch_kernels()
        finally:
            graph.capture_end()
    return graph
