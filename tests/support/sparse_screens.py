"""Patches that select and observe the sparse screens, and factories for sparse rows."""

import math

import numpy as np
from scipy import sparse

import costheta as ct
from costheta.engine import sparse_join
from costheta.engine.sparse import inverted_index
from costheta.kernels.sparse import rows as row_kernels
from costheta.kernels.sparse import screen as screen_kernels
from costheta.validation import conversion, operands
from costheta.vectors import backends, search
from tests.support import oracle

# Screen type: pruning budget ratio. "sparse pruning" never aborts, and "sparse both" aborts early
# and falls back to accumulation.
SCREEN_TYPES = {"sparse sums": 0.0, "sparse pruning": 1e9, "sparse both": 2.0}


def force_screen(screen_type, monkeypatch, spy):
    """Convert every corpus to sparse rows, and search it with `screen_type`."""

    def convert_corpus(data, name, device, original=search.convert_corpus):
        if conversion.is_sparse(data):
            return original(data, name, device)
        return conversion.sparsify_rows(conversion.to_dense_rows(data, name))

    for module in (backends, search, operands):
        monkeypatch.setattr(module, "convert_corpus", convert_corpus)
    monkeypatch.setattr(conversion, "MAX_SPARSE_DENSITY", 1)
    monkeypatch.setattr(inverted_index, "should_rank_postings", lambda *_: True)
    monkeypatch.setattr(sparse_join, "MAX_SIGNATURE_ROW_ENTRIES", math.inf)
    monkeypatch.setattr(sparse_join, "PRUNING_BUDGET_RATIO", SCREEN_TYPES[screen_type])
    install_spy(monkeypatch, spy)


def install_spy(monkeypatch, spy):
    """Record in `spy` the number of queries per sparse screen, and the number of exact scores."""

    def screen_queries(*args, original=screen_kernels.screen_queries):
        counters = args[-1]
        initial_counters = counters.copy()
        next_query = original(*args)
        increments = counters - initial_counters
        pruned_count = increments[screen_kernels.PRUNED_COUNT]
        accumulated_count = increments[screen_kernels.ACCUMULATED_COUNT]
        spy.scan_counts.update(
            {
                "sparse pruning": pruned_count,
                "sparse sums": accumulated_count,
                "sparse both": pruned_count + accumulated_count,
                "aborted": increments[screen_kernels.ABORTED_COUNT],
            }
        )
        return next_query

    def score_pairs(*args, original=row_kernels.score_pairs):
        spy.scored_pair_count += len(args[-1])
        original(*args)

    monkeypatch.setattr(screen_kernels, "screen_queries", screen_queries)
    monkeypatch.setattr(row_kernels, "score_pairs", score_pairs)


def randomize_sizes(monkeypatch, rng):
    """Set the sparse engine's block sizes and limits to random choices from `rng`."""
    for module, name, choices in [
        (sparse_join, "QUERY_BLOCK_SIZE", [7, 2048]),
        (sparse_join, "BATCH_ROWS", [50, 2048]),
        (sparse_join, "CANDIDATE_LIMIT", [1, 1 << 14]),
        (inverted_index, "LARGE_TILE_ROWS", [16, 160, 1 << 16]),
        (sparse_join, "_PRUNED_COST_PER_PRODUCT", [0, 1 << 30]),
        (inverted_index, "DENSE_COLUMN_FRACTION", [0, 1]),
        (inverted_index, "MAX_EXTRA_COLUMNS", [-(1 << 30), 1 << 16]),
    ]:
        monkeypatch.setattr(module, name, int(rng.choice(choices)))


def sparsify_rows(rows, rng):
    """Zero most values of `rows`, with Zipfian column frequencies. Equal rows stay equal."""
    unique_rows, unique_indices = np.unique(rows, axis=0, return_inverse=True)
    density_scale = rng.choice([0.5, 3, 20])
    column_densities = density_scale / rng.permutation(np.arange(1, rows.shape[1] + 1))
    keep_mask = rng.random(unique_rows.shape) < column_densities
    keep_mask[np.arange(len(unique_rows)), np.abs(unique_rows).argmax(axis=1)] = True
    if rng.random() < 0.5:
        rows = np.abs(rows)
    return rows * keep_mask[unique_indices.ravel()]


def make_documents(row_count, column_count=400, term_count=8):
    """Return CSR rows that resemble short texts: Zipfian terms, with higher weights if rare."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, column_count + 1)
    terms = rng.choice(column_count, (row_count, term_count), p=frequencies / frequencies.sum())
    coordinates = np.arange(row_count).repeat(term_count), terms.ravel()
    weights = np.log(2 + terms.ravel())
    return sparse.csr_array((weights, coordinates), shape=(row_count, column_count))


def check_sparse_search(queries, corpus, k=10):
    """Raise `OracleMismatchError` unless `ct.search` agrees with the dense oracle."""
    scores = oracle.compute_scores(queries.toarray(), corpus.toarray())
    oracle.assert_same_hits(ct.search(queries, corpus, k=k), oracle.find_hits(scores, k))
