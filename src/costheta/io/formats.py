"""The registry of file formats, through which every table and matrix is read and written."""

from __future__ import annotations

# A format's library is imported only when a file needs it.
__lazy_modules__ = [
    "polars",
    "costheta.io.csv",
    "costheta.io.decoding",
    "costheta.io.directories",
    "costheta.io.excel",
    "costheta.io.json",
    "costheta.io.parquet",
    "costheta.io.writing",
]

import gzip
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import polars as pl

from costheta._logging import logger
from costheta._typing import PathLike
from costheta.io.csv import detect_separator, is_rectangular, read_csv
from costheta.io.decoding import decode_text
from costheta.io.directories import list_directory
from costheta.io.excel import read_workbook, write_workbook
from costheta.io.json import add_absent_keys, read_json
from costheta.io.numpy import MatrixShape, map_npy, read_npy_shape, read_npz, read_npz_shape
from costheta.io.parquet import (
    iter_parquet_batches,
    read_parquet,
    read_row_group_sizes,
    read_row_range,
    read_schema_frame,
)
from costheta.io.writing import (
    serialize_nested_columns,
    to_serializable_frame,
    write_atomically,
    write_csv,
)
from costheta.storage.filesystem import expand_user

STANDARD_INPUT = Path("-")
DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
HTML_SUFFIX = ".html"
_GZIP_SUFFIX = ".gz"
_GZIP_SIGNATURE = b"\x1f\x8b"
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')


class ReadOptions(NamedTuple):
    """The options of every reader."""

    encoding: str | None = None  # overrides the detected encoding of text
    with_absent_keys: bool = False  # adds `ABSENT_KEYS` to JSON whose objects differ in keys


class TableAccess(NamedTuple):
    """Partial reads of a table file. They let a format be streamed and sharded."""

    read_columns: Callable[[Path, Sequence[str]], pl.DataFrame]  # all but the named columns
    iter_batches: Callable[[Path, int], Iterator[pl.DataFrame]]  # of about that many bytes
    read_schema_frame: Callable[[Path], pl.DataFrame]
    read_row_group_sizes: Callable[[Path], list[int]]
    # Takes row groups, a range of rows that counts from the first of them, and column names.
    read_row_range: Callable[[Path, Sequence[int], range, Sequence[str]], pl.DataFrame]


class MatrixAccess(NamedTuple):
    """Reads of a file that contains only vectors."""

    open_matrix: Callable[[Path], Any]  # a memory map if dense
    read_shape: Callable[[Path], MatrixShape]
    is_sparse: bool


@dataclass(frozen=True)
class FileFormat:
    """A file format. It needs `parse_bytes` for tables, or `matrix_access` for vectors."""

    suffixes: tuple[str, ...]  # in lower case; output uses the first
    parse_bytes: Callable[[bytes, str, ReadOptions], pl.DataFrame] | None = None
    has_signature: Callable[[bytes], bool] | None = None  # recognizes a misnamed file, or stdin
    table_access: TableAccess | None = None
    matrix_access: MatrixAccess | None = None
    write_table: Callable[[pl.DataFrame, IO[bytes]], object] | None = None
    is_text: bool = False  # then a signature overrides the suffix, and output may be gzipped
    supports_vectors: bool = False  # whether output should include columns of vectors


def _create_text_format(
    suffixes: tuple[str, ...],
    parse_text: Callable[[str, str, ReadOptions], pl.DataFrame],
    write_table: Callable[[pl.DataFrame, IO[bytes]], object] | None = None,
    supports_vectors: bool = False,
) -> FileFormat:
    def parse_bytes(data: bytes, name: str, options: ReadOptions) -> pl.DataFrame:
        text = decode_text(data, name, options.encoding)
        if not re.search(r'[^\s,;"]', text):
            raise ValueError(f"{name} is empty.")
        try:
            return parse_text(text, name, options)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{name} cannot be read as a table ({reason}).") from None

    return FileFormat(
        suffixes,
        parse_bytes,
        write_table=write_table,
        is_text=True,
        supports_vectors=supports_vectors,
    )


def _create_delimited_format(suffixes: tuple[str, ...], separator: str) -> FileFormat:
    return _create_text_format(
        suffixes,
        lambda text, name, _: read_csv(text, name, separator),
        lambda frame, file: write_csv(frame, file, separator),
    )


def _create_json_format(suffixes: tuple[str, ...], is_line_delimited: bool) -> FileFormat:
    def parse_text(text: str, name: str, options: ReadOptions) -> pl.DataFrame:
        return _parse_json(text, name, options, is_line_delimited)

    def write_json(frame: pl.DataFrame, file: IO[bytes]) -> None:
        frame = to_serializable_frame(frame)
        text = frame.write_ndjson() if is_line_delimited else frame.write_json()
        file.write(text.encode())

    return _create_text_format(suffixes, parse_text, write_json, supports_vectors=True)


