"""Searches on a CUDA device, compared with PyTorch's matmul and topk.

The peers receive unit vectors that are already on the device, in the peer's dtype. Every time
includes the transfer of the hits to the host.
"""

from functools import partial

import numpy as np
import torch
from agreement import FLOAT32_TOLERANCE, find_pair_mismatch, find_score_mismatch
from harness import Comparison, format_shape
from torch.nn.functional import normalize

import costheta as ct

MAX_QUERY_COUNT = 10_000
FLOAT16_TOLERANCE = 2e-3

# (query count, row count) of one tile of scores.
DEFAULT_TILE_SHAPE = (2048, 1 << 20)
FILTER_TILE_SHAPE = (MAX_QUERY_COUNT, 1 << 17)
TILE_SHAPES = [(256, 1 << 20), DEFAULT_TILE_SHAPE, (MAX_QUERY_COUNT, 1 << 13), FILTER_TILE_SHAPE]
PAIR_TILE_ROWS = 1 << 15


def _concatenate_to_host(blocks):
    tensor = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
    return tensor.cpu().numpy()


def search_with_torch(queries, corpus, k, tile_shape=DEFAULT_TILE_SHAPE):
    """Return the top `k` scores and row indices of each query."""
    tile_query_count, tile_row_count = tile_shape
    score_blocks, index_blocks = [], []
    for query_block in queries.split(tile_query_count):
        tile_hits = [
            (query_block @ tile.T).topk(min(k, len(tile))) for tile in corpus.split(tile_row_count)
        ]
        scores, row_indices = tile_hits[0]
        if len(tile_hits) > 1:
            scores, order = torch.cat([hits.values for hits in tile_hits], 1).topk(k)
            tile_indices = [hits.indices + i * tile_row_count for i, hits in enumerate(tile_hits)]
            row_indices = torch.cat(tile_indices, 1).gather(1, order)
        score_blocks.append(scores)
        index_blocks.append(row_indices)
    return _concatenate_to_host(score_blocks), _concatenate_to_host(index_blocks)


def find_pairs_with_torch(rows, min_score):
    """Score only the tiles of the upper triangle."""
    tile_pairs = []
    for left_start in range(0, len(rows), PAIR_TILE_ROWS):
        left_rows = rows[left_start : left_start + PAIR_TILE_ROWS]
        for right_start in range(left_start, len(rows), PAIR_TILE_ROWS):
            scores = left_rows @ rows[right_start : right_start + PAIR_TILE_ROWS].T
            left, right = (scores >= min_score).nonzero().T
            is_upper = left + left_start < right + right_start
            pair_scores = scores[left, right][is_upper]
            tile_pairs.append(
                (left[is_upper] + left_start, right[is_upper] + right_start, pair_scores)
            )
    return tuple(torch.cat(column).cpu().numpy() for column in zip(*tile_pairs, strict=True))


def _build_comparison(
    name,
    search,
    queries,
    corpus,
    k=10,
    peer_dtype=torch.float32,
    tile_shapes=(DEFAULT_TILE_SHAPE,),
):
    """Compare `search(queries)` with torch. Each of `tile_shapes` counts as a separate peer."""
    dtype_name = str(peer_dtype).replace(".", " ")
    peer_inputs = queries.to(peer_dtype), corpus.to(peer_dtype)
    peer_runs = {}
    for tile_shape in tile_shapes:
        peer_name = f"{dtype_name} {tile_shape}" if len(tile_shapes) > 1 else dtype_name
        peer_runs[peer_name] = partial(search_with_torch, *peer_inputs, k, tile_shape)
    tolerance = FLOAT16_TOLERANCE if peer_dtype == torch.float16 else FLOAT32_TOLERANCE

    def find_mismatch(matches, peer_hits):
        return find_score_mismatch(matches, peer_hits[0], tolerance)

    return Comparison(name, partial(search, queries), peer_runs, find_mismatch)


def _build_unindexed_comparison(size, queries, corpus):
    return _build_comparison(
        f"`search` without an index, {size}", lambda rows: ct.search(rows, corpus), queries, corpus
    )


def _split_queries(vectors):
    rows = normalize(torch.as_tensor(vectors, device="cuda"))
    permutation = torch.from_numpy(np.random.default_rng(0).permutation(len(rows))).cuda()
    query_count = min(MAX_QUERY_COUNT, len(rows) // 10)
    return rows[permutation[:query_count]], rows[permutation[query_count:].sort().values]


def _generate_noise(*shape):
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(2))


