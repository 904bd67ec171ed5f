"""Refine and score the pose of a candidate by patch correspondences and RANSAC.

A pose is a 3 x 3 affine transform from template pixels to scene pixels. A margin is the number of
patches added on each side of the template's grid.
"""

import math

import numpy as np
from PIL import Image

from costheta._typing import Array
from costheta.encoders.image.patches import PatchEncoder, fit_whitening_transform
from costheta.tasks.locate.windows import compute_grid_shape
from costheta.vectors.formulas import cosine
from costheta.vectors.search import search

_TEMPLATE_GRID_SIZE = 10  # patches
_MARGINS = (3, 2, 1)  # one per refinement iteration
_CONVERGENCE_TOLERANCE = 0.4  # the displacement of the corners, in patches
_INLIER_TOLERANCE = 1.2  # the residual of a correspondence, in patches
_MIN_INLIER_FRACTION = 0.15
_MIN_INLIER_COUNT = 4
_RANSAC_TRIAL_COUNT = 300
_MIRROR_INLIER_RATIO = 1.25  # a mirrored transform needs this many times the inliers
_MAX_ANISOTROPY = 2.0  # the ratio of a pose's singular values
_FILL_COLOR = (124, 116, 104)


class PoseRefiner:
    """Aligns one template with regions of one scene."""

    def __init__(self, encoder: PatchEncoder, template: Image.Image, scene: Image.Image) -> None:
        self._encoder = encoder
        self._template = template
        self._scene = scene
        self._grid_shape = compute_grid_shape(template.size, _TEMPLATE_GRID_SIZE)
        # The (width, height) of a patch, in template pixels.
        self._cell_size = np.divide(template.size, self._grid_shape[::-1])
        self._template_features_by_octave: dict[int, Array] = {}
        self._positional_axes = encoder.compute_positional_axes(self._grid_shape)

    def create_pose(self, box: Array) -> Array:
        """Return the pose that maps the template onto `box`."""
        x_scale, y_scale = (box[2:] - box[:2]) / self._template.size
        return np.array([[x_scale, 0, box[0]], [0, y_scale, box[1]], [0, 0, 1]])

    def compute_bounding_box(self, pose: Array) -> Array:
        """Return the axis-aligned bounding box of `pose`, clipped to the scene."""
        corners = self._transform_corners(pose)
        box = np.concatenate([corners.min(0), corners.max(0)])
        return box.clip(0, (*self._scene.size, *self._scene.size))

    def refine_pose(self, pose: Array) -> Array:
        """Return the pose near `pose` that is consistent with the most patch correspondences."""
        for margin in _MARGINS:
            scene_features = self._extract_scene_features(pose, margin)
            apply_whitening = fit_whitening_transform(scene_features)
            template_features = self._extract_template_features(pose)
            dimension_count = scene_features.shape[2]
            queries = apply_whitening(template_features.reshape(-1, dimension_count))
            corpus = apply_whitening(scene_features.reshape(-1, dimension_count))
            matches = search(queries, corpus, k=1, on_zero="skip")
            correction = _fit_affine_transform(
                self._compute_patch_centres(matches.left, self._grid_shape[1], 0),
                self._compute_patch_centres(matches.right, scene_features.shape[1], margin),
                math.sqrt(self._cell_size.prod()),
            )
            if correction is None or not self._is_plausible(pose @ correction):
                break
            pose = pose @ correction
            displacements = self._transform_corners(correction) - self._transform_corners(np.eye(3))
            if np.abs(displacements / self._cell_size).max() < _CONVERGENCE_TOLERANCE:
                break
        return pose

    def score_pose(self, pose: Array) -> float:
        """Return the cosine of the concatenated patch features of the template and of `pose`.

        The mean and the positional components are removed first. Otherwise any two images would
        score about 0.5.
        """
        template_vector = self._remove_shared_components(self._extract_template_features(pose))
        scene_vector = self._remove_shared_components(self._extract_scene_features(pose, 0))
        return float(cosine(template_vector.ravel(), scene_vector.ravel(), on_zero="zero"))

    def _remove_shared_components(self, features: Array) -> Array:
        centred = features - features.mean(axis=(0, 1))
        return centred - centred @ self._positional_axes.T @ self._positional_axes

    def _extract_template_features(self, pose: Array) -> Array:
        """Return the template's features, downsampled to the scene's resolution at `pose`."""
        patch_size = self._encoder.patch_size
        pixels_per_patch = math.sqrt(self._cell_size.prod() * abs(np.linalg.det(pose)))
        octave = max(round(math.log2(patch_size / pixels_per_patch)), 0)
        if octave not in self._template_features_by_octave:
            height, width = (max((count * patch_size) >> octave, 1) for count in self._grid_shape)
            downsampled = self._template.resize((width, height), reducing_gap=3)
            features = self._encoder.extract_features(downsampled, self._grid_shape)
            self._template_features_by_octave[octave] = features
        return self._template_features_by_octave[octave]

    def _extract_scene_features(self, pose: Array, margin: int) -> Array:
        """Return the features of the scene around `pose`, warped into the template's frame."""
        patch_size = self._encoder.patch_size
        row_count, column_count = (count + 2 * margin for count in self._grid_shape)
        x_scale, y_scale = self._cell_size / patch_size
        x_offset, y_offset = -margin * self._cell_size
        warped_to_scene = pose @ [[x_scale, 0, x_offset], [0, y_scale, y_offset], [0, 0, 1]]
        corners = self._transform_corners(pose, margin)
        top_left = np.floor(corners.min(0)).clip(0, np.subtract(self._scene.size, 1))
        bottom_right = np.ceil(corners.max(0)).clip(top_left + 1, self._scene.size)
        extent = bottom_right - top_left

        # Pillow's `transform` has no antialiasing, so `resize` does any downsampling first.
        downsampling_factor = max(math.sqrt(abs(np.linalg.det(warped_to_scene))), 1)
        crop_size = np.ceil(extent / downsampling_factor).astype(int)
        crop = self._scene.resize(tuple(crop_size), box=(*top_left, *bottom_right), reducing_gap=3)
        warped_to_scene[:2, 2] -= top_left
        warped_to_crop = warped_to_scene[:2] * (crop_size / extent)[:, None]
        warped = crop.transform(
            (column_count * patch_size, row_count * patch_size),
            Image.Transform.AFFINE,
            warped_to_crop.ravel().tolist(),
            Image.Resampling.BICUBIC,
            fillcolor=_FILL_COLOR,
        )
        return self._encoder.extract_features(warped, (row_count, column_count))

    def _compute_patch_centres(self, patch_indices: Array, column_count: int, margin: int) -> Array:
        """Return the centres of the patches as complex numbers x + iy, in template pixels."""
        rows, columns = np.divmod(patch_indices, column_count)
        cell_width, cell_height = self._cell_size
        return (columns + 0.5 - margin) * cell_width + 1j * (rows + 0.5 - margin) * cell_height

    def _transform_corners(self, pose: Array, margin: int = 0) -> Array:
        left, top = -margin * self._cell_size
        right, bottom = self._template.size + margin * self._cell_size
        return np.array([[x, y, 1] for x in (left, right) for y in (top, bottom)]) @ pose[:2].T

    def _is_plausible(self, pose: Array) -> bool:
        max_scale, min_scale = np.linalg.svd(pose[:2, :2], compute_uv=False)
        centre = self._transform_corners(pose).mean(axis=0)
        is_inside_scene = (centre >= 0).all() and (centre <= self._scene.size).all()
        return bool(is_inside_scene and max_scale < _MAX_ANISOTROPY * min_scale)


