"""The task graphs of the searches, made of tiles: one chunk of queries against one corpus block."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from costheta._typing import Array
from costheta.distributed.blocks import (
    CorpusBlock,
    RowChunk,
    RowFormat,
    ValidatedShards,
    concatenate_ranges,
    find_block_neighbors,
    find_cross_block_neighbors,
    iter_block_pairs,
    iter_cross_block_pairs,
    merge_chunks,
    offset_pairs,
    prepare_block,
    search_block,
    validate_shards,
)
from costheta.distributed.executor import Executor, TaskHandle
from costheta.distributed.shards import Partition, Shards
from costheta.engine.collectors import ComponentCollector
from costheta.engine.hits import Pairs, concatenate_pairs, merge_pairs
from costheta.engine.join import SearchRequest
from costheta.engine.matches import Matches
from costheta.engine.memory import HitMemoryGuard
from costheta.engine.search import MAX_SYMMETRIC_K, Rescoring, find_groups, iter_round_robin_pairs
from costheta.validation.checks import OnZero, check_dimension_counts

_MAX_MERGE_FAN_IN = 8
_PREPARED_SIZE_RATIO = 1.4  # a block with its screen, relative to the rows alone


class Tile(NamedTuple):
    """One chunk of queries against one corpus block."""

    queries: RowChunk
    corpus_range: range
    block: TaskHandle | None  # `None` for the self-join of a block

    @property
    def cost(self) -> float:
        """The number of pairs to screen."""
        pair_count = len(self.queries.row_range) * len(self.corpus_range)
        return pair_count / 2 if self.block is None else pair_count


@dataclass(frozen=True)
class SearchJob:
    """A search of `queries` against `corpus`. In a self-join, they are the same object."""

    queries: ValidatedShards
    corpus: ValidatedShards
    row_format: RowFormat
    request: SearchRequest

    @classmethod
    def from_shards(
        cls,
        inputs: dict[str, Shards],
        request: SearchRequest,
        on_zero: OnZero,
        as_dot: bool = False,
        with_digest: bool = False,
    ) -> Self:
        """Validate `inputs`: by name, the queries and then the corpus, or one that is both."""
        if len(inputs) == 2 and all(shards.dimension_count for shards in inputs.values()):
            (left_name, left), (right_name, right) = inputs.items()
            check_dimension_counts(
                left_name, left.dimension_count, right_name, right.dimension_count
            )
        validated_inputs = [
            validate_shards(shards, name, on_zero, with_digest) for name, shards in inputs.items()
        ]
        queries, corpus = validated_inputs[0], validated_inputs[-1]
        row_format = RowFormat(corpus.is_sparse, "zero" if on_zero == "zero" else "skip", as_dot)
        return cls(queries, corpus, row_format, request)

    @property
    def executor(self) -> Executor:
        """The executor that runs the tasks."""
        return self.corpus.shards.executor

    @property
    def shape(self) -> tuple[int, int]:
        """The query count and the corpus row count."""
        return len(self.queries), len(self.corpus)

    @property
    def is_self_join(self) -> bool:
        """Whether the queries are the corpus."""
        return self.queries is self.corpus

    def start_progress(self, pair_fraction: float) -> None:
        """Start reporting progress for a search that screens `pair_fraction` of all pairs."""
        total_cost = pair_fraction * len(self.queries) * len(self.corpus)
        self.executor.start_progress(total_cost, self.request.on_progress)

    def slice_request(self, query_range: range, corpus_range: range) -> SearchRequest:
        """Return the request of one tile, without `where`, which its block stores."""
        exclude = self.request.exclude
        if exclude is not None:
            exclude = exclude[_to_slice(query_range), _to_slice(corpus_range)].sorted_indices()
        return SearchRequest(self.request.k, self.request.min_score, exclude=exclude)

    def iter_tiles(
        self, is_triangular: bool, is_done: Callable[[Tile], bool] = lambda _: False
    ) -> Iterator[Tile]:
        """Yield the tiles that are not done, in rounds of one block per worker.

        Each round streams every chunk of queries against its blocks, which are prepared on
        demand. With `is_triangular`, the tiles cover only the pairs with left < right.
        """
        query_chunks = self.queries.chunks
        blocks = list(map(merge_chunks, self.corpus.split_into_blocks(1)))
        if is_triangular:
            blocks.reverse()  # the last block has the most tiles, and a job should end on few
        for start in range(0, len(blocks), self.executor.worker_count):
            round_blocks = blocks[start : start + self.executor.worker_count]
            if is_triangular:
                diagonal_tiles = (Tile(block, block.row_range, None) for block in round_blocks)
                yield from itertools.filterfalse(is_done, diagonal_tiles)
            block_handles: dict[range, TaskHandle] = {}
            for queries, block in itertools.product(query_chunks, round_blocks):
                corpus_range = block.row_range
                if is_triangular and queries.row_range.start >= corpus_range.start:
                    continue
                if is_done(Tile(queries, corpus_range, block=...)):  # not yet prepared
                    continue
                if corpus_range not in block_handles:
                    block_handles[corpus_range] = self._submit_block_preparation(block)
                yield Tile(queries, corpus_range, block_handles[corpus_range])

    def _submit_block_preparation(self, block: RowChunk) -> TaskHandle:
        where = self.request.where
        if where is not None:
            where = where[_to_slice(block.row_range)]
        corpus_bytes = _PREPARED_SIZE_RATIO * self.corpus.byte_count
        byte_count = int(corpus_bytes * len(block.row_range) / len(self.corpus))
        is_reused = len(self.queries.chunks) > 1
        return self.executor.submit_task(
            prepare_block, *block, self.row_format, byte_count, where, is_reused
        )

    def map_pair_streams(
        self,
        task: Callable[..., Any],
        *arguments: Any,
        is_done: Callable[[Tile], bool] = lambda _: False,
    ) -> Iterator[Any]:
        """Yield `task(pair_stream, query_range, corpus_range, *arguments)` for each tile."""
        self.start_progress(0.5 if self.is_self_join else 1)

        def submit_tile(tile: Tile) -> TaskHandle:
            return self.executor.submit_task(
                _reduce_tile_pairs,
                task,
                tile.block,
                tile.corpus_range,
                *tile.queries,
                self.row_format,
                self.slice_request(tile.queries.row_range, tile.corpus_range),
                *arguments,
                cost=tile.cost,
            )

        tiles = self.iter_tiles(is_triangular=self.is_self_join, is_done=is_done)
        yield from self.executor.iter_results(map(submit_tile, tiles))
        self.executor.finish_progress()


def _to_slice(row_range: range) -> slice:
    return slice(row_range.start, row_range.stop)


def _reduce_tile_pairs(
    task: Callable[..., Any],
    block: CorpusBlock | None,
    corpus_range: range,
    query_range: range,
    query_partitions: list[Partition],
    row_format: RowFormat,
    request: SearchRequest,
    *arguments: Any,
) -> Any:
    if block is None:
        pair_stream = iter_block_pairs(row_format, query_range, query_partitions, request)
    else:
        pair_stream = iter_cross_block_pairs(block, query_range, query_partitions, request)
    return task(pair_stream, query_range, corpus_range, *arguments)


class _MergeTree:
    """An incremental tree reduction of the top-k hit lists of one chunk of queries."""

    def __init__(self, job: SearchJob, query_range: range) -> None:
        self.leaf_count = 0
        self._executor = job.executor
        self._query_range = query_range
        self._k = job.request.k
        self._fan_in = min(max(job.executor.worker_count, 2), _MAX_MERGE_FAN_IN)
        self._levels: list[list[TaskHandle]] = []

    @property
    def oldest_hits(self) -> TaskHandle:
        """The list that covers the most blocks, and is the most likely to be complete."""
        return self._levels[-1][0]

    def add_hits(self, hits: TaskHandle) -> None:
        """Add a leaf, and merge each level that it fills."""
        self.leaf_count += 1
        for level in self._levels:
            level.append(hits)
            if len(level) < self._fan_in:
                return
            hits = self._submit_merge(list(level))
            level.clear()
        self._levels.append([hits])

    def merge_levels(self) -> TaskHandle:
        """Merge all remaining lists, and release them."""
        hit_lists = list(itertools.chain.from_iterable(self._levels))
        self._levels.clear()
        return self._submit_merge(hit_lists)

    def _submit_merge(self, hit_lists: list[TaskHandle]) -> TaskHandle:
        return self._executor.submit_task(merge_pairs, hit_lists, self._query_range, self._k)


def _gather_matches(job: SearchJob, hit_lists: Iterable[TaskHandle]) -> Matches:
    results = list(job.executor.iter_results(hit_lists))
    job.executor.finish_progress()
    return Matches(*concatenate_pairs(results), job.shape)


def run_search(job: SearchJob) -> Matches:
    """Return each query's top k. In a self-join, no row is its own hit."""
    job.start_progress(1)
    trees: dict[range, _MergeTree] = {}
    for tile in job.iter_tiles(is_triangular=False):
        query_range = tile.queries.row_range
        tree = trees.setdefault(query_range, _MergeTree(job, query_range))
        # Thresholds from the same round would make this tile wait for another worker.
        has_previous_round = tree.leaf_count >= job.executor.worker_count
        hits = job.executor.submit_task(
            search_block,
            tile.block,
            *tile.queries,
            job.slice_request(query_range, tile.corpus_range),
            tree.oldest_hits if has_previous_round else None,
            job.is_self_join,
            cost=tile.cost,
        )
        tree.add_hits(hits)
    return _gather_matches(job, (tree.merge_levels() for tree in trees.values()))


