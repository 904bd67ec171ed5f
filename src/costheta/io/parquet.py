"""Readers for all or part of a Parquet file.

PyArrow is imported on first use, since it is slow to import and Polars reads whole files.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import polars as pl

from costheta.tables.columns import convert_arrow_table

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_MAX_BATCH_ROW_COUNT = 4096
_READ_BUFFER_BYTES = 1 << 20


def read_parquet(
    source: Path | bytes, name: str, excluded_columns: Sequence[str] = ()
) -> pl.DataFrame:
    """Read all of `source` but `excluded_columns`. Errors start with `name`."""
    source = source.resolve() if isinstance(source, Path) else source
    with _translate_errors(name):
        column_names = None
        if excluded_columns:
            schema = pl.read_parquet_schema(source)
            column_names = [column for column in schema if column not in excluded_columns]
        if column_names == []:
            table = pl.DataFrame()
        else:
            table = pl.read_parquet(source, glob=False, columns=column_names)
        pandas_metadata = _read_pandas_metadata(source)
        return _insert_range_index(table, pandas_metadata, range(len(table)), len(table))


def iter_parquet_batches(path: Path, batch_bytes: int) -> Iterator[pl.DataFrame]:
    """Yield batches of about `batch_bytes`, even if the file is a single row group."""
    from pyarrow import ArrowException

    with _translate_errors(str(path), ArrowException), path.open("rb") as stream:
        file = _open_parquet_file(stream)
        pandas_metadata = _read_pandas_metadata(path.resolve())
        metadata = file.metadata
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        total_bytes = sum(row_group.total_byte_size for row_group in row_groups)
        if total_bytes <= batch_bytes:
            yield read_parquet(path, str(path))
            return
        start = 0
        for batch in file.iter_batches(batch_bytes * metadata.num_rows // total_bytes + 1):
            row_range = range(start, start + len(batch))
            start = row_range.stop
            yield _insert_range_index(
                convert_arrow_table(batch), pandas_metadata, row_range, metadata.num_rows
            )


def read_row_group_sizes(path: Path) -> list[int]:
    """Return the row count of each row group."""
    from pyarrow import ArrowException, parquet

    with _translate_errors(str(path), ArrowException):
        metadata = parquet.read_metadata(path)
    return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]


def read_row_range(
    path: Path, row_group_indices: Sequence[int], row_range: range, column_names: Sequence[str]
) -> pl.DataFrame:
    """Read `row_range`, which is relative to the first of `row_group_indices`.

    The row groups are streamed, and batches outside the range are not retained.
    """
    import pyarrow as pa

    with _translate_errors(str(path), pa.ArrowException), _open_parquet_file(path) as file:
        if missing_names := set(column_names) - set(file.schema_arrow.names):
            raise ValueError(
                f"{path} has no column {missing_names.pop()!r}, unlike the other shards."
            )
        batches = file.iter_batches(
            batch_size=min(len(row_range), _MAX_BATCH_ROW_COUNT),
            row_groups=list(row_group_indices),
            columns=list(column_names),
            use_threads=False,
        )
        slices, offset = [], 0
        for batch in batches:
            if offset + len(batch) > row_range.start:
                slices.append(batch[max(row_range.start - offset, 0) : row_range.stop - offset])
            offset += len(batch)
            if offset >= row_range.stop:
                break
        return convert_arrow_table(pa.Table.from_batches(slices))


def read_schema_frame(path: Path) -> pl.DataFrame:
    """Return a frame with the file's columns and no row."""
    from pyarrow import ArrowException, parquet

    with _translate_errors(str(path), ArrowException):
        return convert_arrow_table(parquet.read_schema(path).empty_table())


def _open_parquet_file(source: Path | IO[bytes]) -> "ParquetFile":
    from pyarrow import parquet

    return parquet.ParquetFile(source, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)


@contextlib.contextmanager
def _translate_errors(
    name: str, error_type: type[Exception] = pl.exceptions.PolarsError
) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, error_type) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{name} cannot be read as Parquet ({reason}). Write it again.") from None


def _read_pandas_metadata(source: Path | bytes) -> dict[str, Any]:
    return json.loads(pl.read_parquet_metadata(source).get("pandas", "{}"))


def _insert_range_index(
    table: pl.DataFrame, pandas_metadata: dict[str, Any], row_range: range, file_row_count: int
) -> pl.DataFrame:
    """Insert the ids of a `RangeIndex`, which pandas stores in the metadata, not as a column.

    `table` is `row_range` of the file. An unnamed index that equals the row numbers is omitted.
    """
    for index in pandas_metadata.get("index_columns", []):
        if not isinstance(index, dict):
            continue
        ids = range(index["start"], index["stop"], index["step"])
        column_name = str(index["name"] or "index")
        is_default = not index["name"] and ids == range(file_row_count)
        if not is_default and len(ids) == file_row_count and column_name not in table.columns:
            column = pl.Series(column_name, ids[row_range.start : row_range.stop])
            table = table.insert_column(0, column)
    return table
