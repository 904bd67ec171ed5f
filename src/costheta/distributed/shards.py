"""A row-partitioned array whose partitions are in files or on workers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from costheta._typing import Array
from costheta.distributed.executor import Executor, TaskHandle
from costheta.io.shards import MaskedVectors, PartitionReader
from costheta.validation.conversion import is_sparse

Partition = TaskHandle  # or a `PartitionReader`


@dataclass(frozen=True, eq=False)
class Shards:
    """Non-empty partitions of rows, with the `shape` and row indexing of an array."""

    executor: Executor
    partitions: list[Partition]
    offsets: Array  # partition i contains the rows `offsets[i] : offsets[i + 1]`
    dimension_count: int
    is_sparse: bool = False

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, row_indices: Array) -> "Shards":
        row_count = len(row_indices)
        partition_row_count = int(np.diff(self.offsets).max(initial=1))
        offsets = np.append(np.arange(0, row_count, partition_row_count), row_count)
        return self.take_rows(row_indices, offsets)

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the dimension count."""
        return len(self), self.dimension_count

    def map_partitions(self, task: Callable[..., Any], *operands: Any, **changes: Any) -> "Shards":
        """Apply `task` to each partition and the same rows of `operands`.

        An operand is an array, or shards with the same offsets. `changes` replaces fields of the
        result, such as `dimension_count`.
        """
        partitions = list(self._submit_partition_tasks(task, operands))
        return replace(self, partitions=partitions, **changes)

    def gather_results(self, task: Callable[..., Array], *operands: Any) -> Array:
        """Apply `task` as `map_partitions` does, and concatenate its results in this process."""
        results = list(self.executor.iter_results(self._submit_partition_tasks(task, operands)))
        return np.concatenate(results) if results else np.empty(0)

    def _submit_partition_tasks(
        self, task: Callable[..., Any], operands: Sequence[Any]
    ) -> Iterator[TaskHandle]:
        for i, (start, stop) in enumerate(itertools.pairwise(self.offsets)):
            partitions = [
                operand.partitions[i] if isinstance(operand, Shards) else operand[start:stop]
                for operand in (self, *operands)
            ]
            yield self.executor.submit_task(_call_with_partitions, task, *partitions)

    def take_rows(self, row_indices: Array, offsets: Array) -> "Shards":
        """Shuffle the rows at `row_indices`, in that order, into partitions with `offsets`."""
        submit_task = self.executor.submit_task
        source_indices = self.offsets.searchsorted(row_indices, "right") - 1
        order = source_indices.argsort(kind="stable")
        sources, group_starts = np.unique(source_indices[order], return_index=True)
        output_indices_by_source = np.split(order, group_starts)[1:]
        fragments_by_target: list[list[TaskHandle]] = [[] for _ in offsets[1:]]
        for source, output_indices in zip(sources, output_indices_by_source, strict=True):
            # Each source partition is read once, for all the target partitions that need it.
            local_indices = row_indices[output_indices] - self.offsets[source]
            selected_rows = submit_task(_copy_rows, self.partitions[source], local_indices)
            fragment_offsets = output_indices.searchsorted(offsets)
            for target in np.flatnonzero(np.diff(fragment_offsets)):
                row_slice = slice(fragment_offsets[target], fragment_offsets[target + 1])
                fragment = submit_task(_copy_rows, selected_rows, row_slice)
                fragments_by_target[target].append(fragment)
        partitions = [
            submit_task(_restore_row_order, fragments, source_indices[offsets[i] : offsets[i + 1]])
            for i, fragments in enumerate(fragments_by_target)
        ]
        return replace(self, partitions=partitions, offsets=offsets)


def read_partition(partition: Partition) -> Any:
    """Return the contents of `partition`, which may be `MaskedVectors`. Call it in a task."""
    return partition() if isinstance(partition, PartitionReader) else partition


def load_partition(partition: Partition) -> Any:
    """Return the rows of `partition`, with zeros for missing vectors. Call it in a task."""
    rows = read_partition(partition)
    return rows.vectors if isinstance(rows, MaskedVectors) else rows


def concatenate_partitions(partitions: Sequence[Partition]) -> Any:
    """Load `partitions` into one array, which is sparse if any of them is."""
    arrays = list(map(load_partition, partitions))
    if len(arrays) == 1:
        return arrays[0]
    if not any(map(is_sparse, arrays)):
        return np.concatenate(arrays)
    from scipy import sparse

    return sparse.vstack(list(map(sparse.csr_array, arrays)), "csr")


def _call_with_partitions(task: Callable[..., Any], *partitions: Partition) -> Any:
    return task(*map(load_partition, partitions))


def _copy_rows(partition: Partition, row_indices: Array | slice) -> Any:
    return load_partition(partition)[row_indices].copy()


def _restore_row_order(fragments: list[Any], source_indices: Array) -> Any:
    """Concatenate `fragments`, and invert their stable sort by `source_indices`."""
    return concatenate_partitions(fragments)[source_indices.argsort(kind="stable").argsort()]
