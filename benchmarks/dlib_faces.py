"""dlib's face model as a `FaceModel`. It requires the packages dlib and face_recognition_models."""

import importlib.util
from pathlib import Path

import numpy as np

from costheta.encoders.faces import FaceModel

CROP_SIZE = 150
CROP_PADDING = 0.25
# The eye corners and the base of the nose, in the coordinates of dlib's get_face_chip_details.
LANDMARKS = np.array(
    [
        (0.8595674595992, 0.2134981538014),
        (0.6460604764104, 0.2289674387677),
        (0.1205750620789, 0.2137274526848),
        (0.3340850613712, 0.2290642403242),
        (0.4901123135679, 0.6277975316475),
    ]
)


def load_face_model():
    """Return the model, or None if a required package is not installed."""
    weights_spec = importlib.util.find_spec("face_recognition_models")
    if weights_spec is None or importlib.util.find_spec("dlib") is None:
        return None
    import dlib

    model_directory = Path(weights_spec.origin).parent / "models"
    detector = dlib.get_frontal_face_detector()
    landmark_predictor = dlib.shape_predictor(
        str(model_directory / "shape_predictor_5_face_landmarks.dat")
    )
    network = dlib.face_recognition_model_v1(
        str(model_directory / "dlib_face_recognition_resnet_model_v1.dat")
    )

    def detect_faces(image):
        pixels = np.array(image)
        for box in detector(pixels, 1):
            landmarks = [(point.x, point.y) for point in landmark_predictor(pixels, box).parts()]
            yield (box.left(), box.top(), box.right(), box.bottom()), landmarks

    def embed_faces(crops):
        return np.array(network.compute_face_descriptor([np.array(crop) for crop in crops]))

    crop_landmarks = (LANDMARKS + CROP_PADDING) / (1 + 2 * CROP_PADDING) * CROP_SIZE
    return FaceModel(detect_faces, embed_faces, crop_landmarks, CROP_SIZE)
