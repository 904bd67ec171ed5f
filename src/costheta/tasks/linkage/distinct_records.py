"""The distinct records of one table or two, with a comparator for each field."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.encoders.base import Encoder
from costheta.engine import threads
from costheta.engine.progress import ProgressCallback, split_progress
from costheta.tasks.linkage.columns import MISSING_ID, ColumnValues, factorize_id_rows
from costheta.tasks.linkage.comparators import COMPARATORS, Comparator, Evidence, Population
from costheta.tasks.linkage.normalization import strip_separators
from costheta.tasks.linkage.profiling import FieldType, is_prose
from costheta.tasks.linkage.selection import FieldColumns
from costheta.tasks.linkage.text_comparators import (
    AddressComparator,
    Embeddings,
    NameComparator,
    TextComparator,
)
from costheta.tasks.records.chance import estimate_chance_cosine

NO_RECORD = MISSING_ID

# How reliably two records of one entity agree in a field, before any are seen.
_TYPE_WEIGHTS: dict[FieldType, float] = {
    "name": 1,
    "address": 1,
    "email": 1,
    "phone": 1,
    "code": 1,
    "date": 0.7,
    "category": 0.6,
    "number": 0.6,
    "text": 0.5,
    "amount": 0.3,
}
_PROSE_WEIGHT = 0.2
_TEXT_COMPARATORS = {"name": NameComparator, "address": AddressComparator}
_MIN_ENTROPY = 0.5  # so that a field that the caller selects counts even if it is constant
_MIN_MATCH_EMBEDDING_SIMILARITY = 0.4
_NANOSECONDS_PER_CELL = 500


@dataclass(frozen=True)
class Field:
    """One field of every record."""

    columns: FieldColumns
    comparator: Comparator
    value_ids: Array  # (record,), with `MISSING_ID` for a missing value

    @property
    def type(self) -> FieldType:
        return self.columns.type

    @functools.cached_property
    def prior_weight(self) -> float:
        """The entropy of the values, times the weight of their type."""
        counts = np.bincount(self.value_ids + 1)[1:]
        frequencies = counts[counts > 0] / counts.sum()
        entropy = max(-float(np.sum(frequencies * np.log(frequencies))), _MIN_ENTROPY)
        return entropy * self.type_weight

    @functools.cached_property
    def type_weight(self) -> float:
        """How reliably two records of one entity are expected to agree in this field."""
        is_description = self.type == "text" and is_prose(self.columns.parts[0])
        return _PROSE_WEIGHT if is_description else _TYPE_WEIGHTS[self.type]

    def compare_records(self, left: Array, right: Array) -> Evidence:
        """Return the evidence of records `left[i]` and `right[i]`."""
        left_ids, right_ids = self.value_ids[left], self.value_ids[right]
        indices = np.flatnonzero((left_ids != MISSING_ID) & (right_ids != MISSING_ID))
        evidence = Evidence(
            np.full(len(left), np.nan, np.float32),
            np.zeros(len(left), np.float32),
            np.zeros(len(left), np.float32),
            np.zeros(len(left), np.bool_),
        )
        if len(indices):
            ids = left_ids[indices].astype(np.int64), right_ids[indices].astype(np.int64)
            for array, values in zip(evidence, self.comparator.compare_values(*ids), strict=True):
                array[indices] = values
        return evidence


class Rules(NamedTuple):
    """For each column of a rule, an id that equal cells share, or `MISSING_ID`."""

    must_agree: list[Array]
    sufficient: list[Array]


@dataclass(frozen=True)
class DistinctRecords:
    """Rows that are equal in every field are one record.

    Records are sorted by table and then by value, so no result depends on the order of the rows.
    """

    fields: list[Field]
    rules: Rules
    block_ids: Array | None
    record_ids: list[Array]  # for each table, the record of each row, or `NO_RECORD`
    table_records: list[Array]  # for each table, its records
    is_strict: bool  # whether a match drops a row, as in deduplication

    def __len__(self) -> int:
        return sum(map(len, self.table_records))

    @functools.cached_property
    def row_counts(self) -> Array:
        """The number of rows of each record."""
        return np.bincount(np.concatenate(self.record_ids) + 1, minlength=len(self) + 1)[1:]


def compute_rule_ids(field: FieldColumns) -> Array:
    """Return an id that the rows of all tables share if their canonical values are equal."""
    column = field.concatenate_values()
    if field.type not in COMPARATORS:
        column = column.map_values(strip_separators(column.values))
    return column.value_ids


def build_records(
    field_columns: Sequence[FieldColumns],
    rules: Rules,
    block_ids: Array | None,
    is_strict: bool,
    encoder: Encoder | None,
    on_progress: ProgressCallback | None,
) -> DistinctRecords:
    """Return the distinct records. `encoder` is a model that embeds the fields of text."""
    row_counts = [len(part.value_ids) for part in field_columns[0].parts]
    cell_count = sum(row_counts) * len(field_columns)
    thread_count = threads.choose_thread_count(cell_count * _NANOSECONDS_PER_CELL)
    columns = threads.run_tasks(FieldColumns.concatenate_values, field_columns, thread_count)
    table_ids = np.arange(len(row_counts)).repeat(row_counts)
    value_keys = [column.value_ids for column in columns]
    valid_mask = np.max([*value_keys, *rules.sufficient], axis=0) != MISSING_ID
    keys = [table_ids, *value_keys, *rules.must_agree, *rules.sufficient]
    keys += [] if block_ids is None else [block_ids]
    record_ids, record_rows = factorize_id_rows(keys, valid_mask)
    table_records = [np.flatnonzero(table_ids[record_rows] == i) for i in range(len(row_counts))]
    # A row is matched among the right table's records, and deduplicated among all.
    population_rows = record_rows if is_strict else record_rows[table_records[-1]]
    callbacks = split_progress(on_progress, [len(column.values) for column in columns])

    def create_field(index: int) -> Field:
        column, field_type = columns[index], field_columns[index].type
        counts = column._replace(value_ids=column.value_ids[population_rows]).count_values()
        population = Population(counts, 2 if is_strict else 1, is_strict, len(columns) == 1)
        if field_type in COMPARATORS:
            comparator = COMPARATORS[field_type](column.values, population)
        else:
            embeddings = None
            if encoder is not None:
                embeddings = _embed_values(encoder, column, is_strict, callbacks[index])
            comparator_type = _TEXT_COMPARATORS.get(field_type, TextComparator)
            comparator = comparator_type(column.values, population, embeddings)
        return Field(field_columns[index], comparator, column.value_ids[record_rows])

    return DistinctRecords(
        threads.run_tasks(create_field, range(len(columns)), 1 if encoder else thread_count),
        Rules(*([ids[record_rows] for ids in rule_ids] for rule_ids in rules)),
        None if block_ids is None else block_ids[record_rows],
        np.split(record_ids.astype(np.int64), np.cumsum(row_counts)[:-1]),
        table_records,
        is_strict,
    )


def _embed_values(
    encoder: Encoder, column: ColumnValues, is_strict: bool, on_progress: ProgressCallback | None
) -> Embeddings:
    vectors = encoder.encode_cells(column.values.to_list(), "alike", on_progress).vectors
    min_similarity = encoder.duplicate_min_score if is_strict else _MIN_MATCH_EMBEDDING_SIMILARITY
    return Embeddings(vectors, estimate_chance_cosine(vectors, encoder), min_similarity)
