"""`Recommender`: input parsing, result frames, errors and serialization."""

import datetime
import pickle
import shutil
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import costheta as ct
from tests.support.paths import DATA_DIRECTORY, REPOSITORY_ROOT

RATINGS_PATH = REPOSITORY_ROOT / "examples" / "ratings.csv"
CATALOGUE_PATH = REPOSITORY_ROOT / "examples" / "catalogue.csv"


def create_table(*rows, column_names=("user", "item", "rating")):
    return pl.DataFrame(rows, column_names[: len(rows[0])], orient="row", infer_schema_length=None)


@pytest.fixture(scope="module")
def example_recommender():
    return ct.Recommender(RATINGS_PATH, rating="stars", items=CATALOGUE_PATH)


@pytest.mark.parametrize(
    ("column_name", "values", "expected_scale"),
    [
        ("rating", [5, 1, 1, 1, 2], (1, 5)),
        ("value", [0.5, 3, 4.5], (1, 5)),
        ("rating", [4, 5, 4], (1, 5)),
        ("rating", [-1, 2, 4, 5], (1, 5)),
        ("Book-Rating", [0, 0, 0, 7, 9], (1, 10)),
        ("rating", [1, 4, 7], (1, 7)),
        ("score", [20, 70, 85, 100], (1, 100)),
        ("rating", [-9.5, 2, 10], (-10, 10)),
        ("vote", [1, -1, 1], (-1, 1)),
        ("rating", [0, 1, 1], (0, 1)),
        ("rating", [True, False], (0, 1)),
        ("thumb", ["Up", "down ", None], (0, 1)),
        ("rating", ["3,5", "4", "n/a"], (1, 5)),
        ("playCount", [5, 4, 3], None),
        ("rating", [1, 3, 4000], None),
        ("rating", [1, 2, 2, 15, 40], None),
        ("n", [1, 1, 1, 2, 3], None),
        ("rating", [1] * 80 + [2] * 15 + [3] * 5, None),
        ("rating", [1, 1], None),
    ],
)
def test_recommender_infers_scale_from_name_and_values(column_name, values, expected_scale):
    table = pl.DataFrame({"user": range(len(values)), "item": 0, column_name: values}, strict=False)
    assert ct.Recommender(table, rating=column_name).info()["scale"] == expected_scale


@pytest.mark.parametrize("method", ["item", "user"])
@pytest.mark.parametrize(
    ("high", "low", "column_name"),
    [(5, 2, "r"), (9, 5, "r"), (1, 0, "r"), (1, -1, "r"), (5, None, "r"), (70, -2, "quantity")],
)
def test_recommender_counts_low_rating_as_interaction_without_preference(
    high, low, column_name, method
):
    rows = [("me", "loved", high), ("me", "hated", low)]
    rows += [("a", item, high) for item in ("loved", "good", "hated")] + [("a", "awful", low)]
    rows += [("b", "hated", high), ("b", "more of the hated", high)]
    table = create_table(*rows, column_names=("user", "item", column_name))
    recommender = ct.Recommender(table, rating=column_name, method=method)
    assert recommender.recommend("me")["item"].to_list() == ["good"]
    assert recommender.similar_items("awful").is_empty()


def test_recommender_infers_scale_without_row_of_totals():
    table = create_table(("1", "a", 5), ("2", "a", 2), ("2", "b", 5), ("Total", None, 12))
    assert ct.Recommender(table, rating="rating").info()["scale"] == (1, 5)


def test_recommender_sums_repeated_counts_and_events():
    events = create_table((1, "a"), (1, "b"), (2, "a"), (1, "a"), (3, "b"), (1, "a"))
    counts = create_table(
        (1, "a", 2), (1, "b", 1), (2, "a", 1), (3, "b", 1), (1, "a", 1), (1, "b", None)
    )
    for recommender in (
        ct.Recommender(events, weighting="plain"),
        ct.Recommender(counts, rating="rating", scale="counts", weighting="plain"),
    ):
        assert recommender.similar_items("a")["score"].to_list() == pytest.approx([3 / 20**0.5])


@pytest.mark.parametrize(
    "timestamps",
    [
        [30, 10, 40, None, 5],
        ["30", "9", "40", "", "5"],
        ["2024-03-01", "2024-02-01 09:30", "2024-04-01", None, "2020-01-01"],
        [datetime.date(2024, month, 1) for month in (3, 2, 4, 1, 1)],
    ],
)
def test_recommender_keeps_latest_of_repeated_ratings(timestamps):
    table = create_table((1, "a", 5), (1, "a", 4), (1, "a", None), (1, "a", 2), (2, "a", 3))
    table = table.with_columns(when=pl.Series(timestamps))
    table = pl.concat([table, table.tail(1).with_columns(item=pl.lit("b"))])

    def recover_rating(**options):
        recommender = ct.Recommender(table, rating="rating", weighting="plain", **options)
        return recommender.recommend(1)["score"][0] / recommender.similar_items("a")["score"][0]

    assert (recover_rating(), recover_rating(time="when")) == pytest.approx((2, 5))


