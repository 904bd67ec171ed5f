"""Searching a `Collection` of text or vectors, checked against brute-force scores."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import costheta as ct
from tests.support import text_oracle
from tests.support.record_oracle import compute_cosine

PRODUCTS = pl.DataFrame(
    [
        ("007", "5G smartphone with high resolution camera and long battery life", "phone", 699),
        ("b", "Budget smartphone with dual camera and 4G connectivity", "phone", 149),
        ("c", "Wireless headphones with noise cancelling", "audio", 199),
        ("d", None, "audio", 5),
        ("e", "iPhone 7 charging cable", "cable", 9),
        ("f", "iPhone 8 charging cable", "cable", 12),
        ("g", "Turntable PSLX350H", "audio", 120),
        ("h", "Wi-Fi router", "network", 60),
        ("i", "The Who: greatest hits", "music", 10),
        ("j", "Vitamin A softgels, high potency", "health", 8),
        ("k", "Vitamin C", "health", 7),
        ("l", "华为智能手机", "phone", 300),
        ("m", "Sun hat", "clothes", 15),
    ],
    schema=["sku", "title", "category", "price"],
    orient="row",
)
TWO_TEXT_COLUMNS = pl.DataFrame(
    {"title": ["red", "car"], "Body": ["car", "red"], "price": ["1", "2"]}
)
MIXED_COLUMNS = pl.DataFrame({"title": ["a"], "v": [[1, 2]], "w": [[1, 2, 3]]})


@pytest.fixture(scope="module")
def products():
    return ct.Collection(PRODUCTS, on="title", id="sku")


def get_skus(hits):
    return hits["sku"].to_list()


def compute_term_weights(text):
    return text_oracle.compute_sublinear_weights(text_oracle.count_terms(text, stem=True))


def compute_row_vectors(table, column_weights):
    """Return, for each row, the weighted sum of its columns' unit term vectors."""
    row_vectors = [Counter() for _ in range(len(table))]
    for name, weight in column_weights.items():
        for row_vector, text in zip(row_vectors, table[name], strict=True):
            unit_vector = text_oracle.normalize_vector(compute_term_weights(text))
            row_vector.update({term: weight * value for term, value in unit_vector.items()})
    return row_vectors


def compute_query_vector(term_weights, row_vectors):
    """Return `term_weights` times IDF, without frequent common words unless no other is left."""
    document_count = sum(map(bool, row_vectors))
    frequencies = {term: sum(term in row for row in row_vectors) for term in term_weights}
    informative_terms = [
        term
        for term in term_weights
        if term not in text_oracle.COMMON_WORDS or frequencies[term] <= max(1, document_count / 20)
    ]
    return {
        term: term_weights[term] * math.log((document_count + 1) / (frequencies[term] + 0.5))
        for term in informative_terms or term_weights
    }


def assert_top_k(hits, scores_by_row, k):
    """Assert that `hits` are the top `k` of `scores_by_row`, which has every eligible row."""
    assert hits["rank"].to_list() == list(range(1, len(hits) + 1))
    scores = hits["score"].to_list()
    assert scores == pytest.approx(sorted(scores_by_row.values(), reverse=True)[:k], abs=1e-6)
    assert scores == pytest.approx([scores_by_row[row] for row in hits["row"]], abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_text_scores_match_oracle(seed):
    rng = np.random.default_rng(seed)
    words = [word for word in text_oracle.TEXT_FRAGMENTS if word not in "\ud800\u00ad"]

    def generate_texts(text_count):
        return [" ".join(rng.choice(words, rng.integers(7))) for _ in range(text_count)]

    table = pl.DataFrame({"a": generate_texts(50), "b": generate_texts(50), "row": range(50)})
    column_weights = {"a": 3, "b": 0.5} if seed % 2 else {"a": 1}
    k = int(rng.choice([1, 5, 100]))
    queries = [text + rng.choice(["", " yak", " yak gnu yak"]) for text in generate_texts(15)]
    row_vectors = compute_row_vectors(table, column_weights)

    def compute_expected_scores(term_weights, excluded_row=None):
        query_vector = compute_query_vector(term_weights, row_vectors)
        rows = [row for row in range(seed, 50) if row != excluded_row]
        scores = {row: text_oracle.compute_cosine(query_vector, row_vectors[row]) for row in rows}
        return {row: score for row, score in scores.items() if score > 0}

    collection = ct.Collection(table, on=column_weights)
    where = {"row": {">=": seed}}
    search_hits = collection.search(queries, k=k, where=where, typos=False)
    similar_hits = collection.similar(range(15), k=k, where=where)
    for index, query in enumerate(queries):
        expected = compute_expected_scores(compute_term_weights(query))
        assert_top_k(search_hits.filter(query=index), expected, k)
        expected = compute_expected_scores(row_vectors[index], excluded_row=index)
        assert_top_k(similar_hits.filter(query=index), expected, k)
    assert collection.blank_rows == sum(not row_vector for row_vector in row_vectors)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("5G smartphone with great camera", ["007", "b"]),
        ("iphone 8", ["f", "e"]),
        ("vitamin a", ["j", "k"]),
        ("charge", ["e", "f"]),
        ("the who", ["i"]),
        ("手机", ["l"]),
        ("kayak that floats", []),
        ("", []),
        (None, []),
    ],
)
def test_search_returns_only_rows_that_share_terms(products, query, expected):
    hits = products.search([query])
    assert hits.columns == ["query", "rank", "score", *PRODUCTS.columns]
    assert get_skus(hits) == expected


