"""A comparator for each type of field that is not compared by its words."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array, SparseMatrix
from costheta.encoders.text.names import encode_words
from costheta.encoders.text.tokenization import to_code_points, tokenize_texts
from costheta.kernels.strings import Strings, compute_edit_distances
from costheta.tasks.linkage.columns import factorize_integers
from costheta.tasks.linkage.normalization import DATE_FORMAT

# The expected number of unrelated records with a value that no other record is seen to have.
UNSEEN_RECORD_COUNT = 0.1
_MAX_INEXACT_SIMILARITY = 0.8
# A value that is at least this similar may be a misspelling, or a date that was recorded later.
MIN_COMPATIBLE_SIMILARITY = 0.25
_SIMILARITY_BY_EDIT_DISTANCE = np.array([0, 0.5, 0.3, 0])  # of unequal values, up to 3 edits
_DATE_SCALE_DAYS = 15
_AMOUNT_BUCKET_RATIO = 1.1
_MIN_LONE_AMOUNT_SIMILARITY = 0.78  # a difference of about 0.6%
_MIN_PHONE_DIGIT_COUNT = 7
_MIN_MISSPELLED_MAILBOX_LENGTH = 6


class Evidence(NamedTuple):
    """What one field shows about each of several pairs. Logarithms are natural."""

    similarity: Array  # from 0 to 1, or NaN if a value is missing
    information: Array  # -log(the probability that an unrelated record agrees as well)
    support: Array  # the log odds that agreement adds, of one entity against two related ones
    conflict_mask: Array


class Population(NamedTuple):
    """The records in which a pair's values could agree by chance."""

    value_counts: Array  # (value,)
    own_count: int  # how many of a pair's two records are among them
    is_strict: bool  # whether a small difference conflicts, as in deduplication
    is_only_field: bool

    def compute_information(self, counts: Array, total_count: int) -> Array:
        """Return -log(frequency) for features that `counts` of `total_count` records have."""
        other_counts = np.maximum(counts - self.own_count, 0) + UNSEEN_RECORD_COUNT
        return np.log((total_count + 1) / other_counts).astype(np.float32)


class Comparator:
    """Compares canonical values by equality. Subclasses add `_compare_unequal`."""

    max_support = 0.0
    min_strict_similarity = 1.0  # of values that do not conflict in deduplication

    def __init__(self, values: pl.Series, population: Population) -> None:
        self.values, self.population = values, population
        counts = population.value_counts
        self._information = population.compute_information(counts, counts.sum())

    def compare_values(self, left_ids: Array, right_ids: Array) -> Evidence:
        """Return the evidence of `values[left_ids[i]]` and `values[right_ids[i]]`."""
        similarity = np.ones(len(left_ids), np.float32)
        indices = np.flatnonzero(left_ids != right_ids)
        if len(indices):
            similarity[indices] = self._compare_unequal(left_ids[indices], right_ids[indices])
        information = similarity * self.get_shared_information(left_ids, right_ids)
        conflict_mask = similarity < self._get_min_compatible_similarity()
        support = np.minimum(information, similarity * self.max_support)
        return Evidence(similarity, information, support, conflict_mask)

    def get_shared_information(self, left_ids: Array, right_ids: Array) -> Array:
        """Return the information of the more frequent value of each pair."""
        return np.minimum(self._information[left_ids], self._information[right_ids])

    def list_keys(self) -> list[Array]:
        """Return arrays of a small integer for each value. Similar values are equal in one."""
        return [np.arange(len(self.values))]

    def encode_terms(self) -> tuple[SparseMatrix, pl.Series] | None:
        """Return unit trigram vectors and their terms, if other fields may contain the values."""
        return None

    def _compare_unequal(self, left_ids: Array, right_ids: Array) -> Array:
        return np.zeros(len(left_ids))

    def _get_min_compatible_similarity(self) -> float:
        if self.population.is_only_field:
            return 1
        return (
            self.min_strict_similarity if self.population.is_strict else MIN_COMPATIBLE_SIMILARITY
        )


def to_strings(texts: pl.Series) -> Strings:
    """Return `texts` in the form that the kernels take."""
    starts = np.append(0, texts.str.len_chars().to_numpy().cumsum(dtype=np.int64))
    return Strings(to_code_points(texts.str.join("")[0]), starts)


def compare_spellings(left: pl.Series, right: pl.Series) -> tuple[Array, Array]:
    """Return each pair's edit distance, and a similarity that is 0 at half the length."""
    strings = to_strings(pl.concat([left, right]).replace("", " "))
    distances = np.empty(len(left), np.int64)
    indices = np.arange(len(left))
    compute_edit_distances(strings, indices, indices + len(left), distances)
    max_lengths = np.diff(strings.starts).reshape(2, -1).max(axis=0)
    return distances, np.maximum(1 - 2 * distances / max_lengths, 0)


def _build_bucket_keys(positions: Array) -> list[Array]:
    """Return two staggered unit buckets, one of which any positions within 0.5 share."""
    valid_mask = np.isfinite(positions)
    return [factorize_integers(np.floor(positions + offset), valid_mask)[0] for offset in (0, 0.5)]


