"""The sparse screens: their selection, edge cases and error bounds.

`tests/engine/test_search_oracle.py` also compares them with the oracle on random inputs.
"""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

import costheta as ct
from costheta.engine import sparse_join
from costheta.engine.sparse.inverted_index import InvertedIndex
from costheta.kernels.sparse.inverted_index import SIGNATURE, SUFFIX_MAX, SUFFIX_SQUARES, WEIGHT
from tests.support import oracle, sparse_screens
from tests.support.hard_pairs import HARD_PAIRS, check_hard_pair
from tests.support.sparse_screens import check_sparse_search, make_documents


@pytest.fixture(params=sparse_screens.SCREEN_TYPES)
def sparse_screen(request, force_screen):
    """Force each sparse screen in turn, and return the spy."""
    return force_screen(request.param)


@pytest.mark.parametrize("make_array", [np.array, sparse.csr_array])
def test_search_returns_expected_scores_for_term_vectors(sparse_screen, make_array):
    query = [[1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0]]
    rows = [[1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 1, 0, 0, 0, 0, 1, 1, 1, 1]]
    matches = ct.search(make_array(query), make_array(rows))
    assert matches.score.round(3).tolist() == [0.632, 0.507]


@pytest.mark.parametrize("case", HARD_PAIRS, ids=lambda case: case["name"])
def test_search_scores_numerically_hard_pair(force_screen, case):
    force_screen("sparse sums")
    check_hard_pair(case, lambda a, b: ct.search(a, b).score[0])


@pytest.mark.parametrize("column_count", [2**31 - 1, 2**40])
def test_search_supports_column_count_too_large_for_dense_table(sparse_screen, column_count):
    dense_rows = make_documents(300).toarray()
    dense_rows[20:, 5:9] = 0  # columns that occur only in the queries
    narrow = sparse.csr_array(dense_rows)
    wide_indices = narrow.indices.astype(np.int64) * (column_count // 400)
    wide = sparse.csr_array((narrow.data, wide_indices, narrow.indptr), shape=(300, column_count))
    assert ct.Index(wide[20:]).search(wide[:20]) == ct.search(narrow[:20], narrow[20:])
    assert ct.neighbors(wide) == ct.neighbors(narrow)


def test_search_returns_first_rows_among_zero_score_ties(sparse_screen):
    rows = sparse.csr_array(np.eye(50) - np.eye(50, k=1))
    matches = ct.search(rows[[1]], rows, k=4)
    assert list(matches[0]) == [(1, 1.0), (3, 0.0), (4, 0.0), (5, 0.0)]
    assert sparse_screen.scored_pair_count < 10


def test_search_is_accurate_for_long_row_of_equal_values(sparse_screen):
    rows = np.full((2, 300_000), 0.1)
    rows[1, :75_000] = 0
    assert ct.search(rows[0], rows).score.tolist() == [1, round(0.75**0.5, 12)]


@pytest.fixture
def detached_index(sparse_screen):
    """Return an index whose input was then overwritten, some queries, and the expected result."""
    rows = make_documents(500)
    queries, index = rows[:60].copy(), ct.Index(rows)
    expected = ct.search(queries, rows)
    rows.data[:] = 1
    return index, queries, expected


def test_index_search_returns_same_hits_from_concurrent_threads(detached_index):
    index, queries, expected = detached_index
    with ThreadPoolExecutor(4) as executor:
        actual = executor.map(lambda query: list(index.search(queries[[query]])[0]), range(60))
    assert list(actual) == [list(hits) for hits in expected]


def test_index_search_returns_same_hits_after_pickling(detached_index):
    index, queries, expected = detached_index
    assert index.search(queries) == expected  # fills the caches that pickling must omit
    assert pickle.loads(pickle.dumps(index)).search(queries) == expected


def test_index_search_supports_low_min_score_after_pruning_for_high_one(force_screen):
    force_screen("sparse pruning")
    rows = make_documents(400)
    index = ct.Index(rows)
    scores = oracle.compute_scores(rows.toarray(), rows.toarray())
    for min_score in (0.8001, 0.9001, 0.3001, None):
        matches = index.search(rows, min_score=min_score)
        oracle.assert_same_hits(matches, oracle.find_hits(scores, 10, min_score))


def test_pairs_selects_pruning_for_high_min_score(spy, monkeypatch):
    sparse_screens.install_spy(monkeypatch, spy)
    ct.pairs(make_documents(20_000, column_count=5000), min_score=0.8)
    assert spy.scan_counts["sparse pruning"] > 10 * spy.scan_counts["sparse sums"]
    assert spy.scored_pair_count < 20_000


def test_search_selects_accumulation_for_few_queries(spy, monkeypatch):
    sparse_screens.install_spy(monkeypatch, spy)
    rows = make_documents(20_000, column_count=5000)
    ct.search(rows[:3], rows)
    assert (spy.scan_counts["sparse pruning"], spy.scan_counts["sparse sums"]) == (0, 3)


def test_search_falls_back_to_accumulation_when_pruning_aborts(force_screen):
    spy = force_screen("sparse both")
    rows = make_documents(600, column_count=100, term_count=30)
    check_sparse_search(rows, rows, k=100)
    assert spy.scan_counts["aborted"]


def test_neighbors_skips_rescoring_of_duplicate_rows(sparse_screen):
    row_indices = np.concatenate([np.zeros(3000, int), np.arange(2000)])
    rows = make_documents(2000)[row_indices]
    assert ct.neighbors(rows, k=2).right[:4].tolist() == [1, 2, 0, 2]
    assert sparse_screen.scored_pair_count < 20_000


def test_index_search_keeps_hit_whose_score_equals_min_score(sparse_screen):
    rows = make_documents(300)
    index = ct.Index(rows)
    all_matches = ct.search(rows[:25], rows, k=None)
    for query in range(25):
        hits = all_matches[query]
        for rank in (1, 5, 40):
            min_score = hits.score[rank]
            matches = index.search(rows[[query]], k=None, min_score=min_score)
            assert list(matches[0]) == [(row, score) for row, score in hits if score >= min_score]


@pytest.mark.parametrize("field", [WEIGHT, SUFFIX_SQUARES, SUFFIX_MAX, SIGNATURE])
def test_pruning_drops_hits_when_posting_field_is_reduced(force_screen, monkeypatch, field):
    force_screen("sparse pruning")
    rows = make_documents(300).sign()  # both bounds are tight for equal rows with equal weights
    assert len(ct.search(rows, rows, k=1, min_score=1).score) == 300

    def build_reduced_postings(self, min_squares, original=InvertedIndex._build_ranked_postings):
        ranked = original(self, min_squares)
        for start, size in zip(ranked.offsets, ranked.sizes, strict=True):
            field_values = ranked.floats[start + field * size : start + (field + 1) * size]
            field_values[:] = 0 if field == SIGNATURE else 0.99 * field_values
        return ranked

    monkeypatch.setattr(InvertedIndex, "_build_ranked_postings", build_reduced_postings)
    assert len(ct.search(rows, rows, k=1, min_score=1).score) < 300


def test_accumulation_drops_hits_without_rounding_margin(force_screen, monkeypatch):
    force_screen("sparse sums")
    rng = np.random.default_rng(3)
    rows = sparse.csr_array(rng.random((10, 96)).repeat(30, axis=0) + 1e-4 * rng.random((300, 96)))
    check_sparse_search(rows, rows)
    monkeypatch.setattr(sparse_join, "FLOAT32_ROUNDING", 0.0)
    with pytest.raises(oracle.OracleMismatchError):
        check_sparse_search(rows, rows)
