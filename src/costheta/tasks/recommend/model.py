"""The neighborhood model: similarities, scores, score contributions and predicted ratings.

Users and items are matrix indices here. docs/guide/recommend.md gives the formulas.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from costheta._typing import Array
from costheta.engine import hits, threads
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.engine.sparse.csr import SparseRows
from costheta.engine.sparse.products import find_top_products
from costheta.tasks.recommend import matrices
from costheta.tasks.recommend.inputs import RecommenderSettings, compute_positive_feedback

# A user who likes every item, or an item that every user likes, carries little information. Each
# dimension is therefore divided by its number of entries raised to this power.
DAMPING_EXPONENT = 0.4

# Regularization terms in the denominators of the rating predictor's two averages.
_BIAS_REGULARIZATION = 5
_SIMILARITY_REGULARIZATION = 0.5
_ESTIMATED_TERMS_PER_NEIGHBOR = 30


class SimilaritySpace:
    """Items as vectors over users, or users as vectors over items.

    similarity(x, y) = cosine(x, y) * sqrt(n_x / (n_x + shrinkage)) * sqrt(n_y / (n_y + shrinkage)),
    where n is a vector's number of entries. Unlike shrinkage by the pair's overlap, one factor per
    vector can be applied before the top-k selection.
    """

    def __init__(self, column_vectors: SparseRows, settings: RecommenderSettings) -> None:
        """Build the space from a matrix with one row per dimension and one column per vector."""
        self._shrinkage = settings.shrinkage
        entry_counts = matrices.count_row_entries(column_vectors)
        exponent = DAMPING_EXPONENT if settings.weighting == "liking" else 0.0
        self._dimension_weights = np.maximum(entry_counts, 1.0) ** -exponent
        values = self._dimension_weights.repeat(entry_counts)
        values *= column_vectors.csr.data
        self._column_vectors = matrices.replace_values(column_vectors, values)
        self.vectors = matrices.transpose_matrix(self._column_vectors)
        self.scales = self._compute_scales(self.vectors)
        vector_count = len(self.vectors)
        self._identity = matrices.create_one_hot(np.arange(vector_count), vector_count)

    def _compute_scales(self, vectors: SparseRows) -> Array:
        """Return sqrt(n / (n + shrinkage)) / norm for each vector, or 0 for a zero vector."""
        entry_counts = matrices.count_row_entries(vectors)
        squared_norms = matrices.sum_by_row(vectors, vectors.csr.data**2)
        denominators = squared_norms * (entry_counts + self._shrinkage)
        squared_scales = np.zeros(len(denominators))
        np.divide(entry_counts, denominators, out=squared_scales, where=denominators > 0)
        return np.sqrt(squared_scales)

    def find_neighbors(
        self,
        vector_indices: Array,
        k: int,
        candidate_mask: Array | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Matches:
        """Return the `k` most similar other vectors for each of `vector_indices`."""
        return find_top_products(
            self.vectors,
            self._column_vectors,
            vector_indices,
            k,
            excluded=self._identity,
            where=candidate_mask,
            scales=(self.scales, self.scales),
            on_progress=on_progress,
        )

    def transform_queries(self, queries: SparseRows) -> tuple[SparseRows, Array]:
        """Return the weighted vectors and the scales of `queries`, which may be new vectors."""
        values = queries.csr.data * self._dimension_weights[queries.csr.indices]
        vectors = matrices.replace_values(queries, values)
        return vectors, self._compute_scales(vectors)

    def search_vectors(self, queries: SparseRows, k: int) -> Matches:
        """Return the `k` most similar vectors for each row of `queries`."""
        vectors, scales = self.transform_queries(queries)
        return find_top_products(
            vectors,
            self._column_vectors,
            np.arange(len(queries)),
            k,
            excluded=matrices.create_empty_matrix(len(queries), len(self.vectors)),
            scales=(scales, self.scales),
        )


class QueryUsers(NamedTuple):
    """The users to recommend for, as `row_indices` into two matrices with one column per item."""

    row_indices: Array
    interactions: SparseRows
    preferences: SparseRows
    neighbors: SparseRows | None  # for method="user": one row for each of `row_indices`


class NeighborhoodModel:
    """Item-based or user-based collaborative filtering on a users x items matrix."""

    def __init__(
        self,
        interactions: SparseRows,
        settings: RecommenderSettings,
        item_neighbors: SparseRows | None = None,
    ) -> None:
        self.interactions = interactions
        self.settings = settings
        self.item_neighbors = item_neighbors

    def fit(self, on_progress: ProgressCallback | None = None) -> Self:
        """Compute each item's neighbors. User neighbors are computed at query time instead."""
        if self.settings.method == "item":
            item_indices = np.arange(self.interactions.shape[1])
            neighbors = self.item_space.find_neighbors(
                item_indices, self.settings.neighbor_count, on_progress=on_progress
            )
            self.item_neighbors = matrices.from_matches(neighbors)
        return self

    @functools.cached_property
    def preferences(self) -> SparseRows:
        """The interactions after `weighting`, without zeros and missing values."""
        return self._compute_preferences(self.interactions)

    def _compute_preferences(self, interactions: SparseRows) -> SparseRows:
        values = interactions.csr.data
        if self.settings.weighting == "liking":
            values = compute_positive_feedback(values, self.settings.scale)
        elif self.settings.weighting == "centred":
            rating_counts = matrices.sum_by_row(interactions, ~np.isnan(values))
            rating_sums = matrices.sum_by_row(interactions, np.nan_to_num(values))
            means = rating_sums / np.maximum(rating_counts, 1)
            # A rating that equals the mean must be exactly 0, or it would count as an entry.
            values = (values - matrices.broadcast_to_entries(interactions, means)).round(12)
        nonzero_mask = (values > 0) | (values < 0)  # false for NaN
        return matrices.filter_entries(matrices.replace_values(interactions, values), nonzero_mask)

    @functools.cached_property
    def item_space(self) -> SimilaritySpace:
        return SimilaritySpace(self.preferences, self.settings)

    @functools.cached_property
    def user_space(self) -> SimilaritySpace:
        return SimilaritySpace(matrices.transpose_matrix(self.preferences), self.settings)

    @functools.cached_property
    def item_weights(self) -> SparseRows:
        """The items x items matrix by which preferences are multiplied to give scores.

        For `weighting="liking"`, each row of similarities is divided by 1 + its sum. Otherwise
        popular items, which have the most similar neighbors, would dominate a user's scores.
        """
        neighbors = self.item_neighbors
        assert neighbors is not None
        if self.settings.weighting != "liking":
            return neighbors
        denominators = 1 + matrices.sum_by_row(neighbors, neighbors.csr.data)
        weights = neighbors.csr.data / matrices.broadcast_to_entries(neighbors, denominators)
        return matrices.replace_values(neighbors, weights)

    def find_similar_items(
        self,
        item_indices: Array,
        k: int,
        item_mask: Array | None,
        on_progress: ProgressCallback | None,
    ) -> Matches:
        """Return each item's `k` nearest items, from the fitted neighbors if they suffice."""
        if self.item_neighbors is None or item_mask is not None or k > self.settings.neighbor_count:
            return self.item_space.find_neighbors(item_indices, k, item_mask, on_progress)
        neighbors = self.item_neighbors.take_rows(item_indices)
        matches = Matches(
            matrices.compute_row_indices(neighbors),
            matrices.get_column_indices(neighbors).astype(np.int64),
            neighbors.csr.data,
            neighbors.shape,
        )
        return matches.where(matches.rank <= k)

    def build_user_queries(
        self, user_indices: Array, on_progress: ProgressCallback | None = None
    ) -> QueryUsers:
        """Return the queries for users of the fitted matrix."""
        neighbors = None
        if self.settings.method == "user":
            matches = self.user_space.find_neighbors(
                user_indices, self.settings.neighbor_count, on_progress=on_progress
            )
            neighbors = matrices.from_matches(matches)
        return QueryUsers(user_indices, self.interactions, self.preferences, neighbors)

    def build_basket_query(self, item_indices: Array, values: Array | None) -> QueryUsers:
        """Return the query for one new user. `item_indices` must be in ascending order.

        Without `values`, each item has a preference of 1.
        """
        indptr = np.array([0, len(item_indices)])
        ones = np.ones(len(item_indices))
        item_count = self.interactions.shape[1]
        interactions = SparseRows.from_arrays(indptr, item_indices, ones, item_count)
        preferences = interactions
        if values is not None:
            interactions = matrices.replace_values(interactions, values)
            preferences = self._compute_preferences(interactions)
        neighbors = None
        if self.settings.method == "user":
            matches = self.user_space.search_vectors(preferences, self.settings.neighbor_count)
            neighbors = matrices.from_matches(matches)
        return QueryUsers(np.zeros(1, np.int64), interactions, preferences, neighbors)

    def recommend_items(
        self,
        queries: QueryUsers,
        k: int,
        item_mask: Array | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Matches:
        """Return the `k` highest-scoring items that each query user has no interaction with."""
        if queries.neighbors is None:
            return find_top_products(
                queries.preferences,
                self.item_weights,
                queries.row_indices,
                k,
                excluded=queries.interactions,
                where=item_mask,
                on_progress=on_progress,
            )
        return find_top_products(
            queries.neighbors,
            self.preferences,
            np.arange(len(queries.row_indices)),
            k,
            excluded=queries.interactions.take_rows(queries.row_indices),
            where=item_mask,
        )

    @functools.cached_property
    def _popularity(self) -> SparseRows:
        """One row, with the fraction of users who gave positive feedback on each item."""
        user_count, item_count = self.interactions.shape
        feedback = compute_positive_feedback(self.interactions.csr.data, self.settings.scale)
        item_indices = matrices.get_column_indices(self.interactions)[feedback > 0]
        fractions = np.bincount(item_indices, minlength=item_count) / user_count
        indptr = np.array([0, item_count])
        return SparseRows.from_arrays(indptr, np.arange(item_count), fractions, item_count)

    def find_popular_items(
        self, interactions: SparseRows, k: int, item_mask: Array | None = None
    ) -> Matches:
        """Return the `k` most popular items that each row of `interactions` does not store."""
        user_count, item_count = interactions.shape
        # Multiplying by a column of ones repeats a single row for every user.
        ones = matrices.create_one_hot(np.zeros(max(user_count, 1), np.int64), 1)
        candidate_count = k + int(matrices.count_row_entries(interactions).max(initial=0))
        candidates = find_top_products(
            ones,
            self._popularity,
            np.arange(1),
            candidate_count,
            excluded=matrices.create_empty_matrix(1, item_count),
            where=item_mask,
        )
        return find_top_products(
            ones, matrices.from_matches(candidates), np.arange(user_count), k, excluded=interactions
        )


def find_top_contributions(
    model: NeighborhoodModel, queries: QueryUsers, recommendations: Matches, max_count: int
) -> Matches:
    """Return the user's items that contribute most to the score of each recommendation.

    Each recommendation is one query of the result, with at most `max_count` positive terms.
    """
    user_neighbors = queries.neighbors
    row_indices = queries.row_indices[recommendations.left]
    term_counts = matrices.count_row_entries(queries.preferences)[row_indices]
    if user_neighbors is None:
        right_factor = matrices.to_scipy(model.item_weights)
    else:
        right_factor = matrices.to_scipy(model.preferences)
        user_vectors = matrices.to_scipy(model.user_space.vectors)
        term_counts += _ESTIMATED_TERMS_PER_NEIGHBOR * model.settings.neighbor_count

    def gather_right_factor(left_factor: SparseRows, chunk: slice) -> Array:
        """Return right_factor[entry's column, recommended item] for each stored entry."""
        item_indices = recommendations.right[chunk].astype(np.int32)
        return matrices.gather_values(
            right_factor,
            matrices.get_column_indices(left_factor),
            matrices.broadcast_to_entries(left_factor, item_indices),
        )

    def compute_item_based_terms(chunk: slice) -> SparseRows:
        preferences = queries.preferences.take_rows(row_indices[chunk])
        values = preferences.csr.data * gather_right_factor(preferences, chunk)
        return matrices.replace_values(preferences, values)

    def compute_user_based_terms(chunk: slice) -> SparseRows:
        # The similarity of two users is a sum over their common items, so it decomposes by item.
        assert user_neighbors is not None
        space = model.user_space
        neighbors = user_neighbors.take_rows(recommendations.left[chunk])
        weights = gather_right_factor(neighbors, chunk) * space.scales[neighbors.csr.indices]
        neighbors = matrices.replace_values(neighbors, weights)
        neighbors = matrices.filter_entries(neighbors, weights != 0)
        vectors, scales = space.transform_queries(queries.preferences.take_rows(row_indices[chunk]))
        neighbor_sums = matrices.to_scipy(neighbors) @ user_vectors
        terms = neighbor_sums.multiply(matrices.to_scipy(vectors)).tocsr()
        values = terms.data * scales.repeat(np.diff(terms.indptr))
        return SparseRows.from_arrays(terms.indptr, terms.indices, values, vectors.shape[1])

    compute_terms = compute_item_based_terms if user_neighbors is None else compute_user_based_terms

    def select_top_terms(chunk: slice) -> hits.Pairs:
        terms = compute_terms(chunk)
        pairs = hits.Pairs(
            matrices.compute_row_indices(terms) + chunk.start,
            matrices.get_column_indices(terms).astype(np.int64),
            terms.csr.data.round(12),
        )
        pairs = pairs.where(pairs.score > 0)
        return hits.merge_pairs([pairs], range(chunk.start, chunk.stop), max_count)

    chunks = matrices.split_into_chunks(term_counts)
    chunk_results = threads.run_tasks(select_top_terms, chunks, threads.thread_count())
    shape = len(row_indices), recommendations.shape[1]
    return Matches(*hits.concatenate_pairs(chunk_results), shape)


class RatingPredictor:
    """Predicts baseline + sum(similarity * residual) / (sum(similarity) + 0.5) over the neighbors.

    The baseline is global mean + user bias + item bias, and a residual is rating - baseline.
    """

    def __init__(self, model: NeighborhoodModel) -> None:
        self._model = model
        valid_mask = ~np.isnan(model.interactions.csr.data)
        ratings = matrices.filter_entries(model.interactions, valid_mask)
        user_count, item_count = ratings.shape
        user_indices = matrices.compute_row_indices(ratings)
        item_indices = matrices.get_column_indices(ratings)
        values = ratings.csr.data
        self._rating_range = values.min(), values.max()
        self._global_mean = values.mean()
        residuals = values - self._global_mean
        self._item_biases = _compute_biases(item_indices, residuals, item_count)
        residuals -= self._item_biases[item_indices]
        self._user_biases = _compute_biases(user_indices, residuals, user_count)
        residuals -= self._user_biases[user_indices]
        # `_residual_indices` is 0 for a pair without a rating, and `_residuals[0]` is 0.
        self._residuals = np.concatenate([[0], residuals])
        residual_indices = matrices.replace_values(ratings, np.arange(len(values)) + 1)
        self._residual_indices = matrices.to_scipy(residual_indices)

    def predict_ratings(self, user_indices: Array, item_indices: Array) -> Array:
        """Return the predicted rating of each (user, item) pair, clipped to the observed range."""
        is_item_based = self._model.settings.method == "item"
        if is_item_based:
            neighbors = self._model.item_neighbors
            neighbor_rows, fixed_indices = item_indices, user_indices
        else:
            distinct_users, neighbor_rows = np.unique(user_indices, return_inverse=True)
            neighbors = self._model.build_user_queries(distinct_users).neighbors
            fixed_indices = item_indices
        assert neighbors is not None
        predictions = self._global_mean + self._user_biases[user_indices]
        predictions += self._item_biases[item_indices]

        def add_neighbor_residuals(chunk: slice) -> None:
            similarities = neighbors.take_rows(neighbor_rows[chunk])
            fixed = matrices.broadcast_to_entries(
                similarities, fixed_indices[chunk].astype(np.int32)
            )
            neighbor_indices = matrices.get_column_indices(similarities)
            users, items = (fixed, neighbor_indices) if is_item_based else (neighbor_indices, fixed)
            indices = matrices.gather_values(self._residual_indices, users, items)
            weights = similarities.csr.data
            residual_sums = matrices.sum_by_row(similarities, weights * self._residuals[indices])
            weight_sums = matrices.sum_by_row(similarities, weights * (indices > 0))
            predictions[chunk] += residual_sums / (weight_sums + _SIMILARITY_REGULARIZATION)

        chunks = matrices.split_into_chunks(matrices.count_row_entries(neighbors)[neighbor_rows])
        threads.run_tasks(add_neighbor_residuals, chunks, threads.thread_count())
        return predictions.clip(*self._rating_range)


def _compute_biases(group_indices: Array, residuals: Array, group_count: int) -> Array:
    """Return each group's mean residual, shrunk towards 0."""
    denominators = np.bincount(group_indices, minlength=group_count) + _BIAS_REGULARIZATION
    return np.bincount(group_indices, residuals, group_count) / denominators
