"""Tests of `SpellingCorrector`."""

import functools

import numpy as np
import pytest

from costheta.encoders.text.lexical_index import SpellingCorrector


@functools.cache
def compute_edit_distance(left, right):
    """Return the optimal string alignment distance, in which a transposition is one edit."""
    if not left or not right:
        return len(left + right)
    distances = [
        compute_edit_distance(left[1:], right) + 1,
        compute_edit_distance(left, right[1:]) + 1,
        compute_edit_distance(left[1:], right[1:]) + (left[0] != right[0]),
    ]
    if len(left) > 1 and left[:2] == right[1::-1]:
        distances.append(compute_edit_distance(left[2:], right[2:]) + 1)
    return min(distances)


@pytest.fixture
def corrector():
    return SpellingCorrector(["iphone7", "iphone", "2019", "20", "19", "7", "128gb", "x" * 300])


@pytest.mark.parametrize("alphabet", ["ab", "abcя", "abcdefgh"])
def test_find_nearest_words_matches_brute_force(alphabet):
    rng = np.random.default_rng(len(alphabet))

    def generate_word(length):
        return "".join(rng.choice(list(alphabet), length))

    words = sorted({generate_word(rng.integers(1, 12)) for _ in range(150)})
    corrector = SpellingCorrector(words)
    match_count = 0
    for query in rng.choice(words, 60).tolist():
        for _ in range(2):
            i = rng.integers(len(query) + 1)
            query = query[:i] + generate_word(rng.integers(2)) + query[i + rng.integers(2) :]
        if query in words:
            continue
        distances = {word: compute_edit_distance(query, word) for word in words}
        max_distance = min(len(query) // 4, 2, *distances.values())
        expected = [word for word in words if distances[word] <= max_distance]
        assert sorted(corrector.find_nearest_words(query)) == expected
        match_count += len(expected)
    compute_edit_distance.cache_clear()
    assert match_count > 10


def test_find_nearest_words_preserves_numbers(corrector):
    assert corrector.find_nearest_words("iphnoe7") == ["iphone7"]
    for query in ("iphone8", "2018", "12gb"):
        assert corrector.find_nearest_words(query) == []


def test_find_nearest_words_ignores_word_above_length_limit(corrector):
    assert corrector.find_nearest_words("x" * 299) == []


def test_split_compound_word_preserves_numbers(corrector):
    assert corrector.split_compound_word("iphone19") == ["iphone", "19"]
    assert corrector.split_compound_word("1920") == []


def test_find_joined_word_preserves_numbers(corrector):
    assert corrector.find_joined_word(["new", "128", "gb"], 2) == "128gb"
    assert corrector.find_joined_word(["20", "19"], 0) is None
