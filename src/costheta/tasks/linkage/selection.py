"""The choice of the fields to compare: their columns in each table, and their types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from costheta.datasets.dataset import Dataset
from costheta.engine import threads
from costheta.errors import Parameter, ParameterError
from costheta.tables.texts import has_text_form
from costheta.tables.vectors import find_vector_columns
from costheta.tasks.linkage.alignment import align_columns
from costheta.tasks.linkage.columns import (
    MISSING_ID,
    ColumnValues,
    concatenate_columns,
    factorize_texts,
    read_column,
)
from costheta.tasks.linkage.normalization import canonicalize_column
from costheta.tasks.linkage.profiling import (
    FieldType,
    has_header_hint,
    infer_field_type,
    is_counter,
    is_prose,
)
from costheta.tasks.records.task_inputs import TaskInput, get_declared_columns

ROW_ID_REASON = "row id"

_NANOSECONDS_PER_CELL = 200
_MIN_SINGLE_WORD_FRACTION = 0.9
_MAX_SMALL_ROW_COUNT = 10
_MIN_NAME_PART_VALUE_COUNT = 20


@dataclass(frozen=True)
class FieldColumns:
    """The columns that are compared as one value."""

    names: list[list[str]]  # for each table. Several are joined as one text.
    parts: list[ColumnValues]  # for each table
    type: FieldType
    weight: float | None = None  # if the caller set it

    def concatenate_values(self) -> ColumnValues:
        """Return the canonical values of all tables' rows."""
        return concatenate_columns([canonicalize_column(part, self.type) for part in self.parts])


