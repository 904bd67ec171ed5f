"""Decompose the cosine of two sparse text vectors into the contribution of each word.

A word's contribution is the sum of the products of the unit vectors' entries that originate in it.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array, SparseMatrix
from costheta.encoders.text.tokenization import split_into_batches
from costheta.errors import Message
from costheta.vectors.formulas import normalize

EXPLANATION_COLUMN = "why"
_EXPLANATION_FIELDS = pl.Schema({"word": pl.String, "matched": pl.String, "share": pl.Float64})
EXPLANATION_DTYPE = pl.List(pl.Struct(_EXPLANATION_FIELDS))
NO_TERMS_MESSAGE = Message(
    "{explain} attributes a score to words, but this score comes from vectors, images or a model. "
    "Omit {explain}."
)

_BATCH_ENTRY_COUNT = 1 << 21


class TermOrigins(NamedTuple):
    """Word `unique_words[word_ids[i]]` adds `weights[i]` to the entry (`rows[i]`, `columns[i]`)."""

    rows: Array
    columns: Array
    word_ids: Array
    weights: Array
    unique_words: pl.Series


class AttributedVectors:
    """Sparse unit vectors, with the words that their entries originate in.

    `origins` is sorted by row, and origin i belongs to `unit_vectors.data[origin_entries[i]]`.
    """

    def __init__(self, vectors: SparseMatrix, origins: TermOrigins) -> None:
        from scipy.sparse import csr_array

        unit_vectors = vectors.astype(np.float64)
        if unit_vectors.nnz:
            unit_vectors = normalize(unit_vectors, on_zero="zero")
        self.unit_vectors = unit_vectors
        # Entry ids start at 1, because an entry that is not stored reads as 0.
        entry_ids = np.arange(1, unit_vectors.nnz + 1)
        self._entry_ids = csr_array(
            (entry_ids, unit_vectors.indices, unit_vectors.indptr), vectors.shape
        )
        entries = self.find_entries(origins.rows, origins.columns)
        stored_indices = np.flatnonzero(entries >= 0)
        order = stored_indices[origins.rows[stored_indices].argsort(kind="stable")]
        self.origins = TermOrigins(
            rows=origins.rows[order],
            columns=origins.columns[order],
            word_ids=origins.word_ids[order],
            weights=origins.weights[order],
            unique_words=origins.unique_words,
        )
        self.origin_entries = entries[order]

    def find_entries(self, rows: Array, columns: Array) -> Array:
        """Return the index of each (row, column) in `unit_vectors.data`, or -1 if not stored."""
        return _gather_cells(self._entry_ids, rows, columns) - 1


def compute_term_contributions(
    left: AttributedVectors, right: AttributedVectors, left_rows: Array, right_rows: Array
) -> pl.DataFrame:
    """Return each left word's contribution to the cosine of `left_rows[i]` and `right_rows[i]`.

    The columns are `pair` (the index i), `word`, `matched` and `share` (the contribution).
    `matched` is null if the right row contains `word`, and is otherwise the right word that
    contributed most.
    """
    from scipy.sparse import csr_array

    left_origins, right_origins = left.origins, right.origins
    # Words of one row that have a term in common divide its value in proportion to their weights.
    entry_weights = np.bincount(left.origin_entries, left_origins.weights)[left.origin_entries]
    entry_values = left.unit_vectors.data[left.origin_entries]
    origin_values = entry_values * left_origins.weights / entry_weights

    right_entry_word_ids = np.zeros(right.unit_vectors.nnz, np.int64)
    right_entry_word_ids[right.origin_entries] = right_origins.word_ids
    absent_id = len(right_origins.unique_words)
    right_ids_by_left_id = left_origins.unique_words.replace_strict(
        right_origins.unique_words, np.arange(absent_id), default=absent_id, return_dtype=pl.Int64
    ).to_numpy()
    right_word_incidence = csr_array(
        (np.ones(len(right_origins.rows), np.bool_), (right_origins.rows, right_origins.word_ids)),
        (right.unit_vectors.shape[0], absent_id + 1),
    )
    origin_offsets = left_origins.rows.searchsorted(np.arange(left.unit_vectors.shape[0] + 1))
    pair_origin_counts = np.diff(origin_offsets)[left_rows]

    def compute_batch(pair_range: range) -> pl.DataFrame:
        # Expand each pair into one element for each origin of its left row.
        batch = slice(pair_range.start, pair_range.stop)
        origin_counts = pair_origin_counts[batch]
        pair_indices = np.arange(pair_range.start, pair_range.stop).repeat(origin_counts)
        shifts = origin_offsets[left_rows[batch]] - (origin_counts.cumsum() - origin_counts)
        origin_indices = np.arange(len(pair_indices)) + shifts.repeat(origin_counts)

        right_entries = right.find_entries(
            right_rows[pair_indices], left_origins.columns[origin_indices]
        )
        shared_indices = np.flatnonzero(right_entries >= 0)
        origin_indices = origin_indices[shared_indices]
        right_entries = right_entries[shared_indices]
        products = pl.DataFrame(
            {
                "pair": pair_indices[shared_indices],
                "left_word_id": left_origins.word_ids[origin_indices],
                "right_word_id": right_entry_word_ids[right_entries],
                "share": origin_values[origin_indices] * right.unit_vectors.data[right_entries],
            }
        )

        totals = _aggregate_by_word(products)
        left_word_ids = totals["left_word_id"].to_numpy()
        exact_match_mask = _gather_cells(
            right_word_incidence,
            right_rows[totals["pair"].to_numpy()],
            right_ids_by_left_id[left_word_ids],
        ).astype(np.bool_)
        right_words = right_origins.unique_words.gather(totals["right_word_id"])
        return totals.select(
            "pair",
            word=left_origins.unique_words.gather(left_word_ids),
            matched=pl.when(pl.Series(~exact_match_mask)).then(right_words),
            share="share",
        )

    batches = split_into_batches(pair_origin_counts.cumsum(), _BATCH_ENTRY_COUNT)
    return pl.concat(map(compute_batch, batches))


def create_empty_contributions() -> pl.DataFrame:
    """Return a frame with the schema of `compute_term_contributions` and no rows."""
    return pl.DataFrame(schema={"pair": pl.Int64, **_EXPLANATION_FIELDS})


def build_explanation_column(
    contributions: pl.DataFrame, scores: Array, residual_label: str | None
) -> pl.Series:
    """Return a list of `contributions` for each of `scores`, in descending order.

    With `residual_label`, each list also has the part of its score that no word contributed.
    """
    if residual_label is not None:
        word_totals = np.bincount(
            contributions["pair"].to_numpy(), contributions["share"].to_numpy(), len(scores)
        )
        residuals = pl.DataFrame({"pair": np.arange(len(scores)), "share": scores - word_totals})
        residuals = residuals.with_columns(word=pl.lit(residual_label))
        contributions = pl.concat([contributions, residuals], how="diagonal")
    explanations = (
        contributions.with_columns(pl.col("share").round(12))
        .sort("pair", "share", descending=[False, True], maintain_order=True)
        .group_by("pair", maintain_order=True)
        .agg(pl.struct(list(_EXPLANATION_FIELDS)).alias(EXPLANATION_COLUMN))
    )
    assert len(explanations) == len(scores)  # a lexical match has at least one term in common
    return explanations[EXPLANATION_COLUMN].cast(EXPLANATION_DTYPE)


def _gather_cells(matrix: SparseMatrix, rows: Array, columns: Array) -> Array:
    return matrix[rows, columns] if len(rows) else np.zeros(0, np.int64)


def _aggregate_by_word(products: pl.DataFrame) -> pl.DataFrame:
    """Sum `share` for each pair and left word, and keep the right word that contributed most."""
    # A word's trigrams are consecutive, so summing runs of equal keys leaves few rows to group.
    key_changes = [
        np.diff(products[key].to_numpy(), prepend=-1) != 0
        for key in ("pair", "left_word_id", "right_word_id")
    ]
    run_starts = np.flatnonzero(np.logical_or.reduce(key_changes))
    run_totals = np.add.reduceat(products["share"].to_numpy(), run_starts)
    runs = products[run_starts].with_columns(share=run_totals)
    return runs.group_by("pair", "left_word_id", maintain_order=True).agg(
        pl.col("right_word_id").get(pl.col("share").arg_max()), pl.col("share").sum()
    )
