"""The top-k entries of a sparse matrix product, compared with dense arithmetic."""

import numpy as np
import pytest

from costheta.engine import threads
from costheta.engine.sparse import products
from costheta.validation.conversion import sparsify_rows


def generate_matrix(rng, shape, density, is_integer):
    values = rng.integers(-1, 3, shape) if is_integer else rng.normal(0.5, 1, shape)
    return values * (rng.random(shape) < density).astype(np.float64)


@pytest.mark.parametrize("seed", range(60))
def test_find_top_products_agrees_with_dense_product(seed, monkeypatch):
    """Small integers produce many ties. The density selects how the accumulator is scanned."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(products, "_BLOCK_HITS", int(rng.choice([20, 1 << 17])))
    monkeypatch.setattr(threads, "MIN_NANOSECONDS_PER_THREAD", 100)
    monkeypatch.setenv("COSTHETA_THREADS", str(rng.choice([1, 3])))
    inner_size = rng.choice([1, 9, 40])
    column_count = rng.choice([1, 63, 64, 700, 11_000])
    is_integer = seed % 2 == 1
    left = generate_matrix(rng, (25, inner_size), rng.choice([0.1, 0.9]), is_integer)
    right_density = rng.choice([0.005, 0.1, 0.9])
    right = generate_matrix(rng, (inner_size, column_count), right_density, is_integer)
    excluded_mask = rng.random((25, column_count)) < 0.2
    column_mask = rng.random(column_count) < rng.choice([0.1, 1])
    scales = rng.choice([0.1, 0.3, 1 / 3], 25), rng.choice([0.1, 0.3, 3], column_count)
    row_indices = rng.integers(25, size=40)
    k = int(rng.choice([1, 5, 30, 64, 100, 10**12 if column_count < 1000 else 2]))

    excluded = sparsify_rows(excluded_mask * 1.0)
    matches = products.find_top_products(
        sparsify_rows(left), sparsify_rows(right), row_indices, k, excluded, column_mask, scales
    )
    dense_scores = (left @ right * np.outer(*scales) * column_mask * ~excluded_mask).round(12)
    for hits, scores in zip(matches, dense_scores[row_indices], strict=True):
        expected = [i for i in np.argsort(-scores, kind="stable")[:k] if scores[i] > 0]
        assert hits.right.tolist() == expected
        assert hits.score == pytest.approx(scores[expected], abs=2e-12)


def test_find_top_products_reports_progress_within_block(monkeypatch):
    monkeypatch.setattr(products, "_MAX_BLOCKS_PER_THREAD", 1)
    ones = sparsify_rows(np.ones((400, 400)))
    excluded = sparsify_rows(np.zeros((400, 400)))
    fractions = []
    with threads.limit_threads(1):
        matches = products.find_top_products(
            ones, ones, np.arange(400), 2, excluded, on_progress=fractions.append
        )
    assert (matches.right.tolist(), set(matches.score)) == ([0, 1] * 400, {400})
    assert fractions == sorted(fractions) and 0 < fractions[0] < fractions[1] < fractions[-1] == 1
