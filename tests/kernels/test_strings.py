"""The string kernels, against a dynamic program and against worked word alignments."""

import itertools

import numpy as np
import pytest

from costheta.kernels import strings


def build_strings(texts):
    codes = np.array([ord(character) for text in texts for character in text], np.uint32)
    return strings.Strings(codes, np.cumsum([0, *map(len, texts)]))


def compute_distances(text_pairs):
    left = np.arange(0, 2 * len(text_pairs), 2)
    distances = np.empty(len(text_pairs), np.int64)
    texts = build_strings(list(itertools.chain(*text_pairs)))
    strings.compute_edit_distances(texts, left, left + 1, distances)
    return distances.tolist()


def compute_expected_distance(left, right):
    """Return the optimal string alignment distance, from the full table."""
    table = [[i + j for j in range(len(right) + 1)] for i in range(len(left) + 1)]
    for i, j in itertools.product(range(1, len(left) + 1), range(1, len(right) + 1)):
        substitution = table[i - 1][j - 1] + (left[i - 1] != right[j - 1])
        table[i][j] = min(table[i - 1][j] + 1, table[i][j - 1] + 1, substitution)
        if min(i, j) > 1 and left[i - 2 : i] == right[j - 2 : j][::-1]:
            table[i][j] = min(table[i][j], table[i - 2][j - 2] + 1)
    return table[-1][-1]


def make_text_pairs(pattern_length, alphabet):
    """Return pairs of which half are unrelated, and half differ in a few edits."""
    rng = np.random.default_rng(pattern_length)

    def make_text(length):
        return "".join(rng.choice(list(alphabet), length))

    pairs = []
    for _ in range(5):
        pattern = text = make_text(pattern_length)
        for _ in range(3):
            start = rng.integers(len(text))
            stop = start + rng.integers(3)
            replacement = rng.choice([text[start:stop][::-1], make_text(rng.integers(1, 3))])
            text = text[:start] + replacement + text[stop:]
        pairs += [(pattern, text), (pattern, make_text(rng.integers(1, 90)))]
    return pairs


def test_compute_edit_distances_equals_dynamic_program_for_all_short_strings():
    texts = ["".join(p) for length in range(1, 5) for p in itertools.product("abc", repeat=length)]
    pairs = list(itertools.product(texts[:39], texts))
    assert compute_distances(pairs) == [compute_expected_distance(*pair) for pair in pairs]


@pytest.mark.parametrize("alphabet", ["ab", "abcdefgh", "aš東😀"])
@pytest.mark.parametrize("pattern_length", [1, 9, 32, 33, 63, strings.MAX_PATTERN_LENGTH])
def test_compute_edit_distances_equals_dynamic_program_up_to_max_length(pattern_length, alphabet):
    pairs = make_text_pairs(pattern_length, alphabet)
    assert compute_distances(pairs) == [compute_expected_distance(*pair) for pair in pairs]


@pytest.mark.parametrize("excess_length", [1, 2, 20])
def test_compute_edit_distances_returns_upper_bound_beyond_max_length(excess_length):
    pairs = make_text_pairs(strings.MAX_PATTERN_LENGTH + excess_length, "abcd")
    errors = np.subtract(
        compute_distances(pairs), [compute_expected_distance(*pair) for pair in pairs]
    )
    assert errors.min() >= 0
    assert errors.max() <= 2 * excess_length


def align_texts(left, right, weights=None, information=None, frequent_words=()):
    """Return the statistics of one pair, and assert that its order has no effect."""
    texts = left.split(), right.split()
    words = sorted({*texts[0], *texts[1]})
    word_lists = strings.WordLists(
        np.array([words.index(word) for text in texts for word in text], np.int32),
        np.cumsum([0, *map(len, texts)]),
        build_strings(words),
        np.array([(weights or {}).get(word, 1) for word in words], np.float32),
        np.array([(information or {}).get(word, 1) for word in words], np.float32),
        np.array([any(map(str.isdigit, word)) for word in words]),
        np.array([word != "the" for word in words]),
        np.array([word in frequent_words for word in words]),
    )
    statistics = np.full((strings.STATISTIC_COUNT, 2), np.nan, np.float32)
    strings.align_words(word_lists, np.array([0, 1]), np.array([1, 0]), statistics)
    np.testing.assert_array_equal(statistics[:, 0], statistics[:, 1])
    return statistics[:, 0]


