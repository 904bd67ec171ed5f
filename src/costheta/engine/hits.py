"""Scored pairs in flat arrays: exact scoring, concatenation and sorting."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.engine.threads import check_cancellation, split_by_size
from costheta.kernels import ranking
from costheta.kernels.scores import score_pairs

# The work between two cancellation checks.
_SORT_CHUNK_HITS = 1 << 20
_SCORING_CHUNK_VALUES = 1 << 26


class Pairs(NamedTuple):
    """Parallel arrays of query indices, corpus row indices and scores."""

    left: Array
    right: Array
    score: Array

    def where(self, mask: Array) -> "Pairs":
        return Pairs(self.left[mask], self.right[mask], self.score[mask])


def score_dense_pairs(
    left_rows: Array,
    right_rows: Array,
    left_indices: Array,
    right_indices: Array,
    as_dot: bool = False,
) -> Array:
    """Return the exact score of `left_rows[left_indices[i]]` and `right_rows[right_indices[i]]`."""
    scores = np.empty(len(left_indices))
    chunk_size = 1 + _SCORING_CHUNK_VALUES // (left_rows.shape[1] + 128)
    for chunk in split_by_size(len(scores), chunk_size):
        selection = slice(chunk.start, chunk.stop)
        left, right = left_indices[selection], right_indices[selection]
        score_pairs(left_rows, right_rows, left, right, as_dot, scores[selection])
        check_cancellation()
    return scores


def concatenate_pairs(chunks: Sequence[Pairs]) -> Pairs:
    if len(chunks) == 1:
        return chunks[0]
    if not chunks:
        return Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
    return Pairs(*map(np.concatenate, zip(*chunks, strict=True)))


def compact_query_groups(
    row_indices: Array, scores: Array, starts: Array, stops: Array, first_query: int, k: int
) -> Pairs:
    """Return the sorted top `k` hits of each query, overwriting `row_indices` and `scores`.

    The hits of query `first_query + i` are at `starts[i]:stops[i]` in both arrays.
    """
    columns = np.empty(len(row_indices), np.int64), row_indices, scores
    hit_count = 0
    chunk_size = 1 + len(starts) * _SORT_CHUNK_HITS // (len(row_indices) + 1)
    for chunk in split_by_size(len(starts), chunk_size):
        selection = slice(chunk.start, chunk.stop)
        hit_count = ranking.compact_hit_groups(
            columns, hit_count, first_query + chunk.start, starts[selection], stops[selection], k
        )
        check_cancellation()
    return truncate_pairs(columns, hit_count)


def truncate_pairs(columns: tuple[Array, Array, Array], pair_count: int) -> Pairs:
    """Return the first `pair_count` pairs. A prefix is copied, to free the unused capacity."""
    if pair_count == len(columns[0]):
        return Pairs(*columns)
    return Pairs(*(column[:pair_count].copy() for column in columns))


def merge_pairs(chunks: Sequence[Pairs], query_range: range, k: int | None = None) -> Pairs:
    """Return all pairs, or each query's top `k`, sorted by query, descending score and row."""
    pairs = concatenate_pairs(chunks)
    pair_count = len(pairs.score)
    indptr = np.zeros(len(query_range) + 1, np.int64)
    row_indices = np.empty(pair_count, np.int64)
    scores = np.empty(pair_count)
    ranking.group_by_query(pairs, query_range.start, indptr[1:], row_indices, scores)
    return compact_query_groups(
        row_indices, scores, indptr[:-1], indptr[1:], query_range.start, k or pair_count
    )
