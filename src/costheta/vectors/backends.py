"""`SearchBackend`, which runs a search in this process or on shards, and how one is chosen."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, override

import numpy as np

from costheta._typing import Array
from costheta.engine import direct
from costheta.engine import search as engine
from costheta.engine.hits import Pairs, score_dense_pairs
from costheta.engine.join import Corpus, SearchRequest
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.engine.rows import DuplicateGroups, Rows
from costheta.engine.search import Rescoring
from costheta.engine.sparse.inverted_index import score_sparse_pairs
from costheta.validation.checks import OnZero, validate_rows
from costheta.validation.conversion import is_instance
from costheta.validation.operands import choose_device, convert_corpus, convert_operands
from costheta.validation.parameters import build_request

_PATH_PATTERN = re.compile(r"\.[a-z]\w*$|\*", re.IGNORECASE)

type PairTransform = Callable[[Pairs], Pairs]


class SearchOptions(NamedTuple):
    """The unvalidated options of one search. `costheta.search` describes them."""

    k: int | None
    min_score: float | None
    on_zero: OnZero
    on_progress: ProgressCallback | None = None
    exclude: Any = None
    where: Any = None
    as_dot: bool = False

    def to_request(self, shape: tuple[int, int], device: Any = None) -> SearchRequest:
        """Validate the options for `shape`, which is (query count, corpus row count)."""
        k, min_score, _, on_progress, exclude, where, as_dot = self
        return build_request(shape, k, min_score, where, exclude, on_progress, as_dot, device)


class SearchBackend(Protocol):
    """Exact searches over matrices. Every backend returns identical results."""

    def search_corpus(self, queries: Any, corpus: Any, options: SearchOptions) -> Matches:
        """Return each query's best corpus rows."""

    def find_neighbors(self, vectors: Any, options: SearchOptions) -> Matches:
        """Return each row's best other rows."""

    def find_pairs(self, left: Any, right: Any, options: SearchOptions) -> Matches:
        """Return the pairs that reach `min_score`: within `left` if `right` is `None`."""

    def map_pairs(
        self, left: Any, right: Any, options: SearchOptions, transform: PairTransform
    ) -> Iterator[Pairs]:
        """Yield `transform(chunk)` for the chunks of `find_pairs`, computed beside the data."""

    def find_groups(
        self, vectors: Any, options: SearchOptions, chain: bool, rescoring: Rescoring | None = None
    ) -> Array:
        """Return the representative of each row's group."""

    def score_pairs(self, vectors: Any, left_rows: Array, right_rows: Array) -> Array:
        """Return the cosine of `vectors[left_rows[i]]` and `vectors[right_rows[i]]`."""

    def find_duplicate_groups(self, vectors: Any) -> DuplicateGroups | None:
        """Return the large groups of identical rows, if there are any."""


class LocalBackend(SearchBackend):
    """Searches matrices in memory, on `device`, or by default on the device where they are."""

    def __init__(self, device: Any = None) -> None:
        self._device = device

    @override
    def search_corpus(self, queries: Any, corpus: Any, options: SearchOptions) -> Matches:
        device = choose_device(self._device, corpus, queries)
        queries, corpus = convert_operands(queries, corpus, ("queries", "corpus"), device)
        request = options.to_request((len(queries), len(corpus)), device)
        corpus_rows = None
        if options.where is not None:  # the direct search validates only the rows that it reads
            corpus_rows = validate_rows(corpus, "corpus", options.on_zero)
        if (matches := direct.search_corpus(queries, corpus, request, options.as_dot)) is not None:
            return matches
        query_rows = validate_rows(queries, "queries", options.on_zero, find_duplicates=False)
        if corpus_rows is None:
            corpus_rows = validate_rows(corpus, "corpus", options.on_zero)
        return engine.search_corpus(query_rows, Corpus(corpus_rows, options.as_dot), request)

    @override
    def find_neighbors(self, vectors: Any, options: SearchOptions) -> Matches:
        vectors, _, request = self._convert_operands(vectors, None, options, "vectors")
        if (matches := direct.find_neighbors(vectors, request)) is not None:
            return matches
        return engine.find_neighbors(validate_rows(vectors, "vectors", options.on_zero), request)

    @override
    def find_pairs(self, left: Any, right: Any, options: SearchOptions) -> Matches:
        left, right, request = self._convert_operands(left, right, options)
        if right is None:
            matches = direct.find_pairs(left, request)
        else:
            matches = direct.search_corpus(left, right, request, as_dot=False)
        if matches is not None:
            return matches
        return engine.find_pairs(*_validate_operands(left, right, options), request)

    def iter_pairs(self, left: Any, right: Any, options: SearchOptions) -> Iterator[Matches]:
        """Return the result of `find_pairs` in ordered chunks of bounded size."""
        left, right, request = self._convert_operands(left, right, options)
        return engine.iter_pair_chunks(*_validate_operands(left, right, options), request)

    @override
    def map_pairs(
        self, left: Any, right: Any, options: SearchOptions, transform: PairTransform
    ) -> Iterator[Pairs]:
        for matches in self.iter_pairs(left, right, options):
            yield transform(Pairs(matches.left, matches.right, matches.score))

    @override
    def find_groups(
        self, vectors: Any, options: SearchOptions, chain: bool, rescoring: Rescoring | None = None
    ) -> Array:
        vectors, _, request = self._convert_operands(vectors, None, options, "vectors")
        rows = validate_rows(vectors, "vectors", options.on_zero)
        return engine.find_groups(rows, request, chain, rescoring)

    @override
    def score_pairs(self, vectors: Any, left_rows: Array, right_rows: Array) -> Array:
        values = convert_corpus(vectors, "vectors", None)
        score = score_dense_pairs if isinstance(values, np.ndarray) else score_sparse_pairs
        return score(values, values, left_rows, right_rows)

    @override
    def find_duplicate_groups(self, vectors: Any) -> DuplicateGroups | None:
        values = convert_corpus(vectors, "vectors", None)
        return validate_rows(values, "vectors", "zero").duplicate_groups

    def _convert_operands(
        self, left: Any, right: Any, options: SearchOptions, left_name: str = "a"
    ) -> tuple[Any, Any, SearchRequest]:
        device = choose_device(self._device, right, left)
        if right is None:
            left = convert_corpus(left, left_name, device)
        else:
            left, right = convert_operands(left, right, (left_name, "b"), device)
        shape = len(left), len(left if right is None else right)
        return left, right, options.to_request(shape, device)


