"""Vector formulas, applied to the pairs x = `a[left[i]]` and y = `b[right[i]]`.

`a` and `b` are 2-D arrays or `RaggedRows`. The pairwise kernels have one signature, so some ignore
parameters. A result is NaN if a value is not finite, and `if_zero` if it depends on the direction
of a zero vector. `xx`, `xy` and `yy` are dot products of weighted vectors, as in `kernels.scores`.
"""

import math

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel
from costheta.kernels.scores import (
    compute_products,
    compute_safe_products,
    compute_similarity,
    is_in_safe_range,
    remove_weights,
)
from costheta.kernels.simd import (
    LANES,
    absolute,
    get_lane,
    is_float64,
    load_lanes,
    load_masked,
    store_lanes,
    store_masked,
    sum_lanes,
    to_float64,
)

# A scale as three factors that are applied in order, because their product can overflow.
ScaleFactors = tuple[float, float, float]
Tile = tuple[int, int, int, int]  # row start, row stop, column start, column stop

_MIN_SUBNORMAL = 5e-324
_MIRROR_BAND_ROWS = 64


@kernel
def compute_single_cosine(x: Array, y: Array) -> float:
    """Return the cosine, or NaN unless it is defined and both are contiguous and of one size."""
    if len(x) != len(y) or x.strides[0] != x.itemsize or y.strides[0] != y.itemsize:
        return math.nan
    return compute_similarity(x, y, False, math.nan)


@kernel
def compute_cosines(
    a: Array, b: Array, left: Array, right: Array, if_zero: float, out: Array
) -> None:
    """Write x.y / (|x| |y|)."""
    for pair in range(len(out)):
        out[pair] = compute_similarity(a[left[pair]], b[right[pair]], False, if_zero)


@kernel
def compute_dots(a: Array, b: Array, left: Array, right: Array, if_zero: float, out: Array) -> None:
    """Write x.y."""
    for pair in range(len(out)):
        x, y = a[left[pair]], b[right[pair]]
        if is_float64(x) or is_float64(y):
            out[pair] = compute_similarity(x, y, True, if_zero)
        else:  # narrower dtypes cannot overflow float64, so the squared norms are not needed
            xy = compute_products(x, y, 1.0, 1.0, False)[1]
            out[pair] = xy if math.isfinite(xy) else math.nan


@kernel
def compute_angles(
    a: Array, b: Array, left: Array, right: Array, if_zero: float, out: Array
) -> None:
    """Write Kahan's formula 2 atan(|u - v| / |u + v|), where u = x / |x| and v = y / |y|.

    The arccosine of the cosine cannot resolve angles below 1e-8.
    """
    for pair in range(len(out)):
        x, y = a[left[pair]], b[right[pair]]
        xx, _, yy, x_weight, y_weight = compute_safe_products(x, y)
        if not math.isfinite(xx + yy):
            out[pair] = math.nan
        elif xx == 0.0 or yy == 0.0:
            out[pair] = if_zero
        else:
            inverse_norms = 1.0 / math.sqrt(xx), 1.0 / math.sqrt(yy)
            if x_weight == y_weight == 1.0:
                squared_difference, _, squared_sum = compute_products(
                    x, y, inverse_norms[0], inverse_norms[1], True
                )
            else:
                squared_difference, squared_sum = _compute_extreme_chords(
                    x, y, (x_weight, y_weight), inverse_norms
                )
            out[pair] = 2.0 * math.atan2(math.sqrt(squared_difference), math.sqrt(squared_sum))


@inline
def _compute_extreme_chords(
    x: Array, y: Array, weights: tuple[float, float], inverse_norms: tuple[float, float]
) -> tuple[float, float]:
    """Return |u - v|^2 and |u + v|^2 without forming weight * inverse norm, which can overflow."""
    squared_difference = squared_sum = 0.0
    for offset in range(0, len(x), LANES):
        u = to_float64(load_masked(x, offset, len(x))) * weights[0] * inverse_norms[0]
        v = to_float64(load_masked(y, offset, len(y))) * weights[1] * inverse_norms[1]
        squared_difference += sum_lanes((u - v) * (u - v))
        squared_sum += sum_lanes((u + v) * (u + v))
    return squared_difference, squared_sum


@kernel
def compute_norms(
    a: Array, b: Array, left: Array, right: Array, if_zero: float, out: Array
) -> None:
    """Write |x|."""
    for pair in range(len(out)):
        out[pair] = compute_norm_and_factors(a[left[pair]])[0]


@kernel
def normalize_rows(rows: Array, norms: Array, out: Array) -> None:
    """Write the normalized `rows` to `out`, and their original norms to `norms`."""
    for row in range(len(rows)):
        norms[row], factors = compute_norm_and_factors(rows[row])
        write_scaled_vector(rows[row], factors, out[row])


@inline
def compute_norm_and_factors(x: Array) -> tuple[float, ScaleFactors]:
    """Return |x| and the factors that normalize `x`. A zero vector stays zero."""
    xx, _, _, weight, _ = compute_safe_products(x, x)
    weighted_norm = math.sqrt(xx)
    norm = remove_weights(weighted_norm, weight, 1.0) if math.isfinite(xx) else math.nan
    return norm, (weight, 1.0 / weighted_norm if xx else 0.0, 1.0)


