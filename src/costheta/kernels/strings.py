"""Comparison of pairs of short texts: by edit distance, and by alignment of their words."""

from typing import NamedTuple

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel, noinline

MAX_PATTERN_LENGTH = 64  # the bits of one machine word

# The rows of the output of `align_words`. Coverage is the weighted mean similarity of a text's
# words to the other's. A word is unaligned if the other text has no variant of it.
MIN_COVERAGE, MAX_COVERAGE = 0, 1
MIN_UNALIGNED, MAX_UNALIGNED = 2, 3  # the two texts' counts of unaligned significant words
UNALIGNED_LETTERS = 4  # the higher weighted fraction of unaligned words without digits
INFORMATION, WORD_COUNT = 5, 6  # of the aligned words
STATISTIC_COUNT = 7

_JOINED_SIMILARITY = 0.95
_PREFIX_SIMILARITY = 0.8
_INITIAL_SIMILARITY = 0.5
_MIN_EDIT_SIMILARITY = 0.66
_MIN_PREFIX_LENGTH = 3
_MIN_INFIX_LENGTH = 4
_MAX_SHORT_WORD_LENGTH = 4
_MAX_ABBREVIATION_RATIO = 0.67
_LETTERS_PER_EXTRA_EDIT = 7
_ABSENT, _INFIX, _WHOLE_WORDS = range(3)
_DIGIT_ZERO, _DIGIT_NINE, _LETTER_A = map(ord, "09a")


class Strings(NamedTuple):
    """String i is `codes[starts[i] : starts[i + 1]]`."""

    codes: Array
    starts: Array


class WordLists(NamedTuple):
    """Text i is the words `word_ids[offsets[i] : offsets[i + 1]]`."""

    word_ids: Array
    offsets: Array
    words: Strings
    weights: Array  # (word,)
    information: Array  # (word,)
    has_digit: Array  # (word,)
    is_significant: Array  # (word,): false for an article or a legal form
    is_frequent: Array  # (word,): whether too many texts have it for it to be a misspelling


@noinline
def compute_edit_distance(pattern: Array, text: Array) -> int:
    """Return the optimal string alignment distance, by Hyyrö's bit-parallel algorithm.

    The edits are insertion, deletion, substitution and adjacent transposition. `pattern` is not
    empty, and its characters beyond `MAX_PATTERN_LENGTH` count as deletions.
    """
    length, one = min(len(pattern), MAX_PATTERN_LENGTH), np.uint64(1)
    last_bit = one << np.uint64(length - 1)
    # Bit i is set if the current column of the distance table rises, or falls, at row i + 1.
    rises, falls = ~np.uint64(0), np.uint64(0)
    diagonal_zeros = previous_matches = np.uint64(0)
    distance = np.int64(len(pattern))
    for code in text:
        matches = np.uint64(0)
        for index in range(np.uint64(length)):
            matches |= np.uint64(pattern[index] == code) << index
        transpositions = ((~diagonal_zeros & matches) << one) & previous_matches
        diagonal_zeros = (((matches & rises) + rises) ^ rises) | matches | falls | transpositions
        row_rises = falls | ~(diagonal_zeros | rises)
        row_falls = diagonal_zeros & rises
        distance += np.int64(row_rises & last_bit != 0) - np.int64(row_falls & last_bit != 0)
        row_rises = (row_rises << one) | one
        rises = (row_falls << one) | ~(diagonal_zeros | row_rises)
        falls = row_rises & diagonal_zeros
        previous_matches = matches
    return int(distance)


@kernel
def compute_edit_distances(strings: Strings, left: Array, right: Array, distances: Array) -> None:
    """Write the edit distance of the non-empty strings `left[i]` and `right[i]`."""
    codes, starts = strings
    for pair in range(len(left)):
        pattern = codes[starts[left[pair]] : starts[left[pair] + 1]]
        text = codes[starts[right[pair]] : starts[right[pair] + 1]]
        distances[pair] = compute_edit_distance(pattern, text)


@inline
def _compare_words(texts: WordLists, word_id: int, other_id: int) -> tuple[float, bool]:
    """Return the similarity of two different words, and whether one is a variant of the other."""
    if texts.has_digit[word_id] and texts.has_digit[other_id]:
        return 0.0, False
    codes, starts = texts.words
    word = codes[starts[word_id] : starts[word_id + 1]]
    other = codes[starts[other_id] : starts[other_id + 1]]
    min_length, max_length = min(len(word), len(other)), max(len(word), len(other))
    prefix_length = 0
    while prefix_length < min_length and word[prefix_length] == other[prefix_length]:
        prefix_length += 1
    are_distinct = texts.is_frequent[word_id] and texts.is_frequent[other_id]
    # A final A forms another name in many languages: Paul and Paula, Mario and Maria.
    if prefix_length + 1 == max_length and (word[-1] == _LETTER_A or other[-1] == _LETTER_A):
        are_distinct = True
    if prefix_length == min_length:
        similarity = _PREFIX_SIMILARITY if min_length >= _MIN_PREFIX_LENGTH else _INITIAL_SIMILARITY
        # "Dan" abbreviates "Daniel", but "Daniel" does not abbreviate "Danielle".
        is_abbreviation = (
            min_length + 1 < max_length and min_length <= _MAX_ABBREVIATION_RATIO * max_length
        )
        return similarity, is_abbreviation or (min_length + 1 == max_length and not are_distinct)
    if min_length < _MIN_EDIT_SIMILARITY * max_length:
        return 0.0, False
    distance = compute_edit_distance(word, other)
    similarity = 1 - distance / max_length
    if similarity < _MIN_EDIT_SIMILARITY:
        return 0.0, False
    if len(word) == len(other) <= _MAX_SHORT_WORD_LENGTH:
        # "Mray" is a misspelling of "Mary", but "Mark" is another word.
        next_index = min(prefix_length + 1, min_length - 1)
        return similarity, word[prefix_length] == other[next_index]
    return similarity, not are_distinct and distance <= 1 + min_length // _LETTERS_PER_EXTRA_EDIT


