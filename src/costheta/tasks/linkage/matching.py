"""`match` by evidence: each pair's score is its similarity, relative to that of its competitors."""

import numpy as np
import polars as pl

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array
from costheta.engine.assignment import solve_assignment
from costheta.engine.hits import Pairs, concatenate_pairs, merge_pairs
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.tasks.linkage.distinct_records import DistinctRecords
from costheta.tasks.linkage.problem import LinkageProblem
from costheta.tasks.linkage.scoring import (
    REJECTED_SCORE_FACTOR,
    SCORE_DECIMAL_COUNT,
    ScoredPairs,
    rank_within_groups,
)
from costheta.tasks.linkage.thresholds import choose_match_threshold
from costheta.tasks.linkage.verdicts import ACCEPTED, FORBIDDEN, INSUFFICIENT
from costheta.tasks.records.one_to_one import expand_duplicate_groups
from costheta.tasks.records.outcome import RowMatches

CANDIDATE_COUNT = 10
_LARGE_CANDIDATE_COUNT = 3  # a match, its decoy, and the decoy's competitor
_DEEPENING_FACTOR = 4
_MAX_ONE_TO_ONE_CANDIDATE_COUNT = 160

# A pair's chance level is a weighted sum of its two records' best other similarities.
_COMPETITOR_WEIGHT = 0.35
_CONFLICTING_COMPETITOR_FACTOR = 0.7
_MIN_SCORE_FRACTION = 0.01  # of the similarity, which orders the pairs below their chance level


class _Competitors:
    """The two best similarities of each record, among the first candidates."""

    def __init__(self, pairs: ScoredPairs, record_count: int) -> None:
        self._best, self._second_best = np.zeros((2, record_count))
        similarity = _get_competitor_similarity(pairs)
        for records in (pairs.left, pairs.right):
            ranks, other_similarity = rank_within_groups(records, similarity)
            self._best[records[ranks == 0]] = similarity[ranks == 0]
            self._second_best[records[ranks == 0]] = other_similarity[ranks == 0]

    def adjust_similarity(self, pairs: ScoredPairs, left_competitors: Array | None = None) -> Array:
        """Return `(similarity - chance) / (1 - chance)`, which is 1 for equal records."""
        similarity = _get_competitor_similarity(pairs)
        best_left, best_right = (
            np.where(
                similarity >= self._best[records], self._second_best[records], self._best[records]
            )
            for records in (pairs.left, pairs.right)
        )
        left_competitors = best_left if left_competitors is None else left_competitors
        chance = _COMPETITOR_WEIGHT * (left_competitors + best_right)
        return np.maximum((similarity - chance) / (1 - chance), _MIN_SCORE_FRACTION * similarity)

    def compute_scores(self, pairs: ScoredPairs) -> Pairs:
        """Return the pairs that can be matches at some threshold, with their scores."""
        factors = np.where(pairs.verdict >= ACCEPTED, 1, REJECTED_SCORE_FACTOR)
        scores = (factors * self.adjust_similarity(pairs)).round(SCORE_DECIMAL_COUNT)
        return Pairs(pairs.left, pairs.right, scores).where(
            (pairs.verdict != FORBIDDEN) & (scores > 0)
        )


def _get_competitor_similarity(pairs: ScoredPairs) -> Array:
    return pairs.similarity * np.where(
        pairs.verdict >= INSUFFICIENT, 1, _CONFLICTING_COMPETITOR_FACTOR
    )


