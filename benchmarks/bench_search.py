"""Dense searches, self-joins and formulas, compared with faiss, NumPy, torch and others."""

from functools import partial

import dense_peers
import numpy as np
import vector_corpora
import worker_peers
from agreement import find_pair_mismatch, find_score_mismatch
from dense_peers import normalize_rows
from harness import Comparison, format_shape
from sklearn.metrics.pairwise import cosine_similarity

import costheta as ct

SELF_JOIN_ROW_COUNT = 40_000
DIMENSION_COUNTS = (64, 128, 768, 1536)


def _build_batch_comparison(name, queries, corpus, k=10):
    queries, corpus = normalize_rows(queries), normalize_rows(corpus)
    index = ct.Index(corpus, copy=False)
    peer_runs = {
        peer_name: partial(search, queries, k)
        for peer_name, search in dense_peers.prepare_top_k_searches(corpus).items()
    }
    return Comparison(name, lambda: index.search(queries, k=k), peer_runs, find_score_mismatch)


def _build_single_query_comparison(name, queries, corpus):
    queries = normalize_rows(queries[:100])[:, None]
    corpus = normalize_rows(corpus)
    index = ct.Index(corpus, copy=False)
    searches = dense_peers.prepare_top_k_searches(corpus)
    searches["faiss Panorama"] = dense_peers.prepare_panorama_search(corpus)

    def run_costheta():
        return [index.search(query).score for query in queries]

    def run_peer(search):
        return [search(query, 10) for query in queries]

    peer_runs = {peer_name: partial(run_peer, search) for peer_name, search in searches.items()}
    return Comparison(name, run_costheta, peer_runs, find_score_mismatch, call_count=len(queries))


def _build_unindexed_comparison(name, queries, corpus):
    """The peers' times exclude normalization, and faiss builds no index."""
    queries, corpus = normalize_rows(queries), normalize_rows(corpus)
    peer_runs = {
        "faiss knn": lambda: dense_peers.search_with_faiss_knn(queries, corpus, 10),
        "NumPy": lambda: dense_peers.search_with_numpy(queries, corpus, 10),
    }
    return Comparison(name, lambda: ct.search(queries, corpus), peer_runs, find_score_mismatch)


def _build_filter_comparison(name, queries, corpus):
    queries, corpus = normalize_rows(queries), normalize_rows(corpus)
    selectivity = max(0.01, 30 / len(corpus))
    mask = np.random.default_rng(4).random(len(corpus)) < selectivity
    index = ct.Index(corpus, copy=False)
    peer_runs = {
        "faiss on the subset": lambda: dense_peers.search_with_faiss_knn(queries, corpus[mask], 10),
        "NumPy on the subset": lambda: dense_peers.search_with_numpy(queries, corpus[mask], 10),
    }
    return Comparison(
        name, lambda: index.search(queries, where=mask), peer_runs, find_score_mismatch
    )


def _iter_self_join_comparisons(rows):
    rows = normalize_rows(rows)
    yield Comparison(
        f"`pairs` at 0.8, {format_shape(rows)}",
        lambda: ct.pairs(rows, min_score=0.8),
        {
            "NumPy triangle": lambda: dense_peers.find_pairs_with_numpy(rows, 0.8),
            "faiss range": lambda: dense_peers.find_pairs_with_faiss(rows, 0.8),
        },
        partial(find_pair_mismatch, min_score=0.8),
    )

    def find_neighbors_with_faiss():
        scores, _ = dense_peers.build_faiss_flat_index(rows).search(rows, 11)
        return scores[:, 1:]  # the first hit is the row itself

    yield Comparison(
        f"`neighbors`, {format_shape(rows)}",
        lambda: ct.neighbors(rows),
        {"faiss Flat": find_neighbors_with_faiss},
        find_score_mismatch,
    )


def iter_search_comparisons(embeddings):
    queries, corpus = vector_corpora.split_queries(embeddings)
    all_queries = f"{len(queries):,} queries"
    name = "`Index.search`"
    yield _build_batch_comparison(f"{name}, {all_queries}, {format_shape(corpus)}", queries, corpus)
    yield _build_batch_comparison(f"{name}, 30 queries", queries[:30], corpus)
    yield _build_single_query_comparison(f"{name}, one query", queries, corpus)
    name = "`search` without an index"
    yield _build_unindexed_comparison(f"{name}, {all_queries}", queries, corpus)
    yield _build_unindexed_comparison(f"{name}, 30 queries", queries[:30], corpus)
    yield _build_unindexed_comparison(f"{name}, one query", queries[:1], corpus)