@pytest.mark.parametrize(
    ("misspelled", "correct"),
    [
        ("hedphones", "headphones"),
        ("hedphnoes", "headphones"),
        ("wirelses", "wireless"),
        ("chargign", "charging"),
        ("bdget camra", "budget camera"),
        ("ruoters", "router"),
        ("sofgel", "softgels"),
        ("turn table", "turntable"),
        ("PS-LX350H", "PSLX350H"),
        ("wifi", "wi fi"),
        ("iphone8", "iphone 8"),
    ],
)
def test_search_corrects_typo_with_score_penalty(products, misspelled, correct):
    hits, expected = products.search(misspelled), products.search(correct)
    assert get_skus(hits) == get_skus(expected) != []
    assert hits["score"].to_list() == pytest.approx((0.8 * expected["score"]).to_list())
    assert products.search(misspelled, typos=False).is_empty()


def test_search_resolves_ambiguous_typo_by_other_terms():
    table = pl.DataFrame({"title": ["usb cable", "oak table", "usb stick", "oak chair"]})
    hits = ct.Collection(table).search(["usb fable", "oak fable"], k=1)
    assert hits["title"].to_list() == ["usb cable", "oak table"]


def test_search_does_not_correct_short_stem(products):
    assert products.search("heating").is_empty()  # "heat" has edit distance 1 from "hat"


def test_search_lowers_score_for_each_unknown_term(products):
    hits = products.search(["router", "router for", "router kayak", "router kayak zebra"])
    assert len(hits) == 4
    assert (np.diff(hits["score"]) < 0).all()


def test_search_of_batch_equals_concurrent_single_queries(products):
    queries = ["turn table", "table", "camra with", "zebra iphone7", "yak", "the"]
    with ThreadPoolExecutor(3) as executor:
        expected = pl.concat(executor.map(products.search, queries))
    assert products.search(pl.Series(queries)).drop("query").equals(expected.drop("query"))


def test_search_applies_where_before_top_k(products):
    for where in ({"price": {"<": 200}}, pl.col("price") < 200, PRODUCTS["price"] < 200):
        assert get_skus(products.search("5g smartphone", k=1, where=where)) == ["b"]
    assert products.search("smartphone", where={"category": "audio"}).is_empty()


@pytest.mark.parametrize(
    "mask",
    [
        pl.Series([1, None, 9]) < 5,
        pd.Series([1, None, 9], dtype="Int64") < 5,
        pd.Series([1, None, 9], dtype="int64[pyarrow]") < 5,
        pa.chunked_array([[True, None, False]]),
    ],
)
def test_search_excludes_rows_where_mask_is_null(mask):
    collection = ct.Collection(pl.DataFrame({"title": ["tent"] * 3, "row": [0, 1, 2]}))
    assert collection.search("tent", where=mask)["row"].to_list() == [0]


@pytest.mark.parametrize(("min_score", "expected"), [(-1, ["007", "b"]), (0.3, ["007"])])
def test_search_returns_only_positive_scores_above_min_score(products, min_score, expected):
    assert get_skus(products.search("5g smartphone", min_score=min_score)) == expected


def test_similar_returns_nearest_other_row_for_each_nonempty_row(products):
    hits = products.similar(["e", "d", "007"], k=1)
    assert hits.select("query", "sku").rows() == [(0, "f"), (2, "b")]
    assert products.similar([]).is_empty()


