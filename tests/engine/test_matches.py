"""Indexing and conversion of `Matches` and `Hits`."""

import numpy as np
import pytest

import costheta as ct

EXPECTED_HITS = [[(1, 1.0), (0, 0.6)], [], [(0, 0.8), (2, 0.8), (1, 0.0)]]


@pytest.fixture
def matches():
    """Return matches in which query 1 has no hit, and one hit scores 0."""
    return ct.search([[1, 0], [-1, -1], [0, 1]], [[3, 4], [1, 0], [-3, 4]], min_score=0)


def test_matches_is_sequence_of_hits_per_query(matches):
    assert [list(hits) for hits in matches] == EXPECTED_HITS
    assert len(matches) == 3
    assert len(matches[-1]) == 3
    assert matches[np.int64(2)].right.tolist() == [0, 2, 1]


def test_matches_raises_index_error_when_query_index_is_out_of_range(matches):
    with pytest.raises(IndexError, match="index 3"):
        matches[3]


def test_hits_supports_indices_and_slices(matches):
    assert matches[0][1] == (0, 0.6)
    assert list(matches[2][:2]) == EXPECTED_HITS[2][:2]


def test_counts_and_rank_are_per_query(matches):
    assert matches.counts.tolist() == [2, 0, 3]
    assert matches.rank.tolist() == [1, 2, 1, 2, 3]


def test_to_arrays_raises_without_fill_when_query_has_too_few_hits(matches):
    with pytest.raises(ValueError, match=r"Query 0 has 2 hits.*k=3.*fill="):
        matches.to_arrays()


def test_to_arrays_pads_with_fill(matches):
    row_indices, scores = matches.to_arrays(2, fill=np.nan)
    assert row_indices.tolist() == [[1, 0], [-1, -1], [0, 2]]
    np.testing.assert_array_equal(scores, [[1, 0.6], [np.nan, np.nan], [0.8, 0.8]])


def test_to_arrays_needs_no_fill_when_hit_counts_are_equal():
    row_indices, _ = ct.neighbors(np.eye(3), k=2).to_arrays()
    assert row_indices.tolist() == [[1, 2], [0, 2], [0, 1]]


def test_to_sparse_stores_zero_scores(matches):
    graph = matches.to_sparse()
    assert graph.toarray().tolist() == [[0.6, 1, 0], [0, 0, 0], [0.8, 0, 0.8]]
    assert graph.nnz == 5


def test_to_frame_has_one_row_per_hit(matches):
    assert matches.to_frame().head(2).rows(named=True) == [
        {"left": 0, "right": 1, "score": 1.0},
        {"left": 0, "right": 0, "score": 0.6},
    ]


def test_repr_shows_sizes_and_hits(matches):
    lines = repr(matches).splitlines()
    assert lines[0] == "Matches(queries=3, rows=3, hits=5)"
    assert lines[3].split() == ["0", "0", "0.6"]
