"""Reading the rows of one change, with ids that cannot collide with those of other files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.datasets.dataset import PATH_COLUMN, ROW_COLUMN, TEXT_COLUMN, VECTOR_COLUMN, Dataset
from costheta.tables.columns import find_matching_columns
from costheta.tables.frames import FrameConverter, iter_frame_batches
from costheta.tables.texts import to_text_list
from costheta.tasks.collection import file_ids
from costheta.tasks.collection.snapshot import Snapshot

_DOCUMENT_SCHEMA = {PATH_COLUMN: pl.String(), TEXT_COLUMN: pl.String()}


class SnapshotDataset(Dataset):
    """A collection as the source of a task."""

    def __init__(
        self,
        name: str,
        collection: Any,
        snapshot: Snapshot,
        to_native_frame: FrameConverter,
        model: Any,
    ) -> None:
        super().__init__(name)
        self.collection, self.snapshot, self.to_native_frame = collection, snapshot, to_native_frame
        self.model = model  # the argument that the collection was built or opened with
        settings = snapshot.settings
        self.kind, self.default_columns, self.id_column = settings.kind, settings.on, settings.id
        self.base_directory = snapshot.base_directory
        if settings.vector_columns is not None:
            self.on_zero = settings.on_zero

    def __len__(self) -> int:
        return self.snapshot.live_row_count

    def _read_frame(self) -> pl.DataFrame:
        return self.snapshot.take_rows(np.flatnonzero(self.snapshot.copy_live_mask()))

    @property
    def schema_frame(self) -> pl.DataFrame:
        return pl.DataFrame(schema=self.snapshot.schema)

    def iter_batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        return self.snapshot.iter_frames(with_embeddings=False)


class SourceReader:
    """Reads a dataset for the collection `target`, or for a new one if that is `None`.

    `kind` is final after the first batch, and `base_directory` after the last.
    """

    def __init__(self, dataset: Dataset, kind: str | None, target: Snapshot | None) -> None:
        self._dataset, self.kind, self._target = dataset, kind, target
        self._image_ids: file_ids.ImageIdIndex | None = None  # built once for all parts
        self.current_part = dataset  # the part that the latest batch came from
        self.base_directory = target.base_directory if target else None

    def iter_batches(self, is_streamed: bool = True) -> Iterator[pl.DataFrame]:
        """Yield the rows in batches. Unless `is_streamed`, each table is a single batch."""
        next_row = self._target.next_row if self._target else 0
        for part in self._dataset.iter_parts():
            self.current_part, self.kind = part, self.kind or part.kind
            for batch in self._read_part(part, next_row, is_streamed):
                next_row += len(batch)
                yield batch

    def adopt_image_directory(self, paths: pl.Series) -> None:
        """Set the base directory of a new collection of images, whose first cells are `paths`."""
        if self.base_directory is None:
            directory = self.current_part.find_image_base_directory(to_text_list(paths))
            self.base_directory = directory or Path.cwd()

    def qualify_image_paths(self, batch: pl.DataFrame, column: str) -> pl.DataFrame:
        """Make each path of a table file absolute if the base directory would misplace it."""
        part, base = self.current_part, self.base_directory or Path.cwd()
        names = find_matching_columns(batch, column)
        if part.fallback_directory is None or len(names) != 1:
            return batch
        cells, is_changed = batch[names[0]].cast(pl.String).to_list(), False
        texts = to_text_list(batch[names[0]])
        for index, (text, path) in enumerate(zip(texts, part.locate_images(texts), strict=True)):
            if path in (text, text.strip()) and self._target is not None:
                continue  # it may be a stored id, which is relative to the base directory
            real_path = os.path.realpath(path)
            if os.path.isfile(real_path) and real_path != os.path.realpath(base / text.strip()):  # noqa: PTH113
                cells[index], is_changed = Path(path).absolute().as_posix(), True
        return batch.with_columns(pl.Series(names[0], cells, pl.String)) if is_changed else batch

    def _read_part(
        self, part: Dataset, first_row: int, is_streamed: bool
    ) -> Iterator[pl.DataFrame]:
        if isinstance(part, SnapshotDataset):
            return self._read_collection(part, first_row)
        if part.layout == "images":
            frame = self._assign_image_ids(part.frame, Path.cwd())
        elif part.layout == "documents" and part.directory is not None:
            self._check_accepts_documents(part)
            frame = self._assign_document_ids(part.frame, part.directory.resolve())
        elif is_streamed or not part.has_columns:
            return part.iter_batches(first_row)
        else:
            frame = part.read_full_frame().rechunk()
        return iter_frame_batches(frame) if is_streamed else iter([frame])

    def _check_accepts_documents(self, part: Dataset) -> None:
        if self.kind == "image":
            raise ValueError(f"{part.name} contains documents. Add it to a collection of text.")

    def _read_collection(self, part: SnapshotDataset, first_row: int) -> Iterator[pl.DataFrame]:
        source, target = part.snapshot, self._target
        with_embeddings = target is not None and source.settings.has_same_embeddings(
            target.settings
        )
        batches = source.iter_frames(with_embeddings)
        if _contains_documents(source):
            self._check_accepts_documents(part)
            # Whether two directories are the same is decided from all their files.
            documents = pl.concat(batches, how="diagonal")
            yield self._assign_document_ids(documents, source.base_directory)
            return
        is_renumbered = _contains_numbered_vectors(source) and (
            target is None or _contains_numbered_vectors(target)
        )
        for batch in batches:
            if self.kind == "image" and source.settings.id == PATH_COLUMN:
                batch = self._assign_image_ids(batch, source.base_directory or Path.cwd())
            elif is_renumbered:
                row_numbers = np.arange(first_row, first_row + len(batch))
                batch = batch.with_columns(pl.Series(ROW_COLUMN, row_numbers))
                first_row += len(batch)
            yield batch

    def _assign_image_ids(self, images: pl.DataFrame, source_base: Path) -> pl.DataFrame:
        """Return `images`, whose `path` is relative to `source_base`, with the target's ids."""
        target = self._target
        if target is None or not target.live_row_count:
            self.base_directory = self.base_directory or Path.cwd()
        base = self.base_directory or Path.cwd()
        paths = images[PATH_COLUMN]
        if not source_base == base == Path.cwd():  # a new image is opened by its id
            paths = file_ids.rebase_paths(paths, source_base, None)
        if target is not None and target.settings.id == PATH_COLUMN:
            if self._image_ids is None:
                stored_ids = target.live_table[PATH_COLUMN].cast(pl.String)
                self._image_ids = file_ids.ImageIdIndex(stored_ids, base)
            paths = self._image_ids.reuse_ids(paths)
        return images.with_columns(paths)

    def _assign_document_ids(
        self, documents: pl.DataFrame, source_base: Path | None
    ) -> pl.DataFrame:
        """Return `documents`, whose `path` is relative to `source_base`, with the target's ids."""
        target, base = self._target, self.base_directory
        if target is None or not target.live_row_count:
            self.base_directory = base or source_base
        elif _contains_documents(target) and not (source_base and base and base.is_dir()):
            # A location is unknown, or the base directory is gone: compare the contents instead.
            shared_paths, is_revision = _compare_documents(documents, target)
            unrelated_index = file_ids.find_unrelated_file(is_revision)
            if unrelated_index is None and 2 * len(shared_paths) > target.live_row_count:
                self.base_directory = source_base or base
            elif unrelated_index is not None and not (source_base and base):
                raise file_ids.create_collision_error(shared_paths[unrelated_index])
        if source_base is None or self.base_directory is None:
            return documents
        paths = file_ids.rebase_paths(documents[PATH_COLUMN], source_base, self.base_directory)
        return documents.with_columns(paths)


