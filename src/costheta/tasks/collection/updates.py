"""Completing a batch of new rows with the cells and embeddings of the rows that they replace."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.errors import Message
from costheta.tables.columns import find_column
from costheta.tables.schemas import cast_to_schema, coerce_to_schema, split_missing_masks
from costheta.tables.texts import check_ids, to_text_list
from costheta.tasks.collection import file_ids
from costheta.tasks.collection.snapshot import EMBEDDINGS_COLUMN, Snapshot
from costheta.vectors.formulas import cosine

type RowEmbedder = Callable[[pl.DataFrame], Array]


def complete_batch(
    batch: pl.DataFrame,
    schema: pl.Schema,
    snapshot: Snapshot,
    embed: RowEmbedder | None,
    is_first_batch: bool,
) -> tuple[pl.DataFrame, Array | None]:
    """Return the rows of `batch` in `schema` or a wider one, and their embeddings if `embed`."""
    settings = snapshot.settings
    supplied_embeddings = batch.get_column(EMBEDDINGS_COLUMN, default=None)
    batch, missing_masks = split_missing_masks(batch.drop(EMBEDDINGS_COLUMN, strict=False), schema)
    if settings.id is not None:
        try:
            find_column(batch, settings.id)
        except ValueError as error:
            raise ValueError(f"{error} Add it, since it has the collection's ids.") from None
    rows = coerce_to_schema(batch, schema, snapshot.table)
    if embed and settings.id is not None and is_first_batch:  # fail before embedding
        check_ids(rows[settings.id])
    # For each row, the index of the row that it replaces, or null. It is looked up only if needed.
    replaced_rows = pl.Series(dtype=pl.Int64).clear(len(rows))
    needs_stored_rows = bool(missing_masks) or settings.kind == "image"
    if settings.id is not None and snapshot.live_row_count and needs_stored_rows:
        replaced_rows = snapshot.look_up_rows(rows[settings.id])
        rows = _inherit_cells(rows, missing_masks, snapshot, replaced_rows)
    if replaced_rows.has_nulls():
        _check_searched_columns(batch, rows, snapshot, replaced_rows)
    if embed is None:
        return rows, None

    # A stored embedding is reused if every searched cell is inherited.
    reuse_mask = replaced_rows.is_not_null().to_numpy()
    for name in settings.on:
        reuse_mask = reuse_mask & np.asarray(missing_masks.get(name, False))
    has_same_path = _find_unchanged_paths(rows, snapshot, replaced_rows)
    if supplied_embeddings is not None:
        embeddings = supplied_embeddings.to_numpy(writable=True)
    elif has_same_path.any():
        image_table, is_missing = _locate_stored_images(rows, snapshot, has_same_path)
        embeddings = _embed_rows(
            image_table, snapshot, replaced_rows, reuse_mask | is_missing, embed
        )
    else:
        embeddings = _embed_rows(rows, snapshot, replaced_rows, reuse_mask, embed)
    if has_same_path.any():
        _protect_stored_images(
            rows, snapshot, replaced_rows, np.flatnonzero(has_same_path), embeddings
        )
    return rows, embeddings


def _inherit_cells(
    rows: pl.DataFrame,
    missing_masks: dict[str, pl.Series],
    snapshot: Snapshot,
    replaced_rows: pl.Series,
) -> pl.DataFrame:
    """Return `rows` with its missing cells copied from the non-null `replaced_rows`."""
    is_replacement = replaced_rows.is_not_null()
    if not (missing_masks and is_replacement.any()):
        return rows
    schema = pl.Schema({name: rows.schema[name] for name in missing_masks})
    stored_rows = cast_to_schema(snapshot.take_rows(replaced_rows.drop_nulls().to_numpy()), schema)
    stored_indices = (is_replacement.cum_sum().cast(pl.Int64) - 1).set(~is_replacement, None)
    columns = rows.to_dict()
    for stored_cells in stored_rows:
        name = stored_cells.name
        # Polars would parse a name such as ^a$ as a regular expression.
        inherited_cells = stored_cells.alias("").gather(stored_indices)
        columns[name] = inherited_cells.zip_with(missing_masks[name], rows[name])
    return pl.DataFrame(columns)


def _check_searched_columns(
    batch: pl.DataFrame, rows: pl.DataFrame, snapshot: Snapshot, replaced_rows: pl.Series
) -> None:
    """Raise unless `batch`, which has a new row, supplies every searched column."""
    try:
        for name in snapshot.settings.on:
            find_column(batch, name)
    except ValueError as error:
        if snapshot.settings.id is None:
            raise
        row_index = int(np.argmax(replaced_rows.is_null().to_numpy()))
        message = Message(
            "{error} It is required because row {row_index} has the new id {row_id!r}.",
            error=error,
            row_index=row_index,
            row_id=rows[snapshot.settings.id][row_index],
        )
        raise ValueError(message) from None


def _embed_rows(
    rows: pl.DataFrame,
    snapshot: Snapshot,
    replaced_rows: pl.Series,
    reuse_mask: Array,
    embed: RowEmbedder,
) -> Array:
    """Return the stored embedding of each row in `reuse_mask`, and a new one for the others."""
    if not reuse_mask.any():
        return embed(rows)
    stored_embeddings = snapshot.take_vectors(replaced_rows.filter(reuse_mask).to_numpy())
    if reuse_mask.all():
        return stored_embeddings
    assert snapshot.settings.model is not None
    new_embeddings = snapshot.settings.model.conform_dimensions(embed(rows.filter(~reuse_mask)))
    embeddings = np.zeros((len(rows), new_embeddings.shape[1]), np.float32)
    embeddings[~reuse_mask] = new_embeddings
    if stored_embeddings.any():  # all-zero rows may predate the model's dimension count
        embeddings[reuse_mask] = stored_embeddings
    return embeddings


def _find_unchanged_paths(
    rows: pl.DataFrame, snapshot: Snapshot, replaced_rows: pl.Series
) -> Array:
    """Return a mask of the rows that have the same image path as the rows that they replace."""
    if snapshot.settings.kind != "image" or not replaced_rows.count():
        return np.zeros(len(rows), np.bool_)
    (name,) = snapshot.settings.on
    stored_paths = snapshot.table[name].alias("").gather(replaced_rows).cast(pl.String)
    return (stored_paths == rows[name].alias("").cast(pl.String)).fill_null(False).to_numpy()


def _locate_stored_images(
    rows: pl.DataFrame, snapshot: Snapshot, is_stored: Array
) -> tuple[pl.DataFrame, Array]:
    """Return the paths to open, and a mask of the stored paths whose files no longer exist."""
    (name,) = snapshot.settings.on
    paths = to_text_list(rows[name])
    is_missing = np.zeros(len(rows), np.bool_)
    for index in np.flatnonzero(is_stored):
        path = (snapshot.base_directory or Path()) / paths[index]
        paths[index] = str(path)
        is_missing[index] = not path.is_file()
    return pl.Series(name, paths, pl.String).to_frame(), is_missing


def _protect_stored_images(
    rows: pl.DataFrame,
    snapshot: Snapshot,
    replaced_rows: pl.Series,
    indices: Array,
    embeddings: Array,
) -> None:
    """Copy the stored embedding into `embeddings` for each now unreadable image in `indices`.

    Raises if a relative path may have named a different file when it was stored.
    """
    stored_embeddings = snapshot.take_vectors(replaced_rows.gather(indices).to_numpy())
    was_readable = stored_embeddings.any(axis=1)
    if not was_readable.any():
        return
    indices, stored_embeddings = indices[was_readable], stored_embeddings[was_readable]
    is_unreadable = ~embeddings[indices].any(axis=1)
    embeddings[indices[is_unreadable]] = stored_embeddings[is_unreadable]
    if snapshot.base_directory is None:
        (name,) = snapshot.settings.on
        paths = to_text_list(rows[indices][name])
        scores = cosine(embeddings[indices], stored_embeddings)
        is_revision = scores >= file_ids.MIN_IMAGE_REVISION_SCORE
        is_revision |= np.array([Path(path).is_absolute() for path in paths])
        if (index := file_ids.find_unrelated_file(is_revision)) is not None:
            raise file_ids.create_collision_error(paths[index])
