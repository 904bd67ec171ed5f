"""Fold texts, split them into words or character n-grams, and count the tokens.

Folding removes case, accents and compatibility forms. A lookup table maps each code point to its
category and its folded form.
"""

import functools
import itertools
import re
import sys
import unicodedata
from dataclasses import dataclass

import numpy as np

from costheta._typing import Array, SparseMatrix
from costheta.engine import threads
from costheta.kernels import text as text_kernels
from costheta.kernels import tokens as token_kernels

MAX_TEXT_LENGTH = 50_000_000  # characters

# Batches are small enough that each stage's output is still in the CPU cache for the next stage.
BATCH_CHARACTERS = 1 << 17
BATCH_TOKENS = 1 << 15
# A tenth of the actual cost, because merging the threads' results offsets their speedup.
_NANOSECONDS_PER_CHARACTER = 1
_NANOSECONDS_PER_TOKEN = 5

# Letters with a stroke, ligatures and regional forms, which Unicode does not decompose.
_BASE_LETTER_TRANSLATIONS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "æ": "ae", "œ": "oe", "þ": "th"}
    | {"\N{LATIN SMALL LETTER DOTLESS I}": "i", "ی": "ي", "ک": "ك"}
)
_UNDECOMPOSED_LETTERS = "йїў"

# Optional marks: accents, Hebrew points, Arabic vowels and variation selectors.
_ACCENT_PATTERN = re.compile(
    "[\u0300-\u036f\u0483-\u0489\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a"
    "\u0640\u064b-\u065f\u0670\u06d6-\u06dc\u06df-\u06e4\u06e7\u06e8\u06ea-\u06ed\u180b-\u180d"
    "\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe00-\ufe0f\ufe20-\ufe2f\U000e0100-\U000e01ef]"
)
_EMOJI_PATTERN = re.compile("[\u2600-\u27bf\U0001f300-\U0001f3fa\U0001f400-\U0001faff]")

