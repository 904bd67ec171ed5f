"""The engine's representation of a set of vectors, with its norms and duplicate rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from costheta._typing import Array
from costheta.engine import threads
from costheta.kernels import scores as kernels
from costheta.kernels.sparse.rows import RowNorms

# Groups up to this size cost less to score than to track.
DUPLICATE_GROUP_THRESHOLD = 32

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing: 2^64 / golden ratio

# Large enough to amortize Python's overhead, and small enough for the CPU cache.
_CHUNK_VALUES = 1 << 18


class DuplicateGroups:
    """Large groups of identical rows, whose tied scores no screen can prune.

    Ties resolve to the lower row index, so only the first k rows of a group can be top-k hits.
    """

    def __init__(self, row_count: int, member_indices: Array, group_sizes: Array) -> None:
        self._row_count = row_count
        self._member_indices = member_indices  # concatenated by group, ascending within each
        self._group_sizes = group_sizes
        self._mask_cache: tuple[int, Array | None] = (0, None)  # (rows_per_group, mask)

    @classmethod
    def from_fingerprints(
        cls, fingerprints: Array, compare_rows: Callable[[Array, Array], Array]
    ) -> "DuplicateGroups | None":
        """Find the groups of more than `DUPLICATE_GROUP_THRESHOLD` rows, or return `None`.

        `compare_rows` takes two index arrays, and returns which pairs of rows are equal.
        """
        # Counting by hash bucket eliminates most rows before the slower sort.
        hashes = fingerprints.view(np.uint64) * _HASH_MULTIPLIER >> np.uint64(40)
        buckets = hashes.view(np.int64)
        buckets &= (1 << (len(fingerprints) // 8).bit_length()) - 1
        members = np.flatnonzero(np.bincount(buckets)[buckets] > DUPLICATE_GROUP_THRESHOLD)
        if not len(members):
            return None

        members = members[np.argsort(fingerprints[members], kind="stable")]
        group_sizes = np.unique_counts(fingerprints[members]).counts
        is_large = group_sizes > DUPLICATE_GROUP_THRESHOLD
        members = members[np.repeat(is_large, group_sizes)]
        group_sizes = group_sizes[is_large]
        if not len(members):
            return None

        group_ids = np.arange(len(group_sizes)).repeat(group_sizes)
        first_members = members[np.searchsorted(group_ids, group_ids)]
        is_equal = compare_rows(first_members, members)
        return cls(len(fingerprints), members[is_equal], np.bincount(group_ids[is_equal]))

    def get_first_rows_mask(self, rows_per_group: int, allowed_mask: Array | None) -> Array:
        """Return `allowed_mask`, keeping only each group's first `rows_per_group` allowed rows."""
        cached_rows_per_group, cached_mask = self._mask_cache
        is_cacheable = allowed_mask is None
        if is_cacheable and cached_mask is not None and cached_rows_per_group == rows_per_group:
            return cached_mask
        mask = np.ones(self._row_count, np.bool_) if allowed_mask is None else allowed_mask.copy()
        is_allowed = mask[self._member_indices]
        cumulative_counts = np.cumsum(is_allowed)
        group_starts = np.cumsum(self._group_sizes) - self._group_sizes
        counts_before_group = (cumulative_counts - is_allowed)[group_starts]
        ranks = cumulative_counts - np.repeat(counts_before_group, self._group_sizes)
        mask[self._member_indices] = is_allowed & (ranks <= rows_per_group)
        if is_cacheable:
            self._mask_cache = (rows_per_group, mask)
        return mask

    def get_representatives(self, rows_per_group: int) -> Array:
        """Return the index of each row's representative.

        A row represents itself, unless it follows the first `rows_per_group` rows of its group. The
        last of those rows then represents it.
        """
        members, group_sizes = self._member_indices, self._group_sizes
        group_starts = np.repeat(np.cumsum(group_sizes) - group_sizes, group_sizes)
        positions = np.minimum(np.arange(len(members)), group_starts + rows_per_group - 1)
        representatives = np.arange(self._row_count)
        representatives[members] = members[positions]
        return representatives


