"""The documented guarantees, on inputs with known results."""

import functools
import math
import pickle
import tracemalloc

import numpy as np
import pytest

import costheta as ct
from costheta.engine import join, search
from costheta.engine.threaded_join import DenseScan
from tests.support import oracle, samples
from tests.support.hard_pairs import HARD_PAIRS, check_hard_pair

ROWS = [(0.9, 0.1, 0.3), (1.8, 0.2, 0.6), (0.1, 0.9, 0.2), (-0.9, -0.1, -0.3)]
QUERY = (1, 0.1, 0.25)
EXPECTED_SCORES = [0.9970, 0.9970, 0.2499, -0.9970]


def test_formulas_match_worked_examples():
    assert ct.dot((6, 3), (2, 1)) == 15
    assert ct.cosine((6, 3), (2, 1)) == 1
    assert ct.normalize((6, 3)).round(3).tolist() == [0.894, 0.447]
    assert ct.cosine((1, 0), (0, 5)) == 0
    assert ct.cosine((1, 0), (-3, 0)) == -1
    assert ct.cosine(ROWS, QUERY).round(4).tolist() == EXPECTED_SCORES
    assert ct.matrix(ROWS)[0, 2].round(4) == 0.2713


def test_search_matches_worked_example():
    matches = ct.search(QUERY, ROWS)
    assert matches.right.tolist() == [0, 1, 2, 3]
    assert matches.score.round(4).tolist() == EXPECTED_SCORES


@pytest.mark.parametrize("case", HARD_PAIRS, ids=lambda case: case["name"])
def test_formulas_score_hard_pairs(case):
    check_hard_pair(case, ct.cosine)
    check_hard_pair(case, lambda left, right: ct.cosine([left, left], right)[1])
    check_hard_pair(case, lambda left, right: ct.matrix(left, right)[0, 0], narrow_tolerance=1e-5)


