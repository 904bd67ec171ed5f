"""The encoders of text: by character trigrams, by terms, or by an embedding model."""

__lazy_modules__ = ["costheta.distributed.blocks", "costheta.models.text"]

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from costheta._typing import Array, Role
from costheta.datasets.fields import Field
from costheta.distributed.blocks import compute_valid_mask
from costheta.distributed.shards import Shards, load_partition
from costheta.encoders.base import EncodedColumn, Encoder, EncoderOptions, split_column
from costheta.encoders.text import names
from costheta.engine.progress import ProgressCallback
from costheta.models.text import resolve_text_model
from costheta.tables.texts import join_row_texts

_LEXICAL_DUPLICATE_MIN_SCORE = 0.75
_TEXTS_PER_HASH_PARTITION = 1_000_000


def create_text_encoder(options: EncoderOptions) -> Encoder:
    """Return the text encoder that `options` call for."""
    if options.model is not None:
        return TextModelEncoder(options)
    return NameEncoder(options) if options.fit_terms is None else TermEncoder(options)


class TextModelEncoder(Encoder):
    """Dense embeddings from `options.model`."""

    is_text = True
    is_slow = True

    def __init__(self, options: EncoderOptions) -> None:
        super().__init__(options)
        self._text_model = resolve_text_model(options.model)
        self.model = self._text_model.model

    def encode_cells(
        self, cells: list[Any], role: Role, on_progress: ProgressCallback | None
    ) -> EncodedColumn:
        return EncodedColumn.from_vectors(self._text_model.embed_texts(cells, role, on_progress))


class _LexicalEncoder(Encoder):
    duplicate_min_score = _LEXICAL_DUPLICATE_MIN_SCORE
    is_lexical = True
    is_text = True


class TermEncoder(_LexicalEncoder):
    """TF-IDF vectors from `options.fit_terms`."""

    def encode_cells(
        self, cells: list[Any], role: Role, on_progress: ProgressCallback | None
    ) -> EncodedColumn:
        assert self.options.fit_terms is not None
        vectors, vocabulary = self.options.fit_terms(cells)
        return replace(EncodedColumn.from_vectors(vectors), vocabulary=vocabulary)


class NameEncoder(_LexicalEncoder):
    """IDF-weighted character trigrams for short texts, and words for prose."""

    def encode_fields(
        self, fields: Sequence[Field], on_progress: ProgressCallback | None
    ) -> list[EncodedColumn]:
        if partitioned_cells := [
            field.partitioning.partition_cells(field.columns)
            for field in fields
            if field.partitioning is not None
        ]:
            return _encode_on_cluster(partitioned_cells)
        text_lists = [field.get_texts() for field in fields]
        column = EncodedColumn.from_vectors(names.encode_names(text_lists))
        return split_column(column, [len(texts) for texts in text_lists])


def _encode_on_cluster(inputs: list[Shards]) -> list[EncodedColumn]:
    """Compute `names.encode_names` from partitions of cells, by map-reduce."""
    executor = inputs[0].executor
    word_totals = [
        cells.gather_results(_count_words).reshape(-1, 2).sum(axis=0).tolist() for cells in inputs
    ]
    is_prose = names.contains_prose(word_totals)
    # Equal texts count once, so they are shuffled into the same hash partition.
    text_count = sum(map(len, inputs))
    hash_count = max(executor.budget.concurrency, text_count // _TEXTS_PER_HASH_PARTITION)
    partitions = [partition for cells in inputs for partition in cells.partitions]
    partial_frequencies = []
    for hash_index in range(hash_count):
        texts = [
            executor.submit_task(_select_hash_partition, partition, hash_index, hash_count)
            for partition in partitions
        ]
        partial_frequencies.append(executor.submit_task(_count_frequencies, texts, is_prose))
    frequencies = executor.submit_task(names.merge_document_frequencies, partial_frequencies)
    dimension_count = executor.get_result(
        executor.submit_task(getattr, frequencies, "dimension_count")
    )
    columns = []
    for cells in inputs:
        encoded_partitions = [
            executor.submit_task(_encode_partition, partition, frequencies)
            for partition in cells.partitions
        ]
        columns.append(Shards(executor, encoded_partitions, cells.offsets, dimension_count, True))
    return [EncodedColumn(vectors, compute_valid_mask(vectors, "skip")) for vectors in columns]


def _count_words(cells: pl.DataFrame) -> Array:
    return np.array(names.count_words(join_row_texts(cells)))


def _select_hash_partition(partition: Any, hash_index: int, hash_count: int) -> pl.Series:
    texts = names.normalize_texts(join_row_texts(load_partition(partition))).unique()
    return texts.filter(texts.hash() % hash_count == hash_index)


def _count_frequencies(text_columns: list[pl.Series], is_prose: bool) -> names.DocumentFrequencies:
    texts = [text for column in text_columns for text in column.to_list()]
    return names.count_document_frequencies(texts, is_prose)


def _encode_partition(partition: Any, frequencies: names.DocumentFrequencies) -> Any:
    return names.encode_with_frequencies(join_row_texts(load_partition(partition)), frequencies)
