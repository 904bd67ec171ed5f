"""Output files, directory listings and the differences between platforms."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import polars as pl
import pytest

import costheta as ct
from costheta.io.directories import list_directory
from costheta.storage import filesystem
from tests.support.command_runner import create_command_runner
from tests.support.image_samples import draw_scene

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return create_command_runner(monkeypatch, capsys)


@pytest.mark.parametrize("source", ["shards", "shards/*.parquet", "~/shards"])
@pytest.mark.parametrize(
    "template",
    [
        "dedupe {} --kept-only",
        "dedupe other.parquet --against {}",
        "match other.parquet {}",
        "cluster {}",
        "search {} 1,0",
    ],
)
def test_command_rejects_output_that_is_input_shard(run_command, monkeypatch, source, template):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(Path.cwd()))
    table = pl.DataFrame({"vector": [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]})
    for name in ("shards/part-0.parquet", "shards/part-1.parquet", "other.parquet"):
        table.write_parquet(name, mkdir=True)
    arguments = template.format(source).split()
    status, _, message = run_command(*arguments, "-o", "shards/part-1.parquet")
    assert (status, "is also an input" in message) == (2, True)
    assert pl.read_parquet("shards/part-1.parquet").equals(table)
    assert "part of the input" in run_command(*arguments, "-o", "shards/new.parquet")[2]
    assert run_command(*arguments, "-o", "result.parquet")[0] == 0


def test_command_rejects_write_protected_output_before_reading(run_command, monkeypatch):
    Path("result.csv").write_text("kept")
    # The superuser may write any file.
    monkeypatch.setattr(
        os, "access", lambda path, mode: (Path(path).name, mode) != ("result.csv", os.W_OK)
    )
    status, _, message = run_command("dedupe", "missing.csv", "-o", "result.csv")
    assert (status, "write-protected" in message) == (2, True)


@windows_only
def test_command_rejects_open_output_before_reading(run_command):
    with Path("result.csv").open("w"):
        status, _, message = run_command("dedupe", "missing.csv", "-o", "result.csv")
    assert (status, "another program has it open" in message) == (2, True)


@windows_only
def test_compact_raises_while_another_program_has_old_file_open(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "SHARING_TIMEOUT_SECONDS", 0.05)
    table = pl.DataFrame({"id": range(10), "text": ["kettle"] * 10})
    collection = ct.Collection.create(tmp_path, table, id="id")
    collection.delete(0)
    (old_path,) = tmp_path.glob("*.table.arrow")
    with old_path.open("rb"), pytest.raises(OSError, match="may contain deleted rows"):
        collection.compact()
    collection.compact()
    assert not old_path.exists()


@posix_only
@pytest.mark.parametrize(
    ("error_number", "expected_calls"), [(None, ["full"]), (errno.ENOTSUP, ["full", "fsync"])]
)
def test_sync_descriptor_prefers_full_fsync(monkeypatch, error_number, expected_calls):
    calls = []

    def record_fcntl(descriptor, command):
        assert (descriptor, command) == (7, 51)
        calls.append("full")
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(filesystem.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(filesystem.fcntl, "fcntl", record_fcntl)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    filesystem.sync_descriptor(7)
    assert calls == expected_calls
    error_number = errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        filesystem.sync_descriptor(7)


@posix_only
def test_map_file_retains_no_descriptor(tmp_path):
    (tmp_path / "data").write_bytes(b"x")
    descriptor_count = len(list(Path("/dev/fd").iterdir()))
    mappings = [filesystem.map_file(tmp_path / "data") for _ in range(50)]
    assert len(list(Path("/dev/fd").iterdir())) < descriptor_count + len(mappings)


@pytest.mark.parametrize("arguments", [["search", "rows.csv", "kettle"], ["compare", "1,2", "2,1"]])
def test_command_exits_quietly_when_stdout_is_closed(tmp_path, arguments):
    (tmp_path / "rows.csv").write_text("title\nkettle\n")
    command = [sys.executable, "-m", "costheta", *arguments]
    with subprocess.Popen(command, cwd=tmp_path, stdout=PIPE, stderr=PIPE, text=True) as process:
        process.stdout.close()
        message = process.stderr.read()
    assert (process.returncode, "Error" in message) == (1, False), message


def save_image(path, size=(96, 64)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    draw_scene(1, (96, 64)).resize(size).save(path, quality=92)


def list_kept_paths(source, **options):
    return ct.dedupe(source, **options).filter("keep")["path"].to_list()


@pytest.mark.parametrize(
    ("original_path", "copy_path"),
    [
        ("IMG_1.jpg", "IMG_1 (1).jpg"),
        ("IMG_1.jpg", "IMG_1 - Kopie.jpg"),
        ("IMG_1.jpg", "Copy of IMG_1.jpg"),
        ("album/IMG_1.jpg", "a/IMG_1 2.jpg"),
        ("album/IMG_1.jpg", "album copy/IMG_1.jpg"),
        ("Photos from 2019/IMG_1.jpg", "Trash/IMG_1.jpg"),
        ("Originals/IMG_1.jpg", "tmp/IMG_1.jpg"),
        ("trip/IMG_1.jpg", "backup/trip/IMG_1.jpg"),
    ],
)
def test_dedupe_keeps_original_of_identical_files(run_command, original_path, copy_path):
    save_image(f"photos/{original_path}")
    save_image(f"photos/{copy_path}")
    assert list_kept_paths("photos") == [f"photos/{original_path}"]


@pytest.mark.parametrize("directory", ["#recycle", "@Recycle", "#snapshot/1", ".Trash-1000/files"])
def test_dedupe_never_prefers_file_in_trash(run_command, directory):
    paths = [f"photos/{directory}/1.jpg", "photos/album/IMG_1.jpg"]
    save_image(paths[0], size=(192, 128))
    save_image(paths[1])
    assert ct.dedupe("photos")["path"].to_list() == paths[1:]
    assert list_kept_paths(pl.DataFrame({"path": paths}), kind="image") == paths[1:]


@pytest.mark.parametrize(
    "directory",
    ["#1 favourites", "@home", "trash pickup", "library", "Recycler", "ui.componentlibrary"],
)
def test_list_directory_includes_ordinary_directory(run_command, directory):
    save_image(f"photos/{directory}/1.jpg")
    assert list_directory(Path("photos")).files == [Path(f"photos/{directory}/1.jpg")]


@pytest.mark.parametrize("name", ["Photos Library.photoslibrary", "Previews.lrdata", "private"])
def test_dedupe_skips_and_lists_directory(run_command, monkeypatch, name):
    def scan_directory(path, real_scandir=os.scandir):
        if Path(path).name == "private":  # the superuser ignores a mode of 0
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real_scandir(path)

    save_image("Pictures/export/beach.jpg")
    save_image(f"Pictures/{name}/0A1B.jpg", size=(192, 128))
    monkeypatch.setattr(os, "scandir", scan_directory)
    status, output, message = run_command("dedupe", "Pictures")
    assert (status, output.splitlines()[1:]) == (0, ["Pictures/export/beach.jpg,0,1.0,true"])
    assert message.count(name) == 1


def test_list_directory_does_not_follow_link_or_junction(tmp_path):
    save_image(tmp_path / "photos/album/1.jpg")
    target, link = tmp_path / "photos/album", tmp_path / "photos/a"
    if sys.platform == "win32":
        import _winapi

        try:
            _winapi.CreateJunction(str(target), str(link))
        except OSError as error:
            pytest.skip(f"cannot create a junction: {error}")
    else:
        link.symlink_to(target)
    assert list_directory(tmp_path / "photos") == ([target / "1.jpg"], {link: "it is a link"})


def test_dedupe_compares_documents_by_text_alone(tmp_path):
    texts = {
        "a.md": "Descale the kettle",
        "b.md": "Adjust the gears",
        "old/z.md": "Descale the kettle",
    }
    (tmp_path / "old").mkdir()
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert ct.dedupe(tmp_path)["group"].to_list() == [0, 1, 0]


@posix_only
def test_dedupe_never_prefers_link_into_trash(run_command):
    save_image("photos/#recycle/1.jpg", size=(192, 128))
    save_image("photos/IMG_1.jpg")
    Path("photos/a.jpg").symlink_to("#recycle/1.jpg")
    assert list_kept_paths("photos") == ["photos/IMG_1.jpg"]


def test_collection_skips_and_lists_unreadable_document(tmp_path, monkeypatch, caplog):
    def read_bytes(path, real_read_bytes=Path.read_bytes):
        if path.name == "private.md":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real_read_bytes(path)

    for name in ("private.md", "public.md"):
        (tmp_path / name).write_text("kettle")
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    assert ct.Collection(tmp_path).to_frame()["path"].to_list() == ["public.md"]
    assert "private.md" in caplog.text
