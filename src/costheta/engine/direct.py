"""The fast path for few queries or few rows, with no validation pass and no prepared screen.

Each function returns `None` if the caller must use `engine.search` instead.
"""

import math
from collections.abc import Callable

import numpy as np

from costheta._typing import Array
from costheta.engine import hits, planner, threads
from costheta.engine.hits import Pairs
from costheta.engine.join import SearchRequest
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressTracker
from costheta.engine.screens.blas import compute_rounding_error_bound
from costheta.kernels import direct as kernels

_ALL_ROWS = np.empty(0, np.int64)
_TASK_PRODUCTS = 1 << 28
_CACHE_VALUES = 1 << 19  # the corpus values of a task, which each query block reads again

# (k, min_score, as_dot, error bound)
_KernelOptions = tuple[int, float, bool, float]


def search_corpus(
    queries: Array,
    corpus: Array,
    request: SearchRequest,
    as_dot: bool,
    prepared_screen_type: planner.ScreenType | None = None,
    verify_rows: Callable[[Array | None], None] | None = None,
) -> Matches | None:
    """Return each query's hits, or `None` if a `Join` is faster or required.

    `verify_rows` is the `Rows.verify_rows` of `corpus`.
    """
    row_count, dimension_count = corpus.shape
    k = request.k or row_count
    if request.device or request.exclude is not None or not isinstance(corpus, np.ndarray):
        return None
    if k > kernels.MAX_K or dimension_count > kernels.MAX_DIMENSION_COUNT:
        return None
    allowed_count = row_count if request.where is None else int(np.count_nonzero(request.where))
    if not (allowed_count and len(queries)):
        return None
    workload = planner.Workload(len(queries), allowed_count, dimension_count, request.k or 1)
    cost = planner.plan_direct_search(workload, prepared_screen_type, row_count)
    if cost is None:
        return None

    error_bound = 2 * compute_rounding_error_bound(dimension_count)
    options = min(k, allowed_count), request.min_score, as_dot, error_bound
    row_indices = _ALL_ROWS if request.where is None else request.where.nonzero()[0]
    if verify_rows is not None:
        verify_rows(None if request.where is None else row_indices)
    if cost < threads.MIN_NANOSECONDS_PER_THREAD and request.on_progress is None:
        pairs = _search_top_k(queries, corpus, row_indices, options)
    else:
        if row_indices is _ALL_ROWS:
            row_indices = np.arange(row_count)
        pairs = _search_top_k_in_parallel(queries, corpus, row_indices, options, cost, request)
    return None if pairs is None else Matches(*pairs, (len(queries), row_count))


def find_neighbors(vectors: Array, request: SearchRequest) -> Matches | None:
    """Return each row's hits among the other rows.

    Each pair is scored twice, which for so few rows costs less than setting up a symmetric join.
    """
    if len(vectors) > kernels.MAX_K:
        return None
    k = request.k or len(vectors)
    request_with_self = request._replace(k=min(k + 1, len(vectors)))
    matches = search_corpus(vectors, vectors, request_with_self, as_dot=False)
    if matches is None:
        return None
    neighbors = matches.where(matches.left != matches.right)
    # A row with over k earlier duplicates is not among its own hits, so it still has k + 1.
    return neighbors.where(neighbors.rank <= k)


def find_pairs(vectors: Array, request: SearchRequest) -> Matches | None:
    """Return the pairs within `vectors` with `left < right`."""
    matches = search_corpus(vectors, vectors, request, as_dot=False)
    return None if matches is None else matches.where(matches.left < matches.right)


def _search_top_k(
    queries: Array, corpus: Array, row_indices: Array, options: _KernelOptions
) -> Pairs | None:
    capacity = len(queries) * options[0]
    columns = np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity)
    hit_count = kernels.search_top_k(queries, corpus, row_indices, options, columns)
    return None if hit_count == kernels.NEEDS_FALLBACK else hits.truncate_pairs(columns, hit_count)


class _FallbackError(Exception):
    """Cancels the other tasks after the kernel has returned `NEEDS_FALLBACK`."""


def _search_top_k_in_parallel(
    queries: Array,
    corpus: Array,
    row_indices: Array,
    options: _KernelOptions,
    cost: float,
    request: SearchRequest,
) -> Pairs | None:
    query_count, row_count, dimension_count = len(queries), len(row_indices), corpus.shape[1]
    block_size = kernels.QUERY_BLOCK_SIZE
    worker_count = threads.choose_thread_count(cost)
    is_split_by_query = query_count >= row_count // 4
    if is_split_by_query:
        product_count = query_count * row_count * (dimension_count + 64)
        task_count = max(worker_count, product_count // _TASK_PRODUCTS)
        chunks = threads.split_for_threads(range(query_count), task_count, cost, block_size)
        tasks = [(chunk, range(row_count)) for chunk in chunks if chunk]
    else:
        task_values = _TASK_PRODUCTS // block_size if query_count <= block_size else _CACHE_VALUES
        tasks_per_worker = math.ceil(row_count * dimension_count / task_values / worker_count)
        chunks = threads.split_for_threads(range(row_count), tasks_per_worker * worker_count, cost)
        tasks = [(range(query_count), chunk) for chunk in chunks if chunk]
    progress = ProgressTracker(request.on_progress, len(tasks))

    def run_task(task: tuple[range, range]) -> Pairs:
        query_range, row_range = task
        task_queries = queries[query_range.start : query_range.stop]
        task_row_indices = row_indices[row_range.start : row_range.stop]
        pairs = _search_top_k(task_queries, corpus, task_row_indices, options)
        if pairs is None:
            raise _FallbackError
        progress.record_work(1)
        return Pairs(pairs.left + query_range.start, pairs.right, pairs.score)

    try:
        task_results = threads.run_tasks(run_task, tasks, worker_count)
    except _FallbackError:
        return None
    if is_split_by_query or len(task_results) == 1:
        return hits.concatenate_pairs(task_results)
    return hits.merge_pairs(task_results, range(query_count), options[0])
