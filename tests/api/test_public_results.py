"""The released result attributes, result columns, `info()` keys and implicit defaults, in Python.

Programs depend on these literals, so add entries as the API grows, but do not change or remove any.
"""

import json
import math

import numpy as np
import polars as pl
import pytest

import costheta as ct
from tests.support.public_samples import (
    ITEMS,
    RATINGS,
    RELEASED_COLUMNS,
    embed_images,
    make_image,
    make_scene,
)

CORPUS = [[1.0, 0], [3, 4], [0, 1]]
SCORES, LABELS = [0.95, 0.9, 0.8, 0.7, 0.6, 0.3], ["yes", "yes", "no", "yes", "no", "no"]


@pytest.fixture(scope="module")
def collection():
    return ct.Collection(ITEMS, on="title", id="sku")


@pytest.fixture(scope="module")
def recommender():
    return ct.Recommender(RATINGS, user="customer", item="sku", rating="stars", items=ITEMS)


def assert_attributes(result, **expected):
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(result, name), value, atol=1e-9, err_msg=name)


def embed_texts(texts):
    return np.array([[1.0, len(text)] for text in texts])


def embed_patches(images):
    """Return the pixels of each 8 x 8 patch as its features."""
    pixels = np.stack([np.asarray(image, np.float32) for image in images])
    image_count, height, width, _ = pixels.shape
    patches = pixels.reshape(image_count, height // 8, 8, width // 8, 8, 3).swapaxes(2, 3)
    return patches.reshape(image_count, height // 8, width // 8, -1)


def make_unit_vectors(cosines):
    """Return vectors with these cosines to the first axis, and no other axis in common."""
    cosines = np.array(cosines)
    return np.column_stack([cosines, np.diag(np.sqrt(1 - cosines**2))])


# Each entry's arguments are the `collection` and `recommender` fixtures.
RESULT_TABLES = {
    "search": lambda collection, _: collection.search("kettle"),
    "search explain": lambda collection, _: collection.search("kettle", explain=True),
    "similar": lambda collection, _: collection.similar("k1"),
    "similar explain": lambda collection, _: collection.similar("k1", explain=True),
    "search name collision": lambda *_: ct.Collection(ITEMS.with_columns(score=1)).search("kettle"),
    "match": lambda *_: ct.match(ITEMS, ITEMS, on="title"),
    "match explain": lambda *_: ct.match(ITEMS, ITEMS, on="title", explain=True),
    "match explain cosine": lambda *_: ct.match(
        ITEMS, ITEMS, on="title", explain=True, scoring="cosine"
    ),
    "match vectors": lambda *_: ct.match(CORPUS, CORPUS),
    "dedupe": lambda *_: ct.dedupe(ITEMS),
    "dedupe kept_only": lambda *_: ct.dedupe(ITEMS, kept_only=True),
    "dedupe against table": lambda *_: ct.dedupe(ITEMS, on="title", against=ITEMS),
    "dedupe against collection": lambda collection, _: ct.dedupe(
        ITEMS, on="title", against=collection
    ),
    "dedupe vectors": lambda *_: ct.dedupe(CORPUS),
    "cluster": lambda *_: ct.cluster(ITEMS, k=2),
    "calibrate": lambda *_: ct.calibrate(SCORES, LABELS).to_frame(),
    "calibrate curve": lambda *_: ct.calibrate(SCORES, LABELS).curve,
    "identify vectors": lambda *_: ct.identify(CORPUS, CORPUS, labels=[1, 2, 3], min_score=1).table,
    "recommend": lambda _, recommender: recommender.recommend("u1"),
    "recommend options": lambda _, recommender: recommender.recommend(
        "u1", explain=True, predict=True, popular=True
    ),
    "for_items": lambda _, recommender: recommender.for_items(["k1"]),
    "for_items explain": lambda _, recommender: recommender.for_items(["k1"], explain=True),
    "similar_items": lambda _, recommender: recommender.similar_items("k1"),
    "similar_users": lambda _, recommender: recommender.similar_users("u1"),
    "predict": lambda _, recommender: recommender.predict(["u1"], ["t1"]),
    "evaluate": lambda _, recommender: recommender.evaluate(),
    "pairs": lambda *_: ct.pairs(CORPUS, min_score=0.5).to_frame(),
}


@pytest.mark.parametrize("name", RESULT_TABLES)
def test_result_table_has_released_columns(name, collection, recommender):
    assert RESULT_TABLES[name](collection, recommender).columns == RELEASED_COLUMNS[name].split()


def test_why_column_has_released_fields():
    why = ct.match(["Smith"], ["Smyth"], min_score=0.1, explain=True)["why"][0]
    assert why.struct.fields == ["word", "matched", "share"]
    assert why.struct.unnest()["word", "matched"].rows() == [("smith", "smyth")]


def test_why_column_names_model_contribution_meaning():
    hits = ct.Collection(ITEMS, on="title", model=embed_texts).search("kettle", explain=True)
    assert {entry["word"] for entry in hits["why"][0]} == {"kettle", "(meaning)"}


def test_why_column_names_vector_contribution_vectors():
    table = pl.DataFrame({"title": ["kettle"], "vector": [[1.0, 2.0]]})
    matches = ct.match(table, table, on=["title", "vector"], explain=True)
    assert {entry["word"] for entry in matches["why"][0]} == {"kettle", "(vectors)"}


def test_matches_has_released_attributes():
    matches = ct.search([[1, 0], [0, 2]], CORPUS, min_score=0.5)
    assert isinstance(matches, ct.Matches)
    assert (len(matches), matches.shape) == (2, (2, 3))
    assert_attributes(matches, left=[0, 0, 1, 1], right=[0, 1, 2, 1], score=[1, 0.6, 1, 0.8])
    assert_attributes(matches, counts=[2, 2], rank=[1, 2, 1, 2])
    assert matches.where(matches.score < 1).right.tolist() == [1, 1]
    assert matches.to_sparse().toarray().tolist() == [[1, 0.6, 0], [0, 0.8, 1]]
    rows, scores = matches.to_arrays(3, fill=0)
    assert (rows[0].tolist(), scores[0].tolist()) == ([0, 1, -1], [1, 0.6, 0])


def test_hits_has_released_attributes():
    hits = ct.search([0, 2], CORPUS, k=2)[0]
    assert isinstance(hits, ct.Hits)
    assert_attributes(hits, right=[2, 1], score=[1, 0.8])
    assert list(hits) == [(2, 1.0), (1, 0.8)]


def test_calibration_has_released_attributes():
    result = ct.calibrate(SCORES, LABELS)
    assert isinstance(result, ct.Calibration)
    rates = {"precision": 0.75, "recall": 1, "f1": 6 / 7, "false_match_rate": 1 / 3, "miss_rate": 0}
    assert_attributes(result, threshold=0.65, **rates)
    assert list(result.intervals) == list(rates)
    assert result.intervals["precision"] == pytest.approx((0.1941, 0.9937), abs=1e-4)
    assert result.to_frame()["measure"].to_list() == ["threshold", *rates]


def test_explanation_has_released_attributes_for_vectors():
    result = ct.explain([3, 4], [2, 0])
    assert isinstance(result, ct.Explanation)
    assert_attributes(result, cosine=0.6, dot=6, norm_a=5, norm_b=2, euclidean=math.sqrt(17))
    assert_attributes(result, angle=math.acos(0.6), degrees=math.degrees(math.acos(0.6)))
    assert_attributes(result, a=[3, 4], b=[2, 0], unit_a=[0.6, 0.8], unit_b=[1, 0])
    assert_attributes(result, projection=[3, 0], shadow=3, unit_euclidean=math.sqrt(0.8))
    assert_attributes(result, shares=[0.6, 0], width=2, columns=[0, 1])
    assert result.reading and result.reading in " ".join(str(result).split())


def test_explanation_has_released_attributes_for_texts():
    result = ct.explain("tea for two, tea", "green tea for me", weighting="count")
    assert result.terms == ["tea", "for", "two", "green", "me"]
    assert result.words == pytest.approx({"tea": 0.408, "for": 0.204}, abs=1e-3)


def test_vocabulary_is_indexable_and_extensible():
    vectors, vocabulary = ct.vectorize(["red kettle", "red hat"], weighting="count")
    assert isinstance(vocabulary, ct.Vocabulary)
    assert vocabulary[:2] == ["red", "kettle"]
    queries, extended = vocabulary.encode(["blue hat"])
    assert extended[:] == ["red", "kettle", "hat", "blue"]
    assert queries.toarray().tolist() == [[0, 0, 1, 1]]
    assert extended.widen(vectors).toarray().tolist() == [[1, 1, 0, 0], [1, 0, 1, 0]]


def test_upsert_and_delete_return_released_counts():
    collection = ct.Collection(ITEMS[:2], on="title", id="sku")
    result = collection.upsert(ITEMS[1:4])
    assert (result.added, result.replaced) == tuple(result) == (2, 1)
    assert repr(result) == "Upserted(added=2, replaced=1)"
    assert collection.delete(["k1", "k2"]) == 2


def test_collection_counts_rows_and_blank_rows():
    collection = ct.Collection(pl.DataFrame({"title": ["kettle", None, "tent"]}))
    assert (len(collection), collection.blank_rows) == (3, 1)


def select_keys(actual, expected):
    """Return `actual` with only the keys of `expected`, at any depth, since keys may be added."""
    if not isinstance(expected, dict):
        return actual
    return {key: select_keys(actual[key], value) for key, value in expected.items()}


def test_collection_info_has_released_keys_when_saved(tmp_path):
    options = {"on": "title", "id": "sku", "stop_words": ["steel"], "model": embed_texts}
    info = ct.Collection.create(tmp_path, ITEMS, **options).info()
    expected = {
        "rows": 5,
        "columns": {"sku": "String", "title": "String"},
        "on": {"title": 1},
        "id": "sku",
        "words": {"stemmer": "english", "stop_words": ["steel"]},
        "model": {"kind": "text", "name": "a function", "width": 2},
        "segments": 1,
        "deleted_rows": 0,
        "format": 1,
    }
    assert select_keys(info, expected) == expected
    assert "the" in info["words"]["common_words"]
    assert 0 < info["bytes"] <= sum(path.stat().st_size for path in tmp_path.iterdir())


def test_collection_info_has_released_keys_for_vectors():
    info = ct.Collection(pl.DataFrame({"vector": CORPUS})).info()
    expected = {"rows": 3, "id": None, "vectors": {"widths": {"vector": 2}, "on_zero": "raise"}}
    assert select_keys(info, expected) == expected


def test_recommender_info_has_released_keys(recommender):
    expected = {"users": 6, "items": 5, "pairs": 18}
    expected |= {"blank_rows": 0, "blank_ratings": 0, "undescribed_items": 0}
    expected |= {"user": "customer", "item": "sku", "rating": "stars", "time": None}
    expected |= {"method": "item", "weighting": "liking", "neighbors": 30, "shrinkage": 20}
    expected |= {"scale": (1, 5)}
    assert select_keys(recommender.info(), expected) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "user"}, {"method": "user"}),
        ({"weighting": "centred"}, {"weighting": "centred", "shrinkage": 20}),
        ({"weighting": "plain"}, {"weighting": "plain", "shrinkage": 0}),
        ({"scale": "counts"}, {"scale": None}),
        ({"scale": "ratings"}, {"scale": (1, 5)}),
        ({"scale": (0, 10)}, {"scale": (0, 10)}),
    ],
)
def test_recommender_info_reports_released_option_values(options, expected):
    info = ct.Recommender(RATINGS, rating="stars", **options).info()
    assert select_keys(info, expected) == expected


