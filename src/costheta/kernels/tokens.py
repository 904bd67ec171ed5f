"""Token interning, and term counts and weights in CSR rows."""

import numpy as np

from costheta._typing import Array
from costheta.kernels.jit import inline, kernel, noinline
from costheta.kernels.simd import (
    LANES,
    allocate_stack_array,
    assume,
    compute_nonzero_mask,
    load_lanes,
    load_masked,
    store_masked,
    sum_lanes,
)

_NEWLINE_CODE = ord("\n")
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2^64 divided by the golden ratio
_LANE_MULTIPLIERS = np.array(
    [pow(_HASH_MULTIPLIER, lane + 1, 1 << 32) for lane in range(LANES)], np.uint32
)

_COLUMN_BITS = 32  # a sort key is `row << _COLUMN_BITS | column`
_COLUMN_MASK = (1 << _COLUMN_BITS) - 1
_RADIX_BITS = 9
_RADIX = 1 << _RADIX_BITS


# Nearly every token fits in one load, so the loops of the next two functions are well predicted.
@inline
def _hash_token(codes: Array, start: int, stop: int) -> int:
    state = np.uint64(0)
    multipliers = load_lanes(_LANE_MULTIPLIERS, 0, LANES)
    for offset in range(start, stop, LANES):
        lane_sum = sum_lanes(load_masked(codes, offset, stop) * multipliers)
        state = (state + lane_sum) * np.uint64(_HASH_MULTIPLIER)
    return np.int64(state >> np.uint64(32))  # type: ignore[return-value]


@inline
def _is_same_token(
    left: Array, left_start: int, right: Array, right_start: int, length: int
) -> bool:
    for offset in range(0, length, LANES):
        left_lanes = load_masked(left, left_start + offset, left_start + length)
        right_lanes = load_masked(right, right_start + offset, right_start + length)
        if compute_nonzero_mask(left_lanes - right_lanes):
            return False
    return True


@kernel
def assign_token_ids(
    codes: Array,
    token_ranges: Array,
    hash_table: Array,
    vocabulary_codes: Array,
    offsets: Array,
    vocabulary_size: int,
    token_ids: Array,
) -> int:
    """Write the id of each of `token_ranges` in `codes`, and return the new `vocabulary_size`.

    Token i is `vocabulary_codes[offsets[i] : offsets[i + 1] - 1]`, followed by a newline.
    `hash_table` stores i + 1 with linear probing, and its size is a power of two. The caller
    provides enough capacity for every token to be new.
    """
    slot_mask = len(hash_table) - 1
    for index in range(len(token_ranges)):
        start = token_ranges[index, 0]
        length = token_ranges[index, 1] - start
        slot = _hash_token(codes, start, start + length) & slot_mask
        while True:
            token_id = hash_table[slot] - 1
            if token_id < 0:
                token_id = vocabulary_size
                vocabulary_size += 1
                stored_start = offsets[token_id]
                stored_stop = stored_start + length
                for offset in range(0, length, LANES):
                    lanes = load_masked(codes, start + offset, start + length)
                    store_masked(vocabulary_codes, stored_start + offset, stored_stop, lanes)
                vocabulary_codes[stored_stop] = _NEWLINE_CODE
                offsets[vocabulary_size] = stored_stop + 1
                hash_table[slot] = vocabulary_size
                break
            stored_start = offsets[token_id]
            has_same_length = offsets[token_id + 1] - stored_start == length + 1
            if has_same_length and _is_same_token(
                vocabulary_codes, stored_start, codes, start, length
            ):
                break
            slot = (slot + 1) & slot_mask
        token_ids[index] = token_id
    return vocabulary_size


@noinline
def _sort_by_digit(
    keys: Array, key_count: int, shift: int, mask: int, bucket_ends: Array, sorted_keys: Array
) -> None:
    """Sort `keys` stably by the digit `key >> shift & mask`, and fill `bucket_ends`."""
    for digit in range(len(bucket_ends)):
        bucket_ends[digit] = 0
    for index in range(key_count):
        bucket_ends[np.uint64(keys[index] >> shift & mask)] += 1
    bucket_start = 0
    for digit in range(len(bucket_ends)):
        bucket_ends[digit], bucket_start = bucket_start, bucket_start + bucket_ends[digit]
    for index in range(key_count):
        key = keys[index]
        bucket = np.uint64(key >> shift & mask)
        target = bucket_ends[bucket]
        sorted_keys[np.uint64(target)] = key
        bucket_ends[bucket] = target + 1


