"""Accuracy of `identify` on faces, and of `locate` on synthetic scenes."""

import io
import logging
import math
from typing import NamedTuple

import dlib_faces
import numpy as np
from harness import print_header, print_row
from measurement import time_call
from PIL import Image, ImageDraw, ImageEnhance

import costheta as ct
from costheta.encoders.faces.pipeline import embed_faces
from costheta.encoders.image.decoding import open_image
from costheta.encoders.image.embedding import embed_images
from costheta.io.images import build_image_table

GENERAL_MODEL = "facebook/dinov2-small"
BASELINE_MODEL = "raw pixels"
SUBJECT_COUNT = 40
IMAGES_PER_SUBJECT = 10
IMPOSTOR_COUNT = 10
FALSE_MATCH_RATES = (0.01, 0.05, 0.1)
SPLIT_COUNT = 100

SCENE_SIZE = (800, 600)
OBJECT_SIZES = (48, 80, 140, 240)  # the square root of the object's area, in pixels
CONDITIONS = ("upright", "masked", "rotated", "absent")
TRIAL_COUNT = 8
MIN_INTERSECTION_OVER_UNION = 0.5


class IdentificationMetrics(NamedTuple):
    accuracy: float  # over the probes of enrolled subjects
    false_match_rate: float  # over the probes of impostors
    predicted_interval: tuple[float, float]  # for the false match rate


def _compute_face_vectors(paths):
    """Return a vector per image, by model name. With no detected face it is zero: a miss."""
    vectors_by_model = {
        BASELINE_MODEL: np.array([np.asarray(open_image(path))[..., 0].ravel() for path in paths]),
        GENERAL_MODEL: embed_images(paths, model=GENERAL_MODEL).vectors,
    }
    face_model = dlib_faces.load_face_model()
    if face_model is None:
        print("Skipping the face model, which requires dlib and face_recognition_models.\n")
        return vectors_by_model
    faces = embed_faces(paths, face_model)
    # The largest face of each image comes first.
    image_indices, face_indices = np.unique(faces.image_indices, return_index=True)
    vectors = np.zeros((len(paths), faces.vectors.shape[1]), np.float32)
    vectors[image_indices] = faces.vectors[face_indices]
    return vectors_by_model | {"dlib": vectors}


def _evaluate_identification(vectors, subject_ids, enrollment_mask, impostor_ids, target_rate):
    """Identify all of `vectors` against the rows in `enrollment_mask` that are not impostors'."""
    impostor_mask = np.isin(subject_ids, impostor_ids)
    gallery_mask = enrollment_mask & ~impostor_mask
    result = ct.identify(
        vectors[gallery_mask],
        vectors,
        labels=subject_ids[gallery_mask],
        false_match_rate=target_rate,
        on_zero="skip",
    )
    predicted_ids = result.table["label"].fill_null(0).to_numpy()
    accuracy = (predicted_ids == subject_ids)[~enrollment_mask & ~impostor_mask].mean()
    false_match_rate = (predicted_ids[impostor_mask] > 0).mean() if len(impostor_ids) else 0
    return IdentificationMetrics(accuracy, false_match_rate, result.threshold.interval)


def _report_closed_set(vectors_by_model, subject_ids, image_numbers):
    print_header("Model", "Five images each", "One image each")
    for model_name, vectors in vectors_by_model.items():
        results = [
            _evaluate_identification(
                vectors, subject_ids, image_numbers <= image_count, impostor_ids=[], target_rate=1
            )
            for image_count in (5, 1)
        ]
        print_row(model_name, *(f"{metrics.accuracy:.3f}" for metrics in results))


def _report_open_set(vectors_by_model, subject_ids, image_numbers):
    rng = np.random.default_rng(0)
    splits = [rng.permutation(SUBJECT_COUNT)[:IMPOSTOR_COUNT] + 1 for _ in range(SPLIT_COUNT)]
    enrollment_mask = image_numbers <= 5
    print_header("Model", "Target rate", "False match rate", "Within interval", "Accuracy")
    for model_name, vectors in vectors_by_model.items():
        if model_name == BASELINE_MODEL:
            continue
        for target_rate in FALSE_MATCH_RATES:
            results = [
                _evaluate_identification(
                    vectors, subject_ids, enrollment_mask, impostor_ids, target_rate
                )
                for impostor_ids in splits
            ]
            coverage = np.mean([low <= rate <= high for _, rate, (low, high) in results])
            print_row(
                model_name,
                f"{target_rate:.0%}",
                f"{np.mean([metrics.false_match_rate for metrics in results]):.1%}",
                f"{coverage:.0%}",
                f"{np.mean([metrics.accuracy for metrics in results]):.1%}",
            )


def report_identify_accuracy(orl_faces):
    if orl_faces is None:
        return
    # Suppress the warning that 30 subjects are too few to confirm a rate of 1%.
    logging.getLogger("costheta").setLevel(logging.ERROR)
    subject_ids = np.repeat(np.arange(1, SUBJECT_COUNT + 1), IMAGES_PER_SUBJECT)
    image_numbers = np.tile(np.arange(1, IMAGES_PER_SUBJECT + 1), SUBJECT_COUNT)
    paths = [
        orl_faces / f"s{subject_id}/{image_number}.pgm"
        for subject_id, image_number in zip(subject_ids, image_numbers, strict=True)
    ]
    vectors_by_model = _compute_face_vectors(paths)
    _report_closed_set(vectors_by_model, subject_ids, image_numbers)
    print()
    _report_open_set(vectors_by_model, subject_ids, image_numbers)


def _crop_near_center(image, rng):
    crop_size = np.multiply(image.size, rng.uniform(0.45, 0.9, 2))
    top_left = (image.size - crop_size) * rng.uniform(0.25, 0.75, 2)
    crop = image.crop((*top_left, *(top_left + crop_size)))
    crop.thumbnail((300, 300))
    return crop


def _create_ellipse_mask(size):
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((0, 0, *size), 255)
    return mask


def _paste_object(scene, image, object_size, condition, rng):
    """Paste `image` into `scene` with a random position and brightness, and return its box."""
    scale = object_size / math.sqrt(image.width * image.height)
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2)).convert("RGBA")
    if condition == "masked":
        image.putalpha(_create_ellipse_mask(image.size))
    if condition == "rotated":
        image = image.rotate(rng.uniform(-30, 30), Image.Resampling.BICUBIC, expand=True)
    left, top = rng.integers(np.subtract(scene.size, image.size)).tolist()
    scene.paste(image, (left, top), image)
    return left, top, left + image.width, top + image.height


def _generate_trial(images, object_size, condition, seed):
    """Return a template, a scene with a distractor, and the template's box there or None."""
    rng = np.random.default_rng([object_size, CONDITIONS.index(condition), seed])
    image_indices = rng.choice(len(images), 3, replace=False)
    background, distractor, template = (images[index] for index in image_indices)
    scene = background.resize(SCENE_SIZE)
    template = _crop_near_center(template, rng)
    _paste_object(scene, _crop_near_center(distractor, rng), object_size, condition, rng)
    expected_box = None
    if condition != "absent":
        expected_box = _paste_object(scene, template, object_size, condition, rng)
    if condition == "masked":
        white_image = Image.new("RGB", template.size, "white")
        template = Image.composite(template, white_image, _create_ellipse_mask(template.size))
    jpeg_file = io.BytesIO()
    scene.save(jpeg_file, "JPEG", quality=80)
    return template, Image.open(jpeg_file), expected_box


def _compute_box_area(left, top, right, bottom):
    return max(right - left, 0) * max(bottom - top, 0)


def _compute_intersection_over_union(box, other_box):
    top_left = map(max, box[:2], other_box[:2])
    bottom_right = map(min, box[2:], other_box[2:])
    intersection = _compute_box_area(*top_left, *bottom_right)
    return intersection / (_compute_box_area(*box) + _compute_box_area(*other_box) - intersection)


def _is_detection_correct(boxes, expected_box):
    if expected_box is None:
        return len(boxes) == 0
    if len(boxes) == 0:
        return False
    overlap = _compute_intersection_over_union(boxes.row(0)[2:], expected_box)
    return overlap >= MIN_INTERSECTION_OVER_UNION


def _read_distinct_images(directory):
    """Read only `base_images` if it exists, because imagededup's other images duplicate those."""
    if (directory / "base_images").is_dir():
        directory = directory / "base_images"
    return [open_image(path) for path in build_image_table(directory)["path"]]


def report_locate_accuracy(photos):
    if photos is None:
        return
    images = _read_distinct_images(photos)
    durations = []
    print_header("Object", *(f"{object_size} pixels" for object_size in OBJECT_SIZES))
    for condition in CONDITIONS:
        cells = []
        for object_size in OBJECT_SIZES:
            correct_count = 0
            for seed in range(TRIAL_COUNT):
                template, scene, expected_box = _generate_trial(
                    images, object_size, condition, seed
                )
                result, seconds = time_call(ct.locate, template, scene)
                correct_count += _is_detection_correct(result.boxes, expected_box)
                durations.append(seconds)
            cells.append(f"{correct_count} of {TRIAL_COUNT}")
        print_row(condition, *cells)
    print(f"\nMedian duration of `locate`: {np.median(durations):.1f} s.")