def run_neighbor_search(job: SearchJob) -> Matches:
    """Return each row's top k, screening each pair of blocks once where the engine can."""
    corpus, executor = job.corpus, job.executor
    request = job.request._replace(on_progress=None)
    supports_symmetry = (
        not corpus.is_sparse
        and not corpus.has_duplicate_groups
        and request.exclude is None
        and request.k is not None
        and request.k <= MAX_SYMMETRIC_K
    )
    if not supports_symmetry:
        return run_search(job)
    job.start_progress(0.5)
    blocks = list(map(merge_chunks, corpus.split_into_blocks(2)))
    hits: dict[range, TaskHandle] = {}  # by block; they set the thresholds of its next task
    for i, j in iter_round_robin_pairs(len(blocks)):
        first, second = blocks[i], blocks[j]
        pair_count = len(first.row_range) * len(second.row_range)
        if i == j:
            hits[first.row_range] = executor.submit_task(
                find_block_neighbors, *first, job.row_format, request, cost=pair_count / 2
            )
            continue
        updated_hits = executor.submit_task(
            find_cross_block_neighbors,
            (first.row_range, second.row_range),
            first.partitions + second.partitions,
            job.row_format,
            request,
            [hits[first.row_range], hits[second.row_range]],
            cost=pair_count,
        )
        hits[first.row_range] = executor.submit_task(operator.getitem, updated_hits, 0)
        hits[second.row_range] = executor.submit_task(operator.getitem, updated_hits, 1)
    return _gather_matches(job, hits.values())


