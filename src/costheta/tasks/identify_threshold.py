"""Calibration of `identify`'s threshold from leave-one-label-out impostor scores.

A gallery item's best score against all other labels is a sample of an impostor's best score. The
samples are not independent: two similar labels give a high score to each of their items. So the
scores are clustered by their pair of labels, and each cluster counts as one observation.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from costheta._typing import Array
from costheta.tasks.calibrate import calibrate, compute_rate_interval
from costheta.vectors.search import Index

# A larger gallery is sampled, with enough rows to expect this many false matches.
_MIN_SAMPLE_SIZE = 10_000
_EXPECTED_FALSE_MATCH_COUNT = 100
# The exclusion matrix is quadratic in a label's item count, so larger labels are searched apart.
_MAX_MASKED_LABEL_SIZE = 256
_TAIL_FRACTION = 0.1
_MIN_TAIL_SIZE = 20
_MIN_CLUSTER_COUNT = 12
_CONFIDENCE = 0.95
# A prior for galleries of two or three labels: a typical tail slope, and its observation count.
_PRIOR_SLOPE = 0.15
_PRIOR_WEIGHT = 2


@dataclass(frozen=True)
class Threshold:
    """The threshold of `identify`, and its error rates as estimated from the gallery.

    Attributes:
        min_score: The minimum score at which a probe is assigned a label.
        false_match_rate: The expected fraction of impostors (probes whose label is not in the
            gallery) that are assigned a label. It is the requested rate, or an estimate if the
            caller passed `min_score`.
        interval: From 0 to the upper limit of that rate's 95% binomial interval, with at most one
            observation for each label. It starts at 0 because the threshold is conservative.
        lowest_measurable: The lowest false-match rate that the gallery is large enough to confirm.
            The threshold for a lower rate is extrapolated.
        miss_rate: The leave-one-out fraction of gallery items that are not assigned their own
            label, among labels with several items. `None` if there is no such label.
        closest: The indices of the two most similar gallery items with different labels, which
            are the first to check for a wrong label.
    """

    min_score: float
    false_match_rate: float
    interval: tuple[float, float]
    lowest_measurable: float
    miss_rate: float | None
    closest: tuple[int, int]

    def __str__(self) -> str:
        """Return the threshold and its error rates in one sentence."""
        summary = (
            f"A score of {self.min_score:.6g} names about {100 * self.false_match_rate:.3g}% of "
            f"strangers (interval 0 to {100 * self.interval[1]:.3g}%)"
        )
        if self.miss_rate is None:
            return f"{summary}."
        return f"{summary}, and misses {self.miss_rate:.1%} of the gallery's own items."


def choose_threshold(
    index: Index, vectors: Any, label_ids: Array, false_match_rate: float, min_score: float | None
) -> Threshold:
    """Return the threshold for `false_match_rate`, or the rates of `min_score` if it is given.

    `label_ids` has each row's label, numbered from 0, or -1 for an excluded row. With `L` labels,
    an effective sample size `n`, and a fraction `F(t)` of impostor scores that reach `t`:

        false_match_rate(t) = min(g * (p + (1 - p) * F(t)), 1)

    `p = 1 / (n + 1)` is the probability that a new observation exceeds all `n` others, and
    `g = L / (L - 1)` corrects for the label that was left out. No rate below `g * p` is
    measurable, so the threshold for one comes from tail extrapolation.
    """
    row_indices = np.flatnonzero(label_ids >= 0)
    sample_size = max(_MIN_SAMPLE_SIZE, _EXPECTED_FALSE_MATCH_COUNT / false_match_rate)
    if len(row_indices) > sample_size:
        rng = np.random.default_rng(0)
        row_indices = np.sort(rng.choice(row_indices, int(sample_size), replace=False))
    left, right, scores = _find_impostor_matches(index, vectors, label_ids, row_indices)

    label_pairs = np.sort(np.column_stack([label_ids[left], label_ids[right]]))
    _, first_indices = np.unique(label_pairs, axis=0, return_index=True)
    peak_ranks = np.sort(first_indices)  # the index in `scores` of each cluster's maximum
    tail_size = max(round(_TAIL_FRACTION * len(scores)), _MIN_TAIL_SIZE)
    tail_peaks = scores[peak_ranks[peak_ranks < tail_size]]
    effective_size = _estimate_effective_size(len(scores), peak_ranks, len(tail_peaks))

    label_count = label_ids.max() + 1
    unseen_rate = 1 / (effective_size + 1)
    label_correction = 1 + 1 / (label_count - 1)
    min_measurable_rate = min(unseen_rate * label_correction, 1.0)
    if min_score is not None:
        observed_rate = np.mean(scores >= min_score)
        uncorrected_rate = observed_rate * (1 - unseen_rate) + unseen_rate
        false_match_rate = min(uncorrected_rate * label_correction, 1.0)
    elif false_match_rate == 1:
        min_score = -1.0
    elif false_match_rate >= min_measurable_rate:
        observed_rate = (false_match_rate / label_correction - unseen_rate) / (1 - unseen_rate)
        is_same = np.zeros(len(scores))
        min_score = calibrate(scores, is_same, false_match_rate=observed_rate).threshold
    else:
        min_score = _extrapolate_threshold(tail_peaks, false_match_rate / min_measurable_rate)

    # The interval covers the worst case, in which all items of a label have the same score.
    trial_count = min(math.ceil(effective_size), label_count)
    false_match_count = round(false_match_rate * trial_count)
    _, upper_limit = compute_rate_interval(
        "false_match_rate", false_match_count, trial_count, _CONFIDENCE
    )
    return Threshold(
        min_score=float(min_score),
        false_match_rate=float(false_match_rate),
        interval=(0.0, upper_limit),
        lowest_measurable=float(min_measurable_rate),
        miss_rate=_estimate_miss_rate(index, vectors, label_ids, row_indices, min_score),
        closest=(int(left[0]), int(right[0])),
    )


def _estimate_effective_size(score_count: int, peak_ranks: Array, tail_cluster_count: int) -> float:
    """Return `score_count` divided by the mean size of the highest-scoring clusters."""
    cluster_count = min(max(tail_cluster_count, _MIN_CLUSTER_COUNT), len(peak_ranks))
    top_score_count = np.append(peak_ranks, score_count)[cluster_count]
    # The most similar pair always contributes two scores, one for each of its rows.
    mean_cluster_size = max(top_score_count / cluster_count, 2)
    return float(score_count / mean_cluster_size)


def _extrapolate_threshold(cluster_maxima: Array, rate_ratio: float) -> float:
    """Return the score that is exceeded `rate_ratio` times as often as `cluster_maxima[0]`.

    Near 0, the distance `d = 1 - score` has a power-law tail, `P(D <= d) ~ d ** (1 / slope)`. So
    the result is `1 - d[0] * rate_ratio ** slope`. `slope` is the Hill estimator, the mean of
    `log(d[-1] / d[i])` over the other maxima, shrunk towards `_PRIOR_SLOPE`.
    """
    distances = np.maximum(1 - cluster_maxima, 1e-12)
    log_ratio_sum = np.log(distances[-1] / distances).sum()
    observation_count = len(cluster_maxima) - 1 + _PRIOR_WEIGHT
    slope = (log_ratio_sum + _PRIOR_WEIGHT * _PRIOR_SLOPE) / observation_count
    return float(1 - distances[0] * rate_ratio**slope)


def _find_impostor_matches(
    index: Index, vectors: Any, label_ids: Array, row_indices: Array
) -> tuple[Array, Array, Array]:
    """Return each row, its best match with another label, and the score, by descending score."""
    from scipy.sparse import csr_array

    valid_mask = label_ids >= 0
    valid_label_ids, query_label_ids = label_ids[valid_mask], label_ids[row_indices]
    has_large_label = np.bincount(valid_label_ids)[query_label_ids] > _MAX_MASKED_LABEL_SIZE
    membership = csr_array(  # (label, row)
        (valid_mask[valid_mask], (valid_label_ids, np.flatnonzero(valid_mask))),
        (label_ids.max() + 1, len(label_ids)),
    )
    # All small labels share one search, with an exclusion matrix. Each large one has its own mask.
    small_label_rows = row_indices[~has_large_label]
    searches = [(small_label_rows, valid_mask, membership[label_ids[small_label_rows]])]
    for label_id in np.unique(query_label_ids[has_large_label]):
        other_labels_mask = valid_mask & (label_ids != label_id)
        searches.append((row_indices[query_label_ids == label_id], other_labels_mask, None))
    results = []
    for query_rows, where, exclude in searches:
        matches = index.search(vectors[query_rows], k=1, where=where, exclude=exclude)
        results.append((query_rows[matches.left], matches.right, matches.score))
    left, right, scores = map(np.concatenate, zip(*results, strict=True))
    order = np.lexsort((left, -scores))
    return left[order], right[order], scores[order]


def _estimate_miss_rate(
    index: Index, vectors: Any, label_ids: Array, row_indices: Array, min_score: float
) -> float | None:
    """Return the leave-one-out miss rate of the rows whose label has other items, if any."""
    from scipy.sparse import csr_array

    valid_mask = label_ids >= 0
    label_sizes = np.bincount(label_ids[valid_mask])
    query_rows = row_indices[label_sizes[label_ids[row_indices]] > 1]
    query_count = len(query_rows)
    if not query_count:
        return None
    self_pairs = csr_array(
        (np.ones(query_count), (np.arange(query_count), query_rows)), (query_count, len(label_ids))
    )
    matches = index.search(vectors[query_rows], k=1, where=valid_mask, exclude=self_pairs)
    has_same_label = label_ids[matches.right] == label_ids[query_rows[matches.left]]
    is_identified = has_same_label & (matches.score >= min_score)
    return float(1 - is_identified.sum() / query_count)
