"""The screen for devices without Triton: float32 tiles in PyTorch. The CPU scores candidates."""

import contextlib
import threading
from contextlib import AbstractContextManager

import numpy as np
import torch

from costheta._typing import Array
from costheta.engine import threads
from costheta.engine.devices import Device
from costheta.engine.rows import Rows, compute_chunk_row_count, write_normalized_rows
from costheta.engine.screens import Scanner, blas
from costheta.kernels.candidates import CandidateBuffer, add_listed_candidates

_TILE_PAIRS = 1 << 26
_TILE_VALUES = 1 << 26

# Other backends, such as Apple's MPS, abort the process when two threads use them concurrently.
THREAD_SAFE_DEVICE_TYPES = ("cpu", "cuda")
_device_lock = threading.Lock()


def _lock_device(device: torch.device) -> AbstractContextManager[object]:
    return contextlib.nullcontext() if device.type in THREAD_SAFE_DEVICE_TYPES else _device_lock


def compute_torch_error_bound(dimension_count: int) -> float:
    """Return a bound that holds even if PyTorch truncates float32 operands to TF32 or bfloat16."""
    mantissa_bits = 7 if torch.backends.mkldnn.matmul.fp32_precision == "bf16" else 10
    return 2.0 ** (1 - mantissa_bits) + 4 * blas.compute_rounding_error_bound(dimension_count)


class TorchScreen:
    """Keeps the corpus on the device if it fits, and otherwise uploads it for each tile."""

    name = "torch"

    def __init__(self, corpus: Rows, scale: float, device: Device) -> None:
        self._corpus = corpus
        self._scale = scale
        self._device = device.torch_device
        self._resident_rows: torch.Tensor | None = None
        shape = len(corpus), corpus.dimension_count + 1
        if not device.can_allocate(4 * shape[0] * shape[1]):
            return
        chunk_size = 16 * compute_chunk_row_count(corpus.dimension_count)
        with _lock_device(self._device):
            resident_rows = torch.empty(shape, dtype=torch.float32, device=self._device)
            for chunk in threads.split_by_size(len(corpus), chunk_size):
                row_indices = np.arange(chunk.start, chunk.stop)
                resident_rows[chunk.start : chunk.stop] = self._upload_rows(row_indices)
            resident_rows[-1:].cpu()  # synchronizes, since other threads read on other streams
        self._resident_rows = resident_rows

    def _upload_rows(self, row_indices: Array) -> torch.Tensor:
        """Return the scaled rows on the device, with their norms in an additional last column."""
        values = self._corpus.take_rows(row_indices)
        scaled_rows = np.empty((len(row_indices), self._corpus.dimension_count + 1), np.float32)
        write_normalized_rows(values, scaled_rows[:, :-1], self._scale)
        scaled_rows[:, -1] = blas.compute_scaled_norms(values, self._scale)
        return self._to_device(scaled_rows)

    def _to_device(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def create_scanner(self, queries: Rows, query_range: range, valid_bits: Array) -> Scanner:
        unit_queries = np.empty((len(query_range), queries.dimension_count), np.float32)
        write_normalized_rows(queries.get_block(query_range), unit_queries)
        with _lock_device(self._device):
            device_queries = self._to_device(unit_queries)
        error_bound = compute_torch_error_bound(queries.dimension_count)
        max_rows = min(_TILE_PAIRS // len(query_range), _TILE_VALUES // queries.dimension_count)
        valid_mask = np.unpackbits(valid_bits.view(np.uint8), bitorder="little").view(np.bool_)
        max_block_count = max_rows + 1

        def scan_blocks(
            candidates: CandidateBuffer, row_blocks: Array, candidate_limit: int
        ) -> int:
            nonlocal max_block_count
            block_ends = np.cumsum(row_blocks[:, 1] - row_blocks[:, 0])
            block_count = min(int(np.searchsorted(block_ends, max_rows)) + 1, max_block_count)
            row_blocks, block_ends = row_blocks[:block_count], block_ends[:block_count]
            row_indices = np.concatenate([np.arange(start, stop) for start, stop in row_blocks])
            is_valid = valid_mask[row_indices]
            row_indices = row_indices[is_valid]
            valid_ends = np.cumsum(is_valid)[block_ends - 1]
            with _lock_device(self._device):
                bounded_pairs = self._find_candidates(
                    device_queries, query_range, row_indices, error_bound, candidates
                )
            screened_count = add_listed_candidates(
                candidates,
                *bounded_pairs,
                valid_ends,
                row_indices,
                query_range.start,
                candidate_limit,
            )
            # Blocks after the limit is reached are screened again, so an overflow shrinks the tile.
            if screened_count < len(row_blocks):
                max_block_count = 2 * screened_count
            else:
                max_block_count = max(max_block_count, 8 * screened_count)
            return screened_count

        return scan_blocks

    def _find_candidates(
        self,
        queries: torch.Tensor,
        query_range: range,
        row_indices: Array,
        error_bound: float,
        candidates: CandidateBuffer,
    ) -> tuple[Array, Array, Array]:
        """Return the pairs that reach their thresholds, with their lower and upper bounds.

        Each pair is (index into `row_indices`, query offset), and the pairs are sorted.
        """
        if self._resident_rows is None:
            rows = self._upload_rows(row_indices)
        else:
            rows = self._resident_rows[self._to_device(row_indices)]
        threshold_values = candidates.thresholds.values
        offset = query_range.start - candidates.thresholds.first_query
        thresholds = self._to_device(threshold_values[offset : offset + len(query_range)])[None]
        if candidates.pair_filter.is_symmetric:
            row_thresholds = self._to_device(threshold_values[row_indices])
            thresholds = thresholds.minimum(row_thresholds[:, None])
        margins = error_bound * rows[:, -1:]
        with torch.autocast(self._device.type, enabled=False):
            upper_bounds = torch.addmm(margins, rows[:, :-1], queries.T)
        pairs = (upper_bounds >= thresholds).nonzero()
        upper_bounds = upper_bounds[pairs[:, 0], pairs[:, 1]]
        lower_bounds = upper_bounds - 2 * margins[pairs[:, 0], 0]
        return pairs.cpu().numpy(), lower_bounds.cpu().numpy(), upper_bounds.cpu().numpy()
