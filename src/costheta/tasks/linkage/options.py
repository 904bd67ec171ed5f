"""The choice between evidence and cosine scoring, and the caller's overrides of the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, cast

import numpy as np

from costheta._typing import ColumnSelector
from costheta.datasets.dataset import Dataset
from costheta.datasets.selection import has_default_vectors, resolve_column_weights
from costheta.errors import Parameter, ParameterError
from costheta.tables.columns import find_column, list_column_names
from costheta.tasks.linkage.columns import MISSING_ID, read_column
from costheta.tasks.linkage.comparators import COMPARATORS
from costheta.tasks.linkage.normalization import canonicalize_column
from costheta.tasks.linkage.profiling import FIELD_TYPES, FieldType
from costheta.tasks.linkage.selection import FieldColumns, FieldReader
from costheta.tasks.records.encoding import ComparisonOptions
from costheta.tasks.records.task_inputs import InputColumns, TaskInput, WeightedInputs
from costheta.validation.checks import check_on_zero

type Scoring = Literal["auto", "cosine"]


@dataclass(frozen=True)
class LinkageOptions:
    """The options of `match` and `dedupe` that decide how pairs are scored."""

    scoring: Scoring = "auto"
    types: Mapping[str, str] | None = None
    weights: Mapping[str, float] | None = None
    must_agree: ColumnSelector | None = None
    sufficient: ColumnSelector | None = None

    def list_overrides(self) -> list[str]:
        """Return the names of the options that are set and that only evidence scoring has."""
        names = "types", "weights", "must_agree", "sufficient"
        return [name for name in names if getattr(self, name)]


class FieldSelection(NamedTuple):
    """The fields of evidence scoring, in an order that does not depend on that of the columns."""

    fields: list[FieldColumns]
    inputs: list[TaskInput]
    ignored: dict[str, str]  # the reason for each other column of the first table
    rule_fields: tuple[list[FieldColumns], list[FieldColumns]]  # `must_agree` and `sufficient`

    @property
    def text_field_indices(self) -> list[int]:
        """The fields that are compared by their words, in every table."""
        return [
            index
            for index, field in enumerate(self.fields)
            if field.type not in COMPARATORS and all(field.names)
        ]


def select_fields(
    columns: InputColumns,
    comparison: ComparisonOptions,
    options: LinkageOptions,
    min_score: float | None,
    keep_unaligned: bool = False,
) -> FieldSelection | WeightedInputs:
    """Return the fields for evidence scoring, or else the inputs and weights for cosine scoring."""
    if options.scoring not in ("auto", "cosine"):
        raise ParameterError(
            '{scoring} must be "auto" or "cosine"; got {value!r}.', value=options.scoring
        )
    check_on_zero(comparison.encoder.on_zero)
    overrides = options.list_overrides()
    if options.scoring == "cosine" or not _contains_only_text(columns, comparison):
        if overrides:
            raise ParameterError(
                "{option} does not apply to vectors, to images or with {scoring='cosine'}. "
                "Omit it, or select other columns with {on}.",
                option=Parameter(overrides[0]),
            )
        return columns.select_inputs()

    datasets = columns.datasets
    types = _resolve_types(datasets[0], options.types or {})
    reader = FieldReader(datasets, types, keep_case=comparison.encoder.model is not None)
    uses_cosine_if_single = min_score is not None and not overrides
    ignored: dict[str, str] = {}
    has_one_column = all(dataset.frame.width == 1 for dataset in datasets)
    if columns.is_explicit or (has_one_column and uses_cosine_if_single):
        inputs, weights = columns.select_inputs()
        if uses_cosine_if_single and len(weights) == 1:
            return WeightedInputs(inputs, weights)
        fields = reader.read_selected_fields(inputs, weights)
    else:
        blocking_names = [
            find_column(datasets[0].frame, name) for name in list_column_names(columns.blocks[0])
        ]
        fields, ignored = reader.find_default_fields(
            blocking_names, keep_unaligned, columns.right_parameter_name
        )
        if uses_cosine_if_single and len(fields) == 1 and min(map(len, fields[0].names)) == 1:
            return WeightedInputs(_build_inputs(columns, fields), [1.0])

    rule_fields = tuple(
        [_read_rule_field(reader, fields, name) for name in list_column_names(selector)]
        for selector in (options.must_agree, options.sufficient)
    )
    if options.weights:
        fields = _apply_weights(datasets[0], fields, options.weights, ignored)
    fields.sort(key=lambda field: field.names[0])
    return FieldSelection(
        fields, _build_inputs(columns, fields), ignored, (rule_fields[0], rule_fields[1])
    )


def _contains_only_text(columns: InputColumns, comparison: ComparisonOptions) -> bool:
    """Return whether the compared columns have neither vectors nor another kind, such as images."""
    kinds = {comparison.kind} if comparison.kind else {item.kind for item in columns.datasets}
    if not kinds <= {None, "text"}:
        return False
    if not columns.is_explicit:
        return not any(map(has_default_vectors, columns.datasets))
    inputs, weights = columns.select_inputs()
    return not any(item.contains_vectors(index) for item in inputs for index in range(len(weights)))


def _build_inputs(columns: InputColumns, fields: Sequence[FieldColumns]) -> list[TaskInput]:
    return [
        TaskInput(dataset, [field.names[index] for field in fields], columns.get_block(index))
        for index, dataset in enumerate(columns.datasets)
    ]


def _resolve_types(dataset: Dataset, types: Mapping[str, str]) -> dict[str, FieldType]:
    if not isinstance(types, Mapping):
        raise ParameterError("{types} must map columns to types; got {value!r}.", value=types)
    for name, type_name in types.items():
        if type_name not in FIELD_TYPES:
            raise ParameterError(
                "The type of {name!r} in {types} must be one of {choices}; got {value!r}.",
                name=name,
                choices=", ".join(FIELD_TYPES),
                value=type_name,
            )
        if type_name in COMPARATORS:
            _check_parsable(dataset, name, type_name)
    return {find_column(dataset.frame, name): cast(FieldType, types[name]) for name in types}


def _check_parsable(dataset: Dataset, name: str, field_type: FieldType) -> None:
    """Raise `ParameterError` if most values of the column `name` would be missing as that type."""
    column = read_column(dataset.frame[find_column(dataset.frame, name)], keep_case=True)
    invalid_mask = canonicalize_column(column, field_type).value_ids == MISSING_ID
    invalid_rows = np.flatnonzero(invalid_mask & (column.value_ids != MISSING_ID))
    if 2 * len(invalid_rows) > column.count_values().sum():
        raise ParameterError(
            "Column {name!r} has {value!r} in row {row}, which like most of its cells is not of "
            "the type {type!r}. Pass another type in {types}.",
            name=name,
            value=column.to_cells()[int(invalid_rows[0])],
            row=invalid_rows[0],
            type=field_type,
        )


def _apply_weights(
    dataset: Dataset,
    fields: list[FieldColumns],
    weights: Mapping[str, float],
    ignored: dict[str, str],
) -> list[FieldColumns]:
    """Return `fields` with `weights`. Those with weight 0 are moved to `ignored`."""
    overrides = resolve_column_weights(dataset.frame, weights, "weights", keep_zeros=True)
    compared_names = [name for field in fields for name in field.names[0]]
    for name, override in overrides.items():
        if override and name not in compared_names:
            raise ParameterError(
                "{weights} names {name!r}, but only {compared} are compared. Select it with {on}.",
                name=name,
                compared=compared_names,
            )
    weighted_fields = []
    for field in fields:
        weight = next(
            (overrides[name] for name in field.names[0] if name in overrides), field.weight
        )
        if weight == 0:
            ignored |= dict.fromkeys(field.names[0], "weight 0")
        else:
            weighted_fields.append(replace(field, weight=weight))
    if not any(all(field.names) for field in weighted_fields):
        raise ParameterError("{weights} leaves no column to compare. Keep a weight above 0.")
    return weighted_fields


def _read_rule_field(reader: FieldReader, fields: list[FieldColumns], name: str) -> FieldColumns:
    """Return the column `name`, with the one that it is aligned with or else its namesake."""
    first, *others = reader.datasets
    name = find_column(first.frame, name)
    for field in fields:
        if field.names[0] == [name] and all(field.names):
            return field
    try:
        return reader.read_field([[name], *([find_column(item.frame, name)] for item in others)])
    except ValueError as error:
        raise ParameterError(
            "A rule needs its column in both tables. In {table}: {error}",
            table=reader.datasets[-1].name,
            error=error,
        ) from None
