"""Tests of hybrid search with a function as the model, compared with brute force."""

import functools
import itertools
import math
import pickle
import zlib
from collections import Counter

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.engine import segments
from costheta.tasks.collection import searching
from tests.support import oracle, saved_samples, text_oracle


def embed_texts(texts, seed=0, dimension_count=12):
    """Return each text's sum of random word vectors. Words that contain "0" have no vector."""
    vectors = np.zeros((len(texts), dimension_count))
    for vector, text in zip(vectors, texts, strict=True):
        for word in text.split():
            if "0" not in word:
                rng = np.random.default_rng([seed, zlib.crc32(word.encode())])
                vector += rng.normal(size=dimension_count)
    return vectors.astype(np.float32)


def generate_texts(rng, text_count):
    words = [*(f"w{i}" for i in range(25)), "!", "??"]  # the last two have no terms
    texts = [" ".join(rng.choice(words, rng.integers(5))) for _ in range(text_count)]
    return [texts[0] if rng.random() < 0.3 else text for text in texts]


def compute_lexical_scores(queries, texts):
    query_counts = [Counter(text_oracle.split_words(query)) for query in queries]
    corpus_counts = [Counter(text_oracle.split_words(text)) for text in texts]
    document_frequency = Counter(word for counts in corpus_counts for word in counts)
    document_count = sum(map(bool, corpus_counts))

    def compute_query_vector(counts):
        return {
            word: weight * math.log((document_count + 1) / (document_frequency[word] + 0.5))
            for word, weight in text_oracle.compute_sublinear_weights(counts).items()
        }

    query_vectors = list(map(compute_query_vector, query_counts))
    corpus_vectors = list(map(text_oracle.compute_sublinear_weights, corpus_counts))
    scores = np.zeros((len(queries), len(texts)))
    for i, j in itertools.product(range(len(queries)), range(len(texts))):
        if query_vectors[i].keys() & corpus_vectors[j].keys():
            scores[i, j] = text_oracle.compute_cosine(query_vectors[i], corpus_vectors[j])
    return scores


def to_score_matrix(hits, query_count, ids):
    scores = np.zeros((query_count, len(ids)))
    scores[hits["query"], [ids.index(row_id) for row_id in hits["id"]]] = hits["score"]
    return scores


def create_table(ids):
    return pl.DataFrame({"id": ids, "text": [f"w{i % 7 + 1} w{i % 5 + 11}" for i in ids]})


@pytest.mark.parametrize("seed", range(12))
def test_hybrid_search_matches_brute_force(seed, monkeypatch, tmp_path, randomize_sizes):
    rng = np.random.default_rng(seed)
    randomize_sizes(rng)
    saved_samples.force_stored_screens(monkeypatch.setattr)
    monkeypatch.setattr(segments, "INITIAL_EXTRA_DEPTH", int(rng.choice([1, 40])))
    monkeypatch.setattr(segments, "DEPTH_GROWTH_FACTOR", int(rng.choice([2, 8])))
    monkeypatch.setattr(segments, "MAX_BATCH_HITS", int(rng.choice([50, 1 << 21])))
    monkeypatch.setattr(searching, "QUERY_BATCH_SIZE", int(rng.choice([7, 4096])))
    table = pl.DataFrame({"id": range(400), "text": generate_texts(rng, 400)})
    collection = ct.Collection(table[:385], on="text", id="id", model=embed_texts, language=None)
    if seed % 2:
        collection.save(tmp_path)
        collection = ct.Collection.open(tmp_path, model=embed_texts)
    collection.upsert(table[385:])
    collection.delete(rng.choice(385, 20, replace=False))
    assert collection.info()["segments"] == 2
    ids, texts = (column.to_list() for column in collection.to_frame())
    queries = [texts[0], "", "w10 w20", "!", *generate_texts(rng, 16)]

    # Term weights are float32, so lexical scores are checked to 1e-6, and then used as the input
    # of the exact check of the hybrid scores.
    lexical_hits = collection.search(queries, k=None, meaning=0, typos=False)
    lexical_scores = to_score_matrix(lexical_hits, len(queries), ids)
    np.testing.assert_allclose(lexical_scores, compute_lexical_scores(queries, texts), atol=1e-6)
    dense_scores = oracle.compute_scores(embed_texts(queries), embed_texts(texts), on_zero="zero")
    for k in (1, 4, 30, None):
        dense_weight = rng.choice([0.05, 0.5, 0.9])
        min_score = rng.choice([-1, 0.2, 0.6])
        row_mask = rng.random(len(ids)) < rng.choice([0.1, 0.7, 1])
        hits = collection.search(
            queries, k=k, min_score=min_score, where=row_mask, meaning=dense_weight, typos=False
        )
        scores = ((1 - dense_weight) * lexical_scores + dense_weight * dense_scores).round(12)
        left, right, expected_scores = oracle.find_hits(scores, k, max(min_score, 1e-12), row_mask)
        assert hits["query", "id"].rows() == list(zip(left, np.take(ids, right), strict=True))
        np.testing.assert_allclose(hits["score"], expected_scores, rtol=0, atol=1.1e-12)


