"""The released environment variables and logger name, tested by their effect."""

import logging

import pytest

import costheta as ct
from tests.support.public_samples import ignore_model_import_warnings, make_image
from tests.support.public_samples import image_model as image_model

CACHE_VARIABLES = ["COSTHETA_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA"]


def test_thread_count_follows_released_precedence(monkeypatch):
    monkeypatch.delenv("COSTHETA_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert ct.thread_count() == 1
    monkeypatch.setenv("COSTHETA_THREADS", "7")
    assert ct.thread_count() == 7
    with ct.limit_threads(5):
        assert ct.thread_count() == 5


@ignore_model_import_warnings
@pytest.mark.parametrize(
    ("variables", "expected_directories"),
    [
        ({"COSTHETA_CACHE": "{root}/chosen", "XDG_CACHE_HOME": "{root}/xdg"}, {"chosen"}),
        ({"COSTHETA_CACHE": "off", "XDG_CACHE_HOME": "{root}/xdg"}, set()),
        ({"XDG_CACHE_HOME": "{root}/xdg", "LOCALAPPDATA": "{root}/local"}, {"xdg/costheta"}),
        ({"LOCALAPPDATA": "{root}/local"}, {"local/costheta"}),
        ({}, {"home/.cache/costheta"}),
    ],
)
def test_embedding_cache_is_written_to_released_directory(
    variables, expected_directories, image_model, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    for name in CACHE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in (dict.fromkeys(["HOME", "USERPROFILE"], "{root}/home") | variables).items():
        monkeypatch.setenv(name, value.format(root=tmp_path))
    make_image(0).save("image.png")
    ct.explain("image.png", "image.png", kind="image", model=image_model)
    directories = {path.parent.relative_to(tmp_path) for path in tmp_path.rglob("*.sqlite")}
    assert {directory.as_posix() for directory in directories} == expected_directories


@pytest.fixture
def table_records(caplog, monkeypatch):
    """Return the list of records that reach a handler on the logger `costheta.tables`."""
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("costheta.tables"), "handlers", [handler])
    with caplog.at_level(logging.INFO, "costheta.tables"):
        yield records


@pytest.mark.parametrize(
    "contents",
    [
        b"Stock report\n\nsku,title\nk1,kettle\nt1,tent\n",
        "sku,title\nk1,Caf\u00e9 cr\u00e8me et th\u00e9 glac\u00e9\n".encode("cp1252"),
    ],
    ids=["title above header", "detected encoding"],
)
def test_tables_logger_receives_info_when_file_is_irregular(contents, table_records, tmp_path):
    (tmp_path / "items.csv").write_bytes(contents)
    ct.dedupe(tmp_path / "items.csv")
    assert [record.levelname for record in table_records] == ["INFO"]
    assert "items.csv" in table_records[0].getMessage()


def test_tables_logger_receives_path_when_image_is_unreadable(table_records, tmp_path):
    make_image(0).save(tmp_path / "good.png")
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    ct.dedupe(tmp_path)
    assert ["broken.jpg" in record.getMessage() for record in table_records] == [True]
