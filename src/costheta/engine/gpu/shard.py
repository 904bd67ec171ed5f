"""Rows in GPU memory: upload, statistics and quantization, for one shard of a corpus at a time."""

import contextlib
import copy
import functools
import math
from typing import NamedTuple, Protocol

import numpy as np
import torch

from costheta._numeric import round_up
from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.devices import Device, Tensor
from costheta.engine.rows import DUPLICATE_GROUP_THRESHOLD, DuplicateGroups, Rows
from costheta.engine.screens import int8, pack_valid_bits
from costheta.kernels.gpu import rows as kernels
from costheta.kernels.gpu.scores import NORM, STATISTIC_COUNT

# The scorer must round like the CPU's. Triton warns about any launch that omits this option.
LAUNCH_OPTIONS = {"enable_fp_fusion": False}

TILE_ROWS: int = kernels.TILE_ROWS.value
_MAX_QUERY_TILE_ROWS = 128

_STAGING_BYTES = 1 << 25
_COMPARISON_CHUNK_VALUES = 1 << 25

# In units of the cost of one exact score.
_FLOAT16_COST_PER_PAIR = 1 / 600  # in addition to the cost of int8
_ENCODING_COST_PER_ROW = 2


class DeviceProperties(NamedTuple):
    processor_count: int
    has_tma: bool  # Hopper's Tensor Memory Accelerator
    rows_per_program: int  # in the statistics and scoring kernels


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":  # Triton's interpreter, which is fastest with few, large programs
        return DeviceProperties(processor_count=1, has_tma=False, rows_per_program=512)
    properties = torch.cuda.get_device_properties(device)
    return DeviceProperties(
        processor_count=properties.multi_processor_count,
        has_tma=properties.major == 9,
        rows_per_program=32,
    )