def test_recommender_has_released_properties(recommender):
    assert recommender.user_ids.to_list() == ["u1", "u2", "u3", "u4", "u5", "u6"]
    assert recommender.item_ids.to_list() == ["b1", "k1", "k2", "t1", "t2"]
    assert sorted(recommender.items.rows()) == sorted(ITEMS.rows())


def test_write_pairs_returns_pair_count(tmp_path):
    assert ct.write_pairs(tmp_path, CORPUS, min_score=0.5).pairs == 2


def test_write_pairs_writes_released_files(tmp_path):
    ct.write_pairs(tmp_path, CORPUS, min_score=0.7)
    part_name = "pairs-000000000000-000000000000.parquet"
    names = {path.name for path in tmp_path.iterdir() if not path.name.startswith(".")}
    assert names == {"_SUCCESS", "_job.json", part_name}
    part = pl.read_parquet(tmp_path / part_name)
    assert part.schema == pl.Schema({"left": pl.Int64, "right": pl.Int64, "score": pl.Float64})
    assert part.rows() == [(1, 2, 0.8)]
    job = json.loads((tmp_path / "_job.json").read_text("utf-8"))
    expected = {"format": 1, "min_score": 0.7, "on_zero": "raise", "inputs": 1}
    # A job that the release started can be resumed only if the digest of its rows is the same.
    rows = ["ae91ea25e7cfedfeff27abe49d6a56feaf9639b5aa3b8ff90cd26eb05f1b78db", [[3]]]
    expected |= {"left rows": rows, "right rows": rows}
    assert select_keys(job, expected) == expected
    assert len(job["budget"]) == 2


