"""Decode a path, a PIL image or an array as an upright RGB image.

`MAX_PIXEL_COUNT` replaces Pillow's size limit, which is lower than a phone sensor's resolution.
Pillow's only setting, `MAX_IMAGE_PIXELS`, is process-wide, so changing it would weaken the
application's other threads. The check itself is wrapped instead, and its behavior is unchanged
outside `override_pillow_limit`.
"""

import contextlib
import contextvars
import hashlib
import io
import os
import stat
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from costheta._typing import Array, ImageLike, PathLike
from costheta.io.images import (
    HEADER_BYTE_COUNT,
    MULTI_FRAME_FORMATS,
    RAW_SUFFIXES,
    detect_image_format,
    get_image_reader,
)
from costheta.storage.filesystem import expand_user

MAX_PIXEL_COUNT = 250_000_000  # the largest phone sensors have 200 million

_READ_BLOCK_BYTES = 1 << 20  # the decoder reacquires the GIL after each block
_EXCLUSIVE_DECODE_PIXEL_COUNT = 50_000_000  # larger images are decoded one at a time
_NEAR_WHITE_LEVEL = 224
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_large_image_lock = threading.Lock()
_user_image_lock = threading.Lock()  # an input may contain the same lazily loaded image twice
_is_overridden = contextvars.ContextVar("is_overridden", default=False)
_check_pillow_limit = Image._decompression_bomb_check


class ImageReadError(ValueError):
    """An image is unreadable or too large."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return "Cannot read {}: {}.".format(*self.args)


class DecodedImage(NamedTuple):
    """An RGB image, with the metadata that ranks it among its duplicates."""

    image: Image.Image
    size: tuple[int, int]  # before reduction and rotation
    bytes_per_pixel: float = 0.0  # 0 for an in-memory, palette or bilevel image
    has_camera_make: bool = False  # originals have this EXIF tag, and most exports do not
    is_animated: bool = False  # also true for a multi-page file
    later_frames: tuple[Image.Image, ...] = ()


def open_image(source: ImageLike, *, min_side_length: int | None = None) -> Image.Image:
    """Return `source` as a new RGB image, with its EXIF orientation applied.

    With `min_side_length`, the image may be downscaled, but no side to fewer pixels than that.
    """
    return decode_image(source, min_side_length).image


def decode_image(
    source: ImageLike, min_side_length: int | None, *, include_later_frames: bool = False
) -> DecodedImage:
    """Return the result of `open_image`, with metadata.

    With `include_later_frames`, an animation's middle and last frames are also decoded.
    """
    if isinstance(source, str | os.PathLike):
        with _open_file(source) as stream, override_pillow_limit():
            return _decode_file(stream, min_side_length, include_later_frames)
    if not isinstance(source, Image.Image) and not hasattr(source, "__array__"):
        raise TypeError(
            f"An image must be a path, a PIL image or an array; got {type(source).__name__}."
        )
    with _wrap_image_errors("the image"), override_pillow_limit():
        if isinstance(source, Image.Image):
            with _user_image_lock:
                _count_pixels(source)
                source.load()
            image = source
        else:
            image = _from_array(np.asarray(source))
        return DecodedImage(_to_upright_rgb(image, min_side_length), image.size)


def compute_content_digest(source: ImageLike) -> bytes:
    """Return the SHA-256 cache key of a file's bytes, or of an in-memory image's pixels."""
    if isinstance(source, str | os.PathLike):
        with _open_file(source) as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    image = open_image(source)
    return hashlib.sha256(b"%d wide" % image.width + image.tobytes()).digest()


def check_pixel_count(size: tuple[int, int]) -> int:
    """Return width * height. Raises `ValueError` if that exceeds `MAX_PIXEL_COUNT`."""
    width, height = size
    if width * height > MAX_PIXEL_COUNT:
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXEL_COUNT:,}. "
            "Downscale it"
        )
    return width * height


@contextlib.contextmanager
def override_pillow_limit() -> Iterator[None]:
    """Make Pillow's decoders enforce `MAX_PIXEL_COUNT`, in this thread only."""
    token = _is_overridden.set(True)
    try:
        yield
    finally:
        _is_overridden.reset(token)


def _check_active_limit(size: tuple[int, int], **options: Any) -> None:
    if _is_overridden.get():
        check_pixel_count(size)
    else:
        _check_pillow_limit(size, **options)


Image._decompression_bomb_check = _check_active_limit


