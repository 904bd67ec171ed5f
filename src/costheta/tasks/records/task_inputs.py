"""The fields of one table or two that `match`, `dedupe` and `cluster` compare."""

from typing import NamedTuple

from costheta._typing import Array, ColumnSelector
from costheta.datasets.dataset import TEXT_COLUMN, Dataset
from costheta.datasets.fields import Field
from costheta.datasets.selection import find_identifier_columns, select_columns
from costheta.errors import Message, Parameter, ParameterError
from costheta.tables.columns import find_matching_columns


class TaskInput(NamedTuple):
    """A dataset, the columns of each field to compare, and the blocking columns."""

    dataset: Dataset
    fields: list[list[str]]
    block: ColumnSelector | None = None

    @property
    def columns(self) -> list[str]:
        """The columns of all fields."""
        return [name for field in self.fields for name in field]

    def get_texts(self, field_index: int, row_indices: Array | None = None) -> list[str]:
        """Return one field's text in every row, or in those at `row_indices`."""
        return Field(self.dataset, self.fields[field_index]).get_texts(row_indices)

    def contains_vectors(self, field_index: int) -> bool:
        """Return whether the field is a column of vectors."""
        return Field(self.dataset, self.fields[field_index]).contains_vectors


class WeightedInputs(NamedTuple):
    """The input for each table, and the weight of each field."""

    inputs: list[TaskInput]
    weights: list[float]


class InputColumns(NamedTuple):
    """One table or two, with the columns that the caller selected in each."""

    datasets: list[Dataset]
    on: tuple[ColumnSelector | None, ColumnSelector | None]
    blocks: tuple[ColumnSelector | None, ColumnSelector | None]
    right_parameter_name: str = "right_on"

    @property
    def is_explicit(self) -> bool:
        """Whether the caller selected the columns to compare."""
        return any(selector is not None for selector in self.on)

    def get_block(self, table_index: int) -> ColumnSelector | None:
        """Return the blocking columns of one table. The second's default to the first's."""
        block = self.blocks[table_index]
        return self.blocks[0] if block is None else block

    def select_inputs(self) -> WeightedInputs:
        """Return the selected columns, or else each table's vectors or columns of words."""
        if len(self.datasets) == 2:
            return _pair_input_columns(self)
        task_input, weights = select_input_columns(self.datasets[0], self.on[0], self.blocks[0])
        return WeightedInputs([task_input], weights)


def select_input_columns(
    dataset: Dataset, on: ColumnSelector | None, block: ColumnSelector | None = None
) -> tuple[TaskInput, list[float]]:
    """Return the input for a task on one table, and the weight of each field."""
    weights = _select_compared_columns(dataset, on)
    return TaskInput(dataset, [[name] for name in weights], block), list(weights.values())


def _pair_input_columns(columns: InputColumns) -> WeightedInputs:
    """Return the inputs for a task on two tables, and the weight of each field.

    Columns are paired by position. Several columns opposite a single one are joined as one text.
    """
    (left, right), (left_on, right_on), _, right_parameter_name = columns
    hint = ""
    if left_on is None and right_on is None:
        left_on, right_on = _select_shared_columns(left, right, right_parameter_name)
    elif left_on is None and left.has_columns:
        left_on = right_on
    elif right_on is None and right.has_columns:
        right_on = left_on
        hint = Message(" If its names differ, pass {name}.", name=Parameter(right_parameter_name))
    left_weights = _select_with_location(left, left_on, "on", "")
    right_weights = _select_with_location(right, right_on, right_parameter_name, hint)

    is_aligned = len(left_weights) == len(right_weights)
    if not is_aligned and min(len(left_weights), len(right_weights)) > 1:
        raise ValueError(
            f"{list(left_weights)} cannot be compared with {list(right_weights)}. Select as many "
            "columns for each table, or a single one for either."
        )
    all_weights = [list(weights.values()) for weights in (left_weights, right_weights)]
    unequal_weights = [weights for weights in all_weights if len(set(weights)) > 1]
    if unequal_weights and (not is_aligned or unequal_weights[0] != unequal_weights[-1]):
        raise ValueError(
            f"The weights {left_weights} and {right_weights} conflict. Pass weights for one table "
            "only, and select as many columns for each."
        )
    left_fields, right_fields = (
        [[name] for name in weights] if is_aligned else [list(weights)]
        for weights in (left_weights, right_weights)
    )
    inputs = [
        TaskInput(left, left_fields, columns.get_block(0)),
        TaskInput(right, right_fields, columns.get_block(1)),
    ]
    return WeightedInputs(inputs, (unequal_weights or [[1.0] * len(left_fields)])[0])


def get_declared_columns(dataset: Dataset) -> dict[str, float]:
    """Return the weights of the columns that the source itself selects, if it selects any."""
    is_declared = dataset.default_columns is not None or dataset.layout == "documents"
    return _select_compared_columns(dataset, None) if is_declared else {}


def _select_compared_columns(
    dataset: Dataset, on: ColumnSelector | None, parameter_name: str = "on"
) -> dict[str, float]:
    """Return the weights of `on`, or by default of the embeddings or else all columns of words."""
    identifier_columns = []
    if on is None and dataset.default_columns is None:
        identifier_columns = find_identifier_columns(dataset)
        if dataset.layout == "documents":  # copies differ in their paths
            on = TEXT_COLUMN
        elif not len(dataset):  # there is no cell to decide by
            on = sorted(dataset.schema_frame.columns, key=identifier_columns.__contains__)[:1]
    return select_columns(dataset, on, ["vector", "text"], identifier_columns, parameter_name)


def _select_with_location(
    dataset: Dataset, on: ColumnSelector | None, parameter_name: str, hint: str
) -> dict[str, float]:
    try:
        return _select_compared_columns(dataset, on, parameter_name)
    except ValueError as error:
        raise ParameterError(
            "In {name}: {error}{hint}", name=dataset.name, error=error, hint=hint
        ) from None


def _select_shared_columns(
    left: Dataset, right: Dataset, right_parameter_name: str
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each table's only default column, or else the defaults of one that the other has."""
    left_weights = _select_compared_columns(left, None)
    right_weights = _select_compared_columns(right, None, right_parameter_name)
    if len(left_weights) == len(right_weights) == 1:
        return left_weights, right_weights
    candidates = [(left_weights, right)]
    if right.collection is not None:  # its searched columns take precedence
        candidates.insert(0, (right_weights, left))
    for weights, other_dataset in candidates:
        shared_weights = {
            name: weight
            for name, weight in weights.items()
            if find_matching_columns(other_dataset.schema_frame, name)
        }
        if shared_weights:
            return shared_weights, shared_weights
    raise ParameterError(
        "It is not clear which columns to compare. Pass {on} from {left_columns}, and "
        "{right_parameter} from {right_columns}.",
        left_columns=left.frame.columns,
        right_parameter=Parameter(right_parameter_name),
        right_columns=right.frame.columns,
    )
