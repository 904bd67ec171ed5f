"""`Collection`: a table that is indexed for search, accepts changes, and can be saved."""

import copy
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from costheta._typing import (
    Array,
    ColumnSelector,
    FilterLike,
    ImageLike,
    ModelLike,
    PathLike,
    SourceLike,
    SupportsFrame,
    VectorsLike,
)
from costheta.datasets.dataset import Dataset
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.engine.progress import ProgressCallback
from costheta.errors import ParameterError
from costheta.storage.filesystem import expand_user
from costheta.storage.store import is_saved_directory
from costheta.tables.columns import append_source_columns, build_hits_frame
from costheta.tables.frames import FrameConverter
from costheta.tasks.collection import changes
from costheta.tasks.collection.changes import SegmentMerger
from costheta.tasks.collection.embedding import ModelProvider
from costheta.tasks.collection.ingestion import (
    DEFAULT_OPTIONS,
    SnapshotBuilder,
    get_embedder,
    upsert_from_reader,
)
from costheta.tasks.collection.searching import SearchResult, SnapshotSearcher
from costheta.tasks.collection.snapshot import Snapshot
from costheta.tasks.collection.source_reader import SnapshotDataset, SourceReader
from costheta.tasks.collection.storage_backends import DirectoryBackend, MemoryBackend
from costheta.validation.checks import OnZero

type RowIds = str | int | Iterable[str | int]
type QueriesLike = (
    str | ImageLike | Iterable[str | ImageLike] | VectorsLike | Mapping[str, VectorsLike]
)


class Upserted(NamedTuple):
    """The result of `Collection.upsert`.

    Attributes:
        added: The number of rows with new ids.
        replaced: The number of rows that replaced one with the same id.
    """

    added: int
    replaced: int