def test_identify_returns_released_threshold_attributes():
    rng = np.random.default_rng(0)
    gallery = rng.normal(size=(301, 64))
    probes = gallery[[7, 300]] + rng.normal(0, 0.5, (2, 64))
    result = ct.identify(gallery[:300], probes, labels=[f"speaker {index}" for index in range(300)])
    assert result.table["status", "label"].rows() == [("known", "speaker 7"), ("unknown", None)]
    threshold = result.threshold
    assert threshold.min_score == pytest.approx(0.539591, abs=1e-6)
    assert threshold.false_match_rate == 0.01
    assert threshold.interval == pytest.approx((0, 0.0473), abs=1e-4)
    assert threshold.lowest_measurable == pytest.approx(2 / 300, rel=0.1)
    assert threshold.miss_rate is None
    cosines = np.triu(ct.matrix(gallery[:300]), 1)
    assert sorted(threshold.closest) == list(np.unravel_index(cosines.argmax(), cosines.shape))


def test_identify_returns_released_columns_and_statuses_with_face_model(tmp_path):
    paths = [tmp_path / f"{name}.png" for name in ("a", "b", "impostor", "small", "missing")]
    for seed, size in enumerate([96, 96, 96, 32]):
        make_image(seed, (size, size)).save(paths[seed])

    def detect_faces(image):
        return [((8, 16, 80, 88), [(30, 40), (60, 40), (45, 60)])] if image.width == 96 else []

    model = ct.FaceModel(detect_faces, embed_images, landmarks=[(8, 8), (24, 8), (16, 24)], side=32)
    probes = [*paths[1:], None]
    table = ct.identify(paths[:2], probes, labels=["a", "b"], min_score=0.99, model=model).table
    assert table.columns == RELEASED_COLUMNS["identify faces"].split()
    assert table["status"].to_list() == ["known", "unknown", "no face", "unreadable", "blank"]
    assert table["left", "top", "right", "bottom"].row(0) == (8, 16, 80, 88)


