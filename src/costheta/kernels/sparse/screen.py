"""The sparse screening loop, which chooses between pruning and accumulation for each query.

Costs are estimates in nanoseconds.
"""

from typing import NamedTuple

from costheta._typing import Array
from costheta.kernels.candidates import UPPER_TRIANGLE, CandidateBuffer
from costheta.kernels.jit import inline, kernel
from costheta.kernels.sparse.accumulation import screen_by_accumulation
from costheta.kernels.sparse.inverted_index import (
    Postings,
    QueryState,
    QueryTerms,
    RankedPostings,
    Scratch,
    ScreenedCorpus,
    claim_row,
    evaluate_row,
    get_threshold,
)
from costheta.kernels.sparse.pruning import screen_by_pruning
from costheta.kernels.sparse.rows import Csr, scatter_row

# Indices into a task's `counters`.
PRUNED_COUNT, ABORTED_COUNT, ACCUMULATED_COUNT, WASTED_WORK, COUNTER_COUNT = range(5)

_MAX_COST_PER_CALL = 20_000_000  # the interval between checks for cancellation


class QueryBatch(NamedTuple):
    """The queries, with the values of `QueryState.scale` and `QueryState.error_bound`."""

    rows: Csr
    scales: Array  # float64 (query)
    error_bounds: Array  # float64 (query)


class ScreenSettings(NamedTuple):
    """The range of corpus rows to screen, and the limits of the screens."""

    first_row: int
    stop_row: int
    max_candidates: int
    pruning_budget_ratio: float  # the budget for pruning, relative to the cost of accumulation
    error_per_term: float  # a bound on the float32 rounding error that each term adds to a sum


@inline
def _load_query(
    candidates: CandidateBuffer,
    queries: QueryBatch,
    query_index: int,
    terms: QueryTerms,
    settings: ScreenSettings,
) -> QueryState:
    rows, scale = queries.rows, queries.scales[query_index]
    start = rows.indptr[query_index]
    term_count = rows.indptr[query_index + 1] - start
    for term in range(term_count):
        terms.columns[term] = rows.indices[start + term]
        terms.weights[term] = rows.data[start + term] * scale
    min_row = query_index + 1 if candidates.pair_filter.pair_mode == UPPER_TRIANGLE else 0
    first_row = max(settings.first_row, min_row)
    error_bound = queries.error_bounds[query_index]
    return QueryState(query_index, term_count, scale, error_bound, first_row, settings.stop_row)


@inline
def _add_zero_score_rows(
    candidates: CandidateBuffer, corpus: ScreenedCorpus, scratch: Scratch, query: QueryState
) -> int:
    """Add the unvisited rows that score 0, and return the number of rows examined.

    These rows tie, so only the first k can be hits.
    """
    remaining_count = candidates.thresholds.k or query.stop_row
    for row in range(query.first_row, query.stop_row):
        previous_size = candidates.size[0]
        is_claimed = claim_row(corpus, scratch, query, row)
        if is_claimed and not evaluate_row(candidates, corpus, scratch, query, row):
            remaining_count -= candidates.size[0] - previous_size
            if not remaining_count:
                return row - query.first_row
    return query.stop_row - query.first_row


@kernel
def screen_queries(
    candidates: CandidateBuffer,
    queries: QueryBatch,
    query_range: tuple[int, int],
    corpus: ScreenedCorpus,
    postings: Postings,
    ranked: RankedPostings | None,
    scratch: Scratch,
    terms: QueryTerms,
    settings: ScreenSettings,
    counters: Array,
) -> int:
    """Add the candidates of the queries in `query_range`, and return the next query to screen.

    The loop stops early if `settings.max_candidates` or `_MAX_COST_PER_CALL` is exceeded.
    """
    total_cost = 0
    for query_index in range(query_range[0], query_range[1]):
        if candidates.size[0] > settings.max_candidates or total_cost > _MAX_COST_PER_CALL:
            return query_index
        query = _load_query(candidates, queries, query_index, terms, settings)
        scratch.current_stamp[0] += 1
        scatter_row(queries.rows, query_index, scratch.table, True)

        # Estimate the cost of accumulation. A dense column counts as one posting per ten rows.
        posting_count = 0
        for column in terms.columns[: query.term_count]:
            list_size = postings.indptr[column + 1] - postings.indptr[column] - 1
            is_sparse = postings.dense_indices[column] < 0
            posting_count += list_size if is_sparse else len(corpus.scales) // 10
        row_count = max(query.stop_row - query.first_row, 0)
        cost = posting_count * row_count // max(len(corpus.scales), 1)

        # An aborted attempt adds its budget to the wasted work, which disables pruning while it
        # exceeds 4 budgets. Successful pruning and accumulation both reduce it.
        budget, remaining_budget = int(settings.pruning_budget_ratio * cost), -1
        if ranked is not None:  # noqa: SIM102 (Numba eliminates this branch only if it is separate)
            if (
                budget > 20 * query.term_count
                and not query.error_bound
                and counters[WASTED_WORK] <= 4 * budget
            ):
                remaining_budget = screen_by_pruning(
                    candidates, corpus, postings, ranked, scratch, terms, query, budget
                )
                counters[PRUNED_COUNT if remaining_budget >= 0 else ABORTED_COUNT] += 1
                waste_change = budget if remaining_budget < 0 else -remaining_budget
                counters[WASTED_WORK] = max(counters[WASTED_WORK] + waste_change, 0)
                total_cost += budget - remaining_budget
        if remaining_budget < 0:
            screen_by_accumulation(
                candidates, corpus, postings, scratch, terms, query, cost, settings.error_per_term
            )
            counters[ACCUMULATED_COUNT] += 1
            counters[WASTED_WORK] -= min(cost >> 5, counters[WASTED_WORK])
            total_cost += cost + 100 * query.term_count
        if get_threshold(candidates, query) <= 0:
            total_cost += 20 * _add_zero_score_rows(candidates, corpus, scratch, query)
        scatter_row(queries.rows, query_index, scratch.table, False)
    return query_range[1]
