"""What the launchers need to know of a tensor's layout, and where large tensors are put."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rewrite.kernels import codes
from rewrite.kernels.launch import Layout
from rewrite.kernels.unsupported import Unsupported

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Below this many bytes, glibc hands out memory that is already mapped.
LARGE = 32 << 20
_HUGE_PAGE = 2 << 20
_CPU = torch.device("cpu")


def require_supported(*tensors: Tensor) -> None:
    """To be called before any launcher, which takes these things for granted."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise Unsupported(f"the native kernels are for a CPU, not {tensor.device}")
        if tensor.layout != torch.strided:
            raise Unsupported(f"the kernels take dense tensors, not {tensor.layout}")
        if tensor.dtype not in (*DTYPES, *codes.DTYPES, torch.bool, torch.int32, torch.int64):
            raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {tensor.dtype}")


def are_dense(*tensors: Tensor | None) -> bool:
    """Whether the elements of each row lie side by side."""
    return all(t is None or t.stride(-1) == 1 or t.shape[-1] == 1 for t in tensors)


def allocate(layout: Layout) -> Tensor:
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=_CPU)
    return on_huge_pages(tensor) if tensor.nbytes >= LARGE else tensor


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Advise Linux, which is free to ignore it, on a new tensor.

    Faulting a large result in 4 kB at a time can take a sixth as long as the product that fills
    it, and a weight streams faster through fewer pages.
    """
    skip = -tensor.data_ptr() % _HUGE_PAGE
    size = (tensor.nbytes - skip) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(tensor.data_ptr() + skip, size, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise
