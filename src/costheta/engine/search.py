"""The engine's entry points: top-k search, neighbors, pairs above a threshold, and groups."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine import hits, threads
from costheta.engine.collectors import ComponentCollector, TopKCollector
from costheta.engine.devices import Tensor
from costheta.engine.hits import Pairs
from costheta.engine.join import Corpus, Join, SearchRequest
from costheta.engine.matches import Matches
from costheta.engine.memory import HitMemoryGuard
from costheta.engine.rows import Rows
from costheta.engine.screens import ROW_ALIGNMENT
from costheta.engine.sparse_join import SparseJoin
from costheta.engine.threaded_join import ThreadedJoin
from costheta.kernels.candidates import ALL_PAIRS, OFF_DIAGONAL, UPPER_TRIANGLE
from costheta.kernels.clustering import assign_to_representatives

SELF_JOIN_BLOCK_ROWS = 2048

# A symmetric self-join allocates k hits for every row, however few of them reach `min_score`.
MAX_SYMMETRIC_K = 256

_BLOCK_PAIR_BATCH_SIZE = 1 << 16


def create_join(
    queries: Rows | None,
    corpus: Corpus,
    allowed_mask: Array | None,
    request: SearchRequest,
    pair_mode: int,
) -> Join:
    """Return the `Join` implementation for the corpus's format and the request's device."""
    if corpus.rows.is_sparse:
        return SparseJoin(queries, corpus, allowed_mask, request, pair_mode)
    if _uses_triton(request):
        from costheta.engine.gpu_join import GpuJoin

        return GpuJoin(queries, corpus, allowed_mask, request, pair_mode)
    return ThreadedJoin(queries, corpus, allowed_mask, request, pair_mode)


def _uses_triton(request: SearchRequest) -> bool:
    return request.device is not None and request.device.has_triton


def search_corpus(queries: Rows, corpus: Corpus, request: SearchRequest) -> Matches:
    """Return each query's hits in `corpus`, which may be prepared."""
    allowed_mask = _compute_allowed_mask(corpus, request)
    return _collect_matches(create_join(queries, corpus, allowed_mask, request, ALL_PAIRS))


def iter_hit_chunks(queries: Rows, corpus: Corpus, request: SearchRequest) -> Iterator[Matches]:
    """Iterate over every hit of `queries` in `corpus`, in sorted chunks of bounded size."""
    allowed_mask = _compute_allowed_mask(corpus, request)
    return _iter_matches(create_join(queries, corpus, allowed_mask, request, ALL_PAIRS))


def search_with_cuda_graph(
    queries: Tensor, corpus: Corpus, request: SearchRequest
) -> Matches | None:
    """Search for a few unvalidated GPU queries, or return `None` if `search_corpus` is required."""
    is_on_host = isinstance(queries, np.ndarray)  # the device had no memory for the queries
    if corpus.graph_cache is None or request.on_progress is not None or is_on_host:
        return None
    if request.k is None or request.exclude is not None:
        return None
    allowed_mask = _compute_allowed_mask(corpus, request)
    pairs = corpus.graph_cache.search_top_k(queries, allowed_mask, request.k, request.min_score)
    return None if pairs is None else Matches(*pairs, (len(queries), len(corpus.rows)))


def _compute_allowed_mask(corpus: Corpus, request: SearchRequest) -> Array | None:
    """Return the mask of the corpus rows that can be hits, or `None` for all rows."""
    allowed_mask = _intersect_masks(corpus.rows.valid_mask, request.where)
    if corpus.rows.duplicate_groups and request.k is not None:
        rows_per_group = request.k + _count_max_exclusions(request)
        return corpus.rows.duplicate_groups.get_first_rows_mask(rows_per_group, allowed_mask)
    return allowed_mask


def _intersect_masks(first_mask: Array | None, second_mask: Array | None) -> Array | None:
    if first_mask is None:
        return second_mask
    if second_mask is None:
        return first_mask
    return first_mask & second_mask


def _count_max_exclusions(request: SearchRequest) -> int:
    return 0 if request.exclude is None else int(np.diff(request.exclude.indptr).max(initial=0))


def _collect_matches(join: Join) -> Matches:
    join.memory_guard = HitMemoryGuard(join.iter_hit_count_bounds)
    chunks = join.collect_hits(join.split_queries(), range(len(join.rows)), join.k)
    join.memory_guard = None  # breaks a reference cycle that would keep the screen in memory
    join.progress.mark_complete()
    return join.to_matches(hits.concatenate_pairs(chunks))


def _iter_matches(join: Join) -> Iterator[Matches]:
    yield from map(join.to_matches, join.iter_pairs())
    join.progress.mark_complete()


