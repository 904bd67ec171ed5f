"""Comparators of names, addresses, categories and free text."""

from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array, SparseMatrix
from costheta.encoders.text import names
from costheta.encoders.text.numbers import compute_number_keys
from costheta.encoders.text.tokenization import Tokens
from costheta.engine.hits import score_dense_pairs
from costheta.kernels import strings as string_kernels
from costheta.kernels.strings import (
    INFORMATION,
    MAX_COVERAGE,
    MAX_UNALIGNED,
    MIN_COVERAGE,
    MIN_UNALIGNED,
    UNALIGNED_LETTERS,
    WORD_COUNT,
)
from costheta.tasks.linkage.columns import factorize_integers, factorize_texts
from costheta.tasks.linkage.comparators import (
    Comparator,
    Evidence,
    Population,
    compare_spellings,
    to_strings,
)
from costheta.tasks.linkage.normalization import split_words, strip_separators
from costheta.vectors.backends import LocalBackend

# Word alignment is quadratic, so the similarity of a longer text is its TF-IDF cosine.
_MAX_ALIGNED_WORD_COUNT = 48
_MINOR_WORD_WEIGHT = 0.3
_FULL_WEIGHT_WORD_LENGTH = 3
# A word in this many texts is no misspelling. In a large table, misspellings recur.
_MIN_FREQUENT_TEXT_COUNT, _MIN_FREQUENT_TEXT_FRACTION = 3, 2e-4
_MAX_MISSPELLING_DISTANCE = 2

_SUPPORT_PER_NAME_WORD = 1.1
_MAX_SUPPORTING_WORD_COUNT = 4
_DOUBTFUL_NAME_SUPPORT_FRACTION = 0.5  # of a thing's name with a substituted or an added word
_MAX_MEAN_PERSON_WORD_COUNT = 3.5
_MAX_SHORT_NAME_WORD_COUNT = 5
_MAX_LONE_NAME_WORD_COUNT = 8
_MIN_TWO_WORD_FRACTION = 0.7
_MIN_SIGNIFICANT_FRACTION = 0.13  # of a name's weight. Less may be a legal form or an initial.
_NUMBER_MISMATCH_FACTOR = 0.85


class Embeddings(NamedTuple):
    """A model's vector for each value."""

    vectors: Array
    chance_cosine: float  # of unrelated values
    min_compatible_similarity: float  # from which different words do not conflict


