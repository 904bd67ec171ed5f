"""The similarity of a pair of records, from weights that are fitted to the candidate pairs."""

from typing import NamedTuple

import numpy as np

from costheta._typing import Array, SparseMatrix
from costheta.engine import threads
from costheta.tasks.linkage.columns import MISSING_ID
from costheta.tasks.linkage.comparators import Evidence
from costheta.tasks.linkage.distinct_records import DistinctRecords
from costheta.tasks.linkage.verdicts import ACCEPTED, REQUIRED, VerdictModel, smooth_mean
from costheta.vectors.backends import LocalBackend

SCORE_DECIMAL_COUNT = 6  # fields are compared in float32
REJECTED_SCORE_FACTOR = 0.1  # every estimated threshold is higher

# The weight of the whole records' cosine. Two tables often put one fact in different columns.
_DUPLICATE_COSINE_WEIGHT, _MATCH_COSINE_WEIGHT = 0.35, 0.55
_UNCONFIRMED_FIELD_PENALTY = 0.02

# Weights and conflict rates are estimated from anchors: candidate pairs that are likely matches.
_SAMPLE_PAIR_COUNT = 30_000
_MIN_ANCHOR_SIMILARITY = 0.5
_PRIOR_MATCH_SIMILARITY, _PRIOR_COMPETITOR_SIMILARITY = 0.9, 0.3
_COMPETITOR_COUNT = 2
_MIN_SIMILARITY_GAP = 0.02

_CHUNK_PAIR_COUNT = 1 << 14
_NANOSECONDS_PER_COMPARISON = 300


class ScoredPairs(NamedTuple):
    """Pairs of records, each with its similarity from 0 to 1 and its verdict."""

    left: Array
    right: Array
    similarity: Array
    verdict: Array

    @property
    def score(self) -> Array:
        """The similarity, reduced if the pair is rejected."""
        return np.where(self.verdict >= ACCEPTED, 1, REJECTED_SCORE_FACTOR) * self.similarity

    def where(self, mask: Array) -> "ScoredPairs":
        return ScoredPairs(*(column[mask] for column in self))


