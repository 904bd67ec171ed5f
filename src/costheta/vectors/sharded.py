"""Searches over vectors that are in files, in tables or on a Dask cluster."""

__lazy_modules__ = [
    "costheta.datasets.loading",
    "costheta.datasets.selection",
    "costheta.distributed.jobs",
    "costheta.distributed.pair_writer",
]

import functools
from collections.abc import Iterator, Sequence
from typing import Any, override

import numpy as np

from costheta._typing import Array, DaskClient, PathLike, VectorSourceLike
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.datasets.selection import select_vector_column
from costheta.distributed.blocks import RowFormat, validate_shards
from costheta.distributed.executor import Executor, create_executor
from costheta.distributed.jobs import (
    SearchJob,
    run_grouping,
    run_neighbor_search,
    run_pair_search,
    run_search,
)
from costheta.distributed.opening import partition_matrix
from costheta.distributed.pair_writer import Written, write_pair_dataset
from costheta.distributed.shards import Shards
from costheta.engine.hits import Pairs, concatenate_pairs, score_dense_pairs
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.engine.rows import DuplicateGroups, compute_norms_and_fingerprints
from costheta.engine.search import Rescoring
from costheta.engine.sparse.csr import compute_sparse_fingerprints
from costheta.engine.sparse.inverted_index import score_sparse_pairs
from costheta.errors import Parameter, ParameterError
from costheta.storage.filesystem import expand_user
from costheta.tables.frames import is_frame
from costheta.tables.vectors import VectorColumn, find_vector_columns, validate_vectors
from costheta.validation.checks import OnZero, check_on_zero
from costheta.validation.conversion import is_instance
from costheta.validation.parameters import require_min_score, validate_min_score
from costheta.vectors.backends import (
    PairTransform,
    SearchBackend,
    SearchOptions,
    create_backend,
    needs_loading,
)


class ShardedBackend(SearchBackend):
    """Searches `Shards` a tile at a time. A matrix in memory is partitioned first."""

    def __init__(self, executor: Executor, device: Any = None) -> None:
        if device not in (None, "cpu"):
            raise ParameterError(
                "Shards and clusters are searched on the CPU; got {argument}. Omit {device}.",
                argument=Parameter("device", device),
            )
        self._executor = executor

    def start_job(
        self, matrices: dict[str, Any], options: SearchOptions, with_digest: bool = False
    ) -> SearchJob:
        """Validate the queries and the corpus, by name. In a self-join there is only one."""
        shards = {
            name: self._to_shards(matrix, name)
            for name, matrix in matrices.items()
            if matrix is not None
        }
        row_counts = list(map(len, shards.values()))
        request = options.to_request((row_counts[0], row_counts[-1]))
        return SearchJob.from_shards(shards, request, options.on_zero, options.as_dot, with_digest)

    def _to_shards(self, matrix: Any, name: str) -> Shards:
        if isinstance(matrix, Shards):
            return matrix
        return partition_matrix(matrix, name, self._executor)

    @override
    def search_corpus(self, queries: Any, corpus: Any, options: SearchOptions) -> Matches:
        matrices = {"queries": self._to_shards(queries, "queries"), "corpus": corpus}
        return run_search(self.start_job(matrices, options))

    @override
    def find_neighbors(self, vectors: Any, options: SearchOptions) -> Matches:
        return run_neighbor_search(self.start_job({"vectors": vectors}, options))

    @override
    def find_pairs(self, left: Any, right: Any, options: SearchOptions) -> Matches:
        return run_pair_search(self.start_job({"a": left, "b": right}, options))

    @override
    def map_pairs(
        self, left: Any, right: Any, options: SearchOptions, transform: PairTransform
    ) -> Iterator[Pairs]:
        job = self.start_job({"a": left, "b": right}, options)
        return job.map_pair_streams(_transform_stream, self._executor.upload_data(transform))

    @override
    def find_groups(
        self, vectors: Any, options: SearchOptions, chain: bool, rescoring: Rescoring | None = None
    ) -> Array:
        return run_grouping(self.start_job({"vectors": vectors}, options), chain, rescoring)

    @override
    def score_pairs(self, vectors: Shards, left_rows: Array, right_rows: Array) -> Array:
        row_format = RowFormat(validate_shards(vectors, "vectors", "zero").is_sparse, "zero")
        score_rows = functools.partial(_score_aligned_rows, row_format)
        return vectors[left_rows].gather_results(score_rows, vectors[right_rows])

    @override
    def find_duplicate_groups(self, vectors: Shards) -> DuplicateGroups | None:
        def compare_rows(left_rows: Array, right_rows: Array) -> Array:
            return vectors[left_rows].gather_results(_compare_aligned_rows, vectors[right_rows])

        row_format = RowFormat(vectors.is_sparse, "zero")
        fingerprints = vectors.gather_results(functools.partial(_compute_fingerprints, row_format))
        return DuplicateGroups.from_fingerprints(fingerprints, compare_rows)


def _transform_stream(
    stream: Iterator[Pairs], _query_range: range, _corpus_range: range, transform: PairTransform
) -> Pairs:
    return concatenate_pairs([transform(pairs) for pairs in stream])


