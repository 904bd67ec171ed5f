"""Validation of shards, their division into blocks, and the tasks that search one block.

A chunk is a run of partitions that one task takes as queries. A block is a run of chunks that is
prepared once as a corpus. All row indices in errors and in `Pairs` are global.
"""

import functools
import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.distributed.opening import choose_partition_row_count
from costheta.distributed.shards import (
    Partition,
    Shards,
    concatenate_partitions,
    load_partition,
    read_partition,
)
from costheta.engine import search as engine
from costheta.engine.hits import Pairs, merge_pairs
from costheta.engine.join import Corpus, SearchRequest
from costheta.engine.matches import Matches
from costheta.engine.rows import DUPLICATE_GROUP_THRESHOLD, Rows, compute_row_statistics
from costheta.engine.segments import compute_kth_scores
from costheta.engine.sparse.csr import compute_sparse_statistics
from costheta.io.shards import MaskedVectors, group_consecutive_sizes
from costheta.validation.checks import (
    InvalidRows,
    OnZero,
    check_dimension_counts,
    find_invalid_rows,
    raise_for_invalid_rows,
    validate_rows,
)
from costheta.validation.conversion import (
    MAX_SPARSE_DENSITY,
    is_sparse,
    sparsify_rows,
    to_dense_rows,
    to_sparse_rows,
)

_MIN_LOCAL_BLOCK_COUNT = 4  # with one task at a time, so that an interrupted job loses little work
_SPARSE_ENTRY_BYTES = 40  # including the inverted index


class RowChunk(NamedTuple):
    """A range of consecutive rows, and the partitions that contain them."""

    row_range: range
    partitions: list[Partition]


def merge_chunks(chunks: list[RowChunk]) -> RowChunk:
    """Return the union of consecutive `chunks`."""
    row_range = range(chunks[0].row_range.start, chunks[-1].row_range.stop)
    return RowChunk(row_range, [partition for chunk in chunks for partition in chunk.partitions])


@dataclass(frozen=True)
class ValidatedShards:
    """Shards that passed validation, with the statistics that determine a job's layout."""

    shards: Shards
    byte_count: int
    is_sparse: bool  # whether the sparse search is the faster one
    has_duplicate_groups: bool
    digest: str

    def __len__(self) -> int:
        return len(self.shards)

    @functools.cached_property
    def chunks(self) -> list[RowChunk]:
        """The rows, divided into chunks of queries."""
        executor, partitions = self.shards.executor, self.shards.partitions
        offsets = self.shards.offsets.tolist()
        max_row_count = 2 * choose_partition_row_count(executor, len(self), 2 * self.byte_count)
        return [
            RowChunk(range(offsets[run.start], offsets[run.stop]), partitions[run.start : run.stop])
            for run in group_consecutive_sizes(np.diff(offsets).tolist(), max_row_count)
        ]

    def split_into_blocks(self, min_blocks_per_thread: int) -> list[list[RowChunk]]:
        """Split into the fewest equal blocks that fit, since queries are encoded once per block."""
        concurrency, block_bytes = self.shards.executor.budget
        blocks_per_thread = math.ceil(self.byte_count / block_bytes / concurrency)
        block_count = max(min_blocks_per_thread, blocks_per_thread) * concurrency
        if concurrency == 1:
            block_count = max(block_count, _MIN_LOCAL_BLOCK_COUNT)
        return self._group_chunks(
            lambda block_index, _: (block_index + 1) * len(self) / block_count
        )

    def split_into_tapered_blocks(self) -> list[list[RowChunk]]:
        """Split into blocks that shrink with the number of remaining rows, for grouping.

        One thread's self-join of a block then takes no longer than the other threads' search of
        the remaining rows against the previous block.
        """
        concurrency, block_bytes = self.shards.executor.budget
        max_row_count = block_bytes * len(self) / (self.byte_count + 1)
        min_row_count = len(self) / (4 * concurrency + 4)

        def compute_target_stop(block_index: int, start_row: int) -> float:
            row_count = (len(self) - start_row) / (concurrency + 1) if block_index else 0
            return start_row + min(max(row_count, min_row_count), max_row_count)

        return self._group_chunks(compute_target_stop)

    def _group_chunks(
        self, compute_target_stop: Callable[[int, int], float]
    ) -> list[list[RowChunk]]:
        """End each block at the chunk nearest to `compute_target_stop(block_index, start_row)`."""
        blocks: list[list[RowChunk]] = []
        stop_rows = np.array([chunk.row_range.stop for chunk in self.chunks])
        start = 0
        while start < len(stop_rows):
            target_stop = compute_target_stop(len(blocks), self.chunks[start].row_range.start)
            nearest_index = int(np.abs(stop_rows - target_stop).argmin())
            stop = max(nearest_index, start) + 1
            blocks.append(self.chunks[start:stop])
            start = stop
        return blocks


