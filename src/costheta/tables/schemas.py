"""Schema evolution: lossless coercion of new rows to the columns of an existing table."""

from typing import Any

import polars as pl

from costheta.tables.coercion import TEXT_DTYPES, parse_text_column
from costheta.tables.columns import ABSENT_KEYS, find_matching_columns

_MAX_DECIMAL_SCALE = 18


def coerce_to_schema(
    rows: pl.DataFrame, schema: pl.Schema, stored_rows: pl.DataFrame
) -> pl.DataFrame:
    """Return `rows` with the columns of `schema`, followed by its own additional columns.

    A column gets its dtype in `schema` if that cast is lossless, and otherwise a wider dtype. It
    may have any dtype if it is all null in `stored_rows`. Use `check_lossless_cast` and
    `cast_to_schema` to convert the existing rows to the widened schema.
    """
    schema_names = _match_column_names(rows, schema)
    columns = {name: _build_null_column(dtype, len(rows)) for name, dtype in schema.items()}
    for column in rows:
        name = schema_names.get(column.name, column.name)
        try:
            columns[name] = _coerce_to_dtype(column.alias(name), schema.get(name, pl.Null()))
        except ValueError:
            is_stored = stored_rows.schema.get(name) == schema[name]
            if not (is_stored and 0 < stored_rows[name].null_count() == len(stored_rows)):
                raise
            columns[name] = column  # the stored dtype is arbitrary: pandas makes such columns float
    return pl.DataFrame(columns)


def split_missing_masks(
    rows: pl.DataFrame, schema: pl.Schema
) -> tuple[pl.DataFrame, dict[str, pl.Series]]:
    """Return `rows` without `ABSENT_KEYS`, and which rows supply no cell for a column of `schema`.

    A null that is supplied is not missing. Columns with no missing cell have no mask.
    """
    absent_keys = rows.get_column(ABSENT_KEYS, default=None)
    rows = rows if absent_keys is None else rows.drop(ABSENT_KEYS)
    schema_names = _match_column_names(rows, schema)
    supplied_names = {schema_names.get(name, name): name for name in rows.columns}
    masks = {}
    for name in schema:
        if name not in supplied_names:
            masks[name] = pl.repeat(True, len(rows), eager=True)
        elif absent_keys is not None:
            masks[name] = absent_keys.list.contains(supplied_names[name])
    return rows, {name: mask for name, mask in masks.items() if mask.any()}


def check_lossless_cast(table: pl.DataFrame, schema: pl.Schema) -> None:
    """Raise `ValueError` if `cast_to_schema` would change a value of `table`."""
    for column in table:
        if _cast_losslessly(column, schema[column.name]) is None:
            raise _build_dtype_error(column.name, column.dtype, schema[column.name])


