"""The sequential steps of clustering: spherical k-means, leader clustering and union-find.

Spherical k-means maximizes the sum over clusters of |sum of the cluster's unit rows|, which equals
the sum of each row's cosine with its centroid.
"""

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel
from costheta.kernels.sparse.rows import Csr

NO_CLUSTER = -1
_MIN_GAIN = np.float32(1e-5)  # below this, rounding error alone could make a row oscillate


@inline
def _compute_norm_increase(squared_norm: float, norm: float, delta: float) -> float:
    """Return `sqrt(squared_norm + delta) - norm`, in a form that avoids cancellation."""
    new_norm = np.sqrt(max(squared_norm + delta, np.float32(0)))  # type: ignore[call-overload]
    return delta / (new_norm + norm + _MIN_GAIN)


@kernel
def select_best_clusters(
    dots: Array, cluster_statistics: Array, labels: Array, best_labels: Array, best_gains: Array
) -> None:
    """Write the cluster in which each row increases the objective most, and that increase.

    `dots[row, cluster]` is the row's dot product with the cluster's sum. The three rows of
    `cluster_statistics` are the sums' squared norms, their norms, and scratch memory.

    A row is compared with its current cluster's sum without that row (Hartigan's method).
    Otherwise a document's rare terms would keep it in its initial cluster.
    """
    one, two = np.float32(1), np.float32(2)
    squared_norms = cluster_statistics[0]
    norms = cluster_statistics[1]
    gains = cluster_statistics[2]
    for row in range(len(dots)):
        for cluster in range(len(squared_norms)):
            delta = two * dots[row, cluster] + one
            gains[cluster] = _compute_norm_increase(squared_norms[cluster], norms[cluster], delta)
        label = labels[row]
        if label != NO_CLUSTER:
            delta = one - two * dots[row, label]
            removal_gain = _compute_norm_increase(squared_norms[label], norms[label], delta)
            gains[label] = _MIN_GAIN - removal_gain
        best_cluster, max_gain = 0, gains[0]
        for cluster in range(1, len(squared_norms)):
            best_cluster = cluster if gains[cluster] > max_gain else best_cluster
            max_gain = max(max_gain, gains[cluster])
        best_labels[row] = best_cluster
        best_gains[row] = max_gain


@inline
def _relabel_row(labels: Array, cluster_sizes: Array, row: int, new_label: int) -> bool:
    """Move `row` to `new_label` unless that would empty its cluster. Return whether it moved."""
    old_label = labels[row]
    if old_label == new_label or (old_label != NO_CLUSTER and cluster_sizes[old_label] == 1):
        return False
    cluster_sizes[old_label] -= old_label != NO_CLUSTER
    cluster_sizes[new_label] += 1
    labels[row] = new_label
    return True


@kernel
def reassign_dense_rows(
    rows: Array, new_labels: Array, labels: Array, cluster_sizes: Array, sums: Array
) -> int:
    """Apply `new_labels`, update `sums` (cluster, column), and return the number of rows moved."""
    moved_count = 0
    for row in range(len(labels)):
        old_label, new_label = labels[row], new_labels[row]
        if _relabel_row(labels, cluster_sizes, row, new_label):
            moved_count += 1
            for column in range(rows.shape[1]):
                sums[new_label, column] += rows[row, column]
            for column in range(rows.shape[1] if old_label != NO_CLUSTER else 0):
                sums[old_label, column] -= rows[row, column]
    return moved_count


@kernel
def reassign_sparse_rows(
    rows: Csr, new_labels: Array, labels: Array, cluster_sizes: Array, sums: Array
) -> int:
    """Apply `new_labels`, update `sums` (column, cluster), and return the number of rows moved."""
    moved_count = 0
    for row in range(len(labels)):
        old_label, new_label = labels[row], new_labels[row]
        if _relabel_row(labels, cluster_sizes, row, new_label):
            moved_count += 1
            for entry in range(rows.indptr[row], rows.indptr[row + 1]):
                sums[rows.indices[entry], new_label] += rows.data[entry]
                if old_label != NO_CLUSTER:
                    sums[rows.indices[entry], old_label] -= rows.data[entry]
    return moved_count


@kernel
def compute_sparse_cluster_dots(rows: Csr, sums: Array, dots: Array) -> None:
    """Write `rows @ sums` to `dots`. `sums` has shape (column, cluster)."""
    for row in range(len(dots)):
        row_dots = dots[row]
        for cluster in range(len(row_dots)):
            row_dots[cluster] = 0
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            column_sums, value = sums[rows.indices[entry]], rows.data[entry]
            for cluster in range(len(row_dots)):
                row_dots[cluster] += value * column_sums[cluster]


@kernel
def assign_to_representatives(
    left: Array, right: Array, scores: Array, representatives: Array, best_scores: Array
) -> None:
    """Assign each left row to its best-scoring earlier right row that is a representative.

    Pairs are sorted by left row, then by descending score, then by right row. A row's assignment
    is therefore final before any later row reads it, and the lower row wins a tie.
    """
    for pair in range(len(scores)):
        row, candidate = left[pair], right[pair]
        if (
            candidate < row
            and representatives[candidate] == candidate
            and scores[pair] > best_scores[row]
        ):
            representatives[row], best_scores[row] = candidate, scores[pair]


@inline
def find_root(parents: Array, row: int) -> int:
    while parents[row] != row:
        parents[row] = parents[parents[row]]  # path halving
        row = parents[row]
    return row


@kernel
def union_pairs(parents: Array, left: Array, right: Array) -> None:
    """Merge the components of `left[i]` and `right[i]` for every i.

    Invariant: `parents[row] <= row`, and both are in the same component.
    """
    for pair in range(len(left)):
        left_root = find_root(parents, left[pair])
        right_root = find_root(parents, right[pair])
        root = min(left_root, right_root)
        parents[left_root] = parents[right_root] = root
        parents[left[pair]] = parents[right[pair]] = root


@kernel
def compress_paths(parents: Array) -> None:
    """Point every row at its root. One pass suffices because `parents[row] <= row`."""
    for row in range(len(parents)):
        parents[row] = parents[parents[row]]
