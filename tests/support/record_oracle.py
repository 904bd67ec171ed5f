"""Tables of vector columns with missing cells and blocks, and their brute-force scores."""

import math

import numpy as np
import polars as pl

WEIGHTS = {"a": 3, "b": 1, "c": 2}
_DIMENSION_COUNT = 5


def make_table(seed, row_count, missing_fraction=0.25, center_count=6):
    """Return the columns of `WEIGHTS` and a blocking column `zone`.

    Rows lie near centers that do not depend on `seed`, and 30% of them equal their center.
    """
    rng = np.random.default_rng(seed)
    center_indices = rng.integers(center_count, size=row_count)
    is_exact = rng.random(row_count) < 0.3
    columns = {}
    for column_index, name in enumerate(WEIGHTS):
        center_rng = np.random.default_rng(column_index)
        centers = center_rng.standard_normal((center_count, _DIMENSION_COUNT))
        noise = 0.5 * rng.standard_normal((row_count, _DIMENSION_COUNT))
        noise[is_exact] = 0
        vectors = centers[center_indices] + noise
        cells = [None if rng.random() < missing_fraction else list(vector) for vector in vectors]
        columns[name] = pl.Series(cells, dtype=pl.List(pl.Float64))
    return pl.DataFrame(columns).with_columns(zone=rng.integers(3, size=row_count))


def compute_expected_scores(left, right, is_blocked):
    """Return the score of every pair of rows, with NaN for the pairs that cannot match."""
    scores = np.full((len(left), len(right)), np.nan)
    for i, left_row in enumerate(left.to_dicts()):
        for j, right_row in enumerate(right.to_dicts()):
            if not is_blocked or left_row["zone"] == right_row["zone"]:
                scores[i, j] = _score_rows(left_row, right_row)
    return scores


def _score_rows(left_row, right_row):
    """Return the weighted mean cosine of the shared columns, times sqrt(coverage)."""
    left_columns = [name for name in WEIGHTS if left_row[name]]
    right_columns = [name for name in WEIGHTS if right_row[name]]
    if not left_columns or not right_columns:
        return np.nan
    shared_columns = [name for name in left_columns if name in right_columns]
    shared_weight = _sum_weights(shared_columns)
    mean_cosine = sum(
        WEIGHTS[name] * compute_cosine(left_row[name], right_row[name]) / shared_weight
        for name in shared_columns
    )
    coverage = shared_weight / math.sqrt(_sum_weights(left_columns) * _sum_weights(right_columns))
    return round(mean_cosine * math.sqrt(coverage), 10)


def _sum_weights(column_names):
    return sum(WEIGHTS[name] for name in column_names)


def compute_cosine(left, right):
    return np.dot(left, right) / np.linalg.norm(left) / np.linalg.norm(right)
