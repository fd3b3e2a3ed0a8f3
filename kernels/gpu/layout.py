"""Bring tensors into the few layouts that the kernels are compiled for.

Triton compiles a kernel again whenever a pointer or an integer changes its alignment. The
launchers therefore copy the rare operand that is laid out otherwise, and every length of
sequence gets the same vectorised code.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.gpu.launches import Described
from rewrite.kernels.gpu.planner import Planner, is_aligned

# Offsets inside one tile, of at most 256 rows, are 32-bit.
MAX_STRIDE = 2**22


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def row_unit(width: int, dtype: torch.dtype) -> int:
    """The longest vector, in elements, that divides both a row and 16 bytes."""
    return math.gcd(width, 16 // dtype.itemsize)


def strides(tensor: Tensor, unit: int = 1) -> list[int]:
    """Strides in multiples of `unit`, and zero for an axis of size 1, so that it broadcasts."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride // unit if size > 1 else 0 for size, stride in axes]


def has_rows(tensor: Tensor, unit: int) -> bool:
    """Whether the last axis is dense and each row starts on a multiple of `unit` elements."""
    *outer, last = strides(tensor)
    return (
        (last == 1 or tensor.shape[-1] == 1)
        and is_aligned(tensor)
        and math.gcd(*outer) % unit == 0
        and (not outer or outer[-1] <= MAX_STRIDE)
    )


def as_rows(planner: Planner, tensor: Tensor | None, unit: int) -> Any:
    return tensor if tensor is None or has_rows(tensor, unit) else planner.derived(_copy, tensor)


def dense(planner: Planner, tensor: Tensor | None) -> Any:
    if tensor is None or (tensor.is_contiguous() and is_aligned(tensor)):
        return tensor
    return planner.derived(_copy, tensor)


def row_stride(matrix: Tensor | None, unit: int = 1) -> int:
    return 0 if matrix is None else strides(matrix, unit)[-2]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def describable(tensor: Tensor) -> bool:
    """Whether the copy engine of Hopper and later can fetch tiles of `tensor`."""
    unit = 16 // tensor.dtype.itemsize
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (
        tensor.shape[-1] % unit == 0
        and has_rows(tensor, unit)
        and all(stride > 0 for size, stride in axes if size > 1)
    )


def describe(planner: Planner, tensor: Tensor, *tile: int) -> Described:
    """A descriptor for tiles of the last two axes. It reads zeros past the tensor's edges."""
    steps = [stride or tensor.shape[-1] for stride in strides(tensor)[:-1]]
    block = [1] * (tensor.dim() - len(tile)) + list(tile)
    return Described(planner.place(tensor), [*steps, 1], block)
