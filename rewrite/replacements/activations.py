"""The activations that `linear` and `conv` can apply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.replacements.checks import fault


@dataclass(frozen=True)
class Activation:
    apply: Callable[[Tensor], Tensor]
    in_place: Callable[[Tensor], Tensor]
    onednn: tuple[str, tuple[()], str] | None  # name, scalars and algorithm of oneDNN's epilogue


def _same(x: Tensor) -> Tensor:
    return x


_gelu_ = torch._C._nn.gelu_  # type: ignore[attr-defined,unused-ignore]

ACTIVATIONS = {
    "none": Activation(_same, _same, ("none", (), "")),
    # oneDNN's ReLU turns NaN into 0, so ReLU always takes a pass of its own.
    "relu": Activation(torch.relu, torch.relu_, None),
    "gelu": Activation(F.gelu, _gelu_, ("gelu", (), "none")),
    "gelu_tanh": Activation(
        partial(F.gelu, approximate="tanh"),
        partial(_gelu_, approximate="tanh"),
        ("gelu", (), "tanh"),
    ),
    "silu": Activation(F.silu, partial(F.silu, inplace=True), ("swish", (), "")),
}
NO_EPILOGUE = ("none", (), "")


def check(operator: str, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise fault(operator, f"no activation {activation!r}; use one of {', '.join(ACTIVATIONS)}")
