"""The activations as passes in place, and as oneDNN's epilogues."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.compat.kernels import gelu_
from rewrite.replacements.operators import composites
from rewrite.replacements.operators.record import Operator, Plan

IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu": gelu_,
    "gelu_tanh": partial(gelu_, approximate="tanh"),
    "silu": partial(F.silu, inplace=True),
    "hardswish": partial(F.hardswish, inplace=True),
    "hardsigmoid": partial(F.hardsigmoid, inplace=True),
    "relu6": partial(F.relu6, inplace=True),
    "leaky_relu": F.leaky_relu_,
    "quick_gelu": lambda x: x.mul_((x * 1.702).sigmoid_()),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
}

# A name, scalars and an algorithm. oneDNN's ReLU turns NaN into 0, so ReLU takes its own pass.
ONEDNN = {
    "none": ("none", (), ""),
    "gelu": ("gelu", (), "none"),
    "gelu_tanh": ("gelu", (), "tanh"),
    "silu": ("swish", (), ""),
}


def in_range(operator: Operator[Any], call: Any, plan: Plan) -> Plan:
    """`plan`, with a second try in float64 on a processor where its GELU may have overflowed."""
    if call.activation != "gelu" or not composites.may_overflow_gelu(call.x):
        return plan
    exact = operator.plan_of(call, operator.reference)

    def run(*tensors: Tensor | None) -> Tensor:
        y = plan(*tensors)
        if y.sum(dtype=torch.promote_types(y.dtype, torch.float32)).isfinite():
            return y
        wide = (t.double() if t is not None and t.is_floating_point() else t for t in tensors)
        # The finite results stay, since a quantised input has other codes in float64.
        return y.copy_(torch.where(y.isfinite(), y, exact(*wide)))

    return run
