"""Dtype rules, blockwise iteration and overflow-safe arithmetic that the tensor formulas share.

In this package, a per-vector scalar keeps a last axis of size 1, so that it broadcasts.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from costheta.validation.stacks import BlockSlices, split_into_blocks

# torch is optional, so it is not type-checked.
Tensor = Any
TorchDtype = Any
TorchDevice = Any

VECTOR_VALUED_FORMULAS = ("normalize", "project")

# CPU blocks fit in the cache. Accelerator blocks are large, to need few kernel launches.
_CPU_BLOCK_VALUES = 1 << 18
_DEVICE_BLOCK_VALUES = 1 << 25


def get_widest_dtype(device: TorchDevice) -> TorchDtype:
    """Return float64, or float32 if `device` does not support float64."""
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def get_lossless_dtype(*tensors: Tensor) -> TorchDtype:
    """Return float32 if it represents all `tensors` exactly, or else the widest dtype."""
    for tensor in tensors:
        if tensor.dtype.itemsize > (4 if tensor.dtype.is_floating_point else 2):
            return get_widest_dtype(tensor.device)
    return torch.float32


def has_reduced_matmul_precision(device: TorchDevice) -> bool:
    """Return whether float32 matrix products on `device` may run in TF32 or bfloat16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


def get_block_capacity(tensor: Tensor) -> int:
    """Return the number of vectors of `tensor` that one block contains."""
    block_values = _CPU_BLOCK_VALUES if tensor.is_cpu else _DEVICE_BLOCK_VALUES
    return max(1, block_values // tensor.shape[-1])


def fits_one_block(batch_shape: tuple[int, ...], tensor: Tensor) -> bool:
    """Return whether `tensor`, broadcast to `batch_shape`, fits in one block."""
    return math.prod(batch_shape) <= get_block_capacity(tensor)


def iter_block_views(batch_shape: tuple[int, ...], tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield views of `tensors` for each block of `batch_shape`, to bound temporary memory."""
    if fits_one_block(batch_shape, tensors[0]):
        yield tensors
    else:
        for block in split_into_blocks(batch_shape, get_block_capacity(tensors[0])):
            yield [_slice_block(tensor, block) for tensor in tensors]


def _slice_block(tensor: Tensor, block: BlockSlices) -> Tensor:
    trailing_slices = block[len(block) + 1 - tensor.ndim :]
    axes = zip(trailing_slices, tensor.shape, strict=False)
    return tensor[tuple(slice(None) if size == 1 else axis_slice for axis_slice, size in axes)]


def compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a·b` as an elementwise sum, since autocast and TF32 degrade a matrix product."""
    return (a * b).sum(-1, keepdim=True)


def compute_max_magnitude(vectors: Tensor) -> Tensor:
    """Return the infinity norm of each vector, detached from the autograd graph."""
    return torch.linalg.vector_norm(vectors.detach(), math.inf, -1, keepdim=True)


def rescale_vectors(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return `vectors / r**2` and r, a power of two that brings the largest magnitude near 1.

    The result is r and not its square, since a product of two squares could overflow.
    """
    max_exponent = 511 if vectors.dtype == torch.float64 else 63
    exponent = (compute_max_magnitude(vectors).log2() / 2).floor()
    scale_root = exponent.clamp(-max_exponent, max_exponent).exp2()
    return vectors / (scale_root * scale_root), scale_root


def compute_scaled_norm(vectors: Tensor) -> Tensor:
    """Return the L2 norm of each vector, with no intermediate overflow or underflow."""
    scaled, scale_root = rescale_vectors(vectors)
    return compute_inner_product(scaled, scaled).sqrt() * (scale_root * scale_root)


class PolarForm(NamedTuple):
    """Unit vectors, and norms in two factors: `norm = scale / inverse_scaled_norm`.

    For a zero vector, `unit_vectors` and `inverse_scaled_norm` are 0.
    """

    unit_vectors: Tensor
    inverse_scaled_norm: Tensor
    scale: Tensor

    def divide_by_norm(self, vectors: Tensor) -> Tensor:
        """Return `vectors / norm`, or 0 where the norm is 0."""
        return vectors * self.inverse_scaled_norm / self.scale

    def remove_parallel_component(self, vectors: Tensor) -> Tensor:
        """Return `v - (v·u) u`, for v in `vectors` and u in `unit_vectors`."""
        coefficients = compute_inner_product(vectors, self.unit_vectors)
        return torch.addcmul(vectors, coefficients, self.unit_vectors, value=-1)


def to_polar_form(vectors: Tensor) -> PolarForm:
    """Decompose `vectors`. Every derivative of the result is finite at a zero vector."""
    max_magnitude = compute_max_magnitude(vectors)
    nonzero_mask = max_magnitude != 0
    scale = torch.where(nonzero_mask, max_magnitude, 1)
    scaled = vectors / scale
    squared_norms = torch.where(nonzero_mask, compute_inner_product(scaled, scaled), 1)
    inverse_scaled_norm = nonzero_mask / squared_norms.sqrt()
    return PolarForm(scaled * inverse_scaled_norm, inverse_scaled_norm, scale)


def compute_unit_gradients(
    grad: Tensor, unit_vectors: list[Tensor], needs_grad: list[bool]
) -> list[Tensor]:
    """Backpropagate `grad` of a cosine matrix to its one or two sets of `unit_vectors`."""
    if len(unit_vectors) == 1:
        factors = [(grad + grad.T, unit_vectors[0])]
    else:
        factors = [(grad, unit_vectors[1]), (grad.T, unit_vectors[0])]
    with torch.autocast(grad.device.type, enabled=False):
        return [left @ right for left, right in itertools.compress(factors, needs_grad)]
