"""The agglomeration kernels, against SciPy's hierarchical clustering and spanning trees."""

import numpy as np
import pytest
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.sparse import csgraph

from costheta.kernels import agglomeration
from tests.support.linkage_samples import to_partition


def cluster_scores(sizes, pair_scores, min_score, method):
    max_size = max(sizes)
    scratch = agglomeration.AgglomerationScratch(
        np.full((max_size, max_size), np.nan), *np.empty((2, max_size), np.int64)
    )
    labels = np.empty(sum(sizes), np.int64)
    agglomeration.cluster_components(
        np.cumsum([0, *sizes]), pair_scores, min_score, method == "complete", scratch, labels
    )
    return labels


@pytest.mark.parametrize("method", ["average", "complete"])
@pytest.mark.parametrize("min_score", [0.1, 0.45, 0.6, 0.9])
@pytest.mark.parametrize("seed", range(3))
def test_cluster_components_equals_scipy_linkage(seed, min_score, method):
    rng = np.random.default_rng(seed)
    sizes = rng.permutation([1, 2, 3, 7, 20, 45]).tolist()
    scores = [rng.random(size * (size - 1) // 2) for size in sizes]
    expected_labels = []
    for component, component_scores in enumerate(scores):
        cluster_ids = [1]
        if len(component_scores):
            tree = hierarchy.linkage(1 - component_scores, method)
            cluster_ids = hierarchy.fcluster(tree, 1 - min_score, "distance")
        expected_labels += [(component, cluster_id) for cluster_id in cluster_ids]

    labels = cluster_scores(sizes, np.concatenate(scores), min_score, method)
    assert to_partition(labels) == to_partition(expected_labels)
    np.testing.assert_array_equal(labels[labels], labels)


@pytest.mark.parametrize("method", ["average", "complete"])
@pytest.mark.parametrize(("min_score", "expected_count"), [(0.7, 1), (0.7001, 12)])
def test_cluster_components_merges_ties_only_if_they_reach_min_score(
    min_score, expected_count, method
):
    labels = cluster_scores([12], np.full(66, 0.7), min_score, method)
    assert len(set(labels)) == expected_count


def make_edges(seed, node_count, edge_count):
    """Return distinct edges in random order."""
    left, right = np.triu_indices(node_count, 1)
    indices = np.random.default_rng(seed).choice(len(left), edge_count, replace=False)
    return left[indices], right[indices]


def build_forest(left, right, node_count, max_size):
    roots, sizes = np.arange(node_count), np.ones(node_count, np.int64)
    is_used = np.empty(len(left), np.bool_)
    agglomeration.build_spanning_forest(left, right, max_size, roots, sizes, is_used)
    np.testing.assert_array_equal(sizes[roots], np.bincount(roots)[roots])
    return roots, is_used


@pytest.mark.parametrize("edge_count", [0, 25, 60, 400])
def test_build_spanning_forest_equals_scipy_minimum_spanning_tree(edge_count):
    left, right = make_edges(edge_count, 60, edge_count)
    ranks = np.arange(1.0, edge_count + 1)
    graph = sparse.csr_array((ranks, (left, right)), shape=(60, 60))
    roots, is_used = build_forest(left, right, 60, max_size=60)
    assert ranks[is_used].tolist() == sorted(csgraph.minimum_spanning_tree(graph).data)
    assert to_partition(roots) == to_partition(csgraph.connected_components(graph, False)[1])


@pytest.mark.parametrize("max_size", [1, 2, 5, 16])
def test_build_spanning_forest_skips_edges_that_exceed_max_size(max_size):
    left, right = make_edges(max_size, 60, 150)
    expected_labels, expected_mask = np.arange(60), []
    for edge in np.column_stack([left, right]):
        labels = expected_labels[edge]
        member_mask = np.isin(expected_labels, labels)
        expected_mask.append(labels[0] != labels[1] and member_mask.sum() <= max_size)
        if expected_mask[-1]:
            expected_labels[member_mask] = labels[0]

    roots, is_used = build_forest(left, right, 60, max_size)
    assert is_used.tolist() == expected_mask
    assert to_partition(roots) == to_partition(expected_labels)
    assert np.bincount(roots).max() == max_size
