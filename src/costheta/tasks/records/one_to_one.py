"""Maximum-weight one-to-one matching by column generation, without materializing all pairs.

The assignment problem is first solved on each left row's top candidates. Its dual variables, a
`profit` for each left row and a `price` for each right row, show which other pairs can improve it:

    reduced_gain[i, j] = gain[i, j] - profit[i] - price[j] > 0

Such pairs are searched for and added, until none remains and the solution is therefore optimal.
Each iteration continues from the previous solution.
"""

import functools

import numpy as np

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array
from costheta.engine.assignment import Assignment, reoptimize_assignment, solve_assignment
from costheta.engine.hits import Pairs, concatenate_pairs, merge_pairs
from costheta.engine.matches import Matches
from costheta.tasks.records.records import Records
from costheta.tasks.records.searching import RecordSearcher, iter_score_bands

INITIAL_CANDIDATE_COUNT = 8
_SWAP_SIZE_RATIO = 1.25
_POOL_SIZE = 1 << 23  # pairs, of 24 bytes each
_MIN_POOL_PAIRS_PER_ROW = 32


def assign_one_to_one(
    searcher: RecordSearcher, left: Records, right: Records, min_score: float, top_matches: Matches
) -> Pairs:
    """Return the one-to-one pairs with the maximum total score, each at least `min_score`.

    `top_matches` has each left row's top `INITIAL_CANDIDATE_COUNT`, regardless of `min_score`.
    """
    # An unassigned left row has profit 0, which prunes no pair, so the smaller input goes first.
    is_swapped = bool(left.valid_mask.sum() > _SWAP_SIZE_RATIO * right.valid_mask.sum())
    sources, targets = (right, left) if is_swapped else (left, right)
    # A group of identical rows is one node. Otherwise 50 equal names would need 2,500 pairs.
    source_nodes, source_group_ids = _collapse_duplicate_groups(searcher, sources)
    target_nodes, target_group_ids = _collapse_duplicate_groups(searcher, targets)
    if source_nodes is not left or target_nodes is not right:
        top_matches = searcher.find_top_k(source_nodes, target_nodes, INITIAL_CANDIDATE_COUNT)
    node_pairs, flow = _solve_by_column_generation(
        searcher,
        source_nodes,
        target_nodes,
        min_score,
        top_matches,
        supply=np.bincount(source_group_ids),
        capacity=np.bincount(target_group_ids),
    )

    source_rows = expand_duplicate_groups(source_group_ids, node_pairs.left.repeat(flow))
    target_rows = expand_duplicate_groups(target_group_ids, node_pairs.right.repeat(flow))
    left_rows, right_rows = (target_rows, source_rows) if is_swapped else (source_rows, target_rows)
    pairs = Pairs(left_rows, right_rows, node_pairs.score.repeat(flow))
    return merge_pairs([pairs], range(len(left)))


def _solve_by_column_generation(
    searcher: RecordSearcher,
    left: Records,
    right: Records,
    min_score: float,
    top_matches: Matches,
    supply: Array,
    capacity: Array,
) -> tuple[Pairs, Array]:
    """Return the optimal pairs and their flows, for rows with `supply` and `capacity` copies."""
    pool = _PairPool(searcher, left, right, min_score, top_matches)
    candidates = Pairs(top_matches.left, top_matches.right, top_matches.score)
    candidates = candidates.where(candidates.score >= min_score)
    gains = _compute_gains(candidates.score, min_score)
    assignment = solve_assignment(candidates.left, candidates.right, gains, supply, capacity)
    max_pair_count = INITIAL_CANDIDATE_COUNT  # that one iteration adds to a row
    while len((new_pairs := pool.find_improving_pairs(assignment, max_pair_count)).score):
        candidates = concatenate_pairs([candidates, new_pairs])
        order = candidates.left.argsort(kind="stable")
        candidates = candidates.where(order)
        flow = np.pad(assignment.flow, (0, len(new_pairs.score)))[order]
        gains = _compute_gains(candidates.score, min_score)
        assignment = reoptimize_assignment(
            candidates.left,
            candidates.right,
            gains,
            supply,
            capacity,
            assignment._replace(flow=flow),
        )
        max_pair_count = min(2 * max_pair_count, len(right))
    is_assigned = assignment.flow > 0
    return candidates.where(is_assigned), assignment.flow[is_assigned]