@contextlib.contextmanager
def _wrap_image_errors(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ImageReadError(name, "there is no such file") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many exception types for corrupt files
        reason = getattr(error, "strerror", None) or str(error) or "it is corrupt"
        raise ImageReadError(name, " ".join(reason.split()).rstrip(".")) from error


@contextlib.contextmanager
def _open_file(path: PathLike) -> Iterator[io.BufferedReader]:
    with _wrap_image_errors(os.fspath(path)):
        file_path = expand_user(path)
        if not stat.S_ISREG(file_path.stat().st_mode):
            raise ValueError("it is not a file")
        if file_path.suffix.lower() in RAW_SUFFIXES:
            raise ValueError("camera RAW files are not supported. Export it as JPEG or TIFF")
        with file_path.open("rb") as stream:
            yield stream


def _decode_file(
    stream: io.BufferedReader, min_side_length: int | None, include_later_frames: bool
) -> DecodedImage:
    format_name = detect_image_format(stream.read(HEADER_BYTE_COUNT))
    byte_count = stream.seek(0, os.SEEK_END)
    if format_name is None:
        raise ValueError("it is corrupt, or not an image" if byte_count else "it is empty")
    stream.seek(0)
    image: Any = get_image_reader(format_name)(stream)
    stored_size = image.size
    pixel_count = _count_pixels(image)
    bytes_per_pixel = 0.0 if image.mode in ("1", "P") else byte_count / pixel_count
    content_box = None
    if min_side_length and format_name == "JPEG":
        _, content_box = image.draft(None, (min_side_length, min_side_length))
    image.decodermaxblock = _READ_BLOCK_BYTES
    is_large = _count_pixels(image) > _EXCLUSIVE_DECODE_PIXEL_COUNT
    with _large_image_lock if is_large else contextlib.nullcontext():
        first_frame = _to_upright_rgb(image, min_side_length, content_box)
        has_camera_make = bool(_get_exif_value(image, ExifTags.Base.Make))
        is_animated = format_name in MULTI_FRAME_FORMATS and image.is_animated
        later_frames = []
        if is_animated and include_later_frames:
            last_index = min(image.n_frames - 1, MAX_PIXEL_COUNT // pixel_count)
            for frame_index in sorted({(last_index + 1) // 2, last_index}):
                image.seek(frame_index)
                later_frames.append(_to_upright_rgb(image, min_side_length))
    return DecodedImage(
        image=first_frame,
        size=stored_size,
        bytes_per_pixel=bytes_per_pixel,
        has_camera_make=has_camera_make,
        is_animated=is_animated,
        later_frames=tuple(later_frames),
    )


def _count_pixels(image: Image.Image) -> int:
    """Return the pixel count of `image`. Raises `ValueError` if it is 0 or above the limit."""
    pixel_count = check_pixel_count(image.size)
    if not pixel_count:
        raise ValueError("it has no pixels")
    return pixel_count


def _to_upright_rgb(
    image: Image.Image,
    min_side_length: int | None,
    content_box: tuple[float, float, float, float] | None = None,
) -> Image.Image:
    """Return a new upright RGB image of the region `content_box`, by default all of `image`.

    A JPEG that is decoded at reduced scale ends at a fractional pixel, which the box records.
    """
    _count_pixels(image)
    # Load first, because the TIFF reader applies the orientation and then removes the tag.
    image.load()
    transposition = _EXIF_TRANSPOSITIONS.get(_get_exif_value(image, ExifTags.Base.Orientation))
    image = _to_opaque(image)
    content_box = content_box or (0, 0, *image.size)
    factor = max(1, min(image.size) // min_side_length) if min_side_length else 1
    if factor > 1 or content_box[2:] != image.size:
        image = image.reduce(factor)
        reduced_box = (0, 0, content_box[2] / factor, content_box[3] / factor)
        if reduced_box[2:] != image.size:
            image = image.resize(image.size, Image.Resampling.BICUBIC, reduced_box)
    image = image.convert("RGB")  # always a copy
    image.info = {}  # otherwise, decoding the result would apply the orientation again
    return image if transposition is None else image.transpose(transposition)


def _get_exif_value(image: Image.Image, tag: int) -> Any:
    with contextlib.suppress(Exception):  # corrupt EXIF data does not affect the pixels
        return image.getexif().get(tag)
    return None


def _to_opaque(image: Image.Image) -> Image.Image:
    """Return `image` in mode L or RGB, composited on white, or on black if it is near white."""
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_to_uint8(np.asarray(image)))
    if not image.has_transparency_data:
        mode = "L" if image.mode in ("1", "L") else "RGB"
        return image if image.mode == mode else image.convert(mode)
    foreground = image.convert("LA" if image.mode == "La" else "RGBA")
    composite = _composite_on_color(foreground, "white")
    is_near_white = np.min(composite.getextrema()) >= _NEAR_WHITE_LEVEL
    if is_near_white and np.ptp(foreground.getextrema()[-1]):  # the content is in the alpha channel
        return _composite_on_color(foreground, "black")
    return composite


def _composite_on_color(foreground: Image.Image, color: str) -> Image.Image:
    composite = Image.new("RGB", foreground.size, color)
    composite.paste(foreground, mask=foreground)
    return composite


def _from_array(pixels: Array) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] > 4 and pixels.shape[0] <= 4:
        pixels = pixels.transpose(1, 2, 0)  # from PyTorch's channels-first layout
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not has_image_shape or not pixels.size or pixels.dtype.kind not in "buif":
        raise ValueError(
            f"it is an array of {pixels.dtype} with shape {pixels.shape}. "
            "Pass a numeric array of shape (height, width) or (height, width, channels)"
        )
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else _to_uint8(pixels))


def _to_uint8(pixels: Array) -> Array:
    """Rescale `pixels` from the smallest standard range that contains them. Pillow would clip."""
    white_levels = (255, 4095, 65535) if pixels.dtype.kind in "iu" else (1, 255, 4095, 65535)
    scaled_pixels = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
    min_value = float(scaled_pixels.min())
    max_value = float(scaled_pixels.max())
    # Image filters overshoot, so values may exceed the range by 25% at either end.
    white_level = next((level for level in white_levels if max_value <= level * 1.25), max_value)
    black_level = min_value if min_value < -0.25 * white_level else 0.0
    scaled_pixels -= black_level
    scaled_pixels *= 255 / (white_level - black_level)
    scaled_pixels.round(out=scaled_pixels)
    scaled_pixels.clip(0, 255, out=scaled_pixels)
    return scaled_pixels.astype(np.uint8)
