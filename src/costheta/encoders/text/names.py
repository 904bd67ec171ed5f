"""Encode text fields for record matching, as TF-IDF vectors of two feature sets.

Short texts use character trigrams, and long texts use word terms. The columns are the trigrams,
then the word terms, then one unused column. Each feature set is sorted, so the summation order of a
score does not depend on the other texts.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array, SparseMatrix
from costheta.encoders.text.analysis import TextAnalyzer, apply_term_weights, build_term_index
from costheta.encoders.text.attribution import AttributedVectors, TermOrigins
from costheta.encoders.text.tokenization import (
    BATCH_TOKENS,
    TokenInterner,
    Tokens,
    build_canonical_csr,
    split_into_batches,
    to_code_points,
    tokenize_texts,
)
from costheta.kernels import text as text_kernels

DIGIT_WEIGHT = 1.5  # model and house numbers are more discriminative than letters
MINOR_WORD_WEIGHT = 0.5

# Trigrams stop discriminating between long texts, which contain every common trigram. A column
# whose mean word count exceeds this uses only word terms.
PROSE_MEAN_WORD_COUNT = 40
# In any other column, the weight of word terms rises from 0 to 1 between these word counts.
INTERPOLATION_WORD_COUNTS = (128, 384)

# Added to the document count in the IDF. In a small input, frequencies are unreliable, and the
# terms that rows share are the evidence of a match.
PRIOR_DOCUMENT_COUNT = 100

# Words are abbreviated rather than expanded, because "St" can mean "street" or "saint".
ABBREVIATIONS = dict(
    pair.split(":")
    for pair in """
    corporation:corp incorporated:inc company:co limited:ltd brothers:bros international:intl
    association:assn department:dept university:univ institute:inst manufacturing:mfg
    center:ctr centre:ctr street:st saint:st avenue:ave road:rd boulevard:blvd drive:dr doctor:dr
    lane:ln place:pl court:ct square:sq highway:hwy parkway:pkwy suite:ste apartment:apt mount:mt
    fort:ft north:n south:s east:e west:w junior:jr senior:sr
    """.split()  # noqa: SIM905
)
MINOR_WORDS = frozenset(
    "the and of corp inc co ltd llc llp plc gmbh pty pvt srl sarl".split()  # noqa: SIM905
)


class TermCounts(NamedTuple):
    """The term counts of one feature set."""

    matrix: SparseMatrix  # CSR, with a row for each text
    terms: pl.Series  # sorted
    term_weights: Array  # before IDF


class DocumentFrequencies(NamedTuple):
    """The corpus statistics that a vector depends on. Each list has trigrams, then word terms."""

    is_prose: bool
    tables: list[pl.DataFrame]  # `term` (sorted) and `document_frequency`, over unique texts
    document_counts: list[int]

    @property
    def dimension_count(self) -> int:
        """The number of columns of the vectors."""
        return 1 + sum(map(len, self.tables))


def encode_names(inputs: list[list[str]]) -> SparseMatrix:
    """Return a unit CSR row for each text of the concatenated `inputs`, or zeros without words."""
    words, feature_counts, frequencies, unique_indices = _count_inputs(inputs)
    return _build_vectors(words, feature_counts, frequencies, unique_indices)


def encode_words(words: Tokens) -> tuple[SparseMatrix, pl.Series]:
    """Return the vectors of distinct texts that are already tokenized, and each column's term."""
    word_counts = np.diff(words.offsets)
    is_prose = contains_prose([(word_counts.sum(), int(np.count_nonzero(word_counts)))])
    feature_counts = _count_features(words, is_prose)
    frequencies = _build_document_frequencies(feature_counts, is_prose)
    vectors = _build_vectors(words, feature_counts, frequencies, np.arange(len(words)))
    return vectors, pl.concat(table["term"] for table in frequencies.tables)


def encode_attributed_names(inputs: list[list[str]]) -> tuple[AttributedVectors, Array]:
    """Return the `encode_names` vector of each unique text, and each text's index among them."""
    words, feature_counts, frequencies, unique_indices = _count_inputs(inputs)
    origin_finders = _find_trigram_origins, _find_word_term_origins
    feature_weights = _compute_feature_weights(words, frequencies.is_prose)
    feature_origins = []
    column_offset = 0
    for find_origins, text_weights, table in zip(
        origin_finders, feature_weights, frequencies.tables, strict=True
    ):
        if len(table):
            origins, terms = find_origins(_mask_texts(words, text_weights > 0))
            term_indices = table["term"].search_sorted(terms).to_numpy().astype(np.int64)
            term_columns = column_offset + term_indices
            feature_origins.append(origins._replace(columns=term_columns[origins.columns]))
        column_offset += len(table)
    vectors = _build_vectors(words, feature_counts, frequencies, np.arange(len(words)))
    # Both feature sets use the same word ids, and trigrams append ids for joined initials.
    merged_origins = TermOrigins(
        rows=np.concatenate([origins.rows for origins in feature_origins]),
        columns=np.concatenate([origins.columns for origins in feature_origins]),
        word_ids=np.concatenate([origins.word_ids for origins in feature_origins]),
        weights=np.concatenate([origins.weights for origins in feature_origins]),
        unique_words=feature_origins[0].unique_words,
    )
    return AttributedVectors(vectors, merged_origins), unique_indices