@dataclass(frozen=True)
class FieldReader:
    """Reads and profiles the columns of one table or two."""

    datasets: Sequence[Dataset]
    types: Mapping[str, FieldType]  # overrides, by a column of the first table
    keep_case: bool  # for a model, which must receive the original text

    def read_selected_fields(
        self, inputs: Sequence[TaskInput], weights: Sequence[float]
    ) -> list[FieldColumns]:
        """Return the fields that the caller selected. Equal `weights` are left to be estimated."""
        has_weights = len(set(weights)) > 1
        fields = [
            replace(self.read_field(list(names)), weight=weight if has_weights else None)
            for *names, weight in zip(*(item.fields for item in inputs), weights, strict=True)
        ]
        return self._promote_name(self._join_name_parts(list(map(_use_id_as_code, fields))))

    def read_field(self, names: list[list[str]]) -> FieldColumns:
        """Return the field that has the columns `names[i]` in table i."""
        parts = [
            _join_columns([read_column(dataset.frame[name], self.keep_case) for name in columns])
            for dataset, columns in zip(self.datasets, names, strict=False)
        ]
        return FieldColumns(names, parts, self._infer_type(names[0], parts))

    def find_default_fields(
        self, excluded_names: Sequence[str], keep_unaligned: bool, right_parameter_name: str
    ) -> tuple[list[FieldColumns], dict[str, str]]:
        """Return the fields, and the reason why each other column of the first table is ignored.

        With `keep_unaligned`, a column that the second table lacks is missing in all of its rows.
        """
        fields, *other_tables = map(self._read_default_columns, self.datasets)
        reasons = dict.fromkeys(self.datasets[0].frame.columns, "not comparable")
        if other_tables:
            reasons |= {name: "no counterpart" for field in fields for name in field.names[0]}
            fields = self._align_fields(fields, other_tables[0], keep_unaligned)
        types = {field.type for field in fields}
        field_reasons = [
            self._find_reason_to_ignore(field, types, excluded_names) for field in fields
        ]
        for field, reason in zip(fields, field_reasons, strict=True):
            reasons |= dict.fromkeys(field.names[0], reason or "not identifying")
        used_fields = [
            field for field, reason in zip(fields, field_reasons, strict=True) if not reason
        ]
        shared_types = {field.type for field in used_fields if all(field.names)}
        if not shared_types:
            used_fields = _select_fallback_fields(fields)
        elif shared_types <= {"number", "amount"}:  # a textual index is then the only name
            used_fields = _select_textual_ids(fields) or used_fields
        if not used_fields:
            raise self._create_selection_error(right_parameter_name)
        for field in used_fields:
            reasons |= dict.fromkeys(field.names[0], "")
        ignored = {name: reason for name, reason in reasons.items() if reason}
        return self._promote_name(used_fields), ignored

    def _read_default_columns(self, dataset: Dataset) -> list[FieldColumns]:
        """Return each comparable column of `dataset` as a field of that table alone."""
        frame, is_first = dataset.frame, dataset is self.datasets[0]
        weights = get_declared_columns(dataset)
        vector_columns = find_vector_columns(frame)
        names = sorted(
            weights
            or (
                name
                for name, dtype in frame.schema.items()
                if has_text_form(dtype) and name not in vector_columns
            )
        )
        index_names = frame.columns[: dataset.index_column_count]

        def read_default_column(name: str) -> FieldColumns:
            column = read_column(frame[name], self.keep_case)
            field_type = "id" if name in index_names else infer_field_type(column)
            if is_first:
                field_type = self.types.get(name, field_type)
            weight = weights[name] if len(set(weights.values())) > 1 else None
            return FieldColumns([[name]], [column], field_type, weight)

        thread_count = threads.choose_thread_count(len(frame) * len(names) * _NANOSECONDS_PER_CELL)
        return self._join_name_parts(threads.run_tasks(read_default_column, names, thread_count))

    def _align_fields(
        self, left: list[FieldColumns], right: list[FieldColumns], keep_unaligned: bool
    ) -> list[FieldColumns]:
        right_indices = dict(
            align_columns(
                ([field.parts[0] for field in left], [field.parts[0] for field in right]),
                ([field.type for field in left], [field.type for field in right]),
            )
        )
        empty_column = factorize_texts("", pl.Series(dtype=pl.String).clear(len(self.datasets[1])))
        fields = []
        for index, field in enumerate(left):
            if index in right_indices:
                other = right[right_indices[index]]
                parts = field.parts + other.parts
                field_type = self._infer_type(field.names[0], parts, [field.type, other.type])
                weight = field.weight or other.weight
                fields.append(FieldColumns(field.names + other.names, parts, field_type, weight))
            elif keep_unaligned:
                names, parts = [*field.names, []], [*field.parts, empty_column]
                fields.append(replace(field, names=names, parts=parts))
        return fields

    def _infer_type(
        self, names: list[str], parts: list[ColumnValues], part_types: Sequence[FieldType] = ()
    ) -> FieldType:
        if names[0] in self.types:
            return self.types[names[0]]
        part_types = part_types or list(map(infer_field_type, parts))
        if "id" in part_types:
            # Keys that two tables share are evidence, unless either merely numbers its rows.
            key_count = len(concatenate_columns(parts).values)
            are_shared = key_count < sum(len(part.values) for part in parts)
            return "code" if are_shared and not any(map(is_counter, parts)) else "id"
        if "email" in part_types:
            return "email"
        if len(set(part_types)) == 1:
            return part_types[0]
        field_type = infer_field_type(concatenate_columns(parts))
        return "name" if "name" in part_types and field_type in ("text", "category") else field_type

    def _find_reason_to_ignore(
        self, field: FieldColumns, types: set[FieldType], excluded_names: Sequence[str]
    ) -> str | None:
        name = field.names[0][0]
        if field.type == "id":
            return ROW_ID_REASON
        if name in excluded_names:
            return "blocking"
        first_values, *other_values = (part.values.head(2) for part in field.parts)
        is_empty = not len(first_values) or (field.names[-1] and not len(field.parts[-1].values))
        if is_empty and field.type != "name":  # rows without a name must not match by the rest
            return "empty"
        is_constant = pl.concat([first_values, *other_values]).n_unique() == 1
        # In a few rows, a constant may be the name that they are matched by.
        is_small = sum(len(part.value_ids) for part in field.parts) <= _MAX_SMALL_ROW_COUNT
        if is_constant and not (is_small and (other_values or field.type in ("name", "email"))):
            return "constant"
        if name not in self.types and _is_provenance(field, types):
            return "provenance"
        return None

    def _join_name_parts(self, fields: list[FieldColumns]) -> list[FieldColumns]:
        """Join columns such as a first and a last name, so that swapping them has no effect."""
        part_mask = [
            field.type == "name"
            and field.weight is None
            and has_header_hint(field.names[0][0], "name part")
            for field in fields
        ]
        if sum(part_mask) < 2:
            return fields
        parts = [field for field, is_part in zip(fields, part_mask, strict=True) if is_part]
        parts.sort(key=lambda field: field.names[0])
        table_indices = range(len(parts[0].names))
        full_name = FieldColumns(
            [[name for field in parts for name in field.names[index]] for index in table_indices],
            [_join_columns([field.parts[index] for field in parts]) for index in table_indices],
            "name",
        )
        other_fields = (
            field for field, is_part in zip(fields, part_mask, strict=True) if not is_part
        )
        return [full_name, *other_fields]

    def _promote_name(self, fields: list[FieldColumns]) -> list[FieldColumns]:
        """If no header names the entity, treat the columns that most resemble a name as one."""
        types = ("text",) if len(fields) > 1 else ("text", "address", "category")
        candidates = [
            field
            for field in fields
            if field.names[0][0] not in self.types
            and not is_prose(field.parts[0], use_header=len(fields) > 1)
        ]
        names = [field for field in fields if field.type == "name"]
        if not names and (texts := [field for field in candidates if field.type in types]):
            names = [max(texts, key=lambda field: len(field.parts[0].values))]
        # A name of one word may be a surname, with the first name in another column.
        if all(_has_single_words(field.parts[0]) for field in names):
            names += filter(_may_be_name_part, candidates)
        return [
            replace(field, type="name") if any(field is name for name in names) else field
            for field in fields
        ]

    def _create_selection_error(self, right_parameter_name: str) -> ParameterError:
        first, *others = self.datasets
        if not others:
            return ParameterError(
                "It is not clear which columns of {name} to compare. Pass {on} from {columns}.",
                name=first.name,
                columns=first.frame.columns,
            )
        return ParameterError(
            "It is not clear which columns to compare. Pass {on} from {left_columns}, and "
            "{right_parameter} from {right_columns}.",
            left_columns=first.frame.columns,
            right_parameter=Parameter(right_parameter_name),
            right_columns=others[0].frame.columns,
        )


