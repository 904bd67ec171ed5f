# ruff: noqa: RUF001
"""Tests of `vectorize`, `Vocabulary` and the tokenizer."""

import pickle
import sys
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import Stemmer

import costheta as ct
from costheta.encoders.text import analysis, tokenization
from tests.support import text_oracle

QUERY = "5G smartphone with great camera"
FLAGSHIP_PHONE = "5G smartphone with high resolution camera and long battery life"
BUDGET_PHONE = "Budget smartphone with dual camera and 4G connectivity"


def compute_scores(query, *texts, **options):
    vectors = ct.vectorize([query, *texts], **options)[0].toarray()
    return ct.cosine(vectors[1:], vectors[0]).tolist()


def extract_terms(text, **options):
    _, vocabulary = ct.vectorize(text, weighting="count", **options)
    return list(vocabulary)


def to_term_dicts(vectors, vocabulary):
    """Assert that `vectors` is canonical int32 CSR, and return a term-to-value dict per row."""
    assert vectors.format == "csr"
    assert vectors.shape[1] == len(vocabulary) == len(set(vocabulary))
    assert vectors.indices.dtype == vectors.indptr.dtype == np.int32
    row_columns = np.split(vectors.indices, vectors.indptr[1:-1])
    row_values = np.split(vectors.data, vectors.indptr[1:-1])
    term_dicts = []
    for columns, values in zip(row_columns, row_values, strict=True):
        assert (np.diff(columns) > 0).all()
        terms = [vocabulary[column] for column in columns]
        term_dicts.append(dict(zip(terms, values.tolist(), strict=True)))
    return term_dicts


@pytest.mark.parametrize("seed", range(40))
def test_vectorize_matches_oracle_on_random_texts(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(tokenization, "BATCH_CHARACTERS", int(rng.choice([1, 200, 1 << 17])))
    monkeypatch.setattr(tokenization, "BATCH_TOKENS", int(rng.choice([3, 50, 1 << 15])))
    monkeypatch.setattr(tokenization.threads, "MIN_NANOSECONDS_PER_THREAD", 10)
    monkeypatch.setenv("COSTHETA_THREADS", str(rng.choice([1, 2, 5])))
    options = {
        "ngrams": [None, (3, 3), None, (1, 5)][seed % 4],
        "stem": bool(rng.integers(2)),
        "stop_words": [(), ["phones", "cafe", "7", "北京"]][rng.integers(2)],
    }
    texts = text_oracle.generate_texts(rng, 60)
    new_texts = text_oracle.generate_texts(rng, 10)
    expected_counts = [text_oracle.count_terms(text, **options) for text in texts + new_texts]
    corpus_counts = expected_counts[: len(texts)]
    common_words = () if options["ngrams"] else text_oracle.COMMON_WORDS
    expected_tfidf = [
        pytest.approx(text_oracle.compute_tfidf(counts, corpus_counts, common_words), abs=1e-6)
        for counts in expected_counts
    ]
    for weighting, expected in (("count", expected_counts), ("tfidf", expected_tfidf)):
        vectors, vocabulary = ct.vectorize(texts, weighting=weighting, **options)
        new_vectors, extended_vocabulary = vocabulary.encode(new_texts)
        widened_vectors = extended_vocabulary.widen(vectors)
        assert to_term_dicts(vectors, vocabulary) == expected[: len(texts)]
        assert to_term_dicts(widened_vectors, extended_vocabulary) == expected[: len(texts)]
        assert to_term_dicts(new_vectors, extended_vocabulary) == expected[len(texts) :]


def test_vectorize_counts_terms_with_three_radix_sort_passes():
    terms = list(map(str, np.random.default_rng(0).permutation(300_000).tolist()))
    repeated_terms = list(map(str, range(0, 300_000, 7)))
    texts = [" ".join(terms), " ".join(repeated_terms * 2)]
    vectors, vocabulary = ct.vectorize(texts, weighting="count")
    assert list(vocabulary) == terms
    assert to_term_dicts(vectors, vocabulary)[1] == dict.fromkeys(repeated_terms, 2)


def test_vectorize_reproduces_smartphone_example_scores():
    texts = QUERY, FLAGSHIP_PHONE, BUDGET_PHONE
    flagship_score, budget_score = compute_scores(*texts)
    assert flagship_score > budget_score
    count_scores = compute_scores(*texts, weighting="count")
    assert count_scores == pytest.approx([0.566, 0.474], abs=5e-4)
    filtered_scores = compute_scores(*texts, weighting="count", stop_words={"and", "Long"})
    assert filtered_scores == pytest.approx([0.632, 0.507], abs=5e-4)


def test_vectorize_weights_shared_terms_with_only_two_texts():
    assert compute_scores("The cats chased the mouse", "the cat is chasing the mouse")[0] > 0.95
    assert 0 < compute_scores("The cat is on the mat", "The bond is on the market")[0] < 0.2
    assert compute_scores("to be or not to be", "To be, or not to be") == [1]
    assert compute_scores("red", "blue") == [0]


@pytest.mark.parametrize("ngrams", [None, 3])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("Crème Brûlée", "creme brulee"),
        ("STRASSE", "Straße"),
        ("İSTANBUL ırmak", "istanbul IRMAK"),
        ("Łódź Tromsø Cœur", "lodz tromso coeur"),
        ("ΟΔΟΣ", "οδός"),
        ("ёлка", "Елка"),
        ("مُحَمَّد أحمد", "محمد احمد"),
        ("שָׁלוֹם", "שלום"),
        ("ＳＯＮＹ ｶﾒﾗ", "Sony™ カメラ"),
        ("Levi’s O´Neill", "levis o'neill"),
        ("soft\u00adware\u200bkit", "software kit"),
        ("१२३", "123"),
        *[
            (text, unicodedata.normalize("NFD", text))
            for text in ["Tiếng Việt", "한국어", "ガイド", "йод", "கொடு", "क़लम"]
        ],
    ],
)
def test_vectorize_folds_equivalent_spellings(left, right, ngrams):
    assert compute_scores(left, right, ngrams=ngrams) == [1]


