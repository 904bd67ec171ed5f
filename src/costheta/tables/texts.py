"""Columns whose cells are texts or row ids."""

from typing import Any

import polars as pl

from costheta.tables.coercion import has_words
from costheta.tables.vectors import find_vector_columns


def find_text_columns(frame: pl.DataFrame) -> list[str]:
    """Return the columns of strings or lists of strings, except those of vector literals."""
    vector_columns = find_vector_columns(frame)
    return [
        name
        for name, dtype in frame.schema.items()
        if name not in vector_columns and _is_text_dtype(dtype)
    ]


def find_word_columns(frame: pl.DataFrame) -> list[str]:
    """Return the text columns that contain words.

    Prices and counts are strings in a CSV file, and would match a query such as "iPhone 7".
    """
    columns = map(frame.get_column, find_text_columns(frame))
    return [column.name for column in columns if column.dtype.is_nested() or has_words(column)]


def to_text_list(column: pl.Series) -> list[str]:
    """Return `to_text_series(column)` as a list."""
    return to_text_series(column).to_list()


def to_text_series(column: pl.Series) -> pl.Series:
    """Return each cell as a string: null as "", numbers and dates formatted, and lists joined."""
    name, dtype = column.name, column.dtype
    column = column.alias("")  # Polars interprets a name such as ^a$ as a pattern
    if isinstance(dtype, pl.List | pl.Array) and _is_text_dtype(dtype):
        column = column.cast(pl.List(pl.String)).list.join(" ")
    elif dtype.is_float():  # pandas converts integers to floats when one is missing
        column = column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    elif isinstance(dtype, pl.Decimal):
        column = column.cast(pl.String).str.replace(r"\.0*$|(\.\d*[1-9])0+$", "$1")
    elif isinstance(dtype, pl.Datetime):  # one instant has one text in every unit and zone
        if dtype.time_zone:
            column = column.dt.convert_time_zone("UTC")
        column = column.dt.to_string("%F %T%.f").str.strip_suffix(" 00:00:00")
    elif not has_text_form(dtype):
        raise ValueError(
            f"Column {name!r} has dtype {dtype}. Select a column of text or of vectors."
        )
    return column.cast(pl.String).fill_null("")


def fold_case(texts: pl.Series) -> pl.Series:
    """Return `texts` in NFKC form and lower case."""
    # Normalization is several times slower than this check, and leaves ASCII unchanged.
    indices = (texts.str.len_bytes() != texts.str.len_chars()).arg_true()
    if len(indices):
        texts = texts.clone().scatter(indices, texts.gather(indices).str.normalize("NFKC"))
    return texts.str.to_lowercase()


def has_text_form(dtype: pl.DataType) -> bool:
    """Return whether `to_text_series` accepts a column of `dtype`."""
    is_opaque = dtype.is_nested() or dtype in (pl.Binary, pl.Object, pl.Duration)
    return _is_text_dtype(dtype) or not is_opaque


def join_row_texts(frame: pl.DataFrame) -> list[str]:
    """Return each row's cells as one string, separated by spaces."""
    columns = list(map(to_text_list, frame))
    if len(columns) == 1:
        return columns[0]
    return list(map(" ".join, zip(*columns, strict=True)))


def check_ids(ids: pl.Series) -> None:
    """Raise `ValueError` unless `ids` are unique, non-empty strings or numbers."""
    if not (ids.dtype.is_numeric() or ids.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null)):
        raise ValueError(
            f"Column {ids.name!r} has dtype {ids.dtype}. Ids must be strings or integers."
        )
    if ids.dtype.is_float():
        ids = ids.fill_nan(None)
    if ids.dtype.is_numeric():
        missing_mask = ids.is_null()
    else:
        missing_mask = ids.cast(pl.String).fill_null("") == ""
    if missing_mask.any():
        raise ValueError(
            f"Column {ids.name!r} has no id in row {missing_mask.arg_max()}. Add an id there."
        )
    if ids.n_unique() < len(ids):
        duplicate_id = ids.filter(~ids.is_first_distinct())[0]
        first_row, second_row = (ids == duplicate_id).arg_true()[:2]
        raise ValueError(
            f"Column {ids.name!r} has the id {duplicate_id!r} in rows {first_row} and "
            f"{second_row}. Make the ids unique, or omit the id column."
        )


def _is_text_dtype(dtype: Any) -> bool:
    if isinstance(dtype, pl.List | pl.Array):
        dtype = dtype.inner
    return dtype in (pl.String, pl.Categorical, pl.Enum)
