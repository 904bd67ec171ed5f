"""The data files of a store. Each is written once, under a new name, and is immutable.

A file is memory-mapped, and its bytes are verified against a CRC-32 before their first use.
"""

import contextlib
import functools
import io
import math
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl
from polars.datatypes import DataTypeClass
from zlib_ng import zlib_ng

from costheta._typing import Array
from costheta.engine import threads
from costheta.errors import DamagedError
from costheta.storage.filesystem import map_file, write_durably

DATA_FILE_PATTERN = re.compile(r"[0-9a-f]{16}\.[a-z_]+\.(?:arrow|npy)")

type PolarsDataType = pl.DataType | DataTypeClass
type FileRecords = dict[str, dict[str, int]]  # the "bytes" and "crc32" of each file name

CHECKSUM_BLOCK_BYTES = 1 << 14
_PARALLEL_CHUNK_BYTES = 1 << 24
_MAX_NPY_HEADER_BYTES = 1 << 12

# Above this fraction of the blocks, one sequential, parallel pass over the file is faster.
_MAX_RANDOM_ACCESS_FRACTION = 0.25


def compute_checksum(buffer: memoryview) -> int:
    """Return the CRC-32 of `buffer`, computed in parallel chunks."""
    chunks = [
        buffer[byte_range.start : byte_range.stop]
        for byte_range in threads.split_by_size(len(buffer), _PARALLEL_CHUNK_BYTES)
    ]
    thread_count = threads.thread_count() if len(chunks) > 1 else 1
    chunk_checksums = threads.run_tasks(zlib_ng.crc32, chunks, thread_count)
    checksum = 0
    for chunk, chunk_checksum in zip(chunks, chunk_checksums, strict=True):
        checksum = zlib_ng.crc32_combine(checksum, chunk_checksum, len(chunk))
    return checksum


def check_file_size(path: Path, expected_size: int) -> None:
    """Raise `DamagedError` unless `path` exists and has `expected_size` bytes."""
    with _translate_errors(path):
        size = path.stat().st_size
    if size != expected_size:
        raise DamagedError(path.parent, f"{path.name} has {size:,} bytes, not {expected_size:,}")


class MappedFile:
    """An immutable `.npy` or Arrow file. It stays readable after a later commit deletes it."""

    def __init__(self, path: Path, size: int, checksum: int, *, writable: bool = False) -> None:
        self.path, self.size, self._checksum = path, size, checksum
        self.is_verified = False
        check_file_size(path, size)
        with _translate_errors(path):
            buffer = memoryview(map_file(path, writable=writable))
        self.buffer = buffer if writable else buffer.toreadonly()

    def verify_checksum(self) -> None:
        """Raise `DamagedError` unless the whole file matches its checksum. It is read only once."""
        if not self.is_verified:
            self.compare_checksums(compute_checksum(self.buffer), self._checksum)
            self.is_verified = True

    def compare_checksums(self, actual: int, expected: int) -> None:
        if actual != expected:
            raise DamagedError(self.path.parent, f"{self.path.name} does not match its checksum")

    def read_array(self) -> Array:
        """Return the verified contents of a `.npy` file, without a copy."""
        self.verify_checksum()
        return self.read_unverified_array()

    def read_unverified_array(self) -> Array:
        """Return the contents of a `.npy` file. Only its header has been read."""
        with _translate_errors(self.path):
            header = io.BytesIO(self.buffer[:_MAX_NPY_HEADER_BYTES])
            np.lib.format.read_magic(header)
            shape, _, dtype = np.lib.format.read_array_header_1_0(header)
            return np.frombuffer(self.buffer[header.tell() :], dtype).reshape(shape)

    def read_table(self) -> pl.DataFrame:
        """Return the verified contents of an Arrow file. Polars' own reader would copy them."""
        import pyarrow as pa

        self.verify_checksum()
        with _translate_errors(self.path):
            table = pa.ipc.open_file(pa.py_buffer(self.buffer)).read_all()
            frame = pl.DataFrame(pl.from_arrow(table, rechunk=False))
        frame.columns = table.column_names  # Polars renames a column whose name is empty
        return frame


