"""Encode a collection's documents and queries for lexical search, with typo correction.

A document's vector depends only on that document. Everything that depends on the corpus, such as
IDF and the set of known words, is applied to the query.

Terms are indexed in sorted order, so the order of a document's entries, and the summation order of
its score, do not depend on the other documents of its segment.
"""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array, SparseMatrix
from costheta.encoders.text.analysis import (
    TextAnalyzer,
    apply_sublinear_scaling,
    apply_term_weights,
    build_term_index,
)
from costheta.encoders.text.attribution import AttributedVectors, TermOrigins
from costheta.encoders.text.tokenization import (
    Tokens,
    build_canonical_csr,
    is_unspaced,
    to_code_points,
)
from costheta.engine.rows import Rows
from costheta.engine.sparse.csr import SparseRows
from costheta.kernels import text as text_kernels
from costheta.kernels import tokens as token_kernels

# A filler is a common word in more than this fraction of the documents. It would retrieve only
# irrelevant documents, so it is removed from a query that has other terms.
FILLER_DOCUMENT_FRACTION = 0.05

# The weight of a correction. The remainder of its norm goes to the unknown-term column.
CORRECTION_WEIGHT = 0.8
_UNCORRECTED_WEIGHT = math.sqrt(1 - CORRECTION_WEIGHT**2)
MIN_CORRECTABLE_STEM_LENGTH = 5  # shorter stems would correct "heating" to "hats"
# Shorter words are within this edit distance of too many others.
_MIN_LENGTH_FOR_ONE_EDIT = 4
_MIN_LENGTH_FOR_TWO_EDITS = 8
_MAX_WORD_LENGTH = text_kernels.MAX_WORD_LENGTH - 2

_find_numbers = re.compile("[0-9.]+").findall


class Lexicon(NamedTuple):
    """The terms and words of one segment."""

    terms: pl.Series  # sorted
    document_frequency: Array  # of each term
    words: pl.Series  # folded, but not stemmed
    word_term_indices: Array  # -1 for a stop word
    word_counts: Array  # the number of occurrences of each word


class LexicalSegment(NamedTuple):
    """Documents that were encoded together, and the deletions since."""

    lexicon: Lexicon
    rows: SparseRows
    deleted_indices: Array
    get_deleted_texts: Callable[[], list[str]]


def encode_documents(
    fields: list[list[str]], field_weights: list[float], analyzer: TextAnalyzer
) -> tuple[SparseRows, Lexicon]:
    """Return the weighted sum of each document's field vectors, and the lexicon.

    There is a column for each term, then the unknown-term column, which only queries use.
    """
    document_count = len(fields[0])
    tokens = analyzer.tokenize_texts(list(itertools.chain.from_iterable(fields)))
    unsorted_terms, word_term_indices = analyzer.extract_terms(tokens.unique_tokens)
    terms = pl.Series("term", unsorted_terms, pl.String)
    column_count = len(terms) + 1
    order = terms.arg_sort().to_numpy()
    term_ranks = np.full(column_count, -1, np.int32)  # the last element maps -1 to itself
    term_ranks[order] = np.arange(len(order))
    word_term_indices = term_ranks[word_term_indices]
    term_weights = analyzer.compute_term_weights(unsorted_terms)[order]

    def encode_field(field_index: int) -> SparseMatrix:
        start = field_index * document_count
        field_tokens = tokens.slice_texts(range(start, start + document_count))
        field_vectors = field_tokens.build_count_matrix(word_term_indices, column_count)
        apply_term_weights(field_vectors, term_weights, field_weights[field_index])
        return field_vectors

    vectors = functools.reduce(operator.add, map(encode_field, range(len(fields))))
    lexicon = Lexicon(
        terms=terms[order],
        document_frequency=np.bincount(vectors.indices, minlength=len(terms)),
        words=pl.Series("word", tokens.unique_tokens, pl.String),
        word_term_indices=word_term_indices,
        word_counts=np.bincount(tokens.token_ids, minlength=len(word_term_indices)),
    )
    rows = SparseRows.from_arrays(vectors.indptr, vectors.indices, vectors.data, column_count)
    return rows, lexicon


