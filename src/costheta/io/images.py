"""Detect image formats by file signature, and list the image files of a directory."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl
from PIL import Image

from costheta._logging import logger
from costheta._optional import import_optional
from costheta._typing import PathLike
from costheta.io.directories import list_directory
from costheta.io.formats import DOCUMENT_SUFFIXES
from costheta.storage.filesystem import expand_user

HEADER_BYTE_COUNT = 32
# Pillow's other formats are excluded: some are not images, and EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000", "AVIF", "PSD", "QOI")
# In the other formats, additional frames are only previews or layers.
MULTI_FRAME_FORMATS = ("PNG", "GIF", "WEBP", "TIFF", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_BMP_HEADER_SIZES = (12, 40, 52, 56, 64, 108, 124)

# Most camera RAW files are TIFF containers whose first image is only a preview.
RAW_SUFFIXES = frozenset(
    (".3fr", ".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw")
)
IMAGE_SUFFIXES = RAW_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".webp", ".tif", ".tiff", ".bmp"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif", ".psd", ".qoi", ".heic", ".heif", ".hif"),
}


def detect_image_format(header: bytes) -> str | None:
    """Return Pillow's format name for a file that starts with `header`, or `None`."""
    if header[4:8] == b"ftyp" and any(brand in header[8:] for brand in _HEIC_BRANDS):
        return "HEIF"
    # Pillow accepts any file that starts with "BM" or "P1", which includes some text files.
    if header.startswith(b"BM"):
        bmp_header_size = int.from_bytes(header[14:18], "little")
        if bmp_header_size not in _BMP_HEADER_SIZES:
            return None
    if header.startswith(b"P") and not re.match(rb"P.\s+(#|\d+\s+\d)", header):
        return None
    for format_name, (_, accepts_header) in _get_pillow_readers().items():
        if accepts_header(header) is True:  # a string explains why the codec is unavailable
            return format_name
    return None


def get_image_reader(format_name: str) -> Callable[..., Image.Image]:
    """Return the Pillow class that parses the header of an open file in `format_name`."""
    if format_name == "HEIF":
        return import_optional("pillow_heif", "heic").HeifImageFile
    return _get_pillow_readers()[format_name][0]


@functools.cache
def _get_pillow_readers() -> dict[str, Any]:
    Image.init()
    return {name: Image.OPEN[name] for name in _FORMATS if name in Image.OPEN}


def is_image_file(path: PathLike) -> bool:
    """Return whether `path` is a regular file with an image suffix or an image signature."""
    file_path = Path(path)
    try:
        if not file_path.is_file():
            return False
        if file_path.suffix.lower() in IMAGE_SUFFIXES:
            return True
        with file_path.open("rb") as stream:
            return detect_image_format(stream.read(HEADER_BYTE_COUNT)) is not None
    except (OSError, ValueError):
        return False


def is_image_directory(path: PathLike) -> bool:
    """Return whether `path` is a directory with images, and no more text files than images."""
    directory = expand_user(path)
    if not directory.is_dir():
        return False
    file_paths = list_directory(directory).files
    text_count = sum(file_path.suffix.lower() in DOCUMENT_SUFFIXES for file_path in file_paths)
    # Stop early, because `is_image_file` may have to read each file.
    for image_count, _ in enumerate(filter(is_image_file, file_paths), 1):
        if image_count >= text_count:
            return True
    return False


def build_image_table(directory: PathLike) -> pl.DataFrame:
    """Return a sorted `path` column of the images under `directory`, which prefixes each path."""
    root = expand_user(directory)
    if not root.exists():
        raise ValueError(f"{directory} does not exist.")
    if not root.is_dir():
        raise ValueError(f"{directory} is not a directory.")
    listing = list_directory(root)
    listing.log_skipped_directories()
    image_paths = []
    non_image_count = 0
    for file_path in listing.files:
        if not is_image_file(file_path):
            non_image_count += 1
            continue
        posix_path = file_path.as_posix()
        escaped_path = os.fsencode(posix_path).decode(errors="backslashreplace")
        if escaped_path == posix_path:
            image_paths.append(posix_path)
        else:
            logger.warning("Skipped %s: its name is not UTF-8. Rename it.", escaped_path)
    if not image_paths:
        raise ValueError(f"The directory {directory} contains no images.")
    if non_image_count:
        logger.info("Skipped the files in %s that are not images: %d.", directory, non_image_count)
    return pl.DataFrame({"path": sorted(image_paths)})
