"""Text models: embedding speed, hybrid search speed, and quality against sentence-transformers."""

import csv
import itertools
import os
import tempfile
from functools import partial
from unittest import mock

import numpy as np
import polars as pl
import text_corpora
from bench_text import build_collection, print_ndcg_row, rank_rows
from harness import Comparison, print_header
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import costheta as ct
from costheta.models.text import resolve_text_model

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
DENSE_WEIGHTS = (0, 0.3, 0.5, 0.7, 1)
QUERY_COUNT = 1000
DEFINITION_COUNT = 1000
SINGLE_CALL_COUNT = 100
PEER_QUERY_BLOCK_SIZE = 100


def _find_value_mismatch(values, peer_values):
    max_error = np.abs(np.subtract(values, peer_values)).max()
    return None if max_error < 1e-6 else f"values differ by up to {max_error:.1e}"


def _find_block_mismatch(blocks, peer_blocks):
    return _find_value_mismatch(np.hstack(blocks), np.hstack(peer_blocks))


def _read_untruncated_abstracts(cranfield_directory, peer):
    """Return the nonempty abstracts that fit in the context window of `peer`."""
    abstracts = text_corpora.read_cranfield(cranfield_directory).columns["abstract"]
    max_token_count = peer.max_seq_length - 2
    return [
        abstract
        for abstract in abstracts
        if abstract.strip() and len(peer.tokenizer.tokenize(abstract)) <= max_token_count
    ]


def iter_embedding_comparisons(wordnet, cranfield):
    """Each run starts with an empty embedding cache and writes to it, except in the last row."""
    peer, model = SentenceTransformer(MODEL_NAME), resolve_text_model(MODEL_NAME)
    all_definitions = text_corpora.read_definitions(wordnet)
    definitions = text_corpora.sample_texts(all_definitions, DEFINITION_COUNT)
    corpora = {"definitions": definitions}
    if cranfield:
        abstracts = _read_untruncated_abstracts(cranfield, peer)
        corpora["abstracts"] = text_corpora.sample_texts(abstracts, 100)

    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ):
        run_counter = itertools.count()

        def embed_with_empty_cache(batches):
            os.environ["COSTHETA_CACHE"] = f"{directory}/{next(run_counter)}"
            return np.concatenate([model.embed_texts(batch, "alike") for batch in batches])

        for corpus_name, texts in corpora.items():
            peer_runs = {
                f"batches of {batch_size}": partial(peer.encode, texts, batch_size=batch_size)
                for batch_size in (8, 32)
            }
            yield Comparison(
                f"Embed {len(texts):,} {corpus_name}",
                partial(embed_with_empty_cache, [texts]),
                peer_runs,
                _find_value_mismatch,
            )
        single_texts = definitions[:SINGLE_CALL_COUNT]
        yield Comparison(
            "Embed one definition",
            lambda: embed_with_empty_cache([text] for text in single_texts),
            {"one at a time": lambda: [peer.encode(text) for text in single_texts]},
            _find_value_mismatch,
            call_count=len(single_texts),
        )
        yield Comparison(
            f"Embed {len(definitions):,} cached definitions",
            lambda: model.embed_texts(definitions, "alike"),
            {"batches of 32": lambda: peer.encode(definitions)},
            _find_value_mismatch,
        )


def iter_hybrid_comparisons(wordnet, embeddings):
    """Time search with precomputed embeddings. The peer adds two float32 score matrices."""
    texts = text_corpora.read_definitions(wordnet)
    queries = text_corpora.sample_texts(text_corpora.read_usage_examples(wordnet), QUERY_COUNT)
    query_vectors = resolve_text_model(MODEL_NAME).embed_texts(queries, "query")
    vector_by_text = dict(zip([*texts, *queries], [*embeddings, *query_vectors], strict=True))

    def look_up_vectors(batch):
        return np.array([vector_by_text[text] for text in batch])

    collection = ct.Collection(pl.DataFrame({"text": texts}), model=look_up_vectors)
    # The peer receives precomputed lexical scores, so its time excludes lexical search.
    lexical_hits = build_collection({"text": texts}).search(queries, k=None)
    query_indices, row_indices, lexical_scores = (
        lexical_hits[name].to_numpy() for name in ("query", "row", "score")
    )

    def search_block_with_numpy(start, stop):
        scores = query_vectors[start:stop] @ embeddings.T
        entries = slice(*query_indices.searchsorted([start, stop]))
        scores[query_indices[entries] - start, row_indices[entries]] += lexical_scores[entries]
        top_scores = np.partition(scores, -10)[:, -10:]
        return -np.sort(-top_scores).ravel() / 2

    def search_with_numpy(query_count, block_size):
        block_starts = range(0, query_count, block_size)
        return [search_block_with_numpy(start, start + block_size) for start in block_starts]

    yield Comparison(
        f"Hybrid search, {len(queries):,} queries, {len(texts):,} definitions",
        lambda: [collection.search(queries)["score"]],
        {"NumPy": partial(search_with_numpy, len(queries), PEER_QUERY_BLOCK_SIZE)},
        _find_block_mismatch,
    )
    single_queries = queries[:SINGLE_CALL_COUNT]
    yield Comparison(
        f"Hybrid search, one query, {len(texts):,} definitions",
        lambda: [collection.search(query)["score"] for query in single_queries],
        {"NumPy": partial(search_with_numpy, len(single_queries), 1)},
        _find_block_mismatch,
        call_count=len(single_queries),
    )


def _report_sts_correlation(stsb_directory, peer):
    with (stsb_directory / "stsb-en-test.csv").open(encoding="utf-8", newline="") as file:
        left_texts, right_texts, ratings = map(list, zip(*csv.reader(file), strict=True))
    human_scores = np.array(ratings, float)
    model = resolve_text_model(MODEL_NAME)
    scores = ct.cosine(
        model.embed_texts(left_texts, "alike"), model.embed_texts(right_texts, "alike")
    )
    peer_scores = peer.similarity_pairwise(peer.encode(left_texts), peer.encode(right_texts))
    print(
        f"STS benchmark, Spearman: costheta {spearmanr(scores, human_scores).statistic:.4f}, "
        f"sentence-transformers {spearmanr(peer_scores, human_scores).statistic:.4f}\n"
    )


def report_model_quality(stsb, cranfield, abt_buy):
    """Print Spearman's correlation with human scores, and nDCG@10 for each dense weight."""
    peer = SentenceTransformer(MODEL_NAME)
    if stsb:
        _report_sts_correlation(stsb, peer)

    weight_headings = [f"`meaning={weight}`" for weight in DENSE_WEIGHTS]
    print_header("Dataset", *weight_headings, "sentence-transformers")
    for dataset in text_corpora.iter_retrieval_datasets(cranfield, abt_buy):
        collection = build_collection(dataset.columns, model=MODEL_NAME)
        rankings_by_method = [
            rank_rows(collection, dataset.queries, meaning=weight) for weight in DENSE_WEIGHTS
        ]
        documents = list(map("\n".join, zip(*dataset.columns.values(), strict=True)))
        document_vectors = peer.encode_document(documents)
        peer_scores = peer.similarity(peer.encode_query(dataset.queries), document_vectors)
        rankings_by_method.append(peer_scores.topk(10).indices.numpy())
        print_ndcg_row(dataset, rankings_by_method)
