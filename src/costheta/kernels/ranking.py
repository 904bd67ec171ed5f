"""Top-k selection and sorting of hits, by descending score and then by ascending row index."""

from costheta._typing import Array
from costheta.kernels.candidates import Thresholds
from costheta.kernels.jit import inline, kernel, noinline

HitArrays = tuple[Array, Array, Array]  # query indices, row indices, scores


@inline
def _is_worse(score: float, row: int, other_score: float, other_row: int) -> bool:
    return (score < other_score) | ((score == other_score) & (row > other_row))


@inline
def _sift_down(scores: Array, rows: Array, size: int, index: int, score: float, row: int) -> None:
    """Replace the hit at `index` with (`score`, `row`), in a heap whose root is the worst hit."""
    while 2 * index + 1 < size:
        left, right = 2 * index + 1, min(2 * index + 2, size - 1)
        child = left + _is_worse(scores[right], rows[right], scores[left], rows[left])
        if not _is_worse(scores[child], rows[child], score, row):
            break
        scores[index], rows[index] = scores[child], rows[child]
        index = child
    scores[index], rows[index] = score, row


@noinline
def _build_heap(scores: Array, rows: Array) -> None:
    for index in range(len(scores) // 2 - 1, -1, -1):
        _sift_down(scores, rows, len(scores), index, scores[index], rows[index])


@noinline
def sort_hits(scores: Array, rows: Array) -> None:
    """Sort hits in place by heapsort, best first."""
    _build_heap(scores, rows)
    for last_index in range(len(scores) - 1, 0, -1):
        score, row = scores[last_index], rows[last_index]
        scores[last_index], rows[last_index] = scores[0], rows[0]
        _sift_down(scores, rows, last_index, 0, score, row)


@inline
def push_hit(scores: Array, rows: Array, hit_count: int, score: float, row: int) -> int:
    """Add a hit to a query's top `len(scores)`, and return the new `hit_count`.

    The arrays are unordered until they are full, and a heap from then on.
    """
    if hit_count < len(scores):
        scores[hit_count], rows[hit_count] = score, row
        if hit_count + 1 == len(scores):
            _build_heap(scores, rows)
        return hit_count + 1
    if _is_worse(scores[0], rows[0], score, row):
        _sift_down(scores, rows, hit_count, 0, score, row)
    return hit_count


@kernel
def update_top_k(
    hits: HitArrays,
    min_score: float,
    heaps: tuple[Array, Array, Array],
    thresholds: Thresholds,
    score_scales: Array,
) -> None:
    """Push `hits` onto their queries' heaps, and raise each threshold to the k-th best score.

    A threshold is in units of the query's entry in `score_scales`.
    """
    queries, rows, scores = hits
    heap_scores, heap_rows, hit_counts = heaps
    for hit in range(len(scores)):
        if scores[hit] >= min_score:
            slot = queries[hit] - thresholds.first_query
            hit_counts[slot] = push_hit(
                heap_scores[slot], heap_rows[slot], hit_counts[slot], scores[hit], rows[hit]
            )
            if hit_counts[slot] == heap_scores.shape[1]:
                thresholds.values[slot] = max(
                    thresholds.values[slot], heap_scores[slot, 0] / score_scales[slot]
                )


@kernel
def group_by_query(
    hits: HitArrays, first_query: int, group_ends: Array, sorted_rows: Array, sorted_scores: Array
) -> None:
    """Sort `hits` by query with a counting sort.

    `group_ends` must contain zeros, and receives the end offset of each query's hits.
    """
    queries, rows, scores = hits
    for query in queries:
        group_ends[query - first_query] += 1
    start = 0
    for slot in range(len(group_ends)):
        group_ends[slot], start = start, start + group_ends[slot]
    for hit, query in enumerate(queries):
        index = group_ends[query - first_query]
        sorted_rows[index], sorted_scores[index] = rows[hit], scores[hit]
        group_ends[query - first_query] = index + 1


@inline
def compact_hits(
    hits: HitArrays, output_size: int, query: int, start: int, stop: int, k: int
) -> int:
    """Sort hits `start:stop`, move the top `k` to index `output_size`, and return the new size."""
    queries, rows, scores = hits
    sort_hits(scores[start:stop], rows[start:stop])
    kept_count = min(stop - start, k)
    for rank in range(kept_count):
        target = output_size + rank
        queries[target] = query
        rows[target], scores[target] = rows[start + rank], scores[start + rank]
    return output_size + kept_count


@kernel
def compact_hit_groups(
    hits: HitArrays, output_size: int, first_query: int, starts: Array, stops: Array, k: int
) -> int:
    """Apply `compact_hits` to consecutive queries from `first_query`, and return the new size."""
    for group in range(len(starts)):
        query = first_query + group
        output_size = compact_hits(hits, output_size, query, starts[group], stops[group], k)
    return output_size
