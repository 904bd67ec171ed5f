"""Spherical k-means on dense or sparse rows, with Hartigan's update rule.

Clustering starts with extra clusters on a small sample, and merges them by Ward's criterion as the
sample grows. That reaches a higher objective than k-means++ with Lloyd's algorithm, in about a
fifth of the passes.
"""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.engine import hits, threads
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.engine.rows import Rows, as_read_only, compute_chunk_row_count, write_normalized_rows
from costheta.engine.sparse.csr import SparseRows
from costheta.engine.sparse.inverted_index import score_sparse_pairs, to_weighted_rows
from costheta.kernels import clustering as kernels
from costheta.kernels.clustering import NO_CLUSTER
from costheta.kernels.sparse.rows import Csr

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Normalized float32 rows in random order, so that every prefix is a random sample.
type UnitVectors = Array | csr_array


class _Stage(NamedTuple):
    cluster_ratio: float  # clusters per requested cluster
    rows_per_cluster: float  # sampled rows per requested cluster
    max_pass_count: int


_STAGES = (
    _Stage(2.0, 50, 5),
    _Stage(2.0, 150, 4),
    _Stage(1.5, 300, 3),
    _Stage(1.2, math.inf, 2),
    _Stage(1.0, math.inf, 40),
)
_CONVERGENCE_TOLERANCE = 0.01  # a stage ends when a pass moves at most this fraction of the rows
_FULL_TOLERANCE_SIZE = 1 << 22  # rows * clusters; smaller problems use a tighter tolerance
_SEED_ROWS_PER_CLUSTER = 10
_MIN_SAMPLE_SIZE = 1000
_MIN_COSINE_DISTANCE = 1e-5  # closer rows count as the same direction
_SINGLETON_GAIN = 0.995  # a singleton's gain is 1, minus the square root of a rounding error

_UPDATES_PER_PASS = 8  # updating the sums within a pass about halves the number of passes
_SMALL_PASS_ROWS = 256  # among so few rows, simultaneous moves can cancel each other's gains
_CHUNK_ROWS = 1024
_MAX_SERIAL_BLOCK_SIZE = 1 << 13  # rows * clusters, below which a second thread gains nothing

_MAX_SILHOUETTE_CLUSTER_COUNT = 100
_MAX_FALLBACK_CLUSTER_COUNT = 50
_SILHOUETTE_SAMPLE_SIZE = 5000
_STRONG_SILHOUETTE = 0.25  # a maximum this high is a peak, whatever follows it
_MIN_SILHOUETTE = 0.01  # lower values are noise
_PEAK_DECAY_RATIO = 0.9  # a weaker peak must be followed by a drop to this ratio


def normalize_and_permute_rows(rows: Rows, permutation: Array) -> UnitVectors:
    """Return a normalized float32 copy of `rows[permutation]`.

    If sparse rows have more columns than entries, the empty columns are removed.
    """
    if rows.is_sparse:
        from scipy.sparse import csr_array

        weighted_rows = to_weighted_rows(rows)
        indptr, indices, data = weighted_rows.rows
        entry_scales = weighted_rows.compute_scales(0.0).repeat(np.diff(indptr))
        data = (data * entry_scales).astype(np.float32)
        if rows.dimension_count > len(indices):
            _, indices = np.unique(indices, return_inverse=True)
        shape = len(rows), int(indices.max(initial=0)) + 1
        return csr_array((data, indices.astype(np.int32), indptr), shape)[permutation]

    unit_vectors = np.empty(rows.values.shape, np.float32)

    def normalize_chunk(chunk: range) -> None:
        selection = slice(chunk.start, chunk.stop)
        write_normalized_rows(rows.take_rows(permutation[selection]), unit_vectors[selection])

    chunks = threads.split_by_size(len(rows), compute_chunk_row_count(rows.dimension_count))
    threads.run_tasks(normalize_chunk, chunks, threads.choose_thread_count(0.5 * unit_vectors.size))
    return unit_vectors


