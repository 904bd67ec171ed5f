"""Lexical vectorization and retrieval, compared with scikit-learn and bm25s."""

import bm25s
import numpy as np
import polars as pl
import Stemmer
import text_corpora
from harness import Comparison, print_header, print_row
from sklearn.feature_extraction.text import TfidfVectorizer

import costheta as ct

PLACE_NAME_COUNT = 200_000
QUERY_COUNT = 1000
# Each peer tokenizes and ranks differently, so these thresholds detect only omitted work.
MIN_NONZERO_RATIO = 0.85
MIN_TOP_HIT_RECALL = 0.7


class Bm25Index:
    """bm25s on its Numba backend, with stemming and its English stop words."""

    def __init__(self, texts):
        self._stemmer = Stemmer.Stemmer("english")
        # With auto_compile, each new index would recompile its builder inside the timed run.
        self._model = bm25s.BM25(backend="numba", auto_compile=False, csc_backend="scipy")
        self._model.index(self._tokenize_texts(texts, return_ids=True), show_progress=False)

    def __len__(self):
        return self._model.scores["num_docs"]

    def _tokenize_texts(self, texts, return_ids):
        return bm25s.tokenize(
            texts, stemmer=self._stemmer, return_ids=return_ids, show_progress=False
        )

    def rank_rows(self, queries):
        """Return the indices of the top 10 rows of each query."""
        thread_count = min(ct.thread_count(), len(queries))
        tokens = self._tokenize_texts(queries, return_ids=False)
        return self._model.retrieve(tokens, k=10, n_threads=thread_count, show_progress=False)[0]


def build_collection(columns, **options):
    """Return a collection over all of `columns`, with row indices in the column `row`."""
    return ct.Collection(pl.DataFrame(columns).with_row_index("row"), on=list(columns), **options)


def rank_rows(collection, queries, **options):
    """Return an array of row indices for each query, by descending score."""
    hits = collection.search(queries, **options)
    query_starts = hits["query"].to_numpy().searchsorted(np.arange(1, len(queries)))
    return np.split(hits["row"].to_numpy(), query_starts)


def compute_mean_ndcg(rankings, relevant_rows):
    """Return the mean nDCG@10 with binary relevance, over the queries that have a relevant row."""
    discounts = 1 / np.log2(np.arange(2, 12))
    ndcg_values = []
    for ranking, relevant in zip(rankings, relevant_rows, strict=True):
        if relevant:
            dcg = discounts[: len(ranking)] @ np.isin(ranking, list(relevant))
            ndcg_values.append(dcg / discounts[: len(relevant)].sum())
    return np.mean(ndcg_values)


def _join_columns(columns):
    return list(map(" ".join, zip(*columns.values(), strict=True)))


def _find_row_count_mismatch(row_count, peer_row_count):
    if row_count == peer_row_count:
        return None
    return f"costheta has {row_count} rows and the peer {peer_row_count}"


def _find_matrix_mismatch(matrix, peer_matrix):
    if matrix.nnz < MIN_NONZERO_RATIO * peer_matrix.nnz:
        return f"costheta has {matrix.nnz} nonzeros and the peer {peer_matrix.nnz}"
    return _find_row_count_mismatch(matrix.shape[0], peer_matrix.shape[0])


def _find_top_hit_mismatch(rankings, peer_rankings):
    ranking_pairs = zip(rankings, peer_rankings, strict=True)
    recall = np.mean([peer_ranking[0] in ranking for ranking, peer_ranking in ranking_pairs])
    if recall >= MIN_TOP_HIT_RECALL:
        return None
    return f"costheta's rankings contain {recall:.0%} of the peer's top hits"


