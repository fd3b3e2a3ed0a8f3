import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from rewrite.replacements.backends.aten import probes

ops = torch.ops.rewrite
INF = float("inf")
NAN = float("nan")

TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = list(TOLERANCE)

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def assert_close(got, want, dtype=None):
    """`got` has `dtype`, and equals `want` within that dtype's rounding, NaN for NaN."""
    dtype = dtype or want.dtype
    assert got.dtype == dtype
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(
        got.double(), want.double(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def double(*tensors):
    return [None if tensor is None else tensor.double() for tensor in tensors]


def events(fn):
    """The operators that `fn` runs. It runs twice, so that probes and packing are left out."""
    fn()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as log:
        fn()
    return list(log.events())


def kernels(fn):
    return {event.name for event in events(fn)}


def need(kernel):
    """Skip where PyTorch was built without a kernel. A probe that fails elsewhere is a failure."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip(f"this build of PyTorch has no {kernel}")
    assert probes.works(kernel, torch.float32)
