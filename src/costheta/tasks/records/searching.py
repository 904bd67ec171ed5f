"""Searches over `Records`, within blocks and with scores adjusted for missing fields."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from costheta._typing import Array
from costheta.engine.hits import Pairs, merge_pairs
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback, ProgressTracker, split_progress
from costheta.engine.rows import DUPLICATE_GROUP_THRESHOLD
from costheta.engine.search import Rescoring
from costheta.tasks.records.records import (
    MissingFieldMasks,
    Records,
    compute_min_cosine,
    find_missing_fields,
)
from costheta.vectors.backends import PairTransform, SearchBackend, SearchOptions

_MAX_PENDING_HIT_COUNT = 1 << 22
# A search for a pattern of missing fields costs about as much as scoring this many more right rows.
_MIN_PATTERN_ROW_COUNT = 64
# A band is a set of rows with similar thresholds, which are searched with one `min_score`.
_MAX_BAND_COUNT = 8
_ROWS_PER_BAND = 256

type _Block = tuple[Array, Array]  # left rows and right rows


@dataclass(frozen=True)
class RecordSearcher:
    """Rows without any valid field are ignored, and no hit scores below `min_hit_score`."""

    backend: SearchBackend
    min_hit_score: float

    def resolve_min_score(self, min_score: float) -> float:
        """Return the score that a hit must reach, given the caller's threshold."""
        return max(float(min_score), self.min_hit_score)

    def find_top_k(
        self,
        left: Records,
        right: Records,
        k: int,
        on_progress: ProgressCallback | None = None,
        min_score: float = -1.0,
    ) -> Matches:
        """Return the best `k` right rows of each left row."""
        left, right = left.block_diagonal, right.block_diagonal
        min_score, shape = self.resolve_min_score(min_score), (len(left), len(right))
        rare_mask = _find_rare_pattern_rows(right)
        if not rare_mask.any():
            pairs = self._search_by_pattern(left, right, rare_mask, k, min_score, on_progress)
            return Matches(*pairs, shape)

        # The kth score of the first pass is a lower bound on the true one. The second pass scores
        # every row with a rare pattern whose cosine allows it to reach that bound.
        first_callback, second_callback = split_progress(on_progress, [1, 3])
        pairs = self._search_by_pattern(left, right, rare_mask, k, min_score, first_callback)
        kth_pairs = pairs.where(Matches(*pairs, shape).rank == k)
        min_scores = np.full(len(left), min_score)
        min_scores[kth_pairs.left] = kth_pairs.score
        rare_rows = np.flatnonzero(rare_mask)
        rare_records = right.take_rows(rare_rows)
        chunks = [pairs.where(~rare_mask[pairs.right])]
        tracker = ProgressTracker(second_callback, len(left))
        for rows, band_min_score in iter_score_bands(np.arange(len(left)), min_scores):
            pair_filter = functools.partial(_select_top_k, min_scores[rows], k)
            for chunk in self.iter_filtered_pairs(
                left.take_rows(rows), rare_records, band_min_score, pair_filter
            ):
                chunks.append(Pairs(rows[chunk.left], rare_rows[chunk.right], chunk.score))
            tracker.record_work(len(rows))
        return Matches(*merge_pairs(chunks, range(len(left)), k), shape)

    def _search_by_pattern(
        self,
        left: Records,
        right: Records,
        rare_mask: Array,
        k: int,
        min_score: float,
        on_progress: ProgressCallback | None,
    ) -> Pairs:
        """Return each left row's top `k`, which may omit better rows among those of `rare_mask`."""
        missing_fields = find_missing_fields(left, right)
        blocks = _list_shared_blocks(left, right)
        if missing_fields:
            # Among right rows that lack the same fields, cosines and scores have the same order.
            group_ids = np.where(rare_mask, -1, right.missing_pattern_ids)
            blocks = [
                (left_rows, right_rows[indices])
                for left_rows, right_rows in blocks
                for indices in _group_indices(group_ids[right_rows]).values()
            ]
        min_cosine = compute_min_cosine(min_score, missing_fields)
        pending_pairs, pending_count = [], 0
        for block, callback in zip(blocks, _split_progress(on_progress, blocks), strict=True):
            matches = self.backend.search_corpus(
                left.take_rows(block[0]).vectors,
                right.take_rows(block[1]).vectors,
                SearchOptions(k, min_cosine, "zero", callback),
            )
            pending_pairs.append(_to_record_pairs(block, missing_fields, min_score, matches))
            pending_count += len(matches.score)
            if pending_count > _MAX_PENDING_HIT_COUNT + k * len(left):
                pending_pairs, pending_count = [merge_pairs(pending_pairs, range(len(left)), k)], 0
        return merge_pairs(pending_pairs, range(len(left)), k)

    def iter_filtered_pairs(
        self, left: Records, right: Records, min_score: float, pair_filter: PairTransform
    ) -> Iterator[Pairs]:
        """Yield `pair_filter(chunk)` for each chunk of the pairs that reach `min_score`."""
        missing_fields = find_missing_fields(left, right)
        left, right = left.block_diagonal, right.block_diagonal
        options = SearchOptions(None, compute_min_cosine(min_score, missing_fields), "zero")
        for block in _list_shared_blocks(left, right):
            yield from self.backend.map_pairs(
                left.take_rows(block[0]).vectors,
                right.take_rows(block[1]).vectors,
                options,
                functools.partial(_filter_pairs, pair_filter, block, missing_fields, min_score),
            )

    def find_representatives(
        self,
        records: Records,
        min_score: float,
        chain: bool,
        on_progress: ProgressCallback | None = None,
    ) -> Array:
        """Return the representative of each row's group, as `costheta.groups` does."""
        records, representatives = records.block_diagonal, np.arange(len(records))
        blocks = [block for block in _list_shared_blocks(records, records) if len(block[0]) > 1]
        for (rows, _), callback in zip(blocks, _split_progress(on_progress, blocks), strict=True):
            block_records, rescoring = records.take_rows(rows), None
            if missing_fields := find_missing_fields(block_records, block_records):
                min_cosine = compute_min_cosine(min_score, missing_fields)
                rescoring = Rescoring(min_cosine, missing_fields.adjust_scores)
            options = SearchOptions(None, min_score, "zero", callback)
            indices = self.backend.find_groups(block_records.vectors, options, chain, rescoring)
            representatives[rows] = rows[indices]
        return representatives

    def score_pairs(self, records: Records, left_rows: Array, right_rows: Array) -> Array:
        """Return the score of row `left_rows[i]` with row `right_rows[i]`, both valid."""
        cosines = self.backend.score_pairs(records.vectors, left_rows, right_rows)
        if missing_fields := find_missing_fields(records, records):
            return missing_fields.adjust_scores(Pairs(left_rows, right_rows, cosines))
        return cosines

    def find_first_duplicates(self, records: Records) -> Array:
        """Return the first row of each row's large group of identical rows, or else the row."""
        records, first_rows = records.block_diagonal, np.arange(len(records))
        for rows, _ in _list_shared_blocks(records, records):
            if len(rows) <= DUPLICATE_GROUP_THRESHOLD:
                continue
            if groups := self.backend.find_duplicate_groups(records.take_rows(rows).vectors):
                first_rows[rows] = rows[groups.get_representatives(1)]
        return first_rows