def test_locate_returns_released_attributes():
    result = ct.locate(make_image(0), make_scene(), k=1, min_size=60, model=embed_patches)
    assert result.boxes.columns == RELEASED_COLUMNS["locate"].split()
    assert result.boxes.row(0)[2:] == pytest.approx((48, 16, 112, 80), abs=4)
    assert (result.best_score, result.min_size) == (result.boxes["score"][0], 60)
    assert result.heat.ndim == 2
    assert 0 <= result.heat.min() < result.heat.max() <= 1


@pytest.mark.parametrize(("column_count", "min_score"), [(1, 0.5), (2, 0.6)])
def test_match_uses_released_min_score_by_default(column_count, min_score):
    names = ["a", "b"][:column_count]
    vectors = make_unit_vectors([1, min_score + 0.001, min_score - 0.001])
    table = pl.DataFrame(dict.fromkeys(names, vectors))
    assert ct.match(table[1:], table[:1], on=names)["left_row"].to_list() == [0]


def test_dedupe_uses_released_min_score_by_default_for_vectors():
    assert ct.dedupe(make_unit_vectors([1, 0.901, 0.899]))["group"].to_list() == [0, 0, 2]


def test_collection_search_weights_model_by_half_by_default():
    collection = ct.Collection(ITEMS, on="title", model=embed_texts)
    default, half, other = (
        collection.search("kettle", meaning=meaning)["score"].to_list()
        for meaning in (None, 0.5, 0.51)
    )
    assert default == half != other


def test_neighbors_transformer_finds_five_neighbors_by_default():
    pytest.importorskip("sklearn")
    from costheta.sklearn import NeighborsTransformer

    graph = NeighborsTransformer().fit_transform(np.random.default_rng(0).normal(size=(9, 3)))
    assert np.diff(graph.indptr).tolist() == [6] * 9  # each row also stores the sample itself
