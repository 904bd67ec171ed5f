"""`dedupe` by evidence: agglomerative clustering of the records that candidate pairs connect."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array
from costheta.encoders.text.tokenization import split_into_batches
from costheta.engine.progress import ProgressCallback, split_progress
from costheta.kernels.agglomeration import (
    AgglomerationScratch,
    build_spanning_forest,
    cluster_components,
)
from costheta.tasks.linkage.candidates import deduplicate_pairs
from costheta.tasks.linkage.distinct_records import NO_RECORD, DistinctRecords
from costheta.tasks.linkage.problem import LinkageProblem
from costheta.tasks.linkage.scoring import ScoredPairs, rank_within_groups
from costheta.tasks.linkage.thresholds import choose_duplicate_threshold
from costheta.tasks.linkage.verdicts import ACCEPTED, CONFLICTING, FORBIDDEN, INSUFFICIENT, REQUIRED
from costheta.tasks.records.outcome import NO_ROW, RowGroups

CANDIDATE_COUNT = 16
# Every pair of a component is scored, so its size bounds the time per record.
MAX_COMPONENT_SIZE = 500
_BATCH_PAIR_COUNT = 1 << 20

# The lowest, the prior and the highest threshold.
_MULTI_FIELD_THRESHOLDS = 0.35, 0.7, 0.8
_KEY_SEARCH_THRESHOLDS = 0.5, 0.7, 0.8  # rare keys do not find the chance scores below 0.5
_MODEL_THRESHOLDS = 0.8, 0.88, 0.95
# Among more lone names, closer ones occur by chance. So the thresholds, and the trigram cosine that
# a candidate needs, are interpolated between these record counts.
_SINGLE_FIELD_RECORD_COUNTS = 3000, 100_000
_SINGLE_FIELD_THRESHOLDS = (0.7, 0.85), (0.75, 0.88), (0.9, 0.92)
_SINGLE_FIELD_MIN_COSINES = 0.3, 0.8

# What a pair adds to the average linkage of two groups, instead of its similarity.
_CONFLICTING_LINKAGE, _REQUIRED_LINKAGE, _FORBIDDEN_LINKAGE = -0.1, 1e6, -1e18


class RecordGroups(NamedTuple):
    """The duplicates among the first table's records. Each array has an element for each one."""

    group_ids: Array  # `NO_RECORD` if not even the record's own rows are duplicates
    existing_records: Array  # the duplicate in the second table, or `NO_RECORD`
    nearest_scores: Array
    min_score: float
    links: ScoredPairs  # the candidates that reach `min_score`, whose scores need no recomputing


def group_by_evidence(
    problem: LinkageProblem,
    min_score: float | None,
    chain: bool,
    on_progress: ProgressCallback | None,
) -> RecordGroups:
    """Return the groups. With `min_score`, every pair of a group reaches it, unless `chain`."""
    records = problem.records
    new_count = len(records.table_records[0])
    pairs = _score_candidates(problem, on_progress)
    pairs = pairs.where(np.argsort(-pairs.score, kind="stable"))
    is_complete = min_score is not None
    if min_score is None:
        _, forest_mask = _connect_records(pairs, len(records), max_size=len(records))
        thresholds = _get_threshold_range(problem)
        min_score = choose_duplicate_threshold(pairs.score[forest_mask], *thresholds)
    nearest_scores = np.zeros(len(records))
    for record_indices in (pairs.left, pairs.right):
        np.maximum.at(nearest_scores, record_indices, pairs.score)

    all_links = pairs.where((pairs.verdict >= ACCEPTED) & (pairs.similarity >= min_score))
    existing_links = all_links.where(all_links.right >= new_count)
    is_best = rank_within_groups(existing_links.left, existing_links.similarity)[0] == 0
    existing_records = np.full(len(records), NO_RECORD)
    existing_records[existing_links.left[is_best]] = existing_links.right[is_best]

    repeated_records = np.flatnonzero(records.row_counts[:new_count] > 1)
    copies = problem.scorer.score_pairs(repeated_records, repeated_records)
    nearest_scores[repeated_records] = np.maximum(nearest_scores[repeated_records], copies.score)
    is_grouped = (existing_records == NO_RECORD) & (np.arange(len(records)) < new_count)
    is_grouped[repeated_records[copies.verdict < ACCEPTED]] = False
    links = all_links.where(is_grouped[all_links.left] & is_grouped[all_links.right])
    group_ids, _ = _connect_records(
        links, len(records), len(records) if chain else MAX_COMPONENT_SIZE
    )
    if not chain:
        _split_components(problem, group_ids, links, min_score, is_complete)
    group_ids[~is_grouped] = NO_RECORD
    return RecordGroups(
        group_ids[:new_count],
        existing_records[:new_count],
        nearest_scores[:new_count],
        min_score,
        all_links,
    )