class _PartitionStatistics(NamedTuple):
    dimension_count: int
    non_finite_rows: InvalidRows | None
    zero_rows: InvalidRows | None
    entry_count: int
    byte_count: int
    has_duplicate_groups: bool
    digest: bytes


def validate_shards(
    shards: Shards, name: str, on_zero: OnZero, with_digest: bool = False
) -> ValidatedShards:
    """Check every partition in one pass. The digest covers the values only `with_digest`."""
    executor = shards.executor
    row_offsets = shards.offsets[:-1].tolist()
    handles = (
        executor.submit_task(_compute_partition_statistics, partition, name, offset, with_digest)
        for partition, offset in zip(shards.partitions, row_offsets, strict=True)
    )
    results: list[_PartitionStatistics] = list(executor.iter_results(handles))
    for result, offset in zip(results, row_offsets, strict=True):
        check_dimension_counts(
            f"{name} row 0", shards.dimension_count, f"row {offset}", result.dimension_count
        )
    non_finite_rows = _merge_invalid_rows([result.non_finite_rows for result in results])
    zero_rows = _merge_invalid_rows([result.zero_rows for result in results])
    raise_for_invalid_rows(name, non_finite_rows, zero_rows, on_zero)
    entry_count = sum(result.entry_count for result in results)
    value_count = len(shards) * shards.dimension_count
    return ValidatedShards(
        shards,
        byte_count=sum(result.byte_count for result in results),
        is_sparse=shards.is_sparse and entry_count <= MAX_SPARSE_DENSITY * value_count,
        has_duplicate_groups=any(result.has_duplicate_groups for result in results),
        digest=hashlib.sha256(b"".join(result.digest for result in results)).hexdigest(),
    )


def _merge_invalid_rows(partition_results: list[InvalidRows | None]) -> InvalidRows | None:
    failures = [result for result in partition_results if result]
    if not failures:
        return None
    return InvalidRows(failures[0].first_index, sum(failure.row_count for failure in failures))


def _compute_partition_statistics(
    partition: Partition, name: str, row_offset: int, with_digest: bool
) -> _PartitionStatistics:
    contents = read_partition(partition)
    values = load_partition(contents)
    find_duplicates = values.shape[0] > DUPLICATE_GROUP_THRESHOLD
    arrays: Sequence[Array]
    if is_sparse(values):
        sparse_rows = to_sparse_rows(values, name)
        norms, duplicate_groups, _ = compute_sparse_statistics(sparse_rows, find_duplicates)
        arrays = sparse_rows.csr
        entry_count = len(sparse_rows.csr.data)
        byte_count = entry_count * _SPARSE_ENTRY_BYTES
    else:
        dense_rows = to_dense_rows(values, name)
        norms, duplicate_groups = compute_row_statistics(dense_rows, find_duplicates)
        arrays = [dense_rows]
        entry_count = values.size
        byte_count = dense_rows.nbytes
    zero_mask = norms == 0
    if isinstance(contents, MaskedVectors):
        zero_mask &= ~contents.missing_mask
    digest = hashlib.sha256(repr(values.shape).encode())
    if with_digest:
        for array in arrays:
            digest.update(array.dtype.str.encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).data)
    return _PartitionStatistics(
        dimension_count=values.shape[1],
        non_finite_rows=find_invalid_rows(np.isnan(norms), row_offset),
        zero_rows=find_invalid_rows(zero_mask, row_offset),
        entry_count=entry_count,
        byte_count=byte_count,
        has_duplicate_groups=duplicate_groups is not None,
        digest=digest.digest(),
    )


