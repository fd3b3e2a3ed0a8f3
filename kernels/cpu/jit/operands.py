"""What the launchers need to know of a tensor's layout, and how they allocate results."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Launch
from rewrite.kernels.cpu.jit.memory import Memory
from rewrite.kernels.cpu.jit.values import Int
from rewrite.kernels.recording import CURRENT
from rewrite.kernels.strides import dense
from rewrite.kernels.unsupported import Unsupported

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Below this many bytes, glibc hands out memory that is already mapped.
LARGE = 32 << 20
_HUGE_PAGE = 2 << 20

Fix = Callable[[Tensor], Tensor]


def require_supported(*tensors: Tensor) -> None:
    """To be called before any kernel's `prepare`, which takes these things for granted."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise Unsupported(f"the native kernels are for a CPU, not {tensor.device}")
        if tensor.layout != torch.strided:
            raise Unsupported(f"the kernels take dense tensors, not {tensor.layout}")
        if tensor.dtype not in (*DTYPES, torch.bool, torch.int8, torch.uint8):
            raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {tensor.dtype}")


def are_dense(*tensors: Tensor | None) -> bool:
    """Whether the elements of each row lie side by side."""
    return all(t is None or t.stride(-1) == 1 or t.shape[-1] == 1 for t in tensors)


class Strided:
    """A kernel's next tensor, of rank 4. Its numbers are those of `strides(name, ...)`."""

    def __init__(self, k: Builder, name: str, dtype: torch.dtype, dense: bool) -> None:
        *self.strides, step = k.integers(" ".join(f"{name}{axis}" for axis in range(4)))
        self._memory = k.tensor(dtype, None if dense else step)

    def row(self, first: Int, second: Int, third: Int | int = 0) -> Memory:
        outer, middle, inner = self.strides
        return self._memory + (outer * first + middle * second + inner * third)


def strides(name: str, steps: Sequence[int]) -> dict[str, int]:
    return {f"{name}{axis}": step for axis, step in enumerate(steps)}


def as_rows(tensor: Tensor | None, shape: Sequence[int]) -> tuple[int, Fix | None]:
    """The row stride of `tensor` as a matrix of `shape`, and the copy that it may need first."""
    if tensor is None:
        return 0, None
    *outer, step = tensor.expand(shape).stride()
    axes = [(size, stride) for size, stride in zip(shape, outer, strict=False) if size > 1]
    is_even = all(a[1] == b[0] * b[1] for a, b in pairwise(axes))
    if is_even and (step == 1 or shape[-1] == 1):
        return (axes[-1][1] if axes else 0), None
    return shape[-1], lambda given: given.expand(shape).contiguous()


def as_vector(tensor: Tensor | None) -> Fix | None:
    return None if tensor is None or tensor.is_contiguous() else Tensor.contiguous


def fixing(launch: Launch, *fixes: Fix | None) -> Launch:
    """`launch`, with the first tensors passed through these functions."""
    needed = [(at, fix) for at, fix in enumerate(fixes) if fix]

    def fixed(*tensors: Tensor) -> None:
        operands = list(tensors)
        for at, fix in needed:
            operands[at] = fix(operands[at])
        launch(*operands)

    return fixed if needed else launch


def allocator(
    shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> Callable[[Tensor], Tensor]:
    """Makes a `dense` result on the device of a given tensor."""
    shape, steps = tuple(shape), dense(shape, order or range(len(shape)))
    if math.prod(shape) * dtype.itemsize >= LARGE:  # and too large to be worth a recording
        return lambda like: on_huge_pages(like.new_empty_strided(shape, steps, dtype=dtype))

    def allocate(like: Tensor) -> Tensor:
        tensor = like.new_empty_strided(shape, steps, dtype=dtype)
        if listener := CURRENT.listener:
            listener.allocated(tensor)
        return tensor

    return allocate


def returning(launch: Launch, allocate: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """From a launch whose last tensor is its result, a function of the others."""

    def run(*tensors: Any) -> Tensor:
        out = allocate(tensors[0])
        launch(*tensors, out)
        return out

    return run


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
