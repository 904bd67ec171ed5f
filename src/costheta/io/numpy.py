"""Dense `.npy` and sparse `.npz` matrices."""

# Reading a table does not import Numba.
__lazy_modules__ = ["costheta.validation.conversion"]

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.validation.conversion import to_array

# Windows reports this for a read-only mapping that extends past the end of the file.
_ERROR_NOT_ENOUGH_MEMORY = 8


class MatrixShape(NamedTuple):
    """The size of a matrix in a file."""

    row_count: int
    dimension_count: int
    byte_count: int  # in memory, approximately


def map_npy(path: Path) -> Array:
    """Return the file's vectors as a read-only memory map, one in each row."""
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, SyntaxError, OverflowError, OSError) as error:
        windows_error = getattr(error, "winerror", None)
        if isinstance(error, OSError) and windows_error != _ERROR_NOT_ENOUGH_MEMORY:
            raise
        raise ValueError(
            f"{path} is not a complete .npy file of numbers ({error}). "
            "Write it again with numpy.save, from a 2-D array of numbers."
        ) from None
    vectors = to_array(mapped, str(path))
    if vectors.ndim > 2:
        raise ValueError(f"{path} has shape {vectors.shape}. Save one vector in each row.")
    return vectors[None] if vectors.ndim == 1 and len(vectors) else vectors


def read_npy_shape(path: Path) -> MatrixShape:
    """Return the shape of a `.npy` file, without reading its values."""
    mapped = map_npy(path)
    return MatrixShape(len(mapped), mapped.shape[-1], mapped.nbytes)


def read_npz(path: Path) -> Any:
    """Return a file from `scipy.sparse.save_npz` as a CSR array."""
    from scipy import sparse

    read_npz_shape(path)  # reports any other archive
    return sparse.csr_array(sparse.load_npz(path))


def read_npz_shape(path: Path) -> MatrixShape:
    """Return the shape of a `.npz` file, without reading its values."""
    try:
        with np.load(path) as archive:
            row_count, dimension_count = archive["shape"].tolist()
            byte_count = sum(member.file_size for member in archive.zip.filelist)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"{path} is not a complete sparse array. Write it with scipy.sparse.save_npz."
        ) from None
    return MatrixShape(row_count, dimension_count, byte_count)