def test_recommend_matches_string_ids_by_stripped_text():
    table = create_table(("007", "01"), ("007", "1"), ("7", "01"), ("7 ", "x"), ("", "x"))
    recommender = ct.Recommender(table)
    assert recommender.recommend(7)["user", "item"].rows() == [("7", "1")]
    assert recommender.recommend("007")["user", "item"].rows() == [("007", "x")]
    assert recommender.info()["blank_rows"] == 1


@pytest.mark.parametrize("user_id", [3, -4, 2**62 + 1])
def test_recommend_matches_integer_ids_in_any_container(user_id):
    recommender = ct.Recommender(create_table((user_id, 10), (1, 10), (1, 20), (None, 20)))
    scalars = [user_id, str(user_id), np.int64(user_id)]
    containers = [[user_id], np.array([user_id]), {user_id}, pa.array([user_id])]
    for query in scalars + containers:
        assert recommender.recommend(query)["user", "item"].rows() == [(user_id, 20)]


def test_recommend_matches_float_ids_by_integer_value():
    recommender = ct.Recommender(create_table((1.0, 10), (2.0, 10), (2.0, 20), (float("nan"), 30)))
    for query in (1, 1.0, "1"):
        assert recommender.recommend(query).row(0)[:2] == (1.0, 20)


def test_recommend_matches_binary_uuids():
    first, second = uuid.UUID(int=1), uuid.UUID(int=2**100)
    table = create_table((first.bytes, 1), (second.bytes, 1), (second.bytes, 2))
    recommender = ct.Recommender(table)
    for query in (first, str(first), first.bytes):
        assert recommender.recommend(query)["user", "item"].rows() == [(first.bytes, 2)]


def test_recommend_breaks_ties_independently_of_row_order_and_id_dtype():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"user": rng.integers(25, size=90), "item": rng.integers(120, size=90)})
    expected = ct.Recommender(table, neighbors=2).recommend(k=2)
    assert expected.select("user", "score").is_duplicated().any()
    for dtype in (pl.String, pl.Float64, pl.UInt8):
        result = ct.Recommender(table.reverse().cast(dtype), neighbors=2).recommend(k=2)
        assert result.schema["item"] == dtype
        assert_frame_equal(result.cast(expected.schema), expected, check_exact=True)


def test_recommender_returns_pandas_frames_with_input_dtypes():
    user_ids = [0, "guest", "guest"]
    frame = pd.DataFrame({"who": user_ids, "sku": pd.array([5, 5, 6], "Int32"), "other": 1.5})
    original_frame = frame.copy()
    items = pd.DataFrame({"sku": [6], "title": ["Six"]})
    recommender = ct.Recommender(frame, user="who", items=items)
    result = recommender.recommend(0, explain=True)
    assert result[["user", "item", "title"]].to_numpy().tolist() == [[0, 6, "Six"]]
    assert (result["item"].dtype, list(result["because"][0])) == ("Int32", [5])
    assert recommender.similar_users(frame["who"][:1])["user"].tolist() == [user_ids[1]]
    pd.testing.assert_frame_equal(frame, original_frame)


def test_recommender_returns_arrow_tables_with_input_dtypes():
    item_ids = pa.array(list("xxy")).dictionary_encode()
    table = pa.table({"userId": ["a", "b", "b"], "movieId": item_ids})
    result = ct.Recommender(table).recommend(explain=True)
    assert result.schema.types[:2] == table.schema.types
    assert result.select(["user", "item", "because"]).to_pylist() == [
        {"user": "a", "item": "y", "because": ["x"]}
    ]


def test_recommender_queries_name_unknown_ids(example_recommender):
    for method_name in ("recommend", "similar_users", "similar_items", "for_items"):
        with pytest.raises(ValueError, match=r"no (user|item) '1001' in column"):
            getattr(example_recommender, method_name)("1001")
    with pytest.raises(ValueError, match="no item 'x'"):
        example_recommender.for_items(["01001", "x"])
    with pytest.raises(ValueError, match="no item 'x'"):
        example_recommender.predict("c01", "x")


