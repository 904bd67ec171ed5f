"""`match` by the cosine of each pair of rows alone."""

import numpy as np

from costheta._typing import Array
from costheta.engine.hits import Pairs, merge_pairs
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.tasks.records.encoding import EncodedInputs
from costheta.tasks.records.one_to_one import INITIAL_CANDIDATE_COUNT, assign_one_to_one
from costheta.tasks.records.outcome import RowMatches
from costheta.tasks.records.records import Records
from costheta.tasks.records.searching import RecordSearcher

# Up to this k, one search without a threshold also finds the next-best score for each margin.
_MAX_UNTHRESHOLDED_K = 16


def match_by_cosine(
    encoded: EncodedInputs,
    k: int,
    min_score: float,
    one_to_one: bool,
    on_progress: ProgressCallback | None,
) -> RowMatches:
    """Return up to `k` matches of each left row."""
    (left_records, right_records), searcher = encoded.records, encoded.searcher
    min_score = searcher.resolve_min_score(min_score)
    depth = INITIAL_CANDIDATE_COUNT if one_to_one else k + 1
    top_matches = _find_top_k_with_next_best(
        searcher, left_records, right_records, depth, min_score, on_progress
    )
    ranks = top_matches.rank
    if one_to_one:
        pairs = assign_one_to_one(searcher, left_records, right_records, min_score, top_matches)
        next_best_scores = _find_best_alternative_scores(top_matches, pairs)
    else:
        hit_indices = np.flatnonzero((ranks <= k) & (top_matches.score >= min_score))
        pairs = _to_pairs(top_matches).where(hit_indices)
        next_best_scores = _take_scores(top_matches, hit_indices + 1, pairs.left)
    if searcher.min_hit_score > 0:  # every row that is not a hit scores 0
        next_best_scores = np.nan_to_num(next_best_scores)
    return RowMatches(pairs, next_best_scores, top_matches.score[ranks == 1])


def _find_top_k_with_next_best(
    searcher: RecordSearcher,
    left: Records,
    right: Records,
    k: int,
    min_score: float,
    on_progress: ProgressCallback | None,
) -> Matches:
    """Return each row's best `k` hits, down to at least the first one below `min_score`."""
    if k <= _MAX_UNTHRESHOLDED_K:
        return searcher.find_top_k(left, right, k, on_progress)
    matches = searcher.find_top_k(left, right, k, on_progress, min_score)
    # A row with fewer than k hits is searched again without a threshold, to the next power of 2.
    depths = np.where(matches.counts < k, 2 ** np.ceil(np.log2(matches.counts + 1)), 0).astype(int)
    parts = [_to_pairs(matches).where(depths[matches.left] == 0)]
    for depth in np.unique(depths[depths > 0]).tolist():
        rows = np.flatnonzero(depths == depth)
        deeper_matches = searcher.find_top_k(left.take_rows(rows), right, depth)
        parts.append(Pairs(rows[deeper_matches.left], deeper_matches.right, deeper_matches.score))
    return Matches(*merge_pairs(parts, range(len(left)), k), matches.shape)


def _to_pairs(matches: Matches) -> Pairs:
    return Pairs(matches.left, matches.right, matches.score)


def _take_scores(top_matches: Matches, hit_indices: Array, left_rows: Array) -> Array:
    """Return the score at each of `hit_indices`, or NaN if that hit is of another left row."""
    is_same_row = np.append(top_matches.left, -1)[hit_indices] == left_rows
    return np.where(is_same_row, np.append(top_matches.score, np.nan)[hit_indices], np.nan)


def _find_best_alternative_scores(top_matches: Matches, pairs: Pairs) -> Array:
    """Return each left row's best score with a right row other than its assigned one."""
    first_indices = top_matches.left.searchsorted(pairs.left)
    is_first_assigned = top_matches.right[first_indices] == pairs.right
    return _take_scores(top_matches, first_indices + is_first_assigned, pairs.left)
