"""Conversion of pandas and Arrow frames to Polars, and of results back to the original type."""

# Reading a table does not import Numba.
__lazy_modules__ = ["costheta.validation.conversion"]

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import polars as pl

from costheta.tables.columns import convert_arrow_table
from costheta.validation.conversion import is_instance

# The approximate size of one batch of a table that is read or copied incrementally.
BATCH_BYTES = 1 << 25

type FrameConverter = Callable[[pl.DataFrame], Any]


class Table(NamedTuple):
    """A Polars frame, and the conversion of a result to the type of the original frame."""

    frame: pl.DataFrame
    to_native_frame: FrameConverter = pl.DataFrame.clone  # has no reference to the rows


def is_frame(value: object) -> bool:
    """Return whether `value` is a Polars, pandas or Arrow frame in memory."""
    is_arrow = hasattr(value, "__arrow_c_stream__") and hasattr(value, "column_names")
    return is_arrow or isinstance(value, pl.DataFrame) or is_instance(value, "pandas", "DataFrame")


def convert_frame(frame: Any) -> Table:
    """Return a `Table` for a value that satisfies `is_frame`."""
    if isinstance(frame, pl.DataFrame):
        return Table(frame.clone())
    if is_instance(frame, "pandas", "DataFrame"):
        return _from_pandas(frame)
    return _from_arrow(frame)


def compute_batch_row_count(row_bytes: float) -> int:
    """Return the number of rows of `row_bytes` each that fill one batch."""
    return int(BATCH_BYTES / max(row_bytes, 1)) + 1


