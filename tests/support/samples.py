"""Seeded vectors, in distributions that are hard to screen and in common memory layouts."""

import numpy as np


def make_noise(rng, row_count, dimension_count):
    return rng.standard_normal((row_count, dimension_count))


def make_embeddings(rng, row_count, dimension_count):
    """Return clusters with a decaying spectrum, like a model's output."""
    centroids = make_noise(rng, row_count // 8 + 1, dimension_count)
    labels = rng.integers(len(centroids), size=row_count)
    rows = centroids[labels] + 0.5 * make_noise(rng, row_count, dimension_count)
    rotation, _ = np.linalg.qr(make_noise(rng, dimension_count, dimension_count))
    return rows / np.sqrt(np.arange(2, dimension_count + 2)) @ rotation


def make_dominant_dimension_rows(rng, row_count, dimension_count):
    rows = make_noise(rng, row_count, dimension_count)
    rows[:, dimension_count // 2] *= 50
    return rows


def make_shared_direction_rows(rng, row_count, dimension_count):
    return make_noise(rng, row_count, dimension_count) + 8 * make_noise(rng, 1, dimension_count)


def make_duplicate_rows(rng, row_count, dimension_count):
    """Return rows of which about half equal one of two vectors."""
    rows = make_noise(rng, row_count, dimension_count)
    is_duplicate = rng.random(row_count) < 0.5
    originals = make_noise(rng, 2, dimension_count)
    rows[is_duplicate] = originals[rng.integers(2, size=is_duplicate.sum())]
    return rows


def make_near_ties(rng, row_count, dimension_count):
    """Return clusters whose rows differ by far less than an int8 quantization step."""
    centroids = make_noise(rng, 12, dimension_count)
    labels = rng.integers(12, size=row_count)
    return centroids[labels] + 1e-3 * make_noise(rng, row_count, dimension_count)


def make_small_integers(rng, row_count, dimension_count):
    """Return nonzero rows with many exact ties between distinct rows."""
    rows = rng.integers(-1, 3, (row_count, dimension_count)).astype(float)
    rows[:, 0] = rng.choice([-1, 1, 2], row_count)
    return rows


def make_uneven_norm_rows(rng, row_count, dimension_count):
    rows = make_embeddings(rng, row_count, dimension_count)
    return rows * 10.0 ** rng.uniform(-3, 3, (row_count, 1))


DISTRIBUTIONS = [
    make_noise,
    make_embeddings,
    make_dominant_dimension_rows,
    make_shared_direction_rows,
    make_duplicate_rows,
    make_near_ties,
    make_small_integers,
    make_uneven_norm_rows,
]


def as_dtype(rows, dtype):
    """Convert `rows` to `dtype`, scaled to its range, with no zero row."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        rows = rows > 0
    elif dtype.kind in "iu" or dtype == np.float16:
        rows = rows / np.abs(rows).max(axis=1, keepdims=True) * 100
        if dtype.kind == "u":
            rows = np.abs(rows) * 2.5
    rows = rows.astype(dtype)
    rows[~rows.any(axis=1), 0] = 1
    return rows


def to_read_only(rows):
    rows = rows.copy()
    rows.setflags(write=False)
    return rows


def to_row_strided(rows):
    return rows.repeat(2, axis=0)[::2]


def to_column_strided(rows):
    return rows.repeat(2, axis=1)[:, ::2]


def to_negative_stride(rows):
    return rows[::-1].copy()[::-1]


def to_swapped_byte_order(rows):
    return rows.astype(rows.dtype.newbyteorder())


LAYOUTS = [
    to_read_only,
    np.asfortranarray,
    to_row_strided,
    to_column_strided,
    to_negative_stride,
    to_swapped_byte_order,
]