def compute_valid_mask(shards: Shards, on_zero: OnZero) -> Array:
    """Return a mask of the rows that are neither missing nor zero vectors that `on_zero` skips."""
    handles = (
        shards.executor.submit_task(_compute_partition_valid_mask, partition, on_zero)
        for partition in shards.partitions
    )
    return np.concatenate([np.empty(0, np.bool_), *shards.executor.iter_results(handles)])


def _compute_partition_valid_mask(partition: Partition, on_zero: OnZero) -> Array:
    contents = read_partition(partition)
    if on_zero != "zero":
        nonzero_counts = (load_partition(contents) != 0).sum(axis=1)
        return np.asarray(nonzero_counts).ravel() > 0
    if isinstance(contents, MaskedVectors):
        return ~contents.missing_mask
    return np.ones(contents.shape[0], np.bool_)


class RowFormat(NamedTuple):
    """How tasks load rows. One format serves a whole job, as it affects a score's last digit."""

    is_sparse: bool
    on_zero: OnZero  # never "raise", which `validate_shards` has handled
    as_dot: bool = False

    def load_rows(self, partitions: Sequence[Partition], find_duplicates: bool = False) -> Rows:
        """Concatenate `partitions`, and convert them to this format."""
        data = concatenate_partitions(partitions)
        values: Any = to_sparse_rows(data, "") if is_sparse(data) else to_dense_rows(data, "")
        if is_sparse(data) != self.is_sparse:
            values = sparsify_rows(values) if self.is_sparse else values.to_dense()
        return validate_rows(values, "", self.on_zero, find_duplicates)


class CorpusBlock:
    """Corpus rows that each worker prepares on first use.

    A screen is specific to one CPU, so only the constructor's arguments are transferred or
    spilled. `byte_count` is the size that Dask sees, and `is_reused` prepares an index.
    """

    def __init__(
        self,
        chunk: RowChunk,
        row_format: RowFormat,
        byte_count: int,
        where: Array | None,
        is_reused: bool,
    ) -> None:
        self.chunk = chunk
        self.row_format = row_format
        self.where = where
        self._byte_count = byte_count
        self._is_reused = is_reused
        self._corpus: Corpus | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.chunk, self.row_format, self._byte_count, self.where, self._is_reused
        return CorpusBlock, arguments

    def __sizeof__(self) -> int:
        return self._byte_count

    def load_corpus(self) -> Corpus:
        """Return the prepared corpus, building it on the first call."""
        with self._lock:
            if self._corpus is None:
                rows = self.row_format.load_rows(self.chunk.partitions, find_duplicates=True)
                corpus = Corpus(rows, self.row_format.as_dot)
                self._corpus = corpus.prepare_index(None) if self._is_reused else corpus
            return self._corpus


def prepare_block(
    row_range: range,
    partitions: list[Partition],
    row_format: RowFormat,
    byte_count: int,
    where: Array | None,
    is_reused: bool,
) -> CorpusBlock:
    """Create a `CorpusBlock`, and prepare it on this worker."""
    block = CorpusBlock(RowChunk(row_range, partitions), row_format, byte_count, where, is_reused)
    block.load_corpus()
    return block


