"""`calibrate`, compared with an exhaustive search over thresholds."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score, precision_score, recall_score

import costheta as ct


def generate_labelled_scores(seed, pair_count=60):
    rng = np.random.default_rng(seed)
    labels = np.arange(pair_count) % 3 == 0
    return np.round(rng.normal(0.4 + 0.3 * labels, 0.15), 1 + seed % 3), labels


def enumerate_accepted_masks(scores):
    return [scores >= threshold for threshold in np.unique(scores)]


@pytest.mark.parametrize("seed", range(6))
def test_calibrate_maximizes_f1_by_default(seed):
    scores, labels = generate_labelled_scores(seed)
    result = ct.calibrate(scores, labels)
    accepted_mask = scores >= result.threshold
    max_f1 = max(f1_score(labels, mask) for mask in enumerate_accepted_masks(scores))
    assert result.f1 == pytest.approx(max_f1)
    assert result.f1 == pytest.approx(f1_score(labels, accepted_mask))
    assert result.precision == pytest.approx(precision_score(labels, accepted_mask))
    expected_recall = pytest.approx(recall_score(labels, accepted_mask))
    assert result.recall == expected_recall == 1 - result.miss_rate
    assert result.false_match_rate == pytest.approx(accepted_mask[~labels].mean())
    assert ct.calibrate(scores, labels, min_score=result.threshold) == result


@pytest.mark.parametrize("seed", range(6))
def test_calibrate_maximizes_recall_at_target_precision(seed):
    scores, labels = generate_labelled_scores(seed)
    accepted_mask = scores >= ct.calibrate(scores, labels, precision=0.8).threshold
    feasible = [mask for mask in enumerate_accepted_masks(scores) if labels[mask].mean() >= 0.8]
    assert labels[accepted_mask].mean() >= 0.8
    assert accepted_mask[labels].sum() == max(mask[labels].sum() for mask in feasible)


@pytest.mark.parametrize("seed", range(6))
def test_calibrate_maximizes_recall_at_target_false_match_rate(seed):
    scores, labels = generate_labelled_scores(seed)
    accepted_mask = scores >= ct.calibrate(scores, labels, false_match_rate=0.1).threshold
    feasible = [mask for mask in enumerate_accepted_masks(scores) if mask[~labels].mean() <= 0.1]
    assert accepted_mask[~labels].mean() <= 0.1
    assert accepted_mask[labels].sum() == max(mask[labels].sum() for mask in feasible)


def test_calibrate_returns_exact_binomial_intervals():
    scores, labels = generate_labelled_scores(1, 300)
    result = ct.calibrate(scores, labels, min_score=0.55, confidence=0.9)
    accepted_mask = scores >= 0.55
    for rate_name, outcomes in {
        "precision": labels[accepted_mask],
        "recall": accepted_mask[labels],
        "false_match_rate": accepted_mask[~labels],
        "miss_rate": ~accepted_mask[labels],
    }.items():
        expected = binomtest(int(outcomes.sum()), len(outcomes)).proportion_ci(0.9)
        assert result.intervals[rate_name] == pytest.approx(tuple(expected))


def test_calibrate_f1_interval_covers_true_value():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(200):
        # 0: true positive, 1: false positive, 2: false negative, 3: true negative
        outcomes = rng.choice(4, 150, p=[0.3, 0.1, 0.1, 0.5])
        result = ct.calibrate(1.0 * (outcomes < 2), outcomes % 2 == 0, min_score=0.5)
        low, high = result.intervals["f1"]
        covered_count += low <= 0.75 <= high and high - low < 0.3
    assert covered_count >= 186


def test_calibrate_rounds_threshold_within_gap():
    assert ct.calibrate([0.913, 0.887, 0.52, 0.1], [1, 1, 0, 0]).threshold == 0.7
    adjacent_scores = [0.5, np.nextafter(0.5, 0)]
    assert ct.calibrate(adjacent_scores, [1, 0]).threshold == 0.5


def test_calibrate_meets_false_match_rate_without_matches():
    scores = np.arange(100) / 100
    result = ct.calibrate(scores, np.zeros(100, bool), false_match_rate=0.05)
    assert (scores >= result.threshold).sum() == 5


def test_calibrate_rejects_all_pairs_when_false_match_rate_requires_it():
    assert ct.calibrate([1, 1], [0, 1], false_match_rate=0).threshold > 1


@pytest.mark.parametrize(
    "labels",
    [
        [True, True, None, False, True],
        [1, 1, np.nan, 0, 1],
        np.array([1, 1, None, -1, 1], object),
        ["Yes", " y", "", "NO", "TRUE"],
        pd.Series([True, True, None, False, True], dtype="boolean"),
        pd.Series(["1", "1.0", None, "0", "1"]),
        pl.Series([1, 1, None, 0, 1]),
        pa.array([True, True, None, False, True]),
    ],
)
def test_calibrate_skips_missing_labels_and_rejects_missing_scores(labels):
    result = ct.calibrate([0.9, 0.8, 0.7, 0.2, None], labels)
    assert (result.threshold, result.precision, result.recall) == (0.5, 1, 2 / 3)
    assert (result.matches, result.non_matches, result.unlabelled) == (3, 1, 1)


def test_calibrate_treats_pandas_na_in_lists_as_missing():
    result = ct.calibrate([0.9, 0.8, pd.NA, 0.2], [1, pd.NA, 0, 0])
    assert (result.matches, result.non_matches, result.unlabelled, result.f1) == (1, 2, 1, 1)


@pytest.mark.parametrize(
    ("scores", "labels", "options", "pattern"),
    [
        ([0.9, 0.1], [1], {}, "2 scores and 1 labels"),
        ([0.9, 0.1], [1, 1], {}, "2 matches and 0 non-matches"),
        ([], [], {}, "0 matches and 0 non-matches"),
        ([0.9, 0.1], [1, 2], {}, "row 1 is 2"),
        ([0.9, np.inf], [1, 0], {}, "row 1 is infinite"),
        (["0.9", "high"], [1, 0], {}, "'high' in row 1"),
        (np.ones((2, 2)), [1, 0], {}, r"scores has shape \(2, 2\)"),
        ([0.9, 0.2], [[1], [0]], {}, "labels has dtype List"),
        ([0.9, 0.1], [1, 0], {"precision": 95}, "precision .*0.95 for 95%; got 95"),
        ([0.9, 0.1], [0, 1], {"precision": 0.9}, "precision=0.9. The maximum is 0.5"),
        ([0.9, 0.2], [1, 0], {"confidence": None}, "confidence must be a number; got None"),
        (
            [0.9, 0.1],
            [1, 0],
            {"precision": 0.9, "false_match_rate": 0.1},
            "precision=0.9 and false_match_rate=0.1 are mutually exclusive",
        ),
    ],
)
def test_calibrate_rejects_invalid_input(scores, labels, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        ct.calibrate(scores, labels, **options)
