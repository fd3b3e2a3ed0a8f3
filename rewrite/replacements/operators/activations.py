"""The activations that `linear`, `conv` and `group_norm` can apply."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.replacements.operators.checks import BadArgument

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "quick_gelu": lambda x: x * torch.sigmoid(x * 1.702),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def chosen(call: Any, among: Mapping[str, Any] = ACTIVATIONS) -> Callable[[Tensor], Tensor]:
    """The function that a call's `activation` and `slope` stand for."""
    function = among[call.activation]
    is_leaky = call.activation == "leaky_relu"
    return partial(function, negative_slope=call.slope) if is_leaky else function


def check(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise BadArgument(f"no activation {activation!r}; use one of {', '.join(ACTIVATIONS)}")