def _validate_operands(left: Any, right: Any, options: SearchOptions) -> tuple[Rows, Rows | None]:
    left_rows = validate_rows(left, "a", options.on_zero, find_duplicates=False)
    if right is None:
        return left_rows, None
    return left_rows, validate_rows(right, "b", options.on_zero, find_duplicates=False)


_DEFAULT_BACKEND = LocalBackend()


def create_backend(executor: Any, device: Any) -> SearchBackend:
    """Return the backend for matrices that `executor` reads, or for those in memory if `None`."""
    if executor is None:
        return LocalBackend(device)
    from costheta.vectors.sharded import ShardedBackend

    return ShardedBackend(executor, device)


def prepare_search(
    sources: Sequence[Any], names: Sequence[str], on_zero: OnZero, device: Any, client: Any
) -> tuple[SearchBackend, Sequence[Any], OnZero]:
    """Return the backend for `sources`, their matrices, and the zero policy to search them with."""
    for source in sources:
        if type(source) is not np.ndarray and needs_loading(source):
            break
    else:
        if client is None:
            return _DEFAULT_BACKEND if device is None else LocalBackend(device), sources, on_zero
    from costheta.vectors.sharded import prepare_loaded_search

    return prepare_loaded_search(sources, names, on_zero, device, client)


def load_in_memory(
    sources: Sequence[Any], names: Sequence[str], on_zero: OnZero
) -> tuple[Sequence[Any], OnZero]:
    """Return the matrices of `sources`, in memory or mapped, and the zero policy for them."""
    if not any(map(needs_loading, sources)):
        return sources, on_zero
    from costheta.vectors.sharded import load_matrices

    return load_matrices(sources, names, on_zero, None)


def needs_loading(source: Any) -> bool:
    """Return whether `source` is a path or a table, as opposed to a matrix in memory.

    It imports nothing, since arrays must be searchable without Polars.
    """
    if isinstance(source, list | tuple):
        first_item = source[0] if source else 0
        return not isinstance(first_item, float | int | list) and needs_loading(first_item)
    if isinstance(source, str):
        return bool(_PATH_PATTERN.search(source)) or os.path.exists(source)  # noqa: PTH110
    if is_instance(source, "pandas", "DataFrame"):
        return any(dtype.kind not in "fiub" for dtype in source.dtypes)
    if is_instance(source, "polars", "DataFrame"):
        return not all(dtype.is_numeric() or dtype.to_python() is bool for dtype in source.dtypes)
    return (
        isinstance(source, os.PathLike | Iterator)
        or is_instance(source, "dask.dataframe", "DataFrame")
        or is_instance(source, "polars", "LazyFrame")
        or is_instance(source, "costheta.io.shards", "Files")
        or hasattr(source, "__costheta_dataset__")
        or hasattr(source, "column_names")
    )
