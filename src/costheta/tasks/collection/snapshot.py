"""One version of a collection. It is immutable, so any number of threads may share it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.encoders.text.lexical_index import LexicalIndex, LexicalSegment
from costheta.engine.join import Corpus
from costheta.tables.coercion import coerce_scalar
from costheta.tables.filters import FilterEvaluator
from costheta.tables.frames import compute_batch_row_count
from costheta.tables.schemas import cast_to_schema
from costheta.tasks.collection.segment import (
    PreparedSegment,
    Segment,
    attach_vector_column,
    find_detached_column,
)
from costheta.tasks.collection.settings import CollectionSettings

# A column that carries stored embeddings into another collection.
EMBEDDINGS_COLUMN = "__costheta_embeddings__"

_SAMPLE_ROW_COUNT = 4

type _RowId = str | int | float | Decimal | UUID


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The segments of a collection, and the mask of their live (not deleted) rows.

    A row index counts through all segments, deleted rows included, in order of last write.
    """

    settings: CollectionSettings
    schema: pl.Schema
    segments: tuple[Segment, ...] = ()
    live_mask: Array | None = None  # `None` means that every row is live
    min_next_row: int = 0  # keeps `next_row` above the ids of rows that have been erased
    base_directory: Path | None = None  # to which the paths of its files are relative

    def __reduce__(self) -> tuple[Any, ...]:
        # Cached properties are not pickled.
        return Snapshot, tuple(getattr(self, field.name) for field in fields(self))

    @functools.cached_property
    def segment_slices(self) -> list[slice]:
        """The row indices of each segment."""
        offsets = itertools.accumulate(map(len, self.segments), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(offsets)))

    @property
    def stored_row_count(self) -> int:
        """The number of rows, deleted ones included."""
        return self.segment_slices[-1].stop if self.segments else 0

    @functools.cached_property
    def live_row_count(self) -> int:
        """The number of rows that are not deleted."""
        if self.live_mask is None:
            return self.stored_row_count
        return int(np.count_nonzero(self.live_mask))

    @property
    def next_row(self) -> int:
        """The first id for a `.npy` file's rows: above every value that column `row` has had."""
        is_numbered = self.stored_row_count and self.schema.get("row", pl.Null()).is_integer()
        max_id: Any = self.table["row"].max() if is_numbered else None
        return max(self.min_next_row, 0 if max_id is None else max_id + 1)

    def copy_live_mask(self) -> Array:
        """Return a writable mask of the live rows, even if `live_mask` is `None`."""
        if self.live_mask is None:
            return np.ones(self.stored_row_count, np.bool_)
        return self.live_mask.copy()

    def _exclude_deleted_rows(self, mask: Array) -> Array:
        return mask if self.live_mask is None else mask & self.live_mask

    @functools.cached_property
    def _detached_column(self) -> str | None:
        return find_detached_column(self.schema, self.settings)

    @functools.cached_property
    def table(self) -> pl.DataFrame:
        """Every stored row, with placeholders in a detached column. No data is copied."""
        schema = pl.Schema(self.schema)
        if self._detached_column:
            schema[self._detached_column] = pl.Boolean
        tables = [cast_to_schema(segment.table, schema) for segment in self.segments]
        return pl.concat(tables, rechunk=False) if tables else pl.DataFrame(schema=schema)

    @functools.cached_property
    def live_table(self) -> pl.DataFrame:
        """The live rows of `table`."""
        return self.table if self.live_mask is None else self.table.filter(self.live_mask)

    @functools.cached_property
    def filter_evaluator(self) -> FilterEvaluator:
        """Filters the live rows only, since every cell affects how a text column is coerced."""
        table = self.live_table
        if self._detached_column and table.width > 1:
            table = table.drop(self._detached_column)
        return FilterEvaluator(table)

    def take_rows(self, row_indices: Array) -> pl.DataFrame:
        """Return the rows at `row_indices`, with the vectors of a detached column."""
        rows, name = self.table[row_indices], self._detached_column
        if not name:
            return rows
        if not len(row_indices):
            return pl.DataFrame(schema=self.schema)
        return attach_vector_column(rows, name, self.take_vectors(row_indices), self.schema[name])

    def take_vectors(self, row_indices: Array) -> Array:
        """Return the dense vectors at `row_indices`, in the common dtype of all segments."""
        if len(self.segments) == 1:
            return self.segments[0].take_vectors(row_indices)
        empty_arrays: list[Any] = [segment.empty_vectors for segment in self.segments]
        dtype = np.result_type(*empty_arrays) if empty_arrays else np.float32
        dimension_count = max((array.shape[1] for array in empty_arrays), default=0)
        vectors = np.empty((len(row_indices), dimension_count), dtype)
        for segment, row_slice in zip(self.segments, self.segment_slices, strict=True):
            is_in_segment = (row_slice.start <= row_indices) & (row_indices < row_slice.stop)
            local_indices = row_indices[is_in_segment] - row_slice.start
            vectors[is_in_segment] = segment.take_vectors(local_indices)
        return vectors

    def sample_embedded_rows(self) -> tuple[pl.DataFrame, Array]:
        """Return a few evenly spaced live rows that have an embedding, and those embeddings."""
        embedded_mask = self._compute_valid_mask(lambda prepared: prepared.dense_corpus)
        row_indices = np.flatnonzero(embedded_mask)
        row_indices = row_indices[:: len(row_indices) // _SAMPLE_ROW_COUNT + 1]
        return self.take_rows(row_indices), self.take_vectors(row_indices)

    def _compute_valid_mask(self, get_corpus: Callable[[PreparedSegment], Corpus]) -> Array:
        """Return a mask of the live rows that have a nonzero vector in the selected corpus."""
        valid_mask = self.copy_live_mask()
        for segment, row_slice in zip(self.segments, self.segment_slices, strict=True):
            segment_mask = get_corpus(segment.prepared).rows.valid_mask
            if segment_mask is not None:
                valid_mask[row_slice] &= segment_mask
        return valid_mask

    def iter_live_segments(self, segment_indices: Iterable[int]) -> Iterator[Segment]:
        """Yield the live rows of these segments in batches, with their stored embeddings."""
        for row_indices in self._iter_live_indices(segment_indices):
            embeddings = self.take_vectors(row_indices) if self.settings.model else None
            yield Segment.from_frame(self.take_rows(row_indices), self.settings, embeddings)

    def iter_frames(self, with_embeddings: bool) -> Iterator[pl.DataFrame]:
        """Yield an empty frame, then batches of live rows, optionally with `EMBEDDINGS_COLUMN`."""
        yield pl.DataFrame(schema=self.schema)
        for row_indices in self._iter_live_indices(range(len(self.segments))):
            rows = self.take_rows(row_indices)
            if with_embeddings:
                rows = rows.hstack([pl.Series(EMBEDDINGS_COLUMN, self.take_vectors(row_indices))])
            yield rows

    def _iter_live_indices(self, segment_indices: Iterable[int]) -> Iterator[Array]:
        for segment_index in segment_indices:
            segment, row_slice = self.segments[segment_index], self.segment_slices[segment_index]
            row_indices = np.arange(row_slice.start, row_slice.stop)
            if self.live_mask is not None:
                row_indices = row_indices[self.live_mask[row_slice]]
            batch_size = compute_batch_row_count(segment.estimated_bytes / len(segment))
            for start in range(0, len(row_indices), batch_size):
                yield row_indices[start : start + batch_size]

    @functools.cached_property
    def lexical_index(self) -> LexicalIndex:
        """The segments' lexicons, with document frequencies over the live rows."""
        assert self.settings.analyzer is not None
        segments = list(map(self._build_lexical_segment, self.segments, self.segment_slices))
        has_terms = self._compute_valid_mask(lambda prepared: prepared.corpus)
        return LexicalIndex(segments, int(np.count_nonzero(has_terms)), self.settings.analyzer)

    def _build_lexical_segment(self, segment: Segment, row_slice: slice) -> LexicalSegment:
        deleted_indices: Array = np.empty(0, np.int64)
        if self.live_mask is not None:
            deleted_indices = np.flatnonzero(~self.live_mask[row_slice])
        corpus, lexicon, _ = segment.prepared
        assert lexicon is not None

        def get_deleted_texts() -> list[str]:
            columns = segment.get_column_texts(segment.table[deleted_indices])
            return list(itertools.chain.from_iterable(columns))

        return LexicalSegment(lexicon, corpus.rows.values, deleted_indices, get_deleted_texts)

    @functools.cached_property
    def missing_mask(self) -> Array:
        """The live rows that have neither a term nor a vector."""
        missing_mask = np.zeros(self.stored_row_count, np.bool_)
        for segment, row_slice in zip(self.segments, self.segment_slices, strict=True):
            if (segment_mask := segment.unsearchable_mask) is not None:
                missing_mask[row_slice] = segment_mask
        return self._exclude_deleted_rows(missing_mask)

    @functools.cached_property
    def missing_row_count(self) -> int:
        """The number of rows in `missing_mask`."""
        return int(np.count_nonzero(self.missing_mask))

    def compute_id_mask(self, ids: pl.Series) -> Array:
        """Return a mask of the live rows with one of `ids`, which have the id column's dtype."""
        assert self.settings.id is not None
        is_requested = self.table[self.settings.id].is_in(ids.implode()).to_numpy()
        return self._exclude_deleted_rows(is_requested)

    def look_up_rows(self, ids: pl.Series) -> pl.Series:
        """Return the index of the live row with each of `ids`, or null. Their type may be wider."""
        stored_ids = cast_to_schema(self.table, pl.Schema({ids.name: ids.dtype})).to_series()
        is_requested = stored_ids.is_in(ids.implode()).fill_null(False).to_numpy()
        indices = np.flatnonzero(self._exclude_deleted_rows(is_requested))
        stored_rows = pl.DataFrame({"id": stored_ids[indices], "index": indices})
        requested_rows = ids.to_frame("id")
        return requested_rows.join(stored_rows, "id", how="left", maintain_order="left")["index"]

    def find_row_indices(self, ids: Any, missing_ok: bool = False) -> Array:
        """Return the row index of each of the caller's `ids`.

        Without an id column, an id is a row index. An unknown id raises unless `missing_ok`.
        """
        id_column = self.settings.id
        if id_column is None:
            stored_ids = pl.int_range(self.stored_row_count, eager=True).alias("position")
        else:
            stored_ids = self.table[id_column]
        # A frame is iterable, but counts as one (invalid) id.
        if isinstance(ids, str | bytes) or hasattr(ids, "columns") or not np.iterable(ids):
            ids = [ids]
        requested_ids = list(map(_normalize_id, ids))
        # Ids from a CSV file or the command line are text, so either operand may need conversion.
        if stored_ids.dtype.is_numeric():
            keys = [_to_numeric_id(row_id, stored_ids) for row_id in requested_ids]
        else:
            stored_ids = stored_ids.cast(pl.String)
            keys = list(map(str, requested_ids))
        key_series = pl.Series(keys, dtype=stored_ids.dtype, strict=False)
        is_requested = stored_ids.is_in(key_series.implode()).to_numpy()
        indices = np.flatnonzero(self._exclude_deleted_rows(is_requested))
        index_by_key = dict(zip(stored_ids[indices].to_list(), indices.tolist(), strict=True))
        for row_id, key in zip(requested_ids, keys, strict=True):
            if key not in index_by_key and not missing_ok:
                if id_column is None:
                    remedy = "With no id column, ids are positions, from 0."
                else:
                    remedy = f"Pass a value of column {id_column!r}."
                raise ValueError(f"No row has the id {row_id!r}. {remedy}")
        return np.array([index_by_key[key] for key in keys if key in index_by_key], np.int64)


def _normalize_id(value: Any) -> _RowId:
    if hasattr(value, "as_py"):  # a PyArrow scalar
        value = value.as_py()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | UUID):
        raise TypeError(f"An id is a string or an integer, not {type(value).__name__}.")
    # pandas converts an integer column to floats if it has a missing value.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _to_numeric_id(row_id: _RowId, stored_ids: pl.Series) -> Any:
    number = coerce_scalar(row_id, stored_ids)
    if stored_ids.dtype.is_integer() and number is not None and number % 1 == 0:
        return int(number)
    return number
