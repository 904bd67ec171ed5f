"""The pruning screen: prefix filtering on ranked posting lists, with signatures.

A row is tested at the rarest column that it shares with the query. Its signature selects the later
query terms that it may contain. The dot product over those terms is at most

    |query terms|_2 * |row suffix|_2        (Cauchy-Schwarz), and
    |query terms|_1 * max |row suffix|      (Hölder).

Without the signature, the first bound descends along a ranked list, so a scan can stop early.
"""

import math

import numpy as np

from costheta._typing import Array
from costheta.kernels.candidates import CandidateBuffer
from costheta.kernels.jit import inline, noinline
from costheta.kernels.ranking import sort_hits
from costheta.kernels.simd import (
    LANES,
    add_where_set,
    allocate_stack_array,
    broadcast_scalar,
    find_lowest_bit,
    load_lanes,
    maximum,
    prefetch_element,
)
from costheta.kernels.sparse.inverted_index import (
    LEVEL_COUNT,
    ROW,
    SIGNATURE,
    SUFFIX_MAX,
    SUFFIX_SQUARES,
    WEIGHT,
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

ROUNDING_ERROR_BOUND = 1e-5

_MAX_TESTED_TERMS = 24  # a row is assumed to contain every later term
_PREFETCH_BATCH_ROWS = 32
_PENDING_CAPACITY = _PREFETCH_BATCH_ROWS + LANES


@inline
def _sort_terms(postings: Postings, scratch: Scratch, terms: QueryTerms, query: QueryState) -> None:
    """Sort the terms by document frequency and then by column, and fill their suffix squares."""
    sort_keys = terms.suffix_squares  # reused as scratch memory
    for term in range(query.term_count):
        column = terms.columns[term]
        sort_keys[term] = postings.indptr[column] - postings.indptr[column + 1]
    sort_hits(sort_keys[: query.term_count], terms.columns[: query.term_count])
    terms.suffix_squares[query.term_count] = 0.0
    for term in range(query.term_count - 1, -1, -1):
        weight = terms.weights[term] = scratch.table[terms.columns[term]] * query.scale
        terms.suffix_squares[term] = terms.suffix_squares[term + 1] + weight * weight


@inline
def _evaluate_rows(
    candidates: CandidateBuffer,
    corpus: ScreenedCorpus,
    scratch: Scratch,
    query: QueryState,
    row_indices: Array,
) -> int:
    """Prefetch and evaluate `row_indices`, and return the estimated cost in nanoseconds."""
    rows, cost = corpus.rows, 0
    for row in row_indices:
        prefetch_element(rows.indices, rows.indptr[row])
        prefetch_element(rows.data, rows.indptr[row])
        prefetch_element(corpus.scales, row)
        cost += 15 + rows.indptr[row + 1] - rows.indptr[row]
    for row in row_indices:
        evaluate_row(candidates, corpus, scratch, query, row)
    return cost


@noinline
def screen_by_pruning(
    candidates: CandidateBuffer,
    corpus: ScreenedCorpus,
    postings: Postings,
    ranked: RankedPostings,
    scratch: Scratch,
    terms: QueryTerms,
    query: QueryState,
    budget: int,
) -> int:
    """Add the candidates among the rows that share a column with the query.

    Return the remaining `budget`, in estimated nanoseconds. It is negative if the screen aborted.
    """
    _sort_terms(postings, scratch, terms, query)
    pending_rows, pending_count = allocate_stack_array(_PENDING_CAPACITY, np.int64), 0
    # For each tested term: its signature word and bit, and its weight's square and magnitude.
    word_offsets = allocate_stack_array(_MAX_TESTED_TERMS, np.int64)
    bit_masks = allocate_stack_array(_MAX_TESTED_TERMS, np.uint32)
    squares = allocate_stack_array(_MAX_TESTED_TERMS, np.float32)
    magnitudes = allocate_stack_array(_MAX_TESTED_TERMS, np.float32)
    threshold = get_threshold(candidates, query) - ROUNDING_ERROR_BOUND

    for term in range(query.term_count):
        if threshold > 0 and terms.suffix_squares[term] < threshold * threshold:
            break
        start, size = ranked.offsets[terms.columns[term]], ranked.sizes[terms.columns[term]]
        tested_count = min(query.term_count - term - 1, _MAX_TESTED_TERMS)
        for i in range(tested_count):
            bit = ranked.signature_bits[terms.columns[term + 1 + i]]
            word_offsets[i] = (SIGNATURE + (bit >> 5)) * size
            bit_masks[i] = 1 << (bit & 31)
            magnitudes[i] = abs(terms.weights[term + 1 + i])
            squares[i] = terms.weights[term + 1 + i] ** 2
        untested_squares = terms.suffix_squares[term + 1 + tested_count]
        untested_count = query.term_count - term - 1 - tested_count
        untested_l1_bound = math.sqrt(untested_squares * untested_count)
        initial_squares = broadcast_scalar(np.float32(untested_squares))
        initial_l1_norms = broadcast_scalar(np.float32(untested_l1_bound))

        for index in range(start, start + size, LANES):
            first_squares = (
                ranked.floats[index + WEIGHT * size] ** 2
                + ranked.floats[index + SUFFIX_SQUARES * size]
            )
            if (
                size > LANES
                and threshold > 0
                and (first_squares + 1 / LEVEL_COUNT) * terms.suffix_squares[term] < threshold**2
            ):
                break

            # The norms of the later query terms that each row may contain.
            query_squares, query_l1_norms = initial_squares, initial_l1_norms
            for i in range(tested_count):
                words = load_lanes(ranked.words, index + word_offsets[i], LANES)
                query_squares = add_where_set(query_squares, squares[i], words, bit_masks[i])
                query_l1_norms = add_where_set(query_l1_norms, magnitudes[i], words, bit_masks[i])

            # Both bounds must cover the difference between the threshold and this term's product.
            weights = load_lanes(ranked.floats, index + WEIGHT * size, LANES)
            deficits = maximum(weights * -terms.weights[term] + threshold, 0)
            row_squares = load_lanes(ranked.floats, index + SUFFIX_SQUARES * size, LANES)
            mask = query_squares * row_squares >= deficits * deficits
            row_maxima = load_lanes(ranked.floats, index + SUFFIX_MAX * size, LANES)
            mask &= query_l1_norms * row_maxima >= deficits
            mask &= (1 << min(start + size - index, LANES)) - 1
            budget -= 6 + tested_count
            while mask:
                row = int(ranked.words[index + ROW * size + find_lowest_bit(mask)])
                mask &= mask - 1
                pending_rows[pending_count] = row
                pending_count += claim_row(corpus, scratch, query, row)
                budget -= 2
            if pending_count >= _PREFETCH_BATCH_ROWS or budget < 0:
                row_batch = pending_rows[:pending_count]
                budget -= _evaluate_rows(candidates, corpus, scratch, query, row_batch)
                pending_count = 0
                threshold = get_threshold(candidates, query) - ROUNDING_ERROR_BOUND
                if budget < 0:
                    return budget
        if pending_count:
            row_batch = pending_rows[:pending_count]
            budget -= _evaluate_rows(candidates, corpus, scratch, query, row_batch)
            pending_count = 0
            threshold = get_threshold(candidates, query) - ROUNDING_ERROR_BOUND
    return max(budget, 0)