class _PairPool:
    """The pairs that searches have found, which are priced again before any new search."""

    def __init__(
        self,
        searcher: RecordSearcher,
        left: Records,
        right: Records,
        min_score: float,
        top_matches: Matches,
    ) -> None:
        self._searcher, self._left, self._right, self._min_score = searcher, left, right, min_score
        self._chunks: list[Pairs] = []
        # For each left row, an upper bound on the gain of a pair that has not been found.
        self._gain_bounds = np.zeros(len(left), np.int64)
        last_matches = top_matches.where(
            (top_matches.rank == INITIAL_CANDIDATE_COUNT) & (top_matches.score >= min_score)
        )
        self._gain_bounds[last_matches.left] = _compute_gains(last_matches.score, min_score)

    def find_improving_pairs(self, assignment: Assignment, max_pair_count: int) -> Pairs:
        """Return each row's top pairs with a positive reduced gain: none if no such pair exists."""
        duals = assignment._replace(flow=np.empty(0))  # filters may be sent to workers
        pairs = self._select_improving_pairs(duals, max_pair_count)
        if len(pairs.score):
            return pairs
        self._search_improvable_rows(duals)
        return self._select_improving_pairs(duals, max_pair_count)

    def _select_improving_pairs(self, duals: Assignment, max_pair_count: int) -> Pairs:
        pairs = concatenate_pairs(
            [
                chunk.where(_compute_reduced_gains(chunk, duals, self._min_score) > 0)
                for chunk in self._chunks
            ]
        )
        all_rows = np.arange(len(self._left))
        return _select_top_pairs(all_rows, duals, self._min_score, max_pair_count, pairs)

    def _search_improvable_rows(self, duals: Assignment) -> None:
        """Replace the pairs of each row whose gain bound exceeds its profit."""
        is_improvable = self._gain_bounds > duals.profit
        rows = np.flatnonzero(is_improvable)
        if not len(rows):
            return
        self._chunks = [chunk.where(~is_improvable[chunk.left]) for chunk in self._chunks]
        spare_size = _POOL_SIZE - sum(len(chunk.score) for chunk in self._chunks)
        max_pair_count = max(spare_size // len(rows), _MIN_POOL_PAIRS_PER_ROW)
        # Prices are not negative, so the gain of an improving pair exceeds its row's profit.
        min_scores = _compute_base_score(self._min_score) + (duals.profit - 1) * SCORE_RESOLUTION
        for band_rows, band_min_score in iter_score_bands(rows, min_scores.clip(self._min_score)):
            pair_filter = functools.partial(
                _select_top_pairs, band_rows, duals, self._min_score, max_pair_count
            )
            chunks = self._searcher.iter_filtered_pairs(
                self._left.take_rows(band_rows), self._right, band_min_score, pair_filter
            )
            pairs = concatenate_pairs(list(chunks))
            self._chunks.append(pairs)
            pair_counts = np.bincount(pairs.left, minlength=len(self._left))
            complete_rows = band_rows[pair_counts[band_rows] < max_pair_count]
            is_exhaustive = band_min_score == self._min_score
            self._gain_bounds[complete_rows] = 0 if is_exhaustive else duals.profit[band_rows].min()


def _compute_base_score(min_score: float) -> float:
    """Return the score with gain 0. Allowed pairs have positive gains, even at negative scores."""
    return min(min_score, 0) - SCORE_RESOLUTION


def _compute_gains(scores: Array, min_score: float) -> Array:
    """Return the scores minus the base score, as integer multiples of `SCORE_RESOLUTION`."""
    return np.rint((scores - _compute_base_score(min_score)) / SCORE_RESOLUTION).astype(np.int64)


def _compute_reduced_gains(pairs: Pairs, duals: Assignment, min_score: float) -> Array:
    gains = _compute_gains(pairs.score, min_score)
    return np.asarray(gains - duals.profit[pairs.left] - duals.price[pairs.right])


def _select_top_pairs(
    band_rows: Array, duals: Assignment, min_score: float, max_pair_count: int, pairs: Pairs
) -> Pairs:
    """Return each left row's top `max_pair_count` pairs by reduced gain.

    `pairs.left` indexes `band_rows`, and the result's `left` has the rows themselves.
    """
    if not len(pairs.score):
        return pairs
    pairs = pairs._replace(left=band_rows[pairs.left])
    reduced_gains = _compute_reduced_gains(pairs, duals, min_score)
    # With each pair's index as its `right`, the top-k merge returns the indices to keep.
    ranking = Pairs(pairs.left, np.arange(len(reduced_gains)), reduced_gains.astype(np.float64))
    row_range = range(pairs.left.min(), pairs.left.max() + 1)
    return pairs.where(merge_pairs([ranking], row_range, max_pair_count).right)


def _collapse_duplicate_groups(searcher: RecordSearcher, records: Records) -> tuple[Records, Array]:
    """Return one record for each group of identical rows, and the group id of each row."""
    first_rows, group_ids = np.unique(searcher.find_first_duplicates(records), return_inverse=True)
    return records.take_rows(first_rows), group_ids


def expand_duplicate_groups(group_ids: Array, assigned_group_ids: Array) -> Array:
    """Return a distinct row for each assigned id: a group's nth occurrence gets its nth row."""
    rows_by_group = group_ids.argsort(kind="stable")
    order = assigned_group_ids.argsort(kind="stable")
    sorted_ids = assigned_group_ids[order]
    occurrence_indices = np.arange(len(sorted_ids)) - sorted_ids.searchsorted(sorted_ids)
    group_offsets = group_ids[rows_by_group].searchsorted(sorted_ids)
    row_indices = np.empty(len(sorted_ids), np.int64)
    row_indices[order] = rows_by_group[group_offsets + occurrence_indices]
    return row_indices