@pytest.mark.parametrize("ngrams", [None, 3])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("vitamin C", "vitamin D"),
        ("vitamin A", "vitamin"),
        ("iPhone 7", "iPhone 8"),
        ("2.5 inch", "5.2 inch"),
        ("C++ primer", "C# primer"),
        ("AB350E", "AB350"),
        ("दिन", "दान"),
        ("かき", "かぎ"),
        ("мой", "мои"),
        ("ok 👍", "ok 👎"),
    ],
)
def test_vectorize_distinguishes_different_spellings(left, right, ngrams):
    assert compute_scores(left, right, ngrams=ngrams)[0] < 0.9


@pytest.mark.parametrize(
    ("word", "matching_text", "unrelated_text"),
    [
        ("手机", "华为5G智能手机", "机械键盘"),
        ("猫", "我喜欢猫和狗", "今天天气好"),
        ("カメラ", "新しいデジタルカメラを買う", "ラーメンを食べる"),
        ("서울", "서울에서 만나요", "부산에서 만나요"),
        ("ข้าว", "ฉันกินข้าวผัด", "วันนี้อากาศดี"),
    ],
)
def test_vectorize_matches_word_in_unspaced_script(word, matching_text, unrelated_text):
    matching_score, unrelated_score = compute_scores(word, matching_text, unrelated_text)
    assert matching_score > 3 * unrelated_score
    assert matching_score > 0.1


def test_tokenize_texts_is_idempotent_in_every_script():
    characters = [
        character
        for character in map(chr, range(0x20000))
        if not unicodedata.category(character).startswith("C")
        and not unicodedata.name(character, "").startswith(("CJK", "HANGUL SYL"))
    ]
    characters.append(chr(sys.maxunicode))
    tokens = tokenization.tokenize_texts(characters, split_unspaced=False).unique_tokens
    assert len(tokens) > 20_000
    assert tokenization.tokenize_texts(tokens, split_unspaced=False).unique_tokens == tokens


