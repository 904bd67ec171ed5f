"""An immutable run of a collection's rows, and the indexes that search it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.encoders.text.lexical_index import Lexicon, encode_documents
from costheta.engine.join import Corpus
from costheta.engine.rows import DuplicateGroups
from costheta.engine.segments import intersect_duplicate_groups
from costheta.engine.sparse.csr import SparseRows
from costheta.tables.texts import to_text_list
from costheta.tasks.collection.settings import CollectionSettings, normalize_weights
from costheta.validation.checks import validate_rows
from costheta.validation.conversion import to_dense_rows

# The factors of `Segment.estimated_bytes`.
_BYTES_PER_TABLE_BYTE = 8
_BYTES_PER_VECTOR_ELEMENT = 4


class PreparedSegment(NamedTuple):
    """The search indexes of one segment."""

    corpus: Corpus  # lexical if there is a `lexicon`, and otherwise dense
    lexicon: Lexicon | None
    embedding_corpus: Corpus | None = None  # a model's embeddings of the same texts

    @property
    def dense_corpus(self) -> Corpus:
        """The corpus of dense vectors, or `corpus` if the segment is only lexical."""
        return self.embedding_corpus or self.corpus


class Segment:
    """Rows and their vectors. In `table`, a detached column has true or null for each vector."""

    record: dict[str, Any] | None = None  # the manifest entry of a `StoredSegment`
    is_stale = False  # whether its stored indexes are for another CPU or other library versions
    lacks_block_checksums = False

    def __init__(
        self,
        settings: CollectionSettings,
        table: pl.DataFrame,
        vectors: Array | None = None,
        missing_mask: Array | None = None,
    ) -> None:
        self.settings = settings
        self.table = table
        self.vectors = vectors
        self.missing_mask = missing_mask

    @classmethod
    def from_frame(
        cls, frame: pl.DataFrame, settings: CollectionSettings, embeddings: Array | None
    ) -> "Segment":
        """Validate `frame`, and build no index yet. `embeddings` are the model's, if any."""
        if settings.model and embeddings is not None:
            return cls(settings, frame, settings.model.conform_dimensions(embeddings))
        if settings.vector_columns is None:
            for name in settings.on:
                to_text_list(frame[name].clear())  # raises if the dtype has no text form
            return cls(settings, frame)
        vectors, missing_mask = settings.vector_columns.encode_rows(frame)
        if detached_column := find_detached_column(frame.schema, settings):
            element_dtype = frame.schema[detached_column].inner  # type: ignore[attr-defined]
            # `astype` copies, which is needed because the frame may share the caller's array.
            vectors = vectors.astype(pl.Series(dtype=element_dtype).to_numpy().dtype)
            placeholders = pl.Series(detached_column, ~missing_mask).replace(False, None)
            frame = frame.with_columns(placeholders)
        return cls(settings, frame, vectors, missing_mask if missing_mask.any() else None)

    def __len__(self) -> int:
        return len(self.table)

    def take_vectors(self, row_indices: Array) -> Array:
        """Return the vectors at `row_indices`, which are relative to this segment."""
        assert self.vectors is not None
        return self.vectors[row_indices]

    @property
    def empty_vectors(self) -> Array | None:
        """An array of no rows, with the dtype and dimension count of `vectors`."""
        return None if self.vectors is None else self.vectors[:0]

    @functools.cached_property
    def estimated_bytes(self) -> int:
        """The approximate memory that building `prepared` needs."""
        table_bytes = int(self.table.estimated_size())
        element_count = 0 if self.vectors is None else self.vectors.size
        return table_bytes * _BYTES_PER_TABLE_BYTE + element_count * _BYTES_PER_VECTOR_ELEMENT

    @functools.cached_property
    def prepared(self) -> PreparedSegment:
        """The search indexes, which are built or loaded on first use."""
        return self._create_prepared()

    def _create_prepared(self) -> PreparedSegment:
        def build_corpus(vectors: Array | SparseRows) -> Corpus:
            rows = validate_rows(vectors, "vectors", self.settings.on_zero)
            return Corpus(rows).prepare_index(None)

        analyzer = self.settings.analyzer
        if analyzer is None:
            return PreparedSegment(build_corpus(to_dense_rows(self.vectors, "vectors")), None)
        weights = list(normalize_weights(self.settings.on).values())
        lexical_vectors, lexicon = encode_documents(
            self.get_column_texts(self.table), weights, analyzer
        )
        embedding_corpus = None
        if self.vectors is not None:
            embedding_corpus = build_corpus(to_dense_rows(self.vectors, "vectors"))
        return PreparedSegment(build_corpus(lexical_vectors), lexicon, embedding_corpus)

    @functools.cached_property
    def duplicate_groups(self) -> DuplicateGroups | None:
        """The large groups of rows whose lexical and dense vectors are both identical."""
        prepared = self.prepared
        return intersect_duplicate_groups(prepared.corpus.rows, prepared.dense_corpus.rows)

    def get_column_texts(self, rows: pl.DataFrame) -> list[list[str]]:
        """Return the texts of each searched column of `rows`."""
        return [to_text_list(rows[name]) for name in self.settings.on]

    @property
    def unsearchable_mask(self) -> Array | None:
        """The rows that have neither a term nor a vector, or `None` if there are none."""
        if self.settings.vector_columns is not None:
            return self.missing_mask
        lexical_mask = self.prepared.corpus.rows.valid_mask
        dense_mask = self.prepared.dense_corpus.rows.valid_mask
        if lexical_mask is None or dense_mask is None:
            return None
        return ~(lexical_mask | dense_mask)


def find_detached_column(schema: pl.Schema, settings: CollectionSettings) -> str | None:
    """Return the column whose cells equal the searched vectors, and so are stored only as those."""
    name, *other_names = settings.on
    dtype = schema[name]
    if other_names or settings.vector_columns is None or not isinstance(dtype, pl.List | pl.Array):
        return None
    inner = dtype.inner
    has_numpy_dtype = inner.is_float() or (inner.is_integer() and inner != pl.Int128)
    return name if has_numpy_dtype else None


def attach_vector_column(
    rows: pl.DataFrame, column_name: str, vectors: Array, dtype: pl.DataType
) -> pl.DataFrame:
    """Return `rows` with the placeholders of the detached column replaced by `vectors`."""
    cells = pl.Series(column_name, np.ascontiguousarray(vectors)).cast(dtype)
    if rows[column_name].has_nulls():
        cells = cells.zip_with(rows[column_name].is_not_null(), cells.clear(len(cells)))
    return rows.with_columns(cells)
