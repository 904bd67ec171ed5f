"""The join on a GPU: each shard of the corpus in turn, against blocks of queries.

Importing this module imports PyTorch and Triton.
"""

import math
from collections.abc import Iterator

import torch

from costheta._typing import Array
from costheta.engine import hits, threads
from costheta.engine.collectors import ComponentCollector, TooManyPairsError
from costheta.engine.gpu.scan import (
    GpuPairFilter,
    GpuScan,
    KeyedScores,
    choose_bucket_count,
    copy_hits_to_host,
    merge_hits_on_device,
)
from costheta.engine.gpu.shard import (
    TILE_ROWS,
    GpuShard,
    load_device_rows,
    select_device,
    split_into_shards,
)
from costheta.engine.hits import Pairs
from costheta.engine.join import Corpus, Join, SearchRequest
from costheta.engine.rows import Rows
from costheta.kernels.candidates import ALL_PAIRS, UPPER_TRIANGLE

BATCH_ROWS = 1 << 12  # `Join.batch_row_count`

# Limits on a query block, whose codes must stay in the GPU's cache during the scan.
QUERY_BLOCK_SIZE = 1 << 14
_BLOCK_VALUES = 1 << 24
_BLOCK_BUCKETS = 1 << 23

# Tens of milliseconds between checks for Ctrl-C, and too few words to overflow a counter.
_ROUND_PRODUCTS = 1 << 42

# Costs per row, in units of screening it for one query.
_GATHER_COST_IN_QUERIES = 3000  # to gather and quantize it
_READ_COST_IN_QUERIES = 150  # to read its codes from memory


