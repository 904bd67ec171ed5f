"""The encoder of faces, and its default models: OpenCV's YuNet detector and SFace embedder."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from costheta._optional import import_optional
from costheta._typing import Array, PathLike
from costheta.datasets.fields import Field
from costheta.encoders.base import EncodedColumn, Encoder, EncoderOptions
from costheta.encoders.faces.pipeline import FaceModel, embed_faces
from costheta.engine.progress import ProgressCallback, split_progress
from costheta.errors import Message
from costheta.models.resolution import resolve_model

# Each network's file, and its default repository on the hub.
MODEL_REPOSITORIES = {
    "face_detection_yunet_2023mar.onnx": "opencv/face_detection_yunet",
    "face_recognition_sface_2021dec.onnx": "opencv/face_recognition_sface",
}
_DETECTOR_INPUT_SIZE = (640, 640)  # the only size that the file declares
_MIN_CONFIDENCE = 0.8


@dataclass(frozen=True, kw_only=True)
class EncodedFaces(EncodedColumn):
    """A vector for each face. An image may have none, or several in order of descending area."""

    row_indices: Array
    boxes: Array  # left, top, right and bottom


class FaceEncoder(Encoder):
    """Detects, aligns and embeds faces. Only `identify` can use several vectors for one row."""

    is_slow = True

    def __init__(self, options: EncoderOptions) -> None:
        super().__init__(options)
        model: Any = options.model
        if callable(model):
            raise TypeError(
                Message("With {faces=True}, {model} cannot be a function. Wrap it in a FaceModel.")
            )
        self._face_model = model if isinstance(model, FaceModel) else load_face_model(model)

    def encode_fields(
        self, fields: Sequence[Field], on_progress: ProgressCallback | None
    ) -> list[EncodedColumn]:
        callbacks = split_progress(on_progress, [len(field.dataset) for field in fields])
        return list(map(self._encode_field, fields, callbacks))

    def _encode_field(self, field: Field, on_progress: ProgressCallback | None) -> EncodedFaces:
        images = field.dataset.locate_images(field.get_texts())
        images = [None if isinstance(image, str) and not image else image for image in images]
        faces = embed_faces(images, self._face_model, on_progress)
        return EncodedFaces(
            faces.vectors,
            np.ones(len(faces.image_indices), np.bool_),
            faces.unreadable_indices,
            row_indices=faces.image_indices,
            boxes=faces.boxes,
        )


def load_face_model(model: PathLike | None) -> FaceModel:
    """Load both networks from a directory or a repository, or by default from OpenCV's own."""
    cv2 = import_optional("cv2", "faces")
    detector_path, embedder_path = (
        _resolve_model_file(file_name, model or repository)
        for file_name, repository in MODEL_REPOSITORIES.items()
    )
    # OpenCV cannot open a non-ASCII path on Windows, so it receives the files' contents.
    detector_bytes = np.fromfile(detector_path, np.uint8)
    embedder_bytes = np.fromfile(embedder_path, np.uint8)
    empty_config = np.empty(0, np.uint8)
    try:
        # On Windows, a failed load leaves its thread flushing subnormal floats to zero.
        with ThreadPoolExecutor(1) as loader:
            detector = loader.submit(
                cv2.FaceDetectorYN.create,
                "onnx",
                detector_bytes,
                empty_config,
                _DETECTOR_INPUT_SIZE,
                _MIN_CONFIDENCE,
            ).result()
            embedder = loader.submit(
                cv2.FaceRecognizerSF.create, "onnx", embedder_bytes, empty_config
            ).result()
    except cv2.error as error:
        raise ValueError(
            f"OpenCV cannot load {detector_path} or {embedder_path}. Download them again."
        ) from error

    def detect_faces(image: Image.Image) -> list[tuple[Array, Array]]:
        padded_image = ImageOps.pad(image, _DETECTOR_INPUT_SIZE, centering=(0, 0))
        _, detections = detector.detect(_to_bgr(padded_image))
        if detections is None:
            return []
        # A row is x, y, width and height, then five landmarks, then the confidence.
        rows = detections * (max(image.size) / _DETECTOR_INPUT_SIZE[0])
        return [(np.r_[row[:2], row[:2] + row[2:4]], row[4:14].reshape(5, 2)) for row in rows]

    def embed_faces(faces: list[Image.Image]) -> Array:
        return np.array([embedder.feature(_to_bgr(face)).flatten() for face in faces])

    return FaceModel(detect_faces, embed_faces)


def _to_bgr(image: Image.Image) -> Array:
    return np.ascontiguousarray(np.asarray(image)[..., ::-1])


def _resolve_model_file(file_name: str, model: PathLike) -> Path:
    source = resolve_model(model, "face").source
    assert source is not None
    if source.revision is None:
        path = Path(source.name, file_name)
        if not path.is_file():
            raise ValueError(
                f"{model} has no {file_name}. Download it from {MODEL_REPOSITORIES[file_name]} on "
                "the Hugging Face hub."
            )
        return path
    hub = import_optional("huggingface_hub", "faces")
    try:
        return Path(hub.hf_hub_download(source.name, file_name, revision=source.revision))
    except Exception as error:  # the hub's client raises many types
        raise ValueError(
            f"{file_name} could not be downloaded from {model} on the Hugging Face hub. Check the "
            f"name and the network, or pass a directory with {' and '.join(MODEL_REPOSITORIES)}."
        ) from error