class LexicalIndex:
    """The merged term statistics of several segments, which weight queries.

    A query has a column for each term of an undeleted document, then the unknown-term column.
    """

    def __init__(
        self, segments: Sequence[LexicalSegment], document_count: int, analyzer: TextAnalyzer
    ) -> None:
        """Merge `segments`. `document_count` excludes deleted documents and those without terms."""
        self._segments = segments
        self._analyzer = analyzer
        merged_terms, document_frequency, self._column_maps = _merge_lexicons(segments)
        terms = merged_terms.to_list()
        term_weights = analyzer.compute_term_weights(terms)
        self._term_columns = build_term_index(terms)
        self._unknown_column = len(terms)
        self._column_count = len(terms) + 1
        self._document_frequency = np.append(document_frequency, 0)
        # BM25's IDF. Smoothed IDF is at least 1, so it overweights terms that every document has.
        self._idf = np.log((document_count + 1) / (self._document_frequency + 0.5))
        self._query_weights = self._idf * np.append(term_weights, 1)
        common_mask = np.append(term_weights < 1, False)
        frequent_mask = self._document_frequency > max(1, FILLER_DOCUMENT_FRACTION * document_count)
        self._filler_mask = common_mask & frequent_mask
        self._inverse_column_maps = list(map(self._invert_column_map, self._column_maps))

    def encode_queries(self, texts: list[str], typos: bool) -> SparseRows:
        """Return the TF-IDF vectors of `texts`. With `typos`, unknown words are corrected."""
        unknown_column = self._unknown_column
        tokens = self._analyzer.tokenize_texts(texts)
        word_columns, new_terms = self._look_up_columns(tokens.unique_tokens)
        row_sizes, columns, counts = tokens.count_entries(word_columns)
        apply_sublinear_scaling(counts)
        rows = np.arange(len(texts)).repeat(row_sizes)
        values = counts * self._query_weights.take(columns, mode="clip")
        if new_terms:
            unknown_mask = columns >= unknown_column
            new_term_weights = self._analyzer.compute_term_weights(new_terms)
            values[unknown_mask] *= new_term_weights[columns[unknown_mask] - unknown_column]
            if typos:
                rows, columns, values = self._apply_corrections(
                    tokens, word_columns, rows, columns, values
                )
        return self._pack_queries(len(texts), rows, np.minimum(columns, unknown_column), values)

    def encode_rows_as_queries(self, row_indices: Array) -> SparseRows:
        """Return the documents at `row_indices`, which span all segments, as queries."""
        rows, columns, values = self._gather_entries(row_indices)
        return self._pack_queries(len(row_indices), rows, columns, values * self._idf[columns])

    def project_queries(self, queries: Rows) -> list[Rows]:
        """Return `queries` in each segment's columns. Their norms still include absent terms."""
        projected_queries = []
        for segment, inverse_map in zip(self._segments, self._inverse_column_maps, strict=True):
            if inverse_map is None:
                projected_queries.append(queries)
            else:
                values = queries.values.remap_columns(inverse_map, segment.rows.shape[1])
                projected_queries.append(replace(queries, values=values))
        return projected_queries

    def build_attributed_rows(self, row_indices: Array, texts: list[str]) -> AttributedVectors:
        """Return the documents at `row_indices`, attributed to the words of their `texts`."""
        rows, columns, values = self._gather_entries(row_indices)
        indptr = rows.searchsorted(np.arange(len(row_indices) + 1))
        vectors = build_canonical_csr(values, columns, indptr, self._column_count)
        return AttributedVectors(vectors, self._find_term_origins(texts, typos=False))

    def build_attributed_queries(
        self, queries: SparseRows, texts: list[str], typos: bool
    ) -> AttributedVectors:
        """Return the encoded `queries`, attributed to the words of their `texts`."""
        indptr, indices, data = queries.csr
        vectors = build_canonical_csr(data, indices.astype(np.int64), indptr, self._column_count)
        return AttributedVectors(vectors, self._find_term_origins(texts, typos))

    @functools.cached_property
    def _word_columns(self) -> dict[str, int]:
        word_columns: dict[str, int] = {}
        for segment, column_map in zip(self._segments, self._column_maps, strict=True):
            word_columns |= _map_words_to_columns(segment, column_map, self._analyzer)
        return word_columns

    @functools.cached_property
    def _word_corrector(self) -> "SpellingCorrector":
        """The primary corrector. It uses unstemmed words, because a typo can change the stem."""
        return SpellingCorrector(self._word_columns)

    @functools.cached_property
    def _stem_corrector(self) -> "SpellingCorrector":
        return SpellingCorrector(self._term_columns)

    def _invert_column_map(self, column_map: Array) -> Array | None:
        """Return the segment column of each query column, or -1. `None` is the identity."""
        segment_columns = np.flatnonzero(column_map >= 0)
        if len(segment_columns) == len(column_map) == self._unknown_column:
            return None
        inverse_map = np.full(self._column_count, -1, np.int32)
        inverse_map[column_map[segment_columns]] = segment_columns
        return inverse_map

    def _gather_entries(self, row_indices: Array) -> tuple[Array, Array, Array]:
        """Return the documents at `row_indices` as COO entries in query columns, sorted by row."""
        segment_entries = [(row_indices[:0], row_indices[:0], np.empty(0, np.float32))]
        start = 0
        for segment, column_map in zip(self._segments, self._column_maps, strict=True):
            stop = start + len(segment.rows)
            output_rows = np.flatnonzero((start <= row_indices) & (row_indices < stop))
            indptr, indices, data = segment.rows.take_rows(row_indices[output_rows] - start).csr
            segment_entries.append((output_rows.repeat(np.diff(indptr)), column_map[indices], data))
            start = stop
        rows, columns, values = map(np.concatenate, zip(*segment_entries, strict=True))
        order = rows.argsort(kind="stable")
        return rows[order], columns[order], values[order]

    def _pack_queries(
        self, query_count: int, rows: Array, columns: Array, values: Array
    ) -> SparseRows:
        """Convert sorted COO entries to CSR, and remove fillers."""
        indptr = np.empty(query_count + 1, np.int32)
        indices = columns.astype(np.int32)
        data = values.astype(np.float32)
        entry_count = token_kernels.pack_query_rows(
            rows.astype(np.int64), indices, data, self._filler_mask, indptr
        )
        return SparseRows.from_arrays(
            indptr, indices[:entry_count], data[:entry_count], self._column_count
        )

    def _find_term_origins(self, texts: list[str], typos: bool) -> TermOrigins:
        """Attribute to each word its own term and, with `typos`, the terms of its corrections."""
        tokens = self._analyzer.tokenize_texts(texts)
        word_columns, new_terms = self._look_up_columns(tokens.unique_tokens)
        token_rows = np.arange(len(texts)).repeat(np.diff(tokens.offsets))
        token_columns = word_columns[tokens.token_ids]
        known_mask = (token_columns >= 0) & (token_columns < self._unknown_column)
        origins = np.stack([token_rows, token_columns, tokens.token_ids])[:, known_mask]
        if typos and new_terms:
            correction_origins = [
                (row, column, word_id)
                for row, word_id, column_weights in self._iter_corrections(tokens, word_columns)
                for column in column_weights
            ]
            origins = np.hstack([origins, np.array(correction_origins, np.int64).reshape(-1, 3).T])
        rows, columns, word_ids = origins
        unique_words = pl.Series(tokens.unique_tokens, dtype=pl.String)
        return TermOrigins(rows, columns, word_ids, np.ones(len(rows)), unique_words)

    def _look_up_columns(self, words: list[str]) -> tuple[Array, list[str]]:
        """Return the result of `TextAnalyzer.look_up_columns`, stemming only unindexed words."""
        indexed_columns = map(self._word_columns.get, words, itertools.repeat(-1))
        columns = np.fromiter(indexed_columns, np.int32, len(words))
        missing_indices = np.flatnonzero(columns < 0).tolist()
        if not missing_indices:
            return columns, []
        missing_words = [words[i] for i in missing_indices]
        columns[missing_indices], new_terms = self._analyzer.look_up_columns(
            missing_words, self._term_columns
        )
        return columns, new_terms

    def _apply_corrections(
        self, tokens: Tokens, word_columns: Array, rows: Array, columns: Array, values: Array
    ) -> tuple[Array, Array, Array]:
        """Return the COO entries, with part of each misspelled word's weight on its corrections."""
        corrections = {
            (row, int(word_columns[word_id])): column_weights
            for row, word_id, column_weights in self._iter_corrections(tokens, word_columns)
        }
        new_entries: list[tuple[int, int, float]] = []
        for entry_index in np.flatnonzero(columns >= self._unknown_column).tolist():
            row = int(rows[entry_index])
            column_weights = corrections.get((row, int(columns[entry_index])))
            if not column_weights:
                continue
            term_frequency = values[entry_index] / self._query_weights[self._unknown_column]
            for column, weight in column_weights.items():
                new_entries.append((row, column, term_frequency * CORRECTION_WEIGHT * weight))
            correction_norm = math.hypot(*column_weights.values())
            values[entry_index] = term_frequency * _UNCORRECTED_WEIGHT * correction_norm
        if not new_entries:
            return rows, columns, values
        new_rows, new_columns, new_values = zip(*new_entries, strict=True)
        rows = np.append(rows, new_rows)
        columns = np.append(columns, new_columns)
        values = np.append(values, new_values)
        order = (rows << 32 | columns).argsort(kind="stable")
        return rows[order], columns[order], values[order]

    def _iter_corrections(
        self, tokens: Tokens, word_columns: Array
    ) -> Iterator[tuple[int, int, dict[int, float]]]:
        """Yield the query row, word id and corrections' column weights of each misspelled word."""
        token_indices = np.flatnonzero(word_columns[tokens.token_ids] >= self._unknown_column)
        rows = tokens.offsets.searchsorted(token_indices, "right") - 1
        corrections_by_word: dict[str, dict[int, float]] = {}
        for token_index, row in zip(token_indices.tolist(), rows.tolist(), strict=True):
            start = max(tokens.offsets[row], token_index - 2)
            stop = min(tokens.offsets[row + 1], token_index + 3)
            context_ids = tokens.token_ids[start:stop].tolist()
            context_words = [tokens.unique_tokens[token_id] for token_id in context_ids]
            word = context_words[token_index - start]
            if word in self._analyzer.common_words:  # "that" is not a typo for "hat"
                continue
            joined_word = self._word_corrector.find_joined_word(context_words, token_index - start)
            if joined_word:
                column_weights = self._get_column_weights([joined_word])
            else:
                if word not in corrections_by_word:
                    corrections_by_word[word] = self._correct_word(word)
                column_weights = corrections_by_word[word]
            if column_weights:
                yield row, int(tokens.token_ids[token_index]), column_weights

    def _correct_word(self, word: str) -> dict[int, float]:
        """Return the column weights of the nearest words, else of a split, else of near stems."""
        common_words = self._analyzer.common_words
        nearest_words = self._word_corrector.find_nearest_words(word)
        if nearest_words:
            return self._distribute_weight(map(self._word_columns.__getitem__, nearest_words))
        component_words = self._word_corrector.split_compound_word(word)
        if component_words and common_words.isdisjoint(component_words):
            return self._get_column_weights(component_words)
        # "blnder" is two edits from "blenders", but only one from its stem.
        (stem,) = self._analyzer.map_words_to_terms([word])
        if not self._analyzer.stemmer or len(stem) < MIN_CORRECTABLE_STEM_LENGTH:
            return {}
        nearest_terms = self._stem_corrector.find_nearest_words(stem)
        return self._distribute_weight(
            self._term_columns[term] for term in nearest_terms if term not in common_words
        )

    def _distribute_weight(self, columns: Iterable[int]) -> dict[int, float]:
        """Divide one term's squared weight among equally near `columns`, by document frequency."""
        frequencies = {column: int(self._document_frequency[column]) for column in sorted(columns)}
        total_frequency = sum(frequencies.values())
        return {
            column: self._query_weights[column] * math.sqrt(frequency / total_frequency)
            for column, frequency in frequencies.items()
        }

    def _get_column_weights(self, words: list[str]) -> dict[int, float]:
        columns = map(self._word_columns.__getitem__, words)
        return {column: self._query_weights[column] for column in columns}


