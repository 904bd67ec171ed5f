"""The columns that `explain` adds to a result that was scored by evidence."""

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.encoders.text import attribution
from costheta.encoders.text.names import encode_attributed_names
from costheta.tasks.linkage.distinct_records import Field
from costheta.tasks.linkage.grouping import list_duplicate_pairs
from costheta.tasks.linkage.problem import LinkageProblem
from costheta.tasks.linkage.scoring import SCORE_DECIMAL_COUNT
from costheta.tasks.linkage.text_comparators import TextComparator
from costheta.tasks.records.outcome import RowGroups


def name_field_score(column_names: list[str]) -> str:
    """Return the name of the result column that has the scores of one field."""
    return "score_" + "_".join(column_names)


def compute_field_scores(problem: LinkageProblem, left: Array, right: Array) -> pl.DataFrame:
    """Return each field's similarity for records `left[i]` and `right[i]`, or null if missing."""
    fields = problem.records.fields
    return pl.DataFrame(
        pl.Series(
            name_field_score(field.columns.names[0]),
            field.compare_records(left, right)
            .similarity.astype(np.float64)
            .round(SCORE_DECIMAL_COUNT),
            nan_to_null=True,
        )
        for field in fields
    )


def compute_duplicate_field_scores(problem: LinkageProblem, groups: RowGroups) -> list[pl.Series]:
    """Return the field scores of each row with the row that it duplicates, or nulls if kept."""
    rows, left, right = list_duplicate_pairs(problem.records, groups)
    pair_indices = pl.Series(dtype=pl.Int64).clear(len(groups.scores))
    pair_indices.scatter(rows, np.arange(len(rows)))
    return [scores.gather(pair_indices) for scores in compute_field_scores(problem, left, right)]


def compute_word_contributions(
    problem: LinkageProblem, left: Array, right: Array, field_scores: pl.DataFrame, scores: Array
) -> pl.Series:
    """Return the `why` column: each score divided among its fields, and those among their words."""
    weighted_scores = np.nan_to_num(field_scores.to_numpy()) * problem.scorer.weights
    totals = weighted_scores.sum(axis=1)
    frames = [attribution.create_empty_contributions()]
    for field, values in zip(problem.records.fields, weighted_scores.T, strict=True):
        indices = np.flatnonzero(values)
        if len(indices):
            shares = scores[indices] * values[indices] / totals[indices]
            frame = _divide_among_words(field, left[indices], right[indices], shares)
            frames.append(frame.with_columns(pair=indices[frame["pair"].to_numpy()]))
    # Only a rule can match two records that have nothing in common.
    indices = np.flatnonzero(totals == 0)
    frames.append(_label_shares(indices, scores[indices], "(rule)"))
    return attribution.build_explanation_column(pl.concat(frames, how="diagonal"), scores, None)


def _divide_among_words(field: Field, left: Array, right: Array, shares: Array) -> pl.DataFrame:
    """Divide each of `shares` in proportion to the words' contributions to the trigram cosine."""
    words = attribution.create_empty_contributions()
    comparator = field.comparator
    if isinstance(comparator, TextComparator) and comparator.embeddings is None:
        vectors, text_indices = encode_attributed_names([comparator.values.to_list()])
        left_texts, right_texts = (text_indices[field.value_ids[side]] for side in (left, right))
        words = attribution.compute_term_contributions(vectors, vectors, left_texts, right_texts)
        fractions = pl.col("share") / pl.col("share").sum().over("pair")
        words = words.with_columns(share=fractions * shares[words["pair"].to_numpy()])
    indices = np.setdiff1d(np.arange(len(shares)), words["pair"].to_numpy())
    label = f"({' '.join(field.columns.names[0])})"
    return pl.concat([words, _label_shares(indices, shares[indices], label)], how="diagonal")


def _label_shares(pair_indices: Array, shares: Array, label: str) -> pl.DataFrame:
    return pl.DataFrame({"pair": pair_indices, "share": shares}).with_columns(word=pl.lit(label))
