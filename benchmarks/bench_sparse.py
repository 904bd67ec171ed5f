"""Sparse searches compared with sp_matmul_rs, and sparse formulas with scikit-learn and SciPy.

sp_matmul_rs receives float32 unit vectors, and its times exclude transposing the corpus.
"""

from functools import partial

import numpy as np
import text_corpora
import worker_peers
from agreement import FLOAT32_TOLERANCE, find_pair_mismatch, find_score_mismatch
from harness import Comparison
from scipy import sparse
from scipy.sparse.linalg import norm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import pairwise
from sklearn.preprocessing import normalize

import costheta as ct

PLACE_NAME_COUNT = 200_000


def _drop_empty_rows(rows):
    return rows[np.diff(rows.indptr) > 0]


def _compute_tfidf(texts, **options):
    rows = TfidfVectorizer(dtype=np.float32, **options).fit_transform(texts)
    return _drop_empty_rows(rows).sorted_indices()


def _iter_corpora(wordnet_directory, place_name_directory):
    yield "definitions in words", _compute_tfidf(text_corpora.read_definitions(wordnet_directory))
    if place_name_directory:
        names = text_corpora.read_place_names(place_name_directory)[:PLACE_NAME_COUNT]
        rows = _compute_tfidf(names, analyzer="char_wb", ngram_range=(3, 3))
        yield "place names in 3-grams", rows


def _create_peer_runs(worker, queries, corpus, k, **options):
    options["n_threads"] = ct.thread_count()
    run = worker.create_run(worker_peers.prepare_sparse_top_k, queries, corpus, k, options)
    return {"sp_matmul_rs": run}


def _find_top_k_mismatch(matches, peer_matrix, k, self_hit_count):
    """The peer omits scores of 0, and in a self-join it returns each row as its own first hit."""
    row_sizes = np.diff(peer_matrix.indptr)
    peer_scores = np.zeros((len(row_sizes), k + self_hit_count))
    peer_scores[np.arange(k + self_hit_count) < row_sizes[:, None]] = peer_matrix.data
    return find_score_mismatch(matches, peer_scores[:, self_hit_count:])


def _build_neighbor_comparison(worker, corpus_name, rows, k=10):
    return Comparison(
        f"`neighbors`, top {k}, {rows.shape[0]:,} {corpus_name}",
        partial(ct.neighbors, rows, k=k),
        _create_peer_runs(worker, rows, rows, k + 1, sort=True),
        partial(_find_top_k_mismatch, k=k, self_hit_count=1),
    )


def _build_pair_comparison(worker, corpus_name, rows, min_score):
    """The peer requires a hit limit per row, and receives the smallest that drops no pair."""
    matches = ct.pairs(rows, min_score=min_score - 1e-4)
    hit_counts = np.bincount(np.concatenate([[0], matches.left, matches.right]))
    max_hit_count = int(hit_counts.max()) + 1
    mean_hit_count = 2 * len(matches.score) / rows.shape[0] + 1
    density = min(mean_hit_count / max_hit_count, 1.0)

    def find_mismatch(result, peer_matrix):
        upper_triangle = sparse.triu(peer_matrix, 1)
        peer_pairs = upper_triangle.row, upper_triangle.col, upper_triangle.data
        return find_pair_mismatch(result, peer_pairs, min_score)

    return Comparison(
        f"`pairs` at {min_score}, {rows.shape[0]:,} {corpus_name}",
        partial(ct.pairs, rows, min_score=min_score),
        _create_peer_runs(worker, rows, rows, max_hit_count, threshold=min_score, density=density),
        find_mismatch,
    )


def iter_join_comparisons(worker, wordnet, place_names):
    for corpus_name, rows in _iter_corpora(wordnet, place_names):
        yield _build_pair_comparison(worker, corpus_name, rows, 0.8)
        yield _build_neighbor_comparison(worker, corpus_name, rows)


