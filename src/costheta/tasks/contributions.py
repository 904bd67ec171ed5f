"""Attribute the scores of lexical search and `match` to the terms that produced them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.distributed.shards import Shards
from costheta.encoders.base import Encoder
from costheta.encoders.text import attribution
from costheta.encoders.text.names import encode_attributed_names
from costheta.engine.hits import Pairs
from costheta.engine.matches import Matches
from costheta.engine.sparse.csr import SparseRows
from costheta.tasks.collection.snapshot import Snapshot
from costheta.tasks.records.records import Records, find_missing_fields
from costheta.tasks.records.task_inputs import TaskInput
from costheta.vectors.formulas import norm


class TextQueries(NamedTuple):
    """The queries of a collection search, with the lexical vectors that the search used."""

    texts: list[str]
    lexical_vectors: SparseRows | None
    correct_typos: bool


def get_row_texts(snapshot: Snapshot, row_indices: Array) -> list[str]:
    """Return the indexed text of each row, with its columns joined by newlines.

    The texts come from each segment's table, since a later change may have altered a column's
    dtype in the combined table.
    """
    texts = np.empty(len(row_indices), object)
    for segment, row_range in zip(snapshot.segments, snapshot.segment_slices, strict=True):
        segment_mask = (row_range.start <= row_indices) & (row_indices < row_range.stop)
        segment_rows = segment.table[row_indices[segment_mask] - row_range.start]
        row_texts = zip(*segment.get_column_texts(segment_rows), strict=True)
        texts[segment_mask] = np.fromiter(map("\n".join, row_texts), object)
    return texts.tolist()


def compute_search_contributions(
    snapshot: Snapshot, matches: Matches, queries: TextQueries, dense_weight: float
) -> pl.Series:
    """Return the `why` column of a search: each query term's contribution to each score."""
    contributions = attribution.create_empty_contributions()
    if queries.lexical_vectors is not None and len(matches.score):
        row_indices, inverse_indices = np.unique_inverse(matches.right)
        lexical_index = snapshot.lexical_index
        attributed_queries = lexical_index.build_attributed_queries(
            queries.lexical_vectors, queries.texts, queries.correct_typos
        )
        row_texts = get_row_texts(snapshot, row_indices)
        attributed_rows = lexical_index.build_attributed_rows(row_indices, row_texts)
        contributions = attribution.compute_term_contributions(
            attributed_queries, attributed_rows, matches.left, inverse_indices
        )
        contributions = contributions.with_columns(pl.col("share") * (1 - dense_weight))
    remainder_label = "(meaning)" if dense_weight else None
    return attribution.build_explanation_column(contributions, matches.score, remainder_label)


def find_lexical_fields(encoders: Sequence[Encoder]) -> list[int]:
    """Return the indices of the lexically compared fields, or raise if there is none."""
    field_indices = [index for index, encoder in enumerate(encoders) if encoder.is_lexical]
    if not field_indices:
        raise ValueError(attribution.NO_TERMS_MESSAGE)
    return field_indices


def compute_match_contributions(
    task_inputs: Sequence[TaskInput], records: list[Records], field_indices: list[int], pairs: Pairs
) -> pl.Series:
    """Return the `why` column of `match`: each left term's contribution to each score."""
    left, right = records
    weights = left.weights
    frames = [attribution.create_empty_contributions()]
    for field_index in field_indices:
        left_mask = left.field_mask[pairs.left, field_index]
        right_mask = right.field_mask[pairs.right, field_index]
        if not (left_mask & right_mask).any():  # no pair has text in both records
            continue
        texts = [task_input.get_texts(field_index) for task_input in task_inputs]
        names, name_indices = encode_attributed_names(texts)
        frame = attribution.compute_term_contributions(
            names, names, name_indices[pairs.left], name_indices[len(left) + pairs.right]
        )
        frames.append(frame.with_columns(pl.col("share") * weights[field_index]))

    contributions = pl.concat(frames)
    if len(weights) > 1 and len(contributions):
        contributions = _rescale_contributions(contributions, left, right, pairs)
    remainder_label = "(vectors)" if len(field_indices) < len(weights) else None
    return attribution.build_explanation_column(contributions, pairs.score, remainder_label)


def _rescale_contributions(
    contributions: pl.DataFrame, left: Records, right: Records, pairs: Pairs
) -> pl.DataFrame:
    """Apply the normalization and the missing-field adjustment that the scores received."""
    norm_products = _compute_norms(left)[pairs.left] * _compute_norms(right)[pairs.right]
    scales = 1 / np.where(norm_products > 0, norm_products, 1)
    pair_indices = contributions["pair"].to_numpy()
    values = contributions["share"].to_numpy() * scales[pair_indices]
    if missing_fields := find_missing_fields(left, right):
        term_pairs = Pairs(pairs.left[pair_indices], pairs.right[pair_indices], values)
        values = missing_fields.adjust_scores(term_pairs)
    return contributions.with_columns(share=values)


def _compute_norms(records: Records) -> Array:
    vectors = records.vectors
    return vectors.gather_results(norm) if isinstance(vectors, Shards) else norm(vectors)
