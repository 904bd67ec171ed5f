"""Locate a template image in a scene: a multi-scale window search, then pose refinement."""

import math
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import polars as pl
from PIL import Image

from costheta._typing import Array, ImageLike
from costheta.encoders.image.decoding import open_image
from costheta.encoders.image.patches import PatchEncoder, PatchModel, fit_whitening_transform
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.errors import ParameterError
from costheta.models.resolution import DEFAULT_IMAGE_MODEL
from costheta.tasks.locate.poses import PoseRefiner
from costheta.tasks.locate.windows import (
    MIN_WINDOW_SIZE,
    compute_grid_shape,
    compute_overlaps,
    compute_pyramid_shapes,
    iter_window_scores,
)
from costheta.validation.parameters import build_request

DEFAULT_MIN_SCORE = 0.45
MAX_PATCH_COUNT = 100_000

# The range of the scene's patch count when `min_size` is not passed.
_MIN_DEFAULT_PATCH_COUNT = 2_000
_MAX_DEFAULT_PATCH_COUNT = 12_000
_MIN_SIDE_LENGTH = 8  # pixels
_TEMPLATE_GRID_SIZE = 7  # patches
_MAX_CONSECUTIVE_MISSES = 4
_BOX_COLUMNS = ["left", "top", "right", "bottom"]


@dataclass(frozen=True)
class LocateResult:
    """The detections of an object in a scene, as returned by `locate`.

    Attributes:
        boxes: A Polars frame with one row per detection, in descending order of score: `rank`,
            `score`, and `left`, `top`, `right` and `bottom` in pixels of the scene after EXIF
            orientation.
        heat: A float32 grid that spans the scene. Each cell is the maximum cosine, clipped at 0,
            between the template and an axis-aligned window centred on that cell.
        best_score: The highest score of any refined candidate, even if it is below `min_score`.
        min_size: The minimum object size that was searched for, in pixels.
    """

    boxes: pl.DataFrame
    heat: Array = field(repr=False)
    best_score: float
    min_size: int


def locate(
    template: ImageLike,
    scene: ImageLike,
    *,
    k: int | None = 10,
    min_score: float | None = DEFAULT_MIN_SCORE,
    min_size: float | None = None,
    model: PatchModel | None = None,
    progress: ProgressCallback | None = None,
) -> LocateResult:
    """Find the object that `template` shows in `scene`, at any scale.

    Args:
        template: An image of the object alone: a path, a PIL image or an array.
        scene: The image to search, in the same forms.
        k: The maximum number of boxes, or None for every box that reaches `min_score`.
        min_score: The minimum score of a detection, or None for the best `k` candidates.
        min_size: The minimum object size, as the square root of its area in pixels. By default it
            is derived from the sizes of the two images. Time and memory grow as 1 / min_size^2.
        model: A Hugging Face name, a directory, or a function from a list of images to an array
            of shape (images, rows, columns, features). The default is "facebook/dinov2-small".
        progress: Called periodically with the completed fraction, from 0 to 1.

    Returns:
        A `LocateResult` with `boxes` (a Polars frame of `rank`, `score`, `left`, `top`, `right`
        and `bottom`, empty if the object is absent), `heat`, `best_score` and `min_size`.

    Raises:
        ValueError: An image is unreadable or too small, the template is a single colour, `k` and
            `min_score` are both None, or an option is out of range.
        ImportError: A pretrained model is required and `costheta[models]` is not installed.

    Examples:
        This model uses the pixels of each 8 x 8 patch as its features, so it needs no download.

        >>> import numpy as np
        >>> from PIL import Image
        >>> import costheta as ct
        >>> def extract_pixels(images):
        ...     pixels = np.stack([np.asarray(image, np.float32) for image in images])
        ...     count, height, width, _ = pixels.shape
        ...     patches = pixels.reshape(count, height // 8, 8, width // 8, 8, 3).swapaxes(2, 3)
        ...     return patches.reshape(count, height // 8, width // 8, -1)
        >>> rng = np.random.default_rng(0)
        >>> scene = Image.fromarray(rng.integers(0, 256, (18, 24, 3), np.uint8)).resize((400, 300))
        >>> template = scene.crop((200, 50, 350, 150))
        >>> result = ct.locate(template, scene, k=1, model=extract_pixels)
        >>> [round(coordinate, -1) for coordinate in result.boxes.row(0)[2:]]
        [200, 50, 350, 150]
    """
    request = build_request((1, MAX_PATCH_COUNT), k, min_score)
    if k is None and min_score is None:
        raise ParameterError(
            "{k} and {min_score} are both None, so every candidate would match. Pass at least one."
        )
    template_image = _load_image(template, "template")
    scene_image = _load_image(scene, "scene")
    if not np.ptp(template_image.getextrema(), axis=1).any():
        raise ValueError("The template is a single colour. Pass an image of the object to find.")
    min_size = _resolve_min_size(template_image, scene_image, min_size)
    grid_shapes = compute_pyramid_shapes(scene_image.size, min_size / MIN_WINDOW_SIZE)
    encoder = PatchEncoder.from_model(DEFAULT_IMAGE_MODEL if model is None else model)
    # The extra 20% stands for pose refinement, which does not report progress.
    tracker = ProgressTracker(progress, 1.2 * sum(map(math.prod, grid_shapes)))

    candidate_boxes, heat_map = _find_candidates(
        encoder, template_image, scene_image, grid_shapes, tracker
    )
    refiner = PoseRefiner(encoder, template_image, scene_image)
    detections = _refine_candidates(refiner, candidate_boxes, request.k, request.min_score)
    tracker.mark_complete()

    accepted = detections[detections[:, 4] >= request.min_score][: request.k]
    ranking = pl.DataFrame({"rank": np.arange(1, len(accepted) + 1), "score": accepted[:, 4]})
    boxes = pl.DataFrame(accepted[:, :4].round().astype(np.int64), _BOX_COLUMNS, orient="row")
    return LocateResult(ranking.hstack(boxes), heat_map, float(detections[0, 4]), round(min_size))


