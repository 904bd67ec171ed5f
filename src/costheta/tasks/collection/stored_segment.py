"""Reading and writing a segment's data files, as docs/reference/storage-format.md specifies."""

import contextlib
import functools
import itertools
import unicodedata
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import polars as pl

from costheta._typing import Array
from costheta.encoders.text.lexical_index import Lexicon
from costheta.engine import serialization
from costheta.engine.rows import Rows
from costheta.storage.data_files import BlockChecksums, DataFiles, MappedFile, RowFile
from costheta.storage.serialization import (
    ClassRegistry,
    ObjectReader,
    ObjectWriter,
    open_object_files,
)
from costheta.tasks.collection import changes
from costheta.tasks.collection.segment import PreparedSegment, Segment
from costheta.tasks.collection.settings import CollectionSettings
from costheta.validation.conversion import to_dense_rows

# A smaller segment is prepared in a few milliseconds, which is faster than loading its indexes.
MIN_BYTES_TO_STORE_PREPARED = 1 << 21

# Increment this when the vector of a text or the fields of `Lexicon` change.
_TEXT_LAYOUT_VERSION = 1

# Stored class name -> (class, stored key -> attribute). Stored names and keys never change.
STORED_CLASSES: ClassRegistry = serialization.STORED_CLASSES | {
    "Prepared": (
        PreparedSegment,
        {"corpus": "corpus", "lexicon": "lexicon", "meanings": "embedding_corpus"},
    ),
    "Lexicon": (
        Lexicon,
        {
            "terms": "terms",
            "holders": "document_frequency",
            "words": "words",
            "word_terms": "word_term_indices",
            "word_counts": "word_counts",
        },
    ),
}


class StoredSegment(Segment):
    """A segment whose data files are read on first use.

    The files are memory-mapped immediately, because a later commit may delete them. No attribute
    returns a byte that has not been verified against its checksum.
    """

    record: dict[str, Any]

    def __init__(
        self, record: dict[str, Any], files: DataFiles, settings: CollectionSettings
    ) -> None:
        self.record = record
        self.settings = settings
        self.estimated_bytes = record["weight"]
        prepared_entry, checksum_entry = record["prepared"], record.get("vector_checksums")
        self.is_stale = bool(prepared_entry and prepared_entry["layout"] != get_layout(settings))
        is_large_matrix = bool(prepared_entry and record["vectors"])
        self.lacks_block_checksums = is_large_matrix and not checksum_entry

        file_names = [record["table"], record["vectors"], record["blank"]]
        if checksum_entry:
            file_names.append(checksum_entry["file"])
        self.files: dict[str, MappedFile] = {
            name: files.open_file(name) for name in file_names if name
        }
        if prepared_entry and not self.is_stale:
            self.files |= open_object_files(prepared_entry["data"], files)
        self._vector_file = None
        if record["vectors"]:
            checksums = None
            if checksum_entry:
                checksum_file = self.files[checksum_entry["file"]]
                checksums = BlockChecksums(checksum_entry["block_rows"], checksum_file)
            self._vector_file = RowFile(self.files[record["vectors"]], checksums)

    def __len__(self) -> int:
        return self.record["rows"]

    @functools.cached_property
    def table(self) -> pl.DataFrame:  # type: ignore[override]
        return self.files[self.record["table"]].read_table()

    @functools.cached_property
    def vectors(self) -> Array | None:  # type: ignore[override]
        return self._read_array(self.record["vectors"])

    @functools.cached_property
    def missing_mask(self) -> Array | None:  # type: ignore[override]
        return self._read_array(self.record["blank"])

    def _read_array(self, file_name: str | None) -> Array | None:
        return None if file_name is None else self.files[file_name].read_array()

    def take_vectors(self, row_indices: Array) -> Array:
        assert self._vector_file is not None
        self._vector_file.verify_rows(row_indices)
        return self._vector_file.unverified_array[row_indices]

    @property
    def empty_vectors(self) -> Array | None:
        return None if self._vector_file is None else self._vector_file.get_empty_array()

    def _create_prepared(self) -> PreparedSegment:
        if not self.record["prepared"] or self.is_stale:
            return super()._create_prepared()
        vector_file, external_arrays = self._vector_file, {}
        if vector_file is not None:
            external_arrays["vectors"] = to_dense_rows(vector_file.unverified_array, "vectors")

        def attach_verifier(instance: object) -> None:
            if not (vector_file and isinstance(instance, Rows)):
                return
            if instance.values is external_arrays["vectors"]:
                instance.verify_rows = vector_file.verify_rows

        reader = ObjectReader(self.files, external_arrays, STORED_CLASSES, attach_verifier)
        return reader.read_value(self.record["prepared"]["data"])


