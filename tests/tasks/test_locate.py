"""`locate`, with the default model and with a fast model that returns raw pixels."""

import numpy as np
import pytest
from PIL import Image

import costheta as ct
from costheta.encoders.image.patches import PatchEncoder
from costheta.models.resolution import DEFAULT_IMAGE_MODEL, resolve_model
from costheta.tasks.locate.windows import compute_pyramid_shapes, iter_window_scores
from tests.support.image_samples import draw_scene
from tests.support.locate_samples import TEMPLATE, compute_iou, create_scene


def extract_pixels(images):
    """Return each 8 x 8 patch, at half resolution, as its own feature vector."""
    pixels = np.stack([np.asarray(image.reduce(2), np.float32) for image in images])
    image_count, height, width, _ = pixels.shape
    patches = pixels.reshape(image_count, height // 4, 4, width // 4, 4, 3).swapaxes(2, 3)
    return patches.reshape(image_count, height // 4, width // 4, -1)


def assert_boxes_match(result, expected_boxes, min_iou=0.8):
    actual_boxes = [row[2:] for row in result.boxes.rows()]
    assert len(actual_boxes) == len(expected_boxes)
    for expected_box in expected_boxes:
        assert max(compute_iou(expected_box, box) for box in actual_boxes) >= min_iou


def test_locate_finds_instances_at_different_scales():
    pytest.importorskip("transformers")
    boxes = [(20, 30, 80, 78), (160, 110, 300, 222)]
    fractions = []
    result = ct.locate(TEMPLATE, create_scene(*boxes), min_size=45, progress=fractions.append)
    assert_boxes_match(result, boxes)
    assert result.boxes["rank"].to_list() == [1, 2]
    assert result.boxes["score"].is_sorted(descending=True)
    assert fractions == sorted(fractions) and fractions[-1] == 1
    peak_row, peak_column = np.unravel_index(result.heat.argmax(), result.heat.shape)
    x = (peak_column + 0.5) / result.heat.shape[1] * 320
    y = (peak_row + 0.5) / result.heat.shape[0] * 240
    assert any(
        abs(x - (left + right) / 2) < 20 and abs(y - (top + bottom) / 2) < 20
        for left, top, right, bottom in boxes
    )


def test_patch_encoder_truncates_layers_without_modifying_cached_model():
    pytest.importorskip("transformers")
    from costheta.models.image import load_image_model

    images = [TEMPLATE.resize((28, 28))]
    source = resolve_model(DEFAULT_IMAGE_MODEL, "image").source
    expected = load_image_model(source).embed_patches(images)
    truncated = PatchEncoder.from_model(DEFAULT_IMAGE_MODEL).extract_features(TEMPLATE, (2, 2))
    assert np.array_equal(load_image_model(source).embed_patches(images), expected)
    assert not np.allclose(truncated, expected[0], atol=0.1)


def test_locate_limits_boxes_by_k_and_min_score():
    boxes = [(10, 10, 110, 90), (200, 20, 300, 100), (100, 140, 200, 220)]
    scene = create_scene(*boxes)
    result = ct.locate(TEMPLATE, scene, model=extract_pixels, k=None, min_score=0.8)
    assert_boxes_match(result, boxes, min_iou=0.7)
    assert len(ct.locate(TEMPLATE, scene, model=extract_pixels, k=2).boxes) == 2
    result = ct.locate(TEMPLATE, create_scene(), model=extract_pixels, k=2, min_score=None)
    assert len(result.boxes) == 2


@pytest.mark.parametrize("size", [(8, 8), (9, 900), (300, 200)])
def test_locate_returns_no_boxes_for_uniform_scene(size):
    result = ct.locate(TEMPLATE, Image.new("RGB", size, "white"), model=extract_pixels)
    assert result.boxes.is_empty() and np.isfinite(result.heat).all()


def test_locate_embeds_large_scene_in_tiles():
    tile_sizes = []

    def record_tile_size(images):
        tile_sizes.append(images[0].size)
        return extract_pixels(images)

    box = (1900, 1300, 2150, 1500)
    scene = draw_scene(2).resize((3000, 2000))
    scene.paste(TEMPLATE.resize((250, 200)), box[:2])
    result = ct.locate(TEMPLATE, scene, model=record_tile_size, k=1, min_size=60)
    assert_boxes_match(result, [box], min_iou=0.7)
    assert np.max(tile_sizes) <= 40 * 8


def test_extract_features_joins_tiles_exactly():
    image = draw_scene(3, (8 * 90, 8 * 41))
    features = PatchEncoder.from_model(extract_pixels).extract_features(image, (41, 90))
    assert np.array_equal(features, extract_pixels([image])[0])


def test_iter_window_scores_yields_mean_patch_cosine():
    scene = np.random.default_rng(0).normal(size=(4, 9, 16))
    template = scene[:, 3:7] + np.random.default_rng(1).normal(size=(4, 4, 16))
    largest = next(iter_window_scores(template, scene, (50, 50), is_coarsest_level=True))
    unit_template = template / np.linalg.norm(template, axis=2, keepdims=True)
    unit_scene = scene / np.linalg.norm(scene, axis=2, keepdims=True)
    expected = [(unit_template * unit_scene[:, x : x + 4]).sum(axis=2).mean() for x in range(6)]
    assert largest.scores[2, 2:8] == pytest.approx(expected, abs=1e-6)
    assert largest.peaks[largest.peaks[:, 4].argmax(), :4] == pytest.approx([3 / 9, 0, 7 / 9, 1])


def test_compute_pyramid_shapes_divides_resolution_by_three():
    assert compute_pyramid_shapes((4000, 3000), 20) == [(150, 200), (50, 67), (17, 22)]


@pytest.mark.parametrize(
    ("template", "options", "pattern"),
    [
        (Image.new("RGB", (50, 50), "red"), {}, "template is a single colour"),
        (TEMPLATE.resize((50, 3)), {}, "template has 50 x 3 pixels"),
        ("nowhere.png", {}, "nowhere.png.*no such file"),
        (TEMPLATE, {"min_size": 8}, "min_size must be at least 19 .*got 8"),
        (TEMPLATE, {"min_size": float("nan")}, "min_size .*at least 8 pixels; got nan"),
        (TEMPLATE, {"k": 0}, r"k must be .*\b0"),
        (TEMPLATE, {"min_score": 50}, "min_score.*50"),
        (TEMPLATE, {"k": None, "min_score": None}, "k and min_score are both None"),
        (TEMPLATE, {"model": lambda images: np.ones((1, 5))}, "rows.*columns.*features"),
    ],
)
def test_locate_rejects_invalid_input(template, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        ct.locate(template, Image.new("RGB", (3000, 2000)), **options)
