"""Tests of `open_image` with each format, color mode and orientation, and with invalid files."""

import io
import struct
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from costheta.encoders.image.decoding import MAX_PIXEL_COUNT, ImageReadError, open_image
from tests.support.image_samples import draw_scene

IMAGE = draw_scene(0, (96, 64))
PIXELS = np.asarray(IMAGE)
GRAY_PIXELS = np.asarray(IMAGE.convert("L"))
GRAY_PIXELS_16_BIT = GRAY_PIXELS.astype(np.uint16) * 257

# How a camera stores an upright image for each orientation tag, from the EXIF standard.
STORED_PIXELS = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def compute_mean_error(image, expected_pixels):
    assert image.mode == "RGB"
    assert image.size == expected_pixels.shape[1::-1]
    return np.abs(np.asarray(image, float) - np.atleast_3d(expected_pixels)).mean()


def encode_image(image, format_name):
    buffer = io.BytesIO()
    image.save(buffer, format_name)
    return buffer.getvalue()


def build_png_header(width, height):
    def build_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + build_chunk(header) + build_chunk(b"IDAT")


@pytest.fixture
def heic_path(tmp_path):
    """A HEIC file with EXIF orientation 6 and a misleading suffix."""
    pillow_heif = pytest.importorskip("pillow_heif")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(STORED_PIXELS[6])
    path = tmp_path / "a.jpg"
    pillow_heif.encode("RGB", image.size, image.tobytes(), path, quality=95, exif=exif.tobytes())
    return path


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED_PIXELS)
def test_open_image_applies_exif_orientation_once(tmp_path, orientation, format_name):
    path = tmp_path / "image"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {"quality": 98, "subsampling": 0} if format_name == "JPEG" else {"lossless": True}
    Image.fromarray(STORED_PIXELS[orientation]).save(path, format_name, exif=exif, **options)
    assert compute_mean_error(open_image(path), PIXELS) < 2
    assert compute_mean_error(open_image(open_image(path)), PIXELS) < 2
    with Image.open(io.BytesIO(path.read_bytes())) as unloaded_image:
        assert compute_mean_error(open_image(unloaded_image), PIXELS) < 2


@pytest.mark.parametrize(
    ("format_name", "image", "expected_pixels"),
    [
        ("JPEG", IMAGE.convert("CMYK"), PIXELS),
        ("TIFF", IMAGE.convert("CMYK"), PIXELS),
        ("TIFF", IMAGE.convert("LAB"), PIXELS),
        ("PNG", IMAGE.convert("RGBA"), PIXELS),
        ("PNG", IMAGE.convert("LA"), GRAY_PIXELS),
        ("PNG", Image.fromarray(GRAY_PIXELS_16_BIT), GRAY_PIXELS),
        ("PPM", Image.fromarray(GRAY_PIXELS_16_BIT), GRAY_PIXELS),
        ("TIFF", Image.fromarray(GRAY_PIXELS_16_BIT.astype(">u2")), GRAY_PIXELS),
        ("TIFF", Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 16), GRAY_PIXELS),
        ("TIFF", Image.fromarray(GRAY_PIXELS / np.float32(255)), GRAY_PIXELS),
        ("PPM", Image.fromarray(GRAY_PIXELS > 128), (GRAY_PIXELS > 128) * 255),
        ("GIF", IMAGE.convert("L"), GRAY_PIXELS),
        ("BMP", IMAGE, PIXELS),
        ("JPEG2000", IMAGE, PIXELS),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "mode", ""),
)
def test_open_image_preserves_colors_in_every_mode(tmp_path, format_name, image, expected_pixels):
    path = tmp_path / "wrong suffix.jpg"
    options = {"quality": 98} if format_name == "JPEG" else {}
    image.save(path, format_name, **options)
    assert compute_mean_error(open_image(path), expected_pixels) < 1.5


def test_open_image_applies_heic_orientation(heic_path):
    assert compute_mean_error(open_image(heic_path), PIXELS) < 6


def test_open_image_names_extra_without_heic_decoder(heic_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageReadError, match=r"costheta\[heic\]"):
        open_image(heic_path)


