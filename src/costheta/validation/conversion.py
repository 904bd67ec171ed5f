"""Conversion of lists, arrays, tensors and table columns to dense rows, sparse rows or texts.

Throughout this package, `name` is the label of the input in error messages.
"""

import sys
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from costheta._typing import Array, SparseMatrix
from costheta.engine.rows import as_read_only
from costheta.engine.sparse.csr import SparseRows
from costheta.engine.sparse.inverted_index import MAX_ROWS
from costheta.kernels.jit import SUPPORTS_FLOAT16
from costheta.kernels.sparse.rows import is_canonical

# Above this fraction of stored values, the dense search is faster than the sparse one.
MAX_SPARSE_DENSITY = 1 / 5

_FLOAT16 = np.dtype(np.float16)
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)

# Kernels read these dtypes directly, so a large or memory-mapped corpus is never converted.
_KERNEL_DTYPES = {_FLOAT32, _FLOAT64, np.dtype(np.int8), np.dtype(np.uint8)}
if SUPPORTS_FLOAT16:
    _KERNEL_DTYPES.add(_FLOAT16)

_DTYPE_KIND_DESCRIPTIONS = {"c": "complex numbers", "U": "text", "S": "bytes"}
_MISSING_ROW_SIZE = -1


def is_instance(data: object, module_name: str, class_name: str) -> bool:
    """Return whether `data` is a `module_name.class_name`, without importing the module."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(data, getattr(module, class_name))


def is_tensor(data: object) -> bool:
    """Return whether `data` is a PyTorch tensor."""
    return is_instance(data, "torch", "Tensor")


def is_sparse(data: object) -> bool:
    """Return whether `data` is a SciPy sparse array or matrix."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def is_read_only_memmap(data: object) -> bool:
    """Return whether `data` is a view of a file that was mapped in read-only mode."""
    while isinstance(data, np.ndarray):
        if isinstance(data, np.memmap) and data.mode == "r":
            return True
        data = data.base
    return False


def fits_float32(dtype: np.dtype[Any]) -> bool:
    """Return whether float32 represents every value of `dtype` exactly."""
    return dtype.itemsize <= (4 if dtype.kind == "f" else 2)


def create_shape_error(shape: tuple[int, ...], name: str) -> ValueError:
    """Return the error for a `shape` that is neither one vector nor a matrix of row vectors."""
    if len(shape) == 2:
        return ValueError(f"{name} has shape {shape}. Pass vectors with at least one dimension.")
    return ValueError(f"{name} has shape {shape}. Pass one vector, or a 2-D array of row vectors.")


def to_array(data: Any, name: str) -> Array:
    """Convert `data` to a real-valued array with at least one axis, without a copy if possible."""
    array = data if type(data) is np.ndarray else _convert_container(data, name)
    if array.dtype.kind == "O":
        array = _convert_object_array(array, name)
    if array.dtype.kind not in "fiub":
        description = _DTYPE_KIND_DESCRIPTIONS.get(array.dtype.kind, array.dtype)
        raise TypeError(f"{name} contains {description}. Pass vectors of real numbers.")
    if not array.ndim:
        raise ValueError(f"{name} is a scalar. Pass a vector, such as [{array}].")
    return array


def to_dense_rows(data: Any, name: str) -> Array:
    """Convert one vector or many to read-only rows. Empty 1-D input gets the shape (0, 0)."""
    array = to_array(data, name)
    if array.ndim == 1:
        array = array[None] if len(array) else array.reshape(0, 0)
    elif array.ndim != 2 or (len(array) and not array.shape[1]):
        raise create_shape_error(array.shape, name)
    return to_kernel_layout(array)


