"""Encoded rows, and the adjustment of their scores for missing fields."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array
from costheta.distributed.shards import Shards
from costheta.engine.hits import Pairs
from costheta.validation.conversion import is_sparse

_BLOCK_ID_BITS = 32


@dataclass(frozen=True)
class Records:
    """Rows as the concatenation of their fields' vectors, each scaled to norm `sqrt(weight)`."""

    vectors: Any  # dense, sparse or `Shards`, with zeros for missing fields
    field_mask: Array  # (row, field): whether the field is present
    weights: Array  # (field,)
    block_ids: Array | None = None  # (row,): only rows with the same id are compared

    def __len__(self) -> int:
        return len(self.field_mask)

    @functools.cached_property
    def valid_mask(self) -> Array:
        """The rows that have at least one field."""
        return np.asarray(self.field_mask.any(axis=1))

    @property
    def is_sparse(self) -> bool:
        """Whether `vectors` is sparse."""
        if isinstance(self.vectors, Shards):
            return self.vectors.is_sparse
        return is_sparse(self.vectors)

    def take_rows(self, row_indices: Array) -> "Records":
        """Return the rows at `row_indices`, or `self` if those are all the rows in order."""
        if len(row_indices) == len(self) and (row_indices[1:] > row_indices[:-1]).all():
            return self
        block_ids = None if self.block_ids is None else self.block_ids[row_indices]
        return Records(
            self.vectors[row_indices], self.field_mask[row_indices], self.weights, block_ids
        )

    @functools.cached_property
    def missing_pattern_ids(self) -> Array:
        """An id that rows share if they lack the same fields."""
        return factorize_rows(pl.from_numpy(self.field_mask, orient="row"))

    @functools.cached_property
    def block_diagonal(self) -> "Records":
        """Sparse records with disjoint columns for each block, so that one search covers them all.

        Dense or unblocked records are unchanged.
        """
        if self.block_ids is None or not self.is_sparse:
            return self
        if isinstance(self.vectors, Shards):
            dimension_count = self.vectors.dimension_count << _BLOCK_ID_BITS
            vectors = self.vectors.map_partitions(
                _offset_columns_by_block, self.block_ids, dimension_count=dimension_count
            )
        else:
            vectors = _offset_columns_by_block(self.vectors, self.block_ids)
        return replace(self, vectors=vectors, block_ids=None)


def _offset_columns_by_block(matrix: Any, block_ids: Array) -> Any:
    """Return a CSR `matrix` with `block_id * dimension_count` added to each column index."""
    row_count, dimension_count = matrix.shape
    indices = matrix.indices + (block_ids * dimension_count).repeat(np.diff(matrix.indptr))
    shape = row_count, dimension_count << _BLOCK_ID_BITS
    return type(matrix)((matrix.data, indices, matrix.indptr), shape=shape)


def factorize_rows(keys: pl.DataFrame) -> Array:
    """Return consecutive ids from 0, such that equal rows of `keys` have equal ids."""
    ranks = keys.select(pl.struct(pl.all()).rank("dense")).to_series()
    return ranks.to_numpy().astype(np.int64) - 1


class MissingFieldMasks(NamedTuple):
    """The `field_mask` of two inputs, which converts their cosines to scores.

    For rows with the fields `A` and `B`, let `w` be the total weight of a set of fields, and
    `mean` the weighted mean of the cosines of the fields in `A & B`:

        coverage = w(A & B) / sqrt(w(A) * w(B))
        cosine = mean * coverage
        score = mean * sqrt(coverage)

    `cosine` penalizes one missing field too much, and with `mean` alone a row that has only a city
    would match every row in that city.
    """

    left: Array
    right: Array
    weights: Array

    def adjust_scores(self, cosines: Pairs) -> Array:
        """Return `cosine / sqrt(coverage)` for each pair."""
        left_mask, right_mask = self.left[cosines.left], self.right[cosines.right]
        shared_weight = (left_mask & right_mask) @ self.weights
        coverage = shared_weight / np.sqrt((left_mask @ self.weights) * (right_mask @ self.weights))
        scores = cosines.score / np.sqrt(np.where(coverage > 0, coverage, 1))
        return scores.round(12).clip(-1, 1)


def find_missing_fields(left: Records, right: Records) -> MissingFieldMasks | None:
    """Return the masks, or `None` if all valid rows have the same fields, so `score = cosine`."""
    if len(left.weights) == 1:
        return None
    masks = np.concatenate([records.field_mask[records.valid_mask] for records in (left, right)])
    if not (masks != masks[:1]).any():
        return None
    return MissingFieldMasks(left.field_mask, right.field_mask, left.weights)


def compute_min_cosine(min_score: float, missing_fields: MissingFieldMasks | None) -> float:
    """Return a lower bound on the cosine of a pair whose score reaches `min_score`.

    `mean <= 1` implies `cosine >= score ** 2` for a positive score. The margin covers rounding.
    """
    if missing_fields is None or min_score <= 0:
        return min_score
    return max(min_score * min_score - 4 * SCORE_RESOLUTION, SCORE_RESOLUTION)
