"""Scenes that contain a known template, for tests of `locate`."""

import itertools

from tests.support.image_samples import draw_scene

TEMPLATE = draw_scene(1, (200, 160))


def create_scene(*boxes):
    """Return a 320 x 240 scene with `TEMPLATE` pasted into each (left, top, right, bottom) box."""
    scene = draw_scene(2, (320, 240))
    for left, top, right, bottom in boxes:
        scene.paste(TEMPLATE.resize((right - left, bottom - top)), (left, top))
    return scene


def compute_iou(first_box, second_box):
    """Return the intersection over union of two boxes, by counting pixels."""
    first_pixels, second_pixels = (
        set(itertools.product(range(left, right), range(top, bottom)))
        for left, top, right, bottom in (first_box, second_box)
    )
    return len(first_pixels & second_pixels) / len(first_pixels | second_pixels)
