"""The activations as passes in place, and as oneDNN's epilogues."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_gelu_ = torch._C._nn.gelu_  # type: ignore[attr-defined,unused-ignore]

IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu": _gelu_,
    "gelu_tanh": partial(_gelu_, approximate="tanh"),
    "silu": partial(F.silu, inplace=True),
}

# A name, scalars and an algorithm. oneDNN's ReLU turns NaN into 0, so ReLU takes its own pass.
ONEDNN = {
    "none": ("none", (), ""),
    "gelu": ("gelu", (), "none"),
    "gelu_tanh": ("gelu", (), "tanh"),
    "silu": ("swish", (), ""),
}
