"""Gradients of the vector formulas. For a pair (x, y), each is a linear combination of x and y."""

import math

import numpy as np

from costheta._typing import Array
from costheta.kernels.formulas import compute_distance, compute_norm_and_factors
from costheta.kernels.jit import inline, kernel, noinline
from costheta.kernels.scores import compute_products, compute_safe_products
from costheta.kernels.simd import (
    LANES,
    Lanes,
    is_float64,
    load_lanes,
    load_masked,
    store_lanes,
    store_masked,
    to_float32,
    to_float64,
)

# Formula codes. For `NORMALIZE`, y is the upstream gradient. For `NORM`, y must equal x.
COSINE, ANGLE, NORMALIZE, DOT, EUCLIDEAN, NORM = range(6)

# (x_weight, y_weight, ratio, scale, final_scale), such that the gradient with respect to x is
#     (y * y_weight - x * x_weight * ratio) * scale * final_scale.
# They are separate because the product of any two can overflow.
GradientCoefficients = tuple[float, float, float, float, float]
_ZERO_GRADIENT = (0.0, 0.0, 0.0, 0.0, 0.0)

# Below this squared sine, y.y - (x.y)^2 / x.x loses more than four digits to cancellation.
_MIN_SQUARED_SINE = 1e-4


@kernel
def compute_gradients(
    formula: int,
    a: Array,
    b: Array,
    input_indices: tuple[Array, Array],
    upstream_gradients: Array,
    output_indices: tuple[Array, Array],
    accumulate: tuple[bool, bool],
    a_gradients: Array,
    b_gradients: Array,
) -> None:
    """Write the gradients of each pair i, multiplied by `upstream_gradients[i]`.

    Each tuple has one element for `a` and one for `b`. `input_indices` selects the rows of the
    operand, and `output_indices` those of its gradient array, to which the gradient is added if
    `accumulate` is true. An empty gradient array is skipped.
    """
    for pair in range(len(upstream_gradients)):
        x, y = a[input_indices[0][pair]], b[input_indices[1][pair]]
        upstream = np.float64(upstream_gradients[pair])
        x_coefficients, y_coefficients = _compute_coefficients(formula, x, y, upstream)
        if len(a_gradients):
            x_gradient = a_gradients[output_indices[0][pair]]
            _write_gradient(x, y, x_coefficients, accumulate[0], x_gradient)
        if len(b_gradients):
            y_gradient = b_gradients[output_indices[1][pair]]
            _write_gradient(y, x, y_coefficients, accumulate[1], y_gradient)


@inline
def _compute_coefficients(
    formula: int, x: Array, y: Array, upstream: float
) -> tuple[GradientCoefficients, GradientCoefficients]:
    """Return the coefficients of the gradients with respect to `x` and to `y`."""
    if formula == DOT:
        coefficients = 1.0, 1.0, 0.0, upstream, 1.0
        return coefficients, coefficients
    if formula == NORM:
        weight, inverse_norm, _ = compute_norm_and_factors(x)[1]
        return (1.0, weight, 0.0, inverse_norm, upstream), _ZERO_GRADIENT
    if formula == EUCLIDEAN:
        root = math.sqrt(compute_distance(x, y))  # 1 / distance can overflow, but 1 / root cannot
        coefficients = (1.0, 1.0, 1.0, -1 / root, upstream / root) if root else _ZERO_GRADIENT
        return coefficients, coefficients

    xx, xy, yy, x_weight, y_weight = compute_safe_products(x, y)
    if xx == 0.0 or yy == 0.0:
        return _ZERO_GRADIENT, _ZERO_GRADIENT
    # The remaining gradients are multiples of the component of one vector orthogonal to the other.
    if formula == COSINE:
        scale = upstream / math.sqrt(xx * yy)
    elif formula == NORMALIZE:
        scale = upstream / math.sqrt(xx) / y_weight
    else:
        squared_residual = yy - xy * xy / xx
        if squared_residual < _MIN_SQUARED_SINE * yy:
            squared_residual = compute_products(x, y, x_weight * (xy / xx), y_weight, True)[0]
        scale = -upstream / math.sqrt(xx) / math.sqrt(squared_residual) if squared_residual else 0.0
    return (
        (x_weight, y_weight, xy / xx, scale, x_weight),
        (y_weight, x_weight, xy / yy, scale, y_weight),
    )


@noinline
def _write_gradient(
    x: Array, y: Array, coefficients: GradientCoefficients, accumulate: bool, out: Array
) -> None:
    _, _, ratio, scale, final_scale = coefficients
    dimension_count = len(x)
    tail_start = dimension_count - dimension_count % LANES
    if scale == 0.0:
        for index in range(0 if accumulate else dimension_count):
            out[index] = 0.0
        return
    if not accumulate and not (is_float64(x) or is_float64(y)) and _can_use_float32(coefficients):
        total_scale = scale * final_scale
        for offset in range(0, tail_start, LANES):
            x_floats = to_float32(load_lanes(x, offset, LANES))
            y_floats = to_float32(load_lanes(y, offset, LANES))
            store_lanes(out, offset, (y_floats - x_floats * ratio) * total_scale)
    else:
        for offset in range(0, tail_start, LANES):
            x_lanes, y_lanes = load_lanes(x, offset, LANES), load_lanes(y, offset, LANES)
            gradient = _combine_lanes(x_lanes, y_lanes, coefficients)
            if accumulate:
                gradient = gradient + to_float64(load_lanes(out, offset, LANES))
            store_lanes(out, offset, gradient)
    if tail_start < dimension_count:
        x_lanes = load_masked(x, tail_start, dimension_count)
        y_lanes = load_masked(y, tail_start, dimension_count)
        gradient = _combine_lanes(x_lanes, y_lanes, coefficients)
        if accumulate:
            gradient = gradient + to_float64(load_masked(out, tail_start, dimension_count))
        store_masked(out, tail_start, dimension_count, gradient)


@inline
def _can_use_float32(coefficients: GradientCoefficients) -> bool:
    """Return whether nothing is rounded before the subtraction, and the scale is in range."""
    _, _, ratio, scale, final_scale = coefficients
    return (ratio == 0.0 or ratio == 1.0) and 1e-18 < abs(scale * final_scale) < 1e18


@inline
def _combine_lanes(x: Lanes, y: Lanes, coefficients: GradientCoefficients) -> Lanes:
    x_weight, y_weight, ratio, scale, final_scale = coefficients
    return (to_float64(y) * y_weight - to_float64(x) * x_weight * ratio) * scale * final_scale
