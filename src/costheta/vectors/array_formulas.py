"""The formulas on NumPy and SciPy arrays. CPU tensors also run here, viewed as arrays."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from costheta._typing import Array, SparseMatrix
from costheta.engine.matrix import compute_cosine_matrix
from costheta.engine.rows import compute_norms_and_fingerprints
from costheta.engine.sparse import formulas as sparse_engine
from costheta.engine.sparse.csr import SparseRows
from costheta.engine.sparse.products import compute_sparse_cosine_matrix
from costheta.kernels import formulas as kernels
from costheta.kernels.sparse.rows import Csr
from costheta.validation.checks import OnZero, check_dimension_counts, check_norms, check_on_zero
from costheta.validation.conversion import (
    exceeds_sparse_density,
    fits_float32,
    is_sparse,
    sparsify_rows,
    to_array,
    to_dense_rows,
    to_sparse_rows,
)
from costheta.validation.stacks import (
    BlockSlices,
    broadcast_batch_shapes,
    compute_stack_norms,
    flatten_stack,
    get_block_rows,
    get_fast_path_operands,
    move_vector_axis_last,
    run_in_blocks,
    to_stack,
)

# Each formula's kernel, and its result for a zero vector if `on_zero` is "zero".
_KERNELS: dict[str, tuple[Callable[..., None], float]] = {
    "cosine": (kernels.compute_cosines, 0.0),
    "dot": (kernels.compute_dots, 0.0),
    "angle": (kernels.compute_angles, math.pi / 2),
    "euclidean": (kernels.compute_distances, 0.0),
    "project": (kernels.compute_projections, 0.0),
    "norm": (kernels.compute_norms, 0.0),
}

_FIRST_ROW = np.zeros(1, np.int64)
_PROJECTION_FACTOR_COUNT = 3


def get_input_names(formula_name: str) -> tuple[str, str]:
    """Return the parameter names of the formula's inputs, for error messages."""
    return "a", "onto" if formula_name == "project" else "b"


def get_zero_policies(formula_name: str, on_zero: OnZero) -> tuple[OnZero, OnZero]:
    """Return the `on_zero` policy of each input. Projecting a zero vector is always valid."""
    return "zero" if formula_name == "project" else on_zero, on_zero


def apply_formula(formula_name: str, a: Any, b: Any, axis: int, on_zero: OnZero = "zero") -> Any:
    """Run the kernel of `formula_name` on the broadcast of `a` and `b`.

    A kernel returns NaN for an invalid vector, so the inputs are checked only if a result is NaN.
    """
    kernel, zero_result = _KERNELS[formula_name]
    if on_zero != "zero":
        check_on_zero(on_zero)
        zero_result = math.nan
    is_projection = formula_name == "project"

    if operands := get_fast_path_operands(a, b, axis):
        if is_projection:
            result = np.empty(a.shape, _get_result_dtype(a, b))
            kernel(*operands, zero_result, result.reshape(operands[0].shape))
        else:
            result = np.empty(a.shape[:-1])
            kernel(*operands, zero_result, result.reshape(-1))
        if not math.isnan(result.min()):
            return result if result.ndim else float(result)

    if is_sparse(a) or is_sparse(b):
        if is_projection:
            return _compute_sparse_projection(a, b, axis, on_zero, zero_result)
        operand_pair = _to_operand(a, "a", axis), _to_operand(b, "b", axis)
        result = _apply_sparse_kernel(formula_name, kernel, *operand_pair, on_zero, zero_result)
        return result if result.ndim else float(result)

    right_name = "onto" if is_projection else "b"
    left = to_stack(a, "a", axis)
    right = to_stack(b, right_name, axis)
    dimension_count = left.shape[-1]
    check_dimension_counts("a", dimension_count, right_name, right.shape[-1])
    batch_shape = broadcast_batch_shapes(left.shape, "a", right.shape, right_name)
    item_shape = (dimension_count,) if is_projection else ()
    dtype = _get_result_dtype(left, right) if is_projection else np.float64
    result = np.empty(batch_shape + item_shape, dtype)

    def process_block(block: BlockSlices) -> None:
        block_result = result[block]
        block_shape = block_result.shape[: len(batch_shape)]
        left_rows, left_indices = get_block_rows(left, block, block_shape)
        right_rows, right_indices = get_block_rows(right, block, block_shape)
        output = block_result.reshape(-1, *item_shape)
        kernel(left_rows, right_rows, left_indices, right_indices, zero_result, output)

    if batch_shape:
        run_in_blocks(batch_shape, dimension_count, process_block)
    else:
        left_row, right_row = flatten_stack(left), flatten_stack(right)
        kernel(left_row, right_row, _FIRST_ROW, _FIRST_ROW, zero_result, result[None])
    if result.size and math.isnan(result.min() if result.ndim else result):
        left_policy, right_policy = get_zero_policies(formula_name, on_zero)
        check_norms(compute_stack_norms(left), "a", left_policy)
        check_norms(compute_stack_norms(right), right_name, right_policy)
    if is_projection:
        return _restore_vector_axis(result, axis)
    return result if result.ndim else float(result)


