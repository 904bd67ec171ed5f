"""Score axis-aligned sliding windows over a feature pyramid by the cosines of their patches.

The size of a window or a grid is the square root of its area in patches. An `image_size` is
(width, height) in pixels, and a grid shape is (rows, columns).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.vectors.formulas import matrix

MIN_WINDOW_SIZE = 2.4

_PYRAMID_FACTOR = 3  # the resolution ratio of consecutive levels
_WINDOW_SIZE_FACTOR = 1.19
# Larger windows are searched at the next coarser level. The coarsest level has no such limit.
_MAX_WINDOW_SIZE = 1.5 * _PYRAMID_FACTOR * MIN_WINDOW_SIZE
_MAX_COARSEST_PATCH_COUNT = 2200
_MAX_GRID_ELONGATION = 4  # the ratio of a grid's longer side to its size


class WindowScores(NamedTuple):
    """The scores of all windows of one size."""

    scores: Array  # a grid over the scene, with each window's score at its centre
    peaks: Array  # local maxima: (left, top, right, bottom) as fractions of the scene, and score


class Overlaps(NamedTuple):
    """Intersection areas of boxes, divided by the union's area and by the smaller box's area."""

    over_union: Array
    over_minimum: Array


def compute_grid_shape(image_size: tuple[float, float], grid_size: float) -> tuple[int, int]:
    """Return the shape of a grid of `grid_size` with about the aspect ratio of `image_size`."""
    width, height = image_size
    elongation = math.sqrt(width / height)
    elongation = min(max(elongation, 1 / _MAX_GRID_ELONGATION), _MAX_GRID_ELONGATION)
    return max(round(grid_size / elongation), 2), max(round(grid_size * elongation), 2)


def compute_pyramid_shapes(
    image_size: tuple[int, int], pixels_per_patch: float
) -> list[tuple[int, int]]:
    """Return the grid shape of each pyramid level, from the finest to the coarsest."""
    width, height = image_size
    shapes = []
    while True:
        row_count = max(round(height / pixels_per_patch), 1)
        column_count = max(round(width / pixels_per_patch), 1)
        shapes.append((row_count, column_count))
        if row_count * column_count <= _MAX_COARSEST_PATCH_COUNT:
            return shapes
        pixels_per_patch *= _PYRAMID_FACTOR


def iter_window_scores(
    template_features: Array,
    scene_features: Array,
    template_size: tuple[int, int],
    is_coarsest_level: bool,
) -> Iterator[WindowScores]:
    """Yield the scores for each window size at one pyramid level, from the largest size down.

    Both feature arrays have shape (rows, columns, features). The windows have the aspect ratio of
    `template_size`, which is (width, height) in pixels.
    """
    from scipy.ndimage import maximum_filter

    row_count, column_count, dimension_count = scene_features.shape
    cosines = matrix(
        template_features.reshape(-1, dimension_count),
        scene_features.reshape(-1, dimension_count),
        on_zero="zero",
    ).reshape(*template_features.shape[:2], row_count, column_count)
    elongation = math.sqrt(template_size[0] / template_size[1])
    window_size = min(row_count * elongation, column_count / elongation)
    if not is_coarsest_level:
        window_size = min(window_size, _MAX_WINDOW_SIZE)
    while True:
        height = max(round(window_size / elongation), 1)
        width = max(round(window_size * elongation), 1)
        centred_scores, scores = _score_windows(cosines, height, width)
        peak_rows, peak_columns = np.nonzero(scores == maximum_filter(scores, 3))
        centres = np.column_stack([peak_columns + width / 2, peak_rows + height / 2])
        half_extent = np.array([window_size * elongation, window_size / elongation]) / 2
        boxes = np.hstack([centres - half_extent, centres + half_extent])
        boxes /= [column_count, row_count, column_count, row_count]
        peaks = np.column_stack([boxes, scores[peak_rows, peak_columns]])
        yield WindowScores(centred_scores, peaks)
        window_size /= _WINDOW_SIZE_FACTOR
        if window_size < MIN_WINDOW_SIZE / _WINDOW_SIZE_FACTOR:
            return


def _score_windows(cosines: Array, height: int, width: int) -> tuple[Array, Array]:
    """Score each window as the mean cosine between the template patches and those beneath them.

    `cosines` has shape (template rows, template columns, scene rows, scene columns). Return a
    scene-sized grid indexed by window centre, and a view of it indexed by top-left corner.
    """
    template_row_count, template_column_count, row_count, column_count = cosines.shape
    centred_scores = np.zeros((row_count, column_count), np.float32)
    scores = centred_scores[height // 2 :, width // 2 :]
    scores = scores[: row_count - height + 1, : column_count - width + 1]
    for row, column in np.ndindex(template_row_count, template_column_count):
        row_offset = int((row + 0.5) * height / template_row_count)
        column_offset = int((column + 0.5) * width / template_column_count)
        shifted_cosines = cosines[row, column, row_offset:, column_offset:]
        scores += shifted_cosines[: len(scores), : scores.shape[1]]
    scores /= template_row_count * template_column_count
    return centred_scores, scores


def compute_overlaps(box: Array, boxes: Array) -> Overlaps:
    """Return the overlap of `box` with each of `boxes`. A box is (left, top, right, bottom)."""
    side_lengths = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    intersections = side_lengths.clip(0).prod(axis=1)
    area = (box[2:] - box[:2]).prod()
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return Overlaps(
        over_union=intersections / (area + areas - intersections),
        over_minimum=intersections / np.minimum(area, areas),
    )