def run_pair_search(job: SearchJob) -> Matches:
    """Return every pair that reaches the minimum score."""
    pairs = _collect_pairs(job.map_pair_streams(_collect_pairs))
    return Matches(*merge_pairs([pairs], range(len(job.queries))), job.shape)


def _collect_pairs(pair_stream: Iterator[Pairs], *_tile_ranges: range) -> Pairs:
    memory_guard = HitMemoryGuard()
    batches = []
    for pairs in pair_stream:
        memory_guard.record_hits(len(pairs.score))
        batches.append(pairs)
    return concatenate_pairs(batches)


def run_grouping(job: SearchJob, chain: bool, rescoring: Rescoring | None = None) -> Array:
    """Return each row's representative. With `chain`, the groups are connected components."""
    min_score = job.request.min_score
    rescoring_handle = None
    if rescoring is not None:
        rescoring_handle = job.executor.upload_data(rescoring)
        job = replace(job, request=job.request._replace(min_score=rescoring.min_cosine))
    if not chain:
        return _assign_representatives(job, min_score, rescoring_handle)
    components = ComponentCollector(len(job.corpus), min_score)
    for edges in job.map_pair_streams(_compute_spanning_forest, min_score, rescoring_handle):
        components.add_pairs(edges)
    return components.build_result()


def _compute_spanning_forest(
    pair_stream: Iterator[Pairs],
    query_range: range,
    corpus_range: range,
    min_score: float,
    rescoring: Rescoring | None,
) -> Pairs:
    """Reduce a tile's pairs to at most one edge per row, with the same connected components."""
    global_indices = np.unique(concatenate_ranges(query_range, corpus_range))
    components = ComponentCollector(len(global_indices), min_score)
    for pairs in pair_stream:
        scores = pairs.score if rescoring is None else rescoring.score_pairs(pairs)
        left_indices = global_indices.searchsorted(pairs.left)
        right_indices = global_indices.searchsorted(pairs.right)
        components.add_pairs(Pairs(left_indices, right_indices, scores))
    roots = global_indices[components.build_result()]
    edges = Pairs(roots, global_indices, np.ones(len(global_indices)))
    return edges.where(roots != global_indices)


