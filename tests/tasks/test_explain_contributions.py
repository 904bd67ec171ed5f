"""The term contributions that `explain=True` adds to the results of search and `match`."""

import math
import random

import numpy as np
import polars as pl
import pytest

import costheta as ct
from costheta.encoders.text import attribution
from tests.support.paths import REPOSITORY_ROOT

WORDS = "red kettle kettles steel the of i b m corp corporation 12 new newark 北京大学 tea"
WORDS = WORDS.split()


def generate_texts(text_count, seed, max_word_count=6):
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(WORDS, k=rng.randint(0, max_word_count))) for _ in range(text_count)
    ]


def to_contribution_dict(entries):
    return {(entry["word"], entry["matched"]): entry["share"] for entry in entries}


def assert_contributions_sum_to_scores(result, tolerance):
    assert len(result)
    for score, entries in zip(result["score"], result["why"].to_list(), strict=True):
        contributions = [entry["share"] for entry in entries]
        assert contributions == sorted(contributions, reverse=True)
        assert sum(contributions) == pytest.approx(score, abs=tolerance)


def test_search_contributions_are_products_of_unit_vectors():
    collection = ct.Collection(pl.DataFrame({"text": ["red kettles", "red hat", "blue hat"]}))
    entries = collection.search("red kettle", k=1, explain=True)["why"][0]
    red_idf, kettle_idf = math.log(4 / 2.5), math.log(4 / 1.5)
    norm_product = math.hypot(red_idf, kettle_idf) * math.sqrt(2)
    assert to_contribution_dict(entries) == pytest.approx(
        {("kettle", "kettles"): kettle_idf / norm_product, ("red", None): red_idf / norm_product}
    )


def test_search_contributions_sum_to_scores_after_updates(monkeypatch):
    monkeypatch.setattr(attribution, "_BATCH_ENTRY_COUNT", 50)
    table = pl.DataFrame({"id": range(80), "a": generate_texts(80, 1), "b": generate_texts(80, 2)})
    collection = ct.Collection(table[:70], on={"a": 2, "b": 1}, id="id", stop_words=["of"])
    collection.upsert(table[70:].with_columns(a=pl.col("a") + " teapot"))
    collection.delete([3, 4])
    queries = [*generate_texts(30, 3), "ketle steal", "teapots unheard", "new ark", "redkettle"]
    result = collection.search(queries, explain=True)
    assert_contributions_sum_to_scores(result, 1e-10)
    assert result.drop("why").equals(collection.search(queries))
    assert_contributions_sum_to_scores(collection.similar([0, 75, 9], explain=True), 1e-10)


@pytest.mark.parametrize(
    ("typos", "expected"),
    [(True, {("wireless", None), ("hedphones", "headphones")}), (False, {("wireless", None)})],
)
def test_search_contributions_name_corrected_typos(typos, expected):
    collection = ct.Collection(REPOSITORY_ROOT / "examples" / "catalogue.csv")
    result = collection.search(queries="wireless hedphones", k=1, explain=True, typos=typos)
    assert set(to_contribution_dict(result["why"][0])) == expected


@pytest.mark.parametrize("dense_weight", [0.25, 1])
def test_hybrid_search_lists_dense_contribution_separately(dense_weight):
    vectors = {"red kettle": [1.0, 0], "teapot": [0.6, 0.8], "kettle": [0.8, 0.6]}

    def embed_texts(texts):
        return [vectors.get(text, [1, 1]) for text in texts]

    collection = ct.Collection(pl.DataFrame({"text": ["red kettle", "teapot"]}), model=embed_texts)
    result = collection.search("kettle", meaning=dense_weight, explain=True)
    actual = dict(zip(result["text"], map(to_contribution_dict, result["why"]), strict=True))
    assert actual["teapot"] == pytest.approx({("(meaning)", None): dense_weight * 0.96})
    expected = {("(meaning)", None): dense_weight * 0.8}
    if dense_weight < 1:
        expected["kettle", None] = 0.75 / math.sqrt(2)
    assert actual["red kettle"] == pytest.approx(expected)


def test_explain_option_adds_column_to_empty_result():
    collection = ct.Collection(pl.DataFrame({"why": ["kettle"]}))
    expected_dtype = attribution.EXPLANATION_DTYPE
    assert collection.search("zebra", explain=True).schema["ct_why"] == expected_dtype
    assert ct.match(["kettle"], ["zebra"], explain=True).schema["why"] == expected_dtype


@pytest.mark.parametrize("max_word_count", [5, 120], ids=["names", "prose"])
def test_match_contributions_sum_to_scores(max_word_count):
    long_texts = [" ".join(WORDS * 12), " ".join(WORDS[2:] * 30)]
    left, right = (
        pl.DataFrame(
            {
                "a": generate_texts(40, seed, max_word_count) + long_texts,
                "b": generate_texts(42, seed + 1, 2),
            }
        )
        for seed in (1, 3)
    )
    for on in ("a", {"a": 2, "b": 1}):
        result = ct.match(left, right, on=on, k=3, min_score=0, explain=True)
        assert_contributions_sum_to_scores(result, 1e-6)


def test_match_attributes_ngrams_to_their_words():
    left, right = ["I.B.M. Corporation Smith Zq"], ["Smyth IBM Corp"]
    entries = ct.match(left, right, min_score=0, explain=True)["why"][0]
    expected = {("ibm", None), ("corporation", "corp"), ("smith", "smyth")}
    assert set(to_contribution_dict(entries)) == expected


def test_match_attributes_spanning_ngrams_to_following_word():
    # Six n-grams have equal IDF. Two half-weight n-grams span the space, and count for "dog".
    entries = ct.match(["cat dog"], ["cat dog"], explain=True)["why"][0]
    expected = {("dog", None): 3.5 / 6.5, ("cat", None): 3 / 6.5}
    assert to_contribution_dict(entries) == pytest.approx(expected)


def test_match_lists_vector_contribution_separately():
    left = pl.DataFrame({"name": ["acme", "bolt"], "v": [[1.0, 0], [0, 0]]})
    right = pl.DataFrame({"name": ["acme", "bolt"], "v": [[3.0, 4], [1, 0]]})
    result = ct.match(left, right, on=["name", "v"], on_zero="zero", explain=True)
    first, second = map(to_contribution_dict, result["why"])
    assert first == pytest.approx({("acme", None): 0.5, ("(vectors)", None): 0.3})
    assert second["(vectors)", None] == pytest.approx(0, abs=1e-6)


def test_explain_option_rejects_scores_without_terms():
    with pytest.raises(ValueError, match="comes from vectors"):
        ct.match(np.eye(2), np.eye(2), explain=True)
    with pytest.raises(ValueError, match="or a model"):
        ct.match(["a"], ["a"], model=pytest.fail, explain=True, scoring="cosine")
    with pytest.raises(ValueError, match="comes from vectors"):
        ct.Collection(pl.DataFrame({"v": [[1.0, 0]]})).search([1, 0], explain=True)
