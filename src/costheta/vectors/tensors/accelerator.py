"""Values and gradients in pure torch operations, for devices that Numba cannot access.

The scaled formulas rescale each vector, and compute in the device's widest dtype. On CUDA, `cosine`
first computes in the input's precision, and recomputes only the unreliable pairs. The gradient
rules are themselves differentiable, so they also serve higher derivatives on the CPU.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from costheta._numeric import round_up
from costheta.validation.checks import OnZero, check_norms
from costheta.validation.stacks import broadcast_batch_shapes
from costheta.vectors.array_formulas import get_input_names, get_zero_policies
from costheta.vectors.tensors.primitives import (
    VECTOR_VALUED_FORMULAS,
    PolarForm,
    Tensor,
    TorchDtype,
    compute_inner_product,
    compute_max_magnitude,
    compute_scaled_norm,
    compute_unit_gradients,
    fits_one_block,
    get_block_capacity,
    get_lossless_dtype,
    get_widest_dtype,
    has_reduced_matmul_precision,
    iter_block_views,
    rescale_vectors,
    to_polar_form,
)

# The fast cosine is accurate because CUDA sums a row as a tree over at least 32 threads.
FAST_COSINE_DEVICES = ("cuda",)
_MAX_FAST_COSINE_DIMENSION_COUNT = 2048
_MIN_SAFE_NORM, _MAX_SAFE_NORM = 1e-12, 1e12

# 1 minus twice the error bound of `matrix`. A score of greater magnitude may be exactly 1 or -1.
_RESCORING_THRESHOLDS = {torch.float32: 1 - 2e-5, torch.float64: 1 - 2e-12}

# A matrix product sums sequentially, so more terms could exceed the error bound of `matrix`.
_MAX_SUM_TERMS = {torch.float32: 256, torch.float64: 8192}

Gradients = tuple[Tensor, ...]


def compute_device_values(
    formula_name: str, inputs: list[Tensor], on_zero: OnZero, dtype: TorchDtype
) -> Tensor:
    """Evaluate the formula along the last axis of `inputs`, and return a tensor of `dtype`."""
    if formula_name == "matrix":
        return _compute_matrix(inputs, on_zero, dtype)
    a, b = inputs[0], inputs[-1]
    left_name, right_name = get_input_names(formula_name)
    batch_shape = broadcast_batch_shapes(tuple(a.shape), left_name, tuple(b.shape), right_name)
    item_shape = (a.shape[-1],) if formula_name in VECTOR_VALUED_FORMULAS else ()
    result = a.new_empty(batch_shape + item_shape, dtype=dtype)
    if not result.numel():
        return result
    zero_result = 0.0 if on_zero == "zero" else math.nan
    if (
        formula_name == "cosine"
        and a.device.type in FAST_COSINE_DEVICES
        and a.shape[-1] <= _MAX_FAST_COSINE_DIMENSION_COUNT
    ):
        if _write_fast_cosines(a, b, zero_result, result):
            return result
    else:
        output = _add_vector_axis(formula_name, result)
        for *block_inputs, block_output in iter_block_views(batch_shape, [*inputs, output]):
            block_output.copy_(_apply_scaled_formula(formula_name, zero_result, block_inputs))
    if not math.isfinite(torch.linalg.vector_norm(result, math.inf)):
        _check_inputs(formula_name, inputs, on_zero)
    return result


def _add_vector_axis(formula_name: str, result: Tensor) -> Tensor:
    return result if formula_name in VECTOR_VALUED_FORMULAS else result[..., None]


def _check_inputs(formula_name: str, inputs: list[Tensor], on_zero: OnZero) -> None:
    """Raise the error that arrays would raise for a zero or non-finite vector."""
    names = get_input_names(formula_name)
    policies = get_zero_policies(formula_name, on_zero)
    for tensor, name, policy in zip(inputs, names, policies, strict=False):
        magnitudes = compute_max_magnitude(tensor.to(get_lossless_dtype(tensor)))[..., 0]
        magnitudes = torch.where(magnitudes.isfinite(), magnitudes, math.nan)
        check_norms(magnitudes.numpy(force=True), name, policy)


def _compute_cosine(zero_result: float, a: Tensor, b: Tensor) -> Tensor:
    left, _ = rescale_vectors(a)
    right, _ = rescale_vectors(b)
    # One square root of the product, unlike a product of two roots, is exact when a equals b.
    squared_norms = compute_inner_product(left, left) * compute_inner_product(right, right)
    scores = compute_inner_product(left, right) / squared_norms.sqrt()
    return torch.where(squared_norms == 0, zero_result, scores.clamp(-1, 1))


def _compute_dot(zero_result: float, a: Tensor, b: Tensor) -> Tensor:
    left, left_scale_root = rescale_vectors(a)
    right, right_scale_root = rescale_vectors(b)
    scale_root = left_scale_root * right_scale_root
    return compute_inner_product(left, right) * scale_root * scale_root


def _compute_angle(zero_result: float, a: Tensor, b: Tensor) -> Tensor:
    """Apply Kahan's formula `2 atan2(|u - v|, |u + v|)` to the unit vectors u and v."""
    left, right = to_polar_form(a), to_polar_form(b)
    u, v = left.unit_vectors, right.unit_vectors
    radians = 2 * torch.atan2(compute_scaled_norm(u - v), compute_scaled_norm(u + v))
    zero_mask = left.inverse_scaled_norm * right.inverse_scaled_norm == 0
    return torch.where(zero_mask, math.pi / 2 + zero_result, radians)


