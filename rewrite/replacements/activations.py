"""The activations that `linear` and `conv` can apply."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.replacements import pages
from rewrite.replacements.checks import fault


@dataclass(frozen=True)
class Activation:
    apply: Callable[[Tensor], Tensor]
    in_place: Callable[[Tensor], Tensor]
    onednn: tuple[str, tuple[()], str] | None  # name, scalars and algorithm of oneDNN's epilogue


def _same(x: Tensor) -> Tensor:
    return x


_gelu_ = torch._C._nn.gelu_  # type: ignore[attr-defined,unused-ignore]
_SLOPE = 2 * math.sqrt(2 / math.pi)
_MIN_STEPWISE = 1 << 13  # elements, below which one slow call beats four fast ones


def _gelu_tanh_(x: Tensor) -> Tensor:
    if not x.is_cpu or x.itemsize == 2 or x.numel() < _MIN_STEPWISE:
        return _gelu_(x, approximate="tanh")
    # (1 + tanh(u)) / 2 is sigmoid(2u), and ATen's tanh is slower than all these passes together.
    gate = pages.empty(x, x.shape) if x.is_contiguous() else torch.empty_like(x)
    torch.addcmul(x.new_full((), _SLOPE), x, x, value=_SLOPE * 0.044715, out=gate)
    return x.mul_(gate.mul_(x).sigmoid_())


ACTIVATIONS = {
    "none": Activation(_same, _same, ("none", (), "")),
    # oneDNN's ReLU turns NaN into 0, so ReLU always takes a pass of its own.
    "relu": Activation(torch.relu, torch.relu_, None),
    "gelu": Activation(F.gelu, _gelu_, ("gelu", (), "none")),
    "gelu_tanh": Activation(partial(F.gelu, approximate="tanh"), _gelu_tanh_, ("gelu", (), "tanh")),
    "silu": Activation(F.silu, partial(F.silu, inplace=True), ("swish", (), "")),
}
NO_EPILOGUE = ("none", (), "")


def check(operator: str, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise fault(operator, f"no activation {activation!r}; use one of {', '.join(ACTIVATIONS)}")
