"""Input validation, autograd support and the registered operators of the tensor formulas.

`torch.compile` traces the validation, which therefore reads no tensor values. The operators
`costheta::formula` and `costheta::gradients` are opaque to it, so a compiled graph has the results
and errors of an eager call. Outputs are not saved for the backward pass, so they may be modified.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from costheta.validation.checks import OnZero, check_dimension_counts, check_on_zero
from costheta.validation.conversion import create_shape_error, fits_float32, to_array
from costheta.validation.stacks import move_vector_axis_last
from costheta.vectors.array_formulas import get_input_names
from costheta.vectors.tensors import accelerator, cpu
from costheta.vectors.tensors.primitives import (
    VECTOR_VALUED_FORMULAS,
    Tensor,
    TorchDevice,
    TorchDtype,
    get_lossless_dtype,
    get_widest_dtype,
)

KERNEL_DEVICES = ("cpu",)


def apply_tensor_formula(
    formula_name: str, inputs: tuple[Any, ...], axis: int, on_zero: OnZero
) -> Tensor:
    """Validate `inputs`, of which at least one is a tensor, and evaluate the formula."""
    check_on_zero(on_zero)
    is_eager = not torch.compiler.is_compiling()
    if is_eager and _can_skip_validation(formula_name, inputs[0], inputs[-1], axis):
        return _dispatch_formula(formula_name, list(inputs), on_zero, inputs[0].dtype)

    device = inputs[0 if isinstance(inputs[0], torch.Tensor) else 1].device
    input_names = get_input_names(formula_name)
    tensors, typed_tensors = [], []
    for data, name in zip(inputs, input_names, strict=False):
        tensor = _to_input_tensor(data, name, device)
        if formula_name == "matrix":
            tensors.append(_to_row_tensor(tensor, name))
        else:
            tensors.append(move_vector_axis_last(tensor, name, axis, torch.movedim))
        if not isinstance(data, list | tuple):  # as in torch, Python numbers do not promote a dtype
            typed_tensors.append(tensor)
    a, b = tensors[0], tensors[-1]
    if formula_name != "matrix" or (a.shape[0] and b.shape[0]):
        check_dimension_counts(input_names[0], a.shape[-1], input_names[1], b.shape[-1])
    is_integer_dot = formula_name == "dot" and not (a.is_floating_point() or b.is_floating_point())
    dtype = get_widest_dtype(device) if is_integer_dot else get_lossless_dtype(*typed_tensors)
    result = _dispatch_formula(formula_name, tensors, on_zero, dtype)
    if formula_name in VECTOR_VALUED_FORMULAS and result.ndim > 1 and axis != -1:
        return result.movedim(-1, axis)
    return result


def _can_skip_validation(formula_name: str, a: Any, b: Any, axis: int) -> bool:
    """Return whether `a` and `b` are valid CPU tensors of one shape and one float dtype."""
    if not (type(a) is type(b) is torch.Tensor and axis == -1 and a.is_cpu and b.is_cpu):
        return False
    shape = a.shape
    return (
        a.dtype == b.dtype in (torch.float32, torch.float64)
        and a.layout == b.layout == torch.strided
        and shape == b.shape
        and (len(shape) == 2 if formula_name == "matrix" else len(shape) > 0)
        and shape[-1] > 0
    )


def _to_input_tensor(data: Any, name: str, device: TorchDevice) -> Tensor:
    if not isinstance(data, torch.Tensor):
        return _convert_array_like(data, name, device)
    if data.device != device:
        raise ValueError(
            f'a is on {device} and {name} is on {data.device}. Move one, as with .to("{device}").'
        )
    if data.layout != torch.strided:
        raise TypeError(f"{name} is a sparse tensor. Pass a dense one, such as {name}.to_dense().")
    if data.is_complex() or not data.ndim:
        to_array(data, name)  # raises the same error as for an array
    return data


def _convert_array_like(data: Any, name: str, device: TorchDevice) -> Tensor:
    if torch.compiler.is_compiling():
        tensor = torch.as_tensor(np.asarray(data))
        use_float32 = get_lossless_dtype(tensor) == torch.float32
        return tensor.to(device, torch.float32 if use_float32 else get_widest_dtype(device))
    array = to_array(data, name)
    use_float32 = fits_float32(array.dtype) or get_widest_dtype(device) == torch.float32
    array = np.require(array, np.float32 if use_float32 else np.float64, ("C", "W"))
    return torch.from_numpy(array).to(device)


def _to_row_tensor(tensor: Tensor, name: str) -> Tensor:
    """Reshape `tensor` to rows, by the rules of `to_dense_rows`."""
    shape = tuple(tensor.shape)
    if len(shape) == 1:
        return tensor[None] if shape[0] else tensor.reshape(0, 0)
    if len(shape) != 2 or (shape[0] and not shape[1]):
        raise create_shape_error(shape, name)
    return tensor


def _dispatch_formula(
    formula_name: str, inputs: list[Tensor], on_zero: OnZero, dtype: TorchDtype
) -> Tensor:
    """Evaluate validated `inputs` by the cheapest path that the active torch modes support."""
    if torch.compiler.is_compiling():
        return torch.ops.costheta.formula(formula_name, inputs, on_zero, dtype)
    if _is_transformed(inputs):
        return _TransformableFormulaFunction.apply(formula_name, on_zero, dtype, *inputs)
    if _is_traced(inputs):
        return torch.ops.costheta.formula(formula_name, inputs, on_zero, dtype)
    if torch.is_grad_enabled() and (inputs[0].requires_grad or inputs[-1].requires_grad):
        return _FormulaFunction.apply(formula_name, on_zero, dtype, *inputs)
    return _compute_values(formula_name, inputs, on_zero, dtype)


def _is_traced(tensors: list[Tensor]) -> bool:
    """Return whether a tracer or dispatch mode is active, or a tensor may have no storage."""
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return True
    return torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def _is_transformed(tensors: list[Tensor]) -> bool:
    """Return whether `torch.func`, batched gradients or forward-mode differentiation is active."""
    for tensor in tensors:
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            return True
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            return True
    return torch._C._are_functorch_transforms_active()


def _compute_values(
    formula_name: str, inputs: list[Tensor], on_zero: OnZero, dtype: TorchDtype
) -> Tensor:
    if inputs[0].device.type in KERNEL_DEVICES:
        return cpu.compute_cpu_values(formula_name, inputs, on_zero, dtype)
    return accelerator.compute_device_values(formula_name, inputs, on_zero, dtype)


def _compute_gradients(
    formula_name: str, inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    if grad.device.type in KERNEL_DEVICES:
        return cpu.compute_cpu_gradients(formula_name, inputs, grad, needs_grad)
    return accelerator.compute_device_gradients(formula_name, inputs, grad, needs_grad)


def _create_fake_values(
    formula_name: str, inputs: list[Tensor], on_zero: OnZero, dtype: TorchDtype
) -> Tensor:
    a, b = inputs[0], inputs[-1]
    if formula_name == "matrix":
        return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
    shape = torch.broadcast_shapes(a.shape, b.shape)
    return a.new_empty(shape if formula_name in VECTOR_VALUED_FORMULAS else shape[:-1], dtype=dtype)


def _create_fake_gradients(
    formula_name: str, inputs: list[Tensor], grad: Tensor, needs_grad: list[bool]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(inputs, needs_grad)]


def _save_context(context: Any, formula_name: str, inputs: Sequence[Tensor]) -> None:
    context.formula_name = formula_name
    context.needs_grad = [tensor.requires_grad for tensor in inputs]
    context.save_for_backward(*inputs)


def _run_backward(context: Any, grad: Tensor) -> list[Tensor | None]:
    """Return one gradient for each input, or `None` for an input that requires none."""
    inputs = list(context.saved_tensors)
    needs_grad = context.needs_grad
    arguments = context.formula_name, inputs, grad, needs_grad
    gradients: Iterator[Tensor]
    if not grad.numel():
        gradients = map(torch.zeros_like, itertools.compress(inputs, needs_grad))
    elif torch.is_grad_enabled() or _is_transformed([grad]):  # torch must record the operations
        gradients = iter(accelerator.compute_differentiable_gradients(*arguments))
    elif _is_traced([grad]):
        gradients = iter(torch.ops.costheta.gradients(*arguments))
    else:
        gradients = iter(_compute_gradients(*arguments))
    return [next(gradients) if is_needed else None for is_needed in needs_grad]


class _FormulaFunction(torch.autograd.Function):
    """The equivalent of `costheta::formula`, without the overhead of torch's dispatcher."""

    @staticmethod
    def forward(
        context: Any, formula_name: str, on_zero: OnZero, dtype: TorchDtype, *inputs: Tensor
    ) -> Tensor:
        _save_context(context, formula_name, inputs)
        return _compute_values(formula_name, list(inputs), on_zero, dtype)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_run_backward(context, grad)