def _compute_projection(zero_result: float, a: Tensor, onto: Tensor) -> Tensor:
    scaled, scale_root = rescale_vectors(a)
    direction, _ = rescale_vectors(onto)
    squared_norms = compute_inner_product(direction, direction)
    divisors = torch.where(squared_norms == 0, 1 + zero_result, squared_norms)
    coefficients = compute_inner_product(scaled, direction) / divisors
    return coefficients * direction * (scale_root * scale_root)


def _normalize_vectors(zero_result: float, a: Tensor) -> Tensor:
    scaled, _ = rescale_vectors(a)
    squared_norms = compute_inner_product(scaled, scaled)
    return scaled / torch.where(squared_norms == 0, 1 + zero_result, squared_norms).sqrt()


# A result is non-finite if an input value is, or for a zero vector if `zero_result` is NaN.
_SCALED_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "cosine": _compute_cosine,
    "dot": _compute_dot,
    "angle": _compute_angle,
    "euclidean": lambda zero_result, a, b: compute_scaled_norm(a - b),
    "project": _compute_projection,
    "norm": lambda zero_result, a: compute_scaled_norm(a),
    "normalize": _normalize_vectors,
}


def _apply_scaled_formula(formula_name: str, zero_result: float, inputs: list[Tensor]) -> Tensor:
    dtype = get_widest_dtype(inputs[0].device)
    # With one shape and one layout, every sum has the same order of addition.
    broadcast_inputs = torch.broadcast_tensors(*(tensor.to(dtype) for tensor in inputs))
    contiguous_inputs = [tensor.contiguous() for tensor in broadcast_inputs]
    return _SCALED_FORMULAS[formula_name](zero_result, *contiguous_inputs)