def _merge_lexicons(segments: Sequence[LexicalSegment]) -> tuple[pl.Series, Array, list[Array]]:
    """Return the sorted terms of undeleted documents, their document frequencies, and column maps.

    A segment's map has the merged index of each of its terms, or -1 if only its deleted documents
    contain the term.
    """
    if len(segments) == 1 and not len(segments[0].deleted_indices):
        lexicon = segments[0].lexicon
        return lexicon.terms, lexicon.document_frequency, [np.arange(len(lexicon.terms))]
    segment_frequencies = list(map(_count_remaining_documents, segments))
    segment_terms = [
        segment.lexicon.terms.filter(frequencies > 0)
        for segment, frequencies in zip(segments, segment_frequencies, strict=True)
    ]
    # Merging sorted terms is several times faster than sorting their concatenation.
    merged_frame = pl.DataFrame(schema={"term": pl.String})
    for terms in reversed(segment_terms):
        merged_frame = merged_frame.merge_sorted(terms.to_frame(), "term")
    merged_terms = merged_frame["term"]
    unique_terms = merged_terms.filter(merged_terms.ne_missing(merged_terms.shift()))

    document_frequency = np.zeros(len(unique_terms), np.int64)
    column_maps = []
    for terms, frequencies in zip(segment_terms, segment_frequencies, strict=True):
        remaining_mask = frequencies > 0
        merged_indices = unique_terms.search_sorted(terms).to_numpy()
        document_frequency[merged_indices] += frequencies[remaining_mask]
        column_map = np.full(len(frequencies), -1)
        column_map[remaining_mask] = merged_indices
        column_maps.append(column_map)
    return unique_terms, document_frequency, column_maps