def expand_groups_to_rows(
    problem: LinkageProblem, groups: RecordGroups, keep_order: Array
) -> RowGroups:
    """Return the groups of the rows, in each of which the first in `keep_order` is kept."""
    records = problem.records
    record_ids = records.record_ids[0]
    rows = np.arange(len(record_ids))
    group_ids = np.append(groups.group_ids, NO_RECORD)[record_ids]
    first_ranks = np.full(len(records) + 1, len(rows))
    np.minimum.at(first_ranks, group_ids[keep_order], rows)
    representatives = np.where(group_ids == NO_RECORD, rows, keep_order[first_ranks[group_ids]])

    existing_records = np.append(groups.existing_records, NO_RECORD)[record_ids]
    has_existing = existing_records != NO_RECORD
    existing_rows = np.full(len(rows), NO_ROW)
    if has_existing.any():
        existing_ids, first_rows = np.unique(records.record_ids[1], return_index=True)
        indices = existing_ids.searchsorted(existing_records[has_existing])
        existing_rows[has_existing] = first_rows[indices]
    representatives[has_existing] = NO_ROW

    row_groups = RowGroups(
        representatives, existing_rows, np.where(record_ids == NO_RECORD, np.nan, 1)
    )
    duplicate_rows, *pairs = list_duplicate_pairs(records, row_groups)
    row_groups.scores[duplicate_rows] = _look_up_similarity(problem, groups.links, *pairs)
    return row_groups


def _look_up_similarity(
    problem: LinkageProblem, links: ScoredPairs, left: Array, right: Array
) -> Array:
    """Return the similarity of records `left[i]` and `right[i]`, scoring only unlinked pairs."""
    pairs = pl.DataFrame({"left": np.minimum(left, right), "right": np.maximum(left, right)})
    joined = pairs.join(pl.DataFrame(links._asdict()), pairs.columns, "left", maintain_order="left")
    similarity = np.where(left == right, 1, joined["similarity"].to_numpy())
    indices = np.flatnonzero(np.isnan(similarity))
    unlinked_pairs = (column.to_numpy()[indices] for column in pairs)
    similarity[indices] = problem.scorer.score_pairs(*unlinked_pairs).similarity
    return similarity


def list_duplicate_pairs(records: DistinctRecords, groups: RowGroups) -> tuple[Array, Array, Array]:
    """Return the rows that are not kept, their records, and the records that they duplicate."""
    rows = np.flatnonzero(groups.representatives != np.arange(len(groups.representatives)))
    record_ids, existing_rows = records.record_ids[0], groups.existing_rows[rows]
    other_records = record_ids[groups.representatives[rows]]
    has_existing = existing_rows != NO_ROW
    other_records[has_existing] = records.record_ids[-1][existing_rows[has_existing]]
    return rows, record_ids[rows], other_records


def _get_threshold_range(problem: LinkageProblem) -> Sequence[float]:
    if len(problem.records.fields) > 1:
        return _KEY_SEARCH_THRESHOLDS if problem.search.uses_keys else _MULTI_FIELD_THRESHOLDS
    if problem.search.has_embeddings:
        return _MODEL_THRESHOLDS
    return [_interpolate_by_size(problem.records, bounds) for bounds in _SINGLE_FIELD_THRESHOLDS]


def _interpolate_by_size(records: DistinctRecords, bounds: tuple[float, float]) -> float:
    log_counts = np.log(_SINGLE_FIELD_RECORD_COUNTS)
    return round(float(np.interp(np.log1p(len(records)), log_counts, bounds)), 2)