# Korean has spaces, but attaches particles to its words, so it is tokenized like Chinese.
_IDEOGRAPH_NAME_PREFIXES = ("CJK", "IDEOGRAPHIC", "HANGUL SYLLABLE", "YI SYLLABLE")
_UNSPACED_NAME_PREFIXES = (
    *("HIRAGANA", "KATAKANA"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TAI ", "NEW TAI LUE"),
)

_PUNCTUATION = {
    **dict.fromkeys(".,\N{ARABIC DECIMAL SEPARATOR}", (text_kernels.DECIMAL_POINT, ".")),
    **dict.fromkeys("'`\u2018\u2019\u02bb\u02bc", (text_kernels.APOSTROPHE, " ")),
    "+": (text_kernels.SUFFIX_SIGN, "+"),
    "#": (text_kernels.SUFFIX_SIGN, "#"),
    "\N{ZERO WIDTH SPACE}": (text_kernels.SPACE, " "),
}
# NFKC would append the letters of these symbols to the adjacent word, and split at an acute accent.
_PRE_NFKC_TRANSLATIONS = str.maketrans({"™": " ", "℠": " ", "№": " no ", "\N{ACUTE ACCENT}": "'"})


@dataclass(frozen=True)
class Tokens:
    """Tokenized texts. Text i is `token_ids[offsets[i] : offsets[i + 1]]`."""

    unique_tokens: list[str]  # indexed by token id, in order of first occurrence
    token_ids: Array
    offsets: Array

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def slice_texts(self, text_range: range) -> "Tokens":
        """Return the texts in `text_range`, with the same token ids."""
        offsets = self.offsets[text_range.start : text_range.stop + 1]
        token_ids = self.token_ids[offsets[0] : offsets[-1]]
        return Tokens(self.unique_tokens, token_ids, offsets - offsets[0])

    def build_count_matrix(self, token_columns: Array, column_count: int) -> SparseMatrix:
        """Return CSR term counts. `token_columns` maps a token id to its column, or -1 to skip."""
        row_sizes, indices, counts = self.count_entries(token_columns)
        indptr = np.zeros(len(self) + 1, np.int32 if len(indices) < 2**31 else np.int64)
        row_sizes.cumsum(out=indptr[1:])
        return build_canonical_csr(counts, indices, indptr, column_count)

    def count_entries(self, token_columns: Array) -> tuple[Array, Array, Array]:
        """Return the row sizes, column indices and counts of `build_count_matrix`."""

        def count_batch(text_range: range) -> tuple[Array, Array, Array]:
            offsets = self.offsets[text_range.start : text_range.stop + 1]
            token_count = offsets[-1] - offsets[0]
            sort_keys = np.empty(token_count, np.int64)
            scratch = np.empty(token_count, np.int64)
            row_sizes = np.empty(len(text_range), np.int64)
            indices = np.empty(token_count, np.int32)
            counts = np.empty(token_count, np.float32)
            entry_count = token_kernels.count_row_terms(
                self.token_ids,
                offsets,
                token_columns,
                sort_keys,
                scratch,
                row_sizes,
                indices,
                counts,
            )
            return row_sizes, indices[:entry_count], counts[:entry_count]

        thread_count = threads.choose_thread_count(len(self.token_ids) * _NANOSECONDS_PER_TOKEN)
        batches = split_into_batches(self.offsets[1:], BATCH_TOKENS)
        batch_results = threads.run_tasks(count_batch, batches, thread_count)
        row_sizes, indices, counts = map(np.concatenate, zip(*batch_results, strict=True))
        return row_sizes, indices, counts


class TokenInterner:
    """A hash table that assigns consecutive ids to tokens, in order of first occurrence."""

    def __init__(self) -> None:
        self._token_count = 0
        self._slots = np.zeros(0, np.int32)
        # Token i starts at `_code_points[_offsets[i]]`, and is terminated by a newline.
        self._offsets = np.zeros(1, np.int64)
        self._code_points = np.empty(0, np.uint32)

    def intern_spans(self, code_points: Array, spans: Array) -> Array:
        """Return the id of the token `code_points[start:stop]` for each row of `spans`."""
        token_ids = np.empty(len(spans), np.int32)
        for start in range(0, len(spans), BATCH_TOKENS):
            batch = slice(start, start + BATCH_TOKENS)
            self._reserve_capacity(spans[batch])
            self._intern_batch(code_points, spans[batch], token_ids[batch])
        return token_ids

    def merge_interner(self, other: "TokenInterner") -> Array:
        """Intern the tokens of `other`, and return the map from its ids to this interner's."""
        return self.intern_spans(other._code_points, other._get_spans())

    def get_tokens(self) -> list[str]:
        """Return the tokens in order of id."""
        code_points = self._code_points[: self._offsets[self._token_count]]
        return str(code_points.data, "utf-32-le").split("\n")[:-1]

    def _get_spans(self) -> Array:
        offsets = self._offsets[: self._token_count + 1]
        return np.column_stack([offsets[:-1], offsets[1:] - 1])

    def _intern_batch(self, code_points: Array, spans: Array, token_ids: Array) -> None:
        self._token_count = token_kernels.assign_token_ids(
            code_points,
            spans,
            self._slots,
            self._code_points,
            self._offsets,
            self._token_count,
            token_ids,
        )

    def _reserve_capacity(self, spans: Array) -> None:
        """Grow the buffers for the worst case, in which every token in `spans` is new."""
        used_length = self._offsets[self._token_count]
        required_length = used_length + (spans[:, 1] - spans[:, 0]).sum() + len(spans)
        if required_length > len(self._code_points):
            old_code_points = self._code_points
            self._code_points = np.empty(2 * required_length, np.uint32)
            self._code_points[:used_length] = old_code_points[:used_length]
        max_token_count = self._token_count + len(spans)
        if 2 * max_token_count > len(self._slots):
            old_spans = self._get_spans() if self._token_count else None
            self._slots = np.zeros(4 << max_token_count.bit_length(), np.int32)
            self._offsets = np.zeros(len(self._slots) // 2 + 1, np.int64)
            self._token_count = 0
            if old_spans is not None:  # rehash: each token is copied onto itself
                self._intern_batch(self._code_points, old_spans, np.empty(len(old_spans), np.int32))


def tokenize_texts(
    texts: list[str],
    ngrams: tuple[int, int] | None = None,
    *,
    split_unspaced: bool = True,
    is_folded: bool = False,
) -> Tokens:
    """Return the folded words of `texts`, or their character n-grams.

    Args:
        texts: The texts to tokenize.
        ngrams: The inclusive range of n-gram sizes, or `None` for words.
        split_unspaced: Whether to split scripts that have no spaces into character bigrams.
        is_folded: Whether `texts` are already folded, and must be split only at spaces.
    """
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    text_ends = lengths.cumsum()
    total_length = text_ends[-1] if texts else 0
    if total_length > MAX_TEXT_LENGTH and lengths.max() > MAX_TEXT_LENGTH:
        raise ValueError(
            f"The text that starts {texts[lengths.argmax()][:40]!r} has {lengths.max():,} "
            f"characters, and the limit is {MAX_TEXT_LENGTH:,}. Split it into several rows."
        )
    batches = split_into_batches(text_ends, BATCH_CHARACTERS)

    def tokenize_partition(partition: range) -> tuple[TokenInterner, list[Array], list[Array]]:
        interner = TokenInterner()
        id_batches, count_batches = [], []
        for batch in batches[partition.start : partition.stop]:
            threads.check_cancellation()
            code_points, ends, table = _encode_texts(texts[batch.start : batch.stop], is_folded)
            folded_code_points, spans, token_counts = _find_token_spans(
                code_points, ends, table, ngrams or (0, 0), split_unspaced
            )
            id_batches.append(interner.intern_spans(folded_code_points, spans))
            count_batches.append(token_counts)
        return interner, id_batches, count_batches

    thread_count = threads.choose_thread_count(total_length * _NANOSECONDS_PER_CHARACTER)
    partitions = threads.split_evenly(range(len(batches)), thread_count)
    first_result, *other_results = threads.run_tasks(
        tokenize_partition, partitions, len(partitions)
    )
    interner, id_batches, count_batches = first_result
    for other_interner, other_id_batches, other_count_batches in other_results:
        id_map = interner.merge_interner(other_interner)
        id_batches += [id_map.take(token_ids, out=token_ids) for token_ids in other_id_batches]
        count_batches += other_count_batches
    offsets = np.concatenate([[0], *count_batches]).cumsum()
    return Tokens(interner.get_tokens(), np.concatenate(id_batches), offsets)


def deduplicate_tokens(tokens: list[str]) -> tuple[list[str], Array]:
    """Return the unique non-empty `tokens`, and each token's index among them (-1 if empty)."""
    # The leading empty token takes id 0, which becomes index -1.
    code_points = to_code_points("\n".join(["", *tokens, ""])).copy()
    stops = np.flatnonzero(code_points == ord("\n"))
    spans = np.column_stack([np.append(0, stops[:-1] + 1), stops])
    interner = TokenInterner()
    indices = interner.intern_spans(code_points, spans)[1:] - 1
    return interner.get_tokens()[1:], indices


def split_into_batches(row_ends: Array, batch_size: int) -> list[range]:
    """Return at least one range of rows, each with about `batch_size` items.

    `row_ends` is the cumulative item count of the rows.
    """
    if not len(row_ends) or row_ends[-1] <= batch_size:
        return [range(len(row_ends))]
    split_rows = row_ends.searchsorted(np.arange(batch_size, row_ends[-1], batch_size))
    boundaries = np.unique([0, *split_rows, len(row_ends)])
    return list(itertools.starmap(range, itertools.pairwise(boundaries.tolist())))


def build_canonical_csr(
    data: Array, indices: Array, indptr: Array, column_count: int
) -> SparseMatrix:
    """Return a SciPy CSR array. The `indices` of each row must be sorted and unique."""
    from scipy.sparse import csr_array

    matrix = csr_array((data, indices, indptr), shape=(len(indptr) - 1, column_count))
    matrix.has_canonical_format = True
    return matrix


def to_code_points(text: str) -> Array:
    """Return the code points of `text` as a read-only uint32 array."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def is_unspaced(word: str) -> bool:
    """Return whether the folded `word` is in a script that has no spaces."""
    if word.isascii():
        return False
    category, _ = _classify_character(word[0])
    return category in (text_kernels.UNSPACED, text_kernels.IDEOGRAPH)


def _encode_texts(texts: list[str], is_folded: bool) -> tuple[Array, Array, Array]:
    """Return the NFKC code points of `texts`, each text's end offset, and the lookup table."""
    table = _get_identity_table() if is_folded else _get_folding_table()
    joined_text = "".join(texts)
    if not joined_text.isascii():
        texts = [text if text.isascii() else _normalize_text(text) for text in texts]
        joined_text = "".join(texts)
    code_points = to_code_points(joined_text)
    if not joined_text.isascii():
        unclassified_mask = table.take(code_points) == text_kernels.UNCLASSIFIED
        for code_point in np.unique(code_points[unclassified_mask]).tolist():
            table[code_point] = _build_table_entry(chr(code_point))
    text_ends = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()
    return code_points, text_ends, table


def _find_token_spans(
    code_points: Array,
    text_ends: Array,
    table: Array,
    ngram_range: tuple[int, int],
    split_unspaced: bool,
) -> tuple[Array, Array, Array]:
    """Return the folded code points, each token's (start, stop), and each text's token count."""
    max_folded_length = text_kernels.MAX_CODES_PER_CHARACTER * len(code_points) + 2
    folded_code_points = np.empty(max_folded_length, np.uint32)
    word_starts = np.empty(len(code_points) + 1, np.int64)
    # The kernels update this in place: cumulative word counts, then cumulative token counts.
    counts = np.empty_like(text_ends)
    word_count = text_kernels.fold_texts(
        code_points, text_ends, table, folded_code_points, word_starts, counts
    )
    min_size, max_size = ngram_range
    spans = np.empty(((max_size - min_size + 2) * word_starts[word_count], 2), np.int64)
    token_count = text_kernels.extract_tokens(
        folded_code_points, word_starts, table, min_size, max_size, split_unspaced, counts, spans
    )
    counts[1:] -= counts[:-1].copy()
    return folded_code_points, spans[:token_count], counts


def _normalize_text(text: str) -> str:
    if unicodedata.is_normalized("NFKC", text):
        return text
    return unicodedata.normalize("NFKC", text.translate(_PRE_NFKC_TRANSLATIONS))


@functools.cache
def _get_folding_table() -> Array:
    """Return the shared table, which is filled lazily: classifying all of Unicode takes seconds."""
    table = np.zeros(sys.maxunicode + 1, np.int64)
    table[:128] = [_build_table_entry(chr(code_point)) for code_point in range(128)]
    return table


@functools.cache
def _get_identity_table() -> Array:
    """Return a table in which every character except the space is a letter that maps to itself."""
    table = np.arange(sys.maxunicode + 1) | text_kernels.LETTER << text_kernels.CATEGORY_SHIFT
    table[ord(" ")] = _build_table_entry(" ")
    return table


def _build_table_entry(character: str) -> int:
    """Pack the category of `character` and its one or two folded code points into an integer."""
    category, folded_form = _classify_character(character)
    second_code_point = ord(folded_form[1]) if category == text_kernels.LIGATURE else 0
    return (
        category << text_kernels.CATEGORY_SHIFT
        | second_code_point << text_kernels.CODE_BITS
        | ord(folded_form[0])
    )


def _classify_character(character: str) -> tuple[int, str]:
    """Return the tokenizer category and the folded form of `character`."""
    if character in _PUNCTUATION:
        return _PUNCTUATION[character]
    unicode_category = unicodedata.category(character)
    if unicode_category == "Cf" or _ACCENT_PATTERN.match(character):
        return text_kernels.IGNORED, " "
    if unicode_category == "Nd":
        return text_kernels.DIGIT, str(unicodedata.decimal(character))
    if unicode_category[0] == "M":
        return text_kernels.MARK, character
    if _EMOJI_PATTERN.match(character):
        return text_kernels.EMOJI, character
    if unicode_category[0] not in "LN":
        return text_kernels.SPACE, " "
    unicode_name = unicodedata.name(character, "")
    if unicode_name.startswith(_IDEOGRAPH_NAME_PREFIXES):
        return text_kernels.IDEOGRAPH, character
    if unicode_name.startswith(_UNSPACED_NAME_PREFIXES):
        return text_kernels.UNSPACED, character
    folded_form = character.casefold()
    if folded_form not in _UNDECOMPOSED_LETTERS:
        unaccented_form = _ACCENT_PATTERN.sub("", unicodedata.normalize("NFD", folded_form))
        composed_form = unicodedata.normalize("NFC", unaccented_form)
        folded_form = composed_form.translate(_BASE_LETTER_TRANSLATIONS)
    category = text_kernels.LETTER if len(folded_form) == 1 else text_kernels.LIGATURE
    return category, folded_form
