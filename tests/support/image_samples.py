"""Synthetic images, and edits that produce duplicates of them. The benchmarks also use these."""

import io
import string
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

SCENE_PATHS = [f"images/{seed}.png" for seed in range(4)]


def draw_scene(seed, size=(320, 240)):
    """Return a photograph-like image: colored polygons on a smooth background, with noise."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8)).resize(size)
    canvas = ImageDraw.Draw(image)
    for _ in range(40):
        center = rng.random(2) * size
        radius = rng.uniform(0.02, 0.2) * min(size)
        vertices = center + rng.uniform(-radius, radius, (4, 2))
        canvas.polygon(vertices.ravel().tolist(), fill=_generate_color(rng))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7)))
    noise = rng.normal(0, 3, (*pixels.shape[:2], 1))
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def draw_symmetric_scene(seed):
    """Return a scene that is horizontally and vertically symmetric, except for its noise."""
    pixels = np.asarray(draw_scene(1000 + seed, (120, 120)))
    pixels = np.hstack([pixels, pixels[:, ::-1]])
    pixels = np.vstack([pixels, pixels[::-1]])
    noise = np.random.default_rng(seed).normal(0, 3, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def draw_page(seed):
    """Return a full page of text, with the same layout for every `seed`."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (620, 877), (250, 249, 245))
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(12)
    for top in range(70, 800, 17):
        canvas.text((60, top), _generate_text(rng, 78), "black", font)
    return image


def draw_screenshot(seed):
    """Return an application window whose text depends on `seed`."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (960, 600), "white")
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(14)
    canvas.rectangle((0, 0, 960, 44), (40, 60, 110))
    canvas.rectangle((0, 45, 190, 600), (228, 230, 235))
    for row, item in enumerate(["Inbox", "Starred", "Sent", "Drafts", "Archive", "Bin"]):
        canvas.text((24, 70 + 32 * row), item, "black", font)
    for top in range(70, 560, 48):
        canvas.text((220, top), _generate_text(rng, rng.integers(40, 95)), (30, 30, 30), font)
        canvas.line((210, top + 32, 940, top + 32), (215, 215, 215))
    return image


def draw_invoice(seed):
    """Return an invoice whose number and total depend on `seed`."""
    image = Image.new("RGB", (850, 1100), "white")
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(14)
    canvas.rectangle((60, 60, 790, 130), (30, 90, 150))
    canvas.text((80, 75), "INVOICE", "white", ImageFont.load_default(36))
    canvas.text((60, 160), f"Number {1040 + seed}", "black", font)
    for row, item in enumerate(["Paper, A4", "Toner, black", "Staples", "Delivery"]):
        canvas.text((60, 260 + 40 * row), item, "black", font)
        canvas.line((60, 290 + 40 * row, 790, 290 + 40 * row), (150, 150, 150))
    canvas.text((660, 440), f"Total {118 + 37 * seed}.50", (190, 20, 20), font)
    return image


def draw_slide(seed):
    """Return a slide whose last word depends on `seed`."""
    gradient = np.linspace((20, 30, 70), (60, 40, 110), 540).round().astype(np.uint8)
    image = Image.fromarray(np.tile(gradient[:, None], (1, 960, 1)))
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(24)
    canvas.text((60, 50), "The year in review", "white", ImageFont.load_default(48))
    canvas.rectangle((60, 120, 900, 126), (240, 170, 40))
    last_word = _generate_text(np.random.default_rng(seed), 6)
    for row, line in enumerate(["Sales rose in every region", "Costs fell", f"Next: {last_word}"]):
        canvas.text((80, 180 + 50 * row), line, (230, 230, 240), font)
    return image


def draw_note(seed):
    """Return a white page with a few letters."""
    image = Image.new("RGB", (620, 877), "white")
    text = _generate_text(np.random.default_rng(seed), 8)
    ImageDraw.Draw(image).text((60, 70), text, "black", ImageFont.load_default(12))
    return image


def draw_logo(seed):
    """Return a ring that contains two letters, on white."""
    letters = string.ascii_uppercase[seed % 26] + "AKOTWSE"[seed % 7]
    image = Image.new("RGB", (300, 300), "white")
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((50, 50, 250, 250), outline=(20, 70, 160), width=10)
    canvas.text((150, 150), letters, (20, 70, 160), ImageFont.load_default(90), anchor="mm")
    return image


def draw_gradient(seed):
    """Return a linear gradient between two colors."""
    rng = np.random.default_rng(seed)
    start_color, end_color = _generate_color(rng), _generate_color(rng)
    gradient = np.linspace(start_color, end_color, 320).round().astype(np.uint8)
    return Image.fromarray(np.tile(gradient, (240, 1, 1)))


def draw_solid_color(seed):
    """Return an image filled with one of 27 colors, which include black and white."""
    color = tuple((0, 128, 255)[seed // divisor % 3] for divisor in (1, 3, 9))
    return Image.new("RGB", (200, 150), color)


IMAGE_FACTORIES = [
    draw_scene,
    draw_symmetric_scene,
    draw_page,
    draw_screenshot,
    draw_logo,
    draw_gradient,
    draw_solid_color,
]
# The descriptor alone cannot distinguish the images that one of these returns.
DOCUMENT_FACTORIES = [draw_invoice, draw_slide, draw_note]


def recompress_image(image, quality, format_name="JPEG"):
    buffer = io.BytesIO()
    image.save(buffer, format_name, quality=quality)
    return Image.open(buffer).convert("RGB")


def scale_image(image, scale, resample=Image.Resampling.LANCZOS):
    return image.resize([max(1, round(length * scale)) for length in image.size], resample)


EDITS = {
    "half size": lambda image: scale_image(image, 0.5),
    "enlarged": lambda image: scale_image(image, 1.3, Image.Resampling.BILINEAR),
    "160 pixels, square": lambda image: image.resize((160, 160)),
    "JPEG quality 30": lambda image: recompress_image(image, 30),
    "WebP quality 50": lambda image: recompress_image(image, 50, "WEBP"),
    "grayscale": lambda image: image.convert("L"),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated 90": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "rotated 180": lambda image: image.transpose(Image.Transpose.ROTATE_180),
    "combined": lambda image: recompress_image(
        scale_image(image, 0.6).convert("L").transpose(Image.Transpose.TRANSPOSE), 60
    ),
}


def write_scene_directory(parent):
    """Write four scenes and a corrupt file in `parent / "images"`, and an edit of scene 2."""
    (parent / "images").mkdir()
    for seed, path in enumerate(SCENE_PATHS):
        draw_scene(seed, (160, 120)).save(parent / path)
    (parent / "images/corrupt.jpg").write_bytes(b"\xff\xd8\xff")
    EDITS["mirrored"](draw_scene(2, (160, 120))).save(parent / "copy.jpg")


def write_duplicates(directory, image, edit_names):
    """Create `directory`, with `image` as original.jpg, and a file for each of `edit_names`."""
    directory.mkdir()
    image.save(directory / "original.jpg", quality=95)
    for edit_name in edit_names:
        EDITS[edit_name](image).save(directory / f"{edit_name}.jpg", quality=85)


def get_directory_names_by_group(table, group_column):
    """Return, for each group of scored rows, the concatenated names of its paths' directories."""
    groups = table.drop_nulls("score").partition_by(group_column)
    return sorted("".join(Path(path).parent.name for path in group["path"]) for group in groups)


def _generate_color(rng):
    return tuple(rng.integers(0, 256, 3).tolist())


def _generate_text(rng, length):
    return "".join(rng.choice(list("eeettaaooiinnsshrdlcumwfgypb      "), length))
