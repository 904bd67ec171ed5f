"""The public `Recommender`, which translates between ids and the model's matrix indices."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import polars as pl

from costheta._typing import Array, PathLike, SourceLike, SupportsFrame, TableLike
from costheta.datasets.dataset import Dataset
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.engine import hits
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback
from costheta.errors import Message, Parameter, ParameterError
from costheta.storage.filesystem import expand_user
from costheta.tables.columns import append_source_columns, build_hits_frame
from costheta.tasks.recommend import evaluation, matrices
from costheta.tasks.recommend.evaluation import Relevance
from costheta.tasks.recommend.ids import (
    UNKNOWN_INDEX,
    Entity,
    IdIndex,
    IdsLike,
    ItemCatalogue,
    ItemFilter,
    format_ids,
    to_id_series,
)
from costheta.tasks.recommend.inputs import (
    Method,
    RecommenderSettings,
    ScaleOption,
    Weighting,
    check_choice,
    parse_basket_values,
    parse_ratings,
    select_rating_columns,
    validate_count,
)
from costheta.tasks.recommend.model import (
    NeighborhoodModel,
    QueryUsers,
    RatingPredictor,
    find_top_contributions,
)
from costheta.tasks.recommend.serialization import RecommenderState, load_state, save_state
from costheta.validation.conversion import is_instance

type _Columns = Mapping[str, pl.Series | Array]

_MAX_CONTRIBUTION_COUNT = 3


class Recommender[Frame: SupportsFrame = pl.DataFrame]:
    """Recommend items, and find similar items and users, by neighborhood collaborative filtering.

    Results are frames of the same library as `table`, or Polars frames for a path. They keep the
    dtypes of the ids. A result with an `item` column also has the columns of the items table, and a
    result column whose name would collide gets the prefix `ct_`. Queries are thread-safe.

    Args:
        table: One row per interaction: a file, shards, a frame or a `Collection`.
        user: The column of user ids. By default it is inferred from names such as "userId".
        item: The column of item ids. By default it is inferred from names such as "sku".
        rating: A column of ratings, binary feedback or counts. By default it is inferred from
            names such as "stars" and "plays". With `False` or no such column, a row is one event.
        time: The column that orders repeated ratings. By default, the last row is the latest.
        scale: "counts", "ratings", or the minimum and maximum rating, such as (1, 5). By default
            it is inferred from the name and the values of `rating`.
        items: A table with one row per item. Its columns are appended to results, and `where`
            filters on them.
        item_id: The id column of `items`. By default it is inferred from the column names.
        method: "item" to score by similar items, or "user" to score by similar users.
        weighting: "liking" to use only positive feedback, "centred" to subtract each user's mean
            rating, or "plain" to use the values unchanged.
        neighbors: The number of similar items or users that contribute to a score.
        shrinkage: The similarity of two vectors with this many entries each is halved. The
            default is 20, or 0 for `weighting="plain"`.
        encoding: The encoding of text files. By default it is detected.
        progress: Called periodically with the completed fraction of the fit, from 0 to 1.

    Raises:
        ValueError: An option is invalid, a column cannot be inferred, a value cannot be parsed or
            is outside `scale`, `items` has a duplicate id, or no row has a nonzero preference.

    Examples:
        >>> import polars as pl
        >>> import costheta as ct
        >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
        >>> recommender = ct.Recommender(orders)
        >>> recommender
        Recommender(users=2, items=2)
        >>> recommender.recommend(2)["item"].to_list()
        ['mug']
    """

    def __init__(
        self,
        table: SourceLike[Frame],
        *,
        user: str | None = None,
        item: str | None = None,
        rating: str | Literal[False] | None = None,
        time: str | None = None,
        scale: ScaleOption = None,
        items: TableLike | None = None,
        item_id: str | None = None,
        method: Method = "item",
        weighting: Weighting = "liking",
        neighbors: int = 30,
        shrinkage: float | None = None,
        encoding: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Parse `table` and fit the model."""
        settings = RecommenderSettings.from_options(method, weighting, neighbors, shrinkage)
        dataset = _load_table(table, "table", encoding)
        columns = select_rating_columns(dataset.frame, user, item, rating, time)
        ratings = parse_ratings(dataset.frame, columns, scale)
        items_frame = None if items is None else _load_table(items, "items", encoding).frame
        catalogue = ItemCatalogue.from_frame(items_frame, item_id, ratings.items)
        settings = dataclasses.replace(settings, scale=ratings.scale)
        model = NeighborhoodModel(ratings.interactions, settings)
        state = RecommenderState(columns, ratings, model, catalogue)
        self._set_state(state, dataset.to_native_frame)
        if weighting == "centred":
            self._require_ratings(Parameter("weighting", weighting))
        if not len(model.preferences.csr.data):
            raise ParameterError(
                "No value in column {column!r} is positive feedback, so nothing can be "
                "recommended. Check {scale}, or pass {rating=False} to count rows as events.",
                column=columns.rating,
            )
        model.fit(progress)

    def _set_state(
        self,
        state: RecommenderState,
        to_native_frame: Callable[[pl.DataFrame], Any],
        source_directory: Path | None = None,
    ) -> None:
        self._state = state
        self._to_native_frame = to_native_frame
        self._source_directory = source_directory
        self._columns, self._ratings, self._model, self._catalogue = state
        self._users = state.ratings.users
        self._items = state.ratings.items

    @classmethod
    def open(cls, path: PathLike) -> "Recommender[pl.DataFrame]":
        """Open a saved recommender, and verify its checksums.

        Args:
            path: A directory that `save` wrote.

        Returns:
            A recommender whose results are Polars frames.

        Raises:
            ValueError: `path` does not exist, or contains something other than a recommender.
            DamagedError: A file is missing, truncated or modified.

        Examples:
            >>> import tempfile
            >>> import polars as pl
            >>> import costheta as ct
            >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     ct.Recommender(orders).save(directory)
            ...     ct.Recommender.open(directory)
            Recommender(users=2, items=2)
        """
        recommender: Any = cls.__new__(cls)
        source_directory = expand_user(path).absolute()
        recommender._set_state(load_state(path), pl.DataFrame.clone, source_directory)
        return recommender

    def save(self, path: PathLike, *, replace: bool = False) -> None:
        """Write the recommender to a directory.

        Args:
            path: A new or empty directory.
            replace: Whether to replace a recommender that is already saved in `path`.

        Raises:
            FileExistsError: `path` contains a recommender and `replace` is false, or it contains
                other files.

        Examples:
            >>> import tempfile
            >>> import polars as pl
            >>> import costheta as ct
            >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     ct.Recommender(orders).save(directory)
            ...     ct.Recommender(orders, neighbors=5).save(directory, replace=True)
            ...     ct.Recommender.open(directory).info()["neighbors"]
            5
        """
        save_state(self._state, path, replace, self._source_directory)

    def __repr__(self) -> str:
        """Return the user and item counts."""
        return f"Recommender(users={len(self._users)}, items={len(self._items)})"

    def info(self) -> dict[str, Any]:
        """Return the sizes, the column names and the settings.

        Returns:
            A dict with the counts `users`, `items`, `pairs`, `blank_rows` (rows without a user or
            an item), `blank_ratings` and `undescribed_items` (items absent from the items table);
            the column names `user`, `item`, `rating` and `time`; and the settings `method`,
            `weighting`, `neighbors`, `shrinkage` and `scale`, which is None for counts and events.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> reviews = pl.DataFrame({"user": [1, 2], "item": ["tea", "tea"], "stars": [5, 3]})
            >>> ct.Recommender(reviews, rating="stars").info()["scale"]
            (1.0, 5.0)
        """
        values = self._ratings.interactions.csr.data
        return {
            "users": len(self._users),
            "items": len(self._items),
            "pairs": len(values),
            "blank_rows": self._ratings.skipped_row_count,
            "blank_ratings": int(np.isnan(values).sum()),
            "undescribed_items": self._catalogue.missing_item_count,
            **self._columns.to_dict(),
            **self._model.settings.to_dict(),
        }

    @property
    def user_ids(self) -> pl.Series:
        """The distinct user ids, in ascending order."""
        return self._users.values.clone()

    @property
    def item_ids(self) -> pl.Series:
        """The distinct ids of the items that have interactions, in ascending order."""
        return self._items.values.clone()

    @property
    def items(self) -> Frame:
        """The table that `where` filters on: the items table, or else a column of the item ids."""
        return self._to_native_frame(self._catalogue.frame)

    def recommend(
        self,
        users: IdsLike | None = None,
        k: int = 10,
        *,
        where: ItemFilter | None = None,
        explain: bool = False,
        predict: bool = False,
        popular: bool = False,
        progress: ProgressCallback | None = None,
    ) -> Frame:
        """Return the best `k` items that each user has no interaction with.

        Args:
            users: One user id, a list or column of ids, or None for all users. If only some ids
                are unknown, they are skipped with a warning.
            k: The maximum number of items per user.
            where: A filter on the items table, applied before the top `k` are selected: a dict of
                conditions, a Polars expression, or one boolean per row.
            explain: Whether to add the list columns `because` and `because_score`: up to three of
                the user's items that contribute most to the score, and their contributions. A
                title column in the items table adds a third, such as `because_title`.
            predict: Whether to add `predicted`, the user's predicted rating.
            popular: Whether to return the most popular items for users who are unknown or have no
                recommendations, and mark those rows in the boolean column `popular`.
            progress: Called periodically with the completed fraction, from 0 to 1.

        Returns:
            A frame with `user`, `item`, `rank` (from 1), `score` (float64, above 0), the optional
            columns, and the columns of the items table.

        Raises:
            ValueError: `k` or `where` is invalid, every user is unknown and `popular` is false, or
                `predict` is true for counts or events.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
            >>> result = ct.Recommender(orders).recommend(2, explain=True)
            >>> result["user", "item", "because"].rows()
            [(2, 'mug', ['tea'])]
        """
        k = validate_count("k", k)
        item_mask = self._catalogue.compute_item_mask(where)
        if predict:
            self._require_ratings(Parameter("predict", True))
        user_ids, user_indices = _resolve_ids(self._users, users)
        known_positions = np.flatnonzero(user_indices != UNKNOWN_INDEX)
        if len(known_positions) < len(user_ids) and not popular:
            problem = self._describe_unknown("user", user_ids.filter(user_indices == UNKNOWN_INDEX))
            if not len(known_positions):
                raise ParameterError(
                    "{problem} Check the id, or pass {popular=True}.", problem=problem
                )
            message = Message(
                "{problem} To recommend popular items to them, pass {popular=True}.",
                problem=problem,
            )
            warnings.warn(message, stacklevel=2)

        queries = self._model.build_user_queries(user_indices[known_positions], progress)
        model_matches = self._model.recommend_items(queries, k, item_mask, progress)
        matches = Matches(
            known_positions[model_matches.left],
            model_matches.right,
            model_matches.score,
            (len(user_ids), len(self._items)),
        )
        popular_mask = None
        if popular:
            matches, popular_mask = self._add_popular_items(matches, user_indices, k, item_mask)

        extra_columns: dict[str, pl.Series | Array] = {}
        if predict:
            predictions = self._predict_ratings(user_indices[matches.left], matches.right)
            extra_columns["predicted"] = predictions
        if popular_mask is not None:
            extra_columns["popular"] = popular_mask
        if explain:
            extra_columns.update(self._explain_matches(queries, model_matches, popular_mask))
        user_column = self._users.cast_query_ids(user_ids, user_indices).gather(matches.left)
        return self._build_item_result({"user": user_column}, matches, extra_columns)

    def for_items(
        self,
        basket: IdsLike,
        k: int = 10,
        *,
        where: ItemFilter | None = None,
        explain: bool = False,
    ) -> Frame:
        """Return the best `k` other items for a new user with the items in `basket`.

        Args:
            basket: One or more ids of preferred items, or a dict from item id to rating or count.
            k: The maximum number of items.
            where: A filter on the items table, applied before the top `k` are selected: a dict of
                conditions, a Polars expression, or one boolean per row.
            explain: Whether to add the list columns `because` and `because_score`: up to three
                basket items that contribute most to the score, and their contributions.

        Returns:
            A frame with `item`, `rank` (from 1), `score` (float64, above 0), the optional columns,
            and the columns of the items table.

        Raises:
            ValueError: `k` or `where` is invalid, an item is unknown, or a rating is above the
                maximum of the scale.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
            >>> ct.Recommender(orders).for_items(["mug"])["item"].to_list()
            ['tea']
        """
        k = validate_count("k", k)
        item_mask = self._catalogue.compute_item_mask(where)
        basket_indices = self._resolve_items(to_id_series(basket))
        item_indices, first_positions = np.unique(basket_indices, return_index=True)
        known_mask = item_indices != UNKNOWN_INDEX
        values = None
        if isinstance(basket, Mapping):
            value_column = pl.Series("basket", list(basket.values()), strict=False)
            values = parse_basket_values(value_column, self._ratings.scale)
            values = values[first_positions[known_mask]]
        query = self._model.build_basket_query(item_indices[known_mask], values)
        matches = self._model.recommend_items(query, k, item_mask)
        extra_columns = self._explain_matches(query, matches, None) if explain else {}
        return self._build_item_result({}, matches, extra_columns)

    def similar_items(
        self,
        items: IdsLike | None = None,
        k: int = 10,
        *,
        where: ItemFilter | None = None,
        progress: ProgressCallback | None = None,
    ) -> Frame:
        """Return the `k` most similar other items for each item.

        Args:
            items: One item id, a list or column of ids, or None for all items. An item that is
                only in the items table has no results.
            k: The maximum number of results per item.
            where: A filter on the items table, applied before the top `k` are selected: a dict of
                conditions, a Polars expression, or one boolean per row.
            progress: Called periodically with the completed fraction, from 0 to 1.

        Returns:
            A frame with `query` (an id from `items`), `item`, `rank` (from 1), `score` (float64,
            above 0), and the columns of the items table.

        Raises:
            ValueError: `k` or `where` is invalid, or an item is unknown.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
            >>> ct.Recommender(orders).similar_items("tea")["query", "item"].rows()
            [('tea', 'mug')]
        """
        k = validate_count("k", k)
        item_mask = self._catalogue.compute_item_mask(where)
        item_indices = self._resolve_items(items)
        item_indices = item_indices[item_indices != UNKNOWN_INDEX]
        matches = self._model.find_similar_items(item_indices, k, item_mask, progress)
        query_column = self._items.values.gather(item_indices[matches.left])
        return self._build_item_result({"query": query_column}, matches, {})

    def similar_users(
        self, users: IdsLike | None = None, k: int = 10, *, progress: ProgressCallback | None = None
    ) -> Frame:
        """Return the `k` most similar other users for each user.

        Args:
            users: One user id, a list or column of ids, or None for all users.
            k: The maximum number of results per user.
            progress: Called periodically with the completed fraction, from 0 to 1.

        Returns:
            A frame with `query` (an id from `users`), `user`, `rank` (from 1) and `score`
            (float64, above 0).

        Raises:
            ValueError: `k` is invalid, or a user is unknown.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
            >>> ct.Recommender(orders).similar_users(1)["query", "user"].rows()
            [(1, 2)]
        """
        user_indices = self._resolve_users(users)
        k = validate_count("k", k)
        matches = self._model.user_space.find_neighbors(user_indices, k, on_progress=progress)
        id_columns = {
            "query": self._users.values.gather(user_indices[matches.left]),
            "user": self._users.values.gather(matches.right),
        }
        return self._build_result(build_hits_frame(matches, id_columns), id_columns, pl.DataFrame())

    def predict(self, users: IdsLike, items: IdsLike) -> Frame:
        """Predict the rating of each (user, item) pair.

        Args:
            users: The user id of each pair, or one id that is paired with every item.
            items: The item id of each pair, or one id that is paired with every user.

        Returns:
            A frame with one row per pair: `user`, `item`, `predicted` (float64, within the range
            of the observed ratings), and the columns of the items table.

        Raises:
            ValueError: The table contains counts or events, an id has no interactions, or the
                lengths of `users` and `items` cannot be broadcast.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> reviews = pl.DataFrame(
            ...     {"user": [1, 1, 2], "item": ["tea", "mug", "tea"], "stars": [5, 4, 3]}
            ... )
            >>> result = ct.Recommender(reviews, rating="stars").predict(2, "mug")
            >>> round(result["predicted"][0], 1)
            3.8
        """
        self._require_ratings("predict()")
        item_ids, item_indices = _resolve_ids(self._items, to_id_series(items))
        self._reject_unknown("item", item_ids.filter(item_indices == UNKNOWN_INDEX))
        user_indices = self._resolve_users(to_id_series(users))
        user_count, item_count = len(user_indices), len(item_indices)
        if user_count != item_count and 1 not in (user_count, item_count):
            raise ValueError(
                f"There are {user_count} users and {item_count} items. "
                "Pass the same number of each, or a single user or item."
            )
        user_indices, item_indices = map(np.array, np.broadcast_arrays(user_indices, item_indices))
        id_columns = {
            "user": self._users.values.gather(user_indices),
            "item": self._items.values.gather(item_indices),
        }
        predictions = self._predict_ratings(user_indices, item_indices)
        frame = pl.DataFrame({**id_columns, "predicted": predictions})
        attributes = self._catalogue.gather_attributes(item_indices)
        return self._build_result(frame, id_columns, attributes)

    def evaluate(
        self,
        test: TableLike | None = None,
        k: int = 10,
        *,
        relevant: Relevance = "liked",
        seed: int = 0,
        progress: ProgressCallback | None = None,
    ) -> Frame:
        """Measure nDCG, recall and coverage at `k`, for these settings and a popularity baseline.

        Args:
            test: Held-out interactions, with the columns of the training table. By default, a
                random 20% of the (user, item) pairs is held out, and a new model is fitted.
            k: The number of recommendations per user.
            relevant: Whether a held-out item is relevant only with positive feedback ("liked"),
                or with any value ("any").
            seed: The random seed of the default split.
            progress: Called periodically with the completed fraction of the fit, from 0 to 1.

        Returns:
            A frame with two rows and the columns `model` ("neighbors" and "popular"), `ndcg` and
            `recall` (means over the users), `coverage` (the fraction of items recommended to
            anyone), and `users` (the number of users evaluated).

        Raises:
            ValueError: An option is invalid, or no user has both training interactions and a
                relevant held-out item.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> orders = pl.DataFrame({"user": [1, 1, 2], "item": ["tea", "mug", "tea"]})
            >>> test = pl.DataFrame({"user": [2], "item": ["mug"]})
            >>> ct.Recommender(orders).evaluate(test, k=1).row(0)
            ('neighbors', 1.0, 1.0, 0.5, 1)
        """
        k = validate_count("k", k)
        check_choice("relevant", relevant, get_args(Relevance))
        if test is None:
            model, test_interactions = evaluation.split_train_test(self._model, seed, progress)
        else:
            frame = _load_table(test, "test").frame
            names = self._columns
            rating: str | Literal[False] = names.rating or False
            columns = select_rating_columns(frame, names.user, names.item, rating, names.time)
            scale: ScaleOption = "ratings" if self._ratings.scale else "counts"
            test_ratings = parse_ratings(frame, columns, scale)
            model = self._model
            test_interactions = evaluation.align_test_ratings(test_ratings, self._ratings)
        metrics = evaluation.evaluate_model(model, test_interactions, k, relevant)
        return self._to_native_frame(metrics)

    def _resolve_users(self, users: IdsLike | None) -> Array:
        user_ids, user_indices = _resolve_ids(self._users, users)
        self._reject_unknown("user", user_ids.filter(user_indices == UNKNOWN_INDEX))
        return user_indices

    def _resolve_items(self, items: IdsLike | None) -> Array:
        """Return item indices, with `UNKNOWN_INDEX` for an item that is only in the items table."""
        item_ids, item_indices = _resolve_ids(self._items, items)
        unrated_ids = item_ids.filter(item_indices == UNKNOWN_INDEX)
        unknown_mask = self._catalogue.ids.find_indices(unrated_ids) == UNKNOWN_INDEX
        self._reject_unknown("item", unrated_ids.filter(unknown_mask))
        return item_indices

    def _describe_unknown(self, entity: Entity, unknown_ids: pl.Series) -> str:
        column_name = self._columns.user if entity == "user" else self._columns.item
        return f"There is no {entity} {format_ids(unknown_ids)} in column {column_name!r}."

    def _reject_unknown(self, entity: Entity, unknown_ids: pl.Series) -> None:
        if len(unknown_ids):
            problem = self._describe_unknown(entity, unknown_ids)
            id_index = self._users if entity == "user" else self._items
            raise ValueError(f"{problem} Pass ids such as {id_index.values[0]!r}.")

    def _require_ratings(self, feature: Parameter | str) -> None:
        if self._ratings.scale is None:
            raise ParameterError(
                "{feature} requires ratings, but the table was read as counts or events. If it "
                "has ratings, pass {rating='COLUMN'} and {scale='ratings'}.",
                feature=feature,
            )

    def _add_popular_items(
        self, matches: Matches, user_indices: Array, k: int, item_mask: Array | None
    ) -> tuple[Matches, Array]:
        """Add popular items for users without matches. Return the matches and a mask of those."""
        cold_start_mask = matches.counts == 0
        known_mask = user_indices != UNKNOWN_INDEX
        known_positions = np.flatnonzero(cold_start_mask & known_mask)
        unknown_positions = np.flatnonzero(cold_start_mask & ~known_mask)
        known_histories = self._model.interactions.take_rows(user_indices[known_positions])
        empty_histories = matrices.create_empty_matrix(len(unknown_positions), len(self._items))
        pair_groups = [hits.Pairs(matches.left, matches.right, matches.score)]
        for positions, histories in [
            (known_positions, known_histories),
            (unknown_positions, empty_histories),
        ]:
            popular = self._model.find_popular_items(histories, k, item_mask)
            pair_groups.append(hits.Pairs(positions[popular.left], popular.right, popular.score))
        pairs = hits.merge_pairs(pair_groups, range(len(matches)))
        return Matches(*pairs, matches.shape), cold_start_mask[pairs.left]

    @functools.cached_property
    def _predictor(self) -> RatingPredictor:
        return RatingPredictor(self._model)

    def _predict_ratings(self, user_indices: Array, item_indices: Array) -> pl.Series:
        """Return the predicted ratings, with null for an unknown user."""
        known_mask = user_indices != UNKNOWN_INDEX
        predictions = np.full(len(user_indices), np.nan)
        predictions[known_mask] = self._predictor.predict_ratings(
            user_indices[known_mask], item_indices[known_mask]
        )
        return pl.Series(predictions, nan_to_null=True)

    def _explain_matches(
        self, queries: QueryUsers, matches: Matches, popular_mask: Array | None
    ) -> dict[str, pl.Series]:
        """Return the `because` columns. The result rows in `popular_mask` get empty lists."""
        terms = find_top_contributions(self._model, queries, matches, _MAX_CONTRIBUTION_COUNT)
        if popular_mask is not None:
            result_rows = np.flatnonzero(~popular_mask)[terms.left]
            shape = len(popular_mask), terms.shape[1]
            terms = Matches(result_rows, terms.right, terms.score, shape)
        columns = {"because": self._items.values.gather(terms.right)}
        title_column = self._catalogue.title_column
        if title_column is not None:
            titles = self._catalogue.gather_column(title_column, terms.right)
            columns[f"because_{title_column}"] = titles
        columns["because_score"] = pl.Series(terms.score)
        return {name: _group_by_query(values, terms) for name, values in columns.items()}

    def _build_item_result(
        self, query_columns: dict[str, pl.Series], matches: Matches, extra_columns: _Columns
    ) -> Frame:
        id_columns = query_columns | {"item": self._items.values.gather(matches.right)}
        frame = build_hits_frame(matches, id_columns).hstack(
            pl.DataFrame(extra_columns).get_columns()
        )
        attributes = self._catalogue.gather_attributes(matches.right)
        return self._build_result(frame, id_columns, attributes)

    def _build_result(
        self, frame: pl.DataFrame, id_columns: dict[str, pl.Series], attributes: pl.DataFrame
    ) -> Frame:
        """Return `frame` and `attributes` in the input's library, with the input's id dtypes."""
        result: Any = self._to_native_frame(append_source_columns(frame, attributes))
        if is_instance(result, "polars", "DataFrame"):
            return result
        for index, (result_name, ids) in enumerate(id_columns.items()):
            if result_name == ids.name:
                continue
            # Dtypes are restored by column name, so convert the ids under their source name.
            native_ids = self._to_native_frame(ids.to_frame())
            if is_instance(result, "pandas", "DataFrame"):
                result.isetitem(index, native_ids.iloc[:, 0])
            else:
                result = result.set_column(index, result.column_names[index], native_ids.column(0))
        return result


def _load_table(source: object, name: str, encoding: str | None = None) -> Dataset:
    return load_dataset(source, name, LoadOptions(encoding, lists_sources=True))


def _resolve_ids(id_index: IdIndex, ids: IdsLike | None) -> tuple[pl.Series, Array]:
    """Return `ids` as a series, and their indices. None selects every id."""
    if ids is None:
        return id_index.values, np.arange(len(id_index))
    id_series = to_id_series(ids)
    return id_series, id_index.find_indices(id_series)


def _group_by_query(values: pl.Series, matches: Matches) -> pl.Series:
    """Group `values`, one per match, into one list per query."""
    import pyarrow as pa

    offsets = matrices.compute_indptr(matches)
    return pl.Series(pa.LargeListArray.from_arrays(offsets, values.rechunk().to_arrow()))