def iter_parameter_comparisons(worker, wordnet, place_names):
    """Vary `min_score`, `k`, the row count and the number of nonzeros per row."""
    for corpus_name, rows in _iter_corpora(wordnet, place_names):
        large_sample, small_sample = rows[::5], rows[:: rows.shape[0] // 1000]
        for min_score in (0.5, 0.3, 0.1, 0.02):
            sample = large_sample if min_score > 0.1 else rows[::20]
            yield _build_pair_comparison(worker, corpus_name, sample, min_score)
        yield _build_neighbor_comparison(worker, corpus_name, large_sample, k=100)
        yield _build_neighbor_comparison(worker, corpus_name, small_sample)
        index = ct.Index(rows)
        for query_count in (1000, 1):
            queries = small_sample[:query_count]
            yield Comparison(
                f"`Index.search`, {query_count:,} x {rows.shape[0]:,} {corpus_name}",
                partial(index.search, queries),
                _create_peer_runs(worker, queries, rows, 10, sort=True),
                partial(_find_top_k_mismatch, k=10, self_hit_count=0),
            )

    definitions = text_corpora.read_definitions(wordnet)
    long_texts = (" ".join(definitions[start : start + 20]) for start in range(0, 117_000, 10))
    long_rows = _compute_tfidf(long_texts)
    yield _build_neighbor_comparison(worker, "texts of 20 definitions", long_rows)
    yield _build_pair_comparison(worker, "texts of 20 definitions", long_rows, 0.8)
    rng = np.random.default_rng(0)
    random_rows = normalize(sparse.random(30_000, 5000, 0.006, "csr", np.float32, rng))
    yield _build_neighbor_comparison(worker, "rows of 30 random columns in 5,000", random_rows)


def _find_value_mismatch(values, peer_values):
    if sparse.issparse(values):
        max_error = abs(values - peer_values).max()
    else:
        max_error = np.abs(np.ravel(values) - np.ravel(peer_values)).max()
    return None if max_error <= FLOAT32_TOLERANCE else f"values differ by up to {max_error:.2g}"


def _compute_scipy_dots(left, right):
    return left.multiply(right).sum(axis=1)


def _compute_scipy_cosines(left, right):
    left_norms = np.sqrt(_compute_scipy_dots(left, left))
    right_norms = np.sqrt(_compute_scipy_dots(right, right))
    return _compute_scipy_dots(left, right) / (left_norms * right_norms)


PAIRED_COSINE_PEERS = {
    "scikit-learn": lambda left, right: 1 - pairwise.paired_cosine_distances(left, right),
    "SciPy": _compute_scipy_cosines,
}
PAIRED_DOT_PEERS = {"SciPy": _compute_scipy_dots}
PAIRED_DISTANCE_PEERS = {
    "scikit-learn": pairwise.paired_euclidean_distances,
    "SciPy": lambda left, right: norm(left - right, axis=1),
}
COSINE_MATRIX_PEERS = {"scikit-learn": pairwise.cosine_similarity}
BROADCAST_DOT_PEERS = {
    "SciPy": _compute_scipy_dots,
    "SciPy `@`": lambda left, right: left @ right.toarray()[0],
}


def _build_formula_comparison(name, formula, peer_formulas, operands):
    peer_runs = {peer: partial(function, *operands) for peer, function in peer_formulas.items()}
    return Comparison(
        f"Sparse {name}", partial(formula, *operands), peer_runs, _find_value_mismatch
    )


def _iter_corpus_formula_comparisons(corpus_name, rows):
    rows = _drop_empty_rows(rows)
    rows = rows[np.random.default_rng(0).permutation(rows.shape[0])]
    rows.sort_indices()
    for row_count in (rows.shape[0] // 2, 100):
        left, right = rows[:row_count], rows[-row_count:]
        for name, formula, peer_formulas, operands in [
            ("`cosine` row by row,", ct.cosine, PAIRED_COSINE_PEERS, (left, right)),
            ("`dot` row by row,", ct.dot, PAIRED_DOT_PEERS, (left, right)),
            ("`euclidean` row by row,", ct.euclidean, PAIRED_DISTANCE_PEERS, (left, right)),
            ("`cosine`, one against", ct.cosine, COSINE_MATRIX_PEERS, (left, right[:1])),
            ("`dot`, one against", ct.dot, BROADCAST_DOT_PEERS, (left, right[:1])),
            ("`norm`,", ct.norm, {"SciPy": partial(norm, axis=1)}, (left,)),
            ("`normalize`,", ct.normalize, {"scikit-learn": normalize}, (left,)),
        ]:
            full_name = f"{name} {row_count:,} {corpus_name}"
            yield _build_formula_comparison(full_name, formula, peer_formulas, operands)

    size = f"{rows.shape[0]:,} {corpus_name}"
    centroids = np.array([rows[start::20].mean(axis=0) for start in range(20)], rows.dtype)
    for name, operands in [
        (f"`matrix(a)`, 4,000 {corpus_name}", (rows[:4000],)),
        (f"`matrix(a)`, 100 {corpus_name}", (rows[:100],)),
        (f"`matrix`, 10 against {size}", (rows[:10], rows)),
        (f"`matrix`, {size} against 20 dense", (rows, centroids)),
    ]:
        yield _build_formula_comparison(name, ct.matrix, COSINE_MATRIX_PEERS, operands)


def iter_formula_comparisons(wordnet):
    texts = text_corpora.read_definitions(wordnet)
    for corpus_name, ngrams in (("texts in words", None), ("texts in 3-grams", 3)):
        rows = ct.vectorize(texts, ngrams=ngrams)[0]
        yield from _iter_corpus_formula_comparisons(corpus_name, rows)
