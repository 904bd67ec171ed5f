"""Thresholds that are estimated from unlabelled scores."""

import numpy as np

from costheta._typing import Array

_STEP = 0.01

_MIN_MATCH_THRESHOLD, _PRIOR_MATCH_THRESHOLD, _MAX_MATCH_THRESHOLD = 0.12, 0.5, 0.9
_PRIOR_RECORD_COUNT = 20
# A record without a match has a best score that exceeds its second best by about this much.
_DECOY_OFFSET = 0.06
_DECOY_OFFSET_BY_NULL_FRACTION = (0.75, 0.9), (_DECOY_OFFSET, 0.12)
_FALSE_MATCH_COST = 1.6
_MATCH_SMOOTHING = 0.03
_MATCH_PRIOR_STRENGTH = 0.15

_DUPLICATE_SMOOTHING = 0.06
_PRIOR_LINK_COUNT = 2
_DUPLICATE_PRIOR_STRENGTH = 50
_MAX_DENSITY_RATIO = 1.1
_MAX_LINK_RATIO = 1.5


def _count_scores(scores: Array) -> tuple[Array, Array]:
    """Return the centers and the counts of a histogram."""
    counts, edges = np.histogram(scores, round(1.2 / _STEP), (0, 1.2))
    return edges[:-1] + _STEP / 2, counts


def choose_match_threshold(
    best_scores: Array, is_accepted: Array, decoy_scores: Array, is_decoy_accepted: Array
) -> float:
    """Return the threshold with the best estimated balance of true and false matches.

    This is target-decoy estimation. A record's decoy is its best candidate once the actual best is
    removed, so the decoys show how records without a match score. The fraction of such records is
    estimated from the best scores below the decoys' median (Storey's estimator).
    """
    if not len(decoy_scores):
        return _PRIOR_MATCH_THRESHOLD
    thresholds = np.arange(_MIN_MATCH_THRESHOLD, _MAX_MATCH_THRESHOLD + _STEP / 2, _STEP)

    def compute_tail_fractions(scores: Array, mask: Array) -> Array:
        centers, counts = _count_scores(scores[mask])
        soft_steps = 1 / (1 + np.exp((thresholds[:, None] - centers) / _MATCH_SMOOTHING))
        return soft_steps @ counts / len(scores)

    null_median = np.median(decoy_scores) + _DECOY_OFFSET
    null_fraction = min(2 * float(np.mean(best_scores <= null_median)) + 0.02, 1)
    # If few records have a match, an error in the offset would be most of what is found.
    null_scores = decoy_scores + np.interp(null_fraction, *_DECOY_OFFSET_BY_NULL_FRACTION)
    false_fractions = null_fraction * compute_tail_fractions(null_scores, is_decoy_accepted)
    gains = compute_tail_fractions(best_scores, is_accepted) - _FALSE_MATCH_COST * false_fractions
    gains -= _MATCH_PRIOR_STRENGTH * (thresholds - _PRIOR_MATCH_THRESHOLD) ** 2
    prior_fraction = _PRIOR_RECORD_COUNT / (_PRIOR_RECORD_COUNT + len(best_scores))
    estimate = thresholds[gains.argmax()]
    return round(float(estimate + prior_fraction * (_PRIOR_MATCH_THRESHOLD - estimate)), 2)


def choose_duplicate_threshold(
    link_scores: Array, min_threshold: float, prior_threshold: float, max_threshold: float
) -> float:
    """Return the minimum of the density of `link_scores`, the edges of a maximum spanning forest.

    Edges within groups and edges between groups form two modes. Without duplicates the density
    only falls, so the threshold is above the chance scores. Few edges give `prior_threshold`.
    """
    thresholds = np.arange(max_threshold, min_threshold - _STEP / 2, -_STEP)
    centers, counts = _count_scores(link_scores)
    distances = (thresholds[:, None] - centers) / _DUPLICATE_SMOOTHING
    densities = np.exp(-0.5 * distances**2) @ counts
    densities += _PRIOR_LINK_COUNT
    prior_fraction = _PRIOR_RECORD_COUNT / (_PRIOR_RECORD_COUNT + len(link_scores))
    prior_costs = _DUPLICATE_PRIOR_STRENGTH * prior_fraction * (thresholds - prior_threshold) ** 2

    # Below the prior, the threshold may follow the tail of the duplicates' mode, but not enter
    # another mode. `thresholds` descend.
    is_lowered = thresholds < prior_threshold - _STEP / 2
    lowest_densities = np.minimum.accumulate(np.where(is_lowered, densities, np.inf))
    is_other_mode = densities > _MAX_DENSITY_RATIO * lowest_densities
    link_counts = (centers >= thresholds[:, None]) @ counts
    is_other_mode |= link_counts > _MAX_LINK_RATIO * counts[centers >= prior_threshold].sum()
    costs = np.where(is_other_mode.cumsum(), np.inf, np.log(densities) + prior_costs)
    return round(float(thresholds[costs.argmin()]), 2)