@dataclass(slots=True)
class Rows:
    """Finite vectors, or a zero-copy selection of them that is indexed from 0."""

    # A read-only array of a kernel dtype with contiguous rows, where float16 is viewed as uint16.
    # It may also be `SparseRows` or a GPU tensor; both require `statistics`.
    values: Any
    max_norm: float
    has_zeros: bool = False
    valid_mask: Array | None = None  # false for the zero rows to skip
    duplicate_groups: DuplicateGroups | None = None
    row_indices: Array | None = None  # the selection, ascending
    statistics: Any = None  # `RowNorms` for sparse rows, or a tensor for rows on a GPU
    # For a saved file: raises if these rows of `values`, or with `None` any rows, are damaged.
    verify_rows: Callable[[Array | None], None] | None = None

    def __len__(self) -> int:
        return len(self.values if self.row_indices is None else self.row_indices)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.statistics, RowNorms)

    @property
    def dimension_count(self) -> int:
        return int(self.values.shape[1]) or 1  # an empty list has 0 columns

    def select_rows(self, mask: Array | None) -> "Rows":
        """Return the selection where `mask` is true, or all rows if it is `None`."""
        return Rows(
            self.values,
            self.max_norm,
            self.has_zeros,
            row_indices=None if mask is None else mask.nonzero()[0],
            statistics=self.statistics,
            verify_rows=self.verify_rows,
        )

    def to_source_indices(self, indices: Array) -> Array:
        """Convert `indices` of the selection to indices of `values`."""
        return indices if self.row_indices is None else self.row_indices[indices]

    def get_values(self, source_indices: Array | None) -> Any:
        """Return `values`, after verifying the rows at `source_indices`, or with `None` all."""
        if self.verify_rows is not None:
            self.verify_rows(source_indices)
        return self.values

    def take_rows(self, indices: Array) -> Array:
        source_indices = self.to_source_indices(indices)
        return as_read_only(self.get_values(source_indices)[source_indices])

    def get_block(self, row_range: range) -> Array:
        selection = slice(row_range.start, row_range.stop, row_range.step)
        if self.row_indices is None:
            return self.get_values(None)[selection]
        source_indices = self.row_indices[selection]
        return as_read_only(self.get_values(source_indices)[source_indices])


def as_read_only(array: Array) -> Array:
    """Return a read-only view, so that Numba compiles one specialization for all inputs."""
    view = array.view()
    view.setflags(write=False)
    return view


def compute_chunk_row_count(dimension_count: int) -> int:
    return max(1, _CHUNK_VALUES // (dimension_count + 1))


def compute_norms_and_fingerprints(values: Array) -> tuple[Array, Array]:
    """Return each row's norm (NaN if a value is not finite), and a hash that duplicates share."""
    row_count, dimension_count = values.shape
    norms = np.empty(row_count)
    fingerprints = np.empty(row_count)
    fingerprint_vector = _get_fingerprint_vector(dimension_count)

    def process_chunk(chunk: range) -> None:
        selection = slice(chunk.start, chunk.stop)
        kernels.compute_norms_and_fingerprints(
            values[selection], fingerprint_vector, norms[selection], fingerprints[selection]
        )

    chunks = threads.split_by_size(row_count, 4 * compute_chunk_row_count(dimension_count))
    threads.run_tasks(process_chunk, chunks, threads.choose_thread_count(0.15 * values.size))
    return norms, fingerprints


def compute_row_statistics(
    values: Array, find_duplicates: bool
) -> tuple[Array, DuplicateGroups | None]:
    """Return each row's norm (NaN if a value is not finite), and the duplicate groups."""
    norms, fingerprints = compute_norms_and_fingerprints(values)
    if not find_duplicates:
        return norms, None

    def compare_rows(left_indices: Array, right_indices: Array) -> Array:
        is_equal = np.empty(len(left_indices), np.bool_)
        kernels.compare_rows(values, left_indices, right_indices, is_equal)
        return is_equal

    return norms, DuplicateGroups.from_fingerprints(fingerprints, compare_rows)


def _get_fingerprint_vector(dimension_count: int) -> Array:
    """Return a fixed pseudorandom vector. A fingerprint is a row's dot product with it."""
    if dimension_count <= _CHUNK_VALUES:
        return _build_fingerprint_vector(dimension_count)
    return _build_fingerprint_vector.__wrapped__(dimension_count)  # too large to cache


@functools.lru_cache(maxsize=4)
def _build_fingerprint_vector(dimension_count: int) -> Array:
    return np.sin(np.arange(1.0, dimension_count + 1.0) ** 2).astype(np.float32)


def write_normalized_rows(
    values: Array, out: Array, scale: float = 0.0, axis: Array | None = None
) -> Array:
    """Write each row to `out`, normalized, or divided by `scale` if that is nonzero.

    The component along the vector `axis` is subtracted from each row. Return those components.
    """
    if axis is None:
        axis = np.zeros(values.shape[1], np.float32)
    axis_components = np.empty(len(values), np.float32)
    kernels.normalize_and_split_rows(values, scale, axis, axis_components, out)
    return axis_components


def normalize_rows(values: Array, dtype: type = np.float32) -> Array:
    """Return a copy of the rows with norm 1. Zero rows stay zero."""
    unit_vectors: Array = np.empty(values.shape, dtype)

    def normalize_chunk(chunk: range) -> None:
        selection = slice(chunk.start, chunk.stop)
        write_normalized_rows(values[selection], unit_vectors[selection])

    chunks = threads.split_by_size(len(values), compute_chunk_row_count(values.shape[1]))
    threads.run_tasks(normalize_chunk, chunks, threads.choose_thread_count(0.3 * values.size))
    return unit_vectors
