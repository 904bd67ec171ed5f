"""The choice of the columns that a task works on."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Literal

import polars as pl

from costheta._typing import ColumnSelector
from costheta.datasets.dataset import VECTOR_COLUMN, Dataset
from costheta.errors import Parameter, ParameterError
from costheta.tables.columns import find_column, find_matching_columns, list_column_names
from costheta.tables.texts import find_text_columns, find_word_columns, to_text_list
from costheta.tables.vectors import find_embedding_columns, find_vector_columns

type ColumnType = Literal["text", "vector", "image"]

_ID_COLUMN_PATTERN = re.compile(r"(?i:(^|[\W_])(uu|gu)?id)$|[a-z]I[dD]$")  # ID, user_id, orderId
_OPENED_CELL_COUNT = 20
_SUFFIX_CELL_COUNT = 100


def select_columns(
    dataset: Dataset,
    on: ColumnSelector | None,
    priority: Sequence[ColumnType],
    avoided_columns: Collection[str] = (),
    parameter_name: str = "on",
) -> dict[str, float]:
    """Return the weight of each column of `on` or, if that is `None`, of the default columns.

    Those are the dataset's own defaults, or else its columns of the first type in `priority`
    that it has. `avoided_columns`, such as ids, are used only if no other column qualifies.
    """
    if on is None:
        on = _get_declared_columns(dataset, priority)
    if not dataset.has_columns:
        if on not in (VECTOR_COLUMN, [VECTOR_COLUMN], {VECTOR_COLUMN: 1}):
            raise ParameterError(
                "{name} has no columns, but {parameter} is {value!r}. Omit it.",
                name=dataset.name,
                parameter=Parameter(parameter_name),
                value=on,
            )
        return {VECTOR_COLUMN: 1.0}
    if on is None:
        on = _find_default_columns(dataset, priority, avoided_columns, parameter_name)
    return resolve_column_weights(dataset.padded_frame, on, parameter_name)


def has_default_vectors(dataset: Dataset) -> bool:
    """Return whether a task that prefers vectors to text would select vectors by default."""
    if not dataset.has_columns:
        return True
    frame = dataset.padded_frame
    if dataset.default_columns is not None:
        declared_columns = resolve_column_weights(frame, dataset.default_columns)
        return not set(declared_columns).isdisjoint(find_vector_columns(frame))
    if _find_columns(dataset, frame, "vector"):
        return True
    identifier_columns = find_identifier_columns(dataset) if find_vector_columns(frame) else None
    return identifier_columns is not None and set(find_word_columns(frame)) <= {*identifier_columns}


def select_single_column(
    dataset: Dataset,
    on: ColumnSelector | None,
    priority: Sequence[ColumnType],
    parameter_name: str = "on",
) -> str:
    """Return the one column of vectors or images that `select_columns` chooses."""
    column, *other_columns = select_columns(dataset, on, priority, (), parameter_name)
    if other_columns:
        raise ParameterError(
            "{parameter} must name one column of {name}; got {columns}.",
            parameter=Parameter(parameter_name),
            name=dataset.name,
            columns=[column, *other_columns],
        )
    return column


def select_vector_column(
    dataset: Dataset, on: ColumnSelector | None = None, parameter_name: str = "on"
) -> str:
    """Return the column of vectors that `on` names, or else the default one."""
    if on is None:
        on = _get_declared_columns(dataset, ["vector"])
    if dataset.has_columns and dataset.deferred_columns:  # the other columns need not be read
        names = dataset.deferred_columns
        if on is not None:
            names = tuple(resolve_column_weights(dataset.schema_frame, on))
        if len(names) == 1 and names[0] in dataset.deferred_columns:
            return names[0]
    vector_columns = find_vector_columns(dataset.padded_frame)
    if not vector_columns:
        frame = dataset.frame
        details = f"Its columns are {frame.columns}." if len(frame) else "It has no rows."
        if text_lists := [column.name for column in frame if column.dtype == pl.List(pl.String)]:
            details += f" The lists in {text_lists} contain text."
        raise ValueError(
            f"{dataset.name} has no column with a list of numbers in each cell, such as [0.5, 1]. "
            + details
        )
    column = select_single_column(dataset, on, ["vector"], parameter_name)
    if column not in vector_columns:
        raise ValueError(
            f"{dataset.name} has no vector column {column!r}. Select one of {vector_columns}."
        )
    return column


def resolve_column_weights(
    frame: pl.DataFrame, on: ColumnSelector, parameter_name: str = "on", keep_zeros: bool = False
) -> dict[str, float]:
    """Return the weights of `on`, under the column names as `frame` spells them.

    Unless `keep_zeros`, only positive weights are returned, and there must be one.
    """
    if isinstance(on, Mapping):
        named_weights = list(on.items())
    else:
        named_weights = [(name, 1) for name in list_column_names(on)]
    parameter = Parameter(parameter_name)
    weights: dict[str, float] = {}
    for name, weight in named_weights:
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ParameterError(
                "The weight of {name!r} in {parameter} must be a number of 0 or more; "
                "got {weight!r}.",
                name=name,
                parameter=parameter,
                weight=weight,
            )
        if (column := find_column(frame, name)) in weights:
            raise ParameterError(
                "{parameter} names the column {column!r} twice. Name it once, with a weight.",
                parameter=parameter,
                column=column,
            )
        weights[column] = float(weight)
    if keep_zeros:
        return weights
    if not any(weights.values()):
        raise ParameterError(
            "{parameter} has no column with a weight above 0. Choose from {columns}.",
            parameter=parameter,
            columns=frame.columns,
        )
    return {column: weight for column, weight in weights.items() if weight}


def _get_declared_columns(
    dataset: Dataset, priority: Sequence[ColumnType]
) -> ColumnSelector | None:
    """Return the default columns of `dataset`, unless they are text and the task takes none."""
    return None if dataset.kind == "text" and "text" not in priority else dataset.default_columns


def _find_default_columns(
    dataset: Dataset,
    priority: Sequence[ColumnType],
    avoided_columns: Collection[str],
    parameter_name: str,
) -> list[str]:
    frame = dataset.padded_frame
    preferred_frame = pl.DataFrame([cells for cells in frame if cells.name not in avoided_columns])
    for candidates in (preferred_frame, frame):
        for column_type in priority:
            if columns := _find_columns(dataset, candidates, column_type):
                if len(columns) > 1 and column_type != "text":
                    raise ParameterError(
                        "{name} has several {type} columns. Pass one of {columns} as {parameter}.",
                        name=dataset.name,
                        type=column_type,
                        columns=columns,
                        parameter=Parameter(parameter_name),
                    )
                return columns
        if "vector" in priority and len(columns := find_vector_columns(candidates)) == 1:
            return columns
    if list(priority) == ["image"] and frame.width == 1:
        return frame.columns
    if "text" in priority:  # a lone column of digits, or columns that are empty so far
        columns = [
            name
            for name in find_text_columns(frame)
            if frame.width == 1 or not any(map(str.strip, to_text_list(frame[name])))
        ]
        if columns:
            return columns
    raise ParameterError(
        "It is not clear which column of {name} has {types} data. Pass one of {columns} as "
        "{parameter}.",
        name=dataset.name,
        types=" or ".join(priority),
        columns=frame.columns,
        parameter=Parameter(parameter_name),
    )


def _find_columns(dataset: Dataset, frame: pl.DataFrame, column_type: ColumnType) -> list[str]:
    if column_type == "text":
        return find_word_columns(frame)
    if column_type == "image":
        return find_image_columns(dataset, frame)
    # Short lists of integers may be sizes or ids, so they are chosen only as a last resort.
    return find_embedding_columns(frame) or [
        name
        for name in find_vector_columns(frame)
        if not getattr(frame.schema[name], "inner", pl.Null()).is_integer()
    ]


def find_image_columns(dataset: Dataset, frame: pl.DataFrame) -> list[str]:
    """Return the columns whose first cells name image files, or else have image suffixes."""
    from costheta.io.images import IMAGE_SUFFIXES, is_image_file

    samples = {
        cells.name: [path.strip() for path in to_text_list(cells.drop_nulls()[:_SUFFIX_CELL_COUNT])]
        for cells in frame
        if cells.dtype in (pl.String, pl.Categorical, pl.Enum)
    }
    existing_columns = [
        name
        for name, paths in samples.items()
        if any(map(is_image_file, dataset.locate_images(paths[:_OPENED_CELL_COUNT])))
    ]
    suffixes = tuple(IMAGE_SUFFIXES)
    return existing_columns or [
        name
        for name, paths in samples.items()
        if any(path.lower().endswith(suffixes) for path in paths)
    ]


def find_identifier_columns(dataset: Dataset) -> list[str]:
    """Return the columns that identify rows, in which even duplicates differ."""
    return [
        cells.name
        for index, cells in enumerate(dataset.frame)
        if index < dataset.index_column_count or _is_id_column(cells)
    ]


def _is_id_column(cells: pl.Series) -> bool:
    has_id_name = cells.dtype == pl.String and _ID_COLUMN_PATTERN.search(cells.name) is not None
    return has_id_name and cells.n_unique() == len(cells)


def guess_columns(
    frame: pl.DataFrame,
    name_groups: Iterable[Iterable[str]],
    find_columns: Callable[[pl.DataFrame, str], list[str]] = find_matching_columns,
) -> list[str]:
    """Return the columns that match the first of `name_groups` that any column matches."""
    for names in name_groups:
        matches = {column for name in names for column in find_columns(frame, name)}
        if matches:
            return [column for column in frame.columns if column in matches]
    return []
