"""Measure nDCG, recall and coverage on held-out interactions."""

from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.engine.sparse.csr import SparseRows
from costheta.tasks.recommend import matrices
from costheta.tasks.recommend.ids import UNKNOWN_INDEX
from costheta.tasks.recommend.inputs import Ratings, compute_positive_feedback
from costheta.tasks.recommend.model import NeighborhoodModel

Relevance = Literal["liked", "any"]

_TEST_FRACTION = 0.2


class Interactions(NamedTuple):
    """The entries of a users x items matrix, in coordinate format."""

    user_indices: Array
    item_indices: Array
    values: Array


def split_train_test(
    model: NeighborhoodModel, seed: int, on_progress: ProgressCallback | None
) -> tuple[NeighborhoodModel, Interactions]:
    """Hold out random interactions. Return a model fitted to the rest, and the held-out set."""
    matrix = model.interactions
    test_mask = np.random.default_rng(seed).random(len(matrix.csr.data)) < _TEST_FRACTION
    train_model = NeighborhoodModel(matrices.filter_entries(matrix, ~test_mask), model.settings)
    train_model.fit(on_progress)
    return train_model, _to_interactions(matrices.filter_entries(matrix, test_mask))


def align_test_ratings(test: Ratings, train: Ratings) -> Interactions:
    """Return the interactions of `test` in the indices of `train`, without unknown users.

    An unknown item gets a new index, because it still counts as a miss.
    """
    user_indices, item_indices, values = _to_interactions(test.interactions)
    item_mapping = train.items.find_indices(test.items.values)
    new_indices = len(train.items) + np.arange(len(item_mapping))
    item_mapping = np.where(item_mapping == UNKNOWN_INDEX, new_indices, item_mapping)
    user_indices = train.users.find_indices(test.users.values)[user_indices]
    known_mask = user_indices != UNKNOWN_INDEX
    return Interactions(
        user_indices[known_mask], item_mapping[item_indices[known_mask]], values[known_mask]
    )


def _to_interactions(matrix: SparseRows) -> Interactions:
    return Interactions(
        matrices.compute_row_indices(matrix), matrices.get_column_indices(matrix), matrix.csr.data
    )


def _pack_keys(user_indices: Array, item_indices: Array) -> pl.Series:
    return pl.Series(user_indices.astype(np.int64) << 32 | item_indices)


def _compute_relevant_mask(
    model: NeighborhoodModel, test: Interactions, relevance: Relevance
) -> Array:
    """Select the test interactions that are absent from training, of users with training data."""
    train = _to_interactions(model.interactions)
    train_keys = _pack_keys(train.user_indices, train.item_indices).implode()
    relevant_mask = ~_pack_keys(test.user_indices, test.item_indices).is_in(train_keys).to_numpy()
    relevant_mask &= matrices.count_row_entries(model.interactions)[test.user_indices] > 0
    if relevance == "liked":
        relevant_mask &= compute_positive_feedback(test.values, model.settings.scale) > 0
    return relevant_mask


def evaluate_model(
    model: NeighborhoodModel, test: Interactions, k: int, relevance: Relevance
) -> pl.DataFrame:
    """Return the metrics at `k` of `model` and of the popularity baseline, one row each."""
    relevant_mask = _compute_relevant_mask(model, test, relevance)
    user_indices, relevant_counts = np.unique(test.user_indices[relevant_mask], return_counts=True)
    user_count = len(user_indices)
    if not user_count:
        raise ValueError(
            "No user has both training interactions and a relevant test item. Use more rows."
        )
    relevant_keys = _pack_keys(
        test.user_indices[relevant_mask], test.item_indices[relevant_mask]
    ).implode()
    item_count = model.interactions.shape[1]
    max_rank = min(k, max(item_count, int(relevant_counts.max())))
    discounts = 1 / np.log2(np.arange(max_rank) + 2)
    ideal_dcg = np.cumsum(discounts)[np.minimum(relevant_counts, max_rank) - 1]

    def compute_metrics(model_name: str, matches: Matches) -> dict[str, object]:
        keys = _pack_keys(user_indices[matches.left], matches.right)
        hit_mask = keys.is_in(relevant_keys).to_numpy()
        dcg = np.bincount(matches.left, hit_mask * discounts[matches.rank - 1], user_count)
        hit_counts = np.bincount(matches.left, hit_mask, user_count)
        return {
            "model": model_name,
            "ndcg": np.mean(dcg / ideal_dcg),
            "recall": np.mean(hit_counts / relevant_counts),
            "coverage": np.count_nonzero(np.bincount(matches.right)) / item_count,
            "users": user_count,
        }

    queries = model.build_user_queries(user_indices)
    model_metrics = compute_metrics("neighbors", model.recommend_items(queries, k))
    popular_items = model.find_popular_items(model.interactions.take_rows(user_indices), k)
    return pl.DataFrame([model_metrics, compute_metrics("popular", popular_items)])
