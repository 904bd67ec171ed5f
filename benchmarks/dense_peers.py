"""Exact dense searches in other libraries, each in its fastest known configuration.

Inputs are float32 unit vectors, so the dot product equals the cosine. A top-k search returns
scores in descending order. A threshold search returns (left, right, score) arrays.
"""

import faiss
import numpy as np

try:
    import torch
except ImportError:
    torch = None

_QUERY_BLOCK_SIZE = 256
_MIN_TORCH_TILE_ROWS = 4096
_PAIR_TILE_ROWS = 2048


def normalize_rows(rows):
    unit_vectors = np.array(rows, np.float32, order="C")
    faiss.normalize_L2(unit_vectors)
    return unit_vectors


def build_faiss_flat_index(corpus):
    index = faiss.IndexFlatIP(corpus.shape[1])
    index.add(corpus)
    return index


def prepare_panorama_search(corpus):
    """Return a Panorama search after a PCA rotation, uncentered to preserve dot products."""
    sample = corpus[:: max(1, len(corpus) // 20_000)].astype(np.float64)
    _, eigenvectors = np.linalg.eigh(sample.T @ sample)
    rotation = eigenvectors[:, ::-1].astype(np.float32)
    index = faiss.IndexFlatIPPanorama(corpus.shape[1], 8, 1024)
    index.add(corpus @ rotation)
    return lambda queries, k: index.search(queries @ rotation, k)[0]


def search_with_faiss_knn(queries, corpus, k):
    return faiss.knn(queries, corpus, k, faiss.METRIC_INNER_PRODUCT)[0]


def search_with_numpy(queries, corpus, k):
    score_blocks = []
    for start in range(0, len(queries), _QUERY_BLOCK_SIZE):
        scores = queries[start : start + _QUERY_BLOCK_SIZE] @ corpus.T
        top_indices = np.argpartition(scores, -k, axis=1)[:, -k:]
        top_scores = np.take_along_axis(scores, top_indices, axis=1)
        score_blocks.append(-np.sort(-top_scores, axis=1))
    return np.concatenate(score_blocks)


def search_with_torch(queries, corpus, k):
    queries, corpus = torch.from_numpy(queries), torch.from_numpy(corpus)
    tiles = corpus.split(max(_MIN_TORCH_TILE_ROWS, (1 << 22) // len(queries), 16 * k))
    tile_scores = [(queries @ tile.T).topk(min(k, len(tile))).values for tile in tiles]
    if len(tile_scores) == 1:
        return tile_scores[0].numpy()
    return torch.cat(tile_scores, dim=1).topk(k).values.numpy()


def prepare_top_k_searches(corpus):
    """Return each peer's search of `corpus`, as a function of `queries` and `k`."""
    flat_index = build_faiss_flat_index(corpus)
    searches = {
        "faiss Flat": lambda queries, k: flat_index.search(queries, k)[0],
        "NumPy": lambda queries, k: search_with_numpy(queries, corpus, k),
    }
    if torch is not None:
        searches["torch"] = lambda queries, k: search_with_torch(queries, corpus, k)
    return searches


def find_pairs_with_numpy(rows, min_score):
    """Score only the tiles of the upper triangle."""
    tile_pairs = []
    for left_start in range(0, len(rows), _PAIR_TILE_ROWS):
        left_rows = rows[left_start : left_start + _PAIR_TILE_ROWS]
        for right_start in range(left_start, len(rows), _PAIR_TILE_ROWS):
            scores = left_rows @ rows[right_start : right_start + _PAIR_TILE_ROWS].T
            left, right = np.divmod(np.flatnonzero(scores >= min_score), scores.shape[1])
            is_upper = left + left_start < right + right_start
            pair_scores = scores[left, right][is_upper]
            tile_pairs.append(
                (left[is_upper] + left_start, right[is_upper] + right_start, pair_scores)
            )
    return tuple(map(np.concatenate, zip(*tile_pairs, strict=True)))


def find_pairs_with_faiss(rows, min_score):
    offsets, scores, right = build_faiss_flat_index(rows).range_search(rows, min_score)
    left = np.arange(len(rows)).repeat(np.diff(offsets).astype(np.int64))
    is_upper = left < right
    return left[is_upper], right[is_upper], scores[is_upper]