def find_pairs(left: Rows, right: Rows | None, request: SearchRequest) -> Matches:
    """Return the pairs of `left` and `right`, or the pairs i < j of `left` if `right` is `None`."""
    return _collect_matches(_create_pair_join(left, right, request))


def iter_pair_chunks(left: Rows, right: Rows | None, request: SearchRequest) -> Iterator[Matches]:
    """Yield the result of `find_pairs` in sorted chunks of bounded size."""
    yield from _iter_matches(_create_pair_join(left, right, request))


def _create_pair_join(left: Rows, right: Rows | None, request: SearchRequest) -> Join:
    if right is None:
        return create_join(None, Corpus(left), left.valid_mask, request, UPPER_TRIANGLE)
    return create_join(left, Corpus(right), right.valid_mask, request, ALL_PAIRS)


def find_neighbors(rows: Rows, request: SearchRequest) -> Matches:
    """Return each row's hits among the other rows."""
    k = request.k
    allowed_mask = rows.valid_mask
    representatives = None
    if rows.duplicate_groups and k is not None and request.exclude is None:
        # Row k + 1 of a group has k earlier duplicates, so every later row has the same hits.
        allowed_mask = rows.duplicate_groups.get_first_rows_mask(k + 1, allowed_mask)
        representatives = rows.duplicate_groups.get_representatives(k + 1)
    corpus = Corpus(rows)
    is_threaded = not (rows.is_sparse or _uses_triton(request))
    if is_threaded and k is not None and k <= MAX_SYMMETRIC_K:
        join = ThreadedJoin(None, corpus, allowed_mask, request, UPPER_TRIANGLE, is_symmetric=True)
        matches = _find_symmetric_top_k(join, k)
    else:
        matches = _collect_matches(create_join(None, corpus, allowed_mask, request, OFF_DIAGONAL))
    if representatives is None:
        return matches
    return _copy_representative_hits(matches, representatives)


def find_cross_neighbors(rows: Rows, split_index: int, request: SearchRequest) -> Matches:
    """Return each dense row's top k neighbors on the other side of `split_index`.

    A hit may be omitted if k rows on the query's own side score higher.
    """
    assert request.k is not None
    valid_mask = rows.valid_mask
    join = ThreadedJoin(None, Corpus(rows), valid_mask, request, UPPER_TRIANGLE, is_symmetric=True)
    selected_split_index = (
        split_index if valid_mask is None else int(np.count_nonzero(valid_mask[:split_index]))
    )
    matches = _find_symmetric_top_k(join, request.k, selected_split_index)
    return matches.where((matches.left < split_index) != (matches.right < split_index))


def _find_symmetric_top_k(join: ThreadedJoin, k: int, split_index: int | None = None) -> Matches:
    """Screen each pair of row blocks once, and update the hits of both under their locks."""
    row_count = len(join.rows)
    block_size = min(SELF_JOIN_BLOCK_ROWS, math.ceil((row_count + 1) / (4 * join.thread_count - 3)))
    blocks = threads.split_by_size(row_count, round_up(block_size, ROW_ALIGNMENT))
    locks = [threading.Lock() for _ in blocks]
    HitMemoryGuard().check_hit_count(0.6 * row_count * k)  # no concatenation doubles the memory
    collector = TopKCollector(range(row_count), join.score_scales, join.min_score, k)
    join.apply_score_thresholds(collector)

    def process_block_pair(block_pair: tuple[int, int]) -> None:
        i, j = block_pair
        second_lock = locks[j] if i != j else threading.Lock()
        with locks[i], second_lock:
            join.scan.scan_block(collector, blocks[i], blocks[j])

    block_pairs = iter_round_robin_pairs(len(blocks))
    if split_index is not None:
        block_pairs = (
            (i, j) for i, j in block_pairs if blocks[i].start < split_index < blocks[j].stop
        )
    while batch := list(itertools.islice(block_pairs, _BLOCK_PAIR_BATCH_SIZE)):
        join.run_tasks(process_block_pair, batch)
    join.progress.mark_complete()
    return join.to_matches(collector.build_result())


def iter_round_robin_pairs(block_count: int) -> Iterator[tuple[int, int]]:
    """Yield each (i, i), then each (i, j) with i < j in the circle method's round-robin order.

    No block appears twice in a round, so concurrent tasks rarely need the same block.
    """
    yield from ((i, i) for i in range(block_count))
    round_count = (block_count - 1) | 1
    for round_index, i in itertools.product(range(round_count), repeat=2):
        j = (2 * round_index - i) % round_count
        if i == j:
            j = round_count  # the last block if `block_count` is even; otherwise i is unpaired
        if i < j < block_count:
            yield i, j


