"""Force searches onto a device: a CUDA GPU if there is one, and otherwise CPU tensors.

Without a GPU, the Triton kernels run in Triton's interpreter.
"""

import functools
import os
import sys
import warnings
from pathlib import Path

import pytest

from costheta.engine import devices
from costheta.vectors import backends, search

SCREEN_TYPES = ["torch", "triton"]
INTERPRETED_SEEDS = {0, 4, 6, 11}


@functools.cache
def get_torch_device():
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        return torch.empty(0, device="cuda").device
    return torch.device("cpu")


def is_interpreted():
    return get_torch_device().type == "cpu"


def force_screen(screen_type, monkeypatch, spy):
    """Run every search with `screen_type`, unless it passes `device="cpu"`."""
    device = devices.Device(get_torch_device(), has_triton=screen_type == "triton")

    def choose_device(requested_device, *_):
        return None if requested_device == "cpu" else device

    for module in (backends, search):
        monkeypatch.setattr(module, "choose_device", choose_device)
    if device.has_triton:
        install_triton_spy(monkeypatch, spy)
    else:
        _install_torch_spy(monkeypatch, spy)


def _install_torch_spy(monkeypatch, spy):
    from costheta.engine.screens.torch_tiles import TorchScreen

    def find_candidates(*arguments, original=TorchScreen._find_candidates):
        spy.scan_counts["torch"] += 1
        return original(*arguments)

    monkeypatch.setattr(TorchScreen, "_find_candidates", find_candidates)


def install_triton_spy(monkeypatch, spy):
    if is_interpreted():
        # The interpreter computes with NumPy, which warns about overflows that a GPU ignores.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
    pytest.importorskip("triton")
    import torch

    from costheta.engine.gpu.scan import GpuScan

    def run_round(self, positions, counters, original=GpuScan.run_round):
        original(self, positions, counters)
        spy.scan_counts["triton"] += 1
        spy.scan_counts[self._codes.values.dtype] += 1
        if is_interpreted() or not torch.cuda.is_current_stream_capturing():
            spy.scored_pair_count += int(counters[1, 0])

    monkeypatch.setattr(GpuScan, "run_round", run_round)


def randomize_sizes(monkeypatch, rng):
    """Draw small block, round and buffer sizes, and sometimes too little memory for the corpus."""
    if "costheta.engine.gpu.scan" in sys.modules:
        from costheta.engine import gpu_join
        from costheta.engine.gpu import scan

        for module, name, choices in [
            (gpu_join, "QUERY_BLOCK_SIZE", [120, 300, 1 << 14]),
            (gpu_join, "BATCH_ROWS", [128, 192, 1 << 12]),
            (scan, "MAX_ROUND_CAPACITY", [1, 1 << 23]),
            (scan, "FIRST_ROUND_PAIRS", [1, 1 << 13]),
            (scan, "MIN_ROUND_HITS", [1, 1 << 14]),
            (scan, "MAX_HOST_SORT_HITS", [0, 1 << 13]),
            (scan, "MAX_GRAPH_QUERIES", [0, 256]),
        ]:
            monkeypatch.setattr(module, name, int(rng.choice(choices)))
    if rng.random() < 0.3:
        limit_device_memory(monkeypatch, 400_000)


def is_too_slow(parameters):
    """Return whether to deselect a seed, since an interpreted round takes about 0.1 seconds."""
    return (
        "triton" in (parameters.get("screen"), parameters.get("search_screen"))
        and parameters.get("seed", 0) not in INTERPRETED_SEEDS
        and os.environ.get("TRITON_INTERPRET") == "1"
    )


def limit_device_memory(monkeypatch, free_bytes):
    monkeypatch.setattr(devices, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(devices.Device, "get_free_bytes", lambda _: free_bytes)


def _enable_triton_interpreter_without_gpu():
    """Triton reads the variable on its first import, which PyTorch may trigger at any time."""
    if not Path("/dev/nvidiactl").exists() and not Path("/dev/dxg").exists():
        os.environ.setdefault("TRITON_INTERPRET", "1")


_enable_triton_interpreter_without_gpu()
