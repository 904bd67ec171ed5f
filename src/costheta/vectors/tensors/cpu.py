"""Values and gradients of CPU tensors, computed by the Numba kernels on the tensors' memory."""

import itertools
import math
from contextlib import nullcontext

import numpy as np
import torch

from costheta._typing import Array
from costheta.engine.threads import limit_threads, thread_count
from costheta.kernels import gradients as kernels
from costheta.kernels.formulas import compute_single_cosine
from costheta.validation.checks import OnZero
from costheta.validation.stacks import (
    BFLOAT16,
    FLOAT_DTYPES,
    BlockSlices,
    get_block_rows,
    get_fast_path_operands,
    run_in_blocks,
)
from costheta.vectors import array_formulas
from costheta.vectors.tensors.primitives import (
    Tensor,
    TorchDtype,
    compute_inner_product,
    compute_unit_gradients,
    get_lossless_dtype,
    has_reduced_matmul_precision,
)

_KERNEL_GRADIENT_RULES = {
    "cosine": kernels.COSINE,
    "angle": kernels.ANGLE,
    "dot": kernels.DOT,
    "euclidean": kernels.EUCLIDEAN,
    "norm": kernels.NORM,
}


def compute_cpu_values(
    formula_name: str, inputs: list[Tensor], on_zero: OnZero, dtype: TorchDtype
) -> Tensor:
    """Evaluate the formula along the last axis of `inputs`, and return a tensor of `dtype`."""
    if formula_name == "matrix":
        return _to_tensor(_compute_matrix(inputs, on_zero), dtype)
    a = _view_as_array(inputs[0])
    if formula_name == "normalize":
        result = array_formulas.normalize_vectors(a, -1, on_zero)
    elif formula_name == "norm":
        result = array_formulas.compute_norms(a, -1)
    else:
        b = _view_as_array(inputs[1])
        result = math.nan
        is_single_cosine = formula_name == "cosine" and a.ndim == b.ndim == 1
        if is_single_cosine and a.dtype in FLOAT_DTYPES and b.dtype in FLOAT_DTYPES:
            result = compute_single_cosine(a, b)
        if math.isnan(result):
            result = array_formulas.apply_formula(formula_name, a, b, -1, on_zero)
    if type(result) is float:
        return torch.scalar_tensor(result, dtype=dtype, device="cpu")
    return _to_tensor(result, dtype)


def _view_as_array(tensor: Tensor) -> Array:
    dtype = tensor.dtype
    if dtype.itemsize > 2:
        return tensor.numpy(force=True)
    if dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.uint16).numpy().view(BFLOAT16)
    if dtype.is_floating_point and dtype.itemsize == 1:
        tensor = tensor.float()  # NumPy has no float8
    return tensor.numpy(force=True)


def _to_tensor(array: Array, dtype: TorchDtype) -> Tensor:
    if dtype == torch.float32 and array.dtype == np.float64:  # NumPy's cast has less overhead
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)


def _compute_matrix(inputs: list[Tensor], on_zero: OnZero) -> Array:
    inputs = [tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in inputs]

    def compute_products() -> Array:
        left, right = inputs[0].detach(), inputs[-1].detach()
        products = left.new_empty(len(left), len(right))
        return torch.mm(left, right.T, out=products).numpy()  # `out` disables autocast

    # torch's threads spin after each operation, and would delay costheta's in a small product.
    use_torch = (
        inputs[0].dtype == inputs[-1].dtype in (torch.float32, torch.float64)
        and not has_reduced_matmul_precision(inputs[0].device)
        and torch.get_num_threads() <= thread_count()
    )
    a = _view_as_array(inputs[0])
    b = _view_as_array(inputs[1]) if len(inputs) > 1 else None
    return array_formulas.compute_matrix(a, b, on_zero, compute_products if use_torch else None)


def compute_cpu_gradients(
    formula_name: str, inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    """Backpropagate `grad`, and return a gradient for each input that `needs_grad` selects."""
    if formula_name == "normalize":
        return [_backpropagate_normalization(inputs[0], grad)]
    if formula_name == "project":
        return _compute_projection_gradients(inputs, grad, needs_grad)
    if formula_name == "matrix":
        return _compute_matrix_gradients(inputs, grad, needs_grad)
    if formula_name == "norm":
        needs_grad = [needs_grad[0], False]
    rule = _KERNEL_GRADIENT_RULES[formula_name]
    return _run_gradient_kernel(rule, inputs[0], inputs[-1], grad, needs_grad)


def _compute_matrix_gradients(
    inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    dtype = get_lossless_dtype(*inputs)
    unit_vectors = [compute_cpu_values("normalize", [tensor], "zero", dtype) for tensor in inputs]
    if math.isnan(grad.sum()):  # the NaN of a skipped vector must not propagate to other vectors
        valid_mask = unit_vectors[0].any(1, keepdim=True) & unit_vectors[-1].any(1)
        grad = torch.where(valid_mask, grad, 0)
    unit_gradients = compute_unit_gradients(grad.to(dtype), unit_vectors, needs_grad)
    selected_inputs = itertools.compress(inputs, needs_grad)
    return list(map(_backpropagate_normalization, selected_inputs, unit_gradients))


def _compute_projection_gradients(
    inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    """Differentiate the projection `(a·u) u`, where `u = onto / |onto|`."""
    dtype = get_lossless_dtype(*inputs)
    a, onto, grad = (tensor.to(dtype) for tensor in (*inputs, grad))
    u = compute_cpu_values("normalize", [onto], "zero", dtype)
    grad_dot_u = compute_inner_product(grad, u)[..., 0]
    if math.isnan(grad_dot_u.sum()):  # the NaN of a skipped vector must not propagate to others
        grad_dot_u = torch.where(u.any(-1), grad_dot_u, 0)
    gradients = []
    if needs_grad[0]:
        [a_gradient] = _run_gradient_kernel(kernels.DOT, a, u, grad_dot_u, [True, False])
        gradients.append(a_gradient.to(inputs[0].dtype))
    if needs_grad[1]:
        a_dot_u = compute_inner_product(a, u)[..., 0]
        onto_gradient = _backpropagate_normalization(onto, a, grad_dot_u)
        onto_gradient += _backpropagate_normalization(onto, grad, a_dot_u)
        gradients.append(onto_gradient.to(inputs[1].dtype))
    return gradients


def _backpropagate_normalization(
    vectors: Tensor, unit_gradient: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Return the gradient of `vectors`, given `weights * unit_gradient` for its unit vectors."""
    rule = kernels.NORMALIZE
    return _run_gradient_kernel(rule, vectors, unit_gradient, weights, [True, False])[0]


def _run_gradient_kernel(
    rule: int, a: Tensor, b: Tensor, grad: Tensor | None, needs_grad: list[bool]
) -> list[Tensor]:
    """Return the gradients over the broadcast of `a` and `b`, each summed to its input's shape."""
    left, right = stacks = _view_as_array(a), _view_as_array(b)
    if grad is None:
        weights = np.ones(left.shape[:-1])
    else:
        weights = _view_as_array(grad).astype(np.float64, order="C")
    if operands := get_fast_path_operands(left, right):
        rows, row_indices = operands[:2], operands[2:]
        row_count, dimension_count = rows[0].shape
        outputs = [  # the kernel skips an output that has no rows
            np.empty((row_count if is_needed else 0, dimension_count), stack.dtype)
            for stack, is_needed in zip(stacks, needs_grad, strict=True)
        ]
        accumulate = False, False
        kernels.compute_gradients(
            rule, *rows, row_indices, weights.ravel(), row_indices, accumulate, *outputs
        )
    else:
        outputs = _run_gradient_kernel_in_blocks(rule, stacks, weights, needs_grad)
    return [
        _to_tensor(output.reshape(stack.shape), tensor.dtype)
        for output, stack, tensor, is_needed in zip(
            outputs, stacks, (a, b), needs_grad, strict=True
        )
        if is_needed
    ]


def _run_gradient_kernel_in_blocks(
    rule: int, stacks: tuple[Array, Array], weights: Array, needs_grad: list[bool]
) -> list[Array]:
    batch_shape = weights.shape
    dimension_count = stacks[0].shape[-1]
    outputs: list[Array] = []
    accumulate, output_indices = [], []
    for stack, is_needed in zip(stacks, needs_grad, strict=True):
        row_count = stack.size // dimension_count
        is_accumulated = is_needed and row_count != weights.size  # a broadcast input
        accumulate.append(is_accumulated)
        if is_accumulated:
            outputs.append(np.zeros((row_count, dimension_count)))
        else:
            dtype = np.float64 if stack.itemsize == 8 else np.float32
            outputs.append(np.empty((row_count if is_needed else 0, dimension_count), dtype))
        row_indices = np.arange(row_count).reshape(stack.shape[:-1])
        output_indices.append(np.broadcast_to(row_indices, batch_shape))

    def process_block(block: BlockSlices) -> None:
        index = (*block, ...)
        block_weights = weights[index]
        left_rows, left_indices = get_block_rows(stacks[0], block, block_weights.shape)
        right_rows, right_indices = get_block_rows(stacks[1], block, block_weights.shape)
        kernels.compute_gradients(
            rule,
            left_rows,
            right_rows,
            (left_indices, right_indices),
            block_weights.ravel(),
            (output_indices[0][index].flatten(), output_indices[1][index].flatten()),
            (accumulate[0], accumulate[1]),
            *outputs,
        )

    # Concurrent accumulation into one row would be a data race.
    with limit_threads(1) if any(accumulate) else nullcontext():
        run_in_blocks(batch_shape, dimension_count, process_block)
    return outputs
