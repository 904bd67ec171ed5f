"""Agglomerative clustering of many small components of a graph."""

from typing import NamedTuple

from costheta._typing import Array
from costheta.kernels.clustering import find_root
from costheta.kernels.jit import kernel, noinline

_NO_NODE = -1


class AgglomerationScratch(NamedTuple):
    """Working memory for one component of up to n nodes."""

    scores: Array  # (n, n): the linkage of each pair of clusters
    sizes: Array  # (n,): 0 once a cluster is merged into another, or is final
    chain: Array  # (n,)


@kernel
def build_spanning_forest(
    left: Array, right: Array, max_size: int, parents: Array, sizes: Array, is_used: Array
) -> None:
    """Run Kruskal's algorithm on the edges in order, skipping those that exceed `max_size` nodes.

    `sizes` starts as ones. `parents` starts as the identity, and ends as the root of each node.
    """
    for edge in range(len(left)):
        root, other_root = find_root(parents, left[edge]), find_root(parents, right[edge])
        is_used[edge] = root != other_root and sizes[root] + sizes[other_root] <= max_size
        if is_used[edge]:
            if sizes[root] < sizes[other_root]:
                root, other_root = other_root, root
            parents[other_root] = root
            sizes[root] += sizes[other_root]
    for node in range(len(parents)):
        parents[node] = find_root(parents, node)


@noinline
def _merge_clusters(
    scratch: AgglomerationScratch, labels: Array, min_score: float, is_complete: bool
) -> None:
    """Run the nearest-neighbor chain algorithm, until no linkage reaches `min_score`.

    Each cluster of the chain is the nearest to the one before it. A merge raises no cluster's best
    linkage, so a cluster whose best is below `min_score` is final.
    """
    scores, sizes, chain = scratch
    chain_length, next_node = 0, 0
    while chain_length or next_node < len(labels):
        if not chain_length:
            if not sizes[next_node]:
                next_node += 1
                continue
            chain[0], chain_length = next_node, 1
        node = chain[chain_length - 1]
        # A tie goes to the previous cluster, so that the chain has no cycle.
        previous = chain[chain_length - 2] if chain_length > 1 else _NO_NODE
        nearest = previous
        for other in range(len(labels)):
            is_candidate = sizes[other] > 0 and other != node
            if is_candidate and (
                nearest == _NO_NODE or scores[node, other] > scores[node, nearest]
            ):
                nearest = other
        if nearest == _NO_NODE or scores[node, nearest] < min_score:
            sizes[node] = 0
            chain_length -= 1
        elif nearest != previous:
            chain[chain_length] = nearest
            chain_length += 1
        else:
            fraction = sizes[node] / (sizes[node] + sizes[nearest])
            for other in range(len(labels)):
                score, nearest_score = scores[node, other], scores[nearest, other]
                if is_complete:
                    linkage = min(score, nearest_score)
                else:
                    linkage = fraction * score + (1 - fraction) * nearest_score
                scores[nearest, other] = scores[other, nearest] = linkage
                if labels[other] == node:
                    labels[other] = nearest
            sizes[nearest] += sizes[node]
            sizes[node] = 0
            chain_length -= 2


@kernel
def cluster_components(
    offsets: Array,
    pair_scores: Array,
    min_score: float,
    is_complete: bool,
    scratch: AgglomerationScratch,
    labels: Array,
) -> None:
    """Cluster each component by average or complete linkage.

    Component c is the nodes `offsets[c] : offsets[c + 1]`. `pair_scores` has the upper triangle of
    each component's score matrix, row by row. `labels` receives a node of each node's cluster.
    """
    pair = 0
    for component in range(len(offsets) - 1):
        component_labels = labels[offsets[component] : offsets[component + 1]]
        for node in range(len(component_labels)):
            component_labels[node], scratch.sizes[node] = node, 1
            for other in range(node + 1, len(component_labels)):
                scratch.scores[node, other] = scratch.scores[other, node] = pair_scores[pair]
                pair += 1
        _merge_clusters(scratch, component_labels, min_score, is_complete)
        for node in range(len(component_labels)):
            component_labels[node] += offsets[component]
