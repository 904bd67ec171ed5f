"""Validate a recommender's options, and parse its table into a users x items matrix."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.sparse.csr import SparseRows
from costheta.errors import Message, Parameter, ParameterError
from costheta.tables.coercion import BOOLEAN_WORDS, coerce_column, parse_numbers
from costheta.tables.columns import find_column
from costheta.tasks.recommend.ids import (
    UNKNOWN_INDEX,
    IdIndex,
    factorize_ids,
    find_id_columns,
    split_column_name,
)

Method = Literal["item", "user"]
Weighting = Literal["liking", "centred", "plain"]
# The minimum and maximum rating, or None for counts and events.
type RatingScale = tuple[float, float] | None
type ScaleOption = Literal["counts", "ratings"] | tuple[float, float] | list[float] | None

DEFAULT_SHRINKAGE = 20.0

_RATING_NAMES = {"rating", "ratings", "stars", "star", "score", "vote", "thumb", "thumbs", "liked"}
_COUNT_NAMES = {
    *("plays", "playcount", "count", "counts", "listens", "views", "clicks", "purchases"),
    *("quantity", "qty", "hours", "minutes", "seconds", "playtime", "weight"),
}
_BINARY_RATINGS = {
    **{word: float(value) for word, value in BOOLEAN_WORDS.items()},
    **dict.fromkeys(["up", "like", "liked", "\N{THUMBS UP SIGN}"], 1.0),
    **dict.fromkeys(["down", "dislike", "disliked", "\N{THUMBS DOWN SIGN}"], 0.0),
}
_MAX_ABSOLUTE_VALUE = 1e100  # so that no sum of squares overflows
_MIN_ROWS_TO_OVERRIDE_NAME = 100  # to read a column that is named like ratings as counts
_MAX_OUTLIER_FRACTION = 0.01
_FACTORIZE_NANOSECONDS_PER_ROW = 5
_MAX_KEY_BITS = 63


@dataclass(frozen=True)
class RatingColumns:
    """The column names of the ratings table."""

    user: str
    item: str
    rating: str | None
    time: str | None

    def to_dict(self) -> dict[str, str | None]:
        """Return the entries of the manifest and of `Recommender.info`. The keys are fixed."""
        return {"user": self.user, "item": self.item, "rating": self.rating, "time": self.time}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["user"], stored["item"], stored["rating"], stored["time"])


@dataclass(frozen=True)
class RecommenderSettings:
    """The validated hyperparameters, and the scale that was chosen for the table."""

    method: Method
    weighting: Weighting
    neighbor_count: int
    shrinkage: float
    scale: RatingScale = None

    @classmethod
    def from_options(
        cls, method: Method, weighting: Weighting, neighbor_count: int, shrinkage: float | None
    ) -> Self:
        check_choice("method", method, get_args(Method))
        check_choice("weighting", weighting, get_args(Weighting))
        if shrinkage is None:
            shrinkage = 0 if weighting == "plain" else DEFAULT_SHRINKAGE
        if not isinstance(shrinkage, Real) or not 0 <= float(shrinkage) < math.inf:
            raise ParameterError(
                "{shrinkage} must be a finite number of at least 0; got {value!r}.", value=shrinkage
            )
        return cls(method, weighting, validate_count("neighbors", neighbor_count), float(shrinkage))

    def to_dict(self) -> dict[str, object]:
        """Return the entries of the manifest and of `Recommender.info`. The keys are fixed."""
        return {
            "method": self.method,
            "weighting": self.weighting,
            "neighbors": self.neighbor_count,
            "shrinkage": self.shrinkage,
            "scale": self.scale,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            method=stored["method"],
            weighting=stored["weighting"],
            neighbor_count=stored["neighbors"],
            shrinkage=stored["shrinkage"],
            scale=None if stored["scale"] is None else tuple(stored["scale"]),
        )


@dataclass(frozen=True)
class Ratings:
    """A parsed ratings table, with one value for each (user, item) pair."""

    users: IdIndex
    items: IdIndex
    interactions: SparseRows  # users x items; an interaction with a missing value stores NaN
    scale: RatingScale
    skipped_row_count: int  # rows without a user or an item


def check_choice(parameter_name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ParameterError(
            "{option} must be one of {choices}; got {value!r}.",
            option=Parameter(parameter_name),
            choices=list(choices),
            value=value,
        )


def validate_count(parameter_name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ParameterError(
            "{option} must be an integer of at least 1; got {value!r}.",
            option=Parameter(parameter_name),
            value=value,
        )
    return int(value)


def select_rating_columns(
    frame: pl.DataFrame,
    user: str | None,
    item: str | None,
    rating: str | Literal[False] | None,
    time: str | None,
) -> RatingColumns:
    """Resolve the four column options against `frame`. All but `time` are inferred if `None`."""
    user, item = select_id_column(frame, user, "user"), select_id_column(frame, item, "item")
    time = None if time is None else find_column(frame, time)
    if rating is None:
        rating_column = infer_rating_column(frame, [user, item, time])
    else:
        rating_column = None if rating is False else find_column(frame, rating)
    columns = RatingColumns(user, item, rating_column, time)
    role_by_column: dict[str, str] = {}
    for role, column_name in columns.to_dict().items():
        if column_name in role_by_column:
            raise ParameterError(
                "Column {column!r} is selected for both {first} and {second}. "
                "Select a different column for each.",
                column=column_name,
                first=Parameter(role_by_column[column_name]),
                second=Parameter(role),
            )
        if column_name is not None:
            role_by_column[column_name] = role
    return columns


def select_id_column(frame: pl.DataFrame, column_name: str | None, entity: str) -> str:
    """Resolve `column_name`, or infer the id column of `entity`, which is "user" or "item"."""
    if column_name is not None:
        return find_column(frame, column_name)
    candidates = find_id_columns(frame, entity)
    if len(candidates) != 1:
        has_header = not any(name.isdecimal() for name in frame.columns)
        raise ParameterError(
            "Cannot infer which of the columns {columns} contains the {entity} ids. "
            "{remedy} with {option}.",
            columns=candidates or frame.columns,
            entity=entity,
            remedy="Select it" if has_header else "Add a header row, or select it",
            option=Parameter(entity, "COLUMN"),
        )
    return candidates[0]


def infer_rating_column(frame: pl.DataFrame, excluded_columns: list[str | None]) -> str | None:
    """Return the column that is named like ratings, or else like counts, or else None."""
    words_by_column = {
        name: split_column_name(name) for name in frame.columns if name not in excluded_columns
    }
    for keywords in ({"rating"}, _RATING_NAMES, _COUNT_NAMES):
        candidates = [name for name, words in words_by_column.items() if "".join(words) in keywords]
        if not candidates:
            candidates = [
                name for name, words in words_by_column.items() if words and words[-1] in keywords
            ]
        if len(candidates) > 1:
            raise ParameterError(
                "Any of the columns {columns} may contain the ratings. "
                "Select one with {rating='COLUMN'}, or count rows as events with {rating=False}.",
                columns=candidates,
            )
        if candidates:
            return candidates[0]
    return None


def parse_ratings(
    frame: pl.DataFrame, columns: RatingColumns, scale_option: ScaleOption
) -> Ratings:
    """Build the users x items matrix from `frame`.

    Repeated counts and events are summed. Of repeated ratings, the latest non-missing one is kept.
    """
    (users, user_indices), (items, item_indices) = threads.run_tasks(
        factorize_ids,
        [frame[columns.user], frame[columns.item]],
        threads.choose_thread_count(len(frame) * _FACTORIZE_NANOSECONDS_PER_ROW),
    )
    valid_mask = (user_indices != UNKNOWN_INDEX) & (item_indices != UNKNOWN_INDEX)
    if not valid_mask.any():
        raise ValueError(f"No row has both a {columns.user!r} and a {columns.item!r}.")

    values, scale = None, None
    if columns.rating is not None:
        # A row without ids, such as a row of totals, must not affect the inferred scale.
        values = np.where(valid_mask, _parse_values(frame[columns.rating]), np.nan)
        scale = _resolve_scale(columns.rating, values, scale_option)
    elif scale_option not in (None, "counts"):
        raise ParameterError(
            "{scale} requires a column of ratings. Select it with {rating='COLUMN'}."
        )

    row_indices: Array | slice = slice(None) if valid_mask.all() else np.flatnonzero(valid_mask)
    if columns.time is not None:
        time_order = _rank_timestamps(frame[columns.time]).arg_sort().to_numpy()
        row_indices = time_order[valid_mask[time_order]]

    # Sorting by key = (user << item_bit_count) | item puts the entries in CSR order.
    item_bit_count = len(items).bit_length()
    keys = user_indices[row_indices].astype(np.int64)
    keys <<= item_bit_count
    keys |= item_indices[row_indices]
    if values is None:
        keys = _sort_keys(keys)
    else:
        keys, order = _sort_keys_stably(keys)
        values = values[row_indices][order]
    run_offsets, values = _aggregate_duplicates(keys, values, is_additive=scale is None)
    user_offsets = keys.searchsorted(np.arange(len(users) + 1) << item_bit_count)
    indptr = run_offsets.searchsorted(user_offsets)
    item_indices = keys.astype(np.int32)[run_offsets[:-1]]
    item_indices &= (1 << item_bit_count) - 1
    interactions = SparseRows.from_arrays(indptr, item_indices, values, len(items))
    skipped_row_count = len(frame) - int(np.count_nonzero(valid_mask))
    return Ratings(users, items, interactions, scale, skipped_row_count)


def _rank_timestamps(column: pl.Series) -> pl.Series:
    """Return ordinal ranks. Ties keep their row order; a missing time is null, and sorts first."""
    if not column.dtype.is_temporal():
        with contextlib.suppress(ValueError):
            column = parse_numbers(column)
        if not column.dtype.is_numeric():
            column = coerce_column(column, "date and time")
    return column.alias("").rank("ordinal")


def _aggregate_duplicates(
    sorted_keys: Array, values: Array | None, is_additive: bool
) -> tuple[Array, Array]:
    """Return the offsets of the runs of equal keys, and one value per run.

    The value is the run's length without `values`, the sum if `is_additive`, and otherwise the
    last non-missing value.
    """
    boundary_mask = np.ones(len(sorted_keys) + 1, np.bool_)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=boundary_mask[1:-1])
    run_offsets = np.flatnonzero(boundary_mask)
    run_starts = run_offsets[:-1]
    if values is None:
        return run_offsets, np.subtract(run_offsets[1:], run_starts, dtype=np.float64)
    if len(run_starts) == len(sorted_keys):
        return run_offsets, values
    missing_mask = np.isnan(values)
    if is_additive:
        sums = np.add.reduceat(np.where(missing_mask, 0, values), run_starts)
        all_missing_mask = np.logical_and.reduceat(missing_mask, run_starts)
        return run_offsets, np.where(all_missing_mask, np.nan, sums)
    last_indices = np.maximum.reduceat(
        np.where(missing_mask, -1, np.arange(len(values))), run_starts
    )
    return run_offsets, values[np.maximum(last_indices, run_starts)]


def _sort_keys(keys: Array) -> Array:
    return pl.Series(keys).sort().to_numpy()  # four times as fast as NumPy on a Zen 4


def _sort_keys_stably(keys: Array) -> tuple[Array, Array]:
    """Return the sorted keys and the stable sorting permutation."""
    index_bit_count = len(keys).bit_length()
    if int(keys.max()).bit_length() + index_bit_count > _MAX_KEY_BITS:
        order = keys.argsort(kind="stable")
        return keys[order], order
    # Sorting with each index packed into the low bits is much faster than a stable argsort.
    packed_keys = _sort_keys(keys << index_bit_count | np.arange(len(keys)))
    return packed_keys >> index_bit_count, packed_keys & ((1 << index_bit_count) - 1)


def _parse_values(column: pl.Series) -> Array:
    """Return numbers, booleans or words such as "up" and "down" as float64, with NaN if missing."""
    if column.dtype == pl.Boolean or column.dtype.is_decimal():
        column = column.cast(pl.Float64)
    elif not column.dtype.is_numeric() and not column.dtype.is_nested():
        texts = column.alias("").cast(pl.String)
        distinct_texts = texts.drop_nulls().unique()
        words = distinct_texts.str.strip_chars().str.to_lowercase()
        if words.is_in([*_BINARY_RATINGS, ""]).all():
            ratings = pl.Series([_BINARY_RATINGS.get(word) for word in words], dtype=pl.Float64)
            column = texts.replace_strict(distinct_texts, ratings, default=None)
            return column.cast(pl.Float64).to_numpy()
    values = parse_numbers(column).cast(pl.Float64).to_numpy()
    reason = f"whose magnitude exceeds {_MAX_ABSOLUTE_VALUE:g}."
    _reject_values(column.name, values, np.abs(values) > _MAX_ABSOLUTE_VALUE, reason)
    return values


def parse_basket_values(column: pl.Series, scale: RatingScale) -> Array:
    """Parse a basket's ratings or counts.

    Only the maximum of `scale` is enforced, since 0 and 0.5 are common on scales that start at 1.
    """
    values = _parse_values(column)
    if scale and (values > scale[1]).any():
        raise ParameterError(
            "{basket} has a rating of {value:g}, but the scale is {minimum:g} to {maximum:g}. "
            "Use that scale, or pass a list of preferred items.",
            value=np.nanmax(values),
            minimum=scale[0],
            maximum=scale[1],
        )
    return values


def _resolve_scale(column_name: str, values: Array, scale_option: ScaleOption) -> RatingScale:
    """Validate an explicit scale, or infer one from `column_name` and `values`."""
    if scale_option is not None and not (
        isinstance(scale_option, str) and scale_option in ("counts", "ratings")
    ):
        minimum, maximum = _validate_scale_bounds(scale_option)
        reason = f"outside the scale {minimum:g} to {maximum:g}."
        _reject_values(column_name, values, (values < minimum) | (values > maximum), reason)
        return minimum, maximum
    valid_values = values[~np.isnan(values)]
    if scale_option == "counts" or not len(valid_values):
        return None
    if scale_option is None and _is_count_column(column_name, values, valid_values):
        return None
    return _infer_scale_bounds(float(valid_values.min()), float(valid_values.max()))


def _validate_scale_bounds(bounds: object) -> tuple[float, float]:
    if (
        not isinstance(bounds, tuple | list)
        or len(bounds) != 2
        or not all(isinstance(bound, Real) and math.isfinite(bound) for bound in bounds)
        or bounds[0] >= bounds[1]
    ):
        raise ParameterError(
            '{scale} must be "counts", "ratings", or the minimum and maximum rating, such as '
            "(1, 5); got {value!r}.",
            value=bounds,
        )
    return float(bounds[0]), float(bounds[1])


def _infer_scale_bounds(min_value: float, max_value: float) -> tuple[float, float]:
    if min_value < 0 and -min_value >= max_value / 2:
        magnitude = max(-min_value, max_value)
        return -magnitude, magnitude
    if max_value <= 2:
        return (1.0, 2.0) if max_value > 1 and min_value >= 1 else (0.0, max(max_value, 1.0))
    if max_value <= 5:
        return 1.0, 5.0
    if 7 < max_value <= 10:
        return 1.0, 10.0
    return 1.0, max_value


def _is_count_column(column_name: str, values: Array, valid_values: Array) -> bool:
    """Return whether the values are counts: long-tailed, or decreasing in frequency from 1 to 5."""
    name_words = set(split_column_name(column_name))
    max_value = valid_values.max()
    if name_words & _COUNT_NAMES or valid_values.min() == max_value == 1:
        return True
    has_rating_name = bool(name_words & _RATING_NAMES)
    ones, twos, threes, fours = (np.count_nonzero(valid_values == value) for value in (1, 2, 3, 4))
    is_decreasing = ones > twos > 0 and twos >= threes >= fours >= np.count_nonzero(
        valid_values == 5
    )
    if max_value <= 10:
        can_override_name = len(valid_values) >= _MIN_ROWS_TO_OVERRIDE_NAME
        return bool(is_decreasing and (can_override_name or not has_rating_name))
    if not has_rating_name:
        return True
    if not is_decreasing and np.mean(valid_values > 10) < _MAX_OUTLIER_FRACTION:
        reason = Message("but nearly all values are at most 10. For counts, pass {scale='counts'}.")
        _reject_values(column_name, values, values > 10, reason)
    is_percentage_scale = max_value <= 100 and np.median(valid_values) >= max_value / 2
    return not is_percentage_scale


def _reject_values(column_name: str, values: Array, invalid_mask: Array, reason: str) -> None:
    """Raise an error that names the first value for which `invalid_mask` is true, if any."""
    if invalid_mask.any():
        row_index = int(invalid_mask.argmax())
        raise ParameterError(
            "Column {column!r} has {value:g} in row {row_index}, {reason} "
            "Correct the value, or leave it empty.",
            column=column_name,
            value=values[row_index],
            row_index=row_index,
            reason=reason,
        )


def compute_positive_feedback(values: Array, scale: RatingScale) -> Array:
    """Return the weight of each value under `weighting="liking"`, which is 0 if it is missing.

    A count has weight ln(1 + ln(1 + count)), so 1,000 plays weigh about four times as much as one.
    A rating has weight (rating - minimum) / (maximum - minimum), or 0 below the scale's midpoint.
    """
    if scale is None:
        counts = np.fmax(values, 0)
        return np.log1p(np.log1p(counts, out=counts), out=counts)
    minimum, maximum = scale
    weights = values - minimum
    weights /= maximum - minimum
    # The midpoint of a signed scale is neutral.
    positive_mask = weights > 0.5 if minimum < 0 else weights >= 0.5
    weights[~positive_mask] = 0
    return weights