def _is_provenance(field: FieldColumns, types: set[FieldType]) -> bool:
    """Return whether `field` describes how its row was recorded, in a table with `types`."""
    name = field.names[0][0]
    if field.type != "date":
        return field.type in ("category", "text") and has_header_hint(name, "provenance")
    # The creation time of a payment or of a log entry is what distinguishes it.
    has_contacts = "amount" not in types and not types.isdisjoint(("email", "phone", "address"))
    return has_header_hint(name, "audit") or (has_contacts and has_header_hint(name, "creation"))


def _select_fallback_fields(fields: list[FieldColumns]) -> list[FieldColumns]:
    """Return the fields to compare if every one has a reason to be ignored."""
    shared_fields = [field for field in fields if all(field.names)]
    return [field for field in shared_fields if field.type != "id"] or list(
        map(_use_id_as_code, shared_fields)
    )


def _select_textual_ids(fields: list[FieldColumns]) -> list[FieldColumns]:
    id_fields = (field for field in fields if field.type == "id" and all(field.names))
    return [field for field in map(_use_id_as_code, id_fields) if field.type == "text"]


def _use_id_as_code(field: FieldColumns) -> FieldColumns:
    if field.type != "id":
        return field
    has_digits = field.parts[0].sample_cells().str.contains(r"\d").all()
    return replace(field, type="code" if has_digits else "text")


def _may_be_name_part(field: FieldColumns) -> bool:
    column = field.parts[0]
    if field.type == "category":
        is_varied = len(column.values) >= _MIN_NAME_PART_VALUE_COUNT
        return (
            is_varied and not has_header_hint(column.name, "category") and _has_single_words(column)
        )
    return field.type == "text" and _has_single_words(column)


def _has_single_words(column: ColumnValues) -> bool:
    is_single_word = column.sample_cells().str.contains(r"^[\p{L}'-]+$").to_numpy()
    return bool(len(is_single_word) and np.mean(is_single_word) >= _MIN_SINGLE_WORD_FRACTION)


def _join_columns(columns: list[ColumnValues]) -> ColumnValues:
    if len(columns) == 1:
        return columns[0]
    cells = [pl.lit(column.to_cells()) for column in columns]
    texts = pl.select(pl.concat_str(cells, separator=" ", ignore_nulls=True)).to_series()
    missing_mask = np.all([column.value_ids == MISSING_ID for column in columns], axis=0)
    return factorize_texts("full name", texts.set(pl.Series(missing_mask), None))