def test_recommend_warns_when_only_some_users_are_unknown(example_recommender):
    with pytest.warns(UserWarning, match="no user 'x', 'y' in .*popular=True"):
        result = example_recommender.recommend(["x", "c02", "y"])
    assert_frame_equal(result, example_recommender.recommend("c02"))


def test_recommender_finds_no_neighbors_for_unrated_item(example_recommender):
    assert example_recommender.similar_items("06001").is_empty()
    result = example_recommender.for_items(["06001", "01001", "01001"])
    assert_frame_equal(result, example_recommender.for_items("01001"))


def test_recommender_keeps_schema_for_empty_query(example_recommender):
    recommender = example_recommender
    options = {"explain": True, "predict": True, "popular": True}
    assert recommender.recommend([], **options).schema == recommender.recommend(**options).schema
    expected_schema = recommender.for_items("01001", explain=True).schema
    assert recommender.for_items([], explain=True).schema == expected_schema
    assert recommender.similar_items([]).schema == recommender.similar_items().schema


def test_recommend_marks_popular_items_and_excludes_history():
    rows = [(1, "a", 5), (1, "b", 5), (2, "a", 5), (3, "a", 1), (3, "c", 1), (4, "c", 1)]
    recommender = ct.Recommender(create_table(*rows), rating="rating")
    result = recommender.recommend([9, 2, 3], popular=True, explain=True, predict=True)
    assert result["user", "item", "rank", "popular", "because"].rows() == [
        (9, "a", 1, True, []),
        (9, "b", 2, True, []),
        (2, "b", 1, False, ["a"]),
        (3, "b", 1, True, []),
    ]
    assert result["score"][:2].to_list() == [0.5, 0.25]
    assert result["predicted"].is_null().to_list() == [True, True, False, False]
    filtered = recommender.recommend("guest", popular=True, where={"item": {"!=": "a"}})
    assert filtered["user", "item"].rows() == [("guest", "b")]


def test_recommend_applies_where_before_top_k(example_recommender):
    unfiltered = example_recommender.recommend("c02", k=100)
    assert unfiltered["category"][0] != "outdoor"
    expected = unfiltered.filter(category="outdoor").head(1).drop("rank")
    for where in ({"category": "outdoor"}, pl.col("sku").str.starts_with("05")):
        result = example_recommender.recommend("c02", k=1, where=where)
        assert_frame_equal(result.drop("rank"), expected)


def test_for_items_joins_items_table_by_id():
    items = pl.DataFrame({"id": ["3", "2"], "score": [30, 20]})
    recommender = ct.Recommender(create_table((1, 1), (1, 2), (1, 3), (1, 4)), items=items)
    result = recommender.for_items(1)
    assert result.columns == ["item", "rank", "ct_score", "score"]
    assert result["item", "score"].rows() == [(2, 20), (3, 30), (4, None)]
    assert recommender.for_items(1, where=[False, True])["item"].to_list() == [2]


def test_for_items_enforces_only_maximum_of_scale(example_recommender):
    result = example_recommender.for_items({"01001": 5, "01005": 0.5})
    assert_frame_equal(result, example_recommender.for_items({"01001": 5, "01005": 1}))
    with pytest.raises(ValueError, match="basket has a rating of 50, but the scale is 1 to 5"):
        example_recommender.for_items({"01001": 50})


SMALL_TABLE = create_table((1, "a", 5), (1, "b", 3), (2, "a", 4))


