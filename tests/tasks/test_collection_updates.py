"""A change replaces only the rows and cells that its source names, and a copy keeps settings."""

import json
import os
import re
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from costheta.tasks.collection import storage_backends
from tests.support.command_runner import create_command_runner
from tests.support.image_samples import draw_scene

PRODUCTS = pl.DataFrame(
    {
        "sku": ["K1", "L1", "T1"],
        "title": ["Steel kettle", "Desk lamp", "Iron teapot"],
        "price": [25, 40, 15],
        "tags": [["kitchen"], None, ["kitchen", "tea"]],
    }
)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line, checks its status and returns its stderr."""
    monkeypatch.chdir(tmp_path)
    run_arguments = create_command_runner(monkeypatch, capsys)

    def run_command_line(command_line, expected_status=0):
        result = run_arguments(*command_line.split())
        assert result.status == expected_status, result.stderr
        return result.stderr

    return run_command_line


def count_vowels(texts):
    return [[1 + text.count(vowel) for vowel in "aeiou"] for text in texts]


@pytest.mark.parametrize("on", ["title", "vector"])
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_upsert_matches_dict_update_with_random_columns(tmp_path, on, is_saved, seed):
    rng = np.random.default_rng(seed)
    schema = {"id": pl.Int64, "title": pl.String, "price": pl.Int64, "vector": pl.List(pl.Float64)}

    def generate_row(row_id):
        price = [None, int(rng.integers(100))][rng.integers(2)]
        title, vector = f"item {rng.integers(1000)}", rng.random(3).tolist()
        return {"id": row_id, "title": title, "price": price, "vector": vector}

    expected = {row_id: generate_row(row_id) for row_id in range(8)}
    collection = ct.Collection(pl.DataFrame(list(expected.values()), schema), on=on, id="id")
    if is_saved:
        collection.save(tmp_path)
    for _ in range(8):
        batches = []
        for ids in rng.permutation(12)[:6].reshape(2, 3).tolist():
            names = ["id", *(name for name in list(schema)[1:] if rng.random() < 0.5)]
            if on not in names and not expected.keys() >= set(ids):
                names.append(on)
            batches.append(pl.DataFrame(list(map(generate_row, ids)), schema)[names])
            for row in batches[-1].to_dicts():
                expected[row["id"]] = expected.pop(row["id"], dict.fromkeys(schema)) | row
        collection.upsert(batches)
        deleted_id = list(expected)[rng.integers(len(expected))]
        collection.delete(expected.pop(deleted_id)["id"])
        assert collection.to_frame().to_dicts() == list(expected.values())


def test_add_keeps_cells_of_missing_columns(run_command):
    ct.Collection.create("shop", PRODUCTS, on="title", id="sku")
    Path("update.csv").write_text("SKU,Title\nK1,Glass kettle\nM1,Mug\n")
    run_command("add shop update.csv")
    Path("prices.csv").write_text("sku,price\nL1,39.5\nT1,\n")
    run_command("add shop prices.csv")
    assert ct.Collection.open("shop").to_frame().rows() == [
        ("K1", "Glass kettle", 25.0, ["kitchen"]),
        ("M1", "Mug", None, None),
        ("L1", "Desk lamp", 39.5, None),
        ("T1", "Iron teapot", None, ["kitchen", "tea"]),
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_add_keeps_cells_of_absent_json_keys(run_command, suffix):
    ct.Collection.create("shop", PRODUCTS, on="title", id="sku")
    updates = [
        {"sku": "K1", "Price": 30},
        {"sku": "L1", "title": "Floor lamp"},
        {"sku": "T1", "tags": None},
        {"sku": "M1", "title": "Mug"},
    ]
    text = json.dumps(updates) if suffix == ".json" else "\n".join(map(json.dumps, updates))
    Path(f"update{suffix}").write_text(text)
    run_command(f"add shop update{suffix}")
    assert ct.Collection.open("shop").to_frame().rows() == [
        ("K1", "Steel kettle", 30, ["kitchen"]),
        ("L1", "Floor lamp", 40, None),
        ("T1", "Iron teapot", 15, None),
        ("M1", "Mug", None, None),
    ]


def test_upsert_keeps_cells_of_every_type_and_name():
    columns = {
        "^name.*$": ["a", "b"],
        "": [b"\x00", b"\xff"],
        "category": pl.Series(["x", "y"], dtype=pl.Categorical),
        "enum": pl.Series(["x", "y"], dtype=pl.Enum(["x", "y"])),
        "struct": [{"a": 1, "b": [1.5]}, None],
        "array": pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)),
        "decimal": pl.Series(["1.25", None]).cast(pl.Decimal(9, 2)),
        "time": pl.Series([1, 2]).cast(pl.Datetime("ns", "Asia/Tokyo")),
        "null": [None, None],
    }
    table = pl.DataFrame({"id": [1, 2], "title": ["kettle", "lamp"], **columns})
    collection = ct.Collection(table, on="title", id="id")
    collection.upsert(pl.DataFrame({"id": [2, 3, 1], "title": ["lamp", "mug", "kettle"]}))
    assert collection.to_frame()[[2, 0]].equals(table)
    assert collection.to_frame().row(1)[2:] == (None,) * len(columns)


def test_upsert_rejects_new_id_without_searched_column():
    collection = ct.Collection(PRODUCTS, on="title", id="sku")
    with pytest.raises(ValueError, match=r"'title'.* row 1\b.*'new'"):
        collection.upsert(pl.DataFrame({"sku": ["K1", "new"], "price": [1, 2]}))
    assert_frame_equal(collection.to_frame(), PRODUCTS)


def test_upsert_reuses_embeddings_when_searched_columns_are_missing(tmp_path):
    collection = ct.Collection.create(tmp_path, PRODUCTS, on="title", id="sku", model=count_vowels)
    expected = collection.search("kettle")["sku", "score"]
    ct.Collection.open(tmp_path).upsert(pl.DataFrame({"sku": ["K1"], "price": [30]}))  # no model
    collection.refresh()
    assert_frame_equal(collection.search("kettle")["sku", "score"], expected)


@pytest.mark.parametrize("middle_command", ["info c", "compact c", "index c -o c --replace"])
def test_add_does_not_reuse_removed_row_id(run_command, middle_command):
    np.save("a.npy", np.eye(3))
    np.save("b.npy", np.ones((1, 3)))
    for command_line in ("index a.npy -o c", "remove c 2", middle_command, "add c b.npy"):
        run_command(command_line)
    assert ct.Collection.open("c").to_frame()["row"].to_list() == [0, 1, 3]


def write_documents(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read_documents(directory):
    return dict(ct.Collection.open(directory).to_frame().select("path", "text").rows())


@pytest.mark.parametrize("second_source", ["b", "b_saved"])
def test_add_keeps_documents_with_equal_names_in_two_directories(run_command, second_source):
    write_documents({"a/README.md": "kettle", "a/sub/x.md": "lamp", "b/README.md": "bicycle"})
    run_command("index a -o c")
    run_command("index b -o b_saved")
    run_command(f"add c {second_source}")
    expected = {"README.md": "kettle", "sub/x.md": "lamp", "../b/README.md": "bicycle"}
    assert read_documents("c") == expected
    write_documents({"a/sub/x.md": "desk lamp", "b/README.md": "gears"})
    for source_path in ("a/sub", "./a/../b/"):
        assert run_command(f"add c {source_path}").startswith("Added 0 rows and replaced 1.")
    assert read_documents("c") == expected | {"sub/x.md": "desk lamp", "../b/README.md": "gears"}


@pytest.mark.parametrize(
    ("relocate", "collection_path", "source_path"),
    [
        (lambda: Path("project").rename("moved"), "moved/c", "moved/a"),
        (lambda: shutil.copytree("project", "copied"), "copied/c", "copied/a"),
        (lambda: Path("project/c").rename("c"), "c", "project/a"),
        (lambda: Path("project/a").rename("b"), "project/c", "b"),
    ],
    ids=["project_moved", "project_copied", "collection_moved", "source_renamed"],
)
def test_add_replaces_document_after_move(run_command, relocate, collection_path, source_path):
    write_documents({"project/a/README.md": "kettle"})
    run_command("index project/a -o project/c")
    relocate()
    for text in ("steel kettle", "mug"):
        write_documents({f"{source_path}/README.md": text})
        run_command(f"add {collection_path} {source_path}")
        assert read_documents(collection_path) == {"README.md": text}


def test_base_directory_is_stored_under_documented_keys(run_command):
    write_documents({"a/README.md": "kettle"})
    run_command("index a -o c")
    entry = json.loads(Path("c/costheta.json").read_bytes())["contents"]["base_directory"]
    assert entry == {
        "path": (Path.cwd() / "a").as_posix(),
        "saved_at": (Path.cwd() / "c").as_posix(),
    }


def test_upsert_keeps_documents_with_equal_names_in_memory(run_command):
    write_documents({"a/README.md": "kettle", "b/README.md": "bicycle", "c/README.md": "lamp"})
    collection = ct.Collection("a", id="path")
    assert collection.upsert(["b", "c"]) == (2, 0)


def test_add_keeps_both_documents_when_collection_moves_next_to_directory_of_same_name(run_command):
    write_documents({"a/docs/README.md": "kettle", "b/docs/README.md": "bicycle"})
    run_command("index a/docs -o a/c")
    Path("a/c").rename("b/c")
    run_command("add b/c b/docs")
    run_command("add b/c a/docs")
    assert read_documents("b/c") == {"README.md": "kettle", "../../b/docs/README.md": "bicycle"}


def test_add_keeps_both_documents_when_base_directory_is_deleted(run_command):
    write_documents({"a/README.md": "kettle", "b/README.md": "bicycle"})
    run_command("index a -o c")
    shutil.rmtree("a")
    run_command("add c b")
    assert read_documents("c") == {"README.md": "kettle", "../b/README.md": "bicycle"}


@pytest.fixture
def index_without_base_directory(run_command, monkeypatch):
    def run_index(arguments):
        with monkeypatch.context() as patch:
            patch.setattr(storage_backends, "encode_base_directory", lambda *_: None)
            run_command(f"index {arguments}")

    return run_index


def test_add_without_base_directory_rejects_unrelated_document(
    run_command, index_without_base_directory
):
    common_files = {"LICENSE.md": "permission is granted", "CONDUCT.md": "be kind"}
    for directory, text in {"a": "descale the kettle", "b": "adjust bicycle gears"}.items():
        files = common_files | {"README.md": text}
        write_documents({f"{directory}/{name}": contents for name, contents in files.items()})
    index_without_base_directory("a -o old")
    run_command("index b -o new")
    for arguments in ("old b", "old new", "new old"):
        assert "'README.md'" in run_command(f"add {arguments}", expected_status=2)
    write_documents({"a/README.md": "descale the kettle monthly"})
    run_command("add old a")  # a revision, from which the base directory is recorded
    run_command("add old b")
    documents = read_documents("old")
    assert documents["README.md"] == "descale the kettle monthly"
    assert documents["../b/README.md"] == "adjust bicycle gears"


def test_add_without_base_directory_accepts_rewrite_among_many_matches(
    run_command, index_without_base_directory
):
    write_documents({f"a/{index}.md": f"text{index}" for index in range(11)})
    index_without_base_directory("a -o c")
    write_documents({"a/0.md": "rewritten"})
    assert run_command("add c a").startswith("Added 0 rows and replaced 11.")


IMAGES = {"a": draw_scene(0, (96, 64)), "b": draw_scene(1, (96, 64))}


@pytest.fixture
def enter_directory(run_command, tmp_path, monkeypatch):
    """Save a different image as `images/1.png` under each of `a` and `b`."""
    for name, image in IMAGES.items():
        Path(name, "images").mkdir(parents=True)
        image.save(f"{name}/images/1.png")
    return lambda name: monkeypatch.chdir(tmp_path / name)


def find_image_paths(collection_directory, name):
    hits = ct.Collection.open(collection_directory).search(IMAGES[name], min_score=0.999)
    return hits["path"].to_list()


def test_add_keeps_images_with_equal_relative_paths(run_command, enter_directory):
    enter_directory("a")
    run_command("index images -o ../saved")
    enter_directory("b")
    run_command("add ../saved images")
    assert find_image_paths("../saved", "a") == ["images/1.png"]
    assert find_image_paths("../saved", "b") == [(Path.cwd() / "images/1.png").as_posix()]
    assert ct.dedupe("../saved")["keep"].to_list() == [True, True]
    assert ct.match("../saved", "../a/images")["left_row"].to_list() == [0]
    run_command("dedupe ../saved --min-score -1 -o ../report.html")
    thumbnails = re.findall(r'data:image/jpeg[^"]+', Path("../report.html").read_text("utf-8"))
    assert len(set(thumbnails)) == 2


def test_add_replaces_image_under_any_equivalent_path(run_command, enter_directory):
    enter_directory("a")
    run_command("index images -o ../saved")
    collection = ct.Collection.open("../saved")
    assert collection.upsert(Path("images").absolute()) == (0, 1)
    for directory, source in [
        ("a/images", "."),
        ("b", "../a/images/1.png"),
        ("b", collection.path),
    ]:
        enter_directory(directory)
        assert collection.upsert(source) == (0, 1)
    assert find_image_paths(collection.path, "a") == ["images/1.png"]


@pytest.mark.parametrize("state", ["present", "missing", "corrupt"])
@pytest.mark.parametrize("working_directory", ["a", "b"])
def test_upsert_of_caption_keeps_image_vector(enter_directory, state, working_directory):
    enter_directory("a")
    collection = ct.Collection.create("../saved", "images", id="path")
    if state == "missing":
        Path("images/1.png").unlink()
    elif state == "corrupt":
        Path("images/1.png").write_bytes(b"corrupt")
    enter_directory(working_directory)
    collection.upsert(pl.DataFrame({"path": ["images/1.png"], "caption": ["beach"]}))
    assert find_image_paths(collection.path, "a") == ["images/1.png"]


def test_upsert_embeds_only_json_rows_that_supply_path(enter_directory):
    table = pl.DataFrame({"sku": ["A", "B"], "path": ["a/images/1.png"] * 2})
    collection = ct.Collection.create("saved", table, id="sku", kind="image")
    shutil.rmtree("a")
    Path("update.json").write_text('[{"sku":"A","price":9},{"sku":"B","path":"b/images/1.png"}]')
    collection.upsert("update.json")
    assert collection.search(list(IMAGES.values()), min_score=0.999)["sku"].to_list() == ["A", "B"]


def test_add_and_index_copy_vectors_of_deleted_images(run_command, enter_directory):
    for name in IMAGES:
        run_command(f"index {name} -o {name}_saved")
        shutil.rmtree(name)
    run_command("add a_saved b_saved")
    run_command("index a_saved -o a_saved --replace --kind image --on path")
    for name in IMAGES:
        assert find_image_paths("a_saved", name) == [f"{name}/images/1.png"]


def test_add_without_base_directory_rejects_unrelated_image(
    run_command, enter_directory, index_without_base_directory
):
    enter_directory("a")
    index_without_base_directory("images -o ../saved")
    assert run_command("add ../saved images").startswith("Added 0 rows and replaced 1.")
    enter_directory("b")
    index_without_base_directory("images -o other")
    for source in ("images", "other"):
        assert "'images/1.png'" in run_command(f"add ../saved {source}", expected_status=2)


def test_add_rejects_saved_documents_for_image_collection(run_command, enter_directory):
    write_documents({"docs/README.md": "kettle"})
    run_command("index docs -o texts")
    run_command("index a -o saved")
    assert re.search("texts.*documents", run_command("add saved texts", expected_status=2))


def test_add_appends_collection_of_numbered_vectors(run_command):
    for name, vectors in {"a": np.eye(2), "b": -np.eye(2)}.items():
        np.save(f"{name}.npy", vectors)
        run_command(f"index {name}.npy -o {name}")
    run_command("add a b")
    assert ct.Collection.open("a").to_frame().rows() == [
        (0, [1, 0]),
        (1, [0, 1]),
        (2, [-1, 0]),
        (3, [0, -1]),
    ]


GERMAN_OPTIONS = {"on": {"title": 2}, "id": "sku", "language": "german", "stop_words": ["und"]}


@pytest.mark.parametrize(
    ("original_options", "arguments", "changed_options"),
    [
        (GERMAN_OPTIONS, "", {}),
        (GERMAN_OPTIONS | {"stem": False}, "", {}),
        (GERMAN_OPTIONS, "--language english", {"language": "english"}),
        (GERMAN_OPTIONS, "--stop-words lamp", {"stop_words": ["lamp"]}),
        (GERMAN_OPTIONS, "--on title,sku --id title", {"on": ["title", "sku"], "id": "title"}),
        ({"on": "vector", "on_zero": "skip"}, "", {}),
        ({"on": "vector", "on_zero": "skip"}, "--on-zero zero", {"on_zero": "zero"}),
    ],
)
def test_index_copies_settings_except_overrides(
    run_command, original_options, arguments, changed_options
):
    table = PRODUCTS.with_columns(vector=pl.Series([[1.0, 2.0], [0.0, 0.0], [2.0, 1.0]]))
    ct.Collection.create("a", table, **original_options)
    run_command(f"index a -o b {arguments}")
    expected = ct.Collection(table, **original_options | changed_options).info()
    assert ct.Collection.open("b").info().items() >= expected.items()


def test_index_copies_embeddings_without_model(run_command):
    original = ct.Collection.create("a", PRODUCTS, on="title", id="sku", model=count_vowels)
    original.delete("K1")
    run_command("index a -o b")
    copy = ct.Collection.open("b", model=count_vowels)
    assert_frame_equal(copy.search("teapots"), original.search("teapots"), check_exact=True)
    assert "function" in run_command("index a -o c --on sku", expected_status=2)


def list_permissions(directory):
    statuses = (path.stat() for path in Path(directory).iterdir() if path.suffix != ".lock")
    return {(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) for status in statuses}


@pytest.mark.skipif(sys.platform == "win32", reason="files inherit the directory's ACL")
@pytest.mark.parametrize("mode", [0o600, 0o660], ids=oct)
def test_commits_and_copies_keep_permissions(run_command, mode):
    ct.Collection.create("c", PRODUCTS, on="title", id="sku")
    for path in Path("c").iterdir():
        path.chmod(mode)
        if os.geteuid() == 0:
            os.chown(path, 12345, 54321)
    expected = list_permissions("c")
    ct.Collection.open("c").upsert(PRODUCTS)
    ct.Collection.open("c").save("saved")
    for command_line in ("remove c K1", "compact c", "index c -o copy", "index c -o c --replace"):
        run_command(command_line)
    for directory in ("c", "saved", "copy"):
        assert list_permissions(directory) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="files inherit the directory's ACL")
def test_recommender_copy_keeps_permissions(run_command):
    ct.Recommender(pl.DataFrame({"user": [1, 1, 2], "item": [1, 2, 1]})).save("private")
    for path in Path("private").iterdir():
        path.chmod(0o600)
    Path("private").chmod(0o700)
    run_command("recommend private --save copy")
    assert list_permissions("copy") == list_permissions("private")
    assert stat.S_IMODE(Path("copy").stat().st_mode) == 0o700