class BlockChecksums(NamedTuple):
    """`checksums` is a file with the CRC-32 of a `.npy` header, then of each block of rows."""

    block_row_count: int
    checksums: MappedFile


class RowFile:
    """A `.npy` file of which a search reads only a few rows, so it is verified block by block.

    Without `blocks`, the first access verifies the whole file.
    """

    def __init__(self, file: MappedFile, blocks: BlockChecksums | None = None) -> None:
        self._file, self._blocks = file, blocks
        self.unverified_array = file.read_unverified_array()
        self._header_bytes = file.size - self.unverified_array.nbytes
        self._row_bytes = self.unverified_array[:1].nbytes

    def get_empty_array(self) -> Array:
        """Return an array of no rows, with the dtype and row shape of the verified header."""
        self.verify_rows(np.empty(0, np.int64))
        return self.unverified_array[:0]

    def compute_block_checksums(self) -> tuple[int, Array]:
        """Return the two values of `BlockChecksums` for this file."""
        block_row_count = max(1, CHECKSUM_BLOCK_BYTES // max(self._row_bytes, 1))
        block_count = 1 + math.ceil(len(self.unverified_array) / block_row_count)
        checksums = (self._compute_block_checksum(i, block_row_count) for i in range(block_count))
        return block_row_count, np.fromiter(checksums, "<u4", block_count)

    def verify_rows(self, row_indices: Array | None) -> None:
        """Raise `DamagedError` if one of `row_indices`, or with `None` any row, is damaged."""
        if self._file.is_verified:
            return
        if row_indices is None or self._blocks is None:
            self._file.verify_checksum()
            return
        block_row_count, is_verified = self._blocks.block_row_count, self._is_block_verified
        block_indices = np.append(row_indices // block_row_count + 1, 0)  # block 0 is the header
        unverified_blocks = np.unique(block_indices[~is_verified[block_indices]])
        if len(unverified_blocks) > 1 + _MAX_RANDOM_ACCESS_FRACTION * len(is_verified):
            self._file.verify_checksum()
            return
        expected_checksums = self._checksums[unverified_blocks].tolist()
        for index, expected in zip(unverified_blocks.tolist(), expected_checksums, strict=True):
            actual = self._compute_block_checksum(index, block_row_count)
            self._file.compare_checksums(actual, expected)
        is_verified[unverified_blocks] = True

    @functools.cached_property
    def _checksums(self) -> Array:
        assert self._blocks is not None
        return self._blocks.checksums.read_array()

    @functools.cached_property
    def _is_block_verified(self) -> Array:
        return np.zeros(len(self._checksums), np.bool_)

    def _compute_block_checksum(self, index: int, block_row_count: int) -> int:
        """Return the CRC-32 of block `index`. Block 0 is the header."""
        block_bytes = block_row_count * self._row_bytes
        stop = self._header_bytes + index * block_bytes
        start = stop - block_bytes if index else 0
        return zlib_ng.crc32(self._file.buffer[start:stop])


@contextlib.contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedError(path.parent, f"{path.name} is missing") from None
    except Exception as error:  # a parser can raise any type on corrupt input
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise DamagedError(path.parent, f"{path.name} cannot be read ({error})") from None


class DataFiles:
    """Reads and creates the data files of one commit. Each writer returns the new file's name.

    New files get `permissions`, or the process's defaults if that is `None`.
    """

    def __init__(
        self, directory: Path, records: FileRecords, permissions: os.stat_result | None
    ) -> None:
        self.directory, self.records, self.permissions = directory, records, permissions
        self._written_names: set[str] = set()

    def open_file(self, name: str, *, writable: bool = False) -> MappedFile:
        """Map the file `name`. With `writable`, the mapping is copy-on-write."""
        if name not in self.records:
            raise DamagedError(self.directory, f"{name} is not listed in the manifest")
        record = self.records[name]
        file = MappedFile(
            self.directory / name, record["bytes"], record["crc32"], writable=writable
        )
        file.is_verified = name in self._written_names
        return file

    def read_array(self, name: str) -> Array:
        return self.open_file(name).read_array()

    def read_table(self, name: str) -> pl.DataFrame:
        return self.open_file(name).read_table()

    def check_sizes(self) -> None:
        for name, record in self.records.items():
            check_file_size(self.directory / name, record["bytes"])

    def verify_checksums(self) -> None:
        for name in self.records:
            self.open_file(name).verify_checksum()

    def write_array(self, label: str, array: Array) -> str:
        with self.open_array_appender(label, array[:0]) as (name, append_rows):
            append_rows(array)
        return name

    @contextlib.contextmanager
    def open_array_appender(
        self, label: str, template: Array
    ) -> Iterator[tuple[str, Callable[[Array], None]]]:
        """Create a `.npy` file, and yield its name and a function that appends rows to it.

        `template` has no rows, and defines the dtype and the row shape.
        """
        header: dict[str, Any] = {"descr": template.dtype.str, "fortran_order": False}
        row_count = 0

        def append_rows(rows: Array) -> None:
            nonlocal row_count
            file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
            row_count += len(rows)

        with self._create_file(label, "npy") as (name, file):
            # NumPy pads a header so that the number of rows can grow in place.
            np.lib.format.write_array_header_1_0(file, header | {"shape": template.shape})
            yield name, append_rows
            file.seek(0)
            final_shape = (row_count, *template.shape[1:])
            np.lib.format.write_array_header_1_0(file, header | {"shape": final_shape})

    def write_table(self, label: str, frame: pl.DataFrame) -> str:
        columns = {column.name: _to_storable_column(column) for column in frame}
        frame = pl.DataFrame(columns).rechunk()
        # Serialize in memory, since an I/O error inside Polars loses its errno.
        data = frame.write_ipc(None, record_batch_size=max(len(frame), 1))
        with self._create_file(label, "arrow") as (name, file):
            file.write(data.getvalue())
        return name

    @contextlib.contextmanager
    def _create_file(self, label: str, suffix: str) -> Iterator[tuple[str, IO[bytes]]]:
        path = self.directory / f"{secrets.token_hex(8)}.{label}.{suffix}"
        with write_durably(path, self.permissions) as file:
            yield path.name, file
        contents = memoryview(map_file(path))
        self.records[path.name] = {"bytes": len(contents), "crc32": compute_checksum(contents)}
        self._written_names.add(path.name)


def _to_storable_column(column: pl.Series) -> pl.Series:
    """Copy `column` into compact buffers.

    Its string buffers may still contain deleted rows, and Polars writes each buffer in full.
    """
    leaf_dtypes = _list_leaf_dtypes(column.dtype)
    if any(dtype in (pl.Object, pl.Int128, pl.UInt128) for dtype in leaf_dtypes):
        raise ValueError(
            f"Column {column.name!r} has dtype {column.dtype}, which an Arrow file cannot store. "
            "Cast it to another dtype, such as String, or drop it."
        )
    if all(dtype.is_numeric() or dtype.is_temporal() for dtype in leaf_dtypes):
        return column
    buffer = column.alias("column").to_frame().write_ipc(None, compat_level=pl.CompatLevel.oldest())
    buffer.seek(0)
    return pl.read_ipc(buffer).to_series()


def _list_leaf_dtypes(dtype: PolarsDataType) -> list[PolarsDataType]:
    if isinstance(dtype, pl.List | pl.Array):
        return _list_leaf_dtypes(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return [leaf for field in dtype.fields for leaf in _list_leaf_dtypes(field.dtype)]
    return [dtype]