@inline
def _is_inside_number(codes: Array, position: int) -> bool:
    """Return whether there are digits on both sides of the boundary before `position`."""
    return (
        _DIGIT_ZERO <= codes[position - 1] <= _DIGIT_NINE
        and _DIGIT_ZERO <= codes[position] <= _DIGIT_NINE
    )


@inline
def _find_joined_word(texts: WordLists, text: Array, word_id: int) -> int:
    """Return how the words of `text`, joined without spaces, contain the word `word_id`.

    A short word must span whole words, and none may start or end inside a number.
    """
    codes, starts = texts.words
    occurrence = _ABSENT
    word = codes[starts[word_id] : starts[word_id + 1]]
    for first_index in range(len(text)):
        first_start = starts[text[first_index]]
        for start in range(first_start, starts[text[first_index] + 1]):
            index, position, stop = first_index, start, starts[text[first_index] + 1]
            length = 0
            while length < len(word) and position < stop and codes[position] == word[length]:
                length += 1
                position += 1
                if position == stop and length < len(word) and index + 1 < len(text):
                    index += 1
                    position, stop = starts[text[index]], starts[text[index] + 1]
            if length < len(word):
                continue
            cuts_start, cuts_end = start > first_start, position < stop
            if not (cuts_start or cuts_end):
                return _WHOLE_WORDS
            cuts_number = cuts_start and _is_inside_number(codes, start)
            cuts_number |= cuts_end and _is_inside_number(codes, position)
            if length >= _MIN_INFIX_LENGTH and not cuts_number:
                occurrence = _INFIX
    return occurrence


@inline
def _has_word(text: Array, word_id: int) -> bool:
    index = 0
    while index < len(text) and text[index] != word_id:
        index += 1
    return index < len(text)


class _Alignment(NamedTuple):
    coverage: float
    unaligned_count: float
    unaligned_letters: float
    information: float
    word_count: float


@noinline
def _align_text(texts: WordLists, text: Array, other: Array) -> _Alignment:
    """Align each word of `text` with its most similar word of `other`."""
    total_weight = coverage = unaligned_count = unaligned_letters = information = word_count = 0.0
    for word_id in text:
        is_aligned, word_information = _has_word(other, word_id), texts.information[word_id]
        similarity = 1.0 if is_aligned else 0.0
        if not is_aligned:
            for other_id in other:
                other_similarity, is_variant = _compare_words(texts, word_id, other_id)
                # The S of "S Main St" is no initial of the other text's "St", which has its equal.
                if other_similarity and not _has_word(text, other_id):
                    is_aligned |= is_variant
                    if other_similarity > similarity:
                        similarity = other_similarity
                        word_information = min(
                            texts.information[word_id], texts.information[other_id]
                        )
            occurrence = _ABSENT if is_aligned else _find_joined_word(texts, other, word_id)
            # "Men" is no variant of "Women", but a model number may have a suffix.
            if occurrence == _WHOLE_WORDS or (occurrence == _INFIX and texts.has_digit[word_id]):
                similarity, is_aligned = max(similarity, _JOINED_SIMILARITY), True
            elif occurrence == _INFIX and not similarity:
                similarity = _JOINED_SIMILARITY
        weight = texts.weights[word_id]
        total_weight += weight
        coverage += similarity * weight
        if not is_aligned:
            unaligned_count += texts.is_significant[word_id]
            unaligned_letters += 0.0 if texts.has_digit[word_id] else weight
        information += similarity * word_information
        word_count += similarity
    divisor = total_weight or 1.0
    return _Alignment(
        coverage / divisor,
        unaligned_count,
        unaligned_letters / divisor,
        information,
        word_count,
    )


@kernel
def align_words(texts: WordLists, left: Array, right: Array, statistics: Array) -> None:
    """Write column i of `statistics` for the texts `left[i]` and `right[i]`."""
    for pair in range(len(left)):
        text = texts.word_ids[texts.offsets[left[pair]] : texts.offsets[left[pair] + 1]]
        other = texts.word_ids[texts.offsets[right[pair]] : texts.offsets[right[pair] + 1]]
        first, second = _align_text(texts, text, other), _align_text(texts, other, text)
        statistics[MIN_COVERAGE, pair] = min(first.coverage, second.coverage)
        statistics[MAX_COVERAGE, pair] = max(first.coverage, second.coverage)
        statistics[MIN_UNALIGNED, pair] = min(first.unaligned_count, second.unaligned_count)
        statistics[MAX_UNALIGNED, pair] = max(first.unaligned_count, second.unaligned_count)
        statistics[UNALIGNED_LETTERS, pair] = max(first.unaligned_letters, second.unaligned_letters)
        statistics[INFORMATION, pair] = min(first.information, second.information)
        statistics[WORD_COUNT, pair] = min(first.word_count, second.word_count)
