"""Exact search over several corpora (segments) whose rows are indexed consecutively.

Hybrid search ranks by a weighted sum of two cosines, with Fagin's threshold algorithm. The top hits
of each modality are also scored in the other. A row that neither has returned scores at most the
weighted sum of their upper bounds, so a query is complete once its k-th score exceeds that sum.
Otherwise both modalities are searched with a larger depth.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array
from costheta.engine import direct, hits, search, threads
from costheta.engine.hits import Pairs
from costheta.engine.join import Corpus, SearchRequest
from costheta.engine.matches import Matches
from costheta.engine.rows import DuplicateGroups, Rows
from costheta.engine.sparse.inverted_index import to_weighted_rows
from costheta.kernels.sparse.rows import score_pairs

INITIAL_EXTRA_DEPTH = 40  # the first round requests 2 * k + this many hits
DEPTH_GROWTH_FACTOR = 8
MAX_BATCH_HITS = 1 << 21
_THRESHOLD_MARGIN = 1e-9  # subtracted from each threshold, to cover all rounding errors


class SegmentSearch(NamedTuple):
    """The inputs for searching one segment."""

    queries: Rows  # in this segment's columns
    corpus: Corpus
    allowed_mask: Array | None


# The same rows in two modalities, both prepared. The cheaper search is first.
HybridSegment = tuple[SegmentSearch, SegmentSearch]


def search_segments(
    segments: Iterable[SegmentSearch], shape: tuple[int, int], request: SearchRequest
) -> Matches:
    """Return each query's hits in all `segments`. `shape` is (query count, total row count).

    The k-th score so far is the threshold in the next segment, so pass the largest segment first.
    """
    query_range = range(shape[0])
    top_pairs = hits.concatenate_pairs([])
    row_offset = 0
    for queries, corpus, allowed_mask in segments:
        row_count = len(corpus.rows)
        thresholds = None
        if row_offset and request.k:
            thresholds = compute_kth_scores(top_pairs, query_range, request.k)
        segment_request = _scale_progress(request, row_offset, row_count, shape[1])
        segment_request = segment_request._replace(where=allowed_mask, score_thresholds=thresholds)
        matches = direct.search_corpus(
            queries.values,
            corpus.rows.values,
            segment_request,
            as_dot=False,
            prepared_screen_type=corpus.screen_type,
            verify_rows=corpus.rows.verify_rows,
        )
        if matches is None:
            matches = search.search_corpus(queries, corpus, segment_request)
        pairs = Pairs(matches.left, matches.right + row_offset, matches.score)
        if not row_offset:
            top_pairs = pairs
        elif len(pairs.score):
            top_pairs = hits.merge_pairs([top_pairs, pairs], query_range, request.k)
        row_offset += row_count
    return Matches(*top_pairs, shape)


def compute_kth_scores(top_pairs: Pairs, query_range: range, k: int | None) -> Array:
    """Return each query's k-th score in the sorted `top_pairs`, or -inf if it has fewer hits."""
    hit_counts = np.bincount(top_pairs.left - query_range.start, minlength=len(query_range))
    has_k_hits = hit_counts == k
    kth_scores = np.full(len(query_range), -math.inf)
    kth_scores[has_k_hits] = top_pairs.score[np.cumsum(hit_counts)[has_k_hits] - 1]
    return kth_scores


def _scale_progress(
    request: SearchRequest, row_offset: int, row_count: int, total_row_count: int
) -> SearchRequest:
    on_progress = request.on_progress
    if on_progress is None:
        return request

    def report_segment_progress(fraction: float) -> None:
        on_progress((row_offset + fraction * row_count) / total_row_count)

    return request._replace(on_progress=report_segment_progress)


def search_hybrid(
    segments: Iterable[HybridSegment], weights: Sequence[float], request: SearchRequest
) -> Pairs:
    """Return the hits whose weighted sum of cosines is positive. A zero vector contributes 0."""
    top_pairs = hits.concatenate_pairs([])
    row_offset = 0
    for segment in segments:
        top_pairs = _HybridSearch(segment, weights, row_offset, top_pairs, request).find_top_pairs()
        row_offset += len(segment[0].corpus.rows)
    return top_pairs


def intersect_duplicate_groups(first: Rows, second: Rows) -> DuplicateGroups | None:
    """Return the groups of rows that are equal in both modalities, which no depth can separate."""
    if not (first.duplicate_groups and second.duplicate_groups):
        return None
    first_representatives = first.duplicate_groups.get_representatives(1)
    second_representatives = second.duplicate_groups.get_representatives(1)
    combined_keys = first_representatives * len(second) + second_representatives
    group_ids = np.unique_inverse(combined_keys).inverse_indices
    return DuplicateGroups.from_fingerprints(
        np.sqrt(group_ids), lambda left, right: group_ids[left] == group_ids[right]
    )