def cast_to_schema(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Cast `table` to a `schema` that `coerce_to_schema` has widened. New columns are null."""
    if table.schema == schema:
        return table
    columns = {}
    for name, dtype in schema.items():
        if name in table.columns:
            columns[name] = _cast_column(table[name], dtype)
        else:
            columns[name] = _build_null_column(dtype, len(table))
    return pl.DataFrame(columns)


def to_text_column(column: pl.Series) -> pl.Series:
    """Format `column` as in a CSV file. A dtype without a text form is returned unchanged."""
    dtype = column.dtype
    if dtype.is_float():  # pandas converts an integer column with a missing cell to float
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        element_dtype = pl.Float64 if dtype.inner.is_float() else dtype.inner
        vectors = column.cast(pl.List(element_dtype))
        tokens = vectors.list.eval(pl.element().cast(pl.String).fill_null("null"))
        return "[" + tokens.list.join(", ") + "]"
    has_text_form = dtype.is_numeric() or dtype in (pl.Boolean, pl.Date, pl.Datetime, pl.Time)
    return column.cast(pl.String) if has_text_form else column


def _match_column_names(rows: pl.DataFrame, schema: pl.Schema) -> dict[str, str]:
    """Return the name in `schema` of each column that `rows` spells differently."""
    table = pl.DataFrame(schema=schema)
    schema_names: dict[str, str] = {}
    for name in rows.columns:
        candidates = [name] if name in table.columns else find_matching_columns(table, name)
        if len(candidates) == 1 and candidates[0] not in (*rows.columns, *schema_names.values()):
            schema_names[name] = candidates[0]
    return schema_names


def _coerce_to_dtype(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Convert `column` to `dtype`, or to the narrowest supertype that loses nothing."""
    if dtype in (column.dtype, pl.Null):
        return column
    converted = column
    if column.dtype in TEXT_DTYPES and dtype not in TEXT_DTYPES:
        converted = parse_text_column(column.cast(pl.String), dtype)
    elif dtype in TEXT_DTYPES and column.dtype not in TEXT_DTYPES:
        converted = to_text_column(column)
    elif column.dtype.is_float() and not dtype.is_float():
        converted = column.fill_nan(None)
    if converted.null_count() == len(converted):
        return _build_null_column(dtype, len(converted))
    for supertype in _list_supertypes(dtype, converted.dtype):
        if (result := _cast_losslessly(converted, supertype)) is not None:
            return result
    raise _build_dtype_error(column.name, dtype, column.dtype)


def _build_dtype_error(
    column_name: str, old_dtype: pl.DataType, new_dtype: pl.DataType
) -> ValueError:
    return ValueError(
        f"Column {column_name!r} has dtype {old_dtype}, and the new rows have dtype {new_dtype}. "
        "No dtype represents both without loss. Convert the new cells, or put them in another "
        "column."
    )


def _list_supertypes(old_dtype: Any, new_dtype: Any) -> list[Any]:
    """Return the candidate common dtypes, narrowest first.

    Polars' own supertypes are too permissive: they would convert a date to a number.
    """
    if new_dtype in (old_dtype, pl.Null):
        return [old_dtype]
    if old_dtype == pl.Null:
        return [new_dtype]
    if isinstance(old_dtype, pl.List | pl.Array) and isinstance(new_dtype, pl.List | pl.Array):
        element_dtypes = _list_supertypes(old_dtype.inner, new_dtype.inner)
        if isinstance(old_dtype, pl.Array):
            return [pl.Array(dtype, old_dtype.size) for dtype in element_dtypes]
        return [pl.List(dtype) for dtype in element_dtypes]
    if isinstance(old_dtype, pl.Struct) and isinstance(new_dtype, pl.Struct):
        return _list_struct_supertypes(old_dtype, new_dtype)
    if old_dtype in TEXT_DTYPES and new_dtype in TEXT_DTYPES:
        return [old_dtype, pl.String()]
    if old_dtype.is_numeric() and new_dtype.is_numeric():
        return [old_dtype, *_list_wider_numeric_dtypes(old_dtype)]
    if old_dtype in (pl.Date, pl.Datetime) and new_dtype in (pl.Date, pl.Datetime):
        old_zone = getattr(old_dtype, "time_zone", None)
        new_zone = getattr(new_dtype, "time_zone", None)
        if (old_zone is None) != (new_zone is None):
            return []
        return [old_dtype, pl.Datetime(getattr(new_dtype, "time_unit", "us"), old_zone)]
    if old_dtype == pl.Boolean and new_dtype.is_integer():
        return [old_dtype]
    if old_dtype == pl.Duration and new_dtype == pl.Duration:
        return [old_dtype, new_dtype]
    return []


def _list_wider_numeric_dtypes(dtype: pl.DataType) -> list[pl.DataType]:
    if isinstance(dtype, pl.Decimal):
        return [pl.Decimal(38, scale) for scale in range(dtype.scale, _MAX_DECIMAL_SCALE + 1)]
    if dtype.is_integer():
        return [pl.Int64(), pl.Float64()]
    if dtype == pl.Float16:
        return [pl.Float32(), pl.Float64()]
    return [pl.Float64()]


def _list_struct_supertypes(old_dtype: pl.Struct, new_dtype: pl.Struct) -> list[pl.Struct]:
    """Widen all fields in step. A field stays at its last candidate once it has no wider one."""
    old_fields, new_fields = old_dtype.to_schema(), new_dtype.to_schema()
    candidates = {
        name: _list_supertypes(old_fields.get(name, pl.Null), new_fields.get(name, pl.Null))
        for name in old_fields | new_fields
    }
    if not all(candidates.values()):
        return []
    return [
        pl.Struct({name: dtypes[min(step, len(dtypes) - 1)] for name, dtypes in candidates.items()})
        for step in range(max(map(len, candidates.values())))
    ]


def _cast_losslessly(column: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    """Cast `column` to `dtype`. Return `None` unless the reverse cast restores every value."""
    if column.dtype == dtype:
        return column
    try:
        result = _cast_column(column, dtype)
        return result if _cast_column(result, column.dtype).equals(column) else None
    except pl.exceptions.PolarsError:
        return None


def _cast_column(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if column.null_count() == len(column):
        return _build_null_column(dtype, len(column))
    return column.cast(dtype, strict=False)  # a strict cast does not match struct fields by name


def _build_null_column(dtype: pl.DataType, row_count: int) -> pl.Series:
    return pl.Series(dtype=dtype).clear(row_count)