def compute_norms(a: Any, axis: int) -> Any:
    """Return the L2 norm of each vector of `a`."""
    if is_sparse(a):
        norms = _to_operand(a, "a", axis).compute_norms()
        check_norms(norms, "a", "zero")
        return norms if norms.ndim else float(norms)
    stack = to_stack(a, "a", axis)
    return apply_formula("norm", stack, stack, -1)


def normalize_vectors(a: Any, axis: int, on_zero: OnZero) -> Any:
    """Return the unit vectors of `a`."""
    check_on_zero(on_zero)
    if is_sparse(a):
        return _normalize_sparse_vectors(a, axis, on_zero)
    stack = to_stack(a, "a", axis)
    unit_vectors: Array = np.empty(stack.shape, _get_result_dtype(stack, stack))
    norms = np.empty(stack.shape[:-1])

    def normalize_block(block: BlockSlices) -> None:
        rows = flatten_stack(stack[block])
        block_norms = norms[(*block, ...)].reshape(-1)
        kernels.normalize_rows(rows, block_norms, unit_vectors[block].reshape(rows.shape))

    run_in_blocks(norms.shape, stack.shape[-1], normalize_block)
    check_norms(norms, "a", on_zero)
    if on_zero == "skip":
        unit_vectors[norms == 0] = math.nan
    return _restore_vector_axis(unit_vectors, axis)


def compute_matrix(
    a: Any, b: Any, on_zero: OnZero, compute_products: Callable[[], Array] | None = None
) -> Array:
    """Return the cosine matrix of `a` with `b`, or with itself if `b` is `None`.

    `compute_products` returns `a @ b.T`, for a caller that has a faster way than BLAS.
    """
    check_on_zero(on_zero)
    inputs = {"a": a} if b is None else {"a": a, "b": b}
    arrays = [data if is_sparse(data) else to_array(data, name) for name, data in inputs.items()]
    operands: list[Any] = [
        to_sparse_rows(array, name) if is_sparse(array) else to_dense_rows(array, name)
        for name, array in zip(inputs, arrays, strict=True)
    ]
    dtype = _get_result_dtype(arrays[0], arrays[-1])
    if len(operands[0]) and len(operands[-1]):
        check_dimension_counts("a", operands[0].shape[1], "b", operands[-1].shape[1])
    if is_sparse(a) or is_sparse(b):
        sparse_operands = [rows for rows in operands if isinstance(rows, SparseRows)]
        if not all(map(exceeds_sparse_density, sparse_operands)):
            return _compute_sparse_matrix(operands, on_zero, dtype)
        operands = [rows if type(rows) is np.ndarray else rows.to_dense() for rows in operands]

    statistics = [compute_norms_and_fingerprints(rows) for rows in operands]
    for name, (norms, _) in zip(inputs, statistics, strict=True):
        check_norms(norms, name, on_zero)
    right = None if b is None else operands[1]
    statistics_pair = statistics[0], statistics[-1]
    scores = compute_cosine_matrix(operands[0], right, statistics_pair, dtype, compute_products)
    if on_zero == "skip":
        (left_norms, _), (right_norms, _) = statistics_pair
        _mask_zero_rows(scores, left_norms, right_norms)
    return scores