def _build_vectorize_comparison(corpus_name, texts, ngrams=None):
    options = {"analyzer": "char_wb", "ngram_range": (ngrams, ngrams)} if ngrams else {}
    vectorizer = TfidfVectorizer(sublinear_tf=True, dtype=np.float32, **options)
    term_type = f"{ngrams}-grams" if ngrams else "words"
    return Comparison(
        f"`vectorize`, {len(texts):,} {corpus_name}, {term_type}",
        lambda: ct.vectorize(texts, ngrams=ngrams)[0],
        {"scikit-learn": lambda: vectorizer.fit_transform(texts)},
        _find_matrix_mismatch,
    )


def iter_vectorize_comparisons(wordnet, place_names):
    """Costheta's times include stemming and accent folding, and scikit-learn's do not."""
    definitions = text_corpora.read_definitions(wordnet)
    yield _build_vectorize_comparison("definitions", definitions)
    yield _build_vectorize_comparison("definitions", definitions, ngrams=3)
    yield _build_vectorize_comparison("definitions", definitions[:2])
    if place_names:
        ascii_names = text_corpora.read_place_names(place_names)[:PLACE_NAME_COUNT]
        other_script_names = text_corpora.read_place_names(place_names, "other-scripts.txt.gz")
        for ngrams in (None, 3):
            yield _build_vectorize_comparison("place names", ascii_names, ngrams)
            yield _build_vectorize_comparison("names in other scripts", other_script_names, ngrams)


def _iter_retrieval_comparisons(corpus_name, texts, queries):
    """Time strings to row indices. costheta's times include typo correction and row retrieval."""
    corpus_name = f"{len(texts):,} {corpus_name}"
    yield Comparison(
        f"Build a `Collection`, {corpus_name}",
        lambda: build_collection({"text": texts}),
        {"bm25s": lambda: Bm25Index(texts)},
        lambda collection, peer_index: _find_row_count_mismatch(len(collection), len(peer_index)),
    )
    collection, peer_index = build_collection({"text": texts}), Bm25Index(texts)
    peer_index.rank_rows(queries[:2])  # compiles its kernels
    yield Comparison(
        f"`Collection.search`, {len(queries):,} queries, {corpus_name}",
        lambda: rank_rows(collection, queries),
        {"bm25s": lambda: peer_index.rank_rows(queries)},
        _find_top_hit_mismatch,
    )
    single_queries = queries[:100]
    yield Comparison(
        f"`Collection.search`, one query, {corpus_name}",
        lambda: [collection.search(query)["row"] for query in single_queries],
        {"bm25s": lambda: [peer_index.rank_rows([query])[0] for query in single_queries]},
        _find_top_hit_mismatch,
        call_count=len(single_queries),
    )


def iter_collection_comparisons(wordnet, cranfield):
    queries = text_corpora.sample_texts(text_corpora.read_usage_examples(wordnet), QUERY_COUNT)
    definitions = text_corpora.read_definitions(wordnet)
    yield from _iter_retrieval_comparisons("definitions", definitions, queries)
    if cranfield:
        dataset = text_corpora.read_cranfield(cranfield)
        abstracts = _join_columns(dataset.columns)
        yield from _iter_retrieval_comparisons("abstracts", abstracts, dataset.queries)


def report_ranking_quality(cranfield, abt_buy):
    """Print nDCG@10 with default settings."""
    print_header("Dataset", "costheta", "costheta, columns joined", "bm25s with stemming")
    for dataset in text_corpora.iter_retrieval_datasets(cranfield, abt_buy):
        texts = _join_columns(dataset.columns)
        rankings_by_method = [
            rank_rows(build_collection(dataset.columns), dataset.queries),
            rank_rows(build_collection({"text": texts}), dataset.queries),
            Bm25Index(texts).rank_rows(dataset.queries),
        ]
        print_ndcg_row(dataset, rankings_by_method)


def print_ndcg_row(dataset, rankings_by_method):
    scores = [compute_mean_ndcg(rankings, dataset.relevant_rows) for rankings in rankings_by_method]
    print_row(dataset.name, *(f"{score:.3f}" for score in scores))