class _TransformableFormulaFunction(_FormulaFunction):
    """The slower variant with a separate `setup_context`, which `torch.func` requires."""

    @staticmethod
    def forward(formula_name: str, on_zero: OnZero, dtype: TorchDtype, *inputs: Tensor) -> Tensor:  # type: ignore[override]
        return _compute_values(formula_name, list(inputs), on_zero, dtype)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save_context(context, inputs[0], inputs[3:])

    @staticmethod
    def vmap(
        vmap_info: Any,
        batch_axes: tuple[int | None, ...],
        formula_name: str,
        on_zero: OnZero,
        dtype: TorchDtype,
        *inputs: Tensor,
    ) -> tuple[Tensor, int]:
        """Broadcast over the batch as a leading axis. `matrix` cannot, so it loops."""
        stacks = [
            tensor[None] if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(inputs, batch_axes[3:], strict=True)
        ]
        if formula_name == "matrix":
            batches = [stack.expand(vmap_info.batch_size, -1, -1) for stack in stacks]
            matrices = [
                _dispatch_formula(formula_name, list(operands), on_zero, dtype)
                for operands in zip(*batches, strict=True)
            ]
            return torch.stack(matrices), 0
        axis_count = max(stack.ndim for stack in stacks)
        aligned_stacks = []
        for stack in stacks:
            new_axes = (None,) * (axis_count - stack.ndim)
            aligned_stacks.append(stack[:, *new_axes])
        return _dispatch_formula(formula_name, aligned_stacks, on_zero, dtype), 0


# Exported programs store these schemas' operator and argument names, so they must not change.
# `torch.library.custom_op` is equivalent, but its first call spends a second on imports.
torch.library.define(
    "costheta::formula",
    "(str name, Tensor[] inputs, str on_zero, ScalarType dtype) -> Tensor",
    # The checks for invalid vectors synchronize with the device, which a CUDA graph cannot do.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
torch.library.impl("costheta::formula", "default", _compute_values)
torch.library.register_fake("costheta::formula", _create_fake_values)
torch.library.register_autograd(
    "costheta::formula",
    lambda context, grad: (None, _run_backward(context, grad), None, None),
    setup_context=lambda ctx, inputs, output: _save_context(ctx, inputs[0], inputs[1]),
)
torch.library.define(
    "costheta::gradients",
    "(str name, Tensor[] inputs, Tensor grad, bool[] needs_grad) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("costheta::gradients", "default", _compute_gradients)
torch.library.register_fake("costheta::gradients", _create_fake_gradients)