# The next six functions are the stages of `encode_names`, for inputs that are split into shards.


def count_words(texts: list[str]) -> tuple[int, int]:
    """Return the total word count of `texts`, and the number of texts that have a word."""
    word_counts = np.diff(tokenize_texts(texts).offsets)
    return int(word_counts.sum()), int(np.count_nonzero(word_counts))


def contains_prose(input_totals: list[tuple[int, int]]) -> bool:
    """Return whether any input is prose, from the result of `count_words` for each input."""
    return any(
        word_count > PROSE_MEAN_WORD_COUNT * text_count for word_count, text_count in input_totals
    )


def normalize_texts(texts: list[str]) -> pl.Series:
    """Return the form in which duplicates are counted once, so they do not inflate frequencies."""
    series = pl.Series(texts, dtype=pl.String)
    return series.str.normalize("NFC").str.to_lowercase().str.strip_chars()


def count_document_frequencies(texts: list[str], is_prose: bool) -> DocumentFrequencies:
    """Return the document frequencies of the unique `texts`."""
    words, _ = _tokenize_unique_texts(texts)
    return _build_document_frequencies(_count_features(words, is_prose), is_prose)


def merge_document_frequencies(partitions: list[DocumentFrequencies]) -> DocumentFrequencies:
    """Return the sum of the frequencies of `partitions`, which must have no text in common."""
    tables = [
        pl.concat(feature_tables).group_by("term").sum().sort("term")
        for feature_tables in zip(*(partition.tables for partition in partitions), strict=True)
    ]
    document_counts = np.sum([partition.document_counts for partition in partitions], axis=0)
    return DocumentFrequencies(partitions[0].is_prose, tables, document_counts.tolist())


def encode_with_frequencies(texts: list[str], frequencies: DocumentFrequencies) -> SparseMatrix:
    """Return the vectors of `texts`, which `frequencies` must include."""
    words, unique_indices = _tokenize_unique_texts(texts)
    feature_counts = _count_features(words, frequencies.is_prose)
    return _build_vectors(words, feature_counts, frequencies, unique_indices)


def _count_inputs(
    inputs: list[list[str]],
) -> tuple[Tokens, list[TermCounts], DocumentFrequencies, Array]:
    words, unique_indices = _tokenize_unique_texts(list(itertools.chain.from_iterable(inputs)))
    word_counts = np.diff(words.offsets)[unique_indices]
    input_ends = np.cumsum([len(texts) for texts in inputs])
    input_totals = [
        (counts.sum(), int(np.count_nonzero(counts)))
        for counts in np.split(word_counts, input_ends)
    ]
    is_prose = contains_prose(input_totals)
    feature_counts = _count_features(words, is_prose)
    frequencies = _build_document_frequencies(feature_counts, is_prose)
    return words, feature_counts, frequencies, unique_indices


def _tokenize_unique_texts(texts: list[str]) -> tuple[Tokens, Array]:
    """Return the words of the unique `texts`, and each text's index among those."""
    normalized_texts = normalize_texts(texts)
    unique_texts = normalized_texts.unique(maintain_order=True)
    unique_indices = np.arange(len(unique_texts))
    if len(unique_texts) < len(normalized_texts):
        unique_indices = normalized_texts.replace_strict(unique_texts, unique_indices).to_numpy()
    return tokenize_texts(unique_texts.to_list()), unique_indices


def _compute_feature_weights(words: Tokens, is_prose: bool) -> tuple[Array, Array]:
    """Return the fractions of each text's squared norm that are trigrams and word terms."""
    if is_prose:
        word_term_weights = np.ones(len(words))
    else:
        word_term_weights = np.interp(np.diff(words.offsets), INTERPOLATION_WORD_COUNTS, (0, 1))
    return 1 - word_term_weights, word_term_weights


def _count_features(words: Tokens, is_prose: bool) -> list[TermCounts]:
    counters = _count_trigrams, _count_word_terms
    feature_weights = _compute_feature_weights(words, is_prose)
    feature_counts = []
    for count_terms, text_weights in zip(counters, feature_weights, strict=True):
        if text_weights.any():
            feature_counts.append(count_terms(_mask_texts(words, text_weights > 0)))
        else:
            feature_counts.append(_create_empty_counts(len(words)))
    return feature_counts


