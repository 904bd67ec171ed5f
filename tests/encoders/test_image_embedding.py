"""Tests of `embed_images` with the built-in descriptor and with models."""

import itertools

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from scipy.fft import dctn

import costheta as ct
from costheta.encoders.base import EncoderOptions
from costheta.encoders.image import descriptor
from costheta.encoders.image.decoding import open_image
from costheta.encoders.image.embedding import ImageEncoder, embed_images
from costheta.models.resolution import resolve_model
from tests.support.image_samples import (
    EDITS,
    IMAGE_FACTORIES,
    draw_gradient,
    draw_logo,
    draw_scene,
    draw_solid_color,
    scale_image,
)

MODEL_NAME = "facebook/dinov2-small"


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("COSTHETA_CACHE", str(tmp_path_factory.mktemp("cache")))


def compute_cosines(vectors):
    unit_vectors = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    return unit_vectors @ unit_vectors.T


def compute_duplicate_mask(images):
    embeddings = embed_images(images)
    return compute_cosines(embeddings.vectors) >= descriptor.MIN_SCORE


def compute_invariant_terms(images):
    spectra = dctn(images, axes=(1, 2), norm="ortho")
    symmetric_terms = descriptor.compute_symmetric_terms(spectra)
    return np.hstack([symmetric_terms, descriptor.compute_asymmetric_terms(spectra)])


def compute_mean_colors(images):
    return [np.asarray(image).mean(axis=(0, 1)) for image in images]


def test_invariant_terms_are_equal_and_preserve_norm_under_all_symmetries():
    image = np.random.default_rng(0).normal(size=(16, 16))
    variants = [np.rot90(pixels, i) for pixels in (image, image.T) for i in range(4)]
    terms = compute_invariant_terms(variants)
    assert np.abs(terms - terms[0]).max() < 1e-9
    assert np.linalg.norm(terms[0]) == pytest.approx(np.linalg.norm(image))


def test_invariant_terms_are_continuous_between_image_and_its_reflection():
    image = np.random.default_rng(1).normal(size=(16, 16))
    blends = np.linspace(image, image[:, ::-1], 201)
    step_norms = np.linalg.norm(np.diff(compute_invariant_terms(blends), axis=0), axis=1)
    assert step_norms.max() <= 4 * np.linalg.norm(blends[1] - blends[0])


@pytest.mark.parametrize("draw_image", IMAGE_FACTORIES)
def test_descriptor_matches_only_edits_of_same_original(draw_image):
    edits = dict(EDITS)
    if draw_image in (draw_gradient, draw_solid_color):  # color is their only content
        del edits["grayscale"], edits["combined"]
    originals = [draw_image(seed) for seed in range(20, 23)]
    duplicates = [apply_edit(original) for apply_edit in edits.values() for original in originals]
    duplicate_mask = compute_duplicate_mask(originals + duplicates)
    indices = np.arange(len(duplicate_mask))
    original_indices = indices % len(originals)
    assert duplicate_mask[original_indices, indices].all()
    assert not duplicate_mask[original_indices[:, None] != original_indices].any()


def test_descriptor_compares_color_for_images_without_detail():
    images = [*map(draw_solid_color, range(27)), *map(draw_gradient, range(20))]
    assert np.array_equal(compute_duplicate_mask(images), np.eye(len(images)))
    equal_luma_images = [Image.new("RGB", (9, 9), color) for color in ("#f00", "#008200")]
    assert not compute_duplicate_mask(equal_luma_images)[0, 1]
    assert compute_duplicate_mask([draw_solid_color(0), Image.new("L", (1, 1))]).all()


def test_descriptor_distinguishes_negative_and_recolored_images():
    logo, scene = draw_logo(0), draw_scene(0)
    recolored_logo = np.asarray(logo)[..., ::-1]
    images = [logo, recolored_logo, ImageOps.invert(logo), scene, ImageOps.invert(scene)]
    assert np.array_equal(compute_duplicate_mask(images), np.eye(5))


