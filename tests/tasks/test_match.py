"""`match`, checked against brute-force scores."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import costheta as ct
from tests.support.record_oracle import WEIGHTS, compute_expected_scores, make_table


def score_texts(left_text, right_text, **options):
    return ct.match([left_text], [right_text], min_score=0, **options)["score"].max() or 0


def sort_valid_scores(scores):
    """Return the scores that are not NaN, in descending order."""
    return np.sort(scores[~np.isnan(scores)])[::-1]


@pytest.mark.parametrize("is_blocked", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_match_scores_and_margins_equal_oracle(seed, is_blocked):
    left, right = make_table(seed, 30), make_table(seed + 50, 45)
    block = "zone" if is_blocked else None
    matches = ct.match(left, right, on=WEIGHTS, k=3, min_score=0.6, block=block)
    assert len(matches) > 20
    for row, scores in enumerate(compute_expected_scores(left, right, is_blocked)):
        sorted_scores = np.append(sort_valid_scores(scores), np.nan)
        match_count = min(3, np.count_nonzero(sorted_scores >= 0.6))
        expected_scores = sorted_scores[:match_count]
        expected_margins = -np.diff(sorted_scores)[:match_count]
        hits = matches.filter(left_row=row)
        assert hits["score"].to_list() == pytest.approx(expected_scores, abs=1e-9)
        assert scores[hits["right_row"]] == pytest.approx(expected_scores, abs=1e-9)
        assert hits["margin"].to_numpy() == pytest.approx(expected_margins, abs=1e-9, nan_ok=True)


@pytest.mark.parametrize("k", [20, None])
def test_match_equals_oracle_with_large_k(k):
    left, right = make_table(0, 40, center_count=3), make_table(1, 120, center_count=3)
    matches = ct.match(left, right, on=WEIGHTS, k=k, min_score=0.7)
    # `match` takes another code path for more than 16 matches in a row.
    assert np.bincount(matches["left_row"]).max() > 16
    for row, scores in enumerate(compute_expected_scores(left, right, is_blocked=False)):
        sorted_scores = sort_valid_scores(scores)
        match_count = min(k or len(right), np.count_nonzero(sorted_scores >= 0.7))
        expected_margins = -np.diff(sorted_scores)[:match_count]
        hits = matches.filter(left_row=row)
        assert hits["score"].to_list() == pytest.approx(sorted_scores[:match_count], abs=1e-9)
        assert hits["margin"].to_list() == pytest.approx(expected_margins, abs=1e-9)


def test_match_scores_identical_short_or_non_latin_names_exactly_one():
    names = ["HP", "3M", "X", "7", "007", "Газпром", "北京", "丰", "ソニー", "شركة"]
    names += ["The", "Inc", "🍕", "C++"]
    matches = ct.match(names, names, min_score=1)
    expected = [(row, row, 1.0) for row in range(len(names))]
    assert matches.select("left_row", "right_row", "score").rows() == expected
    assert not matches["numbers_differ"].any()


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("Acme Corp.", "ACME Corporation"),
        ("I.B.M.", "IBM"),
        ("12 North Main Street", "12 N. Main St"),
        ("Société Générale", "societe generale"),
        ("1,000 Lakes", "1000 lakes"),
    ],
)
def test_match_normalizes_equivalent_spellings(left, right):
    assert score_texts(left, right) == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [("Wal Mart", "Walmart"), ("Microsft", "Microsoft"), ("Smith, John", "John Smith")],
)
def test_match_scores_name_variant_above_default_min_score(left, right):
    assert 0.5 < score_texts(left, right) < 1


def test_match_scores_low_when_only_legal_suffix_is_shared():
    assert score_texts("Acme Corporation", "Apex Corporation") < 0.3


@pytest.mark.parametrize("name_count", [0, 300], ids=["prose_column", "name_column"])
def test_match_scores_unrelated_long_texts_low(name_count):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoins"), 7)) for _ in range(4000)]
    text, unrelated_text = " ".join(words[:2000]), " ".join(words[2000:])
    names = [f"name {index}" for index in range(name_count)]
    matches = ct.match([text, *names], [unrelated_text, text[50:], *names], k=2, min_score=0)
    best_match = matches.filter(left_row=0).row(0, named=True)
    assert best_match["right_row"] == 1
    assert best_match["score"] > 0.95
    assert best_match["margin"] > 0.9


def test_match_scales_score_by_coverage_when_cells_are_missing():
    left = pl.DataFrame({"name": ["Acme Tools", "Bolt Depot", " "], "town": [None, "Leeds", ""]})
    right = pl.DataFrame(
        {"firm": [None, "Acme Tools", "Bolt Depots"], "city": ["Leeds", "York", "Leeds"]}
    )
    options = {"on": left.columns, "right_on": right.columns, "scoring": "cosine"}
    matches = ct.match(left, right, keep_unmatched=True, **options)
    assert matches["right_row"].to_list() == [1, 2, None]
    assert matches["score"][0] == pytest.approx(0.5**0.25)
    assert matches["left_name"].to_list() == left["name"].to_list()


def test_match_with_block_equals_filtered_match_without_block():
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list("abcd"), 5)) for _ in range(160)]
    left = pl.DataFrame({"name": names[:80], "zip": rng.integers(5, size=80)})
    right = pl.DataFrame({"name": names[80:], "code": [f" {row % 6}" for row in range(80)]})
    matches = ct.match(left, right, on="name", k=80, min_score=0, block="zip", right_block="code")
    unblocked = ct.match(left, right, on="name", k=80, min_score=0)
    expected = unblocked.filter(left_zip=pl.col("right_code").str.strip_chars().cast(int))
    assert len(matches) > 100
    assert matches.drop("margin").equals(expected.drop("margin"))


def test_match_compares_block_keys_across_dtypes():
    date, noon = datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 12, 30)
    left = pd.DataFrame({"name": ["a"], "date": pd.to_datetime([date]), "time": [noon], "code": 70})
    left["time"] = left["time"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    right = pl.DataFrame(
        {"name": ["a"], "date": [date], "time": [noon], "code": [decimal.Decimal("70.00")]}
    )
    assert len(ct.match(left, right, on="name", block=["date", "time", "code"])) == 1


def test_match_concatenates_columns_compared_with_single_column():
    left = pl.DataFrame({"first": ["Ann", "Bo"], "last": ["Lee", "Ek"]})
    right = pl.DataFrame({"full": ["bo ek", "ann lee"]})
    matches = ct.match(left, right, on=left.columns, right_on="full")
    assert matches.select("right_row", "score").rows() == [(1, 1), (0, 1)]


def test_match_preserves_pandas_object_cells_under_any_column_name():
    columns = {
        "mixed": [1, "1"],
        "index": [{"a": 1}, {"b": 2}],
        "level_0": [{1}, {2}],
        "number": [1, 2.5],
    }
    table = pd.DataFrame({"^a$": [[1.0, 0], [0, 1.0]]} | columns, index=["x", "y"], dtype=object)
    matches = ct.match(table, table[:1], on="^a$", keep_unmatched=True)
    for name, cells in columns.items():
        assert repr(matches[f"left_{name}"].tolist()) == repr(cells)
        assert repr(matches[f"right_{name}"].tolist()) == repr([cells[0], None])


def test_match_returns_frame_type_of_left_with_source_dtypes():
    large_id = 2**60 + 1
    left = pd.DataFrame({"name": ["Acme", "Zed"], "row": [7, 8]})
    right = pd.DataFrame({"name": ["acme"], "id": [large_id], "tier": pd.Categorical(["a"])})
    matches = ct.match(left, right, on="name", keep_unmatched=True)
    result_columns = ["ct_left_row", "right_row", "score", "margin", "numbers_differ"]
    source_columns = ["left_name", "left_row", "right_name", "right_id", "right_tier"]
    assert list(matches) == result_columns + source_columns
    assert matches["right_id"].tolist() == [large_id, pd.NA]
    assert matches["right_tier"].dtype == right["tier"].dtype

    arrow_table = pa.table({"name": pa.array(["ACME"], pa.string())})
    assert ct.match(arrow_table, right, on="name").schema.field("left_name").type == pa.string()
    assert ct.match(pl.from_pandas(left), right, on="name")["right_id"].to_list() == [large_id]


def test_match_accepts_sparse_vectors():
    vectors = sparse.random_array((30, 400), density=0.05, format="csr", rng=0)
    assert ct.match(vectors[::-1], vectors)["right_row"].to_list() == list(range(30))[::-1]


def test_match_embeds_texts_with_model_function():
    def embed_lengths(texts):
        return np.eye(3)[[len(text) for text in texts]]

    matches = ct.match(["ab", None], ["x", "yz"], model=embed_lengths)
    assert matches.select("left_row", "right_row", "score").rows() == [(0, 1, 1)]


@pytest.mark.parametrize("is_one_to_one", [False, True])
@pytest.mark.parametrize(
    ("left", "right"), [([], ["a"]), (["a"], []), ([""], ["-"]), (["abc"], ["xyz"])]
)
def test_match_leaves_rows_unmatched_without_shared_terms(left, right, is_one_to_one):
    matches = ct.match(left, right, one_to_one=is_one_to_one, min_score=0, keep_unmatched=True)
    assert matches["right_row"].to_list() == [None] * len(left)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"on": "name"}, "right.*'name'.*right_on"),
        (
            {"on": ["name", "town"], "right_on": ["firm", "city", "zip"]},
            r"\['name', 'town'\].*\['firm', 'city', 'zip'\]",
        ),
        ({"on": "name", "right_on": "v"}, "'name'.*text.*vector"),
        ({"on": "name", "right_on": "firm", "k": 2, "one_to_one": True}, r"\bk\b.*\b2\b"),
        ({"on": "name", "right_on": "firm", "min_score": 80}, "min_score.*80"),
        ({"on": "name", "right_on": "firm", "block": "town"}, "column.* 'town'"),
        ({"on": "name", "right_on": "firm", "right_block": "zip"}, r"block.*\b0\b"),
        ({"on": "name", "right_on": "firm", "kind": "photo"}, "kind.*'photo'"),
        ({"scoring": "cosine"}, r"\['name', 'town'\].*\['firm', 'city', 'zip', 'v'\]"),
    ],
)
def test_match_rejects_invalid_arguments(options, pattern):
    left = pl.DataFrame({"name": ["a"], "town": ["b"]})
    right = pl.DataFrame({"firm": ["a"], "city": ["b"], "zip": ["1"], "v": [[1, 2]]})
    with pytest.raises(ValueError, match=pattern):
        ct.match(left, right, **options)
