"""Exact scores and norms of dense rows: float64 sums, in the same order on every CPU.

A vector's weight is a power of two by which it is multiplied, exactly, so that its sum of squares
neither overflows nor underflows. Only an extreme float64 vector needs a weight other than 1. For
weighted vectors a and b, `aa`, `ab` and `bb` are the dot products a.a, a.b and b.b.
"""

import math

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel, noinline
from costheta.kernels.simd import (
    LANES,
    Lanes,
    absolute,
    broadcast_scalar,
    is_float64,
    load_lanes,
    load_masked,
    maximum,
    multiply_add,
    prefetch_element,
    reduce_max,
    store_lanes,
    store_masked,
    sum_lanes,
    to_float64,
)

# Blocked summation keeps the error below 1e-12 for up to 1e8 dimensions.
_SUM_BLOCK_SIZE = 8192

# The product of two squared norms in this range neither overflows nor underflows.
_SAFE_SQUARED_NORM_RANGE = (1e-140, 1e140)

_PREFETCH_DISTANCE = 2  # in pairs
_MAX_PREFETCHED_VALUES = 512


@inline
def _add_product(accumulator: Lanes, a: Lanes, b: Lanes, is_exact: bool) -> Lanes:
    # FMA is faster, but it equals the unfused result of other CPUs only if the product is exact.
    return multiply_add(a, b, accumulator) if is_exact else accumulator + a * b


@inline
def _add_products(
    sums: tuple[Lanes, Lanes, Lanes], a: Lanes, b: Lanes, is_exact: bool, use_difference: bool
) -> tuple[Lanes, Lanes, Lanes]:
    if use_difference:
        a, b = a - b, a + b
        is_exact = False
    return (
        _add_product(sums[0], a, a, is_exact),
        _add_product(sums[1], a, b, is_exact),
        _add_product(sums[2], b, b, is_exact),
    )


@inline
def compute_products(
    a: Array, b: Array, a_weight: float, b_weight: float, use_difference: bool
) -> tuple[float, float, float]:
    """Return (a.a, a.b, b.b) for the weighted vectors.

    With `use_difference`, the weighted vectors are first replaced by a - b and a + b.
    """
    is_exact = not (is_float64(a) or is_float64(b))
    aa = ab = bb = 0.0
    for block_start in range(0, len(a), _SUM_BLOCK_SIZE):
        sums = (broadcast_scalar(0.0), broadcast_scalar(0.0), broadcast_scalar(0.0))
        offset, stop = block_start, min(block_start + _SUM_BLOCK_SIZE, len(a))
        while offset + LANES <= stop:
            a_lanes = to_float64(load_lanes(a, offset, LANES))
            b_lanes = to_float64(load_lanes(b, offset, LANES))
            a_lanes, b_lanes = a_lanes * a_weight, b_lanes * b_weight
            sums = _add_products(sums, a_lanes, b_lanes, is_exact, use_difference)
            offset += LANES
        if offset < stop:
            a_lanes = to_float64(load_masked(a, offset, len(a)))
            b_lanes = to_float64(load_masked(b, offset, len(b)))
            a_lanes, b_lanes = a_lanes * a_weight, b_lanes * b_weight
            sums = _add_products(sums, a_lanes, b_lanes, is_exact, use_difference)
        aa += sum_lanes(sums[0])
        ab += sum_lanes(sums[1])
        bb += sum_lanes(sums[2])
    return aa, ab, bb


@inline
def is_in_safe_range(squared_norm: float) -> bool:
    return _SAFE_SQUARED_NORM_RANGE[0] < squared_norm < _SAFE_SQUARED_NORM_RANGE[1]


@noinline
def compute_safe_weight(vector: Array) -> float:
    """Return the power of two that scales the maximum magnitude in `vector` to about 1."""
    max_abs = broadcast_scalar(0.0)
    for offset in range(0, len(vector), LANES):
        max_abs = maximum(absolute(to_float64(load_masked(vector, offset, len(vector)))), max_abs)
    exponent = math.frexp(reduce_max(max_abs))[1]
    return math.ldexp(1.0, max(-1000, min(-exponent, 1000)))


@inline
def compute_safe_products(a: Array, b: Array) -> tuple[float, float, float, float, float]:
    """Return (a.a, a.b, b.b, a_weight, b_weight), weighting the vectors only if necessary."""
    a_weight = b_weight = 1.0
    aa, ab, bb = compute_products(a, b, a_weight, b_weight, False)
    if (is_float64(a) or is_float64(b)) and not (is_in_safe_range(aa) and is_in_safe_range(bb)):
        a_weight, b_weight = compute_safe_weight(a), compute_safe_weight(b)
        aa, ab, bb = compute_products(a, b, a_weight, b_weight, False)
    return aa, ab, bb, a_weight, b_weight


@inline
def compute_similarity(a: Array, b: Array, as_dot: bool, if_zero: float) -> float:
    """Return the cosine of `a` and `b`, or with `as_dot` their dot product.

    The result is NaN if a value is not finite. The cosine of a zero vector is `if_zero`.
    """
    aa, ab, bb, a_weight, b_weight = compute_safe_products(a, b)
    return products_to_similarity((aa, ab, bb), a_weight, b_weight, as_dot, if_zero)


