"""The fields of one table or two as `Records`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array, DeviceLike
from costheta.datasets.fields import Field, Partitioning
from costheta.distributed.executor import Executor
from costheta.encoders.base import Encoder, EncoderOptions
from costheta.encoders.registry import check_kind, create_encoder
from costheta.encoders.text.numbers import compute_number_keys
from costheta.encoders.vector import VectorEncoder, concatenate_weighted_columns
from costheta.engine.progress import ProgressCallback, split_progress
from costheta.errors import ParameterError
from costheta.tables.columns import find_column, list_column_names
from costheta.tables.texts import fold_case, to_text_series
from costheta.tasks.records.chance import estimate_chance_score
from costheta.tasks.records.outcome import RunSummary
from costheta.tasks.records.plan import LinkagePlan, build_field_plans
from costheta.tasks.records.records import Records, factorize_rows
from costheta.tasks.records.searching import RecordSearcher
from costheta.tasks.records.task_inputs import TaskInput
from costheta.validation.checks import check_on_zero
from costheta.vectors.backends import create_backend

if TYPE_CHECKING:
    from costheta.encoders.image.duplicates import DocumentComparator

# A row is expected to have a match in another table, so these are lower than for duplicates.
_SINGLE_FIELD_MATCH_MIN_SCORE = 0.5
_MULTI_FIELD_MATCH_MIN_SCORE = 0.6  # agreement in one of two fields must not be enough


@dataclass(frozen=True)
class ComparisonOptions:
    """How `match`, `dedupe` and `cluster` encode rows, and where they search."""

    encoder: EncoderOptions
    kind: str | None = None
    same_numbers: bool = False
    device: DeviceLike | None = None
    executor: Executor | None = None  # of a cluster


@dataclass(frozen=True)
class EncodedInputs:
    """The records of each input, with the defaults that their encoders imply."""

    records: list[Records]
    searcher: RecordSearcher
    text_field_indices: list[int]
    duplicate_min_score: float
    match_min_score: float
    compute_keep_ranks: Callable[[], Array] | None  # for the first input
    document_comparator: "DocumentComparator | None"  # if images are the only field

    @property
    def missing_row_counts(self) -> list[int]:
        """For each input, the number of rows that can match nothing."""
        return [int(np.count_nonzero(~records.valid_mask)) for records in self.records]


class Comparison:
    """The inputs of one task, with an encoder for each field."""

    def __init__(
        self, inputs: list[TaskInput], weights: list[float], options: ComparisonOptions
    ) -> None:
        check_on_zero(options.encoder.on_zero)
        check_kind(options.kind)
        self.inputs, self.options, self._weights = inputs, options, weights
        source_kinds = (task_input.dataset.kind for task_input in inputs)
        special_kinds = (kind for kind in source_kinds if kind not in (None, "text"))
        self.kind = options.kind or next(special_kinds, None) or "text"
        get_cell_encoder = functools.cache(lambda: create_encoder(self.kind, options.encoder))
        self.encoders: list[Encoder] = [
            VectorEncoder(options.encoder)
            if any(task_input.contains_vectors(field_index) for task_input in inputs)
            else get_cell_encoder()
            for field_index in range(len(weights))
        ]

    def split_progress(self, on_progress: ProgressCallback | None) -> list[ProgressCallback | None]:
        """Return the callbacks for encoding and for searching, weighted by their usual times."""
        is_slow = any(encoder.is_slow for encoder in self.encoders)
        return split_progress(on_progress, [19, 1] if is_slow else [1, 4])

    def encode_inputs(self, on_progress: ProgressCallback | None) -> EncodedInputs:
        """Encode every field, and concatenate the fields of each input."""
        inputs, encoders, executor = self.inputs, self.encoders, self.options.executor
        partitionings = [
            Partitioning(task_input.dataset, len(encoders), executor) if executor else None
            for task_input in inputs
        ]
        columns_by_field = []
        for field_index, callback in enumerate(split_progress(on_progress, [1] * len(encoders))):
            fields = [
                Field(task_input.dataset, task_input.fields[field_index], partitioning)
                for task_input, partitioning in zip(inputs, partitionings, strict=True)
            ]
            columns_by_field.append(encoders[field_index].encode_fields(fields, callback))

        weights = np.array(self._weights) / max(self._weights)
        weights /= weights.sum()
        text_field_indices = [index for index, encoder in enumerate(encoders) if encoder.is_text]
        number_field_indices = text_field_indices if self.options.same_numbers else []
        block_ids = compute_block_ids(inputs, number_field_indices)
        are_lexical = [encoder.is_lexical for encoder in encoders]
        concatenate = functools.partial(concatenate_weighted_columns, weights.tolist(), are_lexical)
        records = []
        for input_index, partitioning in enumerate(partitionings):
            columns = [field_columns[input_index] for field_columns in columns_by_field]
            matrices = [column.vectors for column in columns]
            if partitioning is None:
                vectors = concatenate(*matrices)
            else:
                vectors = partitioning.combine_matrices(concatenate, matrices)
            field_mask = np.column_stack([column.valid_mask for column in columns])
            input_block_ids = block_ids[input_index] if block_ids else None
            records.append(Records(vectors, field_mask, weights, input_block_ids))

        thresholds = [encoder.duplicate_min_score for encoder in encoders]
        duplicate_min_score = round(float(weights @ thresholds), 2)
        if all(encoder.finds_copies for encoder in encoders):
            match_min_score = duplicate_min_score
        elif len(encoders) == 1:
            match_min_score = _SINGLE_FIELD_MATCH_MIN_SCORE
        else:
            match_min_score = _MULTI_FIELD_MATCH_MIN_SCORE
        # Rows with no term in common score 0, and so do sparse rows of different blocks.
        excludes_zero = any(are_lexical) or (bool(block_ids) and records[0].is_sparse)
        backend = create_backend(executor, self.options.device)
        first_columns = [field_columns[0] for field_columns in columns_by_field]
        rankers = (column.compute_keep_ranks for column in first_columns)
        return EncodedInputs(
            records=records,
            searcher=RecordSearcher(backend, SCORE_RESOLUTION if excludes_zero else -1.0),
            text_field_indices=text_field_indices,
            duplicate_min_score=duplicate_min_score,
            match_min_score=match_min_score,
            compute_keep_ranks=next(filter(None, rankers), None),
            document_comparator=first_columns[0].document_comparator if len(weights) == 1 else None,
        )

    def correct_for_chance(self, encoded: EncodedInputs, min_score: float) -> float:
        """Return `min_score` on a scale whose 0 is the typical score of two unrelated rows."""
        if any(encoder.finds_copies or encoder.is_lexical for encoder in self.encoders):
            return min_score
        chance_score = estimate_chance_score(encoded.searcher, max(encoded.records, key=len))
        return round(chance_score + (1 - chance_score) * min_score, 2)

    def summarize_run(self, encoded: EncodedInputs, min_score: float) -> RunSummary:
        """Return the summary of a run that compared `encoded` by cosines."""
        types = [
            "vector" if isinstance(encoder, VectorEncoder) else self.kind
            for encoder in self.encoders
        ]
        plan = LinkagePlan(build_field_plans(self.inputs, types, self._weights), min_score)
        return RunSummary(
            self.inputs,
            self.kind,
            plan,
            False,
            encoded.text_field_indices,
            encoded.missing_row_counts,
        )


def compute_block_ids(inputs: Sequence[TaskInput], number_field_indices: list[int]) -> list[Array]:
    """Return an id that rows share if their blocking cells, and the fields' numbers, are equal.

    The list has an array for each input, or is empty without blocking.
    """
    key_columns = [_read_blocking_columns(task_input) for task_input in inputs]
    if len(column_counts := set(map(len, key_columns))) > 1:
        raise ParameterError(
            "{block} and {right_block} must name as many columns; got {counts}.",
            counts=sorted(column_counts),
        )
    for task_input, columns in zip(inputs, key_columns, strict=True):
        for field_index in number_field_indices:
            texts = pl.Series(task_input.get_texts(field_index), dtype=pl.String)
            columns.append(compute_number_keys(texts))
    if not key_columns[0]:
        return []
    keys = [
        pl.DataFrame({str(index): column for index, column in enumerate(columns)})
        for columns in key_columns
    ]
    return np.split(factorize_rows(pl.concat(keys)), np.cumsum(list(map(len, keys)))[:-1])


def _read_blocking_columns(task_input: TaskInput) -> list[pl.Series]:
    """Return the blocking columns as text, normalized for case and surrounding whitespace."""
    frame, names = task_input.dataset.frame, list_column_names(task_input.block)
    columns = [to_text_series(frame[find_column(frame, name)]) for name in names]
    return [fold_case(column).str.strip_chars() for column in columns]


def find_number_mismatches(
    inputs: Sequence[TaskInput], field_indices: list[int], left_rows: Array, right_rows: Array
) -> Array:
    """Return whether each pair of rows has different numbers in a field that neither lacks."""
    mismatch_mask = np.zeros(len(left_rows), np.bool_)
    for field_index in field_indices:
        left, right = (
            pl.Series(task_input.get_texts(field_index, rows), dtype=pl.String).str.strip_chars()
            for task_input, rows in zip(inputs, (left_rows, right_rows), strict=True)
        )
        indices = ((left != right) & (left != "") & (right != "")).arg_true()
        is_different = compute_number_keys(left[indices]) != compute_number_keys(right[indices])
        mismatch_mask[indices.to_numpy()] |= is_different.to_numpy()
    return mismatch_mask
