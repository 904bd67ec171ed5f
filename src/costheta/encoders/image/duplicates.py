"""Verify candidate duplicate images, and rank duplicates to select the one to keep.

The descriptor cannot resolve small text, so images of documents are verified at higher resolution.
"""

import functools
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from costheta._typing import Array, ImageLike
from costheta.encoders.image.decoding import open_image
from costheta.io.directories import is_in_trash
from costheta.storage.filesystem import expand_user

_MIN_BACKGROUND_FRACTION = 0.2  # the margins of a full page are 0.3
_MIN_PAGE_SIDE_LENGTH = 800  # resolves small text
_MAX_PAGE_PIXEL_COUNT = 2_000_000
_PAGE_CACHE_SIZE = 32
_TILE_SIZE = 16
_PREVIEW_SIZE = 128, 128

# In gray levels, after blurring. One changed digit of small text is a difference of 30 to 100.
_MIN_FOREGROUND_RANGE = 40
_BASE_DIFFERENCE_THRESHOLD = 18
_MAX_DIFFERENCE_THRESHOLD = 60
_MAX_GAIN = 1.4

_TEMPORARY_NAMES = ("tmp", "temp", "cache")


def is_document(thumbnail: Array) -> bool:
    """Return whether `thumbnail` has the uniform background of a page, slide or screenshot."""
    green = thumbnail[..., 1].astype(np.int16)
    horizontal_gradient = abs(np.diff(green, axis=1))[1:]
    vertical_gradient = abs(np.diff(green, axis=0))[:, 1:]
    background_mask = np.maximum(horizontal_gradient, vertical_gradient) <= 1
    return bool(np.mean(background_mask) >= _MIN_BACKGROUND_FRACTION)


class DocumentComparator:
    """Compare the images of `sources` where `document_mask` is true, decoding them on demand."""

    def __init__(self, sources: Sequence[ImageLike], document_mask: Array) -> None:
        self.document_mask = document_mask
        self._get_page = functools.lru_cache(_PAGE_CACHE_SIZE)(lambda row: _load_page(sources[row]))
        self._get_preview = functools.cache(self._create_preview)
        self._get_aligned_preview = functools.lru_cache(len(sources))(self._align_preview)

    def has_different_content(self, left_row: int, right_row: int) -> bool:
        """Return whether both rows are documents, and differ by more than re-encoding explains."""
        if not (self.document_mask[left_row] and self.document_mask[right_row]):
            return False
        return _has_local_difference(self._get_page(left_row), self._get_page(right_row))

    def estimate_distances(self, row: int, candidate_rows: Array, reference_row: int) -> Array:
        """Return the maximum pixel difference between the previews of `row` and each candidate.

        All previews are aligned with that of `reference_row`, which they must resemble.
        """
        preview = self._get_aligned_preview(reference_row, row)
        distances = [
            abs(self._get_aligned_preview(reference_row, candidate_row) - preview).max()
            for candidate_row in candidate_rows
        ]
        return np.array(distances)

    def _create_preview(self, row: int) -> Image.Image:
        return _resize_image(self._get_page(row), _PREVIEW_SIZE)

    def _align_preview(self, reference_row: int, row: int) -> Array:
        preview = _align_orientation(self._get_preview(reference_row), self._get_preview(row))
        return _center_pixels(preview).round().astype(np.int16)


def rank_copies(sources: Sequence[ImageLike | None], quality: Array) -> Array:
    """Return a rank for each of `sources`: the highest is kept, and 0 means unreadable.

    In order of precedence: a file outside the trash, higher `quality`, a file rather than a link
    to it, a shorter name, a directory that is not temporary, and a shorter path. File managers make
    a copy's name longer.
    """
    keys = [
        _get_sort_key(source, image_quality) if image_quality else (False,)
        for source, image_quality in zip(sources, quality.tolist(), strict=True)
    ]
    ranks = {key: rank for rank, key in enumerate(sorted({(False,), *keys}))}
    return np.array([ranks[key] for key in keys], np.int64)


def _get_sort_key(source: ImageLike | None, quality: float) -> tuple[float, ...]:
    if not isinstance(source, str | os.PathLike):
        return True, True, quality, True, 0, 0, 0
    path = expand_user(source)
    is_permanent = not is_in_trash(path)
    temporary_count = sum(name.lower() in _TEMPORARY_NAMES for name in path.parent.parts)
    tie_breakers = not path.is_symlink(), -len(path.stem), -temporary_count, -len(str(path.parent))
    return True, is_permanent, quality, *tie_breakers


def _load_page(source: ImageLike) -> Image.Image:
    page = open_image(source, min_side_length=_MIN_PAGE_SIDE_LENGTH).convert("L")
    scale = min(1, (_MAX_PAGE_PIXEL_COUNT / (page.width * page.height)) ** 0.5)
    size = max(1, round(page.width * scale)), max(1, round(page.height * scale))
    return _resize_image(page, size)


def _has_local_difference(left: Image.Image, right: Image.Image) -> bool:
    """Return whether one tile differs much more than the typical foreground tile.

    Re-encoding changes all foreground tiles slightly, but a different word changes one greatly.
    """
    right = _align_orientation(left, right)
    size = min(left.width, right.width), min(left.height, right.height)
    left_pixels, right_pixels = (
        _center_pixels(_resize_image(page, size).filter(ImageFilter.GaussianBlur(1)))
        for page in (left, right)
    )
    contrast_ratio = (left_pixels.std() + 1e-3) / (right_pixels.std() + 1e-3)
    gain = np.clip(contrast_ratio, 1 / _MAX_GAIN, _MAX_GAIN)
    tile_differences = _split_into_tiles(abs(left_pixels - gain * right_pixels)).max(axis=1)
    foreground_mask = np.ptp(_split_into_tiles(left_pixels), axis=1) > _MIN_FOREGROUND_RANGE
    foreground_differences = tile_differences[foreground_mask]
    noise_level = np.percentile(foreground_differences, 75) if len(foreground_differences) else 0
    threshold = min(_BASE_DIFFERENCE_THRESHOLD + 2 * noise_level, _MAX_DIFFERENCE_THRESHOLD)
    return bool(tile_differences.max() > threshold)


def _align_orientation(reference: Image.Image, image: Image.Image) -> Image.Image:
    """Return the rotation or reflection of `image` that is closest to `reference`."""
    reference_pixels = _center_pixels(_resize_image(reference, _PREVIEW_SIZE))
    preview = _resize_image(image, _PREVIEW_SIZE)

    def compute_distance(transposition: Image.Transpose | None) -> float:
        pixels = _center_pixels(_transpose_image(preview, transposition))
        return float(np.var(reference_pixels - pixels))

    return _transpose_image(image, min([None, *Image.Transpose], key=compute_distance))


def _transpose_image(image: Image.Image, transposition: Image.Transpose | None) -> Image.Image:
    return image if transposition is None else image.transpose(transposition)


def _resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def _center_pixels(image: Image.Image) -> Array:
    pixels = np.asarray(image, np.float32)
    return pixels - pixels.mean()


def _split_into_tiles(pixels: Array) -> Array:
    """Return one row for each square tile of `pixels`."""
    pixels = np.pad(pixels, [(0, -length % _TILE_SIZE) for length in pixels.shape], "edge")
    tiles = pixels.reshape(len(pixels) // _TILE_SIZE, _TILE_SIZE, -1, _TILE_SIZE).swapaxes(1, 2)
    return tiles.reshape(-1, _TILE_SIZE * _TILE_SIZE)
