"""Encode texts as TF-IDF or count vectors, with the same weighting for every text."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, overload

import numpy as np

from costheta._typing import Array, SparseMatrix
from costheta.encoders.text.analysis import TextAnalyzer, apply_term_weights, build_term_index
from costheta.errors import ParameterError
from costheta.validation.conversion import to_texts

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Weighting = Literal["tfidf", "count"]

_REPR_TERM_COUNT = 8


def vectorize(
    texts: str | Iterable[str | None],
    *,
    weighting: Weighting = "tfidf",
    ngrams: int | tuple[int, int] | None = None,
    language: str | None = "english",
    stem: bool | None = None,
    stop_words: str | Iterable[str] | None = None,
) -> tuple["csr_array", "Vocabulary"]:
    """Convert texts to sparse TF-IDF or count vectors.

    Args:
        texts: One text, or a list or column of texts. A missing text, or one without terms,
            gives a row of zeros.
        weighting: `"count"` for term counts, or `"tfidf"` for unit vectors proportional to
            (1 + ln tf) * (1 + ln((1 + n) / (1 + df))), where tf is the term's count in the text,
            df is its document frequency, and n is the number of texts.
        ngrams: Use the character n-grams of each word as terms, instead of words. An n-gram
            size from 1 to 16, or an inclusive range of sizes.
        language: The language of the stemmer, and of the common words whose TF-IDF weight is
            multiplied by 0.25. `None` disables both.
        stem: Whether to stem words. By default, only words with TF-IDF weighting are stemmed.
        stop_words: The words to remove, or the name of a language to remove its common words.

    Returns:
        A float32 SciPy CSR array of shape (text count, term count), and the `Vocabulary` that
        contains the term of each column.

    Raises:
        TypeError: `texts` or `stop_words` contains a value that is not a text.
        ValueError: An option is invalid, or a text has more than 50 million characters.

    Examples:
        >>> import costheta as ct
        >>> vectors, vocabulary = ct.vectorize(["red kettle", "red hat"], weighting="count")
        >>> list(vocabulary)
        ['red', 'kettle', 'hat']
        >>> vectors.toarray().tolist()
        [[1.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """
    if weighting not in ("tfidf", "count"):
        raise ParameterError(
            '{weighting} must be "tfidf" or "count"; got {value!r}.', value=weighting
        )
    if stem is None:
        stem = weighting == "tfidf" and ngrams is None and language is not None
    analyzer = TextAnalyzer.from_options(
        ngrams=ngrams, language=language, stem=stem, stop_words=stop_words
    )
    return fit_vocabulary(to_texts(texts, "texts"), analyzer, weighting)


def fit_vocabulary(
    texts: list[str], analyzer: TextAnalyzer, weighting: Weighting = "tfidf"
) -> tuple["csr_array", "Vocabulary"]:
    """Return the vectors of `texts`, and the vocabulary fitted to them."""
    tokens = analyzer.tokenize_texts(texts)
    terms, token_columns = analyzer.extract_terms(tokens.unique_tokens)
    vectors = tokens.build_count_matrix(token_columns, len(terms))
    term_weights = None
    if weighting == "tfidf":
        document_frequency = np.bincount(vectors.indices, minlength=len(terms))
        idf = _compute_smoothed_idf(document_frequency, len(tokens))
        term_weights = analyzer.compute_term_weights(terms) * idf
        apply_term_weights(vectors, term_weights)
    return vectors, Vocabulary(analyzer, terms, term_weights, len(tokens))


class Vocabulary(Sequence[str]):
    """An immutable sequence of the term of each column, in order of first occurrence.

    `vectorize` creates it. It keeps the text options and the fitted weights, to encode more texts.

    Examples:
        >>> import costheta as ct
        >>> _, vocabulary = ct.vectorize(["red hats", "red caps"])
        >>> vocabulary
        Vocabulary(3 terms: 'red', 'hat', 'cap')
        >>> vocabulary[1], "cap" in vocabulary
        ('hat', True)
    """

    def __init__(
        self,
        analyzer: TextAnalyzer,
        terms: list[str],
        term_weights: Array | None,
        document_count: int,
    ) -> None:
        """Store the fitted state. `term_weights` is `None` for count weighting."""
        self._analyzer = analyzer
        self._terms = terms
        self._term_weights = term_weights
        self._document_count = document_count

    @functools.cached_property
    def _term_columns(self) -> dict[str, int]:
        return build_term_index(self._terms)

    def __len__(self) -> int:
        """Return the number of terms."""
        return len(self._terms)

    @overload
    def __getitem__(self, column: int) -> str: ...
    @overload
    def __getitem__(self, column: slice) -> list[str]: ...
    def __getitem__(self, column: int | slice) -> str | list[str]:
        """Return the term of `column`, or the terms of a slice of columns."""
        return self._terms[column]

    def __iter__(self) -> Iterator[str]:
        """Iterate over the terms in column order."""
        return iter(self._terms)

    def __contains__(self, term: object) -> bool:
        """Return whether `term` has a column."""
        return term in self._term_columns

    def __repr__(self) -> str:
        """Return the term count and the first terms."""
        preview = ", ".join(map(repr, self._terms[:_REPR_TERM_COUNT]))
        if len(self) > _REPR_TERM_COUNT:
            preview += ", ..."
        return f"Vocabulary({len(self)} terms: {preview})"

    def encode(self, texts: str | Iterable[str | None]) -> tuple["csr_array", "Vocabulary"]:
        """Encode more texts with the fitted options and weights.

        Each new term gets a new column, so it lowers the score with every text that lacks it.
        This vocabulary is not modified.

        Args:
            texts: One text, or a list or column of texts. A missing text, or one without terms,
                gives a row of zeros.

        Returns:
            A float32 SciPy CSR array of shape (text count, term count), and a vocabulary that
            includes the new terms. Its `widen` method gives earlier vectors the same columns.

        Raises:
            TypeError: `texts` contains a value that is not a text.
            ValueError: A text has more than 50 million characters.

        Examples:
            >>> import costheta as ct
            >>> _, vocabulary = ct.vectorize(["red hat"], weighting="count")
            >>> vectors, extended_vocabulary = vocabulary.encode(["blue hat"])
            >>> list(extended_vocabulary)
            ['red', 'hat', 'blue']
            >>> vectors.toarray().tolist()
            [[0.0, 1.0, 1.0]]
        """
        analyzer = self._analyzer
        tokens = analyzer.tokenize_texts(to_texts(texts, "texts"))
        token_columns, new_terms = analyzer.look_up_columns(
            tokens.unique_tokens, self._term_columns
        )
        vectors = tokens.build_count_matrix(token_columns, len(self) + len(new_terms))
        term_weights = self._term_weights
        if term_weights is not None:
            new_term_idf = _compute_smoothed_idf(0, self._document_count)
            new_term_weights = analyzer.compute_term_weights(new_terms) * new_term_idf
            term_weights = np.concatenate([term_weights, new_term_weights])
            apply_term_weights(vectors, term_weights)
        if not new_terms:
            return vectors, self
        terms = self._terms + new_terms
        return vectors, Vocabulary(analyzer, terms, term_weights, self._document_count)

    def widen(self, vectors: SparseMatrix | Array) -> "csr_array":
        """Append a column of zeros to earlier vectors for each term added since.

        Args:
            vectors: Vectors that were returned with this vocabulary or with one that it extends.

        Returns:
            A SciPy CSR array of shape (row count, term count). It shares the data of a CSR input.

        Raises:
            ValueError: `vectors` has more columns than this vocabulary has terms.

        Examples:
            >>> import costheta as ct
            >>> vectors, vocabulary = ct.vectorize(["red hat"], weighting="count")
            >>> _, extended_vocabulary = vocabulary.encode(["blue hat"])
            >>> extended_vocabulary.widen(vectors).toarray().tolist()
            [[1.0, 1.0, 0.0]]
        """
        from scipy.sparse import csr_array

        matrix = csr_array(vectors)
        if matrix.shape[1] > len(self):
            raise ValueError(
                f"vectors has {matrix.shape[1]} columns, but the vocabulary has {len(self)} terms. "
                "Use the vocabulary that was returned with the latest vectors."
            )
        shape = (matrix.shape[0], len(self))
        return csr_array((matrix.data, matrix.indices, matrix.indptr), shape=shape)


def _compute_smoothed_idf(document_frequency: Array | int, document_count: int) -> Array:
    """Return an IDF of at least 1, so that a term in both of only two texts still contributes."""
    return 1 + np.log((1 + document_count) / (1 + document_frequency))
