"""The search for the pairs of records that are worth comparing field by field."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array, SparseMatrix
from costheta.distributed.opening import partition_matrix
from costheta.encoders.vector import concatenate_weighted_columns
from costheta.engine.hits import Pairs, concatenate_pairs
from costheta.engine.progress import ProgressCallback, split_progress
from costheta.tasks.linkage import vectors as record_vectors
from costheta.tasks.linkage.columns import MISSING_ID
from costheta.tasks.linkage.distinct_records import DistinctRecords
from costheta.tasks.linkage.text_comparators import TextComparator
from costheta.tasks.records.encoding import ComparisonOptions
from costheta.tasks.records.records import Records
from costheta.tasks.records.searching import RecordSearcher
from costheta.vectors.backends import SearchOptions, create_backend

# The trigram search of whole records is quadratic. Beyond either limit, rare keys replace it.
MAX_TRIGRAM_PAIR_COUNT = 20_000**2
MAX_TRIGRAM_RECORD_COUNT = 200_000
_MAX_RARE_KEY_RECORD_COUNT = 8


class CandidateSearch:
    """Finds each record's nearest records by exact cosine, in one search for all missing cells.

    With a model, the nearest records by their embeddings are candidates too.
    """

    def __init__(
        self, records: DistinctRecords, weights: Sequence[float], options: ComparisonOptions
    ) -> None:
        self._records, self._options = records, options
        # A field that one table lacks would only lower the cosines between the tables.
        weighted_fields = [
            (field, weight)
            for field, weight in zip(records.fields, weights, strict=True)
            if all(field.columns.names)
        ]
        self._fields, self._weights = map(list, zip(*weighted_fields, strict=True))
        left, right = records.table_records[0], records.table_records[-1]
        right_count = len(records) if records.is_strict else len(right)
        self.is_large = (
            len(left) * right_count > MAX_TRIGRAM_PAIR_COUNT
            or len(records) > MAX_TRIGRAM_RECORD_COUNT
        )
        self.uses_keys = self.is_large and len(self._fields) > 1

    @functools.cached_property
    def lexical_vectors(self) -> SparseMatrix:
        if self.uses_keys:
            return record_vectors.build_key_vectors(self._fields, self._weights)
        return record_vectors.build_trigram_vectors(self._fields, self._weights)

    @functools.cached_property
    def _embeddings(self) -> Array | None:
        weights, matrices = [], []
        for field, weight in zip(self._fields, self._weights, strict=True):
            comparator = field.comparator
            if isinstance(comparator, TextComparator) and comparator.embeddings is not None:
                vectors = comparator.embeddings.vectors
                zero_row = np.zeros((1, vectors.shape[1]), vectors.dtype)
                weights.append(weight)
                matrices.append(np.vstack([vectors, zero_row])[field.value_ids])
        if not matrices:
            return None
        return concatenate_weighted_columns(weights, [False] * len(weights), *matrices)

    @property
    def min_rare_key_cosine(self) -> float:
        """The cosine of two records that share only an identifier, which few other records have."""
        max_squared_norm = self.lexical_vectors[[0]].power(2).sum()
        return math.log(max(len(self._records) / _MAX_RARE_KEY_RECORD_COUNT, 2)) / max_squared_norm

    @property
    def has_embeddings(self) -> bool:
        return self._embeddings is not None

    def find_candidates(
        self,
        left: Array,
        right: Array,
        k: int,
        min_cosine: float = SCORE_RESOLUTION,
        on_progress: ProgressCallback | None = None,
    ) -> tuple[Array, Array]:
        """Return sorted, distinct pairs of each of the records `left` and its `k` nearest `right`.

        The pairs that a rule makes matches are included.
        """
        if not (len(left) and len(right)):
            return left[:0], right[:0]
        searches: list[tuple[Any, Any, float]] = [(self.lexical_vectors, None, min_cosine)]
        if self._embeddings is not None:
            searches.append((self._embeddings, self._options.device, SCORE_RESOLUTION))
        callbacks = split_progress(on_progress, [1] * len(searches))
        chunks = []
        for (vectors, device, min_score), callback in zip(searches, callbacks, strict=True):
            backend = create_backend(self._options.executor, device)
            queries = self._select_records(vectors, left).block_diagonal
            if right is left and queries.block_ids is None:
                options = SearchOptions(k, min_score, "zero", callback)
                matches = backend.find_neighbors(queries.vectors, options)
            else:
                corpus = queries if right is left else self._select_records(vectors, right)
                matches = RecordSearcher(backend, min_score).find_top_k(
                    queries, corpus, k, callback
                )
            chunks.append(Pairs(left[matches.left], right[matches.right], matches.score))
        chunks += [self._join_on_key(ids, left, right, k) for ids in self._records.rules.sufficient]
        pairs = concatenate_pairs(chunks)
        return deduplicate_pairs(pairs.left, pairs.right, len(self._records))

    def _select_records(self, vectors: Any, record_indices: Array) -> Records:
        if len(record_indices) < len(self._records):
            vectors = vectors[record_indices]
        if self._options.executor is not None:
            vectors = partition_matrix(vectors, "records", self._options.executor)
        block_ids = self._records.block_ids
        return Records(
            vectors,
            np.ones((len(record_indices), 1), np.bool_),
            np.ones(1),
            None if block_ids is None else block_ids[record_indices],
        )

    def _join_on_key(self, key_ids: Array, left: Array, right: Array, k: int) -> Pairs:
        """Pair each record of `left` with the first `k` of `right` that have its key and block."""
        block_ids = self._records.block_ids
        keys = pl.DataFrame({"key": key_ids, "block": 0 if block_ids is None else block_ids})
        keys = keys.with_row_index("record")
        left_keys, right_keys = (
            keys[indices].filter(pl.col("key") != MISSING_ID) for indices in (left, right)
        )
        first_right_keys = right_keys.group_by("key", "block").head(k)
        pairs = left_keys.join(first_right_keys, ["key", "block"]).cast(pl.Int64)
        return Pairs(
            pairs["record"].to_numpy(), pairs["record_right"].to_numpy(), np.ones(len(pairs))
        )


def deduplicate_pairs(left: Array, right: Array, record_count: int) -> tuple[Array, Array]:
    """Return the distinct pairs, sorted by `left` and then by `right`."""
    pair_ids = np.sort(left.astype(np.int64) * record_count + right)
    return np.divmod(pair_ids[np.diff(pair_ids, prepend=-1) > 0], max(record_count, 1))
