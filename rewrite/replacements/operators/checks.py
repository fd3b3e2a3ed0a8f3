"""Argument checks shared by real and fake kernels.

A check on a symbolic size fails only when it is provably wrong, so that it adds no guard. The
real kernel repeats it on the actual sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def surely(condition: Any) -> bool:
    """Whether a condition on sizes is known to hold."""
    return condition if type(condition) is bool else statically_known_true(condition)


def fault(operator: str, message: str) -> RuntimeError:
    """The error for a bad argument, of the type that PyTorch's own operators raise."""
    return RuntimeError(f"rewrite.{operator}: {message}")


def floating(operator: str, name: str, tensor: Tensor, min_rank: int = 0) -> None:
    if tensor.dtype not in FLOATS:
        raise fault(operator, f"{name} must be a 16, 32 or 64-bit float, not {tensor.dtype}")
    if tensor.dim() < min_rank:
        raise fault(operator, f"{name} needs rank {min_rank} or more, not {tensor.dim()}")


def beside(operator: str, name: str, tensor: Tensor, first: Tensor) -> None:
    """`tensor` is on the device of the operator's first argument."""
    if not (tensor.is_cpu and first.is_cpu) and tensor.device != first.device:
        raise fault(operator, f"{name} is on {tensor.device}, but must be on {first.device}")


def alike(operator: str, name: str, tensor: Tensor, first: Tensor) -> None:
    """`tensor` has the dtype and device of the operator's first argument."""
    if tensor.dtype != first.dtype:
        raise fault(operator, f"{name} is {tensor.dtype}, but must be {first.dtype}")
    beside(operator, name, tensor, first)


def sized(operator: str, name: str, have: Sequence[int], want: Sequence[int]) -> None:
    if len(have) == len(want):
        for size, goal in zip(have, want, strict=True):
            if surely(size != goal):
                break
        else:
            return
    raise fault(operator, f"{name} has shape {list(have)}, but must have {list(want)}")


def broadcasts(operator: str, name: str, have: Sequence[int], want: Sequence[int]) -> None:
    if len(have) <= len(want):
        for size, goal in zip(reversed(have), reversed(want), strict=False):
            if surely(size != goal) and surely(size != 1):
                break
        else:
            return
    raise fault(operator, f"{name} of shape {list(have)} does not broadcast to {list(want)}")
