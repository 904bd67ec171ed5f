"""`dedupe` by the cosine of each pair of rows alone, with leader clustering."""

import numpy as np

from costheta._typing import Array
from costheta.engine.progress import ProgressCallback, split_progress
from costheta.tasks.records.encoding import EncodedInputs
from costheta.tasks.records.outcome import NO_ROW, RowGroups

_SAMPLE_ROW_COUNT = 1000


def group_by_cosine(
    encoded: EncodedInputs,
    keep_order: Array,
    min_score: float,
    chain: bool,
    scores_zero_vectors: bool,
    on_progress: ProgressCallback | None,
) -> RowGroups:
    """Return the groups: in `keep_order`, each row joins its most similar kept row or is kept."""
    (records, *existing_tables), searcher = encoded.records, encoded.searcher
    existing_cost = sum(2 * (len(table) + 1) for table in existing_tables)
    on_existing_progress, on_grouping_progress = split_progress(
        on_progress, [existing_cost, len(records) + 1]
    )
    min_score = searcher.resolve_min_score(min_score)
    verifier = None
    # A lower threshold, or chaining, asks for similar images and not only for copies.
    if encoded.document_comparator and min_score >= encoded.duplicate_min_score and not chain:
        from costheta.tasks.records.verification import DocumentVerifier

        verifier = DocumentVerifier(encoded.document_comparator, searcher, records, min_score)

    rows = np.arange(len(records))
    existing_rows, scores = np.full(len(rows), NO_ROW), np.ones(len(rows))
    for existing_records in existing_tables:
        if verifier:
            matches = verifier.find_existing_duplicates(existing_records)
        else:
            matches = searcher.find_top_k(
                records, existing_records, 1, on_existing_progress, min_score
            )
        existing_rows[matches.left], scores[matches.left] = matches.right, matches.score
        keep_order = keep_order[existing_rows[keep_order] == NO_ROW]
    representatives = np.full(len(rows), NO_ROW)
    ordered_representatives = searcher.find_representatives(
        records.take_rows(keep_order), min_score, chain, on_grouping_progress
    )
    representatives[keep_order] = keep_order[ordered_representatives]
    if verifier:
        representatives = verifier.split_groups(keep_order, representatives)
    keep_mask = representatives == rows
    duplicate_rows = np.flatnonzero(~keep_mask & (representatives != NO_ROW))
    scores[duplicate_rows] = searcher.score_pairs(
        records, duplicate_rows, representatives[duplicate_rows]
    )
    scores[~records.valid_mask] = np.nan
    if scores_zero_vectors:  # a zero vector scores 0 even with itself
        kept_rows = np.flatnonzero(keep_mask & records.valid_mask)
        scores[kept_rows] = searcher.score_pairs(records, kept_rows, kept_rows)
    return RowGroups(representatives, existing_rows, scores)


def sample_nearest_scores(encoded: EncodedInputs) -> tuple[Array, int]:
    """Return the nearest-neighbor scores of evenly spaced rows, and the sample's size."""
    (records, *existing_records), searcher = encoded.records, encoded.searcher
    valid_rows = np.flatnonzero(records.valid_mask)
    sampled_rows = valid_rows[:: -(-len(valid_rows) // _SAMPLE_ROW_COUNT) or 1]
    sample = records.take_rows(sampled_rows)
    neighbors = searcher.find_top_k(sample, records, 2)
    all_matches = [neighbors.where(neighbors.right != sampled_rows[neighbors.left])]
    all_matches += [searcher.find_top_k(sample, existing, 1) for existing in existing_records]
    scores = np.full(len(sampled_rows), -np.inf)
    for matches in all_matches:
        np.maximum.at(scores, matches.left, matches.score)
    return scores[scores > -np.inf], len(sampled_rows)