def to_kernel_layout(rows: Array) -> Array:
    """Return 2-D `rows` read-only, with contiguous rows and a dtype that kernels read.

    Numba has no float16 arrays, so those values are viewed as uint16.
    """
    dtype = rows.dtype
    if dtype not in _KERNEL_DTYPES:
        if dtype.kind == "b":
            rows = rows.astype(np.uint8, order="C")
        else:
            with np.errstate(over="ignore"):  # `check_norms` rejects a long double that overflows
                rows = rows.astype(_FLOAT32 if fits_float32(dtype) else _FLOAT64, order="C")
    elif rows.strides[1] != dtype.itemsize or not rows.flags.aligned:
        rows = np.array(rows, order="C")
    return as_read_only(rows.view(np.uint16) if rows.dtype == _FLOAT16 else rows)


def _convert_container(data: Any, name: str) -> Array:
    if data is None:
        raise TypeError(f"{name} is None. Pass vectors of real numbers.")
    library = type(data).__module__.partition(".")[0]
    if is_tensor(data):
        tensor = data.detach().cpu()
        is_low_precision = tensor.is_floating_point() and tensor.element_size() < 4
        if is_low_precision and tensor.dtype != sys.modules["torch"].float16:
            tensor = tensor.float()  # NumPy has neither bfloat16 nor float8
        return np.asarray(tensor.numpy())
    if library == "scipy":
        raise TypeError(f"{name} is a sparse array. Pass dense vectors, such as {name}.toarray().")
    if is_instance(data, "polars", "Series") or (library == "pyarrow" and hasattr(data, "type")):
        return _convert_column(data, name)
    if library == "numpy" and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked values. Fill them first, as with {name}.filled(0).")
    try:
        return np.asarray(data)
    except ValueError:
        _check_row_sizes([_MISSING_ROW_SIZE if row is None else np.size(row) for row in data], name)
        raise


def _convert_object_array(array: Array, name: str) -> Array:
    """Convert Python numbers that no dtype represents, or a pandas column of vectors."""
    if array.ndim == 1 and any(np.ndim(cell) for cell in array):
        row_sizes = [len(cell) if np.ndim(cell) else _MISSING_ROW_SIZE for cell in array]
        _check_row_sizes(row_sizes, name)
        return to_array(array.tolist(), name)
    if any(np.ndim(cell) for cell in array.flat):
        raise TypeError(f"{name} is a table with vectors in its cells. Pass the column of vectors.")
    if any(isinstance(cell, str | bytes) for cell in array.flat):
        return np.asarray("")  # `astype` would parse the strings; `to_array` rejects this dtype
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} cannot be read as vectors of real numbers: {error}.") from None


def _convert_column(data: Any, name: str) -> Array:
    """Convert a Polars series or an Arrow array."""
    import polars

    column = polars.Series(data).alias("")  # Polars treats a name such as ^a$ as a regex
    if isinstance(column.dtype, polars.BaseExtension):
        column = column.ext.storage()
    if isinstance(column.dtype, polars.List | polars.Array):
        cells = column.list if isinstance(column.dtype, polars.List) else column.arr
        row_sizes = cells.len().cast(polars.Int64).fill_null(_MISSING_ROW_SIZE).to_numpy()
        if not len(row_sizes):
            return np.empty((0, 0))
        _check_row_sizes(row_sizes, name)
        if not row_sizes[0]:
            return np.empty((len(row_sizes), 0))
        if isinstance(column.dtype, polars.List):
            column = column.list.to_array(int(row_sizes[0]))
    return column.to_numpy()


def _check_row_sizes(row_sizes: list[int] | Array, name: str) -> None:
    """Raise `ValueError` if a row is missing, or if the rows differ in size."""
    sizes = np.asarray(row_sizes)
    missing_mask = sizes == _MISSING_ROW_SIZE
    if missing_mask.any():
        raise ValueError(f"{name} row {np.argmax(missing_mask)} has no vector. Remove that row.")
    mismatch_mask = sizes != sizes[0]
    if mismatch_mask.any():
        row_index = np.argmax(mismatch_mask)
        raise ValueError(
            f"{name} row {row_index} has {sizes[row_index]} values, but row 0 has {sizes[0]}. "
            "All vectors must have the same number of dimensions."
        )