class GpuJoin(Join):
    def __init__(
        self,
        queries: Rows | None,
        corpus: Corpus,
        allowed_mask: Array | None,
        request: SearchRequest,
        pair_mode: int = ALL_PAIRS,
    ) -> None:
        super().__init__(queries, corpus, allowed_mask, request, pair_mode)
        assert request.device is not None
        self._device = request.device
        self._shard: GpuShard | None = None
        scan_cost_per_row = len(self.queries) + _READ_COST_IN_QUERIES
        new_shard_cost = self._allowed_count * (scan_cost_per_row + _GATHER_COST_IN_QUERIES)
        if corpus.shard and new_shard_cost > scan_cost_per_row * len(self.rows):
            self._shard = corpus.shard.copy_for_join()
            self._shard_ranges = [corpus.shard.row_range]
        else:
            self._select_allowed_rows()
            self._shard_ranges = split_into_shards(self.rows, self._device)
        self._corpus = Corpus(self.rows, corpus.as_dot)
        # Several shards are uploaded again for each batch of query blocks, so batches are larger.
        self.stream_block_count = 1 if len(self._shard_ranges) == 1 else 16
        self.batch_row_count = BATCH_ROWS
        self.progress = self._create_progress_tracker(request)

        self._pair_filter = GpuPairFilter(pair_mode)
        excluded_indptr, excluded_indices = self._select_exclusions(request.exclude)
        if len(excluded_indices):
            self._pair_filter = GpuPairFilter(
                pair_mode, self._upload_array(excluded_indptr), self._upload_array(excluded_indices)
            )

    def _upload_array(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device.torch_device)

    def split_queries(self) -> list[range]:
        bucket_count = choose_bucket_count(self.k, len(self.rows))
        block_size = min(
            QUERY_BLOCK_SIZE,
            _BLOCK_VALUES // self.queries.dimension_count,
            _BLOCK_BUCKETS // (bucket_count + 1),
        )
        return threads.split_by_size(len(self.queries), max(block_size, 1))

    def collect_hits(
        self,
        query_blocks: list[range],
        row_range: range,
        k: int | None,
        max_pair_count: float = math.inf,
        row_mask: Array | None = None,
    ) -> list[Pairs]:
        pair_filter = self._pair_filter
        if row_mask is not None:
            pair_filter = pair_filter._replace(pair_mode=ALL_PAIRS)
        chunks_by_block: list[list[Pairs]] = [[] for _ in query_blocks]
        with select_device(self._device.torch_device):
            for shard_range in self._shard_ranges:
                valid_bits = None
                for block, chunks in zip(query_blocks, chunks_by_block, strict=True):
                    first_row = row_range.start
                    if pair_filter.pair_mode == UPPER_TRIANGLE:
                        first_row = max(first_row, block.start)
                    tiles = _find_overlapping_tiles(range(first_row, row_range.stop), shard_range)
                    if not tiles:
                        continue
                    self._load_shard(shard_range)
                    if valid_bits is None:
                        valid_bits = self._build_valid_bits(row_mask, row_range)
                    capacity = max_pair_count - sum(len(chunk.score) for chunk in chunks)
                    pairs = self._scan_block(block, tiles, valid_bits, pair_filter, k, capacity)
                    chunks.append(pairs)
                    if len(chunks) > 1 and k is not None:
                        chunks[:] = [hits.merge_pairs(chunks, block, k)]
        return [
            chunks[0] if len(chunks) == 1 else hits.merge_pairs(chunks, block, k)
            for block, chunks in zip(query_blocks, chunks_by_block, strict=True)
        ]

    def connect_components(self, components: ComponentCollector) -> None:
        self._upload_component_ids(components.component_ids)
        for pairs in self.iter_pairs():
            components.add_pairs(pairs)
            self._upload_component_ids(components.build_result())

    def _upload_component_ids(self, component_ids: Array) -> None:
        device_ids = self._upload_array(component_ids)
        self._pair_filter = self._pair_filter._replace(component_ids=device_ids)

    def _load_shard(self, shard_range: range) -> None:
        if self._shard is None or self._shard.row_range != shard_range:
            self._shard = None  # frees the previous shard before the next one is allocated
            self._shard = GpuShard(self._corpus, shard_range, self._device)

    def _build_valid_bits(self, row_mask: Array | None, row_range: range) -> torch.Tensor:
        assert self._shard is not None
        if row_mask is None:
            return self._shard.get_valid_bits(self._allowed_mask)
        row_mask = row_mask.copy()
        row_mask[: row_range.start] = False
        row_mask[row_range.stop :] = False
        return self._shard.get_valid_bits(row_mask)

    def _scan_block(
        self,
        query_block: range,
        tile_range: range,
        valid_bits: torch.Tensor,
        pair_filter: GpuPairFilter,
        k: int | None,
        max_pair_count: float,
    ) -> Pairs:
        """Return the hits of `query_block` in `tile_range` of the loaded shard."""
        shard = self._shard
        assert shard is not None
        query_count = len(query_block)
        scan = GpuScan(
            queries=load_device_rows(self.queries, query_block, self._device.torch_device),
            first_query=query_block.start,
            shard=shard,
            tile_range=tile_range,
            valid_bits=valid_bits,
            pair_filter=pair_filter,
            k=k,
            min_score=self.min_score,
        )
        chunks: list[KeyedScores] = []
        for chunk in self._iter_hit_chunks(scan, shard, query_count, len(tile_range)):
            chunks.append(chunk)
            hit_count = sum(len(keys) for keys, _ in chunks)
            if query_count > 1 and hit_count > max_pair_count:
                raise TooManyPairsError
            if k is not None and hit_count > scan.capacity + 2 * k * query_count:
                chunks = [merge_hits_on_device(chunks, k, self.min_score)]
        return copy_hits_to_host(chunks, query_block, shard.row_range.start, k, self.min_score)

    def _iter_hit_chunks(
        self, scan: GpuScan, shard: GpuShard, query_count: int, tile_count: int
    ) -> Iterator[KeyedScores]:
        """Run rounds that fit the buffers, and yield the hits when the hit buffer is half full."""
        pairs_per_tile = query_count * TILE_ROWS
        products_per_tile = pairs_per_tile * (self.queries.dimension_count + 128)
        max_round_size = _ROUND_PRODUCTS // products_per_tile + 1
        round_size_limit = max_round_size
        position = previous_hit_count = 0
        while position < tile_count:
            round_size = min(scan.choose_round_size(position), round_size_limit)
            counters = scan.create_counters(2)
            scan.run_round(range(position, position + round_size), counters)
            counts = torch.stack([*counters, scan.hits.counter])[:, 0]
            word_count, candidate_count, hit_count = counts.tolist()
            load_factor = max(word_count, candidate_count, 1) / scan.capacity
            round_size_limit = min(max(int(0.7 * round_size / load_factor), 1), max_round_size)
            if load_factor > 1:  # a buffer overflowed, so repeat the round with fewer tiles
                continue
            position += round_size
            pair_count = round_size * pairs_per_tile
            self.progress.record_work(pair_count)
            if position < tile_count or len(self.queries) > query_count:
                false_count = candidate_count - (hit_count - previous_hit_count)
                shard.record_false_candidates(false_count, pair_count, query_count)
            previous_hit_count = hit_count
            if hit_count > scan.capacity or (hit_count and position == tile_count):
                buffer = scan.create_hit_buffer(hit_count)
                scan.copy_hits(buffer)
                scan.hits.counter.zero_()
                previous_hit_count = 0
                copied_count = int(buffer.counter[0])
                yield buffer.keys[:copied_count], buffer.scores[:copied_count]


def _find_overlapping_tiles(row_range: range, shard_range: range) -> range:
    """Return the indices of the shard's tiles that overlap `row_range`."""
    start = max(row_range.start - shard_range.start, 0)
    stop = min(row_range.stop, shard_range.stop) - shard_range.start
    if stop <= start:
        return range(0)
    return range(start // TILE_ROWS, math.ceil(stop / TILE_ROWS))
