from contextlib import contextmanager

import torch


@contextmanager
def fp32_precision(name):
    """Set PyTorch's TF32 switch for a block, which `monkeypatch` cannot undo."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, name
    try:
        yield
    finally:
        matmul.fp32_precision = before