def test_hybrid_search_averages_lexical_and_dense_scores_by_default():
    ids = list(range(35))
    collection = ct.Collection(create_table(ids), id="id", model=embed_texts)
    search_text = functools.partial(collection.search, "w1 w12")
    search_similar = functools.partial(collection.similar, 3)
    for find_hits in (search_text, search_similar):
        default_scores, lexical_scores, dense_scores = (
            to_score_matrix(find_hits(k=None, meaning=dense_weight), 1, ids)
            for dense_weight in (None, 0, 1)
        )
        assert dense_scores.min() < 0 < lexical_scores.max()
        expected_scores = ((lexical_scores + dense_scores) / 2).clip(0)
        np.testing.assert_allclose(default_scores, expected_scores, atol=1e-12)
    assert 3 not in collection.similar(3, k=None)["id"]


def test_hybrid_search_skips_rescoring_of_duplicate_rows(spy):
    table = pl.DataFrame({"id": range(5000), "text": "w1 w2"})
    collection = ct.Collection(table, model=embed_texts)
    assert collection.search("w1", k=3)["id"].to_list() == [0, 1, 2]
    assert 0 < spy.scored_pair_count < 100


def test_collection_embeds_each_text_once_across_updates(tmp_path):
    embedding_counts = Counter()

    def count_embeddings(texts):
        embedding_counts.update(texts)
        return embed_texts(texts)

    table = pl.DataFrame({"id": range(6), "a": ["w1", "w1", None, "w3", " ", "w5"], "b": "w9"})
    collection = ct.Collection(table[:4], on=["a", "b"], id="id", model=count_embeddings)
    collection.save(tmp_path)
    collection.delete(0)
    collection.upsert(table[5:])
    collection.compact()
    assert embedding_counts == {"w1\nw9": 1, "w9": 1, "w3\nw9": 1, "w5\nw9": 1}
    rebuilt = ct.Collection(collection.to_frame(), on=["a", "b"], id="id", model=embed_texts)
    assert_frame_equal(collection.search("w3 w9"), rebuilt.search("w3 w9"), check_exact=True)


@pytest.mark.parametrize("initial_texts", [[], [None, " "]])
@pytest.mark.parametrize("is_saved", [False, True])
def test_upsert_adds_first_vectors_after_missing_rows(
    initial_texts, is_saved, tmp_path, monkeypatch
):
    saved_samples.force_stored_screens(monkeypatch.setattr)
    texts = pl.Series(initial_texts, dtype=pl.String)
    table = pl.DataFrame({"id": range(len(texts)), "text": texts})
    collection = ct.Collection(table, on="text", id="id", model=embed_texts)
    if is_saved:
        collection.save(tmp_path)
    for dense_weight in (0, 0.5, 1):
        assert len(collection.search("w1", meaning=dense_weight)) == 0
    collection.upsert(create_table([7, 8]))
    collection.upsert(pl.DataFrame({"id": [9], "text": [""]}))
    assert collection.blank_rows == len(initial_texts) + 1
    assert collection.search(["", "w1 w13"], meaning=1)["query", "id"].rows() == [(1, 7), (1, 8)]
    assert len(collection.search("")) == 0
    assert len(collection.similar(9)) == 0


