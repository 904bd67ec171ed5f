"""`match` with `one_to_one`, checked against SciPy's assignment solver."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import costheta as ct
from costheta.engine import assignment
from costheta.tasks.records import cosine_matching, one_to_one, searching
from tests.support.record_oracle import WEIGHTS, compute_expected_scores, make_table


def assert_optimal_assignment(matches, scores, min_score):
    """Assert that `matches` is one-to-one, with the maximum total gain over `scores`."""
    assert matches["left_row"].is_unique().all()
    assert matches["right_row"].is_unique().all()
    assert matches["left_row"].is_sorted()
    assert (matches["score"] >= min_score).all()
    assigned_scores = scores[matches["left_row"], matches["right_row"]]
    assert matches["score"].to_numpy() == pytest.approx(assigned_scores, abs=1e-9)

    base_score = min(min_score, 0)
    gains = np.where(scores >= min_score, scores - base_score, 0)
    max_total_gain = gains[linear_sum_assignment(gains, maximize=True)].sum()
    assert (assigned_scores - base_score).sum() == pytest.approx(max_total_gain, abs=1e-7)


@pytest.mark.parametrize("min_score", [-1, 0, 0.7])
@pytest.mark.parametrize(("left_count", "right_count"), [(40, 40), (25, 60), (60, 25)])
@pytest.mark.parametrize("is_blocked", [False, True])
def test_one_to_one_maximizes_total_score(
    left_count, right_count, min_score, is_blocked, monkeypatch
):
    # With so few initial candidates, column generation must find the other pairs.
    for module in (cosine_matching, one_to_one):
        monkeypatch.setattr(module, "INITIAL_CANDIDATE_COUNT", 2)
    left = make_table(seed=left_count, row_count=left_count)
    right = make_table(seed=right_count + 1, row_count=right_count)
    block = "zone" if is_blocked else None
    matches = ct.match(left, right, on=WEIGHTS, one_to_one=True, min_score=min_score, block=block)
    scores = compute_expected_scores(left, right, is_blocked)
    assert_optimal_assignment(matches, scores, min_score)
    for left_row, right_row, score, margin in matches[:, :4].rows():
        best_alternative = np.nanmax(np.delete(scores[left_row], right_row))
        assert margin == pytest.approx(score - best_alternative, abs=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_one_to_one_maximizes_total_score_with_large_duplicate_groups(seed):
    rng = np.random.default_rng(seed)
    points = rng.standard_normal((40, 4)) + (seed % 3)  # an offset creates hubs
    left_probabilities, right_probabilities = rng.dirichlet(np.full(40, 0.15), 2)
    left = points[rng.choice(40, 600, p=left_probabilities)]
    right = points[rng.choice(40, 650, p=right_probabilities)]
    left[::3] += 0.3 * rng.standard_normal(left[::3].shape)
    min_score = 0.8 if seed % 2 else 0
    matches = ct.match(left, right, one_to_one=True, min_score=min_score)
    assert_optimal_assignment(matches, ct.matrix(left, right), min_score)


def test_one_to_one_pairs_equal_names_in_row_order():
    left, right = ["Acme"] * 3000 + ["Apex"], ["apex"] + ["ACME"] * 2990
    matches = ct.match(left, right, one_to_one=True, min_score=0.5)
    assert matches["left_row"].to_list() == [*range(2990), 3000]
    assert matches["right_row"].to_list() == [*range(1, 2991), 0]


def generate_names(seed, row_count):
    """Return names from few words, so that many rows compete for each match."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("aeioulmnrst"), 6)) for _ in range(50)]
    return [" ".join(pair) for pair in np.random.default_rng(seed).choice(words, (row_count, 2))]


@pytest.fixture
def frequent_global_updates(monkeypatch):
    monkeypatch.setattr(assignment, "_MIN_SCAN_LIMIT", 1)
    monkeypatch.setattr(assignment, "_CALLS_PER_GLOBAL_UPDATE", 1)


@pytest.mark.usefixtures("frequent_global_updates")
@pytest.mark.parametrize("pool_size", [0, 3000, 10**6])
@pytest.mark.parametrize("min_score", [0.05, 0.45])
def test_one_to_one_maximizes_total_score_with_any_pool_size(pool_size, min_score, monkeypatch):
    monkeypatch.setattr(one_to_one, "_POOL_SIZE", pool_size)
    monkeypatch.setattr(one_to_one, "_MIN_POOL_PAIRS_PER_ROW", 2)
    monkeypatch.setattr(searching, "_ROWS_PER_BAND", 16)
    left, right = generate_names(1, 500), generate_names(2, 480)
    pairs = ct.match(left, right, k=None, min_score=min_score)
    scores = np.zeros((len(left), len(right)))
    scores[pairs["left_row"], pairs["right_row"]] = pairs["score"]
    matches = ct.match(left, right, one_to_one=True, min_score=min_score)
    assert_optimal_assignment(matches, scores, min_score)


def test_one_to_one_does_not_repeat_search_for_pooled_pairs(monkeypatch):
    searched_row_counts = []
    iter_filtered_pairs = searching.RecordSearcher.iter_filtered_pairs

    def record_search(searcher, left, *arguments):
        searched_row_counts.append(len(left))
        return iter_filtered_pairs(searcher, left, *arguments)

    monkeypatch.setattr(searching.RecordSearcher, "iter_filtered_pairs", record_search)
    ct.match(generate_names(1, 1000), generate_names(2, 1000), one_to_one=True, min_score=0.4)
    assert 0 < sum(searched_row_counts) < 1500


@pytest.mark.usefixtures("frequent_global_updates")
@pytest.mark.parametrize("seed", range(30))
def test_reoptimize_assignment_finds_optimum_after_edges_are_added(seed):
    rng = np.random.default_rng(seed)
    supply, capacity = (rng.integers(1, 4, rng.integers(10, 30)) for _ in range(2))
    left = np.sort(rng.integers(len(supply), size=200))
    right = rng.integers(len(capacity), size=200)  # some edges are parallel
    gains = rng.integers(1, 10**12 if seed % 2 else 6, 200)
    is_initial = rng.random(200) < 0.4
    initial = assignment.solve_assignment(
        left[is_initial], right[is_initial], gains[is_initial], supply, capacity
    )
    flow = np.zeros(200, np.int64)
    flow[is_initial] = initial.flow
    flow, profit, price = assignment.reoptimize_assignment(
        left, right, gains, supply, capacity, initial._replace(flow=flow)
    )

    matrix = np.zeros((len(supply), len(capacity)), np.int64)
    np.maximum.at(matrix, (left, right), gains)
    matrix = matrix.repeat(supply, axis=0).repeat(capacity, axis=1)
    expected = matrix[linear_sum_assignment(matrix, maximize=True)].sum()
    assert flow @ gains == profit @ supply + price @ capacity == expected
    assert (np.bincount(left, flow, len(supply)) <= supply).all()
    assert (np.bincount(right, flow, len(capacity)) <= capacity).all()
    assert (profit[left] + price[right] >= gains).all()
    assert min(flow.min(), profit.min(), price.min()) >= 0