class Collection[Frame: SupportsFrame = pl.DataFrame]:
    """A table that is indexed for many searches. It is safe to share between threads.

    Args:
        table: A table, a directory of documents or images, an array of vectors or a list of texts.
            Results have its frame type. If it is another collection, that one's settings replace
            the defaults of the parameters below.
        on: A column, a list of columns or a mapping of their weights, all of text or all of
            vectors. By default, every column of words, or else the column of vectors.
        id: The column that identifies the rows. Without one, a row's id is its position.
        kind: "image" if `on` has the paths of images. By default, the source determines it.
        model: An embedding model: a hub name, a directory, or a function from a list to an array.
            Text is then searched both lexically and by its embedding.
        language: The language of the stemmer and of the down-weighted common words, or `None`.
        stem: Whether to stem words. By default, if there is a language.
        stop_words: Words to ignore, or the name of a language for its common words.
        on_zero: Whether a zero vector raises, has no hits ("skip") or scores 0 ("zero").
        encoding: The encoding of text files. By default it is detected.
        progress: Called periodically with the fraction of the rows that are embedded.

    Raises:
        ValueError: If the source cannot be read, a column does not exist, or the ids are not
            unique.

    Examples:
        >>> import costheta as ct
        >>> ct.Collection(["steel kettle", "hiking boots"])
        Collection(rows=2, on={'text': 1.0}, id=None)
    """

    def __init__(
        self,
        table: SourceLike[Frame],
        *,
        on: ColumnSelector | None = None,
        id: str | None = None,
        kind: str | None = None,
        model: ModelLike | None = None,
        language: str | None = "english",
        stem: bool | None = None,
        stop_words: str | Iterable[str] | None = None,
        on_zero: OnZero = "raise",
        encoding: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        options = _select_given_options(on, id, kind, model, language, stem, stop_words, on_zero)
        dataset = load_source(table, encoding, kind)
        builder = SnapshotBuilder(dataset, options, progress)
        backend = MemoryBackend(builder.build_snapshot(changes.merge_in_memory, is_streamed=False))
        backend.apply_change(lambda snapshot, _: snapshot, is_full_compaction=False)
        self._initialize(backend, dataset.to_native_frame, builder.model_provider)
        self._searcher.prepare_segments()

    def _initialize(
        self,
        backend: MemoryBackend | DirectoryBackend,
        to_native_frame: FrameConverter,
        model_provider: ModelProvider,
    ) -> None:
        self._backend, self._searcher = backend, SnapshotSearcher(backend.snapshot)
        self._to_native_frame, self._model_provider = to_native_frame, model_provider
        self._lock = threading.Lock()

    @classmethod
    def _from_directory(
        cls, backend: DirectoryBackend, model_provider: ModelProvider
    ) -> "Collection[pl.DataFrame]":
        collection: Any = cls.__new__(cls)
        collection._initialize(backend, pl.DataFrame.clone, model_provider)
        return collection

    def __getstate__(self) -> Any:
        return copy.copy(self._backend), self._to_native_frame, self._model_provider

    def __setstate__(self, state: Any) -> None:
        self._initialize(*state)

    def __costheta_dataset__(self, name: str) -> Dataset:
        snapshot, model = self._searcher.snapshot, self._model_provider.model
        return SnapshotDataset(name, self, snapshot, self._to_native_frame, model)

    @classmethod
    def open(cls, path: PathLike, *, model: ModelLike | None = None) -> "Collection[pl.DataFrame]":
        """Open a saved collection at its latest commit. Each change is then committed there.

        Args:
            path: The collection's directory.
            model: The collection's model, if it is a function or has moved. It must reproduce the
                stored vectors.

        Returns:
            The collection. Its results are Polars frames.

        Raises:
            DamagedError: If a file is missing, truncated or modified.
            ValueError: If `path` is not a saved collection, or `model` is not its model.

        Examples:
            >>> import pathlib, tempfile
            >>> import costheta as ct
            >>> directory = pathlib.Path(tempfile.mkdtemp())
            >>> ct.Collection(["steel kettle", "hiking boots"]).save(directory)
            >>> len(ct.Collection.open(directory))
            2
        """
        backend, model_provider = DirectoryBackend.open_directory(path), ModelProvider(model)
        if model is not None:
            if backend.snapshot.settings.model is None:
                raise ParameterError(
                    "{directory} was built with no model. Omit {model}, or build it again.",
                    directory=path,
                )
            get_embedder(backend.snapshot, model_provider)
        return cls._from_directory(backend, model_provider)

    @classmethod
    def create(
        cls,
        path: PathLike,
        table: SourceLike[SupportsFrame],
        *,
        on: ColumnSelector | None = None,
        id: str | None = None,
        kind: str | None = None,
        model: ModelLike | None = None,
        language: str | None = "english",
        stem: bool | None = None,
        stop_words: str | Iterable[str] | None = None,
        on_zero: OnZero = "raise",
        replace: bool = False,
        encoding: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> "Collection[pl.DataFrame]":
        """Build a collection directly in a directory, one batch at a time, and open it.

        Args:
            path: A new or empty directory.
            table: Any source of `Collection`. Parquet and `.npy` files, a lazy frame and an
                iterable of tables are streamed, so they need not fit in memory. If it is another
                collection, that one's settings replace the defaults of the parameters below.
            on: A column, a list of columns or a mapping of their weights, all of text or all of
                vectors. By default, the first batch's columns of words, or else of vectors.
            id: The column that identifies the rows. Without one, a row's id is its position.
            kind: "image" if `on` has the paths of images. By default, the source determines it.
            model: An embedding model: a hub name, a directory, or a function from a list to an
                array.
            language: The language of the stemmer and of the down-weighted common words, or `None`.
            stem: Whether to stem words. By default, if there is a language.
            stop_words: Words to ignore, or the name of a language for its common words.
            on_zero: Whether a zero vector raises, has no hits ("skip") or scores 0 ("zero").
            replace: Whether to replace a collection that `path` already contains.
            encoding: The encoding of text files. By default it is detected.
            progress: Called periodically with the embedded fraction of the current batch.

        Returns:
            The saved collection. Its results are Polars frames.

        Raises:
            ValueError: If `path` is not empty, the source cannot be read, a column does not exist,
                or the ids are not unique.

        Examples:
            >>> import tempfile
            >>> import costheta as ct
            >>> ct.Collection.create(tempfile.mkdtemp(), ["steel kettle", "hiking boots"])
            Collection(rows=2, on={'text': 1.0}, id=None)
        """
        options = _select_given_options(on, id, kind, model, language, stem, stop_words, on_zero)
        dataset = load_source(table, encoding, kind)
        return cls._from_directory(*run_index(path, dataset, options, replace, progress))

    def save(self, path: PathLike, *, replace: bool = False) -> None:
        """Write the collection to a directory. Each change is then committed there.

        Args:
            path: A new or empty directory.
            replace: Whether to replace another collection that `path` contains.

        Raises:
            ValueError: If `path` is not empty, and cannot be replaced.

        Examples:
            >>> import tempfile
            >>> import costheta as ct
            >>> collection = ct.Collection(["steel kettle", "hiking boots"])
            >>> collection.save(tempfile.mkdtemp())
            >>> collection.path.is_dir()
            True
        """
        with self._lock:
            target, current = expand_user(path), self.path
            if (
                current
                and current.exists()
                and is_saved_directory(target)
                and target.samefile(current)
            ):
                return
            snapshot = self._backend.snapshot
            self._backend = DirectoryBackend.create_directory(
                path, lambda _: snapshot, replace, current
            )
            self._searcher = SnapshotSearcher(self._backend.snapshot)

    def upsert(
        self,
        table: SourceLike[SupportsFrame],
        *,
        encoding: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> Upserted:
        """Add rows, replacing those with the same ids, in one atomic change.

        A replaced row keeps its cells in the columns that `table` lacks.

        Args:
            table: Any source of `Collection`. It needs the id column and, for new ids, the
                searched columns.
            encoding: The encoding of text files. By default it is detected.
            progress: Called periodically with the embedded fraction of the current batch.

        Returns:
            The numbers of `added` and `replaced` rows.

        Raises:
            ValueError: If a needed column is missing, an id is repeated, or a cell does not fit
                its column. The collection is then unchanged.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> shop = ct.Collection(pl.DataFrame({"sku": [1], "title": ["kettle"]}), id="sku")
            >>> shop.upsert(pl.DataFrame({"sku": [1, 2], "title": ["steel kettle", "boots"]}))
            Upserted(added=1, replaced=1)
        """
        result = Upserted(0, 0)

        def add_rows(old: Snapshot, merge: SegmentMerger) -> Snapshot:
            nonlocal result
            kind = old.settings.kind or "text"
            can_replace = bool(old.settings.id and old.live_row_count)
            reader = SourceReader(load_source(table, encoding, kind, can_replace), kind, old)
            new = upsert_from_reader(
                old, reader, reader.iter_batches(), merge, self._model_provider, progress
            )
            added_count = new.live_row_count - old.live_row_count
            result = Upserted(
                added_count, new.stored_row_count - old.stored_row_count - added_count
            )
            return new

        self._apply_change(add_rows)
        return result

    def delete(self, ids: RowIds, *, missing_ok: bool = False) -> int:
        """Delete rows by id, in one atomic change.

        Args:
            ids: One id, or many.
            missing_ok: Whether to ignore the ids that no row has.

        Returns:
            The number of deleted rows.

        Raises:
            ValueError: If the collection has no id column, or no row has one of `ids`.

        Examples:
            >>> import polars as pl
            >>> import costheta as ct
            >>> shop = ct.Collection(pl.DataFrame({"sku": [1], "title": ["kettle"]}), id="sku")
            >>> shop.delete([1, 2], missing_ok=True)
            1
        """
        deleted_count = 0

        def delete_rows(old: Snapshot, _: SegmentMerger) -> Snapshot:
            nonlocal deleted_count
            if old.settings.id is None:
                raise ParameterError(
                    "This collection has no id column. To delete rows, build it with {id}."
                )
            new = changes.delete_rows(old, old.find_row_indices(ids, missing_ok))
            deleted_count = old.live_row_count - new.live_row_count
            return new

        self._apply_change(delete_rows)
        return deleted_count

    def compact(self) -> None:
        """Erase deleted rows and merge the segments.

        Every change compacts enough to keep searches fast, so this is needed only for erasure.

        Raises:
            OSError: If an obsolete file cannot be erased.

        Examples:
            >>> import costheta as ct
            >>> collection = ct.Collection(["steel kettle", "hiking boots"])
            >>> collection.compact()
            >>> collection.info()["deleted_rows"]
            0
        """
        self._apply_change(lambda snapshot, _: snapshot, is_full_compaction=True)

    def refresh(self) -> None:
        """Load the commits of other writers. Every change does so too.

        Raises:
            DamagedError: If a new file is missing, truncated or modified.

        Examples:
            >>> import tempfile
            >>> import costheta as ct
            >>> reader = ct.Collection.create(tempfile.mkdtemp(), ["steel kettle"])
            >>> _ = ct.Collection.open(reader.path).upsert(["hiking boots"])
            >>> reader.refresh()
            >>> len(reader)
            2
        """
        with self._lock:
            self._set_snapshot(self._backend.refresh_snapshot())

    def verify(self) -> None:
        """Check every saved file against its checksum.

        Raises:
            DamagedError: If a file is missing, truncated or modified.
            ValueError: If the collection is not saved.

        Examples:
            >>> import tempfile
            >>> import costheta as ct
            >>> ct.Collection.create(tempfile.mkdtemp(), ["steel kettle"]).verify()
        """
        self._backend.verify_checksums()

    def _apply_change(
        self, change: changes.SnapshotChange, is_full_compaction: bool = False
    ) -> None:
        with self._lock:
            try:
                self._backend.apply_change(change, is_full_compaction)
            finally:  # erasing files can fail after the commit
                self._set_snapshot(self._backend.snapshot)

    def _set_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot is not self._searcher.snapshot:
            self._searcher = SnapshotSearcher(snapshot)

    def __len__(self) -> int:
        return self._searcher.snapshot.live_row_count

    def __repr__(self) -> str:
        return f"Collection(rows={len(self)}, on={self.on}, id={self.id!r})"

    @property
    def on(self) -> dict[str, float]:
        """The searched columns, and their weights."""
        return dict(self._searcher.snapshot.settings.on)

    @property
    def id(self) -> str | None:
        """The id column, if there is one."""
        return self._searcher.snapshot.settings.id

    @property
    def holds_text(self) -> bool:
        """Whether the searched columns contain text."""
        return self._searcher.snapshot.settings.kind == "text"

    @property
    def holds_photos(self) -> bool:
        """Whether the searched column contains the paths of images."""
        return self._searcher.snapshot.settings.kind == "image"

    @property
    def blank_rows(self) -> int:
        """The number of rows that have no word, vector or readable image, and so match nothing."""
        return self._searcher.snapshot.missing_row_count

    @property
    def path(self) -> Path | None:
        """The directory to which changes are committed, if there is one."""
        return self._backend.path

    @property
    def base_directory(self) -> Path | None:
        """The directory to which the paths of its documents or images are relative, if known."""
        return self._searcher.snapshot.base_directory

    def info(self) -> dict[str, Any]:
        """Describe the collection.

        Returns:
            The keys `rows`, `columns`, `on`, `id`, `segments` and `deleted_rows`; whichever of
            `words`, `vectors` and `model` apply; and for a saved collection `format` and `bytes`.

        Examples:
            >>> import costheta as ct
            >>> ct.Collection(["steel kettle", "hiking boots"]).info()["columns"]
            {'text': 'String'}
        """
        with self._lock:
            snapshot = self._backend.snapshot
            settings = snapshot.settings.to_json()
            if record := snapshot.settings.model:
                settings["model"] = {
                    "kind": record.kind,
                    "name": record.display_name,
                    "width": record.dimension_count,
                }
            return {
                "rows": snapshot.live_row_count,
                "columns": {name: str(dtype) for name, dtype in snapshot.schema.items()},
                **settings,
                "segments": len(snapshot.segments),
                "deleted_rows": snapshot.stored_row_count - snapshot.live_row_count,
                **self._backend.get_storage_info(),
            }

    def to_frame(self, *, vectors: bool = True) -> Frame:
        """Return every row, in the order of their last writes.

        Args:
            vectors: Whether to include the searched columns of vectors.

        Returns:
            A frame of the type that the collection was built from.

        Examples:
            >>> import costheta as ct
            >>> ct.Collection(["steel kettle", "hiking boots"]).to_frame().rows()
            [('steel kettle',), ('hiking boots',)]
        """
        snapshot = self._searcher.snapshot
        if vectors or snapshot.settings.vector_columns is None:
            return self._to_native_frame(snapshot.take_rows(snapshot.copy_live_mask().nonzero()[0]))
        return self._to_native_frame(snapshot.live_table.drop(list(self.on)))

    def search(
        self,
        queries: QueriesLike,
        *,
        k: int | None = 10,
        min_score: float | None = None,
        where: FilterLike | None = None,
        meaning: float | None = None,
        typos: bool = True,
        explain: bool = False,
        progress: ProgressCallback | None = None,
    ) -> Frame:
        """Find the rows that are most similar to each query.

        Args:
            queries: One text, vector or image, or many. For several columns of vectors, it may be
                a mapping from each column to its own queries.
            k: The maximum number of hits for a query, or `None` for no limit.
            min_score: The lowest score of a hit. In a lexical search, a score of 0 is never one.
            where: The rows that may be hits, as in `{"brand": ["LG", "Sony"], "price": {"<": 99}}`,
                or as a Polars expression or a boolean for each row.
            meaning: For text with a model, the weight of the embedding's cosine in the score: 0.5
                by default, 1 for the model alone and 0 for words alone.
            typos: Whether a query word that no row contains also matches the nearest indexed words.
            explain: Whether to add the column `why`, with each word's contribution to the score.
            progress: Called periodically with the completed fraction.

        Returns:
            A frame with a row for each hit: `query` (its index), `rank` and `score`, followed by
            the table's columns.

        Raises:
            ValueError: If the queries do not fit the searched columns, or `where` is invalid.

        Examples:
            >>> import costheta as ct
            >>> collection = ct.Collection(["steel kettle", "hiking boots"])
            >>> collection.search("kettles")["rank", "text"].rows()
            [(1, 'steel kettle')]
        """
        searcher = self._searcher

        def embed_queries(items: Any, on_progress: ProgressCallback | None) -> Array:
            embedder = get_embedder(searcher.snapshot, self._model_provider)
            return embedder.embed_queries(items, on_progress)

        parameters = searcher.build_parameters(k, min_score, where, meaning, explain, progress)
        result = searcher.search_queries(queries, typos, parameters, embed_queries)
        return self._build_hits_table(result, searcher.snapshot)

    def similar(
        self,
        ids: RowIds,
        *,
        k: int | None = 10,
        min_score: float | None = None,
        where: FilterLike | None = None,
        meaning: float | None = None,
        explain: bool = False,
        progress: ProgressCallback | None = None,
    ) -> Frame:
        """Find the other rows that are most similar to the row with each id.

        Args:
            ids: One id, or many. Without an id column, ids are positions.
            k: The maximum number of hits for an id, or `None` for no limit.
            min_score: The lowest score of a hit. In a lexical search, a score of 0 is never one.
            where: The rows that may be hits, as in `{"brand": ["LG", "Sony"], "price": {"<": 99}}`,
                or as a Polars expression or a boolean for each row.
            meaning: For text with a model, the weight of the embedding's cosine in the score: 0.5
                by default, 1 for the model alone and 0 for words alone.
            explain: Whether to add the column `why`, with each word's contribution to the score.
            progress: Called periodically with the completed fraction.

        Returns:
            A frame with a row for each hit: `query` (the index in `ids`), `rank` and `score`,
            followed by the table's columns.

        Raises:
            ValueError: If no row has one of `ids`, or `where` is invalid.

        Examples:
            >>> import costheta as ct
            >>> collection = ct.Collection(["steel kettle", "hiking boots", "glass kettle"])
            >>> collection.similar(0)["text"].to_list()
            ['glass kettle']
        """
        searcher = self._searcher
        parameters = searcher.build_parameters(k, min_score, where, meaning, explain, progress)
        result = searcher.find_similar_rows(searcher.snapshot.find_row_indices(ids), parameters)
        return self._build_hits_table(result, searcher.snapshot)

    def _build_hits_table(self, result: SearchResult, snapshot: Snapshot) -> Any:
        matches, term_contributions = result
        hits = build_hits_frame(matches)
        if term_contributions is not None:
            hits = hits.with_columns(term_contributions)
        return self._to_native_frame(append_source_columns(hits, snapshot.take_rows(matches.right)))


def load_source(
    source: Any, encoding: str | None, kind: str | None, with_absent_keys: bool = False
) -> Dataset:
    """Load the rows of a collection, for which a list of paths names several sources."""
    options = LoadOptions(
        encoding, kind, with_absent_keys=with_absent_keys, lists_sources=True, is_streamed=True
    )
    return load_dataset(source, "the table", options)


def run_index(
    output_directory: PathLike,
    dataset: Dataset,
    options: Mapping[str, Any],
    replace_existing: bool,
    on_progress: ProgressCallback | None,
) -> tuple[DirectoryBackend, ModelProvider]:
    """Implement `Collection.create`, for the method and the command. See `SnapshotBuilder`."""
    builder = SnapshotBuilder(dataset, options, on_progress)
    source_directory = None if dataset.collection is None else dataset.collection.path
    backend = DirectoryBackend.create_directory(
        output_directory, builder.build_snapshot, replace_existing, source_directory
    )
    return backend, builder.model_provider


def _select_given_options(*values: Any) -> dict[str, Any]:
    """Return the `values` that differ from `DEFAULT_OPTIONS`, whose order they have."""
    return {
        name: value
        for (name, default), value in zip(DEFAULT_OPTIONS.items(), values, strict=True)
        if value is not default and not (isinstance(value, str) and value == default)
    }
