"""`costheta locate`."""

import sys

import pytest
from PIL import Image

from costheta.tasks.locate import DEFAULT_MIN_SCORE
from tests.support.command_runner import assert_command_error, create_command_runner
from tests.support.locate_samples import TEMPLATE, compute_iou, create_scene

HEADER = "rank,score,left,top,right,bottom"


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    return create_command_runner(monkeypatch, capsys)


def test_locate_command_reports_and_draws_box_after_exif_orientation(run_command):
    pytest.importorskip("transformers")
    expected_box = (150, 20, 270, 116)
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate clockwise to display
    stored_scene = create_scene(expected_box).transpose(Image.Transpose.ROTATE_90)
    stored_scene.save("scene.jpg", exif=exif, quality=90)
    TEMPLATE.resize((1000, 800)).save("larger than the scene.png")
    status, stdout, stderr = run_command(
        "locate", "larger than the scene.png", "scene.jpg", "--min-size=70", "--heat-map=heat.png"
    )
    header, row = stdout.splitlines()
    assert (status, header) == (0, HEADER)
    box = tuple(map(int, row.split(",")[2:]))
    assert compute_iou(box, expected_box) > 0.8 and "1 detection." in stderr
    heat_map = Image.open("heat.png")
    assert heat_map.size == (320, 240) and heat_map.getpixel((box[0], 70)) == (0, 255, 128)
    assert heat_map.getpixel((210, 68))[0] > heat_map.getpixel((60, 180))[0] + 40


def test_locate_command_prints_only_header_for_absent_object(run_command):
    pytest.importorskip("transformers")
    TEMPLATE.save("template.png")
    create_scene().save("scene.png")
    status, stdout, stderr = run_command("locate", "template.png", "scene.png", "--min-size", "70")
    assert (status, stdout) == (0, HEADER + "\n")
    assert "Not found" in stderr and f"--min-score {DEFAULT_MIN_SCORE}" in stderr


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("scene.png", "also an input"),
        ("heat.csv", r"heat\.csv.*\.png, \.jpg"),
        ("no/heat.png", r"Cannot write no.heat\.png: .*(folder|directory)"),
    ],
)
def test_locate_command_checks_heat_map_path_before_reading_inputs(run_command, path, pattern):
    TEMPLATE.save("scene.png")
    result = run_command("locate", "missing.png", "scene.png", "--heat-map", path)
    assert_command_error(result, pattern)


def test_locate_command_names_missing_extra(run_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    TEMPLATE.save("template.png")
    result = run_command("locate", "template.png", "template.png")
    assert_command_error(result, r"costheta\[models\]")
