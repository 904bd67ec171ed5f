"""Validation of the `device` parameter."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import costheta as ct
from costheta.validation import operands
from tests.support import accelerators

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", 1.5])
def test_search_names_unusable_device(device):
    with pytest.raises(ValueError, match=f'"{device}"'):
        ct.search([1, 2], [[1, 2]], device=device)


@pytest.mark.parametrize(("setting", "expected"), [("", False), ("0", False), ("1", True)])
def test_choose_device_enables_triton_only_on_request(monkeypatch, setting, expected):
    gpu_tensor = SimpleNamespace(device=torch.device("cuda:0"))
    monkeypatch.setattr(torch, "empty", lambda *_, device: gpu_tensor)
    monkeypatch.setattr(operands, "_supports_triton", lambda _: True)
    monkeypatch.setenv("COSTHETA_TRITON", setting)
    assert operands.choose_device("cuda") == (gpu_tensor.device, expected)


def test_index_names_torch_extra_when_pytorch_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"costheta\[torch\]"):
        ct.Index([[1, 2]], device="cuda")


@pytest.mark.parametrize("screen_type", accelerators.SCREEN_TYPES)
def test_neighbors_rejects_too_many_dimensions_for_device(force_screen, screen_type):
    force_screen(screen_type)
    with pytest.raises(ValueError, match=r'at most 1,048,576\. Pass device="cpu"'):
        ct.neighbors(np.ones((2, 2**20 + 1), np.int8))