def test_vectorize_stems_in_requested_language():
    german_options = {"language": "German", "stem": True, "stop_words": "german"}
    assert extract_terms("Häuser des Hauses", **german_options) == ["haus"]
    assert compute_scores("красные книги", "красная книга", language="russian") == [1]
    assert compute_scores("canción", "canciones", "cancion", language="spanish") == [1, 1]


@pytest.mark.parametrize("options", [{"language": None}, {"stem": False}])
def test_vectorize_keeps_suffixes_with_stemming_disabled(options):
    assert compute_scores("cats", "cat", **options) == [0]


def test_vectorize_keeps_word_with_empty_stem():
    assert extract_terms("vitamin s", language="porter", stem=True) == ["vitamin", "s"]


def test_common_words_has_only_languages_with_stemmer():
    assert set(analysis.COMMON_WORDS) <= set(Stemmer.algorithms())


def test_encode_gives_each_new_term_its_own_column():
    vectors, vocabulary = ct.vectorize(["red phone", "blue kettle"])
    unpickled_vocabulary = pickle.loads(pickle.dumps(vocabulary))
    new_texts = ["red phone", "red phone zebra", "zebra", "yak"]
    new_vectors, extended_vocabulary = unpickled_vocabulary.encode(new_texts)
    red_phone = extended_vocabulary.widen(vectors).toarray()[0]
    exact_score, new_term_score = ct.cosine(new_vectors.toarray()[:2], red_phone)
    assert exact_score == 1
    assert 0 < new_term_score < 0.8
    assert ct.cosine(*new_vectors.toarray()[2:]) == 0
    assert "zebra" in extended_vocabulary
    assert "zebra" not in vocabulary
    assert "zebra" not in unpickled_vocabulary


def test_widen_rejects_vectors_of_extended_vocabulary():
    _, vocabulary = ct.vectorize(["red phone"])
    new_vectors, _ = vocabulary.encode(["zebra"])
    with pytest.raises(ValueError, match=r"vectors has 3 columns.* 2 terms.*latest vectors"):
        vocabulary.widen(new_vectors)


@pytest.mark.parametrize(
    "create_column",
    [
        tuple,
        iter,
        pl.Series,
        pa.array,
        pd.Series,
        lambda cells: pd.Series(cells, dtype="string"),
        lambda cells: pd.Series(cells, dtype="category"),
        lambda cells: np.array(cells, object),
    ],
)
def test_vectorize_accepts_column_with_missing_values(create_column):
    vectors, vocabulary = ct.vectorize(create_column(["b a b", None, " ?"]), weighting="count")
    assert list(vocabulary) == ["b", "a"]
    assert vectors.toarray().tolist() == [[2, 1], [0, 0], [0, 0]]


@pytest.mark.parametrize("options", [{}, {"ngrams": 3}, {"ngrams": 3, "stop_words": "english"}])
def test_vectorize_returns_no_columns_without_terms(options):
    assert ct.vectorize([], **options)[0].shape == (0, 0)
    vectors, vocabulary = ct.vectorize(["", "..."], **options)
    assert vectors.shape == (2, 0)
    assert vocabulary.encode("x")[0].toarray().tolist() == [[1]]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", 5], {}, "texts row 1 .* int"),
        ([b"a"], {}, "Decode it"),
        (pd.DataFrame({"a": ["x"]}), {}, "one column"),
        ({"a": "x"}, {}, "list of texts"),
        (None, {}, "list of texts"),
        ("a", {"weighting": "bm25"}, "weighting .*tfidf.*count.*got 'bm25'"),
        ("a", {"ngrams": 0}, "ngrams .*such as 3.*got 0"),
        ("a", {"ngrams": (4, 2)}, r"ngrams .*such as 3.*got \(4, 2\)"),
        ("a", {"ngrams": True}, "ngrams .*such as 3.*got True"),
        ("a", {"language": "klingon"}, "language .*'klingon'. Choose from arabic"),
        ("a", {"language": None, "stem": True}, "stem=True requires language"),
        ("a", {"stop_words": "the"}, r"stop_words .*such as \['the'\]"),
        ("a", {"stop_words": [1]}, "stop_words row 0"),
    ],
)
def test_vectorize_rejects_invalid_argument(texts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ct.vectorize(texts, **options)
