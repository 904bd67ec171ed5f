"""A sparse vector for each whole record, by whose cosines the engine finds candidate pairs."""

import itertools
from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy import sparse

from costheta._typing import Array, SparseMatrix
from costheta.engine import threads
from costheta.tasks.linkage.columns import MISSING_ID, factorize_integers
from costheta.tasks.linkage.distinct_records import Field
from costheta.tasks.linkage.text_comparators import TextComparator

# Searching a key takes time in proportion to the square of its record count.
MAX_KEY_RECORD_COUNT = 100
_MAX_PAIRED_FIELD_COUNT = 6
_IDENTIFIER_TYPES = ("email", "phone", "code")
# Among a million records, each shares a word, a pair of values or a name with others by chance.
_IDENTIFIER_KEY_WEIGHT, _VALUE_KEY_WEIGHT, _PARTIAL_KEY_WEIGHT = 1, 2 / 3, 1 / 3


def build_trigram_vectors(fields: Sequence[Field], weights: Sequence[float]) -> SparseMatrix:
    """Return the sum of each field's unit vector, scaled by the square root of its weight.

    All texts and codes share their trigram dimensions, so a value also matches in another field.
    """
    encodings = [field.comparator.encode_terms() for field in fields]
    term_lists = [terms for _, terms in filter(None, encodings)]
    if len(fields) == 1 and encodings[0] is not None:
        return _gather_rows(encodings[0][0], fields[0].value_ids)
    all_terms = pl.concat([pl.Series(dtype=pl.String), *term_lists]).unique().sort()
    shared_part = sparse.csr_array((len(fields[0].value_ids), len(all_terms) + 1))
    key_parts = []
    for field, weight, encoding in zip(fields, weights, encodings, strict=True):
        if encoding is None:
            key_lists = field.comparator.list_keys()
            for keys in key_lists:
                key_matrix = _gather_rows(_encode_one_hot(keys), field.value_ids)
                key_parts.append(key_matrix * np.sqrt(weight / len(key_lists)))
        else:
            vectors, terms = encoding
            columns = all_terms.search_sorted(terms).to_numpy().astype(np.int32)
            entries = vectors.data * np.sqrt(weight), columns[vectors.indices], vectors.indptr
            vectors = sparse.csr_array(entries, (vectors.shape[0], shared_part.shape[1]))
            vectors.sum_duplicates()
            shared_part += _gather_rows(vectors, field.value_ids)
    return sparse.hstack([shared_part, *key_parts], "csr", np.float32)


def build_key_vectors(fields: Sequence[Field], weights: Sequence[float]) -> SparseMatrix:
    """Return vectors of each record's rare keys: its values, its words and its pairs of values.

    A key has the value sqrt(weight * IDF). A private dimension pads all rows to one norm, so a
    cosine is the total weighted IDF of the shared keys, divided by the squared norm.
    """
    record_count, thread_count = len(fields[0].value_ids), threads.thread_count()
    value_keys = threads.run_tasks(_get_repeated_keys, fields, thread_count)
    paired_indices = np.argsort(weights, kind="stable")[::-1][:_MAX_PAIRED_FIELD_COUNT]

    def encode_field(index: int) -> list[SparseMatrix]:
        field = fields[index]
        weight = _IDENTIFIER_KEY_WEIGHT if field.type in _IDENTIFIER_TYPES else _VALUE_KEY_WEIGHT
        matrices = [_encode_one_hot(value_keys[index])]
        if isinstance(field.comparator, TextComparator):
            matrices.append(_gather_rows(field.comparator.word_matrix, field.value_ids))
            weight = _PARTIAL_KEY_WEIGHT
        return [_weight_rare_columns(matrix, weight) for matrix in matrices]

    def encode_field_pair(indices: tuple[int, int]) -> SparseMatrix:
        keys, other_keys = value_keys[indices[0]], value_keys[indices[1]]
        valid_mask = np.minimum(keys, other_keys) != MISSING_ID
        pair_keys, _ = factorize_integers(keys * np.int64(record_count) + other_keys, valid_mask)
        return _weight_rare_columns(_encode_one_hot(pair_keys), _PARTIAL_KEY_WEIGHT)

    parts = list(
        itertools.chain(*threads.run_tasks(encode_field, range(len(fields)), thread_count))
    )
    field_pairs = list(itertools.combinations(paired_indices.tolist(), 2))
    parts += threads.run_tasks(encode_field_pair, field_pairs, thread_count)
    squared_norms = sum(part.power(2) @ np.ones(part.shape[1]) for part in parts)
    padding = np.sqrt(np.max(squared_norms) + 1 - squared_norms, dtype=np.float32)
    return sparse.hstack([*parts, sparse.diags_array(padding, format="csr")], "csr")


def _get_repeated_keys(field: Field) -> Array:
    """Return each record's key in `field`, or `MISSING_ID` if no other record has it."""
    keys = np.append(field.comparator.list_keys()[0], MISSING_ID)[field.value_ids]
    return np.where(np.bincount(keys + 1)[keys + 1] > 1, keys, MISSING_ID)


def _weight_rare_columns(matrix: SparseMatrix, weight: float) -> SparseMatrix:
    """Return `matrix` with the entries sqrt(weight * IDF), in only its rare, repeated columns."""
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    is_rare = (counts > 1) & (counts <= MAX_KEY_RECORD_COUNT)
    values = np.sqrt(weight * np.log(matrix.shape[0] / counts[is_rare]), dtype=np.float32)
    entry_mask = is_rare[matrix.indices]
    columns = (is_rare.cumsum(dtype=np.int32) - 1)[matrix.indices[entry_mask]]
    indptr = np.append(np.int32(0), entry_mask.cumsum(dtype=np.int32))[matrix.indptr]
    return sparse.csr_array((values[columns], columns, indptr), (matrix.shape[0], len(values)))


def _encode_one_hot(keys: Array) -> SparseMatrix:
    """Return a row for each of `keys`, with a 1 in that column unless it is missing."""
    valid_mask = keys != MISSING_ID
    columns = keys[valid_mask].astype(np.int32)
    indptr = np.append(np.int32(0), valid_mask.cumsum(dtype=np.int32))
    shape = len(keys), columns.max(initial=0) + 1
    return sparse.csr_array((np.ones(len(columns), np.float32), columns, indptr), shape)


def _gather_rows(matrix: SparseMatrix, value_ids: Array) -> SparseMatrix:
    """Return row `value_ids[i]` of `matrix` for each i, or an empty row if that is missing."""
    indptr = np.append(matrix.indptr, matrix.indptr[-1])
    shape = matrix.shape[0] + 1, matrix.shape[1]
    return sparse.csr_array((matrix.data, matrix.indices, indptr), shape)[value_ids]
