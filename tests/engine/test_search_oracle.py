"""Every screen returns the same hits as a float64 brute-force search."""

import numpy as np
import pytest
from scipy import sparse

import costheta as ct
from costheta.engine import direct
from costheta.engine.screens import blas, int8
from tests.support import oracle, samples, sparse_screens

DIMENSION_COUNTS = [1, 2, 3, 15, 16, 17, 33, 64, 65, 100, 131, 257]
SEEDS = range(24)


def draw_case(spy, seed, randomize_sizes, max_row_count):
    """Randomize the engine's sizes, and return a generator, random rows and an `on_zero` value."""
    rng = np.random.default_rng(seed)
    randomize_sizes(rng)
    row_counts = [1, 2, 63, 64, 65, max_row_count // 3, max_row_count, max_row_count + 1]
    row_count = int(rng.choice(row_counts))
    make_rows = samples.DISTRIBUTIONS[seed % len(samples.DISTRIBUTIONS)]
    rows = make_rows(rng, row_count, int(rng.choice(DIMENSION_COUNTS)))
    rows = rows.astype(rng.choice([np.float32, np.float64]))
    if spy.screen_type in sparse_screens.SCREEN_TYPES:
        rows = sparse_screens.sparsify_rows(rows, rng)
    on_zero = str(rng.choice(["raise", "raise", "skip", "zero"]))
    if on_zero != "raise":
        rows[rng.random(row_count) < 0.15] = 0
    return rng, rows, on_zero


def draw_queries(rng, corpus, is_sparse):
    """Return rows of `corpus`, with every second one perturbed."""
    query_count = int(rng.choice([1, 2, 5, 13, 130]))
    queries = corpus[rng.integers(len(corpus), size=query_count)]
    perturbations = 3 * rng.integers(-2, 3, queries[::2].shape)
    if is_sparse:
        perturbations[np.abs(queries[::2]) <= 1e-3] = 0
    if corpus.shape[1] > 3:  # with fewer dimensions, a query could become zero
        queries[::2] += perturbations
    return queries


def draw_min_score(rng, scores):
    """Return a threshold between two scores, so that rounding cannot change the result."""
    distinct_scores = np.unique(scores[np.isfinite(scores)].round(6))
    index = int(len(distinct_scores) * rng.choice([0.3, 0.9, 0.99]))
    return float(distinct_scores[index] - 5e-7) if len(distinct_scores) else 0.5


def draw_exclusions(rng, scores):
    """Return a mask that excludes half of the highest-scoring pairs, or `None`."""
    if rng.random() < 0.6:
        return None
    scores = np.nan_to_num(scores)
    is_top_score = scores >= np.quantile(scores, 0.97)
    return is_top_score & (rng.random(scores.shape) < 0.5)


def remove_exclusions(allowed_mask, excluded_mask):
    return allowed_mask if excluded_mask is None else allowed_mask & ~excluded_mask


def check_search(queries, corpus, k=10):
    matches = ct.search(queries, corpus, k=k)
    oracle.assert_same_hits(matches, oracle.find_hits(oracle.compute_scores(queries, corpus), k))
    return matches


@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize("seed", SEEDS)
def test_search_matches_oracle(search_screen, randomize_sizes, seed, metric):
    seed_offset = 100 if metric == "dot" else 0
    rng, corpus, on_zero = draw_case(search_screen, seed + seed_offset, randomize_sizes, 1500)
    queries = draw_queries(rng, corpus, search_screen.screen_type in sparse_screens.SCREEN_TYPES)
    scores = oracle.compute_scores(queries, corpus, metric, on_zero)
    scale = np.abs(scores).max() + 1 if metric == "dot" else 1
    index = ct.Index(corpus, metric=metric, on_zero=on_zero)
    for k in rng.permutation([1, 10, 17, 70, 300, len(corpus) + 5, None])[:3]:
        min_score = draw_min_score(rng, scores) if rng.random() < 0.4 else None
        where = rng.random(len(corpus)) < rng.choice([0.02, 0.6]) if rng.random() < 0.4 else None
        excluded_mask = draw_exclusions(rng, scores)
        exclude = None if excluded_mask is None else sparse.coo_array(excluded_mask)
        allowed_mask = remove_exclusions(True if where is None else where, excluded_mask)
        options = {"k": k, "min_score": min_score, "where": where, "exclude": exclude}
        expected = oracle.find_hits(scores, k, min_score, allowed_mask)
        matches = index.search(queries, **options)
        oracle.assert_same_hits(matches, expected, scale)
        assert matches == ct.search(queries, corpus, metric=metric, on_zero=on_zero, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_neighbors_matches_oracle(search_screen, randomize_sizes, seed):
    rng, rows, on_zero = draw_case(search_screen, seed + 200, randomize_sizes, 450)
    scores = oracle.compute_scores(rows, rows, on_zero=on_zero)
    for k in rng.permutation([1, 4, 10, 70, 300, None])[:2]:
        min_score = draw_min_score(rng, scores) if rng.random() < 0.4 else None
        exclude = draw_exclusions(rng, scores)
        allowed_mask = remove_exclusions(~np.eye(len(rows), dtype=bool), exclude)
        matches = ct.neighbors(rows, k=k, min_score=min_score, exclude=exclude, on_zero=on_zero)
        oracle.assert_same_hits(matches, oracle.find_hits(scores, k, min_score, allowed_mask))


@pytest.mark.parametrize("seed", SEEDS)
def test_pairs_and_iter_pairs_match_oracle(search_screen, randomize_sizes, seed):
    rng, left, on_zero = draw_case(search_screen, seed + 300, randomize_sizes, 450)
    resampled_rows = left[rng.integers(len(left), size=rng.choice([1, 40, 700]))]
    for right in (None, resampled_rows):
        scores = oracle.compute_scores(left, left if right is None else right, on_zero=on_zero)
        exclude = draw_exclusions(rng, scores)
        min_score = draw_min_score(rng, scores)
        pair_mask = np.triu(np.ones(scores.shape, bool), 1) if right is None else True
        expected = oracle.find_hits(scores, None, min_score, remove_exclusions(pair_mask, exclude))
        options = {"min_score": min_score, "exclude": exclude, "on_zero": on_zero}
        matches = ct.pairs(left, right, **options)
        oracle.assert_same_hits(matches, expected)
        chunks = list(ct.iter_pairs(left, right, **options))
        for name in ("left", "right", "score"):
            streamed_values = np.concatenate([[], *(getattr(chunk, name) for chunk in chunks)])
            np.testing.assert_array_equal(streamed_values, getattr(matches, name))


@pytest.mark.parametrize("seed", SEEDS)
def test_groups_matches_oracle(screen, randomize_sizes, seed):
    rng, rows, on_zero = draw_case(screen, seed + 400, randomize_sizes, 450)
    scores = oracle.compute_scores(rows, rows, on_zero=on_zero)
    min_score = draw_min_score(rng, scores)
    representatives = ct.groups(rows, min_score=min_score, on_zero=on_zero)
    np.testing.assert_array_equal(representatives, oracle.find_representatives(scores, min_score))
    components = ct.groups(rows, min_score=min_score, on_zero=on_zero, chain=True)
    np.testing.assert_array_equal(components, oracle.find_components(scores, min_score))


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "float32",
        "float64",
        "longdouble",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "int64",
        "uint64",
        "bool",
    ],
)
def test_search_supports_dtype(search_screen, dtype):
    rows = samples.as_dtype(samples.make_embeddings(np.random.default_rng(1), 400, 45), dtype)
    matches = check_search(rows[:9], rows)
    assert matches == ct.search(rows[:9].astype(np.float64), rows.astype(np.float64))
    assert search_screen.scan_counts[search_screen.screen_type]