def _parse_json(
    text: str, name: str, options: ReadOptions, is_line_delimited: bool
) -> pl.DataFrame:
    frame = read_json(text, name, is_line_delimited)
    if options.with_absent_keys:
        return add_absent_keys(frame, text, name, is_line_delimited)
    return frame


def _parse_document(text: str, name: str, _: ReadOptions) -> pl.DataFrame:
    """Parse a `.txt` file. Excel saves tab-separated tables so, but a comma there is prose."""
    if is_rectangular(text, "\t"):
        return _parse_probable_table(text, name, "\t", logs_header=True)
    return _split_lines(text)


def _parse_unknown_text(text: str, name: str, options: ReadOptions) -> pl.DataFrame:
    if _JSON_START.match(text):
        return _parse_json(text, name, options, is_line_delimited=False)
    separator = detect_separator(text, None)
    if not is_rectangular(text, separator):
        return _split_lines(text)
    may_be_prose = re.search(r"[,;] ", text.lstrip().partition("\n")[0]) is not None
    return _parse_probable_table(text, name, separator, logs_header=may_be_prose)


def _parse_probable_table(text: str, name: str, separator: str, logs_header: bool) -> pl.DataFrame:
    frame = read_csv(text, name, separator)
    if logs_header:  # if the lines are prose, the first would otherwise be lost silently
        logger.info("Read %s as a table under the header %.200s.", name, frame.columns)
    return frame


def _split_lines(text: str) -> pl.DataFrame:
    lines = pl.Series("text", [text]).str.extract_all(r"[^\r\n]+").explode()
    return lines.filter(lines.str.contains(r"\S")).to_frame()


_UNKNOWN_TEXT = _create_text_format((), _parse_unknown_text)

