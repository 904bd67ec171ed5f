"""Text kernels: folding, tokenization, character trigrams of names, and edit distance search.

A text is an array of code points. A character table maps each code point to its category and its
folded form.
"""

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel
from costheta.kernels.simd import assume, count_bits, find_lowest_bit
from costheta.kernels.strings import compute_edit_distance

# Character categories. Those up to DIGIT take the fast path, and cover nearly all text.
UNCLASSIFIED, SPACE, LETTER, DIGIT = range(4)
UNSPACED = 4  # a letter of a script that has no spaces between words
IDEOGRAPH = 5  # an unspaced letter that can be a word by itself
EMOJI = 6
MARK = 7  # a vowel sign, which is part of the preceding letter
IGNORED = 8  # an accent or an invisible character
DECIMAL_POINT = 9  # kept only between digits
APOSTROPHE = 10
SUFFIX_SIGN = 11  # a separate word if it ends another word, as in C++
LIGATURE = 12  # a letter that folds to two code points

# A table entry is `category << CATEGORY_SHIFT | second code point << CODE_BITS | first code point`.
CODE_BITS = 21
CATEGORY_SHIFT = 2 * CODE_BITS
_CODE_MASK = (1 << CODE_BITS) - 1
MAX_CODES_PER_CHARACTER = 3

_SPACE_CODE, _S_CODE, _T_CODE = map(ord, " st")

# Trigrams that cross a word boundary let "Wal Mart" match "Walmart". At weight 1, word order would
# outweigh spelling.
CROSS_WORD_WEIGHT = 0.5
MAX_EXTRA_TRIGRAMS_PER_WORD = 2  # in addition to one per character

MAX_WORD_LENGTH = 40  # for edit distances
_WORDS_PER_MASK = 64
_LETTER_SET_BITS = 31  # code points that are congruent modulo this value use the same bit


# Folding and tokenization.


@inline
def _get_table_entry(codes: Array, table: Array, index: int, stop: int) -> int:
    return table[codes[index] if index < stop else _SPACE_CODE]


@inline
def _is_letter(entry: int) -> bool:
    return entry >> CATEGORY_SHIFT == LETTER or entry >> CATEGORY_SHIFT == LIGATURE


@inline
def _resolve_category(
    codes: Array, table: Array, index: int, stop: int, category: int, previous_category: int
) -> int:
    """Return the category of the mark or punctuation at `index`, given the adjacent characters."""
    next_entry = _get_table_entry(codes, table, index + 1, stop)
    if category == MARK:
        return previous_category if LETTER <= previous_category <= IDEOGRAPH else LETTER
    if category == DECIMAL_POINT:
        is_in_number = previous_category == DIGIT and next_entry >> CATEGORY_SHIFT == DIGIT
        return DIGIT if is_in_number else SPACE
    if previous_category != LETTER and previous_category != DIGIT:
        return SPACE
    if category == SUFFIX_SIGN:
        return SPACE if _is_letter(next_entry) or next_entry >> CATEGORY_SHIFT == DIGIT else EMOJI
    # An apostrophe: "men's" and "don't" are one word each, and "l'eau" is two.
    is_s_or_t = (next_entry & _CODE_MASK) == _S_CODE or (next_entry & _CODE_MASK) == _T_CODE
    if is_s_or_t and not _is_letter(_get_table_entry(codes, table, index + 2, stop)):
        return IGNORED
    return SPACE