def _write_fast_cosines(a: Tensor, b: Tensor, zero_result: float, result: Tensor) -> bool:
    """Write the cosines to `result`, and return whether no pair needed rescoring."""
    dtype = get_lossless_dtype(a, b)
    threshold = _RESCORING_THRESHOLDS[dtype]
    are_all_reliable = True
    for *operands, output in iter_block_views(tuple(result.shape), [a, b, result[..., None]]):
        operands = [
            tensor if tensor.is_floating_point() else tensor.to(dtype) for tensor in operands
        ]
        left, right = (tensor.contiguous() for tensor in operands)
        left_norms = torch.linalg.vector_norm(left, dim=-1, dtype=dtype)
        right_norms = torch.linalg.vector_norm(right, dim=-1, dtype=dtype)
        scores = (left.to(dtype) * right).sum(-1).div_(left_norms * right_norms)
        statistics = torch.stack(torch.broadcast_tensors(left_norms, right_norms, scores))
        # Testing the extremes needs fewer kernel launches than testing each pair.
        minima, maxima = (bounds.tolist() for bounds in statistics.view(3, -1).aminmax(dim=1))
        if not (_is_reliable(minima, threshold) and _is_reliable(maxima, threshold)):
            are_all_reliable = False
            unreliable_mask = ~_is_reliable(statistics, threshold)
            vectors = [tensor[unreliable_mask] for tensor in torch.broadcast_tensors(left, right)]
            exact_scores = _apply_scaled_formula("cosine", zero_result, vectors)
            scores[unreliable_mask] = exact_scores[:, 0].to(dtype)
        output.copy_(scores[..., None])
    return are_all_reliable


def _is_reliable(statistics: Any, threshold: float) -> Any:
    """Test floats or tensors (left norm, right norm, score). NaN is unreliable."""
    left_norm, right_norm, score = statistics
    is_left_safe = (left_norm > _MIN_SAFE_NORM) & (left_norm < _MAX_SAFE_NORM)
    is_right_safe = (right_norm > _MIN_SAFE_NORM) & (right_norm < _MAX_SAFE_NORM)
    return is_left_safe & is_right_safe & (abs(score) < threshold)


def _compute_matrix(inputs: list[Tensor], on_zero: OnZero, dtype: TorchDtype) -> Tensor:
    """Multiply the unit vectors, and rescore the pairs near 1 or -1 with the scaled formula."""
    a, b = inputs[0], inputs[-1]
    # An empty input may have 0 columns, over which no maximum is defined.
    reducible_inputs = [rows if len(rows) else rows.new_empty((0, 1)) for rows in inputs]
    _check_inputs("matrix", reducible_inputs, on_zero)
    scores = a.new_empty((len(a), len(b)), dtype=dtype)
    if not scores.numel():
        return scores
    if has_reduced_matmul_precision(a.device):
        working_dtype = get_widest_dtype(a.device)
    else:
        working_dtype = get_lossless_dtype(a, b)
    unit_rows = [_normalize_rows(rows, working_dtype, on_zero) for rows in inputs]
    block_row_count = get_block_capacity(scores)
    for start in range(0, len(a), block_row_count):
        block = slice(start, start + block_row_count)
        block_scores = scores[block]
        with torch.autocast(a.device.type, enabled=False):
            block_scores.copy_(_multiply_rows(unit_rows[0][block], unit_rows[-1]))
        rescore_mask = block_scores.abs() >= _RESCORING_THRESHOLDS[dtype]
        if len(inputs) == 1:  # a row's cosine with itself is 1 without rescoring
            block_scores.diagonal(start).masked_fill_(rescore_mask.diagonal(start), 1)
            rescore_mask.diagonal(start).fill_(False)
        _rescore_pairs(a[block], b, rescore_mask.nonzero(), block_scores)
    return scores


def _normalize_rows(rows: Tensor, dtype: TorchDtype, on_zero: OnZero) -> Tensor:
    unit_rows = rows.new_empty(rows.shape, dtype=dtype)
    for block_rows, output in iter_block_views((len(rows),), [rows, unit_rows]):
        polar_form = to_polar_form(block_rows.to(dtype).contiguous())
        if on_zero == "skip":
            polar_form.unit_vectors.masked_fill_(polar_form.inverse_scaled_norm == 0, math.nan)
        output.copy_(polar_form.unit_vectors)
    return unit_rows


