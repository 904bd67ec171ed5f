"""Validation of search parameters."""

import math
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from costheta._typing import Array, SparseMatrix
from costheta.engine.devices import Device
from costheta.engine.join import SearchRequest
from costheta.engine.progress import ProgressCallback
from costheta.errors import Message, ParameterError
from costheta.validation.conversion import is_tensor

Metric = Literal["cosine", "dot"]


def is_dot_metric(metric: str) -> bool:
    """Validate `metric`, and return whether it is "dot"."""
    if metric not in ("cosine", "dot"):
        raise ParameterError('{metric} must be "cosine" or "dot"; got {value!r}.', value=metric)
    return metric == "dot"


def build_request(
    shape: tuple[int, int],
    k: int | None,
    min_score: float | None,
    where: Any = None,
    exclude: Any = None,
    progress: ProgressCallback | None = None,
    as_dot: bool = False,
    device: Device | None = None,
) -> SearchRequest:
    """Validate the parameters of a search whose `shape` is (query count, corpus row count)."""
    return SearchRequest(
        None if k is None else min(validate_k(k), max(shape[1], 1)),
        -math.inf if min_score is None else validate_min_score(min_score, as_dot),
        None if where is None else _validate_where(where, shape[1]),
        None if exclude is None else _validate_exclude(exclude, shape),
        progress,
        device,
    )


def require_min_score(min_score: float | None) -> float:
    """Return `min_score`, or raise `TypeError` if it is `None`."""
    if min_score is None:
        raise TypeError(
            Message("{min_score} must be a number; got None. To accept every pair, pass -1.")
        )
    return min_score


def validate_k(k: Any) -> int:
    """Return `k` as an `int`, or raise unless it is a positive integer."""
    if type(k) is not int and (isinstance(k, bool) or not isinstance(k, Integral)):
        raise TypeError(
            Message("{k} must be an integer, or None for no limit; got {value!r}.", value=k)
        )
    if k < 1:
        raise ParameterError("{k} must be 1 or more; got {value}.", value=k)
    return int(k)


def validate_min_score(min_score: object, as_dot: bool = False) -> float:
    """Return `min_score` as a `float`. Only dot products (`as_dot`) may exceed 1."""
    if not isinstance(min_score, Real):
        raise TypeError(Message("{min_score} must be a number; got {value!r}.", value=min_score))
    if math.isnan(min_score):
        raise ParameterError("{min_score} is NaN. Pass a number.")
    if not as_dot and float(min_score) > 1:
        raise ParameterError(
            "{min_score} is {value}, but no cosine is above 1. For 90%, pass 0.9.", value=min_score
        )
    return float(min_score)


def _to_host_array(mask: Any) -> Array:
    return np.asarray(mask.cpu() if is_tensor(mask) else mask)


def _validate_where(where: Any, row_count: int) -> Array:
    mask = _to_host_array(where)
    if mask.dtype != np.bool_ and mask.size:
        raise TypeError(
            f"where must be a boolean mask of the corpus rows; got dtype {mask.dtype}. "
            "To allow a list of rows, pass np.isin(np.arange(len(corpus)), rows)."
        )
    if mask.shape != (row_count,):
        raise ValueError(
            f"where has shape {mask.shape}. Pass one entry for each of {row_count} rows."
        )
    return mask.astype(np.bool_, copy=False)


def _validate_exclude(exclude: Any, shape: tuple[int, int]) -> SparseMatrix:
    """Return a canonical CSR copy of `exclude` with no stored zeros."""
    from scipy import sparse

    if not sparse.issparse(exclude):
        exclude = _to_host_array(exclude)
        if exclude.dtype != np.bool_:
            raise TypeError(
                f"exclude must be a sparse or boolean mask; got dtype {exclude.dtype}. "
                "To exclude a list of rows, pass where=~np.isin(np.arange(len(corpus)), rows)."
            )
    if exclude.shape != shape and (1, *exclude.shape) != shape:
        raise ValueError(
            f"exclude has shape {exclude.shape}. It must be a mask of shape {shape}: "
            "a row for each query and a column for each corpus row."
        )
    mask = sparse.csr_array(exclude.reshape(shape), copy=True)
    mask.sum_duplicates()
    mask.eliminate_zeros()
    return mask