def _count_remaining_documents(segment: LexicalSegment) -> Array:
    """Return the document frequency of each term of `segment`, without deleted documents."""
    document_frequency = segment.lexicon.document_frequency
    deleted_columns = segment.rows.take_rows(segment.deleted_indices).csr.indices.astype(np.int64)
    return document_frequency - np.bincount(deleted_columns, minlength=len(document_frequency))


def _map_words_to_columns(
    segment: LexicalSegment, column_map: Array, analyzer: TextAnalyzer
) -> dict[str, int]:
    """Return the query column of each word of the undeleted documents of `segment`."""
    lexicon = segment.lexicon
    valid_mask = lexicon.word_term_indices >= 0
    if len(segment.deleted_indices):
        tokens = analyzer.tokenize_texts(segment.get_deleted_texts())
        token_counts = np.bincount(tokens.token_ids, minlength=len(tokens.unique_tokens))
        deleted_counts = lexicon.words.replace_strict(
            tokens.unique_tokens, token_counts, default=0, return_dtype=pl.Int64
        )
        valid_mask &= lexicon.word_counts > deleted_counts.to_numpy()
    words = lexicon.words.filter(valid_mask)
    columns = column_map[lexicon.word_term_indices[valid_mask]]
    return dict(zip(words.to_list(), columns.tolist(), strict=True))