@kernel
def compute_distances(
    a: Array, b: Array, left: Array, right: Array, if_zero: float, out: Array
) -> None:
    """Write |x - y|."""
    for pair in range(len(out)):
        out[pair] = compute_distance(a[left[pair]], b[right[pair]])


@inline
def compute_distance(x: Array, y: Array) -> float:
    """Return the Euclidean distance, even if its square overflows or underflows."""
    squared_distance = compute_products(x, y, 1.0, 1.0, True)[0]
    is_safe = is_in_safe_range(squared_distance)
    return math.sqrt(squared_distance) if is_safe else _compute_extreme_distance(x, y)


@inline
def _compute_extreme_distance(x: Array, y: Array) -> float:
    """Return |x - y| by `hypot`, which avoids overflow and keeps tiny differences."""
    distance = 0.0
    for offset in range(0, len(x), LANES):
        x_lanes = to_float64(load_masked(x, offset, len(x)))
        y_lanes = to_float64(load_masked(y, offset, len(y)))
        finite_mask = x_lanes * 0.0 + y_lanes * 0.0 >= 0.0  # inf * 0 and NaN * 0 are NaN
        if finite_mask != (1 << LANES) - 1:
            return math.nan
        if absolute(x_lanes - y_lanes) >= _MIN_SUBNORMAL:
            for lane in range(LANES):
                distance = math.hypot(distance, get_lane(x_lanes - y_lanes, lane))
    return distance


@kernel
def compute_projections(
    a: Array, b: Array, left: Array, right: Array, if_zero: float, out: Array
) -> None:
    """Write (x.y / y.y) y, the projection of x onto y."""
    for pair in range(len(out)):
        y = b[right[pair]]
        factors = _compute_pair_projection_factors(a[left[pair]], y, if_zero)
        write_scaled_vector(y, factors, out[pair])


@kernel
def compute_projection_factors(
    a: Array, b: Array, left: Array, right: Array, if_zero: float, out: Array
) -> None:
    """Write x.y / y.y as `ScaleFactors`. `out` has shape (pair, 3)."""
    for pair in range(len(out)):
        factors = _compute_pair_projection_factors(a[left[pair]], b[right[pair]], if_zero)
        out[pair, 0], out[pair, 1], out[pair, 2] = factors


@inline
def _compute_pair_projection_factors(x: Array, y: Array, if_zero: float) -> ScaleFactors:
    xx, xy, yy, x_weight, y_weight = compute_safe_products(x, y)
    if not math.isfinite(xx + yy):
        coefficient = math.nan
    elif yy:
        coefficient = xy / yy
    else:
        coefficient = if_zero
    return y_weight, coefficient, 1 / x_weight


@inline
def write_scaled_vector(values: Array, factors: ScaleFactors, out: Array) -> None:
    """Write `values` times `factors` to `out`, computed in float64."""
    first, second, third = factors
    if not (is_float64(values) or is_float64(out)):  # the product cannot overflow
        first, second, third = first * second * third, 1.0, 1.0
    tail_start = len(values) - len(values) % LANES
    for offset in range(0, tail_start, LANES):
        scaled = to_float64(load_lanes(values, offset, LANES)) * first * second * third
        store_lanes(out, offset, scaled)
    if tail_start < len(values):
        scaled = to_float64(load_masked(values, tail_start, len(values))) * first * second * third
        store_masked(out, tail_start, len(values), scaled)


@kernel
def refine_extreme_scores(
    matrix: Array,
    a: Array,
    b: Array,
    inverse_norms: tuple[Array, Array],
    fingerprints: tuple[Array, Array],
    tile: Tile,
    min_magnitude: float,
) -> None:
    """Recompute exactly each BLAS cosine in `tile` whose magnitude is at least `min_magnitude`.

    If `inverse_norms` is not empty, the tile contains dot products, which are first converted to
    cosines. Rows with equal fingerprints score 1 without recomputation, provided that 1 is within
    tolerance even if the fingerprints collide.
    """
    row_start, row_stop, column_start, column_stop = tile
    min_duplicate_score = max(min_magnitude, 1 - 2e-6)
    for row in range(row_start, row_stop):
        scores = matrix[row][column_start:column_stop]
        if len(inverse_norms[0]):
            row_scale = inverse_norms[0][row]
            column_scales = inverse_norms[1][column_start:column_stop]
            for index in range(len(scores)):
                scores[index] *= row_scale * column_scales[index]
        has_extreme_score = False
        for index in range(len(scores)):
            has_extreme_score |= abs(scores[index]) >= min_magnitude
        for index in range(len(scores) if has_extreme_score else 0):
            column = column_start + index
            if (
                scores[index] >= min_duplicate_score
                and fingerprints[0][row] == fingerprints[1][column]
            ):
                scores[index] = 1.0
            elif abs(scores[index]) >= min_magnitude:
                scores[index] = compute_similarity(a[row], b[column], False, 0.0)


@kernel
def mirror_tile(matrix: Array, tile: Tile) -> None:
    """Copy the transpose of `tile` across the diagonal, in bands that use whole cache lines."""
    row_start, row_stop, column_start, column_stop = tile
    for band_start in range(row_start, row_stop, _MIRROR_BAND_ROWS):
        for column in range(column_start, column_stop):
            source = matrix[band_start:, column]
            target = matrix[column][band_start : min(band_start + _MIRROR_BAND_ROWS, row_stop)]
            for index in range(len(target)):
                target[index] = source[index]