def search_block(
    block: CorpusBlock,
    query_range: range,
    query_partitions: list[Partition],
    request: SearchRequest,
    previous_hits: Pairs | None,
    is_self_join: bool,
) -> Pairs:
    """Return the hits that may displace `previous_hits`. In a self-join, no row is its own hit."""
    k = request.k
    corpus_range = block.chunk.row_range
    has_self_pairs = (
        is_self_join
        and query_range.start < corpus_range.stop
        and corpus_range.start < query_range.stop
    )
    if has_self_pairs and k:
        request = request._replace(k=k + 1)
    thresholds = (
        None if previous_hits is None else compute_kth_scores(previous_hits, query_range, k)
    )
    request = request._replace(where=block.where, score_thresholds=thresholds)
    queries = block.row_format.load_rows(query_partitions)
    matches = engine.search_corpus(queries, block.load_corpus(), request)
    pairs = offset_pairs(matches, query_range.start, corpus_range.start)
    if has_self_pairs:
        return merge_pairs([pairs.where(pairs.left != pairs.right)], query_range, k)
    return pairs


def find_block_neighbors(
    row_range: range, partitions: list[Partition], row_format: RowFormat, request: SearchRequest
) -> Pairs:
    """Return each row's top k within its own block."""
    rows = row_format.load_rows(partitions, find_duplicates=True)
    return offset_pairs(engine.find_neighbors(rows, request), row_range.start, row_range.start)


def find_cross_block_neighbors(
    row_ranges: tuple[range, range],
    partitions: list[Partition],
    row_format: RowFormat,
    request: SearchRequest,
    previous_hits: list[Pairs],
) -> tuple[Pairs, Pairs]:
    """Update the `previous_hits` of each of two blocks with the rows of the other."""
    first_range, second_range = row_ranges
    first_hits, second_hits = previous_hits
    first_thresholds = compute_kth_scores(first_hits, first_range, request.k)
    second_thresholds = compute_kth_scores(second_hits, second_range, request.k)
    thresholds = np.concatenate([first_thresholds, second_thresholds])
    request = request._replace(score_thresholds=thresholds)
    rows = row_format.load_rows(partitions)
    matches = engine.find_cross_neighbors(rows, len(first_range), request)
    global_indices = concatenate_ranges(first_range, second_range)
    pairs = Pairs(global_indices[matches.left], global_indices[matches.right], matches.score)
    first_mask = matches.left < len(first_range)
    return (
        merge_pairs([first_hits, pairs.where(first_mask)], first_range, request.k),
        merge_pairs([second_hits, pairs.where(~first_mask)], second_range, request.k),
    )


def iter_cross_block_pairs(
    block: CorpusBlock,
    query_range: range,
    query_partitions: list[Partition],
    request: SearchRequest,
) -> Iterator[Pairs]:
    """Yield the pairs between the queries and `block`, in batches of bounded size."""
    queries = block.row_format.load_rows(query_partitions)
    for matches in engine.iter_hit_chunks(queries, block.load_corpus(), request):
        yield offset_pairs(matches, query_range.start, block.chunk.row_range.start)


def iter_block_pairs(
    row_format: RowFormat, row_range: range, partitions: list[Partition], request: SearchRequest
) -> Iterator[Pairs]:
    """Yield the pairs within one block that have left < right, in batches of bounded size."""
    for matches in engine.iter_pair_chunks(row_format.load_rows(partitions), None, request):
        yield offset_pairs(matches, row_range.start, row_range.start)


def offset_pairs(pairs: Matches | Pairs, left_offset: int, right_offset: int) -> Pairs:
    """Return `pairs` with the offsets added to their row indices."""
    return Pairs(pairs.left + left_offset, pairs.right + right_offset, pairs.score)


def concatenate_ranges(*row_ranges: range) -> Array:
    """Return the indices of all `row_ranges` as one array."""
    return np.concatenate([np.arange(rows.start, rows.stop) for rows in row_ranges])