class SpellingCorrector:
    """Find corrections in a set of words. None changes a number: "iphone7" is not "iphone8"."""

    def __init__(self, words: Collection[str]) -> None:
        self._known_words = words
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        capped_lengths = np.minimum(lengths, 255).astype(np.uint8)  # enables NumPy's radix sort
        order = capped_lengths.argsort(kind="stable")
        self._sorted_words: list[str] = np.fromiter(words, object, len(words))[order].tolist()
        self._code_points = to_code_points("".join(self._sorted_words))
        self._word_starts = np.append(0, lengths[order].cumsum())
        self._letter_sets = np.empty(len(words), np.int64)
        text_kernels.compute_letter_sets(self._code_points, self._word_starts, self._letter_sets)
        possible_lengths = np.arange(text_kernels.MAX_WORD_LENGTH + 2)
        self._length_offsets = capped_lengths[order].searchsorted(possible_lengths)

    def find_nearest_words(self, word: str) -> list[str]:
        """Return the known words at the minimum edit distance from `word`, if that is small."""
        if not _MIN_LENGTH_FOR_ONE_EDIT <= len(word) <= _MAX_WORD_LENGTH or is_unspaced(word):
            return []
        max_distance = 2 if len(word) >= _MIN_LENGTH_FOR_TWO_EDITS else 1
        word_indices = np.empty(len(self._sorted_words), np.int32)
        match_count = text_kernels.find_nearest_words(
            to_code_points(word),
            max_distance,
            self._code_points,
            self._word_starts,
            self._letter_sets,
            self._length_offsets,
            word_indices,
        )
        candidates = (self._sorted_words[i] for i in word_indices[:match_count].tolist())
        return [candidate for candidate in candidates if _preserves_numbers([candidate], word)]

    def find_joined_word(self, words: list[str], index: int) -> str | None:
        """Return a known word that joins `words[index]` with one or two adjacent `words`."""
        for fragment_count in (3, 2):
            for start in range(max(index - fragment_count + 1, 0), index + 1):
                fragments = words[start : start + fragment_count]
                joined_word = "".join(fragments)
                if (
                    len(fragments) == fragment_count
                    and joined_word in self._known_words
                    and _preserves_numbers(fragments, joined_word)
                ):
                    return joined_word
        return None

    def split_compound_word(self, word: str) -> list[str]:
        """Return the most balanced split of `word` into two known words, or an empty list."""
        if len(word) > _MAX_WORD_LENGTH or is_unspaced(word):
            return []
        known_words = self._known_words
        splits = []
        for i in range(1, len(word)):
            if word[:i] in known_words and word[i:] in known_words:
                fragments = [word[:i], word[i:]]
                are_words = all(len(fragment) > 1 or fragment.isdigit() for fragment in fragments)
                if are_words and _preserves_numbers(fragments, word):
                    splits.append(fragments)
        return max(splits, key=lambda fragments: min(map(len, fragments)), default=[])


def _preserves_numbers(replacement_words: list[str], word: str) -> bool:
    return _find_numbers(" ".join(replacement_words)) == _find_numbers(word)
