"""Blockwise access to stacks, so that broadcasting never copies a whole input.

A stack is an array whose last axis is the vector axis. Its other axes form the batch shape.
"""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from costheta._typing import Array
from costheta.engine import planner, threads
from costheta.engine.rows import as_read_only, compute_norms_and_fingerprints
from costheta.validation.conversion import to_array, to_kernel_layout

_MAX_BLOCK_VALUES = 1 << 21
_MAX_BLOCK_VECTORS = 1 << 14

# Up to these sizes, one thread finishes before a second one could contribute.
_MAX_FAST_PATH_VALUES = 1 << 20
_MAX_FAST_PATH_VECTORS = 1 << 13

FLOAT_DTYPES = frozenset({np.dtype(np.float32), np.dtype(np.float64)})

# NumPy has no bfloat16, so this dtype tags the raw bits of such a tensor.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

BlockSlices = tuple[Any, ...]  # one slice for each batch axis


def has_tensor(a: object, b: object = None) -> bool:
    """Return whether `a` or `b` is a PyTorch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and (isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor))


def to_stack(data: Any, name: str, axis: int) -> Array:
    """Convert `data` to an array with `axis` last. A 1-D input is one vector for any `axis`."""
    is_bfloat16 = type(data) is np.ndarray and data.dtype is BFLOAT16
    array = data if is_bfloat16 else to_array(data, name)
    return move_vector_axis_last(array, name, axis, np.moveaxis)


def move_vector_axis_last(array: Any, name: str, axis: int, move_axis: Callable[..., Any]) -> Any:
    """Validate `axis`, and move it last with `move_axis`, which works like `np.moveaxis`."""
    if array.ndim > 1 and axis != -1:
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(f"{name} has shape {tuple(array.shape)}, so it has no axis {axis}.")
        array = move_axis(array, axis, -1)
    if not array.shape[-1]:
        raise ValueError(f"{name} has no values along the vector axis. Pass at least one.")
    return array


def flatten_stack(stack: Array) -> Array:
    """Return the vectors of `stack` as rows in kernel layout, with bfloat16 viewed as int16."""
    rows = stack.reshape(-1, stack.shape[-1])
    if rows.dtype is BFLOAT16:
        return as_read_only(np.ascontiguousarray(rows.view(np.int16)))
    return to_kernel_layout(rows)


def get_fast_path_operands(
    a: Any, b: Any, axis: int = -1
) -> tuple[Array, Array, Array, Array] | None:
    """Return a kernel's (left rows, right rows, left indices, right indices), if it applies.

    The fast path takes small contiguous float arrays of equal shape, for which the general setup
    would cost more than the arithmetic. Any other input returns `None`.
    """
    if not (type(a) is type(b) is np.ndarray and a.shape == b.shape and axis == -1):
        return None
    if not (a.ndim and 0 < a.size <= _MAX_FAST_PATH_VALUES):
        return None
    if not (_is_contiguous_float(a) and _is_contiguous_float(b)):
        return None
    left = a.reshape(-1, a.shape[-1])
    right = left if b is a else b.reshape(left.shape)
    left.setflags(write=False)  # `reshape` returned a new view, so the input stays writable
    right.setflags(write=False)
    if len(left) > _MAX_FAST_PATH_VECTORS:
        return None
    row_indices = np.arange(len(left))
    return left, right, row_indices, row_indices


def _is_contiguous_float(array: Array) -> bool:
    flags = array.flags
    return array.dtype in FLOAT_DTYPES and flags.c_contiguous and flags.aligned


def broadcast_batch_shapes(
    left_shape: tuple[int, ...], left_name: str, right_shape: tuple[int, ...], right_name: str
) -> tuple[int, ...]:
    """Return the broadcast batch shape of two stacks, given their full shapes."""
    if left_shape == right_shape or len(right_shape) == 1:
        return left_shape[:-1]
    try:
        return np.broadcast_shapes(left_shape[:-1], right_shape[:-1])
    except ValueError:
        raise ValueError(
            f"The batch shapes do not broadcast: {left_shape[:-1]} in {left_name}, "
            f"{right_shape[:-1]} in {right_name}. To score every pair of rows, use matrix()."
        ) from None


def run_in_blocks(
    batch_shape: tuple[int, ...], dimension_count: int, process_block: Callable[[BlockSlices], None]
) -> None:
    """Call `process_block` in parallel on contiguous blocks that cover `batch_shape`."""
    vector_count = math.prod(batch_shape)
    cost = vector_count * planner.estimate_scoring_cost(dimension_count)
    thread_count = threads.choose_thread_count(cost)
    vectors_per_thread = math.ceil(vector_count / thread_count)
    capacity = min(_MAX_BLOCK_VALUES // dimension_count, _MAX_BLOCK_VECTORS, vectors_per_thread)
    capacity = max(1, capacity)
    if capacity == vector_count:
        process_block((slice(None),) * len(batch_shape))
    else:
        threads.run_tasks(process_block, split_into_blocks(batch_shape, capacity), thread_count)


def split_into_blocks(batch_shape: tuple[int, ...], capacity: int) -> list[BlockSlices]:
    """Split `batch_shape` into C-contiguous blocks of at most `capacity` vectors."""
    slices_by_axis: list[list[slice]] = []
    for size in reversed(batch_shape):
        step = max(1, min(size, capacity))
        slices_by_axis.insert(0, [slice(start, start + step) for start in range(0, size, step)])
        capacity //= max(size, 1)
    return list(itertools.product(*slices_by_axis))


def get_block_rows(
    stack: Array, block: BlockSlices, block_shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the distinct rows of `stack` in `block`, and a row index for each block element."""
    if stack.shape[:-1] == block_shape and all(stack.strides):  # one block, with no broadcasting
        rows = flatten_stack(stack)
        return rows, np.arange(len(rows))
    trailing_slices = block[len(block) + 1 - stack.ndim :]
    stack_slices = tuple(
        slice(1) if size == 1 or not stride else axis_slice  # a broadcast axis is read once
        for axis_slice, size, stride in zip(
            trailing_slices, stack.shape, stack.strides, strict=False
        )
    )
    vectors = stack[stack_slices]
    rows = flatten_stack(vectors)
    row_indices = np.arange(len(rows))
    if vectors.shape[:-1] != block_shape:
        broadcast_indices = np.empty(block_shape, np.int64)
        broadcast_indices[...] = row_indices.reshape(vectors.shape[:-1])
        row_indices = broadcast_indices.ravel()
    return rows, row_indices


def compute_stack_norms(stack: Array) -> Array:
    """Return the L2 norm of each vector, or NaN for a vector with a non-finite value."""
    norms = np.empty(stack.shape[:-1])

    def compute_block_norms(block: BlockSlices) -> None:
        block_norms = norms[(*block, ...)]
        rows, row_indices = get_block_rows(stack, block, block_norms.shape)
        row_norms, _ = compute_norms_and_fingerprints(rows)
        block_norms[...] = row_norms[row_indices].reshape(block_norms.shape)

    run_in_blocks(norms.shape, stack.shape[-1], compute_block_norms)
    return norms