@pytest.mark.parametrize("to_layout", samples.LAYOUTS)
def test_search_supports_memory_layout(search_screen, to_layout):
    rows = samples.make_embeddings(np.random.default_rng(2), 400, 45).astype(np.float32)
    corpus = to_layout(rows)
    check_search(to_layout(rows[:9]), corpus)
    assert ct.neighbors(corpus) == ct.neighbors(rows)
    np.testing.assert_array_equal(corpus, rows)


@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 36), (np.float64, 300)])
def test_cosine_search_matches_oracle_at_extreme_norms(search_screen, dtype, exponent):
    rng = np.random.default_rng(3)
    rows = samples.make_embeddings(rng, 300, 40)
    rows *= 10.0 ** rng.uniform(-exponent, exponent, (300, 1))
    check_search(rows[:20].astype(dtype), rows.astype(dtype))


@pytest.mark.parametrize("exponents", [(-150, 150), (-90, 90), (-200, -150), (-30, -20), (20, 30)])
def test_dot_search_matches_oracle_at_extreme_norms(search_screen, exponents):
    rng = np.random.default_rng(4)
    rows = samples.make_embeddings(rng, 300, 40) * 10.0 ** rng.uniform(*exponents, (300, 1))
    rows[:150] = -np.abs(rows[:150])
    queries = np.abs(rows[:9])
    if exponents[1] <= -100:  # keeps the dot products from underflowing
        queries *= 1e100
    for corpus in (rows, rows[:150]):  # in the second, the top hits have the smallest norms
        matches = ct.search(queries, corpus, metric="dot")
        scores = oracle.compute_scores(queries, corpus, "dot")
        _, expected_right, expected_scores = oracle.find_hits(scores, 10)
        np.testing.assert_array_equal(matches.right, expected_right)
        np.testing.assert_allclose(matches.score, expected_scores, rtol=1e-11)