def write_segments(segments: Iterable[Segment], files: DataFiles) -> list[Segment]:
    """Merge `segments` into `files`. With `files` bound, this is a `changes.SegmentMerger`.

    Only one output segment's table is in memory at a time, and vectors are streamed to disk.
    """
    output_index, output_bytes = 0, 0

    def assign_output_key(segment: Segment) -> tuple[object, int]:
        nonlocal output_index, output_bytes
        if output_bytes >= changes.MAX_SEGMENT_BYTES:
            output_index += 1
            output_bytes = 0
        output_bytes += segment.estimated_bytes
        return changes.get_merge_key(segment), output_index

    return [_write_segment(run, files) for _, run in itertools.groupby(segments, assign_output_key)]


def _write_segment(batches: Iterable[Segment], files: DataFiles) -> StoredSegment:
    table_segments: list[Segment] = []  # the batches without their vectors
    vector_file_name, estimated_bytes = None, 0
    with contextlib.ExitStack() as stack:
        for batch in batches:
            if batch.vectors is not None:
                if vector_file_name is None:
                    appender = files.open_array_appender("vectors", batch.vectors[:0])
                    vector_file_name, append_vectors = stack.enter_context(appender)
                append_vectors(batch.vectors)
            table_segments.append(Segment(batch.settings, batch.table, None, batch.missing_mask))
            estimated_bytes += batch.estimated_bytes
    vector_file = None if vector_file_name is None else files.open_file(vector_file_name)
    vectors = None if vector_file is None else vector_file.read_array()
    segment = changes.merge_segments(table_segments, vectors)
    record = {
        "rows": len(segment),
        "weight": estimated_bytes,
        "table": files.write_table("table", segment.table),
        "vectors": vector_file_name,
        "blank": None,
        "prepared": None,
    }
    if segment.missing_mask is not None:
        record["blank"] = files.write_array("blank", segment.missing_mask)
    if estimated_bytes >= MIN_BYTES_TO_STORE_PREPARED:
        external_arrays = {}
        if vector_file is not None:
            external_arrays["vectors"] = segment.prepared.dense_corpus.rows.values
            block_row_count, checksums = RowFile(vector_file).compute_block_checksums()
            record["vector_checksums"] = {
                "block_rows": block_row_count,
                "file": files.write_array("checksums", checksums),
            }
        data = ObjectWriter(files, external_arrays, STORED_CLASSES).write_value(segment.prepared)
        record["prepared"] = {"layout": get_layout(segment.settings), "data": data}
    return StoredSegment(record, files, segment.settings)


def get_layout(settings: CollectionSettings) -> str:
    """Return the versions that stored indexes depend on. After a change, they are rebuilt."""
    if settings.analyzer is None:
        return serialization.DENSE_LAYOUT
    library_versions = get_text_library_versions()
    text_layout = f"{serialization.SPARSE_LAYOUT}, text {_TEXT_LAYOUT_VERSION}, {library_versions}"
    return f"{text_layout}, {serialization.DENSE_LAYOUT}" if settings.model else text_layout


@functools.cache
def get_text_library_versions() -> str:
    """Return the versions that determine stemming and tokenization."""
    return f"PyStemmer {version('PyStemmer')}, Unicode {unicodedata.unidata_version}"
