"""These tests need a GPU. With TRITON_INTERPRET=1, those that can are rehearsed on the CPU."""

import os

import pytest
import torch


@pytest.fixture
def device(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU, and cannot be rehearsed")
    return device