# Each lambda defers the import of the function that it calls.
FORMATS = [
    _create_delimited_format((".csv",), ","),
    _create_delimited_format((".tsv", ".tab"), "\t"),
    _create_json_format((".json",), is_line_delimited=False),
    _create_json_format((".jsonl", ".ndjson"), is_line_delimited=True),
    FileFormat(
        (".parquet", ".pq"),
        parse_bytes=lambda data, name, _: read_parquet(data, name),
        has_signature=lambda data: data[:4] == data[-4:] == b"PAR1",
        table_access=TableAccess(
            read_columns=lambda path, excluded: read_parquet(path, str(path), excluded),
            iter_batches=lambda *arguments: iter_parquet_batches(*arguments),
            read_schema_frame=lambda path: read_schema_frame(path),
            read_row_group_sizes=lambda path: read_row_group_sizes(path),
            read_row_range=lambda *arguments: read_row_range(*arguments),
        ),
        write_table=lambda frame, file: frame.write_parquet(file),
        supports_vectors=True,
    ),
    FileFormat(
        (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
        parse_bytes=lambda data, name, _: read_workbook(data, name),
        has_signature=lambda data: data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")),
        write_table=lambda frame, file: write_workbook(serialize_nested_columns(frame), file),
    ),
    _create_text_format(DOCUMENT_SUFFIXES, _parse_document),
    FileFormat((".npy",), matrix_access=MatrixAccess(map_npy, read_npy_shape, is_sparse=False)),
    FileFormat((".npz",), matrix_access=MatrixAccess(read_npz, read_npz_shape, is_sparse=True)),
]


def find_format(path: PathLike, *, allows_gzip: bool = False) -> FileFormat | None:
    """Return the format that the suffix of `path` names, before any `.gz` if `allows_gzip`."""
    name = os.fspath(path).lower()
    suffix = Path(name.removesuffix(_GZIP_SUFFIX) if allows_gzip else name).suffix
    return next((file_format for file_format in FORMATS if suffix in file_format.suffixes), None)


def get_display_name(path: PathLike) -> str:
    """Return the name of `path` in messages."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_table(
    path: PathLike, *, encoding: str | None = None, with_absent_keys: bool = False
) -> pl.DataFrame:
    """Read a table file, a directory of text files, or standard input if `path` is "-".

    The cells of CSV, TSV and plain lines remain strings. `ReadOptions` describes the options.
    """
    name, path = get_display_name(path), expand_user(path)
    options = ReadOptions(encoding, with_absent_keys)
    if path == STANDARD_INPUT:
        return _parse_bytes(sys.stdin.buffer.read(), name, None, options)
    if path.is_dir():
        return _read_document_directory(path, encoding)
    if not path.exists():
        raise ValueError(f"{name} does not exist.")
    file_format = find_format(path)
    if file_format and file_format.table_access and path.is_file():
        return file_format.table_access.read_columns(path, ())
    return _parse_bytes(path.read_bytes(), name, find_format(path, allows_gzip=True), options)


def _parse_bytes(
    data: bytes, name: str, file_format: FileFormat | None, options: ReadOptions
) -> pl.DataFrame:
    if data.startswith(_GZIP_SIGNATURE):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{name} is not a complete gzip file ({error}).") from None
    file_format = file_format or _UNKNOWN_TEXT
    if file_format.is_text:
        signed_formats = (
            other for other in FORMATS if other.has_signature and other.has_signature(data)
        )
        file_format = next(signed_formats, file_format)
    if file_format.parse_bytes is None:
        raise ValueError(f"{name} contains vectors, so it must be an uncompressed regular file.")
    return file_format.parse_bytes(data, name, options)


def _read_document_directory(directory: Path, encoding: str | None) -> pl.DataFrame:
    """Return the `path` and `text` of each text file at any depth, sorted by path."""
    texts_by_path, skipped_files = {}, []
    listing = list_directory(directory)
    listing.log_skipped_directories()
    for file in listing.files:
        if file.suffix.lower() not in DOCUMENT_SUFFIXES or not file.is_file():
            skipped_files.append(file)
            continue
        try:
            text = decode_text(file.read_bytes(), str(file), encoding)
        except PermissionError as error:
            logger.warning("Skipped %s: it cannot be read (%s).", file, error.strerror)
            continue
        path_bytes = os.fsencode(file.relative_to(directory).as_posix())
        texts_by_path[path_bytes.decode(errors="backslashreplace")] = text
    suffixes = ", ".join(DOCUMENT_SUFFIXES)
    if not texts_by_path:
        if shard := next(filter(is_shard_name, skipped_files), None):
            raise ValueError(
                f"{directory} contains shards such as {shard} among other files or directories. "
                f"Pass one file, or a pattern such as '{shard.parent / '*'}{shard.suffix}'."
            )
        raise ValueError(f"{directory} is a directory with no text files ({suffixes}).")
    if skipped_files:
        message = "Skipped the files in %s that do not end in %s: %d."
        logger.info(message, directory, suffixes, len(skipped_files))
    columns = {"path": list(texts_by_path), "text": list(texts_by_path.values())}
    return pl.DataFrame(columns).sort("path")


def is_shard_name(path: PathLike) -> bool:
    """Return whether the suffix of `path` names a format that can be read in partitions."""
    file_format = find_format(path)
    return bool(file_format and (file_format.table_access or file_format.matrix_access))


def is_html_path(path: Path) -> bool:
    """Return whether an output is a web page, which `report` renders."""
    return path.suffix.lower() == HTML_SUFFIX


def supports_vectors(output_path: Path | None) -> bool:
    """Return whether an output should include vectors, which would make a grid unreadable."""
    file_format = output_path and find_format(output_path, allows_gzip=True)
    return bool(file_format and file_format.supports_vectors)


def get_table_writer(path: Path) -> Callable[[pl.DataFrame, IO[bytes]], object]:
    """Return the writer for the suffix of `path`, or raise `ValueError` if it has none."""
    name = path.name.lower()
    is_gzipped = name.endswith(_GZIP_SUFFIX)
    writable_formats = {other.suffixes[0]: other for other in FORMATS if other.write_table}
    file_format = writable_formats.get(Path(name.removesuffix(_GZIP_SUFFIX)).suffix)
    write = file_format and file_format.write_table
    if not (file_format and write) or (is_gzipped and not file_format.is_text):
        suffixes = ", ".join([*writable_formats, HTML_SUFFIX])
        raise ValueError(f"Cannot write {path}. End its name with one of {suffixes}.")

    def write_gzipped(frame: pl.DataFrame, file: IO[bytes]) -> None:
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as gzip_file:
            write(frame, gzip_file)  # type: ignore[arg-type]

    return write_gzipped if is_gzipped else write


def write_table(frame: pl.DataFrame, path: Path) -> None:
    """Write `frame` atomically, in the format that the suffix of `path` names."""
    with write_atomically(path) as file:
        get_table_writer(path)(frame, file)


def check_writable_columns(frame: pl.DataFrame, output_path: Path | None) -> None:
    """Raise `ValueError` if the output cannot represent a column of `frame`."""
    file_format = output_path and find_format(output_path)
    if not (file_format and file_format.supports_vectors and not file_format.is_text):
        to_serializable_frame(frame.clear())