def test_open_image_composites_on_white_unless_foreground_is_white():
    opaque_mask = GRAY_PIXELS > 128
    rgba_pixels = np.dstack([PIXELS, opaque_mask * np.uint8(255)])
    expected_pixels = np.where(opaque_mask[..., None], PIXELS, 255)
    assert compute_mean_error(open_image(rgba_pixels), expected_pixels) == 0
    rgba_pixels[..., :3] = 255
    assert compute_mean_error(open_image(rgba_pixels), opaque_mask * 255) == 0


@pytest.mark.parametrize(
    "source", [PIXELS, PIXELS / 255, PIXELS.astype(int), PIXELS.transpose(2, 0, 1), IMAGE]
)
def test_open_image_copies_in_memory_source(source):
    image = open_image(source)
    assert compute_mean_error(image, PIXELS) == 0
    image.paste("red", (0, 0, 50, 50))
    assert np.array_equal(IMAGE, PIXELS)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG"])
def test_open_image_preserves_extent_with_min_side_length(tmp_path, format_name):
    original = draw_scene(1, (801, 609))  # one more than multiples of the JPEG block size
    original.save(tmp_path / "a", format_name, quality=95)
    reduced_image = open_image(tmp_path / "a", min_side_length=70)
    assert 70 <= reduced_image.height < 140
    expected_pixels = np.asarray(original.resize(reduced_image.size, Image.Resampling.BOX))
    assert compute_mean_error(reduced_image, expected_pixels) < 2.5


@pytest.mark.parametrize(
    ("file_name", "content", "reason"),
    [
        ("a.jpg", b"", "it is empty"),
        ("a.jpg", b"<html>Not found</html>", "not an image"),
        ("a.jpg", encode_image(IMAGE, "JPEG")[:-300], "truncated"),
        ("a.eps", encode_image(IMAGE, "EPS"), "not an image"),
        ("a.NEF", encode_image(IMAGE, "TIFF"), "RAW"),
        (
            "a.png",
            build_png_header(20_000, 20_000),
            f"20,000 x 20,000 .* limit is {MAX_PIXEL_COUNT:,}",
        ),
    ],
    ids=["empty", "HTML", "truncated", "PostScript", "RAW", "oversized"],
)
def test_open_image_names_path_and_reason_for_invalid_file(tmp_path, file_name, content, reason):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(ImageReadError, match=f"Cannot read .*{file_name}: .*{reason}"):
        open_image(tmp_path / file_name)


def test_open_image_rejects_invalid_source(tmp_path):
    for source, reason in [
        ("missing.jpg", "no such file"),
        (tmp_path, "not a file"),
        (GRAY_PIXELS[0], "shape"),
    ]:
        with pytest.raises(ImageReadError, match=reason):
            open_image(source)
    with pytest.raises(TypeError, match="got int"):
        open_image(7)


def test_open_image_preserves_pillow_limit_for_other_callers(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    IMAGE.save(tmp_path / "a.jpg")
    assert open_image(tmp_path / "a.jpg").size == IMAGE.size
    assert Image.MAX_IMAGE_PIXELS == 100
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / "a.jpg")


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP"])
def test_open_image_ignores_pillow_limit_in_every_decoder(tmp_path, monkeypatch, format_name):
    (tmp_path / "image").write_bytes(encode_image(IMAGE, format_name))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert open_image(tmp_path / "image").size == IMAGE.size


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM"])
def test_open_image_returns_rgb_or_one_line_error_for_corrupt_file(tmp_path, format_name):
    rng = np.random.default_rng(0)
    valid_content = encode_image(IMAGE, format_name)
    modes, error_line_counts = set(), set()
    for length in [len(valid_content)] * 20 + [*rng.integers(1, len(valid_content), 10)]:
        content = bytearray(valid_content[:length])
        content[rng.integers(min(length, 200))] ^= 1
        (tmp_path / "a").write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore"):
                modes.add(open_image(tmp_path / "a").mode)
        except ImageReadError as error:
            error_line_counts.add(str(error).count("\n") + 1)
    assert modes <= {"RGB"}
    assert error_line_counts == {1}
