"""Arithmetic on strides, for the launchers of any device and for the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor without gaps. `order` lists its axes, the outermost first."""
    steps, size = [0] * len(shape), 1
    for axis in reversed(order):
        steps[axis], size = size, size * shape[axis]
    return tuple(steps)


def unexpanded(tensor: Tensor, axes: int | None = None) -> Tensor:
    """Shrink each axis of stride 0, or each such among the first `axes`, to size 1."""
    steps = tensor.stride()[:axes]
    return tensor[tuple(slice(None if step else 1) for step in steps)] if 0 in steps else tensor


def extent(tensor: Tensor) -> int:
    """The elements of its storage from a tensor's first to its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in axes) if tensor.numel() else 0
