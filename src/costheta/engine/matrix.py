"""The dense cosine matrix: BLAS tiles, with exact rescoring of the entries near +1 and -1."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.memory import check_matrix_memory
from costheta.engine.rows import normalize_rows
from costheta.engine.screens.blas import compute_rounding_error_bound
from costheta.kernels.formulas import mirror_tile, refine_extreme_scores

_TILE_ROWS = 2048
_TILE_PRODUCTS = 1 << 32

# A longer sum could exceed the documented error, so its partial sums are added in float64.
_MAX_SUM_TERMS = 2048
_MAX_EXTERNAL_SUM_TERMS = 1024  # the error of PyTorch's BLAS is 4e-6 here, and 7e-6 at 2048

# With norms in this range, no significant product of two values leaves the range of float32.
_SAFE_NORM_RANGE = 1e-12, 1e12

NormsAndFingerprints = tuple[Array, Array]


def compute_cosine_matrix(
    left: Array,
    right: Array | None,
    statistics: tuple[NormsAndFingerprints, NormsAndFingerprints],
    dtype: type,
    compute_products: Callable[[], Array] | None = None,
) -> Array:
    """Return the cosine of each validated row of `left` with each of `right`, or of `left`.

    A zero row scores 0. `compute_products` returns the dot products from an external BLAS, and is
    called only if the computation fits in one tile.
    """
    is_symmetric = right is None
    if right is None:
        right = left
    dimension_count = left.shape[1]
    shape = len(left), len(right)
    if not all(shape):
        return np.empty(shape, dtype)
    check_matrix_memory(*shape, np.dtype(dtype).itemsize)
    (left_norms, left_fingerprints), (right_norms, right_fingerprints) = statistics
    fingerprints = left_fingerprints, right_fingerprints
    epsilon_ratio = np.finfo(dtype).eps / np.finfo(np.float32).eps
    error_bound = compute_rounding_error_bound(min(dimension_count, _MAX_SUM_TERMS)) * epsilon_ratio
    refinement_threshold = dtype(1 - error_bound)
    inverse_norms = _compute_inverse_norms(left, right, left_norms, right_norms, dtype)

    product_count = math.prod(shape) * dimension_count
    is_small = dimension_count <= _MAX_EXTERNAL_SUM_TERMS and product_count < _TILE_PRODUCTS
    if compute_products and inverse_norms and is_small:
        cosines = compute_products()
        matrix_bounds = 0, len(left), 0, len(right)
        refine_extreme_scores(
            cosines, left, right, inverse_norms, fingerprints, matrix_bounds, refinement_threshold
        )
        if is_symmetric:  # the external BLAS may round the two triangles differently
            mirror_tile(cosines, matrix_bounds)
        return cosines

    cosines = np.empty(shape, dtype)
    to_operand: Callable[[Array], Array]
    if inverse_norms:
        to_operand = np.ascontiguousarray
        scales = inverse_norms
    else:
        to_operand = functools.partial(normalize_rows, dtype=dtype)
        scales = np.empty(0, dtype), np.empty(0, dtype)
    left_operand = to_operand(left)
    right_operand = left_operand if is_symmetric else to_operand(right)
    worker_count = threads.choose_thread_count(cosines.size * (0.5 + 0.02 * dimension_count))

    def compute_tile(tile: tuple[range, range]) -> None:
        rows, columns = (slice(indices.start, indices.stop) for indices in tile)
        tile_bounds = rows.start, rows.stop, columns.start, columns.stop
        with threads.pin_blas_threads():
            _multiply_tile(left_operand[rows], right_operand[columns], cosines[rows, columns])
        refine_extreme_scores(
            cosines, left, right, scales, fingerprints, tile_bounds, refinement_threshold
        )
        if is_symmetric and rows != columns:
            mirror_tile(cosines, tile_bounds)

    tiles = _split_into_tiles(shape, dimension_count, worker_count, is_symmetric)
    if len(tiles) == 1:  # a second limit would add a quarter to the time of a small matrix
        compute_tile(tiles[0])
    else:
        with threads.limit_blas_threads():
            threads.run_tasks(compute_tile, tiles, worker_count)
    return cosines


def _compute_inverse_norms(
    left: Array, right: Array, left_norms: Array, right_norms: Array, dtype: type
) -> tuple[Array, Array] | None:
    """Return 1 / norm if scaling the result is safe and cheaper than normalizing the rows."""
    if not left.dtype == right.dtype == dtype:
        return None
    if len(left) * len(right) > 2 * (left.size + right.size):
        return None
    norms = np.concatenate([left_norms, right_norms])
    if norms.min() < _SAFE_NORM_RANGE[0] or norms.max() > _SAFE_NORM_RANGE[1]:
        return None
    inverse_norms = (1 / norms).astype(dtype, copy=False)
    return inverse_norms[: len(left)], inverse_norms[len(left) :]


def _multiply_tile(left: Array, right: Array, out: Array) -> None:
    if left.shape[1] <= _MAX_SUM_TERMS:
        np.matmul(left, right.T, out=out)
        return
    sums = np.zeros(out.shape)
    for start in range(0, left.shape[1], _MAX_SUM_TERMS):
        dimensions = slice(start, start + _MAX_SUM_TERMS)
        sums += np.matmul(left[:, dimensions], right[:, dimensions].T, out=out)
    out[:] = sums


def _split_into_tiles(
    shape: tuple[int, int], dimension_count: int, worker_count: int, is_symmetric: bool
) -> list[tuple[range, range]]:
    """Return enough (rows, columns) tiles for every worker, each short enough for Ctrl-C."""
    side_length = min(_TILE_ROWS, math.isqrt(_TILE_PRODUCTS // dimension_count) + 1)
    if is_symmetric:
        # Diagonal tiles cost half as much, so smaller tiles, with those last, balance the load.
        block_count = max(math.ceil(2 * shape[0] / side_length), worker_count)
        blocks = threads.split_evenly(range(shape[0]), block_count)
        upper_tiles = itertools.combinations_with_replacement(blocks, 2)
        return sorted(upper_tiles, key=lambda tile: tile[0] == tile[1])
    block_counts = [math.ceil(size / side_length) for size in shape]
    longer_axis = int(shape[1] > shape[0])
    block_counts[longer_axis] = math.ceil(block_counts[longer_axis] / worker_count) * worker_count
    row_blocks = threads.split_evenly(range(shape[0]), block_counts[0])
    column_blocks = threads.split_evenly(range(shape[1]), block_counts[1])
    return list(itertools.product(row_blocks, column_blocks))
