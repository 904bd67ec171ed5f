"""Columns whose cells are vectors."""

# Reading a table does not import Numba.
__lazy_modules__ = [
    "costheta.engine.rows",
    "costheta.engine.sparse.csr",
    "costheta.validation.checks",
    "costheta.validation.conversion",
]

import re
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.engine.rows import compute_norms_and_fingerprints
from costheta.engine.sparse.csr import compute_sparse_norms
from costheta.tables.coercion import parse_vector_column
from costheta.validation.checks import OnZero, check_norms
from costheta.validation.conversion import is_sparse, to_array, to_dense_rows, to_sparse_rows

# A longer list is an embedding. A shorter one may be data such as a product's sizes.
_MAX_DISPLAYED_DIMENSION_COUNT = 16
_NUMBER_PATTERN = r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_VECTOR_LITERAL = re.compile(rf"\s*\[{_NUMBER_PATTERN}(?:(?:\s*,|\s){_NUMBER_PATTERN})+\s*\]\s*")


class VectorColumn(NamedTuple):
    """One vector for each row of a table. A missing vector is all zeros."""

    vectors: Any  # a dense or sparse matrix, or `Shards`
    location: str  # for error messages
    missing_mask: Array | None = None  # `None` if no vector is missing, or if `Shards` record it


def find_vector_columns(frame: pl.DataFrame) -> list[str]:
    """Return the columns whose cells are lists of numbers, or literals such as `[0.5, 1]`."""
    return [
        column.name
        for column in frame
        if _is_numeric_list_dtype(column.dtype) or _contains_vector_literals(column)
    ]


def find_embedding_columns(frame: pl.DataFrame) -> list[str]:
    """Return the vector columns that have too many dimensions to display."""
    return [
        name
        for name in find_vector_columns(frame)
        if _count_first_vector_dimensions(frame[name]) > _MAX_DISPLAYED_DIMENSION_COUNT
    ]


def drop_embedding_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` without the columns of `find_embedding_columns`."""
    embedding_columns = find_embedding_columns(frame)
    return pl.DataFrame([column for column in frame if column.name not in embedding_columns])


def extract_vectors(cells: pl.Series, location: str, dimension_count: int = 0) -> VectorColumn:
    """Return `cells` as a dense matrix.

    `dimension_count` is used only if every cell is null. Without it, that is an error.
    """
    if isinstance(cells.dtype, pl.BaseExtension):
        cells = cells.ext.storage()
    if cells.dtype == pl.String:
        cells = parse_vector_column(cells, location)
    null_count = cells.null_count()
    if null_count == len(cells) and dimension_count:
        zeros = np.zeros((len(cells), dimension_count), np.float32)
        return VectorColumn(zeros, location, np.ones(len(cells), np.bool_))
    if not 0 < null_count < len(cells):
        return VectorColumn(to_array(cells, location), location)
    zero_vector = pl.Series([[0] * len(cells.drop_nulls()[0])]).cast(cells.dtype)
    filled_cells = cells.zip_with(cells.is_not_null(), zero_vector)
    return VectorColumn(to_array(filled_cells, location), location, cells.is_null().to_numpy())


def validate_vectors(column: VectorColumn, on_zero: OnZero) -> Array:
    """Raise for an invalid vector in memory, and return the mask of the rows that can match."""
    vectors, location, missing_mask = column
    if is_sparse(vectors):
        norms = compute_sparse_norms(to_sparse_rows(vectors, location))[0]
    else:
        norms = compute_norms_and_fingerprints(to_dense_rows(vectors, location))[0]
    if missing_mask is None:
        missing_mask = np.zeros(len(norms), np.bool_)
    check_norms(np.where(missing_mask, 1, norms), location, on_zero)
    return ~missing_mask if on_zero == "zero" else norms > 0


def _count_first_vector_dimensions(cells: pl.Series) -> int:
    if cells.dtype == pl.String:
        return len(re.findall(_NUMBER_PATTERN, cells.filter(cells != "")[0]))
    return max(map(len, cells.drop_nulls().head(1).to_list()), default=0)


def _contains_vector_literals(cells: pl.Series) -> bool:
    if cells.dtype != pl.String:
        return False
    first_cell = str(cells.filter(cells != "").first())
    # NumPy abbreviates a long vector with an ellipsis. Parsing then reports that cell.
    return _VECTOR_LITERAL.fullmatch(first_cell.replace("...", "0")) is not None


def _is_numeric_list_dtype(dtype: Any) -> bool:
    if isinstance(dtype, pl.BaseExtension):
        return _is_numeric_list_dtype(dtype.ext_storage())
    if not isinstance(dtype, pl.List | pl.Array):
        return False
    return dtype.inner.is_numeric() or dtype.inner == pl.Boolean