@kernel
def fold_texts(
    codes: Array,
    text_ends: Array,
    table: Array,
    folded: Array,
    word_starts: Array,
    word_ends: Array,
) -> int:
    """Write the folded words of the texts to `folded`, and return the word count.

    Every word has one space on each side, so word i is
    `folded[word_starts[i] : word_starts[i + 1] - 1]`. `word_ends[t]` receives the number of words
    in texts 0 to t.
    """
    folded[0] = _SPACE_CODE
    folded_size, word_count, start = 1, 0, 0
    for text in range(len(text_ends)):
        stop, previous_category = text_ends[text], SPACE
        for index in range(start, stop):
            assume((index >= 0) & (folded_size >= 0) & (word_count >= 0))
            entry = table[codes[index]]
            category, code = entry >> CATEGORY_SHIFT, entry & _CODE_MASK
            if category > DIGIT or previous_category > DIGIT:
                is_ligature = category == LIGATURE
                if is_ligature:
                    category = LETTER
                elif category >= MARK and category != IGNORED:
                    category = _resolve_category(
                        codes, table, index, stop, category, previous_category
                    )
                if category == IGNORED:
                    continue
                is_script_change = (category > DIGIT) != (previous_category > DIGIT)
                is_boundary = is_script_change or max(category, previous_category) == EMOJI
                if category == SPACE:
                    code = _SPACE_CODE
                elif is_boundary and previous_category != SPACE:
                    folded[folded_size] = _SPACE_CODE
                    folded_size += 1
                    previous_category = SPACE
                if is_ligature:
                    word_starts[word_count] = folded_size
                    folded[folded_size] = code
                    word_count += previous_category == SPACE
                    folded_size += 1
                    previous_category = LETTER
                    code = entry >> CODE_BITS & _CODE_MASK
            # Branchless, because a branch here would be mispredicted twice per word.
            word_starts[word_count] = folded_size
            folded[folded_size] = code
            word_count += (previous_category == SPACE) & (category != SPACE)
            folded_size += (previous_category != SPACE) | (category != SPACE)
            previous_category = category
        folded[folded_size] = _SPACE_CODE
        folded_size += previous_category != SPACE
        word_ends[text] = word_count
        start = stop
    word_starts[word_count] = folded_size
    return word_count


@inline
def _append_token(token_ranges: Array, token_count: int, start: int, stop: int) -> int:
    token_ranges[token_count, 0], token_ranges[token_count, 1] = start, stop
    return token_count + 1


@inline
def _append_bigrams(
    folded: Array, table: Array, start: int, stop: int, token_ranges: Array, token_count: int
) -> int:
    """Append each letter bigram of an unspaced word, and each letter that can be a word itself."""
    previous_start = letter_start = start
    for letter_stop in range(start + 1, stop + 1):
        if table[folded[letter_stop]] >> CATEGORY_SHIFT != MARK:
            if letter_start > start:
                token_count = _append_token(token_ranges, token_count, previous_start, letter_stop)
            is_ideograph = table[folded[letter_start]] >> CATEGORY_SHIFT == IDEOGRAPH
            if is_ideograph or letter_stop - letter_start == stop - start:
                token_count = _append_token(token_ranges, token_count, letter_start, letter_stop)
            previous_start, letter_start = letter_start, letter_stop
    return token_count


@kernel
def extract_tokens(
    folded: Array,
    word_starts: Array,
    table: Array,
    min_ngram_size: int,
    max_ngram_size: int,
    split_unspaced: bool,
    text_ends: Array,
    token_ranges: Array,
) -> int:
    """Write the (start, stop) of each token in `folded`, and return the token count.

    If `max_ngram_size` is nonzero, the tokens are the character n-grams of each space-padded word.
    Otherwise they are words, and `split_unspaced` splits those of unspaced scripts into bigrams.
    `text_ends` is converted from cumulative word counts to cumulative token counts.
    """
    token_count = first_word = 0
    for text in range(len(text_ends)):
        for word in range(first_word, text_ends[text]):
            start, stop = word_starts[word], word_starts[word + 1] - 1
            if max_ngram_size:
                padded_size = stop - start + 2
                min_size = min(min_ngram_size, padded_size)
                max_size = min(max_ngram_size, padded_size)
                for size in range(min_size, max_size + 1):
                    padding = size > 1  # a space by itself is not a unigram
                    for index in range(start - padding, stop + padding + 1 - size):
                        token_count = _append_token(token_ranges, token_count, index, index + size)
            elif split_unspaced and UNSPACED <= table[folded[start]] >> CATEGORY_SHIFT <= IDEOGRAPH:
                token_count = _append_bigrams(folded, table, start, stop, token_ranges, token_count)
            else:
                token_count = _append_token(token_ranges, token_count, start, stop)
        first_word = text_ends[text]
        text_ends[text] = token_count
    return token_count


# Character trigrams of names.


@inline
def _append_trigram(
    trigrams: Array, weights: Array, count: int, trigram: tuple[int, int, int], weight: float
) -> int:
    trigrams[count, 0], trigrams[count, 1], trigrams[count, 2] = trigram
    weights[count] = weight
    return count + 1


