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


class BadArgument(RuntimeError):
    """`Operator.check` raises it again, with the operator's name."""


def floating(name: str, tensor: Tensor, min_rank: int = 0) -> None:
    if tensor.dtype not in FLOATS:
        raise BadArgument(f"{name} must be a 16, 32 or 64-bit float, not {tensor.dtype}")
    if tensor.dim() < min_rank:
        raise BadArgument(f"{name} needs rank {min_rank} or more, not {tensor.dim()}")


def boolean(name: str, tensor: Tensor | None) -> None:
    if tensor is not None and tensor.dtype != torch.bool:
        raise BadArgument(f"{name} must be boolean, not {tensor.dtype}")


def alike(first: Tensor, **named: Tensor | None) -> None:
    """Each operand that is given has the dtype of the operator's first argument."""
    for name, tensor in named.items():
        if tensor is not None and tensor.dtype != first.dtype:
            raise BadArgument(f"{name} is {tensor.dtype}, but must be {first.dtype}")


def sized(name: str, have: Sequence[int], want: Sequence[int]) -> None:
    if len(have) != len(want) or any(surely(a != b) for a, b in zip(have, want, strict=True)):
        raise BadArgument(f"{name} has shape {list(have)}, but must have {list(want)}")


def broadcasts(name: str, have: Sequence[int], want: Sequence[int]) -> None:
    pairs = zip(reversed(have), reversed(want), strict=False)
    if len(have) > len(want) or any(surely(a != b) and surely(a != 1) for a, b in pairs):
        raise BadArgument(f"{name} of shape {list(have)} does not broadcast to {list(want)}")


def elementwise(first: Tensor, shape: Sequence[int], **named: Tensor | None) -> None:
    """Each operand that is given is `alike` the first argument, and broadcasts to `shape`."""
    alike(first, **named)
    for name, tensor in named.items():
        if tensor is not None:
            broadcasts(name, tensor.shape, shape)


def per_feature(features: int, **named: Tensor | None) -> None:
    """Each operand that is given has one float for each feature."""
    for name, tensor in named.items():
        if tensor is not None:
            floating(name, tensor)
            sized(name, tensor.shape, (features,))
