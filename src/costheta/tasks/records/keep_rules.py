"""The `keep` rules of `dedupe`, which select the representative of each group of duplicates."""

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.errors import ParameterError
from costheta.tables.coercion import parse_numbers
from costheta.tables.columns import find_column
from costheta.tasks.records.task_inputs import TaskInput

_KEEP_RULES = "first, last, complete, longest, max:COLUMN or min:COLUMN"
_ISO_DATE_PATTERN = r"^\d{4}-\d\d(-\d\d([T ]\d\d:\d\d.*)?)?$"
_NUMERIC_DATE_PATTERN = r"^\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b"
_UTC_OFFSET_PATTERN = r"T.*(Z|[-+]\d\d:?\d\d)$"


def compute_keep_order(task_input: TaskInput, keep: str) -> Array:
    """Return the row indices by descending priority under `keep`. Ties keep the input's order."""
    frame = task_input.dataset.frame
    rule, _, column_name = keep.partition(":") if isinstance(keep, str) else (None, None, "")
    if keep == "first":
        return np.arange(len(frame))
    if keep == "last":
        return np.arange(len(frame))[::-1]
    if keep == "complete":
        valid_masks = [_compute_valid_mask(column).to_numpy() for column in frame]
        sort_keys = pl.Series(np.sum(valid_masks, axis=0))
    elif keep == "longest":
        sort_keys = _compute_text_lengths(task_input)
    elif rule in ("max", "min") and column_name:
        column = frame[find_column(frame, column_name)]
        sort_keys = _to_sort_keys(_strip_pattern_prefix(column))
    else:
        raise ParameterError(
            "{keep} must be {rules}; got {value!r}.", rules=_KEEP_RULES, value=keep
        )
    rows = pl.DataFrame({"key": sort_keys}).with_row_index()
    sorted_rows = rows.sort("key", descending=rule != "min", nulls_last=True, maintain_order=True)
    return sorted_rows["index"].to_numpy().astype(np.int64)


def _compute_text_lengths(task_input: TaskInput) -> pl.Series:
    """Return the total character count of each row's compared text fields."""
    field_lengths = []
    for field_index in range(len(task_input.fields)):
        if not task_input.contains_vectors(field_index):
            texts = pl.Series(task_input.get_texts(field_index), dtype=pl.String)
            field_lengths.append(texts.str.strip_chars().str.len_chars().to_numpy())
    if not field_lengths:
        raise ParameterError(
            "{keep='longest'} needs text, but only vectors are compared. Pass another of {rules}.",
            rules=_KEEP_RULES,
        )
    return pl.Series(np.sum(field_lengths, axis=0))


def _strip_pattern_prefix(column: pl.Series) -> pl.Series:
    """Rename `column`, since Polars would parse a name such as ^a$ as a regular expression."""
    return column.alias(column.name.lstrip("^"))


def _compute_valid_mask(column: pl.Series) -> pl.Series:
    """Return whether each cell is neither null, NaN nor only whitespace."""
    column = _strip_pattern_prefix(column)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        return column.cast(pl.String).str.strip_chars().fill_null("") != ""
    if column.dtype.is_float():
        column = column.fill_nan(None)
    return column.is_not_null()


def _to_sort_keys(column: pl.Series) -> pl.Series:
    """Return keys that sort in the numeric or chronological order of `column`."""
    if column.dtype.is_temporal() or column.dtype in (pl.Boolean, pl.Enum):
        return column
    if column.dtype in (pl.String, pl.Categorical):
        texts = column.cast(pl.String).str.strip_chars().replace("", None)
        if texts.str.contains(r"^\d{15,38}$").any() and texts.str.contains(r"^\d{1,38}$").all():
            return texts.cast(pl.Int128)  # float64 would round long ids to equal values
        is_iso_date = texts.str.contains(_ISO_DATE_PATTERN)
        if is_iso_date.all():
            return _to_datetime_sort_keys(texts)
        is_date = texts.str.contains(_NUMERIC_DATE_PATTERN)
        if is_date.any():
            row_index = (is_date if is_date.all() else ~is_iso_date).arg_max() or 0
            raise ValueError(
                f"Column {column.name!r} has {column[row_index]!r} in row {row_index}, whose sort "
                "order is ambiguous. Write each date as year-month-day, such as 2024-03-31."
            )
    return parse_numbers(column)


def _to_datetime_sort_keys(texts: pl.Series) -> pl.Series:
    """Return keys for ISO 8601 `texts`, which sort as text unless their UTC offsets differ."""
    texts = texts.str.replace(" ", "T")
    offset_count = texts.str.extract(_UTC_OFFSET_PATTERN).n_unique() - texts.has_nulls()
    if offset_count < 2:
        return texts
    try:
        return texts.str.to_datetime(time_zone="UTC")
    except pl.exceptions.PolarsError:
        raise ValueError(
            f"Column {texts.name!r} has timestamps in several formats. Write them all in one "
            "format, such as 2024-03-31T09:30:00+02:00."
        ) from None
