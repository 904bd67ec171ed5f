"""`NeighborsTransformer`, against scikit-learn's transformers and inside its pipelines."""

import importlib
import sys

import numpy as np
import pytest
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE
from sklearn.neighbors import (
    KNeighborsClassifier,
    KNeighborsTransformer,
    RadiusNeighborsTransformer,
)
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import costheta as ct
from costheta.sklearn import NeighborsTransformer
from tests.support import oracle, samples

RNG = np.random.default_rng(0)
LABELS = RNG.integers(6, size=300)
ROWS = RNG.standard_normal((6, 20))[LABELS] + 0.5 * RNG.standard_normal((300, 20))
DUPLICATE_ROWS = samples.make_duplicate_rows(RNG, 100, 8)
ROWS_WITH_ZERO = [[1, 0], [0, 0], [1, 1]]


def get_stored_entries(graph):
    """Return the rows, columns and values in storage order, including explicit zeros."""
    return np.arange(graph.shape[0]).repeat(np.diff(graph.indptr)), graph.indices, graph.data


@parametrize_with_checks(
    [
        NeighborsTransformer(),
        NeighborsTransformer(on_zero="zero"),
        NeighborsTransformer(radius=0.3, on_zero="skip"),
    ]
)
def test_transformer_passes_estimator_checks(estimator, check):
    if estimator.on_zero == "raise" and check.func.__name__ == "check_estimators_dtypes":
        with pytest.raises(ct.ZeroVectorError):  # the check's integer cast creates a zero row
            check(estimator)
    else:
        check(estimator)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("options", [{"n_neighbors": 1}, {"n_neighbors": 7}, {"radius": 0.2}, {}])
def test_graph_matches_sklearn_transformer(mode, options):
    reference_class = RadiusNeighborsTransformer if "radius" in options else KNeighborsTransformer
    reference = reference_class(mode=mode, metric="cosine", **options)
    transformer = NeighborsTransformer(mode=mode, **options)
    for method_name, rows in (("fit_transform", ROWS[:250]), ("transform", ROWS[200:])):
        actual = getattr(transformer, method_name)(rows)
        expected = getattr(reference, method_name)(rows)
        assert (type(actual), actual.shape) == (type(expected), expected.shape)
        if mode == "connectivity":  # scikit-learn does not sort these rows by distance
            actual, expected = actual.sorted_indices(), expected.sorted_indices()
        np.testing.assert_allclose(
            get_stored_entries(actual), get_stored_entries(expected), rtol=0, atol=1e-12
        )


@pytest.mark.parametrize("symmetric", [False, True])
def test_fit_transform_stores_sample_before_its_duplicates(symmetric):
    graph = NeighborsTransformer(n_neighbors=3, symmetric=symmetric).fit_transform(DUPLICATE_ROWS)
    assert graph.indices[graph.indptr[:-1]].tolist() == list(range(100))
    rows, columns, distances = get_stored_entries(graph)
    scores = oracle.compute_scores(DUPLICATE_ROWS, DUPLICATE_ROWS)
    np.testing.assert_allclose(distances, 1 - scores[rows, columns], rtol=0, atol=2e-12)
    assert (np.diff(distances)[np.diff(rows) == 0] >= 0).all()
    left, right, _ = oracle.find_hits(scores, 3, allowed=~np.eye(100, dtype=bool))
    expected_edges = set(zip(left, right, strict=True)) | {(i, i) for i in range(100)}
    if symmetric:
        expected_edges |= {(column, row) for row, column in expected_edges}
    assert sorted(zip(rows, columns, strict=True)) == sorted(expected_edges)


@pytest.mark.parametrize(
    ("radius", "expected_count"), [(0, 1), (0.04, 2), (0.04 - 1e-14, 1), (np.inf, 3)]
)
def test_radius_is_inclusive(radius, expected_count):
    graph = NeighborsTransformer(radius=radius).fit_transform([[3, 4], [4, 3], [-3, -4]])
    assert graph[0].nnz == expected_count


def test_fit_transform_applies_radius_together_with_n_neighbors():
    radius_counts = np.diff(NeighborsTransformer(radius=0.1).fit_transform(ROWS).indptr)
    graph = NeighborsTransformer(radius=0.1, n_neighbors=4).fit_transform(ROWS)
    assert radius_counts.min() < 5 < radius_counts.max()
    np.testing.assert_array_equal(np.diff(graph.indptr), np.minimum(radius_counts, 5))


def test_transformer_raises_for_zero_vector_by_default():
    with pytest.raises(ct.ZeroVectorError, match="row 1"):
        NeighborsTransformer().fit_transform(ROWS_WITH_ZERO)
    with pytest.raises(ct.ZeroVectorError, match="row 1"):
        NeighborsTransformer().fit(ROWS_WITH_ZERO).transform([[1, 2]])


def test_fit_transform_applies_on_zero():
    skip_graph = NeighborsTransformer(on_zero="skip").fit_transform(ROWS_WITH_ZERO)
    assert skip_graph[1].indices.tolist() == [1]
    zero_graph = NeighborsTransformer(on_zero="zero").fit_transform(ROWS_WITH_ZERO)
    assert zero_graph.toarray()[1].tolist() == [1, 0, 1]


def test_dbscan_pipeline_matches_cosine_dbscan():
    rows = np.concatenate([ROWS, ROWS[:30]])
    pipeline = make_pipeline(NeighborsTransformer(radius=0.12), DBSCAN(0.12, metric="precomputed"))
    labels = pipeline.fit_predict(rows)
    assert labels.max() > 1
    np.testing.assert_array_equal(labels, DBSCAN(0.12, metric="cosine").fit_predict(rows))


def test_classifier_pipeline_matches_cosine_classifier():
    pipeline = make_pipeline(
        NeighborsTransformer(n_neighbors=3), KNeighborsClassifier(3, metric="precomputed")
    )
    reference = KNeighborsClassifier(3, metric="cosine")
    arbitrary_labels = np.arange(250) % 4
    actual = pipeline.fit(ROWS[:250], arbitrary_labels).predict_proba(ROWS[250:])
    expected = reference.fit(ROWS[:250], arbitrary_labels).predict_proba(ROWS[250:])
    np.testing.assert_array_equal(actual, expected)


def test_tsne_pipeline_separates_clusters():
    tsne = TSNE(metric="precomputed", init="random", perplexity=10, max_iter=300, random_state=0)
    points = make_pipeline(NeighborsTransformer(n_neighbors=31), tsne).fit_transform(ROWS[:120])
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    np.fill_diagonal(distances, np.inf)
    assert (LABELS[distances.argmin(1)] == LABELS[:120]).mean() > 0.95


def test_import_names_extra_when_sklearn_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "costheta.sklearn")
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ImportError, match=r"costheta\[sklearn\]"):
        importlib.import_module("costheta.sklearn")