@inline
def products_to_similarity(
    products: tuple[float, float, float],
    a_weight: float,
    b_weight: float,
    as_dot: bool,
    if_zero: float,
) -> float:
    """Return the result of `compute_similarity` from the weighted `products` (a.a, a.b, b.b)."""
    aa, ab, bb = products
    if not math.isfinite(aa + bb):
        return math.nan
    if as_dot:
        return remove_weights(ab, a_weight, b_weight)
    if aa == 0.0 or bb == 0.0:
        return if_zero
    # Unlike sqrt(aa) * sqrt(bb), sqrt(aa * bb) makes the cosine exactly 1 if a == b.
    return max(-1.0, min(ab / math.sqrt(aa * bb), 1.0))


@inline
def remove_weights(product: float, a_weight: float, b_weight: float) -> float:
    """Return `product / (a_weight * b_weight)` without intermediate overflow."""
    if a_weight == 1.0 and b_weight == 1.0:
        return product
    return math.ldexp(product, 2 - math.frexp(a_weight)[1] - math.frexp(b_weight)[1])


@inline
def compute_search_score(a: Array, b: Array, as_dot: bool, if_zero: float) -> float:
    return round_score(compute_similarity(a, b, as_dot, if_zero), as_dot)


@inline
def round_score(score: float, as_dot: bool) -> float:
    """Round a cosine to 12 decimals for ranking. A dot product has no fixed scale, so is kept."""
    return score if as_dot else np.rint(score * 1e12) / 1e12 + 0.0  # adding 0 converts -0 to 0


@kernel
def score_pairs(a: Array, b: Array, left: Array, right: Array, as_dot: bool, out: Array) -> None:
    """Write the search score of `a[left[i]]` and `b[right[i]]`. A zero vector scores 0."""
    for pair in range(len(out)):
        # Candidates are scattered through the corpus, which defeats the hardware prefetcher.
        upcoming_row = b[right[min(pair + _PREFETCH_DISTANCE, len(out) - 1)]]
        for offset in range(0, min(len(upcoming_row), _MAX_PREFETCHED_VALUES), LANES):
            prefetch_element(upcoming_row, offset)
        out[pair] = compute_search_score(a[left[pair]], b[right[pair]], as_dot, 0.0)


@kernel
def compute_norms_and_fingerprints(
    rows: Array, fingerprint_vector: Array, norms: Array, fingerprints: Array
) -> None:
    """Write each row's norm, or NaN if a value is not finite, and its fingerprint.

    The fingerprint is the dot product with `fingerprint_vector`, so it is equal for equal rows.
    """
    for row in range(len(rows)):
        products = compute_safe_products(rows[row], fingerprint_vector)
        squared_norm, fingerprint, _, weight, _ = products
        norm = remove_weights(math.sqrt(squared_norm), weight, 1.0)
        norms[row] = norm if math.isfinite(squared_norm) else math.nan
        fingerprints[row] = fingerprint


@kernel
def normalize_and_split_rows(
    rows: Array, divisor: float, axis: Array, axis_components: Array, residuals: Array
) -> None:
    """Scale each row, and decompose it into a component along `axis` and an orthogonal residual.

    A row is divided by `divisor`, or by its norm if `divisor` is 0. A zero row stays zero. If
    `axis` is zero, the residual is the whole scaled row.
    """
    dimension_count = rows.shape[1]
    tail_start = dimension_count - dimension_count % LANES
    for row in range(len(rows)):
        values, out = rows[row], residuals[row]
        products = compute_safe_products(values, axis)
        squared_norm, axis_dot, axis_squared_norm, weight, axis_weight = products
        weighted_divisor = divisor * weight if divisor else math.sqrt(squared_norm)
        scale = 1.0 / weighted_divisor if squared_norm else 0.0
        axis_components[row] = axis_dot * scale / math.sqrt(axis_squared_norm) if axis_dot else 0.0
        coefficient = axis_dot * axis_weight / axis_squared_norm if axis_dot else 0.0
        for offset in range(0, tail_start, LANES):
            row_lanes = load_lanes(values, offset, LANES)
            axis_lanes = load_lanes(axis, offset, LANES)
            residual = _subtract_axis_component(row_lanes, axis_lanes, weight, coefficient)
            store_lanes(out, offset, residual * scale)
        if tail_start < dimension_count:
            row_lanes = load_masked(values, tail_start, dimension_count)
            axis_lanes = load_masked(axis, tail_start, dimension_count)
            residual = _subtract_axis_component(row_lanes, axis_lanes, weight, coefficient)
            store_masked(out, tail_start, dimension_count, residual * scale)


@inline
def _subtract_axis_component(
    values: Lanes, axis: Lanes, weight: float, coefficient: float
) -> Lanes:
    return multiply_add(to_float64(axis), -coefficient, to_float64(values) * weight)


@kernel
def compare_rows(rows: Array, left: Array, right: Array, out: Array) -> None:
    """Write whether `rows[left[i]]` equals `rows[right[i]]`."""
    for pair in range(len(out)):
        left_row, right_row = rows[left[pair]], rows[right[pair]]
        is_different = np.False_
        for column in range(len(left_row)):
            is_different |= left_row[column] != right_row[column]
        out[pair] = not is_different
