"""Exact searches over vectors."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from costheta._typing import DaskClient, DeviceLike, SparseMatrix, VectorSourceLike
from costheta.engine import direct
from costheta.engine import search as engine
from costheta.engine.join import Corpus
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.validation.checks import OnZero, check_on_zero, validate_rows
from costheta.validation.operands import (
    choose_device,
    convert_corpus,
    convert_queries,
    copy_if_shared,
)
from costheta.validation.parameters import Metric, build_request, is_dot_metric, require_min_score
from costheta.vectors.backends import LocalBackend, SearchOptions, load_in_memory, prepare_search


def search(
    queries: VectorSourceLike,
    corpus: VectorSourceLike,
    *,
    k: int | None = 10,
    min_score: float | None = None,
    where: ArrayLike | None = None,
    exclude: SparseMatrix | ArrayLike | None = None,
    metric: Metric = "cosine",
    on_zero: OnZero = "raise",
    device: DeviceLike | None = None,
    client: DaskClient | None = None,
    progress: ProgressCallback | None = None,
) -> Matches:
    """Find each query's `k` most similar corpus rows.

    To search one corpus many times, build an `Index`.

    Args:
        queries: One vector, or one in each row: an array, a table, or files of either.
        corpus: One vector in each row, in any of the same forms.
        k: The maximum number of hits for a query, or `None` for all that reach `min_score`.
        min_score: The lowest score of a hit.
        where: A boolean for each corpus row: whether it may be a hit.
        exclude: A mask of shape (queries, corpus rows), usually sparse, of the pairs to omit.
        metric: "cosine", or "dot" if the norms are meaningful.
        on_zero: Whether a zero vector raises, has no hits ("skip") or scores 0 ("zero").
        device: Where to search, such as "cuda" or "cpu". By default, where the vectors are.
        client: A Dask client, to search on its cluster.
        progress: Called periodically with the completed fraction.

    Returns:
        The hits, sorted by query, then by descending score, then by corpus row.

    Raises:
        ZeroVectorError: If a vector is all zeros and `on_zero` is "raise".
        ValueError: If a value is not finite, or the dimension counts differ.
        TooLargeError: If the hits would not fit in memory.

    Examples:
        >>> import costheta as ct
        >>> hits = ct.search([1, 0], [[0, 1], [4, 3], [2, 0]], k=2)
        >>> hits.right.tolist(), hits.score.tolist()
        ([2, 1], [1.0, 0.8])
    """
    as_dot = is_dot_metric(metric)
    backend, (queries, corpus), on_zero = prepare_search(
        (queries, corpus), ("queries", "corpus"), _resolve_on_zero(on_zero, as_dot), device, client
    )
    options = SearchOptions(k, min_score, on_zero, progress, exclude, where, as_dot)
    return backend.search_corpus(queries, corpus, options)


class Index:
    """A corpus that is prepared once for many searches. It is safe to share between threads.

    Args:
        corpus: One vector in each row: an array, a table, or files of either.
        copy: Whether to keep a copy. Without one, `corpus` must not change while the index is in
            use. A read-only memory map is never copied.
        metric: "cosine", or "dot" if the norms are meaningful.
        on_zero: Whether a zero vector in the corpus or a query raises, has no hits ("skip") or
            scores 0 ("zero").
        device: Where to keep and search the corpus, such as "cuda". By default, where it is.

    Raises:
        ZeroVectorError: If a vector is all zeros and `on_zero` is "raise".
        ValueError: If a value is not finite.

    Examples:
        >>> import costheta as ct
        >>> ct.Index([[0, 1], [4, 3], [2, 0]])
        Index(rows=3, width=2, metric='cosine')
    """

    def __init__(
        self,
        corpus: VectorSourceLike,
        *,
        copy: bool = True,
        metric: Metric = "cosine",
        on_zero: OnZero = "raise",
        device: DeviceLike | None = None,
    ) -> None:
        as_dot = is_dot_metric(metric)
        self._on_zero = _resolve_on_zero(on_zero, as_dot)
        (matrix,), corpus_on_zero = load_in_memory([corpus], ["corpus"], self._on_zero)
        self._device = choose_device(device, matrix)
        values = convert_corpus(matrix, "corpus", self._device)
        if copy:
            values = copy_if_shared(values, matrix)
        rows = validate_rows(values, "corpus", corpus_on_zero)
        self._corpus = Corpus(rows, as_dot).prepare_index(self._device)

    def __len__(self) -> int:
        return len(self._corpus.rows)

    def __repr__(self) -> str:
        return f"Index(rows={len(self)}, width={self.width}, metric={self.metric!r})"

    @property
    def width(self) -> int:
        """The number of dimensions of each vector."""
        return self._corpus.rows.dimension_count

    @property
    def metric(self) -> Metric:
        """The metric of the scores: "cosine" or "dot"."""
        return "dot" if self._corpus.as_dot else "cosine"

    def search(
        self,
        queries: VectorSourceLike,
        *,
        k: int | None = 10,
        min_score: float | None = None,
        where: ArrayLike | None = None,
        exclude: SparseMatrix | ArrayLike | None = None,
        progress: ProgressCallback | None = None,
    ) -> Matches:
        """Find each query's `k` most similar rows.

        Args:
            queries: One vector, or one in each row: an array, a table, or files of either.
            k: The maximum number of hits for a query, or `None` for all that reach `min_score`.
            min_score: The lowest score of a hit.
            where: A boolean for each corpus row: whether it may be a hit.
            exclude: A mask of shape (queries, corpus rows), usually sparse, of the pairs to omit.
            progress: Called periodically with the completed fraction.

        Returns:
            The hits, sorted by query, then by descending score, then by corpus row.

        Raises:
            ZeroVectorError: If a query is all zeros and the index's `on_zero` is "raise".
            ValueError: If a value is not finite, or the dimension counts differ.

        Examples:
            >>> import costheta as ct
            >>> index = ct.Index([[0, 1], [4, 3], [2, 0]])
            >>> index.search([1, 0], k=2).right.tolist()
            [2, 1]
        """
        corpus, device, on_zero = self._corpus, self._device, self._on_zero
        if type(queries) is not np.ndarray:
            (queries,), on_zero = load_in_memory([queries], ["queries"], on_zero)
        values = corpus.rows.values
        query_values = convert_queries(queries, "queries", values, "the index", device)
        shape = len(query_values), len(corpus.rows)
        request = build_request(
            shape, k, min_score, where, exclude, progress, corpus.as_dot, device
        )
        if device:
            matches = engine.search_with_cuda_graph(query_values, corpus, request)
        else:
            matches = direct.search_corpus(
                query_values, values, request, corpus.as_dot, corpus.screen_type
            )
        if matches is not None:
            return matches
        query_rows = validate_rows(query_values, "queries", on_zero, find_duplicates=False)
        return engine.search_corpus(query_rows, corpus, request)


def neighbors(
    vectors: VectorSourceLike,
    *,
    k: int | None = 10,
    min_score: float | None = None,
    exclude: SparseMatrix | ArrayLike | None = None,
    on_zero: OnZero = "raise",
    device: DeviceLike | None = None,
    client: DaskClient | None = None,
    progress: ProgressCallback | None = None,
) -> Matches:
    """Find each row's `k` most similar other rows.

    Args:
        vectors: One vector in each row: an array, a table, or files of either.
        k: The maximum number of hits for a row, or `None` for all that reach `min_score`.
        min_score: The lowest score of a hit.
        exclude: A square mask, usually sparse, of the pairs to omit.
        on_zero: Whether a zero vector raises, has no hits ("skip") or scores 0 ("zero").
        device: Where to search, such as "cuda" or "cpu". By default, where the vectors are.
        client: A Dask client, to search on its cluster.
        progress: Called periodically with the completed fraction.

    Returns:
        The hits, sorted by row, then by descending score, then by neighbor.

    Raises:
        ZeroVectorError: If a vector is all zeros and `on_zero` is "raise".
        ValueError: If a value is not finite.
        TooLargeError: If the hits would not fit in memory.

    Examples:
        >>> import costheta as ct
        >>> ct.neighbors([[0, 1], [4, 3], [2, 0]], k=1).right.tolist()
        [1, 2, 1]
    """
    check_on_zero(on_zero)
    backend, (vectors,), on_zero = prepare_search((vectors,), ("vectors",), on_zero, device, client)
    return backend.find_neighbors(vectors, SearchOptions(k, min_score, on_zero, progress, exclude))


def pairs(
    a: VectorSourceLike,
    b: VectorSourceLike | None = None,
    *,
    min_score: float = 0.9,
    exclude: SparseMatrix | ArrayLike | None = None,
    on_zero: OnZero = "raise",
    device: DeviceLike | None = None,
    client: DaskClient | None = None,
    progress: ProgressCallback | None = None,
) -> Matches:
    """Find every pair of rows whose cosine reaches `min_score`.

    Args:
        a: One vector in each row: an array, a table, or files of either.
        b: The vectors to pair those of `a` with. By default, pairs are within `a`, and each is
            returned once, with `left < right`.
        min_score: The lowest score of a pair.
        exclude: A mask of shape (rows of `a`, rows of `b`), usually sparse, of the pairs to omit.
        on_zero: Whether a zero vector raises, has no pairs ("skip") or scores 0 ("zero").
        device: Where to search, such as "cuda" or "cpu". By default, where the vectors are.
        client: A Dask client, to search on its cluster.
        progress: Called periodically with the completed fraction.

    Returns:
        The pairs, sorted by left row, then by descending score, then by right row.

    Raises:
        ZeroVectorError: If a vector is all zeros and `on_zero` is "raise".
        ValueError: If a value is not finite, or the dimension counts differ.
        TooLargeError: If the pairs would not fit in memory. Use `iter_pairs` or `write_pairs`.

    Examples:
        >>> import costheta as ct
        >>> matches = ct.pairs([[0, 1], [4, 3], [2, 0]], min_score=0.7)
        >>> matches.left.tolist(), matches.right.tolist()
        ([1], [2])
    """
    check_on_zero(on_zero)
    min_score = require_min_score(min_score)
    backend, (left, right), on_zero = prepare_search((a, b), ("a", "b"), on_zero, device, client)
    options = SearchOptions(None, min_score, on_zero, progress, exclude)
    return backend.find_pairs(left, right, options)


def iter_pairs(
    a: VectorSourceLike,
    b: VectorSourceLike | None = None,
    *,
    min_score: float = 0.9,
    exclude: SparseMatrix | ArrayLike | None = None,
    on_zero: OnZero = "raise",
    device: DeviceLike | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[Matches]:
    """Iterate over the result of `pairs` in chunks of bounded size.

    Args:
        a: One vector in each row: an array, a table, or files of either.
        b: The vectors to pair those of `a` with. By default, pairs are within `a`, and each is
            returned once, with `left < right`.
        min_score: The lowest score of a pair.
        exclude: A mask of shape (rows of `a`, rows of `b`), usually sparse, of the pairs to omit.
        on_zero: Whether a zero vector raises, has no pairs ("skip") or scores 0 ("zero").
        device: Where to search, such as "cuda" or "cpu". By default, where the vectors are.
        progress: Called periodically with the completed fraction.

    Returns:
        The chunks, in order. All pairs of one row of `a` are in the same chunk.

    Raises:
        ZeroVectorError: If a vector is all zeros and `on_zero` is "raise".
        ValueError: If a value is not finite, or the dimension counts differ.

    Examples:
        >>> import costheta as ct
        >>> chunks = ct.iter_pairs([[0, 1], [4, 3], [2, 0]], min_score=0.5)
        >>> sum(len(chunk.score) for chunk in chunks)
        2
    """
    check_on_zero(on_zero)
    min_score = require_min_score(min_score)
    (left, right), on_zero = load_in_memory((a, b), ("a", "b"), on_zero)
    options = SearchOptions(None, min_score, on_zero, progress, exclude)
    return LocalBackend(device).iter_pairs(left, right, options)


def groups(
    vectors: VectorSourceLike,
    *,
    min_score: float = 0.9,
    chain: bool = False,
    on_zero: OnZero = "raise",
    device: DeviceLike | None = None,
    client: DaskClient | None = None,
    progress: ProgressCallback | None = None,
) -> NDArray[np.int64]:
    """Group similar rows around representatives (leader clustering).

    In order, each row joins its most similar earlier representative that reaches `min_score`, or
    else becomes a representative.

    Args:
        vectors: One vector in each row: an array, a table, or files of either.
        min_score: The lowest score between a row and its representative.
        chain: Whether to return connected components instead. Each is represented by its lowest
            row, from which a member may be far.
        on_zero: Whether a zero vector raises, is its own group ("skip") or scores 0 ("zero").
        device: Where to search, such as "cuda" or "cpu". By default, where the vectors are.
        client: A Dask client, to search on its cluster.
        progress: Called periodically with the completed fraction.

    Returns:
        The index of each row's representative.

    Raises:
        ZeroVectorError: If a vector is all zeros and `on_zero` is "raise".
        ValueError: If a value is not finite.

    Examples:
        >>> import costheta as ct
        >>> ct.groups([[0, 1], [4, 3], [2, 0]], min_score=0.7).tolist()
        [0, 1, 1]
    """
    check_on_zero(on_zero)
    min_score = require_min_score(min_score)
    backend, (vectors,), on_zero = prepare_search((vectors,), ("vectors",), on_zero, device, client)
    return backend.find_groups(vectors, SearchOptions(None, min_score, on_zero, progress), chain)


def _resolve_on_zero(on_zero: OnZero, as_dot: bool) -> OnZero:
    """Return the effective policy. A zero vector has a well-defined dot product."""
    check_on_zero(on_zero)
    return "zero" if as_dot else on_zero