def _assign_representatives(
    job: SearchJob, min_score: float, rescoring: TaskHandle | None
) -> Array:
    """Run leader clustering as a pipeline over the blocks, in row order.

    A block is assigned once its rows have been searched against all earlier representatives. Its
    own representatives are then searched by all later rows.
    """
    job.start_progress(0.5)
    executor = job.executor
    blocks = job.corpus.split_into_tapered_blocks()
    request = SearchRequest(1 if rescoring is None else None, job.request.min_score)
    best_hits: dict[range, TaskHandle] = {}  # by chunk: each row's best representative so far
    worker_hints = itertools.count()

    def submit_searches(
        representatives: TaskHandle, row_count: int, chunks: list[RowChunk], is_urgent: bool = False
    ) -> None:
        for chunk in chunks:
            best_hits[chunk.row_range] = executor.submit_task(
                _update_best_representatives,
                representatives,
                *chunk,
                request,
                best_hits.get(chunk.row_range),
                min_score,
                rescoring,
                cost=row_count * len(chunk.row_range),
                worker_hint=next(worker_hints),
                is_urgent=is_urgent,
            )

    assignments = []
    search_previous_block = None
    for i, chunks in enumerate(blocks):
        block = merge_chunks(chunks)
        # This block's searches go first, so that its assignment overlaps those of later rows.
        if search_previous_block:
            search_previous_block(chunks, is_urgent=True)
        assignment = executor.submit_task(
            _assign_block_representatives,
            *block,
            job.row_format,
            [best_hits.pop(chunk.row_range) for chunk in chunks] if i else [],
            min_score,
            rescoring,
            cost=len(block.row_range) ** 2 / 2,
            is_urgent=True,
        )
        assignments.append(assignment)
        if later_chunks := list(itertools.chain.from_iterable(blocks[i + 1 :])):
            representatives = executor.submit_task(
                _create_representative_block, *block, job.row_format, assignment, is_urgent=True
            )
            if search_previous_block:
                search_previous_block(later_chunks)
            search_previous_block = functools.partial(
                submit_searches, representatives, len(block.row_range)
            )
    result = np.concatenate([np.empty(0, np.int64), *executor.iter_results(assignments)])
    executor.finish_progress()
    return result


def _update_best_representatives(
    representatives: CorpusBlock,
    row_range: range,
    partitions: list[Partition],
    request: SearchRequest,
    previous_hits: Pairs | None,
    min_score: float,
    rescoring: Rescoring | None,
) -> Pairs:
    hits = search_block(
        representatives, row_range, partitions, request, previous_hits, is_self_join=False
    )
    if rescoring is not None:
        scores = rescoring.score_pairs(hits)
        hits = hits._replace(score=scores).where(scores >= min_score)
    hit_lists = [hits] if previous_hits is None else [hits, previous_hits]
    return merge_pairs(hit_lists, row_range, 1)


def _assign_block_representatives(
    row_range: range,
    partitions: list[Partition],
    row_format: RowFormat,
    previous_hits: list[Pairs],
    min_score: float,
    rescoring: Rescoring | None,
) -> Array:
    offset = row_range.start
    if rescoring is not None:
        score_global_pairs = rescoring.score_pairs
        rescoring = rescoring._replace(
            score_pairs=lambda pairs: score_global_pairs(offset_pairs(pairs, offset, offset))
        )
    # In local indices, the representatives of earlier blocks are negative.
    external_matches = offset_pairs(concatenate_pairs(previous_hits), -offset, -offset)
    local_indices = find_groups(
        row_format.load_rows(partitions, find_duplicates=True),
        SearchRequest(None, min_score),
        chain=False,
        rescoring=rescoring,
        external_matches=external_matches,
    )
    return offset + local_indices


def _create_representative_block(
    row_range: range, partitions: list[Partition], row_format: RowFormat, assignment: Array
) -> CorpusBlock:
    """Return an unprepared block, whose small size lets Dask replicate it to every worker."""
    byte_count = sum(getattr(partition, "nbytes", 0) for partition in partitions)
    representative_mask = assignment == np.arange(row_range.start, row_range.stop)
    chunk = RowChunk(row_range, partitions)
    return CorpusBlock(chunk, row_format, byte_count, representative_mask, is_reused=True)
