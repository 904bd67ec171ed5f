"""Grouping related documents, vectors or images into labelled clusters."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from costheta._typing import Array, ColumnSelector, ModelLike, SourceLike, SupportsFrame
from costheta.datasets.dataset import Dataset
from costheta.datasets.fields import Field
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.datasets.selection import find_identifier_columns, resolve_column_weights
from costheta.encoders.base import EncoderOptions
from costheta.encoders.text.analysis import TextAnalyzer
from costheta.encoders.text.vocabulary import fit_vocabulary
from costheta.engine import kmeans
from costheta.engine.progress import ProgressCallback
from costheta.errors import ParameterError
from costheta.tables.texts import find_word_columns
from costheta.tasks.records.encoding import Comparison, ComparisonOptions
from costheta.tasks.records.task_inputs import TaskInput, select_input_columns
from costheta.validation.checks import OnZero, validate_rows
from costheta.validation.operands import convert_corpus

MAX_CLUSTER_COUNT = 5000

_LABEL_WORD_COUNT = 3
_MIN_RELATIVE_TERM_SCORE = 0.1  # relative to the label's first word
_NO_CLUSTER = -1


def cluster[Frame: SupportsFrame = pl.DataFrame](
    table: SourceLike[Frame],
    *,
    on: ColumnSelector | None = None,
    k: int | None = None,
    seed: int = 0,
    label_on: ColumnSelector | None = None,
    language: str | None = "english",
    stop_words: str | Iterable[str] | None = None,
    model: ModelLike | None = None,
    kind: str | None = None,
    on_zero: OnZero = "raise",
    encoding: str | None = None,
    progress: ProgressCallback | None = None,
) -> Frame:
    """Partition rows into topics by spherical k-means, and label each with distinctive words.

    Args:
        table: A table, a `Collection`, a directory of documents or images, an array of vectors or
            a list of texts.
        on: A column, a list of columns or a mapping of their weights. By default, the column of
            vectors, or else every column of words except ids.
        k: The number of clusters. By default, the number up to 100 that separates the rows best.
        seed: The random seed. The same seed gives the same clusters.
        label_on: The columns whose words form the labels. By default those of `on` or, for vectors
            and images, all columns of words.
        language: The language of the stemmer and of the down-weighted common words, or `None`.
        stop_words: Words to ignore, or the name of a language for its common words.
        model: An embedding model: a hub name, a directory, or a function from a list to an array.
        kind: "image" if the cells are paths of images. By default, the source determines it.
        on_zero: Whether a zero vector raises, has no cluster ("skip") or scores 0 ("zero").
        encoding: The encoding of text files. By default it is detected.
        progress: Called periodically with the completed fraction.

    Returns:
        The table with the columns `cluster` (numbered from the largest), `score` (the cosine with
        its centroid) and `label`. They are null in a row whose compared cells are all missing.

    Raises:
        ValueError: If `k` exceeds the number of rows or 5,000, or a column does not exist.

    Examples:
        >>> import costheta as ct
        >>> texts = ["green tea", "black tea", "white tea", "hiking boots"]
        >>> ct.cluster(texts, k=2)["cluster"].to_list()
        [0, 0, 0, 1]
    """
    options = ClusterOptions(
        ComparisonOptions(EncoderOptions(model, on_zero), kind),
        TextAnalyzer.from_options(language=language, stop_words=stop_words),
        on=on,
        k=k,
        seed=seed,
        label_on=label_on,
    )
    dataset = load_dataset(table, "the table", LoadOptions(encoding, kind))
    return run_cluster(dataset, options, progress).to_table()


@dataclass(frozen=True)
class ClusterOptions:
    """The options of `cluster`."""

    comparison: ComparisonOptions
    analyzer: TextAnalyzer
    on: ColumnSelector | None
    k: int | None
    seed: int
    label_on: ColumnSelector | None


@dataclass(frozen=True)
class ClusterResult:
    """The result columns, and the input that they belong to."""

    task_input: TaskInput
    kind: str
    results: pl.DataFrame

    def to_table(self) -> Any:
        """Return the input with `results` appended, in its own frame type."""
        return self.task_input.dataset.append_result_columns(self.results)


def run_cluster(
    dataset: Dataset, options: ClusterOptions, on_progress: ProgressCallback | None
) -> ClusterResult:
    """Implement `cluster`, for the function and the command."""
    task_input, weights = select_input_columns(dataset, options.on)
    _validate_options(options)
    label_columns = None
    if options.label_on is not None:
        label_columns = list(resolve_column_weights(dataset.frame, options.label_on, "label_on"))
    encoder_options = replace(
        options.comparison.encoder, fit_terms=lambda texts: fit_vocabulary(texts, options.analyzer)
    )
    comparison = Comparison(
        [task_input], weights, replace(options.comparison, encoder=encoder_options)
    )
    on_encoding_progress, on_clustering_progress = comparison.split_progress(on_progress)
    encoded = comparison.encode_inputs(on_encoding_progress)
    (records,) = encoded.records
    valid_rows = np.flatnonzero(records.valid_mask)
    if options.k is not None and options.k > len(valid_rows) > 0:
        raise ParameterError(
            "{k} is {value:,}, but there are only {row_count:,} rows to cluster. Lower it.",
            value=options.k,
            row_count=len(valid_rows),
        )

    cluster_ids, scores = np.full(len(records), _NO_CLUSTER), np.full(len(records), np.nan)
    if len(valid_rows):
        vectors = records.take_rows(valid_rows).vectors
        cluster_ids[valid_rows], scores[valid_rows] = _cluster_vectors(
            vectors, options.k, options.seed, on_clustering_progress
        )
    if label_columns is None:
        label_columns = _select_label_columns(task_input, encoded.text_field_indices)
    texts = [""] * len(valid_rows)
    if label_columns:
        is_complete = len(valid_rows) == len(records)
        texts = Field(dataset, label_columns).get_texts(None if is_complete else valid_rows)
    cluster_count = cluster_ids.max(initial=_NO_CLUSTER) + 1
    labels = build_cluster_labels(texts, cluster_ids[valid_rows], cluster_count, options.analyzer)
    cluster_column = pl.Series(cluster_ids).replace(_NO_CLUSTER, None)
    results = pl.DataFrame(
        {
            "cluster": cluster_column,
            "score": pl.Series(scores, nan_to_null=True),
            "label": pl.Series(labels, dtype=pl.String).gather(cluster_column),
        }
    )
    return ClusterResult(task_input, comparison.kind, results)


def _validate_options(options: ClusterOptions) -> None:
    k, seed = options.k, options.seed
    is_integer = isinstance(k, Integral) and not isinstance(k, bool)
    if k is not None and not (is_integer and 1 <= k <= MAX_CLUSTER_COUNT):
        raise ParameterError(
            "{k} must be an integer from 1 to {limit:,}; got {value!r}. For finer groups, use "
            "dedupe with a low {min_score}.",
            limit=MAX_CLUSTER_COUNT,
            value=k,
        )
    if not isinstance(seed, Integral) or seed < 0:
        raise ParameterError("{seed} must be an integer of 0 or more; got {value!r}.", value=seed)


def _select_label_columns(task_input: TaskInput, text_field_indices: list[int]) -> list[str]:
    """Return the compared text columns, or else the other columns of words."""
    if text_field_indices:
        return [name for index in text_field_indices for name in task_input.fields[index]]
    excluded_columns = {*task_input.columns, *find_identifier_columns(task_input.dataset)}
    word_columns = find_word_columns(task_input.dataset.frame)
    return [name for name in word_columns if name not in excluded_columns]


def _cluster_vectors(
    vectors: Any, k: int | None, seed: int, on_progress: ProgressCallback | None
) -> tuple[Array, Array]:
    """Return each row's cluster, numbered by descending size, and its score with the centroid."""
    values = convert_corpus(vectors, "vectors", None)
    rows = validate_rows(values, "vectors", "zero", find_duplicates=False)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(rows))
    unit_vectors = kmeans.normalize_and_permute_rows(rows, order)
    if k is None:
        k = kmeans.choose_cluster_count(unit_vectors, rng.spawn(1)[0])
    assignments = kmeans.find_clusters(unit_vectors, int(k), rng, on_progress)
    cluster_ids, scores = np.empty(len(rows), np.int64), np.empty(len(rows))
    cluster_ids[order] = assignments
    scores[order] = kmeans.compute_centroid_scores(unit_vectors, assignments)
    _, first_rows, sizes = np.unique(cluster_ids, return_index=True, return_counts=True)
    size_ranks = np.lexsort([first_rows, -sizes]).argsort()
    return size_ranks[cluster_ids], scores