def select_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` current, since Triton launches there regardless of the tensors' device."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class DeviceRows(NamedTuple):
    values: Tensor  # with contiguous rows
    statistics: Tensor  # float64 (row, STATISTIC_COUNT)

    @property
    def norms(self) -> Tensor:
        return self.statistics[:, NORM.value]


class Codes(NamedTuple):
    values: Tensor  # int8 or float16, zero-padded to whole tiles
    bounds: Tensor  # per query, or per tile of corpus rows


def to_host_tensor(values: Array) -> Tensor:
    """Copy a small array to a CPU tensor. The engine's uint16 becomes float16."""
    tensor = torch.from_numpy(np.array(values, order="C"))
    return tensor.view(torch.float16) if values.dtype == np.uint16 else tensor


def upload_rows(values: Array, device: torch.device) -> Tensor:
    """Copy `values` to `device`. Each pinned buffer is filled during the previous transfer."""
    if values.nbytes < _STAGING_BYTES // 32:
        return to_host_tensor(values).to(device)
    dtype = to_host_tensor(values[:0]).dtype
    device_values = torch.empty(values.shape, dtype=dtype, device=device)
    for chunk in threads.split_by_size(len(values), 1 + _STAGING_BYTES // values[0].nbytes):
        selection = slice(chunk.start, chunk.stop)
        target = device_values[selection]
        staging_buffer = torch.empty(target.shape, dtype=dtype, pin_memory=device.type == "cuda")
        _copy_in_parallel(values[selection], staging_buffer.numpy().view(values.dtype))
        target.copy_(staging_buffer, non_blocking=True)
    return device_values


def _copy_in_parallel(source: Array, target: Array) -> None:
    def copy_chunk(chunk: range) -> None:
        target[chunk.start : chunk.stop] = source[chunk.start : chunk.stop]

    worker_count = min(threads.choose_thread_count(0.1 * source.nbytes), 8)
    chunks = threads.split_evenly(range(len(source)), worker_count)
    threads.run_tasks(copy_chunk, chunks, worker_count)


def measure_device_rows(values: Tensor) -> tuple[DeviceRows, Tensor]:
    """Return the rows with their statistics, and a hash of each row that duplicates share."""
    row_count, dimension_count = values.shape
    statistics = values.new_empty((row_count, STATISTIC_COUNT.value), dtype=torch.float64)
    fingerprints = values.new_empty(row_count, dtype=torch.int32)
    rows_per_program = get_device_properties(values.device).rows_per_program
    if row_count:
        grid = (math.ceil(row_count / rows_per_program),)
        with select_device(values.device):
            kernels.compute_row_statistics[grid](
                *(values, values.stride(0), row_count, dimension_count),
                *(statistics, fingerprints, rows_per_program),
                **LAUNCH_OPTIONS,
            )
    return DeviceRows(values, statistics), fingerprints


def compute_device_statistics(
    values: Tensor, find_duplicates: bool
) -> tuple[Array, DuplicateGroups | None, Tensor]:
    """Return the norms, the duplicate groups, and the statistics tensor.

    If every norm is positive, only the minimum and the maximum are copied to the host.
    """
    rows, fingerprints = measure_device_rows(values)
    if not len(values):
        return np.empty(0), None, rows.statistics
    scalars = list(rows.norms.aminmax())  # copied to the host together, to synchronize once
    if find_duplicates:
        sorted_fingerprints = fingerprints.sort().values
        lag = DUPLICATE_GROUP_THRESHOLD
        scalars.append((sorted_fingerprints[lag:] == sorted_fingerprints[:-lag]).any())
    min_norm, max_norm, *large_group_flags = torch.stack(scalars).tolist()
    norms = np.array([min_norm, max_norm]) if min_norm > 0 else rows.norms.cpu().numpy()
    if not any(large_group_flags):
        return norms, None, rows.statistics

    def compare_rows(left_indices: Array, right_indices: Array) -> Array:
        pairs = torch.from_numpy(np.stack([left_indices, right_indices])).to(values.device)
        chunks = pairs.split(1 + _COMPARISON_CHUNK_VALUES // values.shape[1], dim=1)
        is_equal = torch.cat([(values[left] == values[right]).all(1) for left, right in chunks])
        return is_equal.cpu().numpy()

    host_fingerprints = fingerprints.double().cpu().numpy()
    duplicate_groups = DuplicateGroups.from_fingerprints(host_fingerprints, compare_rows)
    return norms, duplicate_groups, rows.statistics


def load_device_rows(rows: Rows, row_range: range, device: torch.device) -> DeviceRows:
    """Return `row_range` of `rows` on `device`, uploading it if `rows` is on the host."""
    if rows.statistics is None:
        device_rows, _ = measure_device_rows(upload_rows(rows.get_block(row_range), device))
        return device_rows
    selection = slice(row_range.start, row_range.stop)
    if rows.row_indices is not None:
        selection = torch.from_numpy(rows.row_indices[selection]).to(device)
    return DeviceRows(rows.values[selection], rows.statistics[selection])


def compute_padded_dimension_count(dimension_count: int) -> int:
    """Return the number of codes per row, which is a multiple of the tensor cores' step."""
    return 64 if dimension_count <= 64 else round_up(dimension_count, 128)


def encode_queries(queries: DeviceRows, dtype: torch.dtype) -> Codes:
    """Quantize the normalized queries, with one set of bounds per query."""
    padded_row_count = round_up(len(queries.values), _MAX_QUERY_TILE_ROWS)
    properties = get_device_properties(queries.values.device)
    rows_per_program = min(properties.rows_per_program // 4, _MAX_QUERY_TILE_ROWS)
    return _encode_rows(queries, None, dtype, padded_row_count, rows_per_program, as_tiles=False)


def encode_tiles(rows: DeviceRows, dtype: torch.dtype, scale: float) -> Codes:
    """Quantize the rows, normalized or divided by a nonzero `scale`, with bounds per tile."""
    target_norms = rows.norms / scale if scale else None
    padded_row_count = round_up(len(rows.values), TILE_ROWS)
    return _encode_rows(rows, target_norms, dtype, padded_row_count, TILE_ROWS, as_tiles=True)


def _encode_rows(
    rows: DeviceRows,
    target_norms: Tensor | None,
    dtype: torch.dtype,
    padded_row_count: int,
    rows_per_program: int,
    as_tiles: bool,
) -> Codes:
    values = rows.values
    row_count, dimension_count = values.shape
    padded_dimension_count = compute_padded_dimension_count(dimension_count)
    program_count = padded_row_count // rows_per_program
    codes = values.new_empty((padded_row_count, padded_dimension_count), dtype=dtype)
    bound_count = program_count if as_tiles else padded_row_count
    bounds = values.new_empty((bound_count, kernels.BOUND_FIELD_COUNT.value), dtype=torch.float32)
    kernels.quantize_rows[program_count,](
        *(values, values.stride(0), row_count, dimension_count, rows.statistics, target_norms),
        *(codes, padded_dimension_count, bounds, as_tiles, rows_per_program),
        num_warps=8 if as_tiles else 4,
        **LAUNCH_OPTIONS,
    )
    return Codes(codes, bounds)


class ShardSource(Protocol):
    """The attributes of `engine.join.Corpus` that a shard reads."""

    @property
    def rows(self) -> Rows: ...
    @property
    def as_dot(self) -> bool: ...
    @property
    def is_screenable(self) -> bool: ...
    @property
    def screen_scale(self) -> float: ...


class GpuShard:
    """A range of corpus rows that fits on `device`, with its quantized codes."""

    def __init__(self, corpus: ShardSource, row_range: range, device: Device) -> None:
        self.row_range = row_range
        self.device = device
        self.as_dot = corpus.as_dot
        self.is_screenable = corpus.is_screenable
        self.scale = corpus.screen_scale
        supports_int8 = corpus.rows.dimension_count <= int8.MAX_DIMENSION_COUNT
        dtype = torch.int8 if supports_int8 else torch.float16
        with select_device(device.torch_device):
            self.rows = load_device_rows(corpus.rows, row_range, device.torch_device)
            self.codes: Codes = encode_tiles(self.rows, dtype, self.scale)
        self._all_valid_bits = self._upload_valid_bits(None)
        self._wasted_cost = 0.0

    @property
    def tile_count(self) -> int:
        return len(self.codes.bounds)

    @property
    def device_properties(self) -> DeviceProperties:
        return get_device_properties(self.device.torch_device)

    def copy_for_join(self) -> "GpuShard":
        """Return a shallow copy, whose codes can be replaced without changing this shard."""
        return copy.copy(self)

    def get_valid_bits(self, corpus_mask: Array | None) -> Tensor:
        """Return this shard's part of `corpus_mask` on the device, packed into int32 words."""
        if corpus_mask is None:
            return self._all_valid_bits
        return self._upload_valid_bits(corpus_mask[self.row_range.start : self.row_range.stop])

    def _upload_valid_bits(self, shard_mask: Array | None) -> Tensor:
        bits = pack_valid_bits(len(self.row_range), shard_mask, TILE_ROWS)
        words = bits[: self.tile_count * TILE_ROWS // 16].view(np.int32)
        return torch.from_numpy(words).to(self.device.torch_device)

    def record_false_candidates(
        self, false_count: int, screened_pair_count: int, query_count: int
    ) -> None:
        """Switch from int8 to float16 codes once false candidates have cost more than a switch."""
        float16_cost = screened_pair_count * _FLOAT16_COST_PER_PAIR
        self._wasted_cost = max(self._wasted_cost + false_count - float16_cost, 0)
        switch_cost_per_row = _ENCODING_COST_PER_ROW + query_count * _FLOAT16_COST_PER_PAIR
        switch_cost = len(self.row_range) * switch_cost_per_row
        codes = self.codes.values
        if codes.dtype == torch.int8 and self._wasted_cost > switch_cost:
            self._wasted_cost = 0
            if self.device.can_allocate(2 * codes.nbytes):
                self.codes = encode_tiles(self.rows, torch.float16, self.scale)


def split_into_shards(rows: Rows, device: Device) -> list[range]:
    """Return row ranges that each fit on `device`: one range if all the rows do."""
    row_bytes = compute_prepared_row_bytes(rows.dimension_count)
    needs_copy = rows.statistics is None or rows.row_indices is not None
    if needs_copy:
        row_bytes += int(rows.values.shape[1] * rows.values.itemsize)
    if device.can_allocate(len(rows) * row_bytes):
        return threads.split_by_size(len(rows), len(rows) + 1)
    # A quarter of the free memory leaves enough for float16 codes and the candidate buffers.
    tile_count = max(device.get_free_bytes() // (4 * row_bytes * TILE_ROWS), 1)
    return threads.split_by_size(len(rows), tile_count * TILE_ROWS)


def compute_prepared_row_bytes(dimension_count: int) -> int:
    """Return the size of one row's codes and statistics."""
    bytes_per_code = 1 if dimension_count <= int8.MAX_DIMENSION_COUNT else 2
    return compute_padded_dimension_count(dimension_count) * bytes_per_code + 40
