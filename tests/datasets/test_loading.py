"""How the loader interprets ambiguous sources, and what the tasks infer from them."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import costheta as ct
from costheta.datasets.loading import load_dataset
from tests.support.public_samples import make_image

SHOP = pl.DataFrame({"sku": ["a", "b"], "title": ["bouilloires", "bottes"], "note": ["x", "y"]})


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("paths", [["typo.csv"], ["shop.csv", "typo"], ["shop.csv", "typo.csv"]])
def test_collection_rejects_mistyped_path_instead_of_indexing_it_as_text(paths):
    SHOP.write_csv("shop.csv")
    with pytest.raises(ValueError, match=r"typo\S* does not exist"):
        ct.Collection(paths)


def test_dedupe_compares_list_of_file_names_as_texts():
    SHOP.write_csv("shop.csv")
    assert ct.dedupe(["shop.csv", "shop.csv"])["text"].to_list() == ["shop.csv", "shop.csv"]


def test_collection_copy_keeps_stored_settings_except_given_arguments():
    ct.Collection(SHOP, on="title", id="sku", language="french", stop_words=["le"]).save("saved")
    original = ct.Collection.open("saved").info()
    assert ct.Collection("saved").info()["words"] == original["words"]
    copy = ct.Collection.create("copy", "saved", on="note", stem=False).info()
    assert (copy["on"], copy["id"]) == ({"note": 1.0}, "sku")
    assert copy["words"] == original["words"] | {"stemmer": None}


def test_collection_copy_reuses_embeddings_of_function_model():
    embedded_texts = []

    def embed_texts(texts):
        embedded_texts.extend(texts)
        return [[len(text), 7] for text in texts]

    original = ct.Collection(SHOP, on="title", model=embed_texts)
    embedded_texts.clear()
    copy = ct.Collection(original)
    assert embedded_texts == []
    assert copy.search("bottes").equals(original.search("bottes"))


@pytest.mark.parametrize("file_name", ["rows.jsonl", "rows.parquet"])
def test_search_skips_missing_vectors_but_rejects_zero_vectors(file_name):
    write = pl.DataFrame.write_ndjson if file_name.endswith("l") else pl.DataFrame.write_parquet
    write(pl.DataFrame({"vector": [[1.0, 0], None, [-1.0, 0]]}), file_name)
    assert ct.search([1, 0], file_name).right.tolist() == [0, 2]
    assert ct.Index(file_name).search([1, 0]).right.tolist() == [0, 2]
    with pytest.raises(ct.ZeroVectorError, match="queries"):
        ct.search([0, 0], file_name)
    write(pl.DataFrame({"vector": [[1.0, 0], None, [0.0, 0]]}), file_name)
    with pytest.raises(ct.ZeroVectorError, match="row 2"):
        ct.search([1, 0], file_name)


def test_search_treats_numeric_frame_as_matrix():
    frame = pl.DataFrame({"x": [0.0, 2], "y": [1.0, 0]})
    for source in (frame, frame.to_pandas(), frame.to_arrow()):
        assert ct.search([1, 0], source, k=1).right.tolist() == [1]


def test_dedupe_accepts_images_in_memory():
    images = [make_image(0), make_image(1), None, make_image(0, (64, 64))]
    assert ct.dedupe(images)["group"].to_list() == [0, 1, 2, 0]


def test_collection_rejects_images_in_memory():
    with pytest.raises(TypeError, match="pass their paths"):
        ct.Collection([make_image(0)])


def test_saved_images_open_from_another_directory_if_relative_to_their_table(tmp_path, monkeypatch):
    (tmp_path / "album").mkdir()
    for name in "ab":
        make_image(0).save(f"album/{name}.png")
    pl.DataFrame({"file": ["a.png", " b.png"]}).write_parquet("album/list.parquet")
    collection = ct.Collection.create("saved", "album/list.parquet", kind="image")
    assert (collection.blank_rows, collection.base_directory) == (0, tmp_path / "album")
    monkeypatch.chdir(tmp_path.parent)
    assert ct.dedupe(tmp_path / "saved")["group"].to_list() == [0, 0]


@pytest.mark.parametrize(
    "run_task",
    [
        lambda **options: ct.match("cities.csv", "cities.csv", **options)["left_item"],
        lambda **options: ct.dedupe("cities.csv", **options)["item"],
        lambda **options: ct.cluster("cities.csv", k=1, **options)["item"],
        lambda **options: ct.Collection("cities.csv", **options).to_frame()["item"],
        lambda **options: ct.Recommender("cities.csv", **options).item_ids,
    ],
)
def test_task_decodes_source_with_given_encoding(run_task, tmp_path):
    (tmp_path / "cities.csv").write_text("user,item\n1,Łódź\n", encoding="cp1250")
    assert run_task(encoding="cp1250").to_list() == ["Łódź"]


def test_recommender_infers_rating_column_unless_disabled():
    ratings = pl.DataFrame(
        {
            "user": [*"aabbcc", "new"],
            "item": ["good", "bad"] * 3 + ["good"],
            "rating": [5, 1] * 3 + [5],
        }
    )
    assert ct.Recommender(ratings).recommend("new")["item"].to_list() == []
    assert ct.Recommender(ratings, rating=False).recommend("new")["item"].to_list() == ["bad"]


def test_load_dataset_rejects_unsupported_type():
    with pytest.raises(TypeError, match="has type set"):
        ct.dedupe({"a", "b"})


def test_collection_refuses_sparse_matrix_that_is_too_large_when_dense():
    from scipy import sparse

    with pytest.raises(ct.TooLargeError, match="Index"):
        ct.Collection(sparse.eye_array(1 << 20, dtype=np.float32, format="csr"))


def test_load_dataset_returns_polars_frame_of_text_cells_for_csv(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n01,NA\n")
    dataset = load_dataset("x.csv", "table")
    assert dataset.to_native_frame(dataset.frame).to_dicts() == [{"a": "01", "b": "NA"}]


@pytest.fixture
def write_image_tables():
    """Write two directories whose tables list different images under the same relative path."""
    for seed, name in enumerate("ab"):
        Path(name).mkdir()
        make_image(seed).save(f"{name}/1.png")
        pl.DataFrame({"id": [name], "path": ["1.png"]}).write_parquet(f"{name}/list.parquet")


@pytest.mark.usefixtures("write_image_tables")
def test_dedupe_does_not_resolve_paths_against_another_shards_directory():
    result = ct.dedupe("*/list.parquet", on="path", kind="image")
    assert result["keep"].to_list() == [True, True]


@pytest.mark.usefixtures("write_image_tables")
def test_upsert_keeps_equal_relative_paths_of_two_tables_apart():
    collection = ct.Collection.create("saved", "a/list.parquet", kind="image", id="id")
    collection.upsert("b/list.parquet")
    assert ct.dedupe("saved")["keep", "score"].rows() == [(True, 1), (True, 1)]
    assert collection.search("b/1.png", k=1)["id", "score"].rows() == [("b", 1)]


@pytest.mark.usefixtures("write_image_tables")
def test_dedupe_reads_images_of_listed_collections_from_their_own_directories():
    first, second = (ct.Collection(f"{name}/list.parquet", kind="image") for name in "ab")
    assert ct.dedupe([first, second, first])["group"].to_list() == [0, 1, 0]


def test_dedupe_keeps_default_columns_of_listed_sources():
    table = pl.DataFrame({"title": ["kettle", "kettle"], "note": ["red one", "something else"]})
    assert ct.dedupe([ct.Collection(table, on="title")])["group"].to_list() == [0, 0]
    indexed = table.to_pandas().set_index("note")
    assert ct.dedupe([indexed[:1], indexed[1:]])["group"].to_list() == [0, 0]


def test_collection_of_listed_collections_keeps_settings_and_rejects_duplicate_ids():
    first, second = (ct.Collection(row, id="sku", language="french") for row in SHOP.iter_slices(1))
    merged = ct.Collection([first, second])
    assert (merged.id, merged.info()["words"]) == ("sku", first.info()["words"])
    assert merged.to_frame().equals(SHOP)
    with pytest.raises(ValueError, match="id 'a' in rows 0 and 1"):
        ct.Collection([first, first])


def test_create_indexes_column_that_only_later_shard_has():
    Path("shards").mkdir()
    SHOP.drop("note")[:1].write_parquet("shards/1.parquet")
    SHOP[1:].write_parquet("shards/2.parquet")
    assert ct.Collection.create("saved", "shards", on="note").search("y")["sku"].to_list() == ["b"]


@pytest.mark.parametrize("path", ["missing.png", "~nobody9 said.txt"])
def test_collection_rejects_missing_file_among_paths(path):
    make_image(0).save("a.png")
    with pytest.raises(ValueError, match="does not exist"):
        ct.Collection(["a.png", path])


def test_dedupe_concatenates_path_objects_of_tables():
    SHOP.write_csv("shop.csv")
    assert ct.dedupe([Path("shop.csv")] * 2, on="title")["group"].to_list() == [0, 1, 0, 1]


def test_pairs_ignores_column_of_files_without_columns():
    np.save("rows.npy", np.eye(2))
    pl.DataFrame({"x": [[0.0, 1]], "y": [[1.0, 0]]}).write_parquet("rows.parquet")
    assert ct.pairs(ct.Files("rows.parquet", "x"), ct.Files("rows.npy", "x")).right.tolist() == [1]


def test_identify_accepts_series_as_one_probe():
    probe = pl.Series([0.0, 1])
    for source in (probe, probe.to_pandas()):
        result = ct.identify(np.eye(2), source, labels=["a", "b"], min_score=0.5)
        assert result.table["label"].to_list() == ["b"]


@pytest.mark.parametrize("paths", ["rows.jsonl", ["rows.jsonl", "rows.jsonl"], "saved"])
def test_collection_searches_column_that_files_names(paths):
    table = pl.DataFrame({"title": ["kettle"], "x": [[0.0, 1]], "y": [[1.0, 0]]})
    table.write_ndjson("rows.jsonl")
    ct.Collection(table).save("saved")
    assert ct.Collection(ct.Files(paths, "y")).on == {"y": 1.0}
