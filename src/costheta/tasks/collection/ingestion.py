"""Adding a dataset's rows to a snapshot: for a new collection, a copy or an upsert."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from costheta._typing import Array
from costheta.datasets.dataset import Dataset, DatasetStream
from costheta.datasets.selection import resolve_column_weights
from costheta.encoders.registry import check_kind
from costheta.encoders.text.analysis import TextAnalyzer
from costheta.engine.progress import ProgressCallback
from costheta.tables.columns import find_column
from costheta.tables.frames import Table
from costheta.tables.texts import check_ids
from costheta.tables.vectors import find_vector_columns
from costheta.tasks.collection import changes
from costheta.tasks.collection.changes import SegmentMerger
from costheta.tasks.collection.embedding import Embedder, ModelProvider
from costheta.tasks.collection.settings import CollectionSettings
from costheta.tasks.collection.snapshot import Snapshot
from costheta.tasks.collection.source_reader import SnapshotDataset, SourceReader

# The parameters of `Collection` that determine its settings.
DEFAULT_OPTIONS: Mapping[str, Any] = {
    "on": None,
    "id": None,
    "kind": None,
    "model": None,
    "language": "english",
    "stem": None,
    "stop_words": None,
    "on_zero": "raise",
}


def get_embedder(snapshot: Snapshot, model_provider: ModelProvider) -> Embedder:
    """Return the verified embedder of a collection that has a model."""
    settings = snapshot.settings
    assert settings.model is not None
    return model_provider.get_embedder(settings.model, settings.on, snapshot.sample_embedded_rows)


class SnapshotBuilder:
    """Builds the first snapshot of a collection.

    `options` has those of `DEFAULT_OPTIONS` that the caller gave. If `dataset` starts with a
    collection, its settings replace the defaults.
    """

    def __init__(
        self, dataset: Dataset, options: Mapping[str, Any], on_progress: ProgressCallback | None
    ) -> None:
        self._dataset, self._given_options, self._on_progress = dataset, options, on_progress
        self._options = {**DEFAULT_OPTIONS, **options}
        check_kind(self._options["kind"])
        self._analyzer = TextAnalyzer.from_options(
            language=self._options["language"],
            stem=self._options["stem"],
            stop_words=self._options["stop_words"],
        )
        self.model_provider = ModelProvider(self._options["model"])

    def build_snapshot(self, merge: SegmentMerger, is_streamed: bool = True) -> Snapshot:
        """Read and encode every row. Unless `is_streamed`, all rows decide the default columns."""
        name, parts = self._dataset.name, self._dataset.iter_parts()
        first_parts = list(itertools.islice(parts, 1))
        if first_parts and isinstance(first_parts[0], SnapshotDataset):
            snapshot = self._copy_collection(first_parts[0], merge)
            return self._append_rows(snapshot, DatasetStream(name, parts), merge)
        options = self._options
        dataset = DatasetStream(name, itertools.chain(first_parts, parts))
        reader = SourceReader(dataset, options["kind"], None)
        first_batch, batches = _peek_first_batch(reader.iter_batches(is_streamed))
        settings = CollectionSettings.from_options(
            _create_sample(reader.current_part, first_batch),
            on=options["on"],
            id=options["id"],
            kind=reader.kind or "text",
            analyzer=self._analyzer,
            on_zero=options["on_zero"],
            model_provider=self.model_provider,
        )
        if settings.kind == "image":
            reader.adopt_image_directory(first_batch[next(iter(settings.on))])
        empty_snapshot = Snapshot(settings, first_batch.schema)
        return upsert_from_reader(
            empty_snapshot, reader, batches, merge, self.model_provider, self._on_progress
        )

    def _copy_collection(self, source: SnapshotDataset, merge: SegmentMerger) -> Snapshot:
        """Index the rows again. The embeddings are reused unless `on`, `kind` or `model` differ."""
        snapshot, options = source.snapshot, self._given_options
        stored = snapshot.settings
        on = options.get("on") or source.default_columns or stored.on
        on = resolve_column_weights(source.schema_frame, on)
        id_column = options.get("id", stored.id)
        kind = options.get("kind") or stored.kind or "text"
        analyzer = self._override_analyzer(stored.analyzer)
        keeps_model = self.model_provider.model is None and kind == stored.kind
        reuses_embeddings = keeps_model and stored.model is not None and list(on) == list(stored.on)
        first_batch, batches = _peek_first_batch(snapshot.iter_frames(reuses_embeddings))
        if reuses_embeddings:
            self.model_provider = ModelProvider(source.model)
            id_column = id_column and find_column(source.schema_frame, id_column)
            settings = replace(stored, on=on, id=id_column, analyzer=stored.analyzer and analyzer)
        else:
            if keeps_model and stored.model and not find_vector_columns(first_batch[list(on)]):
                model = stored.model.get_reloadable_name() if source.model is None else source.model
                self.model_provider = ModelProvider(model)
            settings = CollectionSettings.from_options(
                _create_sample(source, first_batch),
                on=on,
                id=id_column,
                kind=kind,
                analyzer=analyzer,
                on_zero=options.get("on_zero", source.on_zero or "raise"),
                model_provider=self.model_provider,
            )
        empty_snapshot = replace(
            snapshot, settings=settings, segments=(), live_mask=None, min_next_row=snapshot.next_row
        )
        return _upsert_batches(
            empty_snapshot,
            batches,
            merge,
            self.model_provider,
            source.locate_images,
            self._on_progress,
        )

    def _append_rows(self, snapshot: Snapshot, dataset: Dataset, merge: SegmentMerger) -> Snapshot:
        """Return `snapshot` with the rows of `dataset`, none of which may replace a row."""
        reader = SourceReader(dataset, snapshot.settings.kind or "text", snapshot)
        snapshot = upsert_from_reader(
            snapshot, reader, reader.iter_batches(), merge, self.model_provider, self._on_progress
        )
        if snapshot.live_row_count < snapshot.stored_row_count:
            assert snapshot.settings.id is not None
            check_ids(snapshot.table[snapshot.settings.id])  # raises, and names the duplicate
        return snapshot

    def _override_analyzer(self, stored: TextAnalyzer | None) -> TextAnalyzer:
        analyzer, options = self._analyzer, self._given_options
        if stored is None:
            return analyzer
        stop_words = (analyzer if "stop_words" in options else stored).stop_words
        has_language = "language" in options or options.get("stem")
        analyzer = analyzer if has_language else stored
        stemmer = None if options.get("stem") is False else analyzer.stemmer
        return replace(analyzer, stemmer=stemmer, stop_words=stop_words)


def upsert_from_reader(
    snapshot: Snapshot,
    reader: SourceReader,
    batches: Iterable[pl.DataFrame],
    merge: SegmentMerger,
    model_provider: ModelProvider,
    on_progress: ProgressCallback | None,
) -> Snapshot:
    """Return `snapshot` with the `batches` of `reader` added."""

    def locate_images(paths: list[str]) -> list[Any]:
        return reader.current_part.locate_images(paths)

    if snapshot.settings.kind == "image":
        (column,) = snapshot.settings.on
        batches = (reader.qualify_image_paths(batch, column) for batch in batches)
    snapshot = _upsert_batches(snapshot, batches, merge, model_provider, locate_images, on_progress)
    return replace(snapshot, base_directory=reader.base_directory)


def _upsert_batches(
    snapshot: Snapshot,
    batches: Iterable[pl.DataFrame],
    merge: SegmentMerger,
    model_provider: ModelProvider,
    locate_images: Callable[[list[str]], list[Any]],
    on_progress: ProgressCallback | None,
) -> Snapshot:
    def embed_rows(rows: pl.DataFrame) -> Array:
        return get_embedder(snapshot, model_provider).embed_rows(rows, on_progress, locate_images)

    embed = embed_rows if snapshot.settings.model else None
    return changes.upsert_rows(snapshot, batches, merge, embed)


def _peek_first_batch(
    batches: Iterator[pl.DataFrame],
) -> tuple[pl.DataFrame, Iterator[pl.DataFrame]]:
    """Return the first non-empty batch, or else the first, and an iterator over all rows."""
    if (first_batch := next(batches, None)) is None:
        raise ValueError("There are no tables to build from. Pass one, even if it is empty.")
    if not len(first_batch):
        first_batch = next(filter(len, batches), first_batch)
    return first_batch, itertools.chain([first_batch], batches)


def _create_sample(dataset: Dataset, first_batch: pl.DataFrame) -> Dataset:
    """Return `first_batch` as a dataset with the default columns and directories of `dataset`."""
    sample = Dataset(dataset.name, Table(first_batch))
    sample.kind, sample.default_columns = dataset.kind, dataset.default_columns
    sample.base_directory = dataset.base_directory
    sample.fallback_directory = dataset.fallback_directory
    return sample