def _load_image(source: ImageLike, name: str) -> Image.Image:
    image = open_image(source)
    if min(image.size) < _MIN_SIDE_LENGTH:
        raise ValueError(
            f"The {name} has {image.width} x {image.height} pixels. "
            f"Pass an image of at least {_MIN_SIDE_LENGTH} x {_MIN_SIDE_LENGTH} pixels."
        )
    return image


def _resolve_min_size(template: Image.Image, scene: Image.Image, min_size: float | None) -> float:
    def compute_min_size(patch_count: int) -> float:
        return MIN_WINDOW_SIZE * math.sqrt(scene.width * scene.height / patch_count)

    if min_size is None:
        # A template is often cropped from an image like the scene, so its size is a good prior.
        size = 0.8 * math.sqrt(template.width * template.height)
        size = min(size, compute_min_size(_MIN_DEFAULT_PATCH_COUNT))
        return max(size, compute_min_size(_MAX_DEFAULT_PATCH_COUNT), 2 * _MIN_SIDE_LENGTH)
    if not isinstance(min_size, Real) or not _MIN_SIDE_LENGTH <= min_size < math.inf:
        raise ParameterError(
            "{min_size} must be finite and at least {limit} pixels; got {value!r}.",
            limit=_MIN_SIDE_LENGTH,
            value=min_size,
        )
    limit = math.ceil(compute_min_size(MAX_PATCH_COUNT))
    if min_size < limit:
        raise ParameterError(
            "{min_size} must be at least {limit} for a scene of {width:,} x {height:,} pixels; "
            "got {value:g}. Increase it, or crop the scene.",
            limit=limit,
            width=scene.width,
            height=scene.height,
            value=min_size,
        )
    return float(min_size)


def _find_candidates(
    encoder: PatchEncoder,
    template: Image.Image,
    scene: Image.Image,
    grid_shapes: list[tuple[int, int]],
    tracker: ProgressTracker,
) -> tuple[Array, Array]:
    """Return the candidate boxes in pixels, in descending order of score, and the heat map."""
    template_shape = compute_grid_shape(template.size, _TEMPLATE_GRID_SIZE)
    template_features = encoder.extract_features(template, template_shape)
    pyramid = [encoder.extract_features(scene, shape, tracker.record_work) for shape in grid_shapes]
    apply_whitening = fit_whitening_transform(pyramid[0])
    heat_map = np.zeros(grid_shapes[0], np.float32)
    peak_arrays = []
    for scene_features in pyramid:
        for window_scores in iter_window_scores(
            apply_whitening(template_features),
            apply_whitening(scene_features),
            template.size,
            is_coarsest_level=scene_features is pyramid[-1],
        ):
            peak_arrays.append(window_scores.peaks)
            score_image = Image.fromarray(window_scores.scores)
            score_image = score_image.resize(heat_map.shape[::-1], Image.Resampling.BILINEAR)
            np.maximum(heat_map, np.asarray(score_image), out=heat_map)
    peaks = np.vstack(peak_arrays)
    order = np.argsort(-peaks[:, 4], kind="stable")
    return peaks[order, :4] * (*scene.size, *scene.size), heat_map


def _refine_candidates(
    refiner: PoseRefiner, candidate_boxes: Array, k: int | None, min_score: float
) -> Array:
    """Refine the candidates in order, with greedy non-maximum suppression.

    Return rows of (left, top, right, bottom, score) in descending order of score. The search stops
    after `_MAX_CONSECUTIVE_MISSES` candidates in a row have not changed the result.
    """
    detections = np.empty((0, 5))
    miss_count = 0
    while len(candidate_boxes) and miss_count < _MAX_CONSECUTIVE_MISSES:
        candidate_box = candidate_boxes[0]
        pose = refiner.refine_pose(refiner.create_pose(candidate_box))
        box = refiner.compute_bounding_box(pose)
        score = round(refiner.score_pose(pose), 6)

        duplicate_mask = compute_overlaps(box, detections[:, :4]).over_minimum > 0.6
        is_local_best = score > detections[duplicate_mask, 4].max(initial=-math.inf)
        is_in_top_k = k is None or len(detections) < k or score > detections[k - 1, 4]
        miss_count = 0 if is_local_best and is_in_top_k and score >= min_score else miss_count + 1
        if is_local_best:
            detections = np.vstack([detections[~duplicate_mask], [*box, score]])
            detections = detections[np.argsort(-detections[:, 4], kind="stable")]

        suppressed_mask = compute_overlaps(candidate_box, candidate_boxes).over_union > 0.3
        if score >= max(min_score, DEFAULT_MIN_SCORE):
            suppressed_mask |= compute_overlaps(box, candidate_boxes).over_minimum > 0.5
        candidate_boxes = candidate_boxes[~suppressed_mask]
    return detections