class TextComparator(Comparator):
    """Aligns each word with the most similar word of the other text, weighted by IDF."""

    counts_copies_once = False  # whether many records with one value leave its words rare

    def __init__(
        self, values: pl.Series, population: Population, embeddings: Embeddings | None = None
    ) -> None:
        super().__init__(values, population)
        self.embeddings = embeddings
        self._tokens, words = split_words(values)
        self.word_matrix = self._tokens.build_count_matrix(
            np.arange(len(words), dtype=np.int32), len(words)
        )
        self.word_matrix.data[:] = 1
        self._word_lists = self._build_word_lists(words)
        self._word_counts = np.diff(self._word_lists.offsets)
        self.mean_word_count = int(self._word_counts.sum()) / max(len(values), 1)
        word_ends = np.append(
            0, np.diff(self._word_lists.words.starts)[self._tokens.token_ids].cumsum()
        )
        self._letter_counts = np.diff(word_ends[self._tokens.offsets])
        self._is_long = np.diff(self._tokens.offsets) > _MAX_ALIGNED_WORD_COUNT
        self._terms = names.encode_words(self._tokens) if self._is_long.any() else None

    def _build_word_lists(self, words: pl.Series) -> string_kernels.WordLists:
        text_counts = np.bincount(self.word_matrix.indices, minlength=len(words))
        has_digit = words.str.contains(r"\d").to_numpy().copy()
        length_factors = np.minimum(words.str.len_bytes().to_numpy() / _FULL_WEIGHT_WORD_LENGTH, 1)
        weights = 1 + np.log((len(self.values) + names.PRIOR_DOCUMENT_COUNT) / (1 + text_counts))
        weights *= np.maximum(length_factors, has_digit)
        is_minor = words.is_in(names.MINOR_WORDS).to_numpy()
        weights[is_minor] *= _MINOR_WORD_WEIGHT
        value_counts = self.population.value_counts
        if self.counts_copies_once:
            value_counts = np.minimum(value_counts, self.population.own_count)
        information = self.population.compute_information(
            value_counts @ self.word_matrix, value_counts.sum()
        )
        tokens = _truncate_texts(self._tokens, _MAX_ALIGNED_WORD_COUNT)
        min_count = max(_MIN_FREQUENT_TEXT_COUNT, _MIN_FREQUENT_TEXT_FRACTION * len(self.values))
        is_frequent = text_counts >= min_count
        return string_kernels.WordLists(
            tokens.token_ids,
            tokens.offsets,
            to_strings(words),
            weights,
            information,
            has_digit,
            ~is_minor,
            is_frequent,
        )

    def encode_terms(self) -> tuple[SparseMatrix, pl.Series] | None:
        return self._terms or names.encode_words(self._tokens)

    def list_keys(self) -> list[Array]:
        # The sum of random numbers for its words identifies a text in any word order.
        word_keys = np.random.default_rng(0).integers(1 << 40, size=self.word_matrix.shape[1])
        sums = self.word_matrix @ word_keys.astype(np.float64)
        return [factorize_integers(sums, np.ones(len(sums), np.bool_))[0]]

    def compare_values(self, left_ids: Array, right_ids: Array) -> Evidence:
        return self._compare_texts(left_ids, right_ids)[0]

    def _compare_texts(self, left_ids: Array, right_ids: Array) -> tuple[Evidence, Array]:
        """Return the evidence, in which a substituted word conflicts, and the statistics."""
        statistics = np.empty((string_kernels.STATISTIC_COUNT, len(left_ids)), np.float32)
        string_kernels.align_words(self._word_lists, left_ids, right_ids, statistics)
        coverage = (statistics[MIN_COVERAGE] + statistics[MAX_COVERAGE]) / 2
        similarity = np.where(left_ids == right_ids, 1, coverage)
        self._accept_misspellings(left_ids, right_ids, similarity, statistics)
        if self._terms is not None:
            indices = np.flatnonzero(
                (self._is_long[left_ids] | self._is_long[right_ids]) & (left_ids != right_ids)
            )
            vectors, _ = self._terms
            cosines = LocalBackend().score_pairs(vectors, left_ids[indices], right_ids[indices])
            similarity[indices] = np.nan_to_num(cosines)
        value_information = self.get_shared_information(left_ids, right_ids)
        information = statistics[INFORMATION]
        if not self.counts_copies_once:  # the words of a value occur together
            information = np.minimum(information, value_information)
        conflict_mask = statistics[MIN_UNALIGNED] > 0
        if self.embeddings is not None:
            similarity = self._compare_embeddings(self.embeddings, left_ids, right_ids)
            information = np.maximum(information, similarity * value_information)
            conflict_mask &= similarity < self.embeddings.min_compatible_similarity
        support = similarity * self.max_support * ~conflict_mask
        return Evidence(similarity, information, support, conflict_mask), statistics

    def _accept_misspellings(
        self, left_ids: Array, right_ids: Array, similarity: Array, statistics: Array
    ) -> None:
        """Raise `similarity` for texts that are a few edits apart once their spaces are removed."""
        lengths, other_lengths = self._letter_counts[left_ids], self._letter_counts[right_ids]
        is_close = np.abs(lengths - other_lengths) <= _MAX_MISSPELLING_DISTANCE
        indices = np.flatnonzero(
            is_close & (similarity < 1) & (lengths <= string_kernels.MAX_PATTERN_LENGTH)
        )
        distances, spelling_similarity = compare_spellings(
            *(strip_separators(self.values.gather(ids[indices])) for ids in (left_ids, right_ids))
        )
        spelling_similarity *= distances <= _MAX_MISSPELLING_DISTANCE
        similarity[indices] = np.maximum(similarity[indices], spelling_similarity)
        statistics[MIN_UNALIGNED : MAX_UNALIGNED + 1, indices[distances == 0]] = 0

    @staticmethod
    def _compare_embeddings(embeddings: Embeddings, left_ids: Array, right_ids: Array) -> Array:
        vectors, chance_cosine, _ = embeddings
        cosines = score_dense_pairs(vectors, vectors, left_ids, right_ids)
        return np.nan_to_num((cosines - chance_cosine) / (1 - chance_cosine)).clip(min=0)


class AddressComparator(TextComparator):
    max_support = 1.0