def _mask_zero_rows(scores: Array, left_norms: Array, right_norms: Array) -> None:
    scores[left_norms == 0] = math.nan
    scores[:, right_norms == 0] = math.nan


def _get_result_dtype(left: Array, right: Array) -> type:
    return np.float32 if fits_float32(left.dtype) and fits_float32(right.dtype) else np.float64


def _restore_vector_axis(vectors: Array, axis: int) -> Array:
    return vectors if vectors.ndim == 1 or axis == -1 else np.moveaxis(vectors, -1, axis)


class _Operand(NamedTuple):
    """An input of a formula that has at least one sparse input."""

    rows: Any  # `SparseRows`, or dense rows
    shape: tuple[int, ...]  # of the input, with the vector axis last
    fits_float32: bool

    def compute_norms(self) -> Array:
        """Return the L2 norms, in the batch shape."""
        if isinstance(self.rows, SparseRows):
            norms = sparse_engine.compute_norms(self.rows)
        else:
            norms, _ = compute_norms_and_fingerprints(self.rows)
        return norms.reshape(self.shape[:-1])


def _to_operand(data: Any, name: str, axis: int) -> _Operand:
    if is_sparse(data):
        if data.ndim <= 2:  # `to_sparse_rows` rejects more axes
            data = move_vector_axis_last(data, name, axis, _move_sparse_axis)
        return _Operand(to_sparse_rows(data, name), data.shape, fits_float32(data.dtype))
    stack = to_stack(data, name, axis)
    return _Operand(to_dense_rows(stack, name), stack.shape, fits_float32(stack.dtype))


def _move_sparse_axis(matrix: SparseMatrix, source: int, _destination: int) -> SparseMatrix:
    return matrix if source == 1 else matrix.T


def _ensure_sparse_rows(rows: SparseRows | Array) -> SparseRows:
    return rows if isinstance(rows, SparseRows) else sparsify_rows(rows)


def _apply_sparse_kernel(
    formula_name: str,
    kernel: sparse_engine.Formula,
    left: _Operand,
    right: _Operand,
    on_zero: OnZero,
    zero_result: float,
) -> Array:
    left_name, right_name = get_input_names(formula_name)
    check_dimension_counts(left_name, left.shape[-1], right_name, right.shape[-1])
    batch_shape = broadcast_batch_shapes(left.shape, left_name, right.shape, right_name)
    pair_count = math.prod(batch_shape)
    item_shape = (_PROJECTION_FACTOR_COUNT,) if formula_name == "project" else ()
    result = np.empty((pair_count, *item_shape))
    if pair_count:
        has_dense_row_per_pair = any(
            type(rows) is np.ndarray and len(rows) == pair_count for rows in (left.rows, right.rows)
        )
        if has_dense_row_per_pair:
            sparse_engine.apply_formula_with_dense(
                kernel, left.rows, right.rows, zero_result, result
            )
        else:
            left_rows, right_rows = _ensure_sparse_rows(left.rows), _ensure_sparse_rows(right.rows)
            sparse_engine.apply_formula(kernel, left_rows, right_rows, zero_result, result)
        if math.isnan(result.min()):
            left_policy, right_policy = get_zero_policies(formula_name, on_zero)
            check_norms(left.compute_norms(), left_name, left_policy)
            check_norms(right.compute_norms(), right_name, right_policy)
    return result.reshape(batch_shape + item_shape)