def build_cluster_labels(
    texts: list[str], cluster_ids: Array, cluster_count: int, analyzer: TextAnalyzer
) -> list[str]:
    """Return each cluster's most distinctive words, or its number if its texts have no word.

    A term scores `p * (max(log(p / q), 0) + 0.001)`, where p and q are the fractions of the texts
    that contain it, in the cluster and overall: its pointwise KL divergence, then its frequency.
    """
    from scipy.sparse import csr_array

    tokens = analyzer.tokenize_texts(texts)
    terms, word_terms = analyzer.extract_terms(tokens.unique_tokens)
    membership = csr_array(
        (np.ones(len(texts)), (cluster_ids, np.arange(len(texts)))), (cluster_count, len(texts))
    )
    term_occurrences = tokens.build_count_matrix(word_terms, len(terms) + 1)
    term_occurrences.data[:] = 1
    document_frequencies = membership @ term_occurrences
    word_indices = np.arange(len(word_terms), dtype=np.int32)
    word_counts = membership @ tokens.build_count_matrix(word_indices, len(word_terms) + 1)
    total_frequencies = document_frequencies.sum(axis=0)
    cluster_sizes = np.bincount(cluster_ids, minlength=cluster_count)
    is_trivial = [term.isdecimal() or (len(term) < 2 and term.isascii()) for term in terms]
    is_uninformative = (analyzer.compute_term_weights(terms) < 1) | np.array(is_trivial, np.bool_)

    def build_label(cluster_id: int) -> str:
        frequencies = document_frequencies[cluster_id : cluster_id + 1]
        term_indices = frequencies.indices
        p = frequencies.data / cluster_sizes[cluster_id]
        q = total_frequencies[term_indices] / len(texts)
        scores = p * (np.maximum(np.log(p / q), 0) + 1e-3)
        scores[is_uninformative[term_indices]] *= 1e-6
        best_indices = np.lexsort([term_indices, -scores])[:_LABEL_WORD_COUNT]
        min_term_score = _MIN_RELATIVE_TERM_SCORE * scores.max(initial=0)
        best_terms = term_indices[best_indices[scores[best_indices] >= min_term_score]]
        # Each term is shown as its most frequent word form in the cluster.
        counts = word_counts[cluster_id : cluster_id + 1]
        sorted_words = counts.indices[np.lexsort([counts.indices, -counts.data])]
        words = (sorted_words[word_terms[sorted_words] == term][0] for term in best_terms)
        return ", ".join(tokens.unique_tokens[word] for word in words) or f"cluster {cluster_id}"

    return list(map(build_label, range(cluster_count)))