@pytest.fixture(params=["gif", "png", "webp", "tiff"])
def animation_paths(request, tmp_path):
    """Two animations with the same first frame, which is scene 0."""
    paths = [tmp_path / f"{seed}.{request.param}" for seed in (1, 2)]
    for seed, path in enumerate(paths, 1):
        draw_scene(0).save(path, save_all=True, append_images=[draw_scene(seed)])
    return paths


def test_descriptor_distinguishes_animations_with_same_first_frame(animation_paths):
    first_frame = open_image(animation_paths[0])
    duplicate_mask = compute_duplicate_mask([*animation_paths, first_frame])
    assert duplicate_mask.tolist() == [[1, 0, 1], [0, 1, 1], [1, 1, 1]]


def test_embed_images_ranks_animation_above_larger_still_image(animation_paths):
    quality = embed_images([animation_paths[0], scale_image(draw_scene(0), 2)]).quality
    assert quality[0] > quality[1]


def test_descriptor_matches_values_in_saved_collections():
    y, x = np.ogrid[:64, :64]
    pixels = np.dstack([y * x, y**2 + x, y + x**3]) % 251
    vectors = embed_images([pixels, draw_solid_color(5)]).vectors
    assert vectors.shape == (2, 512)
    expected = [-0.0148, 0.0097, -0.0261, -0.0486, 0.0, -0.0388, 0.0175, 0.0]
    assert vectors[:, 50::150].ravel() == pytest.approx(expected, abs=1e-4)


def test_descriptor_is_independent_of_batch_and_thread_count():
    images = [draw_scene(seed, (80, 60)) for seed in range(40)]
    with ct.limit_threads(3):
        batch_vectors = embed_images(images).vectors
    assert np.array_equal(batch_vectors, [embed_images([image]).vectors[0] for image in images])


@pytest.mark.parametrize("model", [None, compute_mean_colors])
def test_embed_images_returns_zeros_for_missing_and_unreadable_rows(tmp_path, caplog, model):
    valid_path = tmp_path / "valid.png"
    corrupt_path = tmp_path / "corrupt.png"
    corrupt_copy_path = tmp_path / "corrupt copy.png"
    draw_scene(0).save(valid_path)
    corrupt_path.write_text("no")
    corrupt_copy_path.write_text("no")
    sources = [
        None,
        corrupt_path,
        str(valid_path),
        " ",
        corrupt_copy_path,
        "missing.jpg",
        float("nan"),
        valid_path,
    ]
    fractions = []
    embeddings = embed_images(sources, model=model, on_progress=fractions.append)
    assert embeddings.vectors.dtype == np.float32
    assert np.flatnonzero(embeddings.vectors.any(axis=1)).tolist() == [2, 7]
    assert np.flatnonzero(embeddings.quality).tolist() == [2, 7]
    assert list(embeddings.skip_reasons) == [1, 4, 5]
    assert caplog.messages == [
        f"Skipped {sources[row]}: {reason}." for row, reason in embeddings.skip_reasons.items()
    ]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    dimension_count = embeddings.vectors.shape[1]
    for invalid_sources in ([], [corrupt_path], [None]):
        vectors = embed_images(invalid_sources, model=model).vectors
        assert vectors.shape == (len(invalid_sources), dimension_count)


@pytest.mark.parametrize("model", [None, compute_mean_colors])
def test_embed_images_ranks_duplicates_by_quality(tmp_path, model):
    scene = draw_scene(0)
    camera_exif = Image.Exif()
    camera_exif[ExifTags.Base.Make] = "Pinhole"
    variants_by_descending_rank = [
        (scale_image(scene, 1.01).convert("L"), 20, b""),
        (scene, 50, camera_exif),
        (scene, 95, b""),
        (scene, 60, b""),
        (scene.convert("L").convert("RGB"), 100, camera_exif),
        (scale_image(scene, 0.9), 100, camera_exif),
    ]
    paths = []
    for i, (image, jpeg_quality, exif) in enumerate(variants_by_descending_rank):
        paths.append(tmp_path / f"{i}.jpg")
        image.save(paths[-1], quality=jpeg_quality, exif=exif)
    (tmp_path / "link.jpg").symlink_to(paths[-1])
    encoder = ImageEncoder(EncoderOptions(model))
    column = encoder.encode_cells([*paths, tmp_path / "link.jpg"], "alike", None)
    ranks = column.compute_keep_ranks()
    assert all(rank > next_rank for rank, next_rank in itertools.pairwise(ranks))


