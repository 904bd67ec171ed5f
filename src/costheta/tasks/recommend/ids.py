"""Map user and item ids to matrix indices, and item indices to rows of the items table."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self
from uuid import UUID

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.datasets.selection import guess_columns
from costheta.errors import Parameter, ParameterError
from costheta.tables.columns import find_column
from costheta.tables.filters import FilterEvaluator
from costheta.tables.schemas import to_text_column

type Entity = Literal["user", "item"]
type IdLike = str | int | float | bytes | UUID | np.generic
type IdsLike = IdLike | Iterable[IdLike]
type ItemFilter = Mapping[str, Any] | pl.Expr | Sequence[bool] | Array | pl.Series

UNKNOWN_INDEX = -1

_MAX_IDS_IN_MESSAGE = 5
_ENTITY_SYNONYMS = {
    "user": [
        *("user", "customer", "client", "member", "account"),
        *("visitor", "listener", "reader", "reviewer", "household"),
    ],
    "item": [
        *("item", "product", "movie", "film", "book", "song", "track", "artist", "album"),
        *("game", "article", "video", "anime", "sku", "isbn", "asin", "stockcode"),
    ],
}
_FALLBACK_SYNONYMS = {"user": ["session", "order", "basket", "invoice"], "item": ["title"]}


class IdIndex:
    """Distinct ids, compared as text: 7, 7.0 and "7" are equal, and "007" is different."""

    def __init__(self, values: pl.Series) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def _sorted_keys_and_indices(self) -> tuple[pl.Series, Array]:
        keys = normalize_ids(self.values)
        order = keys.arg_sort()
        return keys.gather(order).rechunk(), order.to_numpy().astype(np.int64)

    def find_indices(self, query_ids: pl.Series) -> Array:
        """Return the index of each of `query_ids`, or `UNKNOWN_INDEX`."""
        if not len(self) or not len(query_ids):
            return np.full(len(query_ids), UNKNOWN_INDEX)
        sorted_keys, indices = self._sorted_keys_and_indices
        query_keys = normalize_ids(query_ids)
        if self.values.dtype == pl.Binary:  # Arrow stores UUIDs as bytes
            query_keys = query_keys.str.replace_all("-", "")
        positions = np.minimum(sorted_keys.search_sorted(query_keys).to_numpy(), len(self) - 1)
        known_mask = (sorted_keys.gather(positions) == query_keys).to_numpy()
        return np.where(known_mask, indices[positions], UNKNOWN_INDEX)

    def cast_query_ids(self, query_ids: pl.Series, indices: Array) -> pl.Series:
        """Return `query_ids` in this index's dtype, or as text if an unknown id does not fit it.

        `indices` is the result of `find_indices(query_ids)`.
        """
        known_mask = indices != UNKNOWN_INDEX
        stored_ids = self.values.gather(np.maximum(indices, 0))
        if known_mask.all():
            return stored_ids
        query_keys = normalize_ids(query_ids)
        cast_ids = query_keys
        if stored_ids.dtype.is_numeric():
            cast_ids = query_keys.cast(stored_ids.dtype, strict=False)
        if cast_ids.dtype != stored_ids.dtype or not (normalize_ids(cast_ids) == query_keys).all():
            stored_ids, cast_ids = normalize_ids(stored_ids), query_keys
        return stored_ids.zip_with(pl.Series(known_mask), cast_ids).alias(self.values.name)


def normalize_ids(ids: pl.Series) -> pl.Series:
    """Return the comparison key of each id: its stripped text, or "" if it is missing."""
    ids = ids.alias("")
    texts = ids.bin.encode("hex") if ids.dtype == pl.Binary else to_text_column(ids)
    return texts.cast(pl.String).str.strip_chars().fill_null("")


def _check_id_dtype(ids: pl.Series) -> None:
    if ids.dtype.is_nested() or ids.dtype in (pl.Object, pl.Duration):
        raise ValueError(
            f"Column {ids.name!r} has dtype {ids.dtype}. Ids must be strings or integers."
        )


def factorize_ids(column: pl.Series) -> tuple[IdIndex, Array]:
    """Return the sorted distinct ids, and each row's index, or `UNKNOWN_INDEX` if it is missing.

    Numeric text sorts numerically, so neither the file format nor the row order affects how ties
    are broken.
    """
    _check_id_dtype(column)
    column_name, ids = column.name, column.alias("id")
    if ids.dtype.is_integer() and len(ids) and not ids.has_nulls():
        id_range: Any = ids.min(), ids.max()
        min_id, max_id = id_range
        if min_id >= 0 and max_id < 4 * len(ids):  # a lookup table is faster than hashing
            values = ids.cast(pl.Int64).to_numpy()
            used_mask = np.zeros(max_id + 1, np.bool_)
            used_mask[values] = True
            distinct_ids = pl.Series(column_name, np.flatnonzero(used_mask)).cast(ids.dtype)
            index_by_id = np.cumsum(used_mask, dtype=np.int32) - 1
            return IdIndex(distinct_ids), index_by_id[values]

    if not (ids.dtype.is_integer() or ids.dtype == pl.String):
        key_index, indices = factorize_ids(normalize_ids(ids))
        # Missing ids have index -1, so they are written to the extra last element.
        representative_rows = np.zeros(len(key_index) + 1, np.int64)
        representative_rows[indices] = np.arange(len(ids))
        return IdIndex(ids.gather(representative_rows[:-1]).alias(column_name)), indices

    # Variants such as "7" and "7 " have one key. The shortest variant represents the id.
    variants = ids.unique().drop_nulls().to_frame()
    variants = variants.with_columns(key=normalize_ids(variants["id"])).filter(pl.col("key") != "")
    numeric_key = pl.col("key").cast(pl.Int128, strict=False)
    byte_count = pl.col("id").cast(pl.String).str.len_bytes()
    variants = variants.sort(numeric_key, "key", byte_count, "id", nulls_last=True)
    variants = variants.with_columns(index=pl.col("key").rle_id().cast(pl.Int32))
    rows = ids.to_frame().join(variants["id", "index"], "id", "left", maintain_order="left")
    distinct_ids = variants.filter(pl.col("index").is_first_distinct())["id"]
    indices = rows["index"].fill_null(UNKNOWN_INDEX).to_numpy()
    return IdIndex(distinct_ids.alias(column_name)), indices


def to_id_series(ids: Any) -> pl.Series:
    """Convert one id, or any container of ids, to a series."""
    if isinstance(ids, pl.Series):
        series = ids
    elif isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu":
        series = pl.Series(ids)
    elif hasattr(ids, "columns"):
        raise TypeError(
            f"Expected one id, or a list or column of ids; got a {type(ids).__name__}. "
            "Select its id column."
        )
    else:
        for method_name in ("to_pylist", "tolist", "as_py"):
            if hasattr(ids, method_name):
                ids = getattr(ids, method_name)()
        is_scalar = isinstance(ids, str | bytes) or not isinstance(ids, Iterable)
        values = [ids] if is_scalar else list(ids)
        value_types = {type(value) for value in values}
        if value_types == {int}:
            series = pl.Series(values, dtype=pl.Int128)
        elif value_types == {str}:
            series = pl.Series(values, dtype=pl.String)
        else:
            series = pl.Series(list(map(_to_id_text, values)), dtype=pl.String)
    _check_id_dtype(series)
    return series


def _to_id_text(value: object) -> str | None:
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    if isinstance(value, bytes):
        return value.hex()
    return None if value is None else str(value)


def format_ids(ids: pl.Series) -> str:
    """Format the first few distinct ids for a message."""
    ids = ids.unique(maintain_order=True)
    text = ", ".join(map(repr, ids.head(_MAX_IDS_IN_MESSAGE)))
    if len(ids) > _MAX_IDS_IN_MESSAGE:
        text += f" (and {len(ids) - _MAX_IDS_IN_MESSAGE:,} more)"
    return text


def split_column_name(column_name: str) -> list[str]:
    """Return the lowercase words of a name in snake case, camel case or with spaces."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", column_name)]