def match_by_evidence(
    problem: LinkageProblem,
    k: int,
    min_score: float | None,
    one_to_one: bool,
    on_progress: ProgressCallback | None,
) -> tuple[RowMatches, float]:
    """Return up to `k` matches of each left row, and `min_score` or else its estimate."""
    records = problem.records
    left, right = records.table_records
    is_large_column = problem.search.is_large and not problem.search.uses_keys
    depth = _LARGE_CANDIDATE_COUNT if is_large_column else CANDIDATE_COUNT
    candidates = problem.search.find_candidates(left, right, depth, on_progress=on_progress)
    problem.fit_parameters(*candidates)
    scored_pairs = problem.scorer.score_pairs(*candidates)
    competitors = _Competitors(scored_pairs, len(records))
    if min_score is None:
        min_score = _estimate_threshold(scored_pairs, competitors)
    pairs = competitors.compute_scores(scored_pairs)

    # A record is searched deeper while at least half of its candidates are matches.
    max_depth = min(_MAX_ONE_TO_ONE_CANDIDATE_COUNT if one_to_one else 2 * k, len(right))
    while depth < max_depth:
        match_counts = np.bincount(pairs.left[pairs.score >= min_score], minlength=len(records))
        saturated_mask = 2 * match_counts >= depth
        if not saturated_mask.any():
            break
        depth *= _DEEPENING_FACTOR
        candidates = problem.search.find_candidates(np.flatnonzero(saturated_mask), right, depth)
        deeper_pairs = competitors.compute_scores(problem.scorer.score_pairs(*candidates))
        pairs = concatenate_pairs([pairs.where(~saturated_mask[pairs.left]), deeper_pairs])

    top_pairs = _expand_to_rows(records, pairs, k + 1)
    is_first = np.diff(top_pairs.left, prepend=-1) != 0
    # The score of the next pair of the same left row, or 0 as for any record that is no candidate.
    next_scores = np.append((top_pairs.score * ~is_first)[1:], 0)[: len(is_first)]
    best_scores = top_pairs.score[is_first]
    if one_to_one:
        matches = _assign_one_to_one(records, pairs.where(pairs.score >= min_score))
        first_indices = top_pairs.left.searchsorted(matches.left)
        is_best = top_pairs.right[first_indices] == matches.right
        alternatives = np.where(is_best, next_scores[first_indices], top_pairs.score[first_indices])
        return RowMatches(matches, alternatives, best_scores), min_score
    ranks = Matches(*top_pairs, (len(records.record_ids[0]), len(records.record_ids[1]))).rank
    match_mask = (ranks <= k) & (top_pairs.score >= min_score)
    return RowMatches(top_pairs.where(match_mask), next_scores[match_mask], best_scores), min_score


def _estimate_threshold(pairs: ScoredPairs, competitors: _Competitors) -> float:
    scores, is_accepted = competitors.adjust_similarity(pairs), pairs.verdict >= ACCEPTED
    is_best = rank_within_groups(pairs.left, scores + is_accepted)[0] == 0
    other_pairs = pairs.where(~is_best)
    _, left_competitors = rank_within_groups(
        other_pairs.left, _get_competitor_similarity(other_pairs)
    )
    other_scores = competitors.adjust_similarity(other_pairs, left_competitors)
    is_other_accepted = is_accepted[~is_best]
    # Decoys are selected as the best pairs are, or they would score lower than those by chance.
    is_decoy = rank_within_groups(other_pairs.left, other_scores + is_other_accepted)[0] == 0
    return choose_match_threshold(
        scores[is_best], is_accepted[is_best], other_scores[is_decoy], is_other_accepted[is_decoy]
    )


def _expand_to_rows(records: DistinctRecords, pairs: Pairs, k: int) -> Pairs:
    """Return the top `k` right rows of each left row, given the pairs of their records."""
    left_rows, right_rows = (
        pl.DataFrame({"record": record_ids, "row": np.arange(len(record_ids))})
        for record_ids in records.record_ids
    )

    def to_frame(pairs: Pairs) -> pl.DataFrame:
        return pl.DataFrame(pairs._asdict())

    def to_pairs(frame: pl.DataFrame, left: str, right: str) -> Pairs:
        return Pairs(*(frame[name].to_numpy(writable=True) for name in (left, right, "score")))

    first_right_rows = right_rows.filter(pl.int_range(pl.len()).over("record") < k)
    hits = to_frame(pairs).join(first_right_rows, left_on="right", right_on="record")
    top_hits = merge_pairs([to_pairs(hits, "left", "row")], range(len(records)), k)
    hits = to_frame(top_hits).join(left_rows, left_on="left", right_on="record")
    return merge_pairs([to_pairs(hits, "row", "right")], range(len(left_rows)))


def _assign_one_to_one(records: DistinctRecords, pairs: Pairs) -> Pairs:
    """Return the pairs of rows with the maximum total score, in which no row occurs twice."""
    pairs = merge_pairs([pairs], range(len(records)))
    gains = np.rint(pairs.score / SCORE_RESOLUTION).astype(np.int64)
    supply = records.row_counts[: len(records.table_records[0])]
    flow = solve_assignment(pairs.left, pairs.right, gains, supply, records.row_counts).flow
    left_rows, right_rows = (
        expand_duplicate_groups(record_ids, assigned_records.repeat(flow))
        for record_ids, assigned_records in zip(records.record_ids, pairs[:2], strict=True)
    )
    row_pairs = Pairs(left_rows, right_rows, pairs.score.repeat(flow))
    return merge_pairs([row_pairs], range(len(records.record_ids[0])))