def to_sparse_rows(data: SparseMatrix, name: str) -> SparseRows:
    """Convert one sparse vector or many to canonical CSR rows, summing duplicate entries."""
    if data.ndim == 1:
        data = data.reshape((1, data.shape[0]))
    if data.ndim != 2 or (data.shape[0] and not data.shape[1]):
        raise create_shape_error(data.shape, name)
    if data.shape[0] > MAX_ROWS:
        raise ValueError(
            f"{name} has {data.shape[0]:,} sparse rows, and the maximum is {MAX_ROWS:,}. "
            "Split it into shards."
        )
    matrix = data.tocsr()
    rows = _convert_csr(matrix, name)
    # SciPy's `has_canonical_format` is stale after a program writes to the index arrays.
    if not is_canonical(rows.csr.indptr, rows.csr.indices, rows.shape[1]):
        matrix = matrix.copy()
        try:
            matrix.check_format(full_check=True)
        except ValueError as error:
            raise ValueError(f"{name} is a damaged sparse array: {error}. Rebuild it.") from None
        matrix.sum_duplicates()
        rows = _convert_csr(matrix, name)
    return rows


def _convert_csr(matrix: SparseMatrix, name: str) -> SparseRows:
    entries = slice(matrix.indptr[-1])
    data = to_array(matrix.data[entries], name)
    with np.errstate(over="ignore"):  # `check_norms` rejects a long double that overflows
        data = data.astype(np.float32 if fits_float32(data.dtype) else np.float64, copy=False)
    return SparseRows.from_arrays(matrix.indptr, matrix.indices[entries], data, matrix.shape[1])


def sparsify_rows(rows: Array) -> SparseRows:
    """Convert the result of `to_dense_rows` to CSR rows."""
    if rows.dtype == np.uint16:
        rows = rows.view(np.float16)
    row_indices, column_indices = np.divmod(np.flatnonzero(rows != 0), max(rows.shape[1], 1))
    dtype = np.float32 if fits_float32(rows.dtype) else np.float64
    data = rows[row_indices, column_indices].astype(dtype)
    indptr = np.searchsorted(row_indices, np.arange(len(rows) + 1))
    return SparseRows.from_arrays(indptr, column_indices, data, rows.shape[1])


def exceeds_sparse_density(rows: SparseRows) -> bool:
    """Return whether `rows` stores more than `MAX_SPARSE_DENSITY` of its values."""
    return len(rows.csr.data) > MAX_SPARSE_DENSITY * rows.shape[0] * rows.shape[1]


def to_texts(data: Any, name: str) -> list[str]:
    """Convert one text or many to a list. A missing value becomes an empty string."""
    if isinstance(data, str):
        return [data]
    if len(getattr(data, "shape", ())) > 1:
        raise TypeError(f"{name} is a table of shape {data.shape}. Pass one column of it.")
    if isinstance(data, bytes | Mapping | Set) or not isinstance(data, Iterable):
        raise TypeError(f"{name} is of type {type(data).__name__}. Pass a text or a list of texts.")
    cells = _to_list(data)
    if set(map(type, cells)) <= {str}:
        return cells
    return [_convert_text_cell(cell, row_index, name) for row_index, cell in enumerate(cells)]


def _to_list(column: Iterable[Any]) -> list[Any]:
    for method_name in ("to_list", "to_pylist", "tolist"):
        if convert := getattr(column, method_name, None):
            return convert()
    return list(column)


def _convert_text_cell(cell: object, row_index: int, name: str) -> str:
    if isinstance(cell, str):
        return cell
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    is_nan = isinstance(cell, float) and cell != cell
    if cell is None or cell is pandas_na or is_nan:
        return ""
    remedy = "Decode it first" if isinstance(cell, bytes) else "Pass a string for each row"
    raise TypeError(f"{name} row {row_index} is of type {type(cell).__name__}, not text. {remedy}.")