def compute_centroid_scores(unit_vectors: UnitVectors, labels: Array) -> Array:
    """Return each row's cosine with its cluster's centroid, or 0 if the centroid is zero."""
    from scipy.sparse import csr_array

    row_indices = np.arange(len(labels))
    membership = csr_array((np.ones(len(labels), np.float32), (labels, row_indices)))
    sums = membership @ unit_vectors
    if isinstance(unit_vectors, np.ndarray):
        return hits.score_dense_pairs(
            as_read_only(unit_vectors), as_read_only(sums), row_indices, labels
        )
    sums.sort_indices()
    order = labels.argsort(kind="stable")
    scores = np.empty(len(labels))
    scores[order] = score_sparse_pairs(
        _to_sparse_rows(sums), _to_sparse_rows(unit_vectors), labels[order], order
    )
    return scores


def _to_sparse_rows(matrix: "csr_array") -> SparseRows:
    return SparseRows.from_arrays(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])


class ClusterState:
    """Each row's label, and each cluster's vector sum and size.

    The first `assigned_count` rows, and the seed rows, have a cluster.
    """

    def __init__(self, unit_vectors: UnitVectors) -> None:
        row_count, dimension_count = unit_vectors.shape
        self.unit_vectors = unit_vectors
        self.assigned_count = 0
        self.labels = np.full(row_count, NO_CLUSTER)
        self._csr: Csr | None = None
        if isinstance(unit_vectors, np.ndarray):
            self._dot_cost = dimension_count / 32
        else:
            self._csr = _to_sparse_rows(unit_vectors).csr
            self._dot_cost = unit_vectors.nnz / row_count / 4
        self._set_clusters(np.empty((0, dimension_count)), np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.sizes)

    def _set_clusters(self, sums: Array, sizes: Array) -> None:
        # The sparse kernels read one column of all the sums at a time.
        self.sums = np.array(sums, np.float32, order="C" if self._csr is None else "F")
        self.sizes = sizes

    def add_seeds(self, row_indices: Array) -> None:
        """Move each row in `row_indices` to a new cluster."""
        first_label = len(self)
        new_sums = np.zeros((len(row_indices), self.sums.shape[1]), np.float32)
        new_sizes = np.zeros(len(row_indices), np.int64)
        self._set_clusters(np.vstack([self.sums, new_sums]), np.append(self.sizes, new_sizes))
        for label, row_index in enumerate(row_indices.tolist(), first_label):
            self._move_rows(range(row_index, row_index + 1), np.array([label]))
        if not self.sizes.all():  # a singleton never moves, so its new cluster is empty
            self.relabel_clusters(np.maximum((self.sizes > 0).cumsum() - 1, 0))

    def relabel_clusters(self, new_labels: Array) -> None:
        """Relabel cluster i as `new_labels[i]`. Clusters with the same new label are merged."""
        sums = np.zeros((new_labels.max() + 1, self.sums.shape[1]), np.float32)
        for old_label, new_label in enumerate(new_labels.tolist()):
            sums[new_label] += self.sums[old_label]
        self._set_clusters(sums, np.bincount(new_labels, self.sizes).astype(np.int64))
        self.labels = np.append(new_labels, NO_CLUSTER)[self.labels]

    def compute_dots(self, row_range: range) -> Array:
        """Return the (row, cluster) dot products of the rows in `row_range` with the sums."""
        if self._csr is None:
            return self.unit_vectors[row_range.start : row_range.stop] @ self.sums.T
        dots = np.empty((len(row_range), len(self)), np.float32)
        kernels.compute_sparse_cluster_dots(self._slice_csr(row_range), self.sums.T, dots)
        return dots

    def reassign_rows(self, row_range: range) -> tuple[int, Array]:
        """Move each row to its best cluster. Return the number moved, and each row's gain."""
        gains = np.empty(row_range.stop, np.float32)
        best_labels = np.empty(row_range.stop, np.int64)
        moved_count = 0
        update_count = _UPDATES_PER_PASS * (4 if len(row_range) <= _SMALL_PASS_ROWS else 1)
        for block in threads.split_evenly(row_range, update_count):
            self._select_best_labels(block, best_labels, gains)
            moved_count += self._move_rows(block, best_labels[block.start : block.stop])
        self.assigned_count = max(self.assigned_count, row_range.stop)
        return moved_count, gains[row_range.start :]

    def _select_best_labels(self, block: range, best_labels: Array, gains: Array) -> None:
        squared_norms = np.einsum("ij,ij->i", self.sums, self.sums)

        def process_chunk(chunk: range) -> None:
            selection = slice(chunk.start, chunk.stop)
            # The third row is the kernel's scratch space.
            norm_table = np.stack([squared_norms, np.sqrt(squared_norms), squared_norms])
            kernels.select_best_clusters(
                self.compute_dots(chunk),
                norm_table,
                self.labels[selection],
                best_labels[selection],
                gains[selection],
            )

        # The chunks are independent of the thread count, so that BLAS rounding is too.
        dot_count = len(block) * len(self)
        chunk_count = 1
        if dot_count > _MAX_SERIAL_BLOCK_SIZE:
            chunk_count = 2 * math.ceil(len(block) / (2 * _CHUNK_ROWS))
        worker_count = threads.choose_thread_count(dot_count * (1 + self._dot_cost) / 2)
        threads.run_tasks(process_chunk, threads.split_evenly(block, chunk_count), worker_count)

    def _move_rows(self, row_range: range, new_labels: Array) -> int:
        selection = slice(row_range.start, row_range.stop)
        labels = self.labels[selection]
        if self._csr is None:
            rows = self.unit_vectors[selection]
            return kernels.reassign_dense_rows(rows, new_labels, labels, self.sizes, self.sums)
        csr = self._slice_csr(row_range)
        return kernels.reassign_sparse_rows(csr, new_labels, labels, self.sizes, self.sums.T)

    def _slice_csr(self, row_range: range) -> Csr:
        assert self._csr is not None
        return self._csr._replace(indptr=self._csr.indptr[row_range.start : row_range.stop + 1])