@pytest.mark.parametrize("id_dtype", [pl.Int64, pl.String])
def test_similar_coerces_ids_to_column_dtype(id_dtype):
    collection = ct.Collection(PRODUCTS.cast({"price": id_dtype}), on="title", id="price")
    assert get_skus(collection.similar(9)) == ["f"]
    assert get_skus(collection.similar([9, "9"])) == ["f", "f"]
    assert get_skus(collection.similar(pa.array([9, 9]))) == ["f", "f"]


def test_collection_selects_text_columns_except_id_by_default():
    assert ct.Collection(TWO_TEXT_COLUMNS).on == {"title": 1, "Body": 1}
    assert ct.Collection(PRODUCTS, id="SKU").on == {"title": 1, "category": 1}


@pytest.mark.parametrize("titles", [[], ["", " ", None]])
def test_collection_prefers_empty_text_column_to_numeric_column(titles):
    columns = {"title": titles, "price": ["9.50"] * len(titles)}
    collection = ct.Collection(pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String)))
    assert collection.search("9.50").is_empty()
    assert collection.blank_rows == len(titles)


def test_collection_selects_numeric_strings_when_only_column():
    collection = ct.Collection(pl.DataFrame({"zip": ["02134", "60651"]}))
    assert collection.search("60651")["zip"].to_list() == ["60651"]


@pytest.mark.parametrize("column_name", ["*", "^a$"])
def test_collection_does_not_treat_column_name_as_pattern(column_name):
    table = pl.DataFrame({"title": ["tent", "stove"], column_name: ["red", "green"]})
    assert ct.Collection(table).search("green")[column_name].to_list() == ["green"]


@pytest.mark.parametrize(
    ("column_weights", "expected_price"),
    [({"title": 3e40, "body": 1e40}, "1"), ({"title": 1, "body": 3}, "2")],
)
def test_search_ranks_by_column_weights(column_weights, expected_price):
    hits = ct.Collection(TWO_TEXT_COLUMNS, on=column_weights).search("red")
    assert hits["price"][0] == expected_price


def test_search_treats_numbers_or_string_lists_as_text():
    table = pl.DataFrame({"year": [1999.0, math.nan], "tags": [None, ["film noir", "crime"]]})
    hits = ct.Collection(table, on=["year", "tags"]).search(["1999", "noir", "nan"])
    assert hits["query"].to_list() == [0, 1]


@pytest.mark.parametrize(("language", "expected_hit_count"), [("russian", 2), (None, 0)])
def test_search_stems_by_language(language, expected_hit_count):
    table = pl.DataFrame({"title": ["красная книга", "книга для детей"]})
    hits = ct.Collection(table, language=language).search("книгами", typos=False)
    assert len(hits) == expected_hit_count


def test_search_ignores_stop_word_even_when_misspelled():
    table = pl.DataFrame({"title": ["красная книга", "книга для детей"]})
    assert ct.Collection(table, stop_words=["книга"]).search(["книга", "кнага"]).is_empty()


def test_search_returns_frame_type_of_source(tmp_path):
    table = PRODUCTS.rename({"price": "score"})
    table.write_csv(tmp_path / "products.csv")
    for source, expected_type in (
        (table.to_pandas(), pd.DataFrame),
        (table.to_arrow(), pa.Table),
        (tmp_path / "products.csv", pl.DataFrame),
    ):
        hits = ct.Collection(source, on="title").search("5g", where={"score": {">": 70}})
        assert type(hits) is expected_type
        assert pl.DataFrame(hits).columns == ["query", "rank", "ct_score", *table.columns]
        assert get_skus(pl.DataFrame(hits)) == ["007"]


@pytest.mark.parametrize("titles", [[], [None, " ", "?"]])
def test_search_returns_no_hits_when_table_has_no_terms(titles):
    collection = ct.Collection(pl.DataFrame({"title": titles}, {"title": pl.String}), on="title")
    assert len(collection) == collection.blank_rows == len(titles)
    assert collection.search(["something", ""]).is_empty()
    assert collection.search([]).is_empty()


