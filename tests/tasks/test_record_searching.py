"""`RecordSearcher.find_top_k` with many patterns of missing fields, against brute force."""

import numpy as np
import pytest
from scipy import sparse

from costheta._numeric import SCORE_RESOLUTION
from costheta.tasks.records.records import Records
from costheta.tasks.records.searching import RecordSearcher
from costheta.vectors.backends import LocalBackend

WEIGHTS = np.arange(1, 11) / 55


class CountingBackend(LocalBackend):
    search_count = 0

    def search_corpus(self, *arguments):
        self.search_count += 1
        return super().search_corpus(*arguments)

    def map_pairs(self, *arguments):
        self.search_count += 1
        return super().map_pairs(*arguments)


def generate_records(seed, row_count, is_sparse, is_blocked):
    """Return records and their unit field vectors. A third of the rows have every field."""
    rng = np.random.default_rng(seed)
    field_mask = rng.random((row_count, len(WEIGHTS))) < 0.5
    field_mask[::3], field_mask[1:2] = True, False
    fields = rng.standard_normal((*field_mask.shape, 3))
    fields *= field_mask[..., None] / np.linalg.norm(fields, axis=2, keepdims=True)
    vectors = (fields * np.sqrt(WEIGHTS)[:, None]).reshape(row_count, 3 * len(WEIGHTS))
    block_ids = rng.integers(3, size=row_count) if is_blocked else None
    vectors = sparse.csr_array(vectors) if is_sparse else vectors
    return Records(vectors, field_mask, WEIGHTS, block_ids), fields


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("is_blocked", [False, True])
@pytest.mark.parametrize(("k", "min_score"), [(1, -1), (5, 0.4), (400, -1)])
def test_find_top_k_equals_brute_force_with_rare_patterns(k, min_score, is_blocked, is_sparse):
    left, left_fields = generate_records(0, 600, is_sparse, is_blocked)
    right, right_fields = generate_records(1, 300, is_sparse, is_blocked)
    searcher = RecordSearcher(CountingBackend(), SCORE_RESOLUTION if is_sparse else -1.0)
    fractions = []
    matches = searcher.find_top_k(left, right, k, fractions.append, min_score)

    shared_weights = (left.field_mask * WEIGHTS) @ right.field_mask.T
    weight_products = np.outer(left.field_mask @ WEIGHTS, right.field_mask @ WEIGHTS)
    with np.errstate(invalid="ignore"):
        means = np.einsum("ifd,jfd,f->ij", left_fields, right_fields, WEIGHTS) / shared_weights
        scores = np.nan_to_num(means) * np.sqrt(shared_weights / np.sqrt(weight_products))
    is_hit = scores >= max(min_score, searcher.min_hit_score)
    if is_blocked:
        is_hit &= left.block_ids[:, None] == right.block_ids
    expected = [
        (row, column)
        for row in range(len(left))
        for column in np.argsort(-np.where(is_hit[row], scores[row], -2), kind="stable")[:k]
        if is_hit[row, column]
    ]
    assert list(zip(matches.left, matches.right, strict=True)) == expected
    np.testing.assert_allclose(matches.score, scores[matches.left, matches.right], atol=1e-9)
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)
    assert len(np.unique(right.field_mask, axis=0)) > 150
    assert searcher.backend.search_count <= 15


def test_find_top_k_returns_no_matches_for_empty_left_input():
    left, right = (generate_records(0, count, False, False)[0] for count in (0, 100))
    assert len(RecordSearcher(LocalBackend(), -1.0).find_top_k(left, right, 2).score) == 0