class PairScorer:
    """Scores pairs by the weighted mean similarity of the fields that both records have.

    If `record_vectors` are given, their cosine is averaged in.
    """

    def __init__(
        self,
        records: DistinctRecords,
        weights: Array,
        record_vectors: SparseMatrix | None,
        verdict_model: VerdictModel,
    ) -> None:
        self._records, self._record_vectors = records, record_vectors
        self.weights, self._verdict_model = weights, verdict_model

    def fit_parameters(self, left: Array, right: Array) -> None:
        """Estimate the conflict rates and `weights` from the candidate pairs."""
        if len(self.weights) == 1 or not len(left):
            return
        sample_mask = left % (len(left) // _SAMPLE_PAIR_COUNT + 1) == 0
        left, right = left[sample_mask], right[sample_mask]
        evidence = self._compare_fields(left, right)
        similarity = self._compute_similarity(left, right, evidence)
        ranks, competitor_similarity = rank_within_groups(left, similarity)
        anchor_mask = similarity >= _MIN_ANCHOR_SIMILARITY
        if not self._records.is_strict:
            anchor_mask &= ranks == 0
        anchor_evidence = Evidence(*(array[:, anchor_mask] for array in evidence))
        self._verdict_model.fit_conflict_rates(anchor_evidence)
        verdicts = self._verdict_model.judge_pairs(left, right, evidence)
        anchor_mask &= verdicts >= ACCEPTED
        if self._records.is_strict:
            means = _estimate_means(evidence.similarity[:, anchor_mask], _PRIOR_MATCH_SIMILARITY)
            self.weights = self.weights * means**2
        elif anchor_mask.any():
            confidence = 2 * similarity - competitor_similarity
            anchor_mask &= confidence >= np.median(confidence[anchor_mask])
            competitor_mask = (
                np.isin(left, left[anchor_mask]) & (ranks > 0) & (ranks <= _COMPETITOR_COUNT)
            )
            self._fit_discrimination(evidence.similarity, anchor_mask, competitor_mask)

    def _fit_discrimination(
        self, similarity: Array, match_mask: Array, competitor_mask: Array
    ) -> None:
        """Weight each field by how much better it agrees in matches than in their competitors."""
        type_weights = np.array([field.type_weight for field in self._records.fields])
        prior_gaps = (_PRIOR_MATCH_SIMILARITY - _PRIOR_COMPETITOR_SIMILARITY) * type_weights
        prior_means = _PRIOR_COMPETITOR_SIMILARITY + prior_gaps
        match_means = _estimate_means(similarity[:, match_mask], prior_means)
        competitor_means = _estimate_means(
            similarity[:, competitor_mask], _PRIOR_COMPETITOR_SIMILARITY
        )
        gaps = np.maximum(match_means - competitor_means, _MIN_SIMILARITY_GAP)
        self.weights = self.weights / type_weights * match_means * gaps

    def score_pairs(self, left: Array, right: Array) -> ScoredPairs:
        """Return the similarity and the verdict of records `left[i]` and `right[i]`."""
        similarity, verdicts = np.empty(len(left)), np.empty(len(left), np.int8)

        def score_chunk(chunk: range) -> None:
            selection = slice(chunk.start, chunk.stop)
            pairs = left[selection], right[selection]
            evidence = self._compare_fields(*pairs)
            similarity[selection] = self._compute_similarity(*pairs, evidence)
            verdicts[selection] = self._verdict_model.judge_pairs(*pairs, evidence)
            threads.check_cancellation()

        cost = len(left) * len(self.weights) * _NANOSECONDS_PER_COMPARISON
        chunks = threads.split_by_size(len(left), _CHUNK_PAIR_COUNT)
        threads.run_tasks(score_chunk, chunks, threads.choose_thread_count(cost))
        similarity[verdicts == REQUIRED] = 1
        return ScoredPairs(left, right, similarity, verdicts)

    def _compare_fields(self, left: Array, right: Array) -> Evidence:
        """Return arrays of shape (field, pair)."""
        evidence = (field.compare_records(left, right) for field in self._records.fields)
        return Evidence(*map(np.stack, zip(*evidence, strict=True)))

    def _compute_similarity(self, left: Array, right: Array, evidence: Evidence) -> Array:
        weights = self.weights[:, None] * ~np.isnan(evidence.similarity)
        shared_weights = weights.sum(axis=0)
        totals = np.nansum(weights * evidence.similarity, axis=0)
        means = np.divide(totals, shared_weights, out=np.zeros(len(left)), where=shared_weights > 0)
        if self._record_vectors is not None:
            # A missing cell lowers the cosine, but must not separate otherwise equal records.
            indices = np.flatnonzero((means > 0) & (means < 1))
            cosines = LocalBackend().score_pairs(
                self._record_vectors, left[indices], right[indices]
            )
            weight = _DUPLICATE_COSINE_WEIGHT if self._records.is_strict else _MATCH_COSINE_WEIGHT
            means[indices] += weight * (np.nan_to_num(cosines) - means[indices])
        # Of two otherwise equal candidates, the one that confirms more fields ranks first.
        unconfirmed_masks = (
            (field.value_ids[left] != MISSING_ID) != (field.value_ids[right] != MISSING_ID)
            for field in self._records.fields
        )
        unconfirmed_weights = self.weights @ np.array(list(unconfirmed_masks))
        unconfirmed_fractions = unconfirmed_weights / self.weights.sum()
        means *= 1 - _UNCONFIRMED_FIELD_PENALTY * unconfirmed_fractions
        return means.round(SCORE_DECIMAL_COUNT)


def _estimate_means(similarity: Array, prior_means: Array | float) -> Array:
    """Return the mean of each row without its NaNs, smoothed toward `prior_means`."""
    totals = np.nansum(similarity, axis=1, dtype=float)
    counts = np.count_nonzero(~np.isnan(similarity), axis=1)
    return smooth_mean(totals, counts, np.asarray(prior_means))


def rank_within_groups(group_ids: Array, scores: Array) -> tuple[Array, Array]:
    """Return each score's rank in its group, from 0, and the group's best other score or 0."""
    order = np.lexsort((-scores, group_ids))
    is_first = np.diff(group_ids[order], prepend=-1) != 0
    positions = np.arange(len(order))
    first_positions = np.maximum.accumulate(positions * is_first)
    sorted_scores = scores[order]
    next_scores = np.append((sorted_scores * ~is_first)[1:], 0)[: len(order)]
    ranks, best_other_scores = np.empty(len(order), np.int64), np.empty(len(order))
    ranks[order] = positions - first_positions
    best_other_scores[order] = np.where(is_first, next_scores, sorted_scores[first_positions])
    return ranks, best_other_scores