@pytest.fixture
def saved_collection(tmp_path):
    return ct.Collection.create(tmp_path, create_table(range(9)), id="id", model=embed_texts)


@pytest.mark.usefixtures("saved_collection")
@pytest.mark.parametrize("model_options", [{"seed": 1}, {"dimension_count": 5}])
def test_open_rejects_different_function(tmp_path, model_options):
    original_contents = saved_samples.read_directory_contents(tmp_path)
    with pytest.raises(ValueError, match="built with a function, and this model returns other"):
        ct.Collection.open(tmp_path, model=lambda texts: embed_texts(texts, **model_options))
    assert saved_samples.read_directory_contents(tmp_path) == original_contents


def test_open_without_function_allows_only_similar(saved_collection, tmp_path):
    original_contents = saved_samples.read_directory_contents(tmp_path)
    reopened = ct.Collection.open(tmp_path)
    with pytest.raises(ValueError, match="Pass it again"):
        reopened.search("w1")
    with pytest.raises(ValueError, match="Pass it again"):
        reopened.upsert(create_table([20]))
    assert saved_samples.read_directory_contents(tmp_path) == original_contents
    assert_frame_equal(reopened.similar(2), saved_collection.similar(2))


def test_pickle_preserves_function_model(saved_collection):
    unpickled = pickle.loads(pickle.dumps(saved_collection))
    assert_frame_equal(unpickled.search("w1"), saved_collection.search("w1"))


def test_upsert_rejects_directory_replaced_with_different_function(saved_collection, tmp_path):
    replacement = ct.Collection(create_table(range(9)), model=lambda texts: embed_texts(texts, 1))
    replacement.save(tmp_path, replace=True)
    with pytest.raises(ValueError, match="returns other vectors"):
        saved_collection.upsert(create_table([20]))


def test_hybrid_search_reports_monotonic_progress():
    fractions = []
    table = create_table(range(35))
    collection = ct.Collection(table, model=embed_texts, progress=fractions.append)
    assert fractions == [1]
    fractions.clear()
    collection.search([f"w{i}" for i in range(300)], progress=fractions.append)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < fractions[-1] == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda texts: np.ones((1, 3)), r"shape \(1, 3\) for a list of 2"),
        (lambda texts: np.ones(len(texts)), "one vector for each item"),
        (lambda texts: np.full((2, 3), np.nan), "NaN or infinity for the text 'w1 w11'"),
        (3, "model must be a name"),
        ("./no/such/directory", "not a directory"),
    ],
)
def test_collection_rejects_invalid_model(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ct.Collection(create_table([0, 1]), model=model)


def test_collection_rejects_inapplicable_model_options(tmp_path):
    lexical_collection = ct.Collection.create(tmp_path, create_table([0, 1]))
    hybrid_collection = ct.Collection(create_table([0]), model=embed_texts)
    with pytest.raises(ValueError, match="meaning is for text with a model"):
        lexical_collection.search("w1", meaning=0.5)
    with pytest.raises(ValueError, match="built with no model"):
        ct.Collection.open(tmp_path, model=embed_texts)
    with pytest.raises(ValueError, match="0 to 1"):
        hybrid_collection.search("", meaning=50)
    with pytest.raises(ValueError, match="vectors already"):
        ct.Collection(pl.DataFrame({"v": [[1, 2]]}), model=embed_texts)
    with pytest.raises(ValueError, match="kind must be"):
        ct.Collection(create_table([0]), kind="photo")
