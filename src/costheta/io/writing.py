"""Atomic output files, and the text forms of cells."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl

from costheta.storage import filesystem
from costheta.storage.store import MANIFEST_NAME, is_saved_directory

TEMPORARY_FILE_PATTERN = ".costheta-*.tmp"
_CSV_BATCH_ROW_COUNT = 100_000


def check_output_file(path: Path, input_files: Iterable[Path]) -> None:
    """Raise `ValueError` if `path` is unwritable, part of a collection, or among `input_files`."""
    if path.is_dir():
        raise ValueError(f"Cannot write {path}: it is a directory.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no directory {path.parent}.")
    target = path.resolve()
    if target.name.lower() == MANIFEST_NAME and is_saved_directory(target.parent):
        raise ValueError(f"{path} is part of a saved collection. Choose another name.")
    if path.exists() and any(_is_same_file(path, input_file) for input_file in input_files):
        raise ValueError(f"{path} is also an input. Choose another name for the output.")
    try:
        filesystem.check_replaceable(target)
    except PermissionError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None


def _is_same_file(path: Path, input_file: Path) -> bool:
    if input_file == Path("-"):  # standard input may be redirected from `path`
        return os.path.samestat(path.stat(), os.fstat(0))
    return input_file.exists() and path.samefile(input_file)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds."""
    target = path.resolve()
    temporary_path = target.with_name(TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        with filesystem.write_durably(temporary_path, filesystem.get_file_status(target)) as file:
            yield file
        filesystem.replace_durably(temporary_path, target)
    except (OSError, pl.exceptions.PolarsError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise OSError(f"Cannot write {path}: {reason}.") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_csv(frame: pl.DataFrame, file: IO[bytes], separator: str = ",") -> None:
    """Write through `file.write`, so that a closed pipe or a full disk raises its usual error."""
    for start in range(0, max(len(frame), 1), _CSV_BATCH_ROW_COUNT):
        batch = serialize_nested_columns(frame.slice(start, _CSV_BATCH_ROW_COUNT))
        text = batch.write_csv(separator=separator, include_header=not start)
        remaining = memoryview(text.encode())
        while remaining:  # an unbuffered stdout may accept only a part
            remaining = remaining[file.write(remaining) :]


def serialize_nested_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with lists and structs as JSON, and durations in ISO 8601."""
    frame = to_serializable_frame(frame)
    return frame.with_columns(
        _to_json_column(column) if column.dtype.is_nested() else column.dt.to_string("iso")
        for column in frame
        if column.dtype.is_nested() or column.dtype == pl.Duration
    )


def to_serializable_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with only dtypes that Polars can write as text, at any depth."""
    return frame.select(
        _to_serializable_expression(pl.nth(index), dtype, name).alias(name)
        for index, (name, dtype) in enumerate(frame.schema.items())
    )


def _to_serializable_expression(values: pl.Expr, dtype: Any, column_name: str) -> pl.Expr:
    if isinstance(dtype, pl.BaseExtension):
        raise ValueError(
            f"Column {column_name!r} has dtype {dtype.ext_name()}, which has no text form. "
            "Write the result to a .parquet file."
        )
    if isinstance(dtype, pl.Struct):
        fields = [
            _to_serializable_expression(values.struct[index], field.dtype, column_name).alias(
                field.name
            )
            for index, field in enumerate(dtype.fields)
        ]
        return pl.when(values.is_not_null()).then(pl.struct(fields))
    if isinstance(dtype, pl.List | pl.Array):
        element = _to_serializable_expression(pl.element(), dtype.inner, column_name)
        return values.cast(pl.List(dtype.inner)).list.eval(element)
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or "").startswith(("+", "-")):
        return values.dt.epoch(dtype.time_unit).cast(pl.Datetime(dtype.time_unit, "UTC"))
    return values.bin.encode("hex") if dtype == pl.Binary else values


def _to_json_column(column: pl.Series) -> pl.Series:
    # Polars encodes only structs, so each cell is wrapped in one and unwrapped afterwards.
    wrapped = column.alias("v").to_frame().to_struct().struct.json_encode()
    unwrapped = wrapped.str.strip_prefix('{"v":').str.strip_suffix("}")
    return unwrapped.replace("null", None).alias(column.name)
