"""Tests of image file detection and listing."""

import os
import sys

import pytest

from costheta.io.images import build_image_table, is_image_directory
from tests.support.image_samples import draw_scene

IMAGE = draw_scene(0, (96, 64))


def test_build_image_table_lists_images_by_suffix_or_signature(tmp_path):
    image_names = ["a/deep/c.JPG", "b.png", "no suffix", "wrong suffix.txt"]
    hidden_names = ["._b.png", ".hidden/x.png", "Thumbs.db", "@eaDir/small.jpg"]
    for name in image_names + hidden_names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        IMAGE.save(tmp_path / name, "JPEG")
    (tmp_path / "empty.jpg").write_bytes(b"")
    (tmp_path / "cars.csv").write_text("BMW,Munich,1916\n")
    (tmp_path / "tasks").write_text("P1 3 things to do\n")
    if sys.platform != "win32":
        (tmp_path / "a/loop").symlink_to(tmp_path)
        (tmp_path / "dangling.jpg").symlink_to(tmp_path / "missing")
        os.mkfifo(tmp_path / "pipe.jpg")
    expected_paths = sorted((tmp_path / name).as_posix() for name in [*image_names, "empty.jpg"])
    assert build_image_table(tmp_path).to_dict(as_series=False) == {"path": expected_paths}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode file names")
def test_build_image_table_logs_non_utf8_file_name(tmp_path, caplog):
    for name in (b"caf\xe9.png", b"ascii.png"):
        IMAGE.save(tmp_path / os.fsdecode(name))
    assert build_image_table(tmp_path)["path"].to_list() == [str(tmp_path / "ascii.png")]
    assert r"caf\xe9.png: its name is not UTF-8" in caplog.text


def test_build_image_table_rejects_directory_without_images(tmp_path):
    with pytest.raises(ValueError, match="no images"):
        build_image_table(tmp_path)


def test_is_image_directory_compares_image_and_text_counts(tmp_path):
    assert not is_image_directory(tmp_path)
    IMAGE.save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("Its caption")
    assert is_image_directory(tmp_path)
    assert not is_image_directory(tmp_path / "a.png")
    (tmp_path / "b.md").write_text("Another text")
    assert not is_image_directory(tmp_path)
