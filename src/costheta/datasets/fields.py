"""A field, which is what an encoder reads, and its partitions on a cluster."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.datasets.dataset import Dataset, MatrixDataset, TableShardsDataset
from costheta.distributed import opening
from costheta.distributed.executor import Executor
from costheta.distributed.shards import Shards
from costheta.tables.texts import join_row_texts
from costheta.tables.vectors import VectorColumn, find_vector_columns

_ESTIMATED_FIELD_BYTES = 2000  # of one row's vector


class Partitioning:
    """Row boundaries that all fields of a dataset share, so that their partitions align."""

    def __init__(self, dataset: Dataset, field_count: int, executor: Executor) -> None:
        self._dataset, self.executor = dataset, executor
        row_count = len(dataset)
        byte_count = row_count * field_count * _ESTIMATED_FIELD_BYTES
        self._max_partition_rows = opening.choose_partition_row_count(
            executor, row_count, byte_count
        )
        if isinstance(dataset, MatrixDataset) and isinstance(dataset.matrix, Shards):
            self._offsets = dataset.matrix.offsets
        elif isinstance(dataset, TableShardsDataset):
            readers = dataset.shards.create_readers([], self._max_partition_rows)
            self._offsets = np.cumsum([0, *(reader.row_count for reader in readers)])
        else:
            self._offsets = np.append(np.arange(0, row_count, self._max_partition_rows), row_count)

    def partition_cells(self, columns: list[str]) -> Shards:
        """Return `columns` as one frame for each partition."""
        dataset, cells = self._dataset, self._dataset.frame[columns]
        # If the shards' dtypes differ, only the concatenated table determines a cell's text.
        if isinstance(dataset, TableShardsDataset) and dataset.shards.is_schema_shared(
            cells.schema
        ):
            readers = dataset.shards.create_readers(columns, self._max_partition_rows)
            return opening.create_shards(readers, self.executor, 0, is_sparse=False)
        partitions = [
            self.executor.upload_data(cells[start:stop])
            for start, stop in itertools.pairwise(self._offsets.tolist())
        ]
        return Shards(self.executor, partitions, self._offsets, 0)

    def get_vectors(self, column: str) -> VectorColumn:
        """Return the vectors of `column`, as aligned `Shards` if they are not in memory."""
        if isinstance(self._dataset, TableShardsDataset):
            return self._dataset.get_vectors(column, self._max_partition_rows)
        return self._dataset.get_vectors(column)

    def combine_matrices(self, combine: Callable[..., Any], matrices: Sequence[Any]) -> Shards:
        """Return `combine(*rows)` for each partition. `combine` concatenates them horizontally."""
        all_shards = [
            matrix
            if isinstance(matrix, Shards)
            else opening.partition_matrix(matrix, "", self.executor, self._offsets)
            for matrix in matrices
        ]
        first_shards, *other_shards = all_shards
        if not other_shards:
            return first_shards
        return first_shards.map_partitions(
            combine,
            *other_shards,
            dimension_count=sum(shards.dimension_count for shards in all_shards),
            is_sparse=any(shards.is_sparse for shards in all_shards),
        )


class Field(NamedTuple):
    """The columns of a dataset that are encoded as one value. Several are joined as text."""

    dataset: Dataset
    columns: list[str]
    partitioning: Partitioning | None = None  # if it is encoded on a cluster

    @property
    def contains_vectors(self) -> bool:
        """Whether any of the columns has vectors."""
        if not set(self.columns).isdisjoint(self.dataset.deferred_columns):
            return True
        return bool(find_vector_columns(self.dataset.frame[self.columns]))

    def get_texts(self, row_indices: Array | None = None) -> list[str]:
        """Return the text of every row, or of those at `row_indices`."""
        cells = self.dataset.frame[self.columns]
        if row_indices is not None:
            cells = cells.select(pl.all().gather(row_indices))
        return join_row_texts(cells)

    def get_vectors(self) -> VectorColumn:
        """Return the vectors of the only column."""
        if len(self.columns) > 1:
            raise ValueError(
                f"{self.dataset.name} has vectors among {self.columns}. Select one column."
            )
        return (self.partitioning or self.dataset).get_vectors(self.columns[0])
