"""The three stages of face encoding: detection, alignment and embedding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from costheta._logging import logger
from costheta._typing import Array, ImageLike, VectorsLike
from costheta.encoders.image.decoding import ImageReadError, open_image
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.models.resolution import call_model

# The eyes, the nose tip and the mouth corners in the 112-pixel square of ArcFace and SFace.
ARCFACE_LANDMARKS = (
    (38.2946, 51.6963),
    (73.5318, 51.5014),
    (56.0252, 71.7366),
    (41.5493, 92.3655),
    (70.7299, 92.2041),
)


@dataclass(frozen=True)
class FaceModel:
    """A face detector, a face embedder, and the alignment that the embedder requires.

    Pass it as `model` to `identify`, which raises `ValueError` if `detect` or `embed` returns an
    array of the wrong shape.

    Args:
        detect: A function from an RGB image to a (box, landmarks) pair for each face. A box is
            (left, top, right, bottom), and the landmarks are (x, y) pairs, all in pixels.
        embed: A function from a list of aligned RGB face images to an array with a row for each.
        landmarks: The (x, y) position in an aligned face of each landmark that `detect` returns.
            The default is the five-point template of ArcFace.
        side: The side length of an aligned face image, in pixels.

    Examples:
        >>> import costheta as ct
        >>> import numpy as np
        >>> def detect_faces(image):  # for portraits that are already cropped
        ...     width, height = image.size
        ...     eyes = [(0.3 * width, 0.4 * height), (0.7 * width, 0.4 * height)]
        ...     return [((0, 0, width, height), eyes)]
        >>> def embed_faces(faces):
        ...     return np.array([np.ravel(face) for face in faces])
        >>> model = ct.FaceModel(detect_faces, embed_faces, [(10, 12), (22, 12)], side=32)
        >>> model.side
        32
    """

    detect: Callable[[Image.Image], Iterable[tuple[ArrayLike, ArrayLike]]]
    embed: Callable[[list[Image.Image]], VectorsLike]
    landmarks: Sequence[tuple[float, float]] = ARCFACE_LANDMARKS
    side: int = 112


class FaceEmbeddings(NamedTuple):
    """Arrays with a row for each face, ordered by image and then by descending area."""

    vectors: Array
    image_indices: Array
    boxes: Array
    unreadable_indices: list[int]  # of images


class _Detection(NamedTuple):
    box: Array
    landmarks: Array


def embed_faces(
    sources: Sequence[ImageLike | None],
    model: FaceModel,
    on_progress: ProgressCallback | None = None,
) -> FaceEmbeddings:
    """Embed every face in `sources`. Missing and unreadable images are skipped."""
    vectors: list[Array] = []
    image_indices, boxes, unreadable_indices = [], [], []
    progress = ProgressTracker(on_progress, len(sources))
    for image_index, source in enumerate(sources):
        try:
            image = None if source is None else open_image(source)
        except ImageReadError as error:
            logger.warning("Skipped %s: %s.", *error.args)
            unreadable_indices.append(image_index)
            image = None
        if image is not None and (detections := _detect_faces(image, model)):
            faces = [
                align_face(image, detection.landmarks, model.landmarks, model.side)
                for detection in detections
            ]
            vectors.extend(call_model(model.embed, faces))
            image_indices += [image_index] * len(detections)
            max_coordinates = (*image.size, *image.size)
            boxes += [detection.box.clip(0, max_coordinates).round() for detection in detections]
        progress.record_work(1)
    return FaceEmbeddings(
        vectors=np.array(vectors),
        image_indices=np.array(image_indices, int),
        boxes=np.array(boxes, int).reshape(-1, 4),
        unreadable_indices=unreadable_indices,
    )


def align_face(
    image: Image.Image, source_landmarks: ArrayLike, target_landmarks: ArrayLike, side_length: int
) -> Image.Image:
    """Return a square crop by the least-squares similarity transform between the landmarks."""
    source_points = _to_complex_points(source_landmarks)
    target_points = _to_complex_points(target_landmarks)
    # target = factor * source + shift, where the complex factor rotates and scales.
    design_matrix = np.column_stack([source_points, np.ones(len(source_points))])
    factor, shift = np.linalg.lstsq(design_matrix, target_points)[0]
    step = 1 / factor
    origin = -shift / factor
    reduction_factor = int(abs(step))
    if reduction_factor > 1:  # `Image.transform` does not antialias
        image = image.reduce(reduction_factor)
        step /= reduction_factor
        origin /= reduction_factor
    inverse_affine = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
    size = (side_length, side_length)
    return image.transform(size, Image.Transform.AFFINE, inverse_affine, Image.Resampling.BILINEAR)


def _to_complex_points(landmarks: ArrayLike) -> Array:
    """Return x + iy, with the origin moved from a pixel's center to its corner, as in Pillow."""
    return (np.asarray(landmarks, float) + 0.5) @ [1, 1j]


def _detect_faces(image: Image.Image, model: FaceModel) -> list[_Detection]:
    """Return the faces in `image`, in descending order of area."""
    margin = 0
    raw_detections = list(model.detect(image))
    if not raw_detections:  # detectors miss a face that fills the image
        margin = min(image.size) // 2
        raw_detections = list(model.detect(ImageOps.expand(image, margin, "grey")))
    detections = [
        _Detection(np.subtract(box, margin), np.subtract(landmarks, margin))
        for box, landmarks in raw_detections
    ]
    landmark_count = len(model.landmarks)
    for box, landmarks in detections:
        if box.shape != (4,) or landmarks.shape != (landmark_count, 2):
            raise ValueError(
                f"detect returned a box of shape {box.shape} and landmarks of shape "
                f"{landmarks.shape}. Return 4 coordinates and {landmark_count} (x, y) pairs."
            )
    return sorted(detections, key=lambda face: -np.prod(face.box[2:] - face.box[:2]))