def _score_aligned_rows(row_format: RowFormat, left: Any, right: Any) -> Array:
    score = score_sparse_pairs if row_format.is_sparse else score_dense_pairs
    left_values, right_values = (row_format.load_rows([rows]).values for rows in (left, right))
    row_indices = np.arange(left.shape[0])
    return score(left_values, right_values, row_indices, row_indices)


def _compute_fingerprints(row_format: RowFormat, vectors: Any) -> Array:
    rows = row_format.load_rows([vectors])
    if row_format.is_sparse:
        return compute_sparse_fingerprints(rows.values, rows.statistics)
    return compute_norms_and_fingerprints(rows.values)[1]


def _compare_aligned_rows(left: Any, right: Any) -> Array:
    return np.asarray((left != right).sum(axis=1)).ravel() == 0


def prepare_loaded_search(
    sources: Sequence[Any], names: Sequence[str], on_zero: OnZero, device: Any, client: Any
) -> tuple[SearchBackend, Sequence[Any], OnZero]:
    """Implement `prepare_search` for a client, or for sources that need loading."""
    needs_memory = client is None and device not in (None, "cpu")
    executor = None if needs_memory else create_executor(client)
    matrices, on_zero = load_matrices(sources, names, on_zero, executor)
    if client is None and not any(isinstance(matrix, Shards) for matrix in matrices):
        executor = None
    return create_backend(executor, device), matrices, on_zero


def load_matrices(
    sources: Sequence[Any],
    names: Sequence[str],
    on_zero: OnZero,
    executor: Executor | None,
    encoding: str | None = None,
) -> tuple[list[Any], OnZero]:
    """Return the vectors of each source, and the zero policy to search them with."""
    options = LoadOptions(encoding, executor=executor, lists_sources=True)
    columns = [
        _load_vector_column(source, name, options)
        for source, name in zip(sources, names, strict=True)
    ]
    return [column.vectors for column in columns], resolve_zero_policy(columns, on_zero)


def resolve_zero_policy(columns: Sequence[VectorColumn], on_zero: OnZero) -> OnZero:
    """Return the policy under which missing vectors, which are zeros, raise no error.

    If that is not `on_zero`, the vectors that are present are validated here instead.
    """
    if on_zero != "raise" or all(column.missing_mask is None for column in columns):
        return on_zero
    for column in columns:
        if isinstance(column.vectors, Shards):
            validate_shards(column.vectors, column.location, on_zero)
        elif column.vectors is not None:
            validate_vectors(column, on_zero)
    return "skip"


def _load_vector_column(source: Any, name: str, options: LoadOptions) -> VectorColumn:
    if not (needs_loading(source) or is_instance(source, "dask.array", "Array")):
        return VectorColumn(source, name)
    dataset = load_dataset(source, name, options)
    if is_frame(source) and not find_vector_columns(dataset.frame):
        return VectorColumn(source, name)  # each column is one dimension
    return dataset.get_vectors(select_vector_column(dataset))


def write_pairs(
    folder: PathLike,
    a: VectorSourceLike,
    b: VectorSourceLike | None = None,
    *,
    min_score: float = 0.9,
    on_zero: OnZero = "raise",
    encoding: str | None = None,
    client: DaskClient | None = None,
    progress: ProgressCallback | None = None,
) -> Written:
    """Write every pair that reaches `min_score` to a directory of Parquet files.

    The job is resumable: called again after an interruption, it computes only the missing files.

    Args:
        folder: The output directory. Its files have the columns `left`, `right` and `score`.
        a: One vector in each row: an array, a table, or files of either.
        b: The vectors to pair those of `a` with. By default, pairs are within `a`.
        min_score: The lowest score of a pair.
        on_zero: Whether a zero vector raises, has no pairs ("skip") or scores 0 ("zero").
        encoding: The encoding of text files. By default it is detected.
        client: A Dask client, to run the job on its cluster.
        progress: Called periodically with the completed fraction.

    Returns:
        The numbers of `pairs`, of `parts` (files) and of `reused_parts` from an earlier call.

    Raises:
        ValueError: If the directory was started with other vectors or options, or if a vector is
            invalid.

    Examples:
        >>> import tempfile
        >>> import costheta as ct
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ct.write_pairs(directory, [[1, 0], [0, 1], [0, 2]]).pairs
        1
    """
    output_directory = expand_user(folder).absolute()
    check_on_zero(on_zero)
    min_score = validate_min_score(require_min_score(min_score))
    executor = create_executor(client)

    def start_job() -> SearchJob:
        (left, right), policy = load_matrices((a, b), ("a", "b"), on_zero, executor, encoding)
        options = SearchOptions(None, min_score, policy, progress)
        return ShardedBackend(executor).start_job(
            {"a": left, "b": right}, options, with_digest=True
        )

    settings = {"min_score": min_score, "on_zero": on_zero, "inputs": 1 if b is None else 2}
    return write_pair_dataset(output_directory, executor, settings, start_job)
