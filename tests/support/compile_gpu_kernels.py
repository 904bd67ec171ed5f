"""Compile the Triton kernels without a GPU. Usage: `compile_gpu_kernels.py 86 90`.

For each compute capability, print the capability, the maximum shared memory that a kernel
requires, and the shared memory available, in bytes.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from costheta.engine.devices import Device
from costheta.engine.gpu import shard as gpu_shard
from costheta.engine.gpu.scan import GpuPairFilter, GpuScan
from costheta.engine.join import Corpus
from costheta.engine.rows import Rows
from costheta.kernels.candidates import OFF_DIAGONAL

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def patch_launches(compiled_kernels):
    """Make every launch compile its kernel and append it to `compiled_kernels`, but not run it."""

    def compile_kernel(self, *args, original=triton.JITFunction.run, **options):
        compiled_kernels.append(original(self, *args, **options | {"warmup": True}))

    triton.JITFunction.run = compile_kernel


def install_fake_device(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
        )
    )
    properties = gpu_shard.DeviceProperties(100, capability == 90, 32)
    gpu_shard.get_device_properties = lambda _: properties


def launch_kernels(row_count, dimension_count, dtype, code_dtype, use_options):
    """Launch every kernel. `use_options` selects dot products and a complete pair filter."""
    rows = gpu_shard.measure_device_rows(torch.ones((row_count, dimension_count), dtype=dtype))[0]
    corpus = Corpus(Rows(rows.values, 1.0, statistics=rows.statistics), as_dot=use_options)
    device = Device(torch.device("cpu"), has_triton=True)
    shard = gpu_shard.GpuShard(corpus, range(row_count), device)
    shard.codes = gpu_shard.encode_tiles(shard.rows, code_dtype, shard.scale)
    pair_filter = GpuPairFilter()
    if use_options:
        pair_filter = GpuPairFilter(OFF_DIAGONAL, *torch.zeros((3, 16), dtype=torch.int64))
    scan = GpuScan(rows, 0, shard, range(1), shard.get_valid_bits(None), pair_filter, 10, 0.0)
    scan.run_round(range(1), scan.create_counters(2))
    scan.copy_hits(scan.create_hit_buffer(16))


if __name__ == "__main__":
    compiled_kernels = []
    patch_launches(compiled_kernels)
    for capability in map(int, sys.argv[1:]):
        install_fake_device(capability)
        compiled_kernels.clear()
        launch_kernels(1000, 384, torch.float32, torch.int8, use_options=False)
        launch_kernels(1000, 768, torch.float32, torch.float16, use_options=False)
        launch_kernels(1, 50, torch.float64, torch.int8, use_options=True)
        required_bytes = max(kernel.metadata.shared for kernel in compiled_kernels)
        print(capability, required_bytes, SHARED_MEMORY_KIB[capability] << 10)