def iter_search_comparisons(gpu_embeddings):
    device_rows = torch.from_numpy(gpu_embeddings).cuda()
    remapped_rows = torch.tanh(2 * device_rows @ _generate_noise(device_rows.shape[1], 768))
    for rows in (device_rows, remapped_rows):
        queries, corpus = _split_queries(rows)
        search = ct.Index(corpus, copy=False).search
        size = f"{len(queries):,} queries, {format_shape(corpus)}"
        yield _build_comparison(
            f"`Index.search`, {size}", search, queries, corpus, tile_shapes=TILE_SHAPES
        )
        yield _build_comparison(
            f"`Index.search`, {size}, peer in float16",
            search,
            queries,
            corpus,
            peer_dtype=torch.float16,
            tile_shapes=TILE_SHAPES,
        )
        yield _build_unindexed_comparison(size, queries, corpus)
        yield _build_comparison(
            f"`Index.search`, one query, {format_shape(corpus)}", search, queries[:1], corpus
        )

    corpus = _split_queries(device_rows)[1]
    yield Comparison(
        f"`pairs` at 0.9, {format_shape(corpus)}",
        partial(ct.pairs, corpus, min_score=0.9),
        {"torch float32 triangle": partial(find_pairs_with_torch, corpus, 0.9)},
        partial(find_pair_mismatch, min_score=0.9),
    )


def iter_size_comparisons(gpu_embeddings):
    queries, corpus = _split_queries(gpu_embeddings)
    # A row count of None selects the whole corpus.
    indexed_sizes = [(32, None), (1000, None), (1, 10_000), (100, 10_000), (1000, 100_000)]
    for query_count, row_count in indexed_sizes:
        rows = corpus[:row_count]
        name = f"`Index.search`, {query_count:,} x {len(rows):,} rows"
        yield _build_comparison(name, ct.Index(rows).search, queries[:query_count], rows)
    for query_count, row_count in [(1, None), (100, 10_000)]:
        rows = corpus[:row_count]
        size = f"{query_count:,} x {len(rows):,} rows"
        yield _build_unindexed_comparison(size, queries[:query_count], rows)

    rows = corpus[:200_000]
    yield Comparison(
        f"`neighbors`, {format_shape(rows)}",
        partial(ct.neighbors, rows),
        {"torch float32": lambda: search_with_torch(rows, rows, 11)[0][:, 1:]},
        find_score_mismatch,
    )

    host_corpus = corpus.cpu().numpy()

    def upload_and_search():
        return search_with_torch(queries, torch.from_numpy(host_corpus).cuda(), 10)[0]

    yield Comparison(
        "`search` without an index, corpus in host memory",
        partial(ct.search, queries, host_corpus),
        {"torch float32": upload_and_search},
        find_score_mismatch,
    )


def _iter_worst_case_rows(rows):
    """Yield (name, rows), one matrix at a time to limit device memory."""
    row_count, dimension_count = rows.shape
    yield "Gaussian noise", _generate_noise(row_count, dimension_count)
    yield "One dominant dimension", rows * (1 + 59 * torch.eye(dimension_count)[7].cuda())
    yield "A shared direction", rows + 3 * normalize(_generate_noise(1, dimension_count))
    half_duplicates = rows.where(_generate_noise(row_count, 1) > 0, rows[0])
    yield "Half the rows and queries are identical", half_duplicates
    yield (
        "Half are identical, plus 1% noise",
        half_duplicates + 0.01 * rows.std() * _generate_noise(row_count, dimension_count),
    )


def iter_worst_case_comparisons(gpu_embeddings):
    device_rows = torch.from_numpy(gpu_embeddings).cuda()
    for name, rows in _iter_worst_case_rows(device_rows):
        queries, corpus = _split_queries(rows)
        yield _build_comparison(name, ct.Index(corpus, copy=False).search, queries, corpus)

    queries, corpus = _split_queries(device_rows)
    search = ct.Index(corpus, copy=False).search
    yield _build_comparison("k = 1,000", partial(search, k=1000), queries, corpus, k=1000)

    mask = _generate_noise(len(corpus)) > 2.326  # the 99th percentile of a standard normal

    def search_subset():
        return search_with_torch(queries, corpus[mask], 10, FILTER_TILE_SHAPE)[0]

    yield Comparison(
        "A 1% filter",
        partial(search, queries, where=mask),
        {"torch on the subset": search_subset},
        find_score_mismatch,
    )

    similar_queries = normalize(queries[0] + 0.05 * queries)
    sorted_corpus = corpus[(corpus @ queries[0]).argsort()]
    yield _build_comparison(
        "Corpus sorted by ascending score",
        ct.Index(sorted_corpus).search,
        similar_queries,
        sorted_corpus,
    )
