"""The vectors that the benchmarks search: text embeddings, and transformations of them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

MAX_QUERY_COUNT = 1000


def load_embeddings(
    corpus_name: str, read_texts: Callable[[], list[str]], cache_directory: Path, model_name: str
) -> np.ndarray:
    """Return the embeddings of `read_texts()`, which are cached in `cache_directory`."""
    path = cache_directory / f"{corpus_name}-{model_name.rpartition('/')[2]}.npy"
    if not path.exists():
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(model_name)
        vectors = model.encode(read_texts(), batch_size=128, show_progress_bar=True)
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(path, vectors)
    return np.load(path)


def split_queries(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return random rows as the queries, and the other rows, in input order, as the corpus."""
    permutation = np.random.default_rng(0).permutation(len(vectors))
    query_count = min(MAX_QUERY_COUNT, len(vectors) // 10)
    return vectors[permutation[:query_count]], vectors[np.sort(permutation[query_count:])]


def sample_rows(vectors: np.ndarray, row_count: int) -> np.ndarray:
    """Return at most `row_count` random rows, in input order."""
    permutation = np.random.default_rng(1).permutation(len(vectors))
    return vectors[np.sort(permutation[:row_count])]


def generate_noise(row_count: int, dimension_count: int) -> np.ndarray:
    """Return Gaussian rows, which have no structure that a screen can exploit."""
    return np.random.default_rng(2).standard_normal((row_count, dimension_count), np.float32)


def remap_dimensions(vectors: np.ndarray, dimension_count: int) -> np.ndarray:
    """Apply a random tanh layer, which preserves neighborhoods and has a full-rank output."""
    weights = generate_noise(vectors.shape[1], dimension_count)
    return np.tanh(2 * vectors @ weights)


def amplify_one_dimension(vectors: np.ndarray) -> np.ndarray:
    amplified = vectors.copy()
    amplified[:, 7] *= 60
    return amplified


def add_shared_direction(vectors: np.ndarray) -> np.ndarray:
    direction = generate_noise(1, vectors.shape[1])
    return vectors + 3 * direction / np.linalg.norm(direction)


def replace_half_with_duplicates(vectors: np.ndarray) -> np.ndarray:
    replaced = vectors.copy()
    replaced[np.random.default_rng(3).random(len(vectors)) < 0.5] = vectors[0]
    return replaced


def replace_half_with_near_duplicates(vectors: np.ndarray) -> np.ndarray:
    noise = 0.01 * vectors.std() * generate_noise(*vectors.shape)
    return replace_half_with_duplicates(vectors) + noise


def repeat_first_half(vectors: np.ndarray) -> np.ndarray:
    first_half = vectors[: len(vectors) // 2]
    return np.concatenate([first_half, first_half])


def sort_by_ascending_score(
    queries: np.ndarray, corpus: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return queries near `queries[0]`, and `corpus` sorted by ascending score against it."""
    return queries[0] + 0.05 * queries, corpus[np.argsort(corpus @ queries[0])]