@pytest.mark.parametrize("case", HARD_PAIRS, ids=lambda case: case["name"])
def test_search_scores_hard_pairs(case):
    check_hard_pair(case, lambda left, right: ct.search(left, right).score[0])
    check_hard_pair(case, lambda left, right: ct.Index(right).search(left).score[0])
    check_hard_pair(case, lambda left, right: ct.pairs(left, right, min_score=-1).score[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cosine_is_exactly_one_for_duplicates_and_multiples(dtype):
    rows = samples.make_noise(np.random.default_rng(0), 500, 77).astype(dtype)
    assert (ct.cosine(rows, rows) == 1).all()
    assert (np.diag(ct.matrix(rows)) == 1).all()
    assert (np.diag(ct.matrix(rows, 4 * rows)) == 1).all()
    matches = ct.pairs(np.concatenate([rows, 3 * rows]), min_score=1)
    assert matches.left.tolist() == list(range(500))
    assert matches.right.tolist() == list(range(500, 1000))


def test_search_scores_are_independent_of_batch_size_and_thread_count():
    rows = samples.make_embeddings(np.random.default_rng(1), 6000, 100)
    batch_matches = ct.Index(rows).search(rows[:200], k=20)
    for query_index in (0, 77, 199):
        with ct.limit_threads(1):
            single_matches = ct.search(rows[query_index], rows, k=3)
        assert list(single_matches[0]) == list(batch_matches[query_index])[:3]
    cosines = ct.cosine(rows[batch_matches.left], rows[batch_matches.right])
    np.testing.assert_array_equal(batch_matches.score, cosines.round(12))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dot_sums_in_documented_order(dtype):
    """Sixteen lanes are reduced by halves, so all CPUs that pass return identical bits."""
    left, right = samples.make_noise(np.random.default_rng(2), 2, 203).astype(dtype)
    lanes = [0.0] * 16
    for i, (left_value, right_value) in enumerate(zip(left.tolist(), right.tolist(), strict=True)):
        lanes[i % 16] += left_value * right_value
    while half := len(lanes) // 2:
        lanes = [low + high for low, high in zip(lanes[:half], lanes[half:], strict=True)]
    assert ct.dot(left, right) == lanes[0]


def test_groups_is_transitive_only_with_chain():
    rows = [(math.cos(angle), math.sin(angle)) for angle in (0, 0.4, 0.8, 0.45)]
    assert ct.groups(rows, min_score=0.9).tolist() == [0, 0, 2, 2]
    assert ct.groups(rows, min_score=0.9, chain=True).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_groups_scores_few_pairs_of_10000_duplicates(spy, chain, jitter):
    rng = np.random.default_rng(3)
    rows = samples.make_noise(rng, 1, 32) + jitter * samples.make_noise(rng, 10_000, 32)
    with ct.limit_threads(2):
        assert not ct.groups(rows, chain=chain).any()
    assert spy.scored_pair_count < 2_000_000


def test_neighbors_screens_each_pair_once(force_screen, monkeypatch):
    force_screen("blas")
    scan_counts = np.zeros((1000, 1000), int)

    def record_scan(self, collector, query_block, row_range):
        scan_counts[query_block.start : query_block.stop, row_range.start : row_range.stop] += 1

    monkeypatch.setattr(search, "SELF_JOIN_BLOCK_ROWS", 64)
    monkeypatch.setattr(DenseScan, "scan_block", record_scan)
    ct.neighbors(samples.make_noise(np.random.default_rng(4), 1000, 8))
    assert (scan_counts[np.triu_indices(1000)] == 1).all()
    assert scan_counts.sum() < 0.55 * scan_counts.size


def test_iter_pairs_yields_chunks_of_bounded_size(monkeypatch):
    monkeypatch.setattr(join, "MAX_STREAMED_PAIRS", 10_000)
    with ct.limit_threads(2):
        chunk_sizes = [len(chunk.score) for chunk in ct.iter_pairs(np.ones((1000, 4)))]
    assert sum(chunk_sizes) == 1000 * 999 // 2
    assert max(chunk_sizes) <= 20_000


def trace_memory(function):
    """Return the bytes that the result of `function` retains, and the peak bytes of the call."""
    function()  # compilation allocates too
    tracemalloc.start()
    try:
        _retained_result = function()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dimension_count", [64, 65, 100, 384])
def test_index_adds_at_most_35_percent_memory_without_copy(tmp_path, dimension_count):
    row_count = 40 * dimension_count + 10_000
    rows = samples.make_embeddings(np.random.default_rng(5), row_count, dimension_count)
    rows = rows.astype(np.float32)
    np.save(tmp_path / "rows.npy", rows)
    mapped_rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    for build_index in (lambda: ct.Index(rows, copy=False), lambda: ct.Index(mapped_rows)):
        retained_bytes, _ = trace_memory(build_index)
        assert retained_bytes <= 0.35 * rows.nbytes


@pytest.mark.parametrize("formula", [ct.cosine, ct.dot, ct.angle, ct.euclidean])
def test_formula_does_not_materialize_broadcast_operand(formula):
    rows = samples.make_noise(np.random.default_rng(6), 400, 500)
    broadcast_rows = np.broadcast_to(rows[:, None], (400, 400, 500))
    with ct.limit_threads(2):
        _, peak_bytes = trace_memory(functools.partial(formula, broadcast_rows, rows[None]))
    assert peak_bytes < 0.01 * broadcast_rows.size * 8


@pytest.mark.parametrize("create_view", [lambda rows: rows, lambda rows: rows[:, :5], memoryview])
def test_index_is_unaffected_by_mutation_of_its_input(create_view):
    rows = samples.make_noise(np.random.default_rng(7), 50, 8)
    corpus = create_view(rows)
    queries = np.array(corpus)[:3]
    index = ct.Index(corpus)
    expected = oracle.find_hits(oracle.compute_scores(queries, corpus), 10)
    rows[:] = 1
    oracle.assert_same_hits(index.search(queries), expected)


def test_index_returns_same_hits_after_pickling():
    rows = samples.make_embeddings(np.random.default_rng(8), 5000, 64).astype(np.float32)
    index = ct.Index(rows)
    assert pickle.loads(pickle.dumps(index)).search(rows[:300]) == index.search(rows[:300])
    assert (len(index), index.width, index.metric) == (5000, 64, "cosine")


@pytest.mark.parametrize(
    "run_search",
    [
        lambda rows, **options: ct.search(rows, rows, **options),
        lambda rows, **options: ct.search(rows[0], rows, **options),
        lambda rows, **options: list(ct.iter_pairs(rows, **options)),
        ct.neighbors,
        ct.pairs,
        ct.groups,
    ],
)
def test_progress_increases_monotonically_to_one(run_search):
    fractions = []
    run_search(samples.make_noise(np.random.default_rng(9), 3000, 32), progress=fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[0] >= 0
    assert fractions[-1] == 1