@kernel
def extract_name_trigrams(
    word_ids: Array,
    text_offsets: Array,
    codes: Array,
    word_starts: Array,
    word_weights: Array,
    is_initial: Array,
    trigrams: Array,
    weights: Array,
    text_ends: Array,
) -> int:
    """Write the trigrams of each space-padded word and across word boundaries. Return their count.

    Text t is `word_ids[text_offsets[t] : text_offsets[t + 1]]`, and word w is
    `codes[word_starts[w] : word_starts[w + 1] - 1]`. Consecutive initials, as in I.B.M., form one
    word. `text_ends[t]` receives the number of trigrams in texts 0 to t.
    """
    count = 0
    for text in range(len(text_ends)):
        # The last two characters of the current word, and of the text without its spaces.
        word_first = word_second = joined_first = joined_second = _SPACE_CODE
        word_length, previous_weight = 0, 0.0
        for index in range(text_offsets[text], text_offsets[text + 1]):
            word = word_ids[index]
            weight = word_weights[word]
            for narrow_code in codes[word_starts[word] : word_starts[word + 1] - 1]:
                code = narrow_code + 0  # promotes to int64, the type of the other two characters
                if word_length:
                    trigram = word_first, word_second, code
                    count = _append_trigram(trigrams, weights, count, trigram, weight)
                if word_length < 2 and joined_first != _SPACE_CODE:
                    cross_weight = CROSS_WORD_WEIGHT * min(weight, previous_weight)
                    trigram = joined_first, joined_second, code
                    count = _append_trigram(trigrams, weights, count, trigram, cross_weight)
                word_first, word_second = word_second, code
                joined_first, joined_second = joined_second, code
                word_length += 1
            has_next_word = index + 1 < text_offsets[text + 1]
            if not (has_next_word and is_initial[word] and is_initial[word_ids[index + 1]]):
                trigram = word_first, word_second, _SPACE_CODE
                count = _append_trigram(trigrams, weights, count, trigram, weight)
                word_second, word_length, previous_weight = _SPACE_CODE, 0, weight
        text_ends[text] = count
    return count


# Edit distance search.


@inline
def _compute_letter_set(codes: Array, start: int, stop: int) -> int:
    """Return a bitset with one bit per letter of the word, and a second bit per repeated letter."""
    letter_set = 0
    for index in range(start, stop):
        bit = 1 << codes[index] % _LETTER_SET_BITS
        letter_set |= bit | (letter_set & bit) << _LETTER_SET_BITS
    return letter_set


@kernel
def compute_letter_sets(codes: Array, word_starts: Array, letter_sets: Array) -> None:
    """Write the letter bitset of each word, for `find_nearest_words`."""
    for word in range(len(letter_sets)):
        letter_sets[word] = _compute_letter_set(codes, word_starts[word], word_starts[word + 1])


@kernel
def find_nearest_words(
    word: Array,
    max_distance: int,
    codes: Array,
    word_starts: Array,
    letter_sets: Array,
    length_offsets: Array,
    nearest_indices: Array,
) -> int:
    """Write the indices of the words nearest to `word` within `max_distance`. Return their count.

    Word i is `codes[word_starts[i] : word_starts[i + 1]]`. Words are sorted by length, and those of
    length n start at index `length_offsets[n]`. An edit inserts at most one letter and deletes at
    most one, and a difference in length consumes edits, so `letter_sets` rejects nearly every word.
    """
    word_letters = _compute_letter_set(word, 0, len(word))
    nearest_count = 0
    for distance in range(1, max_distance + 1):
        for length in range(len(word) - distance, len(word) + distance + 1):
            max_deleted = distance - max(length - len(word), 0)
            max_inserted = distance - max(len(word) - length, 0)
            for start in range(length_offsets[length], length_offsets[length + 1], _WORDS_PER_MASK):
                candidate_mask = np.uint64(0)
                block_size = np.uint64(min(_WORDS_PER_MASK, length_offsets[length + 1] - start))
                for offset in range(block_size):
                    other_letters = letter_sets[np.uint64(start) + offset]
                    deleted_count = count_bits(word_letters & ~other_letters)
                    inserted_count = count_bits(other_letters & ~word_letters)
                    is_candidate = (deleted_count <= max_deleted) & (inserted_count <= max_inserted)
                    candidate_mask |= np.uint64(is_candidate) << offset
                while candidate_mask:
                    index = start + np.int64(find_lowest_bit(candidate_mask))
                    candidate_mask &= candidate_mask - np.uint64(1)
                    nearest_indices[nearest_count] = index
                    candidate = codes[word_starts[index] : word_starts[index + 1]]
                    candidate_distance = compute_edit_distance(word, candidate)
                    nearest_count += candidate_distance <= distance
        if nearest_count:
            break
    return nearest_count