def iter_score_bands(rows: Array, min_scores: Array) -> Iterator[tuple[Array, float]]:
    """Yield `rows` in sorted bands of similar `min_scores[row]`, each with its minimum."""
    rows = rows[min_scores[rows].argsort(kind="stable")]
    band_count = min(_MAX_BAND_COUNT, 1 + len(rows) // _ROWS_PER_BAND)
    bands = filter(len, np.array_split(rows, band_count))
    for min_score, equal_bands in itertools.groupby(bands, lambda band: min_scores[band[0]]):
        yield np.sort(np.concatenate(list(equal_bands))), float(min_score)


def _find_rare_pattern_rows(records: Records) -> Array:
    """Return the rows whose pattern of missing fields is too rare for a search of its own."""
    if len(records.weights) > 1:
        is_rare = np.bincount(records.missing_pattern_ids) < _MIN_PATTERN_ROW_COUNT
        if np.count_nonzero(is_rare) > 1 + _MAX_BAND_COUNT:  # the searches that would replace them
            return np.asarray(is_rare[records.missing_pattern_ids])
    return np.zeros(len(records), np.bool_)


def _select_top_k(min_scores: Array, k: int, pairs: Pairs) -> Pairs:
    """Return each left row's top `k` pairs among those that reach its entry of `min_scores`."""
    pairs = pairs.where(pairs.score >= min_scores[pairs.left])
    return merge_pairs([pairs], range(len(min_scores)), k)


def _to_record_pairs(
    block: _Block,
    missing_fields: MissingFieldMasks | None,
    min_score: float,
    block_pairs: Matches | Pairs,
) -> Pairs:
    """Convert a block's indices to rows, and its cosines to scores."""
    left_rows, right_rows = block
    pairs = Pairs(left_rows[block_pairs.left], right_rows[block_pairs.right], block_pairs.score)
    if not missing_fields:
        return pairs
    scores = missing_fields.adjust_scores(pairs)
    return pairs._replace(score=scores).where(scores >= min_score)


def _filter_pairs(
    pair_filter: PairTransform,
    block: _Block,
    missing_fields: MissingFieldMasks | None,
    min_score: float,
    block_pairs: Pairs,
) -> Pairs:
    return pair_filter(_to_record_pairs(block, missing_fields, min_score, block_pairs))


def _group_indices(keys: Array) -> dict[int, Array]:
    """Return the indices of each distinct key, in ascending order."""
    order = keys.argsort(kind="stable")
    unique_keys, offsets = np.unique(keys[order], return_index=True)
    return dict(zip(unique_keys.tolist(), np.split(order, offsets)[1:], strict=True))


def _list_shared_blocks(left: Records, right: Records) -> list[_Block]:
    """Return the valid rows of each block that both inputs have."""
    left_rows, right_rows = np.flatnonzero(left.valid_mask), np.flatnonzero(right.valid_mask)
    if left.block_ids is None or right.block_ids is None:
        return [(left_rows, right_rows)] if len(left_rows) and len(right_rows) else []
    right_indices = _group_indices(right.block_ids[right_rows])
    return [
        (left_rows[left_indices], right_rows[right_indices[block_id]])
        for block_id, left_indices in _group_indices(left.block_ids[left_rows]).items()
        if block_id in right_indices
    ]


def _split_progress(
    on_progress: ProgressCallback | None, blocks: list[_Block]
) -> list[ProgressCallback | None]:
    return split_progress(on_progress, [len(left) * len(right) for left, right in blocks])