def _create_empty_counts(text_count: int) -> TermCounts:
    indptr = np.zeros(text_count + 1, np.int32)
    matrix = build_canonical_csr(np.empty(0, np.float32), np.empty(0, np.int32), indptr, 1)
    return TermCounts(matrix, pl.Series(dtype=pl.String), np.empty(0))


def _build_document_frequencies(
    feature_counts: list[TermCounts], is_prose: bool
) -> DocumentFrequencies:
    tables, document_counts = [], []
    for matrix, terms, _ in feature_counts:
        document_frequency = np.bincount(matrix.indices, minlength=len(terms))
        table = pl.DataFrame({"term": terms, "document_frequency": document_frequency})
        tables.append(table.filter(pl.col("document_frequency") > 0))
        document_counts.append(int(np.count_nonzero(np.diff(matrix.indptr))))
    return DocumentFrequencies(is_prose, tables, document_counts)


def _build_vectors(
    words: Tokens,
    feature_counts: list[TermCounts],
    frequencies: DocumentFrequencies,
    unique_indices: Array,
) -> SparseMatrix:
    """Weight `feature_counts` in place, and return the vectors of the texts at `unique_indices`."""
    feature_weights = _compute_feature_weights(words, frequencies.is_prose)
    feature_vectors = []
    column_offset = 0
    for (matrix, terms, term_weights), text_weights, table, document_count in zip(
        feature_counts,
        feature_weights,
        frequencies.tables,
        frequencies.document_counts,
        strict=True,
    ):
        term_indices = table["term"].search_sorted(terms).to_numpy()
        document_frequency = np.append(table["document_frequency"].to_numpy(), 0)[term_indices]
        idf = 1 + np.log((document_count + PRIOR_DOCUMENT_COUNT) / (1 + document_frequency))
        apply_term_weights(matrix, term_weights * idf)
        if (text_weights != 1).any():
            matrix.data *= np.sqrt(text_weights).repeat(np.diff(matrix.indptr))
        indices = (column_offset + term_indices).astype(matrix.indices.dtype)[matrix.indices]
        feature_vectors.append(
            build_canonical_csr(matrix.data, indices, matrix.indptr, frequencies.dimension_count)
        )
        column_offset += len(table)
    nonzero_matrices = [matrix for matrix in feature_vectors if matrix.nnz]
    vectors = functools.reduce(operator.add, nonzero_matrices or feature_vectors[:1])
    return vectors if len(words) == len(unique_indices) else vectors[unique_indices]


def _mask_texts(words: Tokens, text_mask: Array) -> Tokens:
    """Return `words` with no tokens for the texts where `text_mask` is false."""
    if text_mask.all():
        return words
    word_counts = np.diff(words.offsets)
    offsets = np.append(0, (word_counts * text_mask).cumsum())
    return Tokens(words.unique_tokens, words.token_ids[text_mask.repeat(word_counts)], offsets)


def _count_trigrams(words: Tokens) -> TermCounts:
    trigrams = _extract_trigrams(words)
    trigrams.matrix.sum_duplicates()
    return trigrams