def _multiply_rows(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, with pairwise summation above `_MAX_SUM_TERMS` columns."""
    if left.shape[1] <= _MAX_SUM_TERMS[left.dtype]:
        return left @ right.T
    middle = round_up(left.shape[1] // 2, 16)
    products = _multiply_rows(left[:, :middle], right[:, :middle])
    return products.add_(_multiply_rows(left[:, middle:], right[:, middle:]))


def _rescore_pairs(a: Tensor, b: Tensor, pair_indices: Tensor, scores: Tensor) -> None:
    block_size = get_block_capacity(a)
    for start in range(0, len(pair_indices), block_size):
        left_indices, right_indices = pair_indices[start : start + block_size].unbind(1)
        exact_scores = _apply_scaled_formula("cosine", 0.0, [a[left_indices], b[right_indices]])
        scores[left_indices, right_indices] = exact_scores[:, 0].to(scores.dtype)


def compute_device_gradients(
    formula_name: str, inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    """Backpropagate `grad` in blocks, to each input that `needs_grad` selects."""
    if formula_name == "matrix":
        return compute_differentiable_gradients(formula_name, inputs, grad, needs_grad)
    grad = _add_vector_axis(formula_name, grad)
    batch_shape = tuple(grad.shape[:-1])
    if fits_one_block(batch_shape, inputs[0]):
        gradients = _compute_summed_gradients(formula_name, inputs, grad, needs_grad)
        return _cast_to_input_dtypes(gradients, inputs, needs_grad)
    dtype = _get_working_dtype(formula_name, inputs)
    totals = [
        tensor.new_zeros(tensor.shape, dtype=dtype)
        for tensor in itertools.compress(inputs, needs_grad)
    ]
    for views in iter_block_views(batch_shape, [*inputs, grad, *totals]):
        block_inputs = views[: len(inputs)]
        block_grad, *block_totals = views[len(inputs) :]
        gradients = _compute_summed_gradients(formula_name, block_inputs, block_grad, needs_grad)
        for total, gradient in zip(block_totals, gradients, strict=True):
            total += gradient
    return _cast_to_input_dtypes(totals, inputs, needs_grad)


def compute_differentiable_gradients(
    formula_name: str, inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    """Backpropagate `grad` without blocks or in-place updates, so that autograd can record it."""
    if formula_name == "matrix":
        gradients = _differentiate_matrix(grad, inputs, needs_grad)
    else:
        grad = _add_vector_axis(formula_name, grad)
        gradients = _compute_summed_gradients(formula_name, inputs, grad, needs_grad)
    return _cast_to_input_dtypes(gradients, inputs, needs_grad)


def _compute_summed_gradients(
    formula_name: str, inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    dtype = _get_working_dtype(formula_name, inputs)
    differentiate = _GRADIENT_RULES[formula_name]
    gradients = differentiate(grad.to(dtype), *(tensor.to(dtype) for tensor in inputs))
    return [
        gradient.sum_to_size(tensor.shape)
        for gradient, tensor, is_needed in zip(gradients, inputs, needs_grad, strict=True)
        if is_needed
    ]


def _get_working_dtype(formula_name: str, inputs: list[Tensor]) -> TorchDtype:
    if formula_name == "angle":  # its gradient normalizes a difference, which cancels in float32
        return get_widest_dtype(inputs[0].device)
    return get_lossless_dtype(*inputs)


def _cast_to_input_dtypes(
    gradients: list[Tensor], inputs: list[Tensor], needs_grad: list[bool]
) -> list[Tensor]:
    selected_inputs = itertools.compress(inputs, needs_grad)
    return [
        gradient.to(tensor.dtype).contiguous()
        for gradient, tensor in zip(gradients, selected_inputs, strict=True)
    ]


def _mask_undefined_gradient(grad: Tensor, *operands: PolarForm) -> Tensor:
    """Zero `grad` at zero vectors, so that the NaN of a skipped vector does not propagate."""
    for operand in operands:
        grad = torch.where(operand.inverse_scaled_norm != 0, grad, 0)
    return grad


def _differentiate_cosine(grad: Tensor, a: Tensor, b: Tensor) -> Gradients:
    """Return `grad (v - cosine u) / |a|` for the unit vectors u and v, and likewise for `b`."""
    left, right = to_polar_form(a), to_polar_form(b)
    grad = _mask_undefined_gradient(grad, left, right)
    cosine = compute_inner_product(left.unit_vectors, right.unit_vectors)
    gradients = []
    for operand, other in ((left, right), (right, left)):
        tangent = torch.addcmul(other.unit_vectors, cosine, operand.unit_vectors, value=-1)
        gradients.append(tangent * (grad * operand.inverse_scaled_norm) / operand.scale)
    return tuple(gradients)


def _differentiate_angle(grad: Tensor, a: Tensor, b: Tensor) -> Gradients:
    """Return `-grad t / |a|` for the unit tangent t from `a` toward `b`, and likewise for `b`."""
    left, right = to_polar_form(a), to_polar_form(b)
    grad = _mask_undefined_gradient(grad, left, right)
    sign = compute_inner_product(left.unit_vectors, right.unit_vectors).sign()
    gradients = []
    for operand, other in ((left, right), (right, left)):
        # Subtracting the nearer of u and -u first preserves the digits of a small angle.
        difference = other.unit_vectors - sign * operand.unit_vectors
        tangent = to_polar_form(operand.remove_parallel_component(difference)).unit_vectors
        gradients.append(operand.divide_by_norm(tangent * -grad))
    return tuple(gradients)


def _differentiate_euclidean(grad: Tensor, a: Tensor, b: Tensor) -> Gradients:
    a_gradient = grad * to_polar_form(a - b).unit_vectors
    return a_gradient, -a_gradient


def _differentiate_projection(grad: Tensor, a: Tensor, onto: Tensor) -> Gradients:
    """Differentiate the projection `(a·u) u`, where `u = onto / |onto|`."""
    polar_form = to_polar_form(onto)
    u = polar_form.unit_vectors
    grad = _mask_undefined_gradient(grad, polar_form)
    grad_dot_u = compute_inner_product(grad, u)
    unit_gradient = compute_inner_product(a, u) * grad + grad_dot_u * a
    return grad_dot_u * u, _backpropagate_normalization(polar_form, unit_gradient)


def _differentiate_normalization(grad: Tensor, a: Tensor) -> Gradients:
    polar_form = to_polar_form(a)
    return (_backpropagate_normalization(polar_form, _mask_undefined_gradient(grad, polar_form)),)


def _differentiate_matrix(
    grad: Tensor, inputs: list[Tensor], needs_grad: list[bool]
) -> list[Tensor]:
    dtype = get_lossless_dtype(*inputs)
    operands = [to_polar_form(rows.to(dtype)) for rows in inputs]
    left_valid_mask = operands[0].inverse_scaled_norm != 0
    right_valid_mask = operands[-1].inverse_scaled_norm != 0
    grad = torch.where(left_valid_mask & right_valid_mask.T, grad.to(dtype), 0)
    unit_vectors = [operand.unit_vectors for operand in operands]
    unit_gradients = compute_unit_gradients(grad, unit_vectors, needs_grad)
    selected_operands = itertools.compress(operands, needs_grad)
    return list(map(_backpropagate_normalization, selected_operands, unit_gradients))


def _backpropagate_normalization(polar_form: PolarForm, unit_gradient: Tensor) -> Tensor:
    return polar_form.divide_by_norm(polar_form.remove_parallel_component(unit_gradient))


# A rule maps the upstream gradient and the inputs to one gradient per input, in the broadcast
# shape. Where the formula is not differentiable, such as at a zero vector, the gradient is 0.
_GRADIENT_RULES: dict[str, Callable[..., Gradients]] = {
    "cosine": _differentiate_cosine,
    "dot": lambda grad, a, b: (grad * b, grad * a),
    "angle": _differentiate_angle,
    "euclidean": _differentiate_euclidean,
    "project": _differentiate_projection,
    "norm": lambda grad, a: (grad * to_polar_form(a).unit_vectors,),
    "normalize": _differentiate_normalization,
}