@pytest.mark.parametrize(
    ("table", "options", "pattern"),
    [
        (SMALL_TABLE.rename({"user": "x"}), {}, 'which of the columns .* user="COLUMN"'),
        (SMALL_TABLE, {"rating": "ratings"}, "Did you mean 'rating'"),
        (SMALL_TABLE, {"item": "user"}, "'user' is selected for both user and item"),
        (SMALL_TABLE.clear(), {}, "No row has both"),
        (SMALL_TABLE.with_columns(item=[1, 2]), {}, "'item' has dtype List"),
        (create_table((1, 1, "5"), (1, 2, "good")), {"rating": "rating"}, "'good' in row 1"),
        (create_table((1, 1, 5.0), (1, 2, np.inf)), {"rating": "rating"}, "inf in row 1"),
        (create_table(*[(1, 1, 4)] * 200, (1, 2, 99)), {"rating": "rating"}, "99 in row 200"),
        (create_table((1, 1, 0), (1, 2, None)), {"rating": "rating"}, "is positive feedback"),
        (SMALL_TABLE, {"rating": "rating", "scale": (1, 4)}, "5 in row 0, outside the scale"),
        (SMALL_TABLE, {"rating": "rating", "scale": "stars"}, "scale must be .*got 'stars'"),
        (SMALL_TABLE, {"rating": False, "scale": (1, 5)}, 'scale requires .*rating="COLUMN"'),
        (
            SMALL_TABLE,
            {"rating": False, "weighting": "centred"},
            'weighting="centred" requires ratings',
        ),
        (SMALL_TABLE, {"method": "both"}, "method must be .*got 'both'"),
        (SMALL_TABLE, {"neighbors": 0}, "neighbors must be .*got 0"),
        (SMALL_TABLE, {"shrinkage": -1}, "shrinkage must be .*got -1"),
        (SMALL_TABLE, {"items": pl.DataFrame({"item": ["a", "b", "a"]})}, "'a' in rows 0 and 2"),
        (SMALL_TABLE, {"items": pl.DataFrame({"item": ["z"]})}, "none of the items"),
        (SMALL_TABLE, {"items": pl.DataFrame({"p": ["a"], "q": ["b"]})}, "item_id="),
        (SMALL_TABLE, {"item_id": "sku"}, 'item_id="sku" .*requires items'),
    ],
)
def test_recommender_rejects_invalid_input(table, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        ct.Recommender(table, **options)


def test_recommender_rejects_invalid_queries(example_recommender):
    with pytest.raises(ValueError, match=r"k must be .*got 0"):
        example_recommender.recommend(k=0)
    with pytest.raises(ValueError, match=r"where .*each of the 24 rows"):
        example_recommender.recommend(where=[True])
    with pytest.raises(ValueError, match="2 users and 3 items"):
        example_recommender.predict(["c01", "c02"], ["01001"] * 3)
    with pytest.raises(ValueError, match="predict=True requires ratings"):
        ct.Recommender(SMALL_TABLE, rating=False).recommend(predict=True)
    with pytest.raises(ValueError, match="No user has both"):
        ct.Recommender(SMALL_TABLE).evaluate(SMALL_TABLE)


def assert_recommenders_equal(actual, expected):
    assert actual.info() == expected.info()
    for run_query in (
        lambda recommender: recommender.recommend(explain=True, predict=True, popular=True),
        lambda recommender: recommender.similar_items(k=2),
        lambda recommender: recommender.similar_users(),
        lambda recommender: recommender.items,
    ):
        assert len(run_query(expected))
        assert_frame_equal(run_query(actual), run_query(expected), abs_tol=1e-11, rel_tol=0)


@pytest.mark.parametrize("method", ["item", "user"])
def test_recommender_round_trips_through_save_and_pickle(tmp_path, method):
    original = ct.Recommender(
        RATINGS_PATH, rating="stars", items=CATALOGUE_PATH, method=method, neighbors=4
    )
    original.save(tmp_path / "shop")
    opened = ct.Recommender.open(tmp_path / "shop")
    assert_recommenders_equal(opened, original)
    assert_recommenders_equal(pickle.loads(pickle.dumps(opened)), original)


def test_save_overwrites_recommender_only_with_replace(tmp_path, example_recommender):
    directory = tmp_path / "shop"
    example_recommender.save(directory)
    with pytest.raises(FileExistsError, match="replace=True"):
        example_recommender.save(directory)
    ct.Recommender.open(directory).save(directory, replace=True)
    assert_recommenders_equal(ct.Recommender.open(directory), example_recommender)


def test_open_and_save_reject_collection_directory(tmp_path, example_recommender):
    directory = shutil.copytree(DATA_DIRECTORY / "formats/1/text", tmp_path / "texts")
    pattern = "a collection, not a recommender"
    with pytest.raises((ValueError, FileExistsError), match=pattern):
        ct.Recommender.open(directory)
    with pytest.raises((ValueError, FileExistsError), match=pattern):
        example_recommender.save(directory, replace=True)
    ct.Collection.open(directory).verify()


def test_open_detects_modified_file(tmp_path, example_recommender):
    example_recommender.save(tmp_path / "shop")
    path = next((tmp_path / "shop").glob("*.columns.npy"))
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(ct.DamagedError, match="checksum"):
        ct.Recommender.open(tmp_path / "shop")


def test_open_reads_format_1_fixture():
    # The fixture was saved from this input. It must never be regenerated.
    rows = [(i % 7, f"{i * i % 11:03}", [5, 3, None, 1, 4][i % 5]) for i in range(30)]
    items = pl.DataFrame(
        {"item": ["001", "003", "004", "999"], "title": ["Café", "東京", None, "x"]}
    )
    table = create_table(*rows, (None, "001", 5))
    expected = ct.Recommender(table, rating="rating", items=items, neighbors=3, shrinkage=20)
    opened = ct.Recommender.open(DATA_DIRECTORY / "formats/1/recommender")
    assert_recommenders_equal(opened, expected)
