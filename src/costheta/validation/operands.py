"""Device selection, and conversion of queries and corpus to one format: dense, sparse or GPU."""

import functools
import math
import os
import re
from typing import Any

import numpy as np

from costheta._optional import import_optional
from costheta._typing import DeviceLike
from costheta.engine.devices import MAX_DIMENSION_COUNT, Device, Tensor
from costheta.engine.memory import check_available_memory
from costheta.engine.rows import as_read_only
from costheta.engine.sparse.csr import SparseRows
from costheta.errors import ParameterError
from costheta.validation.checks import check_dimension_counts
from costheta.validation.conversion import (
    exceeds_sparse_density,
    is_read_only_memmap,
    is_sparse,
    is_tensor,
    sparsify_rows,
    to_dense_rows,
    to_sparse_rows,
)

# Sparse queries against a dense corpus are densified, unless that exceeds both of these limits.
_MAX_ALWAYS_DENSE_VALUES = 1 << 24
_MAX_DENSIFICATION_RATIO = 16  # relative to the stored values of both inputs

_SHARD_PATH_PATTERN = re.compile(r"\.(npy|npz|parquet)$|\*", re.IGNORECASE)

Operand = Any  # read-only dense rows, `SparseRows`, or a tensor on a GPU


def choose_device(requested_device: DeviceLike | None, *inputs: Any) -> Device | None:
    """Return `requested_device`, or by default that of the first non-CPU tensor in `inputs`.

    The result is `None` for the CPU.
    """
    if requested_device is None:
        input_devices = (data.device for data in inputs if is_tensor(data) and not data.is_cpu)
        requested_device = next(input_devices, "cpu")
    if isinstance(requested_device, str) and requested_device == "cpu":
        return None
    torch = import_optional("torch", "torch")
    try:
        torch_device = torch.empty(0, device=requested_device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ParameterError(
            '{device} is "{value}", which PyTorch cannot use: {reason}. '
            'Pass an available device, such as "cuda", "cuda:1" or "cpu".',
            value=str(requested_device),
            reason=str(error).partition("\n")[0].rstrip("."),
        ) from None
    if torch_device.type == "meta":
        raise ValueError('The "meta" device stores no values. Pass vectors on a CPU or a GPU.')
    if torch_device.type == "cpu":
        return None
    return Device(torch_device, _is_triton_enabled() and _supports_triton(torch_device))


def _is_triton_enabled() -> bool:
    # The Triton kernels are opt-in because they have not been verified on GPU hardware.
    return os.environ.get("COSTHETA_TRITON") == "1"


@functools.cache
def _supports_triton(torch_device: Any) -> bool:
    import torch

    if torch_device.type != "cuda" or torch.version.hip:
        return False
    if torch.cuda.get_device_capability(torch_device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception:  # not installed, or no C compiler or Python headers to build its launcher
        return False
    return True


def to_device_rows(data: Any, name: str, device: Device | None) -> Operand:
    """Convert `data` to dense rows, on `device` only if it runs Triton and they fit."""
    rows: Any = None
    if device is not None and device.has_triton and is_tensor(data):
        rows = _to_tensor_rows(data)
    if rows is None:
        rows = to_dense_rows(data, name)
    if device is None:
        return rows
    if rows.shape[1] > MAX_DIMENSION_COUNT:
        raise ParameterError(
            "{name} has {dimension_count:,} dimensions, and a GPU search supports at most "
            "{max_count:,}. Pass {device='cpu'}.",
            name=name,
            dimension_count=rows.shape[1],
            max_count=MAX_DIMENSION_COUNT,
        )
    if not device.has_triton or (is_tensor(rows) and rows.device == device.torch_device):
        return rows

    from costheta.engine.gpu.shard import compute_prepared_row_bytes, upload_rows

    required_bytes = rows.nbytes + len(rows) * compute_prepared_row_bytes(rows.shape[1])
    if not device.can_allocate(required_bytes):
        return to_dense_rows(rows, name) if is_tensor(rows) else rows
    if is_tensor(rows):
        return rows.to(device.torch_device)
    return upload_rows(rows, device.torch_device)


def _to_tensor_rows(data: Tensor) -> Tensor | None:
    """Return contiguous rows in a kernel dtype, or `None` if `to_dense_rows` must handle `data`."""
    import torch

    if data.ndim not in (1, 2) or not data.numel() or data.is_complex():
        return None
    if data.layout != torch.strided:
        return None
    rows = data.detach() if data.ndim == 2 else data.detach()[None]
    float_dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    if rows.dtype == torch.bool:
        rows = rows.to(torch.uint8)
    elif rows.dtype not in (*float_dtypes, torch.int8, torch.uint8):
        rows = rows.float() if rows.itemsize <= 2 else rows.double()
    if rows.stride(1) != 1 and rows.shape[1] > 1:
        rows = rows.contiguous()
    return rows.resolve_neg()


def is_sharded(data: object) -> bool:
    """Return whether `data` refers to rows in files or on a cluster."""
    if type(data) is np.ndarray:
        return False
    first_item = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first_item, os.PathLike):
        return True
    if isinstance(first_item, str) and _SHARD_PATH_PATTERN.search(first_item):
        return True
    if isinstance(data, str):
        return os.path.isdir(data)  # noqa: PTH112
    return type(data).__module__.startswith("costheta.distributed")


def convert_corpus(data: Any, name: str, device: Device | None) -> Operand:
    """Convert `data` to the format in which it is searched fastest on `device`."""
    if not is_sparse(data):
        return to_device_rows(data, name, device)
    if device is not None:
        raise ParameterError(
            "{name} is sparse, and sparse vectors are searched on the CPU. "
            "Pass {device='cpu'}, or {name}.toarray().",
            name=name,
        )
    rows = to_sparse_rows(data, name)
    return rows.to_dense() if exceeds_sparse_density(rows) else rows


def convert_operands(
    queries: Any, corpus: Any, names: tuple[str, str], device: Device | None
) -> tuple[Operand, Operand]:
    """Convert both inputs to the corpus's format, or to CSR if dense queries would be too large."""
    query_name, corpus_name = names
    corpus_rows = convert_corpus(corpus, corpus_name, device)
    if is_sparse(queries) and isinstance(corpus_rows, np.ndarray) and device is None:
        stored_count = queries.nnz + corpus_rows.size
        max_dense_count = max(_MAX_ALWAYS_DENSE_VALUES, _MAX_DENSIFICATION_RATIO * stored_count)
        if math.prod(queries.shape) > max_dense_count:
            corpus_rows = sparsify_rows(corpus_rows)
    return convert_queries(queries, query_name, corpus_rows, corpus_name, device), corpus_rows


def convert_queries(
    data: Any, name: str, corpus: Operand, corpus_name: str, device: Device | None
) -> Operand:
    """Convert `data` to the format of `corpus`, which is a result of `convert_corpus`."""
    rows = to_sparse_rows(data, name) if is_sparse(data) else to_device_rows(data, name, device)
    if rows.shape[1] and corpus.shape[1]:  # an empty list is compatible with any dimension count
        check_dimension_counts(name, rows.shape[1], corpus_name, corpus.shape[1])
    if isinstance(corpus, SparseRows):
        return rows if isinstance(rows, SparseRows) else sparsify_rows(rows)
    if isinstance(rows, SparseRows):
        check_available_memory(
            math.prod(rows.shape) * rows.csr.data.itemsize,
            f"Converting {name} to the dense format of {corpus_name}",
            "Pass fewer rows in each call.",
        )
        return to_device_rows(rows.to_dense(), name, device)
    return rows


def copy_if_shared(values: Operand, source: Any) -> Operand:
    """Return `values`, copied if a later write to `source`, its origin, could modify it."""
    if isinstance(values, SparseRows):
        return values.copy()
    if is_tensor(values):
        shares_memory = is_tensor(source) and values.data_ptr() == source.data_ptr()
        return values.clone() if shares_memory else values
    is_copy = (
        isinstance(source, list | tuple)
        or is_sparse(source)
        or (isinstance(source, np.ndarray) and not np.may_share_memory(values, source))
    )
    if is_copy or is_read_only_memmap(source):
        return values
    return as_read_only(values.copy())