def find_clusters(
    unit_vectors: UnitVectors,
    cluster_count: int,
    rng: np.random.Generator,
    on_progress: ProgressCallback | None,
) -> Array:
    """Return each row's label, with at most `cluster_count` distinct labels."""
    row_count = unit_vectors.shape[0]
    sample_sizes = [
        int(min(row_count, max(stage.rows_per_cluster * cluster_count, _MIN_SAMPLE_SIZE)))
        for stage in _STAGES
    ]
    schedule = list(zip(_STAGES, sample_sizes, strict=True))
    expected_work = sum(size * min(stage.max_pass_count, 8) for stage, size in schedule)
    progress = ProgressTracker(on_progress, expected_work)
    size_ratio = min(row_count * cluster_count / _FULL_TOLERANCE_SIZE, 1.0)
    tolerance = _CONVERGENCE_TOLERANCE * size_ratio**0.5
    with threads.limit_blas_threads():
        seed_count = math.ceil(_STAGES[0].cluster_ratio * cluster_count)
        clusters = seed_clusters(unit_vectors, seed_count, rng)
        for stage, sample_size in schedule:
            _merge_clusters(clusters, math.ceil(stage.cluster_ratio * cluster_count))
            if sample_size > clusters.assigned_count:
                _extend_sample(clusters, sample_size, cluster_count // 8 + 1, rng)
            for _ in range(stage.max_pass_count):
                moved_count, _ = clusters.reassign_rows(range(sample_size))
                progress.record_work(sample_size)
                if moved_count <= tolerance * sample_size:
                    break
    progress.mark_complete()
    return clusters.labels


def seed_clusters(
    unit_vectors: UnitVectors, seed_count: int, rng: np.random.Generator
) -> ClusterState:
    """Return up to `seed_count` singleton clusters, selected from a sample of the rows."""
    clusters = ClusterState(unit_vectors)
    sample = unit_vectors[: max(_SEED_ROWS_PER_CLUSTER * seed_count, _MIN_SAMPLE_SIZE)]
    max_distances = np.full(sample.shape[0], 2.0)
    clusters.add_seeds(_select_seeds(sample, seed_count, max_distances, rng))
    return clusters


def _extend_sample(
    clusters: ClusterState, sample_size: int, seed_count: int, rng: np.random.Generator
) -> None:
    """Assign the rows up to `sample_size`, and add seeds among those with the lowest gains."""
    start = clusters.assigned_count
    is_seed = clusters.labels[start:sample_size] != NO_CLUSTER
    _, gains = clusters.reassign_rows(range(start, sample_size))
    gains[is_seed & (gains > _SINGLETON_GAIN)] = 1  # keeps a seed and its duplicates together
    outliers = np.sort(gains.argsort(kind="stable")[: _SEED_ROWS_PER_CLUSTER * seed_count])
    outlier_vectors = clusters.unit_vectors[start + outliers]
    seeds = _select_seeds(outlier_vectors, seed_count, 1.0 - gains[outliers], rng)
    clusters.add_seeds(start + outliers[seeds])


def _select_seeds(
    unit_vectors: UnitVectors, seed_count: int, distances: Array, rng: np.random.Generator
) -> Array:
    """Return up to `seed_count` row indices by greedy k-means++, given the initial `distances`."""
    seeds: list[int] = []
    trial_count = 2 + int(math.log(seed_count))
    while len(seeds) < seed_count:
        distances = np.where(distances > _MIN_COSINE_DISTANCE, distances, 0)
        cumulative_distances = distances.cumsum(dtype=np.float64)
        total_distance = cumulative_distances[-1]
        if not total_distance:
            break
        trials = cumulative_distances.searchsorted(
            rng.random(trial_count) * total_distance, "right"
        )
        trial_vectors = unit_vectors[trials]
        if not isinstance(trial_vectors, np.ndarray):
            trial_vectors = trial_vectors.toarray()
        trial_distances = np.minimum(1 - (unit_vectors @ trial_vectors.T).T, distances)
        best_trial = trial_distances.sum(axis=1).argmin()
        seeds.append(trials[best_trial])
        distances = trial_distances[best_trial]
        distances[trials[best_trial]] = 0
    return np.array(seeds, np.int64)


def _merge_clusters(clusters: ClusterState, max_cluster_count: int) -> None:
    merge_count = len(clusters) - max_cluster_count
    if merge_count <= 0:
        return
    new_labels = np.arange(len(clusters))
    for target, source in itertools.islice(iter_cheapest_merges(clusters.sums), merge_count):
        new_labels[new_labels == source] = target
    _, consecutive_labels = np.unique(new_labels, return_inverse=True)
    clusters.relabel_clusters(consecutive_labels)


def iter_cheapest_merges(sums: Array) -> Iterator[tuple[int, int]]:
    """Yield (target, source) merges by Ward's method on the sphere.

    Each merge minimizes |a| + |b| - |a + b| over the remaining cluster sums a and b.
    """
    float64_sums = sums.astype(np.float64)
    gram_matrix = float64_sums @ float64_sums.T
    is_merged = np.zeros(len(sums), np.bool_)

    def compute_merge_costs(labels: Array) -> Array:
        squared_norms = gram_matrix.diagonal()
        merged_squares = squared_norms[labels, None] + squared_norms + 2 * gram_matrix[labels]
        merged_norms = np.sqrt(np.maximum(merged_squares, 0))
        costs = np.sqrt(squared_norms[labels, None]) + np.sqrt(squared_norms) - merged_norms
        costs[:, is_merged] = math.inf
        costs[np.arange(len(labels)), labels] = math.inf
        return costs

    costs = compute_merge_costs(np.arange(len(sums)))
    nearest_labels = costs.argmin(axis=1)
    min_costs = costs.min(axis=1)
    for _ in range(len(sums) - 1):
        target = int(min_costs.argmin())
        source = int(nearest_labels[target])
        yield target, source
        gram_matrix[target] += gram_matrix[source]
        gram_matrix[:, target] += gram_matrix[:, source]
        is_merged[source] = True
        min_costs[source] = math.inf
        is_stale = (nearest_labels == target) | (nearest_labels == source)
        stale_labels = np.flatnonzero(is_stale & ~is_merged)
        costs = compute_merge_costs(stale_labels)
        nearest_labels[stale_labels] = costs.argmin(axis=1)
        min_costs[stale_labels] = costs.min(axis=1)


def choose_cluster_count(unit_vectors: UnitVectors, rng: np.random.Generator) -> int:
    """Return the smallest count within one standard error of the sample's peak silhouette.

    Overlapping topics often have no peak. The count is then sqrt(row_count) / 3, within limits.
    """
    row_count = unit_vectors.shape[0]
    means, standard_errors = _compute_silhouette_curve(unit_vectors[:_SILHOUETTE_SAMPLE_SIZE], rng)
    peak_counts = [count for count in range(2, len(means)) if _is_peak(means, count)]
    if peak_counts:
        best_count = max(peak_counts, key=means.__getitem__)
        return int(np.argmax(means >= means[best_count] - standard_errors[best_count]))
    return min(max(2, round(math.sqrt(row_count) / 3)), _MAX_FALLBACK_CLUSTER_COUNT, row_count)


def _is_peak(means: Array, cluster_count: int) -> bool:
    mean = means[cluster_count]
    window_stop = 3 * cluster_count + 1
    if mean < max(_MIN_SILHOUETTE, means[:window_stop].max()):
        return False
    if cluster_count == 2:  # the first split of any data often scores slightly above the next
        later_mean = means[3:].max(initial=0)
    else:
        later_mean = means[cluster_count + 1 : window_stop].min(initial=1)
    return bool(mean >= _STRONG_SILHOUETTE or later_mean <= _PEAK_DECAY_RATIO * mean)


def _compute_silhouette_curve(
    unit_vectors: UnitVectors, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the mean silhouette and its standard error, indexed by cluster count."""
    row_count = unit_vectors.shape[0]
    max_count = min(_MAX_SILHOUETTE_CLUSTER_COUNT, math.ceil(1.5 * math.sqrt(row_count)))
    with threads.limit_blas_threads():
        clusters = seed_clusters(unit_vectors, math.ceil(1.3 * max_count), rng)
        for _ in range(6):
            clusters.reassign_rows(range(row_count))
        dots = clusters.compute_dots(range(row_count)).T.copy()
    labels, sizes = clusters.labels, clusters.sizes
    means = np.full(max_count + 1, -1.0)
    standard_errors = np.zeros(max_count + 1)
    merges = iter_cheapest_merges(clusters.sums)
    for cluster_count in range(len(clusters), 1, -1):
        if cluster_count <= max_count:
            silhouettes = compute_silhouettes(dots, labels, sizes)
            means[cluster_count] = silhouettes.mean()
            standard_errors[cluster_count] = silhouettes.std() / math.sqrt(row_count)
        target, source = next(merges)
        dots[target] += dots[source]
        sizes[target] += sizes[source]
        sizes[source] = 0
        labels[labels == source] = target
    return means, standard_errors


def compute_silhouettes(dots: Array, labels: Array, sizes: Array) -> Array:
    """Return each row's silhouette under cosine distance, or 0 for a singleton.

    `dots` has the (cluster, row) dot products with the cluster sums. A row's mean cosine with a
    cluster is that dot product divided by the cluster's size.
    """
    row_indices = np.arange(len(labels))
    nonempty_labels = np.flatnonzero(sizes)
    other_member_counts = sizes[labels] - 1
    intra_distances = 1 - (dots[labels, row_indices] - 1) / np.maximum(other_member_counts, 1)
    mean_cosines = dots[nonempty_labels] / sizes[nonempty_labels, None].astype(np.float32)
    mean_cosines[nonempty_labels.searchsorted(labels), row_indices] = -1
    inter_distances = 1 - mean_cosines.max(axis=0)
    denominators = np.maximum(inter_distances, intra_distances).clip(_MIN_COSINE_DISTANCE)
    return (inter_distances - intra_distances) / denominators * (other_member_counts > 0)
