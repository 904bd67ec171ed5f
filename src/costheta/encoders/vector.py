"""Columns that contain vectors already, and the weighted concatenation of columns."""

__lazy_modules__ = ["costheta.distributed.blocks"]

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.datasets.fields import Field
from costheta.distributed.blocks import compute_valid_mask, validate_shards
from costheta.distributed.shards import Shards
from costheta.encoders.base import EncodedColumn, Encoder
from costheta.engine.progress import ProgressCallback
from costheta.tables.vectors import VectorColumn, extract_vectors, validate_vectors
from costheta.validation.checks import OnZero, check_dimension_counts
from costheta.validation.conversion import is_sparse, to_array
from costheta.vectors.formulas import normalize


def concatenate_weighted_columns(
    weights: Sequence[float], are_normalized: Sequence[bool], *matrices: Any
) -> Any:
    """Return the rows `[sqrt(w_1) * u_1, ..., sqrt(w_n) * u_n]`, where `u_i` is a unit vector.

    The cosine of two such rows is the weighted mean of their columns' cosines. A single matrix is
    returned unchanged.
    """
    if len(matrices) == 1:
        return matrices[0]
    parts = []
    for matrix, weight, is_normalized in zip(matrices, weights, are_normalized, strict=True):
        if matrix.shape[0] and not is_normalized:
            matrix = normalize(matrix, on_zero="zero")
        parts.append(matrix * math.sqrt(weight))
    if not any(map(is_sparse, parts)):
        return np.hstack(parts)
    from scipy import sparse

    return sparse.hstack(list(map(sparse.csr_array, parts)), "csr")


class VectorEncoder(Encoder):
    """Validates the vectors of each field. It is chosen by the data, and never by `kind`."""

    def encode_fields(
        self, fields: Sequence[Field], on_progress: ProgressCallback | None
    ) -> list[EncodedColumn]:
        read_columns = [self._read_field(field) for field in fields]
        nonempty_columns = (column for column in read_columns if column and column.vectors.shape[0])
        dimension_count = next((column.vectors.shape[1] for column in nonempty_columns), 1)
        columns: list[EncodedColumn] = []
        for field, column in zip(fields, read_columns, strict=True):
            if column is None or not len(field.dataset):
                zeros = np.zeros((len(field.dataset), dimension_count), np.float32)
                column = EncodedColumn.from_vectors(zeros)
            columns.append(column)
            check_dimension_counts(
                fields[0].dataset.name,
                columns[0].vectors.shape[1],
                field.dataset.name,
                column.vectors.shape[1],
            )
        is_local = fields[0].partitioning is None
        if is_local and any(is_sparse(column.vectors) for column in columns):
            from scipy.sparse import csr_array

            return [replace(column, vectors=csr_array(column.vectors)) for column in columns]
        return columns

    def _read_field(self, field: Field) -> EncodedColumn | None:
        """Return the field's vectors, or `None` for a column of text whose cells are all empty."""
        if not field.contains_vectors:
            if any(map(str.strip, field.get_texts())):
                raise ValueError(
                    f"Column {field.columns[0]!r} of {field.dataset.name} contains text, and is "
                    "compared with vectors. Select columns of the same kind."
                )
            return None
        on_zero = self.options.on_zero
        if on_zero == "raise":
            on_zero = field.dataset.on_zero or on_zero
        column = field.get_vectors()
        if isinstance(column.vectors, Shards):
            validate_shards(column.vectors, column.location, on_zero)
            return EncodedColumn(column.vectors, compute_valid_mask(column.vectors, on_zero))
        return EncodedColumn(column.vectors, validate_vectors(column, on_zero))


@dataclass(frozen=True)
class VectorColumns:
    """The searched vector columns of a collection, as one vector for each row."""

    weights: dict[str, float]
    dimension_counts: dict[str, int]  # 0 until there has been a row
    on_zero: OnZero

    def infer_dimension_counts(self, frame: pl.DataFrame) -> Self:
        """Return a copy with the dimension counts of `frame`, if they are not known yet."""
        if all(self.dimension_counts.values()) or not len(frame):
            return self
        counts = {name: self._read_column(frame, name).vectors.shape[1] for name in self.weights}
        return replace(self, dimension_counts=counts)

    def encode_rows(self, frame: pl.DataFrame) -> tuple[Array, Array]:
        """Return the vectors to store, and the mask of the rows with no vector in any column."""
        columns = {name: self._read_column(frame, name) for name in self.weights}
        missing_mask = np.ones(len(frame), np.bool_)
        for name, column in columns.items():
            self._validate_column(name, column, "the new rows")
            missing_mask &= False if column.missing_mask is None else column.missing_mask
        matrices = [column.vectors for column in columns.values()]
        if missing_mask.any():  # the storage format has ones in such a row
            matrices = [np.where(missing_mask[:, None], 1, matrix) for matrix in matrices]
        return self._concatenate(matrices), missing_mask

    def encode_queries(self, queries: Any) -> Any:
        """Return one matrix from vectors for all columns, or from a mapping with each column's."""
        if not isinstance(queries, Mapping):
            if len(self.weights) == 1:
                return queries
            queries = dict.fromkeys(self.weights, queries)
        if set(queries) != set(self.weights):
            raise ValueError(
                f"queries has the keys {list(queries)}. Pass vectors for each of "
                f"{list(self.weights)}."
            )
        matrices = [np.atleast_2d(to_array(queries[name], "queries")) for name in self.weights]
        for name, matrix in zip(self.weights, matrices, strict=True):
            self._validate_column(name, VectorColumn(matrix, "queries"), "queries")
        if len(row_counts := set(map(len, matrices))) > 1:
            raise ValueError(
                f"The columns of queries differ in number of rows: {sorted(row_counts)}. "
                "Pass as many for each."
            )
        return self._concatenate(matrices)

    def _read_column(self, frame: pl.DataFrame, name: str) -> VectorColumn:
        return extract_vectors(frame[name], f"Column {name!r}", self.dimension_counts[name])

    def _validate_column(self, name: str, column: VectorColumn, description: str) -> None:
        if expected_count := self.dimension_counts[name]:
            actual_count = column.vectors.shape[1]
            check_dimension_counts(description, actual_count, f"column {name!r}", expected_count)
        validate_vectors(column, self.on_zero)

    def _concatenate(self, matrices: list[Array]) -> Array:
        if len(matrices) > 1:
            # With one dtype for all, a row's vector is independent of the rest of its batch.
            matrices = [matrix.astype(np.float64) for matrix in matrices]
        weights = list(self.weights.values())
        return concatenate_weighted_columns(weights, [False] * len(weights), *matrices)