def _contains_documents(snapshot: Snapshot) -> bool:
    has_columns = all(
        snapshot.schema.get(name) == dtype for name, dtype in _DOCUMENT_SCHEMA.items()
    )
    return has_columns and snapshot.settings.id == PATH_COLUMN and snapshot.settings.kind != "image"


def _contains_numbered_vectors(snapshot: Snapshot) -> bool:
    """Return whether it was built from matrices, whose ids are only positions."""
    is_matrix = list(snapshot.schema) == [ROW_COLUMN, VECTOR_COLUMN]
    return is_matrix and snapshot.settings.id == ROW_COLUMN


def _compare_documents(documents: pl.DataFrame, target: Snapshot) -> tuple[pl.Series, Array]:
    """Return the paths that `target` has too, and whether each is a revision of the stored text."""
    stored = target.live_table.select(PATH_COLUMN, stored_text=TEXT_COLUMN)
    shared = documents[PATH_COLUMN, TEXT_COLUMN].join(stored, PATH_COLUMN, maintain_order="left")
    overlaps = map(file_ids.compute_word_overlap, shared[TEXT_COLUMN], shared["stored_text"])
    return shared[PATH_COLUMN], np.fromiter(overlaps, float) >= file_ids.MIN_TEXT_REVISION_SCORE