def find_id_columns(frame: pl.DataFrame, entity: str) -> list[str]:
    """Return the columns that match the first applicable name pattern for "user" or "item" ids."""
    name_patterns = [
        ([entity], ["", "id"]),
        ([entity], ["no", "name"]),
        (_ENTITY_SYNONYMS[entity], ["id"]),
        (_ENTITY_SYNONYMS[entity], ["", "no"]),
        (_FALLBACK_SYNONYMS[entity], ["", "id", "no"]),
    ]
    name_groups = (map("".join, itertools.product(*pattern)) for pattern in name_patterns)
    return guess_columns(frame, name_groups, _find_columns_by_letters)


def _find_columns_by_letters(frame: pl.DataFrame, letters: str) -> list[str]:
    return [name for name in frame.columns if "".join(split_column_name(name)) == letters]


class ItemCatalogue:
    """The items table, whose columns are appended to results and tested by `where`."""

    def __init__(self, frame: pl.DataFrame, id_column: str, items: IdIndex) -> None:
        self.frame = frame
        self.id_column = id_column
        self.ids = IdIndex(frame[id_column])
        self._filter_evaluator = FilterEvaluator(frame)
        if frame[id_column].equals(items.values, check_dtypes=True):
            self._row_by_item = np.arange(len(items))
        else:
            self._row_by_item = self.ids.find_indices(items.values)

    @classmethod
    def from_frame(cls, frame: pl.DataFrame | None, id_column: str | None, items: IdIndex) -> Self:
        """Validate the items table. Without `frame`, the catalogue contains only the ids."""
        if frame is None:
            if id_column is not None:
                raise ParameterError(
                    "{option} names a column of the items table, so it requires {items}.",
                    option=Parameter("item_id", id_column),
                )
            return cls(items.values.to_frame(), items.values.name, items)
        if id_column is None:
            id_column = _infer_catalogue_id_column(frame, items.values.name)
        else:
            id_column = find_column(frame, id_column)
        _check_id_dtype(frame[id_column])
        _check_unique_ids(frame[id_column])
        catalogue = cls(frame, id_column, items)
        if catalogue.missing_item_count == len(items):
            raise ParameterError(
                "Column {column!r} of the items table contains none of the items, such as "
                "{examples}. Select the id column with {item_id='COLUMN'}.",
                column=id_column,
                examples=format_ids(items.values.head(3)),
            )
        return catalogue

    @property
    def missing_item_count(self) -> int:
        return int(np.count_nonzero(self._row_by_item == UNKNOWN_INDEX))

    @property
    def title_column(self) -> str | None:
        """The first attribute column with "title" or "name" in its name."""
        for name in self._attribute_columns:
            if {"title", "name"} & set(split_column_name(name)):
                return name
        return None

    @property
    def _attribute_columns(self) -> list[str]:
        return [name for name in self.frame.columns if name != self.id_column]

    def gather_column(self, column_name: str, item_indices: Array) -> pl.Series:
        """Return the column's value for each item, or null for an item without a row."""
        row_indices = pl.Series(self._row_by_item[item_indices])
        return self.frame[column_name].gather(row_indices.set(row_indices == UNKNOWN_INDEX, None))

    def gather_attributes(self, item_indices: Array) -> pl.DataFrame:
        """Return every column except the id, with one row for each of `item_indices`."""
        return pl.DataFrame(
            {name: self.gather_column(name, item_indices) for name in self._attribute_columns}
        )

    def compute_item_mask(self, where: ItemFilter | None) -> Array | None:
        """Return whether each item has a row that satisfies `where`, or None without a filter."""
        if where is None:
            return None
        row_mask = np.asarray(self._filter_evaluator.compute_mask(where))
        if row_mask.dtype != np.bool_ or row_mask.shape != (len(self.frame),):
            raise ParameterError(
                "{where} must be a dict, a Polars expression, or a boolean for each of the "
                "{row_count:,} rows of the items table; got dtype {dtype} and shape {shape}.",
                row_count=len(self.frame),
                dtype=row_mask.dtype,
                shape=row_mask.shape,
            )
        return row_mask[self._row_by_item] & (self._row_by_item != UNKNOWN_INDEX)


def _infer_catalogue_id_column(frame: pl.DataFrame, item_column: str) -> str:
    candidates = guess_columns(frame, [[item_column], ["id"]]) or find_id_columns(frame, "item")
    if len(candidates) != 1:
        raise ParameterError(
            "Cannot infer which of the items table's columns {columns} contains the ids. "
            "Select it with {item_id='COLUMN'}.",
            columns=frame.columns,
        )
    return candidates[0]


def _check_unique_ids(ids: pl.Series) -> None:
    keys = normalize_ids(ids)
    duplicate_rows = (~keys.is_first_distinct() & (keys != "")).arg_true()
    if len(duplicate_rows):
        first_row, second_row = (keys == keys[duplicate_rows[0]]).arg_true()[:2]
        raise ValueError(
            f"The items table has the id {ids[first_row]!r} in rows {first_row} and {second_row} "
            f"of column {ids.name!r}. Keep one row for each item."
        )
