"""Fixtures that run a test on each implementation of the tensor formulas. They require torch."""

import functools

import pytest
import torch

from costheta.vectors.tensors import accelerator, operators, primitives

# "scaled", "fast_cosine" and "no_float64" run the accelerator code on CPU tensors.
BACKEND_NAMES = ["kernels", "scaled", "fast_cosine", "no_float64"]
if torch.cuda.is_available():
    BACKEND_NAMES.append("cuda")


class TensorBackend:
    def __init__(self, name):
        self.name = name
        self.device = torch.device("cuda:0" if name == "cuda" else "cpu")
        self.supports_float64 = name != "no_float64"

    def make_tensor(self, values, dtype="float64", requires_grad=False):
        dtype = getattr(torch, dtype)
        if dtype.itemsize == 8 and not self.supports_float64:
            pytest.skip("this device has no 64-bit dtypes")
        return torch.tensor(values, dtype=dtype, device=self.device, requires_grad=requires_grad)


@pytest.fixture(params=BACKEND_NAMES)
def backend(request, monkeypatch):
    # Under CPU contention, torch's thread barriers cost milliseconds in every small operation.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    if request.param not in ("kernels", "cuda"):
        monkeypatch.setattr(operators, "KERNEL_DEVICES", ())
    if request.param == "fast_cosine":
        monkeypatch.setattr(accelerator, "FAST_COSINE_DEVICES", ("cpu",))
    if request.param == "no_float64":
        for module in (operators, accelerator, primitives):
            monkeypatch.setattr(module, "get_widest_dtype", lambda device: torch.float32)
    return TensorBackend(request.param)


def set_block_size(monkeypatch, value_count):
    monkeypatch.setattr(primitives, "_CPU_BLOCK_VALUES", value_count)
    monkeypatch.setattr(primitives, "_DEVICE_BLOCK_VALUES", value_count)


def to_numpy(tensor):
    return tensor.detach().cpu().double().numpy()
