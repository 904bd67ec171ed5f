"""`cluster`, checked on planted clusters and against scikit-learn."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, silhouette_score

import costheta as ct
from costheta.engine.kmeans import compute_silhouettes

TOPIC_VOCABULARIES = [
    ["goal", "striker", "league", "football", "referee", "keeper", "stadium", "penalty"],
    ["recipe", "oven", "flour", "baking", "butter", "dough", "sugar", "pastry"],
    ["galaxy", "telescope", "orbit", "planet", "comet", "nebula", "gravity", "eclipse"],
    ["loan", "interest", "bank", "mortgage", "credit", "deposit", "savings", "debt"],
]


def make_blobs(seed, cluster_sizes, dimension_count=24, noise=0.4):
    """Return shuffled Gaussian clusters with random norms, and each row's cluster."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(len(cluster_sizes)).repeat(cluster_sizes))
    vectors = rng.standard_normal((len(cluster_sizes), dimension_count))[labels]
    vectors += noise * rng.standard_normal(vectors.shape)
    return vectors * rng.uniform(0.1, 10, (len(labels), 1)), labels


def make_documents(seed, documents_per_topic):
    """Return texts of topic words, common words and one unique word, and each text's topic."""
    rng = np.random.default_rng(seed)
    topics = np.arange(len(TOPIC_VOCABULARIES)).repeat(documents_per_topic)
    texts = [
        " and the ".join(rng.choice(TOPIC_VOCABULARIES[topic], 5)) + f" w{row}"
        for row, topic in enumerate(topics)
    ]
    return texts, topics


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sum_by_label(vectors, labels):
    return np.array([vectors[labels == label].sum(axis=0) for label in range(labels.max() + 1)])


def compute_centroid_cosines(vectors, labels):
    """Return the cosine of each row with each cluster's centroid."""
    unit_vectors = normalize_rows(vectors)
    return unit_vectors @ normalize_rows(sum_by_label(unit_vectors, labels)).T


@pytest.mark.parametrize("cluster_count", [2, 3, 7, 25])
def test_cluster_recovers_planted_clusters_without_k(cluster_count):
    vectors, labels = make_blobs(cluster_count, 20 + 7 * np.arange(cluster_count))
    result = ct.cluster(vectors)
    assert adjusted_rand_score(labels, result["cluster"]) == 1
    assert np.all(np.diff(np.bincount(result["cluster"])) < 0)
    assert result["label"].to_list() == [f"cluster {index}" for index in result["cluster"]]


def test_cluster_recovers_small_cluster_absent_from_initial_sample():
    vectors, labels = make_blobs(0, [20_000, 20_000, 20_000, 12], noise=0.01)
    assert adjusted_rand_score(labels, ct.cluster(vectors, k=4)["cluster"]) == 1


@pytest.mark.parametrize("convert_vectors", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("seed", range(3))
def test_cluster_objective_is_at_least_that_of_kmeans(seed, convert_vectors):
    vectors, _ = make_blobs(seed, [40] * 30, dimension_count=100, noise=1)
    vectors *= np.abs(vectors) > 1.5 * vectors.std(axis=1, keepdims=True)
    rows = np.arange(len(vectors))
    result = ct.cluster(convert_vectors(vectors), k=12, seed=seed)
    labels = result["cluster"].to_numpy()
    cosines = compute_centroid_cosines(vectors, labels)
    assert result["score"].to_numpy() == pytest.approx(cosines[rows, labels], abs=1e-6)
    assert labels.max() == 11
    assert (cosines.argmax(axis=1) == labels).all()

    kmeans_labels = KMeans(12, random_state=seed).fit_predict(ct.normalize(vectors))
    kmeans_scores = compute_centroid_cosines(vectors, kmeans_labels)[rows, kmeans_labels]
    assert result["score"].mean() >= kmeans_scores.mean()


def test_silhouette_equals_scikit_learn():
    vectors, labels = make_blobs(0, [30, 20, 1, 9], noise=2)
    unit_vectors = normalize_rows(vectors)
    dot_products = sum_by_label(unit_vectors, labels) @ unit_vectors.T
    expected = silhouette_score(vectors, labels, metric="cosine")
    silhouettes = compute_silhouettes(dot_products, labels, np.bincount(labels))
    assert silhouettes.mean() == pytest.approx(expected)


@pytest.mark.parametrize("documents_per_topic", [4, 10, 300])
def test_cluster_labels_documents_with_topic_words(documents_per_topic):
    texts, topics = make_documents(documents_per_topic, documents_per_topic)
    result = ct.cluster(pl.DataFrame({"text": [*texts, None]}), on="text")
    assert result.row(-1) == (None,) * 4
    assert adjusted_rand_score(topics, result["cluster"][:-1]) == 1
    for label, topic in zip(result["label"][:-1], topics, strict=True):
        assert set(label.split(", ")) <= set(TOPIC_VOCABULARIES[topic])


def test_cluster_labels_vectors_from_text_columns():
    vectors, labels = make_blobs(0, [9, 5])
    table = pl.DataFrame({"v": vectors, "title": np.array(["the Kettles", "the boots"])[labels]})
    result = ct.cluster(table)
    assert set(result.select("cluster", "label").rows()) == {(0, "kettles"), (1, "boots")}


def test_cluster_result_depends_on_seed_but_not_thread_count():
    vectors = np.random.default_rng(0).standard_normal((20_000, 64), np.float32)
    with ct.limit_threads(1):
        expected = ct.cluster(vectors, k=20)
    with ct.limit_threads(3):
        assert ct.cluster(vectors, k=20).equals(expected)
    assert not ct.cluster(vectors, k=20, seed=1).equals(expected)


def test_cluster_accepts_single_row():
    assert ct.cluster(["tea"]).row(0) == ("tea", 0, 1, "tea")


def test_cluster_returns_singletons_when_k_equals_row_count():
    assert ct.cluster(["tea", "pot", "cup"], k=3)["cluster"].to_list() == [0, 1, 2]


def test_cluster_scores_zero_when_centroid_is_zero():
    assert ct.cluster([[1, 0], [-1, 0]], k=1)["score"].to_list() == [0, 0]


def test_cluster_never_separates_identical_vectors():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        labels = rng.integers(0, 1 + seed % 4, 12)
        result = ct.cluster(rng.normal(size=(4, 8))[labels], k=12, seed=seed)
        assert adjusted_rand_score(labels, result["cluster"]) == 1


def test_cluster_never_separates_identical_texts():
    assert ct.cluster(["tea"] * 9, k=3)["cluster"].to_list() == [0] * 9
    assert ct.cluster(["a b", "a b"])["cluster"].to_list() == [0, 0]


@pytest.mark.parametrize(
    ("texts", "k", "pattern"),
    [(["tea", "pot", ""], 3, r"\bk\b.*\b3\b.*\b2\b"), (["tea"], 0, r"\bk\b.*\b1\b.*\b0\b")],
)
def test_cluster_rejects_k_out_of_range(texts, k, pattern):
    with pytest.raises(ValueError, match=pattern):
        ct.cluster(texts, k=k)