@pytest.mark.parametrize(
    ("model", "error_type", "message"),
    [
        (lambda images: np.ones(3), ValueError, "one vector for each"),
        (lambda images: np.full((len(images), 2), np.nan), ValueError, "NaN .* row 1"),
        (7, TypeError, r"model must be .* int\b"),
    ],
)
def test_embed_images_rejects_invalid_model(model, error_type, message):
    with pytest.raises(error_type, match=message):
        embed_images([None, draw_solid_color(0)], model=model)


def test_embed_images_matches_transformers_and_caches_by_content(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from costheta.models import image as image_models

    scene, logo = draw_scene(0), draw_logo(0)
    path = tmp_path / "a.png"
    scene.save(path)
    sources = [path, scene.crop((40, 30, 320, 240)), logo, Image.new("L", (1, 9000))]
    embeddings = embed_images(sources, model=MODEL_NAME)
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL_NAME)
    network = image_models.load_image_model(resolve_model(MODEL_NAME, "image").source).network
    expected = network(**processor(scene, return_tensors="pt")).pooler_output[0].detach()
    assert embeddings.vectors[0] == pytest.approx(expected.numpy(), abs=1e-3)
    _, crop_score, logo_score, _ = compute_cosines(embeddings.vectors)[0]
    assert crop_score > 0.8 > 0.5 > logo_score

    logo.save(path)
    with monkeypatch.context() as patch:
        patch.setattr("costheta.encoders.image.embedding.load_image_model", None)
        cached_embeddings = embed_images(sources[1:], model=MODEL_NAME)
    assert np.array_equal(cached_embeddings.vectors, embeddings.vectors[1:])
    assert np.array_equal(cached_embeddings.quality, embeddings.quality[1:])
    monkeypatch.setenv("COSTHETA_CACHE", "off")
    uncached_vectors = embed_images([path], model=MODEL_NAME).vectors
    assert uncached_vectors == pytest.approx(embeddings.vectors[2:3], abs=1e-3)


TINY_TRANSFORMER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def save_random_model(directory, family, class_name, config_options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**config_options)
    getattr(transformers, class_name)(config).save_pretrained(directory)
    transformers.ViTImageProcessorPil().save_pretrained(directory)


@pytest.mark.parametrize(
    ("family", "class_name", "config_options", "dimension_count"),
    [
        ("ViT", "ViTForImageClassification", TINY_TRANSFORMER, 8),  # it has no pooler
        ("ResNet", "ResNetModel", {"hidden_sizes": [8] * 4, "depths": [1] * 4}, 8),
        (
            "CLIP",
            "CLIPModel",
            {"text_config": TINY_TRANSFORMER, "vision_config": TINY_TRANSFORMER},
            512,
        ),
    ],
    ids=["ViT", "ResNet", "CLIP"],
)
def test_embed_images_loads_model_family_from_directory(
    tmp_path, family, class_name, config_options, dimension_count
):
    save_random_model(tmp_path, family, class_name, config_options)
    from costheta.models.image import ImageModel, load_image_model

    scene = draw_scene(0)
    vectors = embed_images([scene], model=tmp_path).vectors
    assert vectors.shape == (1, dimension_count)
    # A second load would differ if any weight in use were initialized randomly.
    source = resolve_model(tmp_path, "image").source
    reloaded_model = ImageModel(source)
    assert np.array_equal(vectors, reloaded_model([scene]))
    model = load_image_model(source)
    features = model.embed_patches([scene.resize((3 * model.patch_size, 2 * model.patch_size))])
    assert features.shape == (1, 2, 3, 8)


def test_embed_images_rejects_text_model(tmp_path):
    save_random_model(tmp_path, "Bert", "BertModel", TINY_TRANSFORMER)
    with pytest.raises(ValueError, match="not an image embedding model"):
        embed_images([draw_scene(0)], model=tmp_path)
