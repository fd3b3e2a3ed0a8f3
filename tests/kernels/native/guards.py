"""Tensors that touch an unreadable page, so that one element too many kills the process."""

import ctypes
import mmap

import torch
from hypothesis import strategies as st

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def empty(shape, strides, dtype, at_end=True):
    """Its last element lies just before a guard page, or its first just after one."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    used = count * dtype.itemsize
    size = -(-used // PAGE) * PAGE
    raw = torch.frombuffer(mmap.mmap(-1, size + 2 * PAGE), dtype=torch.uint8)
    raw.fill_(1 if dtype == torch.bool else 0xFF)  # NaN, between the elements too
    for page in (0, size + PAGE):
        assert _protect(raw.data_ptr() + page, PAGE, 0) == 0
    start = PAGE + (size - used if at_end else 0)
    return raw[start : start + used].view(dtype).as_strided(shape, strides)


def guarded(tensor, at_end=True):
    return empty(tensor.shape, tensor.stride(), tensor.dtype, at_end).copy_(tensor)


@st.composite
def tensors(draw, shape, dtype, spread=1.0, dense=True):
    """Noise with its axes in any order and perhaps with gaps. If `dense`, rows have no gaps."""
    axes = range(len(shape))
    order = [*draw(st.permutations(axes[:-1])), axes[-1]] if dense else draw(st.permutations(axes))
    strides, step = [0] * len(shape), 1 if dense else draw(st.sampled_from([1, 2]))
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis] + draw(st.sampled_from([0, 0, 3]))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 999))))
    values = noise > -0.5 if dtype == torch.bool else noise * spread
    return empty(shape, strides, dtype, draw(st.integers(0, 3)) < 3).copy_(values)


def thinned(shape):
    """Shapes that broadcast to `shape`, with its last size."""
    return st.tuples(*(st.sampled_from([size, size, 1]) for size in shape[:-1]), st.just(shape[-1]))