class _HybridSearch:
    """The search of one segment, which continues from the `top_pairs` of the earlier segments."""

    def __init__(
        self,
        segment: HybridSegment,
        weights: Sequence[float],
        row_offset: int,
        top_pairs: Pairs,
        request: SearchRequest,
    ) -> None:
        self._segment = segment
        self._weights = weights
        self._row_offset = row_offset
        self._top_pairs = top_pairs
        self._k = request.k
        self._min_score = max(request.min_score, SCORE_RESOLUTION)
        self._query_range = range(len(segment[0].queries))
        # (modality, query): the maximum cosine of any row that no modality has returned yet.
        self._upper_bounds = np.ones((2, len(self._query_range)))

    def find_top_pairs(self) -> Pairs:
        row_count = len(self._segment[0].corpus.rows)
        depth = 2 * (self._k or 0) + INITIAL_EXTRA_DEPTH
        while True:
            batch_size = 1 + MAX_BATCH_HITS // min(depth, row_count + 1)
            for modality in (0, 1):
                unseen_bounds = self._combine_scores(*self._upper_bounds)
                pending_queries = np.flatnonzero(unseen_bounds >= self._compute_thresholds())
                if not len(pending_queries):
                    return self._top_pairs
                for batch in threads.split_by_size(len(pending_queries), batch_size):
                    query_indices = pending_queries[batch.start : batch.stop]
                    self._search_modality(modality, query_indices, depth)
            depth *= DEPTH_GROWTH_FACTOR

    def _combine_scores(self, first_scores: Array, second_scores: Array) -> Array:
        return np.round(self._weights[0] * first_scores + self._weights[1] * second_scores, 12)

    def _compute_thresholds(self) -> Array:
        """Return the combined score that a row must reach to be a hit, for each query."""
        kth_scores = compute_kth_scores(self._top_pairs, self._query_range, self._k)
        return np.maximum(kth_scores, self._min_score)

    def _search_modality(self, modality: int, query_indices: Array, depth: int) -> None:
        """Fetch up to `depth` hits per query, lower its upper bound, and update the top pairs."""
        queries, corpus, allowed_mask = self._segment[modality]
        other_modality = 1 - modality
        thresholds = self._compute_thresholds()
        other_bounds = self._weights[other_modality] * self._upper_bounds[other_modality]
        min_contributions = thresholds - _THRESHOLD_MARGIN - other_bounds
        with np.errstate(over="ignore"):
            min_cosines = (min_contributions / self._weights[modality]).clip(0, 2)

        query_mask = np.zeros(len(self._query_range), np.bool_)
        query_mask[query_indices] = True
        if queries.valid_mask is not None:
            query_mask &= queries.valid_mask
        pairs = hits.concatenate_pairs([])
        if query_mask.any():
            masked_queries = queries.select_rows(None)
            masked_queries.valid_mask = query_mask
            request = SearchRequest(
                k=depth,
                min_score=SCORE_RESOLUTION,
                where=allowed_mask,
                score_thresholds=min_cosines,
            )
            matches = search.search_corpus(masked_queries, corpus, request)
            pairs = Pairs(matches.left, matches.right, matches.score)
        new_bounds = np.maximum(min_cosines, compute_kth_scores(pairs, self._query_range, depth))
        bounds = self._upper_bounds[modality]
        bounds[query_indices] = np.minimum(bounds[query_indices], new_bounds[query_indices])

        left, right, cosines = pairs.where(pairs.score >= min_cosines[pairs.left])
        other_cosines = _score_segment_pairs(self._segment[other_modality], left, right)
        if modality == 0:
            scores = self._combine_scores(cosines, other_cosines)
        else:
            scores = self._combine_scores(other_cosines, cosines)
        combined_pairs = Pairs(left, right + self._row_offset, scores)
        self._update_top_pairs(combined_pairs.where(scores >= thresholds[left]))

    def _update_top_pairs(self, pairs: Pairs) -> None:
        # A repeated pair has the same score again, so its two entries sort next to each other.
        doubled_k = None if self._k is None else 2 * self._k
        merged = hits.merge_pairs([self._top_pairs, pairs], self._query_range, doubled_k)
        is_new_query = np.diff(merged.left, prepend=-1) != 0
        is_new_row = np.diff(merged.right, prepend=-1) != 0
        unique_pairs = merged.where(is_new_query | is_new_row)
        self._top_pairs = hits.merge_pairs([unique_pairs], self._query_range, self._k)


def _score_segment_pairs(segment: SegmentSearch, left: Array, right: Array) -> Array:
    """Return the scores that a search of `segment` would compute for these pairs."""
    index = segment.corpus.inverted_index
    if index is None:
        corpus_values = segment.corpus.rows.get_values(right)
        return hits.score_dense_pairs(segment.queries.values, corpus_values, left, right)
    queries = index.to_queries(to_weighted_rows(segment.queries))
    scores = np.empty(len(left))
    with index.borrow_scratch() as scratch:
        score_pairs(*queries, *index.corpus, scratch.table, left, right, False, scores)
    return scores