def _fit_affine_transform(sources: Array, targets: Array, cell_size: float) -> Array | None:
    """Fit the affine transform from `sources` to `targets`, or return None if it has few inliers.

    Points are complex numbers. RANSAC finds the initial inliers, and least squares refines them.
    """
    if len(sources) < _MIN_INLIER_COUNT:
        return None
    tolerance = _INLIER_TOLERANCE * cell_size
    inlier_mask = _find_similarity_inliers(sources, targets, tolerance)
    design_matrix = np.column_stack([sources.real, sources.imag, np.ones(len(sources))])
    for _ in range(3):
        if inlier_mask.sum() < max(_MIN_INLIER_FRACTION * len(sources), _MIN_INLIER_COUNT):
            return None
        coefficients, _, rank, _ = np.linalg.lstsq(design_matrix[inlier_mask], targets[inlier_mask])
        if rank < 3:
            return None
        inlier_mask = np.abs(design_matrix @ coefficients - targets) < tolerance
    return np.array([coefficients.real, coefficients.imag, [0, 0, 1]])


def _find_similarity_inliers(sources: Array, targets: Array, tolerance: float) -> Array:
    """Return the inlier mask of the best similarity transform, optionally mirrored (RANSAC).

    Two correspondences determine a transform: target = factor * source + translation.
    """
    point_count = len(sources)
    rng = np.random.default_rng(0)
    first_indices, offsets = rng.integers([0, 1], point_count, (_RANSAC_TRIAL_COUNT, 2)).T
    second_indices = (first_indices + offsets) % point_count
    target_deltas = targets[first_indices] - targets[second_indices]
    best_mask = np.zeros(point_count, bool)
    for points, min_ratio in ((sources, 1.0), (sources.conj(), _MIRROR_INLIER_RATIO)):
        factors = target_deltas / (points[first_indices] - points[second_indices])
        scales = np.abs(factors)
        predictions = factors[:, None] * (points - points[first_indices, None])
        predictions += targets[first_indices, None]
        inlier_masks = np.abs(predictions - targets) < tolerance * scales[:, None].clip(max=1)
        inlier_masks[(scales < 0.4) | (scales > 2)] = False
        inlier_mask = inlier_masks[inlier_masks.sum(axis=1).argmax()]
        if inlier_mask.sum() > min_ratio * best_mask.sum():
            best_mask = inlier_mask
    return best_mask
