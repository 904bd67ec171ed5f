"""Checks for vectors that have no score: zero, non-finite or of mismatched dimension counts."""

from typing import Any, Literal, NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.engine.rows import DUPLICATE_GROUP_THRESHOLD, Rows, compute_row_statistics
from costheta.engine.sparse.csr import SparseRows, compute_sparse_statistics
from costheta.errors import Message, ParameterError, ZeroVectorError

OnZero = Literal["raise", "skip", "zero"]


class InvalidRows(NamedTuple):
    """The vectors that failed one check."""

    first_index: tuple[int, ...]  # one entry for each batch axis, so empty for a single vector
    row_count: int


def check_on_zero(on_zero: str) -> None:
    """Raise `ParameterError` unless `on_zero` is a valid policy."""
    if on_zero not in ("raise", "skip", "zero"):
        raise ParameterError(
            '{on_zero} must be "raise", "skip" or "zero"; got {value!r}.', value=on_zero
        )


def check_dimension_counts(
    left_name: str, left_count: int, right_name: str, right_count: int
) -> None:
    """Raise `ValueError` unless the two inputs have the same number of dimensions."""
    if left_count != right_count:
        raise ValueError(
            f"The dimension counts differ: {left_count} in {left_name}, {right_count} in "
            f"{right_name}. Pass vectors with the same number of dimensions, one in each row."
        )


def check_norms(norms: Array, name: str, on_zero: OnZero) -> bool:
    """Return whether any of `norms` is 0, or raise for it if `on_zero` is "raise".

    A NaN norm marks a vector with a non-finite value, and always raises.
    """
    if not norms.size or norms.min() > 0:
        return False
    non_finite_rows = find_invalid_rows(np.isnan(norms))
    zero_rows = find_invalid_rows(norms == 0)
    raise_for_invalid_rows(name, non_finite_rows, zero_rows, on_zero)
    return True


def find_invalid_rows(invalid_mask: Array, row_offset: int = 0) -> InvalidRows | None:
    """Summarize `invalid_mask`, whose first row has the index `row_offset`."""
    if not invalid_mask.any():
        return None
    local_index = np.unravel_index(np.argmax(invalid_mask), invalid_mask.shape)
    first_index = tuple(row_offset + int(i) for i in local_index)
    return InvalidRows(first_index, int(np.count_nonzero(invalid_mask)))


def raise_for_invalid_rows(
    name: str, non_finite_rows: InvalidRows | None, zero_rows: InvalidRows | None, on_zero: OnZero
) -> None:
    """Raise for `non_finite_rows`, and for `zero_rows` if `on_zero` is "raise"."""
    if non_finite_rows:
        raise ValueError(
            f"{_format_location(non_finite_rows, name)} has a NaN or infinite value. "
            "Repair or remove such vectors."
        )
    if zero_rows and on_zero == "raise":
        raise ZeroVectorError(
            Message(
                "{location} is all zeros, so it has no direction. "
                "{remedy}, or pass {on_zero='skip'}.",
                location=_format_location(zero_rows, name),
                remedy="Remove those rows" if zero_rows.first_index else "Pass another vector",
            )
        )


def validate_rows(values: Any, name: str, on_zero: OnZero, find_duplicates: bool = True) -> Rows:
    """Check dense, sparse or GPU `values` in one pass, and return them with their statistics."""
    find_duplicates = find_duplicates and len(values) > DUPLICATE_GROUP_THRESHOLD
    statistics = None
    if isinstance(values, np.ndarray):
        norms, duplicate_groups = compute_row_statistics(values, find_duplicates)
    elif isinstance(values, SparseRows):
        norms, duplicate_groups, statistics = compute_sparse_statistics(values, find_duplicates)
    else:
        from costheta.engine.gpu.shard import compute_device_statistics

        norms, duplicate_groups, statistics = compute_device_statistics(values, find_duplicates)
    has_zeros = check_norms(norms, name, on_zero)
    valid_mask = norms > 0 if has_zeros and on_zero == "skip" else None
    max_norm = float(norms.max(initial=0))
    return Rows(values, max_norm, has_zeros, valid_mask, duplicate_groups, statistics=statistics)


def _format_location(invalid_rows: InvalidRows, name: str) -> str:
    index = invalid_rows.first_index
    if not index:
        return name
    location = f"{name} row {index[0]}" if len(index) == 1 else f"{name} at {index}"
    other_count = invalid_rows.row_count - 1
    return f"{location} (and {other_count} more)" if other_count else location