def _compute_sparse_projection(
    a: Any, onto: Any, axis: int, on_zero: OnZero, zero_result: float
) -> SparseMatrix:
    left = _to_operand(a, "a", axis)
    right = _to_operand(onto, "onto", axis)
    kernel = kernels.compute_projection_factors
    factors = _apply_sparse_kernel("project", kernel, left, right, on_zero, zero_result)
    shape = (*factors.shape[:-1], left.shape[-1])
    factors = factors.reshape(-1, _PROJECTION_FACTOR_COUNT)
    dtype = np.float32 if left.fits_float32 and right.fits_float32 else np.float64
    projections = sparse_engine.build_projections(_ensure_sparse_rows(right.rows), factors, dtype)
    skipped_mask = np.isnan(factors[:, 1])
    return _to_scipy(projections, skipped_mask, shape, axis, template=a if is_sparse(a) else onto)


def _normalize_sparse_vectors(a: SparseMatrix, axis: int, on_zero: OnZero) -> SparseMatrix:
    operand = _to_operand(a, "a", axis)
    indptr, indices, data = operand.rows.csr
    unit_data, norms = sparse_engine.normalize_values(operand.rows, data.dtype)
    has_zeros = check_norms(norms.reshape(operand.shape[:-1]), "a", on_zero)
    skipped_mask = norms == 0 if has_zeros and on_zero == "skip" else None
    unit_vectors = Csr(indptr.copy(), indices.copy(), unit_data)
    return _to_scipy(unit_vectors, skipped_mask, operand.shape, axis, template=a)


def _compute_sparse_matrix(operands: list[Any], on_zero: OnZero, dtype: type) -> Array:
    unit_rows, operand_norms = [], []
    for rows, name in zip(map(_ensure_sparse_rows, operands), ("a", "b"), strict=False):
        unit_data, norms = sparse_engine.normalize_values(rows, dtype)
        check_norms(norms, name, on_zero)
        unit_rows.append(SparseRows(rows.csr._replace(data=unit_data), rows.shape))
        operand_norms.append(norms)
    scores = compute_sparse_cosine_matrix(unit_rows[0], unit_rows[-1])
    if on_zero == "skip":
        _mask_zero_rows(scores, operand_norms[0], operand_norms[-1])
    return scores


def _to_scipy(
    vectors: Csr,
    skipped_mask: Array | None,
    shape: tuple[int, ...],
    axis: int,
    template: SparseMatrix,
) -> SparseMatrix:
    """Return `vectors` as a sparse array, or as a sparse matrix if `template` is one.

    A skipped vector stores one NaN, in column 0, since a row of NaNs would be dense.
    """
    from scipy import sparse

    indptr, indices, data = vectors
    indices = indices.view(f"i{indices.itemsize}")
    if skipped_mask is not None and skipped_mask.any():
        entry_counts = np.diff(indptr)
        keep_mask = ~skipped_mask.repeat(entry_counts)
        entry_counts[skipped_mask] = 0
        insertion_indices = entry_counts.cumsum()[skipped_mask]
        indices = np.insert(indices[keep_mask], insertion_indices, 0)
        data = np.insert(data[keep_mask], insertion_indices, np.nan)
        indptr = np.concatenate([[0], (entry_counts + skipped_mask).cumsum()])
    if len(shape) == 1:
        return sparse.coo_array((data, (indices,)), shape=shape)
    if indptr[-1] < 2**31:  # SciPy would otherwise upcast `indices` to the dtype of `indptr`
        indptr = indptr.astype(indices.dtype, copy=False)
    csr_class = sparse.csr_array if isinstance(template, sparse.sparray) else sparse.csr_matrix
    result = csr_class((data, indices, indptr), shape=shape)
    return result if axis in (1, -1) else result.T