def _copy_representative_hits(matches: Matches, representatives: Array) -> Matches:
    """Return matches in which query i has the hits of query `representatives[i]`."""
    source_counts = matches.counts
    source_starts = (np.cumsum(source_counts) - source_counts)[representatives]
    counts = source_counts[representatives]
    starts = np.cumsum(counts) - counts
    left = np.arange(len(counts)).repeat(counts)
    source_indices = np.arange(len(left)) + (source_starts - starts).repeat(counts)
    right, scores = matches.right[source_indices], matches.score[source_indices]
    return Matches(left, right, scores, matches.shape)


class Rescoring(NamedTuple):
    """A score that replaces the cosine."""

    min_cosine: float  # every pair whose score reaches `min_score` has at least this cosine
    score_pairs: Callable[[Pairs], Array]


def find_groups(
    rows: Rows,
    request: SearchRequest,
    chain: bool,
    rescoring: Rescoring | None = None,
    external_matches: Pairs | None = None,
) -> Array:
    """Return the index of each row's group representative, without storing all pairs of a group.

    With `chain`, groups are connected components, and the lowest row represents each. Otherwise
    they come from leader clustering. `external_matches` pairs some rows with their best
    representative among the rows that precede `rows`, whose indices are negative.
    """
    join_request = request._replace(k=None if chain or rescoring else 1)
    if rescoring:
        join_request = join_request._replace(min_score=rescoring.min_cosine)
    join = create_join(None, Corpus(rows), rows.valid_mask, join_request, UPPER_TRIANGLE)

    def rescore_pairs(chunks: list[Pairs]) -> Pairs:
        pairs = hits.concatenate_pairs(chunks)
        if not (rescoring and len(pairs.score)):
            return pairs
        source_left = join.rows.to_source_indices(pairs.left)
        source_right = join.rows.to_source_indices(pairs.right)
        scores = rescoring.score_pairs(Pairs(source_left, source_right, pairs.score))
        query_range = range(pairs.left[0], pairs.left[-1] + 1)
        rescored_pairs = pairs._replace(score=scores).where(scores >= request.min_score)
        return hits.merge_pairs([rescored_pairs], query_range)

    if chain:
        components = ComponentCollector(len(join.rows), request.min_score)
        if rescoring:
            for pairs in join.iter_pairs():
                components.add_pairs(rescore_pairs([pairs]))
        else:
            join.connect_components(components)
        representatives = components.build_result()
    else:
        representatives = _assign_representatives(join, rows, rescore_pairs, external_matches)
    join.progress.mark_complete()
    return _expand_representatives(representatives, join.rows, len(rows))


def _assign_representatives(
    join: Join,
    rows: Rows,
    rescore_pairs: Callable[[list[Pairs]], Pairs],
    external_matches: Pairs | None,
) -> Array:
    """Assign each row, in order, to its best earlier representative, or make it a new one."""
    row_count = len(join.rows)
    representatives = np.arange(row_count)
    best_scores = np.full(row_count, -math.inf)
    is_representative = np.zeros(row_count, np.bool_)
    can_represent = np.ones(row_count, np.bool_)
    if rows.duplicate_groups and not rows.has_zeros:
        # A duplicate always matches the representative of its first occurrence.
        is_first_occurrence = rows.duplicate_groups.get_first_rows_mask(1, None)
        can_represent = is_first_occurrence[join.rows.to_source_indices(np.arange(row_count))]
    if external_matches:
        source_indices = join.rows.to_source_indices(np.arange(row_count))
        matched_indices = source_indices.searchsorted(external_matches.left)
        representatives[matched_indices] = external_matches.right
        best_scores[matched_indices] = external_matches.score

    for batch in threads.split_by_size(row_count, join.batch_row_count):
        selection = slice(batch.start, batch.stop)
        query_blocks = join.split_block(batch)
        earlier_hits = join.collect_hits(
            query_blocks, range(batch.start), k=join.k, row_mask=is_representative
        )
        assign_to_representatives(*rescore_pairs(earlier_hits), representatives, best_scores)

        # The unmatched rows are provisional representatives, and are compared within the batch.
        is_unmatched = best_scores[selection] == -math.inf
        is_representative[selection] = is_unmatched & can_represent[selection]
        batch_hits = join.collect_hits(query_blocks, batch, k=None, row_mask=is_representative)
        assign_to_representatives(*rescore_pairs(batch_hits), representatives, best_scores)
        is_representative[selection] = best_scores[selection] == -math.inf
    return representatives


def _expand_representatives(representatives: Array, selection: Rows, row_count: int) -> Array:
    """Convert from indices of `selection` to source indices. A skipped row represents itself."""
    is_external = representatives < 0
    source_representatives = np.where(
        is_external, representatives, selection.to_source_indices(representatives.clip(0))
    )
    groups = np.arange(row_count)
    groups[selection.to_source_indices(np.arange(len(representatives)))] = source_representatives
    return groups