@pytest.mark.parametrize(
    ("left", "right", "expected_coverage", "expected_count"),
    [
        pytest.param("oak lane", "lane oak", 1, 0, id="word order"),
        pytest.param("oak lane", "fir road", 0, 2, id="unrelated"),
        pytest.param("oak lane", "fir lane", 0.5, 1, id="substituted word"),
        pytest.param("rosalind", "rosalnid", 7 / 8, 0, id="transposition"),
        pytest.param("rosalind", "roslind", 7 / 8, 0, id="deletion"),
        pytest.param("lena", "lnea", 3 / 4, 0, id="short transposition"),
        pytest.param("lena", "lina", 3 / 4, 1, id="short substitution"),
        pytest.param("ben", "benedict", 0.8, 0, id="prefix"),
        pytest.param("daniel", "danielle", 0.8, 1, id="long prefix"),
        pytest.param("s main st", "n main st", 2 / 3, 1, id="initial of an aligned word"),
        pytest.param("the oak", "an oak", 0.5, 0, id="insignificant word"),
        pytest.param("mario", "maria", 0.8, 1, id="final a"),
        pytest.param("b", "benedict", 0.5, 0, id="initial"),
        pytest.param("40125", "40126", 0, 1, id="numbers"),
        pytest.param("401", "4012", 0, 1, id="prefix of a number"),
    ],
)
def test_align_words_scores_word_variants(left, right, expected_coverage, expected_count):
    statistics = align_texts(left, right)
    assert statistics[strings.MIN_COVERAGE] == pytest.approx(expected_coverage)
    assert statistics[strings.MAX_COVERAGE] == pytest.approx(expected_coverage)
    assert statistics[strings.MIN_UNALIGNED] == pytest.approx(expected_count)


@pytest.mark.parametrize("words", [("martin", "marvin"), ("thorn", "thorne")])
def test_align_words_reports_substitution_only_if_both_words_are_frequent(words):
    assert align_texts(*words, frequent_words=words)[strings.MIN_UNALIGNED] == 1
    assert align_texts(*words, frequent_words=words[:1])[strings.MIN_UNALIGNED] == 0


def test_align_words_reports_no_substitution_if_spaces_are_omitted():
    statistics = align_texts("north field", "northfield")
    assert statistics[strings.MIN_COVERAGE] == pytest.approx(0.8)
    assert statistics[strings.MAX_COVERAGE] == pytest.approx((0.8 + 0.95) / 2)
    assert statistics[strings.MIN_UNALIGNED] == 0


@pytest.mark.parametrize(
    ("word", "text", "expected_coverage"),
    [("4500", "xk4500", 0.95), ("4500", "xk45001", 0), ("4500", "14500", 0), ("art", "cart", 0.75)],
)
def test_align_words_finds_infix_unless_it_splits_a_number(word, text, expected_coverage):
    assert align_texts(word, text)[strings.MAX_COVERAGE] == pytest.approx(expected_coverage)


def test_align_words_weights_coverage_and_sums_information_of_aligned_words():
    statistics = align_texts(
        "copper kettle",
        "copper kettle large 20",
        weights={"copper": 3, "kettle": 1, "large": 2, "20": 4},
        information={"copper": 5, "kettle": 2, "large": 9},
    )
    expected = {
        strings.MIN_COVERAGE: 0.4,
        strings.MAX_COVERAGE: 1,
        strings.MIN_UNALIGNED: 0,
        strings.MAX_UNALIGNED: 2,
        strings.UNALIGNED_LETTERS: 0.2,
        strings.INFORMATION: 7,
        strings.WORD_COUNT: 2,
    }
    assert dict(enumerate(statistics)) == pytest.approx(expected)


def test_align_words_returns_zero_coverage_for_empty_text():
    assert align_texts("", "oak")[strings.MAX_COVERAGE] == 0