def _score_candidates(problem: LinkageProblem, on_progress: ProgressCallback | None) -> ScoredPairs:
    """Return the first table's candidates in every table, each pair with `left < right`."""
    records, search = problem.records, problem.search
    min_cosine = SCORE_RESOLUTION
    if search.uses_keys:
        min_cosine = search.min_rare_key_cosine
    elif len(records.fields) == 1:
        min_cosine = _interpolate_by_size(records, _SINGLE_FIELD_MIN_COSINES)
    new_records = records.table_records[0]
    callbacks = split_progress(on_progress, list(map(len, records.table_records)))
    chunks = [
        search.find_candidates(new_records, corpus, CANDIDATE_COUNT, min_cosine, callback)
        for corpus, callback in zip(records.table_records, callbacks, strict=True)
    ]
    left, right = map(np.concatenate, zip(*chunks, strict=True))
    left, right = left[left != right], right[left != right]
    candidates = deduplicate_pairs(np.minimum(left, right), np.maximum(left, right), len(records))
    problem.fit_parameters(*candidates)
    return problem.scorer.score_pairs(*candidates)


def _connect_records(links: ScoredPairs, record_count: int, max_size: int) -> tuple[Array, Array]:
    """Return each record's component, and which of the sorted `links` span the components."""
    roots, forest_mask = np.arange(record_count), np.empty(len(links.left), np.bool_)
    sizes = np.ones(record_count, np.int64)
    build_spanning_forest(links.left, links.right, max_size, roots, sizes, forest_mask)
    return roots, forest_mask


def _split_components(
    problem: LinkageProblem,
    component_ids: Array,
    links: ScoredPairs,
    min_score: float,
    is_complete: bool,
) -> None:
    """Replace `component_ids` by the clusters of each component that `links` do not fully join."""
    sizes = np.bincount(component_ids, minlength=len(component_ids))
    is_internal = component_ids[links.left] == component_ids[links.right]
    link_counts = np.bincount(component_ids[links.left[is_internal]], minlength=len(sizes))
    is_partial = link_counts < sizes * (sizes - 1) // 2
    members = np.flatnonzero(is_partial[component_ids])
    members = members[component_ids[members].argsort(kind="stable")]
    sizes = sizes[is_partial]
    offsets = np.append(0, sizes.cumsum())
    max_size = sizes.max(initial=0)
    scratch = AgglomerationScratch(
        np.zeros((max_size, max_size)), np.empty(max_size, np.int64), np.empty(max_size, np.int64)
    )
    for batch in split_into_batches((sizes**2 // 2).cumsum(), _BATCH_PAIR_COUNT):
        nodes = members[offsets[batch.start] : offsets[batch.stop]]
        batch_offsets = offsets[batch.start : batch.stop + 1] - offsets[batch.start]
        left, right = _list_internal_pairs(batch_offsets)
        linkages = _compute_linkages(
            problem.scorer.score_pairs(nodes[left], nodes[right]), min_score
        )
        labels = np.empty(len(nodes), np.int64)
        cluster_components(batch_offsets, linkages, min_score, is_complete, scratch, labels)
        component_ids[nodes] = nodes[labels]


def _list_internal_pairs(offsets: Array) -> tuple[Array, Array]:
    """Return every `i < j` that are both in a range `offsets[c] : offsets[c + 1]`, sorted."""
    nodes = np.arange(offsets[-1])
    later_counts = offsets[1:].repeat(np.diff(offsets)) - nodes - 1
    left = nodes.repeat(later_counts)
    first_pairs = later_counts.cumsum() - later_counts
    return left, left + 1 + np.arange(len(left)) - first_pairs[left]


def _compute_linkages(pairs: ScoredPairs, min_score: float) -> Array:
    # Insufficient evidence neither joins two groups nor separates them.
    linkages: dict[int, Array | float] = {
        INSUFFICIENT: np.minimum(pairs.similarity, min_score - 1e-6),
        CONFLICTING: min(_CONFLICTING_LINKAGE, min_score - 1e-6),
        FORBIDDEN: _FORBIDDEN_LINKAGE,
        REQUIRED: _REQUIRED_LINKAGE,
    }
    result = pairs.similarity
    for verdict, linkage in linkages.items():
        result = np.where(pairs.verdict == verdict, linkage, result)
    return result