class NameComparator(TextComparator):
    """Names conflict if each has a word that the other lacks, or if their numbers differ.

    A word that only one name has, such as a middle name or a legal form, is no conflict.
    """

    counts_copies_once = True

    def __init__(
        self, values: pl.Series, population: Population, embeddings: Embeddings | None = None
    ) -> None:
        super().__init__(values, population, embeddings)
        # A key is a distinct sequence of numbers.
        keys = factorize_texts("", compute_number_keys(values))
        self._key_ids, self._key_numbers = keys.value_ids, keys.values.str.extract_all(r"\S+")
        self._key_lengths = keys.values.str.len_chars().to_numpy().astype(np.int64)
        # People's names are short, so a column of longer ones names organizations or things.
        self.may_name_people = self.mean_word_count <= _MAX_MEAN_PERSON_WORD_COUNT
        two_word_count = np.count_nonzero(self._word_counts == 2)
        self._has_two_word_names = two_word_count >= _MIN_TWO_WORD_FRACTION * len(values)

    def compare_values(self, left_ids: Array, right_ids: Array) -> Evidence:
        (similarity, information, _, word_conflicts), statistics = self._compare_texts(
            left_ids, right_ids
        )
        numbers = self._compare_numbers(left_ids, right_ids)
        has_same_words = statistics[UNALIGNED_LETTERS] < _MIN_SIGNIFICANT_FRACTION
        word_counts = self._word_counts[left_ids], self._word_counts[right_ids]
        has_added_word = statistics[MAX_UNALIGNED] > 0
        max_word_counts = np.maximum(*word_counts)
        if self.population.is_strict:
            if self.population.is_only_field and self.embeddings is None:
                # Nothing else can show that "Phone Pro" is "Phone Pro Max".
                word_conflicts |= has_added_word & (max_word_counts <= _MAX_LONE_NAME_WORD_COUNT)
            number_conflicts = numbers.are_different | (numbers.are_added & has_same_words)
        else:
            # Two sources word a long name differently.
            word_conflicts &= numbers.are_absent & (max_word_counts <= _MAX_SHORT_NAME_WORD_COUNT)
            if self.population.is_only_field:
                word_conflicts &= self._has_two_word_names & (max_word_counts == 2)
            has_same_words &= np.abs(np.subtract(*word_counts)) <= 1
            number_conflicts = numbers.are_different & numbers.have_same_format & has_same_words
        supporting_word_counts = np.minimum(statistics[WORD_COUNT], _MAX_SUPPORTING_WORD_COUNT)
        if self.embeddings is not None:
            supporting_word_counts = np.maximum(supporting_word_counts, 2 * similarity)
        conflict_mask = word_conflicts | number_conflicts
        similarity = np.where(numbers.are_different, _NUMBER_MISMATCH_FACTOR, 1) * similarity
        support = _SUPPORT_PER_NAME_WORD * supporting_word_counts
        is_personal = self.may_name_people & numbers.are_absent
        is_doubtful = conflict_mask | (has_added_word & ~is_personal & self.population.is_strict)
        support[is_doubtful] *= _DOUBTFUL_NAME_SUPPORT_FRACTION
        support[conflict_mask & self.may_name_people] = 0
        return Evidence(similarity, information, support, conflict_mask)

    def _compare_numbers(self, left_ids: Array, right_ids: Array) -> "_NumberComparison":
        left_keys, right_keys = self._key_ids[left_ids], self._key_ids[right_ids]
        indices = np.flatnonzero(left_keys != right_keys)
        left, right = (self._key_numbers.gather(keys[indices]) for keys in (left_keys, right_keys))
        left_counts, right_counts = left.list.len().to_numpy(), right.list.len().to_numpy()
        shared_counts = left.list.set_intersection(right).list.len().to_numpy()
        are_added = np.zeros(len(left_ids), np.bool_)
        is_subset = shared_counts == np.minimum(left_counts, right_counts)
        are_added[indices] = is_subset & (left_counts != right_counts)
        left_lengths, right_lengths = self._key_lengths[left_keys], self._key_lengths[right_keys]
        return _NumberComparison(
            are_absent=left_lengths + right_lengths == 0,
            are_added=are_added,
            are_different=(left_keys != right_keys) & ~are_added,
            have_same_format=np.abs(left_lengths - right_lengths) <= 1,
        )


class _NumberComparison(NamedTuple):
    """Masks over pairs of names."""

    are_absent: Array
    are_added: Array  # one name has the other's numbers, and more
    are_different: Array  # otherwise, in value or in order
    have_same_format: Array  # two model numbers of different lengths may denote one product


def _truncate_texts(tokens: Tokens, max_word_count: int) -> Tokens:
    word_counts = np.diff(tokens.offsets)
    if word_counts.max(initial=0) <= max_word_count:
        return tokens
    positions = np.arange(len(tokens.token_ids)) - tokens.offsets[:-1].repeat(word_counts)
    offsets = np.append(0, np.minimum(word_counts, max_word_count).cumsum())
    return Tokens(tokens.unique_tokens, tokens.token_ids[positions < max_word_count], offsets)
