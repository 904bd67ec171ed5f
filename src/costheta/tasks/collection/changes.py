"""Upserts, deletions and size-tiered compaction, each of which returns a new snapshot."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.errors import Message
from costheta.tables.schemas import check_lossless_cast
from costheta.tables.texts import check_ids
from costheta.tasks.collection.segment import Segment, find_detached_column
from costheta.tasks.collection.snapshot import Snapshot
from costheta.tasks.collection.updates import RowEmbedder, complete_batch

# A stored segment's `estimated_bytes` exceeds this by at most one batch, which bounds a writer's
# memory.
MAX_SEGMENT_BYTES = 1 << 31

# A segment is merged with the newer ones unless it is more than this many times their size. The
# segment count, and the number of times that a row is rewritten, are then logarithmic in the size.
MERGE_SIZE_RATIO = 16
MIN_UNMERGED_BYTES = 1 << 20  # a smaller segment is rewritten in a few milliseconds
MAX_DELETED_FRACTION = 0.25

# Merges small, unprepared segments into as few as possible, in memory or on disk.
type SegmentMerger = Callable[[Iterable[Segment]], list[Segment]]
type SnapshotChange = Callable[[Snapshot, SegmentMerger], Snapshot]


def merge_in_memory(segments: Iterable[Segment]) -> list[Segment]:
    """Merge each run of compatible segments. This is a `SegmentMerger`."""
    return [merge_segments(list(run)) for _, run in itertools.groupby(segments, get_merge_key)]


def get_merge_key(segment: Segment) -> object:
    """Return a key that is equal for segments that can be concatenated."""
    vectors = segment.empty_vectors
    vector_format = None if vectors is None else (vectors.dtype, vectors.shape[1])
    return segment.table.schema, vector_format


def merge_segments(segments: list[Segment], vectors: Array | None = None) -> Segment:
    """Concatenate `segments`. `vectors`, if given, is the concatenation of their vectors."""
    first = segments[0]
    if vectors is None and first.vectors is not None:
        arrays = [segment.vectors for segment in segments]
        vectors = np.concatenate(arrays) if len(segments) > 1 else first.vectors  # type: ignore[arg-type]
    missing_masks = [
        np.zeros(len(segment), bool) if segment.missing_mask is None else segment.missing_mask
        for segment in segments
    ]
    missing_mask = np.concatenate(missing_masks)
    table = pl.concat([segment.table for segment in segments], rechunk=True)
    return Segment(first.settings, table, vectors, missing_mask if missing_mask.any() else None)


def upsert_rows(
    snapshot: Snapshot,
    batches: Iterable[pl.DataFrame],
    merge: SegmentMerger,
    embed: RowEmbedder | None,
) -> Snapshot:
    """Return `snapshot` with `batches` appended, and the older rows with their ids deleted.

    A new row inherits the replaced row's cells in the columns that its batch lacks.
    """
    settings, schema = snapshot.settings, snapshot.schema
    id_frames: list[pl.DataFrame] = []

    def iter_batch_segments() -> Iterator[Segment]:
        nonlocal settings, schema
        row_offset = 0
        for batch in filter(len, batches):
            try:
                rows, embeddings = complete_batch(
                    batch, schema, snapshot, embed, is_first_batch=row_offset == 0
                )
                schema = rows.schema
                settings = settings.infer_dimensions(rows, embeddings)
                yield Segment.from_frame(rows, settings, embeddings)
            except ValueError as error:
                _offset_row_indices(error, row_offset)
                raise
            row_offset += len(rows)
            if settings.id is not None:
                id_frames.append(rows[settings.id].to_frame())

    # A single batch is not merged here, since compaction is likely to merge it with older rows.
    batch_segments = iter_batch_segments()
    new_segments = list(itertools.islice(batch_segments, 2))
    if len(new_segments) > 1:
        new_segments = merge(itertools.chain(new_segments, batch_segments))
    extended = replace(
        snapshot,
        settings=settings,
        schema=schema,
        segments=(*snapshot.segments, *new_segments),
        live_mask=None,
    )
    detached_column = find_detached_column(schema, settings)
    unchecked_segments = new_segments if schema == snapshot.schema else extended.segments
    for segment in unchecked_segments:
        table = segment.table.drop([detached_column] if detached_column else [])
        check_lossless_cast(table, schema)

    live_mask = extended.copy_live_mask()
    old_rows = slice(snapshot.stored_row_count)
    if id_frames:
        new_ids = pl.concat(id_frames, how="vertical_relaxed").to_series()
        check_ids(new_ids)
        has_new_id = extended.compute_id_mask(new_ids.cast(schema[new_ids.name]))
        live_mask[old_rows] = ~has_new_id[old_rows]
    live_mask[old_rows] &= snapshot.copy_live_mask()
    return replace(extended, live_mask=live_mask)


def _offset_row_indices(error: ValueError, row_offset: int) -> None:
    """Convert each "row N" in the message of `error` from a batch's index to the input's."""
    if len(error.args) != 1:  # its message is formatted from several arguments
        return

    def offset_rows(text: str) -> str:
        return re.sub(r"(?<= row )\d+", lambda match: str(int(match[0]) + row_offset), text)

    (message,) = error.args
    if isinstance(message, Message):  # keeps its parameter names
        values = {
            name: offset_rows(value) if type(value) is str else value
            for name, value in message.values.items()
        }
        error.args = (Message(message.template, **values),)
    else:
        error.args = (offset_rows(str(error)),)


def delete_rows(snapshot: Snapshot, row_indices: Array) -> Snapshot:
    """Return `snapshot` with the rows at `row_indices` marked as deleted."""
    live_mask = snapshot.copy_live_mask()
    live_mask[row_indices] = False
    return replace(snapshot, live_mask=live_mask)


def compact_segments(
    snapshot: Snapshot,
    merge: SegmentMerger,
    needs_rewrite: Callable[[Segment], bool],
    is_full_compaction: bool,
) -> Snapshot:
    """Return `snapshot` after size-tiered compaction, which keeps the order of its rows.

    A full compaction merges segments up to `MAX_SEGMENT_BYTES`, and drops every deleted row.
    """
    size_ratio = math.inf if is_full_compaction else MERGE_SIZE_RATIO
    min_live_fraction = 1 if is_full_compaction else 1 - MAX_DELETED_FRACTION
    live_mask = snapshot.copy_live_mask()
    segments: list[Segment] = []
    segment_masks = [np.empty(0, np.bool_)]
    for segment_indices in _plan_merges(snapshot, live_mask, size_ratio):
        first_segment = snapshot.segments[segment_indices[0]]
        first_mask = live_mask[snapshot.segment_slices[segment_indices[0]]]
        is_reusable = (
            len(segment_indices) == 1
            and first_mask.mean() >= min_live_fraction
            and not needs_rewrite(first_segment)
            and not _has_placeholder_dimensions(first_segment, snapshot)
        )
        if is_reusable:
            segments.append(first_segment)
            segment_masks.append(first_mask)
        else:
            merged_segments = merge(snapshot.iter_live_segments(segment_indices))
            segments += merged_segments
            segment_masks.append(np.ones(sum(map(len, merged_segments)), np.bool_))
    live_mask = np.concatenate(segment_masks)
    return replace(
        snapshot,
        segments=tuple(segments),
        live_mask=None if live_mask.all() else live_mask,
        min_next_row=snapshot.next_row,
    )


def _has_placeholder_dimensions(segment: Segment, snapshot: Snapshot) -> bool:
    """Return whether `segment` has zero vectors that predate the model's dimension count."""
    model, vectors = snapshot.settings.model, segment.empty_vectors
    if model is None or vectors is None:
        return False
    return model.dimension_count not in (0, vectors.shape[1])


def _plan_merges(snapshot: Snapshot, live_mask: Array, size_ratio: float) -> list[list[int]]:
    """Return the indices of the segments with live rows, in consecutive runs to merge."""
    runs: list[tuple[list[int], float]] = []  # a stack of segment indices and their live bytes
    for index, segment in enumerate(snapshot.segments):
        live_row_count = np.count_nonzero(live_mask[snapshot.segment_slices[index]])
        if not live_row_count:
            continue
        run = [index]
        run_bytes = (segment.estimated_bytes + 1) * live_row_count / len(segment)
        while runs:
            previous_run, previous_bytes = runs[-1]
            tier_limit = max(size_ratio * run_bytes, MIN_UNMERGED_BYTES)
            if previous_bytes > min(tier_limit, MAX_SEGMENT_BYTES - run_bytes):
                break
            runs.pop()
            run = previous_run + run
            run_bytes += previous_bytes
        runs.append((run, run_bytes))
    return [run for run, _ in runs]