def iter_frame_batches(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield consecutive slices of `frame`: at least one, even if it is empty."""
    row_count = max(len(frame), 1)
    batch_size = compute_batch_row_count(frame.estimated_size() / row_count)
    for start in range(0, row_count, batch_size):
        yield frame.slice(start, batch_size)


def concatenate_with_prefixes(
    results: pl.DataFrame, to_native_frame: FrameConverter, tables: dict[str, Table]
) -> Any:
    """Return `results`, then the columns of each of `tables` under its prefix, as one frame."""
    parts = [to_native_frame(results)]
    for prefix, table in tables.items():
        new_names = {name: prefix + name for name in table.frame.columns}
        part = table.to_native_frame(table.frame)
        if type(part) is not type(parts[0]) or isinstance(part, pl.DataFrame):
            part = to_native_frame(table.frame.rename(new_names))
        elif is_instance(part, "pandas", "DataFrame"):
            part = part.set_axis(list(new_names.values()), axis=1)
        else:
            part = part.rename_columns(list(new_names.values()))
        parts.append(part)
    if isinstance(parts[0], pl.DataFrame):
        return pl.DataFrame([column for part in parts for column in part])
    if is_instance(parts[0], "pandas", "DataFrame"):
        return sys.modules["pandas"].concat(parts, axis=1)
    columns = {name: part[name] for part in parts for name in part.column_names}
    return type(parts[0]).from_pydict(columns)


def _from_arrow(arrow_table: Any) -> Table:
    _check_unique_names(arrow_table.column_names)
    frame = convert_arrow_table(arrow_table)
    fields = {field.name: field for field in arrow_table.schema}
    return Table(frame, functools.partial(_to_arrow, frame.schema, fields))


def _to_arrow(schema: pl.Schema, fields: dict[str, Any], result: pl.DataFrame) -> Any:
    arrow_table = result.to_arrow()
    for index, (name, dtype) in enumerate(result.schema.items()):
        if schema.get(name) == dtype:
            field = fields[name].with_nullable(True)
            with contextlib.suppress(ValueError):  # added rows may not fit the original type
                column = arrow_table[name].cast(field.type)
                arrow_table = arrow_table.set_column(index, field, column)
    return arrow_table


def _from_pandas(pandas_frame: Any) -> Table:
    pd = sys.modules["pandas"]

    index = pandas_frame.index
    is_unnamed = index.names == [None]
    is_positional = is_unnamed and index.dtype.kind in "iu"
    if not is_positional and not set(index.names) & set(pandas_frame.columns):
        has_name_conflict = is_unnamed and "index" in pandas_frame.columns
        pandas_frame = pandas_frame.reset_index(names="ct_index" if has_name_conflict else None)
    _check_unique_names([str(label) for label in pandas_frame.columns])
    labels = {str(label): label for label in pandas_frame.columns}
    dtypes = dict(zip(labels, pandas_frame.dtypes, strict=True))
    columns, objects_by_column = {}, {}
    for name, (_, column) in zip(labels, pandas_frame.items(), strict=True):
        columns[name] = _convert_pandas_column(column)
        if columns[name] is None:  # represented as text, and mapped back to the objects later
            texts = [None if pd.isna(cell) is True else str(cell) for cell in column]
            columns[name] = pl.Series(texts, dtype=pl.String)
            objects_by_column[name] = dict(zip(texts, column, strict=True))
    frame = pl.DataFrame(columns)
    to_pandas = functools.partial(_to_pandas, frame.schema, labels, dtypes, objects_by_column)
    return Table(frame, to_pandas)


def _to_pandas(
    schema: pl.Schema,
    labels: dict[str, Any],
    dtypes: dict[str, Any],
    objects_by_column: dict[str, dict[Any, Any]],
    result: pl.DataFrame,
) -> Any:
    """Return `result` with each column's original pandas dtype, unless added rows exceed it."""
    pd = importlib.import_module("pandas")

    def convert_column(column: pl.Series) -> Any:
        if schema.get(column.name) != column.dtype:
            return _to_nullable_pandas(column)
        dtype = dtypes[column.name]
        if (objects := objects_by_column.get(column.name)) is not None:
            return pd.Series([objects.get(text, text) for text in column], dtype=dtype)
        if isinstance(dtype, pd.CategoricalDtype):
            cells = pd.Series(column.to_list(), dtype=object)
            new_categories = cells[~cells.isin(dtype.categories)].dropna().unique()
            if len(new_categories):
                dtype = pd.CategoricalDtype([*dtype.categories, *new_categories], dtype.ordered)
            return cells.astype(dtype)
        if hasattr(dtype, "__from_arrow__"):
            return pd.Series(dtype.__from_arrow__(column.to_arrow())).astype(dtype)
        if dtype.kind == "O":
            return pd.Series(column.to_list(), dtype=object)
        cells = _to_nullable_pandas(column)
        if dtype.kind in "iub" and column.has_nulls():
            return cells
        converted = cells.astype(dtype)
        loses_precision = dtype.kind in "mM" and not converted.astype(cells.dtype).equals(cells)
        return cells if loses_precision else converted

    return pd.DataFrame(
        {labels.get(column.name, column.name): convert_column(column) for column in result}
    )


def _to_nullable_pandas(column: pl.Series) -> Any:
    """Return a pandas column. By default, a null would convert integers to floats."""
    if column.has_nulls() and (column.dtype.is_integer() or column.dtype == pl.Boolean):
        cells = column.to_pandas(use_pyarrow_extension_array=True)
        return cells.astype("boolean" if column.dtype == pl.Boolean else str(column.dtype))
    return column.to_pandas()


def _convert_pandas_column(column: Any) -> Any:
    """Return a Polars column, or `None` for mixed cells and for dtypes that only pandas has."""
    is_mixed = sys.modules["pandas"].api.types.infer_dtype(column) in ("mixed", "mixed-integer")
    if is_mixed and not all(isinstance(cell, Collection) for cell in column.dropna()):
        return None  # Arrow would convert a UUID to bytes or to a number
    try:
        converted: Any = pl.from_pandas(column)
    except (TypeError, ValueError, OverflowError, NotImplementedError):
        return None
    is_extension = isinstance(converted.dtype, pl.BaseExtension)
    if is_extension and converted.dtype.ext_name().startswith("pandas."):
        return None
    return converted


def _check_unique_names(names: list[str]) -> None:
    if duplicate_names := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"The table has several columns named {duplicate_names[0]!r}. Rename them."
        )