def _extract_trigrams(words: Tokens) -> TermCounts:
    """Return a matrix with one entry for each trigram occurrence, in text order."""
    from scipy import sparse

    unique_words = pl.Series(words.unique_tokens, dtype=pl.String)
    initial_mask = _compute_initial_mask(unique_words)
    canonical_words = unique_words.replace(ABBREVIATIONS)
    has_thousands_separators = canonical_words.str.contains(r"^[1-9]\d{0,2}(\.\d{3})+$")
    undotted_words = canonical_words.str.replace_all(".", "", literal=True)
    canonical_words = undotted_words.zip_with(has_thousands_separators, canonical_words)
    word_lengths = canonical_words.str.len_chars().to_numpy().astype(np.int64)
    word_starts = np.append(0, (word_lengths + 1).cumsum())
    word_weights = np.where(canonical_words.is_in(MINOR_WORDS).to_numpy(), MINOR_WORD_WEIGHT, 1.0)
    code_points = to_code_points(canonical_words.str.join(" ")[0])

    interner = TokenInterner()
    id_batches, weight_batches, count_batches = [], [], []
    for text_range in split_into_batches(words.offsets[1:], BATCH_TOKENS // 4):
        batch = words.slice_texts(text_range)
        capacity = word_lengths[batch.token_ids].sum()
        capacity += text_kernels.MAX_EXTRA_TRIGRAMS_PER_WORD * len(batch.token_ids)
        trigrams = np.empty((capacity, 3), np.uint32)
        trigram_weights = np.empty(capacity, np.float32)
        text_ends = np.empty(len(text_range), np.int64)
        trigram_count = text_kernels.extract_name_trigrams(
            batch.token_ids,
            batch.offsets,
            code_points,
            word_starts,
            word_weights,
            initial_mask,
            trigrams,
            trigram_weights,
            text_ends,
        )
        spans = np.arange(0, 3 * trigram_count, 3).repeat(2).reshape(-1, 2)
        spans[:, 1] += 3
        id_batches.append(interner.intern_spans(trigrams.ravel(), spans))
        weight_batches.append(trigram_weights[:trigram_count])
        count_batches.append(np.diff(text_ends, prepend=0))

    terms, term_ranks = _sort_terms(interner.get_tokens())
    indptr = np.concatenate([[0], *count_batches]).cumsum()
    indptr = indptr.astype(sparse.get_index_dtype(maxval=indptr[-1]))
    data = np.concatenate(weight_batches)
    indices = term_ranks[np.concatenate(id_batches)]
    matrix = sparse.csr_array((data, indices, indptr), shape=(len(words), len(terms) + 1))
    term_weights = np.where(terms.str.contains(r"\d").to_numpy(), DIGIT_WEIGHT, 1.0)
    return TermCounts(matrix, terms, term_weights)


def _find_trigram_origins(words: Tokens) -> tuple[TermOrigins, pl.Series]:
    """Attribute each trigram to the word in which it ends. Also return each column's term."""
    matrix, terms, _ = _extract_trigrams(words)
    rows = np.arange(len(words)).repeat(np.diff(matrix.indptr))
    word_end_mask = terms.str.ends_with(" ").to_numpy()[matrix.indices]
    word_ids, unique_words = _join_initials(words)
    trigram_word_ids = word_ids[word_end_mask.cumsum() - word_end_mask]
    return TermOrigins(rows, matrix.indices, trigram_word_ids, matrix.data, unique_words), terms


def _compute_initial_mask(unique_words: pl.Series) -> Array:
    return unique_words.str.contains(r"^[\p{Ll}]$").to_numpy().copy()


def _join_initials(words: Tokens) -> tuple[Array, pl.Series]:
    """Return word ids and unique words, with initials joined as in `extract_name_trigrams`."""
    unique_words = pl.Series(words.unique_tokens, dtype=pl.String)
    initial_mask = np.append(_compute_initial_mask(unique_words)[words.token_ids], False)
    continuation_mask = initial_mask & np.roll(initial_mask, 1)
    continuation_mask[words.offsets] = False
    boundaries = np.flatnonzero(~continuation_mask)
    word_ids = words.token_ids[boundaries[:-1]].astype(np.int64)
    ids_by_word = build_term_index(words.unique_tokens)
    for i in np.flatnonzero(np.diff(boundaries) > 1).tolist():
        initial_ids = words.token_ids[boundaries[i] : boundaries[i + 1]]
        acronym = "".join(words.unique_tokens[token_id] for token_id in initial_ids)
        word_ids[i] = ids_by_word.setdefault(acronym, len(ids_by_word))
    return word_ids, pl.Series(list(ids_by_word), dtype=pl.String)


def _count_word_terms(words: Tokens) -> TermCounts:
    analyzer, terms, word_columns = _extract_word_terms(words)
    matrix = words.build_count_matrix(word_columns, len(terms) + 1)
    return TermCounts(matrix, terms, analyzer.compute_term_weights(terms.to_list()))


def _find_word_term_origins(words: Tokens) -> tuple[TermOrigins, pl.Series]:
    _, terms, word_columns = _extract_word_terms(words)
    origins = TermOrigins(
        rows=np.arange(len(words)).repeat(np.diff(words.offsets)),
        columns=word_columns[words.token_ids],
        word_ids=words.token_ids,
        weights=np.ones(len(words.token_ids)),
        unique_words=pl.Series(words.unique_tokens, dtype=pl.String),
    )
    return origins, terms


def _extract_word_terms(words: Tokens) -> tuple[TextAnalyzer, pl.Series, Array]:
    """Return the analyzer, the sorted terms, and each unique word's term index."""
    analyzer = TextAnalyzer.from_options(language="english", stop_words=None)
    unsorted_terms, word_term_indices = analyzer.extract_terms(words.unique_tokens)
    terms, term_ranks = _sort_terms(unsorted_terms)
    return analyzer, terms, term_ranks[word_term_indices]


def _sort_terms(terms: list[str]) -> tuple[pl.Series, Array]:
    """Return the sorted `terms`, and each term's index among them."""
    series = pl.Series(terms, dtype=pl.String)
    return series.sort(), series.rank("ordinal").to_numpy().astype(np.int32) - 1