@kernel
def count_row_terms(
    token_ids: Array,
    row_offsets: Array,
    token_columns: Array,
    keys: Array,
    key_buffer: Array,
    row_sizes: Array,
    indices: Array,
    counts: Array,
) -> int:
    """Write each row's size, sorted column `indices` and term `counts`. Return the entry count.

    A token whose column is -1 is skipped. `keys` and `key_buffer` are scratch memory for one LSD
    radix sort of all rows, which is several times as fast as a comparison sort of each row.
    """
    key_count = column_bits = 0
    for row in range(len(row_sizes)):
        for token in range(row_offsets[row], row_offsets[row + 1]):
            assume((token >= 0) & (key_count >= 0))
            column = token_columns[np.uint64(token_ids[token])]
            keys[key_count] = row << _COLUMN_BITS | column
            key_count += column >= 0
            column_bits |= max(column, 0)

    bucket_ends = allocate_stack_array(_RADIX, np.int64)
    shift = np.int64(0)
    while column_bits >> shift:
        mask = (_RADIX - 1) & _COLUMN_MASK >> shift
        _sort_by_digit(keys, key_count, shift, mask, bucket_ends, key_buffer)  # type: ignore[arg-type]
        keys, key_buffer = key_buffer, keys
        shift += _RADIX_BITS
    # The last pass sorts by row, and leaves each row's end offset in `row_sizes`.
    _sort_by_digit(keys, key_count, np.int64(_COLUMN_BITS), np.int64(-1), row_sizes, key_buffer)  # type: ignore[arg-type]

    # Run-length encode the sorted keys.
    entry, row_start = -1, 0
    for row in range(len(row_sizes)):
        previous_row_entry, previous_key, run_length = entry, -1, 0
        for index in range(row_start, row_sizes[row]):
            is_new_key = key_buffer[index] != previous_key
            entry += is_new_key
            previous_key = key_buffer[index]
            run_length = 1 + run_length * (not is_new_key)
            assume((entry >= 0) & (index >= 0))
            indices[entry] = previous_key & _COLUMN_MASK
            counts[entry] = run_length
        row_start = row_sizes[row]
        row_sizes[row] = entry - previous_row_entry
    return entry + 1


@kernel
def apply_term_weights(
    indptr: Array, indices: Array, data: Array, term_weights: Array, target_norm: float
) -> None:
    """Multiply `data` in place by `term_weights[indices]`, and scale each row to `target_norm`."""
    for row in range(len(indptr) - 1):
        squared_norm = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            squared_norm += (data[entry] * term_weights[indices[entry]]) ** 2
        scale = target_norm / np.sqrt(squared_norm)
        for entry in range(indptr[row], indptr[row + 1]):
            data[entry] = data[entry] * term_weights[indices[entry]] * scale


@kernel
def pack_query_rows(
    rows: Array, columns: Array, values: Array, is_stop_word: Array, indptr: Array
) -> int:
    """Convert COO entries, sorted by row and column, to CSR in place. Return the entry count.

    Stop words are dropped from a row that has any other term. Duplicate entries represent
    orthogonal components, such as distinct out-of-vocabulary words, so their squares are added.
    """
    entry_count = stop = indptr[0] = 0
    for row in range(len(indptr) - 1):
        start, has_content_word = stop, False
        while stop < len(rows) and rows[stop] == row:
            stop, has_content_word = stop + 1, has_content_word or not is_stop_word[columns[stop]]
        for entry in range(start, stop):
            column, value = columns[entry], values[entry]
            if entry_count > indptr[row] and columns[entry_count - 1] == column:
                values[entry_count - 1] = np.sqrt(values[entry_count - 1] ** 2 + value**2)
            elif not (has_content_word and is_stop_word[column]):
                columns[entry_count], values[entry_count] = column, value
                entry_count += 1
        indptr[row + 1] = entry_count
    return entry_count