@pytest.mark.parametrize("column_weights", [{"a": 1}, {"a": 3, "b": 1}])
def test_vector_scores_are_weighted_means_of_cosines(column_weights):
    rng = np.random.default_rng(0)
    row_count = 30
    vectors = {"a": rng.normal(size=(row_count, 4)), "b": 100 * rng.normal(size=(row_count, 4))}
    missing_rows = {"a": {3, 4}, "b": {4, 5}}
    columns = {
        name: [None if row in rows else list(vectors[name][row]) for row in range(row_count)]
        for name, rows in missing_rows.items()
    }
    collection = ct.Collection(pl.DataFrame(columns | {"row": range(row_count)}), on=column_weights)

    def compute_expected_scores(query, excluded_row=None):
        scores = {}
        for row in range(row_count):
            names = [name for name in column_weights if row not in missing_rows[name]]
            if row == excluded_row or not names:
                continue
            weights = [column_weights[name] for name in names]
            cosines = [compute_cosine(query[name], vectors[name][row]) for name in names]
            norm_product = math.sqrt(sum(weights) * sum(column_weights.values()))
            scores[row] = np.dot(cosines, weights) / norm_product
        return scores

    query = {name: rng.normal(size=4) for name in column_weights}
    assert_top_k(collection.search(query, k=None), compute_expected_scores(query), row_count)
    expected = compute_expected_scores(dict.fromkeys(column_weights, query["a"]))
    assert_top_k(collection.search(query["a"], k=5), expected, 5)
    first_row = {name: vectors[name][0] for name in column_weights}
    expected = compute_expected_scores(first_row, excluded_row=0)
    assert_top_k(collection.similar([0, 4], k=99), expected, 99)
    assert collection.blank_rows == 3 - len(column_weights)


def test_collection_applies_on_zero_to_rows():
    table = pl.DataFrame({"v": [None, [1.0, 0], [0, 0]]})
    with pytest.raises(ct.ZeroVectorError, match=r"'v' row 2\b"):
        ct.Collection(table)
    assert ct.Collection(table, on_zero="skip").search([1, 0])["score"].to_list() == [1]
    assert ct.Collection(table, on_zero="zero").search([1, 0])["score"].to_list() == [1, 0]


def test_search_rejects_zero_query_by_default():
    collection = ct.Collection(pl.DataFrame({"v": [None, [1.0, 0]]}))
    with pytest.raises(ct.ZeroVectorError):
        collection.search([0, 0])


@pytest.mark.parametrize(
    ("table", "options", "pattern"),
    [
        (PRODUCTS, {"on": "titel"}, r"'titel'.*'title'\?"),
        (PRODUCTS, {"on": {"title": -1}}, "weight.*'title'.*-1"),
        (PRODUCTS, {"on": []}, r"\bon\b.*column.*weight"),
        (PRODUCTS, {"on": ["title", "Title"]}, r"\bon\b.*'title'"),
        (PRODUCTS, {"id": "category"}, "'phone'.* rows 0 and 1"),
        (PRODUCTS, {"id": "title"}, r"'title'.* row 3\b"),
        (PRODUCTS[["price"]], {}, r"\['price'\]"),
        (MIXED_COLUMNS, {"on": ["title", "v"]}, "'title'.*'v'"),
    ],
)
def test_collection_rejects_invalid_columns(table, options, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        ct.Collection(table, **options)


@pytest.mark.parametrize(
    ("table", "on", "query", "options", "pattern"),
    [
        (MIXED_COLUMNS, "v", "a", {}, "quer.*text"),
        (MIXED_COLUMNS, ["v", "w"], [1, 2], {}, r"\b3\b.*'w'|'w'.*\b3\b"),
        (MIXED_COLUMNS, ["v", "w"], {"v": [1, 2]}, {}, r"\['v', 'w'\]"),
        (PRODUCTS, None, [0.5, 1], {}, "queries.*float"),
        (PRODUCTS, None, "a", {"min_score": 90}, "min_score.*90"),
        (PRODUCTS, None, "a", {"where": [True]}, r"where.*\b13\b"),
    ],
)
def test_search_rejects_invalid_arguments(table, on, query, options, pattern):
    collection = ct.Collection(table, on=on)
    with pytest.raises((TypeError, ValueError), match=pattern):
        collection.search(query, **options)


@pytest.mark.parametrize(
    ("id_column", "row_id", "pattern"), [("sku", "7", "'7'.*'sku'"), (None, -1, "-1.*id column")]
)
def test_similar_rejects_unknown_id(id_column, row_id, pattern):
    collection = ct.Collection(PRODUCTS, id=id_column)
    with pytest.raises(ValueError, match=pattern):
        collection.similar(row_id)