def iter_join_comparisons(embeddings):
    return _iter_self_join_comparisons(vector_corpora.sample_rows(embeddings, SELF_JOIN_ROW_COUNT))


def iter_small_input_comparisons(embeddings):
    queries, corpus = vector_corpora.split_queries(embeddings)
    for row_count in (1000, 10_000):
        corpus_sample = vector_corpora.sample_rows(corpus, row_count)
        for query_count in (1, 10, 100):
            size = f"{query_count} x {row_count:,} rows"
            inputs = queries[:query_count], corpus_sample
            yield _build_batch_comparison(f"`Index.search`, {size}", *inputs)
            yield _build_unindexed_comparison(f"`search` without an index, {size}", *inputs)
    for row_count in (100, 2000):
        yield from _iter_self_join_comparisons(vector_corpora.sample_rows(embeddings, row_count))


def iter_dimension_comparisons(embeddings):
    for dimension_count in DIMENSION_COUNTS:
        for distribution, rows in (
            ("remapped", vector_corpora.remap_dimensions(embeddings, dimension_count)),
            ("noise", vector_corpora.generate_noise(len(embeddings), dimension_count)),
        ):
            queries, corpus = vector_corpora.split_queries(rows)
            name = f"{dimension_count:,} dimensions, {distribution}"
            yield _build_batch_comparison(f"{name}: `Index.search`", queries, corpus)
            yield _build_single_query_comparison(f"{name}: one query", queries, corpus)
            yield _build_unindexed_comparison(f"{name}: without an index", queries, corpus)


def iter_worst_case_comparisons(embeddings):
    transformations = {
        "One dominant dimension": vector_corpora.amplify_one_dimension,
        "A shared direction": vector_corpora.add_shared_direction,
        "Half the rows and queries are identical": vector_corpora.replace_half_with_duplicates,
        "Half are identical, plus 1% noise": vector_corpora.replace_half_with_near_duplicates,
        "Every row twice": vector_corpora.repeat_first_half,
    }
    for name, transform_rows in transformations.items():
        yield _build_batch_comparison(
            name, *vector_corpora.split_queries(transform_rows(embeddings))
        )
    queries, corpus = vector_corpora.split_queries(embeddings)
    yield _build_batch_comparison(
        "Corpus sorted by ascending score", *vector_corpora.sort_by_ascending_score(queries, corpus)
    )
    yield _build_batch_comparison("k = 1,000", queries, corpus, k=min(1000, len(corpus)))
    yield _build_filter_comparison("A 1% filter", queries, corpus)
    yield _build_filter_comparison("A 1% filter, one query", queries[:1], corpus)
    yield _build_batch_comparison("100 rows", queries, corpus[:100])
    yield _build_single_query_comparison("100 rows, one query", queries, corpus[:100])


def _build_paired_cosine_comparison(worker, left, right):
    def run_numpy():
        return np.vecdot(left, right) / np.sqrt(np.vecdot(left, left) * np.vecdot(right, right))

    create_run = partial(worker.create_run, worker_peers.prepare_paired_cosines)
    peer_runs = {
        "NumKong": create_run("numkong", "angular", left, right, ct.thread_count()),
        # NumKong's predecessor accumulates in float32, not float64, and can be faster.
        "SimSIMD": create_run("simsimd", "cosine", left, right, ct.thread_count()),
        "NumPy": run_numpy,
    }
    name = f"`cosine` row by row, {format_shape(left)}"
    return Comparison(name, lambda: ct.cosine(left, right), peer_runs, find_score_mismatch)


def _build_single_cosine_comparison(left, right, call_count=1000):
    def run_costheta():
        return [ct.cosine(left, right) for _ in range(call_count)]

    def run_numpy():
        return [
            left @ right / (np.linalg.norm(left) * np.linalg.norm(right)) for _ in range(call_count)
        ]

    return Comparison(
        "`cosine` of one pair",
        run_costheta,
        {"NumPy formula": run_numpy},
        find_score_mismatch,
        call_count=call_count,
    )


def iter_formula_comparisons(worker, embeddings):
    for row_count in (4000, 100, 10):
        left, right = embeddings[:row_count], embeddings[-row_count:]
        for call_name, operands in (("`matrix(a, b)`", (left, right)), ("`matrix(a)`", (left,))):
            yield Comparison(
                f"{call_name}, {format_shape(left)}",
                partial(ct.matrix, *operands),
                {"scikit-learn": partial(cosine_similarity, *operands)},
                find_score_mismatch,
            )
    yield _build_paired_cosine_comparison(worker, embeddings[:50_000], embeddings[-50_000:])
    yield _build_single_cosine_comparison(embeddings[0], embeddings[1])