class CodeComparator(Comparator):
    """Compares by edit distance, and by containment, as of a model number with a suffix."""

    max_support = 4.0

    def encode_terms(self) -> tuple[SparseMatrix, pl.Series] | None:
        return encode_words(tokenize_texts(self.values.to_list()))

    def _compare_unequal(self, left_ids: Array, right_ids: Array) -> Array:
        left, right = self.values.gather(left_ids), self.values.gather(right_ids)
        distances, similarity = compare_spellings(left, right)
        left_lengths, right_lengths = (
            texts.str.len_chars().cast(pl.Int64).to_numpy() for texts in (left, right)
        )
        min_lengths = np.minimum(left_lengths, right_lengths)
        is_contained = distances == np.abs(left_lengths - right_lengths)
        containment = is_contained * min_lengths / (min_lengths + distances / 2)
        return _MAX_INEXACT_SIMILARITY * np.maximum(similarity, containment)


class EmailComparator(CodeComparator):
    """Compares mailboxes, since unrelated people share a domain."""

    min_strict_similarity = 0.75

    def _compare_unequal(self, left_ids: Array, right_ids: Array) -> Array:
        left, right = self.values.gather(left_ids), self.values.gather(right_ids)
        distances, _ = compare_spellings(left, right)
        mailboxes = (addresses.str.splitn("@", 2).struct[0] for addresses in (left, right))
        _, mailbox_similarity = compare_spellings(*mailboxes)
        similarity = _MAX_INEXACT_SIMILARITY**2 * mailbox_similarity
        similarity = np.maximum(similarity, _SIMILARITY_BY_EDIT_DISTANCE[np.minimum(distances, 3)])
        # One edit is a misspelling, unless it changes a short mailbox or a number.
        indices = np.flatnonzero(distances == 1)
        left, right = left.gather(indices), right.gather(indices)
        is_misspelled = left.str.replace_all(r"\D", "") == right.str.replace_all(r"\D", "")
        for addresses in (left, right):
            is_misspelled &= addresses.str.contains(rf"^[^@]{{{_MIN_MISSPELLED_MAILBOX_LENGTH}}}")
        similarity[indices[is_misspelled.to_numpy()]] = _MAX_INEXACT_SIMILARITY
        return similarity


class PhoneComparator(Comparator):
    """Numbers are equal if one ends with the other, as without a country or an area code."""

    max_support = 2.0

    def __init__(self, values: pl.Series, population: Population) -> None:
        super().__init__(values, population)
        self._numbers = values.cast(pl.Int64).to_numpy()
        self._digit_counts = values.str.len_bytes().to_numpy().astype(np.int64)

    def list_keys(self) -> list[Array]:
        suffixes = self._numbers % 10**_MIN_PHONE_DIGIT_COUNT
        return [factorize_integers(suffixes, suffixes >= 0)[0]]

    def _compare_unequal(self, left_ids: Array, right_ids: Array) -> Array:
        digit_counts = np.minimum(self._digit_counts[left_ids], self._digit_counts[right_ids])
        differences = self._numbers[left_ids] - self._numbers[right_ids]
        return (differences % 10**digit_counts == 0) & (digit_counts >= _MIN_PHONE_DIGIT_COUNT)


class DateComparator(Comparator):
    """Compares by the number of days between dates, and by their mistyped digits."""

    max_support = 5.5

    def __init__(self, values: pl.Series, population: Population) -> None:
        super().__init__(values, population)
        self._date_texts = values.str.head(8)
        dates = self._date_texts.str.to_date(DATE_FORMAT, strict=False)
        self._days = dates.cast(pl.Float64).to_numpy()

    def list_keys(self) -> list[Array]:
        return super().list_keys() + _build_bucket_keys(self._days / _DATE_SCALE_DAYS)

    def _compare_unequal(self, left_ids: Array, right_ids: Array) -> Array:
        distances, _ = compare_spellings(*map(self._date_texts.gather, (left_ids, right_ids)))
        day_counts = np.abs(self._days[left_ids] - self._days[right_ids])
        proximity = np.nan_to_num(np.exp(-day_counts / _DATE_SCALE_DAYS))
        spelling_similarity = _SIMILARITY_BY_EDIT_DISTANCE[np.minimum(distances, 3)]
        return np.maximum(0.95 * proximity, spelling_similarity)


class AmountComparator(Comparator):
    """Compares by relative difference."""

    def __init__(self, values: pl.Series, population: Population) -> None:
        super().__init__(values, population)
        self._amounts = values.cast(pl.Float64).to_numpy()

    def list_keys(self) -> list[Array]:
        positions = np.arcsinh(self._amounts) / math.log(_AMOUNT_BUCKET_RATIO)
        return super().list_keys() + _build_bucket_keys(positions)

    def _get_min_compatible_similarity(self) -> float:
        if self.population.is_only_field and not self.population.is_strict:
            return _MIN_LONE_AMOUNT_SIMILARITY
        return super()._get_min_compatible_similarity()

    def _compare_unequal(self, left_ids: Array, right_ids: Array) -> Array:
        left, right = self._amounts[left_ids], self._amounts[right_ids]
        magnitudes = np.maximum(np.abs(left), np.abs(right)).clip(min=np.finfo(float).tiny)
        relative_differences = np.abs(left / magnitudes - right / magnitudes)
        return _MAX_INEXACT_SIMILARITY * np.maximum(1 - 2 * relative_differences, 0) ** 2


COMPARATORS: dict[str, Callable[[pl.Series, Population], Comparator]] = {
    "number": Comparator,
    "code": CodeComparator,
    "email": EmailComparator,
    "phone": PhoneComparator,
    "date": DateComparator,
    "amount": AmountComparator,
}
