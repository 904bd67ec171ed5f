"""Tests of the verification of candidate duplicate documents."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from costheta.encoders.image.embedding import embed_images
from tests.support import image_samples


def find_differences(reference, *images):
    """Return whether each of `images` is a document with different content from `reference`."""
    comparator = embed_images([reference, *images]).document_comparator
    return [comparator.has_different_content(0, i + 1) for i in range(len(images))]


def add_digit(image, digit):
    image = image.copy()
    ImageDraw.Draw(image).text((20, 20), digit, "black", ImageFont.load_default(12))
    return image


@pytest.mark.parametrize("draw_document", image_samples.DOCUMENT_FACTORIES)
def test_has_different_content_ignores_edits(draw_document):
    original = draw_document(0)
    duplicates = [apply_edit(original) for apply_edit in image_samples.EDITS.values()]
    assert not any(find_differences(original, *duplicates))


@pytest.mark.parametrize("draw_document", image_samples.DOCUMENT_FACTORIES)
def test_has_different_content_detects_different_words(draw_document):
    different_document = draw_document(1)
    edited_document = image_samples.EDITS["combined"](different_document)
    assert all(find_differences(draw_document(0), different_document, edited_document))


def test_has_different_content_detects_one_digit_in_full_page():
    page = image_samples.draw_page(0)
    assert find_differences(add_digit(page, "5"), add_digit(page, "6")) == [True]


def test_has_different_content_ignores_non_document():
    noise = Image.fromarray(np.random.default_rng(0).integers(99, 256, (80, 80), np.uint8))
    assert find_differences(add_digit(noise, "5"), add_digit(noise, "6")) == [False]
