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
    if len(have) != len(want) or any(surely(a != b) for a, b in zip(have, want, strict=True)):
        raise fault(operator, f"{name} has shape {list(have)}, but must have {list(want)}")


def broadcasts(operator: str, name: str, have: Sequence[int], want: Sequence[int]) -> None:
    pairs = zip(reversed(have), reversed(want), strict=False)
    if len(have) > len(want) or any(surely(a != b) and surely(a != 1) for a, b in pairs):
        raise fault(operator, f"{name} of shape {list(have)} does not broadcast to {list(want)}")


def bias(operator: str, tensor: Tensor | None, first: Tensor, features: int) -> None:
    if tensor is not None:
        alike(operator, "bias", tensor, first)
        sized(operator, "bias", tensor.shape, (features,))


def elementwise(operator: str, first: Tensor, shape: Sequence[int], **named: Tensor | None) -> None:
    """Each operand that is given is `alike` the first argument, and broadcasts to `shape`."""
    for name, tensor in named.items():
        if tensor is not None:
            alike(operator, name, tensor, first)
            broadcasts(operator, name, tensor.shape, shape)


def live(operator: str, flags: Tensor | None, first: Tensor, shape: Sequence[int]) -> None:
    """The hint `live` has a flag for each row of a result of this shape."""
    if flags is not None:
        if flags.dtype != torch.bool:
            raise fault(operator, f"live must be boolean, not {flags.dtype}")
        beside(operator, "live", flags, first)
        broadcasts(operator, "live", flags.shape, (*shape[:-1], 1))


def affine(operator: str, first: Tensor, features: int, **named: Tensor | None) -> None:
    """A norm's weight and bias, each of which may have a dtype of its own."""
    for name, tensor in named.items():
        if tensor is not None:
            floating(operator, name, tensor)
            beside(operator, name, tensor, first)
            sized(operator, name, tensor.shape, (features,))