@pytest.mark.parametrize("empty", [[], np.empty((0, 3))])
def test_search_returns_no_hits_for_empty_input(search_screen, empty):
    rows = np.eye(3)
    for matches, expected_shape in [
        (ct.search(empty, rows), (0, 3)),
        (ct.search(rows, empty), (3, 0)),
        (ct.search(empty, empty), (0, 0)),
        (ct.search(rows, empty, metric="dot"), (3, 0)),
        (ct.search(rows, rows, where=[False] * 3), (3, 3)),
        (ct.Index(empty).search(rows), (3, 0)),
        (ct.Index(rows).search(empty), (0, 3)),
        (ct.neighbors(empty), (0, 0)),
        (ct.pairs(empty), (0, 0)),
        (ct.pairs(rows, empty), (3, 0)),
        (ct.neighbors(0 * rows, on_zero="skip"), (3, 3)),
    ]:
        assert matches.shape == expected_shape
        assert len(matches.score) == 0
        assert matches.right.dtype == np.int64
    assert list(ct.iter_pairs(empty)) == []
    assert ct.groups(empty).shape == ct.groups(empty, chain=True).shape == (0,)


def test_search_includes_score_equal_to_min_score(search_screen):
    rows = samples.make_embeddings(np.random.default_rng(5), 500, 70).astype(np.float32)
    for query in rows[:20]:
        expected = ct.search(query, rows, k=7)
        assert ct.search(query, rows, k=50, min_score=expected.score[-1]) == expected


@pytest.mark.parametrize("screen_type", ["blas", "int8", "rotated int8"])
@pytest.mark.parametrize(
    "make_rows",
    [
        samples.make_noise,
        samples.make_embeddings,
        samples.make_dominant_dimension_rows,
        samples.make_shared_direction_rows,
        samples.make_duplicate_rows,
    ],
)
def test_screen_prunes_95_percent_of_pairs(force_screen, screen_type, make_rows):
    spy = force_screen(screen_type)
    rng = np.random.default_rng(6)
    rows = make_rows(rng, 3000, 96).astype(np.float32)
    queries = rows[:100]
    where = rows[:, 1] < rows[:, 1].max()
    exclude = sparse.random_array((100, 3000), density=0.001, rng=rng)
    for run_search, pair_count in [
        (lambda: check_search(queries, rows), 100 * 3000),
        (lambda: ct.search(queries, rows, metric="dot"), 100 * 3000),
        (lambda: ct.Index(rows).search(queries, where=where, exclude=exclude), 100 * 3000),
        (lambda: ct.neighbors(rows), 3000 * 3000),
        (lambda: ct.groups(rows, min_score=0.9999), 3000 * 3000),
    ]:
        spy.scan_counts.clear()
        spy.scored_pair_count = 0
        run_search()
        assert spy.scan_counts[screen_type]
        assert 0 < spy.scored_pair_count < 0.05 * pair_count


def test_direct_search_falls_back_only_when_it_cannot_prune(force_screen):
    """The kernel requests the fallback after it has scored about an eighth of the pairs."""
    spy = force_screen("direct")
    rows = samples.make_embeddings(np.random.default_rng(7), 20_000, 32).astype(np.float32)
    check_search(rows[:1], rows)
    assert set(spy.scan_counts) == {"direct"}
    rows[::2] = rows[0]
    check_search(rows[:1], rows)
    assert spy.scan_counts["direct fallback"]


def test_int8_screen_falls_back_to_blas_when_it_cannot_prune(force_screen):
    spy = force_screen("int8")
    rng = np.random.default_rng(8)
    centroids = samples.make_noise(rng, 3, 64)
    rows = centroids[rng.integers(3, size=30_000)] + 0.05 * samples.make_noise(rng, 30_000, 64)
    with ct.limit_threads(1):
        check_search(rows[:200], rows)
    assert spy.scan_counts["int8"]
    assert spy.scan_counts["blas"]


@pytest.mark.parametrize("screen_type", ["blas", "int8", "rotated int8", "direct"])
def test_oracle_detects_reduced_error_bound(force_screen, monkeypatch, screen_type):
    force_screen(screen_type)
    rng = np.random.default_rng(9)
    if "int8" in screen_type:
        rows = samples.make_noise(rng, 3000, 96)
    else:
        centroids = samples.make_noise(rng, 40, 96)
        rows = centroids.repeat(30, axis=0) + 3e-4 * samples.make_noise(rng, 1200, 96)
    rows = rows.astype(np.float32)
    check_search(rows[::7], rows)
    quantize_rows = int8.quantize_rows

    def quantize_with_small_radii(residuals, axis_components, margins, codes, first_row, scratch):
        quantize_rows(residuals, axis_components, margins, codes, first_row, scratch)
        codes.radii[-1, first_row : first_row + len(residuals)] *= 0.1

    monkeypatch.setattr(int8, "quantize_rows", quantize_with_small_radii)
    monkeypatch.setattr(blas, "compute_rounding_error_bound", lambda _: 0.0)
    monkeypatch.setattr(direct, "compute_rounding_error_bound", lambda _: 0.0)
    with pytest.raises(oracle.OracleMismatchError):
        check_search(rows[::7], rows)
